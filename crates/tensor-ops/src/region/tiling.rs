//! Choosing the vector axis, the tile extents and the task partition. These depend on neither the
//! data nor the thread count, so results are deterministic.

use super::builder::PerAxis;
use super::passes::SMALL_TENSOR_RATIO;
use super::step::StepKind;
use super::{AxisSet, Region};
use crate::op::ReduceOp;
use crate::simd::VECTOR_BYTES;

/// Small enough that the tiles of adjacent steps fit in the L1 cache together.
pub(super) const TILE_BYTES: usize = 8192;
/// Small enough that a tile of a transposed tensor still uses whole cache lines.
const TRANSPOSED_COLUMNS: usize = 64;
/// Limits the length of sequential sums down a tile's column.
const MAX_TILE_ROWS: usize = 64;
/// Limits the length of sequential sums across tiles.
const MAX_SUMMED_TILES: usize = 256;
/// A tile spans a whole reduced or contiguous axis up to this size.
const MAX_SHORT_AXIS_LEN: usize = 8;
/// Shorter row segments are slow to fetch.
const MIN_SCATTER_ROW_BYTES: usize = 512;
/// Simple scalar operations that amortize dispatch to another thread.
const MIN_WORK_PER_TASK: usize = 1 << 16;
const MAX_TASKS: usize = 256;

#[derive(Clone, Debug)]
pub(super) struct Tiling {
    /// The vectorized axis. A region without axes gets one of size 1.
    pub(super) vector_axis: usize,
    pub(super) dims: PerAxis<usize>,
    /// The tile size along each axis.
    pub(super) extents: PerAxis<usize>,
    /// The axes with more than one tile.
    pub(super) tiled_axes: AxisSet,
    /// The tiled axes, from the innermost loop to the outermost.
    pub(super) loop_order: PerAxis<usize>,
    /// The number of task partitions along each axis.
    pub(super) parts: PerAxis<usize>,
}

impl Tiling {
    pub(super) fn new(region: &Region) -> Self {
        let step_axes = region.compute_step_axes();
        let vector_axis = match region.dims.len() {
            0 | 1 => 0,
            count => (0..count)
                .rev()
                .min_by_key(|&axis| estimate_vectorization_cost(region, &step_axes, axis))
                .unwrap_or(0),
        };
        let dims = if region.dims.is_empty() { PerAxis::from([1]) } else { region.dims.clone() };
        let ones = || dims.iter().map(|_| 1).collect();
        let mut tiling = Self {
            vector_axis,
            extents: ones(),
            parts: ones(),
            tiled_axes: AxisSet::EMPTY,
            loop_order: PerAxis::new(),
            dims,
        };
        if !region.dims.is_empty() {
            tiling.choose_tile_extents(region, &step_axes);
        }
        tiling.tiled_axes =
            (0..tiling.dims.len()).filter(|&axis| tiling.tile_count(axis) > 1).collect();
        if !tiling.tiled_axes.is_empty() {
            tiling.choose_loop_order(region);
            tiling.choose_task_partition(region, &step_axes);
        }
        tiling
    }

    pub(super) fn tile_count(&self, axis: usize) -> usize {
        self.dims[axis].div_ceil(self.extents[axis])
    }

    pub(super) fn task_count(&self) -> usize {
        self.parts.iter().product()
    }

    fn choose_tile_extents(&mut self, region: &Region, step_axes: &[AxisSet]) {
        let (vector_axis, size) = (self.vector_axis, region.dtype.size());
        let (capacity, lanes) = (TILE_BYTES / size, VECTOR_BYTES / size);
        let mut untiled =
            region.find_intermediate_reductions().fold(AxisSet::EMPTY, |all, (_, axes)| all | axes);
        let short =
            region.reductions().filter(|&(_, axes)| region.point_count(axes) <= MAX_SHORT_AXIS_LEN);
        let reduced = short.fold(AxisSet::EMPTY, |all, (_, axes)| all | axes);
        // If a tensor is strided along the vector axis, a tile must also span its contiguous axis.
        let strided =
            region.accesses.iter().filter(|access| access.element.strides[vector_axis].abs() > 1);
        let contiguous: AxisSet = strided
            .filter_map(|access| access.element.strides.iter().position(|stride| stride.abs() == 1))
            .collect();
        for axis in
            (reduced | contiguous).iter().filter(|&axis| self.dims[axis] <= MAX_SHORT_AXIS_LEN)
        {
            if region.point_count(untiled | AxisSet::from_axis(axis)) * 2 * lanes <= capacity {
                untiled = untiled | AxisSet::from_axis(axis);
            }
        }
        untiled.iter().for_each(|axis| self.extents[axis] = self.dims[axis]);

        let mut rows = region.point_count(untiled - AxisSet::from_axis(vector_axis));
        if !untiled.contains(vector_axis) {
            let max_extent = if (contiguous - untiled).is_empty() {
                capacity / rows
            } else {
                TRANSPOSED_COLUMNS.min(capacity / rows)
            };
            let (len, max_extent) = (self.dims[vector_axis], max_extent.max(4 * lanes));
            // Tiles are nearly equal in length, and a row slightly over the limit is not split.
            let tiles =
                if len <= max_extent + max_extent / 2 { 1 } else { len.div_ceil(max_extent) };
            // If the rows of a scatter collide, tasks can partition only its columns.
            let partitions_columns = (region.all_axes() - find_scatter_collision_axes(region))
                == AxisSet::from_axis(vector_axis)
                && region.dims.len() > 1;
            let tiles = if partitions_columns {
                tiles.max(len * size / MIN_SCATTER_ROW_BYTES)
            } else {
                tiles
            };
            // A long body on a single tile has enough work for more than one thread.
            let tiles = match (tiles, region.dims.len()) {
                (1, 1) => {
                    compute_target_task_count(region, step_axes).min(len / (capacity / 4)).max(1)
                }
                _ => tiles,
            };
            self.extents[vector_axis] = len.div_ceil(tiles).next_multiple_of(lanes).min(len);
        }
        let pitch = self.extents[vector_axis].next_multiple_of(lanes);
        let inner_first = (0..self.dims.len()).rev().filter(|&axis| !contiguous.contains(axis));
        for axis in contiguous
            .iter()
            .chain(inner_first)
            .filter(|&axis| axis != vector_axis && !untiled.contains(axis))
        {
            let max_extent = (capacity / pitch / rows).clamp(1, MAX_TILE_ROWS);
            self.extents[axis] = self.dims[axis].div_ceil(self.dims[axis].div_ceil(max_extent));
            rows *= self.extents[axis];
        }
    }

