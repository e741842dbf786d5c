//! Dequantizes ggml's block formats in registers. `tensor-core/src/quantized/blocks` defines them.

use tensor_core::DType::{F16, F32, U8, U16, U32};
use tensor_core::Scheme;

use crate::backend::gpu::ir::{Array, Memory, Value};

/// The number of consecutive elements that a thread decodes. They share a scale in every format.
pub(super) const DECODED_WIDTH: usize = 8;

const IQ4_CODEBOOK: [i8; 16] =
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
/// The values of FP4 (E2M1), doubled.
const FP4_CODEBOOK: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// A u32 with `byte` in each of its bytes.
const fn repeat_byte(byte: usize) -> usize {
    byte * 0x0101_0101
}

/// Eight unsigned codes, one in each byte of two u32.
type Codes<'b> = [Value<'b>; 2];

/// One block of a quantized tensor.
pub(super) struct Block<'b> {
    pub(super) scheme: Scheme,
    pub(super) memory: Memory,
    /// The index of the block in the tensor.
    pub(super) index: Value<'b>,
}

impl<'b> Block<'b> {
    /// Loads an unsigned integer of `size` bytes at the byte `offset`, which `size` divides. Blocks
    /// that are less aligned take several loads.
    fn load_integer(&self, offset: Value<'b>, size: usize) -> Value<'b> {
        let block_bytes = self.scheme.block_sizes().1;
        let unit = size.min(1 << block_bytes.trailing_zeros());
        let array = Array { memory: self.memory, dtype: [U8, U16, U32][unit / 2] };
        let first = self.index * (block_bytes / unit) + offset / unit;
        let load = |part: usize| {
            offset.builder.load(array, first + part).convert(U32) << (8 * unit * part)
        };
        (1..size / unit).fold(load(0), |word, part| word | load(part))
    }

    fn load_scale(&self, offset: usize) -> Value<'b> {
        self.load_integer(self.index.coerce(offset), 2).convert(U16).bit_cast(F16).upcast()
    }

