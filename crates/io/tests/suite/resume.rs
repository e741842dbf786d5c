//! Training that resumes from a checkpoint in a new process matches an uninterrupted run exactly.

use std::path::Path;
use std::process::Command;

use tensor_graph::prelude::*;
use tensor_io::{Archive, Format};

use crate::serialize_archive;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// The environment variable that passes the checkpoint directory to the child process.
const DIRECTORY_VARIABLE: &str = "TENSOR_IO_TEST_RESUME_DIRECTORY";
/// An epoch has three steps, the last with a partial batch, so this step is in mid-epoch.
const CHECKPOINT_STEP: u64 = 4;
const FINAL_STEP: u64 = 10;

fn build_model(seed: u64) -> Result<(Program, Params)> {
    let mut params = Params::seeded(seed);
    let hidden = Linear::new(&mut params, "hidden", 5, 16)?;
    let norm = BatchNorm::new(&mut params, "norm", 16)?;
    let head = Linear::new(&mut params, "head", 16, 3)?;

    let g = Graph::new();
    g.set_mode(Mode::Train);
    let features = norm.forward(hidden.forward(g.input("x", F32, shape!["batch", 5]))).relu();
    let logits = head.forward(Dropout::new(0.3).forward(features));
    let loss = logits.cross_entropy(g.input("y", I64, shape!["batch"]));
    let update = Adam::new(0.01).minimize(loss, &mut params)?;
    Ok((g.program([loss]).with(update).compile()?, params))
}

/// Trains from `params.steps()` up to step `end`.
fn train_until_step(program: &Program, mut params: Params, end: u64) -> Result<Archive> {
    let x = Tensor::from_fn([20, 5], |index| (index as f32).sin())?;
    let y = Tensor::from_fn([20], |index| index as i64 % 3)?;
    let batches = Batches::new([("x", &x), ("y", &y)], 8)?.shuffled(params.seed());
    let mut runner = program.runner();
    for batch in batches.steps(params.steps()..end) {
        runner.step(&mut params, &batch?)?;
    }
    Ok(Archive::from_params(&params).unwrap())
}

/// Resumes twice: with the stored program, and with a model rebuilt from a different seed.
fn resume_training(directory: &Path) -> Result {
    let saved = Archive::load(directory.join("break.ckpt"))?;
    train_until_step(&saved.program().compile()?, saved.to_params()?, FINAL_STEP)?
        .save(directory.join("stored.ckpt"))?;
    let (program, mut params) = build_model(999)?;
    saved.restore(&mut params)?;
    Ok(train_until_step(&program, params, FINAL_STEP)?.save(directory.join("rebuilt.ckpt"))?)
}

#[test]
fn resuming_in_new_process_is_bit_identical() -> Result {
    if let Some(directory) = std::env::var_os(DIRECTORY_VARIABLE) {
        return resume_training(directory.as_ref());
    }
    let directory = tempfile::tempdir()?;
    let (program, params) = build_model(7)?;
    let uninterrupted = train_until_step(&program, params.clone(), FINAL_STEP)?;
    let mut saved = train_until_step(&program, params, CHECKPOINT_STEP)?;
    assert_ne!(saved.tensor("head.weight")?, uninterrupted.tensor("head.weight")?);
    saved.set_program(&program)?;
    saved.save(directory.path().join("break.ckpt"))?;

    let mut child = Command::new(std::env::current_exe()?);
    let output = child
        .args(["--exact", "resume::resuming_in_new_process_is_bit_identical"])
        .env(DIRECTORY_VARIABLE, directory.path())
        .output()?;
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
    for name in ["stored.ckpt", "rebuilt.ckpt"] {
        let resumed = std::fs::read(directory.path().join(name))?;
        assert!(resumed == serialize_archive(&uninterrupted, Format::Checkpoint), "{name} differs");
    }
    Ok(())
}
