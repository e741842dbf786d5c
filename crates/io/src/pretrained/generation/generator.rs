//! Generates text from prompts and conversations.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use tensor_graph::pretrained::{
    EncoderInput, FinishReason, GenerationConfig, GeneratorOptions, Request, RequestId, TokenEvent,
    TokenGenerator,
};

use super::config::{parse_generation_config, read_generation_settings};
use super::stop_strings::StopFilter;
use crate::Result;
use crate::pretrained::{
    ChatOptions, LoadOptions, Message, Pretrained, Storage, TextStream, Tokenizer,
};

/// The input of a [`Generator`]. Strings and lists of [`Message`]s convert to it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Prompt<'a> {
    /// A text to continue, or the input of an encoder-decoder model.
    Text(&'a str),
    /// A conversation to reply to, through the model's chat template.
    Messages(&'a [Message]),
    /// Token IDs, such as those of [`Tokenizer::encode_chat`] with other options.
    Tokens(&'a [u32]),
}

macro_rules! impl_prompt_conversions {
    ($($variant:ident: $([$($generics:tt)*] $type:ty),*;)*) => {$($(
        impl<'a, $($generics)*> From<&'a $type> for Prompt<'a> {
            fn from(value: &'a $type) -> Self {
                Self::$variant(value)
            }
        }
    )*)*};
}

impl_prompt_conversions! {
    Text: [] str, [] String;
    Messages: [] [Message], [] Vec<Message>, [const N: usize] [Message; N];
    Tokens: [] [u32], [] Vec<u32>, [const N: usize] [u32; N];
}

/// The result of one request.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Generation {
    /// The new text, without special tokens, and up to any stop string.
    pub text: String,
    /// The new tokens, including the one that ended the sequence.
    pub tokens: Vec<u32>,
    /// Why the sequence ended.
    pub finish_reason: FinishReason,
}

/// The progress of one request since the last [`Generator::step`].
#[derive(Debug)]
#[non_exhaustive]
pub struct TextEvent {
    /// The request.
    pub request: RequestId,
    /// The new text. It is empty while a character or a possible stop string is incomplete.
    pub text: String,
    /// Set in the last event of a request: its whole result, or why it failed.
    pub result: Option<Result<Generation>>,
}

/// The output of a request so far.
#[derive(Debug)]
struct PartialOutput {
    stream: TextStream,
    stop_filter: StopFilter,
    text: String,
    tokens: Vec<u32>,
}

/// Generates text with a decoder-only model or T5, for one request or for many at once.
///
/// ```no_run
/// use tensor_io::pretrained::{Generator, Message};
///
/// let mut generator = Generator::load("HuggingFaceTB/SmolLM2-135M-Instruct")?;
/// for text in generator.stream(&[Message::user("What is a tensor?")])? {
///     print!("{}", text?);
/// }
/// # Ok::<(), tensor_io::Error>(())
/// ```
#[derive(Debug)]
#[doc(alias = "pipeline")]
pub struct Generator {
    /// The settings of requests that have none of their own: at first, those of the model.
    pub config: GenerationConfig,
    tokenizer: Tokenizer,
    engine: TokenGenerator,
    outputs: HashMap<RequestId, PartialOutput>,
    /// The progress that no call has returned yet.
    events: BTreeMap<RequestId, TextEvent>,
}

impl Generator {
    /// Loads a Hub name, a directory or a GGUF file, with the weights as they are stored.
    ///
    /// # Errors
    /// As for [`LoadOptions::load`] and [`new`](Self::new).
    #[doc(alias = "from_pretrained")]
    pub fn load(name: impl AsRef<Path>) -> Result<Self> {
        Self::new(
            &LoadOptions::new().storage(Storage::AsStored).load(&name)?,
            GeneratorOptions::new(),
        )
    }

