//! Detecting the format of an existing file.

use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;

use crate::binary::zip_archive::open_zip;
use crate::binary::{MAX_HEADER_BYTES, checkpoint, npy, torch};
use crate::error::{Error, Result, with_file_context};
use crate::format::Format;

/// Enough for the signature of every format.
const SIGNATURE_BYTES: u64 = 32;
/// Extensions of delimited text that select a format only for reading.
const TEXT_EXTENSIONS: [&str; 3] = [".txt", ".dat", ".data"];

impl Format {
    /// Detects the format of the file at `path` from its contents. For formats without a signature
    /// (CSV, TSV, IDX and shard indexes), it uses the [extension](Self::from_path), and accepts
    /// `.txt`, `.dat` and `.data` as CSV. Text may have the further extension `.gz`.
    ///
    /// # Errors
    /// If the file cannot be read, or neither its contents nor its extension is known.
    pub fn detect(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        with_file_context(path, || {
            // Reading the signature of a pipe would consume it.
            if path.is_file()
                && let Some(format) = detect_from_contents(File::open(path)?)?
            {
                return Ok(format);
            }
            let name = path.file_name().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
            let name = name.strip_suffix(".gz").unwrap_or(&name);
            match Self::from_path(name) {
                Ok(format @ (Self::Csv | Self::Tsv)) => Ok(format),
                _ if TEXT_EXTENSIONS.iter().any(|suffix| name.ends_with(suffix)) => Ok(Self::Csv),
                _ => Self::from_path(path).or_else(|error| path.metadata().map(|_| Err(error))?),
            }
        })
    }
}

fn detect_from_contents(file: File) -> Result<Option<Format>> {
    let mut start = Vec::new();
    (&file).take(SIGNATURE_BYTES).read_to_end(&mut start)?;
    Ok(match start[..] {
        _ if start.starts_with(checkpoint::MAGIC) => Some(Format::Checkpoint),
        _ if start.starts_with(npy::MAGIC) => Some(Format::Npy),
        _ if torch::has_legacy_signature(&start) => Some(Format::Torch),
        _ if start.starts_with(b"version https://git-lfs") => {
            return Err(Error::invalid("this is a Git LFS pointer; run `git lfs pull`"));
        }
        [b'G', b'G', b'U', b'F', _, 0, ..] => Some(Format::Gguf),
        [a, b, c, d, 0, 0, 0, 0, b'{', ..]
            if (2..=MAX_HEADER_BYTES).contains(&u32::from_le_bytes([a, b, c, d]).into()) =>
        {
            Some(Format::Safetensors)
        }
        [b'P', b'K', 3, 4, ..] => {
            let mut zip = open_zip(BufReader::new(file))?;
            let has_pickle = (0..zip.len()).any(|index| {
                let member = zip.by_index_raw(index);
                member
                    .is_ok_and(|member| member.name().is_ok_and(|name| name.ends_with("data.pkl")))
            });
            Some(if has_pickle { Format::Torch } else { Format::Npz })
        }
        _ => None,
    })
}
