//! The exact solution, by the Cole-Hopf transformation.

use std::f64::consts::PI;

use crate::VISCOSITY;

/// The number of x coordinates at each time in [`evaluation_grid`].
pub(crate) const X_POINT_COUNT: usize = 256;
const TIME_POINT_COUNT: usize = 100;

/// Returns the paper's points `(x, t)` in time-major order: x in [-1, 1] and t in [0, 0.99].
pub(crate) fn evaluation_grid() -> Vec<[f64; 2]> {
    let point = |i: usize| {
        [
            2.0 * (i % X_POINT_COUNT) as f64 / (X_POINT_COUNT - 1) as f64 - 1.0,
            (i / X_POINT_COUNT) as f64 / TIME_POINT_COUNT as f64,
        ]
    };
    (0..X_POINT_COUNT * TIME_POINT_COUNT).map(point).collect()
}

/// Computes `u` as a weighted mean of the initial values `-sin(π y)` at `y = x - sqrt(4 ν t) z`,
/// with weights `exp(-z² - cos(π y) / (2 π ν))`.
///
/// The cosine term has a range of 100, so for `|z| > 12` the weights are below `exp(-44)` of their
/// peak. The trapezoidal rule converges exponentially on such a smooth, decaying integrand.
pub(crate) fn exact_solution([x, t]: [f64; 2]) -> f64 {
    let (mut sum, mut weights) = (0.0, 0.0);
    for z in (-120..=120).map(|i| f64::from(i) / 10.0) {
        let (sin, cos) = (PI * (x - (4.0 * VISCOSITY * t).sqrt() * z)).sin_cos();
        let weight = (-z * z - cos / (2.0 * PI * VISCOSITY)).exp();
        sum -= sin * weight;
        weights += weight;
    }
    sum / weights
}
