//! Staging: copying a row block of one image into cache, padded and channels-last.
//!
//! Each tap is then at a fixed offset from its window's origin, so the microkernel reads windows
//! directly (implicit GEMM), and no im2col matrix is built.

use std::ops::Range;

use super::Window;
use crate::prepared::{for_each_vector, partition_range};
use crate::simd::{IsaToken, Vector};
use crate::strided_view::{Matrix, MatrixMut, StridedView, StridedViewMut};

/// Target limit on the size of a staged row block.
const MAX_ROW_BLOCK_BYTES: usize = 128 << 10;

#[derive(Clone, Debug)]
pub(super) struct Staging {
    /// `[N, C, H, W]`.
    pub(super) image: [usize; 4],
    pub(super) window: Window,
    /// Channels per group.
    pub(super) channels: usize,
    /// Coordinates of the input's first pixel in the padded image.
    pub(super) origin: [isize; 2],
    /// Distance between adjacent input pixels in the padded image.
    pub(super) input_dilation: [usize; 2],
    /// The number of windows along the height and the width.
    pub(super) outputs: [usize; 2],
}

/// Every `input_dilation`th window along both axes from `first`, and its taps on input pixels.
pub(super) struct Phase {
    pub(super) first: [usize; 2],
    pub(super) taps: Vec<usize>,
}

/// Windows of a row block: in each of `rows`, `width` windows from `first_col`, `step` apart.
pub(super) struct WindowRange {
    pub(super) rows: Range<usize>,
    pub(super) first_col: usize,
    pub(super) step: usize,
    pub(super) width: usize,
}

impl WindowRange {
    /// Returns each window's offset from the start of the row block, in elements.
    #[inline(always)]
    pub(super) fn window_offsets(&self, staging: &Staging) -> impl Iterator<Item = usize> {
        let (row_len, step, width) =
            (staging.row_len(), staging.window_offset(0, [0, self.step]), self.width);
        let row_offsets =
            self.rows.clone().map(move |row| staging.window_offset(row_len, [row, self.first_col]));
        row_offsets.flat_map(move |first| (0..width).map(move |nth| first + nth * step))
    }
}

impl Staging {
    pub(super) fn new(image: [usize; 4], window: &Window, groups: usize, out: [usize; 4]) -> Self {
        let origin = window.pad_before.map(|pad| pad as isize);
        let outputs = [out[2], out[3]];
        Self {
            image,
            window: *window,
            channels: image[1] / groups,
            origin,
            input_dilation: [1, 1],
            outputs,
        }
    }

    /// Returns the staging of a row block in which each element holds two adjacent channels.
    pub(super) fn pair_channels(&self) -> Self {
        Self { channels: self.channels / 2, ..self.clone() }
    }

    /// Returns the number of elements in a staged row.
    pub(super) fn row_len(&self) -> usize {
        self.window.span(1, self.outputs[1]) * self.channels
    }

    /// Returns the number of staged elements that `rows` output rows read.
    pub(super) fn row_block_len(&self, rows: usize) -> usize {
        self.window.span(0, rows) * self.row_len()
    }

    /// Returns the row blocks per image: at least `min_count`, if there are that many output rows.
    pub(super) fn row_block_count(&self, element_size: usize, min_count: usize) -> usize {
        let bytes = self.row_block_len(self.outputs[0]) * element_size;
        bytes.div_ceil(MAX_ROW_BLOCK_BYTES).max(min_count).min(self.outputs[0]).max(1)
    }

    /// Returns whether the convolution is 1-D. It is then split into
    /// [segments](Self::slice_segment).
    pub(super) fn is_1d(&self) -> bool {
        self.outputs[0] == 1 && self.window.size[0] == 1
    }

    /// Returns the segment count for a 1-D input: each fits in cache, or spans about two windows.
    pub(super) fn segment_count(&self, element_size: usize) -> usize {
        let window = self.window.span(1, 1) * self.channels;
        self.row_len().div_ceil((MAX_ROW_BLOCK_BYTES / element_size).max(2 * window))
    }

    /// Returns the staging for `windows` of a 1-D input. Their start must be a multiple of
    /// `input_dilation`.
    pub(super) fn slice_segment(&self, windows: Range<usize>) -> Self {
        let origin = self.origin[1] - (windows.start * self.window.stride[1]) as isize;
        Self { origin: [self.origin[0], origin], outputs: [1, windows.len()], ..self.clone() }
    }

    /// Returns the image and the output rows of row block `index`, counted across the batch.
    pub(super) fn locate_row_block(
        &self,
        blocks_per_image: usize,
        index: usize,
    ) -> (usize, Range<usize>) {
        (
            index / blocks_per_image,
            partition_range(self.outputs[0], blocks_per_image, index % blocks_per_image),
        )
    }

    /// Returns the element offset of the window at `[row, col]` from a row block's first window.
    #[inline(always)]
    pub(super) fn window_offset(&self, row_len: usize, [row, col]: [usize; 2]) -> usize {
        row * self.window.stride[0] * row_len + col * self.window.stride[1] * self.channels
    }

    /// Returns each tap's element offset from its window's origin, in row-major order.
    pub(super) fn tap_offsets(&self) -> impl Iterator<Item = usize> {
        let Window { size: [height, width], dilation: [row_dilation, col_dilation], .. } =
            self.window;
        (0..height * width).map(move |tap| {
            tap / width * row_dilation * self.row_len() + tap % width * col_dilation * self.channels
        })
    }

