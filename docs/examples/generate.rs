//! Generates text with a pretrained language model.
//!
//! ```sh
//! cargo run --release --features pretrained --example generate -- MODEL "Once upon"
//! ```

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum};
use tensor_graph::prelude::*;
use tensor_io::pretrained::{GenerationConfig, Generator, GeneratorOptions, LoadOptions, Storage};

/// Generates text with a pretrained language model.
#[derive(Parser)]
struct Options {
    /// A Hub name, a directory or a GGUF file
    model: PathBuf,
    /// The text to continue
    prompt: String,
    /// The maximum number of tokens to generate
    #[arg(long, default_value_t = 50)]
    tokens: usize,
    /// The sampling temperature; 0 selects greedy decoding
    #[arg(long, default_value_t = 0.0)]
    temperature: f64,
    /// Sample only from this many of the most probable tokens
    #[arg(long)]
    top_k: Option<usize>,
    /// Sample only from the most probable tokens with this cumulative probability
    #[arg(long, default_value_t = 1.0)]
    top_p: f64,
    /// The random seed for sampling
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Quantize the weights while loading them
    #[arg(long)]
    quantize: Option<QuantizationType>,
    /// Keep the weights file-backed, with at most this many MiB resident in memory
    #[arg(long, value_name = "MIB", conflicts_with = "quantize")]
    resident: Option<usize>,
    /// The device. cpu:int8 is the fastest on a CPU: it quantizes activations and uses an f16 KV
    /// cache. The features `wgpu` and `cuda` enable GPUs: auto, wgpu or cuda:1:tf32.
    #[arg(long, env = "TENSOR_DEVICE", default_value_t)]
    device: Device,
}

#[derive(Clone, Copy, ValueEnum)]
#[value(rename_all = "snake_case")]
enum QuantizationType {
    Q8_0,
    Q4_0,
}

fn main() -> ExitCode {
    let Err(error) = generate_text(&Options::parse()) else { return ExitCode::SUCCESS };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}

fn generate_text(options: &Options) -> Result<()> {
    let loader = LoadOptions::new().storage(match options.quantize {
        Some(QuantizationType::Q8_0) => Storage::Quantized(Scheme::Q8_0),
        Some(QuantizationType::Q4_0) => Storage::Quantized(Scheme::Q4_0),
        None => Storage::AsStored,
    });
    // SAFETY: the model's files must not be modified while they are mapped; this program only
    // reads them.
    let loader = unsafe {
        match options.resident {
            Some(mebibytes) => loader.file_backed(mebibytes.saturating_mul(1 << 20)),
            None => loader.memory_mapped(),
        }
    };
    let model = loader.load(&options.model)?;
    let mut generator = Generator::new(&model, GeneratorOptions::new().device(options.device))?;
    generator.config = GenerationConfig {
        max_new_tokens: Some(options.tokens),
        do_sample: true,
        temperature: options.temperature,
        top_k: options.top_k.unwrap_or(0),
        top_p: options.top_p,
        seed: Some(options.seed),
        ..generator.config
    };
    let prompt_length = generator.tokenizer().encode(&options.prompt)?.len();
    let context_length = model.model.context_length().unwrap_or(usize::MAX);
    ensure!(
        prompt_length.saturating_add(options.tokens) <= context_length,
        "the prompt ({prompt_length} tokens) plus --tokens ({}) exceeds the model's context length \
         of {context_length}",
        options.tokens
    );

    let (mut out, mut seconds) = (std::io::stdout().lock(), Vec::new());
    generator.submit(&options.prompt)?;
    if !model.model.is_encoder_decoder() {
        write!(out, "{}", options.prompt)?;
    }
    while !generator.is_idle() {
        out.flush()?;
        let start = Instant::now();
        for event in generator.step()? {
            event.result.transpose()?;
            write!(out, "{}", event.text)?;
        }
        seconds.push(start.elapsed().as_secs_f64());
    }
    writeln!(out)?;
    eprint!(
        "a prompt of {prompt_length} tokens at {:.0} a second",
        prompt_length as f64 / seconds[0]
    );
    match seconds.len() - 1 {
        0 => eprintln!(),
        count => eprintln!(
            ", and {count} more at {:.0}",
            count as f64 / seconds[1..].iter().sum::<f64>()
        ),
    }
    Ok(())
}
