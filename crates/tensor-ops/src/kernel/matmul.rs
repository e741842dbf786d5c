//! Matmul for every numeric dtype.

use tensor_core::{DType, Error, Result, TensorView, TensorViewMut};

use super::copy::{cast, fill, update_in_wider_dtype};
use super::dtypes::require_supported_dtype;
use super::matmul;

/// Computes `out = a × b + beta * out`, for equal batch axes. If `beta` is 0, `out` is not read.
/// `f16` and `bf16` accumulate in `f32`, and integers wrap.
pub fn matmul_any_dtype(
    a: &TensorView,
    b: &TensorView,
    beta: f64,
    out: &mut TensorViewMut,
) -> Result<()> {
    let dtype = a.dtype();
    require_supported_dtype(dtype != DType::Bool, "matmul", dtype)?;
    b.dtype().require_dtype("matmul", dtype)?;
    out.dtype().require_dtype("matmul", dtype)?;
    if dtype.is_float() {
        return matmul(a, b, beta, out);
    }
    if dtype.is_complex() {
        return super::complex::matmul([a, b], beta, out);
    }
    if beta.fract() != 0.0 {
        return Err(Error::invalid(
            "matmul",
            format!("`beta` must be an integer for {dtype}, got {beta}"),
        ));
    }
    if beta == 0.0 {
        fill(0.into(), out)?;
    }
    let (a, b) = (cast(a, DType::I64)?, cast(b, DType::I64)?);
    update_in_wider_dtype(DType::I64, out, |out| matmul_i64(&a.view(), &b.view(), beta as i64, out))
}

/// Multiplies contiguous `i64` operands. The low bits are the result for any narrower integer.
fn matmul_i64(a: &TensorView, b: &TensorView, beta: i64, out: &mut TensorViewMut) -> Result<()> {
    let (m, k, n) = match (&a.shape()[..], &b.shape()[..], &out.shape()[..]) {
        ([batch @ .., m, k], [b_batch @ .., b_k, n], [out_batch @ .., out_m, out_n])
            if (batch, batch, k, m, n) == (b_batch, out_batch, b_k, out_m, out_n) =>
        {
            (*m, *k, *n)
        }
        (a, b, out) => {
            let reason =
                "`a`, `b` and `out` must have shapes [.., m, k], [.., k, n] and [.., m, n]";
            return Err(Error::shape("matmul", reason, &[a, b, out]));
        }
    };
    let (a, b) = (a.as_slice::<i64>()?, b.as_slice::<i64>()?);
    for (row, sums) in out.as_slice_mut::<i64>()?.chunks_exact_mut(n.max(1)).enumerate() {
        sums.iter_mut().for_each(|sum| *sum = sum.wrapping_mul(beta));
        let b_rows = b[row / m * k * n..].chunks_exact(n);
        for (&a_value, b_row) in a[row * k..][..k].iter().zip(b_rows) {
            for (sum, &b_value) in sums.iter_mut().zip(b_row) {
                *sum = sum.wrapping_add(a_value.wrapping_mul(b_value));
            }
        }
    }
    Ok(())
}
