//! The public API of scaled dot-product attention.

mod cached;
mod decompose;
mod rotary;
mod visibility;

use tensor_core::DType::{Bool, F64, U32};

pub(crate) use self::cached::{KvCacheOperands, build_masked_attention};
pub(crate) use self::decompose::DecomposedAttention;
pub use self::rotary::Rotary;
use crate::error::ensure;
use crate::ir::{AttentionConfig, AttentionOperands, BitwiseEq, Causality, Op};
use crate::{Dim, Dims, Expr, Result, shape};

/// The options of [`Expr::attention`].
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Attention<'g> {
    causal: bool,
    from_end: bool,
    window: Option<usize>,
    scale: Option<f64>,
    mask: Option<Expr<'g>>,
    soft_cap: Option<f64>,
    dropout: f64,
}

impl<'g> Attention<'g> {
    /// Creates options with no mask: every query attends to every key.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets whether query `i` attends only to keys `0..=i`.
    #[doc(alias = "is_causal")]
    pub fn causal(self, causal: bool) -> Self {
        Self { causal, ..self }
    }

    /// Sets whether a causal mask aligns the last query with the last key. Decoding needs this, as
    /// the keys of new tokens follow cached ones. It overrides [`causal`](Self::causal).
    #[doc(alias = "causal_lower_right")]
    pub fn causal_from_end(self, from_end: bool) -> Self {
        Self { from_end, ..self }
    }

    /// Limits each query to a sliding window of `keys` keys that ends at its own. It implies
    /// [`causal_from_end`](Self::causal_from_end).
    #[doc(alias = "sliding_window")]
    pub fn causal_window(self, keys: usize) -> Self {
        Self { window: Some(keys), ..self }
    }

    /// Sets the scale of the scores. The default is `1 / sqrt(head_dim)`.
    pub fn scale(self, scale: f64) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Sets a mask: floats to add to the scores, or bools that are true where a query may attend to
    /// a key. It broadcasts to `[.., heads, queries, keys]`. Floats are differentiable, so they can
    /// be a learned bias.
    #[doc(alias = "attn_mask", alias = "bias")]
    pub fn mask(self, mask: Expr<'g>) -> Self {
        Self { mask: Some(mask), ..self }
    }

    /// Replaces each scaled score `s` with `cap * tanh(s / cap)`, before the mask is added.
    #[doc(alias = "softcap", alias = "attn_logit_softcapping")]
    pub fn soft_cap(self, cap: f64) -> Self {
        Self { soft_cap: Some(cap), ..self }
    }

    /// Zeroes each attention weight with `probability`, and scales up the others to keep the mean.
    /// Like [`Dropout`](crate::nn::Dropout), it acts only in [training](crate::nn::Mode).
    ///
    /// ```
    /// use tensor_graph::prelude::*;
    ///
    /// let g = Graph::new();
    /// g.set_mode(Mode::Train);
    /// let x = g.input("x", F32, shape!["batch", 8, "tokens", 64]);
    /// let y = x.attention(x, x, Attention::new().causal(true).dropout(0.1).soft_cap(50.0));
    /// assert_eq!(y.shape()?, x.shape()?);
    /// # Ok::<(), tensor_graph::Error>(())
    /// ```
    #[doc(alias = "dropout_p")]
    pub fn dropout(self, probability: f64) -> Self {
        Self { dropout: probability, ..self }
    }
}

impl<'g> Expr<'g> {
    /// Computes scaled dot-product attention with `self` as the queries. All three operands are
    /// `[.., heads, tokens, head_dim]`, and leading axes broadcast. `keys` and `values` may have
    /// fewer heads, each shared by consecutive query heads (grouped-query attention). A fully
    /// masked query gives zeros. A key that is masked by an option, `false` or minus infinity has
    /// no effect on the result, even if it is NaN.
    #[track_caller]
    #[doc(alias = "scaled_dot_product_attention", alias = "sdpa", alias = "dot_product_attention")]
    pub fn attention(self, keys: Self, values: Self, options: Attention<'g>) -> Self {
        self.graph.define("attention", || self.build_attention(keys, values, None, options))
    }

