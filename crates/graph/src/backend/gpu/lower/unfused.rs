//! Lowers unfused nodes.

use smallvec::SmallVec;
use tensor_core::DType;
use tensor_ops::kernel::MemoryFormat;

use super::{GpuBackend, Lowering, has_empty_tensor, permute_location};
use crate::Result;
use crate::backend::gpu::ir::has_formula;
use crate::backend::gpu::kernels::cumulative::Cumulative;
use crate::backend::gpu::kernels::{
    GeneratedKernel, KernelRequest, pointwise, pooling, random, scan,
};
use crate::ir::{AttentionConfig, Causality, NodeId, Op, ReduceOp, Window};
use crate::optimize::fuse::{Epilogue, FusedNode, FusionGroup, compute_dtype, iteration_shape};

pub(super) const CHANNELS_LAST: [usize; 4] = [0, 2, 3, 1];

impl<B: GpuBackend> Lowering<'_, B> {
    pub(super) fn lower_unfused(&mut self, id: NodeId) -> Result<()> {
        if let Some(result) = B::lower_library_node(self, id) {
            return result;
        }
        let node = &self.nodes[id];
        match node.op {
            Op::Concat { axis } => self.lower_concat(id, axis),
            Op::Scan(ref body) => self.lower_loop(id, body),
            Op::Attention(config) => self.lower_attention(id, config),
            Op::AttentionGrad(ref config) => self.lower_attention_gradient(id, config),
            Op::CachedAttention { window, scale, soft_cap } => {
                let causality = Causality::FromEnd;
                self.lower_cached_attention(
                    id,
                    AttentionConfig { scale, causality, window, soft_cap, dropout: None },
                )
            }
            _ if has_empty_tensor(id, self.nodes) || !has_formula(&node.op) => {
                self.lower_host_fallback(id)
            }
            // Each consumer decodes the weights when it needs them.
            Op::Cast if self.find_encoded_weights(id).is_some() => Ok(()),
            Op::Take { axis: 0 }
                if node.shape.rank() == 2
                    && let Some(weights) = self.find_encoded_weights(node.operands[0]) =>
            {
                self.lower_encoded_take(id, &weights)
            }
            Op::GroupedMatMul | Op::GroupedMatMulWeightGrad => self.lower_grouped_matmul(id),
            _ if self.is_readable_in_place(id) => self.defer_node_materialization(id),
            Op::Unary(_)
            | Op::Binary(_)
            | Op::Compare(_)
            | Op::Select
            | Op::Cast
            | Op::Reduce { .. } => self.lower_fusion_group(&self.create_singleton_group(id)),
            Op::MatMul | Op::Conv { .. } | Op::ConvInputGrad { .. } | Op::ConvWeightGrad { .. } => {
                self.lower_matmul(&Epilogue {
                    members: [id].into_iter().collect(),
                    addend: None,
                    relu: false,
                })
            }
            Op::IndexAdd { axis } | Op::Scatter { axis, .. } => self.lower_scatter(id, axis),
            Op::ArgSort { axis, descending } => {
                let (x, out) = (
                    self.resolve_value(node.operands[0])?,
                    self.allocate_output(id, MemoryFormat::Any)?,
                );
                self.lower_argsort(id, &x, axis, descending, &out).map(drop)
            }
            Op::MaxPool(ref window)
            | Op::MaxPoolScatter(ref window)
            | Op::MaxPoolGather(ref window)
            | Op::Fold(ref window) => self.lower_window_op(id, window),
            Op::Iota => self.lower_with_one_kernel(id, pointwise::generate_iota),
            Op::Complex => self.lower_with_one_kernel(id, pointwise::generate_complex),
            Op::ComplexPart { imaginary } => self.lower_with_one_kernel(id, |request| {
                pointwise::generate_complex_part(request, imaginary)
            }),
            Op::Pad { axis, start, step } => self.lower_with_one_kernel(id, |request| {
                pointwise::generate_pad(request, axis, start.as_concrete(), step)
            }),
            Op::Random { distribution, stream } => self.lower_with_one_kernel(id, |request| {
                random::generate_random(request, distribution, stream)
            }),
            Op::CumulativeReduce { op, axis } => self.lower_cumulative(id, op, axis),
            Op::ArgReduce { op, axis } => self
                .lower_with_one_kernel(id, |request| scan::generate_arg_reduce(request, op, axis)),
            _ => self.lower_host_fallback(id),
        }
    }

    /// Lowers a node whose kernel takes its operands and its result in any layout.
    fn lower_with_one_kernel(
        &mut self,
        id: NodeId,
        generate: impl FnOnce(KernelRequest<'_>) -> GeneratedKernel,
    ) -> Result<()> {
        let (inputs, out) =
            (self.resolve_operands(id)?, self.allocate_output(id, MemoryFormat::Any)?);
        self.emit_generated(&[id], inputs, &[out], generate);
        Ok(())
    }

    fn lower_cumulative(&mut self, id: NodeId, op: ReduceOp, axis: usize) -> Result<()> {
        let mut inputs = self.resolve_operands(id)?;
        let cumulative = Cumulative::new(&inputs[0], op, axis);
        if cumulative.part_count > 1 {
            let mut shape = self.nodes[id].shape.clone();
            shape[axis] = cumulative.part_count;
            let partials = [self.allocate_temporary(cumulative.dtype, shape)?];
            self.emit_generated(&[id], inputs.clone(), &partials, |request| {
                cumulative.generate_partials(request).into_auxiliary("reduce_parts")
            });
            inputs.extend(partials);
        }
        let out = self.allocate_output(id, MemoryFormat::Any)?;
        self.emit_generated(&[id], inputs, &[out], |request| cumulative.generate(request));
        Ok(())
    }

    /// Creates a fusion group for one node, in its operand's dtype. The scheduler only fuses
    /// floats.
    fn create_singleton_group(&self, id: NodeId) -> FusionGroup {
        let node = &self.nodes[id];
        let dtype = self.nodes[node.operands[node.operands.len() - 1]].dtype;
        let dims: SmallVec<_, _> =
            iteration_shape(node, self.nodes).iter().copied().filter(|&len| len > 1).collect();
        let members = vec![FusedNode { node: id, axes: (0..dims.len()).collect() }];
        FusionGroup { dtype: compute_dtype(dtype).unwrap_or(dtype), dims, members }
    }

    fn lower_window_op(&mut self, id: NodeId, window: &Window) -> Result<()> {
        let node = &self.nodes[id];
        let axes: &[_] =
            if matches!(node.op, Op::Fold(_)) { &[0, 4, 5, 1, 2, 3] } else { &CHANNELS_LAST };
        let mut inputs = self
            .resolve_operands(id)?
            .iter()
            .map(|x| permute_location(x, axes))
            .collect::<Result<Vec<_>>>()?;
        let out = permute_location(
            &self.allocate_output(id, MemoryFormat::ChannelsLast)?,
            &CHANNELS_LAST,
        )?;
        let generate = match node.op {
            Op::MaxPool(_) => pooling::generate_max_pool,
            Op::MaxPoolGather(_) => pooling::generate_max_pool_gather,
            Op::MaxPoolScatter(_) => {
                let indices = self.allocate_temporary(DType::I32, inputs[1].layout.shape())?;
                let x = std::mem::replace(&mut inputs[0], indices.clone());
                self.emit_generated(&[id], vec![x], &[indices], |request| {
                    pooling::generate_max_pool_indices(request, window)
                        .into_auxiliary("argmax_pool")
                });
                pooling::generate_max_pool_scatter
            }
            _ => pooling::generate_fold,
        };
        self.emit_generated(&[id], inputs, &[out], |request| generate(request, window));
        Ok(())
    }
}
