//! Audio samples, and their conversion to another sample rate.

mod log_mel;
mod wav;

use std::f64::consts::PI;
use std::path::Path;

pub use self::log_mel::AudioProcessor;
use crate::error::with_file_context;
use crate::{Error, Result};

/// The bounds keep a corrupt header from causing unbounded work.
const SAMPLE_RATES: std::ops::RangeInclusive<u32> = 1000..=1_000_000;
/// Zero crossings on each side of the resampling filter. The transition band is inversely
/// proportional to it.
const FILTER_ZERO_CROSSINGS: f64 = 64.0;
/// The filter's cutoff, relative to the lower Nyquist frequency. The stopband begins at 1.
const FILTER_CUTOFF: f64 = 0.957;
/// Above this many filter phases, a sample uses the nearest earlier one.
const MAX_FILTER_PHASES: usize = 4096;

/// A mono recording.
#[derive(Clone, Debug, PartialEq)]
pub struct Audio {
    samples: Vec<f32>,
    sample_rate: u32,
}

impl Audio {
    /// Wraps `samples` from -1 to 1, with `sample_rate` in Hz.
    ///
    /// # Errors
    /// If `sample_rate` is not from 1,000 to 1,000,000, or a sample is not finite.
    pub fn new(samples: Vec<f32>, sample_rate: u32) -> Result<Self> {
        validate_sample_rate(sample_rate)?;
        if let Some(index) = samples.iter().position(|sample| !sample.is_finite()) {
            let sample = samples[index];
            return Err(Error::invalid(format!("sample {index} must be finite, got {sample}")));
        }
        Ok(Self { samples, sample_rate })
    }

    /// Reads a WAV file as [`decode_wav`](Self::decode_wav) does.
    ///
    /// # Errors
    /// If the file cannot be read, and as for [`decode_wav`](Self::decode_wav).
    pub fn read_wav(path: impl AsRef<Path>) -> Result<Self> {
        with_file_context(path.as_ref(), || Self::decode_wav(&std::fs::read(&path)?))
    }

    /// Decodes WAV data with integer, float, A-law or µ-law samples, and averages its channels.
    ///
    /// # Errors
    /// If `bytes` are truncated, corrupt, or in another format.
    pub fn decode_wav(bytes: &[u8]) -> Result<Self> {
        wav::decode_wav(bytes)
    }

    /// Returns the samples.
    pub fn samples(&self) -> &[f32] {
        &self.samples
    }

    /// Returns the number of samples per second.
    pub fn sample_rate(&self) -> u32 {
        self.sample_rate
    }

    /// Returns the duration in seconds.
    pub fn seconds(&self) -> f64 {
        self.samples.len() as f64 / f64::from(self.sample_rate)
    }

    /// Converts to `sample_rate`, with a windowed sinc filter that prevents aliasing.
    ///
    /// # Errors
    /// If `sample_rate` is not from 1,000 to 1,000,000.
    pub fn resample(&self, sample_rate: u32) -> Result<Self> {
        validate_sample_rate(sample_rate)?;
        if sample_rate == self.sample_rate {
            return Ok(self.clone());
        }
        let (from, to) = (u64::from(self.sample_rate), u64::from(sample_rate));
        let phase_count = (1..MAX_FILTER_PHASES)
            .find(|&count| (count as u64 * from).is_multiple_of(to))
            .unwrap_or(MAX_FILTER_PHASES);
        let cutoff = FILTER_CUTOFF * (to as f64 / from as f64).min(1.0);
        let radius = ((FILTER_ZERO_CROSSINGS / cutoff) as usize + 1).next_multiple_of(4);
        let design = |phase| design_filter(cutoff, radius, phase as f64 / phase_count as f64);
        let filters: Vec<_> = (0..phase_count).map(design).collect();
        let padded = [&vec![0.0; radius - 1], &self.samples[..], &vec![0.0; radius]].concat();
        let samples = (0..(self.samples.len() as u64 * to).div_ceil(from)).map(|index| {
            let (start, remainder) = (index * from / to, index * from % to);
            let filter = &filters[(remainder * phase_count as u64 / to) as usize];
            compute_dot_product(filter, &padded[start as usize..])
        });
        Ok(Self { samples: samples.collect(), sample_rate })
    }
}

fn validate_sample_rate(sample_rate: u32) -> Result<()> {
    match SAMPLE_RATES.contains(&sample_rate) {
        true => Ok(()),
        false => Err(Error::invalid(format!(
            "the sample rate must be in {SAMPLE_RATES:?} Hz, got {sample_rate}"
        ))),
    }
}

/// Returns the `2 * radius` taps of a Blackman-windowed sinc, centered `offset` samples after tap
/// `radius - 1`. `cutoff` is relative to the input's Nyquist frequency.
fn design_filter(cutoff: f64, radius: usize, offset: f64) -> Vec<f32> {
    let compute_tap = |tap: usize| {
        let angle = PI * (tap as f64 + 1.0 - radius as f64 - offset);
        let window_angle = angle / radius as f64;
        let window = 0.42 + 0.5 * window_angle.cos() + 0.08 * (2.0 * window_angle).cos();
        (window * if angle == 0.0 { cutoff } else { (cutoff * angle).sin() / angle }) as f32
    };
    (0..2 * radius).map(compute_tap).collect()
}

/// The length of `filter` must be a multiple of 8. Independent sums let the loop vectorize.
fn compute_dot_product(filter: &[f32], samples: &[f32]) -> f32 {
    let mut sums = [0.0; 8];
    for (taps, samples) in filter.as_chunks::<8>().0.iter().zip(samples.as_chunks::<8>().0) {
        sums = std::array::from_fn(|lane| sums[lane] + taps[lane] * samples[lane]);
    }
    sums.iter().sum()
}
