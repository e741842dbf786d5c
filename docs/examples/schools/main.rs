//! Hamiltonian Monte Carlo on a hierarchical model: the effect of coaching in eight schools (Rubin,
//! 1981).
//!
//! ```text
//! mean ~ Normal(0, 5),  scale ~ HalfCauchy(5),  effect = mean + scale * Normal(0, 1)
//! measured ~ Normal(effect, error)
//! ```
//!
//! The sampler is one program: leapfrog steps in a scan over the draws, in a `vmap` over chains.

mod plot;

use std::path::PathBuf;

use clap::Parser;
use tensor_graph::Result;
use tensor_graph::prelude::*;

const SCHOOLS: usize = 8;
const MEASURED: [f64; SCHOOLS] = [28.0, 8.0, -3.0, 7.0, -1.0, 1.0, 18.0, 12.0];
const ERRORS: [f64; SCHOOLS] = [15.0, 10.0, 16.0, 11.0, 9.0, 11.0, 10.0, 18.0];
const PRIOR_SCALE: f64 = 5.0;
/// A point holds the standardized mean, the log scale, and each school's standardized deviation.
const PARAMETER_COUNT: usize = 2 + SCHOOLS;
const CHAINS: usize = 4;
const WARM_UP: usize = 200;
const LEAPFROG_STEPS: usize = 8;
const STEP_SIZE: f64 = 0.25;

/// Samples the posterior of a hierarchical model, and plots each school's effect.
#[derive(Parser)]
struct Arguments {
    /// The random seed for the sampler.
    #[arg(long, default_value_t = 7)]
    seed: u64,
    /// The number of draws per chain after warm-up.
    #[arg(long, default_value_t = 5000)]
    draws: usize,
    /// Where to write the plot.
    #[arg(long, default_value = "schools.svg")]
    plot: PathBuf,
    /// The device: cpu, auto or, with the feature of that name, wgpu, cuda or cuda:1:tf32.
    #[arg(long, env = "TENSOR_DEVICE", default_value_t)]
    device: Device,
}

/// Returns the mean, the scale and the effects. The last axis of `point` holds the parameters.
fn unpack_parameters(point: Expr<'_>) -> [Expr<'_>; 3] {
    let (mean, scale) = (PRIOR_SCALE * point.narrow(-1, 0, 1), point.narrow(-1, 1, 1).exp());
    [mean, scale, mean + scale * point.slice(-1, 2..)]
}

/// Returns the negative log posterior density, up to a constant.
fn potential_energy(point: Expr<'_>) -> Result<Expr<'_>> {
    let data = |values| Tensor::from_slice(values, [SCHOOLS]).map(|x| point.graph().constant(&x));
    let [_, scale, effects] = unpack_parameters(point);
    let residuals = (effects - data(&MEASURED)?) / data(&ERRORS)?;
    let squares = residuals.square().sum(..)
        + point.slice(0, 2..).square().sum(..)
        + point.index(0, 0).square();
    Ok(0.5 * squares + (scale / PRIOR_SCALE).square().log1p().sum(..) - point.index(0, 1))
}

/// Returns the next point of a chain, and 1 or 0 for whether the proposal was accepted.
fn hmc_transition(point: Expr<'_>) -> Result<[Expr<'_>; 2]> {
    let g = point.graph();
    let (momentum, step_size) =
        (g.normal(F64, [PARAMETER_COUNT]), STEP_SIZE * (0.5 + g.uniform(F64, shape![])));
    let (end, _) = g.scan([point, momentum]).length(LEAPFROG_STEPS).try_run(|state, _| {
        let halfway = (state[0] + 0.5 * step_size * state[1]).variable();
        let momentum = state[1] - step_size * potential_energy(halfway)?.grad(halfway)?;
        Ok(([halfway + 0.5 * step_size * momentum, momentum], []))
    })?;
    let log_acceptance = potential_energy(point)? - potential_energy(end[0])?
        + 0.5 * (momentum.dot(momentum) - end[1].dot(end[1]));
    let is_accepted = g.uniform(F64, shape![]).log().less(log_acceptance);
    Ok([is_accepted.select(end[0], point), is_accepted.cast(F64)])
}

fn main() -> anyhow::Result<()> {
    let Arguments { seed, draws, plot, device } = Arguments::parse();
    let g = Graph::new();
    let chains = g.vmap([g.normal(F64, [CHAINS, PARAMETER_COUNT])]).run(|start| {
        let chain = g.scan(start).length(WARM_UP.saturating_add(draws));
        Ok(chain.try_run(|point, _| hmc_transition(point[0]).map(|next| ([next[0]], next)))?.1)
    })?;
    let [mean, scale, effects] = unpack_parameters(chains[0].slice(1, WARM_UP..));
    let quantiles =
        g.stack([0.05, 0.5, 0.95].map(|probability| effects.quantile(probability, [0, 1])), -1);
    let program = g
        .program([quantiles, mean.mean(..), scale.mean(..), chains[1].mean(..)])
        .device(device)
        .compile()?;

    let out = program.runner().run(&Params::seeded(seed), NO_INPUTS)?;
    println!("mean {:.2}, spread {:.2}, accepted {:.2}", out[1], out[2], out[3]);
    println!("each school's effect, at 5%, 50% and 95%:\n{:.1}", out[0]);
    plot::save_plot(&plot, &out[0])
}
