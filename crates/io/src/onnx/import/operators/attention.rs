//! Attention, rotary embeddings and KV cache updates.

use tensor_core::DType::{Bool, F32, I64};
use tensor_graph::{Attention, Dim, Expr, Padding, Result, ScatterMode, keep, shape};

use super::movement::concat_with_dim_constraints;
use super::{NodeContext, Operator, declare_multi_output_op, declare_single_output_op};
use crate::onnx::import::broadcast::{
    align_for_broadcast, broadcast_symbolic_axes, constrain_dim, constrain_shape,
};
use crate::onnx::import::context::require_some;

pub(super) const OPERATORS: &[Operator] = &[
    declare_multi_output_op(
        "Attention",
        "is_causal kv_num_heads left_window_size q_num_heads qk_matmul_output_mode=0|1|2|3 \
         right_window_size scale softcap softmax_precision",
        lower_attention,
    ),
    declare_single_output_op(
        "RotaryEmbedding",
        "interleaved num_heads rotary_embedding_dim",
        lower_rotary_embedding,
    ),
    declare_single_output_op("TensorScatter", "axis mode=linear|circular", lower_tensor_scatter),
];

/// Reshapes `[batch, time, heads * width]` to `[batch, heads, time, width]`. Keeps a 4-D input.
pub(super) fn split_heads(x: Expr<'_>, heads: Option<i64>) -> Result<Expr<'_>> {
    match x.shape()?[..] {
        [batch, time, hidden_size] => {
            let heads = require_some(
                heads.filter(|&heads| heads > 0),
                format_args!(
                    "a positive `num_heads`, `q_num_heads` or `kv_num_heads` attribute for an \
                     input of rank 3, got {}",
                    heads.map_or("none".to_owned(), |count| count.to_string())
                ),
            )?;
            Ok(x.reshape([batch, time, heads.into(), hidden_size / heads]).transpose(1, 2))
        }
        [_, _, _, _] => Ok(x),
        _ => {
            bail!("each input to split into heads must have rank 3 or 4, got shape {}", x.shape()?)
        }
    }
}

/// The inverse of [`split_heads`].
pub(super) fn merge_heads(x: Expr<'_>) -> Expr<'_> {
    x.transpose(1, 2).merge_axes(2)
}

/// Appends the keys or values `new` to the KV cache `past`.
pub(super) fn concat_past_kv<'g>(past: Option<Expr<'g>>, new: Expr<'g>) -> Result<Expr<'g>> {
    let Some(past) = past else { return Ok(new) };
    let past = constrain_shape(past, &new.shape()?.with_dim(2, past.dim(2)))?;
    Ok(new.graph().concat([past, new], 2))
}

/// 4-D queries, keys and values, and the additive bias of the attention scores.
pub(super) struct AttentionInputs<'g> {
    queries: Expr<'g>,
    keys: Expr<'g>,
    values: Expr<'g>,
    bias: Option<Expr<'g>>,
}

impl<'g> AttentionInputs<'g> {
    /// Repeats key and value heads that consecutive query heads share (grouped-query attention).
    pub(super) fn new(queries: Expr<'g>, keys: Expr<'g>, values: Expr<'g>) -> Result<Self> {
        let repeat_kv_heads = |x: Expr<'g>, width| {
            let shape = [queries.dim(0), queries.dim(1), keys.dim(2), width];
            constrain_shape(x.repeat(1, queries.dim(1) / x.dim(1)), &shape)
        };
        let values = repeat_kv_heads(values.cast(queries.dtype()?), values.dim(3))?;
        Ok(Self { queries, keys: repeat_kv_heads(keys, queries.dim(3))?, values, bias: None })
    }

    pub(super) fn key_indices(&self) -> Expr<'g> {
        self.keys.graph().arange(I64, self.keys.dim(2))
    }

    pub(super) fn add_bias(&mut self, bias: Expr<'g>) -> Result<()> {
        let scores = self.queries.shape()?.with_dim(3, self.keys.dim(2));
        let bias = broadcast_symbolic_axes(bias.cast(self.queries.dtype()?), &scores)?;
        self.bias = Some(self.bias.map_or(bias, |earlier| earlier + bias));
        Ok(())
    }

    /// Adds `penalty` to the scores where `is_visible` is false.
    pub(super) fn apply_mask(&mut self, is_visible: Expr<'g>, penalty: f64) -> Result<()> {
        self.add_bias(
            is_visible.select(is_visible.graph().scalar(self.queries.dtype()?, 0), penalty),
        )
    }

    /// Lets query `i` attend to the keys up to index `past + i`.
    pub(super) fn apply_causal_mask(&mut self, past: Dim) -> Result<()> {
        self.apply_sliding_window_mask(self.queries.graph().scalar(I64, past), None, Some(0))
    }

    /// Lets query `i` attend to the keys from `offset + i - left` to `offset + i + right`. `offset`
    /// broadcasts to `[batch, 1, 1, 1]`, and `None` leaves a side unbounded.
    pub(super) fn apply_sliding_window_mask(
        &mut self,
        offset: Expr<'g>,
        left: Option<i64>,
        right: Option<i64>,
    ) -> Result<()> {
        let query_indices = offset.graph().arange(I64, self.queries.dim(2)).unsqueeze(1);
        let distance = self.key_indices() - (query_indices + offset);
        let bounds = [
            left.map(|left| distance.greater_equal(-left)),
            right.map(|right| distance.less_equal(right)),
        ];
        match bounds.into_iter().flatten().reduce(|a, b| a & b) {
            Some(is_visible) => self.apply_mask(is_visible, f64::NEG_INFINITY),
            None => Ok(()),
        }
    }

    pub(super) fn compute_output(&self, scale: Option<f64>) -> Expr<'g> {
        let options = scale.into_iter().fold(Attention::new(), Attention::scale);
        let options = self.bias.into_iter().fold(options, Attention::mask);
        self.queries.attention(self.keys, self.values, options)
    }

    /// Like [`compute_output`](Self::compute_output), with a soft cap if `cap` is positive.
    /// `sinks` has a score for each head, which takes part in the softmax but has no value.
    pub(super) fn compute_soft_capped_output(
        &self,
        scale: Option<f64>,
        cap: f64,
        sinks: Option<Expr<'g>>,
    ) -> Result<Expr<'g>> {
        if cap <= 0.0 && sinks.is_none() {
            return Ok(self.compute_output(scale));
        }
        let [_, _, mut scores, _] = self.compute_score_stages(scale, cap)?;
        let (g, dtype) = (scores.graph(), scores.dtype()?);
        let mut values = self.values.cast(dtype);
        if let Some(sinks) = sinks {
            let column = sinks.cast(dtype).align_to_axis(scores, 1);
            scores = g.concat([scores, column.broadcast_to(scores.shape()?.with_dim(3, 1))], 3);
            values = values.pad(2, 0, 1, Padding::Constant(0.0));
        }
        // Passing the scores as the mask of `attention` keeps a masked NaN value from the output.
        let [queries, keys] =
            [scores.shape()?, values.shape()?].map(|shape| g.zeros(dtype, shape.with_dim(3, 1)));
        let output = queries.attention(keys, values, Attention::new().mask(scores));
        Ok(output.cast(self.queries.dtype()?))
    }

    /// Returns the scores after the matmul, the soft cap, the bias and the softmax, in at least f32.
    fn compute_score_stages(&self, scale: Option<f64>, cap: f64) -> Result<[Expr<'g>; 4]> {
        let (g, dtype) = (self.queries.graph(), self.queries.dtype()?);
        let dtype = if dtype.size() < 4 { F32 } else { dtype };
        let default_scale = g.scalar(dtype, self.queries.dim(3)).rsqrt();
        let scale = scale.map_or(default_scale, |scale| g.scalar(dtype, scale));
        let logits = (self.queries.cast(dtype) * scale).matmul(self.keys.cast(dtype).t());
        let capped = if cap > 0.0 { (logits / cap).tanh() * cap } else { logits };
        let biased = self.bias.map_or(capped, |bias| {
            bias.equal(f64::NEG_INFINITY).select(f64::NEG_INFINITY, capped + bias.cast(dtype))
        });
        let is_fully_masked = biased.equal(f64::NEG_INFINITY).all(keep(3));
        let weights = is_fully_masked.select(0.0, is_fully_masked.select(0.0, biased).softmax(3));
        Ok([logits, capped, biased, weights])
    }
}

