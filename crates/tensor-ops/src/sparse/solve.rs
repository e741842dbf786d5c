//! The preconditioned conjugate gradient solver.

use tensor_core::{DType, Error, Result, Tensor, TensorView, TensorViewMut};

use super::SparseMatrix;
use crate::kernel::{copy, require_supported_dtype};
use crate::threads::parallel_for_each_chunk;
use crate::{Operand, TensorOps};

const OP_NAME: &str = "conjugate_gradients";
const ENTRIES_PER_TASK: usize = 1 << 13;

impl SparseMatrix {
    /// Solves `self × x = b` for a symmetric positive definite matrix, until the residual norm is at
    /// most `tolerance` times the norm of `b`. Computes in `f64` with a Jacobi (diagonal)
    /// preconditioner.
    ///
    /// # Errors
    /// If the dtypes or shapes mismatch, the matrix is found not to be positive definite, or the
    /// solver does not converge within `max_iterations`.
    #[doc(alias = "cg")]
    pub fn conjugate_gradients(
        &self,
        b: impl Operand,
        tolerance: f64,
        max_iterations: usize,
    ) -> Result<Tensor> {
        self.run_conjugate_gradients(
            &b.to_operand_value().coerce_to_dtype(OP_NAME, self.values.dtype())?.view(),
            None,
            tolerance,
            max_iterations,
        )
    }

    fn run_conjugate_gradients(
        &self,
        b: &TensorView,
        initial_direction: Option<&TensorView>,
        tolerance: f64,
        max_iterations: usize,
    ) -> Result<Tensor> {
        require_supported_dtype(b.dtype().is_float(), OP_NAME, b.dtype())?;
        if self.shape[0] != self.shape[1] {
            return Err(Error::shape(OP_NAME, "the matrix must be square", &[&self.shape]));
        }
        if b.rank() != 1 || b.len() != self.shape[0] {
            let reason = format!("`b` must be a vector of length {}", self.shape[0]);
            return Err(Error::shape(OP_NAME, reason, &[b.shape()]));
        }
        let (a, reject) = (self.cast(DType::F64)?, |reason| Err(Error::invalid(OP_NAME, reason)));
        let mut inverse_diagonal = vec![1.0; b.len()];
        let (columns, values) = (a.columns.as_slice::<i64>()?, a.values.as_slice::<f64>()?);
        for ((&i, &j), &value) in a.rows.as_slice::<i64>()?.iter().zip(columns).zip(values) {
            if i == j && value > 0.0 {
                inverse_diagonal[i as usize] = value.recip();
            }
        }
        let row_starts = a.row_starts()?;
        let matrix = CsrMatrix { row_starts: row_starts.as_slice()?, columns, values };
        // Scaling `b` to unit norm prevents overflow and underflow of the squares.
        let norm: f64 = b.cast(DType::F64)?.norm(2.0, ..)?.item()?;
        if norm == 0.0 {
            return b.zeros_like();
        }
        let mut residual = b.cast(DType::F64)?.div(norm)?.to_vec::<f64>()?;
        let [mut x, mut direction, mut a_direction] = [(); 3].map(|()| vec![0.0; b.len()]);
        if let Some(initial_direction) = initial_direction {
            let initial = initial_direction.cast(DType::F64)?.to_vec::<f64>()?;
            matrix.multiply_vector(&initial, &mut a_direction);
            // The multiple with the least residual norm, which is at most that of `x = 0`.
            let alpha = dot(&a_direction, &residual) / dot(&a_direction, &a_direction);
            if alpha.is_finite() && initial.iter().all(|x| x.is_finite()) {
                add_multiple(&mut x, alpha, &initial);
                add_multiple(&mut residual, -alpha, &a_direction);
            }
        }
        let mut previous_rho = f64::INFINITY;
        for iteration in 0.. {
            // Until the matmul, `a_direction` holds the preconditioned residual.
            for (z, (r, scale)) in
                a_direction.iter_mut().zip(residual.iter().zip(&inverse_diagonal))
            {
                *z = r * scale;
            }
            let (residual_norm_squared, rho) =
                (dot(&residual, &residual), dot(&residual, &a_direction));
            if residual_norm_squared <= tolerance * tolerance {
                break;
            } else if iteration == max_iterations {
                return reject(format!(
                    "the relative residual is {:.1e} after {max_iterations} iterations, expected \
                     at most {tolerance:.1e}",
                    f64::sqrt(residual_norm_squared)
                ));
            }
            let beta = rho / std::mem::replace(&mut previous_rho, rho);
            direction.iter_mut().zip(&a_direction).for_each(|(d, z)| *d = z + beta * *d);
            matrix.multiply_vector(&direction, &mut a_direction);
            let curvature = dot(&direction, &a_direction);
            if !(curvature > 0.0 && curvature.is_finite()) {
                return reject(format!(
                    "the matrix is not positive definite, or a value is not finite: the curvature \
                     along a search direction is {curvature:e}, expected a positive number"
                ));
            }
            let alpha = rho / curvature;
            add_multiple(&mut x, alpha, &direction);
            add_multiple(&mut residual, -alpha, &a_direction);
        }
        Tensor::from_vec(x, b.shape())?.mul(norm)?.cast(b.dtype())
    }
}

/// A matrix whose row boundaries are found once for all iterations.
struct CsrMatrix<'a> {
    row_starts: &'a [i64],
    columns: &'a [i64],
    values: &'a [f64],
}

impl CsrMatrix<'_> {
    fn multiply_vector(&self, x: &[f64], out: &mut [f64]) {
        let rows_per_task = out.len().div_ceil((self.values.len() / ENTRIES_PER_TASK).max(1));
        parallel_for_each_chunk(out, rows_per_task, |task, out| {
            let row_bounds = self.row_starts[task * rows_per_task..].array_windows();
            for (sum, &[start, end]) in out.iter_mut().zip(row_bounds) {
                let entries = start as usize..end as usize;
                let entries = self.columns[entries.clone()].iter().zip(&self.values[entries]);
                *sum = entries.map(|(&column, value)| value * x[column as usize]).sum();
            }
        });
    }
}

/// Computes the inner product with eight partial sums, which the compiler vectorizes.
fn dot(a: &[f64], b: &[f64]) -> f64 {
    let ((a_chunks, a_rest), (b_chunks, b_rest)) = (a.as_chunks::<8>(), b.as_chunks::<8>());
    let sums = (a_chunks.iter().zip(b_chunks))
        .fold([0.0; 8], |sums, (a, b)| std::array::from_fn(|lane| sums[lane] + a[lane] * b[lane]));
    a_rest.iter().zip(b_rest).map(|(a, b)| a * b).chain(sums).sum()
}

fn add_multiple(sums: &mut [f64], factor: f64, terms: &[f64]) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += factor * term);
}

/// Writes the result of [`SparseMatrix::conjugate_gradients`] for a matrix in COO form to `out`.
/// The iteration starts at the best multiple of `initial_direction`, which has the shape of `b`.
///
/// # Errors
/// As for that method, or if an index is out of range.
pub fn conjugate_gradients(
    [rows, columns, values]: [&TensorView; 3],
    b: &TensorView,
    initial_direction: Option<&TensorView>,
    tolerance: f64,
    max_iterations: usize,
    out: &mut TensorViewMut,
) -> Result<()> {
    let a = SparseMatrix::from_triplets([b.len(); 2], rows, columns, values)?;
    copy(&a.run_conjugate_gradients(b, initial_direction, tolerance, max_iterations)?.view(), out)
}
