//! Incremental decoding.

use super::Tokenizer;
use crate::Result;

/// Context tokens to keep. A decoder looks at most at the previous character, of up to 4 bytes.
const CONTEXT_TOKEN_COUNT: usize = 8;

/// Decodes tokens as they are generated. Decoding each alone would be wrong: a character may span
/// several tokens, and a token's leading space depends on its predecessor.
#[derive(Clone, Debug)]
#[doc(alias = "TextStreamer", alias = "DecodeStream")]
pub struct TextStream {
    tokenizer: Tokenizer,
    /// The context, followed by the tokens whose text was not returned yet.
    ids: Vec<u32>,
    context_len: usize,
}

impl TextStream {
    /// Creates a stream that continues `prompt`, whose own text it does not return.
    pub fn new(tokenizer: &Tokenizer, prompt: &[u32]) -> Self {
        let ids = prompt[prompt.len().saturating_sub(CONTEXT_TOKEN_COUNT)..].to_vec();
        Self { tokenizer: tokenizer.clone(), context_len: ids.len(), ids }
    }

    /// Appends `ids`, and returns the new text. It is empty while a character is incomplete.
    ///
    /// # Errors
    /// As for [`Tokenizer::decode`].
    pub fn push(&mut self, ids: &[u32]) -> Result<String> {
        self.ids.extend(ids);
        let text = self.decode_pending()?;
        if text.is_empty() || text.ends_with(char::REPLACEMENT_CHARACTER) {
            return Ok(String::new());
        }
        self.ids.drain(..self.context_len);
        self.context_len = self.ids.len();
        Ok(text)
    }

    /// Returns the remaining text, with U+FFFD for an incomplete character.
    ///
    /// # Errors
    /// As for [`Tokenizer::decode`].
    pub fn flush(&mut self) -> Result<String> {
        let text = self.decode_pending()?;
        self.context_len = self.ids.len();
        Ok(text)
    }

    fn decode_pending(&self) -> Result<String> {
        let (context, pending) = self.ids.split_at(self.context_len);
        let text = self.tokenizer.decode(&self.ids)?;
        match text.strip_prefix(&self.tokenizer.decode(context)?) {
            Some(new_text) => Ok(new_text.to_owned()),
            // An invalid byte makes a byte-fallback decoder replace the bytes before it too.
            None => self.tokenizer.decode(pending),
        }
    }
}
