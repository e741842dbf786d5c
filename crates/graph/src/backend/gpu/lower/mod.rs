//! Lowering for every GPU. What no library of the backend takes gets a generated kernel.

mod attention;
mod encoded;
mod epilogue;
mod grouped_matmul;
mod indexing;
mod loops;
mod matmul;
mod persistent_loop;
mod unfused;

use std::slice;

use tensor_core::{DType, Layout, Shape};
use tensor_ops::kernel::Region;

use super::kernel::{AllocatedPlan, Kernel, LibraryCall};
use crate::Result;
use crate::backend::gpu::ir::{KernelOptions, has_formula};
use crate::backend::gpu::kernels::region::{
    StageKernel, generate_copy, generate_stage, split_into_stages,
};
use crate::backend::gpu::kernels::{GeneratedKernel, KernelRequest, pointwise};
use crate::backend::lower::{self, Backend, Lowering};
use crate::backend::pipeline::{DevicePasses, Rematerialization};
use crate::backend::{CompileRequest, Executable, Node, StorageOptions};
use crate::ir::{IrGraph, NodeId, Op};
use crate::optimize::CostModel;
use crate::optimize::fuse::{self, Epilogue, NodeAnalysis, Schedule, ScheduleItem};
use crate::plan::{BufferSource, BufferView};

/// See [`DevicePasses::reuse_delay`]. Kernels on larger values saturate a GPU without concurrency.
const REUSE_DELAY_BYTES: usize = 64 << 20;

/// What lowering needs to know about a GPU backend.
pub(crate) trait GpuBackend: Copy {
    type Call: LibraryCall;
    const COST: CostModel;
    /// See [`DevicePasses::keeps_bf16_weight_copies`].
    const SUPPORTS_WEIGHT_COPIES: bool;
    /// Whether one kernel can run all iterations of a loop.
    const SUPPORTS_PERSISTENT_LOOPS: bool;

    fn options(&self) -> KernelOptions;

    fn with_options(self, options: KernelOptions) -> Self;

    /// Returns whether to favor low memory use over kernel concurrency.
    fn minimizes_memory(&self) -> bool;

    /// Returns whether activations are stored in bf16.
    fn autocasts(&self) -> bool;

    /// Returns whether the matmul or convolution that starts `epilogue` can compute all of it.
    fn supports_epilogue(&self, _epilogue: &Epilogue, _nodes: &[Node]) -> bool {
        true
    }

    /// Lowers a matmul or a convolution to a library, or returns `None` to generate its kernel.
    fn lower_library_matmul(_: &mut Lowering<'_, Self>, _: &Epilogue) -> Option<Result<()>> {
        None
    }

    /// Like [`lower_library_matmul`](Self::lower_library_matmul), for any other unfused node.
    fn lower_library_node(_: &mut Lowering<'_, Self>, _id: NodeId) -> Option<Result<()>> {
        None
    }

    fn create_executable(
        allocated: AllocatedPlan<Self::Call>,
        request: &CompileRequest<'_>,
    ) -> Box<dyn Executable>;
}

impl<B: GpuBackend> DevicePasses for B {
    const COST: CostModel = <B as GpuBackend>::COST;

    fn rematerialization(&self) -> Rematerialization {
        Rematerialization::MinimalTraffic { rounds_activations: self.autocasts() }
    }

    fn keeps_bf16_weight_copies(&self) -> bool {
        B::SUPPORTS_WEIGHT_COPIES && !self.minimizes_memory() && self.autocasts()
    }

    fn build_schedule(
        &mut self,
        graph: &IrGraph<Shape>,
        analysis: &NodeAnalysis,
        storage: &StorageOptions,
    ) -> Schedule {
        let nodes = &graph.nodes[..];
        // A fused region would scatter each update. Gathering per output element needs no atomics.
        let scatters = |node: &Node| fuse::match_scatter_add_into_zeros(node, nodes).is_some();
        let decodes = |id: NodeId| {
            nodes[id].op == Op::Cast && encoded::match_encoded_weights(storage, nodes, id).is_some()
        };
        let is_unfused =
            |&id: &NodeId| scatters(&nodes[id]) || !has_formula(&nodes[id].op) || decodes(id);
        let unfused: Vec<_> = (0..nodes.len()).filter(is_unfused).map(|id| id..id + 1).collect();
        let is_unsupported = |epilogue: &Epilogue| {
            !self.supports_epilogue(epilogue, nodes) || has_empty_tensor(epilogue.members[0], nodes)
        };
        let mut schedule = fuse::build_schedule(
            graph,
            analysis,
            &<B as GpuBackend>::COST,
            &unfused,
            &is_unsupported,
        );
        for item in &mut schedule.items {
            if let ScheduleItem::Excluded(index) = *item {
                *item = ScheduleItem::Unfused(unfused[index].start);
            }
        }
        schedule
    }

    fn reuse_delay(&self) -> usize {
        if self.minimizes_memory() { 0 } else { REUSE_DELAY_BYTES }
    }

