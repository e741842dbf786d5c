//! Assigns each node to a phase.
//!
//! Barriers, such as matmuls, keep their order, and each starts a phase. A value that must be
//! stored is computed as early as possible, together with the other readers of its inputs. Any
//! other value is computed as late as possible, together with its first user.

use tensor_core::Shape;

use super::{is_large, is_transparent_view};
use crate::ir::{BinaryOp, Family, IrGraph, Node, NodeId, Op};
use crate::optimize::fuse::{
    compute_view_bases, is_fusable, is_matmul_epilogue, iteration_shape,
    match_scatter_add_into_zeros,
};
use crate::optimize::partial_updates::mark_updated_values;

/// A large node moves across at most this many barriers, which bounds the growth of live memory.
const MAX_BARRIER_DISTANCE: usize = 4;
/// A reduction over this many rows is split among thread blocks, so its users need a later kernel.
const MIN_SPLIT_REDUCTION_LENGTH: usize = 1 << 10;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Phase {
    /// The number of barriers that have run.
    barrier_count: usize,
    /// The number of synchronizations since the last barrier.
    level: usize,
}

impl Phase {
    fn after_barriers(barrier_count: usize) -> Self {
        Self { barrier_count, level: 0 }
    }

    fn next_level(self) -> Self {
        Self { level: self.level + 1, ..self }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum NodeKind {
    /// An input, a parameter or a constant.
    Leaf,
    View,
    /// An expensive op, or one whose order matters.
    Barrier,
    /// A cheap op that is not fused, such as integer arithmetic. It runs first in its phase.
    Movable,
    Fusable,
}

impl NodeKind {
    fn from_node(node: &Node<Shape>, nodes: &[Node<Shape>]) -> Self {
        match (&node.op, node.op.family()) {
            (Op::Random { .. }, _) => Self::Barrier,
            (Op::Iota | Op::Take { .. } | Op::Gather { .. } | Op::Output(_), _) => Self::Movable,
            (_, Family::Leaf) => Self::Leaf,
            (_, Family::View) => Self::View,
            _ if match_scatter_add_into_zeros(node, nodes).is_some() => Self::Barrier,
            _ if is_fusable(node, nodes) => Self::Fusable,
            (_, Family::Elementwise) => Self::Movable,
            _ => Self::Barrier,
        }
    }
}

pub(super) struct PhaseAssignment {
    pub(super) kinds: Vec<NodeKind>,
    pub(super) phases: Vec<Phase>,
    /// The node beneath each node's reshapes and permutations, which do not prevent fusion.
    pub(super) sources: Vec<NodeId>,
    /// Whether each node is stored regardless of what is recomputed.
    pub(super) is_stored: Vec<bool>,
    /// Whether each node must be computed only once, and early: it is a matmul's epilogue, or reads
    /// a value that is later updated in place.
    pub(super) is_pinned: Vec<bool>,
    pub(super) base: Vec<NodeId>,
}

impl PhaseAssignment {
    pub(super) fn new(graph: &IrGraph<Shape>) -> Self {
        let nodes = &graph.nodes[..];
        let mut sources = Vec::with_capacity(nodes.len());
        for (id, node) in nodes.iter().enumerate() {
            let is_transparent = is_transparent_view(&node.op);
            sources.push(if is_transparent { sources[node.operands[0]] } else { id });
        }
        let base = compute_view_bases(nodes);
        let is_updated = mark_updated_values(nodes, &base);
        let is_pinned = |node: &Node<Shape>| {
            is_matmul_epilogue(node, nodes, &base)
                || node
                    .operands
                    .iter()
                    .any(|&x| is_updated[base[x]] && is_large(&nodes[base[x]].shape))
        };
        let mut assignment = Self {
            is_pinned: nodes.iter().map(is_pinned).collect(),
            kinds: nodes.iter().map(|node| NodeKind::from_node(node, nodes)).collect(),
            phases: Vec::with_capacity(nodes.len()),
            sources,
            is_stored: vec![false; nodes.len()],
            base,
        };
        assignment.mark_stored_nodes(graph);
        let barrier_counts = assignment.kinds.iter().scan(0, |count, &kind| {
            *count += usize::from(kind == NodeKind::Barrier);
            Some(*count)
        });
        let original_phases: Vec<_> = barrier_counts.map(Phase::after_barriers).collect();
        assignment.assign_earliest_phases(nodes, &original_phases);
        assignment.delay_intermediate_nodes(graph, &original_phases);
        graph
            .assignments
            .iter()
            .for_each(|&(_, x)| assignment.is_stored[assignment.base[x]] = true);
        assignment
    }

    fn mark_stored_nodes(&mut self, graph: &IrGraph<Shape>) {
        for (id, node) in graph.nodes.iter().enumerate() {
            self.is_stored[id] = self.kinds[id] != NodeKind::Fusable
                || matches!(node.op, Op::Reduce { .. })
                || self.is_pinned[id];
            if self.kinds[id] != NodeKind::Fusable && self.sources[id] == id {
                node.operands.iter().for_each(|&x| self.is_stored[self.base[x]] = true);
            }
        }
        graph.outputs.iter().for_each(|&output| self.is_stored[self.base[output]] = true);
    }

    fn assign_earliest_phases(&mut self, nodes: &[Node<Shape>], original_phases: &[Phase]) {
        // Whether each node depends on a split reduction of its own phase.
        let mut needs_synchronization = Vec::<bool>::with_capacity(nodes.len());
        for (id, node) in nodes.iter().enumerate() {
            let get_ready_phase = |&x: &NodeId| {
                let must_wait = match node.op {
                    Op::Broadcast => needs_synchronization[x],
                    Op::Reshape | Op::Permute(_) => false,
                    _ => {
                        self.kinds[id] != NodeKind::Fusable
                            && self.kinds[self.base[x]] == NodeKind::Fusable
                    }
                };
                match must_wait {
                    true => (self.phases[x].next_level(), false),
                    false => (self.phases[x], needs_synchronization[x]),
                }
            };
            let ready = node.operands.iter().map(get_ready_phase).max().unwrap_or_default();
            let original = original_phases[id];
            let distance = original.barrier_count - ready.0.barrier_count;
            let keeps_position = match self.kinds[id] {
                NodeKind::Barrier => true,
                NodeKind::Leaf | NodeKind::View => false,
                _ if !self.is_stored[id] || matches!(node.op, Op::Output(_)) => false,
                _ => {
                    ready.0.barrier_count == 0
                        || distance > MAX_BARRIER_DISTANCE && is_large(iteration_shape(node, nodes))
                }
            };
            let (phase, follows_reduction) =
                if keeps_position { ready.max((original, false)) } else { ready };
            self.phases.push(phase);
            needs_synchronization.push(follows_reduction || is_split_reduction(node, nodes));
        }
    }

    /// Moves each node that need not be stored to the phase of its first user. New parameter values
    /// are used after the last phase.
    fn delay_intermediate_nodes(&mut self, graph: &IrGraph<Shape>, original_phases: &[Phase]) {
        let barrier_count = original_phases.last().map_or(0, |phase| phase.barrier_count);
        let mut first_uses = vec![Phase::after_barriers(barrier_count + 1); graph.nodes.len()];
        for (id, node) in graph.nodes.iter().enumerate().rev() {
            if !self.is_stored[id] {
                let (original, first_use) = (original_phases[id], first_uses[id]);
                let max_distance =
                    if self.is_accumulation(node, &graph.nodes) { 0 } else { MAX_BARRIER_DISTANCE };
                let distance = first_use
                    .barrier_count
                    .min(barrier_count)
                    .saturating_sub(original.barrier_count);
                let is_near = distance <= max_distance;
                self.phases[id] = if is_near { first_use } else { self.phases[id].max(original) };
            }
            for &x in node.operands.iter().filter(|_| self.kinds[id] != NodeKind::View) {
                first_uses[self.base[x]] = first_uses[self.base[x]].min(self.phases[id]);
            }
        }
    }

    /// Returns whether `node` adds two computed values, as the gradient of a shared value does.
    /// Delaying it would keep both live instead of their sum.
    fn is_accumulation(&self, node: &Node<Shape>, nodes: &[Node<Shape>]) -> bool {
        let is_computed = |&x: &NodeId| {
            let source = self.sources[x];
            self.kinds[source] == NodeKind::Fusable && nodes[source].op != Op::Cast
        };
        node.op == Op::Binary(BinaryOp::Add) && node.operands.iter().all(is_computed)
    }

    /// Returns the nodes other than views, by phase, with the fusable ones last in each.
    pub(super) fn sort_nodes(&self, nodes: &[Node<Shape>]) -> Vec<NodeId> {
        let mut order: Vec<_> = (0..nodes.len()).filter(|&id| !nodes[id].op.is_view()).collect();
        order.sort_by_key(|&id| (self.phases[id], self.kinds[id] == NodeKind::Fusable));
        order
    }
}

/// Returns whether `node` reduces many elements that include its outermost axis, as a batch norm or
/// a bias gradient does.
pub(in crate::optimize) fn is_split_reduction(node: &Node<Shape>, nodes: &[Node<Shape>]) -> bool {
    let Op::Reduce { axes, .. } = &node.op else { return false };
    let shape = iteration_shape(node, nodes);
    is_large(shape)
        && shape.iter().position(|&len| len > 1).is_some_and(|axis| axes.contains(&axis))
        && axes.iter().map(|&axis| shape[axis]).product::<usize>() >= MIN_SPLIT_REDUCTION_LENGTH
}
