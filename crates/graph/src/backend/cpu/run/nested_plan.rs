//! Executes a nested plan for one batch partition.

use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use tensor_ops::kernel::{parallel_for, partition_range};

use super::dispatch::{Context, RunResult, execute_instruction};
use crate::backend::cpu::kernel::{BufferBinding, NestedPlan, Partitions};
use crate::backend::cpu::{Instruction, Kernel};
use crate::backend::lower::Iteration;
use crate::plan::BufferSource;

/// The addresses of an instruction's operands.
#[derive(Clone, Copy)]
pub(super) struct OperandAddresses<'a>(pub(super) &'a [*mut u8]);

// SAFETY: sharing raw addresses is harmless, and tasks write disjoint parts of the operands.
unsafe impl Sync for OperandAddresses<'_> {}

/// Identifies one invocation of a nested plan.
#[derive(Clone, Copy, Default)]
pub(super) struct Invocation {
    pub(super) task: usize,
    pub(super) first_sample: usize,
    pub(super) iteration: Iteration,
}

impl OperandAddresses<'_> {
    /// Returns the address of operand `index`. As a method, it makes closures capture the `Sync`
    /// wrapper.
    pub(super) fn address(&self, index: usize) -> *mut u8 {
        self.0[index]
    }

    #[inline]
    pub(super) fn resolve_binding(
        &self,
        binding: &BufferBinding,
        invocation: Invocation,
    ) -> *mut u8 {
        let offset = invocation.task as isize * binding.task_stride
            + invocation.first_sample as isize * binding.batch_stride
            + binding.base.compute_offset(invocation.iteration);
        self.0[binding.base.operand].wrapping_offset(offset)
    }
}

impl Partitions {
    /// Returns the first sample of partition `index`, and its plan.
    pub(super) fn get_partition_start_and_plan(&self, index: usize) -> (usize, &NestedPlan) {
        let samples = partition_range(self.batch_size, self.count, index);
        (
            samples.start,
            self.plans
                .iter()
                .find(|plan| plan.batch_size == samples.len())
                .expect("every partition size has a plan"),
        )
    }
}

impl NestedPlan {
    /// Runs the plan. If `is_repeated`, an earlier run has checked its invariant arguments.
    ///
    /// # Safety
    /// `workspace` must be exclusive to this thread, and have [`Partitions::workspace_bytes`]
    /// bytes. `resolve` must return the address of each binding.
    #[inline]
    pub(super) unsafe fn execute(
        &self,
        workspace: *mut u8,
        resolve: impl Fn(&BufferBinding) -> *mut u8,
        context: Context<'_>,
        is_repeated: bool,
    ) -> RunResult<'_> {
        let allocated = &self.allocated;
        let bases = workspace.wrapping_add(allocated.arena_bytes).cast::<*mut u8>();
        let operand_addresses = bases.wrapping_add(1 + self.bindings.len());
        // SAFETY: after the arena, `workspace` fits the base addresses and one instruction's
        // operands.
        unsafe {
            bases.write(workspace);
            for (index, (binding, &buffer)) in
                self.bindings.iter().zip(&allocated.external_buffers).enumerate()
            {
                bases.add(1 + index).write(match &allocated.buffers[buffer].source {
                    BufferSource::Constant(tensor) => tensor.as_ptr().cast_mut(),
                    _ => resolve(binding),
                });
            }
            let mut addresses = &allocated.addresses[..];
            for instruction in &allocated.instructions {
                let next;
                (next, addresses) = addresses.split_at(instruction.operands.len());
                if is_repeated && self.is_invariant_check(instruction) {
                    continue;
                }
                for (index, address) in next.iter().enumerate() {
                    operand_addresses
                        .add(index)
                        .write((*bases.add(address.base as usize)).wrapping_add(address.offset));
                }
                let timing = context.timings.map(|timings| (timings, Instant::now()));
                execute_instruction(
                    allocated,
                    instruction,
                    std::slice::from_raw_parts(operand_addresses, next.len()),
                    context,
                )?;
                timing
                    .into_iter()
                    .for_each(|(timings, start)| timings.record_time(instruction, start.elapsed()));
            }
        }
        Ok(())
    }

    #[inline]
    fn is_invariant_check(&self, instruction: &Instruction) -> bool {
        matches!(instruction.kernel, Kernel::CheckIndices(_))
            && matches!(
                self.allocated.buffers[instruction.operands[0].buffer].source,
                BufferSource::Argument { whole: true, .. }
            )
    }
}

/// Runs tasks in parallel. Returns the failure with the lowest task index, for determinism.
pub(super) fn try_run_tasks_in_parallel<'a>(
    task_count: usize,
    task: impl Fn(usize) -> RunResult<'a> + Sync,
) -> RunResult<'a> {
    let first = Mutex::new((task_count, Ok(())));
    parallel_for(task_count, |index| {
        if let failed @ Err(_) = task(index) {
            let mut first = first.lock().unwrap_or_else(PoisonError::into_inner);
            if index < first.0 {
                *first = (index, failed);
            }
        }
    });
    first.into_inner().unwrap_or_else(PoisonError::into_inner).1
}
