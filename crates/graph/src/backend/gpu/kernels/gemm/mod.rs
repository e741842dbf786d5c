//! The generated GEMM, for matmuls and convolutions of any dtype and layout.

mod algorithms;
mod block_tile;
mod operands;
mod shared_panel;
mod tensor_core_tiling;
mod tensor_cores;

use tensor_core::DType;

use self::algorithms::{Algorithm, GemmBlock, TILE_K, count_shared_capacity};
use self::operands::{GemmOperands, GemmShape, find_vector_width};
use super::epilogue::MatmulEpilogue;
use super::tensor::Tensor;
use super::{BLOCK_SIZE, GeneratedKernel, Grid, KernelRequest, MatmulKernel, SATURATING_THREADS};
use crate::backend::gpu::ir::KernelOptions;
use crate::ir::Op;
use crate::optimize::fuse::compute_dtype;
use crate::plan::BufferView;

/// A vector of half-precision operands must also fit in one access after it is upcast.
const MAX_VECTOR_WIDTH: usize = 4;

/// The algorithm and the launch size for one matmul or convolution.
pub(crate) struct GemmPlan<'a> {
    op: &'a Op,
    shape: GemmShape,
    algorithm: Algorithm,
    /// The k extent of one block, a multiple of [`TILE_K`].
    k_per_split: usize,
    /// See [`find_vector_width`].
    vector_widths: [usize; 2],
    has_half_operands: bool,
    /// The dtype of the sums.
    pub(crate) dtype: DType,
}

impl<'a> GemmPlan<'a> {
    /// Plans `op`. The operands and the result of a convolution must be channels-last.
    pub(crate) fn new(
        options: KernelOptions,
        op: &'a Op,
        operands @ [a, _]: [&BufferView; 2],
        out: &BufferView,
    ) -> Self {
        let shape = GemmShape::new(op, operands, out.layout.shape());
        let dtype = compute_dtype(a.dtype).unwrap_or(a.dtype);
        let (algorithm, splits) = match is_grouped(op) {
            true => (Algorithm::Tiled([64; 2]), Some(1)),
            false => Algorithm::select(options, shape, dtype),
        };
        let splits = splits.unwrap_or_else(|| {
            let max_splits = SATURATING_THREADS / BLOCK_SIZE / algorithm.count_blocks(shape);
            let splits = (shape.k / algorithm.min_k_per_split()).min(max_splits);
            if splits >= 4 { splits } else { 1 }
        });
        let find_width = |side| match is_grouped(op) {
            true => 1,
            false => find_vector_width(options, (op, shape), side, operands).min(MAX_VECTOR_WIDTH),
        };
        Self {
            op,
            shape,
            algorithm,
            k_per_split: shape.k.div_ceil(splits).next_multiple_of(TILE_K),
            vector_widths: [0, 1].map(find_width),
            has_half_operands: a.dtype.is_half(),
            dtype,
        }
    }

    /// Returns the number of partial sums of each result. It exceeds 1 if there are few blocks and k is
    /// large (split-K).
    pub(crate) fn count_splits(&self) -> usize {
        self.shape.k.div_ceil(self.k_per_split)
    }

    /// Generates the kernel. Its first inputs are the operands, and for a grouped matmul the starts of the
    /// groups. With several splits it has no epilogue, and its output has an axis 0 for them.
    pub(crate) fn generate(
        &self,
        request: KernelRequest<'_>,
        epilogue: &MatmulEpilogue,
    ) -> GeneratedKernel {
        let max_shared_len = count_shared_capacity(request.options, self.dtype);
        let mut algorithms = self.algorithm.list_alternatives(self.shape, max_shared_len);
        algorithms.retain(|_| request.options.has_autotuning && !is_grouped(self.op));
        let generate = |algorithm| Self { algorithm, ..*self }.generate_variant(request, epilogue);
        let alternatives = algorithms.into_iter().map(generate).collect();
        GeneratedKernel { alternatives, ..generate(self.algorithm) }
    }

    fn generate_variant(
        &self,
        request: KernelRequest<'_>,
        epilogue: &MatmulEpilogue,
    ) -> GeneratedKernel {
        let splits = self.count_splits();
        let kernel = request.generate(|builder| {
            let tensors = request.declare_tensors(builder);
            let out = &tensors[request.inputs.len()];
            let result =
                Tensor { dims: out.dims[usize::from(splits > 1)..].to_vec(), ..out.clone() };
            let operands = GemmOperands {
                op: self.op,
                tensors: [tensors[0].clone(), tensors[1].clone(), result],
                group_starts: is_grouped(self.op).then(|| &tensors[2]),
            };
            let store = |split, element, sum| {
                let point = operands.locate_result(element);
                match splits {
                    1 => epilogue.write(request, &tensors, &point, sum),
                    _ => out.store(&[&[split], &point[..]].concat(), sum),
                }
            };
            self.algorithm.write(&GemmBlock {
                builder,
                plan: self,
                operands: &operands,
                store: &store,
            });
            Grid::from_blocks(self.algorithm.count_blocks(self.shape) * splits)
        });
        let is_plain_matmul = *self.op == Op::MatMul && splits == 1;
        GeneratedKernel {
            is_long_running: self.algorithm.is_long_running(),
            in_place: epilogue.list_in_place_pairs(request),
            matmul: is_plain_matmul
                .then(|| MatmulKernel { gemv_weights: None, epilogue: epilogue.clone() }),
            ..kernel
        }
    }
}

fn is_grouped(op: &Op) -> bool {
    matches!(op, Op::GroupedMatMul | Op::GroupedMatMulWeightGrad)
}
