//! The output of a matmul, and its fused epilogue.

use std::ops::Range;

use crate::prepared::{Bias, split_range_into_chunks};
use crate::simd::{IsaToken, Real, Vector};
use crate::strided_view::{Matrix, MatrixMut};

/// `out = matmul + bias`, followed by ReLU if `relu` is set. Vector stores need contiguous rows.
pub(crate) struct GemmOutput<'a, T> {
    pub(crate) out: MatrixMut<'a, T>,
    pub(crate) bias: Bias<Matrix<'a, T>>,
    pub(crate) relu: bool,
}

impl<'a, T: Real> GemmOutput<'a, T> {
    pub(crate) fn new(out: MatrixMut<'a, T>) -> Self {
        Self { out, bias: Bias::None, relu: false }
    }

    #[inline(always)]
    pub(crate) fn reborrow(&mut self) -> GemmOutput<'_, T> {
        GemmOutput { out: self.out.reborrow(), bias: self.bias, relu: self.relu }
    }

    #[inline(always)]
    pub(crate) fn submatrix(
        &mut self,
        rows: Range<usize>,
        cols: Range<usize>,
    ) -> GemmOutput<'_, T> {
        let bias = self.bias.map(|bias| bias.submatrix(rows.clone(), cols.clone()));
        GemmOutput { out: self.out.reborrow().submatrix(rows, cols), bias, relu: self.relu }
    }

    /// Selects `count` rows that begin at `first` and are `step` apart.
    #[inline(always)]
    pub(crate) fn slice_rows_with_step(
        &mut self,
        first: usize,
        count: usize,
        step: usize,
    ) -> GemmOutput<'_, T> {
        let bias = self.bias.map(|bias| bias.slice_with_step(0, first, count, step));
        GemmOutput {
            out: self.out.reborrow().slice_with_step(0, first, count, step),
            bias,
            relu: self.relu,
        }
    }

    pub(super) fn transposed(self) -> Self {
        Self { out: self.out.transposed(), bias: self.bias.map(Matrix::transposed), ..self }
    }

    /// Adapts the epilogue to one k block: the first adds the bias, later ones accumulate, and only
    /// the last applies ReLU.
    #[inline(always)]
    pub(crate) fn adapt_to_k_block(self, is_first: bool, is_last: bool) -> Self {
        let bias = if is_first { self.bias } else { Bias::Output };
        Self { bias, relu: self.relu && is_last, ..self }
    }

    /// Applies the epilogue to `value`, and stores its first `lanes` at `index`.
    #[inline(always)]
    pub(crate) fn store_vector<V: Vector<Elem = T>>(
        &mut self,
        isa: IsaToken<V>,
        index: [usize; 2],
        lanes: usize,
        value: V,
    ) {
        let sum = match &self.bias {
            Bias::None => value,
            Bias::Output => value + self.out.load_partial_lanes(isa, index, lanes),
            Bias::Tensor(bias) => value + bias.load_partial_lanes(isa, index, lanes),
        };
        let result = if self.relu { isa.splat_f64(0.0).max(sum) } else { sum };
        self.out.store_partial_lanes(index, lanes, result);
    }

    /// Stores the result of a matmul with `k = 0`, one element at a time.
    pub(super) fn store_empty_product_scalar(mut self) {
        let &[rows, cols] = self.out.shape();
        for row in 0..rows {
            (0..cols).for_each(|col| self.store_element([row, col], T::default()));
        }
    }

    /// Stores the result of a matmul with `k = 0`, one vector at a time.
    pub(crate) fn store_empty_product_vectorized<V: Vector<Elem = T>>(mut self, isa: IsaToken<V>) {
        let &[rows, cols] = self.out.shape();
        isa.with_target_features(
            #[inline(always)]
            move || {
                for row in 0..rows {
                    for lanes in split_range_into_chunks(0..cols, V::LANES) {
                        self.store_vector(isa, [row, lanes.start], lanes.len(), isa.splat_f64(0.0));
                    }
                }
            },
        );
    }

    /// Applies the epilogue to `value`, and stores it at `index`.
    #[inline(always)]
    pub(super) fn store_element(&mut self, index: [usize; 2], value: T) {
        let sum = match &self.bias {
            Bias::None => value,
            Bias::Output => value + self.out.get(index),
            Bias::Tensor(bias) => value + bias.get(index),
        };
        let zero = T::default();
        self.out.set(index, if self.relu && sum < zero { zero } else { sum });
    }
}
