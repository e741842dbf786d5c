//! Cost estimates of the loop passes. They assume that memory access is slower than arithmetic.

use super::as_loop_body;
use crate::Graph;
use crate::ir::{BinaryOp, Node, NodeId, Op, UnaryOp};
use crate::optimize::{CostModel, ShapeBucket};

/// A matmul or reduction over fewer elements per result is cheaper than loading that result.
const MIN_EXPENSIVE_REDUCTION_SIZE: usize = 8;

/// Returns the limit on stacked bytes for any rewrite that moves work out of a loop.
pub(super) fn compute_max_hoisted_bytes(cost: &CostModel) -> usize {
    4 * cost.cache_bytes
}

/// The cost of recomputing a value, relative to storing and loading it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum RecomputeCost {
    Cheap,
    /// Slower than a cache access, but no slower than main memory.
    Moderate,
    Expensive,
}

pub(super) fn estimate_recompute_cost(
    nodes: &[Node],
    node: &Node,
    bucket: &ShapeBucket,
) -> RecomputeCost {
    let expensive_if = |is_expensive: bool| {
        if is_expensive { RecomputeCost::Expensive } else { RecomputeCost::Cheap }
    };
    let first = || &nodes[node.operands[0]];
    match node.op {
        Op::Unary(op) if is_cheap_unary_op(op) => RecomputeCost::Cheap,
        Op::Unary(_) | Op::Binary(BinaryOp::Pow) => RecomputeCost::Moderate,
        Op::Binary(_) | Op::Compare(_) | Op::Select | Op::Cast => RecomputeCost::Cheap,
        Op::Pad { .. } | Op::Concat { .. } | Op::Take { .. } | Op::Gather { .. } => {
            RecomputeCost::Cheap
        }
        Op::IndexAdd { .. } | Op::Scatter { .. } | Op::Unfold(_) | Op::Scan(_) => {
            RecomputeCost::Cheap
        }
        Op::MatMul => expensive_if(
            bucket.dim_size(first().shape[node.shape.len() - 1]) >= MIN_EXPENSIVE_REDUCTION_SIZE,
        ),
        Op::Reduce { .. } => expensive_if(
            bucket.element_count(&first().shape) / MIN_EXPENSIVE_REDUCTION_SIZE
                >= bucket.element_count(&node.shape),
        ),
        // An inner loop's stacked outputs are recomputed, so nesting bounds a gradient's memory.
        Op::Output(index) => {
            expensive_if(as_loop_body(&first().op).is_none_or(|body| index < body.carry_count))
        }
        ref op => expensive_if(!op.is_view() && !node.operands.is_empty()),
    }
}

fn is_cheap_unary_op(op: UnaryOp) -> bool {
    use UnaryOp::{Abs, Ceil, Floor, Neg, Not, Recip, Relu, Round, Rsqrt, Sign, Sqrt, Square};
    matches!(
        op,
        Neg | Abs | Sign | Square | Relu | Ceil | Floor | Round | Not | Recip | Sqrt | Rsqrt
    )
}

/// Returns whether the nodes in `step`, an open loop body, and all their operands are tiny.
pub(super) fn are_nodes_tiny(
    g: &Graph,
    step: &[NodeId],
    bucket: &ShapeBucket,
    cost: &CostModel,
) -> bool {
    let store = g.store();
    let read = step.iter().flat_map(|&id| &store[id].operands);
    step.iter().chain(read).all(|&id| is_tiny_node(&store[id], bucket, cost))
}

/// Returns whether `node`, or each node of its body if it is a loop, is tiny enough for scalar code.
pub(super) fn is_tiny_node(node: &Node, bucket: &ShapeBucket, cost: &CostModel) -> bool {
    match &node.op {
        Op::Scan(body) => body.graph.nodes.iter().all(|node| is_tiny_node(node, bucket, cost)),
        _ => bucket.element_count(&node.shape) <= cost.max_scalarized_elements,
    }
}
