//! Kernels that process one matrix at a time, using faer.

use std::sync::{Mutex, PoisonError};

use faer::linalg::triangular_solve as triangular;
use faer::{Mat, MatMut, MatRef, Par, Side};

use super::batch::{MatrixBatch, MatrixError, NOT_CONVERGED, SINGULAR, multiply_pivots};
use super::blocked::{factorize_cholesky, factorize_lu_in_place, factorize_qr};
use super::complex::compute_complex_op;
use super::tridiagonal_qr::{self, decompose_symmetric};
use crate::kernel::LinalgOp;
use crate::threads::parallel_for;

/// Number of right-hand-side columns that one task solves.
const RHS_COLUMNS_PER_TASK: usize = 128;

/// Writes the result for the first matrix of `operands`. `precision` is the caller's dtype epsilon.
pub(super) fn compute_op_for_large_matrix(
    op: LinalgOp,
    operands: [MatrixBatch; 2],
    precision: f64,
    out: &mut [f64],
) -> Result<(), MatrixError> {
    let [a, b] = operands.map(|x| MatRef::from_row_major_slice(x.matrix_at(0), x.rows, x.columns));
    let requires_finite_matrix = {
        use LinalgOp::*;
        matches!(op, Svd | Eigh | Pinv | Eig | ComplexEig | ComplexEigh | ComplexSvd)
    };
    if requires_finite_matrix && !operands[0].matrix_at(0).iter().all(|x| x.is_finite()) {
        out.fill(f64::NAN);
        return Ok(());
    }
    match op {
        LinalgOp::Solve => solve_with_lu(factorize_lu(a).as_ref(), b, false, out)?,
        LinalgOp::LuSolve => solve_with_lu(a, b, false, out)?,
        LinalgOp::LuSolveTransposed => solve_with_lu(a, b, true, out)?,
        LinalgOp::SolveLower | LinalgOp::SolveUpper => {
            out.copy_from_slice(operands[1].matrix_at(0));
            solve_column_blocks_in_parallel(out, b.ncols(), &|x| match op {
                LinalgOp::SolveLower => triangular::solve_lower_triangular_in_place(a, x, Par::Seq),
                _ => triangular::solve_upper_triangular_in_place(a, x, Par::Seq),
            });
        }
        LinalgOp::Lu => concat_rows_into(&[factorize_lu(a).as_ref()], out),
        LinalgOp::Eig
        | LinalgOp::ComplexEig
        | LinalgOp::ComplexEigh
        | LinalgOp::ComplexSvd
        | LinalgOp::ComplexLogDet => compute_complex_op(op, a, out)?,
        LinalgOp::Det => out[0] = multiply_pivots(compute_signed_pivots(factorize_lu(a).as_ref())),
        LinalgOp::LogDet => {
            out[0] = compute_signed_pivots(factorize_lu(a).as_ref()).map(|x| x.abs().ln()).sum()
        }
        LinalgOp::Cholesky => factorize_cholesky(operands[0].matrix_at(0), a.nrows(), out)?,
        LinalgOp::IsDefinite => out[0] = a.llt(Side::Lower).is_ok().into(),
        LinalgOp::Qr => {
            let [q, r] = factorize_qr(a);
            concat_rows_into(&[q.as_ref(), r.transpose()], out);
        }
        LinalgOp::Eigh
            if a.nrows() <= tridiagonal_qr::MAX_SIZE
                && decompose_symmetric(operands[0].matrix_at(0), a.nrows(), out).is_some() => {}
        LinalgOp::Eigh => {
            let (scaled, scale) = normalize_matrix(a, |row, column| column <= row);
            let eigen = scaled.self_adjoint_eigen(Side::Lower).or(Err(NOT_CONVERGED))?;
            let values = eigen.S().column_vector() * faer::Scale(scale);
            concat_rows_into(&[values.transpose().as_mat(), eigen.U()], out);
        }
        LinalgOp::Svd | LinalgOp::Pinv => {
            let (scaled, scale) = normalize_matrix(a, |_, _| true);
            let svd = scaled.thin_svd().or(Err(NOT_CONVERGED))?;
            let (u, s, v) = (svd.U(), svd.S().column_vector() * faer::Scale(scale), svd.V());
            if op == LinalgOp::Svd {
                concat_rows_into(&[u, s.transpose().as_mat(), v], out);
            } else {
                let rank = estimate_rank(a, &s.iter().copied().collect::<Vec<_>>(), precision)?;
                let scaled = |i, k| if k < rank { v[(i, k)] / s[k] } else { 0.0 };
                concat_rows_into(
                    &[(Mat::from_fn(v.nrows(), v.ncols(), scaled) * u.transpose()).as_ref()],
                    out,
                );
            }
        }
    }
    Ok(())
}

