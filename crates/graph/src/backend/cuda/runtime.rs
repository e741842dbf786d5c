//! CUDA's implementation of the backend interface.

use std::sync::Arc;

use tensor_core::Tensor;

use super::Executable;
use super::driver::{DeviceMemory, Gpu, Module, Stream};
use super::lower::CudaBackend;
use super::run::Executor;
use crate::Result;
use crate::backend::gpu::has_kernel_for;
use crate::backend::pipeline::run_pipeline;
use crate::backend::{self, CompileRequest, CompiledProgram, Device, DeviceTensor, Runtime};
use crate::ir::IrGraph;
use crate::optimize::{CostModel, Target};
use crate::plan::PlanSummary;

/// An H100 in f32. Its local memory is the register file of one multiprocessor.
pub(super) const TARGET: Target = Target {
    has_kernel: has_kernel_for,
    autocasts: false,
    has_sequential_scatter_add: false,
    cost: CostModel {
        launch_ns: 1000,
        elements_per_ns: 750,
        multiply_adds_per_ns: 25_000,
        local_memory_bytes: 256 << 10,
        cache_bytes: 50 << 20,
        max_scalarized_elements: 0,
    },
};

pub(in crate::backend) struct CudaRuntime;

impl Runtime for CudaRuntime {
    fn get_target(&self, device: Device) -> Target {
        Target { autocasts: CudaBackend::should_autocast(device.index, device.precision), ..TARGET }
    }

    fn compile_program(
        &self,
        source: &IrGraph,
        request: &CompileRequest<'_>,
    ) -> Result<CompiledProgram> {
        run_pipeline(
            source,
            request,
            &request.storage,
            CudaBackend::new(request, request.device.index),
        )
    }

    fn upload_tensor(&self, tensor: &Tensor, index: usize) -> Result<DeviceTensor> {
        let (gpu, dtype, shape) = (Gpu::get_or_open(index)?, tensor.dtype(), tensor.shape());
        let (memory, stream) =
            (DeviceMemory::new(gpu, shape.byte_count(dtype)?)?, Stream::new(gpu)?);
        gpu.upload_async(&tensor.view(), memory.start, &stream)?;
        stream.synchronize()?;
        Ok(DeviceTensor::from_device_memory(
            Device::cuda(index),
            Arc::new(memory),
            dtype,
            shape.clone(),
        ))
    }

    fn create_executor(&self, index: usize) -> Result<Box<dyn backend::Executor>> {
        Ok(Box::new(Executor::new(index)?))
    }

    fn has_accelerator(&self) -> bool {
        // A driver without NVRTC can run no program.
        Gpu::get_or_open(0)
            .and_then(|gpu| Module::get_or_load(gpu, include_str!("kernels/downcast.cu")))
            .is_ok()
    }
}

impl backend::Executable for Executable {
    fn outline(&self) -> &dyn PlanSummary {
        &self.allocated
    }

    fn can_overlap_steps(&self) -> bool {
        self.schedule.is_capturable()
    }
}
