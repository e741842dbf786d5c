//! Generator operators, which create values from attributes and shapes.

use tensor_core::DType::{self, BF16, F16, F32, F64, I32, I64};
use tensor_core::Tensor;
use tensor_graph::{Dim, Dims, Expr, Result, keep, shape};

use super::{NodeContext, Operator, declare_single_output_op};
use crate::onnx::import::context::require_some;
use crate::onnx::import::shape_element::ShapeElement;

pub(super) const OPERATORS: &[Operator] = &[
    declare_single_output_op("Bernoulli", "dtype seed", |ctx| {
        let (dtype, shape) = get_type_from_input(ctx)?;
        Ok(ctx.graph().uniform(F64, shape).less(ctx.first_input()?.cast(F64)).cast(dtype))
    }),
    declare_single_output_op(
        "Constant",
        "sparse_value value value_float value_floats value_int value_ints",
        lower_constant,
    ),
    declare_single_output_op("ConstantOfShape", "value", lower_constant_of_shape),
    declare_single_output_op("EyeLike", "dtype k", lower_eye_like),
    declare_single_output_op("Multinomial", "dtype sample_size seed", lower_multinomial),
    declare_single_output_op("RandomNormal", "dtype mean scale seed shape", |ctx| {
        lower_random_normal(ctx, get_type_from_attributes(ctx)?)
    }),
    declare_single_output_op("RandomNormalLike", "dtype mean scale seed", |ctx| {
        lower_random_normal(ctx, get_type_from_input(ctx)?)
    }),
    declare_single_output_op("RandomUniform", "dtype high low seed shape", |ctx| {
        lower_random_uniform(ctx, get_type_from_attributes(ctx)?)
    }),
    declare_single_output_op("RandomUniformLike", "dtype high low seed", |ctx| {
        lower_random_uniform(ctx, get_type_from_input(ctx)?)
    }),
    declare_single_output_op("Range", "stash_type", lower_range),
    declare_single_output_op("Shape", "start end", lower_shape),
    declare_single_output_op("Size", "", |ctx| {
        Ok(ctx.graph().scalar(I64, ctx.first_input()?.shape()?.count()))
    }),
];

fn lower_constant<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let candidates = [
        ctx.get_tensor_attribute("value")?,
        ctx.get_sparse_tensor_attribute("sparse_value")?,
        ctx.get_optional_float_attribute("value_float")?.map(|value| Tensor::scalar(value as f32)),
        ctx.get_optional_int_attribute("value_int")?.map(Tensor::scalar),
        ctx.get_float_list_attribute("value_floats")?
            .map(|values| Tensor::from_slice(values, [values.len()]))
            .transpose()?,
        ctx.get_int_list_attribute("value_ints")?
            .map(|values| Tensor::from_slice(&values, [values.len()]))
            .transpose()?,
    ];
    Ok(ctx
        .graph()
        .constant(&require_some(candidates.into_iter().flatten().next(), "a `value` attribute")?))
}

fn lower_constant_of_shape<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let value = ctx
        .get_tensor_attribute("value")?
        .map_or_else(|| ctx.graph().scalar(F32, 0), |value| ctx.graph().constant(&value));
    Ok(value
        .reshape(shape![])
        .broadcast_to(require_some(ctx.read_input_as_dims(0, "")?, "a shape as input 0")?))
}

/// Returns the output dtype and shape of an operator whose name ends in `Like`.
fn get_type_from_input(ctx: &NodeContext<'_, '_>) -> Result<(DType, Dims)> {
    Ok((
        ctx.get_dtype_attribute("dtype")?.unwrap_or(ctx.first_input()?.dtype()?),
        ctx.first_input()?.shape()?,
    ))
}

fn lower_eye_like<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let (dtype, shape) = get_type_from_input(ctx)?;
    ensure!(shape.len() == 2, "`input` must have rank 2, got shape {shape}");
    let [row, column] = [0, 1].map(|axis| ctx.graph().arange(I64, shape[axis]));
    Ok((column - row.unsqueeze(1)).equal(ctx.get_int_attribute_or("k", 0)?).cast(dtype))
}

