//! Checkpoints of release 80a588d stay loadable.
//!
//! That release wrote both fixtures, which are never regenerated. `all-primitives.ckpt` holds
//! [`program::build_program`] and its parameters after three steps and two L-BFGS iterations.
//! `all-primitives-next-step.ckpt` holds the results of [`assert_resumes_like_release`].

mod program;

use std::sync::Arc;

use tensor_graph::prelude::*;
use tensor_io::Archive;

use crate::fixture_path;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Resumes from the checkpoint for one step and two L-BFGS iterations, and compares the outputs,
/// parameters and optimizer state with those of the release.
fn assert_resumes_like_release(select_program: fn(&Archive, Program) -> Result<Program>) -> Result {
    let checkpoint = Archive::load(fixture_path("all-primitives.ckpt"))?;
    let expected = Archive::load(fixture_path("all-primitives-next-step.ckpt"))?;
    let mut params = Params::new();
    let (rebuilt, mut lbfgs) = program::build_program(&mut params)?;
    checkpoint.restore(&mut params)?;

    let x = program::create_test_tensor([2, 2, 6, 7])?;
    let outputs = select_program(&checkpoint, rebuilt)?.runner().step(&mut params, [("x", &x)])?;
    lbfgs.minimize(&mut params, NO_INPUTS, 2)?;

    assert_eq!(expected.len(), checkpoint.len() + outputs.len());
    for (name, _) in expected.iter() {
        let actual = match name.strip_prefix("output.") {
            Some(index) => outputs[index.parse::<usize>()?].clone(),
            None => params.value(name)?,
        };
        let expected = expected.tensor(name)?;
        assert!(
            actual.all_close(expected, 1e-6, 1e-9),
            "{name}: expected {expected}, got {actual}"
        );
    }
    Ok(())
}

#[test]
fn stored_program_with_every_primitive_matches_release() -> Result {
    assert_resumes_like_release(|checkpoint, _| {
        Ok(checkpoint.program().custom_op(Arc::new(program::Double)).compile()?)
    })
}

#[test]
fn every_optimizer_resumes_from_stored_state() -> Result {
    assert_resumes_like_release(|_, rebuilt| Ok(rebuilt))
}
