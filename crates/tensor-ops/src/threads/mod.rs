//! Kernel threading: the thread count, thread budgets and parallel loops.

mod critical_path;
mod pool;
mod scratch;

use std::cell::Cell;
use std::num::NonZeroUsize;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

pub use critical_path::simulate_critical_path;
pub use scratch::with_scratch_ptr;
pub(crate) use scratch::{split_off_scratch, with_scratch_slice};

use crate::environment::Environment;

/// Upper limit on the thread count.
pub const MAX_THREADS: usize = 256;

/// The argument of [`set_threads`]. Zero selects the default.
static THREAD_COUNT: AtomicUsize = AtomicUsize::new(0);

/// Zero until first use.
static DEFAULT_THREAD_COUNT: AtomicUsize = AtomicUsize::new(0);

/// Number of threads inside [`with_pool_client`].
static POOL_CLIENT_COUNT: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// How many threads the current task may use. Zero outside tasks.
    static THREAD_BUDGET: Cell<usize> = const { Cell::new(0) };
}

/// Sets the number of threads for large operations, including the caller's. `count` is capped at
/// 256, and 0 restores the default. Results are bit-identical at any thread count.
#[doc(alias = "set_num_threads")]
pub fn set_threads(count: usize) {
    THREAD_COUNT.store(count.min(MAX_THREADS), Relaxed);
}

/// Returns the number of threads for large operations. The default is the environment variable
/// `TENSOR_THREADS`, or else the number of CPUs available to the process.
#[doc(alias = "get_num_threads")]
pub fn threads() -> usize {
    match (THREAD_COUNT.load(Relaxed), DEFAULT_THREAD_COUNT.load(Relaxed)) {
        (0, 0) => {
            set_default_threads(std::thread::available_parallelism().map_or(1, NonZeroUsize::get));
            threads()
        }
        (0, count) | (count, _) => count,
    }
}

/// Sets the thread count that applies unless [`set_threads`] or `TENSOR_THREADS` specifies one.
pub fn set_default_threads(count: usize) {
    let count = Environment::get().thread_count.map_or(count, NonZeroUsize::get);
    DEFAULT_THREAD_COUNT.store(count.clamp(1, MAX_THREADS), Relaxed);
}

/// Returns how many threads, including the caller's, an operation started now may use.
pub fn current_thread_budget() -> usize {
    match THREAD_BUDGET.get() {
        0 => (threads() / POOL_CLIENT_COUNT.load(Relaxed).max(1)).max(1),
        thread_budget => thread_budget,
    }
}

/// Calls its closure on drop, including during unwinding.
pub(crate) struct ScopeGuard<F: FnMut()>(pub(crate) F);

impl<F: FnMut()> Drop for ScopeGuard<F> {
    fn drop(&mut self) {
        self.0();
    }
}

/// Runs `work`, whose operations use at most `thread_budget` threads.
pub fn with_thread_budget<R>(thread_budget: usize, work: impl FnOnce() -> R) -> R {
    let previous = THREAD_BUDGET.replace(thread_budget);
    let _restore = ScopeGuard(|| THREAD_BUDGET.set(previous));
    work()
}

/// Runs `work` as a registered client of the pool. Concurrent clients get equal thread budgets.
pub fn with_pool_client<R>(work: impl FnOnce() -> R) -> R {
    POOL_CLIENT_COUNT.fetch_add(1, Relaxed);
    let _leave = ScopeGuard(|| _ = POOL_CLIENT_COUNT.fetch_sub(1, Relaxed));
    work()
}

/// Calls `task` with each index in `0..task_count`, and returns when all have finished.
///
/// Each thread starts on its own contiguous range of tasks, which preserves cache locality between
/// kernels, and then steals from the others. Surplus threads are divided among the tasks' budgets.
/// Dispatch costs about a microsecond.
#[inline]
pub fn parallel_for(task_count: usize, task: impl Fn(usize) + Sync) {
    dispatch_tasks(task_count, task_count, &task);
}

/// Runs [`parallel_for`] on at most `thread_count` threads.
#[inline]
pub(crate) fn parallel_for_with_threads(
    thread_count: usize,
    task_count: usize,
    task: impl Fn(usize) + Sync,
) {
    dispatch_tasks(thread_count, task_count, &task);
}

/// Calls `task` with each of `items`, in parallel.
pub(crate) fn parallel_for_each<T>(
    items: impl ExactSizeIterator<Item = T> + Send,
    task: impl Fn(T) + Sync,
) {
    let (count, items) = (items.len(), Mutex::new(items));
    parallel_for(count, |_| {
        items.lock().ok().and_then(|mut items| items.next()).into_iter().for_each(&task)
    });
}

/// Calls `task` with the index and contents of each `len`-element chunk of `items`, in parallel.
pub(crate) fn parallel_for_each_chunk<T: Send>(
    items: &mut [T],
    len: usize,
    task: impl Fn(usize, &mut [T]) + Sync,
) {
    parallel_for_each(items.chunks_mut(len).enumerate(), |(index, chunk)| task(index, chunk));
}

