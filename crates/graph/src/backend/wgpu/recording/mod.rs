//! Translates a plan, for one set of addresses, to a flat list of commands that each run replays.

mod autotune;
mod copies;
mod dispatch;
mod loops;

use std::sync::Arc;

pub(super) use self::autotune::TuningCache;
pub(super) use self::dispatch::{Dispatch, ShaderIndex};
use self::dispatch::{Dispatcher, Operand, Part};
use super::executor::LoadedPlan;
use super::gpu::Gpu;
use super::memory::{Address, Memory};
use super::{AllocatedPlan, Executable, Launch};
use crate::Result;
use crate::backend::gpu::kernel::select_generated_kernel;
use crate::backend::gpu::schedule::{KernelPart, LaunchKind};
use crate::ir::Op;

#[derive(Debug)]
pub(super) enum Command {
    /// An index into [`Recording::dispatches`].
    Dispatch(usize),
    /// Copies this many bytes from the first address to the second.
    Copy(Address, Address, usize),
    Host(HostCall),
    /// Precedes the first iteration of a loop that is not unrolled.
    BeginLoop,
    /// Ends an iteration, and starts the next one after the matching `BeginLoop`.
    Repeat {
        trip_count: usize,
        /// Whether the host asks the GPU, every few iterations, whether the loop has ended.
        is_polled: bool,
    },
    /// Ends a top-level launch.
    EndLaunch,
}

/// An instruction that runs on the host.
#[derive(Debug)]
pub(super) struct HostCall {
    /// The instruction indices of its enclosing loops, then its own.
    pub(super) path: Vec<usize>,
    /// The address and the size of the status, and then of each input.
    pub(super) downloads: Vec<(Address, usize)>,
    /// Later commands copy them to their operands, which need not be whole words.
    pub(super) outputs: Vec<Arc<Memory>>,
}

#[derive(Debug)]
pub(super) struct Recording {
    pub(super) commands: Vec<Command>,
    pub(super) dispatches: Vec<Dispatch>,
    _scratch: Vec<Arc<Memory>>,
}

/// The addresses that a recording is specific to.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct RunAddresses {
    /// That of the arena, then of each external buffer.
    pub(super) bases: Vec<Address>,
    pub(super) status: Address,
    pub(super) key: Address,
}

impl Recording {
    pub(super) fn record_plan(
        plan: &Executable,
        loaded: &LoadedPlan,
        addresses: &RunAddresses,
    ) -> Result<Self> {
        let mut recorder = Recorder {
            dispatcher: Dispatcher::new(&loaded.gpu, &loaded.shaders),
            loaded,
            addresses,
        };
        let frame = Frame {
            allocated: &plan.gpu_plan.allocated,
            bases: &addresses.bases,
            path: &[],
            is_guarded: false,
        };
        for launch in &plan.gpu_plan.schedule.launches {
            recorder.record_launch(frame, launch)?;
            recorder.dispatcher.commands.push(Command::EndLaunch);
        }
        Self::from_dispatcher(recorder.dispatcher)
    }

    /// Records a copy of `bytes` bytes, whatever their alignment.
    pub(super) fn record_copy(
        gpu: &Arc<Gpu>,
        [from, to]: [Address; 2],
        bytes: usize,
    ) -> Result<Self> {
        let (shaders, copy) = (ShaderIndex::default(), copies::RowCopy::new([from, to], bytes));
        let mut dispatcher = Dispatcher::new(gpu, &shaders);
        copies::add_copies(&mut dispatcher, &[copy], None)?;
        Self::from_dispatcher(dispatcher)
    }

    fn from_dispatcher(dispatcher: Dispatcher<'_>) -> Result<Self> {
        let dispatches = dispatcher.create_dispatches()?;
        Ok(Self { commands: dispatcher.commands, dispatches, _scratch: dispatcher.scratch })
    }
}

