//! Converts text to token IDs and back.

mod chat;
mod description;
mod encode;
mod gguf;
mod stream;
mod template;

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use tokenizers::DecodeOptions;

use self::chat::ChatEncoder;
pub use self::chat::{ChatOptions, Message};
use self::description::{Description, build_pipeline};
pub use self::encode::{EncodeOptions, EncodedBatch, Encoding, Side, TextInput};
pub use self::stream::TextStream;
use super::Source;
use crate::error::with_file_context;
use crate::{Error, Result};

/// A model's tokenizer, with its chat template. Clones share their data.
///
/// ```no_run
/// use tensor_io::pretrained::{EncodeOptions, Tokenizer};
///
/// let tokenizer = Tokenizer::load("distilbert/distilbert-base-uncased")?;
/// assert_eq!(tokenizer.decode(&tokenizer.encode("Hello")?)?, "hello");
///
/// let batch = tokenizer.encode_batch(["a text", "a longer text"], &EncodeOptions::new())?;
/// assert_eq!(batch.input_ids.shape()[..], [2, 5]);
/// # Ok::<(), tensor_io::Error>(())
/// ```
#[derive(Clone)]
#[doc(alias = "AutoTokenizer")]
pub struct Tokenizer {
    pipeline: tokenizers::Tokenizer,
    pad_token_id: Option<u32>,
    eos_token_id: Option<u32>,
    max_length: Option<usize>,
    padding_side: Side,
    truncation_side: Side,
    chat: Arc<ChatEncoder>,
}

impl Tokenizer {
    /// Loads the tokenizer of a Hub name, a directory or a GGUF file.
    ///
    /// # Errors
    /// As for [`Source::open`] and [`load_from`](Self::load_from).
    #[doc(alias = "from_pretrained")]
    pub fn load(name: impl AsRef<Path>) -> Result<Self> {
        Self::load_from(&Source::open(&name)?)
    }

    /// Loads the tokenizer from `tokenizer.json`, BERT's `vocab.txt` or GGUF metadata.
    ///
    /// # Errors
    /// If `source` has none of them, or one is invalid or has an unsupported component.
    pub fn load_from(source: &Source) -> Result<Self> {
        let description = Description::read(source)?;
        let json = description.pipeline.to_string();
        let pipeline = with_file_context(&description.path, || build_pipeline(&json))?;
        let find_id = |role| pipeline.token_to_id(description.special_tokens.get(role)?);
        let stored_pad_id = pipeline.get_padding().map(|padding| padding.pad_id);
        // Older configurations leave the padding token to the defaults of a Python class.
        let default_pad_id =
            || ["[PAD]", "<pad>"].into_iter().find_map(|token| pipeline.token_to_id(token));
        Ok(Self {
            pad_token_id: find_id("pad_token").or(stored_pad_id).or_else(default_pad_id),
            eos_token_id: find_id("eos_token"),
            max_length: description.max_length,
            padding_side: description.padding_side,
            truncation_side: description.truncation_side,
            chat: Arc::new(ChatEncoder::new(source, description, json, &pipeline)),
            pipeline,
        })
    }

    /// Returns the text of `ids`, without special tokens. IDs outside the vocabulary have no text.
    ///
    /// # Errors
    /// If the tokenizer's decoder fails.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.pipeline.decode(ids, &DecodeOptions::default()).map_err(Error::invalid)
    }

    /// Returns the text of `ids`, including special tokens.
    ///
    /// # Errors
    /// If the tokenizer's decoder fails.
    pub fn decode_with_special_tokens(&self, ids: &[u32]) -> Result<String> {
        self.pipeline.decode(ids, &DecodeOptions::keep_specials()).map_err(Error::invalid)
    }

    /// Returns the ID of `token`, spelled as in the vocabulary.
    pub fn token_to_id(&self, token: &str) -> Option<u32> {
        self.pipeline.token_to_id(token)
    }

    /// Returns the spelling of `id` in the vocabulary.
    pub fn id_to_token(&self, id: u32) -> Option<String> {
        self.pipeline.id_to_token(id)
    }

    /// Returns the number of tokens, including added ones.
    pub fn vocab_size(&self) -> usize {
        self.pipeline.get_vocab_size(true)
    }

    /// Returns the ID of the padding token.
    pub fn pad_token_id(&self) -> Option<u32> {
        self.pad_token_id
    }

    /// Returns the ID of the end-of-sequence token.
    pub fn eos_token_id(&self) -> Option<u32> {
        self.eos_token_id
    }

    /// Returns the model's maximum token count, if the configuration states it.
    #[doc(alias = "model_max_length")]
    pub fn max_length(&self) -> Option<usize> {
        self.max_length
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokenizer").field("vocab_size", &self.vocab_size()).finish_non_exhaustive()
    }
}
