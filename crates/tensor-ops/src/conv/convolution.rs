//! Convolution and its input gradient, as implicit GEMMs of windows with packed filters.

use std::ops::Range;

use tensor_core::{DType, Layout};

use super::filters::PackFilters;
use super::staging::{Phase, Staging, WindowRange};
use super::winograd::{self, DirectOperands, FILTER_MATRICES, TRANSFORM_POINTS, TileRange};
use super::{Algorithm, CHANNELS_LAST, ConvOptions, Window, depthwise, to_4d_shape};
use crate::gemm::{
    Bf16Gemm, GemmOutput, KOffsets, Panels, multiply_panels, multiply_windows, panel_width,
};
use crate::prepared::{Kernel, Operands, Signature, split_range_into_chunks};
use crate::simd::{Bf16Dot, FloatFma, IsaToken, Vector};
use crate::strided_view::{AxisSplit, StridedView, StridedViewMut};
use crate::threads::{choose_thread_count, with_scratch_slice};

/// Size of a cache block of filters: a fraction of the smallest common L2 cache.
const BLOCK_BYTES: usize = 256 << 10;

/// Operands: the input, the packed filters, an optional bias, and the output, which must be
/// [`ChannelsLast`](crate::kernel::MemoryFormat::ChannelsLast).
#[derive(Clone, Debug)]
pub struct Convolution {
    signature: Signature,
    pack: PackFilters,
    staging: Staging,
    phases: Vec<PhaseOffsets>,
    /// The length of each contiguous segment of a window.
    segment_len: usize,
    /// The shape of the output.
    out: [usize; 4],
    relu: bool,
}

/// The k-offsets and filter rows for the windows of one [phase](Staging::compute_dilation_phases).
#[derive(Clone, Debug)]
struct PhaseOffsets {
    first: [usize; 2],
    /// The offset of each contiguous segment of a window.
    starts: Vec<usize>,
    /// The phase's rows of the packed filters.
    rows: Range<usize>,
}

impl Convolution {
    /// Prepares a convolution from the layouts of its input, filters and output.
    pub fn new_forward(
        dtype: DType,
        window: &Window,
        groups: usize,
        options: ConvOptions,
        layouts @ [x, w, out]: [&Layout; 3],
    ) -> (PackFilters, Self) {
        let (algorithm, groups) = Algorithm::select_for_filters(w, groups);
        let staging = Staging::new(to_4d_shape(x), window, groups, to_4d_shape(out));
        Self::new(dtype, algorithm, groups, (false, options), staging, layouts)
    }

    /// Prepares the input gradient of [`Convolution::new_forward`]: a convolution with flipped
    /// filters, over an input that is dilated by the stride. Taps that fall between input pixels
    /// are skipped.
    pub fn new_input_grad(
        dtype: DType,
        window: &Window,
        groups: usize,
        options: ConvOptions,
        layouts @ [dy, w, out]: [&Layout; 3],
    ) -> (PackFilters, Self) {
        let (algorithm, groups) = Algorithm::select_for_filters(w, groups);
        let unit_stride = Window { stride: [1, 1], ..*window };
        let mut staging = Staging::new(to_4d_shape(dy), &unit_stride, groups, to_4d_shape(out));
        staging.input_dilation = window.stride;
        staging.origin =
            [0, 1].map(|axis| window.span(axis, 1) as isize - 1 - staging.origin[axis]);
        Self::new(dtype, algorithm, groups, (true, options), staging, layouts)
    }

