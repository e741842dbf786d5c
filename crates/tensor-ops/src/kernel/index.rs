//! Gather and scatter kernels.
//!
//! Indices are `i64`. All are bounds-checked before any write, and a negative index is an error.
//! `take` is a gather with broadcast indices, which moves whole rows.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytemuck::Pod;
use ndarray::{ArrayView1, ArrayViewMut1, Axis};
use tensor_core::{DType, Error, Position, Result, Shape, TensorView, TensorViewMut};

use super::block::{Block, BlockMut, check_shapes, for_each_block, with_bits};
use super::complex::apply_to_real_and_imag;
use super::copy::{cast, fill, update_in_wider_dtype};
use super::dtypes::{Accumulator, require_supported_dtype, with_number};
use super::partition::{COLUMNS, GRAIN_SIZE, Partition, ROWS};
use crate::simd::prefetch_elements;
use crate::threads::{choose_thread_count, parallel_for, parallel_for_each};

/// How many indexed rows ahead to prefetch. The CPU cannot predict their addresses.
pub(crate) const PREFETCH_DISTANCE: usize = 8;

/// Prefetches the start of an indexed row of `len` elements. The CPU prefetches the rest itself.
#[inline(always)]
pub(crate) fn prefetch_indexed_row<T>(first: *const T, len: usize) {
    prefetch_elements(first, len.min(256 / size_of::<T>()));
}

/// How a scatter combines an update with the existing element.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ScatterMode {
    /// Overwrites it. Of several updates to one index, the last is kept.
    Replace,
    /// Adds to it, in the order of the values.
    Add,
    /// Keeps the maximum. NaN propagates. Ties share the gradient.
    Max,
}

/// Computes `out[.., i, ..] = x[.., indices[i], ..]`, for indices of rank 1.
pub fn take(
    x: &TensorView,
    axis: usize,
    indices: &TensorView,
    out: &mut TensorViewMut,
) -> Result<()> {
    check_indices("take", indices, x.shape(), axis)?;
    gather_after_validation(
        "take",
        x,
        axis,
        &broadcast_indices("take", indices, axis, out.shape())?,
        out,
    )
}

/// Computes `out[.., i, ..] = x[.., indices[.., i, ..], ..]`, for indices of the output's shape.
pub fn gather(
    x: &TensorView,
    axis: usize,
    indices: &TensorView,
    out: &mut TensorViewMut,
) -> Result<()> {
    check_indices("gather", indices, x.shape(), axis)?;
    gather_after_validation("gather", x, axis, indices, out)
}

/// Computes the adjoint of [`take`]: zeroes `out`, then adds each slice of `values` at its index.
pub fn index_add(
    values: &TensorView,
    axis: usize,
    indices: &TensorView,
    out: &mut TensorViewMut,
) -> Result<()> {
    check_indices("take_add", indices, out.shape(), axis)?;
    let indices = broadcast_indices("take_add", indices, axis, values.shape())?;
    fill(0.into(), out)?;
    scatter_after_validation("take_add", ScatterMode::Add, axis, [values, &indices], out)
}

/// Updates `out[.., indices[.., i, ..], ..]` with `values[.., i, ..]`, and keeps the rest of `out`.
pub fn scatter(
    mode: ScatterMode,
    axis: usize,
    indices: &TensorView,
    values: &TensorView,
    out: &mut TensorViewMut,
) -> Result<()> {
    check_indices("scatter", indices, out.shape(), axis)?;
    check_shapes("scatter", Partition::Elementwise, &[indices.layout(), values.layout()])?;
    scatter_after_validation("scatter", mode, axis, [values, indices], out)
}

/// Returns whether a sequential scatter-add should accumulate in f64. In f32, a destination that
/// receives 2^13 updates may have a relative error of 1e-4. With few updates per destination, an
/// f64 copy of all destinations would cost more than the scatter itself.
pub fn scatter_needs_f64(update_count: usize, destination_count: usize) -> bool {
    update_count > 1 << 18 || (update_count > 1 << 13 && update_count / 64 >= destination_count)
}

/// Checks that all `indices` are in range for `axis` of `shape`.
pub fn check_indices(
    op: &'static str,
    indices: &TensorView,
    shape: &[usize],
    axis: usize,
) -> Result<()> {
    indices.dtype().require_dtype(op, DType::I64)?;
    let len = shape[axis.axis(op, shape.len())?];
    let is_out_of_range = |index: &i64| *index as u64 >= len as u64;
    let indices = narrow_broadcast_axes(indices)?;
    if indices.is_contiguous() && are_indices_in_range(indices.as_slice()?, len) {
        return Ok(());
    }
    indices
        .iter()?
        .find(is_out_of_range)
        .map_or(Ok(()), |index| Err(Error::Index { op, index, len }))
}

