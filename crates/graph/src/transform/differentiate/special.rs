//! Derivatives of special functions whose textbook formulas cancel. Operands are f64.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, SQRT_2, TAU};

use crate::Expr;
use crate::ir::BinaryOp;

/// Above this argument, [`CONTINUED_FRACTION_DEPTH`] levels give `erfcx` to rounding error.
const CONTINUED_FRACTION_THRESHOLD: f64 = 8.0;
const CONTINUED_FRACTION_DEPTH: u32 = 14;
/// Above this argument, [`BESSEL_TERM_COUNT`] asymptotic terms give a Bessel function of low order
/// to rounding error.
const BESSEL_ASYMPTOTIC_THRESHOLD: f64 = 500.0;
const BESSEL_TERM_COUNT: u32 = 8;
/// Above this shape parameter, two terms of Stirling's series are accurate to rounding error.
const STIRLING_THRESHOLD: f64 = 1e3;

pub(super) fn compute_erfcx_derivative(x: Expr<'_>) -> Expr<'_> {
    let is_large = x.greater(CONTINUED_FRACTION_THRESHOLD);
    let (small, large) =
        (is_large.select(0.0, x), is_large.select(x, CONTINUED_FRACTION_THRESHOLD));
    let tail = compute_continued_fraction_tail(large);
    is_large.select(
        -tail / (large + tail) * FRAC_2_SQRT_PI,
        2.0 * small * small.erfcx() - FRAC_2_SQRT_PI,
    )
}

/// Computes the ratio of the standard normal PDF to its CDF.
pub(super) fn compute_log_ndtr_derivative(x: Expr<'_>) -> Expr<'_> {
    let z = x * -FRAC_1_SQRT_2;
    let (is_left, is_far_left) = (x.less(0.0), z.greater(CONTINUED_FRACTION_THRESHOLD));
    let far_z = is_far_left.select(z, CONTINUED_FRACTION_THRESHOLD);
    let far_left = SQRT_2 * (far_z + compute_continued_fraction_tail(far_z));
    let left = 2.0 / (is_left & !is_far_left).select(z, 0.0).erfcx();
    let right_x = is_left.select(0.0, x);
    let right = (right_x.square() * -0.5 - right_x.log_ndtr()).exp();
    is_far_left.select(far_left, is_left.select(left, right) / TAU.sqrt())
}

/// Returns `t` such that `erfcx(x) = 1 / (√π (x + t))`, by Laplace's continued fraction.
fn compute_continued_fraction_tail(x: Expr<'_>) -> Expr<'_> {
    let levels = (1..=CONTINUED_FRACTION_DEPTH).rev().map(f64::from);
    levels.fold(x.zeros_like(), |tail, level| 0.5 * level / (x + tail))
}

/// Computes the derivative of `BinaryOp::BesselIScaled` with respect to `x`.
pub(super) fn compute_scaled_bessel_derivative<'g>(order: Expr<'g>, x: Expr<'g>) -> Expr<'g> {
    let evaluate = |order: Expr<'g>| order.apply_binary(BinaryOp::BesselIScaled, x);
    let by_recurrence =
        0.5 * (evaluate(order - 1.0) + evaluate(order + 1.0)) - x.sign() * evaluate(order);

    // Differentiates Hankel's expansion term by term.
    let is_large = x.abs().greater(BESSEL_ASYMPTOTIC_THRESHOLD);
    let magnitude = is_large.select(x.abs(), BESSEL_ASYMPTOTIC_THRESHOLD);
    let series = (1..=BESSEL_TERM_COUNT).rev().map(f64::from).fold(x.zeros_like(), |sum, k| {
        let ratio = ((2.0 * k - 1.0).powi(2) - 4.0 * order * order) / (8.0 * k);
        (sum + (k + 0.5)) * ratio / magnitude
    });
    let sign = (x.less(0.0) & order.modulo(2.0).equal(0.0)).select(1.0, x.full_like(-1.0));
    let asymptotic = sign * (series + 0.5) / magnitude / magnitude.sqrt() / TAU.sqrt();
    is_large.select(asymptotic, by_recurrence)
}

/// Computes the PDF of the distribution `Gamma(shape, 1)` at `x`.
pub(super) fn compute_gamma_density<'g>(shape: Expr<'g>, x: Expr<'g>) -> Expr<'g> {
    let is_large = shape.greater(STIRLING_THRESHOLD);
    let direct = (shape - 1.0).xlogy(x) - x - shape.lgamma();
    // Stirling's series cancels the terms of size `a ln a` analytically.
    let [a, x] = [shape, x].map(|value| is_large.select(value, STIRLING_THRESHOLD));
    let correction = (1.0 - a.recip().square() / 30.0) / (12.0 * a);
    let stirling = (a - 1.0) * ((x - a) / a).log1p() - (x - a) - 0.5 * (TAU * a).log() - correction;
    is_large.select(stirling, direct).exp()
}
