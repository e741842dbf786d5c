//! Fits the rates of the Lotka-Volterra equations to noisy counts of prey `x` and predators `y`:
//!
//! ```text
//! x' = a x - b x y,   y' = d x y - c y
//! ```
//!
//! The gradient flows through an adaptive ODE solver, inside a `vmap` over three experiments with
//! independent step sizes. The counts are simulated from known rates, so that the fit can be
//! checked.

mod plot;

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Parser;
use tensor_graph::prelude::*;

const TRUE_RATES: [f64; 4] = [1.1, 0.4, 0.6, 0.15];
const INITIAL_RATES: [f64; 4] = [0.7, 0.7, 0.7, 0.3];
/// The initial prey and predator populations of each experiment.
const INITIAL_POPULATIONS: [[f64; 2]; 3] = [[6.0, 2.0], [10.0, 4.0], [2.0, 1.0]];
const DURATION: f64 = 20.0;
const OBSERVATION_COUNT: usize = 40;
/// The standard deviation of a count's logarithm.
const NOISE: f64 = 0.1;
const PLOTTED_POINTS: usize = 400;

/// Fits an ODE's parameters through an adaptive solver, and plots the fit.
#[derive(Parser)]
struct Arguments {
    /// The random seed for the observation noise.
    #[arg(long, default_value_t = 7)]
    seed: u64,
    /// Where to write the plot.
    #[arg(long, default_value = "predators.svg")]
    plot: PathBuf,
    /// The device: cpu, auto or, with the feature of that name, wgpu, cuda or cuda:1:tf32.
    #[arg(long, env = "TENSOR_DEVICE", default_value_t)]
    device: Device,
}

fn main() -> Result<()> {
    let Arguments { seed, plot, device } = Arguments::parse();
    let mut params = Params::seeded(seed);
    let guess = Tensor::from_slice(&INITIAL_RATES.map(f64::ln), [4])?;
    let log_rates = params.insert("log_rates", guess, ParamKind::Trainable)?;

    let g = Graph::new();
    let rates = g.parameter(&log_rates).exp();
    let truth = simulate_log_populations(
        g.constant(&Tensor::from_slice(&TRUE_RATES, [4])?),
        DURATION / OBSERVATION_COUNT as f64,
        OBSERVATION_COUNT,
    )?;
    let noisy = truth + NOISE * g.normal(F64, truth.shape()?);
    let counts =
        g.program([noisy]).device(device).compile()?.runner().run(&params, NO_INPUTS)?.remove(0);

    let curves = simulate_log_populations(rates, DURATION / PLOTTED_POINTS as f64, PLOTTED_POINTS)?;
    let mut curves = g.program([curves, rates]).device(device).compile()?.runner();
    let initial_curves = curves.run(&params, NO_INPUTS)?.remove(0);

    let observed = g.input("counts", F64, shape![INITIAL_POPULATIONS.len(), "time", 2]);
    let loss =
        simulate_log_populations(rates, DURATION / OBSERVATION_COUNT as f64, "time")?.mse(observed);
    // Over many cycles a wrong period is a local minimum, so the early counts are fitted first.
    for time in [OBSERVATION_COUNT / 8, OBSERVATION_COUNT / 2, OBSERVATION_COUNT] {
        let inputs = [("counts", &counts.slice(1, ..time)?)];
        let outcome =
            Lbfgs::new(loss, 10, &mut params)?.on(device)?.minimize(&mut params, inputs, 100)?;
        println!("{time} counts: root mean square error {:.3}", outcome.loss.sqrt());
    }

    let fitted = curves.run(&params, NO_INPUTS)?;
    println!("true rates   {TRUE_RATES:.3?}\nfitted rates {:.3?}", fitted[1].to_vec::<f64>()?);
    plot::save_plot(&plot, &counts, &initial_curves, &fitted[0])
        .with_context(|| format!("cannot write {}", plot.display()))?;
    println!("wrote the plot to {}", plot.display());
    Ok(())
}

/// Returns the log populations after each interval, with shape `[experiment, interval_count, 2]`.
fn simulate_log_populations<'g>(
    rates: Expr<'g>,
    interval: f64,
    interval_count: impl Into<Dim>,
) -> Result<Expr<'g>> {
    let g = rates.graph();
    let [a, b, c, d] = rates.unstack(0);
    let derivative = |_, logs: Expr<'g>| {
        let [x, y] = logs.exp().unstack(0);
        Ok(g.stack([a - b * y, d * x - c], 0))
    };
    let times = g.arange(F64, interval_count.into() + 1) * interval;
    let starts = g
        .constant(&Tensor::from_slice(
            INITIAL_POPULATIONS.as_flattened(),
            [INITIAL_POPULATIONS.len(), 2],
        )?)
        .log();
    let solver = OdeSolver::new(OdeMethod::Dopri5).tolerances(1e-8, 1e-8);
    let trajectories =
        g.vmap([starts]).run(|start| Ok([solver.solve(derivative, start[0], times)?.states]))?;
    Ok(trajectories[0].slice(1, 1..))
}
