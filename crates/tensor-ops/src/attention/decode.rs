//! Decode attention: with few queries, keys and values are streamed from memory once for all.

use super::AttentionOptions;
use super::cached::KvSequence;
use super::head::CausalMask;
use super::softmax::{
    apply_soft_cap, exponentiate_scores, mask_scores_and_find_max, normalize_weights,
};
use crate::gemm::dot_rows_into_lanes;
use crate::prepared::{for_each_vector, split_range_into_chunks};
use crate::simd::{IsaToken, StorageFloat, Vector, prefetch_elements};
use crate::strided_view::{Matrix, StridedView, StridedViewMut};
use crate::threads::{split_off_scratch, with_scratch_slice};

/// Value rows that stay in the L1 cache across all queries. Also the prefetch distance.
const VALUE_BLOCK_ROWS: usize = 32;
/// Vectors of a value row that are accumulated together.
const INTERLEAVED_VECTORS: usize = 4;

/// Computes attention for `q` into `out`, both of shape `[head, query, width]`. `mask` is additive,
/// of shape `[head, query, key]`. A non-finite key or value that it masks gives NaN.
pub(super) fn compute_decode_attention<V: Vector, T: StorageFloat>(
    isa: IsaToken<V>,
    q: StridedView<'_, V::Elem, 3>,
    [keys, values]: [KvSequence<'_, T, V::Elem>; 2],
    causal_mask: CausalMask,
    mask: Option<StridedView<'_, V::Elem, 3>>,
    options: &AttentionOptions,
    mut out: StridedViewMut<'_, V::Elem, 3>,
) {
    let (&[heads, queries, width], len, cache_len) =
        (out.shape(), keys.len(), keys.cached.shape()[0]);
    let (pitch, padded) = (len + V::LANES, width.next_multiple_of(V::LANES));
    with_scratch_slice(heads * queries * (pitch + padded), |mut scratch: &mut [V::Elem]| {
        let (sums, weights) = (split_off_scratch(&mut scratch, heads * queries * padded), scratch);
        compute_scores(isa, q, keys.cached, weights, [0, pitch]);
        compute_scores(isa, q, keys.new, weights, [cache_len, pitch]);
        isa.with_target_features(
            #[inline(always)]
            || {
                for (row, scores) in weights.chunks_exact_mut(pitch).enumerate() {
                    let visible = causal_mask.visible_keys(row % queries, len);
                    let scores =
                        &mut scores[visible.start..][..visible.len().next_multiple_of(V::LANES)];
                    let mask = mask.map(|mask| {
                        &mask.index_axis(0, row / queries).row(row % queries)[visible.clone()]
                    });
                    let scale = apply_soft_cap(isa, scores, options, None);
                    let max = mask_scores_and_find_max(isa, scores, mask, 0..visible.len(), scale);
                    let factor = exponentiate_scores(isa, scores, max);
                    normalize_weights(isa, scores, factor);
                }
            },
        );
        sums.fill(V::Elem::default());
        let accumulator = ValueAccumulator { isa, weights, pitch, causal_mask, queries };
        accumulator.accumulate_weighted_values(values.cached, 0, sums);
        accumulator.accumulate_weighted_values(values.new, cache_len, sums);
        for (row, sums) in sums.chunks_exact(padded).enumerate() {
            out.reborrow().index_axis(0, row / queries).set_row(row % queries, &sums[..width]);
        }
    });
}

/// Writes the dot products of `q` and `keys` to `scores`, from column `first`, with row stride
/// `pitch`.
fn compute_scores<V: Vector, T: StorageFloat>(
    isa: IsaToken<V>,
    q: StridedView<'_, V::Elem, 3>,
    keys: Matrix<'_, T>,
    scores: &mut [V::Elem],
    [first, pitch]: [usize; 2],
) {
    let &[heads, queries, _] = q.shape();
    isa.with_target_features(
        #[inline(always)]
        move || {
            for block in split_range_into_chunks(0..keys.shape()[0], V::LANES) {
                for key in block.clone() {
                    prefetch_next_block_row(keys, key);
                }
                for head in 0..heads {
                    for query in 0..queries {
                        let dots = dot_rows_into_lanes(
                            isa,
                            q.index_axis(0, head).row(query),
                            keys.slice_axis(0, block.clone()),
                        );
                        isa.store(
                            &mut scores[(head * queries + query) * pitch + first + block.start..],
                            dots,
                        );
                    }
                }
            }
        },
    );
}

#[inline(always)]
fn prefetch_next_block_row<T>(rows: Matrix<'_, T>, row: usize) {
    let next =
        rows.base_ptr().wrapping_offset((row + VALUE_BLOCK_ROWS) as isize * rows.strides()[0]);
    prefetch_elements(next, rows.shape()[1]);
}

struct ValueAccumulator<'a, V: Vector> {
    isa: IsaToken<V>,
    /// One row per head and query.
    weights: &'a [V::Elem],
    pitch: usize,
    causal_mask: CausalMask,
    queries: usize,
}

