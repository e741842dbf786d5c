//! Sparse Cholesky and LU factorizations, using faer.

use std::cell::Cell;

use faer::linalg::solvers::Solve;
use faer::sparse::linalg::{LltError, LuError, solvers};
use faer::sparse::{SparseColMatRef, SymbolicSparseColMatRef};
use faer::{MatMut, Side};
use tensor_core::{DType, Error, Result, Tensor, TensorView, TensorViewMut};

use super::SparseMatrix;
use crate::kernel::{copy, require_supported_dtype};
use crate::{Operand, TensorOps};

const OP_NAME: &str = "sparse solve";
/// Mirrored entries may differ by this many machine epsilons, relative to their diagonal entries.
const SYMMETRY_TOLERANCE_EPSILONS: f64 = 1000.0;

/// The factors of a [`SparseMatrix`], for any number of solves. It requires the feature `linalg`.
///
/// ```
/// use tensor_core::Tensor;
/// use tensor_ops::SparseMatrix;
///
/// let a = SparseMatrix::from_dense(Tensor::from_vec(vec![0.0, 2.0, 4.0, 0.0], [2, 2])?)?;
/// let x = a.lu()?.solve(Tensor::from_vec(vec![2.0, 2.0], [2])?)?;
/// assert_eq!(x.to_vec::<f64>()?, [0.5, 1.0]);
/// # Ok::<(), tensor_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct SparseFactorization {
    /// The factors of the transpose, whose CSC form is the matrix's CSR form.
    factors: Factors,
    size: usize,
    dtype: DType,
}

#[derive(Clone, Debug)]
enum Factors {
    Empty,
    Cholesky(Box<solvers::Llt<usize, f64>>),
    Lu(Box<solvers::Lu<usize, f64>>),
}

impl SparseMatrix {
    /// Factorizes a symmetric positive definite matrix in `f64`, with a fill-reducing ordering.
    ///
    /// # Errors
    /// If the matrix is not square, float, finite, symmetric and positive definite.
    pub fn cholesky(&self) -> Result<SparseFactorization> {
        self.factorize(true)
    }

    /// Factorizes a square matrix in `f64`, with partial pivoting and a fill-reducing ordering.
    ///
    /// # Errors
    /// If the matrix is not square, float and finite, or if its sparsity pattern is singular.
    #[doc(alias("splu", "spsolve"))]
    pub fn lu(&self) -> Result<SparseFactorization> {
        self.factorize(false)
    }

    #[inline(never)]
    fn factorize(&self, is_positive_definite: bool) -> Result<SparseFactorization> {
        let (size, dtype) = (self.shape[0], self.values.dtype());
        require_supported_dtype(dtype.is_float(), OP_NAME, dtype)?;
        if size != self.shape[1] {
            return Err(Error::shape(OP_NAME, "the matrix must be square", &[&self.shape]));
        } else if !self.values.all_finite()? {
            return Err(Error::invalid(OP_NAME, "every entry must be finite, got NaN or infinity"));
        } else if size == 0 {
            return Ok(SparseFactorization { factors: Factors::Empty, size, dtype });
        } else if self.values.len() < size {
            return Err(create_singular_error());
        }
        let to_usize = |x: &Tensor| Ok(x.iter::<i64>()?.map(|index| index as usize).collect());
        let [starts, columns]: [Result<Vec<usize>>; 2] =
            [&self.row_starts()?, &self.columns].map(to_usize);
        let (starts, columns, values) = (starts?, columns?, self.values.cast(DType::F64)?);
        let pattern = SymbolicSparseColMatRef::new_checked(size, size, &starts, None, &columns);
        let transpose = SparseColMatRef::new(pattern, values.as_slice::<f64>()?);

        let create_size_error =
            |cause| Error::invalid(OP_NAME, format!("the factors are too large: {cause}"));
        let factors = if is_positive_definite {
            check_symmetry(transpose, dtype)?;
            let llt = transpose.sp_cholesky(Side::Lower).map_err(|error| match error {
                LltError::Numeric(_) => {
                    Error::invalid(OP_NAME, "the matrix is not positive definite")
                }
                LltError::Generic(cause) => create_size_error(cause),
            })?;
            Factors::Cholesky(Box::new(llt))
        } else {
            let lu = transpose.sp_lu().map_err(|error| match error {
                LuError::SymbolicSingular { .. } => create_singular_error(),
                LuError::Generic(cause) => create_size_error(cause),
            })?;
            Factors::Lu(Box::new(lu))
        };
        Ok(SparseFactorization { factors, size, dtype })
    }
}

fn create_singular_error() -> Error {
    Error::invalid(OP_NAME, "the matrix is singular")
}

