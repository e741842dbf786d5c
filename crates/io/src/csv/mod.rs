//! Tables of numbers as delimited text.

mod number;
mod read;
mod rows;

use std::io::Write;
use std::path::Path;

use tensor_core::{DType, Tensor};

pub use self::number::DecimalMark;
use crate::atomic;
use crate::conversion::cast_exactly;
use crate::error::{Error, ErrorKind, Result, quote_truncated, with_file_context};
use crate::format::Format;
use crate::text::decode_to_utf8;

/// A reader for numeric CSV and TSV files, including spreadsheet exports.
///
/// It detects the delimiter, the decimal mark and the header, and skips titles and blank rows.
/// If a file is ambiguous, it returns an error that names the option to set.
///
/// ```
/// let table = tensor_io::Csv::new().parse("Trial 3\n\ntime;speed\n0,5;12\n1,5;14,25\n")?;
/// assert_eq!(table.columns(), ["time", "speed"]);
/// assert_eq!(table.values().to_vec::<f64>()?, [0.5, 12.0, 1.5, 14.25]);
/// # Ok::<(), tensor_io::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
#[doc(alias = "loadtxt", alias = "genfromtxt", alias = "read_csv")]
pub struct Csv {
    delimiter: Option<char>,
    decimal_mark: Option<DecimalMark>,
    header: Option<bool>,
    skip_rows: usize,
    missing: Option<f64>,
    round_integers: bool,
    columns: Option<Vec<String>>,
}

/// A numeric matrix with column names.
#[derive(Clone, Debug)]
pub struct Table {
    columns: Vec<String>,
    values: Tensor,
}

impl Csv {
    /// Creates a reader that detects every option from the text.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the ASCII delimiter. A space matches any sequence of spaces.
    pub fn delimiter(self, delimiter: char) -> Self {
        Self { delimiter: Some(delimiter), ..self }
    }

    /// Sets the decimal mark. The other mark is then accepted as a thousands separator.
    pub fn decimal_mark(self, mark: DecimalMark) -> Self {
        Self { decimal_mark: Some(mark), ..self }
    }

    /// Sets whether the first row after the skipped rows is a header.
    pub fn header(self, present: bool) -> Self {
        Self { header: Some(present), ..self }
    }

    /// Skips the first `count` non-blank rows.
    pub fn skip_rows(self, count: usize) -> Self {
        Self { skip_rows: count, ..self }
    }

    /// Reads empty cells, `NA`, `N/A`, `#N/A` and `null` as `value`, instead of failing.
    pub fn missing(self, value: f64) -> Self {
        Self { missing: Some(value), ..self }
    }

    /// Sets whether a 64-bit integer that f64 cannot represent, such as a timestamp in nanoseconds,
    /// is rounded. By default it is an error.
    pub fn round_integers(self, round_integers: bool) -> Self {
        Self { round_integers, ..self }
    }

    /// Reads only the columns with these header `names`, in this order. Others may hold text.
    #[doc(alias = "usecols")]
    pub fn columns(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { columns: Some(names.into_iter().map(Into::into).collect()), ..self }
    }

    /// Reads a file.
    ///
    /// # Errors
    /// If the file cannot be read, and as for [`parse`](Self::parse).
    pub fn load(&self, path: impl AsRef<Path>) -> Result<Table> {
        let path = path.as_ref();
        with_file_context(path, || self.parse(std::fs::read(path)?))
    }

    /// Parses a string or bytes: UTF-8, or UTF-16 with a byte order mark, optionally gzipped.
    ///
    /// # Errors
    /// If `text` has another encoding, is empty or ambiguous, or has a ragged row or a non-numeric
    /// cell. The message names the row and the column.
    pub fn parse(&self, text: impl AsRef<[u8]>) -> Result<Table> {
        let bytes = decode_to_utf8(text.as_ref())?;
        let text = str::from_utf8(&bytes).map_err(|error| {
            Error::invalid(format!("the text is not UTF-8 ({error}); save it as UTF-8"))
        })?;
        self.parse_table(text)
    }
}

