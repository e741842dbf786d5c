//! Cache blocking of a matmul, and its partitioning among threads.

use std::ops::Range;

use tensor_core::{DType, Layout};

use super::microkernel::TILE_ROWS;
use super::{
    Bf16Gemm, GemmOutput, PackRhs, Panels, gemv, multiply_panels, packed_len, panel_width,
    sum_partial_matrices,
};
use crate::prepared::{
    Bias, Kernel, Operands, Signature, partition_range, split_range_into_chunks,
};
use crate::simd::{IsaToken, Vector, has_bf16_dot, with_isa};
use crate::strided_view::{AxisSplit, BatchedView, BatchedViewMut, Matrix, StridedViewMut};
use crate::threads::{choose_thread_count, with_scratch_slice};

/// Size of an rhs cache block: a fraction of the smallest common L2 cache.
pub(super) const BLOCK_BYTES: usize = 256 << 10;
/// Maximum k that is accumulated in registers before it is added to the output.
pub(super) const BLOCK_DEPTH: usize = 512;
/// Rows with at most this stride are read fast enough without packing.
const MAX_UNPACKED_STRIDE_BYTES: usize = 512;
/// The lhs rows that are packed together. Their copy stays in the L3 cache.
const MAX_PACKED_LHS_ROWS: usize = 1024;
/// Multiply-adds that amortize dispatch to another thread.
const MIN_WORK_PER_TASK: usize = 1 << 17;
/// Up to this many rows, the rhs is streamed once rather than reused.
const MAX_GEMV_ROWS: usize = 4;
/// From this many rows, the cost of packing the rhs is negligible beside that of the matmul.
const PREPACK_ROW_LIMIT: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Strategy {
    Gemv,
    Unpacked,
    PackBlocks,
    Prepacked,
}

type MultiplyPartition<'a, T> = dyn Fn(usize, [Range<usize>; 3], GemmOutput<'_, T>) + Sync + 'a;

/// A batched matmul. Operands: the lhs, the rhs, an optional bias, and the output.
#[derive(Clone, Debug)]
pub struct MatmulKernel {
    signature: Signature,
    strategy: Strategy,
    /// `[m, k, n]`.
    size: [usize; 3],
    /// The batch size, if there are batch axes.
    batch: Option<usize>,
    relu: bool,
    /// Whether the operands are rounded to bf16 and multiplied with bf16 dot instructions.
    uses_bf16: bool,
}

/// Returns the row stride and the column stride. An axis of size 1 counts as contiguous.
fn get_row_and_column_strides(layout: &Layout) -> [isize; 2] {
    let stride = |axis: usize| if layout.shape()[axis] == 1 { 1 } else { layout.strides()[axis] };
    [layout.rank() - 2, layout.rank() - 1].map(stride)
}

impl MatmulKernel {
    /// Prepares `out = left @ right`. The rows of `out` must be contiguous.
    pub fn new(dtype: DType, left: &Layout, right: &Layout, out: &Layout) -> Self {
        let axes = out.rank() - 2;
        let size @ [rows, depth, cols] =
            [out.shape()[axes], right.shape()[axes], out.shape()[axes + 1]];
        let [[_, left_col_stride], [row_stride, col_stride]] =
            [left, right].map(get_row_and_column_strides);
        let signature = Signature::new(dtype, &[left, right, out], 1);
        let strategy = if rows.min(cols) <= MAX_GEMV_ROWS
            && depth >= 32
            && left_col_stride == 1
            && row_stride == 1
        {
            Strategy::Gemv
        } else if col_stride == 1
            && (rows <= 4 * TILE_ROWS
                || row_stride.unsigned_abs() * dtype.size() <= MAX_UNPACKED_STRIDE_BYTES)
        {
            Strategy::Unpacked
        } else {
            Strategy::PackBlocks
        };
        let batch = (axes > 0).then(|| out.shape()[..axes].iter().product());
        Self { signature, strategy, size, batch, relu: false, uses_bf16: false }
    }

