//! While loops, branches and `vmap`.

mod jacobians;
mod loops;
mod reference;
mod typed;
mod vmap;

use tensor_graph::Result;
use tensor_graph::prelude::*;

/// Runs `outputs` interpreted and compiled, and returns both results.
fn run_interpreted_and_compiled(
    outputs: &[Expr<'_>],
    inputs: &[(&str, &Tensor)],
) -> Vec<Result<Vec<Tensor>>> {
    let try_run = |optimize| {
        let program = outputs[0].graph().program(outputs).optimize(optimize).compile()?;
        program.runner().run(&Params::new(), inputs.iter().copied())
    };
    [false, true].map(try_run).into()
}

/// Checks each output's elements, both interpreted and compiled.
#[track_caller]
fn assert_outputs_close(outputs: &[Expr<'_>], inputs: &[(&str, &Tensor)], expected: &[&[f64]]) {
    assert_eq!(outputs.len(), expected.len());
    for actual in run_interpreted_and_compiled(outputs, inputs) {
        for (actual, expected) in actual.unwrap().iter().zip(expected) {
            crate::support::assert_close(actual, expected, 1e-10);
        }
    }
}
