//! The handwritten digits data set.
//!
//! The data is from E. Alpaydin and C. Kaynak, Optical Recognition of Handwritten Digits, UCI
//! Machine Learning Repository, CC BY 4.0.

use anyhow::Result;

use tensor_graph::prelude::*;
use tensor_io::Csv;

/// Returns a random 80/20 split into training batches of 32 samples and test batches of 100.
pub(crate) fn load_batches(seed: u64) -> Result<(Batches, Batches)> {
    let table = Csv::new().parse(include_bytes!("../data/digits.csv"))?.into_values();
    let mut order: Vec<i64> = (0..table.shape()[0] as i64).collect();
    Rng::seeded(seed).shuffle(&mut order);
    let (test, training) = order.split_at(order.len() / 5);

    let batches = |rows: &[i64], size| -> Result<Batches> {
        let rows = table.take(0, &Tensor::from_slice(rows, [rows.len()])?)?;
        let (pixels, labels) = (rows.slice(1, ..64)?.cast(F32)?, rows.index(1, 64)?.cast(I64)?);
        Ok(Batches::new([("pixels", &pixels), ("labels", &labels)], size)?)
    };
    Ok((batches(training, 32)?.shuffled(seed), batches(test, 100)?))
}

/// Returns the accuracy on `test`. `evaluator` must output a batch's number of correct predictions.
pub(crate) fn compute_accuracy(
    evaluator: &mut Runner,
    params: &Params,
    test: &Batches,
) -> Result<f64> {
    let (mut correct_count, mut sample_count) = (0, 0);
    for batch in test.epoch(0) {
        let batch = batch?;
        correct_count += evaluator.run(params, &batch)?[0].item::<i64>()?;
        sample_count += batch.samples();
    }
    Ok(correct_count as f64 / sample_count as f64)
}
