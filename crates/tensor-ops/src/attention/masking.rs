//! The slow path that excludes masked keys from the results, even if they are not finite.

use super::head::Head;
use crate::prepared::{contains_non_finite, for_each_vector};
use crate::simd::{Real, Vector};
use crate::strided_view::{Matrix, MatrixMut};

/// Each `pairs` matrix has a row per query from `first_query`, and a column per key.
impl<V: Vector> Head<'_, V> {
    /// Returns whether the head has a mask and any of `results` is not finite.
    pub(super) fn needs_masked_recompute(&self, results: &[Matrix<'_, V::Elem>]) -> bool {
        let has_mask = self.causal_mask.is_enabled() || self.mask.is_some();
        has_mask && results.iter().any(|&result| contains_non_finite(self.isa, result))
    }

    fn is_key_visible(&self, query: usize, key: usize) -> bool {
        let is_masked =
            |mask: Matrix<'_, V::Elem>| mask.get([query, key]).cast_to_f64() == -f64::INFINITY;
        self.causal_mask.visible_keys(query, self.k.shape()[0]).contains(&key)
            && !self.mask.is_some_and(is_masked)
    }

    /// Zeroes the masked entries of `pairs`, if `skips_masked_pairs` is set.
    pub(super) fn zero_masked_pairs(&self, first_query: usize, mut pairs: MatrixMut<'_, V::Elem>) {
        if self.skips_masked_pairs {
            for [row, key] in iter_matrix_indices(*pairs.shape())
                .filter(|&[row, key]| !self.is_key_visible(first_query + row, key))
            {
                pairs.set([row, key], V::Elem::default());
            }
        }
    }

    /// Computes `out = pairs × by_key` over the unmasked pairs.
    pub(super) fn sum_over_visible_keys(
        &self,
        first_query: usize,
        pairs: Matrix<'_, V::Elem>,
        by_key: Matrix<'_, V::Elem>,
        mut out: MatrixMut<'_, V::Elem>,
    ) {
        out.fill_zeros();
        for [row, key] in iter_matrix_indices(*pairs.shape())
            .filter(|&[row, key]| self.is_key_visible(first_query + row, key))
        {
            self.add_scaled_row(pairs.get([row, key]), by_key.row(key), &mut out, row);
        }
    }

    /// Computes `out += pairsᵀ × by_query` over the unmasked pairs.
    pub(super) fn accumulate_over_unmasked_queries(
        &self,
        first_query: usize,
        pairs: Matrix<'_, V::Elem>,
        by_query: Matrix<'_, V::Elem>,
        mut out: MatrixMut<'_, V::Elem>,
    ) {
        for [row, key] in iter_matrix_indices(*pairs.shape())
            .filter(|&[row, key]| self.is_key_visible(first_query + row, key))
        {
            self.add_scaled_row(pairs.get([row, key]), by_query.row(row), &mut out, key);
        }
    }

    fn add_scaled_row(
        &self,
        factor: V::Elem,
        values: &[V::Elem],
        out: &mut MatrixMut<'_, V::Elem>,
        row: usize,
    ) {
        let isa = self.isa;
        isa.with_target_features(
            #[inline(always)]
            || {
                for_each_vector::<V>(
                    values.len(),
                    #[inline(always)]
                    |offset, lanes| {
                        let sum = out.load_partial_lanes(isa, [row, offset], lanes);
                        let value = isa.load_partial(&values[offset..offset + lanes]);
                        out.store_partial_lanes(
                            [row, offset],
                            lanes,
                            isa.splat(factor).mul_add(value, sum),
                        );
                    },
                )
            },
        );
    }
}

fn iter_matrix_indices([rows, columns]: [usize; 2]) -> impl Iterator<Item = [usize; 2]> {
    (0..rows).flat_map(move |row| (0..columns).map(move |column| [row, column]))
}