impl Table {
    /// Creates a table from column names and a `[rows, columns]` matrix, which is cast to f64.
    ///
    /// # Errors
    /// If `values` is not a real matrix with one column per name, or has an integer that f64 cannot
    /// represent exactly.
    pub fn new(
        columns: impl IntoIterator<Item = impl Into<String>>,
        values: &Tensor,
    ) -> Result<Self> {
        let (columns, dtype): (Vec<_>, _) =
            (columns.into_iter().map(Into::into).collect(), values.dtype());
        if values.rank() != 2 || values.shape()[1] != columns.len() || dtype.is_complex() {
            let (count, shape) = (columns.len(), values.shape());
            return Err(Error::invalid(format!(
                "`values` must be a real matrix with {count} columns, got {dtype}{shape}"
            )));
        }
        Ok(Self { columns, values: cast_exactly(values, DType::F64)? })
    }

    /// Atomically writes the header and the rows. The delimiter is a tab if `path` ends in `.tsv`,
    /// and a comma otherwise.
    ///
    /// # Errors
    /// If the file cannot be written.
    #[doc(alias = "savetxt", alias = "to_csv")]
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let is_tsv = matches!(Format::from_path(&path), Ok(Format::Tsv));
        let delimiter = if is_tsv { b'\t' } else { b',' };
        atomic::write_file(path.as_ref(), |writer| {
            if !self.columns.is_empty() {
                // Quoting lets a name contain any delimiter that a reader might detect.
                let mut header = csv::WriterBuilder::new();
                let mut header = header
                    .delimiter(delimiter)
                    .quote_style(csv::QuoteStyle::Always)
                    .from_writer(&mut *writer);
                header.write_record(&self.columns).map_err(std::io::Error::from)?;
                header.flush()?;
            }
            if self.values.is_empty() {
                Ok(())
            } else {
                write_tensor(&self.values, delimiter.into(), writer)
            }
        })
    }

    /// Returns the column names, which are empty if there is no header.
    pub fn columns(&self) -> &[String] {
        &self.columns
    }

    /// Returns the data as an f64 matrix, with one row per data row.
    pub fn values(&self) -> &Tensor {
        &self.values
    }

    /// Returns a zero-copy view of the column named `name`.
    ///
    /// # Errors
    /// If `name` does not match exactly one column.
    pub fn column(&self, name: &str) -> Result<Tensor> {
        Ok(self.values.index(1, find_column_index(&self.columns, name)?)?)
    }

    /// Consumes the table and returns its matrix.
    pub fn into_values(self) -> Tensor {
        self.values
    }
}

fn find_column_index(header: &[String], name: &str) -> Result<usize> {
    let mut matches = (0..header.len()).filter(|&index| header[index] == name);
    match (matches.next(), matches.next()) {
        (Some(index), None) => Ok(index),
        (None, _) => {
            let header = quote_truncated(&header.join(", "));
            Err(Error::invalid(format!("no column is named {name:?}; the header is {header}")))
        }
        _ => Err(ErrorKind::Ambiguous(format!(
            "several columns are named {name:?}; a column selected by name must be unique"
        ))
        .into()),
    }
}

/// Writes a matrix, or a vector as one column, with enough digits to round-trip exactly.
pub(crate) fn write_tensor(tensor: &Tensor, delimiter: char, writer: &mut dyn Write) -> Result<()> {
    let shape = tensor.shape();
    if shape.len() > 2 {
        return Err(Error::unsupported(format!(
            "a table must have rank at most 2, got shape {shape}"
        )));
    }
    if tensor.is_empty() {
        return Err(Error::unsupported(format!("a table must be non-empty, got shape {shape}")));
    }
    let width = shape.get(1).copied().unwrap_or(1);
    let terminators =
        (1..=width).map(|column| if column == width { '\n' } else { delimiter }).cycle();
    // `Debug` uses exponents for very large and small floats, whereas `Display` pads with zeros.
    fn write_cells<T: std::fmt::Debug>(
        values: Vec<T>,
        terminators: impl Iterator<Item = char>,
        writer: &mut dyn Write,
    ) -> Result<()> {
        Ok(values
            .iter()
            .zip(terminators)
            .try_for_each(|(value, terminator)| write!(writer, "{value:?}{terminator}"))?)
    }
    match tensor.dtype() {
        dtype if dtype.is_complex() => Err(Error::unsupported(format!(
            "a table cannot hold {dtype}; write the real and imag components"
        ))),
        DType::U64 => write_cells(tensor.to_vec::<u64>()?, terminators, writer),
        dtype if dtype.is_float() => {
            write_cells(tensor.cast(DType::F64)?.to_vec::<f64>()?, terminators, writer)
        }
        _ => write_cells(tensor.cast(DType::I64)?.to_vec::<i64>()?, terminators, writer),
    }
}
