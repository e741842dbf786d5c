//! Gather, scatter and other indexing operators.

use tensor_core::DType::{Bool, F64, I64, U64};
use tensor_core::Position;
use tensor_graph::ir::BinaryOp;
use tensor_graph::{Dim, Dims, Expr, Result, ScatterMode, shape};

use super::{NodeContext, Operator, declare_multi_output_op, declare_single_output_op};
use crate::onnx::import::broadcast::constrain_shape;
use crate::onnx::import::context::require_some;

pub(super) const OPERATORS: &[Operator] = &[
    declare_single_output_op("Gather", "axis", lower_gather),
    declare_single_output_op("GatherElements", "axis", lower_gather_elements),
    declare_single_output_op("GatherND", "batch_dims", lower_gather_nd),
    declare_single_output_op("OneHot", "axis", lower_one_hot),
    declare_single_output_op(
        "ReverseSequence",
        "batch_axis=0|1 time_axis=0|1",
        lower_reverse_sequence,
    ),
    declare_single_output_op("Scatter", "axis", lower_scatter_elements),
    declare_single_output_op(
        "ScatterElements",
        "axis reduction=none|add|mul|min|max|mean",
        lower_scatter_elements,
    ),
    declare_single_output_op("ScatterND", "reduction=none|add|mul|min|max|mean", lower_scatter_nd),
    declare_multi_output_op("TopK", "axis k largest sorted", lower_top_k),
];

/// Adds `len` to the negative `indices`.
pub(super) fn wrap_negative_indices(indices: Expr<'_>, len: Dim) -> Expr<'_> {
    let indices = indices.cast(I64);
    indices.less(0).select(indices + len, indices)
}

fn lower_gather<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let (x, indices) = (ctx.first_input()?, ctx.input(1)?);
    let axis = ctx.resolve_axis_attribute(x, 0)?;
    let scalar_index =
        (indices.rank()? == 0).then(|| ctx.scope.evaluator.evaluate_constant(indices)).flatten();
    let index =
        scalar_index.map(|value| value.to_dims()).transpose()?.and_then(|dims| dims[0].fixed());
    Ok(match index {
        Some(index) => x.index(axis, index),
        None => x.take(axis, wrap_negative_indices(indices, x.dim(axis))),
    })
}

fn lower_gather_elements<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let (x, axis) = (ctx.first_input()?, ctx.resolve_axis_attribute(ctx.first_input()?, 0)?);
    Ok(x.gather(axis, wrap_negative_indices(ctx.input(1)?, x.dim(axis))))
}

/// Returns the coordinates in input 1, made non-negative and prefixed with `batch` batch indices.
fn build_nd_indices<'g>(ctx: &NodeContext<'_, 'g>, batch: usize) -> Result<Expr<'g>> {
    let (g, x, indices) = (ctx.graph(), ctx.first_input()?, ctx.input(1)?);
    let (shape, last) = indices.shape_and_axis(-1)?;
    let depth = require_some(
        shape[last].fixed(),
        format_args!("`indices` with a static last dim, got shape {shape}"),
    )? as usize;
    ensure!(
        batch <= last,
        "`batch_dims` must be below the rank of `indices` of shape {shape}, got {batch}"
    );
    let max_depth = x.rank()?.saturating_sub(batch);
    ensure!(
        depth <= max_depth,
        "`indices` of shape {shape} with `batch_dims` {batch} cannot index shape {}: the last dim \
         of `indices` must be at most {max_depth}, got {depth}",
        x.shape()?
    );
    let mut components = vec![indices.cast(I64).narrow(last, 0, 0)];
    for axis in 0..batch {
        components.push(
            g.arange(I64, shape[axis])
                .align_to_axis(indices, axis)
                .broadcast_to(shape.with_dim(last, 1)),
        );
    }
    components.extend(
        (0..depth).map(|i| wrap_negative_indices(indices.narrow(last, i, 1), x.dim(batch + i))),
    );
    Ok(g.concat(components, last))
}

fn lower_gather_nd<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    Ok(ctx
        .first_input()?
        .gather_nd(build_nd_indices(ctx, ctx.get_int_attribute_or("batch_dims", 0)? as usize)?))
}

fn lower_scatter_elements<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let (x, axis) = (ctx.first_input()?, ctx.resolve_axis_attribute(ctx.first_input()?, 0)?);
    let indices = wrap_negative_indices(ctx.input(1)?, x.dim(axis));
    scatter_with_reduction(
        ctx,
        x,
        axis,
        indices,
        constrain_shape(ctx.input(2)?, &indices.shape()?)?,
    )
}

fn lower_scatter_nd<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let (x, shape, coordinates) =
        (ctx.first_input()?, ctx.first_input()?.shape()?, build_nd_indices(ctx, 0)?);
    let depth = coordinates.dim(-1).as_concrete();
    let [addressed, row] = [&shape[..depth], &shape[depth..]].map(Dims::from);
    let rows =
        ctx.graph().arange(I64, addressed.count()).reshape(&addressed).gather_nd(coordinates);
    let values = constrain_shape(ctx.input(2)?, &row.splice(0..0, &rows.shape()?))?;
    let flat = shape![rows.shape()?.count(), row.count()];
    let table = x.reshape(flat.with_dim(0, addressed.count()));
    let rows = rows.reshape(flat.with_dim(1, 1)).broadcast_to(&flat);
    Ok(scatter_with_reduction(ctx, table, 0, rows, values.reshape(flat))?.reshape(shape))
}

