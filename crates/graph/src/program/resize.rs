//! Resizes u8 tensors with the fixed-point kernel, bit-identically to `Expr::resize`.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError};

use tensor_core::DType::{F64, U8};
use tensor_core::Tensor;
use tensor_ops::kernel::{Tap, resample_u8};

use crate::{Dims, Graph, Interpolation, Result};

/// The limit on the cached taps: 16 MiB, or the filters of about 700 image sizes.
const MAX_CACHED_TAP_COUNT: usize = 1 << 20;

/// The input size, the output size and the interpolation of one axis.
type FilterKey = (usize, usize, Interpolation);

/// Recent filters, newest first. Computing one takes about as long as applying it to an image.
static FILTERS: Mutex<VecDeque<(FilterKey, Arc<[Tap]>)>> = Mutex::new(VecDeque::new());

/// Resizes the last axes of `x` to `size`, or returns `None` if the kernel does not apply.
pub(super) fn try_resize_u8(
    x: &Tensor,
    size: &Dims,
    interpolation: Interpolation,
) -> Result<Option<Tensor>> {
    let is_supported = x.dtype() == U8 && !x.is_empty() && !interpolation.is_nearest();
    let Some(size) =
        size.fixed().filter(|size| is_supported && size.rank() <= x.rank() && !size.contains(&0))
    else {
        return Ok(None);
    };
    // Working in memory order avoids transposing a channels-last image before it shrinks.
    let mut order: Vec<_> = (0..x.rank()).collect();
    order.sort_by_key(|&axis| Reverse(x.strides()[axis].unsigned_abs()));
    let mut stored_axes: Vec<_> = (0..x.rank()).collect();
    stored_axes.sort_by_key(|&index| order[index]);

    let mut stored = x.permute(&order)?.contiguous()?;
    for (&axis, &to) in stored_axes.iter().rev().zip(size.iter().rev()) {
        let from = stored.shape()[axis];
        if from != to {
            let Some(taps) = get_or_compute_taps((from, to, interpolation))? else {
                return Ok(None);
            };
            stored = resample_u8(&stored.view(), axis, to, &taps)?;
        }
    }
    Ok(Some(stored.permute(&stored_axes)?.contiguous()?))
}

fn get_or_compute_taps(key: FilterKey) -> Result<Option<Arc<[Tap]>>> {
    let lock_filters = || FILTERS.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some((_, taps)) = lock_filters().iter().find(|filter| filter.0 == key) {
        return Ok(Some(taps.clone()));
    }
    let Some(taps) = compute_taps(key)? else { return Ok(None) };
    let (mut filters, mut tap_count) = (lock_filters(), 0);
    filters.push_front((key, taps.clone()));
    filters.retain(|(_, taps)| {
        tap_count += taps.len();
        tap_count <= MAX_CACHED_TAP_COUNT
    });
    Ok(Some(taps))
}

/// Returns the taps of each output, or `None` if their weights could overflow the kernel's sums.
fn compute_taps((from, to, interpolation): FilterKey) -> Result<Option<Arc<[Tap]>>> {
    let g = Graph::new();
    let [indices, weights] = g.build_fixed_point_taps([from.into(), to.into()], interpolation)?;
    let values = g.concat([indices.cast(F64), weights], 0).value()?.to_vec::<f64>()?;
    let (indices, weights) = values.split_at(values.len() / 2);
    let is_in_range = weights.chunks(weights.len() / to).all(|weights| {
        weights.iter().map(|weight| weight.abs()).sum::<f64>() <= Tap::MAX_TOTAL_WEIGHT.into()
    });
    let to_tap =
        |(&index, &weight): (&f64, &f64)| Tap { index: index as usize, weight: weight as i32 };
    Ok(is_in_range.then(|| indices.iter().zip(weights).map(to_tap).collect()))
}
