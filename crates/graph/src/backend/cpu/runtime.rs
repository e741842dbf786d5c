//! The CPU's implementation of the backend interface.

use std::fmt;

use tensor_core::Tensor;

use super::lower::CpuBackend;
use super::run::{Executable, Executor};
use crate::Result;
use crate::backend::pipeline::run_pipeline;
use crate::backend::{
    self, CompileRequest, CompiledProgram, Device, DeviceTensor, Precision, Runtime,
};
use crate::ir::IrGraph;
use crate::optimize::{CostModel, Target};
use crate::plan::PlanSummary;

/// A core with wide vectors, whose operands are in its private cache.
pub(super) const TARGET: Target = Target {
    has_kernel: super::has_kernel_for,
    autocasts: false,
    has_sequential_scatter_add: true,
    cost: CostModel {
        launch_ns: 256,
        elements_per_ns: 16,
        multiply_adds_per_ns: 192,
        local_memory_bytes: 64 << 10,
        cache_bytes: 32 << 20,
        max_scalarized_elements: 64,
    },
};

pub(in crate::backend) struct CpuRuntime;

impl Runtime for CpuRuntime {
    fn get_target(&self, device: Device) -> Target {
        Target { autocasts: device.precision == Precision::EmulatedBf16, ..TARGET }
    }

    fn compile_program(
        &self,
        source: &IrGraph,
        request: &CompileRequest<'_>,
    ) -> Result<CompiledProgram> {
        run_pipeline(source, request, &request.storage, CpuBackend::for_program(request))
    }

    fn upload_tensor(&self, tensor: &Tensor, _index: usize) -> Result<DeviceTensor> {
        Ok(DeviceTensor::from_host_tensor(tensor.clone()))
    }

    fn create_executor(&self, _index: usize) -> Result<Box<dyn backend::Executor>> {
        Ok(Box::<Executor>::default())
    }
}

impl backend::Executable for Executable {
    fn outline(&self) -> &dyn PlanSummary {
        &self.allocated
    }
}

impl fmt::Display for Executable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.allocated.format_instructions().iter().try_for_each(|line| writeln!(f, "{line}"))
    }
}
