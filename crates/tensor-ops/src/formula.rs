//! The formulas of composite reductions, for both tensors and graphs.
//!
//! A graph records a formula as nodes, and a tensor op as one fused region. The formulas therefore
//! have no branches on values. They take f32 or f64, and keep reduced axes with size 1.

use std::ops;

use crate::op::{BinaryOp, CompareOp, ReduceOp, UnaryOp};

/// Magnitudes from the reciprocal of this bound up to it are not scaled. The squares, and the
/// powers in the first two derivatives of `rsqrt`, then stay in the range of f32.
const MAX_UNSCALED_MAGNITUDE: f64 = (1 << 20) as f64;

/// A symbolic tensor. Operands broadcast.
#[allow(missing_docs, reason = "each is the operation of its name")]
pub trait FormulaOperand: Copy {
    fn is_f64(self) -> bool;
    /// Returns a number in the dtype of `self`.
    fn create_literal(self, value: f64) -> Self;
    /// Returns the number of elements along `axes` minus `correction`, or 0 if that is negative.
    fn count_elements(self, axes: &[usize], correction: usize) -> Self;
    /// Returns the same value without a gradient.
    fn detach(self) -> Self;
    fn unary(self, op: UnaryOp) -> Self;
    fn binary(self, op: BinaryOp, other: Self) -> Self;
    fn compare(self, op: CompareOp, other: Self) -> Self;
    fn select(self, on_true: Self, on_false: Self) -> Self;
    fn reduce(self, op: ReduceOp, axes: &[usize]) -> Self;
}

/// Gives a [`FormulaOperand`] the formulas as methods.
#[derive(Clone, Copy, Debug)]
pub struct Formula<T>(pub T);

impl<T: FormulaOperand> Formula<T> {
    /// The `eps` with which [`center_and_scale`](Self::center_and_scale) leaves small values
    /// unscaled.
    pub const SCALE_DOWN_ONLY_EPS: f64 = 1.0;

    /// Computes `exp(x) / sum(exp(x))`.
    pub fn softmax(self, axes: &[usize]) -> Self {
        let weights = (self - self.max(axes).detach()).unary(UnaryOp::Exp);
        weights / weights.sum(axes)
    }

    /// Computes the logarithm of the softmax.
    pub fn log_softmax(self, axes: &[usize]) -> Self {
        let shifted = self - self.max(axes).detach();
        shifted - shifted.unary(UnaryOp::Exp).sum(axes).unary(UnaryOp::Log)
    }

    /// Computes `log(sum(exp(x)))`.
    pub fn logsumexp(self, axes: &[usize]) -> Self {
        let max = self.max(axes).detach();
        let max = max.abs().compare(CompareOp::Lt, f64::INFINITY).select(max, max.literal(0.0));
        (self - max).unary(UnaryOp::Exp).sum(axes).unary(UnaryOp::Log) + max
    }

    /// Computes the variance with the divisor `count - correction`.
    pub fn variance(self, axes: &[usize], correction: usize) -> Self {
        // If the squares of small values underflow, so does the variance.
        let [scaled, scale] =
            self.compute_scaled_variance(axes, correction, Self::SCALE_DOWN_ONLY_EPS);
        scaled / scale / scale
    }

    /// Computes the square root of the variance, even if that overflows or underflows.
    pub fn std(self, axes: &[usize], correction: usize) -> Self {
        let [scaled, scale] = self.compute_scaled_variance(axes, correction, 0.0);
        scaled.unary(UnaryOp::Sqrt) / scale
    }

    /// Computes the `p`-norm, for a positive `p`.
    pub fn norm(self, p: f64, axes: &[usize]) -> Self {
        match p {
            f64::INFINITY => self.abs().max(axes).maximum(0.0),
            1.0 => self.abs().sum(axes),
            _ => {
                let scale = self.compute_norm_scale(p, axes);
                (self / scale).abs_pow(p).sum(axes).nth_root(p) * scale
            }
        }
    }

    /// Divides by `max(norm, eps)`.
    pub fn normalize(self, p: f64, axes: &[usize], eps: f64) -> Self {
        if p == f64::INFINITY {
            return self / self.norm(p, axes).maximum(eps);
        }
        // Below `eps` the divisor is constant, so every derivative at 0 exists.
        let scale = self.compute_norm_scale(p, axes);
        let scaled = self / scale;
        let norm = scaled.abs_pow(p).sum(axes).apply_except_at_zero(|total| total.nth_root(p));
        scaled / norm.binary(BinaryOp::Max, scale.literal(eps) / scale)
    }

    /// Returns `(self - mean) * scale` and `scale`, for a variance that `eps` is added to. The
    /// scale is exactly 1 for ordinary magnitudes.
    pub fn center_and_scale(self, axes: &[usize], eps: f64) -> [Self; 2] {
        let detached = self.detach();
        let (min, max) = (Self(detached.0.reduce(ReduceOp::Min, axes)), detached.max(axes));
        let scale = (max - min).compute_scale_for_safe_squaring(eps);
        // Subtracting the point of `min..=max` nearest to 0 cannot overflow, and removes a large
        // common offset, whose rounding error in the mean would inflate the variance.
        let shifted = (self - min.maximum(0.0).binary(BinaryOp::Min, max)) * scale;
        [shifted - shifted.sum(axes) / Self(self.0.count_elements(axes, 0)), scale]
    }