    /// Builds attention. With a `cache`, the mask has a column per cache slot, then one per new
    /// key.
    pub(crate) fn build_attention(
        self,
        keys: Self,
        values: Self,
        cache: Option<KvCacheOperands<'g>>,
        options: Attention<'g>,
    ) -> Result<Self> {
        let (g, dtype, heads) = (
            self.graph,
            self.require_float_dtype()?,
            HeadLayout::from_operands(self, keys, values)?,
        );
        ensure!(options.window != Some(0), "`causal_window` must be at least 1, got 0");
        let dropout = options.dropout;
        ensure!(
            (0.0..=1.0).contains(&dropout),
            "`dropout` must be a probability in [0, 1], got {dropout}"
        );
        let dropout = (dropout > 0.0 && g.is_training()?).then_some(BitwiseEq(dropout));
        let width = self.dim(-1);
        let scale = options.scale.or(width.fixed().map(|width| (width.max(1) as f64).powf(-0.5)));
        let scaled = |q: Self| Ok(q * g.scalar(q.dtype()?, width).rsqrt());
        let queries = if scale.is_some() { self } else { self.with_f32_upcast(scaled)? };
        let (q, scale) =
            (heads.to_time_major(queries, heads.query_heads), BitwiseEq(scale.unwrap_or(1.0)));
        let [k, v] = [keys, values].map(|x| heads.to_time_major(x, heads.kv_heads));
        let mask = |keys: Dim| {
            let to_additive = |mask: Self| match mask.dtype() {
                Ok(Bool) => mask.select(g.scalar(dtype, 0.0), f64::NEG_INFINITY),
                _ => mask,
            };
            options.mask.map(|mask| {
                heads.broadcast_to_rank4(to_additive(mask), [heads.query_heads, self.dim(-2), keys])
            })
        };

        let (window, soft_cap) = (options.window.unwrap_or(0), options.soft_cap.map(BitwiseEq));
        let mut config = AttentionConfig { soft_cap, dropout, ..AttentionConfig::new(scale.0) };
        let add_attention = |config, [queries, keys, values]: [Self; 3], bias| {
            let seeds = dropout.map(|_| {
                let rows = shape![q.dim(0), q.dim(2), q.dim(1)];
                (g.uniform(F64, rows) * (f64::from(u32::MAX) + 1.0)).cast(U32)
            });
            let operands = AttentionOperands { queries, keys, values, bias, seeds };
            Result::<_>::Ok(g.add_results(Op::Attention(config), &Vec::from_iter(operands))?[0])
        };
        let output = if let Some(KvCacheOperands { keys, values, cache_len }) = cache {
            let cache = [keys.transpose(1, 2), values.transpose(1, 2), cache_len];
            let mask = mask(cache[0].dim(1) + k.dim(1));
            let operands: Vec<_> = [q, k, v].into_iter().chain(cache).chain(mask).collect();
            if dropout.is_some() {
                let [q, k, v, mask] = build_masked_attention(&operands, window)?;
                add_attention(config, [q, k, v], Some(mask))?
            } else {
                g.add_op(Op::CachedAttention { window, scale, soft_cap }, &operands, None)?
            }
        } else {
            config.window = window;
            if window > 0 || options.from_end && q.dim(1) != k.dim(1) {
                config.causality = Causality::FromEnd;
            } else if options.causal || options.from_end {
                config.causality = Causality::FromStart;
            }
            add_attention(config, [q, k, v], mask(k.dim(1)))?
        };
        Ok(output
            .transpose(1, 2)
            .reshape(Dims::from([self.dim(-2), values.dim(-1)]).splice(0..0, &heads.leading_dims)))
    }
}

/// The batch axes and head counts of an attention op.
struct HeadLayout {
    /// The leading dimensions of the result. The last is the head count.
    leading_dims: Dims,
    query_heads: Dim,
    /// The head count of the keys and values.
    kv_heads: Dim,
}

impl HeadLayout {
    fn from_operands(queries: Expr<'_>, keys: Expr<'_>, values: Expr<'_>) -> Result<Self> {
        let (q, k, v) = (queries.shape()?, keys.shape()?, values.shape()?);
        let is_valid = [&q, &k, &v].iter().all(|shape| shape.len() >= 2)
            && queries.dim(-1) == keys.dim(-1)
            && keys.dim(-2) == values.dim(-2);
        ensure!(
            is_valid,
            "queries {q}, keys {k} and values {v} must have shapes [.., Tq, D], [.., Tk, D] \
             and [.., Tk, Dv]"
        );
        let leading = |shape: &Dims| Dims::from(&shape[..shape.len() - 2]);
        let heads = |leading_dims: &Dims| leading_dims.last().copied().unwrap_or(Dim::ONE);
        let (query_dims, mut kv_dims) = (leading(&q), leading(&k).broadcast(&leading(&v))?);
        let (query_heads, kv_heads) = (heads(&query_dims), heads(&kv_dims));
        if let Some(last) =
            kv_dims.len().checked_sub(1).filter(|_| query_heads.is_multiple_of(kv_heads))
        {
            kv_dims = kv_dims.with_dim(last, query_heads);
        }
        let leading_dims = query_dims.broadcast(&kv_dims)?;
        Ok(Self { query_heads: heads(&leading_dims), kv_heads, leading_dims })
    }

    /// Broadcasts the last three axes of `x` to `last`, and merges the others into one batch axis.
    fn broadcast_to_rank4<'g>(&self, x: Expr<'g>, last: [Dim; 3]) -> Expr<'g> {
        let batch = Dims::from(&self.leading_dims[..self.leading_dims.len().saturating_sub(1)]);
        let full = x.broadcast_to(Dims::from(last).splice(0..0, &batch));
        full.reshape(Dims::from(last).splice(0..0, &[batch.count()]))
    }

    /// Converts `x` to `[batch, time, heads, head_dim]`, the layout of the primitives.
    fn to_time_major<'g>(&self, x: Expr<'g>, heads: Dim) -> Expr<'g> {
        self.broadcast_to_rank4(x, [heads, x.dim(-2), x.dim(-1)]).transpose(1, 2)
    }
}
