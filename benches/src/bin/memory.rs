//! Trains a deep transformer with and without an arena budget, and compares memory and time.

use std::process::ExitCode;
use std::time::Instant;

use benches::{Result, Workload, measure_seconds, median, peak_rss_mib, to_exit_code};
use clap::Parser;
use tensor_graph::prelude::*;

const CHECKED_STEPS: usize = 3;
const TIMED_STEPS: usize = 9;

/// Compares the gpt workload's training step with and without an arena budget.
#[derive(Parser)]
struct Arguments {
    /// The number of transformer blocks.
    #[arg(long, default_value_t = 24)]
    layers: usize,
    /// The budget, as a fraction of the unbudgeted arena size.
    #[arg(long, default_value_t = 0.25)]
    share: f64,
}

fn main() -> ExitCode {
    to_exit_code(run_comparison(&Arguments::parse()))
}

fn run_comparison(&Arguments { layers, share }: &Arguments) -> Result<()> {
    let unbudgeted = Workload::new_random_gpt(layers)?.compile_train_step()?;
    let unbudgeted_bytes = unbudgeted.plan(&[])?.arena_bytes();
    let budgeted = {
        let (mut workload, g) = (Workload::new_random_gpt(layers)?, Graph::new());
        workload
            .build_train_step(&g)?
            .arena_budget((unbudgeted_bytes as f64 * share) as usize)
            .compile()?
    };
    let planning = Instant::now();
    let arena = budgeted.plan(&[])?.arena_bytes();
    println!("planning for the budget took {:.0?}", planning.elapsed());

    // Peak RSS never decreases, so the program that needs less memory runs first.
    if train_and_report_memory("budgeted", &budgeted, layers)?
        != train_and_report_memory("unbudgeted", &unbudgeted, layers)?
    {
        return Err("the losses with and without `arena_budget` differ".into());
    }

    // Alternate the steps, so that system noise affects both programs equally.
    let (mut workload, mut runners) =
        (create_workload(layers)?, [budgeted.runner(), unbudgeted.runner()]);
    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..TIMED_STEPS {
        for (runner, times) in runners.iter_mut().zip(&mut times) {
            times.push(measure_seconds(|| workload.run_train_step(runner))?);
        }
    }
    let [with, without] = times.map(median);
    println!("a step takes {:.0} ms budgeted, {:.0} ms unbudgeted", with * 1e3, without * 1e3);
    println!(
        "arena ratio {:.3} time ratio {:.3}",
        arena as f64 / unbudgeted_bytes as f64,
        with / without
    );
    Ok(())
}

/// Creates a workload whose parameters include the optimizer state.
fn create_workload(layers: usize) -> Result<Workload> {
    let mut workload = Workload::new_random_gpt(layers)?;
    workload.compile_train_step().map(|_| workload)
}

/// Prints the planned memory of `program` and the peak RSS, and returns the first losses.
fn train_and_report_memory(label: &str, program: &Program, layers: usize) -> Result<Vec<f64>> {
    let (mut workload, mut runner) = (create_workload(layers)?, program.runner());
    println!("{label} plans {}", program.plan(&[])?.memory(&workload.params));
    let losses = (0..CHECKED_STEPS).map(|_| workload.run_train_step(&mut runner)).collect();
    peak_rss_mib().inspect(|peak| println!("{label} peak memory of the process: {peak} MiB"));
    losses
}
