//! Tracks what each slot of the KV cache holds, and runs the programs that change it.

use tensor_core::DType::F32;
use tensor_core::Tensor;

use super::programs::{NamedInputs, ProgramKind, Programs, create_indices};
use super::selection::{RowSelection, SelectionKind};
use super::slot_cache::BLOCK_LEN;
use super::{EncoderInput, RequestId};
use crate::Result;

/// The prefill chunk size. Larger chunks use more memory and are no faster.
const MAX_PREFILL_TOKENS: usize = 512;
/// Up to this many tokens, a prefill is bound by reading the weights, so padding is free.
const MIN_PREFILL_TOKENS: usize = 8;
/// Growing the cache compiles new plans, so it starts with space for most short requests.
const MIN_CAPACITY: usize = 512;

#[derive(Clone, Debug, Default)]
struct SlotContents {
    request: Option<RequestId>,
    /// The tokens whose keys and values the slot holds.
    tokens: Vec<u32>,
    encoder_len: usize,
}

#[derive(Debug)]
pub(super) struct Slots {
    pub(super) programs: Programs,
    contents: Vec<SlotContents>,
    context_length: usize,
    /// The number of slots that the latest decoding step appends to.
    decoding_count: usize,
}

impl Slots {
    pub(super) fn new(programs: Programs, context_length: usize) -> Self {
        Self { programs, contents: Vec::new(), context_length, decoding_count: 0 }
    }

    /// Grows the caches to at least `slot_count` slots of `len` decoder and `encoder_len` encoder
    /// tokens.
    pub(super) fn reserve(
        &mut self,
        slot_count: usize,
        len: usize,
        encoder_len: usize,
    ) -> Result<()> {
        let capacity = len.max(MIN_CAPACITY).next_power_of_two().min(self.context_length);
        let lengths = self.contents.iter().map(|slot| (slot.tokens.len(), slot.encoder_len));
        let lengths = <(Vec<_>, Vec<_>)>::from_iter(lengths).into();
        self.programs.reserve(
            slot_count,
            [capacity, round_to_quarter_octave(encoder_len)],
            lengths,
        )?;
        self.contents.resize_with(self.programs.decoder_cache.slot_count, SlotContents::default);
        Ok(())
    }

    /// Fills the last slot with `encoder_input` of `encoder_len` outputs, and with all but the last
    /// token of `prompt`. Returns that slot, which must have been free.
    pub(super) fn prefill(
        &mut self,
        request: RequestId,
        prompt: &[u32],
        encoder_input: Option<&EncoderInput>,
        encoder_len: usize,
    ) -> Result<usize> {
        let slot = self.contents.len() - 1;
        let end = self.programs.decoder_cache.capacity.min(self.context_length);
        self.contents[slot] =
            SlotContents { request: Some(request), tokens: Vec::new(), encoder_len };
        if let Some(input) = encoder_input {
            self.run_encoder(input)?;
        }
        for chunk in prompt[..prompt.len() - 1].chunks(MAX_PREFILL_TOKENS) {
            // Padding follows the chunk, so no token attends to it, and the next ones overwrite it.
            let start = self.contents[slot].tokens.len();
            let len = round_to_quarter_octave(MIN_PREFILL_TOKENS.max(chunk.len())).min(end - start);
            let tokens = chunk.iter().map(|&token| token as usize);
            let mut inputs = vec![
                ("tokens", pad_values(tokens, len, 0)?.unsqueeze(0)?),
                ("prompt_lengths", pad_values([prompt.len()], 1, 0)?),
                ("lengths", pad_values([start], 1, 0)?),
            ];
            inputs.extend(self.create_encoder_inputs(slot..slot + 1, 1)?);
            self.programs.run_program(ProgramKind::Prefill, &inputs)?;
            self.contents[slot].tokens.extend(chunk);
        }
        Ok(slot)
    }

    fn run_encoder(&mut self, input: &EncoderInput) -> Result<()> {
        let (kind, inputs) = match input {
            EncoderInput::Tokens(tokens) => {
                let len = round_to_quarter_octave(tokens.len().max(MIN_PREFILL_TOKENS));
                let ids = pad_values(tokens.iter().map(|&token| token as usize), len, 0)?;
                let mask = pad_values(tokens.iter().map(|_| 1), len, 0)?;
                let inputs =
                    vec![("input_ids", ids.unsqueeze(0)?), ("attention_mask", mask.unsqueeze(0)?)];
                (ProgramKind::EncodeTokens, inputs)
            }
            EncoderInput::Features(features) => (
                ProgramKind::EncodeFeatures(features.shape().clone()),
                vec![("input_features", features.cast(F32)?.contiguous()?)],
            ),
        };
        self.programs.run_program(kind, &inputs)
    }

    /// Starts a step that appends `tokens[slot]` to each of the first slots. Padding rows overwrite
    /// the slots that follow.
    pub(super) fn start_decoding(
        &mut self,
        tokens: &[u32],
        selections: Vec<RowSelection>,
    ) -> Result<()> {
        self.contents[tokens.len()..].fill(SlotContents::default());
        self.decoding_count = tokens.len();
        let (kind, mut inputs) = self.create_decoding_inputs(selections, 0)?;
        let tokens = tokens.iter().map(|&token| token as usize);
        inputs.push(("tokens", pad_values(tokens, self.count_padded_rows(), 0)?));
        self.programs.start_decoding(kind, &inputs).map(drop)
    }

