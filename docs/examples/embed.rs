//! Ranks the lines of a text file by the similarity of their sentence embeddings to a query.
//!
//! ```sh
//! cargo run --release --features pretrained --example embed -- README.md "How fast is it?"
//! ```

use std::io::{Write, stdout};
use std::path::PathBuf;

use anyhow::Context;
use clap::Parser;
use indicatif::ProgressIterator;
use tensor_graph::prelude::*;
use tensor_io::pretrained::{EncodeOptions, Head, LoadOptions, Storage, Tokenizer};

const BATCH_SIZE: usize = 32;

/// Prints the lines of a file that are most similar to a query.
#[derive(Parser)]
struct Options {
    /// A UTF-8 file with one text per line
    texts: PathBuf,
    /// The text to search for
    query: String,
    /// A Hub name or a directory, of an encoder that was trained with mean pooling
    #[arg(long, default_value = "sentence-transformers/all-MiniLM-L6-v2")]
    model: PathBuf,
    /// The number of lines to print
    #[arg(long, default_value_t = 5)]
    count: usize,
    /// The device, such as cpu, auto, wgpu or cuda
    #[arg(long, env = "TENSOR_DEVICE", default_value_t)]
    device: Device,
}

fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    let file =
        std::fs::read_to_string(&options.texts).context(options.texts.display().to_string())?;
    let lines = file.trim_start_matches('\u{feff}').lines().filter(|line| !line.trim().is_empty());
    let mut texts: Vec<&str> = lines.collect();
    // Texts of similar lengths need little padding.
    texts.sort_by_key(|text| text.len());

    let encoder =
        LoadOptions::new().head(Head::None).storage(Storage::AsStored).load(&options.model)?;
    let tokenizer = Tokenizer::load_from(&encoder.source)?;
    let g = Graph::new();
    g.set_mode(Mode::Evaluate);
    let inputs = encoder.model.declare_inputs(&g, ["input_ids", "attention_mask"])?;
    let mask = inputs.attention_mask.context("the mask is declared")?.cast(F32).unsqueeze(-1);
    // After normalization, the sum over a text's tokens equals their mean.
    let sums = (encoder.model.forward(inputs)?.last_hidden_state * mask).sum(1);
    let program = g.program([sums.normalize(2.0, -1, 1e-12)]).device(options.device);
    let mut runner = program.compile()?.runner();

    let max_length = encoder.model.context_length().unwrap_or(512);
    let encoding = EncodeOptions::new().truncate(max_length).pad_to_multiple_of(8);
    let mut embed_texts = |texts: &[&str]| {
        let batch = tokenizer.encode_batch(texts, &encoding)?;
        let inputs = [("input_ids", &batch.input_ids), ("attention_mask", &batch.attention_mask)];
        anyhow::Ok(runner.run(&encoder.params, inputs)?.remove(0))
    };
    let (query, mut scores) = (embed_texts(&[&options.query])?.t(), Vec::new());
    for batch in texts.chunks(BATCH_SIZE).progress() {
        scores.extend(embed_texts(batch)?.matmul(&query)?.to_vec::<f32>()?);
    }

    let mut ranked: Vec<_> = scores.into_iter().zip(texts).collect();
    ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
    for (score, text) in ranked.into_iter().take(options.count) {
        writeln!(stdout(), "{score:.3}  {text}")?;
    }
    Ok(())
}
