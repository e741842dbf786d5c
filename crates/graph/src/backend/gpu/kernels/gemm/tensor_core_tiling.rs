//! The tilings of the tensor-core GEMM, and the cost model that selects one.

use super::algorithms::TILE_K;
use super::operands::GemmShape;
use crate::backend::gpu::kernels::{BLOCK_SIZE, MULTIPROCESSOR_COUNT};

/// The threads of a subgroup form this many groups, each of which loads some lines (rows of the left
/// operand, or columns of the right one). The threads of a group split the k of those.
pub(super) const LINE_GROUPS: usize = 8;
pub(super) const THREADS_PER_LINE: usize = 4;
pub(super) const K_PER_THREAD: usize = TILE_K / THREADS_PER_LINE;
const SUBGROUP_COUNT: usize = BLOCK_SIZE / (LINE_GROUPS * THREADS_PER_LINE);
/// The f32 values that fit in a block's static shared memory.
const SHARED_LEN: usize = 12 << 10;
/// More stages hide no more latency.
const MAX_STAGES: usize = 4;

/// The blocks whose registers fit in a multiprocessor.
const RESIDENT_BLOCKS: usize = 2;
/// Times are in cycles. This is the issue time of a block's iteration, for each pair of lines of a thread.
const CYCLES_PER_LINE_PAIR: usize = 36;
const CYCLES_PER_ITERATION: usize = 72;
/// The time from a barrier to the first product.
const BARRIER_LATENCY: usize = 200;
const LOAD_LATENCY: usize = 700;
/// What one multiprocessor reads from the L2 cache in a cycle.
const ELEMENTS_PER_CYCLE: usize = 8;
const BLOCK_OVERHEAD: usize = 1500;
const SPLIT_K_OVERHEAD: usize = 3500;
/// With symbolic dimensions, a GEMM with this many outputs gets large tiles.
const MIN_OUTPUTS_FOR_LARGE_TILES: usize = 1 << 19;

/// How a block divides its tile.
#[derive(Clone, Copy)]
pub(super) struct TensorCoreTiling {
    /// The rows and the columns that a thread loads: 2 or 4.
    pub(super) lines: [usize; 2],
    /// The number of subgroups along the rows and the columns. The others split k.
    pub(super) subgroups: [usize; 2],
}

impl TensorCoreTiling {
    /// Returns the fastest tiling and number of split-K parts.
    pub(super) fn select_for_static_sizes(shape: GemmShape) -> (Self, usize) {
        let lines = [[4, 4], [4, 2], [2, 4], [2, 2]];
        let subgroups = (0..4).flat_map(|m| (0..4 - m).map(move |n| [1 << m, 1 << n]));
        let tilings = subgroups.flat_map(|subgroups| lines.map(|lines| Self { lines, subgroups }));
        let candidates = tilings.filter(|tiling| tiling.count_stages() > 1).flat_map(|tiling| {
            let fill = |slots: usize| {
                (slots / tiling.count_blocks(shape)).clamp(1, shape.k.div_ceil(TILE_K))
            };
            [1, fill(MULTIPROCESSOR_COUNT), fill(RESIDENT_BLOCKS * MULTIPROCESSOR_COUNT)]
                .map(|splits| (tiling, splits))
        });
        let best = candidates.min_by_key(|&(tiling, splits)| tiling.estimate_cycles(shape, splits));
        best.expect("there is a candidate")
    }

    /// Returns one of two tilings, so that few sizes need a new kernel.
    pub(super) fn select_for_symbolic_sizes(shape: GemmShape) -> Self {
        let is_large = shape.batches * shape.rows * shape.columns >= MIN_OUTPUTS_FOR_LARGE_TILES;
        let (lines, subgroups) = if is_large { ([4, 4], [2, 2]) } else { ([2, 2], [2, 2]) };
        Self { lines, subgroups }
    }

    pub(super) fn get_tile_size(self) -> [usize; 2] {
        [0, 1].map(|side| LINE_GROUPS * self.lines[side] * self.subgroups[side])
    }

    pub(super) fn count_k_parts(self) -> usize {
        SUBGROUP_COUNT / (self.subgroups[0] * self.subgroups[1])
    }

    pub(super) fn count_k_per_stage(self) -> usize {
        TILE_K * self.count_k_parts()
    }

    fn count_stage_elements(self) -> usize {
        self.get_tile_size().iter().sum::<usize>() * self.count_k_per_stage()
    }

    /// Returns the depth of the pipeline: the number of k-tiles that shared memory holds.
    pub(super) fn count_stages(self) -> usize {
        (SHARED_LEN / self.count_stage_elements()).min(MAX_STAGES)
    }

    /// Returns whether it takes so few registers that it can share a launch.
    pub(super) fn is_small(self) -> bool {
        self.lines == [2, 2]
    }

    pub(super) fn count_blocks(self, GemmShape { batches, rows, columns, .. }: GemmShape) -> usize {
        let [tile_m, tile_n] = self.get_tile_size();
        batches * rows.div_ceil(tile_m) * columns.div_ceil(tile_n)
    }

    /// Returns the larger of the times that the throughput and the latency of the blocks allow.
    fn estimate_cycles(self, shape: GemmShape, splits: usize) -> usize {
        let issue = CYCLES_PER_LINE_PAIR * self.lines[0] * self.lines[1] + CYCLES_PER_ITERATION;
        let busy = issue.max(self.count_stage_elements() / ELEMENTS_PER_CYCLE);
        let latency = (busy + BARRIER_LATENCY).max(LOAD_LATENCY / (self.count_stages() - 1));
        let iteration_count = shape.k.div_ceil(splits).div_ceil(self.count_k_per_stage());
        let store = self.get_tile_size().iter().product::<usize>() / ELEMENTS_PER_CYCLE;
        let estimate = |concurrent_blocks: usize, iteration: usize, overhead: usize| {
            let wave_count = (self.count_blocks(shape) * splits).div_ceil(concurrent_blocks);
            wave_count.saturating_mul(iteration_count.saturating_mul(iteration) + store + overhead)
        };
        let by_latency = estimate(RESIDENT_BLOCKS * MULTIPROCESSOR_COUNT, latency, BLOCK_OVERHEAD);
        let by_throughput = estimate(MULTIPROCESSOR_COUNT, busy, 0).saturating_add(BLOCK_OVERHEAD);
        by_latency.max(by_throughput).saturating_add(usize::from(splits > 1) * SPLIT_K_OVERHEAD)
    }
}
