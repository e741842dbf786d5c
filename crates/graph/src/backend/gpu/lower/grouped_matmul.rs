//! Lowers grouped matmuls. Their launch sizes do not depend on the groups' sizes.

use tensor_core::{DType, Encoding};
use tensor_ops::kernel::MemoryFormat;

use super::matmul::MAX_STREAMED_ROWS;
use super::{GpuBackend, Lowering};
use crate::Result;
use crate::backend::gpu::kernels::epilogue::MatmulEpilogue;
use crate::backend::gpu::kernels::gemm::GemmPlan;
use crate::backend::gpu::kernels::gemv::{Gemv, generate_gemv};
use crate::backend::gpu::kernels::scan::generate_group_starts;
use crate::backend::gpu::kernels::weights::WeightFormat;
use crate::ir::{NodeId, Op};
use crate::plan::BufferView;

impl<B: GpuBackend> Lowering<'_, B> {
    pub(super) fn lower_grouped_matmul(&mut self, id: NodeId) -> Result<()> {
        let node = &self.nodes[id];
        let (x, sizes) =
            (self.resolve_value(node.operands[0])?, self.resolve_value(node.operands[2])?);
        let (row_count, group_count) = (x.layout.shape()[0], sizes.layout.len());
        let starts = self.allocate_temporary(DType::I64, [group_count + 2])?;
        self.emit_generated(&[id], vec![sizes], std::slice::from_ref(&starts), |request| {
            generate_group_starts(request, row_count).into_auxiliary("group_starts")
        });

        let out = self.allocate_output(id, MemoryFormat::Any)?;
        let has_few_rows =
            node.op == Op::GroupedMatMul && row_count <= MAX_STREAMED_ROWS.max(group_count);
        if has_few_rows
            && let Some((weights, format)) = self.resolve_stacked_weight_rows(node.operands[1])?
        {
            self.emit_generated(&[id], vec![weights, x, starts], &[out], |request| {
                generate_gemv(request, &format, Gemv::Grouped)
            });
            return Ok(());
        }
        let other = self.resolve_value(node.operands[1])?;
        let plan = GemmPlan::new(self.backend.options(), &node.op, [&x, &other], &out);
        self.emit_generated(&[id], vec![x, other, starts], &[out], |request| {
            plan.generate(request, &MatmulEpilogue::default())
        });
        Ok(())
    }

    /// Returns node `id`, `[groups, k, n]`, as a matrix of `groups * n` rows, if that needs no copy.
    fn resolve_stacked_weight_rows(
        &mut self,
        id: NodeId,
    ) -> Result<Option<(BufferView, WeightFormat)>> {
        if let Some(weights) = self.find_transposed_encoded_weights(id) {
            return Ok(Some((self.resolve_stored_weights(&weights)?, weights.format)));
        }
        let (weights, shape) = (self.resolve_value(id)?, &self.nodes[id].shape);
        let layout = weights.layout.permute(&[0, 2, 1])?.reshape([shape[0] * shape[2], shape[1]]);
        Ok(layout.map(|layout| {
            let format = WeightFormat {
                encoding: Encoding::Dense(weights.dtype),
                shape: layout.shape().clone(),
            };
            (BufferView { layout, ..weights }, format)
        }))
    }
}