    /// Groups windows by which taps read input pixels. Without input dilation there is one phase.
    pub(super) fn compute_dilation_phases(&self) -> Vec<Phase> {
        let (Window { size, dilation, .. }, input_dilation) = (self.window, self.input_dilation);
        let is_on_input_pixel = |axis: usize, window: usize, tap: usize| {
            ((window + tap * dilation[axis]) as isize - self.origin[axis])
                .rem_euclid(input_dilation[axis] as isize)
                == 0
        };
        let [row_phases, col_phases] =
            [0, 1].map(|axis| input_dilation[axis].min(self.outputs[axis]));
        let phase = |first: [usize; 2]| {
            let is_active_tap = |tap: &usize| {
                is_on_input_pixel(0, first[0], tap / size[1])
                    && is_on_input_pixel(1, first[1], tap % size[1])
            };
            Phase { first, taps: (0..size[0] * size[1]).filter(is_active_tap).collect() }
        };
        (0..row_phases * col_phases)
            .map(|index| phase([index / col_phases, index % col_phases]))
            .collect()
    }

    /// Views a staged block of `rows` output rows as `[row, column, channel]`.
    #[inline(always)]
    pub(super) fn view_pixels<'a, T>(
        &self,
        row_block: &'a [T],
        rows: usize,
    ) -> StridedView<'a, T, 3> {
        let row_block =
            StridedView::from(row_block).unflatten(0, [self.window.span(0, rows), self.row_len()]);
        row_block.unflatten(1, [self.window.span(1, self.outputs[1]), self.channels])
    }

    /// Stages the pixels that output `rows` read, for one image and group of `source`. Returns the
    /// part of `scratch` that holds them, or the part of `source` if that has the same layout.
    #[inline(never)]
    pub(super) fn stage_row_block<'a, V: Vector>(
        &self,
        isa: IsaToken<V>,
        source: StridedView<'a, V::Elem, 4>,
        [image, group]: [usize; 2],
        rows: Range<usize>,
        scratch: &'a mut [V::Elem],
    ) -> &'a [V::Elem] {
        let [height, width] =
            [self.window.span(0, rows.len()), self.window.span(1, self.outputs[1])];
        let first_row = rows.start * self.window.stride[0];
        let (ys, top) = self.find_input_range(0, first_row..first_row + height);
        let (xs, left) = self.find_input_range(1, 0..width);
        let channels = group * self.channels..(group + 1) * self.channels;
        let from = source
            .index_axis(0, image)
            .permuted([1, 2, 0])
            .slice_axis(0, ys.clone())
            .slice_axis(1, xs.clone())
            .slice_axis(2, channels);
        let (row_len, len) = (self.row_len(), self.row_block_len(rows.len()));
        if *from.shape() == [height, width, self.channels]
            && *from.strides() == [row_len as isize, self.channels as isize, 1]
        {
            return from.flatten(1).flatten(0).unflatten(0, [1, len]).row(0);
        }
        let row_block = &mut scratch[..len];
        if self.input_dilation == [1; 2] && !xs.is_empty() {
            // Only the padding before, between and after the copied rows needs zeros.
            let mut end = 0;
            for start in (top..top + ys.len()).map(|y| y * row_len + left * self.channels) {
                bytemuck::fill_zeroes(&mut row_block[end..start]);
                end = start + xs.len() * self.channels;
            }
            bytemuck::fill_zeroes(&mut row_block[end..]);
        } else {
            bytemuck::fill_zeroes(row_block);
        }
        let mut to = StridedViewMut::from(&mut *row_block)
            .unflatten(0, [height, row_len])
            .unflatten(1, [width, self.channels])
            .slice_with_step(0, top, ys.len(), self.input_dilation[0])
            .slice_with_step(1, left, xs.len(), self.input_dilation[1]);
        if from.can_flatten(1) && to.can_flatten(1) {
            copy_matrix(isa, from.flatten(1), to.flatten(1));
        } else {
            for y in 0..from.shape()[0] {
                copy_matrix(isa, from.index_axis(0, y), to.reborrow().index_axis(0, y));
            }
        }
        row_block
    }

    /// Returns the input pixels along `axis` that fall within `padded`, and the first one's offset.
    fn find_input_range(&self, axis: usize, padded: Range<usize>) -> (Range<usize>, usize) {
        let pixels_before = |coordinate: usize| {
            let distance = (coordinate as isize - self.origin[axis]).max(0) as usize;
            distance.div_ceil(self.input_dilation[axis]).min(self.image[axis + 2])
        };
        let pixels = pixels_before(padded.start)..pixels_before(padded.end);
        let padded_start = self.origin[axis] + (pixels.start * self.input_dilation[axis]) as isize;
        (pixels, (padded_start - padded.start as isize).max(0) as usize)
    }
}

#[inline]
fn copy_matrix<V: Vector>(isa: IsaToken<V>, from: Matrix<'_, V::Elem>, to: MatrixMut<'_, V::Elem>) {
    isa.with_target_features(
        #[inline(always)]
        move || {
            let &[rows, cols] = from.shape();
            let mut to = to.submatrix(0..rows, 0..cols);
            for row in 0..rows {
                if !from.has_contiguous_rows() || !to.has_contiguous_rows() {
                    (0..cols).for_each(|col| to.set([row, col], from.get([row, col])));
                    continue;
                }
                for_each_vector::<V>(
                    cols,
                    #[inline(always)]
                    |col, lanes| {
                        to.store_partial_lanes(
                            [row, col],
                            lanes,
                            from.load_partial_lanes(isa, [row, col], lanes),
                        );
                    },
                );
            }
        },
    );
}
