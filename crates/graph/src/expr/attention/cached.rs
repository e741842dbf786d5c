//! Decomposes KV-cache attention into masked attention.

use tensor_core::DType::I64;

use crate::error::bail;
use crate::{Expr, Result, shape};

/// Cached keys and values, `[batch, heads, capacity, head_dim]`, and each sample's valid length.
#[derive(Clone, Copy)]
pub(crate) struct KvCacheOperands<'g> {
    pub(crate) keys: Expr<'g>,
    pub(crate) values: Expr<'g>,
    pub(crate) cache_len: Expr<'g>,
}

/// Converts the operands of a `CachedAttention` to those of an equivalent masked `Attention`.
pub(crate) fn build_masked_attention<'g>(
    operands: &[Expr<'g>],
    window: usize,
) -> Result<[Expr<'g>; 4]> {
    let &[q, k, v, cached_k, cached_v, cache_len, ref bias @ ..] = operands else {
        bail!("cached attention must have at least 6 operands, got {}", operands.len())
    };
    let (g, dtype, batch) = (q.graph, q.dtype()?, q.dim(0));
    let (queries, new, capacity) = (q.dim(1), k.dim(1), cached_k.dim(1));
    let cache_len =
        cache_len.minimum(g.scalar(I64, capacity)).maximum(0).reshape(shape![batch, 1, 1, 1]);
    // New keys follow the valid slots. Empty slots get a position after every query, which masks
    // them.
    let (key_positions, total_len) = (g.arange(I64, capacity), cache_len + g.scalar(I64, new));
    let key_positions = g.concat(
        [
            key_positions.less(cache_len).select(key_positions, total_len),
            cache_len + g.arange(I64, new),
        ],
        3,
    );
    let distance =
        total_len - g.scalar(I64, queries) + g.arange(I64, queries).unsqueeze(1) - key_positions;
    let window_size = i64::try_from(window).ok().filter(|&keys| keys > 0).unwrap_or(i64::MAX);
    let mask = (distance.greater_equal(0) & distance.less(window_size))
        .select(bias.first().map_or_else(|| g.scalar(dtype, 0.0), |&bias| bias), f64::NEG_INFINITY);
    // Stale data in an empty slot must not reach a sum, even if it is NaN.
    let is_valid_slot = g.arange(I64, capacity).reshape(shape![capacity, 1, 1]).less(cache_len);
    let [k, v] = [(cached_k, k), (cached_v, v)]
        .map(|(old, new)| g.concat([is_valid_slot.select(old.cast(dtype), 0.0), new], 1));
    Ok([q, k, v, mask.broadcast_to(shape![batch, q.dim(2), queries, capacity + new])])
}
