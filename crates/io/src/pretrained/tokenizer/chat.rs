//! Encodes conversations, so that only the chat template can produce control tokens.
//!
//! Before rendering, each control token that a message spells gets a marker in front. Those
//! without one therefore come from the template. If ordinary encoding finds any others, the text
//! goes through a second pipeline, in which a control token matches only after a marker.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::OnceLock;

use minijinja::Value;
use minijinja::value::{Serde, ValueKind};
use regex::{Captures, Regex, RegexBuilder};
use serde::{Deserialize, Serialize};

use super::Tokenizer;
use super::description::{Description, build_pipeline};
use super::template::render_template;
use crate::error::with_file_context;
use crate::pretrained::Source;
use crate::{Error, Result};

/// Unicode reserves these noncharacters for a program's internal use.
const MARKER: &str = "\u{fdd0}\u{fdef}\u{fdd7}";

/// One turn of a conversation. It serializes as in transformers and OpenAI's API.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Message {
    /// The author, such as `system`, `user`, `assistant` or `tool`.
    pub role: String,
    /// The text.
    #[serde(default)]
    pub content: String,
    /// Further fields that the template reads, such as `tool_calls`.
    #[serde(flatten)]
    pub fields: serde_json::Map<String, serde_json::Value>,
}

impl Message {
    /// Creates a message of any `role`.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into(), fields: serde_json::Map::new() }
    }

    /// Creates the instructions that precede a conversation.
    pub fn system(content: impl Into<String>) -> Self {
        Self::new("system", content)
    }

    /// Creates a message of the user.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new("user", content)
    }

    /// Creates a reply of the model.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new("assistant", content)
    }
}

/// The variables of a chat template, besides the messages and the special tokens.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ChatOptions {
    variables: BTreeMap<String, Value>,
}

impl ChatOptions {
    /// Creates options that end the text with the start of the assistant's turn.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets whether the text ends with the start of the assistant's turn. Training data does not.
    pub fn add_generation_prompt(self, is_added: bool) -> Self {
        self.variable("add_generation_prompt", is_added)
    }

    /// Sets a variable that the template reads, such as `tools` or `enable_thinking`.
    pub fn variable(mut self, name: &str, value: impl Serialize) -> Self {
        self.variables.insert(name.into(), Serde(value).into());
        self
    }
}

/// A special token, or another added token that a template spells, such as `<tool_call>`.
struct ControlToken {
    content: String,
    is_special: bool,
}

pub(super) struct ChatEncoder {
    /// The model that errors name.
    path: PathBuf,
    /// The text of `tokenizer.json`, if there is a template.
    pipeline_json: String,
    templates: BTreeMap<String, String>,
    special_tokens: BTreeMap<&'static str, String>,
    control_tokens: HashMap<u32, ControlToken>,
    /// Matches a control token, and captures the marker in front of it and the token.
    pattern: OnceLock<Regex>,
    /// The pipeline in which control tokens are spelled with a marker.
    marked_pipeline: OnceLock<tokenizers::Tokenizer>,
}

impl ChatEncoder {
    pub(super) fn new(
        source: &Source,
        description: Description,
        pipeline_json: String,
        pipeline: &tokenizers::Tokenizer,
    ) -> Self {
        let Description { chat_templates: templates, special_tokens, .. } = description;
        let is_in_template = |token: &str| {
            !token.trim().is_empty() && templates.values().any(|source| source.contains(token))
        };
        let control_tokens = (pipeline.get_added_vocabulary().get_added_tokens_decoder())
            .filter(|(_, token)| token.special || is_in_template(&token.content))
            .map(|(id, token)| {
                (id, ControlToken { content: token.content, is_special: token.special })
            })
            .collect();
        Self {
            path: source.path().into(),
            pipeline_json: if templates.is_empty() { String::new() } else { pipeline_json },
            templates,
            special_tokens,
            control_tokens,
            pattern: OnceLock::new(),
            marked_pipeline: OnceLock::new(),
        }
    }

