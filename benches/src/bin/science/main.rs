//! Times a scientific program on a file's tensors, and prints the measurements as one line of JSON.

mod algebra;
mod applications;
mod loops;
mod maps;
mod ode;
mod recurrences;

use std::collections::HashMap;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use benches::{Result, measure_repeatedly, median, peak_rss_mib, to_exit_code};
use clap::Parser;
use tensor_graph::prelude::*;
use tensor_io::Archive;

type Inputs<'g> = HashMap<&'g str, Expr<'g>>;
type Outputs<'g> = tensor_graph::Result<Vec<Expr<'g>>>;
type ProgramFactory = for<'g> fn(&'g Graph, &Inputs<'g>) -> Outputs<'g>;

const PROGRAMS: &[(&str, ProgramFactory)] = &[
    ("lorenz", |g, x| loops::build_lorenz_integration(g, x, 10_000)),
    ("ensemble", |g, x| loops::build_lorenz_integration(g, x, 1000)),
    ("adaptive", loops::build_adaptive_rk4),
    ("heat", loops::build_heat_stencil),
    ("kalman", loops::build_kalman_filter),
    ("hmc", loops::build_hmc_chains),
    ("per_example", maps::build_per_example_gradients),
    ("jacobian", maps::build_mlp_jacobian),
    ("hessian", maps::build_softplus_hessian),
    ("sensitivity", maps::build_lorenz96_jacobian),
    ("gaussian_process", algebra::build_gaussian_process),
    ("small_systems", algebra::build_batched_solve),
    ("lennard_jones", algebra::build_lennard_jones),
    ("sparse_product", algebra::build_sparse_matmul),
    ("poisson", algebra::build_poisson_solver),
    ("spectrum", algebra::build_log_power_spectrum),
    ("search_sorted", recurrences::search_sorted),
    ("solve_tridiagonal", recurrences::solve_tridiagonal),
    ("update_rows", recurrences::update_rows),
    ("flip_spins", recurrences::flip_spins),
    ("align_series", recurrences::align_series),
    ("iterate_scf", recurrences::iterate_scf),
    ("align_points", recurrences::align_points),
    ("compute_lyapunov", recurrences::compute_lyapunov),
    ("propagate_pulse", recurrences::propagate_pulse),
    ("differentiate_control", recurrences::differentiate_control),
    ("fit_peaks", applications::fit_peaks),
    ("solve_kepler", applications::solve_kepler),
    ("differentiate_hmm", applications::differentiate_hmm),
    ("advect_vorticity", applications::advect_vorticity),
    ("iterate_lanczos", applications::iterate_lanczos),
    ("compute_bands", applications::compute_bands),
    ("decompose_tensor", applications::decompose_tensor),
    ("solve_transport", applications::solve_transport),
    ("van_der_pol", ode::build_van_der_pol),
    ("van_der_pol_batch", ode::build_van_der_pol),
    ("van_der_pol_gradient", ode::build_van_der_pol_gradient),
    ("van_der_pol_gradient_batch", ode::build_van_der_pol_gradient),
    ("robertson", ode::build_robertson),
    ("robertson_batch", ode::build_robertson),
];

/// Times a scientific program.
#[derive(Parser)]
struct Arguments {
    /// The inputs, in a safetensors file named after its program.
    inputs: PathBuf,
    /// Where to save the outputs, as `0`, `1` and so on.
    outputs: PathBuf,
    /// The device, such as cpu, cuda or cuda:bf16.
    #[arg(long, default_value_t)]
    device: Device,
    /// Also prints the time of each instruction.
    #[arg(long)]
    profile: bool,
}

fn main() -> ExitCode {
    to_exit_code(run_benchmark(&Arguments::parse()))
}

fn run_benchmark(arguments: &Arguments) -> Result<()> {
    let name = arguments.inputs.file_stem().unwrap_or_default().to_string_lossy();
    let entry = PROGRAMS.iter().find(|(entry, _)| *entry == name);
    let build = entry.ok_or_else(|| format!("unknown program `{name}`"))?.1;
    let file = Archive::load(&arguments.inputs)?;
    let tensors = file.iter().map(|(key, _)| Ok((key, file.tensor(key)?)));
    let tensors = tensors.collect::<Result<Vec<_>>>()?;

    let (start, g, params) = (Instant::now(), Graph::new(), Params::new());
    let inputs =
        tensors.iter().map(|&(key, x)| (key, g.input(key, x.dtype(), x.shape()))).collect();
    let mut runner = g.program(build(&g, &inputs)?).device(arguments.device).compile()?.runner();
    let outputs = runner.run(&params, tensors.iter().copied())?;
    let first_run = start.elapsed();

    let time_runs = |runner: &mut Runner| {
        measure_repeatedly(|| Ok(runner.run(&params, tensors.iter().copied()).map(drop)?))
    };
    let report = serde_json::json!({
        "run_ms": median(time_runs(&mut runner)?) * 1e3,
        "first_run_ms": first_run.as_secs_f64() * 1e3,
        "peak_rss_mib": peak_rss_mib(),
    });
    if arguments.profile {
        runner.set_profiling(true);
        time_runs(&mut runner)?;
        runner.profile().into_iter().for_each(|profile| println!("{profile}"));
    }
    let numbered = outputs.into_iter().enumerate().map(|(i, x)| (i.to_string(), x));
    numbered.collect::<Archive>().save(&arguments.outputs)?;
    println!("{report}");
    Ok(())
}

fn value_and_grad<'g>(loss: Expr<'g>, x: Expr<'g>) -> Outputs<'g> {
    Ok(vec![loss, loss.grad(x)?])
}
