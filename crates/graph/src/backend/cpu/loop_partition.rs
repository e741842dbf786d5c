//! Partitions a loop along an independent batch axis, so that each thread runs all iterations.
//!
//! The iterations of a recurrence are too short to synchronize threads after each one.

use tensor_core::Shape;

use super::{Node, byte_count, element_count};
use crate::ir::{Body, IrGraph, LoopKind, Op};
use crate::optimize::{GraphSharding, Sharding, is_indexed_access_cheaper, iter_shardings};

/// A matmul with fewer rows is limited by loading its weights.
pub(super) const MIN_MATMUL_ROWS: usize = 16;
/// Every partition reads the weights, so they must stay in its core's cache across iterations.
const MAX_WEIGHT_BYTES: usize = 768 << 10;
/// The minimum size of a partition's largest value. Below it, kernel call overhead dominates. More
/// than two partitions require four times this size, since threads may not be available.
const MIN_VALUE_BYTES: usize = 3 << 10;
/// The minimum size of that value summed over all iterations. Below it, waking a thread costs more.
const MIN_LOOP_BYTES: usize = 32 << 10;
const MAX_PARTITIONS: usize = 64;

pub(super) struct LoopPartitioning {
    pub(super) batch_size: usize,
    pub(super) partition_count: usize,
    pub(super) sharding: GraphSharding,
}

impl LoopPartitioning {
    pub(super) fn unpartitioned(step: &IrGraph<Shape>) -> Self {
        Self {
            batch_size: 1,
            partition_count: 1,
            sharding: GraphSharding::new(vec![Sharding::Replicated; step.nodes.len()]),
        }
    }
}

/// Chooses the partitioning of a loop whose `step` returns the next carries, then the stacked
/// outputs.
pub(super) fn partition_loop(body: &Body, step: &IrGraph<Shape>) -> LoopPartitioning {
    let nodes = &step.nodes[..];
    let largest = step.outputs.iter().copied().max_by_key(|&id| byte_count(&nodes[id]));
    let Some(largest) = largest.filter(|_| body.kind != LoopKind::While && body.is_pure()) else {
        return LoopPartitioning::unpartitioned(step);
    };
    let try_sharding = |(batch_size, sharding): (usize, GraphSharding)| {
        let stacks_are_sharded = sharding.are_all_sharded(&step.outputs[body.carry_count..]);
        let (max_partitions, largest) = compute_matmul_partition_limits(step, &sharding);
        let by_size = (largest / MIN_VALUE_BYTES).min(2).max(largest / (4 * MIN_VALUE_BYTES));
        let partition_count = max_partitions.min(by_size).min(batch_size).min(MAX_PARTITIONS);
        let is_long = largest.saturating_mul(body.length.as_concrete()) >= MIN_LOOP_BYTES;
        (stacks_are_sharded && is_long && partition_count > 1).then(|| LoopPartitioning {
            batch_size,
            partition_count: 1 << partition_count.ilog2(),
            sharding,
        })
    };
    iter_shardings(step, body.carry_count, largest)
        .find_map(try_sharding)
        .unwrap_or_else(|| LoopPartitioning::unpartitioned(step))
}

/// Returns the updates of `node`, if it is a scatter into a small part of its base.
fn find_small_scatter_updates<'a>(step: &'a IrGraph<Shape>, node: &Node) -> Option<&'a Node> {
    let updates = matches!(node.op, Op::Scatter { .. }).then(|| &step.nodes[node.operands[2]]);
    updates.filter(|updates| is_indexed_access_cheaper(element_count(updates), element_count(node)))
}

/// Returns the maximum partition count that the matmuls allow, and the size in bytes of the
/// largest sharded value.
fn compute_matmul_partition_limits(
    step: &IrGraph<Shape>,
    sharding: &GraphSharding,
) -> (usize, usize) {
    let node_limits = step
        .nodes
        .iter()
        .zip(&sharding.nodes)
        .filter(|(node, _)| !node.op.is_view())
        .map(|(node, &part)| match part {
            Sharding::Sharded(axis) if node.op == Op::MatMul && axis + 2 >= node.shape.rank() => {
                (node.shape[axis] / MIN_MATMUL_ROWS, byte_count(node))
            }
            // An iteration may read only a small part of an argument, such as an embedding table.
            Sharding::Sharded(_) if matches!(node.op, Op::Argument(_)) => (usize::MAX, 0),
            // A scatter costs as much as its updates, provided that it runs in place, which
            // requires contiguous shards.
            Sharding::Sharded(axis)
                if let Some(updates) = find_small_scatter_updates(step, node) =>
            {
                let is_contiguous = node.shape[..axis].iter().all(|&len| len == 1);
                (if is_contiguous { usize::MAX } else { 1 }, byte_count(updates))
            }
            Sharding::Sharded(_) => (usize::MAX, byte_count(node)),
            Sharding::Replicated | Sharding::Partial => {
                (if byte_count(node) > MAX_WEIGHT_BYTES { 1 } else { usize::MAX }, 0)
            }
        });
    let inner = sharding
        .nested_loops
        .values()
        .map(|(step, sharding)| compute_matmul_partition_limits(step, sharding));
    node_limits.chain(inner).fold((usize::MAX, 0), |a, b| (a.0.min(b.0), a.1.max(b.1)))
}
