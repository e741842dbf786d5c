//! `Slice`, with static or data-dependent bounds.

use tensor_core::DType::I64;
use tensor_graph::{Dim, Expr, Result};

use super::movement::resolve_axes;
use super::{NodeContext, Operator, declare_single_output_op};
use crate::onnx::import::broadcast::build_less_than_indicator;
use crate::onnx::import::context::require_some;
use crate::onnx::import::shape_element::{ShapeElement, compute_static_difference};

pub(super) const OPERATORS: &[Operator] =
    &[declare_single_output_op("Slice", "axes ends starts", lower_slice)];

/// Exporters encode "to the end" as a huge bound. This value exceeds any dim.
const SLICE_END_SENTINEL: i64 = 1 << 56;

fn lower_slice<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let mut x = ctx.first_input()?;
    let (starts, ends) = (
        require_some(ctx.read_shape_elements(1, "starts")?, "input `starts`")?,
        require_some(ctx.read_shape_elements(2, "ends")?, "input `ends`")?,
    );
    let axes = resolve_axes(ctx.read_static_ints(3, "axes")?, x.rank()?, starts.len())?;
    let steps = ctx
        .read_shape_elements(4, "")?
        .unwrap_or_else(|| vec![ShapeElement::Static(Dim::ONE); axes.len()]);
    let same_count = [starts.len(), ends.len(), steps.len()] == [axes.len(); 3];
    ensure!(
        same_count,
        "`starts`, `ends`, `axes` and `steps` must have equal lengths, got {:?}",
        [starts.len(), ends.len(), axes.len(), steps.len()]
    );
    for (i, axis) in axes.into_iter().enumerate() {
        ensure!(steps[i].as_constant() != Some(0), "`steps[{i}]` must be non-zero, got 0");
        x = match (starts[i].as_static(), ends[i].as_static(), steps[i].as_constant()) {
            (Some(start), Some(end), Some(step)) => slice_static(x, axis, [start, end], step),
            _ => slice_dynamic(ctx, x, axis, [starts[i], ends[i], steps[i]])?,
        };
    }
    Ok(x)
}

fn slice_static(mut x: Expr<'_>, axis: usize, bounds: [Dim; 2], step: i64) -> Expr<'_> {
    let (len, step) = (x.dim(axis), step.clamp(-SLICE_END_SENTINEL, SLICE_END_SENTINEL));
    let [mut start, mut end] = bounds.map(|bound| match bound.fixed() {
        Some(SLICE_END_SENTINEL..) => len,
        Some(bound) if bound <= -SLICE_END_SENTINEL => Dim::from(-1),
        _ => bound + build_less_than_indicator(bound, 0) * len,
    });
    if step < 0 {
        let first = if start == len - 1 { start } else { start.max(0) };
        (x, start, end) = (x.flip(axis), len - 1 - first, len - 1 - end);
    }
    // This is `min(end, len) - max(start, 0)`, in a form in which symbols cancel.
    let span = (end - start).min(len - start).min(end.min(len)).max(0);
    x.narrow_step(axis, start.max(0).min(len), span.div_ceil(step.abs()), step.abs() as isize)
}

/// Slices by gathering. Only the element count becomes a dim, so one plan handles every start.
fn slice_dynamic<'g>(
    ctx: &NodeContext<'_, 'g>,
    x: Expr<'g>,
    axis: usize,
    range: [ShapeElement<'g>; 3],
) -> Result<Expr<'g>> {
    let (g, len) = (ctx.graph(), x.dim(axis));
    let [start, end, step] = range.map(|element| element.to_expr(g));
    let gather_range = |first: Expr<'g>, count| x.take(axis, first + g.arange(I64, count) * step);
    // A loop body cannot bind a data-dependent dim, so a static-width window must be in bounds.
    if let (Some(span), Some(step @ 1..)) =
        (compute_static_difference(start, end, ctx.scope.evaluator), range[2].as_constant())
        && start.depends_on_placeholder()?
    {
        return Ok(gather_range(start, span.max(0).div_ceil(step)));
    }
    let (is_reversed, step) =
        (step.less(0).cast(I64), step.clamp(-SLICE_END_SENTINEL, SLICE_END_SENTINEL));
    let clamp_bound = |bound: Expr<'g>, min| {
        bound.less(0).select(bound + len, bound).maximum(min).minimum(-is_reversed + len)
    };
    let (first, last) =
        (clamp_bound(start, is_reversed.zeros_like()), clamp_bound(end, -is_reversed));
    let count = (((last - first) * step.sign()).maximum(0) + step.abs() - 1) / step.abs();
    Ok(gather_range(first, count.to_dim()?))
}
