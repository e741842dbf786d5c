//! Trains a network with two convolutions on Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017).

mod common;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::Parser;
use plotters::prelude::*;
use tensor_graph::nn::summary;
use tensor_graph::prelude::*;

const BATCH: usize = 64;
const PEAK_LEARNING_RATE: f64 = 2e-3;
/// The number of steps whose losses are averaged into one point of the loss curve.
const SMOOTHING_WINDOW: usize = 50;

/// Trains a convolutional network on Fashion-MNIST.
#[derive(Parser)]
struct Arguments {
    /// The directory that contains the four gzipped IDX files.
    #[arg(default_value = "/usr/share/datasets/fashion-mnist")]
    dir: PathBuf,
    /// The number of passes over the training set.
    #[arg(long, default_value_t = 8, value_parser = clap::value_parser!(u32).range(1..))]
    epochs: u32,
    /// The random seed for weight initialization, shuffling and dropout.
    #[arg(long, default_value_t = 7)]
    seed: u64,
    /// Where to write the loss curve.
    #[arg(long, default_value = "fashion.svg")]
    plot: PathBuf,
    /// The dtype of the weights and activations. bf16 and f16 enable mixed-precision training.
    #[arg(long, default_value_t = F32)]
    dtype: DType,
    /// The device: cpu, auto or, with the feature of that name, wgpu, cuda or cuda:1:tf32.
    /// cuda:bf16 and cpu:emulated_bf16 enable autocast.
    #[arg(long, env = "TENSOR_DEVICE", default_value_t)]
    device: Device,
}

fn main() -> ExitCode {
    common::to_exit_code(run_example(Arguments::parse()))
}

fn run_example(Arguments { dir, epochs, seed, plot, dtype, device }: Arguments) -> Result<()> {
    let (training, test) = (load_split(&dir, "train")?.shuffled(seed), load_split(&dir, "t10k")?);
    let mut params = Params::seeded(seed);
    let model = build_network(&mut params, dtype)?;

    let g = Graph::new();
    let images = g.input("images", U8, shape!["batch", 28, 28]).cast(dtype).unsqueeze(1) / 255.0;
    let labels = g.input("labels", U8, shape!["batch"]);

    g.set_mode(Mode::Train);
    let loss = model.forward(images).cast(F32).cross_entropy(labels);
    let optimizer = Adam::new(g.input("rate", F64, shape![])).decoupled_decay(0.05);
    let update = optimizer.apply(Gradients::mixed(loss, &params)?, &mut params)?;
    let mut trainer = g.program([loss]).with(update).device(device).compile()?.runner();

    g.set_mode(Mode::Evaluate);
    let logits = model.forward(images);
    let is_correct = logits.argmax(-1).equal(labels.cast(I64));
    let mut evaluator = g.program([is_correct]).device(device).compile()?.runner();
    println!("{}", summary(logits, &params)?);

    let losses = train_model(&mut trainer, &mut params, &training, epochs.into())?;
    let mut is_correct = Vec::new();
    for batch in test.epoch(0) {
        is_correct.extend(evaluator.run(&params, &batch?)?[0].iter::<bool>()?.map(f64::from));
    }

    // Print the result even if the plot cannot be written.
    let plot_result = save_plot(&plot, &losses, training.per_epoch());
    if plot_result.is_ok() {
        println!("wrote the loss curve to {}", plot.display());
    }
    println!("test accuracy {:.3}", mean(&is_correct));
    plot_result.map_err(|error| error.context(format!("cannot write {}", plot.display())))
}

