//! Autoregressive generation with continuous batching.
//!
//! Each running sequence has one slot of the KV cache, and the used slots are always the first
//! ones. A step prefills waiting requests in the last slot, moves them behind the others, and
//! decodes one token for all. Only token IDs come back from the device. On a GPU, the next step
//! starts before they do, unless the batch changes or the host must see them to select a token.

mod beam_search;
mod config;
mod job;
mod programs;
mod request;
mod rules;
mod selection;
mod slot_cache;
mod slots;

use std::collections::VecDeque;

use tensor_core::Rng;

pub use self::config::{EarlyStopping, GenerationConfig};
use self::job::{Job, Sequence};
use self::programs::Programs;
pub use self::request::{
    EncoderInput, FinishReason, Request, RequestId, StopCondition, TimestampRules, TokenEvent,
};
use self::rules::Rules;
use self::selection::RowSelection;
use self::slots::Slots;
use super::Model;
use crate::error::{bail, ensure};
use crate::{Device, Params, Result};

const DEFAULT_MAX_BATCH_SIZE: usize = 16;
/// The context length of a model whose positions have no limit, such as T5.
const DEFAULT_CONTEXT_LENGTH: usize = 4096;

/// The device of a generator, and the limits of its KV cache. The cache grows as requests need it.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct GeneratorOptions {
    device: Option<Device>,
    max_batch_size: Option<usize>,
    context_length: Option<usize>,
}

impl GeneratorOptions {
    /// Creates options for the default device, 16 sequences and the model's context length.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the device. Unless its precision is exact, the KV cache is f16.
    pub fn device(self, device: Device) -> Self {
        Self { device: Some(device), ..self }
    }

    /// Limits the sequences that are decoded together. Each beam is one. Further requests wait.
    pub fn max_batch_size(self, sequence_count: usize) -> Self {
        Self { max_batch_size: Some(sequence_count), ..self }
    }

    /// Limits the tokens of one sequence, including its prompt, and of an encoder's input. The
    /// default is the model's limit, or 4,096 if it has none.
    pub fn context_length(self, token_count: usize) -> Self {
        Self { context_length: Some(token_count), ..self }
    }
}

/// Generates tokens for requests that join and leave between steps. `tensor-io` has generators
/// that also tokenize text and preprocess audio.
///
/// A request's settings, seed and failure affect no other request. Its logits can depend on the
/// batch size only through rounding.
///
/// ```
/// use tensor_graph::pretrained::{GeneratorOptions, Model, Request, TokenGenerator};
///
/// fn print_tokens(model: &Model, params: &tensor_graph::Params) -> tensor_graph::Result<()> {
///     let mut generator = TokenGenerator::new(model, params, GeneratorOptions::new())?;
///     let mut request = Request { prompt: vec![1, 5, 9], ..Request::default() };
///     request.config.max_new_tokens = Some(20);
///     generator.submit(request)?;
///     while !generator.is_idle() {
///         for event in generator.step()? {
///             println!("{:?}: {:?}", event.request, event.tokens);
///         }
///     }
///     Ok(())
/// }
/// ```
#[derive(Debug)]
pub struct TokenGenerator {
    slots: Slots,
    vocab_size: usize,
    max_batch_size: usize,
    context_length: usize,
    seed: u64,
    request_count: u64,
    waiting: VecDeque<Job>,
    running: Vec<Job>,
    /// The events of the current step. They outlive a step that fails.
    events: Vec<TokenEvent>,
}

impl TokenGenerator {
    /// Creates a generator that shares the current values of `params`.
    ///
    /// # Errors
    /// If `model` cannot generate, or a limit is 0 or exceeds the model's.
    pub fn new(model: &Model, params: &Params, options: GeneratorOptions) -> Result<Self> {
        let device = options.device.map_or_else(Device::from_environment, Ok)?;
        let programs = Programs::new(model, params, device)?;
        let max_batch_size = options.max_batch_size.unwrap_or(DEFAULT_MAX_BATCH_SIZE);
        ensure!(max_batch_size > 0, "`max_batch_size` must be at least 1, got 0");
        let context_length =
            options.context_length.or(model.context_length()).unwrap_or(DEFAULT_CONTEXT_LENGTH);
        let model_limit = model.context_length().unwrap_or(u32::MAX as usize);
        ensure!(
            (1..=model_limit).contains(&context_length),
            "`context_length` must be from 1 to the model's {model_limit}, got {context_length}"
        );
        Ok(Self {
            slots: Slots::new(programs, context_length),
            vocab_size: model.vocab_size().unwrap_or(0),
            max_batch_size,
            context_length,
            seed: params.seed(),
            request_count: 0,
            waiting: VecDeque::new(),
            running: Vec::new(),
            events: Vec::new(),
        })
    }

