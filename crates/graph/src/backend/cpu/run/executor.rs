//! Executes a plan: resolves its buffer addresses, then calls each kernel.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tensor_core::{Layout, Tensor};
use tensor_ops::kernel::{current_thread_budget, simulate_critical_path, with_pool_client};

use super::arena::Arena;
use super::dispatch::{Context, RunResult, execute_instruction};
use super::nested_plan::{OperandAddresses, try_run_tasks_in_parallel};
use super::packed::PackedVersions;
use crate::Result;
use crate::backend::bindings::ExternalBuffer;
use crate::backend::cpu::parallel_groups::ParallelGroup;
use crate::backend::cpu::{AllocatedPlan, WeightPacking};
use crate::backend::{self, InputValue, ParamsRef, Recorder, RunArguments, RunOutputs};

/// A plan whose external buffers are bound to a program's inputs and parameters.
#[derive(Debug)]
pub(crate) struct Executable {
    pub(crate) allocated: AllocatedPlan,
    pub(crate) parallel_groups: Vec<ParallelGroup>,
    pub(crate) packings: Vec<WeightPacking>,
    pub(crate) external: Vec<ExternalBuffer>,
    pub(crate) packed: Vec<Arc<PackedVersions>>,
}

/// Each function here requires `operands` to hold the operand addresses of all instructions.
impl Executable {
    unsafe fn execute_instruction_at(
        &self,
        index: usize,
        operands: OperandAddresses<'_>,
        context: Context<'_>,
    ) -> RunResult<'_> {
        let allocated = &self.allocated;
        // SAFETY: the caller guarantees that `operands` holds this instruction's addresses.
        unsafe {
            execute_instruction(
                allocated,
                &allocated.instructions[index],
                &operands.0[allocated.operand_address_range(index)],
                context,
            )
        }
    }

    unsafe fn execute_all_instructions(
        &self,
        operands: OperandAddresses<'_>,
        context: Context<'_>,
    ) -> RunResult<'_> {
        self.parallel_groups.iter().try_for_each(|group| {
            // SAFETY: the caller guarantees valid `operands`, and group members are independent.
            let member = |index: usize| unsafe {
                self.execute_instruction_at(group.members[index], operands, context)
            };
            match group.members.len() {
                count @ 2.. if group.should_run_in_parallel(current_thread_budget()) => {
                    try_run_tasks_in_parallel(count, member)
                }
                count => (0..count).try_for_each(member),
            }
        })
    }

    /// Runs the instructions serially, and records the duration of each in `times`.
    unsafe fn execute_timed_instructions(
        &self,
        operands: OperandAddresses<'_>,
        context: Context<'_>,
        times: &mut [Duration],
    ) -> RunResult<'_> {
        self.parallel_groups.iter().flat_map(|group| &group.members).try_for_each(|&index| {
            let start = Instant::now();
            // SAFETY: the caller guarantees that `operands` holds every instruction's addresses.
            unsafe { self.execute_instruction_at(index, operands, context) }
                .map(|()| times[index] = start.elapsed())
        })
    }
}

/// Returns how many elements negative strides put before a view's first element. A plan measures
/// an input's offsets from that lowest address.
pub(crate) fn compute_negative_stride_offset(layout: &Layout) -> usize {
    let axes = layout.shape().iter().zip(layout.strides());
    axes.map(|(len, stride)| len.saturating_sub(1) * stride.min(&0).unsigned_abs()).sum()
}

/// A reusable address table. Its contents are invalid between runs.
#[derive(Debug, Default)]
struct Addresses(Vec<*mut u8>);

// SAFETY: the addresses are only used within the call that stores them.
unsafe impl Send for Addresses {}
// SAFETY: as above, and that call has exclusive access.
unsafe impl Sync for Addresses {}

/// The per-thread state for executing plans.
#[derive(Debug, Default)]
pub(crate) struct Executor {
    arena: Arena,
    /// The base address of the arena, then of each external buffer.
    bases: Addresses,
    operands: Addresses,
    /// Keeps packed weights alive during a run.
    packed_weights: Vec<Tensor>,
    /// The outputs of the latest run, until it is finished.
    outputs: Vec<Tensor>,
}

