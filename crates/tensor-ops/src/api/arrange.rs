//! Concatenation, splitting, repetition, padding and indexing.

use tensor_core::{DType, Error, Position, Result, Scalar, Shape, Tensor, TensorView};

use super::matmul::concat_shapes;
use super::operand::{CowTensor, Operand, Value};
use super::output::Output;
use crate::kernel::{self, ScatterMode, create_with_kernel};

/// The padding mode. The examples pad `a b c` by two elements at each end.
#[doc(alias = "PadMode", alias = "padding_mode")]
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Padding {
    /// `x x a b c x x`, for a number `x`.
    Constant(f64),
    /// `a a a b c c c`.
    #[doc(alias = "replicate")]
    Edge,
    /// `c b a b c b a`.
    Reflect,
    /// `b c a b c a b`.
    #[doc(alias = "circular")]
    Wrap,
}

/// Returns `shape` with `axis` replaced by `dims`.
fn replace_axis_dims(shape: &[usize], axis: usize, dims: &[usize]) -> Shape {
    concat_shapes(&concat_shapes(&shape[..axis], dims), &shape[axis + 1..])
}

/// Concatenates tensors along an existing axis.
///
/// # Errors
/// Fails if `parts` is empty, or their dtypes or other dimensions differ.
#[doc(alias = "cat", alias = "concatenate")]
pub fn concat(parts: &[impl Operand], axis: impl Position) -> Result<Tensor> {
    let parts: Vec<_> = parts.iter().map(|part| part.to_operand_value().into_cow()).collect();
    concat_views("concat", &parts.iter().map(CowTensor::view).collect::<Vec<_>>(), axis.to_i64())
}

/// Stacks tensors along a new axis, which is `axis` of the result.
///
/// # Errors
/// Fails if `parts` is empty, or their dtypes or shapes differ.
pub fn stack(parts: &[impl Operand], axis: impl Position) -> Result<Tensor> {
    let parts: Vec<_> = parts.iter().map(|part| part.to_operand_value().into_cow()).collect();
    let views = parts.iter().map(CowTensor::view);
    let unsqueezed = views.map(|part| part.unsqueeze(axis.axis("stack", part.rank() + 1)?));
    concat_views("stack", &unsqueezed.collect::<Result<Vec<_>>>()?, axis.to_i64())
}

fn concat_views(op: &'static str, parts: &[TensorView], axis: i64) -> Result<Tensor> {
    let first = parts
        .first()
        .ok_or_else(|| Error::invalid(op, "`parts` must contain at least one tensor, got 0"))?;
    let axis = axis.axis(op, first.rank())?;
    let mut len = 0_usize;
    for (index, part) in parts.iter().enumerate() {
        part.dtype().require_dtype(op, first.dtype())?;
        let other_dims = |x: &TensorView| replace_axis_dims(x.shape(), axis, &[]);
        if part.rank() != first.rank() || other_dims(part) != other_dims(first) {
            let reason =
                format!("`parts[0]` and `parts[{index}]` may differ only along axis {axis}");
            return Err(Error::shape(op, reason, &[first.shape(), part.shape()]));
        }
        len = len.saturating_add(part.shape()[axis]);
    }
    create_with_kernel(first.dtype(), &replace_axis_dims(first.shape(), axis, &[len]), |out| {
        kernel::concat(parts, axis, out)
    })
}

pub(super) fn split(x: &TensorView, axis: i64, sizes: &[usize]) -> Result<Vec<Tensor>> {
    let axis = axis.axis("split", x.rank())?;
    if sizes.iter().try_fold(x.shape()[axis], |remaining, &len| remaining.checked_sub(len))
        != Some(0)
    {
        let reason = format!("`sizes` {sizes:?} must sum to the size of axis {axis}");
        return Err(Error::shape("split", reason, &[x.shape()]));
    }
    let mut end = 0;
    let part = |&len| {
        end += len;
        kernel::cast(&x.narrow(axis, end - len, len)?, x.dtype())
    };
    sizes.iter().map(part).collect()
}

/// Repeats each element of `axis`, or the whole axis if `is_tile` is set.
pub(super) fn repeat(
    x: &TensorView,
    axis: i64,
    times: usize,
    is_tile: bool,
    out: &mut Output,
) -> Result<()> {
    let axis = axis.axis(out.op, x.rank())?;
    let len = x.shape()[axis];
    let (new_axis, pair) = if is_tile { (axis, [times, len]) } else { (axis + 1, [len, times]) };
    let copies = x.unsqueeze(new_axis)?.broadcast_to(replace_axis_dims(x.shape(), axis, &pair))?;
    out.write_with_kernel(x.dtype(), &replace_axis_dims(x.shape(), axis, &[len * times]), |out| {
        kernel::copy(&copies, &mut out.reborrow().reshape(copies.shape())?)
    })
}

