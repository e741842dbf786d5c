//! Multi-head attention.

use tensor_core::Init;

use super::layer_config::{ExistingParams, create_fan_in_uniform_init};
use super::linear::Affine;
use super::{Layer, Linear, Spec, swap_batch_and_time_if};
use crate::error::ensure;
use crate::{Attention, Expr, Params, Result, shape};

const PACKED_NAMES: [&str; 2] = ["in_proj_weight", "in_proj_bias"];
const OUT_NAMES: [&str; 2] = ["out_proj.weight", "out_proj.bias"];

/// Attention with several heads, on `[positions, batch, width]` unless
/// [`batch_first`](Self::batch_first). As a [`Layer`] it attends from a sequence to itself.
#[derive(Clone, Debug)]
pub struct MultiheadAttention {
    name: String,
    packed: Linear,
    out: Linear,
    heads: usize,
    causal: bool,
    dropout: f64,
    batch_first: bool,
}

impl MultiheadAttention {
    /// Adds `in_proj_weight [3 * width, width]` and `in_proj_bias`, for queries, keys and values in
    /// that order, and `out_proj.weight` and `out_proj.bias`.
    ///
    /// # Errors
    /// If `heads` does not divide `width`, a name already exists, or initialization fails.
    pub fn new(
        params: &mut Params,
        spec: impl Into<Spec>,
        width: usize,
        heads: usize,
    ) -> Result<Self> {
        let spec = spec.into();
        check_head_count(&spec.name, heads, width)?;
        let mut projection = |names, outputs, init| {
            Linear::with_param_names(params, &spec, names, [outputs, width], [init, Init::Zeros])
        };
        let xavier = Init::XavierUniform { gain: 1.0 };
        let packed = projection(PACKED_NAMES, width.saturating_mul(3), xavier)?;
        let out = projection(OUT_NAMES, width, create_fan_in_uniform_init(width))?;
        Ok(Self {
            name: spec.name,
            packed,
            out,
            heads,
            causal: false,
            dropout: 0.0,
            batch_first: false,
        })
    }

    /// Creates the layer from the existing parameters that [`new`](Self::new) lists. The biases are
    /// optional.
    ///
    /// # Errors
    /// If a weight is missing, a shape does not match, or `heads` does not divide the width.
    pub fn from_params(params: &Params, name: &str, heads: usize) -> Result<Self> {
        let existing = ExistingParams { params, name };
        let width = existing.get_with_rank(PACKED_NAMES[0], 2)?.shape()[1];
        check_head_count(name, heads, width)?;
        let packed =
            Linear::from_existing(existing, PACKED_NAMES, [width.saturating_mul(3), width])?;
        let out = Linear::from_existing(existing, OUT_NAMES, [width, width])?;
        Ok(Self {
            name: name.into(),
            packed,
            out,
            heads,
            causal: false,
            dropout: 0.0,
            batch_first: false,
        })
    }

    /// Sets whether position `i` attends only to positions up to `i`.
    #[must_use]
    pub fn causal(self, causal: bool) -> Self {
        Self { causal, ..self }
    }

    /// Sets the [dropout](Attention::dropout) probability of the attention weights.
    #[must_use]
    pub fn dropout(self, probability: f64) -> Self {
        Self { dropout: probability, ..self }
    }

    /// Sets whether sequences are `[batch, positions, width]`.
    #[must_use]
    pub fn batch_first(self, batch_first: bool) -> Self {
        Self { batch_first, ..self }
    }

    /// Attends from `queries` to another sequence. The mask is as for [`Attention::mask`]: its
    /// bools are true where a query *may* attend to a key, the opposite of PyTorch's layer.
    #[track_caller]
    pub fn attend<'g>(
        &self,
        queries: Expr<'g>,
        keys: Expr<'g>,
        values: Expr<'g>,
        mask: Option<Expr<'g>>,
    ) -> Expr<'g> {
        queries.graph.build_layer("multihead_attention", &self.name, || {
            for (name, x) in [("queries", queries), ("keys", keys), ("values", values)] {
                ensure!(x.rank()? == 3, "`{name}` must have rank 3, got shape {}", x.shape()?);
            }
            let [q, k, v] = self.project_qkv([queries, keys, values]).map(|x| {
                let split =
                    x.reshape(shape![x.dim(0), x.dim(1), self.heads, x.dim(2) / self.heads]);
                swap_batch_and_time_if(split, !self.batch_first).transpose(1, 2)
            });
            let options = Attention::new().causal(self.causal).dropout(self.dropout);
            let options = mask.into_iter().fold(options, Attention::mask);
            let attended = q.attention(k, v, options).transpose(1, 2);
            Ok(self
                .out
                .to_affine(queries)
                .forward(swap_batch_and_time_if(attended, !self.batch_first).flatten(2)))
        })
    }

    /// Projects queries, keys and values, in one matmul if they are the same sequence.
    fn project_qkv<'g>(&self, sequences: [Expr<'g>; 3]) -> [Expr<'g>; 3] {
        let packed = self.packed.to_affine(sequences[0]);
        if sequences.iter().all(|x| x.is(sequences[0])) {
            return packed.forward(sequences[0]).chunks(-1);
        }
        [0, 1, 2].map(|i| {
            let third = |x: Expr<'g>| x.chunks::<3>(0)[i];
            Affine { weight: third(packed.weight), bias: packed.bias.map(third) }
                .forward(sequences[i])
        })
    }
}

impl Layer for MultiheadAttention {
    fn forward<'g>(&self, x: Expr<'g>) -> Expr<'g> {
        self.attend(x, x, x, None)
    }
}

fn check_head_count(name: &str, heads: usize, width: usize) -> Result<()> {
    ensure!(
        heads > 0 && width.is_multiple_of(heads),
        "attention `{name}`: `heads` must divide `width`, got {heads} heads and width {width}"
    );
    Ok(())
}
