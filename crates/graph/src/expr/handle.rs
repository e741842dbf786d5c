//! `Expr`, the handle to a node.

use std::cell::Ref;

use tensor_core::{DType, Position};

use crate::error::ensure;
use crate::ir::{Node, NodeId, Op, Type};
use crate::{Dim, Dims, Error, Graph, Result};

/// A tensor-valued expression in a [`Graph`]. It is a `Copy` handle, so code reads like math.
///
/// An op with invalid operands neither panics nor returns a `Result`. Its result is poisoned, as is
/// every expression built on it. [`shape`](Self::shape), `grad` and `compile` then return the first
/// error, which names the op, the shapes and the source line.
///
/// ```
/// use tensor_graph::prelude::*;
///
/// let g = Graph::new();
/// let a = g.input("a", F32, [2, 3]);
/// let error = (a.matmul(a) + 1.0).shape().unwrap_err();
/// assert!(error.to_string().starts_with("matmul at "));
/// ```
///
/// Negative axes count from the end. Elementwise ops broadcast as in NumPy, but a symbolic
/// dimension is never broadcast. Operands must have the same dtype; a Rust number is converted to
/// it.
#[derive(Clone, Copy)]
#[must_use]
pub struct Expr<'g> {
    pub(crate) graph: &'g Graph,
    pub(crate) node: NodeHandle,
}

/// A node id, or the index of the error that poisons the expression.
pub(crate) type NodeHandle = Result<NodeId, usize>;

impl<'g> Expr<'g> {
    /// Returns the graph that holds this expression.
    pub fn graph(self) -> &'g Graph {
        self.graph
    }

    /// Returns the size of each axis.
    ///
    /// # Errors
    /// If the expression is poisoned.
    pub fn shape(self) -> Result<Dims> {
        Ok(self.borrow_node()?.shape.clone())
    }

    /// Returns the element type.
    ///
    /// # Errors
    /// If the expression is poisoned.
    pub fn dtype(self) -> Result<DType> {
        Ok(self.borrow_node()?.dtype)
    }

    /// Returns the number of axes.
    ///
    /// # Errors
    /// If the expression is poisoned.
    #[doc(alias = "ndim")]
    pub fn rank(self) -> Result<usize> {
        Ok(self.borrow_node()?.shape.len())
    }

    /// Returns the dtype and the shape.
    ///
    /// # Errors
    /// If the expression is poisoned.
    pub fn ty(self) -> Result<Type> {
        Ok(self.borrow_node()?.ty())
    }

    /// Returns the size of `axis`. If `axis` is out of range, returns an undefined `Dim` that ops
    /// reject.
    #[doc(alias = "size")]
    pub fn dim(self, axis: impl Position) -> Dim {
        self.shape_and_axis(axis).map_or_else(|_| Dim::undefined(), |(shape, axis)| shape[axis])
    }

    /// Returns whether both are the same node of the same graph.
    pub fn is(self, other: Expr<'_>) -> bool {
        std::ptr::eq(self.graph, other.graph) && self.node == other.node
    }

    /// Returns the same value, but blocks gradients.
    #[track_caller]
    #[doc(alias = "detach")]
    pub fn stop_gradient(self) -> Self {
        self.graph.define("stop_gradient", || self.apply_op(Op::StopGradient, &[]))
    }

    /// Returns the same value as a distinct node, which derivatives can be taken with respect to.
    ///
    /// Inputs and parameters are already variables. Any other node may be deduplicated or bypassed
    /// by a rewrite, so a derivative with respect to it would be ambiguous.
    #[track_caller]
    pub fn variable(self) -> Self {
        self.graph.define("variable", || self.apply_op(Op::Variable, &[]))
    }

    /// Returns the index of the node in its graph.
    ///
    /// # Errors
    /// If the expression is poisoned.
    #[doc(hidden)]
    #[inline]
    pub fn id(self) -> Result<NodeId> {
        self.node.map_err(|index| self.graph.get_error(index))
    }

    /// Returns a copy of the node.
    ///
    /// # Errors
    /// If the expression is poisoned.
    #[doc(hidden)]
    pub fn to_node(self) -> Result<Node> {
        Ok(self.borrow_node()?.clone())
    }

    fn borrow_node(self) -> Result<Ref<'g, Node>> {
        Ok(self.graph.node(self.id()?))
    }

    /// Returns the shape, and `axis` resolved to a non-negative index.
    #[doc(hidden)]
    pub fn shape_and_axis(self, axis: impl Position) -> Result<(Dims, usize)> {
        let shape = self.shape()?;
        let axis = resolve_axis(&shape, axis, shape.len())?;
        Ok((shape, axis))
    }

    /// Appends axes of size 1, so that the last axis of `self` broadcasts along `axis` of `target`.
    #[doc(hidden)]
    pub fn align_to_axis(self, target: Self, axis: usize) -> Self {
        (axis + 1..target.rank().unwrap_or(0)).fold(self, |x, _| x.unsqueeze(-1))
    }

    /// Returns the dtype, which must be a float.
    pub(crate) fn require_float_dtype(self) -> Result<DType> {
        let dtype = self.dtype()?;
        ensure!(dtype.is_float(), "expected a float dtype, got {dtype}");
        Ok(dtype)
    }

    /// Applies `op` to `self` followed by `rest`, inferring the result type.
    pub(crate) fn apply_op(self, op: Op, rest: &[Self]) -> Result<Self> {
        self.graph.add_op(op, &self.prepend_to_operands(rest), None)
    }

    /// Applies `op` to `self` followed by `rest`. The result has the dtype of `self` and `shape`.
    pub(crate) fn apply_op_with_shape(self, op: Op, rest: &[Self], shape: Dims) -> Result<Self> {
        self.graph.add_op(
            op,
            &self.prepend_to_operands(rest),
            Some(Type::new(self.dtype()?, shape)),
        )
    }

    fn prepend_to_operands(self, rest: &[Self]) -> smallvec::SmallVec<Self, 5> {
        std::iter::once(self).chain(rest.iter().copied()).collect()
    }
}

/// Resolves `axis` to an index in `0..count`. `shape` is used in the error message.
pub(crate) fn resolve_axis(shape: &Dims, axis: impl Position, count: usize) -> Result<usize> {
    axis.axis("", count).map_err(|error| format_axis_error(error, shape))
}

/// Rewords an axis error for a message that already names the op.
pub(super) fn format_axis_error(error: tensor_core::Error, shape: &Dims) -> Error {
    match error {
        tensor_core::Error::Axis { axis, .. } => {
            Error::Invalid(format!("axis {axis} is out of range for shape {shape}"))
        }
        other => strip_op_name(other),
    }
}

/// Removes the op name from `error`, for a message that already has it.
pub(super) fn strip_op_name(error: tensor_core::Error) -> Error {
    match error {
        tensor_core::Error::InvalidArgument { reason, .. } => Error::Invalid(reason.into()),
        other => other.into(),
    }
}
