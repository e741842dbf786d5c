//! K-quants: blocks of 256 whose group scales are small integer multiples of an f16 super-scale.

use std::array::from_fn;

use super::{
    BlockFormat, compute_signed_scale, load_16_bytes_as_i32, min_max_with_zero, quantize_scales,
    read_scale, reciprocal_or_zero, write_decoded_lanes,
};

/// Unsigned quantized values, with a quantized scale and minimum for each of `N` groups.
struct QuantizedGroups<const N: usize> {
    scales: [u8; N],
    minima: [u8; N],
    codes: [u8; 256],
}

impl<const N: usize> QuantizedGroups<N> {
    /// Quantizes each group to `0..=max_code`, and the scales and minima to `0..=max_scale`. Writes
    /// the super-scale of the scales, then that of the minima, to `super_scale_bytes`.
    fn quantize(
        values: &[f32; 256],
        max_code: u8,
        max_scale: f32,
        super_scale_bytes: &mut [u8],
    ) -> Option<Self> {
        let len = 256 / N;
        let bounds: [_; N] = from_fn(|group| min_max_with_zero(&values[group * len..][..len]));
        let (super_minimum, minima) = quantize_scales(
            bounds.map(|(low, _)| low.abs()),
            max_scale,
            &mut super_scale_bytes[2..],
        )?;
        let steps: [_; N] = from_fn(|group| {
            (bounds[group].1 + super_minimum * minima[group]) / f32::from(max_code)
        });
        let (super_scale, scales) = quantize_scales(steps, max_scale, super_scale_bytes)?;
        let codes = from_fn(|i| {
            let shifted = values[i] + super_minimum * minima[i / len];
            ((shifted * reciprocal_or_zero(super_scale * scales[i / len])).round() as u8)
                .min(max_code)
        });
        Some(Self { scales: scales.map(|x| x as u8), minima: minima.map(|x| x as u8), codes })
    }
}

/// Returns the byte offset and bit shift of a group of 16 2-bit codes. Each 32 bytes hold 128.
#[inline(always)]
fn locate_two_bit_codes(group: usize) -> (usize, usize) {
    (group / 8 * 32 + group % 2 * 16, group % 8 / 2 * 2)
}

/// Layout: one byte for each of 16 groups (scale in the low nibble, minimum in the high nibble);
/// 2-bit codes; the super-scales of the scales and of the minima.
pub(crate) struct Q2K;

impl BlockFormat<256, 84> for Q2K {
    #[inline(always)]
    fn decode_block(block: &[u8; 84], values: &mut [f32; 256]) {
        let (super_scale, super_minimum) = (read_scale(&block[80..]), read_scale(&block[82..]));
        for (group, values) in values.as_chunks_mut::<16>().0.iter_mut().enumerate() {
            let scale = super_scale * f32::from(block[group] & 15);
            let minimum = super_minimum * f32::from(block[group] >> 4);
            let (start, shift) = locate_two_bit_codes(group);
            let codes = load_16_bytes_as_i32(block, 16 + start);
            write_decoded_lanes(values, |i| scale * (codes[i] >> shift & 3) as f32 - minimum);
        }
    }

    fn encode_block(values: &[f32; 256], block: &mut [u8; 84]) -> Option<()> {
        let QuantizedGroups::<16> { scales, minima, codes } =
            QuantizedGroups::quantize(values, 3, 15.0, &mut block[80..])?;
        (0..16).for_each(|group| block[group] = scales[group] | minima[group] << 4);
        for (i, code) in codes.into_iter().enumerate() {
            let (start, shift) = locate_two_bit_codes(i / 16);
            block[16 + start + i % 16] |= code << shift;
        }
        Some(())
    }
}

/// Layout: the high bit of each code (biased by 4); the low 2 bits; the low 4 bits of 16 group
/// scales (biased by 32); their high 2 bits; the super-scale.
pub(crate) struct Q3K;

