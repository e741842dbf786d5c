//! Typed carries, `switch`, `associative_scan` and `unstack`.

use tensor_graph::Result;
use tensor_graph::prelude::*;

use crate::support::{assert_close, assert_close_in_all_modes, assert_error_contains, make_vector};

#[test]
fn typed_loops_preserve_nested_structure() {
    assert_close_in_all_modes(
        &[&make_vector(&[1.0, 2.0, 3.0])],
        |x| {
            let g = x[0].graph();
            let (zero, one) = (g.scalar(F64, 0.0), g.scalar(F64, 1.0));
            let scan = g.scan_typed((g.scalar(I64, 0), [zero, one])).over((x[0], x[0].square()));
            let ((count, [sum, product]), (sums, ())) =
                scan.reverse(true).run(|(count, [sum, product]), (x, square)| {
                    Ok(((count + 1, [sum + square, product * x]), (sum, ())))
                })?;
            let (doubled, remaining) = g
                .while_loop_typed((product, count))
                .at_most(5)
                .run(|(_, count)| count.greater(0), |(x, count)| Ok((2.0 * x, count - 1)))?;
            let [low, high] =
                g.cond_typed(sum.less(doubled), || Ok([sum, doubled]), || Ok([doubled, sum]))?;
            Ok(vec![sums, low, high, remaining, high.grad(x[0])?])
        },
        &[&[13.0, 9.0, 0.0], &[14.0], &[48.0], &[0.0], &[48.0, 24.0, 16.0]],
        0.0,
    );
}

#[test]
fn switch_runs_only_the_selected_branch() {
    assert_close_in_all_modes(
        &[&make_vector(&[-1.0, 4.0, 0.0]), &make_vector(&[0.0, 1.0, 2.0])],
        |x| {
            let (g, functions) = (x[0].graph(), [Expr::square, Expr::sqrt, Expr::exp]);
            let results = g.vmap(x).run(|x| {
                Ok([g.switch(x[1].cast(I32), functions.len(), |i| Ok(functions[i](x[0])))?])
            })?;
            Ok(vec![results[0], results[0].sum(..).grad(x[0])?])
        },
        &[&[1.0, 2.0, 1.0], &[-2.0, 0.25, 1.0]],
        1e-15,
    );
}

#[test]
fn switch_rejects_invalid_indices() -> Result<()> {
    let g = Graph::new();
    for (index, branch_count) in [(3, 3), (-1, 2), (1, 1)] {
        let result = g.switch(g.scalar(I64, index), branch_count, |i| Ok(g.scalar(F64, i)))?;
        assert_error_contains(
            result.value(),
            &["switch", &format!("index {index} is out of range")],
        );
    }
    let by_float = g.switch(g.scalar(F64, 0.0), 1, |_| Ok(()));
    assert_error_contains(by_float, &["`index` must be a single integer, got f64"]);
    Ok(())
}

#[test]
fn associative_scan_handles_every_short_length() -> Result<()> {
    for (len, is_symbolic) in (0..7_usize).flat_map(|len| [(len, false), (len, true)]) {
        let g = Graph::new();
        let x = g.input("x", F64, [if is_symbolic { Dim::from("n") } else { len.into() }]);
        let sums = g.associative_scan(x, 0, |a, b| Ok(a + b))?;
        let values = Tensor::from_fn([len], |index| (1 << index) as f64)?;
        let outputs =
            g.program([sums]).compile()?.runner().run(&Params::new(), [("x", &values)])?;
        let expected: Vec<_> = (0..len).map(|index| ((2 << index) - 1) as f64).collect();
        assert_close(&outputs[0], &expected, 0.0);
    }
    Ok(())
}

#[test]
fn unstack_and_linspace_check_their_sizes() -> Result<()> {
    let g = Graph::new();
    let [first, _, last] = g.linspace(F64, 0.1, 0.7, 3).unstack(0);
    assert_close(&g.stack([first, last], 0).value()?, &[0.1, 0.7], 0.0);
    assert_close(&g.linspace(F32, 2, 5, 1).value()?, &[2.0], 0.0);
    let [x, _] = g.zeros(F64, [3]).unstack(0);
    assert_error_contains(x.shape(), &["unstack", "must have size 2", "(3)"]);
    Ok(())
}

#[test]
fn trees_of_different_structure_are_rejected() {
    let g = Graph::new();
    let (x, expected) = (g.scalar(F64, 1.0), ["same length", "[1, 0] and [0, 1]"]);
    let (first, second) = ((Some(x), vec![]), (None, vec![x]));
    let (on_true, on_false) = (|| Ok(first.clone()), || Ok(second.clone()));
    assert_error_contains(g.cond_typed(x.less(0.0), on_true, on_false), &expected);
    let scan = g.scan_typed(first.clone()).length(2);
    assert_error_contains(scan.run(|_, ()| Ok((second.clone(), ()))), &expected);
    let while_loop = g.while_loop_typed(first.clone());
    assert_error_contains(while_loop.run(|_| x.less(0.0), |_| on_false()), &expected);
}
