//! Operators with data-dependent output shapes.

use tensor_core::DType::{Bool, I64, U8};
use tensor_graph::{Dims, Expr, Result, ScatterMode, keep, shape};

use super::{NodeContext, Operator, declare_multi_output_op, declare_single_output_op};
use crate::onnx::import::broadcast::constrain_shape;

pub(super) const OPERATORS: &[Operator] = &[
    declare_single_output_op("Compress", "axis", |ctx| {
        let (x, axis) = get_input_and_axis(ctx)?;
        Ok(x.take(axis, ctx.input(1)?.nonzero().squeeze(1)))
    }),
    declare_single_output_op(
        "NonMaxSuppression",
        "center_point_box=0|1",
        lower_non_max_suppression,
    ),
    // ONNX Runtime counts a scalar as a vector, as NumPy did.
    declare_single_output_op("NonZero", "", |ctx| {
        let x = ctx.first_input()?;
        Ok(if x.rank()? == 0 { x.unsqueeze(0) } else { x }.nonzero().t())
    }),
    declare_multi_output_op("Unique", "axis sorted", lower_unique),
];

/// Returns input 0 and the attribute `axis`. Without that attribute, the input is flattened.
fn get_input_and_axis<'g>(ctx: &NodeContext<'_, 'g>) -> Result<(Expr<'g>, usize)> {
    let x = ctx.first_input()?;
    Ok(if ctx.get_optional_int_attribute("axis")?.is_some() {
        (x, ctx.resolve_axis_attribute(x, 0)?)
    } else {
        (x.flatten(0), 0)
    })
}

/// Returns the unique slices, their first indices, the inverse indices and the counts.
fn lower_unique<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Vec<Expr<'g>>> {
    let (g, (x, axis)) = (ctx.graph(), get_input_and_axis(ctx)?);
    let (len, others) = (x.dim(axis), x.shape()?.splice(axis..axis + 1, &[]));
    let columns = x.move_axis(axis, -1).reshape([others.count(), len]);
    let indices = g.arange(I64, len);
    // Stable sorts from the last column to the first order the slices lexicographically.
    let sorts = g.scan([indices]).over([columns]).reverse(true);
    let order =
        sorts.run(|order, x| ([order[0].take(0, x[0].take(0, order[0]).argsort(0))], []))?.0[0];
    let sorted = columns.take(1, order);
    let previous = sorted.take(1, (indices - 1).maximum(0));
    let differs = sorted.not_equal(previous) & !(sorted.is_nan() & previous.is_nan());
    let starts = indices.equal(0) | differs.any(0);

    let (mut first, groups) = (order.masked_select(starts), starts.cast(I64).cumsum(0) - 1);
    let mut inverse = indices.scatter(0, order, groups, ScatterMode::Replace);
    if ctx.get_int_attribute_or("sorted", 1)? == 0 {
        inverse = first.argsort(0).argsort(0).take(0, inverse);
        first = first.sort(0);
    }
    let counts = first.zeros_like().scatter(0, inverse, g.scalar(I64, 1), ScatterMode::Add);
    Ok(vec![x.take(axis, first), first, inverse, counts])
}

/// Each iteration selects the best remaining box, for all images and classes in parallel.
fn lower_non_max_suppression<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let (g, scores) = (ctx.graph(), ctx.input(1)?);
    let (shape, dtype) = (scores.shape()?, scores.dtype()?);
    ensure!(shape.len() == 3, "`scores` must have rank 3, got shape {shape}");
    let scalar_input = |index| ctx.optional_input(index).map(|x: Expr<'g>| x.reshape(shape![]));
    let max_boxes = scalar_input(2).unwrap_or(g.scalar(I64, 0));
    let threshold = scalar_input(3).unwrap_or(g.scalar(dtype, 0));

    // A sentinel box, which is never a candidate, keeps the argmax axis non-empty.
    let append_sentinel =
        |x: Expr<'g>| g.concat([x, g.zeros(x.dtype().unwrap_or(dtype), shape.with_dim(2, 1))], 2);
    let order = scores.argsort_descending(2);
    let boxes = constrain_shape(ctx.first_input()?, &shape![shape[0], shape[2], 4])?;
    let sorted = |coordinate: usize| {
        append_sentinel(
            boxes
                .index(2, coordinate)
                .unsqueeze(1)
                .broadcast_to(Dims::from(&shape))
                .gather(2, order),
        )
    };
    let is_centred = ctx.get_bool_attribute("center_point_box")?;
    let spans = [0, 1].map(|axis| match [sorted(axis), sorted(axis + 2)] {
        [centre, size] if is_centred => [centre - size * 0.5, centre + size * 0.5],
        [a, b] => [a.minimum(b), a.maximum(b)],
    });
    let area = |[y, x]: [[Expr<'g>; 2]; 2]| (y[1] - y[0]).relu() * (x[1] - x[0]).relu();

    let above_threshold =
        scalar_input(4).map(|min_score| scores.gather(2, order).greater(min_score));
    let is_candidate = append_sentinel(above_threshold.unwrap_or(g.ones(Bool, &shape)));
    let state = g.while_loop([is_candidate, is_candidate.zeros_like(), g.scalar(I64, 0)]).run(
        |state| state[0].any(..) & state[2].less(max_boxes),
        |state| {
            let best = state[0].cast(U8).argmax(keep(2));
            let chosen = spans.map(|span| span.map(|end| end.gather(2, best)));
            let intersection = area([0, 1].map(|axis| {
                [spans[axis][0].maximum(chosen[axis][0]), spans[axis][1].minimum(chosen[axis][1])]
            }));
            let overlaps =
                (intersection / (area(spans) + area(chosen) - intersection)).greater(threshold);
            let is_best = g.arange(I64, shape[2] + 1).equal(best);
            Ok([state[0] & !overlaps & !is_best, state[1] | (state[0] & is_best), state[2] + 1])
        },
    )?;
    let selected = state[1].narrow(2, 0, shape[2]).nonzero();
    Ok(g.concat([selected.narrow(1, 0, 2), order.gather_nd(selected).unsqueeze(1)], 1))
}
