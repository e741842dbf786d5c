//! The ops that no device has natively, written once in the IR's expressions. They match the host
//! on NaN, overflow and rounding.

use std::f64::consts::FRAC_1_SQRT_2;

use tensor_core::DType::{self, Bool, F32, F64, U32, U64};
use tensor_ops::kernel::{ElementwiseOp, GELU_CUBIC, GELU_LINEAR};

use super::value::IntoValue;
use super::{Builder, Expression, Type, Value};
use crate::ir::{BinaryOp, Op, ReduceOp, UnaryOp};

/// Beyond this magnitude a GELU's gate is exactly 0 or 1. Clamping avoids infinity times 0.
const GELU_SATURATION: f64 = 40.0;
/// A minimax fit of `erfc(x) exp(x²) / t` as a polynomial in `t = 1 / (1 + 0.4 x)`, for `x` from 0 to
/// 10, with a relative error of 2.7e-6.
const ERFC_COEFFICIENTS: [f64; 7] = [
    -0.081_855_524,
    0.138_914_66,
    0.135_878_36,
    0.133_662_45,
    0.225_247_23,
    0.222_225_28,
    0.225_924_86,
];

/// Returns whether kernels can compute `op`. Only some special functions are missing.
pub(crate) fn has_formula(op: &Op) -> bool {
    match *op {
        Op::Unary(UnaryOp::Lgamma | UnaryOp::Erfc) => true,
        Op::Unary(op) => op.special_function().is_none(),
        Op::Binary(op) => op.special_function().is_none(),
        _ => true,
    }
}

/// Applies `op` to operands of one type, in which bools are 0 and 1. The result has that type.
pub(crate) fn apply_elementwise<'b>(op: ElementwiseOp, operands: &[Value<'b>]) -> Value<'b> {
    let x = operands[0];
    let result = match op {
        ElementwiseOp::Unary(op) => apply_unary(op, x),
        ElementwiseOp::Binary(op) => apply_binary(op, x, operands[1]),
        ElementwiseOp::Compare(op) => x.compare(op, operands[1]),
        ElementwiseOp::Select => x.convert(Bool).select(operands[1], operands[2]),
    };
    result.convert(x.ty())
}

