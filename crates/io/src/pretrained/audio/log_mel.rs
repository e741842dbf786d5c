//! Whisper's log-mel spectrogram.

use std::path::Path;

use tensor_graph::prelude::*;

use super::Audio;
use crate::Result;
use crate::pretrained::Source;
use crate::pretrained::settings::Settings;

/// The upper edge of the filter bank in Hz, at any sample rate.
const MAX_FREQUENCY: f64 = 8000.0;
/// Slaney's mel scale is linear below this frequency in Hz, which is 15 mels, and logarithmic above.
const BREAK_FREQUENCY: f64 = 1000.0;
const BREAK_MEL: f64 = 15.0;
/// The range of the features below their maximum, in powers of 10.
const DYNAMIC_RANGE: f32 = 8.0;

/// Computes the log-mel features that a Whisper model's `preprocessor_config.json` specifies.
#[derive(Clone, Debug)]
#[doc(alias = "WhisperFeatureExtractor", alias = "AutoFeatureExtractor")]
pub struct AudioProcessor {
    sample_rate: u32,
    mel_count: usize,
    fft_len: usize,
    hop_len: usize,
    window_frame_count: usize,
    /// Maps the samples of one window to its log10 mel energies.
    program: Program,
}

impl AudioProcessor {
    /// Loads the audio processor of a Hub name or a directory.
    ///
    /// # Errors
    /// As for [`Source::open`] and [`load_from`](Self::load_from).
    #[doc(alias = "from_pretrained")]
    pub fn load(name: impl AsRef<Path>) -> Result<Self> {
        Self::load_from(&Source::open(&name)?)
    }

    /// Loads the audio processor of a Whisper model.
    ///
    /// # Errors
    /// If the configuration is missing or invalid, or has a setting that is not implemented.
    pub fn load_from(source: &Source) -> Result<Self> {
        let settings = Settings::read_preprocessor(source, "feature_extractor")?;
        let class: Option<String> = settings.get("feature_extractor_type")?;
        if class.as_deref() != Some("WhisperFeatureExtractor") {
            return settings.reject("feature_extractor_type", "must be WhisperFeatureExtractor");
        }
        for key in ["dither", "padding_value"] {
            if settings.get(key)?.is_some_and(|value: f64| value != 0.0) {
                return settings.reject(key, "must be 0");
            }
        }
        let read_size =
            |key, default: usize, max: usize| match settings.get(key)?.unwrap_or(default) {
                size if (1..=max).contains(&size) => Ok(size),
                _ => settings.reject(key, format_args!("must be from 1 to {max}")),
            };
        let sample_rate = read_size("sampling_rate", 16_000, 192_000)?;
        let (mel_count, fft_len) =
            (read_size("feature_size", 80, 1024)?, read_size("n_fft", 400, sample_rate)?);
        let hop_len = read_size("hop_length", 160, fft_len)?;
        let window_frame_count = read_size("chunk_length", 30, 600)? * sample_rate / hop_len;

        let g = Graph::new();
        let samples = g.input("samples", F32, [(window_frame_count - 1) * hop_len + fft_len]);
        let spectrum = samples.stft(g.window(Taper::Hann, F32, fft_len), hop_len);
        let power = spectrum.real().square() + spectrum.imag().square();
        let filters = g.constant(&create_mel_filters(mel_count, fft_len, sample_rate)?);
        let energies = filters.matmul(power.t()).maximum(1e-10).log() / std::f64::consts::LN_10;
        let program = g.program([energies]).device(Device::CPU).compile()?;
        let sample_rate = sample_rate as u32;
        Ok(Self { sample_rate, mel_count, fft_len, hop_len, window_frame_count, program })
    }

    /// Returns the number of frames that the model takes at once.
    pub fn window_frame_count(&self) -> usize {
        self.window_frame_count
    }

    /// Returns the duration of one frame in seconds.
    pub fn frame_seconds(&self) -> f64 {
        self.hop_len as f64 / f64::from(self.sample_rate)
    }

    /// Resamples `audio`, and returns its `input_features` as f32 `[mels, frames]`. It is padded
    /// with silence to the model's window, usually 30 seconds. Longer audio gives more frames.
    ///
    /// # Errors
    /// If allocation fails.
    pub fn preprocess(&self, audio: &Audio) -> Result<Tensor> {
        let (window, mut samples) =
            (self.window_frame_count, audio.resample(self.sample_rate)?.samples);
        samples.resize(samples.len().max(window * self.hop_len), 0.0);
        let frame_count = samples.len() / self.hop_len;
        // Frames are centered, and the signal is reflected at both ends.
        let margin = self.fft_len / 2;
        let before = samples[1..].iter().take(margin).rev();
        let after = samples.iter().rev().skip(1).take(margin);
        let mut padded: Vec<f32> = before.chain(&samples).chain(after).copied().collect();
        padded.resize(frame_count.next_multiple_of(window) * self.hop_len + self.fft_len, 0.0);

        let mut features = Tensor::zeros(F32, [self.mel_count, frame_count])?;
        let (mut runner, window_len) =
            (self.program.runner(), (window - 1) * self.hop_len + self.fft_len);
        for start in (0..frame_count).step_by(window) {
            let input = &padded[start * self.hop_len..][..window_len];
            let input = TensorView::from_slice(input, [window_len])?;
            let energies = runner.run(&Params::new(), [("samples", input)])?.remove(0);
            let len = window.min(frame_count - start);
            features.view_mut()?.narrow(1, start, len)?.assign(&energies.narrow(1, 0, len)?)?;
        }
        let values = features.as_slice_mut::<f32>()?;
        let floor = values.iter().copied().fold(f32::MIN, f32::max) - DYNAMIC_RANGE;
        values.iter_mut().for_each(|value| *value = (value.max(floor) + 4.0) / 4.0);
        Ok(features)
    }
}

/// Returns `[mels, frequencies]` triangular filters of unit area, evenly spaced in Slaney's mels.
fn create_mel_filters(mel_count: usize, fft_len: usize, sample_rate: usize) -> Result<Tensor> {
    let log_step = 6.4_f64.ln() / 27.0;
    let max_mel = BREAK_MEL + (MAX_FREQUENCY / BREAK_FREQUENCY).ln() / log_step;
    let compute_edge = |index: usize| match max_mel * index as f64 / (mel_count + 1) as f64 {
        mel if mel < BREAK_MEL => BREAK_FREQUENCY * mel / BREAK_MEL,
        mel => BREAK_FREQUENCY * (log_step * (mel - BREAK_MEL)).exp(),
    };
    let bin_count = fft_len / 2 + 1;
    Ok(Tensor::from_fn([mel_count, bin_count], |index| {
        let frequency = (index % bin_count * sample_rate) as f64 / fft_len as f64;
        let [low, center, high] = [0, 1, 2].map(|edge| compute_edge(index / bin_count + edge));
        let height = ((frequency - low) / (center - low)).min((high - frequency) / (high - center));
        (height.max(0.0) * 2.0 / (high - low)) as f32
    })?)
}
