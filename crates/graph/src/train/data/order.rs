//! The sample indices of each step, as a function of the seed and the step index.

use std::ops::Range;
use std::sync::Arc;

use tensor_core::Rng;
use tensor_ops::kernel::partition_range;

use crate::Result;
use crate::error::ensure;

/// Shuffled samples are sorted by length within pools of this many batches, as in transformers.
const BATCHES_PER_POOL: usize = 50;

#[derive(Clone, Debug)]
pub(super) struct BatchOrder {
    pub(super) sample_count: usize,
    /// The batch size of one rank.
    batch_size: usize,
    pub(super) seed: Option<u64>,
    /// The length of each sample, if batches are bucketed.
    pub(super) lengths: Option<Arc<[usize]>>,
    pub(super) rank: usize,
    pub(super) rank_count: usize,
    pub(super) drop_last: bool,
}

/// The samples of one step of one rank. There is at least one.
pub(super) struct Selection {
    pub(super) epoch: u64,
    pub(super) indices: Vec<usize>,
}

impl BatchOrder {
    pub(super) fn new(sample_count: usize, batch_size: usize) -> Result<Self> {
        ensure!(batch_size > 0, "batch `size` must be at least 1, got 0");
        ensure!(sample_count > 0, "the dataset must have at least one sample, got 0");
        let (seed, lengths, drop_last) = (None, None, false);
        Ok(Self { sample_count, batch_size, seed, lengths, rank: 0, rank_count: 1, drop_last })
    }

    /// Returns the number of samples in a full step of all ranks.
    fn global_batch_size(&self) -> usize {
        self.batch_size.saturating_mul(self.rank_count).min(self.sample_count)
    }

    pub(super) fn count_steps_per_epoch(&self) -> u64 {
        let (count, size) = (self.sample_count, self.global_batch_size());
        (if self.drop_last { count / size } else { count.div_ceil(size) }) as u64
    }

    pub(super) fn compute_epoch_steps(&self, epoch: u64) -> Range<u64> {
        let start = |epoch: u64| epoch.saturating_mul(self.count_steps_per_epoch());
        start(epoch)..start(epoch.saturating_add(1))
    }

    pub(super) fn iter_selections(&self, steps: Range<u64>) -> impl Iterator<Item = Selection> {
        let (per_epoch, size) = (self.count_steps_per_epoch(), self.global_batch_size());
        let (mut permutation, mut permuted_epoch) = (None, None);
        steps.map(move |step| {
            let (epoch, start) = (step / per_epoch, (step % per_epoch) as usize * size);
            if permuted_epoch.replace(epoch) != Some(epoch) {
                permutation = self.build_permutation(epoch);
            }
            let count = size.min(self.sample_count - start);
            let shard = partition_range(count, self.rank_count, self.rank);
            // Every rank must take part in every step, so one without samples repeats one.
            let shard = start + shard.start..start + shard.end.max(shard.start + 1);
            let indices = match &permutation {
                Some(permutation) => permutation[shard].to_vec(),
                None => shard.collect(),
            };
            Selection { epoch, indices }
        })
    }

    /// Returns the order of an epoch's samples, or `None` if it is the dataset's order.
    fn build_permutation(&self, epoch: u64) -> Option<Vec<usize>> {
        if self.seed.is_none() && self.lengths.is_none() {
            return None;
        }
        let mut indices: Vec<_> = (0..self.sample_count).collect();
        let mut rng = self.seed.map(|seed| Rng::with_stream(seed, epoch));
        rng.iter_mut().for_each(|rng| rng.shuffle(&mut indices));
        let Some(lengths) = &self.lengths else { return Some(indices) };

        // The incomplete batch stays last and unsorted, so dropping it favors no length.
        let size = self.global_batch_size();
        let (complete, rest) = indices.split_at_mut(self.sample_count / size * size);
        for pool in complete.chunks_mut(size.saturating_mul(BATCHES_PER_POOL)) {
            pool.sort_by_key(|&index| lengths[index]);
        }
        let mut batches: Vec<&[usize]> = complete.chunks(size).collect();
        rng.iter_mut().for_each(|rng| rng.shuffle(&mut batches));
        batches.push(rest);
        Some(batches.concat())
    }
}
