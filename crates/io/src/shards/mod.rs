//! Sharded models: shards listed by a JSON index, and the parts of a split GGUF file.

mod save;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{BufReader, Read};
use std::path::{Component, Path, PathBuf};

use serde::Deserialize;

use crate::archive::Archive;
use crate::atomic::read_file_set;
use crate::binary::gguf::{self, SPLIT_COUNT_KEY, SPLIT_INDEX_KEY, SPLIT_TENSOR_COUNT_KEY};
use crate::binary::{FileIndex, MAX_HEADER_BYTES, check_header_len};
use crate::error::{Error, Result, quote_truncated, with_file_context, with_tensor_context};
use crate::format::Format;
use crate::text::decode_to_utf8;

const INDEX_SUFFIX: &str = ".safetensors.index.json";

/// The open files, in shard order, and their merged index.
type OpenedShards<F> = (Vec<(PathBuf, F)>, FileIndex);

#[derive(Deserialize)]
struct ShardIndexFile {
    weight_map: BTreeMap<String, String>,
}

pub(crate) fn load_archive(path: &Path, format: Format) -> Result<Archive> {
    let (mut files, index) = open_readers(path, format)?;
    index.to_archive(|entry| {
        let (path, file) = &mut files[entry.shard];
        with_file_context(path, || entry.seek_and_read(file))
    })
}

/// Opens `path` and its shards for reading, and reads their headers.
pub(crate) fn open_readers(path: &Path, format: Format) -> Result<OpenedShards<BufReader<File>>> {
    open_shards(path, format, |path, format| {
        let mut file = BufReader::new(File::open(path)?);
        let index = format.read_index(&mut file)?.validate_ranges(&mut file)?;
        Ok((file, index))
    })
}

/// Returns the names of all parts of the split GGUF file `name`, or nothing if it is not split.
#[cfg(feature = "pretrained")]
pub(crate) fn list_gguf_parts(name: &str) -> impl Iterator<Item = String> {
    let (stem, count) = parse_shard_name(name, "gguf").unwrap_or_default();
    (0..count).map(move |index| format_shard_name(stem, index, count, "gguf"))
}

/// Returns whether the relative `path` stays inside the directory that it is joined to.
pub(crate) fn is_inside_directory(path: &Path) -> bool {
    path.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
}

/// Opens `path` and all the shards that belong to it, calling `open_file` on each.
pub(crate) fn open_shards<F>(
    path: &Path,
    format: Format,
    open_file: impl Fn(&Path, Format) -> Result<(F, FileIndex)>,
) -> Result<OpenedShards<F>> {
    let open_file = |path: &Path, format| with_file_context(path, || open_file(path, format));
    let open_gguf = |path: &Path| {
        let (file, index) = open_file(path, Format::Gguf)?;
        match gguf::parse_split_count(&index.metadata)? {
            1 => Ok((vec![(path.to_owned(), file)], index)),
            count => open_split_gguf(path, count, open_file),
        }
    };
    let name = path.file_name().unwrap_or_default();
    with_file_context(path, || match format {
        Format::Shards => read_file_set(path, |path| open_indexed_shards(path, open_file)),
        Format::Gguf => match name.to_str().and_then(|name| parse_shard_name(name, "gguf")) {
            Some((stem, count)) => {
                let first_part = path.with_file_name(format_shard_name(stem, 0, count, "gguf"));
                read_file_set(&first_part, |first_part| open_gguf(&first_part.with_file_name(name)))
            }
            None => open_gguf(path),
        },
        _ => open_file(path, format).map(|(file, index)| (vec![(path.to_owned(), file)], index)),
    })
}

fn open_indexed_shards<F>(
    path: &Path,
    open_file: impl Fn(&Path, Format) -> Result<(F, FileIndex)>,
) -> Result<OpenedShards<F>> {
    let weight_map = read_weight_map(path)?;
    let mut opened = OpenedShards::default();
    for shard in weight_map.values().map(Path::new).collect::<BTreeSet<_>>() {
        if !is_inside_directory(shard) {
            let shard = quote_truncated(&shard.to_string_lossy());
            return Err(Error::invalid(format!(
                "the shard {shard} is outside the index's directory"
            )));
        }
        let shard_path = path.with_file_name(shard);
        let (file, mut index) = open_file(&shard_path, Format::detect(&shard_path)?)?;
        // If several shards contain a tensor, `weight_map` selects one.
        let is_assigned_here = |name: &String| {
            weight_map.get(name).is_none_or(|assigned_shard| Path::new(assigned_shard) == shard)
        };
        index.entries.retain(|name, _| is_assigned_here(name));
        index.unreadable.0.retain(|name, _| is_assigned_here(name));
        merge_shard(&mut opened, shard_path, file, index)?;
    }
    let FileIndex { entries, unreadable, .. } = &opened.1;
    for (name, shard) in &weight_map {
        if !entries.contains_key(name) && !unreadable.0.contains_key(name) {
            return with_tensor_context(name, || {
                Err(Error::invalid(format!(
                    "missing from shard {}, where the index lists it",
                    quote_truncated(shard)
                )))
            });
        }
    }
    Ok(opened)
}