impl backend::Executor for Executor {
    /// Runs the whole plan.
    unsafe fn begin_run(
        &mut self,
        plan: &dyn backend::Executable,
        mut arguments: RunArguments<'_, '_>,
    ) -> Result<()> {
        let plan: &Executable = plan.as_concrete();
        let allocated = &plan.allocated;
        let mut outputs = Vec::with_capacity(allocated.outputs.len());
        for node in allocated.outputs.iter().map(|&id| &allocated.nodes[id]) {
            outputs.push(Tensor::for_overwrite(node.dtype, &node.shape)?);
        }
        // SAFETY: the caller guarantees that `arguments` have the shapes and strides of `plan`.
        unsafe { self.resolve_base_addresses(plan, &mut arguments, &mut outputs) }?;

        let RunArguments { params_ref, recorder, .. } = arguments;
        let Self { bases: Addresses(bases), operands: Addresses(operands), packed_weights, .. } =
            self;
        operands.clear();
        let addresses = allocated.addresses.iter();
        operands.extend(
            addresses.map(|address| bases[address.base as usize].wrapping_add(address.offset)),
        );
        let context =
            Context { params: params_ref.params(), key: params_ref.random_key(), timings: None };
        // SAFETY: each buffer has its planned size, and buffer allocation ensures that no
        // instruction overwrites a live value.
        let result = with_pool_client(|| unsafe {
            match recorder {
                None => plan.execute_all_instructions(OperandAddresses(operands), context),
                Some(Recorder::PerInstruction(times, timings)) => plan.execute_timed_instructions(
                    OperandAddresses(operands),
                    Context { timings: Some(timings), ..context },
                    times,
                ),
                Some(Recorder::CriticalPath { thread_count, min_time }) => {
                    let (result, time) = simulate_critical_path(thread_count, || {
                        plan.execute_all_instructions(OperandAddresses(operands), context)
                    });
                    *min_time = Some(min_time.map_or(time, |min_time| min_time.min(time)));
                    result
                }
            }
        });
        result.map_err(|failure| failure.into_error())?;
        packed_weights.clear();
        self.outputs = outputs;
        Ok(())
    }

    fn finish_run(&mut self, _plan: &dyn backend::Executable) -> Result<RunOutputs> {
        Ok(RunOutputs::Host(std::mem::take(&mut self.outputs)))
    }
}

impl Executor {
    /// Sets `bases`, and packs the weights that have changed.
    ///
    /// # Safety
    /// As for [`backend::Executor::begin_run`].
    unsafe fn resolve_base_addresses(
        &mut self,
        plan: &Executable,
        RunArguments { params_ref, slots, inputs, .. }: &mut RunArguments<'_, '_>,
        outputs: &mut [Tensor],
    ) -> Result<()> {
        let (Self { arena, bases: Addresses(bases), packed_weights, .. }, allocated) =
            (self, &plan.allocated);
        packed_weights.clear();
        bases.clear();
        bases.push(arena.reserve(allocated.arena_bytes)?);
        let mut retain = |tensor: Tensor| packed_weights.push_mut(tensor).as_ptr().cast_mut();
        for external in &plan.external {
            let base = match (external, &mut **params_ref) {
                (&ExternalBuffer::Parameter { index, written: true }, ParamsRef::Write(params)) => {
                    let slot = &mut params.slots[slots[index]];
                    slot.host_tensor_mut()?.view_mut()?.as_mut_ptr()
                }
                (&ExternalBuffer::Parameter { index, .. }, _) => {
                    params_ref.params().slots[slots[index]].host_tensor()?.as_ptr().cast_mut()
                }
                (&ExternalBuffer::Input(index), _) => {
                    let input = inputs[index]
                        .as_ref()
                        .and_then(InputValue::as_host_view)
                        .expect("the runner provides each required input on the host");
                    input.as_ptr().cast_mut().wrapping_sub(
                        compute_negative_stride_offset(input.layout()) * input.dtype().size(),
                    )
                }
                (ExternalBuffer::Constant(tensor), _) => tensor.as_ptr().cast_mut(),
                (&ExternalBuffer::Output(index), _) => outputs[index].view_mut()?.as_mut_ptr(),
                (ExternalBuffer::Bf16Copy(_), _) => unreachable!("the CPU keeps no bf16 copies"),
                (&ExternalBuffer::Packed(index), _) => {
                    let buffer = plan.packings[index].weights.buffer;
                    let weights =
                        allocated.external_buffers.partition_point(|&other| other < buffer);
                    let version = match plan.external[weights] {
                        ExternalBuffer::Parameter { index, .. } => {
                            Some(&params_ref.params().slots[slots[index]].version)
                        }
                        _ => None,
                    };
                    // SAFETY: the weights precede their packed form, so `bases` has their address.
                    retain(unsafe {
                        plan.packed[index].get_or_pack(
                            &plan.packings[index],
                            bases[weights + 1],
                            version,
                        )
                    }?)
                }
            };
            bases.push(base);
        }
        Ok(())
    }
}
