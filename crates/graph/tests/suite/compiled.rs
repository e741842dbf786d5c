//! Compares compiled training steps with the reference interpreter.

use tensor_graph::Result;
use tensor_graph::prelude::*;

use crate::models::{MODEL_NAMES, build_training_fixture};
use crate::support::{assert_error_contains, max_relative_error, run_and_cross_check, test_tensor};

/// Returns the parameters after two SGD steps. Adam would hide errors in a gradient's scale.
fn train_two_steps(name: &str, optimize: bool) -> Result<Params> {
    let mut training = build_training_fixture(name, Sgd::new(0.5), optimize)?;
    let mut runner = training.program.runner();
    (0..2).try_for_each(|_| training.run_train_step(&mut runner).map(drop))?;
    Ok(training.params)
}

#[test]
fn compiled_training_matches_interpreter() -> Result<()> {
    for name in MODEL_NAMES {
        let (optimized, reference) = (train_two_steps(name, true)?, train_two_steps(name, false)?);
        for ((param, optimized), (_, reference)) in
            optimized.values().unwrap().iter().zip(reference.values().unwrap().iter())
        {
            assert!(
                max_relative_error(optimized, reference) < 2e-5,
                "`{param}` of {name} has relative error {}",
                max_relative_error(optimized, reference)
            );
        }
    }
    Ok(())
}

#[test]
fn results_are_bit_identical_across_thread_counts() -> Result<()> {
    for name in MODEL_NAMES {
        let [one, two, four] = [1, 2, 4].map(|threads| {
            tensor_graph::set_threads(threads);
            train_two_steps(name, true).unwrap()
        });
        assert!(
            one.values().unwrap() == two.values().unwrap()
                && one.values().unwrap() == four.values().unwrap(),
            "{name}"
        );
    }
    tensor_graph::set_threads(0);
    Ok(())
}

#[test]
fn each_model_uses_its_fast_path() -> Result<()> {
    let paths =
        ["matmul+add+relu", "_chunks(", "f32(7,160) = matmul+add", "attention_grad", "_chunks("];
    for (name, path) in MODEL_NAMES.into_iter().zip(paths) {
        let plan =
            build_training_fixture(name, Sgd::new(0.5), true)?.program.on(Device::CPU)?.plan(&[])?;
        assert!(
            plan.to_string().contains(path),
            "the plan of {name} does not contain `{path}`:\n{plan}"
        );
    }
    Ok(())
}

#[test]
fn plan_folds_constants_removes_dead_nodes_and_updates_in_place() -> Result<()> {
    let (g, mut params) = (Graph::new(), Params::new());
    let w = g.parameter(&params.add("w", F32, [10_000], Init::Ones)?);
    let (_unused, factor) = (w.tanh(), g.arange(F32, 3).exp().sum(..));
    let plan = g
        .program([factor])
        .with(Update::new().assign(w, w * factor))
        .device(Device::CPU)
        .compile()?
        .plan(&[])?;
    let text = plan.to_string();
    assert!(text.contains("mul") && !text.contains("exp") && !text.contains("tanh"), "{text}");
    assert!(plan.arena_bytes() < 10_000, "{text}");
    Ok(())
}

#[test]
fn arena_is_within_ten_percent_of_peak_live_bytes() -> Result<()> {
    for name in MODEL_NAMES {
        let plan = build_training_fixture(name, Adam::new(0.01), true)?
            .program
            .on(Device::CPU)?
            .plan(&[])?;
        assert!(plan.arena_bytes() * 10 <= plan.live_bytes() * 11, "{name}:\n{plan}");
    }
    Ok(())
}

#[test]
fn invalid_label_in_any_batch_tile_is_reported_and_leaves_params_unchanged() -> Result<()> {
    let mut training = build_training_fixture("field", Adam::new(0.01), true)?;
    // Runs on the CPU, because a GPU may report any one of several invalid labels.
    let (before, mut runner) =
        (training.params.clone(), training.program.on(Device::CPU)?.runner());
    for (row, label) in [(2002, 9_i64), (700, 8)] {
        training.batch[1].1.set([row], label)?;
        assert_error_contains(
            training.run_train_step(&mut runner),
            &[&format!("index {label}"), "`y`"],
        );
    }
    assert!(
        before.values().unwrap() == training.params.values().unwrap()
            && training.params.steps() == 0
    );
    Ok(())
}

#[test]
fn packed_weights_are_refreshed_when_parameter_changes() -> Result<()> {
    let (g, mut params) = (Graph::new(), Params::new());
    let w = g.parameter(&params.add("w", F32, [80, 40], Init::Ones)?);
    let mut infer =
        g.program([g.input("x", F32, [9, 40]).matmul(w.t()).max(..)]).compile()?.runner();
    let doubling = g.program([w.sum(..)]).with(Update::new().assign(w, w * 2.0)).compile()?;
    let x = Tensor::ones(F32, [9, 40])?;
    let mut result =
        |params: &Params| infer.run(params, [("x", &x)]).unwrap()[0].item::<f32>().unwrap();
    assert_eq!(result(&params), 40.0);
    let original = params.clone();
    doubling.runner().step(&mut params, NO_INPUTS)?;
    assert_eq!([result(&params), result(&original), result(&params)], [80.0, 40.0, 80.0]);
    params.fill("w", 3.0)?;
    assert_eq!(result(&params), 120.0);
    Ok(())
}

#[test]
fn program_runner_and_params_are_send_and_sync() {
    fn require_send_sync<T: Send + Sync + 'static>(value: T) -> T {
        value
    }
    let program = require_send_sync(Graph::new().program([]).compile().unwrap());
    let outputs = require_send_sync(
        require_send_sync(program.runner()).run(&require_send_sync(Params::new()), NO_INPUTS),
    );
    assert!(outputs.unwrap().is_empty());
}

#[test]
fn sums_over_different_batches_are_tiled_separately() -> Result<()> {
    let (g, shapes) = (Graph::new(), [[300, 8], [12_288, 8], [8, 8]]);
    let [small_batch, large_batch, w] =
        [0, 1, 2].map(|index| g.input(["few", "many", "w"][index], F64, shapes[index]));
    let [small_batch, large_batch] = [small_batch, large_batch].map(|x| x.matmul(w));
    let y = small_batch.tanh().sum(keep(0)) + large_batch.tanh().sin().cos().sum(keep(0));
    let [small_batch, large_batch, w] = shapes.map(|shape| test_tensor(&shape, 0));
    run_and_cross_check(&[y], &[("few", &small_batch), ("many", &large_batch), ("w", &w)]);
    let plan = g.program([y]).device(Device::CPU).compile()?.plan(&[])?;
    assert!(plan.to_string().contains("_chunks("), "{plan}");
    Ok(())
}

#[test]
fn batch_tiles_complete_partially_written_concat() -> Result<()> {
    let g = Graph::new();
    let (x, w) = (g.input("x", F64, [512, 256]), g.input("w", F64, [256, 8]));
    let early = x.narrow(1, 0, 4).sin();
    let shifted = x - early.mean(keep(0)).narrow(1, 0, 1);
    let y = g.concat([early, shifted.sin().cos().tanh().matmul(w)], 1);
    run_and_cross_check(
        &[y],
        &[("x", &test_tensor(&[512, 256], 0)), ("w", &test_tensor(&[256, 8], 1))],
    );
    let plan = g.program([y]).device(Device::CPU).compile()?.plan(&[])?;
    assert!(plan.to_string().contains("_chunks("), "{plan}");
    Ok(())
}
