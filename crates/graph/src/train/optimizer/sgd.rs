//! Gradient descent optimizers, which use one step size for all elements.

use tensor_core::DType::F64;

use super::gradients::sum_all_elements;
use super::step::decay_state;
use super::{Solver, Step, check_finite_non_negative};
use crate::{Operand, Result};

/// Gradient descent, plain or with momentum.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Sgd<R = f64> {
    learning_rate: R,
    momentum: f64,
    nesterov: bool,
}

impl<R> Sgd<R> {
    /// Creates the optimizer with no momentum, and so no state.
    pub fn new(learning_rate: R) -> Self {
        Self { learning_rate, momentum: 0.0, nesterov: false }
    }

    /// Steps along `velocity = momentum * velocity + gradient`.
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, nesterov: false, ..self }
    }

    /// Nesterov's [momentum](Self::momentum): steps along `gradient + momentum * velocity`.
    pub fn nesterov(self, momentum: f64) -> Self {
        Self { momentum, nesterov: true, ..self }
    }
}

impl<'g, R: Operand<'g>> Solver<'g> for Sgd<R> {
    fn update(&self, step: &mut Step<'g, '_>) -> Result<()> {
        check_finite_non_negative(&[("`momentum`", self.momentum)])?;
        let learning_rate = step.rate(self.learning_rate)?;
        for w in step.weights() {
            let (learning_rate, mut direction) = (w.scalar(learning_rate), w.gradient);
            if self.momentum > 0.0 {
                let velocity = step.state("sgd.momentum_buffer", &w)?;
                let velocity =
                    step.assign(velocity, decay_state(velocity, self.momentum) + w.gradient);
                direction =
                    if self.nesterov { w.gradient + velocity * self.momentum } else { velocity };
            }
            step.set(&w, w.value - direction * learning_rate);
        }
        Ok(())
    }
}

/// Gradient descent with Barzilai and Borwein's step size `s·y / y·y`, where `s` and `y` are the
/// last changes of all weights and of all gradients. It is for full batches, not noisy ones.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct BarzilaiBorwein<R = f64> {
    learning_rate: R,
}

impl<R> BarzilaiBorwein<R> {
    /// Uses `learning_rate` for the first step, and for any step where `s·y` is not positive.
    pub fn new(learning_rate: R) -> Self {
        Self { learning_rate }
    }
}

impl<'g, R: Operand<'g>> Solver<'g> for BarzilaiBorwein<R> {
    fn update(&self, step: &mut Step<'g, '_>) -> Result<()> {
        let (learning_rate, weights) = (step.rate(self.learning_rate)?, step.weights());
        let mut changes = Vec::new();
        for w in &weights {
            let has_moved = step.count("barzilai_borwein.step", w)?.greater(1.0);
            let mut change = |name, now| -> Result<_> {
                let before = step.state(name, w)?;
                // In f32, the dot products would overflow or underflow long before their ratio
                // does.
                Ok(has_moved.select(step.assign(before, now) - before, 0.0).cast(F64))
            };
            changes.push([
                change("barzilai_borwein.weight", w.value)?,
                change("barzilai_borwein.gradient", w.gradient)?,
            ]);
        }
        let curvature = sum_all_elements(learning_rate.graph, changes.iter().map(|&[s, y]| s * y));
        let squared =
            sum_all_elements(learning_rate.graph, changes.iter().map(|[_, y]| y.square()));
        let has_positive_curvature = curvature.greater(0.0) & squared.greater(0.0);
        let step_size = has_positive_curvature
            .select(curvature / has_positive_curvature.select(squared, 1.0), learning_rate);
        weights.iter().for_each(|w| step.set(w, w.value - w.gradient * w.scalar(step_size)));
        Ok(())
    }
}
