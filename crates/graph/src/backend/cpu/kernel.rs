//! The kernels of CPU instructions.

use std::sync::Arc;

use tensor_ops::kernel::{PreparedKernel, PreparedRegion, Rounding, ScatterMode};

use super::scalar::ScalarKernel;
use super::small_copies::StridedMemcpy;
use super::tiled_matmul::TiledMatmul;
use crate::backend::lower::{LoopControl, OperandBinding};
use crate::ir::NodeId;
use crate::optimize::Sharding;
use crate::plan::{self, BufferView};

pub(crate) type Instruction = plan::Instruction<Kernel>;
pub(crate) type AllocatedPlan = plan::AllocatedPlan<Kernel>;

#[derive(Clone, Debug)]
pub(crate) enum Kernel {
    Region(Arc<PreparedRegion>),
    /// `overwritable` is the index of an input that the output may alias.
    Prepared {
        kernel: Arc<dyn PreparedKernel>,
        name: &'static str,
        overwritable: Option<usize>,
    },
    TiledMatmul(Arc<TiledMatmul>),
    /// Copies with a fused region if there is one, and otherwise with the dtype-generic kernel.
    Copy(Option<Arc<PreparedRegion>>),
    /// A small copy, of any dtype.
    StridedMemcpy(StridedMemcpy),
    /// Fails unless every index is less than this bound.
    CheckIndices(usize),
    /// Scatters along this axis, with indices already checked. The output may alias the base.
    Scatter(usize, ScatterMode),
    BatchTiles(Arc<BatchTiles>),
    Loop(Arc<Loop>),
    /// A loop or an op on tiny tensors.
    Scalar(Arc<ScalarBatch>),
    /// The generic kernel for the instruction's node.
    Generic,
    /// Reads a quantized or file-backed parameter, which is not one of the operands.
    Encoded(Arc<str>, EncodedAccess),
}

/// Scalar code that runs once for each independent sample of its operands.
#[derive(Debug)]
pub(crate) struct ScalarBatch {
    pub(crate) code: ScalarKernel,
    pub(crate) sample_count: usize,
    /// The distance between the samples of each operand, in bytes.
    pub(crate) sample_strides: Vec<isize>,
    pub(crate) task_count: usize,
}

impl ScalarBatch {
    /// `sample_ns` is the estimated time of one sample.
    pub(super) fn new(
        code: ScalarKernel,
        sample_count: usize,
        sample_strides: Vec<isize>,
        sample_ns: f64,
    ) -> Self {
        const MIN_TASK_NS: f64 = 10_000.0;
        // Tasks whose samples share a cache line of an output would contend for it.
        const MIN_SAMPLES_PER_TASK: usize = 8;
        let samples_per_task = ((MIN_TASK_NS / sample_ns) as usize)
            .max(MIN_SAMPLES_PER_TASK.min(sample_count.div_ceil(2)));
        Self {
            code,
            sample_count,
            sample_strides,
            task_count: sample_count.div_ceil(samples_per_task),
        }
    }
}

/// A loop over batch tiles. The tile count is a power of two.
#[derive(Debug)]
pub(crate) struct BatchTiles {
    pub(crate) partitions: Partitions,
    /// Maps each node of a tile's plan to the node of the parent plan.
    pub(crate) outer_nodes: Vec<NodeId>,
    pub(crate) sums: Vec<PartialSum>,
    /// The total size of one partial result of every sum.
    pub(crate) partial_sum_bytes: usize,
}

/// An output that is the sum of one partial result per tile.
#[derive(Debug)]
pub(crate) struct PartialSum {
    pub(crate) operand: usize,
    /// The byte offset within the partial results of all sums.
    pub(crate) start: usize,
    /// Adds its second operand to its first.
    pub(crate) add: PreparedRegion,
}

/// A scan. Each batch partition runs all iterations on one thread.
#[derive(Debug)]
pub(crate) struct Loop {
    pub(crate) partitions: Partitions,
    pub(crate) control: LoopControl,
    /// For each carry.
    pub(crate) replicas: Vec<CarryReplicas>,
    /// The stride between the workspaces of consecutive partitions.
    pub(crate) workspace_bytes: usize,
}

/// How the partitions of a loop share a carry.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CarryReplicas {
    /// The partition count, or 1 if all partitions share one copy.
    pub(crate) count: usize,
    /// The rows of one copy: its slots and its padding.
    pub(crate) rows_per_copy: usize,
    /// The distance between the copies, in bytes.
    pub(crate) task_stride: isize,
    pub(crate) part: Sharding,
}