    fn link_plan(
        self,
        allocated: AllocatedPlan<B::Call>,
        request: &CompileRequest<'_>,
    ) -> Box<dyn Executable> {
        B::create_executable(allocated, request)
    }
}

impl<B: GpuBackend> Backend for B {
    type Kernel = Kernel<B::Call>;

    fn lower_item(lowering: &mut Lowering<'_, B>, item: &ScheduleItem) -> Result<()> {
        match item {
            ScheduleItem::FusionGroup(group) => {
                lowering.lower_fusion_group(group)?;
                lowering.discard_decoded_operands(group.members.iter().map(|member| member.node));
            }
            ScheduleItem::Matmul(epilogue) => {
                lowering.lower_matmul(epilogue)?;
                lowering.discard_decoded_operands(epilogue.members.iter().copied());
            }
            &ScheduleItem::Unfused(node) => {
                lowering.lower_unfused(node)?;
                lowering.discard_decoded_operands([node].into_iter());
            }
            ScheduleItem::Excluded(_) => {
                unreachable!("`build_schedule` converts unfused ranges to single nodes")
            }
        }
        Ok(())
    }

    fn materialize_leaf(
        lowering: &mut Lowering<'_, B>,
        leaf: NodeId,
    ) -> Result<Option<BufferView>> {
        lowering
            .find_encoded_weights(leaf)
            .map(|weights| lowering.lower_decode(leaf, &weights))
            .transpose()
    }

    fn lower_region(
        lowering: &mut Lowering<'_, B>,
        region: Region,
        nodes: &[NodeId],
        mut operands: Vec<BufferView>,
        outputs: &[BufferView],
    ) -> Result<()> {
        if lowering.try_lower_as_epilogue(&region, nodes, &operands, outputs) {
            return Ok(());
        }
        operands.extend_from_slice(outputs);
        let options = lowering.backend.options();
        let (dtype, (stages, intermediate_lens)) =
            (region.dtype, split_into_stages(options, region, operands.len()));
        for len in intermediate_lens {
            operands.push(lowering.allocate_temporary(dtype, [len])?);
        }
        for stage in stages {
            let StageKernel { kernel, inputs, outputs } = generate_stage(options, stage, &operands);
            lowering.emit_generated(nodes, inputs, &outputs, |_| kernel);
        }
        Ok(())
    }

    fn create_copy_kernel(&self, from: &BufferView, to: &BufferView) -> Self::Kernel {
        let [inputs, outputs] = [from, to].map(slice::from_ref);
        let region = (!to.layout.is_empty()).then(|| lower::build_copy_region(from, to));
        let request = KernelRequest { options: self.options(), inputs, outputs };
        generate_copy(request, region).into_auxiliary("copy").into()
    }

    fn create_index_check_kernel(&self, indices: &BufferView, len: usize) -> Self::Kernel {
        let request = KernelRequest {
            options: self.options(),
            inputs: slice::from_ref(indices),
            outputs: &[],
        };
        pointwise::generate_index_check(request, len).into_auxiliary("check_indices").into()
    }
}

impl<B: GpuBackend> Lowering<'_, B> {
    /// Emits an instruction for `nodes` with the kernel that `generate` returns for its operands.
    pub(crate) fn emit_generated(
        &mut self,
        nodes: &[NodeId],
        inputs: Vec<BufferView>,
        outputs: &[BufferView],
        generate: impl FnOnce(KernelRequest<'_>) -> GeneratedKernel,
    ) {
        let kernel =
            generate(KernelRequest { options: self.backend.options(), inputs: &inputs, outputs });
        let fallible = kernel.check.is_some();
        self.emit_instruction(kernel.into(), nodes, inputs, outputs).fallible = fallible;
    }

    pub(crate) fn allocate_temporary(
        &mut self,
        dtype: DType,
        shape: impl Into<Shape>,
    ) -> Result<BufferView> {
        self.allocate_buffer(BufferSource::Temporary, dtype, Layout::contiguous(shape.into()))
    }

    pub(crate) fn resolve_operands(&mut self, id: NodeId) -> Result<Vec<BufferView>> {
        self.nodes[id].operands.iter().map(|&operand| self.resolve_value(operand)).collect()
    }

    pub(crate) fn lower_host_fallback(&mut self, id: NodeId) -> Result<()> {
        let inputs = self.nodes[id]
            .operands
            .iter()
            .map(|&x| self.resolve_contiguous_view(x))
            .collect::<Result<_>>()?;
        let outputs = self.allocate_row_major_results(id)?;
        self.emit_instruction(Kernel::Host, &[id], inputs, &outputs).fallible = true;
        Ok(())
    }
}

/// Returns whether node `id` or one of its operands is empty, which no GPU kernel supports.
pub(crate) fn has_empty_tensor(id: NodeId, nodes: &[Node]) -> bool {
    nodes[id].operands.iter().chain([&id]).any(|&x| nodes[x].shape.contains(&0))
}

pub(crate) fn permute_location(tensor: &BufferView, axes: &[usize]) -> Result<BufferView> {
    Ok(BufferView { layout: tensor.layout.permute(axes)?, ..*tensor })
}
