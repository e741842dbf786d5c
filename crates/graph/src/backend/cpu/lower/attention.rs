//! Lowers attention, its gradient and cached attention.

use std::sync::Arc;

use tensor_core::{DType, Layout, Tensor};
use tensor_ops::kernel::MemoryFormat::{Any, ContiguousRows};
use tensor_ops::kernel::{Attention, AttentionOptions, CachedAttention, Dropout, Rounding};

use super::kernels::{collect_layouts, wrap_prepared_kernel};
use super::{CpuBackend, Lowering};
use crate::Result;
use crate::backend::lower::{Backend, build_sum_region};
use crate::ir::{AttentionConfig, Causality, NodeId};
use crate::plan::{BufferSource, BufferView};

impl Lowering<'_, '_> {
    pub(super) fn lower_attention(&mut self, id: NodeId, config: &AttentionConfig) -> Result<()> {
        let mut inputs = self.resolve_operands(id, &[ContiguousRows])?;
        let output = self.allocate_result(id, 0, ContiguousRows)?;
        if config.causality == Causality::FromEnd
            && config.dropout.is_none()
            && !self.is_result_read(id, AttentionConfig::LOG_SUM_EXP_RESULT)
        {
            // That kernel is faster for the few queries of a decoding step.
            let cache = self.create_empty_cache(&inputs[1], &inputs[2])?;
            inputs.splice(3..3, cache);
            self.emit_cached_attention(id, config, inputs, output);
            return Ok(());
        }
        let outputs =
            [output, self.allocate_optional_result(id, AttentionConfig::LOG_SUM_EXP_RESULT)?];
        let (options, layouts) = (to_options(config, &inputs), collect_layouts(&inputs, &outputs));
        let kernel = Attention::new_forward(self.nodes[id].dtype, options, &layouts)
            .with_bf16_rounding(self.rounding() >= Rounding::Bf16);
        self.emit_instruction(wrap_prepared_kernel("attention", kernel), &[id], inputs, &outputs);
        Ok(())
    }

    pub(super) fn lower_attention_gradient(
        &mut self,
        id: NodeId,
        config: &AttentionConfig,
    ) -> Result<()> {
        // The kernel does not read the output, which can therefore be freed earlier.
        let mut operands = self.nodes[id].operands.to_vec();
        operands.remove(AttentionConfig::locate_output_operand(operands.len()));
        let inputs = operands.into_iter().map(|x| self.resolve_in_order(x, ContiguousRows));
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let (dtype, heads) = (self.nodes[id].dtype, inputs[0].layout.shape()[2]);

        // Each head is one task, with its own key and value gradients.
        let (mut outputs, mut sums) = (Vec::new(), Vec::new());
        for index in 0..3 {
            let gradient = self.allocate_result(id, index, ContiguousRows)?;
            let mut shape = gradient.layout.shape().clone();
            if std::mem::replace(&mut shape[2], heads) == heads {
                outputs.push(gradient);
                continue;
            }
            let terms =
                self.allocate_buffer(BufferSource::Temporary, dtype, Layout::contiguous(shape))?;
            outputs.push(terms.clone());
            sums.push((terms, gradient));
        }
        outputs.push(self.allocate_optional_result(id, AttentionConfig::BIAS_GRADIENT_RESULT)?);
        let (options, layouts) = (to_options(config, &inputs), collect_layouts(&inputs, &outputs));
        let kernel = wrap_prepared_kernel(
            "attention_grad",
            Attention::new_backward(dtype, options, &layouts)
                .with_bf16_rounding(self.rounding() >= Rounding::Bf16),
        );
        self.emit_instruction(kernel, &[id], inputs, &outputs);
        sums.into_iter().try_for_each(|(terms, sum)| self.sum_head_groups(id, &terms, &sum))
    }

