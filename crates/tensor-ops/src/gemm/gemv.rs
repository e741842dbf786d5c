//! Matmuls with very few rows or columns, as dot products: packing would dominate their cost.

use std::array::from_fn;
use std::ops::Range;

use super::GemmOutput;
use crate::prepared::{for_each_vector, split_range_into_chunks};
use crate::simd::{IsaToken, Real, StorageFloat, Vector};
use crate::strided_view::{Matrix, StridedView};

/// Number of dot products that share each load of the other operand.
const INTERLEAVED_ROWS: usize = 4;
/// Elements per blocked partial sum, which bounds rounding error.
const SUM_BLOCK_LEN: usize = 1024;
/// Elements summed before the total is accumulated in `f64`.
const F64_FLUSH_LEN: usize = 32 * SUM_BLOCK_LEN;

/// Multiplies `left`, with contiguous rows, by `right`, with contiguous columns.
pub(super) fn multiply_by_dot_products<V: Vector>(
    isa: IsaToken<V>,
    left: Matrix<'_, V::Elem>,
    right: Matrix<'_, V::Elem>,
    target: GemmOutput<'_, V::Elem>,
) {
    // The contraction runs along the rows of both, and `large` is read only once.
    let (small, large, mut target) = if left.shape()[0] > right.shape()[1] {
        (right.transposed(), left, target.transposed())
    } else {
        (left, right.transposed(), target)
    };
    isa.with_target_features(
        #[inline(always)]
        move || {
            let (&[rows, depth], cols) = (small.shape(), large.shape()[0]);
            // Asserting here lets the compiler remove both checks from every load.
            assert!(small.has_contiguous_rows() && large.has_contiguous_rows());
            let large = large.slice_axis(1, 0..depth);
            for group in split_range_into_chunks(0..cols, INTERLEAVED_ROWS) {
                // Out-of-range columns repeat the last column.
                let columns = from_fn(|i| (group.start + i).min(cols - 1));
                for row in 0..rows {
                    let mut totals = [0.0; INTERLEAVED_ROWS];
                    for k_range in split_range_into_chunks(0..depth, F64_FLUSH_LEN) {
                        let sums = compute_dot_products(
                            isa,
                            small.index_axis(0, row),
                            (large, columns),
                            k_range,
                        );
                        for (total, sum) in totals.iter_mut().zip(sums) {
                            *total += sum.to_array()[0].cast_to_f64();
                        }
                    }
                    for (col, total) in group.clone().zip(totals) {
                        target.store_element([row, col], V::Elem::cast_from_f64(total));
                    }
                }
            }
        },
    );
}

/// Returns the dot products over `k_range` of `row` with the rows `columns` of `large`.
#[inline(always)]
fn compute_dot_products<V: Vector>(
    isa: IsaToken<V>,
    row: StridedView<'_, V::Elem, 1>,
    (large, columns): (Matrix<'_, V::Elem>, [usize; INTERLEAVED_ROWS]),
    k_range: Range<usize>,
) -> [V; INTERLEAVED_ROWS] {
    let zeros = [isa.splat_f64(0.0); INTERLEAVED_ROWS];
    let mut totals = zeros;
    for block in split_range_into_chunks(k_range, SUM_BLOCK_LEN) {
        let (row, large) = (row.slice_axis(0, block.clone()), large.slice_axis(1, block));
        let mut sums = zeros;
        for_each_vector::<V>(
            row.shape()[0],
            #[inline(always)]
            |offset, lanes| {
                let x = row.load_partial_lanes(isa, [offset], lanes);
                for (sum, column) in sums.iter_mut().zip(columns) {
                    *sum = x.mul_add(large.load_partial_lanes(isa, [column, offset], lanes), *sum);
                }
            },
        );
        for (total, sum) in totals.iter_mut().zip(sums) {
            *total = *total + sum;
        }
    }
    for total in &mut totals {
        *total = total.reduce_lanes(
            #[inline(always)]
            |a, b| a + b,
        );
    }
    totals
}

/// Returns the dot products of `x` with up to `V::LANES` `rows`, one per lane.
#[inline(always)]
pub(crate) fn dot_rows_into_lanes<V: Vector, T: StorageFloat>(
    isa: IsaToken<V>,
    x: &[V::Elem],
    rows: Matrix<'_, T>,
) -> V {
    let (mut sums, interleaved) = ([isa.splat_f64(0.0); 16], INTERLEAVED_ROWS.min(V::LANES));
    for first in (0..V::LANES).step_by(interleaved) {
        let (mut group_sums, mut lanes) =
            ([isa.splat_f64(0.0); INTERLEAVED_ROWS], [&[][..]; INTERLEAVED_ROWS]);
        for (lane, row) in lanes[..interleaved].iter_mut().enumerate() {
            // Out-of-range lanes repeat the last row.
            *row = &rows.row((first + lane).min(rows.shape()[0] - 1))[..x.len()];
        }
        for_each_vector::<V>(
            x.len(),
            #[inline(always)]
            |offset, count| {
                let x_vector = isa.load_partial(&x[offset..offset + count]);
                for (sum, row) in group_sums[..interleaved].iter_mut().zip(&lanes) {
                    *sum = T::load_partial_vector(isa, &row[offset..offset + count])
                        .mul_add(x_vector, *sum);
                }
            },
        );
        sums[first..first + interleaved].copy_from_slice(&group_sums[..interleaved]);
    }
    V::horizontal_sums(sums)
}
