//! Lowers the nodes that have a dedicated kernel.

use std::sync::Arc;

use tensor_core::{DType, Layout};
use tensor_ops::kernel::{
    ConvOptions, Convolution, IntegerMatmulKernel, MatmulKernel, MaxPool, MaxPoolMode,
    MemoryFormat, PreparedKernel, Rounding, SmallMatmul, WeightGrad,
};

use super::Lowering;
use crate::backend::cpu::{Kernel, Node, WeightPacking, element_count, has_fast_kernels_for_dtype};
use crate::ir::{AttentionConfig, BinaryOp, NodeId, Op};
use crate::optimize::fuse::Epilogue;
use crate::plan::{BufferSource, BufferView};
use crate::{Precision, Result};

/// A weight with at least this many uses is packed once for all of them.
const PACK_USE_THRESHOLD: u32 = 4;

pub(super) fn wrap_prepared_kernel(
    name: &'static str,
    kernel: impl PreparedKernel + 'static,
) -> Kernel {
    Kernel::Prepared { kernel: Arc::new(kernel), name, overwritable: None }
}

pub(super) fn collect_layouts<'a>(
    inputs: &'a [BufferView],
    outputs: &'a [BufferView],
) -> Vec<&'a Layout> {
    inputs.iter().chain(outputs).map(|operand| &operand.layout).collect()
}

/// Returns whether the generic kernel of `node` can fail for some operand values.
fn is_fallible(node: &Node) -> bool {
    match node.op {
        Op::Binary(BinaryOp::Div | BinaryOp::Rem | BinaryOp::Mod | BinaryOp::Pow) => {
            node.dtype.is_integer()
        }
        Op::Unary(_) | Op::Binary(_) | Op::Compare(_) | Op::Select | Op::Cast => false,
        Op::Reduce { .. } | Op::Iota | Op::Random { .. } | Op::Pad { .. } => false,
        _ => true,
    }
}

impl Lowering<'_, '_> {
    pub(super) fn resolve_operands(
        &mut self,
        node: NodeId,
        orders: &[MemoryFormat],
    ) -> Result<Vec<BufferView>> {
        let operands = self.nodes[node].operands.iter().zip(orders.iter().cycle());
        operands.map(|(&operand, &order)| self.resolve_in_order(operand, order)).collect()
    }

    pub(super) fn lower_unfused(&mut self, id: NodeId) -> Result<()> {
        let node = &self.nodes[id];
        match node.op {
            Op::Concat { axis } => self.lower_concat(id, axis),
            Op::Take { axis: 0 } if self.try_lower_encoded_take(id)? => Ok(()),
            Op::GroupedMatMul if self.try_lower_encoded_grouped_matmul(id)? => Ok(()),
            Op::Scan(_) if self.try_lower_scalar_loop(id)? => Ok(()),
            Op::Scan(ref body) => self.lower_loop(id, body),
            Op::Custom(_) => self.lower_generic(id),
            Op::IntegerMatMul
                if node.operands.iter().all(|&x| element_count(&self.nodes[x]) > 0) =>
            {
                self.lower_integer_matmul(id)
            }
            _ if node.dtype.is_float() && self.is_readable_in_place(id) => {
                self.defer_node_materialization(id)
            }
            Op::Scatter { axis, mode } => {
                self.emit_index_check(id, id)?;
                let (inputs, out) = (
                    self.resolve_operands(id, &[MemoryFormat::Any])?,
                    self.allocate_row_major_output(id)?,
                );
                self.emit_instruction(Kernel::Scatter(axis, mode), &[id], inputs, &[out]);
                Ok(())
            }
            _ if !has_fast_kernels_for_dtype(node.dtype) => self.lower_generic(id),
            Op::MaxPool(ref window) => self.lower_max_pool(id, MaxPoolMode::Maximum, window),
            Op::MaxPoolScatter(ref window) => self.lower_max_pool(id, MaxPoolMode::Scatter, window),
            Op::MaxPoolGather(ref window) => self.lower_max_pool(id, MaxPoolMode::Gather, window),
            Op::ConvWeightGrad { window, groups } => {
                let inputs =
                    self.resolve_operands(id, &[MemoryFormat::Any, MemoryFormat::ChannelsLast])?;
                let out = self.allocate_output(id, MemoryFormat::Filters)?;
                let kernel = WeightGrad::new(
                    node.dtype,
                    &window,
                    groups,
                    self.select_conv_options(id),
                    [&inputs[0].layout, &inputs[1].layout, &out.layout],
                );
                self.emit_instruction(
                    wrap_prepared_kernel("conv_weight_grad", kernel),
                    &[id],
                    inputs,
                    &[out],
                );
                Ok(())
            }
            Op::Attention(ref config) => self.lower_attention(id, config),
            Op::AttentionGrad(ref config) => self.lower_attention_gradient(id, config),
            Op::CachedAttention { window, scale, soft_cap } => {
                let config = AttentionConfig { window, soft_cap, ..AttentionConfig::new(scale.0) };
                self.lower_cached_attention(id, &config)
            }
            _ => self.lower_generic(id),
        }
    }

