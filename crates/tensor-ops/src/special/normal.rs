//! Tail functions of the normal distribution, and their inverse.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, PI};

/// `erfc` is a normal number up to this value. Above it, eight asymptotic terms are enough.
const ASYMPTOTIC_THRESHOLD: f64 = 26.0;

/// Returns `exp(x²) erfc(x)`.
pub(super) fn erfcx(x: f64) -> f64 {
    if x > ASYMPTOTIC_THRESHOLD {
        let step = -0.5 / (x * x);
        let series = (1..=8).rev().fold(1.0, |sum, k| 1.0 + sum * step * f64::from(2 * k - 1));
        return series * 0.5 * FRAC_2_SQRT_PI / x;
    }
    let x = x.clamp(-2.0 * ASYMPTOTIC_THRESHOLD, ASYMPTOTIC_THRESHOLD);
    // Compensates for the rounding error of `x * x`, which the exponential would amplify.
    let rounding_error = x.mul_add(x, -(x * x));
    (x * x).exp() * libm::erfc(x) * (1.0 + rounding_error)
}

/// Returns the logarithm of the standard normal CDF.
pub(super) fn log_ndtr(x: f64) -> f64 {
    match x > -1.0 {
        true => (-0.5 * libm::erfc(x * FRAC_1_SQRT_2)).ln_1p(),
        false => (0.5 * erfcx(-x * FRAC_1_SQRT_2)).ln() - 0.5 * x * x,
    }
}

/// Inverts `erf` with three Halley iterations, from Winitzki's estimate or the tangent at 0.
pub(super) fn erfinv(y: f64) -> f64 {
    const WINITZKI: f64 = 0.147;
    let (magnitude, is_central) = (y.abs(), y.abs() < 0.5);
    if magnitude == 1.0 {
        return y * f64::INFINITY;
    }
    let log = ((1.0 - magnitude) * (1.0 + magnitude)).ln();
    let half = 2.0 / (PI * WINITZKI) + 0.5 * log;
    let estimate = ((half * half - log / WINITZKI).sqrt() - half).sqrt();
    let step = |x: f64, _| {
        let excess =
            if is_central { libm::erf(x) - magnitude } else { (1.0 - magnitude) - libm::erfc(x) };
        let newton = excess / (FRAC_2_SQRT_PI * (-x * x).exp());
        x - newton / (1.0 + x * newton)
    };
    (0..3).fold(if is_central { magnitude / FRAC_2_SQRT_PI } else { estimate }, step).copysign(y)
}
