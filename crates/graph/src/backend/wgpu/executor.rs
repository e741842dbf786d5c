//! A runner's memory and recordings.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};

use tensor_core::Tensor;

use super::Executable;
use super::adapter::get_or_open_gpu;
use super::gpu::{Gpu, lock};
use super::inputs::{InputBuffers, InputCopy};
use super::memory::{Address, Memory};
use super::readback::{Readback, create_blocking_error};
use super::recording::{Recording, RunAddresses, ShaderIndex};
use super::run::{Encoder, OutputTransfers, Run};
use crate::Result;
use crate::backend::bindings::ExternalBuffer;
use crate::backend::gpu::parameters::ParameterTransfers;
use crate::backend::gpu::status::STATUS_BYTES;
use crate::backend::gpu::transfers::ConstantLayout;
use crate::backend::{
    self, Device, DeviceTensor, OutputLocation, ParamsRef, Recorder, RunArguments, RunOutputs,
    byte_count,
};
use crate::ir::RandomKey;
use crate::params::BoxedFuture;

/// The capacity of the recording cache.
const MAX_RECORDINGS: usize = 64;

/// The GPU resources of a plan that all runners share.
#[derive(Debug)]
pub(super) struct LoadedPlan {
    pub(super) gpu: Arc<Gpu>,
    pub(super) shaders: ShaderIndex,
    constants: Memory,
    constant_layout: ConstantLayout,
}

impl LoadedPlan {
    fn get_or_load(plan: &Executable, gpu: &Arc<Gpu>) -> Result<Arc<Self>> {
        let mut cached = lock(&plan.loaded);
        if let Some(loaded) = cached.as_ref().filter(|loaded| gpu.owns_memory(&loaded.constants)) {
            return Ok(loaded.clone());
        }
        let (constant_layout, bytes) = ConstantLayout::pack_constants(&plan.gpu_plan.allocated)?;
        let constants = Memory::from_bytes(gpu, &bytes)?;
        let loaded =
            Self { gpu: gpu.clone(), shaders: ShaderIndex::default(), constants, constant_layout };
        Ok(cached.insert(Arc::new(loaded)).clone())
    }

    pub(super) fn locate_constant(&self, tensor: &Arc<Tensor>) -> Address {
        self.constants.start.add_offset(self.constant_layout.get_offset(tensor))
    }
}

/// A run whose memory is allocated and whose shaders are compiled.
struct PreparedRun {
    run: Run,
    input_copies: Vec<InputCopy>,
    resources: RunResources,
}

#[derive(Debug)]
struct RunResources {
    device_outputs: Option<Vec<DeviceTensor>>,
    /// The parameters that it only reads, which another thread may release.
    _retained: Vec<Arc<Memory>>,
    /// The parameters that it writes. A strong reference would make the next step copy them.
    written: Vec<Weak<Memory>>,
}

#[derive(Debug)]
pub(super) struct Executor {
    gpu: Arc<Gpu>,
    arena: Option<Memory>,
    /// The status, and then the outputs.
    results: Option<Memory>,
    inputs: InputBuffers,
    /// In LRU order, with the most recently used last.
    recordings: Vec<(Arc<LoadedPlan>, RunAddresses, Arc<Recording>)>,
    /// Oldest first.
    running: VecDeque<(Run, RunResources)>,
    spare_readbacks: Vec<Readback>,
    /// Whether `prepare_run` has announced the next run.
    is_awaited: bool,
}

