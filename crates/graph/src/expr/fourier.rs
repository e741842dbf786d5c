//! Fourier transforms.

use tensor_core::DType::{F32, F64};

use super::handle::format_axis_error;
use crate::error::{bail, ensure};
use crate::ir::{AxisList, Fourier, Op};
use crate::{Axes, Dim, Expr, Result};

/// For shorter real signals, mirroring takes as long as it saves.
const MIN_MIRRORED_LEN: i64 = 256;

/// Discrete Fourier transforms of any size, in f32 or f64 precision, normalized as in NumPy.
/// Running them requires the feature `fft`.
impl<'g> Expr<'g> {
    /// Computes the DFT of floats or complex numbers over `axes`, such as `-1`, `[0, 1]` or `..`.
    ///
    /// ```
    /// use tensor_graph::prelude::*;
    ///
    /// let g = Graph::new();
    /// let x = g.input("x", F64, shape!["batch", 100]);
    /// assert_eq!(x.fft(-1).ty()?.to_string(), "c128(batch,100)");
    /// assert_eq!(x.rfft(-1).abs().ty()?.to_string(), "f64(batch,51)");
    /// # Ok::<(), tensor_graph::Error>(())
    /// ```
    #[track_caller]
    #[doc(alias = "fft2", alias = "fftn")]
    pub fn fft(self, axes: impl Into<Axes>) -> Self {
        self.graph.define("fft", || {
            let axes = self.resolve_axes(&axes.into())?;
            let (components, axes) = match axes.split_last() {
                Some((&last, others)) if let Some(spectrum) = self.try_transform_real(last)? => {
                    (spectrum, others)
                }
                _ => (self.stack_real_imag()?, &axes[..]),
            };
            Ok(components.apply_fourier_along_axes(Fourier::Forward, axes)?.unstack_to_complex())
        })
    }

    /// Computes the inverse of [`fft`](Self::fft), which divides by the transform size.
    #[track_caller]
    pub fn ifft(self, axes: impl Into<Axes>) -> Self {
        self.graph.define("ifft", || {
            let axes = self.resolve_axes(&axes.into())?;
            let components = self.stack_normalized(self.count_elements_along(&axes)?)?;
            Ok(components.apply_fourier_along_axes(Fourier::Backward, &axes)?.unstack_to_complex())
        })
    }

    /// Computes the [`fft`](Self::fft) of floats, omitting the negative frequencies of the last of
    /// `axes`.
    #[track_caller]
    pub fn rfft(self, axes: impl Into<Axes>) -> Self {
        self.graph.define("rfft", || {
            let axes = self.resolve_axes(&axes.into())?;
            let Some((&last, others)) = axes.split_last() else {
                bail!("`axes` must not be empty, got []")
            };
            self.require_float_dtype()?;
            let half = self.apply_fourier(Fourier::OfReal, last, self.dim(last))?;
            Ok(half.apply_fourier_along_axes(Fourier::Forward, others)?.unstack_to_complex())
        })
    }

    /// Computes the inverse of [`rfft`](Self::rfft). `len` is the signal length on the last of
    /// `axes`.
    #[track_caller]
    pub fn irfft(self, axes: impl Into<Axes>, len: impl Into<Dim>) -> Self {
        self.graph.define("irfft", || {
            let (axes, len, shape) = (self.resolve_axes(&axes.into())?, len.into(), self.shape()?);
            let Some((&last, others)) = axes.split_last() else {
                bail!("`axes` must not be empty, got []")
            };
            let bins = len / 2 + 1;
            ensure!(
                !bins.is_provably_unequal(shape[last]),
                "`len` {len} requires {bins} frequencies on axis {last}, got shape {shape}"
            );
            let count = others.iter().fold(len, |count, &axis| count * shape[axis]);
            let half = self.reshape(shape.with_dim(last, bins)).stack_normalized(count)?;
            let columns = half.apply_fourier_along_axes(Fourier::Backward, others)?;
            columns.apply_fourier(Fourier::ToReal, last, len)
        })
    }

    /// Applies the `Fourier` primitive for a signal of length `len`.
    ///
    /// # Errors
    /// If `self` is not a valid operand of that transform.
    #[doc(hidden)]
    pub fn apply_fourier(self, kind: Fourier, axis: usize, len: Dim) -> Result<Self> {
        let shape = self.shape()?;
        let result = match kind {
            Fourier::Forward | Fourier::Backward => shape,
            Fourier::OfReal => shape.with_dim(axis, len / 2 + 1).splice(0..0, &[2.into()]),
            Fourier::ToReal => shape.splice(0..1, &[]).with_dim(axis, len),
        };
        self.apply_op_with_shape(Op::Fourier { kind, axis }, &[], result)
    }

    /// Returns how often (1 or 2) each bin on `axis` of this half spectrum occurs in the full
    /// spectrum.
    ///
    /// # Errors
    /// If this is poisoned.
    #[doc(hidden)]
    pub fn compute_bin_multiplicities(self, axis: usize, len: Dim) -> Result<Self> {
        let twice = self.graph.arange(tensor_core::DType::I64, self.dim(axis)) * 2;
        let is_self_conjugate = twice.equal(0) | twice.equal(len);
        Ok(is_self_conjugate.select(1, 2).cast(self.dtype()?).align_to_axis(self, axis))
    }

    /// Resolves `axes` to non-negative indices, in the caller's order.
    pub(super) fn resolve_axes(self, axes: &Axes) -> Result<AxisList> {
        let shape = self.shape()?;
        axes.resolve_in_order("", shape.len()).map_err(|error| format_axis_error(error, &shape))
    }

    fn apply_fourier_along_axes(self, kind: Fourier, axes: &[usize]) -> Result<Self> {
        axes.iter().rev().try_fold(self, |x, &axis| x.apply_fourier(kind, axis, x.dim(axis + 1)))
    }

    /// Returns the stacked components of the DFT along `axis`, if the input is real and long enough that
    /// transforming half of the spectrum and mirroring it is faster.
    fn try_transform_real(self, axis: usize) -> Result<Option<Self>> {
        let len = self.dim(axis);
        if !matches!(self.dtype()?, F32 | F64) || len.fixed() < Some(MIN_MIRRORED_LEN) {
            return Ok(None);
        }
        let half = self.apply_fourier(Fourier::OfReal, axis, len)?;
        let mirror = |x: Self| x.narrow(axis, 1, (len - 1) / 2).flip(axis);
        let ([real, imag], g) = (half.unstack(0), self.graph);
        let components = [[real, mirror(real)], [imag, -mirror(imag)]];
        Ok(Some(g.stack(components.map(|parts| g.concat(parts, axis)), 0)))
    }

    /// Stacks the components of a spectrum, divided by `count`. A spectrum is usually computed by
    /// elementwise ops, with which the division is fused.
    fn stack_normalized(self, count: Dim) -> Result<Self> {
        self.require_fourier_dtype()?;
        Ok(self.graph.stack([self.real() / count, self.imag() / count], 0))
    }

    /// Stacks the real and imaginary components along a new axis 0.
    fn stack_real_imag(self) -> Result<Self> {
        self.require_fourier_dtype()?;
        Ok(self.graph.stack([self.real(), self.imag()], 0))
    }

    fn require_fourier_dtype(self) -> Result<()> {
        let dtype = self.dtype()?;
        ensure!(
            dtype.complex().is_some(),
            "the input must have f32, f64 or a complex dtype, got {dtype}"
        );
        Ok(())
    }

    fn unstack_to_complex(self) -> Self {
        self.index(0, 0).complex(self.index(0, 1))
    }
}
