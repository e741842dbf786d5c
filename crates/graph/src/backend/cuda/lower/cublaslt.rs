//! Lowers large matmuls to cuBLASLt.

use std::sync::Arc;

use tensor_core::{DType, Layout, Shape};
use tensor_ops::kernel::MemoryFormat;

use super::{CudaBackend, Lowering, permute_location};
use crate::Result;
use crate::backend::cuda::driver::{Addend, CublasLtMatmul, MatrixLayout};
use crate::backend::gpu::kernel::Kernel;
use crate::backend::{Node, element_count};
use crate::ir::{NodeId, Op};
use crate::optimize::fuse::Epilogue;
use crate::plan::{BufferSource, BufferView};

/// With fewer multiply-adds the generated kernels are faster, because they fuse their epilogues and
/// share launches.
const MIN_LIBRARY_MULTIPLY_ADDS: usize = 1 << 25;
/// The same bound where only the generated kernels use tensor cores.
const MIN_LIBRARY_F32_MULTIPLY_ADDS: usize = 1 << 34;
/// The same bound where only the libraries can use tensor cores.
const MIN_TENSOR_CORE_MULTIPLY_ADDS: usize = 1 << 22;
/// cuBLASLt is slow for batches of smaller output matrices.
const MIN_CUBLAS_OUTPUT_ELEMENTS: usize = 256;
/// The fastest tensor core kernels need rows with this alignment in bytes.
const ROW_ALIGNMENT: usize = 16;
/// If each dimension has this size, those kernels save more time than copying to aligned rows takes.
const MIN_REALIGNED_DIM: usize = 128;
/// The bounds of a workspace, which holds split-K partial sums.
const WORKSPACE_BYTES: [usize; 2] = [1 << 20, 32 << 20];
/// Storing a partial sum of fewer terms takes longer than computing it.
const MIN_K_PER_SPLIT: usize = 256;

pub(super) fn uses_tensor_cores(dtype: DType, backend: CudaBackend) -> bool {
    match dtype {
        DType::F16 => true,
        DType::BF16 => backend.has_bf16_tensor_cores,
        _ => dtype == DType::F32 && backend.allows_tf32(),
    }
}

/// Returns the size from which libraries multiply operands of `dtype`, if they support it.
pub(super) fn get_min_library_multiply_adds(dtype: DType, backend: CudaBackend) -> Option<usize> {
    match dtype {
        _ if uses_tensor_cores(dtype, backend) => Some(MIN_TENSOR_CORE_MULTIPLY_ADDS),
        DType::F32 if backend.options.has_fast_tf32 => Some(MIN_LIBRARY_F32_MULTIPLY_ADDS),
        DType::F32 | DType::F64 => Some(MIN_LIBRARY_MULTIPLY_ADDS),
        _ => None,
    }
}

pub(super) fn should_use_cublas(node: &Node, nodes: &[Node], backend: CudaBackend) -> bool {
    let (Op::MatMul, &[.., rows, columns]) = (&node.op, &node.shape[..]) else { return false };
    let lhs = &nodes[node.operands[0]];
    let k = lhs.shape[node.shape.rank() - 1];
    get_min_library_multiply_adds(lhs.dtype, backend)
        .is_some_and(|minimum| element_count(node).saturating_mul(k) >= minimum)
        && rows * columns >= MIN_CUBLAS_OUTPUT_ELEMENTS
        && [rows, columns, k].iter().all(|&len| i32::try_from(len).is_ok())
        && element_count(node) / (rows * columns) <= u16::MAX.into()
}

/// Returns the cuBLASLt layout of `tensor`, or `None` if its strides are unsupported.
fn to_matrix_layout(tensor: &BufferView) -> Option<MatrixLayout> {
    let &[.., rows, columns] = &tensor.layout.shape()[..] else { return None };
    let layout = tensor.layout.reshape([tensor.layout.len() / rows / columns, rows, columns])?;
    let stride = |axis: usize| usize::try_from(layout.strides()[axis]).ok();
    let try_layout = |transposed: bool| {
        let ([outer, inner], [outer_dim, inner_dim]) =
            if transposed { ([2, 1], [columns, rows]) } else { ([1, 2], [rows, columns]) };
        let leading_dim = if outer_dim == 1 { inner_dim } else { stride(outer)? };
        let batch_stride = if layout.shape()[0] == 1 { 0 } else { stride(0)? };
        let is_supported = (inner_dim == 1 || stride(inner) == Some(1))
            && leading_dim >= inner_dim
            && i32::try_from(leading_dim).is_ok();
        is_supported.then_some(MatrixLayout {
            dtype: tensor.dtype,
            outer_dim,
            inner_dim,
            leading_dim,
            batch_stride,
            transposed,
        })
    };
    try_layout(false).or_else(|| try_layout(true))
}

/// Returns whether `addend` is one contiguous row that is broadcast to a single matrix.
fn is_bias(addend: &BufferView) -> bool {
    let (layout, rank) = (&addend.layout, addend.layout.rank());
    layout.shape()[..rank - 2].iter().all(|&len| len == 1) && layout.strides()[rank - 2..] == [0, 1]
}

fn is_row_major(tensor: &BufferView) -> bool {
    to_matrix_layout(tensor).is_some_and(|matrix| !matrix.transposed)
}

fn has_aligned_rows(matrix: &MatrixLayout) -> bool {
    ((matrix.leading_dim | matrix.batch_stride) * matrix.dtype.size()).is_multiple_of(ROW_ALIGNMENT)
}

/// Tensors in layouts that cuBLASLt supports.
pub(super) struct MatmulOperands {
    pub(super) lhs: BufferView,
    pub(super) rhs: BufferView,
    pub(super) addend: Option<BufferView>,
    pub(super) output: BufferView,
}

