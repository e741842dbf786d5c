//! Trains an LSTM to predict the next character of a text, and then generates text with it.

mod common;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use tensor_graph::prelude::*;

const EMBEDDING: usize = 64;
const HIDDEN: usize = 128;
/// The sequence length of one training sample.
const WINDOW: usize = 64;
const BATCH: usize = 32;
/// The number of training steps between evaluations on the validation set.
const VALIDATION_INTERVAL: u64 = 100;

/// Trains a character-level language model on a text, and samples from it.
#[derive(Parser)]
struct Arguments {
    /// A UTF-8 text file.
    text_file: PathBuf,
    /// The number of training steps.
    #[arg(long, default_value_t = 2000)]
    steps: u64,
    /// The number of characters to generate.
    #[arg(long, default_value_t = 500)]
    length: usize,
    /// The sampling temperature. Higher values give more random text.
    #[arg(long, default_value_t = 0.7)]
    temperature: f64,
    /// The random seed for weight initialization, shuffling and sampling.
    #[arg(long, default_value_t = 7)]
    seed: u64,
    /// The device: cpu, auto or, with the feature of that name, wgpu, cuda or cuda:1:tf32.
    #[arg(long, env = "TENSOR_DEVICE", default_value_t)]
    device: Device,
}

struct Model {
    embedding: Embedding,
    lstm: Lstm,
    head: Linear,
}

impl Model {
    /// Returns the next-token logits for `tokens` of shape `[time, batch]`, and the final state.
    fn forward<'g>(
        &self,
        tokens: Expr<'g>,
        state: Option<&[Expr<'g>]>,
    ) -> Result<(Expr<'g>, Vec<Expr<'g>>)> {
        let (hidden, state) = self.lstm.run(self.embedding.forward(tokens), state)?;
        Ok((self.head.forward(hidden), state))
    }
}

fn main() -> ExitCode {
    common::to_exit_code(run_example(Arguments::parse()))
}

fn run_example(
    Arguments { text_file, steps, length, temperature, seed, device }: Arguments,
) -> Result<()> {
    ensure!(temperature >= 0.0, "--temperature must not be negative, got {temperature}");
    let text = std::fs::read_to_string(&text_file)
        .with_context(|| format!("cannot read {}", text_file.display()))?;
    let alphabet: Vec<char> = text.chars().collect::<BTreeSet<_>>().into_iter().collect();
    let tokens: Vec<i32> =
        text.chars().map(|c| alphabet.partition_point(|&entry| entry < c) as i32).collect();
    let min_length = 2 * (WINDOW + 1);
    ensure!(
        tokens.len() >= min_length,
        "{} has {} characters, but training requires at least {min_length}",
        text_file.display(),
        tokens.len()
    );
    println!("{} characters, {} of them different", tokens.len(), alphabet.len());

    let mut params = Params::seeded(seed);
    let model = Model {
        embedding: Embedding::new(&mut params, "embedding", alphabet.len(), EMBEDDING)?,
        lstm: Lstm::new(&mut params, "lstm", EMBEDDING, HIDDEN)?,
        head: Linear::new(&mut params, "head", HIDDEN, alphabet.len())?,
    };
    let best = train_model(&model, params, &tokens, steps, device)?;
    let generated = generate_tokens(&model, &best, tokens[0], length, temperature, device)?;
    println!("\n{}", generated.into_iter().map(|token| alphabet[token]).collect::<String>());
    Ok(())
}

/// Trains the model and returns the parameters with the lowest validation loss, because it overfits
/// a short text long before the last step. The end of the text is the validation set.
fn train_model(
    model: &Model,
    mut params: Params,
    tokens: &[i32],
    steps: u64,
    device: Device,
) -> Result<Params> {
    let count = tokens.len() / (WINDOW + 1);
    let windows = Tensor::from_slice(&tokens[..count * (WINDOW + 1)], [count, WINDOW + 1])?;
    let validation_count = (count / 10).clamp(1, 8 * BATCH);
    let validation_windows = windows.narrow(0, count - validation_count, validation_count)?;
    let batches =
        Batches::new([("windows", &windows.narrow(0, 0, count - validation_count)?)], BATCH)?
            .shuffled(params.seed());

    let g = Graph::new();
    let tokens = g.input("windows", I32, shape!["batch", WINDOW + 1]).t();
    let loss = model.forward(tokens.slice(0, ..-1), None)?.0.cross_entropy(tokens.slice(0, 1..));
    let gradients = Gradients::of(loss, &params)?.clip_norm(1.0);
    let update = Adam::new(g.input("rate", F64, shape![])).apply(gradients, &mut params)?;
    let mut trainer = g.program([loss]).with(update).device(device).compile()?.runner();
    let mut validator = g.program([loss]).device(device).compile()?.runner();

    let (learning_rate, bar) =
        (schedule::cosine(1e-2, 1e-4, steps), common::create_progress_bar(steps)?);
    let (mut best, mut best_loss) = (params.clone(), f32::INFINITY);
    for batch in batches.steps(0..steps) {
        let batch = batch?.with("rate", Tensor::scalar(learning_rate(params.steps())));
        let loss = trainer.step(&mut params, &batch)?[0].item::<f32>()?;
        bar.inc(1);
        let step = params.steps();
        if step.is_multiple_of(VALIDATION_INTERVAL) || step == steps {
            let validation_loss =
                validator.run(&params, [("windows", &validation_windows)])?[0].item::<f32>()?;
            bar.suspend(|| {
                println!("step {step}: loss {loss:.3}, on held-out text {validation_loss:.3}")
            });
            if validation_loss < best_loss {
                (best, best_loss) = (params.clone(), validation_loss);
            }
        }
    }
    bar.finish_and_clear();
    Ok(best)
}

/// Samples `length` tokens autoregressively, starting from the token `first`.
fn generate_tokens(
    model: &Model,
    params: &Params,
    first: i32,
    length: usize,
    temperature: f64,
    device: Device,
) -> Result<Vec<usize>> {
    let g = Graph::new();
    let state = ["h", "c"].map(|name| g.input(name, F32, [1, 1, HIDDEN]));
    let (logits, state) = model.forward(g.input("token", I32, [1, 1]), Some(&state))?;
    let sampled = Sampler::new(temperature).forward(logits).cast(I32);
    let mut generator = g.program([sampled, state[0], state[1]]).device(device).compile()?.runner();

    let zeros = Tensor::zeros(F32, [1, 1, HIDDEN])?;
    let (mut carries, mut generated) =
        (vec![Tensor::full(I32, [1, 1], first)?, zeros.clone(), zeros], Vec::new());
    for _ in 0..length {
        generated.push(carries[0].item::<i32>()? as usize);
        carries = generator.run(params, ["token", "h", "c"].into_iter().zip(&carries))?;
    }
    Ok(generated)
}
