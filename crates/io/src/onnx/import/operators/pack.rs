//! Operators on packed codes and quantized blocks.

use std::sync::Arc;

use tensor_core::DType::{F32, I64, U8, U32};
use tensor_core::{QuantizedTensor, Scheme, Shape, Tensor, TensorView, TensorViewMut};
use tensor_graph::{CustomOp, Dim, Dims, Expr, Padding, Result, Type};

use super::{NodeContext, Operator, declare_single_output_op};
use crate::binary::checkpoint::BLOCK_SCHEMES;
use crate::onnx::import::broadcast::{constrain_dim, constrain_shape};
use crate::onnx::import::context::require_some;

pub(super) const OPERATORS: &[Operator] = &[
    declare_single_output_op(
        "DequantizePacked",
        "output_dtype shape format=gguf:q4_0|gguf:q4_1|gguf:q5_0|gguf:q5_1|gguf:q8_0|gguf:q2_k|\
         gguf:q3_k|gguf:q4_k|gguf:q5_k|gguf:q6_k|gguf:iq4_nl|gguf:iq4_xs|gguf:mxfp4",
        lower_dequantize_packed,
    ),
    declare_single_output_op("Pack", "axis bits group_size output_type=2|12 radix", lower_pack),
    declare_single_output_op("Unpack", "axis bits group_size radix", lower_unpack),
];

/// Each `group_size` codes are the digits of one integer, which is stored in `group_bits` bits.
struct Packing {
    radix: i64,
    group_size: u32,
    group_bits: u32,
}

impl Packing {
    fn from_attributes(ctx: &NodeContext<'_, '_>) -> Result<Self> {
        let [bits, radix, group_size] =
            ["bits", "radix", "group_size"].map(|name| ctx.get_optional_int_attribute(name));
        let (radix, group_size) = match (bits?, radix?, group_size?) {
            (Some(bits @ 1..=8), None, None) => (1 << bits, 1),
            (None, Some(radix @ 2..=256), Some(group_size @ 1..64)) => (radix, group_size as u32),
            (Some(bits), None, None) => bail!("`bits` must be in 1..=8, got {bits}"),
            (None, Some(2..=256), Some(group_size)) => {
                bail!("`group_size` must be in 1..64, got {group_size}")
            }
            (None, Some(radix), Some(_)) => bail!("`radix` must be in 2..=256, got {radix}"),
            (bits, radix, group_size) => {
                let [bits, radix, group_size] = [bits, radix, group_size]
                    .map(|value| value.map_or("unset".to_owned(), |value| value.to_string()));
                bail!(
                    "expected either `bits`, or both `radix` and `group_size`, got `bits` {bits}, \
                     `radix` {radix} and `group_size` {group_size}"
                )
            }
        };
        let Some(value_count) = radix.checked_pow(group_size) else {
            bail!("`radix` ^ `group_size` must be below 2^63, got {radix} ^ {group_size}")
        };
        Ok(Self { radix, group_size, group_bits: (value_count - 1).ilog2() + 1 })
    }
}

fn lower_pack<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let (x, packing) = (ctx.first_input()?, Packing::from_attributes(ctx)?);
    let (axis, dtype) =
        (ctx.resolve_axis_attribute(x, -1)?, ctx.get_dtype_attribute("output_type")?.unwrap_or(U8));
    let groups = combine_digits(x.move_axis(axis, -1), packing.radix, packing.group_size)?;
    let bits = split_digits(groups, 2, packing.group_bits)?;
    Ok(combine_digits(bits, 2, 8 * dtype.size() as u32)?.cast(dtype).move_axis(-1, axis))
}

