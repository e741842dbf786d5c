//! Most-significant-digit radix sort for long axes.

use tensor_core::{DType, Result, Tensor, TensorView, TensorViewMut};

use super::copy::{cast, copy};
use crate::threads::{
    choose_thread_count, parallel_for_each, parallel_for_each_chunk, split_off_scratch,
};

const SIGN: u64 = 1 << 63;
/// The maximum number of bits per pass, so that the bin counts stay in the cache.
const MAX_RADIX_BITS: u32 = 14;
/// Up to this many keys are sorted by the standard library.
const STD_SORT_THRESHOLD: usize = 256;
/// Bins with up to this many keys are insertion-sorted, together with adjacent small bins.
const INSERTION_SORT_THRESHOLD: usize = 12;
/// The minimum number of keys per thread.
const MIN_KEYS_PER_THREAD: usize = 1 << 14;

/// Sorts the last axis of a real tensor. NaN sorts last, and loses its sign.
pub(crate) fn sort_rows(x: &TensorView, out: &mut TensorViewMut) -> Result<()> {
    let (wide_dtype, len) = (get_widest_dtype_of_kind(x.dtype()), x.shape()[x.rank() - 1].max(1));
    let (mut values, mut scratch) = (cast(x, wide_dtype)?, Tensor::zeros(DType::U64, x.shape())?);
    let keys: &mut [u64] = match wide_dtype {
        DType::F64 => bytemuck::cast_slice_mut(values.as_slice_mut::<f64>()?),
        DType::I64 => bytemuck::cast_slice_mut(values.as_slice_mut::<i64>()?),
        _ => values.as_slice_mut()?,
    };
    convert_sort_keys(keys, wide_dtype, |bits| {
        if bits & SIGN == 0 || f64::from_bits(bits).is_nan() { bits | SIGN } else { !bits }
    });
    let chunk_len = len * MIN_KEYS_PER_THREAD.div_ceil(len);
    parallel_for_each(
        keys.chunks_mut(chunk_len).zip(scratch.as_slice_mut()?.chunks_mut(chunk_len)),
        |(keys, scratch)| {
            keys.chunks_mut(len).for_each(|row| radix_sort(row, &mut scratch[..len]));
        },
    );
    convert_sort_keys(keys, wide_dtype, |key| if key & SIGN == 0 { !key } else { key ^ SIGN });
    copy(&values.view(), out)
}

/// Sets `order` to the first `count` of the indices that stably sort `keys`.
pub(super) fn argsort_keys(keys: &[u64], count: usize, order: &mut Vec<u64>) {
    let get_exact_key = |&index: &u64| (keys[index as usize], index);
    order.clear();
    if count < keys.len() / 2 {
        order.extend(0..keys.len() as u64);
        order.select_nth_unstable_by_key(count, get_exact_key);
        order.truncate(count);
        return order.sort_unstable_by_key(get_exact_key);
    }
    // Each word holds as many leading bits of its key as fit above its index.
    let (min_key, max_key) = find_key_range(keys);
    let index_bits = usize::BITS - keys.len().leading_zeros();
    let dropped_bits = index_bits.saturating_sub(max_key.wrapping_sub(min_key).leading_zeros());
    let pack = |(key, index): (&u64, u64)| (key - min_key) >> dropped_bits << index_bits | index;
    order.extend(keys.iter().zip(0..).map(pack));
    match keys.len() {
        ..=STD_SORT_THRESHOLD => order.sort_unstable(),
        len => radix_sort(order, &mut vec![0; len]),
    }
    let index_mask = (1 << index_bits) - 1;
    if dropped_bits > 0 {
        for ties in order.chunk_by_mut(|a, b| a ^ b <= index_mask) {
            ties.sort_unstable_by_key(|word| get_exact_key(&(word & index_mask)));
        }
    }
    order.truncate(count);
    order.iter_mut().for_each(|word| *word &= index_mask);
}

fn find_key_range(keys: &[u64]) -> (u64, u64) {
    keys.iter().fold((u64::MAX, 0), |(min_key, max_key), &key| (min_key.min(key), max_key.max(key)))
}

/// Converts values to order-preserving unsigned keys, or back. `float` maps the bits of a float.
fn convert_sort_keys(keys: &mut [u64], dtype: DType, float: impl Fn(u64) -> u64 + Sync) {
    parallel_for_each_chunk(keys, MIN_KEYS_PER_THREAD, |_, keys| match dtype {
        DType::F64 => keys.iter_mut().for_each(|key| *key = float(*key)),
        DType::I64 => keys.iter_mut().for_each(|key| *key ^= SIGN),
        _ => {}
    });
}

/// Returns the widest dtype of the same kind as `dtype`.
pub(super) fn get_widest_dtype_of_kind(dtype: DType) -> DType {
    match dtype {
        DType::U64 => dtype,
        _ if dtype.is_float() => DType::F64,
        _ => DType::I64,
    }
}

/// Distributes `keys` over equal-width bins between their minimum and maximum, and sorts each bin.
/// A pass removes at least 8 bits from the key range, which bounds the recursion depth.
fn radix_sort(keys: &mut [u64], scratch: &mut [u64]) {
    if keys.len() <= STD_SORT_THRESHOLD {
        return keys.sort_unstable();
    }
    let (min_key, max_key) = find_key_range(keys);
    let Some(width) = (max_key - min_key).checked_ilog2() else { return };
    let shift = (width + 1).saturating_sub((keys.len().ilog2() + 1).min(MAX_RADIX_BITS));
    let bin = |key: u64| ((key - min_key) >> shift) as usize;

    let mut ends = vec![0_usize; bin(max_key) + 1];
    keys.iter().for_each(|&key| ends[bin(key)] += 1);
    ends.iter_mut().fold(0, |start, count| start + std::mem::replace(count, start));
    for &key in &*keys {
        let next = &mut ends[bin(key)];
        scratch[*next] = key;
        *next += 1;
    }

    // Each large bin forms a task, together with the small bins before it.
    let (total, mut tasks, mut done) = (keys.len(), Vec::new(), 0);
    let (mut binned, mut sorted) = (scratch, keys);
    for (start, &end) in [0].iter().chain(&ends).zip(&ends) {
        if end - start > INSERTION_SORT_THRESHOLD || end == total {
            let [from, to] =
                [&mut binned, &mut sorted].map(|rest| split_off_scratch(rest, end - done));
            tasks.push((from, to, start - done));
            done = end;
        }
    }
    let finish = |(binned, sorted, small_bins_len): (&mut [u64], &mut [u64], usize)| {
        insertion_sort(&binned[..small_bins_len], sorted);
        sorted[small_bins_len..].copy_from_slice(&binned[small_bins_len..]);
        radix_sort(&mut sorted[small_bins_len..], &mut binned[small_bins_len..]);
    };
    match choose_thread_count(total, MIN_KEYS_PER_THREAD) {
        1 => tasks.into_iter().for_each(finish),
        _ => parallel_for_each(tasks.into_iter(), finish),
    }
}

/// Insertion-sorts the nearly sorted `keys` into `sorted`.
fn insertion_sort(keys: &[u64], sorted: &mut [u64]) {
    for (mut index, &key) in keys.iter().enumerate() {
        while index > 0 && sorted[index - 1] > key {
            sorted[index] = sorted[index - 1];
            index -= 1;
        }
        sorted[index] = key;
    }
}
