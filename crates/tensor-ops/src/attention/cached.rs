//! Causal attention over new keys and a KV cache, of which only the valid prefix is read.

use std::ops::Range;

use bytemuck::Pod;
use tensor_core::{DType, Layout, bf16, f16};

use super::head::{CausalMask, Head, scratch_len};
use super::{AttentionOptions, HEAD_MAJOR_AXES, QUERY_BLOCK_ROWS, decode};
use crate::prepared::{Kernel, Operands, Signature, contains_non_finite};
use crate::simd::{IsaToken, StorageFloat, Vector, upcast_slice};
use crate::strided_view::{AxisSplit, Matrix, StridedView, StridedViewMut};
use crate::threads::{choose_thread_count, split_off_scratch, with_scratch_slice};

/// Up to this many queries, keys and values are read directly, without packing.
const MAX_DECODE_QUERIES: usize = 16;

/// Attention over `[batch, time, head, width]` tensors whose last axis is contiguous. Adjacent
/// query heads may share a KV head, and the last query is aligned with the last key.
///
/// Operands: queries, keys and values; the cached keys and values, which may be f16 or bf16; the
/// `i64` cache length of each batch element; an optional additive mask `[batch, head, query, key]`,
/// with a column for each cache slot and then for each new key; and the output.
#[derive(Clone, Debug)]
pub struct CachedAttention {
    signature: Signature,
    options: AttentionOptions,
    has_mask: bool,
}

/// The keys or the values of one head.
#[derive(Clone, Copy)]
pub(super) struct KvSequence<'a, T, U> {
    pub(super) cached: Matrix<'a, T>,
    pub(super) new: Matrix<'a, U>,
}

impl<T, U> KvSequence<'_, T, U> {
    pub(super) fn len(&self) -> usize {
        self.cached.shape()[0] + self.new.shape()[0]
    }

    pub(super) fn slice_tokens(self, range: Range<usize>) -> Self {
        let cache_len = self.cached.shape()[0];
        let cached =
            self.cached.slice_axis(0, range.start.min(cache_len)..range.end.min(cache_len));
        Self {
            cached,
            new: self.new.slice_axis(
                0,
                range.start.saturating_sub(cache_len)..range.end.saturating_sub(cache_len),
            ),
        }
    }
}

/// The inputs of one task: some queries of the heads that share a KV head.
struct Task<'a, T, U> {
    /// `[head, query, width]`.
    q: StridedView<'a, U, 3>,
    /// The keys and the values that those queries can attend to.
    sequences: [KvSequence<'a, T, U>; 2],
    causal_mask: CausalMask,
    is_decode: bool,
}

impl CachedAttention {
    /// Prepares the kernel. The diagonal and the dropout of `options` are ignored.
    pub fn new(
        [dtype, cache_dtype]: [DType; 2],
        options: AttentionOptions,
        layouts: &[&Layout],
    ) -> Self {
        let signature = Signature::new(dtype, layouts, 1)
            .with_input_dtype(3, cache_dtype)
            .with_input_dtype(4, cache_dtype);
        let has_mask = layouts.len() == 8;
        Self { signature: signature.with_input_dtype(5, DType::I64), options, has_mask }
    }

