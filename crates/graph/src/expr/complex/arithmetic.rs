//! Complex arithmetic in terms of real ops. Each decomposition is differentiable wherever the
//! complex function is, so its derivatives are correct too.

use tensor_core::DType::F64;

use crate::error::bail;
use crate::ir::{BinaryOp, UnaryOp};
use crate::{Expr, Result};

/// Integer exponents below this magnitude use repeated multiplication, as in NumPy.
const MAX_UNROLLED_EXPONENT: f64 = 100.0;
/// Above this magnitude of `x`, `exp(-|x|)` is negligible beside 1, in f64 too.
const LARGE_EXPONENT: f64 = 40.0;

#[derive(Clone, Copy)]
pub(super) struct ComplexPair<'g> {
    pub(super) re: Expr<'g>,
    pub(super) im: Expr<'g>,
}

fn is_zero(x: Expr<'_>) -> bool {
    x.as_splat_f64() == Some(0.0)
}

/// Computes `function(x) * weight`, where `function` grows like `exp(growth)`. It overflows only if
/// the product does, and is 0 where `weight` is 0.
fn multiply_exponential<'g>(
    function: fn(Expr<'g>) -> Expr<'g>,
    [x, growth]: [Expr<'g>; 2],
    weight: Expr<'g>,
) -> Expr<'g> {
    let is_large = growth.greater(LARGE_EXPONENT);
    let partial_product = function(is_large.select(0.5 * x, x)).mul_or_zero(weight);
    is_large.select(0.5 * growth, 0.0).exp().mul_or_zero(partial_product)
}

impl<'g> ComplexPair<'g> {
    pub(super) fn from_expr(z: Expr<'g>) -> Self {
        Self { re: z.real(), im: z.imag() }
    }

