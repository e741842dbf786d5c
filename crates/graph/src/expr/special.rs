//! Special functions that take an order, or are composed of other ops.

use std::f64::consts::FRAC_1_SQRT_2;

use crate::error::ensure;
use crate::ir::BinaryOp;
use crate::{Expr, Operand};

/// Special functions, under SciPy's names.
impl<'g> Expr<'g> {
    /// Computes the derivative of [`lgamma`](Self::lgamma).
    #[track_caller]
    pub fn digamma(self) -> Self {
        self.define_op_with_integer_order("digamma", BinaryOp::Polygamma, 0)
    }

    /// Computes the `order`-th derivative of [`digamma`](Self::digamma), for an `order` up to 170.
    #[track_caller]
    pub fn polygamma(self, order: usize) -> Self {
        self.graph.define("polygamma", || {
            ensure!(order <= 170, "`order` must be at most 170, got {order}");
            Ok(self.define_op_with_integer_order("polygamma", BinaryOp::Polygamma, order))
        })
    }

    /// Computes the modified Bessel function of the first kind and order 0.
    #[track_caller]
    pub fn i0(self) -> Self {
        self.define_op_with_integer_order("i0", BinaryOp::BesselI, 0)
    }

    /// Computes the modified Bessel function of the first kind and order 1.
    #[track_caller]
    pub fn i1(self) -> Self {
        self.define_op_with_integer_order("i1", BinaryOp::BesselI, 1)
    }

    /// Computes [`i0`](Self::i0) times `exp(-|x|)`, without overflow.
    #[track_caller]
    pub fn i0e(self) -> Self {
        self.define_op_with_integer_order("i0e", BinaryOp::BesselIScaled, 0)
    }

    /// Computes [`i1`](Self::i1) times `exp(-|x|)`, without overflow.
    #[track_caller]
    pub fn i1e(self) -> Self {
        self.define_op_with_integer_order("i1e", BinaryOp::BesselIScaled, 1)
    }

    /// Computes the Bessel function of the first kind, for an `order` up to one million.
    #[track_caller]
    #[doc(alias = "j0", alias = "j1", alias = "jn", alias = "jv")]
    pub fn bessel_j(self, order: usize) -> Self {
        self.graph.define("bessel_j", || {
            ensure!(order <= 1_000_000, "`order` must be at most 1000000, got {order}");
            self.with_f32_upcast(|x| {
                Ok(x.define_op_with_integer_order("bessel_j", BinaryOp::BesselJ, order))
            })
        })
    }

    /// Computes the CDF of the standard normal distribution, accurately in the lower tail too.
    #[track_caller]
    #[doc(alias = "norm_cdf")]
    pub fn ndtr(self) -> Self {
        self.graph
            .define("ndtr", || self.with_f32_upcast(|x| Ok(0.5 * (x * -FRAC_1_SQRT_2).erfc())))
    }

    /// Computes `log(exp(x) + exp(other))`, without overflow.
    #[track_caller]
    pub fn logaddexp(self, other: impl Operand<'g>) -> Self {
        self.graph.define("logaddexp", || {
            let other = self.graph.operand_to_expr(other, self.require_float_dtype()?)?;
            // Unlike `maximum` and `abs`, `select` gives correct higher derivatives at a tie.
            let is_less = self.less(other);
            let (low, high) = (is_less.select(self, other), is_less.select(other, self));
            let are_infinite = low.equal(high) & !high.is_finite();
            Ok(high + are_infinite.select(0.0, low - high).softplus())
        })
    }

    /// Computes `x * log(other)`, which is 0 where `x` is 0, unless `other` is NaN.
    #[track_caller]
    pub fn xlogy(self, other: impl Operand<'g>) -> Self {
        self.graph.define("xlogy", || {
            let y = self.graph.operand_to_expr(other, self.require_float_dtype()?)?;
            let has_no_log = y.less_equal(0.0) | y.equal(f64::INFINITY);
            Ok(self * (self.equal(0.0) & has_no_log).select(1.0, y).log())
        })
    }

    #[track_caller]
    fn define_op_with_integer_order(self, name: &'static str, op: BinaryOp, order: usize) -> Self {
        let g = self.graph;
        g.define(name, || Ok(g.scalar(self.require_float_dtype()?, order).apply_binary(op, self)))
    }
}
