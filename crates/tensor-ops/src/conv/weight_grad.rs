//! The filter gradient of a convolution: each tap's pixels times the output gradient.

use std::ops::Range;

use tensor_core::{DType, Layout};

use super::staging::Staging;
use super::winograd::{self, TRANSFORM_POINTS, TileRange};
use super::{Algorithm, CHANNELS_LAST, ConvOptions, Window, depthwise, to_4d_shape};
use crate::gemm::{
    Bf16Gemm, GemmOutput, KOffsets, Panels, multiply_panels, multiply_windows, packed_len,
    packed_panel_mut, panel_width, sum_partial_matrices,
};
use crate::prepared::{
    Kernel, Operands, Signature, contains_non_finite, partition_range, split_range_into_chunks,
};
use crate::simd::{FloatFma, IsaToken, Vector};
use crate::strided_view::{AxisSplit, Matrix, MatrixMut, StridedView, StridedViewMut};
use crate::threads::{choose_thread_count, split_off_scratch, with_scratch_slice};

/// Limit on the total size of all partial sums.
const MAX_PARTIAL_SUM_BYTES: usize = 2 << 20;
/// The largest filters whose gradient each task accumulates in the Winograd domain.
const MAX_WINOGRAD_FILTER_BYTES: usize = 3 << 20;
const MAX_PARTIAL_SUMS: usize = 8;
/// Row blocks needed to amortize the memory traffic of a separate partial sum.
const MIN_ROW_BLOCKS_PER_PARTIAL_SUM: usize = 4;

/// Operands: the input, the output gradient, and the filter gradient. The memory formats of the
/// last two must be `ChannelsLast` and `Filters`.
#[derive(Clone, Debug)]
pub struct WeightGrad {
    signature: Signature,
    groups: usize,
    staging: Staging,
    /// The shape of the output gradient.
    dy: [usize; 4],
    /// Offset from a window's origin to each channel of each tap: one per matmul row.
    entries: Vec<usize>,
    /// Offset of each row of windows within a row block.
    row_starts: Vec<usize>,
    algorithm: Algorithm,
    row_blocks: usize,
    /// Number of partial sums over row blocks. It depends only on the shapes.
    parts: usize,
    /// The direct kernel that replaces a result that is not finite. Winograd and bf16 multiply zero
    /// padding by pixels, which may be infinite.
    fallback: Option<Box<Self>>,
}

impl WeightGrad {
    /// Prepares the kernel from the `layouts` of its three operands.
    pub fn new(
        dtype: DType,
        window: &Window,
        groups: usize,
        options: ConvOptions,
        layouts: [&Layout; 3],
    ) -> Self {
        let [x, dy, _] = layouts.map(to_4d_shape);
        let (algorithm, groups) = Algorithm::select_for_filters(layouts[2], groups);
        let algorithm = algorithm.select_bf16_if_profitable(dtype, dy[1] / groups, options);
        let staging = Staging::new(x, window, groups, dy);
        let entries =
            staging.tap_offsets().flat_map(|tap| tap..tap + layouts[2].shape()[1]).collect();
        let row_starts =
            (0..dy[2]).map(|row| staging.window_offset(staging.row_len(), [row, 0])).collect();
        let (algorithm, staging) = match layouts[2].len() * dtype.size() {
            ..=MAX_WINOGRAD_FILTER_BYTES => {
                algorithm.select_winograd_if_profitable(staging, dy[1] / groups, options)
            }
            _ => (algorithm, staging),
        };
        let dy_bytes = dy[1..].iter().product::<usize>() / groups * dtype.size();
        let row_blocks = staging.row_block_count(dtype.size(), dy_bytes >> 17);
        let max_parts = MAX_PARTIAL_SUM_BYTES / (layouts[2].len() * dtype.size()).max(1);
        let parts = 1
            << max_parts
                .min(x[0] * row_blocks / MIN_ROW_BLOCKS_PER_PARTIAL_SUM)
                .clamp(1, MAX_PARTIAL_SUMS)
                .ilog2();
        let signature = Signature::new(dtype, &layouts, 1);
        let fallback = matches!(algorithm, Algorithm::Winograd | Algorithm::Bf16)
            .then(|| Box::new(Self::new(dtype, window, groups, ConvOptions::default(), layouts)));
        Self {
            signature,
            groups,
            staging,
            dy,
            entries,
            row_starts,
            algorithm,
            row_blocks,
            parts,
            fallback,
        }
    }

