//! The GPU resources of a plan that all runners share: its kernels and constants.

use std::sync::{Arc, OnceLock, PoisonError};

use tensor_core::Tensor;
use tensor_ops::kernel::parallel_for;

use super::loop_step::LoopStepKernel;
use super::ranks::Collectives;
use crate::Result;
use crate::backend::cuda::driver::{self, Address, DeviceMemory, Gpu, Module, Stream};
use crate::backend::cuda::functions::FUNCTION_NAME;
use crate::backend::cuda::native::LoadedCalls;
use crate::backend::cuda::{AllocatedPlan, Executable};
use crate::backend::gpu::kernel::Kernel;
use crate::backend::gpu::transfers::ConstantLayout;
use crate::plan::Kernel as _;

#[derive(Debug)]
pub(crate) struct LoadedPlan {
    /// Indexed by function id.
    pub(super) kernels: Vec<driver::Kernel>,
    pub(super) calls: LoadedCalls,
    pub(super) collectives: Option<Collectives>,
    /// `None` if the plan has no loops.
    pub(super) loop_step: Option<LoopStepKernel>,
    constants: DeviceMemory,
    offsets: ConstantLayout,
    _modules: Vec<Arc<Module>>,
}

impl LoadedPlan {
    /// Returns the resources of `plan`, loading them on first use.
    pub(super) fn get_or_load(
        plan: &Executable,
        gpu: &'static Gpu,
        stream: &Stream,
    ) -> Result<Arc<Self>> {
        let mut cached = plan.loaded.lock().unwrap_or_else(PoisonError::into_inner);
        match &*cached {
            Some(loaded) => Ok(loaded.clone()),
            None => Ok(cached.insert(Arc::new(Self::new(plan, gpu, stream)?)).clone()),
        }
    }

    fn new(plan: &Executable, gpu: &'static Gpu, stream: &Stream) -> Result<Self> {
        let sources = plan.functions.generate_modules();
        let compiled: Vec<_> = sources.iter().map(|_| OnceLock::new()).collect();
        parallel_for(sources.len(), |index| {
            _ = compiled[index].set(Module::get_or_load(gpu, &sources[index]))
        });
        let modules =
            compiled.into_iter().filter_map(OnceLock::into_inner).collect::<Result<Vec<_>>>()?;
        let kernels =
            modules.iter().map(|module| module.get_kernel(FUNCTION_NAME)).collect::<Result<_>>()?;

        let mut calls = Vec::new();
        let mut plans: Vec<&AllocatedPlan> = vec![&plan.allocated];
        while let Some(allocated) = plans.pop() {
            for instruction in &allocated.instructions {
                if let Kernel::Native(call) = &instruction.kernel {
                    calls.push(call);
                }
                plans.extend(instruction.kernel.nested_plan().map(|(body, _)| body));
            }
        }
        let (offsets, bytes) = ConstantLayout::pack_constants(&plan.allocated)?;
        let constants = DeviceMemory::new(gpu, bytes.len())?;
        stream.upload(&bytes, constants.start)?;
        let calls = LoadedCalls::load(&calls, gpu)?;
        let collectives = Collectives::find(&plan.allocated, gpu);
        let has_loops =
            plan.allocated.instructions.iter().any(|x| matches!(x.kernel, Kernel::Loop(_)));
        let loop_step = has_loops.then(|| LoopStepKernel::load(gpu)).transpose()?;
        Ok(Self { kernels, calls, collectives, loop_step, constants, offsets, _modules: modules })
    }

    pub(super) fn constant_address(&self, tensor: &Arc<Tensor>) -> Address {
        self.constants.start + self.offsets.get_offset(tensor) as Address
    }
}
