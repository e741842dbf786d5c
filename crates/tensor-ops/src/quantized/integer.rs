//! Integer matmul of block-quantized weights with activations that are quantized to 8 bits.

use std::array::from_fn;
use std::ops::Range;

use tensor_core::QuantizedRows;

use super::matmul::{StreamRows, for_each_stream_step, partition_columns};
use super::unpack::{GroupFormat, GroupSink, PanelWriter, RowBlock, unpack_row_block};
use crate::prepared::split_range_into_chunks;
use crate::simd::{Int8Dot, Int8DotKernel, IntegerLanes, Real, SimdIsa, Vector};
use crate::strided_view::{BatchedViewMut, Matrix, MatrixMut};
use crate::threads::{parallel_for_each_chunk, with_scratch_slice};

/// Activations that share a scale.
const ACTIVATION_BLOCK_LEN: usize = 32;
/// Weight columns unpacked at once: whole blocks, whose panel fits in the L1 cache.
const BLOCK_DEPTH: usize = 512;
/// The tile size: input rows, and vectors of weight rows.
const TILE_ROWS: usize = 4;
const TILE_VECTORS: usize = 2;
/// Activations whose quantization amortizes dispatch to another thread.
const MIN_ELEMENTS_PER_TASK: usize = 1 << 13;

/// Computes `out = x weightsᵀ`.
pub(super) struct Int8Matmul<'a> {
    pub(super) x: Matrix<'a, f32>,
    pub(super) weights: &'a QuantizedRows<'a>,
    pub(super) groups: GroupFormat,
    pub(super) out: BatchedViewMut<'a, f32>,
}

impl Int8DotKernel for Int8Matmul<'_> {
    fn run_with_dot<D: Int8Dot>(self, dot: D) {
        let Self { x, weights, groups, out } = self;
        let (&[rows, depth], isa) = (x.shape(), dot.isa());
        let pitch = depth / groups.values_per_group() * groups.words_per_group();
        with_scratch_slice(rows * pitch, |quantized_x: &mut [f32]| {
            let rows_per_task = MIN_ELEMENTS_PER_TASK.div_ceil(depth);
            parallel_for_each_chunk(quantized_x, rows_per_task * pitch, |task, quantized_x| {
                for (row, quantized_x) in
                    (task * rows_per_task..).zip(quantized_x.chunks_mut(pitch))
                {
                    match groups {
                        GroupFormat::Unsigned16 => isa.with_target_features(
                            #[inline(always)]
                            || quantize_row::<6>(x.row(row), quantized_x),
                        ),
                        _ => isa.with_target_features(
                            #[inline(always)]
                            || quantize_row::<10>(x.row(row), quantized_x),
                        ),
                    }
                }
            });
            let kernel = Int8Kernel { dot, weights, groups, quantized_x, pitch };
            let (size, lanes) = ([rows, depth, weights.row_count()], D::Vector::LANES);
            // Portable code is compute-bound, so it gains nothing from skipping the panel.
            if const { !matches!(D::Vector::SIMD_ISA, SimdIsa::Portable) } && rows == 1 {
                for_each_stream_step(out, size, lanes, &|rows, out| {
                    kernel.multiply_single_row(rows, out)
                });
            } else {
                partition_columns(out, size, TILE_VECTORS * lanes, |cols, out| {
                    kernel.multiply_rows(cols, out)
                });
            }
        });
    }
}

/// Quantizes `row` to groups of `WORDS` words: the codes, their scale, and their scaled sum.
#[inline(always)]
fn quantize_row<const WORDS: usize>(row: &[f32], quantized_x: &mut [f32]) {
    let (len, mut groups) = (4 * (WORDS - 2), quantized_x.as_chunks_mut::<WORDS>().0.iter_mut());
    for block in row.as_chunks::<ACTIVATION_BLOCK_LEN>().0 {
        // Compared as bits, NaN is the largest magnitude, so it propagates to the scale.
        let largest = f32::from_bits(block.iter().fold(0, |max, x| x.abs().to_bits().max(max)));
        let factor = if largest > 127.0 * f32::MIN_POSITIVE { 127.0 / largest } else { 0.0 };
        let (scale, mut codes) = (largest / 127.0, [0_i8; ACTIVATION_BLOCK_LEN]);
        for (code, x) in codes.iter_mut().zip(block) {
            *code = (x * factor + f32::ROUNDING_MAGIC as f32).to_bits() as i8;
        }
        for (codes, group) in codes.chunks_exact(len).zip(&mut groups) {
            let sum: i32 = codes.iter().map(|&code| i32::from(code)).sum();
            bytemuck::cast_slice_mut(&mut group[..WORDS - 2]).copy_from_slice(codes);
            (group[WORDS - 2], group[WORDS - 1]) = (scale, scale * sum as f32);
        }
    }
}

