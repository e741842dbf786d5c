//! Fourier transforms over several axes, one axis at a time.

use tensor_core::{Error, Result, Tensor, TensorView};

use super::complex::to_complex_dtype;
use super::operand::CowTensor;
use super::output::Output;
use super::{Axes, TensorOps};
use crate::kernel::{Fourier, create_with_kernel, fourier, require_supported_dtype};

pub(super) fn complex_fft(
    x: &TensorView,
    axes: &Axes,
    inverse: bool,
    out: &mut Output,
) -> Result<()> {
    let (op, axes) = (out.op, axes.resolve_in_order(out.op, x.rank())?);
    let kind = if inverse { Fourier::Backward } else { Fourier::Forward };
    let z = CowTensor::from_view(x).cast(to_complex_dtype(op, x.dtype())?)?;
    let result = apply_fft_along_axes(op, kind, z, &axes)?.into_tensor()?;
    out.store_result(if inverse { normalize_inverse_fft(result, &axes)? } else { result })
}

pub(super) fn real_fft(x: &TensorView, axes: &Axes, out: &mut Output) -> Result<()> {
    let (op, axes) = (out.op, axes.resolve_in_order(out.op, x.rank())?);
    require_supported_dtype(x.dtype().is_float(), op, x.dtype())?;
    let (&last, others) =
        axes.split_last().ok_or_else(|| Error::invalid(op, "`axes` must not be empty, got []"))?;
    let mut shape = x.shape().clone();
    shape[last] = shape[last] / 2 + 1;
    let half_spectrum = create_with_kernel(to_complex_dtype(op, x.dtype())?, &shape, |out| {
        fourier(Fourier::OfReal, last, x, &mut out.reborrow().into_real_imag(op)?)
    })?;
    out.store_result(
        apply_fft_along_axes(op, Fourier::Forward, CowTensor::Owned(half_spectrum), others)?
            .into_tensor()?,
    )
}

pub(super) fn inverse_real_fft(
    x: &TensorView,
    axes: &Axes,
    len: usize,
    out: &mut Output,
) -> Result<()> {
    let (op, axes) = (out.op, axes.resolve_in_order(out.op, x.rank())?);
    let (&last, others) =
        axes.split_last().ok_or_else(|| Error::invalid(op, "`axes` must not be empty, got []"))?;
    let mut shape = x.shape().clone();
    if std::mem::replace(&mut shape[last], len) != len / 2 + 1 {
        let reason = format!(
            "`len` {len} requires {} frequencies on axis {last}, not {}",
            len / 2 + 1,
            x.shape()[last]
        );
        return Err(Error::shape(op, reason, &[x.shape()]));
    }
    let half_spectrum = CowTensor::from_view(x).cast(to_complex_dtype(op, x.dtype())?)?;
    let half_spectrum = apply_fft_along_axes(op, Fourier::Backward, half_spectrum, others)?;
    let parts = half_spectrum.view().into_real_imag(op)?;
    let sums = create_with_kernel(parts.dtype(), &shape, |out| {
        fourier(Fourier::ToReal, last, &parts, out)
    })?;
    out.store_result(normalize_inverse_fft(sums, &axes)?)
}

fn apply_fft_along_axes<'a>(
    op: &'static str,
    kind: Fourier,
    z: CowTensor<'a>,
    axes: &[usize],
) -> Result<CowTensor<'a>> {
    axes.iter().try_fold(z, |z, &axis| {
        let z = z.view();
        let result = create_with_kernel(z.dtype(), z.shape(), |out| {
            fourier(
                kind,
                axis,
                &z.clone().into_real_imag(op)?,
                &mut out.reborrow().into_real_imag(op)?,
            )
        });
        result.map(CowTensor::Owned)
    })
}

fn normalize_inverse_fft(mut sums: Tensor, axes: &[usize]) -> Result<Tensor> {
    let count: f64 = axes.iter().map(|&axis| sums.shape()[axis] as f64).product();
    sums.in_place().mul(count.recip())?;
    Ok(sums)
}