    /// Writes the gradient to `out`, which has a row per entry.
    fn compute_gradient<V: Vector>(
        &self,
        isa: IsaToken<V>,
        inputs: [StridedView<'_, V::Elem, 4>; 2],
        out: MatrixMut<'_, V::Elem>,
    ) {
        let (entries, outputs) = (self.entries.len(), self.dy[1]);
        if self.parts == 1 {
            return self.accumulate_partial_sums(isa, inputs, out);
        }
        with_scratch_slice(self.parts * entries * outputs, |scratch| {
            let mut partials =
                StridedViewMut::from(scratch).unflatten(0, [self.parts * entries, outputs]);
            self.accumulate_partial_sums(isa, inputs, partials.reborrow());
            let partials = partials.as_view().unflatten(0, [self.parts, entries]);
            sum_partial_matrices(isa, partials, GemmOutput::new(out));
        });
    }

    /// Sums each part's row blocks into `partials`, which has a row per part and entry.
    fn accumulate_partial_sums<V: Vector>(
        &self,
        isa: IsaToken<V>,
        [x, dy]: [StridedView<'_, V::Elem, 4>; 2],
        partials: MatrixMut<'_, V::Elem>,
    ) {
        let (entries, outputs) = (self.entries.len(), self.dy[1] / self.groups);
        let work = self.dy.iter().product::<usize>().saturating_mul(entries.max(8));
        let thread_count = choose_thread_count(work, 1 << 18);
        let row_parts = thread_count.div_ceil(self.parts * self.groups);
        // Winograd processes the same channels of all taps together.
        let rows =
            if self.algorithm == Algorithm::Winograd { self.staging.channels } else { entries };
        let partials = partials.unflatten(1, [self.groups, outputs]);
        let partials = partials.unflatten(0, [self.parts, entries]);
        // Indexed by part, group, tap, row and output channel.
        let mut partials = partials.unflatten(1, [entries / rows, rows]).permuted([0, 3, 1, 2, 4]);
        let splits = [
            AxisSplit::new(self.groups),
            AxisSplit::NONE,
            AxisSplit::new(row_parts),
            AxisSplit::NONE,
        ];
        partials.as_batched_mut().partition(splits).parallel_for_each(
            thread_count,
            self.parts * self.groups * row_parts,
            |part| {
                let [Range { start: group, .. }, _, rows, _] = part.ranges;
                let dy = dy.permuted(CHANNELS_LAST).flatten(1);
                let dy = dy.slice_axis(2, group * outputs..(group + 1) * outputs);
                let row_blocks =
                    partition_range(self.dy[0] * self.row_blocks, self.parts, part.batch_index);
                let (task, partial) = (
                    WeightGradTask { plan: self, isa, x, dy, group, row_blocks },
                    part.view.index_axis(0, 0),
                );
                match self.algorithm {
                    Algorithm::Winograd => task.accumulate_winograd_gradient(rows, partial),
                    _ => task.accumulate_direct_gradient(rows, partial.index_axis(0, 0)),
                }
            },
        );
    }
}

impl Kernel for WeightGrad {
    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn compute<V: Vector>(&self, isa: IsaToken<V>, operands: Operands<'_, V::Elem>) {
        if self.entries.is_empty() || self.dy[1] == 0 {
            return;
        }
        let inputs = [0, 1].map(|index| operands.input(index).first_item());
        let [mut out] = operands.into_outputs();
        let mut out = out.first_item().permuted([2, 3, 1, 0]).flatten(0).flatten(0);
        self.compute_gradient(isa, inputs, out.reborrow());
        if let Some(direct) = &self.fallback
            && contains_non_finite(isa, out.as_view())
        {
            direct.compute_gradient(isa, inputs, out);
        }
    }
}

/// The sum over a range of row blocks, for one group.
struct WeightGradTask<'a, V: Vector> {
    plan: &'a WeightGrad,
    isa: IsaToken<V>,
    x: StridedView<'a, V::Elem, 4>,
    /// Indexed by image, pixel and output channel of the group.
    dy: StridedView<'a, V::Elem, 3>,
    group: usize,
    row_blocks: Range<usize>,
}

impl<V: Vector> WeightGradTask<'_, V> {
    /// Returns the output gradient for `rows` of `image`, clamped to its height.
    fn slice_output_grad(&self, image: usize, rows: Range<usize>) -> Matrix<'_, V::Elem> {
        let [_, _, height, width] = self.plan.dy;
        self.dy.index_axis(0, image).slice_axis(0, rows.start * width..height.min(rows.end) * width)
    }

    /// Writes `channels` of every tap to `partial`, with the Winograd algorithm.
    fn accumulate_winograd_gradient(
        &self,
        channels: Range<usize>,
        partial: StridedViewMut<'_, V::Elem, 3>,
    ) {
        /// Tiles that are accumulated in registers.
        const MAX_TILES: usize = 64;
        let Self { plan, isa, x, group, .. } = *self;
        let (staging, &[_, depth, outputs]) = (&plan.staging, partial.shape());
        let sizes = [[MAX_TILES, depth], [MAX_TILES, outputs], [depth, outputs]];
        let row_block_len = staging.row_block_len(staging.outputs[0].div_ceil(plan.row_blocks));
        let len = sizes.map(winograd::compute_planes_scratch_len::<V>).iter().sum::<usize>()
            + row_block_len;
        with_scratch_slice(len, |mut scratch| {
            let [mut inputs, mut grads, mut sums] =
                sizes.map(|size| winograd::allocate_planes::<V>(&mut scratch, size));
            let mut is_first = true;
            for index in self.row_blocks.clone() {
                let (image, rows) = staging.locate_row_block(plan.row_blocks, index);
                let row_block =
                    staging.stage_row_block(isa, x, [image, group], rows.clone(), scratch);
                let row_block =
                    staging.view_pixels(row_block, rows.len()).slice_axis(2, channels.clone());
                let dy = self.slice_output_grad(image, 2 * rows.start..2 * rows.end);
                for tiles in TileRange::split_row_block(staging, &rows, plan.dy, MAX_TILES) {
                    winograd::transform_inputs(isa, row_block, &tiles, inputs.reborrow());
                    winograd::transform_outputs_adjoint(isa, dy, &tiles, grads.reborrow());
                    for point in 0..TRANSFORM_POINTS {
                        let left = inputs
                            .as_view()
                            .index_axis(0, point)
                            .submatrix(0..tiles.len(), 0..depth);
                        let right = Panels::from_strided(grads.as_view().index_axis(0, point));
                        let target = GemmOutput::new(
                            sums.reborrow().index_axis(0, point).slice_axis(1, 0..outputs),
                        );
                        multiply_panels(
                            isa,
                            left.transposed(),
                            &right,
                            target.adapt_to_k_block(is_first, false),
                        );
                    }
                    is_first = false;
                }
            }
            winograd::transform_filters_adjoint(isa, sums.as_view(), partial);
        });
    }

    /// Writes `entries` to `partial`, with any algorithm but Winograd.
    fn accumulate_direct_gradient(
        &self,
        entries: Range<usize>,
        mut partial: MatrixMut<'_, V::Elem>,
    ) {
        let Self { plan, isa, x, group, .. } = *self;
        let (staging, outputs) = (&plan.staging, partial.shape()[1]);
        let step = staging.window_offset(0, [0, 1]) as isize;
        if self.row_blocks.is_empty() {
            partial.fill_zeros();
        }
        for index in self.row_blocks.clone() {
            let (image, rows) = staging.locate_row_block(plan.row_blocks, index);
            let dy = self.slice_output_grad(image, rows.clone());
            let target = GemmOutput::new(partial.reborrow())
                .adapt_to_k_block(index == self.row_blocks.start, false);
            let packed_len = packed_len::<V>(dy.shape()[0], outputs);
            with_scratch_slice(packed_len + staging.row_block_len(rows.len()), |mut scratch| {
                let packed = split_off_scratch(&mut scratch, packed_len);
                let row_block =
                    staging.stage_row_block(isa, x, [image, group], rows.clone(), scratch);
                if plan.algorithm == Algorithm::Depthwise {
                    let windows = (staging, row_block, entries.clone());
                    return depthwise::accumulate_weight_grad(isa, windows, dy, rows.len(), target);
                }
                let k_offsets =
                    KOffsets { starts: &plan.row_starts[..rows.len()], len: plan.dy[3], step };
                let window_offsets = plan.entries[entries.clone()].iter().copied();
                if const { V::MAY_HAVE_BF16_DOT } && plan.algorithm == Algorithm::Bf16 {
                    let windows = (row_block, window_offsets, k_offsets);
                    return multiply_pixel_pairs(isa, windows, (dy, packed), target);
                }
                let panels = match outputs % V::LANES {
                    0 => Panels::from_strided(dy),
                    _ => Panels::pack_into(isa, dy, packed),
                };
                multiply_windows(
                    isa,
                    FloatFma,
                    row_block,
                    window_offsets,
                    k_offsets,
                    &panels,
                    target,
                );
            });
        }
    }
}

