//! Text encoders: BERT, RoBERTa, XLM-R and DistilBERT.

use tensor_core::DType::I64;

use super::config::{BertConfig, BertFamily, HeadConfig, WeightRole};
use super::scope::{Scope, apply_dropout, stop_gradient_of_padding};
use super::transformer::SequenceContext;
use super::{Head, Inputs, Outputs};
use crate::{Expr, Result};

/// The module names of a layer.
struct ModuleNames {
    layers: &'static str,
    qkv: [&'static str; 3],
    attention_output: &'static str,
    attention_norm: &'static str,
    mlp: [&'static str; 2],
    mlp_norm: &'static str,
}

const BERT_NAMES: ModuleNames = ModuleNames {
    layers: "encoder.layer",
    qkv: ["attention.self.query", "attention.self.key", "attention.self.value"],
    attention_output: "attention.output.dense",
    attention_norm: "attention.output.LayerNorm",
    mlp: ["intermediate.dense", "output.dense"],
    mlp_norm: "output.LayerNorm",
};

const DISTILBERT_NAMES: ModuleNames = ModuleNames {
    layers: "transformer.layer",
    qkv: ["attention.q_lin", "attention.k_lin", "attention.v_lin"],
    attention_output: "attention.out_lin",
    attention_norm: "sa_layer_norm",
    mlp: ["ffn.lin1", "ffn.lin2"],
    mlp_norm: "output_layer_norm",
};

const TOKEN_EMBEDDING: &str = "embeddings.word_embeddings";

impl BertConfig {
    pub(super) fn compute_context_length(&self) -> usize {
        let reserved_count = self.get_padding_position().map_or(0, |position| position + 1);
        self.max_positions.saturating_sub(reserved_count as usize)
    }

    /// Returns the position of padding tokens in RoBERTa, whose other positions start after it.
    fn get_padding_position(&self) -> Option<i64> {
        self.vocabulary.pad_token.filter(|_| self.family == BertFamily::Roberta)
    }

    pub(super) fn forward<'g>(
        &self,
        root: &Scope<'_, 'g>,
        tokens: Expr<'g>,
        inputs: Inputs<'g>,
        head: &HeadConfig,
    ) -> Result<Outputs<'g>> {
        let (base, width) = (root.base(), self.stack.width);
        let [x, first] = self.encode(&base, tokens, inputs)?;
        let pool = || base.head().apply_linear("pooler.dense", first, width, true).tanh();
        let mut pooler_output = None;
        let logits = match (head.kind, self.family) {
            (Head::None, _) => {
                pooler_output = self.has_pooler.then(pool);
                None
            }
            (Head::LanguageModel, _) => Some(self.predict_tokens(root, x)),
            (Head::SequenceClassification, BertFamily::Bert) => {
                Some(head.apply_classifier(root, "classifier", *pooler_output.insert(pool())))
            }
            (Head::SequenceClassification, BertFamily::Roberta) => {
                let first = apply_dropout(first, head.dropout);
                let hidden = root.head().apply_linear("classifier.dense", first, width, true);
                Some(head.apply_classifier(root, "classifier.out_proj", hidden.tanh()))
            }
            (Head::SequenceClassification, BertFamily::DistilBert) => {
                let hidden = root.head().apply_linear("pre_classifier", first, width, true);
                Some(head.apply_classifier(root, "classifier", hidden.relu()))
            }
            (Head::TokenClassification, _) => Some(head.apply_classifier(root, "classifier", x)),
            (Head::QuestionAnswering, _) => Some(head.apply_classifier(root, "qa_outputs", x)),
            (Head::ImageClassification, _) => {
                return Err(head.create_unsupported_error("a text encoder"));
            }
        };
        Ok(Outputs { pooler_output, ..Outputs::new(x, logits) })
    }