    /// Rounds `f32` operands to bf16 if `may_round` is set and that is faster.
    #[must_use]
    pub fn with_bf16_rounding(mut self, may_round: bool) -> Self {
        let Signature { dtype, layouts, .. } = &self.signature;
        let ([rows, depth, _], matrices) = (self.size, &layouts[..2]);
        self.uses_bf16 = may_round
            && has_bf16_dot(*dtype)
            && self.strategy != Strategy::Gemv
            && rows > 2 * TILE_ROWS
            && depth >= 32
            && matrices.iter().all(|layout| get_row_and_column_strides(layout).contains(&1));
        if self.uses_bf16 {
            self.strategy = Strategy::PackBlocks;
        }
        self
    }

    /// Sets the epilogue: adds `bias`, then applies ReLU if `relu` is set. `bias` has the output's
    /// shape and contiguous rows, and may be the output itself.
    #[must_use]
    pub fn with_epilogue(mut self, bias: Option<&Layout>, relu: bool) -> Self {
        self.signature.set_bias(bias);
        self.relu = relu;
        self
    }

    /// Switches to a prepacked rhs if that saves work, and returns the kernel that packs it. This
    /// is profitable when the rhs is used more than once.
    pub fn prepack_rhs(&mut self) -> Option<PackRhs> {
        let [rows, _, cols] = self.size;
        let is_widely_strided =
            self.strategy == Strategy::Unpacked && rows > MAX_GEMV_ROWS && cols > 64;
        let is_profitable = (self.strategy == Strategy::PackBlocks || is_widely_strided)
            && rows < PREPACK_ROW_LIMIT;
        (is_profitable && self.batch.is_none()).then(|| {
            let Signature { simd_isa, dtype, layouts, .. } = &mut self.signature;
            let pack = PackRhs::new(*simd_isa, *dtype, &layouts[1], self.uses_bf16);
            (self.strategy, layouts[1]) = (Strategy::Prepacked, Layout::contiguous([pack.len()]));
            pack
        })
    }

    /// Returns the number of split-K partitions. It depends only on the shape, because it changes
    /// the summation order.
    fn compute_split_k_count(&self) -> usize {
        let [rows, depth, cols] = self.size;
        let small_output =
            self.batch.is_none() && rows * cols * self.signature.dtype.size() <= 64 << 10;
        if small_output && depth >= 4 * rows.max(cols) && self.strategy != Strategy::Gemv {
            1 << (depth / BLOCK_DEPTH).clamp(1, 8).ilog2()
        } else {
            1
        }
    }

    /// Returns the alignment of each task's first column.
    fn column_alignment<V: Vector>(&self) -> usize {
        if self.strategy == Strategy::Prepacked { panel_width::<V>() } else { V::LANES }
    }

    /// Returns the row and column splits, at most `tasks` in all, with the cheapest largest part.
    fn choose_task_grid<V: Vector>(&self, tasks: usize) -> [usize; 2] {
        let [rows, depth, cols] = self.size;
        let stays_in_cache = depth * cols * size_of::<V::Elem>() <= BLOCK_BYTES;
        // Per-element cost of reading the rhs and the lhs, in multiply-adds. If both are cheap,
        // threads split the rows, which matches the preceding and following kernels.
        let (rhs_cost, lhs_cost) = match self.strategy {
            Strategy::Prepacked if stays_in_cache => (1, 32),
            _ => (8, 12),
        };
        let alignment = self.column_alignment::<V>();
        let cost = |[row_parts, col_parts]: [usize; 2]| {
            let width = cols.div_ceil(alignment).div_ceil(col_parts) * alignment;
            // A partition narrower than a panel takes nearly as long as a full panel.
            let width = width.max(panel_width::<V>());
            (rows.div_ceil(row_parts) + rhs_cost) * (width.min(cols) + lhs_cost)
        };
        (1..=tasks)
            .map(|col_parts| [tasks / col_parts, col_parts])
            .min_by_key(|&grid| cost(grid))
            .unwrap_or([1, 1])
    }

