//! Promotes long scatter-adds to f64. They accumulate sequentially, so their rounding error grows
//! with the number of updates.

use tensor_core::DType::{F32, F64};
use tensor_ops::kernel::scatter_needs_f64;

use crate::expr::RewriteCandidate;
use crate::ir::{Op, Type};
use crate::optimize::ShapeBucket;
use crate::{Expr, ScatterMode};

pub(super) fn promote_scatter_add_to_f64<'g>(
    node: &RewriteCandidate<'_, 'g>,
    bucket: &ShapeBucket,
) -> Option<Expr<'g>> {
    let (axis, updates) = match *node.op {
        Op::IndexAdd { axis } => (axis, node.operands[0]),
        Op::Scatter { axis, mode: ScatterMode::Add } => (axis, node.operands[2]),
        _ => return None,
    };
    let (update_count, destination_count) =
        (bucket.dim_size(updates.dim(axis)), bucket.dim_size(node.ty.shape[axis]));
    if node.ty.dtype != F32 || !scatter_needs_f64(update_count, destination_count) {
        return None;
    }
    let mut operands = node.operands.to_vec();
    // Operand 1 holds the indices, and is not cast.
    operands.iter_mut().step_by(2).for_each(|x| *x = x.cast(F64));
    let ty = Type::new(F64, &node.ty.shape);
    Some(node.graph.add_op(node.op.clone(), &operands, Some(ty)).ok()?.cast(F32))
}
