//! Decoder-only models: GPT-2, and Llama with its many variants.

use tensor_core::DType::{Bool, F32};

use super::config::{DecoderConfig, DecoderFamily, ExpertsConfig, HeadConfig, WeightRole};
use super::heads::select_last_token;
use super::scope::{Scope, apply_dropout, is_regularizer_active};
use super::transformer::{SequenceContext, expand_padding_mask};
use super::{Head, Inputs, Outputs};
use crate::nn::{Routing, load_balancing_loss};
use crate::{Expr, Result};

/// The module names that differ between families.
struct ModuleNames {
    embedding: &'static str,
    layers: &'static str,
    attention_norm: &'static str,
    attention_output: &'static str,
    mlp_norm: &'static str,
    mlp_output: &'static str,
    final_norm: &'static str,
    token_classifier: &'static str,
}

const LLAMA_NAMES: ModuleNames = ModuleNames {
    embedding: "embed_tokens",
    layers: "layers",
    attention_norm: "input_layernorm",
    attention_output: "self_attn.o_proj",
    mlp_norm: "post_attention_layernorm",
    mlp_output: "mlp.down_proj",
    final_norm: "norm",
    token_classifier: "score",
};

const GPT2_NAMES: ModuleNames = ModuleNames {
    embedding: "wte",
    layers: "h",
    attention_norm: "ln_1",
    attention_output: "attn.c_proj",
    mlp_norm: "ln_2",
    mlp_output: "mlp.c_proj",
    final_norm: "ln_f",
    token_classifier: "classifier",
};

impl DecoderConfig {
    pub(super) fn compute_context_length(&self) -> usize {
        let ropes = self.layers.iter().filter_map(|layer| layer.rope.as_ref());
        ropes.fold(self.max_positions, |length, rope| rope.extend_context_length(length))
    }

