//! Times a language model's prefill and decoding, and prints the measurements as one line of JSON.

use std::path::PathBuf;
use std::process::ExitCode;

use benches::{Result, measure_seconds, peak_rss_mib, to_exit_code};
use clap::Parser;
use tensor_graph::prelude::*;
use tensor_graph::pretrained::DecodeStep;
use tensor_io::pretrained::{LoadOptions, Pretrained, Storage};

const PROMPT_TOKENS: usize = 512;
const CONTEXT_TOKENS: usize = 2048;
const DECODE_TOKENS: usize = 64;
const ROUNDS: usize = 3;

/// Measures tokens per second for a 512-token prefill, for decoding the first 64 tokens, and for
/// decoding 64 tokens after a 2,048-token context. Each result is the best of three rounds.
#[derive(Parser)]
struct Arguments {
    /// A GGUF file, a model directory or a Hub name.
    model: PathBuf,
    /// A tensor file with at least 2,112 token IDs.
    tokens: PathBuf,
    /// Where to save the logits of the last 64 tokens.
    logits: PathBuf,
    /// The device, such as cpu (no activation quantization) or cuda.
    #[arg(long, default_value = "cpu:int8")]
    device: Device,
    /// Also prints the time of each instruction.
    #[arg(long)]
    profile: bool,
}

/// A compiled model with the KV cache of one sequence.
struct Session {
    params: Params,
    cache: KeyValueCache,
    runner: Runner,
}

impl Session {
    fn load(Arguments { model, device, .. }: &Arguments) -> Result<Self> {
        // SAFETY: this program only reads the model's files.
        let options = unsafe { LoadOptions::new().storage(Storage::AsStored).memory_mapped() };
        let Pretrained { model, mut params, .. } = options.load(model)?;
        let is_exact = [Device::CPU, Device::cuda(0)].contains(device);
        let (spec, layout) =
            (Spec::new("cache").dtype(if is_exact { F32 } else { F16 }), model.cache_layout()?);
        let shape = [1, layout.kv_heads, CONTEXT_TOKENS + DECODE_TOKENS, layout.head_dim];
        let cache = KeyValueCache::new(&mut params, spec, layout.layer_count, shape)?;

        let g = Graph::new();
        g.set_mode(Mode::Evaluate);
        let tokens = g.input("tokens", U32, shape![1, "tokens"]);
        let positions = cache.positions(&g, tokens.dim(1));
        let step = DecodeStep {
            tokens,
            positions,
            cache: &cache,
            cross_attention: &[],
            encoder_mask: None,
        };
        let program = g.program([model.decode(step)?.flatten(0)]).with(g.assignments());
        Ok(Self { runner: program.device(*device).compile()?.runner(), params, cache })
    }

    /// Appends `tokens` to the sequence, and returns the logits of the last one.
    fn process_tokens(&mut self, tokens: &[u32]) -> Result<Tensor> {
        let tokens = TensorView::from_slice(tokens, [1, tokens.len()])?;
        Ok(self.runner.step(&mut self.params, [("tokens", tokens)])?.remove(0))
    }
}

fn main() -> ExitCode {
    to_exit_code(run_benchmark(&Arguments::parse()))
}

fn run_benchmark(arguments: &Arguments) -> Result<()> {
    let tokens = tensor_io::load_tensor(&arguments.tokens)?.cast(U32)?.to_vec::<u32>()?;
    let (required, actual) = (CONTEXT_TOKENS + DECODE_TOKENS, tokens.len());
    if actual < required {
        return Err(format!("`tokens` must have at least {required} elements, got {actual}").into());
    }
    let (first, last) = tokens[..required].split_at(CONTEXT_TOKENS);
    let mut session = Session::load(arguments)?;

    let mut logits = Vec::new();
    // Prefills `context_tokens` tokens, then times processing `timed` in chunks of `step` tokens.
    let mut measure_tokens_per_second =
        |context_tokens: usize, timed: &[u32], step: usize| -> Result<f64> {
            session.cache.clear(&mut session.params)?;
            first[..context_tokens]
                .chunks(PROMPT_TOKENS)
                .try_for_each(|chunk| session.process_tokens(chunk).map(drop))?;
            session.runner.set_profiling(arguments.profile);
            let mut min_time = f64::INFINITY;
            for _ in 0..ROUNDS {
                session.cache.truncate(&mut session.params, 0, context_tokens)?;
                logits.clear();
                min_time = min_time.min(measure_seconds(|| {
                    timed.chunks(step).try_for_each(|chunk| {
                        session.process_tokens(chunk).map(|step_logits| logits.push(step_logits))
                    })
                })?);
            }
            session.runner.profile().into_iter().for_each(|profile| println!("{profile}"));
            Ok(timed.len() as f64 / min_time)
        };
    let report = serde_json::json!({
        "prompt": measure_tokens_per_second(0, &first[..PROMPT_TOKENS], PROMPT_TOKENS)?,
        "decode": measure_tokens_per_second(0, &first[..DECODE_TOKENS], 1)?,
        "deep": measure_tokens_per_second(CONTEXT_TOKENS, last, 1)?,
        "peak_rss_mib": peak_rss_mib(),
    });
    tensor_io::save_tensor(&arguments.logits, &tensor_ops::stack(&logits, 0)?)?;
    println!("{report}");
    Ok(())
}