/// Narrows each broadcast axis of `x` to size 1, so that a check visits its elements only once.
pub(super) fn narrow_broadcast_axes<'a>(x: &TensorView<'a>) -> Result<TensorView<'a>> {
    let repeats = |&axis: &usize| x.strides()[axis] == 0 && x.shape()[axis] > 1;
    (0..x.rank()).filter(repeats).try_fold(x.clone(), |all, axis| all.narrow(axis, 0, 1))
}

/// Returns whether all `indices` are in `0..len`. It tests only sign bits, which vectorizes on
/// any CPU.
fn are_indices_in_range(indices: &[i64], len: usize) -> bool {
    const TASK_INDICES: usize = 1 << 16;
    let (last, all_in_range) = ((len as i64).wrapping_sub(1), AtomicBool::new(true));
    parallel_for(indices.len().div_ceil(TASK_INDICES), |task| {
        let chunk = &indices[task * TASK_INDICES..indices.len().min((task + 1) * TASK_INDICES)];
        if chunk.iter().fold(0, |signs, &index| signs | index | last.wrapping_sub(index)) < 0 {
            all_in_range.store(false, Relaxed);
        }
    });
    all_in_range.into_inner()
}

/// Broadcasts `indices` of rank 1 to `shape`, with their elements along `axis`.
fn broadcast_indices<'a>(
    op: &'static str,
    indices: &TensorView<'a>,
    axis: usize,
    shape: &[usize],
) -> Result<TensorView<'a>> {
    if indices.rank() != 1 || shape.get(axis) != Some(&indices.len()) {
        let reason = format!("`indices` must have one index for each slice along axis {axis}");
        return Err(Error::shape(op, reason, &[indices.shape(), shape]));
    }
    let mut dims = Shape::from(shape);
    dims.fill(1);
    dims[axis] = indices.len();
    indices.reshape(dims)?.broadcast_to(shape)
}

fn gather_after_validation(
    op: &'static str,
    x: &TensorView,
    axis: usize,
    indices: &TensorView,
    out: &mut TensorViewMut,
) -> Result<()> {
    out.dtype().require_dtype(op, x.dtype())?;
    if x.dtype().is_complex() {
        return apply_to_real_and_imag(x, out, |x, out| {
            gather_after_validation(op, x, axis, indices, out)
        });
    }
    let block_kernel = with_bits!(x.dtype(), T => gather_block::<T> as fn([Block; 2], BlockMut));
    for_each_block(op, Partition::Gather(axis), [x, indices], out, &block_kernel)
}

fn gather_block<T: Pod>([x, indices]: [Block; 2], mut out: BlockMut) {
    if !moves_whole_rows(x, indices, &out) {
        let get_rows = |row, index| (index, row);
        return move_indexed_elements(x, indices, &mut out, get_rows, |out: &mut T, x| *out = x);
    }
    let (x, indices, mut out) =
        (x.as_matrix::<T>(), indices.as_matrix::<i64>(), out.as_matrix_mut::<T>());
    for row in 0..indices.nrows() {
        if let Some(&index) = indices.get([row + PREFETCH_DISTANCE, 0]) {
            prefetch_indexed_row(x.row(index as usize).as_ptr(), x.ncols());
        }
        let (out, x) = as_row_slices(out.row_mut(row), x.row(indices[[row, 0]] as usize));
        out.copy_from_slice(x);
    }
}

fn scatter_after_validation(
    op: &'static str,
    mode: ScatterMode,
    axis: usize,
    [values, indices]: [&TensorView; 2],
    out: &mut TensorViewMut,
) -> Result<()> {
    let dtype = out.dtype();
    values.dtype().require_dtype(op, dtype)?;
    require_supported_dtype(mode == ScatterMode::Replace || dtype != DType::Bool, op, dtype)?;
    require_supported_dtype(mode != ScatterMode::Max || !dtype.is_complex(), op, dtype)?;
    if dtype.is_complex() {
        return apply_to_real_and_imag(values, out, |x, out| {
            scatter_after_validation(op, mode, axis, [x, indices], out)
        });
    }
    let needs_f64 = || {
        let update_count = values.shape().get(axis);
        update_count.is_some_and(|&update_count| scatter_needs_f64(update_count, out.shape()[axis]))
    };
    let block_kernel: fn([Block; 2], BlockMut) = match (mode, dtype) {
        (ScatterMode::Replace, _) => with_bits!(dtype, T => scatter_replace_block::<T>),
        (ScatterMode::Max, _) if !dtype.is_half() => {
            with_number!(dtype, _T, A => scatter_max_block::<A>)
        }
        (_, DType::F64) => scatter_add_block::<f64>,
        (_, DType::F32) if !needs_f64() => scatter_add_block::<f32>,
        (_, DType::F32 | DType::F16 | DType::BF16) => {
            let upcast = cast(values, if needs_f64() { DType::F64 } else { DType::F32 })?;
            let add = |out: &mut TensorViewMut| {
                scatter_after_validation(op, mode, axis, [&upcast.view(), indices], out)
            };
            return update_in_wider_dtype(upcast.dtype(), out, add);
        }
        _ => with_bits!(dtype, T => scatter_add_block::<T>),
    };
    for_each_block(op, Partition::AlongAxis(axis), [values, indices], out, &block_kernel)
}

