//! Factorizations with complex operands or results, using faer.
//!
//! A complex matrix is stored as a real one: the rows of its real parts, then those of its
//! imaginary parts.

use std::f64::consts::PI;

use faer::{ColRef, Mat, MatRef, Side, c64};

use super::batch::{MatrixError, NOT_CONVERGED};
use super::large::{count_inversions, normalize_matrix};
use crate::kernel::LinalgOp;

/// Writes the result of `op` for the finite matrix `a`.
pub(super) fn compute_complex_op(
    op: LinalgOp,
    a: MatRef<f64>,
    out: &mut [f64],
) -> Result<(), MatrixError> {
    let row_count = a.nrows() / 2;
    let to_complex = |a: MatRef<f64>| {
        Mat::from_fn(row_count, a.ncols(), |i, j| c64::new(a[(i, j)], a[(row_count + i, j)]))
    };
    let to_row = |values: ColRef<c64>, scale: f64| {
        Mat::from_fn(1, values.nrows(), |_, index| values[index] * scale)
    };
    match op {
        LinalgOp::ComplexLogDet => {
            let log_det = compute_log_det(to_complex(a).as_ref());
            out.copy_from_slice(&[log_det.re, log_det.im]);
        }
        LinalgOp::ComplexEigh => {
            let (scaled, scale) = normalize_matrix(a, |row, column| column <= row % row_count);
            let eigen = to_complex(scaled.as_ref()).self_adjoint_eigen(Side::Lower);
            let eigen = eigen.or(Err(NOT_CONVERGED))?;
            write_row_blocks(&[to_row(eigen.S().column_vector(), scale).as_ref(), eigen.U()], out);
        }
        LinalgOp::ComplexSvd => {
            let (scaled, scale) = normalize_matrix(a, |_, _| true);
            let svd = to_complex(scaled.as_ref()).thin_svd().or(Err(NOT_CONVERGED))?;
            let values = to_row(svd.S().column_vector(), scale);
            write_row_blocks(&[svd.U(), values.as_ref(), svd.V()], out);
        }
        _ => {
            let eigen = if op == LinalgOp::Eig { a.eigen() } else { to_complex(a).eigen() };
            let (eigen, size) = (eigen.or(Err(NOT_CONVERGED))?, a.ncols());
            let (values, vectors) = (eigen.S().column_vector(), eigen.U());
            let mut order: Vec<_> = (0..size).collect();
            order.sort_by(|&i, &j| {
                let (a, b) = (values[i], values[j]);
                a.re.total_cmp(&b.re).then(a.im.total_cmp(&b.im))
            });
            let sorted = Mat::from_fn(1 + size, size, |i, j| match i {
                0 => values[order[j]],
                _ => vectors[(i - 1, order[j])],
            });
            write_row_blocks(&[sorted.as_ref()], out);
        }
    }
    Ok(())
}

/// Returns a logarithm of the determinant. It is `-inf + 0i` for a singular matrix.
fn compute_log_det(a: MatRef<c64>) -> c64 {
    let lu = a.partial_piv_lu();
    let pivots = || lu.U().diagonal().column_vector().iter();
    if pivots().any(|&pivot| pivot == c64::ZERO) {
        return c64::new(f64::NEG_INFINITY, 0.0);
    }
    let order = lu.P().arrays().0;
    let inversion_count: usize = (0..order.len()).map(|k| count_inversions(order, k)).sum();
    pivots().map(|pivot| pivot.ln()).sum::<c64>() + c64::new(0.0, PI * (inversion_count % 2) as f64)
}

/// Concatenates `blocks` of equal width along the row axis into `out`.
fn write_row_blocks(blocks: &[MatRef<c64>], out: &mut [f64]) {
    let (real_parts, imaginary_parts) = out.split_at_mut(out.len() / 2);
    let elements = blocks.iter().flat_map(|block| block.row_iter()).flat_map(|row| row.iter());
    for ((re, im), element) in real_parts.iter_mut().zip(imaginary_parts).zip(elements) {
        (*re, *im) = (element.re, element.im);
    }
}
