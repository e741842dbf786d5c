//! Matmul with low-precision weights: splitting their rows into panels, and among threads.

use std::ops::{Range, RangeInclusive};

use tensor_core::{DType, Layout, QuantizedRows, bf16, f16};

use super::dequantize_row;
use super::few_rows::{self, DEPTH_BLOCK, LANE_ROWS};
use super::integer::Int8Matmul;
use super::unpack::GroupFormat;
use crate::gemm::{MatmulKernel, dot_rows_into_lanes};
use crate::prepared::{Bias, Kernel, Operands, Signature, split_range_into_chunks};
use crate::simd::{Int8Backend, IsaToken, StorageFloat, Vector, upcast_slice, with_isa};
use crate::strided_view::{AxisSplit, BatchedView, BatchedViewMut, Matrix, MatrixMut, StridedView};
use crate::threads::{choose_thread_count, with_scratch_slice};

/// Multiply-adds that amortize dispatch to another thread.
const MIN_WORK_PER_TASK: usize = 1 << 16;
/// Several tasks per thread allow work stealing from a delayed thread.
const MAX_TASKS_PER_THREAD: usize = 8;
/// Up to this many rows of `x`, a panel is read about once, so it should stay in the L1 cache.
const MAX_L1_PANEL_INPUT_ROWS: usize = 4;
/// Up to this many rows of `x`, dequantizing in registers per row is faster than packing.
const MAX_GEMV_ROWS: usize = 12;
/// With this many rows of `x`, tiles that share each upcast float weight are faster than both.
const TILED_ROWS: RangeInclusive<usize> = 3..=48;
/// The weight rows per call of a tiled kernel: a multiple of the width of each tile.
const TILED_PANEL_ROWS: usize = 48;
/// The limit on a dequantized panel, unless a single row exceeds it.
const MAX_PANEL_WEIGHTS: usize = 1 << 19;

/// The lowest precision to which a matmul may round its float operands.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rounding {
    /// No rounding.
    #[default]
    None,
    /// Rounding to bf16.
    Bf16,
    /// Rounding to bf16, and to int8 when the weights are block-quantized.
    Int8,
}

