//! Executes a loop over batch tiles. Each task runs its tiles through the whole nested plan.
//!
//! Partial sums are combined by pairwise tree reduction. Each task takes one subtree, so the result
//! is bit-identical for any task count.

use tensor_ops::kernel::{PreparedKernel, current_thread_budget, parallel_for, with_scratch_ptr};

use super::dispatch::{Context, Failure, RunResult};
use super::nested_plan::{Invocation, OperandAddresses, try_run_tasks_in_parallel};
use crate::backend::cpu::Node;
use crate::backend::cpu::kernel::{BatchTiles, BufferBinding, PartialSum};

/// Several tasks per thread allow load balancing when one thread is slow.
const TASKS_PER_THREAD: usize = 8;

/// # Safety
/// `operands` must be the operand addresses of the tiled instruction, whose plan has `nodes`.
pub(super) unsafe fn run_batch_tiles<'a>(
    tiles: &'a BatchTiles,
    nodes: &'a [Node],
    operands: &[*mut u8],
    context: Context<'_>,
) -> RunResult<'a> {
    let task_count = tiles
        .partitions
        .count
        .min((TASKS_PER_THREAD * current_thread_budget()).next_power_of_two());
    let result =
        with_scratch_ptr((task_count - 1) * tiles.partial_sum_bytes, |scratch: *mut u8| {
            let (operands, scratch) = (OperandAddresses(operands), OperandAddresses(&[scratch]));
            // The first task accumulates directly into the outputs.
            let total = |task: usize, sum: &PartialSum| match task {
                0 => operands.address(sum.operand),
                _ => scratch
                    .address(0)
                    .wrapping_add((task - 1) * tiles.partial_sum_bytes + sum.start),
            };
            // SAFETY: the caller guarantees valid operand addresses, and each task has private sums.
            try_run_tasks_in_parallel(task_count, |task| unsafe {
                run_tile_range(tiles, [task, task_count], operands, |sum| total(task, sum), context)
            })?;
            parallel_for(tiles.sums.len(), |sum| {
                let sum = &tiles.sums[sum];
                for distance in (0..task_count.ilog2()).map(|round| 1 << round) {
                    for task in (0..task_count).step_by(2 * distance) {
                        // SAFETY: both buffers hold partials of this sum, which no other thread
                        // accesses.
                        unsafe { sum.add.run(&[total(task, sum), total(task + distance, sum)]) };
                    }
                }
            });
            Ok::<_, Box<Failure<'a>>>(())
        });
    result.map_err(|mut failure| {
        failure
            .node_stack
            .iter_mut()
            .for_each(|node_ref| *node_ref = (nodes, tiles.outer_nodes[node_ref.1]));
        failure
    })
}

/// Runs the tiles of `task`, and writes each of their sums to the address that `total` returns.
unsafe fn run_tile_range<'a>(
    tiles: &'a BatchTiles,
    [task, task_count]: [usize; 2],
    operands: OperandAddresses<'_>,
    total: impl Fn(&PartialSum) -> *mut u8,
    context: Context<'_>,
) -> RunResult<'a> {
    let (tiles_per_task, workspace_bytes) =
        (tiles.partitions.count / task_count, tiles.partitions.workspace_bytes());
    with_scratch_ptr(
        workspace_bytes + tiles_per_task.ilog2() as usize * tiles.partial_sum_bytes,
        |workspace: *mut u8| {
            // A stack of the partial sums that wait for their sibling subtree.
            let pending_sum = |depth: u32, sum: &PartialSum| match depth as usize {
                0 => total(sum),
                depth => workspace.wrapping_add(
                    workspace_bytes + (depth - 1) * tiles.partial_sum_bytes + sum.start,
                ),
            };
            for tile in 0..tiles_per_task {
                let ((first_sample, plan), top) = (
                    tiles.partitions.get_partition_start_and_plan(task * tiles_per_task + tile),
                    tile.count_ones(),
                );
                let resolve = |binding: &BufferBinding| match binding.sum {
                    Some(sum) => pending_sum(top, &tiles.sums[sum]),
                    None => operands.resolve_binding(
                        binding,
                        Invocation { first_sample, ..Invocation::default() },
                    ),
                };
                // SAFETY: each binding resolves to this tile's shard or to this task's private sums.
                unsafe {
                    plan.execute(workspace, resolve, context, false)?;
                    for sum in &tiles.sums {
                        for depth in (top - tile.trailing_ones()..top).rev() {
                            sum.add.run(&[pending_sum(depth, sum), pending_sum(depth + 1, sum)]);
                        }
                    }
                }
            }
            Ok(())
        },
    )
}
