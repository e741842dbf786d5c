//! Elementwise ops.

use tensor_core::DType;

use super::operand::common_dtype;
use crate::ir::{BinaryOp, CompareOp, Op, Type, UnaryOp};
use crate::{Expr, Operand, Result};

macro_rules! unary {
    ($($(#[$attribute:meta])* $method:ident $op:ident $doc:literal)*) => {$(
        #[doc = $doc]
        $(#[$attribute])*
        #[track_caller]
        pub fn $method(self) -> Self {
            self.apply_unary(UnaryOp::$op)
        }
    )*};
}

macro_rules! pairwise {
    ($family:ident $ops:ident: $($(#[$attribute:meta])* $method:ident $op:ident $doc:literal)*) => {$(
        #[doc = $doc]
        $(#[$attribute])*
        #[track_caller]
        pub fn $method(self, other: impl Operand<'g>) -> Self {
            self.$family($ops::$op, other)
        }
    )*};
}

/// Elementwise ops. See also the operators `+ - * / % & | ^ !`.
impl<'g> Expr<'g> {
    unary! {
        abs Abs "Computes the magnitude, which is real for complex numbers. Its gradient at 0 is 0."
        sign Sign "Computes the sign: -1, 0 or 1."
        square Square "Computes `x * x`."
        relu Relu "Computes `max(x, 0)`. Its gradient at 0 is 0."
        ceil Ceil "Rounds up."
        floor Floor "Rounds down."
        #[doc(alias = "rint")]
        round Round "Rounds to the nearest integer, with ties to even."
        #[doc(alias = "reciprocal")]
        recip Recip "Computes `1 / x`."
        sqrt Sqrt "Computes the square root."
        rsqrt Rsqrt "Computes `1 / sqrt(x)`."
        cbrt Cbrt "Computes the cube root."
        exp Exp "Computes the exponential."
        expm1 Expm1 "Computes `exp(x) - 1`, accurately near 0."
        log Log "Computes the natural logarithm."
        log2 Log2 "Computes the base-2 logarithm."
        log10 Log10 "Computes the base-10 logarithm."
        log1p Log1p "Computes `log(1 + x)`, accurately near 0."
        sin Sin "Computes the sine."
        cos Cos "Computes the cosine."
        tan Tan "Computes the tangent."
        #[doc(alias = "arcsin")]
        asin Asin "Computes the inverse sine."
        #[doc(alias = "arccos")]
        acos Acos "Computes the inverse cosine."
        #[doc(alias = "arctan")]
        atan Atan "Computes the inverse tangent."
        sinh Sinh "Computes the hyperbolic sine."
        cosh Cosh "Computes the hyperbolic cosine."
        tanh Tanh "Computes the hyperbolic tangent."
        asinh Asinh "Computes the inverse hyperbolic sine."
        acosh Acosh "Computes the inverse hyperbolic cosine."
        atanh Atanh "Computes the inverse hyperbolic tangent."
        #[doc(alias = "expit")]
        sigmoid Sigmoid "Computes `1 / (1 + exp(-x))`."
        softplus Softplus "Computes `log(1 + exp(x))`, without overflow."
        erf Erf "Computes the error function."
        gelu Gelu "Computes `x` times the standard normal CDF of `x`."
        gelu_tanh GeluTanh "Computes the `tanh` approximation of [`gelu`](Self::gelu)."
        #[doc(alias = "gammaln")]
        lgamma Lgamma "Computes the logarithm of the gamma function's magnitude."
        erfc Erfc "Computes `1 - erf(x)`, accurately for large `x`."
        erfcx Erfcx "Computes `exp(x * x) * erfc(x)`, without overflow for large `x`."
        erfinv Erfinv "Computes the inverse error function."
        log_ndtr LogNdtr "Computes the logarithm of the standard normal CDF, without underflow."
    }

    pairwise! { apply_binary BinaryOp:
        #[doc(alias = "power")]
        pow Pow "Raises `x` to the power `other`."
        minimum Min "Computes the minimum, or NaN if either is NaN. Ties split the gradient."
        maximum Max "Computes the maximum, or NaN if either is NaN. Ties split the gradient."
        #[doc(alias = "arctan2")]
        atan2 Atan2 "Computes the angle of the point `(other, x)`, from -π to π."
        hypot Hypot "Computes `sqrt(x * x + other * other)`, without overflow."
        gammainc GammaP "Computes the regularized lower incomplete gamma function `P(x, other)`."
        gammaincc GammaQ "Computes the regularized upper incomplete gamma function `Q(x, other)`."
        gammaincinv GammaQuantile "Computes the `other`-quantile of the distribution `Gamma(x, 1)`."
        #[doc(alias = "remainder", alias = "mod")]
        modulo Mod "Computes the remainder with the divisor's sign; `%` has the dividend's."
    }

    pairwise! { compare CompareOp:
        #[doc(alias = "eq")]
        equal Eq "Compares elementwise with `==`."
        #[doc(alias = "ne")]
        not_equal Ne "Compares elementwise with `!=`."
        #[doc(alias = "lt")]
        less Lt "Compares elementwise with `<`."
        #[doc(alias = "le")]
        less_equal Le "Compares elementwise with `<=`."
        #[doc(alias = "gt")]
        greater Gt "Compares elementwise with `>`."
        #[doc(alias = "ge")]
        greater_equal Ge "Compares elementwise with `>=`."
    }

    /// Computes `x * x * x`.
    #[track_caller]
    pub fn cube(self) -> Self {
        self.graph.define("cube", || {
            Ok((self.upcast_half().square() * self.upcast_half()).cast(self.dtype()?))
        })
    }

    /// Clamps each element to `low..=high`. NaN propagates, and the gradient is 1 at the bounds.
    #[track_caller]
    #[doc(alias = "clip")]
    pub fn clamp(self, low: impl Operand<'g>, high: impl Operand<'g>) -> Self {
        self.graph.define("clamp", || {
            let apply_bound = |x: Self, comparison, bound: Self| {
                let is_out_of_range = x.compare(comparison, bound);
                let is_number = bound.as_splat_f64().is_some_and(|bound| !bound.is_nan());
                if is_number { is_out_of_range } else { is_out_of_range | bound.is_nan() }
                    .select(bound, x)
            };
            let (g, dtype) = (self.graph, self.dtype()?);
            let lower_clamped = apply_bound(self, CompareOp::Lt, g.operand_to_expr(low, dtype)?);
            Ok(apply_bound(lower_clamped, CompareOp::Gt, g.operand_to_expr(high, dtype)?))
        })
    }

    /// Tests each element for NaN.
    #[track_caller]
    #[doc(alias = "isnan")]
    pub fn is_nan(self) -> Self {
        self.not_equal(self)
    }

    /// Tests each element for being neither infinite nor NaN.
    #[track_caller]
    #[doc(alias = "isfinite")]
    pub fn is_finite(self) -> Self {
        if self.is_complex() {
            return self.real().is_finite() & self.imag().is_finite();
        }
        if self.require_float_dtype().is_ok() {
            self.abs().less(f64::INFINITY)
        } else {
            self.equal(self)
        }
    }

    /// Selects `on_true` where these bools are true, and `on_false` elsewhere. If both are Rust
    /// numbers, the result has the dtype of the first, unless only the second is a float.
    #[track_caller]
    #[doc(alias = "where")]
    pub fn select(self, on_true: impl Operand<'g>, on_false: impl Operand<'g>) -> Self {
        let g = self.graph;
        g.define("select", || {
            let dtype = common_dtype(on_true, on_false)?;
            let (on_true, on_false) =
                (g.operand_to_expr(on_true, dtype)?, g.operand_to_expr(on_false, dtype)?);
            let shape =
                self.shape()?.broadcast(&on_true.shape()?)?.broadcast(&on_false.shape()?)?;
            g.add_op(Op::Select, &[self, on_true, on_false].map(|x| x.broadcast_to(&shape)), None)
        })
    }

    /// Converts each element, as Rust's `as` does. A complex number loses its imaginary part.
    #[track_caller]
    #[doc(alias = "astype", alias = "to")]
    pub fn cast(self, dtype: DType) -> Self {
        let g = self.graph;
        g.define("cast", || g.add_op(Op::Cast, &[self], Some(Type::new(dtype, self.shape()?))))
    }

    /// Reinterprets the bits as another `dtype` of the same size. Neither dtype may be bool. It has
    /// no gradient.
    #[track_caller]
    #[doc(alias = "bitcast_convert_type", alias = "view_dtype")]
    pub fn bit_cast(self, dtype: DType) -> Self {
        let g = self.graph;
        g.define("bit_cast", || {
            g.add_op(Op::BitCast, &[self], Some(Type::new(dtype, self.shape()?)))
        })
    }

    #[doc(hidden)]
    #[track_caller]
    pub fn apply_unary(self, op: UnaryOp) -> Self {
        self.graph.define(op.name(), || match op {
            UnaryOp::Abs if self.is_complex() => Ok(self.real().hypot(self.imag())),
            _ => self.apply_op(Op::Unary(op), &[]),
        })
    }

    #[doc(hidden)]
    #[track_caller]
    pub fn apply_binary(self, op: BinaryOp, other: impl Operand<'g>) -> Self {
        let apply = |a: Self, b| a.apply_op_with_broadcasting(Op::Binary(op), b);
        self.graph.define(op.name(), || self.apply_with_converted_operand(op, other, apply))
    }

    /// Adds `term`, skipping a literal zero on either side, so that the sign of a zero is
    /// preserved.
    pub(crate) fn add_skipping_zero(self, term: Self) -> Self {
        match (self.as_splat_f64(), term.as_splat_f64()) {
            (Some(0.0), _) => term,
            (_, Some(0.0)) => self,
            _ => self + term,
        }
    }

    /// Computes `self * weight`, but gives 0 where `weight` is 0, even if `self` is infinite or
    /// NaN.
    #[doc(hidden)]
    pub fn mul_or_zero(self, weight: Self) -> Self {
        (weight.not_equal(0.0) | self.is_finite()).select(self, 0.0) * weight
    }

    #[doc(hidden)]
    #[track_caller]
    pub fn compare(self, op: CompareOp, other: impl Operand<'g>) -> Self {
        let g = self.graph;
        g.define(op.name(), || {
            self.apply_op_with_broadcasting(
                Op::Compare(op),
                g.operand_to_expr(other, self.dtype()?)?,
            )
        })
    }

    pub(super) fn apply_op_with_broadcasting(self, op: Op, other: Self) -> Result<Self> {
        let (a, b) = (self.shape()?, other.shape()?);
        if a == b {
            return self.apply_op(op, &[other]);
        }
        let shape = a.broadcast(&b)?;
        self.try_broadcast(&shape)?.apply_op(op, &[other.try_broadcast(&shape)?])
    }
}
