//! Generators of GPU kernels in the kernel IR.

pub(crate) mod attention;
pub(crate) mod cumulative;
pub(crate) mod epilogue;
pub(crate) mod gemm;
pub(crate) mod gemv;
mod group;
pub(crate) mod persistent_loop;
pub(crate) mod pointwise;
pub(crate) mod pooling;
pub(crate) mod random;
pub(crate) mod region;
pub(crate) mod scan;
pub(crate) mod scatter;
pub(crate) mod sort;
mod tensor;
pub(crate) mod weights;

use std::sync::Arc;

use super::ir::{Builder, KernelBody, KernelOptions};
use crate::ir::BinaryOp;
use crate::plan::BufferView;

/// The default number of threads in a block. Only kernels with this size are fused horizontally.
pub(crate) const BLOCK_SIZE: usize = 256;
/// That of an H100, the GPU of the cost models.
pub(crate) const MULTIPROCESSOR_COUNT: usize = 132;
/// The approximate thread count that saturates a large GPU.
const SATURATING_THREADS: usize = 1 << 17;

/// The size of a launch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Grid {
    pub(crate) blocks: usize,
    pub(crate) block_size: usize,
}

impl Grid {
    fn from_blocks(blocks: usize) -> Self {
        Self { blocks, block_size: BLOCK_SIZE }
    }
}

/// A run-time check on a kernel's input values.
#[derive(Clone, Copy, Debug)]
pub(crate) enum RuntimeCheck {
    IndexBelow(usize),
    /// The right operand is valid for this integer op.
    RightOperand(BinaryOp),
    /// The sizes of groups are nonnegative, and sum to at most `row_count`.
    GroupSizes {
        row_count: usize,
    },
}

/// The operands of an instruction, and what its kernel may assume.
#[derive(Clone, Copy)]
pub(crate) struct KernelRequest<'a> {
    pub(crate) options: KernelOptions,
    pub(crate) inputs: &'a [BufferView],
    pub(crate) outputs: &'a [BufferView],
}

impl KernelRequest<'_> {
    fn operands(&self) -> impl Iterator<Item = &BufferView> {
        self.inputs.iter().chain(self.outputs)
    }

    /// Generates a kernel with `write`, which returns its launch size.
    pub(crate) fn generate(self, write: impl FnOnce(&Builder) -> Grid) -> GeneratedKernel {
        let builder = Builder::new(self.options, self.inputs.len());
        let grid = write(&builder);
        builder.reserve_index(grid.blocks.saturating_mul(grid.block_size));
        let (body, arguments) = builder.finish();
        GeneratedKernel {
            body: body.into(),
            arguments,
            grid,
            traffic_bytes: self.count_traffic_bytes(usize::MAX),
            traffic_bytes_per_cached_token: 0,
            is_long_running: false,
            check: None,
            in_place: Vec::new(),
            in_place_variant: None,
            alternatives: Vec::new(),
            matmul: None,
            auxiliary_name: None,
        }
    }

    /// Returns the bytes of all operands, counting at most `max_elements` of each.
    fn count_traffic_bytes(&self, max_elements: usize) -> usize {
        self.operands()
            .map(|view| count_view_bytes(view, max_elements))
            .fold(0, usize::saturating_add)
    }
}

/// Returns the bytes of the distinct elements of `view`, counting at most `max_elements`.
pub(crate) fn count_view_bytes(
    BufferView { layout, dtype, .. }: &BufferView,
    max_elements: usize,
) -> usize {
    let axes = layout.shape().iter().zip(layout.strides());
    let dims = axes.map(|(&len, &stride)| if stride == 0 { len.min(1) } else { len });
    dims.product::<usize>().min(max_elements).saturating_mul(dtype.size())
}

/// The kernel of one instruction.
#[derive(Debug)]
pub(crate) struct GeneratedKernel {
    pub(crate) body: Arc<KernelBody>,
    /// The values of the body's size arguments.
    pub(crate) arguments: Vec<i64>,
    pub(crate) grid: Grid,
    /// The bytes that it reads and writes, counting each element once.
    pub(crate) traffic_bytes: usize,
    /// The further bytes that it reads for each token in a KV cache, a number that only a run knows.
    pub(crate) traffic_bytes_per_cached_token: usize,
    /// Whether a block runs too long to be horizontally fused with other work.
    pub(crate) is_long_running: bool,
    pub(crate) check: Option<RuntimeCheck>,
    /// The `[output, input]` pairs that may alias.
    pub(crate) in_place: Vec<[usize; 2]>,
    /// A cheaper kernel for when the first of those pairs does alias.
    pub(crate) in_place_variant: Option<Box<Self>>,
    /// Kernels with bit-identical results, one of which may be faster on a given GPU.
    #[cfg_attr(not(feature = "wgpu"), expect(dead_code, reason = "only wgpu times them"))]
    pub(crate) alternatives: Vec<Self>,
    /// Set for a matmul that can take a further epilogue.
    pub(crate) matmul: Option<MatmulKernel>,
    /// The name of an auxiliary kernel, which supports its node's main instruction.
    pub(crate) auxiliary_name: Option<&'static str>,
}

/// What it takes to generate a matmul's kernel again.
#[derive(Debug)]
pub(crate) struct MatmulKernel {
    /// `None` for a GEMM.
    pub(crate) gemv_weights: Option<weights::WeightFormat>,
    pub(crate) epilogue: epilogue::MatmulEpilogue,
}

impl GeneratedKernel {
    pub(crate) fn into_auxiliary(self, name: &'static str) -> Self {
        Self { auxiliary_name: Some(name), ..self }
    }
}
