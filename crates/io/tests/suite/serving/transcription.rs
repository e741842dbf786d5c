//! Whisper's prompt, language detection, timestamps and long audio.

use std::collections::HashMap;

use serde_json::Value;
use tensor_io::pretrained::{
    GenerationConfig, Generator, TranscribeOptions, Transcriber, Transcript,
};

use super::{EXPECTED, Result, copy_model_with, create_chirp, get_fixture_path, parse_json};
use crate::assert_error_contains;

#[track_caller]
fn assert_transcript_matches(actual: &Transcript, case: &Value) {
    let is_german = case["options"]["language"] == "german";
    let language = if is_german { Some("de") } else { case["detected_language"].as_str() };
    assert_eq!(actual.language.as_deref(), language);
    let segments = case["segments"].as_array().unwrap();
    assert_eq!(actual.segments.len(), segments.len(), "{actual:?}");
    for (actual, expected) in actual.segments.iter().zip(segments) {
        assert_eq!(actual.tokens, parse_json::<Vec<u32>>(&expected["tokens"]));
        if case["options"]["return_timestamps"] == true {
            let [start, end] = ["start", "end"].map(|key| parse_json::<f64>(&expected[key]));
            let error = (actual.start_seconds - start).abs() + (actual.end_seconds - end).abs();
            assert!(error < 1e-9, "{actual:?}, expected {expected}");
        }
    }
}

#[test]
fn transcripts_match_transformers_alone_and_in_a_batch() -> Result {
    let mut batched = Transcriber::load(get_fixture_path("whisper"))?;
    let (mut cases, mut events) = (HashMap::new(), Vec::new());
    for case in EXPECTED["whisper"].as_array().unwrap() {
        let audio = create_chirp(parse_json(&case["seconds"]))?;
        let directory = copy_model_with("whisper", "generation_config.json", &case["options"])?;
        let mut alone = Transcriber::load(&directory)?;
        assert_transcript_matches(&alone.transcribe(&audio, &TranscribeOptions::new())?, case);

        let options = match case["options"]["language"].as_str() {
            Some(_) => TranscribeOptions::new().language("de").translate(true),
            None => TranscribeOptions::new(),
        };
        batched.config = alone.config;
        cases.insert(batched.submit(&audio, &options)?, case);
        for _ in 0..5 {
            events.extend(batched.step()?);
        }
    }
    while !batched.is_idle() {
        events.extend(batched.step()?);
    }
    for event in events {
        if let Some(transcript) = event.result {
            assert_transcript_matches(&transcript?, cases.remove(&event.request).unwrap());
        }
    }
    assert!(cases.is_empty());
    Ok(())
}

#[test]
fn invalid_languages_and_models_are_named() -> Result {
    let (mut transcriber, audio) =
        (Transcriber::load(get_fixture_path("whisper"))?, create_chirp(0.1)?);
    let options = TranscribeOptions::new().language("Klingon");
    assert_error_contains(
        transcriber.submit(&audio, &options),
        "one of de, en, fr, got \"klingon\"",
    );
    transcriber.config = GenerationConfig::default();
    assert_error_contains(
        transcriber.submit(&audio, &TranscribeOptions::new()),
        "decoder_start_token_id",
    );
    assert_error_contains(Transcriber::load(get_fixture_path("llama")), "preprocessor_config.json");
    assert_error_contains(Generator::load(get_fixture_path("whisper")), "`Transcriber`");
    Ok(())
}