    /// Renders the template, with a marker before each control token that an input spells.
    fn render_marked(&self, messages: &[Message], options: &ChatOptions) -> Result<String> {
        let has_tools = options.variables.contains_key("tools");
        let template = self.templates.get("tool_use").filter(|_| has_tools);
        let template = template.or(self.templates.get("default")).ok_or_else(|| {
            Error::unsupported("the tokenizer has no chat template; pass a text, not messages")
        })?;
        let mut context = BTreeMap::from([
            ("add_generation_prompt", Value::from(true)),
            ("tools", Value::from(())),
            ("documents", Value::from(())),
        ]);
        context.extend(self.special_tokens.iter().map(|(&role, token)| (role, token.into())));
        let mut input_bytes = 0;
        for (name, value) in &options.variables {
            context.insert(name, self.mark_value(value, false, &mut input_bytes)?);
        }
        let messages = messages.iter().map(|message| {
            self.mark_value(&Serde(message).into(), message.role == "assistant", &mut input_bytes)
        });
        context.insert("messages", messages.collect::<Result<Vec<_>>>()?.into());
        render_template(template, Value::from_pairs(context), input_bytes)
    }

    /// Applies [`Self::mark_text`] to each string in `value`, and adds their sizes to `byte_count`.
    fn mark_value(&self, value: &Value, is_reply: bool, byte_count: &mut usize) -> Result<Value> {
        if let Some(text) = value.as_str() {
            *byte_count += text.len();
            return Ok(self.mark_text(text, is_reply)?.into());
        }
        let mut mark = |value: &Value| self.mark_value(value, is_reply, byte_count);
        Ok(match (value.kind(), value.try_iter()) {
            (ValueKind::Seq, Ok(items)) => {
                items.map(|item| mark(&item)).collect::<Result<Vec<_>>>()?.into()
            }
            (ValueKind::Map, Ok(keys)) => {
                let entries = keys.map(|key| {
                    Ok((mark(&key)?, mark(&value.get_item(&key).map_err(Error::invalid)?)?))
                });
                Value::from_pairs(entries.collect::<Result<Vec<_>>>()?)
            }
            _ => value.clone(),
        })
    }

    /// Marks each control token in `text`, and each prefix of one at its end, which the following
    /// text could complete. A model's reply keeps tokens that are not special, such as `<think>`.
    fn mark_text(&self, text: &str, is_reply: bool) -> Result<String> {
        if text.contains(MARKER) {
            return Err(Error::invalid(format!("a message must not contain {MARKER:?}")));
        }
        let (mut starts, trimmed) = (Vec::new(), text.trim_end());
        for token in self.control_tokens.values().filter(|token| token.is_special || !is_reply) {
            starts.extend(text.match_indices(&token.content).map(|(start, _)| start));
            let prefixes =
                token.content.char_indices().skip(1).map(|(end, _)| &token.content[..end]);
            starts.extend(prefixes.filter_map(|prefix| trimmed.strip_suffix(prefix)).map(str::len));
        }
        starts.sort_unstable();
        starts.dedup();
        let bounds = [&[0], &starts[..], &[text.len()]].concat();
        Ok(bounds.array_windows().map(|&[a, b]| &text[a..b]).collect::<Vec<_>>().join(MARKER))
    }

    /// Moves the markers of `marked` to the template's control tokens, and returns their count.
    fn invert_markers(&self, marked: &str) -> Result<(String, usize)> {
        let pattern = get_or_try_init(&self.pattern, || {
            let mut tokens: Vec<_> = self.control_tokens.values().map(|x| &x.content).collect();
            tokens.sort_by_key(|token| std::cmp::Reverse(token.len()));
            let tokens: Vec<_> = tokens.into_iter().map(|token| regex::escape(token)).collect();
            let pattern = format!("({MARKER})?({})|{MARKER}", tokens.join("|"));
            RegexBuilder::new(&pattern).size_limit(1 << 28).build().map_err(Error::invalid)
        })?;
        let mut token_count = 0;
        let inverted = pattern.replace_all(marked, |found: &Captures| {
            let token = found.get(2).map_or("", |token| token.as_str());
            let is_from_template = found.get(1).is_none() && !token.is_empty();
            token_count += usize::from(is_from_template);
            format!("{}{token}", if is_from_template { MARKER } else { "" })
        });
        Ok((inverted.into_owned(), token_count))
    }

