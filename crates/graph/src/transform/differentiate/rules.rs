//! The VJP of each primitive with respect to one operand. `y` is the result, and `g` its gradient.

use tensor_core::DType::{F64, I64};

use super::linear_solve::LinearSystem;
use super::{custom, elementwise, linalg, reverse};
use crate::error::bail;
use crate::expr::build_masked_attention;
use crate::ir::{AttentionConfig, AxisList, BinaryOp, Fourier, LinalgOp, Op, ReduceOp, UnaryOp};
use crate::{Dim, Dims, Expr, Padding, Result, ScatterMode, keep};

/// Returns the gradient of operand `index`, or `None` for zeros. Half-precision rules with
/// intermediate values are computed in f32.
pub(super) fn compute_vjp<'g>(
    op: &Op,
    operands: &[Expr<'g>],
    y: Expr<'g>,
    g: Expr<'g>,
    index: usize,
) -> Result<Option<Expr<'g>>> {
    let has_intermediates = match *op {
        Op::Unary(op) => !matches!(op, UnaryOp::Neg | UnaryOp::Abs | UnaryOp::Relu),
        Op::Binary(op) => !matches!(op, BinaryOp::Add | BinaryOp::Sub | BinaryOp::Mul),
        Op::Reduce { op, .. } => op != ReduceOp::Sum,
        _ => false,
    };
    let dtype = y.dtype()?;
    if dtype != F64 && requires_f64_gradient(op) {
        let operands: Vec<_> = operands.iter().map(|x| x.cast(F64)).collect();
        let y = y.graph.add_op(op.clone(), &operands, None)?;
        return Ok(apply_vjp_rule(op, &operands, y, g.cast(F64), index)?.map(|dx| dx.cast(dtype)));
    }
    if !has_intermediates || !dtype.is_half() {
        return apply_vjp_rule(op, operands, y, g, index);
    }
    let operands: Vec<_> = operands.iter().map(|x| x.upcast_half()).collect();
    Ok(apply_vjp_rule(op, &operands, y.upcast_half(), g.upcast_half(), index)?
        .map(|gradient| gradient.cast(dtype)))
}

/// Returns whether the rule of `op` cancels or overflows in f32. These ops compute in f64 too.
fn requires_f64_gradient(op: &Op) -> bool {
    use BinaryOp::{BesselIScaled, GammaP, GammaPGrad, GammaQ, GammaQuantile};
    matches!(
        op,
        Op::Unary(UnaryOp::Erfcx | UnaryOp::LogNdtr)
            | Op::Binary(BesselIScaled | GammaP | GammaQ | GammaPGrad | GammaQuantile)
            | Op::Linalg(LinalgOp::Det)
    )
}

