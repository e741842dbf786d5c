//! Shares one LU factorization among all ops on a matrix and its transpose, as in a gradient.

use tensor_core::DType::F64;

use crate::Expr;
use crate::expr::RewriteCandidate;
use crate::ir::{AxisList, LinalgOp, Op};
use crate::optimize::ShapeBucket;

/// Smaller matrices use kernels that factorize inline.
const MIN_SHARED_LU_ROWS: usize = 12;

pub(super) fn share_lu_factorization<'g>(
    node: &RewriteCandidate<'_, 'g>,
    bucket: &ShapeBucket,
) -> Option<Expr<'g>> {
    let &Op::Linalg(op @ (LinalgOp::Solve | LinalgOp::LogDet | LinalgOp::Det)) = node.op else {
        return None;
    };
    let a = Some(node.operands[0]).filter(|a| bucket.dim_size(a.dim(-1)) >= MIN_SHARED_LU_ROWS)?;
    let mut swapped: AxisList = (0..a.rank().ok()?).collect();
    swapped.swap(a.rank().ok()? - 2, a.rank().ok()? - 1);
    let (a, solve) = match a.match_op(&Op::Permute(swapped)) {
        Some([a]) => (a, LinalgOp::LuSolveTransposed),
        None => (a, LinalgOp::LuSolve),
    };
    let lu = a.cast(F64).apply_linalg(LinalgOp::Lu, &[]);
    let pivots = || lu.index(-2, -1);
    let log_det = || pivots().abs().log().sum(-1);
    let result_f64 = match op {
        LinalgOp::Solve => lu.apply_linalg(solve, &[node.operands[1].cast(F64)]),
        LinalgOp::Det => {
            // A partial product may overflow or underflow although the determinant does not.
            let product = pivots().prod(-1);
            let is_normal = product.is_finite() & product.abs().greater_equal(f64::MIN_POSITIVE);
            is_normal.select(product, pivots().sign().prod(-1) * log_det().exp())
        }
        _ => log_det(),
    };
    Some(result_f64.cast(node.ty.dtype))
}
