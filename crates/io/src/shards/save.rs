//! Saving an archive as shards.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use serde_json::json;
use tensor_core::DType;

use super::{INDEX_SUFFIX, format_shard_name, parse_shard_name, read_weight_map};
use crate::archive::Archive;
use crate::atomic;
use crate::binary::gguf::{SPLIT_COUNT_KEY, SPLIT_INDEX_KEY, SPLIT_TENSOR_COUNT_KEY};
use crate::error::{Error, Result, with_file_context};
use crate::format::Format;

impl Archive {
    /// Saves shards that each hold at most `max_shard_bytes` of tensors, or a single larger tensor,
    /// and returns the path to load. `NAME.safetensors.index.json` writes that index and its
    /// shards, and `NAME.gguf` writes `NAME-00001-of-00003.gguf` and so on.
    ///
    /// The save is atomic: after an error or a crash, the path loads the complete old model or the
    /// complete new one. Shards of the replaced index with another shard count are removed.
    ///
    /// # Errors
    /// If `path` has another suffix, there would be more than 65,535 files, and as for
    /// [`save`](Self::save).
    pub fn save_shards(&self, path: impl AsRef<Path>, max_shard_bytes: usize) -> Result<PathBuf> {
        let path = path.as_ref();
        with_file_context(path, || {
            let name = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
            match (name.strip_suffix(INDEX_SUFFIX), name.strip_suffix(".gguf")) {
                (Some(stem), _) => self.save_indexed_shards(
                    path,
                    stem,
                    self.partition_into_shards(max_shard_bytes)?,
                ),
                (_, Some(stem)) => {
                    self.save_split_gguf(path, stem, self.partition_into_shards(max_shard_bytes)?)
                }
                _ => Err(Error::unsupported(format!(
                    "`path` must end in {INDEX_SUFFIX} or .gguf, got the file name {name:?}"
                ))),
            }
        })
    }

    /// Partitions the tensors into shards, in the order of their names.
    fn partition_into_shards(&self, max_shard_bytes: usize) -> Result<Vec<Self>> {
        self.unreadable.ensure_all_readable()?;
        let (mut shards, mut shard, mut bytes) = (Vec::new(), Self::new(), 0_usize);
        for (name, value) in self.iter() {
            bytes = bytes.saturating_add(value.byte_count());
            if bytes > max_shard_bytes && !shard.is_empty() {
                shards.push(std::mem::take(&mut shard));
                bytes = value.byte_count();
            }
            shard.insert(name, value.clone());
        }
        shards.push(shard);
        shards[0].training.clone_from(&self.training);
        match u16::try_from(shards.len()) {
            Ok(_) => Ok(shards),
            Err(_) => Err(Error::unsupported(format!(
                "the shard count must be at most 65535, got {}; increase `max_shard_bytes`",
                shards.len()
            ))),
        }
    }

    fn save_indexed_shards(&self, path: &Path, stem: &str, shards: Vec<Self>) -> Result<PathBuf> {
        let (count, mut weight_map) = (shards.len(), BTreeMap::new());
        let total_size: usize = self.iter().map(|(_, value)| value.byte_count()).sum();
        let mut old_files = BTreeSet::new();
        let _lock = atomic::write_file_set(path, |staging| {
            old_files = list_indexed_files(path).unwrap_or_default();
            for (shard_index, shard) in shards.into_iter().enumerate() {
                let file = format_shard_name(stem, shard_index, count, "safetensors");
                weight_map.extend(shard.values.keys().map(|name| (name.clone(), file.clone())));
                let shard = Self { metadata: self.metadata.clone(), ..shard };
                staging.stage_file(&file, |writer| {
                    Format::Safetensors.write_archive(&shard, writer)
                })?;
            }
            let write_index = |prefix: &str, writer: &mut dyn Write| {
                let weight_map: BTreeMap<_, _> = weight_map
                    .iter()
                    .map(|(name, file)| (name, format!("{prefix}{file}")))
                    .collect();
                let index =
                    json!({ "metadata": { "total_size": total_size }, "weight_map": weight_map });
                Ok(writeln!(writer, "{index:#}")?)
            };
            staging.stage_redirect(|writer| write_index(&(staging.name() + "/"), writer))?;
            staging.stage_file(&format!("{stem}{INDEX_SUFFIX}"), |writer| write_index("", writer))
        })?;
        remove_obsolete_shards(path, old_files, stem, count);
        Ok(path.to_owned())
    }

    fn save_split_gguf(&self, path: &Path, stem: &str, mut parts: Vec<Self>) -> Result<PathBuf> {
        (parts[0].metadata, parts[0].metadata_types) =
            (self.metadata.clone(), self.metadata_types.clone());
        let count = parts.len();
        let part_name = |shard_index| format_shard_name(stem, shard_index, count, "gguf");
        let first_path = path.with_file_name(part_name(0));
        atomic::write_file_set(&first_path, |staging| {
            // Part 1 is the entry file, so it is staged last.
            for (shard_index, mut part) in parts.into_iter().enumerate().rev() {
                for (key, value, dtype) in [
                    (SPLIT_INDEX_KEY, shard_index, DType::U16),
                    (SPLIT_COUNT_KEY, count, DType::U16),
                    (SPLIT_TENSOR_COUNT_KEY, self.len(), DType::I32),
                ] {
                    part.metadata.insert(key.into(), value.to_string());
                    part.set_metadata_type(key, Some(dtype));
                }
                let name = part_name(shard_index);
                staging.stage_file(&name, |writer| Format::Gguf.write_archive(&part, writer))?;
            }
            Ok(())
        })?;
        Ok(first_path)
    }
}

fn list_indexed_files(index_path: &Path) -> Result<BTreeSet<String>> {
    Ok(read_weight_map(index_path)?.into_values().collect())
}

/// Removes the shards among `old_files`, which the replaced index named, whose shard count was not
/// `count`. Other shards may belong to a renamed index. Errors are ignored, since the new index does
/// not refer to those files.
fn remove_obsolete_shards(
    index_path: &Path,
    old_files: BTreeSet<String>,
    stem: &str,
    count: usize,
) {
    for name in old_files {
        let parsed = parse_shard_name(&name, "safetensors");
        if parsed.is_some_and(|(old_stem, old_count)| old_stem == stem && old_count != count) {
            let _ = fs::remove_file(index_path.with_file_name(name));
        }
    }
}
