//! The pipeline stages of one operand of the tensor-core GEMM, in shared memory.

use super::algorithms::TILE_K;
use super::block_tile::BlockTile;
use super::tensor_core_tiling::{K_PER_THREAD, LINE_GROUPS, THREADS_PER_LINE, TensorCoreTiling};
use crate::backend::gpu::ir::{Array, Value};
use crate::backend::gpu::kernels::BLOCK_SIZE;

/// Each stage holds a k-tile, in the operand's memory order. A point is a line and a k.
pub(super) struct SharedPanel<'a, 'b> {
    tile: &'a BlockTile<'a, 'b>,
    tiling: TensorCoreTiling,
    side: usize,
    array: Array,
    /// The lines and the ks of a stage.
    size: [usize; 2],
    /// The contiguous one of those axes.
    inner: usize,
    /// The point and the offset in a stage of each vector that the thread copies, and whether it does.
    copies: Vec<([Value<'b>; 2], Value<'b>, Value<'b>)>,
    /// The offset in a stage of each vector that the thread multiplies.
    fragment_offsets: Vec<Value<'b>>,
}

impl<'a, 'b> SharedPanel<'a, 'b> {
    /// Computes the offsets that all iterations share. The thread's fragment starts at `first`.
    pub(super) fn new(
        tile: &'a BlockTile<'a, 'b>,
        tiling: TensorCoreTiling,
        side: usize,
        array: Array,
        first: [Value<'b>; 2],
    ) -> Self {
        let (builder, plan) = (tile.block.builder, tile.block.plan);
        let size = [tiling.get_tile_size()[side], tiling.count_k_per_stage()];
        let inner = usize::from(plan.shape.is_k_contiguous[side]);
        let (outer, width) = (1 - inner, plan.vector_widths[side]);
        let advance = |mut point: [Value<'b>; 2], count: usize| {
            point[outer] = point[outer] + count;
            point
        };
        // The swizzle moves the threads that load together to different banks. It must be equal at
        // the points that are `period` apart, whose offsets then share a register.
        let compute_offset = |point, count: usize, period: usize| {
            let [line, k] = advance(point, count % period);
            let offset = match inner {
                1 => (line * size[1] + k) ^ (line / tiling.lines[side] % 2 * TILE_K),
                _ => (k * size[0] + line) ^ (k / K_PER_THREAD % THREADS_PER_LINE * LINE_GROUPS),
            };
            offset + count / period * period * size[inner]
        };

        let mut start = [builder.thread() * width / size[inner]; 2];
        start[inner] = builder.thread() * width % size[inner];
        let step = BLOCK_SIZE * width / size[inner];
        let has_copy =
            if step > size[outer] { start[outer].less(size[outer]) } else { builder.boolean(true) };
        let copies = (0..size[outer])
            .step_by(step)
            .map(|count| (advance(start, count), compute_offset(start, count, TILE_K), has_copy));
        let vectors = 0..[tiling.lines[side], K_PER_THREAD][outer];
        let fragment_offsets = vectors.map(|count| compute_offset(first, count, 2)).collect();
        Self { tile, tiling, side, array, size, inner, copies: copies.collect(), fragment_offsets }
    }

    /// Returns the offset of the stage whose k-tile starts at `first_k`.
    fn locate_stage(&self, first_k: Value<'b>) -> Value<'b> {
        first_k / self.size[1] % self.tiling.count_stages() * (self.size[0] * self.size[1])
    }

    pub(super) fn start_copy(&self, first_k: Value<'b>) {
        let (builder, stage) = (first_k.builder, self.locate_stage(first_k));
        let has_whole_tiles =
            self.tile.k_extent.as_integer().is_some_and(|extent| extent % self.size[1] as i64 == 0);
        for &([line, k], offset, has_copy) in &self.copies {
            let k = first_k + k;
            let has_k =
                if has_whole_tiles { builder.boolean(true) } else { k.less(self.tile.k_extent) };
            builder.run_if(has_copy, || {
                self.tile.copy_to_shared(self.side, [line, k], (self.array, stage + offset), has_k);
            });
        }
    }

    /// Loads [`K_PER_THREAD`] values for each of the thread's lines.
    pub(super) fn load_fragment(&self, first_k: Value<'b>) -> Vec<Value<'b>> {
        let (builder, stage) = (first_k.builder, self.locate_stage(first_k));
        let size = [self.tiling.lines[self.side], K_PER_THREAD];
        let load_vector = |&offset| {
            builder.load_vector(self.array, stage + offset, size[self.inner], builder.boolean(true))
        };
        let vectors: Vec<_> = self.fragment_offsets.iter().map(load_vector).collect();
        let points = (0..size[0]).flat_map(|line| (0..size[1]).map(move |k| [line, k]));
        points.map(|point| vectors[point[1 - self.inner]][point[self.inner]]).collect()
    }
}