fn apply_unary(op: UnaryOp, x: Value<'_>) -> Value<'_> {
    use UnaryOp::*;
    let (zero, one, is_float) = (x.coerce(0), x.coerce(1), x.ty().is_float());
    let approximates = x.builder.options.approximates && x.ty() == F32.into();
    match op {
        Exp if approximates => x.approximate(Exp),
        Erfc if approximates => approximate_erfc(x),
        Sigmoid if approximates => ((-x).approximate(Exp) + 1).approximate(Recip),
        Ceil | Floor | Round if !is_float => x,
        Not if is_float => !x.convert(Bool),
        Neg if !is_float => zero.apply_wrapping(BinaryOp::Sub, x),
        Abs if !is_float => x.less(0).select(apply_unary(Neg, x), x),
        Square => x.apply_wrapping(BinaryOp::Mul, x),
        Recip => one / x,
        Rsqrt => one / x.unary(Sqrt),
        Relu => x.less(0).select(zero, x),
        Sign => x.greater(0).select(one, x.less(0).select(x.builder.integer(x.ty(), -1), x)),
        Sigmoid => {
            let odds = (-x.unary(Abs)).unary(Exp);
            x.less(0).select(odds, one) / (odds + 1)
        }
        Softplus => apply_unary(Relu, x) + (-x.unary(Abs)).unary(Exp).unary(Log1p),
        Gelu => x.max(-GELU_SATURATION) * 0.5 * apply_unary(Erfc, x * -FRAC_1_SQRT_2),
        GeluTanh => x.max(-GELU_SATURATION) * apply_unary(Sigmoid, compute_gelu_logit(x)),
        GeluTanhGrad => {
            let x = x.max(-GELU_SATURATION).min(GELU_SATURATION);
            let logit_slope = x * x * (3.0 * GELU_CUBIC) + GELU_LINEAR;
            let [gate, complement] =
                [compute_gelu_logit(x), -compute_gelu_logit(x)].map(|x| apply_unary(Sigmoid, x));
            gate * (x * logit_slope * complement + 1)
        }
        _ => x.unary(op),
    }
}

fn approximate_erfc(x: Value<'_>) -> Value<'_> {
    let t =
        x.unary(UnaryOp::Abs).multiply_add(x.coerce(0.4), x.coerce(1)).approximate(UnaryOp::Recip);
    let [first, rest @ ..] = ERFC_COEFFICIENTS.map(|coefficient| x.coerce(coefficient));
    let polynomial = rest.into_iter().fold(first, |sum, next| sum.multiply_add(t, next));
    let tail = polynomial * t * (-x * x).approximate(UnaryOp::Exp);
    x.less(0).select(x.coerce(2) - tail, tail)
}

fn compute_gelu_logit(x: Value<'_>) -> Value<'_> {
    (x * x * GELU_CUBIC + GELU_LINEAR) * x
}

fn apply_binary<'b>(op: BinaryOp, a: Value<'b>, b: Value<'b>) -> Value<'b> {
    use BinaryOp::*;
    let is_float = a.ty().is_float();
    match op {
        And | Or | Xor if is_float => a.convert(Bool).binary(op, b.convert(Bool)),
        Add | Sub | Mul => a.apply_wrapping(op, b),
        Min => a.min(b),
        Max => a.max(b),
        // A separate check reports a divisor of 0.
        Div if !is_float => {
            let minus_one = a.builder.integer(a.ty(), -1);
            let is_negation = b.less(0) & b.equal(minus_one);
            let quotient = a / (b.equal(0) | is_negation).select(a.coerce(1), b);
            is_negation.select(apply_unary(UnaryOp::Neg, a), quotient)
        }
        Rem if !is_float => a.apply_wrapping(Sub, apply_binary(Div, a, b).apply_wrapping(Mul, b)),
        Mod => {
            let rest = apply_binary(Rem, a, b);
            let zero = if is_float { b.less(0).select(a.coerce(-0.0), 0) } else { a.coerce(0) };
            let has_wrong_sign = rest.less(0) ^ b.less(0);
            rest.equal(0).select(zero, has_wrong_sign.select(rest.apply_wrapping(Add, b), rest))
        }
        Pow if !is_float => {
            let [product, base, exponent] = [a.coerce(1), a, b].map(|x| a.builder.variable(x));
            a.builder.run_while(
                || exponent.get().greater(0),
                || {
                    let factor = (exponent.get() & 1).equal(1).select(base.get(), 1);
                    product.set(product.get().apply_wrapping(Mul, factor));
                    base.set(base.get().apply_wrapping(Mul, base.get()));
                    exponent.set(exponent.get() >> 1);
                },
            );
            product.get()
        }
        _ => a.binary(op, b),
    }
}

/// Returns the least and the greatest value of an integer dtype or of bool. For u64, the bits.
fn get_integer_range(dtype: DType) -> [i64; 2] {
    let unused_bits = 64 - 8 * dtype.size();
    match dtype {
        Bool => [0, 1],
        DType::I8 | DType::I16 | DType::I32 | DType::I64 => {
            [i64::MIN, i64::MAX].map(|x| x >> unused_bits)
        }
        _ => [0, (u64::MAX >> unused_bits) as i64],
    }
}

pub(crate) fn get_identity(builder: &Builder, op: ReduceOp, dtype: DType) -> Value<'_> {
    match op {
        ReduceOp::Sum => builder.integer(dtype, 0),
        ReduceOp::Prod => builder.integer(dtype, 1),
        ReduceOp::Min if dtype.is_float() => builder.float(dtype, f64::INFINITY),
        ReduceOp::Max if dtype.is_float() => builder.float(dtype, f64::NEG_INFINITY),
        ReduceOp::Min => builder.integer(dtype, get_integer_range(dtype)[1]),
        ReduceOp::Max => builder.integer(dtype, get_integer_range(dtype)[0]),
    }
}

/// Combines two partial results of the reduction `op`.
pub(crate) fn combine<'b>(op: ReduceOp, a: Value<'b>, b: Value<'b>) -> Value<'b> {
    let op = match op {
        ReduceOp::Sum => BinaryOp::Add,
        ReduceOp::Prod => BinaryOp::Mul,
        ReduceOp::Min => BinaryOp::Min,
        ReduceOp::Max => BinaryOp::Max,
    };
    apply_binary(op, a, b)
}

impl<'b> Value<'b> {
    /// Adds, subtracts or multiplies. Integers wrap around.
    fn apply_wrapping(self, op: BinaryOp, other: Self) -> Self {
        match self.ty() {
            Type::Scalar(dtype) if !dtype.is_float() => {
                let unsigned = if dtype.size() == 8 { U64 } else { U32 };
                self.convert(unsigned).binary(op, other.convert(unsigned)).convert(dtype)
            }
            _ => self.binary(op, other),
        }
    }

    fn approximate(self, op: UnaryOp) -> Self {
        self.builder.emit(self.ty(), Expression::Approximate(op, self.atom))
    }

    /// Returns `self * factor + addend`. Floats are rounded once, and integers wrap around.
    pub(crate) fn multiply_add(self, factor: Self, addend: Self) -> Self {
        let atoms = [self, factor, addend].map(|x| self.coerce(x).atom);
        match self.ty().is_float() {
            true => self.builder.emit(self.ty(), Expression::MultiplyAdd(atoms)),
            false => {
                self.apply_wrapping(BinaryOp::Mul, factor).apply_wrapping(BinaryOp::Add, addend)
            }
        }
    }

    /// Returns the lesser operand, or NaN if either is NaN.
    pub(crate) fn min(self, other: impl IntoValue<'b>) -> Self {
        let other = self.coerce(other);
        (self.is_nan() | self.less(other)).select(self, other)
    }

    /// Returns the greater operand, or NaN if either is NaN.
    pub(crate) fn max(self, other: impl IntoValue<'b>) -> Self {
        let other = self.coerce(other);
        (self.is_nan() | self.greater(other)).select(self, other)
    }

    /// Converts half precision to f32, and returns other values unchanged.
    pub(crate) fn upcast(self) -> Self {
        match self.ty() {
            Type::Scalar(dtype) if dtype.is_half() => self.convert_natively(F32),
            _ => self,
        }
    }

    /// Converts as Rust's `as` does.
    pub(crate) fn convert(self, ty: impl Into<Type>) -> Self {
        let ty = ty.into();
        if ty == self.ty() {
            return self;
        }
        let x = self.upcast();
        match ty {
            Type::Scalar(dtype) if dtype.is_half() => x.round_to_odd_f32().convert_natively(dtype),
            Type::Scalar(dtype) if dtype.is_integer() && x.ty().is_float() => {
                let [min, max] = get_integer_range(dtype);
                let (is_low, is_high) =
                    (!x.greater(min as f64), x.greater_equal(max as u64 as f64));
                let truncated = (is_low | is_high).select(x.coerce(0), x).convert_natively(dtype);
                let [min, max] = [min, max].map(|bound| self.builder.integer(dtype, bound));
                (is_low & !x.is_nan()).select(min, is_high.select(max, truncated))
            }
            _ => x.convert_natively(ty),
        }
    }

    /// Converts to f32 such that rounding the result to half precision rounds only once.
    fn round_to_odd_f32(self) -> Self {
        if matches!(self.ty(), Type::Scalar(dtype) if dtype == F32 || dtype.size() <= 2) {
            return self.convert_natively(F32);
        }
        let exact = self.convert_natively(F64);
        let nearest = exact.convert_natively(F32);
        let (bits, rounded) = (nearest.bit_cast(U32), nearest.convert_natively(F64));
        let is_too_small = rounded.unary(UnaryOp::Abs).less(exact.unary(UnaryOp::Abs));
        let is_final = rounded.equal(exact) | exact.is_nan() | (bits & 1).equal(1);
        is_final.select(nearest, is_too_small.select(bits + 1, bits - 1).bit_cast(F32))
    }
}
