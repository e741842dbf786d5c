//! Softmax of one row of scores, and its gradient. Each row is padded to whole vectors.

use std::ops::Range;

use super::AttentionOptions;
use crate::math;
use crate::prepared::for_each_vector;
use crate::simd::{IsaToken, Vector};

/// Applies the scale and the soft cap to the dot products `scores`, if there is a soft cap, and
/// writes the derivatives to `slopes`. Returns the scale that remains to be applied.
#[inline(always)]
pub(super) fn apply_soft_cap<V: Vector>(
    isa: IsaToken<V>,
    scores: &mut [V::Elem],
    &AttentionOptions { scale, soft_cap, .. }: &AttentionOptions,
    mut slopes: Option<&mut [V::Elem]>,
) -> f64 {
    let Some(cap) = soft_cap else { return scale };
    for (index, scores) in scores.chunks_exact_mut(V::LANES).enumerate() {
        let saturation = math::tanh(isa.load(scores) * isa.splat_f64(scale / cap));
        isa.store(scores, saturation);
        if let Some(slopes) = &mut slopes {
            let slope = (isa.splat_f64(1.0) - saturation * saturation) * isa.splat_f64(scale);
            isa.store(&mut slopes[index * V::LANES..], slope);
        }
    }
    cap
}

/// Scales the `visible` scores, adds `mask`, and sets the others to -∞. Stores `map` of each, or
/// `fill` for whole vectors after the visible ones.
#[inline(always)]
fn map_masked_scores<V: Vector>(
    isa: IsaToken<V>,
    scores: &mut [V::Elem],
    mask: Option<&[V::Elem]>,
    visible: Range<usize>,
    [scale, fill]: [f64; 2],
    mut map: impl FnMut(V) -> V,
) {
    let (scale, masked) = (isa.splat_f64(scale), isa.splat_f64(f64::NEG_INFINITY));
    let (scores, masked_tail) = scores.split_at_mut(visible.end.next_multiple_of(V::LANES));
    for_each_vector::<V>(
        visible.end,
        #[inline(always)]
        |start, lanes| {
            let scores = &mut scores[start..start + V::LANES];
            let mut score = isa.load_partial(&scores[..lanes]) * scale;
            if let Some(mask) = mask {
                score = score + isa.load_partial(&mask[start..start + lanes]);
            }
            if lanes < V::LANES {
                score = score.select_prefix(lanes, masked);
            }
            if start < visible.start {
                score = masked.select_prefix(visible.start - start, score);
            }
            isa.store(scores, map(score));
        },
    );
    for scores in masked_tail.chunks_exact_mut(V::LANES) {
        isa.store(scores, isa.splat_f64(fill));
    }
}

/// Replaces `scores` with their weights in one pass, given the two terms of their log-sum-exp.
#[inline(always)]
pub(super) fn recompute_weights<V: Vector>(
    isa: IsaToken<V>,
    scale: f64,
    scores: &mut [V::Elem],
    mask: Option<&[V::Elem]>,
    visible: Range<usize>,
    [max, log_sum]: [V; 2],
) {
    map_masked_scores(
        isa,
        scores,
        mask,
        visible,
        [scale, 0.0],
        #[inline(always)]
        |score| math::exp(score - max - log_sum),
    );
}

/// Scales the `visible` scores, adds `mask`, and sets the others to -∞. Returns the maximum.
#[inline(always)]
pub(super) fn mask_scores_and_find_max<V: Vector>(
    isa: IsaToken<V>,
    scores: &mut [V::Elem],
    mask: Option<&[V::Elem]>,
    visible: Range<usize>,
    scale: f64,
) -> V {
    let masked = isa.splat_f64(f64::NEG_INFINITY);
    let mut max = masked;
    map_masked_scores(
        isa,
        scores,
        mask,
        visible,
        [scale, f64::NEG_INFINITY],
        #[inline(always)]
        |score| {
            max = score.max(max);
            score
        },
    );
    let max = max.reduce_lanes(
        #[inline(always)]
        |a, b| a.max(b),
    );
    V::select(max.eq(masked), isa.splat_f64(0.0), max)
}

/// Replaces `scores` with their exponentials, and returns the normalization factor. A fully masked
/// row gets zero weights.
#[inline(always)]
pub(super) fn exponentiate_scores<V: Vector>(
    isa: IsaToken<V>,
    scores: &mut [V::Elem],
    max: V,
) -> V {
    let zero = isa.splat_f64(0.0);
    let mut sum = zero;
    for scores in scores.chunks_exact_mut(V::LANES) {
        let weight = math::exp(isa.load(scores) - max);
        isa.store(scores, weight);
        sum = sum + weight;
    }
    let sum = sum.reduce_lanes(
        #[inline(always)]
        |a, b| a + b,
    );
    V::select(sum.eq(zero), zero, isa.splat_f64(1.0) / sum)
}

#[inline(always)]
pub(super) fn normalize_weights<V: Vector>(isa: IsaToken<V>, weights: &mut [V::Elem], factor: V) {
    for weights in weights.chunks_exact_mut(V::LANES) {
        let weight = isa.load(weights) * factor;
        isa.store(weights, weight);
    }
}

#[inline(always)]
pub(super) fn multiply_rows<V: Vector>(isa: IsaToken<V>, row: &mut [V::Elem], factors: &[V::Elem]) {
    for (row, factors) in row.chunks_exact_mut(V::LANES).zip(factors.chunks_exact(V::LANES)) {
        let product = isa.load(row) * isa.load(factors);
        isa.store(row, product);
    }
}

/// Converts `grads` in place, from the gradient of `len` weights to that of their unscaled scores.
#[inline(always)]
pub(super) fn backpropagate_softmax<V: Vector>(
    isa: IsaToken<V>,
    weights: &[V::Elem],
    grads: &mut [V::Elem],
    len: usize,
    scale: f64,
) {
    if len < grads.len() {
        let last = &mut grads[len - len % V::LANES..];
        let padded = isa.load_partial(&last[..len % V::LANES]);
        isa.store(last, padded);
    }
    let mut mean = isa.splat_f64(0.0);
    for (weights, grads) in weights.chunks_exact(V::LANES).zip(grads.chunks_exact(V::LANES)) {
        mean = isa.load(weights).mul_add(isa.load(grads), mean);
    }
    let mean = mean.reduce_lanes(
        #[inline(always)]
        |a, b| a + b,
    );
    for (weights, grads) in weights.chunks_exact(V::LANES).zip(grads.chunks_exact_mut(V::LANES)) {
        let grad = (isa.load(grads) - mean) * isa.load(weights) * isa.splat_f64(scale);
        isa.store(grads, grad);
    }
}
