//! The compiled programs of generation: encoding, prefill, decoding, and copying between slots.

use rustc_hash::FxHashMap;
use tensor_core::DType::{F16, F32, I64};
use tensor_core::{Shape, Tensor};

use super::selection::SelectionKind;
use super::slot_cache::{SlotBatch, SlotCache};
use crate::pretrained::{DecodeStep, Inputs, Model};
use crate::program::SuspendedQueue;
use crate::{Device, Expr, Graph, Params, Precision, Queue, Result, Runner, nn::Mode, shape};

pub(super) type NamedInputs = Vec<(&'static str, Tensor)>;

/// Encoding and prefill use the last slot, and decoding the first ones. Slots are therefore no
/// part of a plan's key.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum ProgramKind {
    EncodeTokens,
    EncodeFeatures(Shape),
    /// Only fills the cache. A prompt's last token goes through `Decode`, with other requests.
    Prefill,
    Decode(SelectionKind),
    CopyDecoderBlock,
    CopyEncoderBlock,
}

/// A model with its caches. Programs are compiled when they are first needed.
#[derive(Debug)]
pub(super) struct Programs {
    pub(super) model: Model,
    params: Params,
    pub(super) device: Device,
    pub(super) decoder_cache: SlotCache,
    /// The keys and values of cross-attention. It stays empty for a decoder-only model.
    pub(super) encoder_cache: SlotCache,
    runners: FxHashMap<ProgramKind, Runner>,
    /// The decoding step in flight. Nothing else may use `runners` or `params` meanwhile.
    in_flight: Option<(SelectionKind, SuspendedQueue)>,
}

impl Programs {
    pub(super) fn new(model: &Model, params: &Params, device: Device) -> Result<Self> {
        let layout = model.cache_layout()?;
        let dtype = if device.precision == Precision::Exact { F32 } else { F16 };
        Ok(Self {
            model: model.clone(),
            params: params.clone(),
            device,
            decoder_cache: SlotCache::new("generation.decoder_cache", layout, dtype),
            encoder_cache: SlotCache::new("generation.encoder_cache", layout, F32),
            runners: FxHashMap::default(),
            in_flight: None,
        })
    }

    /// Calls [`SlotCache::reserve`] on the decoder's and the encoder's cache.
    pub(super) fn reserve(
        &mut self,
        slot_count: usize,
        capacities: [usize; 2],
        lengths: [Vec<usize>; 2],
    ) -> Result<()> {
        assert!(self.in_flight.is_none(), "the caches must not grow during a decoding step");
        let caches = [&mut self.decoder_cache, &mut self.encoder_cache];
        let cache_count = if self.model.is_encoder_decoder() { 2 } else { 1 };
        // The decoder's cache goes last: its slot count is then valid for both, even after an error.
        for (index, cache) in caches.into_iter().enumerate().take(cache_count).rev() {
            if cache.reserve(&mut self.params, [slot_count, capacities[index]], &lengths[index])? {
                self.runners.clear();
            }
        }
        Ok(())
    }

    /// Returns the number of encoder outputs for features of `shape`, and so validates it.
    pub(super) fn count_encoded_frames(&self, shape: &Shape) -> Result<usize> {
        let g = create_graph();
        let layers = self.model.encode(declare_features(&g, shape))?;
        Ok(layers.first().map_or(0, |[keys, _]| keys.dim(2).as_concrete()))
    }

    /// Runs a program that only changes the caches.
    pub(super) fn run_program(&mut self, kind: ProgramKind, inputs: &NamedInputs) -> Result<()> {
        assert!(self.in_flight.is_none(), "no program may run during a decoding step");
        let (runner, params) = self.get_or_compile_runner(kind)?;
        runner.step(params, inputs.iter().map(|(name, value)| (name, value))).map(drop)
    }

    /// Returns the selection of the decoding step in flight, if there is one.
    pub(super) fn get_selection_in_flight(&self) -> Option<SelectionKind> {
        self.in_flight.as_ref().map(|&(selection, _)| selection)
    }

    /// Starts a decoding step. If one is in flight, the new one has its selection and continues its
    /// tokens, which stay on the device, and the earlier step's outputs are returned.
    pub(super) fn start_decoding(
        &mut self,
        selection: SelectionKind,
        inputs: &NamedInputs,
    ) -> Result<Option<Vec<Tensor>>> {
        let mut queue = self.open_decoding_queue(selection)?;
        let outputs = queue.step(inputs.iter().map(|(name, value)| (name, value)))?;
        self.in_flight = Some((selection, SuspendedQueue::new(queue)));
        Ok(outputs)
    }

    /// Waits for the decoding step in flight, if there is one, and returns its outputs.
    pub(super) fn finish_decoding(&mut self) -> Result<Option<Vec<Tensor>>> {
        let Some(selection) = self.get_selection_in_flight() else { return Ok(None) };
        self.open_decoding_queue(selection)?.finish()
    }

