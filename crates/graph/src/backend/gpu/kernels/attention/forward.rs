//! The forward pass, with an online softmax. With a KV cache it reads only the filled slots.

use tensor_core::DType;

use super::{Fragment, RowLayout, RowThread, UNROLL, accumulate_scaled};
use crate::backend::gpu::ir::{KernelOptions, Type, Value, Variable};
use crate::backend::gpu::kernels::group::combine_pairwise;
use crate::backend::gpu::kernels::tensor::Tensor;
use crate::backend::gpu::kernels::{
    BLOCK_SIZE, GeneratedKernel, KernelRequest, SATURATING_THREADS, count_view_bytes,
};
use crate::ir::{AttentionConfig, ReduceOp, UnaryOp};
use crate::plan::BufferView;

/// Fewer keys in each block would not pay for the launch that merges the blocks.
const MIN_KEYS_PER_SPLIT: usize = 256;
/// The indices of the cached keys, the cached values and their length among the inputs.
const CACHE_INPUTS: [usize; 3] = [3, 4, 5];

/// The launch of one attention op. Its inputs are the operands of `Attention` or `CachedAttention`.
pub(crate) struct AttentionPlan {
    config: AttentionConfig,
    has_cache: bool,
    layout: RowLayout,
    /// The number of blocks that share the keys of a query. If it exceeds 1, the output is
    /// `[B, T, H, splits, Dv + 2]`: unnormalized sums, then the maximum score and the sum of weights.
    pub(crate) splits: usize,
}

impl AttentionPlan {
    pub(crate) fn new(
        options: KernelOptions,
        config: AttentionConfig,
        inputs: &[BufferView],
        has_cache: bool,
    ) -> Self {
        let [keys, values] = if has_cache { [3, 4] } else { [1, 2] }.map(|index| &inputs[index]);
        let key_count =
            inputs[1].layout.shape()[1] + if has_cache { keys.layout.shape()[1] } else { 0 };
        let row_count = inputs[0].layout.shape()[..3].iter().product();
        let layout = RowLayout::new(options, [keys, values], row_count, key_count);
        let splits = (key_count / MIN_KEYS_PER_SPLIT)
            .min(SATURATING_THREADS / BLOCK_SIZE / layout.count_blocks().max(1));
        Self {
            config,
            has_cache,
            layout,
            splits: if has_cache && splits >= 4 { splits } else { 1 },
        }
    }

    pub(crate) fn compute_dtype(&self) -> DType {
        self.layout.dtype
    }

