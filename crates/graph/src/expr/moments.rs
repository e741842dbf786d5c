//! Means, variances and the normalizations that divide by them.
//!
//! Values are multiplied by a scale before they are squared. It is exactly 1 for ordinary
//! magnitudes, and comes from reductions that need no additional pass over memory.

use tensor_ops::kernel::Formula;

use crate::{Axes, Expr, keep};

/// The statistics of a batch norm. All but `shifted` keep the reduced axes with size 1.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub struct BatchStatistics<'g> {
    /// The input minus an estimate of `mean`.
    pub shifted: Expr<'g>,
    /// The mean of `shifted`.
    pub offset: Expr<'g>,
    /// The mean.
    pub mean: Expr<'g>,
    /// The population variance.
    pub variance: Expr<'g>,
    /// `1 / sqrt(variance + eps)`, which is accurate even if `variance` overflows.
    pub inverse_std: Expr<'g>,
}

impl<'g> Expr<'g> {
    /// Returns `self / rms` and `1 / rms`, where `rms` is `sqrt(mean(self²) + eps)` over `axes`.
    /// `self` must be f32 or f64.
    #[doc(hidden)]
    pub fn divide_by_rms(self, axes: &[usize], eps: f64) -> [Self; 2] {
        let scale = self.stop_gradient().max_abs(keep(axes)).compute_scale_for_safe_squaring(eps);
        (self * scale).divide_scaled_by_rms(scale, keep(axes), eps)
    }

    /// Returns `(self - mean) / std` and `1 / std` along the last axis, where `std` is
    /// `sqrt(variance + eps)`: the result of `Op::Normalize`, and a factor of its gradient.
    pub(crate) fn decompose_standardize(self, eps: f64) -> [Self; 2] {
        let last_axis = self.rank().map_or(0, |rank| rank.saturating_sub(1));
        let [centered, scale] = Formula(self).center_and_scale(&[last_axis], eps).map(|x| x.0);
        centered.divide_scaled_by_rms(scale, keep(-1), eps)
    }

    /// Computes the statistics over `axes` in two passes. `self` must be f32 or f64.
    #[doc(hidden)]
    pub fn compute_batch_statistics(self, axes: &[usize], eps: f64) -> BatchStatistics<'g> {
        // Unlike a maximum, a sum over the batch can be fused with the op that produces `self`.
        let detached = self.stop_gradient();
        let [center, magnitude] = [detached, detached.abs()].map(|x| x.mean(keep(axes)));
        // A power of 2 adds no rounding error, so equal values keep a variance of 0.
        let exponent = magnitude.compute_scale_for_safe_squaring(eps).log2().floor();
        let scale = exponent.full_like(2.0).pow(exponent);
        // Both moments, and their gradients, take one pass about the fixed center. The first moment
        // is the center's rounding error, which would otherwise inflate the variance.
        let scaled = (self - center) * scale;
        let [first, second] = [scaled, scaled.square()].map(|x| x.mean(keep(axes)));
        let variance = second - first.square();
        let (variance, offset) = (variance.less(0.0).select(0.0, variance), first / scale);
        // Equal values need no scale, and the scaled `eps` could underflow.
        let eps_scale = (variance.equal(0.0) & scale.less(1.0)).select(1.0, scale);
        BatchStatistics {
            inverse_std: (variance + eps_scale * eps * eps_scale).rsqrt() * eps_scale,
            mean: center + offset,
            variance: variance / scale / scale,
            shifted: self - center,
            offset,
        }
    }

    /// Like [`divide_by_rms`](Self::divide_by_rms), for values that were multiplied by `scale`.
    fn divide_scaled_by_rms(self, scale: Self, kept: Axes, eps: f64) -> [Self; 2] {
        let inverse_rms = (self.square().mean(kept) + scale * eps * scale).rsqrt();
        [self * inverse_rms, inverse_rms * scale]
    }

    fn compute_scale_for_safe_squaring(self, eps: f64) -> Self {
        Formula(self).compute_scale_for_safe_squaring(eps).0
    }
}
