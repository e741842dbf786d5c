//! Blocks of 32 uniformly spaced codes with one scale. Encoding is byte-identical to ggml's.

use super::{BlockFormat, load_16_bytes_as_i32, read_nibbles, read_scale, reciprocal_or_zero};
use super::{write_decoded_lanes, write_nibbles, write_scale};

/// Writes the scale that maps the element of the largest magnitude to code 0, and 0 to code
/// `count / 2`. Returns the codes.
fn quantize_symmetric(values: &[f32; 32], count: u8, block: &mut [u8]) -> Option<[u8; 32]> {
    let max_magnitude = values
        .iter()
        .fold(values[0], |largest, &x| if x.abs() > largest.abs() { x } else { largest });
    let middle = f32::from(count / 2);
    let scale = max_magnitude / -middle;
    write_scale(scale, block)?;
    Some(values.map(|x| ((x * reciprocal_or_zero(scale) + (middle + 0.5)) as u8).min(count - 1)))
}

/// Writes the scale and the minimum with which `count` codes span the values. Returns the codes.
fn quantize_asymmetric(values: &[f32; 32], count: u8, block: &mut [u8]) -> Option<[u8; 32]> {
    let [low, high] = [f32::min, f32::max].map(|pick| values.iter().copied().fold(values[0], pick));
    let scale = (high - low) / f32::from(count - 1);
    write_scale(scale, block)?;
    write_scale(low, &mut block[2..])?;
    Some(values.map(|x| (((x - low) * reciprocal_or_zero(scale) + 0.5) as u8).min(count - 1)))
}

/// Decodes the fifth bit of each code, in four bytes, and then their nibbles.
#[inline(always)]
fn decode_5_bit_codes(bytes: &[u8], values: &mut [f32; 32], value: impl Fn(i32) -> f32) {
    let high = i32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]);
    read_nibbles(&bytes[4..], values, |index, low| value(low | (high >> index & 1) << 4));
}

fn encode_5_bit_codes(codes: [u8; 32], bytes: &mut [u8]) {
    (0..32).for_each(|index| bytes[index / 8] |= codes[index] >> 4 << (index % 8));
    write_nibbles(codes, &mut bytes[4..]);
}

/// Layout: a scale, then 4-bit codes biased by 8.
pub(crate) struct Q4_0;

impl BlockFormat<32, 18> for Q4_0 {
    #[inline(always)]
    fn decode_block(block: &[u8; 18], values: &mut [f32; 32]) {
        let scale = read_scale(block);
        read_nibbles(&block[2..], values, |_, code| scale * (code - 8) as f32);
    }

    fn encode_block(values: &[f32; 32], block: &mut [u8; 18]) -> Option<()> {
        quantize_symmetric(values, 16, block).map(|codes| write_nibbles(codes, &mut block[2..]))
    }
}

/// Layout: a scale, a minimum, then 4-bit codes.
pub(crate) struct Q4_1;

impl BlockFormat<32, 20> for Q4_1 {
    #[inline(always)]
    fn decode_block(block: &[u8; 20], values: &mut [f32; 32]) {
        let (scale, minimum) = (read_scale(block), read_scale(&block[2..]));
        read_nibbles(&block[4..], values, |_, code| scale * code as f32 + minimum);
    }

    fn encode_block(values: &[f32; 32], block: &mut [u8; 20]) -> Option<()> {
        quantize_asymmetric(values, 16, block).map(|codes| write_nibbles(codes, &mut block[4..]))
    }
}

/// Layout: a scale, then 5-bit codes biased by 16.
pub(crate) struct Q5_0;

impl BlockFormat<32, 22> for Q5_0 {
    #[inline(always)]
    fn decode_block(block: &[u8; 22], values: &mut [f32; 32]) {
        let scale = read_scale(block);
        decode_5_bit_codes(&block[2..], values, |code| scale * (code - 16) as f32);
    }

    fn encode_block(values: &[f32; 32], block: &mut [u8; 22]) -> Option<()> {
        quantize_symmetric(values, 32, block)
            .map(|codes| encode_5_bit_codes(codes, &mut block[2..]))
    }
}

/// Layout: a scale, a minimum, then 5-bit codes.
pub(crate) struct Q5_1;

impl BlockFormat<32, 24> for Q5_1 {
    #[inline(always)]
    fn decode_block(block: &[u8; 24], values: &mut [f32; 32]) {
        let (scale, minimum) = (read_scale(block), read_scale(&block[2..]));
        decode_5_bit_codes(&block[4..], values, |code| scale * code as f32 + minimum);
    }

    fn encode_block(values: &[f32; 32], block: &mut [u8; 24]) -> Option<()> {
        quantize_asymmetric(values, 32, block)
            .map(|codes| encode_5_bit_codes(codes, &mut block[4..]))
    }
}

/// Layout: a scale, then 32 i8 codes.
pub(crate) struct Q8_0;

impl BlockFormat<32, 34> for Q8_0 {
    #[inline(always)]
    fn decode_block(block: &[u8; 34], values: &mut [f32; 32]) {
        let scale = read_scale(block);
        for (values, start) in values.as_chunks_mut().0.iter_mut().zip([2, 18]) {
            let codes = load_16_bytes_as_i32(block, start);
            write_decoded_lanes(values, |i| scale * f32::from(codes[i] as i8));
        }
    }

    fn encode_block(values: &[f32; 32], block: &mut [u8; 34]) -> Option<()> {
        let scale = values.iter().fold(0.0, |largest, x| x.abs().max(largest)) / 127.0;
        for (code, x) in block[2..].iter_mut().zip(values) {
            *code = (x * reciprocal_or_zero(scale)).round() as i8 as u8;
        }
        write_scale(scale, block)
    }
}
