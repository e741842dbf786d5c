//! Classification losses.

use tensor_core::DType::I64;
use tensor_graph::{Expr, Result};

use super::{NodeContext, Operator, declare_multi_output_op, declare_single_output_op};
use crate::onnx::import::broadcast::constrain_shape;

const LOSS_ATTRIBUTES: &str = "ignore_index reduction=none|sum|mean";

pub(super) const OPERATORS: &[Operator] = &[
    declare_single_output_op("NegativeLogLikelihoodLoss", LOSS_ATTRIBUTES, |ctx| {
        lower_nll_loss(ctx, ctx.first_input()?)
    }),
    declare_multi_output_op("SoftmaxCrossEntropyLoss", LOSS_ATTRIBUTES, |ctx| {
        let log_probabilities = ctx.first_input()?.log_softmax(1);
        Ok(vec![lower_nll_loss(ctx, log_probabilities)?, log_probabilities])
    }),
];

fn lower_nll_loss<'g>(ctx: &NodeContext<'_, 'g>, log_probabilities: Expr<'g>) -> Result<Expr<'g>> {
    let samples = log_probabilities.shape_and_axis(1)?.0.splice(1..2, &[]);
    let targets = constrain_shape(ctx.input(1)?, &samples)?.cast(I64);
    let is_counted = ctx
        .get_optional_int_attribute("ignore_index")?
        .map_or(targets.equal(targets), |ignored| targets.not_equal(ignored));
    let targets = is_counted.select(targets, 0);
    let target_log_probabilities = log_probabilities.gather(1, targets.unsqueeze(1)).squeeze(1);
    let weights = ctx
        .optional_input(2)
        .map_or(target_log_probabilities.full_like(1.0), |weights| weights.take(0, targets));
    let losses = is_counted.select(-target_log_probabilities * weights, 0.0);
    Ok(match ctx.get_string_attribute_or("reduction", "mean")? {
        "none" => losses,
        "sum" => losses.sum(..),
        _ => losses.sum(..) / is_counted.select(weights, 0.0).sum(..),
    })
}
