//! Batched linear algebra on the last two axes, using faer. Requires the feature `linalg`.
//!
//! Operands may have any float dtype and layout. Ops compute in `f64` and round their results to
//! the operand's dtype. An error about one matrix reports its index in the flattened batch.

pub(crate) mod batch;
mod blocked;
mod complex;
mod jacobi;
mod large;
mod small;
mod tridiagonal_qr;

use tensor_core::{DType, Error, Result, Tensor, TensorView};

use crate::api::matmul::{broadcast_batch_axes, concat_shapes};
use crate::kernel::{LinalgOp, create_with_kernel, require_supported_dtype};
use crate::{Operand, TensorOps};

// The generic public functions only call these non-generic ones. That keeps faer from being
// instantiated in the caller's crate, which may be built without optimization.

/// Computes `op` for a batch of matrices and, if it takes them, right-hand sides of the same batch.
#[inline(never)]
fn compute_linalg_op(name: &'static str, op: LinalgOp, operands: &[TensorView]) -> Result<Tensor> {
    let a = &operands[0];
    require_supported_dtype(a.dtype().is_float(), name, a.dtype())?;
    let [batch @ .., m, n] = &a.shape()[..] else {
        return Err(Error::shape(name, "`a` must have at least two axes", &[a.shape()]));
    };
    let (m, n, thin) = (*m, *n, *m.min(n));
    let result: &[usize] = match op {
        LinalgOp::Qr => &[m + n, thin],
        LinalgOp::Svd => &[m + 1 + n, thin],
        LinalgOp::Pinv => &[n, m],
        _ if m != n => {
            return Err(Error::shape(
                name,
                "`a` must be square in its last two axes",
                &[a.shape()],
            ));
        }
        LinalgOp::Det | LinalgOp::LogDet => &[],
        LinalgOp::Eigh => &[1 + n, n],
        _ => &operands[operands.len() - 1].shape()[batch.len()..],
    };
    if matches!(op, LinalgOp::Svd | LinalgOp::Eigh | LinalgOp::Pinv) && !a.all_finite()? {
        return Err(Error::invalid(
            name,
            "every element of `a` must be finite, got NaN or infinity",
        ));
    }
    create_with_kernel(a.dtype(), &concat_shapes(batch, result), |out| {
        batch::run_batched(name, op, operands, out)
    })
}

/// Solves for `b`, a vector or a batch of matrices, and broadcasts the batch axes.
#[inline(never)]
fn solve_with_broadcast_batch(
    name: &'static str,
    op: LinalgOp,
    a: &TensorView,
    b: &TensorView,
) -> Result<Tensor> {
    b.dtype().require_dtype(name, a.dtype())?;
    let rhs = if b.rank() == 1 { b.unsqueeze(1)? } else { b.view() };
    let rows = |x: &TensorView| x.rank().checked_sub(2).map(|axis| x.shape()[axis]);
    let Some(row_count) = rows(a) else {
        return Err(Error::shape(name, "`a` must have at least two axes", &[a.shape()]));
    };
    if rows(&rhs) != Some(row_count) {
        let reason = format!("`b` must have as many rows as `a` ({row_count})");
        return Err(Error::shape(name, reason, &[a.shape(), b.shape()]));
    }
    let x = compute_linalg_op(name, op, &broadcast_batch_axes(name, [a.view(), rhs])?)?;
    if b.rank() == 1 { x.index(-1, 0) } else { Ok(x) }
}

fn apply_unary_op(name: &'static str, op: LinalgOp, a: impl Operand) -> Result<Tensor> {
    compute_linalg_op(name, op, &[a.to_operand_value().into_cow().view()])
}

fn apply_solve_op(
    name: &'static str,
    op: LinalgOp,
    a: impl Operand,
    b: impl Operand,
) -> Result<Tensor> {
    solve_with_broadcast_batch(
        name,
        op,
        &a.to_operand_value().into_cow().view(),
        &b.to_operand_value().into_cow().view(),
    )
}

/// Solves `a.matmul(x) = b` for `x`. `b` is a vector or a batch of matrices; batch axes broadcast.
///
/// # Errors
/// If the dtypes or shapes of `a` and `b` mismatch, or a matrix is singular.
pub fn solve(a: impl Operand, b: impl Operand) -> Result<Tensor> {
    apply_solve_op("solve", LinalgOp::Solve, a, b)
}

/// Like [`solve`], using the lower triangle of `a`. A zero on the diagonal yields infinity or NaN.
///
/// # Errors
/// If the dtypes or shapes of `a` and `b` mismatch.
#[doc(alias("solve_triangular", "triangular_solve", "trsm"))]
pub fn solve_lower(a: impl Operand, b: impl Operand) -> Result<Tensor> {
    apply_solve_op("solve_lower", LinalgOp::SolveLower, a, b)
}

/// Like [`solve`], using the upper triangle of `a`. A zero on the diagonal yields infinity or NaN.
///
/// # Errors
/// If the dtypes or shapes of `a` and `b` mismatch.
#[doc(alias("solve_triangular", "triangular_solve", "trsm"))]
pub fn solve_upper(a: impl Operand, b: impl Operand) -> Result<Tensor> {
    apply_solve_op("solve_upper", LinalgOp::SolveUpper, a, b)
}

