//! Beam search, with the scores and stopping rules of transformers.

use super::rules::Rules;
use super::{EarlyStopping, FinishReason, Sequence};

/// A token that could extend a beam.
pub(super) struct Candidate {
    pub(super) beam_index: usize,
    pub(super) token: u32,
    pub(super) log_probability: f32,
}

#[derive(Debug)]
pub(super) struct FinishedBeam {
    pub(super) tokens: Vec<u32>,
    pub(super) reason: FinishReason,
    /// The log-probability, after the length penalty.
    score: f32,
}

/// Returns the beams that follow `beams`, or none if the search is over. `finished` holds the best
/// `num_beams` finished sequences, in descending order of score.
pub(super) fn advance_beams(
    rules: &Rules,
    beams: &[Sequence],
    mut candidates: Vec<Candidate>,
    finished: &mut Vec<FinishedBeam>,
) -> Vec<Sequence> {
    let (config, len) = (&rules.request.config, beams[0].tokens.len());
    let is_forced = rules.find_forced_token(len).is_some();
    let compute_score = |candidate: &Candidate| {
        beams[candidate.beam_index].score + if is_forced { 0.0 } else { candidate.log_probability }
    };
    let apply_length_penalty = |score: f32, len: usize| {
        score / ((len - rules.prompt_len) as f64).powf(config.length_penalty) as f32
    };
    candidates.retain(|candidate| candidate.log_probability > f32::NEG_INFINITY);
    candidates.sort_by(|a, b| compute_score(b).total_cmp(&compute_score(a)));

    let mut next_beams = Vec::new();
    for (rank, candidate) in candidates.iter().enumerate().take(rules.count_beam_candidates()) {
        let (parent, score) = (&beams[candidate.beam_index], compute_score(candidate));
        let tokens = [&parent.tokens[..], &[candidate.token]].concat();
        match rules.find_finish_reason(&tokens) {
            None => next_beams.push(Sequence { tokens, slot: parent.slot, score }),
            Some(reason) if rank < config.num_beams => {
                let score = apply_length_penalty(score, len + 1);
                finished.push(FinishedBeam { tokens, reason, score });
            }
            Some(_) => {}
        }
        if next_beams.len() == config.num_beams {
            break;
        }
    }
    finished.sort_by(|a, b| b.score.total_cmp(&a.score));
    finished.truncate(config.num_beams);

    if let (Some(best), Some(worst)) = (next_beams.first(), finished.get(config.num_beams - 1)) {
        let best_possible_score = match config.early_stopping {
            EarlyStopping::Immediate => f32::NEG_INFINITY,
            EarlyStopping::Never if config.length_penalty > 0.0 => {
                apply_length_penalty(best.score, rules.max_len)
            }
            _ => apply_length_penalty(best.score, len + 1),
        };
        if best_possible_score <= worst.score {
            next_beams.clear();
        }
    }
    next_beams
}
