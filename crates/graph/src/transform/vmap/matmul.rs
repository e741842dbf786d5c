//! Batching rules for a matmul or solve with an unbatched matrix. Each becomes one large op.
//!
//! The batched operand has the batch on axis 0, before the axes that both operands have.

use super::batch::move_axis_or_reshape;
use crate::ir::{LinalgOp, Op};
use crate::{Expr, Result};

/// Computes `batched @ unbatched`, folding the batch into the rows.
pub(super) fn matmul_unbatched_rhs<'g>(batched: Expr<'g>, unbatched: Expr<'g>) -> Result<Expr<'g>> {
    apply_with_merged_batch(batched, unbatched.rank()? - 2, |rows| {
        rows.apply_op(Op::MatMul, &[unbatched])
    })
}

/// Computes `unbatched @ batched` in transposed form, which keeps each element's result contiguous.
pub(super) fn matmul_unbatched_lhs<'g>(unbatched: Expr<'g>, batched: Expr<'g>) -> Result<Expr<'g>> {
    let last = unbatched.rank()?;
    move_axis_or_reshape(
        matmul_unbatched_rhs(move_axis_or_reshape(batched, last, last - 1)?, unbatched.t())?,
        last,
        last - 1,
    )
}

/// Solves with the `unbatched` matrix, folding the batch into the right-hand side's columns.
pub(super) fn solve_unbatched_matrix<'g>(
    op: LinalgOp,
    unbatched: Expr<'g>,
    batched: Expr<'g>,
) -> Result<Expr<'g>> {
    let solve = |columns| unbatched.apply_op(Op::Linalg(op), &[columns]);
    apply_with_merged_batch(batched, unbatched.rank()? - 1, solve)
}

/// Merges the batch axis into `axis`, applies a `function` that preserves it, and splits it again.
fn apply_with_merged_batch<'g>(
    batched: Expr<'g>,
    axis: usize,
    function: impl FnOnce(Expr<'g>) -> Result<Expr<'g>>,
) -> Result<Expr<'g>> {
    let adjacent = move_axis_or_reshape(batched, 0, axis)?;
    let merged = function(adjacent.merge_axes(axis))?;
    let split_shape = merged.shape()?.splice(axis..axis + 1, &adjacent.shape()?[axis..axis + 2]);
    move_axis_or_reshape(merged.reshape(split_shape), axis, 0)
}