/// Returns the dtype and shape that the attributes specify.
fn get_type_from_attributes(ctx: &NodeContext<'_, '_>) -> Result<(DType, Dims)> {
    Ok((
        ctx.get_dtype_attribute("dtype")?.unwrap_or(F32),
        require_some(ctx.get_int_list_attribute("shape")?, "attribute `shape`")?.into(),
    ))
}

fn lower_random_normal<'g>(
    ctx: &NodeContext<'_, 'g>,
    (dtype, shape): (DType, Dims),
) -> Result<Expr<'g>> {
    Ok(ctx.graph().normal(dtype, shape) * ctx.get_float_attribute_or("scale", 1.0)?
        + ctx.get_float_attribute_or("mean", 0.0)?)
}

fn lower_random_uniform<'g>(
    ctx: &NodeContext<'_, 'g>,
    (dtype, shape): (DType, Dims),
) -> Result<Expr<'g>> {
    let low = ctx.get_float_attribute_or("low", 0.0)?;
    Ok(ctx.graph().uniform(dtype, shape) * (ctx.get_float_attribute_or("high", 1.0)? - low) + low)
}

/// Samples by inverse CDF: counts the classes whose cumulative probability a uniform value reaches.
fn lower_multinomial<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let cdf = ctx.first_input()?.cast(F64).softmax(1).cumsum(1).unsqueeze(1);
    let samples = ctx
        .graph()
        .uniform(F64, shape![cdf.dim(0), ctx.get_int_attribute_or("sample_size", 1)?, 1]);
    let reached = (samples * cdf.max(keep(2))).greater_equal(cdf);
    Ok(reached.sum(2).cast(ctx.get_dtype_attribute("dtype")?.unwrap_or(I32)))
}

fn lower_range<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let output_dtype = ctx.first_input()?.dtype()?;
    let dtype = match output_dtype {
        F16 | BF16 => ctx.get_dtype_attribute("stash_type")?.unwrap_or(F32),
        other => other,
    };
    let [start, limit, delta] =
        [ctx.first_input()?, ctx.input(1)?, ctx.input(2)?].map(|x| x.reshape(shape![]).cast(dtype));
    let span = limit - start;
    ensure!(
        ctx.to_shape_element(delta.equal(0))?.as_constant() != Some(1),
        "`delta` must be non-zero, got 0"
    );
    let count = match (
        dtype.is_float(),
        ctx.to_shape_element(span)?.as_static(),
        ctx.to_shape_element(delta)?.as_constant(),
    ) {
        (true, ..) => ctx.to_shape_element((span / delta).ceil())?,
        (_, Some(span), Some(step)) => {
            ShapeElement::Static((span * step.signum()).div_ceil(Dim::from(step) * step.signum()))
        }
        _ => ctx.to_shape_element((span + delta - delta.sign()) / delta)?,
    };
    let count = match count {
        ShapeElement::Static(count) => count.max(0),
        ShapeElement::Dynamic(count) => count.maximum(0).to_dim()?,
    };
    Ok((start + ctx.graph().arange(dtype, count) * delta).cast(output_dtype))
}

fn lower_shape<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let (g, shape) = (ctx.graph(), ctx.first_input()?.shape()?);
    let rank = shape.len() as i64;
    let clamp_axis =
        |axis: i64| (if axis < 0 { axis + rank } else { axis }).clamp(0, rank) as usize;
    let selected = shape
        .get(
            clamp_axis(ctx.get_int_attribute_or("start", 0)?)
                ..clamp_axis(ctx.get_int_attribute_or("end", rank)?),
        )
        .unwrap_or_default();
    let dims: Vec<_> = selected.iter().map(|&len: &Dim| g.full(I64, [1], len)).collect();
    Ok(if dims.is_empty() { g.zeros(I64, [0]) } else { g.concat(dims, 0) })
}
