//! Layers, losses, optimizers and batches. `fixtures/training.py` generates the PyTorch values.

mod adapters;
mod batches;
mod data_loader;
mod experts;
mod from_params;
mod layers;
mod lbfgs;
mod losses;
mod metrics;
mod optimizers;
mod sparse_update;
mod state_updates;

use std::collections::BTreeMap;

use tensor_graph::prelude::*;

use crate::support::{make_tensor, max_relative_error, test_tensor};

/// Returns the fixtures whose names start with `prefix`, keyed by the remaining suffix.
fn load_fixtures(prefix: &str) -> BTreeMap<&'static str, Tensor> {
    let parse = |line: &'static str| {
        let mut fields = line.strip_prefix(prefix)?.split(' ');
        let (name, shape) = (fields.next()?, fields.next()?.parse::<Shape>().unwrap());
        Some((
            name,
            make_tensor(&fields.map(|field| field.parse().unwrap()).collect::<Vec<_>>(), shape),
        ))
    };
    include_str!("../../fixtures/training.txt").lines().filter_map(parse).collect()
}

#[track_caller]
fn assert_matches_pytorch(name: &str, actual: &Tensor) {
    let expected = &load_fixtures(name)[""];
    // PyTorch computes the gradient of hard sigmoid with an f32 constant.
    let tolerance = if name == "hard_sigmoid/x" { 1e-7 } else { 1e-10 };
    assert!(
        max_relative_error(actual, expected) <= tolerance,
        "{name}: expected {expected}, got {actual}"
    );
}

/// Compares `build_expr` with the PyTorch fixture `name`: its value, the parameter names, each
/// gradient, and the updated value of each state tensor.
#[track_caller]
fn check_against_pytorch(
    name: &str,
    mut params: Params,
    shape: &[usize],
    build_expr: impl Fn(Expr<'_>) -> Expr<'_>,
) {
    let keys: Vec<_> = params.values().unwrap().iter().map(|(key, _)| key.to_string()).collect();
    for key in &keys {
        let param = params.param(key).unwrap();
        if param.dtype().is_float() {
            let values = test_tensor(param.shape(), key.bytes().map(usize::from).sum());
            let offset = if key.ends_with("_var") { 2.0 } else { 0.0 };
            params.set(key, values.add(offset).unwrap()).unwrap();
        }
    }
    let g = Graph::new();
    g.set_mode(Mode::Train);
    let x = g.input("x", F64, shape);
    let y = build_expr(x);
    let loss = compute_checksum(y);

    let mut actual = BTreeMap::from([("x", loss.grad(x).unwrap())]);
    for key in &keys {
        let param = g.parameter(params.param(key).unwrap());
        let is_state = params.kind(key) == Some(ParamKind::State);
        actual.insert(key, if is_state { g.assigned(param) } else { loss.grad(param).unwrap() });
    }
    let expected = load_fixtures(&format!("{name}/"));
    assert!(actual.keys().eq(expected.keys()), "{name} has {keys:?}, not {:?}", expected.keys());

    let outputs: Vec<_> = actual.values().map(|&part| compute_checksum(part)).chain([y]).collect();
    for optimize in [true, false] {
        let program = g.program(&outputs).optimize(optimize).compile().unwrap();
        let values = program.runner().run(&params, [("x", &test_tensor(shape, 0))]).unwrap();
        let names = actual.keys().map(|key| format!("{name}/{key}")).chain([name.into()]);
        names.zip(values).for_each(|(name, value)| assert_matches_pytorch(&name, &value));
    }
}

/// Returns a weighted sum that depends on every element.
fn compute_checksum(value: Expr<'_>) -> Expr<'_> {
    let shape = value.shape().unwrap().fixed().unwrap();
    (value.cast(F64) * value.graph().constant(&test_tensor(&shape, 1))).sum(..)
}

fn make_i64_constant<'g>(anchor: Expr<'g>, values: &[i64], shape: impl Into<Shape>) -> Expr<'g> {
    anchor.graph().constant(&Tensor::from_slice(values, shape).unwrap())
}

/// Returns everything that a checkpoint would store.
fn snapshot_params(params: &Params) -> (u64, BTreeMap<&str, Tensor>) {
    (params.steps(), params.values().unwrap().into_iter().collect())
}

/// Returns a deep copy of `params` in a different order, as loading a checkpoint would.
fn simulate_checkpoint_reload(params: &Params) -> Params {
    let mut copy = Params::seeded(params.seed());
    copy.set_steps(params.steps());
    for (name, value) in snapshot_params(params).1 {
        copy.insert(name, value.to_tensor().unwrap(), params.kind(name).unwrap()).unwrap();
    }
    copy
}

/// Builds the convex loss of the optimizer tests, and adds its initial weights if they are missing.
fn build_convex_loss<'g>(centre: Expr<'g>, params: &mut Params) -> Expr<'g> {
    let [a, b] =
        [("a", test_tensor(&[3], 0)), ("b", test_tensor(&[2, 2], 1))].map(|(name, value)| {
            if !params.contains(name) {
                params.insert(name, value, ParamKind::Trainable).unwrap();
            }
            centre.graph().parameter(params.param(name).unwrap())
        });
    (a - centre).cosh().sum(..) + (b * b * 3.0).sum(..) + (a.sum(..) - b.sum(..)).square()
}

fn flatten_convex_loss_weights(params: &Params) -> Tensor {
    make_tensor(&["a", "b"].map(|name| params.value(name).unwrap().to_vec().unwrap()).concat(), [7])
}
