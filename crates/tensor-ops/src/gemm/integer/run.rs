//! Integer matmul of tensors.

use bytemuck::Pod;
use tensor_core::DType::{F32, I8, I32, U8};
use tensor_core::{Error, Result, Tensor, TensorView, TensorViewMut};

use super::{IntegerMatmulKernel, LhsMatrix};
use crate::simd::Int8Backend;
use crate::strided_view::{Matrix, StridedView, StridedViewMut};

/// Runs an [`IntegerMatmulKernel`] on `[a, b, a_zero, b_zero]`, which may have any layouts.
///
/// # Errors
/// If a dtype or shape is invalid, or allocation fails.
pub fn integer_matmul(operands: [&TensorView<'_>; 4], out: &mut TensorViewMut<'_>) -> Result<()> {
    integer_matmul_with_backend(Int8Backend::select_fastest(), operands, out)
}

pub(super) fn integer_matmul_with_backend(
    multiplier: Int8Backend,
    [a, b, a_zero, b_zero]: [&TensorView<'_>; 4],
    out: &mut TensorViewMut<'_>,
) -> Result<()> {
    let dtypes = [a.dtype(), b.dtype(), a_zero.dtype(), b_zero.dtype(), out.dtype()];
    let shapes = [&a.shape()[..], b.shape(), a_zero.shape(), b_zero.shape(), out.shape()];
    let is_valid = matches!(dtypes, [U8 | I8 | F32, U8 | I8, I32, I32, I32])
        && matches!(shapes, [&[m, k], &[depth, n], &[rows], &[columns], result]
            if (k, m, n) == (depth, rows, columns) && result == [m, n]);
    if !is_valid {
        let reason = format!(
            "`a`, `b`, `a_zero`, `b_zero` and `out` must be (m, k) u8/i8/f32, (k, n) u8/i8, \
             (m) i32, (n) i32 and (m, n) i32, got dtypes {dtypes:?}"
        );
        return Err(Error::shape("integer_matmul", reason, &shapes));
    }
    let mut sums = Tensor::zeros(I32, out.shape())?;
    if !sums.is_empty() && !b.is_empty() {
        let (a, b) = (a.to_tensor()?, b.to_tensor()?);
        let (a_zero, b_zero) = (a_zero.to_tensor()?, b_zero.to_tensor()?);
        let layouts = [a.layout(), b.layout(), a_zero.layout(), b_zero.layout(), sums.layout()];
        let kernel =
            IntegerMatmulKernel::with_dot_kind(multiplier, [a.dtype(), b.dtype()], layouts);
        let mut packed = Tensor::zeros(U8, [kernel.right.packed_bytes()])?;
        kernel.right.pack(view_as_matrix(&b)?, packed.as_slice_mut()?);
        let left = match a.dtype() {
            U8 => LhsMatrix::Unsigned(view_as_matrix(&a)?),
            I8 => LhsMatrix::Signed(view_as_matrix(&a)?),
            _ => LhsMatrix::Floats(view_as_matrix(&a)?),
        };
        let zeros = [a_zero.as_slice::<i32>()?, b_zero.as_slice()?].map(StridedView::from);
        let mut sums = StridedViewMut::from(sums.as_slice_mut::<i32>()?)
            .unflatten(0, [a_zero.len(), b_zero.len()]);
        kernel.compute(left, packed.as_slice()?, zeros, sums.as_batched_mut());
    }
    out.assign(&sums)
}

/// Views a contiguous tensor of rank 2 with any type of its elements' size.
fn view_as_matrix<T: Pod>(x: &Tensor) -> Result<Matrix<'_, T>> {
    let elements: &[T] = bytemuck::cast_slice(x.as_bytes()?);
    Ok(StridedView::from(elements).unflatten(0, [x.shape()[0], x.shape()[1]]))
}
