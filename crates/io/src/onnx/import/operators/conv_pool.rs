//! Convolution and pooling, over any number of axes.

use tensor_core::DType::{F32, F64, I64};
use tensor_graph::ir::{Op, Window};
use tensor_graph::{Dim, Dims, Expr, Result, ScatterMode, Sliding, Type, keep, shape};

use super::{NodeContext, Operator, declare_multi_output_op, declare_single_output_op};
use crate::onnx::import::broadcast::{constrain_dim, constrain_shape};
use crate::onnx::import::context::require_some;
use crate::onnx::window_axis::{WindowAxis, is_in_bounds};

macro_rules! attributes {
    ($own:literal) => {
        concat!(
            "auto_pad=NOTSET|VALID|SAME_UPPER|SAME_LOWER dilations kernel_shape pads strides ",
            $own
        )
    };
}

pub(super) const CONV_ATTRIBUTES: &str = attributes!("group");

pub(super) const OPERATORS: &[Operator] = &[
    declare_single_output_op(
        "AveragePool",
        attributes!("ceil_mode count_include_pad"),
        lower_average_pool,
    ),
    declare_single_output_op("Col2Im", "dilations pads strides", lower_col2im),
    declare_single_output_op("Conv", CONV_ATTRIBUTES, |ctx| lower_conv(ctx, false)),
    declare_single_output_op(
        "ConvTranspose",
        attributes!("group output_padding output_shape"),
        |ctx| lower_conv(ctx, true),
    ),
    declare_single_output_op("LpPool", attributes!("ceil_mode p"), lower_lp_pool),
    declare_multi_output_op("MaxPool", attributes!("ceil_mode storage_order"), lower_max_pool),
    declare_single_output_op("MaxUnpool", "kernel_shape pads strides", lower_max_unpool),
];

/// Returns an attribute of `count` integers, each at least `min`, which is also the default.
fn get_per_axis_attribute(
    ctx: &NodeContext<'_, '_>,
    name: &str,
    count: usize,
    min: i64,
) -> Result<Vec<usize>> {
    let values = ctx
        .get_int_list_attribute(name)?
        .filter(|values| !values.is_empty())
        .unwrap_or_else(|| vec![min; count]);
    let is_valid =
        values.len() == count && values.iter().all(|number| (min..1 << 31).contains(number));
    ensure!(
        is_valid,
        "`{name}` must be {count} integers in {min}..2^31, got {:.80}",
        format!("{values:?}")
    );
    Ok(values.into_iter().map(|number| number as usize).collect())
}

/// Returns the window geometry and the trailing padding of each spatial axis.
pub(super) fn compute_window_axes(
    ctx: &NodeContext<'_, '_>,
    shape: &Dims,
    sizes: &[usize],
    transposed: bool,
) -> Result<Vec<(WindowAxis, Dim)>> {
    let (rank, mode) = (sizes.len(), ctx.get_string_attribute_or("auto_pad", "NOTSET")?);
    ensure!(
        rank > 0 && shape.len() == rank + 2,
        "`kernel_shape` must have one size for each spatial axis of shape {shape}, got {sizes:?}"
    );
    ensure!(!sizes.contains(&0), "`kernel_shape` must have positive sizes, got {sizes:?}");
    let (strides, dilations) = (
        get_per_axis_attribute(ctx, "strides", rank, 1)?,
        get_per_axis_attribute(ctx, "dilations", rank, 1)?,
    );
    let (pads, extra) = (
        get_per_axis_attribute(ctx, "pads", 2 * rank, 0)?,
        get_per_axis_attribute(ctx, "output_padding", rank, 0)?,
    );
    let (output_shape, ceil) = (
        ctx.get_int_list_attribute("output_shape")?.unwrap_or_default(),
        ctx.get_bool_attribute("ceil_mode")?,
    );
    let window_axis = |axis: usize| {
        let (len, stride) = (shape[axis + 2], strides[axis]);
        let window_axis = WindowAxis {
            size: sizes[axis],
            stride,
            dilation: dilations[axis],
            ..WindowAxis::identity(len)
        };
        let full = window_axis.compute_covered_size(len) + extra[axis];
        // Some exporters include the batch and channel dims in `output_shape`.
        let output_size = (output_shape.len() + axis)
            .checked_sub(rank)
            .map(|index| Dim::from(output_shape[index]));
        let same = if transposed { len * stride } else { len.div_ceil(stride) };
        if let Some(count) = output_size.or(mode.starts_with("SAME").then_some(same)) {
            let total = if transposed {
                full - count
            } else {
                window_axis.compute_covered_size(count) - len
            }
            .max(0);
            let before = if mode == "SAME_UPPER" { total / 2 } else { total - total / 2 };
            return (WindowAxis { pad_before: before, count, ..window_axis }, total - before);
        }
        let [before, after] = [pads[axis], pads[rank + axis]].map(Dim::from);
        let slack = len + before + after - window_axis.receptive_field();
        let count = match () {
            () if transposed => full - before - after,
            // The last window may extend past the padding, but must not start in it.
            () if ceil && mode == "NOTSET" => {
                (slack.div_ceil(stride) + 1).min((len + before).div_ceil(stride))
            }
            () => slack / stride + 1,
        };
        (WindowAxis { pad_before: before, count, ..window_axis }, after)
    };
    Ok((0..rank).map(window_axis).collect())
}

