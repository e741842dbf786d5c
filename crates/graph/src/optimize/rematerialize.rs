//! Rematerialization: recomputes cheap values at their late uses instead of storing them.
//!
//! For example, a norm's gradient reads the centered and the standardized input. Both take one or
//! two ops to derive from the input, which is cheaper than a round trip through memory.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use tensor_core::Shape;

use super::CostModel;
use super::fuse::{compute_dtype, compute_view_bases, is_fusable, is_matmul_epilogue};
use super::graph_utils::replace_nodes;
use crate::ir::{BinaryOp, IrGraph, Node, NodeId, Op, UnaryOp};

/// The number of tensors that a reduction is assumed to keep in local memory.
const TENSORS_PER_REDUCTION: usize = 4;
const MAX_RECOMPUTED_OPS: usize = 4;

/// Gives each span of fusable nodes its own copy of the cheap values it reads from earlier spans.
pub(crate) fn rematerialize_cheap_values(ir_graph: &mut IrGraph<Shape>, cost: &CostModel) {
    let nodes = &ir_graph.nodes[..];
    // A smaller value is cheap to reload.
    let min_elements = cost.local_memory_elements();
    // A longer reduction evicts its inputs before it finishes, so it ends a span.
    let max_reduction_len = cost.local_memory_elements() / TENSORS_PER_REDUCTION;
    if !nodes.iter().any(|node| is_cheap_to_recompute(node, min_elements)) {
        return;
    }
    let base = compute_view_bases(nodes);
    let (mut span, mut read_early, mut in_memory) =
        (Vec::new(), vec![false; nodes.len()], vec![false; nodes.len()]);
    let mut count = 0;
    for (id, node) in nodes.iter().enumerate() {
        let is_barrier =
            !node.operands.is_empty() && !node.op.is_view() && !is_fusable(node, nodes);
        count += usize::from(is_barrier);
        span.push(count);
        for x in node.operands.iter().map(|&x| base[x]).filter(|_| !node.op.is_view()) {
            in_memory[x] |= is_barrier;
            read_early[x] |= span[x] == count;
        }
        in_memory[id] = is_matmul_epilogue(node, nodes, &base);
        let is_long_reduction = matches!(node.op, Op::Reduce { .. })
            && node_element_count(&nodes[node.operands[0]]) / max_reduction_len
                > node_element_count(node);
        count += usize::from(is_long_reduction);
    }
    ir_graph.roots().for_each(|root| in_memory[base[root]] = true);

    // Fusion stops at a slice, so each slice's reader would recompute and store the whole value.
    let mut is_sliced = Vec::with_capacity(nodes.len());
    for node in nodes {
        let is_slice = matches!(node.op, Op::Slice { .. });
        is_sliced.push(is_slice || node.op.is_view() && is_sliced[node.operands[0]]);
    }

    let mut pass = Rematerializer {
        old: nodes,
        min_elements,
        base,
        in_memory,
        new: Vec::new(),
        new_ids: Vec::new(),
        copies: FxHashMap::default(),
    };
    for (id, node) in nodes.iter().enumerate() {
        let mut node = node.clone();
        let fusable = is_fusable(&node, nodes);
        for operand in &mut node.operands {
            let x = pass.base[*operand];
            let is_late = fusable && span[x] < span[id] && read_early[x] && !is_sliced[*operand];
            *operand = if is_late && pass.should_rematerialize(x) {
                pass.clone_into_span(*operand, span[id])
            } else {
                pass.new_ids[*operand]
            };
        }
        pass.new_ids.push(pass.new.len());
        pass.new.push(node);
    }
    let Rematerializer { new, new_ids, .. } = pass;
    replace_nodes(ir_graph, new, &new_ids);
}

fn node_element_count(node: &Node<Shape>) -> usize {
    node.shape.element_count().unwrap_or(usize::MAX)
}

/// Excludes half precision, where the copy could round differently from the original.
fn is_cheap_to_recompute(node: &Node<Shape>, min_elements: usize) -> bool {
    use BinaryOp::{Add, Mul, Sub};
    use UnaryOp::{Neg, Square};
    matches!(node.op, Op::Binary(Add | Sub | Mul) | Op::Unary(Neg | Square))
        && compute_dtype(node.dtype) == Some(node.dtype)
        && node_element_count(node) >= min_elements
}

struct Rematerializer<'a> {
    old: &'a [Node<Shape>],
    min_elements: usize,
    base: Vec<NodeId>,
    /// Whether each node is materialized regardless of fusion.
    in_memory: Vec<bool>,
    new: Vec<Node<Shape>>,
    new_ids: Vec<NodeId>,
    /// Keyed by the old node ID and the span that reads the copy.
    copies: FxHashMap<(NodeId, usize), NodeId>,
}

impl Rematerializer<'_> {
    fn can_recompute(&self, id: NodeId) -> bool {
        is_cheap_to_recompute(&self.old[id], self.min_elements) && !self.in_memory[id]
    }

    /// Returns whether a few ops can recompute `id` from at most one tensor of comparable size.
    fn should_rematerialize(&self, id: NodeId) -> bool {
        let (mut pending, mut ops, mut large) = (SmallVec::<NodeId, 8>::from([id]), 0, None);
        while let Some(x) = pending.pop().filter(|_| ops <= MAX_RECOMPUTED_OPS) {
            if self.can_recompute(x) {
                ops += 1;
                pending.extend(self.old[x].operands.iter().map(|&operand| self.base[operand]));
            } else if 2 * node_element_count(&self.old[x]) > node_element_count(&self.old[id])
                && *large.get_or_insert(x) != x
            {
                return false;
            }
        }
        (1..=MAX_RECOMPUTED_OPS).contains(&ops)
    }

    /// Clones a node that passes [`Self::should_rematerialize`], or a view of one, with its views.
    fn clone_into_span(&mut self, id: NodeId, span: usize) -> NodeId {
        let mut pending = vec![id];
        while let Some(&x) = pending.last() {
            let is_copied = |x: NodeId| self.old[x].op.is_view() || self.can_recompute(x);
            let lookup = |x: NodeId| {
                if is_copied(x) {
                    self.copies.get(&(x, span)).copied()
                } else {
                    Some(self.new_ids[x])
                }
            };
            if let Some(&missing) =
                self.old[x].operands.iter().find(|&&operand| lookup(operand).is_none())
            {
                pending.push(missing);
                continue;
            }
            pending.pop();
            if lookup(x).is_none() {
                let operands =
                    self.old[x].operands.iter().filter_map(|&operand| lookup(operand)).collect();
                self.new.push(Node { operands, ..self.old[x].clone() });
                self.copies.insert((x, span), self.new.len() - 1);
            }
        }
        self.copies[&(id, span)]
    }
}
