//! Reductions, cumulative ops and sorting.

use tensor_core::{DType, Position};
use tensor_ops::kernel::Formula;

use super::handle::format_axis_error;
use crate::ir::{AxisList, Op, ReduceOp};
use crate::{Axes, Dim, Dims, Expr, Result};

macro_rules! reductions {
    ($($method:ident $op:ident $doc:literal)*) => {$(
        #[doc = $doc]
        #[track_caller]
        pub fn $method(self, axes: impl Into<Axes>) -> Self {
            self.define_reduction(stringify!($method), axes.into(), |axes| {
                self.promote_for_reduction(ReduceOp::$op)?.apply_reduce(ReduceOp::$op, axes)
            })
        }
    )*};
}

/// Reductions. See [`Axes`] for how to specify axes.
impl<'g> Expr<'g> {
    reductions! {
        sum Sum "Computes the sum over `axes`. Bools and integers are \
            [promoted](DType::sum_dtype) to 64 bits."
        prod Prod "Computes the product over `axes`, in the dtype of a [`sum`](Self::sum)."
        min Min "Computes the minimum over `axes`. NaN propagates, and ties split the gradient. An \
            empty reduction gives the dtype's maximum."
        max Max "Computes the maximum over `axes`. NaN propagates, and ties split the gradient. An \
            empty reduction gives the dtype's minimum."
    }

    /// Returns the largest magnitude.
    #[track_caller]
    pub fn max_abs(self, axes: impl Into<Axes>) -> Self {
        self.abs().max(axes)
    }

    /// Returns whether all elements are true or non-zero.
    #[track_caller]
    pub fn all(self, axes: impl Into<Axes>) -> Self {
        self.cast(DType::Bool).min(axes)
    }

    /// Returns whether any element is true or non-zero.
    #[track_caller]
    pub fn any(self, axes: impl Into<Axes>) -> Self {
        self.cast(DType::Bool).max(axes)
    }

    /// Computes the mean over `axes`.
    #[track_caller]
    pub fn mean(self, axes: impl Into<Axes>) -> Self {
        self.define_reduction("mean", axes.into(), |axes| {
            if self.is_complex() {
                return Ok(
                    self.apply_reduce(ReduceOp::Sum, axes)? / self.count_elements_along(axes)?
                );
            }
            self.with_f32_upcast(|x| {
                Ok(x.apply_reduce(ReduceOp::Sum, axes)? / x.count_elements_along(axes)?)
            })
        })
    }

    /// Computes `log(sum(exp(x)))` over `axes`, without overflow.
    #[track_caller]
    pub fn logsumexp(self, axes: impl Into<Axes>) -> Self {
        self.define_reduction("logsumexp", axes.into(), |axes| {
            self.with_f32_upcast(|x| Ok(Formula(x).logsumexp(axes).0))
        })
    }

    /// Returns the i64 index of the first minimum or NaN. Multiple `axes` are flattened row-major.
    #[track_caller]
    pub fn argmin(self, axes: impl Into<Axes>) -> Self {
        self.define_reduction("argmin", axes.into(), |axes| self.arg_reduce(ReduceOp::Min, axes))
    }

    /// Returns the i64 index of the first maximum or NaN. Multiple `axes` are flattened row-major.
    #[track_caller]
    pub fn argmax(self, axes: impl Into<Axes>) -> Self {
        self.define_reduction("argmax", axes.into(), |axes| self.arg_reduce(ReduceOp::Max, axes))
    }

    /// Computes the cumulative sum along `axis`, in the dtype of a [`sum`](Self::sum).
    #[track_caller]
    pub fn cumsum(self, axis: impl Position) -> Self {
        self.graph.define("cumsum", || self.cumulative_reduce(ReduceOp::Sum, axis))
    }

    /// Computes the cumulative product along `axis`, in the dtype of a [`sum`](Self::sum).
    #[track_caller]
    pub fn cumprod(self, axis: impl Position) -> Self {
        self.graph.define("cumprod", || self.cumulative_reduce(ReduceOp::Prod, axis))
    }

    /// Computes the cumulative minimum along `axis`. NaN propagates.
    #[track_caller]
    pub fn cummin(self, axis: impl Position) -> Self {
        self.graph.define("cummin", || self.cumulative_reduce(ReduceOp::Min, axis))
    }

    /// Computes the cumulative maximum along `axis`. NaN propagates.
    #[track_caller]
    pub fn cummax(self, axis: impl Position) -> Self {
        self.graph.define("cummax", || self.cumulative_reduce(ReduceOp::Max, axis))
    }