    fn lower_generic(&mut self, id: NodeId) -> Result<()> {
        if self.try_lower_scalar_op(id)? {
            return Ok(());
        }
        let inputs = self.resolve_operands(id, &[MemoryFormat::Any])?;
        let fallible = is_fallible(&self.nodes[id]);
        let outputs = self.allocate_row_major_results(id)?;
        self.emit_instruction(Kernel::Generic, &[id], inputs, &outputs).fallible = fallible;
        Ok(())
    }

    fn lower_max_pool(
        &mut self,
        id: NodeId,
        mode: MaxPoolMode,
        window: &crate::ir::Window,
    ) -> Result<()> {
        let inputs = self.resolve_operands(id, &[MemoryFormat::ChannelsLast])?;
        let outputs = [self.allocate_output(id, MemoryFormat::ChannelsLast)?];
        let kernel =
            MaxPool::new(self.nodes[id].dtype, mode, window, &collect_layouts(&inputs, &outputs));
        self.emit_instruction(wrap_prepared_kernel("max_pool", kernel), &[id], inputs, &outputs);
        Ok(())
    }

    fn lower_integer_matmul(&mut self, id: NodeId) -> Result<()> {
        let mut inputs = self.resolve_operands(
            id,
            &[
                MemoryFormat::ContiguousRows,
                MemoryFormat::Any,
                MemoryFormat::Any,
                MemoryFormat::Any,
            ],
        )?;
        let outputs = [self.allocate_output(id, MemoryFormat::ContiguousRows)?];
        let operand_layouts =
            collect_layouts(&inputs, &outputs).try_into().expect("four inputs and an output");
        let matmul = IntegerMatmulKernel::new([inputs[0].dtype, inputs[1].dtype], operand_layouts);
        let (weights, pack) = (self.nodes[id].operands[1], matmul.pack_kernel());
        inputs[1] =
            self.pack_weights(weights, inputs[1].clone(), pack.packed_bytes(), Arc::new(pack))?;
        self.emit_instruction(
            wrap_prepared_kernel("integer_matmul", matmul),
            &[id],
            inputs,
            &outputs,
        );
        Ok(())
    }

    pub(super) fn lower_matmul(&mut self, epilogue: &Epilogue) -> Result<()> {
        if self.try_lower_encoded_matmul(epilogue.members[0])? {
            return Ok(());
        }
        let id = epilogue.members[0];
        let (node, order) = (&self.nodes[id], self.get_preferred_memory_format(id));
        let mut inputs = self.resolve_operands(id, &[MemoryFormat::Any])?;
        inputs.extend(self.lower_bias(epilogue, order)?);
        let out = self.allocate_epilogue_output(epilogue, order)?;

        let (left, right, bias) =
            (&inputs[0].layout, &inputs[1].layout, inputs.get(2).map(|bias| &bias.layout));
        let (name, kernel, weights): (_, Arc<dyn PreparedKernel>, _) = match node.op {
            Op::Conv { window, groups } | Op::ConvInputGrad { window, groups } => {
                let plan = if matches!(node.op, Op::Conv { .. }) {
                    Convolution::new_forward
                } else {
                    Convolution::new_input_grad
                };
                let options = self.select_conv_options(id);
                let (pack, convolution) =
                    plan(node.dtype, &window, groups, options, [left, right, &out.layout]);
                let packed = self.pack_weights(
                    node.operands[1],
                    inputs[1].clone(),
                    pack.len(),
                    Arc::new(pack),
                )?;
                ("conv", Arc::new(convolution.with_epilogue(bias, epilogue.relu)), Some(packed))
            }
            _ if !epilogue.relu
                && let layouts = collect_layouts(&inputs, std::slice::from_ref(&out))
                && let Some(kernel) = SmallMatmul::new(node.dtype, &layouts) =>
            {
                ("small_matmul", Arc::new(kernel), None)
            }
            _ => {
                let mut matmul = self
                    .prepare_matmul(id, [left, right, &out.layout])
                    .with_epilogue(bias, epilogue.relu);
                let weights = node.operands[1];
                let is_reused = self.is_invariant(&inputs[1])
                    || self.analysis.uses[weights] >= PACK_USE_THRESHOLD;
                let packed = match is_reused {
                    true => self.pack_matmul_weights(weights, &inputs[1], &mut matmul)?,
                    false => None,
                };
                ("matmul", Arc::new(matmul), packed)
            }
        };
        if let Some(weights) = weights {
            inputs[1] = weights;
        }
        let kernel = Kernel::Prepared { kernel, name, overwritable: epilogue.addend.map(|_| 2) };
        self.emit_instruction(kernel, &epilogue.members, inputs, &[out]);
        Ok(())
    }

