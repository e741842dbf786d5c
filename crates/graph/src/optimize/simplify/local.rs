//! Peephole rewrites on one node and its operands.

use tensor_core::Scalar;

use crate::expr::RewriteCandidate;
use crate::ir::{AxisList, BinaryOp, Op, ReduceOp, Type, UnaryOp, Window};
use crate::optimize::constants;
use crate::{Dim, Dims, Expr};

pub(super) fn apply_local_rewrites<'g>(node: &RewriteCandidate<'_, 'g>) -> Option<Expr<'g>> {
    match *node.op {
        Op::Unary(_) | Op::Binary(_) | Op::Compare(_) | Op::Select | Op::Cast => {
            absorb_negation(node)
                .or_else(|| rewrite_modulo_as_mask(node))
                .or_else(|| hoist_above_broadcast(node))
                .or_else(|| hoist_above_permute(node))
        }
        Op::Unfold(window) | Op::Fold(window) => rewrite_disjoint_windows_as_views(node, window),
        Op::Concat { axis } => {
            hoist_concat_above_permute(node, axis).or_else(|| rewrite_stack_as_concat(node, axis))
        }
        Op::Reduce { op: ReduceOp::Sum, .. } => move_negation_after_sum(node),
        Op::Flip { axis } => flip_before_scaling(node.operands[0], axis),
        Op::Slice { axis, start, step: 1 } => forward_concat_operand(node, axis, start),
        _ => None,
    }
}

/// Evaluates a node whose operands are constant.
pub(super) fn fold_constant_node<'g>(node: &RewriteCandidate<'_, 'g>) -> Option<Expr<'g>> {
    // Complex values stay decomposed: `constant` would rebuild a complex scalar from its parts.
    if node.ty.dtype.is_complex() {
        return None;
    }
    let operands = node.operands.iter().filter_map(|x| x.id().ok());
    let ty = (node.ty.dtype, &node.ty.shape);
    let value = constants::fold_constant(&*node.graph.store(), node.op, operands, ty)?;
    Some(node.graph.constant(&value))
}

/// `-a + b` is `b - a`, and `-a * 2` is `a * -2`.
fn absorb_negation<'g>(node: &RewriteCandidate<'_, 'g>) -> Option<Expr<'g>> {
    let &[negated, b] = node.operands else { return None };
    let [a] = negated.match_op(&Op::Unary(UnaryOp::Neg)).filter(|_| node.ty.dtype.is_float())?;
    match node.op {
        Op::Binary(BinaryOp::Add) => Some(b - a),
        Op::Binary(BinaryOp::Mul) => {
            let factor = Scalar::from(-b.as_splat_f64()?).cast(node.ty.dtype);
            Some(a * node.graph.add_splat(factor, &node.ty.shape).ok()?)
        }
        _ => None,
    }
}

/// An integer modulo a power of two is its low bits, which need no division.
fn rewrite_modulo_as_mask<'g>(node: &RewriteCandidate<'_, 'g>) -> Option<Expr<'g>> {
    let (Op::Binary(BinaryOp::Mod), &[a, b]) = (node.op, node.operands) else { return None };
    let divisor: i64 = b.as_splat().filter(|_| node.ty.dtype.is_integer())?.to();
    let mask = u64::try_from(divisor).ok()?.is_power_of_two().then(|| divisor - 1)?;
    Some(a & node.graph.add_splat(Scalar::from(mask).cast(node.ty.dtype), &node.ty.shape).ok()?)
}

/// The sum of `-a` is `0 - sum(a)`, which also keeps a zero positive.
fn move_negation_after_sum<'g>(node: &RewriteCandidate<'_, 'g>) -> Option<Expr<'g>> {
    let terms =
        node.match_all_operands(&Op::Unary(UnaryOp::Neg)).filter(|_| node.ty.dtype.is_float())?;
    Some(0.0 - rebuild_with_operands(node, &terms, node.ty.shape.clone()))
}