#[deny(clippy::wildcard_enum_match_arm)]
fn apply_vjp_rule<'g>(
    op: &Op,
    operands: &[Expr<'g>],
    y: Expr<'g>,
    g: Expr<'g>,
    index: usize,
) -> Result<Option<Expr<'g>>> {
    let (x, first, last) = (operands[index], operands[0], operands[operands.len() - 1]);
    // Applies a primitive whose result has the shape of `x`.
    let adjoint = |op: Op, operands: &[Expr<'g>]| {
        operands[0].apply_op_with_shape(op, &operands[1..], x.shape()?)
    };
    Ok(Some(match *op {
        Op::Unary(op) => return Ok(elementwise::unary_vjp(op, x, y, g)),
        Op::Binary(op) => return Ok(elementwise::binary_vjp(op, [first, last], y, g, index)),
        Op::Select if index == 1 => first.select(g, 0.0),
        Op::Select => first.select(0.0, g),
        Op::Cast => g.cast(x.dtype()?),
        Op::Variable => g,
        Op::Complex if index == 0 => g.real(),
        Op::Complex => g.imag(),
        Op::ComplexPart { imaginary: false } => g.complex(0.0),
        Op::ComplexPart { imaginary: true } => g.zeros_like().complex(g),

        Op::Reduce { op: ReduceOp::Sum, .. } => g.broadcast_to(x.shape()?),
        Op::Reduce { op: ReduceOp::Prod, ref axes } => g * compute_exclusive_product(x, axes)?,
        Op::Reduce { ref axes, .. } => {
            let chosen = x.equal(y);
            let ties = chosen.select(g.full_like(1.0), 0.0).apply_reduce(ReduceOp::Sum, axes)?;
            (chosen | x.is_nan()).select(g / ties, 0.0)
        }
        Op::CumulativeReduce { op: ReduceOp::Sum, axis } => g.flip(axis).cumsum(axis).flip(axis),
        Op::CumulativeReduce { op: ReduceOp::Prod, axis } => cumprod_vjp(x, y, g, axis)?,
        Op::CumulativeReduce { axis, .. } => {
            // The gradient of each result goes to the last element that equals it, as in PyTorch.
            let positions = g.graph.arange(I64, x.dim(axis)).align_to_axis(x, axis);
            let sources = (x.equal(y) | x.is_nan()).select(positions, 0).cummax(axis);
            x.zeros_like().scatter(axis, sources, g, ScatterMode::Add)
        }

        Op::Reshape => adjoint(Op::Reshape, &[g])?,
        Op::Permute(ref axes) => g.permute(invert_permutation(axes)),
        Op::Broadcast => {
            let (from, to) = (x.shape()?, y.shape()?);
            g.apply_reduce(ReduceOp::Sum, &(0..to.len()).filter(|&a| from[a] != to[a]).collect())?
        }
        Op::Slice { axis, start, step } => adjoint(Op::Pad { axis, start, step }, &[g])?,
        Op::Pad { axis, start, step } => adjoint(Op::Slice { axis, start, step }, &[g])?,
        Op::Flip { axis } => g.flip(axis),

        Op::Take { axis } => adjoint(Op::IndexAdd { axis }, &[g, last])?,
        Op::IndexAdd { axis } => g.take(axis, last),
        Op::Gather { axis } => x.zeros_like().scatter(axis, last, g, ScatterMode::Add),
        Op::Scatter { axis, mode: ScatterMode::Max } => {
            let (indices, dtype) = (operands[1], g.dtype()?);
            let (base_is_max, update_is_max) =
                (first.equal(y), last.equal(y.gather(axis, indices)));
            let split_gradient = g / base_is_max.cast(dtype).scatter(
                axis,
                indices,
                update_is_max.cast(dtype),
                ScatterMode::Add,
            );
            if index == 0 {
                base_is_max.select(split_gradient, 0.0)
            } else {
                update_is_max.select(split_gradient.gather(axis, indices), 0.0)
            }
        }
        Op::Scatter { axis, mode } => scatter_vjp(axis, mode, operands[1], g, index)?,

        Op::MatMul if index == 0 => matmul_in_layout_of(x, g, last.t())?,
        Op::MatMul => matmul_in_layout_of(x, first.t(), g)?,
        Op::GroupedMatMul if index == 0 => g.grouped_matmul(operands[1].t(), last),
        // As for a matmul, transposed weights get their gradient in the layout of their source.
        Op::GroupedMatMul => match x.match_op::<1>(&Op::Permute([0, 2, 1].into_iter().collect())) {
            Some(_) => g.apply_op(Op::GroupedMatMulWeightGrad, &[first, last])?.t(),
            None => first.apply_op(Op::GroupedMatMulWeightGrad, &[g, last])?,
        },
        Op::GroupedMatMulWeightGrad if index == 0 => operands[1].grouped_matmul(g.t(), last),
        Op::GroupedMatMulWeightGrad => first.grouped_matmul(g, last),

        Op::Conv { window, groups }
        | Op::ConvInputGrad { window, groups }
        | Op::ConvWeightGrad { window, groups } => {
            // All three ops are partial derivatives of one trilinear form in input, weights and
            // `dy`.
            #[expect(clippy::wildcard_enum_match_arm, reason = "only the third is left")]
            let (form, missing) = match op {
                Op::Conv { .. } => ([first, last, g], index),
                Op::ConvInputGrad { .. } => ([g, last, first], 2 - index),
                _ => ([first, g, last], 2 * index),
            };
            match (missing, form) {
                (0, [_, w, dy]) => adjoint(Op::ConvInputGrad { window, groups }, &[dy, w])?,
                (1, [images, _, dy]) => {
                    adjoint(Op::ConvWeightGrad { window, groups }, &[images, dy])?
                }
                (_, [images, w, _]) => adjoint(Op::Conv { window, groups }, &[images, w])?,
            }
        }
        Op::MaxPoolScatter(_) | Op::MaxPoolGather(_) if index == 0 => return Ok(None),
        Op::MaxPool(window) | Op::MaxPoolGather(window) => {
            adjoint(Op::MaxPoolScatter(window), &[first, g])?
        }
        Op::MaxPoolScatter(window) => adjoint(Op::MaxPoolGather(window), &[first, g])?,
        Op::Unfold(window) => adjoint(Op::Fold(window), &[g])?,
        Op::Fold(window) => adjoint(Op::Unfold(window), &[g])?,

        Op::Softmax { axis } => y * (g - (g * y).sum(keep(axis))),
        Op::LogSoftmax { axis } => g - y.exp() * g.sum(keep(axis)),
        Op::Normalize { eps } => {
            x.decompose_standardize(eps.0)[1] * (g - g.mean(keep(-1)) - y * (g * y).mean(keep(-1)))
        }
        Op::Norm { p, .. } => g * x.compute_norm_gradient(p.0, y),
        // Plain attention has a kernel for its gradient.
        Op::CachedAttention { window, scale, soft_cap } => {
            let mut operands = operands.to_vec();
            operands[index] = x.variable();
            let op = Op::Attention(AttentionConfig { soft_cap, ..AttentionConfig::new(scale.0) });
            let expanded = g.graph.add_results(op, &build_masked_attention(&operands, window)?)?[0];
            return Ok(reverse::backpropagate(g.graph, &[(expanded, g)], &[operands[index]])?[0]);
        }

        Op::CustomVjp(_) | Op::Custom(_) => {
            return custom::UserRule::new(op, operands, &[y], index).compute_vjp(g);
        }

        Op::Linalg(op) => return linalg::linalg_vjp(op, first, y, g, index),
        Op::LinearSolve { ref rule, is_adjoint } => {
            let system = LinearSystem { rule, is_adjoint, captured: &operands[2..] };
            return system.compute_vjp(y, g, index);
        }
        Op::ConjugateGradients { .. } if index > 1 => return Ok(None),
        Op::ConjugateGradients { .. } => {
            // If `g` is a multiple of `b`, as for an energy or a compliance, `y` solves it already.
            let (rows, columns) = (operands[2], operands[3]);
            let b_gradient = first.apply_op(op.clone(), &[g, columns, rows, y.stop_gradient()])?;
            if index == 1 { b_gradient } else { -(b_gradient.take(0, rows) * y.take(0, columns)) }
        }
        Op::SparseSolve { is_positive_definite, is_transposed } => {
            let transposed =
                Op::SparseSolve { is_positive_definite, is_transposed: !is_transposed };
            let b_gradient = first.apply_op(transposed, &[g, operands[2], operands[3]])?;
            let [rows, columns] = if is_transposed { [3, 2] } else { [2, 3] }.map(|i| operands[i]);
            let products = || -(b_gradient.take(0, rows) * y.take(0, columns));
            match (index, y.rank()?) {
                (1, _) => b_gradient,
                (_, 1) => products(),
                _ => products().sum(1),
            }
        }
        Op::Fourier { kind, axis } => fourier_vjp(kind, axis, x, g)?,

        // These have no differentiable operand, or the backward pass handles them itself.
        Op::Input(_)
        | Op::Parameter(_)
        | Op::Constant(_)
        | Op::Literal(_)
        | Op::Size(_)
        | Op::Iota
        | Op::Random { .. }
        | Op::Argument(_)
        | Op::Compare(_)
        | Op::StopGradient
        | Op::ArgReduce { .. }
        | Op::ArgSort { .. }
        | Op::SearchSorted { .. }
        | Op::IntegerMatMul
        | Op::BitCast
        | Op::BindDim(_)
        | Op::Concat { .. }
        | Op::Scan(_)
        | Op::Attention(_)
        | Op::AttentionGrad(_)
        | Op::Output(_) => return Ok(None),
    }))
}

