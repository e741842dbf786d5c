//! The KV cache for autoregressive decoding.

use tensor_core::DType::I64;
use tensor_core::Tensor;

use super::Spec;
use crate::error::ensure;
use crate::expr::KvCacheOperands;
use crate::ir::ValueCheck;
use crate::{Attention, Expr, Graph, Param, Params, Result, ScatterMode, shape};

/// A cache of keys and values for each attention layer of a model, as state in its [`Params`].
///
/// A step appends its tokens in place and reads only the valid prefix, so one plan covers every
/// cache length.
///
/// ```
/// use tensor_graph::prelude::*;
///
/// let mut params = Params::new();
/// let cache = KeyValueCache::new(&mut params, Spec::new("cache").dtype(F16), 1, [1, 2, 512, 16])?;
///
/// let g = Graph::new();
/// let x = g.input("x", F32, shape![1, 2, "tokens", 16]);
/// let turned = Rotary::new(16, 1e4).turn(x, cache.positions(&g, x.dim(2)).unsqueeze(1));
/// let mixed = cache.attend(0, [turned, turned, x], Attention::new());
/// let mut runner = g.program([mixed]).with(g.assignments()).compile()?.runner();
///
/// for tokens in [5, 1, 1] {
///     runner.step(&mut params, [("x", &Tensor::ones(F32, [1, 2, tokens, 16])?)])?;
/// }
/// assert_eq!(cache.lengths(&params)?, [7]);
/// # Ok::<(), tensor_graph::Error>(())
/// ```
#[derive(Clone, Debug)]
#[doc(alias = "KvCache")]
pub struct KeyValueCache {
    name: String,
    layers: Vec<[Param; 2]>,
    lengths: Param,
}

impl KeyValueCache {
    /// Adds `lengths`, and `LAYER.keys` and `LAYER.values` of shape
    /// `[batch, heads, capacity, width]` in the dtype of `spec`. A cache slot uses no memory until
    /// it is written.
    ///
    /// # Errors
    /// If the dtype is not a float, a name already exists, or allocation fails.
    pub fn new(
        params: &mut Params,
        spec: impl Into<Spec>,
        layers: usize,
        shape: [usize; 4],
    ) -> Result<Self> {
        let spec = spec.into();
        ensure!(
            spec.dtype.is_float(),
            "KV cache `{}` must have a float dtype, got {}",
            spec.name,
            spec.dtype
        );
        let mut add = |part: &str, zeros| params.insert_cache(&spec.part(part).name, zeros);
        let lengths = add("lengths", Tensor::zeros(I64, [shape[0]])?)?;
        let layer = |layer: usize| {
            let mut part =
                |part| add(&format!("{layer}.{part}"), Tensor::zeros(spec.dtype, shape)?);
            Ok([part("keys")?, part("values")?])
        };
        let layers = (0..layers).map(layer).collect::<Result<_>>()?;
        Ok(Self { name: spec.name, layers, lengths })
    }

    /// Returns the maximum number of tokens of each sequence.
    pub fn capacity(&self) -> usize {
        self.layers.first().map_or(0, |[keys, _]| keys.shape()[2])
    }

