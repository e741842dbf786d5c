//! The inputs and the forward pass of one attention head.

use std::ops::Range;

use super::softmax::{
    apply_soft_cap, exponentiate_scores, mask_scores_and_find_max, multiply_rows, normalize_weights,
};
use super::{AttentionOptions, QUERY_BLOCK_ROWS, QUERY_TILE_ROWS};
use crate::gemm::{Bf16Gemm, GemmOutput, Panels, multiply_panels, packed_len};
use crate::math;
use crate::prepared::split_range_into_chunks;
use crate::simd::{IsaToken, Vector};
use crate::strided_view::{Matrix, MatrixMut, StridedView, StridedViewMut};
use crate::threads::split_off_scratch;

/// The causal and sliding-window mask, which is independent of the additive mask.
#[derive(Clone, Copy)]
pub(super) struct CausalMask {
    /// The key index aligned with query 0, or `None` if attention is not causal.
    diagonal: Option<isize>,
    /// The maximum number of visible keys per query, if attention is causal.
    window: isize,
}

impl CausalMask {
    /// Creates the mask of `options`.
    pub(super) fn new(&AttentionOptions { diagonal, window, .. }: &AttentionOptions) -> Self {
        Self {
            diagonal,
            window: window.try_into().ok().filter(|&len| len > 0).unwrap_or(isize::MAX),
        }
    }

    /// Returns the mask for key indices that are relative to `first`.
    #[inline(always)]
    pub(super) fn with_key_offset(self, first: usize) -> Self {
        Self { diagonal: self.diagonal.map(|diagonal| diagonal - first as isize), ..self }
    }

    pub(super) fn is_enabled(self) -> bool {
        self.diagonal.is_some()
    }

    /// Returns the range within `0..keys` that `query` attends to.
    #[inline(always)]
    pub(super) fn visible_keys(self, query: usize, keys: usize) -> Range<usize> {
        let Some(diagonal) = self.diagonal else { return 0..keys };
        let end = diagonal + query as isize + 1;
        let clamp_key = |key: isize| key.clamp(0, keys as isize) as usize;
        clamp_key(end.saturating_sub(self.window))..clamp_key(end)
    }
}

/// Returns the scratch size for three packed key or value matrices, two score tiles, two rows of
/// factors, and one packed query tile.
pub(super) fn scratch_len<V: Vector>(keys: usize, width: usize) -> usize {
    let [keys, width] = [keys, width].map(|len| len.next_multiple_of(V::LANES));
    3 * keys * width + 2 * (QUERY_TILE_ROWS + 1) * (keys + V::LANES) + QUERY_TILE_ROWS * width
}

/// The inputs of one head.
#[derive(Clone, Copy)]
pub(super) struct Head<'a, V: Vector> {
    pub(super) isa: IsaToken<V>,
    pub(super) q: Matrix<'a, V::Elem>,
    pub(super) k: Matrix<'a, V::Elem>,
    pub(super) v: Matrix<'a, V::Elem>,
    pub(super) mask: Option<Matrix<'a, V::Elem>>,
    pub(super) causal_mask: CausalMask,
    /// Its diagonal and window are superseded by `causal_mask`.
    pub(super) options: AttentionOptions,
    /// The dropout seed of each query.
    pub(super) seeds: Option<StridedView<'a, u32, 1>>,
    /// The index of the first row of `k` among all keys.
    pub(super) first_key: usize,
    /// Whether masked query-key pairs are skipped, instead of multiplied by a zero weight.
    pub(super) skips_masked_pairs: bool,
    /// Whether the matmuls round their operands to bf16.
    pub(super) uses_bf16: bool,
}

/// Scratch for the scores of one query tile.
pub(super) struct ScoreTile<'a, V: Vector> {
    elements: &'a mut [V::Elem],
    pitch: usize,
}

impl<'a, V: Vector> ScoreTile<'a, V> {
    /// Allocates the tile from `scratch`. An extra vector per row avoids cache-set conflicts.
    pub(super) fn new(rows: usize, keys: usize, scratch: &mut &'a mut [V::Elem]) -> Self {
        let pitch = keys.next_multiple_of(V::LANES) + V::LANES;
        Self { elements: split_off_scratch(scratch, rows * pitch), pitch }
    }

