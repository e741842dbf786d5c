//! Depthwise convolution: one filter per channel. Its matmuls would have a single column, so it is
//! vectorized over channels instead.

use std::ops::Range;

use super::staging::{Staging, WindowRange};
use crate::gemm::{GemmOutput, Panels, panel_width};
use crate::prepared::{for_each_vector, split_range_into_chunks};
use crate::simd::{IsaToken, Vector};
use crate::strided_view::{Matrix, StridedView};

/// Independent accumulators, which hide the latency of the multiply-add.
const ACCUMULATOR_COUNT: usize = 4;
/// Windows that share each load of a weight.
const WINDOWS_PER_TILE: usize = 8;

/// Convolves `windows` of a row block with all channels. `filters` has a row for each of `taps`.
#[inline(never)]
pub(super) fn convolve_depthwise<V: Vector>(
    isa: IsaToken<V>,
    (staging, row_block, taps): (&Staging, &[V::Elem], &[usize]),
    filters: Panels<'_, V>,
    windows: &WindowRange,
    mut target: GemmOutput<'_, V::Elem>,
) {
    let (row_len, channels, width) = (staging.row_len(), staging.channels, windows.width);
    let step = staging.window_offset(0, [0, windows.step]);
    let window_len = taps[taps.len() - 1] + channels;
    for (nth, row) in windows.rows.clone().enumerate() {
        // Indexed by window, then by offset from the window's origin.
        let line = StridedView::from(
            &row_block[staging.window_offset(row_len, [row, windows.first_col])..],
        )
        .windows(width, step, window_len);
        let mut col = 0;
        while col < width {
            let (count, kernel): (_, TileKernel<V>) = match width - col {
                WINDOWS_PER_TILE.. => {
                    (WINDOWS_PER_TILE, convolve_window_tile::<V, WINDOWS_PER_TILE>)
                }
                ACCUMULATOR_COUNT.. => {
                    (ACCUMULATOR_COUNT, convolve_window_tile::<V, ACCUMULATOR_COUNT>)
                }
                _ => (1, convolve_window_tile::<V, 1>),
            };
            let tile_output =
                target.submatrix(nth * width + col..nth * width + col + count, 0..channels);
            kernel(isa, line.slice_axis(0, col..col + count), taps, &filters, tile_output);
            col += count;
        }
    }
}

type TileKernel<V> = fn(
    IsaToken<V>,
    Matrix<'_, <V as Vector>::Elem>,
    &[usize],
    &Panels<'_, V>,
    GemmOutput<'_, <V as Vector>::Elem>,
);

fn convolve_window_tile<V: Vector, const COUNT: usize>(
    isa: IsaToken<V>,
    windows: Matrix<'_, V::Elem>,
    taps: &[usize],
    filters: &Panels<'_, V>,
    mut target: GemmOutput<'_, V::Elem>,
) {
    isa.with_target_features(
        #[inline(always)]
        move || {
            let windows = windows.slice_axis(0, 0..COUNT);
            assert!(windows.has_contiguous_rows());
            for_each_vector::<V>(
                target.out.shape()[1],
                #[inline(always)]
                |channel, lanes| {
                    let first = channel % panel_width::<V>();
                    let weights = filters
                        .panel(channel / panel_width::<V>())
                        .submatrix(0..taps.len(), first..first + V::LANES);
                    assert!(weights.has_contiguous_rows());
                    let mut sums = [isa.splat_f64(0.0); COUNT];
                    for (index, &tap) in taps.iter().enumerate() {
                        let (weight, pixels) = (
                            weights.load(isa, [index, 0]),
                            windows.slice_axis(1, tap + channel..tap + channel + lanes),
                        );
                        for (window, sum) in sums.iter_mut().enumerate() {
                            *sum = pixels
                                .load_partial_lanes(isa, [window, 0], lanes)
                                .mul_add(weight, *sum);
                        }
                    }
                    for (window, sum) in sums.into_iter().enumerate() {
                        target.store_vector(isa, [window, channel], lanes, sum);
                    }
                },
            );
        },
    );
}

/// Accumulates the filter gradient over `rows` rows. `target` has a row for each of `taps`.
#[inline(never)]
pub(super) fn accumulate_weight_grad<V: Vector>(
    isa: IsaToken<V>,
    (staging, row_block, taps): (&Staging, &[V::Elem], Range<usize>),
    dy: Matrix<'_, V::Elem>,
    rows: usize,
    mut target: GemmOutput<'_, V::Elem>,
) {
    isa.with_target_features(
        #[inline(always)]
        move || {
            let (width, channels, window) = (staging.outputs[1], staging.channels, staging.window);
            let row_block = staging.view_pixels(row_block, rows);
            let dy = dy.unflatten(0, [rows, width]).slice_axis(2, 0..channels);
            for tap_group in split_range_into_chunks(taps.clone(), ACCUMULATOR_COUNT) {
                // The pixels that each tap reads. A short last group repeats a tap and discards
                // that sum.
                let mut tap_pixels = [row_block; ACCUMULATOR_COUNT];
                for (i, pixels) in tap_pixels.iter_mut().enumerate() {
                    let tap = (tap_group.start + i).min(tap_group.end - 1);
                    let (y, x) = (tap / window.size[1], tap % window.size[1]);
                    *pixels = row_block
                        .slice_with_step(0, y * window.dilation[0], rows, window.stride[0])
                        .slice_with_step(1, x * window.dilation[1], width, window.stride[1]);
                }
                for_each_vector::<V>(
                    channels,
                    #[inline(always)]
                    |channel, lanes| {
                        let mut sums = [isa.splat_f64(0.0); ACCUMULATOR_COUNT];
                        for row in 0..rows {
                            for col in 0..width {
                                let index = [row, col, channel];
                                let grad = dy.load_partial_lanes(isa, index, lanes);
                                for (sum, pixels) in sums.iter_mut().zip(&tap_pixels) {
                                    *sum = pixels
                                        .load_partial_lanes(isa, index, lanes)
                                        .mul_add(grad, *sum);
                                }
                            }
                        }
                        for (sum, tap) in sums.into_iter().zip(tap_group.clone()) {
                            target.store_vector(isa, [tap - taps.start, channel], lanes, sum);
                        }
                    },
                );
            }
        },
    );
}
