//! Selects the next tokens inside the compiled step. Each row's settings are inputs, so requests
//! with different settings share a batch and a plan.

use std::ops::Range;

use rustc_hash::FxHashMap;
use tensor_core::DType::{Bool, F32, F64, I64};
use tensor_core::{Element, Tensor};

use super::programs::{NamedInputs, create_indices};
use crate::{Expr, Result, ScatterMode, keep, shape};

/// The smallest bucket of a row's adjustments or candidates. Each next one is 4 times as large.
const MIN_BUCKET_LEN: usize = 64;

/// A change to one logit: `bias` is added, and the sum is moved down by the factor `penalty`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Adjustment {
    pub(super) bias: f32,
    pub(super) penalty: f32,
}

impl Adjustment {
    pub(super) const SUPPRESSED: Self = Self { bias: f32::NEG_INFINITY, penalty: 1.0 };
}

impl Default for Adjustment {
    fn default() -> Self {
        Self { bias: 0.0, penalty: 1.0 }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Sampling {
    pub(super) temperature: f64,
    pub(super) top_k: usize,
    pub(super) top_p: f64,
    pub(super) min_p: f64,
    /// A uniform sample in (0, 1], at which the cumulative distribution is inverted.
    pub(super) quantile: f64,
}

impl Sampling {
    const GREEDY: Self = Self { temperature: 1.0, top_k: 1, top_p: 1.0, min_p: 0.0, quantile: 1.0 };
}

/// How one row selects its token. The default is the argmax of the unchanged logits.
#[derive(Debug, Default)]
pub(super) struct RowSelection {
    pub(super) adjustments: FxHashMap<u32, Adjustment>,
    /// Tokens outside both ranges are suppressed.
    pub(super) allowed_ranges: Option<[Range<u32>; 2]>,
    /// Lower tokens are suppressed if those from this one on are together more probable than each.
    pub(super) first_timestamp: u32,
    pub(super) sampling: Option<Sampling>,
    /// Above 0, logits become log-probabilities before they are adjusted, and this many of the
    /// highest are returned.
    pub(super) beam_candidate_count: usize,
}

impl RowSelection {
    /// Selects the most probable of `choices`.
    pub(super) fn from_choices(choices: &[u32]) -> Self {
        let mut sorted = choices.to_vec();
        sorted.sort_unstable();
        let gaps = sorted.array_windows().flat_map(|&[low, high]| low + 1..high);
        let range = sorted.first().zip(sorted.last()).map_or(0..0, |(&min, &max)| min..max + 1);
        Self {
            adjustments: gaps.map(|token| (token, Adjustment::SUPPRESSED)).collect(),
            allowed_ranges: Some([range, 0..0]),
            ..Self::default()
        }
    }
}

/// The parts of the selection that any row of a batch needs. Each combination is one program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct SelectionKind {
    adjusts: bool,
    samples: bool,
    searches: bool,
}

impl SelectionKind {
    pub(super) fn from_rows(rows: &[RowSelection]) -> Self {
        Self {
            adjusts: rows.iter().any(|x| !x.adjustments.is_empty() || x.allowed_ranges.is_some()),
            samples: rows.iter().any(|row| row.sampling.is_some()),
            searches: rows.iter().any(|row| row.beam_candidate_count > 0),
        }
    }

