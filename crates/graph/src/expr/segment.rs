//! Segment reductions over groups of rows, as used by graph neural networks.

use crate::error::ensure;
use crate::ir::{Op, ReduceOp};
use crate::{Dim, Expr, Result, ScatterMode};

/// Segment reductions. `ids` is an integer vector, in any order, with the segment of each row
/// (slice of axis 0). An id outside `0..count` fails the run.
impl Expr<'_> {
    /// Computes the sum of the rows of each of `count` segments, in the dtype of a
    /// [`sum`](Self::sum).
    #[track_caller]
    pub fn segment_sum(self, ids: Self, count: impl Into<Dim>) -> Self {
        self.graph.define("segment_sum", || {
            let ids = self.validate_segment_ids(ids)?;
            self.promote_for_reduction(ReduceOp::Sum)?.apply_op_with_shape(
                Op::IndexAdd { axis: 0 },
                &[ids],
                self.shape()?.with_dim(0, count),
            )
        })
    }

    /// Computes the mean of the rows of each of `count` segments, or 0 where there are none.
    #[track_caller]
    pub fn segment_mean(self, ids: Self, count: impl Into<Dim>) -> Self {
        let count = count.into();
        self.graph.define("segment_mean", || {
            let sizes =
                self.validate_segment_ids(ids)?.bincount(count).maximum(1).align_to_axis(self, 0);
            self.with_f32_upcast(|x| Ok(x.segment_sum(ids, count) / sizes.cast(x.dtype()?)))
        })
    }

    /// Computes the maximum of the floats in the rows of each of `count` segments, or minus
    /// infinity where a segment is empty. Ties split the gradient.
    #[track_caller]
    pub fn segment_max(self, ids: Self, count: impl Into<Dim>) -> Self {
        self.graph.define("segment_max", || {
            let (ids, shape) =
                (self.validate_segment_ids(ids)?.align_to_axis(self, 0), self.shape()?);
            let initial = self.graph.full(
                self.require_float_dtype()?,
                shape.with_dim(0, count),
                f64::NEG_INFINITY,
            );
            Ok(initial.scatter(0, ids.broadcast_to(shape), self, ScatterMode::Max))
        })
    }

    /// Computes the softmax of each row among those of its segment.
    #[track_caller]
    pub fn segment_softmax(self, ids: Self, count: impl Into<Dim>) -> Self {
        let count = count.into();
        self.graph.define("segment_softmax", || {
            self.with_f32_upcast(|x| {
                let weights = (x - x.stop_gradient().segment_max(ids, count).take(0, ids)).exp();
                Ok(weights / weights.segment_sum(ids, count).take(0, ids))
            })
        })
    }

    fn validate_segment_ids(self, ids: Self) -> Result<Self> {
        let ((rows, _), ids_shape) = (self.shape_and_axis(0)?, ids.shape()?);
        ensure!(
            ids_shape[..] == rows[..1],
            "`ids` must have one id per row of shape {rows}, got shape {ids_shape}"
        );
        ids.cast_to_indices()
    }
}