    /// Prepares the kernel of matmul `id` for the layouts of its operands and its result.
    pub(super) fn prepare_matmul(
        &self,
        id: NodeId,
        [left, right, out]: [&Layout; 3],
    ) -> MatmulKernel {
        MatmulKernel::new(self.nodes[id].dtype, left, right, out)
            .with_bf16_rounding(self.may_round_operands(id))
    }

    fn select_conv_options(&self, id: NodeId) -> ConvOptions {
        let allows_winograd = self.backend.storage.fast_convolutions;
        ConvOptions { allows_winograd, allows_bf16: self.may_round_operands(id) }
    }

    /// Returns whether the operands of node `id` may be rounded to bf16.
    fn may_round_operands(&self, id: NodeId) -> bool {
        self.rounding() >= Rounding::Bf16
            || self.nodes[id].operands.iter().all(|&x| self.is_upcast_from_bf16(x))
    }

    pub(super) fn rounding(&self) -> Rounding {
        match self.backend.storage.precision {
            Precision::Exact | Precision::Tf32 | Precision::EmulatedBf16 => Rounding::None,
            Precision::Bf16 => Rounding::Bf16,
            Precision::Int8 => Rounding::Int8,
        }
    }

    /// Returns whether `node` was upcast from bf16, so that rounding it to bf16 is lossless.
    pub(super) fn is_upcast_from_bf16(&self, node: NodeId) -> bool {
        let base = &self.nodes[self.analysis.base[node]];
        match base.op {
            Op::Cast => self.nodes[base.operands[0]].dtype == DType::BF16,
            Op::Argument(index) => self.backend.storage.upcast_from_bf16.get(index) == Some(&true),
            _ => false,
        }
    }

    /// Packs the right operand of `matmul` and returns it, if that is profitable with reuse.
    pub(super) fn pack_matmul_weights(
        &mut self,
        node: NodeId,
        weights: &BufferView,
        matmul: &mut MatmulKernel,
    ) -> Result<Option<BufferView>> {
        let Some(pack) = matmul.prepack_rhs() else { return Ok(None) };
        let key = (node, pack.uses_bf16());
        if !self.backend.packed.contains_key(&key) {
            let packed = self.pack_weights(node, weights.clone(), pack.len(), Arc::new(pack))?;
            self.backend.packed.insert(key, packed);
        }
        Ok(Some(self.backend.packed[&key].clone()))
    }

    fn is_invariant(&self, weights: &BufferView) -> bool {
        match &self.plan.buffers[weights.buffer].source {
            BufferSource::Parameter(name) => !self.backend.assigned.contains(&**name),
            source => matches!(
                source,
                BufferSource::Constant(_) | BufferSource::Argument { whole: true, .. }
            ),
        }
    }

    /// Packs `weights`: outside the plan if they are invariant, and otherwise with an instruction.
    pub(super) fn pack_weights(
        &mut self,
        node: NodeId,
        weights: BufferView,
        len: usize,
        kernel: Arc<dyn PreparedKernel>,
    ) -> Result<BufferView> {
        let (dtype, layout) = (weights.dtype, Layout::contiguous([len]));
        if self.is_invariant(&weights) {
            self.backend.packings.push(WeightPacking { weights, kernel, len });
            return self.allocate_buffer(
                BufferSource::Packed(self.backend.packings.len() - 1),
                dtype,
                layout,
            );
        }
        let packed = self.allocate_buffer(BufferSource::Temporary, dtype, layout)?;
        self.emit_instruction(
            Kernel::Prepared { kernel, name: "pack", overwritable: None },
            &[node],
            vec![weights],
            std::slice::from_ref(&packed),
        );
        Ok(packed)
    }
}