    /// Returns the model.
    pub fn model(&self) -> &Model {
        &self.slots.programs.model
    }

    /// Queues a request. Requests start in order, in the first step that has space for them.
    ///
    /// # Errors
    /// If a setting or a token is invalid, or the prompt does not fit in the context.
    pub fn submit(&mut self, mut request: Request) -> Result<RequestId> {
        let encoder_len = self.validate_encoder_input(request.encoder_input.as_ref())?;
        if request.prompt.is_empty() && self.model().is_encoder_decoder() {
            let Some(token) = request.config.decoder_start_token_id else {
                bail!("`decoder_start_token_id` must be set if `prompt` is empty, got none")
            };
            request.prompt.push(token);
        }
        ensure!(
            request.config.num_beams <= self.max_batch_size,
            "`num_beams` must be at most `max_batch_size` {}, got {}",
            self.max_batch_size,
            request.config.num_beams
        );
        let id = RequestId(self.request_count);
        let seed = Rng::with_stream(self.seed, id.0).next_u64();
        let rules = Rules::new(request, self.vocab_size, self.context_length, seed)?;
        let sequences =
            vec![Sequence { tokens: rules.request.prompt.clone(), slot: 0, score: 0.0 }];
        let finished_beams = Vec::new();
        self.waiting.push_back(Job { id, rules, encoder_len, sequences, finished_beams });
        self.request_count += 1;
        Ok(id)
    }

    /// Removes a request, which gets no further events. An unknown or finished one is ignored.
    pub fn cancel(&mut self, request: RequestId) {
        self.waiting.retain(|job| job.id != request);
        self.running.retain(|job| job.id != request);
        self.events.retain(|event| event.request != request);
    }

