//! Lowers half-precision attention and its gradient to the tensor-core kernels.

use std::sync::Arc;

use tensor_core::{DType, Layout};
use tensor_ops::kernel::MemoryFormat;

use super::Lowering;
use crate::Result;
use crate::backend::cuda::attention::{AttentionCall, CHUNK_ELEMENTS, MAX_HEAD_DIM, Operand, Pass};
use crate::backend::gpu::kernel::Kernel;
use crate::ir::{AttentionConfig, AttentionOperands, NodeId};
use crate::plan::{Buffer, BufferSource, BufferView};

type Operands = Vec<(Operand, BufferView)>;

impl Lowering<'_> {
    /// Returns whether the tensor-core kernels support node `id`, attention or its gradient.
    pub(super) fn can_attend_on_tensor_cores(&self, id: NodeId) -> bool {
        let node = &self.nodes[id];
        let [queries, values] = [0, 2].map(|index| &self.nodes[node.operands[index]].shape);
        self.backend.has_bf16_tensor_cores
            && node.dtype.is_half()
            && queries[2] > 0
            && queries[3] == values[3]
            && (1..=MAX_HEAD_DIM).contains(&queries[3])
            && queries[3].is_multiple_of(CHUNK_ELEMENTS)
    }

    pub(super) fn lower_tensor_core_attention(
        &mut self,
        id: NodeId,
        config: &AttentionConfig,
    ) -> Result<()> {
        let operands = config.split_operands(&self.nodes[id].operands).expect("the node is valid");
        let inputs = self.resolve_attention_operands(operands)?;
        let log_sum_exp = self.allocate_result(
            id,
            AttentionConfig::LOG_SUM_EXP_RESULT,
            MemoryFormat::ContiguousRows,
        )?;
        let outputs = vec![
            (Operand::Output, self.allocate_aligned_result(id, 0)?),
            (Operand::LogSumExp, log_sum_exp),
        ];
        self.emit_attention_call(id, Pass::Forward, config, inputs, outputs)
    }

    pub(super) fn lower_tensor_core_attention_gradient(
        &mut self,
        id: NodeId,
        config: &AttentionConfig,
    ) -> Result<()> {
        let (operands, [output, log_sum_exp, output_gradient]) =
            config.split_gradient_operands(&self.nodes[id].operands).expect("the node is valid");
        let mut inputs = self.resolve_attention_operands(operands)?;
        inputs.push((Operand::OutputGradient, self.resolve_aligned_rows(output_gradient)?));
        let log_sum_exp = self.resolve_in_order(log_sum_exp, MemoryFormat::ContiguousRows)?;
        let mut shape = log_sum_exp.layout.shape().clone();
        shape[3] = 4;
        inputs.push((Operand::LogSumExp, log_sum_exp));
        let statistics =
            self.allocate_buffer(BufferSource::Temporary, DType::F32, Layout::contiguous(shape))?;

        let mut first_inputs = inputs.clone();
        first_inputs.push((Operand::Output, self.resolve_aligned_rows(output)?));
        let mut outputs = vec![
            (Operand::QueryGradient, self.allocate_aligned_result(id, 0)?),
            (Operand::Statistics, statistics.clone()),
        ];
        if self.is_result_read(id, AttentionConfig::BIAS_GRADIENT_RESULT) {
            let gradient = self.allocate_accepted_result(
                id,
                AttentionConfig::BIAS_GRADIENT_RESULT,
                |x, _| x.layout.is_contiguous(),
            )?;
            outputs.push((Operand::BiasGradient, gradient));
        }
        self.emit_attention_call(id, Pass::QueryGradient, config, first_inputs, outputs)?;

        if self.is_result_read(id, 1) || self.is_result_read(id, 2) {
            inputs.push((Operand::Statistics, statistics));
            let outputs = vec![
                (Operand::KeyGradient, self.allocate_aligned_result(id, 1)?),
                (Operand::ValueGradient, self.allocate_aligned_result(id, 2)?),
            ];
            self.emit_attention_call(id, Pass::KeyValueGradients, config, inputs, outputs)?;
        }
        Ok(())
    }

    fn emit_attention_call(
        &mut self,
        id: NodeId,
        pass: Pass,
        config: &AttentionConfig,
        inputs: Operands,
        outputs: Operands,
    ) -> Result<()> {
        let call = AttentionCall::new(pass, config, &[&inputs[..], &outputs].concat())?;
        let [inputs, outputs] =
            [inputs, outputs].map(|operands| Vec::from_iter(operands.into_iter().map(|x| x.1)));
        self.emit_instruction(Kernel::Native(Arc::new(call)), &[id], inputs, &outputs);
        Ok(())
    }

    fn resolve_attention_operands(
        &mut self,
        AttentionOperands { queries, keys, values, bias, seeds }: AttentionOperands<NodeId>,
    ) -> Result<Operands> {
        let mut operands = vec![
            (Operand::Queries, self.resolve_aligned_rows(queries)?),
            (Operand::Keys, self.resolve_aligned_rows(keys)?),
            (Operand::Values, self.resolve_aligned_rows(values)?),
        ];
        if let Some(bias) = bias {
            let is_accepted = |x: &BufferView, _: &[Buffer]| {
                MemoryFormat::ContiguousRows.accepts_layout(&x.layout)
            };
            operands.push((Operand::Bias, self.resolve_accepted_rows(bias, is_accepted)?));
        }
        if let Some(seeds) = seeds {
            operands.push((Operand::Seeds, self.resolve_value(seeds)?));
        }
        Ok(operands)
    }

    fn resolve_aligned_rows(&mut self, node: NodeId) -> Result<BufferView> {
        self.resolve_accepted_rows(node, has_aligned_rows)
    }

    /// Returns the location of `node` if it `is_accepted`, and otherwise a copy with contiguous rows.
    /// The other axes of the copy stay broadcast.
    fn resolve_accepted_rows(
        &mut self,
        node: NodeId,
        is_accepted: impl FnOnce(&BufferView, &[Buffer]) -> bool,
    ) -> Result<BufferView> {
        let mut value = self.resolve_value(node)?;
        if is_accepted(&value, &self.plan.buffers) {
            return Ok(value);
        }
        let shape = value.layout.shape().clone();
        for axis in 0..3 {
            if value.layout.strides()[axis] == 0 && shape[axis] > 1 {
                value.layout = value.layout.slice(axis, 0, 1, 1)?;
            }
        }
        let copy = self.copy_to_temporary(node, value, MemoryFormat::Any)?;
        let copy = BufferView { layout: copy.layout.broadcast_to(&shape)?, ..copy };
        Ok(self.values[node].insert(copy).clone())
    }

    fn allocate_aligned_result(&mut self, id: NodeId, index: usize) -> Result<BufferView> {
        self.allocate_accepted_result(id, index, has_aligned_rows)
    }
}

/// Returns whether each row of `view` is contiguous, and starts at a multiple of 16 bytes. The
/// arguments and outputs of a loop body may start anywhere.
fn has_aligned_rows(view: &BufferView, buffers: &[Buffer]) -> bool {
    let (layout, source) = (&view.layout, &buffers[view.buffer].source);
    let is_aligned = |axis: usize| {
        layout.shape()[axis] == 1 || layout.strides()[axis] % CHUNK_ELEMENTS as isize == 0
    };
    !matches!(source, BufferSource::Argument { .. } | BufferSource::Output(_))
        && layout.strides()[3] == 1
        && layout.offset().is_multiple_of(CHUNK_ELEMENTS)
        && (0..3).all(is_aligned)
}
