//! Lowers linear algebra to cuSOLVER and cuBLAS. As on the CPU, it computes in f64.

use std::sync::Arc;

use tensor_core::DType;
use tensor_ops::kernel::MemoryFormat;

use super::Lowering;
use crate::Result;
use crate::backend::cuda::driver::LinalgCall;
use crate::backend::gpu::kernel::Kernel;
use crate::ir::{LinalgOp, NodeId};
use crate::plan::BufferView;

/// cuSOLVER decomposes one matrix at a time, so the host is faster for more matrices than this, if
/// they have fewer rows or columns than [`MIN_UNBATCHED_DIM`].
const MAX_UNBATCHED_MATRICES: usize = 16;
const MIN_UNBATCHED_DIM: usize = 64;

impl Lowering<'_> {
    pub(super) fn lower_linalg(&mut self, id: NodeId, op: LinalgOp) -> Result<()> {
        use LinalgOp::*;
        let node = &self.nodes[id];
        let [a, b] =
            [0, node.operands.len() - 1].map(|index| &self.nodes[node.operands[index]].shape);
        let (batch_shape, &[rows, columns]) = a.split_last_chunk().expect("`a` is a matrix");
        let call = LinalgCall {
            op,
            matrix_count: batch_shape.iter().product(),
            rows: if matches!(op, LuSolve | LuSolveTransposed) { columns } else { rows },
            columns,
            rhs_columns: b[b.rank() - 1],
            is_in_loop: self.is_loop_body(),
        };
        let is_host_faster = matches!(op, Qr | Svd | Eigh)
            && call.matrix_count > MAX_UNBATCHED_MATRICES
            && rows.min(columns) < MIN_UNBATCHED_DIM;
        let is_host_only =
            matches!(op, Pinv | Eig | ComplexEig | ComplexEigh | ComplexSvd | ComplexLogDet);
        if is_host_only || is_host_faster || !call.fits_i32_indices() {
            return self.lower_host_fallback(id);
        }
        let inputs = node.operands.iter().map(|&operand| self.resolve_contiguous_f64(operand));
        let mut inputs = inputs.collect::<Result<Vec<_>>>()?;
        if matches!(op, Solve | Det | LogDet) {
            let shape = [call.matrix_count, rows + 2, rows];
            let factors = vec![inputs[0].clone()];
            inputs[0] =
                self.emit_linalg_call(id, LinalgCall { op: Lu, ..call }, factors, &shape)?;
        }
        let call = LinalgCall { op: if op == Solve { LuSolve } else { op }, ..call };
        let result = self.emit_linalg_call(id, call, inputs, &node.shape)?;
        if node.dtype == DType::F64 {
            self.values[id] = Some(result);
            return Ok(());
        }
        let rounded = self.allocate_output(id, MemoryFormat::Any)?;
        self.emit_padded_copy(id, result, &rounded, &vec![0; node.shape.rank()])
    }

    fn resolve_contiguous_f64(&mut self, node: NodeId) -> Result<BufferView> {
        if self.nodes[node].dtype == DType::F64 {
            return self.resolve_contiguous_view(node);
        }
        let (value, shape) = (self.resolve_value(node)?, &self.nodes[node].shape);
        let copy = self.allocate_temporary(DType::F64, shape)?;
        self.emit_padded_copy(node, value, &copy, &vec![0; shape.rank()]).map(|()| copy)
    }

    /// Emits `call`, and returns its result, which has `shape`.
    fn emit_linalg_call(
        &mut self,
        id: NodeId,
        call: LinalgCall,
        inputs: Vec<BufferView>,
        shape: &[usize],
    ) -> Result<BufferView> {
        let result = self.allocate_temporary(DType::F64, shape)?;
        let outputs = [result.clone(), self.allocate_workspace(call.compute_workspace_bytes())?];
        self.emit_instruction(Kernel::Native(Arc::new(call)), &[id], inputs, &outputs).fallible =
            call.describe_failure().is_some();
        Ok(result)
    }
}
