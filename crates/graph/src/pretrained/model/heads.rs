//! The kinds of heads, and their losses.

use tensor_core::DType::{self, F32, I64};

use super::config::{HeadConfig, ProblemType};
use super::inputs::IGNORED_LABEL;
use super::scope::{Scope, apply_dropout};
use crate::error::{bail, ensure};
use crate::loss::{CrossEntropy, Loss};
use crate::{Dim, Error, Expr, Result, shape};

/// The task-specific layers that turn a model's hidden states into logits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Head {
    /// No head: the model gives hidden states, such as embeddings.
    None,
    /// Logits `[batch, tokens, vocabulary]`, for labels `[batch, tokens]`. A decoder predicts each
    /// next token, so its labels are its `input_ids`. BERT predicts masked tokens, and T5 and
    /// Whisper a target sequence.
    LanguageModel,
    /// Logits `[batch, labels]`, for integer labels `[batch]`. With one label the loss is the mean
    /// squared error, and for float labels `[batch, labels]` the binary cross-entropy.
    SequenceClassification,
    /// Logits `[batch, tokens, labels]`, for labels `[batch, tokens]`.
    TokenClassification,
    /// Logits `[batch, tokens, 2]` of the answer's first and last token, for labels `[batch, 2]`.
    QuestionAnswering,
    /// Logits `[batch, labels]`, for labels as in sequence classification.
    ImageClassification,
}

impl HeadConfig {
    pub(super) fn resolve_problem_type(&self, label_dtype: DType) -> ProblemType {
        self.problem_type.unwrap_or(match self.label_count {
            1 => ProblemType::Regression,
            _ if label_dtype.is_integer() => ProblemType::SingleLabel,
            _ => ProblemType::MultiLabel,
        })
    }

    /// Applies dropout and the head's last linear layer, `name`.
    pub(super) fn apply_classifier<'g>(
        &self,
        root: &Scope<'_, 'g>,
        name: &str,
        x: Expr<'g>,
    ) -> Expr<'g> {
        root.head().apply_linear(name, apply_dropout(x, self.dropout), self.label_count, true)
    }

    pub(super) fn create_unsupported_error(&self, architecture: &str) -> Error {
        Error::Invalid(format!("{architecture} has no head {:?}", self.kind))
    }

    pub(super) fn compute_loss<'g>(
        &self,
        logits: Option<Expr<'g>>,
        labels: Expr<'g>,
    ) -> Result<Expr<'g>> {
        let Some(logits) = logits else {
            bail!("input `labels` needs a model with a head, but the head is `Head::None`")
        };
        let (g, ty) = (logits.graph, labels.ty()?);
        let cross_entropy = CrossEntropy::new().ignore(IGNORED_LABEL);
        Ok(match self.kind {
            Head::SequenceClassification | Head::ImageClassification => {
                let has_no_label_axis = self.label_count == 1 && ty.shape.len() == 1;
                let targets = if has_no_label_axis { labels.unsqueeze(1) } else { labels };
                match self.resolve_problem_type(ty.dtype) {
                    ProblemType::SingleLabel => cross_entropy.mean(logits, labels),
                    ProblemType::Regression => logits.mse(targets.cast(F32)),
                    ProblemType::MultiLabel => {
                        Loss::BinaryCrossEntropyWithLogits.mean(logits, targets.cast(F32))
                    }
                }
            }
            Head::QuestionAnswering => {
                let expected = shape![logits.dim(0), 2];
                ensure!(
                    ty.shape == expected && ty.dtype.is_integer(),
                    "input `labels` must be integers of shape {expected}, got {ty}"
                );
                // An answer beyond a truncated input is ignored.
                let labels = labels.cast(I64).maximum(0);
                let labels = labels.less(logits.dim(1)).select(labels, IGNORED_LABEL);
                let [start, end] = [0, 1]
                    .map(|side| cross_entropy.mean(logits.index(2, side), labels.index(1, side)));
                (start + end) / 2.0
            }
            Head::LanguageModel if self.shifts_labels && ty.dtype.is_integer() => {
                // Shifting the labels, not the logits, avoids a copy of the largest tensor.
                let ignored = g.full(I64, shape![labels.dim(0), 1], IGNORED_LABEL);
                let padded = g.concat([labels.cast(I64), ignored], 1);
                cross_entropy.mean(logits, padded.narrow(1, Dim::ONE, labels.dim(1)))
            }
            _ => cross_entropy.mean(logits, labels),
        })
    }
}

/// Returns the row of `x [batch, tokens, width]` at each sample's last token that `is_selected`. A
/// sample without one fails the run, in a group named `requirement`.
pub(super) fn select_last_token<'g>(
    x: Expr<'g>,
    is_selected: Expr<'g>,
    requirement: &str,
) -> Expr<'g> {
    let (g, tokens) = (x.graph, x.dim(1));
    let last = is_selected.select(g.arange(I64, tokens), -1).max(1);
    let indices = last.less(0).select(g.scalar(I64, tokens), last).reshape(shape![x.dim(0), 1, 1]);
    let indices = indices.broadcast_to(shape![x.dim(0), 1, x.dim(2)]);
    g.group(requirement, || x.gather(1, indices)).squeeze(1)
}