impl Lowering<'_> {
    pub(super) fn lower_cublas_matmul(&mut self, epilogue: &Epilogue) -> Result<()> {
        let (id, result) = (epilogue.members[0], epilogue.members[epilogue.members.len() - 1]);
        let (node, operands) = (&self.nodes[id], &self.nodes[id].operands);
        let (rank, lhs_node) = (node.shape.rank(), &self.nodes[operands[0]]);
        let dims = [node.shape[rank - 2], node.shape[rank - 1], lhs_node.shape[rank - 1]];
        let aligns_rows = uses_tensor_cores(lhs_node.dtype, self.backend)
            && dims.iter().all(|&len| len >= MIN_REALIGNED_DIM);
        let lhs = self.resolve_cublas_operand(operands[0], aligns_rows)?;
        let rhs = self.resolve_cublas_operand(operands[1], aligns_rows)?;
        let addend = match self.lower_bias(epilogue, MemoryFormat::Any)? {
            Some(addend) if !is_bias(&addend) && !is_row_major(&addend) => {
                Some(self.copy_to_temporary(id, addend, MemoryFormat::Any)?)
            }
            addend => addend,
        };

        let accepts = |output: &BufferView| {
            to_matrix_layout(output).is_some_and(|matrix| {
                !matrix.transposed && (!aligns_rows || has_aligned_rows(&matrix))
            })
        };
        let destination = self.find_preferred_destination(result)?.and_then(|destination| {
            Some(BufferView { layout: destination.layout.reshape(&node.shape)?, ..destination })
        });
        let output = match destination.filter(accepts) {
            Some(output) => output,
            None => self.allocate_matrices(self.nodes[result].dtype, &node.shape, aligns_rows)?,
        };
        self.values[result] = Some(output.clone());
        self.emit_cublas_matmul(&epilogue.members, MatmulOperands { lhs, rhs, addend, output })
    }

    pub(super) fn emit_cublas_matmul(
        &mut self,
        nodes: &[NodeId],
        MatmulOperands { lhs, rhs, addend, output }: MatmulOperands,
    ) -> Result<()> {
        let describe = |x| to_matrix_layout(x).expect("cuBLASLt supports the operand's layout");
        let (output_len, output_layout) = (output.layout.len(), describe(&output));
        let k = lhs.layout.shape()[lhs.layout.rank() - 1];
        let partial_sum_bytes =
            output_len.saturating_mul(k / MIN_K_PER_SPLIT).saturating_mul(size_of::<f32>());
        let matmul = CublasLtMatmul {
            lhs: describe(&lhs),
            rhs: describe(&rhs),
            addend: (addend.as_ref())
                .map(|x| if is_bias(x) { Addend::Bias } else { Addend::Matrix(describe(x)) }),
            output: output_layout,
            batches: output_len / output_layout.outer_dim / output_layout.inner_dim,
            tf32: self.backend.allows_tf32(),
            workspace_bytes: partial_sum_bytes.clamp(WORKSPACE_BYTES[0], WORKSPACE_BYTES[1]),
        };
        let outputs = [output, self.allocate_workspace(matmul.workspace_bytes)?];
        let inputs = [lhs, rhs].into_iter().chain(addend).collect();
        self.emit_instruction(Kernel::Native(Arc::new(matmul)), nodes, inputs, &outputs);
        Ok(())
    }

    /// Allocates row-major matrices, with padding after each row if `aligns_rows`.
    fn allocate_matrices(
        &mut self,
        dtype: DType,
        shape: &Shape,
        aligns_rows: bool,
    ) -> Result<BufferView> {
        let (axis, mut padded_shape) = (shape.rank() - 1, shape.clone());
        if aligns_rows {
            padded_shape[axis] = shape[axis].next_multiple_of(ROW_ALIGNMENT / dtype.size());
        }
        let padded =
            self.allocate_buffer(BufferSource::Temporary, dtype, Layout::contiguous(padded_shape))?;
        Ok(BufferView { layout: padded.layout.slice(axis, 0, shape[axis], 1)?, ..padded })
    }

    /// Returns `node` in a layout that cuBLASLt supports. Its transpose shares any copy.
    fn resolve_cublas_operand(&mut self, node: NodeId, aligns_rows: bool) -> Result<BufferView> {
        let Node { op, operands, shape, .. } = &self.nodes[node];
        if let Op::Permute(axes) = op
            && axes[..shape.rank() - 2].iter().enumerate().all(|(index, &axis)| index == axis)
        {
            return permute_location(&self.resolve_cublas_operand(operands[0], aligns_rows)?, axes);
        }
        let value = self.resolve_value(node)?;
        let converted = self.convert_to_cublas_layout(node, value.clone(), aligns_rows)?;
        if converted.buffer != value.buffer {
            self.values[node] = Some(converted.clone());
        }
        Ok(converted)
    }

    /// Copies `value` unless cuBLASLt supports its layout. A copy preserves the innermost axis.
    pub(super) fn convert_to_cublas_layout(
        &mut self,
        node: NodeId,
        value: BufferView,
        aligns_rows: bool,
    ) -> Result<BufferView> {
        if to_matrix_layout(&value).is_some_and(|matrix| !aligns_rows || has_aligned_rows(&matrix))
        {
            return Ok(value);
        }
        let rank = value.layout.rank();
        let mut axes: Vec<_> = (0..rank).collect();
        if value.layout.strides()[rank - 2] == 1 {
            axes.swap(rank - 2, rank - 1);
        }
        let value = permute_location(&value, &axes)?;
        let copy = self.allocate_matrices(value.dtype, value.layout.shape(), aligns_rows)?;
        self.emit_copy(node, value, &copy);
        permute_location(&copy, &axes)
    }
}
