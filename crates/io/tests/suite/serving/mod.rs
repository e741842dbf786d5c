//! Tokenizers, preprocessing and generation. `fixtures/serving/make.py` computed the expected
//! values with transformers.

mod audio;
mod chat;
mod generation;
mod image;
mod tokenizer;
mod transcription;

use std::path::PathBuf;
use std::sync::LazyLock;

use serde::de::DeserializeOwned;
use serde_json::Value;
use tempfile::TempDir;
use tensor_core::Tensor;
use tensor_io::Archive;
use tensor_io::pretrained::Audio;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

static EXPECTED: LazyLock<Value> = LazyLock::new(|| {
    serde_json::from_slice(&std::fs::read(get_fixture_path("expected.json")).unwrap()).unwrap()
});

fn get_fixture_path(name: &str) -> PathBuf {
    crate::fixture_path("serving").join(name)
}

#[track_caller]
fn parse_json<T: DeserializeOwned>(value: &Value) -> T {
    serde_json::from_value(value.clone()).unwrap()
}

fn load_expected_tensor(name: &str) -> Result<Tensor> {
    Ok(Archive::load(get_fixture_path("expected.npz"))?.tensor(name)?.clone())
}

/// Copies the fixture `model`, and sets the keys of `changes` in its JSON file `file_name`.
fn copy_model_with(model: &str, file_name: &str, changes: &Value) -> Result<TempDir> {
    let directory = tempfile::tempdir()?;
    for entry in std::fs::read_dir(get_fixture_path(model))? {
        let entry = entry?;
        std::fs::copy(entry.path(), directory.path().join(entry.file_name()))?;
    }
    let path = directory.path().join(file_name);
    let mut json: Value = serde_json::from_slice(&std::fs::read(&path).unwrap_or("{}".into()))?;
    json.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    std::fs::write(path, json.to_string())?;
    Ok(directory)
}

/// Returns the signal of `create_chirp` in make.py.
fn create_chirp(seconds: f64) -> Result<Audio> {
    let samples = (0..(seconds * 16_000.0).round() as usize).map(|index| {
        let t = index as f64 / 16_000.0;
        let phase = std::f64::consts::TAU * (200.0 + 1200.0 * t) * t;
        (phase.sin() * (0.5 + 0.4 * (7.0 * t).sin())) as f32
    });
    Ok(Audio::new(samples.collect(), 16_000)?)
}
