//! Ordinary and modified Bessel functions of the first kind, of integer order.

use std::f64::consts::TAU;

/// Up to this order, the asymptotic series takes over before the power series overflows.
const MAX_ORDER: f64 = 32.0;

/// The recurrence takes time proportional to the order, so that is limited.
const MAX_ORDINARY_ORDER: f64 = 1e6;

pub(super) fn bessel_j(order: f64, x: f64) -> f64 {
    let is_valid = order.abs() <= MAX_ORDINARY_ORDER && order.fract() == 0.0;
    if is_valid { libm::jn(order as i32, x) } else { f64::NAN }
}

pub(super) fn bessel_i(order: f64, x: f64) -> f64 {
    // Multiplies by `exp(|x| / 2)` twice, because `exp(|x|)` overflows before the result does.
    let half_exponential = (0.5 * x.abs()).exp();
    let scaled = bessel_i_scaled(order, x);
    if x.is_infinite() && scaled == 0.0 {
        half_exponential.copysign(scaled)
    } else {
        scaled * half_exponential * half_exponential
    }
}

/// Returns [`bessel_i`] times `exp(-|x|)`.
pub(super) fn bessel_i_scaled(order: f64, x: f64) -> f64 {
    let (n, abs_x) = (order.abs(), x.abs());
    if n > MAX_ORDER || n.fract() != 0.0 || x.is_nan() {
        return f64::NAN;
    }
    let magnitude = if abs_x < 20.0 + 0.5 * n * n {
        let first: f64 = (1..=n as u32).map(|k| 0.5 * abs_x / f64::from(k)).product();
        first * sum_ratio_series(|k| 0.25 * abs_x * abs_x / (k * (k + n))) * (-abs_x).exp()
    } else {
        sum_ratio_series(|k| ((2.0 * k - 1.0).powi(2) - 4.0 * n * n) / (8.0 * k * abs_x))
            / TAU.sqrt()
            / abs_x.sqrt()
    };
    if n % 2.0 == 1.0 { magnitude.copysign(x) } else { magnitude }
}

/// Sums a series to convergence. Term 0 is 1, and term `k` is `ratio(k)` times the previous one.
fn sum_ratio_series(ratio: impl Fn(f64) -> f64) -> f64 {
    let (mut term, mut sum, mut k) = (1.0_f64, 1.0, 1.0);
    while term.abs() > 0.25 * f64::EPSILON * sum {
        term *= ratio(k);
        (sum, k) = (sum + term, k + 1.0);
    }
    sum
}