    fn new(
        dtype: DType,
        algorithm: Algorithm,
        groups: usize,
        (is_adjoint, options): (bool, ConvOptions),
        direct: Staging,
        [x, w, out]: [&Layout; 3],
    ) -> (PackFilters, Self) {
        let outputs = out.shape()[1] / groups;
        let algorithm = match direct.channels % 2 {
            0 => algorithm.select_bf16_if_profitable(dtype, outputs, options),
            _ => algorithm,
        };
        // The channels that each staged element holds when it is multiplied.
        let packing = if algorithm == Algorithm::Bf16 { 2 } else { 1 };
        let direct_phases = direct.compute_dilation_phases();
        let tap_offsets: Vec<_> = direct.tap_offsets().map(|offset| offset / packing).collect();
        let (algorithm, staging) =
            algorithm.select_winograd_if_profitable(direct, outputs, options);
        let merges_taps = staging.window.dilation[1] == 1
            && staging.input_dilation[1] == 1
            && matches!(algorithm, Algorithm::Direct | Algorithm::Bf16);
        let taps_per_segment = if merges_taps { staging.window.size[1] } else { 1 };
        let (mut taps, mut phases) = (Vec::new(), Vec::new());
        let inputs = if algorithm == Algorithm::Depthwise { 1 } else { staging.channels / packing };
        for Phase { first, taps: phase_taps } in direct_phases {
            let starts =
                phase_taps.iter().step_by(taps_per_segment).map(|&tap| tap_offsets[tap]).collect();
            phases.push(PhaseOffsets {
                first,
                starts,
                rows: taps.len() * inputs..(taps.len() + phase_taps.len()) * inputs,
            });
            taps.extend(phase_taps);
        }
        let pack = PackFilters::new(dtype, w, groups, algorithm, is_adjoint, taps);
        let signature = Signature::new(dtype, &[x, &Layout::contiguous([pack.len()]), out], 1);
        let segment_len = taps_per_segment * staging.channels / packing;
        (
            pack.clone(),
            Self {
                signature,
                pack,
                staging,
                phases,
                segment_len,
                out: to_4d_shape(out),
                relu: false,
            },
        )
    }

    /// Sets the epilogue: adds `bias`, then applies ReLU if `relu` is set. `bias` has the output's
    /// shape and memory format, and may be broadcast.
    #[must_use]
    pub fn with_epilogue(mut self, bias: Option<&Layout>, relu: bool) -> Self {
        self.signature.set_bias(bias);
        Self { relu, ..self }
    }

    /// Convolves `row_block` with Winograd. `filters` has a row per packed matrix.
    fn convolve_winograd_tiles<V: Vector>(
        &self,
        isa: IsaToken<V>,
        row_block: &[V::Elem],
        filters: StridedView<'_, V::Elem, 2>,
        [rows, outputs]: [Range<usize>; 2],
        mut target: GemmOutput<'_, V::Elem>,
    ) {
        let (channels, row_block) =
            (self.staging.channels, self.staging.view_pixels(row_block, rows.len()));
        let get_panels = |matrix| self.pack.panels(filters.index_axis(0, matrix), outputs.start);
        let taps = std::array::from_fn(|tap| get_panels(TRANSFORM_POINTS + tap));
        let direct = DirectOperands { row_block, taps };
        // Small tile ranges stay in the L1 cache, but each range reads all the filters.
        let filter_bytes = TRANSFORM_POINTS * channels * outputs.len() * size_of::<V::Elem>();
        let max_tiles = if filter_bytes <= BLOCK_BYTES { 18 } else { 66 };
        let sizes = [[max_tiles, channels], [max_tiles, outputs.len()]];
        with_scratch_slice(
            sizes.map(winograd::compute_planes_scratch_len::<V>).iter().sum(),
            |mut scratch| {
                let [mut inputs, mut sums] =
                    sizes.map(|size| winograd::allocate_planes::<V>(&mut scratch, size));
                for tiles in TileRange::split_row_block(&self.staging, &rows, self.out, max_tiles) {
                    winograd::transform_inputs(isa, row_block, &tiles, inputs.reborrow());
                    for point in 0..TRANSFORM_POINTS {
                        let left = inputs
                            .as_view()
                            .index_axis(0, point)
                            .submatrix(0..tiles.len(), 0..channels);
                        let right = get_panels(point);
                        let sums = sums
                            .reborrow()
                            .index_axis(0, point)
                            .submatrix(0..tiles.len(), 0..outputs.len());
                        multiply_panels(isa, left, &right, GemmOutput::new(sums));
                    }
                    winograd::transform_outputs(
                        isa,
                        sums.as_view(),
                        &tiles,
                        &direct,
                        target.reborrow(),
                    );
                }
            },
        );
    }