    /// Returns the indices that sort `axis` in ascending order. The sort is stable, and NaN is
    /// largest.
    #[track_caller]
    pub fn argsort(self, axis: impl Position) -> Self {
        self.argsort_with_order(axis, false)
    }

    /// Returns the indices that sort `axis` in descending order. The sort is stable.
    #[track_caller]
    pub fn argsort_descending(self, axis: impl Position) -> Self {
        self.argsort_with_order(axis, true)
    }

    /// Sorts `axis` in ascending order.
    #[track_caller]
    pub fn sort(self, axis: impl Position) -> Self {
        self.gather(axis, self.argsort(axis))
    }

    /// Sorts `axis` in descending order.
    #[track_caller]
    pub fn sort_descending(self, axis: impl Position) -> Self {
        self.gather(axis, self.argsort_descending(axis))
    }

    /// Returns the `k` largest elements along `axis` in descending order, and their indices.
    #[track_caller]
    #[doc(alias = "topk")]
    pub fn top_k(self, axis: impl Position, k: impl Into<Dim>) -> (Self, Self) {
        let indices =
            self.graph.define("top_k", || Ok(self.argsort_descending(axis).narrow(axis, 0, k)));
        (self.gather(axis, indices), indices)
    }

    /// Casts to the result dtype of a reduction by `op`. The primitives keep their operand's dtype.
    pub(super) fn promote_for_reduction(self, op: ReduceOp) -> Result<Self> {
        let (dtype, promoted) = (self.dtype()?, op.promote_dtype(self.dtype()?));
        Ok(if promoted == dtype { self } else { self.cast(promoted) })
    }

    pub(crate) fn apply_reduce(self, op: ReduceOp, axes: &AxisList) -> Result<Self> {
        self.apply_op(Op::Reduce { op, axes: axes.clone() }, &[])
    }

    /// Moves `axes` to the end and merges them. Also returns the permutation that was applied.
    pub(crate) fn merge_axes_to_end(self, axes: &[usize]) -> Result<(Self, AxisList)> {
        let shape = self.shape()?;
        let mut order: AxisList = (0..shape.len()).filter(|axis| !axes.contains(axis)).collect();
        let kept = order.iter().map(|&axis| shape[axis]);
        let merged: Dims = kept.chain([self.count_elements_along(axes)?]).collect();
        order.extend(axes);
        Ok((self.permute(&order).reshape(merged), order))
    }

    fn cumulative_reduce(self, op: ReduceOp, axis: impl Position) -> Result<Self> {
        let axis = self.shape_and_axis(axis)?.1;
        self.promote_for_reduction(op)?.apply_op(Op::CumulativeReduce { op, axis }, &[])
    }

    fn arg_reduce(self, op: ReduceOp, axes: &AxisList) -> Result<Self> {
        if let [axis] = axes[..] {
            return self.apply_op(Op::ArgReduce { op, axis }, &[]);
        }
        let (rows, _) = self.merge_axes_to_end(axes)?;
        let indices = rows.apply_op(Op::ArgReduce { op, axis: rows.rank()? - 1 }, &[])?;
        Ok(indices.reshape(axes.iter().fold(self.shape()?, |shape, &axis| shape.with_dim(axis, 1))))
    }

    #[track_caller]
    fn argsort_with_order(self, axis: impl Position, descending: bool) -> Self {
        let sort =
            || self.apply_op(Op::ArgSort { axis: self.shape_and_axis(axis)?.1, descending }, &[]);
        self.graph.define("argsort", sort)
    }

    pub(super) fn count_elements_along(self, axes: &[usize]) -> Result<Dim> {
        let shape = self.shape()?;
        Ok(axes.iter().map(|&axis| shape[axis]).collect::<Dims>().count())
    }

    /// Defines a reduction from `reduce`, which keeps the reduced axes with size 1.
    #[track_caller]
    pub(super) fn define_reduction(
        self,
        op: &'static str,
        axes: Axes,
        reduce: impl FnOnce(&AxisList) -> Result<Self>,
    ) -> Self {
        self.graph.define(op, || {
            let shape = self.shape()?;
            let reduced_axes = axes
                .resolve_sorted(op, shape.len())
                .map_err(|error| format_axis_error(error, &shape))?;
            let result = reduce(&reduced_axes)?;
            let rest = (0..shape.len()).filter(|axis| !reduced_axes.contains(axis));
            Ok(if axes.keeps_dims() {
                result
            } else {
                result.reshape(rest.map(|a| shape[a]).collect::<Dims>())
            })
        })
    }
}
