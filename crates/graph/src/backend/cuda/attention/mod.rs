//! Fused attention on tensor cores, for f16 and bf16.
//!
//! The hand-written kernels in `kernels/` follow FlashAttention-2, on `mma.sync`, or on `wgmma` for
//! compute capability 9.0. They never store the scores. The gradient is two kernels, one for the
//! queries and one for the keys and values, so that it needs no atomics. Sizes and strides are
//! arguments, so only a head dimension or a set of options compiles a new kernel.

mod launch;
mod source;

pub(super) use self::launch::{AttentionCall, Operand};
pub(super) use self::source::Pass;

/// A larger head has too many accumulators for a thread's registers.
pub(super) const MAX_HEAD_DIM: usize = 128;

/// The kernels copy rows in 16-byte chunks of this many elements.
pub(super) const CHUNK_ELEMENTS: usize = 8;
