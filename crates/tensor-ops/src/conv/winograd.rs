//! Winograd convolution F(2 x 2, 3 x 3): 16 multiplications per output tile instead of 36.
//!
//! Filters and 4 x 4 input tiles are each transformed to 16 points. One matmul per point sums over
//! the channels, and an output transform converts the 16 sums to the outputs. The transforms
//! subtract adjacent pixels, which turns an infinity into NaN. So an output that is not finite is
//! recomputed by direct convolution.

use std::ops::Range;

use super::Window;
use super::staging::Staging;
use crate::gemm::{GemmOutput, Panels, panel_width};
use crate::prepared::{for_each_vector, split_range_into_chunks};
use crate::simd::{IsaToken, Vector};
use crate::strided_view::{Matrix, MatrixMut, StridedView, StridedViewMut};
use crate::threads::split_off_scratch;

pub(super) const TRANSFORM_POINTS: usize = 16;
/// Packed filters have a matrix per transform point, followed by a matrix per tap.
pub(super) const FILTER_MATRICES: usize = TRANSFORM_POINTS + 9;
/// With fewer channels the transforms cost more than they save; with fewer tiles, the larger
/// filters do.
const MIN_CHANNELS: usize = 16;
const MIN_TILES: usize = 32;

/// Returns the staging for Winograd tiles, if that is supported and faster than `direct`.
pub(super) fn plan_winograd_staging(direct: &Staging, outputs: usize) -> Option<Staging> {
    let Window { size, stride, dilation, .. } = direct.window;
    let tiles = direct.outputs.map(|len| len.div_ceil(2));
    let is_profitable = size == [3; 2]
        && [stride, dilation, direct.input_dilation] == [[1; 2]; 3]
        && direct.channels.min(outputs) >= MIN_CHANNELS
        && !direct.outputs.contains(&1)
        && direct.image[0] * tiles[0] * tiles[1] >= MIN_TILES;
    let window = Window { size: [4; 2], stride: [2; 2], ..direct.window };
    is_profitable.then(|| Staging { window, outputs: tiles, ..direct.clone() })
}

/// Applies `map` to the rows of a square tile, and then to its columns.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant indices keep the square in registers")]
fn transform_rows_then_columns<V: Vector, const N: usize, const M: usize>(
    mut element: impl FnMut(usize, usize) -> V,
    map: impl Fn([V; N]) -> [V; M],
    mut result: impl FnMut(usize, usize, V),
) {
    let placeholder = element(0, 0);
    let mut columns = [[placeholder; N]; M];
    for row in 0..N {
        let mut line = [placeholder; N];
        for col in 0..N {
            line[col] = element(row, col);
        }
        let line = map(line);
        for col in 0..M {
            columns[col][row] = line[col];
        }
    }
    for col in 0..M {
        let line = map(columns[col]);
        for row in 0..M {
            result(row, col, line[row]);
        }
    }
}

/// Runs [`transform_rows_then_columns`] for each vector in `len` elements, binding its start and its lane count.
macro_rules! transform_tiles {
    (($col:ident, $lanes:pat_param) in $len:expr; |$i:ident, $j:ident| $element:expr; |$line:pat_param| $map:expr; |$value:ident| $result:expr) => {
        for_each_vector::<V>(
            $len,
            #[inline(always)]
            |$col, $lanes| {
                transform_rows_then_columns(
                    #[inline(always)]
                    |$i, $j| $element,
                    #[inline(always)]
                    |$line| $map,
                    #[inline(always)]
                    |$i, $j, $value: V| $result,
                );
            },
        )
    };
}

/// Returns the elements that [`allocate_planes`] uses. An extra vector per plane avoids cache-set
/// conflicts.
pub(super) fn compute_planes_scratch_len<V: Vector>([rows, cols]: [usize; 2]) -> usize {
    TRANSFORM_POINTS * (rows * cols.next_multiple_of(V::LANES) + V::LANES)
}

/// Allocates a matrix per transform point from `scratch`, with rows padded to whole vectors.
pub(super) fn allocate_planes<'a, V: Vector>(
    scratch: &mut &'a mut [V::Elem],
    size @ [rows, cols]: [usize; 2],
) -> StridedViewMut<'a, V::Elem, 3> {
    let len = compute_planes_scratch_len::<V>(size);
    let planes = StridedViewMut::from(split_off_scratch(scratch, len))
        .unflatten(0, [TRANSFORM_POINTS, len / TRANSFORM_POINTS]);
    planes.unflatten(1, [rows, cols.next_multiple_of(V::LANES)])
}

