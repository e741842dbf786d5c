//! Reading and writing the integers and strings of a GGUF header.

use std::io::Read;

use crate::binary::{MAX_HEADER_BYTES, read_exact_vec};
use crate::error::{Error, Result};

/// Reads a header and retains the bytes read.
pub(super) struct HeaderReader<'a> {
    reader: &'a mut dyn Read,
    bytes: Vec<u8>,
}

impl<'a> HeaderReader<'a> {
    pub(super) fn new(reader: &'a mut dyn Read) -> Self {
        Self { reader, bytes: Vec::new() }
    }

    /// Returns the number of bytes read so far.
    pub(super) fn bytes_read(&self) -> u64 {
        self.bytes.len() as u64
    }

    /// Returns the bytes read from offset `start` onwards.
    pub(super) fn bytes_since(&self, start: u64) -> &[u8] {
        &self.bytes[start as usize..]
    }

    pub(super) fn read_bytes(&mut self, len: u64) -> Result<&[u8]> {
        let start = self.bytes_read();
        if len > MAX_HEADER_BYTES - start {
            return Err(Error::invalid(format!(
                "the header exceeds the limit of {MAX_HEADER_BYTES} bytes: it declares \
                 {len} more bytes at offset {start}"
            )));
        }
        self.bytes.extend(read_exact_vec(self.reader, len)?);
        Ok(self.bytes_since(start))
    }

    pub(super) fn read_string(&mut self) -> Result<String> {
        let len = self.read_count("bytes in a string")?;
        // Some vocabularies have tokens that are partial UTF-8 sequences.
        Ok(String::from_utf8_lossy(self.read_bytes(len)?).into_owned())
    }

    /// Reads an item count. Each item takes at least one header byte, which bounds the count.
    pub(super) fn read_count(&mut self, item_kind: &str) -> Result<u64> {
        match self.read_u64()? {
            count if count <= MAX_HEADER_BYTES - self.bytes_read() => Ok(count),
            count => Err(Error::invalid(format!(
                "the header declares {count} {item_kind}, which exceeds its size limit \
                 of {MAX_HEADER_BYTES} bytes"
            ))),
        }
    }

    pub(super) fn read_array<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.read_bytes(N as u64)?.try_into().map_err(Error::invalid)
    }

    pub(super) fn read_u32(&mut self) -> Result<u32> {
        self.read_array().map(u32::from_le_bytes)
    }

    pub(super) fn read_u64(&mut self) -> Result<u64> {
        self.read_array().map(u64::from_le_bytes)
    }
}

pub(super) fn write_string(text: &str, header: &mut Vec<u8>) {
    header.extend((text.len() as u64).to_le_bytes());
    header.extend(text.as_bytes());
}