fn scatter_replace_block<T: Pod + Send + Sync>(inputs: [Block; 2], out: BlockMut) {
    scatter_block(ScatterMode::Replace, inputs, out, |out: &mut T, x| *out = x);
}

fn scatter_add_block<T: Accumulator>(inputs: [Block; 2], out: BlockMut) {
    scatter_block(ScatterMode::Add, inputs, out, |out: &mut T, x| *out = out.add_wrapping(x));
}

fn scatter_max_block<T: Accumulator>(inputs: [Block; 2], out: BlockMut) {
    scatter_block(ScatterMode::Max, inputs, out, |out: &mut T, x| {
        *out = out.max_propagating_nan(x)
    });
}

/// Applies `update` in row order. Threads partition whole rows by their destination, so each
/// destination receives its updates in that order too.
#[inline(always)]
fn scatter_block<T: Pod + Send + Sync>(
    mode: ScatterMode,
    [values, indices]: [Block; 2],
    mut out: BlockMut,
    update: impl Fn(&mut T, T) + Sync,
) {
    if !moves_whole_rows(values, indices, &out) {
        return move_indexed_elements(values, indices, &mut out, |row, index| (row, index), update);
    }
    let (values, indices, mut out) =
        (values.as_matrix::<T>(), indices.as_matrix::<i64>(), out.as_matrix_mut::<T>());
    let indices = indices.column(0);
    let rows_per_task = out.nrows().div_ceil(choose_thread_count(values.len(), GRAIN_SIZE));
    let parts = out.axis_chunks_iter_mut(Axis(0), rows_per_task).enumerate();
    parallel_for_each(parts, |(task, mut out)| {
        let locate_row = |index: i64| (index as usize).wrapping_sub(task * rows_per_task);
        for (row, &index) in indices.iter().enumerate() {
            if let Some(&index) = indices.get(row + PREFETCH_DISTANCE)
                && locate_row(index) < out.nrows()
            {
                prefetch_indexed_row(out.row(locate_row(index)).as_ptr(), out.ncols());
            }
            let destination = locate_row(index);
            let is_overwritten =
                || mode == ScatterMode::Replace && indices.get(row + 1) == Some(&index);
            if destination < out.nrows() && !is_overwritten() {
                let (out, values) = as_row_slices(out.row_mut(destination), values.row(row));
                out.iter_mut().zip(values).for_each(|(out, &x)| update(out, x));
            }
        }
    });
}

/// Returns whether each index selects a contiguous row that is long enough to move as a slice.
fn moves_whole_rows(x: Block, indices: Block, out: &BlockMut) -> bool {
    indices.len(COLUMNS) >= 4
        && [indices, x, out.as_block()].map(|block| block.stride(COLUMNS)) == [0, 1, 1]
}

#[inline(always)]
fn as_row_slices<'a, 'b, T>(
    out: ArrayViewMut1<'a, T>,
    x: ArrayView1<'b, T>,
) -> (&'a mut [T], &'b [T]) {
    out.into_slice().zip(x.to_slice()).expect("the rows are contiguous")
}

/// Moves one element per index within its column, in row order. `get_rows` maps an index's row
/// and value to the rows of `x` and of `out`.
#[inline(always)]
fn move_indexed_elements<T: Pod>(
    x: Block,
    indices: Block,
    out: &mut BlockMut,
    get_rows: impl Fn(usize, usize) -> (usize, usize),
    move_one: impl Fn(&mut T, T),
) {
    let (rows, columns) = (indices.len(ROWS), indices.len(COLUMNS));
    let by_columns = out.as_block().prefers_column_major_traversal();
    let (x, indices, mut out) =
        (x.as_matrix::<T>(), indices.as_matrix::<i64>(), out.as_matrix_mut::<T>());
    let mut visit = |row, column| {
        let (from, to) = get_rows(row, indices[[row, column]] as usize);
        move_one(&mut out[[to, column]], x[[from, column]]);
    };
    if by_columns {
        (0..columns).for_each(|column| (0..rows).for_each(|row| visit(row, column)));
    } else {
        (0..rows).for_each(|row| (0..columns).for_each(|column| visit(row, column)));
    }
}
