//! The regularized incomplete gamma functions.

use std::f64::consts::TAU;

use super::gamma::{BERNOULLI, polygamma};

/// From this shape parameter up, Stirling's series is accurate to rounding error.
const STIRLING_THRESHOLD: f64 = 15.0;
/// From this shape parameter up, the series needs thousands of terms; Temme's expansion needs two.
const TEMME_THRESHOLD: f64 = 1e6;
/// Below this shape parameter, `1 - lower` would lose the upper tail to cancellation.
const SMALL_SHAPE_THRESHOLD: f64 = 0.01;
/// The derivative at this shape parameter equals its limit at 0, to rounding error.
const NEGLIGIBLE_SHAPE: f64 = 1e-30;

/// The probability mass of a gamma distribution below and above a point.
pub(super) struct TailProbabilities {
    pub(super) lower: f64,
    pub(super) upper: f64,
    /// The derivative of `lower` with respect to the shape parameter.
    pub(super) derivative: f64,
}

impl TailProbabilities {
    fn from_lower(lower: f64, derivative: f64) -> Self {
        Self { lower, upper: 1.0 - lower, derivative }
    }
}

pub(super) fn compute_gamma_tails(a: f64, x: f64) -> TailProbabilities {
    let is_lower_limit = x == 0.0 || a == f64::INFINITY;
    let is_upper_limit = a == 0.0 || x == f64::INFINITY;
    match (is_lower_limit, is_upper_limit) {
        _ if !(a >= 0.0 && x >= 0.0) => TailProbabilities::from_lower(f64::NAN, f64::NAN),
        (true, true) => TailProbabilities::from_lower(f64::NAN, f64::NAN),
        (true, false) => TailProbabilities::from_lower(0.0, 0.0),
        (false, true) if x.is_finite() => {
            TailProbabilities::from_lower(1.0, compute_gamma_tails(NEGLIGIBLE_SHAPE, x).derivative)
        }
        (false, true) => TailProbabilities::from_lower(1.0, 0.0),
        _ if a >= TEMME_THRESHOLD => evaluate_temme_expansion(a, x),
        _ if x < a + 1.0 => evaluate_power_series(a, x),
        _ => evaluate_continued_fraction(a, x),
    }
}

/// Returns `x / a - 1 - ln(x / a)`, without cancellation for `x` near `a`.
fn compute_log_deviation(a: f64, x: f64) -> f64 {
    let excess = (x - a) / a;
    if excess.abs() > 0.25 {
        return excess - (x / a).ln();
    }
    excess * excess * (2..28).rev().fold(0.0, |sum, k| f64::from(k).recip() - excess * sum)
}

/// Returns `x^a e^-x / Γ(a)`, the density of the logarithm of a gamma variable.
pub(super) fn compute_gamma_prefactor(a: f64, x: f64) -> f64 {
    let log = if a < STIRLING_THRESHOLD {
        a * x.ln() - x - libm::lgamma(a)
    } else {
        let term = |(b, k): (&f64, i32)| b / (f64::from(k * (k - 1)) * a.powi(k - 1));
        let stirling: f64 = BERNOULLI.iter().zip((2..).step_by(2)).map(term).sum();
        0.5 * (a / TAU).ln() - a * compute_log_deviation(a, x) - stirling
    };
    log.exp()
}

fn evaluate_power_series(a: f64, x: f64) -> TailProbabilities {
    let prefactor = compute_gamma_prefactor(a, x) / a;
    let log_derivative = x.ln() - polygamma(0.0, a + 1.0);
    let (mut last, mut term, mut harmonic) = (a, 1.0, 0.0);
    let (mut sum, mut harmonic_sum) = (1.0, 0.0);
    while term > 0.01 * f64::EPSILON * sum {
        last += 1.0;
        (term, harmonic) = (term * x / last, harmonic + last.recip());
        (sum, harmonic_sum) = (sum + term, harmonic_sum + term * harmonic);
    }
    let derivative = prefactor * (log_derivative * sum - harmonic_sum);
    if a < SMALL_SHAPE_THRESHOLD {
        let upper = compute_small_shape_upper_tail(a, x);
        return TailProbabilities { lower: 1.0 - upper, upper, derivative };
    }
    TailProbabilities::from_lower((prefactor * sum).min(1.0), derivative)
}

/// Returns the upper tail for `a < SMALL_SHAPE_THRESHOLD` and `x < a + 1`, by DLMF 8.7.3.
fn compute_small_shape_upper_tail(a: f64, x: f64) -> f64 {
    // The Taylor series of `ln Γ(1 + a)`, because `1 + a` would round `a`.
    let log_gamma =
        (1..=8).rev().map(f64::from).fold(0.0, |sum, k| (sum + polygamma(k - 1.0, 1.0)) * a / k);
    let series = (1..=20).rev().map(f64::from).fold(0.0, |sum, k| (sum + (a + k).recip()) * -x / k);
    let log_leading_term = a * x.ln() - log_gamma;
    -log_leading_term.exp_m1() - log_leading_term.exp() * a * series
}

/// Evaluates Legendre's continued fraction bottom-up, and its derivative with respect to `a`.
fn evaluate_continued_fraction(a: f64, x: f64) -> TailProbabilities {
    let (prefactor, log_derivative) = (compute_gamma_prefactor(a, x), x.ln() - polygamma(0.0, a));
    let depth = (20.0 + 100.0 / x + 6.0 * a.sqrt()) as u32;
    let (mut value, mut derivative) = (x + 2.0 * f64::from(depth) + 1.0 - a, -1.0);
    for k in (1..=depth).rev().map(f64::from) {
        let quotient = k * (a - k) / value;
        (value, derivative) =
            (x + 2.0 * k - 1.0 - a + quotient, (k - quotient * derivative) / value - 1.0);
    }
    let upper = prefactor / value;
    TailProbabilities {
        lower: 1.0 - upper,
        upper,
        derivative: -upper * (log_derivative - derivative / value),
    }
}

fn evaluate_temme_expansion(a: f64, x: f64) -> TailProbabilities {
    let (excess, deviation) = ((x - a) / a, compute_log_deviation(a, x));
    // Beyond this clamp `weight` is 0, so the polynomials only have to stay finite.
    let eta = (2.0 * deviation).sqrt().min(1.0).copysign(excess);
    let weight = (-a * deviation).exp() / (TAU * a).sqrt();
    let first =
        [-1.0 / 3.0, 1.0 / 12.0, -2.0 / 135.0, 1.0 / 864.0, 1.0 / 2835.0, -139.0 / 777_600.0];
    let first = first.iter().rev().fold(0.0, |sum, coefficient| sum * eta + coefficient);
    let correction = weight * (first - (1.0 / 540.0 + eta / 288.0) / a);
    let z = eta * (0.5 * a).sqrt();
    let log_ratio = if excess == 0.0 || weight == 0.0 { 1.0 } else { excess.ln_1p() / excess };
    TailProbabilities {
        lower: 0.5 * libm::erfc(-z) - correction,
        upper: 0.5 * libm::erfc(z) + correction,
        derivative: -weight * (log_ratio + 1.0 / (12.0 * a)),
    }
}