/// Returns the shard of each tensor, from the index at `path`.
pub(crate) fn read_weight_map(path: &Path) -> Result<BTreeMap<String, String>> {
    let mut text = Vec::new();
    File::open(path)?.take(MAX_HEADER_BYTES + 1).read_to_end(&mut text)?;
    check_header_len(text.len() as u64, MAX_HEADER_BYTES)?;
    let ShardIndexFile { weight_map } = serde_json::from_slice(&decode_to_utf8(&text)?)
        .map_err(|error| Error::invalid(format!("invalid shard index: {error}")))?;
    Ok(weight_map)
}

fn open_split_gguf<F>(
    path: &Path,
    count: usize,
    open_file: impl Fn(&Path, Format) -> Result<(F, FileIndex)>,
) -> Result<OpenedShards<F>> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let Some((stem, _)) = parse_shard_name(&name, "gguf").filter(|parsed| parsed.1 == count) else {
        return Err(Error::invalid(format!(
            "each of the {count} parts of a split file must be named like {}",
            format_shard_name("NAME", 0, count, "gguf")
        )));
    };
    let mut opened = OpenedShards::default();
    for shard_index in 0..count {
        let shard_path = path.with_file_name(format_shard_name(stem, shard_index, count, "gguf"));
        let missing_part_error = || {
            Error::invalid(format!(
                "part {} of {count} of the split file is missing",
                shard_index + 1
            ))
        };
        with_file_context(&shard_path, || {
            if shard_path.exists() { Ok(()) } else { Err(missing_part_error()) }
        })?;
        let (file, index) = open_file(&shard_path, Format::Gguf)?;
        let metadata_equals =
            |key: &str, value: usize| index.metadata.get(key) == Some(&value.to_string());
        if !metadata_equals(SPLIT_INDEX_KEY, shard_index)
            || !metadata_equals(SPLIT_COUNT_KEY, count)
        {
            return with_file_context(&shard_path, || Err(missing_part_error()));
        }
        merge_shard(&mut opened, shard_path, file, index)?;
    }
    let FileIndex { entries, unreadable, metadata, .. } = &mut opened.1;
    let actual_count = entries.len() + unreadable.0.len();
    match [SPLIT_INDEX_KEY, SPLIT_COUNT_KEY, SPLIT_TENSOR_COUNT_KEY].map(|key| metadata.remove(key))
    {
        [.., Some(declared_count)] if declared_count != actual_count.to_string() => {
            Err(Error::invalid(format!(
                "the parts of the split file hold {actual_count} tensors, expected {}",
                quote_truncated(&declared_count)
            )))
        }
        _ => Ok(opened),
    }
}

/// Merges a shard into the index. If shards disagree on a metadata key, the first one wins.
fn merge_shard<F>(
    (files, merged): &mut OpenedShards<F>,
    path: PathBuf,
    file: F,
    mut index: FileIndex,
) -> Result<()> {
    with_file_context(&path, || {
        for (name, mut entry) in index.entries {
            entry.shard = files.len();
            merged.insert_entry(&name, Ok(entry))?;
        }
        index.unreadable.iter().try_for_each(|(name, reason)| {
            merged.insert_entry(name, Err(Error::unsupported(reason)))
        })
    })?;
    merged.training = merged.training.take().or(index.training);
    index.metadata.append(&mut merged.metadata);
    index.metadata_types.append(&mut merged.metadata_types);
    (merged.metadata, merged.metadata_types) = (index.metadata, index.metadata_types);
    files.push((path, file));
    Ok(())
}

fn format_shard_name(stem: &str, shard_index: usize, count: usize, extension: &str) -> String {
    format!("{stem}-{:05}-of-{count:05}.{extension}", shard_index + 1)
}

/// Returns the stem and the shard count of a name that [`format_shard_name`] could have produced.
fn parse_shard_name<'a>(name: &'a str, extension: &str) -> Option<(&'a str, usize)> {
    let (rest, count) = name.strip_suffix(extension)?.strip_suffix('.')?.rsplit_once("-of-")?;
    let (stem, number) = rest.rsplit_once('-')?;
    let (shard_index, count) = (number.parse::<usize>().ok()?.checked_sub(1)?, count.parse().ok()?);
    (format_shard_name(stem, shard_index, count, extension) == name).then_some((stem, count))
}
