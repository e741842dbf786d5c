//! Runs an ONNX model on the tensors in one file, and saves the outputs by name.
//!
//! ```text
//! cargo run --release --features onnx --example run_onnx -- \
//!     MODEL.onnx IN.npz OUT.npz --time
//! ```

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::Parser;
use tensor_graph::prelude::*;
use tensor_io::Archive;
use tensor_io::onnx::Model;

#[derive(Parser)]
#[command(about = "Runs an ONNX model")]
struct Options {
    model: PathBuf,
    /// The inputs by name, as .npz, .safetensors or any other archive
    inputs: PathBuf,
    outputs: PathBuf,
    /// Adds grad/NAME for each float input and initializer: the gradient of the first output's sum
    #[arg(long)]
    grad: bool,
    /// Runs for two seconds, and prints the median time of a run
    #[arg(long)]
    time: bool,
    /// Prints the time that each instruction takes
    #[arg(long)]
    profile: bool,
    /// Keeps the model's symbolic dimensions instead of specializing them to the input shapes
    #[arg(long)]
    named: bool,
    /// The device: cpu, auto or, with the feature of that name, wgpu, cuda or cuda:1:tf32.
    #[arg(long, env = "TENSOR_DEVICE", default_value_t)]
    device: Device,
}

fn main() -> Result<()> {
    let options = Options::parse();
    let (model, archive) = (Model::load(&options.model)?, Archive::load(&options.inputs)?);
    let optional = model.optional_inputs().filter(|name| archive.tensor(name).is_ok());
    let inputs = model.inputs().chain(optional).map(|name| Ok((name, archive.tensor(name)?)));
    let inputs = inputs.collect::<tensor_io::Result<Vec<_>>>()?;
    let (g, params) = (Graph::new(), model.params());

    let is_declared = |name| options.named && model.inputs().any(|declared| declared == name);
    let fixed = inputs.iter().filter(|&&(name, _)| !is_declared(name));
    let values =
        model.build_with(&g, fixed.map(|(name, x)| (name, g.input(name, x.dtype(), x.shape()))))?;
    let mut names: Vec<String> = model.outputs().map(String::from).collect();
    let mut outputs = values.outputs().to_vec();
    if options.grad {
        let input_dtypes = inputs.iter().map(|(name, x)| (*name, x.dtype()));
        let candidates =
            input_dtypes.chain(params.iter().map(|param| (param.name(), param.dtype())));
        let mut variables = Vec::new();
        for (name, _) in candidates.filter(|(_, dtype)| dtype.is_float()) {
            names.push(format!("grad/{name}"));
            variables.push(values.get(name)?);
        }
        let first = outputs.first().context("the model has no output")?;
        outputs.extend(first.sum(..).grads_or_zeros(variables)?);
    }

    let mut runner = g.program(outputs).device(options.device).compile()?.runner();
    let mut results = Archive::new();
    for (name, value) in names.into_iter().zip(runner.run(&params, inputs.iter().copied())?) {
        results.insert(name, value);
    }
    results.save(&options.outputs)?;

    if options.time || options.profile {
        runner.set_profiling(options.profile);
        let (start, mut times) = (Instant::now(), Vec::new());
        while times.len() < 5 || start.elapsed() < Duration::from_secs(2) {
            let run_start = Instant::now();
            runner.run(&params, inputs.iter().copied())?;
            times.push(run_start.elapsed());
        }
        if let Some(profile) = runner.profile() {
            println!("{profile}");
        }
        times.sort_unstable();
        println!("median ms {:.4}", times[times.len() / 2].as_secs_f64() * 1e3);
    }
    Ok(())
}
