//! Interpolation, one axis at a time.

use tensor_core::DType::{F32, F64, I64};
use tensor_graph::{Border, Dim, Expr, Interpolation, Result};

use super::movement::resolve_axes;
use super::{NodeContext, Operator, declare_single_output_op};
use crate::onnx::import::const_eval::Ratio;

const RESIZE_ATTRIBUTES: &str = "antialias axes cubic_coeff_a exclude_outside extrapolation_value \
    coordinate_transformation_mode=half_pixel|half_pixel_symmetric|pytorch_half_pixel|\
    align_corners|asymmetric|tf_half_pixel_for_nn|tf_crop_and_resize \
    keep_aspect_ratio_policy=stretch|not_larger|not_smaller mode=nearest|linear|cubic \
    nearest_mode=round_prefer_floor|round_prefer_ceil|floor|ceil";

pub(super) const OPERATORS: &[Operator] = &[
    declare_single_output_op("Resize", RESIZE_ATTRIBUTES, lower_resize),
    declare_single_output_op("Upsample", "mode=nearest|linear scales", lower_resize),
];

/// The output size of an axis, and its scale as an f64 numerator and denominator. The scale may
/// imply a fractional size.
struct ResizeTarget<'g> {
    len: Dim,
    scale: [Expr<'g>; 2],
}

impl<'g> ResizeTarget<'g> {
    fn new(ctx: &NodeContext<'_, 'g>, len: Dim, scale: [Dim; 2]) -> Self {
        Self { len, scale: scale.map(|part| ctx.graph().scalar(F64, part)) }
    }
}

fn lower_resize<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let (mut x, dtype) = (ctx.first_input()?, ctx.first_input()?.dtype()?);
    let axes = resolve_axes(ctx.get_int_list_attribute("axes")?, x.rank()?, x.rank()?)?;
    let dims: Vec<Dim> = axes.iter().map(|&axis| x.dim(axis)).collect();
    let (mode, crops) = (
        ctx.get_string_attribute_or("mode", "nearest")?,
        get_coordinate_mode(ctx)? == "tf_crop_and_resize",
    );
    let is_rounded = mode != "nearest" && !dtype.is_float();
    x = if is_rounded { x.cast(F64) } else { x };
    let mut in_bounds_masks = Vec::new();
    for (i, (&axis, target)) in axes.iter().zip(compute_resize_targets(ctx, &dims)?).enumerate() {
        let source = match crops {
            true => compute_cropped_coordinates(ctx, dims[i], target.len, [i, axes.len() + i])?,
            false if target.scale[0].is(target.scale[1]) => continue,
            false => compute_source_coordinates(ctx, dims[i], &target)?,
        };
        x = match mode {
            "nearest" => x.take(
                axis,
                round_to_nearest(ctx, source, &target)?.cast(I64).clamp(0, dims[i] - 1),
            ),
            _ => x.resample_axis(
                axis,
                source,
                compute_sample_spacing(ctx, &target)?,
                get_interpolation(ctx)?,
            )?,
        };
        let is_inside = source.greater_equal(0.0) & source.less_equal(dims[i] - 1);
        in_bounds_masks.extend(crops.then(|| is_inside.align_to_axis(x, axis)));
    }
    let extrapolation_value = ctx
        .graph()
        .scalar(F64, ctx.get_float_attribute_or("extrapolation_value", 0.0)?)
        .cast(x.dtype()?);
    let x = in_bounds_masks
        .into_iter()
        .fold(x, |x, is_inside| is_inside.select(x, extrapolation_value));
    Ok(if is_rounded { x.round().cast(dtype) } else { x })
}

fn get_coordinate_mode<'a>(ctx: &'a NodeContext<'_, '_>) -> Result<&'a str> {
    ctx.get_string_attribute_or(
        "coordinate_transformation_mode",
        if ctx.opset() < 11 { "asymmetric" } else { "half_pixel" },
    )
}

fn compute_resize_targets<'g>(
    ctx: &NodeContext<'_, 'g>,
    dims: &[Dim],
) -> Result<Vec<ResizeTarget<'g>>> {
    let (g, sizes) = (ctx.graph(), ctx.read_input_as_dims(3, "")?.unwrap_or_default());
    let mut scales: Vec<_> = ctx
        .get_float_list_attribute("scales")?
        .unwrap_or_default()
        .iter()
        .map(|&x| g.scalar(F32, x))
        .collect();
    if let Some(scales_input) = ctx.optional_input(if ctx.opset() < 11 { 1 } else { 2 })
        && scales_input.shape()?.count() != 0.into()
    {
        scales = scales_input.split(0, vec![1; dims.len()]).iter().map(|x| x.squeeze(0)).collect();
    }
    let is_valid =
        scales.len() + sizes.len() == dims.len() && (scales.is_empty() || sizes.is_empty());
    ensure!(
        is_valid,
        "expected either `scales` or `sizes` for {} axes, got {} scales and {} sizes",
        dims.len(),
        scales.len(),
        sizes.len()
    );
    if sizes.is_empty() {
        return dims
            .iter()
            .zip(scales)
            .map(|(&len, scale)| compute_target_from_scale(ctx, len, scale))
            .collect();
    }
    let exact = sizes.iter().zip(dims).map(|(&to, &from)| ResizeTarget::new(ctx, to, [to, from]));
    let scales = g.stack(exact.clone().map(|x| x.scale[0] / x.scale[1]).collect::<Vec<_>>(), 0);
    let scale = match ctx.get_string_attribute_or("keep_aspect_ratio_policy", "stretch")? {
        "stretch" => return Ok(exact.collect()),
        "not_larger" => scales.min(..),
        _ => scales.max(..),
    };
    let rounded = |&len: &Dim| {
        Ok(ResizeTarget {
            len: ctx.to_shape_element(scale * len + 0.5)?.to_dim()?,
            scale: [scale, scale.full_like(1.0)],
        })
    };
    dims.iter().map(rounded).collect()
}

