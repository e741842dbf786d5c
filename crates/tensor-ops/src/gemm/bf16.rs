//! GEMM with bf16 dot products. Packing rounds `f32` to bf16, two k indices per element.

use std::ops::Range;

use super::blocking::{BLOCK_BYTES, BLOCK_DEPTH};
use super::microkernel::{TILE_ROWS, multiply_panels_with_accumulator};
use super::{GemmOutput, Panels, packed_len, packed_panel_mut, panel_width};
use crate::prepared::split_range_into_chunks;
use crate::simd::{Bf16Dot, IsaToken, MultiplyAccumulate, Vector};
use crate::strided_view::{Matrix, MatrixMut, StridedViewMut};
use crate::threads::with_scratch_slice;

/// Rows of the lhs that are rounded at once.
const LHS_BLOCK_ROWS: usize = 8 * TILE_ROWS;

/// Each operand must have contiguous rows or contiguous columns.
#[derive(Clone, Copy)]
pub(crate) struct Bf16Gemm<V> {
    isa: IsaToken<V>,
    pub(crate) bf16_dot: Bf16Dot<V>,
}

impl<V: Vector> Bf16Gemm<V> {
    /// Callers test `const { V::MAY_HAVE_BF16_DOT }` first, so that other vectors compile no such code.
    pub(crate) fn new(isa: IsaToken<V>) -> Self {
        Self { isa, bf16_dot: Bf16Dot::new(isa) }
    }

    pub(super) fn multiply(
        self,
        left: Matrix<'_, V::Elem>,
        right: Matrix<'_, V::Elem>,
        target: GemmOutput<'_, V::Elem>,
    ) {
        for_each_cache_block::<V>(left, target, |left, [k_range, cols], target| {
            with_scratch_slice(packed_len::<V>(k_range.len().div_ceil(2), cols.len()), |scratch| {
                let right = self.pack_into(right.submatrix(k_range, cols), scratch);
                self.multiply_block(left, &right, target);
            });
        });
    }

    /// Multiplies by prepacked panels, starting at `first`: an even k index, and a column.
    pub(super) fn multiply_packed(
        self,
        left: Matrix<'_, V::Elem>,
        right: &Panels<'_, V>,
        first: [usize; 2],
        target: GemmOutput<'_, V::Elem>,
    ) {
        for_each_cache_block::<V>(left, target, |left, [k_range, cols], target| {
            let words = (first[0] + k_range.start) / 2..(first[0] + k_range.end).div_ceil(2);
            self.multiply_block(
                left,
                &right.slice_from_column(words, first[1] + cols.start),
                target,
            );
        });
    }

    /// Like [`multiply_panels`](super::multiply_panels), for panels of bf16 pairs.
    pub(crate) fn multiply_block(
        self,
        left: Matrix<'_, V::Elem>,
        right: &Panels<'_, V>,
        mut target: GemmOutput<'_, V::Elem>,
    ) {
        let (&[rows, cols], words) = (target.out.shape(), left.shape()[1].div_ceil(2));
        let pitch = words.next_multiple_of(V::LANES);
        with_scratch_slice(LHS_BLOCK_ROWS * pitch, |scratch| {
            for row_block in split_range_into_chunks(0..rows, LHS_BLOCK_ROWS) {
                let (from, scratch) =
                    (left.slice_axis(0, row_block.clone()), StridedViewMut::from(&mut *scratch));
                let rounded = if from.has_contiguous_rows() {
                    let mut to = scratch.unflatten(0, [LHS_BLOCK_ROWS, pitch]);
                    self.pack_column_pairs(from, to.reborrow());
                    to
                } else {
                    let mut to = scratch.unflatten(0, [words, LHS_BLOCK_ROWS]);
                    self.pack_row_pairs(from.transposed(), to.reborrow());
                    to.transposed()
                };
                let left = rounded.as_view().submatrix(0..row_block.len(), 0..words);
                multiply_panels_with_accumulator(
                    self.isa,
                    self.bf16_dot,
                    left,
                    right,
                    target.submatrix(row_block, 0..cols),
                );
            }
        });
    }

