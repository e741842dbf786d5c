//! Device tensors, feedback between queued steps, and the reuse of unchanged inputs.

use tensor_graph::prelude::*;

use super::get_test_device;
use crate::support::assert_error_contains;

/// Element counts that are packed with other inputs, uploaded alone, and uploaded in chunks.
const INPUT_LENS: [usize; 3] = [5, 20_000, 1_100_000];

fn create_iota(len: usize) -> Tensor {
    Tensor::from_vec((0..len as i64).collect(), [len]).unwrap()
}

/// Returns a runner whose output is the first and the last element of input `x`.
fn create_endpoint_runner() -> Runner {
    let g = Graph::new();
    let x = g.input("x", I64, shape!["n"]);
    g.program([g.stack([x.index(0, 0), x.index(0, -1)], 0)]).compile().unwrap().runner()
}

fn read_first_output(outputs: &[Tensor]) -> Vec<i64> {
    outputs[0].to_vec().unwrap()
}

#[test]
fn each_change_of_a_host_input_is_seen() -> tensor_graph::Result<()> {
    let (mut runner, params) = (create_endpoint_runner(), Params::new());
    for len in INPUT_LENS {
        let (mut x, last) = (create_iota(len + 1), len as i64);
        let mut run =
            |x: TensorView<'_>| read_first_output(&runner.run(&params, [("x", x)]).unwrap());
        for _ in 0..2 {
            assert_eq!(run(x.view().narrow(0, 0, len)?), [0, last - 1]);
        }
        assert_eq!(run(x.view().narrow(0, 1, len)?), [1, last]);
        let address = x.as_ptr();
        x.set([-1], -7)?;
        assert_eq!(x.as_ptr(), address, "a run must not share the storage of its input");
        assert_eq!(run(x.view().narrow(0, 1, len)?), [1, -7]);
        assert_eq!(run(x.view().narrow(0, 1, len)?.flip(0)?), [-7, 1]);

        let mut foreign = vec![0_i64; len];
        for value in [3, 4] {
            foreign[0] = value;
            assert_eq!(run(TensorView::from_slice(&foreign, [len])?), [value, 0]);
        }
    }
    Ok(())
}

#[test]
fn queued_steps_read_their_own_inputs() -> tensor_graph::Result<()> {
    let (mut runner, mut params) = (create_endpoint_runner(), Params::new());
    for len in INPUT_LENS {
        let (mut x, mut queue) = (create_iota(len), runner.queue(&mut params));
        // Each entry is a value of the last element, and whether the tensor is uploaded beforehand.
        let steps = [
            (1, false),
            (1, false),
            (2, false),
            (3, true),
            (3, true),
            (3, false),
            (4, false),
            (4, false),
            (4, false),
            (5, false),
        ];
        let mut actual = Vec::new();
        for (value, is_uploaded) in steps {
            if x.get::<i64>([-1])? != value {
                x.set([-1], value)?;
            }
            actual.extend(match is_uploaded {
                true => queue.step([("x", &DeviceTensor::upload(&x, get_test_device())?)])?,
                false => queue.step([("x", &x)])?,
            });
        }
        actual.extend(queue.finish()?);
        let actual: Vec<_> = actual.iter().map(|outputs| read_first_output(outputs)[1]).collect();
        assert_eq!(actual, steps.map(|(value, _)| value));
    }
    Ok(())
}

#[test]
fn chained_runs_leave_earlier_device_tensors_unchanged() -> tensor_graph::Result<()> {
    let (g, mut params) = (Graph::new(), Params::new());
    let program = g.program([g.input("x", I64, [3]) * 2 + 1]).compile()?;
    let mut runner = program.runner();
    let mut x = DeviceTensor::upload(&create_iota(3), program.device())?;
    let mut kept = Vec::new();
    for iteration in 1..=20 {
        x = runner.step_on_device(&mut params, [("x", &x)])?.remove(0);
        kept.extend((iteration % 3 == 0).then(|| (iteration, x.clone())));
    }
    assert_eq!((x.device(), params.steps()), (get_test_device().precision(Precision::Exact), 20));
    drop(runner);
    for (iteration, x) in kept {
        assert_eq!(x.download()?.to_vec::<i64>()?, [1, 2, 3].map(|start| (start << iteration) - 1));
    }
    Ok(())
}

