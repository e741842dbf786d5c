//! Data without a header.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use tensor_core::{DType, Shape, Tensor};

use crate::archive::Archive;
use crate::binary::{FileIndex, TensorEntry};
use crate::error::{Error, Result, with_file_context};

/// A reader for headerless row-major data, as written by C's `fwrite` or NumPy's `tofile`. Other
/// data may precede and follow it, and any nonzero byte is a true bool. To memory-map such a file,
/// see [`tensor_core::FileTensor`].
#[derive(Clone, Debug)]
#[must_use]
#[doc(alias = "fromfile")]
pub struct Raw {
    dtype: DType,
    shape: Shape,
    offset: u64,
    big_endian: bool,
}

impl Raw {
    /// Creates a reader for little-endian elements that start at offset 0.
    pub fn new(dtype: DType, shape: impl Into<Shape>) -> Self {
        Self { dtype, shape: shape.into(), offset: 0, big_endian: false }
    }

    /// Sets the byte offset of the first element. It need not be aligned.
    pub fn offset(self, offset: u64) -> Self {
        Self { offset, ..self }
    }

    /// Sets whether the elements are big-endian.
    pub fn big_endian(self, big_endian: bool) -> Self {
        Self { big_endian, ..self }
    }

    /// Reads from a file.
    ///
    /// # Errors
    /// If the file cannot be read or is too short.
    pub fn load(&self, path: impl AsRef<Path>) -> Result<Tensor> {
        let path = path.as_ref();
        with_file_context(path, || {
            let index = FileIndex { end: None, ..FileIndex::from_single_entry(self.to_entry()?) };
            index.load_archive(&mut File::open(path)?)?.only_tensor().cloned()
        })
    }

    /// Reads from a stream or a byte slice, and stops after the last element.
    ///
    /// # Errors
    /// As for [`load`](Self::load).
    pub fn read(&self, mut reader: impl Read) -> Result<Tensor> {
        if io::copy(&mut reader.by_ref().take(self.offset), &mut io::sink())? < self.offset {
            return Err(Error::truncated());
        }
        self.to_entry()?.read_stream(&mut reader)?.require_dense(Archive::UNNAMED).cloned()
    }

    fn to_entry(&self) -> Result<TensorEntry> {
        let shape: Vec<_> = self.shape.iter().map(|&len| len as u64).collect();
        let mut entry = TensorEntry::new(self.dtype, &shape, self.offset)?;
        entry.big_endian = self.big_endian;
        Ok(entry)
    }
}
