//! The choice of a GEMM algorithm, and the three that use no tensor cores.

use tensor_core::DType;

use super::GemmPlan;
use super::block_tile::BlockTile;
use super::operands::{Element, GemmOperands, GemmShape};
use super::tensor_core_tiling::TensorCoreTiling;
use super::tensor_cores::write_tensor_core_gemm;
use crate::backend::gpu::ir::{Array, Builder, KernelOptions, Value, Variable};
use crate::backend::gpu::kernels::BLOCK_SIZE;
use crate::backend::gpu::kernels::group::combine_pairwise;
use crate::backend::gpu::kernels::tensor::{declare_dims, get_global_thread, unflatten};
use crate::ir::ReduceOp;

pub(super) const TILE_K: usize = 16;
/// The side of a thread's tile of sums. Those of the largest tiles have several such squares.
const THREAD_TILE: usize = 4;
const SMALL_TILE: usize = 16;
const LARGE_TILE_ELEMENTS: usize = THREAD_TILE * THREAD_TILE * BLOCK_SIZE;
/// Large tiles are faster from this many output elements, or this many multiply-adds.
const LARGE_TILE_OUTPUT_THRESHOLD: usize = 64 * LARGE_TILE_ELEMENTS;
const LARGE_TILE_MULTIPLY_ADD_THRESHOLD: usize = 1 << 25;
/// Unrolling folds the index arithmetic of a convolution's taps.
const MAX_UNROLLED_K: usize = 32;
/// Tensor cores are faster from this k, or from this many multiply-adds.
const MIN_TENSOR_CORE_K: usize = 64;
const MIN_TENSOR_CORE_MULTIPLY_ADDS: usize = 1 << 21;
/// A smaller GEMM would never save the time that its alternatives take to compile.
const MIN_AUTOTUNED_MULTIPLY_ADDS: usize = 1 << 27;

#[derive(Clone, Copy)]
pub(super) enum Algorithm {
    /// One thread per output, for GEMMs with too little operand reuse to tile, such as depthwise ones.
    Direct,
    /// For GEMMs too small to fill the GPU with large tiles. A block computes 16 x 16 outputs, and
    /// each of its 16 thread groups takes every 16th k.
    Small,
    /// A block computes this many rows and columns through shared memory, and prefetches while it
    /// multiplies.
    Tiled([usize; 2]),
    TensorCores(TensorCoreTiling),
}

/// Returns how many elements fit in shared memory, where each takes at least a word.
pub(super) fn count_shared_capacity(options: KernelOptions, dtype: DType) -> usize {
    options.max_shared_bytes / dtype.size().max(4)
}

impl Algorithm {
    /// Returns the algorithm, and the number of split-K parts if it chooses that too.
    pub(super) fn select(
        options: KernelOptions,
        shape: GemmShape,
        dtype: DType,
    ) -> (Self, Option<usize>) {
        let GemmShape { batches, rows, columns, k, .. } = shape;
        let is_large = k >= MIN_TENSOR_CORE_K
            || (batches * rows * columns).saturating_mul(k) >= MIN_TENSOR_CORE_MULTIPLY_ADDS;
        match Self::select_without_tensor_cores(shape, count_shared_capacity(options, dtype)) {
            Self::Direct => (Self::Direct, None),
            _ if options.has_fast_tf32 && dtype == DType::F32 && is_large => {
                if !options.has_static_sizes {
                    let tiling = TensorCoreTiling::select_for_symbolic_sizes(shape);
                    return (Self::TensorCores(tiling), None);
                }
                let (tiling, splits) = TensorCoreTiling::select_for_static_sizes(shape);
                (Self::TensorCores(tiling), Some(splits))
            }
            algorithm => (algorithm, None),
        }
    }

