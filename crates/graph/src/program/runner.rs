//! Program execution.

mod asynchronous;

use tensor_core::Tensor;

use super::queue::QueueState;
use super::signature::Arguments;
use super::{Plan, PlanKey, Program, Stages};
use crate::backend::{
    Executor, InputValue, OutputLocation, ParamsRef, RunArguments, RunOutputs,
    compute_negative_stride_offset,
};
use crate::{DeviceTensor, Error, Params, Profile, Result, RunInput};

/// Runs a [`Program`] on one thread, and reuses its working memory between runs.
#[derive(Debug)]
pub struct Runner {
    pub(crate) program: Program,
    has_random_nodes: bool,
    /// The plan key of the latest run.
    plan_key: PlanKey,
    /// The slot index of each parameter, valid for the `(revision, is_step)` in the next field.
    slots: Vec<usize>,
    slots_resolved_for: Option<(u64, bool)>,
    plan: Option<Plan>,
    /// The first run creates it, which opens the device.
    executor: Option<Box<dyn Executor>>,
    pub(super) queue_state: QueueState,
    profiling: bool,
    profile: Option<Profile>,
    /// One for each of the program's stages, if it has any.
    stages: Vec<Runner>,
}

impl Runner {
    pub(super) fn new(program: Program) -> Self {
        Self {
            stages: program.0.stages.as_ref().map_or(Vec::new(), Stages::create_runners),
            has_random_nodes: program.0.ir_graph.has_random_nodes(),
            program,
            plan_key: PlanKey::default(),
            slots: Vec::new(),
            slots_resolved_for: None,
            plan: None,
            executor: None,
            queue_state: QueueState::default(),
            profiling: false,
            profile: None,
        }
    }

