//! Runs a published model on the tensors of an npz file, and saves its outputs.
//!
//! ```sh
//! cargo run --release --features pretrained --example run_pretrained -- MODEL IN.npz OUT.npz
//! ```

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use tensor_graph::prelude::*;
use tensor_io::Archive;
use tensor_io::pretrained::{Inputs, Pretrained};

/// Runs a published model in evaluation mode.
#[derive(Parser)]
struct Options {
    /// A Hub name, a directory or a GGUF file
    model: PathBuf,
    /// The inputs, under transformers' names, such as input_ids and labels
    inputs: PathBuf,
    /// The file to write: logits, or last_hidden_state without a head, and with labels also loss
    /// and grad_norm
    outputs: PathBuf,
    /// The device: cpu or, with the feature `wgpu` or `cuda`, a GPU
    #[arg(long, env = "TENSOR_DEVICE", default_value_t)]
    device: Device,
}

fn main() -> ExitCode {
    let Err(error) = run_model(&Options::parse()) else { return ExitCode::SUCCESS };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}

fn run_model(options: &Options) -> Result<()> {
    let archive = Archive::load(&options.inputs)?;
    let Pretrained { model, params, .. } = Pretrained::load(&options.model)?;

    let g = Graph::new();
    g.set_mode(Mode::Evaluate);
    let (mut inputs, mut tensors) = (Inputs::default(), Vec::new());
    for (name, _) in archive.iter() {
        let tensor = archive.tensor(name)?;
        inputs.set(name, g.input(name, tensor.dtype(), tensor.shape()))?;
        tensors.push((name, tensor));
    }
    let outputs = model.forward(inputs)?;
    let mut results = vec![match outputs.logits {
        Some(logits) => ("logits", logits),
        None => ("last_hidden_state", outputs.last_hidden_state),
    }];
    if let Some(loss) = outputs.loss {
        results.extend([
            ("loss", loss),
            ("grad_norm", Gradients::of(loss, &params)?.norm().cast(F32)),
        ]);
    }

    let (names, exprs): (Vec<_>, Vec<_>) = results.into_iter().unzip();
    let program = g.program(exprs).device(options.device).compile()?;
    let values = program.runner().run(&params, tensors)?;
    Ok(Archive::from_iter(names.into_iter().zip(values)).save(&options.outputs)?)
}