fn build_window([height, width]: [WindowAxis; 2]) -> Window {
    let per_axis = |field: fn(WindowAxis) -> usize| [field(height), field(width)];
    let pad_before = per_axis(|window_axis| window_axis.pad_before.as_concrete());
    Window {
        size: per_axis(|s| s.size),
        stride: per_axis(|s| s.stride),
        dilation: per_axis(|s| s.dilation),
        pad_before,
    }
}

fn lower_conv<'g>(ctx: &NodeContext<'_, 'g>, transposed: bool) -> Result<Expr<'g>> {
    lower_conv_with_operands(
        ctx,
        [ctx.first_input()?, ctx.input(1)?],
        ctx.optional_input(2),
        transposed,
    )
}

pub(super) fn lower_conv_with_operands<'g>(
    ctx: &NodeContext<'_, 'g>,
    [x, weights]: [Expr<'g>; 2],
    bias: Option<Expr<'g>>,
    transposed: bool,
) -> Result<Expr<'g>> {
    let groups = ctx.get_int_attribute_or("group", 1)?;
    let weight_shape = weights.shape_and_axis(2)?.0;
    let sizes = require_some(
        Dims::from(&weight_shape[2..]).fixed(),
        format_args!("weights with a static kernel shape, got shape {weight_shape}"),
    )?;
    let window_axes = compute_window_axes(ctx, &x.shape()?, &sizes, transposed)?
        .into_iter()
        .map(|(window_axis, _)| window_axis)
        .collect();
    ensure!((1..1 << 31).contains(&groups), "`group` must be in 1..2^31, got {groups}");
    let channels = if transposed { weights.dim(0) } else { weights.dim(1) * groups };
    constrain_dim(x, 1, channels)?.with_f32_upcast(|x| {
        let dtype = x.dtype()?;
        let y = convolve_nd(x, weights.cast(dtype), window_axes, groups as usize, transposed)?;
        bias.map_or(Ok(y), |bias| Ok(y + bias.cast(dtype).align_to_axis(y, 1)))
    })
}

