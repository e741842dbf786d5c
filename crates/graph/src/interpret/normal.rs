//! Normal samples from pairs of uniform samples, by the Box-Muller transform.
//!
//! The system's `ln` and `sin_cos` define the values, so that saved runs resume bit-identically.
//! For dtypes narrower than f64, a vectorizable approximation nearly always determines the rounded
//! value.

use std::f64::consts::{FRAC_PI_2, LN_2, TAU};

use tensor_core::{DType, Element, Scalar};

/// The number of pairs that are approximated together.
const PAIRS_PER_CHUNK: usize = 32;
/// A bound well above the approximation error, relative to the radius.
const ERROR_MARGIN: f64 = 1e-12;

/// Fills `block` with normal samples. `uniforms(i)` returns the two uniform samples for pair `i`.
#[inline(always)]
pub(super) fn fill_normal<T: Element>(uniforms: impl Fn(usize) -> [f64; 2], block: &mut [T]) {
    let rounded = |x: f64| Scalar::from(x).to::<T>();
    let mut estimates = [[0.0; PAIRS_PER_CHUNK]; 3];
    for (chunk, first) in block.chunks_mut(2 * PAIRS_PER_CHUNK).zip((0..).step_by(PAIRS_PER_CHUNK))
    {
        let [radii, sines, cosines] = &mut estimates;
        for i in 0..if T::DTYPE == DType::F64 { 0 } else { PAIRS_PER_CHUNK } {
            [radii[i], sines[i], cosines[i]] = approximate_radius_sin_cos(uniforms(first + i));
        }
        for (i, pair) in chunk.chunks_mut(2).enumerate() {
            let [low, high] = [-ERROR_MARGIN, ERROR_MARGIN].map(|offset| {
                [sines[i], cosines[i]].map(|side| rounded(radii[i] * (side + offset)))
            });
            let is_rounding_certain =
                T::DTYPE != DType::F64 && low == high && !low.contains(&T::default());
            let samples = if is_rounding_certain {
                low
            } else {
                compute_box_muller_pair(uniforms(first + i)).map(rounded)
            };
            pair.iter_mut().zip(samples).for_each(|(slot, side)| *slot = side);
        }
    }
}

fn compute_box_muller_pair([u1, u2]: [f64; 2]) -> [f64; 2] {
    let (radius, (sine, cosine)) = ((-2.0 * (1.0 - u1).ln()).sqrt(), (TAU * u2).sin_cos());
    [radius * sine, radius * cosine]
}

/// Approximates the radius, the sine and the cosine, without branches or calls.
#[inline(always)]
fn approximate_radius_sin_cos([u1, u2]: [f64; 2]) -> [f64; 3] {
    /// Adding this rounds to an integer, which ends up in the low mantissa bits.
    const ROUNDER: f64 = (1_u64 << 52) as f64;

    // 1 - u1 = 2^k m, with m within a factor sqrt(2) of 1.
    let biased = ((1.0 - u1) * std::f64::consts::SQRT_2).to_bits() >> 52;
    let k = f64::from_bits(biased | ROUNDER.to_bits()) - (ROUNDER + 1023.0);
    let m = (1.0 - u1) * f64::from_bits((2046 - biased) << 52);
    let s = (m - 1.0) / (m + 1.0);
    let atanh = s * (0..9).rev().fold(0.0, |sum, n| sum * (s * s) + 1.0 / f64::from(2 * n + 1));

    let quarters = 4.0 * u2 + ROUNDER;
    let angle = (4.0 * u2 - (quarters - ROUNDER)) * FRAC_PI_2;
    let series = |odd: i32| {
        let ratio = |n: i32| 1.0 / f64::from((2 * n + odd) * (2 * n + odd - 1));
        (1..8).rev().fold(1.0, |sum, n| 1.0 - sum * (angle * angle * ratio(n)))
    };
    let (sine, cosine, quarters) = (angle * series(1), series(0), quarters.to_bits());
    let (sine, cosine) = if quarters & 1 == 1 { (cosine, -sine) } else { (sine, cosine) };
    let sign = if quarters & 2 == 2 { -1.0 } else { 1.0 };
    [(-2.0 * (k * LN_2 + 2.0 * atanh)).sqrt(), sign * sine, sign * cosine]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn box_muller_approximation_error_is_below_margin() {
        let mut rng = tensor_core::Rng::seeded(0);
        let edges =
            [[1e-16, 0.0], [1.0 - 1e-16, 0.125], [0.5, 1.0 - 1e-16], [1.0 - 0.5_f64.sqrt(), 0.875]];
        for uniforms in (0..20_000).map(|_| [rng.uniform(), rng.uniform()]).chain(edges) {
            let ([radius, sine, cosine], [y, x]) =
                (approximate_radius_sin_cos(uniforms), compute_box_muller_pair(uniforms));
            let error = (radius * sine - y).hypot(radius * cosine - x);
            assert!(
                error <= 0.05 * ERROR_MARGIN * radius,
                "error {error} for {uniforms:?} exceeds 5% of the margin"
            );
        }
    }
}