    /// Resumes the queue of the step in flight, or else creates one for `selection`.
    fn open_decoding_queue(&mut self, selection: SelectionKind) -> Result<Queue<'_>> {
        let Some((selection, suspended)) = self.in_flight.take() else {
            let (runner, params) = self.get_or_compile_runner(ProgramKind::Decode(selection))?;
            return runner.queue(params).with_feedback(0, "tokens");
        };
        let (runner, params) = self.get_or_compile_runner(ProgramKind::Decode(selection))?;
        // SAFETY: the queue was suspended with this runner, and the other methods that use a runner
        // or the parameters assert that no step is in flight.
        Ok(unsafe { suspended.resume(runner, params) })
    }

    fn get_or_compile_runner(&mut self, kind: ProgramKind) -> Result<(&mut Runner, &mut Params)> {
        if !self.runners.contains_key(&kind) {
            let g = create_graph();
            let program = g.program(self.build_outputs(&g, &kind)?).with(g.assignments());
            self.runners.insert(kind.clone(), program.device(self.device).compile()?.runner());
        }
        Ok((self.runners.get_mut(&kind).expect("it was just inserted"), &mut self.params))
    }

    fn build_outputs<'g>(&self, g: &'g Graph, kind: &ProgramKind) -> Result<Vec<Expr<'g>>> {
        let last_slot = self.decoder_cache.slot_count - 1;
        let declare_copy = || g.input("copy", I64, [3]).chunks(0);
        match kind {
            ProgramKind::EncodeTokens => {
                let [input_ids, attention_mask] = ["input_ids", "attention_mask"]
                    .map(|name| Some(g.input(name, I64, shape![1, "tokens"])));
                self.build_encoder(g, Inputs { input_ids, attention_mask, ..Inputs::default() })?;
            }
            ProgramKind::EncodeFeatures(shape) => {
                self.build_encoder(g, declare_features(g, shape))?
            }
            ProgramKind::Prefill => {
                let tokens = g.input("tokens", I64, shape![1, "tokens"]);
                let lengths = ["lengths", "prompt_lengths"].map(|name| g.input(name, I64, [1]));
                // The logits are no output, so the head is eliminated as dead code.
                self.build_decoder(last_slot, tokens, lengths)?.shape()?;
            }
            ProgramKind::Decode(selection) => {
                let [tokens, lengths] =
                    ["tokens", "lengths"].map(|name| g.input(name, I64, shape!["batch"]));
                // A row that failed in the previous step feeds back the token -1.
                let tokens = tokens.maximum(0).unsqueeze(1);
                let logits = self.build_decoder(0, tokens, [lengths, lengths + 1])?;
                return Ok(selection.build_outputs(logits.squeeze(1)));
            }
            ProgramKind::CopyDecoderBlock => self.decoder_cache.copy_block(declare_copy()),
            ProgramKind::CopyEncoderBlock => self.encoder_cache.copy_block(declare_copy()),
        }
        Ok(Vec::new())
    }

    fn build_encoder<'g>(&self, g: &'g Graph, inputs: Inputs<'g>) -> Result<()> {
        let slot = g.full(I64, [1], crate::Dim::from(self.decoder_cache.slot_count - 1));
        for (layer, [keys, values]) in self.model.encode(inputs)?.into_iter().enumerate() {
            let rows = self.encoder_cache.locate_tokens(slot, slot.zeros_like(), keys.dim(2));
            self.encoder_cache.write_rows(layer, rows, [keys, values]);
        }
        Ok(())
    }

    /// Returns the logits after `tokens`, whose rows continue the slots from `first_slot`.
    /// `lengths` is as for [`SlotBatch::new`].
    fn build_decoder<'g>(
        &self,
        first_slot: usize,
        tokens: Expr<'g>,
        lengths: [Expr<'g>; 2],
    ) -> Result<Expr<'g>> {
        let (g, batch) = (tokens.graph(), tokens.dim(0));
        let (mut cross_attention, mut encoder_mask) = (Vec::new(), None);
        if self.model.is_encoder_decoder() {
            let indices = g.input("encoder_indices", I64, shape!["encoder_tokens"]);
            encoder_mask =
                Some(indices.less(g.input("encoder_lengths", I64, [batch]).unsqueeze(1)));
            cross_attention = self.encoder_cache.view_slots(g, first_slot, batch);
            for view in cross_attention.as_flattened_mut() {
                *view = view.narrow(2, 0, indices.dim(0));
            }
        }
        let cache = &SlotBatch::new(&self.decoder_cache, first_slot, lengths, tokens.dim(1));
        let positions = lengths[0].unsqueeze(1) + g.arange(I64, tokens.dim(1));
        let cross_attention = &cross_attention;
        self.model.decode(DecodeStep { tokens, positions, cache, cross_attention, encoder_mask })
    }
}

impl Drop for Programs {
    fn drop(&mut self) {
        // The step reads memory that is about to be freed. No request is left to report an error to.
        _ = self.finish_decoding();
    }
}

fn create_graph() -> Graph {
    let g = Graph::new();
    g.set_mode(Mode::Evaluate);
    g
}

fn declare_features<'g>(g: &'g Graph, shape: &Shape) -> Inputs<'g> {
    let features = g.input("input_features", F32, shape).unsqueeze(0);
    Inputs { input_features: Some(features), ..Inputs::default() }
}

/// Returns `0..len`. As an input, it also gives a symbolic dimension its value.
pub(super) fn create_indices(len: usize) -> Result<Tensor> {
    Ok(Tensor::from_fn([len], |index| index as i64)?)
}
