//! Operator fusion and scheduling: groups nodes into instructions and orders them.

mod axes;
mod epilogue;
mod fusibility;
mod groups;

use std::ops::Range;

use smallvec::SmallVec;
use tensor_core::{DType, Shape};

pub(crate) use self::epilogue::{Epilogue, is_matmul_epilogue};
pub(crate) use self::fusibility::{
    compute_dtype, compute_view_bases, is_fusable, iteration_shape, match_scatter_add_into_zeros,
    to_elementwise_op,
};
use self::groups::GroupBuilder;
use super::layout::{self, InnermostAxis};
use super::partial_updates::mark_updated_values;
use super::{CostModel, count_uses};
use crate::ir::{IrGraph, NodeId, Op};

/// The nodes that lower to one instruction.
pub(crate) enum ScheduleItem {
    FusionGroup(FusionGroup),
    /// A matmul or a convolution, with its epilogue.
    Matmul(Epilogue),
    /// The index of a node range that is excluded from fusion.
    Excluded(usize),
    /// Any other node.
    Unfused(NodeId),
}

/// Elementwise nodes, reductions and scatters in one loop nest. A member reads operands that are
/// views of other members directly, and all other operands from memory.
pub(crate) struct FusionGroup {
    /// The compute dtype.
    pub(crate) dtype: DType,
    /// The trip count of each loop, always greater than 1.
    pub(crate) dims: SmallVec<usize, 6>,
    /// In topological order.
    pub(crate) members: Vec<FusedNode>,
}

pub(crate) struct FusedNode {
    pub(crate) node: NodeId,
    /// The loops that traverse its [`iteration_shape`] in row-major order.
    pub(crate) axes: SmallVec<usize, 6>,
}

/// Per-node analysis results for fusion and lowering.
pub(crate) struct NodeAnalysis {
    /// The base of each node's view chain.
    pub(crate) base: Vec<NodeId>,
    pub(crate) uses: Vec<u32>,
    /// Whether a scatter or a loop can update the node's value in place.
    pub(crate) is_updated: Vec<bool>,
    pub(crate) innermost: Vec<Option<InnermostAxis>>,
    /// The sorted nodes that start a phase. No fusion group spans two phases.
    pub(crate) phase_starts: Vec<NodeId>,
}

impl NodeAnalysis {
    /// `arguments` holds the memory layout of each argument of a loop body.
    pub(crate) fn new(ir_graph: &IrGraph<Shape>, arguments: &[Option<InnermostAxis>]) -> Self {
        let base = compute_view_bases(&ir_graph.nodes);
        Self {
            is_updated: mark_updated_values(&ir_graph.nodes, &base),
            base,
            uses: count_uses(ir_graph),
            innermost: layout::assign_layouts(ir_graph, arguments),
            phase_starts: Vec::new(),
        }
    }
}

pub(crate) struct Schedule {
    pub(crate) items: Vec<ScheduleItem>,
    /// Whether each node is read outside its schedule item.
    pub(crate) is_materialized: Vec<bool>,
}

/// Fuses and orders the nodes. The caller compiles the sorted node ranges in `excluded`. An epilogue
/// for which `forbids_epilogue` is true is shortened.
pub(crate) fn build_schedule(
    ir_graph: &IrGraph<Shape>,
    analysis: &NodeAnalysis,
    cost: &CostModel,
    excluded: &[Range<NodeId>],
    forbids_epilogue: &dyn Fn(&Epilogue) -> bool,
) -> Schedule {
    let nodes = &ir_graph.nodes[..];
    // Each item is identified by the index of its last node, which is where it executes.
    let mut runs_at: Vec<Option<NodeId>> = vec![None; nodes.len()];
    let mut items = Vec::new();
    for (position, range) in excluded.iter().enumerate() {
        runs_at[range.clone()].fill(Some(range.end - 1));
        items.push((range.end - 1, ScheduleItem::Excluded(position)));
    }
    for id in (0..nodes.len()).rev() {
        let is_available = |epilogue: &Epilogue| {
            epilogue.members.iter().all(|&member| runs_at[member].is_none())
                && (epilogue.members.len() == 1 || !forbids_epilogue(epilogue))
        };
        if let Some(epilogue) =
            Epilogue::match_chain_ending_at_node(id, nodes, analysis).filter(is_available)
        {
            epilogue.members.iter().for_each(|&member| runs_at[member] = Some(id));
            items.push((id, ScheduleItem::Matmul(epilogue)));
        }
    }

    let mut builder = GroupBuilder::new(nodes, analysis, cost);
    for (id, node) in nodes.iter().enumerate() {
        if analysis.phase_starts.binary_search(&id).is_ok() {
            builder.close_all_groups();
        }
        let is_leaf = matches!(
            node.op,
            Op::Input(_) | Op::Parameter(_) | Op::Constant(_) | Op::Literal(_) | Op::Argument(_)
        );
        match (runs_at[id], fusibility::required_compute_dtype(node, nodes)) {
            _ if is_leaf || node.op.is_view() || matches!(node.op, Op::Output(_)) => {}
            (Some(position), _) => builder.add_fusion_barrier(id, position),
            (None, Some(dtype)) => builder.add_fusable_node(id, dtype),
            (None, None) => {
                builder.add_fusion_barrier(id, id);
                runs_at[id] = Some(id);
                items.push((id, ScheduleItem::Unfused(id)));
            }
        }
    }
    let mut barriers: Vec<_> = items.iter().map(|(position, _)| *position).collect();
    barriers.sort_unstable();
    for (position, group) in builder.finish_groups(&barriers) {
        group.members.iter().for_each(|member| runs_at[member.node] = Some(position));
        items.push((position, ScheduleItem::FusionGroup(group)));
    }
    items.sort_unstable_by_key(|(position, _)| *position);

    let mut is_materialized = vec![false; nodes.len()];
    for (id, node) in nodes.iter().enumerate().filter(|(_, node)| !node.op.is_view()) {
        for base in node.operands.iter().map(|&operand| analysis.base[operand]) {
            is_materialized[base] |= runs_at[base] != runs_at[id];
        }
    }
    ir_graph.roots().for_each(|root| is_materialized[analysis.base[root]] = true);
    Schedule { items: items.into_iter().map(|(_, item)| item).collect(), is_materialized }
}
