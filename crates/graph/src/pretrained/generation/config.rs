//! The settings of one request.

use crate::Result;
use crate::error::ensure;

/// When beam search stops, once it has `num_beams` finished sequences.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum EarlyStopping {
    /// When no beam scores higher at its current length. It is transformers' `False`.
    #[default]
    Heuristic,
    /// At once. It is transformers' `True`.
    Immediate,
    /// When no beam can score higher at any length.
    Never,
}

/// How tokens are selected, and when generation stops. The fields have the names and meanings of
/// transformers' `GenerationConfig`. The default is greedy decoding without a length limit.
///
/// Later releases may add fields, so end a literal with `..Default::default()` or a model's
/// configuration.
#[derive(Clone, Debug, PartialEq)]
pub struct GenerationConfig {
    /// The maximum number of generated tokens. It overrides `max_length`.
    pub max_new_tokens: Option<usize>,
    /// The maximum number of tokens, including the decoder's prompt.
    pub max_length: Option<usize>,
    /// End-of-sequence tokens are suppressed until this many tokens are generated.
    pub min_new_tokens: usize,
    /// Like `min_new_tokens`, including the decoder's prompt.
    pub min_length: usize,
    /// The tokens that end a sequence.
    #[doc(alias = "eos_token_id", alias = "stop_tokens")]
    pub eos_token_ids: Vec<u32>,
    /// The texts that end a sequence. They need a tokenizer, so `tensor-io` applies them.
    pub stop_strings: Vec<String>,

    /// Whether tokens are sampled. Otherwise the most probable one is selected.
    pub do_sample: bool,
    /// The divisor of the logits when sampling. With 0, decoding is greedy.
    pub temperature: f64,
    /// Samples only from this many of the most probable tokens. With 0, from all.
    pub top_k: usize,
    /// Samples only from the smallest set of most probable tokens with this total probability.
    pub top_p: f64,
    /// Samples only from tokens with at least this fraction of the highest probability.
    pub min_p: f64,
    /// Determines the samples. Without it, they depend on [`Params::seed`](crate::Params::seed)
    /// and on how many requests came before.
    pub seed: Option<u64>,

    /// Above 1, it lowers the logits of the tokens that the sequence contains.
    pub repetition_penalty: f64,
    /// No sequence of this many tokens occurs twice. 0 disables it.
    pub no_repeat_ngram_size: usize,
    /// Tokens that are never generated.
    pub suppress_tokens: Vec<u32>,
    /// Tokens that are not generated first.
    pub begin_suppress_tokens: Vec<u32>,
    /// A bias for the logit of each sequence's last token, where it would complete the sequence.
    /// Minus infinity forbids the sequence.
    #[doc(alias = "bad_words_ids", alias = "logit_bias")]
    pub sequence_bias: Vec<(Vec<u32>, f64)>,
    /// The token that follows a prompt of one token.
    pub forced_bos_token_id: Option<u32>,
    /// The last token of a sequence that reaches its maximum length.
    pub forced_eos_token_id: Option<u32>,
    /// The prompt of an encoder-decoder model's decoder, unless the request has one.
    pub decoder_start_token_id: Option<u32>,

    /// Above 1, it selects beam search with this many beams.
    pub num_beams: usize,
    /// A finished beam's log-probability is divided by its length to this power.
    pub length_penalty: f64,
    /// When beam search stops.
    pub early_stopping: EarlyStopping,
}

impl Default for GenerationConfig {
    fn default() -> Self {
        Self {
            max_new_tokens: None,
            max_length: None,
            min_new_tokens: 0,
            min_length: 0,
            eos_token_ids: Vec::new(),
            stop_strings: Vec::new(),
            do_sample: false,
            temperature: 1.0,
            top_k: 50,
            top_p: 1.0,
            min_p: 0.0,
            seed: None,
            repetition_penalty: 1.0,
            no_repeat_ngram_size: 0,
            suppress_tokens: Vec::new(),
            begin_suppress_tokens: Vec::new(),
            sequence_bias: Vec::new(),
            forced_bos_token_id: None,
            forced_eos_token_id: None,
            decoder_start_token_id: None,
            num_beams: 1,
            length_penalty: 1.0,
            early_stopping: EarlyStopping::Heuristic,
        }
    }
}

impl GenerationConfig {
    pub(super) fn is_sampling(&self) -> bool {
        self.do_sample && self.temperature > 0.0
    }

    pub(super) fn validate(&self, vocab_size: usize) -> Result<()> {
        let &Self { temperature, top_p, min_p, repetition_penalty, length_penalty, .. } = self;
        crate::train::nn::validate_sampling(temperature, top_p)?;
        ensure!((0.0..=1.0).contains(&min_p), "`min_p` must be from 0 to 1, got {min_p}");
        ensure!(
            repetition_penalty > 0.0 && repetition_penalty.is_finite(),
            "`repetition_penalty` must be finite and positive, got {repetition_penalty}"
        );
        ensure!(
            length_penalty.is_finite(),
            "`length_penalty` must be finite, got {length_penalty}"
        );
        ensure!(self.num_beams > 0, "`num_beams` must be at least 1, got 0");
        ensure!(
            self.num_beams == 1 || !self.is_sampling(),
            "`do_sample` must be false when `num_beams` is {}: beam sampling is not implemented",
            self.num_beams
        );
        ensure!(
            self.stop_strings.is_empty(),
            "`stop_strings` needs a tokenizer, got {:?}; use tensor-io's `Generator`, or a \
             `stop_condition`",
            self.stop_strings
        );
        for (sequence, bias) in &self.sequence_bias {
            ensure!(
                !sequence.is_empty() && *bias < f64::INFINITY,
                "`sequence_bias` needs at least 1 token and a bias below infinity, got \
                 {sequence:?} and {bias}"
            );
            validate_tokens("sequence_bias", sequence, vocab_size)?;
        }
        validate_tokens("forced_bos_token_id", self.forced_bos_token_id.as_slice(), vocab_size)?;
        validate_tokens("forced_eos_token_id", self.forced_eos_token_id.as_slice(), vocab_size)
    }
}

pub(super) fn validate_tokens(name: &str, tokens: &[u32], vocab_size: usize) -> Result<()> {
    let max_token = tokens.iter().copied().max().unwrap_or(0);
    ensure!(
        (max_token as usize) < vocab_size,
        "the token IDs of `{name}` must be less than the vocabulary size {vocab_size}, got \
         {max_token}"
    );
    Ok(())
}
