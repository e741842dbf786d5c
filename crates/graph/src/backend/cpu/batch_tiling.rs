//! Finds subgraphs that treat samples independently, so that they can run on tiles of the batch.
//!
//! A network with small weights is limited by moving activations through the caches. A tile that
//! runs through the whole subgraph, forward and backward, stays in one core's private cache.
//! Reductions over the batch, such as weight gradients, are accumulated across tiles.

use std::ops::Range;

use rustc_hash::FxHashSet;

use tensor_core::Shape;

use super::{Node, byte_count, element_count, has_fast_kernels_for_dtype};
use crate::ir::{BinaryOp, IrGraph, NodeId, Op};
use crate::optimize::{AxisGroup, AxisGroups, PartitionRule, Sharding, reorder_nodes};

/// For smaller batches, intra-op parallelism keeps more threads busy.
const MIN_BATCH_SIZE: usize = 16;
/// Values with a smaller total size stay in cache without tiling.
const MIN_TILED_BYTES: usize = 3 << 20;
/// The tiles of a smaller value would take less time to compute than to dispatch.
const MIN_TILED_VALUE_BYTES: usize = 4 << 10;
/// Each tile reads all weights, so they must fit in cache, and be `MIN_BATCH_TO_WEIGHT_RATIO` times
/// smaller than the batch that they multiply.
const MAX_WEIGHT_BYTES: usize = 256 << 10;
const MIN_BATCH_TO_WEIGHT_RATIO: usize = 32;

/// A subgraph that runs one batch tile at a time.
#[derive(Debug)]
pub(super) struct TiledSubgraph {
    pub(super) batch_size: usize,
    pub(super) members: Range<NodeId>,
    /// The sharding of each member.
    pub(super) splits: Vec<PartitionRule>,
}

/// Finds the subgraphs to tile, and reorders the nodes so that the members of each are consecutive.
pub(super) fn find_tiled_subgraphs(graph: &mut IrGraph<Shape>) -> Vec<TiledSubgraph> {
    let nodes = &graph.nodes[..];
    let large_nodes = nodes.iter().filter(|node| byte_count(node) >= MIN_TILED_VALUE_BYTES);
    if !nodes.iter().any(is_matmul_or_conv)
        || sum_computed_node_bytes(large_nodes) < MIN_TILED_BYTES
    {
        return Vec::new();
    }
    let groups = AxisGroups::new(nodes, MIN_BATCH_SIZE);
    // A batch axis is the largest axis group along which sharding some matmul is profitable.
    let batch_of = |id: NodeId| {
        let candidates = groups
            .partition_rules(id)
            .filter(|(_, split)| is_batch_split_profitable(&nodes[id], split, nodes));
        candidates.map(|(group, _)| group).max_by_key(|&group| groups.group_size(group))
    };
    let batches =
        (0..nodes.len()).filter(|&id| is_matmul_or_conv(&nodes[id])).filter_map(batch_of).collect();
    let mut search = SubgraphSearch {
        nodes,
        groups,
        batches,
        open_batch: None,
        placements: Vec::new(),
        start: 0,
        order: Vec::new(),
        subgraphs: Vec::new(),
    };
    (0..nodes.len()).for_each(|id| search.visit_node(id));
    search.close_subgraph();
    let SubgraphSearch { order, subgraphs, .. } = search;
    if !subgraphs.is_empty() {
        reorder_nodes(graph, &order);
    }
    subgraphs
}

fn is_matmul_or_conv(node: &Node) -> bool {
    matches!(
        node.op,
        Op::MatMul | Op::Conv { .. } | Op::ConvInputGrad { .. } | Op::ConvWeightGrad { .. }
    )
}

fn sum_computed_node_bytes<'a>(nodes: impl Iterator<Item = &'a Node>) -> usize {
    nodes
        .filter(|node| !node.op.is_view() && !node.operands.is_empty())
        .map(byte_count)
        .fold(0, usize::saturating_add)
}

/// Returns whether each shard is contiguous, and the replicated and partial values are small in
/// comparison.
fn is_batch_split_profitable(node: &Node, split: &PartitionRule, nodes: &[Node]) -> bool {
    let parts = || {
        node.operands
            .iter()
            .map(|&x| &nodes[x])
            .zip(split.operands.iter().copied())
            .chain([(node, split.result)])
    };
    let sharded_elements = parts()
        .filter(|(_, part)| matches!(part, Sharding::Sharded(_)))
        .map(|(node, _)| element_count(node))
        .fold(0, usize::saturating_add);
    let is_small = |node: &Node| {
        byte_count(node) <= MAX_WEIGHT_BYTES
            && element_count(node) * MIN_BATCH_TO_WEIGHT_RATIO <= sharded_elements
    };
    let is_supported = match split.result {
        Sharding::Sharded(axis) => {
            node.op.is_view() || node.shape[..axis].iter().all(|&len| len == 1)
        }
        _ => has_fast_kernels_for_dtype(node.dtype),
    };
    let is_compatible = |(value, part): (&Node, Sharding)| match part {
        _ if element_count(value) == 0 => false,
        Sharding::Sharded(_) => true,
        Sharding::Replicated => !is_matmul_or_conv(node) || is_small(value),
        Sharding::Partial => is_small(value),
    };
    is_supported && parts().all(is_compatible)
}

