//! The attention and the rotary embedding of decoder models, with a KV cache of ragged sequences.

use tensor_core::DType::I64;
use tensor_graph::{Dim, Expr, Padding, Result, ScatterMode, shape};

use crate::onnx::import::broadcast::constrain_shape;
use crate::onnx::import::context::NodeContext;
use crate::onnx::import::operators::attention::{
    AttentionInputs, apply_rotary_embedding, get_window_size, merge_heads, split_heads,
};
use crate::onnx::import::operators::{Operator, declare_multi_output_op, declare_single_output_op};

pub(super) const OPERATORS: &[Operator] = &[
    declare_multi_output_op(
        "GroupQueryAttention",
        "causal=0|1 do_rotary k_quant_type=NONE kv_cache_bit_width=0 kv_num_heads \
         local_window_size num_heads qk_output=0 rotary_interleaved scale sliding_window_cache=0 \
         smooth_softmax softcap v_quant_type=NONE",
        lower_group_query_attention,
    ),
    // ONNX Runtime ignores `scale`.
    declare_single_output_op(
        "RotaryEmbedding",
        "interleaved is_packed_batching=0 num_heads rotary_embedding_dim scale",
        lower_rotary_embedding,
    ),
];

/// Returns the attention output, and the key and value caches with the new tokens.
fn lower_group_query_attention<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Vec<Expr<'g>>> {
    // The scales of a quantized cache, and the weights of a fused query and key norm.
    if let Some(index) = (12..16).find(|&index| ctx.optional_input(index).is_some()) {
        bail!("input {index} is not supported; inputs 12 to 15 must be omitted");
    }
    let (g, [mut queries, mut keys, values]) = (ctx.graph(), split_query_key_value(ctx)?);
    let (batch, time) = (queries.dim(0), queries.dim(2));
    let per_sequence = |x: Expr<'g>| x.cast(I64).reshape(shape![batch, 1, 1, 1]);
    let lengths = per_sequence(ctx.input(5)?) + 1;
    // A right-padded prompt is shorter than `time`.
    let past_lengths = lengths - ctx.optional_input(16).map_or(lengths.minimum(time), per_sequence);
    let cached_count = ctx.optional_input(3).map_or(0.into(), |past| past.dim(2));
    // This lookup fails the run unless the cache holds `past_lengths` tokens.
    let past_lengths = g.arange(I64, cached_count + 1).take(0, past_lengths);
    let positions = past_lengths + g.arange(I64, time).unsqueeze(1);

    let tables = [7, 8].map(|index| ctx.optional_input(index));
    let total_length = ctx.read_input_as_dim(6)?;
    let position_ids = ctx.optional_input(9).map_or(positions.reshape([batch, time]), |ids| {
        // In a first prompt, ONNX Runtime counts from the first ID and ignores the others.
        let is_first_prompt =
            g.scalar(I64, total_length).equal(time) & ctx.optional_input(16).is_none();
        is_first_prompt.select(ids.flatten(0).index(0, 0) + g.arange(I64, time), ids)
    });
    if ctx.get_bool_attribute("do_rotary")? {
        let [Some(cos), Some(sin)] = tables else {
            bail!("`do_rotary` requires the inputs `cos_cache` and `sin_cache`")
        };
        let rows = [cos, sin].map(|table| table.take(0, position_ids));
        for x in [&mut queries, &mut keys] {
            *x = apply_rotary_embedding(
                *x,
                rows,
                cos.dim(1) * 2,
                ctx.get_bool_attribute("rotary_interleaved")?,
            )?;
        }
    }

    let capacity = total_length.max(cached_count);
    let update_cache = |past_index, new: Expr<'g>| {
        let shape = new.shape()?.with_dim(2, cached_count);
        let past = ctx.optional_input(past_index).unwrap_or(g.zeros(new.dtype()?, &shape));
        let past = resize_axis(constrain_shape(past, &shape)?, 2, capacity)?;
        let is_cached = g.arange(I64, capacity).unsqueeze(1).less(past_lengths);
        let indices = positions.broadcast_to(new.shape()?);
        Result::<_>::Ok(is_cached.select(past, 0.0).scatter(2, indices, new, ScatterMode::Replace))
    };
    let (keys, values) = (update_cache(3, keys)?, update_cache(4, values)?);

    let mut heads = AttentionInputs::new(queries, keys, values)?;
    if let Some(bias) = ctx.optional_input(10) {
        heads.add_bias(resize_axis(bias, 3, capacity)?)?;
    }
    heads.apply_mask(heads.key_indices().less(lengths), f64::NEG_INFINITY)?;
    // The window includes the query's own key.
    let left = get_window_size(ctx, "local_window_size")?.map(|size| size - 1);
    heads.apply_sliding_window_mask(
        past_lengths,
        left,
        (ctx.get_int_attribute_or("causal", 1)? != 0).then_some(0),
    )?;

    let is_smooth = ctx.get_int_attribute_or("smooth_softmax", 0)? == 1;
    let zero_sinks = is_smooth.then_some(g.zeros(queries.dtype()?, [queries.dim(1)]));
    let output = heads.compute_soft_capped_output(
        ctx.get_optional_float_attribute("scale")?.filter(|&scale| scale != 0.0),
        ctx.get_float_attribute_or("softcap", 0.0)?,
        ctx.optional_input(11).or(zero_sinks),
    )?;
    Ok(vec![merge_heads(output), keys, values])
}

