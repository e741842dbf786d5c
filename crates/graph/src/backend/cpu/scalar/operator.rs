//! The semantics of scalar operators, shared by constant folding and both executors.

use std::f64::consts::FRAC_1_SQRT_2;
use std::ops::RangeInclusive;

use tensor_core::DType::{self, Bool, F32, F64, I32, I64};
use tensor_core::Scalar;
use tensor_ops::kernel::{GELU_CUBIC, GELU_LINEAR};

use super::exponential::evaluate_exp;
use crate::ir::{BinaryOp, CompareOp, UnaryOp};

/// The dtypes that scalar code supports.
pub(super) const DTYPES: [DType; 5] = [F64, F32, I64, I32, Bool];

/// An operation, with the dtype of its operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Operator {
    Unary(UnaryOp, DType),
    Binary(BinaryOp, DType),
    Compare(CompareOp, DType),
    /// Whether an i64 is outside `0..len`, for the second operand `len`.
    IsOutOfRange,
    /// Its first operand is a bool.
    Select(DType),
    /// Casts from the first dtype to the second, which may be the same.
    Cast(DType, DType),
}

impl Operator {
    /// Returns the dtype of the result.
    pub(super) fn dtype(self) -> DType {
        match self {
            Self::Unary(_, dtype) | Self::Binary(_, dtype) => dtype,
            Self::Select(dtype) | Self::Cast(_, dtype) => dtype,
            Self::Compare(..) | Self::IsOutOfRange => Bool,
        }
    }

    /// Evaluates the operator on bit patterns. An `f32` is computed in `f64` and rounded, which is
    /// bit-identical to native `f32` instructions for arithmetic and square roots.
    pub(super) fn evaluate(self, [a, b, c]: [u64; 3]) -> u64 {
        match self {
            Self::Unary(op, dtype @ (F32 | F64)) => {
                encode_float(dtype, evaluate_float_unary(op, decode_float(dtype, a)))
            }
            Self::Unary(op, dtype) => {
                encode_integer(dtype, evaluate_integer_unary(op, decode_integer(dtype, a)))
            }
            Self::Binary(op, dtype @ (F32 | F64)) => encode_float(
                dtype,
                evaluate_float_binary(op, decode_float(dtype, a), decode_float(dtype, b)),
            ),
            Self::Binary(op, dtype) => encode_integer(
                dtype,
                evaluate_integer_binary(op, decode_integer(dtype, a), decode_integer(dtype, b)),
            ),
            Self::Compare(op, dtype @ (F32 | F64)) => {
                evaluate_comparison(op, decode_float(dtype, a), decode_float(dtype, b)).into()
            }
            Self::Compare(op, dtype) => {
                evaluate_comparison(op, decode_integer(dtype, a), decode_integer(dtype, b)).into()
            }
            Self::IsOutOfRange => (a >= b).into(),
            Self::Select(_) if a != 0 => b,
            Self::Select(_) => c,
            Self::Cast(dtype @ (F32 | F64), to) => {
                scalar_to_bits(decode_float(dtype, a).into(), to)
            }
            Self::Cast(dtype, to) => scalar_to_bits(decode_integer(dtype, a).into(), to),
        }
    }
}

/// Returns the bit pattern of `number` cast to `dtype`.
#[inline]
pub(super) fn scalar_to_bits(number: Scalar, dtype: DType) -> u64 {
    match dtype {
        F64 | F32 if number.dtype().is_float() => encode_float(dtype, number.to()),
        F64 => number.to::<f64>().to_bits(),
        F32 => number.to::<f32>().to_bits().into(),
        I32 => encode_integer(I32, number.to::<i32>().into()),
        Bool => number.to::<bool>().into(),
        _ => number.to::<i64>() as u64,
    }
}

fn decode_float(dtype: DType, bits: u64) -> f64 {
    if dtype == F64 { f64::from_bits(bits) } else { f32::from_bits(bits as u32).into() }
}

