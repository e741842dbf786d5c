//! Rotary position embeddings (RoPE).

use tensor_core::DType::F64;
use tensor_core::Tensor;

use crate::error::{bail, ensure};
use crate::{Dim, Expr, shape};

/// Rotary position embedding (RoPE). Each pair of elements of a query or key is rotated by an angle
/// proportional to its position, so that attention scores depend on relative position.
///
/// ```
/// use tensor_graph::prelude::*;
///
/// let g = Graph::new();
/// let queries = g.input("queries", F32, shape![1, 8, "tokens", 64]);
/// let rotated = Rotary::new(64, 1e4).turn(queries, g.arange(I64, queries.dim(2)));
/// assert_eq!(rotated.shape()?, queries.shape()?);
/// # Ok::<(), tensor_graph::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
#[doc(alias = "rope")]
pub struct Rotary {
    width: usize,
    frequencies: Vec<f64>,
    is_interleaved: bool,
}

impl Rotary {
    /// Creates a RoPE for the first `width` elements. Pair `i` has frequency `base^(-2 i / width)`.
    /// Element `i` is paired with `i + width / 2`, as in Hugging Face Transformers.
    pub fn new(width: usize, base: f64) -> Self {
        let frequencies = (0..width / 2).map(|pair| base.powf(-2.0 * pair as f64 / width as f64));
        Self { width, frequencies: frequencies.collect(), is_interleaved: false }
    }

    /// Sets whether adjacent elements form the pairs, as in GPT-J and Llama's GGUF files.
    pub fn interleaved(self, is_interleaved: bool) -> Self {
        Self { is_interleaved, ..self }
    }

    /// Replaces each frequency with `transform(pair_index, frequency)`. Models use this for RoPE
    /// scaling, which extends their context length.
    pub fn map_frequencies(mut self, mut transform: impl FnMut(usize, f64) -> f64) -> Self {
        self.frequencies
            .iter_mut()
            .enumerate()
            .for_each(|(pair, frequency)| *frequency = transform(pair, *frequency));
        self
    }

    /// Applies RoPE to the last axis of `x`. `positions` broadcasts to the other axes.
    #[track_caller]
    #[doc(alias = "apply_rope", alias = "apply_rotary_pos_emb")]
    pub fn turn<'g>(&self, x: Expr<'g>, positions: Expr<'g>) -> Expr<'g> {
        self.turn_scaled(x, positions, None)
    }

    /// Like [`turn`](Self::turn), with the frequencies multiplied by f64 `factors [.., pairs]`.
    #[track_caller]
    pub(crate) fn turn_scaled<'g>(
        &self,
        x: Expr<'g>,
        positions: Expr<'g>,
        factors: Option<Expr<'g>>,
    ) -> Expr<'g> {
        let (g, width, pairs) = (x.graph, self.width, self.frequencies.len());
        g.define("rotary", || {
            let (shape, last) = x.shape_and_axis(-1)?;
            ensure!(width.is_multiple_of(2), "`width` must be even, got {width}");
            if let Some(frequency) = self.frequencies.iter().find(|x| !x.is_finite()) {
                bail!("`frequencies` must be finite, got {frequency}; `base` must be positive");
            }
            positions.broadcast_to(&shape[..last]).shape()?;
            // The first element of a pair gets the negated angle, which flips the sign of its sine.
            let signed = |element: usize| match self.is_interleaved {
                true => self.frequencies[element / 2] * [-1.0, 1.0][element % 2],
                false => self.frequencies[element % pairs] * [-1.0, 1.0][element / pairs],
            };
            let mut angles =
                positions.cast(F64).unsqueeze(-1) * g.constant(&Tensor::from_fn([width], signed)?);
            if let Some(factors) = factors {
                angles *=
                    if self.is_interleaved { factors.repeat(-1, 2) } else { factors.tile(-1, 2) };
            }
            let (pair, axis) =
                if self.is_interleaved { (shape![pairs, 2], -1) } else { (shape![2, pairs], -2) };
            let split_pairs = |x: Expr<'g>| {
                x.shape().map(|all| x.reshape(all.splice(all.len() - 1..all.len(), &pair)))
            };
            let rotated = x.narrow(last, 0, width).with_f32_upcast(|x| {
                let (x, dtype) = (split_pairs(x)?, x.dtype()?);
                let rotated = x * split_pairs(angles.cos().cast(dtype))?
                    + x.flip(axis) * split_pairs(angles.sin().cast(dtype))?;
                Ok(rotated.merge_axes(last))
            })?;
            let unrotated_len = shape[last] - width;
            Ok(if unrotated_len == Dim::from(0) {
                rotated
            } else {
                g.concat([rotated, x.narrow(last, width, unrotated_len)], last)
            })
        })
    }
}