/// Returns the attribute `name`, or `None` if it is absent or -1, which means unbounded.
pub(super) fn get_window_size(ctx: &NodeContext<'_, '_>, name: &str) -> Result<Option<i64>> {
    let size = ctx.get_int_attribute_or(name, -1)?;
    ensure!(size >= -1, "`{name}` must be -1 or non-negative, got {size}");
    Ok((size >= 0).then_some(size))
}

fn lower_attention<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Vec<Expr<'g>>> {
    let queries = split_heads(ctx.first_input()?, ctx.get_optional_int_attribute("q_num_heads")?)?;
    let with_past = |index| {
        let new = split_heads(ctx.input(index)?, ctx.get_optional_int_attribute("kv_num_heads")?)?;
        concat_past_kv(ctx.optional_input(index + 3), new)
    };
    let (keys, values) = (with_past(1)?, with_past(2)?);
    let mut heads = AttentionInputs::new(queries, keys, values)?;
    if let Some(mask) = ctx.optional_input(3) {
        let padded_mask =
            |fill| mask.pad(-1, 0, keys.dim(2) - mask.dim(-1), Padding::Constant(fill));
        match mask.dtype()? {
            Bool => heads.apply_mask(padded_mask(0.0), f64::NEG_INFINITY)?,
            _ => heads.add_bias(padded_mask(f64::NEG_INFINITY))?,
        }
    }
    // The number of keys that precede the first query.
    let mut offset =
        ctx.graph().scalar(I64, ctx.optional_input(4).map_or(Dim::from(0), |past| past.dim(2)));
    if let Some(lengths) = ctx.optional_input(6) {
        ensure!(
            ctx.optional_input(4).is_none(),
            "`nonpad_kv_seqlen` cannot be combined with `past_key`"
        );
        let lengths = constrain_shape(lengths, &[queries.dim(0)])?.align_to_axis(queries, 0);
        heads.apply_mask(heads.key_indices().less(lengths), f64::NEG_INFINITY)?;
        offset = lengths - queries.dim(2);
    }
    let right = get_window_size(ctx, "right_window_size")?;
    let right = if ctx.get_bool_attribute("is_causal")? { Some(0) } else { right };
    heads.apply_sliding_window_mask(offset, get_window_size(ctx, "left_window_size")?, right)?;

    let (scale, cap) =
        (ctx.get_optional_float_attribute("scale")?, ctx.get_float_attribute_or("softcap", 0.0)?);
    let output = heads.compute_soft_capped_output(scale, cap, None)?;
    let output = if ctx.first_input()?.rank()? == 3 { merge_heads(output) } else { output };
    let stage = ctx.get_int_attribute_or("qk_matmul_output_mode", 0)? as usize;
    let scores = heads.compute_score_stages(scale, cap)?[stage];
    Ok(vec![output, keys, values, scores.cast(queries.dtype()?)])
}