fn encode_float(dtype: DType, x: f64) -> u64 {
    if dtype == F64 { x.to_bits() } else { (x as f32).to_bits().into() }
}

fn decode_integer(dtype: DType, bits: u64) -> i64 {
    if dtype == I32 { (bits as i32).into() } else { bits as i64 }
}

/// Truncates `x` to the width of `dtype`.
fn encode_integer(dtype: DType, x: i64) -> u64 {
    match dtype {
        Bool => x as u64 & 1,
        I32 => (x as u32).into(),
        _ => x as u64,
    }
}

fn evaluate_comparison<T: PartialOrd>(op: CompareOp, a: T, b: T) -> bool {
    match op {
        CompareOp::Eq => a == b,
        CompareOp::Ne => a != b,
        CompareOp::Lt => a < b,
        CompareOp::Le => a <= b,
        CompareOp::Gt => a > b,
        CompareOp::Ge => a >= b,
    }
}

/// Beyond this magnitude, the factor of `x` in either form of `gelu` is exactly 0 or 1.
const GELU_LIMIT: f64 = 40.0;

/// Uses the system math library, which beats the SIMD approximations on single elements.
#[inline(always)]
pub(super) fn evaluate_float_unary(op: UnaryOp, x: f64) -> f64 {
    let clamped = || x.clamp(-GELU_LIMIT, GELU_LIMIT);
    let gate = || clamped() * (GELU_LINEAR + GELU_CUBIC * clamped() * clamped());
    let floored = || x.clamp(-GELU_LIMIT, f64::INFINITY);
    match op {
        UnaryOp::Neg => -x,
        UnaryOp::Abs => x.abs(),
        UnaryOp::Sign if x == 0.0 => x,
        UnaryOp::Sign => x.signum(),
        UnaryOp::Square => x * x,
        UnaryOp::Relu if x < 0.0 => 0.0,
        UnaryOp::Relu => x,
        UnaryOp::Ceil => x.ceil(),
        UnaryOp::Floor => x.floor(),
        UnaryOp::Round => x.round_ties_even(),
        UnaryOp::Not => unreachable!("`not` is undefined for floats"),
        UnaryOp::Recip => 1.0 / x,
        UnaryOp::Sqrt => x.sqrt(),
        UnaryOp::Rsqrt => 1.0 / x.sqrt(),
        UnaryOp::Cbrt => x.cbrt(),
        UnaryOp::Exp => evaluate_exp(x),
        UnaryOp::Expm1 => x.exp_m1(),
        UnaryOp::Log => x.ln(),
        UnaryOp::Log2 => x.log2(),
        UnaryOp::Log10 => x.log10(),
        UnaryOp::Log1p => x.ln_1p(),
        UnaryOp::Sin => x.sin(),
        UnaryOp::Cos => x.cos(),
        UnaryOp::Tan => x.tan(),
        UnaryOp::Asin => x.asin(),
        UnaryOp::Acos => x.acos(),
        UnaryOp::Atan => x.atan(),
        UnaryOp::Sinh => x.sinh(),
        UnaryOp::Cosh => x.cosh(),
        UnaryOp::Tanh => x.tanh(),
        UnaryOp::Asinh => libm::asinh(x),
        // libm returns non-NaN values for some large negative inputs.
        UnaryOp::Acosh if x < 1.0 => f64::NAN,
        UnaryOp::Acosh => libm::acosh(x),
        UnaryOp::Atanh => libm::atanh(x),
        UnaryOp::Sigmoid => sigmoid(x),
        UnaryOp::Softplus => x.max(0.0) + (-x.abs()).exp().ln_1p(),
        UnaryOp::Erf => libm::erf(x),
        UnaryOp::Gelu => 0.5 * libm::erfc(-x * FRAC_1_SQRT_2) * floored(),
        UnaryOp::GeluTanh => floored() * sigmoid(gate()),
        UnaryOp::GeluTanhGrad => {
            let growth = clamped() * (GELU_LINEAR + 3.0 * GELU_CUBIC * clamped() * clamped());
            sigmoid(gate()) * (1.0 + growth * sigmoid(-gate()))
        }
        UnaryOp::Lgamma | UnaryOp::Erfc | UnaryOp::Erfcx | UnaryOp::Erfinv | UnaryOp::LogNdtr => {
            op.special_function().expect("the op is a special function")(x)
        }
    }
}