    fn select_without_tensor_cores(shape: GemmShape, max_shared_len: usize) -> Self {
        let fits = |algorithm: &Self| algorithm.count_shared_elements() <= max_shared_len;
        let GemmShape { batches, rows, columns, k, .. } = shape;
        let output_len = batches * rows * columns;
        if k <= TILE_K / 2 || (batches >= 8 && rows.min(columns) < 4) {
            Self::Direct
        } else if output_len < LARGE_TILE_OUTPUT_THRESHOLD
            && output_len.saturating_mul(k) < LARGE_TILE_MULTIPLY_ADD_THRESHOLD
            && fits(&Self::Small)
        {
            Self::Small
        } else if !fits(&Self::Tiled([64; 2])) {
            Self::Direct
        } else {
            let tiled =
                [64, 128, 32, 256, 16].map(|rows| Self::Tiled([rows, LARGE_TILE_ELEMENTS / rows]));
            // A narrow tile reuses its operands less, so it must save a quarter of the blocks.
            let narrow =
                tiled.into_iter().filter(fits).min_by_key(|tiled| tiled.count_blocks(shape));
            narrow
                .filter(|narrow| 4 * narrow.count_blocks(shape) <= 3 * tiled[0].count_blocks(shape))
                .unwrap_or(tiled[0])
        }
    }

    /// Returns the algorithms worth timing against this one. They sum in the same order.
    pub(super) fn list_alternatives(self, shape: GemmShape, max_shared_len: usize) -> Vec<Self> {
        let GemmShape { batches, rows, columns, k, .. } = shape;
        let is_large = (batches * rows * columns).saturating_mul(k) >= MIN_AUTOTUNED_MULTIPLY_ADDS;
        let is_useful = |&size: &[usize; 2]| {
            matches!(self, Self::Tiled(_))
                && is_large
                && rows >= size[0]
                && columns >= size[1]
                && Self::Tiled(size).count_shared_elements() <= max_shared_len
        };
        [[128, 64], [64, 128], [128, 128]].into_iter().filter(is_useful).map(Self::Tiled).collect()
    }

    fn count_shared_elements(self) -> usize {
        match self {
            Self::TensorCores(_) => {
                unreachable!("only GPUs with enough shared memory select tensor cores")
            }
            Self::Direct => 0,
            Self::Small => TILE_K * (BLOCK_SIZE + SMALL_TILE),
            Self::Tiled([tile_m, tile_n]) => TILE_K * (tile_m + tile_n + 2 * THREAD_TILE),
        }
    }

    /// Returns the number of blocks of one split.
    pub(super) fn count_blocks(self, shape: GemmShape) -> usize {
        let GemmShape { batches, rows, columns, .. } = shape;
        match self {
            Self::TensorCores(tiling) => tiling.count_blocks(shape),
            Self::Direct => {
                (batches / count_batches_per_thread(shape) * rows * columns).div_ceil(BLOCK_SIZE)
            }
            Self::Small => batches * rows.div_ceil(SMALL_TILE) * columns.div_ceil(SMALL_TILE),
            Self::Tiled([tile_m, tile_n]) => {
                batches * rows.div_ceil(tile_m) * columns.div_ceil(tile_n)
            }
        }
    }

    /// Returns the least k extent that justifies a split.
    pub(super) fn min_k_per_split(self) -> usize {
        match self {
            Self::Direct => MAX_UNROLLED_K,
            Self::Small | Self::TensorCores(_) => 512,
            Self::Tiled(_) => 128,
        }
    }

    /// See [`GeneratedKernel::is_long_running`](super::GeneratedKernel::is_long_running).
    pub(super) fn is_long_running(self) -> bool {
        match self {
            Self::Direct | Self::Small => false,
            Self::Tiled(_) => true,
            Self::TensorCores(tiling) => !tiling.is_small(),
        }
    }

    pub(super) fn write(self, block: &GemmBlock<'_, '_>) {
        match self {
            Self::Direct => write_direct(block),
            Self::Small => write_small(&BlockTile::new(block, [SMALL_TILE; 2])),
            Self::Tiled(size) => write_tiled(&BlockTile::new(block, size), size),
            Self::TensorCores(tiling) => write_tensor_core_gemm(block, tiling),
        }
    }
}

