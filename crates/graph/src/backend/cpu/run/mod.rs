//! Running compiled plans.

mod arena;
mod batch_tiling;
mod dispatch;
mod encoded;
mod executor;
mod loops;
mod nested_plan;
mod packed;
mod scalar;
mod tiled_matmul;

pub(crate) use executor::{Executable, Executor, compute_negative_stride_offset};
pub(crate) use packed::PackedWeights;

use crate::backend::NestedTimings;
