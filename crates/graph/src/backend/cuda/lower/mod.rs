//! Lowers the ops that NVIDIA's libraries and the hand-written kernels run.

mod cublaslt;
mod cudnn;
mod cufft;
mod cusolver;
mod library_operands;
mod nccl;
mod tensor_core_attention;

use std::sync::Arc;

use super::AllocatedPlan;
use super::driver::GpuProperties;
use super::native::NativeCall;
use super::render::WARP_SIZE;
use crate::Result;
use crate::backend::gpu::ir::KernelOptions;
use crate::backend::gpu::lower::{GpuBackend, has_empty_tensor, permute_location};
use crate::backend::{CompileRequest, Executable, Node, Precision, lower};
use crate::ir::{NodeId, Op};
use crate::optimize::CostModel;
use crate::optimize::fuse::Epilogue;

type Lowering<'a> = lower::Lowering<'a, CudaBackend>;

#[derive(Clone, Copy)]
pub(in crate::backend) struct CudaBackend {
    gpu: usize,
    precision: Precision,
    /// Without them, cuBLASLt rejects bf16 operands.
    has_bf16_tensor_cores: bool,
    minimize_memory: bool,
    options: KernelOptions,
}

impl CudaBackend {
    pub(in crate::backend) fn new(request: &CompileRequest<'_>, gpu: usize) -> Self {
        Self {
            gpu,
            precision: request.device.precision,
            has_bf16_tensor_cores: has_property(gpu, GpuProperties::has_bf16_tensor_cores),
            minimize_memory: request.budget.is_some(),
            options: KernelOptions {
                has_static_sizes: request.dim_values.is_empty(),
                vector_bytes: 16,
                subgroup_size: WARP_SIZE,
                max_block_size: 1024,
                has_fast_tf32: has_property(gpu, GpuProperties::has_fast_tf32),
                approximates: Self::should_autocast(gpu, request.device.precision),
                max_shared_bytes: 48 << 10,
                has_autotuning: false,
                is_single_block: false,
            },
        }
    }

    /// Autocast leaves a contraction in f32 because it needs that precision, so it gets no TF32.
    fn allows_tf32(self) -> bool {
        self.precision == Precision::Tf32 && self.has_bf16_tensor_cores
    }

    pub(in crate::backend) fn should_autocast(gpu: usize, precision: Precision) -> bool {
        !matches!(precision, Precision::Exact | Precision::Tf32)
            && has_property(gpu, GpuProperties::has_bf16_tensor_cores)
    }
}

/// Without a GPU the plan can only be printed, and is that of a recent GPU.
fn has_property(gpu: usize, property: fn(&GpuProperties) -> bool) -> bool {
    GpuProperties::query(gpu).ok().as_ref().is_none_or(property)
}

impl GpuBackend for CudaBackend {
    type Call = Arc<dyn NativeCall>;
    const COST: CostModel = super::TARGET.cost;
    const SUPPORTS_WEIGHT_COPIES: bool = true;
    const SUPPORTS_PERSISTENT_LOOPS: bool = true;

    fn options(&self) -> KernelOptions {
        self.options
    }

    fn with_options(self, options: KernelOptions) -> Self {
        Self { options, ..self }
    }

    fn minimizes_memory(&self) -> bool {
        self.minimize_memory
    }

    fn autocasts(&self) -> bool {
        Self::should_autocast(self.gpu, self.precision)
    }

    fn supports_epilogue(&self, epilogue: &Epilogue, nodes: &[Node]) -> bool {
        let node = &nodes[epilogue.members[0]];
        // cuBLASLt does not promise that its ReLU propagates NaN.
        !(epilogue.relu && cublaslt::should_use_cublas(node, nodes, *self))
            && !cudnn::should_use_cudnn(node, nodes, *self)
    }

    fn lower_library_matmul(
        lowering: &mut Lowering<'_>,
        epilogue: &Epilogue,
    ) -> Option<Result<()>> {
        let (id, nodes, backend) = (epilogue.members[0], lowering.nodes, lowering.backend);
        if cublaslt::should_use_cublas(&nodes[id], nodes, backend) {
            return Some(lowering.lower_cublas_matmul(epilogue));
        }
        cudnn::should_use_cudnn(&nodes[id], nodes, backend).then(|| lowering.lower_cudnn_conv(id))
    }

    fn lower_library_node(lowering: &mut Lowering<'_>, id: NodeId) -> Option<Result<()>> {
        let nodes = lowering.nodes;
        Some(match nodes[id].op {
            Op::Attention(ref config) if lowering.can_attend_on_tensor_cores(id) => {
                lowering.lower_tensor_core_attention(id, config)
            }
            Op::AttentionGrad(ref config) if lowering.can_attend_on_tensor_cores(id) => {
                lowering.lower_tensor_core_attention_gradient(id, config)
            }
            _ if has_empty_tensor(id, nodes) => return None,
            Op::Fourier { kind, axis } => lowering.lower_fourier(id, kind, axis),
            Op::Linalg(op) => lowering.lower_linalg(id, op),
            Op::Custom(ref kernel) if let Some(op) = kernel.0.as_all_reduce() => {
                lowering.lower_all_reduce(id, op)
            }
            _ => return None,
        })
    }

    fn create_executable(
        allocated: AllocatedPlan,
        request: &CompileRequest<'_>,
    ) -> Box<dyn Executable> {
        Box::new(super::Executable::new(allocated, request))
    }
}