/// Computes `a @ b`. If `x` is a transposed matrix, the result is built as a transpose too, so the
/// transposes cancel and the source matrix gets its gradient in its own layout.
pub(super) fn matmul_in_layout_of<'g>(x: Expr<'g>, a: Expr<'g>, b: Expr<'g>) -> Result<Expr<'g>> {
    let mut swapped: AxisList = (0..x.rank()?).collect();
    swapped.swap(x.rank()? - 2, x.rank()? - 1);
    match x.match_op::<1>(&Op::Permute(swapped)) {
        Some(_) => Ok(b.t().apply_op(Op::MatMul, &[a.t()])?.t()),
        None => a.apply_op(Op::MatMul, &[b]),
    }
}

fn invert_permutation(order: &[usize]) -> AxisList {
    let mut inverse: AxisList = (0..order.len()).collect();
    inverse.sort_by_key(|&position| order[position]);
    inverse
}

/// Returns, for each element, the product of the other elements along `axes`. It uses prefix and
/// suffix products (recursive doubling) and no division, so it is correct at zeros for every order.
fn compute_exclusive_product<'g>(x: Expr<'g>, axes: &[usize]) -> Result<Expr<'g>> {
    /// A symbolic dimension is assumed to be at most two to this power.
    const MAX_DOUBLINGS: u32 = 32;
    let (rows, order) = x.merge_axes_to_end(axes)?;
    let len = rows.dim(-1);
    let shift_right = |x: Expr<'g>, distance: Dim| {
        x.narrow(-1, 0, len - distance).pad(-1, distance, 0, Padding::Constant(1.0))
    };
    let before = |x: Expr<'g>| {
        let distances = (0..MAX_DOUBLINGS)
            .map(|power| len.min(1_i64 << power))
            .take_while(|&distance| distance != len);
        distances.fold(shift_right(x, len.min(1)), |running, distance| {
            running * shift_right(running, distance)
        })
    };
    let others = before(rows) * before(rows.flip(-1)).flip(-1);
    Ok(others
        .reshape(order.iter().map(|&axis| x.dim(axis)).collect::<Dims>())
        .permute(invert_permutation(&order)))
}

