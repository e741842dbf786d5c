//! Exact floating-point remainders.

use super::{ByPrecision, apply_sign_bit};
use crate::simd::Vector;

/// Below this magnitude, the rounded quotient is within 1 of the exact one.
const MAX_QUOTIENT: ByPrecision<f64> = ByPrecision(4e6, 2e15);

/// Returns `a % b`, which has the sign of `a`.
#[inline(always)]
pub(crate) fn rem<V: Vector>(a: V, b: V) -> V {
    let (dividend, divisor, zero) = (a.abs(), b.abs(), a.splat_f64(0.0));
    let quotient = (dividend / divisor).floor();
    // Rounding may have raised the quotient by 1. The difference is exact in either case.
    let difference = (-quotient).mul_add(divisor, dividend);
    let magnitude = V::select(difference.lt(zero), difference + divisor, difference);
    // The difference is NaN for a zero divisor, or for an operand that is not finite.
    let is_small = quotient.lt(a.splat_f64(MAX_QUOTIENT.select_for_vector_type::<V>()));
    let checked = V::select(is_small, magnitude, a.splat_f64(f64::NAN));
    if !V::HAS_FMA || V::any(checked.ne(checked)) {
        return a.map_lane_pairs(b, |a, b| a % b);
    }
    apply_sign_bit(magnitude, a)
}

/// Returns the remainder of floor division, which has the sign of `b`.
#[inline(always)]
pub(crate) fn modulo<V: Vector>(a: V, b: V) -> V {
    let (remainder, zero) = (rem(a, b), a.splat_f64(0.0));
    let has_opposite_sign = remainder.xor_bits(b.and_bits(a.splat_f64(-0.0))).lt(zero);
    let corrected = V::select(has_opposite_sign, remainder + b, remainder);
    V::select(remainder.eq(zero), apply_sign_bit(zero, b), corrected)
}
