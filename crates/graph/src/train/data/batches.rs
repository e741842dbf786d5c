//! Mini-batches of tensors that are in memory.

use std::ops::Range;

use tensor_core::Tensor;
use tensor_ops::TensorOps;

use super::Batch;
use super::order::BatchOrder;
use crate::Result;

/// Splits named tensors, with one sample per index of axis 0, into batches.
///
/// Each epoch contains every sample once, so its last batch may be smaller. A batch depends only on
/// the seed and the step index, so a resumed run sees the same batches as an uninterrupted one.
/// For samples that must be loaded or augmented, use a [`DataLoader`](super::DataLoader).
///
/// ```
/// use tensor_graph::prelude::*;
///
/// let (x, y) = (Tensor::zeros(F32, [10, 3])?, Tensor::zeros(I64, [10])?);
/// let batches = Batches::new([("x", &x), ("y", &y)], 4)?.shuffled(7);
/// for (batch, samples) in batches.epoch(0).zip([4, 4, 2]) {
///     assert_eq!(batch?.samples(), samples); // or `runner.step(&mut params, &batch?)?`
/// }
/// # Ok::<(), tensor_graph::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Batches {
    all: Batch,
    order: BatchOrder,
}

impl Batches {
    /// Creates batches of `size` samples, in the given order. The tensors are shared, not copied.
    ///
    /// # Errors
    /// If `size` is 0, there are no samples, or the tensors differ in their number of rows.
    pub fn new<'a>(
        tensors: impl IntoIterator<Item = (&'a str, &'a Tensor)>,
        size: usize,
    ) -> Result<Self> {
        let all = Batch::new(tensors)?;
        Ok(Self { order: BatchOrder::new(all.samples(), size)?, all })
    }

    /// Shuffles the samples, in a different order for each epoch.
    pub fn shuffled(mut self, seed: u64) -> Self {
        self.order.seed = Some(seed);
        self
    }

    /// Returns the number of batches in an epoch.
    pub fn per_epoch(&self) -> u64 {
        self.order.count_steps_per_epoch()
    }

    /// Iterates over the batches of a zero-based `epoch`. An item is an error if allocation fails.
    pub fn epoch(&self, epoch: u64) -> impl Iterator<Item = Result<Batch>> {
        self.steps(self.order.compute_epoch_steps(epoch))
    }

    /// Iterates over the batches of `steps`, across epoch boundaries. Resume with
    /// `steps(params.steps()..end)`.
    pub fn steps(&self, steps: Range<u64>) -> impl Iterator<Item = Result<Batch>> {
        self.order.iter_selections(steps).map(|selection| {
            let (indices, count) = (&selection.indices, selection.indices.len());
            if self.order.seed.is_none() {
                return self.all.rows(indices[0]..indices[0] + count);
            }
            let rows = Tensor::from_fn([count], |row| indices[row] as i64)?;
            self.all.select_rows(count, |x| x.take(0, &rows))
        })
    }
}
