//! Construction, conjugate and angle of complex tensors.

use tensor_core::{DType, Error, Result, TensorView};

use super::TensorOps;
use super::elementwise::broadcast_operands;
use super::operand::Value;
use super::output::Output;
use crate::kernel::{self, require_supported_dtype};

/// Returns the complex dtype with the precision of `dtype`.
pub(super) fn to_complex_dtype(op: &'static str, dtype: DType) -> Result<DType> {
    dtype.complex().ok_or(Error::UnsupportedDType { op, dtype })
}

pub(super) fn from_real_imag(re: &TensorView, im: Value, out: &mut Output) -> Result<()> {
    require_supported_dtype(re.dtype().is_float(), out.op, re.dtype())?;
    let (dtype, im) =
        (to_complex_dtype(out.op, re.dtype())?, im.coerce_to_dtype(out.op, re.dtype())?);
    let [re, im] = broadcast_operands(out.op, [re.view(), im.view()])?;
    out.write_with_kernel(dtype, re.shape(), |out| kernel::complex_from_parts(&re, &im, out))
}

pub(super) fn conj(x: &TensorView, out: &mut Output) -> Result<()> {
    match x.dtype().is_complex() {
        true => out.store_result(x.real()?.complex(x.imag()?.neg()?)?),
        false => out.write_with_kernel(x.dtype(), x.shape(), |out| kernel::copy(x, out)),
    }
}

pub(super) fn angle(x: &TensorView, out: &mut Output) -> Result<()> {
    require_supported_dtype(x.dtype().real().is_float(), out.op, x.dtype())?;
    match x.dtype().is_complex() {
        true => out.store_result(x.imag()?.atan2(x.real()?)?),
        false => out.store_result(x.zeros_like()?.atan2(x)?),
    }
}