    /// Loads `bits` bits from bit `shift` on, of the byte at `offset`.
    fn load_field(&self, offset: Value<'b>, shift: Value<'b>, bits: usize) -> Value<'b> {
        (self.load_integer(offset, 1) >> shift.convert(U32)) & ((1 << bits) - 1)
    }

    /// Like `load_field`, for each of eight consecutive bytes.
    fn load_codes(&self, offset: Value<'b>, shift: Value<'b>, bits: usize) -> Codes<'b> {
        [0, 4].map(|word| {
            (self.load_integer(offset + word, 4) >> shift.convert(U32))
                & repeat_byte((1 << bits) - 1)
        })
    }

    /// Returns the scale and the minimum of one of the 8 groups of a Q4_K or Q5_K block.
    fn load_scale_and_minimum(&self, group: Value<'b>) -> [Value<'b>; 2] {
        let shift = (group % 4 * 8).convert(U32);
        let [scales, minima, upper] =
            [4, 8, 12].map(|offset| self.load_integer(group.coerce(offset), 4) >> shift);
        [(scales, upper, 0), (minima, upper >> 4, 2)].map(|(lower, upper, super_scale)| {
            let bits = group.less(4).select(lower & 63, (upper & 15) | ((lower >> 2) & 48));
            self.load_scale(super_scale) * convert_code(bits, 0)
        })
    }

    /// Decodes the elements from `element` on, which [`DECODED_WIDTH`] divides.
    pub(super) fn decode(&self, element: Value<'b>) -> Vec<Value<'b>> {
        use Scheme::*;
        let (zero, group16, group32) = (element.coerce(0), element / 16, element / 32);
        // Within 32 elements, the low nibbles of 16 bytes come first.
        let load_nibbles =
            |start: Value<'b>| self.load_codes(start + element % 16, group16 % 2 * 4, 4);
        let load_5_bit_codes = |start: usize| {
            let high = self.load_integer(element / 8 + start, 1);
            // The multiplication moves each of four bits to its own byte.
            let high = [high & 15, high >> 4].map(|bits| (bits * 0x0020_4081) & repeat_byte(1));
            join_codes(load_nibbles(zero + start + 4), high, 4)
        };
        let load_2_bit_codes = |start: usize| {
            self.load_codes(element / 128 * 32 + element % 32 + start, group32 % 4 * 2, 2)
        };
        let load_k_nibbles = |start: usize| {
            self.load_codes(element / 64 * 32 + element % 32 + start, group32 % 2 * 4, 4)
        };
        let load_high_bits = |start: usize| self.load_codes(element % 32 + start, group32, 1);
        let look_up = |codes: Codes<'b>, codebook| codes.map(|word| look_up_codes(word, codebook));

        let (codes, bias, scale, minimum) = match self.scheme {
            Q4_0 => (load_nibbles(zero + 2), 8, self.load_scale(0), None),
            Q4_1 => (load_nibbles(zero + 4), 0, self.load_scale(0), Some(self.load_scale(2))),
            Q5_0 => (load_5_bit_codes(2), 16, self.load_scale(0), None),
            Q5_1 => (load_5_bit_codes(4), 0, self.load_scale(0), Some(self.load_scale(2))),
            Q8_0 => (
                self.load_codes(element + 2, zero, 8).map(|word| word ^ repeat_byte(128)),
                128,
                self.load_scale(0),
                None,
            ),
            Q2_K => {
                let [scale, minimum] = [(0, 80), (4, 82)].map(|(shift, super_scale)| {
                    self.load_scale(super_scale)
                        * convert_code(self.load_field(group16, zero + shift, 4), 0)
                });
                (load_2_bit_codes(16), 0, scale, Some(-minimum))
            }
            Q3_K => {
                let low = self.load_field(group16 % 8 + 96, group16 / 8 * 4, 4);
                let high = self.load_field(group16 % 4 + 104, group16 / 4 * 2, 2);
                let scale = self.load_scale(108) * convert_code(low | (high << 4), 32);
                (join_codes(load_2_bit_codes(32), load_high_bits(0), 2), 4, scale, None)
            }
            Q4_K | Q5_K => {
                let [scale, minimum] = self.load_scale_and_minimum(group32);
                let codes = match self.scheme {
                    Q4_K => load_k_nibbles(16),
                    _ => join_codes(load_k_nibbles(48), load_high_bits(16), 4),
                };
                (codes, 0, scale, Some(-minimum))
            }
            Q6_K => {
                let low =
                    self.load_codes(element / 128 * 64 + element % 64, element / 64 % 2 * 4, 4);
                let scale = convert_code(self.load_integer(group16 + 192, 1) ^ 128, 128);
                (join_codes(low, load_2_bit_codes(128), 4), 32, self.load_scale(208) * scale, None)
            }
            IQ4_NL => {
                (look_up(load_nibbles(zero + 2), IQ4_CODEBOOK), 128, self.load_scale(0), None)
            }
            IQ4_XS => {
                let low = self.load_field(group32 / 2 + 4, group32 % 2 * 4, 4);
                let high = self.load_field(group32 / 4 + 2, group32 % 4 * 2, 2);
                let scale = self.load_scale(0) * convert_code(low | (high << 4), 32);
                (look_up(load_nibbles(group32 * 16 + 8), IQ4_CODEBOOK), 128, scale, None)
            }
            MXFP4 => {
                let exponent = self.load_integer(zero, 1);
                let subnormal = exponent.coerce(1 << 21) << (exponent & 1);
                let half_scale =
                    exponent.less(2).select(subnormal, (exponent - 1) << 23).bit_cast(F32);
                (look_up(load_nibbles(zero + 1), FP4_CODEBOOK), 128, half_scale, None)
            }
            other => unreachable!("expected a block format, got {other}"),
        };
        let decode = |index: usize| {
            let scaled = scale * convert_code((codes[index / 4] >> (index % 4 * 8)) & 255, bias);
            minimum.map_or(scaled, |minimum| scaled + minimum)
        };
        (0..DECODED_WIDTH).map(decode).collect()
    }
}

fn join_codes<'b>(low: Codes<'b>, high: Codes<'b>, low_bits: usize) -> Codes<'b> {
    [0, 1].map(|word| low[word] | (high[word] << low_bits))
}

/// Replaces each 4-bit code in the bytes of `word` by its codebook entry plus 128.
fn look_up_codes(word: Value<'_>, codebook: [i8; 16]) -> Value<'_> {
    let entries = codebook.map(|entry| (i32::from(entry) + 128) as u8);
    let table: Vec<_> = entries
        .as_chunks()
        .0
        .iter()
        .map(|&bytes| word.coerce(u32::from_le_bytes(bytes) as usize))
        .collect();
    let look_up = |shift: usize| {
        let code = word >> shift;
        let [low, high] =
            [0, 2].map(|first| (code & 4).equal(0).select(table[first], table[first + 1]));
        (((code & 8).equal(0).select(low, high) >> ((code & 3) * 8)) & 255) << shift
    };
    look_up(0) | look_up(8) | look_up(16) | look_up(24)
}

/// Returns `code - bias` as f32, for a u32 below 2^23. It is written into the significand of 2^23,
/// because integer conversions have a fraction of the throughput of arithmetic.
pub(super) fn convert_code(code: Value<'_>, bias: usize) -> Value<'_> {
    const TWO_TO_THE_23: f32 = 8_388_608.0;
    (code | TWO_TO_THE_23.to_bits() as usize).bit_cast(F32)
        - (f64::from(TWO_TO_THE_23) + bias as f64)
}
