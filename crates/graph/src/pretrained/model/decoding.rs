//! Autoregressive decoding with a KV cache.

use tensor_core::DType::{Bool, I64};

use super::config::{Architecture, DecoderFamily, RopeScaling, StackConfig};
use super::scope::Scope;
use super::transformer::SequenceContext;
use super::{Head, Inputs, Model};
use crate::error::{bail, ensure};
use crate::nn::KeyValueCache;
use crate::{Attention, Expr, Result, keep};

/// The sizes of the KV cache that a model needs. Cross-attention has the same sizes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheLayout {
    /// The number of decoder layers.
    pub layer_count: usize,
    /// The number of key and value heads.
    pub kv_heads: usize,
    /// The width of each head.
    pub head_dim: usize,
}

/// The store of past keys and values that [`Model::decode`] attends to.
pub trait DecodeCache<'g> {
    /// Computes causal attention, and appends the new keys and values, as
    /// [`KeyValueCache::attend`] does.
    fn attend(&self, layer: usize, qkv: [Expr<'g>; 3], options: Attention<'g>) -> Expr<'g>;

    /// Returns the position of each column of a mask of [`attend`](Self::attend), as i64
    /// `[batch, columns]`, given the `positions` of the new tokens.
    fn key_positions(&self, positions: Expr<'g>) -> Expr<'g>;

    /// Selects the tokens of `x [batch, time, width]` that need logits: by default, the last.
    fn select_outputs(&self, x: Expr<'g>) -> Expr<'g> {
        x.narrow(1, x.dim(1) - 1, 1)
    }

    /// Returns the length of each sequence as i64 `[batch, 1]`, which dynamic RoPE scaling depends
    /// on. By default a sequence ends with the last of `positions`. A prompt that is processed in
    /// chunks should give its full length.
    fn sequence_lengths(&self, positions: Expr<'g>) -> Expr<'g> {
        positions.max(keep(1)) + 1
    }
}

impl<'g> DecodeCache<'g> for KeyValueCache {
    fn attend(&self, layer: usize, qkv: [Expr<'g>; 3], options: Attention<'g>) -> Expr<'g> {
        Self::attend(self, layer, qkv, options)
    }

    fn key_positions(&self, positions: Expr<'g>) -> Expr<'g> {
        let g = positions.graph;
        let slots = g.arange(I64, self.capacity());
        g.concat([slots.broadcast_to([positions.dim(0), slots.dim(0)]), positions], 1)
    }
}

/// The inputs of [`Model::decode`].
#[derive(Clone, Copy)]
pub struct DecodeStep<'a, 'g> {
    /// The new token IDs, `[batch, time]`.
    pub tokens: Expr<'g>,
    /// Their positions, `[batch, time]`.
    pub positions: Expr<'g>,
    /// The keys and values of the earlier tokens.
    pub cache: &'a dyn DecodeCache<'g>,
    /// The result of [`Model::encode`], or nothing for a model without an encoder.
    pub cross_attention: &'a [[Expr<'g>; 2]],
    /// The padding mask of the encoder's input, `[batch, source_tokens]`.
    pub encoder_mask: Option<Expr<'g>>,
}

impl std::fmt::Debug for DecodeStep<'_, '_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("DecodeStep").field("tokens", &self.tokens).finish_non_exhaustive()
    }
}

impl Model {
    /// Returns the sizes of the KV cache that [`decode`](Self::decode) needs.
    ///
    /// # Errors
    /// If the model is not a decoder with a language modeling head.
    pub fn cache_layout(&self) -> Result<CacheLayout> {
        let stack = match &self.architecture {
            Architecture::Decoder(config) if !config.is_bidirectional => Some(config.stack),
            Architecture::T5(config) => config.decoder,
            Architecture::Whisper(config) => Some(config.decoder),
            _ => None,
        };
        let Some(StackConfig { layer_count, kv_heads, head_dim, .. }) = stack else {
            bail!("the model cannot generate text, because it has no causal decoder")
        };
        ensure!(
            self.head() == Head::LanguageModel,
            "the model cannot generate text: its head must be LanguageModel, got {:?}",
            self.head()
        );
        Ok(CacheLayout { layer_count, kv_heads, head_dim })
    }

    /// Returns the sequence length beyond which Phi-3 switches to its long RoPE frequencies. The KV
    /// cache of a sequence that grows past it must be recomputed, as generators do. Other models
    /// have none: as in transformers, they never recompute a key.
    pub fn cache_invalidation_length(&self) -> Option<usize> {
        let Architecture::Decoder(config) = &self.architecture else { return None };
        match (config.family, &config.layers.first()?.rope.as_ref()?.scaling) {
            (DecoderFamily::Phi3, &RopeScaling::LongRope { original_length, .. }) => {
                Some(original_length)
            }
            _ => None,
        }
    }

    /// Runs the encoder of an encoder-decoder model. Returns the cross-attention keys and values of
    /// each decoder layer, `[batch, heads, source_tokens, head_dim]`.
    ///
    /// # Errors
    /// If the model is not an encoder-decoder, and as for [`forward`](Self::forward).
    pub fn encode<'g>(&self, inputs: Inputs<'g>) -> Result<Vec<[Expr<'g>; 2]>> {
        let inputs = self.validate_inputs(inputs)?;
        let x = self.get_main_input(inputs)?;
        let base = Scope::new(self, x.graph, None).base();
        match &self.architecture {
            Architecture::T5(config) if self.is_encoder_decoder() => {
                let encoded = config.encode(&base, x, inputs.attention_mask)?;
                Ok(config.project_encoder_output(&base, encoded))
            }
            Architecture::Whisper(config) if self.is_encoder_decoder() => {
                Ok(config.project_encoder_output(&base, config.encode(&base, x)?))
            }
            _ => bail!("`encode` needs an encoder-decoder model; use `forward`"),
        }
    }

    /// Continues the sequences in a KV cache. Returns the logits `[batch, selected, vocabulary]` of
    /// the tokens that the cache [selects](DecodeCache::select_outputs).
    ///
    /// # Errors
    /// If `step` does not match the model, and as for [`cache_layout`](Self::cache_layout).
    pub fn decode<'g>(&self, step: DecodeStep<'_, 'g>) -> Result<Expr<'g>> {
        let layer_count = self.cache_layout()?.layer_count;
        let expected_count = if self.is_encoder_decoder() { layer_count } else { 0 };
        ensure!(
            step.cross_attention.len() == expected_count,
            "`cross_attention` must have {expected_count} layers, got {}",
            step.cross_attention.len()
        );
        let ty = step.tokens.ty()?;
        ensure!(
            ty.dtype.is_integer() && ty.shape.len() == 2,
            "`tokens` must be integers of shape [batch, time], got {ty}"
        );
        let (root, tokens) = (Scope::new(self, step.tokens.graph, None), step.tokens.cast(I64));
        let context = SequenceContext {
            positions: step.positions.cast(I64),
            mask: None,
            cache: Some(step.cache),
            cross_attention: step.cross_attention,
            encoder_mask: step.encoder_mask.map(|mask| mask.cast(Bool)),
        };
        let base = root.base();
        let logits = match &self.architecture {
            Architecture::Decoder(config) => {
                config.compute_logits(&root, config.decode(&base, tokens, None, context)?.0)
            }
            Architecture::T5(config) => {
                config.compute_logits(&root, config.decode(&base, tokens, context)?)
            }
            Architecture::Whisper(config) => {
                config.compute_logits(&root, config.decode(&base, tokens, context)?)
            }
            _ => bail!("the model has no decoder"),
        };
        logits.id().map(|_| logits)
    }
}
