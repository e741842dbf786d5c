//! Operators that rearrange elements.

use tensor_core::DType::I64;
use tensor_core::Position;
use tensor_graph::{Dim, Dims, Expr, Padding, Result, shape};

use super::{NodeContext, Operator, declare_multi_output_op, declare_single_output_op};
use crate::onnx::import::broadcast::{
    broadcast_shapes, broadcast_symbolic_axes, build_equality_indicator, constrain_shape,
};
use crate::onnx::import::context::require_some;
use crate::onnx::import::shape_element::ShapeElement;

/// Exceeds any dim, so `dim.min(flag * DIM_UPPER_BOUND)` is `dim` or 0 for a `flag` of 1 or 0.
const DIM_UPPER_BOUND: i64 = 1 << 40;

pub(super) const OPERATORS: &[Operator] = &[
    declare_single_output_op("CenterCropPad", "axes", lower_center_crop_pad),
    declare_single_output_op("Concat", "axis", |ctx| {
        concat_with_dim_constraints(
            &ctx.require_all_inputs()?,
            if ctx.opset() < 4 {
                ctx.get_int_attribute_or("axis", 1)?
            } else {
                ctx.require_int_attribute("axis")?
            },
        )
    }),
    declare_single_output_op("DepthToSpace", "blocksize mode=DCR|CRD", lower_depth_to_space),
    declare_single_output_op("Expand", "", lower_expand),
    declare_single_output_op("Flatten", "axis", |ctx| {
        flatten_to_matrix(ctx.first_input()?, ctx.get_int_attribute_or("axis", 1)?)
    }),
    declare_single_output_op("Pad", "mode=constant|edge|reflect|wrap pads value", lower_pad),
    declare_single_output_op("Reshape", "allowzero shape", lower_reshape),
    declare_single_output_op("SpaceToDepth", "blocksize mode=DCR|CRD", lower_space_to_depth),
    declare_multi_output_op("Split", "axis num_outputs split", lower_split),
    declare_single_output_op("Squeeze", "axes", lower_squeeze),
    declare_single_output_op("Tile", "", lower_tile),
    declare_single_output_op("Transpose", "perm", lower_transpose),
    declare_single_output_op("Trilu", "upper", lower_trilu),
    declare_single_output_op("Unsqueeze", "axes", lower_unsqueeze),
];

/// Returns `axes` as distinct non-negative axes below `rank`. Defaults to the first `count`.
pub(super) fn resolve_axes(
    axes: Option<Vec<i64>>,
    rank: usize,
    count: usize,
) -> Result<Vec<usize>> {
    let mut resolved = Vec::new();
    for axis in axes.unwrap_or_else(|| (0..count as i64).collect()) {
        let axis = axis.axis("axes", rank)?;
        ensure!(!resolved.contains(&axis), "`axes` must be distinct, got {axis} twice");
        resolved.push(axis);
    }
    Ok(resolved)
}

/// Flattens the axes before `axis` into rows, and the remaining axes into columns.
pub(super) fn flatten_to_matrix(x: Expr<'_>, axis: i64) -> Result<Expr<'_>> {
    let shape = x.shape()?;
    let axis = if axis == shape.len() as i64 { shape.len() } else { x.shape_and_axis(axis)?.1 };
    Ok(x.reshape([&shape[..axis], &shape[axis..]].map(|part| Dims::from(part).count())))
}

/// Lowers `Reshape`, where 0 copies the input's dim and -1 is inferred.
fn lower_reshape<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let (g, x, mut shape) = (
        ctx.graph(),
        ctx.first_input()?,
        require_some(ctx.read_shape_elements(1, "shape")?, "input `shape`")?,
    );
    let (input_shape, copies_zero_dims) = (x.shape()?, !ctx.get_bool_attribute("allowzero")?);
    // A symbolic dim that divides the element count is 0 only for an empty input. It stays as it
    // is, so that later shapes are provably equal.
    let count = input_shape.count();
    let is_independent = |len: Dim| {
        len.fixed().is_none() && !input_shape.contains(&len) && count / len * len != count
    };
    for (axis, element) in shape.iter_mut().enumerate().filter(|_| copies_zero_dims) {
        *element = match *element {
            ShapeElement::Dynamic(len) if axis < input_shape.len() => {
                ShapeElement::Dynamic(len.equal(0).select(input_shape[axis], len))
            }
            _ if element.as_constant() == Some(0) => {
                ShapeElement::Static(x.shape_and_axis(axis)?.0[axis])
            }
            ShapeElement::Static(len) if axis < input_shape.len() && is_independent(len) => {
                // This form names the input's dim once, so chained reshapes grow only linearly.
                let copied = input_shape[axis]
                    .min(build_equality_indicator(len, 0.into()) * DIM_UPPER_BOUND);
                ShapeElement::Static(len + copied)
            }
            unchanged => unchanged,
        };
    }
    let is_inferred = |element: &ShapeElement<'g>| element.as_constant() == Some(-1);
    if shape.iter().any(|element| element.as_static().is_none()) && !shape.iter().any(is_inferred) {
        let others = shape.iter().fold(g.scalar(I64, 1), |count, len| count * len.to_expr(g).abs());
        for element in &mut shape {
            if let ShapeElement::Dynamic(len) = element {
                *len = len.equal(-1).select(g.scalar(I64, count) / others.maximum(1), *len);
            }
        }
    }
    let dims = shape.into_iter().map(ShapeElement::to_dim).collect::<Result<Dims>>()?;
    let has_inferred_dim = dims.contains(&Dim::from(-1));
    let resolve_inferred = |(axis, &len): (usize, &Dim)| {
        if has_inferred_dim || !is_independent(len) || (-len - 1).is_negative() {
            return len;
        }
        let inferred = count / dims.splice(axis..axis + 1, &[]).count().max(1);
        len + (inferred + 1).min(build_equality_indicator(len, Dim::from(-1)) * DIM_UPPER_BOUND)
    };
    Ok(x.reshape(dims.iter().enumerate().map(resolve_inferred).collect::<Dims>()))
}

