//! Quantized, half-precision or file-backed weights, which kernels read a few rows at a time.

use std::ops::Range;

use crate::{DType, MappedFile, QuantizedRows, QuantizedTensor, Result, Scheme, Shape, Tensor};

/// The storage format of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    /// Little-endian, in row-major order.
    Dense(DType),
    /// Quantized with the given scheme.
    Quantized(Scheme),
}

impl Encoding {
    /// Returns the encoded size in bytes of a tensor of `shape`.
    pub fn byte_count(self, shape: &Shape) -> Result<usize> {
        match self {
            Self::Dense(dtype) => shape.byte_count(dtype),
            Self::Quantized(scheme) => scheme.byte_count(shape),
        }
    }

    /// Returns the dtype of the decoded values.
    pub fn dtype(self) -> DType {
        if let Self::Dense(dtype) = self { dtype } else { DType::F32 }
    }
}

impl From<DType> for Encoding {
    fn from(dtype: DType) -> Self {
        Self::Dense(dtype)
    }
}

impl From<Scheme> for Encoding {
    fn from(scheme: Scheme) -> Self {
        Self::Quantized(scheme)
    }
}

/// A tensor's encoded bytes and the metadata to read its rows (1-D slices along the last axis).
#[derive(Clone, Debug)]
pub struct EncodedTensor {
    encoding: Encoding,
    shape: Shape,
    /// For a dense in-memory tensor, a matrix in the stored dtype. For a file-backed tensor, a
    /// range of the whole-file mapping. Rows are not read through that mapping, because its pages
    /// would stay resident.
    bytes: Tensor,
    location: Option<FileLocation>,
}

#[derive(Clone, Debug)]
struct FileLocation {
    file: MappedFile,
    offset: usize,
    resident_limit: usize,
}

/// Consecutive rows of an [`EncodedTensor`].
#[derive(Debug)]
pub enum Panel<'a> {
    /// A matrix in the stored dtype.
    Dense(Tensor),
    /// Rows that are not yet decoded.
    Quantized(QuantizedRows<'a>),
}

impl EncodedTensor {
    /// Creates a tensor backed by `file` at `offset`, with at most `resident_limit` bytes in
    /// memory.
    pub fn from_file(
        file: &MappedFile,
        offset: usize,
        encoding: Encoding,
        shape: Shape,
        resident_limit: usize,
    ) -> Result<Self> {
        let bytes = file.tensor(offset, DType::U8, [encoding.byte_count(&shape)?])?;
        if let Encoding::Quantized(scheme) = encoding {
            QuantizedTensor::new(scheme, &shape, bytes.clone())?;
        }
        let location = Some(FileLocation { file: file.clone(), offset, resident_limit });
        Ok(Self { encoding, shape, bytes, location })
    }

    /// Wraps an in-memory tensor, and copies it only if it is not contiguous.
    pub fn from_tensor(tensor: &Tensor) -> Result<Self> {
        let (shape, encoding) = (tensor.shape().clone(), tensor.dtype().into());
        let encoded = Self { encoding, shape, bytes: tensor.contiguous()?, location: None };
        Ok(Self { bytes: encoded.bytes.reshape(encoded.matrix_dims())?, ..encoded })
    }

    /// Returns the storage format.
    pub fn encoding(&self) -> Encoding {
        self.encoding
    }

    /// Returns the shape of the decoded tensor.
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// Returns the underlying storage.
    pub fn bytes(&self) -> &Tensor {
        &self.bytes
    }

    /// Returns the limit on resident bytes, if the tensor is file-backed.
    pub fn resident_limit(&self) -> Option<usize> {
        self.location.as_ref().map(|location| location.resident_limit)
    }

    /// Returns `[row_count, column_count]`.
    pub fn matrix_dims(&self) -> [usize; 2] {
        let (&columns, leading) = self.shape.split_last().unwrap_or((&1, &[]));
        [leading.iter().product(), columns]
    }

    /// Returns the size of one row in bytes, excluding the header of affine scales and zero points.
    pub fn row_bytes(&self) -> usize {
        let (block_len, block_bytes) = match self.encoding {
            Encoding::Dense(dtype) => (1, dtype.size()),
            Encoding::Quantized(scheme) => scheme.block_sizes(),
        };
        self.matrix_dims()[1].div_ceil(block_len) * block_bytes
    }

    /// Returns a zero-copy [`QuantizedTensor`], if the encoding is quantized.
    pub fn quantized(&self) -> Option<QuantizedTensor> {
        let Encoding::Quantized(scheme) = self.encoding else { return None };
        QuantizedTensor::new(scheme, &self.shape, self.bytes.clone()).ok()
    }

    /// Decodes the whole tensor, ignoring the resident limit.
    pub fn decode(&self) -> Result<Tensor> {
        self.with_rows(0..self.matrix_dims()[0], |panel| match panel {
            Panel::Dense(rows) => rows.reshape(&self.shape),
            Panel::Quantized(rows) => rows.dequantize(&self.shape),
        })
    }

    /// Calls `read` on `rows`, which must be in range. File-backed rows are mapped only for the
    /// call.
    pub fn with_rows<T>(
        &self,
        rows: Range<usize>,
        read: impl FnOnce(Panel<'_>) -> Result<T>,
    ) -> Result<T> {
        let ([count, columns], row_bytes) = (self.matrix_dims(), self.row_bytes());
        let start = || self.bytes.len() - (count - rows.start) * row_bytes;
        let map = |location: &FileLocation| {
            location.file.map_range(location.offset + start(), rows.len() * row_bytes)
        };
        let window = self.location.as_ref().map(map).transpose()?;
        read(match (self.encoding, &window) {
            (Encoding::Dense(dtype), Some(window)) => {
                Panel::Dense(window.tensor(0, dtype, [rows.len(), columns])?)
            }
            (Encoding::Dense(_), None) => {
                Panel::Dense(self.bytes.narrow(0, rows.start, rows.len())?)
            }
            (Encoding::Quantized(scheme), window) => {
                let all = QuantizedRows::new(scheme, &self.shape, self.bytes.as_bytes()?)?;
                let rows = all.narrow(rows.start, rows.len())?;
                Panel::Quantized(
                    window.as_ref().map_or(rows, |map| rows.with_codes(map.as_bytes())),
                )
            }
        })
    }
}

impl From<QuantizedTensor> for EncodedTensor {
    fn from(tensor: QuantizedTensor) -> Self {
        let (shape, bytes) = (tensor.shape().clone(), tensor.byte_tensor().clone());
        Self { encoding: tensor.scheme().into(), shape, bytes, location: None }
    }
}
