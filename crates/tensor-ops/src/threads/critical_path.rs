//! Critical-path simulation: estimates multi-threaded run time on a single thread.

use std::cell::Cell;
use std::time::{Duration, Instant};

use super::{ScopeGuard, Task, with_thread_budget};

/// Approximate cost of dispatching tasks to other threads and joining them.
const DISPATCH_OVERHEAD: Duration = Duration::from_micros(1);

thread_local! {
    /// During a simulation: the serial time spent in jobs, and their estimated parallel time.
    static TIME_ADJUSTMENT: Cell<Option<[Duration; 2]>> = const { Cell::new(None) };
}

/// Runs `work` on this thread, partitioned as for `thread_count` threads. Returns its result and
/// critical-path time: each job counts as its slowest thread plus `DISPATCH_OVERHEAD`.
pub fn simulate_critical_path<R>(thread_count: usize, work: impl FnOnce() -> R) -> (R, Duration) {
    let (previous, start) = (TIME_ADJUSTMENT.replace(Some([Duration::ZERO; 2])), Instant::now());
    let _restore = ScopeGuard(|| TIME_ADJUSTMENT.set(previous));
    let result = with_thread_budget(thread_count, work);
    let [saved, spent] = TIME_ADJUSTMENT.get().unwrap_or_default();
    (result, (start.elapsed() + spent).saturating_sub(saved))
}

/// Runs and times a job serially if a simulation is active. Returns whether it did.
pub(super) fn try_simulate_job(
    thread_count: usize,
    thread_budget: usize,
    task_count: usize,
    task: &dyn Task,
) -> bool {
    let Some([saved, spent]) = TIME_ADJUSTMENT.get() else { return false };
    let (start, mut busy) = (Instant::now(), vec![Duration::ZERO; thread_count]);
    for index in 0..task_count {
        let ((), time) = simulate_critical_path(thread_budget / thread_count, || task.run(index));
        // Models work stealing: the next task goes to the thread that is idle first.
        busy.iter_mut().min().into_iter().for_each(|earliest| *earliest += time);
    }
    let longest = busy.into_iter().max().unwrap_or_default();
    TIME_ADJUSTMENT.set(Some([saved + start.elapsed(), spent + longest + DISPATCH_OVERHEAD]));
    true
}
