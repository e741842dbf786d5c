//! Fine-tunes a language model on a text file with LoRA, on top of its quantized or bf16 weights.
//!
//! ```sh
//! cargo run --release --features pretrained --example tune -- MODEL.gguf TEXT TUNED.gguf
//! ```

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use tensor_graph::prelude::*;
use tensor_io::Archive;
use tensor_io::pretrained::{Inputs, LoadOptions, LoraOptions, Pretrained, Storage, Tokenizer};

/// Fine-tunes a language model on a text file with LoRA.
#[derive(Parser)]
struct Options {
    /// A decoder-only model: a GGUF file, a directory or a Hub name
    model: PathBuf,
    /// The UTF-8 training text
    text: PathBuf,
    /// The model to write, with the adapters merged in: a GGUF file if MODEL is one, and otherwise
    /// a directory
    tuned: PathBuf,
    /// The number of training steps
    #[arg(long, default_value_t = 100)]
    steps: usize,
    /// The sequence length of each step, in tokens
    #[arg(long, default_value_t = 128)]
    length: usize,
    /// The LoRA rank
    #[arg(long, default_value_t = 8)]
    rank: usize,
    /// A regular expression for the names of the layers to adapt
    #[arg(long, default_value = r"(self_)?attn\.\w+")]
    layers: String,
    /// The learning rate
    #[arg(long, default_value_t = 1e-3)]
    rate: f64,
    /// Also save the adapters: as a directory for PEFT, or, given an extension such as
    /// .safetensors, as one file
    #[arg(long)]
    adapters: Option<PathBuf>,
    /// The device: cpu, cpu:int8 or, with the feature `wgpu` or `cuda`, a GPU
    #[arg(long, env = "TENSOR_DEVICE", default_value_t)]
    device: Device,
}

fn main() -> ExitCode {
    let Err(error) = tune_model(&Options::parse()) else { return ExitCode::SUCCESS };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}

fn tune_model(options: &Options) -> Result<()> {
    let text = std::fs::read_to_string(&options.text)
        .with_context(|| options.text.display().to_string())?;
    // SAFETY: the model's files are only read, and saving replaces a file instead of changing it.
    let load_options = unsafe { LoadOptions::new().storage(Storage::AsStored).memory_mapped() };
    let mut pretrained = load_options.load(&options.model)?;
    let model = &pretrained.model;
    ensure!(
        !model.is_encoder_decoder() && model.cache_layout().is_ok(),
        "{} must be a decoder-only language model",
        options.model.display()
    );
    let tokens =
        Tokenizer::load_from(&pretrained.source)?.encode(text.trim_start_matches('\u{feff}'))?;
    let count = tokens.len();
    ensure!(
        count > 1,
        "training requires at least 2 tokens, but {} has {count}",
        options.text.display()
    );
    ensure!(options.length > 0, "--length must be at least 1, got 0");

    pretrained.add_lora(&LoraOptions::new(options.rank).pattern(&options.layers))?;
    train_adapters(&mut pretrained, &tokens, options)?;
    match &options.adapters {
        Some(file) if file.extension().is_some() => {
            let adapters = pretrained.params.model_part(|name| name.contains(".lora_"));
            Archive::from_params(&adapters)?.save(file)?;
        }
        Some(directory) => pretrained.save_adapters(directory)?,
        None => {}
    }
    match pretrained.source.path().is_file() {
        true => Ok(pretrained.save_gguf(&options.tuned)?),
        false => Ok(pretrained.save(&options.tuned)?),
    }
}

fn train_adapters(pretrained: &mut Pretrained, tokens: &[u32], options: &Options) -> Result<()> {
    let Pretrained { model, params, .. } = pretrained;
    let length =
        options.length.min(tokens.len() - 1).min(model.context_length().unwrap_or(usize::MAX));
    let g = Graph::new();
    g.set_mode(Mode::Train);
    let window = g.input("window", U32, [1, length + 1]);
    let inputs = Inputs { input_ids: Some(window.narrow(1, 0, length)), ..Inputs::default() };
    let logits = model.forward(inputs)?.logits.context("the model has no head")?;
    let loss = logits.cross_entropy(window.narrow(1, 1, length).cast(I64));
    let gradients = Gradients::of(loss, params)?.clip_norm(1.0);
    let update = Adam::new(options.rate).apply(gradients, params)?;
    let mut runner = g.program([loss]).with(update).device(options.device).compile()?.runner();

    let start_distribution = Init::Uniform { low: 0.0, high: (tokens.len() - length) as f64 };
    let mut rng = Rng::seeded(0);
    for step in 1..=options.steps {
        let start = start_distribution.tensor(F64, [], &mut rng)?.item::<f64>()? as usize;
        let window = TensorView::from_slice(&tokens[start..][..=length], [1, length + 1])?;
        let loss = runner.step(params, [("window", window)])?[0].item::<f32>()?;
        ensure!(loss.is_finite(), "the loss is {loss} in step {step}: try a lower --rate");
        println!("step {step}: loss {loss:.3}");
    }
    Ok(())
}