    /// Returns the last hidden state, and that of the first token. A program that needs only the
    /// latter, as a classifier does, skips most of the last layer.
    fn encode<'g>(
        &self,
        base: &Scope<'_, 'g>,
        tokens: Expr<'g>,
        inputs: Inputs<'g>,
    ) -> Result<[Expr<'g>; 2]> {
        let (stack, context) = (&self.stack, SequenceContext::new(tokens, inputs.attention_mask));
        let (names, attention_output_dropout) = match self.family {
            BertFamily::DistilBert => (DISTILBERT_NAMES, 0.0),
            _ => (BERT_NAMES, stack.dropout),
        };
        let options = stack.create_attention_options(base, context.mask)?.causal(self.is_causal);
        // Transforms the tokens `x`, which attend to `keys`.
        let apply_layer = |base: &Scope<'_, 'g>, index, mut x: Expr<'g>, keys| {
            let layer = base.element(names.layers, index);
            let qkv = [(0, x), (1, keys), (2, keys)]
                .map(|(part, x)| stack.project_to_heads(&layer, names.qkv[part], x, true));
            let attended = context.attend(index, qkv, options);
            let y = layer.apply_linear(names.attention_output, attended, stack.width, true);
            x += apply_dropout(y, attention_output_dropout);
            x = layer.apply_layer_norm(names.attention_norm, x, stack.eps);
            x += apply_dropout(stack.apply_mlp(&layer, names.mlp, x), stack.dropout);
            layer.apply_layer_norm(names.mlp_norm, x, stack.eps)
        };
        let embedded = self.embed_tokens(base, tokens, inputs, context.positions);
        let last = stack.layer_count - 1;
        let x = (0..last).fold(embedded, |x, index| apply_layer(base, index, x, x));
        let (all, first) = (apply_layer(base, last, x, x), x.narrow(1, 0, 1));
        let first = if self.is_causal { all } else { apply_layer(&base.reused(), last, first, x) };
        Ok([all, first.index(1, 0)])
    }

    fn embed_tokens<'g>(
        &self,
        base: &Scope<'_, 'g>,
        tokens: Expr<'g>,
        inputs: Inputs<'g>,
        indices: Expr<'g>,
    ) -> Expr<'g> {
        let (scope, width) = (base.child("embeddings"), self.stack.width);
        let mut x = base.apply_token_embedding(TOKEN_EMBEDDING, tokens, self.vocabulary, width);
        if self.family != BertFamily::DistilBert {
            let (name, shape) = ("token_type_embeddings", [self.token_type_count, width]);
            x += match inputs.token_type_ids {
                Some(types) => scope.apply_embedding(name, types, shape),
                None => {
                    scope.child(name).declare_weight("weight", shape, WeightRole::Other).index(0, 0)
                }
            };
        }
        let padding_position = self.get_padding_position();
        let positions = inputs.position_ids.unwrap_or_else(|| {
            padding_position.map_or(indices, |padding| {
                let is_text = tokens.not_equal(padding).cast(I64);
                is_text.cumsum(1) * is_text + padding
            })
        });
        let rows =
            scope.apply_embedding("position_embeddings", positions, [self.max_positions, width]);
        x += stop_gradient_of_padding(rows, positions, padding_position);
        apply_dropout(scope.apply_layer_norm("LayerNorm", x, self.stack.eps), self.stack.dropout)
    }

    fn predict_tokens<'g>(&self, root: &Scope<'_, 'g>, x: Expr<'g>) -> Expr<'g> {
        let (module, [dense, norm, projection]) = match self.family {
            BertFamily::Bert => {
                ("cls.predictions", ["transform.dense", "transform.LayerNorm", "decoder"])
            }
            BertFamily::Roberta => ("lm_head", ["dense", "layer_norm", "decoder"]),
            BertFamily::DistilBert => {
                ("", ["vocab_transform", "vocab_layer_norm", "vocab_projector"])
            }
        };
        let (scope, table) = (root.head().child(module), root.base().qualify_name(TOKEN_EMBEDDING));
        let x = scope.apply_linear(dense, x, self.stack.width, true);
        let x =
            if self.family == BertFamily::Roberta { x.gelu() } else { (self.stack.activation)(x) };
        let x = scope.apply_layer_norm(norm, x, self.stack.eps);
        scope.apply_vocabulary_projection(projection, x, (&table, self.vocabulary), true)
    }
}