#[test]
fn data_set_on_the_device_is_read_by_rows_and_by_indices() -> tensor_graph::Result<()> {
    let g = Graph::new();
    let rows = g.input("data", I64, shape!["n", 3]).take(0, g.input("indices", I64, [2])).sum(1);
    let (program, params) = (g.program([rows]).compile()?, Params::new());
    let host_data = create_iota(30).reshape([10, 3])?;
    let data = DeviceTensor::upload(&host_data, program.device())?;
    assert_eq!(data.rows(2..9)?.rows(1..3)?.download()?, host_data.narrow(0, 3, 2)?);
    assert_eq!(data.rows(10..10)?.download()?.shape()[..], [0, 3]);

    // Programs on other devices transfer the tensor.
    let unoptimized = g.program([rows]).optimize(false).compile()?;
    for mut runner in [program.runner(), program.on(Device::CPU)?.runner(), unoptimized.runner()] {
        let mut run = |data: &DeviceTensor, indices: [i64; 2]| {
            let indices = Tensor::from_slice(&indices, [2])?;
            let inputs = [("data", RunInput::from(data)), ("indices", RunInput::from(&indices))];
            runner.run_on_device(&params, inputs)?[0].download()
        };
        assert_eq!(run(&data, [9, 0])?.to_vec::<i64>()?, [84, 3]);
        assert_error_contains(run(&data, [10, 0]), &["index 10"]);
        assert_eq!(run(&data.rows(1..5)?, [0, 3])?.to_vec::<i64>()?, [12, 39]);
        assert_eq!(run(&data.rows(3..7)?, [0, 3])?.to_vec::<i64>()?, [30, 57]);
        let vector = DeviceTensor::upload(&create_iota(3), program.device())?;
        assert_error_contains(run(&vector, [0, 0]), &["`data`", "got i64(3)"]);
    }
    assert_error_contains(data.rows(4..11), &["`rows`", "(10,3)", "4..11"]);
    Ok(())
}

#[test]
fn feedback_continues_from_the_previous_output() -> tensor_graph::Result<()> {
    let (g, mut params) = (Graph::new(), Params::new());
    let [x, increments] = [("x", shape![]), ("increments", shape!["n"])]
        .map(|(name, shape)| g.input(name, I64, shape));
    let mut runner = g.program([increments, x * 2 + increments.sum(..)]).compile()?.runner();
    for (output, input, expected) in
        [(2, "x", "output count 2, got 2"), (1, "y", "`y`"), (0, "x", "output 0 is i64(n)")]
    {
        assert_error_contains(runner.queue(&mut params).with_feedback(output, input), &[expected]);
    }
    let mut queue = runner.queue(&mut params).with_feedback(1, "x")?;
    assert_error_contains(queue.step([("increments", &create_iota(2))]), &["`x`", "is missing"]);

    // A new length of `increments` changes the plan, and a given `x` overrides the feedback.
    let mut actual = Vec::new();
    for (len, x) in
        [(2, Some(1_i64)), (2, None), (2, None), (3, None), (3, None), (3, Some(0)), (3, None)]
    {
        let (increments, x) = (create_iota(len), x.map(Tensor::scalar));
        actual.extend(
            queue.step(
                [("increments", &increments)].into_iter().chain(x.iter().map(|x| ("x", x))),
            )?,
        );
    }
    actual.extend(queue.finish()?);
    let actual: Vec<i64> = actual.iter().map(|outputs| outputs[1].item().unwrap()).collect();
    assert_eq!(actual, [3, 7, 15, 33, 69, 3, 9]);
    Ok(())
}

#[test]
fn error_of_a_dropped_queue_is_reported_once() -> tensor_graph::Result<()> {
    let (g, mut params) = (Graph::new(), Params::new());
    let row = g.input("table", I64, [3]).take(0, g.input("index", I64, [1]));
    let (mut runner, table) = (g.program([row]).compile()?.runner(), create_iota(3));
    let [valid, invalid] = [2, 3].map(|index| Tensor::full(I64, [1], index).unwrap());
    // The CPU reports the error at once, and a GPU at the runner's next call.
    let queued = runner.queue(&mut params).step([("table", &table), ("index", &invalid)]).map(drop);
    let inputs = [("table", &table), ("index", &valid)];
    assert_error_contains(queued.and_then(|()| runner.step(&mut params, inputs)), &["index 3"]);
    assert_eq!(params.steps(), 0);
    assert_eq!(read_first_output(&runner.step(&mut params, inputs)?), [2]);
    Ok(())
}