impl backend::Executor for Executor {
    fn prepare_run(
        &mut self,
        plan: &dyn backend::Executable,
        arguments: RunArguments<'_, '_>,
    ) -> BoxedFuture<'static, Result<()>> {
        // Anywhere but in a browser, errors are immediate, so `begin_run` reports them in time.
        let result = match cfg!(target_family = "wasm") {
            // The run reuses this readback, whose allocation has then been checked.
            true => (self.prepare(plan.as_concrete(), &mut { arguments }))
                .map(|prepared| self.spare_readbacks.extend(prepared.run.into_unused_readback())),
            false => Ok(()),
        };
        self.is_awaited = true;
        let errors = self.gpu.check_pending_errors();
        Box::pin(async { errors.await.and(result) })
    }

    unsafe fn begin_run(
        &mut self,
        plan: &dyn backend::Executable,
        arguments: RunArguments<'_, '_>,
    ) -> Result<()> {
        // It must fail before it has any effect.
        if cfg!(target_family = "wasm") && !std::mem::take(&mut self.is_awaited) {
            return Err(create_blocking_error());
        }
        let result = self.try_begin_run(plan.as_concrete(), arguments);
        if result.is_err() {
            self.inputs = InputBuffers::default();
            self.reset_status();
        }
        result
    }

    fn poll_run(
        &mut self,
        plan: &dyn backend::Executable,
        context: &mut Context<'_>,
    ) -> Poll<Result<()>> {
        let (run, _) = self.running.front_mut().expect("`begin_run` precedes `poll_run`");
        run.poll_completion(plan.as_concrete(), context).map_err(|error| self.discard_runs(error))
    }

    fn finish_run(&mut self, plan: &dyn backend::Executable) -> Result<RunOutputs> {
        self.try_finish_run(plan.as_concrete()).map_err(|error| self.discard_runs(error))
    }
}

impl Executor {
    pub(super) fn new(gpu: Arc<Gpu>) -> Self {
        let (inputs, recordings, running, spare_readbacks) = Default::default();
        Self {
            gpu,
            arena: None,
            results: None,
            inputs,
            recordings,
            running,
            spare_readbacks,
            is_awaited: false,
        }
    }

    /// Does all of a run that can run out of resources, and changes no parameter's value.
    fn prepare(
        &mut self,
        plan: &Executable,
        arguments: &mut RunArguments<'_, '_>,
    ) -> Result<PreparedRun> {
        if self.running.is_empty() && self.gpu.check_not_lost().is_err() {
            *self = Self::new(get_or_open_gpu(self.gpu.index)?);
        }
        let (gpu, gpu_plan) = (&self.gpu.clone(), &plan.gpu_plan);
        let loaded = LoadedPlan::get_or_load(plan, gpu)?;
        let arena =
            Memory::reserve(&mut self.arena, gpu, gpu_plan.allocated.arena_bytes)?.start.clone();
        let results =
            Memory::reserve(&mut self.results, gpu, gpu_plan.outputs.bytes)?.start.clone();

        let RunArguments { params_ref, slots, inputs, output_location, .. } = arguments;
        let (mut bases, mut retained) = (vec![arena], Vec::new());
        for external in &gpu_plan.external {
            bases.push(match (external, &mut **params_ref) {
                (&ExternalBuffer::Parameter { index, written: true }, ParamsRef::Write(params)) => {
                    gpu.acquire_writable_memory(&mut params.slots[slots[index]])?.start.clone()
                }
                (&ExternalBuffer::Parameter { index, .. }, params_ref) => {
                    let memory =
                        gpu.acquire_readable_memory(&params_ref.params().slots[slots[index]])?;
                    retained.push_mut(memory).start.clone()
                }
                // `stage_inputs` replaces it.
                (ExternalBuffer::Input(_), _) => results.clone(),
                (&ExternalBuffer::Output(index), _) => {
                    results.add_offset(gpu_plan.outputs.output_offset(index))
                }
                (ExternalBuffer::Constant(tensor), _) => loaded.locate_constant(tensor),
                (ExternalBuffer::Bf16Copy(_) | ExternalBuffer::Packed(_), _) => {
                    unreachable!("wgpu keeps no copies of weights")
                }
            });
        }
        let key = params_ref.random_key();
        let key = RandomKey { step: key.step.wrapping_add(self.running.len() as u64), ..key };
        let staged =
            self.inputs.stage_inputs((gpu, plan), (inputs, key), &results, &mut bases[1..])?;
        let addresses = RunAddresses { bases, status: results.clone(), key: staged.key_address };
        let recording = self.get_or_record(plan, loaded, addresses)?;

        let (mut copies, mut device_outputs, mut download_bytes) =
            (Vec::new(), None, gpu_plan.outputs.bytes);
        if *output_location == OutputLocation::Device {
            let tensors = gpu_plan.iter_outputs().map(|(node, offset)| {
                let memory = Arc::new(Memory::new(gpu, byte_count(node))?);
                let (from, device) = (results.add_offset(offset), Device::wgpu(gpu.index));
                copies.push((from, memory.start.clone(), memory.bytes.next_multiple_of(4)));
                Ok(DeviceTensor::from_device_memory(device, memory, node.dtype, node.shape.clone()))
            });
            device_outputs = Some(tensors.collect::<Result<_>>()?);
            download_bytes = STATUS_BYTES;
        }
        let results = (results, download_bytes);
        let readback =
            Readback::reserve(gpu, std::slice::from_ref(&results), self.spare_readbacks.pop())?;
        Ok(PreparedRun {
            run: Run::new(
                gpu.clone(),
                recording,
                key,
                OutputTransfers { copies, results, readback: Some(readback) },
            ),
            input_copies: staged.copies,
            resources: RunResources { device_outputs, _retained: retained, written: Vec::new() },
        })
    }

