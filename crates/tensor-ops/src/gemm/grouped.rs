//! Grouped matmuls: consecutive groups of rows, each with its own matrix and a run-time size.

use std::cmp::Reverse;
use std::ops::Range;
use std::sync::OnceLock;

use tensor_core::{DType, Element, Error, Result, TensorView, TensorViewMut, bf16, f16};

use super::matmul;
use crate::quantized::half_precision_matmul;
use crate::simd::SimdIsa;
use crate::threads::{choose_thread_count, parallel_for_each};

/// Multiply-adds that amortize dispatch to another thread.
const MIN_WORK_PER_THREAD: usize = 1 << 16;
/// A group is split among the threads unless each thread could take this many of its size.
const MIN_GROUPS_PER_THREAD: usize = 2;

/// Returns the rows of each group, given the i64 `group_sizes`.
///
/// # Errors
/// If a size is negative, or their sum exceeds `row_count`.
pub fn compute_group_rows(group_sizes: &TensorView, row_count: usize) -> Result<Vec<Range<usize>>> {
    let mut end = 0;
    let take_rows = |(group, size): (usize, i64)| {
        let (start, remaining) = (end, row_count - end);
        end += usize::try_from(size).ok().filter(|&size| size <= remaining).ok_or_else(|| {
            let reason = format!(
                "`group_sizes[{group}]` must be in 0..={remaining}, as earlier groups take {start} \
                 of the {row_count} rows, got {size}"
            );
            Error::invalid("grouped_matmul", reason)
        })?;
        Ok(start..end)
    };
    group_sizes.iter::<i64>()?.enumerate().map(take_rows).collect()
}

/// Multiplies each group of the rows of `x [m, k]` by its matrix of `weights [groups, k, n]`, into
/// the contiguous `out [m, n]`. Rows after the last group become zero. The weights of an empty
/// group are not read.
///
/// # Errors
/// As for [`compute_group_rows`] and [`matmul`].
pub fn grouped_matmul(
    [x, weights, group_sizes]: [&TensorView; 3],
    out: &mut TensorViewMut,
) -> Result<()> {
    let (row_count, weight_count) = (x.shape()[0], weights.shape()[1..].iter().product());
    let groups = compute_group_rows(group_sizes, row_count)?;
    let end = groups.last().map_or(0, |rows| rows.end);
    out.reborrow().narrow(0, end, row_count - end)?.fill(0)?;
    let outputs = split_rows(out.reborrow(), groups.iter().map(Range::len))?;
    for_each_group(&groups, outputs, weight_count, &|group, rows, out| {
        let (x, weights) = (x.narrow(0, rows.start, rows.len())?, weights.index(0, group)?);
        match weights.t() {
            stored if stored.dtype().is_half() && stored.is_contiguous() => {
                half_precision_matmul(&x, &stored, out)
            }
            _ => matmul(&x, &weights, 0.0, out),
        }
    })
}

/// Computes `aᵀ b` over each group of the rows of `a [m, k]` and `b [m, n]`, into the contiguous
/// `out [groups, k, n]`.
///
/// # Errors
/// As for [`compute_group_rows`] and [`matmul`].
pub fn grouped_matmul_weight_grad(
    [a, b, group_sizes]: [&TensorView; 3],
    out: &mut TensorViewMut,
) -> Result<()> {
    let (groups, k, n) =
        (compute_group_rows(group_sizes, a.shape()[0])?, a.shape()[1], b.shape()[1]);
    let outputs = split_rows(out.reborrow().merge_axes(0)?, groups.iter().map(|_| k))?;
    for_each_group(&groups, outputs, k * n, &|_, rows, out| {
        let [a, b] = [a, b].map(|x| x.narrow(0, rows.start, rows.len()));
        if rows.is_empty() { out.fill(0) } else { matmul(&a?.t(), &b?, 0.0, out) }
    })
}

/// Splits a contiguous float matrix into consecutive blocks with `row_counts` rows.
fn split_rows<'a>(
    matrix: TensorViewMut<'a>,
    row_counts: impl Iterator<Item = usize>,
) -> Result<Vec<TensorViewMut<'a>>> {
    fn split_typed_rows<'a, T: Element>(
        matrix: TensorViewMut<'a>,
        row_counts: impl Iterator<Item = usize>,
    ) -> Result<Vec<TensorViewMut<'a>>> {
        let (width, mut rest) = (matrix.shape()[1], matrix.into_slice::<T>()?);
        let take_block = |row_count: usize| {
            let block = rest.split_off_mut(..row_count * width).unwrap_or_default();
            TensorViewMut::from_slice(block, [row_count, width])
        };
        row_counts.map(take_block).collect()
    }
    match matrix.dtype() {
        DType::F16 => split_typed_rows::<f16>(matrix, row_counts),
        DType::BF16 => split_typed_rows::<bf16>(matrix, row_counts),
        DType::F64 => split_typed_rows::<f64>(matrix, row_counts),
        _ => split_typed_rows::<f32>(matrix, row_counts),
    }
}

type MultiplyGroup<'a> = dyn Fn(usize, Range<usize>, &mut TensorViewMut) -> Result<()> + Sync + 'a;

/// Calls `multiply` with the index, rows and output of each group whose output is not empty. Large
/// groups run in sequence, each on all threads, and small ones run concurrently.
fn for_each_group(
    groups: &[Range<usize>],
    outputs: Vec<TensorViewMut>,
    work_per_row: usize,
    multiply: &MultiplyGroup<'_>,
) -> Result<()> {
    let row_count = groups.last().map_or(0, |rows| rows.end);
    let thread_count =
        choose_thread_count(row_count.saturating_mul(work_per_row), MIN_WORK_PER_THREAD);
    let mut concurrent = Vec::new();
    for (group, mut out) in outputs.into_iter().enumerate().filter(|(_, out)| !out.is_empty()) {
        let rows = groups[group].clone();
        if thread_count == 1 || rows.len() * MIN_GROUPS_PER_THREAD * thread_count > row_count {
            multiply(group, rows, &mut out)?;
        } else {
            concurrent.push((group, rows, out));
        }
    }
    // Starting with the largest groups lets the threads finish together.
    concurrent.sort_by_key(|(_, rows, _)| Reverse(rows.len()));
    let (simd_isa, first_error) = (SimdIsa::current(), OnceLock::new());
    parallel_for_each(concurrent.into_iter(), |(group, rows, mut out)| {
        if let Err(error) = simd_isa.with_override(|| multiply(group, rows, &mut out)) {
            _ = first_error.set(error);
        }
    });
    first_error.into_inner().map_or(Ok(()), Err)
}