impl<V: Vector> ValueAccumulator<'_, V> {
    /// Adds each query's weighted visible `values` to `sums`. `first` is their first key index.
    fn accumulate_weighted_values<T: StorageFloat>(
        &self,
        values: Matrix<'_, T>,
        first: usize,
        sums: &mut [V::Elem],
    ) {
        let (isa, &[count, width]) = (self.isa, values.shape());
        let (interleaved, padded) =
            (width - width % (INTERLEAVED_VECTORS * V::LANES), width.next_multiple_of(V::LANES));
        isa.with_target_features(
            #[inline(always)]
            move || {
                for block in split_range_into_chunks(0..count, VALUE_BLOCK_ROWS) {
                    for value in block.clone() {
                        prefetch_next_block_row(values, value);
                    }
                    let rows =
                        self.weights.chunks_exact(self.pitch).zip(sums.chunks_exact_mut(padded));
                    for ((weights, sums), query) in rows.zip((0..self.queries).cycle()) {
                        let visible =
                            self.causal_mask.with_key_offset(first).visible_keys(query, block.end);
                        let visible = visible.start.max(block.start).min(visible.end)..visible.end;
                        let (weights, values) =
                            (&weights[first..][visible.clone()], values.slice_axis(0, visible));
                        for offset in (0..interleaved).step_by(INTERLEAVED_VECTORS * V::LANES) {
                            let values = values
                                .slice_axis(1, offset..offset + INTERLEAVED_VECTORS * V::LANES);
                            add_weighted_rows::<V, T, INTERLEAVED_VECTORS>(
                                isa,
                                weights,
                                values,
                                &mut sums[offset..],
                            );
                        }
                        for_each_vector::<V>(
                            width - interleaved,
                            #[inline(always)]
                            |offset, lanes| {
                                let values = values.slice_axis(
                                    1,
                                    interleaved + offset..interleaved + offset + lanes,
                                );
                                add_weighted_rows::<V, T, 1>(
                                    isa,
                                    weights,
                                    values,
                                    &mut sums[interleaved + offset..],
                                );
                            },
                        );
                    }
                }
            },
        );
    }
}

/// Adds `rows` of `N` vectors, scaled by `weights`, to `sums`.
#[inline(always)]
fn add_weighted_rows<V: Vector, T: StorageFloat, const N: usize>(
    isa: IsaToken<V>,
    weights: &[V::Elem],
    rows: Matrix<'_, T>,
    sums: &mut [V::Elem],
) {
    let mut partials = [isa.splat_f64(0.0); N];
    for (row, &weight) in weights.iter().enumerate() {
        for (vector, partial) in partials.iter_mut().enumerate() {
            *partial = T::load_partial_vector(isa, &rows.row(row)[vector * V::LANES..])
                .mul_add(isa.splat(weight), *partial);
        }
    }
    for (sums, partial) in sums.chunks_exact_mut(V::LANES).zip(partials) {
        let sum = isa.load(sums) + partial;
        isa.store(sums, sum);
    }
}
