//! Decoding the bytes of a text file.

use std::borrow::Cow;
use std::io::Read;

use flate2::read::MultiGzDecoder;

use crate::error::{Error, Result};

/// Returns the UTF-8 bytes of a file that may be gzipped, and may start with the byte order mark of
/// UTF-8 or UTF-16. Other bytes are returned as they are, without validation.
pub(crate) fn decode_to_utf8(bytes: &[u8]) -> Result<Cow<'_, [u8]>> {
    let [0x1f, 0x8b, ..] = bytes else { return apply_byte_order_mark(bytes) };
    let mut decompressed = Vec::new();
    MultiGzDecoder::new(bytes).read_to_end(&mut decompressed)?;
    Ok(apply_byte_order_mark(&decompressed)?.into_owned().into())
}

fn apply_byte_order_mark(bytes: &[u8]) -> Result<Cow<'_, [u8]>> {
    let decoded = match bytes {
        [0xff, 0xfe, rest @ ..] => String::from_utf16le(rest),
        [0xfe, 0xff, rest @ ..] => String::from_utf16be(rest),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => return Ok(rest.into()),
    };
    decoded.map(|text| text.into_bytes().into()).map_err(|error| {
        Error::invalid(format!("the text has the byte order mark of UTF-16, but is {error}"))
    })
}
