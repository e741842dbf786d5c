//! The wgpu backend, for Vulkan, Metal, Direct3D 12 and WebGPU.
//!
//! Every instruction is a generated kernel, or runs on the host. A run is one submission, unless the
//! host needs a value on the way. Planning needs no adapter.

mod adapter;
mod executor;
mod gpu;
mod inputs;
mod memory;
mod pipelines;
mod readback;
mod recording;
mod run;
mod shader;
#[cfg(test)]
mod tests;

use std::convert::Infallible;
use std::fmt;
use std::sync::{Arc, Mutex};

use tensor_core::Tensor;

use self::adapter::{get_or_open_gpu, get_or_open_gpu_async};
use self::executor::{Executor, LoadedPlan};
use self::memory::Memory;
use super::gpu::ir::KernelOptions;
use super::gpu::kernel::{LibraryCall, select_generated_kernel};
use super::gpu::lower::GpuBackend;
use super::gpu::schedule::{KernelPart, LaunchKind};
use super::gpu::{GpuPlan, has_kernel_for};
use super::lower::LoopControl;
use super::pipeline::run_pipeline;
use super::runtime::OpenFuture;
use super::{CompileRequest, CompiledProgram, Device, DeviceTensor, Precision, Runtime};
use crate::ir::{AllReduceMean, IrGraph, LoopKind};
use crate::optimize::{CostModel, Target};
use crate::plan::PlanSummary;
use crate::{Error, Result, backend};

type AllocatedPlan = super::gpu::kernel::AllocatedPlan<Infallible>;
type Loop = super::gpu::loops::Loop<Infallible>;
type Schedule = super::gpu::schedule::Schedule<Function>;
type Launch = super::gpu::schedule::Launch<Function>;

/// A laptop's GPU.
const TARGET: Target = Target {
    has_kernel: has_kernel_for,
    autocasts: false,
    has_sequential_scatter_add: false,
    cost: CostModel {
        launch_ns: 10_000,
        elements_per_ns: 75,
        multiply_adds_per_ns: 2500,
        local_memory_bytes: 256 << 10,
        cache_bytes: 8 << 20,
        max_scalarized_elements: 0,
    },
};
/// A loop that can end early is enqueued as a whole if it has at most this many iterations.
const MAX_UNPOLLED_ITERATIONS: usize = 16;

/// Returns whether the host asks the GPU every few iterations whether a loop has ended.
fn is_loop_polled(control: &LoopControl) -> bool {
    control.kind != LoopKind::Scan && control.trip_count > MAX_UNPOLLED_ITERATIONS
}

pub(super) struct WgpuRuntime;

impl Runtime for WgpuRuntime {
    fn get_target(&self, device: Device) -> Target {
        // Without tensor cores, bf16 is no faster.
        Target { autocasts: device.precision == Precision::EmulatedBf16, ..TARGET }
    }

    fn compile_program(
        &self,
        source: &IrGraph,
        request: &CompileRequest<'_>,
    ) -> Result<CompiledProgram> {
        let options = get_or_open_gpu(request.device.index)
            .map_or(KernelOptions::PORTABLE, |gpu| gpu.capabilities.options);
        let options = KernelOptions { has_static_sizes: request.dim_values.is_empty(), ..options };
        let backend = WgpuBackend {
            options,
            minimizes_memory: request.budget.is_some(),
            autocasts: self.get_target(request.device).autocasts,
        };
        run_pipeline(source, request, &request.storage, backend)
    }

    fn upload_tensor(&self, tensor: &Tensor, index: usize) -> Result<DeviceTensor> {
        let contiguous =
            if tensor.is_contiguous() { tensor.clone() } else { tensor.to_tensor()? };
        let memory = Memory::from_bytes(&get_or_open_gpu(index)?, contiguous.as_bytes()?)?;
        Ok(DeviceTensor::from_device_memory(
            Device::wgpu(index),
            Arc::new(memory),
            tensor.dtype(),
            tensor.shape().clone(),
        ))
    }

