//! Parameter transfers between the host and a device, and queued steps.

use tensor_graph::prelude::*;

use super::get_test_device;
use crate::support::{assert_error_contains, max_relative_error, test_tensor};

/// Builds a classifier with dropout, whose learning rate is a parameter.
pub(super) fn build_classifier(params: &mut Params) -> Program {
    let g = Graph::new();
    g.set_mode(Mode::Train);
    let model =
        Sequential::new().then(Linear::new(params, "a", 6, 9).unwrap()).then(Dropout::new(0.3));
    let learning_rate = params.insert("rate", Tensor::scalar(0.1), ParamKind::Frozen).unwrap();
    let loss = model.forward(g.input("x", F32, shape!["n", 6])).cross_entropy(g.input(
        "y",
        I64,
        shape!["n"],
    ));
    let update = Adam::new(g.parameter(&learning_rate)).minimize(loss, params).unwrap();
    g.program([loss]).with(update).compile().unwrap()
}

type Batch = [(&'static str, Tensor); 2];

pub(super) fn make_batch(rows: usize, label: i64) -> Batch {
    [
        ("x", test_tensor(&[rows, 6], label.unsigned_abs() as usize).cast(F32).unwrap()),
        ("y", Tensor::full(I64, [rows], label).unwrap()),
    ]
}

pub(super) fn iter_batch_inputs(batch: &Batch) -> impl Iterator<Item = (&str, &Tensor)> {
    batch.iter().map(|(name, x)| (*name, x))
}

#[test]
fn training_can_switch_device_at_any_step() {
    let mut params = Params::seeded(2);
    let program = build_classifier(&mut params);
    let mut runners =
        [Device::CPU, get_test_device()].map(|device| program.on(device).unwrap().runner());
    let mut host_params = params.clone();
    for (step, runner_index) in [1, 1, 0, 1, 1, 0, 0, 1].into_iter().enumerate() {
        if step % 3 == 1 {
            [&mut params, &mut host_params]
                .into_iter()
                .for_each(|params| params.fill("rate", 0.01 * step as f64).unwrap());
        }
        let batch = make_batch(4, step as i64);
        let expected = runners[0].step(&mut host_params, iter_batch_inputs(&batch)).unwrap();
        let actual = runners[runner_index].step(&mut params, iter_batch_inputs(&batch)).unwrap();
        assert!(max_relative_error(&actual[0], &expected[0]) < 1e-5, "step {step}");
    }
    for ((name, actual), (_, expected)) in
        params.values().unwrap().iter().zip(host_params.values().unwrap())
    {
        assert!(max_relative_error(actual, &expected) < 1e-5, "{name}");
    }
}

#[test]
fn cloned_params_are_copy_on_write() {
    let mut params = Params::seeded(2);
    let mut runner = build_classifier(&mut params).runner();
    runner.step(&mut params, iter_batch_inputs(&make_batch(4, 1))).unwrap();
    let (mut cloned, mut zeroed) = (params.clone(), params.clone());
    zeroed.fill("a.weight", 0.0).unwrap();
    let [first, other, second] = [&mut params, &mut zeroed, &mut cloned]
        .map(|params| runner.step(params, iter_batch_inputs(&make_batch(4, 2))).unwrap());
    assert!(first == second && first != other);
    assert_eq!(params.values().unwrap(), cloned.values().unwrap());
}

#[test]
fn threads_share_read_only_params() {
    let mut params = Params::seeded(2);
    let program = build_classifier(&mut params);
    let run =
        || program.runner().run_seeded(&params, 1, iter_batch_inputs(&make_batch(5, 3))).unwrap();
    let losses = std::thread::scope(|scope| {
        [(); 3].map(|()| scope.spawn(run)).map(|thread| thread.join().unwrap())
    });
    assert!(losses.iter().all(|loss| *loss == run()));
}

#[test]
fn queued_steps_are_bit_identical_to_synchronous_steps() {
    let mut params = Params::seeded(2);
    let (mut runner, mut queued) = (build_classifier(&mut params).runner(), params.clone());
    let batches = [(4, 0), (4, 1), (4, 1), (4, 0), (7, 2), (7, 3), (4, 0)]
        .map(|(rows, label)| make_batch(rows, label));
    let expected: Vec<_> = batches
        .iter()
        .map(|batch| runner.step(&mut params, iter_batch_inputs(batch)).unwrap())
        .collect();
    let mut queue = runner.queue(&mut queued);
    let mut actual: Vec<_> =
        batches.iter().filter_map(|batch| queue.step(iter_batch_inputs(batch)).unwrap()).collect();
    actual.extend(queue.finish().unwrap());
    assert_eq!((actual, queued.steps()), (expected, params.steps()));
    assert_eq!(queued.values().unwrap(), params.values().unwrap());
}

#[test]
fn failed_queued_step_and_its_successor_leave_params_unchanged() {
    let mut params = Params::seeded(2);
    let (mut runner, mut queued) = (build_classifier(&mut params).runner(), params.clone());
    for label in [0, 1, 5] {
        runner.step(&mut params, iter_batch_inputs(&make_batch(4, label))).unwrap();
    }
    let mut queue = runner.queue(&mut queued);
    let outcome = [0, 1, 9, 2]
        .into_iter()
        .try_for_each(|label| queue.step(iter_batch_inputs(&make_batch(4, label))).map(drop));
    assert_error_contains(outcome, &["index 9", "`y`"]);
    queue.step(iter_batch_inputs(&make_batch(4, 5))).unwrap();
    drop(queue);
    assert_eq!((queued.steps(), queued.values().unwrap()), (3, params.values().unwrap()));
}

#[test]
fn failed_bounds_check_discards_all_assignments() {
    let (g, mut params) = (Graph::new(), Params::seeded(2));
    let init = Init::Uniform { low: -0.1, high: 0.1 };
    let [w, product, looped] = ["w", "product", "looped"]
        .map(|name| g.parameter(&params.add(name, F32, [330, 330], init).unwrap()));
    let row = w.take(0, g.input("row", I64, [1]));
    let (_, stack) = g
        .scan([row.index(0, 0)])
        .over([w])
        .run(|sum, x| ([sum[0].sin() + x[0]], [sum[0].cos()]))
        .unwrap();
    let update = Update::new().assign(product, (w + row).matmul(w)).assign(looped, stack[0]);
    let mut runner = g.program([row]).with(update).compile().unwrap().runner();
    let before = params.clone();
    assert_error_contains(
        runner.step(&mut params, [("row", &Tensor::full(I64, [1], 330).unwrap())]),
        &["index 330"],
    );
    assert_eq!(params.values().unwrap(), before.values().unwrap());
}

#[test]
fn device_round_trips_through_string() {
    for text in ["cpu", "cuda:0", "cuda:3:tf32", "cuda:0:bf16", "wgpu:0", "wgpu:2:int8"] {
        assert_eq!(text.parse::<Device>().unwrap().to_string(), text);
    }
    assert_eq!("cuda".parse::<Device>().unwrap(), Device::cuda(0));
    for text in ["", "gpu", "cuda:", "cuda:-1", "cpu:0", "cuda:bf16:0"] {
        assert_error_contains(text.parse::<Device>(), &[text, "is not a device"]);
    }
    #[cfg(not(feature = "cuda"))]
    assert_error_contains(
        build_classifier(&mut Params::new()).on(Device::cuda(0)),
        &["feature `cuda`"],
    );
}