    /// Maps `[batch, vocab]` logits to each row's token, which is -1 if the row has a NaN or only
    /// minus infinity. For beam search, the best log-probabilities and their tokens follow.
    pub(super) fn build_outputs(self, logits: Expr<'_>) -> Vec<Expr<'_>> {
        let g = logits.graph();
        // Clamping keeps +inf from becoming NaN when the maximum is subtracted.
        let mut logits = logits.cast(F32).minimum(f32::MAX);
        if self.searches {
            let is_beam = g.input("is_beam", Bool, shape!["batch", 1]);
            logits -= is_beam.select(logits.logsumexp(keep(-1)), 0.0);
        }
        if self.adjusts {
            logits = apply_ranges(apply_adjustments(logits));
        }
        let is_valid = logits.max(-1).greater(f64::NEG_INFINITY);
        if !self.samples && !self.searches {
            return vec![is_valid.select(logits.argmax(-1), -1)];
        }
        let ranks = g.input("ranks", I64, shape!["candidates"]);
        let (best_logits, best_tokens) = logits.top_k(-1, ranks.dim(0));
        let tokens = best_tokens.gather(-1, sample_rank(best_logits, ranks)).squeeze(-1);
        let candidates = self.searches.then_some([best_logits, best_tokens]).into_iter().flatten();
        [is_valid.select(tokens, -1)].into_iter().chain(candidates).collect()
    }

    /// Returns the inputs that [`Self::build_outputs`] declares.
    pub(super) fn create_inputs(
        self,
        rows: &[RowSelection],
        vocab_size: usize,
    ) -> Result<NamedInputs> {
        let mut inputs = Vec::new();
        if self.searches {
            inputs.push(("is_beam", stack_rows(rows, |row| [row.beam_candidate_count > 0])?));
        }
        if self.adjusts {
            inputs.extend(create_adjustment_inputs(rows)?);
            let ranges = stack_rows(rows, |row| {
                let [a, b] = row.allowed_ranges.clone().unwrap_or([0..u32::MAX, 0..0]);
                [a.start, a.end, b.start, b.end, row.first_timestamp].map(i64::from)
            });
            inputs.push(("ranges", ranges?));
        }
        if self.samples || self.searches {
            let get_sampling = |row: &RowSelection| row.sampling.unwrap_or(Sampling::GREEDY);
            let counts =
                rows.iter().map(|row| get_sampling(row).top_k.max(row.beam_candidate_count));
            let count = round_to_power_of_four_bucket(counts.max().unwrap_or(1).min(vocab_size));
            inputs.push(("ranks", create_indices(count.min(vocab_size))?));
            let sampling = stack_rows(rows, |row| {
                let Sampling { temperature, top_k, top_p, min_p, quantile } = get_sampling(row);
                [temperature, top_k as f64, top_p, min_p, quantile]
            });
            inputs.push(("sampling", sampling?));
        }
        Ok(inputs)
    }
}

fn apply_adjustments(logits: Expr<'_>) -> Expr<'_> {
    let (g, shape) = (logits.graph(), shape!["batch", "adjustments"]);
    let tokens = g.input("adjusted_tokens", I64, &shape);
    let [biases, penalties] = ["biases", "penalties"].map(|name| g.input(name, F32, &shape));
    let biased = logits.gather(-1, tokens) + biases;
    let adjusted = biased.less(0.0).select(biased * penalties, biased / penalties);
    logits.scatter(-1, tokens, adjusted, ScatterMode::Replace)
}

fn create_adjustment_inputs(rows: &[RowSelection]) -> Result<NamedInputs> {
    let len = round_to_power_of_four_bucket(
        rows.iter().map(|row| row.adjustments.len()).max().unwrap_or(0),
    );
    let mut entries = Vec::with_capacity(rows.len() * len);
    for row in rows {
        // Padding repeats the row's entries, so all writes to one logit are equal.
        let own = row.adjustments.iter().map(|(&token, &adjustment)| (token, adjustment));
        entries.extend(own.cycle().chain(std::iter::repeat(Default::default())).take(len));
    }
    let shape = [rows.len(), len];
    Ok(vec![
        ("adjusted_tokens", Tensor::from_fn(shape, |index| i64::from(entries[index].0))?),
        ("biases", Tensor::from_fn(shape, |index| entries[index].1.bias)?),
        ("penalties", Tensor::from_fn(shape, |index| entries[index].1.penalty)?),
    ])
}

fn apply_ranges<'g>(logits: Expr<'g>) -> Expr<'g> {
    let g = logits.graph();
    let [start, end, second_start, second_end, first_timestamp] =
        g.input("ranges", I64, shape!["batch", 5]).cast(F32).chunks(-1);
    // Float comparisons fuse with the logits, and are exact for a vocabulary below 2^24.
    let tokens = g.arange(F32, logits.dim(-1));
    let is_within = |start: Expr<'g>, end: Expr<'g>| tokens.greater_equal(start) & tokens.less(end);
    let keep_only = |is_kept: Expr<'g>, logits: Expr<'g>| is_kept.select(logits, f64::NEG_INFINITY);
    let logits = keep_only(is_within(start, end) | is_within(second_start, second_end), logits);

    let is_timestamp = tokens.greater_equal(first_timestamp);
    let timestamp_logit = keep_only(is_timestamp, logits).logsumexp(keep(-1));
    let needs_timestamp = timestamp_logit.greater(keep_only(!is_timestamp, logits).max(keep(-1)));
    keep_only(is_timestamp | !needs_timestamp, logits)
}

/// Samples an index into logits in descending order, as i64 `[batch, 1]`. As in transformers, it
/// applies the temperature, top-k, top-p and min-p in that order.
fn sample_rank<'g>(sorted_logits: Expr<'g>, ranks: Expr<'g>) -> Expr<'g> {
    let [temperature, top_k, top_p, min_p, quantile] =
        ranks.graph().input("sampling", F64, shape!["batch", 5]).chunks(-1);
    let logits = sorted_logits.cast(F64);
    let weights = ((logits - logits.narrow(-1, 0, 1)) / temperature).exp();
    let weights = ranks.cast(F64).less(top_k).select(weights, 0.0);
    let totals = weights.cumsum(-1);
    let is_in_nucleus = (totals - weights).less(top_p * totals.max(keep(-1)));
    // The kept candidates are a prefix, so `totals` is their cumulative distribution too.
    let is_kept = is_in_nucleus & weights.greater_equal(min_p) & weights.greater(0.0);
    let threshold = quantile * is_kept.select(totals, 0.0).max(keep(-1));
    (is_kept & totals.less(threshold)).cast(I64).sum(keep(-1))
}

fn round_to_power_of_four_bucket(len: usize) -> usize {
    let mut buckets = std::iter::successors(Some(MIN_BUCKET_LEN), |bucket| bucket.checked_mul(4));
    buckets.find(|&bucket| bucket >= len).unwrap_or(len)
}

/// Returns the `[rows, N]` tensor of `get_values` for each row.
fn stack_rows<T: Element, const N: usize>(
    rows: &[RowSelection],
    get_values: impl Fn(&RowSelection) -> [T; N],
) -> Result<Tensor> {
    Ok(Tensor::from_vec(rows.iter().flat_map(get_values).collect(), [rows.len(), N])?)
}
