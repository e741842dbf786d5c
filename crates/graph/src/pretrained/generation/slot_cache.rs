//! A KV cache whose slots are written, read and copied independently.

use tensor_core::DType::I64;
use tensor_core::{DType, Tensor};

use crate::expr::KvCacheOperands;
use crate::pretrained::{CacheLayout, DecodeCache};
use crate::{Attention, Dim, Expr, Graph, Param, ParamKind, Params, Result, ScatterMode, shape};

/// Slots are copied in blocks of this many tokens, so that one plan serves every length.
pub(super) const BLOCK_LEN: usize = 64;

/// Each layer's keys and values, as state parameters. They are `[slots, heads, capacity, head_dim]`
/// with the first three axes merged, so that one scatter writes any tokens in place.
#[derive(Debug)]
pub(super) struct SlotCache {
    name: &'static str,
    layout: CacheLayout,
    dtype: DType,
    layers: Vec<[Param; 2]>,
    pub(super) slot_count: usize,
    /// The tokens per slot: a multiple of [`BLOCK_LEN`].
    pub(super) capacity: usize,
}

impl SlotCache {
    pub(super) fn new(name: &'static str, layout: CacheLayout, dtype: DType) -> Self {
        Self { name, layout, dtype, layers: Vec::new(), slot_count: 0, capacity: 0 }
    }

    /// Reallocates with at least this size, and keeps the first `lengths[slot]` tokens of each
    /// slot. Returns whether it did, which invalidates programs. On error, nothing changes.
    pub(super) fn reserve(
        &mut self,
        params: &mut Params,
        [slot_count, capacity]: [usize; 2],
        lengths: &[usize],
    ) -> Result<bool> {
        if slot_count <= self.slot_count && capacity <= self.capacity {
            return Ok(false);
        }
        let slot_count = slot_count.max(self.slot_count);
        let capacity = capacity.next_multiple_of(BLOCK_LEN).max(self.capacity);
        let CacheLayout { layer_count, kv_heads, head_dim, .. } = self.layout;
        let mut resized = params.clone();
        resized.retain(|param, _| !param.name().starts_with(self.name));
        let mut resize = |layer: usize, part: usize| {
            let name = format!("{}.{layer}.{}", self.name, ["keys", "values"][part]);
            let mut new = Tensor::zeros(self.dtype, [slot_count, kv_heads, capacity, head_dim])?;
            for (slot, &len) in lengths.iter().enumerate().filter(|(_, len)| **len > 0) {
                let old_shape = [self.slot_count, kv_heads, self.capacity, head_dim];
                let old = params.value(&name)?.reshape(old_shape)?.index(0, slot)?;
                new.view_mut()?
                    .index(0, slot)?
                    .narrow(1, 0, len)?
                    .assign(&old.narrow(1, 0, len)?)?;
            }
            let rows = new.reshape([slot_count * kv_heads * capacity, head_dim])?;
            resized.insert(&name, rows, ParamKind::State)
        };
        let layers = (0..layer_count).map(|layer| Ok([resize(layer, 0)?, resize(layer, 1)?]));
        self.layers = layers.collect::<Result<_>>()?;
        (*params, self.slot_count, self.capacity) = (resized, slot_count, capacity);
        Ok(true)
    }

