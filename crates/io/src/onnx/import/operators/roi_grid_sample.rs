//! Operators that sample images at data-dependent coordinates.

use tensor_core::DType::I64;
use tensor_graph::{Border, Dim, Dims, Expr, Interpolation, Result, keep, shape};

use super::conv_pool::compute_window_axes;
use super::elementwise::apply_as_float;
use super::{NodeContext, Operator, declare_single_output_op};
use crate::onnx::import::broadcast::{constrain_dim, constrain_shape};
use crate::onnx::import::context::require_some;

pub(super) const OPERATORS: &[Operator] = &[
    declare_single_output_op("AffineGrid", "align_corners", lower_affine_grid),
    declare_single_output_op(
        "DeformConv",
        "dilations group kernel_shape offset_group pads strides",
        lower_deform_conv,
    ),
    declare_single_output_op(
        "GridSample",
        "align_corners mode=linear|bilinear|cubic|bicubic|nearest \
         padding_mode=zeros|border|reflection",
        lower_grid_sample,
    ),
    declare_single_output_op("MaxRoiPool", "pooled_shape spatial_scale", lower_max_roi_pool),
    declare_single_output_op(
        "RoiAlign",
        "coordinate_transformation_mode=half_pixel|output_half_pixel mode=avg|max output_height \
         output_width sampling_ratio spatial_scale",
        lower_roi_align,
    ),
];

/// Returns the batch size, channel count, height and width of input 0.
fn get_nchw_dims(ctx: &NodeContext<'_, '_>) -> Result<[Dim; 4]> {
    let shape = ctx.first_input()?.shape()?;
    require_some(shape[..].try_into().ok(), format_args!("an input of rank 4, got shape {shape}"))
}

fn lower_affine_grid<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let size = require_some(ctx.read_input_as_dims(1, "")?, "input `size`")?;
    ensure!(size.len() > 2, "`size` must have at least 3 elements, got {}", size.len());
    let transforms =
        constrain_shape(ctx.first_input()?, &shape![size[0], size.len() - 2, size.len() - 1])?;
    Ok(transforms.affine_grid(
        &size[2..],
        Interpolation::linear().align_corners(ctx.get_bool_attribute("align_corners")?),
    ))
}

fn lower_grid_sample<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let (x, grid) = (ctx.first_input()?, ctx.input(1)?);
    let interpolation = match ctx.get_string_attribute_or("mode", "linear")? {
        "nearest" => Interpolation::nearest(),
        "cubic" | "bicubic" => Interpolation::cubic(),
        _ => Interpolation::linear(),
    };
    let border = match ctx.get_string_attribute_or("padding_mode", "zeros")? {
        "zeros" => Border::Zeros,
        "border" => Border::Edge,
        _ => Border::Reflect,
    };
    let sampling =
        interpolation.border(border).align_corners(ctx.get_bool_attribute("align_corners")?);
    let grid = constrain_dim(grid, 0, x.dim(0))?;
    apply_as_float(x, |x| x.grid_sample(grid, sampling))
}

