//! Records loops, and generates the kernels that advance them.
//!
//! A command buffer has no branches, so the host repeats a body, and the GPU skips the iterations after
//! the loop has ended. The second word of the status counts the loops that have: it is 1 once the
//! innermost running loop ends, and each loop that begins within that one adds 1 until it is left.
//! Guarded kernels return unless it is 0.

use tensor_core::DType::{Bool, I32, I64};

use super::copies::{RowCopy, STATE_BYTES, add_copies, generate_kernel, get_array};
use super::dispatch::{Operand, Part};
use super::{Command, Frame, Recorder};
use crate::Result;
use crate::backend::gpu::ir::Type;
use crate::backend::gpu::kernels::GeneratedKernel;
use crate::backend::gpu::loops::{LoopCopy, LoopStep};
use crate::backend::gpu::status::STATUS_BYTES;
use crate::backend::lower::{Iteration, LoopControl, OperandBinding};
use crate::backend::wgpu::memory::Address;
use crate::backend::wgpu::{Launch, Loop, Schedule, is_loop_polled};
use crate::ir::LoopKind;
use crate::plan::BufferSource;

#[derive(Clone, Copy, PartialEq)]
enum LoopEvent {
    Begin,
    EndIteration,
    Leave,
}

/// Generates the kernel of `event`. Its operands are the status, the state, and the condition of a
/// while loop or the count of a counted one.
fn generate_control_kernel(control: &LoopControl, event: LoopEvent) -> GeneratedKernel {
    generate_kernel(1, |builder| {
        let ([status, state], [zero, one]) =
            ([0, 1].map(|x| get_array(x, I32)), [0, 1].map(|x| builder.index(x)));
        let load = |array, index| builder.load(array, index).convert(Type::Index);
        builder.run_if(builder.thread().equal(0), || {
            let ended_count = load(status, one);
            builder.run_if(ended_count.greater(0), || match event {
                LoopEvent::Begin => builder.store(status, one, &[ended_count + 1]),
                LoopEvent::EndIteration => {}
                LoopEvent::Leave => builder.store(status, one, &[ended_count - 1]),
            });
            if event == LoopEvent::Leave {
                return;
            }
            builder.run_if(ended_count.equal(0), || {
                let [row, remaining] = if event == LoopEvent::Begin {
                    let mut count = builder.size(control.trip_count.min(MAX_TRIP_COUNT));
                    if control.kind == LoopKind::Counted {
                        let requested = builder.load(get_array(2, I64), zero);
                        count = requested.max(0).min(count.convert(I64)).convert(Type::Index);
                    }
                    [if control.reverse { count - 1 } else { zero }, count]
                } else {
                    let row = load(state, zero);
                    [if control.reverse { row - 1 } else { row + 1 }, load(state, one) - 1]
                };
                builder.store(state, zero, &[row]);
                builder.store(state, one, &[remaining]);
                let mut is_running = remaining.greater(0);
                if control.kind == LoopKind::While {
                    let holds = builder.load(get_array(2, Bool), zero);
                    builder.require(is_running | !holds, zero);
                    is_running = is_running & holds;
                }
                builder.store(status, one, &[!is_running]);
            });
        });
    })
}

/// No loop would reach this many iterations within hours, so a larger limit is equivalent.
const MAX_TRIP_COUNT: usize = 1 << 29;

/// One execution of a loop instruction.
#[derive(Clone, Copy)]
struct LoopLaunch<'a> {
    kernel: &'a Loop,
    schedule: &'a Schedule,
    /// The number of the check that fails if a while loop exceeds its trip count.
    check: usize,
    operands: &'a [Operand],
    /// That of the enclosing plan, with this loop added to its path.
    frame: Frame<'a>,
}

impl LoopLaunch<'_> {
    fn resolve_binding(&self, binding: &OperandBinding, iteration: Iteration) -> Address {
        self.operands[binding.operand]
            .address
            .add_offset(binding.compute_offset(iteration) as usize)
    }

    fn workspace(&self) -> &Address {
        &self.operands[self.operands.len() - 1].address
    }

    fn resolve_copy(&self, copy: LoopCopy) -> RowCopy {
        let bindings = [copy.source, copy.destination];
        let addresses =
            bindings.map(|binding| self.resolve_binding(&binding, Iteration::default()));
        let trip_count = self.kernel.control.trip_count;
        let row_strides = bindings.map(|binding| binding.row_stride);
        let step = self.kernel.step.as_ref().filter(|_| row_strides != [0; 2]);
        let rows = step.map(|step| (self.workspace().add_offset(step.state_offset), trip_count));
        RowCopy { row_strides, rows, ..RowCopy::new(addresses, copy.bytes) }
    }
}

