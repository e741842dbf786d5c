//! The CUDA backend.
//!
//! Each instruction is a generated kernel or a call into native code. Small independent instructions are
//! horizontally fused, and a plan's launches form one CUDA graph. Planning needs no GPU.

mod attention;
mod driver;
mod functions;
mod lower;
mod native;
mod render;
mod run;
mod runtime;

use std::fmt;
use std::ops::Deref;
use std::sync::{Arc, Mutex};

use self::functions::{Function, Functions};
use self::native::NativeCall;
use self::run::LoadedPlan;
pub(super) use self::runtime::CudaRuntime;
use self::runtime::TARGET;
use super::CompileRequest;
use super::gpu::{self, ALIGNMENT, GpuPlan};

type AllocatedPlan = gpu::kernel::AllocatedPlan<Arc<dyn NativeCall>>;
type Instruction = gpu::kernel::Instruction<Arc<dyn NativeCall>>;
type Loop = gpu::loops::Loop<Arc<dyn NativeCall>>;
type Schedule = gpu::schedule::Schedule<Function>;
type Launch = gpu::schedule::Launch<Function>;

#[derive(Debug)]
pub(crate) struct Executable {
    plan: GpuPlan<Arc<dyn NativeCall>, Function>,
    functions: Functions,
    /// The GPU resources that the first run loads, shared by all runners.
    loaded: Mutex<Option<Arc<LoadedPlan>>>,
}

impl Executable {
    fn new(allocated: AllocatedPlan, request: &CompileRequest<'_>) -> Self {
        // Dependency depths change with sizes, so each plan would need new fused functions.
        let (mut functions, fuses) = (Functions::default(), request.dim_values.is_empty());
        let plan = GpuPlan::new(allocated, request, fuses, &mut |allocated, parts| {
            functions.add_function(allocated, parts)
        });
        Self { plan, functions, loaded: Mutex::default() }
    }
}

impl Deref for Executable {
    type Target = GpuPlan<Arc<dyn NativeCall>, Function>;

    fn deref(&self) -> &Self::Target {
        &self.plan
    }
}

impl fmt::Display for Executable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.plan.write_summary(f, ["conditional node", "graph"])
    }
}
