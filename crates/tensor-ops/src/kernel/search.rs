//! Binary search in sorted rows.

use std::array::from_fn;
use std::hint::select_unpredictable;

use tensor_core::{DType, Element, Error, Result, TensorView, TensorViewMut};

use super::dtypes::require_supported_dtype;
use super::sort::get_widest_dtype_of_kind;
use crate::api::CowTensor;
use crate::threads::parallel_for_each_chunk;

const OP_NAME: &str = "searchsorted";
const SEARCHES_PER_GROUP: usize = 8;
const VALUES_PER_TASK: usize = 1 << 12;

/// Writes the leftmost or rightmost insertion index of each of `values [B, M]` in its row of
/// `sequences [B, N]` to the contiguous i64 `out`. NaN is largest.
pub fn search_sorted(
    sequences: &TensorView,
    values: &TensorView,
    is_right: bool,
    out: &mut TensorViewMut,
) -> Result<()> {
    require_supported_dtype(!values.dtype().is_complex(), OP_NAME, values.dtype())?;
    sequences.dtype().require_dtype(OP_NAME, values.dtype())?;
    let shapes = [&sequences.shape()[..], &values.shape()[..], &out.shape()[..]];
    let lens = match shapes {
        [&[rows, len], &[value_rows, width], _] if rows == value_rows && shapes[1] == shapes[2] => {
            [len, width]
        }
        _ => return Err(Error::shape(OP_NAME, "expected [B, N], [B, M] and [B, M]", &shapes)),
    };
    let dtype = get_widest_dtype_of_kind(values.dtype());
    let [sequences, values] =
        [sequences, values].map(|x| CowTensor::from_view(x).into_contiguous(dtype));
    let (sequences, values, out) = (sequences?, values?, out.as_slice_mut()?);
    let operands = [&sequences.view(), &values.view()];
    match dtype {
        DType::F64 => search_rows::<f64>(operands, lens, is_right, out),
        DType::I64 => search_rows::<i64>(operands, lens, is_right, out),
        _ => search_rows::<u64>(operands, lens, is_right, out),
    }
}

fn search_rows<T: Element>(
    [sequences, values]: [&TensorView; 2],
    [len, width]: [usize; 2],
    is_right: bool,
    out: &mut [i64],
) -> Result<()> {
    let (sequences, values) = (sequences.as_slice::<T>()?, values.as_slice::<T>()?);
    let is_nan = |x: T| x.partial_cmp(&x).is_none();
    parallel_for_each_chunk(out, VALUES_PER_TASK, |task, mut out| {
        let mut start = task * VALUES_PER_TASK;
        while let Some(counts @ [_, ..]) = out.split_off_mut(..out.len().min(width - start % width))
        {
            let (sequence, values) = (&sequences[start / width * len..][..len], &values[start..]);
            match is_right {
                true => count_prefixes(sequence, values, counts, |x, value| x <= value),
                false => count_prefixes(sequence, values, counts, |x, value| x < value),
            }
            for (count, _) in counts.iter_mut().zip(values).filter(|(_, value)| is_nan(**value)) {
                *count = sequence.partition_point(|&x| is_right || !is_nan(x)) as i64;
            }
            start += counts.len();
        }
    });
    Ok(())
}

/// Counts, for each of the first `counts.len()` values, the elements of `sequence` that satisfy
/// `precedes`. Several searches advance together, to hide the latency of their loads.
fn count_prefixes<T: Copy>(
    sequence: &[T],
    values: &[T],
    counts: &mut [i64],
    precedes: impl Fn(T, T) -> bool,
) {
    for (counts, values) in
        counts.chunks_mut(SEARCHES_PER_GROUP).zip(values.chunks(SEARCHES_PER_GROUP))
    {
        let values: [T; SEARCHES_PER_GROUP] = from_fn(|lane| values[lane.min(values.len() - 1)]);
        // Each count is in `start..=start + len`.
        let (mut starts, mut len) = ([0; SEARCHES_PER_GROUP], sequence.len());
        while len > 0 {
            let stride = len.div_ceil(2);
            let probes = &sequence[stride - 1..];
            for (start, &value) in starts.iter_mut().zip(&values) {
                *start =
                    select_unpredictable(precedes(probes[*start], value), *start + stride, *start);
            }
            len -= stride;
        }
        counts.iter_mut().zip(starts).for_each(|(count, start)| *count = start as i64);
    }
}
