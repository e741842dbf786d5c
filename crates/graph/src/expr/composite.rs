//! Normalizations along an axis. Most are composite primitives, with a dedicated gradient or kernel.

use tensor_core::Position;

use crate::ir::{BitwiseEq, Op};
use crate::{Expr, keep};

/// Softmax and related ops.
impl<'g> Expr<'g> {
    /// Computes `exp(x) / sum(exp(x))` along `axis`, without overflow.
    #[track_caller]
    pub fn softmax(self, axis: impl Position) -> Self {
        self.graph.define("softmax", || {
            self.apply_op(Op::Softmax { axis: self.shape_and_axis(axis)?.1 }, &[])
        })
    }

    /// Computes the logarithm of [`softmax`](Self::softmax), without overflow or underflow.
    #[track_caller]
    pub fn log_softmax(self, axis: impl Position) -> Self {
        let log_softmax =
            || self.apply_op(Op::LogSoftmax { axis: self.shape_and_axis(axis)?.1 }, &[]);
        self.graph.define("log_softmax", log_softmax)
    }

    /// Computes the Euclidean projection onto the probability simplex along `axis`.
    #[track_caller]
    pub fn sparsemax(self, axis: impl Position) -> Self {
        self.graph.define("sparsemax", || {
            let (shape, axis) = self.shape_and_axis(axis)?;
            self.with_f32_upcast(|x| {
                let x = x - x.max(keep(axis)).stop_gradient();
                let counts = x.graph.arange(x.dtype()?, shape[axis]) + 1.0;
                let counts = counts.align_to_axis(x, axis);
                // The threshold is the maximum over k of the threshold for the k largest elements.
                let thresholds = (x.sort_descending(axis).cumsum(axis) - 1.0) / counts;
                Ok((x - thresholds.gather(axis, thresholds.argmax(keep(axis)))).relu())
            })
        })
    }

    /// Computes `(x - mean) / sqrt(variance + eps)` along the last axis: a non-affine layer norm.
    #[track_caller]
    #[doc(alias = "layer_norm")]
    pub fn standardize(self, eps: f64) -> Self {
        self.graph
            .define("standardize", || self.apply_op(Op::Normalize { eps: BitwiseEq(eps) }, &[]))
    }
}
