//! Elementwise operators.

use tensor_core::DType::{Bool, F32, F64, I64, U8};
use tensor_core::Scalar;
use tensor_graph::{Dim, Expr, Result, shape};

use super::{NodeContext, Operator, declare_multi_output_op, declare_single_output_op};
use crate::onnx::import::broadcast::{align_for_broadcast, constrain_shape};
use crate::onnx::import::context::require_some;
use crate::onnx::import::patterns;

/// Before opset 7, these attributes controlled how the second operand is broadcast.
const LEGACY_BROADCAST_ATTRIBUTES: &str = "axis broadcast";

/// Every integer below this magnitude is exact in f64.
const MAX_EXACT_INTEGER: f64 = (1_u64 << f64::MANTISSA_DIGITS) as f64;

pub(super) const OPERATORS: &[Operator] = &[
    declare_single_output_op("Abs", "", |ctx| ctx.first_input().map(Expr::abs)),
    declare_single_output_op("Acos", "", |ctx| ctx.first_input().map(Expr::acos)),
    declare_single_output_op("Acosh", "", |ctx| ctx.first_input().map(Expr::acosh)),
    declare_single_output_op("Asin", "", |ctx| ctx.first_input().map(Expr::asin)),
    declare_single_output_op("Asinh", "", |ctx| ctx.first_input().map(Expr::asinh)),
    declare_single_output_op("Atan", "", |ctx| ctx.first_input().map(Expr::atan)),
    declare_single_output_op("Atanh", "", |ctx| ctx.first_input().map(Expr::atanh)),
    declare_single_output_op("BitwiseNot", "", |ctx| Ok(!ctx.first_input()?)),
    declare_single_output_op("Ceil", "", |ctx| ctx.first_input().map(Expr::ceil)),
    declare_single_output_op("Cos", "", |ctx| ctx.first_input().map(Expr::cos)),
    declare_single_output_op("Cosh", "", |ctx| ctx.first_input().map(Expr::cosh)),
    declare_single_output_op("Erf", "", |ctx| apply_as_float(ctx.first_input()?, Expr::erf)),
    declare_single_output_op("Exp", "", |ctx| ctx.first_input().map(Expr::exp)),
    declare_single_output_op("Expm1", "", |ctx| ctx.first_input().map(Expr::expm1)),
    declare_single_output_op("Floor", "", |ctx| ctx.first_input().map(Expr::floor)),
    declare_single_output_op("IsInf", "detect_negative detect_positive", lower_is_inf),
    declare_single_output_op("IsNaN", "", |ctx| ctx.first_input().map(Expr::is_nan)),
    declare_single_output_op("Log", "", |ctx| ctx.first_input().map(Expr::log)),
    declare_single_output_op("Log1p", "", |ctx| ctx.first_input().map(Expr::log1p)),
    declare_single_output_op("Neg", "", |ctx| Ok(-ctx.first_input()?)),
    declare_single_output_op("Not", "", |ctx| Ok(!ctx.first_input()?)),
    declare_single_output_op("Reciprocal", "", |ctx| ctx.first_input().map(Expr::recip)),
    declare_single_output_op("Round", "", |ctx| ctx.first_input().map(Expr::round)),
    declare_single_output_op("Sign", "", |ctx| ctx.first_input().map(Expr::sign)),
    declare_single_output_op("Sin", "", |ctx| ctx.first_input().map(Expr::sin)),
    declare_single_output_op("Sinh", "", |ctx| ctx.first_input().map(Expr::sinh)),
    declare_single_output_op("Sqrt", "", |ctx| ctx.first_input().map(Expr::sqrt)),
    declare_single_output_op("Tan", "", |ctx| ctx.first_input().map(Expr::tan)),
    // Activations.
    declare_single_output_op("Celu", "alpha", lower_celu),
    declare_single_output_op("Clip", "min max", lower_clip),
    declare_multi_output_op("Dropout", "is_test=1 ratio seed", lower_dropout),
    declare_single_output_op("Elu", "alpha", |ctx| {
        Ok(ctx.first_input()?.elu(ctx.get_float_attribute_or("alpha", 1.0)?))
    }),
    declare_single_output_op("GeGLU", "approximate=none|tanh", |ctx| {
        lower_gated_linear_unit(ctx, apply_gelu)
    }),
    declare_single_output_op("Gelu", "approximate=none|tanh", |ctx| {
        apply_gelu(ctx, ctx.first_input()?)
    }),
    declare_single_output_op("HardSigmoid", "alpha beta", |ctx| {
        Ok(hard_sigmoid(
            ctx.first_input()?,
            ctx.get_float_attribute_or("alpha", 0.2)?,
            ctx.get_float_attribute_or("beta", 0.5)?,
        ))
    }),
    declare_single_output_op("HardSwish", "", |ctx| {
        ctx.first_input().map(|x| x * hard_sigmoid(x, 1.0 / 6.0, 0.5))
    }),
    declare_single_output_op("LeakyRelu", "alpha", |ctx| {
        Ok(ctx.first_input()?.leaky_relu(ctx.get_float_attribute_or("alpha", 0.01)?))
    }),
    declare_single_output_op("Mish", "", |ctx| ctx.first_input().map(Expr::mish)),
    declare_single_output_op("PRelu", "", |ctx| {
        lower_binary(ctx, |x, slope| x.less(0).select(x * slope, x))
    }),
    declare_single_output_op("Relu", "", |ctx| ctx.first_input().map(Expr::relu)),
    declare_single_output_op("Selu", "alpha gamma", lower_selu),
    declare_single_output_op("Shrink", "bias lambd", lower_shrink),
    declare_single_output_op("Sigmoid", "", |ctx| ctx.first_input().map(Expr::sigmoid)),
    declare_single_output_op("Softplus", "", |ctx| ctx.first_input().map(Expr::softplus)),
    declare_single_output_op("Softsign", "", |ctx| ctx.first_input().map(Expr::softsign)),
    declare_single_output_op("Tanh", "", |ctx| ctx.first_input().map(Expr::tanh)),
    declare_single_output_op("SwiGLU", "alpha", |ctx| lower_gated_linear_unit(ctx, apply_swish)),
    declare_single_output_op("Swish", "alpha", |ctx| apply_swish(ctx, ctx.first_input()?)),
    declare_single_output_op("ThresholdedRelu", "alpha", |ctx| {
        Ok(ctx
            .first_input()?
            .greater(ctx.get_float_attribute_or("alpha", 1.0)?)
            .select(ctx.first_input()?, 0.0))
    }),
    // Several operands.
    declare_single_output_op("Add", LEGACY_BROADCAST_ATTRIBUTES, |ctx| {
        lower_binary(ctx, |a, b| a + b)
    }),
    declare_single_output_op("And", LEGACY_BROADCAST_ATTRIBUTES, |ctx| {
        lower_binary(ctx, |a, b| a & b)
    }),
    declare_single_output_op("BitShift", "direction=LEFT|RIGHT", lower_bit_shift),
    declare_single_output_op("BitwiseAnd", "", |ctx| lower_binary(ctx, |a, b| a & b)),
    declare_single_output_op("BitwiseOr", "", |ctx| lower_binary(ctx, |a, b| a | b)),
    declare_single_output_op("BitwiseXor", "", |ctx| lower_binary(ctx, |a, b| a ^ b)),
    declare_single_output_op("Div", LEGACY_BROADCAST_ATTRIBUTES, |ctx| {
        lower_binary(ctx, |a, b| a / b)
    }),
    declare_single_output_op("Equal", LEGACY_BROADCAST_ATTRIBUTES, |ctx| {
        lower_binary(ctx, Expr::equal)
    }),
    declare_single_output_op("Greater", LEGACY_BROADCAST_ATTRIBUTES, |ctx| {
        lower_binary(ctx, Expr::greater)
    }),
    declare_single_output_op("GreaterOrEqual", "", |ctx| lower_binary(ctx, Expr::greater_equal)),
    declare_single_output_op("Less", LEGACY_BROADCAST_ATTRIBUTES, |ctx| {
        lower_binary(ctx, Expr::less)
    }),
    declare_single_output_op("LessOrEqual", "", |ctx| lower_binary(ctx, Expr::less_equal)),
    declare_single_output_op("Max", "", |ctx| lower_variadic(ctx, Expr::maximum)),
    declare_single_output_op("Mean", "", |ctx| {
        Ok(lower_variadic(ctx, |a, b| a + b)? / Dim::from(ctx.input_values().len()))
    }),
    declare_single_output_op("Min", "", |ctx| lower_variadic(ctx, Expr::minimum)),
    declare_single_output_op("Mod", "fmod", |ctx| {
        if ctx.get_bool_attribute("fmod")? {
            lower_binary(ctx, |a, b| a % b)
        } else {
            lower_binary(ctx, Expr::modulo)
        }
    }),
    declare_single_output_op("Mul", LEGACY_BROADCAST_ATTRIBUTES, |ctx| {
        lower_binary(ctx, |a, b| patterns::match_gelu(a * b).unwrap_or(a * b))
    }),
    declare_single_output_op("Or", LEGACY_BROADCAST_ATTRIBUTES, |ctx| {
        lower_binary(ctx, |a, b| a | b)
    }),
    declare_single_output_op("Pow", LEGACY_BROADCAST_ATTRIBUTES, lower_pow),
    declare_single_output_op("Sub", LEGACY_BROADCAST_ATTRIBUTES, |ctx| {
        lower_binary(ctx, |a, b| a - b)
    }),
    declare_single_output_op("Sum", "", |ctx| lower_variadic(ctx, |a, b| a + b)),
    declare_single_output_op("Where", "", |ctx| {
        align_for_broadcast([ctx.first_input()?, ctx.input(1)?, ctx.input(2)?])
            .map(|[c, a, b]| c.select(a, b))
    }),
    declare_single_output_op("Xor", LEGACY_BROADCAST_ATTRIBUTES, |ctx| {
        lower_binary(ctx, |a, b| a ^ b)
    }),
    declare_single_output_op("BitCast", "to", lower_bit_cast),
    // `saturate` and `round_mode` concern 8-bit floats only.
    declare_single_output_op("Cast", "to saturate round_mode", |ctx| {
        Ok(ctx.first_input()?.cast(require_some(ctx.get_dtype_attribute("to")?, "attribute `to`")?))
    }),
    declare_single_output_op("CastLike", "saturate round_mode", |ctx| {
        Ok(ctx.first_input()?.cast(ctx.input(1)?.dtype()?))
    }),
];

