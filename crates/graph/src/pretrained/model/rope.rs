//! RoPE scaling, which extends a model's context length.

use std::f64::consts::TAU;

use tensor_core::DType::F64;
use tensor_core::Tensor;

use super::config::{RopeConfig, RopeScaling};
use super::transformer::SequenceContext;
use crate::{Expr, Result, Rotary, keep};

impl RopeConfig {
    /// Rotates the queries and keys, `[batch, time, heads, head_dim]`.
    pub(super) fn rotate<'g>(
        &self,
        queries_and_keys: [Expr<'g>; 2],
        head_dim: usize,
        context: SequenceContext<'_, 'g>,
    ) -> Result<[Expr<'g>; 2]> {
        let (g, positions) = (context.positions.graph, context.positions);
        let rotary = Rotary::new(self.width, self.base)
            .interleaved(self.is_interleaved)
            .map_frequencies(|pair, frequency| self.scale_frequency(pair, frequency));
        let factors = self.compute_length_dependent_factors(context)?;
        let rotated =
            queries_and_keys.map(|x| rotary.turn_scaled(x, positions.unsqueeze(2), factors));
        if self.attention_factor == 1.0 {
            return Ok(rotated);
        }
        let get_gain = |index| if index < self.width { self.attention_factor as f32 } else { 1.0 };
        let gains = g.constant(&Tensor::from_fn([head_dim], get_gain)?);
        Ok(rotated.map(|x| x * gains))
    }

    /// Returns the context length, which some kinds of scaling extend beyond `max_positions`.
    pub(super) fn extend_context_length(&self, max_positions: usize) -> usize {
        match self.scaling {
            RopeScaling::Dynamic { factor, original_length }
            | RopeScaling::Yarn { factor, original_length, .. } => {
                max_positions.max((factor * original_length as f64) as usize)
            }
            _ => max_positions,
        }
    }

    fn scale_frequency(&self, pair: usize, frequency: f64) -> f64 {
        // Slow pairs are interpolated, and fast ones keep their frequency.
        let blend = |factor: f64, unscaled_share: f64| {
            let share = unscaled_share.clamp(0.0, 1.0);
            frequency * (share + (1.0 - share) / factor)
        };
        match self.scaling {
            RopeScaling::Divisors(ref divisors) => frequency / divisors[pair],
            RopeScaling::Llama3 { factor, original_length, low_freq_factor, high_freq_factor } => {
                let rotations = original_length as f64 * frequency / TAU;
                blend(factor, (rotations - low_freq_factor) / (high_freq_factor - low_freq_factor))
            }
            RopeScaling::Yarn { factor, original_length, beta_fast, beta_slow, truncate } => {
                let width = self.width as f64;
                // The indices of the pairs that make that many rotations in the original context.
                let [first, last] = [beta_fast, beta_slow].map(|rotations| {
                    width / 2.0 * (original_length as f64 / (rotations * TAU)).log(self.base)
                });
                let (first, last) =
                    if truncate { (first.floor(), last.ceil()) } else { (first, last) };
                let (first, last) = (first.max(0.0), last.min(width - 1.0));
                let ramp_len = if first == last { 1e-3 } else { last - first };
                blend(factor, 1.0 - (pair as f64 - first) / ramp_len)
            }
            RopeScaling::Dynamic { .. } | RopeScaling::LongRope { .. } => frequency,
        }
    }

    /// Returns the factor of each pair's frequency as f64 `[batch, 1, 1, pairs]`, if it depends on
    /// the sequence length.
    fn compute_length_dependent_factors<'g>(
        &self,
        context: SequenceContext<'_, 'g>,
    ) -> Result<Option<Expr<'g>>> {
        let (g, positions, pairs) = (context.positions.graph, context.positions, self.width / 2);
        let get_lengths = || {
            // As in transformers, a padded batch has the length of its longest sequence.
            let lengths = (context.cache)
                .map_or_else(|| positions.max(keep(..)) + 1, |x| x.sequence_lengths(positions));
            lengths.cast(F64).unsqueeze(-1).unsqueeze(-1)
        };
        Ok(match &self.scaling {
            RopeScaling::Dynamic { factor, original_length } => {
                let growth = (get_lengths() / *original_length as f64).maximum(1.0);
                let exponents = g.arange(F64, pairs) * (-2.0 / (self.width as f64 - 2.0).max(1.0));
                Some((((growth - 1.0) * *factor + 1.0).log() * exponents).exp())
            }
            RopeScaling::LongRope { original_length, short_divisors, long_divisors } => {
                let [short, long] = [short_divisors, long_divisors]
                    .map(|divisors| Tensor::from_fn([pairs], |pair| divisors[pair].recip()));
                let is_long = get_lengths().greater(*original_length as f64);
                Some(is_long.select(g.constant(&long?), g.constant(&short?)))
            }
            _ => None,
        })
    }
}