/// The rows of a weight matrix.
#[derive(Clone, Copy, Debug)]
pub(super) enum Weights<'a> {
    Quantized(QuantizedRows<'a>),
    F16(&'a [f16]),
    Bf16(&'a [bf16]),
    F32(&'a [f32]),
}

/// Computes `out = x weightsᵀ` in f32. Operands: `x` and `out`, non-empty, with contiguous rows.
#[derive(Debug)]
pub(crate) struct LowPrecisionMatmulKernel<'a> {
    signature: Signature,
    weights: Weights<'a>,
    rounding: Rounding,
    /// `[m, k, n]`.
    size: [usize; 3],
}

/// Returns the thread count and the task count for a matmul with `column_groups` units of work.
fn choose_task_counts([rows, depth, cols]: [usize; 3], column_groups: usize) -> [usize; 2] {
    let work = (rows * depth).saturating_mul(cols);
    let thread_count = choose_thread_count(work, MIN_WORK_PER_TASK);
    let tasks_per_thread = (work / thread_count / MIN_WORK_PER_TASK).clamp(1, MAX_TASKS_PER_THREAD);
    [thread_count, (thread_count * tasks_per_thread).min(column_groups)]
}

/// Partitions the columns of `out` among threads, in multiples of `alignment`.
pub(super) fn partition_columns(
    out: BatchedViewMut<'_, f32>,
    size: [usize; 3],
    alignment: usize,
    multiply: impl Fn(Range<usize>, MatrixMut<'_, f32>) + Sync,
) {
    let [thread_count, tasks] = choose_task_counts(size, size[2].div_ceil(alignment));
    out.partition([AxisSplit::NONE, AxisSplit::new(tasks).with_alignment(alignment)])
        .parallel_for_each(thread_count, tasks, |part| {
            let [_, cols] = part.ranges;
            multiply(cols, part.view);
        });
}

/// Evenly spaced weight rows: one of each stream.
#[derive(Clone, Copy)]
pub(super) struct StreamRows {
    first: usize,
    step: usize,
    count: usize,
}

impl StreamRows {
    /// Returns the row of `stream`, or the last row if there are fewer streams.
    #[inline(always)]
    pub(super) fn get_clamped(self, stream: usize) -> usize {
        self.first + stream.min(self.count - 1) * self.step
    }
}

/// Splits the weight rows into `stream_count` ranges, and calls `multiply` with the next row of each
/// and with their columns of `out`. Each thread takes a contiguous part of every range.
///
/// A thread thus reads several long sequential streams. On Zen 3 they have up to twice the memory
/// bandwidth of as many adjacent rows.
pub(super) fn for_each_stream_step(
    mut out: BatchedViewMut<'_, f32>,
    size @ [.., cols]: [usize; 3],
    stream_count: usize,
    multiply: &(dyn Fn(StreamRows, MatrixMut<'_, f32>) + Sync),
) {
    let (mut out, step, count) = (out.first_item::<2>(), cols / stream_count, cols % stream_count);
    if count > 0 {
        let rows = StreamRows { first: cols - count, step: 1, count };
        multiply(rows, out.reborrow().slice_axis(1, rows.first..cols));
    }
    let [thread_count, tasks] = choose_task_counts(size, step);
    let splits = [AxisSplit::NONE, AxisSplit::NONE, AxisSplit::new(tasks)];
    let mut out = out.unflatten(1, [stream_count, step]);
    out.as_batched_mut().partition(splits).parallel_for_each(thread_count, tasks, |part| {
        let ([.., first_rows], mut out) = (part.ranges, part.view);
        for (index, first) in first_rows.enumerate() {
            let rows = StreamRows { first, step, count: stream_count };
            multiply(rows, out.reborrow().index_axis(2, index));
        }
    });
}

impl<'a> LowPrecisionMatmulKernel<'a> {
    pub(super) fn new(x: &Layout, weights: Weights<'a>, rounding: Rounding, out: &Layout) -> Self {
        let size = [x.shape()[0], x.shape()[1], out.shape()[1]];
        Self { signature: Signature::new(DType::F32, &[x, out], 1), weights, rounding, size }
    }

    /// Calls `multiply` in parallel with each panel of `panel_rows` weight rows and its output
    /// columns. The panel size affects rounding, so it must not depend on the thread count.
    fn for_each_panel(
        &self,
        panel_rows: usize,
        out: BatchedViewMut<'_, f32>,
        multiply: &(dyn Fn(Range<usize>, MatrixMut<'_, f32>) + Sync),
    ) {
        partition_columns(out, self.size, panel_rows, |task_cols, mut out| {
            self.signature.simd_isa.with_override(|| {
                for panel in split_range_into_chunks(task_cols.clone(), panel_rows) {
                    let cols = panel.start - task_cols.start..panel.end - task_cols.start;
                    multiply(panel, out.reborrow().slice_axis(1, cols));
                }
            });
        });
    }

    /// Runs a float GEMM per panel. `decode` writes one weight row, and may pad it to a whole
    /// vector.
    fn multiply_dequantized_panels(
        &self,
        x: BatchedView<'_, f32>,
        out: BatchedViewMut<'_, f32>,
        decode: &(dyn Fn(usize, &mut [f32]) + Sync),
    ) {
        let ([rows, depth, _], layouts) = (self.size, &self.signature.layouts);
        let (pitch, may_round) = (depth.next_multiple_of(16), self.rounding >= Rounding::Bf16);
        // `x` is rounded again for each panel, so bf16 panels are wider.
        let panel_rows = if rows <= MAX_L1_PANEL_INPUT_ROWS {
            8
        } else if may_round {
            128
        } else {
            64
        };
        self.for_each_panel(
            MAX_PANEL_WEIGHTS.div_ceil(depth).min(panel_rows),
            out,
            &|panel, mut out| {
                let count = panel.len();
                let part = layouts[1]
                    .slice(1, 0, count, 1)
                    .expect("`panel` must be within the weight rows");
                let kernel = MatmulKernel::new(
                    DType::F32,
                    &layouts[0],
                    &Layout::column_major([depth, count]),
                    &part,
                );
                with_scratch_slice(count * pitch, |decoded| {
                    panel
                        .zip(decoded.chunks_mut(pitch))
                        .for_each(|(row, values)| decode(row, values));
                    let right = StridedView::from(&*decoded)
                        .unflatten(0, [count, pitch])
                        .slice_axis(1, 0..depth)
                        .transposed();
                    kernel.with_bf16_rounding(may_round).multiply_f32(
                        [x, right.as_batched()],
                        Bias::None,
                        out.as_batched_mut(),
                    );
                });
            },
        );
    }

    fn multiply_quantized(
        &self,
        x: BatchedView<'_, f32>,
        weights: &QuantizedRows<'_>,
        mut out: BatchedViewMut<'_, f32>,
    ) {
        let ([_, depth, _], simd_isa) = (self.size, self.signature.simd_isa);
        if let Some(groups) =
            GroupFormat::from_scheme(weights.scheme()).filter(|_| self.rounding == Rounding::Int8)
        {
            let mut out = out.first_item::<2>();
            return Int8Backend::select_fastest().dispatch_int8_dot(Int8Matmul {
                x: x.first_item(),
                weights,
                groups,
                out: out.as_batched_mut(),
            });
        }
        #[cfg(target_arch = "x86_64")]
        if let Some(kernel) = super::gemv::select_kernel(simd_isa, weights.scheme())
            .filter(|_| self.size[0] <= MAX_GEMV_ROWS)
        {
            let (x, stream_count) = (x.first_item(), super::gemv::INTERLEAVED_ROWS);
            return for_each_stream_step(out, self.size, stream_count, &|rows, out| {
                kernel(weights, rows, x, out)
            });
        }
        self.multiply_dequantized_panels(x, out, &|row, values| {
            dequantize_row(simd_isa, weights, row, &mut values[..depth])
        });
    }

    fn multiply_few_rows<T: StorageFloat>(
        &self,
        x: Matrix<'_, f32>,
        weights: Matrix<'_, T>,
        out: BatchedViewMut<'_, f32>,
    ) {
        let ([rows, depth, _], simd_isa) = (self.size, self.signature.simd_isa);
        // Outer products are about 15% faster, unless they leave more lanes empty.
        if !rows.next_multiple_of(4).is_multiple_of(LANE_ROWS) {
            return self.for_each_panel(TILED_PANEL_ROWS, out, &|panel, out| {
                with_isa!(simd_isa, f32, isa => few_rows::multiply_by_dot_tiles(isa, x, weights.slice_axis(0, panel), out));
            });
        }
        with_scratch_slice(rows.next_multiple_of(LANE_ROWS) * depth, |transposed| {
            with_isa!(simd_isa, f32, isa => few_rows::transpose_into_lanes(isa, x, transposed));
            self.for_each_panel(TILED_PANEL_ROWS, out, &|panel, out| {
                with_isa!(simd_isa, f32, isa => few_rows::multiply_by_outer_products(isa, transposed, weights.slice_axis(0, panel), out));
            });
        });
    }

    fn multiply_float_weights<T: StorageFloat>(
        &self,
        x: BatchedView<'_, f32>,
        weights: &[T],
        out: BatchedViewMut<'_, f32>,
    ) {
        let ([rows, depth, cols], simd_isa) = (self.size, self.signature.simd_isa);
        let weights = StridedView::from(weights).unflatten(0, [cols, depth]);
        if TILED_ROWS.contains(&rows) && depth.is_multiple_of(DEPTH_BLOCK) {
            return self.multiply_few_rows(x.first_item(), weights, out);
        }
        if rows <= MAX_GEMV_ROWS {
            return with_isa!(simd_isa, f32, isa => multiply_streaming_weights(isa, x.first_item(), weights, out));
        }
        self.multiply_dequantized_panels(x, out, &|row, values| {
            with_isa!(simd_isa, f32, isa => isa.with_target_features(#[inline(always)] || upcast_slice(isa, weights.row(row), values)));
        });
    }
}

/// Multiplies by reading each weight from memory once, and upcasting it in a register.
fn multiply_streaming_weights<V: Vector<Elem = f32>, T: StorageFloat>(
    isa: IsaToken<V>,
    x: Matrix<'_, f32>,
    weights: Matrix<'_, T>,
    out: BatchedViewMut<'_, f32>,
) {
    let size = [x.shape()[0], x.shape()[1], weights.shape()[0]];
    for_each_stream_step(out, size, V::LANES, &|StreamRows { first, step, count }, mut out| {
        isa.with_target_features(
            #[inline(always)]
            move || {
                let rows = weights.slice_with_step(0, first, count, step);
                for row in 0..x.shape()[0] {
                    let sums = dot_rows_into_lanes(isa, x.row(row), rows).to_array();
                    (0..count).for_each(|stream| out.set([row, stream], sums[stream]));
                }
            },
        );
    });
}

impl Kernel for LowPrecisionMatmulKernel<'_> {
    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn compute<V: Vector>(&self, _: IsaToken<V>, operands: Operands<'_, V::Elem>) {
        let operands = operands.cast::<f32>();
        let (x, [out]) = (operands.input(0), operands.into_outputs());
        match self.weights {
            Weights::Quantized(weights) => self.multiply_quantized(x, &weights, out),
            Weights::F16(weights) => self.multiply_float_weights(x, weights, out),
            Weights::Bf16(weights) => self.multiply_float_weights(x, weights, out),
            Weights::F32(weights) => self.multiply_float_weights(x, weights, out),
        }
    }
}