/// The primitives are 2-D and need static padding. For any other spatial axis, the taps are
/// merged into the channels and the output indices into the batch.
fn convolve_nd<'g>(
    mut x: Expr<'g>,
    mut w: Expr<'g>,
    mut window_axes: Vec<WindowAxis>,
    groups: usize,
    transposed: bool,
) -> Result<Expr<'g>> {
    let (rank, inputs) = (x.rank()?, usize::from(!transposed));
    if rank == 3 {
        window_axes.insert(0, WindowAxis::identity(Dim::ONE));
        return Ok(convolve_nd(x.unsqueeze(2), w.unsqueeze(2), window_axes, groups, transposed)?
            .squeeze(2));
    }
    for (axis, window_axis) in (2..).zip(&mut window_axes) {
        if axis < rank - 2 || window_axis.pad_before.fixed().is_none() {
            let taps = if transposed {
                window_axis.gather_transposed_taps(x, axis)?
            } else {
                window_axis.gather_taps(x, axis)?
            };
            x = taps.move_axis(axis, 2).merge_axes(1);
            w = w.move_axis(axis, inputs + 1).merge_axes(inputs).unsqueeze(axis);
            *window_axis = WindowAxis::identity(window_axis.count);
        }
    }
    let (x, last) = (x.move_axis(1, rank - 3), [window_axes[rank - 4], window_axes[rank - 3]]);
    let (shape, w) = (x.shape()?, w.reshape(w.shape()?.splice(2..rank - 2, &[])));
    let batch = |shape: &Dims| shape.splice(0..rank - 3, &[Dims::from(&shape[..rank - 3]).count()]);
    let (op, channels) = match transposed {
        true => (Op::ConvInputGrad { window: build_window(last), groups }, w.dim(1) * groups),
        false => (Op::Conv { window: build_window(last), groups }, w.dim(0)),
    };
    let result = shape.splice(rank - 3..rank, &[channels, last[0].count, last[1].count]);
    let y = x.graph().add_node(
        op,
        &[x.reshape(batch(&shape)), w],
        Type::new(x.dtype()?, batch(&result)),
    )?;
    Ok(y.reshape(result).move_axis(rank - 3, 1))
}

fn compute_pool_axes(
    ctx: &NodeContext<'_, '_>,
    transposed: bool,
) -> Result<Vec<(WindowAxis, Dim)>> {
    let rank =
        require_some(ctx.get_int_list_attribute("kernel_shape")?, "attribute `kernel_shape`")?
            .len();
    compute_window_axes(
        ctx,
        &ctx.first_input()?.shape()?,
        &get_per_axis_attribute(ctx, "kernel_shape", rank, 1)?,
        transposed,
    )
}

/// Returns the window size and options of a pooling primitive, if one supports this node.
fn get_pool_options(
    ctx: &NodeContext<'_, '_>,
    window_axes: &[(WindowAxis, Dim)],
) -> Result<Option<([usize; 2], Sliding)>> {
    let is_fixed = window_axes
        .iter()
        .all(|(window_axis, after)| window_axis.pad_before.fixed().and(after.fixed()).is_some());
    if window_axes.len() > 2 || !is_fixed || !matches!(ctx.first_input()?.dtype()?, F32 | F64) {
        return Ok(None);
    }
    let [height, width] = [window_axes[0], window_axes[window_axes.len() - 1]];
    let Window { size, stride, dilation, pad_before } = build_window([height.0, width.0]);
    let options = Sliding::new()
        .stride(stride)
        .dilation(dilation)
        .uneven_padding(pad_before, [height.1.as_concrete(), width.1.as_concrete()])
        .ceil(
            ctx.get_bool_attribute("ceil_mode")?
                && ctx.get_string_attribute_or("auto_pad", "NOTSET")? == "NOTSET",
        )
        .count_padding(ctx.get_bool_attribute("count_include_pad")?);
    Ok(Some((size, options)))
}

fn lower_average_pool<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let window_axes = compute_pool_axes(ctx, false)?;
    if let Some((size, options)) = get_pool_options(ctx, &window_axes)? {
        return Ok(ctx.first_input()?.avg_pool(size, options));
    }
    ctx.first_input()?.with_f32_upcast(|mut x| {
        for (axis, (window_axis, after)) in (2..).zip(window_axes) {
            let (tap_indices, len) = (window_axis.tap_indices(ctx.graph()), x.dim(axis));
            let is_counted = if ctx.get_bool_attribute("count_include_pad")? {
                tap_indices.less(len + after)
            } else {
                is_in_bounds(tap_indices, len)
            };
            x = window_axis.gather_taps(x, axis)?.sum(axis)
                / is_counted.cast(x.dtype()?).sum(0).align_to_axis(x, axis);
        }
        Ok(x)
    })
}

