//! Lowers attention, its gradient and cached attention to the generated kernels.

use tensor_ops::kernel::MemoryFormat::Any;

use super::{GpuBackend, Lowering};
use crate::Result;
use crate::backend::gpu::kernels::attention::{
    AttentionPlan, generate_key_gradients, generate_query_gradient, generate_split_merge,
};
use crate::ir::{AttentionConfig, NodeId};
use crate::optimize::fuse::compute_dtype;

impl<B: GpuBackend> Lowering<'_, B> {
    pub(super) fn lower_attention(&mut self, id: NodeId, config: AttentionConfig) -> Result<()> {
        let inputs = self.resolve_operands(id)?;
        let mut outputs = vec![self.allocate_result(id, 0, Any)?];
        if self.is_result_read(id, AttentionConfig::LOG_SUM_EXP_RESULT) {
            outputs.push(self.allocate_result(id, AttentionConfig::LOG_SUM_EXP_RESULT, Any)?);
        }
        let plan = AttentionPlan::new(self.backend.options(), config, &inputs, false);
        self.emit_generated(&[id], inputs, &outputs, |request| plan.generate(request));
        Ok(())
    }

    pub(super) fn lower_cached_attention(
        &mut self,
        id: NodeId,
        config: AttentionConfig,
    ) -> Result<()> {
        let (inputs, out) = (self.resolve_operands(id)?, self.allocate_output(id, Any)?);
        let plan = AttentionPlan::new(self.backend.options(), config, &inputs, true);
        if plan.splits == 1 {
            self.emit_generated(&[id], inputs, &[out], |request| plan.generate(request));
            return Ok(());
        }
        let shape = &self.nodes[id].shape;
        let partial_shape = [shape[0], shape[1], shape[2], plan.splits, shape[3] + 2];
        let partial = self.allocate_temporary(plan.compute_dtype(), partial_shape)?;
        self.emit_generated(&[id], inputs, std::slice::from_ref(&partial), |request| {
            plan.generate(request)
        });
        self.emit_generated(&[id], vec![partial], &[out], |request| {
            generate_split_merge(request).into_auxiliary("merge_splits")
        });
        Ok(())
    }

    pub(super) fn lower_attention_gradient(
        &mut self,
        id: NodeId,
        config: &AttentionConfig,
    ) -> Result<()> {
        let (node, mut inputs) = (&self.nodes[id], self.resolve_operands(id)?);
        let dtype = compute_dtype(node.dtype).unwrap_or(node.dtype);
        let deltas = self.allocate_temporary(dtype, [0, 2, 1].map(|axis| node.shape[axis]))?;
        let mut outputs = vec![self.allocate_result(id, 0, Any)?, deltas.clone()];
        if self.is_result_read(id, AttentionConfig::BIAS_GRADIENT_RESULT) {
            outputs.push(self.allocate_result(id, AttentionConfig::BIAS_GRADIENT_RESULT, Any)?);
        }
        self.emit_generated(&[id], inputs.clone(), &outputs, |request| {
            generate_query_gradient(request, config)
        });
        if self.is_result_read(id, 1) || self.is_result_read(id, 2) {
            let output_index = AttentionConfig::locate_output_operand(inputs.len());
            inputs[output_index] = deltas;
            let outputs = [self.allocate_result(id, 1, Any)?, self.allocate_result(id, 2, Any)?];
            self.emit_generated(&[id], inputs, &outputs, |request| {
                generate_key_gradients(request, config)
            });
        }
        Ok(())
    }
}