impl Recorder<'_> {
    pub(super) fn record_loop(
        &mut self,
        frame: Frame<'_>,
        launch: &Launch,
        schedule: &Schedule,
        check: usize,
    ) -> Result<()> {
        let (kernel, index) = (launch.as_loop(frame.allocated), launch.instructions[0]);
        let (operands, path) = (&frame.resolve_operands(index), &[frame.path, &[index]].concat());
        let launch =
            LoopLaunch { kernel, schedule, check, operands, frame: Frame { path, ..frame } };
        if let Some(step) = &kernel.step {
            return self.record_repeated_loop(launch, step);
        }
        let (control, count) = (&kernel.control, kernel.control.trip_count);
        self.record_copies(launch, kernel.list_initial_copies(control.locate_iteration(0, count)))?;
        (0..count).try_for_each(|index| {
            self.record_body(launch, control.locate_iteration(index, count))
        })?;
        self.record_copies(launch, kernel.list_final_copies())
    }

    fn record_repeated_loop(&mut self, mut launch: LoopLaunch<'_>, step: &LoopStep) -> Result<()> {
        let (control, fixed) = (&launch.kernel.control, Iteration::default());
        let fill = |&(operand, row_bytes): &(usize, usize)| {
            let destination = launch.operands[operand].address.clone();
            let bytes = control.trip_count * row_bytes;
            RowCopy { source: None, destination, bytes, row_strides: [0; 2], rows: None }
        };
        let carries =
            launch.kernel.list_initial_copies(fixed).map(|copy| launch.resolve_copy(copy));
        let initial: Vec<_> = control.zero_filled.iter().map(fill).chain(carries).collect();
        let guard = self.get_guard(launch.frame);
        add_copies(&mut self.dispatcher, &initial, guard)?;

        self.record_control_kernel(launch, step, LoopEvent::Begin)?;
        if control.trip_count > 0 {
            launch.frame.is_guarded = true;
            let is_load = |copy: &LoopCopy| copy.source.row_stride != 0;
            self.dispatcher.commands.push(Command::BeginLoop);
            self.record_copies(launch, step.copies.iter().copied().filter(is_load))?;
            self.record_body(launch, fixed)?;
            self.record_copies(launch, step.copies.iter().copied().filter(|copy| !is_load(copy)))?;
            self.record_control_kernel(launch, step, LoopEvent::EndIteration)?;
            let (trip_count, is_polled) = (control.trip_count, is_loop_polled(control));
            self.dispatcher.commands.push(Command::Repeat { trip_count, is_polled });
        }
        self.record_control_kernel(launch, step, LoopEvent::Leave)
    }

    fn record_copies(
        &mut self,
        launch: LoopLaunch<'_>,
        copies: impl Iterator<Item = LoopCopy>,
    ) -> Result<()> {
        let copies: Vec<_> = copies.map(|copy| launch.resolve_copy(copy)).collect();
        let guard = self.get_guard(launch.frame);
        add_copies(&mut self.dispatcher, &copies, guard)
    }

    fn record_control_kernel(
        &mut self,
        launch: LoopLaunch<'_>,
        step: &LoopStep,
        event: LoopEvent,
    ) -> Result<()> {
        let (control, status) = (&launch.kernel.control, &self.addresses.status);
        let mut operands = vec![
            Operand::from_bytes(status.clone(), STATUS_BYTES),
            Operand::from_bytes(launch.workspace().add_offset(step.state_offset), STATE_BYTES),
        ];
        operands.extend(match control.kind {
            LoopKind::Scan => None,
            LoopKind::Counted => Some(launch.operands[control.count_operand].clone()),
            LoopKind::While => Some(Operand::from_bytes(
                launch.resolve_binding(&control.carries[0].current, Iteration::default()),
                1,
            )),
        });
        self.dispatcher.add_kernels(vec![Part {
            kernel: &generate_control_kernel(control, event),
            is_planned: false,
            operands,
            status: Some(status.clone()),
            key: None,
            is_guarded: false,
            check: launch.check,
        }])
    }

    fn record_body(&mut self, launch: LoopLaunch<'_>, iteration: Iteration) -> Result<()> {
        let Loop { body, bindings, .. } = launch.kernel;
        let resolve = |(&buffer, binding): (&usize, _)| match &body.buffers[buffer].source {
            BufferSource::Constant(tensor) => self.loaded.locate_constant(tensor),
            _ => launch.resolve_binding(binding, iteration),
        };
        let external = body.external_buffers.iter().zip(bindings).map(resolve);
        let bases: Vec<_> = std::iter::once(launch.workspace().clone()).chain(external).collect();
        let frame = Frame { allocated: body, bases: &bases, ..launch.frame };
        launch.schedule.launches.iter().try_for_each(|launch| self.record_launch(frame, launch))
    }
}
