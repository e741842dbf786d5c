//! The CPU backend.
//!
//! Nodes run in creation order, which has good locality: a gradient is created right after the
//! values that it depends on.

mod batch_tiling;
mod kernel;
mod loop_partition;
mod lower;
mod parallel_groups;
mod run;
mod runtime;
mod scalar;
mod small_copies;
mod tiled_matmul;
mod unmask;

use tensor_core::DType;

use self::kernel::{AllocatedPlan, EncodedAccess, Instruction, Kernel, WeightPacking};
use self::run::Executable;
pub(crate) use self::run::{PackedWeights, compute_negative_stride_offset};
pub(super) use self::runtime::CpuRuntime;
use self::runtime::TARGET;
use super::{Node, byte_count, element_count};
use crate::ir::{self, Op};

/// Returns whether `composite` has its own kernel, and so is not decomposed.
fn has_kernel_for(composite: &ir::Node) -> bool {
    match composite.op {
        Op::Attention { .. } | Op::AttentionGrad { .. } | Op::CachedAttention { .. } => {
            !composite.dtype.is_half()
        }
        // An upcast would read the weights of empty groups.
        Op::GroupedMatMul | Op::GroupedMatMulWeightGrad => true,
        Op::SearchSorted { .. } => true,
        _ => false,
    }
}

fn has_fast_kernels_for_dtype(dtype: DType) -> bool {
    matches!(dtype, DType::F32 | DType::F64)
}
