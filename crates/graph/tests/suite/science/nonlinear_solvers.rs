//! Roots, fixed points and least squares, with their implicit derivatives.

use std::f64::consts::{E, FRAC_PI_2, SQRT_2};

use tensor_graph::Result;
use tensor_graph::prelude::*;

use crate::support::{assert_close, assert_close_in_all_modes, assert_error_contains, make_vector};

type SquareRootSolver = for<'g> fn(Expr<'g>) -> Result<Expr<'g>>;

#[test]
fn every_solver_has_implicit_derivatives_under_vmap() {
    let solvers: [SquareRootSolver; 4] = [
        |a| NonlinearSolver::new().find_root(|x| Ok(x.square() - a), a),
        |a| NonlinearSolver::new().find_root_between(|x| Ok(x.square() - a), a.zeros_like(), a),
        |a| NonlinearSolver::new().find_fixed_point(|x| Ok(0.7 * x + 0.3 * a / x), a),
        |a| NonlinearSolver::new().minimize_squares(|x| Ok(x.square() - a), a),
    ];
    for solve in solvers {
        assert_close_in_all_modes(
            &[&make_vector(&[4.0, 16.0])],
            |a| {
                let g = a[0].graph();
                let roots = g.vmap(a).run(|a| Ok([solve(a[0])?]))?[0];
                let gradient = roots.sum(..).grad(a[0])?;
                Ok(vec![roots, gradient, g.jvp([roots], a, a)?[0], gradient.sum(..).grad(a[0])?])
            },
            &[&[2.0, 4.0], &[0.25, 0.125], &[1.0, 2.0], &[-1.0 / 32.0, -1.0 / 256.0]],
            1e-7,
        );
    }
}

#[test]
fn newton_solves_trees_and_complex_equations() -> Result<()> {
    let (g, solver) = (Graph::new(), NonlinearSolver::new());
    let one = g.scalar(F64, 1.0);
    let (x, y) = solver.find_root(|(x, y)| Ok((x * x + y * y - 4.0, x - y)), (one, 3.0 * one))?;
    let z = solver.find_root(|z| Ok(z.square() + 4.0), one.complex(1.0))?;
    // Undamped steps diverge from this guess.
    let damped = solver.find_root(|x| Ok(x.atan()), 10.0 * one)?;
    let reversed = solver.find_root_between(|x| Ok(x.cos()), 3.0 * one, one)?;
    let values = g.stack([x, y, z.real(), z.imag(), damped, reversed], 0).value()?;
    assert_close(&values, &[SQRT_2, SQRT_2, 0.0, 2.0, 0.0, FRAC_PI_2], 1e-13);

    GradientCheck::new().order(2).run(&[make_vector(&[0.3, -0.8])], |a| {
        solver.find_root(|x| Ok(3.0 * x + x.flip(0).sin() * a[0] - 1.0), a[0].zeros_like()).unwrap()
    })
}

