//! Linear algebra on large, invalid and degenerate matrices.

use tensor_graph::Result;
use tensor_graph::prelude::*;
use tensor_graph::tensor_ops::linalg;

use crate::support::{
    assert_close, assert_close_in_all_modes, assert_error_contains, assert_relative_close,
    make_tensor, make_vector, run_and_cross_check, run_in_all_modes, test_tensor, to_f64_vec,
};

#[test]
fn values_and_gradients_share_one_lu_factorization() -> Result<()> {
    let g = Graph::new();
    let (a, b) = (g.input("a", F64, [2, 13, 13]), g.input("b", F64, [2, 13, 130]));
    let loss = a.solve(b).sin().sum(..) + (a.log_abs_det() * a.t().det().atan()).sum(..);
    let outputs = [vec![loss], loss.grads([a, b])?].concat();
    let matrices = test_tensor(&[2, 13, 13], 0).mul(0.2)?.add(Tensor::eye(F64, 13)?.flip(0)?)?;
    run_and_cross_check(&outputs, &[("a", &matrices), ("b", &test_tensor(&[2, 13, 130], 1))]);

    let program = g.program(outputs).compile()?;
    let plan = program.plan(&[])?.to_string();
    assert_eq!(plan.matches("lu(").count(), 1, "{plan}");
    let inputs = [("a", &matrices.zeros_like()?), ("b", &test_tensor(&[2, 13, 130], 1))];
    assert_error_contains(program.runner().run(&Params::new(), inputs), &["matrix 0 is singular"]);
    Ok(())
}

#[test]
fn invalid_matrix_yields_nan_without_affecting_batch() -> Result<()> {
    let g = Graph::new();
    let a = g.input("a", F64, [3, 2, 2]);
    let (x, l) = (a.solve_or_nan(g.ones(F64, [2])), a.cholesky_or_nan());
    let [x_gradient, l_gradient] = [x, l].map(|y| y.is_nan().select(0.0, y).sum(..).grad(a));
    let nan = f64::NAN;
    let batch =
        make_tensor(&[1.0, 1.0, 1.0, 1.0, 4.0, 0.0, 0.0, 1.0, nan, 0.0, 0.0, 1.0], [3, 2, 2]);
    let actual =
        run_and_cross_check(&[x, l, x_gradient? + l_gradient?, a.eigh()[0]], &[("a", &batch)]);
    assert_close(&actual[0], &[nan, nan, 0.25, 1.0, nan, nan], 1e-15);
    assert_close(&actual[1].index(2, 0)?, &[nan, nan, 2.0, 0.0, nan, nan], 1e-15);
    assert_close(&actual[2].index(1, 1)?.index(1, 1)?, &[0.0, -0.5, 0.0], 1e-15);
    assert_close(&actual[3], &[0.0, 2.0, 1.0, 4.0, nan, nan], 1e-14);
    Ok(())
}

#[test]
fn gradients_are_correct_at_repeated_eigenvalues() -> Result<()> {
    let g = Graph::new();
    let (a, eye) = (g.input("a", F64, [2, 2]), Tensor::eye(F64, 2)?);
    let losses = [a.eigh()[0].square(), a.svd()[1], a.pinv(), (a - g.constant(&eye)).det()];
    let actual = run_and_cross_check(&losses.map(|y| y.sum(..).grad(a).unwrap()), &[("a", &eye)]);
    let expected = [[2.0, 0.0, 0.0, 2.0], [1.0, 0.0, 0.0, 1.0], [-1.0; 4], [0.0; 4]];
    actual
        .iter()
        .zip(expected)
        .for_each(|(actual, expected)| assert_close(actual, &expected, 1e-14));
    Ok(())
}

#[test]
fn small_systems_in_scan_match_interpreter() -> Result<()> {
    let g = Graph::new();
    let a = g.input("a", F64, [4, 4]);
    let (last, _) = g.scan([g.ones(F64, [4])]).length(200).run(|x, _| {
        let m = a + x[0].outer(x[0]) + 4.0 * g.eye(F64, 4);
        ([m.cholesky().cholesky_solve(x[0].cos()) + 0.001 * m.flip(0).roll(0, 1).det()], [])
    })?;
    run_and_cross_check(&[last[0], last[0].sum(..).grad(a)?], &[("a", &test_tensor(&[4, 4], 0))]);
    Ok(())
}