/// Applies a floating-point `function`. Integers are cast to f64 and back.
pub(super) fn apply_as_float<'g>(
    x: Expr<'g>,
    function: impl FnOnce(Expr<'g>) -> Expr<'g>,
) -> Result<Expr<'g>> {
    let dtype = x.dtype()?;
    Ok(if dtype.is_float() { function(x) } else { function(x.cast(F64)).cast(dtype) })
}

fn lower_binary<'g>(
    ctx: &NodeContext<'_, 'g>,
    op: fn(Expr<'g>, Expr<'g>) -> Expr<'g>,
) -> Result<Expr<'g>> {
    get_binary_operands(ctx).map(|[a, b]| op(a, b))
}

/// Returns the two inputs, aligned for broadcasting.
fn get_binary_operands<'g>(ctx: &NodeContext<'_, 'g>) -> Result<[Expr<'g>; 2]> {
    let (a, b) = (ctx.first_input()?, ctx.input(1)?);
    if ctx.get_optional_int_attribute("axis")?.is_none() || !ctx.get_bool_attribute("broadcast")? {
        return align_for_broadcast([a, b]);
    }
    align_for_broadcast([
        a,
        b.align_to_axis(a, (ctx.resolve_axis_attribute(a, 0)? + b.rank()?).saturating_sub(1)),
    ])
}

