//! Times the training step of a workload, and prints the measurements as one line of JSON.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use benches::{Result, Workload, measure_seconds, median, peak_rss_mib, to_exit_code};
use clap::Parser;
use tensor_graph::prelude::*;

const WARMUP_TIME: Duration = Duration::from_millis(500);
const MEASUREMENT_TIME: Duration = Duration::from_millis(1500);
const MIN_TIMED_STEPS: usize = 10;
const CHECKED_STEPS: usize = 5;
const QUEUE_ROUNDS: usize = 5;

/// Times the training step of a workload.
#[derive(Parser)]
struct Arguments {
    /// The weights and the batch, in a safetensors file named after its model.
    file: PathBuf,
    /// The device, such as cpu, cuda or cuda:bf16.
    #[arg(long, default_value_t)]
    device: Device,
    /// Runs only the first steps, and fails unless their losses match those in the file.
    #[arg(long)]
    check: bool,
    /// Only prints the plan.
    #[arg(long)]
    plan: bool,
    /// Also prints the time of each instruction.
    #[arg(long)]
    profile: bool,
}

fn main() -> ExitCode {
    to_exit_code(run_benchmark(&Arguments::parse()))
}

fn run_benchmark(arguments: &Arguments) -> Result<()> {
    let mut workload = Workload::load(&arguments.file)?;

    let start = Instant::now();
    let program = workload.build_train_step(&Graph::new())?.device(arguments.device).compile()?;
    if arguments.plan {
        println!("{}", program.plan(&[])?);
        return Ok(());
    }
    let mut runner = program.runner();
    let mut step = || workload.run_train_step(&mut runner);
    let mut losses = vec![step()?];
    let first_step = start.elapsed();
    while losses.len() < CHECKED_STEPS {
        losses.push(step()?);
    }
    if arguments.check {
        println!("{}", serde_json::json!({ "losses": losses }));
        return workload.check_losses(&losses);
    }

    time_steps(&mut step, WARMUP_TIME)?;
    let times = time_steps(&mut step, MEASUREMENT_TIME)?;
    let count = times.len().div_ceil(QUEUE_ROUNDS);
    let mut report = serde_json::json!({
        "peer": "ours",
        "workload": arguments.file.file_stem().map(|stem| stem.to_string_lossy()),
        "mean_step_us": times.iter().sum::<f64>() / times.len() as f64 * 1e6,
        "step_us": median(times) * 1e6,
        "first_step_ms": first_step.as_secs_f64() * 1e3,
        "peak_rss_mib": peak_rss_mib(),
        "losses": losses,
    });
    if arguments.device != Device::CPU {
        let queues = (0..QUEUE_ROUNDS)
            .map(|_| measure_seconds(|| workload.run_queued_steps(&mut runner, count)));
        report["queued_us"] = (median(queues.collect::<Result<_>>()?) / count as f64 * 1e6).into();
    }
    if arguments.profile {
        runner.set_profiling(true);
        time_steps(&mut || workload.run_train_step(&mut runner), WARMUP_TIME)?;
        runner.profile().into_iter().for_each(|profile| println!("{profile}"));
        let plan = program.plan(&[])?;
        println!("arena {} bytes, live at once {}", plan.arena_bytes(), plan.live_bytes());
    }
    println!("{report}");
    Ok(())
}

/// Calls `step` for at least `min_duration`, and returns each call's time in seconds.
fn time_steps(step: &mut impl FnMut() -> Result<f64>, min_duration: Duration) -> Result<Vec<f64>> {
    let (started, mut times) = (Instant::now(), Vec::new());
    while times.len() < MIN_TIMED_STEPS || started.elapsed() < min_duration {
        times.push(measure_seconds(&mut *step)?);
    }
    Ok(times)
}
