//! Compares gradients with finite differences, since all execution modes share the gradient rules.

use tensor_core::Rng;
use tensor_graph::prelude::*;
use tensor_graph::{Error, Result};

use super::generator::{GraphGenerator, Leaves, TrainStep};
use crate::support::to_f64_vec;

/// A smaller step is tried if the interval of a larger one contains a kink.
const STEP_SIZES: [f64; 3] = [1e-6, 1e-7, 1e-8];
const TOLERANCE: f64 = 1e-5;

/// Checks the derivative of the loss along a random direction. Returns `false` if the seed is
/// inconclusive, because the loss is not differentiable there.
pub(super) fn check_gradients(seed: u64) -> Result<bool> {
    let (g, mut rng) = (Graph::new(), Rng::seeded(seed));
    let TrainStep { loss, variables, leaves, stops_gradient, .. } =
        GraphGenerator::new(&g, seed, false).generate_train_step()?;
    if leaves.dtype != F64 || stops_gradient {
        return Ok(true);
    }
    let (names, variables): (Vec<_>, Vec<_>) = variables.into_iter().unzip();
    let run = |outputs: &[Expr<'_>], leaves: &Leaves| {
        let inputs = leaves.inputs.iter().map(|(name, value)| (name, value));
        let program = g.program(outputs).optimize(false).compile()?;
        program.runner().run_seeded(&leaves.params, seed, inputs)
    };
    let (mut directions, mut analytic, mut squared_norm) = (Vec::new(), 0.0, 0.0);
    for gradient in run(&loss.grads_or_zeros(&variables)?, &leaves)? {
        let direction =
            Init::Uniform { low: -1.0, high: 1.0 }.tensor(F64, gradient.shape(), &mut rng)?;
        for term in to_f64_vec(&gradient.mul(&direction)?) {
            (analytic, squared_norm) = (analytic + term, squared_norm + term * term);
        }
        directions.push(direction);
    }
    let evaluate_loss = |distance: f64| -> Result<f64> {
        let moved = leaves.map_values(|name, x| match names.iter().position(|x| x == name) {
            Some(index) => Ok(x.add(&directions[index].mul(distance)?)?),
            None => Ok(x.clone()),
        })?;
        Ok(run(&[loss], &moved)?[0].item()?)
    };

    let (center, mut one_sided) = (evaluate_loss(0.0)?, [0.0; 2]);
    for step in STEP_SIZES {
        one_sided =
            [(evaluate_loss(step)? - center) / step, (center - evaluate_loss(-step)?) / step];
        let rounding = 64.0 * f64::EPSILON * center.abs().max(1.0) / step;
        let numeric = f64::midpoint(one_sided[0], one_sided[1]);
        if (numeric - analytic).abs() <= TOLERANCE * squared_norm.sqrt() + rounding {
            return Ok(true);
        }
    }
    let [forward, backward] = one_sided;
    if !center.is_finite() || (forward - backward).abs() > (forward - analytic).abs() / 10.0 {
        return Ok(false);
    }
    Err(Error::Invalid(format!(
        "the directional derivative is {analytic}, but finite differences give {one_sided:?}"
    )))
}
