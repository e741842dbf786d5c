//! A model's weight files, from which tensors are read one at a time.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};

use tensor_core::{DType, EncodedTensor, Shape};

use crate::archive::{Archive, Value};
use crate::binary::{FileIndex, TensorEntry};
use crate::error::{Result, with_file_context, with_tensor_context};
use crate::format::Format;
use crate::mapped::MappedArchive;
use crate::pretrained::Source;
use crate::shards;

/// The files that may hold or list a model's weights, in order of preference.
pub(in crate::pretrained) const WEIGHT_FILES: [&str; 4] = [
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
];

pub(in crate::pretrained) struct Checkpoint {
    path: PathBuf,
    files: Files,
}

enum Files {
    Read(RefCell<Vec<(PathBuf, BufReader<File>)>>, FileIndex),
    Mapped(MappedArchive),
}

impl Checkpoint {
    /// Returns the GGUF file, or the first of `names` that `source` has, with all its shards.
    pub(in crate::pretrained) fn fetch_files(source: &Source, names: &[&str]) -> Result<PathBuf> {
        if source.gguf_metadata().is_some() {
            return Ok(source.path().into());
        }
        for name in names {
            let Some(path) = source.find_file(name)? else { continue };
            if name.ends_with(".json") {
                let weight_map = with_file_context(&path, || shards::read_weight_map(&path))?;
                weight_map.values().try_for_each(|shard| source.get_file(shard).map(drop))?;
            }
            return Ok(path);
        }
        source.fail_with_missing_file(&format!("weight file ({})", names.join(", ")))
    }

    pub(in crate::pretrained) fn open(path: PathBuf) -> Result<Self> {
        let (files, index) = shards::open_readers(&path, Format::detect(&path)?)?;
        Ok(Self { path, files: Files::Read(files.into(), index) })
    }

    /// # Safety
    /// As for [`MappedArchive::open`].
    pub(in crate::pretrained) unsafe fn map(path: PathBuf) -> Result<Self> {
        // SAFETY: the caller guarantees that the files are not modified while they are mapped.
        let archive = unsafe { MappedArchive::open(&path) }?;
        Ok(Self { path, files: Files::Mapped(archive) })
    }

    pub(in crate::pretrained) fn path(&self) -> &Path {
        &self.path
    }

    pub(in crate::pretrained) fn metadata(&self) -> &BTreeMap<String, String> {
        &self.index().metadata
    }

    /// Returns the names of all tensors, even of those that cannot be read.
    pub(in crate::pretrained) fn names(&self) -> impl Iterator<Item = &str> {
        let FileIndex { entries, unreadable, .. } = self.index();
        entries.keys().map(String::as_str).chain(unreadable.iter().map(|(name, _)| name))
    }

    pub(in crate::pretrained) fn contains(&self, name: &str) -> bool {
        self.index().entries.contains_key(name)
    }

    pub(in crate::pretrained) fn get_shape(&self, name: &str) -> Result<&Shape> {
        Ok(self.get_entry(name)?.tensor_shape())
    }

    /// Returns bf16 or f16 if most of the data has that dtype, and otherwise f32.
    pub(in crate::pretrained) fn find_float_dtype(&self) -> DType {
        let entries = self.index().entries.values();
        let total_bytes: usize = entries.clone().map(TensorEntry::byte_count).sum();
        let is_majority = |&dtype: &DType| {
            let matching = entries.clone().filter(|entry| entry.encoding() == dtype.into());
            matching.map(TensorEntry::byte_count).sum::<usize>() > total_bytes / 2
        };
        [DType::BF16, DType::F16].into_iter().find(is_majority).unwrap_or(DType::F32)
    }

    pub(in crate::pretrained) fn read_value(&self, name: &str) -> Result<Value> {
        match &self.files {
            Files::Mapped(archive) => archive.value(name),
            Files::Read(files, _) => {
                let entry = self.get_entry(name)?;
                let (path, file) = &mut files.borrow_mut()[entry.shard];
                with_file_context(path, || {
                    with_tensor_context(name, || entry.apply_view(&entry.seek_and_read(file)?))
                })
            }
        }
    }

    /// Returns a tensor that stays in its file, if the files are mapped and its layout allows it.
    pub(super) fn open_file_backed(
        &self,
        name: &str,
        resident_limit: usize,
    ) -> Result<Option<EncodedTensor>> {
        let (Files::Mapped(archive), entry) = (&self.files, self.get_entry(name)?) else {
            return Ok(None);
        };
        let open = || entry.to_file_backed_tensor(&archive.shards[entry.shard].1, resident_limit);
        entry.can_be_file_backed().then(|| with_tensor_context(name, open)).transpose()
    }

    /// Returns an archive with this checkpoint's metadata, and no tensors.
    pub(in crate::pretrained) fn copy_metadata(&self) -> Archive {
        let FileIndex { metadata, metadata_types, .. } = self.index();
        Archive {
            metadata: metadata.clone(),
            metadata_types: metadata_types.clone(),
            ..Archive::new()
        }
    }

    fn index(&self) -> &FileIndex {
        match &self.files {
            Files::Read(_, index) => index,
            Files::Mapped(archive) => &archive.index,
        }
    }

    fn get_entry(&self, name: &str) -> Result<&TensorEntry> {
        let FileIndex { entries, unreadable, .. } = self.index();
        let find = || unreadable.get_readable(name, entries);
        with_file_context(&self.path, find)
    }
}
