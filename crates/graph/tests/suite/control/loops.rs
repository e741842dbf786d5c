//! Bounds, errors and side effects of while loops and conditionals.

use std::sync::{Arc, Mutex};

use tensor_graph::Result;
use tensor_graph::prelude::*;

use super::{assert_outputs_close, run_interpreted_and_compiled};
use crate::support::{assert_close, assert_error_contains, make_vector, run_in_all_modes};

/// Builds a loop that multiplies 1 by `x` until the result reaches 100.
fn build_power_loop(x: Expr<'_>, bound: Option<Dim>) -> Result<Expr<'_>> {
    let unbounded = x.graph().while_loop([x.full_like(1.0)]);
    let while_loop =
        bound.into_iter().fold(unbounded, |while_loop, bound| while_loop.at_most(bound));
    Ok(while_loop.run(|y| y[0].less(100.0), |y| Ok([y[0] * x]))?[0])
}

#[test]
fn while_loop_fails_only_beyond_max_iterations() -> Result<()> {
    let g = Graph::new();
    let x = g.input("x", F64, shape![]);
    _ = g.input("room", F64, shape!["bound"]);
    let y = build_power_loop(x, Some("bound".into()))?;
    let (three, enough, short) =
        (Tensor::scalar(3.0), make_vector(&[0.0; 5]), make_vector(&[0.0; 4]));
    assert_outputs_close(
        &[y, y.grad(x)?],
        &[("x", &three), ("room", &enough)],
        &[&[243.0], &[405.0]],
    );
    for result in run_interpreted_and_compiled(&[y], &[("x", &three), ("room", &short)]) {
        assert_error_contains(result, &["while_loop", file!(), "limit of 4 iterations"]);
    }
    let eager = Graph::eager(&Params::new());
    assert_error_contains(
        build_power_loop(eager.scalar(F64, 3.0), Some(4.into())),
        &[file!(), "limit of 4 iterations"],
    );
    Ok(())
}

#[test]
fn unbounded_while_loop_supports_only_forward_mode() -> Result<()> {
    let g = Graph::new();
    let x = g.input("x", F64, [2]);
    let y = build_power_loop(x.sum(0), None)?;
    assert_error_contains(y.grad(x), &["while_loop", file!(), "at_most", "jvp"]);
    // The Jacobian's shape would normally select reverse mode.
    let gradient = y.jacobian(x)?;
    let expected: [&[f64]; 3] = [&[243.0], &[405.0; 2], &[540.0; 4]];
    assert_outputs_close(
        &[y, gradient, gradient.jacobian(x)?],
        &[("x", &make_vector(&[1.0, 2.0]))],
        &expected,
    );
    Ok(())
}

/// Builds a branch that fails for an out-of-range `i`, and has an infinite gradient at `x` = 0.
fn build_hazardous_branch<'g>(x: Expr<'g>, i: Expr<'g>) -> Result<[Expr<'g>; 1]> {
    Ok([x.sqrt().take(0, i) + x.log().sum(0)])
}

