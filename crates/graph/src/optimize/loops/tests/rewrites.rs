//! Checks the IR that the loop passes produce for their target patterns.

use super::{
    CHECKPOINT_POLICIES, build_optimized_ir, check_matches_reference,
    check_matches_reference_with_bucket, collect_loop_bodies, count_ops,
};
use crate::Result;
use crate::ir::IrGraph;
use crate::optimize::CheckpointPolicy;
use crate::prelude::*;

fn check_and_optimize(outputs: &[Expr<'_>]) -> Result<IrGraph> {
    check_matches_reference(outputs, &[])?;
    build_optimized_ir(outputs, &[], CheckpointPolicy::EveryIteration)
}

/// Returns the number of stacked outputs of each top-level loop.
fn count_stacked_outputs(ir_graph: &IrGraph) -> Vec<usize> {
    collect_loop_bodies(ir_graph)
        .iter()
        .map(|body| body.graph.outputs.len() - body.carry_count)
        .collect()
}

/// Returns the largest element count of any value that is not an input or a view.
fn max_stored_elements(ir_graph: &IrGraph) -> i64 {
    let stored = ir_graph.nodes.iter().filter(|x| !x.op.is_view() && !x.operands.is_empty());
    let inner =
        collect_loop_bodies(ir_graph).into_iter().map(|body| max_stored_elements(&body.graph));
    stored.filter_map(|node| node.shape.count().fixed()).chain(inner).max().unwrap_or(0)
}

/// Returns the loss of a pendulum after `steps` time steps, and its gradient.
fn build_pendulum_loss(g: &Graph, steps: usize) -> Result<[Expr<'_>; 2]> {
    let (start, pull) = (g.input("start", F64, [2]), g.input("pull", F64, shape![]));
    let (last, _) = g.scan([start]).length(steps).run(|s, _| {
        ([s[0] + 0.01 * g.stack([s[0].index(0, 1), pull * s[0].index(0, 0).sin()], 0)], [])
    })?;
    let loss = last[0].square().sum(..);
    Ok([loss, loss.grad(pull)?])
}

/// Returns the loss of a 16-unit LSTM on a batch, and its gradients.
fn build_lstm_loss(
    g: &Graph,
    steps: impl Into<Dim>,
    batch: impl Into<Dim>,
) -> Result<Vec<Expr<'_>>> {
    let batch = batch.into();
    let weights = [("w", [4, 64]), ("u", [16, 64])].map(|(name, shape)| g.input(name, F64, shape));
    let projected = g.input("x", F64, shape![steps.into(), batch, 4]).matmul(weights[0]);
    let (_, outputs) =
        g.scan([g.zeros(F64, shape![batch, 16]); 2]).over([projected]).run(|s, x| {
            let [input, forget, new, output] = (x[0] + s[0].matmul(weights[1])).chunks(-1);
            let cell = forget.sigmoid() * s[1] + input.sigmoid() * new.tanh();
            let hidden = output.sigmoid() * cell.tanh();
            ([hidden, cell], [hidden])
        })?;
    let loss = outputs[0].square().sum(..);
    Ok([vec![loss], loss.grads(weights)?].concat())
}

#[test]
fn dead_and_invariant_values_are_removed_from_loop() -> Result<()> {
    let g = Graph::new();
    let ([a, b, c], x) =
        (["a", "b", "c"].map(|name| g.input(name, F64, [3])), g.input("x", F64, [9, 3]));
    let (last, _) = g.scan([a, b, c]).over([x]).run(|s, x| {
        ([(s[0] * s[1].exp()).sin() * g.arange(F64, 3), s[1], s[2] * x[0]], [s[0].cos()])
    })?;
    let ir_graph = check_and_optimize(&last[..2])?;
    let body = collect_loop_bodies(&ir_graph)[0];
    assert_eq!([body.carry_count, body.sequence_count, body.graph.outputs.len()], [1, 0, 1]);
    assert_eq!(["exp", "cos", "constant"].map(|op| count_ops(&body.graph, op)), [0, 0, 1]);
    Ok(())
}

#[test]
fn equal_loops_are_deduplicated_and_short_loops_are_unrolled() -> Result<()> {
    let g = Graph::new();
    let x = g.input("x", F64, [3]);
    let iterate = |x, steps: usize| {
        Result::<_>::Ok(g.scan([x]).length(steps).run(|s, _| ([s[0].sin()], []))?.0[0])
    };
    assert_eq!(
        count_ops(&check_and_optimize(&[iterate(x, 9)?, iterate(x.stop_gradient(), 9)?])?, "sin"),
        1
    );
    let short = check_and_optimize(&[iterate(x, 3)?])?;
    assert_eq!(["scan", "sin"].map(|op| count_ops(&short, op)), [0, 3]);
    Ok(())
}

