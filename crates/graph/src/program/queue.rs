//! Pipelined execution of steps.

use std::io::{self, Write};

use tensor_core::Tensor;

use super::signature::Arguments;
use super::{Plan, Runner};
use crate::backend::{InputValue, OutputLocation, ParamsRef};
use crate::error::ensure;
use crate::{Error, Params, Result, RunInput};

/// Pipelined steps, whose outputs are returned one call late. Each batch is uploaded while the
/// previous step runs, so a GPU never waits for the host. Results equal those of [`Runner::step`].
///
/// ```
/// use tensor_graph::prelude::*;
///
/// let mut params = Params::new();
/// let w = params.add("w", F64, [], Init::Zeros)?;
/// let g = Graph::new();
/// let loss = (g.parameter(&w) - g.input("x", F64, shape![])).square();
/// let update = Sgd::new(0.25).minimize(loss, &mut params)?;
/// let mut runner = g.program([loss]).with(update).compile()?.runner();
///
/// let (mut queue, x) = (runner.queue(&mut params), Tensor::scalar(2.0));
/// assert!(queue.step([("x", &x)])?.is_none());
/// assert_eq!(queue.step([("x", &x)])?.unwrap()[0].item::<f64>()?, 4.0);
/// assert_eq!(queue.finish()?.unwrap()[0].item::<f64>()?, 1.0);
/// assert_eq!(params.steps(), 2);
/// # Ok::<(), tensor_graph::Error>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct Queue<'a> {
    runner: &'a mut Runner,
    params: &'a mut Params,
    pending: Option<PendingStep>,
    /// The `[output, input]` index pairs of [`Queue::with_feedback`].
    feedback: Vec<[usize; 2]>,
}

#[derive(Debug)]
enum PendingStep {
    Running(Plan),
    Completed(Vec<Tensor>),
}

impl PendingStep {
    /// Returns output `index` as an input of the next step.
    fn get_output_as_input(&self, index: usize) -> InputValue<'_> {
        match self {
            Self::Running(plan) => {
                let node = plan.0.executable.outline().output_node(index);
                InputValue::PreviousOutput { index, dtype: node.dtype, shape: node.shape.clone() }
            }
            Self::Completed(outputs) => InputValue::Host(outputs[index].view()),
        }
    }
}

/// What a runner remembers of its latest queue.
#[derive(Debug, Default)]
pub(super) struct QueueState {
    /// Whether the queue may have steps in flight. It stays true if the queue is leaked.
    pub(super) is_open: bool,
    /// The error of its last step, if it was dropped without `finish`.
    unreported_error: Option<Error>,
}

impl QueueState {
    #[inline]
    pub(super) fn take_unreported_error(&mut self) -> Result<()> {
        self.unreported_error.take().map_or(Ok(()), |error| {
            Err(Error::Invalid(format!(
                "the last step of a queue that was dropped without `finish` failed: {error}"
            )))
        })
    }
}

impl Drop for QueueState {
    fn drop(&mut self) {
        if let Err(error) = self.take_unreported_error() {
            // No call is left to return it from.
            _ = writeln!(io::stderr(), "tensor-graph: {error}");
        }
    }
}

impl Runner {
    /// Starts a series of steps on `params`.
    pub fn queue<'a>(&'a mut self, params: &'a mut Params) -> Queue<'a> {
        self.discard_leaked_steps();
        self.queue_state.is_open = true;
        Queue { runner: self, params, pending: None, feedback: Vec::new() }
    }
}

