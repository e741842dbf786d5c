//! Integrals of the normal distribution. The SIMD approximations have only `f32` precision.

use std::f64::consts::{FRAC_1_SQRT_2, SQRT_2};

use super::{apply_sign_bit, evaluate_polynomial, exp};
use crate::simd::Vector;

/// `erf(x) / x - 1` in powers of `x^2` for `|x| <= 1`, giving `erf` within 4e-8.
const ERF: &[f64] =
    &[0.12837912, -0.37612325, 0.11280175, -0.026711227, 0.004917484, -0.00056312163];
/// `normal_upper_tail(x) e^(x^2 / 2)` in powers of `x / (x + 3)` up to [`LIMIT`], within
/// `1.2e-7 (1 + x^2 / 4)`, which equals the error from rounding `x^2`.
const TAIL: &[f64] =
    &[0.5, -1.1968249, 1.053172, -0.2878435, -0.15015967, 0.023230836, 0.10458432, -0.04624458];
/// The tail underflows to 0 in `f32` above this value.
const LIMIT: f64 = 15.0;
/// The tail underflows to 0 in `f64` above this value.
const F64_LIMIT: f64 = 40.0;

/// Returns the probability that a standard normal variable exceeds `|x|`.
#[inline(always)]
fn normal_upper_tail<V: Vector>(x: V) -> V {
    let x = x.splat_f64(LIMIT).min(x.abs());
    evaluate_polynomial(x / (x + x.splat_f64(3.0)), TAIL) * exp(x * x * x.splat_f64(-0.5))
}

#[inline(always)]
pub(super) fn erf<V: Vector>(x: V) -> V {
    let one = x.splat_f64(1.0);
    let near = x.mul_add(evaluate_polynomial(x * x, ERF), x);
    let far = normal_upper_tail(x * x.splat_f64(SQRT_2)).mul_add(x.splat_f64(-2.0), one);
    V::select(x.abs().lt(one), near, apply_sign_bit(far, x))
}

#[inline(always)]
pub(super) fn gelu<V: Vector>(x: V) -> V {
    let tail = normal_upper_tail(x);
    x.splat_f64(-LIMIT).max(x) * V::select(x.lt(x.splat_f64(0.0)), tail, x.splat_f64(1.0) - tail)
}

pub(super) fn gelu_f64(x: f64) -> f64 {
    0.5 * libm::erfc(-x * FRAC_1_SQRT_2) * x.clamp(-F64_LIMIT, f64::INFINITY)
}
