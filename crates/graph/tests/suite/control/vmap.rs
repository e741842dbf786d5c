//! `vmap` semantics that the per-op tests do not cover.

use tensor_graph::Result;
use tensor_graph::ir::Op;
use tensor_graph::prelude::*;

use super::{assert_outputs_close, run_interpreted_and_compiled};
use crate::support::{
    assert_error_contains, make_tensor, make_vector, run_and_cross_check, to_f64_vec,
};

#[test]
fn vmap_supports_any_batch_axis_and_nesting() -> Result<()> {
    let g = Graph::new();
    let (a, b) = (g.input("a", F64, shape!["m", "k"]), g.input("b", F64, shape!["k", "n"]));
    let column = |column: &[_]| g.vmap([a]).run(|row| Ok([row[0].dot(column[0]), a.sum(..)]));
    let outputs = g.vmap([b]).axes([-1]).result_axes([1, 0]).run(column)?;
    assert_eq!(outputs[1].shape()?, shape!["n", "m"]);
    let (a, b) = (
        make_tensor(&[1.0, 2.0, 3.0, 4.0], [2, 2]),
        make_tensor(&[1.0, 0.0, 2.0, 0.0, 1.0, 3.0], [2, 3]),
    );
    assert_outputs_close(
        &outputs,
        &[("a", &a), ("b", &b)],
        &[&[1.0, 2.0, 8.0, 3.0, 4.0, 18.0], &[10.0; 6]],
    );
    Ok(())
}

#[test]
fn vmap_keeps_unbatched_operands_unbatched() -> Result<()> {
    let g = Graph::new();
    let (w, xs) = (g.input("w", F32, [5, 5]), g.input("xs", F32, shape!["n", 5]));
    let ys = g.vmap([xs]).run(|x| Ok([w.exp().matmul(x[0]).matmul(w)]))?;
    let shapes = |name: &str| -> Result<Vec<Dims>> {
        let nodes = g.export(&ys, &[])?.nodes.into_iter();
        Ok(nodes.filter(|node| node.op.name() == name).map(|node| node.shape).collect())
    };
    assert_eq!(shapes(Op::MatMul.name())?, [shape!["n", 5], shape!["n", 5]]);
    assert_eq!(shapes("exp")?, [shape![5, 5]]);
    Ok(())
}

#[test]
fn vmap_samples_per_element_independently_of_block_size() -> Result<()> {
    let sample_with_block_size = |block: usize| -> Result<Vec<Vec<f64>>> {
        let g = Graph::new();
        let outer = g.uniform(F64, shape![]);
        let samples =
            g.vmap([]).length(7).block(block).run(|_| Ok([g.uniform(F64, [2]), outer]))?;
        Ok(run_and_cross_check(&samples, &[]).iter().map(to_f64_vec).collect())
    };
    let mut unblocked = sample_with_block_size(7)?;
    assert_eq!(unblocked, sample_with_block_size(3)?);
    unblocked.iter_mut().for_each(|numbers| numbers.sort_by(f64::total_cmp));
    unblocked.iter_mut().for_each(Vec::dedup);
    assert_eq!([unblocked[0].len(), unblocked[1].len()], [14, 1]);
    Ok(())
}

#[test]
fn finished_elements_of_batched_while_loop_do_not_index_out_of_range() -> Result<()> {
    // Computes the suffix sum of `table` from each index in `starts`.
    let g = Graph::new();
    let (table, starts) = (g.input("table", F64, [3]), g.input("starts", I64, shape!["n"]));
    let tails = |bound: usize, block: usize| {
        g.vmap([starts]).block(block).run(|start| {
            let bounded_loop = g.while_loop([start[0], g.scalar(F64, 0.0)]).at_most(bound);
            let tail = bounded_loop
                .run(|s| s[0].less(3), |s| Ok([s[0] + 1, s[1] + table.take(0, s[0])]))?[1];
            Ok([tail, tail.grad(table)?])
        })
    };
    let (values, start_indices) =
        (make_vector(&[1.0, 2.0, 4.0]), Tensor::from_vec(vec![2_i64, 9, 0], [3])?);
    let gradients = [0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 1.0, 1.0, 1.0];
    for block in [2, 100] {
        let tails = tails(3, block)?;
        assert_outputs_close(
            &tails,
            &[("table", &values), ("starts", &start_indices)],
            &[&[4.0, 0.0, 7.0], &gradients],
        );
        assert_outputs_close(
            &tails,
            &[("table", &values), ("starts", &Tensor::zeros(I64, [0])?)],
            &[&[], &[]],
        );
    }
    for result in run_interpreted_and_compiled(
        &tails(2, 100)?,
        &[("table", &values), ("starts", &start_indices)],
    ) {
        assert_error_contains(result, &["while_loop", file!(), "limit of 2 iterations"]);
    }
    Ok(())
}

#[test]
fn batched_take_checks_bounds_per_element() -> Result<()> {
    let g = Graph::new();
    let (rows, index) = (g.input("rows", F64, [2, 2]), g.input("at", I64, [2]));
    let chosen = g.vmap([rows, index]).run(|item| Ok([item[0].take(0, item[1])]))?;
    let rows = make_tensor(&[1.0, 2.0, 3.0, 4.0], [2, 2]);
    let [valid, invalid] =
        [[1_i64, 0], [2, 0]].map(|index| Tensor::from_slice(&index, [2]).unwrap());
    assert_outputs_close(&chosen, &[("rows", &rows), ("at", &valid)], &[&[2.0, 3.0]]);
    for result in run_interpreted_and_compiled(&chosen, &[("rows", &rows), ("at", &invalid)]) {
        assert_error_contains(result, &["take", file!(), "index 2 is out of range"]);
    }
    Ok(())
}

#[test]
fn invalid_vmap_reports_call_site() {
    let g = Graph::new();
    let (x, y) = (g.input("x", F64, [2, 3]), g.input("y", F64, [3]));
    let try_identity =
        |vmap: tensor_graph::Vmap<'_>| vmap.run(|items| Ok(items.to_vec())).map(drop);
    assert_error_contains(
        try_identity(g.vmap([x, y])),
        &["vmap", file!(), "batch 1 must have size 2, got 3"],
    );
    assert_error_contains(try_identity(g.vmap([])), &["batch size is unknown"]);
    assert_error_contains(try_identity(g.vmap([]).length(-2)), &["non-negative, got -2"]);
    assert_error_contains(try_identity(g.vmap([y.sum(0)])), &["vmap", "axis 0 is out of range"]);
    assert_error_contains(try_identity(g.vmap([x, y]).axes([1])), &["1 axes", "2 batches"]);
    assert_error_contains(
        try_identity(g.vmap([x]).result_axes([2])),
        &["vmap", "axis 2 is out of range"],
    );
    assert_error_contains(try_identity(g.vmap([x]).block(0)), &["block", "at least 1, got 0"]);
    let mut escaped = x;
    _ = g.vmap([x]).run(|item| {
        escaped = item[0];
        Ok([])
    });
    assert_error_contains(g.program([escaped]).compile(), &["vmap", "used outside"]);
}
