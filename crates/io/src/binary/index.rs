//! The table of contents of a file, parsed from its header.

use std::collections::BTreeMap;
use std::io::SeekFrom;

use super::checkpoint::TrainingState;
use super::{ReadSeek, TensorEntry, gguf};
use crate::archive::{Archive, Value};
use crate::error::{Error, Result, quote_truncated, with_tensor_context};
use crate::unreadable::UnreadableTensors;

#[derive(Debug, Default)]
pub(crate) struct FileIndex {
    pub(crate) entries: BTreeMap<String, TensorEntry>,
    pub(crate) unreadable: UnreadableTensors,
    pub(crate) metadata: BTreeMap<String, String>,
    pub(crate) metadata_types: gguf::MetadataTypes,
    pub(crate) training: Option<TrainingState>,
    /// Stored last in the file, so the check of `end` covers it.
    pub(crate) program: Option<TensorEntry>,
    /// The expected file length, if the format allows no trailing data.
    pub(crate) end: Option<u64>,
}

impl FileIndex {
    /// Creates the index of a file that ends with its only tensor.
    pub(crate) fn from_single_entry(entry: TensorEntry) -> Self {
        let end = Some(entry.end_offset());
        Self { entries: [(Archive::UNNAMED.to_owned(), entry)].into(), end, ..Self::default() }
    }

    /// Inserts an entry, or records why a valid tensor is unsupported.
    pub(crate) fn insert_entry(&mut self, name: &str, entry: Result<TensorEntry>) -> Result<()> {
        self.unreadable.record_read_result(name, entry, &mut self.entries)
    }

    /// Checks that the tensors are within the file and do not overlap, unless they are views of one
    /// storage. This bounds their total memory by the file size.
    pub(crate) fn validate_ranges(self, source: &mut dyn ReadSeek) -> Result<Self> {
        let file_len = source.seek(SeekFrom::End(0))?;
        let mut previous: Option<(&str, &TensorEntry)> = None;
        for (name, entry) in self.list_entries_in_file_order() {
            with_tensor_context(name, || match previous {
                _ if entry.end_offset() > file_len => Err(Error::invalid(format!(
                    "the data ends at byte {}, but the file is truncated at byte {file_len}",
                    entry.end_offset()
                ))),
                Some((_, previous_entry)) if entry.shares_data_with(previous_entry) => Ok(()),
                Some((other, previous_entry)) if previous_entry.end_offset() > entry.offset => Err(
                    Error::invalid(format!("the data overlaps tensor {}", quote_truncated(other))),
                ),
                _ => Ok(()),
            })?;
            previous = Some((name, entry));
        }
        match self.end {
            Some(end) if end != file_len => Err(Error::invalid(format!(
                "the header describes {end} bytes, but the file has {file_len}"
            ))),
            _ => Ok(self),
        }
    }

    pub(crate) fn load_archive(self, source: &mut dyn ReadSeek) -> Result<Archive> {
        self.validate_ranges(source)?.to_archive(|entry| entry.seek_and_read(source))
    }

    /// Builds an archive. `fetch` reads an entry's data, and is called once per shared storage.
    pub(crate) fn to_archive(
        &self,
        mut fetch: impl FnMut(&TensorEntry) -> Result<Value>,
    ) -> Result<Archive> {
        let (mut values, mut previous) = (BTreeMap::new(), None::<(&TensorEntry, Value)>);
        for (name, entry) in self.list_entries_in_file_order() {
            let data = match previous.take() {
                Some((previous_entry, data)) if entry.shares_data_with(previous_entry) => data,
                _ => with_tensor_context(name, || fetch(entry))?,
            };
            values.insert(name.to_owned(), with_tensor_context(name, || entry.apply_view(&data))?);
            previous = Some((entry, data));
        }
        let program = self.program.as_ref().map(fetch).transpose()?;
        let (metadata, training) = (self.metadata.clone(), self.training.clone());
        let (unreadable, metadata_types) = (self.unreadable.clone(), self.metadata_types.clone());
        Archive { values, unreadable, metadata, metadata_types, training, program }
            .ensure_any_readable()
    }

    fn list_entries_in_file_order(&self) -> Vec<(&str, &TensorEntry)> {
        let mut entries: Vec<_> = self.entries.iter().map(|(name, e)| (name.as_str(), e)).collect();
        entries.sort_by_key(|(_, entry)| entry.byte_range());
        entries
    }
}
