//! Timings of the instructions of nested plans.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustc_hash::FxHashMap;

use crate::plan::Instruction;

/// The accumulated time of each instruction in one profiled run, by instruction key.
#[derive(Debug, Default)]
pub(crate) struct NestedTimings(Mutex<FxHashMap<usize, Duration>>);

impl NestedTimings {
    fn lock_times(&self) -> MutexGuard<'_, FxHashMap<usize, Duration>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn record_time<K>(&self, instruction: &Instruction<K>, time: Duration) {
        *self.lock_times().entry(instruction.unique_id()).or_default() += time;
    }

    pub(crate) fn clear(&self) {
        self.lock_times().clear();
    }

    pub(crate) fn total_time(&self, key: usize) -> Duration {
        self.lock_times().get(&key).copied().unwrap_or_default()
    }
}

impl Clone for NestedTimings {
    fn clone(&self) -> Self {
        Self(Mutex::new(self.lock_times().clone()))
    }
}
