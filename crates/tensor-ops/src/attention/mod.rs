//! Scaled dot-product attention and its gradients, computed one query tile at a time.
//!
//! The score matrix is never stored: the backward pass recomputes each tile's weights. Causal
//! attention skips the keys that are masked for a whole tile.
//!
//! Masked pairs have weight 0, but 0 times infinity is NaN. So a head with non-finite results is
//! recomputed by slower matmuls that skip masked pairs.

mod backward;
mod cached;
mod decode;
mod dropout;
mod head;
mod masking;
mod softmax;

use tensor_core::{DType, Layout};

use self::backward::BackwardInputs;
pub use self::cached::CachedAttention;
pub use self::dropout::{Dropout, MIX_MULTIPLIERS, mix_bits};
use self::head::{CausalMask, Head, scratch_len};
use crate::prepared::{Kernel, Operands, Signature};
use crate::simd::{IsaToken, Vector, has_bf16_dot};
use crate::strided_view::{AxisSplit, Matrix, StridedView, parallel_for_each_partition};
use crate::threads::{choose_thread_count, with_scratch_slice};

/// Queries whose scores are in cache at once.
const QUERY_TILE_ROWS: usize = 32;

/// Queries whose visible keys are packed together, if there is a window. The keys start at the first
/// query's window, so this constant affects rounding.
const QUERY_BLOCK_ROWS: usize = 256;

/// With fewer tokens or a narrower head, rounding the operands costs more than it saves.
const MIN_BF16_SIZE: usize = 16;

/// Permutes `[batch, time, head, width]` so that the last two axes are one head's matrix.
const HEAD_MAJOR_AXES: [usize; 4] = [0, 2, 1, 3];

/// The attributes of attention. A score is `soft_cap(scale * query · key) + mask`.
#[derive(Clone, Copy, Debug)]
pub struct AttentionOptions {
    /// The factor of the dot products.
    pub scale: f64,
    /// The index of the last key that query 0 sees, or `None` if attention is not causal.
    pub diagonal: Option<isize>,
    /// The number of keys that a causal query sees, or 0 for no limit.
    pub window: usize,
    /// `c` in `soft_cap(s) = c * tanh(s / c)`.
    pub soft_cap: Option<f64>,
    /// The dropout of the weights.
    pub dropout: Option<Dropout>,
}

/// Attention over `[batch, time, head, width]` tensors whose last axis is contiguous. Adjacent
/// query heads may share a KV head.
///
/// The first operands are the queries, the keys and the values; an optional additive mask
/// `[batch, head, query, key]`; and with dropout, `u32` seeds `[batch, head, query]`.
#[derive(Clone, Debug)]
pub struct Attention {
    signature: Signature,
    options: AttentionOptions,
    is_backward: bool,
    has_mask: bool,
    uses_bf16: bool,
}

impl Attention {
    /// Prepares the forward pass. The last operands are the output, and the log-sum-exp
    /// `[batch, head, query, 2]`: each query's maximum score, and the rest. It may have no columns.
    pub fn new_forward(dtype: DType, options: AttentionOptions, layouts: &[&Layout]) -> Self {
        Self::new(Signature::new(dtype, layouts, 2), options, layouts.len() - 2, false)
    }

    /// Prepares the backward pass. The last inputs are the log-sum-exp and the output's gradient.
    /// The outputs are the gradients of the queries, of the keys and the values for each query
    /// head, and of the mask, which may have no columns.
    pub fn new_backward(dtype: DType, options: AttentionOptions, layouts: &[&Layout]) -> Self {
        Self::new(Signature::new(dtype, layouts, 4), options, layouts.len() - 6, true)
    }

    fn new(
        mut signature: Signature,
        options: AttentionOptions,
        first_operand_count: usize,
        is_backward: bool,
    ) -> Self {
        if options.dropout.is_some() {
            signature = signature.with_input_dtype(first_operand_count - 1, DType::U32);
        }
        let has_mask = first_operand_count > 3 + usize::from(options.dropout.is_some());
        Self { signature, options, is_backward, has_mask, uses_bf16: false }
    }

    /// Rounds the `f32` operands of the matmuls to bf16 if `may_round` is set and that is faster.
    #[must_use]
    pub fn with_bf16_rounding(self, may_round: bool) -> Self {
        let Signature { dtype, layouts, .. } = &self.signature;
        let is_large = |layout: &Layout| layout.shape()[1].min(layout.shape()[3]) >= MIN_BF16_SIZE;
        let uses_bf16 = may_round && has_bf16_dot(*dtype) && layouts[..3].iter().all(is_large);
        Self { uses_bf16, ..self }
    }
}