    /// Creates a generator with the current weights of `pretrained`, which it shares.
    ///
    /// # Errors
    /// If the model cannot generate, the tokenizer cannot be loaded, an option is invalid, or
    /// `generation_config.json` has a setting that is not implemented.
    pub fn new(pretrained: &Pretrained, options: GeneratorOptions) -> Result<Self> {
        let Pretrained { model, params, source, .. } = pretrained;
        let engine = TokenGenerator::new(model, params, options)?;
        let (tokenizer, settings) =
            (Tokenizer::load_from(source)?, read_generation_settings(source)?);
        if settings.get::<serde_json::Value>("forced_decoder_ids")?.is_some() {
            return settings
                .reject("forced_decoder_ids", "must be null; Whisper needs a `Transcriber`");
        }
        let config = parse_generation_config(&settings, source, &tokenizer)?;
        Ok(Self { config, tokenizer, engine, outputs: HashMap::new(), events: BTreeMap::new() })
    }

    /// Returns the model's tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// Generates the whole text for `prompt`.
    ///
    /// # Errors
    /// As for [`submit`](Self::submit) and [`step`](Self::step), or if the request fails.
    pub fn generate<'a>(&mut self, prompt: impl Into<Prompt<'a>>) -> Result<Generation> {
        self.stream(prompt)?.finish()
    }

    /// Generates for all `prompts` concurrently, and returns the result of each, in order.
    pub fn generate_batch<'a>(
        &mut self,
        prompts: impl IntoIterator<Item = impl Into<Prompt<'a>>>,
    ) -> Vec<Result<Generation>> {
        let requests: Vec<_> = prompts.into_iter().map(|prompt| self.submit(prompt)).collect();
        requests.into_iter().map(|request| TextChunks::new(self, request?).finish()).collect()
    }

    /// Returns an iterator that generates the text for `prompt` piece by piece.
    ///
    /// # Errors
    /// As for [`submit`](Self::submit).
    pub fn stream<'a>(&mut self, prompt: impl Into<Prompt<'a>>) -> Result<TextChunks<'_>> {
        let request = self.submit(prompt)?;
        Ok(TextChunks::new(self, request))
    }

    /// Queues a request with [`config`](Self::config), for [`step`](Self::step) to advance.
    ///
    /// # Errors
    /// If `prompt` cannot be encoded or does not fit in the context, or a setting is invalid.
    pub fn submit<'a>(&mut self, prompt: impl Into<Prompt<'a>>) -> Result<RequestId> {
        self.submit_with(prompt, self.config.clone())
    }

    /// Queues a request with its own settings.
    ///
    /// # Errors
    /// As for [`submit`](Self::submit).
    pub fn submit_with<'a>(
        &mut self,
        prompt: impl Into<Prompt<'a>>,
        mut config: GenerationConfig,
    ) -> Result<RequestId> {
        let (prompt, tokenizer) = (prompt.into(), &self.tokenizer);
        let tokens = match prompt {
            Prompt::Text(text) => tokenizer.encode(text)?,
            Prompt::Messages(messages) => tokenizer.encode_chat(messages, &ChatOptions::new())?,
            Prompt::Tokens(tokens) => tokens.to_vec(),
        };
        let stop_filter = StopFilter::new(std::mem::take(&mut config.stop_strings))?;
        let stop_condition =
            stop_filter.create_condition(tokenizer).filter(|_| config.num_beams > 1);
        let mut request = Request { config, stop_condition, ..Request::default() };
        match self.engine.model().is_encoder_decoder() {
            true => request.encoder_input = Some(EncoderInput::Tokens(tokens)),
            false => request.prompt = tokens,
        }
        // A reply starts a new text, so it has no leading space.
        let context = if matches!(prompt, Prompt::Messages(_)) { &[] } else { &request.prompt[..] };
        let stream = TextStream::new(tokenizer, context);
        let id = self.engine.submit(request)?;
        let output = PartialOutput { stream, stop_filter, text: String::new(), tokens: Vec::new() };
        self.outputs.insert(id, output);
        Ok(id)
    }

    /// Starts the queued requests that fit in the batch, and generates one token for each.
    ///
    /// # Errors
    /// If the device fails. The failure of a single request is reported in its event instead.
    pub fn step(&mut self) -> Result<Vec<TextEvent>> {
        self.advance_requests()?;
        Ok(std::mem::take(&mut self.events).into_values().collect())
    }

    /// Removes a request, which gets no further events. An unknown or finished one is ignored.
    pub fn cancel(&mut self, request: RequestId) {
        self.engine.cancel(request);
        self.outputs.remove(&request);
        self.events.remove(&request);
    }

    /// Returns whether every request has had its last event.
    pub fn is_idle(&self) -> bool {
        self.outputs.is_empty() && self.events.is_empty()
    }

    fn advance_requests(&mut self) -> Result<()> {
        for event in self.engine.step()? {
            let request = event.request;
            let Some(output) = self.outputs.get_mut(&request) else { continue };
            let (text, result) = match output.append(event) {
                Ok((text, generation)) => (text, generation.map(Ok)),
                Err(error) => (String::new(), Some(Err(error))),
            };
            if result.is_some() {
                self.engine.cancel(request);
                self.outputs.remove(&request);
            }
            let earlier_text = self.events.remove(&request).map(|event| event.text);
            let text = earlier_text.unwrap_or_default() + &text;
            self.events.insert(request, TextEvent { request, text, result });
        }
        Ok(())
    }
}