fn lower_bit_shift<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let [x, shift] = get_binary_operands(ctx)?;
    let in_range = shift.greater_equal(0) & shift.less(8 * x.dtype()?.size());
    let factor = shift.full_like(2).pow(in_range.select(shift, 0));
    if ctx.get_string_attribute_or("direction", "")? == "LEFT" {
        return Ok(in_range.select(x * factor, 0));
    }
    // Complementing a negative `x` before and after the division extends its sign bit.
    let complement_negative = |y: Expr<'g>| x.less(0).select(!y, y);
    Ok(complement_negative(in_range.select(complement_negative(x) / factor, 0)))
}

fn lower_bit_cast<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let (x, to) =
        (ctx.first_input()?, require_some(ctx.get_dtype_attribute("to")?, "attribute `to`")?);
    let as_number = |dtype| if dtype == Bool { U8 } else { dtype };
    Ok(x.cast(as_number(x.dtype()?)).bit_cast(as_number(to)).cast(to))
}

fn lower_shrink<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let (bias, threshold) =
        (ctx.get_float_attribute_or("bias", 0.0)?, ctx.get_float_attribute_or("lambd", 0.5)?);
    apply_as_float(ctx.first_input()?, |x| {
        x.less(-threshold).select(x + bias, x.greater(threshold).select(x - bias, 0.0))
    })
}

fn lower_variadic<'g>(
    ctx: &NodeContext<'_, 'g>,
    op: fn(Expr<'g>, Expr<'g>) -> Expr<'g>,
) -> Result<Expr<'g>> {
    ctx.require_all_inputs()?[1..]
        .iter()
        .try_fold(ctx.first_input()?, |a, &b| align_for_broadcast([a, b]).map(|[a, b]| op(a, b)))
}

