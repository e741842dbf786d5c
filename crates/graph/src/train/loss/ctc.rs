//! Connectionist temporal classification (Graves and others, 2006).

use tensor_core::DType::I64;

use crate::error::ensure;
use crate::{Dim, Expr, Padding, Result, keep, shape};

/// The loss of sequences whose labels are not aligned with their time steps.
///
/// It takes log-probabilities `[time, batch, classes]`, as from [`Expr::log_softmax`], and integer
/// labels `[batch, max_labels]`, with arbitrary padding. A sample whose labels need more time steps
/// than it has gets an infinite loss and no gradient. The run fails if a length is out of range, or
/// if a label is the blank or out of range.
#[derive(Clone, Copy, Debug)]
#[must_use]
#[doc(alias = "CTCLoss")]
pub struct Ctc<'g> {
    steps: Expr<'g>,
    lengths: Expr<'g>,
    blank: usize,
}

impl<'g> Ctc<'g> {
    /// Creates the loss from each sample's number of time `steps` and label count, integers
    /// `[batch]`.
    pub fn new(steps: Expr<'g>, lengths: Expr<'g>) -> Self {
        Self { steps, lengths, blank: 0 }
    }

    /// Sets the index of the blank class (default: 0).
    pub fn blank(self, blank: usize) -> Self {
        Self { blank, ..self }
    }

    /// Returns the mean of each sample's loss divided by its number of labels.
    #[track_caller]
    pub fn mean(self, log_probs: Expr<'g>, labels: Expr<'g>) -> Expr<'g> {
        log_probs.graph.define("ctc", || {
            Ok((self.each(log_probs, labels) / self.lengths.maximum(1).cast(log_probs.dtype()?))
                .mean(..))
        })
    }

    /// Returns the negative log-likelihood of each sample.
    #[track_caller]
    pub fn each(self, log_probs: Expr<'g>, labels: Expr<'g>) -> Expr<'g> {
        log_probs.graph.define("ctc", || {
            self.validate_inputs(log_probs, labels)?;
            log_probs.with_f32_upcast(|log_probs| {
                Ok(-self.compute_log_likelihoods(log_probs, labels.cast(I64))?)
            })
        })
    }

    fn validate_inputs(self, log_probs: Expr<'g>, labels: Expr<'g>) -> Result<()> {
        let shape = log_probs.shape()?;
        ensure!(
            shape.len() == 3,
            "`log_probs` must have shape [time, batch, classes], got {shape}"
        );
        let (batch, blank) = (shape[1], self.blank);
        ensure!(
            !(shape[2] - blank - 1).is_negative(),
            "`blank` must be less than the class count of `log_probs` {shape}, got {blank}"
        );
        for (x, rank, role) in
            [(labels, 2, "labels"), (self.steps, 1, "steps"), (self.lengths, 1, "lengths")]
        {
            let actual = x.ty()?;
            let is_valid =
                actual.dtype.is_integer() && actual.shape.len() == rank && actual.shape[0] == batch;
            ensure!(
                is_valid,
                "`{role}` must be integers of rank {rank} for a batch of {batch}, got {actual}"
            );
        }
        Ok(())
    }

    /// Runs the forward recursion over the states blank, label, blank, .., label, blank.
    fn compute_log_likelihoods(self, log_probs: Expr<'g>, labels: Expr<'g>) -> Result<Expr<'g>> {
        let (g, dtype, blank) = (log_probs.graph, log_probs.dtype()?, Dim::from(self.blank));
        let (time, batch, max_labels) = (log_probs.dim(0), log_probs.dim(1), labels.dim(1));
        let states = max_labels * 2 + 1;
        // `take` is bounds-checked, so it validates `x`, and its error names the group.
        let checked = |role, x: Expr<'g>, limit: Dim| {
            g.group(role, || g.arange(I64, limit).take(0, x).unsqueeze(-1))
        };
        let (steps, lengths) = (
            checked("steps", self.steps, time + 1),
            checked("lengths", self.lengths, max_labels + 1),
        );
        let labels = g
            .arange(I64, max_labels)
            .less(lengths)
            .select(labels.equal(blank).select(-1, labels), blank);
        let labels = checked("labels, with a blank as -1", labels, log_probs.dim(2));

        let blanks = g.full(I64, shape![batch, max_labels, 1], blank);
        let pairs = g.concat([blanks, labels], -1).flatten(1);
        let classes = g.concat([pairs, g.full(I64, shape![batch, 1], blank)], -1);
        let shifted = |x: Expr<'g>, by: usize, fill| {
            x.pad(1, by, 0, Padding::Constant(fill)).narrow(1, 0, states)
        };
        let may_skip = classes.not_equal(shifted(classes, 2, self.blank as f64));
        let emitted = log_probs.gather(2, classes.broadcast_to(shape![time, batch, states]));

        let state = g.arange(I64, states);
        let start = state.equal(0).select(g.zeros(dtype, shape![batch, states]), LOG_ZERO);
        let (end, _) = g.scan([start]).over([emitted, g.arange(I64, time)]).run(|paths, row| {
            let skipping = may_skip.select(shifted(paths[0], 2, LOG_ZERO), LOG_ZERO);
            let arriving =
                safe_logsumexp(g.stack([paths[0], shifted(paths[0], 1, LOG_ZERO), skipping], 0), 0);
            ([row[1].less(steps).select(arriving + row[0], paths[0])], [])
        })?;
        let is_final = state.equal(lengths * 2) | state.equal(lengths * 2 - 1);
        Ok(safe_logsumexp(is_final.select(end[0], LOG_ZERO), 1))
    }
}

/// The logarithm of the probability 0.
const LOG_ZERO: f64 = f64::NEG_INFINITY;

/// Computes `logsumexp`, with gradient 0 instead of NaN where every term is [`LOG_ZERO`].
fn safe_logsumexp(terms: Expr<'_>, axis: usize) -> Expr<'_> {
    let is_log_zero = terms.stop_gradient().max(keep(axis)).equal(LOG_ZERO);
    is_log_zero.select(LOG_ZERO, is_log_zero.select(0.0, terms).logsumexp(keep(axis))).squeeze(axis)
}