impl BlockFormat<256, 110> for Q3K {
    #[inline(always)]
    fn decode_block(block: &[u8; 110], values: &mut [f32; 256]) {
        let super_scale = read_scale(&block[108..]);
        for (group, values) in values.as_chunks_mut::<16>().0.iter_mut().enumerate() {
            let scale_bits = block[96 + group % 8] >> (group / 8 * 4) & 15
                | (block[104 + group % 4] >> (group / 4 * 2) & 3) << 4;
            let scale = super_scale * f32::from(scale_bits as i8 - 32);
            let (start, shift) = locate_two_bit_codes(group);
            let (low, high) = (
                load_16_bytes_as_i32(block, 32 + start),
                load_16_bytes_as_i32(block, group % 2 * 16),
            );
            write_decoded_lanes(values, |i| {
                let code = low[i] >> shift & 3 | (high[i] >> (group / 2) & 1) << 2;
                scale * (code - 4) as f32
            });
        }
    }

    fn encode_block(values: &[f32; 256], block: &mut [u8; 110]) -> Option<()> {
        let steps: [_; 16] =
            from_fn(|group| compute_signed_scale(&values[group * 16..][..16], 4.0, 3.0));
        let (super_scale, scales) = quantize_scales(steps, 31.0, &mut block[108..])?;
        for (group, (values, scale)) in values.chunks(16).zip(scales).enumerate() {
            let (scale_bits, (start, shift)) = ((scale + 32.0) as u8, locate_two_bit_codes(group));
            block[96 + group % 8] |= (scale_bits & 15) << (group / 8 * 4);
            block[104 + group % 4] |= scale_bits >> 4 << (group / 4 * 2);
            for (i, x) in values.iter().enumerate() {
                let code =
                    (((x * reciprocal_or_zero(super_scale * scale)).round() + 4.0) as u8).min(7);
                block[32 + start + i] |= (code & 3) << shift;
                block[group % 2 * 16 + i] |= code >> 2 << (group / 2);
            }
        }
        Some(())
    }
}

/// Returns the scale and minimum of one of 8 groups. A block starts with the two super-scales,
/// followed by 12 bytes of 6-bit scales and minima.
#[inline(always)]
fn read_scale_and_minimum(block: &[u8], group: usize) -> (f32, f32) {
    let packed = &block[4..16];
    let (scale, minimum) = match group {
        0..4 => (packed[group] & 63, packed[group + 4] & 63),
        _ => (
            packed[group + 4] & 15 | packed[group - 4] >> 6 << 4,
            packed[group + 4] >> 4 | packed[group] >> 6 << 4,
        ),
    };
    (read_scale(block) * f32::from(scale), read_scale(&block[2..]) * f32::from(minimum))
}

/// Writes the header that [`read_scale_and_minimum`] reads, and the low 4 bits of the codes as the
/// last 128 bytes. Returns the codes, in `0..=max_code`.
fn encode_k_quant_groups(values: &[f32; 256], max_code: u8, block: &mut [u8]) -> Option<[u8; 256]> {
    let QuantizedGroups::<8> { scales, minima, codes } =
        QuantizedGroups::quantize(values, max_code, 63.0, block)?;
    for group in 0..4 {
        block[4 + group] = scales[group] | scales[group + 4] >> 4 << 6;
        block[8 + group] = minima[group] | minima[group + 4] >> 4 << 6;
        block[12 + group] = scales[group + 4] & 15 | minima[group + 4] << 4;
    }
    let pairs = block.last_chunk_mut::<128>()?;
    (0..256).for_each(|i| pairs[i / 64 * 32 + i % 32] |= (codes[i] & 15) << (i / 32 % 2 * 4));
    Some(codes)
}

/// Layout: [scales and minima](read_scale_and_minimum), then 4-bit codes. Each 32 bytes hold one
/// group in the low nibbles and the next in the high nibbles.
pub(crate) struct Q4K;

