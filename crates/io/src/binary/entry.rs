//! The location and encoding of one tensor in a file.

use std::io::{Read, SeekFrom};
use std::sync::Arc;

use tensor_core::{DType, Encoding, Layout, MappedFile, QuantizedTensor, Shape, Tensor};

use super::{ReadSeek, read_exact_vec, verify_checksum};
use crate::archive::Value;
use crate::error::{Error, Result};

/// The maximum rank of a stored tensor, equal to NumPy's limit.
const MAX_RANK: usize = 64;

/// Data is read in chunks small enough to still be in the CPU cache when they are checksummed.
const READ_CHUNK_BYTES: usize = 256 << 10;

#[derive(Clone, Debug)]
pub(crate) struct TensorEntry {
    encoding: Encoding,
    shape: Shape,
    len: usize,
    pub(crate) offset: u64,
    pub(crate) big_endian: bool,
    pub(crate) column_major: bool,
    pub(crate) checksum: Option<u32>,
    /// The tensor's layout within its storage, if the data is a storage that tensors may share.
    pub(crate) view: Option<Layout>,
    /// The index of the file that holds the data, in a sharded model.
    pub(crate) shard: usize,
    /// The data, if it was decoded with the header. The entry then has an empty byte range.
    inline_data: Option<Arc<[u8]>>,
}

impl TensorEntry {
    /// Creates an entry for little-endian, row-major data without a checksum.
    pub(crate) fn new(encoding: impl Into<Encoding>, shape: &[u64], offset: u64) -> Result<Self> {
        Self::check_rank(shape.len())?;
        // A dim that exceeds `usize` saturates, so `byte_count` reports an overflow.
        let shape: Shape = shape.iter().map(|&len| len.try_into().unwrap_or(usize::MAX)).collect();
        let encoding = encoding.into();
        let len = encoding.byte_count(&shape)?;
        let (big_endian, column_major, checksum, view) = (false, false, None, None);
        Ok(Self {
            encoding,
            shape,
            len,
            offset,
            big_endian,
            column_major,
            checksum,
            view,
            shard: 0,
            inline_data: None,
        })
    }

    pub(crate) fn check_rank(rank: usize) -> Result<()> {
        if rank <= MAX_RANK {
            return Ok(());
        }
        Err(Error::unsupported(format!("the rank must be at most {MAX_RANK}, got {rank}")))
    }

    pub(crate) fn set_inline_data(&mut self, bytes: Vec<u8>) -> Result<()> {
        if bytes.len() != self.len {
            let (expected, actual) = (self.len, bytes.len());
            return Err(Error::invalid(format!("expected {expected} bytes of data, got {actual}")));
        }
        self.inline_data = Some(bytes.into());
        Ok(())
    }

    #[cfg(feature = "pretrained-local")]
    pub(crate) fn encoding(&self) -> Encoding {
        self.encoding
    }

    pub(crate) fn byte_count(&self) -> usize {
        self.len
    }

    pub(crate) fn end_offset(&self) -> u64 {
        self.offset.saturating_add(if self.inline_data.is_some() { 0 } else { self.len as u64 })
    }

    /// Returns the shard index and the start and end offsets of the data.
    pub(crate) fn byte_range(&self) -> (usize, u64, u64) {
        (self.shard, self.offset, self.end_offset())
    }

    pub(crate) fn shares_data_with(&self, other: &Self) -> bool {
        let storage = |entry: &Self| {
            entry.view.as_ref().map(|_| (entry.byte_range(), entry.encoding.dtype()))
        };
        storage(self).is_some_and(|own_storage| Some(own_storage) == storage(other))
    }

    /// Applies the entry's view, if any, to the `data` that the read and map methods return.
    pub(crate) fn apply_view(&self, data: &Value) -> Result<Value> {
        match (&self.view, data) {
            (Some(view), Value::Dense(storage)) => Ok(storage.view_with_layout(view)?.into()),
            _ => Ok(data.clone()),
        }
    }

    pub(crate) fn seek_and_read(&self, source: &mut dyn ReadSeek) -> Result<Value> {
        if let Some(bytes) = &self.inline_data {
            return self.read_value(&mut &bytes[..]);
        }
        source.seek(SeekFrom::Start(self.offset))?;
        self.read_value(source)
    }

