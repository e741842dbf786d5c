//! Evaluates a request's settings for one sequence, on the host. The result is a few numbers, which
//! the compiled step applies to the logits.

use std::ops::Range;

use rustc_hash::FxHashMap;
use tensor_core::Rng;

use super::config::validate_tokens;
use super::selection::{Adjustment, RowSelection, Sampling};
use super::{FinishReason, Request, TimestampRules};
use crate::Result;
use crate::error::ensure;

/// A validated request. Methods take a whole sequence, including the prompt.
#[derive(Debug)]
pub(super) struct Rules {
    pub(super) request: Request,
    /// The length of the prompt with its choices.
    pub(super) prompt_len: usize,
    pub(super) max_len: usize,
    /// The reason for ending at `max_len`.
    max_len_reason: FinishReason,
    seed: u64,
    vocab_size: u32,
}

impl Rules {
    pub(super) fn new(
        request: Request,
        vocab_size: usize,
        context_length: usize,
        default_seed: u64,
    ) -> Result<Self> {
        let Request { prompt, config, prompt_choices, .. } = &request;
        config.validate(vocab_size)?;
        ensure!(!prompt.is_empty(), "the prompt must have at least 1 token, got 0");
        validate_tokens("prompt", prompt, vocab_size)?;
        for choices in prompt_choices {
            ensure!(!choices.is_empty(), "each of `prompt_choices` must have a token, got none");
            validate_tokens("prompt_choices", choices, vocab_size)?;
        }
        if let Some(rules) = request.timestamp_rules {
            validate_tokens("no_timestamps_token_id", &[rules.no_timestamps_token_id], vocab_size)?;
        }
        let prompt_len = prompt.len() + prompt_choices.len();
        ensure!(
            prompt_len < context_length,
            "the prompt must be shorter than the context length of {context_length} tokens, got \
             {prompt_len}"
        );
        let requested_len = match (config.max_new_tokens, config.max_length) {
            (Some(count), _) => prompt_len.saturating_add(count),
            (None, Some(max_length)) => {
                ensure!(
                    max_length > prompt_len,
                    "`max_length` must exceed the prompt's {prompt_len} tokens, got {max_length}; \
                     `max_new_tokens` overrides it"
                );
                max_length
            }
            (None, None) => usize::MAX,
        };
        Ok(Self {
            prompt_len,
            max_len: requested_len.min(context_length),
            max_len_reason: match requested_len <= context_length {
                true => FinishReason::Length,
                false => FinishReason::ContextFull,
            },
            seed: config.seed.unwrap_or(default_seed),
            vocab_size: vocab_size as u32,
            request,
        })
    }

    pub(super) fn find_finish_reason(&self, tokens: &[u32]) -> Option<FinishReason> {
        let generated = tokens.get(self.prompt_len..)?;
        let is_stopped = || self.request.stop_condition.as_ref().is_some_and(|x| (x.0)(generated));
        match generated.last() {
            Some(last) if self.request.config.eos_token_ids.contains(last) => {
                Some(FinishReason::EndOfSequence)
            }
            Some(_) if is_stopped() => Some(FinishReason::Stop),
            _ => (tokens.len() >= self.max_len).then_some(self.max_len_reason),
        }
    }

    /// Returns whether beam search selects the token after a sequence of `len` tokens.
    pub(super) fn is_searching(&self, len: usize) -> bool {
        self.request.config.num_beams > 1 && len >= self.prompt_len
    }

    /// Returns how many continuations beam search ranks: enough that `num_beams` do not finish.
    pub(super) fn count_beam_candidates(&self) -> usize {
        let config = &self.request.config;
        config.num_beams * (1 + config.eos_token_ids.len().max(1))
    }

    /// Returns the only token that may follow a sequence of `len` tokens.
    pub(super) fn find_forced_token(&self, len: usize) -> Option<u32> {
        let config = &self.request.config;
        let last = config.forced_eos_token_id.filter(|_| len + 1 == self.max_len);
        last.or(config.forced_bos_token_id.filter(|_| len == 1))
    }

