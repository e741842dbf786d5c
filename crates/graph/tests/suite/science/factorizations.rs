//! Edge cases of `lu`, `eig`, the complex factorizations and the sparse direct solvers. Their
//! values and derivatives are tested in `ops/cases.rs`.

use tensor_graph::Result;
use tensor_graph::prelude::*;

use crate::support::{
    assert_close, assert_close_in_all_modes, assert_error_contains, make_tensor, make_vector,
    test_tensor,
};

#[track_caller]
fn assert_equal_values<'g>(actual: Expr<'g>, expected: Expr<'g>) {
    let error = (actual - expected).max_abs(..).value().unwrap().item::<f64>().unwrap();
    assert!(error < 1e-11, "the values differ by {error:e}");
}

#[test]
fn lu_and_determinants_accept_singular_matrices() -> Result<()> {
    let g = Graph::new();
    let a = g.constant(&make_tensor(&[0.0, 1.0, 2.0, 0.0, 2.0, 4.0, 0.0, 5.0, 1.0], [3, 3]));
    let [p, l, u] = a.lu();
    assert_equal_values(p.matmul(l).matmul(u), a);
    for a in [a, a.complex(a)] {
        let [sign, log] = a.slogdet();
        let values = g.stack([sign.abs(), log, a.det().abs()], 0).value()?;
        assert_close(&values, &[0.0, f64::NEG_INFINITY, 0.0], 0.0);
    }
    let [sign, log] = (g.eye(F64, 3) * -1e-200).slogdet();
    assert_close(&g.stack([sign, log], 0).value()?, &[-1.0, -600.0 * 10_f64.ln()], 1e-14);
    assert_error_contains(a.slice(0, ..2).lu()[0].shape(), &["lu", "square", "(2,3)"]);
    Ok(())
}

#[test]
fn eig_satisfies_its_definition() {
    let g = Graph::new();
    let rotation = g.constant(&make_tensor(&[0.0, -1.0, 1.0, 0.0], [2, 2]));
    let large = g.constant(&test_tensor(&[20, 20], 0));
    let real = [rotation, g.eye(F64, 3), g.zeros(F64, [2, 2]), g.ones(F64, [1, 1]), large];
    for a in real.into_iter().flat_map(|a| [a, a.complex(a.t())]) {
        let [w, v] = a.eig();
        assert_equal_values(a.cast(C128).matmul(v), v * w);
        assert_equal_values(v.norm(2.0, 0), g.scalar(F64, 1.0));
    }
}

#[test]
fn repeated_complex_eigenvalues_have_gradients() {
    assert_close_in_all_modes(
        &[&make_tensor(&[2.0, 0.0, 0.0, 2.0], [2, 2])],
        |x| {
            let a = x[0].cast(C128);
            let sums = [a.eigh()[0], a.svd()[1], a.eig()[0].real(), x[0].eig()[0].real()];
            sums.into_iter().map(|values| Ok(values.square().sum(..).grad(x[0])?.sum(0))).collect()
        },
        &[&[4.0, 4.0][..]; 4],
        1e-14,
    );
}

/// Returns the matrix with the `values` at (0, 0), (0, 1), (1, 0), (1, 1) and (1, 1) again.
fn build_sparse(values: Expr<'_>) -> Sparse<'_> {
    let [rows, columns] = [[0_i64, 0, 1, 1, 1], [0, 1, 0, 1, 1]]
        .map(|indices| values.graph().constant(&Tensor::from_slice(&indices, [5]).unwrap()));
    Sparse::from_triplets([2, 2], rows, columns, values)
}

#[test]
fn sparse_cholesky_solves_and_differentiates() -> Result<()> {
    let point = [make_vector(&[4.0, 1.0, 1.0, 2.0]), make_vector(&[1.0, 2.0])];
    fn solve<'g>(x: &[Expr<'g>]) -> Expr<'g> {
        let symmetric = x[0].graph().concat([x[0].slice(0, ..2), x[0].slice(0, 1..)], 0);
        build_sparse(symmetric).solve_positive_definite(x[1])
    }
    let expected = [1.0 / 11.0, 7.0 / 11.0];
    assert_close_in_all_modes(&[&point[0], &point[1]], |x| Ok(vec![solve(x)]), &[&expected], 1e-14);
    GradientCheck::new().order(2).run(&point, solve)
}