    /// Reads the data directly into a new tensor. `reader` must be positioned at the data, and the
    /// caller must have checked that the file is long enough.
    pub(crate) fn read_value(&self, reader: &mut dyn Read) -> Result<Value> {
        self.build_value(|dtype, shape| {
            Tensor::from_bytes_with(dtype, shape, |bytes| {
                let mut hasher = crc32fast::Hasher::new();
                for chunk in bytes.chunks_mut(READ_CHUNK_BYTES) {
                    reader.read_exact(chunk)?;
                    if self.checksum.is_some() {
                        hasher.update(chunk);
                    }
                    if self.big_endian && dtype.size() > 1 {
                        chunk.chunks_exact_mut(dtype.real().size()).for_each(<[u8]>::reverse);
                    }
                    // NumPy and PyTorch treat any nonzero byte as true.
                    if dtype == DType::Bool {
                        chunk.iter_mut().for_each(|byte| *byte = (*byte).min(1));
                    }
                }
                self.verify_checksum(|| hasher.finalize())
            })
        })
    }

    /// Reads from a stream that may end early, such as a decompressor's.
    pub(crate) fn read_stream(&self, reader: &mut dyn Read) -> Result<Value> {
        self.read_value(&mut &read_exact_vec(reader, self.len as u64)?[..])
    }

    /// Returns the tensor backed by `file`. The caller must have checked that it is long enough.
    pub(crate) fn map_value(&self, file: &MappedFile, verify: bool) -> Result<Value> {
        if let Some(bytes) = &self.inline_data {
            return self.read_value(&mut &bytes[..]);
        }
        let offset = self.offset as usize;
        let mut bytes = &file.as_bytes()[offset..][..self.len];
        if verify {
            self.verify_checksum(|| crc32fast::hash(bytes))?;
        }
        let is_bool = self.encoding.dtype() == DType::Bool;
        if self.big_endian || is_bool && bytes.iter().any(|&byte| byte > 1) {
            return self.read_value(&mut bytes);
        }
        self.build_value(|dtype, shape| Ok(file.tensor(offset, dtype, shape)?))
    }

    /// Builds the value from the row-major tensor that `fetch` returns.
    fn build_value(&self, fetch: impl FnOnce(DType, Shape) -> Result<Tensor>) -> Result<Value> {
        Ok(match self.encoding {
            Encoding::Dense(dtype) if self.column_major => {
                fetch(dtype, self.shape.iter().rev().copied().collect())?.reverse_axes().into()
            }
            Encoding::Dense(dtype) => fetch(dtype, self.shape.clone())?.into(),
            Encoding::Quantized(scheme) => {
                let bytes = fetch(DType::U8, [self.len].into())?;
                QuantizedTensor::new(scheme, &self.shape, bytes)?.into()
            }
        })
    }

    fn verify_checksum(&self, actual: impl FnOnce() -> u32) -> Result<()> {
        self.checksum.map_or(Ok(()), |expected| verify_checksum("the data", expected, actual()))
    }
}

#[cfg(feature = "graph")]
impl TensorEntry {
    /// Returns the shape of the tensor, which may be a view of the data.
    pub(crate) fn tensor_shape(&self) -> &Shape {
        self.view.as_ref().map_or(&self.shape, Layout::shape)
    }

    /// Returns whether the data is floats that kernels can read directly from the file.
    pub(crate) fn can_be_file_backed(&self) -> bool {
        let covers_storage = |view: &Layout| {
            view.is_contiguous() && (view.offset(), view.len()) == (0, self.shape[0])
        };
        let is_row_major_le =
            !self.big_endian && !self.column_major && self.view.iter().all(covers_storage);
        self.encoding.dtype().is_float() && is_row_major_le && self.inline_data.is_none()
    }

    /// Verifies the checksum while mapping at most `resident_limit` bytes, then unmaps the data.
    pub(crate) fn to_file_backed_tensor(
        &self,
        file: &MappedFile,
        resident_limit: usize,
    ) -> Result<tensor_core::EncodedTensor> {
        let (offset, mut hasher) = (self.offset as usize, crc32fast::Hasher::new());
        if self.checksum.is_some() {
            let chunk_bytes = resident_limit.clamp(4096, 16 * READ_CHUNK_BYTES);
            for start in (0..self.len).step_by(chunk_bytes) {
                hasher.update(
                    file.map_range(offset + start, chunk_bytes.min(self.len - start))?.as_bytes(),
                );
            }
        }
        self.verify_checksum(|| hasher.finalize())?;
        let shape = self.tensor_shape().clone();
        Ok(tensor_core::EncodedTensor::from_file(
            file,
            offset,
            self.encoding,
            shape,
            resident_limit,
        )?)
    }
}
