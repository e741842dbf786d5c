//! Runs that are awaited, because a browser cannot block.

use std::future::poll_fn;

use tensor_core::Tensor;

use super::Runner;
use crate::backend::{OutputLocation, ParamsRef, RunArguments};
use crate::program::Plan;
use crate::program::signature::Arguments;
use crate::{Params, Result, RunInput};

impl Runner {
    /// Like [`run`](Self::run), but does not block while a wgpu device works. It needs no particular
    /// async runtime. On other devices, the first poll does all the work.
    ///
    /// # Errors
    /// As for [`run`](Self::run).
    pub async fn run_async<'a>(
        &mut self,
        params: &Params,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<RunInput<'a>>)>,
    ) -> Result<Vec<Tensor>> {
        let params_ref = self.borrow_with_new_key(params);
        self.execute_async(params_ref, inputs).await
    }

    /// Like [`step`](Self::step), but does not block while a wgpu device works. If the future is
    /// dropped early, the step may still take effect.
    ///
    /// ```
    /// use tensor_graph::prelude::*;
    ///
    /// async fn train(runner: &mut Runner, params: &mut Params, x: &Tensor) -> tensor_graph::Result<Tensor> {
    ///     for _ in 0..100 {
    ///         runner.step_async(params, [("x", x)]).await?;
    ///     }
    ///     params.download_async().await?;
    ///     params.value("weight")
    /// }
    /// ```
    ///
    /// # Errors
    /// As for [`step`](Self::step).
    pub async fn step_async<'a>(
        &mut self,
        params: &mut Params,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<RunInput<'a>>)>,
    ) -> Result<Vec<Tensor>> {
        self.execute_async(ParamsRef::Write(params), inputs).await
    }

    async fn execute_async<'a>(
        &mut self,
        mut params_ref: ParamsRef<'_>,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<RunInput<'a>>)>,
    ) -> Result<Vec<Tensor>> {
        let (mut arguments, output_location) = (Arguments::new(), OutputLocation::Host);
        self.program.0.signature.collect_arguments(inputs, &mut arguments)?;
        self.discard_leaked_steps();
        self.queue_state.take_unreported_error()?;
        if !self.runs_one_device_plan(&arguments) {
            return self
                .execute_program(&mut params_ref, &arguments, output_location)?
                .into_host_tensors();
        }
        let (device, is_step) = (self.program.device(), matches!(params_ref, ParamsRef::Write(_)));
        self.validate_arguments(params_ref.params(), &arguments, is_step)?;
        if self.executor.is_none() {
            device.open().await?;
        }
        let plan = self.find_plan(is_step)?;

        // An error in the preparation drops the executor.
        let mut executor = match self.executor.take() {
            Some(executor) => executor,
            None => device.get_runtime()?.create_executor(device.index)?,
        };
        let call = RunArguments {
            params_ref: &mut params_ref,
            slots: &self.slots,
            inputs: &arguments,
            output_location,
            recorder: None,
        };
        executor.prepare_run(&*plan.0.executable, call).await?;
        self.executor = Some(executor);
        // SAFETY: `arguments` and the parameters were just validated, and selected this plan.
        unsafe { self.begin_execution(&mut params_ref, &arguments, output_location) }?;

        // If the future is leaked, the next call discards the run.
        self.queue_state.is_open = true;
        let mut run = RunInFlight { runner: self, plan: &plan, params_ref, is_pending: true };
        let outcome = poll_fn(|context| {
            let executor =
                run.runner.executor.as_mut().expect("`begin_execution` was called first");
            executor.poll_run(&*plan.0.executable, context)
        })
        .await;
        run.is_pending = false;
        outcome?;
        run.runner.finish_execution(&plan, &mut run.params_ref)?.into_host_tensors()
    }
}

/// Finishes a run whose future is dropped, so that its step is counted.
struct RunInFlight<'a, 'p> {
    runner: &'a mut Runner,
    plan: &'a Plan,
    params_ref: ParamsRef<'p>,
    is_pending: bool,
}

impl Drop for RunInFlight<'_, '_> {
    fn drop(&mut self) {
        self.runner.queue_state.is_open = false;
        if self.is_pending {
            _ = self.runner.finish_execution(self.plan, &mut self.params_ref);
        }
    }
}
