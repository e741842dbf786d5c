//! Cross-entropy loss for classification.

use tensor_core::DType::I64;

use crate::error::ensure;
use crate::{Dims, Expr, Result};

/// The cross-entropy of logits `[.., classes]` for integer labels `[..]`.
///
/// The classes are on the last axis, whatever the rank. A label that is neither a class nor
/// [ignored](Self::ignore) fails the run.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
#[doc(alias = "CrossEntropyLoss")]
pub struct CrossEntropy<'g> {
    ignored: Option<i64>,
    smoothing: f64,
    weights: Option<Expr<'g>>,
}

impl<'g> CrossEntropy<'g> {
    /// Creates a loss with no ignored label, no smoothing and no class weights.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets a label whose samples have loss 0 and are excluded from the mean.
    #[doc(alias = "ignore_index")]
    pub fn ignore(self, label: i64) -> Self {
        Self { ignored: Some(label), ..self }
    }

    /// Sets the fraction of each target that is distributed uniformly over all classes.
    #[doc(alias = "label_smoothing")]
    pub fn smoothing(self, smoothing: f64) -> Self {
        Self { smoothing, ..self }
    }

    /// Sets a weight for each class. The mean divides by the sum of the labels' weights.
    pub fn weights(self, weights: Expr<'g>) -> Self {
        Self { weights: Some(weights), ..self }
    }

    /// Returns the mean over the samples that are not ignored, or NaN if all are ignored.
    #[track_caller]
    pub fn mean(self, logits: Expr<'g>, labels: Expr<'g>) -> Expr<'g> {
        logits.graph.define("cross_entropy", || {
            logits.with_f32_upcast(|logits| {
                let (likelihoods, sample_weights) = self.compute_log_likelihoods(logits, labels)?;
                Ok(-sample_weights
                    .map_or_else(|| likelihoods.mean(..), |s| likelihoods.sum(..) / s.sum(..)))
            })
        })
    }

    /// Returns the loss of each sample.
    #[track_caller]
    pub fn each(self, logits: Expr<'g>, labels: Expr<'g>) -> Expr<'g> {
        let each = |logits| Ok(-self.compute_log_likelihoods(logits, labels)?.0);
        logits.graph.define("cross_entropy", || logits.with_f32_upcast(each))
    }

    /// Returns each sample's weighted log-likelihood, and its weight in the mean unless uniform.
    fn compute_log_likelihoods(
        self,
        logits: Expr<'g>,
        labels: Expr<'g>,
    ) -> Result<(Expr<'g>, Option<Expr<'g>>)> {
        let ((shape, last), actual, dtype) =
            (logits.shape_and_axis(-1)?, labels.ty()?, logits.dtype()?);
        let samples = Dims::from(&shape[..last]);
        let is_valid = actual.shape == samples && actual.dtype.is_integer();
        ensure!(is_valid, "logits {shape} need integer labels of shape {samples}, got {actual}");
        let smoothing = self.smoothing;
        ensure!(
            (0.0..=1.0).contains(&smoothing),
            "`smoothing` must be from 0 to 1, got {smoothing}"
        );

        let counted = self.ignored.map(|ignored| labels.cast(I64).not_equal(ignored));
        let labels = counted.map_or(labels, |counted| counted.select(labels, 0));
        let (mut log_probs, mut sample_weights) = (logits.log_softmax(-1), None);
        if let Some(weights) = self.weights {
            let actual = weights.shape()?;
            ensure!(
                actual[..] == shape[last..],
                "`weights` must have one element for each class of logits {shape}, got {actual}"
            );
            log_probs = log_probs.mul_or_zero(weights.cast(dtype));
            sample_weights = Some(weights.cast(dtype).take(0, labels));
        }
        let mut likelihoods = log_probs.gather(-1, labels.unsqueeze(-1)).squeeze(-1);
        if smoothing > 0.0 {
            likelihoods = likelihoods * (1.0 - smoothing) + log_probs.mean(-1) * smoothing;
        }
        if let Some(counted) = counted {
            likelihoods = counted.select(likelihoods, 0.0);
            sample_weights = Some(
                sample_weights.map_or_else(|| counted.cast(dtype), |s| counted.select(s, 0.0)),
            );
        }
        Ok((likelihoods, sample_weights))
    }
}
