//! Normalisations, and softmax.

use tensor_core::DType::{F32, I64};
use tensor_graph::{Dim, Expr, Result, keep};

use super::{NodeContext, Operator, declare_multi_output_op, declare_single_output_op};
use crate::onnx::import::broadcast::{align_for_broadcast, constrain_dim};
use crate::onnx::window_axis::WindowAxis;

// Statistics are computed in at least f32, regardless of `stash_type`.
pub(super) const OPERATORS: &[Operator] = &[
    declare_multi_output_op(
        "BatchNormalization",
        "epsilon is_test=1 momentum spatial=1 training_mode",
        lower_batch_norm,
    ),
    declare_single_output_op(
        "GroupNormalization",
        "epsilon num_groups stash_type",
        lower_group_norm,
    ),
    declare_single_output_op("Hardmax", "axis", |ctx| lower_softmax(ctx, hardmax)),
    declare_single_output_op("InstanceNormalization", "epsilon", lower_instance_norm),
    declare_multi_output_op("LayerNormalization", "axis epsilon stash_type", lower_layer_norm),
    declare_single_output_op("LogSoftmax", "axis", |ctx| lower_softmax(ctx, Expr::log_softmax)),
    declare_single_output_op("LpNormalization", "axis p=1|2", lower_lp_norm),
    declare_single_output_op("LRN", "alpha beta bias size", lower_local_response_norm),
    declare_single_output_op("MeanVarianceNormalization", "axes epsilon", lower_mean_variance_norm),
    declare_multi_output_op("RMSNormalization", "axis epsilon stash_type", lower_rms_norm),
    // ONNX Runtime's name for `RMSNormalization`, which predates the standard one.
    declare_multi_output_op(
        "SimplifiedLayerNormalization",
        "axis epsilon stash_type",
        lower_rms_norm,
    ),
    declare_single_output_op("Softmax", "axis", |ctx| lower_softmax(ctx, Expr::softmax)),
];

fn get_epsilon(ctx: &NodeContext<'_, '_>) -> Result<f64> {
    ctx.get_float_attribute_or("epsilon", 1e-5)
}

/// Applies `function` to `x` with the axes from `first` onwards flattened into one.
fn apply_over_trailing_axes<'g>(
    x: Expr<'g>,
    first: usize,
    function: impl FnOnce(Expr<'g>) -> Expr<'g>,
) -> Result<Expr<'g>> {
    Ok(function(x.flatten(first)).reshape(x.shape()?))
}

fn lower_softmax<'g>(
    ctx: &NodeContext<'_, 'g>,
    softmax: fn(Expr<'g>, usize) -> Expr<'g>,
) -> Result<Expr<'g>> {
    lower_softmax_for_opset(ctx, ctx.first_input()?, ctx.opset(), softmax)
}

/// Before opset 13, the axes from `axis` onwards are flattened into one.
pub(super) fn lower_softmax_for_opset<'g>(
    ctx: &NodeContext<'_, 'g>,
    x: Expr<'g>,
    opset: i64,
    softmax: fn(Expr<'g>, usize) -> Expr<'g>,
) -> Result<Expr<'g>> {
    if opset >= 13 {
        return Ok(softmax(x, ctx.resolve_axis_attribute(x, -1)?));
    }
    let axis = ctx.resolve_axis_attribute(x, 1)?;
    apply_over_trailing_axes(x, axis, |x| softmax(x, axis))
}

fn hardmax(x: Expr<'_>, axis: usize) -> Expr<'_> {
    let indices = x.graph().arange(I64, x.dim(axis)).align_to_axis(x, axis);
    indices.equal(x.argmax(keep(axis))).select(x.full_like(1.0), 0.0)
}

fn lower_local_response_norm<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let (x, size) = (ctx.first_input()?, ctx.require_int_attribute("size")?);
    ensure!((1..1 << 31).contains(&size), "`size` must be in 1..2^31, got {size}");
    let (size, before) = (size as usize, Dim::from((size - 1) / 2));
    let sums = WindowAxis { size, pad_before: before, ..WindowAxis::identity(x.dim(1)) }
        .gather_taps(x.square(), 1)?
        .sum(1);
    let base = sums * (ctx.get_float_attribute_or("alpha", 1e-4)? / size as f64)
        + ctx.get_float_attribute_or("bias", 1.0)?;
    Ok(x / base.pow(ctx.get_float_attribute_or("beta", 0.75)?))
}

/// Returns `y * scale + shift`, with broadcasting.
pub(super) fn apply_scale_and_shift<'g>(
    y: Expr<'g>,
    scale: Expr<'g>,
    shift: Option<Expr<'g>>,
) -> Result<Expr<'g>> {
    let y = align_for_broadcast([y, scale]).map(|[y, scale]| y * scale)?;
    shift.map_or(Ok(y), |shift| align_for_broadcast([y, shift]).map(|[y, shift]| y + shift))
}

fn lower_mean_variance_norm<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let axes = ctx.get_int_list_attribute("axes")?.unwrap_or_else(|| vec![0, 2, 3]);
    let axes = if axes.is_empty() { keep(..) } else { keep(axes) };
    let epsilon = ctx.get_float_attribute_or("epsilon", 1e-9)?;
    ctx.first_input()?
        .with_f32_upcast(|x| Ok((x - x.mean(axes.clone())) / (x.std(axes, 0) + epsilon)))
}

