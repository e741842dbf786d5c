//! Encoding of texts and pairs, with truncation and padding.

use tensor_core::Tensor;
use tensor_graph::data::Sample;
use tokenizers::{TruncationDirection, TruncationParams};

use super::Tokenizer;
use crate::{Error, Result};

/// The end of a sequence at which tokens are added or removed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Side {
    /// The start.
    Left,
    /// The end.
    #[default]
    Right,
}

/// A text, or a pair of texts such as a question and its context.
pub trait TextInput {
    /// Returns the first text, and the second of a pair.
    fn as_texts(&self) -> (&str, Option<&str>);
}

impl TextInput for str {
    fn as_texts(&self) -> (&str, Option<&str>) {
        (self, None)
    }
}

impl TextInput for String {
    fn as_texts(&self) -> (&str, Option<&str>) {
        (self, None)
    }
}

impl<A: AsRef<str>, B: AsRef<str>> TextInput for (A, B) {
    fn as_texts(&self) -> (&str, Option<&str>) {
        (self.0.as_ref(), Some(self.1.as_ref()))
    }
}

impl<T: TextInput + ?Sized> TextInput for &T {
    fn as_texts(&self) -> (&str, Option<&str>) {
        (**self).as_texts()
    }
}

/// The options of [`Tokenizer::encode_with`] and [`Tokenizer::encode_batch`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct EncodeOptions {
    omits_special_tokens: bool,
    splits_special_tokens: bool,
    max_length: Option<usize>,
    truncation_side: Option<Side>,
    length_multiple: Option<usize>,
    padding_side: Option<Side>,
}

impl EncodeOptions {
    /// Creates options that add the model's special tokens, and do not truncate.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets whether tokens such as `[CLS]` and `</s>` are added around the text.
    pub fn add_special_tokens(self, is_added: bool) -> Self {
        Self { omits_special_tokens: !is_added, ..self }
    }

    /// Sets whether a special token that the text spells, such as `[MASK]`, is encoded as ordinary
    /// text. By default it gets its own ID.
    pub fn split_special_tokens(self, is_split: bool) -> Self {
        Self { splits_special_tokens: is_split, ..self }
    }

    /// Truncates to `max_length` tokens, including special ones. Of a pair, the longer text is
    /// truncated first.
    pub fn truncate(self, max_length: usize) -> Self {
        Self { max_length: Some(max_length), ..self }
    }

    /// Overrides the configuration's `truncation_side`.
    pub fn truncation_side(self, side: Side) -> Self {
        Self { truncation_side: Some(side), ..self }
    }

    /// Pads a batch to a multiple of `length`, so that fewer plans are compiled. With the length of
    /// [`truncate`](Self::truncate), all batches have that length. Padding never exceeds it.
    pub fn pad_to_multiple_of(self, length: usize) -> Self {
        Self { length_multiple: Some(length), ..self }
    }

    /// Overrides the configuration's `padding_side`.
    pub fn padding_side(self, side: Side) -> Self {
        Self { padding_side: Some(side), ..self }
    }
}

/// The tokens of one text or pair.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Encoding {
    /// The token IDs.
    pub ids: Vec<u32>,
    /// The segment of each token. For BERT it is 1 in the second text of a pair.
    pub type_ids: Vec<u32>,
}

/// A padded batch, as i64 `[batch, tokens]` under transformers' names.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EncodedBatch {
    /// The token IDs.
    pub input_ids: Tensor,
    /// 1 for a token, and 0 for padding.
    pub attention_mask: Tensor,
    /// The segment of each token.
    pub token_type_ids: Tensor,
}

