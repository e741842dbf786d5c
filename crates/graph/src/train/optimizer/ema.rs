//! An exponential moving average of the weights.

use tensor_ops::TensorOps;

use super::{Solver, Step, check_decay_rate};
use crate::error::ensure;
use crate::{Params, Result};

const AVERAGE_STATE: &str = "ema.average";
const COUNT_STATE: &str = "ema.step";

/// Wraps an optimizer, and keeps an exponential moving average of the weights that it updates.
/// [`Params::with_averaged_weights`] returns the averaged model.
///
/// As in PyTorch's `AveragedModel`, the first update copies the weights. The average changes only
/// when they do, so it counts optimizer steps under gradient accumulation.
///
/// ```
/// use tensor_graph::prelude::*;
/// use tensor_graph::solver::Ema;
///
/// let mut params = Params::new();
/// let w = params.add("w", F64, [1], Init::Zeros)?;
/// let g = Graph::new();
/// let loss = -g.parameter(&w).sum(..);
/// let update = Ema::new(Sgd::new(1.0), 0.75).minimize(loss, &mut params)?;
/// let mut trainer = g.program([loss]).with(update).compile()?.runner();
/// for _ in 0..2 {
///     trainer.step(&mut params, NO_INPUTS)?;
/// }
/// assert_eq!(params.with_averaged_weights()?.value("w")?.item::<f64>()?, 1.25);
/// # Ok::<(), tensor_graph::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
#[doc(alias = "AveragedModel", alias = "ExponentialMovingAverage")]
pub struct Ema<S> {
    optimizer: S,
    decay: f64,
}

impl<S> Ema<S> {
    /// Computes `average = decay * average + (1 - decay) * weight` after each update.
    pub fn new(optimizer: S, decay: f64) -> Self {
        Self { optimizer, decay }
    }
}

impl<'g, S: Solver<'g>> Solver<'g> for Ema<S> {
    fn update(&self, step: &mut Step<'g, '_>) -> Result<()> {
        check_decay_rate("`decay`", self.decay)?;
        self.optimizer.update(step)?;
        for (w, next) in step.weights().iter().zip(step.collect_next_values()?) {
            let is_first = step.count(COUNT_STATE, w)?.equal(1.0);
            let average = step.state(AVERAGE_STATE, w)?;
            let blended = average + (next - average) * (1.0 - self.decay);
            _ = step.assign(average, is_first.select(next, blended));
        }
        Ok(())
    }
}

impl Params {
    /// Returns the [model](Self::model_part) with each weight that an [`Ema`] tracks replaced by
    /// its average, for evaluation or saving. Running statistics are not averaged.
    ///
    /// # Errors
    /// If no weight has an average.
    pub fn with_averaged_weights(&self) -> Result<Self> {
        let (mut averaged, mut has_average) = (self.model_part(|_| true), false);
        for param in self.iter() {
            let [average, count] =
                [AVERAGE_STATE, COUNT_STATE].map(|state| format!("{state}.{}", param.name()));
            has_average |= self.contains(&average);
            // Before the first update, the state is still zero.
            if self.contains(&average) && self.value(&count)?.item::<f64>()? > 0.0 {
                let value = self.value(&average)?;
                let value = match param.dtype().is_complex() {
                    true => value.index(-1, 0)?.complex(value.index(-1, 1)?)?,
                    false => value.cast(param.dtype())?,
                };
                averaged.set(param.name(), value)?;
            }
        }
        ensure!(has_average, "no parameter has a moving average; wrap the optimizer in `Ema`");
        Ok(averaged)
    }
}
