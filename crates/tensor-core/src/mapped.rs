//! Memory-mapped tensors.

use std::{
    fs::File,
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use memmap2::{Mmap, MmapOptions};

use crate::{DType, Error, Result, Shape, Tensor};

/// A read-only memory-mapped file. Its clones and tensors share one mapping, which lives until the
/// last of them is dropped. Tensors are copy-on-write, so the file never changes.
#[doc(alias = "mmap", alias = "memmap")]
#[derive(Clone, Debug)]
pub struct MappedFile {
    path: Arc<Path>,
    file: Arc<File>,
    map: Arc<Mmap>,
}

impl MappedFile {
    /// Maps a whole file. Pages are read when they are first used.
    ///
    /// # Safety
    /// The file must not be modified or truncated while it is mapped. Replacing it by renaming
    /// another file over it is safe.
    ///
    /// # Errors
    /// Fails if the file cannot be opened or mapped.
    pub unsafe fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let to_error = |cause| make_file_error(path, cause);
        let file = File::open(path).map_err(to_error)?;
        // SAFETY: the caller guarantees that the file is not modified while it is mapped.
        let map = unsafe { Mmap::map(&file) }.map_err(to_error)?;
        Ok(Self { path: path.into(), file: Arc::new(file), map: Arc::new(map) })
    }

    /// Maps a byte range of the whole file separately, so that dropping it releases its pages.
    #[doc(hidden)]
    pub fn map_range(&self, offset: usize, len: usize) -> Result<Self> {
        if offset.saturating_add(len) > self.map.len() {
            let size = self.map.len();
            let reason = format!("cannot map {len} bytes at offset {offset}: the file has {size}");
            return Err(self.make_unexpected_eof_error(reason));
        }
        let mut options = MmapOptions::new();
        // SAFETY: the caller of `open` guarantees that the file is not modified while it is mapped.
        let map = unsafe { options.offset(offset as u64).len(len).populate().map(&*self.file) };
        let map = map.map_err(|cause| make_file_error(&self.path, cause))?;
        Ok(Self { map: Arc::new(map), ..self.clone() })
    }

    /// Returns the file's contents.
    pub fn as_bytes(&self) -> &[u8] {
        &self.map
    }

    /// Returns the little-endian, row-major tensor that starts `offset` bytes into the file. It is
    /// copied only if `offset` is not a multiple of the element's size.
    ///
    /// # Errors
    /// Fails if the tensor extends past the end of the file, or a bool is neither 0 nor 1.
    pub fn tensor(&self, offset: usize, dtype: DType, shape: impl Into<Shape>) -> Result<Tensor> {
        let shape = shape.into();
        let size = shape.byte_count(dtype)?;
        let Some(bytes) = self.map.get(offset..offset.saturating_add(size)) else {
            let end = self.map.len();
            let reason = format!(
                "{dtype} {shape} requires {size} bytes at offset {offset}, but the file has {end}"
            );
            return Err(self.make_unexpected_eof_error(reason));
        };
        if bytes.as_ptr().addr().is_multiple_of(dtype.size()) {
            Tensor::from_mmap(&self.map, offset, dtype, shape)
        } else {
            Tensor::from_bytes(dtype, shape, bytes)
        }
    }

    fn make_unexpected_eof_error(&self, reason: String) -> Error {
        make_file_error(&self.path, io::Error::new(io::ErrorKind::UnexpectedEof, reason))
    }
}

fn make_file_error(path: &Path, cause: io::Error) -> Error {
    Error::File { path: path.into(), kind: cause.kind(), reason: cause.to_string().into() }
}

/// A tensor at an offset in a file, which is mapped only while it is active.
#[derive(Clone, Debug)]
pub struct FileTensor {
    path: PathBuf,
    offset: usize,
    dtype: DType,
    shape: Shape,
    active: Option<Tensor>,
}

impl FileTensor {
    /// Describes the tensor, without opening the file. `offset` is in bytes.
    pub fn new(
        path: impl Into<PathBuf>,
        offset: usize,
        dtype: DType,
        shape: impl Into<Shape>,
    ) -> Self {
        Self { path: path.into(), offset, dtype, shape: shape.into(), active: None }
    }

    /// Returns the element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Returns the shape.
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// Maps the tensor, unless it is active already. Changes go to a copy in memory, not to the
    /// file: to keep them, save the tensor that [`deactivate`](Self::deactivate) returns.
    ///
    /// # Safety
    /// The file must not be modified or truncated until the tensor and all its clones are dropped.
    ///
    /// # Errors
    /// Fails like [`MappedFile::open`] and [`MappedFile::tensor`].
    pub unsafe fn activate(&mut self) -> Result<&mut Tensor> {
        let tensor = match self.active.take() {
            Some(tensor) => tensor,
            // SAFETY: the caller guarantees that the file is not modified while it is mapped.
            None => unsafe { MappedFile::open(&self.path) }?.tensor(
                self.offset,
                self.dtype,
                &self.shape,
            )?,
        };
        Ok(self.active.insert(tensor))
    }

    /// Returns the tensor, if it is active.
    pub fn tensor(&self) -> Option<&Tensor> {
        self.active.as_ref()
    }

    /// Removes and returns the tensor. Dropping it unmaps the file.
    pub fn deactivate(&mut self) -> Option<Tensor> {
        self.active.take()
    }
}
