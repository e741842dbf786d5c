//! Prepacking of a whole rhs, for matmuls that reuse it.

use tensor_core::{DType, Layout};

use super::panels::pack_panels;
use super::{Bf16Gemm, packed_len, panel_width};
use crate::prepared::{Kernel, Operands, Signature};
use crate::simd::{IsaToken, SimdIsa, Vector, with_vector};
use crate::strided_view::{AxisSplit, Matrix, StridedViewMut};

/// The smallest task that amortizes dispatch to another thread.
const MIN_ELEMENTS_PER_TASK: usize = 1 << 14;

/// Packs the rhs of a [`MatmulKernel`](super::MatmulKernel). Operands: the matrix, and an output of
/// [`PackRhs::len`] elements.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PackRhs {
    signature: Signature,
    /// Whether each packed element holds two bf16 values from adjacent rows.
    uses_bf16: bool,
}

impl PackRhs {
    pub(super) fn new(simd_isa: SimdIsa, dtype: DType, matrix: &Layout, uses_bf16: bool) -> Self {
        let (depth, cols) = (matrix.shape()[0], matrix.shape()[1]);
        let depth = if uses_bf16 { depth.div_ceil(2) } else { depth };
        let len = with_vector!(simd_isa, if dtype == DType::F64, V => packed_len::<V>(depth, cols));
        let signature = simd_isa
            .with_override(|| Signature::new(dtype, &[matrix, &Layout::contiguous([len])], 1));
        Self { signature, uses_bf16 }
    }

    /// Returns whether packing rounds to bf16.
    pub fn uses_bf16(&self) -> bool {
        self.uses_bf16
    }

    /// Returns the number of packed elements.
    #[expect(clippy::len_without_is_empty, reason = "a size, not a collection")]
    pub fn len(&self) -> usize {
        self.signature.layouts[1].len()
    }
}

impl Kernel for PackRhs {
    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn compute<V: Vector>(&self, isa: IsaToken<V>, operands: Operands<'_, V::Elem>) {
        if const { V::MAY_HAVE_BF16_DOT } && self.uses_bf16 {
            let pack = |from: Matrix<'_, _>, to: StridedViewMut<'_, _, 1>| {
                Bf16Gemm::new(isa).pack_panels(from, to);
            };
            return pack_panels_in_parallel(isa, operands, 2, pack);
        }
        pack_panels_in_parallel(isa, operands, 1, |from, to| pack_panels(isa, from, to));
    }
}

/// Partitions the panels among threads. Each packed row holds `values_per_word` source rows.
fn pack_panels_in_parallel<V: Vector>(
    _: IsaToken<V>,
    operands: Operands<'_, V::Elem>,
    values_per_word: usize,
    pack: impl Fn(Matrix<'_, V::Elem>, StridedViewMut<'_, V::Elem, 1>) + Sync,
) {
    let (source, [packed]) = (operands.input(0).first_item::<2>(), operands.into_outputs());
    let (depth, cols) = (source.shape()[0].div_ceil(values_per_word), source.shape()[1]);
    if depth == 0 {
        return;
    }
    let width = (MIN_ELEMENTS_PER_TASK / depth).max(1).next_multiple_of(panel_width::<V>());
    let tasks = cols.div_ceil(width);
    packed.partition([AxisSplit::new(tasks).with_alignment(width * depth)]).parallel_for_each(
        tasks,
        tasks,
        |part| {
            let [elements] = part.ranges;
            pack(
                source.slice_axis(1, elements.start / depth..cols.min(elements.end / depth)),
                part.view,
            );
        },
    );
}
