//! MPI calls, and the rendezvous that prevents deadlocks between ranks.
//!
//! Before each collective, all ranks exchange a tag that identifies the operation. If the tags
//! differ, each rank gets an error instead of a hang or a wrong sum. A rank that shuts down, for
//! any reason, keeps joining rendezvous until all ranks have shut down.

use std::hash::{BuildHasher, Hash};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use mpi::Threading;
use mpi::collective::SystemOperation;
use mpi::environment::Universe;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Equivalence, Root};
use rustc_hash::FxBuildHasher;

use crate::Result;
use crate::error::{bail, ensure};
use crate::ir::ProcessGroup;

/// MPI counts elements in a C `int`.
const MAX_MESSAGE_ELEMENTS: usize = 1 << 27;
/// The tag of a rank that is shutting down. All other tags are odd.
const SHUTDOWN_TAG: u64 = 0;

/// MPI can be initialized once per process. The lock serializes calls from different threads.
static UNIVERSE: Mutex<Option<Universe>> = Mutex::new(None);

fn lock_universe() -> MutexGuard<'static, Option<Universe>> {
    UNIVERSE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// This process's view of the job, which its all-reduce ops share.
#[derive(Debug)]
pub(super) struct Job {
    pub(super) rank: usize,
    pub(super) size: usize,
    /// The index of this rank among those of its host.
    pub(super) local_rank: usize,
    max_ranks_per_host: usize,
    pub(super) has_broadcast: AtomicBool,
}

impl Job {
    pub(super) fn begin_all_reduce(&self, details: impl Hash, payload: u64) -> Result<Rendezvous> {
        ensure!(
            self.has_broadcast.load(Ordering::Relaxed),
            "parameters are not synchronized: call `World::broadcast` before the first step"
        );
        Rendezvous::synchronize_ranks("average over the ranks", details, payload)
    }
}

impl ProcessGroup for Job {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn max_ranks_per_host(&self) -> usize {
        self.max_ranks_per_host
    }

    fn all_gather(&self, signature: u64, payload: u64) -> Result<Vec<u64>> {
        Ok(self.begin_all_reduce(signature, payload)?.payloads)
    }

    fn broadcast_from_root(&self, bytes: &mut [u8]) -> Result<()> {
        Rendezvous::synchronize_ranks("connect the devices", bytes.len(), 0)?
            .broadcast_from_root(bytes);
        Ok(())
    }
}

pub(super) fn initialize_mpi() -> Result<Job> {
    let Some((started, threading)) = mpi::initialize_with_threading(Threading::Serialized) else {
        bail!("MPI is already initialized, and a process can initialize it only once");
    };
    ensure!(
        threading >= Threading::Serialized,
        "the MPI library must support threading level `Serialized`, got {threading:?}"
    );
    let world = lock_universe().insert(started).world();
    let (host, mut max_ranks_per_host) = (world.split_shared(world.rank()), 0_i32);
    world.all_reduce_into(&host.size(), &mut max_ranks_per_host, SystemOperation::max());
    Ok(Job {
        rank: world.rank() as usize,
        size: world.size() as usize,
        local_rank: host.rank() as usize,
        max_ranks_per_host: max_ranks_per_host as usize,
        has_broadcast: AtomicBool::new(false),
    })
}

/// Waits until all ranks shut down, and finalizes MPI.
pub(super) fn finalize_mpi() {
    let mut universe = lock_universe();
    if let Some(universe) = universe.take() {
        while all_gather_headers(&universe.world(), [SHUTDOWN_TAG, 0])
            .iter()
            .any(|[tag, _]| *tag != SHUTDOWN_TAG)
        {}
    }
}

/// Returns the concatenated `bytes` of all ranks on this host, which must have equal lengths.
pub(super) fn all_gather_on_host(bytes: &[u8]) -> Vec<u8> {
    let universe = lock_universe();
    let Some(world) = universe.as_ref().map(Universe::world) else { return bytes.into() };
    let host = world.split_shared(world.rank());
    let mut gathered = vec![0; bytes.len() * host.size() as usize];
    host.all_gather_into(bytes, &mut gathered[..]);
    gathered
}

fn all_gather_headers(world: &SimpleCommunicator, header: [u64; 2]) -> Vec<[u64; 2]> {
    let mut headers = vec![[0; 2]; world.size() as usize];
    world.all_gather_into(&header[..], headers.as_flattened_mut());
    headers
}

/// Proof that all ranks are about to run the same collective.
pub(super) struct Rendezvous {
    world: SimpleCommunicator,
    /// The payload from each rank.
    pub(super) payloads: Vec<u64>,
    _guard: MutexGuard<'static, Option<Universe>>,
}

impl Rendezvous {
    /// Exchanges `payload`, and checks that all ranks have the same `operation` and `details`.
    pub(super) fn synchronize_ranks(
        operation: &str,
        details: impl Hash,
        payload: u64,
    ) -> Result<Self> {
        let guard = lock_universe();
        let Some(world) = guard.as_ref().map(Universe::world) else {
            bail!("cannot {operation}: the `World` has been dropped");
        };
        // Setting the low bit distinguishes the tag from `SHUTDOWN_TAG`.
        let local_tag = FxBuildHasher.hash_one((operation, details)) | 1;
        let headers = all_gather_headers(&world, [local_tag, payload]);
        if let Some(rank) = headers.iter().position(|[tag, _]| *tag == SHUTDOWN_TAG) {
            bail!("cannot {operation}: rank {rank} has left the job; see its error output");
        }
        if let Some(rank) = headers.iter().position(|[tag, _]| *tag != local_tag) {
            bail!(
                "cannot {operation}: rank {rank} has different tensors or another collective; all \
                 ranks must make the same calls in the same order"
            );
        }
        Ok(Self {
            world,
            payloads: headers.iter().map(|[_, payload]| *payload).collect(),
            _guard: guard,
        })
    }

    pub(super) fn all_reduce_sum<T: Equivalence>(&self, local: &[T], sums: &mut [T]) {
        for (local, sums) in
            local.chunks(MAX_MESSAGE_ELEMENTS).zip(sums.chunks_mut(MAX_MESSAGE_ELEMENTS))
        {
            self.world.all_reduce_into(local, sums, SystemOperation::sum());
        }
    }

    /// Overwrites `values` on every rank with those of rank 0.
    pub(super) fn broadcast_from_root<T: Equivalence>(&self, values: &mut [T]) {
        let root = self.world.process_at_rank(0);
        values.chunks_mut(MAX_MESSAGE_ELEMENTS).for_each(|chunk| root.broadcast_into(chunk));
    }
}
