//! Operations on quantized or half-precision weights, which are never dequantized in full.

mod few_rows;
#[cfg(target_arch = "x86_64")]
mod gemv;
mod integer;
mod matmul;
#[cfg(test)]
mod tests;
mod unpack;

pub(crate) use matmul::LowPrecisionMatmulKernel;
pub use matmul::Rounding;
use matmul::Weights;
use tensor_core::{
    DType, Error, Panel, QuantizedRows, QuantizedTensor, Result, Shape, Tensor, TensorView,
    TensorViewMut,
};

use crate::prepared::{MemoryFormat, prepare_and_run, select_compute_dtype};
use crate::simd::{SimdIsa, with_isa};

mod sealed {
    pub trait Sealed {}

    impl Sealed for tensor_core::QuantizedTensor {}
}

/// Operations on quantized weights of shape `(n, k)` that do not dequantize the whole tensor.
pub trait QuantizedOps: sealed::Sealed {
    /// Multiplies `x` of shape `(.., k)` by the transposed weights, as in a linear layer. The
    /// result has shape `(.., n)` and the dtype of `x`. Accumulation is in f32, and `x` is not
    /// quantized.
    ///
    /// # Errors
    /// If `x` is not a float tensor, the shapes are incompatible, or allocation fails.
    fn linear<'x>(&self, x: impl Into<TensorView<'x>>) -> Result<Tensor>;

    /// Computes [`linear`](Self::linear) in integers, which is several times faster for a block
    /// scheme. Each block of 32 elements in a row of `x` is quantized to 8 bits, with an error of
    /// up to 1/254 of the block's largest magnitude.
    ///
    /// # Errors
    /// As for [`linear`](Self::linear).
    #[doc(alias = "quantize_dynamic")]
    fn linear_int8<'x>(&self, x: impl Into<TensorView<'x>>) -> Result<Tensor>;

    /// Gathers the rows at the i64 `indices`, as an f32 tensor of shape `(..indices, k)`.
    ///
    /// # Errors
    /// If the weights are not a matrix, an index is out of range, or allocation fails.
    #[doc(alias("embedding", "index_select"))]
    fn take_rows<'i>(&self, indices: impl Into<TensorView<'i>>) -> Result<Tensor>;
}

impl QuantizedOps for QuantizedTensor {
    fn linear<'x>(&self, x: impl Into<TensorView<'x>>) -> Result<Tensor> {
        apply_quantized_linear(self, &x.into(), Rounding::None)
    }

    fn linear_int8<'x>(&self, x: impl Into<TensorView<'x>>) -> Result<Tensor> {
        let has_blocks = unpack::GroupFormat::from_scheme(self.scheme()).is_some();
        apply_quantized_linear(
            self,
            &x.into(),
            if has_blocks { Rounding::Int8 } else { Rounding::None },
        )
    }

    fn take_rows<'i>(&self, indices: impl Into<TensorView<'i>>) -> Result<Tensor> {
        gather_quantized_rows(self, &indices.into())
    }
}

fn apply_quantized_linear(
    weights: &QuantizedTensor,
    x: &TensorView,
    rounding: Rounding,
) -> Result<Tensor> {
    let (batch, n, k) = match (&x.shape()[..], &weights.shape()[..]) {
        ([batch @ .., depth], &[n, k]) if *depth == k => (batch, n, k),
        (x, weights) => {
            return Err(Error::shape(
                "linear",
                "`x` and the weights must have shapes (.., k) and (n, k)",
                &[x, weights],
            ));
        }
    };
    let m = batch.iter().product();
    let mut out = Tensor::zeros(x.dtype(), append_dim(batch, n))?;
    let mut multiply = |x: TensorView| {
        low_precision_matmul(
            &x.reshape([m, k])?,
            &Panel::Quantized(weights.rows()),
            rounding,
            &mut out.view_mut()?.reshape([m, n])?,
        )
    };
    match x.layout().reshape([m, k]) {
        Some(_) => multiply(x.view())?,
        None => multiply(x.to_tensor()?.view())?,
    }
    Ok(out)
}

fn gather_quantized_rows(weights: &QuantizedTensor, indices: &TensorView) -> Result<Tensor> {
    let &[_, k] = &weights.shape()[..] else {
        return Err(Error::shape("take_rows", "the weights must be a matrix", &[weights.shape()]));
    };
    let mut out = Tensor::zeros(DType::F32, append_dim(indices.shape(), k))?;
    dequantize_rows(weights.rows(), indices, &mut out.view_mut()?)?;
    Ok(out)
}

