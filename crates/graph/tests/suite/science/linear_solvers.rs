//! Matrix-free conjugate gradients and GMRES, and tridiagonal systems.

use tensor_graph::Result;
use tensor_graph::prelude::*;

use crate::support::{
    assert_close, assert_error_contains, make_tensor, make_vector, run_and_cross_check, test_tensor,
};

/// Checks that each expression of `pairs` is close to its partner, optimized and unoptimized.
#[track_caller]
fn assert_pairs_match<'g>(pairs: &[[Expr<'g>; 2]], inputs: &[(&str, &Tensor)]) {
    let errors: Vec<_> = pairs.iter().map(|&[a, b]| (a - b).max_abs(..).less(1e-8)).collect();
    for (index, is_close) in run_and_cross_check(&errors, inputs).iter().enumerate() {
        assert!(is_close.item::<bool>().unwrap(), "pair {index} differs");
    }
}

#[test]
fn krylov_solutions_and_derivatives_match_dense_solves() -> Result<()> {
    for dtype in [F64, C128] {
        let g = Graph::new();
        let (x, b) = (g.input("x", F64, [6, 6]), g.input("b", F64, [6]));
        let (m, rhs) = if dtype == F64 { (x, b) } else { (x.complex(x.t()), b.complex(b.sin())) };
        let eye = g.eye(dtype, 6);
        let (definite, general) = (m.matmul(m.conj().t()) + eye, m + 5.0 * eye);
        let solver = LinearSolver::new().tolerance(1e-13).restart(4).max_iterations(200);
        let solutions = [
            [solver.conjugate_gradients(|v| Ok(definite.matmul(v)), rhs)?, definite.solve(rhs)],
            [solver.gmres(|v| Ok(general.matmul(v)), rhs)?, general.solve(rhs)],
        ];
        let mut pairs = solutions.to_vec();
        for pair in solutions {
            pairs.push(pair.map(|y| y.real().cube().sum(..).grad(x).unwrap()));
            pairs.push(pair.map(|y| g.jvp([y], [x, b], [x.cos(), b]).unwrap()[0]));
        }
        assert_pairs_match(
            &pairs,
            &[("x", &test_tensor(&[6, 6], 0)), ("b", &test_tensor(&[6], 1))],
        );
    }
    Ok(())
}

#[test]
fn preconditioner_and_initial_guess_reduce_iterations() -> Result<()> {
    let g = Graph::new();
    let (diagonal, b) = (g.arange(F64, 20) + 1.0, g.ones(F64, [20]));
    let limited = LinearSolver::new().max_iterations(1);
    for solver in [
        limited.clone().preconditioner(move |v| Ok(v / diagonal)),
        limited.clone().initial_guess(b / diagonal),
    ] {
        let cg = solver.conjugate_gradients(|v| Ok(diagonal * v), b)?;
        let gmres = solver.gmres(|v| Ok(diagonal * v), b)?;
        assert_pairs_match(&[[cg, b / diagonal], [gmres, b / diagonal]], &[]);
    }
    let x = limited.conjugate_gradients(|v| Ok(diagonal * v), b)?;
    assert_error_contains(x.value(), &["conjugate_gradients", "no convergence after 1 iterations"]);
    let x = limited.or_nan().gmres(|v| Ok(diagonal * v), b)?;
    assert_close(&x.value()?, &[f64::NAN; 20], 0.0);
    Ok(())
}

#[test]
fn true_residual_is_within_the_tolerance_in_f32() -> Result<()> {
    // Over hundreds of iterations, the residual by recurrence drifts from the true one.
    let g = Graph::new();
    let diagonal = (g.arange(F32, 40) / 39.0 * -9.0).exp();
    let b = (g.arange(F32, 40) + 1.0).sin();
    let solver = LinearSolver::new().tolerance(3e-7).restart(40).max_iterations(4000);
    let multiply = |v| Ok(diagonal * v);
    for x in [solver.conjugate_gradients(multiply, b)?, solver.gmres(multiply, b)?] {
        let [x, diagonal, b] = [x, diagonal, b].map(|value| value.cast(F64));
        let residual = ((diagonal * x - b).norm(2.0, ..) / b.norm(2.0, ..)).value()?;
        assert!(residual.item::<f64>()? < 4e-7, "{residual}");
    }
    Ok(())
}

