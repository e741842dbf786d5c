//! Quantization operators.

use tensor_core::DType::{self, F32, F64, I8, I16, I32, U8, U16};
use tensor_core::Scalar;
use tensor_graph::{Dim, Expr, Result, shape};

use super::conv_pool::{CONV_ATTRIBUTES, lower_conv_with_operands};
use super::matmul::align_matmul_operands;
use super::{NodeContext, Operator, declare_multi_output_op, declare_single_output_op};
use crate::onnx::import::broadcast::{align_for_broadcast, broadcast_symbolic_axes};

pub(super) const OPERATORS: &[Operator] = &[
    declare_single_output_op("ConvInteger", CONV_ATTRIBUTES, |ctx| {
        // Convolving in f64 and rounding is exact.
        Ok(QuantizedOperand::integer_conv(
            ctx,
            [QuantizedOperand::from_inputs(ctx, 0, 2)?, QuantizedOperand::from_inputs(ctx, 1, 3)?],
            F64,
        )?
        .round()
        .cast(I32))
    }),
    declare_single_output_op(
        "DequantizeLinear",
        "axis block_size output_dtype",
        lower_dequantize_linear,
    ),
    declare_multi_output_op("DynamicQuantizeLinear", "", |ctx| {
        let (QuantizedOperand { values, zero_point }, scale) =
            quantize_dynamically(ctx.first_input()?)?;
        Ok([values, scale].into_iter().chain(zero_point).collect())
    }),
    declare_single_output_op("MatMulInteger", "", |ctx| {
        QuantizedOperand::from_inputs(ctx, 0, 2)?
            .integer_matmul(QuantizedOperand::from_inputs(ctx, 1, 3)?)
    }),
    declare_single_output_op("QLinearConv", CONV_ATTRIBUTES, lower_qlinear_conv),
    declare_single_output_op("QLinearMatMul", "", |ctx| {
        let accumulator = QuantizedOperand::from_inputs(ctx, 0, 2)?
            .integer_matmul(QuantizedOperand::from_inputs(ctx, 3, 5)?)?;
        requantize_output(ctx, rescale_accumulator(accumulator, ctx.input(1)?, ctx.input(4)?)?, 6)
    }),
    declare_single_output_op(
        "QuantizeLinear",
        "axis block_size output_dtype precision saturate",
        lower_quantize_linear,
    ),
];

/// Quantized integer values and their zero point.
#[derive(Clone, Copy)]
pub(super) struct QuantizedOperand<'g> {
    pub(super) values: Expr<'g>,
    pub(super) zero_point: Option<Expr<'g>>,
}

impl<'g> QuantizedOperand<'g> {
    /// Reads the values and the optional zero point from the inputs at these indices.
    pub(super) fn from_inputs(
        ctx: &NodeContext<'_, 'g>,
        values_index: usize,
        zero_point_index: usize,
    ) -> Result<Self> {
        Ok(Self {
            values: ctx.input(values_index)?,
            zero_point: ctx.optional_input(zero_point_index),
        })
    }

    /// Returns the values minus the zero point, which `make_broadcastable` reshapes.
    fn subtract_zero_point(
        self,
        dtype: DType,
        make_broadcastable: impl Fn(Expr<'g>) -> Expr<'g>,
    ) -> Result<Expr<'g>> {
        let Some(zero_point) = self.zero_point else { return Ok(self.values.cast(dtype)) };
        align_for_broadcast([self.values, make_broadcastable(zero_point)])
            .map(|[x, zero_point]| x.cast(dtype) - zero_point.cast(dtype))
    }

