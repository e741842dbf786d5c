//! Quantized operators.

use tensor_core::DType::{F32, I64, U8};
use tensor_graph::{Dim, Expr, Result, shape};

use super::fused::lower_embed_layer_norm;
use crate::onnx::import::broadcast::{align_for_broadcast, constrain_shape};
use crate::onnx::import::context::NodeContext;
use crate::onnx::import::operators::matmul::align_matmul_operands;
use crate::onnx::import::operators::movement::concat_with_dim_constraints;
use crate::onnx::import::operators::normalize::lower_softmax_for_opset;
use crate::onnx::import::operators::quantize::{
    QuantizedOperand, dequantize_input, lower_dequantize_linear, lower_quantize_linear,
    quantize_dynamically, requantize_output, rescale_accumulator,
};
use crate::onnx::import::operators::{Operator, declare_multi_output_op, declare_single_output_op};

pub(super) const OPERATORS: &[Operator] = &[
    declare_single_output_op("DequantizeLinear", "axis", lower_dequantize_linear),
    declare_single_output_op("DynamicQuantizeMatMul", "", |ctx| {
        let (a, scale) = quantize_dynamically(ctx.first_input()?)?;
        add_optional_bias(
            rescale_accumulator(
                a.integer_matmul(QuantizedOperand::from_inputs(ctx, 1, 3)?)?,
                scale,
                ctx.input(2)?,
            )?,
            ctx.optional_input(4),
        )
    }),
    declare_single_output_op("MatMulIntegerToFloat", "", |ctx| {
        let accumulator = QuantizedOperand::from_inputs(ctx, 0, 4)?
            .integer_matmul(QuantizedOperand::from_inputs(ctx, 1, 5)?)?;
        add_optional_bias(
            rescale_accumulator(accumulator, ctx.input(2)?, ctx.input(3)?)?
                .cast(ctx.input(2)?.dtype()?),
            ctx.optional_input(6),
        )
    }),
    // The matmul uses the float dtype of input 0, regardless of `accuracy_level`.
    declare_single_output_op(
        "MatMulNBits",
        "K N accuracy_level bits=2|4|8 block_size",
        lower_matmul_nbits,
    ),
    declare_multi_output_op("QEmbedLayerNormalization", "epsilon", lower_qembed_layer_norm),
    declare_single_output_op("QGemm", "alpha transA transB", lower_qgemm),
    declare_single_output_op("QLinearAdd", "", |ctx| lower_qlinear_binary(ctx, |a, b| a + b)),
    declare_single_output_op("QLinearConcat", "axis", |ctx| {
        let parts =
            (2..ctx.input_values().len()).step_by(3).map(|index| dequantize_input(ctx, index));
        requantize_output(
            ctx,
            concat_with_dim_constraints(
                &parts.collect::<Result<Vec<_>>>()?,
                ctx.require_int_attribute("axis")?,
            )?,
            0,
        )
    }),
    declare_single_output_op("QLinearGlobalAveragePool", "channels_last=0", |ctx| {
        requantize_output(ctx, dequantize_input(ctx, 0)?.global_avg_pool(), 3)
    }),
    declare_single_output_op("QLinearLeakyRelu", "alpha", |ctx| {
        requantize_output(
            ctx,
            dequantize_input(ctx, 0)?.leaky_relu(ctx.get_float_attribute_or("alpha", 0.01)?),
            3,
        )
    }),
    declare_single_output_op("QLinearMul", "", |ctx| lower_qlinear_binary(ctx, |a, b| a * b)),
    declare_single_output_op("QLinearSigmoid", "", |ctx| {
        requantize_output(ctx, dequantize_input(ctx, 0)?.sigmoid(), 3)
    }),
    declare_single_output_op("QLinearSoftmax", "axis opset", |ctx| {
        requantize_output(
            ctx,
            lower_softmax_for_opset(
                ctx,
                dequantize_input(ctx, 0)?,
                ctx.require_int_attribute("opset")?,
                Expr::softmax,
            )?,
            3,
        )
    }),
    declare_single_output_op("QuantizeLinear", "axis", lower_quantize_linear),
];

fn add_optional_bias<'g>(x: Expr<'g>, bias: Option<Expr<'g>>) -> Result<Expr<'g>> {
    bias.map_or(Ok(x), |bias| align_for_broadcast([x, bias]).map(|[x, bias]| x + bias))
}

