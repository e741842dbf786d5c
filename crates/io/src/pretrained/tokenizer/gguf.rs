//! Describes the tokenizer in GGUF metadata, with the defaults of llama.cpp.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::description::{Description, describe_added_token};
use crate::error::quote_truncated;
use crate::{Error, Result};

/// The token types that are matched verbatim.
const UNKNOWN: i32 = 2;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;

/// The keys under `tokenizer.ggml`.
struct Metadata<'a>(&'a BTreeMap<String, String>);

impl Metadata<'_> {
    fn get_text(&self, name: &str) -> Option<&str> {
        self.0.get(&format!("tokenizer.ggml.{name}")).map(String::as_str)
    }

    fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let parse = |text| {
            serde_json::from_str(text).map_err(|error| {
                let text = quote_truncated(text);
                Error::invalid(format!("`tokenizer.ggml.{name}` is {text}: {error}"))
            })
        };
        self.get_text(name).map(parse).transpose()
    }

    fn require<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        self.get(name)?.ok_or_else(|| Error::invalid(format!("`tokenizer.ggml.{name}` is missing")))
    }
}

pub(super) fn describe(metadata: &BTreeMap<String, String>) -> Result<Description> {
    let keys = Metadata(metadata);
    let (tokens, token_types): (Vec<String>, Vec<i32>) =
        (keys.require("tokens")?, keys.require("token_type")?);
    let ids: BTreeMap<&str, usize> = tokens.iter().map(String::as_str).zip(0..).collect();
    let pre_tokenizer = keys.get_text("pre").unwrap_or("gpt-2");
    let (mut pipeline, adds_bos_by_default) = match keys.get_text("model").unwrap_or("") {
        "gpt2" => (
            describe_byte_level_bpe(pre_tokenizer, keys.require("merges")?)?,
            pre_tokenizer == "llama-bpe",
        ),
        "llama" => {
            let scores: Vec<f64> = keys.require("scores")?;
            let adds_space_prefix = keys.get("add_space_prefix")?.unwrap_or(true);
            (describe_sentencepiece_bpe(&tokens, &scores, &ids, adds_space_prefix), true)
        }
        other => {
            return Err(Error::unsupported(format!(
                "`tokenizer.ggml.model` must be \"gpt2\" or \"llama\", got {}",
                quote_truncated(other)
            )));
        }
    };
    pipeline["model"]["vocab"] = json!(ids);
    pipeline["added_tokens"] = (tokens.iter().zip(token_types).enumerate())
        .filter(|(_, (_, token_type))| [UNKNOWN, CONTROL, USER_DEFINED].contains(token_type))
        .map(|(id, (token, kind))| describe_added_token(id, token, kind != USER_DEFINED))
        .collect();

    let mut special_tokens = BTreeMap::new();
    for (role, name) in [
        ("bos_token", "bos_token_id"),
        ("eos_token", "eos_token_id"),
        ("unk_token", "unknown_token_id"),
        ("pad_token", "padding_token_id"),
    ] {
        let token = keys.get::<usize>(name)?.and_then(|id| tokens.get(id));
        special_tokens.extend(token.map(|token| (role, token.clone())));
    }
    let find_added_token = |role: &str, default: bool| {
        let is_added = keys.get(&format!("add_{role}"))?.unwrap_or(default);
        Result::<_>::Ok(special_tokens.get(role).filter(|_| is_added).map(String::as_str))
    };
    let (bos, eos) = (
        find_added_token("bos_token", adds_bos_by_default)?,
        find_added_token("eos_token", false)?,
    );
    pipeline["post_processor"] = describe_post_processor([bos, eos], &ids);

    let chat_templates = [("default", ""), ("tool_use", ".tool_use")].into_iter();
    let chat_templates = chat_templates.filter_map(|(name, suffix)| {
        Some((name.into(), metadata.get(&format!("tokenizer.chat_template{suffix}"))?.clone()))
    });
    let chat_templates = chat_templates.collect();
    Ok(Description { pipeline, special_tokens, chat_templates, ..Description::default() })
}

/// Returns a post-processor that encloses each text in `bos` and `eos`.
fn describe_post_processor([bos, eos]: [Option<&str>; 2], ids: &BTreeMap<&str, usize>) -> Value {
    let enclose = |text: &str| {
        let [bos, eos] = [bos, eos]
            .map(|token| token.map(|id| json!({"SpecialToken": {"id": id, "type_id": 0}})));
        let text = json!({"Sequence": {"id": text, "type_id": 0}});
        [bos, Some(text), eos].into_iter().flatten().collect::<Vec<_>>()
    };
    let special_tokens: BTreeMap<_, _> = ([bos, eos].into_iter().flatten())
        .map(|token| (token, json!({"id": token, "ids": [ids[token]], "tokens": [token]})))
        .collect();
    let pair = [enclose("A"), enclose("B")].concat();
    json!({
        "type": "TemplateProcessing",
        "single": enclose("A"),
        "pair": pair,
        "special_tokens": special_tokens,
    })
}

fn describe_byte_level_bpe(pre_tokenizer: &str, merges: Vec<String>) -> Result<Value> {
    let bytes = |use_regex| {
        json!({
            "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false,
            "use_regex": use_regex,
        })
    };
    let words = |digit_count: usize| {
        let pattern = format!(
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}{{1,{digit_count}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        );
        json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false})
    };
    let stages = match pre_tokenizer {
        "gpt-2" => vec![bytes(true)],
        "smollm" => vec![json!({"type": "Digits", "individual_digits": true}), bytes(true)],
        "qwen2" | "deepseek-r1-qwen" => vec![words(1), bytes(false)],
        "llama-bpe" | "smaug-bpe" => vec![words(3), bytes(false)],
        other => {
            return Err(Error::unsupported(format!(
                "`tokenizer.ggml.pre` must be gpt-2, smollm, qwen2, deepseek-r1-qwen, llama-bpe or \
                 smaug-bpe, got {}",
                quote_truncated(other)
            )));
        }
    };
    Ok(json!({
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": stages},
        "decoder": bytes(false),
        "model": {"type": "BPE", "merges": merges, "ignore_merges": pre_tokenizer.ends_with("-bpe")},
    }))
}

/// SentencePiece merges in order of `scores`.
fn describe_sentencepiece_bpe(
    tokens: &[String],
    scores: &[f64],
    ids: &BTreeMap<&str, usize>,
    adds_space_prefix: bool,
) -> Value {
    let mut ranked: Vec<_> = tokens.iter().zip(scores).collect();
    // Runs of spaces have equal scores. Longer tokens go first, so that a run grows from the left.
    ranked.sort_by(|a, b| b.1.total_cmp(a.1).then(b.0.len().cmp(&a.0.len())));
    let merges: Vec<_> = (ranked.iter())
        .flat_map(|(token, _)| token.char_indices().skip(1).map(|(index, _)| token.split_at(index)))
        .filter(|(left, right)| ids.contains_key(left) && ids.contains_key(right))
        .collect();
    let replace = |old, new| json!({"type": "Replace", "pattern": {"String": old}, "content": new});
    let mut normalizers = vec![replace(" ", "▁")];
    let mut decoders =
        vec![replace("▁", " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
    if adds_space_prefix {
        normalizers.insert(0, json!({"type": "Prepend", "prepend": "▁"}));
        decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
    }
    json!({
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"type": "BPE", "merges": merges, "byte_fallback": true},
    })
}