impl BlockFormat<256, 144> for Q4K {
    #[inline(always)]
    fn decode_block(block: &[u8; 144], values: &mut [f32; 256]) {
        for (group, values) in values.as_chunks_mut::<32>().0.iter_mut().enumerate() {
            let (scale, minimum) = read_scale_and_minimum(block, group);
            for (values, start) in values.as_chunks_mut().0.iter_mut().zip([16, 32]) {
                let pairs = load_16_bytes_as_i32(block, start + group / 2 * 32);
                write_decoded_lanes(values, |i| {
                    scale * (pairs[i] >> (group % 2 * 4) & 15) as f32 - minimum
                });
            }
        }
    }

    fn encode_block(values: &[f32; 256], block: &mut [u8; 144]) -> Option<()> {
        encode_k_quant_groups(values, 15, block).map(drop)
    }
}

/// As [`Q4K`], with 32 bytes before the codes, in which bit `n` is the fifth bit for group `n`.
pub(crate) struct Q5K;

impl BlockFormat<256, 176> for Q5K {
    #[inline(always)]
    fn decode_block(block: &[u8; 176], values: &mut [f32; 256]) {
        for (group, values) in values.as_chunks_mut::<32>().0.iter_mut().enumerate() {
            let (scale, minimum) = read_scale_and_minimum(block, group);
            for (values, start) in values.as_chunks_mut().0.iter_mut().zip([16, 32]) {
                let (high, low) = (
                    load_16_bytes_as_i32(block, start),
                    load_16_bytes_as_i32(block, start + 32 + group / 2 * 32),
                );
                write_decoded_lanes(values, |i| {
                    let code = low[i] >> (group % 2 * 4) & 15 | (high[i] >> group & 1) << 4;
                    scale * code as f32 - minimum
                });
            }
        }
    }

    fn encode_block(values: &[f32; 256], block: &mut [u8; 176]) -> Option<()> {
        let codes = encode_k_quant_groups(values, 31, block)?;
        (0..256).for_each(|i| block[16 + i % 32] |= codes[i] >> 4 << (i / 32));
        Some(())
    }
}

/// Layout: the low 4 bits of each code (biased by 32); their high 2 bits; an i8 scale for each of
/// 16 groups; the super-scale.
pub(crate) struct Q6K;

impl Q6K {
    /// Returns the byte offset and bit shift of a group's low bits, and of its high bits.
    #[inline(always)]
    fn locate_code_bits(group: usize) -> [(usize, usize); 2] {
        let (half, within) = (group / 8, group % 8);
        [
            (half * 64 + within % 4 * 16, within / 4 * 4),
            (128 + half * 32 + within % 2 * 16, within / 2 * 2),
        ]
    }
}

impl BlockFormat<256, 210> for Q6K {
    #[inline(always)]
    fn decode_block(block: &[u8; 210], values: &mut [f32; 256]) {
        let super_scale = read_scale(&block[208..]);
        for (group, values) in values.as_chunks_mut::<16>().0.iter_mut().enumerate() {
            let scale = super_scale * f32::from(block[192 + group] as i8);
            let [(low, low_shift), (high, high_shift)] = Self::locate_code_bits(group);
            let (low, high) = (load_16_bytes_as_i32(block, low), load_16_bytes_as_i32(block, high));
            write_decoded_lanes(values, |i| {
                let code = low[i] >> low_shift & 15 | (high[i] >> high_shift & 3) << 4;
                scale * (code - 32) as f32
            });
        }
    }

    fn encode_block(values: &[f32; 256], block: &mut [u8; 210]) -> Option<()> {
        let steps: [_; 16] =
            from_fn(|group| compute_signed_scale(&values[group * 16..][..16], 32.0, 31.0));
        let (super_scale, scales) = quantize_scales(steps, 127.0, &mut block[208..])?;
        for (group, (values, scale)) in values.chunks(16).zip(scales).enumerate() {
            block[192 + group] = scale as i8 as u8;
            let [(low, low_shift), (high, high_shift)] = Self::locate_code_bits(group);
            for (i, x) in values.iter().enumerate() {
                let code =
                    (((x * reciprocal_or_zero(super_scale * scale)).round() + 32.0) as u8).min(63);
                block[low + i] |= (code & 15) << low_shift;
                block[high + i] |= code >> 4 << high_shift;
            }
        }
        Some(())
    }
}