/// What an algorithm reads and writes.
pub(super) struct GemmBlock<'a, 'b> {
    pub(super) builder: &'b Builder,
    pub(super) plan: &'a GemmPlan<'a>,
    pub(super) operands: &'a GemmOperands<'a, 'b>,
    /// Stores the sum of a split, for an element of the result.
    pub(super) store: &'a dyn Fn(Value<'b>, Element<'b>, Value<'b>),
}

fn write_direct(&GemmBlock { builder, plan, operands, store }: &GemmBlock<'_, '_>) {
    let GemmShape { batches, rows, columns, k, .. } = plan.shape;
    let chunk_len = count_batches_per_thread(plan.shape);
    let dims = declare_dims(builder, &[1, rows, batches / chunk_len, columns]);
    let [split, row, batch, column] = unflatten(get_global_thread(builder), &dims)[..] else {
        unreachable!()
    };
    let batches: Vec<_> = (0..chunk_len).map(|index| batch + dims[2] * index).collect();
    let unroll = if builder.options.has_static_sizes && k <= MAX_UNROLLED_K { k } else { 4 };
    let (k, k_per_split) = (builder.size(k), builder.size(plan.k_per_split));
    let start = split * k_per_split;
    let range = match plan.count_splits() {
        1 => builder.index(0)..k,
        _ => start..(start + k_per_split).min(k),
    };
    builder.run_if(start.less(k), || {
        let declare_sum = |&batch| (batch, builder.variable(builder.integer(plan.dtype, 0)));
        let sums: Vec<_> = batches.iter().map(declare_sum).collect();
        builder.run_for(range, 1, unroll, |k| {
            let load = |side, element| operands.load(side, element, builder.boolean(true));
            for &(batch, sum) in &sums {
                let [left, right] = [load(0, [batch, row, k]), load(1, [batch, k, column])];
                sum.set(left.multiply_add(right, sum.get()));
            }
        });
        sums.iter().for_each(|&(batch, sum)| store(split, [batch, row, column], sum.get()));
    });
}

/// The groups of a depthwise convolution share their index arithmetic, so a thread of
/// [`Algorithm::Direct`] takes several, if enough adjacent threads remain for coalesced loads.
fn count_batches_per_thread(GemmShape { batches, is_convolution, .. }: GemmShape) -> usize {
    if is_convolution && batches.is_multiple_of(32) { 4 } else { 1 }
}

/// Declares a thread's sums for this many rows and columns, in row-major order.
fn declare_sums<'b>(
    &GemmBlock { builder, plan, .. }: &GemmBlock<'_, 'b>,
    [rows, columns]: [usize; 2],
) -> Vec<Variable<'b>> {
    let zero = builder.integer(plan.dtype, 0);
    (0..rows * columns).map(|_| builder.variable(zero)).collect()
}

fn accumulate_outer_product<'b>(sums: &[Variable<'b>], [left, right]: [Vec<Value<'b>>; 2]) {
    for (index, sum) in sums.iter().enumerate() {
        sum.set(left[index / right.len()].multiply_add(right[index % right.len()], sum.get()));
    }
}

fn write_small(tile: &BlockTile<'_, '_>) {
    let (builder, sums) = (tile.block.builder, declare_sums(tile.block, [THREAD_TILE; 2]));
    let thread = builder.thread();
    let (group, lines) =
        (thread / SMALL_TILE, [thread / THREAD_TILE % THREAD_TILE, thread % THREAD_TILE]);
    builder.run_for(builder.index(0)..tile.k_extent, TILE_K, 8, |first| {
        let load = |side: usize, nth: usize| {
            tile.load(side, lines[side] + nth * THREAD_TILE, first + group)
        };
        accumulate_outer_product(
            &sums,
            [0, 1].map(|side| (0..THREAD_TILE).map(|nth| load(side, nth)).collect()),
        );
    });
    // The padding avoids bank conflicts between the two groups of a subgroup.
    let pitch = BLOCK_SIZE + SMALL_TILE;
    let [parts] = builder.shared_arrays(tile.block.plan.dtype, [TILE_K * pitch]);
    let first = group * pitch + lines[0] * SMALL_TILE + lines[1];
    for (index, sum) in sums.iter().enumerate() {
        let offset = THREAD_TILE * (index / THREAD_TILE * SMALL_TILE + index % THREAD_TILE);
        builder.store(parts, first + offset, &[sum.get()]);
    }
    builder.barrier();
    let parts: Vec<_> =
        (0..TILE_K).map(|group| builder.load(parts, thread + group * pitch)).collect();
    tile.store(thread / SMALL_TILE, thread % SMALL_TILE, combine_pairwise(ReduceOp::Sum, &parts));
}