fn scatter_with_reduction<'g>(
    ctx: &NodeContext<'_, 'g>,
    x: Expr<'g>,
    axis: usize,
    indices: Expr<'g>,
    values: Expr<'g>,
) -> Result<Expr<'g>> {
    let op = match ctx.get_string_attribute_or("reduction", "none")? {
        "none" => return Ok(x.scatter(axis, indices, values, ScatterMode::Replace)),
        "mean" => return scatter_mean(x, axis, indices, values),
        "add" | "max" if x.dtype()? == Bool => BinaryOp::Or,
        _ if x.dtype()? == Bool => BinaryOp::And,
        "add" => return Ok(x.scatter(axis, indices, values, ScatterMode::Add)),
        "mul" => BinaryOp::Mul,
        "min" => BinaryOp::Min,
        _ => BinaryOp::Max,
    };
    // Segmented scan: sorting by index makes an element's updates adjacent. Each round doubles
    // the distance, until the last update of a segment, which the scatter keeps, combines them all.
    let (order, len) = (indices.argsort(axis), indices.dim(axis));
    let (indices, mut values) = (indices.gather(axis, order), values.gather(axis, order));
    let distances = (0..32).map(|round| 1_i64 << round);
    for distance in distances.take_while(|&distance| len.fixed().is_none_or(|len| distance < len)) {
        let source_indices = ctx.graph().arange(I64, len) - distance;
        let earlier = |x: Expr<'g>| x.take(axis, source_indices.relu());
        let same_destination = earlier(indices).equal(indices)
            & source_indices.greater_equal(0).align_to_axis(indices, axis);
        values = same_destination.select(values.apply_binary(op, earlier(values)), values);
    }
    Ok(x.scatter(
        axis,
        indices,
        x.gather(axis, indices).apply_binary(op, values),
        ScatterMode::Replace,
    ))
}

/// Averages each element of `x` with its updates. Integers are rounded down.
fn scatter_mean<'g>(
    x: Expr<'g>,
    axis: usize,
    indices: Expr<'g>,
    values: Expr<'g>,
) -> Result<Expr<'g>> {
    let (g, dtype) = (x.graph(), x.dtype()?);
    let wide = match dtype {
        Bool => bail!("`data` must have a numeric dtype if `reduction` is \"mean\", got {dtype}"),
        U64 => U64,
        _ if dtype.is_float() => F64,
        _ => I64,
    };
    let counts =
        g.ones(wide, x.shape()?).scatter(axis, indices, g.scalar(wide, 1), ScatterMode::Add);
    // Dividing each term by its count first keeps the sums from overflowing.
    let sum_terms = |op| {
        let updates = values.cast(wide).apply_binary(op, counts.gather(axis, indices));
        x.cast(wide).apply_binary(op, counts).scatter(axis, indices, updates, ScatterMode::Add)
    };
    let mut mean = sum_terms(BinaryOp::Div);
    if !dtype.is_float() {
        let remainder = sum_terms(BinaryOp::Rem);
        mean += (remainder - remainder.modulo(counts)) / counts;
    }
    Ok(mean.cast(dtype))
}

fn lower_one_hot<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let (depth, values) = (ctx.read_input_as_dim(1)?, ctx.input(2)?);
    let axis =
        ctx.get_int_attribute_or("axis", -1)?.axis("OneHot", ctx.first_input()?.rank()? + 1)?;
    let indices = wrap_negative_indices(ctx.first_input()?, depth).unsqueeze(axis);
    let hot = indices.equal(ctx.graph().arange(I64, depth).align_to_axis(indices, axis));
    Ok(hot.select(values.index(0, 1), values.index(0, 0)))
}

fn lower_reverse_sequence<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let (x, batch, time) = (
        ctx.first_input()?,
        ctx.get_int_attribute_or("batch_axis", 1)? as usize,
        ctx.get_int_attribute_or("time_axis", 0)? as usize,
    );
    ensure!(batch != time, "`batch_axis` and `time_axis` must differ, got {batch} for both");
    let lengths = constrain_shape(ctx.input(1)?, &[x.dim(batch)])?.align_to_axis(x, batch);
    let indices = ctx.graph().arange(I64, x.dim(time)).align_to_axis(x, time);
    let sources = indices.less(lengths).select(lengths - 1 - indices, indices);
    Ok(x.gather(time, sources.broadcast_to(x.shape()?)))
}

fn lower_top_k<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Vec<Expr<'g>>> {
    let (x, axis) = (ctx.first_input()?, ctx.resolve_axis_attribute(ctx.first_input()?, -1)?);
    let count = ctx
        .get_optional_int_attribute("k")?
        .map_or_else(|| ctx.read_input_as_dim(1), |count| Ok(count.into()))?;
    let order = if ctx.get_int_attribute_or("largest", 1)? != 0 {
        x.argsort_descending(axis)
    } else {
        x.argsort(axis)
    };
    let indices = order.narrow(axis, 0, count);
    Ok(vec![x.gather(axis, indices), indices])
}
