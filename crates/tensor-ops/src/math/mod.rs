//! SIMD implementations of the unary ops.
//!
//! Coefficients are minimax fits of the relative error, lowest power first. Each was rounded to its
//! precision before the remaining ones were refitted. `tests.rs` holds each op's ULP bound. Lanes
//! are independent. Clamps are written `limit.min(x)`, the operand order that propagates NaN.

mod exponential;
mod gaussian;
mod logarithm;
mod power;
mod remainder;
#[cfg(test)]
mod tests;
mod trigonometric;

use crate::op::UnaryOp;
use crate::simd::{Real, Vector};

pub use exponential::{GELU_CUBIC, GELU_LINEAR};
pub(crate) use exponential::{exp, tanh};
pub(crate) use logarithm::log;
pub(crate) use power::{hypot, pow};
pub(crate) use remainder::{modulo, rem};
pub(crate) use trigonometric::atan2;

/// A loop that is generic over its element function, so that op dispatch stays outside the loop.
pub(crate) trait UnaryLoop<V> {
    fn run_with_function(self, function: impl Fn(V) -> V);
}

/// Runs `unary_loop` with the SIMD function for `op`. `Not` represents bools as 0 and 1.
#[inline(always)]
pub(crate) fn dispatch_unary<V: Vector>(op: UnaryOp, unary_loop: impl UnaryLoop<V>) {
    macro_rules! vector {
        (|$x:ident| $formula:expr) => {
            return unary_loop.run_with_function(
                #[inline(always)]
                |$x: V| $formula,
            )
        };
    }
    let function: fn(f64) -> f64 = match op {
        UnaryOp::Neg => vector!(|x| -x),
        UnaryOp::Abs => vector!(|x| x.abs()),
        UnaryOp::Sign => vector!(|x| sign(x)),
        UnaryOp::Square => vector!(|x| x * x),
        UnaryOp::Relu => vector!(|x| x.splat_f64(0.0).max(x)),
        UnaryOp::Ceil => vector!(|x| x.ceil()),
        UnaryOp::Floor => vector!(|x| x.floor()),
        UnaryOp::Round => vector!(|x| x.round()),
        UnaryOp::Not => vector!(|x| x.splat_f64(1.0) - x),
        UnaryOp::Recip => vector!(|x| x.splat_f64(1.0) / x),
        UnaryOp::Sqrt => vector!(|x| x.sqrt()),
        UnaryOp::Rsqrt => vector!(|x| x.splat_f64(1.0) / x.sqrt()),
        UnaryOp::Cbrt => libm::cbrt,
        UnaryOp::Exp => vector!(|x| exp(x)),
        UnaryOp::Expm1 => vector!(|x| exponential::expm1(x)),
        UnaryOp::Log => vector!(|x| logarithm::log(x)),
        UnaryOp::Log2 => vector!(|x| logarithm::log2(x)),
        UnaryOp::Log10 => vector!(|x| logarithm::log10(x)),
        UnaryOp::Log1p => vector!(|x| logarithm::log1p(x)),
        UnaryOp::Sin => vector!(|x| trigonometric::sin(x)),
        UnaryOp::Cos => vector!(|x| trigonometric::cos(x)),
        UnaryOp::Tan => libm::tan,
        UnaryOp::Asin => libm::asin,
        UnaryOp::Acos => libm::acos,
        UnaryOp::Atan => vector!(|x| trigonometric::atan(x)),
        UnaryOp::Sinh => libm::sinh,
        UnaryOp::Cosh => libm::cosh,
        UnaryOp::Tanh => vector!(|x| exponential::tanh(x)),
        UnaryOp::Asinh => libm::asinh,
        // libm returns finite values instead of NaN for some large negative inputs.
        UnaryOp::Acosh => |x| if x < 1.0 { f64::NAN } else { libm::acosh(x) },
        UnaryOp::Atanh => libm::atanh,
        UnaryOp::Sigmoid => vector!(|x| exponential::sigmoid(x)),
        UnaryOp::Softplus => vector!(|x| logarithm::softplus(x)),
        UnaryOp::Erf if V::Elem::IS_F64 => libm::erf,
        UnaryOp::Erf => vector!(|x| gaussian::erf(x)),
        UnaryOp::Gelu if V::Elem::IS_F64 => gaussian::gelu_f64,
        UnaryOp::Gelu => vector!(|x| gaussian::gelu(x)),
        UnaryOp::GeluTanh => vector!(|x| exponential::gelu_tanh(x)),
        UnaryOp::GeluTanhGrad => vector!(|x| exponential::gelu_tanh_derivative(x)),
        _ => op.special_function().expect("an op without a SIMD form should be a special function"),
    };
    vector!(|x| x.map_lane_pairs(x, |x, _| function(x)))
}

/// Returns the sign of `x`. Zeros and NaN are returned unchanged.
#[inline(always)]
fn sign<V: Vector>(x: V) -> V {
    V::select(x.splat_f64(0.0).lt(x.abs()), apply_sign_bit(x.splat_f64(1.0), x), x)
}

/// Sets the sign bit of `magnitude` in the lanes where that of `source` is set.
#[inline(always)]
fn apply_sign_bit<V: Vector>(magnitude: V, source: V) -> V {
    magnitude.or_bits(source.and_bits(source.splat_f64(-0.0)))
}

/// A constant's `f32` and `f64` values, in that order.
struct ByPrecision<T>(T, T);

impl<T> ByPrecision<T> {
    #[inline(always)]
    fn select_for_vector_type<V: Vector>(self) -> T {
        if V::Elem::IS_F64 { self.1 } else { self.0 }
    }
}

/// Evaluates a polynomial by Horner's rule.
#[inline(always)]
fn evaluate_polynomial<V: Vector>(x: V, coefficients: &[f64]) -> V {
    let degree = coefficients.len() - 1;
    let mut sum = x.splat_f64(coefficients[degree]);
    for &coefficient in coefficients[..degree].iter().rev() {
        sum = sum.mul_add(x, x.splat_f64(coefficient));
    }
    sum
}

/// Returns `x - count * sum(parts)` (Cody-Waite reduction). All parts but the last have so few bits
/// that their products are exact even without FMA. All are positive, which preserves -0.
#[inline(always)]
fn subtract_periods<V: Vector>(mut x: V, count: V, parts: &[f64]) -> V {
    for &part in parts {
        x = count.mul_add(x.splat_f64(-part), x);
    }
    x
}