    fn compute_with_cache_dtype<V: Vector, T: StorageFloat>(
        &self,
        isa: IsaToken<V>,
        operands: Operands<'_, V::Elem>,
    ) {
        let [q, k, v] =
            [0, 1, 2].map(|index| operands.input(index).first_item().permuted(HEAD_MAJOR_AXES));
        let [cached_k, cached_v] = [3, 4]
            .map(|index| operands.view_input_as::<T>(index).first_item().permuted(HEAD_MAJOR_AXES));
        let mask: Option<StridedView<'_, _, 4>> =
            self.has_mask.then(|| operands.input(6).first_item());
        let (cache_lens, [mut out]) =
            (operands.view_input_as::<i64>(5).first_item::<1>(), operands.into_outputs());
        let (&[batch, heads, queries, width], &[_, kv_heads, new, _]) = (q.shape(), k.shape());
        if batch * heads * queries * v.shape()[3] == 0 {
            return;
        }
        let cache_len = |batch_index: usize| {
            cache_lens.get([batch_index]).clamp(0, cached_k.shape()[2] as i64) as usize
        };
        let keys: usize = (0..batch).map(|batch_index| cache_len(batch_index) + new).sum();
        let thread_count = choose_thread_count(
            (heads * queries).saturating_mul(keys * (width + v.shape()[3])),
            1 << 16,
        );

        // Query heads that share a KV head form one task, unless that leaves threads idle.
        let parts = if queries <= MAX_DECODE_QUERIES && thread_count <= batch * kv_heads {
            kv_heads
        } else {
            heads
        };
        let splits = [
            AxisSplit::new(parts),
            AxisSplit::new(queries.div_ceil(QUERY_BLOCK_ROWS)).with_alignment(QUERY_BLOCK_ROWS),
            AxisSplit::NONE,
        ];
        out.first_item()
            .permuted(HEAD_MAJOR_AXES)
            .as_batched_mut()
            .partition(splits)
            .parallel_for_each(thread_count, 16 * thread_count, |part| {
                let (batch_index, [task_heads, task_queries, _]) = (part.batch_index, part.ranges);
                let (kv_head, cache_len) =
                    (task_heads.start / (heads / kv_heads), cache_len(batch_index));
                let [keys, values] =
                    [(cached_k, k), (cached_v, v)].map(|(cached, new)| KvSequence {
                        cached: cached
                            .index_axis(0, batch_index)
                            .index_axis(0, kv_head)
                            .slice_axis(0, 0..cache_len),
                        new: new.index_axis(0, batch_index).index_axis(0, kv_head),
                    });
                let diagonal =
                    Some((cache_len + new + task_queries.start) as isize - queries as isize);
                let causal_mask = CausalMask::new(&AttentionOptions { diagonal, ..self.options });
                let visible = causal_mask.visible_keys(0, keys.len()).start
                    ..causal_mask.visible_keys(task_queries.len() - 1, keys.len()).end;
                let causal_mask = causal_mask.with_key_offset(visible.start);
                let [keys, values] =
                    [keys, values].map(|sequence| sequence.slice_tokens(visible.clone()));
                let q = q
                    .index_axis(0, batch_index)
                    .slice_axis(0, task_heads.clone())
                    .slice_axis(1, task_queries.clone());
                let is_decode = queries <= MAX_DECODE_QUERIES;
                let task = Task { q, sequences: [keys, values], causal_mask, is_decode };
                let Some(mask) = mask else { return self.compute_task(isa, task, None, part.view) };

                let mask = mask
                    .index_axis(0, batch_index)
                    .slice_axis(0, task_heads)
                    .slice_axis(1, task_queries);
                let first_new = cached_k.shape()[2] + visible.start.saturating_sub(cache_len);
                let columns = [
                    (visible.start.min(cache_len), keys.cached.shape()[0]),
                    (first_new, keys.new.shape()[0]),
                ];
                with_concatenated_mask_columns(mask, columns, |mask| {
                    self.compute_task(isa, task, Some(mask), part.view)
                });
            });
    }

    /// `mask` is `[head, query, key]`, with one column for each key of `task`.
    fn compute_task<V: Vector, T: StorageFloat>(
        &self,
        isa: IsaToken<V>,
        Task { q, sequences, causal_mask, is_decode }: Task<'_, T, V::Elem>,
        mask: Option<StridedView<'_, V::Elem, 3>>,
        mut out: StridedViewMut<'_, V::Elem, 3>,
    ) {
        if is_decode {
            let out = out.reborrow();
            decode::compute_decode_attention(
                isa,
                q,
                sequences,
                causal_mask,
                mask,
                &self.options,
                out,
            );
        }
        for head in 0..q.shape()[0] {
            let out = out.reborrow().index_axis(0, head);
            // Only the tiled kernel can exclude a masked key or value that is not finite.
            if !is_decode || mask.is_some() && contains_non_finite(isa, out.as_view()) {
                let (q, mask) = (q.index_axis(0, head), mask.map(|mask| mask.index_axis(0, head)));
                self.compute_tiled_attention(isa, q, sequences, causal_mask, mask, out);
            }
        }
    }

