//! Converts between tensor file formats, or lists the tensors in a file.
//!
//! ```text
//! cargo run --release --example convert -- model.gguf model.safetensors
//! ```

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{Parser, ValueEnum};
use tensor_io::{Archive, Csv, DecimalMark, Format, Value};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Converts between ckpt, safetensors, gguf, npy, npz, csv and tsv, and from pt, idx and shard
/// indexes. The input's format is detected, and the output's extension selects its format.
#[derive(Parser)]
struct Options {
    /// The file to read.
    input: PathBuf,
    /// The file to write. Without it, the input's tensors are listed.
    output: Option<PathBuf>,
    /// Convert only the tensor with this name.
    #[arg(long, value_name = "NAME")]
    tensor: Option<String>,
    /// Convert only the tensors whose names have this prefix, such as `model.`, and strip it.
    #[arg(long, value_name = "PREFIX")]
    under: Option<String>,
    /// Write shards of at most this size, for NAME.gguf or NAME.safetensors.index.json.
    #[arg(long, value_name = "BYTES")]
    shard_bytes: Option<usize>,
    /// Compress an npz output.
    #[arg(long)]
    compress: bool,
    /// The field delimiter.
    #[arg(long, help_heading = "CSV input")]
    delimiter: Option<char>,
    /// The decimal separator.
    #[arg(long, help_heading = "CSV input")]
    decimal_mark: Option<DecimalMarkOption>,
    /// Whether the first row is a header.
    #[arg(long, help_heading = "CSV input")]
    header: Option<bool>,
    /// The number of leading non-blank rows to skip.
    #[arg(long, help_heading = "CSV input", default_value_t = 0, value_name = "COUNT")]
    skip_rows: usize,
    /// The value of empty and NA cells, such as nan.
    #[arg(long, help_heading = "CSV input", value_name = "VALUE", allow_hyphen_values = true)]
    missing: Option<f64>,
    /// Round integers that f64 cannot represent, instead of failing.
    #[arg(long, help_heading = "CSV input")]
    round_integers: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum DecimalMarkOption {
    Point,
    Comma,
}

fn main() -> ExitCode {
    let options = Options::parse();
    let result = load_input(&options).and_then(|archive| match &options.output {
        Some(path) => save_output(archive, path, &options),
        None => print_tensor_table(&archive),
    });
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn load_input(options: &Options) -> Result<Archive> {
    let path = &options.input;
    let mut archive = match Format::detect(path)? {
        format @ (Format::Csv | Format::Tsv) => {
            let table = create_csv_reader(options, format).load(path)?;
            Archive::from_iter([(Archive::UNNAMED, table.into_values())])
        }
        format => Archive::load_as(path, format)?,
    };
    if let Some(prefix) = &options.under {
        archive = archive.under(prefix);
        if archive.is_empty() && archive.unreadable().len() == 0 {
            return Err(format!("{}: no tensor name starts with {prefix:?}", path.display()).into());
        }
    }
    if let Some(name) = &options.tensor {
        let value = archive.value(name).map_err(|error| format!("{}: {error}", path.display()))?;
        return Ok(Archive::from_iter([(name, value.clone())]));
    }
    for (name, reason) in archive.clone().unreadable() {
        eprintln!("warning: skipping {name:?}: {reason}");
        archive.remove(name);
    }
    Ok(archive)
}

fn create_csv_reader(options: &Options, format: Format) -> Csv {
    let mut csv = Csv::new().skip_rows(options.skip_rows).round_integers(options.round_integers);
    if let Some(delimiter) = options.delimiter.or((format == Format::Tsv).then_some('\t')) {
        csv = csv.delimiter(delimiter);
    }
    if let Some(present) = options.header {
        csv = csv.header(present);
    }
    if let Some(value) = options.missing {
        csv = csv.missing(value);
    }
    match options.decimal_mark {
        Some(DecimalMarkOption::Point) => csv.decimal_mark(DecimalMark::Point),
        Some(DecimalMarkOption::Comma) => csv.decimal_mark(DecimalMark::Comma),
        None => csv,
    }
}

fn save_output(mut archive: Archive, path: &Path, options: &Options) -> Result {
    let format = match Format::from_path(path)? {
        Format::Npz if options.compress => Format::NpzCompressed,
        format => format,
    };
    let unsupported = archive.iter().filter(|(_, value)| !format.can_hold(value));
    let converted = unsupported.map(|(name, value)| match format.convert_losslessly(value) {
        Ok(value) => Ok((name.to_owned(), value)),
        Err(error) => Err(format!("{}: tensor {name:?}: {error}", path.display()).into()),
    });
    let converted = converted.collect::<Result<Vec<_>>>()?;
    let count = converted.len();
    for (name, tensor) in converted {
        archive.insert(name, tensor);
    }
    match options.shard_bytes.or((format == Format::Shards).then_some(usize::MAX)) {
        Some(max_bytes) => drop(archive.save_shards(path, max_bytes)?),
        None => archive.save_as(path, format)?,
    }
    if count > 0 {
        eprintln!("note: converted {count} tensors losslessly, to types that the format supports");
    }
    if !archive.metadata().is_empty()
        && !matches!(
            format,
            Format::Checkpoint | Format::Safetensors | Format::Shards | Format::Gguf
        )
    {
        eprintln!("note: dropped the metadata, which the output format cannot store");
    }
    Ok(())
}

fn print_tensor_table(archive: &Archive) -> Result {
    let mut rows = Vec::new();
    for (name, value) in archive.iter() {
        let (dtype, bytes) = match value {
            Value::Dense(tensor) => {
                (tensor.dtype().to_string(), tensor.len() * tensor.dtype().size())
            }
            Value::Quantized(tensor) => (tensor.scheme().to_string(), tensor.as_bytes().len()),
            _ => return Err(format!("tensor {name:?} is neither dense nor quantized").into()),
        };
        // Escape the name, so that it cannot inject terminal control sequences.
        let name = name.escape_debug().to_string();
        rows.push([name, dtype, value.shape().to_string(), format!("{bytes} bytes")]);
    }
    let max_width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let [names, dtypes, shapes, sizes] =
        [0, 1, 2, 3].map(|column| max_width(column).unwrap_or(0).min(80));
    let mut stdout = std::io::stdout().lock();
    for [name, dtype, shape, size] in &rows {
        match writeln!(stdout, "{name:names$}  {dtype:dtypes$}  {shape:shapes$}  {size:>sizes$}") {
            Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => break,
            other => other?,
        }
    }
    Ok(())
}
