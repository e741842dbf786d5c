//! Quantization schemes and their byte layouts.

use std::{fmt, ops::RangeInclusive};

use super::blocks::{BlockFormat, with_block_format};
use crate::{Error, Position, Result, Shape};

/// The quantization format of a [`QuantizedTensor`](crate::QuantizedTensor).
///
/// The block schemes are byte-identical to ggml's, and require the last axis to be a multiple of
/// the block size. The two affine schemes decode to `scale * (code - zero_point)`. They store all
/// scales (f32), all zero points (i32), and then the quantized values in row-major order, low
/// nibble first, with each slice along the last axis starting a new byte.
#[doc(alias = "qscheme", alias = "quantization_type", alias = "ggml_type")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[expect(non_camel_case_types, reason = "ggml's names")]
pub enum Scheme {
    /// Blocks of 32 with one scale: 4.5 bits an element.
    Q4_0,
    /// Blocks of 32 with one scale: 8.5 bits an element.
    Q8_0,
    /// Blocks of 256 with a scale and a minimum for each 32: 4.5 bits an element.
    Q4_K,
    /// Blocks of 256 with a scale for each 16: 6.5625 bits an element.
    Q6_K,
    /// Affine, with one scale and one zero point.
    PerTensor(Code),
    /// Affine, with a scale and a zero point for each index along the given axis.
    PerChannel(Code, usize),
    /// Blocks of 32 with one scale and one minimum: 5 bits an element.
    Q4_1,
    /// Blocks of 32 with one scale: 5.5 bits an element.
    Q5_0,
    /// Blocks of 32 with one scale and one minimum: 6 bits an element.
    Q5_1,
    /// Blocks of 256 with a scale and a minimum for each 16: 2.625 bits an element.
    Q2_K,
    /// Blocks of 256 with a scale for each 16: 3.4375 bits an element.
    Q3_K,
    /// Blocks of 256 with a scale and a minimum for each 32: 5.5 bits an element.
    Q5_K,
    /// Blocks of 32 with one scale and a non-uniform codebook: 4.5 bits an element.
    IQ4_NL,
    /// Blocks of 256 with a scale for each 32 and a non-uniform codebook: 4.25 bits an element.
    IQ4_XS,
    /// Blocks of 32 4-bit floats with one power-of-two scale: 4.25 bits an element.
    MXFP4,
}

/// The integer type of the quantized values of an affine [`Scheme`].
#[doc(alias = "qint8", alias = "quint8", alias = "quantized_dtype")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Code {
    /// -8 to 7.
    I4,
    /// 0 to 15.
    U4,
    /// -128 to 127.
    I8,
    /// 0 to 255.
    U8,
    /// -32768 to 32767.
    I16,
    /// 0 to 65535.
    U16,
}

impl Code {
    /// Returns the bit width of one quantized value.
    pub const fn bits(self) -> usize {
        match self {
            Self::I4 | Self::U4 => 4,
            Self::I8 | Self::U8 => 8,
            Self::I16 | Self::U16 => 16,
        }
    }

    /// Returns the range of the quantized values.
    pub const fn range(self) -> RangeInclusive<i32> {
        let count = 1 << self.bits();
        let min_code = if matches!(self, Self::I4 | Self::I8 | Self::I16) { -count / 2 } else { 0 };
        min_code..=min_code + count - 1
    }
}

/// The byte layout of a quantized tensor. A row is a 1-D slice along the last axis.
#[derive(Clone, Copy, Debug)]
pub(super) struct QuantizedLayout {
    pub(super) rows: usize,
    pub(super) columns: usize,
    pub(super) row_bytes: usize,
    /// The number of affine scales, and of zero points.
    pub(super) channels: usize,
    /// The number of consecutive rows that share a channel, or `None` if each column is a channel.
    pub(super) rows_per_channel: Option<usize>,
    pub(super) total_bytes: usize,
}

impl Scheme {
    /// Returns the element count and byte size of the smallest independently encoded block.
    #[doc(hidden)]
    pub const fn block_sizes(self) -> (usize, usize) {
        with_block_format!(self, B => B::SIZES, code => match code.bits() {
            4 => (2, 1),
            bits => (1, bits / 8),
        })
    }

    /// Returns the encoded size in bytes of a tensor of `shape`.
    ///
    /// # Errors
    /// Fails if the last axis is not a multiple of the block size, the channel axis is out of
    /// range, or the size overflows.
    pub fn byte_count(self, shape: &[usize]) -> Result<usize> {
        self.compute_layout(shape).map(|extents| extents.total_bytes)
    }

    pub(super) fn compute_layout(self, shape: &[usize]) -> Result<QuantizedLayout> {
        // No scheme uses more than 10 bytes per element, so this check bounds all the sums below.
        let overflow = |_| Error::Overflow { shape: Box::new(shape.into()) };
        Shape::from(shape).prepend(16).element_count().map_err(overflow)?;
        let (&columns, leading) = shape.split_last().unwrap_or((&1, &[]));
        let rows: usize = leading.iter().product();
        let (block_len, block_bytes) = self.block_sizes();
        let (channels, rows_per_channel) = match self {
            Self::PerTensor(_) => (1, Some(rows)),
            Self::PerChannel(_, axis) => {
                let axis = axis.axis("quantize", shape.len())?;
                (shape[axis], leading.get(axis + 1..).map(|between| between.iter().product()))
            }
            _ if columns.is_multiple_of(block_len) => (0, None),
            _ => {
                let reason =
                    format!("{self} requires a last axis that is a multiple of {block_len}");
                return Err(Error::shape("quantize", reason, &[shape]));
            }
        };
        let row_bytes = columns.div_ceil(block_len) * block_bytes;
        let total_bytes = 8 * channels + rows * row_bytes;
        Ok(QuantizedLayout { rows, columns, row_bytes, channels, rows_per_channel, total_bytes })
    }
}

impl fmt::Display for Scheme {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::PerTensor(code) => write!(f, "{code:?} per tensor"),
            Self::PerChannel(code, axis) => write!(f, "{code:?} per channel of axis {axis}"),
            block => write!(f, "{block:?}"),
        }
    }
}
