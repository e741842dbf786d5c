//! Fusions of several standard operators.

use tensor_core::DType::{I32, I64};
use tensor_graph::{Expr, Result, keep};

use crate::onnx::import::broadcast::align_for_broadcast;
use crate::onnx::import::context::NodeContext;
use crate::onnx::import::operators::matmul::align_matmul_operands;
use crate::onnx::import::operators::normalize::{apply_scale_and_shift, compute_rms_norm};
use crate::onnx::import::operators::{Operator, declare_multi_output_op, declare_single_output_op};

/// The default `epsilon` of these normalizations.
const DEFAULT_EPSILON: f64 = 1e-12;

pub(super) const OPERATORS: &[Operator] = &[
    declare_single_output_op("BiasGelu", "", |ctx| sum_inputs(ctx, &[0, 1]).map(Expr::gelu)),
    declare_multi_output_op("EmbedLayerNormalization", "epsilon mask_index_type", |ctx| {
        let tables = [ctx.optional_input(2), ctx.optional_input(3), ctx.optional_input(4)];
        let look_up = |table: usize, ids| Ok(tables[table].map(|table| table.take(0, ids)));
        lower_embed_layer_norm(ctx, look_up, [ctx.input(5)?, ctx.input(6)?], ctx.optional_input(8))
    }),
    declare_single_output_op("FastGelu", "", |ctx| sum_inputs(ctx, &[0, 1]).map(Expr::gelu_tanh)),
    declare_single_output_op(
        "FusedMatMul",
        "alpha transA transB transBatchA=0 transBatchB=0",
        |ctx| {
            let operand = |index, name| {
                ctx.input(index)
                    .and_then(|x| Ok(if ctx.get_bool_attribute(name)? { x.t() } else { x }))
            };
            let [a, b] = align_matmul_operands(operand(0, "transA")?, operand(1, "transB")?)?;
            Ok(a.matmul(b) * ctx.get_float_attribute_or("alpha", 1.0)?)
        },
    ),
    declare_single_output_op("Gelu", "", |ctx| ctx.first_input().map(Expr::gelu)),
    declare_single_output_op("QuickGelu", "alpha", |ctx| {
        Ok(ctx.first_input()?
            * (ctx.first_input()? * ctx.get_float_attribute_or("alpha", 1.702)?).sigmoid())
    }),
    declare_multi_output_op("SkipLayerNormalization", "epsilon", |ctx| {
        let x = sum_inputs(ctx, &[0, 4, 1])?;
        let y = apply_scale_and_shift(
            x.standardize(get_epsilon(ctx)?),
            ctx.input(2)?,
            ctx.optional_input(3),
        )?;
        Ok(vec![y, x.mean(keep(-1)), (x.var(keep(-1), 0) + get_epsilon(ctx)?).rsqrt(), x])
    }),
    declare_multi_output_op("SkipSimplifiedLayerNormalization", "epsilon", |ctx| {
        let x = sum_inputs(ctx, &[0, 3, 1])?;
        let [y, inverse_rms] =
            compute_rms_norm(x, x.shape_and_axis(-1)?.1, ctx.input(2)?, get_epsilon(ctx)?)?;
        Ok(vec![y, inverse_rms.zeros_like(), inverse_rms, x])
    }),
];

fn get_epsilon(ctx: &NodeContext<'_, '_>) -> Result<f64> {
    ctx.get_float_attribute_or("epsilon", DEFAULT_EPSILON)
}

/// Sums the inputs at `indices`. All but the first are optional.
fn sum_inputs<'g>(ctx: &NodeContext<'_, 'g>, indices: &[usize]) -> Result<Expr<'g>> {
    let mut addends = indices[1..].iter().filter_map(|&index| ctx.optional_input(index));
    addends.try_fold(ctx.input(indices[0])?, |a, b| align_for_broadcast([a, b]).map(|[a, b]| a + b))
}

/// Returns the normalized sum of the word, position and segment embeddings (tables 0, 1 and 2 of
/// `look_up`), each sequence's length, and the unnormalized sum.
pub(super) fn lower_embed_layer_norm<'g>(
    ctx: &NodeContext<'_, 'g>,
    look_up: impl Fn(usize, Expr<'g>) -> Result<Option<Expr<'g>>>,
    [scale, shift]: [Expr<'g>; 2],
    position_ids: Option<Expr<'g>>,
) -> Result<Vec<Expr<'g>>> {
    let (g, token_ids) = (ctx.graph(), ctx.first_input()?);
    let all_ids = [
        Some(token_ids),
        position_ids.or(Some(g.arange(I64, token_ids.dim(1)))),
        ctx.optional_input(1),
    ];
    let mut total = g.scalar(scale.dtype()?, 0);
    for (table, ids) in all_ids.into_iter().enumerate() {
        if let Some(rows) = ids.map(|ids| look_up(table, ids)).transpose()?.flatten() {
            total = align_for_broadcast([total, rows]).map(|[a, b]| a + b)?;
        }
    }
    let lengths = ctx.optional_input(7).map(|mask| mask.equal(1).sum(1).cast(I32));
    let y = apply_scale_and_shift(total.standardize(get_epsilon(ctx)?), scale, Some(shift))?;
    Ok(vec![y, lengths.unwrap_or(g.zeros(I32, [token_ids.dim(0)])), total])
}