    /// Returns the factor that brings this magnitude into the range where squares are safe. Squares
    /// that are negligible beside `eps` may still underflow.
    pub fn compute_scale_for_safe_squaring(self, eps: f64) -> Self {
        let (smallest, largest) = match self.0.is_f64() {
            true => (f64::MIN_POSITIVE, f64::MAX),
            false => (f32::MIN_POSITIVE.into(), f32::MAX.into()),
        };
        let (lower, upper) = (MAX_UNSCALED_MAGNITUDE.recip(), MAX_UNSCALED_MAGNITUDE);
        if eps.sqrt() >= lower {
            let magnitude = self.maximum(upper).minimum(largest);
            return self.literal(upper) / magnitude;
        }
        let magnitude = self.maximum(eps.sqrt().max(smallest)).minimum(largest);
        magnitude.maximum(lower).minimum(upper) / magnitude
    }

    /// Returns a divisor that keeps the sum of `p`-th powers over `axes` in range: the largest
    /// magnitude if scaling is needed, and otherwise 1, which adds no rounding. It has no gradient.
    pub fn compute_norm_scale(self, p: f64, axes: &[usize]) -> Self {
        let max_power: f64 = if self.0.is_f64() { 1e250 } else { 1e25 };
        let (max_abs, max_magnitude) = (self.abs().max(axes).detach(), max_power.powf(p.recip()));
        let is_between = |low: f64, high: f64| {
            let is_above = max_abs.compare(CompareOp::Gt, low);
            is_above.binary(BinaryOp::And, max_abs.compare(CompareOp::Lt, high))
        };
        is_between(0.0, max_magnitude.recip())
            .binary(BinaryOp::Or, is_between(max_magnitude, f64::INFINITY))
            .select(max_abs, self.literal(1.0))
    }

    /// Computes `|x|^p`. For `p < 1`, the value and the derivative at 0 are 0.
    pub fn abs_pow(self, p: f64) -> Self {
        let raise = |x: Self| x.binary(BinaryOp::Pow, x.literal(p));
        match p {
            2.0 => self.unary(UnaryOp::Square),
            ..1.0 => self.abs().apply_except_at_zero(raise),
            _ => raise(self.abs()),
        }
    }

    /// Returns the variance of the scaled values, and the scale.
    fn compute_scaled_variance(self, axes: &[usize], correction: usize, eps: f64) -> [Self; 2] {
        let [centered, scale] = self.center_and_scale(axes, eps);
        let total = centered.unary(UnaryOp::Square).sum(axes);
        [total / Self(self.0.count_elements(axes, correction)), scale]
    }

    /// Applies `function`, whose derivative at 0 is infinite, but returns 0 with derivative 0
    /// there.
    fn apply_except_at_zero(self, function: impl FnOnce(Self) -> Self) -> Self {
        let is_zero = self.compare(CompareOp::Eq, 0.0);
        is_zero.select(self.literal(0.0), function(is_zero.select(self.literal(1.0), self)))
    }

    fn nth_root(self, p: f64) -> Self {
        match p {
            2.0 => self.unary(UnaryOp::Sqrt),
            _ => self.binary(BinaryOp::Pow, self.literal(p.recip())),
        }
    }
}

/// Shorthands for the methods of the operand.
impl<T: FormulaOperand> Formula<T> {
    fn literal(self, value: f64) -> Self {
        Self(self.0.create_literal(value))
    }

    fn detach(self) -> Self {
        Self(self.0.detach())
    }

    fn unary(self, op: UnaryOp) -> Self {
        Self(self.0.unary(op))
    }

    fn binary(self, op: BinaryOp, other: Self) -> Self {
        Self(self.0.binary(op, other.0))
    }

    fn compare(self, op: CompareOp, bound: f64) -> Self {
        Self(self.0.compare(op, self.0.create_literal(bound)))
    }

    fn select(self, on_true: Self, on_false: Self) -> Self {
        Self(self.0.select(on_true.0, on_false.0))
    }

    fn abs(self) -> Self {
        self.unary(UnaryOp::Abs)
    }

    fn minimum(self, bound: f64) -> Self {
        self.binary(BinaryOp::Min, self.literal(bound))
    }

    fn maximum(self, bound: f64) -> Self {
        self.binary(BinaryOp::Max, self.literal(bound))
    }

    fn max(self, axes: &[usize]) -> Self {
        Self(self.0.reduce(ReduceOp::Max, axes))
    }

    fn sum(self, axes: &[usize]) -> Self {
        Self(self.0.reduce(ReduceOp::Sum, axes))
    }
}

macro_rules! impl_operators {
    ($($op:ident $method:ident),*) => {$(
        impl<T: FormulaOperand> ops::$op for Formula<T> {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                self.binary(BinaryOp::$op, other)
            }
        }
    )*};
}

impl_operators!(Add add, Sub sub, Mul mul, Div div);