/// Returns the 4-D queries, keys and values. Without input 1, input 0 holds all three.
fn split_query_key_value<'g>(ctx: &NodeContext<'_, 'g>) -> Result<[Expr<'g>; 3]> {
    let (x, query_heads, kv_heads) = (
        ctx.first_input()?,
        ctx.require_int_attribute("num_heads")?,
        ctx.require_int_attribute("kv_num_heads")?,
    );
    ensure!(
        (1..1 << 31).contains(&query_heads),
        "`num_heads` must be in 1..2^31, got {query_heads}"
    );
    ensure!(kv_heads > 0, "`kv_num_heads` must be positive, got {kv_heads}");
    ensure!(
        query_heads % kv_heads == 0,
        "`num_heads` must be a positive multiple of `kv_num_heads`, got {query_heads} and {kv_heads}"
    );
    ensure!(x.rank()? == 3, "`query` must have rank 3, got shape {}", x.shape()?);
    if ctx.optional_input(1).is_none() {
        let packed = split_heads(x, Some(query_heads + 2 * kv_heads))?;
        let parts = packed.split(1, [query_heads, kv_heads, kv_heads]);
        return Ok([parts[0], parts[1], parts[2]]);
    }
    let queries = split_heads(x, Some(query_heads))?;
    let split_input = |index| {
        let shape = queries.shape()?.with_dim(1, kv_heads);
        constrain_shape(split_heads(ctx.input(index)?, Some(kv_heads))?, &shape)
    };
    Ok([queries, split_input(1)?, split_input(2)?])
}

/// Crops or zero-pads the end of `axis` to `len`.
fn resize_axis(x: Expr<'_>, axis: usize, len: Dim) -> Result<Expr<'_>> {
    let padding = (len - x.shape_and_axis(axis)?.0[axis]).max(0);
    Ok(x.pad(axis, 0, padding, Padding::Constant(0.0)).narrow(axis, 0, len))
}

fn lower_rotary_embedding<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let (x, mut positions) = (ctx.first_input()?, ctx.input(1)?);
    let (cos, sin) = (ctx.input(2)?, ctx.input(3)?);
    let width =
        Some(ctx.get_int_attribute_or("rotary_embedding_dim", 0)?).filter(|&width| width != 0);
    let width = width.map_or(cos.dim(1) * 2, Dim::from);
    let head_count = Some(ctx.get_int_attribute_or("num_heads", 0)?).filter(|&count| count != 0);
    let heads = split_heads(x, head_count.or((x.dim(-1) / width).fixed()))?;
    if positions.rank()? < 2 {
        // A single element is the position of the first token.
        positions = positions.reshape([1, 1]) + ctx.graph().arange(I64, heads.dim(2));
    }
    let rows = [cos, sin].map(|table| table.take(0, positions));
    let y = apply_rotary_embedding(heads, rows, width, ctx.get_bool_attribute("interleaved")?)?;
    Ok(if x.rank()? == 3 { merge_heads(y) } else { y })
}
