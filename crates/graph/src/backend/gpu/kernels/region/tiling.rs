//! Chooses how the points of a stage are assigned to threads.

use tensor_ops::kernel::{Access, AxisSet, Region};

use super::count_preceding_passes;
use super::stages::Partition;
use crate::backend::gpu::ir::KernelOptions;
use crate::backend::gpu::kernels::BLOCK_SIZE;
use crate::backend::gpu::kernels::group::{
    COALESCED_THREADS, GroupLayout, LOADS_PER_LANE, SHORT_REDUCTION_LEN, VECTORS_PER_LINE,
};

/// With fewer points, more threads are faster than wider loads.
const MIN_VECTORIZED_POINTS: usize = 1 << 15;
/// More elements per thread would take too many registers.
const MAX_VECTOR_WIDTH: usize = 8;
/// The side of the tile that a thread transposes in registers.
const TRANSPOSED_WIDTH: usize = 4;
/// The threads of a subgroup cover this many tiles along the two axes of a transposition, so each
/// access takes whole 32-byte sectors.
const TRANSPOSED_SUBGROUP: [usize; 2] = [8, 4];

/// One factor of a tile index: `extent` positions that are `stride` elements apart along `axis`.
#[derive(Clone, Copy)]
pub(super) struct Digit {
    pub(super) axis: usize,
    pub(super) extent: usize,
    pub(super) stride: usize,
}

/// A partition of some axes into tiles, each for one thread.
pub(super) struct TileGrid {
    /// From most to least significant.
    pub(super) digits: Vec<Digit>,
    /// The axes that a tile spans, each with its width.
    pub(super) widths: Vec<(usize, usize)>,
    /// The axes that the digits overshoot, each with its size.
    pub(super) padded: Vec<(usize, usize)>,
}

impl TileGrid {
    fn new(region: &Region, axes: AxisSet, widths: &[(usize, usize)]) -> Self {
        let widths: Vec<_> =
            widths.iter().copied().filter(|&(axis, _)| axes.contains(axis)).collect();
        let create_digit = |axis| {
            let stride = widths.iter().find(|tiled| tiled.0 == axis).map_or(1, |tiled| tiled.1);
            Digit { axis, extent: region.dims[axis] / stride, stride }
        };
        Self { digits: axes.iter().map(create_digit).collect(), widths, padded: Vec::new() }
    }

    /// Makes `count` consecutive tiles advance along `axis`, before any other digit does.
    fn split_off_digit(&mut self, axis: usize, count: usize) {
        let digit = self.digits.iter_mut().find(|digit| digit.axis == axis);
        let digit = digit.expect("the grid has a digit for each of its axes");
        let Digit { extent, stride, .. } = *digit;
        *digit = Digit { axis, extent: extent.div_ceil(count), stride: stride * count };
        self.digits.push(Digit { axis, extent: count, stride });
        self.padded.push((axis, extent * stride));
    }

    pub(super) fn count_tiles(&self) -> usize {
        self.digits.iter().fold(1, |count, digit| count.saturating_mul(digit.extent))
    }

    pub(super) fn count_tile_elements(&self) -> usize {
        self.widths.iter().map(|&(_, width)| width).product()
    }
}

pub(super) struct Tiling {
    pub(super) outer: TileGrid,
    pub(super) inner: TileGrid,
    pub(super) inner_axes: AxisSet,
    pub(super) group: GroupLayout,
    /// The inner tiles that a lane has in registers at once.
    pub(super) unroll: usize,
}