#[test]
fn untaken_branch_does_not_run_despite_common_subexpressions() -> Result<()> {
    fn build_outputs<'g>(x: Expr<'g>, i: Expr<'g>) -> Result<Vec<Expr<'g>>> {
        let (g, is_safe, plain) = (x.graph(), i.equal(0), x.sum(0));
        _ = x.sqrt() + x.log();
        let first = g.cond(is_safe, || build_hazardous_branch(x, i), || Ok([plain]))?[0];
        let second = g.cond(!is_safe, || Ok([plain]), || build_hazardous_branch(x, i))?[0];
        let state = [plain, is_safe];
        let step = |state: &[Expr<'g>]| Ok([build_hazardous_branch(x, i)?[0], !state[1]]);
        let third = g.while_loop(state).at_most(1).run(|state| state[1], step)?[0];
        let y = first + second + third;
        Ok(vec![y, y.grad(x)?, g.jvp([y], [x], [x.full_like(1.0)])?[0], y.hessian(x)?])
    }
    let g = Graph::new();
    let all = build_outputs(g.input("x", F64, [1]), g.input("i", I64, shape![]))?;
    let (valid, invalid) = (Tensor::scalar(0_i64), Tensor::scalar(7_i64));
    assert_outputs_close(
        &all,
        &[("x", &make_vector(&[1.0])), ("i", &valid)],
        &[&[3.0], &[4.5], &[4.5], &[-3.75]],
    );
    let untaken: [&[f64]; 4] = [&[0.0], &[3.0], &[3.0], &[0.0]];
    assert_outputs_close(&all, &[("x", &make_vector(&[0.0])), ("i", &invalid)], &untaken);

    let g = Graph::eager(&Params::new());
    assert_outputs_close(
        &build_outputs(g.zeros(F64, [1]).variable(), g.constant(&invalid))?,
        &[],
        &untaken,
    );
    Ok(())
}

#[test]
fn error_in_branch_reports_source_location_and_input() -> Result<()> {
    let g = Graph::new();
    let (x, i) = (g.input("x", F64, [2]), g.input("i", I64, shape![]));
    let y = g.cond(i.greater(0), || build_hazardous_branch(x, i), || Ok([x.sum(0)]))?;
    let inputs = [("x", &make_vector(&[1.0, -1.0])), ("i", &Tensor::scalar(2_i64))];
    for result in run_interpreted_and_compiled(&y, &inputs) {
        assert_error_contains(result, &["take", file!(), "index 2 is out of range", "input `i`"]);
    }
    let checked_result =
        g.program(&y).stop_at_non_finite().compile()?.runner().run(&Params::new(), inputs);
    assert_error_contains(checked_result, &["sqrt", file!(), "first NaN"]);
    Ok(())
}

#[test]
fn tracer_is_called_for_each_iteration() -> Result<()> {
    let g = Graph::new();
    let y = build_power_loop(g.input("x", F64, shape![]), None)?;
    let products = Arc::new(Mutex::new(Vec::new()));
    let recorded = products.clone();
    let program = g.program([y]).trace(move |node| {
        recorded
            .lock()
            .unwrap()
            .extend((node.op() == "mul").then(|| node.value().item::<f64>().unwrap()));
    });
    program.compile()?.runner().run(&Params::new(), [("x", &Tensor::scalar(5.0))])?;
    assert_eq!(*products.lock().unwrap(), [5.0, 25.0, 125.0]);
    Ok(())
}

#[test]
fn while_loop_resamples_in_each_iteration() -> Result<()> {
    // The expected number of die rolls up to the first six is 6.
    let g = Graph::new();
    let throws = g.vmap([]).length(2000).run(|_| {
        let while_loop = g.while_loop([g.scalar(F64, 0.0), g.scalar(F64, 1.0)]).at_most(120);
        while_loop.run(
            |state| state[1].greater(1.0 / 6.0),
            |state| Ok([state[0] + 1.0, g.uniform(F64, shape![])]),
        )
    })?;
    for actual in run_interpreted_and_compiled(&[throws[0].mean(0)], &[]) {
        assert!((actual?[0].item::<f64>()? - 6.0).abs() < 0.5);
    }
    Ok(())
}

#[test]
fn invalid_control_flow_reports_call_site() -> Result<()> {
    let mut params = Params::new();
    let g = Graph::new();
    let (x, w) = (g.input("x", F64, [2]), g.parameter(&params.add("w", F64, [2], Init::Zeros)?));
    let positive = x.sum(0).greater(0.0);
    let same = || Ok([x]);
    assert_error_contains(
        g.cond(x.greater(0.0), same, same),
        &["cond", file!(), "single bool", "bool(2)"],
    );
    assert_error_contains(
        g.cond(positive, same, || Ok([x.sum(0)])),
        &["cond", "[f64(2)]", "[f64()]"],
    );
    assert_error_contains(g.cond(positive, same, || Ok([x, x])), &["cond", "[f64(2), f64(2)]"]);
    assert_error_contains(
        g.cond(positive, same, || Ok([x.grad(x)?])),
        &["grad", file!(), "scalar"],
    );
    let assigning = || {
        g.assign(w, x);
        Ok([x])
    };
    assert_error_contains(g.cond(positive, assigning, same), &["cond", "cannot assign"]);

    let while_loop = g.while_loop([x]);
    assert_error_contains(
        while_loop.clone().run(|x| x[0].sum(0), |_| same()),
        &["while_loop", file!(), "f64()"],
    );
    assert_error_contains(
        while_loop.clone().run(|_| positive, |_| Ok([])),
        &["[f64(2)]", "got []"],
    );
    assert_error_contains(
        while_loop.clone().at_most(-1).run(|_| positive, |_| same()),
        &["non-negative, got -1"],
    );
    assert_error_contains(
        while_loop.run(|_| positive, |_| Ok([g.normal(F64, [2])])),
        &["random", "at_most"],
    );
    // No failed call has left a body scope open.
    assert!(x.sum(0).greater(0.0).is(positive));
    Ok(())
}

#[test]
fn ir_text_and_dot_distinguish_loop_kinds() -> Result<()> {
    let g = Graph::new();
    let x = g.input("x", F64, shape![]);
    let y =
        g.cond(x.greater(1.0), || Ok([build_power_loop(x, Some(9.into()))?.cbrt()]), || Ok([x]))?;
    for text in [g.program(&y).compile()?.to_string(), g.to_dot(&y)?] {
        assert!(
            ["branch", "while, at most 9 steps", "cbrt", "mul"]
                .iter()
                .all(|fragment| text.contains(fragment)),
            "{text}"
        );
    }
    Ok(())
}

#[test]
fn loops_preserve_the_sign_of_zero() -> Result<()> {
    // The first width compiles to scalar code.
    for width in [2, 200] {
        let zeros = Tensor::full(F64, [6, width], -0.0)?;
        let modes = run_in_all_modes(&[&zeros], |x| {
            let (last, _) = x[0].graph().scan([x[0].index(0, 0); 3]).over(x).run(|s, row| {
                ([s[0] + row[0], s[1] + 0.0, s[2].sum(0).broadcast_to([width])], [])
            })?;
            Ok(last.iter().map(|x| x.recip()).collect())
        })?;
        for actual in modes {
            for (actual, sign) in actual.iter().zip([-1.0, 1.0, 1.0]) {
                assert_close(actual, &vec![sign * f64::INFINITY; width], 0.0);
            }
        }
    }
    Ok(())
}