/// Like [`multiply_windows`], in bf16: adjacent windows of a row form pairs. `dy` is packed into `packed`.
fn multiply_pixel_pairs<V: Vector>(
    isa: IsaToken<V>,
    (pixels, window_offsets, k_offsets): (&[V::Elem], impl Iterator<Item = usize>, KOffsets<'_>),
    (dy, packed): (Matrix<'_, V::Elem>, &mut [V::Elem]),
    target: GemmOutput<'_, V::Elem>,
) {
    let (gemm, KOffsets { starts, len: width, step }) = (Bf16Gemm::new(isa), k_offsets);
    let (pair_count, outputs) = (width.div_ceil(2), dy.shape()[1]);
    let depth = starts.len() * pair_count;
    for cols in split_range_into_chunks(0..outputs, panel_width::<V>()) {
        let mut panel = packed_panel_mut::<V>((&mut *packed).into(), depth, cols.clone());
        for row in 0..starts.len() {
            gemm.pack_row_pairs(
                dy.submatrix(row * width..(row + 1) * width, cols.clone()),
                panel.reborrow().slice_axis(0, row * pair_count..(row + 1) * pair_count),
            );
        }
    }
    let panels = Panels::from_packed((&*packed).into(), [depth, outputs]);
    with_scratch_slice(pixels.len().next_multiple_of(V::LANES), |pairs| {
        gemm.pack_shifted_pairs(pixels, step.unsigned_abs(), pairs);
        let k_offsets = KOffsets { starts, len: pair_count, step: 2 * step };
        multiply_windows(isa, gemm.bf16_dot, pairs, window_offsets, k_offsets, &panels, target);
    });
}