    pub(super) fn forward<'g>(
        &self,
        root: &Scope<'_, 'g>,
        tokens: Expr<'g>,
        inputs: Inputs<'g>,
        head: &HeadConfig,
    ) -> Result<Outputs<'g>> {
        let mut context = SequenceContext::new(tokens, inputs.attention_mask);
        context.positions = inputs.position_ids.unwrap_or(context.positions);
        let (x, routings) = self.decode(&root.base(), tokens, inputs.token_type_ids, context)?;
        let logits = match head.kind {
            Head::None => None,
            Head::LanguageModel => Some(self.compute_logits(root, x)),
            Head::SequenceClassification => {
                let mut is_text = context.mask.unwrap_or_else(|| tokens.full_like(1).cast(Bool));
                if let Some(pad_token) = self.vocabulary.pad_token {
                    is_text &= tokens.not_equal(pad_token);
                }
                let last = select_last_token(x, is_text, "needs a token that is not padding");
                Some(root.head().apply_linear("score", last, head.label_count, false))
            }
            Head::TokenClassification => {
                Some(head.apply_classifier(root, self.get_names().token_classifier, x))
            }
            Head::QuestionAnswering => Some(head.apply_classifier(root, "qa_outputs", x)),
            Head::ImageClassification => return Err(head.create_unsupported_error("a decoder")),
        };
        let mut outputs = Outputs::new(x, logits);
        if let Some(coefficient) = self.experts.and_then(|experts| experts.balancing_coefficient)
            && head.kind == Head::LanguageModel
            && inputs.labels.is_some()
            && !routings.is_empty()
        {
            outputs.loss = Some(load_balancing_loss(&routings, context.mask)? * coefficient);
        }
        Ok(outputs)
    }

    /// Returns the last hidden state, and the routing of each layer that has experts.
    pub(super) fn decode<'g>(
        &self,
        base: &Scope<'_, 'g>,
        tokens: Expr<'g>,
        token_types: Option<Expr<'g>>,
        context: SequenceContext<'_, 'g>,
    ) -> Result<(Expr<'g>, Vec<Routing<'g>>)> {
        let (names, stack) = (self.get_names(), &self.stack);
        let mut x = self.embed_tokens(base, tokens, token_types, context.positions);
        let mut routings = Vec::new();
        for index in 0..stack.layer_count {
            let layer = base.element(names.layers, index);
            let finish_branch = |norm, y| match self.family {
                DecoderFamily::Gemma3 => self.apply_norm(&layer, norm, y),
                _ => apply_dropout(y, stack.dropout),
            };

            let normalized = self.apply_norm(&layer, names.attention_norm, x);
            let mut y = self.apply_attention(&layer, index, normalized, context)?;
            [x, y] = [x, y].map(|sequence| context.select_outputs(stack, index, sequence));
            y = self.apply_linear(
                &layer,
                names.attention_output,
                y,
                stack.width,
                self.has_output_bias,
            );
            x += finish_branch("post_attention_layernorm", y);

            let normalized = self.apply_norm(&layer, names.mlp_norm, x);
            y = match self.experts.filter(|_| self.layers[index].has_experts) {
                Some(experts) => self.apply_experts(&layer, experts, normalized, &mut routings)?,
                None => self.apply_mlp(&layer, normalized),
            };
            x += finish_branch("post_feedforward_layernorm", y);
        }
        Ok((self.apply_norm(base, names.final_norm, x), routings))
    }

    pub(super) fn compute_logits<'g>(&self, root: &Scope<'_, 'g>, x: Expr<'g>) -> Expr<'g> {
        let table = root.base().qualify_name(self.get_names().embedding);
        let logits =
            root.head().apply_vocabulary_projection("lm_head", x, (&table, self.vocabulary), false);
        self.logit_soft_cap.map_or(logits, |cap| (logits / cap).tanh() * cap)
    }

    fn embed_tokens<'g>(
        &self,
        base: &Scope<'_, 'g>,
        tokens: Expr<'g>,
        token_types: Option<Expr<'g>>,
        positions: Expr<'g>,
    ) -> Expr<'g> {
        let (name, width, mut vocabulary) =
            (self.get_names().embedding, self.stack.width, self.vocabulary);
        let DecoderFamily::Gpt2 { .. } = self.family else {
            let x = base.apply_token_embedding(name, tokens, vocabulary, width);
            return if self.family == DecoderFamily::Gemma3 {
                x * (width as f64).sqrt()
            } else {
                x
            };
        };
        // GPT-2 trains the padding token's row, and embeds token types in the same table.
        vocabulary.pad_token = None;
        let embed = |tokens| base.apply_token_embedding(name, tokens, vocabulary, width);
        let x = embed(tokens) + base.apply_embedding("wpe", positions, [self.max_positions, width]);
        apply_dropout(token_types.map_or(x, |types| x + embed(types)), self.embedding_dropout)
    }

    /// Returns the merged heads, before the output projection.
    fn apply_attention<'g>(
        &self,
        layer: &Scope<'_, 'g>,
        index: usize,
        x: Expr<'g>,
        context: SequenceContext<'_, 'g>,
    ) -> Result<Expr<'g>> {
        let (stack, config) = (&self.stack, &self.layers[index]);
        let widths = [stack.heads, stack.kv_heads, stack.kv_heads].map(|x| x * stack.head_dim);
        let project = |name, width| self.apply_linear(layer, name, x, width, self.has_qkv_bias);
        let project_merged = |name| {
            let merged = project(name, widths.iter().sum());
            [0, 1, 2]
                .map(|part| merged.narrow(2, widths[..part].iter().sum::<usize>(), widths[part]))
        };
        let [mut q, mut k, v] = match self.family {
            DecoderFamily::Gpt2 { .. } => project_merged("attn.c_attn"),
            DecoderFamily::Phi3 => project_merged("self_attn.qkv_proj"),
            _ => [
                project("self_attn.q_proj", widths[0]),
                project("self_attn.k_proj", widths[1]),
                project("self_attn.v_proj", widths[2]),
            ],
        }
        .map(|x| stack.split_heads(x));
        if self.has_qk_norm {
            q = self.apply_norm(layer, "self_attn.q_norm", q);
            k = self.apply_norm(layer, "self_attn.k_norm", k);
        }
        if let Some(rope) = &config.rope {
            [q, k] = rope.rotate([q, k], stack.head_dim, context)?;
        }

        let options = stack.create_attention_options(layer, context.mask)?;
        let options = match (self.is_bidirectional, config.sliding_window) {
            (false, None) => options.causal(true),
            (false, Some(window)) => options.causal_window(window),
            (true, None) => options,
            (true, Some(window)) => {
                let indices = layer.g.arange(F32, x.dim(1));
                let is_near =
                    (indices.unsqueeze(1) - indices).abs().less_equal((window / 2) as f64);
                options.mask(context.mask.map_or(is_near, |x| is_near & expand_padding_mask(x)))
            }
        };
        let heads = [q, k, v].map(|x| x.transpose(1, 2));
        Ok(context.attend(index, heads, options.scale(config.attention_scale)))
    }

    fn apply_mlp<'g>(&self, layer: &Scope<'_, 'g>, x: Expr<'g>) -> Expr<'g> {
        let (activation, width) = (self.stack.activation, self.stack.mlp_width);
        let project = |name, x, width| self.apply_linear(layer, name, x, width, self.has_mlp_bias);
        let hidden = match self.family {
            DecoderFamily::Gpt2 { .. } => activation(project("mlp.c_fc", x, width)),
            DecoderFamily::Phi3 => {
                let [gate, up] = project("mlp.gate_up_proj", x, 2 * width).chunks(-1);
                activation(gate) * up
            }
            _ => {
                let up = project("mlp.up_proj", x, width);
                activation(project("mlp.gate_proj", x, width)) * up
            }
        };
        project(self.get_names().mlp_output, hidden, self.stack.width)
    }

    fn apply_experts<'g>(
        &self,
        layer: &Scope<'_, 'g>,
        config: ExpertsConfig,
        mut x: Expr<'g>,
        routings: &mut Vec<Routing<'g>>,
    ) -> Result<Expr<'g>> {
        if is_regularizer_active(layer.g, config.jitter_noise)? {
            x *= (layer.g.uniform(F32, x.shape()?) * 2.0 - 1.0) * config.jitter_noise + 1.0;
        }
        let (count, width, mlp_width) = (config.count, self.stack.width, config.mlp_width);
        let router = layer.declare_weight("mlp.gate.weight", [count, width], WeightRole::Other);
        let routing = Routing::top_k(x.matmul(router.t()), config.top_k, config.renormalizes);
        let [gate, up, down] = [
            ("mlp.experts.gate_proj", [count, mlp_width, width]),
            ("mlp.experts.up_proj", [count, mlp_width, width]),
            ("mlp.experts.down_proj", [count, width, mlp_width]),
        ]
        .map(|(name, shape)| layer.declare_weight(name, shape, WeightRole::Table).t());
        let y = routing.dispatch(x, |rows, sizes| {
            let activated = (self.stack.activation)(rows.grouped_matmul(gate, sizes));
            (activated * rows.grouped_matmul(up, sizes)).grouped_matmul(down, sizes)
        });
        routings.push(routing);
        Ok(y)
    }

    fn apply_linear<'g>(
        &self,
        layer: &Scope<'_, 'g>,
        name: &str,
        x: Expr<'g>,
        outputs: usize,
        has_bias: bool,
    ) -> Expr<'g> {
        match self.family {
            DecoderFamily::Gpt2 { is_transposed: true } => {
                layer.apply_transposed_linear(name, x, outputs)
            }
            _ => layer.apply_linear(name, x, outputs, has_bias),
        }
    }

    fn apply_norm<'g>(&self, scope: &Scope<'_, 'g>, name: &str, x: Expr<'g>) -> Expr<'g> {
        match self.family {
            DecoderFamily::Gpt2 { .. } => scope.apply_layer_norm(name, x, self.stack.eps),
            DecoderFamily::Gemma3 => scope.apply_rms_norm(name, x, self.stack.eps, Some(1.0)),
            _ => scope.apply_rms_norm(name, x, self.stack.eps, None),
        }
    }

    fn get_names(&self) -> ModuleNames {
        match self.family {
            DecoderFamily::Gpt2 { .. } => GPT2_NAMES,
            DecoderFamily::Gemma3 => {
                ModuleNames { mlp_norm: "pre_feedforward_layernorm", ..LLAMA_NAMES }
            }
            _ => LLAMA_NAMES,
        }
    }
}
