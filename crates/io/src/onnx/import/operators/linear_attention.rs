//! The stateful layers of linear attention and state space models.

use tensor_core::DType::F32;
use tensor_graph::{Dim, Expr, Result, keep, shape};

use super::attention::{merge_heads, split_heads};
use super::{NodeContext, Operator, declare_multi_output_op};
use crate::onnx::import::broadcast::{constrain_dim, constrain_shape};
use crate::onnx::import::context::require_some;
use crate::onnx::window_axis::WindowAxis;

pub(super) const OPERATORS: &[Operator] = &[
    declare_multi_output_op(
        "CausalConvWithState",
        "activation=none|silu|swish dilation",
        lower_causal_conv,
    ),
    // `chunk_size` is a tuning hint.
    declare_multi_output_op(
        "LinearAttention",
        "chunk_size kv_num_heads q_num_heads scale update_rule=linear|gated|delta|gated_delta \
         v_num_heads",
        lower_linear_attention,
    ),
];

/// Returns the depthwise convolution, and the inputs that the next call needs as its history.
fn lower_causal_conv<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Vec<Expr<'g>>> {
    let (g, x, weights) = (ctx.graph(), ctx.first_input()?, ctx.input(1)?);
    let [batch, channels, len] = x.shape()?[..] else {
        bail!("`input` must have rank 3, got shape {}", x.shape()?)
    };
    let weights = constrain_shape(weights, &[channels, Dim::ONE, weights.dim(2)])?;
    let size = weights.dim(2);
    let size =
        require_some(size.fixed(), format_args!("`weight` with a static kernel size, got {size}"))?;
    let dilation = ctx.get_int_attribute_or("dilation", 1)?;
    ensure!(
        (1..1 << 31).contains(&size),
        "the kernel size of `weight` must be in 1..2^31, got {size}"
    );
    ensure!((1..1 << 31).contains(&dilation), "`dilation` must be in 1..2^31, got {dilation}");
    let window = WindowAxis {
        size: size as usize,
        dilation: dilation as usize,
        ..WindowAxis::identity(len)
    };
    let state_shape = [batch, channels, window.receptive_field() - 1];
    let past = ctx.optional_input(3).unwrap_or(g.zeros(x.dtype()?, state_shape));
    let history = g.concat([constrain_shape(past, &state_shape)?, x], 2);
    let output = history.with_f32_upcast(|history| {
        let dtype = history.dtype()?;
        let mut y = (history.take(2, window.tap_indices(g)) * weights.t().cast(dtype)).sum(2);
        if let Some(bias) = ctx.optional_input(2) {
            y += constrain_shape(bias, &[channels])?.cast(dtype).unsqueeze(1);
        }
        Ok(if ctx.get_string_attribute_or("activation", "none")? == "none" {
            y
        } else {
            y * y.sigmoid()
        })
    })?;
    Ok(vec![output, history.narrow(2, len, state_shape[2])])
}

/// Returns the queries, keys and values as f32 `[batch, heads, time, width]`. The keys have the
/// head count of the values, and the queries a multiple of it.
fn split_linear_attention_heads<'g>(ctx: &NodeContext<'_, 'g>) -> Result<[Expr<'g>; 3]> {
    let (query_heads, key_heads) =
        (ctx.require_int_attribute("q_num_heads")?, ctx.require_int_attribute("kv_num_heads")?);
    let value_heads = Some(ctx.get_int_attribute_or("v_num_heads", 0)?).filter(|&heads| heads != 0);
    let is_multiple = |heads: i64| heads > 0 && key_heads > 0 && heads % key_heads == 0;
    ensure!(
        is_multiple(query_heads)
            && value_heads.is_none_or(|heads| is_multiple(heads) && query_heads == key_heads),
        "`q_num_heads` ({query_heads}) must be a positive multiple of `kv_num_heads` ({key_heads}); \
         if `v_num_heads` ({}) is not 0, it must be such a multiple, and the other two must be equal",
        value_heads.unwrap_or(0)
    );
    let value_heads = value_heads.unwrap_or(key_heads);
    let queries = split_input_into_heads(ctx, 0, query_heads)?;
    let keys = constrain_dim(split_input_into_heads(ctx, 1, key_heads)?, 3, queries.dim(3))?;
    let [queries, keys] = [queries, keys].map(|x| x.repeat(1, value_heads / key_heads));
    Ok([queries, keys, split_input_into_heads(ctx, 2, value_heads)?])
}