fn compute_target_from_scale<'g>(
    ctx: &NodeContext<'_, 'g>,
    len: Dim,
    scale: Expr<'g>,
) -> Result<ResizeTarget<'g>> {
    _ = scale.id()?;
    let number = ctx
        .scope
        .evaluator
        .evaluate_with_params(scale)
        .and_then(|value| value.to_f64_vec().ok()?.pop());
    ensure!(
        number.is_none_or(|number| number > 0.0),
        "`scales` must be positive, got {}",
        number.unwrap_or_default()
    );
    Ok(match number.and_then(Ratio::approximate_f32) {
        Some(Ratio { numerator, denominator }) => {
            ResizeTarget::new(ctx, len * numerator / denominator, [numerator, denominator.into()])
        }
        None => ResizeTarget {
            len: ctx.to_shape_element(scale * len)?.to_dim()?,
            scale: [scale.cast(F64), ctx.graph().scalar(F64, 1.0)],
        },
    })
}

/// Returns the input coordinate of each output index. Each is a single division of multiples of
/// 0.5, so that ties between two neighbours are exact.
fn compute_source_coordinates<'g>(
    ctx: &NodeContext<'_, 'g>,
    from: Dim,
    target: &ResizeTarget<'g>,
) -> Result<Expr<'g>> {
    let (g, to, [numerator, denominator]) = (ctx.graph(), target.len, target.scale);
    let coordinate = g.arange(F64, to);
    let centre = (coordinate + 0.5) * denominator;
    Ok(match get_coordinate_mode(ctx)? {
        "asymmetric" => coordinate * denominator / numerator,
        "align_corners" => coordinate * (from - 1) / (to - 1).max(1),
        "tf_half_pixel_for_nn" => centre / numerator,
        "half_pixel_symmetric" => {
            (centre * 2.0 + (numerator * from - denominator * to)) / (numerator * 2.0) - 0.5
        }
        "pytorch_half_pixel" => g.scalar(I64, to).greater(1).select(centre / numerator - 0.5, 0.0),
        _ => centre / numerator - 0.5,
    })
}

/// Returns the input coordinates within the normalized region of interest in input 1.
fn compute_cropped_coordinates<'g>(
    ctx: &NodeContext<'_, 'g>,
    from: Dim,
    to: Dim,
    ends: [usize; 2],
) -> Result<Expr<'g>> {
    let (g, region) = (ctx.graph(), ctx.input(1)?.cast(F64));
    let [start, end] = ends.map(|index| region.index(0, index));
    let fraction = g.scalar(I64, to).greater(1).select(g.arange(F64, to) / (to - 1).max(1), 0.5);
    Ok((start * (1.0 - fraction) + end * fraction) * (from - 1))
}

fn round_to_nearest<'g>(
    ctx: &NodeContext<'_, 'g>,
    source: Expr<'g>,
    target: &ResizeTarget<'g>,
) -> Result<Expr<'g>> {
    Ok(match ctx.get_string_attribute_or("nearest_mode", "round_prefer_floor")? {
        // These opsets do not specify the rounding, and ONNX Runtime rounds up when downsampling.
        _ if ctx.opset() < 11 => {
            target.scale[0].less(target.scale[1]).select(source.ceil(), source.floor())
        }
        "floor" => source.floor(),
        "ceil" => source.ceil(),
        "round_prefer_ceil" => (source + 0.5).floor(),
        _ => (source - 0.5).ceil(),
    })
}

fn get_interpolation(ctx: &NodeContext<'_, '_>) -> Result<Interpolation> {
    let interpolation = if ctx.get_string_attribute_or("mode", "")? == "cubic" {
        Interpolation::cubic()
    } else {
        Interpolation::linear()
    };
    let border =
        if ctx.get_bool_attribute("exclude_outside")? { Border::Excluded } else { Border::Edge };
    Ok(interpolation
        .coefficient(ctx.get_float_attribute_or("cubic_coeff_a", -0.75)?)
        .antialias(ctx.get_bool_attribute("antialias")?)
        .border(border))
}

/// Returns the distance between sample coordinates, as a fraction. Only antialiasing uses it.
fn compute_sample_spacing<'g>(
    ctx: &NodeContext<'_, 'g>,
    target: &ResizeTarget<'g>,
) -> Result<[Dim; 2]> {
    const DENOMINATOR: i64 = 1 << 24;
    if !ctx.get_bool_attribute("antialias")? {
        return Ok([Dim::ONE; 2]);
    }
    Ok([
        ctx.to_shape_element(target.scale[1] * DENOMINATOR / target.scale[0])?.to_dim()?,
        DENOMINATOR.into(),
    ])
}
