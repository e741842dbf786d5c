//! The GEMM microkernel, used by matmul, convolution and attention.
//!
//! The lhs is never packed. Its elements are broadcast one at a time, so it may have any layout:
//! transposed, or the taps of a convolution window. Bounds are checked once per matmul, and the
//! tiles then use raw pointers.

#![expect(unsafe_code, reason = "bounds checks are too slow for the innermost loop")]

use super::{GemmOutput, Panels, panel_width};
use crate::prepared::{Bias, split_range_into_chunks};
use crate::simd::{FloatFma, IsaToken, MultiplyAccumulate, Vector};
use crate::strided_view::Matrix;

/// With four vectors per row (two on AVX2), six rows of accumulators nearly fill the register file.
pub(super) const TILE_ROWS: usize = 6;

/// The k-offsets of each lhs row: from each of `starts`, `len` elements with stride `step`.
#[derive(Clone, Copy)]
pub(crate) struct KOffsets<'a> {
    pub(crate) starts: &'a [usize],
    pub(crate) len: usize,
    pub(crate) step: isize,
}

/// Multiplies `left` by the top-left part of `right` that the shape of `target` requires.
#[inline(always)]
pub(crate) fn multiply_panels<V: Vector>(
    isa: IsaToken<V>,
    left: Matrix<'_, V::Elem>,
    right: &Panels<'_, V>,
    target: GemmOutput<'_, V::Elem>,
) {
    multiply_panels_with_accumulator(isa, FloatFma, left, right, target);
}

/// Multiplies as [`multiply_panels`] does, with `accumulator` defining the multiply-add.
#[inline(never)]
pub(super) fn multiply_panels_with_accumulator<V: Vector>(
    isa: IsaToken<V>,
    accumulator: impl MultiplyAccumulate<V>,
    left: Matrix<'_, V::Elem>,
    right: &Panels<'_, V>,
    target: GemmOutput<'_, V::Elem>,
) {
    let (&[rows, depth], &[row_stride, step]) = (left.shape(), left.strides());
    let row_starts =
        (0..rows as isize).map(|row| left.base_ptr().wrapping_offset(row * row_stride));
    let k_offsets = KOffsets { starts: &[0], len: depth, step };
    // SAFETY: `k_offsets` from each row start covers exactly one row of `left`.
    unsafe { multiply_rows(isa, accumulator, row_starts, k_offsets, right, target) }
}

/// Multiplies as [`multiply_panels_with_accumulator`] does, with an implicit lhs: row `i` is `pixels`
/// at `k_offsets` from the `i`th of `window_offsets`.
#[inline]
pub(crate) fn multiply_windows<V: Vector>(
    isa: IsaToken<V>,
    accumulator: impl MultiplyAccumulate<V>,
    pixels: &[V::Elem],
    window_offsets: impl Iterator<Item = usize>,
    k_offsets: KOffsets<'_>,
    right: &Panels<'_, V>,
    target: GemmOutput<'_, V::Elem>,
) {
    let step = usize::try_from(k_offsets.step).expect("`k_offsets.step` must not be negative");
    let offset_limit = match k_offsets.starts.iter().max() {
        Some(start) if k_offsets.len > 0 => pixels
            .len()
            .saturating_sub(start.saturating_add(step.saturating_mul(k_offsets.len - 1))),
        _ => usize::MAX,
    };
    let row_starts = window_offsets.map(|window_offset| {
        assert!(
            window_offset < offset_limit,
            "each of `window_offsets` must keep its window within `pixels`"
        );
        pixels.as_ptr().wrapping_add(window_offset).cast_mut()
    });
    // SAFETY: `offset_limit` keeps every k-offset of every window within `pixels`.
    unsafe { multiply_rows(isa, accumulator, row_starts, k_offsets, right, target) }
}

