//! Norms, variance and standard deviation, without intermediate overflow or underflow.

use tensor_core::Position;
use tensor_ops::kernel::Formula;

use crate::error::ensure;
use crate::ir::{BitwiseEq, Op};
use crate::{Axes, Expr, keep};

/// Norms, variance and standard deviation. See [`Axes`] for how to specify axes.
impl Expr<'_> {
    /// Computes the variance with the divisor `count - correction`. Use 0 for a population and 1
    /// for a sample.
    #[track_caller]
    pub fn var(self, axes: impl Into<Axes>, correction: usize) -> Self {
        self.define_reduction("var", axes.into(), |axes| {
            self.with_f32_upcast(|x| Ok(Formula(x).variance(axes, correction).0))
        })
    }

    /// Computes the standard deviation, the square root of [`var`](Self::var). At 0 it has the
    /// derivatives of a [`norm`](Self::norm).
    #[track_caller]
    pub fn std(self, axes: impl Into<Axes>, correction: usize) -> Self {
        self.define_reduction("std", axes.into(), |axes| {
            let divisor = (self.count_elements_along(axes)? - correction).max(0);
            self.with_f32_upcast(|x| {
                // `norm` scales small values itself, and defines the derivatives at 0.
                let eps = Formula::<Self>::SCALE_DOWN_ONLY_EPS;
                let [centered, scale] = Formula(x).center_and_scale(axes, eps).map(|x| x.0);
                let norm = centered.norm(2.0, keep(&axes[..]));
                Ok(norm / x.graph.scalar(x.dtype()?, divisor).sqrt() / scale)
            })
        })
    }

    /// Computes the `p`-norm for a positive `p`; infinity gives the largest magnitude. It overflows
    /// or underflows only if its result does.
    ///
    /// At 0 its gradient is 0. Higher derivatives there are NaN, unless `p` is 1 or infinite:
    /// replace such vectors with [`select`](Self::select) before taking the norm.
    #[track_caller]
    pub fn norm(self, p: f64, axes: impl Into<Axes>) -> Self {
        self.define_reduction("norm", axes.into(), |axes| {
            ensure!(p > 0.0, "`p` must be positive, got {p}");
            let x = if self.is_complex() { self.abs() } else { self };
            x.require_float_dtype()?;
            match p {
                f64::INFINITY | 1.0 => Ok(Formula(x).norm(p, axes).0),
                _ => x.apply_op(Op::Norm { p: BitwiseEq(p), axes: axes.clone() }, &[]),
            }
        })
    }

    /// Divides by `max(norm, eps)`, with the `p`-norm along `axis`.
    #[track_caller]
    pub fn normalize(self, p: f64, axis: impl Position, eps: f64) -> Self {
        self.graph.define("normalize", || {
            ensure!(p > 0.0, "`p` must be positive, got {p}");
            let axes = [self.shape_and_axis(axis)?.1];
            self.with_f32_upcast(|x| Ok(Formula(x).normalize(p, &axes, eps).0))
        })
    }

    /// Computes the gradient of `norm`, the `p`-norm of `self`, with respect to `self`.
    pub(crate) fn compute_norm_gradient(self, p: f64, norm: Self) -> Self {
        let ratio = self.divide_by_norm(norm);
        match p {
            2.0 => ratio,
            ..1.0 => self.sign() * Formula(ratio).abs_pow(p - 1.0).0,
            _ => self.sign() * ratio.abs().pow(p - 1.0),
        }
    }

    /// Divides by a `norm` of `self`. The result is NaN if `norm` overflowed.
    pub(crate) fn divide_by_norm(self, norm: Self) -> Self {
        self / norm.equal(f64::INFINITY).select(f64::NAN, norm.replace_zero_norm())
    }

    /// Replaces a norm of 0 with the divisor 1, so that gradients at the origin are 0 and higher
    /// derivatives NaN.
    pub(crate) fn replace_zero_norm(self) -> Self {
        // The sqrt adds 0, but its infinite derivative keeps the second derivative from being 0.
        self.equal(0.0).select(1.0 + self.sqrt(), self)
    }
}
