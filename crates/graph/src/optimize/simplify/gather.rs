//! Moves work from gathered rows to their table, when the table has far fewer rows. For example, a
//! character-level model then multiplies each character's embedding once.
//!
//! Rows that no index selects are masked, because zero times an infinity or a NaN is NaN.

use tensor_core::DType::F32;

use crate::expr::RewriteCandidate;
use crate::ir::{BinaryOp, Op};
use crate::optimize::ShapeBucket;
use crate::{Dim, Expr, shape};

/// Minimum ratio of gathered rows to table rows.
const MIN_GATHER_REUSE: usize = 4;

pub(super) fn apply_gather_rewrites<'g>(
    node: &RewriteCandidate<'_, 'g>,
    bucket: &ShapeBucket,
) -> Option<Expr<'g>> {
    let &[a, b] = node.operands else { return None };
    match node.op {
        Op::MatMul => rewrite_matmul_with_gathered_lhs(a, b, bucket)
            .or_else(|| rewrite_matmul_with_gathered_rhs(a, b, bucket)),
        Op::IndexAdd { axis: 0 } if node.ty.shape.len() == 2 => {
            move_index_add_before_matmul(a, b, node.ty.shape[0], bucket)
        }
        Op::Binary(BinaryOp::Add) => move_bias_before_gather(a, b, bucket),
        _ => None,
    }
}

fn rewrite_matmul_with_gathered_lhs<'g>(
    rows: Expr<'g>,
    weights: Expr<'g>,
    bucket: &ShapeBucket,
) -> Option<Expr<'g>> {
    let [table, indices] = match_reused_gather(rows, bucket)?;
    Some(table.matmul(weights).take(0, indices))
}

/// Matches the gradient of the weights, which are stored with one row per output.
fn rewrite_matmul_with_gathered_rhs<'g>(
    a: Expr<'g>,
    rows: Expr<'g>,
    bucket: &ShapeBucket,
) -> Option<Expr<'g>> {
    let [table, indices] = match_reused_gather(rows, bucket)?;
    let gathered_rows = zero_unused_rows(table, indices)?;
    Some(index_add_rows(a.t(), indices, table.dim(0))?.t().matmul(gathered_rows))
}

/// Matches the gradient of the table.
fn move_index_add_before_matmul<'g>(
    values: Expr<'g>,
    indices: Expr<'g>,
    rows: Dim,
    bucket: &ShapeBucket,
) -> Option<Expr<'g>> {
    let [a, b] =
        values.match_op(&Op::MatMul).filter(|_| has_high_row_reuse(indices, rows, bucket))?;
    zero_unused_rows(index_add_rows(a, indices, rows)?.matmul(b), indices)
}

/// Matches a bias on a matmul that was just moved before the gather.
fn move_bias_before_gather<'g>(a: Expr<'g>, b: Expr<'g>, bucket: &ShapeBucket) -> Option<Expr<'g>> {
    let [bias] = b.match_op(&Op::Broadcast)?;
    let [table, indices] =
        match_reused_gather(a.match_op(&Op::Reshape).map_or(a, |[rows]| rows), bucket)?;
    let (width, shape) = (table.dim(1), a.shape().ok()?);
    let is_row = [a.dim(-1), bias.dim(-1), bias.shape().ok()?.count()] == [width; 3];
    let is_matmul = table.match_op::<2>(&Op::MatMul).is_some();
    (is_row && is_matmul)
        .then(|| (table + bias.reshape(shape![1, width])).take(0, indices).reshape(shape))
}

/// Returns the table and the indices, if `x` gathers the rows of a matrix with high reuse.
fn match_reused_gather<'g>(x: Expr<'g>, bucket: &ShapeBucket) -> Option<[Expr<'g>; 2]> {
    let [table, indices] = x.match_op(&Op::Take { axis: 0 })?;
    (table.rank().ok()? == 2 && has_high_row_reuse(indices, table.dim(0), bucket))
        .then_some([table, indices])
}

fn has_high_row_reuse(indices: Expr<'_>, rows: Dim, bucket: &ShapeBucket) -> bool {
    bucket.dim_size(indices.dim(0)).checked_div(bucket.dim_size(rows)) >= Some(MIN_GATHER_REUSE)
}

/// Replaces the rows of `table` that are not in `indices` with zeros.
fn zero_unused_rows<'g>(table: Expr<'g>, indices: Expr<'g>) -> Option<Expr<'g>> {
    let ones = table.graph.ones(F32, shape![indices.dim(0), 1]);
    Some(index_add_rows(ones, indices, table.dim(0))?.greater(0.0).select(table, 0))
}

fn index_add_rows<'g>(values: Expr<'g>, indices: Expr<'g>, rows: Dim) -> Option<Expr<'g>> {
    values
        .apply_op_with_shape(Op::IndexAdd { axis: 0 }, &[indices], shape![rows, values.dim(1)])
        .ok()
}