fn lower_max_pool<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Vec<Expr<'g>>> {
    let (mut x, window_axes) = (ctx.first_input()?, compute_pool_axes(ctx, false)?);
    if let (Some((size, options)), 1) =
        (get_pool_options(ctx, &window_axes)?, ctx.node.output.len())
    {
        return Ok(vec![x.max_pool(size, options)]);
    }
    let mut order = Vec::from_iter(0..x.rank()?);
    if ctx.get_bool_attribute("storage_order")? {
        order[2..].reverse();
    }
    let stored = x.permute(&order).shape()?;
    let mut indices = ctx.graph().arange(I64, stored.count()).reshape(stored).permute(&order);
    // Reducing from the last axis to the first finds the first maximum in row-major order.
    for (axis, (window_axis, _)) in (2..order.len()).zip(window_axes).rev() {
        let first = window_axis.gather_taps_with_edge_padding(x, axis).argmax(keep(axis));
        [x, indices] = [x, indices].map(|x| {
            window_axis.gather_taps_with_edge_padding(x, axis).gather(axis, first).squeeze(axis)
        });
    }
    Ok(vec![x, indices])
}

fn lower_lp_pool<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let (window_axes, p) =
        (compute_pool_axes(ctx, false)?, ctx.get_int_attribute_or("p", 2)? as f64);
    ctx.first_input()?.with_f32_upcast(|x| {
        let mut sums = x.abs().pow(p);
        for (axis, (window_axis, _)) in (2..).zip(window_axes) {
            sums = window_axis.gather_taps(sums, axis)?.sum(axis);
        }
        Ok(sums.pow(p.recip()))
    })
}

fn lower_max_unpool<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let (x, window_axes) = (ctx.first_input()?, compute_pool_axes(ctx, true)?);
    let dims = window_axes.iter().map(|(window_axis, _)| window_axis.count);
    let default_shape = || [x.dim(0), x.dim(1)].into_iter().chain(dims).collect();
    let shape = Dims::from(ctx.read_input_as_dims(2, "")?.unwrap_or_else(default_shape));
    let indices = constrain_shape(ctx.input(1)?, &x.shape()?)?.flatten(0);
    let zeros = ctx.graph().zeros(x.dtype()?, [shape.count()]);
    Ok(zeros.scatter(0, indices, x.flatten(0), ScatterMode::Replace).reshape(shape))
}

/// Scatter-adds the taps of each window into the image.
fn lower_col2im<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let (g, columns) = (ctx.graph(), ctx.first_input()?);
    let (image, sizes) = (
        require_some(ctx.read_input_as_dims(1, "")?, "input `image_shape`")?,
        require_some(ctx.read_input_as_dims(2, "")?, "input `block_shape`")?,
    );
    let rank = image.len();
    ensure!(
        sizes.len() == rank,
        "`block_shape` {sizes:?} and `image_shape` {image:?} must have equal lengths"
    );
    ensure!(rank <= 8, "`image_shape` must have at most 8 elements, got {rank}");
    let (strides, dilations) = (
        get_per_axis_attribute(ctx, "strides", rank, 1)?,
        get_per_axis_attribute(ctx, "dilations", rank, 1)?,
    );
    let pads = get_per_axis_attribute(ctx, "pads", 2 * rank, 0)?;
    // The flat index of each tap in the padded image, as `[taps, windows]`.
    let (mut indices, mut padded) = (g.zeros(I64, [1, 1]), Vec::new());
    for axis in 0..rank {
        let len = image[axis] + pads[axis] + pads[rank + axis];
        let count = (len - (sizes[axis] - 1) * dilations[axis] - 1) / strides[axis] + 1;
        let offsets =
            (g.arange(I64, sizes[axis]) * dilations[axis]).reshape(shape![sizes[axis], 1, 1]);
        let combined = indices.unsqueeze(2).unsqueeze(1) * len
            + offsets
            + g.arange(I64, count) * strides[axis];
        indices = combined.merge_axes(2).merge_axes(0);
        padded.push(len);
    }
    let leading = [columns.dim(0), columns.dim(1) / indices.dim(0)];
    let columns =
        constrain_shape(columns, &[leading[0], leading[1] * indices.dim(0), indices.dim(1)])?;
    let flat = |len: Dim| shape![leading[0], leading[1], len];
    let values = columns.reshape(flat(indices.shape()?.count()));
    let indices = indices.flatten(0).broadcast_to(values.shape()?);
    let zeros = g.zeros(values.dtype()?, flat(Dims::from(&padded[..]).count()));
    let sums = zeros
        .scatter(2, indices, values, ScatterMode::Add)
        .reshape([&leading, &padded[..]].concat());
    Ok((0..rank).fold(sums, |x, axis| x.narrow(axis + 2, pads[axis], image[axis])))
}