fn append_dim(shape: &[usize], len: usize) -> Shape {
    shape.iter().copied().chain([len]).collect()
}

/// Computes `out = x weightsᵀ`, for a float `x` of shape `(m, k)`, `(n, k)` weights and `(m, n)`
/// `out`. Accumulation is in f32. Unquantized weights must be contiguous f16, bf16 or f32.
///
/// # Errors
/// If the shapes are incompatible, or the dtypes differ or are not floats.
pub fn low_precision_matmul(
    x: &TensorView,
    weights: &Panel,
    rounding: Rounding,
    out: &mut TensorViewMut,
) -> Result<()> {
    match weights {
        Panel::Quantized(rows) => {
            let shape = [rows.row_count(), rows.column_count()];
            multiply_stored_weights(x, Weights::Quantized(*rows), shape, rounding, out)
        }
        Panel::Dense(rows) => multiply_dense_weights(x, &rows.view(), rounding, out),
    }
}

/// Computes [`low_precision_matmul`] for `x` and contiguous `weights` of one half-precision dtype.
pub(crate) fn half_precision_matmul(
    x: &TensorView,
    weights: &TensorView,
    out: &mut TensorViewMut,
) -> Result<()> {
    // Rounding to bf16 is lossless for operands that are already bf16.
    let rounding = if x.dtype() == DType::BF16 { Rounding::Bf16 } else { Rounding::None };
    multiply_dense_weights(x, weights, rounding, out)
}

fn multiply_dense_weights(
    x: &TensorView,
    rows: &TensorView,
    rounding: Rounding,
    out: &mut TensorViewMut,
) -> Result<()> {
    let weights = match rows.dtype() {
        DType::F16 => Weights::F16(rows.as_slice()?),
        DType::BF16 => Weights::Bf16(rows.as_slice()?),
        _ => Weights::F32(rows.as_slice()?),
    };
    multiply_stored_weights(x, weights, [rows.shape()[0], rows.shape()[1]], rounding, out)
}

fn multiply_stored_weights(
    x: &TensorView,
    weights: Weights<'_>,
    [n, k]: [usize; 2],
    rounding: Rounding,
    out: &mut TensorViewMut,
) -> Result<()> {
    select_compute_dtype("linear", x.dtype())?;
    out.dtype().require_dtype("linear", x.dtype())?;
    if !matches!(x.shape()[..], [m, depth] if depth == k && *out.shape() == [m, n]) {
        let reason = "`x`, `weights` and `out` must have shapes (m, k), (n, k) and (m, n)";
        return Err(Error::shape("linear", reason, &[x.shape(), &[n, k], out.shape()]));
    }
    if x.is_empty() || out.is_empty() {
        return out.fill(0);
    }
    prepare_and_run(
        DType::F32,
        &[(x, MemoryFormat::ContiguousRows)],
        (out, MemoryFormat::ContiguousRows),
        |layouts| LowPrecisionMatmulKernel::new(layouts[0], weights, rounding, layouts[1]),
    )
}

/// Dequantizes the rows at the i64 `indices` into `out`, of shape `(..indices, k)`.
///
/// # Errors
/// If an index is out of range, or `out` is not a float tensor of that shape.
pub fn dequantize_rows(
    weights: QuantizedRows,
    indices: &TensorView,
    out: &mut TensorViewMut,
) -> Result<()> {
    select_compute_dtype("take_rows", out.dtype())?;
    crate::kernel::check_indices("take_rows", indices, &[weights.row_count()], 0)?;
    let shape = append_dim(indices.shape(), weights.column_count());
    if *out.shape() != shape {
        return Err(Error::shape(
            "take_rows",
            "`out` must have shape (..indices, k)",
            &[&shape, out.shape()],
        ));
    }
    if out.dtype() != DType::F32 || !out.is_contiguous() {
        let mut contiguous = Tensor::zeros(DType::F32, shape)?;
        dequantize_rows(weights, indices, &mut contiguous.view_mut()?)?;
        return out.assign(&contiguous);
    }
    let rows =
        indices.iter::<i64>()?.zip(out.as_slice_mut()?.chunks_mut(weights.column_count().max(1)));
    rows.for_each(|(row, values)| {
        dequantize_row(SimdIsa::current(), &weights, row as usize, values)
    });
    Ok(())
}

fn dequantize_row(simd_isa: SimdIsa, weights: &QuantizedRows, row: usize, values: &mut [f32]) {
    with_isa!(simd_isa, f32, isa => isa.with_target_features(#[inline(always)] || weights.decode_row(row, values)));
}