/// The placement of a node relative to the open subgraph.
#[derive(Clone)]
enum Placement {
    Before,
    /// Includes the batch axis that the node is sharded along.
    Within(AxisGroup, PartitionRule),
    After,
}

struct SubgraphSearch<'a> {
    nodes: &'a [Node],
    groups: AxisGroups<'a>,
    batches: FxHashSet<AxisGroup>,
    /// The batch axis of the open subgraph's matmuls.
    open_batch: Option<AxisGroup>,
    placements: Vec<Placement>,
    /// The first node after the last closed subgraph.
    start: NodeId,
    order: Vec<NodeId>,
    subgraphs: Vec<TiledSubgraph>,
}

impl SubgraphSearch<'_> {
    fn get_node_sharding(&self, id: NodeId) -> Option<(AxisGroup, Sharding)> {
        match &self.placements[id] {
            Placement::Within(group, split) => Some((*group, split.result)),
            Placement::Before | Placement::After => None,
        }
    }

    fn visit_node(&mut self, id: NodeId) {
        let node = &self.nodes[id];
        let is_candidate = |(group, split): &(AxisGroup, PartitionRule)| {
            self.batches.contains(group) && is_batch_split_profitable(node, split, self.nodes)
        };
        let best_split =
            self.groups.partition_rules(id).filter(is_candidate).max_by_key(|&(group, _)| {
                (Some(group) == self.open_batch, self.groups.group_size(group))
            });
        let within = match (&node.operands[..], best_split) {
            (&[a, b], _)
                if node.op == Op::Binary(BinaryOp::Add)
                    && let Some((group, Sharding::Partial)) = self.get_node_sharding(a)
                    && self.get_node_sharding(b) == Some((group, Sharding::Partial)) =>
            {
                let split = PartitionRule {
                    result: Sharding::Partial,
                    operands: std::iter::repeat_n(Sharding::Partial, 2).collect(),
                };
                Some(Placement::Within(group, split))
            }
            (_, Some((group, split))) => {
                let is_available = |(&operand, &part): (&NodeId, &Sharding)| {
                    matches!(self.placements[operand], Placement::Before)
                        || self.get_node_sharding(operand) == Some((group, part))
                };
                let is_compatible = node.operands.iter().zip(&split.operands).all(is_available);
                if !is_compatible
                    || (is_matmul_or_conv(node)
                        && self.open_batch.is_some_and(|open_batch| open_batch != group))
                {
                    self.close_subgraph();
                }
                self.open_batch = self.open_batch.or(is_matmul_or_conv(node).then_some(group));
                Some(Placement::Within(group, split))
            }
            _ => None,
        };
        let depends_on_subgraph = node
            .operands
            .iter()
            .any(|&operand| !matches!(self.placements[operand], Placement::Before));
        // Custom ops keep their order, because they may communicate with other processes.
        let outside = if depends_on_subgraph || matches!(node.op, Op::Custom(_)) {
            Placement::After
        } else {
            Placement::Before
        };
        self.placements.push(within.unwrap_or(outside));
    }

    /// Closes the open subgraph, keeping its matmuls, their consumers, and the operands of those.
    /// If that is too small to be profitable, the node order is left unchanged.
    fn close_subgraph(&mut self) {
        let (nodes, ids) = (self.nodes, self.start..self.placements.len());
        let within = |id: &NodeId| self.get_node_sharding(*id).is_some();
        let mut kept: Vec<_> =
            ids.clone().map(|id| within(&id) && is_matmul_or_conv(&nodes[id])).collect();
        let inner_operands =
            |id: NodeId| nodes[id].operands.iter().filter(|x| within(x)).map(|x| x - ids.start);
        // The second iteration adds side outputs, such as bias gradients.
        for _ in 0..2 {
            for id in ids.clone().filter(within) {
                kept[id - ids.start] |= inner_operands(id).any(|x| kept[x]);
            }
            for id in ids.clone().rev() {
                if kept[id - ids.start] {
                    inner_operands(id).for_each(|x| kept[x] = true);
                }
            }
        }
        let members: Vec<_> = ids.clone().filter(|id| kept[id - ids.start]).collect();
        let is_profitable =
            sum_computed_node_bytes(members.iter().map(|&id| &nodes[id])) >= MIN_TILED_BYTES;
        let placements = &mut self.placements[ids.clone()];
        if let Some(batch) = self.open_batch.take().filter(|_| is_profitable) {
            let (before, after): (Vec<_>, Vec<_>) = ids
                .clone()
                .filter(|id| !kept[id - ids.start])
                .partition(|id| matches!(placements[id - ids.start], Placement::Before));
            let split_of = |id: &NodeId| {
                if let Placement::Within(_, split) = &placements[id - ids.start] {
                    Some(split.clone())
                } else {
                    None
                }
            };
            let first = self.order.len() + before.len();
            self.subgraphs.push(TiledSubgraph {
                batch_size: self.groups.group_size(batch),
                members: first..first + members.len(),
                splits: members.iter().filter_map(split_of).collect(),
            });
            self.order.extend([before, members, after].concat());
        } else {
            self.order.extend(ids.clone());
        }
        placements.fill(Placement::Before);
        self.start = ids.end;
    }
}
