//! Learning rate schedules that the compiled step evaluates.

use std::fmt;

use tensor_core::DType::I64;
use tensor_core::Tensor;

use super::{Solver, Step};
use crate::error::{bail, ensure};
use crate::{Expr, Result};

/// The limit on a schedule's table, which takes 8 bytes per step.
const MAX_STEPS: u64 = 100_000_000;

/// An optimizer whose learning rate follows a [schedule](super::schedule) of its own update count.
///
/// Steps that only accumulate gradients, or that mixed precision skips, do not advance the
/// schedule. The count is optimizer state, so a checkpoint resumes it.
///
/// ```
/// use tensor_graph::prelude::*;
/// use tensor_graph::solver::Scheduled;
///
/// let mut params = Params::new();
/// let layer = Linear::new(&mut params, "layer", 3, 1)?;
/// let g = Graph::new();
/// let loss = layer.forward(g.input("x", F32, [8, 3])).square().mean(..);
///
/// // 100 updates, which take 400 steps.
/// let rates = schedule::warm_up(10, schedule::linear(1e-3, 0.0, 90));
/// let optimizer = Scheduled::new(rates, 100, |rate| Adam::new(rate).decoupled_decay(0.01));
/// let gradients = Gradients::of(loss, &params)?.accumulate(4, &params)?;
/// let update = optimizer.apply(gradients, &mut params)?;
/// # Ok::<(), tensor_graph::Error>(())
/// ```
#[derive(Clone, Copy)]
#[must_use]
#[doc(alias = "LRScheduler")]
pub struct Scheduled<R, F> {
    schedule: R,
    steps: u64,
    create_optimizer: F,
}

impl<R: Fn(u64) -> f64, F> Scheduled<R, F> {
    /// Gives update `i` the learning rate `schedule(min(i, steps))`. `create_optimizer` receives it
    /// as a scalar expression.
    pub fn new<'g, S>(schedule: R, steps: u64, create_optimizer: F) -> Self
    where
        F: Fn(Expr<'g>) -> S,
    {
        Self { schedule, steps, create_optimizer }
    }
}

impl<'g, R: Fn(u64) -> f64, F: Fn(Expr<'g>) -> S, S: Solver<'g>> Solver<'g> for Scheduled<R, F> {
    fn update(&self, step: &mut Step<'g, '_>) -> Result<()> {
        let steps = self.steps;
        ensure!(steps <= MAX_STEPS, "`steps` must be at most {MAX_STEPS}, got {steps}");
        let rates: Vec<_> = (0..=steps).map(&self.schedule).collect();
        if let Some(index) = rates.iter().position(|rate| !(0.0..f64::INFINITY).contains(rate)) {
            bail!("`schedule({index})` must be finite and non-negative, got {}", rates[index]);
        }
        // Every weight has a count, so the schedule survives a change of the trained set.
        let weights = step.weights();
        let counts = weights.iter().map(|w| step.count("schedule.step", w));
        let Some(count) =
            counts.collect::<Result<Vec<_>>>()?.into_iter().reduce(|a, b| a.maximum(b))
        else {
            return Ok(());
        };
        let table = count.graph.constant(&Tensor::from_vec(rates, [steps as usize + 1])?);
        let rate = table.take(0, (count - 1.0).minimum(steps as f64).cast(I64));
        (self.create_optimizer)(rate).update(step)
    }
}

impl<R, F> fmt::Debug for Scheduled<R, F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scheduled").field("steps", &self.steps).finish_non_exhaustive()
    }
}
