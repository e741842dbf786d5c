//! Keeps the ranks of a data-parallel job in step, so that no collective waits forever on a GPU.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rustc_hash::FxBuildHasher;

use super::launch::Launcher;
use crate::backend::cuda::AllocatedPlan;
use crate::backend::cuda::driver::{Communicator, Gpu};
use crate::ir::ProcessGroup;
use crate::{Error, Result};

/// The collectives of a plan.
#[derive(Debug)]
pub(super) struct Collectives {
    gpu: &'static Gpu,
    group: Arc<dyn ProcessGroup>,
    /// A hash of their signatures, in order.
    signature: u64,
}

impl Collectives {
    pub(super) fn find(allocated: &AllocatedPlan, gpu: &'static Gpu) -> Option<Self> {
        let ops: Vec<_> =
            allocated.instructions.iter().filter_map(|x| x.kernel.as_all_reduce()).collect();
        let signature =
            FxBuildHasher.hash_one(ops.iter().map(|op| op.signature).collect::<Vec<_>>());
        Some(Self { gpu, group: ops.first()?.group.clone(), signature })
    }

    /// Checks that all ranks are about to launch these collectives, and returns their payloads.
    fn synchronize_ranks(&self, is_captured: bool, payload: u64) -> Result<Vec<u64>> {
        let signature = FxBuildHasher.hash_one((self.signature, is_captured));
        let payloads = self.group.all_gather(signature, payload)?;
        Communicator::get_or_connect(self.gpu, &*self.group).map(|_| payloads)
    }
}

impl Launcher<'_> {
    /// Waits for all ranks before a run without CUDA graphs.
    pub(super) fn synchronize_ranks(&self) -> Result<()> {
        self.loaded.collectives.iter().try_for_each(|x| x.synchronize_ranks(false, 0).map(drop))
    }

    /// Waits for all ranks, and returns the id of the capture to launch. NCCL requires that all ranks
    /// capture together, so the id is new unless each has the same `cached_id`.
    pub(super) fn agree_on_capture(&self, cached_id: Option<u64>) -> Result<u64> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let Some(collectives) = &self.loaded.collectives else { return Ok(0) };
        let ids = collectives.synchronize_ranks(true, cached_id.unwrap_or(0))?;
        let shared_id = cached_id.filter(|cached_id| ids.iter().all(|id| id == cached_id));
        Ok(shared_id.unwrap_or_else(|| NEXT_ID.fetch_add(1, Ordering::Relaxed)))
    }

    /// Returns `result`, or an error if that of another rank is one, so that no rank launches alone.
    pub(super) fn agree_on_result<T>(&self, result: Result<T>) -> Result<T> {
        let Some(collectives) = &self.loaded.collectives else { return result };
        let failures = collectives.synchronize_ranks(true, result.is_err().into());
        let value = result?;
        match failures?.iter().position(|&has_failed| has_failed != 0) {
            Some(rank) => Err(Error::Device(format!("rank {rank} failed to capture a CUDA graph"))),
            None => Ok(value),
        }
    }

    /// Returns `result`. After an error on the host, it marks the run as failed and calls
    /// `launch_remaining`, because the other ranks wait in the collectives that follow.
    pub(super) fn propagate_error_to_ranks(
        &self,
        result: Result<()>,
        launch_remaining: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        if result.is_err() && self.loaded.collectives.is_some() {
            // A failure here means that the GPU is lost, and `result` says more.
            _ = self
                .stream
                .upload(&u64::MAX.to_le_bytes(), self.status)
                .and_then(|()| launch_remaining());
        }
        result
    }
}