    /// Computes the outputs from named tensors, views or [`DeviceTensor`]s, and assigns nothing. Each
    /// call draws new random samples, without affecting those of later steps.
    ///
    /// # Errors
    /// If an input or a parameter is missing or has the wrong type, or an op fails.
    pub fn run<'a>(
        &mut self,
        params: &Params,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<RunInput<'a>>)>,
    ) -> Result<Vec<Tensor>> {
        let params_ref = self.borrow_with_new_key(params);
        self.execute_named_inputs(params_ref, inputs, OutputLocation::Host)?.into_host_tensors()
    }

    /// Like [`run`](Self::run), but leaves the outputs on the program's device, where they can be
    /// the inputs of other runs.
    ///
    /// # Errors
    /// As for [`run`](Self::run).
    pub fn run_on_device<'a>(
        &mut self,
        params: &Params,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<RunInput<'a>>)>,
    ) -> Result<Vec<DeviceTensor>> {
        let params_ref = self.borrow_with_new_key(params);
        Ok(self
            .execute_named_inputs(params_ref, inputs, OutputLocation::Device)?
            .into_device_tensors())
    }

    /// Like [`run`](Self::run), with repeatable random samples: they depend only on `seed` and the
    /// step count of `params`. With [`Params::seed`], they are those of the next step.
    ///
    /// # Errors
    /// As for [`run`](Self::run).
    pub fn run_seeded<'a>(
        &mut self,
        params: &Params,
        seed: u64,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<RunInput<'a>>)>,
    ) -> Result<Vec<Tensor>> {
        let params_ref = ParamsRef::Read(params, params.random_key_with_seed(seed));
        self.execute_named_inputs(params_ref, inputs, OutputLocation::Host)?.into_host_tensors()
    }

    /// Computes the outputs, applies the program's assignments, and increments the step count.
    ///
    /// # Errors
    /// As for [`run`](Self::run). On error, `params` is unchanged.
    pub fn step<'a>(
        &mut self,
        params: &mut Params,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<RunInput<'a>>)>,
    ) -> Result<Vec<Tensor>> {
        let params_ref = ParamsRef::Write(params);
        self.execute_named_inputs(params_ref, inputs, OutputLocation::Host)?.into_host_tensors()
    }

    /// Like [`step`](Self::step), but leaves the outputs on the program's device.
    ///
    /// # Errors
    /// As for [`step`](Self::step).
    pub fn step_on_device<'a>(
        &mut self,
        params: &mut Params,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<RunInput<'a>>)>,
    ) -> Result<Vec<DeviceTensor>> {
        let params_ref = ParamsRef::Write(params);
        Ok(self
            .execute_named_inputs(params_ref, inputs, OutputLocation::Device)?
            .into_device_tensors())
    }

    /// Enables or disables per-instruction timing, and clears the recorded times. Some profiled
    /// runs use one thread, to measure [`Profile::parallelism`].
    pub fn set_profiling(&mut self, profiling: bool) {
        (self.profiling, self.profile) = (profiling, None);
        self.stages.iter_mut().for_each(|stage| stage.set_profiling(profiling));
    }

    /// Returns the times since profiling began, or since the dimension values last changed. An
    /// unoptimized program has none. With data-dependent dimensions, they cover only the last
    /// stage, which runs once all dimensions are known.
    pub fn profile(&self) -> Option<&Profile> {
        self.stages.last().map_or(self.profile.as_ref(), Self::profile)
    }

    fn borrow_with_new_key<'p>(&self, params: &'p Params) -> ParamsRef<'p> {
        let key = self.has_random_nodes.then(|| params.allocate_run_key());
        ParamsRef::Read(params, key.unwrap_or_default())
    }

    /// Discards the steps of a leaked queue, whose outputs the next run would otherwise return.
    pub(super) fn discard_leaked_steps(&mut self) {
        if std::mem::take(&mut self.queue_state.is_open) {
            self.executor = None;
        }
    }

    fn execute_named_inputs<'a>(
        &mut self,
        mut params_ref: ParamsRef<'_>,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<RunInput<'a>>)>,
        output_location: OutputLocation,
    ) -> Result<RunOutputs> {
        let mut arguments = Arguments::new();
        self.program.0.signature.collect_arguments(inputs, &mut arguments)?;
        self.discard_leaked_steps();
        self.queue_state.take_unreported_error()?;
        self.execute_program(&mut params_ref, &arguments, output_location)
    }

    fn has_foreign_inputs(&self, arguments: &Arguments<'_>) -> bool {
        let device = self.program.device();
        arguments.iter().flatten().any(|value| value.as_foreign_slice(device).is_some())
    }

    /// Downloads the inputs that are on another device, and then executes the program.
    #[cold]
    fn execute_with_foreign_inputs(
        &mut self,
        params_ref: &mut ParamsRef<'_>,
        arguments: &Arguments<'_>,
        output_location: OutputLocation,
    ) -> Result<RunOutputs> {
        let device = self.program.device();
        let download = |value: &Option<InputValue<'_>>| {
            Some(value.as_ref()?.as_foreign_slice(device)?.download())
        };
        let downloads = arguments.iter().map(|value| download(value).transpose());
        let downloads = downloads.collect::<Result<Vec<_>>>()?;
        let arguments = arguments.iter().zip(&downloads).map(|(value, download)| {
            download
                .as_ref()
                .map(|tensor| InputValue::Host(tensor.view()))
                .or_else(|| value.clone())
        });
        self.execute_program(params_ref, &arguments.collect(), output_location)
    }

    pub(super) fn execute_program(
        &mut self,
        params_ref: &mut ParamsRef<'_>,
        arguments: &Arguments<'_>,
        output_location: OutputLocation,
    ) -> Result<RunOutputs> {
        if self.has_foreign_inputs(arguments) {
            return self.execute_with_foreign_inputs(params_ref, arguments, output_location);
        }
        let is_step = matches!(params_ref, ParamsRef::Write(_));
        self.validate_arguments(params_ref.params(), arguments, is_step)?;
        if let Some(stages) = &self.program.0.stages {
            let dim_values =
                self.program.0.signature.dim_names().zip(self.plan_key.dim_values.iter().copied());
            let outputs = stages.run_stages(arguments, dim_values, |stage, is_last, inputs| {
                let params_ref = match &mut *params_ref {
                    ParamsRef::Write(params) if is_last => ParamsRef::Write(params),
                    shared => ParamsRef::Read(shared.params(), shared.random_key()),
                };
                let location = if is_last { output_location } else { OutputLocation::Device };
                Ok(self.stages[stage]
                    .execute_named_inputs(params_ref, inputs, location)?
                    .into_device_tensors())
            });
            return outputs.map(RunOutputs::Device);
        }
        if !self.program.0.optimize {
            let concrete_ir =
                self.program.specialize_unoptimized(&self.plan_key.dim_values, is_step)?;
            let (outputs, values) =
                self.program.run_interpreter(&concrete_ir, params_ref, arguments)?;
            if let ParamsRef::Write(params) = params_ref {
                params.commit_step(
                    concrete_ir.assignments.iter().map(|(name, _)| name).zip(values),
                )?;
            }
            return Ok(RunOutputs::Host(outputs));
        }
        let plan = self.find_plan(is_step)?;
        // SAFETY: `arguments` and the parameters were just validated, and selected this plan.
        unsafe { self.begin_execution(params_ref, arguments, output_location) }?;
        self.finish_execution(&plan, params_ref)
    }

    /// Returns whether a run on `arguments` is one plan, during which the host is free.
    fn runs_one_device_plan(&self, arguments: &Arguments<'_>) -> bool {
        self.program.0.optimize
            && self.stages.is_empty()
            && !self.program.0.device.is_host()
            && !self.profiling
            && !self.has_foreign_inputs(arguments)
    }

    /// Returns the plan of a step on `arguments`, if it can start before the previous step ends.
    pub(super) fn find_pipelined_plan(
        &mut self,
        params: &Params,
        arguments: &Arguments<'_>,
    ) -> Result<Option<Plan>> {
        if !self.runs_one_device_plan(arguments) {
            return Ok(None);
        }
        self.validate_arguments(params, arguments, true)?;
        Ok(Some(self.find_plan(true)?).filter(|plan| plan.0.executable.can_overlap_steps()))
    }

    fn find_plan(&mut self, is_step: bool) -> Result<Plan> {
        let Self { program, plan_key, .. } = self;
        Ok(match &mut self.plan {
            Some(plan) if plan.matches_key(plan_key, is_step) => plan.clone(),
            stale => {
                self.profile = None;
                stale.insert(program.0.plans.get_or_compile(program, plan_key, is_step)?).clone()
            }
        })
    }

    /// # Safety
    /// `self.plan` must match these parameters and inputs. See [`Executor::begin_run`].
    pub(super) unsafe fn begin_execution(
        &mut self,
        params_ref: &mut ParamsRef<'_>,
        inputs: &Arguments<'_>,
        output_location: OutputLocation,
    ) -> Result<()> {
        let plan = self.plan.as_ref().expect("`find_plan` was called first");
        if self.profiling && cfg!(all(target_family = "wasm", target_os = "unknown")) {
            return Err(Error::Invalid("profiling needs a clock, and this target has none".into()));
        }
        let profile = self
            .profiling
            .then(|| self.profile.get_or_insert_with(|| Profile::new(plan, self.program.0.device)));
        let device = self.program.0.device;
        let executor = match &mut self.executor {
            Some(executor) => executor,
            empty => empty.insert(device.get_runtime()?.create_executor(device.index)?),
        };
        let call = RunArguments {
            params_ref,
            slots: &self.slots,
            inputs,
            output_location,
            recorder: profile.map(Profile::create_next_run_recorder),
        };
        // SAFETY: the caller guarantees that `plan` was selected for these parameters and `inputs`.
        unsafe { executor.begin_run(&*plan.0.executable, call) }
    }

    pub(super) fn finish_execution(
        &mut self,
        plan: &Plan,
        params_ref: &mut ParamsRef<'_>,
    ) -> Result<RunOutputs> {
        let executor = self.executor.as_mut().expect("`begin_execution` was called first");
        let outputs = executor.finish_run(&*plan.0.executable)?;
        if let ParamsRef::Write(params) = params_ref {
            params.increment_step_count();
        }
        Ok(outputs)
    }

    fn validate_arguments(
        &mut self,
        params: &Params,
        arguments: &Arguments<'_>,
        is_step: bool,
    ) -> Result<()> {
        let signature = &self.program.0.signature;
        signature.resolve_dim_values(arguments, &mut self.plan_key.dim_values)?;
        // Uploading to a GPU makes inputs contiguous.
        let reads_in_place = self.program.0.device.is_host();
        self.plan_key.strided.clear();
        for (position, (input, given)) in signature.inputs.iter().zip(arguments).enumerate() {
            if let Some(view) = given
                .as_ref()
                .and_then(InputValue::as_host_view)
                .filter(|view| input.needed && reads_in_place && !view.is_contiguous())
            {
                self.plan_key.strided.push((
                    position,
                    view.layout()
                        .clone()
                        .with_offset(compute_negative_stride_offset(view.layout())),
                ));
            }
        }
        let now = Some((params.revision(), is_step));
        if self.slots_resolved_for.take() != now {
            signature.resolve_param_slots(params, is_step, &mut self.slots)?;
            self.plan_key.record_encodings(params, &self.slots);
        }
        self.slots_resolved_for = now;
        Ok(())
    }
}