/// Rewrites `flip(x * factor)` as `flip(x) * flip(factor)`, for a broadcast `factor`. The product
/// can then fuse with its user, as in the gradient of RoPE.
fn flip_before_scaling(product: Expr<'_>, axis: usize) -> Option<Expr<'_>> {
    const MUL: Op = Op::Binary(BinaryOp::Mul);
    let [x, factor] = product.match_op(&MUL)?;
    // A chain of products is left alone, as this rule would recurse along it.
    let is_supported =
        factor.match_op::<1>(&Op::Broadcast).is_some() && x.match_op::<2>(&MUL).is_none();
    is_supported.then(|| x.flip(axis) * factor.flip(axis))
}

/// Computes an op before the broadcast, along the axes that every operand broadcasts.
fn hoist_above_broadcast<'g>(node: &RewriteCandidate<'_, 'g>) -> Option<Expr<'g>> {
    let (inner, full_shape) = (node.match_all_operands(&Op::Broadcast)?, &node.ty.shape);
    let varies = |axis: usize| inner.iter().any(|x| x.dim(axis) != Dim::ONE);
    let shape: Dims = (0..full_shape.len())
        .map(|axis| if varies(axis) { full_shape[axis] } else { Dim::ONE })
        .collect();
    // An empty integer division cannot fail, but dividing the unbroadcast operands could.
    let can_fail = matches!(node.op, Op::Binary(_)) && node.ty.dtype.is_integer();
    let may_be_empty = || full_shape.fixed().is_none_or(|shape| shape.contains(&0));
    if shape == *full_shape || can_fail && may_be_empty() {
        return None;
    }
    let operands: Vec<_> = inner.iter().map(|x| x.broadcast_to(&shape)).collect();
    Some(rebuild_with_operands(node, &operands, shape).broadcast_to(full_shape))
}

/// Computes an op in memory order if all operands have the same permutation.
fn hoist_above_permute<'g>(node: &RewriteCandidate<'_, 'g>) -> Option<Expr<'g>> {
    let (axes, inner) = match_common_permutation(node)?;
    Some(rebuild_with_operands(node, &inner, inner[0].shape().ok()?).permute(axes))
}

/// Rewrites an unfold or fold whose windows tile the image exactly as a reshape and a permute.
fn rewrite_disjoint_windows_as_views<'g>(
    node: &RewriteCandidate<'_, 'g>,
    window: Window,
) -> Option<Expr<'g>> {
    let (x, to) = (node.operands[0], &node.ty.shape);
    let (from, unfolds) = (x.shape().ok()?, matches!(node.op, Op::Unfold(_)));
    let (image, columns) = if unfolds { (&from, to) } else { (to, &from) };
    let &[batch, channels, height, width, tiles_y, tiles_x] = &columns[..] else { return None };
    let is_disjoint =
        window.stride == window.size && window.dilation == [1; 2] && window.pad_before == [0; 2];
    (is_disjoint && image[2..] == [tiles_y * height, tiles_x * width]).then(|| match unfolds {
        true => x
            .reshape([batch, channels, tiles_y, height, tiles_x, width])
            .permute([0, 1, 3, 5, 2, 4]),
        false => x.permute([0, 1, 4, 2, 5, 3]).reshape(to),
    })
}

/// Concatenates before a common permutation, so that producers can write into the result directly.
fn hoist_concat_above_permute<'g>(
    node: &RewriteCandidate<'_, 'g>,
    axis: usize,
) -> Option<Expr<'g>> {
    let (axes, inner) = match_common_permutation(node)?;
    Some(node.graph.concat(inner, axes[axis]).permute(axes))
}

/// Rewrites a stack as a reshaped concatenation of its rows, which CSE can then merge with others.
fn rewrite_stack_as_concat<'g>(node: &RewriteCandidate<'_, 'g>, axis: usize) -> Option<Expr<'g>> {
    let shape = Some(&node.ty.shape).filter(|shape| axis == 0 && shape.len() > 1)?;
    let rows = node.match_all_operands(&Op::Reshape)?;
    let are_rows = node.operands.iter().all(|part| part.dim(0) == Dim::ONE)
        && rows.iter().all(|row| row.shape().is_ok_and(|row| row[..] == shape[1..]));
    are_rows.then(|| node.graph.concat(rows, 0).reshape(shape))
}

/// Replaces a slice that is exactly one operand of a concatenation with that operand, so that its
/// producer and its consumers can fuse.
fn forward_concat_operand<'g>(
    node: &RewriteCandidate<'_, 'g>,
    axis: usize,
    start: Dim,
) -> Option<Expr<'g>> {
    let (g, concat) = (node.graph, node.operands[0].id().ok()?);
    let parts = Some(g.node(concat)).filter(|x| x.op == Op::Concat { axis })?.operands.clone();
    let mut end = Dim::from(0);
    parts.into_iter().map(|id| g.expr(id)).find(|part| {
        let offset = end;
        end = end + part.dim(axis);
        offset == start && part.dim(axis) == node.ty.shape[axis]
    })
}

/// Returns the permutation that all operands share, and the unpermuted operands.
fn match_common_permutation<'g>(
    node: &RewriteCandidate<'_, 'g>,
) -> Option<(AxisList, Vec<Expr<'g>>)> {
    let order = |op: &Op| if let Op::Permute(axes) = op { Some(axes.clone()) } else { None };
    let (axes, [_]) = node.operands[0].match_op_and_operands(order)?;
    node.match_all_operands(&Op::Permute(axes.clone())).map(|inner| (axes, inner))
}

/// Adds the op of `node` with new operands and a new shape.
fn rebuild_with_operands<'g>(
    node: &RewriteCandidate<'_, 'g>,
    operands: &[Expr<'g>],
    shape: Dims,
) -> Expr<'g> {
    let (g, ty) = (node.graph, Type::new(node.ty.dtype, shape));
    g.define("node", || g.add_op(node.op.clone(), operands, Some(ty)))
}
