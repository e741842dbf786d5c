//! Token sampling.

use tensor_core::DType::F64;

use super::Layer;
use crate::error::ensure;
use crate::{Expr, keep};

/// A [`Layer`] that samples a token, as i64, from the logits along the last axis. As in Hugging
/// Face transformers, it applies the temperature, then top-k and then top-p.
///
/// Each step or run draws new samples, and [`run_seeded`](crate::Runner::run_seeded) repeats them.
/// A run fails if a row of logits contains NaN, or only -inf.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Sampler {
    temperature: f64,
    top_k: Option<usize>,
    top_p: f64,
}

impl Sampler {
    /// Divides the logits by `temperature`. With 0, it decodes greedily.
    pub fn new(temperature: f64) -> Self {
        Self { temperature, top_k: None, top_p: 1.0 }
    }

    /// Samples only from the `k` most probable tokens.
    pub fn top_k(self, k: usize) -> Self {
        Self { top_k: Some(k), ..self }
    }

    /// Samples only from the smallest set of most probable tokens with total probability `p`.
    #[doc(alias = "nucleus")]
    pub fn top_p(self, p: f64) -> Self {
        Self { top_p: p, ..self }
    }
}

impl Layer for Sampler {
    fn forward<'g>(&self, logits: Expr<'g>) -> Expr<'g> {
        let (g, Self { temperature, top_k, top_p }) = (logits.graph, *self);
        g.define("sampler", || {
            validate_sampling(temperature, top_p)?;
            ensure!(top_k != Some(0), "`top_k` must be at least 1, got 0");
            logits.require_float_dtype()?;
            if temperature == 0.0 {
                return Ok(g.checked_argmax_of_logits(logits));
            }
            // Clamping keeps a logit of +inf from becoming NaN when the maximum is subtracted.
            let max_finite = if logits.dtype()? == F64 { f64::MAX } else { f32::MAX.into() };
            let logits = logits.upcast_half().minimum(max_finite);
            let logits = (logits - logits.max(keep(-1))) / temperature;
            if top_k.is_none() && top_p == 1.0 {
                return Ok(g.categorical(logits));
            }
            let count = top_k.map_or(logits.dim(-1), |k| logits.dim(-1).min(k));
            let (mut logits, tokens) = logits.top_k(-1, count);
            if top_p < 1.0 {
                let probabilities = logits.softmax(-1);
                logits = (probabilities.cumsum(-1) - probabilities)
                    .less(top_p)
                    .select(logits, f64::NEG_INFINITY);
            }
            Ok(tokens.gather(-1, g.categorical(logits).unsqueeze(-1)).squeeze(-1))
        })
    }
}

pub(crate) fn validate_sampling(temperature: f64, top_p: f64) -> crate::Result<()> {
    let is_valid = (0.0..f64::INFINITY).contains(&temperature);
    ensure!(is_valid, "`temperature` must be finite and non-negative, got {temperature}");
    ensure!(top_p > 0.0 && top_p <= 1.0, "`top_p` must be above 0 and at most 1, got {top_p}");
    Ok(())
}
