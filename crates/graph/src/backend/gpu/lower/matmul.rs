//! Lowers matmuls and convolutions, with their epilogues, to the built-in GEMM kernels.

use tensor_core::Encoding;
use tensor_ops::kernel::{Access, AffineMap, AxisSet, ElementwiseOp, MemoryFormat, Region};

use super::unfused::CHANNELS_LAST;
use super::{GpuBackend, Lowering, has_empty_tensor, permute_location};
use crate::Result;
use crate::backend::gpu::kernels::epilogue::MatmulEpilogue;
use crate::backend::gpu::kernels::gemm::GemmPlan;
use crate::backend::gpu::kernels::gemv::{Gemv, MAX_GEMV_ROWS, generate_gemv};
use crate::backend::gpu::kernels::weights::WeightFormat;
use crate::backend::lower::Backend;
use crate::ir::{BinaryOp, NodeId, Op, ReduceOp, UnaryOp};
use crate::optimize::fuse::Epilogue;
use crate::plan::BufferView;

/// Up to this many rows, several passes over encoded weights are faster than decoding them.
pub(super) const MAX_STREAMED_ROWS: usize = 4 * MAX_GEMV_ROWS;
/// Shorter dot products would leave most lanes of the GEMV kernel idle.
const MIN_GEMV_K: usize = 64;
/// Longer ones need split-K.
const MAX_GEMV_K: usize = 1 << 16;
/// The operand of a convolution with this many channels is loaded in vectors of those.
const MIN_VECTOR_CHANNELS: usize = 4;

impl<B: GpuBackend> Lowering<'_, B> {
    pub(super) fn lower_matmul(&mut self, epilogue: &Epilogue) -> Result<()> {
        let (id, members) = (epilogue.members[0], &epilogue.members[..]);
        let node = &self.nodes[id];
        let generated = MatmulEpilogue {
            has_addend: epilogue.addend.is_some(),
            has_relu: epilogue.relu,
            ..MatmulEpilogue::default()
        };
        if has_empty_tensor(id, self.nodes) {
            return self.lower_host_fallback(id);
        } else if let Some((weights, format)) = self.resolve_gemv_weights(id)? {
            let mut inputs = vec![weights, self.resolve_value(node.operands[0])?];
            inputs.extend(self.lower_bias(epilogue, MemoryFormat::Any)?);
            let (out, gemv) = (
                self.allocate_epilogue_output(epilogue, MemoryFormat::Any)?,
                Gemv::Plain(&generated),
            );
            self.emit_generated(members, inputs, &[out], |request| {
                generate_gemv(request, &format, gemv)
            });
            return Ok(());
        } else if let Some(result) = B::lower_library_matmul(self, epilogue) {
            return result;
        }
        let order = if matches!(node.op, Op::ConvWeightGrad { .. }) {
            MemoryFormat::Any
        } else {
            self.get_preferred_memory_format(id)
        };
        let resolve = |&x: &NodeId| {
            let has_channels =
                node.op != Op::MatMul && self.nodes[x].shape[1] >= MIN_VECTOR_CHANNELS;
            let format = if has_channels { MemoryFormat::ChannelsLast } else { MemoryFormat::Any };
            self.resolve_in_order(x, format)
        };
        let mut inputs = node.operands.iter().map(resolve).collect::<Result<Vec<_>>>()?;
        inputs.extend(self.lower_bias(epilogue, MemoryFormat::Any)?);
        let mut out = self.allocate_epilogue_output(epilogue, order)?;
        if node.op != Op::MatMul {
            for operand in inputs.iter_mut().chain([&mut out]) {
                *operand = permute_location(operand, &CHANNELS_LAST)?;
            }
        }
        let plan = GemmPlan::new(self.backend.options(), &node.op, [&inputs[0], &inputs[1]], &out);
        if plan.count_splits() == 1 {
            self.emit_generated(members, inputs, &[out], |request| {
                plan.generate(request, &generated)
            });
            return Ok(());
        }
        let bias = inputs.split_off(2).pop();
        let partial_sums =
            self.allocate_temporary(plan.dtype, out.layout.shape().prepend(plan.count_splits()))?;
        let outputs = std::slice::from_ref(&partial_sums);
        self.emit_generated(&[id], inputs, outputs, |request| {
            plan.generate(request, &MatmulEpilogue::default())
        });
        self.lower_split_k_reduction(members, partial_sums, bias, epilogue.relu, out)
    }

    /// Returns the transposed right operand of node `id`, if that is a matmul that a GEMV should run.
    fn resolve_gemv_weights(&mut self, id: NodeId) -> Result<Option<(BufferView, WeightFormat)>> {
        let node = &self.nodes[id];
        let (Op::MatMul, &[rows, k]) = (&node.op, &self.nodes[node.operands[0]].shape[..]) else {
            return Ok(None);
        };
        if rows <= MAX_STREAMED_ROWS
            && let Some(weights) = self.find_transposed_encoded_weights(node.operands[1])
        {
            // A GEMM reads dense weights only once.
            if rows <= MAX_GEMV_ROWS
                || weights.format.encoding != Encoding::Dense(self.nodes[node.operands[1]].dtype)
            {
                return Ok(Some((self.resolve_stored_weights(&weights)?, weights.format)));
            }
        }
        let min_k = if self.backend.options().is_single_block { 1 } else { MIN_GEMV_K };
        if rows > MAX_GEMV_ROWS || !(min_k..=MAX_GEMV_K).contains(&k) {
            return Ok(None);
        }
        let weights = permute_location(&self.resolve_value(node.operands[1])?, &[1, 0])?;
        let format = WeightFormat {
            encoding: Encoding::Dense(weights.dtype),
            shape: weights.layout.shape().clone(),
        };
        Ok((weights.layout.strides()[1] == 1).then_some((weights, format)))
    }

    /// Reduces the partial sums of a split-K GEMM, and applies its epilogue.
    fn lower_split_k_reduction(
        &mut self,
        nodes: &[NodeId],
        partial_sums: BufferView,
        bias: Option<BufferView>,
        relu: bool,
        out: BufferView,
    ) -> Result<()> {
        let dims = partial_sums.layout.shape().clone();
        let axes = || (0..dims.rank()).filter(|&axis| dims[axis] > 1);
        let access = |index: usize, operand: &BufferView| {
            let strides = operand.layout.broadcast_to(&dims)?;
            Result::<_>::Ok(Access::new(
                index,
                operand.dtype,
                AffineMap::new(0, axes().map(|axis| strides.strides()[axis])),
            ))
        };
        let mut region = Region::new(partial_sums.dtype, axes().map(|axis| dims[axis]));
        let partials = region.load(access(0, &partial_sums)?);
        let mut value = region.reduce(ReduceOp::Sum, partials, AxisSet::from_axis(0));
        if let Some(bias) = &bias {
            let bias = region.load(access(1, bias)?);
            value = region.apply(ElementwiseOp::Binary(BinaryOp::Add), &[value, bias]);
        }
        if relu {
            value = region.apply(ElementwiseOp::Unary(UnaryOp::Relu), &[value]);
        }
        let inputs: Vec<_> = std::iter::once(partial_sums).chain(bias).collect();
        region.store(value, access(inputs.len(), &out)?);
        B::lower_region(self, region, nodes, inputs, &[out])
    }
}