fn lower_lp_norm<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let x = ctx.first_input()?;
    let norm =
        x.norm(ctx.get_int_attribute_or("p", 2)? as f64, keep(ctx.resolve_axis_attribute(x, -1)?));
    Ok(x / norm.equal(0.0).select(1.0, norm))
}

fn lower_layer_norm<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Vec<Expr<'g>>> {
    let (x, first, epsilon) = (
        ctx.first_input()?,
        ctx.resolve_axis_attribute(ctx.first_input()?, -1)?,
        get_epsilon(ctx)?,
    );
    let y = apply_over_trailing_axes(x, first, |x| x.standardize(epsilon))?;
    let y = apply_scale_and_shift(y, ctx.input(1)?, ctx.optional_input(2))?;
    if ctx.node.output.len() == 1 {
        return Ok(vec![y]);
    }
    let (x, axes) = (
        x.cast(ctx.get_dtype_attribute("stash_type")?.unwrap_or(F32)),
        keep(Vec::from_iter(first..x.rank()?)),
    );
    Ok(vec![y, x.mean(axes.clone()), (x.var(axes, 0) + epsilon).rsqrt()])
}

fn lower_rms_norm<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Vec<Expr<'g>>> {
    compute_rms_norm(
        ctx.first_input()?,
        ctx.resolve_axis_attribute(ctx.first_input()?, -1)?,
        ctx.input(1)?,
        get_epsilon(ctx)?,
    )
    .map(Vec::from)
}

/// Returns the RMS norm of `x` over the axes from `first` onwards, and the inverse RMS.
pub(super) fn compute_rms_norm<'g>(
    x: Expr<'g>,
    first: usize,
    scale: Expr<'g>,
    epsilon: f64,
) -> Result<[Expr<'g>; 2]> {
    let upcast = if x.dtype()?.size() < 4 { x.cast(F32) } else { x };
    let [y, inverse_rms] = upcast.divide_by_rms(&Vec::from_iter(first..x.rank()?), epsilon);
    Ok([apply_scale_and_shift(y.cast(x.dtype()?).cast(scale.dtype()?), scale, None)?, inverse_rms])
}

/// Returns `y * scale + shift`, where `scale` and `shift` have one element per channel (axis 1).
fn apply_channel_affine<'g>(y: Expr<'g>, scale: Expr<'g>, shift: Expr<'g>) -> Result<Expr<'g>> {
    let y = constrain_dim(y, 1, scale.shape()?.count())?;
    Ok(y * scale.cast(y.dtype()?).align_to_axis(y, 1) + shift.cast(y.dtype()?).align_to_axis(y, 1))
}

fn lower_instance_norm<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let epsilon = get_epsilon(ctx)?;
    apply_channel_affine(
        apply_over_trailing_axes(ctx.first_input()?, 2, |x| x.standardize(epsilon))?,
        ctx.input(1)?,
        ctx.input(2)?,
    )
}

fn lower_group_norm<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let (x, (shape, _), groups) = (
        ctx.first_input()?,
        ctx.first_input()?.shape_and_axis(1)?,
        ctx.require_int_attribute("num_groups")?,
    );
    let grouped = shape.splice(1..2, &[groups.into(), shape[1] / groups]);
    let y = x.reshape(&grouped).flatten(2).standardize(get_epsilon(ctx)?);
    // Before opset 21, the scale and the bias are per group.
    let y = if ctx.opset() < 21 { y } else { y.reshape(&shape) };
    Ok(apply_channel_affine(y, ctx.input(1)?, ctx.input(2)?)?.reshape(shape))
}

fn lower_batch_norm<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Vec<Expr<'g>>> {
    let (shape, running_stats) = (ctx.first_input()?.shape()?, [ctx.input(3)?, ctx.input(4)?]);
    let x = if shape.len() == 1 { ctx.first_input()?.unsqueeze(1) } else { ctx.first_input()? };
    let (dtype, channels) = (x.dtype()?, running_stats[0].shape()?.count());
    let x = constrain_dim(if dtype.size() < 4 { x.cast(F32) } else { x }, 1, channels)?;
    let training =
        ctx.get_bool_attribute("training_mode")? || (ctx.opset() < 14 && ctx.node.output.len() > 1);
    let axes: Vec<usize> = (0..x.rank()?).filter(|&axis| axis != 1).collect();
    let stats = if training { [x.mean(&axes[..]), x.var(&axes[..], 0)] } else { running_stats };

    let compute_dtype = x.dtype()?;
    let [mean, variance, scale] =
        [stats[0], stats[1], ctx.input(1)?].map(|x| x.cast(compute_dtype));
    let scale = scale
        * match training {
            true => x.compute_batch_statistics(&axes, get_epsilon(ctx)?).inverse_std.flatten(0),
            false => (variance + get_epsilon(ctx)?).rsqrt(),
        };
    let y = apply_channel_affine(x - mean.align_to_axis(x, 1), scale, ctx.input(2)?)?;
    let mut outputs = vec![y.cast(dtype).reshape(shape)];
    if training {
        let momentum = ctx.get_float_attribute_or("momentum", 0.9)?;
        for (old, new) in running_stats.into_iter().zip(stats) {
            outputs.push(old * momentum + new.cast(old.dtype()?) * (1.0 - momentum));
        }
        outputs.extend(stats.map(|x| x.cast(dtype)));
    }
    Ok(outputs)
}