    fn create_executor(&self, index: usize) -> Result<Box<dyn backend::Executor>> {
        Ok(Box::new(Executor::new(get_or_open_gpu(index)?)))
    }

    fn open_device(&self, index: usize) -> OpenFuture {
        Box::pin(async move { get_or_open_gpu_async(index).await.map(drop) })
    }

    fn has_accelerator(&self) -> bool {
        get_or_open_gpu(0).is_ok_and(|gpu| gpu.capabilities.is_hardware)
    }
}

#[derive(Clone, Copy)]
struct WgpuBackend {
    options: KernelOptions,
    minimizes_memory: bool,
    autocasts: bool,
}

impl GpuBackend for WgpuBackend {
    type Call = Infallible;
    const COST: CostModel = TARGET.cost;
    const SUPPORTS_WEIGHT_COPIES: bool = false;
    // Drivers limit the time of a dispatch, and lavapipe silently limits its loop iterations.
    const SUPPORTS_PERSISTENT_LOOPS: bool = false;

    fn options(&self) -> KernelOptions {
        self.options
    }

    fn with_options(self, options: KernelOptions) -> Self {
        Self { options, ..self }
    }

    fn minimizes_memory(&self) -> bool {
        self.minimizes_memory
    }

    fn autocasts(&self) -> bool {
        self.autocasts
    }

    fn create_executable(
        allocated: AllocatedPlan,
        request: &CompileRequest<'_>,
    ) -> Box<dyn backend::Executable> {
        // Dispatches are so slow that fusion is profitable even if new sizes then need new shaders.
        let gpu_plan = GpuPlan::new(allocated, request, true, &mut |allocated, parts| {
            let kernels = parts.iter().filter_map(|part| {
                select_generated_kernel(allocated, &allocated.instructions[part.instruction])
            });
            Function { block_count: kernels.map(|kernel| kernel.grid.blocks).sum(), parts }
        });
        Box::new(Executable { gpu_plan, loaded: Mutex::default() })
    }
}

/// There are no libraries to call.
impl LibraryCall for Infallible {
    fn name(&self) -> &'static str {
        match *self {}
    }

    fn count_traffic_bytes(&self, _: &[usize]) -> usize {
        match *self {}
    }

    fn can_overwrite(&self, _: usize, _: usize) -> bool {
        match *self {}
    }

    fn is_capturable(&self) -> bool {
        match *self {}
    }

    fn as_all_reduce(&self) -> Option<&AllReduceMean> {
        match *self {}
    }

    fn create_error(&self, _: i64) -> Error {
        match *self {}
    }
}

/// The kernels of one launch. Their shader depends on which of their operands share a page.
#[derive(Debug)]
struct Function {
    parts: Vec<KernelPart>,
    block_count: usize,
}

impl fmt::Display for Function {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "kernel of {} blocks", self.block_count)
    }
}

#[derive(Debug)]
struct Executable {
    gpu_plan: GpuPlan<Infallible, Function>,
    /// The GPU resources that the first run loads, shared by all runners.
    loaded: Mutex<Option<Arc<LoadedPlan>>>,
}

/// Returns whether the host waits for the GPU during `schedule`.
fn has_downloads(schedule: &Schedule, allocated: &AllocatedPlan) -> bool {
    schedule.launches.iter().any(|launch| match &launch.kind {
        LaunchKind::Loop { body, .. } => {
            let kernel = launch.as_loop(allocated);
            is_loop_polled(&kernel.control) || has_downloads(body, &kernel.body)
        }
        kind => !kind.is_capturable(),
    })
}

impl backend::Executable for Executable {
    fn outline(&self) -> &dyn PlanSummary {
        &self.gpu_plan.allocated
    }

    fn can_overlap_steps(&self) -> bool {
        !has_downloads(&self.gpu_plan.schedule, &self.gpu_plan.allocated)
    }
}

impl fmt::Display for Executable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_one_submission = backend::Executable::can_overlap_steps(self);
        let unit = if is_one_submission {
            "submission"
        } else {
            "recording, in which the host takes part"
        };
        self.gpu_plan.write_summary(f, ["repeated loop", unit])
    }
}
