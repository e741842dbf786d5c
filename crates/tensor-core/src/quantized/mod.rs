//! Quantized tensors.

mod affine;
mod blocks;
mod rows;
mod scheme;

use blocks::{BlockFormat, with_block_format};
pub use rows::QuantizedRows;
pub use scheme::{Code, Scheme};

use crate::{DType, Error, Result, Shape, Tensor};

/// A float tensor quantized with a [`Scheme`]. Clones share the bytes.
///
/// ```
/// use tensor_core::{Code, QuantizedTensor, Scheme, Tensor};
///
/// let weights = Tensor::from_slice(&[-8.0_f32, 1.0, 2.0], [3])?;
/// let quantized = QuantizedTensor::quantize(&weights, Scheme::PerTensor(Code::I8))?;
/// let half_step = quantized.scales()[0] / 2.0;
/// assert!((quantized.dequantize()?.get::<f32>([1])? - 1.0).abs() <= half_step * 1.001);
/// # Ok::<(), tensor_core::Error>(())
/// ```
#[derive(Clone)]
pub struct QuantizedTensor {
    scheme: Scheme,
    shape: Shape,
    bytes: Tensor,
}

impl QuantizedTensor {
    /// Wraps encoded bytes: a u8 tensor of any shape, such as one from a
    /// [`MappedFile`](crate::MappedFile). They are not copied if they are contiguous.
    ///
    /// # Errors
    /// Fails if `shape` is invalid for `scheme`, `bytes` has the wrong size or dtype, an affine
    /// scale is not finite, or a zero point is outside the range of the [`Code`].
    pub fn new(scheme: Scheme, shape: impl Into<Shape>, bytes: Tensor) -> Result<Self> {
        bytes.dtype().require_dtype("quantized", DType::U8)?;
        let (shape, bytes) = (shape.into(), bytes.contiguous()?);
        let channels = QuantizedRows::new(scheme, &shape, bytes.as_bytes()?)?.channels;
        if let Scheme::PerTensor(code) | Scheme::PerChannel(code, _) = scheme
            && let Some((scale, zero)) = channels
                .iter()
                .find(|(scale, zero)| !scale.is_finite() || !code.range().contains(zero))
        {
            let reason = format!(
                "{scheme} requires a finite scale and a zero point in {:?}, \
                 got scale {scale} and zero point {zero}",
                code.range()
            );
            return Err(Error::invalid("quantized", reason));
        }
        Ok(Self { scheme, shape, bytes })
    }

    /// Copies encoded bytes.
    ///
    /// # Errors
    /// Fails like [`new`](Self::new), or if the copy cannot be allocated.
    pub fn from_bytes(scheme: Scheme, shape: impl Into<Shape>, bytes: &[u8]) -> Result<Self> {
        Self::new(scheme, shape, Tensor::from_slice(bytes, [bytes.len()])?)
    }

    /// Creates an affine tensor from scales, zero points and `codes` packed as [`Scheme`]
    /// describes.
    ///
    /// # Errors
    /// Fails like [`new`](Self::new), or unless there is one scale and one zero point per channel.
    pub fn from_affine(
        scheme: Scheme,
        shape: impl Into<Shape>,
        scales: &[f32],
        zero_points: &[i32],
        codes: &[u8],
    ) -> Result<Self> {
        let shape = shape.into();
        let channels = scheme.compute_layout(&shape)?.channels;
        if [scales.len(), zero_points.len()] != [channels; 2] {
            let reason = format!(
                "{scheme} requires {channels} scales and zero points in `scales` and `zero_points`"
            );
            return Err(Error::shape(
                "quantized",
                reason,
                &[&[scales.len()], &[zero_points.len()]],
            ));
        }
        let bytes =
            [bytemuck::cast_slice(scales), bytemuck::cast_slice(zero_points), codes].concat();
        Self::from_bytes(scheme, shape, &bytes)
    }

    /// Quantizes floats. The error is at most half the quantization step of the block or channel.
    /// `Q4_0`, `Q4_1`, `Q5_0`, `Q5_1`, `Q8_0` and `MXFP4` are byte-identical to ggml, so they add
    /// the rounding error of their scale, and may clip by one step.
    ///
    /// # Errors
    /// Fails if `values` are not finite floats, their shape is invalid for `scheme`, or they are
    /// too large for a block's f16 scale.
    pub fn quantize(values: &Tensor, scheme: Scheme) -> Result<Self> {
        if !values.dtype().is_float() {
            return Err(Error::UnsupportedDType { op: "quantize", dtype: values.dtype() });
        }
        let extents = scheme.compute_layout(values.shape())?;
        let floats = values.cast(DType::F32)?.contiguous()?;
        let floats = floats.as_slice::<f32>()?;
        if let Some(index) = floats.iter().position(|x| !x.is_finite()) {
            return Err(Error::invalid(
                "quantize",
                format!("`values` must be finite, but element {index} is {} as f32", floats[index]),
            ));
        }
        let bytes = Tensor::from_bytes_with(DType::U8, [extents.total_bytes], |bytes| {
            let encoded = with_block_format!(scheme, B => B::encode_blocks(floats, bytes), code => {
                return affine::encode_affine(code, &extents, floats, bytes);
            });
            let too_large = || {
                let max_abs = floats.iter().fold(0_f32, |max_abs, x| max_abs.max(x.abs()));
                format!(
                    "`values` up to {max_abs:e} are too large for the f16 scales of {scheme}; \
                     rescale them, or use an affine scheme"
                )
            };
            encoded.ok_or_else(|| Error::invalid("quantize", too_large()))
        })?;
        Ok(Self { scheme, shape: values.shape().clone(), bytes })
    }

    /// Decodes to f32.
    ///
    /// # Errors
    /// Fails if the result cannot be allocated.
    pub fn dequantize(&self) -> Result<Tensor> {
        self.rows().dequantize(&self.shape)
    }

    /// Returns the quantization scheme.
    pub fn scheme(&self) -> Scheme {
        self.scheme
    }

    /// Returns the shape of the dequantized tensor.
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// Returns the encoded bytes, as [`from_bytes`](Self::from_bytes) takes them.
    pub fn as_bytes(&self) -> &[u8] {
        self.bytes.as_bytes().expect("made contiguous on construction")
    }

    /// Returns the encoded bytes as the u8 tensor that [`new`](Self::new) takes.
    #[doc(hidden)]
    pub fn byte_tensor(&self) -> &Tensor {
        &self.bytes
    }

    /// Returns the scale of each channel of an affine scheme. Empty for a block scheme, whose
    /// scales are inside its blocks.
    pub fn scales(&self) -> Vec<f32> {
        self.rows().channels.iter().map(|(scale, _)| scale).collect()
    }

    /// Returns the zero point of each channel of an affine scheme. Empty for a block scheme.
    pub fn zero_points(&self) -> Vec<i32> {
        self.rows().channels.iter().map(|(_, zero)| zero).collect()
    }

    /// Borrows all rows, for use by kernels.
    #[doc(hidden)]
    pub fn rows(&self) -> QuantizedRows<'_> {
        QuantizedRows::new(self.scheme, &self.shape, self.as_bytes())
            .expect("checked on construction")
    }
}

impl PartialEq for QuantizedTensor {
    fn eq(&self, other: &Self) -> bool {
        (self.scheme, &self.shape, self.as_bytes())
            == (other.scheme, &other.shape, other.as_bytes())
    }
}

impl std::fmt::Debug for QuantizedTensor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "QuantizedTensor({}, {})", self.scheme, self.shape)
    }
}