impl Kernel for Attention {
    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn compute<V: Vector>(&self, isa: IsaToken<V>, operands: Operands<'_, V::Elem>) {
        let options = self.options;
        let input = |index| operands.input(index).first_item::<4>();
        let [q, k, v] = [0, 1, 2].map(|index| input(index).permuted(HEAD_MAJOR_AXES));
        let (mask, seeds_index) = (self.has_mask.then(|| input(3)), 3 + usize::from(self.has_mask));
        let seeds = options.dropout.map(|_| operands.view_input_as::<u32>(seeds_index));
        let (&[batch, heads, queries, key_width], &[_, kv_heads, keys, value_width]) =
            (q.shape(), v.shape());
        let get_head = |index: usize| {
            let [k, v] = [k, v].map(|x| {
                x.index_axis(0, index / heads).index_axis(0, index % heads / (heads / kv_heads))
            });
            Head {
                isa,
                q: select_head(q, index),
                k,
                v,
                mask: mask.map(|mask| select_head(mask, index)),
                causal_mask: CausalMask::new(&options),
                options,
                seeds: seeds.map(|seeds| seeds.batch_item(index)),
                first_key: 0,
                skips_masked_pairs: false,
                uses_bf16: self.uses_bf16,
            }
        };

        let work =
            (batch * heads * queries.max(8)).saturating_mul(keys * (key_width + value_width));
        let thread_count = choose_thread_count(work, 1 << 17);
        let tasks = if thread_count > 1 { 16 * thread_count } else { 1 };
        let scratch_size = scratch_len::<V>(keys, key_width.max(value_width));
        if !self.is_backward {
            let row_count = if options.window > 0 { QUERY_BLOCK_ROWS } else { QUERY_TILE_ROWS };
            let parts = thread_count
                .div_ceil((batch * heads).max(1))
                .min(queries.div_ceil(row_count))
                .max(1);
            let splits = [AxisSplit::new(parts).with_alignment(row_count), AxisSplit::NONE];
            let [mut out, mut terms] = operands.into_outputs();
            let mut outputs = [out.first_item().permuted(HEAD_MAJOR_AXES), terms.first_item()];
            let outputs = outputs.each_mut().map(|out| out.as_batched_mut().partition(splits));
            return parallel_for_each_partition(outputs, tasks, tasks, |[out, terms]| {
                let terms = Some(terms.view).filter(|terms| terms.shape()[1] > 0);
                with_scratch_slice(scratch_size, |scratch| {
                    get_head(out.batch_index).forward(
                        out.ranges[0].start,
                        out.view,
                        terms,
                        scratch,
                    );
                });
            });
        }
        // Key and value gradients sum over all queries of a head, so each head is one task.
        let log_sum_exp_index = seeds_index + usize::from(seeds.is_some());
        let log_sum_exp = input(log_sum_exp_index);
        let output_gradient = input(log_sum_exp_index + 1).permuted(HEAD_MAJOR_AXES);
        let [mut dq, mut dk, mut dv, mut dmask] = operands.into_outputs();
        let [dq, dk, dv] =
            [&mut dq, &mut dk, &mut dv].map(|x| x.first_item().permuted(HEAD_MAJOR_AXES));
        let mut outputs = [dq, dk, dv, dmask.first_item()];
        let outputs =
            outputs.each_mut().map(|out| out.as_batched_mut().partition([AxisSplit::NONE; 2]));
        parallel_for_each_partition(outputs, tasks, tasks, |parts| {
            let index = parts[0].batch_index;
            let inputs = BackwardInputs {
                log_sum_exp: select_head(log_sum_exp, index),
                output_gradient: select_head(output_gradient, index),
            };
            with_scratch_slice(scratch_size, |scratch| {
                get_head(index).backward(inputs, parts.map(|part| part.view), scratch);
            });
        });
    }
}

/// Returns the matrix of `tensor`, `[batch, head, ..]`, at the row-major `index` of those two axes.
fn select_head<T>(tensor: StridedView<'_, T, 4>, index: usize) -> Matrix<'_, T> {
    let heads = tensor.shape()[1];
    tensor.index_axis(0, index / heads).index_axis(0, index % heads)
}