    /// Orders the loops as in memory. If all tensors are small, the vector axis goes outermost, so
    /// that values loaded along it are reused.
    fn choose_loop_order(&mut self, region: &Region) {
        self.loop_order =
            (0..self.dims.len()).rev().filter(|&axis| self.tiled_axes.contains(axis)).collect();
        let small = region.point_count(region.all_axes()) / SMALL_TENSOR_RATIO;
        if region.accesses.iter().all(|access| region.point_count(access.axes()) <= small) {
            self.loop_order.sort_by_key(|&axis| axis == self.vector_axis);
        }
    }

    fn choose_task_partition(&mut self, region: &Region, step_axes: &[AxisSet]) {
        let mut target_tasks = compute_target_task_count(region, step_axes);
        let colliding = find_scatter_collision_axes(region);
        for axis in (self.tiled_axes - colliding).iter() {
            // Each partition of a reduced axis has its own partial results, which must stay small.
            let limits =
                region.reductions().filter(|(_, axes)| axes.contains(axis)).map(|(step, axes)| {
                    let copies: usize = axes.iter().map(|axis| self.parts[axis]).product();
                    region.point_count(region.all_axes() - step_axes[step])
                        / SMALL_TENSOR_RATIO
                        / copies
                });
            self.parts[axis] =
                limits.fold(target_tasks.min(self.tile_count(axis)), usize::min).max(1);
            target_tasks = target_tasks.div_ceil(self.parts[axis]);
        }
        for (step, axes) in region.reductions() {
            let is_sum = matches!(region.steps[step].kind, StepKind::Reduce(ReduceOp::Sum, _));
            for axis in (axes - colliding).iter().filter(|_| is_sum) {
                let tiles_per_task: usize = axes
                    .iter()
                    .map(|axis| self.tile_count(axis).div_ceil(self.parts[axis]))
                    .product();
                self.parts[axis] = (self.parts[axis] * tiles_per_task.div_ceil(MAX_SUMMED_TILES))
                    .min(self.tile_count(axis));
            }
        }
    }
}

/// Returns the number of tasks, a power of two, that the work of `region` amortizes.
fn compute_target_task_count(region: &Region, step_axes: &[AxisSet]) -> usize {
    let work_of = |step: usize| {
        region
            .point_count(region.get_iteration_axes(step, step_axes))
            .saturating_mul(region.steps[step].kind.relative_cost())
    };
    let work = (0..step_axes.len()).map(work_of).fold(0, usize::saturating_add);
    1 << (work / (MIN_WORK_PER_TASK * 4 / region.dtype.size())).clamp(1, MAX_TASKS).ilog2()
}

/// Returns the axes along which the updates of a scatter may collide.
fn find_scatter_collision_axes(region: &Region) -> AxisSet {
    region.steps.iter().fold(AxisSet::EMPTY, |all, step| match step.kind {
        StepKind::Scatter { colliding, .. } => all | colliding,
        _ => all,
    })
}

/// Estimates the cost of `region` when vectorized along `axis`, in units of one vector addition.
fn estimate_vectorization_cost(region: &Region, step_axes: &[AxisSet], axis: usize) -> usize {
    /// The costs of starting a row, of a partial tail vector, and of reducing a vector's lanes.
    const ROW_COST: usize = 1;
    const TAIL_COST: usize = 2;
    const LANE_REDUCE_COST: usize = 8;
    let (len, lanes) = (region.dims[axis], VECTOR_BYTES / 2 / region.dtype.size());
    let vectors = len.div_ceil(lanes);
    let row_overhead = ROW_COST + if len.is_multiple_of(lanes) { 0 } else { TAIL_COST };
    let cost_of = |(index, step): (usize, &super::step::RegionStep)| {
        let (domain, cost) =
            (region.get_iteration_axes(index, step_axes), step.kind.relative_cost());
        let row = match (step.kind, step.kind.access().map(|access| &region.accesses[access])) {
            _ if !domain.contains(axis) => cost + ROW_COST,
            (StepKind::Reduce(_, axes), _) if axes.contains(axis) => {
                vectors + row_overhead + LANE_REDUCE_COST
            }
            (_, Some(access))
                if access
                    .lookup
                    .as_ref()
                    .is_some_and(|lookup| lookup.element.strides[axis] != 0) =>
            {
                2 * len + LANE_REDUCE_COST
            }
            (_, Some(access)) if access.element.strides[axis] != 1 => len / 2 + LANE_REDUCE_COST,
            (_, Some(access)) if !access.is_affine() || access.dtype != region.dtype => {
                vectors + LANE_REDUCE_COST
            }
            (_, Some(_)) => 0,
            _ => vectors * cost + row_overhead,
        };
        region.point_count(domain - AxisSet::from_axis(axis)).saturating_mul(row)
    };
    region.steps.iter().enumerate().map(cost_of).fold(0, usize::saturating_add)
}