    /// Like [`Panels::pack_into`].
    pub(crate) fn pack_into<'a>(
        self,
        source: Matrix<'_, V::Elem>,
        scratch: &'a mut [V::Elem],
    ) -> Panels<'a, V> {
        let &[depth, cols] = source.shape();
        self.pack_panels(source, (&mut *scratch).into());
        Panels::from_packed((&*scratch).into(), [depth.div_ceil(2), cols])
    }

    /// Writes the bf16 panels of `source` to `elements`.
    pub(super) fn pack_panels(
        self,
        source: Matrix<'_, V::Elem>,
        mut elements: StridedViewMut<'_, V::Elem, 1>,
    ) {
        let &[depth, cols] = source.shape();
        for panel in split_range_into_chunks(0..cols, panel_width::<V>()) {
            let to = packed_panel_mut::<V>(elements.reborrow(), depth.div_ceil(2), panel.clone());
            match source.has_contiguous_rows() {
                true => self.pack_row_pairs(source.slice_axis(1, panel), to),
                false => {
                    self.pack_column_pairs_transposed(source.slice_axis(1, panel).transposed(), to)
                }
            }
        }
    }

    /// Packs two rows of `from` into each row of `to`.
    pub(crate) fn pack_row_pairs(self, from: Matrix<'_, V::Elem>, mut to: MatrixMut<'_, V::Elem>) {
        let (Self { isa, bf16_dot }, &[rows, cols]) = (self, from.shape());
        bf16_dot.with_target_features(
            isa,
            #[inline(always)]
            move || {
                for row in 0..rows.div_ceil(2) {
                    let first = from.row(2 * row);
                    let second = if 2 * row + 1 < rows { from.row(2 * row + 1) } else { &[] };
                    for col in (0..cols).step_by(V::LANES) {
                        to.store([row, col], self.load_interleaved_pairs([first, second], col));
                    }
                }
            },
        );
    }

    /// Packs `from[i]` and `from[i + distance]` into `to[i]`. `to` is padded to a whole vector.
    pub(crate) fn pack_shifted_pairs(self, from: &[V::Elem], distance: usize, to: &mut [V::Elem]) {
        let (rows, mut to) = ([from, &from[distance.min(from.len())..]], StridedViewMut::from(to));
        self.bf16_dot.with_target_features(
            self.isa,
            #[inline(always)]
            move || {
                for offset in (0..from.len()).step_by(V::LANES) {
                    to.store([offset], self.load_interleaved_pairs(rows, offset));
                }
            },
        );
    }

    /// Packs two columns of `from` into each column of `to`.
    pub(crate) fn pack_column_pairs(
        self,
        from: Matrix<'_, V::Elem>,
        mut to: MatrixMut<'_, V::Elem>,
    ) {
        let &[rows, cols] = from.shape();
        self.bf16_dot.with_target_features(
            self.isa,
            #[inline(always)]
            move || {
                for row in 0..rows {
                    for col in (0..cols).step_by(2 * V::LANES) {
                        to.store([row, col / 2], self.load_adjacent_pairs(from.row(row), col));
                    }
                }
            },
        );
    }

    /// Packs two columns of `from` into each row of `to`.
    fn pack_column_pairs_transposed(
        self,
        from: Matrix<'_, V::Elem>,
        mut to: MatrixMut<'_, V::Elem>,
    ) {
        let (&[rows, cols], words) = (from.shape(), to.shape()[0]);
        self.bf16_dot.with_target_features(
            self.isa,
            #[inline(always)]
            move || {
                for top in (0..rows).step_by(V::LANES) {
                    for col in (0..cols).step_by(2 * V::LANES) {
                        let mut square = [self.isa.splat_f64(0.0); 16];
                        for (row, vector) in square[..V::LANES].iter_mut().enumerate() {
                            // Out-of-range rows repeat the last row.
                            *vector =
                                self.load_adjacent_pairs(from.row((top + row).min(rows - 1)), col);
                        }
                        V::transpose(&mut square);
                        for (word, &vector) in square[..V::LANES].iter().enumerate() {
                            if col / 2 + word < words {
                                to.store([col / 2 + word, top], vector);
                            }
                        }
                    }
                }
            },
        );
    }

    #[inline(always)]
    fn load_adjacent_pairs(self, row: &[V::Elem], offset: usize) -> V {
        let vectors =
            [self.load_zero_padded(row, offset), self.load_zero_padded(row, offset + V::LANES)];
        V::pack_adjacent_bf16(self.bf16_dot, vectors)
    }

    #[inline(always)]
    fn load_interleaved_pairs(self, [first, second]: [&[V::Elem]; 2], offset: usize) -> V {
        let vectors = [self.load_zero_padded(first, offset), self.load_zero_padded(second, offset)];
        V::pack_interleaved_bf16(self.bf16_dot, vectors)
    }

    /// Loads a vector at `offset`, with zeros past the end of `row`.
    #[inline(always)]
    fn load_zero_padded(self, row: &[V::Elem], offset: usize) -> V {
        match row.get(offset..offset + V::LANES) {
            Some(full_vector) => self.isa.load(full_vector),
            None => self.isa.load_partial(row.get(offset..).unwrap_or(&[])),
        }
    }
}

/// Splits a matmul into ranges of k and n whose panels fit in cache.
fn for_each_cache_block<V: Vector>(
    left: Matrix<'_, V::Elem>,
    mut target: GemmOutput<'_, V::Elem>,
    multiply: impl Fn(Matrix<'_, V::Elem>, [Range<usize>; 2], GemmOutput<'_, V::Elem>),
) {
    let (&[rows, cols], depth) = (target.out.shape(), left.shape()[1]);
    let words = depth.div_ceil(depth.div_ceil(2 * BLOCK_DEPTH)).div_ceil(2);
    let panels = BLOCK_BYTES / (words * panel_width::<V>() * size_of::<f32>());
    for block in split_range_into_chunks(0..cols, panels * panel_width::<V>()) {
        for k_range in split_range_into_chunks(0..depth, 2 * words) {
            let target = target
                .submatrix(0..rows, block.clone())
                .adapt_to_k_block(k_range.start == 0, k_range.end == depth);
            multiply(left.slice_axis(1, k_range.clone()), [k_range, block.clone()], target);
        }
    }
}
