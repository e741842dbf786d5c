//! Borrowed quantized rows, as kernels read them.

use super::{
    Scheme,
    affine::{self, ChannelParams},
    blocks::{BlockFormat, with_block_format},
    scheme::QuantizedLayout,
};
use crate::{DType, Error, Position, Result, Shape, Tensor};

/// Consecutive rows (1-D slices along the last axis) of a quantized tensor.
#[derive(Clone, Copy, Debug)]
pub struct QuantizedRows<'a> {
    scheme: Scheme,
    extents: QuantizedLayout,
    pub(super) channels: ChannelParams<'a>,
    codes: &'a [u8],
    /// The index of the first row in the whole tensor, which determines its channel.
    first_row: usize,
}

#[expect(clippy::missing_errors_doc, reason = "internal to this workspace's kernels")]
impl<'a> QuantizedRows<'a> {
    /// Borrows all rows of the tensor with this scheme, shape and bytes.
    pub fn new(scheme: Scheme, shape: &[usize], bytes: &'a [u8]) -> Result<Self> {
        let extents = scheme.compute_layout(shape)?;
        if bytes.len() != extents.total_bytes {
            let (expected, actual) = (extents.total_bytes, bytes.len());
            let reason = format!(
                "`bytes` has {actual} bytes of {scheme}, but must have {expected} for `shape`"
            );
            return Err(Error::shape("quantized", reason, &[shape]));
        }
        let (channels, codes) = ChannelParams::split_header(bytes, extents.channels);
        Ok(Self { scheme, extents, channels, codes, first_row: 0 })
    }

    /// Keeps `len` rows, from `start`.
    pub fn narrow(mut self, start: usize, len: usize) -> Result<Self> {
        let start = if len == 0 { 0 } else { start };
        if len > 0 {
            start.saturating_add(len - 1).index("narrow", self.row_count())?;
        }
        self.codes = &self.codes[start * self.extents.row_bytes..][..len * self.extents.row_bytes];
        self.first_row += start;
        self.extents.rows = len;
        Ok(self)
    }

    /// Returns the same rows, read from `codes`, which is another copy of their encoded bytes.
    pub(crate) fn with_codes(self, codes: &'a [u8]) -> Self {
        Self { codes, ..self }
    }

    /// Decodes all rows to an f32 tensor of `shape`, which must have the same element count.
    pub(crate) fn dequantize(&self, shape: &Shape) -> Result<Tensor> {
        let mut values = Tensor::zeros(DType::F32, shape)?;
        for (row, values) in
            values.as_slice_mut()?.chunks_mut(self.column_count().max(1)).enumerate()
        {
            self.decode_row(row, values);
        }
        Ok(values)
    }

    /// Returns the quantization scheme.
    #[inline]
    pub fn scheme(&self) -> Scheme {
        self.scheme
    }

    /// Returns the number of rows.
    #[inline]
    pub fn row_count(&self) -> usize {
        self.extents.rows
    }

    /// Returns the number of elements per row.
    #[inline]
    pub fn column_count(&self) -> usize {
        self.extents.columns
    }

    /// Returns the encoded bytes of `row`, which must be in range.
    #[inline]
    pub fn row_bytes(&self, row: usize) -> &'a [u8] {
        &self.codes[row * self.extents.row_bytes..][..self.extents.row_bytes]
    }

    /// Decodes `row`, which must be in range, into one value per column. It is always inlined, so
    /// that it is vectorized with the caller's instruction set.
    #[inline(always)]
    pub fn decode_row(&self, row: usize, values: &mut [f32]) {
        let bytes = self.row_bytes(row);
        with_block_format!(self.scheme, B => B::decode_blocks(bytes, values), code => {
            let tensor_row = self.first_row + row;
            affine::decode_row(code, &self.extents, self.channels, tensor_row, bytes, values);
        })
    }
}
