//! Solves Burgers' equation with the physics-informed network of Raissi, Perdikaris and
//! Karniadakis (arXiv:1711.10561):
//!
//! ```text
//! u_t + u u_x = (0.01 / π) u_xx,   u(x, 0) = -sin(π x),   u(±1, t) = 0,   0 ≤ t ≤ 1
//! ```
//!
//! As in the paper, L-BFGS trains a tanh network of width 20. There are three differences: it has 5
//! hidden layers instead of 8, the initial and boundary conditions are hard constraints instead of
//! loss terms, and the collocation points are resampled each round, more densely where the residual
//! is large (Wu et al., arXiv:2207.10289). Training does not use the exact solution.

#[path = "../common/mod.rs"]
mod common;
mod exact;
mod plot;

use std::f64::consts::PI;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use tensor_graph::prelude::*;

const VISCOSITY: f64 = 0.01 / PI;
const DEPTH: usize = 5;
const WIDTH: usize = 20;
/// The number of collocation points per round.
const POINTS: usize = 2048;
const ITERATIONS_PER_ROUND: usize = 400;
/// The L-BFGS history size. The loss is ill-conditioned, so a long history speeds up convergence.
const HISTORY: usize = 500;

/// Solves Burgers' equation with a neural network, and checks it against the exact solution.
#[derive(Parser)]
struct Arguments {
    /// The number of rounds. Each one samples new collocation points and trains on them.
    #[arg(long, default_value_t = 75)]
    rounds: u64,
    /// The random seed for weight initialization and point sampling.
    #[arg(long, default_value_t = 7)]
    seed: u64,
    /// Where to write the plot.
    #[arg(long, default_value = "burgers.svg")]
    plot: PathBuf,
    /// The device: cpu, auto or, with the feature of that name, wgpu, cuda or cuda:1:tf32.
    #[arg(long, env = "TENSOR_DEVICE", default_value_t)]
    device: Device,
}

fn main() -> ExitCode {
    common::to_exit_code(run_example(Arguments::parse()))
}

fn run_example(Arguments { rounds, seed, plot, device }: Arguments) -> Result<()> {
    let mut params = Params::seeded(seed);
    let network = build_network(&mut params)?;

    let g = Graph::new();
    let points = g.input("points", F64, shape!["n", 2]);
    let (x, t) = (points.index(1, 0), points.index(1, 1));
    let network_output = network.forward(g.stack([x, 2.0 * t - 1.0], 1)).squeeze(1);
    let u = t * (1.0 - x * x) * network_output - (PI * x).sin();

    // Each u depends only on its own point, so the gradient of the sum has all partial derivatives.
    let du = u.sum(..).grad(points)?;
    let (u_x, u_t) = (du.index(1, 0), du.index(1, 1));
    let u_xx = u_x.sum(..).grad(points)?.index(1, 0);
    let residual = u_t + u * u_x - VISCOSITY * u_xx;

    let mut optimizer = Lbfgs::new(residual.square().mean(..), HISTORY, &mut params)?
        .on(device)?
        .tolerances(0.0, 0.0);
    let mut residuals = g.program([residual]).device(device).compile()?.runner();
    let bar = common::create_progress_bar(rounds)?;
    for round in 0..rounds {
        let points =
            sample_collocation_points(&mut residuals, &params, &mut Rng::with_stream(seed, round))?;
        let loss =
            optimizer.minimize(&mut params, [("points", &points)], ITERATIONS_PER_ROUND)?.loss;
        bar.inc(1);
        if (round + 1) % 5 == 0 {
            bar.suspend(|| println!("round {}: mean squared residual {loss:.2e}", round + 1));
        }
    }
    bar.finish_and_clear();

    let grid = exact::evaluation_grid();
    let mut solution = g.program([u]).device(device).compile()?.runner();
    let predicted =
        solution.run(&params, [("points", &points_to_tensor(&grid)?)])?[0].to_vec::<f64>()?;
    let exact: Vec<_> = grid.iter().map(|&point| exact::exact_solution(point)).collect();
    let squared_error: f64 =
        predicted.iter().zip(&exact).map(|(predicted, exact)| (predicted - exact).powi(2)).sum();
    let squared_norm: f64 = exact.iter().map(|exact| exact * exact).sum();

    // Print the result even if the plot cannot be written.
    let plot_result = plot::save_plot(&plot, &grid, &predicted, &exact);
    if plot_result.is_ok() {
        println!("wrote the plot to {}", plot.display());
    }
    println!("relative L2 error {:.2e}", (squared_error / squared_norm).sqrt());
    plot_result.map_err(|error| error.context(format!("cannot write {}", plot.display())))
}

fn build_network(params: &mut Params) -> Result<Sequential> {
    let spec = Spec::new("layer").dtype(F64).init(Init::XavierNormal { gain: 1.0 });
    let mut network = Sequential::new();
    for i in 0..DEPTH {
        let inputs = if i == 0 { 2 } else { WIDTH };
        network = network
            .then(Linear::new(params, spec.part(&i.to_string()), inputs, WIDTH)?)
            .map(|x| x.tanh());
    }
    Ok(network.then(Linear::new(params, spec.part("out"), WIDTH, 1)?))
}

/// Samples points `(x, t)`: half uniformly, and half in proportion to the residual's magnitude.
fn sample_collocation_points(
    residuals: &mut Runner,
    params: &Params,
    rng: &mut Rng,
) -> Result<Tensor> {
    let (candidates, mut cumulative, mut total) =
        (sample_lattice(10 * POINTS, rng), Vec::new(), 0.0);
    for chunk in candidates.chunks(POINTS) {
        for residual in
            residuals.run(params, [("points", &points_to_tensor(chunk)?)])?[0].iter::<f64>()?
        {
            total += residual.abs();
            cumulative.push(total);
        }
    }
    let half = POINTS / 2;
    let mut points = sample_lattice(half, rng);
    for i in 0..half {
        let quantile = (i as f64 + 0.5) / half as f64;
        points.push(candidates[cumulative.partition_point(|&sum| sum < quantile * total)]);
    }
    points_to_tensor(&points)
}

/// Samples a randomly shifted golden-ratio lattice. It has smaller gaps than independent samples,
/// which matters because an unsampled error displaces the shock.
fn sample_lattice(count: usize, rng: &mut Rng) -> Vec<[f64; 2]> {
    let (x_shift, t_shift, golden) = (rng.uniform(), rng.uniform(), (5_f64.sqrt() - 1.0) / 2.0);
    let point = |i: f64| [2.0 * (i + x_shift) / count as f64 - 1.0, (i * golden + t_shift).fract()];
    (0..count).map(|i| point(i as f64)).collect()
}

fn points_to_tensor(points: &[[f64; 2]]) -> Result<Tensor> {
    Ok(Tensor::from_slice(points.as_flattened(), [points.len(), 2])?)
}
