//! Selects the RNG key of each step, run and eager graph.
//!
//! The key of a step depends only on the seed and the step count, so training is reproducible and
//! resumes exactly. Runs and eager graphs are counted separately, from 0 after each step, and each
//! gets its own key. So sampling between steps does not change the training run.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::Params;
use crate::ir::RandomKey;

/// Odd multipliers, which make collisions between the keys of nearby seeds improbable.
const REPLICA_MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;
const DRAW_MULTIPLIER: u64 = 0xd1b5_4a32_d192_ed03;

/// Counts the keys of all empty stores without a seed, and of graphs without a store.
static UNSEEDED_KEY_COUNT: AtomicU64 = AtomicU64::new(0);

/// Disjoint sequences of keys. The first eager key is that of the step, so that eager and compiled
/// training draw the same samples.
#[derive(Clone, Copy)]
enum KeySequence {
    Eager,
    Run,
    Unseeded,
}

/// The numbers of keys that were allocated since the last step.
#[derive(Debug, Default)]
pub(super) struct KeyCounts {
    run: AtomicU64,
    /// Shared with the snapshots that eager graphs hold.
    eager: Arc<AtomicU64>,
}

impl KeyCounts {
    pub(super) fn reset(&mut self) {
        *self.run.get_mut() = 0;
        match Arc::get_mut(&mut self.eager) {
            Some(count) => *count.get_mut() = 0,
            None => self.eager = Arc::default(),
        }
    }
}

impl Clone for KeyCounts {
    fn clone(&self) -> Self {
        let copy = |count: &AtomicU64| AtomicU64::new(count.load(Relaxed));
        Self { run: copy(&self.run), eager: Arc::new(copy(&self.eager)) }
    }
}

impl Params {
    /// Returns the key of the next step.
    pub(crate) fn random_key(&self) -> RandomKey {
        self.random_key_with_seed(self.seed())
    }

    /// Returns the key that the next step would have with `seed`.
    pub(crate) fn random_key_with_seed(&self, seed: u64) -> RandomKey {
        RandomKey { seed: seed ^ self.replica.wrapping_mul(REPLICA_MULTIPLIER), step: self.steps }
    }

    /// Returns a new key for a run.
    pub(crate) fn allocate_run_key(&self) -> RandomKey {
        self.allocate_key(KeySequence::Run, &self.key_counts.run)
    }

    /// Returns a new key for an evaluation outside a program.
    pub(crate) fn allocate_eager_key(&self) -> RandomKey {
        self.allocate_key(KeySequence::Eager, &self.key_counts.eager)
    }

    /// Returns a clone whose eager keys are allocated from the sequence of `self`.
    pub(crate) fn create_eager_snapshot(&self) -> Self {
        let mut snapshot = self.clone();
        snapshot.key_counts.eager = self.key_counts.eager.clone();
        snapshot
    }

    fn allocate_key(&self, sequence: KeySequence, count: &AtomicU64) -> RandomKey {
        // A temporary `&Params::new()` would otherwise restart the sequence on each call.
        let (sequence, count) = match self.seed.is_none() && self.is_empty() {
            true => (KeySequence::Unseeded, &UNSEEDED_KEY_COUNT),
            false => (sequence, count),
        };
        let draw = count.fetch_add(1, Relaxed) << 2 | sequence as u64;
        self.random_key_with_seed(self.seed() ^ draw.wrapping_mul(DRAW_MULTIPLIER))
    }
}