struct Int8Kernel<'a, D> {
    dot: D,
    weights: &'a QuantizedRows<'a>,
    groups: GroupFormat,
    quantized_x: &'a [f32],
    /// The row stride of `quantized_x`.
    pitch: usize,
}

impl<D: Int8Dot> Int8Kernel<'_, D> {
    /// Multiplies by the weight rows `cols`. `out` has one column for each.
    fn multiply_rows(&self, cols: Range<usize>, mut out: MatrixMut<'_, f32>) {
        let (lanes, Self { weights, groups, .. }) = (D::Vector::LANES, self);
        let words = |depth: usize| depth / groups.values_per_group() * groups.words_per_group();
        with_scratch_slice(TILE_VECTORS * lanes * words(BLOCK_DEPTH), |scratch: &mut [f32]| {
            for panel in split_range_into_chunks(cols.clone(), TILE_VECTORS * lanes) {
                let mut out =
                    out.reborrow().slice_axis(1, panel.start - cols.start..panel.end - cols.start);
                for k_range in split_range_into_chunks(0..weights.column_count(), BLOCK_DEPTH) {
                    let scratch = &mut scratch[..TILE_VECTORS * lanes * words(k_range.len())];
                    self.unpack_panel(panel.clone(), k_range.clone(), scratch);
                    let (x, out) = (words(k_range.start)..words(k_range.end), out.reborrow());
                    match groups {
                        GroupFormat::Unsigned16 => self.multiply_tiles::<6, 7>(x, scratch, out),
                        GroupFormat::Nibbles32 => self.multiply_tiles::<10, 4>(x, scratch, out),
                        GroupFormat::Unsigned32 => self.multiply_tiles::<10, 7>(x, scratch, out),
                        GroupFormat::Signed32 => self.multiply_tiles::<10, 8>(x, scratch, out),
                    }
                }
            }
        });
    }

    /// Multiplies a single input row. Each weight is used once, so no panel is stored.
    fn multiply_single_row(&self, rows: StreamRows, mut out: MatrixMut<'_, f32>) {
        let Self { dot, weights, quantized_x, .. } = *self;
        let get_row = |lane| weights.row_bytes(rows.get_clamped(lane));
        let row_block = Self::collect_row_block(get_row, std::ptr::null());
        let sums = RowSums { dot, x: quantized_x, totals: dot.isa().splat(0.0) };
        let totals = unpack_row_block(dot, weights.scheme(), &row_block, sums).totals.to_array();
        (0..out.shape()[1]).for_each(|lane| out.set([0, lane], totals[lane]));
    }

    fn collect_row_block<'a>(
        get_row: impl Fn(usize) -> &'a [u8],
        prefetch_ptr: *const u8,
    ) -> RowBlock<'a> {
        let rows = from_fn(|lane| if lane < D::Vector::LANES { get_row(lane) } else { &[] });
        RowBlock { rows, prefetch_ptr, offsets_signed: D::IS_UNSIGNED }
    }

    fn unpack_panel(&self, panel: Range<usize>, k_range: Range<usize>, scratch: &mut [f32]) {
        let (lanes, scheme) = (D::Vector::LANES, self.weights.scheme());
        let (block_len, block_bytes) = scheme.block_sizes();
        let bytes = k_range.start / block_len * block_bytes..k_range.end / block_len * block_bytes;
        let first = self.weights.row_bytes(panel.start);
        for (nth, scratch) in scratch.chunks_exact_mut(scratch.len() / TILE_VECTORS).enumerate() {
            // The next panel is prefetched in memory order while this one is read.
            let done = TILE_VECTORS * (first.len() + bytes.start) + nth * bytes.len();
            let prefetch_ptr = first.as_ptr().wrapping_add(lanes * done);
            // Out-of-range lanes repeat the last row.
            let get_row = |lane: usize| {
                let row = (panel.start + nth * lanes + lane).min(panel.end - 1);
                &self.weights.row_bytes(row)[bytes.clone()]
            };
            let row_block = Self::collect_row_block(get_row, prefetch_ptr);
            unpack_row_block(
                self.dot.isa(),
                scheme,
                &row_block,
                PanelWriter(self.dot.isa(), scratch),
            );
        }
    }

    /// Multiplies `words` of each input row by `panel`, accumulating onto earlier k blocks.
    fn multiply_tiles<const WORDS: usize, const CODE_BITS: u32>(
        &self,
        words: Range<usize>,
        panel: &[f32],
        mut out: MatrixMut<'_, f32>,
    ) {
        let (dot, rows, accumulates) = (self.dot, out.shape()[0], words.start > 0);
        let row =
            |row: usize| self.quantized_x[row * self.pitch..][words.clone()].as_chunks::<WORDS>().0;
        dot.with_target_features(
            #[inline(always)]
            move || {
                let full_tile_rows = rows - rows % TILE_ROWS;
                for top in (0..full_tile_rows).step_by(TILE_ROWS) {
                    let x = [row(top), row(top + 1), row(top + 2), row(top + 3)];
                    let sums = compute_tile::<D, TILE_ROWS, WORDS, CODE_BITS>(dot, x, panel);
                    store_tile(
                        dot,
                        sums,
                        accumulates,
                        out.reborrow().slice_axis(0, top..top + TILE_ROWS),
                    );
                }
                for top in full_tile_rows..rows {
                    let sums = compute_tile::<D, 1, WORDS, CODE_BITS>(dot, [row(top)], panel);
                    store_tile(dot, sums, accumulates, out.reborrow().slice_axis(0, top..top + 1));
                }
            },
        );
    }
}

