//! Checks small versions of the large models in bf16 on a device, against the CPU.

use std::process::ExitCode;

use benches::families::{Inputs, LARGE_MODELS, LargeModel, ModelSize};
use benches::{Result, to_exit_code};
use clap::Parser;
use tensor_graph::prelude::*;

const STEP_COUNT: usize = 2;
/// The device's error may exceed that of bf16 on the CPU by this factor.
const MAX_ERROR_RATIO: f64 = 3.0;
/// An error of one bf16 rounding is always accepted.
const MIN_TOLERANCE: f64 = 1.0 / 256.0;
/// A gradient whose norm is a smaller fraction of the largest one may be rounding noise.
const MIN_RELATIVE_NORM: f64 = 1e-2;

/// Compares each model's first losses and gradients with those of the CPU in f32. The error must be
/// about that of the CPU in bf16.
#[derive(Parser)]
struct Arguments {
    /// The device to check.
    #[arg(long, default_value = "cuda:bf16")]
    device: Device,
}

fn main() -> ExitCode {
    let Arguments { device } = Arguments::parse();
    to_exit_code(LARGE_MODELS.iter().try_for_each(|model| check_model(model, device)))
}

/// The name and the elements of a loss or a gradient.
type NamedValues = (String, Vec<f64>);

fn check_model(model: &LargeModel, device: Device) -> Result<()> {
    let expected = run_steps(model, Device::CPU)?;
    let rounded = run_steps(model, "cpu:emulated_bf16".parse()?)?;
    let gradient_norms =
        expected[STEP_COUNT..].iter().map(|(_, x)| compute_norm(x.iter().copied()));
    let min_norm = MIN_RELATIVE_NORM * gradient_norms.fold(0.0, f64::max);
    let mut max_error = 0.0_f64;
    for (index, (name, actual)) in run_steps(model, device)?.iter().enumerate() {
        let expected = &expected[index].1;
        let scale = compute_norm(expected.iter().copied()).max(min_norm);
        let compute_error =
            |values: &[f64]| compute_norm(values.iter().zip(expected).map(|(a, b)| a - b)) / scale;
        let error = compute_error(actual);
        let tolerance = MAX_ERROR_RATIO * compute_error(&rounded[index].1) + MIN_TOLERANCE;
        if error.is_nan() || error > tolerance {
            let model = model.name;
            return Err(format!(
                "{model}: {name} has a relative error of {error:.1e}, expected at most {tolerance:.1e}"
            )
            .into());
        }
        max_error = max_error.max(error);
    }
    println!("{}: the largest relative error is {max_error:.1e}", model.name);
    Ok(())
}

/// Returns the loss of each step, and then each gradient of the first step.
fn run_steps(model: &LargeModel, device: Device) -> Result<Vec<NamedValues>> {
    let (g, mut params) = (Graph::new(), Params::seeded(0));
    g.set_mode(Mode::Train);
    let batch = model.create_batch(ModelSize::Small)?;
    let inputs: Inputs = batch
        .iter()
        .map(|(name, x)| ((*name).into(), g.input(name, x.dtype(), x.shape())))
        .collect();
    let network = model.build(&mut params, ModelSize::Small, None)?;
    let loss = (network.loss)(&inputs)?;
    let gradients = Gradients::of(loss, &params)?;
    let (names, mut outputs): (Vec<_>, Vec<_>) = (gradients.weights().iter())
        .map(|weight| (format!("the gradient of `{}`", weight.param.name()), weight.gradient))
        .unzip();
    outputs.push(loss);
    let update = (network.optimizer)(gradients, &mut params)?;
    let mut runner = g.program(outputs).with(update).device(device).compile()?.runner();

    let (mut losses, mut first_gradients) = (Vec::new(), None);
    for step in 1..=STEP_COUNT {
        let mut outputs = runner.step(&mut params, batch.iter().map(|(name, x)| (*name, x)))?;
        losses.extend(outputs.pop().map(|loss| (format!("the loss of step {step}"), loss)));
        first_gradients.get_or_insert(outputs);
    }
    let gradients = names.into_iter().zip(first_gradients.into_iter().flatten());
    let to_values = |(name, x): (String, Tensor)| Ok((name, x.cast(F64)?.to_vec()?));
    losses.into_iter().chain(gradients).map(to_values).collect()
}

fn compute_norm(values: impl Iterator<Item = f64>) -> f64 {
    values.fold(0.0, f64::hypot)
}