#[test]
fn backward_loop_reads_expensive_values_from_residuals() -> Result<()> {
    let g = Graph::new();
    let ir_graph = check_and_optimize(&build_lstm_loss(&g, 6, 8)?)?;
    let gradient = &collect_loop_bodies(&ir_graph)[1].graph;
    assert_eq!(["sigmoid", "tanh", "matmul"].map(|op| count_ops(gradient, op)), [0, 0, 1]);
    // Both carries, the output, four gates and the cell's `tanh`; then the gates' gradients.
    assert_eq!(count_stacked_outputs(&ir_graph), [8, 1]);
    Ok(())
}

#[test]
fn tiny_loop_body_saves_only_its_carry_and_function_calls() -> Result<()> {
    assert_eq!(
        count_stacked_outputs(&check_and_optimize(&build_pendulum_loss(&Graph::new(), 10)?)?),
        [2, 0]
    );
    Ok(())
}

#[test]
fn embedding_gradient_is_accumulated_after_loop() -> Result<()> {
    let g = Graph::new();
    let (table, ids) = (g.input("table", F64, [100, 4]), g.input("ids", I64, [7, 2]));
    let steps = g.scan([g.zeros(F64, [2, 4])]).over([ids]);
    let (last, _) = steps.run(|s, ids| ([(s[0] + table.take(0, ids[0])).tanh()], []))?;
    let ir_graph = check_and_optimize(&[last[0].sum(..).grad(table)?])?;
    assert_eq!(
        [
            count_ops(&ir_graph, "take_add"),
            count_ops(&collect_loop_bodies(&ir_graph)[1].graph, "take_add")
        ],
        [1, 0]
    );
    Ok(())
}

#[test]
fn reused_weight_gradient_is_computed_after_loop() -> Result<()> {
    for rows in [1, 3] {
        let g = Graph::new();
        let (x, w) = (g.input("x", F64, [rows, 12]), g.input("w", F64, [12, 12]));
        let step = |s: &[_], _: &[_]| ([Expr::matmul(s[0], w).tanh().matmul(w).tanh()], []);
        let last = g.scan([x]).length(7).run(step)?.0[0];
        assert_eq!(
            collect_loop_bodies(&check_and_optimize(&[last.sum(..).grad(w)?])?)[1].carry_count,
            1
        );
    }
    Ok(())
}

#[test]
fn ir_size_is_independent_of_trip_count() -> Result<()> {
    fn count_nodes(ir_graph: &IrGraph) -> usize {
        ir_graph.nodes.len()
            + collect_loop_bodies(ir_graph)
                .iter()
                .map(|body| count_nodes(&body.graph))
                .sum::<usize>()
    }
    for policy in CHECKPOINT_POLICIES {
        let size = |steps| {
            Result::<_>::Ok(count_nodes(&build_optimized_ir(
                &build_pendulum_loss(&Graph::new(), steps)?,
                &[],
                policy,
            )?))
        };
        // Both trip counts are prime, so both need a remainder loop. Neither's residuals fit in cache.
        assert_eq!(size(10_000_019)?, size(1_000_000_007)?);
    }
    Ok(())
}

#[test]
fn checkpointing_stores_sqrt_n_iterations() -> Result<()> {
    let g = Graph::new();
    for steps in [1_000_000, 1_000_003] {
        let ir_graph =
            build_optimized_ir(&build_pendulum_loss(&g, steps)?, &[], CheckpointPolicy::Segmented)?;
        assert!(max_stored_elements(&ir_graph) <= 2 * 2000, "{ir_graph}");
    }
    Ok(())
}

#[test]
fn checkpointed_lstm_materializes_only_its_outputs() -> Result<()> {
    let g = Graph::new();
    let ir_graph =
        build_optimized_ir(&build_lstm_loss(&g, 100, 256)?, &[], CheckpointPolicy::Segmented)?;
    assert_eq!(max_stored_elements(&ir_graph), 100 * 256 * 16, "{ir_graph}");

    let g = Graph::new();
    let outputs = build_lstm_loss(&g, "n", "batch")?;
    [4, 5, 11, 16].into_iter().try_for_each(|n| {
        check_matches_reference_with_bucket(
            &outputs,
            &[("n", n), ("batch", 2)],
            &[("n", n), ("batch", 4096)],
        )
    })
}

