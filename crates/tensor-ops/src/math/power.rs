//! `pow` as `exp(b ln a)`, with the logarithm and the multiplication in double-word arithmetic. The
//! error is below one ULP, so a representable result, such as `3^2` or `49^0.5`, is exact.

use std::f64::consts::LOG2_E;

use super::exponential::LN_2_PARTS;
use super::logarithm::{ATANH, split_exponent_mantissa};
use super::{ByPrecision, evaluate_polynomial};
use crate::simd::Vector;

/// A larger exponent would amplify the logarithm's error too much.
const MAX_EXPONENT: f64 = 16.0;
/// `e^y` is a normal number for `|y|` up to this value.
const MAX_LOG: ByPrecision<f64> = ByPrecision(87.0, 708.0);
/// Number of Taylor terms of `(e^r - 1 - r) / r^2` that are significant for `|r| <= ln(2) / 2`.
const TAYLOR_TERM_COUNT: ByPrecision<usize> = ByPrecision(7, 13);
const TAYLOR: [f64; 13] = {
    let (mut terms, mut k) = ([0.5; 13], 1);
    while k < terms.len() {
        terms[k] = terms[k - 1] / (k + 2) as f64;
        k += 1;
    }
    terms
};

#[inline(always)]
pub(crate) fn pow<V: Vector>(a: V, b: V) -> V {
    if !V::HAS_FMA {
        return a.map_lane_pairs(b, f64::powf);
    }
    let (one, two, [ln_2, ln_2_low]) =
        (a.splat_f64(1.0), a.splat_f64(2.0), LN_2_PARTS.select_for_vector_type::<V>());

    // ln m = 2 atanh(s) for s = f / (2 + f). `rounding_error` is the error of 2 s.
    let (k, m) = split_exponent_mantissa(a);
    let (f, inverse) = (m - one, one / (m + one));
    let s = f * inverse;
    let rounding_error = two * inverse * (-s).mul_add(f, (-s).mul_add(two, f));
    let tail = (s * s).mul_add(
        s.mul_add(evaluate_polynomial(s * s, ATANH.select_for_vector_type::<V>()), rounding_error),
        rounding_error,
    );
    let (leading, leading_low) = fast_two_sum(k * a.splat_f64(ln_2), s + s);
    let (log, log_low) =
        fast_two_sum(leading, k.mul_add(a.splat_f64(ln_2_low), leading_low + tail));

    let y = b * log;
    let y_low = b.mul_add(log_low, b.mul_add(log, -y));
    let n = (y * a.splat_f64(LOG2_E)).round();
    let (r, r_low) =
        fast_two_sum(n.mul_add(a.splat_f64(-ln_2), y), n.mul_add(a.splat_f64(-ln_2_low), y_low));
    let (head, head_low) = fast_two_sum(one, r);
    let series = evaluate_polynomial(r, &TAYLOR[..TAYLOR_TERM_COUNT.select_for_vector_type::<V>()]);
    let power =
        (head + (r * r).mul_add(series, r_low.mul_add(head, head_low))).scale_by_power_of_two(n);

    // Each comparison is false for NaN. The first two exclude an `a` without a finite logarithm.
    let zero = a.splat_f64(0.0);
    let is_in_range =
        V::select(zero.lt(a), V::select(a.lt(a.splat_f64(f64::INFINITY)), one, zero), zero);
    let is_in_range = V::select(b.abs().le(a.splat_f64(MAX_EXPONENT)), is_in_range, zero);
    let needs_fallback = V::select(
        y.abs().le(a.splat_f64(MAX_LOG.select_for_vector_type::<V>())),
        is_in_range,
        zero,
    )
    .ne(one);
    if V::any(needs_fallback) {
        return V::select(needs_fallback, a.map_lane_pairs(b, f64::powf), power);
    }
    power
}

/// Returns `sqrt(a² + b²)`, within one ULP.
#[inline(always)]
pub(crate) fn hypot<V: Vector>(a: V, b: V) -> V {
    /// Between this and its reciprocal, a sum of squares has not overflowed or lost precision.
    const MAX_SQUARE: ByPrecision<f64> = ByPrecision(1e30, 1e290);
    let (square, limit) = (a.mul_add(a, b * b), MAX_SQUARE.select_for_vector_type::<V>());
    let clamped = square.max(a.splat_f64(limit.recip())).min(a.splat_f64(limit));
    let is_origin = (a.abs() + b.abs()).eq(a.splat_f64(0.0));
    let needs_fallback = V::select(is_origin, square, clamped).ne(square);
    if V::any(needs_fallback) {
        return V::select(needs_fallback, a.map_lane_pairs(b, f64::hypot), square.sqrt());
    }
    square.sqrt()
}

/// Returns the rounded sum and its error. `large` must be 0 or at least about as large as `small`.
#[inline(always)]
fn fast_two_sum<V: Vector>(large: V, small: V) -> (V, V) {
    let sum = large + small;
    (sum, (large - sum) + small)
}
