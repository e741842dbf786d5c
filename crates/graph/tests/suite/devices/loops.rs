//! Loops that a GPU runs as one kernel or as conditional nodes, and carries that it updates in place.

use std::sync::Arc;

use tensor_graph::prelude::*;

use super::GraphFixture;
use crate::derivatives::Cube;
use crate::support::assert_error_contains;

/// Too many iterations to unroll in a CUDA graph.
const LONG_TRIP_COUNT: usize = 2100;

#[test]
fn long_scans_read_and_write_rows_of_any_layout() -> tensor_graph::Result<()> {
    let t = GraphFixture::new();
    let transposed = t.add_random_input(F64, &[3, LONG_TRIP_COUNT]).t();
    let flipped = t.add_random_input(F64, &[LONG_TRIP_COUNT, 4]).narrow(1, 1, 3).flip(0);
    let bytes = t.add_random_input(I8, &[LONG_TRIP_COUNT, 3]);
    let initial = [t.add_random_input(F64, &[3]), t.add_random_input(F64, &[3])];
    // An integer division can fail, which rules out a persistent loop.
    for is_fallible in [false, true] {
        // The carries are exchanged, so they cannot be updated in place.
        let scan = t.g.scan(initial).over([transposed, flipped, bytes]);
        let (last, stacks) = scan.run(|carries, rows| {
            let divisor = carries[0].greater(0.0).cast(I64) + 1;
            let factor = if is_fallible { (4 / divisor).cast(F64) } else { divisor.cast(F64) };
            let next = carries[0] * factor * 0.2 + rows[0] * rows[1];
            ([carries[1], next], [next, carries[0], rows[2].flip(0)])
        })?;
        // The gradient is a reverse scan.
        let gradient = stacks[0].square().sum(..).grad(initial[0])?;
        let outputs = [last[0], last[1], stacks[0], stacks[1], stacks[2], gradient];
        t.assert_matches_interpreter(&outputs);
    }
    Ok(())
}

#[test]
fn persistent_loops_shard_any_batch() -> tensor_graph::Result<()> {
    // The batch is one sample, one sample for each block, several for each, and a large prime.
    for (batch_size, width) in [(1, 24), (6, 33), (264, 8), (137, 4)] {
        let t = GraphFixture::new();
        let weights = [(); 2].map(|()| t.add_random_input(F32, &[width, width]));
        let rows = t.add_random_input(F32, &[batch_size, 5, width]).move_axis(1, 0);
        let initial = (t.add_random_input(F32, &[batch_size, width]), t.g.scalar(F32, 1.0));
        let offsets = t.g.constant(&Tensor::from_fn([width], |index| index as f32 * 0.01)?);
        let ((last, gain), states) =
            t.g.scan_typed(initial).over(rows).run(|(state, gain), row| {
                let gate = (state.matmul(weights[0]) + row).sigmoid();
                let next = ((gate * state).matmul(weights[1].t()) * gain + offsets).tanh();
                Ok(((next, gain * 0.9 + gain.sin() * 0.1), next))
            })?;
        let gradients = states.square().mean(..).grads([weights[0], weights[1], initial.0])?;
        t.assert_matches_interpreter(&[&[last, gain, states], &gradients[..]].concat());
    }
    Ok(())
}

#[test]
fn in_place_carry_is_read_before_it_is_overwritten() -> tensor_graph::Result<()> {
    let t = GraphFixture::new();
    let (weights, rows) =
        (t.add_random_input(F64, &[40, 40]), t.add_random_input(F64, &[9, 40, 40]));
    let initial = [t.add_random_input(F64, &[40, 40]), t.add_random_input(F64, &[40, 40])];
    // The update of the second carry does not depend on the matmuls that read it.
    let (last, _) = t.g.scan(initial).over([rows]).run(|carries, row| {
        let product = (carries[0].matmul(weights).tanh().matmul(carries[1]) * 0.1).tanh();
        ([product, (carries[1] + row[0]).sin()], [])
    })?;
    t.assert_matches_interpreter(&last);
    Ok(())
}

#[test]
fn while_loop_with_many_carries_and_a_host_op_matches_interpreter() -> tensor_graph::Result<()> {
    let t = GraphFixture::new();
    let mut initial = vec![t.add_input(Tensor::scalar(1.1))];
    initial.extend((0..20).map(|_| t.add_random_input(F64, &[2])));
    for uses_host in [false, true] {
        let last = t.g.while_loop(initial.clone()).at_most(10).run(
            |carries| carries[0].less(50.0),
            |carries| {
                let x = carries[0];
                let mut next = carries.to_vec();
                next[0] = if uses_host { t.g.custom(Arc::new(Cube), [x]) } else { x * x * x };
                next[1..].rotate_left(1);
                Ok(next)
            },
        )?;
        t.assert_matches_interpreter(&last);
    }
    Ok(())
}

#[test]
fn queued_while_loop_that_exceeds_its_limit_changes_no_parameter() -> tensor_graph::Result<()> {
    let (g, mut params) = (Graph::new(), Params::new());
    let total = g.parameter(&params.add("total", F64, [], Init::Ones)?);
    let bound = g.input("bound", F64, shape![]);
    let last = g.while_loop([total]).at_most(3).run(|x| x[0].less(bound), |x| Ok([x[0] * 2.0]))?;
    let program = g.program([]).with(Update::new().assign(total, last[0])).compile()?;
    #[cfg(feature = "cuda")]
    {
        let plan = program.on(Device::cuda(0))?.plan(&[])?.to_string();
        assert!(plan.contains("conditional node") && plan.contains("all in one graph"), "{plan}");
    }
    let mut runner = program.runner();
    let mut queue = runner.queue(&mut params);
    let outcome = [8.0, 0.0, 16.0, 129.0, 32.0]
        .into_iter()
        .try_for_each(|bound| queue.step([("bound", &Tensor::scalar(bound))]).map(drop));
    assert_error_contains(outcome, &["3 iterations"]);
    assert!(queue.finish().is_ok());
    assert_eq!((params.steps(), params.value("total")?.item::<f64>()?), (3, 16.0));
    Ok(())
}
