//! Lowers a batch-tiled subgraph to a nested plan that processes one tile.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use tensor_core::DType;
use tensor_ops::kernel::{
    Access, AffineMap, BinaryOp, ElementwiseOp, MemoryFormat, PreparedRegion, Region,
};

use super::Lowering;
use super::nested_plan::{self, NestedGraph, NestedOperand};
use crate::Result;
use crate::backend::cpu::batch_tiling::TiledSubgraph;
use crate::backend::cpu::kernel::{BatchTiles, BufferBinding, PartialSum};
use crate::backend::cpu::loop_partition::MIN_MATMUL_ROWS;
use crate::backend::cpu::{Kernel, Node, byte_count, element_count};
use crate::backend::pipeline::allocate_plan;
use crate::ir::{IrGraph, NodeId, Op};
use crate::optimize::GraphSharding;
use crate::optimize::Sharding;
use crate::plan::BufferView;

/// The target size of a tile's live values: about half of a core's private cache.
const TILE_BYTES: usize = 512 << 10;
/// The minimum size of a tile's largest value. Below it, kernel call overhead dominates.
const MIN_VALUE_BYTES: usize = 16 << 10;
/// Enough tiles for load balancing, provided that they do not become too small.
const TARGET_TILE_COUNT: usize = 16;
const MIN_TILE_COUNT: usize = 8;

/// A tiled subgraph extracted into a standalone graph.
#[derive(Default)]
struct ExtractedSubgraph {
    nodes: Vec<Node>,
    parts: Vec<Sharding>,
    /// Maps each node to the node of the parent graph.
    outer_nodes: Vec<NodeId>,
    arguments: Vec<NestedOperand>,
}

impl ExtractedSubgraph {
    fn push_node(&mut self, node: Node, part: Sharding, outer: NodeId) -> NodeId {
        self.nodes.push(node);
        self.parts.push(part);
        self.outer_nodes.push(outer);
        self.nodes.len() - 1
    }
}

impl Lowering<'_, '_> {
    pub(super) fn lower_tiled_subgraph(&mut self, tiled: &TiledSubgraph) -> Result<()> {
        let ExtractedSubgraph { nodes, parts, outer_nodes, arguments } =
            self.extract_subgraph(tiled)?;
        let is_result =
            |&id: &NodeId| tiled.members.contains(&outer_nodes[id]) && self.stored[outer_nodes[id]];
        let graph = IrGraph {
            outputs: (0..nodes.len()).filter(is_result).collect(),
            nodes,
            assignments: Vec::new(),
        };
        let result = |&id: &NodeId| {
            let (node, part) = (outer_nodes[id], parts[id]);
            Ok(NestedOperand {
                node,
                tensor: self.allocate_tiled_output(tiled, node, part)?,
                part,
                is_invariant: false,
            })
        };
        let results = graph.outputs.iter().map(result).collect::<Result<Vec<_>>>()?;
        let nested = NestedGraph {
            graph: &graph,
            sharding: &GraphSharding::new(parts),
            batch_size: tiled.batch_size,
            trip_count: 1.0,
            arguments: &arguments,
            outputs: &results,
        };
        let count = self.choose_tile_count(&nested)?;
        let mut lowered_plans = self.lower_partitions(&nested, count)?;
        let mut inputs: Vec<_> = arguments.iter().map(|argument| argument.tensor.clone()).collect();
        let packed = self.hoist_weight_packing(&nested, &mut lowered_plans, &mut inputs)?;

        let outputs: Vec<_> = results.iter().map(|result| result.tensor.clone()).collect();
        let (mut bindings, mut sums, mut partial_sum_bytes) = (Vec::new(), Vec::new(), 0);
        for (result, operand) in results.iter().zip(inputs.len()..) {
            let sum = (result.part == Sharding::Partial).then_some(sums.len());
            bindings.push(BufferBinding { sum, ..result.to_binding(operand, tiled.batch_size) });
            if sum.is_some() {
                let node = &self.nodes[result.node];
                sums.push(PartialSum {
                    operand,
                    start: partial_sum_bytes,
                    add: build_accumulate_kernel(node.dtype, element_count(node)),
                });
                partial_sum_bytes += byte_count(node).next_multiple_of(64);
            }
        }
        let argument_bindings: Vec<_> = arguments
            .iter()
            .enumerate()
            .map(|(index, argument)| argument.to_binding(index, tiled.batch_size))
            .collect();
        let partitions = nested_plan::allocate_partition_buffers(
            &nested,
            count,
            lowered_plans,
            &packed,
            [&argument_bindings, &bindings],
        )?;
        let (fallible, nodes): (_, Vec<_>) =
            (partitions.is_fallible(), results.iter().map(|result| result.node).collect());
        let kernel = Kernel::BatchTiles(Arc::new(BatchTiles {
            partitions,
            outer_nodes,
            sums,
            partial_sum_bytes,
        }));
        self.emit_instruction(kernel, &nodes, inputs, &outputs).fallible = fallible;
        Ok(())
    }