    /// Generates the kernel. A second output gets the log-sum-exp.
    pub(crate) fn generate(&self, request: KernelRequest<'_>) -> GeneratedKernel {
        let mut kernel = request.generate(|builder| {
            let thread = RowThread::new(builder, request, &self.config, self.layout, self.splits);
            let tensors = request.declare_tensors(builder);
            let (inputs, outputs) = tensors.split_at(request.inputs.len());
            let value_dim = request.inputs[2].layout.shape()[3];
            let softmax = OnlineSoftmax::new(&thread, value_dim);
            self.visit_keys(&thread, inputs, &softmax);

            let (maximum, total, sums) = softmax.merge_lanes(&thread);
            let [sample, position, head] = thread.locate_row(&inputs[0]);
            thread.group.run_in_leader(|| {
                let (mut row, is_masked) =
                    (vec![sample, position, head], maximum.equal(f64::NEG_INFINITY));
                let store_pair = |tensor: &Tensor<'_>, row: &[_], first: usize, pair: [_; 2]| {
                    builder.run_if(thread.row_lane.equal(0), || {
                        for (index, value) in (first..).zip(pair) {
                            tensor.store(&[row, &[builder.index(index)]].concat(), value);
                        }
                    });
                };
                if self.splits > 1 {
                    row.push(thread.group.split);
                    thread.store(&outputs[0], &row, value_dim, &sums);
                    return store_pair(&outputs[0], &row, value_dim, [maximum, total]);
                }
                let total = is_masked.select(thread.float(1.0), total);
                let normalized: Vec<_> = sums.iter().map(|&sum| sum / total).collect();
                thread.store(&outputs[0], &row, value_dim, &normalized);
                if let Some(log_sum_exp) = outputs.get(1) {
                    let terms = [replace_minus_infinity(maximum), total.unary(UnaryOp::Log)];
                    store_pair(log_sum_exp, &[sample, head, position], 0, terms);
                }
            });
            thread.group.grid
        });
        if self.has_cache {
            let [keys, values, _] = CACHE_INPUTS.map(|index| &request.inputs[index]);
            let cache_bytes =
                count_view_bytes(keys, usize::MAX) + count_view_bytes(values, usize::MAX);
            kernel.traffic_bytes -= cache_bytes;
            kernel.traffic_bytes_per_cached_token = cache_bytes / keys.layout.shape()[1].max(1);
        }
        GeneratedKernel { is_long_running: true, ..kernel }
    }

    fn visit_keys<'b>(
        &self,
        thread: &RowThread<'_, 'b>,
        inputs: &[Tensor<'b>],
        softmax: &OnlineSoftmax<'b>,
    ) {
        let (builder, queries, zero) = (thread.builder, &inputs[0], thread.builder.index(0));
        let [sample, position, head] = thread.locate_row(queries);
        let kv_head = head / (queries.dims[2] / inputs[1].dims[2]);
        let query = thread.load(queries, [sample, position, head], builder.boolean(true));
        let last_key =
            thread.compute_diagonal(queries, &inputs[1]).map(|diagonal| position + diagonal);

        // Each segment has keys and values, their count, the last visible one, and its first bias column.
        let mut segments = vec![([&inputs[1], &inputs[2]], inputs[1].dims[1], last_key, zero)];
        let (bias, seeds) = if self.has_cache {
            let [keys, values, lengths] = CACHE_INPUTS.map(|index| &inputs[index]);
            let length = lengths
                .load(&[sample])
                .max(0)
                .min(keys.dims[1].convert(DType::I64))
                .convert(Type::Index);
            segments[0].3 = keys.dims[1];
            segments.push(([keys, values], length, last_key.map(|last| last + length), zero));
            (inputs.get(6), None)
        } else {
            let operands = self.config.split_operands(&inputs.iter().collect::<Vec<_>>());
            operands.map_or((None, None), |operands| (operands.bias, operands.seeds))
        };
        let seed = seeds.map(|seeds| seeds.load(&[sample, head, position]));
        let lanes = self.layout.group.lanes;
        let stride =
            if self.splits > 1 { builder.size(lanes * self.splits) } else { builder.index(lanes) };
        for ([keys, values], key_count, last_key, first_column) in segments {
            thread.for_each_batch(
                thread.find_visible_keys(last_key, key_count),
                stride,
                UNROLL,
                |batch| {
                    // All loads precede the first shuffle, so that they are in flight together.
                    let load = |&(key, is_in_range): &(Value<'b>, Value<'b>)| {
                        let (bias, is_visible) = thread.load_bias(
                            bias,
                            &vec![sample, head, position, first_column + key],
                            is_in_range,
                        );
                        (
                            bias,
                            is_visible,
                            [keys, values]
                                .map(|rows| thread.load(rows, [sample, key, kv_head], is_visible)),
                        )
                    };
                    let loaded: Vec<_> = batch.iter().map(load).collect();
                    let score =
                        |(bias, is_visible, [key, _]): &(_, Value<'b>, [Fragment<'b>; 2])| {
                            is_visible.select(
                                thread.compute_score(&query, key, *bias)[0],
                                f64::NEG_INFINITY,
                            )
                        };
                    let weights = softmax.add_scores(&loaded.iter().map(score).collect::<Vec<_>>());
                    for ((weight, (key, _)), (_, _, [_, value])) in
                        weights.into_iter().zip(batch).zip(&loaded)
                    {
                        accumulate_scaled(
                            &softmax.sums,
                            thread.apply_dropout(weight, seed, key),
                            value,
                        );
                    }
                },
            );
        }
    }
}

