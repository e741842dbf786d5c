//! Sparse matrices against their dense equivalents.

use tensor_core::{DType, Result, Tensor};
use tensor_ops::{ScatterMode, SparseMatrix, TensorOps};

use crate::support::{assert_close, assert_error_contains, run_random_cases, vector_tensor};

#[test]
fn sparse_constructors_and_matmul_match_dense() {
    run_random_cases(15, |case| {
        let dtype = case.choose(&[DType::F64, DType::F32, DType::I32]);
        let shape @ [height, width] = [(); 2].map(|()| case.choose(&[1, 4, 300]));
        let count = [case.choose(&[0, 7, 9000])];
        let (rows, columns) =
            (case.random_indices(&count, height)?, case.random_indices(&count, width)?);
        let values = case.random_small_integers(dtype, &count)?;
        let flat_indices = rows.cast(DType::I64)?.mul(width)?.add(columns.cast(DType::I64)?)?;
        let zeros = Tensor::zeros(dtype, [height * width])?;
        let dense = zeros.scatter(0, flat_indices, &values, ScatterMode::Add)?.reshape(shape)?;

        let a = SparseMatrix::from_triplets(shape, rows, columns, values)?;
        assert_eq!(a.to_dense()?, dense);
        assert_eq!(SparseMatrix::from_csr(shape, a.row_starts()?, a.columns(), a.values())?, a);
        assert_eq!(SparseMatrix::from_dense(dense.t())?.t()?.to_dense()?, dense);
        for dims in [&[width][..], &[width, 12], &[width, 0]] {
            let x = case.random_small_integers(dtype, dims)?;
            assert_eq!(a.matmul(&x)?, dense.matmul(&x)?);
        }
        Ok(())
    });
}

#[test]
fn conjugate_gradients_converges_or_reports_failure() -> Result<()> {
    const LEN: usize = 50;
    let second_difference =
        |index: usize| [2.0, -1.0, 0.0][(index / LEN).abs_diff(index % LEN).min(2)];
    let a = SparseMatrix::from_dense(Tensor::from_fn([LEN, LEN], second_difference)?)?;
    let b = Tensor::full(DType::F64, [LEN], 2e200)?;
    let parabola = Tensor::from_fn([LEN], |i| ((i + 1) * (LEN - i)) as f64)?;
    assert_close(&a.conjugate_gradients(&b, 1e-12, 100)?.div(1e200)?, &parabola, 1e-11);
    assert_eq!(a.conjugate_gradients(b.zeros_like()?, 1e-12, 0)?, b.zeros_like()?);
    assert_error_contains(a.conjugate_gradients(&b, 1e-12, 3), "after 3 iterations");
    let negated = SparseMatrix::from_dense(a.to_dense()?.neg()?)?;
    assert_error_contains(negated.conjugate_gradients(&b, 1e-12, 100), "not positive definite");
    Ok(())
}

#[test]
fn invalid_sparse_entries_are_reported() {
    let (indices, values) = (vector_tensor(&[0, 1, 2]), vector_tensor(&[1.0; 3]));
    let outside = SparseMatrix::from_triplets([3, 2], &indices, &indices, &values);
    assert_error_contains(outside, "entry 2 is at (2, 2), outside the shape [3, 2]");
    let csr =
        |starts: &[i32]| SparseMatrix::from_csr([2, 3], vector_tensor(starts), &indices, &values);
    assert_error_contains(csr(&[0, 9, 3]), "row 1 starts at 9, but ends at 3");
    assert_error_contains(csr(&[0, 1, 2]), "from 0 to 3, got 0 to 2");
    assert_error_contains(csr(&[0, 3]), "one element more than the 2 rows, got 2");
    assert_error_contains(
        SparseMatrix::from_triplets([3, 3], &indices, &indices, vector_tensor(&[1.0])),
        "equal length",
    );
}