#[test]
fn expm_of_skew_symmetric_matrix_is_rotation() -> Result<()> {
    let angles = [0.0, 1e-3, 100.0, f64::INFINITY];
    let generators = make_vector(&angles)
        .reshape([4, 1, 1])?
        .mul(make_tensor(&[0.0, -1.0, 1.0, 0.0], [2, 2]))?;
    let expected = angles.map(|t| [t.cos(), -t.sin(), t.sin(), t.cos()]);
    assert_close(&generators.expm()?, expected.as_flattened(), 1e-13);
    let phase = Tensor::full(C128, [1, 1], c128::new(0.0, 3.0))?;
    assert!(phase.expm()?.all_close(&phase.exp()?, 1e-14, 0.0));
    Ok(())
}

#[test]
fn expm_keeps_small_elements_beside_huge_ones() -> Result<()> {
    let (e, sinh) = (1_f64.exp(), 1_f64.sinh());
    for (dtype, tolerance) in [(F32, 1e-6), (F64, 1e-12)] {
        for (matrix, expected) in [
            ([1.0, 1e8, 0.0, -1.0], [e, 1e8 * sinh, 0.0, e.recip()]),
            ([1.0, 0.0, 1e30, -1.0], [e, 0.0, 1e30 * sinh, e.recip()]),
            ([-1e10, 0.0, 0.0, 1.0], [0.0, 0.0, 0.0, e]),
            ([-50.0, 0.0, 0.0, -1.0], [(-50_f64).exp(), 0.0, 0.0, e.recip()]),
        ] {
            let a = make_tensor(&matrix, [2, 2]).cast(dtype)?;
            assert_relative_close(&a.expm()?, &expected, tolerance);
            assert_close_in_all_modes(&[&a], |x| Ok(vec![x[0].expm()]), &[&expected], tolerance);
        }
    }
    Ok(())
}

#[test]
fn det_neither_cancels_nor_overflows() -> Result<()> {
    let offset_identity = |offset: f64| Tensor::eye(F64, 3)?.mul(3)?.add(offset);
    let graded = |size: usize| {
        let diagonal = Tensor::from_fn([size], |i| if i < size / 2 { 1e200 } else { 1e-200 })?;
        Tensor::eye(F64, size)?.mul(diagonal)
    };
    for (a, expected) in [
        (offset_identity(3e4)?.cast(F32)?, 810_027.0),
        (offset_identity(1e9)?, 27e9 + 27.0),
        (make_tensor(&[2e19, 1.9e19, 1.9e19, 2e19], [2, 2]).cast(F32)?, 3.9e37),
        (graded(4)?, 1.0),
        (graded(14)?, 1.0),
    ] {
        assert_relative_close(&linalg::det(&a)?, &[expected], 1e-5);
        assert_close_in_all_modes(&[&a], |x| Ok(vec![x[0].det()]), &[&[expected]], 1e-5);
    }
    assert_close_in_all_modes(
        &[&offset_identity(3e4)?.cast(F32)?],
        |x| Ok(vec![x[0].det().grad(x[0])?.index(0, 0)]),
        &[&[180_009.0, -90_000.0, -90_000.0]],
        1e-6,
    );
    Ok(())
}

#[test]
fn lstsq_keeps_columns_of_small_magnitude() -> Result<()> {
    for spacing in [1.0, 4096.0] {
        let a =
            Tensor::from_fn(
                [10_000, 2],
                |i| if i % 2 == 0 { 1.0 } else { (i / 2) as f32 * spacing },
            )?;
        let b = Tensor::from_fn([10_000], |i| 500.0 + 2.0 * i as f32)?;
        let expected = [500.0, 2.0 / f64::from(spacing)];
        assert_relative_close(&linalg::lstsq(&a, &b)?, &expected, 1e-4);
        assert_close_in_all_modes(&[&a, &b], |x| Ok(vec![x[0].lstsq(x[1])]), &[&expected], 1e-4);
    }
    // The pseudo-inverse exceeds the range of f16.
    let a = make_tensor(&[1e-5], [1, 1]).cast(F16)?;
    assert_relative_close(&linalg::lstsq(&a, &a)?, &[1.0], 0.0);
    assert_close_in_all_modes(&[&a], |x| Ok(vec![x[0].lstsq(x[0])]), &[&[1.0]], 0.0);
    Ok(())
}

