//! Fine-tunes a pretrained model to classify images, evaluates it, and saves it for transformers.
//!
//! ```sh
//! cargo run --release --features pretrained --example classify_images -- photos tuned
//! ```

use std::path::PathBuf;

use anyhow::Context;
use clap::Parser;
use indicatif::{ProgressBar, ProgressIterator};
use tensor_graph::data::{DataLoader, Dataset, Sample, augment};
use tensor_graph::prelude::*;
use tensor_io::datasets::ImageDirectory;
use tensor_io::pretrained::{ImageProcessor, LoadOptions, TrainOptions};

/// Fine-tunes an image classifier on 90% of a directory, and evaluates it on the rest.
#[derive(Parser)]
struct Options {
    /// A directory with one subdirectory of JPEG or PNG images for each class
    images: PathBuf,
    /// Where to save the model
    output_directory: PathBuf,
    /// A Hub name or a directory
    #[arg(long, default_value = "microsoft/resnet-50")]
    model: PathBuf,
    /// The number of passes over the training set
    #[arg(long, default_value_t = 3)]
    epochs: u64,
    /// The device, such as cpu, auto, wgpu or cuda
    #[arg(long, env = "TENSOR_DEVICE", default_value_t)]
    device: Device,
}

fn create_sample(pixels: Tensor, label: i64) -> Sample {
    Sample::new().with("pixel_values", pixels).with("labels", Tensor::scalar(label))
}

fn main() -> anyhow::Result<()> {
    let Options { images, output_directory, model, epochs, device } = Options::parse();
    let images = ImageDirectory::open(images)?;
    let mut tuned = LoadOptions::new().labels(images.classes()).load(model)?;
    let processor = ImageProcessor::load_from(&tuned.source)?;
    let size = processor.output_size().context("the model's images have no fixed size")?;

    let ([training, test], test_processor) = (images.random_split(0.1, 7)?, processor.clone());
    let training = training.map(move |item, rng| {
        let image = augment::random_resized_crop(&item.image, size, 0.3..=1.0, rng)?;
        Ok(create_sample(processor.normalize(&augment::random_flip(&image, rng)?)?, item.label))
    });
    let test = test
        .map(move |item, _| Ok(create_sample(test_processor.preprocess(&item.image)?, item.label)));
    let training = DataLoader::new(training, 16)?.shuffled(7).drop_last(true).workers(4);
    let test = DataLoader::new(test, 16)?.workers(4);

    let progress = ProgressBar::new(epochs * training.per_epoch());
    let options = TrainOptions::new(epochs).learning_rate(2e-4).device(device);
    tuned.fine_tune(&training, options, |_| progress.inc(1))?;
    tuned.save(output_directory)?;
    let scores =
        tuned.evaluate_classifier(test.epoch(0).progress_count(test.per_epoch()), device)?;
    println!("accuracy {:.3}, macro F1 {:.3}", scores.accuracy(), scores.macro_f1());
    Ok(())
}