pub(super) fn pad(
    x: &TensorView,
    axis: i64,
    [before, after]: [usize; 2],
    padding: Padding,
    out: &mut Output,
) -> Result<()> {
    let axis = axis.axis(out.op, x.rank())?;
    let total = x.shape()[axis].saturating_add(before).saturating_add(after);
    let len = x.shape()[axis] as i64;
    let source: fn(i64, i64) -> i64 = match padding {
        Padding::Constant(number) => {
            let number = Scalar::from(number).checked_cast(out.op, x.dtype())?;
            return out.write_with_kernel(
                x.dtype(),
                &replace_axis_dims(x.shape(), axis, &[total]),
                |out| {
                    kernel::fill(number, &mut out.reborrow().narrow(axis, 0, before)?)?;
                    kernel::copy(x, &mut out.reborrow().narrow(axis, before, len as usize)?)?;
                    kernel::fill(number, &mut out.reborrow().narrow(axis, total - after, after)?)
                },
            );
        }
        _ if len == 0 && total > 0 => {
            let reason = format!("{padding:?} padding requires axis {axis} to be non-empty");
            return Err(Error::shape(out.op, reason, &[x.shape()]));
        }
        Padding::Edge => |index, len| index.clamp(0, len - 1),
        Padding::Wrap => i64::rem_euclid,
        Padding::Reflect => {
            |index, len| len - 1 - (index.rem_euclid((2 * len - 2).max(1)) - (len - 1)).abs()
        }
    };
    let sources = Tensor::from_fn([total], |index| source(index as i64 - before as i64, len))?;
    take(x, axis as i64, Value::Tensor(sources.view()), out)
}

pub(super) fn take(x: &TensorView, axis: i64, indices: Value, out: &mut Output) -> Result<()> {
    let (axis, indices) = (axis.axis(out.op, x.rank())?, indices.into_indices(out.op)?);
    let (shape, count) =
        (replace_axis_dims(x.shape(), axis, indices.view().shape()), indices.view().len());
    let (flat, flat_shape) =
        (indices.reshape(&[count])?, replace_axis_dims(x.shape(), axis, &[count]));
    let result =
        create_with_kernel(x.dtype(), &flat_shape, |out| kernel::take(x, axis, &flat.view(), out));
    out.store_result(result?.reshape(shape)?)
}

/// Checks that `indices` has the rank of `x`, and is no larger on any axis except `axis`. Returns
/// those other axes with their sizes in `indices`.
fn check_index_shape(
    op: &'static str,
    x: &TensorView,
    axis: usize,
    indices: &TensorView,
) -> Result<Vec<(usize, usize)>> {
    let others: Vec<_> =
        indices.shape().iter().copied().enumerate().filter(|&(a, _)| a != axis).collect();
    if x.rank() == indices.rank() && others.iter().all(|&(other, len)| len <= x.shape()[other]) {
        return Ok(others);
    }
    let reason = if x.rank() == indices.rank() {
        format!("`indices` may be larger only along axis {axis} than the input {}", x.shape())
    } else {
        format!("`indices` must have the tensor's rank, {}", x.rank())
    };
    Err(Error::shape(op, reason, &[indices.shape()]))
}

pub(super) fn gather(x: &TensorView, axis: i64, indices: Value, out: &mut Output) -> Result<()> {
    let (axis, indices) = (axis.axis(out.op, x.rank())?, indices.into_indices(out.op)?);
    let indices = indices.view();
    let others = check_index_shape(out.op, x, axis, &indices)?;
    let x = others.iter().try_fold(x.view(), |x, &(other, len)| x.narrow(other, 0, len))?;
    out.write_with_kernel(x.dtype(), indices.shape(), |out| kernel::gather(&x, axis, &indices, out))
}

pub(super) fn scatter(
    x: &TensorView,
    axis: i64,
    [indices, values]: [Value; 2],
    mode: ScatterMode,
    out: &mut Output,
) -> Result<()> {
    let (axis, indices) = (axis.axis(out.op, x.rank())?, indices.into_indices(out.op)?);
    let (indices, values) = (indices.view(), values.coerce_to_dtype(out.op, x.dtype())?);
    let others = check_index_shape(out.op, x, axis, &indices)?;
    let values = values.view().broadcast_to(indices.shape())?;
    kernel::check_indices(out.op, &indices, x.shape(), axis)?;
    out.write_elementwise(x.dtype(), x.shape(), |out| {
        // An in-place scatter writes only the indexed elements.
        if x.as_ptr() != out.as_ptr() {
            kernel::copy(x, out)?;
        }
        let mut part =
            others.iter().try_fold(out.reborrow(), |x, &(other, len)| x.narrow(other, 0, len))?;
        kernel::scatter(mode, axis, &indices, &values, &mut part)
    })
}

pub(super) fn one_hot(
    x: &TensorView,
    dtype: DType,
    classes: usize,
    out: &mut Output,
) -> Result<()> {
    let indices = Value::Tensor(x.unsqueeze(-1)?).into_indices(out.op)?;
    let (indices, shape) = (indices.view(), concat_shapes(x.shape(), &[classes]));
    kernel::check_indices(out.op, &indices, &shape, x.rank())?;
    let ones = Tensor::ones(dtype, [])?.broadcast_to(indices.shape())?;
    out.write_with_kernel(dtype, &shape, |out| {
        kernel::fill(0.into(), out)?;
        kernel::scatter(ScatterMode::Replace, x.rank(), &indices, &ones.view(), out)
    })
}