    /// Waits for the step in flight, and returns the outputs of [`SelectionKind::build_outputs`].
    /// Given `next_selections` for all of its rows, it first starts the next step if it can.
    pub(super) fn wait_for_outputs(
        &mut self,
        next_selections: Option<Vec<RowSelection>>,
    ) -> Result<Vec<Tensor>> {
        let can_continue = |selections: &Vec<RowSelection>| {
            let (programs, capacity) = (&self.programs, self.programs.decoder_cache.capacity);
            selections.len() == self.decoding_count
                && programs.get_selection_in_flight() == Some(SelectionKind::from_rows(selections))
                && self.contents[..selections.len()].iter().all(|x| x.tokens.len() + 2 <= capacity)
        };
        let outputs = match next_selections.filter(can_continue) {
            Some(selections) => {
                let (kind, inputs) = self.create_decoding_inputs(selections, 1)?;
                self.programs.start_decoding(kind, &inputs)
            }
            None => self.programs.finish_decoding(),
        };
        Ok(outputs?.expect("a decoding step is in flight"))
    }

    /// Records that a finished step has appended `token` to `slot`.
    pub(super) fn record_token(&mut self, slot: usize, token: u32) {
        self.contents[slot].tokens.push(token);
    }

    fn count_padded_rows(&self) -> usize {
        round_to_quarter_octave(self.decoding_count).min(self.contents.len())
    }

    /// Returns the inputs, except the tokens, of a step that follows `in_flight_count` others.
    fn create_decoding_inputs(
        &self,
        mut selections: Vec<RowSelection>,
        in_flight_count: usize,
    ) -> Result<(SelectionKind, NamedInputs)> {
        let (used, batch) = (self.decoding_count, self.count_padded_rows());
        selections.resize_with(batch, RowSelection::default);
        let kind = SelectionKind::from_rows(&selections);
        let vocab_size = self.programs.model.vocab_size().unwrap_or(0);
        let mut inputs = kind.create_inputs(&selections, vocab_size)?;
        let lengths = self.contents[..used].iter().map(|slot| slot.tokens.len() + in_flight_count);
        inputs.push(("lengths", pad_values(lengths, batch, 0)?));
        inputs.extend(self.create_encoder_inputs(0..used, batch)?);
        Ok((kind, inputs))
    }

    fn create_encoder_inputs(
        &self,
        slots: std::ops::Range<usize>,
        batch: usize,
    ) -> Result<NamedInputs> {
        if !self.programs.model.is_encoder_decoder() {
            return Ok(Vec::new());
        }
        let lengths = self.contents[slots].iter().map(|slot| slot.encoder_len);
        let len = lengths.clone().fold(BLOCK_LEN, usize::max).next_power_of_two();
        Ok(vec![
            ("encoder_indices", create_indices(len.min(self.programs.encoder_cache.capacity))?),
            ("encoder_lengths", pad_values(lengths, batch, 1)?),
        ])
    }

    /// Marks the slots of `request` as empty, so that no copy reuses their keys.
    pub(super) fn invalidate_request(&mut self, request: RequestId) {
        let slots = self.contents.iter_mut().filter(|slot| slot.request == Some(request));
        slots.for_each(|slot| *slot = SlotContents::default());
    }

    /// Makes `destination` equal `source`. Beams of one request share their encoder outputs and
    /// most tokens, which are not copied again.
    pub(super) fn copy_slot(&mut self, source: usize, destination: usize) -> Result<()> {
        let (old, new) =
            (std::mem::take(&mut self.contents[destination]), self.contents[source].clone());
        let (shared_len, encoder_len) = match old.request == new.request {
            true => (old.tokens.iter().zip(&new.tokens).take_while(|(a, b)| a == b).count(), 0),
            false => (0, new.encoder_len),
        };
        for (kind, tokens) in [
            (ProgramKind::CopyDecoderBlock, shared_len..new.tokens.len()),
            (ProgramKind::CopyEncoderBlock, 0..encoder_len),
        ] {
            for block in tokens.start / BLOCK_LEN..tokens.end.div_ceil(BLOCK_LEN) {
                let copy = pad_values([source, destination, block * BLOCK_LEN], 3, 0)?;
                self.programs.run_program(kind.clone(), &vec![("copy", copy)])?;
            }
        }
        self.contents[destination] = new;
        Ok(())
    }
}

/// Rounds up to one of four sizes per power of two. It bounds both the plan count and the padding.
fn round_to_quarter_octave(len: usize) -> usize {
    len.next_multiple_of(len.next_power_of_two().div_ceil(8))
}

/// Returns `values` followed by `padding`, as i64 `[len]`.
fn pad_values(
    values: impl IntoIterator<Item = usize>,
    len: usize,
    padding: usize,
) -> Result<Tensor> {
    let values = values.into_iter().chain(std::iter::repeat(padding)).take(len);
    Ok(Tensor::from_vec(values.map(|value| value as i64).collect(), [len])?)
}