/// Checks that the matrix with this `transpose` is symmetric, up to the rounding error of `dtype`.
fn check_symmetry(transpose: SparseColMatRef<usize, f64>, dtype: DType) -> Result<()> {
    let epsilon = if dtype == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() };
    let get_entry = |row, column| transpose.get(column, row).copied().unwrap_or(0.0);
    let scales: Vec<_> = (0..transpose.nrows()).map(|i| get_entry(i, i).abs().sqrt()).collect();
    for entry in transpose.triplet_iter() {
        let (row, column, value) = (entry.col, entry.row, *entry.val);
        let mirrored = get_entry(column, row);
        let tolerance = SYMMETRY_TOLERANCE_EPSILONS * epsilon * scales[row] * scales[column];
        if (value - mirrored).abs() > tolerance {
            let reason = format!(
                "the matrix must be symmetric, got {value} at ({row}, {column}) and {mirrored} at \
                 ({column}, {row})"
            );
            return Err(Error::invalid(OP_NAME, reason));
        }
    }
    Ok(())
}

impl SparseFactorization {
    /// Solves `a.matmul(x) = b` for `x`, where `b` is a vector or a matrix.
    ///
    /// # Errors
    /// If the dtype or shape of `b` does not match the matrix, or the matrix is singular.
    pub fn solve(&self, b: impl Operand) -> Result<Tensor> {
        self.solve_view(&b.to_operand_value().coerce_to_dtype(OP_NAME, self.dtype)?.view(), false)
    }

    /// Solves like [`solve`](Self::solve), for the transposed matrix.
    ///
    /// # Errors
    /// As for [`solve`](Self::solve).
    pub fn solve_transposed(&self, b: impl Operand) -> Result<Tensor> {
        self.solve_view(&b.to_operand_value().coerce_to_dtype(OP_NAME, self.dtype)?.view(), true)
    }

    #[inline(never)]
    fn solve_view(&self, b: &TensorView, is_transposed: bool) -> Result<Tensor> {
        if !matches!(b.rank(), 1 | 2) || b.shape()[0] != self.size {
            let reason = format!("`b` must be a vector or a matrix with {} rows", self.size);
            return Err(Error::shape(OP_NAME, reason, &[b.shape()]));
        } else if b.is_empty() {
            return b.zeros_like();
        }
        let (column_count, last_axis) = (b.len() / self.size, b.rank() - 1);
        let mut columns = b.transpose(0, last_axis)?.cast(DType::F64)?.to_vec::<f64>()?;
        let x = MatMut::from_column_major_slice_mut(&mut columns, self.size, column_count);
        match &self.factors {
            Factors::Empty => {}
            Factors::Cholesky(llt) => llt.solve_in_place(x),
            Factors::Lu(lu) if is_transposed => lu.solve_in_place(x),
            Factors::Lu(lu) => lu.solve_transpose_in_place(x),
        }
        // A zero pivot is not reported by the factorization.
        if !columns.iter().all(|x| x.is_finite()) && b.all_finite()? {
            return Err(create_singular_error());
        }
        let x = Tensor::from_vec(columns, [column_count, self.size])?;
        x.transpose(0, 1)?.copy_as(self.dtype)?.reshape(b.shape())
    }
}

/// A factorization, with the arguments of [`sparse_solve`] that determine it.
struct CachedFactorization {
    triplets: [Tensor; 3],
    is_positive_definite: bool,
    factorization: SparseFactorization,
}

thread_local! {
    /// A gradient, or the next step of a loop, usually solves with the same matrix. The size of
    /// the factors depends on the entries, so they cannot be a value of a graph.
    static LAST_FACTORIZATION: Cell<Option<CachedFactorization>> = const { Cell::new(None) };
}

/// Solves for `b` with the square matrix in COO form, or with its transpose, and writes `out`.
///
/// # Errors
/// As for [`SparseFactorization::solve`] and the factorization, or if an index is out of range.
pub fn sparse_solve(
    [rows, columns, values]: [&TensorView; 3],
    b: &TensorView,
    is_positive_definite: bool,
    is_transposed: bool,
    out: &mut TensorViewMut,
) -> Result<()> {
    let (size, triplets) =
        (b.shape()[0], [rows.to_tensor()?, columns.to_tensor()?, values.to_tensor()?]);
    let reusable = LAST_FACTORIZATION.take().filter(|last| {
        (last.factorization.size, last.is_positive_definite) == (size, is_positive_definite)
            && last.triplets == triplets
    });
    let factorization = match reusable {
        Some(last) => last.factorization,
        None => SparseMatrix::from_triplets([size; 2], rows, columns, values)?
            .factorize(is_positive_definite)?,
    };
    let x = factorization.solve_view(b, is_transposed)?;
    let cached = CachedFactorization { triplets, is_positive_definite, factorization };
    LAST_FACTORIZATION.set(Some(cached));
    copy(&x.view(), out)
}
