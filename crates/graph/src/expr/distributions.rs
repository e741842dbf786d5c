//! Sampling from distributions whose parameters are expressions.

use tensor_core::DType::F64;

use crate::ir::{BinaryOp, ValueCheck};
use crate::{Dim, Expr, Graph, Result};

/// Sampling from distributions. Each call is independent, as for [`uniform`](Self::uniform), and
/// returns one sample per operand element. A parameter outside its domain gives NaN.
impl Graph {
    /// Samples gamma distributions with the shape parameters `shapes` and scale 1. The gradient
    /// with respect to `shapes` holds each sample's quantile fixed (implicit reparameterization).
    #[track_caller]
    pub fn gamma<'g>(&'g self, shapes: Expr<'g>) -> Expr<'g> {
        self.define("gamma", || Ok(self.sample_log_gamma(shapes)?.exp().cast(shapes.dtype()?)))
    }

    /// Samples beta distributions. The samples are differentiable with respect to `a` and `b`.
    #[track_caller]
    pub fn beta<'g>(&'g self, a: Expr<'g>, b: Expr<'g>) -> Expr<'g> {
        self.define("beta", || {
            let ty = (a + b).ty()?;
            let odds = self.sample_log_gamma(a.broadcast_to(&ty.shape))?
                - self.sample_log_gamma(b.broadcast_to(&ty.shape))?;
            Ok(odds.sigmoid().cast(ty.dtype))
        })
    }

    /// Samples Poisson distributions. The counts have the float dtype of `rates`.
    #[track_caller]
    pub fn poisson<'g>(&'g self, rates: Expr<'g>) -> Expr<'g> {
        self.define("poisson", || {
            let probabilities = self.uniform(F64, rates.shape()?);
            Ok(rates
                .cast(F64)
                .apply_binary(BinaryOp::PoissonQuantile, probabilities)
                .cast(rates.require_float_dtype()?))
        })
    }

    /// Samples an i64 index into the last axis, with the probabilities `logits.softmax(-1)`. A run
    /// fails if a row contains NaN, or only -inf.
    #[track_caller]
    #[doc(alias = "multinomial")]
    pub fn categorical<'g>(&'g self, logits: Expr<'g>) -> Expr<'g> {
        self.define("categorical", || {
            logits.require_float_dtype()?;
            let gumbel = -(-self.uniform(F64, logits.shape()?).log()).log();
            Ok(self.checked_argmax_of_logits(logits.cast(F64) + gumbel))
        })
    }

    /// Returns `logits.argmax(-1)`, and fails the run if a row contains NaN, or only -inf.
    pub(crate) fn checked_argmax_of_logits<'g>(&'g self, logits: Expr<'g>) -> Expr<'g> {
        let is_invalid = !logits.max(-1).greater(f64::NEG_INFINITY);
        logits.argmax(-1) + is_invalid.fail_if_true(ValueCheck::Logits)
    }

    /// Returns a random permutation of `0..len`, as i64.
    #[track_caller]
    #[doc(alias = "randperm")]
    pub fn permutation(&self, len: impl Into<Dim>) -> Expr<'_> {
        self.define("permutation", || Ok(self.uniform(F64, [len.into()]).argsort(0)))
    }

    /// Samples the logarithm of a gamma variate, in f64. A variate with a small shape `a` would
    /// underflow, so this uses `Gamma(a) = Gamma(a + 1) * U^(1/a)` with a uniform `U`.
    fn sample_log_gamma<'g>(&'g self, shapes: Expr<'g>) -> Result<Expr<'g>> {
        shapes.require_float_dtype()?;
        let (a, shape) = (shapes.cast(F64), shapes.shape()?);
        let next = (a + 1.0).gammaincinv(self.uniform(F64, &shape));
        let log = next.log() + (-self.uniform(F64, &shape)).log1p() / a;
        Ok(a.greater(0.0).select(log, f64::NAN))
    }
}