/// Splits input `index`, which has the batch size and the length of input 0, into f32 heads.
fn split_input_into_heads<'g>(
    ctx: &NodeContext<'_, 'g>,
    index: usize,
    heads: i64,
) -> Result<Expr<'g>> {
    let (first, x) = (ctx.first_input()?, ctx.input(index)?);
    let x = constrain_shape(x, &[first.dim(0), first.dim(1), x.dim(2)])?;
    split_heads(x.cast(F32), Some(heads))
}

/// Returns the output, the final state, and the state after each token.
fn lower_linear_attention<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Vec<Expr<'g>>> {
    let (g, [queries, keys, values]) = (ctx.graph(), split_linear_attention_heads(ctx)?);
    let [batch, heads, time, _] = values.shape()?[..] else {
        bail!("`value` must have rank 3, got shape {}", ctx.input(2)?.shape()?)
    };
    let rule = ctx.get_string_attribute_or("update_rule", "gated_delta")?;
    let (is_gated, is_delta) = (rule.starts_with("gated"), rule.ends_with("delta"));
    for (index, name, is_required) in [(4, "decay", is_gated), (5, "beta", is_delta)] {
        ensure!(
            ctx.optional_input(index).is_some() == is_required,
            "`update_rule` \"{rule}\" {} input `{name}`",
            if is_required { "requires" } else { "takes no" }
        );
    }

    // In one iteration, each sequence is a `[batch, heads]` stack of matrices.
    let grouped = shape![batch, heads, queries.dim(1) / heads, time, queries.dim(3)];
    let mut sequences =
        vec![queries.reshape(grouped).transpose(2, 3), keys.unsqueeze(4), values.unsqueeze(3)];
    if is_gated {
        sequences
            .push(split_input_into_heads(ctx, 4, heads.as_concrete() as i64)?.exp().unsqueeze(4));
    }
    if is_delta {
        sequences.push(split_input_into_heads(ctx, 5, 1)?.transpose(1, 3).unsqueeze(4));
    }
    let sequences: Vec<_> = sequences.into_iter().map(|x| x.move_axis(2, 0)).collect();

    let dtype = ctx.first_input()?.dtype()?;
    let state_shape = [batch, heads, keys.dim(3), values.dim(3)];
    let past = ctx.optional_input(3).unwrap_or(g.zeros(dtype, state_shape));
    let keeps_states = ctx.node.output.get(2).is_some_and(|name| !name.is_empty());
    let scan = g.scan([constrain_shape(past, &state_shape)?.cast(F32)]).over(sequences);
    let (finals, stacked) = scan.run(|state, rows| {
        let (query, key, mut value) = (rows[0], rows[1], rows[2]);
        let decayed = if is_gated { state[0] * rows[3] } else { state[0] };
        if is_delta {
            value = rows[rows.len() - 1] * (value - (key * decayed).sum(keep(2)));
        }
        let next = decayed + key * value;
        let results = [query.matmul(next)].into_iter().chain(keeps_states.then_some(next));
        ([next], results.collect::<Vec<_>>())
    })?;

    let scale = match ctx.get_float_attribute_or("scale", 0.0)? {
        0.0 => g.scalar(F32, keys.dim(3)).rsqrt(),
        scale => g.scalar(F32, scale),
    };
    let output = merge_heads(stacked[0].merge_axes(2).move_axis(0, 2) * scale);
    let states = stacked.get(1).map(|states| states.transpose(0, 1));
    let state_dtype = past.dtype()?;
    let states = [finals[0]].into_iter().chain(states).map(|x| x.cast(state_dtype));
    Ok([output.cast(dtype)].into_iter().chain(states).collect())
}
