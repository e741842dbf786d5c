//! Chooses what a phase reads from memory, and what it recomputes.
//!
//! The values that the phase needs are separated from the stored ones by a cut through the graph.
//! The capacity of a value is the traffic of reading it, so the minimum cut moves the fewest bytes.

use std::collections::VecDeque;

use petgraph::algo::dinics;
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::{Dfs, EdgeRef, Walker};
use rustc_hash::FxHashMap;
use tensor_core::DType::{BF16, F32};
use tensor_core::Shape;

use super::assign::{NodeKind, PhaseAssignment};
use super::{is_cheap_elementwise_op, is_large};
use crate::ir::{CompareOp, IrGraph, Node, NodeId, Op};
use crate::optimize::precision::inherits_reduced_precision;

/// The maximum length of a chain of recomputed ops.
const MAX_RECOMPUTED_DEPTH: usize = 12;
/// The relative cost of a read, and of the write before it, which two readers typically share.
const READ_COST: u64 = 2;
const WRITE_COST: u64 = 1;
const UNLIMITED_CAPACITY: u64 = u64::MAX;
/// Keeps the sum of all capacities in range.
const MAX_COUNTED_ELEMENTS: usize = 1 << 31;

pub(super) struct ValueStorage<'a> {
    nodes: &'a [Node<Shape>],
    assignment: &'a PhaseAssignment,
    /// Like [`PhaseAssignment::is_stored`], with the values that the phases so far read.
    is_stored: Vec<bool>,
    can_recompute: Vec<bool>,
    /// Whether each node is an f32 activation that is stored in bf16, if at all.
    can_round: Vec<bool>,
}

impl<'a> ValueStorage<'a> {
    pub(super) fn new(
        graph: &'a IrGraph<Shape>,
        assignment: &'a PhaseAssignment,
        rounds_activations: bool,
    ) -> Self {
        let (nodes, base) = (&graph.nodes[..], &assignment.base);
        let (mut is_activation, mut can_recompute) = (Vec::<bool>::new(), Vec::new());
        for (id, node) in nodes.iter().enumerate() {
            let is_upcast_result = (&node.op, node.dtype) == (&Op::Cast, F32) && {
                let source = base[node.operands[0]];
                nodes[source].dtype == BF16 && assignment.kinds[source] != NodeKind::Leaf
            };
            is_activation.push(
                rounds_activations
                    && (is_upcast_result
                        || inherits_reduced_precision(node, nodes, |x| is_activation[x])),
            );
            can_recompute.push(
                is_large(&node.shape)
                    && is_cheap_elementwise_op(node, nodes)
                    && !assignment.is_pinned[id],
            );
            // The gradient of a maximum compares values with it, and a copy of one could differ in
            // its last bit if the kernel compiler contracts different multiply-adds.
            if matches!(node.op, Op::Compare(CompareOp::Eq | CompareOp::Ne)) {
                node.operands
                    .iter()
                    .for_each(|&x| can_recompute[base[x]] &= nodes[base[x]].op == Op::Cast);
            }
        }
        let can_round = |id: NodeId| is_activation[id] && !assignment.is_stored[id];
        Self {
            nodes,
            assignment,
            is_stored: assignment.is_stored.clone(),
            can_recompute,
            can_round: (0..nodes.len())
                .map(|id| can_round(id) && is_large(&nodes[id].shape))
                .collect(),
        }
    }

    /// Returns whether each f32 node is stored in bf16.
    pub(super) fn into_rounded_flags(self) -> Vec<bool> {
        self.can_round
            .iter()
            .zip(self.is_stored)
            .map(|(&can_round, is_stored)| can_round && is_stored)
            .collect()
    }

    /// Returns the cost of reading `id` from memory.
    fn compute_capacity(&self, id: NodeId) -> u64 {
        let node = &self.nodes[id];
        let distinct = if node.op == Op::Broadcast { &self.nodes[node.operands[0]] } else { node };
        let count = distinct.shape.element_count().unwrap_or(usize::MAX).min(MAX_COUNTED_ELEMENTS);
        let dtype = if self.can_round[id] { BF16 } else { node.dtype };
        // Small values are free, so that they do not decide between equally large ones.
        let bytes = if is_large(&distinct.shape) { count as u64 * dtype.size() as u64 } else { 0 };
        bytes * if self.is_stored[id] { READ_COST } else { READ_COST + WRITE_COST }
    }

    /// Returns the earlier nodes that the phase of `members` recomputes, in topological order, and
    /// records which ones it reads from memory.
    pub(super) fn select_recomputed_nodes(&mut self, members: &[NodeId]) -> Vec<NodeId> {
        let PhaseAssignment { kinds, phases, sources, .. } = self.assignment;
        // Flow enters a value at its vertex, and leaves it at the next vertex, for its operands.
        let mut network = DiGraph::<(), u64>::new();
        let (source, sink) = (network.add_node(()), network.add_node(()));
        let mut vertices = FxHashMap::<NodeId, NodeIndex>::default();
        let fused = members.iter().filter(|&&id| kinds[id] == NodeKind::Fusable);
        let operands = fused.flat_map(|&id| &self.nodes[id].operands).map(|&x| sources[x]);
        let mut pending: VecDeque<_> = operands
            .filter(|&x| kinds[x] != NodeKind::Fusable || phases[x] < phases[members[0]])
            .map(|x| (source, x, 0))
            .collect();
        while let Some((user, id, depth)) = pending.pop_front() {
            let entry = *vertices.entry(id).or_insert_with(|| {
                let (entry, exit) = (network.add_node(()), network.add_node(()));
                network.add_edge(entry, exit, self.compute_capacity(id));
                if self.can_recompute[id] && depth < MAX_RECOMPUTED_DEPTH {
                    let operands = self.nodes[id].operands.iter();
                    pending.extend(operands.map(|&x| (exit, sources[x], depth + 1)));
                } else {
                    network.add_edge(exit, sink, UNLIMITED_CAPACITY);
                }
                entry
            });
            network.add_edge(user, entry, UNLIMITED_CAPACITY);
        }

        let is_reached = mark_source_side(&network, source, sink);
        let mut recomputed = Vec::new();
        for (id, entry) in vertices.into_iter().filter(|(_, entry)| is_reached[entry.index()]) {
            match is_reached[entry.index() + 1] {
                true => recomputed.push(id),
                false => self.is_stored[id] = true,
            }
        }
        recomputed.sort_unstable();
        recomputed
    }
}

/// Returns whether each vertex is on the side of `source` in the minimum cut that is nearest to it.
fn mark_source_side(network: &DiGraph<(), u64>, source: NodeIndex, sink: NodeIndex) -> Vec<bool> {
    let (_, flows) = dinics(network, source, sink);
    let mut residual = network.filter_map(|_, ()| Some(()), |_, _| None::<()>);
    for (edge, flow) in network.edge_references().zip(flows) {
        if flow < *edge.weight() {
            residual.add_edge(edge.source(), edge.target(), ());
        }
        if flow > 0 {
            residual.add_edge(edge.target(), edge.source(), ());
        }
    }
    let mut is_reached = vec![false; network.node_count()];
    Dfs::new(&residual, source)
        .iter(&residual)
        .for_each(|vertex| is_reached[vertex.index()] = true);
    is_reached
}
