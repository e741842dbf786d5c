//! Dispatches a batch of matrices to the `f64` kernels, in parallel.

use std::sync::{Mutex, PoisonError};

use tensor_core::{DType, Error, Result, Tensor, TensorView, TensorViewMut};

use super::{jacobi, large, small};
use crate::api::CowTensor;
use crate::kernel::{LinalgOp, copy};
use crate::threads::parallel_for_each_chunk;

/// Approximate number of multiplications per task.
const MULTIPLIES_PER_TASK: usize = 1 << 14;

/// The reason why an op failed for one matrix.
pub(super) type MatrixError = &'static str;

pub(super) const NOT_CONVERGED: MatrixError = "did not converge";
pub(super) const SINGULAR: MatrixError = "is singular";
pub(super) const INDEFINITE: MatrixError = "is not positive definite";

/// Consecutive row-major matrices of one shape.
#[derive(Clone, Copy)]
pub(super) struct MatrixBatch<'a> {
    values: &'a [f64],
    pub(super) rows: usize,
    pub(super) columns: usize,
}

impl<'a> MatrixBatch<'a> {
    fn new(x: &'a TensorView) -> Result<Self> {
        let rank_error = || {
            Error::shape(
                "linalg",
                "a matrix operand must have shape [.., rows, columns]",
                &[x.shape()],
            )
        };
        let &[rows, columns] = x.shape().last_chunk().ok_or_else(rank_error)?;
        Ok(Self { values: x.as_slice()?, rows, columns })
    }

    pub(super) fn matrix_at(self, index: usize) -> &'a [f64] {
        &self.skip_matrices(index).values[..self.rows * self.columns]
    }

    fn skip_matrices(self, first: usize) -> Self {
        Self { values: &self.values[first * self.rows * self.columns..], ..self }
    }
}

/// Returns the product of `pivots`, even if a partial product overflows or underflows.
pub(super) fn multiply_pivots(pivots: impl Iterator<Item = f64> + Clone) -> f64 {
    let product: f64 = pivots.clone().product();
    if product.is_normal() {
        return product;
    }
    let sign: f64 = pivots.clone().map(f64::signum).product();
    sign * pivots.map(|pivot| pivot.abs().ln()).sum::<f64>().exp()
}

/// Writes the results of `op` to `out`. The shapes of `operands` and `out` must be valid for `op`.
///
/// # Errors
/// If a matrix is singular or not positive definite and `op` forbids that, or allocation fails.
pub fn linalg(op: LinalgOp, operands: &[TensorView], out: &mut TensorViewMut) -> Result<()> {
    run_batched(if op.has_rhs() { "solve" } else { op.name() }, op, operands, out)
}

#[inline(never)]
pub(super) fn run_batched(
    name: &'static str,
    op: LinalgOp,
    operands: &[TensorView],
    out: &mut TensorViewMut,
) -> Result<()> {
    if out.is_empty() {
        return Ok(());
    }
    let upcast = operands
        .iter()
        .map(|x| CowTensor::from_view(x).into_contiguous(DType::F64))
        .collect::<Result<Vec<_>>>()?;
    let (a, b) = (upcast[0].view(), upcast[upcast.len() - 1].view());
    let count: usize = a.shape()[..a.rank().saturating_sub(2)].iter().product();
    let (a, b, result_len) = (MatrixBatch::new(&a)?, MatrixBatch::new(&b)?, out.len() / count);
    let precision = if out.dtype() == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() };

    let is_small = op.has_branchless_form()
        && (1..=small::MAX_ROWS).contains(&a.rows)
        && b.columns <= small::MAX_ROWS;
    let uses_jacobi = matches!(op, LinalgOp::Svd | LinalgOp::Eigh)
        && [a.rows, a.columns].iter().all(|len| (1..=jacobi::MAX_SIZE).contains(len));
    let pass_count = if uses_jacobi { jacobi::TYPICAL_SWEEP_COUNT } else { 1 };
    let work = (pass_count * a.rows * a.columns * b.columns).max(1);
    let matrices_per_task = if work > MULTIPLIES_PER_TASK {
        1
    } else {
        (MULTIPLIES_PER_TASK / work).next_multiple_of(small::LANES)
    };
    let first_error = Mutex::new(None::<(usize, MatrixError)>);
    let fill = |results: &mut [f64]| {
        parallel_for_each_chunk(results, matrices_per_task * result_len, |task, results| {
            let first = task * matrices_per_task;
            let (a, b) = (a.skip_matrices(first), b.skip_matrices(first));
            let compute_with_faer = |results: &mut [f64], index: usize| {
                let operands = [a, b].map(|x| x.skip_matrices(index));
                let out = &mut results[index * result_len..][..result_len];
                large::compute_op_for_large_matrix(op, operands, precision, out)
                    .err()
                    .map(|error| (index, error))
            };
            let error = if is_small {
                small::compute_op_for_small_matrices(op, a, b, results, result_len).err()
            } else if uses_jacobi {
                let skipped = jacobi::decompose_small_matrices(op, a, results, result_len);
                skipped.into_iter().find_map(|index| compute_with_faer(results, index))
            } else {
                (0..results.len() / result_len).find_map(|index| compute_with_faer(results, index))
            };
            if let Some((matrix_index, error)) = error {
                let mut earliest = first_error.lock().unwrap_or_else(PoisonError::into_inner);
                *earliest = earliest.iter().copied().chain([(first + matrix_index, error)]).min();
            }
        });
    };
    if out.dtype() == DType::F64 && out.is_contiguous() {
        fill(out.as_slice_mut()?);
    } else {
        let mut results = Tensor::zeros(DType::F64, out.shape())?;
        fill(results.as_slice_mut()?);
        copy(&results.view(), out)?;
    }
    match first_error.into_inner().unwrap_or_else(PoisonError::into_inner) {
        Some((index, error)) => Err(Error::invalid(name, format!("matrix {index} {error}"))),
        None => Ok(()),
    }
}
