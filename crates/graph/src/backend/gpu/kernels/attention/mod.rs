//! Fused attention without tensor cores, for every float dtype and layout. No score is stored.
//!
//! Adjacent threads split one row (a query, or a key) along the head dimension. Further threads split
//! the rows that it is paired with, and combine their results at the end.

mod backward;
mod forward;

use tensor_core::DType;
use tensor_ops::kernel::Dropout;

pub(crate) use self::backward::{generate_key_gradients, generate_query_gradient};
pub(crate) use self::forward::{AttentionPlan, generate_split_merge};
use super::group::{COALESCED_THREADS, Group, GroupLayout, combine_pairwise, reduce_across_lanes};
use super::random::{mix_word, sample_bernoulli};
use super::tensor::{Point, Tensor, unflatten};
use super::{BLOCK_SIZE, KernelRequest, SATURATING_THREADS};
use crate::backend::gpu::ir::{Builder, KernelOptions, Value, Variable};
use crate::ir::{AttentionConfig, Causality, ReduceOp, UnaryOp};
use crate::optimize::fuse::compute_dtype;
use crate::plan::BufferView;

/// Larger heads would not fit in registers.
pub(crate) const MAX_HEAD_DIM: usize = 512;
const ELEMENTS_PER_LANE: usize = 8;
/// The pairs that a thread has in flight.
const UNROLL: usize = 4;

/// How rows are assigned to threads.
#[derive(Clone, Copy)]
struct RowLayout {
    /// The number of consecutive elements that a thread takes, in turn with the others of its row.
    chunk_len: usize,
    /// Its spacing is the number of threads in a row.
    group: GroupLayout,
    row_count: usize,
    has_long_fragments: bool,
    dtype: DType,
}

impl RowLayout {
    /// Lays out `row_count` rows, each paired with `pair_count` others.
    fn new(
        options: KernelOptions,
        [keys, values]: [&BufferView; 2],
        row_count: usize,
        pair_count: usize,
    ) -> Self {
        let [key_dim, value_dim] = [keys, values].map(|x| x.layout.shape()[3]);
        let max_chunk_len = (options.vector_bytes / keys.dtype.size()).clamp(4, ELEMENTS_PER_LANE);
        let spacing = key_dim
            .max(value_dim)
            .div_ceil(ELEMENTS_PER_LANE)
            .next_power_of_two()
            .min(options.subgroup_size);
        let useful_lanes =
            (SATURATING_THREADS / (row_count * spacing).max(1)).min(pair_count / UNROLL);
        let lanes = match useful_lanes {
            lanes if options.has_static_sizes => {
                lanes.next_power_of_two().min(BLOCK_SIZE / spacing)
            }
            _ if row_count * BLOCK_SIZE <= SATURATING_THREADS => BLOCK_SIZE / spacing,
            _ => COALESCED_THREADS.div_ceil(spacing),
        };
        Self {
            chunk_len: 1 << (key_dim | value_dim | max_chunk_len).trailing_zeros(),
            group: GroupLayout { lanes, spacing, block_size: BLOCK_SIZE },
            row_count,
            has_long_fragments: key_dim.max(value_dim) > 2 * ELEMENTS_PER_LANE * spacing,
            dtype: compute_dtype(keys.dtype).expect("attention has a float dtype"),
        }
    }

    fn count_blocks(self) -> usize {
        self.group.count_blocks(self.row_count * self.group.spacing)
    }
}

/// The state of one thread.
struct RowThread<'a, 'b> {
    builder: &'b Builder,
    config: &'a AttentionConfig,
    layout: RowLayout,
    group: Group<'b>,
    /// The head dimension of each operand.
    row_lens: Vec<usize>,
    /// The index of the thread in its row.
    row_lane: Value<'b>,
}

/// This thread's elements of one row.
type Fragment<'b> = Vec<Value<'b>>;