impl Tokenizer {
    /// Returns the IDs of all of `text`, with the model's special tokens.
    ///
    /// # Errors
    /// If the vocabulary cannot represent `text`.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.encode_with(text, &EncodeOptions::new())?.ids)
    }

    /// Encodes a text or a pair, without padding.
    ///
    /// # Errors
    /// If the vocabulary cannot represent the text, or the maximum length has no space for it.
    pub fn encode_with(&self, input: impl TextInput, options: &EncodeOptions) -> Result<Encoding> {
        let (templates, (first, second)) = (self.pipeline.get_post_processor(), input.as_texts());
        // As in transformers, the truncation and padding that `tokenizer.json` stores do not apply.
        let mut settings = (tokenizers::EncodeOptions::default().without_padding())
            .without_truncation()
            .with_add_special_tokens(!options.omits_special_tokens)
            .with_encode_special_tokens(options.splits_special_tokens);
        if let Some(max_length) = options.max_length {
            let template = if second.is_some() { templates.pair() } else { templates.single() };
            let special_count = if options.omits_special_tokens { 0 } else { template.n_special() };
            if max_length <= special_count {
                return Err(Error::invalid(format!(
                    "`max_length` must exceed the {special_count} special tokens, got {max_length}"
                )));
            }
            let direction = match options.truncation_side.unwrap_or(self.truncation_side) {
                Side::Left => TruncationDirection::Left,
                Side::Right => TruncationDirection::Right,
            };
            let truncation = TruncationParams::new(max_length).with_direction(direction);
            settings = settings.with_truncation(truncation);
        }
        let handle = match second {
            Some(second) => self.pipeline.encode((first, second), &settings),
            None => self.pipeline.encode(first, &settings),
        };
        let encoding = handle.wait().map_err(Error::invalid)?.remove(0);
        let type_ids = match encoding.type_ids() {
            Some(type_ids) => type_ids.iter().copied().map(u32::from).collect(),
            None => vec![0; encoding.len()],
        };
        Ok(Encoding { ids: encoding.ids().to_vec(), type_ids })
    }

    /// Encodes a text or a pair for a data loader, as `input_ids` and `attention_mask`. A pair also
    /// has `token_type_ids`.
    ///
    /// # Errors
    /// As for [`encode_with`](Self::encode_with).
    pub fn encode_sample(&self, input: impl TextInput, options: &EncodeOptions) -> Result<Sample> {
        let batch = self.encode_batch([&input], options)?;
        let sample = Sample::new().with("input_ids", batch.input_ids.squeeze(0)?);
        let sample = sample.with("attention_mask", batch.attention_mask.squeeze(0)?);
        Ok(match input.as_texts() {
            (_, Some(_)) => sample.with("token_type_ids", batch.token_type_ids.squeeze(0)?),
            (_, None) => sample,
        })
    }

    /// Encodes texts or pairs, and pads them to the longest. A tokenizer without a padding token
    /// pads with its end-of-sequence token, or else with 0.
    ///
    /// # Errors
    /// As for [`encode_with`](Self::encode_with), or if the length multiple is 0.
    pub fn encode_batch(
        &self,
        inputs: impl IntoIterator<Item = impl TextInput>,
        options: &EncodeOptions,
    ) -> Result<EncodedBatch> {
        let encodings = inputs.into_iter().map(|input| self.encode_with(input, options));
        let encodings = encodings.collect::<Result<Vec<_>>>()?;
        let longest = encodings.iter().map(|encoding| encoding.ids.len()).max().unwrap_or(0);
        let length = (longest.checked_next_multiple_of(options.length_multiple.unwrap_or(1)))
            .ok_or_else(|| Error::invalid("`pad_to_multiple_of` must be at least 1, got 0"))?
            .min(options.max_length.unwrap_or(usize::MAX));
        let is_left_padded = options.padding_side.unwrap_or(self.padding_side) == Side::Left;
        let pad = |padding: u32, get_value: fn(&Encoding, usize) -> u32| {
            Tensor::from_fn([encodings.len(), length], |index| {
                let encoding = &encodings[index / length];
                let start = if is_left_padded { length - encoding.ids.len() } else { 0 };
                let token = (index % length).checked_sub(start);
                let token = token.filter(|&token| token < encoding.ids.len());
                i64::from(token.map_or(padding, |token| get_value(encoding, token)))
            })
        };
        let pad_id = self.pad_token_id.or(self.eos_token_id).unwrap_or(0);
        Ok(EncodedBatch {
            input_ids: pad(pad_id, |encoding, token| encoding.ids[token])?,
            attention_mask: pad(0, |_, _| 1)?,
            token_type_ids: pad(0, |encoding, token| encoding.type_ids[token])?,
        })
    }
}
