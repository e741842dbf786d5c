//! Decompositions of the primitives that have no ONNX operator.

use std::f64::consts::{FRAC_2_PI, LN_2, LN_10, PI};

use tensor_core::DType::{BF16, F32, F64, I32, I64, U8, U32, U64};
use tensor_core::Tensor;
use tensor_graph::ir::{BinaryOp as B, CompareOp, Distribution, Node, Op, ReduceOp, UnaryOp as U};
use tensor_graph::{Dim, Expr, Padding, Result, ScatterMode, Type, decompose};

use super::{conv_pool, fourier, linalg};

/// Returns the operands to emit, omitting broadcasts that ONNX's elementwise operators imply.
pub(super) fn get_emitted_operands(x: Expr<'_>) -> Result<Vec<Expr<'_>>> {
    let (mut sources, Node { op, shape, .. }) = (x.operands(), x.to_node()?);
    if !matches!(op, Op::Binary(_) | Op::Compare(_) | Op::Select) {
        return Ok(sources);
    }
    for index in 0..sources.len() {
        let Some([source]) = sources[index].match_op(&Op::Broadcast) else { continue };
        let broadcast = std::mem::replace(&mut sources[index], source);
        if !(0..shape.len()).all(|axis| sources.iter().any(|x| x.dim(axis) == shape[axis])) {
            sources[index] = broadcast;
        }
    }
    Ok(sources)
}

/// Returns an equivalent expression that is closer to ONNX, or `None` if `x` maps directly.
pub(super) fn decompose_op(x: Expr<'_>) -> Result<Option<Expr<'_>>> {
    let (g, node, operands) = (x.graph(), x.to_node()?, x.operands());
    if let Some(upcast) = upcast_operands(&node, &operands)? {
        return Ok(Some(upcast));
    }
    let Node { op, dtype, shape, .. } = &node;
    Ok(Some(match (op, &operands[..]) {
        (Op::Softmax { .. } | Op::LogSoftmax { .. }, _) => return Ok(None),
        (op, _) if op.is_composite() || matches!(op, Op::Output(_)) => {
            return Ok(decompose(op, &operands));
        }
        (&Op::Unary(op), &[x]) => return Ok(decompose_unary(op, x, dtype.is_float())),
        (Op::Random { distribution: Distribution::Bernoulli(p), .. }, _) => {
            g.uniform(F64, shape).less(p.0).cast(*dtype)
        }
        (&Op::Random { distribution, stream }, _) if dtype.size() < 4 => g
            .add_node(Op::Random { distribution, stream }, &[], Type::new(F32, shape))?
            .cast(*dtype),
        // ONNX Runtime drops an `Expand` from 1 to 0 when it optimizes.
        (Op::Broadcast, _)
            if shape.count() == 0.into()
                && let Some(empty) = shape.fixed() =>
        {
            g.constant(&Tensor::zeros(*dtype, empty)?)
        }
        (Op::Compare(CompareOp::Ne), &[a, b]) => !a.equal(b),
        (Op::Binary(B::Mod), &[a, b]) if dtype.is_float() => {
            let remainder = a % b;
            (remainder.not_equal(0.0) & (remainder.less(0.0) ^ b.less(0.0)))
                .select(remainder + b, remainder)
        }
        (Op::Binary(B::Hypot), &[a, b]) => {
            let max_abs = a.abs().maximum(b.abs());
            let is_scalable = max_abs.greater(0.0) & max_abs.is_finite();
            is_scalable
                .select(max_abs * ((a / max_abs).square() + (b / max_abs).square()).sqrt(), max_abs)
        }
        (Op::Binary(B::Atan2), &[y, x]) => {
            // The reciprocal distinguishes -0 from +0.
            let [is_below, is_left] = [y, x].map(|v| v.less(0.0) | v.recip().less(0.0));
            let acute = y.equal(0.0).select(0.0, (y / x).abs().atan());
            let angle = is_left.select(PI - acute, acute);
            is_below.select(-angle, angle)
        }
        (&Op::ComplexPart { imaginary }, &[z]) => {
            let part = if imaginary { Expr::imag } else { Expr::real };
            match z.to_node()?.op {
                Op::Variable => part(z.operands()[0]),
                Op::Constant(_) => g.constant(&x.value()?),
                _ => return Ok(None),
            }
        }
        (&Op::Fourier { kind, axis }, &[x]) => return fourier::decompose_fft(kind, axis, x, shape),
        (&Op::Pad { axis, start, step: step @ 2.. }, &[x]) => {
            let dilated = pad_to_size(x.unsqueeze(axis + 1), axis + 1, 0.into(), step.into(), 0.0)
                .merge_axes(axis);
            pad_to_size(dilated, axis, start, shape[axis], 0.0)
        }
        (&Op::IndexAdd { axis }, &[values, indices]) => {
            let indices = indices.align_to_axis(values, axis).broadcast_to(values.shape()?);
            x.zeros_like().scatter(axis, indices, values, ScatterMode::Add)
        }
        (&Op::CumulativeReduce { op, axis }, &[x]) if op != ReduceOp::Sum => {
            let (combine, start) = match op {
                ReduceOp::Min => (B::Min, x.index(axis, 0)),
                ReduceOp::Max => (B::Max, x.index(axis, 0)),
                _ => (B::Mul, x.index(axis, 0).full_like(1)),
            };
            let scan = g.scan([start]).over([x.move_axis(axis, 0)]);
            let (_, stacked) = scan.run(|total, row| {
                ([total[0].apply_binary(combine, row[0])], [total[0].apply_binary(combine, row[0])])
            })?;
            stacked[0].move_axis(0, axis)
        }
        (Op::GroupedMatMul, &[rows, weights, sizes]) => {
            let scan = g.scan([x.zeros_like()]).over([build_group_masks(rows, sizes), weights]);
            scan.run(|out, group| ([group[0].select(rows.matmul(group[1]), out[0])], []))?.0[0]
        }
        (Op::GroupedMatMulWeightGrad, &[a, b, sizes]) => {
            let (_, products) = g
                .scan([])
                .over([build_group_masks(a, sizes)])
                .run(|_, mask| ([], [mask[0].select(a, 0.0).t().matmul(mask[0].select(b, 0.0))]))?;
            products[0]
        }
        (&Op::Linalg(op), _) => return linalg::decompose_linalg(op, &operands),
        // ONNX Runtime has no per-row zero points, so they are factored out of the matmul.
        (Op::IntegerMatMul, &[a, b, a_zero, b_zero]) => {
            let quantized = if a.dtype()? == F32 { a.clamp(0.0, 255.0).cast(U8) } else { a };
            let zeros = [a_zero, b_zero].map(Expr::zeros_like);
            let raw_matmul =
                g.add_node(Op::IntegerMatMul, &[quantized, b, zeros[0], zeros[1]], node.ty())?;
            if raw_matmul.is(x) {
                return Ok(None);
            }
            let row_sums = quantized.sum(1).cast(I32) - a_zero * a.dim(1);
            raw_matmul - a_zero.outer(b.sum(0).cast(I32)) - row_sums.outer(b_zero)
        }
        _ => return conv_pool::decompose_window_op(&node, &operands),
    }))
}

/// Returns whether each of `rows` belongs to each group of a grouped matmul: `[groups, rows, 1]`.
fn build_group_masks<'g>(rows: Expr<'g>, group_sizes: Expr<'g>) -> Expr<'g> {
    let (indices, ends) = (rows.graph().arange(I64, rows.dim(0)), group_sizes.cumsum(0));
    let [starts, ends] = [ends - group_sizes, ends].map(|bounds| bounds.unsqueeze(1));
    (indices.greater_equal(starts) & indices.less(ends)).unsqueeze(2)
}

/// Prepends `before` elements of `fill` along `axis`, then crops or pads the end to size `len`.
pub(super) fn pad_to_size(x: Expr<'_>, axis: usize, before: Dim, len: Dim, fill: f64) -> Expr<'_> {
    let after = (len - before - x.dim(axis)).max(0);
    x.pad(axis, before, after, Padding::Constant(fill)).narrow(axis, 0, len)
}

/// Upcasts unsupported operand dtypes. Many operators reject bool, small integers and bf16, and a
/// few reject other integers.
fn upcast_operands<'g>(node: &Node, operands: &[Expr<'g>]) -> Result<Option<Expr<'g>>> {
    let first_data_operand = match node.op {
        Op::Unary(U::Not) | Op::Binary(B::And | B::Or | B::Xor) => return Ok(None),
        Op::Unary(_) | Op::Binary(_) | Op::Compare(_) | Op::MatMul | Op::Pad { .. } => 0,
        Op::Reduce { .. }
        | Op::ArgReduce { .. }
        | Op::ArgSort { .. }
        | Op::CumulativeReduce { op: ReduceOp::Sum, .. } => 0,
        Op::MaxPool(_) | Op::Conv { .. } | Op::ConvInputGrad { .. } | Op::ConvWeightGrad { .. } => {
            0
        }
        Op::Select => 1,
        _ => return Ok(None),
    };
    let dtype = operands[first_data_operand].dtype()?;
    let upcast_dtype = match (&node.op, dtype) {
        (_, BF16) => F32,
        _ if dtype.is_float() => return Ok(None),
        (Op::MaxPool(_), I64 | U64) => {
            bail!("`max_pool` has no ONNX equivalent for {dtype}; cast its input to i32 or f32")
        }
        (Op::MaxPool(_), _) => {
            if dtype.size() < 4 {
                F32
            } else {
                F64
            }
        }
        (Op::Binary(B::Pow), U32 | U64) => I64,
        _ if dtype.size() < 4 => I32,
        _ => return Ok(None),
    };
    let mut upcast_inputs = operands.to_vec();
    upcast_inputs[first_data_operand..].iter_mut().for_each(|x| *x = x.cast(upcast_dtype));
    let keeps_dtype = matches!(node.op, Op::Compare(_)) || node.dtype != dtype;
    let ty = Type::new(if keeps_dtype { node.dtype } else { upcast_dtype }, &node.shape);
    Ok(Some(
        upcast_inputs[0].graph().add_node(node.op.clone(), &upcast_inputs, ty)?.cast(node.dtype),
    ))
}