/// Samples each tap of each window at its offset, then multiplies the samples by the filters.
fn lower_deform_conv<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let (g, [batch, channels, height, width], weights) =
        (ctx.graph(), get_nchw_dims(ctx)?, ctx.input(1)?);
    let weight_shape = weights.shape_and_axis(2)?.0;
    let sizes = require_some(
        Dims::from(&weight_shape[2..]).fixed(),
        format_args!("weights with a static kernel shape, got shape {weight_shape}"),
    )?;
    let window_axes = compute_window_axes(ctx, &ctx.first_input()?.shape()?, &sizes, false)?;
    let ([y_axis, x_axis], dtype) = ([window_axes[0].0, window_axes[1].0], weights.dtype()?);
    let (groups, offset_groups) = (
        Dim::from(ctx.get_int_attribute_or("group", 1)?),
        Dim::from(ctx.get_int_attribute_or("offset_group", 1)?),
    );
    let (taps, windows) = (weights.dim(2) * weights.dim(3), y_axis.count * x_axis.count);

    let tap_shape =
        shape![batch * offset_groups, y_axis.size, x_axis.size, y_axis.count, x_axis.count];
    let offsets = constrain_shape(
        ctx.input(2)?,
        &shape![batch, offset_groups * taps * 2, y_axis.count, x_axis.count],
    )?;
    let offsets = offsets.reshape(tap_shape.splice(3..3, &[2.into()]));
    let rows = offsets.index(3, 0) + y_axis.tap_indices(g).cast(dtype).unsqueeze(2).unsqueeze(1);
    let columns = offsets.index(3, 1) + x_axis.tap_indices(g).cast(dtype).unsqueeze(1);
    let grid = g.stack([(columns * 2.0 + 1.0) / width, (rows * 2.0 + 1.0) / height], -1) - 1.0;
    let images = ctx.first_input()?.reshape([
        batch * offset_groups,
        channels / offset_groups,
        height,
        width,
    ]);
    let mut samples = images.grid_sample(grid, Interpolation::linear());
    if let Some(mask) = ctx.optional_input(4) {
        samples *= mask.reshape(tap_shape).unsqueeze(1);
    }

    let depth = weights.dim(1) * taps;
    let filters = weights.reshape([groups, weights.dim(0) / groups, depth]);
    let y = filters.matmul(samples.reshape([batch, groups, depth, windows]));
    let y = y.reshape([batch, weights.dim(0), y_axis.count, x_axis.count]);
    Ok(ctx.optional_input(3).map_or(y, |bias| y + bias.align_to_axis(y, 1)))
}

/// The two interpolation neighbours of each sample on one axis, as `[regions, bins, 2 * samples]`.
struct RoiSamples<'g> {
    indices: Expr<'g>,
    weights: Expr<'g>,
    /// Whether the sample is within its region's sample count.
    is_sampled: Expr<'g>,
    /// The sample count of each region, `[regions, 1, 1]`.
    count: Expr<'g>,
}

fn compute_roi_samples<'g>(
    ctx: &NodeContext<'_, 'g>,
    ends: [Expr<'g>; 2],
    bins: i64,
    len: Dim,
) -> Result<RoiSamples<'g>> {
    let (g, dtype, scale) =
        (ctx.graph(), ends[0].dtype()?, ctx.get_float_attribute_or("spatial_scale", 1.0)?);
    let default_mode = if ctx.opset() < 16 { "output_half_pixel" } else { "half_pixel" };
    let is_centred = ctx.get_string_attribute_or("coordinate_transformation_mode", default_mode)?
        == "half_pixel";
    let [start, end] = ends.map(|x| x.reshape(shape![x.dim(0), 1, 1]) * scale);
    let (start, size) =
        if is_centred { (start - 0.5, end - start) } else { (start, (end - start).maximum(1.0)) };
    let bin = size / bins as f64;
    let (count, max_count) = match ctx.get_int_attribute_or("sampling_ratio", 0)? {
        count @ 1.. => (bin.full_like(count as f64), count.into()),
        _ => (bin.ceil(), bin.ceil().max(..).maximum(1.0).cast(I64).to_dim()?),
    };
    let (samples, divisor) = (g.arange(dtype, max_count), count.maximum(1.0));
    let coordinate =
        start + g.arange(dtype, bins).unsqueeze(1) * bin + (samples + 0.5) * bin / divisor;
    let (is_sampled, inside) =
        (samples.less(count), coordinate.greater_equal(-1.0) & coordinate.less_equal(len));
    let coordinate = coordinate.clamp(0.0, len - 1);
    let (lower, fraction) = (coordinate.floor(), coordinate - coordinate.floor());
    let weight = |fraction: Expr<'g>| (is_sampled & inside).select(fraction, 0.0);
    Ok(RoiSamples {
        indices: g.concat([lower, lower + 1.0], 2).cast(I64).minimum(len - 1),
        weights: g.concat([weight(1.0 - fraction), weight(fraction)], 2),
        is_sampled: is_sampled.tile(2, 2),
        count: divisor,
    })
}

