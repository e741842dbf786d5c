//! Decomposes attention and its gradients into simpler primitives. A masked key or value has no
//! effect on them, even if it is not finite.

use tensor_core::DType::U32;
use tensor_ops::kernel::{Dropout, MIX_MULTIPLIERS};

use super::visibility::{Visibility, multiply_rows_differentiably};
use crate::ir::{AttentionConfig, AttentionOperands};
use crate::{Dim, Expr, Result, keep};

/// Computes the dot product of each row of one operand with each row of the other.
type MultiplyRows<'g> = fn(Expr<'g>, Expr<'g>) -> Expr<'g>;

/// The operands and intermediate values of one attention op, each `[B,H,..]`.
#[derive(Clone, Copy)]
pub(crate) struct DecomposedAttention<'g> {
    queries: Expr<'g>,
    keys: Expr<'g>,
    values: Expr<'g>,
    kv_heads: Dim,
    scale: f64,
    has_bias: bool,
    /// The scaled dot products after the soft cap, divided by the cap.
    saturations: Option<Expr<'g>>,
    /// The maximum score of each query, and the sum of its exponentials after subtracting that.
    row_statistics: [Expr<'g>; 2],
    /// The softmax weight of each key for each query, before dropout.
    weights: Expr<'g>,
    /// Which weights dropout keeps, and its factor for them.
    dropout: Option<(Expr<'g>, f64)>,
    /// A row per query and a column per key. `None` if nothing is masked.
    visibility: Option<Visibility<'g>>,
    multiply_rows: MultiplyRows<'g>,
}

impl<'g> DecomposedAttention<'g> {
    /// Builds the attention weights from the primitive's operands. If `is_differentiated` is set,
    /// extra matmuls exclude masked elements from derivatives too.
    pub(crate) fn new(
        config: &AttentionConfig,
        AttentionOperands { queries, keys, values, bias, seeds }: AttentionOperands<Expr<'g>>,
        is_differentiated: bool,
    ) -> Self {
        let (heads, kv_heads, scale) = (queries.dim(2), keys.dim(2), config.scale.0);
        let [queries, keys, values] = [queries, keys, values].map(|x| {
            swap_time_and_heads(if x.dim(2) == heads { x } else { x.repeat(2, heads / kv_heads) })
        });
        let visibility = Visibility::new([queries, keys], bias, config);
        let multiply_rows: MultiplyRows<'g> = match visibility {
            Some(_) if is_differentiated => multiply_rows_differentiably,
            _ => |a, b| a.matmul(b.t()),
        };
        let products = multiply_rows(queries, keys);
        let (scores, saturations) = match config.soft_cap {
            Some(cap) => {
                let saturations =
                    (zero_masked_pairs(visibility, products) * (scale / cap.0)).tanh();
                (saturations * cap.0, Some(saturations))
            }
            None => (products * scale, None),
        };
        let scores = bias.map_or(scores, |bias| scores + bias);
        let scores =
            visibility.map_or(scores, |visible| visible.pairs.select(scores, f64::NEG_INFINITY));
        let row_max = scores.max(keep(-1)).stop_gradient();
        let is_fully_masked = row_max.equal(f64::NEG_INFINITY);
        let row_max = is_fully_masked.select(0.0, row_max);
        let weights = (scores - row_max).exp();
        let row_sum = is_fully_masked.select(1.0, weights.sum(keep(-1)));
        let dropout = seeds.zip(config.dropout).map(|(seeds, probability)| {
            let Dropout { keep_threshold, factor } = Dropout::new(probability.0);
            let words =
                mix_bits(mix_bits(seeds.graph.arange(U32, keys.dim(2))) ^ seeds.unsqueeze(3));
            ((words / 2).less(i64::from(keep_threshold)), factor)
        });
        Self {
            queries,
            keys,
            values,
            kv_heads,
            scale,
            has_bias: bias.is_some(),
            saturations,
            row_statistics: [row_max, row_sum],
            weights: weights / row_sum,
            dropout,
            visibility,
            multiply_rows,
        }
    }

    /// Builds the output and the log-sum-exp.
    pub(crate) fn build_results(self) -> Vec<Expr<'g>> {
        let output =
            multiply_weights(self.visibility, self.apply_dropout(self.weights), self.values);
        let [row_max, row_sum] = self.row_statistics;
        let log_sum_exp = output.graph.concat([row_max, row_sum.log().stop_gradient()], 3);
        vec![swap_time_and_heads(output), log_sum_exp]
    }

    /// Builds the gradients of the queries, the keys, the values and the bias.
    pub(crate) fn build_gradients(self, output_gradient: Expr<'g>) -> Result<Vec<Expr<'g>>> {
        let Self { visibility, weights, .. } = self;
        let (dy, transposed) =
            (swap_time_and_heads(output_gradient), visibility.map(Visibility::transposed));
        let weight_gradient = zero_masked_pairs(
            visibility,
            self.apply_dropout((self.multiply_rows)(dy, self.values)),
        );
        let score_gradient = zero_masked_pairs(
            visibility,
            weights * (weight_gradient - (weight_gradient * weights).sum(keep(-1))),
        );
        let product_gradient = self
            .saturations
            .map_or(score_gradient, |saturations| score_gradient * (1.0 - saturations.square()));
        // An unmasked query or key that is not finite already acts through its scores.
        let multiply_finite = |visibility: Option<Visibility<'g>>, pairs: Expr<'g>, rows| {
            let product = match visibility {
                Some(visibility) => visibility.matmul_unmasked_finite_values(pairs, rows),
                None => pairs.matmul(rows),
            };
            product * self.scale
        };
        let mut gradients = vec![
            swap_time_and_heads(multiply_finite(visibility, product_gradient, self.keys)),
            self.sum_head_groups(multiply_finite(transposed, product_gradient.t(), self.queries))?,
            self.sum_head_groups(multiply_weights(
                transposed,
                self.apply_dropout(weights).t(),
                dy,
            ))?,
        ];
        gradients.extend(self.has_bias.then_some(score_gradient));
        Ok(gradients)
    }

    fn apply_dropout(self, pairs: Expr<'g>) -> Expr<'g> {
        self.dropout
            .map_or(pairs, |(is_kept, factor)| pairs * is_kept.select(pairs.full_like(factor), 0.0))
    }

    /// Sums a gradient `[B,H,T,D]` over the heads that share a KV head, into `[B,T,G,D]`.
    fn sum_head_groups(self, gradient: Expr<'g>) -> Result<Expr<'g>> {
        let (heads, kv_heads) = (gradient.dim(1), self.kv_heads);
        let grouped_shape = gradient.shape()?.splice(1..2, &[kv_heads, heads / kv_heads]);
        Ok(swap_time_and_heads(match heads == kv_heads {
            true => gradient,
            false => gradient.reshape(grouped_shape).sum(2),
        }))
    }
}

fn multiply_weights<'g>(
    visibility: Option<Visibility<'g>>,
    weights: Expr<'g>,
    rows: Expr<'g>,
) -> Expr<'g> {
    visibility.map_or_else(|| weights.matmul(rows), |visible| visible.multiply(weights, rows))
}

fn zero_masked_pairs<'g>(visibility: Option<Visibility<'g>>, pairs: Expr<'g>) -> Expr<'g> {
    visibility.map_or(pairs, |visibility| visibility.pairs.select(pairs, 0.0))
}

/// Computes [`tensor_ops::kernel::mix_bits`] of each `u32`.
fn mix_bits<'g>(x: Expr<'g>) -> Expr<'g> {
    let [first, second] = MIX_MULTIPLIERS.map(i64::from);
    let xor_shift = |x: Expr<'g>, bits: u32| x ^ (x / (1_i64 << bits));
    xor_shift(xor_shift(xor_shift(x, 16) * first, 15) * second, 16)
}

fn swap_time_and_heads(x: Expr<'_>) -> Expr<'_> {
    x.transpose(1, 2)
}
