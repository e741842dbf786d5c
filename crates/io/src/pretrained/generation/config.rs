//! Reads `generation_config.json`.

use serde::Deserialize;
use serde_json::{Value, json};
use tensor_graph::pretrained::{EarlyStopping, GenerationConfig};

use crate::Result;
use crate::pretrained::settings::Settings;
use crate::pretrained::{Source, Tokenizer};

/// The tokens that end a turn. As in llama.cpp, they end a GGUF model's sequence.
const END_OF_TURN_TOKENS: [&str; 6] =
    ["<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>", "<|endoftext|>"];

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a value or a list of values")]
enum OneOrMany<T> {
    One(T),
    Many(Vec<T>),
}

/// Returns the generation settings, which older models have in `config.json`.
pub(super) fn read_generation_settings(source: &Source) -> Result<Settings> {
    match Settings::read(source, "generation_config.json")? {
        Some(settings) => Ok(settings),
        None => Settings::read_or_empty(source, "config.json"),
    }
}

/// Returns the configuration in `settings`, with the end-of-sequence tokens of `source`.
pub(super) fn parse_generation_config(
    settings: &Settings,
    source: &Source,
    tokenizer: &Tokenizer,
) -> Result<GenerationConfig> {
    reject_unimplemented_keys(settings)?;
    let defaults = GenerationConfig::default();
    let mut eos_token_ids = read_list(settings, "eos_token_id")?;
    if eos_token_ids.is_empty() {
        eos_token_ids.extend(tokenizer.eos_token_id());
    }
    if let Some(metadata) = source.gguf_metadata() {
        let ids =
            ["eot", "eom"].map(|name| metadata.get(&format!("tokenizer.ggml.{name}_token_id")));
        eos_token_ids.extend(ids.into_iter().filter_map(|id| id?.parse::<u32>().ok()));
        eos_token_ids
            .extend(END_OF_TURN_TOKENS.into_iter().filter_map(|x| tokenizer.token_to_id(x)));
        eos_token_ids.sort_unstable();
        eos_token_ids.dedup();
    }

    let mut sequence_bias: Vec<_> = settings.get("sequence_bias")?.unwrap_or_default();
    let bad_words: Vec<Vec<u32>> = settings.get("bad_words_ids")?.unwrap_or_default();
    let bad_words =
        bad_words.into_iter().filter(|x| !matches!(x[..], [id] if eos_token_ids.contains(&id)));
    sequence_bias.extend(bad_words.map(|sequence| (sequence, f64::NEG_INFINITY)));
    let early_stopping = match settings.get("early_stopping")? {
        None | Some(Value::Bool(false)) => EarlyStopping::Heuristic,
        Some(Value::Bool(true)) => EarlyStopping::Immediate,
        Some(value) if value == "never" => EarlyStopping::Never,
        Some(_) => return settings.reject("early_stopping", "must be true, false or \"never\""),
    };
    let decoder_start_token_id = settings.get("decoder_start_token_id")?;
    Ok(GenerationConfig {
        max_new_tokens: settings.get("max_new_tokens")?,
        max_length: settings.get("max_length")?,
        min_new_tokens: settings.get("min_new_tokens")?.unwrap_or(0),
        min_length: settings.get("min_length")?.unwrap_or(0),
        eos_token_ids,
        stop_strings: read_list(settings, "stop_strings")?,
        do_sample: settings.get("do_sample")?.unwrap_or(false),
        temperature: settings.get("temperature")?.unwrap_or(defaults.temperature),
        top_k: settings.get("top_k")?.unwrap_or(defaults.top_k),
        top_p: settings.get("top_p")?.unwrap_or(defaults.top_p),
        min_p: settings.get("min_p")?.unwrap_or(defaults.min_p),
        seed: None,
        repetition_penalty: settings.get("repetition_penalty")?.unwrap_or(1.0),
        no_repeat_ngram_size: settings.get("no_repeat_ngram_size")?.unwrap_or(0),
        suppress_tokens: read_list(settings, "suppress_tokens")?,
        begin_suppress_tokens: read_list(settings, "begin_suppress_tokens")?,
        sequence_bias,
        forced_bos_token_id: settings.get("forced_bos_token_id")?,
        forced_eos_token_id: settings.get("forced_eos_token_id")?,
        decoder_start_token_id: decoder_start_token_id.or(settings.get("bos_token_id")?),
        num_beams: settings.get("num_beams")?.unwrap_or(defaults.num_beams),
        length_penalty: settings.get("length_penalty")?.unwrap_or(defaults.length_penalty),
        early_stopping,
    })
}

fn read_list<T: serde::de::DeserializeOwned>(settings: &Settings, key: &str) -> Result<Vec<T>> {
    Ok(match settings.get(key)? {
        None => Vec::new(),
        Some(OneOrMany::One(value)) => vec![value],
        Some(OneOrMany::Many(values)) => values,
    })
}

/// Rejects each key that would change the result, unless it has the value that disables it.
fn reject_unimplemented_keys(settings: &Settings) -> Result<()> {
    let disabled_values = json!({
        "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": null,
        "encoder_repetition_penalty": 1, "encoder_no_repeat_ngram_size": 0,
        "exponential_decay_length_penalty": null, "guidance_scale": 1, "penalty_alpha": 0,
        "num_return_sequences": 1, "num_beam_groups": 1, "diversity_penalty": 0,
        "renormalize_logits": false, "remove_invalid_values": false, "token_healing": false,
        "constraints": null, "force_words_ids": null, "dola_layers": null, "max_time": null,
        "watermarking_config": null, "condition_on_prev_tokens": false,
        "compression_ratio_threshold": null, "logprob_threshold": null, "no_speech_threshold": null,
    });
    for (key, disabled) in disabled_values.as_object().into_iter().flatten() {
        let Some(value) = settings.get::<Value>(key)? else { continue };
        if value != *disabled && value.as_f64().is_none_or(|x| Some(x) != disabled.as_f64()) {
            return settings
                .reject(key, format_args!("is not implemented, and must be {disabled}"));
        }
    }
    Ok(())
}
