//! Forward mode and higher orders of custom VJPs whose code is not linear in the seed.

use tensor_graph::Result;
use tensor_graph::prelude::*;

use crate::support::{assert_close_in_all_modes, assert_error_contains, make_vector};

/// Iterates `x = offset + rate * x` from `offset` until it converges.
fn iterate_to_tolerance<'g>(
    offset: Expr<'g>,
    rate: Expr<'g>,
    is_bounded: bool,
) -> Result<Expr<'g>> {
    let iteration = offset.graph().while_loop([offset]);
    let last = if is_bounded { iteration.at_most(80) } else { iteration }.run(
        |x| (offset + rate * x[0] - x[0]).abs().max(..).greater(1e-13),
        |x| Ok([offset + rate * x[0]]),
    )?;
    Ok(last[0])
}

/// Returns `offset / (1 - rate)`, with an iterative VJP.
fn solve_fixed_point<'g>(offset: Expr<'g>, rate: Expr<'g>, is_bounded: bool) -> Expr<'g> {
    offset.graph().with_gradient(
        [offset, rate],
        |x| iterate_to_tolerance(x[0], x[1], is_bounded),
        |x, y, dy| {
            let adjoint = iterate_to_tolerance(dy, x[1].conj(), is_bounded)?;
            Ok([adjoint, adjoint * y.conj()])
        },
    )
}

#[test]
fn iterative_rule_supports_forward_mode_and_hessians() {
    // At `a = 0` the seed of the rule is 0 too.
    for (is_bounded, point) in
        [(true, [1.0, 3.0]), (false, [1.0, 3.0]), (true, [0.0; 2]), (false, [0.0; 2])]
    {
        assert_close_in_all_modes(
            &[&make_vector(&point), &make_vector(&[0.5, 0.25])],
            |x| {
                let (a, ones) = (x[0], x[0].full_like(1.0));
                let y = solve_fixed_point(a, x[1], is_bounded);
                let loss = y.square().sum(..);
                let tangent = a.graph().jvp([y], [a], [ones])?[0];
                Ok(vec![tangent, y.jacobian(a)?, loss.hessian(a)?, loss.hvp(a, ones)?])
            },
            &[
                &[2.0, 4.0 / 3.0],
                &[2.0, 0.0, 0.0, 4.0 / 3.0],
                &[8.0, 0.0, 0.0, 32.0 / 9.0],
                &[8.0, 32.0 / 9.0],
            ],
            1e-10,
        );
    }
}

#[test]
fn iterative_rule_is_differentiable_by_its_coefficients() -> Result<()> {
    let point = [make_vector(&[1.0, -2.0]), make_vector(&[0.2, 0.1])];
    GradientCheck::new().order(2).run(&point, |x| solve_fixed_point(x[0], x[1], true))?;
    let unbounded =
        GradientCheck::new().order(2).run(&point, |x| solve_fixed_point(x[0], x[1], false));
    assert_error_contains(unbounded, &["at_most"]);
    Ok(())
}

#[test]
fn iterative_rule_supports_complex_tangents() {
    assert_close_in_all_modes(
        &[&make_vector(&[1.0])],
        |x| {
            let rate = x[0].zeros_like().complex(0.5);
            let y = solve_fixed_point(x[0].complex(0.0), rate, true);
            x[0].graph().jvp([y.real(), y.imag()], x, [x[0].full_like(1.0)])
        },
        &[&[0.8], &[0.4]],
        1e-10,
    );
}

#[test]
fn rule_that_branches_on_its_seed_supports_forward_mode() {
    assert_close_in_all_modes(
        &[&make_vector(&[1.0, 2.0])],
        |x| {
            let g = x[0].graph();
            let y = g.with_gradient(
                x,
                |x| Ok(x[0] * 3.0),
                |_, _, dy| Ok([dy.equal(0.0).select(0.0, dy * 3.0)]),
            );
            g.jvp([y], x, x)
        },
        &[&[3.0, 6.0]],
        0.0,
    );
}

/// Computes `a * sin(b)` with a custom JVP.
fn multiply_by_sine<'g>(a: Expr<'g>, b: Expr<'g>) -> Expr<'g> {
    a.graph().with_tangent(
        [a, b],
        |x| Ok(x[0] * x[1].sin()),
        |x, _, dx| Ok(dx[0] * x[1].sin() + x[0] * x[1].cos() * dx[1]),
    )
}

#[test]
fn custom_jvp_gives_every_derivative() -> Result<()> {
    let point = [make_vector(&[1.0, -2.0]), make_vector(&[0.0, 0.7])];
    GradientCheck::new().order(2).run(&point, |x| multiply_by_sine(x[0], x[1]))?;
    assert_close_in_all_modes(
        &[&point[0], &point[1]],
        |x| {
            let g = x[0].graph();
            let products = g.vmap(x).run(|x| Ok([multiply_by_sine(x[0], x[1])]))?;
            g.jvp(products, [x[1]], [x[0]])
        },
        &[&[1.0, 4.0 * 0.7_f64.cos()]],
        1e-14,
    );
    Ok(())
}

#[test]
fn custom_jvp_rejects_nonlinear_and_mistyped_rules() {
    let g = Graph::new();
    let x = g.input("x", F64, [2]);
    let nonlinear = g.with_tangent([x], |x| Ok(x[0]), |_, _, dx| Ok(dx[0].abs()));
    assert_error_contains(nonlinear.shape(), &["with_tangent", "only linear ops"]);
    let mistyped = g.with_tangent([x], |x| Ok(x[0]), |_, _, dx| Ok(dx[0].sum(..)));
    assert_error_contains(mistyped.shape(), &["`tangent` must return f64(2)"]);
}
