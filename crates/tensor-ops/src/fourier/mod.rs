//! Fourier transforms along one axis, using rustfft and realfft. Requires the feature `fft`.

#[cfg(feature = "fft")]
mod lines;
#[cfg(feature = "fft")]
mod plans;

use tensor_core::{DType, Error, Position, Result, TensorView, TensorViewMut};

use crate::kernel::require_supported_dtype;

/// The kind of a discrete Fourier transform along one axis. All kinds are unnormalized.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fourier {
    /// Complex to complex, with a negative exponent.
    Forward,
    /// Complex to complex, with a positive exponent.
    Backward,
    /// Real to complex: the first `n / 2 + 1` results of `Forward` on `n` real numbers.
    OfReal,
    /// Complex to real: `Backward` of a Hermitian sequence, given its first `n / 2 + 1` elements.
    ToReal,
}

impl Fourier {
    /// Returns `[is_operand_complex, is_result_complex]`.
    pub fn complex_operand_and_result(self) -> [bool; 2] {
        [self != Self::OfReal, self != Self::ToReal]
    }
}

/// Transforms `x` along `axis` into `out`. Complex data is stored as floats with a leading
/// real/imag axis, which `axis` does not count.
///
/// # Errors
/// If the dtypes or shapes of `x` and `out` mismatch, or the feature `fft` is disabled.
pub fn fourier(kind: Fourier, axis: usize, x: &TensorView, out: &mut TensorViewMut) -> Result<()> {
    require_supported_dtype(matches!(x.dtype(), DType::F32 | DType::F64), "fft", x.dtype())?;
    out.dtype().require_dtype("fft", x.dtype())?;
    let [input_component_axes, output_component_axes] =
        kind.complex_operand_and_result().map(usize::from);
    let signal = if kind == Fourier::ToReal {
        &out.shape()[..]
    } else {
        x.shape().get(input_component_axes..).unwrap_or(&[])
    };
    let len = signal[axis.axis("fft", signal.len())?];
    if len == 0 {
        return Err(Error::shape("fft", format!("axis {axis} must not be empty"), &[signal]));
    }
    let mut spectrum = [&[2], signal].concat();
    spectrum[axis + 1] =
        if input_component_axes == output_component_axes { len } else { len / 2 + 1 };
    if [(input_component_axes, x.shape()), (output_component_axes, out.shape())]
        .iter()
        .any(|(component_axes, shape)| *component_axes == 1 && shape[..] != spectrum)
    {
        let reason = format!("a complex input or output must have shape {spectrum:?}");
        return Err(Error::shape("fft", reason, &[x.shape(), out.shape()]));
    }
    #[cfg(not(feature = "fft"))]
    return Err(Error::invalid(
        "fft",
        "needs the feature `fft` of tensor-ops or tensor-graph; enable it in Cargo.toml",
    ));
    #[cfg(feature = "fft")]
    match x.dtype() {
        DType::F32 => lines::transform_lines::<f32>(kind, axis, len, x, out),
        _ => lines::transform_lines::<f64>(kind, axis, len, x, out),
    }
}