/// Divides the elements that `is_used` selects by a power of two near the largest, and zeroes the
/// others. Also returns that divisor. faer squares elements, and some of its tolerances are absolute.
pub(super) fn normalize_matrix(
    a: MatRef<f64>,
    is_used: impl Fn(usize, usize) -> bool,
) -> (Mat<f64>, f64) {
    let (rows, columns) = a.shape();
    let used = Mat::from_fn(rows, columns, |i, j| if is_used(i, j) { a[(i, j)] } else { 0.0 });
    let scale = f64::from_bits(used.norm_max().to_bits() & f64::INFINITY.to_bits());
    let scale = scale.max(f64::MIN_POSITIVE);
    (Mat::from_fn(rows, columns, |i, j| used[(i, j)] / scale), scale)
}

/// Returns how many of the `singular_values` of `a` exceed both the error of the `f64` SVD and the
/// effect of a relative error of `precision` in each element.
fn estimate_rank(
    a: MatRef<f64>,
    singular_values: &[f64],
    precision: f64,
) -> Result<usize, MatrixError> {
    let count_above = |values: &[f64], cutoff| values.partition_point(|&value| value > cutoff);
    let svd_error = singular_values[0] * f64::EPSILON * a.nrows().max(a.ncols()) as f64;
    let max_rank = count_above(singular_values, svd_error);
    let min_rank = count_above(singular_values, precision * a.norm_l2());
    if min_rank >= max_rank {
        return Ok(max_rank);
    }
    // Scaling columns preserves the rank and the elements' relative errors, so a column of small
    // numbers is not mistaken for the rounding error of another.
    let tall = if a.nrows() < a.ncols() { a.transpose() } else { a };
    let norms: Vec<_> = tall.col_iter().map(|x| x.norm_l2().max(f64::MIN_POSITIVE)).collect();
    let scaled = Mat::from_fn(tall.nrows(), tall.ncols(), |i, j| tall[(i, j)] / norms[j]);
    let scaled_values = scaled.singular_values().or(Err(NOT_CONVERGED))?;
    Ok(count_above(&scaled_values, precision * scaled.norm_l2()).clamp(min_rank, max_rank))
}

/// Concatenates `blocks` of equal width along the row axis into `out`.
fn concat_rows_into(blocks: &[MatRef<f64>], mut out: &mut [f64]) {
    for block in blocks {
        let (destination, remaining) = out.split_at_mut(block.nrows() * block.ncols());
        MatMut::from_row_major_slice_mut(destination, block.nrows(), block.ncols())
            .copy_from(block);
        out = remaining;
    }
}

/// Computes the packed result of [`LinalgOp::Lu`]. Its last row is zero if a pivot is exactly 0.
fn factorize_lu(a: MatRef<f64>) -> Mat<f64> {
    let (size, mut packed) = (a.nrows(), Mat::zeros(a.nrows() + 2, a.nrows()));
    packed.as_mut().subrows_mut(0, size).copy_from(a);
    let order = factorize_lu_in_place(packed.as_mut().subrows_mut(0, size));
    for k in 0..size {
        let pivot: f64 = packed[(k, k)];
        if pivot == 0.0 {
            return factorize_singular_lu(a);
        }
        packed[(size, k)] = order[k] as f64;
        // Each inversion of the row permutation flips the determinant's sign.
        packed[(size + 1, k)] = if count_inversions(&order, k) % 2 == 1 { -pivot } else { pivot };
    }
    packed
}

