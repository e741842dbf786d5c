//! Matmul of a few rows with float weights, as in batched decoding.
//!
//! Reading the weights takes about as long as the arithmetic. So they are never packed: a tile
//! upcasts them as it goes, and prefetches those of the next tile.

use std::array::from_fn;
use std::hint::black_box;

use crate::prepared::split_range_into_chunks;
use crate::simd::{IsaToken, StorageFloat, Vector, prefetch, upcast_slice};
use crate::strided_view::{Matrix, MatrixMut};

/// The contraction dimension must be a multiple of this.
pub(super) const DEPTH_BLOCK: usize = 32;
/// The rows of `x` that [`multiply_by_outer_products`] holds in vector lanes.
pub(super) const LANE_ROWS: usize = 16;
/// With [`LANE_ROWS`], it gives 12 accumulators on AVX2, which nearly fill the register file.
const OUTER_TILE_COLUMNS: usize = 6;
/// The rows and columns of a tile of dot products, which also has 12 accumulators.
const DOT_TILE_ROWS: usize = 4;
const DOT_TILE_COLUMNS: usize = 3;
const CACHE_LINE_BYTES: usize = 64;

/// Upcast weights. The alignment keeps each store within one cache line.
#[repr(align(64))]
struct UpcastBlock([[f32; DEPTH_BLOCK]; OUTER_TILE_COLUMNS]);

/// Computes `out = x weightsᵀ`, with vectors along the contraction dimension.
pub(super) fn multiply_by_dot_tiles<V: Vector<Elem = f32>, T: StorageFloat>(
    isa: IsaToken<V>,
    x: Matrix<'_, f32>,
    weights: Matrix<'_, T>,
    mut out: MatrixMut<'_, f32>,
) {
    let (&[row_count, depth], column_count) = (x.shape(), weights.shape()[0]);
    isa.with_target_features(
        #[inline(always)]
        move || {
            for columns in split_range_into_chunks(0..column_count, DOT_TILE_COLUMNS) {
                let tile = get_rows::<T, DOT_TILE_COLUMNS>(weights, columns.start, depth);
                let next_tile = tile[0].as_ptr().wrapping_add(2 * DOT_TILE_COLUMNS * depth);
                for rows in split_range_into_chunks(0..row_count, DOT_TILE_ROWS) {
                    let inputs = get_rows::<f32, DOT_TILE_ROWS>(x, rows.start, depth);
                    let mut sums = [isa.splat(0.0); DOT_TILE_ROWS * DOT_TILE_COLUMNS];
                    for index in 0..depth / V::LANES {
                        let lanes = index * V::LANES..(index + 1) * V::LANES;
                        prefetch(next_tile.wrapping_add(lanes.start * DOT_TILE_COLUMNS).cast());
                        let mut vectors = [isa.splat(0.0); DOT_TILE_COLUMNS];
                        for (vector, row) in vectors.iter_mut().zip(&tile) {
                            *vector = T::load_vector(isa, &row[lanes.clone()]);
                        }
                        for (sums, input) in
                            sums.as_chunks_mut::<DOT_TILE_COLUMNS>().0.iter_mut().zip(&inputs)
                        {
                            let input = isa.load(&input[lanes.clone()]);
                            for (sum, vector) in sums.iter_mut().zip(&vectors) {
                                *sum = vector.mul_add(input, *sum);
                            }
                        }
                    }
                    let totals = sum_lanes(isa, sums);
                    for (row, totals) in rows.zip(totals.as_chunks::<DOT_TILE_COLUMNS>().0) {
                        for (column, &total) in columns.clone().zip(totals) {
                            out.set([row, column], total);
                        }
                    }
                }
            }
        },
    );
}

/// Copies `x` to `[rows / LANE_ROWS, depth, LANE_ROWS]`.
pub(super) fn transpose_into_lanes<V: Vector<Elem = f32>>(
    isa: IsaToken<V>,
    x: Matrix<'_, f32>,
    transposed: &mut [f32],
) {
    let &[row_count, depth] = x.shape();
    isa.with_target_features(
        #[inline(always)]
        move || {
            for first_row in (0..row_count.next_multiple_of(LANE_ROWS)).step_by(V::LANES) {
                let rows = get_rows::<f32, LANE_ROWS>(x, first_row, depth);
                let start = first_row / LANE_ROWS * depth * LANE_ROWS + first_row % LANE_ROWS;
                for offset in (0..depth).step_by(V::LANES) {
                    let mut square = [isa.splat(0.0); 16];
                    for (vector, row) in square[..V::LANES].iter_mut().zip(&rows) {
                        *vector = isa.load(&row[offset..]);
                    }
                    V::transpose(&mut square);
                    for (index, &vector) in square[..V::LANES].iter().enumerate() {
                        isa.store(&mut transposed[start + (offset + index) * LANE_ROWS..], vector);
                    }
                }
            }
        },
    );
}

