//! Operations with data-dependent output shapes.

use tensor_core::DType::{Bool, I64};
use tensor_core::{Error, Result, Tensor, TensorView};

use super::TensorOps;
use super::matmul::concat_shapes;

/// Returns the flat row-major indices of the nonzero elements.
fn find_nonzero_flat_indices(x: &TensorView) -> Result<Tensor> {
    let flags = x.cast(Bool)?;
    let flat_indices =
        || Result::Ok((0..).zip(flags.iter::<bool>()?).filter(|&(_, is_nonzero)| is_nonzero));
    let mut result = Tensor::zeros(I64, [flat_indices()?.count()])?;
    result
        .as_slice_mut::<i64>()?
        .iter_mut()
        .zip(flat_indices()?)
        .for_each(|(to, (index, _))| *to = index);
    Ok(result)
}

pub(super) fn nonzero(x: &TensorView) -> Result<Tensor> {
    let (flat_indices, shape) = (find_nonzero_flat_indices(x)?, x.shape());
    let mut result = Tensor::zeros(I64, [flat_indices.len(), x.rank()])?;
    let rows = result.as_slice_mut::<i64>()?.chunks_exact_mut(x.rank().max(1));
    for (row, mut flat_index) in rows.zip(flat_indices.iter::<i64>()?) {
        for (coordinate, &len) in row.iter_mut().zip(shape.iter()).rev() {
            (*coordinate, flat_index) = (flat_index % len as i64, flat_index / len as i64);
        }
    }
    Ok(result)
}

pub(super) fn masked_select(x: &TensorView, mask: &TensorView) -> Result<Tensor> {
    mask.dtype().require_dtype("masked_select", Bool)?;
    if !x.shape().starts_with(mask.shape()) {
        let reason =
            format!("the shape of `mask` must be a prefix of the input shape {}", x.shape());
        return Err(Error::shape("masked_select", reason, &[mask.shape()]));
    }
    let rows = x.to_tensor()?.reshape(concat_shapes(&[mask.len()], &x.shape()[mask.rank()..]))?;
    rows.take(0, find_nonzero_flat_indices(mask)?)
}

/// Returns the sorted distinct elements, the inverse indices and the counts.
pub(super) fn compute_unique(x: &TensorView) -> Result<[Tensor; 3]> {
    let (flat, len) = (x.to_tensor()?.reshape([x.len()])?, x.len());
    let order = flat.argsort(0)?;
    let sorted = flat.take(0, &order)?;
    let previous =
        sorted.take(0, Tensor::from_fn([len], |index| index.saturating_sub(1) as i64)?)?;
    let mut starts = sorted.not_equal(&previous)?.and(previous.equal(&previous)?)?;
    starts.as_slice_mut::<bool>()?.iter_mut().take(1).for_each(|first| *first = true);
    let values = masked_select(&sorted.view(), &starts.view())?;

    let (mut inverse, mut counts) =
        (Tensor::zeros(I64, x.shape())?, Tensor::zeros(I64, values.shape())?);
    let (groups, totals) = (inverse.as_slice_mut::<i64>()?, counts.as_slice_mut::<i64>()?);
    let mut group_count = 0;
    for (flat_index, is_start) in order.iter::<i64>()?.zip(starts.iter::<bool>()?) {
        group_count += usize::from(is_start);
        groups[flat_index as usize] = group_count as i64 - 1;
        totals[group_count - 1] += 1;
    }
    Ok([values, inverse, counts])
}
