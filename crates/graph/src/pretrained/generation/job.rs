//! The state of a submitted request.

use tensor_core::Tensor;

use super::beam_search::{Candidate, FinishedBeam, advance_beams};
use super::rules::Rules;
use super::{FinishReason, RequestId, TokenEvent};
use crate::{Error, Result};

#[derive(Debug)]
pub(super) struct Sequence {
    /// The prompt and the generated tokens. The slot holds all but the last.
    pub(super) tokens: Vec<u32>,
    /// The prefill assigns it. A new beam shares its parent's slot until the next step.
    pub(super) slot: usize,
    /// The log-probability of a beam.
    pub(super) score: f32,
}

#[derive(Debug)]
pub(super) struct Job {
    pub(super) id: RequestId,
    pub(super) rules: Rules,
    pub(super) encoder_len: usize,
    /// One sequence, or the beams. It is empty after the end.
    pub(super) sequences: Vec<Sequence>,
    pub(super) finished_beams: Vec<FinishedBeam>,
}

impl Sequence {
    pub(super) fn get_last_token(&self) -> u32 {
        self.tokens[self.tokens.len() - 1]
    }
}

impl Job {
    pub(super) fn count_slots(&self) -> usize {
        self.rules.request.config.num_beams
    }

    /// Applies the outputs of a decoding step.
    pub(super) fn advance(&mut self, outputs: &[Tensor]) -> Result<Option<TokenEvent>> {
        let create_error =
            || Error::Invalid("the logits contain NaN, or all tokens are suppressed".into());
        let get_token = |sequence: &Sequence| {
            Result::<_>::Ok(u32::try_from(outputs[0].get::<i64>([sequence.slot])?).ok())
        };
        if !self.rules.is_searching(self.sequences[0].tokens.len()) {
            let token = get_token(&self.sequences[0])?.ok_or_else(create_error)?;
            self.sequences[0].tokens.push(token);
            return Ok(Some(match self.rules.find_finish_reason(&self.sequences[0].tokens) {
                Some(reason) => self.finish(vec![token], Ok(reason)),
                None => TokenEvent { request: self.id, tokens: vec![token], finish: None },
            }));
        }

        let mut candidates = Vec::new();
        for (beam_index, beam) in self.sequences.iter().enumerate() {
            if get_token(beam)?.is_none() {
                continue;
            }
            let (scores, tokens) =
                (outputs[1].index(0, beam.slot)?, outputs[2].index(0, beam.slot)?);
            let best = scores.iter::<f32>()?.zip(tokens.iter::<i64>()?);
            candidates.extend(best.take(self.rules.count_beam_candidates()).map(
                |(log_probability, token)| Candidate {
                    beam_index,
                    token: token as u32,
                    log_probability,
                },
            ));
        }
        self.sequences =
            advance_beams(&self.rules, &self.sequences, candidates, &mut self.finished_beams);
        if !self.sequences.is_empty() {
            return Ok(None);
        }
        let best = self.finished_beams.first().ok_or_else(create_error)?;
        Ok(Some(self.finish(best.tokens[self.rules.prompt_len..].to_vec(), Ok(best.reason))))
    }

    /// Frees the slots, and returns the last event.
    pub(super) fn finish(&mut self, tokens: Vec<u32>, result: Result<FinishReason>) -> TokenEvent {
        self.sequences.clear();
        TokenEvent { request: self.id, tokens, finish: Some(result) }
    }
}
