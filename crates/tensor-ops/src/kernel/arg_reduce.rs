//! Argmin, argmax and argsort.

use std::hint::{black_box, select_unpredictable};

use bytemuck::Pod;
use ndarray::{ArrayView1, ArrayView2, ArrayViewMut2, Axis, Zip};
use tensor_core::{DType, Element, Error, Position, Result, TensorView, TensorViewMut};

use super::block::for_each_block;
use super::dtypes::{Accumulator, cast_element, require_supported_dtype, with_number};
use super::partition::Partition;
use super::sort::argsort_keys;
use crate::op::ReduceOp;
use crate::threads::parallel_for_each_chunk;

/// Finds the index along `axis` of the first `Min` or `Max`, or of the first NaN. `out` is `i64`,
/// and keeps the axis with size 1.
pub fn arg_reduce(
    op: ReduceOp,
    x: &TensorView,
    axis: usize,
    out: &mut TensorViewMut,
) -> Result<()> {
    let name = match op {
        ReduceOp::Min => "argmin",
        ReduceOp::Max => "argmax",
        _ => return Err(Error::invalid(op.name(), format!("`op` must be Min or Max, got {op:?}"))),
    };
    check_index_output(name, x, axis, out)?;
    if out.shape()[axis] != 1 {
        return Err(Error::shape(
            name,
            format!("axis {axis} of `out` must have size 1"),
            &[out.shape()],
        ));
    }
    let dtype = x.dtype();
    for_each_block(name, Partition::AlongAxis(axis), [x], out, &|[x], mut out| {
        let out = out.as_matrix_mut::<i64>();
        with_number!(dtype, T, A => {
            arg_reduce_columns::<T, A>(op == ReduceOp::Max, x.as_matrix(), out)
        });
    })
}

const CHUNK_LEN: usize = 64;
/// A longer axis is split into parallel tasks of this length.
const TASK_LEN: usize = 1 << 16;

fn arg_reduce_columns<T: Element, A: Accumulator>(
    is_max: bool,
    x: ArrayView2<T>,
    out: ArrayViewMut2<i64>,
) {
    for (column, out) in x.columns().into_iter().zip(out) {
        if column.len() <= TASK_LEN {
            *out = find_first_min_or_max::<T, A>(is_max, column) as i64;
            continue;
        }
        let mut task_indices = vec![0; column.len().div_ceil(TASK_LEN)];
        parallel_for_each_chunk(&mut task_indices, 1, |task, index| {
            let range = task * TASK_LEN..column.len().min((task + 1) * TASK_LEN);
            index[0] = range.start
                + find_first_min_or_max::<T, A>(is_max, column.slice_axis(Axis(0), range.into()));
        });
        let task_results: Vec<_> = task_indices.iter().map(|&index| column[index]).collect();
        *out = task_indices[find_first_min_or_max::<T, A>(is_max, task_results[..].into())] as i64;
    }
}

fn find_first_min_or_max<T: Element, A: Accumulator>(is_max: bool, values: ArrayView1<T>) -> usize {
    match is_max {
        true => find_first_best::<T, A>(values, |value, best| value > best),
        false => find_first_best::<T, A>(values, |value, best| value < best),
    }
}

fn find_first_best<T: Element, A: Accumulator>(
    values: ArrayView1<T>,
    is_better: impl Fn(A, A) -> bool,
) -> usize {
    let (mut best_index, mut best) = (0, cast_element::<T, A>(values[0]));
    for start in (0..values.len()).step_by(CHUNK_LEN) {
        // Most chunks contain no better value, which a branchless vectorized loop detects.
        let chunk = values.as_slice().and_then(|all| all[start..].first_chunk::<CHUNK_LEN>());
        let is_candidate = |value: A| is_better(value, best) | value.is_nan();
        if chunk.is_some_and(|chunk| {
            !chunk.iter().fold(false, |any, &x| any | is_candidate(cast_element(x)))
        }) {
            continue;
        }
        for row in start..values.len().min(start + CHUNK_LEN) {
            let value = cast_element::<T, A>(values[row]);
            if value.is_nan() {
                return row;
            }
            best_index = select_unpredictable(is_better(value, best), row, best_index);
            best = if is_better(value, best) { value } else { best };
        }
    }
    best_index
}

/// Computes the indices that stably sort `axis`, with NaN as the largest value. If `out` is shorter
/// along the axis, it receives a prefix of them.
pub fn argsort(
    x: &TensorView,
    axis: usize,
    descending: bool,
    out: &mut TensorViewMut,
) -> Result<()> {
    check_index_output("argsort", x, axis, out)?;
    let (dtype, flip) = (x.dtype(), if descending { u64::MAX } else { 0 });
    // Test the allocation here, because tasks cannot fail and the keys of a broadcast axis may be
    // far larger than any operand.
    let keys = if out.is_empty() { 0 } else { x.shape()[axis] };
    let make_error = |_| Error::out_of_memory(keys.saturating_mul(size_of::<[u64; 3]>()));
    black_box(&mut Vec::<[u64; 3]>::new()).try_reserve_exact(keys).map_err(make_error)?;
    for_each_block("argsort", Partition::AlongAxis(axis), [x], out, &|[x], mut out| {
        let (mut keys, mut order) = (Vec::new(), Vec::new());
        for (column, out) in out.as_matrix_mut::<i64>().columns_mut().into_iter().enumerate() {
            keys.clear();
            with_number!(dtype, T, _A => {
                push_sort_keys(x.as_matrix::<T>().column(column), flip, &mut keys)
            });
            argsort_keys(&keys, out.len(), &mut order);
            Zip::from(out).and(&order).for_each(|out, &index| *out = index as i64);
        }
    })
}

/// Appends an order-preserving integer for each of `values`.
fn push_sort_keys<T: Element + Pod>(values: ArrayView1<T>, flip: u64, keys: &mut Vec<u64>) {
    const SIGN: u64 = 1 << 63;
    let key = |value: T| match cast_element::<T, f64>(value) {
        _ if !T::DTYPE.is_signed() => cast_element(value),
        _ if !T::DTYPE.is_float() => cast_element::<T, u64>(value) ^ SIGN,
        float if float.is_nan() => u64::MAX,
        float if float < 0.0 => !float.to_bits(),
        float => float.to_bits() | SIGN,
    };
    keys.extend(values.iter().map(|&x| key(x) ^ flip));
}

/// Checks that `out` can hold distinct indices along `axis` of `x`.
fn check_index_output(
    op: &'static str,
    x: &TensorView,
    axis: usize,
    out: &TensorViewMut,
) -> Result<()> {
    require_supported_dtype(!x.dtype().is_complex(), op, x.dtype())?;
    out.dtype().require_dtype(op, DType::I64)?;
    let output_len = out.shape()[axis.axis(op, x.rank().min(out.rank()))?];
    if output_len > x.shape()[axis] {
        let reason =
            format!("axis {axis} of `x` must have a size of at least {output_len}, as in `out`");
        return Err(Error::shape(op, reason, &[x.shape()]));
    }
    Ok(())
}
