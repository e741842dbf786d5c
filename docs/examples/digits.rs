//! Trains an MLP to classify handwritten digits, then saves, reloads and evaluates it.

mod common;
#[path = "common/digits.rs"]
mod digits;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use tensor_graph::prelude::*;
use tensor_io::Archive;

/// Trains a small network on 8 x 8 handwritten digits.
#[derive(Parser)]
struct Arguments {
    /// The number of passes over the training set.
    #[arg(long, default_value_t = 40)]
    epochs: u32,
    /// The random seed for the train/test split, weight initialization and shuffling.
    #[arg(long, default_value_t = 7)]
    seed: u64,
    /// The device: cpu, auto or, with the feature of that name, wgpu, cuda or cuda:1:tf32.
    #[arg(long, env = "TENSOR_DEVICE", default_value_t)]
    device: Device,
}

fn main() -> ExitCode {
    common::to_exit_code(run_example(Arguments::parse()))
}

fn run_example(Arguments { epochs, seed, device }: Arguments) -> Result<()> {
    let (training, test) = digits::load_batches(seed)?;

    // Layers store their weights in `params` and refer to them by name.
    let mut params = Params::seeded(seed);
    let hidden = Linear::new(&mut params, "hidden", 64, 128)?;
    let head = Linear::new(&mut params, "head", 128, 10)?;

    // The model is an expression. The batch dimension is symbolic, so any batch size works.
    let g = Graph::new();
    let pixels = g.input("pixels", F32, shape!["batch", 64]);
    let labels = g.input("labels", I64, shape!["batch"]);
    let logits = head.forward(hidden.forward(pixels / 16.0).relu());
    let loss = CrossEntropy::new().smoothing(0.1).mean(logits, labels);

    // The gradients and the Adam update are graph nodes, so the whole step compiles to one program.
    let update = Adam::new(3e-3).minimize(loss, &mut params)?;
    let mut trainer = g.program([loss]).with(update).device(device).compile()?.runner();

    let steps = u64::from(epochs) * training.per_epoch();
    let bar = common::create_progress_bar(steps)?;
    for batch in training.steps(0..steps) {
        let outputs = trainer.step(&mut params, &batch?)?;
        bar.set_message(format!("loss {:.4}", outputs[0].item::<f32>()?));
        bar.inc(1);
    }
    bar.finish_and_clear();
    println!("trained for {steps} steps");

    // A checkpoint stores all of `params`, which is enough for inference or to resume training.
    let directory = tempfile::tempdir()?;
    let path = directory.path().join("digits.ckpt");
    Archive::from_params(&params)?.save(&path)?;
    let loaded = Archive::load(&path)?.to_params()?;
    println!("saved and loaded {} tensors", loaded.len());

    // A second program from the same graph counts correct predictions and updates no parameters.
    let correct_count = logits.argmax(-1).equal(labels).cast(I64).sum(..);
    let mut evaluator = g.program([correct_count]).device(device).compile()?.runner();
    println!("test accuracy {:.3}", digits::compute_accuracy(&mut evaluator, &loaded, &test)?);
    Ok(())
}