    pub(super) fn lower_cached_attention(
        &mut self,
        id: NodeId,
        config: &AttentionConfig,
    ) -> Result<()> {
        let mut formats = [ContiguousRows; 7];
        formats[5] = Any;
        let inputs = self.resolve_operands(id, &formats)?;
        let output = self.allocate_output(id, ContiguousRows)?;
        self.emit_cached_attention(id, config, inputs, output);
        Ok(())
    }

    fn emit_cached_attention(
        &mut self,
        id: NodeId,
        config: &AttentionConfig,
        inputs: Vec<BufferView>,
        output: BufferView,
    ) {
        let (dtypes, outputs) = ([output.dtype, inputs[3].dtype], [output]);
        let (options, layouts) = (to_options(config, &inputs), collect_layouts(&inputs, &outputs));
        let kernel = CachedAttention::new(dtypes, options, &layouts);
        self.emit_instruction(
            wrap_prepared_kernel("cached_attention", kernel),
            &[id],
            inputs,
            &outputs,
        );
    }

    /// Returns the keys, the values and the lengths of a KV cache without slots.
    fn create_empty_cache(
        &mut self,
        keys: &BufferView,
        values: &BufferView,
    ) -> Result<[BufferView; 3]> {
        let [keys, values] = [keys, values]
            .map(|x| Result::<_>::Ok(BufferView { layout: x.layout.slice(1, 0, 0, 1)?, ..*x }));
        let (keys, values) = (keys?, values?);
        let lengths = Tensor::zeros(DType::I64, [keys.layout.shape()[0]])?;
        let (layout, source) =
            (lengths.layout().clone(), BufferSource::Constant(Arc::new(lengths)));
        Ok([keys, values, self.allocate_buffer(source, DType::I64, layout)?])
    }

    /// Allocates a result of shape `[B, H, Tq, ..]`, with no columns if nothing reads it.
    fn allocate_optional_result(&mut self, id: NodeId, index: usize) -> Result<BufferView> {
        if self.is_result_read(id, index) {
            return self.allocate_result(id, index, ContiguousRows);
        }
        let node = &self.nodes[id];
        let layout = Layout::contiguous([node.shape[0], node.shape[2], node.shape[1], 0]);
        self.allocate_buffer(BufferSource::Temporary, node.dtype, layout)
    }

    /// Sums `terms`, `[B, T, H, D]`, over the heads that share a KV head into `sum`.
    fn sum_head_groups(&mut self, id: NodeId, terms: &BufferView, sum: &BufferView) -> Result<()> {
        let (shape, strides) = (sum.layout.shape(), sum.layout.strides());
        let split_shape = |group_size| [shape[0], shape[1], shape[2], group_size, shape[3]];
        if terms.layout.is_empty() {
            // Without query heads the sum is 0.
            let source = BufferSource::Constant(Arc::new(Tensor::zeros(sum.dtype, shape)?));
            let zeros = self.allocate_buffer(source, sum.dtype, Layout::contiguous(shape))?;
            self.emit_copy(id, zeros, sum);
            return Ok(());
        }
        let group_size = terms.layout.shape()[2] / shape[2];
        let terms = BufferView { layout: Layout::contiguous(split_shape(group_size)), ..*terms };
        let strides = [strides[0], strides[1], strides[2], 0, strides[3]];
        let sum = BufferView {
            layout: Layout::new(split_shape(1), &strides, sum.layout.offset())?,
            ..*sum
        };
        CpuBackend::lower_region(self, build_sum_region(&terms, &sum), &[id], vec![terms], &[sum])
    }
}

/// Converts `config` for a kernel whose `inputs` start with the queries and the keys.
fn to_options(config: &AttentionConfig, inputs: &[BufferView]) -> AttentionOptions {
    let [query_count, key_count] = [0, 1].map(|index| inputs[index].layout.shape()[1] as i64);
    AttentionOptions {
        scale: config.scale.0,
        diagonal: config.compute_diagonal(query_count, key_count).map(|index| index as isize),
        window: config.window,
        soft_cap: config.soft_cap.map(|cap| cap.0),
        dropout: config.dropout.map(|probability| Dropout::new(probability.0)),
    }
}
