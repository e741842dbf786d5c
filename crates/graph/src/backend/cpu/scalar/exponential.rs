//! An exponential that is short enough to inline in compiled code, where a call would also spill
//! every live float. Its error is about one ULP.
//!
//! `e^x = 2^(k / TABLE_LEN) e^r`, with the first factor from a table and the second a polynomial.

use std::f64::consts::LOG2_E;
use std::sync::LazyLock;

/// Below this magnitude of the argument, the first factor is a normal number.
pub(super) const MAX_ARGUMENT: f64 = 700.0;
pub(super) const TABLE_LEN: usize = 512;
/// Moves `k / TABLE_LEN` to the exponent field.
pub(super) const EXPONENT_SHIFT: u32 = 52 - TABLE_LEN.ilog2();
/// Adding this rounds a number to an integer, which ends up in the sum's lowest bits.
const ROUNDING_MAGIC: f64 = (3_u64 << 51) as f64;
/// `ln 2`, split into its leading 32 bits and the remainder.
const LN_2_PARTS: [f64; 2] = [0.6931471803691238, 1.9082149292705877e-10];

/// The bits of each `2^(j / TABLE_LEN)`, minus `j << EXPONENT_SHIFT`.
pub(super) static TABLE: LazyLock<[u64; TABLE_LEN]> = LazyLock::new(|| {
    std::array::from_fn(|j| {
        libm::exp2(j as f64 / TABLE_LEN as f64).to_bits() - ((j as u64) << EXPONENT_SHIFT)
    })
});

/// The operations of [`approximate_exp`], which are either evaluated or emitted.
pub(super) trait ExpArithmetic {
    type Value: Copy;

    fn create_constant(&mut self, value: f64) -> Self::Value;
    fn add(&mut self, a: Self::Value, b: Self::Value) -> Self::Value;
    fn multiply(&mut self, a: Self::Value, b: Self::Value) -> Self::Value;
    /// Returns `2^(k / TABLE_LEN)`, given a float with `k` in its lowest bits.
    fn look_up_power(&mut self, biased: Self::Value) -> Self::Value;

    /// Returns `x * factor + addend`, with two roundings.
    fn scale_and_add(&mut self, x: Self::Value, factor: f64, addend: Self::Value) -> Self::Value {
        let factor = self.create_constant(factor);
        let product = self.multiply(x, factor);
        self.add(product, addend)
    }
}

/// Returns `e^x`, for a magnitude of `x` below [`MAX_ARGUMENT`].
#[inline(always)]
pub(super) fn approximate_exp<A: ExpArithmetic>(arithmetic: &mut A, x: A::Value) -> A::Value {
    let [magic, negated_magic, half] =
        [ROUNDING_MAGIC, -ROUNDING_MAGIC, 0.5].map(|value| arithmetic.create_constant(value));
    let biased = arithmetic.scale_and_add(x, LOG2_E * TABLE_LEN as f64, magic);
    let (k, power) = (arithmetic.add(biased, negated_magic), arithmetic.look_up_power(biased));
    let subtract_part = |r, part: f64| arithmetic.scale_and_add(k, -part / TABLE_LEN as f64, r);
    let r = LN_2_PARTS.into_iter().fold(x, subtract_part);

    let square = arithmetic.multiply(r, r);
    let series = arithmetic.scale_and_add(r, 1.0 / 6.0, half);
    let series = arithmetic.scale_and_add(square, 1.0 / 24.0, series);
    let tail = arithmetic.multiply(square, series);
    let excess = arithmetic.add(r, tail);
    let correction = arithmetic.multiply(power, excess);
    arithmetic.add(power, correction)
}

/// Returns `e^x`, with the same bits as compiled code.
#[inline]
pub(super) fn evaluate_exp(x: f64) -> f64 {
    if x.abs() < MAX_ARGUMENT { approximate_exp(&mut Evaluator, x) } else { x.exp() }
}

struct Evaluator;

impl ExpArithmetic for Evaluator {
    type Value = f64;

    fn create_constant(&mut self, value: f64) -> f64 {
        value
    }

    fn add(&mut self, a: f64, b: f64) -> f64 {
        a + b
    }

    fn multiply(&mut self, a: f64, b: f64) -> f64 {
        a * b
    }

    fn look_up_power(&mut self, biased: f64) -> f64 {
        let bits = biased.to_bits();
        f64::from_bits(TABLE[bits as usize % TABLE_LEN].wrapping_add(bits << EXPONENT_SHIFT))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_is_within_two_ulp_of_the_library() {
        assert_eq!(evaluate_exp(0.0), 1.0);
        for x in (-75_000..75_000).map(|step| f64::from(step) * 0.009_973) {
            let (actual, expected) = (evaluate_exp(x), x.exp());
            assert!(actual.to_bits().abs_diff(expected.to_bits()) <= 2, "exp({x}) = {actual:e}");
        }
    }
}