#[test]
fn carry_independent_matmuls_move_out_of_loop() -> Result<()> {
    let g = Graph::new();
    let [into, within, out] = ["into", "within", "out"].map(|name| g.input(name, F64, [12, 12]));
    let steps = g.scan([g.zeros(F64, [2, 12])]).over([g.input("x", F64, [7, 2, 12])]);
    let (_, results) = steps.run(|s, x| {
        let next = ((x[0].matmul(into) + 1.0).relu() + s[0].matmul(within)).tanh();
        ([next], [next.matmul(out).softmax(1)])
    })?;
    let loss = results[0].square().sum(..);
    let ir_graph = check_and_optimize(&[vec![loss], loss.grads([into, within, out])?].concat())?;
    assert_eq!(
        ["matmul", "relu", "exp"].map(|op| count_ops(&collect_loop_bodies(&ir_graph)[0].graph, op)),
        [1, 0, 0]
    );
    Ok(())
}

#[test]
fn independent_iterations_are_vectorized_unless_large() -> Result<()> {
    let g = Graph::new();
    let (_, results) =
        g.scan([]).over([g.input("x", F64, [9, 3])]).run(|_, x| ([], [x[0].softmax(0)]))?;
    assert!(collect_loop_bodies(&check_and_optimize(&results)?).is_empty());

    for (width, expected) in [(5, 0), (5000, 1)] {
        let g = Graph::new();
        let steps = g.scan([g.zeros(F64, [width])]).over([g.input("x", F64, [9, width])]);
        let (sums, results) = steps.run(|sum, x| {
            let pairs = x[0].outer(x[0]).sin();
            ([sum[0] + pairs.sum(0)], [pairs.max(1)])
        })?;
        let outputs = [sums[0], results[0]];
        let ir_graph = if width == 5 {
            check_and_optimize(&outputs)?
        } else {
            build_optimized_ir(&outputs, &[], CheckpointPolicy::EveryIteration)?
        };
        assert_eq!(count_ops(&collect_loop_bodies(&ir_graph)[0].graph, "sin"), expected);
    }
    Ok(())
}

#[test]
fn while_and_cond_gradients_read_expensive_values_from_residuals() -> Result<()> {
    let g = Graph::new();
    let (x, w) = (g.input("x", F64, [9, 9]), g.input("w", F64, [9, 9]));
    let repeat = g.while_loop([g.scalar(F64, 0), x]).at_most(400);
    let repeated = repeat.run(|s| s[0].less(6), |s| Ok([s[0] + 1, s[1].matmul(w).tanh()]))?[1];
    let chosen = g.cond(x.sum(..).less(100), || Ok([x.matmul(w).tanh()]), || Ok([x]))?[0];
    for y in [repeated, chosen] {
        assert_eq!(count_ops(&check_and_optimize(&y.sum(..).grads([x, w])?)?, "tanh"), 1);
    }
    let ir_graph =
        build_optimized_ir(&repeated.sum(..).grads([x, w])?, &[], CheckpointPolicy::Segmented)?;
    assert!(max_stored_elements(&ir_graph) <= 40 * 81, "{ir_graph}");
    Ok(())
}

#[test]
fn fallible_ops_are_not_hoisted_from_skipped_iterations() -> Result<()> {
    let g = Graph::new();
    let (x, out_of_range) = (g.input("x", F64, [3]), g.input("at", I64, [3]) + 3);
    let always_false = || x.sum(..).greater(3.0);
    let chosen = g.cond(always_false(), || Ok([x.take(0, out_of_range)]), || Ok([x.sin()]))?[0];
    let repeat = g.while_loop([x]).at_most(9);
    let repeated = repeat.run(|_| always_false(), |s| Ok([s[0] * x.take(0, out_of_range)]))?[0];
    let loss = (chosen * repeated).sum(..);
    check_matches_reference(&[loss, loss.grad(x)?], &[])
}

#[test]
fn nested_loop_is_hoisted_with_all_of_its_outputs() -> Result<()> {
    let g = Graph::new();
    let (xs, w) = (g.input("xs", F64, [6, 5, 2, 9]), g.input("w", F64, [9, 9]));
    let start = g.zeros(F64, [2, 9]);
    let (last, _) = g.scan([start]).over([xs]).try_run(|outer, rows| {
        let (last, stacked) =
            g.scan([start]).over(rows).run(|s, x| ([(s[0] + x[0]).tanh()], [s[0] * x[0]]))?;
        Ok(([(outer[0] + last[0].matmul(w) + stacked[0].sum(0)).tanh()], []))
    })?;
    assert_eq!(collect_loop_bodies(&check_and_optimize(&last)?).len(), 2);
    check_matches_reference(&last[0].square().sum(..).grads([xs, w])?, &[])
}
