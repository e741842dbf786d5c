//! Blocks whose 4-bit codes index a non-uniform codebook.

use std::array::from_fn;

use super::{
    BlockFormat, compute_signed_scale, min_max_with_zero, quantize_scales, read_nibbles,
    read_scale, write_nibbles,
};

type Codebook = [f32; 16];

/// The entries are denser near zero, where most weights are.
const IQ4_CODEBOOK: Codebook = [
    -127.0, -104.0, -83.0, -65.0, -49.0, -35.0, -22.0, -10.0, 1.0, 13.0, 25.0, 38.0, 53.0, 69.0,
    89.0, 113.0,
];

/// The values of FP4 (E2M1), doubled.
const FP4_CODEBOOK: Codebook =
    [0.0, 1.0, 2.0, 3.0, 4.0, 6.0, 8.0, 12.0, 0.0, -1.0, -2.0, -3.0, -4.0, -6.0, -8.0, -12.0];

#[inline(always)]
fn decode_with_codebook(codebook: &Codebook, scale: f32, pairs: &[u8], values: &mut [f32; 32]) {
    read_nibbles(pairs, values, |_, code| scale * codebook[code as usize]);
}

/// Encodes each of 32 values as its nearest codebook entry. Ties go to the lowest index.
fn encode_with_codebook(codebook: &Codebook, scale: f32, values: &[f32], pairs: &mut [u8]) {
    let nearest = |x: f32| {
        let distance = |code: u8| (scale * codebook[usize::from(code)] - x).abs();
        (1..16).fold(0, |best, code| if distance(code) < distance(best) { code } else { best })
    };
    write_nibbles(from_fn(|i| nearest(values[i])), pairs);
}

fn compute_iq4_scale(values: &[f32]) -> f32 {
    compute_signed_scale(values, -IQ4_CODEBOOK[0], IQ4_CODEBOOK[15])
}

/// Layout: a scale, then 4-bit codes.
pub(crate) struct Iq4Nl;

impl BlockFormat<32, 18> for Iq4Nl {
    #[inline(always)]
    fn decode_block(block: &[u8; 18], values: &mut [f32; 32]) {
        decode_with_codebook(&IQ4_CODEBOOK, read_scale(block), &block[2..], values);
    }

    fn encode_block(values: &[f32; 32], block: &mut [u8; 18]) -> Option<()> {
        let (size, [sign]) = quantize_scales([compute_iq4_scale(values)], 1.0, block)?;
        block[1] |= u8::from(sign < 0.0) << 7;
        encode_with_codebook(&IQ4_CODEBOOK, size * sign, values, &mut block[2..]);
        Some(())
    }
}

/// Layout: a super-scale; the high 2 bits of 8 group scales (biased by 32); their low 4 bits; the
/// 4-bit codes of each group.
pub(crate) struct Iq4Xs;

impl BlockFormat<256, 136> for Iq4Xs {
    #[inline(always)]
    fn decode_block(block: &[u8; 136], values: &mut [f32; 256]) {
        let super_scale = read_scale(block);
        for (group, values) in values.as_chunks_mut::<32>().0.iter_mut().enumerate() {
            let scale_bits = block[4 + group / 2] >> (group % 2 * 4) & 15
                | (block[2 + group / 4] >> (group % 4 * 2) & 3) << 4;
            decode_with_codebook(
                &IQ4_CODEBOOK,
                super_scale * f32::from(scale_bits as i8 - 32),
                &block[8 + 16 * group..],
                values,
            );
        }
    }

    fn encode_block(values: &[f32; 256], block: &mut [u8; 136]) -> Option<()> {
        let steps: [_; 8] = from_fn(|group| compute_iq4_scale(&values[group * 32..][..32]));
        let (super_scale, scales) = quantize_scales(steps, 31.0, block)?;
        for (group, (values, scale)) in values.chunks(32).zip(scales).enumerate() {
            let scale_bits = (scale + 32.0) as u8;
            block[4 + group / 2] |= (scale_bits & 15) << (group % 2 * 4);
            block[2 + group / 4] |= scale_bits >> 4 << (group % 4 * 2);
            encode_with_codebook(
                &IQ4_CODEBOOK,
                super_scale * scale,
                values,
                &mut block[8 + 16 * group..],
            );
        }
        Some(())
    }
}

/// Layout: the scale's exponent (biased by 127), then 4-bit codes.
pub(crate) struct Mxfp4;

impl Mxfp4 {
    /// Returns half the scale, because the codebook entries are doubled.
    #[inline(always)]
    fn decode_half_scale(exponent: u8) -> f32 {
        f32::from_bits(match u32::from(exponent) {
            subnormal @ 0..2 => 1 << (21 + subnormal),
            normal => (normal - 1) << 23,
        })
    }
}

impl BlockFormat<32, 17> for Mxfp4 {
    #[inline(always)]
    fn decode_block(block: &[u8; 17], values: &mut [f32; 32]) {
        decode_with_codebook(&FP4_CODEBOOK, Self::decode_half_scale(block[0]), &block[1..], values);
    }

    fn encode_block(values: &[f32; 32], block: &mut [u8; 17]) -> Option<()> {
        // The largest magnitude becomes 4 to 8 times the scale.
        let (low, high) = min_max_with_zero(values);
        block[0] = ((high.max(-low).to_bits() >> 23) as u8).saturating_sub(2);
        encode_with_codebook(
            &FP4_CODEBOOK,
            Self::decode_half_scale(block[0]),
            values,
            &mut block[1..],
        );
        Some(())
    }
}
