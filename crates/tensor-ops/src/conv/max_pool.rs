//! Max pooling, and the scatter and gather for its derivatives, vectorized over channels.

use std::ops::Range;

use tensor_core::{DType, Layout};

use super::{CHANNELS_LAST, Window, to_4d_shape};
use crate::prepared::{Kernel, Operands, Signature, for_each_vector};
use crate::simd::{IsaToken, Vector};
use crate::strided_view::{AxisSplit, StridedView, StridedViewMut};
use crate::threads::choose_thread_count;

/// What the kernel does with the first maximum of each window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MaxPoolMode {
    /// Outputs the maximum.
    Maximum,
    /// Adds the window's element of the second operand to a zeroed image, at the argmax.
    Scatter,
    /// Outputs the second operand's element at the argmax.
    Gather,
}

/// Operands: the image, a second input except for [`MaxPoolMode::Maximum`], and the output. Each
/// must be [`ChannelsLast`](crate::kernel::MemoryFormat::ChannelsLast).
#[derive(Clone, Debug)]
pub struct MaxPool {
    signature: Signature,
    mode: MaxPoolMode,
    window: Window,
    /// For each row and each column of windows: the first input index, and the number of taps
    /// inside the image.
    valid_taps: [Vec<(usize, usize)>; 2],
    /// Whether each pixel is in exactly one window, so that a scatter need not accumulate.
    is_exact_tiling: bool,
}

impl MaxPool {
    /// Prepares the kernel from the `layouts` of its operands.
    pub fn new(dtype: DType, mode: MaxPoolMode, window: &Window, layouts: &[&Layout]) -> Self {
        let [image, second, out] =
            [0, layouts.len() - 2, layouts.len() - 1].map(|i| to_4d_shape(layouts[i]));
        let windows = if mode == MaxPoolMode::Scatter { second } else { out };
        let valid_taps = [0, 1].map(|axis| {
            let find_valid_taps = |output| {
                let mut taps = (0..window.size[axis])
                    .filter_map(|tap| window.source(axis, output, tap, image[axis + 2]));
                taps.next().map_or((0, 0), |first| (first, 1 + taps.count()))
            };
            (0..windows[axis + 2]).map(find_valid_taps).collect()
        });
        let covers = |axis: usize| windows[axis + 2] * window.size[axis] == image[axis + 2];
        let is_non_overlapping = window.stride == window.size
            && window.dilation == [1, 1]
            && window.pad_before == [0, 0];
        let is_exact_tiling = is_non_overlapping && covers(0) && covers(1);
        Self {
            signature: Signature::new(dtype, layouts, 1),
            mode,
            window: *window,
            valid_taps,
            is_exact_tiling,
        }
    }