/// A range of a row block's tiles, in row-major order.
pub(super) struct TileRange {
    range: Range<usize>,
    tiles_per_row: usize,
    /// The output height and width of the row block. The last tiles may extend past them.
    outputs: [usize; 2],
}

impl TileRange {
    /// Splits the tiles in `rows` of `staging` into ranges of at most `max_tiles`.
    pub(super) fn split_row_block(
        staging: &Staging,
        rows: &Range<usize>,
        [_, _, height, width]: [usize; 4],
        max_tiles: usize,
    ) -> impl Iterator<Item = Self> {
        let (tiles_per_row, count) = (staging.outputs[1], rows.len() * staging.outputs[1]);
        let outputs = [height.min(2 * rows.end) - 2 * rows.start, width];
        split_range_into_chunks(0..count, count.div_ceil(count.div_ceil(max_tiles)))
            .map(move |range| Self { range, tiles_per_row, outputs })
    }

    pub(super) fn len(&self) -> usize {
        self.range.len()
    }

    #[inline(always)]
    fn enumerate_coordinates(&self) -> impl Iterator<Item = (usize, [usize; 2])> {
        self.range
            .clone()
            .map(|tile| [tile / self.tiles_per_row, tile % self.tiles_per_row])
            .enumerate()
    }

    /// Returns the index in the row block of a tile's pixel `[i, j]`, or `None` if out of bounds.
    #[inline(always)]
    fn pixel_index(&self, [row, col]: [usize; 2], [i, j]: [usize; 2]) -> Option<usize> {
        let (y, x) = (2 * row + i, 2 * col + j);
        (y < self.outputs[0] && x < self.outputs[1]).then_some(y * self.outputs[1] + x)
    }
}

/// Transforms the last nine `rows`, one per tap, to one row per transform point.
pub(super) fn transform_filters<V: Vector>(isa: IsaToken<V>, rows: MatrixMut<'_, V::Elem>) {
    isa.with_target_features(
        #[inline(always)]
        move || {
            let (mut rows, half) = (rows.slice_axis(0, 0..FILTER_MATRICES), isa.splat_f64(0.5));
            for col in (0..rows.shape()[1]).step_by(V::LANES) {
                let mut taps = [half; 9];
                for (tap, vector) in taps.iter_mut().enumerate() {
                    *vector = rows.load(isa, [TRANSFORM_POINTS + tap, col]);
                }
                transform_rows_then_columns(
                    #[inline(always)]
                    |i, j| taps[3 * i + j],
                    #[inline(always)]
                    |[a, b, c]| [a, (a + c + b) * half, (a + c - b) * half, c],
                    #[inline(always)]
                    |i, j, value| rows.store([4 * i + j, col], value),
                );
            }
        },
    );
}

/// Applies the adjoint of [`transform_filters`]: from a plane per point to a matrix per tap.
pub(super) fn transform_filters_adjoint<V: Vector>(
    isa: IsaToken<V>,
    from: StridedView<'_, V::Elem, 3>,
    to: StridedViewMut<'_, V::Elem, 3>,
) {
    isa.with_target_features(
        #[inline(always)]
        move || {
            let (from, mut to) = (from.slice_axis(0, 0..TRANSFORM_POINTS), to.slice_axis(0, 0..9));
            let (&[_, rows, cols], half) = (to.shape(), isa.splat_f64(0.5));
            for row in 0..rows {
                transform_tiles!((col, lanes) in cols;
                    |i, j| from.load_partial_lanes(isa, [4 * i + j, row, col], lanes);
                    |[a, b, c, d]| [a + (b + c) * half, (b - c) * half, d + (b + c) * half];
                    |value| to.store_partial_lanes([3 * i + j, row, col], lanes, value));
            }
        },
    );
}

/// Transforms each tile of `row_block` to one row in each plane of `to`.
pub(super) fn transform_inputs<V: Vector>(
    isa: IsaToken<V>,
    row_block: StridedView<'_, V::Elem, 3>,
    tiles: &TileRange,
    to: StridedViewMut<'_, V::Elem, 3>,
) {
    isa.with_target_features(
        #[inline(always)]
        move || {
            let mut to = to.slice_axis(0, 0..TRANSFORM_POINTS);
            for (row, [y, x]) in tiles.enumerate_coordinates() {
                let square =
                    row_block.slice_axis(0, 2 * y..2 * y + 4).slice_axis(1, 2 * x..2 * x + 4);
                transform_tiles!((col, lanes) in row_block.shape()[2];
                    |i, j| square.load_partial_lanes(isa, [i, j, col], lanes);
                    |[a, b, c, d]| [a - c, b + c, c - b, b - d];
                    |value| to.store([4 * i + j, row, col], value));
            }
        },
    );
}