/// Multiplies the exclusive prefix product by a reverse scan of the later results' gradients. It
/// uses no division, so it is correct at zeros for every order.
fn cumprod_vjp<'g>(x: Expr<'g>, y: Expr<'g>, g: Expr<'g>, axis: usize) -> Result<Expr<'g>> {
    let before = y.pad(axis, 1, 0, Padding::Constant(1.0)).narrow(axis, 0, x.dim(axis));
    let zeros = g.graph.zeros(g.dtype()?, x.shape()?.splice(axis..axis + 1, &[]));
    let scan = g.graph.scan([zeros]).over([x, g].map(|x| x.move_axis(axis, 0))).reverse(true);
    let (_, after) =
        scan.run(|later, row| ([row[0] * (row[1] + later[0])], [row[1] + later[0]]))?;
    Ok(before * after[0].move_axis(0, axis))
}

fn scatter_vjp<'g>(
    axis: usize,
    mode: ScatterMode,
    indices: Expr<'g>,
    g: Expr<'g>,
    index: usize,
) -> Result<Expr<'g>> {
    Ok(match (mode, index) {
        (ScatterMode::Add, 0) => g,
        (ScatterMode::Add, _) => g.gather(axis, indices),
        (ScatterMode::Replace, 0) => {
            g.scatter(axis, indices, g.graph.scalar(g.dtype()?, 0.0), mode)
        }
        (ScatterMode::Replace, _) if indices.dim(axis) == Dim::ONE => g.gather(axis, indices),
        // With duplicate indices, only the last value written has a gradient.
        (ScatterMode::Replace, _) => {
            mark_last_occurrences(indices, axis, g.dim(axis))?.select(g.gather(axis, indices), 0.0)
        }
        _ => bail!("scatter has no gradient for `mode` {mode:?}; expected Add or Replace"),
    })
}

/// Returns whether each of `indices`, which are in `0..len`, has no duplicate later along `axis`.
/// The result broadcasts to the shape of `indices`.
fn mark_last_occurrences(indices: Expr<'_>, axis: usize, len: Dim) -> Result<Expr<'_>> {
    /// Sorting costs about as much for each index as filling this many elements of a table.
    const SORT_COST: i64 = 16;
    /// A shorter sort is dominated by its kernel calls.
    const MIN_SORT_LEN: i64 = 32;
    let (g, count) = (indices.graph, indices.dim(axis));
    let distinct = indices.match_op(&Op::Broadcast).map_or(indices, |[source]| source);
    let indices = distinct.broadcast_to(distinct.shape()?.with_dim(axis, count));
    let sort_len = count.fixed().unwrap_or(0).max(MIN_SORT_LEN);
    if count == len || len.fixed().is_some_and(|len| len / SORT_COST < sort_len) {
        let positions = g.arange(I64, count).align_to_axis(indices, axis);
        let table = g.zeros(I64, indices.shape()?.with_dim(axis, len));
        let last_positions = table.scatter(axis, indices, positions, ScatterMode::Replace);
        return Ok(last_positions.gather(axis, indices).equal(positions));
    }
    // The sort is stable, so only the last of equal indices differs from its successor.
    let order = indices.argsort(axis);
    let padded = indices.gather(axis, order).pad(axis, 0, 1, Padding::Constant(-1.0));
    let successors = padded.narrow(axis, 1, count);
    Ok(successors.scatter(axis, order, successors, ScatterMode::Replace).not_equal(indices))
}

/// Computes the VJP of a Fourier transform. Most bins of a half spectrum occur twice in the full
/// one.
fn fourier_vjp<'g>(kind: Fourier, axis: usize, x: Expr<'g>, g: Expr<'g>) -> Result<Expr<'g>> {
    match kind {
        Fourier::Forward => g.apply_fourier(Fourier::Backward, axis, g.dim(axis + 1)),
        Fourier::Backward => g.apply_fourier(Fourier::Forward, axis, g.dim(axis + 1)),
        Fourier::OfReal => {
            let len = x.dim(axis);
            (g / g.compute_bin_multiplicities(axis + 1, len)?).apply_fourier(
                Fourier::ToReal,
                axis,
                len,
            )
        }
        Fourier::ToReal => {
            let len = g.dim(axis);
            Ok(g.apply_fourier(Fourier::OfReal, axis, len)?
                * x.compute_bin_multiplicities(axis + 1, len)?)
        }
    }
}