fn lower_qlinear_binary<'g>(
    ctx: &NodeContext<'_, 'g>,
    op: fn(Expr<'g>, Expr<'g>) -> Expr<'g>,
) -> Result<Expr<'g>> {
    let [a, b] = align_for_broadcast([dequantize_input(ctx, 0)?, dequantize_input(ctx, 3)?])?;
    requantize_output(ctx, op(a, b), 6)
}

fn lower_qgemm<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let operand = |index, name| {
        let quantized = QuantizedOperand::from_inputs(ctx, index, index + 2)?;
        Result::<_>::Ok(QuantizedOperand {
            values: if ctx.get_bool_attribute(name)? {
                quantized.values.t()
            } else {
                quantized.values
            },
            ..quantized
        })
    };
    let accumulator = add_optional_bias(
        operand(0, "transA")?.integer_matmul(operand(3, "transB")?)?,
        ctx.optional_input(6),
    )?;
    let y = rescale_accumulator(
        accumulator,
        ctx.input(1)? * ctx.get_float_attribute_or("alpha", 1.0)?,
        ctx.input(4)?,
    )?;
    if ctx.optional_input(7).is_some() { requantize_output(ctx, y, 7) } else { Ok(y) }
}

/// Inputs 2 to 6 are quantized values, 8 to 12 their scales, and 13 to 17 their zero points.
fn lower_qembed_layer_norm<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Vec<Expr<'g>>> {
    let dequantize_values = |values: Expr<'g>, index: usize| {
        Result::<_>::Ok(
            (values.cast(F32) - ctx.input(index + 11)?.cast(F32)) * ctx.input(index + 6)?,
        )
    };
    let look_up = |table: usize, ids| {
        ctx.optional_input(table + 2)
            .map(|values| dequantize_values(values.take(0, ids), table + 2))
            .transpose()
    };
    lower_embed_layer_norm(
        ctx,
        look_up,
        [dequantize_values(ctx.input(5)?, 5)?, dequantize_values(ctx.input(6)?, 6)?],
        None,
    )
}

/// Unpacks the first `len` fields of `bits` bits from each of `rows` rows, low bits first.
fn unpack_bit_fields<'g>(bytes: Expr<'g>, rows: Dim, bits: i64, len: Dim) -> Expr<'g> {
    let bytes = bytes.reshape([rows, Dim::from(-1)]);
    let field =
        |index: i64| if bits == 8 { bytes } else { bytes / (1 << (index * bits)) % (1 << bits) };
    let fields = bytes.graph().stack((0..8 / bits).map(field).collect::<Vec<_>>(), 2);
    fields.merge_axes(1).narrow(1, 0, len)
}

/// Lowers a matmul whose weights have a scale and a zero point for each block of each column.
fn lower_matmul_nbits<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let (g, dtype, bits) =
        (ctx.graph(), ctx.first_input()?.dtype()?, ctx.get_int_attribute_or("bits", 4)?);
    let [k, columns, block] = ["K", "N", "block_size"].map(|name| ctx.require_int_attribute(name));
    let [k, columns, block] = [k?, columns?, block?].map(Dim::from);
    let blocks = k.div_ceil(block);
    let mut values = unpack_bit_fields(ctx.input(1)?, columns, bits, blocks * block);
    // Unpack constant weights at import time instead of in every run.
    if ctx.input(1)?.op()? == "constant" {
        values = g.constant(&values.value()?);
    }
    let zero_point = match ctx.optional_input(3) {
        Some(zero_point) if zero_point.dtype()? == U8 => {
            unpack_bit_fields(zero_point, columns, bits, blocks).cast(dtype)
        }
        Some(zero_point) => zero_point.reshape([columns, blocks]),
        None => g.full(dtype, [columns, blocks], 1_i64 << (bits - 1)),
    };
    let scale = ctx.input(2)?.reshape([columns, blocks]);
    let weights = match ctx.optional_input(4) {
        Some(groups) => {
            let groups = constrain_shape(groups.narrow(0, 0, k), &[k])?.cast(I64);
            (values.narrow(1, 0, k).cast(dtype) - zero_point.take(1, groups))
                * scale.take(1, groups)
        }
        None => {
            let values = values.reshape(shape![columns, blocks, block]).cast(dtype);
            ((values - zero_point.unsqueeze(2)) * scale.unsqueeze(2)).merge_axes(1).narrow(1, 0, k)
        }
    };
    let [a, b] = align_matmul_operands(ctx.first_input()?, weights.t())?;
    add_optional_bias(a.matmul(b), ctx.optional_input(5))
}