impl Tiling {
    /// Tiles the `outer` axes of `region`, and the `inner` ones that it reduces. The axes must be in
    /// memory order.
    pub(super) fn new(
        options: KernelOptions,
        region: &Region,
        [outer, inner]: [AxisSet; 2],
        partition: Partition,
    ) -> Self {
        let axes = outer | inner;
        let is_large =
            !options.has_static_sizes || region.point_count(axes) >= MIN_VECTORIZED_POINTS;
        let fit_width = |axis: usize, width: usize| {
            (axis, if is_large && region.dims[axis].is_multiple_of(width) { width } else { 1 })
        };
        let has_column_sums = matches!(partition, Partition::RowGroups(_));
        let last = if has_column_sums { inner } else { axes }.iter().last();
        let transposed = last
            .filter(|_| inner.is_empty())
            .and_then(|last| find_transposed_axis(region, last))
            .filter(|&axis| outer.contains(axis));
        let widths: Vec<_> = match (last, transposed) {
            (Some(last), Some(other)) => {
                [other, last].map(|axis| fit_width(axis, TRANSPOSED_WIDTH)).into()
            }
            _ => last
                .iter()
                .map(|&last| fit_width(last, choose_vector_width(options, region, last)))
                .collect(),
        };
        let [mut outer_grid, inner_grid] =
            [outer, inner].map(|axes| TileGrid::new(region, axes, &widths));
        if let Some((last, other)) = last.zip(transposed) {
            outer_grid.split_off_digit(other, TRANSPOSED_SUBGROUP[1]);
            outer_grid.split_off_digit(last, TRANSPOSED_SUBGROUP[0]);
        }

        let (points, len) = (outer_grid.count_tiles(), inner_grid.count_tiles());
        let mut group = if last.is_some_and(|last| inner.contains(last)) {
            GroupLayout::for_rows(options, len)
        } else {
            let is_vectorized = outer_grid.count_tile_elements() > 1;
            let min_spacing = if is_vectorized { VECTORS_PER_LINE } else { COALESCED_THREADS };
            GroupLayout::for_columns(options, [points, len], min_spacing)
        };
        // Later passes read a long row again. Larger blocks leave fewer rows in flight, which then
        // stay in the L2 cache.
        let rereads_rows = count_preceding_passes(region).iter().any(|&count| count > 1);
        if rereads_rows && group.spacing == 1 && len > group.block_size * LOADS_PER_LANE {
            let lanes = len.div_ceil(LOADS_PER_LANE).next_power_of_two();
            group = GroupLayout::from_adjacent_lanes(lanes.min(options.max_block_size));
        }
        if has_column_sums {
            group = GroupLayout::from_adjacent_lanes(len.next_power_of_two().min(BLOCK_SIZE));
        }
        let unroll = match len.div_ceil(group.lanes) {
            loads if has_column_sums => loads,
            loads if options.has_static_sizes => loads.min(LOADS_PER_LANE),
            _ if group.spacing == 1 && len <= SHORT_REDUCTION_LEN => 1,
            _ => LOADS_PER_LANE,
        };
        Self { outer: outer_grid, inner: inner_grid, inner_axes: inner, group, unroll }
    }
}

/// Returns the width at which the narrowest dtype that is contiguous along `axis` fills a vector.
fn choose_vector_width(options: KernelOptions, region: &Region, axis: usize) -> usize {
    let contiguous = region.accesses.iter().filter(|access| access.element.strides[axis] == 1);
    let widths = contiguous.map(|access| options.vector_bytes / access.dtype.size());
    widths.max().unwrap_or(1).clamp(1, MAX_VECTOR_WIDTH)
}

/// Returns the contiguous axis of a full-size operand that is strided along `last`, if both axes are
/// long enough to tile.
fn find_transposed_axis(region: &Region, last: usize) -> Option<usize> {
    let is_long = |axis: usize| region.dims[axis] >= TRANSPOSED_WIDTH * TRANSPOSED_SUBGROUP[0];
    let find_contiguous_axis = |access: &Access| {
        let strides = &access.element.strides;
        let is_transposed = access.axes() == region.all_axes() && strides[last].abs() > 1;
        strides
            .iter()
            .position(|&stride| stride == 1)
            .filter(|&axis| is_transposed && is_long(axis))
    };
    region.accesses.iter().find_map(find_contiguous_axis).filter(|_| is_long(last))
}
