//! The interface of a backend to programs: compilation, transfers and execution.

use std::any::Any;
use std::fmt::{Debug, Display};
use std::future::ready;
use std::task::{Context, Poll};
use std::time::Duration;

use tensor_core::Tensor;

use super::{
    CompileRequest, CompiledProgram, Device, DeviceTensor, InputValue, NestedTimings,
    OutputLocation, ParamsRef, RunOutputs,
};
use crate::Result;
use crate::ir::IrGraph;
use crate::optimize::Target;
use crate::params::BoxedFuture;
use crate::plan::PlanSummary;

/// It is not `Send`, because a browser's promises belong to one thread.
#[cfg(target_family = "wasm")]
pub(crate) type OpenFuture = std::pin::Pin<Box<dyn Future<Output = Result<()>>>>;
#[cfg(not(target_family = "wasm"))]
pub(crate) type OpenFuture = BoxedFuture<'static, Result<()>>;

/// A backend. `device.rs` maps each kind of device to one.
pub(crate) trait Runtime: Sync {
    /// Describes `device` to the compiler. It must succeed without the device, so that a plan
    /// can be printed on any machine.
    fn get_target(&self, device: Device) -> Target;

    /// Runs the pipeline on `source`, with this backend's passes.
    fn compile_program(
        &self,
        source: &IrGraph,
        request: &CompileRequest<'_>,
    ) -> Result<CompiledProgram>;

    /// Copies `tensor` to device `index`.
    fn upload_tensor(&self, tensor: &Tensor, index: usize) -> Result<DeviceTensor>;

    /// Opens device `index`, and creates the state of one runner on it.
    fn create_executor(&self, index: usize) -> Result<Box<dyn Executor>>;

    /// Opens device `index`, without blocking if the platform cannot.
    fn open_device(&self, index: usize) -> OpenFuture {
        Box::pin(ready(self.create_executor(index).map(drop)))
    }

    /// Returns whether device 0 is usable, and is other hardware than the host's CPU.
    fn has_accelerator(&self) -> bool {
        false
    }
}

/// A plan whose external buffers are bound to a program's inputs and parameters.
pub(crate) trait Executable: Any + Debug + Display + Send + Sync {
    fn outline(&self) -> &dyn PlanSummary;

    /// Returns whether a step can start before the previous one has finished.
    fn can_overlap_steps(&self) -> bool {
        false
    }
}

impl dyn Executable {
    /// Returns the plan as the type that its backend compiled.
    pub(super) fn as_concrete<T: Executable>(&self) -> &T {
        let plan: &dyn Any = self;
        plan.downcast_ref().expect("an executor only runs the plans of its own backend")
    }
}

/// The working memory of one runner, and its runs in flight.
///
/// A run is started and finished by separate calls, so a device can work while the host prepares the
/// next run, or returns to an event loop.
pub(crate) trait Executor: Debug + Send + Sync {
    /// Precedes a run that is awaited, and does whatever reports its errors only asynchronously. After
    /// an error, the executor must be dropped.
    fn prepare_run(
        &mut self,
        _plan: &dyn Executable,
        _arguments: RunArguments<'_, '_>,
    ) -> BoxedFuture<'static, Result<()>> {
        Box::pin(ready(Ok(())))
    }

    /// Starts a run. One earlier run may be in flight, if both are steps on the same parameters of
    /// a plan that [can overlap steps](Executable::can_overlap_steps). On error, that run
    /// continues.
    ///
    /// # Safety
    /// The inputs and parameters must have passed the program's signature checks, and have the
    /// shapes and strides that `plan` was compiled for. All plans must belong to one program.
    unsafe fn begin_run(
        &mut self,
        plan: &dyn Executable,
        arguments: RunArguments<'_, '_>,
    ) -> Result<()>;

    /// Continues the oldest run, and is ready once `finish_run` would not block. An error ends the
    /// run, as one from `finish_run` does.
    fn poll_run(&mut self, _plan: &dyn Executable, _context: &mut Context<'_>) -> Poll<Result<()>> {
        Poll::Ready(Ok(()))
    }

    /// Waits for the oldest run. If it failed, any later run had no effect and is discarded.
    fn finish_run(&mut self, plan: &dyn Executable) -> Result<RunOutputs>;
}

/// The timings that the profiler collects from a run.
pub(crate) enum Recorder<'a> {
    /// The time of each top-level instruction, and of each instruction of a nested plan.
    PerInstruction(&'a mut [Duration], &'a NestedTimings),
    /// The minimum simulated wall time so far on a CPU with `thread_count` threads.
    CriticalPath { thread_count: usize, min_time: &'a mut Option<Duration> },
}

/// The arguments of one run.
pub(crate) struct RunArguments<'a, 'p> {
    pub(crate) params_ref: &'a mut ParamsRef<'p>,
    /// The slot index of each of the program's parameters.
    pub(crate) slots: &'a [usize],
    /// Each is on the host or on the executor's device.
    pub(crate) inputs: &'a [Option<InputValue<'a>>],
    #[allow(dead_code, reason = "only optional backends read it")]
    pub(crate) output_location: OutputLocation,
    pub(crate) recorder: Option<Recorder<'a>>,
}
