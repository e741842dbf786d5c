//! Determines which ops can be computed one segment of iterations at a time.
//!
//! An axis is a *time axis* if the trip count is its outermost factor: `[time * batch, width]`.

use smallvec::SmallVec;

use crate::Dim;
use crate::ir::{Family, Node, Op};
use crate::optimize::partition_rules::{Sharding, enumerate_partition_rules};

/// The time axis of each operand, or `None` for an operand that every segment needs in full.
pub(super) type OperandAxes = SmallVec<Option<usize>, 3>;

/// Returns the operand slices needed for a segment of `node` along `axis`, if it can be sliced.
pub(super) fn infer_segment_operand_axes(
    nodes: &[Node],
    node: &Node,
    axis: usize,
    steps: Dim,
) -> Option<OperandAxes> {
    let is_time_axis = |len: Dim| len / steps * steps == len;
    if !is_time_axis(node.shape[axis]) {
        return None;
    }
    // A reshape can split a time axis into an axis that is not one.
    find_operand_axes(nodes, node, Sharding::Sharded(axis)).find(|operand_axes| {
        let mut operands = node.operands.iter().zip(operand_axes);
        operands.all(|(&x, axis)| axis.is_none_or(|axis| is_time_axis(nodes[x].shape[axis])))
    })
}

/// Returns each way to compute `node` as a sum with one term per segment of its operands.
pub(super) fn infer_partial_sum_operand_axes(
    nodes: &[Node],
    node: &Node,
) -> impl Iterator<Item = OperandAxes> {
    find_operand_axes(nodes, node, Sharding::Partial)
}

/// Returns the operand axes of each partition rule that gives `result`.
fn find_operand_axes(
    nodes: &[Node],
    node: &Node,
    result: Sharding,
) -> impl Iterator<Item = OperandAxes> {
    let to_axis = |sharding: &Sharding| {
        if let Sharding::Sharded(axis) = *sharding { Some(axis) } else { None }
    };
    let rules = is_worth_segmenting(&node.op).then(|| enumerate_partition_rules(node, nodes));
    let matching = rules.into_iter().flatten().filter(move |rule| rule.result == result);
    matching.map(move |rule| rule.operands.iter().map(to_axis).collect())
}

/// Returns whether the segmentation heuristics, which stop at the first matmul, account for `op`.
fn is_worth_segmenting(op: &Op) -> bool {
    matches!(op.family(), Family::Elementwise | Family::View | Family::Placement)
        || matches!(op, Op::Reduce { .. } | Op::Take { .. } | Op::IndexAdd { .. } | Op::MatMul)
}
