//! Executes the iterations of a loop.

use super::dispatch::{Context, Failure, RunResult};
use super::nested_plan::{Invocation, OperandAddresses, try_run_tasks_in_parallel};
use crate::backend::cpu::kernel::Loop;
use crate::interpret::NodeRef;
use crate::ir::{LoopKind, create_iteration_limit_error};
use crate::optimize::Sharding;

/// The profiler times one iteration in this many: a clock read costs as much as a small kernel.
const SAMPLED_STEPS: usize = 16;

/// One execution of a loop instruction. Its unsafe methods require `operands` to be the addresses of
/// that instruction.
#[derive(Clone, Copy)]
struct LoopRun<'a, 'o> {
    kernel: &'a Loop,
    operands: OperandAddresses<'o>,
    /// The number of iterations, or their limit in a while loop.
    count: usize,
}

/// # Safety
/// `operands` must be the operand addresses of the loop instruction for `node_ref`.
pub(super) unsafe fn run_loop<'a>(
    kernel: &'a Loop,
    node_ref: NodeRef<'a>,
    operands: &[*mut u8],
    context: Context<'_>,
) -> RunResult<'a> {
    let control = &kernel.control;
    // SAFETY: the caller guarantees valid operands, and the count of a counted loop is an i64.
    unsafe {
        let count = match control.kind {
            LoopKind::Counted => {
                let count = *operands[control.count_operand].cast::<i64>();
                count.clamp(0, control.trip_count as i64) as usize
            }
            LoopKind::Scan | LoopKind::While => control.trip_count,
        };
        let run = LoopRun { kernel, operands: OperandAddresses(operands), count };
        run.initialize_carries();
        let iteration_count = match control.kind {
            LoopKind::While => run.run_while_true(node_ref, context),
            LoopKind::Scan | LoopKind::Counted => {
                let run_partition =
                    |task| (0..count).try_for_each(|index| run.run_iteration(task, index, context));
                try_run_tasks_in_parallel(kernel.partitions.count, run_partition).map(|()| count)
            }
        };
        run.finalize_outputs(iteration_count.map_err(|mut failure| {
            failure.node_stack.push(node_ref);
            failure
        })?);
    }
    Ok(())
}

impl<'a> LoopRun<'a, '_> {
    /// Returns where `iteration` of partition `task` reads carry `index`.
    fn locate_carry(&self, index: usize, task: usize, iteration: usize) -> *mut u8 {
        let Loop { control, replicas, .. } = self.kernel;
        let binding = control.carries[index].current;
        let offset = binding.compute_offset(control.locate_iteration(iteration, self.count));
        let task_offset = task as isize * replicas[index].task_stride;
        self.operands.address(binding.operand).wrapping_offset(offset + task_offset)
    }

    unsafe fn initialize_carries(&self) {
        let Loop { control, replicas, .. } = self.kernel;
        for (index, (carry, replicas)) in control.carries.iter().zip(replicas).enumerate() {
            for task in 0..replicas.count {
                let (source, destination) =
                    (self.operands.address(index), self.locate_carry(index, task, 0));
                // SAFETY: both have `carry.bytes` contiguous bytes, and are either equal or disjoint.
                unsafe {
                    if replicas.part == Sharding::Partial && task > 0 {
                        destination.write_bytes(0, carry.bytes);
                    } else if source != destination {
                        destination.copy_from_nonoverlapping(source, carry.bytes);
                    }
                }
            }
        }
    }

    #[inline]
    unsafe fn run_iteration(
        &self,
        task: usize,
        index: usize,
        context: Context<'_>,
    ) -> RunResult<'a> {
        let Self { kernel, operands, count } = *self;
        let (first_sample, plan) = kernel.partitions.get_partition_start_and_plan(task);
        let invocation = Invocation {
            task,
            first_sample,
            iteration: kernel.control.locate_iteration(index, count),
        };
        let workspace =
            operands.address(operands.0.len() - 1).wrapping_add(task * kernel.workspace_bytes);
        let timings = context.timings.filter(|_| index.is_multiple_of(SAMPLED_STEPS));
        let resolve = |binding: &_| operands.resolve_binding(binding, invocation);
        // SAFETY: each binding resolves to this partition's shard of the row, or to its carries.
        unsafe { plan.execute(workspace, resolve, Context { timings, ..context }, index > 0) }
    }

    /// Iterates while the first carry is true, and returns the number of iterations.
    unsafe fn run_while_true(
        &self,
        (nodes, id): NodeRef<'a>,
        context: Context<'_>,
    ) -> Result<usize, Box<Failure<'a>>> {
        let mut index = 0;
        // SAFETY: the caller guarantees valid operands, and the first carry is a bool.
        unsafe {
            while *self.locate_carry(0, 0, index).cast::<bool>() {
                if index == self.count {
                    let error = create_iteration_limit_error(&nodes[id].origin, self.count);
                    return Err(Box::new(Failure { node_stack: Vec::new(), error }));
                }
                self.run_iteration(0, index, context)?;
                index += 1;
            }
        }
        Ok(index)
    }

    /// Moves each carry to its first slot, and zeroes the rows of the iterations that did not run.
    unsafe fn finalize_outputs(&self, iteration_count: usize) {
        let Loop { control, replicas, .. } = self.kernel;
        // SAFETY: a carry's two slots are disjoint, and the zero-filled operands are contiguous.
        unsafe {
            for (index, (carry, replicas)) in control.carries.iter().zip(replicas).enumerate() {
                for task in (0..replicas.count).filter(|_| carry.is_swapped_after(iteration_count))
                {
                    let [first, second] =
                        [0, 1].map(|parity| self.locate_carry(index, task, parity));
                    first.copy_from_nonoverlapping(second, carry.bytes);
                }
            }
            for &(operand, row_bytes) in &control.zero_filled {
                let skipped = self.operands.address(operand).add(iteration_count * row_bytes);
                skipped.write_bytes(0, (control.trip_count - iteration_count) * row_bytes);
            }
        }
    }
}
