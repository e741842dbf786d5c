//! The discrete cosine transform, as a Fourier transform of the mirrored signal.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_PI_2};

use tensor_core::DType::F64;
use tensor_core::Position;

use crate::{Expr, Padding, Result};

/// Discrete cosine transforms of floats. Running them requires the feature `fft`.
impl Expr<'_> {
    /// Computes the DCT of type II along `axis`, without normalization, as SciPy does by default:
    /// `y[k] = 2 Σ x[i] cos(π k (2i + 1) / 2n)`.
    #[track_caller]
    pub fn dct(self, axis: impl Position) -> Self {
        self.graph.define("dct", || self.with_f32_upcast(|x| x.compute_dct(axis, false)))
    }

    /// Computes the inverse of [`dct`](Self::dct), which is a scaled DCT of type III.
    #[track_caller]
    pub fn idct(self, axis: impl Position) -> Self {
        self.graph.define("idct", || self.with_f32_upcast(|x| x.compute_idct(axis, false)))
    }

    /// Computes the orthonormal [`dct`](Self::dct), which is SciPy's `norm="ortho"`.
    #[track_caller]
    pub fn dct_ortho(self, axis: impl Position) -> Self {
        self.graph.define("dct_ortho", || self.with_f32_upcast(|x| x.compute_dct(axis, true)))
    }

    /// Computes the inverse of [`dct_ortho`](Self::dct_ortho).
    #[track_caller]
    pub fn idct_ortho(self, axis: impl Position) -> Self {
        self.graph.define("idct_ortho", || self.with_f32_upcast(|x| x.compute_idct(axis, true)))
    }

    fn compute_dct(self, axis: impl Position, is_orthonormal: bool) -> Result<Self> {
        let (shape, axis) = self.shape_and_axis(axis)?;
        let mirrored = self.graph.concat([self, self.flip(axis)], axis);
        let spectrum = mirrored.rfft(axis).narrow(axis, 0, shape[axis]);
        let [cosines, sines] = self.compute_dct_twiddles(axis, is_orthonormal.then_some(1.0))?;
        Ok(spectrum.real() * cosines + spectrum.imag() * sines)
    }

    fn compute_idct(self, axis: impl Position, is_orthonormal: bool) -> Result<Self> {
        let (shape, axis) = self.shape_and_axis(axis)?;
        let [cosines, sines] = self.compute_dct_twiddles(axis, is_orthonormal.then_some(-1.0))?;
        let spectrum =
            (self * cosines).complex(self * sines).pad(axis, 0, 1, Padding::Constant(0.0));
        Ok(spectrum.irfft(axis, shape[axis] * 2).narrow(axis, 0, shape[axis]))
    }

    /// Returns the cosine and the sine of each frequency's shift by half a sample. With a
    /// `scale_exponent`, both are multiplied by that power of the orthonormal scale.
    fn compute_dct_twiddles(self, axis: usize, scale_exponent: Option<f64>) -> Result<[Self; 2]> {
        let (g, len, dtype) = (self.graph, self.dim(axis), self.dtype()?);
        let frequencies = g.arange(F64, len).align_to_axis(self, axis);
        let angles = frequencies * FRAC_PI_2 / len;
        let scales = frequencies.equal(0.0).select(0.5, FRAC_1_SQRT_2) / g.scalar(F64, len).sqrt();
        let apply_scale = |x: Self| scale_exponent.map_or(x, |exponent| x * scales.pow(exponent));
        Ok([angles.cos(), angles.sin()].map(|x| apply_scale(x).cast(dtype)))
    }
}
