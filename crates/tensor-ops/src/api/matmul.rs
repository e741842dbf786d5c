//! Matmul and other tensor contractions.

use tensor_core::{DType, Error, Position, Result, Shape, Tensor, TensorView};

use super::operand::{CowTensor, Operand, Value};
use super::output::Output;
use super::{Axes, TensorOps, elementwise, reduce};
use crate::kernel::{self, BinaryOp, EinsumOperand, ReduceOp};

/// Broadcasts the batch axes (all but the last two) of `a` and `b` to a common shape.
pub(crate) fn broadcast_batch_axes<'a>(
    op: &'static str,
    [a, b]: [TensorView<'a>; 2],
) -> Result<[TensorView<'a>; 2]> {
    let [(a_batch, a_matrix), (b_batch, b_matrix)] =
        [&a, &b].map(|x| x.shape().split_at(x.rank() - 2));
    if a_batch == b_batch {
        return Ok([a, b]);
    }
    let make_error = |_| Error::shape(op, "the batch axes must broadcast", &[a.shape(), b.shape()]);
    let batch = Shape::from(a_batch).broadcast(b_batch).map_err(make_error)?;
    Ok([
        a.broadcast_to(concat_shapes(&batch, a_matrix))?,
        b.broadcast_to(concat_shapes(&batch, b_matrix))?,
    ])
}

pub(crate) fn concat_shapes(first: &[usize], second: &[usize]) -> Shape {
    first.iter().chain(second).copied().collect()
}

pub(super) fn matmul(x: &TensorView, other: Value, out: &mut Output) -> Result<()> {
    let other = other.coerce_to_dtype(out.op, x.dtype())?;
    let other = other.view();
    let contracted_dim = other.shape().get(other.rank().saturating_sub(2));
    if contracted_dim.is_none() || contracted_dim != x.shape().last() {
        let reason = "`self` and `other` must have shapes [.., m, k] and [.., k, n]";
        return Err(Error::shape(out.op, reason, &[x.shape(), other.shape()]));
    }
    let a = if x.rank() == 1 { x.unsqueeze(0)? } else { x.view() };
    let b = if other.rank() == 1 { other.unsqueeze(1)? } else { other.view() };
    let [a, b_broadcast] = broadcast_batch_axes(out.op, [a, b.view()])?;
    let (batch, [m, k], n) = match (&a.shape()[..], &b.shape()[..]) {
        ([batch @ .., m, k], [.., n]) => (batch, [*m, *k], *n),
        _ => unreachable!("both operands have rank 2 or higher"),
    };
    // The axis that was added to a vector operand is dropped from the result.
    let result_dims = &[m, n][usize::from(x.rank() == 1)..2 - usize::from(other.rank() == 1)];
    out.write_with_accumulating_kernel(
        x.dtype(),
        &concat_shapes(batch, result_dims),
        |beta, out| {
            // One matmul with the batch merged into `m` is faster than a batch of small ones.
            let rows = batch.iter().product::<usize>() * m;
            if b.rank() == 2 && a.is_contiguous() && out.is_contiguous() {
                let mut out = out.reborrow().reshape([rows, n])?;
                return kernel::matmul_any_dtype(&a.reshape([rows, k])?, &b, beta, &mut out);
            }
            let mut out = out.reborrow().reshape(concat_shapes(batch, &[m, n]))?;
            if beta == 0.0 && kernel::SmallMatmul::try_multiply(&a, &b_broadcast, &mut out) {
                return Ok(());
            }
            kernel::matmul_any_dtype(&a, &b_broadcast, beta, &mut out)
        },
    )
}

pub(super) fn dot(x: &TensorView, other: Value, out: &mut Output) -> Result<()> {
    let other = other.coerce_to_dtype(out.op, x.dtype())?;
    let other = other.view();
    if x.rank() != 1 || x.shape() != other.shape() {
        return Err(Error::shape(
            out.op,
            "`self` and `other` must be two vectors of equal size",
            &[x.shape(), other.shape()],
        ));
    }
    let dtype = x.dtype().sum_dtype();
    let (a, b) = (CowTensor::from_view(x).cast(dtype)?, CowTensor::from_view(&other).cast(dtype)?);
    matmul(&a.view(), Value::Tensor(b.view()), out)
}

pub(super) fn outer(x: &TensorView, other: Value, out: &mut Output) -> Result<()> {
    let other = other.coerce_to_dtype(out.op, x.dtype())?;
    let columns = x.reshape(concat_shapes(x.shape(), &vec![1; other.view().rank()]))?;
    elementwise::apply_binary(BinaryOp::Mul, &columns, Value::Tensor(other.view()), out)
}

