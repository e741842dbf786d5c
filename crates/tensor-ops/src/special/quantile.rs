//! Quantile functions (inverse CDFs), which map uniform samples to other distributions.

use std::f64::consts::SQRT_2;

use super::incomplete::{compute_gamma_prefactor, compute_gamma_tails};
use super::normal::erfinv;

/// Far more iterations than Newton's method needs from any initial estimate.
const MAX_ITERATIONS: usize = 100;
/// Below this rate, the Poisson search starts at 0.
const SMALL_RATE_THRESHOLD: f64 = 30.0;
/// Above this rate, consecutive counts are close to indistinguishable in `f64`.
const LARGE_RATE_THRESHOLD: f64 = 1e15;

/// Returns the standard normal quantile of `probability`, clamped to a finite range.
fn approximate_normal_quantile(probability: f64) -> f64 {
    (SQRT_2 * erfinv(2.0 * probability - 1.0)).clamp(-8.3, 8.3)
}

/// Inverts the gamma CDF by Newton's method on the logarithms of `x` and of the smaller tail
/// probability, where the function is concave.
pub(super) fn gamma_quantile(a: f64, probability: f64) -> f64 {
    if !(a > 0.0 && a.is_finite() && (0.0..=1.0).contains(&probability)) {
        return f64::NAN;
    } else if probability == 1.0 {
        return f64::INFINITY;
    }
    let lower_bound = ((probability.ln() + libm::lgamma(a + 1.0)) / a).exp();
    if lower_bound < f64::MIN_POSITIVE {
        return lower_bound;
    }
    let wilson_hilferty = a
        * (1.0 - 1.0 / (9.0 * a) + approximate_normal_quantile(probability) / (3.0 * a.sqrt()))
            .powi(3);
    let mut x =
        if lower_bound.is_finite() { lower_bound.max(wilson_hilferty) } else { wilson_hilferty };
    for _ in 0..MAX_ITERATIONS {
        let tails = compute_gamma_tails(a, x);
        let (current, target, sign) = if probability < 0.5 {
            (tails.lower, probability, 1.0)
        } else {
            (tails.upper, 1.0 - probability, -1.0)
        };
        let newton = (target / current).ln() * current / compute_gamma_prefactor(a, x);
        // If the tail probability underflowed, the previous step overshot.
        let step = sign
            * if newton.is_finite() { newton.clamp(-1.0, 1.0) } else { (a + 1.0).sqrt().recip() };
        x *= step.exp();
        if step.abs() < 1e-8 / (a + 1.0).sqrt() + f64::EPSILON {
            break;
        }
    }
    x
}

/// Returns the smallest count at which the Poisson CDF reaches `probability`.
pub(super) fn poisson_quantile(rate: f64, probability: f64) -> f64 {
    if !(rate >= 0.0 && rate.is_finite() && (0.0..1.0).contains(&probability)) {
        return f64::NAN;
    }
    let (mut count, mut pmf, mut cdf) = (0.0, (-rate).exp(), (-rate).exp());
    if rate >= SMALL_RATE_THRESHOLD {
        // The Cornish-Fisher estimate is within a few counts of the result.
        let z = approximate_normal_quantile(probability);
        count = (rate + z * rate.sqrt() + (z * z - 1.0) / 6.0).round().max(0.0);
        if rate > LARGE_RATE_THRESHOLD {
            return count;
        }
        (pmf, cdf) = (
            compute_gamma_prefactor(count + 1.0, rate) / rate,
            compute_gamma_tails(count + 1.0, rate).upper,
        );
    }
    for _ in 0..2 * MAX_ITERATIONS {
        if cdf < probability && cdf + pmf > cdf {
            count += 1.0;
            pmf *= rate / count;
            cdf += pmf;
        } else if cdf - pmf >= probability && count > 0.0 && rate >= SMALL_RATE_THRESHOLD {
            cdf -= pmf;
            pmf *= count / rate;
            count -= 1.0;
        } else {
            break;
        }
    }
    count
}