fn lower_roi_align<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let ([batch, channels, height, width], count) = (get_nchw_dims(ctx)?, ctx.input(1)?.dim(0));
    let regions = constrain_shape(ctx.input(1)?, &shape![count, 4])?;
    let ends = |first: usize| [regions.index(1, first), regions.index(1, first + 2)];
    let rows =
        compute_roi_samples(ctx, ends(1), ctx.get_int_attribute_or("output_height", 1)?, height)?;
    let columns =
        compute_roi_samples(ctx, ends(0), ctx.get_int_attribute_or("output_width", 1)?, width)?;
    // The axes are: region, y bin, y tap, x bin, x tap, channel.
    let expand_y = |x: Expr<'g>| x.unsqueeze(3).unsqueeze(3);
    let expand_x = |x: Expr<'g>| x.unsqueeze(1).unsqueeze(1);
    let image = expand_y(constrain_shape(ctx.input(2)?, &[count])?.reshape(shape![count, 1, 1]));
    let indices = (image * height + expand_y(rows.indices)) * width + expand_x(columns.indices);
    let pixels = ctx.first_input()?.move_axis(1, 3).reshape([batch * height * width, channels]);
    let weighted =
        pixels.take(0, indices) * (expand_y(rows.weights) * expand_x(columns.weights)).unsqueeze(5);
    let pooled = if ctx.get_string_attribute_or("mode", "avg")? == "avg" {
        weighted.sum([2, 4]) / (rows.count * columns.count).unsqueeze(3)
    } else {
        let is_sampled = (expand_y(rows.is_sampled) & expand_x(columns.is_sampled)).unsqueeze(5);
        is_sampled
            .any([2, 4])
            .select(is_sampled.select(weighted, f64::NEG_INFINITY).max([2, 4]), 0.0)
    };
    Ok(pooled.move_axis(3, 1))
}

fn lower_max_roi_pool<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let (g, [_, _, height, width], dtype) =
        (ctx.graph(), get_nchw_dims(ctx)?, ctx.first_input()?.dtype()?);
    let bins =
        require_some(ctx.get_int_list_attribute("pooled_shape")?, "attribute `pooled_shape`")?;
    ensure!(bins.len() == 2, "`pooled_shape` must have 2 elements, got {}", bins.len());
    let bins: [i64; 2] = [bins[0], bins[1]];
    let scale = ctx.get_float_attribute_or("spatial_scale", 1.0)?;
    let regions = constrain_shape(ctx.input(1)?, &shape![ctx.input(1)?.dim(0), 5])?;
    let (images, [y_bins, x_bins]) =
        (ctx.first_input()?, [(2, bins[0], height), (1, bins[1], width)]);
    let (_, pooled) = g.scan([]).over([regions]).run(|_, region| {
        // Corners are rounded with ties away from zero.
        let scaled = region[0] * scale;
        let corner =
            |column: usize| (scaled.sign() * (scaled.abs() + 0.5).floor()).index(0, column);
        // A mask of the indices of each axis that belong to each bin.
        let [y_bins, x_bins] = [y_bins, x_bins].map(|(column, bins, len)| {
            let bin = (corner(column + 2) - corner(column) + 1.0).maximum(1.0) / bins as f64;
            let (offset, index) =
                (g.arange(dtype, len) - corner(column), g.arange(dtype, bins).unsqueeze(1));
            offset.greater_equal((index * bin).floor()) & offset.less(((index + 1.0) * bin).ceil())
        });
        let max_per_bin =
            |x: Expr<'g>, bins: Expr<'g>| bins.select(x.unsqueeze(2), f64::NEG_INFINITY).max(3).t();
        let pooled = max_per_bin(
            max_per_bin(images.take(0, region[0].index(0, 0).cast(I64)), x_bins),
            y_bins,
        );
        ([], [(y_bins.any(keep(1)) & x_bins.any(1)).select(pooled, 0.0)])
    })?;
    Ok(pooled[0])
}
