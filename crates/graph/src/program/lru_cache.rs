//! An LRU cache that is bounded by the total size of its values.
//!
//! A miss costs a compilation, which takes many times as long as a run. So the capacity grows to
//! hold the keys that recur. Otherwise the initial limits apply.

use std::sync::{Mutex, MutexGuard, PoisonError};

use rustc_hash::{FxHashMap, FxHashSet};

/// This many entries are retained regardless of size, so alternating large values do not thrash.
const MIN_ENTRIES: usize = 4;
/// This many entries are retained regardless of the capacity, within [`MAX_BYTES`].
const PREFERRED_MIN_ENTRIES: usize = 128;
const MAX_BYTES: usize = 1 << 30;
const MAX_EVICTED_KEYS: usize = 1 << 12;

#[derive(Debug)]
pub(super) struct LruCache<V> {
    state: Mutex<State<V>>,
}

#[derive(Debug)]
struct State<V> {
    entries: FxHashMap<Box<[usize]>, Entry<V>>,
    bytes: usize,
    capacity_bytes: usize,
    /// A miss on one of these shows that the capacity is too small.
    evicted_keys: FxHashSet<Box<[usize]>>,
    /// Incremented on each lookup.
    clock: u64,
}

#[derive(Debug)]
struct Entry<V> {
    value: V,
    bytes: usize,
    last_used: u64,
}

impl<V: Clone> LruCache<V> {
    /// Creates a cache with an initial capacity of `capacity_bytes`.
    pub(super) fn new(capacity_bytes: usize) -> Self {
        let (entries, evicted_keys) = Default::default();
        Self {
            state: Mutex::new(State { entries, bytes: 0, capacity_bytes, evicted_keys, clock: 0 }),
        }
    }

    /// Returns the value for `key`. On a miss, `make` returns the value and its size in bytes. It
    /// runs without the lock, so it does not block other threads.
    pub(super) fn get_or_try_insert_with<E>(
        &self,
        key: &[usize],
        make: impl FnOnce() -> Result<(V, usize), E>,
    ) -> Result<V, E> {
        if let Some(cached) = self.lock_state().get(key) {
            return Ok(cached);
        }
        let (value, bytes) = make()?;
        let mut state = self.lock_state();
        if let Some(inserted_concurrently) = state.get(key) {
            return Ok(inserted_concurrently);
        }
        let last_used = state.clock;
        state.entries.insert(key.into(), Entry { value: value.clone(), bytes, last_used });
        state.bytes = state.bytes.saturating_add(bytes);
        if state.evicted_keys.remove(key) {
            state.capacity_bytes = state.capacity_bytes.saturating_add(bytes).min(MAX_BYTES);
        }
        if state.bytes > state.capacity_bytes {
            state.evict_oldest_entries();
        }
        Ok(value)
    }

    fn lock_state(&self) -> MutexGuard<'_, State<V>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<V: Clone> State<V> {
    fn get(&mut self, key: &[usize]) -> Option<V> {
        self.clock += 1;
        let entry = self.entries.get_mut(key)?;
        entry.last_used = self.clock;
        Some(entry.value.clone())
    }

    fn evict_oldest_entries(&mut self) {
        if self.evicted_keys.len() > MAX_EVICTED_KEYS {
            self.evicted_keys.clear();
        }
        let mut newest_first: Vec<_> = self.entries.drain().collect();
        newest_first.sort_unstable_by_key(|(_, entry)| std::cmp::Reverse(entry.last_used));
        self.bytes = 0;
        for (rank, (key, entry)) in newest_first.into_iter().enumerate() {
            let max_bytes = match rank {
                ..MIN_ENTRIES => usize::MAX,
                MIN_ENTRIES..PREFERRED_MIN_ENTRIES => MAX_BYTES,
                // Evicting in bulk keeps the amortized cost of an insertion constant.
                _ => self.capacity_bytes / 4 * 3,
            };
            if self.bytes.saturating_add(entry.bytes) > max_bytes {
                self.evicted_keys.insert(key);
            } else {
                self.bytes = self.bytes.saturating_add(entry.bytes);
                self.entries.insert(key, entry);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Looks up `key`, inserting it on a miss, and returns whether it was a hit.
    fn is_cache_hit(cache: &LruCache<()>, key: usize, bytes: usize) -> bool {
        let mut is_hit = true;
        let make = || {
            is_hit = false;
            Ok::<_, ()>(((), bytes))
        };
        cache.get_or_try_insert_with(&[key], make).unwrap();
        is_hit
    }

    #[test]
    fn least_recently_used_entries_are_evicted() {
        let cache = LruCache::new(1000);
        assert!((0..1000).all(|key| !is_cache_hit(&cache, key, 1)));
        assert!((0..1000).rev().all(|key| is_cache_hit(&cache, key, 1)));
        assert!(!is_cache_hit(&cache, 1000, 1));
        assert!([1000, 0, 1, 500].iter().all(|&key| is_cache_hit(&cache, key, 1)));
        assert!(!is_cache_hit(&cache, 999, 1));
    }

    #[test]
    fn min_entries_are_retained_regardless_of_capacity() {
        for (count, bytes) in [(PREFERRED_MIN_ENTRIES, 1000), (MIN_ENTRIES, MAX_BYTES / 2)] {
            let cache = LruCache::new(100);
            assert!((0..=count).all(|key| !is_cache_hit(&cache, key, bytes)));
            assert!((1..=count).all(|key| is_cache_hit(&cache, key, bytes)));
            assert!(!is_cache_hit(&cache, 0, bytes));
        }
    }

    #[test]
    fn capacity_grows_to_hold_recurring_keys() {
        let cache = LruCache::new(200);
        let count_hits = || (0..1000).filter(|&key| is_cache_hit(&cache, key, 1)).count();
        let hit_counts = [(); 4].map(|()| count_hits());
        assert_eq!((hit_counts[0], hit_counts[3]), (0, 1000));
    }
}
