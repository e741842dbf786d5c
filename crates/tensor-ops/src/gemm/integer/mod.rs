//! Exact matmul of 8-bit quantized values with zero points.
//!
//! The lhs is converted to `u8` and the rhs to `i8`, with their zero points shifted to match. The
//! raw values are multiplied, and a correction from the row and column sums then removes the zero
//! points.

mod pack;
mod run;
#[cfg(test)]
mod tests;

use std::ops::Range;

use tensor_core::{DType, Layout};

pub(crate) use self::pack::LhsMatrix;
pub use self::pack::PackInt8Rhs;
use self::pack::SIGN_OFFSET;
pub use self::run::integer_matmul;
use crate::prepared::split_range_into_chunks;
use crate::simd::{Int8Backend, MAX_TILE_COLUMNS, SimdIsa, prefetch, with_isa};
use crate::strided_view::{AxisSplit, BatchedViewMut, MatrixMut, StridedView};
use crate::threads::{choose_thread_count, split_off_scratch, with_scratch_slice};

/// Rows in a full tile, and in a tile for the remaining rows.
const TILE_ROWS: usize = 6;
const TAIL_TILE_ROWS: usize = 2;
/// The width of every panel is a multiple of this.
const MIN_TILE_COLUMNS: usize = 16;
/// Maximum rows packed at once. Each rhs panel is reused for all of them.
const BLOCK_ROWS: usize = 12 * TILE_ROWS;
const CACHE_LINE_BYTES: usize = 64;
/// A longer burst would stall the arithmetic.
const MAX_PREFETCHES_PER_TILE: usize = 48;
/// Multiply-adds that amortize dispatch to another thread.
const MIN_WORK_PER_TASK: usize = 1 << 18;

/// Computes `out = (a - a_zero) (b - b_zero)` in wrapping `i32` arithmetic.
///
/// Operands: `a` with contiguous rows, the packed `b`, an `i32` zero point per row of `a` and per
/// column of `b`, and `out` with contiguous rows. An `f32` `a` is cast to `u8` during packing.
#[derive(Clone, Debug)]
pub struct IntegerMatmulKernel {
    simd_isa: SimdIsa,
    pub(crate) left: DType,
    pub(crate) right: PackInt8Rhs,
    /// Layouts of `a`, `a_zero`, `b_zero` and `out`.
    pub(crate) layouts: [Layout; 4],
}

impl IntegerMatmulKernel {
    /// Prepares the kernel from the `dtypes` of `a` and `b`, and the `layouts` with `b` unpacked.
    pub fn new(dtypes: [DType; 2], layouts: [&Layout; 5]) -> Self {
        Self::with_dot_kind(Int8Backend::select_fastest(), dtypes, layouts)
    }

    fn with_dot_kind(
        multiplier: Int8Backend,
        [left, right]: [DType; 2],
        layouts: [&Layout; 5],
    ) -> Self {
        let [a, b, a_zero, b_zero, out] = layouts.map(Layout::clone);
        let right = PackInt8Rhs { multiplier, dtype: right, layout: b };
        Self { simd_isa: SimdIsa::current(), left, right, layouts: [a, a_zero, b_zero, out] }
    }

    /// Returns the kernel that packs `b`.
    pub fn pack_kernel(&self) -> PackInt8Rhs {
        self.right.clone()
    }