impl PartialOutput {
    /// Returns the new text, and the whole result if the request has ended.
    fn append(&mut self, event: TokenEvent) -> Result<(String, Option<Generation>)> {
        let reason = event.finish.transpose()?;
        // An end-of-sequence token has no text, even if it is not a special token.
        let eos_count = usize::from(reason == Some(FinishReason::EndOfSequence));
        let mut text = self.stream.push(&event.tokens[..event.tokens.len() - eos_count])?;
        if reason.is_some() {
            text += &self.stream.flush()?;
        }
        let text = self.stop_filter.push(&text, reason.is_some());
        self.text += &text;
        self.tokens.extend(event.tokens);
        let reason = self.stop_filter.has_matched.then_some(FinishReason::Stop).or(reason);
        let generation = reason.map(|finish_reason| Generation {
            text: std::mem::take(&mut self.text),
            tokens: std::mem::take(&mut self.tokens),
            finish_reason,
        });
        Ok((text, generation))
    }
}

/// An iterator over the pieces of one request's text. Dropping it cancels the request.
///
/// Other requests advance with it, and the next [`Generator::step`] returns their events.
#[derive(Debug)]
#[must_use]
pub struct TextChunks<'a> {
    generator: &'a mut Generator,
    request: RequestId,
    is_done: bool,
    generation: Option<Generation>,
}

impl<'a> TextChunks<'a> {
    fn new(generator: &'a mut Generator, request: RequestId) -> Self {
        Self { generator, request, is_done: false, generation: None }
    }

    /// Generates any remaining text, and returns the whole result.
    ///
    /// # Errors
    /// If the request or the device fails, or has failed before.
    pub fn finish(mut self) -> Result<Generation> {
        self.try_for_each(|chunk| chunk.map(drop))?;
        self.generation.take().ok_or_else(|| crate::Error::invalid("the request has failed"))
    }

    fn wait_for_text(&mut self) -> Result<String> {
        if !self.generator.events.contains_key(&self.request) {
            self.generator.advance_requests()?;
        }
        let Some(event) = self.generator.events.remove(&self.request) else {
            return Ok(String::new());
        };
        self.generation = event.result.transpose()?;
        Ok(event.text)
    }
}

impl Iterator for TextChunks<'_> {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Self::Item> {
        while !self.is_done {
            let text = self.wait_for_text();
            self.is_done = text.is_err() || self.generation.is_some();
            if !text.as_ref().is_ok_and(String::is_empty) {
                return Some(text);
            }
        }
        None
    }
}

impl Drop for TextChunks<'_> {
    fn drop(&mut self) {
        self.generator.cancel(self.request);
    }
}