/// Returns the shift of the scores whose maximum is `maximum`: 0 if all are masked.
fn replace_minus_infinity(maximum: Value<'_>) -> Value<'_> {
    maximum.not_equal(f64::NEG_INFINITY).select(maximum, 0)
}

/// Returns the weight of `score`, relative to that of `maximum`.
fn compute_weight<'b>(score: Value<'b>, maximum: Value<'b>) -> Value<'b> {
    (score - replace_minus_infinity(maximum)).unary(UnaryOp::Exp)
}

/// A running softmax: the maximum score, and relative to that the sum of the weights and of the
/// weighted values.
struct OnlineSoftmax<'b> {
    maximum: Variable<'b>,
    total: Variable<'b>,
    sums: Vec<Variable<'b>>,
}

impl<'b> OnlineSoftmax<'b> {
    fn new(thread: &RowThread<'_, 'b>, value_dim: usize) -> Self {
        let [maximum, total] =
            [f64::NEG_INFINITY, 0.0].map(|initial| thread.builder.variable(thread.float(initial)));
        Self { maximum, total, sums: thread.declare_sums(value_dim) }
    }

    fn rescale(&self, maximum: Value<'b>) {
        let factor = compute_weight(self.maximum.get(), maximum);
        self.sums.iter().chain([&self.total]).for_each(|sum| sum.set(sum.get() * factor));
        self.maximum.set(maximum);
    }

    /// Returns the weights of `scores`, with which the caller must add their values to `sums`.
    fn add_scores(&self, scores: &[Value<'b>]) -> Vec<Value<'b>> {
        let maximum = combine_pairwise(ReduceOp::Max, scores).max(self.maximum.get());
        self.rescale(maximum);
        let weights: Vec<_> = scores.iter().map(|&score| compute_weight(score, maximum)).collect();
        self.total.set(self.total.get() + combine_pairwise(ReduceOp::Sum, &weights));
        weights
    }

    /// Returns the three fields for all keys of the thread's group.
    fn merge_lanes(&self, thread: &RowThread<'_, 'b>) -> (Value<'b>, Value<'b>, Fragment<'b>) {
        self.rescale(thread.group.reduce(ReduceOp::Max, self.maximum.get()));
        let sums: Vec<_> =
            [&self.total].into_iter().chain(&self.sums).map(|sum| sum.get()).collect();
        let sums = thread.group.reduce_each(ReduceOp::Sum, &sums);
        (self.maximum.get(), sums[0], sums[1..].to_vec())
    }
}

/// Generates the kernel that merges the partial results of [`AttentionPlan::splits`].
pub(crate) fn generate_split_merge(request: KernelRequest<'_>) -> GeneratedKernel {
    request.generate_fill(|tensors, point| {
        let (builder, partial) = (tensors[0].builder, &tensors[0]);
        let [maximum, total, sum] = [f64::NEG_INFINITY, 0.0, 0.0]
            .map(|initial| builder.variable(builder.float(partial.dtype(), initial)));
        let softmax = OnlineSoftmax { maximum, total, sums: vec![sum] };
        builder.run_for(builder.index(0)..partial.dims[3], 1, 2 * UNROLL, |split| {
            let [part_maximum, part_total, part_sum] =
                [partial.dims[4] - 2, partial.dims[4] - 1, point[3]]
                    .map(|index| partial.load(&[&point[..3], &[split, index]].concat()));
            softmax.rescale(maximum.get().max(part_maximum));
            accumulate_scaled(
                &[total, sum],
                compute_weight(part_maximum, maximum.get()),
                &[part_total, part_sum],
            );
        });
        sum.get() / maximum.get().not_equal(f64::NEG_INFINITY).select(total.get(), 1)
    })
}