    #[inline(always)]
    pub(super) fn as_matrix_mut(&mut self, [queries, keys]: [usize; 2]) -> MatrixMut<'_, V::Elem> {
        StridedViewMut::from(&mut *self.elements)
            .unflatten(0, [queries, self.pitch])
            .slice_axis(1, 0..keys)
    }

    /// Returns the first `keys` scores of `row`, padded to a whole vector.
    #[inline(always)]
    pub(super) fn padded_row_mut(&mut self, row: usize, keys: usize) -> &mut [V::Elem] {
        &mut self.elements[row * self.pitch..][..keys.next_multiple_of(V::LANES)]
    }

    /// Returns the first two padded rows.
    #[inline(always)]
    pub(super) fn split_padded_rows_mut(&mut self, keys: usize) -> [&mut [V::Elem]; 2] {
        <[_; 2]>::from(self.elements.split_at_mut(self.pitch))
            .map(|row| &mut row[..keys.next_multiple_of(V::LANES)])
    }
}

impl<V: Vector> Head<'_, V> {
    pub(super) fn pack_panels<'r>(
        &self,
        source: Matrix<'_, V::Elem>,
        scratch: &mut &'r mut [V::Elem],
    ) -> Panels<'r, V> {
        let &[depth, cols] = source.shape();
        let scratch = split_off_scratch(scratch, packed_len::<V>(depth, cols));
        if const { V::MAY_HAVE_BF16_DOT } && self.uses_bf16 {
            return Bf16Gemm::new(self.isa).pack_into(source, scratch);
        }
        Panels::pack_into(self.isa, source, scratch)
    }

    /// Multiplies `left` by the result of [`pack_panels`](Self::pack_panels).
    #[inline(always)]
    pub(super) fn multiply_panels(
        &self,
        left: Matrix<'_, V::Elem>,
        right: &Panels<'_, V>,
        target: GemmOutput<'_, V::Elem>,
    ) {
        if const { V::MAY_HAVE_BF16_DOT } && self.uses_bf16 {
            return Bf16Gemm::new(self.isa).multiply_block(left, right, target);
        }
        multiply_panels(self.isa, left, right, target);
    }

    /// Splits `queries` into blocks, each with the keys that it sees. Only a window needs several.
    pub(super) fn split_into_blocks(
        &self,
        queries: Range<usize>,
    ) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        let (mask, key_count) = (self.causal_mask, self.k.shape()[0]);
        let block_rows = if self.options.window > 0 { QUERY_BLOCK_ROWS } else { queries.len() };
        split_range_into_chunks(queries, block_rows).map(move |block| {
            let [first, last] =
                [block.start, block.end - 1].map(|x| mask.visible_keys(x, key_count));
            (block, first.start..last.end)
        })
    }

    pub(super) fn slice_keys(&self, keys: Range<usize>) -> Self {
        Self {
            k: self.k.slice_axis(0, keys.clone()),
            v: self.v.slice_axis(0, keys.clone()),
            mask: self.mask.map(|mask| mask.slice_axis(1, keys.clone())),
            causal_mask: self.causal_mask.with_key_offset(keys.start),
            first_key: self.first_key + keys.start,
            ..*self
        }
    }

    /// Writes the outputs and the log-sum-exp terms of the queries that start at index `first`.
    pub(super) fn forward(
        &self,
        first: usize,
        mut out: MatrixMut<'_, V::Elem>,
        mut log_sum_exp: Option<MatrixMut<'_, V::Elem>>,
        scratch: &mut [V::Elem],
    ) {
        for (queries, keys) in self.split_into_blocks(first..first + out.shape()[0]) {
            let (mut head, rows) =
                (self.slice_keys(keys), queries.start - first..queries.end - first);
            let mut out = out.reborrow().slice_axis(0, rows.clone());
            loop {
                let terms = log_sum_exp.as_mut().map(|x| x.reborrow().slice_axis(0, rows.clone()));
                head.run_forward_block(queries.start, out.reborrow(), terms, scratch);
                if head.skips_masked_pairs || !head.needs_masked_recompute(&[out.as_view()]) {
                    break;
                }
                head.skips_masked_pairs = true;
            }
        }
    }

    fn run_forward_block(
        &self,
        first: usize,
        mut out: MatrixMut<'_, V::Elem>,
        mut log_sum_exp: Option<MatrixMut<'_, V::Elem>>,
        mut scratch: &mut [V::Elem],
    ) {
        let keys_t = self.pack_panels(self.k.transposed(), &mut scratch);
        let values = self.pack_panels(self.v, &mut scratch);
        let mut weights = ScoreTile::new(QUERY_TILE_ROWS, self.k.shape()[0], &mut scratch);
        for rows in split_range_into_chunks(0..out.shape()[0], QUERY_TILE_ROWS) {
            let first_query = first + rows.start;
            let size =
                self.compute_dot_products(first_query..first + rows.end, &keys_t, &mut weights);
            let terms = log_sum_exp.as_mut().map(|x| x.reborrow().slice_axis(0, rows.clone()));
            self.compute_weights(first_query, size, &mut weights, terms, scratch);
            let (weights, out) = (weights.as_matrix_mut(size), out.reborrow().slice_axis(0, rows));
            match self.skips_masked_pairs {
                true => self.sum_over_visible_keys(first_query, weights.as_view(), self.v, out),
                false => self.multiply_panels(weights.as_view(), &values, GemmOutput::new(out)),
            }
        }
    }

    /// Fills `products` for `query_tile`. Returns the query count and the number of keys used.
    pub(super) fn compute_dot_products(
        &self,
        query_tile: Range<usize>,
        keys_t: &Panels<'_, V>,
        products: &mut ScoreTile<'_, V>,
    ) -> [usize; 2] {
        let visible = self.causal_mask.visible_keys(query_tile.end - 1, self.k.shape()[0]).end;
        let (size, queries) =
            ([query_tile.len(), visible], self.q.slice_axis(0, query_tile.clone()));
        self.multiply_panels(queries, keys_t, GemmOutput::new(products.as_matrix_mut(size)));
        self.zero_masked_pairs(query_tile.start, products.as_matrix_mut(size));
        size
    }

    /// Writes the dropout factor of each key for `query`. Returns false if there is no dropout.
    #[inline(always)]
    pub(super) fn fill_dropout_factors(&self, query: usize, factors: &mut [V::Elem]) -> bool {
        let (Some(dropout), Some(seeds)) = (self.options.dropout, self.seeds) else { return false };
        dropout.fill_factors(self.isa, seeds.get([query]), self.first_key, factors);
        true
    }

    /// Converts the dot products in `weights` to the weights after dropout.
    fn compute_weights(
        &self,
        first_query: usize,
        [rows, visible]: [usize; 2],
        weights: &mut ScoreTile<'_, V>,
        mut log_sum_exp: Option<MatrixMut<'_, V::Elem>>,
        scratch: &mut [V::Elem],
    ) {
        let Self { isa, options, causal_mask, .. } = *self;
        isa.with_target_features(
            #[inline(always)]
            move || {
                let zero = isa.splat_f64(0.0);
                let stats = &mut [zero; QUERY_TILE_ROWS][..rows];
                // Each stage loops over all rows, so that their dependency chains overlap.
                for (row, max) in stats.iter_mut().enumerate() {
                    let (query, scores) = (first_query + row, weights.padded_row_mut(row, visible));
                    let mask = self.mask.map(|mask| mask.row(query));
                    let scale = apply_soft_cap(isa, scores, &options, None);
                    let keys = causal_mask.visible_keys(query, visible);
                    *max = mask_scores_and_find_max(isa, scores, mask, keys, scale);
                    if let Some(terms) = &mut log_sum_exp {
                        terms.store_partial_lanes([row, 0], 1, *max);
                    }
                }
                for (row, stat) in stats.iter_mut().enumerate() {
                    *stat = exponentiate_scores(isa, weights.padded_row_mut(row, visible), *stat);
                }
                let dropout_factors = &mut scratch[..visible.next_multiple_of(V::LANES)];
                for (row, &factor) in stats.iter().enumerate() {
                    let weights = weights.padded_row_mut(row, visible);
                    normalize_weights(isa, weights, factor);
                    if self.fill_dropout_factors(first_query + row, dropout_factors) {
                        multiply_rows(isa, weights, dropout_factors);
                    }
                    if let Some(terms) = &mut log_sum_exp {
                        let log_sum = V::select(factor.eq(zero), zero, zero - math::log(factor));
                        terms.store_partial_lanes([row, 1], 1, log_sum);
                    }
                }
            },
        );
    }
}