impl<'a, 'b> RowThread<'a, 'b> {
    fn new(
        builder: &'b Builder,
        request: KernelRequest<'_>,
        config: &'a AttentionConfig,
        layout: RowLayout,
        splits: usize,
    ) -> Self {
        let get_row_len = |view: &BufferView| view.layout.shape()[view.layout.rank() - 1];
        Self {
            builder,
            config,
            layout,
            group: Group::new(
                builder,
                layout.group,
                layout.row_count * layout.group.spacing,
                splits,
            ),
            row_lens: request.operands().map(get_row_len).collect(),
            row_lane: builder.thread() % layout.group.spacing,
        }
    }

    /// Returns the sample, the position and the head of this thread's row of `rows`.
    fn locate_row(&self, rows: &Tensor<'b>) -> [Value<'b>; 3] {
        let point = unflatten(
            self.group.point / self.layout.group.spacing,
            &[0, 2, 1].map(|axis| rows.dims[axis]),
        );
        [point[0], point[2], point[1]]
    }

    /// Returns where each of this thread's chunks starts in a row of `len`, and whether it exists.
    fn list_chunks(&self, len: usize) -> impl Iterator<Item = (Value<'b>, Value<'b>)> {
        let RowLayout { chunk_len, group, .. } = self.layout;
        (0..len).step_by(chunk_len * group.spacing).map(move |first| {
            let start = self.row_lane * chunk_len + first;
            let is_full = first + chunk_len * group.spacing <= len;
            (start, if is_full { self.builder.boolean(true) } else { start.less(len) })
        })
    }

    /// Loads a fragment of `row`, or zeros if `predicate` is false.
    fn load(&self, tensor: &Tensor<'b>, row: [Value<'b>; 3], predicate: Value<'b>) -> Fragment<'b> {
        let len = self.row_lens[tensor.operand_index()];
        let load = |(start, exists)| {
            tensor.load_row(
                &[&row[..], &[start]].concat(),
                self.layout.chunk_len,
                predicate & exists,
            )
        };
        self.list_chunks(len).flat_map(load).collect()
    }

    /// Stores a fragment as the first `len` elements of `row`.
    fn store(&self, tensor: &Tensor<'b>, row: &[Value<'b>], len: usize, fragment: &[Value<'b>]) {
        for ((start, exists), chunk) in
            self.list_chunks(len).zip(fragment.chunks(self.layout.chunk_len))
        {
            self.builder.run_if(exists, || {
                for (index, &value) in chunk.iter().enumerate() {
                    tensor.store(&[row, &[start + index]].concat(), value);
                }
            });
        }
    }

