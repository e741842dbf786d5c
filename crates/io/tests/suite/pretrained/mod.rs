//! Pretrained models, compared with the outputs of transformers and PEFT that
//! `fixtures/pretrained/make.py` records.

mod adapters;
mod architectures;
mod generation;
mod gguf;
#[cfg(feature = "pretrained")]
mod hub;
mod loading;
mod training;

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use serde::Deserialize;
use serde_json::Value;
use tempfile::TempDir;
use tensor_graph::prelude::*;
use tensor_io::Archive;
use tensor_io::pretrained::{Inputs, LoadOptions, Pretrained};

use crate::fixture_path;

type Result<T = (), E = Box<dyn std::error::Error>> = std::result::Result<T, E>;

const SAMPLE_COUNT: usize = 12;

static CASES: LazyLock<BTreeMap<String, Case>> = LazyLock::new(|| {
    serde_json::from_slice(&fs::read(fixture_path("pretrained/cases.json")).unwrap()).unwrap()
});

#[derive(Clone, Deserialize)]
struct Case {
    config: Value,
    /// The shape of each tensor.
    tensors: BTreeMap<String, Vec<usize>>,
    #[serde(default)]
    inputs: BTreeMap<String, Input>,
    /// Evenly spaced elements of the output, then the loss and the gradient norm, if any.
    expected: Vec<f32>,
    adapter: Option<Box<Case>>,
    #[serde(default)]
    generations: Vec<generation::Generation>,
    /// The losses of fine-tuning, and the accuracy after it.
    #[serde(default)]
    losses: Vec<f32>,
    accuracy: Option<f64>,
}

#[derive(Clone, Deserialize)]
struct Input {
    shape: Vec<usize>,
    /// Float inputs come from `compute_values` instead.
    ids: Option<Vec<i64>>,
}

/// The formula of `make.py`.
fn compute_values(name: &str, shape: &[usize]) -> Tensor {
    let seed = name.bytes().fold(0, |seed, byte| (seed * 31 + u64::from(byte)) % 9973);
    let is_gain = shape.len() == 1 && (name.ends_with("weight") || name.ends_with("var"));
    let compute = |index: usize| {
        ((index as u64 + seed).pow(2) * 7919 % 2003) as f32 / 2003.0 - 0.5 + f32::from(is_gain)
    };
    Tensor::from_fn(shape, compute).unwrap()
}

fn get_case(name: &str) -> Case {
    CASES[name].clone()
}

impl Case {
    /// Returns the case with the entries of the JSON object `overrides` in its configuration.
    fn with_config(mut self, overrides: Value) -> Self {
        for (key, value) in overrides.as_object().unwrap() {
            self.config[key] = value.clone();
        }
        self
    }

    fn create_weights(&self) -> Archive {
        self.tensors.iter().map(|(name, shape)| (name, compute_values(name, shape))).collect()
    }

    /// Writes a model directory with the given `weights`.
    fn save_with(&self, weights: &Archive) -> Result<TempDir> {
        let directory = tempfile::tempdir()?;
        // Windows editors add a byte order mark.
        fs::write(directory.path().join("config.json"), format!("\u{feff}{}", self.config))?;
        weights.save(directory.path().join("model.safetensors"))?;
        Ok(directory)
    }

    fn save(&self) -> Result<TempDir> {
        self.save_with(&self.create_weights())
    }

    fn load(&self, options: &LoadOptions) -> Result<Pretrained> {
        Ok(options.load(self.save()?.path())?)
    }

    fn create_inputs(&self) -> Vec<(&str, Tensor)> {
        let create = |name, Input { shape, ids }: &Input| match ids {
            Some(ids) => Tensor::from_vec(ids.clone(), &shape[..]).unwrap(),
            None => compute_values(name, shape),
        };
        self.inputs.iter().map(|(name, input)| (&**name, create(name, input))).collect()
    }

    /// Computes the values of `expected`: all of them, or only the output's.
    fn compute(&self, pretrained: &Pretrained, includes_loss: bool) -> Result<Vec<f32>> {
        let (g, tensors) = (Graph::new(), self.create_inputs());
        g.set_mode(Mode::Evaluate);
        let inputs = pretrained.model.declare_inputs(&g, self.inputs.keys())?;
        let outputs = pretrained.model.forward(inputs)?;
        let mut results = vec![outputs.logits.unwrap_or(outputs.last_hidden_state)];
        if let Some(loss) = outputs.loss.filter(|_| includes_loss) {
            results.extend([loss, Gradients::of(loss, &pretrained.params)?.norm()]);
        }
        let tensors = tensors.iter().map(|(name, tensor)| (*name, tensor));
        let results = g.program(results).compile()?.runner().run(&pretrained.params, tensors)?;
        let output = results[0].to_vec::<f32>()?;
        let samples =
            (0..SAMPLE_COUNT).map(|index| Ok(output[index * output.len() / SAMPLE_COUNT]));
        samples.chain(results[1..].iter().map(|scalar| Ok(scalar.cast(F32)?.item()?))).collect()
    }

    /// Asserts that `pretrained` has this case's output.
    #[track_caller]
    fn assert_output(&self, pretrained: &Pretrained) {
        assert_close(
            &self.compute(pretrained, false).unwrap(),
            &self.expected[..SAMPLE_COUNT],
            1e-4,
        );
    }
}

/// Returns inputs with the constant token IDs `rows`.
fn create_token_inputs<'g, const N: usize>(g: &'g Graph, rows: &[[i64; N]]) -> Inputs<'g> {
    let tokens = Tensor::from_vec(rows.concat(), [rows.len(), N]).unwrap();
    Inputs { input_ids: Some(g.constant(&tokens)), ..Inputs::default() }
}

fn read_json(path: impl AsRef<Path>) -> Result<Value> {
    Ok(fs::read_to_string(path)?.parse()?)
}

#[track_caller]
fn assert_close(actual: &[f32], expected: &[f32], tolerance: f32) {
    let is_close = |(x, y): (&f32, &f32)| (x - y).abs() <= tolerance * y.abs().max(1.0);
    assert!(
        actual.len() == expected.len() && actual.iter().zip(expected).all(is_close),
        "expected {expected:?}, got {actual:?}"
    );
}

/// Asserts that two archives have the same names and values.
#[track_caller]
fn assert_same_tensors(actual: &Archive, expected: &Archive) {
    let list_names = |archive: &Archive| Vec::from_iter(archive.iter().map(|x| x.0.to_owned()));
    assert_eq!(list_names(actual), list_names(expected));
    for (name, _) in expected.iter() {
        crate::assert_bit_identical(actual.tensor(name).unwrap(), expected.tensor(name).unwrap());
    }
}