    /// Returns how the token after the next one is selected, unless it depends on the next one, or
    /// that is certainly the last.
    pub(super) fn predict_selection(&self, tokens: &[u32]) -> Option<RowSelection> {
        let config = &self.request.config;
        let is_predictable = tokens.len() + 1 < self.max_len
            && config.num_beams == 1
            && config.repetition_penalty == 1.0
            && config.no_repeat_ngram_size == 0
            && config.sequence_bias.iter().all(|(sequence, _)| sequence.len() == 1)
            && self.request.timestamp_rules.is_none();
        is_predictable.then(|| self.describe_selection(&[tokens, &[0]].concat()))
    }

    /// Returns how the token that follows `tokens` is selected.
    pub(super) fn describe_selection(&self, tokens: &[u32]) -> RowSelection {
        let (config, len) = (&self.request.config, tokens.len());
        if let Some(choices) = self.request.prompt_choices.get(len - self.request.prompt.len()) {
            return RowSelection::from_choices(choices);
        }
        let mut row = match self.find_forced_token(len) {
            Some(token) => RowSelection::from_choices(&[token]),
            None => self.constrain_logits(tokens),
        };
        if self.is_searching(len) {
            row.beam_candidate_count = self.count_beam_candidates();
        } else if config.is_sampling() {
            row.sampling = Some(Sampling {
                temperature: config.temperature,
                top_k: if config.top_k == 0 { usize::MAX } else { config.top_k },
                top_p: config.top_p,
                min_p: config.min_p,
                // It depends only on the seed and the position, and so not on other requests.
                quantile: 1.0 - Rng::with_stream(self.seed, len as u64).uniform(),
            });
        }
        row
    }

    fn constrain_logits(&self, tokens: &[u32]) -> RowSelection {
        let (config, generated) = (&self.request.config, &tokens[self.prompt_len..]);
        let mut adjustments = FxHashMap::<u32, Adjustment>::default();
        if config.repetition_penalty != 1.0 {
            let penalized = Adjustment { bias: 0.0, penalty: config.repetition_penalty as f32 };
            adjustments.extend(tokens.iter().map(|&token| (token, penalized)));
        }
        for (sequence, bias) in &config.sequence_bias {
            if let Some((&last, prefix)) = sequence.split_last()
                && tokens.ends_with(prefix)
            {
                adjustments.entry(last).or_default().bias += *bias as f32;
            }
        }

        let mut suppressed = config.suppress_tokens.clone();
        if generated.is_empty() {
            suppressed.extend(&config.begin_suppress_tokens);
        }
        if generated.len() < config.min_new_tokens || tokens.len() < config.min_length {
            suppressed.extend(&config.eos_token_ids);
        }
        if config.no_repeat_ngram_size > 0 {
            let ngrams =
                tokens.windows(config.no_repeat_ngram_size).filter_map(<[u32]>::split_last);
            suppressed.extend(ngrams.filter(|(_, prefix)| tokens.ends_with(prefix)).map(|x| x.0));
        }
        // As in transformers, an ID outside the vocabulary suppresses nothing.
        suppressed.retain(|&token| token < self.vocab_size);
        adjustments.extend(suppressed.into_iter().map(|token| (token, Adjustment::SUPPRESSED)));

        let mut row = RowSelection { adjustments, ..RowSelection::default() };
        if let Some(rules) = self.request.timestamp_rules {
            row.allowed_ranges = Some(self.find_timestamp_ranges(rules, generated));
            row.first_timestamp = rules.no_timestamps_token_id + 1;
        }
        row
    }

    /// Returns the other tokens and the timestamps that may follow `generated`.
    fn find_timestamp_ranges(&self, rules: TimestampRules, generated: &[u32]) -> [Range<u32>; 2] {
        let (text_end, end) = (rules.no_timestamps_token_id, self.vocab_size);
        let is_timestamp = |token: &u32| *token > text_end;
        let Some(latest) = generated.iter().copied().rfind(is_timestamp) else {
            let count = rules.max_initial_timestamp_index.map_or(end, |index| index.min(end) + 1);
            return [0..0, text_end + 1..text_end + 1 + count];
        };
        match generated {
            // A segment was opened, so its text follows.
            [_] => [0..text_end, 0..0],
            [.., a, b] if is_timestamp(a) && is_timestamp(b) => [0..text_end, 0..0],
            // A segment was closed, so the next one opens or the sequence ends.
            [.., last] if is_timestamp(last) => {
                let eos = self.request.config.eos_token_ids.first();
                [eos.copied().unwrap_or(text_end)..text_end, latest..end]
            }
            _ => [0..text_end, latest + 1..end],
        }
    }
}
