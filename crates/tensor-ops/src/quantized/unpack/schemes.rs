//! The unpacking of each block scheme. `tensor-core` documents each layout next to its decoder.

use super::block::{Block, Bytes16, extract_bit_field};
use super::{GroupEmitter, GroupSink};
use crate::simd::IntegerLanes;

/// Unrolls a loop, so that its shifts and indices are constants.
macro_rules! unrolled {
    ($index:ident in [$($value:literal),*] $body:block) => {$({
        let $index: usize = $value;
        $body
    })*};
}

#[inline(always)]
pub(super) fn unpack_q4_0<V: IntegerLanes>(
    block: Block<'_, V, 18>,
    out: &mut GroupEmitter<V, impl GroupSink<V>>,
) {
    out.emit_group_with_zero_point(block.load_nibbles(2), block.load_f16(0), 8.0);
}

#[inline(always)]
pub(super) fn unpack_q4_1<V: IntegerLanes>(
    block: Block<'_, V, 20>,
    out: &mut GroupEmitter<V, impl GroupSink<V>>,
) {
    out.emit_group_with_minimum(block.load_nibbles(4), block.load_f16(0), -block.load_f16(2));
}

#[inline(always)]
fn load_5_bit_values<V: IntegerLanes, const BYTES: usize>(
    block: Block<'_, V, BYTES>,
    offset: usize,
) -> [Bytes16<V>; 2] {
    let (high, [first, second]) = (block.load_word(offset), block.load_nibbles(offset + 4));
    [
        first.insert_high_bits(4, Bytes16::from_bits(high, 0)),
        second.insert_high_bits(4, Bytes16::from_bits(high, 16)),
    ]
}

#[inline(always)]
pub(super) fn unpack_q5_0<V: IntegerLanes>(
    block: Block<'_, V, 22>,
    out: &mut GroupEmitter<V, impl GroupSink<V>>,
) {
    out.emit_group_with_zero_point(load_5_bit_values(block, 2), block.load_f16(0), 16.0);
}

#[inline(always)]
pub(super) fn unpack_q5_1<V: IntegerLanes>(
    block: Block<'_, V, 24>,
    out: &mut GroupEmitter<V, impl GroupSink<V>>,
) {
    out.emit_group_with_minimum(load_5_bit_values(block, 4), block.load_f16(0), -block.load_f16(2));
}

#[inline(always)]
pub(super) fn unpack_q8_0<V: IntegerLanes>(
    block: Block<'_, V, 34>,
    out: &mut GroupEmitter<V, impl GroupSink<V>>,
) {
    out.emit_signed_group([block.load_16_bytes(2), block.load_16_bytes(18)], block.load_f16(0));
}

#[inline(always)]
pub(super) fn unpack_q2_k<V: IntegerLanes>(
    block: Block<'_, V, 84>,
    out: &mut GroupEmitter<V, impl GroupSink<V>>,
) {
    let (ranges, scale_unit, minimum_unit) =
        (block.load_16_bytes(0), block.load_f16(80), block.load_f16(82));
    for half in 0..2 {
        let codes = [block.load_16_bytes(16 + 32 * half), block.load_16_bytes(32 + 32 * half)];
        for within in 0..8 {
            let group = 8 * half + within;
            let (scale, minimum) =
                (ranges.extract_as_float(group, 0, 4), ranges.extract_as_float(group, 4, 4));
            let codes = codes[within % 2].extract_bits(within / 2 * 2, 2);
            out.emit_group_with_minimum([codes], scale_unit * scale, minimum_unit * minimum);
        }
    }
}

#[inline(always)]
pub(super) fn unpack_q3_k<V: IntegerLanes>(
    block: Block<'_, V, 110>,
    out: &mut GroupEmitter<V, impl GroupSink<V>>,
) {
    // The scales are the last twelve of these sixteen bytes.
    let (high, scales, unit) = (
        [block.load_16_bytes(0), block.load_16_bytes(16)],
        block.load_16_bytes(92),
        block.load_f16(108),
    );
    for half in 0..2 {
        let low = [block.load_16_bytes(32 + 32 * half), block.load_16_bytes(48 + 32 * half)];
        for within in 0..8 {
            let group = 8 * half + within;
            let top =
                scales.extract_as_float(12 + group % 4, group / 4 * 2, 2) - unit.splat_f64(2.0);
            let units =
                top.mul_add(unit.splat_f64(16.0), scales.extract_as_float(4 + within, 4 * half, 4));
            let codes = low[within % 2].extract_bits(within / 2 * 2, 2);
            out.emit_group_with_zero_point(
                [codes.insert_high_bits(2, high[within % 2].extract_bits(group / 2, 1))],
                unit * units,
                4.0,
            );
        }
    }
}