    fn compute_tiled_attention<V: Vector, T: StorageFloat>(
        &self,
        isa: IsaToken<V>,
        q: Matrix<'_, V::Elem>,
        sequences: [KvSequence<'_, T, V::Elem>; 2],
        causal_mask: CausalMask,
        mask: Option<Matrix<'_, V::Elem>>,
        out: StridedViewMut<'_, V::Elem, 2>,
    ) {
        let keys = sequences[0].len();
        let pitch = q.shape()[1].max(out.shape()[1]).next_multiple_of(V::LANES);
        with_scratch_slice(2 * keys * pitch + scratch_len::<V>(keys, pitch), |mut scratch| {
            let [k, v] = sequences.map(|KvSequence { cached, new }| {
                let joined = split_off_scratch(&mut scratch, keys * pitch);
                let (first, second) = joined.split_at_mut(cached.shape()[0] * pitch);
                upcast_rows(isa, cached, first, pitch);
                upcast_rows(isa, new, second, pitch);
                StridedView::from(&*joined)
                    .unflatten(0, [keys, pitch])
                    .slice_axis(1, 0..new.shape()[1])
            });
            let head = Head {
                isa,
                q,
                k,
                v,
                mask,
                causal_mask,
                options: self.options,
                seeds: None,
                first_key: 0,
                skips_masked_pairs: false,
                uses_bf16: false,
            };
            head.forward(0, out, None, scratch);
        });
    }
}

/// Calls `body` with a copy of two column ranges of `mask`, each given as its start and length.
fn with_concatenated_mask_columns<T: Pod>(
    mask: StridedView<'_, T, 3>,
    [(first_start, first_len), (second_start, second_len)]: [(usize, usize); 2],
    body: impl FnOnce(StridedView<'_, T, 3>),
) {
    let (&[heads, queries, _], len) = (mask.shape(), first_len + second_len);
    let pitch = len.max(1);
    with_scratch_slice(heads * queries * pitch, |joined: &mut [T]| {
        for (row, to) in joined.chunks_exact_mut(pitch).enumerate() {
            let from = mask.index_axis(0, row / queries).row(row % queries);
            to[..first_len].copy_from_slice(&from[first_start..][..first_len]);
            to[first_len..len].copy_from_slice(&from[second_start..][..second_len]);
        }
        let rows = StridedView::from(&*joined).unflatten(0, [heads * queries, pitch]);
        body(rows.slice_axis(1, 0..len).unflatten(0, [heads, queries]));
    });
}

fn upcast_rows<V: Vector, T: StorageFloat>(
    isa: IsaToken<V>,
    from: Matrix<'_, T>,
    to: &mut [V::Elem],
    pitch: usize,
) {
    isa.with_target_features(
        #[inline(always)]
        || {
            for (row, to) in to.chunks_exact_mut(pitch).enumerate() {
                upcast_slice(isa, from.row(row), to);
            }
        },
    );
}

impl Kernel for CachedAttention {
    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn compute<V: Vector>(&self, isa: IsaToken<V>, operands: Operands<'_, V::Elem>) {
        match self.signature.operand_dtype(3) {
            DType::F16 if const { size_of::<V::Elem>() == 4 } => {
                self.compute_with_cache_dtype::<V, f16>(isa, operands)
            }
            DType::BF16 if const { size_of::<V::Elem>() == 4 } => {
                self.compute_with_cache_dtype::<V, bf16>(isa, operands)
            }
            _ => self.compute_with_cache_dtype::<V, V::Elem>(isa, operands),
        }
    }
}
