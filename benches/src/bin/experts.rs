//! Times residual mixture-of-experts layers, and prints the median in milliseconds.

use std::path::PathBuf;
use std::process::ExitCode;

use benches::{Result, measure_repeatedly, median, to_exit_code};
use clap::Parser;
use tensor_graph::nn::MixtureOfExperts;
use tensor_graph::prelude::*;
use tensor_io::Archive;

const LEARNING_RATE: f64 = 0.1;

/// Times residual mixture-of-experts layers.
#[derive(Parser)]
struct Arguments {
    /// A file with the tokens `x [count, width]`, and the weights of `layers.0`, `layers.1`, ...
    inputs: PathBuf,
    /// Where to save the result of the second call, as `out`.
    output: PathBuf,
    #[arg(long)]
    top_k: usize,
    /// Time an SGD step on all tokens, instead of inference on one token at a time.
    #[arg(long)]
    train: bool,
}

fn main() -> ExitCode {
    to_exit_code(run_benchmark(&Arguments::parse()))
}

fn run_benchmark(arguments: &Arguments) -> Result<()> {
    let file = Archive::load(&arguments.inputs)?;
    let (tokens, mut params) = (file.tensor("x")?.clone(), file.under("layers.").to_params()?);
    drop(file);

    let g = Graph::new();
    let mut y = g.input("x", F32, shape!["tokens", tokens.shape()[1]]);
    for layer in (0..).take_while(|layer| params.contains(&format!("{layer}.gate.weight"))) {
        y +=
            MixtureOfExperts::from_params(&params, &layer.to_string(), arguments.top_k)?.forward(y);
    }
    let program = if arguments.train {
        let loss = y.square().sum(-1).mean(..);
        g.program([loss]).with(Sgd::new(LEARNING_RATE).minimize(loss, &mut params)?)
    } else {
        g.program([y])
    };
    let (mut runner, mut call_count) = (program.compile()?.runner(), 0);
    let mut run_next = || -> Result<Tensor> {
        let token = tokens.narrow(0, call_count % tokens.shape()[0], 1)?;
        call_count += 1;
        let x = if arguments.train { &tokens } else { &token };
        Ok(runner.step(&mut params, [("x", x)])?[0].clone())
    };
    run_next()?;
    Archive::from_iter([("out", run_next()?)]).save(&arguments.output)?;
    println!("{}", median(measure_repeatedly(|| run_next().map(drop))?) * 1e3);
    Ok(())
}