/// Unpacks eight groups, each with a scale and a minimum. `add_high_bits` extends 4-bit codes.
#[inline(always)]
fn unpack_k_quant_groups<V: IntegerLanes, const BYTES: usize>(
    block: Block<'_, V, BYTES>,
    out: &mut GroupEmitter<V, impl GroupSink<V>>,
    add_high_bits: impl Fn(usize, [Bytes16<V>; 2]) -> [Bytes16<V>; 2],
) {
    let head = block.load_16_bytes(0);
    let [scale_unit, minimum_unit] = head.0[0].upcast_f16_pairs(block.isa);
    let (six, four, two) =
        (head.extract_bits(0, 6).0, head.extract_bits(0, 4).0[3], head.extract_bits(6, 2).0);
    // The scale bytes, followed by the minimum bytes.
    let ranges = Bytes16([
        six[1],
        four.or_bits(two[1].shift_bits_left(4)),
        six[2],
        head.extract_bits(4, 4).0[3].or_bits(two[2].shift_bits_left(4)),
    ]);
    unrolled!(pair in [0, 1, 2, 3] {
        let [first, second] =
            [block.load_nibbles(BYTES - 128 + 32 * pair), block.load_nibbles(BYTES - 112 + 32 * pair)];
        for side in 0..2 {
            let group = 2 * pair + side;
            let (scale, minimum) = (ranges.extract_as_float(group, 0, 8), ranges.extract_as_float(8 + group, 0, 8));
            out.emit_group_with_minimum(
                add_high_bits(group, [first[side], second[side]]),
                scale_unit * scale,
                minimum_unit * minimum,
            );
        }
    });
}

#[inline(always)]
pub(super) fn unpack_q4_k<V: IntegerLanes>(
    block: Block<'_, V, 144>,
    out: &mut GroupEmitter<V, impl GroupSink<V>>,
) {
    unpack_k_quant_groups(
        block,
        out,
        #[inline(always)]
        |_, codes| codes,
    );
}

#[inline(always)]
pub(super) fn unpack_q5_k<V: IntegerLanes>(
    block: Block<'_, V, 176>,
    out: &mut GroupEmitter<V, impl GroupSink<V>>,
) {
    let high = [block.load_16_bytes(16), block.load_16_bytes(32)];
    unpack_k_quant_groups(
        block,
        out,
        #[inline(always)]
        |group, [a, b]| {
            [
                a.insert_high_bits(4, high[0].extract_bits(group, 1)),
                b.insert_high_bits(4, high[1].extract_bits(group, 1)),
            ]
        },
    );
}

#[inline(always)]
pub(super) fn unpack_q6_k<V: IntegerLanes>(
    block: Block<'_, V, 210>,
    out: &mut GroupEmitter<V, impl GroupSink<V>>,
) {
    let (unit, signs) = (block.load_f16(208), block.isa.splat(f32::from_bits(0x8080_8080)));
    let scales = block.load_16_bytes(192).map(
        #[inline(always)]
        |_, word| word.xor_bits(signs),
    );
    for half in 0..2 {
        let high = [block.load_16_bytes(128 + 32 * half), block.load_16_bytes(144 + 32 * half)];
        let mut low = [high[0]; 4];
        for (part, low) in low.iter_mut().enumerate() {
            *low = block.load_16_bytes(64 * half + 16 * part);
        }
        let half_scales = [scales.0[2 * half], scales.0[2 * half + 1]];
        unrolled!(within in [0, 1, 2, 3, 4, 5, 6, 7] {
            let units = extract_bit_field(half_scales[within / 4], within % 4 * 8, 8).convert_i32_to_f32() - unit.splat_f64(128.0);
            let top = high[within % 2].extract_bits(within / 2 * 2, 2);
            let codes = low[within % 4].extract_bits(within / 4 * 4, 4).insert_high_bits(4, top);
            out.emit_group_with_zero_point([codes], unit * units, 32.0);
        });
    }
}

const IQ4_NL_VALUES: [i8; 16] =
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
const MXFP4_VALUES: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

#[inline(always)]
fn lookup_codebook_values<V: IntegerLanes>(
    [first, second]: [Bytes16<V>; 2],
    table: [i8; 16],
) -> [Bytes16<V>; 2] {
    [first.lookup_table(table), second.lookup_table(table)]
}

#[inline(always)]
pub(super) fn unpack_iq4_nl<V: IntegerLanes>(
    block: Block<'_, V, 18>,
    out: &mut GroupEmitter<V, impl GroupSink<V>>,
) {
    out.emit_signed_group(
        lookup_codebook_values(block.load_nibbles(2), IQ4_NL_VALUES),
        block.load_f16(0),
    );
}

#[inline(always)]
pub(super) fn unpack_iq4_xs<V: IntegerLanes>(
    block: Block<'_, V, 136>,
    out: &mut GroupEmitter<V, impl GroupSink<V>>,
) {
    let (unit, high, low) = (block.load_f16(0), block.load_word(0), block.load_word(4));
    for group in 0..8 {
        let units = extract_bit_field(low, 4 * group, 4)
            .or_bits(extract_bit_field(high, 16 + 2 * group, 2).shift_bits_left(4));
        let scale = unit * (units.convert_i32_to_f32() - unit.splat_f64(32.0));
        out.emit_signed_group(
            lookup_codebook_values(block.load_nibbles(8 + 16 * group), IQ4_NL_VALUES),
            scale,
        );
    }
}

#[inline(always)]
pub(super) fn unpack_mxfp4<V: IntegerLanes>(
    block: Block<'_, V, 17>,
    out: &mut GroupEmitter<V, impl GroupSink<V>>,
) {
    let exponent =
        extract_bit_field(block.load_word(0), 0, 8).convert_i32_to_f32() - block.isa.splat(128.0);
    out.emit_signed_group(
        lookup_codebook_values(block.load_nibbles(1), MXFP4_VALUES),
        block.isa.splat(1.0).scale_by_power_of_two(exponent),
    );
}