    /// Declares a zeroed fragment of a row of `len`.
    fn declare_sums(&self, len: usize) -> Vec<Variable<'b>> {
        let count = self.list_chunks(len).count() * self.layout.chunk_len;
        (0..count).map(|_| self.builder.variable(self.float(0.0))).collect()
    }

    fn float(&self, value: f64) -> Value<'b> {
        self.builder.float(self.layout.dtype, value)
    }

    /// Returns the dot product of two rows to each of their threads.
    fn compute_dot(&self, a: &[Value<'b>], b: &[Value<'b>]) -> Value<'b> {
        let multiply_chunks = |(a, b): (&[Value<'b>], &[Value<'b>])| {
            a.iter().zip(b).skip(1).fold(a[0] * b[0], |sum, (&a, &b)| a.multiply_add(b, sum))
        };
        let parts: Vec<_> = a
            .chunks(self.layout.chunk_len)
            .zip(b.chunks(self.layout.chunk_len))
            .map(multiply_chunks)
            .collect();
        if parts.is_empty() {
            return self.float(0.0);
        }
        let row = GroupLayout::from_adjacent_lanes(self.layout.group.spacing);
        // Rows have different numbers of visible keys.
        let is_uniform = false;
        reduce_across_lanes(
            row,
            ReduceOp::Sum,
            &[combine_pairwise(ReduceOp::Sum, &parts)],
            is_uniform,
        )[0]
    }

    /// Returns the bias of `pair`, if any, and whether that pair is in range and not masked by it.
    fn load_bias(
        &self,
        bias: Option<&Tensor<'b>>,
        pair: &Point<'b>,
        is_in_range: Value<'b>,
    ) -> (Option<Value<'b>>, Value<'b>) {
        let bias = bias.map(|bias| bias.load_if(pair, is_in_range).convert(self.layout.dtype));
        (bias, bias.map_or(is_in_range, |bias| is_in_range & bias.not_equal(f64::NEG_INFINITY)))
    }

    /// Returns the score of a pair, and its derivative with respect to their dot product.
    fn compute_score(
        &self,
        query: &[Value<'b>],
        key: &[Value<'b>],
        bias: Option<Value<'b>>,
    ) -> [Value<'b>; 2] {
        let scale = self.float(self.config.scale.0);
        let (mut score, mut derivative) = (self.compute_dot(query, key) * scale, scale);
        if let Some(cap) = self.config.soft_cap {
            let squashed = (score / cap.0).unary(UnaryOp::Tanh);
            (score, derivative) =
                (squashed * cap.0, scale * (self.float(1.0) - squashed * squashed));
        }
        [bias.map_or(score, |bias| score + bias), derivative]
    }

    /// Applies dropout to `value`, which belongs to `key` and the query that has `seed`.
    fn apply_dropout(
        &self,
        value: Value<'b>,
        seed: Option<Value<'b>>,
        key: Value<'b>,
    ) -> Value<'b> {
        let Some((seed, rate)) = seed.zip(self.config.dropout) else { return value };
        let is_kept =
            sample_bernoulli(mix_word(mix_word(key.convert(DType::U32)) ^ seed), 1.0 - rate.0);
        is_kept.select(value * Dropout::new(rate.0).factor, 0)
    }

    /// Runs `visit` on the indices of `range` that this thread takes, `count` at a time. Each comes
    /// with whether it is in range.
    fn for_each_batch(
        &self,
        range: std::ops::Range<Value<'b>>,
        stride: Value<'b>,
        count: usize,
        visit: impl FnOnce(Vec<(Value<'b>, Value<'b>)>),
    ) {
        // With small subgroups, a thread holds so much of a row that it has room for only one.
        let count = if self.layout.has_long_fragments { 1 } else { count };
        let first = range.start + self.group.split * self.layout.group.lanes + self.group.lane;
        self.builder.run_for(first..range.end, stride * count, 1, |first| {
            visit(
                (0..count)
                    .map(|nth| first + stride * nth)
                    .map(|index| (index, index.less(range.end)))
                    .collect(),
            );
        });
    }

    /// Returns the keys, of `key_count`, that are visible to the query whose last one is `last`.
    fn find_visible_keys(
        &self,
        last: Option<Value<'b>>,
        key_count: Value<'b>,
    ) -> std::ops::Range<Value<'b>> {
        let Some(last) = last else { return self.builder.index(0)..key_count };
        let start = self
            .declare_window()
            .map_or(self.builder.index(0), |window| (last + 1 - window).max(0));
        start..(last + 1).min(key_count)
    }

    fn declare_window(&self) -> Option<Value<'b>> {
        // Sequences are shorter than this, so a larger window is no limit.
        (1..1 << 29).contains(&self.config.window).then(|| self.builder.index(self.config.window))
    }

    /// Returns the index of the last key that query 0 sees, if attention is causal.
    fn compute_diagonal(&self, queries: &Tensor<'b>, keys: &Tensor<'b>) -> Option<Value<'b>> {
        match self.config.causality {
            Causality::None => None,
            Causality::FromStart => Some(self.builder.index(0)),
            Causality::FromEnd => Some(keys.dims[1] - queries.dims[1]),
        }
    }
}

fn accumulate_scaled<'b>(sums: &[Variable<'b>], factor: Value<'b>, row: &[Value<'b>]) {
    sums.iter()
        .zip(row)
        .for_each(|(sum, &element)| sum.set(factor.multiply_add(element, sum.get())));
}