fn lower_center_crop_pad<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let (x, sizes) =
        (ctx.first_input()?, require_some(ctx.read_input_as_dims(1, "")?, "input `shape`")?);
    let axes = resolve_axes(ctx.get_int_list_attribute("axes")?, x.rank()?, x.rank()?)?;
    ensure!(axes.len() == sizes.len(), "`shape` must have {} elements, got {sizes:?}", axes.len());
    Ok(axes.into_iter().zip(sizes).fold(x, |x, (axis, to)| {
        let (from, kept) = (x.dim(axis), x.dim(axis).min(to));
        let (middle, before) = (x.narrow(axis, (from - kept) / 2, kept), (to - kept) / 2);
        middle.pad(axis, before, to - kept - before, Padding::Constant(0.0))
    }))
}

fn lower_squeeze<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let (x, shape) = (ctx.first_input()?, ctx.first_input()?.shape()?);
    let Some(axes) = ctx.read_static_ints(1, "axes")? else {
        // Symbolic dims are kept. A run in which one is 1 fails, because the rank would differ.
        let checked = |x: Expr<'g>, (axis, &len): (usize, &Dim)| match len.fixed() {
            Some(_) => x,
            None => x.narrow(axis, build_equality_indicator(len, Dim::ONE), len),
        };
        let x = shape.iter().enumerate().fold(x, checked);
        return Ok(x.reshape(shape.iter().filter(|&&len| len != Dim::ONE).collect::<Dims>()));
    };
    let mut axes = resolve_axes(Some(axes), shape.len(), 0)?;
    axes.sort_unstable();
    Ok(axes.into_iter().rfold(x, Expr::squeeze))
}

fn lower_unsqueeze<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let (x, axes) =
        (ctx.first_input()?, require_some(ctx.read_static_ints(1, "axes")?, "input `axes`")?);
    ensure!(axes.len() <= 64, "`axes` must have at most 64 elements, got {}", axes.len());
    let rank = x.rank()? + axes.len();
    let mut axes = resolve_axes(Some(axes), rank, 0)?;
    axes.sort_unstable();
    Ok(axes.into_iter().fold(x, Expr::unsqueeze))
}

fn lower_transpose<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let (x, rank) = (ctx.first_input()?, ctx.first_input()?.rank()?);
    let order =
        ctx.get_int_list_attribute("perm")?.unwrap_or_else(|| (0..rank as i64).rev().collect());
    Ok(x.permute(resolve_axes(Some(order), rank, 0)?))
}

fn lower_expand<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let shape = broadcast_shapes(
        &ctx.first_input()?.shape()?,
        &require_some(ctx.read_input_as_dims(1, "")?, "input `shape`")?,
    )?;
    Ok(broadcast_symbolic_axes(ctx.first_input()?, &shape)?.broadcast_to(shape))
}

fn lower_tile<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let (x, repeats) =
        (ctx.first_input()?, require_some(ctx.read_input_as_dims(1, "")?, "input `repeats`")?);
    ensure!(
        repeats.len() == x.rank()?,
        "`repeats` must have one element per axis of shape {}, got {repeats:?}",
        x.shape()?
    );
    Ok(repeats.iter().enumerate().fold(x, |x, (axis, times)| x.tile(axis, times)))
}

/// Concatenates `parts`, whose other dims are constrained to be equal at run time.
pub(super) fn concat_with_dim_constraints<'g>(parts: &[Expr<'g>], axis: i64) -> Result<Expr<'g>> {
    let (mut shape, axis) =
        require_some(parts.first(), "at least one tensor to concatenate")?.shape_and_axis(axis)?;
    for part in parts {
        // Prefer a static dim to a symbolic one.
        for (len, &other) in shape.iter_mut().zip(part.shape()?.iter()) {
            *len = if len.fixed().is_none() && other.fixed().is_some() { other } else { *len };
        }
    }
    let constrained =
        parts.iter().map(|&part| constrain_shape(part, &shape.with_dim(axis, part.dim(axis))));
    Ok(parts[0].graph().concat(constrained.collect::<Result<Vec<_>>>()?, axis))
}