fn decompose_unary(op: U, x: Expr<'_>, is_float: bool) -> Option<Expr<'_>> {
    Some(match op {
        U::Ceil | U::Floor | U::Round if !is_float => x,
        U::Relu if !is_float => x.maximum(0),
        U::Neg if !is_float => 0 - x,
        U::Square => x * x,
        U::Rsqrt => x.sqrt().recip(),
        U::Cbrt => x.sign() * x.abs().pow(1.0 / 3.0),
        U::Log2 => x.log() / LN_2,
        U::Log10 => x.log() / LN_10,
        // These two forms stay accurate near 0.
        U::Expm1 => (x * 0.5).tanh() * (x.exp() + 1.0),
        U::Log1p => {
            let (log, rounded) = ((x + 1.0).log(), x + 1.0 - 1.0);
            rounded.equal(0.0).select(x, rounded.equal(x).select(log, log * (x / rounded)))
        }
        U::GeluTanhGrad => {
            let (scale, cubic) = (FRAC_2_PI.sqrt(), 0.044_715);
            // The derivative is constant outside this range, and the powers would overflow.
            let x = x.clamp(-20.0, 20.0);
            let tanh = ((x + x.cube() * cubic) * scale).tanh();
            (1.0 + tanh + x * (1.0 - tanh * tanh) * (1.0 + x * x * (3.0 * cubic)) * scale) * 0.5
        }
        _ => return None,
    })
}
