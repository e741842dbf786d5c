//! Shape inference for each primitive.

use smallvec::SmallVec;

use super::{InferenceContext, scan};
use crate::error::ensure;
use crate::ir::{Family, Fourier, IrGraph, LinalgOp, Node, Op, ReduceOp, Window};
use crate::{Dim, Dims, Result, shape};

impl InferenceContext<'_> {
    pub(super) fn infer_shape(&self) -> Result<Dims> {
        self.require_condition(self.op.family() != Family::Leaf || self.operands.is_empty())?;
        let declared = || self.require_declared_type().map(|declared| &declared.shape);
        let shape_if = |condition: bool, shape: &Dims| {
            self.require_condition(condition).map(|()| shape.clone())
        };
        match self.op {
            Op::Input(_) | Op::Argument(_) | Op::Random { .. } => declared().cloned(),
            Op::Parameter(_) => shape_if(declared()?.fixed().is_some(), declared()?),
            Op::Constant(value) => shape_if(value.layout().is_contiguous(), &value.shape().into()),
            Op::Literal(_) => Ok(shape![]),
            Op::Size(dim) => shape_if(!dim.is_undefined(), &shape![]),
            Op::Iota => shape_if(declared()?.len() == 1, declared()?),

            Op::Unary(_) | Op::ComplexPart { .. } | Op::Cast | Op::StopGradient | Op::Variable => {
                self.single_operand_shape().cloned()
            }
            Op::Binary(_) | Op::Compare(_) | Op::Complex => {
                self.operand_shapes().and_then(|[a, b]| shape_if(a == b, a))
            }
            Op::Select => self.operand_shapes().and_then(|[a, b, c]| shape_if(a == b && a == c, a)),

            Op::CumulativeReduce { axis, .. }
            | Op::ArgSort { axis, .. }
            | Op::Flip { axis }
            | Op::Softmax { axis }
            | Op::LogSoftmax { axis } => {
                self.single_operand_shape().and_then(|x| shape_if(*axis < x.len(), x))
            }
            Op::Normalize { .. } => {
                self.single_operand_shape().and_then(|x| shape_if(!x.is_empty(), x))
            }
            Op::Reduce { axes, .. } | Op::Norm { axes, .. } => {
                let x = self.single_operand_shape()?;
                self.require_condition(
                    axes.is_sorted_by(|a, b| a < b) && axes.iter().all(|&a| a < x.len()),
                )?;
                Ok(axes.iter().fold(x.clone(), |x, &axis| x.with_dim(axis, 1)))
            }
            &Op::ArgReduce { op, axis } => {
                let x = self.single_operand_shape()?;
                self.require_condition(
                    matches!(op, ReduceOp::Min | ReduceOp::Max) && axis < x.len(),
                )?;
                ensure!(
                    x[axis].fixed() != Some(0),
                    "axis {axis} of shape {x} is empty, expected a size of at least 1"
                );
                Ok(x.with_dim(axis, 1))
            }

            Op::Reshape => {
                let (x, to) = (self.single_operand_shape()?, declared()?);
                ensure!(
                    !x.count().is_provably_unequal(to.count()),
                    "cannot reshape {x} to {to}: the element counts must be equal"
                );
                Ok(to.clone())
            }
            Op::Permute(axes) => {
                let x = self.single_operand_shape()?;
                let complete = axes.len() == x.len() && (0..x.len()).all(|a| axes.contains(&a));
                ensure!(
                    complete,
                    "`axes` must be a permutation of the axes of shape {x}, got {axes:?}"
                );
                Ok(axes.iter().map(|&axis| x[axis]).collect())
            }
            Op::Broadcast => {
                let (x, to) = (self.single_operand_shape()?, declared()?);
                let is_valid =
                    x.iter().zip(to.iter()).all(|(from, to)| from == to || *from == Dim::ONE);
                ensure!(
                    is_valid && x.len() == to.len(),
                    "cannot broadcast {x} to {to}: each size must be 1 or equal to the target's"
                );
                Ok(to.clone())
            }
            &Op::Slice { axis, start, step } => shape_if(
                check_slice_bounds(self.single_operand_shape()?, declared()?, axis, start, step)?,
                declared()?,
            ),
            &Op::Pad { axis, start, step } => shape_if(
                check_slice_bounds(declared()?, self.single_operand_shape()?, axis, start, step)?,
                declared()?,
            ),
            &Op::Concat { axis } => {
                let ([x], rest) = self.split_operand_shapes()?;
                self.require_condition(
                    axis < x.len() && rest.iter().all(|y| are_shapes_equal_except_axis(x, y, axis)),
                )?;
                Ok(x.with_dim(axis, rest.iter().fold(x[axis], |len, y| len + y[axis])))
            }

            &Op::Take { axis } => {
                let [x, indices] = self.operand_shapes()?;
                self.require_condition(axis < x.len() && indices.len() == 1)
                    .map(|()| x.with_dim(axis, indices[0]))
            }
            &Op::IndexAdd { axis } => {
                let ([x, indices], to) = (self.operand_shapes()?, declared()?);
                shape_if(are_shapes_equal_except_axis(x, to, axis) && indices[..] == [x[axis]], to)
            }
            &Op::Gather { axis } => self.operand_shapes().and_then(|[x, indices]| {
                shape_if(are_shapes_equal_except_axis(x, indices, axis), indices)
            }),
            &Op::Scatter { axis, .. } => {
                let [x, indices, values] = self.operand_shapes()?;
                shape_if(are_shapes_equal_except_axis(x, indices, axis) && indices == values, x)
            }

            Op::MatMul => {
                let [a, b] = self.operand_shapes()?;
                self.require_condition(a.len() >= 2 && a.len() == b.len())?;
                let row = a.len() - 2;
                shape_if(
                    a[..row] == b[..row] && a[row + 1] == b[row],
                    &a.with_dim(row + 1, b[row + 1]),
                )
            }
            Op::GroupedMatMul => match self.operand_shapes()?.map(|shape| &shape[..]) {
                [&[m, k], &[groups, rhs_k, n], &[size_count]] => {
                    shape_if((k, groups) == (rhs_k, size_count), &shape![m, n])
                }
                _ => Err(self.create_type_mismatch_error()),
            },
            Op::GroupedMatMulWeightGrad => match self.operand_shapes()?.map(|shape| &shape[..]) {
                [&[m, k], &[rhs_m, n], &[groups]] => shape_if(m == rhs_m, &shape![groups, k, n]),
                _ => Err(self.create_type_mismatch_error()),
            },
            Op::Conv { window, groups } => {
                let ([x, w], y) = (self.operand_shapes()?, declared()?);
                shape_if(check_conv_shapes(window, *groups, x, w, y)?, y)
            }
            Op::ConvInputGrad { window, groups } => {
                let ([dy, w], dx) = (self.operand_shapes()?, declared()?);
                shape_if(check_conv_shapes(window, *groups, dx, w, dy)?, dx)
            }
            Op::ConvWeightGrad { window, groups } => {
                let ([x, dy], dw) = (self.operand_shapes()?, declared()?);
                shape_if(check_conv_shapes(window, *groups, x, dw, dy)?, dw)
            }

            Op::MaxPool(window) => shape_if(
                check_pool_shapes(window, self.single_operand_shape()?, declared()?)?,
                declared()?,
            ),
            Op::MaxPoolScatter(window) => self
                .operand_shapes()
                .and_then(|[x, dy]| shape_if(check_pool_shapes(window, x, dy)?, x)),
            Op::MaxPoolGather(window) => {
                let ([x, t], y) = (self.operand_shapes()?, declared()?);
                shape_if(check_pool_shapes(window, x, y)? && x == t, y)
            }
            Op::Unfold(window) => shape_if(
                check_unfold_shapes(window, self.single_operand_shape()?, declared()?)?,
                declared()?,
            ),
            Op::Fold(window) => shape_if(
                check_unfold_shapes(window, declared()?, self.single_operand_shape()?)?,
                declared()?,
            ),

            Op::CachedAttention { .. } => {
                let ([q, k, v, cached_k, cached_v, cache_len], mask) =
                    self.split_operand_shapes()?;
                let ([batch, queries, heads, _], [_, new, kv_heads, _]) = (&q[..], &k[..]) else {
                    return Err(self.create_type_mismatch_error());
                };
                self.require_condition(
                    are_shapes_equal_except_axis(&q.with_dim(2, *kv_heads), k, 1)
                        && are_shapes_equal_except_axis(k, v, 3),
                )?;
                let is_cache = are_shapes_equal_except_axis(k, cached_k, 1)
                    && *cached_v == v.with_dim(1, cached_k[1]);
                let is_mask_valid = || match mask[..] {
                    [mask] => mask[..] == [*batch, *heads, *queries, cached_k[1] + *new],
                    _ => mask.is_empty(),
                };
                shape_if(
                    is_cache
                        && heads.is_multiple_of(*kv_heads)
                        && cache_len[..] == [*batch]
                        && is_mask_valid(),
                    &q.with_dim(3, v[3]),
                )
            }

            Op::CustomVjp(rule) => {
                let count = self.operands.len();
                let is_valid = rule.outputs.len() < count && is_closed_rule(rule, count + 1);
                shape_if(is_valid, self.split_operand_shapes::<1>()?.0[0])
            }
            Op::LinearSolve { rule, .. } => {
                let ([x, b], captured) = self.split_operand_shapes()?;
                let is_valid = rule.outputs.len() >= 2 && is_closed_rule(rule, 1 + captured.len());
                shape_if(is_valid && x == b, x)
            }
            Op::SearchSorted { .. } => {
                let [sequences, values] = self.operand_shapes()?;
                let are_matrices = sequences.len() == 2 && values.len() == 2;
                shape_if(are_matrices && sequences[0] == values[0], values)
            }
            Op::Linalg(op) => self.infer_linalg_shape(*op),
            Op::ConjugateGradients { .. } => {
                let ([values, b, rows, columns], guess) = self.split_operand_shapes()?;
                let has_vectors = b.len() == 1 && guess.iter().all(|&guess| guess == b);
                shape_if(values.len() == 1 && values == rows && rows == columns && has_vectors, b)
            }
            Op::SparseSolve { .. } => {
                let [values, b, rows, columns] = self.operand_shapes()?;
                let has_triplets = values.len() == 1 && values == rows && rows == columns;
                shape_if(has_triplets && matches!(b.len(), 1 | 2), b)
            }
            &Op::Fourier { kind, axis } => {
                let (x, y) = (self.single_operand_shape()?, declared()?);
                let signal = match kind {
                    Fourier::OfReal => x.clone(),
                    Fourier::ToReal => y.clone(),
                    Fourier::Forward | Fourier::Backward => x.splice(0..x.len().min(1), &[]),
                };
                self.require_condition(axis < signal.len())?;
                ensure!(
                    signal[axis].fixed() != Some(0),
                    "axis {axis} of shape {signal} is empty, expected a size of at least 1"
                );
                let [reads, writes] = kind.complex_operand_and_result();
                let bins = if reads == writes { signal[axis] } else { signal[axis] / 2 + 1 };
                let spectrum = signal.with_dim(axis, bins).splice(0..0, &[2.into()]);
                shape_if((!reads || *x == spectrum) && (!writes || *y == spectrum), y)
            }

            Op::IntegerMatMul => match self.operand_shapes()?.map(|shape| &shape[..]) {
                [&[m, k], &[rhs_k, n], &[rows], &[columns]] => {
                    shape_if((k, m, n) == (rhs_k, rows, columns), &shape![m, n])
                }
                _ => Err(self.create_type_mismatch_error()),
            },
            Op::BitCast => self.single_operand_shape().cloned(),
            Op::BindDim(_) => self.single_operand_shape().and_then(|x| shape_if(x.is_empty(), x)),
            Op::Scan(body) => scan::validate_loop_body(body, self.operands).map(|()| shape![]),
            Op::Output(_) => Err(self.create_type_mismatch_error()),
            Op::Attention(_) | Op::AttentionGrad(_) | Op::Custom(_) => {
                Ok(self.infer_first_result_type()?.shape)
            }
        }
    }

    fn infer_linalg_shape(&self, op: LinalgOp) -> Result<Dims> {
        let [a, b] =
            if op.has_rhs() { self.operand_shapes()? } else { [self.single_operand_shape()?; 2] };
        let &[m, n] = a.last_chunk().ok_or_else(|| self.create_type_mismatch_error())?;
        let like_a = |matrix: &[Dim]| a.splice(a.len() - 2..a.len(), matrix);
        let is_valid_rhs = are_shapes_equal_except_axis(&like_a(&[n, n]), b, a.len() - 1);
        let (is_valid, shape) = match op {
            LinalgOp::Solve | LinalgOp::SolveLower | LinalgOp::SolveUpper => {
                (m == n && is_valid_rhs, b.clone())
            }
            LinalgOp::LuSolve | LinalgOp::LuSolveTransposed => {
                (m == n + 2 && is_valid_rhs, b.clone())
            }
            LinalgOp::LogDet | LinalgOp::Det | LinalgOp::IsDefinite => (m == n, like_a(&[])),
            LinalgOp::Cholesky => (m == n, a.clone()),
            LinalgOp::Eigh => (m == n, like_a(&[n + 1, n])),
            LinalgOp::Lu => (m == n, like_a(&[n + 2, n])),
            LinalgOp::Qr => (!(m - n).is_negative(), like_a(&[m + n, n])),
            LinalgOp::Svd => (true, like_a(&[m + n + 1, m.min(n)])),
            LinalgOp::Eig => (m == n, like_a(&[(n + 1) * 2, n])),
            LinalgOp::ComplexEig | LinalgOp::ComplexEigh => (m == n * 2, like_a(&[(n + 1) * 2, n])),
            LinalgOp::ComplexLogDet => (m == n * 2, like_a(&[2.into(), Dim::ONE])),
            LinalgOp::ComplexSvd => (m == m / 2 * 2, like_a(&[m + (n + 1) * 2, (m / 2).min(n)])),
            LinalgOp::Pinv => (true, like_a(&[n, m])),
        };
        self.require_condition(is_valid).map(|()| shape)
    }

    /// Returns the shape of the one operand.
    fn single_operand_shape(&self) -> Result<&Dims> {
        self.operand_shapes().map(|[x]| x)
    }

    /// Returns the shapes of the operands, of which there must be `N`.
    fn operand_shapes<const N: usize>(&self) -> Result<[&Dims; N]> {
        let operands =
            <[_; N]>::try_from(self.operands).map_err(|_| self.create_type_mismatch_error())?;
        Ok(operands.map(|x| &x.shape))
    }

    /// Returns the shapes of the first `N` operands, and of the rest.
    fn split_operand_shapes<const N: usize>(&self) -> Result<([&Dims; N], SmallVec<&Dims, 4>)> {
        let (first, rest) =
            self.operands.split_first_chunk().ok_or_else(|| self.create_type_mismatch_error())?;
        Ok((first.map(|x| &x.shape), rest.iter().map(|x| &x.shape).collect()))
    }
}