/// Returns the thread count for `work`, such that each thread gets at least `min_work_per_thread`.
pub(crate) fn choose_thread_count(work: usize, min_work_per_thread: usize) -> usize {
    if work < 2 * min_work_per_thread {
        1
    } else {
        (work / min_work_per_thread).min(current_thread_budget())
    }
}

/// Unlike `dyn Fn`, whose vtable has three methods, this compiles each task's body once.
trait Task: Sync {
    fn run(&self, index: usize);
}

impl<F: Fn(usize) + Sync> Task for F {
    fn run(&self, index: usize) {
        self(index);
    }
}

#[inline(never)]
fn dispatch_tasks(thread_count: usize, task_count: usize, task: &dyn Task) {
    let thread_budget = if thread_count.min(task_count) > 1 { current_thread_budget() } else { 1 };
    match (thread_count.min(task_count).min(thread_budget), u32::try_from(task_count)) {
        (..=1, _) | (_, Err(_)) => (0..task_count).for_each(|index| task.run(index)),
        (thread_count, _)
            if critical_path::try_simulate_job(thread_count, thread_budget, task_count, task) => {}
        (thread_count, Ok(task_count)) => {
            pool::run_job([thread_count, threads() - 1, thread_budget], task_count, task)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_task_runs_once_with_concurrent_nested_callers() {
        let counts: Vec<_> = (0..35).map(|_| AtomicUsize::new(0)).collect();
        let nested = || {
            parallel_for(7, |i| parallel_for(5, |j| _ = counts[i * 5 + j].fetch_add(1, Relaxed)))
        };
        std::thread::scope(|scope| {
            (0..3).for_each(|_| _ = scope.spawn(|| (0..500).for_each(|_| nested())))
        });
        assert!(counts.iter().all(|count| count.load(Relaxed) == 1500));
    }

    #[test]
    fn nested_tasks_split_the_thread_budget() {
        let (budgets, _) = simulate_critical_path(12, || {
            let budgets = std::sync::Mutex::new(Vec::new());
            parallel_for(3, |_| {
                parallel_for(2, |_| budgets.lock().unwrap().push(current_thread_budget()))
            });
            (current_thread_budget(), budgets.into_inner().unwrap())
        });
        assert_eq!(budgets, (12, vec![2; 6]));
    }

    #[test]
    fn nested_jobs_reserve_separate_workers() {
        /// Each task waits for the other task of its job, so this returns only if both run at once.
        fn run_nested_barrier(depth: usize, workers: usize) {
            let (arrived, start) = (AtomicUsize::new(0), std::time::Instant::now());
            let task = |_| {
                arrived.fetch_add(1, Relaxed);
                while arrived.load(Relaxed) < 2 {
                    assert!(start.elapsed().as_secs() < 60, "a task was not scheduled within 60 s");
                    std::thread::yield_now();
                }
                (0..depth).for_each(|depth| run_nested_barrier(depth, workers));
            };
            pool::run_job([2, workers, 2], 2, &task);
        }
        // Other tests reserve workers concurrently.
        run_nested_barrier(2, MAX_THREADS - 1);
    }

    #[test]
    fn nested_scratch_buffers_are_aligned_and_disjoint() {
        fn borrow_nested_scratch(depth: u32) {
            with_scratch_slice(1 + (depth as usize) * 300_000, |scratch: &mut [u32]| {
                assert_eq!(scratch.as_ptr().addr() % 64, 0);
                scratch.fill(depth);
                if depth > 0 {
                    borrow_nested_scratch(depth - 1);
                }
                assert!(scratch.iter().all(|&element| element == depth));
            });
        }
        (0..6).for_each(borrow_nested_scratch);
    }

    #[test]
    fn task_panic_propagates_and_pool_stays_usable() {
        for failing in 0..4 {
            assert!(
                std::panic::catch_unwind(|| parallel_for(4, |task| assert_ne!(task, failing)))
                    .is_err()
            );
        }
    }

    #[test]
    fn job_finishes_before_panic_payloads_are_dropped() {
        static STARTED_TASKS: AtomicUsize = AtomicUsize::new(0);
        static EARLY_DROPS: AtomicUsize = AtomicUsize::new(0);
        let task = |_: usize| {
            STARTED_TASKS.fetch_add(1, Relaxed);
            let count_early_drop =
                || _ = EARLY_DROPS.fetch_add(usize::from(STARTED_TASKS.load(Relaxed) < 8), Relaxed);
            std::panic::resume_unwind(Box::new(ScopeGuard(count_early_drop)));
        };
        assert!(std::panic::catch_unwind(|| pool::run_job([2, 1, 2], 8, &task)).is_err());
        assert_eq!((STARTED_TASKS.load(Relaxed), EARLY_DROPS.load(Relaxed)), (8, 0));
    }
}