    /// Computes the output `rows` of a row block. With one phase they form one range of pixels.
    fn multiply_row_block<V: Vector>(
        &self,
        isa: IsaToken<V>,
        (staging, row_block): (&Staging, &[V::Elem]),
        filters: Panels<'_, V>,
        rows: Range<usize>,
        mut target: GemmOutput<'_, V::Elem>,
    ) {
        let ([row_step, col_step], width) = (staging.input_dilation, staging.outputs[1]);
        if [row_step, col_step] == [1; 2] {
            let windows = WindowRange { rows: 0..rows.len(), first_col: 0, step: 1, width };
            return self.multiply_windows(
                isa,
                (staging, row_block),
                filters,
                &self.phases[0],
                &windows,
                target,
            );
        }
        let phases = self.phases.iter().filter(|phase| phase.first[1] < width);
        for phase @ &PhaseOffsets { first: [first_row, first_col], .. } in phases {
            for row in (0..rows.len()).filter(|row| (rows.start + row) % row_step == first_row) {
                let count = (width - first_col).div_ceil(col_step);
                let windows =
                    WindowRange { rows: row..row + 1, first_col, step: col_step, width: count };
                let target = target.slice_rows_with_step(row * width + first_col, count, col_step);
                self.multiply_windows(isa, (staging, row_block), filters, phase, &windows, target);
            }
        }
    }

    fn multiply_windows<V: Vector>(
        &self,
        isa: IsaToken<V>,
        (staging, row_block): (&Staging, &[V::Elem]),
        filters: Panels<'_, V>,
        PhaseOffsets { starts, rows, .. }: &PhaseOffsets,
        windows: &WindowRange,
        mut target: GemmOutput<'_, V::Elem>,
    ) {
        if rows.is_empty() {
            return target.store_empty_product_vectorized(isa);
        } else if self.pack.algorithm == Algorithm::Depthwise {
            return depthwise::convolve_depthwise(
                isa,
                (staging, row_block, starts),
                filters.slice_from_column(rows.clone(), 0),
                windows,
                target,
            );
        }
        let (len, &[pixels, outputs]) = (self.segment_len, target.out.shape());
        let segment_bytes = len * panel_width::<V>() * size_of::<V::Elem>();
        let block_segments = (BLOCK_BYTES / segment_bytes).clamp(1, starts.len());
        let block_width =
            (BLOCK_BYTES / segment_bytes / block_segments).max(1) * panel_width::<V>();
        for block in split_range_into_chunks(0..outputs, block_width) {
            for segments in split_range_into_chunks(0..starts.len(), block_segments) {
                let offsets = windows.window_offsets(staging);
                let k_offsets = KOffsets { starts: &starts[segments.clone()], len, step: 1 };
                let k_range = rows.start + segments.start * len..rows.start + segments.end * len;
                let filters = &filters.slice_from_column(k_range, block.start);
                let target = target
                    .submatrix(0..pixels, block.clone())
                    .adapt_to_k_block(segments.start == 0, segments.end == starts.len());
                if const { V::MAY_HAVE_BF16_DOT } && self.pack.algorithm == Algorithm::Bf16 {
                    let dot = Bf16Dot::new(isa);
                    multiply_windows(isa, dot, row_block, offsets, k_offsets, filters, target);
                } else {
                    multiply_windows(isa, FloatFma, row_block, offsets, k_offsets, filters, target);
                }
            }
        }
    }

    /// Returns the row blocks per image and the output-channel splits per group, for `thread_count`
    /// threads. With few images, it splits whichever is larger: the pixels or the filters.
    fn choose_split_counts<V: Vector>(&self, thread_count: usize) -> [usize; 2] {
        let [images, channels, height, width] = self.out;
        let target_parts = thread_count.div_ceil(images * self.pack.groups);
        let outputs = channels / self.pack.groups;
        let panels = outputs.div_ceil(panel_width::<V>());
        let splits_filters =
            outputs > height * width && self.pack.algorithm != Algorithm::Depthwise;
        let channel_parts = if splits_filters { target_parts.min(panels) } else { 1 };
        let min_row_blocks = target_parts.div_ceil(channel_parts);
        let row_blocks = match self.staging.is_1d() {
            true => self.staging.segment_count(size_of::<V::Elem>()).max(1),
            false => self.staging.row_block_count(size_of::<V::Elem>(), min_row_blocks),
        };
        [
            row_blocks
                .next_multiple_of(min_row_blocks)
                .min((height * width).div_ceil(self.row_block_alignment())),
            channel_parts,
        ]
    }