/// Fits `amplitude * exp(-rate * t)` to samples at the times 0, 1, 2 and so on.
fn fit_decay(samples: Expr<'_>) -> Expr<'_> {
    let (g, dtype) = (samples.graph(), samples.dtype().unwrap());
    let (times, guess) = (g.arange(dtype, samples.dim(0)), [1.0, 0.0].map(|x| g.scalar(dtype, x)));
    let fitted = NonlinearSolver::new().minimize_squares(
        |[amplitude, rate]| Ok(amplitude * (-rate * times).exp() - samples),
        guess,
    );
    g.stack(fitted.unwrap(), 0)
}

#[test]
fn least_squares_matches_scipy_and_finite_differences() -> Result<()> {
    let (g, samples) = (Graph::new(), make_vector(&[2.1, 1.1, 0.8, 0.4, 0.35]));
    for (dtype, tolerance) in [(F64, 1e-7), (F32, 1e-3)] {
        let fitted = fit_decay(g.constant(&samples).cast(dtype)).value()?;
        assert_close(&fitted, &[2.055132263609, 0.5179222272411], tolerance);
    }
    GradientCheck::new().step(1e-3).tolerance(1e-4).run(&[samples], |x| fit_decay(x[0]))
}

#[test]
fn failure_to_converge_fails_values_and_gradients() -> Result<()> {
    let (g, solver) = (Graph::new(), NonlinearSolver::new().max_iterations(7));
    let a = g.input("a", F64, shape![]);
    for (result, message) in [
        (solver.find_root(|x| Ok(x.square() + a), 3.0 * a)?, "no convergence after"),
        (solver.find_root(|x| Ok(x.sqrt() + a), a.zeros_like())?, "no convergence after"),
        (solver.find_fixed_point(|x| Ok(x.cos() * a), a)?, "no convergence after 7 iterations"),
        (solver.minimize_squares(|x| Ok((a * x).exp()), a)?, "no convergence after 7 iterations"),
        (solver.find_root_between(|x| Ok(x + a), a, 2.0 * a)?, "must change sign"),
    ] {
        for output in [result, result.grad(a)?] {
            let mut runner = g.program([output]).compile()?.runner();
            let outputs = runner.run(&Params::new(), [("a", &Tensor::scalar(1.0))]);
            assert_error_contains(outputs, &[message, "nonlinear_solvers.rs"]);
        }
    }
    let offsets = g.constant(&make_vector(&[-4.0, 1.0]));
    let roots = g.vmap([offsets]).run(|offset| {
        Ok([solver.or_nan().find_root(|x| Ok(x.square() + offset[0]), g.scalar(F64, 3.0))?])
    })?;
    assert_close(&roots[0].value()?, &[2.0, f64::NAN], 1e-12);
    Ok(())
}

#[test]
fn invalid_nonlinear_problems_are_rejected() {
    let (g, solver) = (Graph::new(), NonlinearSolver::new());
    let guess = g.ones(F32, [2]);
    assert_error_contains(solver.find_root(|x| Ok(x.sum(..)), guess), &["must return [f32(2)]"]);
    assert_error_contains(solver.find_root(Ok, guess.cast(I64)), &["`guess` must be", "i64(2)"]);
    let too_precise = solver.tolerances(1e-12, 1e-12).find_root(Ok, guess);
    assert_error_contains(too_precise, &["relative tolerance", "for f32, got 1e-12"]);
}

#[test]
fn badly_scaled_problems_converge_to_their_roots() -> Result<()> {
    let (g, solver) = (Graph::new(), NonlinearSolver::new());
    let scalar = |value: f64| g.scalar(F32, value);
    let [_, small_unknown] =
        solver.find_root(|[p, x]| Ok([p - 101_325.0, x.cube() - 1e-3]), [1e5, 1.0].map(scalar))?;
    let [_, slow_mode] = solver.find_fixed_point(
        |[a, b]| Ok([a.full_like(1.0), 0.999 * b + 5e-5]),
        [0.0; 2].map(scalar),
    )?;
    let roots = [
        small_unknown,
        slow_mode,
        solver.find_root(|x| Ok(x.log() - 1.0), scalar(1e-8))?,
        solver.minimize_squares(|x| Ok(x.log() - 1.0), scalar(1e-8))?,
        solver.find_root_between(|x| Ok(x - 1.0), scalar(0.0), scalar(1e30))?,
    ];
    assert_close(&g.stack(roots, 0).value()?, &[0.1, 0.05, E, E, 1.0], 1e-3);
    let unbounded =
        solver.find_root_between(|x| Ok(x - 1.0), scalar(f64::NEG_INFINITY), scalar(5.0));
    assert_error_contains(unbounded?.value(), &["a finite `low` and `high`"]);
    Ok(())
}

#[test]
fn failed_element_of_vmap_does_not_reach_shared_gradient() {
    assert_close_in_all_modes(
        &[&Tensor::scalar(1.0), &make_vector(&[4.0, -4.0])],
        |x| {
            let (factor, solver) = (x[0], NonlinearSolver::new().or_nan());
            let roots = factor.graph().vmap([x[1]]).run(|c| {
                Ok([solver.find_root(|x| Ok(factor * x.square() - c[0]), c[0].full_like(3.0))?])
            })?[0];
            Ok(vec![roots.is_nan().select(0.0, roots).sum(..).grad(factor)?])
        },
        &[&[-1.0]],
        1e-9,
    );
}

#[test]
fn least_squares_converges_from_a_guess_of_the_wrong_scale() -> Result<()> {
    for (dtype, amplitude) in [(F64, 3e-12), (F32, 3e-7), (F32, 3e6)] {
        let g = Graph::new();
        let times = g.linspace(dtype, 0.0, 4.0, 20);
        let samples = amplitude * (-0.7 * times).exp();
        let compute_residuals = |[a, k]: [_; 2]| Ok(a * Expr::exp(-times * k) - samples);
        let [_, rate] = NonlinearSolver::new()
            .minimize_squares(compute_residuals, [g.scalar(dtype, 1.0); 2])?;
        assert_close(&rate.cast(F64).value()?, &[0.7], 1e-4);
    }
    // The Jacobian vanishes at this minimum.
    let g = Graph::new();
    let x =
        NonlinearSolver::new().minimize_squares(|x| Ok(x.square() + 1.0), g.scalar(F64, 1.0))?;
    assert_close(&x.value()?, &[0.0], 1e-4);
    Ok(())
}
