//! A model with its parameters and one batch.

use std::path::Path;

use tensor_graph::ProgramBuilder;
use tensor_graph::prelude::*;
use tensor_io::Archive;

use crate::Result;
use crate::models::{self, Objective};
use crate::weights::WeightLoader;

const LEARNING_RATE: f64 = 1e-3;

/// A model that Adam trains repeatedly on one batch.
#[derive(Debug)]
pub struct Workload {
    /// The weights, plus the optimizer state after [`Self::compile_train_step`].
    pub params: Params,
    /// The inputs of each step.
    pub batch: Vec<(&'static str, Tensor)>,
    model: Sequential,
    /// The losses of the first steps, as computed by PyTorch.
    expected_losses: Option<Tensor>,
    objective: Objective,
}

impl Workload {
    /// Loads the `param/*` and `batch/*` tensors of a file. The alphabetic prefix of the file name
    /// selects the model, as in `cnn.safetensors` or `cnn-odd.safetensors`.
    ///
    /// # Errors
    /// Fails if the file cannot be read or does not contain that model.
    pub fn load(path: &Path) -> Result<Self> {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let name = name.split(|c: char| !c.is_alphabetic()).next().unwrap_or_default();
        Self::from_archive(name, Archive::load(path)?)
    }

    pub(crate) fn from_archive(name: &str, file: Archive) -> Result<Self> {
        let mut weights = WeightLoader { file, params: Params::new() };
        let (model, objective) = models::build_model(name, &mut weights)?;
        let mut batch = vec![("x", weights.file.tensor("batch/x")?.clone())];
        batch.extend(weights.file.tensor("batch/y").map(|y| ("y", y.clone())));
        let expected_losses = weights.file.tensor("losses").ok().cloned();
        Ok(Self { params: weights.params, batch, model, expected_losses, objective })
    }

    /// Creates the optimizer that all workloads use.
    pub fn create_optimizer() -> Adam {
        Adam::new(LEARNING_RATE)
    }

    /// Builds the loss on the batch.
    ///
    /// # Errors
    /// Fails if the shapes in the file are inconsistent.
    pub fn build_loss<'g>(&self, g: &'g Graph) -> Result<Expr<'g>> {
        let inputs: Vec<_> =
            self.batch.iter().map(|(name, x)| g.input(name, x.dtype(), x.shape())).collect();
        Ok((self.objective)(&self.model, &inputs)?)
    }

    /// Builds a training step, whose one output is the loss before the update.
    ///
    /// # Errors
    /// See [`Self::build_loss`].
    pub fn build_train_step<'g>(&mut self, g: &'g Graph) -> Result<ProgramBuilder<'g>> {
        let loss = self.build_loss(g)?;
        Ok(g.program([loss]).with(Self::create_optimizer().minimize(loss, &mut self.params)?))
    }

    /// Compiles [`Self::build_train_step`] with default options.
    ///
    /// # Errors
    /// See [`Self::build_loss`].
    pub fn compile_train_step(&mut self) -> Result<Program> {
        Ok(self.build_train_step(&Graph::new())?.compile()?)
    }

    /// Compiles only the forward pass, with a symbolic first dimension.
    ///
    /// # Errors
    /// Fails if the shapes in the file are inconsistent.
    pub fn compile_model(&self) -> Result<Program> {
        let (g, (name, x)) = (Graph::new(), &self.batch[0]);
        let mut shape = Dims::from(x.shape());
        shape[0] = "rows".into();
        Ok(g.program([self.model.forward(g.input(name, x.dtype(), shape))]).compile()?)
    }

    /// Runs one training step and returns the loss.
    ///
    /// # Errors
    /// Returns the step's error.
    pub fn run_train_step(&mut self, runner: &mut Runner) -> Result<f64> {
        let outputs =
            runner.step(&mut self.params, self.batch.iter().map(|(name, x)| (name, x)))?;
        Ok(outputs[0].to_scalar()?.to())
    }

    /// Enqueues `steps` training steps and waits only for the last one.
    ///
    /// # Errors
    /// Returns the first error of a step.
    pub fn run_queued_steps(&mut self, runner: &mut Runner, steps: usize) -> Result<()> {
        let mut queue = runner.queue(&mut self.params);
        for _ in 0..steps {
            queue.step(self.batch.iter().map(|(name, x)| (name, x)))?;
        }
        Ok(queue.finish().map(drop)?)
    }

    /// Compares the losses of the first steps with those in the file.
    ///
    /// # Errors
    /// Fails if the losses differ or the file has no `losses` tensor.
    pub fn check_losses(&self, losses: &[f64]) -> Result<()> {
        let expected = self
            .expected_losses
            .as_ref()
            .ok_or("the file has no `losses` tensor")?
            .to_vec::<f64>()?;
        let tolerance = if self.batch[0].1.dtype() == F64 { 1e-8 } else { 2e-4 };
        let is_close =
            |(actual, expected): (&f64, &f64)| (actual / expected - 1.0).abs() <= tolerance;
        match losses.len() == expected.len() && losses.iter().zip(&expected).all(is_close) {
            true => Ok(()),
            false => Err(format!("expected losses {expected:?}, got {losses:?}").into()),
        }
    }
}
