//! The backward pass of one attention head.

use std::ops::Range;

use super::QUERY_TILE_ROWS;
use super::head::{Head, ScoreTile};
use super::softmax::{apply_soft_cap, backpropagate_softmax, multiply_rows, recompute_weights};
use crate::gemm::GemmOutput;
use crate::prepared::split_range_into_chunks;
use crate::simd::{Real, Vector};
use crate::strided_view::{Matrix, MatrixMut};

/// The inputs of the backward pass that the forward pass does not have, with a row per query.
#[derive(Clone, Copy)]
pub(super) struct BackwardInputs<'a, T> {
    pub(super) log_sum_exp: Matrix<'a, T>,
    pub(super) output_gradient: Matrix<'a, T>,
}

/// The intermediate values of one query tile.
struct Tiles<'a, V: Vector> {
    weights: ScoreTile<'a, V>,
    gradients: ScoreTile<'a, V>,
    /// Scratch rows for the derivatives of the soft cap, and for the factors of dropout.
    factors: ScoreTile<'a, V>,
}

impl<V: Vector> Head<'_, V> {
    /// Writes the gradients of the queries, the keys, the values and the mask. The last may have no
    /// columns.
    pub(super) fn backward(
        &self,
        inputs: BackwardInputs<'_, V::Elem>,
        mut gradients: [MatrixMut<'_, V::Elem>; 4],
        scratch: &mut [V::Elem],
    ) {
        self.run_backward_pass(inputs, gradients.each_mut().map(|x| x.reborrow()), scratch);
        if self.needs_masked_recompute(&gradients.each_ref().map(|gradient| gradient.as_view())) {
            Self { skips_masked_pairs: true, ..*self }
                .run_backward_pass(inputs, gradients, scratch);
        }
    }

    fn run_backward_pass(
        &self,
        inputs: BackwardInputs<'_, V::Elem>,
        [mut dq, mut dk, mut dv, mut dmask]: [MatrixMut<'_, V::Elem>; 4],
        scratch: &mut [V::Elem],
    ) {
        dk.fill_zeros();
        dv.fill_zeros();
        dmask.fill_zeros();
        for (queries, keys) in self.split_into_blocks(0..self.q.shape()[0]) {
            let mask_columns = if dmask.shape()[1] > 0 { keys.clone() } else { 0..0 };
            let gradients = [
                dq.reborrow(),
                dk.reborrow().slice_axis(0, keys.clone()),
                dv.reborrow().slice_axis(0, keys.clone()),
                dmask.reborrow().slice_axis(1, mask_columns),
            ];
            self.slice_keys(keys).run_backward_block(queries, inputs, gradients, scratch);
        }
    }

    fn run_backward_block(
        &self,
        queries: Range<usize>,
        inputs: BackwardInputs<'_, V::Elem>,
        [mut dq, mut dk, mut dv, mut dmask]: [MatrixMut<'_, V::Elem>; 4],
        mut scratch: &mut [V::Elem],
    ) {
        let keys = self.k.shape()[0];
        let keys_t = self.pack_panels(self.k.transposed(), &mut scratch);
        let values_t = self.pack_panels(self.v.transposed(), &mut scratch);
        let key_panels = self.pack_panels(self.k, &mut scratch);
        let [weights, gradients] =
            [(); 2].map(|()| ScoreTile::<V>::new(QUERY_TILE_ROWS, keys, &mut scratch));
        let mut tiles =
            Tiles { weights, gradients, factors: ScoreTile::new(2, keys, &mut scratch) };
        for query_tile in split_range_into_chunks(queries, QUERY_TILE_ROWS) {
            let first_query = query_tile.start;
            let size = self.compute_dot_products(query_tile.clone(), &keys_t, &mut tiles.weights);
            let [q, dy] =
                [self.q, inputs.output_gradient].map(|x| x.slice_axis(0, query_tile.clone()));
            self.multiply_panels(
                dy,
                &values_t,
                GemmOutput::new(tiles.gradients.as_matrix_mut(size)),
            );
            self.zero_masked_pairs(first_query, tiles.gradients.as_matrix_mut(size));
            let mut dmask = dmask.reborrow().slice_axis(0, query_tile.clone());
            self.backpropagate_tile(first_query, size, inputs.log_sum_exp, &mut tiles, &mut dmask);
            self.zero_masked_pairs(first_query, dmask);

            let [weights, grads] =
                [&mut tiles.weights, &mut tiles.gradients].map(|x| x.as_matrix_mut(size));
            let (weights, grads) = (weights.as_view(), grads.as_view());
            let dq = dq.reborrow().slice_axis(0, query_tile);
            let sums = [(grads, q, dk.reborrow()), (weights, dy, dv.reborrow())];
            if self.skips_masked_pairs {
                self.sum_over_visible_keys(first_query, grads, self.k, dq);
                for (pairs, rows, sum) in sums {
                    self.accumulate_over_unmasked_queries(first_query, pairs, rows, sum);
                }
                continue;
            }
            self.multiply_panels(grads, &key_panels, GemmOutput::new(dq));
            for (pairs, rows, sum) in sums {
                let sum =
                    GemmOutput::new(sum.slice_axis(0, 0..size[1])).adapt_to_k_block(false, false);
                self.multiply_panels(
                    pairs.transposed(),
                    &self.pack_panels(rows, &mut &mut *scratch),
                    sum,
                );
            }
        }
    }

    /// Converts the dot products in `tiles.weights` to the weights after dropout, and the gradients
    /// of those in `tiles.gradients` to the gradients of the dot products.
    fn backpropagate_tile(
        &self,
        first_query: usize,
        [rows, visible]: [usize; 2],
        log_sum_exp: Matrix<'_, V::Elem>,
        Tiles { weights, gradients, factors }: &mut Tiles<'_, V>,
        dmask: &mut MatrixMut<'_, V::Elem>,
    ) {
        let (Self { isa, options, .. }, has_mask_gradient) = (*self, dmask.shape()[1] > 0);
        // The mask's gradient is that of the scores, before the factors that precede them.
        let defers_scale = has_mask_gradient || options.soft_cap.is_some();
        isa.with_target_features(
            #[inline(always)]
            || {
                let [slopes, dropout_factors] = factors.split_padded_rows_mut(visible);
                slopes.fill(V::Elem::cast_from_f64(options.scale));
                for (row, query) in (first_query..first_query + rows).enumerate() {
                    let weights = weights.padded_row_mut(row, visible);
                    let gradients = gradients.padded_row_mut(row, visible);
                    recompute_weights(
                        isa,
                        apply_soft_cap(isa, weights, &options, Some(slopes)),
                        weights,
                        self.mask.map(|mask| mask.row(query)),
                        self.causal_mask.visible_keys(query, visible),
                        [0, 1].map(|term| isa.splat(log_sum_exp.get([query, term]))),
                    );
                    let has_dropout = self.fill_dropout_factors(query, dropout_factors);
                    if has_dropout {
                        multiply_rows(isa, gradients, dropout_factors);
                    }
                    let scale = if defers_scale { 1.0 } else { options.scale };
                    backpropagate_softmax(isa, weights, gradients, visible, scale);
                    if has_mask_gradient {
                        dmask
                            .reborrow()
                            .slice_axis(1, 0..visible)
                            .set_row(row, &gradients[..visible]);
                    }
                    if defers_scale {
                        multiply_rows(isa, gradients, slopes);
                    }
                    if has_dropout {
                        multiply_rows(isa, weights, dropout_factors);
                    }
                }
            },
        );
    }
}