/// # Safety
/// Every element at `k_offsets` from each of `row_starts` must be readable.
#[inline]
unsafe fn multiply_rows<V: Vector, T: MultiplyAccumulate<V>>(
    isa: IsaToken<V>,
    accumulator: T,
    mut row_starts: impl Iterator<Item = *mut V::Elem>,
    k_offsets: KOffsets<'_>,
    right: &Panels<'_, V>,
    target: GemmOutput<'_, V::Elem>,
) {
    let (&[rows, cols], depth) =
        (target.out.shape(), k_offsets.starts.len().saturating_mul(k_offsets.len));
    if rows == 0 || cols == 0 {
        return;
    }
    // Checking the first and last panels suffices: all panels have the same depth.
    let (width, last) = (panel_width::<V>(), (cols - 1) / panel_width::<V>());
    let last_cols = (cols - last * width).next_multiple_of(V::LANES);
    let last_panel = RawMatrix::from_matrix(right.panel(last), [depth, last_cols]);
    let first_panel =
        RawMatrix::from_matrix(right.panel(0), [depth, if last > 0 { width } else { last_cols }]);
    let out = RawMatrix::from_matrix(target.out.as_view(), [rows, cols]);
    let bias = match target.bias {
        Bias::None => None,
        Bias::Output => Some(out),
        Bias::Tensor(bias) => Some(RawMatrix::from_matrix(bias, [rows, cols])),
    };
    let left = [std::ptr::null_mut(); TILE_ROWS];
    let mut tile =
        Tile { isa, accumulator, left, k_offsets, right: out, out, bias, relu: target.relu, cols };
    let mut row = 0;

    while row < rows {
        // Two medium tiles are faster than a full tile and a very short one.
        let height = match rows - row {
            remaining @ ..=TILE_ROWS => remaining,
            remaining @ ..10 => remaining.div_ceil(2),
            _ => TILE_ROWS,
        };
        tile.left[..height].fill_with(|| {
            row_starts.next().expect("`row_starts` must cover every row of `target`")
        });
        for (index, panel) in split_range_into_chunks(0..cols, width).enumerate() {
            let vectors = panel.len().div_ceil(V::LANES);
            let first = first_panel.ptr.wrapping_offset(index as isize * right.panel_stride());
            tile.right =
                if index == last { last_panel } else { RawMatrix { ptr: first, ..first_panel } };
            (tile.out, tile.cols) = (out.offset_by(row, panel.start), panel.len());
            tile.bias = bias.map(|bias| bias.offset_by(row, panel.start));
            // SAFETY: the tile is within the checked matrices, and `target` is borrowed
            // exclusively.
            unsafe { Tile::<V, T>::MICROKERNELS[height - 1][vectors - 1](&tile) };
        }
        row += height;
    }
}

/// A pointer to a bounds-checked matrix with contiguous rows.
#[derive(Clone, Copy)]
struct RawMatrix<T> {
    ptr: *mut T,
    row_stride: isize,
}

impl<T> RawMatrix<T> {
    #[inline(always)]
    fn from_matrix(matrix: Matrix<'_, T>, [rows, cols]: [usize; 2]) -> Self {
        assert!(matrix.has_contiguous_rows(), "`matrix` must have column stride 1");
        Self { row_stride: matrix.strides()[0], ptr: matrix.submatrix(0..rows, 0..cols).base_ptr() }
    }

    #[inline(always)]
    fn offset_by(&self, row: usize, col: usize) -> Self {
        let first = self.ptr.wrapping_offset(row as isize * self.row_stride + col as isize);
        Self { ptr: first, row_stride: self.row_stride }
    }
}

struct Tile<'a, V: Vector, T> {
    isa: IsaToken<V>,
    accumulator: T,
    left: [*mut V::Elem; TILE_ROWS],
    k_offsets: KOffsets<'a>,
    right: RawMatrix<V::Elem>,
    out: RawMatrix<V::Elem>,
    bias: Option<RawMatrix<V::Elem>>,
    relu: bool,
    cols: usize,
}

type Microkernel<V, T> = unsafe fn(&Tile<'_, V, T>);

impl<V: Vector, T: MultiplyAccumulate<V>> Tile<'_, V, T> {
    /// Indexed by row count minus 1, then by vector count minus 1.
    const MICROKERNELS: [[Microkernel<V, T>; 4]; TILE_ROWS] = [
        select_microkernels_by_width::<V, T, 1>(),
        select_microkernels_by_width::<V, T, 2>(),
        select_microkernels_by_width::<V, T, 3>(),
        select_microkernels_by_width::<V, T, 4>(),
        select_microkernels_by_width::<V, T, 5>(),
        select_microkernels_by_width::<V, T, 6>(),
    ];
}

