//! Batches of a dataset, loaded on worker threads.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use tensor_core::{Rng, Scalar};

use super::collate::Collator;
use super::order::{BatchOrder, Selection};
use super::prefetch::Prefetcher;
use super::{Batch, Dataset, Sample};
use crate::Result;
use crate::error::ensure;

/// Loads the samples of a [`Dataset`] ahead of their use, and stacks them into batches.
///
/// A batch, with its random augmentation, depends only on the seed and the step index, and not on
/// the number of workers. To resume a run, iterate over `steps(params.steps()..end)`.
///
/// ```
/// use tensor_graph::data::{DataLoader, Dataset, Sample};
/// use tensor_graph::prelude::*;
///
/// let words = vec!["one", "three", "five"].map(|word, _| {
///     Ok(Sample::new().with("bytes", Tensor::from_slice(word.as_bytes(), [word.len()])?))
/// });
/// let loader = DataLoader::new(words, 3)?.shuffled(7).pad("bytes", 0);
/// for batch in loader.epoch(0) {
///     assert_eq!(batch?.get("bytes").unwrap().shape()[..], [3, 5]);
/// }
/// # Ok::<(), tensor_graph::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct DataLoader {
    dataset: Arc<dyn Dataset<Item = Sample>>,
    order: BatchOrder,
    collator: Collator,
    worker_count: usize,
    batches_per_worker: usize,
}

impl DataLoader {
    /// Creates batches of `size` samples, in the dataset's order. Each epoch contains every sample
    /// once, so its last batch may be smaller.
    ///
    /// # Errors
    /// If `size` is 0, or `dataset` is empty.
    pub fn new(dataset: impl Dataset<Item = Sample> + 'static, size: usize) -> Result<Self> {
        let (order, collator) = (BatchOrder::new(dataset.len(), size)?, Collator::default());
        Ok(Self {
            dataset: Arc::new(dataset),
            order,
            collator,
            worker_count: 1,
            batches_per_worker: 2,
        })
    }

    /// Shuffles the samples, in a different order for each epoch. `seed` also seeds augmentation.
    pub fn shuffled(mut self, seed: u64) -> Self {
        self.order.seed = Some(seed);
        self
    }

    /// Sets the number of threads that load batches (default: 1). With 0, the caller loads them.
    #[doc(alias = "num_workers")]
    pub fn workers(self, worker_count: usize) -> Self {
        Self { worker_count, ..self }
    }

    /// Sets how many batches each worker loads ahead (default: 2, minimum: 1).
    #[doc(alias = "prefetch_factor")]
    pub fn prefetch(self, batches_per_worker: usize) -> Self {
        Self { batches_per_worker, ..self }
    }

    /// Pads each axis of the tensor `name` with `value` at the end, to the batch's largest size.
    /// Other tensors must have one shape in all samples.
    #[doc(alias = "collate_fn", alias = "pad_sequence")]
    pub fn pad(mut self, name: &str, value: impl Into<Scalar>) -> Self {
        self.collator.padding.insert(name.into(), value.into());
        self
    }

    /// Rounds the sequence length of [padded](Self::pad) tensors, their axis after the batch axis,
    /// up to a multiple. Fewer distinct shapes need fewer plans.
    pub fn pad_to_multiple_of(mut self, multiple: usize) -> Self {
        self.collator.length_multiple = multiple;
        self
    }

    /// Sets whether to skip an epoch's last batch if it is incomplete, unless it is the only one.
    pub fn drop_last(mut self, drop_last: bool) -> Self {
        self.order.drop_last = drop_last;
        self
    }

    /// Batches samples of similar length together, which reduces padding. `lengths` has the length
    /// of each sample, or an estimate of it. Samples are sorted within pools of 50 batches, and a
    /// shuffled loader then shuffles the batches.
    ///
    /// # Errors
    /// If `lengths` does not have one element per sample.
    #[doc(alias = "group_by_length")]
    pub fn bucket_by_length(mut self, lengths: impl IntoIterator<Item = usize>) -> Result<Self> {
        let (lengths, expected) =
            (lengths.into_iter().collect::<Arc<[_]>>(), self.order.sample_count);
        ensure!(
            lengths.len() == expected,
            "`lengths` must have one element for each of the {expected} samples, got {}",
            lengths.len()
        );
        self.order.lengths = Some(lengths);
        Ok(self)
    }

    /// Loads only the shard of process `rank` out of `rank_count`, which must all use one seed.
    /// Each step divides `rank_count` batches evenly, so all ranks take equally many steps. If an
    /// epoch's last step has fewer samples than ranks, some are repeated.
    ///
    /// # Errors
    /// If `rank` is not less than `rank_count`.
    #[doc(alias = "DistributedSampler")]
    pub fn shard(mut self, rank: usize, rank_count: usize) -> Result<Self> {
        ensure!(
            rank < rank_count,
            "`rank` must be less than `rank_count` {rank_count}, got {rank}"
        );
        (self.order.rank, self.order.rank_count) = (rank, rank_count);
        Ok(self)
    }

    /// Returns the number of batches in an epoch.
    pub fn per_epoch(&self) -> u64 {
        self.order.count_steps_per_epoch()
    }

    /// Iterates over the batches of a zero-based `epoch`, as [`steps`](Self::steps) does.
    pub fn epoch(&self, epoch: u64) -> impl Iterator<Item = Result<Batch>> {
        self.steps(self.order.compute_epoch_steps(epoch))
    }

    /// Iterates over the batches of `steps`, across epoch boundaries. An item is an error if a
    /// sample cannot be loaded or collated, and iteration can continue after it. Dropping the
    /// iterator stops the workers.
    pub fn steps(&self, steps: Range<u64>) -> impl Iterator<Item = Result<Batch>> {
        let loader = self.clone();
        let load = Arc::new(move |selection| loader.load_batch(&selection));
        Prefetcher::new(
            self.order.iter_selections(steps),
            self.worker_count,
            self.batches_per_worker,
            load,
        )
    }

    fn load_batch(&self, Selection { epoch, indices }: &Selection) -> Result<Batch> {
        // The complement of the seed gives streams that are independent of the shuffle's.
        let seed = !self.order.seed.unwrap_or(0);
        let first_stream = epoch.wrapping_mul(self.order.sample_count as u64);
        let samples = indices.iter().map(|&index| {
            let mut rng = Rng::with_stream(seed, first_stream.wrapping_add(index as u64));
            self.dataset.load(index, &mut rng)
        });
        self.collator.collate_samples(&samples.collect::<Result<Vec<_>>>()?, indices)
    }
}

impl fmt::Debug for DataLoader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DataLoader")
            .field("sample_count", &self.order.sample_count)
            .field("per_epoch", &self.per_epoch())
            .field("worker_count", &self.worker_count)
            .finish_non_exhaustive()
    }
}
