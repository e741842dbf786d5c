//! Resuming training from a checkpoint written by release 0.1.0.
//!
//! `fixtures/training-0.1.0.ckpt` must never be regenerated. It contains [`build_model`] after
//! [`CHECKPOINT_STEP`] steps, and in `losses` the losses of that release up to [`FINAL_STEP`].

use tensor_graph::prelude::*;
use tensor_io::Archive;

use crate::fixture_path;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const CHECKPOINT_STEP: u64 = 3;
const FINAL_STEP: u64 = 7;

/// Builds a convolution followed by an LSTM over the rows, with dynamic batch size and height.
fn build_model(optimize: bool) -> Result<(Program, Params)> {
    let mut params = Params::seeded(11);
    let spec = |name| Spec::new(name).dtype(F64);
    let conv = Conv2d::new(&mut params, spec("conv"), 1, 4, 3, Sliding::new().padding(1))?;
    let batch_norm = BatchNorm::new(&mut params, spec("batch_norm"), 4)?;
    let group_norm = GroupNorm::new(&mut params, spec("group_norm"), 2, 4)?;
    let lstm = Lstm::new(&mut params, spec("lstm"), 4, 3)?;
    let layer_norm = LayerNorm::new(&mut params, spec("layer_norm"), 3)?;
    let head = Linear::new(&mut params, spec("head"), 3, 2)?;

    let g = Graph::new();
    g.set_mode(Mode::Train);
    let x = g.input("x", F64, shape!["batch", 1, "height", 4]);
    let pooled = batch_norm.forward(conv.forward(x)).relu().max_pool(2, Sliding::new());
    let rows = group_norm.forward(pooled).avg_pool([1, 2], Sliding::new()).squeeze(3);
    let states = lstm.forward(Dropout::new(0.25).forward(rows.permute([2, 0, 1])));
    let logits = head.forward(layer_norm.forward(states.mean(0)));
    let loss = logits.cross_entropy(g.input("y", I64, shape!["batch"]));
    let update = Adam::new(0.01).minimize(loss, &mut params)?;
    Ok((g.program([loss]).with(update).optimize(optimize).compile()?, params))
}

/// Trains from `params.steps()` up to step `end` with varying input shapes, and returns the losses.
fn train_until_step(program: &Program, params: &mut Params, end: u64) -> Result<Tensor> {
    let (mut runner, mut losses) = (program.runner(), Vec::new());
    for step in params.steps() as usize..end as usize {
        let (batch, height) = (3 + step % 2, 4 + 3 * (step % 3));
        let pixel = |index: usize| ((index * index + step) % 101) as f64 / 50.0 - 1.0;
        let x = Tensor::from_fn([batch, 1, height, 4], pixel)?;
        let y = Tensor::from_fn([batch], |index| ((index + step) % 2) as i64)?;
        losses.push(runner.step(params, [("x", &x), ("y", &y)])?[0].item::<f64>()?);
    }
    Ok(Tensor::from_fn([losses.len()], |index| losses[index])?)
}

#[test]
fn v0_1_checkpoint_resumes_with_recorded_losses() -> Result {
    let mut saved = Archive::load(fixture_path("training-0.1.0.ckpt"))?;
    let recorded = saved.tensor("losses")?.clone();
    saved.remove("losses");
    let mut stored = saved.to_params()?;
    assert_eq!(stored.steps(), CHECKPOINT_STEP);
    let losses = train_until_step(&saved.program().compile()?, &mut stored, FINAL_STEP)?;
    assert!(losses.all_close(&recorded, 1e-8, 0.0), "{losses} is not {recorded}");

    let (program, mut rebuilt) = build_model(false)?;
    saved.restore(&mut rebuilt)?;
    let expected = train_until_step(&program, &mut rebuilt, FINAL_STEP)?;
    assert!(losses.all_close(&expected, 1e-8, 0.0), "{losses} is not {expected}");
    for (name, _) in saved.iter() {
        let (stored, rebuilt) = (stored.value(name)?, rebuilt.value(name)?);
        // Adam amplifies rounding errors in a zero gradient, such as that of a bias before a norm.
        assert!(stored.all_close(&rebuilt, 1e-8, 1e-8), "{name}: {stored} is not {rebuilt}");
    }
    Ok(())
}
