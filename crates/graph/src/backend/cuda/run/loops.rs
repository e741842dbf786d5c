//! Launches loops: unrolled, as a conditional node, or from the host.

use super::launch::{Frame, Launcher};
use super::loop_step::StepControl;
use crate::Result;
use crate::backend::cuda::driver::Address;
use crate::backend::cuda::{Loop, Schedule};
use crate::backend::gpu::loops::{LoopCopy, LoopStep};
use crate::backend::lower::{Iteration, OperandBinding};
use crate::ir::LoopKind;
use crate::plan::BufferSource;

/// One execution of a loop instruction.
#[derive(Clone, Copy)]
pub(super) struct LoopLaunch<'a> {
    pub(super) kernel: &'a Loop,
    pub(super) schedule: &'a Schedule,
    /// The number of the check that fails if a while loop exceeds its trip count.
    pub(super) check: usize,
    pub(super) operands: &'a [Address],
    /// That of the enclosing plan, with this loop added to its `loops`.
    pub(super) frame: Frame<'a>,
}

impl LoopLaunch<'_> {
    fn resolve_binding(&self, binding: &OperandBinding, iteration: Iteration) -> Address {
        self.operands[binding.operand].wrapping_add_signed(binding.compute_offset(iteration) as i64)
    }

    fn workspace(&self) -> Address {
        self.operands[self.operands.len() - 1]
    }

    /// Returns the copies of the initial carries that are not yet where `first` reads them.
    fn list_initial_copies(&self, first: Iteration) -> impl Iterator<Item = LoopCopy> {
        self.kernel.list_initial_copies(first).filter(move |copy| {
            self.resolve_binding(&copy.source, first)
                != self.resolve_binding(&copy.destination, first)
        })
    }
}

/// Every unsafe function here requires `launch.operands` to be the operand addresses of the loop.
impl Launcher<'_> {
    pub(super) unsafe fn launch_loop(&self, launch: LoopLaunch<'_>) -> Result<()> {
        // SAFETY: the caller guarantees valid operands.
        unsafe {
            match &launch.kernel.step {
                None => self.launch_unrolled_loop(launch),
                Some(step) => self.launch_stepped_loop(launch, step),
            }
        }
    }

    unsafe fn launch_unrolled_loop(&self, launch: LoopLaunch<'_>) -> Result<()> {
        let (control, count) = (&launch.kernel.control, launch.kernel.control.trip_count);
        let initial: Vec<_> =
            launch.list_initial_copies(control.locate_iteration(0, count)).collect();
        let last: Vec<_> = launch.kernel.list_final_copies().collect();
        // SAFETY: the caller guarantees valid operands.
        unsafe {
            self.launch_step_kernel(launch, StepControl::for_plain_copies(), &initial)?;
            (0..count).try_for_each(|index| {
                self.launch_body(launch, control.locate_iteration(index, count))
            })?;
            self.launch_step_kernel(launch, StepControl::for_plain_copies(), &last)
        }
    }

    unsafe fn launch_stepped_loop(&self, launch: LoopLaunch<'_>, step: &LoopStep) -> Result<()> {
        let (control, fixed) = (&launch.kernel.control, Iteration::default());
        for &(operand, row_bytes) in &control.zero_filled {
            self.stream.zero_async(launch.operands[operand], control.trip_count * row_bytes)?;
        }
        let handle = launch
            .frame
            .is_captured
            .then(|| self.stream.create_conditional_handle())
            .transpose()?;
        let is_running = launch.workspace() + step.state_offset as Address;
        let (is_while, is_counted) =
            (control.kind == LoopKind::While, control.kind == LoopKind::Counted);
        let after_iteration = StepControl {
            counters: is_running + size_of::<u64>() as Address,
            counter_count: step.counter_count as u64,
            is_first: false.into(),
            trip_count: control.trip_count as u64,
            reverse: control.reverse.into(),
            count: if is_counted { launch.operands[control.count_operand] } else { 0 },
            condition: if is_while {
                launch.resolve_binding(&control.carries[0].next, fixed)
            } else {
                0
            },
            failed_check: self.status,
            check: launch.check as u64,
            is_running,
            has_handle: handle.is_some().into(),
            handle: handle.unwrap_or(0),
        };
        let condition = if is_while { launch.operands[0] } else { 0 };
        let before_loop = StepControl { is_first: true.into(), condition, ..after_iteration };
        let loads = step.copies.iter().copied().filter(|copy| copy.source.row_stride != 0);
        let initial: Vec<_> = launch.list_initial_copies(fixed).chain(loads).collect();

        // SAFETY: the caller guarantees valid operands, and `handle` is new in the active capture.
        unsafe {
            let iterate = |launcher: &Launcher<'_>| {
                launcher.launch_body(launch, fixed)?;
                launcher.launch_step_kernel(launch, after_iteration, &step.copies)
            };
            self.launch_step_kernel(launch, before_loop, &initial)?;
            if let Some(handle) = handle {
                return self
                    .stream
                    .capture_while_node(handle, |stream| iterate(&Launcher { stream, ..*self }));
            }
            let mut flag = [0; size_of::<u64>()];
            while self.stream.download(is_running, &mut flag).map(|()| flag[0] != 0)? {
                iterate(self)?;
            }
        }
        Ok(())
    }

    unsafe fn launch_step_kernel(
        &self,
        launch: LoopLaunch<'_>,
        control: StepControl,
        copies: &[LoopCopy],
    ) -> Result<()> {
        let kernel = self.loaded.loop_step.as_ref().expect("a plan with a loop loads the kernel");
        // SAFETY: the caller guarantees valid operands.
        unsafe { kernel.launch(self.stream, control, copies, launch.operands) }
    }

    unsafe fn launch_body(&self, launch: LoopLaunch<'_>, iteration: Iteration) -> Result<()> {
        let Loop { body, bindings, .. } = launch.kernel;
        let base = |(&buffer, binding): (&usize, _)| match &body.buffers[buffer].source {
            BufferSource::Constant(tensor) => self.loaded.constant_address(tensor),
            _ => launch.resolve_binding(binding, iteration),
        };
        let external = body.external_buffers.iter().zip(bindings).map(base);
        let bases: Vec<_> = std::iter::once(launch.workspace()).chain(external).collect();
        let is_conditional = launch.frame.is_conditional || launch.kernel.step.is_some();
        let frame = Frame { allocated: body, bases: &bases, is_conditional, ..launch.frame };
        // SAFETY: each binding resolves to this iteration's row or to its carries.
        unsafe { self.submit_launches(frame, 0, &launch.schedule.launches) }
    }
}