    fn get_or_record(
        &mut self,
        plan: &Executable,
        loaded: Arc<LoadedPlan>,
        addresses: RunAddresses,
    ) -> Result<Arc<Recording>> {
        let index = self
            .recordings
            .iter()
            .rposition(|cached| Arc::ptr_eq(&cached.0, &loaded) && cached.1 == addresses);
        let recording = match index {
            Some(index) => self.recordings.remove(index).2,
            None => Arc::new(Recording::record_plan(plan, &loaded, &addresses)?),
        };
        self.recordings.drain(..self.recordings.len().saturating_sub(MAX_RECORDINGS));
        self.recordings.push((loaded, addresses, recording.clone()));
        Ok(recording)
    }

    fn try_begin_run(
        &mut self,
        plan: &Executable,
        mut arguments: RunArguments<'_, '_>,
    ) -> Result<()> {
        let PreparedRun { mut run, input_copies, mut resources } =
            self.prepare(plan, &mut arguments)?;
        let mut encoder = Encoder::new(&self.gpu);
        self.inputs.encode_copies(&self.gpu, input_copies, &mut encoder)?;
        match arguments.recorder {
            Some(Recorder::PerInstruction(times, _)) => {
                let launch_times = run.run_timed(plan, encoder)?;
                for (launch, time) in plan.gpu_plan.schedule.launches.iter().zip(launch_times) {
                    let time_per_instruction = time / launch.instructions.len().max(1) as u32;
                    launch
                        .instructions
                        .iter()
                        .for_each(|&index| times[index] = time_per_instruction);
                }
            }
            _ => run.start(encoder)?,
        }
        if let ParamsRef::Write(params) = arguments.params_ref {
            for external in &plan.gpu_plan.external {
                if let &ExternalBuffer::Parameter { index, written: true } = external {
                    let slot = &mut params.slots[arguments.slots[index]];
                    let memory = self.gpu.find_memory(&slot.lock_device_copy());
                    if let (Some(memory), Some(value)) = (&memory, slot.invalidate_host_copy()) {
                        *lock(&memory.backup) = Some(value);
                    }
                    resources.written.extend(memory.as_ref().map(Arc::downgrade));
                }
            }
        }
        self.running.push_back((run, resources));
        Ok(())
    }

    fn try_finish_run(&mut self, plan: &Executable) -> Result<RunOutputs> {
        let (mut run, resources) =
            self.running.pop_front().expect("`begin_run` precedes `finish_run`");
        run.wait(plan)?;
        resources.written.iter().filter_map(Weak::upgrade).for_each(|x| *lock(&x.backup) = None);
        let readback = run.into_results();
        let outputs = match resources.device_outputs {
            Some(outputs) => RunOutputs::Device(outputs),
            None => {
                plan.gpu_plan.read_outputs(|offset, bytes| readback.read_bytes(0, offset, bytes))?
            }
        };
        self.spare_readbacks.push(readback.into_spare());
        Ok(outputs)
    }

    /// Forgets the runs in flight after `error`, which it returns.
    fn discard_runs(&mut self, error: crate::Error) -> crate::Error {
        self.running.clear();
        self.reset_status();
        error
    }

    /// Clears the status after an error, unless a run is still to report it.
    fn reset_status(&mut self) {
        if self.running.is_empty() {
            // New memory is zero too.
            self.results.take_if(|results| results.upload(0, &[0; STATUS_BYTES]).is_err());
        }
    }
}