impl Queue<'_> {
    /// Makes each step that is not given `input` read it from the previous step's output with the
    /// index `output`. The value stays on the device, so a decoding loop can start a step before the
    /// host has seen the token that it continues.
    ///
    /// ```
    /// use tensor_graph::prelude::*;
    ///
    /// let g = Graph::new();
    /// let mut runner = g.program([g.input("x", I64, shape![]) * 2]).compile()?.runner();
    /// let mut params = Params::new();
    /// let mut queue = runner.queue(&mut params).with_feedback(0, "x")?;
    /// queue.step([("x", &Tensor::scalar(3_i64))])?;
    /// assert_eq!(queue.step(NO_INPUTS)?.unwrap()[0].item::<i64>()?, 6);
    /// assert_eq!(queue.finish()?.unwrap()[0].item::<i64>()?, 12);
    /// # Ok::<(), tensor_graph::Error>(())
    /// ```
    ///
    /// # Errors
    /// If `output` is out of range, `input` is unknown or already has feedback, or they differ in
    /// dtype or rank.
    pub fn with_feedback(mut self, output: usize, input: &str) -> Result<Self> {
        let program = &self.runner.program;
        let input_index = program.0.signature.input_index(input)?;
        let expected = &program.0.signature.inputs[input_index].ty;
        let actual = program.outputs().nth(output).ok_or_else(|| {
            let count = program.outputs().count();
            Error::Invalid(format!("`output` must be below the output count {count}, got {output}"))
        })?;
        ensure!(
            actual.dtype == expected.dtype && actual.shape.len() == expected.shape.len(),
            "input `{input}` must be {expected}, but its feedback from output {output} is {actual}"
        );
        ensure!(
            self.feedback.iter().all(|&[_, other]| other != input_index),
            "input `{input}` is given feedback twice, expected once"
        );
        self.feedback.push([output, input_index]);
        Ok(self)
    }

    /// Starts a step, and returns the outputs of the previous step, if there was one.
    ///
    /// # Errors
    /// As for [`Runner::step`], for this step or the previous one. On error, this step is not
    /// executed, and the failed step leaves the parameters unchanged.
    pub fn step<'a>(
        &mut self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<RunInput<'a>>)>,
    ) -> Result<Option<Vec<Tensor>>> {
        let mut given = Arguments::new();
        self.runner.program.0.signature.collect_arguments(inputs, &mut given)?;
        self.runner.queue_state.take_unreported_error()?;
        let started = self.begin_step(&given)?;
        let earlier = self.wait_for_pending_step()?;
        self.pending = Some(started);
        Ok(earlier)
    }

    /// Waits for the last step, and returns its outputs. Dropping a queue waits too, and the
    /// runner's next call then returns any error.
    ///
    /// # Errors
    /// If that step has failed.
    pub fn finish(mut self) -> Result<Option<Vec<Tensor>>> {
        self.runner.queue_state.take_unreported_error()?;
        self.wait_for_pending_step()
    }

    /// Starts a step. If it cannot overlap the pending step, that one is completed first.
    fn begin_step(&mut self, given: &Arguments<'_>) -> Result<PendingStep> {
        let with_feedback = add_feedback(given, &self.feedback, self.pending.as_ref());
        let arguments = with_feedback.as_ref().unwrap_or(given);
        let plan = self.runner.find_pipelined_plan(self.params, arguments)?;
        if let Some(PendingStep::Running(earlier)) = &self.pending
            && !plan.as_ref().is_some_and(|plan| plan.ptr_eq(earlier))
        {
            drop(with_feedback);
            self.pending = self.wait_for_pending_step()?.map(PendingStep::Completed);
            return self.begin_step(given);
        }
        let params_ref = &mut ParamsRef::Write(self.params);
        let Some(plan) = plan else {
            let outputs =
                self.runner.execute_program(params_ref, arguments, OutputLocation::Host)?;
            return outputs.into_host_tensors().map(PendingStep::Completed);
        };
        // SAFETY: `plan` was just selected for these arguments and parameters, and any step in
        // flight uses the same plan.
        unsafe { self.runner.begin_execution(params_ref, arguments, OutputLocation::Host) }?;
        Ok(PendingStep::Running(plan))
    }

    fn wait_for_pending_step(&mut self) -> Result<Option<Vec<Tensor>>> {
        let outputs = |pending| match pending {
            PendingStep::Running(plan) => self
                .runner
                .finish_execution(&plan, &mut ParamsRef::Write(self.params))?
                .into_host_tensors(),
            PendingStep::Completed(outputs) => Ok(outputs),
        };
        self.pending.take().map(outputs).transpose()
    }
}

/// Returns `given` with its missing inputs read from `previous`, or `None` if there is no feedback.
fn add_feedback<'a>(
    given: &Arguments<'a>,
    feedback: &[[usize; 2]],
    previous: Option<&'a PendingStep>,
) -> Option<Arguments<'a>> {
    let previous = previous.filter(|_| !feedback.is_empty())?;
    let mut arguments = given.clone();
    for &[output, input] in feedback {
        arguments[input].get_or_insert_with(|| previous.get_output_as_input(output));
    }
    Some(arguments)
}

/// A [`Queue`] without its borrows, so that its step can stay in flight between calls.
#[cfg(feature = "pretrained")]
#[derive(Debug)]
pub(crate) struct SuspendedQueue {
    pending: Option<PendingStep>,
    feedback: Vec<[usize; 2]>,
}

#[cfg(feature = "pretrained")]
impl SuspendedQueue {
    pub(crate) fn new(queue: Queue<'_>) -> Self {
        // The runner treats the queue as leaked until it is resumed.
        let mut queue = std::mem::ManuallyDrop::new(queue);
        Self { pending: queue.pending.take(), feedback: std::mem::take(&mut queue.feedback) }
    }

    /// # Safety
    /// `runner` and `params` must be those of the queue, and unused since it was suspended.
    pub(crate) unsafe fn resume<'a>(
        self,
        runner: &'a mut Runner,
        params: &'a mut Params,
    ) -> Queue<'a> {
        Queue { runner, params, pending: self.pending, feedback: self.feedback }
    }
}

impl Drop for Queue<'_> {
    fn drop(&mut self) {
        if let Err(error) = self.wait_for_pending_step() {
            self.runner.queue_state.unreported_error = Some(error);
        }
        self.runner.queue_state.is_open = false;
    }
}
