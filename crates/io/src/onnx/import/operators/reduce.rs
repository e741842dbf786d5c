//! Reduction operators.

use tensor_graph::{Axes, Expr, Padding, Result, keep};

use super::control::lower_with_dynamic_axis;
use super::elementwise::apply_as_float;
use super::{NodeContext, Operator, declare_single_output_op};

const ARG_REDUCE_ATTRIBUTES: &str = "axis keepdims select_last_index";
const REDUCE_ATTRIBUTES: &str = "axes keepdims noop_with_empty_axes";

pub(super) const OPERATORS: &[Operator] = &[
    declare_single_output_op("ArgMax", ARG_REDUCE_ATTRIBUTES, |ctx| {
        lower_arg_reduce(ctx, Expr::argmax)
    }),
    declare_single_output_op("ArgMin", ARG_REDUCE_ATTRIBUTES, |ctx| {
        lower_arg_reduce(ctx, Expr::argmin)
    }),
    declare_single_output_op("CumProd", "exclusive reverse", |ctx| {
        lower_cumulative(ctx, 1.0, Expr::cumprod)
    }),
    declare_single_output_op("CumSum", "exclusive reverse", |ctx| {
        lower_cumulative(ctx, 0.0, Expr::cumsum)
    }),
    declare_single_output_op("LogCumSumExp", "axis", lower_log_cum_sum_exp),
    declare_single_output_op("GlobalAveragePool", "", |ctx| {
        ctx.first_input().map(Expr::global_avg_pool)
    }),
    declare_single_output_op("GlobalLpPool", "p", |ctx| {
        Ok(ctx.first_input()?.norm(
            ctx.get_int_attribute_or("p", 2)? as f64,
            keep(Vec::from_iter(2..ctx.first_input()?.rank()?)),
        ))
    }),
    declare_single_output_op("GlobalMaxPool", "", |ctx| {
        ctx.first_input().map(Expr::global_max_pool)
    }),
    declare_single_output_op("ReduceL1", REDUCE_ATTRIBUTES, |ctx| {
        lower_accumulating_reduce(ctx, |x, axes| x.abs().sum(axes))
    }),
    declare_single_output_op("ReduceL2", REDUCE_ATTRIBUTES, |ctx| {
        lower_float_reduce(ctx, |x, axes| x.norm(2.0, axes))
    }),
    declare_single_output_op("ReduceLogSum", REDUCE_ATTRIBUTES, |ctx| {
        lower_float_reduce(ctx, |x, axes| x.sum(axes).log())
    }),
    declare_single_output_op("ReduceLogSumExp", REDUCE_ATTRIBUTES, |ctx| {
        lower_float_reduce(ctx, Expr::logsumexp)
    }),
    declare_single_output_op("ReduceMax", REDUCE_ATTRIBUTES, |ctx| {
        Ok(ctx.first_input()?.max(get_reduce_axes(ctx)?))
    }),
    declare_single_output_op("ReduceMean", REDUCE_ATTRIBUTES, |ctx| {
        lower_float_reduce(ctx, Expr::mean)
    }),
    declare_single_output_op("ReduceMin", REDUCE_ATTRIBUTES, |ctx| {
        Ok(ctx.first_input()?.min(get_reduce_axes(ctx)?))
    }),
    declare_single_output_op("ReduceProd", REDUCE_ATTRIBUTES, |ctx| {
        lower_accumulating_reduce(ctx, Expr::prod)
    }),
    declare_single_output_op("ReduceSum", REDUCE_ATTRIBUTES, |ctx| {
        lower_accumulating_reduce(ctx, Expr::sum)
    }),
    declare_single_output_op("ReduceSumSquare", REDUCE_ATTRIBUTES, |ctx| {
        lower_accumulating_reduce(ctx, |x, axes| x.square().sum(axes))
    }),
];

fn get_reduce_axes(ctx: &NodeContext<'_, '_>) -> Result<Axes> {
    let axes = ctx.read_static_ints(1, "axes")?.unwrap_or_default();
    let reduces_all = axes.is_empty() && !ctx.get_bool_attribute("noop_with_empty_axes")?;
    apply_keepdims(ctx, if reduces_all { Axes::from(..) } else { axes.into() })
}

fn apply_keepdims(ctx: &NodeContext<'_, '_>, axes: Axes) -> Result<Axes> {
    Ok(if ctx.get_int_attribute_or("keepdims", 1)? != 0 { keep(axes) } else { axes })
}

/// Lowers a sum or a product. ONNX keeps the input's dtype, whereas `reduce` promotes integers.
fn lower_accumulating_reduce<'g>(
    ctx: &NodeContext<'_, 'g>,
    reduce: fn(Expr<'g>, Axes) -> Expr<'g>,
) -> Result<Expr<'g>> {
    let x = ctx.first_input()?;
    Ok(reduce(x, get_reduce_axes(ctx)?).cast(x.dtype()?))
}

fn lower_float_reduce<'g>(
    ctx: &NodeContext<'_, 'g>,
    reduce: fn(Expr<'g>, Axes) -> Expr<'g>,
) -> Result<Expr<'g>> {
    let axes = get_reduce_axes(ctx)?;
    apply_as_float(ctx.first_input()?, |x| reduce(x, axes))
}

fn lower_arg_reduce<'g>(
    ctx: &NodeContext<'_, 'g>,
    arg_reduce: fn(Expr<'g>, Axes) -> Expr<'g>,
) -> Result<Expr<'g>> {
    let (x, axis) = (ctx.first_input()?, ctx.resolve_axis_attribute(ctx.first_input()?, 0)?);
    let axes = apply_keepdims(ctx, axis.into())?;
    Ok(match ctx.get_bool_attribute("select_last_index")? {
        true => -arg_reduce(x.flip(axis), axes) + (x.dim(axis) - 1),
        false => arg_reduce(x, axes),
    })
}

fn lower_log_cum_sum_exp<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let (g, axis) = (ctx.graph(), ctx.resolve_axis_attribute(ctx.first_input()?, 0)?);
    ctx.first_input()?.with_f32_upcast(|x| {
        let initial = g.full(x.dtype()?, x.shape()?.splice(axis..axis + 1, &[]), f64::NEG_INFINITY);
        let (_, prefixes) = g.scan([initial]).over([x.move_axis(axis, 0)]).run(|total, row| {
            let next = total[0].logaddexp(row[0]);
            ([next], [next])
        })?;
        Ok(prefixes[0].move_axis(0, axis))
    })
}

/// Lowers a cumulative sum or product. An exclusive one starts from `identity`.
fn lower_cumulative<'g>(
    ctx: &NodeContext<'_, 'g>,
    identity: f64,
    accumulate: fn(Expr<'g>, usize) -> Expr<'g>,
) -> Result<Expr<'g>> {
    let (x, reverse) = (ctx.first_input()?, ctx.get_bool_attribute("reverse")?);
    lower_with_dynamic_axis(ctx, ctx.to_shape_element(ctx.input(1)?)?, x.rank()?, |axis| {
        let orient = |x: Expr<'g>| if reverse { x.flip(axis) } else { x };
        let mut x = orient(x);
        if ctx.get_bool_attribute("exclusive")? {
            x = x.pad(axis, 1, 0, Padding::Constant(identity)).narrow(axis, 0, x.dim(axis));
        }
        Ok(orient(accumulate(x, axis).cast(x.dtype()?)))
    })
}
