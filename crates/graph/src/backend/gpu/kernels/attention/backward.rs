//! The backward pass. One kernel iterates over the keys of each query and another over the queries of
//! each key, so no sum needs atomics. Both recompute the weights from the log-sum-exp.

use super::{Fragment, RowLayout, RowThread, accumulate_scaled};
use crate::backend::gpu::ir::{Value, Variable};
use crate::backend::gpu::kernels::tensor::Tensor;
use crate::backend::gpu::kernels::{GeneratedKernel, Grid, KernelRequest};
use crate::ir::{AttentionConfig, AttentionOperands, ReduceOp, UnaryOp};

/// The pairs that a thread has in flight. It holds twice as many rows as in the forward pass.
const UNROLL: usize = 2;

/// What the gradient needs of one query.
struct Query<'b> {
    row: Fragment<'b>,
    output_gradient: Fragment<'b>,
    /// The two terms of the log-sum-exp.
    log_sum_exp: [Value<'b>; 2],
    /// The dot product of the output and its gradient.
    delta: Value<'b>,
    seed: Option<Value<'b>>,
}

/// The derivatives of one pair. They are 0 if it is masked.
struct PairGradient<'b> {
    /// The weight after dropout.
    weight: Value<'b>,
    score: Value<'b>,
    dot_product: Value<'b>,
}

/// The inputs of either kernel: the operands of `AttentionGrad`. The kernel of the keys gets each
/// query's delta, `[B, H, Tq]`, instead of the output.
struct Backward<'a, 'b> {
    thread: RowThread<'a, 'b>,
    operands: AttentionOperands<&'a Tensor<'b>>,
    output_or_delta: &'a Tensor<'b>,
    log_sum_exp: &'a Tensor<'b>,
    output_gradient: &'a Tensor<'b>,
    outputs: &'a [Tensor<'b>],
    /// The number of query heads that share a KV head.
    heads_per_group: Value<'b>,
    diagonal: Option<Value<'b>>,
}

/// Generates a kernel that runs `write` on each row of input `rows`.
fn generate_backward(
    request: KernelRequest<'_>,
    config: &AttentionConfig,
    rows: usize,
    write: impl FnOnce(&Backward<'_, '_>),
) -> GeneratedKernel {
    let get_shape = |index: usize| request.inputs[index].layout.shape();
    let (row_count, pair_count) = (get_shape(rows)[..3].iter().product(), get_shape(1 - rows)[1]);
    let layout = RowLayout::new(
        request.options,
        [&request.inputs[1], &request.inputs[2]],
        row_count,
        pair_count,
    );
    let kernel = request.generate(|builder| -> Grid {
        let tensors = request.declare_tensors(builder);
        let (inputs, outputs) = tensors.split_at(request.inputs.len());
        let (operands, [output_or_delta, log_sum_exp, output_gradient]) = config
            .split_gradient_operands(&inputs.iter().collect::<Vec<_>>())
            .expect("type inference checked the operands");
        let thread = RowThread::new(builder, request, config, layout, 1);
        let heads_per_group = operands.queries.dims[2] / operands.keys.dims[2];
        let diagonal = thread.compute_diagonal(operands.queries, operands.keys);
        let backward = Backward {
            thread,
            operands,
            output_or_delta,
            log_sum_exp,
            output_gradient,
            outputs,
            heads_per_group,
            diagonal,
        };
        write(&backward);
        backward.thread.group.grid
    });
    GeneratedKernel { is_long_running: true, ..kernel }
}

impl<'b> Backward<'_, 'b> {
    fn load_query(
        &self,
        [sample, position, head]: [Value<'b>; 3],
        predicate: Value<'b>,
    ) -> Query<'b> {
        let (thread, point) = (&self.thread, [sample, head, position]);
        let load = |rows| thread.load(rows, [sample, position, head], predicate);
        let load_term = |term| {
            self.log_sum_exp
                .load_if(&[&point[..], &[thread.builder.index(term)]].concat(), predicate)
        };
        let output_gradient = load(self.output_gradient);
        Query {
            row: load(self.operands.queries),
            log_sum_exp: [0, 1].map(load_term),
            delta: match self.output_or_delta.dims.len() {
                3 => self.output_or_delta.load_if(&point, predicate),
                _ => thread.compute_dot(&load(self.output_or_delta), &output_gradient),
            },
            output_gradient,
            seed: self.operands.seeds.map(|seeds| seeds.load_if(&point, predicate)),
        }
    }

    fn load_key_and_value(&self, row: [Value<'b>; 3], predicate: Value<'b>) -> [Fragment<'b>; 2] {
        [self.operands.keys, self.operands.values]
            .map(|rows| self.thread.load(rows, row, predicate))
    }

    fn differentiate_pair(
        &self,
        query: &Query<'b>,
        (key_index, [key, value]): (Value<'b>, &[Fragment<'b>; 2]),
        (bias, is_visible): (Option<Value<'b>>, Value<'b>),
    ) -> PairGradient<'b> {
        let thread = &self.thread;
        let [score, derivative] = thread.compute_score(&query.row, key, bias);
        let weight = (score - query.log_sum_exp[0] - query.log_sum_exp[1]).unary(UnaryOp::Exp);
        let weight_gradient = thread.apply_dropout(
            thread.compute_dot(&query.output_gradient, value),
            query.seed,
            key_index,
        );
        let score = weight * (weight_gradient - query.delta);
        let [weight, score, dot_product] =
            [thread.apply_dropout(weight, query.seed, key_index), score, score * derivative]
                .map(|x| is_visible.select(x, 0));
        PairGradient { weight, score, dot_product }
    }

    /// Declares the sums of a row of `output`.
    fn declare_sums(&self, output: usize) -> Vec<Variable<'b>> {
        self.thread.declare_sums(self.thread.row_lens[self.outputs[output].operand_index()])
    }

    /// Adds up `sums` over the thread's group, and stores them in `row` of `output`.
    fn store_sums(&self, output: usize, row: [Value<'b>; 3], sums: &[Variable<'b>]) {
        let (thread, output) = (&self.thread, &self.outputs[output]);
        let sums = thread
            .group
            .reduce_each(ReduceOp::Sum, &sums.iter().map(|sum| sum.get()).collect::<Vec<_>>());
        let len = thread.row_lens[output.operand_index()];
        thread.group.run_in_leader(|| thread.store(output, &row, len, &sums));
    }
}