#[test]
fn pinv_ignores_rank_that_is_due_to_rounding() -> Result<()> {
    for [m, rank, n] in [[2, 1, 2], [40, 3, 7], [6, 2, 50]] {
        let (left, right) = (test_tensor(&[m, rank], 0), test_tensor(&[rank, n], 1));
        let expected = linalg::pinv(&right)?.matmul(linalg::pinv(&left)?)?;
        let actual = linalg::pinv(left.cast(F32)?.matmul(right.cast(F32)?)?)?;
        assert_close(&actual, &to_f64_vec(&expected), 1e-4);
    }
    Ok(())
}

#[test]
fn polar_factor_is_differentiable_at_repeated_singular_values() -> Result<()> {
    for angle in [0.0_f64, 0.7] {
        let (sin, cos) = angle.sin_cos();
        let rotation = make_tensor(&[cos, -sin, sin, cos], [2, 2]);
        for actual in run_in_all_modes(&[&rotation], |x| {
            let [u, _, vt] = x[0].svd();
            Ok(vec![u.matmul(vt).index(0, 0).index(0, 1).grad(x[0])?])
        })? {
            // The element is `-sin(atan2(a₁₀ - a₀₁, a₀₀ + a₁₁))`.
            assert_close(&actual[0], &[sin, cos, -cos, sin].map(|x| 0.5 * cos * x), 1e-12);
        }
    }
    Ok(())
}

#[test]
fn indeterminate_derivatives_at_repeated_values_are_nan() -> Result<()> {
    let (identity, direction) = (Tensor::eye(F64, 2)?, make_tensor(&[0.0, 1.0, 1.0, 0.0], [2, 2]));
    let rank_one = make_tensor(&[1.0, 0.0, 0.0, 0.0, 0.0, 0.0], [3, 2]);
    for actual in run_in_all_modes(&[&identity, &direction, &rank_one], |x| {
        let (a, [u, s, vt], [w, v]) = (x[0], x[0].svd(), x[0].eigh());
        let ([tall_u, tall_s, tall_vt], [svd_sum, eigh_sum]) =
            (x[2].svd(), [s, w].map(|values| values.square().sum(..)));
        let (by_svd, by_eigh) = ((u * s).matmul(vt), (v * w).matmul(v.t()));
        Ok(vec![
            svd_sum.hvp(a, x[1])?,
            svd_sum.hessian(a)?,
            eigh_sum.hvp(a, x[1])?,
            (by_svd * x[1]).sum(..).grad(a)?,
            (by_eigh * x[1]).sum(..).grad(a)?,
            a.graph().jvp([by_svd], [a], [x[1]])?[0],
            (tall_u * tall_s).matmul(tall_vt).sum(..).grad(x[2])?,
        ])
    })? {
        for derivative in actual {
            assert!(to_f64_vec(&derivative).iter().any(|x| x.is_nan()), "{derivative}");
        }
    }
    Ok(())
}

#[test]
fn repeated_values_do_not_affect_derivatives_of_other_vectors() -> Result<()> {
    let a = Tensor::eye(F64, 3)?.mul(make_vector(&[2.0, 0.0, 0.0]))?;
    for actual in run_in_all_modes(&[&a], |x| {
        let ([u, s, vt], [w, v]) = (x[0].svd(), x[0].eigh());
        let by_svd = u.index(1, 0).outer(vt.index(0, 0)) * s.index(0, 0);
        let by_eigh = v.index(1, 2).outer(v.index(1, 2)) * w.index(0, 2);
        [by_svd, by_eigh].iter().map(|y| y.sum(..).grad(x[0])).collect()
    })? {
        // To first order, the best rank-1 approximation keeps the first row and column.
        for gradient in actual {
            assert_close(&gradient, &[1.0, 1.0, 1.0, 1.0, 0.0, 0.0, 1.0, 0.0, 0.0], 1e-14);
        }
    }
    Ok(())
}
