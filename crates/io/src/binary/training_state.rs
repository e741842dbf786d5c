//! Stores the training state as JSON, in formats that have no field for it.

use std::borrow::Cow;
use std::io::{Read, Write};

use flate2::Compression;
use flate2::read::DeflateDecoder;
use flate2::write::DeflateEncoder;

use super::checkpoint::TrainingState;
use super::{FileIndex, MAX_HEADER_BYTES};
use crate::archive::Archive;
use crate::error::{Error, Result};

/// The metadata key in safetensors and GGUF files, and the prefix of an npz file's zip comment.
const KEY: &str = "tensor.training_state";

impl Archive {
    /// Returns the archive with its training state, if any, as a metadata entry.
    pub(crate) fn embed_training_state(&self) -> Result<Cow<'_, Self>> {
        let Some(training) = &self.training else { return Ok(Cow::Borrowed(self)) };
        let mut archive = Self { training: None, ..self.clone() };
        archive.metadata.insert(KEY.into(), training.to_json()?);
        archive.set_metadata_type(KEY, None);
        Ok(Cow::Owned(archive))
    }
}

impl FileIndex {
    /// Moves the entry that [`Archive::embed_training_state`] adds out of the metadata.
    pub(crate) fn extract_training_state(mut self) -> Result<Self> {
        self.metadata_types.remove(KEY);
        let json = self.metadata.remove(KEY);
        self.training = json.map(|json| TrainingState::from_json(json.as_bytes())).transpose()?;
        Ok(self)
    }
}

impl TrainingState {
    /// Encodes the state as a zip comment. It is compressed, as a comment holds only 64 KiB.
    pub(crate) fn to_zip_comment(&self) -> Result<Vec<u8>> {
        let mut encoder = DeflateEncoder::new(Vec::from(KEY), Compression::best());
        encoder.write_all(self.to_json()?.as_bytes())?;
        let comment = encoder.finish()?;
        match u16::try_from(comment.len()) {
            Ok(_) => Ok(comment),
            Err(_) => Err(Error::unsupported(format!(
                "npz cannot hold the training state of {} parameters; use safetensors",
                self.slots.len()
            ))),
        }
    }

    /// Decodes a zip comment. Returns `None` if another program wrote it.
    pub(crate) fn from_zip_comment(comment: &[u8]) -> Result<Option<Self>> {
        let compressed = comment.strip_prefix(KEY.as_bytes());
        let decode = |bytes| Self::from_json(DeflateDecoder::new(bytes).take(MAX_HEADER_BYTES));
        compressed.map(decode).transpose()
    }

    fn to_json(&self) -> Result<String> {
        serde_json::to_string(self).map_err(Error::invalid)
    }

    fn from_json(reader: impl Read) -> Result<Self> {
        serde_json::from_reader(reader)
            .map_err(|error| Error::invalid(format!("invalid `{KEY}`: {error}")))
    }
}
