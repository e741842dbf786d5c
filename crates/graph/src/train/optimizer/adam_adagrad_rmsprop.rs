//! Adaptive optimizers, which scale each element's update by its gradient history.

use super::step::{decay_non_negative_state, decay_state};
use super::{Solver, Step, check_decay_rate, check_finite_non_negative};
use crate::{Operand, Result};

/// Adam, and with [`decoupled_decay`](Self::decoupled_decay) AdamW.
#[derive(Clone, Copy, Debug)]
#[must_use]
#[doc(alias = "AdamW")]
pub struct Adam<R = f64> {
    learning_rate: R,
    betas: [f64; 2],
    eps: f64,
    decay: f64,
    is_lazy: bool,
}

impl<R> Adam<R> {
    /// Creates the optimizer with betas 0.9 and 0.999, and `eps` 1e-8.
    pub fn new(learning_rate: R) -> Self {
        Self { learning_rate, betas: [0.9, 0.999], eps: 1e-8, decay: 0.0, is_lazy: false }
    }

    /// Sets the decay rates of the moving averages of the gradient and of its square.
    pub fn betas(self, mean: f64, square: f64) -> Self {
        Self { betas: [mean, square], ..self }
    }

    /// Sets the constant that is added to the denominator.
    pub fn eps(self, eps: f64) -> Self {
        Self { eps, ..self }
    }

    /// Sets the weight decay: each step scales the weights by `1 - learning_rate * decay`, as in
    /// AdamW (0.01 in PyTorch).
    #[doc(alias = "weight_decay")]
    pub fn decoupled_decay(self, decay: f64) -> Self {
        Self { decay, ..self }
    }

    /// Skips the rows whose gradient is all zeros, and their moving averages, and updates the
    /// others as PyTorch's `SparseAdam` does. The cost of an embedding update then depends only on
    /// the rows used.
    #[doc(alias = "SparseAdam")]
    pub fn lazy(self, is_lazy: bool) -> Self {
        Self { is_lazy, ..self }
    }
}

impl<'g, R: Operand<'g>> Solver<'g> for Adam<R> {
    fn update(&self, step: &mut Step<'g, '_>) -> Result<()> {
        let Self { betas: [beta1, beta2], eps, decay, .. } = *self;
        self.betas.iter().try_for_each(|&beta| check_decay_rate("`betas`", beta))?;
        check_finite_non_negative(&[("`eps`", eps), ("`decay`", decay)])?;
        let learning_rate = step.rate(self.learning_rate)?;
        for w in step.weights() {
            // Both bias corrections fold into two scalars, leaving one sqrt and one division.
            let count = step.count("adam.step", &w)?;
            let [unbias1, unbias2] = self.betas.map(|beta| -(count * beta.ln()).expm1());
            // PyTorch's `Adam` adds `eps` after the bias correction, and `SparseAdam` before it.
            let eps = if self.is_lazy { w.scalar(eps) } else { w.scalar(unbias2.sqrt() * eps) };
            let step_size = w.scalar(learning_rate * unbias2.sqrt() / unbias1);
            let decay_factor = w.scalar(if decay > 0.0 {
                1.0 - learning_rate * decay
            } else {
                learning_rate.full_like(1.0)
            });

            step.skip_untouched_rows(self.is_lazy.then_some(&w));
            let (mean, square) =
                (step.state("adam.exp_avg", &w)?, step.state("adam.exp_avg_sq", &w)?);
            let mean = step.assign(mean, decay_state(mean, beta1) + w.gradient * (1.0 - beta1));
            let added = w.gradient.square() * (1.0 - beta2);
            let square = step.assign(square, decay_non_negative_state(square, beta2) + added);
            step.set(&w, w.value * decay_factor - mean / (square.sqrt() + eps) * step_size);
            step.skip_untouched_rows(None);
        }
        Ok(())
    }
}