#[test]
fn sparse_direct_solvers_reject_invalid_matrices() {
    let g = Graph::new();
    let (b, build) =
        (g.ones(F64, [2]), |values: [f64; 5]| build_sparse(g.constant(&make_vector(&values))));
    let zero_indices = g.zeros(I64, [2]);
    let empty_row = Sparse::from_triplets([2, 2], zero_indices, g.arange(I64, 2), b);
    for (x, message) in [
        (build([1.0, 2.0, 2.0, 3.0, 1.0]).solve(b), "singular"),
        (empty_row.solve(b), "singular"),
        (empty_row.t().solve(b), "singular"),
        (build([1.0, f64::NAN, 2.0, 3.0, 1.0]).solve(b), "must be finite"),
        (build([1.0, 2.0, 2.0, 0.5, 0.5]).solve_positive_definite(b), "not positive definite"),
        (empty_row.t().solve_positive_definite(b), "must be symmetric, got 1 at (1, 0) and 0"),
    ] {
        assert_error_contains(x.value(), &[message]);
    }
}

#[test]
fn sparse_lu_solves_a_grid_problem_and_its_transpose() -> Result<()> {
    let g = Graph::new();
    let (eye, shift) = (g.eye(F64, 12), g.ones(F64, [11]));
    let line = 2.0 * eye - 1.3 * shift.diag(1) - 0.7 * shift.diag(-1);
    let a = SparseMatrix::from_dense((line.kron(eye) + eye.kron(line)).value()?)?;
    let (factorization, b) = (a.lu()?, test_tensor(&[144, 3], 0));
    assert!(a.matmul(factorization.solve(&b)?)?.all_close(&b, 0.0, 1e-12));
    assert!(a.t()?.matmul(factorization.solve_transposed(&b)?)?.all_close(&b, 0.0, 1e-12));
    Ok(())
}

#[test]
fn conjugate_gradients_needs_no_iteration_for_a_multiple_of_its_guess() -> Result<()> {
    let g = Graph::new();
    let b = g.constant(&make_vector(&[1.0, 2.0])).variable();
    let a = build_sparse(g.constant(&make_vector(&[4.0, 1.0, 1.0, 1.0, 2.0])));
    let x = a.conjugate_gradients(b, 1e-12, 2);
    let gradient = g.vjp([x], [b], [3.0 * b])?[0];
    let mut adjoint_op = gradient.to_node()?.op;
    let tensor_graph::ir::Op::ConjugateGradients { max_iterations, .. } = &mut adjoint_op else {
        panic!("expected a solve, got {gradient}")
    };
    *max_iterations = 0;
    assert_equal_values(g.add_node(adjoint_op, &gradient.operands(), b.ty()?)?, 3.0 * x);
    Ok(())
}

#[test]
fn eigh_and_complex_svd_do_not_depend_on_scale() {
    // Above 128 rows, `eigh` uses divide and conquer.
    let g = Graph::new();
    let [large, small] = [140, 5].map(|size| g.constant(&test_tensor(&[size, size], 0)));
    let complex = small.complex(small.t());
    for scale in [1e-200, 1e-12, 1e9, 1e200] {
        for a in [large + large.t(), complex + complex.t().conj()] {
            let [w, v] = (a * scale).eigh();
            assert_equal_values(a.matmul(v), v * (w / scale).cast(a.dtype().unwrap()));
        }
        let [u, s, vt] = (complex * scale).svd();
        assert_equal_values((u * (s / scale).cast(C128)).matmul(vt), complex);
    }
}
