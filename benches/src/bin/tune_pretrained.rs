//! Times the fine-tuning of a published model, and prints the measurements as one line of JSON.

use std::path::PathBuf;
use std::process::ExitCode;

use benches::{Result, measure_seconds, median, peak_rss_mib, to_exit_code};
use clap::Parser;
use tensor_graph::prelude::*;
use tensor_io::Archive;
use tensor_io::pretrained::Pretrained;

const LEARNING_RATE: f64 = 2e-5;

/// Trains all weights with Adam on one batch, with dropout, and measures the median step.
#[derive(Parser)]
struct Arguments {
    /// A Hub name or a model directory.
    model: PathBuf,
    /// A tensor file with the inputs and labels, under transformers' names.
    batch: PathBuf,
    /// The number of timed steps, which follow one untimed step.
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    steps: u32,
    /// The device, such as cpu or cuda.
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
    let archive = Archive::load(&arguments.batch)?;
    let batch = archive.iter().map(|(name, _)| Ok((name, archive.tensor(name)?)));
    let batch = batch.collect::<Result<Vec<_>>>()?;
    let Pretrained { model, mut params, .. } = Pretrained::load(&arguments.model)?;

    let g = Graph::new();
    g.set_mode(Mode::Train);
    let inputs = model.declare_inputs(&g, batch.iter().map(|(name, _)| name))?;
    let loss = model.forward(inputs)?.loss.ok_or("`batch` must have `labels`")?;
    let update = Adam::new(LEARNING_RATE).minimize(loss, &mut params)?;
    let mut runner = g.program([loss]).with(update).device(arguments.device).compile()?.runner();
    runner.set_profiling(arguments.profile);

    let (mut losses, mut times) = (Vec::new(), Vec::new());
    for _ in 0..=arguments.steps {
        times.push(measure_seconds(|| {
            losses.push(runner.step(&mut params, batch.iter().copied())?[0].item::<f32>()?);
            Ok(())
        })?);
    }
    runner.profile().into_iter().for_each(|profile| println!("{profile}"));
    let report = serde_json::json!({
        "first_step_ms": times.remove(0) * 1e3,
        "step_ms": median(times) * 1e3,
        "peak_rss_mib": peak_rss_mib(),
        "losses": losses,
    });
    println!("{report}");
    Ok(())
}
