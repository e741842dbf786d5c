//! T5, an encoder-decoder with a relative position bias.

use tensor_core::Tensor;

use super::config::{HeadConfig, StackConfig, T5Config, Vocabulary, WeightRole};
use super::heads::select_last_token;
use super::inputs::shift_tokens_right;
use super::scope::{Scope, apply_dropout};
use super::transformer::{SequenceContext, expand_padding_mask, merge_heads};
use super::{Head, Inputs, Outputs};
use crate::error::bail;
use crate::{Expr, Result};

const TOKEN_EMBEDDING: &str = "shared";

impl T5Config {
    pub(super) fn forward<'g>(
        &self,
        root: &Scope<'_, 'g>,
        tokens: Expr<'g>,
        inputs: Inputs<'g>,
        head: &HeadConfig,
    ) -> Result<Outputs<'g>> {
        let base = root.base();
        let mut x = self.encode(&base, tokens, inputs.attention_mask)?;
        if self.decoder.is_some() {
            // Without a target sequence, the decoder reads the source again.
            let has_targets = matches!(head.kind, Head::None | Head::LanguageModel);
            let targets = if has_targets { inputs.labels } else { Some(tokens) };
            let decoder_tokens = match inputs.decoder_input_ids {
                Some(tokens) => tokens,
                None => shift_tokens_right(
                    targets,
                    self.decoder_start_token,
                    self.vocabulary.pad_token,
                )?,
            };
            let context = SequenceContext {
                cross_attention: &self.project_encoder_output(&base, x),
                encoder_mask: inputs.attention_mask,
                ..SequenceContext::new(decoder_tokens, inputs.decoder_attention_mask)
            };
            x = self.decode(&base, decoder_tokens, context)?;
        }
        let logits = match head.kind {
            Head::None => None,
            Head::LanguageModel => Some(self.compute_logits(root, x)),
            Head::SequenceClassification => {
                let is_eos = tokens.equal(self.eos_token);
                let last = select_last_token(x, is_eos, "needs an end-of-sequence token");
                let (last, width) = (apply_dropout(last, head.dropout), self.encoder.width);
                let hidden =
                    root.head().apply_linear("classification_head.dense", last, width, true);
                Some(head.apply_classifier(root, "classification_head.out_proj", hidden.tanh()))
            }
            Head::TokenClassification => Some(head.apply_classifier(root, "classifier", x)),
            Head::QuestionAnswering => Some(head.apply_classifier(root, "qa_outputs", x)),
            Head::ImageClassification => return Err(head.create_unsupported_error("T5")),
        };
        Ok(Outputs::new(x, logits))
    }

    pub(super) fn encode<'g>(
        &self,
        base: &Scope<'_, 'g>,
        tokens: Expr<'g>,
        mask: Option<Expr<'g>>,
    ) -> Result<Expr<'g>> {
        self.apply_stack(base, &self.encoder, tokens, SequenceContext::new(tokens, mask))
    }

    pub(super) fn project_encoder_output<'g>(
        &self,
        base: &Scope<'_, 'g>,
        encoded: Expr<'g>,
    ) -> Vec<[Expr<'g>; 2]> {
        let project_layer = |index| {
            let scope = base.element("decoder.block", index).child("layer.1.EncDecAttention");
            ["k", "v"].map(|name| self.encoder.project_to_heads(&scope, name, encoded, false))
        };
        (0..self.decoder.map_or(0, |stack| stack.layer_count)).map(project_layer).collect()
    }

    pub(super) fn decode<'g>(
        &self,
        base: &Scope<'_, 'g>,
        tokens: Expr<'g>,
        context: SequenceContext<'_, 'g>,
    ) -> Result<Expr<'g>> {
        let Some(stack) = &self.decoder else { bail!("the model has only T5's encoder") };
        self.apply_stack(base, stack, tokens, context)
    }

    pub(super) fn compute_logits<'g>(&self, root: &Scope<'_, 'g>, x: Expr<'g>) -> Expr<'g> {
        let x =
            if self.scales_decoder_outputs { x / (self.encoder.width as f64).sqrt() } else { x };
        root.head().apply_vocabulary_projection(
            "lm_head",
            x,
            (TOKEN_EMBEDDING, self.vocabulary),
            false,
        )
    }

    /// Applies the decoder if `context` has cross-attention, and otherwise the encoder.
    fn apply_stack<'g>(
        &self,
        base: &Scope<'_, 'g>,
        stack: &StackConfig,
        tokens: Expr<'g>,
        context: SequenceContext<'_, 'g>,
    ) -> Result<Expr<'g>> {
        let is_decoder = !context.cross_attention.is_empty();
        let scope = base.child(if is_decoder { "decoder" } else { "encoder" });
        let bias = self.compute_position_bias(&scope, is_decoder, context)?;
        let bias = (context.mask)
            .map_or(bias, |mask| expand_padding_mask(mask).select(bias, f64::NEG_INFINITY));
        let self_options =
            stack.create_attention_options(&scope, None)?.scale(1.0).causal(is_decoder).mask(bias);
        let cross_options =
            stack.create_attention_options(&scope, context.encoder_mask)?.scale(1.0);
        let normalize =
            |sublayer: &Scope<'_, 'g>, x| sublayer.apply_rms_norm("layer_norm", x, stack.eps, None);
        let project_output = |sublayer: &Scope<'_, 'g>, name, y| {
            apply_dropout(sublayer.apply_linear(name, y, stack.width, false), stack.dropout)
        };

        // T5 trains the padding token's row, which is also the decoder's start token.
        let vocabulary = Vocabulary { pad_token: None, ..self.vocabulary };
        let embedded = base.apply_token_embedding(TOKEN_EMBEDDING, tokens, vocabulary, stack.width);
        let mut x = apply_dropout(embedded, stack.dropout);
        for index in 0..stack.layer_count {
            let block = scope.element("block", index);
            let sublayer = block.element("layer", 0);
            let normalized = normalize(&sublayer, x);
            let qkv = ["SelfAttention.q", "SelfAttention.k", "SelfAttention.v"]
                .map(|name| stack.project_to_heads(&sublayer, name, normalized, false));
            x += project_output(
                &sublayer,
                "SelfAttention.o",
                context.attend(index, qkv, self_options),
            );
            x = context.select_outputs(stack, index, x);

            if let Some(&[k, v]) = context.cross_attention.get(index) {
                let sublayer = block.element("layer", 1);
                let q = stack.project_to_heads(
                    &sublayer,
                    "EncDecAttention.q",
                    normalize(&sublayer, x),
                    false,
                );
                let attended = merge_heads(q.attention(k, v, cross_options));
                x += project_output(&sublayer, "EncDecAttention.o", attended);
            }

            let sublayer = block.element("layer", if is_decoder { 2 } else { 1 });
            let normalized = normalize(&sublayer, x);
            let project = |name| sublayer.apply_linear(name, normalized, stack.mlp_width, false);
            let hidden = match self.is_gated {
                true => {
                    (stack.activation)(project("DenseReluDense.wi_0"))
                        * project("DenseReluDense.wi_1")
                }
                false => (stack.activation)(project("DenseReluDense.wi")),
            };
            x += project_output(
                &sublayer,
                "DenseReluDense.wo",
                apply_dropout(hidden, stack.dropout),
            );
        }
        Ok(apply_dropout(
            scope.apply_rms_norm("final_layer_norm", x, stack.eps, None),
            stack.dropout,
        ))
    }

    /// Returns the bias of the attention scores, `[batch, heads, queries, keys]`, which all layers
    /// of a stack share.
    fn compute_position_bias<'g>(
        &self,
        scope: &Scope<'_, 'g>,
        is_causal: bool,
        context: SequenceContext<'_, 'g>,
    ) -> Result<Expr<'g>> {
        let table = scope.declare_weight(
            "block.0.layer.0.SelfAttention.relative_attention_bias.weight",
            [self.bucket_count, self.encoder.heads],
            WeightRole::Other,
        );
        // Offsets beyond `max_distance` share its bucket.
        let max_distance = self.max_distance as i64;
        let buckets = Tensor::from_fn([2 * self.max_distance + 1], |index| {
            self.compute_bucket(index as i64 - max_distance, is_causal)
        })?;
        let queries = context.positions;
        let keys = context.cache.map_or(queries, |cache| cache.key_positions(queries));
        let offsets = (keys.unsqueeze(1) - queries.unsqueeze(2)).clamp(-max_distance, max_distance);
        let bias_by_offset = table.take(0, scope.g.constant(&buckets)).t();
        Ok(bias_by_offset.take(1, offsets + max_distance).transpose(0, 1))
    }

    /// Returns the bucket of a key that is `offset` tokens after its query. Half of a direction's
    /// buckets are for exact distances, and the others grow logarithmically.
    fn compute_bucket(&self, offset: i64, is_causal: bool) -> i64 {
        let count = self.bucket_count as i64 / if is_causal { 1 } else { 2 };
        let (first, distance) = match offset {
            ..=0 => (0, -offset),
            _ if is_causal => (0, 0),
            _ => (count, offset),
        };
        let exact_count = count / 2;
        if distance < exact_count {
            return first + distance;
        }
        // The precision of each step matches transformers', as it decides at a bucket's boundary.
        let log_range = (self.max_distance as f64 / exact_count as f64).ln() as f32;
        let fraction = (distance as f32 / exact_count as f32).ln() / log_range;
        first + (exact_count + (fraction * (count - exact_count) as f32) as i64).min(count - 1)
    }
}
