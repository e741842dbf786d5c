//! Fits a Gaussian process to noisy samples of a curve. L-BFGS maximizes the marginal likelihood
//! over the length scale, amplitude and noise, differentiating through the Cholesky factorization.
//! The samples are synthetic with a known noise level, so that the fit can be checked.

mod plot;

use std::path::PathBuf;

use anyhow::Result;
use clap::Parser;
use tensor_graph::prelude::*;

const SAMPLES: usize = 80;
const NOISE: f64 = 0.2;
/// The sample inputs are in `0..WIDTH`. The plot extends 25% further.
const WIDTH: f64 = 10.0;
const PLOTTED_POINTS: usize = 300;

/// Fits a Gaussian process, and plots its prediction.
#[derive(Parser)]
struct Arguments {
    /// The random seed for the samples.
    #[arg(long, default_value_t = 7)]
    seed: u64,
    /// Where to write the plot.
    #[arg(long, default_value = "gaussian_process.svg")]
    plot: PathBuf,
    /// The device: cpu, auto or, with the feature of that name, wgpu, cuda or cuda:1:tf32.
    #[arg(long, env = "TENSOR_DEVICE", default_value_t)]
    device: Device,
}

fn main() -> Result<()> {
    let Arguments { seed, plot, device } = Arguments::parse();
    let rng = &mut Rng::seeded(seed);
    let inputs = Init::Uniform { low: 0.0, high: WIDTH }.tensor(F64, [SAMPLES], rng)?;
    let samples = inputs.map(|x: f64| x.sin() + 0.5 * (2.3 * x).cos() + NOISE * rng.normal())?;

    let (g, mut params) = (Graph::new(), Params::new());
    let log_hyperparameters = g.parameter(&params.add("logs", F64, [3], Init::Zeros)?);
    let [length, amplitude, noise] = log_hyperparameters.exp().chunks(0);
    let (x, y) = (g.constant(&inputs), g.constant(&samples));
    let covariance =
        |others| amplitude.square() * (-0.5 * ((x.unsqueeze(1) - others) / length).square()).exp();
    let cholesky = (covariance(x) + noise.square() * g.eye(F64, SAMPLES)).cholesky();
    let whitened = cholesky.solve_lower(y);
    let negative_log_likelihood =
        0.5 * whitened.square().sum(..) + cholesky.diagonal(0).log().sum(..);
    Lbfgs::new(negative_log_likelihood, 10, &mut params)?.on(device)?.minimize(
        &mut params,
        NO_INPUTS,
        100,
    )?;

    let grid = g.arange(F64, PLOTTED_POINTS) * (1.25 * WIDTH / PLOTTED_POINTS as f64);
    let weights = cholesky.solve_lower(covariance(grid));
    let deviation = (amplitude.square() - weights.square().sum(0)).relu().sqrt();
    let program = g
        .program([log_hyperparameters.exp(), grid, whitened.matmul(weights), deviation])
        .device(device)
        .compile()?;
    let out = program.runner().run(&params, NO_INPUTS)?;
    println!("length scale, amplitude and noise: {:.3} (the true noise is {NOISE})", out[0]);
    plot::save_plot(&plot, [&inputs, &samples], [&out[1], &out[2], &out[3]])
}
