//! Affine quantization: `scale * (code - zero_point)`.

use super::{Code, scheme::QuantizedLayout};
use crate::{Result, storage::try_vec_with_capacity};

/// The per-channel scales and zero points in the unaligned header of a tensor's bytes.
#[derive(Clone, Copy, Debug)]
pub(super) struct ChannelParams<'a> {
    scales: &'a [[u8; 4]],
    zero_points: &'a [[u8; 4]],
}

impl<'a> ChannelParams<'a> {
    /// Splits a tensor's bytes into the header of `count` channels and the quantized values.
    pub(super) fn split_header(bytes: &'a [u8], count: usize) -> (Self, &'a [u8]) {
        let (header, codes) = bytes.split_at(8 * count);
        let (scales, zero_points) = header.as_chunks().0.split_at(count);
        (Self { scales, zero_points }, codes)
    }

    #[inline(always)]
    pub(super) fn iter(self) -> impl Iterator<Item = (f32, i32)> {
        let pairs = self.scales.iter().zip(self.zero_points);
        pairs.map(|(&scale, &zero)| (f32::from_le_bytes(scale), i32::from_le_bytes(zero)))
    }

    #[inline(always)]
    fn scale_and_zero_point(self, channel: usize) -> (f32, i32) {
        (f32::from_le_bytes(self.scales[channel]), i32::from_le_bytes(self.zero_points[channel]))
    }
}

impl QuantizedLayout {
    #[inline(always)]
    fn channel_index(&self, row: usize, column: usize) -> usize {
        self.rows_per_channel.map_or(column, |rows| row / rows % self.channels)
    }
}

/// Dequantizes row `row` from its quantized values `bytes` into `values`.
#[inline(always)]
pub(super) fn decode_row(
    code: Code,
    extents: &QuantizedLayout,
    channels: ChannelParams,
    row: usize,
    bytes: &[u8],
    values: &mut [f32],
) {
    // Quantized values are small integers, so they and `code - zero_point` are exact in f32.
    match code {
        Code::I4 => unpack_nibbles(bytes, values, |nibble| ((nibble << 4) as i8 >> 4).into()),
        Code::U4 => unpack_nibbles(bytes, values, |nibble| (nibble & 15).into()),
        Code::I8 => unpack_words(bytes, values, |word| i8::from_le_bytes(word).into()),
        Code::U8 => unpack_words(bytes, values, |word| u8::from_le_bytes(word).into()),
        Code::I16 => unpack_words(bytes, values, |word| i16::from_le_bytes(word).into()),
        Code::U16 => unpack_words(bytes, values, |word| u16::from_le_bytes(word).into()),
    }
    if extents.rows_per_channel.is_some() {
        let (scale, zero) = channels.scale_and_zero_point(extents.channel_index(row, 0));
        for value in values {
            *value = scale * (*value - zero as f32);
        }
    } else {
        for (value, (scale, zero)) in values.iter_mut().zip(channels.iter()) {
            *value = scale * (*value - zero as f32);
        }
    }
}

#[inline(always)]
fn unpack_words<const N: usize>(bytes: &[u8], values: &mut [f32], read: impl Fn([u8; N]) -> f32) {
    for (value, &word) in values.iter_mut().zip(bytes.as_chunks().0) {
        *value = read(word);
    }
}

#[inline(always)]
fn unpack_nibbles(bytes: &[u8], values: &mut [f32], read_low: impl Fn(u8) -> f32) {
    let (pairs, remainder) = values.as_chunks_mut();
    for (pair, &byte) in pairs.iter_mut().zip(bytes) {
        *pair = [read_low(byte), read_low(byte >> 4)];
    }
    if let [last] = remainder {
        *last = read_low(bytes[pairs.len()]);
    }
}

/// Quantizes `values` into the zeroed `bytes`. Each channel's range includes 0, which stays exact.
pub(super) fn encode_affine(
    code: Code,
    extents: &QuantizedLayout,
    values: &[f32],
    bytes: &mut [u8],
) -> Result<()> {
    let rows = || values.chunks(extents.columns.max(1)).enumerate();
    let mut bounds = try_vec_with_capacity(extents.channels)?;
    bounds.resize(extents.channels, (0_f32, 0_f32));
    for (row, values) in rows() {
        for (column, &x) in values.iter().enumerate() {
            let (low, high) = &mut bounds[extents.channel_index(row, column)];
            (*low, *high) = (x.min(*low), x.max(*high));
        }
    }

    let (min_code, max_code) = code.range().into_inner();
    let (header, codes) = bytes.split_at_mut(8 * extents.channels);
    let (scales, zero_points) = header.as_chunks_mut().0.split_at_mut(extents.channels);
    for (channel, &(low, high)) in bounds.iter().enumerate() {
        let exact = (f64::from(high) - f64::from(low)) / f64::from(max_code - min_code);
        let scale = match exact as f32 {
            _ if exact == 0.0 => 1.0,
            rounded if f64::from(rounded) < exact => rounded.next_up(),
            scale => scale,
        };
        scales[channel] = scale.to_le_bytes();
        zero_points[channel] =
            (min_code - (f64::from(low) / f64::from(scale)).round() as i32).to_le_bytes();
    }

    let (channels, _) = ChannelParams::split_header(header, extents.channels);
    for (row, values) in rows() {
        let codes = &mut codes[row * extents.row_bytes..];
        for (column, &x) in values.iter().enumerate() {
            let (scale, zero) = channels.scale_and_zero_point(extents.channel_index(row, column));
            let word =
                ((f64::from(x) / f64::from(scale)).round() as i32 + zero).clamp(min_code, max_code);
            match code.bits() {
                4 => codes[column / 2] |= (word as u8 & 15) << (column % 2 * 4),
                8 => codes[column] = word as u8,
                _ => codes[2 * column..][..2].copy_from_slice(&(word as u16).to_le_bytes()),
            }
        }
    }
    Ok(())
}
