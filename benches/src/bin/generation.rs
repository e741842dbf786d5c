//! Generates greedily with a pretrained model, and prints tokens or speeds as one line of JSON.
//! `benches/peers/generation.py` compares them with those of transformers.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::ExitCode;

use benches::{Result, measure_seconds, to_exit_code};
use clap::{Parser, ValueEnum};
use serde_json::{Value, json};
use tensor_graph::Device;
use tensor_io::pretrained::{
    Audio, Generator, GeneratorOptions, LoadOptions, Message, Storage, TranscribeOptions,
    Transcriber,
};

const ROUNDS: usize = 3;
/// The steps between two requests that join a batch.
const JOIN_INTERVAL: usize = 3;

/// Generates for each input alone, and for all in one batch.
#[derive(Parser)]
struct Arguments {
    task: Task,
    /// A Hub name, a directory or a GGUF file.
    model: PathBuf,
    /// The prompts, which go through the chat template if there is one, or WAV files.
    #[arg(required = true)]
    inputs: Vec<String>,
    /// The maximum number of tokens to generate for a prompt.
    #[arg(long, default_value_t = 64)]
    tokens: usize,
    /// The device, such as cpu or cuda.
    #[arg(long, default_value = "cpu")]
    device: Device,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Task {
    /// Prints each prompt's tokens.
    Tokens,
    /// Prints the tokens of each WAV file's transcript.
    Transcripts,
    /// Prints generated tokens per second, including the prefill: the best of three rounds.
    Speed,
}

fn main() -> ExitCode {
    to_exit_code(run_task(&Arguments::parse()).map(|report| println!("{report}")))
}

fn run_task(arguments: &Arguments) -> Result<Value> {
    let model = LoadOptions::new().storage(Storage::AsStored).load(&arguments.model)?;
    let options = GeneratorOptions::new().device(arguments.device);
    if arguments.task == Task::Transcripts {
        return transcribe_files(Transcriber::new(&model, options)?, &arguments.inputs);
    }
    let mut generator = Generator::new(&model, options)?;
    generator.config.do_sample = false;
    generator.config.max_new_tokens = Some(arguments.tokens);
    let tokenizer = generator.tokenizer();
    let prompts = arguments.inputs.iter().map(|text| match tokenizer.has_chat_template() {
        true => tokenizer.encode_chat(&[Message::user(text)], &Default::default()),
        false => tokenizer.encode(text),
    });
    let prompts = prompts.collect::<tensor_io::Result<Vec<_>>>()?;
    match arguments.task {
        Task::Speed => measure_speed(generator, &prompts, arguments.tokens),
        _ => generate_tokens(generator, &prompts),
    }
}

fn measure_speed(
    mut generator: Generator,
    prompts: &[Vec<u32>],
    token_count: usize,
) -> Result<Value> {
    generator.config.min_new_tokens = token_count;
    let mut measure_tokens_per_second = |prompts: &[Vec<u32>]| -> Result<f64> {
        let mut min_time = f64::INFINITY;
        for _ in 0..ROUNDS {
            min_time = min_time.min(measure_seconds(|| {
                Ok(generator.generate_batch(prompts).into_iter().try_for_each(|x| x.map(drop))?)
            })?);
        }
        Ok((prompts.len() * token_count) as f64 / min_time)
    };
    let alone = measure_tokens_per_second(&prompts[..1])?;
    Ok(json!({"alone": alone, "batched": measure_tokens_per_second(prompts)?}))
}

fn generate_tokens(mut generator: Generator, prompts: &[Vec<u32>]) -> Result<Value> {
    let alone = prompts.iter().map(|prompt| Ok(generator.generate(prompt)?.tokens));
    let alone = alone.collect::<Result<Vec<_>>>()?;
    let batched = run_staggered(prompts.len(), |joining| {
        joining.map(|index| generator.submit(&prompts[index])).transpose()?;
        let finished = generator.step()?.into_iter().filter_map(|x| Some((x.request, x.result?)));
        finished.map(|(request, generation)| Ok((request, generation?.tokens))).collect()
    })?;
    Ok(json!({"alone": alone, "batched": batched}))
}

fn transcribe_files(mut transcriber: Transcriber, paths: &[String]) -> Result<Value> {
    let recordings = paths.iter().map(Audio::read_wav).collect::<tensor_io::Result<Vec<_>>>()?;
    let options = TranscribeOptions::new();
    let list_tokens = |transcript: tensor_io::pretrained::Transcript| -> Vec<u32> {
        transcript.segments.into_iter().flat_map(|segment| segment.tokens).collect()
    };
    let alone = recordings.iter().map(|x| Ok(list_tokens(transcriber.transcribe(x, &options)?)));
    let alone = alone.collect::<Result<Vec<_>>>()?;
    let batched = run_staggered(recordings.len(), |joining| {
        joining.map(|index| transcriber.submit(&recordings[index], &options)).transpose()?;
        let finished = transcriber.step()?.into_iter().filter_map(|x| Some((x.request, x.result?)));
        finished.map(|(request, transcript)| Ok((request, list_tokens(transcript?)))).collect()
    })?;
    Ok(json!({"alone": alone, "batched": batched}))
}

/// Calls `step` until it has returned the tokens of `request_count` requests, and orders them by
/// their IDs. Its argument is the index of the request that joins in that step, if any.
fn run_staggered<Id: Ord>(
    request_count: usize,
    mut step: impl FnMut(Option<usize>) -> Result<Vec<(Id, Vec<u32>)>>,
) -> Result<Vec<Vec<u32>>> {
    let (mut results, mut step_index) = (BTreeMap::new(), 0);
    while results.len() < request_count {
        let joins = step_index % JOIN_INTERVAL == 0 && step_index / JOIN_INTERVAL < request_count;
        results.extend(step(joins.then_some(step_index / JOIN_INTERVAL))?);
        step_index += 1;
    }
    Ok(results.into_values().collect())
}
