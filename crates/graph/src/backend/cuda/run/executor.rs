//! A runner's GPU state: its memory, streams and captured CUDA graphs.

use std::collections::VecDeque;
use std::sync::Arc;

use super::LoadedPlan;
use super::inputs::{InputBuffers, InputRequest};
use super::launch::{Launchable, Launcher};
use super::outputs::{DownloadBuffer, OutputPool, copy_outputs};
use super::parameters::StreamTransfers;
use super::weight_cache::WeightCache;
use crate::Result;
use crate::backend::bindings::ExternalBuffer;
use crate::backend::cuda::Executable;
use crate::backend::cuda::driver::{Address, DeviceMemory, Event, Gpu, Stream};
use crate::backend::gpu::parameters::ParameterTransfers;
use crate::backend::gpu::status::STATUS_BYTES;
use crate::backend::{
    self, DeviceTensor, OutputLocation, ParamsRef, Recorder, RunArguments, RunOutputs,
};
use crate::ir::RandomKey;

/// The capacity of the graph cache. A graph is specific to one plan and one set of addresses.
const MAX_CAPTURES: usize = 64;

#[derive(Debug)]
struct CapturedPlan {
    /// Equal on the ranks that captured their collectives together.
    id: u64,
    /// It is dropped before the modules in `loaded`.
    stages: Vec<Launchable>,
    loaded: Arc<LoadedPlan>,
    bases: Vec<Address>,
    /// The addresses of the status, the random key and the download, and the size of the download.
    transfers: [u64; 4],
}

/// The resources of one of the two runs that can be in flight.
#[derive(Debug)]
struct RunSlot {
    done: Event,
    download: Option<DownloadBuffer>,
    device_outputs: Option<Vec<DeviceTensor>>,
    /// The device tensors and read-only parameters of the run, which another thread may release.
    retained: Vec<Arc<DeviceMemory>>,
}

#[derive(Debug)]
pub(crate) struct Executor {
    gpu: &'static Gpu,
    stream: Stream,
    /// In LRU order, with the most recently used last.
    captures: Vec<CapturedPlan>,
    arena: DeviceMemory,
    weight_cache: WeightCache,
    /// The status, and then the outputs.
    results: DeviceMemory,
    inputs: InputBuffers,
    output_pool: OutputPool,
    /// The address of the arena, then of each external buffer of the latest run.
    bases: Vec<Address>,
    slots: [RunSlot; 2],
    /// The slot index of each run in flight, oldest first.
    running: VecDeque<usize>,
}

impl backend::Executor for Executor {
    unsafe fn begin_run(
        &mut self,
        plan: &dyn backend::Executable,
        arguments: RunArguments<'_, '_>,
    ) -> Result<()> {
        // SAFETY: the caller guarantees that `arguments` have the shapes and strides of `plan`.
        let result = unsafe { self.try_begin_run(plan.as_concrete(), arguments) };
        if result.is_err() {
            self.recover_from_error();
        }
        result
    }

    fn finish_run(&mut self, plan: &dyn backend::Executable) -> Result<RunOutputs> {
        let slot =
            &mut self.slots[self.running.pop_front().expect("`begin_run` precedes `finish_run`")];
        let download = slot.download.as_mut().expect("`begin_run` allocates the download buffer");
        let outputs =
            self.gpu.make_current().and_then(|()| slot.done.synchronize()).and_then(|()| {
                // SAFETY: the run has finished.
                unsafe { download.read_outputs(plan.as_concrete(), slot.device_outputs.take()) }
            });
        slot.retained.clear();
        if outputs.is_err() {
            self.running.clear();
            self.recover_from_error();
        }
        outputs
    }
}

impl Executor {
    pub(crate) fn new(index: usize) -> Result<Self> {
        let gpu = Gpu::get_or_open(index)?;
        let create_slot = || -> Result<_> {
            Ok(RunSlot {
                done: Event::new(gpu)?,
                download: None,
                device_outputs: None,
                retained: Vec::new(),
            })
        };
        Ok(Self {
            gpu,
            stream: Stream::new(gpu)?,
            captures: Vec::new(),
            arena: DeviceMemory::new(gpu, 0)?,
            weight_cache: WeightCache::default(),
            results: DeviceMemory::new(gpu, 0)?,
            inputs: InputBuffers::new(gpu)?,
            output_pool: OutputPool::default(),
            bases: Vec::new(),
            slots: [create_slot()?, create_slot()?],
            running: VecDeque::new(),
        })
    }

