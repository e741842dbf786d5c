//! Whisper, an encoder-decoder for speech.

use tensor_core::DType::F32;

use super::config::{HeadConfig, StackConfig, WeightRole, WhisperConfig};
use super::inputs::shift_tokens_right;
use super::scope::{Scope, apply_dropout, is_regularizer_active};
use super::transformer::{SequenceContext, merge_heads};
use super::{Head, Inputs, Outputs};
use crate::error::ensure;
use crate::{Expr, Result, Sliding, shape};

const TOKEN_EMBEDDING: &str = "decoder.embed_tokens";

impl WhisperConfig {
    pub(super) fn forward<'g>(
        &self,
        root: &Scope<'_, 'g>,
        features: Expr<'g>,
        inputs: Inputs<'g>,
        head: &HeadConfig,
    ) -> Result<Outputs<'g>> {
        let base = root.base();
        let encoded = self.encode(&base, features)?;
        match head.kind {
            Head::None | Head::LanguageModel => {}
            Head::SequenceClassification => {
                // Averaging before the projection gives the same result with less work.
                let pooled = encoded.mean(1);
                let hidden =
                    root.head().apply_linear("projector", pooled, self.classifier_width, true);
                return Ok(Outputs::new(
                    encoded,
                    Some(head.apply_classifier(root, "classifier", hidden)),
                ));
            }
            _ => return Err(head.create_unsupported_error("Whisper")),
        }
        let tokens = match inputs.decoder_input_ids {
            Some(tokens) => tokens,
            None => shift_tokens_right(
                inputs.labels,
                Some(self.decoder_start_token),
                self.vocabulary.pad_token,
            )?,
        };
        let context = SequenceContext {
            cross_attention: &self.project_encoder_output(&base, encoded),
            ..SequenceContext::new(tokens, inputs.decoder_attention_mask)
        };
        let x = self.decode(&base, tokens, context)?;
        Ok(Outputs::new(
            x,
            (head.kind == Head::LanguageModel).then(|| self.compute_logits(root, x)),
        ))
    }

    pub(super) fn encode<'g>(&self, base: &Scope<'_, 'g>, features: Expr<'g>) -> Result<Expr<'g>> {
        ensure!(
            !(self.applies_spec_augment && base.g.is_training()?),
            "`apply_spec_augment` is true, but training with SpecAugment is not implemented; set \
             it to false"
        );
        let (scope, width, mut x) = (base.child("encoder"), self.encoder.width, features);
        for (name, stride) in [("conv1", 1), ("conv2", 2)] {
            let sliding = Sliding::new().padding(1).stride(stride);
            x = scope.apply_conv(name, x, width, (&[3], sliding), true).gelu();
        }
        let shape = [self.max_source_positions, width];
        let x = x.transpose(1, 2)
            + scope.declare_weight("embed_positions.weight", shape, WeightRole::Other);
        self.apply_stack(
            &scope,
            &self.encoder,
            self.encoder_layer_drop,
            x,
            SequenceContext::new(x, None),
        )
    }

    pub(super) fn project_encoder_output<'g>(
        &self,
        base: &Scope<'_, 'g>,
        encoded: Expr<'g>,
    ) -> Vec<[Expr<'g>; 2]> {
        let project_layer = |index| {
            let scope = base.element("decoder.layers", index).child("encoder_attn");
            project_keys_and_values(&scope, &self.decoder, encoded)
        };
        (0..self.decoder.layer_count).map(project_layer).collect()
    }

    pub(super) fn decode<'g>(
        &self,
        base: &Scope<'_, 'g>,
        tokens: Expr<'g>,
        context: SequenceContext<'_, 'g>,
    ) -> Result<Expr<'g>> {
        let (scope, width) = (base.child("decoder"), self.decoder.width);
        let shape = [self.max_target_positions, width];
        let x = base.apply_token_embedding(TOKEN_EMBEDDING, tokens, self.vocabulary, width)
            + scope.apply_embedding("embed_positions", context.positions, shape);
        self.apply_stack(&scope, &self.decoder, self.decoder_layer_drop, x, context)
    }

    pub(super) fn compute_logits<'g>(&self, root: &Scope<'_, 'g>, x: Expr<'g>) -> Expr<'g> {
        let table = root.base().qualify_name(TOKEN_EMBEDDING);
        root.head().apply_vocabulary_projection("proj_out", x, (&table, self.vocabulary), false)
    }

    /// Applies the decoder's layers if `context` has cross-attention, and otherwise the encoder's.
    /// Training skips each layer with the probability `layer_drop`.
    fn apply_stack<'g>(
        &self,
        scope: &Scope<'_, 'g>,
        stack: &StackConfig,
        layer_drop: f64,
        embedded: Expr<'g>,
        context: SequenceContext<'_, 'g>,
    ) -> Result<Expr<'g>> {
        let is_decoder = !context.cross_attention.is_empty();
        let self_options = stack.create_attention_options(scope, context.mask)?.causal(is_decoder);
        let cross_options = stack.create_attention_options(scope, context.encoder_mask)?;
        let mut x = apply_dropout(embedded, stack.dropout);
        for index in 0..stack.layer_count {
            let (layer, input) = (scope.element("layers", index), x);
            let project_output = |name, y| {
                apply_dropout(layer.apply_linear(name, y, stack.width, true), stack.dropout)
            };

            let normalized = layer.apply_layer_norm("self_attn_layer_norm", x, stack.eps);
            let q = stack.project_to_heads(&layer, "self_attn.q_proj", normalized, true);
            let [k, v] = project_keys_and_values(&layer.child("self_attn"), stack, normalized);
            x += project_output(
                "self_attn.out_proj",
                context.attend(index, [q, k, v], self_options),
            );
            x = context.select_outputs(stack, index, x);

            if let Some(&[k, v]) = context.cross_attention.get(index) {
                let normalized = layer.apply_layer_norm("encoder_attn_layer_norm", x, stack.eps);
                let q = stack.project_to_heads(&layer, "encoder_attn.q_proj", normalized, true);
                x += project_output(
                    "encoder_attn.out_proj",
                    merge_heads(q.attention(k, v, cross_options)),
                );
            }

            let normalized = layer.apply_layer_norm("final_layer_norm", x, stack.eps);
            let hidden =
                (stack.activation)(layer.apply_linear("fc1", normalized, stack.mlp_width, true));
            x += project_output("fc2", apply_dropout(hidden, self.activation_dropout));
            if is_regularizer_active(scope.g, layer_drop)? {
                x = scope.g.bernoulli(F32, shape![], layer_drop).greater(0.0).select(input, x);
            }
        }
        Ok(scope.apply_layer_norm("layer_norm", x, stack.eps))
    }
}

fn project_keys_and_values<'g>(
    attention: &Scope<'_, 'g>,
    stack: &StackConfig,
    x: Expr<'g>,
) -> [Expr<'g>; 2] {
    [("k_proj", false), ("v_proj", true)]
        .map(|(name, has_bias)| stack.project_to_heads(attention, name, x, has_bias))
}