    pub(crate) fn compute(
        &self,
        a: LhsMatrix<'_>,
        packed: &[u8],
        zeros: [StridedView<'_, i32, 1>; 2],
        out: BatchedViewMut<'_, i32>,
    ) {
        let ([depth, columns], rows) = (self.right.shape(), self.layouts[0].shape()[0]);
        let right = self.right.specialize_for_packed(packed);
        let width = right.multiplier.packing_and_tile_width().1;
        let thread_count = choose_thread_count(
            rows.saturating_mul(depth).saturating_mul(columns),
            MIN_WORK_PER_TASK,
        );
        // A column split makes every thread pack all of `a`; a row split makes it read all of `b`.
        let splits = match rows >= thread_count * 4 * TILE_ROWS {
            true => [AxisSplit::new(thread_count).with_alignment(TILE_ROWS), AxisSplit::NONE],
            false => [AxisSplit::NONE, AxisSplit::new(thread_count).with_alignment(width)],
        };
        out.partition(splits).parallel_for_each(thread_count, thread_count, |part| {
            let ([rows, columns], mut out) = (part.ranges, part.view);
            for block in split_range_into_chunks(rows.clone(), BLOCK_ROWS) {
                let out = out.reborrow().slice_axis(0, block.start - rows.start..block.end - rows.start);
                with_isa!(self.simd_isa, f32, isa => isa.with_target_features(
                    #[inline(always)]
                    || self.multiply_row_block(a, (&right, packed), zeros, [block.clone(), columns.clone()], out),
                ));
            }
        });
    }

    #[inline(always)]
    fn multiply_row_block(
        &self,
        a: LhsMatrix<'_>,
        (right, packed): (&PackInt8Rhs, &[u8]),
        [a_zero, b_zero]: [StridedView<'_, i32, 1>; 2],
        [rows, columns]: [Range<usize>; 2],
        mut out: MatrixMut<'_, i32>,
    ) {
        let (multiplier, words, depth) =
            (right.multiplier, right.words_per_column(), right.shape()[0]);
        let ((values_per_word, width), count) = (multiplier.packing_and_tile_width(), rows.len());
        let left_shift = if self.left == DType::I8 { SIGN_OFFSET } else { 0 };
        let right_shift = if right.dtype == DType::U8 { SIGN_OFFSET } else { 0 };
        with_scratch_slice(
            count * words,
            #[inline(always)]
            |mut scratch: &mut [u32]| {
                // Per row: its packed words, its zero point, and the sum of `value - zero point`.
                let mut left = [(&[][..], 0, 0); BLOCK_ROWS];
                for (entry, row) in left.iter_mut().zip(rows) {
                    let (line, zero) = (
                        split_off_scratch(&mut scratch, words),
                        a_zero.get([row]).wrapping_add(left_shift),
                    );
                    let sum = a.pack_row(row, values_per_word, line);
                    let centred_sum = sum.wrapping_sub(zero.wrapping_mul(depth as i32));
                    *entry = (line, zero.wrapping_sub(multiplier.lhs_offset()), centred_sum);
                }
                for panel in split_range_into_chunks(columns.clone(), width) {
                    let (right_panel @ [lines, _], column_sums) =
                        right.panel(packed, panel.start / width);
                    let mut zeros = [0; MAX_TILE_COLUMNS];
                    for (zero, column) in zeros.iter_mut().zip(panel.clone()) {
                        *zero = b_zero.get([column]).wrapping_sub(right_shift);
                    }
                    let mut out = out
                        .reborrow()
                        .slice_axis(1, panel.start - columns.start..panel.end - columns.start);
                    let (mut sums, mut first) = ([[0; MAX_TILE_COLUMNS]; TILE_ROWS], 0);
                    let mut next_panel = lines.as_ptr_range().end;
                    let cache_lines_per_tile =
                        lines.len().div_ceil(CACHE_LINE_BYTES * count.div_ceil(TILE_ROWS));
                    while first < count {
                        // Each tile prefetches a part of the next panel.
                        for _ in 0..cache_lines_per_tile.min(MAX_PREFETCHES_PER_TILE) {
                            prefetch(next_panel);
                            next_panel = next_panel.wrapping_add(CACHE_LINE_BYTES);
                        }
                        // Out-of-range tile rows repeat the last row.
                        let line = |row: usize| left[(first + row).min(count - 1)].0;
                        let done = if count - first >= TILE_ROWS {
                            multiplier.multiply_tile(
                                std::array::from_fn(line),
                                right_panel,
                                &mut sums,
                            );
                            TILE_ROWS
                        } else {
                            let tail_sums = sums
                                .first_chunk_mut::<TAIL_TILE_ROWS>()
                                .expect("`TAIL_TILE_ROWS` must not exceed `TILE_ROWS`");
                            multiplier.multiply_tile(
                                std::array::from_fn(line),
                                right_panel,
                                tail_sums,
                            );
                            TAIL_TILE_ROWS.min(count - first)
                        };
                        for (row, sums) in (first..first + done).zip(&mut sums) {
                            let (_, zero, centred_sum) = left[row];
                            // Fixed-size chunks compile to vector instructions without a loop tail.
                            for start in (0..panel.len()).step_by(MIN_TILE_COLUMNS) {
                                let mut chunk = [0; MIN_TILE_COLUMNS];
                                let [sums, column_sums, zeros] = [&*sums, &column_sums, &zeros]
                                    .map(|x| &x[start..start + MIN_TILE_COLUMNS]);
                                for (index, value) in chunk.iter_mut().enumerate() {
                                    let correction = zero
                                        .wrapping_mul(column_sums[index])
                                        .wrapping_add(zeros[index].wrapping_mul(centred_sum));
                                    *value = sums[index].wrapping_sub(correction);
                                }
                                let out = out.reborrow();
                                match panel.len() - start {
                                    len @ ..MIN_TILE_COLUMNS => out
                                        .slice_axis(1, start..start + len)
                                        .set_row(row, &chunk[..len]),
                                    _ => out
                                        .slice_axis(1, start..start + MIN_TILE_COLUMNS)
                                        .set_row(row, &chunk),
                                }
                            }
                        }
                        first += done;
                    }
                }
            },
        );
    }
}
