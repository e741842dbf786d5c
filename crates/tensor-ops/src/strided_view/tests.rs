//! Tests of view indexing, and of the bounds checks that make views sound.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::{AxisSplit, StridedView, StridedViewMut, parallel_for_each_partition};
use crate::simd::{IsaToken, Real};

type Portable = <f32 as Real>::Portable;

fn arange_vec(len: usize) -> Vec<f32> {
    (0..len).map(|i| i as f32).collect()
}

#[test]
fn view_transforms_index_expected_elements() {
    let elements = arange_vec(60);
    let view = StridedView::from(&elements[..]).unflatten(0, [3, 20]).unflatten(1, [4, 5]);
    assert_eq!(view.get([2, 1, 3]), 48.0);
    assert_eq!(view.permuted([2, 0, 1]).get([3, 2, 1]), 48.0);
    assert_eq!(view.slice_axis(1, 1..3).index_axis(0, 2).row(1), [50.0, 51.0, 52.0, 53.0, 54.0]);
    assert_eq!(view.slice_with_step(2, 1, 2, 3).get([1, 0, 1]), 24.0);
    assert_eq!(view.flatten(0).get([9, 3]), 48.0);
    assert_eq!(view.slice_axis(2, 3..4).flatten(1).get([2, 1]), 48.0);
    assert_eq!(view.as_batched().batch_item::<1>(9).get([3]), 48.0);
}

#[test]
fn out_of_bounds_access_panics() {
    type InvalidAccess = fn(StridedViewMut<'_, f32, 2>, IsaToken<Portable>);
    let invalid_accesses: [InvalidAccess; 16] = [
        |view, _| _ = view.get([4, 0]),
        |mut view, _| view.set([0, 5], 1.0),
        |view, isa| _ = view.load(isa, [0, 2]),
        |view, isa| _ = view.load_partial_lanes(isa, [0, usize::MAX], 2),
        |view, isa| _ = view.transposed().load(isa, [0, 0]),
        |mut view, isa| view.store([0, 2], isa.splat_f64(1.0)),
        |mut view, isa| view.store_partial_lanes([0, 4], 2, isa.splat_f64(1.0)),
        |view, _| _ = view.slice_axis(0, 2..5),
        |view, _| _ = view.index_axis(1, 5),
        |view, _| _ = view.slice_with_step(1, 1, 3, 2),
        |view, _| _ = view.slice_with_step(1, 0, 2, 0),
        |view, _| _ = view.permuted([1, 1]),
        |view, _| _ = view.flatten(0),
        |view, _| _ = view.unflatten(0, [usize::MAX / 2 + 2, 2]),
        |mut view, _| _ = view.as_batched_mut().batch_item::<1>(4),
        |mut view, _| {
            let mut other = [0.0];
            let mut other = StridedViewMut::from(&mut other[..]);
            let splits = [AxisSplit::NONE];
            parallel_for_each_partition(
                [view.as_batched_mut().partition(splits), other.as_batched_mut().partition(splits)],
                1,
                1,
                |_| {},
            );
        },
    ];
    for (index, invalid_access) in invalid_accesses.into_iter().enumerate() {
        // A 4 x 5 view with a margin of valid memory on every side.
        let mut elements = arange_vec(64);
        let view =
            StridedViewMut::from(&mut elements[..]).unflatten(0, [8, 8]).submatrix(1..5, 1..6);
        let outcome = catch_unwind(AssertUnwindSafe(|| invalid_access(view, IsaToken::new())));
        assert!(outcome.is_err(), "invalid access {index} did not panic");
    }
}

#[test]
fn partitions_cover_each_element_once_and_report_ranges() {
    for (row_parts, col_parts, alignment, tasks) in
        [(1, 1, 1, 1), (2, 3, 4, 5), (7, 2, 1, 99), (3, 5, 8, 2)]
    {
        let mut elements = vec![0.0; 2 * 5 * 11];
        let mut view =
            StridedViewMut::from(&mut elements[..]).unflatten(0, [2, 55]).unflatten(1, [5, 11]);
        let splits =
            [AxisSplit::new(row_parts), AxisSplit::new(col_parts).with_alignment(alignment)];
        view.as_batched_mut().partition(splits).parallel_for_each(4, tasks, |mut part| {
            let [rows, cols] = part.ranges;
            assert!(cols.is_empty() || cols.start % alignment == 0);
            for (i, row) in rows.enumerate() {
                for (j, col) in cols.clone().enumerate() {
                    let flat_index = (part.batch_index * 5 + row) * 11 + col;
                    part.view.set([i, j], part.view.get([i, j]) + flat_index as f32);
                }
            }
        });
        assert_eq!(elements, arange_vec(2 * 5 * 11));
    }
}