fn lower_rotary_embedding<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let x = split_heads(ctx.first_input()?, ctx.get_optional_int_attribute("num_heads")?)?;
    let width =
        Some(ctx.get_int_attribute_or("rotary_embedding_dim", 0)?).filter(|&width| width != 0);
    let tables = [ctx.input(1)?, ctx.input(2)?]
        .map(|table| ctx.optional_input(3).map_or(table, |indices| table.take(0, indices)));
    let y = apply_rotary_embedding(
        x,
        tables,
        width.map_or(x.dim(3), Dim::from),
        ctx.get_bool_attribute("interleaved")?,
    )?;
    Ok(if ctx.first_input()?.rank()? == 3 { merge_heads(y) } else { y })
}

/// Rotates the first `width` features of the 4-D `x`. `cos` and `sin` are
/// `[batch, time, width / 2]`.
pub(super) fn apply_rotary_embedding<'g>(
    x: Expr<'g>,
    [cos, sin]: [Expr<'g>; 2],
    width: Dim,
    is_interleaved: bool,
) -> Result<Expr<'g>> {
    let (pair, axis) =
        if is_interleaved { (shape![width / 2, 2], 4) } else { (shape![2, width / 2], 3) };
    let pairs = x.narrow(3, 0, width).reshape(x.shape()?.splice(3..4, &pair));
    let add_head_axis = |table: Expr<'g>| {
        constrain_dim(table, table.shape_and_axis(-1)?.1, width / 2).map(|table| table.unsqueeze(1))
    };
    let [a, b, cos, sin] = align_for_broadcast([
        pairs.index(axis, 0),
        pairs.index(axis, 1),
        add_head_axis(cos)?,
        add_head_axis(sin)?,
    ])?;
    let rotated = x.graph().stack([a * cos - b * sin, a * sin + b * cos], axis).merge_axes(3);
    concat_with_dim_constraints(&[rotated, x.narrow(3, width, x.dim(3) - width)], 3)
}

fn lower_tensor_scatter<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let (cache, axis) = (ctx.first_input()?, ctx.resolve_axis_attribute(ctx.first_input()?, -2)?);
    let update =
        constrain_shape(ctx.input(1)?, &cache.shape()?.with_dim(axis, ctx.input(1)?.dim(axis)))?;
    let mut indices = ctx.graph().arange(I64, update.dim(axis)).align_to_axis(cache, axis);
    if let Some(starts) = ctx.optional_input(2) {
        indices += constrain_shape(starts, &[cache.dim(0)])?.align_to_axis(cache, 0);
    }
    if ctx.get_string_attribute_or("mode", "linear")? == "circular" {
        indices = indices.modulo(cache.dim(axis));
    }
    Ok(cache.scatter(axis, indices.broadcast_to(update.shape()?), update, ScatterMode::Replace))
}
