//! Gaussian elimination as a scan body. It implements determinants on import, and the linear
//! algebra that ONNX does not provide on export.

use tensor_core::DType::I64;
use tensor_graph::{Expr, keep};

/// Eliminates column `current` by Gauss-Jordan with partial pivoting. `rows` is a column vector of
/// row indices. Returns the updated matrix and the signed pivot, a factor of the determinant.
pub(super) fn eliminate_column<'g>(
    matrix: Expr<'g>,
    rows: Expr<'g>,
    current: Expr<'g>,
) -> [Expr<'g>; 2] {
    let pivot_row =
        rows.greater_equal(current).select(matrix.take(-1, current).abs(), -1.0).argmax(keep(-2));
    let order = rows.equal(current).select(pivot_row, rows.equal(pivot_row).select(current, rows));
    let swapped = matrix.gather(-2, order + matrix.zeros_like().cast(I64));
    let (row, column) = (swapped.take(-2, current), swapped.take(-1, current));
    let pivot = row.take(-1, current);
    let next = rows.equal(current).select(row / pivot, swapped - column * (row / pivot));
    [next, pivot_row.equal(current).select(pivot, -pivot)]
}
