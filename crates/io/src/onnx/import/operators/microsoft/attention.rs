//! Attention with its projections.

use tensor_core::DType::I64;
use tensor_graph::{Dim, Expr, Result, shape};

use crate::onnx::import::broadcast::constrain_dim;
use crate::onnx::import::context::NodeContext;
use crate::onnx::import::operators::attention::{
    AttentionInputs, concat_past_kv, merge_heads, split_heads,
};
use crate::onnx::import::operators::matmul::align_matmul_operands;
use crate::onnx::import::operators::quantize::{QuantizedOperand, rescale_accumulator};
use crate::onnx::import::operators::{Operator, declare_multi_output_op};

const PACKED_ATTRIBUTES: &str = "do_rotary=0 mask_filter_value num_heads past_present_share_buffer=0 \
    qkv_hidden_sizes rotary_embedding_dim=0 scale unidirectional";

pub(super) const OPERATORS: &[Operator] = &[
    declare_multi_output_op("Attention", PACKED_ATTRIBUTES, |ctx| {
        let [x, weights] = align_matmul_operands(ctx.first_input()?, ctx.input(1)?)?;
        lower_packed_attention(
            ctx,
            x.matmul(weights),
            [ctx.optional_input(3), ctx.optional_input(5)],
            ctx.optional_input(4),
        )
    }),
    declare_multi_output_op(
        "MultiHeadAttention",
        "mask_filter_value num_heads scale unidirectional",
        lower_multi_head_attention,
    ),
    declare_multi_output_op("QAttention", PACKED_ATTRIBUTES, |ctx| {
        let accumulator = QuantizedOperand::from_inputs(ctx, 0, 6)?
            .integer_matmul(QuantizedOperand::from_inputs(ctx, 1, 7)?)?;
        let projected = rescale_accumulator(accumulator, ctx.input(3)?, ctx.input(4)?)?
            .cast(ctx.input(2)?.dtype()?);
        lower_packed_attention(ctx, projected, [ctx.optional_input(5), None], ctx.optional_input(8))
    }),
];

/// Lowers attention on concatenated queries, keys and values, after adding the bias in input 2.
/// `past` and the present output stack the keys and the values.
fn lower_packed_attention<'g>(
    ctx: &NodeContext<'_, 'g>,
    projected: Expr<'g>,
    masks: [Option<Expr<'g>>; 2],
    past: Option<Expr<'g>>,
) -> Result<Vec<Expr<'g>>> {
    let projected = ctx.optional_input(2).map_or(projected, |bias| projected + bias);
    let hidden_sizes = ctx
        .get_int_list_attribute("qkv_hidden_sizes")?
        .map(|sizes| sizes.into_iter().map(Dim::from).collect());
    let widths: Vec<Dim> = hidden_sizes.unwrap_or_else(|| vec![projected.dim(-1) / 3; 3]);
    let count = widths.len();
    let Ok(qkv) = projected.split(-1, widths).try_into() else {
        bail!("`qkv_hidden_sizes` must have 3 elements, got {count}")
    };
    let [output, keys, values] =
        compute_attention(ctx, qkv, masks, [0, 1].map(|index| Some(past?.index(0, index))))?;
    Ok(vec![output, ctx.graph().stack([keys, values], 0)])
}

fn lower_multi_head_attention<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Vec<Expr<'g>>> {
    let (mut qkv, mut start) = ([ctx.first_input()?, ctx.input(1)?, ctx.input(2)?], Dim::from(0));
    for projection in &mut qkv {
        // Keys and values that are already split into heads include their bias.
        if let (Some(bias), 3) = (ctx.optional_input(3), projection.rank()?) {
            *projection += bias.narrow(0, start, projection.dim(2));
            start = start + projection.dim(2);
        }
    }
    compute_attention(
        ctx,
        qkv,
        [ctx.optional_input(4), ctx.optional_input(5)],
        [ctx.optional_input(6), ctx.optional_input(7)],
    )
    .map(Vec::from)
}

/// Returns the attention output, and the keys and values including `past`.
fn compute_attention<'g>(
    ctx: &NodeContext<'_, 'g>,
    [queries, keys, values]: [Expr<'g>; 3],
    [mask, bias]: [Option<Expr<'g>>; 2],
    past: [Option<Expr<'g>>; 2],
) -> Result<[Expr<'g>; 3]> {
    let split = |x| split_heads(x, ctx.get_optional_int_attribute("num_heads")?);
    let (keys, values) =
        (concat_past_kv(past[0], split(keys)?)?, concat_past_kv(past[1], split(values)?)?);
    let mut heads = AttentionInputs::new(split(queries)?, keys, values)?;
    if let Some(mask) = mask {
        let is_visible = build_key_mask(mask.cast(I64), queries.dim(0), heads.key_indices())?;
        heads
            .apply_mask(is_visible, ctx.get_float_attribute_or("mask_filter_value", -10_000.0)?)?;
    }
    bias.into_iter().try_for_each(|bias| heads.add_bias(bias))?;
    if ctx.get_bool_attribute("unidirectional")? {
        heads.apply_causal_mask(keys.dim(2) - queries.dim(1))?;
    }
    let scale = ctx.get_optional_float_attribute("scale")?.filter(|&scale| scale != 0.0);
    Ok([merge_heads(heads.compute_output(scale)), keys, values])
}

/// Returns which keys are visible. A 1-D `mask` holds the sequence ends, then optionally starts.
fn build_key_mask<'g>(mask: Expr<'g>, batch: Dim, key_indices: Expr<'g>) -> Result<Expr<'g>> {
    let per_sequence = |x: Expr<'g>| x.reshape(shape![batch, 1, 1, 1]);
    Ok(match mask.rank()? {
        1 if mask.dim(0) == batch * 2 => {
            let [end, start] = mask.chunks(0).map(per_sequence);
            key_indices.greater_equal(start) & key_indices.less(end)
        }
        1 => key_indices.less(per_sequence(constrain_dim(mask, 0, batch)?)),
        2 => mask.greater(0).unsqueeze(1).unsqueeze(1),
        3 => mask.greater(0).unsqueeze(1),
        _ => bail!(
            "`mask_index` or `key_padding_mask` must have rank 1, 2 or 3, got shape {}",
            mask.shape()?
        ),
    })
}