/// Returns whether `rule` refers only to its own earlier nodes and to `argument_count` arguments.
fn is_closed_rule(rule: &IrGraph, argument_count: usize) -> bool {
    let is_valid_node = |(id, node): (usize, &Node)| {
        let is_declared = !matches!(node.op, Op::Argument(index) if index >= argument_count);
        is_declared && node.operands.iter().all(|&x| x < id)
    };
    rule.nodes.iter().enumerate().all(is_valid_node) && rule.roots().all(|id| id < rule.nodes.len())
}

/// Returns whether both shapes have `axis`, and are equal on all other axes.
fn are_shapes_equal_except_axis(a: &Dims, b: &Dims, axis: usize) -> bool {
    axis < a.len() && a.len() == b.len() && a[..axis] == b[..axis] && a[axis + 1..] == b[axis + 1..]
}

/// Checks that `part` is the shape of a slice of `whole` at `start + i * step` along `axis`.
fn check_slice_bounds(
    whole: &Dims,
    part: &Dims,
    axis: usize,
    start: Dim,
    step: usize,
) -> Result<bool> {
    if !are_shapes_equal_except_axis(whole, part, axis) || step == 0 {
        return Ok(false);
    }
    let end =
        if part[axis].fixed() == Some(0) { start } else { start + (part[axis] - 1) * step + 1 };
    let slack = whole[axis] - end;
    let outside =
        slack.is_undefined() || [start, part[axis], slack].iter().any(|d| d.is_negative());
    ensure!(!outside, "range {start}..{end} is out of bounds for axis {axis} of shape {whole}");
    Ok(true)
}

