//! Fine-tunes an ONNX classifier with most of its weights frozen, and exports it again.
//!
//! ```text
//! cargo run --release --features onnx --example fine_tune -- tuned.onnx
//! cargo run --release --features onnx --example fine_tune -- tuned.onnx \
//!     --model resnet.onnx --data photos.npz --train fc.
//! ```
//!
//! Without `--model`, it pretrains a digit classifier and fine-tunes the last layer on mirrored
//! digits. The digits are from E. Alpaydin and C. Kaynak, Optical Recognition of Handwritten
//! Digits, UCI Machine Learning Repository, CC BY 4.0.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use tensor_graph::prelude::*;
use tensor_io::onnx::{Export, Model};
use tensor_io::{Archive, Csv};

/// Fine-tunes an ONNX classifier, whose first output is its logits.
#[derive(Parser)]
struct Arguments {
    /// Where to write the fine-tuned model. Sample inputs and logits go to the same path with .npz.
    #[arg(default_value = "target/fine_tuned.onnx")]
    output: PathBuf,
    /// An ONNX model with a symbolic batch dimension.
    #[arg(long, requires = "data")]
    model: Option<PathBuf>,
    /// An archive with the model's inputs by name, and `labels`. The last 20% is the test set.
    #[arg(long, requires = "model")]
    data: Option<PathBuf>,
    /// Trains only the weights whose names contain one of these substrings.
    #[arg(long, default_value = "head")]
    train: Vec<String>,
    /// The number of passes over the training set.
    #[arg(long, default_value_t = 30)]
    epochs: u64,
    /// The learning rate.
    #[arg(long, default_value_t = 0.01)]
    rate: f64,
    /// The device: cpu, auto or, with the feature of that name, wgpu, cuda or cuda:1:tf32.
    #[arg(long, env = "TENSOR_DEVICE", default_value_t)]
    device: Device,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let device = arguments.device;
    let (model, data) = match arguments.model.zip(arguments.data) {
        Some((model, data)) => (Model::load(model)?, Archive::load(data)?),
        None => (pretrain_digit_classifier()?, load_digits(true)?),
    };
    let (training, test) = split_train_test(&data, model.inputs())?;

    let mut params = model.params();
    let is_frozen = |name: &str| !arguments.train.iter().any(|pattern| name.contains(pattern));
    if params.iter().any(|param| is_frozen(param.name())) {
        params.freeze(is_frozen);
    }
    let [trainable_count, total_count] = [true, false].map(|only_trained| {
        let counted = |name| !only_trained || params.kind(name) == Some(ParamKind::Trainable);
        let selected = params.iter().filter(|param| counted(param.name()));
        selected.map(|param| param.shape().iter().product::<usize>()).sum::<usize>()
    });
    ensure!(trainable_count > 0, "no trainable weight has {:?} in its name", arguments.train);
    println!("training {trainable_count} of {total_count} weights");

    // The imported model behaves like one written in Rust.
    let g = Graph::new();
    let logits = *model.build(&g)?.outputs().first().context("the model has no output")?;
    println!("test accuracy before {:.3}", compute_accuracy(logits, &params, &test, device)?);
    train_model(logits, &mut params, &training, arguments.epochs, arguments.rate, device)?;
    println!("test accuracy after {:.3}", compute_accuracy(logits, &params, &test, device)?);

    let program = g.program([logits]).compile()?;
    Export::new(&program, &params).outputs(["logits"]).save(&arguments.output)?;
    println!("exported to {}", arguments.output.display());

    let mut sample = Archive::new();
    let batch = test.epoch(0).next().context("there are no test samples")??;
    sample.insert("logits", program.runner().run(&params, &batch)?.remove(0));
    for (name, x) in &batch {
        sample.insert(name, x.to_tensor()?);
    }
    Ok(sample.save(arguments.output.with_extension("npz"))?)
}

fn get_labels_input(logits: Expr<'_>) -> Expr<'_> {
    logits.graph().input("labels", I64, [logits.dim(0)])
}

fn train_model(
    logits: Expr<'_>,
    params: &mut Params,
    data: &Batches,
    epochs: u64,
    learning_rate: f64,
    device: Device,
) -> Result<()> {
    let loss = logits.cross_entropy(get_labels_input(logits));
    let update = Adam::new(learning_rate).minimize(loss, params)?;
    let mut runner = logits.graph().program([loss]).with(update).device(device).compile()?.runner();
    for batch in data.steps(0..epochs * data.per_epoch()) {
        runner.step(params, &batch?)?;
    }
    Ok(())
}

fn compute_accuracy(
    logits: Expr<'_>,
    params: &Params,
    data: &Batches,
    device: Device,
) -> Result<f64> {
    let correct_count = logits.argmax(-1).equal(get_labels_input(logits)).cast(F64).sum(..);
    let mut runner = logits.graph().program([correct_count]).device(device).compile()?.runner();
    let (mut correct_count, mut sample_count) = (0.0, 0);
    for batch in data.epoch(0) {
        let batch = batch?;
        correct_count += runner.run(params, &batch)?[0].item::<f64>()?;
        sample_count += batch.samples();
    }
    Ok(correct_count / sample_count as f64)
}

/// Splits `data` into a shuffled training set (the first 80%) and a test set (the last 20%).
fn split_train_test<'a>(
    data: &Archive,
    inputs: impl Iterator<Item = &'a str>,
) -> Result<(Batches, Batches)> {
    let (mut training, mut test) = (Vec::new(), Vec::new());
    let split_index = data.tensor("labels")?.len() as isize * 4 / 5;
    for name in inputs.chain(["labels"]) {
        training.push((name, data.tensor(name)?.slice(0, ..split_index)?));
        test.push((name, data.tensor(name)?.slice(0, split_index..)?));
    }
    let batches =
        |tensors: &[(&str, Tensor)]| Batches::new(tensors.iter().map(|(name, x)| (*name, x)), 32);
    Ok((batches(&training)?.shuffled(0), batches(&test)?))
}

fn load_digits(mirrored: bool) -> Result<Archive> {
    let table = Csv::new().parse(include_bytes!("data/digits.csv"))?.into_values();
    let images = table.slice(1, ..64)?.cast(F32)?.reshape([table.shape()[0], 1, 8, 8])?;
    let mut data = Archive::new();
    data.insert("images", if mirrored { images.flip(-1)? } else { images });
    data.insert("labels", table.index(1, 64)?.cast(I64)?);
    Ok(data)
}

/// Trains a digit classifier that substitutes for a third-party pretrained model.
fn pretrain_digit_classifier() -> Result<Model> {
    let mut params = Params::seeded(7);
    let network = Sequential::new()
        .then(Conv2d::new(&mut params, "conv", 1, 16, 3, Sliding::new())?)
        .map(|x| x.relu().flatten(1))
        .then(Linear::new(&mut params, "hidden", 16 * 6 * 6, 128)?)
        .map(|x| x.relu())
        .then(Linear::new(&mut params, "head", 128, 10)?);
    let g = Graph::new();
    let logits = network.forward(g.input("images", F32, shape!["batch", 1, 8, 8]) / 16.0);
    train_model(
        logits,
        &mut params,
        &split_train_test(&load_digits(false)?, ["images"].into_iter())?.0,
        5,
        1e-3,
        Device::CPU,
    )?;
    Ok(Model::from_bytes(&Export::new(&g.program([logits]).compile()?, &params).to_bytes()?)?)
}
