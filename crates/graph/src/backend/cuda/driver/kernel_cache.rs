//! The on-disk cache of compiled kernels and autotuning choices, which evicts the least recently
//! used files.
//!
//! A file holds its full key, the value and the value's checksum, so a hash collision or a corrupt
//! file is only a cache miss.

use std::cmp::Reverse;
use std::fs::{self, File};
use std::hash::BuildHasher;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use rustc_hash::FxBuildHasher;

/// Enough for the kernels of several hundred large plans.
const MAX_CACHE_BYTES: u64 = 256 << 20;
const EVICTIONS_PER_LIMIT: u64 = 64;

pub(super) struct KernelCache {
    directory: PathBuf,
    max_bytes: u64,
}

impl KernelCache {
    /// Returns the user's cache, or `None` if the user has no cache directory.
    pub(super) fn from_environment() -> Option<Self> {
        let default_root = || Some(dirs::cache_dir()?.join("tensor-graph"));
        let root = std::env::var_os("TENSOR_CACHE").map(PathBuf::from).or_else(default_root)?;
        Some(Self { directory: root.join("cuda"), max_bytes: MAX_CACHE_BYTES })
    }

    /// Returns the value stored under `key`, and marks it as recently used.
    pub(super) fn load_entry(&self, key: &[u8]) -> Option<Vec<u8>> {
        let path = self.entry_path(key);
        let entry = fs::read(&path).ok()?;
        let (value, checksum) = entry.strip_prefix(key)?.split_last_chunk()?;
        // A read-only cache is still valid.
        _ = File::options()
            .append(true)
            .open(&path)
            .and_then(|file| file.set_modified(SystemTime::now()));
        (*checksum == hash_bytes(value).to_le_bytes()).then(|| value.to_vec())
    }

    /// Stores `value` under `key` atomically, and evicts entries beyond the size limit.
    pub(super) fn store_entry(&self, key: &[u8], value: &[u8]) -> io::Result<()> {
        fs::create_dir_all(&self.directory)?;
        let mut file = tempfile::NamedTempFile::new_in(&self.directory)?;
        file.write_all(&[key, value, &hash_bytes(value).to_le_bytes()].concat())?;
        file.persist(self.entry_path(key))?;
        // Eviction reads the whole directory. So it follows a process's first entry, and then each
        // small fraction of the limit.
        static STORED_BYTES: AtomicU64 = AtomicU64::new(0);
        let bytes = (key.len() + value.len()) as u64;
        let (before, interval) =
            (STORED_BYTES.fetch_add(bytes, Relaxed), self.max_bytes.div_ceil(EVICTIONS_PER_LIMIT));
        if before == 0 || before % interval + bytes >= interval {
            self.evict_oldest_entries()
        } else {
            Ok(())
        }
    }

    fn entry_path(&self, key: &[u8]) -> PathBuf {
        self.directory.join(format!("{:016x}", hash_bytes(key)))
    }

    fn evict_oldest_entries(&self) -> io::Result<()> {
        // Other processes may remove entries concurrently, and files with other names are not ours.
        let describe_entry = |entry: fs::DirEntry| {
            let name = entry.file_name().into_string().ok().filter(|name| name.len() == 16)?;
            u64::from_str_radix(&name, 16).ok()?;
            let metadata = entry.metadata().ok()?;
            Some((Reverse(metadata.modified().ok()?), metadata.len(), entry.path()))
        };
        let mut entries: Vec<_> =
            fs::read_dir(&self.directory)?.flatten().filter_map(describe_entry).collect();
        entries.sort();
        let mut total_bytes = 0;
        for (_, bytes, path) in entries {
            total_bytes += bytes;
            if total_bytes > self.max_bytes {
                _ = fs::remove_file(path);
            }
        }
        Ok(())
    }
}

fn hash_bytes(bytes: &[u8]) -> u64 {
    FxBuildHasher.hash_one(bytes)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn full_cache_evicts_only_its_least_recently_used_entry() -> io::Result<()> {
        let directory = tempfile::tempdir()?;
        let cache = KernelCache { directory: directory.path().into(), max_bytes: 2500 };
        let unrelated_file = directory.path().join("notes.txt");
        fs::write(&unrelated_file, [0; 5000])?;
        for (key, seconds) in [(b"a", 1), (b"b", 2)] {
            cache.store_entry(key, &[key[0]; 1000])?;
            let file = File::options().append(true).open(cache.entry_path(key))?;
            file.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds))?;
        }
        assert_eq!(cache.load_entry(b"a"), Some(vec![b'a'; 1000]));
        cache.store_entry(b"c", &[0; 1000])?;
        assert_eq!(
            [b"a", b"b", b"c"].map(|key| cache.load_entry(key).is_some()),
            [true, false, true]
        );
        assert!(unrelated_file.exists());
        Ok(())
    }
}