    /// Pools `rows` of windows. Each operand is one `[row, column, channel]` image, and `out` holds
    /// only the rows that these windows write, starting at row `top`.
    #[inline(always)]
    fn pool_rows<V: Vector>(
        &self,
        isa: IsaToken<V>,
        mode: MaxPoolMode,
        [x, second]: [StridedView<'_, V::Elem, 3>; 2],
        rows: Range<usize>,
        (top, out): (usize, StridedViewMut<'_, V::Elem, 3>),
    ) {
        let ([row_dilation, col_dilation], is_exact_tiling, channels) =
            (self.window.dilation, self.is_exact_tiling, x.shape()[2]);
        let (second, mut out) = (second.slice_axis(2, 0..channels), out.slice_axis(2, 0..channels));
        // Asserting here lets the compiler remove this check from every load.
        assert!(
            x.has_contiguous_rows() && second.has_contiguous_rows() && out.has_contiguous_rows()
        );
        for row in rows {
            let (y, height) = self.valid_taps[0][row];
            for (col, &(left, width)) in self.valid_taps[1].iter().enumerate() {
                specialize_window_size(
                    [height, width],
                    #[inline(always)]
                    |[height, width]| {
                        let taps = x.slice_with_step(0, y, height, row_dilation).slice_with_step(
                            1,
                            left,
                            width,
                            col_dilation,
                        );
                        match mode {
                            MaxPoolMode::Maximum => store_window_max(
                                isa,
                                taps,
                                out.reborrow().index_axis(0, row - top).index_axis(0, col),
                            ),
                            MaxPoolMode::Scatter => {
                                let out = out.reborrow().slice_with_step(
                                    0,
                                    y - top,
                                    height,
                                    row_dilation,
                                );
                                let out = out.slice_with_step(1, left, width, col_dilation);
                                scatter_to_argmax(
                                    isa,
                                    taps,
                                    second.index_axis(0, row).index_axis(0, col),
                                    out,
                                    is_exact_tiling,
                                );
                            }
                            MaxPoolMode::Gather => {
                                let from = second.slice_with_step(0, y, height, row_dilation);
                                let from = from.slice_with_step(1, left, width, col_dilation);
                                gather_from_argmax(
                                    isa,
                                    taps,
                                    from,
                                    out.reborrow().index_axis(0, row - top).index_axis(0, col),
                                );
                            }
                        }
                    },
                );
            }
        }
    }
}

impl Kernel for MaxPool {
    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn compute<V: Vector>(&self, isa: IsaToken<V>, operands: Operands<'_, V::Elem>) {
        let [x, second] = [0, usize::from(self.mode != MaxPoolMode::Maximum)]
            .map(|index| operands.input(index).first_item().permuted(CHANNELS_LAST));
        let [mut out] = operands.into_outputs();
        let mut out = out.first_item().permuted(CHANNELS_LAST);
        let (images, thread_count) =
            (x.shape()[0], choose_thread_count(x.shape().iter().product(), 1 << 15));
        // Overlapping windows accumulate into the same pixels, so each task takes a whole image.
        let accumulates = self.mode == MaxPoolMode::Scatter && !self.is_exact_tiling;
        let row_blocks = if accumulates { 1 } else { thread_count.div_ceil(images.max(1)) };
        let tasks = if thread_count > 1 { 8 * thread_count } else { 1 };
        // Output rows per row of windows.
        let rows_per_window =
            if self.mode == MaxPoolMode::Scatter { self.window.size[0] } else { 1 };
        let splits = [
            AxisSplit::new(row_blocks).with_alignment(rows_per_window),
            AxisSplit::NONE,
            AxisSplit::NONE,
        ];
        out.as_batched_mut().partition(splits).parallel_for_each(tasks, tasks, |part| {
            let ([written, ..], mut out) = (part.ranges, part.view);
            let mut rows = written.start / rows_per_window..written.end / rows_per_window;
            if accumulates {
                rows = 0..self.valid_taps[0].len();
                written.clone().for_each(|y| out.reborrow().index_axis(0, y).fill_zeros());
            }
            let (inputs, out) = (
                [x.index_axis(0, part.batch_index), second.index_axis(0, part.batch_index)],
                (written.start, out),
            );
            // Each loop is specialized for a constant mode.
            match self.mode {
                MaxPoolMode::Maximum => isa.with_target_features(
                    #[inline(always)]
                    move || self.pool_rows(isa, MaxPoolMode::Maximum, inputs, rows, out),
                ),
                MaxPoolMode::Scatter => isa.with_target_features(
                    #[inline(always)]
                    move || self.pool_rows(isa, MaxPoolMode::Scatter, inputs, rows, out),
                ),
                MaxPoolMode::Gather => isa.with_target_features(
                    #[inline(always)]
                    move || self.pool_rows(isa, MaxPoolMode::Gather, inputs, rows, out),
                ),
            }
        });
    }
}

/// Calls `body` with `size`, as a constant in the common 2 x 2 case so that its loops unroll.
#[inline(always)]
fn specialize_window_size(size: [usize; 2], mut body: impl FnMut([usize; 2])) {
    match size {
        [2, 2] => body([2, 2]),
        _ => body(size),
    }
}

/// Calls `visit` with each tap's index and its `lanes` channels from `channel`.
#[inline(always)]
fn for_each_tap<V: Vector>(
    isa: IsaToken<V>,
    taps: StridedView<'_, V::Elem, 3>,
    [channel, lanes]: [usize; 2],
    mut visit: impl FnMut([usize; 3], V),
) {
    for row in 0..taps.shape()[0] {
        for col in 0..taps.shape()[1] {
            visit([row, col, channel], taps.load_partial_lanes(isa, [row, col, channel], lanes));
        }
    }
}

/// Calls `visit` for each vector of channels, with its start, its lane count and the window maxima.
#[inline(always)]
fn for_each_channel_max<V: Vector>(
    isa: IsaToken<V>,
    taps: StridedView<'_, V::Elem, 3>,
    mut visit: impl FnMut([usize; 2], V),
) {
    for_each_vector::<V>(
        taps.shape()[2],
        #[inline(always)]
        |channel, lanes| {
            let mut max = isa.splat_f64(f64::NEG_INFINITY);
            for_each_tap(
                isa,
                taps,
                [channel, lanes],
                #[inline(always)]
                |_, x| max = x.max_propagating_nan(max),
            );
            visit([channel, lanes], max);
        },
    );
}

#[inline(always)]
fn store_window_max<V: Vector>(
    isa: IsaToken<V>,
    taps: StridedView<'_, V::Elem, 3>,
    mut out: StridedViewMut<'_, V::Elem, 1>,
) {
    for_each_channel_max(
        isa,
        taps,
        #[inline(always)]
        |[channel, lanes], max| out.store_partial_lanes([channel], lanes, max),
    );
}

#[inline(always)]
fn scatter_to_argmax<V: Vector>(
    isa: IsaToken<V>,
    taps: StridedView<'_, V::Elem, 3>,
    from: StridedView<'_, V::Elem, 1>,
    mut out: StridedViewMut<'_, V::Elem, 3>,
    is_exact_tiling: bool,
) {
    for_each_channel_max(
        isa,
        taps,
        #[inline(always)]
        |[channel, lanes], max| {
            let mut remaining = from.load_partial_lanes(isa, [channel], lanes);
            for_each_tap(
                isa,
                taps,
                [channel, lanes],
                #[inline(always)]
                |tap, x| {
                    let contribution = select_where_max(x, max, remaining);
                    remaining = remaining.xor_bits(contribution);
                    let sum = if is_exact_tiling {
                        contribution
                    } else {
                        contribution + out.load_partial_lanes(isa, tap, lanes)
                    };
                    out.store_partial_lanes(tap, lanes, sum);
                },
            );
        },
    );
}

#[inline(always)]
fn gather_from_argmax<V: Vector>(
    isa: IsaToken<V>,
    taps: StridedView<'_, V::Elem, 3>,
    from: StridedView<'_, V::Elem, 3>,
    mut out: StridedViewMut<'_, V::Elem, 1>,
) {
    for_each_channel_max(
        isa,
        taps,
        #[inline(always)]
        |[channel, lanes], max| {
            let (mut selected, mut unmatched) = (isa.splat_f64(0.0), max.splat_bits(u64::MAX));
            for_each_tap(
                isa,
                taps,
                [channel, lanes],
                #[inline(always)]
                |tap, x| {
                    let first = select_where_max(x, max, unmatched);
                    selected =
                        selected.or_bits(from.load_partial_lanes(isa, tap, lanes).and_bits(first));
                    unmatched = unmatched.xor_bits(first);
                },
            );
            out.store_partial_lanes([channel], lanes, selected);
        },
    );
}

/// Returns `value` where `x` equals `max` or is NaN, and zero elsewhere.
#[inline(always)]
fn select_where_max<V: Vector>(x: V, max: V, value: V) -> V {
    V::select(x.ne(x), value, V::select(x.eq(max), value, x.splat_f64(0.0)))
}
