//! Metrics, against counts that are derived by hand.

use tensor_graph::Result;
use tensor_graph::metrics::{Classification, Mean};
use tensor_graph::prelude::*;

use crate::support::{assert_close, assert_error_contains, make_vector};

#[test]
fn mean_weights_batches_by_their_size() {
    let mut loss = Mean::new();
    assert!(loss.value().is_nan());
    [(1.0, 3), (f64::NAN, 0), (5.0, 1)].into_iter().for_each(|(mean, count)| loss.add(mean, count));
    assert_eq!((loss.value(), loss.perplexity()), (2.0, 2_f64.exp()));
}

#[test]
fn classification_metrics_follow_from_confusion_matrix() -> Result<()> {
    let to_vector = |values: &[i64]| Tensor::from_slice(values, [values.len()]);
    let mut scores = Classification::new(4).ignore(-100);
    scores.add(&to_vector(&[0, 0, 1, 3])?, &to_vector(&[0, 1, 1, -100])?)?;
    scores.add(&to_vector(&[0, 1])?.one_hot(F32, 4)?, &to_vector(&[2, 1])?)?;

    assert_error_contains(
        scores.add(&to_vector(&[0, 0])?, &to_vector(&[0, 4])?),
        &["`labels`", "got 4"],
    );
    assert_error_contains(scores.add(&make_vector(&[0.5]), &to_vector(&[0])?), &["`predictions`"]);
    assert_error_contains(scores.add(&make_vector(&[f64::NAN; 4]), &Tensor::scalar(0)), &["NaN"]);

    // Class 0 has 1 correct of 3 predicted and 1 labeled, class 1 has 2 of 2 and 3, class 2 has 0
    // of 0 and 1, and class 3 is absent.
    let actual = [
        scores.accuracy(),
        scores.precision(0),
        scores.recall(1),
        scores.f1(1),
        scores.precision(2),
        scores.macro_f1(),
    ];
    assert_close(&make_vector(&actual), &[0.6, 1.0 / 3.0, 2.0 / 3.0, 0.8, 0.0, 1.3 / 3.0], 1e-15);
    assert!(scores.f1(3) == 0.0 && scores.f1(4).is_nan());
    Ok(())
}
