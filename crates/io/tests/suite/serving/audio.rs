//! WAV decoding, resampling and log-mel features.

use std::f64::consts::TAU;

use tensor_io::pretrained::{Audio, AudioProcessor};

use super::{Result, create_chirp, get_fixture_path, load_expected_tensor};
use crate::assert_error_contains;

/// Returns a WAV file at 8 kHz. A chunk of odd size precedes `data`.
fn create_wav(tag: u16, channel_count: u16, sample_size: u16, data: &[u8]) -> Vec<u8> {
    let frame_size = channel_count * sample_size;
    let mut format = vec![tag, channel_count, 8000, 0, 0, 0, frame_size, 8 * sample_size];
    if channel_count > 2 {
        format.extend([22, 8 * sample_size, 0, 0, tag, 0, 0, 0, 0, 0, 0, 0]);
        format[0] = 0xfffe;
    }
    let format: Vec<u8> = format.into_iter().flat_map(u16::to_le_bytes).collect();
    let frame = |name: &[u8], payload: &[u8]| {
        [name, &(payload.len() as u32).to_le_bytes(), payload].concat()
    };
    let chunks = [frame(b"fmt ", &format), frame(b"LIST", b"odd"), vec![0], frame(b"data", data)];
    frame(b"RIFF", &[&b"WAVE"[..], &chunks.concat()].concat())
}

#[test]
fn every_sample_format_is_decoded_and_mixed_to_mono() -> Result {
    let doubles = [0.25_f64.to_le_bytes(), (-1_f64).to_le_bytes()].concat();
    // The companded values are from the tables of ITU-T G.711.
    let cases: [(_, _, _, &[u8], &[f32]); 8] = [
        (1, 1, 1, &[0, 128, 192], &[-32768.0, 0.0, 16384.0]),
        (1, 2, 2, &[0, 0x40, 0, 0xe0], &[4096.0]),
        (1, 4, 3, &[0, 0, 0x80, 0, 0, 0, 0, 0, 0, 0, 4, 0], &[-8191.0]),
        (1, 1, 4, &[0, 0, 0, 0xc0], &[-16384.0]),
        (3, 1, 4, &0.5_f32.to_le_bytes(), &[16384.0]),
        (3, 1, 8, &doubles, &[8192.0, -32768.0]),
        (6, 1, 1, &[0xd5, 0xaa, 0x2a, 0x00], &[8.0, 32256.0, -32256.0, -5504.0]),
        (7, 1, 1, &[0xff, 0x00, 0x80, 0xef], &[0.0, -32124.0, 32124.0, 132.0]),
    ];
    for (tag, channel_count, sample_size, data, expected) in cases {
        let audio = Audio::decode_wav(&create_wav(tag, channel_count, sample_size, data))?;
        let scaled: Vec<_> = audio.samples().iter().map(|sample| sample * 32768.0).collect();
        assert_eq!((audio.sample_rate(), &scaled[..]), (8000, expected), "format tag {tag}");
    }
    Ok(())
}

#[test]
fn truncated_files_fail_and_streamed_ones_do_not() -> Result {
    let (mut bytes, directory) = (create_wav(1, 1, 2, &[0; 8]), tempfile::tempdir()?);
    let path = directory.path().join("speech.wav");
    for len in 0..bytes.len() {
        std::fs::write(&path, &bytes[..len])?;
        assert_error_contains(Audio::read_wav(&path), "speech.wav: ");
    }
    let size_offset = bytes.len() - 12;
    bytes[size_offset..][..4].fill(0xff);
    assert_eq!(Audio::decode_wav(&bytes)?.samples().len(), 4);
    assert_error_contains(Audio::decode_wav(&bytes[..size_offset - 4]), "expected a `data` chunk");
    // RF64 has the size of the data in a chunk of its own.
    let sizes = [0_u64, 8].map(u64::to_le_bytes).concat();
    let rf64 = [b"RF64", &bytes[4..12], b"ds64\x10\0\0\0", &sizes, &bytes[12..], b"LIST\0\0\0\0"];
    assert_eq!(Audio::decode_wav(&rf64.concat())?.samples().len(), 4);

    assert_error_contains(Audio::decode_wav(&create_wav(2, 1, 2, &[])), "format tag 0x2");
    assert_error_contains(Audio::decode_wav(&create_wav(1, 0, 2, &[])), "0 channels");
    let not_a_number = create_wav(3, 1, 4, &f32::NAN.to_le_bytes());
    assert_error_contains(Audio::decode_wav(&not_a_number), "sample 0 must be finite");
    assert_error_contains(Audio::new(Vec::new(), 0), "sample rate");
    Ok(())
}

#[test]
fn resampling_keeps_the_passband_and_removes_aliases() -> Result {
    let compute_tone = |frequency: f64, index: usize, rate: u32| {
        (TAU * frequency * index as f64 / f64::from(rate)).sin() as f32
    };
    for (rate, frequency, gain) in
        [(44_100, 7000.0, 1.0), (44_100, 8100.0, 0.0), (8000, 3000.0, 1.0), (48_000, 440.0, 1.0)]
    {
        let samples = (0..rate as usize / 25).map(|index| compute_tone(frequency, index, rate));
        let resampled = Audio::new(samples.collect(), rate)?.resample(16_000)?;
        assert_eq!(resampled.samples().len(), 640);
        for index in 150..490 {
            let error = resampled.samples()[index] - gain * compute_tone(frequency, index, 16_000);
            assert!(
                error.abs() < 1e-3,
                "{frequency} Hz at {rate} Hz: sample {index} is off by {error}"
            );
        }
    }
    Ok(())
}

#[test]
fn log_mel_features_match_transformers() -> Result {
    let processor = AudioProcessor::load(get_fixture_path("whisper"))?;
    for seconds in [0.7, 2.6] {
        let expected = load_expected_tensor(&format!("features_{seconds}"))?;
        assert!(processor.preprocess(&create_chirp(seconds)?)?.all_close(&expected, 0.0, 2e-4));
    }
    let silence = processor.preprocess(&Audio::new(Vec::new(), 22_050)?)?;
    assert!(
        silence.shape()[..] == [12, 100] && silence.iter::<f32>()?.all(|x| (x + 1.5).abs() < 1e-5)
    );
    Ok(())
}