    /// Returns the pixel alignment of row blocks: a row of windows or tiles, or the dilation in
    /// 1-D.
    fn row_block_alignment(&self) -> usize {
        match self.pack.algorithm {
            _ if self.staging.is_1d() => self.staging.input_dilation[1],
            Algorithm::Winograd => 2 * self.out[3],
            _ => self.out[3],
        }
    }
}

impl Kernel for Convolution {
    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn compute<V: Vector>(&self, isa: IsaToken<V>, operands: Operands<'_, V::Elem>) {
        let ([images, channels, height, width], groups) = (self.out, self.pack.groups);
        if self.out.contains(&0) {
            return;
        }
        let matmuls_per_pixel =
            if self.pack.algorithm == Algorithm::Winograd { TRANSFORM_POINTS / 4 } else { 1 };
        let work = (images * channels * height * width)
            .saturating_mul((self.pack.depth() * matmuls_per_pixel).max(8));
        let thread_count = choose_thread_count(work, 1 << 18);
        let [row_blocks, channel_parts] = self.choose_split_counts::<V>(thread_count);
        let tasks = if thread_count > 1 { 8 * thread_count } else { 1 };

        // The bias and the output are indexed by image, pixel, group and output channel.
        let by_group = [groups, channels / groups];
        let bias = operands.bias().map(|bias| {
            bias.first_item().permuted(CHANNELS_LAST).flatten(1).unflatten(2, by_group)
        });
        let (x, packed) = (operands.input(0).first_item(), operands.input(1).first_item::<1>());
        let [mut out] = operands.into_outputs();
        let mut out = out.first_item().permuted(CHANNELS_LAST).flatten(1).unflatten(2, by_group);
        let packed = packed.unflatten(0, [groups, self.pack.len() / groups]);

        let alignment = self.row_block_alignment();
        let splits = [
            AxisSplit::new(images),
            AxisSplit::new(row_blocks).with_alignment(alignment),
            AxisSplit::new(groups),
            AxisSplit::new(channel_parts).with_alignment(panel_width::<V>()),
        ];
        out.as_batched_mut().partition(splits).parallel_for_each(tasks, tasks, |part| {
            let [Range { start: image, .. }, pixels, Range { start: group, .. }, outputs] =
                part.ranges;
            let (staging, rows) = match self.staging.is_1d() {
                true => (&self.staging.slice_segment(pixels.clone()), 0..1),
                false => (&self.staging, pixels.start / alignment..pixels.end.div_ceil(alignment)),
            };
            let bias = bias.map(|bias| {
                bias.index_axis(2, group).index_axis(0, image).submatrix(pixels, outputs.clone())
            });
            let target = GemmOutput {
                out: part.view.index_axis(2, 0).index_axis(0, 0),
                bias,
                relu: self.relu,
            };
            let filters = packed.index_axis(0, group);
            with_scratch_slice(staging.row_block_len(rows.len()), |scratch| {
                let row_block =
                    staging.stage_row_block(isa, x, [image, group], rows.clone(), scratch);
                if self.pack.algorithm == Algorithm::Winograd {
                    let filters = filters
                        .unflatten(0, [FILTER_MATRICES, filters.shape()[0] / FILTER_MATRICES]);
                    return self.convolve_winograd_tiles(
                        isa,
                        row_block,
                        filters,
                        [rows, outputs],
                        target,
                    );
                }
                let filters = self.pack.panels(filters, outputs.start);
                if const { V::MAY_HAVE_BF16_DOT } && self.pack.algorithm == Algorithm::Bf16 {
                    let len = (row_block.len() / 2).next_multiple_of(V::LANES);
                    return with_scratch_slice(len, |pairs| {
                        Bf16Gemm::new(isa).pack_column_pairs(
                            StridedView::from(row_block).unflatten(0, [1, row_block.len()]),
                            StridedViewMut::from(&mut *pairs).unflatten(0, [1, len]),
                        );
                        let row_block = (&staging.pair_channels(), &*pairs);
                        self.multiply_row_block(isa, row_block, filters, rows, target);
                    });
                }
                self.multiply_row_block(isa, (staging, row_block), filters, rows, target);
            });
        });
    }
}