    /// Multiplies operands of the prepared shapes. The rhs is packed if the strategy is
    /// `Prepacked`.
    pub(crate) fn multiply<V: Vector>(
        &self,
        isa: IsaToken<V>,
        matrices: [BatchedView<'_, V::Elem>; 2],
        bias: Bias<BatchedView<'_, V::Elem>>,
        out: BatchedViewMut<'_, V::Elem>,
    ) {
        self.run_partitioned(isa, bias, out, &|batch_index, ranges, target| {
            if const { V::MAY_HAVE_BF16_DOT } && self.uses_bf16 {
                return self.multiply_bf16_partition(isa, matrices, batch_index, ranges, target);
            }
            self.multiply_partition(isa, matrices, batch_index, ranges, target);
        });
    }

    /// Runs [`Self::multiply`] with the SIMD ISA that the kernel was prepared for.
    pub(crate) fn multiply_f32(
        &self,
        matrices: [BatchedView<'_, f32>; 2],
        bias: Bias<BatchedView<'_, f32>>,
        out: BatchedViewMut<'_, f32>,
    ) {
        with_isa!(self.signature.simd_isa, f32, isa => self.multiply(isa, matrices, bias, out));
    }

    fn multiply_bf16_partition<V: Vector>(
        &self,
        isa: IsaToken<V>,
        [left, right]: [BatchedView<'_, V::Elem>; 2],
        batch_index: usize,
        [rows, depth, cols]: [Range<usize>; 3],
        target: GemmOutput<'_, V::Elem>,
    ) {
        let gemm = Bf16Gemm::new(isa);
        let left = left.batch_item(batch_index).submatrix(rows, depth.clone());
        if self.strategy == Strategy::Prepacked {
            let size = [self.size[1].div_ceil(2), self.size[2]];
            let panels = Panels::from_packed(right.first_item(), size);
            return gemm.multiply_packed(left, &panels, [depth.start, cols.start], target);
        }
        gemm.multiply(left, right.batch_item(batch_index).submatrix(depth, cols), target);
    }

    /// Partitions the matmul among threads. `multiply` gets a batch index and ranges of m, k and n.
    fn run_partitioned<V: Vector>(
        &self,
        isa: IsaToken<V>,
        bias: Bias<BatchedView<'_, V::Elem>>,
        mut out: BatchedViewMut<'_, V::Elem>,
        multiply: &MultiplyPartition<'_, V::Elem>,
    ) {
        let ([rows, depth, cols], count, relu) = (self.size, self.batch.unwrap_or(1), self.relu);
        if count * rows * cols == 0 {
            return;
        }
        let work = (count * rows.max(8)).saturating_mul(cols.max(V::LANES) * depth.max(8));
        let (thread_count, parts) =
            (choose_thread_count(work, MIN_WORK_PER_TASK), self.compute_split_k_count());
        if thread_count == 1 && parts == 1 {
            for batch_index in 0..count {
                let bias = bias.map(|bias| bias.batch_item(batch_index));
                let target = GemmOutput { out: out.batch_item(batch_index), bias, relu };
                multiply(batch_index, [0..rows, 0..depth, 0..cols], target);
            }
            return;
        }

        let [row_parts, col_parts] =
            self.choose_task_grid::<V>(thread_count.div_ceil(count * parts));
        let splits = [
            AxisSplit::new(row_parts),
            AxisSplit::new(col_parts).with_alignment(self.column_alignment::<V>()),
        ];
        let tasks = count * parts * row_parts * col_parts;
        if parts == 1 {
            return out.partition(splits).parallel_for_each(thread_count, tasks, |part| {
                let (batch_index, [rows, cols]) = (part.batch_index, part.ranges);
                let bias = bias
                    .map(|bias| bias.batch_item(batch_index).submatrix(rows.clone(), cols.clone()));
                let target = GemmOutput { out: part.view, bias, relu };
                multiply(batch_index, [rows, 0..depth, cols], target);
            });
        }
        with_scratch_slice(parts * rows * cols, |scratch| {
            let partials = StridedViewMut::from(scratch).unflatten(0, [parts, rows * cols]);
            let mut partials = partials.unflatten(1, [rows, cols]);
            partials.as_batched_mut().partition(splits).parallel_for_each(
                thread_count,
                tasks,
                |part| {
                    let [rows, cols] = part.ranges;
                    // Split k at even indices, so that no bf16 pair is separated.
                    let pairs = partition_range(depth.div_ceil(2), parts, part.batch_index);
                    let ranges = [rows, 2 * pairs.start..depth.min(2 * pairs.end), cols];
                    multiply(0, ranges, GemmOutput::new(part.view));
                },
            );
            let bias = bias.map(|bias| bias.first_item());
            sum_partial_matrices(
                isa,
                partials.as_view(),
                GemmOutput { out: out.first_item(), bias, relu },
            );
        });
    }

    /// Multiplies the ranges `rows`, `depth` and `cols` into `target`, which covers only those.
    #[inline(never)]
    fn multiply_partition<V: Vector>(
        &self,
        isa: IsaToken<V>,
        [left, right]: [BatchedView<'_, V::Elem>; 2],
        batch_index: usize,
        [rows, depth, cols]: [Range<usize>; 3],
        mut target: GemmOutput<'_, V::Elem>,
    ) {
        let left = left.batch_item::<2>(batch_index).slice_axis(0, rows.clone());
        if depth.is_empty() {
            return target.store_empty_product_scalar();
        }
        if self.strategy == Strategy::Gemv {
            let (left, right) = (
                left.slice_axis(1, depth.clone()),
                right.batch_item(batch_index).submatrix(depth, cols),
            );
            return gemv::multiply_by_dot_products(isa, left, right, target);
        }

        // With few rows, shallow k blocks let the rhs stream from memory.
        let should_stream = self.size[0] <= MAX_GEMV_ROWS
            && self.strategy == Strategy::Unpacked
            && self.size[2] > 256;
        let max_block_depth = if should_stream { 16 } else { BLOCK_DEPTH };
        let block_depth = if depth.len() <= max_block_depth {
            depth.len()
        } else {
            depth.len().div_ceil(depth.len().div_ceil(max_block_depth))
        };
        let panel_bytes = block_depth * panel_width::<V>() * size_of::<V::Elem>();
        let block_width = (BLOCK_BYTES / panel_bytes).max(1) * panel_width::<V>();
        // Columns that do not fill a vector must be packed.
        let has_partial_vector =
            self.strategy == Strategy::Unpacked && !cols.len().is_multiple_of(V::LANES);
        let split = cols.end - if has_partial_vector { cols.len() % panel_width::<V>() } else { 0 };
        let blocks = || {
            split_range_into_chunks(cols.start..split, block_width)
                .chain(split_range_into_chunks(split..cols.end, block_width))
        };
        let mut multiply_block =
            |left: Lhs<'_, '_, V>, [rows, k_range, block]: [Range<usize>; 3]| {
                let target = target
                    .submatrix(rows, block.start - cols.start..block.end - cols.start)
                    .adapt_to_k_block(k_range.start == depth.start, k_range.end == depth.end);
                let multiply_by_panels =
                    |panels: Panels<'_, V>| left.multiply(isa, &panels, target);
                if self.strategy == Strategy::Prepacked {
                    let panels =
                        Panels::from_packed(right.first_item(), [self.size[1], self.size[2]]);
                    return multiply_by_panels(panels.slice_from_column(k_range, block.start));
                }
                let source =
                    right.batch_item(batch_index).submatrix(k_range.clone(), block.clone());
                if self.strategy == Strategy::Unpacked && block.start < split {
                    multiply_by_panels(Panels::from_strided(source));
                } else {
                    with_scratch_slice(packed_len::<V>(k_range.len(), block.len()), |scratch| {
                        multiply_by_panels(Panels::pack_into(isa, source, scratch));
                    });
                }
            };
        if cols.len() <= block_width || !should_pack_lhs::<V>(left) {
            for block in blocks() {
                for k_range in split_range_into_chunks(depth.clone(), block_depth) {
                    let left = Lhs::Strided(left.slice_axis(1, k_range.clone()));
                    multiply_block(left, [0..rows.len(), k_range, block.clone()]);
                }
            }
            return;
        }
        // One copy of the lhs serves all blocks of the rhs.
        for rows in split_range_into_chunks(0..rows.len(), MAX_PACKED_LHS_ROWS) {
            for k_range in split_range_into_chunks(depth.clone(), block_depth) {
                with_scratch_slice(packed_len::<V>(k_range.len(), rows.len()), |scratch| {
                    let source = left.submatrix(rows.clone(), k_range.clone()).transposed();
                    let copy = Panels::pack_into(isa, source, scratch);
                    for block in blocks() {
                        multiply_block(Lhs::Packed(&copy), [rows.clone(), k_range.clone(), block]);
                    }
                });
            }
        }
    }
}

/// Returns whether `left` is transposed and wide. Each k index is then on a different page, which
/// stalls the microkernel, so it is copied first to let the loads overlap.
fn should_pack_lhs<V: Vector>(left: Matrix<'_, V::Elem>) -> bool {
    let (&[rows, depth], &[row_stride, col_stride]) = (left.shape(), left.strides());
    let is_widely_strided = row_stride == 1
        && col_stride.unsigned_abs() * size_of::<V::Elem>() > MAX_UNPACKED_STRIDE_BYTES;
    is_widely_strided && rows >= panel_width::<V>() && depth >= 64
}

/// The lhs of one cache block.
enum Lhs<'a, 'p, V: Vector> {
    Strided(Matrix<'a, V::Elem>),
    /// The panels of its transpose.
    Packed(&'a Panels<'p, V>),
}

impl<V: Vector> Lhs<'_, '_, V> {
    #[inline]
    fn multiply(
        self,
        isa: IsaToken<V>,
        right: &Panels<'_, V>,
        mut target: GemmOutput<'_, V::Elem>,
    ) {
        let (&[rows, cols], width) = (target.out.shape(), panel_width::<V>());
        match self {
            Self::Strided(left) if !should_pack_lhs::<V>(left) => {
                multiply_panels(isa, left, right, target);
            }
            Self::Strided(left) => {
                with_scratch_slice(packed_len::<V>(left.shape()[1], width), |scratch| {
                    for rows in split_range_into_chunks(0..rows, width) {
                        let source = left.slice_axis(0, rows.clone()).transposed();
                        let copy = Panels::pack_into(isa, source, scratch);
                        let left = copy.panel(0).transposed().slice_axis(0, 0..rows.len());
                        multiply_panels(isa, left, right, target.submatrix(rows, 0..cols));
                    }
                });
            }
            Self::Packed(copy) => {
                for (index, rows) in split_range_into_chunks(0..rows, width).enumerate() {
                    let left = copy.panel(index).transposed().slice_axis(0, 0..rows.len());
                    multiply_panels(isa, left, right, target.submatrix(rows, 0..cols));
                }
            }
        }
    }
}

impl Kernel for MatmulKernel {
    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn compute<V: Vector>(&self, isa: IsaToken<V>, operands: Operands<'_, V::Elem>) {
        let (matrices, bias) = ([operands.input(0), operands.input(1)], operands.bias());
        let [out] = operands.into_outputs();
        self.multiply(isa, matrices, bias, out);
    }
}