/// Like [`solve`], for the matrix whose [`cholesky`] factor is `l`.
///
/// # Errors
/// If the dtypes or shapes of `l` and `b` mismatch.
#[doc(alias = "cho_solve")]
pub fn cholesky_solve(l: impl Operand, b: impl Operand) -> Result<Tensor> {
    let (l, b) = (l.to_operand_value().into_cow(), b.to_operand_value().into_cow());
    let is_vector = b.view().rank() == 1;
    let rhs = if is_vector { b.view().unsqueeze(1)? } else { b.view() };
    let intermediate =
        solve_with_broadcast_batch("cholesky_solve", LinalgOp::SolveLower, &l.view(), &rhs)?;
    let x = solve_upper(l.view().transpose(-2, -1)?, intermediate)?;
    if is_vector { x.index(-1, 0) } else { Ok(x) }
}

/// Returns the matrix inverse.
///
/// # Errors
/// If `a` is not a batch of square float matrices, or a matrix is singular.
#[doc(alias = "inv")]
pub fn inverse(a: impl Operand) -> Result<Tensor> {
    let a = a.to_operand_value().into_cow();
    let a = a.view();
    let rows = a.rank().checked_sub(2).map_or(0, |axis| a.shape()[axis]);
    solve_with_broadcast_batch(
        "inverse",
        LinalgOp::Solve,
        &a,
        &Tensor::eye(a.dtype(), rows)?.view(),
    )
}

/// Returns the Moore-Penrose pseudo-inverse. Singular values up to `max(s) * max(m, n) *
/// f64::EPSILON` are treated as 0. For narrower dtypes, so are those that rounding the elements of
/// `a` to `f32` could have caused.
///
/// # Errors
/// If `a` is not a batch of finite float matrices, or the iteration does not converge.
#[doc(alias = "pinverse")]
pub fn pinv(a: impl Operand) -> Result<Tensor> {
    apply_unary_op("pinv", LinalgOp::Pinv, a)
}

/// Returns the minimum-norm least-squares solution of `a.matmul(x) = b`, using [`pinv`] of `a`.
///
/// # Errors
/// As for [`pinv`], or if the dtype or shape of `b` does not match `a`.
pub fn lstsq(a: impl Operand, b: impl Operand) -> Result<Tensor> {
    let a = a.to_operand_value().into_cow();
    let dtype = a.view().dtype();
    if !dtype.is_half() {
        return apply_unary_op("lstsq", LinalgOp::Pinv, a.view())?.matmul(b);
    }
    // The pseudo-inverse may be out of the half-precision range where the solution is not.
    let b = b.to_operand_value().coerce_to_dtype("lstsq", dtype)?.cast(DType::F32)?;
    let inverse = apply_unary_op("lstsq", LinalgOp::Pinv, a.cast(DType::F32)?.view())?;
    inverse.matmul(b.view())?.cast(dtype)
}

/// Returns the determinant.
///
/// # Errors
/// If `a` is not a batch of square float matrices.
pub fn det(a: impl Operand) -> Result<Tensor> {
    apply_unary_op("det", LinalgOp::Det, a)
}

/// Returns `ln(|det(a)|)`, even where the determinant would overflow.
///
/// # Errors
/// If `a` is not a batch of square float matrices.
#[doc(alias("slogdet", "logdet"))]
pub fn log_abs_det(a: impl Operand) -> Result<Tensor> {
    apply_unary_op("log_abs_det", LinalgOp::LogDet, a)
}

/// Returns the lower triangular `l` with `l × lᵀ = a`. Reads only the lower triangle of `a`.
///
/// # Errors
/// If `a` is not a batch of square float matrices, or a matrix is not positive definite.
pub fn cholesky(a: impl Operand) -> Result<Tensor> {
    apply_unary_op("cholesky", LinalgOp::Cholesky, a)
}

/// Returns the reduced QR decomposition `[q, r]`, with `q × r = a`. `q` has `min(m, n)` orthonormal
/// columns, and `r` is upper triangular.
///
/// # Errors
/// If `a` is not a batch of float matrices.
pub fn qr(a: impl Operand) -> Result<[Tensor; 2]> {
    let (packed, rows) = (apply_unary_op("qr", LinalgOp::Qr, &a)?, matrix_row_count(&a));
    Ok([
        packed.slice(-2, ..rows)?.to_tensor()?,
        packed.slice(-2, rows..)?.transpose(-2, -1)?.to_tensor()?,
    ])
}

/// Returns the thin SVD `[u, s, vt]`, with `u × diag(s) × vt = a`. `s` holds the `min(m, n)`
/// singular values in descending order.
///
/// # Errors
/// If `a` is not a batch of finite float matrices, or the iteration does not converge.
pub fn svd(a: impl Operand) -> Result<[Tensor; 3]> {
    let (packed, rows) = (apply_unary_op("svd", LinalgOp::Svd, &a)?, matrix_row_count(&a));
    let vt = packed.slice(-2, rows + 1..)?.transpose(-2, -1)?;
    Ok([
        packed.slice(-2, ..rows)?.to_tensor()?,
        packed.index(-2, rows)?.to_tensor()?,
        vt.to_tensor()?,
    ])
}

/// Returns the eigenvalues of symmetric matrices in ascending order, and their eigenvectors as
/// columns. Reads only the lower triangle of `a`.
///
/// # Errors
/// If `a` is not a batch of finite square float matrices, or the iteration does not converge.
pub fn eigh(a: impl Operand) -> Result<[Tensor; 2]> {
    let packed = apply_unary_op("eigh", LinalgOp::Eigh, a)?;
    Ok([packed.index(-2, 0)?.to_tensor()?, packed.slice(-2, 1..)?.to_tensor()?])
}

/// Returns the size of the second-to-last axis. `a` must have at least two axes.
fn matrix_row_count(a: impl Operand) -> usize {
    let a = a.to_operand_value().into_cow();
    a.view().shape()[a.view().rank() - 2]
}