#[test]
fn solve_stops_at_the_rounding_error_of_an_ill_conditioned_system() -> Result<()> {
    // The second difference of a parabola is constant. The condition number is 4e3.
    let g = Graph::new();
    let index = g.arange(F32, 100);
    let multiply = |v| {
        let [is_first, is_last] = [0, 99].map(|end| index.equal(end));
        let [previous, next] = [1, -1].map(|shift| Expr::roll(v, 0, shift));
        Ok(2.0 * v - is_first.select(0.0, previous) - is_last.select(0.0, next))
    };
    let x = LinearSolver::new().conjugate_gradients(multiply, g.ones(F32, [100]) * 0.3)?;
    let expected = (index + 1.0) * (100.0 - index) * 0.15;
    assert!((x / expected - 1.0).max_abs(..).value()?.item::<f32>()? < 1e-4);
    Ok(())
}

#[test]
fn initial_guess_that_is_worse_than_zeros_is_ignored() -> Result<()> {
    let g = Graph::new();
    let (diagonal, b) = (g.arange(F64, 5) + 1.0, g.ones(F64, [5]));
    for scale in [1e30, f64::NAN] {
        let solver = LinearSolver::new().initial_guess(b * scale).max_iterations(5);
        assert_pairs_match(&[[solver.gmres(|v| Ok(diagonal * v), b)?, b / diagonal]], &[]);
    }
    Ok(())
}

#[test]
fn several_right_hand_sides_are_independent() -> Result<()> {
    let g = Graph::new();
    let scales = g.constant(&make_vector(&[1.0, 0.0, 1e-200]));
    let unscaled = g.input("b", F64, shape!["n", 3]);
    // GMRES stagnates on a cyclic shift until its last iteration.
    let x = LinearSolver::new().rhs_axis(1).gmres(|v| Ok(v.roll(0, 1)), unscaled * scales)?;
    let expected = (unscaled * scales.sign()).roll(0, -1);
    let b = make_tensor(&[1.0, 1.0, 2.0, 0.0, 1.0, 3.0, 0.0, 1.0, 4.0, 0.0, 1.0, 7.0], [4, 3]);
    assert_pairs_match(&[[x / scales.maximum(1e-200), expected]], &[("b", &b)]);
    Ok(())
}

#[test]
fn invalid_linear_systems_are_rejected() -> Result<()> {
    let g = Graph::new();
    let (b, solver) = (g.ones(F64, [3]), LinearSolver::new());
    let singular = |v| Ok(g.arange(F64, 3) * v);
    assert_error_contains(solver.conjugate_gradients(singular, b)?.value(), &["no convergence"]);
    assert_error_contains(solver.gmres(singular, b)?.value(), &["no convergence"]);
    let nonlinear = solver.gmres(|v| Ok(v + v.cube()), g.full(F64, [2], 2.0))?;
    assert_error_contains(nonlinear.value(), &["`operator` must be linear"]);
    assert_error_contains(solver.gmres(|v| Ok(v.sum(..)), b), &["`operator` must return f64(3)"]);
    assert_error_contains(solver.restart(0).gmres(Ok, b), &["`restart` must be at least 1"]);

    let off_diagonal = g.zeros(F64, [2]);
    let x = g.solve_tridiagonal([off_diagonal, g.arange(F64, 3), off_diagonal], b);
    assert_error_contains(x.value(), &["solve_tridiagonal", "singular"]);
    let x = g.solve_tridiagonal([b, b, b], b);
    assert_error_contains(x.shape(), &["`lower` must have 2 rows", "got f64(3)"]);
    Ok(())
}

#[test]
fn tridiagonal_solve_pivots_and_broadcasts() {
    let g = Graph::new();
    let off_diagonal = g.constant(&test_tensor(&[3], 0)).complex(0.5);
    let diagonals = g.stack([g.zeros(F64, [4]), g.arange(F64, 4)], 0).cast(C128);
    let b = g.constant(&test_tensor(&[4], 1)).cast(C128);
    let dense = off_diagonal.diag(-1) + diagonals.diag_embed(0) + off_diagonal.conj().diag(1);
    let x = g.solve_tridiagonal([off_diagonal, diagonals, off_diagonal.conj()], b);
    let (empty, two) = (g.zeros(F64, [0]), g.full(F64, [1], 2.0));
    let single = g.solve_tridiagonal([empty, two, empty], two.square());
    assert_pairs_match(&[[x, dense.solve(b)], [single, two]], &[]);
}
