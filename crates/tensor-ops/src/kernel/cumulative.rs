//! Cumulative sum, product, min and max.

use ndarray::{ArrayView2, ArrayViewMut2};
use tensor_core::{DType, Element, Result, TensorView, TensorViewMut};

use super::block::{check_shapes, for_each_block};
use super::complex::apply_to_real_and_imag;
use super::copy::{cast, copy};
use super::dtypes::{Accumulator, cast_element, require_supported_dtype, with_number};
use super::partition::Partition;
use super::sort::get_widest_dtype_of_kind;
use crate::op::ReduceOp;

/// Computes the cumulative sum along `axis`. Floats accumulate in `f64`, because a prefix sum
/// cannot use pairwise summation.
fn cumsum(x: &TensorView, axis: usize, out: &mut TensorViewMut) -> Result<()> {
    let dtype = x.dtype();
    require_supported_dtype(dtype != DType::Bool, "cumsum", dtype)?;
    out.dtype().require_dtype("cumsum", dtype)?;
    if dtype.is_complex() {
        return apply_to_real_and_imag(x, out, |x, out| cumsum(x, axis, out));
    }
    check_shapes("cumsum", Partition::Elementwise, &[x.layout(), out.layout()])?;
    for_each_block("cumsum", Partition::AlongAxis(axis), [x], out, &|[x], mut out| {
        let width = if x.prefers_column_major_traversal() { 1 } else { CUMSUM_TILE_WIDTH };
        with_number!(dtype, T, A => if const { T::DTYPE.is_float() } {
            cumsum_columns::<T, f64>(x.as_matrix(), width, out.as_matrix_mut());
        } else {
            cumsum_columns::<T, A>(x.as_matrix(), width, out.as_matrix_mut());
        });
    })
}

const CUMSUM_TILE_WIDTH: usize = 64;

/// Computes the cumulative sum of each column, `width` columns at a time.
fn cumsum_columns<T: Element, A: Accumulator>(
    x: ArrayView2<T>,
    width: usize,
    mut out: ArrayViewMut2<T>,
) {
    let step = |sum: &mut A, value: T| {
        *sum = sum.add_wrapping(cast_element(value));
        cast_element(*sum)
    };
    for first_column in (0..x.ncols()).step_by(width) {
        if width == 1 {
            let mut sum = A::ZERO;
            (0..x.nrows())
                .for_each(|row| out[[row, first_column]] = step(&mut sum, x[[row, first_column]]));
            continue;
        }
        let mut sums = [A::ZERO; CUMSUM_TILE_WIDTH];
        for row in 0..x.nrows() {
            for (column, sum) in (first_column..x.ncols()).zip(&mut sums) {
                out[[row, column]] = step(sum, x[[row, column]]);
            }
        }
    }
}

/// Computes the inclusive prefix scan of `op` along `axis`, in the widest dtype of the same kind.
pub fn cumulative_reduce(
    op: ReduceOp,
    x: &TensorView,
    axis: usize,
    out: &mut TensorViewMut,
) -> Result<()> {
    if op == ReduceOp::Sum {
        return cumsum(x, axis, out);
    }
    let dtype = x.dtype();
    require_supported_dtype(op.supports(dtype) && !dtype.is_complex(), op.name(), dtype)?;
    out.dtype().require_dtype(op.name(), dtype)?;
    let wide_dtype = get_widest_dtype_of_kind(dtype);
    let mut values = cast(x, wide_dtype)?;
    let (len, width) = (x.shape()[axis], x.shape()[axis + 1..].iter().product());
    match wide_dtype {
        _ if x.is_empty() => {}
        DType::F64 => scan_in_place::<f64>(op, values.as_slice_mut()?, len, width),
        DType::I64 => scan_in_place::<i64>(op, values.as_slice_mut()?, len, width),
        _ => scan_in_place::<u64>(op, values.as_slice_mut()?, len, width),
    }
    copy(&values.view(), out)
}

fn scan_in_place<A: Accumulator>(op: ReduceOp, values: &mut [A], len: usize, width: usize) {
    for block in values.chunks_mut(len * width) {
        for index in width..block.len() {
            let (previous, current) = (block[index - width], block[index]);
            block[index] = match op {
                ReduceOp::Sum => previous.add_wrapping(current),
                ReduceOp::Prod => previous.mul_wrapping(current),
                ReduceOp::Min => previous.min_propagating_nan(current),
                ReduceOp::Max => previous.max_propagating_nan(current),
            };
        }
    }
}
