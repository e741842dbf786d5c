//! Logarithms.

use std::f64::consts::{LN_2, LOG2_E, LOG10_E, SQRT_2};

use super::{ByPrecision, apply_sign_bit, evaluate_polynomial, exp};
use crate::simd::{Real, Vector};

/// `(2 atanh(s) / s - 2) / s^2` in powers of `s^2` for `|s| <= 3 - 2 sqrt(2)`, giving `atanh`
/// within 8.1e-10 and 1.2e-18.
pub(super) const ATANH: ByPrecision<&[f64]> = ByPrecision(
    &[0.66666776, 0.39977577, 0.29871053],
    &[
        0.6666666666666734,
        0.3999999999941629,
        0.28571428742158805,
        0.22222198587437228,
        0.1818356394987336,
        0.15314052644303283,
        0.14795992305867195,
    ],
);
/// log10(2), split into its leading 12 bits and the remainder so that powers of ten are exact.
const LOG10_2_PARTS: [f64; 2] = [0.301025390625, 4.605038981195214e-6];

/// Returns `(k, m)` for a positive, finite `x = 2^k m`, with `m` within a factor `sqrt(2)` of 1.
#[inline(always)]
pub(super) fn split_exponent_mantissa<V: Vector>(x: V) -> (V, V) {
    let (bits, rounder, one) = (V::Elem::FRACTION_BITS, V::Elem::ROUNDING_MAGIC, x.splat_f64(1.0));
    // Scales subnormals into the normal range, so that they have an exponent field.
    let subnormal = x.lt(x.splat_bits(1 << bits));
    let x = V::select(subnormal, x * x.splat_f64((1_u64 << bits) as f64), x);
    let offset = x.splat_f64(rounder + V::Elem::BIAS);
    let offset = V::select(subnormal, offset + x.splat_f64(bits.into()), offset);
    let k = x.shift_bits_right(bits).or_bits(x.splat_f64(rounder)) - offset;
    let m = x.and_bits(x.splat_bits((1 << bits) - 1)).or_bits(one);
    let high = x.splat_f64(SQRT_2).lt(m);
    (V::select(high, k + one, k), V::select(high, m * x.splat_f64(0.5), m))
}

/// Returns `(k, ln(m))` for the `(k, m)` of [`split_exponent_mantissa`].
#[inline(always)]
fn split_exponent_log_mantissa<V: Vector>(x: V) -> (V, V) {
    let ((k, m), one) = (split_exponent_mantissa(x), x.splat_f64(1.0));
    // ln(1 + f) = 2 atanh(s), and 2 s = f - s f. `f` is exact, so only the correction is rounded.
    let f = m - one;
    let s = f / (m + one);
    let correction =
        (s * s).mul_add(evaluate_polynomial(s * s, ATANH.select_for_vector_type::<V>()), -f);
    (k, s.mul_add(correction, f))
}

/// Returns `logarithm` where `x` is positive and finite, and the IEEE 754 special value elsewhere.
#[inline(always)]
fn handle_log_special_values<V: Vector>(x: V, logarithm: V) -> V {
    let (zero, infinity) = (x.splat_f64(0.0), x.splat_f64(f64::INFINITY));
    let below = V::select(x.eq(zero), -infinity, x.splat_f64(f64::NAN));
    V::select(x.le(zero), below, V::select(x.lt(infinity), logarithm, x))
}

#[inline(always)]
pub(crate) fn log<V: Vector>(x: V) -> V {
    let (k, log_mantissa) = split_exponent_log_mantissa(x);
    handle_log_special_values(x, k.mul_add(x.splat_f64(LN_2), log_mantissa))
}

#[inline(always)]
pub(super) fn log2<V: Vector>(x: V) -> V {
    let (k, log_mantissa) = split_exponent_log_mantissa(x);
    handle_log_special_values(x, log_mantissa.mul_add(x.splat_f64(LOG2_E), k))
}

#[inline(always)]
pub(super) fn log10<V: Vector>(x: V) -> V {
    let (k, log_mantissa) = split_exponent_log_mantissa(x);
    let [high, low] = LOG10_2_PARTS;
    let log_mantissa = log_mantissa.mul_add(x.splat_f64(LOG10_E), k * x.splat_f64(low));
    handle_log_special_values(x, k.mul_add(x.splat_f64(high), log_mantissa))
}

#[inline(always)]
pub(super) fn log1p<V: Vector>(x: V) -> V {
    let sum = x + x.splat_f64(1.0);
    let (k, log_mantissa) = split_exponent_log_mantissa(sum);
    // First-order correction for the rounding error of `sum`.
    let rounding_error = (x - (sum - x.splat_f64(1.0))) / sum;
    handle_log_special_values(
        sum,
        apply_sign_bit(k.mul_add(x.splat_f64(LN_2), log_mantissa + rounding_error), x),
    )
}

#[inline(always)]
pub(super) fn softplus<V: Vector>(x: V) -> V {
    x.splat_f64(0.0).max(x) + log1p(exp(-x.abs()))
}