pub(super) fn tensordot<P: Position>(
    x: &TensorView,
    other: Value,
    [axes, other_axes]: [&[P]; 2],
    out: &mut Output,
) -> Result<()> {
    let (a, rows, contracted_dims) = flatten_to_matrix(out.op, CowTensor::from_view(x), axes)?;
    let (b, columns, other_contracted_dims) =
        flatten_to_matrix(out.op, other.coerce_to_dtype(out.op, x.dtype())?, other_axes)?;
    if contracted_dims != other_contracted_dims {
        let shapes = [&contracted_dims[..], &other_contracted_dims];
        return Err(Error::shape(out.op, "`axes` and `other_axes` must have equal sizes", &shapes));
    }
    out.store_result(a.view().matmul(b.view().t())?.reshape(concat_shapes(&rows, &columns))?)
}

/// Reshapes `x` to a matrix whose columns are the `paired` axes. Also returns the sizes of the
/// free axes and of the paired axes.
fn flatten_to_matrix<'a>(
    op: &'static str,
    x: CowTensor<'a>,
    paired: &[impl Position],
) -> Result<(CowTensor<'a>, Shape, Shape)> {
    let shape = x.view().shape().clone();
    let sorted = Axes::from(paired).resolve_sorted(op, shape.rank())?;
    let paired =
        paired.iter().map(|axis| axis.axis(op, shape.rank())).collect::<Result<Vec<_>>>()?;
    let free: Vec<_> = (0..shape.rank()).filter(|axis| !sorted.contains(axis)).collect();
    let [rows, columns]: [Shape; 2] =
        [&free, &paired].map(|axes| axes.iter().map(|&axis| shape[axis]).collect());
    let size = [rows.element_count()?, columns.element_count()?];
    Ok((x.permute(&concat_shapes(&free, &paired))?.reshape(&size)?, rows, columns))
}

pub(super) fn diagonal(x: &TensorView, offset: isize, out: &mut Output) -> Result<()> {
    let diagonal = diagonal_view(out.op, x, offset)?;
    out.write_with_kernel(x.dtype(), diagonal.shape(), |out| kernel::copy(&diagonal, out))
}

pub(super) fn trace(x: &TensorView, out: &mut Output) -> Result<()> {
    reduce::reduce(ReduceOp::Sum, &diagonal_view(out.op, x, 0)?, &(-1).into(), out)
}

fn diagonal_view<'a>(
    op: &'static str,
    x: &TensorView<'a>,
    offset: isize,
) -> Result<TensorView<'a>> {
    if x.rank() < 2 {
        return Err(Error::shape(op, "the input must have rank 2 or higher", &[x.shape()]));
    }
    let corner = x.slice(-2, offset.min(0).saturating_neg()..)?.slice(-1, offset.max(0)..)?;
    kernel::main_diagonal(&corner)
}

/// Evaluates an Einstein summation, as NumPy's `einsum` does: `"ij,jk->ik"`.
///
/// A label that repeats in one operand takes a diagonal, `...` stands for batch axes, and axes of
/// size 1 broadcast. Without `->`, the result has the labels that occur once, in alphabetical
/// order. Operands are contracted pairwise; the one with the most shared labels goes next.
///
/// # Errors
/// Fails if `equation` is malformed or does not match `operands`, or their dtypes differ.
pub fn einsum(equation: &str, operands: &[impl Operand]) -> Result<Tensor> {
    let operands: Vec<_> =
        operands.iter().map(|operand| operand.to_operand_value().into_cow()).collect();
    for pair in operands.windows(2) {
        pair[1].view().dtype().require_dtype("einsum", pair[0].view().dtype())?;
    }
    if let [first, _, _, ..] = &operands[..]
        && first.view().dtype().is_half()
    {
        // Compute in f32, so that intermediate results are not rounded to half precision.
        let upcast: Result<Vec<_>> = operands.iter().map(|x| x.clone().cast(DType::F32)).collect();
        return kernel::einsum(equation, &upcast?)?.cast(first.view().dtype())?.into_tensor();
    }
    kernel::einsum(equation, &operands)?.into_tensor()
}

impl EinsumOperand for CowTensor<'_> {
    type Size = usize;
    type Error = Error;

    fn axis_sizes(&self) -> Result<Vec<usize>> {
        Ok(self.view().shape().to_vec())
    }

    fn reshape_to(&self, dims: &[usize]) -> Result<Self> {
        self.reshape(dims)
    }

    fn permute_axes(&self, axes: &[usize]) -> Result<Self> {
        self.permute(axes)
    }

    fn main_diagonal(&self) -> Result<Self> {
        self.view().diagonal(0).map(Self::Owned)
    }

    fn sum_over_axes(&self, axes: &[usize]) -> Result<Self> {
        Self::Owned(self.view().sum(axes)?).cast(self.view().dtype())
    }

    fn batched_matmul(&self, other: &Self) -> Result<Self> {
        let (a, b) = (self.view(), other.view());
        if a.shape()[2] == 1 { a.mul(b) } else { a.matmul(b) }.map(Self::Owned)
    }
}
