//! Multithreaded versions of the copies, casts and fills of `tensor-core`.

use tensor_core::{DType, Result, Scalar, Tensor, TensorView, TensorViewMut};

use super::block::{check_shapes, for_each_block};
use super::partition::{GRAIN_SIZE, Partition};
use crate::region::run_elementwise_region;

/// Elements that amortize the preparation of a region.
const MIN_TRANSPOSED_LEN: usize = 4096;

/// Copies `x` to an output of its shape, casting to the output's dtype.
pub fn copy(x: &TensorView, out: &mut TensorViewMut) -> Result<()> {
    let is_transposed = x.strides().contains(&1) && x.strides().last() != Some(&1);
    if is_transposed
        && out.len() >= MIN_TRANSPOSED_LEN
        && matches!(x.dtype(), DType::F32 | DType::F64)
        && x.dtype() == out.dtype()
    {
        // A region transposes in vector registers.
        return run_elementwise_region(
            "copy",
            x.dtype(),
            std::slice::from_ref(x),
            out,
            &|_, values| values[0],
        );
    }
    if out.len() < 2 * GRAIN_SIZE {
        check_shapes("copy", Partition::Elementwise, &[x.layout(), out.layout()])?;
        return out.assign(x);
    }
    for_each_block("copy", Partition::Elementwise, [x], out, &|[x], mut out| out.assign(&x))
}

/// Sets every element to `value`, which a non-float output dtype must represent exactly.
pub fn fill(value: Scalar, out: &mut TensorViewMut) -> Result<()> {
    if out.len() < 2 * GRAIN_SIZE {
        return out.fill(value);
    }
    let value = value.checked_cast("fill", out.dtype())?;
    for_each_block("fill", Partition::Elementwise, [], out, &|[], mut out| {
        out.view().fill(value).expect("the value has the dtype");
    })
}

/// Concatenates `parts` along `axis` of `out`.
///
/// # Errors
/// Fails if their shapes do not match `out`.
pub fn concat(parts: &[TensorView], axis: usize, out: &mut TensorViewMut) -> Result<()> {
    let mut start = 0;
    for part in parts {
        copy(part, &mut out.reborrow().narrow(axis, start, part.shape()[axis])?)?;
        start += part.shape()[axis];
    }
    Ok(())
}

/// Creates a contiguous tensor. Its values are unspecified until `write` overwrites them.
pub(crate) fn create_with_kernel(
    dtype: DType,
    shape: &[usize],
    write: impl FnOnce(&mut TensorViewMut) -> Result<()>,
) -> Result<Tensor> {
    let mut tensor = Tensor::for_overwrite(dtype, shape)?;
    write(&mut tensor.view_mut()?)?;
    Ok(tensor)
}

/// Returns a contiguous copy in `dtype`.
pub(crate) fn cast(x: &TensorView, dtype: DType) -> Result<Tensor> {
    create_with_kernel(dtype, x.shape(), |out| copy(x, out))
}

/// Runs `update` on a copy of `out` in the wider `dtype`, and downcasts the result once.
pub(super) fn update_in_wider_dtype(
    dtype: DType,
    out: &mut TensorViewMut,
    update: impl FnOnce(&mut TensorViewMut) -> Result<()>,
) -> Result<()> {
    let mut upcast = cast(&out.view(), dtype)?;
    update(&mut upcast.view_mut()?)?;
    copy(&upcast.view(), out)
}
