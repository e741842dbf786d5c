//! Scheduling and rematerialization for devices on which memory traffic decides the time of a
//! fused kernel.
//!
//! A *phase* is a run of fusable nodes that needs no synchronization of the whole device, and that
//! therefore takes one pass over its tensors. `assign` gives each node a phase, `min_cut` chooses
//! which values a phase recomputes instead of reading them, and this module rebuilds the graph.

mod assign;
mod min_cut;

use rustc_hash::FxHashMap;
use tensor_core::DType::{BF16, F32};
use tensor_core::Shape;

pub(super) use self::assign::is_split_reduction;
use self::assign::{NodeKind, PhaseAssignment};
use self::min_cut::ValueStorage;
use super::fuse::{compute_dtype, is_fusable, to_elementwise_op};
use super::graph_utils::{mark_live_nodes, push_cast, retain_nodes, set_nodes};
use crate::ir::{IrGraph, Node, NodeId, Op};

/// Reading a smaller value costs less than a kernel launch.
const MIN_LARGE_ELEMENTS: usize = 1 << 14;

pub(super) fn is_large(shape: &Shape) -> bool {
    shape.element_count().is_ok_and(|count| count >= MIN_LARGE_ELEMENTS)
}

/// Returns whether `op` is a view through which a fused node can read another at no cost.
fn is_transparent_view(op: &Op) -> bool {
    matches!(op, Op::Reshape | Op::Permute(_))
}

/// Returns whether a copy of `node` costs less than a memory access, and has the same value. Half
/// precision arithmetic is excluded, because it is rounded only where it is stored.
pub(super) fn is_cheap_elementwise_op(node: &Node<Shape>, nodes: &[Node<Shape>]) -> bool {
    let is_cheap = match node.op {
        Op::Cast => true,
        Op::Unary(op) if op.special_function().is_some() => false,
        Op::Binary(op) if op.special_function().is_some() => false,
        _ => {
            to_elementwise_op(&node.op).is_some()
                && compute_dtype(node.dtype).is_none_or(|dtype| dtype == node.dtype)
        }
    };
    is_cheap && is_fusable(node, nodes)
}

/// Orders the nodes by phase, and gives each phase its own copies of the values that it recomputes.
/// With `rounds_activations`, the [activations](super::precision) that are stored become bf16.
///
/// Returns the first node of each phase. Nodes of different phases should not be fused.
pub(crate) fn schedule_phases(graph: &mut IrGraph<Shape>, rounds_activations: bool) -> Vec<NodeId> {
    if !graph.nodes.iter().any(|node| is_large(&node.shape)) {
        return Vec::new();
    }
    let assignment = PhaseAssignment::new(graph);
    let mut storage = ValueStorage::new(graph, &assignment, rounds_activations);
    let order = assignment.sort_nodes(&graph.nodes);
    let phases: Vec<_> = order
        .chunk_by(|&a, &b| assignment.phases[a] == assignment.phases[b])
        .map(|members| (members, storage.select_recomputed_nodes(members)))
        .collect();

    let mut builder = PhaseBuilder {
        old: &graph.nodes,
        is_rounded: storage.into_rounded_flags(),
        nodes: Vec::new(),
        stored_ids: vec![0; graph.nodes.len()],
        local_ids: FxHashMap::default(),
        views: FxHashMap::default(),
    };
    let mut starts = Vec::with_capacity(phases.len());
    for (members, recomputed) in phases {
        starts.push(builder.nodes.len());
        builder.local_ids.clear();
        let is_unfused = |&id: &NodeId| assignment.kinds[id] != NodeKind::Fusable;
        let (unfused, fused) = members.split_at(members.partition_point(is_unfused));
        unfused.iter().for_each(|&id| builder.stored_ids[id] = builder.copy_node(id));
        recomputed.into_iter().for_each(|id| _ = builder.copy_node(id));
        fused.iter().for_each(|&id| builder.stored_ids[id] = builder.copy_node(id));
    }
    builder.local_ids.clear();
    let mut root_ids = vec![0; graph.nodes.len()];
    graph.roots().for_each(|root| root_ids[root] = builder.resolve_operand(root));
    let nodes = builder.nodes;
    set_nodes(graph, nodes, &root_ids);

    let is_live = mark_live_nodes(graph, |_| false);
    retain_nodes(graph, &is_live);
    let (mut previous_start, mut live_count) = (0, 0);
    for start in &mut starts {
        live_count += is_live[previous_start..*start].iter().filter(|&&is_live| is_live).count();
        previous_start = std::mem::replace(start, live_count);
    }
    starts
}

struct PhaseBuilder<'a> {
    old: &'a [Node<Shape>],
    /// Whether each f32 node is stored in bf16. All its users then read the rounded value.
    is_rounded: Vec<bool>,
    nodes: Vec<Node<Shape>>,
    /// The new node from which later phases read each old one.
    stored_ids: Vec<NodeId>,
    /// The new node that the current phase has for an old one, in the old dtype.
    local_ids: FxHashMap<NodeId, NodeId>,
    /// The copy of each old view, keyed by that view and its new operand.
    views: FxHashMap<(NodeId, NodeId), NodeId>,
}

impl PhaseBuilder<'_> {
    /// Computes node `id` in the current phase, and returns the new node to store.
    fn copy_node(&mut self, id: NodeId) -> NodeId {
        let node = &self.old[id];
        let operands = node.operands.iter().map(|&x| self.resolve_operand(x)).collect();
        self.nodes.push(Node { operands, ..node.clone() });
        let mut stored = self.nodes.len() - 1;
        if self.is_rounded[id] {
            debug_assert_eq!(node.dtype, F32);
            stored = push_cast(&mut self.nodes, stored, BF16, &node.origin);
        }
        self.local_ids.insert(id, push_cast(&mut self.nodes, stored, node.dtype, &node.origin));
        stored
    }

    /// Returns the new node that the current phase reads for `operand`, and adds its views.
    fn resolve_operand(&mut self, operand: NodeId) -> NodeId {
        let (mut views, mut base) = (Vec::new(), operand);
        while self.old[base].op.is_view() {
            views.push(base);
            base = self.old[base].operands[0];
        }
        let Node { dtype, origin, .. } = &self.old[base];
        let upcast_stored = || push_cast(&mut self.nodes, self.stored_ids[base], *dtype, origin);
        let is_fused = views.iter().all(|&view| is_transparent_view(&self.old[view].op));
        let base = match is_fused {
            true => *self.local_ids.entry(base).or_insert_with(upcast_stored),
            false => self.stored_ids[base],
        };
        views.into_iter().rev().fold(base, |source, view| {
            *self.views.entry((view, source)).or_insert_with(|| {
                self.nodes.push(Node { operands: [source].into(), ..self.old[view].clone() });
                self.nodes.len() - 1
            })
        })
    }
}