/// Checks that sliding `window` over the NCHW input `x` can give the output `y`.
fn check_window_shapes(window: &Window, x: &Dims, y: &Dims) -> Result<bool> {
    if x.len() != 4 || y.len() != 4 {
        return Ok(false);
    }
    let steps = [("size", window.size), ("stride", window.stride), ("dilation", window.dilation)];
    for (name, value) in steps {
        let is_in_range = value.iter().all(|&n| n > 0 && n < 1 << 31);
        ensure!(is_in_range, "window `{name}` must be in 1..2^31, got {value:?}");
    }
    let padding = window.pad_before;
    ensure!(padding.iter().all(|&n| n < 1 << 31), "`padding` must be below 2^31, got {padding:?}");
    let empty = y[2..].iter().any(|&len| (len - 1).is_negative());
    ensure!(!empty, "window size {:?} exceeds the padded input of shape {x}", window.size);
    Ok(x[0] == y[0])
}

fn check_pool_shapes(window: &Window, x: &Dims, y: &Dims) -> Result<bool> {
    Ok(check_window_shapes(window, x, y)? && x[1] == y[1])
}

fn check_unfold_shapes(window: &Window, image: &Dims, columns: &Dims) -> Result<bool> {
    Ok(columns.len() == 6
        && check_window_shapes(window, image, &columns.splice(2..4, &[]))?
        && columns[1..4] == [image[1], window.size[0].into(), window.size[1].into()])
}

fn check_conv_shapes(window: &Window, groups: usize, x: &Dims, w: &Dims, y: &Dims) -> Result<bool> {
    if !check_window_shapes(window, x, y)? || w.len() != 4 {
        return Ok(false);
    }
    let divides = x[1] == w[1] * groups && w[0] == w[0] / groups * groups;
    ensure!(
        divides,
        "`weights` {w} in {groups} group(s) do not match the channels of the input {x}; expected \
         [outputs, channels / groups, ..], with outputs a multiple of groups"
    );
    Ok(y[1] == w[0] && w[2..] == window.size.map(Dim::from))
}
