//! Memory-mapped archives.

use std::collections::{BTreeMap, HashSet};
use std::io::Cursor;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use tensor_core::{MappedFile, Tensor};

use crate::archive::{Archive, Value};
use crate::binary::{FileIndex, TensorEntry};
use crate::error::{Result, with_file_context, with_tensor_context};
use crate::format::Format;
use crate::shards;

/// A checkpoint, safetensors, GGUF, PyTorch or npy file, or all shards of one, mapped read-only.
///
/// Opening reads only the header, and fetching a tensor touches only its pages. The tensors share
/// the mapping and keep it alive. They are copy-on-write, so the file never changes. Big-endian
/// and misaligned data is copied when it is fetched.
///
/// ```
/// use tensor_core::Tensor;
/// use tensor_io::{Archive, MappedArchive};
///
/// # let directory = tempfile::tempdir()?;
/// # let path = directory.path().join("model.ckpt");
/// Archive::from_iter([("scale", Tensor::scalar(2.0_f32))]).save(&path)?;
/// // SAFETY: nothing writes to the file in place.
/// let mapped = unsafe { MappedArchive::open(&path)? };
/// assert_eq!(mapped.tensor("scale")?.item::<f32>()?, 2.0);
/// # Ok::<(), tensor_io::Error>(())
/// ```
#[derive(Debug)]
#[doc(alias = "mmap", alias = "memmap", alias = "safe_open")]
pub struct MappedArchive {
    pub(crate) path: PathBuf,
    pub(crate) shards: Vec<(PathBuf, MappedFile)>,
    pub(crate) index: FileIndex,
    /// The byte ranges whose checksums have been verified.
    verified: Mutex<HashSet<(usize, u64, u64)>>,
}

impl MappedArchive {
    /// Maps a file, [detecting](Format::detect) its format.
    ///
    /// # Safety
    /// As for [`open_as`](Self::open_as).
    ///
    /// # Errors
    /// If the format is unknown, and as for [`open_as`](Self::open_as).
    pub unsafe fn open(path: impl AsRef<Path>) -> Result<Self> {
        // SAFETY: the caller guarantees that the file is not modified or truncated while mapped.
        unsafe { Self::open_as(&path, Format::detect(&path)?) }
    }

    /// Maps a file in the given `format`.
    ///
    /// # Safety
    /// The file must not be modified or truncated while this archive or any tensor from it is
    /// alive. Saving over it with this crate is safe, because that replaces it with a new file.
    ///
    /// # Errors
    /// If the file or its format cannot be mapped, it is truncated, or its header is corrupt.
    pub unsafe fn open_as(path: impl AsRef<Path>, format: Format) -> Result<Self> {
        let path = path.as_ref();
        let (shards, index) = shards::open_shards(path, format, |path, format| {
            // SAFETY: the caller guarantees that no shard is modified or truncated while mapped.
            let file = unsafe { MappedFile::open(path)? };
            let mut source = Cursor::new(file.as_bytes());
            let index = format.read_index(&mut source)?.validate_ranges(&mut source)?;
            Ok((file, index))
        })?;
        Ok(Self { path: path.to_owned(), shards, index, verified: Mutex::default() })
    }

    /// Returns the tensor names, sorted.
    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.index.entries.keys().map(String::as_str)
    }

    /// See [`Archive::unreadable`].
    pub fn unreadable(&self) -> impl ExactSizeIterator<Item = (&str, &str)> {
        self.index.unreadable.iter()
    }

    /// Returns the key-value metadata. See [`Archive::metadata`].
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.index.metadata
    }

    /// Returns the dense or quantized tensor named `name`. The first call verifies its checksum,
    /// if the format has checksums.
    ///
    /// # Errors
    /// If there is no such tensor, or it is corrupt or unreadable.
    pub fn value(&self, name: &str) -> Result<Value> {
        with_file_context(&self.path, || {
            let entry = self.index.unreadable.get_readable(name, &self.index.entries)?;
            with_tensor_context(name, || entry.apply_view(&self.fetch_value(entry)?))
        })
    }

    /// Returns the dense tensor named `name`.
    ///
    /// # Errors
    /// If it is quantized, and as for [`value`](Self::value).
    pub fn tensor(&self, name: &str) -> Result<Tensor> {
        with_file_context(&self.path, || self.value(name)?.require_dense(name).cloned())
    }

    /// Returns the entire contents as an archive, verified but not copied.
    ///
    /// # Errors
    /// If a tensor is corrupt.
    pub fn to_archive(&self) -> Result<Archive> {
        with_file_context(&self.path, || self.index.to_archive(|entry| self.fetch_value(entry)))
    }

    fn fetch_value(&self, entry: &TensorEntry) -> Result<Value> {
        let verified = || self.verified.lock().unwrap_or_else(PoisonError::into_inner);
        let (range, (path, file)) = (entry.byte_range(), &self.shards[entry.shard]);
        let needs_verification = !verified().contains(&range);
        let value = with_file_context(path, || entry.map_value(file, needs_verification))?;
        verified().insert(range);
        Ok(value)
    }
}
