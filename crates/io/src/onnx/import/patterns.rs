//! Matches ops that exporters decompose, and replaces them with primitives that have fused kernels.

use std::f64::consts::SQRT_2;

use tensor_graph::ir::{BinaryOp, CompareOp, Op, UnaryOp};
use tensor_graph::{Attention, Expr};

use super::const_eval::ConstEvaluator;

/// Returns `gelu(x)` if `product` multiplies `x`, `1 + erf(x / sqrt(2))` and `0.5` in any order.
pub(super) fn match_gelu(product: Expr<'_>) -> Option<Expr<'_>> {
    match_commutative_operands(product, BinaryOp::Mul).find_map(|[pair, third]| {
        let [first, second] = pair.match_op(&Op::Binary(BinaryOp::Mul))?;
        let factors = [first, second, third];
        let x = factors.into_iter().find_map(match_erf_argument)?;
        let has_half = factors.iter().any(|factor| factor.as_splat_f64() == Some(0.5));
        (has_half && factors.iter().any(|factor| factor.is(x))).then(|| x.gelu())
    })
}

/// Returns `x` if `sum` is `1 + erf(x / sqrt(2))`, up to the rounding of the constant.
fn match_erf_argument(sum: Expr<'_>) -> Option<Expr<'_>> {
    let [erf, _] = match_commutative_operands(sum, BinaryOp::Add)
        .find(|[_, one]| one.as_splat_f64() == Some(1.0))?;
    let [argument] = erf.match_op(&Op::Unary(UnaryOp::Erf))?;
    let (x, factor) = match_constant_scaling(argument, Expr::as_splat_f64)?;
    let precision = if x.dtype().ok()?.size() == 8 { f64::EPSILON } else { f32::EPSILON.into() };
    ((factor * SQRT_2 - 1.0).abs() <= precision).then_some(x)
}

/// Returns `weights @ values` as attention if `weights` is `softmax(q @ k * scale + mask)`. The
/// scale and the mask are optional.
pub(super) fn match_attention<'g>(
    weights: Expr<'g>,
    values: Expr<'g>,
    evaluator: &ConstEvaluator<'_>,
) -> Option<Expr<'g>> {
    let last = weights.rank().ok()?.checked_sub(1)?;
    let [scores] =
        match_nan_to_zero(weights).unwrap_or(weights).match_op(&Op::Softmax { axis: last })?;
    let number = |x: Expr<'g>| {
        let source = x.match_op(&Op::Broadcast).map_or(x, |[source]| source);
        let [number] = evaluator.evaluate_constant(source)?.to_f64_vec().ok()?.try_into().ok()?;
        Some(number)
    };
    let masked = match_commutative_operands(scores, BinaryOp::Add)
        .map(|[scores, mask]| (scores, Attention::new().mask(mask)));
    masked.chain([(scores, Attention::new())]).find_map(|(scores, options)| {
        let (logits, scale) = match_constant_scaling(scores, number).unwrap_or((scores, 1.0));
        let [queries, keys] = logits.match_op(&Op::MatMul)?;
        let output = queries.attention(keys.t(), values, options.scale(scale));
        output.shape().is_ok().then_some(output)
    })
}

/// Returns `x` if `select` replaces its NaNs with 0, as exporters do for fully masked queries.
fn match_nan_to_zero(select: Expr<'_>) -> Option<Expr<'_>> {
    let [condition, zero, x] = select.match_op(&Op::Select)?;
    let [a, b] = condition.match_op(&Op::Compare(CompareOp::Ne))?;
    (a.is(x) && b.is(x) && zero.as_splat_f64() == Some(0.0)).then_some(x)
}

/// Returns `x` and the scale if `y` is `x` multiplied or divided by a constant that `number` finds.
fn match_constant_scaling<'g>(
    y: Expr<'g>,
    number: impl Fn(Expr<'g>) -> Option<f64>,
) -> Option<(Expr<'g>, f64)> {
    match y.match_op(&Op::Binary(BinaryOp::Div)) {
        Some([x, divisor]) => Some((x, number(divisor)?.recip())),
        None => match_commutative_operands(y, BinaryOp::Mul)
            .find_map(|[x, factor]| Some((x, number(factor)?))),
    }
}

/// Yields the operands in both orders if `x` is the result of `op`.
fn match_commutative_operands(x: Expr<'_>, op: BinaryOp) -> impl Iterator<Item = [Expr<'_>; 2]> {
    x.match_op(&Op::Binary(op)).into_iter().flat_map(|[a, b]| [[a, b], [b, a]])
}
