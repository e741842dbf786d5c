//! The digits example with data-parallel training. Each MPI rank processes a shard of every batch:
//!
//! ```sh
//! cargo build --release --features mpi --example digits_mpi
//! mpirun -n 2 target/release/examples/digits_mpi --checkpoint digits.ckpt
//! ```

#[path = "common/digits.rs"]
mod digits;

use std::path::PathBuf;

use anyhow::Result;
use clap::Parser;
use tensor_graph::World;
use tensor_graph::prelude::*;
use tensor_io::Archive;

const SEED: u64 = 7;
const STEPS_PER_CHECKPOINT: u64 = 100;

/// Trains a small network on 8 x 8 handwritten digits, on all the ranks of an MPI job.
#[derive(Parser)]
struct Arguments {
    /// The total number of training steps, including those before a resumed checkpoint.
    #[arg(long, default_value_t = 1800)]
    steps: u64,
    /// The checkpoint file that rank 0 saves periodically and resumes from.
    #[arg(long)]
    checkpoint: Option<PathBuf>,
    /// The device: cpu, auto or, with the feature of that name, wgpu, cuda or cuda:1:tf32.
    #[arg(long, env = "TENSOR_DEVICE", default_value_t)]
    device: Device,
}

fn main() -> Result<()> {
    let Arguments { steps, checkpoint, device } = Arguments::parse();
    let world = World::join()?;
    let is_root = world.rank() == 0;
    println!("rank {} of {} is process {}", world.rank(), world.size(), std::process::id());
    let (training, test) = digits::load_batches(SEED)?;

    let mut params = Params::seeded(SEED);
    let hidden = Linear::new(&mut params, "hidden", 64, 128)?;
    let head = Linear::new(&mut params, "head", 128, 10)?;

    let g = Graph::new();
    let pixels = g.input("pixels", F32, shape!["batch", 64]);
    let labels = g.input("labels", I64, shape!["batch"]);
    let logits = head.forward(hidden.forward(pixels / 16.0).relu());

    // Each shard's loss is weighted by its sample count, so shards may have different sizes.
    let local_loss = logits.cross_entropy(labels);
    let (loss, gradients) = world.loss_and_gradients(local_loss, labels.dim(0), &params)?;
    let update = Adam::new(3e-3).apply(gradients, &mut params)?;
    let mut trainer = g.program([loss]).with(update).device(device).compile()?.runner();

    // Only rank 0 accesses the file. It broadcasts the parameters, including the step count.
    let checkpoint = checkpoint.filter(|_| is_root);
    if let Some(path) = checkpoint.as_ref().filter(|path| path.exists()) {
        Archive::load(path)?.restore(&mut params)?;
    }
    world.broadcast(&mut params)?;

    for batch in training.steps(params.steps()..steps) {
        let batch = batch?;
        let outputs = trainer.step(&mut params, &batch.rows(world.shard(batch.samples()))?)?;
        if let Some(path) = &checkpoint
            && params.steps().is_multiple_of(STEPS_PER_CHECKPOINT)
        {
            Archive::from_params(&params)?.save(path)?;
        }
        if is_root {
            println!("step {} loss {}", params.steps(), outputs[0].item::<f32>()?);
        }
    }
    world.check_equal(&params)?;

    // A program without collective ops can run on a single rank.
    if is_root {
        println!("the parameters are bit-equal on all ranks");
        let correct_count = logits.argmax(-1).equal(labels).cast(I64).sum(..);
        let mut evaluator = g.program([correct_count]).device(device).compile()?.runner();
        println!("test accuracy {:.3}", digits::compute_accuracy(&mut evaluator, &params, &test)?);
    }
    Ok(())
}