    /// Returns a view of each layer's keys and values in `count` slots from `first_slot`.
    pub(super) fn view_slots<'g>(
        &self,
        g: &'g Graph,
        first_slot: usize,
        count: Dim,
    ) -> Vec<[Expr<'g>; 2]> {
        let shape = [self.slot_count, self.layout.kv_heads, self.capacity, self.layout.head_dim];
        let view = |param| g.parameter(param).reshape(shape).narrow(0, first_slot, count);
        self.layers.iter().map(|layer| layer.each_ref().map(view)).collect()
    }

    /// Returns the row indices of `token_count` tokens from `starts` in `slots`, both `[batch]`.
    pub(super) fn locate_tokens<'g>(
        &self,
        slots: Expr<'g>,
        starts: Expr<'g>,
        token_count: Dim,
    ) -> Expr<'g> {
        let (g, heads) = (slots.graph(), Dim::from(self.layout.kv_heads));
        let head_rows =
            (slots.unsqueeze(1) * heads + g.arange(I64, heads)) * Dim::from(self.capacity);
        ((head_rows + starts.unsqueeze(1)).unsqueeze(2) + g.arange(I64, token_count)).flatten(0)
    }

    /// Records the update that writes a layer's new keys and values to `rows`.
    pub(super) fn write_rows<'g>(&self, layer: usize, rows: Expr<'g>, new: [Expr<'g>; 2]) {
        let (g, shape) = (rows.graph(), shape![rows.dim(0), self.layout.head_dim]);
        let indices = rows.unsqueeze(1).broadcast_to(&shape);
        for (param, new) in self.layers[layer].iter().zip(new) {
            let (old, new) = (g.parameter(param), new.cast(self.dtype).reshape(&shape));
            g.assign(old, old.scatter(0, indices, new, ScatterMode::Replace));
        }
    }

    /// Records the updates that copy the block at `start` between two slots. All three are `[1]`.
    pub(super) fn copy_block<'g>(&self, [source, destination, start]: [Expr<'g>; 3]) {
        let [from, to] =
            [source, destination].map(|slot| self.locate_tokens(slot, start, BLOCK_LEN.into()));
        for (layer, params) in self.layers.iter().enumerate() {
            let block = params.each_ref().map(|param| start.graph().parameter(param).take(0, from));
            self.write_rows(layer, to, block);
        }
    }
}

/// Consecutive slots of a [`SlotCache`], which one step attends to and appends to.
pub(super) struct SlotBatch<'a, 'g> {
    cache: &'a SlotCache,
    views: Vec<[Expr<'g>; 2]>,
    lengths: Expr<'g>,
    sequence_lengths: Expr<'g>,
    new_rows: Expr<'g>,
}

impl<'a, 'g> SlotBatch<'a, 'g> {
    /// `lengths` has the cached token count of each slot from `first_slot`. `sequence_lengths`
    /// also counts the new tokens and the rest of the prompt.
    pub(super) fn new(
        cache: &'a SlotCache,
        first_slot: usize,
        [lengths, sequence_lengths]: [Expr<'g>; 2],
        token_count: Dim,
    ) -> Self {
        let (g, batch) = (lengths.graph(), lengths.dim(0));
        let slots = g.arange(I64, batch) + Dim::from(first_slot);
        let new_rows = cache.locate_tokens(slots, lengths, token_count);
        Self {
            cache,
            views: cache.view_slots(g, first_slot, batch),
            lengths,
            sequence_lengths,
            new_rows,
        }
    }
}

impl<'g> DecodeCache<'g> for SlotBatch<'_, 'g> {
    fn attend(&self, layer: usize, [q, k, v]: [Expr<'g>; 3], options: Attention<'g>) -> Expr<'g> {
        let [keys, values] = self.views[layer];
        let cached = KvCacheOperands { keys, values, cache_len: self.lengths };
        let attended =
            q.graph().define("attend", || q.build_attention(k, v, Some(cached), options));
        // The scatters follow the attention, so that nothing reads what they overwrite.
        self.cache.write_rows(layer, self.new_rows, [k, v]);
        attended
    }

    fn sequence_lengths(&self, _positions: Expr<'g>) -> Expr<'g> {
        self.sequence_lengths.unsqueeze(1)
    }

    fn key_positions(&self, positions: Expr<'g>) -> Expr<'g> {
        let (g, capacity) = (positions.graph(), self.cache.capacity);
        let cached = g.arange(I64, capacity).broadcast_to(shape![positions.dim(0), capacity]);
        g.concat([cached, positions], 1)
    }
}