fn lower_unpack<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let (x, packing) = (ctx.first_input()?, Packing::from_attributes(ctx)?);
    let (axis, dtype, count) =
        (ctx.resolve_axis_attribute(x, -1)?, x.dtype()?, ctx.read_input_as_dim(1)?);
    ensure!(matches!(dtype, U8 | U32), "input 0 must be u8 or u32, got {dtype}");
    let word_bits = 8 * dtype.size();
    let bit_count = count.div_ceil(packing.group_size as usize) * packing.group_bits as usize;
    let words = constrain_dim(x, axis, bit_count.div_ceil(word_bits))?.move_axis(axis, -1);
    let bits = split_digits(words, 2, word_bits as u32)?.narrow(-1, 0, bit_count);
    let groups = combine_digits(bits, 2, packing.group_bits)?;
    let codes = split_digits(groups, packing.radix, packing.group_size)?;
    Ok(codes.narrow(-1, 0, count).cast(U8).move_axis(-1, axis))
}

fn compute_digit_weights(radix: i64, count: u32) -> Result<Tensor> {
    Ok(Tensor::from_fn([count as usize], |exponent| radix.pow(exponent as u32))?)
}

/// Combines each `count` digits along the last axis, least significant first, into an i64.
fn combine_digits(digits: Expr<'_>, radix: i64, count: u32) -> Result<Expr<'_>> {
    let ((shape, last), width) = (digits.shape_and_axis(-1)?, Dim::from(count as usize));
    let number_count = shape[last].div_ceil(width);
    let padding = (number_count * width - shape[last]).max(0);
    let padded = digits.cast(I64).pad(last, 0, padding, Padding::Constant(0.0));
    let rows = padded.reshape(shape.splice(last..last + 1, &[number_count, width]));
    Ok((rows * digits.graph().constant(&compute_digit_weights(radix, count)?)).sum(-1))
}

/// The inverse of [`combine_digits`].
fn split_digits(numbers: Expr<'_>, radix: i64, count: u32) -> Result<Expr<'_>> {
    let powers = numbers.graph().constant(&compute_digit_weights(radix, count)?);
    Ok((numbers.cast(I64).unsqueeze(-1) / powers % radix).merge_axes(numbers.rank()? - 1))
}

fn lower_dequantize_packed<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let (g, format) = (ctx.graph(), ctx.get_string_attribute_or("format", "")?);
    let known = BLOCK_SCHEMES.iter().find(|(_, name)| format.strip_prefix("gguf:") == Some(name));
    let scheme = require_some(known, "attribute `format`")?.0;
    let dims: Dims =
        require_some(ctx.get_int_list_attribute("shape")?, "attribute `shape`")?.into();
    ensure!(
        !dims.is_empty() && !dims.iter().any(|len| len.is_negative()),
        "`shape` must be one or more non-negative integers, got {dims}"
    );
    let shape = require_some(dims.fixed(), "a static `shape`")?;
    let bytes = constrain_shape(ctx.first_input()?, &[scheme.byte_count(&shape)?.into()])?;
    let values = g.custom(Arc::new(DequantizeBlocks { scheme, shape }), [bytes]);
    // Decode constant weights at import time instead of in every run.
    let values = if bytes.op()? == "constant" { g.constant(&values.value()?) } else { values };
    Ok(values.cast(ctx.get_dtype_attribute("output_dtype")?.unwrap_or(F32)))
}

/// Decodes a u8 vector of quantized blocks to f32.
#[derive(Debug)]
struct DequantizeBlocks {
    scheme: Scheme,
    shape: Shape,
}

impl CustomOp for DequantizeBlocks {
    fn name(&self) -> &str {
        "dequantize_blocks"
    }

    fn result_type(&self, operands: &[Type]) -> Result<Type> {
        ensure!(operands[0].dtype == U8, "input 0 must be u8, got {}", operands[0]);
        Ok(Type::new(F32, &self.shape))
    }

    fn run(&self, operands: &[TensorView<'_>], out: &mut TensorViewMut<'_>) -> Result<()> {
        let blocks = QuantizedTensor::new(self.scheme, &self.shape, operands[0].to_tensor()?)?;
        Ok(out.assign(&blocks.dequantize()?)?)
    }
}
