//! Muon: momentum that is orthogonalized by Newton-Schulz iteration.

use super::step::decay_state;
use super::{Solver, Step, check_decay_rate, check_finite_non_negative};
use crate::error::{bail, ensure};
use crate::{Expr, Operand, Result};

/// The coefficients of the quintic iteration, which bring singular values near 1 in few steps.
const NEWTON_SCHULZ_COEFFICIENTS: [f64; 3] = [3.4445, -4.7750, 2.0315];
const NEWTON_SCHULZ_STEPS: usize = 5;
/// The lower bound of the norm that a matrix is divided by before the iteration.
const MIN_NORM: f64 = 1e-7;

/// Muon, for the matrices of hidden layers. Give embeddings, the output head and all other
/// parameters to another optimizer, with [`Gradients::only`](super::Gradients::only).
///
/// It orthogonalizes in the precision of the optimizer state, where PyTorch uses bf16.
///
/// ```
/// use tensor_graph::prelude::*;
/// use tensor_graph::solver::Muon;
///
/// let mut params = Params::seeded(7);
/// let layer = Linear::new(&mut params, "hidden", 8, 4)?;
/// let g = Graph::new();
/// let loss = layer.forward(g.input("x", F32, [2, 8])).square().mean(..);
///
/// let gradients = Gradients::of(loss, &params)?;
/// let is_matrix = |name: &str| name == "hidden.weight";
/// let update = (Muon::new(0.02).apply(gradients.clone().only(is_matrix), &mut params)?)
///     .and(Adam::new(3e-4).apply(gradients.only(|name| !is_matrix(name)), &mut params)?);
/// # Ok::<(), tensor_graph::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Muon<R = f64> {
    learning_rate: R,
    momentum: f64,
    nesterov: bool,
    decay: f64,
    matches_adam_rms: bool,
}

impl<R> Muon<R> {
    /// Creates the optimizer with Nesterov momentum 0.95 and weight decay 0.1.
    pub fn new(learning_rate: R) -> Self {
        Self { learning_rate, momentum: 0.95, nesterov: true, decay: 0.1, matches_adam_rms: false }
    }

    /// Uses plain momentum with this factor.
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, nesterov: false, ..self }
    }

    /// Uses Nesterov momentum with this factor.
    pub fn nesterov(self, momentum: f64) -> Self {
        Self { momentum, nesterov: true, ..self }
    }

    /// Sets the weight decay: each step scales the weights by `1 - learning_rate * decay`.
    #[doc(alias = "weight_decay")]
    pub fn decoupled_decay(self, decay: f64) -> Self {
        Self { decay, ..self }
    }

    /// Sets whether to scale an update by `0.2 * sqrt(max(rows, columns))`, so that AdamW's
    /// learning rate carries over. By default it is scaled by `sqrt(max(1, rows / columns))`.
    #[doc(alias = "adjust_lr_fn", alias = "match_rms_adamw")]
    pub fn match_adam_rms(self, matches_adam_rms: bool) -> Self {
        Self { matches_adam_rms, ..self }
    }
}

impl<'g, R: Operand<'g>> Solver<'g> for Muon<R> {
    fn update(&self, step: &mut Step<'g, '_>) -> Result<()> {
        let Self { momentum, decay, .. } = *self;
        check_decay_rate("`momentum`", momentum)?;
        check_finite_non_negative(&[("`decay`", decay)])?;
        let learning_rate = step.rate(self.learning_rate)?;
        for w in step.weights() {
            let (name, dtype, shape) = (w.param.name(), w.param.dtype(), w.param.shape());
            ensure!(dtype.is_float(), "Muon needs real weights, but `{name}` is {dtype}");
            let [rows, columns] = shape[..] else {
                bail!(
                    "Muon needs matrices, but `{name}` has shape {shape}; give it to another \
                     optimizer with `Gradients::only`"
                );
            };
            let added = w.gradient * (1.0 - momentum);
            let average = step.state("muon.momentum_buffer", &w)?;
            let average = step.assign(average, decay_state(average, momentum) + added);
            let direction = if self.nesterov { average * momentum + added } else { average };
            // The iteration is cheaper with the smaller Gram matrix.
            let orthogonal = if rows > columns {
                orthogonalize_matrix(direction.t()).t()
            } else {
                orthogonalize_matrix(direction)
            };
            let scale = match self.matches_adam_rms {
                true => 0.2 * (rows.max(columns) as f64).sqrt(),
                false => (rows as f64 / columns.max(1) as f64).max(1.0).sqrt(),
            };
            let decayed = w.value * w.scalar(1.0 - learning_rate * decay);
            step.set(&w, decayed - orthogonal * w.scalar(learning_rate * scale));
        }
        Ok(())
    }
}

/// Approximates `U Vᵀ`, where `U S Vᵀ` is the singular value decomposition of `matrix`.
fn orthogonalize_matrix(matrix: Expr<'_>) -> Expr<'_> {
    let [a, b, c] = NEWTON_SCHULZ_COEFFICIENTS;
    (0..NEWTON_SCHULZ_STEPS).fold(matrix / matrix.norm(2.0, ..).maximum(MIN_NORM), |x, _| {
        let gram = x.matmul(x.t());
        x * a + (gram * b + gram.matmul(gram) * c).matmul(x)
    })
}
