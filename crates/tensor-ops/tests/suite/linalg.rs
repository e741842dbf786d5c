//! Solvers and decompositions, checked by the identities that define them.

use tensor_core::{DType, Result, Tensor};
use tensor_ops::{TensorOps, linalg};

use crate::support::{
    assert_close, assert_error_contains, build_reference, run_random_cases, to_f64_vec,
    vector_tensor, with_thread_count,
};

fn identity_batch(dtype: DType, batch: usize, size: usize) -> Tensor {
    build_reference(dtype, &[batch, size, size], |index| (index[1] == index[2]).into())
}

fn gram_matrix(x: &Tensor) -> Result<Tensor> {
    x.transpose(-1, -2)?.matmul(x)
}

#[test]
fn decompositions_satisfy_defining_identities() {
    run_random_cases(16, |case| {
        let (dtype, tolerance) = case.choose(&[(DType::F64, 1e-10), (DType::F32, 1e-3)]);
        let [m, n] = [(); 2].map(|()| case.choose(&[0, 1, 2, 3, 5, 8, 9, 14]));
        let batch = case.choose(&[0, 1, 3, 11]);
        let x = case.random_tensor(dtype, &[batch, m, n], |case| case.0.normal())?;
        let thin = identity_batch(dtype, batch, m.min(n));

        let [q, r] = linalg::qr(&x)?;
        assert_close(&q.matmul(&r)?, &x, tolerance);
        assert_close(&gram_matrix(&q)?, &thin, tolerance);
        assert!(to_f64_vec(&r.diagonal(-1)?).iter().all(|&below| below == 0.0));

        let [u, s, vt] = linalg::svd(&x)?;
        assert_close(&u.mul(s.unsqueeze(1)?)?.matmul(&vt)?, &x, tolerance);
        assert_close(&gram_matrix(&u)?, &thin, tolerance);
        assert_eq!(s, s.sort_descending(-1)?);

        let identity = identity_batch(dtype, batch, n);
        let a = gram_matrix(&x)?.add(&identity)?;
        let l = linalg::cholesky(&a)?;
        assert_close(&gram_matrix(&l.transpose(1, 2)?)?, &a, tolerance);
        assert_close(&l.matmul(linalg::inverse(&l)?)?, &identity, tolerance);
        let b = case.random_small_integers(dtype, &[n, 2])?;
        assert_close(
            &l.matmul(linalg::solve(&l, &b)?)?,
            &b.broadcast_to([batch, n, 2])?,
            tolerance,
        );
        let x_lower = linalg::solve_lower(
            l.add(l.transpose(1, 2)?.mul(identity.equal(0)?.cast(dtype)?)?)?,
            &b,
        )?;
        assert_close(&x_lower, &linalg::solve(&l, &b)?, tolerance);
        assert_close(
            &a.matmul(linalg::cholesky_solve(&l, &b)?)?,
            &b.broadcast_to([batch, n, 2])?,
            tolerance,
        );
        assert_close(&x.matmul(linalg::pinv(&x)?)?.matmul(&x)?, &x, tolerance);

        let [values, vectors] = linalg::eigh(&a)?;
        assert_close(&a.matmul(&vectors)?, &vectors.mul(values.unsqueeze(1)?)?, tolerance);
        assert_close(&gram_matrix(&vectors)?, &identity, tolerance);
        assert_eq!(values, values.sort(-1)?);
        assert_close(&linalg::det(&a)?, &values.prod(-1)?, tolerance);
        assert_close(&linalg::log_abs_det(&a)?, &values.log()?.sum(-1)?, tolerance);
        Ok(())
    });
}

#[test]
fn linalg_handles_negative_det_vectors_and_singular_matrices() -> Result<()> {
    let pair = Tensor::from_vec(vec![1.0, 2.0, 3.0, 4.0, 1.0, 2.0, 2.0, 4.0], [2, 2, 2])?;
    assert_close(&linalg::det(&pair)?, &vector_tensor(&[-2.0, 0.0]), 1e-14);
    assert_close(
        &linalg::log_abs_det(&pair)?,
        &vector_tensor(&[2_f64.ln(), f64::NEG_INFINITY]),
        1e-14,
    );
    assert_close(
        &linalg::solve(pair.index(0, 0)?, vector_tensor(&[5.0, 11.0]))?,
        &vector_tensor(&[1.0, 2.0]),
        1e-14,
    );
    assert_error_contains(linalg::inverse(&pair), "inverse: matrix 1 is singular");
    assert_error_contains(linalg::cholesky(&pair), "matrix 0 is not positive definite");
    assert_error_contains(linalg::svd(pair.div(0)?), "must be finite");
    assert_error_contains(linalg::det(pair.narrow(2, 0, 1)?), "`a` must be square");
    Ok(())
}