/// A plan or a loop body, with the base addresses of its buffers.
#[derive(Clone, Copy)]
struct Frame<'a> {
    allocated: &'a AllocatedPlan,
    bases: &'a [Address],
    /// The instruction indices of the enclosing loops.
    path: &'a [usize],
    /// Whether one of those can end before the host stops repeating it.
    is_guarded: bool,
}

impl Frame<'_> {
    fn resolve_operands(&self, index: usize) -> Vec<Operand> {
        let addresses =
            self.allocated.addresses[self.allocated.operand_address_range(index)].iter();
        let addresses =
            addresses.map(|address| self.bases[address.base as usize].add_offset(address.offset));
        let views = &self.allocated.instructions[index].operands;
        addresses.zip(views).map(|(address, view)| Operand::from_view(address, view)).collect()
    }
}

struct Recorder<'a> {
    dispatcher: Dispatcher<'a>,
    loaded: &'a LoadedPlan,
    addresses: &'a RunAddresses,
}

impl<'a> Recorder<'a> {
    /// Returns the status if the kernels of `frame` must test it.
    fn get_guard(&self, frame: Frame<'_>) -> Option<&'a Address> {
        frame.is_guarded.then_some(&self.addresses.status)
    }

    fn record_launch(&mut self, frame: Frame<'_>, launch: &Launch) -> Result<()> {
        match &launch.kind {
            LaunchKind::Kernel(function) => {
                let parts = function.parts.iter().map(|&part| self.bind_part(frame, part));
                let parts = parts.collect::<Result<_>>()?;
                self.dispatcher.add_kernels(parts)
            }
            LaunchKind::Loop { body, check, .. } => self.record_loop(frame, launch, body, *check),
            LaunchKind::Host => self.record_host_call(frame, launch.instructions[0]),
            LaunchKind::Native(_) => unreachable!("wgpu has no library calls"),
            LaunchKind::Download => Ok(()),
        }
    }

    fn bind_part<'p>(&self, frame: Frame<'p>, planned: KernelPart) -> Result<Part<'p>> {
        let (allocated, RunAddresses { status, key, .. }) = (frame.allocated, self.addresses);
        let instruction = &allocated.instructions[planned.instruction];
        let is_guarded = planned.is_guarded || frame.is_guarded;
        let is_random = |&node: &usize| matches!(allocated.nodes[node].op, Op::Random { .. });
        let part = Part {
            kernel: select_generated_kernel(allocated, instruction)
                .expect("the launch has generated kernels"),
            is_planned: true,
            operands: frame.resolve_operands(planned.instruction),
            status: (is_guarded || planned.check != 0).then(|| status.clone()),
            key: instruction.nodes.iter().any(is_random).then(|| key.clone()),
            is_guarded,
            check: planned.check,
        };
        autotune::select_fastest_kernel(self.loaded, part)
    }

    fn record_host_call(&mut self, frame: Frame<'_>, index: usize) -> Result<()> {
        let mut inputs = frame.resolve_operands(index);
        let outputs = inputs.split_off(frame.allocated.instructions[index].input_count);
        let status = (self.addresses.status.clone(), crate::backend::gpu::status::STATUS_BYTES);
        let inputs = inputs.into_iter().map(|input| (input.address, input.extent.len()));
        let staged =
            outputs.iter().map(|output| self.dispatcher.allocate_scratch(output.extent.len()));
        let staged = staged.collect::<Result<Vec<_>>>()?;
        let create_copy = |(from, to): (&Arc<Memory>, Operand)| {
            copies::RowCopy::new([from.start.clone(), to.address], from.bytes)
        };
        let copies: Vec<_> = staged.iter().zip(outputs).map(create_copy).collect();
        self.dispatcher.commands.push(Command::Host(HostCall {
            path: [frame.path, &[index]].concat(),
            downloads: std::iter::once(status).chain(inputs).collect(),
            outputs: staged,
        }));
        let guard = self.get_guard(frame);
        copies::add_copies(&mut self.dispatcher, &copies, guard)
    }
}
