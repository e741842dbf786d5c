//! Constant folding.

use std::ops::Index;

use smallvec::SmallVec;
use tensor_core::{DType, Tensor};

use crate::Dims;
use crate::interpret::evaluate_op;
use crate::ir::{Node, NodeId, Op, RandomKey};

/// A result is folded if it has at most this many elements, or no more than its largest operand.
const MAX_FOLDED_ELEMENTS: usize = 1 << 16;
/// Maximum length of a view chain through which a constant is still recognized.
const MAX_VIEW_DEPTH: usize = 5;

/// Node storage that is indexed by `NodeId`: a graph's store, or a slice.
pub(super) trait NodeLookup: Index<NodeId, Output = Node> {}
impl<T: Index<NodeId, Output = Node> + ?Sized> NodeLookup for T {}

/// Evaluates an op with constant operands. Returns `None` on failure, which the run then reports.
pub(super) fn fold_constant(
    nodes: &(impl NodeLookup + ?Sized),
    op: &Op,
    operands: impl Iterator<Item = NodeId> + Clone,
    (dtype, shape): (DType, &Dims),
) -> Option<Tensor> {
    let is_computed = *op == Op::Iota || operands.clone().next().is_some();
    if !is_computed || op.is_view() || op.has_multiple_results() || matches!(op, Op::Custom(_)) {
        return None;
    }
    let max_operand_count = operands
        .clone()
        .try_fold(0, |max_count, x| Some(max_count.max(constant_element_count(nodes, x)?)))?;
    shape
        .fixed()?
        .element_count()
        .ok()
        .filter(|&count| count <= max_operand_count.max(MAX_FOLDED_ELEMENTS))?;
    let operands =
        operands.map(|x| evaluate_constant(nodes, x)).collect::<Option<SmallVec<_, 3>>>()?;
    try_evaluate_op(op, &operands, dtype, shape)?.contiguous().ok()
}

/// Returns the number of stored elements, if `x` is a constant or a short view chain of one.
pub(super) fn constant_element_count(
    nodes: &(impl NodeLookup + ?Sized),
    x: NodeId,
) -> Option<usize> {
    match &nodes[iter_view_chain(nodes, x).last()?].op {
        Op::Literal(_) => Some(1),
        Op::Constant(tensor) => Some(tensor.len()),
        _ => None,
    }
}

/// Iterates over `x` and the sources of its view chain.
fn iter_view_chain(nodes: &(impl NodeLookup + ?Sized), x: NodeId) -> impl Iterator<Item = NodeId> {
    let source = |&x: &NodeId| nodes[x].op.is_view().then(|| nodes[x].operands[0]);
    std::iter::successors(Some(x), source).take(MAX_VIEW_DEPTH + 1)
}

fn evaluate_constant(nodes: &(impl NodeLookup + ?Sized), x: NodeId) -> Option<Tensor> {
    let path: SmallVec<_, { MAX_VIEW_DEPTH + 1 }> = iter_view_chain(nodes, x).collect();
    path.iter().rev().try_fold(None, |source: Option<Tensor>, &id| {
        let Node { op, dtype, shape, .. } = &nodes[id];
        try_evaluate_op(op, source.as_slice(), *dtype, shape).map(Some)
    })?
}

fn try_evaluate_op(op: &Op, operands: &[Tensor], dtype: DType, shape: &Dims) -> Option<Tensor> {
    if let Op::Slice { start, .. } | Op::Pad { start, .. } = op {
        start.fixed()?;
    }
    evaluate_op(op, operands, dtype, &shape.fixed()?, RandomKey { seed: 0, step: 0 }).ok()
}