/// A batch split into nearly equal partitions, and the plans that process them.
#[derive(Debug)]
pub(crate) struct Partitions {
    pub(crate) batch_size: usize,
    pub(crate) count: usize,
    /// One plan per distinct partition size.
    pub(crate) plans: Vec<NestedPlan>,
}

#[derive(Debug)]
pub(crate) struct NestedPlan {
    pub(crate) batch_size: usize,
    pub(crate) allocated: AllocatedPlan,
    /// The binding of each external buffer.
    pub(crate) bindings: Vec<BufferBinding>,
}

impl Partitions {
    /// Returns the workspace size of one invocation: its arena and its address table.
    pub(crate) fn workspace_bytes(&self) -> usize {
        let bytes = |NestedPlan { allocated, bindings, .. }: &NestedPlan| {
            let operands =
                allocated.instructions.iter().map(|instruction| instruction.operands.len()).max();
            allocated.arena_bytes
                + (1 + bindings.len() + operands.unwrap_or(0)) * size_of::<*mut u8>()
        };
        self.plans.iter().map(bytes).max().unwrap_or(0).next_multiple_of(128)
    }
}

/// Locates a nested plan's buffer for one batch partition. Strides are in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct BufferBinding {
    /// The location for the first partition.
    pub(crate) base: OperandBinding,
    pub(crate) batch_stride: isize,
    pub(crate) task_stride: isize,
    /// The index into [`BatchTiles::sums`], if a tile writes a partial sum to this buffer.
    pub(crate) sum: Option<usize>,
}

/// How an instruction uses an encoded parameter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum EncodedAccess {
    DecodeAll,
    /// Gathers the rows that the operand indexes.
    Take,
    /// Multiplies the operand by the parameter, or by its transpose.
    MatMul {
        transposed: bool,
        rounding: Rounding,
    },
    /// Like `MatMul`, with one matrix of the parameter for each group of rows. The second operand
    /// holds the group sizes.
    GroupedMatMul {
        transposed: bool,
        rounding: Rounding,
    },
}

/// Weights that the plan does not modify, and the kernel that packs them. They are repacked when
/// they change, not on every run.
#[derive(Clone, Debug)]
pub(crate) struct WeightPacking {
    pub(crate) weights: BufferView,
    pub(crate) kernel: Arc<dyn PreparedKernel>,
    /// The element count of the packed form.
    pub(crate) len: usize,
}

impl plan::Kernel for Kernel {
    fn can_overwrite(&self, output: usize, input: usize) -> bool {
        match self {
            Self::Region(region) => region.can_update_in_place(output, input),
            Self::Prepared { overwritable, .. } => *overwritable == Some(input),
            Self::TiledMatmul(matmul) => matmul.can_overwrite(output, input),
            Self::Scatter(..) => input == 0,
            Self::Loop(loop_kernel) => loop_kernel.control.can_overwrite(output, input),
            _ => false,
        }
    }

    fn is_partial_update(&self) -> bool {
        matches!(self, Self::Scatter(..) | Self::Loop(_))
    }

    fn label(&self, first: &str) -> Option<String> {
        match self {
            Self::Copy(_) | Self::StridedMemcpy(_) => Some("copy".into()),
            Self::Prepared { name, .. } if self.is_data_movement() => Some(name.to_string()),
            Self::Encoded(name, _) => Some(format!("{first}[{name:?}]")),
            Self::BatchTiles(tiles) => Some(format!("in_{}_chunks", tiles.partitions.count)),
            Self::Scalar(batch) => Some(match batch.sample_count {
                1 => format!("{first}[{}]", batch.code),
                count => format!("{first}[{count} samples of {}]", batch.code),
            }),
            Self::CheckIndices(_) => Some("check_indices".into()),
            Self::Loop(loop_kernel) => {
                let name = loop_kernel.control.kind.format_label(loop_kernel.control.trip_count);
                Some(if loop_kernel.partitions.count > 1 {
                    format!("{name}_of_{}_shares", loop_kernel.partitions.count)
                } else {
                    name
                })
            }
            _ => None,
        }
    }

    fn nested_plan(&self) -> Option<(&AllocatedPlan, usize)> {
        match self {
            Self::BatchTiles(tiles) => {
                Some((&tiles.partitions.plans[0].allocated, tiles.partitions.count))
            }
            Self::Loop(loop_kernel) => Some((
                &loop_kernel.partitions.plans[0].allocated,
                loop_kernel.control.trip_count.saturating_mul(loop_kernel.partitions.count),
            )),
            _ => None,
        }
    }

    fn is_data_movement(&self) -> bool {
        matches!(
            self,
            Self::Copy(_)
                | Self::StridedMemcpy(_)
                | Self::CheckIndices(_)
                | Self::Prepared { name: "pack" | "sum_of_parts", .. }
        )
    }
}