    /// Returns the positions of each sequence's next `tokens`, as i64 `[batch, tokens]`.
    #[track_caller]
    pub fn positions<'g>(&self, g: &'g Graph, tokens: impl Into<crate::Dim>) -> Expr<'g> {
        g.define(
            "positions",
            || Ok(g.parameter(&self.lengths).unsqueeze(1) + g.arange(I64, tokens)),
        )
    }

    /// Computes causal [attention](Expr::attention) over a layer's cached tokens and the new
    /// tokens. Queries, keys and values are `[batch, heads, tokens, width]`. A mask has one column
    /// for each cache slot, and then one for each new token.
    ///
    /// It records a [state update](Graph::assign) that appends the new tokens. A step applies it if
    /// the program includes [`Graph::assignments`], and fails otherwise. A step that would exceed
    /// the capacity fails, and leaves the cache unchanged.
    #[track_caller]
    pub fn attend<'g>(
        &self,
        layer: usize,
        [queries, keys, values]: [Expr<'g>; 3],
        options: Attention<'g>,
    ) -> Expr<'g> {
        let g = queries.graph;
        g.build_layer("key_value_cache", &self.name, || {
            ensure!(
                layer < self.layers.len(),
                "`layer` must be less than the layer count {}, got {layer}",
                self.layers.len()
            );
            let (cached, cache_len) =
                (self.layers[layer].each_ref().map(|x| g.parameter(x)), g.parameter(&self.lengths));
            ensure!(
                g.assigned(cached[0]).is(cached[0]),
                "layer {layer} is already used in this graph; call `attend` once per layer"
            );
            let (tokens, cache_shape) = (keys.dim(-2), cached[0].shape()?);
            for (name, new) in [("keys", keys), ("values", values)] {
                ensure!(
                    new.shape()? == cache_shape.with_dim(2, tokens),
                    "`{name}` must be {cache_shape} except on axis 2, got {}",
                    new.shape()?
                );
            }
            let new_len = cache_len + g.scalar(I64, tokens);
            let pending_len = g.assigned(cache_len);
            ensure!(
                pending_len.is(cache_len) || pending_len.is(new_len),
                "all layers must append the same number of tokens, but layer {layer} got {tokens}"
            );

            let attended = queries.build_attention(
                keys,
                values,
                Some(KvCacheOperands { keys: cached[0], values: cached[1], cache_len }),
                options,
            )?;
            // A row that overflows gets out-of-range indices that encode the row and its length.
            let capacity = g.scalar(I64, cache_shape[2]);
            let row_codes = g.arange(I64, cache_shape[0]) * (capacity + 1) + capacity;
            let is_overflow = new_len.greater(capacity).unsqueeze(1);
            let slots = is_overflow
                .select((row_codes + cache_len).unsqueeze(1), self.positions(g, tokens))
                .reshape(shape![cache_shape[0], 1, tokens, 1])
                .broadcast_to(keys.shape()?);
            // The scatters follow the attention, so that nothing reads what they overwrite.
            for (old, new) in cached.into_iter().zip([keys, values]) {
                let new = new.cast(old.dtype()?);
                let append = || old.scatter(2, slots, new, ScatterMode::Replace);
                let appended = g.group(ValueCheck::CacheCapacity.group_name(), append);
                g.record_state_update(old, appended, Some(attended));
            }
            g.record_state_update(cache_len, new_len, Some(attended));
            Ok(attended)
        })
    }

    /// Records [state updates](Graph::assign) that replace each sequence `i` by the sequence
    /// `sources[i]`, as beam search needs. They follow those of earlier calls of
    /// [`attend`](Self::attend).
    #[track_caller]
    #[doc(alias = "reorder_cache")]
    pub fn reorder(&self, sources: Expr<'_>) {
        let g = sources.graph;
        for param in self.layers.as_flattened().iter().chain([&self.lengths]) {
            let cached = g.parameter(param);
            g.assign(cached, g.assigned(cached).take(0, sources));
        }
    }

    /// Returns the number of cached tokens of each sequence.
    ///
    /// # Errors
    /// If the cache is not in `params`.
    pub fn lengths(&self, params: &Params) -> Result<Vec<usize>> {
        let lengths = params.value(self.lengths.name())?.to_vec::<i64>()?;
        Ok(lengths.into_iter().map(|len| len.max(0) as usize).collect())
    }

    /// Discards the tokens of `sequence` beyond `len`, such as padding or rejected draft tokens.
    ///
    /// # Errors
    /// If the cache is not in `params`, or `sequence` is out of range.
    pub fn truncate(&self, params: &mut Params, sequence: usize, len: usize) -> Result<()> {
        let mut lengths = self.lengths(params)?;
        ensure!(
            sequence < lengths.len(),
            "KV cache `{}`: `sequence` must be less than the batch size {}, got {sequence}",
            self.name,
            lengths.len()
        );
        lengths[sequence] = lengths[sequence].min(len);
        params.set(
            self.lengths.name(),
            Tensor::from_fn([lengths.len()], |index| lengths[index] as i64)?,
        )
    }

    /// Discards all cached tokens.
    ///
    /// # Errors
    /// If the cache is not in `params`.
    pub fn clear(&self, params: &mut Params) -> Result<()> {
        params.fill(self.lengths.name(), 0)
    }
}
