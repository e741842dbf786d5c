//! Tridiagonal systems, by Gaussian elimination with partial pivoting.

use tensor_core::DType::I64;

use super::check_success;
use crate::error::ensure;
use crate::ir::ValueCheck;
use crate::{Dims, Expr, Graph, Padding, Result};

impl Graph {
    /// Solves a tridiagonal system in linear time, with partial pivoting. It requires the feature
    /// `solvers`.
    ///
    /// `diagonal` has the shape `[.., n]`, and `lower` and `upper` have `[.., n - 1]`. `b` is a
    /// vector `[n]` or matrices `[.., n, k]`, and leading axes broadcast. All are real or all are
    /// complex. A singular matrix fails the run.
    ///
    /// ```
    /// use tensor_graph::prelude::*;
    ///
    /// let g = Graph::new();
    /// let (diagonal, off_diagonal) = (g.full(F64, [3], 2.0), g.full(F64, [2], -1.0));
    /// let x = g.solve_tridiagonal([off_diagonal, diagonal, off_diagonal], g.ones(F64, [3]));
    /// assert!(x.value()?.all_close(&Tensor::from_vec(vec![1.5, 2.0, 1.5], [3])?, 1e-14, 0.0));
    /// # Ok::<(), tensor_graph::Error>(())
    /// ```
    #[track_caller]
    #[doc(alias = "tridiagonal_solve", alias = "gtsv")]
    pub fn solve_tridiagonal<'g>(
        &'g self,
        [lower, diagonal, upper]: [Expr<'g>; 3],
        b: Expr<'g>,
    ) -> Expr<'g> {
        self.define("solve_tridiagonal", || {
            let (ty, size) = (diagonal.ty()?, diagonal.dim(-1));
            ensure!(
                ty.dtype.real().is_float() && !ty.shape.is_empty() && size.fixed() != Some(0),
                "`diagonal` must be non-empty vectors of floats or complex numbers, got {ty}"
            );
            let rhs = if b.rank()? == 1 { b.unsqueeze(1) } else { b };
            let operands = [("lower", lower, -1, size - 1), ("upper", upper, -1, size - 1)];
            for (name, x, axis, len) in operands.into_iter().chain([("b", rhs, -2, size)]) {
                ensure!(
                    x.dtype()? == ty.dtype && x.dim(axis) == len,
                    "`{name}` must have {len} rows of {} to match `diagonal`, {ty}, got {}",
                    ty.dtype,
                    if axis == -1 { x } else { b }.ty()?
                );
            }
            let columns = [lower, diagonal, upper].map(|x| x.upcast_half().unsqueeze(-1));
            let x = solve_columns(columns, rhs.upcast_half())?.cast(ty.dtype);
            Ok(if b.rank()? == 1 { x.squeeze(-1) } else { x })
        })
    }
}

/// Solves for `b`, given the three diagonals as columns.
fn solve_columns<'g>(diagonals: [Expr<'g>; 3], b: Expr<'g>) -> Result<Expr<'g>> {
    let (g, size) = (b.graph, b.dim(-2));
    let get_row_shape =
        |x: Expr<'g>| Ok::<Dims, crate::Error>(x.shape()?.with_dim(x.rank()? - 2, 1));
    let mut row_shape = get_row_shape(diagonals[1])?;
    for x in diagonals {
        row_shape = row_shape.broadcast(&get_row_shape(x)?)?;
    }
    let solution_row_shape = row_shape.broadcast(&get_row_shape(b)?)?;
    // Returns the first row, and a sequence of the others that is padded with zeros to `size` rows.
    let split_rows = |x: Expr<'g>, row_shape: &Dims| {
        let rows = x.broadcast_to(row_shape.with_dim(row_shape.len() - 2, x.dim(-2)));
        let rows = rows.move_axis(-2, 0).pad(0, 0, size + 1 - x.dim(-2), Padding::Constant(0.0));
        (rows.index(0, 0), rows.narrow(0, 1, size), rows.narrow(0, 0, size))
    };
    let [(_, _, lower), (first_diagonal, diagonal, _), (first_upper, upper, _)] =
        diagonals.map(|x| split_rows(x, &row_shape));
    let (first_b, later_b, _) = split_rows(b, &solution_row_shape);

    // The factorization is a loop of its own, so that it is hoisted if only `b` changes.
    let factorization = g.scan_typed([first_diagonal, first_upper]).over([lower, diagonal, upper]);
    let (_, (swaps, factors, pivot_rows)) = factorization.run(|[diagonal, upper], next_row| {
        let (row, swaps) =
            ([diagonal, upper, upper.zeros_like()], next_row[0].abs().greater(diagonal.abs()));
        let pivot_row = [0, 1, 2].map(|i| swaps.select(next_row[i], row[i]));
        let other_row = [0, 1, 2].map(|i| swaps.select(row[i], next_row[i]));
        let factor = other_row[0] / pivot_row[0];
        Ok(([1, 2].map(|i| other_row[i] - factor * pivot_row[i]), (swaps, factor, pivot_row)))
    })?;
    let elimination = g.scan_typed(first_b).over((swaps, factors, later_b));
    let (_, reduced_b) = elimination.run(|b, (swaps, factor, next_b)| {
        let (pivot_b, other_b) = (swaps.select(next_b, b), swaps.select(b, next_b));
        Ok((other_b - factor * pivot_b, pivot_b))
    })?;

    let [pivots, first_superdiagonal, second_superdiagonal] = pivot_rows;
    let is_regular = check_success(pivots.equal(0.0).any(..).cast(I64), ValueCheck::Pivots, false);
    let scales = is_regular.select(pivots.recip(), f64::NAN);
    let rows = (reduced_b, scales, first_superdiagonal, second_superdiagonal);
    let substitution = g.scan_typed([first_b.zeros_like(); 2]).over(rows).reverse(true);
    let (_, solution) = substitution.run(|[next, after_next], (b, scale, first, second)| {
        let x = (b - second * after_next - first * next) * scale;
        Ok(([x, next], x))
    })?;
    Ok(solution.move_axis(0, -2))
}