/// Generates the kernel whose outputs are the queries' gradient, their deltas, and optionally the
/// gradient of the bias.
pub(crate) fn generate_query_gradient(
    request: KernelRequest<'_>,
    config: &AttentionConfig,
) -> GeneratedKernel {
    generate_backward(request, config, 0, |backward| {
        let Backward { thread, operands, outputs, .. } = backward;
        let builder = thread.builder;
        let row @ [sample, position, head] = thread.locate_row(operands.queries);
        let (query, sums) =
            (backward.load_query(row, builder.boolean(true)), backward.declare_sums(0));
        let key_count = operands.keys.dims[1];
        let visible = thread
            .find_visible_keys(backward.diagonal.map(|diagonal| position + diagonal), key_count);
        let is_row_leader = thread.group.has_point & thread.row_lane.equal(0);
        // The bias's gradient needs its zeros too.
        let range = if outputs.len() > 2 { builder.index(0)..key_count } else { visible.clone() };
        thread.for_each_batch(range, builder.index(thread.layout.group.lanes), UNROLL, |batch| {
            let load = |&(key, _): &(_, _)| {
                let pair = vec![sample, head, position, key];
                let bias = thread.load_bias(
                    operands.bias,
                    &pair,
                    key.greater_equal(visible.start) & key.less(visible.end),
                );
                (
                    pair,
                    bias,
                    backward
                        .load_key_and_value([sample, key, head / backward.heads_per_group], bias.1),
                )
            };
            let loaded: Vec<_> = batch.iter().map(load).collect();
            for ((key, is_in_range), (pair, bias, rows)) in batch.into_iter().zip(loaded) {
                let gradient = backward.differentiate_pair(&query, (key, &rows), bias);
                accumulate_scaled(&sums, gradient.dot_product, &rows[0]);
                if let Some(bias_gradient) = outputs.get(2) {
                    builder.run_if(is_row_leader & is_in_range, || {
                        bias_gradient.store(&pair, gradient.score)
                    });
                }
            }
        });
        backward.store_sums(0, row, &sums);
        builder.run_if(is_row_leader & thread.group.lane.equal(0), || {
            outputs[1].store(&[sample, head, position], query.delta)
        });
    })
}

/// Generates the kernel whose outputs are the gradients of the keys and of the values.
pub(crate) fn generate_key_gradients(
    request: KernelRequest<'_>,
    config: &AttentionConfig,
) -> GeneratedKernel {
    generate_backward(request, config, 1, |backward| {
        let Backward { thread, operands, heads_per_group, .. } = backward;
        let (builder, query_count) = (thread.builder, operands.queries.dims[1]);
        let row @ [sample, key, kv_head] = thread.locate_row(operands.keys);
        let rows = backward.load_key_and_value(row, builder.boolean(true));
        let sums = [0, 1].map(|output| backward.declare_sums(output));
        let visible = backward.diagonal.map_or(builder.index(0)..query_count, |diagonal| {
            let first = key - diagonal;
            first.max(0)
                ..thread
                    .declare_window()
                    .map_or(query_count, |window| (first + window).min(query_count))
        });
        builder.run_for(
            kv_head * *heads_per_group..(kv_head + 1) * *heads_per_group,
            1,
            1,
            |head| {
                thread.for_each_batch(
                    visible,
                    builder.index(thread.layout.group.lanes),
                    UNROLL,
                    |batch| {
                        let load = |(position, is_in_range)| {
                            let bias = thread.load_bias(
                                operands.bias,
                                &vec![sample, head, position, key],
                                is_in_range,
                            );
                            (bias, backward.load_query([sample, position, head], bias.1))
                        };
                        for (bias, query) in batch.into_iter().map(load).collect::<Vec<_>>() {
                            let gradient = backward.differentiate_pair(&query, (key, &rows), bias);
                            accumulate_scaled(&sums[0], gradient.dot_product, &query.row);
                            accumulate_scaled(&sums[1], gradient.weight, &query.output_gradient);
                        }
                    },
                );
            },
        );
        (0..2).for_each(|output| backward.store_sums(output, row, &sums[output]));
    })
}
