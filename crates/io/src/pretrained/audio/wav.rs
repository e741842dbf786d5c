//! The WAV format.

use super::Audio;
use crate::{Error, Result};

const PCM: u16 = 1;
const FLOAT: u16 = 3;
const A_LAW: u16 = 6;
const MU_LAW: u16 = 7;
/// The actual format tag is the start of the GUID at byte 24.
const EXTENSIBLE: u16 = 0xfffe;
/// A program that writes to a pipe cannot know the data's size, and stores about 2^31 or 2^32.
const MIN_PLACEHOLDER_SIZE: usize = 0x7fff_0000;

pub(super) fn decode_wav(bytes: &[u8]) -> Result<Audio> {
    let (Some(b"RIFF" | b"RF64"), Some(b"WAVE")) = (bytes.get(..4), bytes.get(8..12)) else {
        let start = bytes[..bytes.len().min(12)].escape_ascii();
        return Err(Error::unsupported(format!(
            "expected a WAV file, which starts with RIFF and WAVE, got \"{start}\""
        )));
    };
    let (format, mut data) = (find_chunk(bytes, b"fmt ")?, find_chunk(bytes, b"data")?);
    if bytes.starts_with(b"RF64") {
        // It is 0 in a file from a pipe.
        let size = u64::from_le_bytes(read_bytes(find_chunk(bytes, b"ds64")?, 8)?);
        if size > 0 {
            data =
                data.get(..size.try_into().unwrap_or(usize::MAX)).ok_or_else(Error::truncated)?;
        }
    }
    let read_u16 = |offset| read_bytes(format, offset).map(u16::from_le_bytes);
    let tag = if read_u16(0)? == EXTENSIBLE { read_u16(24)? } else { read_u16(0)? };
    let (channel_count, sample_rate) = (read_u16(2)?, u32::from_le_bytes(read_bytes(format, 4)?));
    let (frame_size, bit_count) = (read_u16(12)?, read_u16(14)?);
    let sample_size = frame_size.checked_div(channel_count).unwrap_or(0);
    let decode_sample: fn(&[u8]) -> f32 = match (tag, sample_size) {
        (PCM, 1) => |x| (f32::from(x[0]) - 128.0) / 128.0,
        (PCM, 2..=4) => decode_signed_integer,
        (FLOAT, 4) => |x| f32::from_le_bytes(std::array::from_fn(|index| x[index])),
        (FLOAT, 8) => |x| f64::from_le_bytes(std::array::from_fn(|index| x[index])) as f32,
        (A_LAW, 1) => |x| decode_a_law(x[0]),
        (MU_LAW, 1) => |x| decode_mu_law(x[0]),
        _ => {
            return Err(Error::unsupported(format!(
                "expected integer, float, A-law or µ-law samples, got format tag {tag:#x} with \
                 {channel_count} channels in frames of {frame_size} bytes"
            )));
        }
    };
    if frame_size != channel_count * sample_size || bit_count.div_ceil(8) > sample_size {
        return Err(Error::invalid(format!(
            "a frame of {frame_size} bytes does not match {channel_count} channels of {bit_count} \
             bits"
        )));
    }
    let samples = data.chunks_exact(frame_size.into()).map(|frame| {
        frame.chunks(sample_size.into()).map(decode_sample).sum::<f32>() / f32::from(channel_count)
    });
    Audio::new(samples.collect(), sample_rate)
}

fn read_bytes<const N: usize>(bytes: &[u8], offset: usize) -> Result<[u8; N]> {
    bytes.get(offset..).and_then(<[u8]>::first_chunk).copied().ok_or_else(Error::truncated)
}

/// Returns the payload of the first chunk called `name`.
fn find_chunk<'a>(bytes: &'a [u8], name: &[u8; 4]) -> Result<&'a [u8]> {
    let mut offset = 12;
    while offset < bytes.len() {
        let size = u32::from_le_bytes(read_bytes(&bytes[offset..], 4)?) as usize;
        let (is_match, rest) = (bytes[offset..].starts_with(name), &bytes[offset + 8..]);
        if is_match {
            // An interrupted recorder leaves the sizes of an empty file.
            let is_unfinished =
                size == 0 && u32::from_le_bytes(read_bytes(bytes, 4)?) as usize <= offset;
            let is_unknown_size = is_unfinished || size >= MIN_PLACEHOLDER_SIZE;
            return rest
                .get(..size)
                .filter(|_| !is_unfinished)
                .or(is_unknown_size.then_some(rest))
                .ok_or_else(Error::truncated);
        }
        // Chunks are padded to an even size.
        offset = (offset + 8).saturating_add(size).saturating_add(size % 2);
    }
    Err(Error::invalid(format!("expected a `{}` chunk, got none", name.escape_ascii())))
}

fn decode_signed_integer(bytes: &[u8]) -> f32 {
    let mut left_aligned = [0; 4];
    left_aligned[4 - bytes.len()..].copy_from_slice(bytes);
    i32::from_le_bytes(left_aligned) as f32 / 2_f32.powi(31)
}

/// ITU-T G.711: a sign, an exponent of 3 bits and a mantissa of 4, with the even bits inverted.
fn decode_a_law(byte: u8) -> f32 {
    let (exponent, mantissa) = ((byte ^ 0x55) >> 4 & 7, u16::from((byte ^ 0x55) & 15) * 16 + 8);
    let magnitude = if exponent == 0 { mantissa } else { (mantissa + 256) << (exponent - 1) };
    f32::from(magnitude) / if byte >= 0x80 { 32768.0 } else { -32768.0 }
}

/// ITU-T G.711: as A-law, with all bits inverted and a bias of 132.
fn decode_mu_law(byte: u8) -> f32 {
    let magnitude = ((u16::from(!byte & 15) * 8 + 132) << (!byte >> 4 & 7)) - 132;
    f32::from(magnitude) / if byte >= 0x80 { 32768.0 } else { -32768.0 }
}