    /// # Safety
    /// As for [`backend::Executor::begin_run`].
    unsafe fn try_begin_run(
        &mut self,
        plan: &Executable,
        arguments: RunArguments<'_, '_>,
    ) -> Result<()> {
        let RunArguments { params_ref, slots, inputs, output_location, recorder } = arguments;
        self.gpu.make_current()?;
        let loaded = LoadedPlan::get_or_load(plan, self.gpu, &self.stream)?;
        let (is_overlapped, parity) =
            (!self.running.is_empty(), self.running.back().map_or(0, |other| 1 - other));
        // An overlapping step has the same plan, and its parameters have been borrowed exclusively
        // since the previous step. So only its inputs can have other addresses.
        if !is_overlapped {
            self.resolve_base_addresses(plan, &loaded, params_ref, slots)?;
        }
        let key = params_ref.random_key();
        let key = RandomKey { step: key.step.wrapping_add(is_overlapped.into()), ..key };

        let Self { gpu, stream, captures, bases, .. } = self;
        let (slot, results) = (&mut self.slots[parity], self.results.start);
        let request = InputRequest {
            plan,
            loaded: &loaded,
            inputs,
            key,
            stream,
            results,
            parity,
            is_overlapped,
        };
        // SAFETY: only the other parity can be in use, and the caller guarantees the input shapes.
        let upload_address =
            unsafe { self.inputs.stage_inputs(&request, &mut bases[1..], &mut slot.retained) }?;
        let download_bytes = match output_location {
            OutputLocation::Host => plan.outputs.bytes,
            OutputLocation::Device => STATUS_BYTES,
        };
        // An allocation that failed after the launch would fail a step that has changed the parameters.
        let output_buffers = (output_location == OutputLocation::Device)
            .then(|| self.output_pool.acquire_buffers(plan, gpu))
            .transpose()?;
        let launcher = Launcher {
            plan,
            loaded: &loaded,
            stream,
            status: results,
            upload_address,
            download_address: DownloadBuffer::reserve(&mut slot.download, gpu, download_bytes)?,
            download_bytes,
            key,
        };
        // SAFETY: each buffer has its planned size.
        unsafe {
            match recorder {
                Some(Recorder::PerInstruction(times, _)) => {
                    launcher.run_timed_launches(bases, times)
                }
                _ => launch_captured_plan(captures, &launcher, &loaded, bases),
            }
        }?;
        slot.device_outputs = output_buffers
            .map(|buffers| copy_outputs(plan, results, buffers, stream))
            .transpose()?;
        slot.done.record(stream)?;
        self.running.push_back(parity);
        Ok(())
    }

    /// Allocates the memory of `plan`, and sets `bases`, except for the inputs. No run is in flight.
    fn resolve_base_addresses(
        &mut self,
        plan: &Executable,
        loaded: &LoadedPlan,
        params_ref: &mut ParamsRef<'_>,
        slots: &[usize],
    ) -> Result<()> {
        let Self { gpu, stream, arena, weight_cache, results, bases, .. } = self;
        arena.reserve(plan.allocated.arena_bytes)?;
        if results.reserve(plan.outputs.bytes)? {
            stream.zero_async(results.start, STATUS_BYTES)?;
        }
        weight_cache.refresh_copies(&plan.external, (params_ref.params(), slots), gpu, stream)?;
        let transfers = StreamTransfers { gpu, stream };
        bases.clear();
        bases.push(arena.start);
        for external in &plan.external {
            bases.push(match (external, &mut *params_ref) {
                (&ExternalBuffer::Parameter { index, written: true }, ParamsRef::Write(params)) => {
                    let slot = &mut params.slots[slots[index]];
                    let start = transfers.acquire_writable_memory(slot)?.start;
                    slot.invalidate_host_copy();
                    start
                }
                (&ExternalBuffer::Parameter { index, .. }, _) => {
                    let slot = &params_ref.params().slots[slots[index]];
                    let memory = transfers.acquire_readable_memory(slot)?;
                    self.slots[0].retained.push_mut(memory).start
                }
                (ExternalBuffer::Input(_), _) => 0,
                (&ExternalBuffer::Output(index), _) => {
                    results.start + plan.outputs.output_offset(index) as Address
                }
                (ExternalBuffer::Constant(tensor), _) => loaded.constant_address(tensor),
                (&ExternalBuffer::Bf16Copy(index), _) => weight_cache.get_address(slots[index]),
                (ExternalBuffer::Packed(_), _) => unreachable!("only the CPU packs weights"),
            });
        }
        weight_cache.record_step(&plan.external, params_ref.params(), slots);
        Ok(())
    }

    /// Waits for all enqueued work. Unless a run is still to be finished, it also resets the status.
    fn recover_from_error(&mut self) {
        // A failure here means that the GPU is lost, which the next run reports.
        if self.running.is_empty() {
            _ = self.stream.zero_async(self.results.start, STATUS_BYTES.min(self.results.bytes));
        }
        _ = self.inputs.synchronize().and_then(|()| self.stream.synchronize());
        self.slots.iter_mut().for_each(|slot| slot.retained.clear());
    }
}

/// Launches the graphs that were captured with these addresses, after capturing them if necessary.
///
/// # Safety
/// `bases` must hold the base addresses of the plan's buffers.
unsafe fn launch_captured_plan(
    captures: &mut Vec<CapturedPlan>,
    launcher: &Launcher<'_>,
    loaded: &Arc<LoadedPlan>,
    bases: &[Address],
) -> Result<()> {
    let Launcher { status, upload_address, download_address, download_bytes, .. } = *launcher;
    let transfers = [status, upload_address, download_address, download_bytes as u64];
    let is_match = |capture: &CapturedPlan| {
        Arc::ptr_eq(&capture.loaded, loaded)
            && capture.transfers == transfers
            && capture.bases == bases
    };
    // SAFETY: the caller guarantees that `bases` is valid, and a graph is launched only with the
    // addresses that it was captured with.
    unsafe {
        let index = captures.iter().rposition(is_match);
        let id = launcher.agree_on_capture(index.map(|index| captures[index].id))?;
        let captured = match index.map(|index| captures.remove(index)) {
            Some(captured) if captured.id == id => captured,
            _ => {
                let stages = launcher.agree_on_result(launcher.capture_graphs(bases))?;
                CapturedPlan {
                    id,
                    stages,
                    loaded: loaded.clone(),
                    bases: bases.to_vec(),
                    transfers,
                }
            }
        };
        captures.drain(..captures.len().saturating_sub(MAX_CAPTURES));
        launcher.replay_stages(&captures.push_mut(captured).stages, bases)
    }
}