    fn build_marked_pipeline(&self) -> Result<tokenizers::Tokenizer> {
        let mut pipeline: serde_json::Value = self.pipeline_json.parse().map_err(Error::invalid)?;
        for token in pipeline["added_tokens"].as_array_mut().into_iter().flatten() {
            let content = token["content"].as_str().unwrap_or_default();
            if self.control_tokens.values().any(|control| control.content == content) {
                token["content"] = format!("{MARKER}{content}").into();
                token["normalized"] = false.into();
            }
        }
        build_pipeline(&pipeline.to_string())
    }
}

impl Tokenizer {
    /// Returns whether the model has a chat template.
    pub fn has_chat_template(&self) -> bool {
        !self.chat.templates.is_empty()
    }

    /// Returns the text of a conversation, for display. Encoding it could turn the text of a
    /// message into control tokens, so use [`encode_chat`](Self::encode_chat) for a model's input.
    ///
    /// # Errors
    /// If there is no chat template, or it fails or exceeds its limit on instructions and memory.
    pub fn render_chat(&self, messages: &[Message], options: &ChatOptions) -> Result<String> {
        let render = || self.chat.render_marked(messages, options);
        Ok(with_file_context(&self.chat.path, render)?.replace(MARKER, ""))
    }

    /// Returns the token IDs of a conversation. A control token that a message or a variable
    /// spells is encoded as ordinary text.
    ///
    /// # Errors
    /// As for [`render_chat`](Self::render_chat).
    #[doc(alias = "apply_chat_template")]
    pub fn encode_chat(&self, messages: &[Message], options: &ChatOptions) -> Result<Vec<u32>> {
        let chat = &self.chat;
        let marked = with_file_context(&chat.path, || chat.render_marked(messages, options))?;
        let (text, control_token_count) = chat.invert_markers(&marked)?;
        let ids = encode_verbatim(&self.pipeline, &text.replace(MARKER, ""))?;
        let is_control = |id: &u32| chat.control_tokens.contains_key(id);
        if ids.iter().filter(|id| is_control(id)).count() == control_token_count {
            return Ok(ids);
        }

        let pipeline = get_or_try_init(&chat.marked_pipeline, || chat.build_marked_pipeline())?;
        let added_tokens = pipeline.get_added_vocabulary().get_added_tokens_decoder();
        let added_tokens: HashMap<_, _> = added_tokens.collect();
        let mut ids = Vec::new();
        for id in encode_verbatim(pipeline, &text)? {
            if let Some(token) = added_tokens.get(&id) {
                // The markers changed the IDs of added tokens.
                ids.extend(self.token_to_id(token.content.trim_start_matches(MARKER)));
            } else if let Some(token) = chat.control_tokens.get(&id) {
                // A Unigram vocabulary has its special tokens as ordinary pieces too.
                let characters = token.content.chars().map(|x| self.token_to_id(&x.to_string()));
                ids.extend(characters.collect::<Option<Vec<_>>>().unwrap_or_else(|| {
                    chat.special_tokens
                        .get("unk_token")
                        .and_then(|x| self.token_to_id(x))
                        .into_iter()
                        .collect()
                }));
            } else {
                ids.push(id);
            }
        }
        Ok(ids)
    }
}

/// Encodes without special tokens around the text, padding or truncation.
fn encode_verbatim(pipeline: &tokenizers::Tokenizer, text: &str) -> Result<Vec<u32>> {
    let options = tokenizers::EncodeOptions::no_specials().without_padding().without_truncation();
    Ok(pipeline.encode(text, &options).wait().map_err(Error::invalid)?[0].ids().to_vec())
}

fn get_or_try_init<T>(cell: &OnceLock<T>, create: impl FnOnce() -> Result<T>) -> Result<&T> {
    match cell.get() {
        Some(value) => Ok(value),
        None => create().map(|value| cell.get_or_init(|| value)),
    }
}