/// The operands of a row block before their transforms.
pub(super) struct DirectOperands<'a, V: Vector> {
    /// Indexed by row, column and channel.
    pub(super) row_block: StridedView<'a, V::Elem, 3>,
    /// A matrix per tap, with a row per input channel.
    pub(super) taps: [Panels<'a, V>; 9],
}

impl<V: Vector> DirectOperands<'_, V> {
    /// Recomputes the non-finite lanes of a tile's `pixels`, for the output channels from `col`.
    /// Finite lanes are kept, so that results do not depend on how threads partition the tiles.
    #[cold]
    #[inline(never)]
    fn recompute_non_finite_lanes(
        &self,
        isa: IsaToken<V>,
        [y, x]: [usize; 2],
        col: usize,
        pixels: [V; 4],
    ) -> [V; 4] {
        isa.with_target_features(
            #[inline(always)]
            move || {
                let (zero, mut pixels) = (isa.splat_f64(0.0), pixels);
                let mut sums = [zero; 4];
                for (tap, filters) in self.taps.iter().enumerate() {
                    let panel = filters.panel(col / panel_width::<V>());
                    let (top, left) = (2 * y + tap / 3, 2 * x + tap % 3);
                    for channel in 0..self.row_block.shape()[2] {
                        let weights = panel.load(isa, [channel, col % panel_width::<V>()]);
                        for (pixel, sum) in sums.iter_mut().enumerate() {
                            let index = [top + pixel / 2, left + pixel % 2, channel];
                            *sum = isa.splat(self.row_block.get(index)).mul_add(weights, *sum);
                        }
                    }
                }
                for (pixel, sum) in pixels.iter_mut().zip(sums) {
                    *pixel = V::select((*pixel * zero).eq(zero), *pixel, sum);
                }
                pixels
            },
        )
    }
}

/// Transforms each tile's sums to its pixels in `target`, which has a row per output pixel.
pub(super) fn transform_outputs<V: Vector>(
    isa: IsaToken<V>,
    from: StridedView<'_, V::Elem, 3>,
    tiles: &TileRange,
    direct: &DirectOperands<'_, V>,
    mut target: GemmOutput<'_, V::Elem>,
) {
    isa.with_target_features(
        #[inline(always)]
        move || {
            let (from, zero) = (from.slice_axis(0, 0..TRANSFORM_POINTS), isa.splat_f64(0.0));
            for (row, tile) in tiles.enumerate_coordinates() {
                for_each_vector::<V>(
                    target.out.shape()[1],
                    #[inline(always)]
                    |col, lanes| {
                        let mut pixels = [zero; 4];
                        transform_rows_then_columns(
                            #[inline(always)]
                            |i, j| from.load_partial_lanes(isa, [4 * i + j, row, col], lanes),
                            #[inline(always)]
                            |[a, b, c, d]| [a + b + c, b - c - d],
                            #[inline(always)]
                            |i, j, value| pixels[2 * i + j] = value,
                        );
                        let [a, b, c, d] = pixels;
                        if V::any((((a + b) + (c + d)) * zero).ne(zero)) {
                            pixels = direct.recompute_non_finite_lanes(isa, tile, col, pixels);
                        }
                        for (index, value) in pixels.into_iter().enumerate() {
                            if let Some(pixel) = tiles.pixel_index(tile, [index / 2, index % 2]) {
                                target.store_vector(isa, [pixel, col], lanes, value);
                            }
                        }
                    },
                );
            }
        },
    );
}

/// Applies the adjoint of [`transform_outputs`].
pub(super) fn transform_outputs_adjoint<V: Vector>(
    isa: IsaToken<V>,
    from: Matrix<'_, V::Elem>,
    tiles: &TileRange,
    to: StridedViewMut<'_, V::Elem, 3>,
) {
    isa.with_target_features(
        #[inline(always)]
        move || {
            let mut to = to.slice_axis(0, 0..TRANSFORM_POINTS);
            for (row, tile) in tiles.enumerate_coordinates() {
                transform_tiles!((col, lanes) in from.shape()[1];
                    |i, j| match tiles.pixel_index(tile, [i, j]) {
                        Some(pixel) => from.load_partial_lanes(isa, [pixel, col], lanes),
                        None => isa.splat_f64(0.0),
                    };
                    |[a, b]| [a, a + b, a - b, -b];
                    |value| to.store([4 * i + j, row, col], value));
            }
        },
    );
}
