//! Rewrites a matmul with a tiny `k` as a sum of outer products, which fuse with their consumers.

use tensor_core::DType;

use crate::expr::RewriteCandidate;
use crate::ir::Op;
use crate::optimize::ShapeBucket;
use crate::{Dim, Expr};

const MAX_TERM_COUNT: usize = 4;
/// With more rows, a GEMM's register tiles amortize the packing of the right operand.
const MAX_ROW_COUNT: usize = 16;
/// With fewer columns, a region's rows are too short to vectorize well.
const MIN_COLUMN_COUNT: usize = 64;

pub(super) fn expand_outer_products<'g>(
    node: &RewriteCandidate<'_, 'g>,
    bucket: &ShapeBucket,
) -> Option<Expr<'g>> {
    let (Op::MatMul, &[a, b], shape) = (node.op, node.operands, &node.ty.shape) else {
        return None;
    };
    let multiply = |a: Expr<'g>, b: Expr<'g>| a.broadcast_to(shape) * b.broadcast_to(shape);
    if a.dim(-1) == Dim::ONE {
        return Some(multiply(a, b));
    }
    let term_count = (2..=MAX_TERM_COUNT).find(|&count| a.dim(-1) == Dim::from(count))?;
    let is_profitable = matches!(a.dtype(), Ok(DType::F32 | DType::F64))
        && bucket.dim_size(a.dim(-2)) <= MAX_ROW_COUNT
        && bucket.dim_size(b.dim(-1)) >= MIN_COLUMN_COUNT;
    if !is_profitable {
        return None;
    }
    let terms = (0..term_count).map(|k| multiply(a.narrow(-1, k, 1), b.narrow(-2, k, 1)));
    terms.reduce(|sum, term| sum + term)
}