/// Lowers `Pow` in a dtype that holds both operands, and casts the result to that of the base.
fn lower_pow<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let [base, exponent] = get_binary_operands(ctx)?;
    let (dtype, exponent_dtype) = (base.dtype()?, exponent.dtype()?);
    let fits_base_dtype = exponent.as_splat_f64().is_some_and(|value| {
        value.abs() < MAX_EXACT_INTEGER && Scalar::from(value).cast(dtype).to::<f64>() == value
    });
    let common = match (dtype.is_float(), exponent_dtype.is_float()) {
        _ if dtype == exponent_dtype => dtype,
        (true, _) if fits_base_dtype => dtype,
        (true, true) if dtype != F64 && exponent_dtype != F64 => F32,
        (false, false) => I64,
        _ => F64,
    };
    let mut power = base.cast(common).pow(exponent.cast(common));
    if common == F64 && exponent_dtype.is_integer() && !fits_base_dtype {
        // An odd exponent above 2^53 rounds to an even one, which loses the sign of the result.
        let loses_parity = (exponent % 2).not_equal(0) & (exponent.cast(F64) % 2.0).equal(0.0);
        power = (loses_parity & base.less(0.0)).select(-power, power);
    }
    Ok(power.cast(dtype))
}

fn lower_is_inf<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let x = ctx.first_input()?;
    let (negative, positive) = (
        ctx.get_int_attribute_or("detect_negative", 1)? != 0,
        ctx.get_int_attribute_or("detect_positive", 1)? != 0,
    );
    Ok((x.equal(f64::NEG_INFINITY) & negative) | (x.equal(f64::INFINITY) & positive))
}

fn lower_clip<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let mut x = ctx.first_input()?;
    for (index, name, default_bound) in [(1, "min", f32::MIN), (2, "max", f32::MAX)] {
        let default = (6..11).contains(&ctx.opset()).then_some(default_bound.into());
        let attribute =
            ctx.get_optional_float_attribute(name)?.or(default).map(|bound| x.full_like(bound));
        if let Some(bound) = ctx.optional_input(index).or(attribute) {
            x = if name == "min" { x.less(bound) } else { x.greater(bound) }.select(bound, x);
        }
    }
    Ok(x)
}

fn lower_dropout<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Vec<Expr<'g>>> {
    let (g, x) = (ctx.graph(), ctx.first_input()?);
    let mask_dtype = if ctx.opset() < 10 { x.dtype()? } else { Bool };
    let Some(training) = ctx.optional_input(2).filter(|&flag| {
        !ctx.to_shape_element(flag).is_ok_and(|flag| flag.as_constant() == Some(0))
    }) else {
        return Ok(vec![x, g.ones(mask_dtype, x.shape()?)]);
    };
    let ratio = ctx.optional_input(1).map_or(g.scalar(F32, 0.5), |ratio| ratio.cast(F32));
    let ratio = training.select(ratio, 0.0).reshape(shape![]);
    let mask = g.uniform(F32, x.shape()?).greater_equal(ratio);
    Ok(vec![mask.select(x / (1.0 - ratio).cast(x.dtype()?), 0.0), mask])
}

fn apply_gelu<'g>(ctx: &NodeContext<'_, 'g>, x: Expr<'g>) -> Result<Expr<'g>> {
    Ok(if ctx.get_string_attribute_or("approximate", "none")? == "tanh" {
        x.gelu_tanh()
    } else {
        x.gelu()
    })
}

fn apply_swish<'g>(ctx: &NodeContext<'_, 'g>, x: Expr<'g>) -> Result<Expr<'g>> {
    Ok(x * (x * ctx.get_float_attribute_or("alpha", 1.0)?).sigmoid())
}

/// Lowers a gated linear unit: the `activation` of input 0 times input 1.
fn lower_gated_linear_unit<'g>(
    ctx: &NodeContext<'_, 'g>,
    activation: fn(&NodeContext<'_, 'g>, Expr<'g>) -> Result<Expr<'g>>,
) -> Result<Expr<'g>> {
    let gate = ctx.first_input()?;
    let values = constrain_shape(ctx.input(1)?, &gate.shape()?)?;
    gate.with_f32_upcast(|gate| Ok(activation(ctx, gate)? * values.cast(gate.dtype()?)))
}

fn lower_celu<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let (x, alpha) = (ctx.first_input()?, ctx.get_float_attribute_or("alpha", 1.0)?);
    // Zero the positive elements in the other branch: an overflow would make the gradient NaN.
    let positive = x.greater(0.0);
    Ok(positive.select(x, alpha * (positive.select(0.0, x) / alpha).expm1()))
}

fn lower_selu<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let [alpha, gamma] = match ctx.opset() {
        ..6 => [1.6732, 1.0507],
        _ => [1.673_263_192_176_818_8, 1.050_701_022_148_132_3],
    };
    Ok(ctx.first_input()?.elu(ctx.get_float_attribute_or("alpha", alpha)?)
        * ctx.get_float_attribute_or("gamma", gamma)?)
}

pub(super) fn hard_sigmoid(x: Expr<'_>, alpha: f64, beta: f64) -> Expr<'_> {
    (x * alpha + beta).clamp(0.0, 1.0)
}