    /// Returns the exact matmul, as i32.
    pub(super) fn integer_matmul(self, other: Self) -> Result<Expr<'g>> {
        let left = Self {
            zero_point: self.zero_point.map(|zero_point| reshape_per_row(zero_point, self.values)),
            ..self
        };
        let is_byte = |x: Self| x.values.dtype().is_ok_and(|dtype| matches!(dtype, U8 | I8));
        if other.values.rank()? == 2 && is_byte(self) && is_byte(other) {
            let [a, b] = align_matmul_operands(self.values, other.values)?;
            let get_zero_point = |x: Self, axis, shape: &[Dim]| match x.zero_point {
                Some(zero_point) if zero_point.shape()?.count() == Dim::ONE => {
                    Ok(zero_point.reshape(shape![]))
                }
                Some(zero_point) if zero_point.rank()? > 1 => {
                    broadcast_symbolic_axes(zero_point.squeeze(axis), shape)
                }
                Some(zero_point) => broadcast_symbolic_axes(zero_point, shape),
                None => Ok(a.graph().scalar(I32, 0)),
            };
            let zero_points = [
                get_zero_point(left, -1, &a.shape()?[..a.rank()? - 1])?,
                get_zero_point(other, 0, &[b.dim(1)])?,
            ];
            return Ok(a.integer_matmul(b, zero_points));
        }
        // With `k` up to 256, an 8-bit matmul is exact in f32.
        let fits_f32 =
            is_byte(self) && is_byte(other) && self.values.dim(-1).max(256) == 256.into();
        let exact_dtype = if fits_f32 { F32 } else { F64 };
        let [a, b] = align_matmul_operands(
            left.subtract_zero_point(exact_dtype, |x| x)?,
            other.subtract_zero_point(exact_dtype, |x| x)?,
        )?;
        Ok(a.matmul(b).cast(I32))
    }

    fn integer_conv(
        ctx: &NodeContext<'_, 'g>,
        [x, w]: [Self; 2],
        dtype: DType,
    ) -> Result<Expr<'g>> {
        let per_filter = |zero_point: Expr<'g>| zero_point.flatten(0).align_to_axis(w.values, 0);
        lower_conv_with_operands(
            ctx,
            [
                x.subtract_zero_point(dtype, |zero_point| zero_point)?,
                w.subtract_zero_point(dtype, per_filter)?,
            ],
            None,
            false,
        )
    }
}

/// Reshapes a vector of scales or zero points to have one element per row of `lhs`.
fn reshape_per_row<'g>(parameter: Expr<'g>, lhs: Expr<'g>) -> Expr<'g> {
    let is_vector = parameter.rank().is_ok_and(|rank| rank == 1);
    if is_vector && lhs.rank().is_ok_and(|rank| rank > 1) {
        parameter.unsqueeze(1)
    } else {
        parameter
    }
}

/// Converts a matmul's integer `accumulator` to f32, given the scales of its operands.
pub(super) fn rescale_accumulator<'g>(
    accumulator: Expr<'g>,
    left: Expr<'g>,
    right: Expr<'g>,
) -> Result<Expr<'g>> {
    let [accumulator, left, right] =
        align_for_broadcast([accumulator, reshape_per_row(left, accumulator), right])?
            .map(|x| x.cast(F32));
    Ok(accumulator * (left * right))
}

/// Dequantizes input `index` with the scale and the zero point in the next two inputs.
pub(super) fn dequantize_input<'g>(ctx: &NodeContext<'_, 'g>, index: usize) -> Result<Expr<'g>> {
    Ok(QuantizedOperand::from_inputs(ctx, index, index + 2)?.subtract_zero_point(F32, |x| x)?
        * ctx.input(index + 1)?.cast(F32))
}

/// Quantizes `x` with the scale in input `index` and the zero point in the next input.
pub(super) fn requantize_output<'g>(
    ctx: &NodeContext<'_, 'g>,
    x: Expr<'g>,
    index: usize,
) -> Result<Expr<'g>> {
    let zero_point =
        ctx.optional_input(index + 1).unwrap_or(ctx.graph().scalar(ctx.first_input()?.dtype()?, 0));
    let [x, scale, zero_point] = align_for_broadcast([x, ctx.input(index)?.cast(F32), zero_point])?;
    round_and_saturate(x / scale, zero_point, zero_point.dtype()?)
}

