//! Binary formats. Each parses its header into a [`FileIndex`]; the data reader is shared.

pub(crate) mod checkpoint;
mod entry;
pub(crate) mod gguf;
pub(crate) mod idx;
mod index;
pub(crate) mod npy;
pub(crate) mod npz;
pub(crate) mod safetensors;
pub(crate) mod serialization;
pub(crate) mod torch;
mod training_state;
pub(crate) mod zip_archive;

use std::io::{Read, Seek};

pub(crate) use self::entry::TensorEntry;
pub(crate) use self::index::FileIndex;
use crate::error::{Error, Result};

/// The maximum header size, equal to the limit of the reference safetensors reader.
pub(crate) const MAX_HEADER_BYTES: u64 = 100_000_000;

/// A seekable input: a file or an in-memory buffer.
pub(crate) trait ReadSeek: Read + Seek {}

impl<T: Read + Seek> ReadSeek for T {}

fn read_array<const N: usize>(reader: &mut dyn Read) -> Result<[u8; N]> {
    let mut bytes = [0; N];
    reader.read_exact(&mut bytes)?;
    Ok(bytes)
}

/// Reads exactly `len` bytes. `len` is untrusted, so the buffer grows only as data arrives.
fn read_exact_vec(reader: &mut dyn Read, len: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader.take(len).read_to_end(&mut bytes)?;
    if bytes.len() as u64 == len { Ok(bytes) } else { Err(Error::truncated()) }
}

fn read_and_check_magic(reader: &mut dyn Read, magic: &[u8], format: &str) -> Result<()> {
    let actual = read_exact_vec(reader, magic.len() as u64)?;
    if actual == magic {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "not {format}: expected the magic bytes \"{}\", got \"{}\"",
        magic.escape_ascii(),
        actual.escape_ascii()
    )))
}

/// Checks the CRC-32 of `section`, such as "the header".
fn verify_checksum(section: &str, expected: u32, actual: u32) -> Result<()> {
    if actual == expected {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "{section} does not match its checksum: expected CRC-32 {expected:#010x}, got \
         {actual:#010x}; the file is corrupt"
    )))
}

pub(crate) fn check_header_len(len: u64, limit: u64) -> Result<()> {
    if len <= limit {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "a header of {len} bytes exceeds the limit of {limit}; check the file format"
    )))
}

/// Checks that a stream is at its end, which also makes a decompressor verify its checksum.
fn expect_eof(reader: &mut dyn Read) -> Result<()> {
    match reader.read(&mut [0])? {
        0 => Ok(()),
        _ => Err(Error::invalid("there is more data than the header describes")),
    }
}

/// Formats a float as JSON, with non-finite values spelled as in Python's `json`.
fn format_float(x: f64) -> String {
    match x {
        f64::INFINITY => "Infinity".to_owned(),
        f64::NEG_INFINITY => "-Infinity".to_owned(),
        _ if x.is_nan() => "NaN".to_owned(),
        _ => serde_json::json!(x).to_string(),
    }
}
