//! The attributes, operands and results of [`Op::Attention`](super::Op::Attention) and of its
//! gradient.

use std::ops::Sub;

use super::BitwiseEq;

/// The attributes of attention.
///
/// A score is `soft_cap(scale * query · key) + bias`. The weights are the softmax of each query's
/// scores over its visible keys, after dropout.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AttentionConfig {
    /// The factor of the dot products.
    pub scale: BitwiseEq<f64>,
    /// Which key is the last that each query sees.
    pub causality: Causality,
    /// The number of keys that a causal query sees, or 0 for no limit.
    pub window: usize,
    /// `c` in `soft_cap(s) = c * tanh(s / c)`.
    pub soft_cap: Option<BitwiseEq<f64>>,
    /// The probability of zeroing a weight. The weight of key `j` is kept if
    /// `mix_bits(mix_bits(j) ^ seed) >> 1` is below `Dropout::keep_threshold`, where `seed` is the
    /// query's element of [`AttentionOperands::seeds`].
    pub dropout: Option<BitwiseEq<f64>>,
}

/// The alignment of a causal mask.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Causality {
    /// Each query sees all keys.
    None,
    /// The first query aligns with the first key.
    FromStart,
    /// The last query aligns with the last key.
    FromEnd,
}

/// The operands of attention, in order. Query head `h` uses KV head `h / (H / G)`.
#[derive(Clone, Copy, Debug)]
pub struct AttentionOperands<T> {
    /// `[B, Tq, H, D]`.
    pub queries: T,
    /// `[B, Tk, G, D]`.
    pub keys: T,
    /// `[B, Tk, G, Dv]`.
    pub values: T,
    /// `[B, H, Tq, Tk]`, in the queries' dtype or in that of the log-sum-exp. Minus infinity masks
    /// a key.
    pub bias: Option<T>,
    /// Random `u32` of shape `[B, H, Tq]`, present exactly if there is dropout.
    pub seeds: Option<T>,
}

impl AttentionConfig {
    /// The index of the result that the gradient needs to recompute the weights. It is the
    /// log-sum-exp of each query's scores, `[B, H, Tq, 2]` in f32 or f64, as two terms: the maximum
    /// `m`, and `ln(sum(exp(score - m)))`. Their sum would lose the second to a large bias. Both
    /// are 0 for a fully masked query. It has no derivative.
    pub const LOG_SUM_EXP_RESULT: usize = 1;

    /// The index of the gradient's result for the bias.
    pub const BIAS_GRADIENT_RESULT: usize = 3;

    /// Creates the attributes of attention without a mask, a soft cap or dropout.
    pub fn new(scale: f64) -> Self {
        let (scale, causality) = (BitwiseEq(scale), Causality::None);
        Self { scale, causality, window: 0, soft_cap: None, dropout: None }
    }

    /// Returns the index of the last key that query 0 sees, or `None` if attention is not causal.
    pub fn compute_diagonal<T: Sub<Output = T> + From<i32>>(
        &self,
        query_count: T,
        key_count: T,
    ) -> Option<T> {
        match self.causality {
            Causality::None => None,
            Causality::FromStart => Some(0.into()),
            Causality::FromEnd => Some(key_count - query_count),
        }
    }

    /// Names the `operands` of attention. Returns `None` if their count is invalid.
    pub fn split_operands<T: Clone>(&self, operands: &[T]) -> Option<AttentionOperands<T>> {
        let (operands, seeds) = match self.dropout {
            Some(_) => operands.split_last().map(|(seeds, rest)| (rest, Some(seeds.clone())))?,
            None => (operands, None),
        };
        let ([queries, keys, values], bias @ ([] | [_])) = operands.split_first_chunk()? else {
            return None;
        };
        let [queries, keys, values] = [queries, keys, values].map(T::clone);
        Some(AttentionOperands { queries, keys, values, bias: bias.first().cloned(), seeds })
    }

    /// Returns the index of the output of attention among the `operand_count` operands of its gradient.
    pub(crate) fn locate_output_operand(operand_count: usize) -> usize {
        operand_count - 3
    }

    /// Splits the `operands` of the gradient into those of attention, and its output, its
    /// log-sum-exp and the gradient of its output. Returns `None` if their count is invalid.
    pub fn split_gradient_operands<T: Clone>(
        &self,
        operands: &[T],
    ) -> Option<(AttentionOperands<T>, [T; 3])> {
        let (forward, rest) = operands.split_last_chunk()?;
        Some((self.split_operands(forward)?, rest.clone()))
    }
}

impl<T> IntoIterator for AttentionOperands<T> {
    type Item = T;
    type IntoIter = std::iter::Flatten<std::array::IntoIter<Option<T>, 5>>;

    fn into_iter(self) -> Self::IntoIter {
        let Self { queries, keys, values, bias, seeds } = self;
        [Some(queries), Some(keys), Some(values), bias, seeds].into_iter().flatten()
    }
}