    pub(super) fn map(self, function: impl Fn(Expr<'g>) -> Expr<'g>) -> Self {
        Self { re: function(self.re), im: function(self.im) }
    }

    pub(super) fn apply_unary(self, op: UnaryOp) -> Result<Self> {
        let Self { re: x, im: y } = self;
        let one = || Self::from_expr(x.full_like(1.0));
        let exp = |x, weight| multiply_exponential(Expr::exp, [x, x], weight);
        let cosh = |x: Expr<'g>, weight| multiply_exponential(Expr::cosh, [x, x.abs()], weight);
        let sinh = |x: Expr<'g>, weight| multiply_exponential(Expr::sinh, [x, x.abs()], weight);
        Ok(match op {
            UnaryOp::Neg => self.map(|part| -part),
            UnaryOp::Sign => {
                let (scaled, _) = self.rescale();
                let magnitude = scaled.re.hypot(scaled.im);
                scaled.map(|part| part / magnitude.equal(0.0).select(1.0, magnitude))
            }
            UnaryOp::Square => self.square(),
            UnaryOp::Recip => one().divide(self),
            UnaryOp::Sqrt => self.sqrt(),
            UnaryOp::Rsqrt => one().divide(self.sqrt()),
            UnaryOp::Exp if is_zero(x) => Self { re: y.cos(), im: y.sin() },
            UnaryOp::Exp => Self { re: exp(x, y.cos()), im: exp(x, y.sin()) },
            UnaryOp::Log => {
                let (Self { re: x, im: y }, scale) = self.rescale();
                Self { re: x.hypot(y).log() - scale.log(), im: y.atan2(x) }
            }
            UnaryOp::Sin => Self { re: cosh(y, x.sin()), im: sinh(y, x.cos()) },
            UnaryOp::Cos => Self { re: cosh(y, x.cos()), im: -sinh(y, x.sin()) },
            UnaryOp::Sinh => Self { re: sinh(x, y.cos()), im: cosh(x, y.sin()) },
            UnaryOp::Cosh => Self { re: cosh(x, y.cos()), im: sinh(x, y.sin()) },
            // Uses the angle addition identities, whose terms do not overflow.
            UnaryOp::Tan => Self { re: x.tan(), im: y.tanh() }
                .divide(Self { im: -(x.tan() * y.tanh()), ..one() }),
            UnaryOp::Tanh => {
                Self { re: x.tanh(), im: y.tan() }.divide(Self { im: x.tanh() * y.tan(), ..one() })
            }
            _ => bail!(
                "{} is not defined for complex numbers; apply it to `real` or `abs`",
                op.name()
            ),
        })
    }

    pub(super) fn apply_binary(self, op: BinaryOp, other: Self) -> Result<Self> {
        Ok(match op {
            BinaryOp::Add | BinaryOp::Sub => Self {
                re: self.re.apply_binary(op, other.re),
                im: self.im.apply_binary(op, other.im),
            },
            BinaryOp::Mul => self.multiply(other),
            BinaryOp::Div => self.divide(other),
            BinaryOp::Pow => self.pow(other)?,
            _ => bail!(
                "{} is not defined for complex numbers; apply it to `real` or `abs`",
                op.name()
            ),
        })
    }

    /// Applies a bilinear op. Skips terms with a literal zero component, as real operands have.
    pub(super) fn apply_bilinear(
        self,
        other: Self,
        multiply: fn(Expr<'g>, Expr<'g>) -> Expr<'g>,
    ) -> Self {
        let term = |a, b| {
            if is_zero(a) || is_zero(b) { multiply(a, b).zeros_like() } else { multiply(a, b) }
        };
        let (Self { re: a, im: b }, Self { re: c, im: d }) = (self, other);
        Self { re: term(a, c) - term(b, d), im: term(a, d) + term(b, c) }
    }

    fn multiply(self, other: Self) -> Self {
        self.apply_bilinear(other, |a, b| a * b)
    }

    /// Factors the difference of squares, which would otherwise cancel or be `inf - inf`.
    fn square(self) -> Self {
        let Self { re: x, im: y } = self;
        if is_zero(y) {
            self.multiply(self)
        } else {
            Self { re: (x - y) * (x + y), im: x * y * 2.0 }
        }
    }

    /// Returns `self * scale` and `scale`, a power of 4 that keeps the magnitude in the normal
    /// range.
    fn rescale(self) -> (Self, Expr<'g>) {
        let limit: f64 = if matches!(self.re.dtype(), Ok(F64)) { 1e300 } else { 1e30 };
        let largest = self.re.abs().maximum(self.im.abs());
        let is_tiny = largest.greater(0.0) & largest.less(limit.recip());
        let scale = largest.greater(limit).select(0.25, largest.full_like(1.0));
        let scale = is_tiny.select(4_f64.powi(32), scale);
        (self.map(|part| part * scale), scale)
    }

    /// Divides, scaling the divisor first so that its square neither overflows nor underflows.
    fn divide(self, Self { re: c, im: d }: Self) -> Self {
        if is_zero(d) {
            return self.map(|part| part / c);
        }
        let scale = c.abs().maximum(d.abs()).stop_gradient();
        // With parts of at most 0.5, no sum of two products overflows.
        let unit = Self { re: c / scale * 0.5, im: d / scale * -0.5 };
        self.multiply(unit).map(|part| part / (c * unit.re - d * unit.im))
    }

    /// Computes the larger component by addition and the other by division, to avoid cancellation.
    fn sqrt(self) -> Self {
        let ((scaled, scale), y, is_left) = (self.rescale(), self.im, self.re.less(0.0));
        let sum = 0.5 * scaled.re.hypot(scaled.im) + 0.5 * is_left.select(-scaled.re, scaled.re);
        let large = sum.sqrt() / scale.sqrt();
        let small = y / large.equal(0.0).select(1.0, 2.0 * large);
        // The reciprocal distinguishes -0 from +0, which selects the side of the branch cut.
        let is_below = y.less(0.0) | y.recip().less(0.0);
        let left = Self { re: small, im: large }.map(|part| is_below.select(-part, part));
        Self { re: is_left.select(left.re, large), im: is_left.select(left.im, small) }
    }

    fn pow(self, exponent: Self) -> Result<Self> {
        let one = Self::from_expr(self.re.full_like(1.0));
        let is_small_integer =
            |n: &f64| is_zero(exponent.im) && n.fract() == 0.0 && n.abs() < MAX_UNROLLED_EXPONENT;
        if let Some(n) = exponent.re.as_splat_f64().filter(is_small_integer) {
            let count = n.abs() as u32;
            let power = (0..u32::BITS - count.leading_zeros()).rev().fold(one, |power, bit| {
                if count >> bit & 1 == 1 { power.square().multiply(self) } else { power.square() }
            });
            return Ok(if n < 0.0 { one.divide(power) } else { power });
        }
        // log(0) is undefined, but 0^0 = 1 and 0^z = 0 if z has a positive real part.
        let is_origin = |z: Self| z.re.equal(0.0) & z.im.equal(0.0);
        let is_zero_result = is_origin(self) & exponent.re.greater(0.0);
        let skips_log = is_zero_result | (is_origin(self) & is_origin(exponent));
        let base = Self { re: skips_log.select(1.0, self.re), ..self };
        let power = exponent.multiply(base.apply_unary(UnaryOp::Log)?).apply_unary(UnaryOp::Exp)?;
        Ok(power.map(|part| is_zero_result.select(0.0, part)))
    }
}
