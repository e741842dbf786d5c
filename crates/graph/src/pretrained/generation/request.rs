//! The inputs and outputs of a [`TokenGenerator`](super::TokenGenerator).

use std::fmt;
use std::sync::Arc;

use tensor_core::Tensor;

use super::GenerationConfig;
use crate::Result;

/// One sequence to generate. Later releases may add fields, so end a literal with
/// `..Default::default()`.
#[derive(Clone, Debug, Default)]
pub struct Request {
    /// The tokens to continue. For an encoder-decoder model they are the decoder's, and default to
    /// the configuration's `decoder_start_token_id`.
    pub prompt: Vec<u32>,
    /// The input of an encoder-decoder model's encoder.
    pub encoder_input: Option<EncoderInput>,
    /// How tokens are selected, and when generation stops.
    pub config: GenerationConfig,
    /// Extends the prompt by the most probable token of each set, such as Whisper's language. These
    /// tokens are reported, but `config` treats them as part of the prompt.
    #[doc(alias = "forced_decoder_ids")]
    pub prompt_choices: Vec<Vec<u32>>,
    /// Makes Whisper enclose its text in timestamps.
    pub timestamp_rules: Option<TimestampRules>,
    /// Ends the sequence, in addition to the conditions of `config`.
    pub stop_condition: Option<StopCondition>,
}

/// The input of an encoder, without a batch axis.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum EncoderInput {
    /// Token IDs, as for T5.
    Tokens(Vec<u32>),
    /// Float `[mels, frames]`, as for Whisper.
    Features(Tensor),
}

/// Whisper's constraints: timestamps increase, and come in pairs between runs of text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TimestampRules {
    /// The ID of `<|notimestamps|>`. All higher IDs are timestamps.
    pub no_timestamps_token_id: u32,
    /// The latest timestamp that may come first, counted from that of time 0.
    pub max_initial_timestamp_index: Option<u32>,
}

/// A predicate on the tokens generated so far, which ends a sequence when it is true.
#[derive(Clone)]
#[doc(alias = "StoppingCriteria")]
pub struct StopCondition(pub(super) Arc<TokenPredicate>);

type TokenPredicate = dyn Fn(&[u32]) -> bool + Send + Sync;

impl StopCondition {
    /// Wraps `predicate`. Beam search calls it for each candidate sequence.
    pub fn new(predicate: impl Fn(&[u32]) -> bool + Send + Sync + 'static) -> Self {
        Self(Arc::new(predicate))
    }
}

impl fmt::Debug for StopCondition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StopCondition").finish_non_exhaustive()
    }
}

/// Identifies a request among those of its generator. Later requests have greater IDs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RequestId(pub(super) u64);

/// Why a sequence ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FinishReason {
    /// Its last token is one of `eos_token_ids`.
    EndOfSequence,
    /// A stop string or a [`StopCondition`] matched.
    Stop,
    /// It reached `max_new_tokens` or `max_length`.
    Length,
    /// It filled the context before it reached any other limit.
    ContextFull,
}

/// The progress of one request in one step.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TokenEvent {
    /// The request.
    pub request: RequestId,
    /// The new tokens. Beam search reports all of its tokens at the end.
    pub tokens: Vec<u32>,
    /// Set in the last event of a request: why it ended, or why it failed.
    pub finish: Option<Result<FinishReason>>,
}