fn lower_qlinear_conv<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let mut accumulator = QuantizedOperand::integer_conv(
        ctx,
        [QuantizedOperand::from_inputs(ctx, 0, 2)?, QuantizedOperand::from_inputs(ctx, 3, 5)?],
        F32,
    )?;
    if let Some(bias) = ctx.optional_input(8) {
        accumulator += bias.cast(F32).align_to_axis(accumulator, 1);
    }
    requantize_output(
        ctx,
        accumulator * (ctx.input(1)? * ctx.input(4)?.flatten(0).align_to_axis(accumulator, 1)),
        6,
    )
}

/// Returns the per-tensor, per-axis or per-block scale and zero point, reshaped to broadcast
/// against input 0.
fn get_scale_and_zero_point<'g>(ctx: &NodeContext<'_, 'g>) -> Result<[Expr<'g>; 2]> {
    let (x, block) = (ctx.first_input()?, ctx.get_int_attribute_or("block_size", 0)?);
    let make_broadcastable = |parameter: Expr<'g>| -> Result<_> {
        if parameter.shape()?.count() == Dim::ONE {
            return Ok(parameter.reshape(shape![]));
        }
        let axis = ctx.resolve_axis_attribute(x, 1)?;
        match block {
            0 => Ok(parameter.align_to_axis(x, axis)),
            _ => Ok(parameter.repeat(axis, block).narrow(axis, 0, x.dim(axis))),
        }
    };
    Ok([
        make_broadcastable(ctx.input(1)?)?,
        make_broadcastable(ctx.optional_input(2).unwrap_or(ctx.graph().scalar(I32, 0)))?,
    ])
}

/// Rounds `scaled`, adds the zero point and saturates to `dtype`.
fn round_and_saturate<'g>(
    scaled: Expr<'g>,
    zero_point: Expr<'g>,
    dtype: DType,
) -> Result<Expr<'g>> {
    ensure!(
        matches!(dtype, I8 | U8 | I16 | U16),
        "the quantised dtype must be i8, u8, i16 or u16, got {dtype}"
    );
    let [low, high] = [f64::MIN, f64::MAX].map(|limit| Scalar::from(limit).cast(dtype).to::<f64>());
    Ok((scaled.round().cast(F32) + zero_point.cast(F32)).clamp(low, high).cast(dtype))
}

pub(super) fn lower_quantize_linear<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let [scale, zero_point] = get_scale_and_zero_point(ctx)?;
    let [x, scale, zero_point] = align_for_broadcast([ctx.first_input()?, scale, zero_point])?;
    let precision = ctx.get_dtype_attribute("precision")?.unwrap_or(scale.dtype()?);
    let precision = if precision.is_float() { precision } else { F32 };
    let dtype = ctx
        .optional_input(2)
        .map(Expr::dtype)
        .transpose()?
        .or(ctx.get_dtype_attribute("output_dtype")?);
    round_and_saturate(x.cast(precision) / scale.cast(precision), zero_point, dtype.unwrap_or(U8))
}

pub(super) fn lower_dequantize_linear<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let [scale, zero_point] = get_scale_and_zero_point(ctx)?;
    let [x, scale, zero_point] = align_for_broadcast([ctx.first_input()?, scale, zero_point])?;
    let dtype = ctx.get_dtype_attribute("output_dtype")?.unwrap_or(scale.dtype()?);
    Ok(((x.cast(F32) - zero_point.cast(F32)) * scale.cast(F32)).cast(dtype))
}

/// Quantizes `x` to u8, and returns the result and its scale.
pub(super) fn quantize_dynamically(x: Expr<'_>) -> Result<(QuantizedOperand<'_>, Expr<'_>)> {
    let (low, high) = (x.min(..).minimum(0.0), x.max(..).maximum(0.0));
    let scale = high.equal(low).select(1.0, (high - low) / 255.0);
    let zero_point = (-low / scale).round().cast(U8);
    Ok((
        QuantizedOperand {
            values: round_and_saturate(x / scale, zero_point, U8)?,
            zero_point: Some(zero_point),
        },
        scale,
    ))
}
