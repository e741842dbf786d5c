//! Reduction of the partial results of split-K tasks.

use super::GemmOutput;
use crate::prepared::split_range_into_chunks;
use crate::simd::{IsaToken, Vector};
use crate::strided_view::StridedView;

/// Sums the matrices of `partials` into `target`, in index order.
#[inline(never)]
pub(crate) fn sum_partial_matrices<V: Vector>(
    isa: IsaToken<V>,
    partials: StridedView<'_, V::Elem, 3>,
    mut target: GemmOutput<'_, V::Elem>,
) {
    isa.with_target_features(
        #[inline(always)]
        move || {
            let &[parts, rows, cols] = partials.shape();
            for row in 0..rows {
                for lanes in split_range_into_chunks(0..cols, V::LANES) {
                    let (col, lanes) = (lanes.start, lanes.len());
                    let mut sum = partials.load_partial_lanes(isa, [0, row, col], lanes);
                    for part in 1..parts {
                        sum = sum + partials.load_partial_lanes(isa, [part, row, col], lanes);
                    }
                    target.store_vector(isa, [row, col], lanes, sum);
                }
            }
        },
    );
}
