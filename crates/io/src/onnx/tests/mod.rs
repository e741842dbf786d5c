//! Tests on models that are written in a small text form: see [`text`].

mod control;
mod export;
mod external_data;
mod invalid_models;
mod models;
mod operators;
mod param_kinds;
mod param_names;
mod text;

use tensor_core::Tensor;
use tensor_graph::{Graph, Program};

use self::text::parse_tensors;
use super::Model;

fn compile_model(model: &Model) -> Result<Program, Box<dyn std::error::Error>> {
    let g = Graph::new();
    Ok(g.program(model.build(&g)?.outputs()).compile()?)
}

/// Runs a program on tensors for the model's inputs, in order.
fn run_model(
    model: &Model,
    program: &Program,
    inputs: &[Tensor],
) -> tensor_graph::Result<Vec<Tensor>> {
    program.runner().run(&model.params(), model.inputs().zip(inputs))
}

/// Builds the model once, and checks each pair of inputs and expected outputs in `runs`.
#[track_caller]
fn assert_model_outputs(source: &str, runs: &[(&str, &str)]) {
    let model = text::parse_model(18, source);
    let program = compile_model(&model).unwrap_or_else(|error| panic!("{source}: {error}"));
    for (inputs, outputs) in runs {
        assert_close(
            &run_model(&model, &program, &parse_tensors(inputs)).unwrap(),
            &parse_tensors(outputs),
            inputs,
        );
    }
}

fn are_all_close(actual: &[Tensor], expected: &[Tensor]) -> bool {
    let is_close = |(a, b): (&Tensor, &Tensor)| {
        (a.dtype(), a.shape()) == (b.dtype(), b.shape()) && a.all_close(b, 1e-4, 1e-5)
    };
    actual.len() == expected.len() && actual.iter().zip(expected).all(is_close)
}

#[track_caller]
fn assert_close(actual: &[Tensor], expected: &[Tensor], case: &str) {
    assert!(are_all_close(actual, expected), "{case}: got {actual:?}, expected {expected:?}");
}

#[track_caller]
fn assert_fails<T>(result: Result<T, impl ToString>, expected: &str) {
    let error = result.err().map(|error| error.to_string());
    assert!(
        error.as_ref().is_some_and(|error| error.contains(expected)),
        "{error:?} does not contain {expected:?}"
    );
}