/// Multiplies each group of a row block by the next group of a quantized input row.
struct RowSums<'a, D: Int8Dot> {
    dot: D,
    x: &'a [f32],
    totals: D::Vector,
}

impl<D: Int8Dot<Vector = V>, V: IntegerLanes> GroupSink<V> for RowSums<'_, D> {
    const READS_STREAMS: bool = true;

    #[inline(always)]
    fn consume_group(&mut self, codes: &[V], scale: V, minimum: V, code_bits: u32) {
        let (isa, words) = (self.dot.isa(), codes.len());
        let (x, rest) = self.x.split_at(words + 2);
        let mut sums = isa.splat(0.0);
        for word in 0..words {
            sums = self.dot.accumulate_dot(sums, [codes[word], isa.splat(x[word])], code_bits);
        }
        let term =
            self.dot.finish_dot(sums, code_bits).mul_add(scale * isa.splat(x[words]), self.totals);
        (self.x, self.totals) = (rest, (-minimum).mul_add(isa.splat(x[words + 1]), term));
    }
}

#[inline(always)]
fn compute_tile<D: Int8Dot, const ROWS: usize, const WORDS: usize, const CODE_BITS: u32>(
    dot: D,
    mut x: [&[[f32; WORDS]]; ROWS],
    panel: &[f32],
) -> [[D::Vector; TILE_VECTORS]; ROWS] {
    let (isa, lanes, count) = (dot.isa(), D::Vector::LANES, x[0].len());
    x.iter_mut().for_each(|row| *row = &row[..count]);
    let (first, second) = panel.split_at(count * WORDS * lanes);
    let row_blocks = first.chunks_exact(WORDS * lanes).zip(second.chunks_exact(WORDS * lanes));
    let zeros = [[isa.splat(0.0); TILE_VECTORS]; ROWS];
    let mut totals = zeros;
    for (group, (first, second)) in (0..count).zip(row_blocks) {
        let (row_blocks, mut sums) = ([first, second], zeros);
        for word in 0..WORDS - 2 {
            for vector in 0..TILE_VECTORS {
                let codes = isa.load(&row_blocks[vector][word * lanes..]);
                for row in 0..ROWS {
                    sums[row][vector] = dot.accumulate_dot(
                        sums[row][vector],
                        [codes, isa.splat(x[row][group][word])],
                        CODE_BITS,
                    );
                }
            }
        }
        for vector in 0..TILE_VECTORS {
            let scales = isa.load(&row_blocks[vector][(WORDS - 2) * lanes..]);
            let minima = -isa.load(&row_blocks[vector][(WORDS - 1) * lanes..]);
            for row in 0..ROWS {
                let (scale, sum) =
                    (isa.splat(x[row][group][WORDS - 2]), isa.splat(x[row][group][WORDS - 1]));
                let term = dot
                    .finish_dot(sums[row][vector], CODE_BITS)
                    .mul_add(scales * scale, totals[row][vector]);
                totals[row][vector] = minima.mul_add(sum, term);
            }
        }
    }
    totals
}

#[inline(always)]
fn store_tile<D: Int8Dot, const ROWS: usize>(
    dot: D,
    sums: [[D::Vector; TILE_VECTORS]; ROWS],
    accumulates: bool,
    mut out: MatrixMut<'_, f32>,
) {
    let (lanes, cols) = (D::Vector::LANES, out.shape()[1]);
    for (row, sums) in sums.into_iter().enumerate() {
        for (vector, sum) in sums.into_iter().enumerate() {
            let (index, count) =
                ([row, cols.min(vector * lanes)], cols.saturating_sub(vector * lanes).min(lanes));
            let sum = if accumulates {
                sum + out.load_partial_lanes(dot.isa(), index, count)
            } else {
                sum
            };
            out.store_partial_lanes(index, count, sum);
        }
    }
}
