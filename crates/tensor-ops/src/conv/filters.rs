//! Packing of convolution filters for the GEMM microkernel.

use tensor_core::{DType, Layout};

use super::winograd::{self, FILTER_MATRICES, TRANSFORM_POINTS};
use super::{Algorithm, to_4d_shape};
use crate::gemm::{Bf16Gemm, Panels, fill_panel, packed_len, packed_panel_mut, panel_width};
use crate::prepared::{Kernel, Operands, Signature};
use crate::simd::{IsaToken, SimdIsa, Vector, with_vector};
use crate::strided_view::{AxisSplit, Matrix, MatrixMut, StridedView, StridedViewMut};
use crate::threads::{choose_thread_count, with_scratch_slice};

/// Packs each group's filters as a matrix with a row per tap and input channel, or pair of those in bf16.
/// For Winograd there is one matrix per transform point and one per tap instead.
/// Operands: the filters, and an output of [`PackFilters::len`] elements.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PackFilters {
    signature: Signature,
    pub(super) groups: usize,
    pub(super) algorithm: Algorithm,
    /// Whether the taps are reversed, and each group's input and output channels swapped.
    is_adjoint: bool,
    /// The taps that are packed, in order.
    taps: Vec<usize>,
    /// The depth and the column count of each matrix.
    size: [usize; 2],
}

impl PackFilters {
    pub(super) fn new(
        dtype: DType,
        filters: &Layout,
        groups: usize,
        algorithm: Algorithm,
        is_adjoint: bool,
        taps: Vec<usize>,
    ) -> Self {
        let [outputs, inputs, ..] = to_4d_shape(filters);
        let [inputs, outputs] = match is_adjoint && algorithm != Algorithm::Depthwise {
            true => [outputs / groups, inputs],
            false => [inputs, outputs / groups],
        };
        let (matrices, depth) = match algorithm {
            Algorithm::Winograd => (FILTER_MATRICES, inputs),
            Algorithm::Bf16 => (1, taps.len() * inputs / 2),
            _ => (1, taps.len() * inputs),
        };
        let matrix_len = with_vector!(SimdIsa::current(), if dtype == DType::F64, V => packed_len::<V>(depth, outputs));
        let packed = Layout::contiguous([groups * matrices * matrix_len]);
        let signature = Signature::new(dtype, &[filters, &packed], 1);
        Self { signature, groups, algorithm, is_adjoint, taps, size: [depth, outputs] }
    }

    /// Returns the number of packed elements.
    #[expect(clippy::len_without_is_empty, reason = "a size, not a collection")]
    pub fn len(&self) -> usize {
        self.signature.layouts[1].len()
    }

    fn matrices_per_group(&self) -> usize {
        if self.algorithm == Algorithm::Winograd { FILTER_MATRICES } else { 1 }
    }

    pub(super) fn depth(&self) -> usize {
        self.size[0]
    }

    /// Returns the panels of a packed `matrix`, starting at the output channel `output`.
    #[inline(always)]
    pub(super) fn panels<'a, V: Vector>(
        &self,
        matrix: StridedView<'a, V::Elem, 1>,
        output: usize,
    ) -> Panels<'a, V> {
        Panels::from_packed(matrix, self.size).slice_from_column(0..self.depth(), output)
    }
}

impl Kernel for PackFilters {
    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn compute<V: Vector>(&self, isa: IsaToken<V>, operands: Operands<'_, V::Elem>) {
        let ([depth, outputs], groups) = (self.size, self.groups);
        if depth == 0 {
            return;
        }
        let filters = operands.input(0).first_item::<4>();
        // Indexed by group, tap row, tap column, input channel and output channel.
        let axes = match self.is_adjoint && self.algorithm != Algorithm::Depthwise {
            true => [0, 3, 4, 1, 2],
            false => [0, 3, 4, 2, 1],
        };
        let filters = filters.unflatten(0, [groups, filters.shape()[0] / groups]).permuted(axes);
        let &[_, height, width, inputs, _] = filters.shape();

        let [mut packed] = operands.into_outputs();
        let packed = packed.first_item::<1>().unflatten(0, [groups, self.len() / groups]);
        let mut packed =
            packed.unflatten(1, [self.matrices_per_group(), packed_len::<V>(depth, outputs)]);
        let panels = outputs.div_ceil(panel_width::<V>());
        let panel_split = AxisSplit::new(panels).with_alignment(depth * panel_width::<V>());
        let thread_count = choose_thread_count(self.len(), 1 << 12);
        packed
            .as_batched_mut()
            .partition([AxisSplit::new(groups), AxisSplit::NONE, panel_split])
            .parallel_for_each(thread_count, thread_count, |part| {
                let ([group, _, elements], mut matrices) =
                    (part.ranges, part.view.index_axis(0, 0));
                let cols = elements.start / depth..outputs.min(elements.end / depth);
                let filters = filters.index_axis(0, group.start).slice_axis(3, cols.clone());
                for (tap, &from) in self.taps.iter().enumerate() {
                    let from = if self.is_adjoint { height * width - 1 - from } else { from };
                    let (matrix, row) = if self.algorithm == Algorithm::Winograd {
                        (TRANSFORM_POINTS + tap, 0)
                    } else {
                        (0, tap * inputs)
                    };
                    let panel = packed_panel_mut::<V>(
                        matrices.reborrow().index_axis(0, matrix),
                        depth,
                        0..cols.len(),
                    );
                    let from = filters.index_axis(0, from / width).index_axis(0, from % width);
                    if const { V::MAY_HAVE_BF16_DOT } && self.algorithm == Algorithm::Bf16 {
                        fill_bf16_panel(
                            isa,
                            from,
                            panel.slice_axis(0, row / 2..(row + inputs) / 2),
                        );
                    } else {
                        fill_panel(isa, from, panel.slice_axis(0, row..row + inputs));
                    }
                }
                if self.algorithm == Algorithm::Winograd {
                    winograd::transform_filters(isa, matrices);
                }
            });
    }
}

/// Like [`fill_panel`], and packs two rows of `from`, which may have any strides, into each row of `to`.
fn fill_bf16_panel<V: Vector>(
    isa: IsaToken<V>,
    from: Matrix<'_, V::Elem>,
    to: MatrixMut<'_, V::Elem>,
) {
    let size @ [rows, cols] = [from.shape()[0], to.shape()[1]];
    with_scratch_slice(rows * cols, |scratch| {
        let mut panel = StridedViewMut::from(scratch).unflatten(0, size);
        fill_panel(isa, from, panel.reborrow());
        Bf16Gemm::new(isa).pack_row_pairs(panel.as_view(), to);
    });
}