/// AdaGrad: divides by the root of the sum of all squared gradients so far.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct AdaGrad<R = f64> {
    learning_rate: R,
    eps: f64,
    is_row_wise: bool,
}

impl<R> AdaGrad<R> {
    /// Creates the optimizer with `eps` 1e-10.
    pub fn new(learning_rate: R) -> Self {
        Self { learning_rate, eps: 1e-10, is_row_wise: false }
    }

    /// Sets the constant that is added to the denominator.
    pub fn eps(self, eps: f64) -> Self {
        Self { eps, ..self }
    }

    /// Stores one sum of mean squared gradients per row, which saves half of an embedding's memory.
    pub fn row_wise(self, is_row_wise: bool) -> Self {
        Self { is_row_wise, ..self }
    }
}

impl<'g, R: Operand<'g>> Solver<'g> for AdaGrad<R> {
    fn update(&self, step: &mut Step<'g, '_>) -> Result<()> {
        check_finite_non_negative(&[("`eps`", self.eps)])?;
        let learning_rate = step.rate(self.learning_rate)?;
        for w in step.weights() {
            let (learning_rate, square) = (w.scalar(learning_rate), w.gradient.square());
            let (sum, term) = match self.is_row_wise {
                true => (
                    step.declare_row_state("adagrad.row_sum", &w)?,
                    square.mean(w.non_leading_axes()),
                ),
                false => (step.state("adagrad.sum", &w)?, square),
            };
            let sum = step.assign(sum, sum + term);
            step.set(&w, w.value - w.gradient / (sum.sqrt() + self.eps) * learning_rate);
        }
        Ok(())
    }
}

/// RMSProp: divides by the root of a moving average of the squared gradient.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct RmsProp<R = f64> {
    learning_rate: R,
    alpha: f64,
    eps: f64,
    momentum: f64,
    centered: bool,
}

impl<R> RmsProp<R> {
    /// Creates the optimizer with `alpha` 0.99, `eps` 1e-8, no momentum and no centering.
    pub fn new(learning_rate: R) -> Self {
        Self { learning_rate, alpha: 0.99, eps: 1e-8, momentum: 0.0, centered: false }
    }

    /// Sets the decay rate of the moving average.
    pub fn alpha(self, alpha: f64) -> Self {
        Self { alpha, ..self }
    }

    /// Sets the constant that is added to the denominator.
    pub fn eps(self, eps: f64) -> Self {
        Self { eps, ..self }
    }

    /// Sets the momentum factor.
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// Sets whether to divide by the gradient's moving standard deviation instead.
    pub fn centered(self, centered: bool) -> Self {
        Self { centered, ..self }
    }
}

impl<'g, R: Operand<'g>> Solver<'g> for RmsProp<R> {
    fn update(&self, step: &mut Step<'g, '_>) -> Result<()> {
        let Self { alpha, eps, momentum, .. } = *self;
        check_decay_rate("`alpha`", alpha)?;
        check_finite_non_negative(&[("`eps`", eps), ("`momentum`", momentum)])?;
        let learning_rate = step.rate(self.learning_rate)?;
        for w in step.weights() {
            let learning_rate = w.scalar(learning_rate);
            let mut update_average = |name, decay_factor: f64, added| -> Result<_> {
                let state = step.state(name, &w)?;
                Ok(step.assign(state, decay_state(state, decay_factor) + added))
            };
            let mut square =
                update_average("rmsprop.square_avg", alpha, w.gradient.square() * (1.0 - alpha))?;
            if self.centered {
                let mean = update_average("rmsprop.grad_avg", alpha, w.gradient * (1.0 - alpha))?;
                // For a constant gradient, rounding can make the difference negative.
                square = (square - mean.square()).relu();
            }
            let mut direction = w.gradient / (square.sqrt() + eps);
            if momentum > 0.0 {
                direction = update_average("rmsprop.momentum_buffer", momentum, direction)?;
            }
            step.set(&w, w.value - direction * learning_rate);
        }
        Ok(())
    }
}