    /// Allocates an output of the subgraph, in its preferred destination if possible.
    fn allocate_tiled_output(
        &mut self,
        tiled: &TiledSubgraph,
        node: NodeId,
        part: Sharding,
    ) -> Result<BufferView> {
        let is_concatenated_inside =
            self.concat_slots.get(&node).is_some_and(|(whole, ..)| *whole < tiled.members.end);
        // A concat operand that is already in place would be copied onto itself.
        let is_allocated = self.concat_locations.contains_key(&node);
        let order = self.get_preferred_memory_format(node);
        if !is_concatenated_inside
            && !is_allocated
            && order == MemoryFormat::ContiguousRows
            && part != Sharding::Partial
            && let Some(destination) = self
                .find_preferred_destination(node)?
                .filter(|destination| destination.layout.is_contiguous())
        {
            return self.assign_location(node, Some(destination), order);
        }
        self.assign_location(node, None, order)
    }

    fn extract_subgraph(&mut self, tiled: &TiledSubgraph) -> Result<ExtractedSubgraph> {
        let (mut subgraph, mut node_map) =
            (ExtractedSubgraph::default(), FxHashMap::<(NodeId, Sharding), NodeId>::default());
        for (id, split) in tiled.members.clone().zip(&tiled.splits) {
            let mut member = self.nodes[id].clone();
            for (operand, &part) in member.operands.iter_mut().zip(&split.operands) {
                *operand = match node_map.entry((*operand, part)) {
                    Entry::Occupied(existing) => *existing.get(),
                    Entry::Vacant(new) => {
                        *new.insert(self.import_operand(&mut subgraph, *operand, part)?)
                    }
                };
            }
            node_map.insert((id, split.result), subgraph.push_node(member, split.result, id));
        }
        Ok(subgraph)
    }

    /// Adds a node to `subgraph` that represents the parent graph's node `outer`.
    fn import_operand(
        &mut self,
        subgraph: &mut ExtractedSubgraph,
        outer: NodeId,
        part: Sharding,
    ) -> Result<NodeId> {
        let derive_node = |op, operands: &[NodeId]| Node {
            op,
            operands: operands.into(),
            ..self.nodes[outer].clone()
        };
        let base = &self.nodes[self.analysis.base[outer]];
        // Keep literals, so that a fused region embeds them instead of loading them.
        let node = if matches!(base.op, Op::Literal(_)) && element_count(&self.nodes[outer]) == 1 {
            derive_node(
                Op::Reshape,
                &[subgraph.push_node(base.clone(), Sharding::Replicated, outer)],
            )
        } else {
            let node = derive_node(Op::Argument(subgraph.arguments.len()), &[]);
            subgraph.arguments.push(NestedOperand {
                node: outer,
                tensor: self.resolve_value(outer)?,
                part,
                is_invariant: part == Sharding::Replicated,
            });
            node
        };
        Ok(subgraph.push_node(node, part, outer))
    }

    /// Returns the tile count, a power of two so that tiles divide evenly among threads.
    fn choose_tile_count(&self, nested: &NestedGraph<'_>) -> Result<usize> {
        let (batch_size, nodes) = (nested.batch_size, &nested.graph.nodes);
        let is_sharded_matmul = |(node, part): &(&Node, &Sharding)| {
            node.op == Op::MatMul && node.shape.rank() == 2 && **part != Sharding::Partial
        };
        let rows = nodes
            .iter()
            .zip(&nested.sharding.nodes)
            .filter(is_sharded_matmul)
            .map(|(node, _)| node.shape[0])
            .min();
        let mut count =
            rows.map_or(batch_size, |rows| (rows / MIN_MATMUL_ROWS).clamp(2, batch_size));
        if count > MIN_TILE_COUNT {
            let (size, trial) = (
                batch_size / MIN_TILE_COUNT,
                self.lower_partition(nested, batch_size / MIN_TILE_COUNT)?,
            );
            let live =
                allocate_plan::<super::CpuBackend<'_>>(trial.lowered.plan, trial.graph, None)?
                    .live_bytes
                    .saturating_mul(batch_size)
                    / size;
            let largest = nodes
                .iter()
                .filter(|node| !node.op.is_view() && !node.operands.is_empty())
                .map(byte_count)
                .max();
            let target_count = live.div_ceil(TILE_BYTES).max(TARGET_TILE_COUNT).next_power_of_two();
            count = target_count
                .min(largest.unwrap_or(0) / MIN_VALUE_BYTES)
                .clamp(MIN_TILE_COUNT, count);
        }
        Ok(1 << count.ilog2())
    }
}

/// Builds a kernel that adds its second operand to its first. Both have `len` contiguous elements.
fn build_accumulate_kernel(dtype: DType, len: usize) -> PreparedRegion {
    let access = |operand| Access::new(operand, dtype, AffineMap::new(0, (len > 1).then_some(1)));
    let mut region = Region::new(dtype, (len > 1).then_some(len));
    let operands = [0, 1].map(|operand| region.load(access(operand)));
    let sum = region.apply(ElementwiseOp::Binary(BinaryOp::Add), &operands);
    region.store(sum, access(0));
    PreparedRegion::new(region)
}