fn sigmoid(x: f64) -> f64 {
    let small = (-x.abs()).exp();
    (if x < 0.0 { small } else { 1.0 }) / (1.0 + small)
}

/// The sums of squares that have neither overflowed nor lost precision.
pub(super) const SAFE_SQUARE_SUMS: RangeInclusive<f64> = 1e-290..=1e290;

fn evaluate_float_binary(op: BinaryOp, a: f64, b: f64) -> f64 {
    match op {
        BinaryOp::Add => a + b,
        BinaryOp::Sub => a - b,
        BinaryOp::Mul => a * b,
        BinaryOp::Div => a / b,
        BinaryOp::Rem => a % b,
        BinaryOp::Mod => match a % b {
            0.0 => 0.0_f64.copysign(b),
            remainder if (remainder < 0.0) != (b < 0.0) => remainder + b,
            remainder => remainder,
        },
        BinaryOp::Pow => a.powf(b),
        BinaryOp::Min if a < b || a.is_nan() => a,
        BinaryOp::Max if a > b || a.is_nan() => a,
        BinaryOp::Min | BinaryOp::Max => b,
        BinaryOp::And | BinaryOp::Or | BinaryOp::Xor => {
            unreachable!("{op:?} is undefined for floats")
        }
        BinaryOp::Atan2 => a.atan2(b),
        BinaryOp::Hypot => match a * a + b * b {
            square if SAFE_SQUARE_SUMS.contains(&square) => square.sqrt(),
            _ => a.hypot(b),
        },
        _ => op.special_function().expect("every other op is special")(a, b),
    }
}

fn evaluate_integer_unary(op: UnaryOp, x: i64) -> i64 {
    match op {
        UnaryOp::Not => !x,
        UnaryOp::Neg => x.wrapping_neg(),
        UnaryOp::Abs => x.wrapping_abs(),
        UnaryOp::Sign => x.signum(),
        UnaryOp::Square => x.wrapping_mul(x),
        UnaryOp::Relu => x.max(0),
        // The rounding ops are the identity on integers.
        _ => x,
    }
}

/// The result is unspecified for a zero divisor or a negative exponent: a separate check fails.
fn evaluate_integer_binary(op: BinaryOp, a: i64, b: i64) -> i64 {
    match op {
        BinaryOp::Add => a.wrapping_add(b),
        BinaryOp::Sub => a.wrapping_sub(b),
        BinaryOp::Mul => a.wrapping_mul(b),
        BinaryOp::Div | BinaryOp::Rem | BinaryOp::Mod if b == 0 => 0,
        BinaryOp::Div => a.wrapping_div(b),
        BinaryOp::Rem => a.wrapping_rem(b),
        BinaryOp::Mod => match a.wrapping_rem(b) {
            remainder if remainder != 0 && (remainder < 0) != (b < 0) => remainder + b,
            remainder => remainder,
        },
        BinaryOp::Pow => (0..i64::BITS - b.leading_zeros()).rev().fold(1, |power: i64, bit| {
            power.wrapping_mul(power).wrapping_mul(if b >> bit & 1 == 1 { a } else { 1 })
        }),
        BinaryOp::Min => a.min(b),
        BinaryOp::Max => a.max(b),
        BinaryOp::And => a & b,
        BinaryOp::Or => a | b,
        BinaryOp::Xor => a ^ b,
        _ => unreachable!("{op:?} is undefined for integers"),
    }
}