/// Computes `out = x weightsᵀ` from the result of [`transpose_into_lanes`], by broadcasting each
/// weight. It needs half the loads of `x` that dot products need, and no horizontal sums.
pub(super) fn multiply_by_outer_products<V: Vector<Elem = f32>, T: StorageFloat>(
    isa: IsaToken<V>,
    transposed: &[f32],
    weights: Matrix<'_, T>,
    mut out: MatrixMut<'_, f32>,
) {
    let (&[column_count, depth], row_count) = (weights.shape(), out.shape()[0]);
    isa.with_target_features(
        #[inline(always)]
        move || {
            for columns in split_range_into_chunks(0..column_count, OUTER_TILE_COLUMNS) {
                let tile = get_rows(weights, columns.start, depth);
                for rows in split_range_into_chunks(0..row_count, LANE_ROWS) {
                    let inputs = &transposed[rows.start * depth..][..LANE_ROWS * depth];
                    let totals = accumulate_outer_products(isa, inputs, tile);
                    for (lane, row) in rows.enumerate() {
                        for (column, totals) in columns.clone().zip(&totals) {
                            out.set([row, column], totals[lane]);
                        }
                    }
                }
            }
        },
    );
}

#[inline(always)]
fn accumulate_outer_products<V: Vector<Elem = f32>, T: StorageFloat>(
    isa: IsaToken<V>,
    inputs: &[f32],
    tile: [&[T]; OUTER_TILE_COLUMNS],
) -> [[f32; LANE_ROWS]; OUTER_TILE_COLUMNS] {
    const { assert!(V::LANES >= 4) };
    let vector_count = LANE_ROWS / V::LANES;
    let mut sums = [[isa.splat(0.0); LANE_ROWS / 4]; OUTER_TILE_COLUMNS];
    let mut block = UpcastBlock([[0.0; DEPTH_BLOCK]; OUTER_TILE_COLUMNS]);
    let mut next_line =
        tile[0].as_ptr().wrapping_add(OUTER_TILE_COLUMNS * tile[0].len()).cast::<u8>();
    let input_blocks = inputs.as_chunks::<LANE_ROWS>().0.as_chunks::<DEPTH_BLOCK>().0;
    for (index, inputs) in input_blocks.iter().enumerate() {
        for (row, upcast) in tile.iter().zip(&mut block.0) {
            upcast_slice(isa, &row[index * DEPTH_BLOCK..][..DEPTH_BLOCK], upcast);
            for _ in 0..DEPTH_BLOCK * size_of::<T>() / CACHE_LINE_BYTES {
                prefetch(next_line);
                next_line = next_line.wrapping_add(CACHE_LINE_BYTES);
            }
        }
        // A broadcast from memory needs no vector unit, unlike the shuffle that would replace it.
        let block = black_box(&block.0);
        for (offset, input) in inputs.iter().enumerate() {
            for (sums, weights) in sums.iter_mut().zip(block) {
                let weight = isa.splat(weights[offset]);
                for (vector, sum) in sums[..vector_count].iter_mut().enumerate() {
                    *sum = weight.mul_add(isa.load(&input[vector * V::LANES..]), *sum);
                }
            }
        }
    }
    let mut totals = [[0.0; LANE_ROWS]; OUTER_TILE_COLUMNS];
    for (totals, sums) in totals.iter_mut().zip(&sums) {
        for (vector, &sum) in sums[..vector_count].iter().enumerate() {
            isa.store(&mut totals[vector * V::LANES..], sum);
        }
    }
    totals
}

/// Returns the horizontal sum of each of up to 16 `vectors`.
#[inline(always)]
fn sum_lanes<V: Vector<Elem = f32>, const N: usize>(
    isa: IsaToken<V>,
    vectors: [V; N],
) -> [f32; 16] {
    let mut totals = [0.0; 16];
    for (group, totals) in vectors.chunks(V::LANES).zip(totals.chunks_exact_mut(V::LANES)) {
        let mut square = [isa.splat(0.0); 16];
        square[..group.len()].copy_from_slice(group);
        isa.store(totals, V::horizontal_sums(square));
    }
    totals
}

/// Returns `N` rows of `len` elements from `first`. Out-of-range rows repeat the last row.
#[inline(always)]
fn get_rows<T, const N: usize>(matrix: Matrix<'_, T>, first: usize, len: usize) -> [&[T]; N] {
    from_fn(
        #[inline(always)]
        |index| &matrix.row((first + index).min(matrix.shape()[0] - 1))[..len],
    )
}