const fn select_microkernels_by_width<V: Vector, T: MultiplyAccumulate<V>, const ROWS: usize>()
-> [Microkernel<V, T>; 4] {
    let [one, two]: [Microkernel<V, T>; 2] =
        [run_microkernel::<V, T, ROWS, 1>, run_microkernel::<V, T, ROWS, 2>];
    match V::TILE_VECTORS {
        4 => [one, two, run_microkernel::<V, T, ROWS, 3>, run_microkernel::<V, T, ROWS, 4>],
        _ => [one, two, two, two],
    }
}

unsafe fn run_microkernel<
    V: Vector,
    T: MultiplyAccumulate<V>,
    const ROWS: usize,
    const VECTORS: usize,
>(
    tile: &Tile<'_, V, T>,
) {
    tile.accumulator.with_target_features(
        tile.isa,
        #[inline(always)]
        // SAFETY: the caller guarantees that the pointers in `tile` are valid for its size.
        || unsafe { store_tile(tile, accumulate_tile::<V, T, ROWS, VECTORS>(tile)) },
    );
}

#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant indices keep the sums in registers")]
unsafe fn accumulate_tile<
    V: Vector,
    T: MultiplyAccumulate<V>,
    const ROWS: usize,
    const VECTORS: usize,
>(
    tile: &Tile<'_, V, T>,
) -> [[V; VECTORS]; ROWS] {
    let (left, KOffsets { starts, len, step }) = (tile.left, tile.k_offsets);
    let RawMatrix { ptr: mut right, row_stride: right_step } = tile.right;
    let zero = tile.isa.splat_f64(0.0);
    let mut sums = [[zero; VECTORS]; ROWS];
    for &start in starts {
        let mut offset = start as isize;
        for _ in 0..len {
            let mut right_vectors = [zero; VECTORS];
            for vector in 0..VECTORS {
                // SAFETY: the panel has a row for each k-offset.
                right_vectors[vector] = unsafe { V::load(right.add(vector * V::LANES)) };
            }
            for row in 0..ROWS {
                // SAFETY: each k-offset is within each lhs row.
                let left_value = tile.isa.splat(unsafe { *left[row].offset(offset) });
                for vector in 0..VECTORS {
                    sums[row][vector] = tile.accumulator.multiply_accumulate(
                        sums[row][vector],
                        left_value,
                        right_vectors[vector],
                    );
                }
            }
            offset += step;
            right = right.wrapping_offset(right_step);
        }
    }
    sums
}

#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant indices keep the sums in registers")]
unsafe fn store_tile<
    V: Vector,
    T: MultiplyAccumulate<V>,
    const ROWS: usize,
    const VECTORS: usize,
>(
    tile: &Tile<'_, V, T>,
    mut sums: [[V; VECTORS]; ROWS],
) {
    let Tile { out, bias, relu, .. } = *tile;
    let last_lanes = tile.cols - (VECTORS - 1) * V::LANES;
    // SAFETY: the output has `ROWS` rows of `cols` elements, and the last vector is masked to them.
    unsafe {
        if let Some(bias) = bias {
            for row in 0..ROWS {
                for vector in 0..VECTORS {
                    let from = bias.offset_by(row, vector * V::LANES).ptr;
                    let bias_vector = if vector + 1 < VECTORS {
                        V::load(from)
                    } else {
                        V::load_partial(from, last_lanes)
                    };
                    sums[row][vector] = sums[row][vector] + bias_vector;
                }
            }
        }
        // `max` propagates a NaN in its second operand.
        let lower_bound = tile.isa.splat_f64(if relu { 0.0 } else { f64::NEG_INFINITY });
        for row in 0..ROWS {
            for vector in 0..VECTORS {
                let value = lower_bound.max(sums[row][vector]);
                let to = out.offset_by(row, vector * V::LANES).ptr;
                if vector + 1 < VECTORS || last_lanes == V::LANES {
                    value.store(to);
                } else {
                    value.store_partial(to, last_lanes);
                }
            }
        }
    }
}
