//! Divides a host's CPUs among the thread pools of its ranks.

use std::num::NonZeroUsize;

use super::communicator::all_gather_on_host;

/// The number of CPUs that an affinity mask describes, as in `cpu_set_t`.
const MAX_CPUS: usize = 1024;

/// Sets the default thread count to this rank's CPUs, divided by the number of ranks that share
/// them. All ranks must call it.
pub(super) fn divide_host_cpus(rank_count: usize) {
    let mask = configure_affinity(rank_count).unwrap_or([1; MAX_CPUS]);
    let overlaps = |other: &&[u8]| mask.iter().zip(*other).any(|(a, b)| a & b != 0);
    let sharing_rank_count = all_gather_on_host(&mask).chunks(MAX_CPUS).filter(overlaps).count();
    let cpu_count = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
    tensor_ops::kernel::set_default_threads(cpu_count / sharing_rank_count.max(1));
}

/// Removes Open MPI's default binding to a single core, and returns the resulting affinity mask,
/// with one byte per CPU. A binding that the user requested is kept.
#[cfg(target_os = "linux")]
fn configure_affinity(rank_count: usize) -> Option<[u8; MAX_CPUS]> {
    use rustix::thread::{CpuSet, Pid, sched_getaffinity, sched_setaffinity};

    /// Open MPI binds the ranks of a larger job to a whole socket or NUMA node.
    const MAX_CORE_BOUND_RANKS: usize = 2;
    /// The options of `mpirun` that select CPUs, as it exports them to each rank.
    const BINDING_OPTIONS: [&str; 5] = [
        "hwloc_base_binding_policy",
        "hwloc_base_cpu_list",
        "hwloc_base_cpu_set",
        "orte_rankfile",
        "rmaps_base_mapping_policy",
    ];

    let is_set = |option: &str| std::env::var_os(format!("OMPI_MCA_{option}")).is_some();
    let has_default_core_binding = rank_count <= MAX_CORE_BOUND_RANKS
        && is_set("orte_bound_at_launch")
        && !BINDING_OPTIONS.into_iter().any(is_set);
    if has_default_core_binding {
        // The launcher's mask reflects `taskset` and job schedulers. On failure the binding stays.
        let launcher = Pid::from_raw(std::os::unix::process::parent_id().cast_signed());
        _ = sched_getaffinity(launcher).and_then(|cpus| sched_setaffinity(None, &cpus));
    }
    let cpus = sched_getaffinity(None).ok()?;
    Some(std::array::from_fn(|cpu| u8::from(cpu < CpuSet::MAX_CPU && cpus.is_set(cpu))))
}

#[cfg(not(target_os = "linux"))]
fn configure_affinity(_rank_count: usize) -> Option<[u8; MAX_CPUS]> {
    None
}
