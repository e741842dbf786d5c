//! The attention sublayer that all transformers share.

use tensor_core::DType::I64;

use super::DecodeCache;
use super::config::StackConfig;
use super::scope::{Scope, is_regularizer_active};
use crate::{Attention, Expr, Result, shape};

/// What the layers of a stack know about their sequences, besides the hidden states.
#[derive(Clone, Copy)]
pub(super) struct SequenceContext<'a, 'g> {
    /// i64 `[batch, time]`, or `[1, time]`.
    pub(super) positions: Expr<'g>,
    /// The padding mask, as bools `[batch, time]`.
    pub(super) mask: Option<Expr<'g>>,
    pub(super) cache: Option<&'a dyn DecodeCache<'g>>,
    /// The keys and values of each layer's cross-attention, if the stack has it.
    pub(super) cross_attention: &'a [[Expr<'g>; 2]],
    pub(super) encoder_mask: Option<Expr<'g>>,
}

impl<'g> SequenceContext<'_, 'g> {
    /// Creates the context of the complete sequences `x [batch, time, ..]`.
    pub(super) fn new(x: Expr<'g>, mask: Option<Expr<'g>>) -> Self {
        let positions = x.graph.arange(I64, x.dim(1)).unsqueeze(0);
        Self { positions, mask, cache: None, cross_attention: &[], encoder_mask: None }
    }

    /// After the last layer's self-attention, drops the tokens that need no logits.
    pub(super) fn select_outputs(
        &self,
        stack: &StackConfig,
        layer: usize,
        x: Expr<'g>,
    ) -> Expr<'g> {
        let cache = self.cache.filter(|_| layer + 1 == stack.layer_count);
        cache.map_or(x, |cache| cache.select_outputs(x))
    }

    /// Computes self-attention on `[batch, heads, time, head_dim]`, through the cache if there is
    /// one, and merges the heads.
    pub(super) fn attend(
        &self,
        layer: usize,
        qkv @ [q, k, v]: [Expr<'g>; 3],
        options: Attention<'g>,
    ) -> Expr<'g> {
        merge_heads(match self.cache {
            Some(cache) => cache.attend(layer, qkv, options),
            None => q.attention(k, v, options),
        })
    }
}

impl StackConfig {
    /// Returns the attention options for the keys' padding `mask`, `[batch, keys]`.
    pub(super) fn create_attention_options<'g>(
        &self,
        scope: &Scope<'_, 'g>,
        mask: Option<Expr<'g>>,
    ) -> Result<Attention<'g>> {
        let mut options =
            mask.map(expand_padding_mask).into_iter().fold(Attention::new(), Attention::mask);
        if is_regularizer_active(scope.g, self.attention_dropout)? {
            options = options.dropout(self.attention_dropout);
        }
        Ok(options)
    }

    /// Reshapes `[batch, time, heads * head_dim]` to `[batch, time, heads, head_dim]`.
    pub(super) fn split_heads<'g>(&self, x: Expr<'g>) -> Expr<'g> {
        x.reshape(shape![x.dim(0), x.dim(1), x.dim(2) / self.head_dim, self.head_dim])
    }

    /// Applies the linear layer `name`, and returns `[batch, heads, time, head_dim]`.
    pub(super) fn project_to_heads<'g>(
        &self,
        scope: &Scope<'_, 'g>,
        name: &str,
        x: Expr<'g>,
        has_bias: bool,
    ) -> Expr<'g> {
        let projected = scope.apply_linear(name, x, self.heads * self.head_dim, has_bias);
        self.split_heads(projected).transpose(1, 2)
    }

    /// Applies two linear layers with biases, and the activation between them.
    pub(super) fn apply_mlp<'g>(
        &self,
        scope: &Scope<'_, 'g>,
        [up, down]: [&str; 2],
        x: Expr<'g>,
    ) -> Expr<'g> {
        let hidden = (self.activation)(scope.apply_linear(up, x, self.mlp_width, true));
        scope.apply_linear(down, hidden, self.width, true)
    }
}

/// Reshapes `[batch, keys]` to broadcast over the heads and queries.
pub(super) fn expand_padding_mask(mask: Expr<'_>) -> Expr<'_> {
    mask.unsqueeze(1).unsqueeze(1)
}

/// Converts `[batch, heads, time, head_dim]` to `[batch, time, heads * head_dim]`.
pub(super) fn merge_heads(x: Expr<'_>) -> Expr<'_> {
    x.transpose(1, 2).flatten(2)
}