    /// Returns whether every request has had its last event.
    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty() && self.events.is_empty()
    }

    /// Starts the waiting requests that fit, and generates one token for each running sequence. On
    /// a GPU, this step may have begun in the previous call, and requests then start in the next.
    ///
    /// # Errors
    /// If the device fails. The requests are then unchanged. The failure of a single request is
    /// reported in its event instead.
    pub fn step(&mut self) -> Result<Vec<TokenEvent>> {
        if self.running.is_empty() {
            // The requests of a step in flight have all ended.
            self.slots.programs.finish_decoding()?;
        }
        if self.slots.programs.get_selection_in_flight().is_none() {
            self.requeue_invalidated_jobs();
            self.compact_slots()?;
            self.start_waiting_jobs()?;
            self.reserve_next_tokens()?;
            self.start_decoding()?;
        }
        if !self.running.is_empty() {
            self.advance_jobs()?;
        }
        Ok(std::mem::take(&mut self.events))
    }

    /// Returns the number of the encoder's outputs.
    fn validate_encoder_input(&self, input: Option<&EncoderInput>) -> Result<usize> {
        match (input, self.model().is_encoder_decoder()) {
            (None, false) => Ok(0),
            (None, true) => bail!("an encoder-decoder model needs `encoder_input`, got none"),
            (Some(_), false) => bail!("`encoder_input` must be unset for a decoder-only model"),
            (Some(EncoderInput::Features(features)), true) => {
                self.slots.programs.count_encoded_frames(features.shape())
            }
            (Some(EncoderInput::Tokens(tokens)), true) => {
                ensure!(
                    (1..=self.context_length).contains(&tokens.len()),
                    "the encoder's input must have from 1 to {} tokens, got {}",
                    self.context_length,
                    tokens.len()
                );
                config::validate_tokens("encoder_input", tokens, self.vocab_size)?;
                Ok(tokens.len())
            }
        }
    }

    /// Moves the jobs whose cached keys have become invalid to the front of the queue, so that this
    /// step prefills them again.
    fn requeue_invalidated_jobs(&mut self) {
        let Some(len) = self.model().cache_invalidation_length() else { return };
        for job in self.running.extract_if(.., |job| job.sequences[0].tokens.len() == len + 1) {
            self.slots.invalidate_request(job.id);
            self.waiting.push_front(job);
        }
    }

    /// Gives each sequence its own slot, among the first ones. No destination is also a source.
    fn compact_slots(&mut self) -> Result<()> {
        let mut sequences: Vec<_> =
            self.running.iter_mut().flat_map(|job| &mut job.sequences).collect();
        let mut is_used = vec![false; sequences.len()];
        sequences.retain(|sequence| {
            is_used.get_mut(sequence.slot).is_none_or(|is_used| std::mem::replace(is_used, true))
        });
        let free_slots = (0..is_used.len()).filter(|&slot| !is_used[slot]);
        for (sequence, slot) in sequences.into_iter().zip(free_slots) {
            self.slots.copy_slot(sequence.slot, slot)?;
            sequence.slot = slot;
        }
        Ok(())
    }

    fn start_waiting_jobs(&mut self) -> Result<()> {
        let mut used_count: usize = self.running.iter().map(Job::count_slots).sum();
        // Growing for all waiting requests at once avoids compiling plans for the sizes between.
        let demand = used_count + self.waiting.iter().map(Job::count_slots).sum::<usize>();
        let slot_count = demand.next_power_of_two().min(self.max_batch_size);
        while let Some(mut job) =
            self.waiting.pop_front_if(|job| used_count + job.count_slots() <= slot_count)
        {
            let finish = match job.rules.find_finish_reason(&job.rules.request.prompt) {
                Some(reason) => Ok(reason),
                None => match self.prefill_job(&mut job, slot_count) {
                    Ok(()) => {
                        used_count += job.count_slots();
                        self.running.push(job);
                        continue;
                    }
                    Err(error) => Err(error),
                },
            };
            self.events.push(job.finish(Vec::new(), finish));
        }
        Ok(())
    }

    /// Prefills each sequence of `job`, and moves it behind those of the running jobs.
    fn prefill_job(&mut self, job: &mut Job, slot_count: usize) -> Result<()> {
        let encoder_input = job.rules.request.encoder_input.take();
        self.slots.reserve(slot_count, job.sequences[0].tokens.len(), job.encoder_len)?;
        for (Sequence { tokens, slot, .. }, free_slot) in
            job.sequences.iter_mut().zip(self.count_sequences()..)
        {
            let last_slot =
                self.slots.prefill(job.id, tokens, encoder_input.as_ref(), job.encoder_len)?;
            if last_slot != free_slot {
                self.slots.copy_slot(last_slot, free_slot)?;
            }
            *slot = free_slot;
        }
        Ok(())
    }

    fn count_sequences(&self) -> usize {
        self.running.iter().map(|job| job.sequences.len()).sum()
    }

    /// Grows the cache for the next tokens, and fails the requests for which it cannot.
    fn reserve_next_tokens(&mut self) -> Result<()> {
        for job in &mut self.running {
            if let Err(error) = self.slots.reserve(0, job.sequences[0].tokens.len(), 0) {
                self.events.push(job.finish(Vec::new(), Err(error)));
            }
        }
        self.running.retain(|job| !job.sequences.is_empty());
        self.compact_slots()
    }

    /// Returns each running sequence with its rules, in the order of their slots.
    fn list_rows(&self) -> Vec<(&Rules, &Sequence)> {
        let mut rows = Vec::new();
        for job in &self.running {
            rows.extend(job.sequences.iter().map(|sequence| (&job.rules, sequence)));
        }
        rows.sort_by_key(|(_, sequence)| sequence.slot);
        rows
    }

    fn start_decoding(&mut self) -> Result<()> {
        let (tokens, selections): (Vec<_>, _) = (self.list_rows().into_iter())
            .map(|(rules, x)| (x.get_last_token(), rules.describe_selection(&x.tokens)))
            .unzip();
        if tokens.is_empty() { Ok(()) } else { self.slots.start_decoding(&tokens, selections) }
    }

    /// Returns the selections of the step after the one in flight, if it should start at once.
    fn predict_selections(&self) -> Option<Vec<RowSelection>> {
        let free_count = self.max_batch_size - self.count_sequences();
        let has_joining_job = self.waiting.front().is_some_and(|x| x.count_slots() <= free_count);
        // The host completes a step as soon as it starts, so it has nothing to overlap.
        if has_joining_job || self.slots.programs.device.is_host() {
            return None;
        }
        let invalidation_length = self.model().cache_invalidation_length();
        let predict = |(rules, Sequence { tokens, .. }): (&Rules, &Sequence)| {
            rules.predict_selection(tokens).filter(|_| Some(tokens.len()) != invalidation_length)
        };
        self.list_rows().into_iter().map(predict).collect()
    }

    /// Applies the outputs of the step in flight.
    fn advance_jobs(&mut self) -> Result<()> {
        let outputs = self.slots.wait_for_outputs(self.predict_selections())?;
        for job in &mut self.running {
            job.sequences.iter().for_each(|x| self.slots.record_token(x.slot, x.get_last_token()));
            let event = job.advance(&outputs);
            self.events
                .extend(event.unwrap_or_else(|error| Some(job.finish(Vec::new(), Err(error)))));
        }
        self.running.retain(|job| !job.sequences.is_empty());
        Ok(())
    }
}