fn lower_split<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Vec<Expr<'g>>> {
    let (x, count) = (ctx.first_input()?, ctx.node.output.len());
    let (axis, num_outputs) =
        (ctx.resolve_axis_attribute(x, 0)?, ctx.get_optional_int_attribute("num_outputs")?);
    let sizes = ctx
        .read_input_as_dims(1, "split")?
        .filter(|sizes| !sizes.is_empty())
        .unwrap_or_else(|| {
            let (len, chunk_size) = (x.dim(axis), x.dim(axis).div_ceil(count));
            let last = if num_outputs.is_some() {
                len - chunk_size * count + chunk_size
            } else {
                chunk_size
            };
            (1..=count).map(|chunk| if chunk < count { chunk_size } else { last }).collect()
        });
    let is_valid =
        sizes.len() == count && num_outputs.is_none_or(|chunk_count| chunk_count == count as i64);
    ensure!(
        is_valid,
        "`split` or `num_outputs` must specify {count} outputs, got {}",
        num_outputs.unwrap_or(sizes.len() as i64)
    );
    Ok(x.split(axis, sizes))
}

fn lower_pad<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let (g, mut x, pads) = (
        ctx.graph(),
        ctx.first_input()?,
        require_some(ctx.read_shape_elements(1, "pads")?, "input `pads`")?,
    );
    let pads = pads.into_iter().map(ShapeElement::to_signed_dim).collect::<Result<Vec<_>>>()?;
    let axes = resolve_axes(ctx.read_static_ints(3, "")?, x.rank()?, x.rank()?)?;
    ensure!(
        pads.len() == 2 * axes.len(),
        "`pads` must have {} elements, got {pads:?}",
        2 * axes.len()
    );
    let value = ctx
        .optional_input(2)
        .unwrap_or(g.scalar(x.dtype()?, ctx.get_float_attribute_or("value", 0.0)?))
        .reshape(shape![]);
    let padding = match ctx.get_string_attribute_or("mode", "constant")? {
        "edge" => Some(Padding::Edge),
        "reflect" => Some(Padding::Reflect),
        "wrap" => Some(Padding::Wrap),
        _ => (value.as_splat_f64() == Some(0.0)).then_some(Padding::Constant(0.0)),
    };
    for (i, &axis) in axes.iter().enumerate() {
        // Negative padding crops. Past the end of the input, it crops the opposite padding.
        let [before, after] = [pads[i], pads[axes.len() + i]];
        let (len, cropped) = (x.dim(axis), (-before).max(0));
        let total = len + before + after;
        x = x.narrow(axis, cropped.min(len), (len - cropped - (-after).max(0)).max(0));
        let (shape, [before, after]) =
            (x.shape()?, [before, after].map(|pad| pad.max(0).min(total.max(0))));
        let border = |len: Dim| value.broadcast_to(shape.with_dim(axis, len));
        x = match padding {
            _ if before + after == 0.into() => x,
            Some(padding) => x.pad(axis, before, after, padding),
            None => g.concat([border(before), x, border(after)], axis),
        };
        x = x.reshape(shape.with_dim(axis, total));
    }
    Ok(x)
}

fn lower_trilu<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let offset = if ctx.optional_input(1).is_some() {
        ctx.to_shape_element(ctx.input(1)?)?.to_signed_dim()?
    } else {
        0.into()
    };
    Ok(if ctx.get_int_attribute_or("upper", 1)? != 0 {
        ctx.first_input()?.triu(offset)
    } else {
        ctx.first_input()?.tril(offset)
    })
}

/// Returns the NCHW dims of input 0, and the block size.
fn get_dims_and_block_size(ctx: &NodeContext<'_, '_>) -> Result<([Dim; 4], Dim)> {
    let (shape, size) = (ctx.first_input()?.shape()?, ctx.require_int_attribute("blocksize")?);
    ensure!(size > 0, "`blocksize` must be positive, got {size}");
    Ok((
        require_some(
            shape[..].try_into().ok(),
            format_args!("an input of rank 4, got shape {shape}"),
        )?,
        size.into(),
    ))
}

fn lower_depth_to_space<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let ([batch, depth, height, width], size) = get_dims_and_block_size(ctx)?;
    let channels = depth / (size * size);
    let permuted = match ctx.get_string_attribute_or("mode", "DCR")? {
        "DCR" => ctx
            .first_input()?
            .reshape([batch, size, size, channels, height, width])
            .permute([0, 3, 4, 1, 5, 2]),
        _ => ctx
            .first_input()?
            .reshape([batch, channels, size, size, height, width])
            .permute([0, 1, 4, 2, 5, 3]),
    };
    Ok(permuted.merge_axes(4).merge_axes(2))
}

fn lower_space_to_depth<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let ([batch, channels, height, width], size) = get_dims_and_block_size(ctx)?;
    let blocked =
        ctx.first_input()?.reshape([batch, channels, height / size, size, width / size, size]);
    let order = match ctx.get_string_attribute_or("mode", "DCR")? {
        "DCR" => [0, 3, 5, 1, 2, 4],
        _ => [0, 1, 3, 5, 2, 4],
    };
    Ok(blocked.permute(order).merge_axes(1).merge_axes(1))
}
