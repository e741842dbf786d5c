//! Signal processing: FFT frequencies and shifts, window functions and the STFT.

use std::f64::consts::TAU;

use tensor_core::DType::{self, F64, I64};

use crate::error::ensure;
use crate::ir::Op;
use crate::{Axes, Dim, Expr, Graph, Result};

/// A window function. See [`Graph::window`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "WindowFunction")]
pub enum Taper {
    /// A raised cosine.
    Hann,
    /// A raised cosine that ends at 0.08.
    Hamming,
    /// Two cosines, for lower side lobes.
    Blackman,
}

impl Graph {
    /// Returns the frequency of each [`fft`](Expr::fft) bin, for `len` samples that are `spacing`
    /// apart.
    #[track_caller]
    pub fn fftfreq(&self, dtype: DType, len: impl Into<Dim>, spacing: f64) -> Expr<'_> {
        let len = len.into();
        self.define("fftfreq", || {
            let k = self.arange(F64, len);
            cast_to_float(k.less(len.div_ceil(2)).select(k, k - len) / len / spacing, dtype)
        })
    }

    /// Returns the frequency of each [`rfft`](Expr::rfft) bin.
    #[track_caller]
    pub fn rfftfreq(&self, dtype: DType, len: impl Into<Dim>, spacing: f64) -> Expr<'_> {
        let len = len.into();
        self.define("rfftfreq", || {
            cast_to_float(self.arange(F64, len / 2 + 1) / len / spacing, dtype)
        })
    }

    /// Returns a periodic window of `len` points, for [`stft`](Expr::stft). It is the symmetric
    /// window of `len + 1` points without its last point.
    #[track_caller]
    #[doc(alias = "hann_window", alias = "hamming_window", alias = "blackman_window")]
    pub fn window(&self, taper: Taper, dtype: DType, len: impl Into<Dim>) -> Expr<'_> {
        let len = len.into();
        self.build_cosine_window(taper, dtype, len, len)
    }

    /// Returns a symmetric window of `len` points, for filter design.
    #[track_caller]
    pub fn symmetric_window(&self, taper: Taper, dtype: DType, len: impl Into<Dim>) -> Expr<'_> {
        let len = len.into();
        self.build_cosine_window(taper, dtype, len, (len - 1).max(1))
    }

    #[track_caller]
    fn build_cosine_window(&self, taper: Taper, dtype: DType, len: Dim, period: Dim) -> Expr<'_> {
        self.define("window", || {
            // As polynomials in the Hann window, the others are exact at their ends.
            let hann = 0.5 - 0.5 * (self.arange(F64, len) * TAU / period).cos();
            let window = match taper {
                Taper::Hann => hann,
                Taper::Hamming => 0.08 + 0.92 * hann,
                Taper::Blackman => hann * (0.36 + 0.64 * hann),
            };
            cast_to_float(self.scalar(I64, len).equal(1).select(1.0, window), dtype)
        })
    }
}

fn cast_to_float(values: Expr<'_>, dtype: DType) -> Result<Expr<'_>> {
    ensure!(dtype.real().is_float(), "`dtype` must be a float or complex dtype, got {dtype}");
    Ok(values.cast(dtype))
}

/// Signal processing.
impl Expr<'_> {
    /// Rolls each of `axes` so that the zero frequency is at its center.
    #[track_caller]
    pub fn fftshift(self, axes: impl Into<Axes>) -> Self {
        self.graph.define("fftshift", || self.roll_axes(&axes.into(), |len| len / 2))
    }

    /// Undoes [`fftshift`](Self::fftshift).
    #[track_caller]
    pub fn ifftshift(self, axes: impl Into<Axes>) -> Self {
        self.graph.define("ifftshift", || self.roll_axes(&axes.into(), |len| -(len / 2)))
    }

    /// Computes the short-time Fourier transform of `[.., samples]`, as
    /// `[.., frames, frequencies]`. A frame is as long as `window`, and starts `hop` after the one
    /// before. Real signals give no negative frequencies. To centre the frames, [`pad`](Self::pad)
    /// the signal first.
    #[track_caller]
    #[doc(alias = "spectrogram")]
    pub fn stft(self, window: Self, hop: usize) -> Self {
        self.graph.define("stft", || {
            let (shape, last) = self.shape_and_axis(-1)?;
            let slack = shape[last] - window.validate_window(hop)?;
            ensure!(
                !slack.is_negative(),
                "`window` {} is longer than the last axis of the signal shape {shape}",
                window.shape()?
            );
            let frames = self.take(last, window.compute_frame_indices(slack / hop + 1, hop));
            Ok(match self.is_complex() {
                true => (frames * window.cast(self.dtype()?)).fft(-1),
                false => (frames * window).rfft(-1),
            })
        })
    }

    /// Computes the inverse [`stft`](Self::stft): the real signal with the least-squares closest
    /// STFT. Samples whose weight in every frame is 0, to within the rounding error of `window`,
    /// are 0.
    #[track_caller]
    pub fn istft(self, window: Self, hop: usize) -> Self {
        self.graph.define("istft", || {
            let (len, (shape, axis)) = (window.validate_window(hop)?, self.shape_and_axis(-2)?);
            let indices = window.compute_frame_indices(shape[axis], hop).flatten(0);
            let overlap_add = |frames: Self| {
                let (rows, last) = frames.merge_axes(-2).shape_and_axis(-1)?;
                let signal = rows.with_dim(last, (shape[axis] - 1) * hop + len);
                frames.merge_axes(-2).apply_op_with_shape(
                    Op::IndexAdd { axis: last },
                    &[indices],
                    signal,
                )
            };
            let weights = overlap_add(window.square().broadcast_to([shape[axis], len]))?;
            let epsilon = super::get_epsilon(window.dtype()?);
            let is_negligible = weights.less_equal((window.max_abs(..) * epsilon).square());
            let sums = overlap_add(self.irfft(-1, len) * window)?;
            Ok(is_negligible.select(0.0, sums / is_negligible.select(1.0, weights)))
        })
    }

    fn roll_axes(self, axes: &Axes, shift: fn(Dim) -> Dim) -> Result<Self> {
        Ok(self
            .resolve_axes(axes)?
            .into_iter()
            .fold(self, |x, axis| x.roll(axis, shift(x.dim(axis)))))
    }

    /// Checks that this window is a vector and that `hop` is positive, and returns the window's
    /// length.
    fn validate_window(self, hop: usize) -> Result<Dim> {
        let shape = self.shape()?;
        ensure!(shape.len() == 1, "`window` must be a vector, got shape {shape}");
        ensure!(hop > 0, "`hop` must be positive, got 0");
        Ok(shape[0])
    }

    /// Returns the sample indices `[count, window length]` of `count` frames that are `hop` apart.
    fn compute_frame_indices(self, count: Dim, hop: usize) -> Self {
        (self.graph.arange(I64, count) * hop).unsqueeze(1) + self.graph.arange(I64, self.dim(0))
    }
}