/// One k-tile of an operand in shared memory, and this thread's part of the next one in registers.
struct Panel<'b> {
    shared: Array,
    pitch: usize,
    /// The line, the k and the value of each prefetched element.
    prefetched: Vec<(Value<'b>, Value<'b>, Variable<'b>)>,
}

fn write_tiled(tile: &BlockTile<'_, '_>, size: [usize; 2]) {
    let GemmBlock { builder, plan, .. } = *tile.block;
    let is_wide = size[0] * size[1] > LARGE_TILE_ELEMENTS;
    let thread_size = size.map(|len| if is_wide { len / BLOCK_SIZE.isqrt() } else { THREAD_TILE });
    // A thread's squares are far apart, so that adjacent threads read adjacent vectors.
    let locate_line = |side: usize, index: usize| {
        index / THREAD_TILE * (size[side] / thread_size[side] * THREAD_TILE) + index % THREAD_TILE
    };
    let (thread, sums) = (builder.thread(), declare_sums(tile.block, thread_size));
    let pitches = size.map(|len| len + THREAD_TILE);
    let arrays = builder.shared_arrays(plan.dtype, pitches.map(|pitch| TILE_K * pitch));
    let panels = [0, 1].map(|side| {
        // Adjacent threads load adjacent elements.
        let prefetch = |first: usize| {
            let index = thread + first;
            let (line, k) = match plan.shape.is_k_contiguous[side] {
                true => (index / TILE_K, thread % TILE_K),
                false => (thread % size[side], index / size[side]),
            };
            (line, k, builder.variable(tile.load(side, line, k)))
        };
        let prefetched = (0..size[side] * TILE_K).step_by(BLOCK_SIZE).map(prefetch).collect();
        Panel { shared: arrays[side], pitch: pitches[side], prefetched }
    });
    let threads_per_row = size[1] / thread_size[1];
    let lines =
        [thread / threads_per_row, thread % threads_per_row].map(|index| index * THREAD_TILE);
    builder.run_for(builder.index(0)..tile.k_extent, TILE_K, 1, |first| {
        for Panel { shared, pitch, prefetched } in &panels {
            prefetched.iter().for_each(|&(line, k, value)| {
                builder.store(*shared, k * *pitch + line, &[value.get()])
            });
        }
        builder.barrier();
        let next = first + TILE_K;
        builder.run_if(next.less(tile.k_extent), || {
            for (side, panel) in panels.iter().enumerate() {
                panel
                    .prefetched
                    .iter()
                    .for_each(|&(line, k, value)| value.set(tile.load(side, line, next + k)));
            }
        });
        builder.run_for(builder.index(0)..builder.index(TILE_K), 1, TILE_K, |k| {
            let load = |side: usize| {
                let Panel { shared, pitch, .. } = panels[side];
                let load_square = |index| {
                    let first = k * pitch + lines[side] + locate_line(side, index);
                    builder.load_vector(shared, first, THREAD_TILE, builder.boolean(true))
                };
                (0..thread_size[side]).step_by(THREAD_TILE).flat_map(load_square).collect()
            };
            accumulate_outer_product(&sums, [0, 1].map(load));
        });
        builder.barrier();
    });
    for (index, sum) in sums.iter().enumerate() {
        let [row, column] = [index / thread_size[1], index % thread_size[1]];
        tile.store(lines[0] + locate_line(0, row), lines[1] + locate_line(1, column), sum.get());
    }
}