fn build_network(params: &mut Params, dtype: DType) -> Result<Sequential> {
    let spec = |name: &str| Spec::new(name).dtype(dtype);
    let mut model = Sequential::new();
    for (i, (inputs, outputs)) in [(1, 32), (32, 64)].into_iter().enumerate() {
        // Batch norm makes a convolution bias redundant. Pooling first cuts the norm's work by 4x.
        let conv = spec(&format!("conv{i}")).bias(false);
        model = model
            .then(Conv2d::new(params, conv, inputs, outputs, 3, Sliding::new().padding(1))?)
            .map(|x| x.max_pool(2, Sliding::new()))
            .then(BatchNorm::new(params, spec(&format!("norm{i}")), outputs)?)
            .map(|x| x.relu());
    }
    Ok(model
        .map(|x| x.flatten(1))
        .then(Dropout::new(0.25))
        .then(Linear::new(params, spec("hidden"), 64 * 7 * 7, 128)?)
        .map(|x| x.relu())
        .then(Dropout::new(0.1))
        .then(Linear::new(params, spec("head"), 128, 10)?))
}

/// Trains for `epochs` epochs and returns the loss of each step.
fn train_model(
    trainer: &mut Runner,
    params: &mut Params,
    batches: &Batches,
    epochs: u64,
) -> Result<Vec<f64>> {
    let steps = epochs * batches.per_epoch();
    let learning_rate = schedule::warm_up(
        steps / 20,
        schedule::cosine(PEAK_LEARNING_RATE, 0.0, steps - steps / 20),
    );
    let (bar, mut losses) = (common::create_progress_bar(steps)?, Vec::new());
    for epoch in 0..epochs {
        let first = losses.len();
        let mut record = |outputs: Option<Vec<Tensor>>| {
            outputs.iter().try_for_each(|outputs| {
                outputs[0].item::<f32>().map(|loss| losses.push(loss.into()))
            })
        };
        // On a GPU, the queue overlaps each batch's upload with the previous step.
        let (steps, mut queue) = (params.steps().., trainer.queue(params));
        for (batch, step) in batches.epoch(epoch).zip(steps) {
            record(queue.step(&batch?.with("rate", Tensor::scalar(learning_rate(step))))?)?;
            bar.inc(1);
        }
        record(queue.finish()?)?;
        bar.suspend(|| {
            println!("epoch {}: training loss {:.4}", epoch + 1, mean(&losses[first..]))
        });
    }
    bar.finish_and_clear();
    Ok(losses)
}

fn load_split(dir: &Path, split: &str) -> Result<Batches> {
    let read = |kind: &str| {
        let path = dir.join(format!("{split}-{kind}-ubyte.gz"));
        ensure!(
            path.exists(),
            "{} is missing. Install Debian's package dataset-fashion-mnist, or download the four \
             .gz files from https://github.com/zalandoresearch/fashion-mnist and pass their \
             directory.",
            path.display()
        );
        Ok(tensor_io::load_tensor(path)?)
    };
    Ok(Batches::new([("images", &read("images-idx3")?), ("labels", &read("labels-idx1")?)], BATCH)?)
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

fn save_plot(path: &Path, losses: &[f64], per_epoch: u64) -> Result<()> {
    let epoch = |step: usize| step as f64 / per_epoch as f64;
    let curve = losses
        .chunks(SMOOTHING_WINDOW)
        .enumerate()
        .map(|(i, chunk)| (epoch(i * SMOOTHING_WINDOW + chunk.len() / 2), mean(chunk)));
    let max_loss = curve.clone().fold(0.0, |max_loss, (_, loss)| loss.max(max_loss));

    let canvas = SVGBackend::new(path, (720, 420)).into_drawing_area();
    canvas.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&canvas)
        .caption("Fashion-MNIST: training loss", ("sans-serif", 22))
        .margin(16)
        .x_label_area_size(45)
        .y_label_area_size(55)
        .build_cartesian_2d(0.0..epoch(losses.len()), 0.0..max_loss)?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .label_style(("sans-serif", 16))
        .x_desc("epoch")
        .y_desc("cross-entropy")
        .draw()?;
    chart.draw_series(LineSeries::new(curve, BLUE.stroke_width(2)))?;
    Ok(canvas.present()?)
}
