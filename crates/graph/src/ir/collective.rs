//! The IR's interface to the all-reduce of data-parallel training, which a backend may run itself.

use std::fmt;
use std::sync::Arc;

use crate::Result;

/// The ranks of a job. Every rank must call the methods that communicate in the same order.
pub trait ProcessGroup: fmt::Debug + Send + Sync {
    /// Returns the zero-based index of this process.
    fn rank(&self) -> usize;

    /// Returns the number of processes.
    fn size(&self) -> usize;

    /// Returns the largest number of ranks on one host.
    fn max_ranks_per_host(&self) -> usize;

    /// Returns the `payload` of each rank.
    ///
    /// # Errors
    /// If a rank has left or has another `signature`, or the parameters have not been broadcast.
    fn all_gather(&self, signature: u64, payload: u64) -> Result<Vec<u64>>;

    /// Overwrites `bytes` on every rank with those of rank 0.
    ///
    /// # Errors
    /// If a rank has left, or makes another call.
    fn broadcast_from_root(&self, bytes: &mut [u8]) -> Result<()>;
}

/// Describes a custom op that takes `(weighted values, weight)`, sums both over all ranks, and
/// divides the first by the second. The values are an f32 or f64 vector, and the weight is an f64.
#[derive(Clone, Debug)]
pub struct AllReduceMean {
    /// The ranks that take part.
    pub group: Arc<dyn ProcessGroup>,
    /// A hash of the values' sizes and dtype, which must be equal on all ranks.
    pub signature: u64,
}