#[test]
fn spectral_decompositions_handle_degenerate_and_scaled_matrices() {
    run_random_cases(24, |case| {
        let size = case.choose(&[2, 3, 4, 8, 9, 21]);
        let rank = case.choose(&[0, 1, size - 1, size]);
        let factor = case.random_small_integers(DType::F64, &[3, rank, size])?;
        let identity = identity_batch(DType::F64, 3, size);
        let grading = Tensor::from_fn([size], |row| 1e-9_f64.powi(row as i32))?;
        let a = match case.random_below(3) {
            0 => gram_matrix(&factor)?,
            1 => gram_matrix(&factor)?.sub(&identity)?,
            _ => gram_matrix(&factor.mul(grading)?)?,
        };
        let (scale, tolerance) = (case.choose(&[1.0, 1.0, 1e-200, 1e200]), 1e-11);

        let [values, vectors] = linalg::eigh(a.mul(scale)?)?;
        let scaled_vectors = vectors.mul(values.div(scale)?.unsqueeze(1)?)?;
        assert_close(&scaled_vectors.matmul(vectors.transpose(1, 2)?)?, &a, tolerance);
        assert_close(&gram_matrix(&vectors)?, &identity, 1e-13);
        assert_eq!(values, values.sort(-1)?);
        // A matrix has the same result in any batch.
        assert_eq!(linalg::eigh(a.index(0, 1)?.mul(scale)?)?[1], vectors.index(0, 1)?);

        let [u, s, vt] = linalg::svd(a.mul(scale)?)?;
        assert_close(&u.mul(s.div(scale)?.unsqueeze(1)?)?.matmul(&vt)?, &a, tolerance);
        assert_close(&gram_matrix(&u)?, &identity, 1e-13);
        assert_close(&gram_matrix(&vt)?, &identity, 1e-13);
        Ok(())
    });
}

#[test]
fn blocked_qr_is_correct_at_any_thread_count_and_rank() -> Result<()> {
    for [rows, columns] in [[230, 200], [100, 210]] {
        // Some columns are zero, and some repeat the one before.
        let x = Tensor::from_fn([rows, columns], |index| match index % columns % 50 {
            7 => 0.0,
            remainder => (0.7 * (index - usize::from(remainder == 20)).pow(2) as f64).sin(),
        })?;
        let [serial, parallel] = [1, 3].map(|count| with_thread_count(count, || linalg::qr(&x)));
        let [q, r] = serial?;
        assert_close(&q.matmul(&r)?, &x, 1e-12);
        assert_close(&gram_matrix(&q)?, &Tensor::eye(DType::F64, rows.min(columns))?, 1e-12);
        let mut elements = to_f64_vec(&r).into_iter().enumerate();
        assert!(elements.all(|(index, x)| index % columns >= index / columns || x == 0.0));
        assert_eq!([q, r], parallel?);
    }
    Ok(())
}

#[test]
fn blocked_factorizations_are_correct_at_any_thread_count() -> Result<()> {
    // Two full blocks and a partial one.
    let size = 200;
    let x = Tensor::from_fn([size, size], |index| (0.7 * (index * index) as f64).sin())?;
    let b = x.narrow(1, 0, 2)?.cos()?;
    let a = gram_matrix(&x)?.add(Tensor::eye(DType::F64, size)?)?;
    let factorize = || Ok([linalg::cholesky(&a)?, linalg::solve(&x, &b)?]);
    let [serial, parallel]: [Result<_>; 2] =
        [1, 3].map(|count| with_thread_count(count, factorize));
    let [lower, solution] = serial?;
    assert_close(&gram_matrix(&lower.transpose(0, 1)?)?, &a, 1e-11);
    assert!(to_f64_vec(&lower.diagonal(1)?).iter().all(|&above| above == 0.0));
    assert_close(&x.matmul(&solution)?, &b, 1e-9);
    assert_eq!([lower, solution], parallel?);

    let is_kept = Tensor::from_fn([size], |column| f64::from(column != 150))?;
    assert_error_contains(linalg::solve(x.mul(&is_kept)?, &b), "is singular");
    assert_error_contains(linalg::cholesky(a.mul(&is_kept)?), "is not positive definite");
    Ok(())
}
