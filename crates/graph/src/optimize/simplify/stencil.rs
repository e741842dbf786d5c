//! Rewrites that turn stencils into shifted reads, which fuse.

use std::ops::Range;

use crate::Expr;
use crate::expr::RewriteCandidate;
use crate::ir::{BinaryOp, Op};

/// With more runs, the copies would cost more than a gather.
const MAX_INDEX_RUNS: usize = 3;
const MIN_MEAN_RUN_LENGTH: usize = 4;
/// Maximum depth to which a sum is searched for a padded term.
const MAX_SUM_DEPTH: usize = 8;

pub(super) fn apply_stencil_rewrites<'g>(node: &RewriteCandidate<'_, 'g>) -> Option<Expr<'g>> {
    match *node.op {
        Op::Take { axis } => rewrite_take_as_slices(node, axis),
        Op::IndexAdd { axis } => rewrite_take_add_as_pads(node, axis),
        Op::Slice { .. } => push_slice_into_padded_sum(node),
        _ => None,
    }
}

/// Splits constant indices into a few consecutive runs within `0..len`, as in a periodic shift.
fn match_contiguous_runs(indices: Expr<'_>, len: Option<i64>) -> Option<Vec<Range<i64>>> {
    let constant =
        |op: &Op| if let Op::Constant(value) = op { Some(value.0.clone()) } else { None };
    let (indices, []) = indices.match_op_and_operands(constant)?;
    let (len, indices) = (len?, indices.as_slice::<i64>().ok()?);
    let runs = indices.chunk_by(|a, b| a.checked_add(1) == Some(*b)).take(MAX_INDEX_RUNS + 1);
    let runs: Vec<_> = runs.map(|run| run[0]..run[run.len() - 1].saturating_add(1)).collect();
    let is_within_limit =
        (1..=MAX_INDEX_RUNS.min(indices.len() / MIN_MEAN_RUN_LENGTH)).contains(&runs.len());
    (is_within_limit && runs.iter().all(|run| run.start >= 0 && run.end <= len)).then_some(runs)
}

fn rewrite_take_as_slices<'g>(node: &RewriteCandidate<'_, 'g>, axis: usize) -> Option<Expr<'g>> {
    let &[x, indices] = node.operands else { return None };
    // A parameter may be quantized, and then only a gather reads it without decoding all of it.
    if x.to_param().is_some() {
        return None;
    }
    let parts = match_contiguous_runs(indices, x.dim(axis).fixed())?
        .into_iter()
        .map(|run| x.narrow(axis, run.start, run.end - run.start));
    Some(node.graph.concat(parts.collect::<Vec<_>>(), axis))
}

fn rewrite_take_add_as_pads<'g>(node: &RewriteCandidate<'_, 'g>, axis: usize) -> Option<Expr<'g>> {
    let (&[values, indices], mut offset) = (node.operands.first_chunk()?, 0);
    let terms =
        match_contiguous_runs(indices, node.ty.shape[axis].fixed())?.into_iter().map(|run| {
            let part = values.narrow(axis, offset, run.end - run.start);
            offset += run.end - run.start;
            part.apply_op_with_shape(
                Op::Pad { axis, start: run.start.into(), step: 1 },
                &[],
                node.ty.shape.clone(),
            )
            .ok()
        });
    terms.reduce(|sum, term| Some(sum? + term?))?
}

/// Matches a stencil's gradient, which sums padded terms and then slices the padding off.
fn push_slice_into_padded_sum<'g>(node: &RewriteCandidate<'_, 'g>) -> Option<Expr<'g>> {
    let terms = |sum: Expr<'g>| sum.match_op::<2>(&Op::Binary(BinaryOp::Add));
    let is_padded = |x: Expr<'g>| {
        x.match_op_and_operands::<_, 1>(|op| matches!(op, Op::Pad { step: 1, .. }).then_some(()))
            .is_some()
    };
    let is_padded = |x: Expr<'g>| {
        is_padded(x)
            || x.match_op_and_operands(|op| matches!(op, Op::Slice { .. }).then_some(()))
                .is_some_and(|((), [x])| is_padded(x))
    };
    // The first term may itself be a sum.
    let sums: Vec<_> = std::iter::successors(terms(node.operands[0]), |&[first, _]| terms(first))
        .take(MAX_SUM_DEPTH + 1)
        .collect();
    let &[first, _] = sums.last().filter(|_| sums.len() <= MAX_SUM_DEPTH)?;
    if !is_padded(first) || !sums.iter().all(|&[_, term]| is_padded(term)) {
        return None;
    }
    let [a, b] = sums[0]
        .map(|term| term.apply_op_with_shape(node.op.clone(), &[], node.ty.shape.clone()).ok());
    Some(a? + b?)
}
