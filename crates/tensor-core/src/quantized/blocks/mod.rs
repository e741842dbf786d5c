//! ggml's block formats. Each decoder performs ggml's f32 operations in the same order.

mod codebook;
mod k_quants;
mod uniform;

use half::f16;

pub(super) use self::codebook::{Iq4Nl, Iq4Xs, Mxfp4};
pub(super) use self::k_quants::{Q2K, Q3K, Q4K, Q5K, Q6K};
pub(super) use self::uniform::{Q4_0, Q4_1, Q5_0, Q5_1, Q8_0};

/// Evaluates `$body` with `$block` bound to a block scheme's format, or `$affine` for other
/// schemes.
macro_rules! with_block_format {
    ($scheme:expr, $block:ident => $body:expr, $code:ident => $affine:expr) => {
        with_block_format!(@match $scheme, $block, $body, $code, $affine,
            Q4_0 Q4_0, Q4_1 Q4_1, Q5_0 Q5_0,
            Q5_1 Q5_1, Q8_0 Q8_0, Q2_K Q2K, Q3_K Q3K, Q4_K Q4K, Q5_K Q5K, Q6_K Q6K, IQ4_NL Iq4Nl,
            IQ4_XS Iq4Xs, MXFP4 Mxfp4)
    };
    (@match $scheme:expr, $block:ident, $body:expr, $code:ident, $affine:expr,
        $($variant:ident $format:ident),*) => {
        match $scheme {
            $(Scheme::$variant => {
                type $block = $crate::quantized::blocks::$format;
                $body
            })*
            Scheme::PerTensor($code) | Scheme::PerChannel($code, _) => $affine,
        }
    };
}
pub(super) use with_block_format;

/// A format that stores `LEN` elements in `BYTES` bytes.
pub(super) trait BlockFormat<const LEN: usize, const BYTES: usize> {
    const SIZES: (usize, usize) = (LEN, BYTES);

    fn decode_block(block: &[u8; BYTES], values: &mut [f32; LEN]);

    /// Encodes `values` into the zeroed `block`. Returns `None` if a scale overflows f16.
    fn encode_block(values: &[f32; LEN], block: &mut [u8; BYTES]) -> Option<()>;

    #[inline(always)]
    fn decode_blocks(bytes: &[u8], values: &mut [f32]) {
        for (block, values) in bytes.as_chunks().0.iter().zip(values.as_chunks_mut().0) {
            // Otherwise the compiler vectorizes across blocks, with scatters, and not within each.
            Self::decode_block(std::hint::black_box(block), values);
        }
    }

    fn encode_blocks(values: &[f32], bytes: &mut [u8]) -> Option<()> {
        let mut pairs = values.as_chunks().0.iter().zip(bytes.as_chunks_mut().0);
        pairs.try_for_each(|(values, block)| Self::encode_block(values, block))
    }
}

#[inline(always)]
fn read_scale(bytes: &[u8]) -> f32 {
    f16::from_le_bytes([bytes[0], bytes[1]]).to_f32_const()
}

/// Loads 16 bytes as i32. Loading all of them before any store lets the compiler vectorize.
#[inline(always)]
fn load_16_bytes_as_i32(block: &[u8], start: usize) -> [i32; 16] {
    let mut lanes = [0; 16];
    for (lane, &byte) in lanes.iter_mut().zip(&block[start..][..16]) {
        *lane = byte.into();
    }
    lanes
}

#[inline(always)]
fn write_decoded_lanes(values: &mut [f32; 16], value: impl Fn(usize) -> f32) {
    for (i, slot) in values.iter_mut().enumerate() {
        *slot = value(i);
    }
}

fn write_scale(scale: f32, bytes: &mut [u8]) -> Option<()> {
    let scale = f16::from_f32(scale);
    bytes[..2].copy_from_slice(&scale.to_le_bytes());
    scale.is_finite().then_some(())
}

fn reciprocal_or_zero(x: f32) -> f32 {
    if x == 0.0 { 0.0 } else { 1.0 / x }
}

/// Returns the minimum and maximum of `values` and 0.
fn min_max_with_zero(values: &[f32]) -> (f32, f32) {
    values.iter().fold((0.0, 0.0), |(low, high), &x| (x.min(low), x.max(high)))
}

/// Writes an f16 super-scale, and returns it with `scales` as multiples of it, up to `max_scale`.
/// Both are rounded away from zero, so a quantized scale still covers its group's range.
fn quantize_scales<const N: usize>(
    scales: [f32; N],
    max_scale: f32,
    bytes: &mut [u8],
) -> Option<(f32, [f32; N])> {
    let exact = scales.iter().fold(0.0, |largest, scale| scale.abs().max(largest)) / max_scale;
    let nearest = f16::from_f32(exact);
    let is_rounded_down = nearest.to_f32() < exact;
    let super_scale = f16::from_bits(nearest.to_bits() + u16::from(is_rounded_down)).to_f32();
    write_scale(super_scale, bytes)?;
    Some((
        super_scale,
        scales.map(|scale| {
            (scale.abs() * reciprocal_or_zero(super_scale)).ceil().min(max_scale).copysign(scale)
        }),
    ))
}

/// Returns the smallest scale with which codes in `-below..=above` cover `values`. Its sign maps
/// the value of the largest magnitude to the negative codes, which have the larger range.
fn compute_signed_scale(values: &[f32], below: f32, above: f32) -> f32 {
    match min_max_with_zero(values) {
        (low, high) if -low >= high => (-low / below).max(high / above),
        (low, high) => -(high / below).max(-low / above),
    }
}

/// Decodes 16 bytes whose low nibbles are elements 0 to 15, and high nibbles 16 to 31. `value`
/// receives an element's index and its four bits.
#[inline(always)]
fn read_nibbles(pairs: &[u8], values: &mut [f32; 32], value: impl Fn(usize, i32) -> f32) {
    let pairs = load_16_bytes_as_i32(pairs, 0);
    for (half, values) in values.as_chunks_mut().0.iter_mut().enumerate() {
        write_decoded_lanes(values, |i| value(16 * half + i, pairs[i] >> (4 * half) & 15));
    }
}

/// Packs the low four bits of each code, as [`read_nibbles`] reads them.
fn write_nibbles(codes: [u8; 32], pairs: &mut [u8]) {
    (0..16).for_each(|i| pairs[i] = codes[i] & 15 | codes[i + 16] << 4);
}