/// Returns how many elements of `order` before `index` are greater than the one at `index`.
pub(super) fn count_inversions(order: &[usize], index: usize) -> usize {
    order[..index].iter().filter(|&&row| row > order[index]).count()
}

/// Computes [`factorize_lu`] of a matrix with a zero pivot, by which faer would divide.
#[cold]
fn factorize_singular_lu(a: MatRef<f64>) -> Mat<f64> {
    let size = a.nrows();
    let copy_row = |index| (index, a.row(index).iter().copied().collect());
    let mut rows: Vec<(usize, Vec<f64>)> = (0..size).map(copy_row).collect();
    for k in 0..size {
        let magnitude = |i: usize| rows[i].1[k].abs();
        let largest =
            (k..size).fold(k, |best, i| if magnitude(i) > magnitude(best) { i } else { best });
        rows.swap(k, largest);
        let (above, below) = rows.split_at_mut(k + 1);
        let pivot_row = &above[k].1;
        for (_, row) in below.iter_mut().filter(|(_, row)| row[k] != 0.0) {
            let factor = row[k] / pivot_row[k];
            row[k] = factor;
            row[k + 1..].iter_mut().zip(&pivot_row[k + 1..]).for_each(|(x, y)| *x -= factor * y);
        }
    }
    Mat::from_fn(size + 2, size, |i, k| match i.checked_sub(size) {
        None => rows[i].1[k],
        Some(0) => rows[k].0 as f64,
        _ => 0.0,
    })
}

fn compute_signed_pivots(lu: MatRef<'_, f64>) -> impl Iterator<Item = f64> + Clone {
    (0..lu.ncols()).map(move |k| lu[(lu.ncols() + 1, k)])
}

/// Solves for `b` using `lu`, the result of [`factorize_lu`].
fn solve_with_lu(
    lu: MatRef<f64>,
    b: MatRef<f64>,
    transposed: bool,
    out: &mut [f64],
) -> Result<(), MatrixError> {
    if compute_signed_pivots(lu).any(|pivot| pivot == 0.0) {
        return Err(SINGULAR);
    }
    let (size, width) = (lu.ncols(), b.ncols());
    // The permutation is clamped because a loaded program may contain arbitrary values.
    let (factors, order) = (lu.subrows(0, size), |k| (lu[(size, k)] as usize).min(size - 1));
    for (k, row) in out.chunks_mut(width).enumerate() {
        let rhs = b.row(if transposed { k } else { order(k) });
        row.iter_mut().zip(rhs.iter()).for_each(|(x, &rhs)| *x = rhs);
    }
    solve_column_blocks_in_parallel(out, width, &|mut x| {
        if transposed {
            triangular::solve_lower_triangular_in_place(factors.transpose(), x.as_mut(), Par::Seq);
            triangular::solve_unit_upper_triangular_in_place(factors.transpose(), x, Par::Seq);
        } else {
            triangular::solve_unit_lower_triangular_in_place(factors, x.as_mut(), Par::Seq);
            triangular::solve_upper_triangular_in_place(factors, x, Par::Seq);
        }
    });
    if transposed {
        for (k, row) in out.to_vec().chunks(width).enumerate() {
            out[order(k) * width..][..width].copy_from_slice(row);
        }
    }
    Ok(())
}

/// Calls the in-place `solve` on column blocks of `x`, in parallel.
fn solve_column_blocks_in_parallel(
    x: &mut [f64],
    width: usize,
    solve: &(dyn Fn(MatMut<f64>) + Sync),
) {
    let height = x.len() / width;
    let remaining = Mutex::new(Some(MatMut::from_row_major_slice_mut(x, height, width)));
    parallel_for(width.div_ceil(RHS_COLUMNS_PER_TASK), |_| {
        let mut remaining = remaining.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(all) = remaining.take() else { return };
        let count = all.ncols().min(RHS_COLUMNS_PER_TASK);
        let (block, others) = all.split_at_col_mut(count);
        *remaining = Some(others);
        drop(remaining);
        solve(block);
    });
}
