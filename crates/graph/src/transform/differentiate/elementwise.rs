//! VJP rules of the unary and binary ops. `y` is the result, and `g` its gradient.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LN_2, LN_10};

use tensor_ops::kernel::{GELU_CUBIC, GELU_LINEAR};

use super::special::{
    compute_erfcx_derivative, compute_gamma_density, compute_log_ndtr_derivative,
    compute_scaled_bessel_derivative,
};
use crate::Expr;
use crate::error::bail;
use crate::ir::{BinaryOp, UnaryOp};

pub(super) fn unary_vjp<'g>(
    op: UnaryOp,
    x: Expr<'g>,
    y: Expr<'g>,
    g: Expr<'g>,
) -> Option<Expr<'g>> {
    use UnaryOp::*;
    Some(match op {
        Sign | Ceil | Floor | Round | Not => return None,
        Neg => -g,
        Abs => g * x.sign(),
        Square => g * 2.0 * x,
        Relu => y.greater(0.0).select(g, 0.0),
        // A power of `y` can overflow or underflow where its product with `g` does not.
        Recip => -(g * y * y),
        Sqrt => g * 0.5 / y,
        Rsqrt => g * -0.5 * y * y * y,
        Cbrt => g / (3.0 * y.square()),
        Exp => g * y,
        Expm1 => g * x.exp(),
        Log => g / x,
        Log2 => g / (x * LN_2),
        Log10 => g / (x * LN_10),
        Log1p => g / (1.0 + x),
        Sin => g * x.cos(),
        Cos => -(g * x.sin()),
        Tan => g * (1.0 + y.square()),
        Asin => g * ((1.0 - x) * (1.0 + x)).rsqrt(),
        Acos => -(g * ((1.0 - x) * (1.0 + x)).rsqrt()),
        Atan => g / (1.0 + x.square()),
        Sinh => g * x.cosh(),
        Cosh => g * x.sinh(),
        Tanh => g * (1.0 - y.square()),
        Asinh => g / y.cosh(),
        Acosh => g / y.sinh(),
        Atanh => g / ((1.0 - x) * (1.0 + x)),
        Sigmoid => g * (y * (1.0 - y)),
        Softplus => g * x.sigmoid(),
        Erf => g * FRAC_2_SQRT_PI * (-x.square()).exp(),
        Gelu => {
            let density = (x.square() * -0.5).exp() * (0.5 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2);
            g * (0.5 + 0.5 * (x * FRAC_1_SQRT_2).erf() + x * density)
        }
        GeluTanh => g * x.apply_unary(GeluTanhGrad),
        GeluTanhGrad => {
            let inner = x * (GELU_LINEAR + GELU_CUBIC * x.square());
            let inner_derivative = GELU_LINEAR + 3.0 * GELU_CUBIC * x.square();
            let (gate, gate_complement) = (inner.sigmoid(), (-inner).sigmoid());
            g * gate
                * gate_complement
                * (2.0 * inner_derivative
                    + x * (inner_derivative.square() * (gate_complement - gate)
                        + 6.0 * GELU_CUBIC * x))
        }
        Lgamma => g * x.digamma(),
        Erfc => g * -FRAC_2_SQRT_PI * (-x.square()).exp(),
        Erfcx => g * compute_erfcx_derivative(x),
        Erfinv => g / FRAC_2_SQRT_PI * y.square().exp(),
        LogNdtr => g * compute_log_ndtr_derivative(x),
    })
}

pub(super) fn binary_vjp<'g>(
    op: BinaryOp,
    [a, b]: [Expr<'g>; 2],
    y: Expr<'g>,
    g: Expr<'g>,
    index: usize,
) -> Option<Expr<'g>> {
    use BinaryOp::*;
    let (operand, other) = if index == 0 { (a, b) } else { (b, a) };
    Some(match (op, index) {
        (And | Or | Xor, _) => return None,
        (Add, _) | (Sub | Rem | Mod, 0) => g,
        (Sub, _) => -g,
        (Mul, _) => g * other,
        (Div, 0) => g / b,
        (Div, _) => -(g / b * y),
        (Rem | Mod, _) => g * ((y - a) / b).round().stop_gradient(),
        (Pow, 0) => match b.as_splat_f64() {
            Some(0.0) => return None,
            Some(_) => g * b * a.pow(b - 1.0),
            // The derivative of 0^0 is 0, not 0 times infinity.
            None => g * b * (a.equal(0.0) & b.equal(0.0)).select(1.0, a).pow(b - 1.0),
        },
        (Pow, _) => g * y * a.equal(0.0).select(1.0, a).log(),
        (Min, _) => operand.greater(other).select(0.0, a.equal(b).select(g * 0.5, g)),
        (Max, _) => operand.less(other).select(0.0, a.equal(b).select(g * 0.5, g)),
        (Atan2, _) => {
            let radius = a.hypot(b).replace_zero_norm();
            g * (if index == 0 { b } else { -a } / radius) / radius
        }
        (Hypot, _) => g * operand.divide_by_norm(y),
        (Polygamma | BesselI | BesselIScaled | BesselJ, 0) => return None,
        (Polygamma, _) => g * (a + 1.0).apply_binary(op, b),
        (BesselI, _) => g * 0.5 * ((a - 1.0).apply_binary(op, b) + (a + 1.0).apply_binary(op, b)),
        (BesselJ, _) => g * (0.5 * ((a - 1.0).apply_binary(op, b) - (a + 1.0).apply_binary(op, b))),
        (BesselIScaled, _) => g * compute_scaled_bessel_derivative(a, b),
        (GammaP, 0) => g * a.apply_binary(GammaPGrad, b),
        (GammaQ, 0) => -(g * a.apply_binary(GammaPGrad, b)),
        (GammaP, _) => g * compute_gamma_density(a, b),
        (GammaQ, _) => -(g * compute_gamma_density(a, b)),
        (GammaQuantile, 0) => -(g * a.apply_binary(GammaPGrad, y) / compute_gamma_density(a, y)),
        (GammaQuantile, _) => g / compute_gamma_density(a, y),
        (PoissonQuantile, _) => return None,
        (GammaPGrad, 0) => g.graph.define("gammainc", || {
            bail!(
                "the incomplete gamma functions are differentiable only once with respect \
             to their shape"
            )
        }),
        (GammaPGrad, _) => g * compute_gamma_density(a, b) * (b.log() - a.digamma()),
    })
}
