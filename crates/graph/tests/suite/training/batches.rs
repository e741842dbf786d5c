//! Mini-batches.

use tensor_graph::prelude::*;
use tensor_graph::{Batch, Result};

use crate::support::assert_error_contains;

/// Returns batches of ten samples, in which `x` is `[2 y, 2 y + 1]`.
fn make_numbered_batches() -> Batches {
    let count =
        |len, shape: &[usize]| Tensor::from_vec((0..len).collect::<Vec<i64>>(), shape).unwrap();
    Batches::new([("x", &count(20, &[10, 2])), ("y", &count(10, &[10]))], 4).unwrap()
}

fn collect_labels(batches: impl Iterator<Item = Result<Batch>>) -> Vec<Vec<i64>> {
    let checked = |batch: Batch| {
        let [x, y] = ["x", "y"].map(|name| batch.get(name).unwrap().to_vec::<i64>().unwrap());
        assert!(x.into_iter().eq(y.iter().flat_map(|y| [2 * y, 2 * y + 1])));
        assert_eq!(batch.samples(), y.len());
        y
    };
    batches.map(Result::unwrap).map(checked).collect()
}

#[test]
fn epoch_yields_each_sample_once_with_partial_last_batch() {
    assert_eq!(
        collect_labels(make_numbered_batches().epoch(3)),
        [&[0, 1, 2, 3][..], &[4, 5, 6, 7], &[8, 9]]
    );
    let mut shuffled = collect_labels(make_numbered_batches().shuffled(1).epoch(3)).concat();
    assert!(!shuffled.is_sorted());
    shuffled.sort_unstable();
    assert!(shuffled.into_iter().eq(0..10));
}

#[test]
fn shuffle_order_is_determined_by_seed_and_step() {
    let all = collect_labels(make_numbered_batches().shuffled(1).steps(0..9));
    assert_eq!(collect_labels(make_numbered_batches().shuffled(1).steps(4..9)), all[4..]);
    assert_eq!(collect_labels(make_numbered_batches().shuffled(1).epoch(2)), all[6..]);
    assert_ne!(all[..3], all[3..6]);
    assert_ne!(collect_labels(make_numbered_batches().shuffled(2).steps(0..9)), all);
}

#[test]
fn mismatched_or_empty_datasets_are_rejected() {
    let [none, three, four] = [0, 3, 4].map(|len| Tensor::zeros(F32, [len]).unwrap());
    assert_error_contains(Batches::new([("x", &three), ("y", &four)], 2), &["`x` has 3", "`y`"]);
    assert_error_contains(Batches::new([("x", &none)], 2), &["`x` has no samples"]);
    assert_error_contains(Batches::new([("x", &three)], 0), &["`size` must be at least 1"]);
}
