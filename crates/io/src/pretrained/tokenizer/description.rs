//! Reads a tokenizer's files into one description.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Deserialize;
use serde_json::{Value, json};

use super::{Side, gguf};
use crate::error::with_file_context;
use crate::pretrained::Source;
use crate::pretrained::settings::Settings;
use crate::{Error, Result};

const TOKEN_ROLES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];
/// transformers stores 1e30 for a length without a limit.
const MIN_UNLIMITED_LENGTH: f64 = 1e15;

#[derive(Default)]
pub(super) struct Description {
    /// The file that errors name.
    pub(super) path: PathBuf,
    /// The pipeline, in the format of `tokenizer.json`.
    pub(super) pipeline: Value,
    /// Token texts by role, such as `eos_token`.
    pub(super) special_tokens: BTreeMap<&'static str, String>,
    /// Jinja sources by name: `default`, and possibly `tool_use`.
    pub(super) chat_templates: BTreeMap<String, String>,
    pub(super) max_length: Option<usize>,
    pub(super) padding_side: Side,
    pub(super) truncation_side: Side,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string, or an object with `content`")]
enum StoredToken {
    Text(String),
    Added { content: String },
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string, or a list of objects with `name` and `template`")]
enum StoredTemplates {
    One(String),
    Named(Vec<NamedTemplate>),
}

#[derive(Deserialize)]
struct NamedTemplate {
    name: String,
    template: String,
}

impl Description {
    pub(super) fn read(source: &Source) -> Result<Self> {
        if let Some(metadata) = source.gguf_metadata() {
            let description = with_file_context(source.path(), || gguf::describe(metadata))?;
            return Ok(Self { path: source.path().into(), ..description });
        }
        let config = Settings::read_or_empty(source, "tokenizer_config.json")?;
        let (path, pipeline) = match source.read_json("tokenizer.json")? {
            Some(pipeline) => (source.get_file("tokenizer.json")?, pipeline),
            None => read_bert_vocabulary(source, &config)?,
        };
        let token_map = Settings::read_or_empty(source, "special_tokens_map.json")?;
        let mut special_tokens = BTreeMap::new();
        for role in TOKEN_ROLES {
            if let Some(StoredToken::Text(content) | StoredToken::Added { content }) =
                config.get(role)?.or(token_map.get(role)?)
            {
                special_tokens.insert(role, content);
            }
        }
        let templates = match source.read_text("chat_template.jinja")? {
            Some(template) => Some(StoredTemplates::One(template)),
            None => config.get("chat_template")?,
        };
        let chat_templates = match templates {
            None => BTreeMap::new(),
            Some(StoredTemplates::One(template)) => [("default".into(), template)].into(),
            Some(StoredTemplates::Named(list)) => {
                list.into_iter().map(|entry| (entry.name, entry.template)).collect()
            }
        };
        let max_length = config.get::<f64>("model_max_length")?;
        Ok(Self {
            path,
            pipeline,
            special_tokens,
            chat_templates,
            max_length: max_length.filter(|&x| x < MIN_UNLIMITED_LENGTH).map(|x| x as usize),
            padding_side: config.get("padding_side")?.unwrap_or_default(),
            truncation_side: config.get("truncation_side")?.unwrap_or_default(),
        })
    }
}

/// Builds the pipeline that `json` describes, in the format of `tokenizer.json`.
pub(super) fn build_pipeline(json: &str) -> Result<tokenizers::Tokenizer> {
    tokenizers::from_str(json)
        .map_err(|error| Error::invalid(format!("invalid tokenizer: {error}")))
}

/// Returns the path of `vocab.txt`, and the pipeline that transformers builds from it.
fn read_bert_vocabulary(source: &Source, config: &Settings) -> Result<(PathBuf, Value)> {
    let Some(text) = source.read_text("vocab.txt")? else {
        return source.fail_with_missing_file("tokenizer.json or vocab.txt");
    };
    let (path, tokens) = (source.get_file("vocab.txt")?, text.lines().collect::<Vec<_>>());
    let normalizer = json!({
        "type": "BertNormalizer",
        "clean_text": true,
        "handle_chinese_chars": config.get("tokenize_chinese_chars")?.unwrap_or(true),
        "strip_accents": config.get::<bool>("strip_accents")?,
        "lowercase": config.get("do_lower_case")?.unwrap_or(true),
    });
    let pipeline = with_file_context(&path, || describe_wordpiece(&tokens, normalizer))?;
    Ok((path, pipeline))
}

/// Returns BERT's pipeline for the vocabulary `tokens`.
fn describe_wordpiece(tokens: &[&str], normalizer: Value) -> Result<Value> {
    let ids: BTreeMap<&str, usize> = tokens.iter().copied().zip(0..).collect();
    let get_id = |token: &str| {
        ids.get(token).ok_or_else(|| Error::invalid(format!("the token {token} is missing")))
    };
    let special_tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"].into_iter();
    let added_tokens: Vec<_> = special_tokens
        .filter_map(|token| Some(describe_added_token(*ids.get(token)?, token, true)))
        .collect();
    Ok(json!({
        "version": "1.0",
        "added_tokens": added_tokens,
        "normalizer": normalizer,
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {
            "type": "BertProcessing",
            "cls": ["[CLS]", get_id("[CLS]")?],
            "sep": ["[SEP]", get_id("[SEP]")?],
        },
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": true},
        "model": {
            "type": "WordPiece", "vocab": ids, "unk_token": "[UNK]",
            "continuing_subword_prefix": "##", "max_input_chars_per_word": 100,
        },
    }))
}

/// Returns an entry of `added_tokens`: a token that is matched before the text is split.
pub(super) fn describe_added_token(id: usize, content: &str, is_special: bool) -> Value {
    json!({
        "id": id, "content": content, "special": is_special,
        "normalized": false, "single_word": false, "lstrip": false, "rstrip": false,
    })
}
