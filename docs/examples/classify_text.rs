//! Fine-tunes a pretrained model to classify texts, evaluates it, and saves it for transformers.
//!
//! ```sh
//! cargo run --release --features pretrained --example classify_text -- reviews.jsonl tuned
//! ```

use std::collections::BTreeSet;
use std::path::PathBuf;

use clap::Parser;
use indicatif::{ProgressBar, ProgressIterator};
use serde_json::Value;
use tensor_graph::data::{DataLoader, Dataset};
use tensor_graph::prelude::*;
use tensor_io::datasets::JsonLines;
use tensor_io::pretrained::{EncodeOptions, LoadOptions, Tokenizer, TrainOptions};

/// Fine-tunes a text classifier on 90% of a file, and evaluates it on the rest.
#[derive(Parser)]
struct Options {
    /// A JSON Lines file of objects with a `text` and a `label`
    data: PathBuf,
    /// Where to save the model
    output_directory: PathBuf,
    /// A Hub name or a directory
    #[arg(long, default_value = "distilbert/distilbert-base-uncased")]
    model: PathBuf,
    /// The number of passes over the training set
    #[arg(long, default_value_t = 3)]
    epochs: u64,
    /// The device, such as cpu, auto, wgpu or cuda
    #[arg(long, env = "TENSOR_DEVICE", default_value_t)]
    device: Device,
}

#[derive(serde::Deserialize)]
struct Record {
    text: String,
    #[serde(deserialize_with = "read_label")]
    label: String,
}

/// Reads a label that is a string, a number or a bool.
fn read_label<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    match serde::Deserialize::deserialize(deserializer)? {
        Value::String(label) => Ok(label),
        label @ (Value::Number(_) | Value::Bool(_)) => Ok(label.to_string()),
        other => Err(serde::de::Error::custom(format!("`label` must be a class, got {other}"))),
    }
}

fn main() -> anyhow::Result<()> {
    let Options { data, output_directory, model, epochs, device } = Options::parse();
    let records = JsonLines::<Record>::open(data)?;
    let labels = records.items().map(|record| record.map(|record| record.label));
    let labels = Vec::from_iter(labels.collect::<Result<BTreeSet<_>, _>>()?);
    let mut tuned = LoadOptions::new().labels(&labels).load(model)?;
    let tokenizer = Tokenizer::load_from(&tuned.source)?;
    let max_length = tuned.model.context_length().unwrap_or(512);
    let (encoding, pad_id) = (EncodeOptions::new().truncate(max_length), tokenizer.pad_token_id());
    let samples = records.map(move |record, _| {
        let label = Tensor::scalar(labels.partition_point(|label| *label < record.label) as i64);
        Ok(tokenizer.encode_sample(&record.text, &encoding)?.with("labels", label))
    });
    let [training, test] = samples.random_split(0.1, 7)?.map(|set| {
        let loader = DataLoader::new(set, 16)?.pad("input_ids", pad_id.unwrap_or(0));
        anyhow::Ok(loader.pad("attention_mask", 0))
    });
    let (training, test) = (training?.shuffled(7), test?);

    let progress = ProgressBar::new(epochs * training.per_epoch());
    tuned.fine_tune(&training, TrainOptions::new(epochs).device(device), |_| progress.inc(1))?;
    tuned.save(output_directory)?;
    let scores =
        tuned.evaluate_classifier(test.epoch(0).progress_count(test.per_epoch()), device)?;
    println!("accuracy {:.3}, macro F1 {:.3}", scores.accuracy(), scores.macro_f1());
    Ok(())
}
