//! A thread pool whose workers spin briefly between jobs, since a plan runs hundreds of short jobs.
//!
//! Each job reserves the idle workers, so jobs can run concurrently and tasks can start nested
//! jobs.

#![expect(unsafe_code, reason = "shares a stack-allocated job with worker threads")]

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::{MAX_THREADS, Task, with_thread_budget};

/// Spin iterations before a waiting thread starts to yield: about ten microseconds.
const SPINS_BEFORE_YIELD: u32 = 512;
/// How long a worker spins for the next job before it parks.
const SPIN_TIMEOUT: Duration = Duration::from_micros(500);

/// Lives on the stack of the thread that called [`run_job`], until every task has finished.
#[repr(align(128))]
struct Job<'a> {
    task: &'a dyn Task,
    pending_tasks: AtomicUsize,
    /// Indices of the reserved workers. The calling thread is the last participant.
    workers: &'a [u8],
    /// How many threads each task may use.
    thread_budget: usize,
    /// Kept until the job ends, because dropping a payload can itself panic.
    panics: Mutex<Vec<Box<dyn Any + Send>>>,
    caller_tasks: TaskRange,
}

/// One thread's unclaimed tasks: the start in the low 32 bits, the exclusive end in the high 32.
#[repr(align(128))]
struct TaskRange(AtomicU64);

/// A worker may dereference `job` only while it holds a claimed task, so a job never waits for a
/// worker that is parked or descheduled.
#[repr(align(128))]
struct Worker {
    tasks: AtomicU64,
    job: AtomicPtr<Job<'static>>,
    is_parked: AtomicBool,
    /// `None` if spawning the thread failed.
    thread: OnceLock<Option<Thread>>,
}

static WORKERS: [Worker; MAX_THREADS - 1] = [const {
    Worker {
        tasks: AtomicU64::new(0),
        job: AtomicPtr::new(std::ptr::null_mut()),
        is_parked: AtomicBool::new(false),
        thread: OnceLock::new(),
    }
}; MAX_THREADS - 1];

/// Stored outside [`Worker`] to avoid false sharing with the cache lines that workers poll.
static WORKER_IS_RESERVED: [AtomicBool; MAX_THREADS - 1] =
    [const { AtomicBool::new(false) }; MAX_THREADS - 1];

fn has_unclaimed_tasks(tasks: &AtomicU64) -> bool {
    let range = tasks.load(SeqCst);
    (range as u32) < (range >> 32) as u32
}

/// Claims one task: the owner pops from the front, and other threads steal from the back.
fn claim_task(tasks: &AtomicU64, is_owner: bool) -> Option<usize> {
    let shrink = |range: u64| {
        let shrunk = if is_owner { range + 1 } else { range.wrapping_sub(1 << 32) };
        ((range as u32) < (range >> 32) as u32).then_some(shrunk)
    };
    let range = tasks.try_update(AcqRel, Acquire, shrink).ok()?;
    Some(if is_owner { range as u32 as usize } else { (range >> 32) as usize - 1 })
}

fn get_or_spawn_worker(worker: usize) -> Option<&'static Thread> {
    let spawn = || {
        thread::Builder::new()
            .name(format!("tensor-{}", worker + 1))
            .spawn(move || run_worker_loop(worker))
    };
    WORKERS[worker].thread.get_or_init(|| Some(spawn().ok()?.thread().clone())).as_ref()
}

/// Runs `task_count` tasks on the caller and up to `thread_count - 1` of the first `worker_count`
/// workers. Including nested jobs, they use at most `thread_budget` threads.
pub(super) fn run_job(
    [thread_count, worker_count, thread_budget]: [usize; 3],
    task_count: u32,
    task: &dyn Task,
) {
    let mut reserved = [0; MAX_THREADS - 1];
    let try_reserve = |&worker: &usize| {
        get_or_spawn_worker(worker).is_some() && !WORKER_IS_RESERVED[worker].swap(true, Acquire)
    };
    let slots = reserved[..thread_count - 1].iter_mut();
    let count = slots
        .zip((0..worker_count).filter(try_reserve))
        .map(|(slot, worker)| *slot = worker as u8)
        .count();

    let boundary = |participant: usize| {
        (u64::from(task_count) * participant as u64).div_ceil(count as u64 + 1)
    };
    let range = |participant: usize| boundary(participant) | boundary(participant + 1) << 32;
    let job = Job {
        task,
        pending_tasks: AtomicUsize::new(task_count as usize),
        workers: &reserved[..count],
        thread_budget: thread_budget / (count + 1),
        panics: Mutex::default(),
        caller_tasks: TaskRange(range(0).into()),
    };
    for (nth, worker) in job.workers.iter().map(|&worker| usize::from(worker)).enumerate() {
        WORKERS[worker].job.store((&raw const job).cast_mut().cast(), Relaxed);
        WORKERS[worker].tasks.store(range(nth + 1), SeqCst);
        if WORKERS[worker].is_parked.load(SeqCst) {
            get_or_spawn_worker(worker).into_iter().for_each(Thread::unpark);
        }
    }
    let finished = job.run_tasks(count, None);
    wait_until(|| job.pending_tasks.load(Acquire) == finished, Duration::MAX);
    job.workers
        .iter()
        .for_each(|&worker| WORKER_IS_RESERVED[usize::from(worker)].store(false, Release));
    if let Some(panic) = job.panics.into_inner().unwrap_or_else(PoisonError::into_inner).pop() {
        resume_unwind(panic);
    }
}

fn run_worker_loop(worker_index: usize) {
    super::scratch::preallocate_scratch_blocks();
    let worker = &WORKERS[worker_index];
    loop {
        if !wait_until(|| has_unclaimed_tasks(&worker.tasks), SPIN_TIMEOUT) {
            worker.is_parked.store(true, SeqCst);
            if !has_unclaimed_tasks(&worker.tasks) {
                thread::park();
            }
            worker.is_parked.store(false, SeqCst);
        } else if let Some(first) = claim_task(&worker.tasks, true) {
            // SAFETY: the job outlives its pending tasks, and this thread has claimed one.
            let job = unsafe { &*worker.job.load(Relaxed) };
            let participant =
                job.workers.iter().position(|&other| usize::from(other) == worker_index);
            let finished = job.run_tasks(
                participant.expect("a worker with tasks must be in `job.workers`"),
                Some(first),
            );
            job.pending_tasks.fetch_sub(finished, Release);
        }
    }
}

impl Job<'_> {
    /// Runs participant `current`'s tasks, then steals unclaimed ones. Returns how many it ran.
    fn run_tasks(&self, current: usize, claimed: Option<usize>) -> usize {
        let task_range_of = |participant: usize| {
            self.workers
                .get(participant)
                .map_or(&self.caller_tasks.0, |&worker| &WORKERS[usize::from(worker)].tasks)
        };
        let participants = (current..=self.workers.len()).chain(0..current);
        let remaining = participants.flat_map(|participant| {
            std::iter::from_fn(move || {
                claim_task(task_range_of(participant), participant == current)
            })
        });
        let run = |task| {
            if let Err(panic) = catch_unwind(AssertUnwindSafe(|| self.task.run(task))) {
                self.panics.lock().unwrap_or_else(PoisonError::into_inner).push(panic);
            }
        };
        with_thread_budget(self.thread_budget, || {
            claimed.into_iter().chain(remaining).map(run).fold(0, |count, ()| count + 1)
        })
    }
}

/// Spins until `is_ready`, or returns `false` after `timeout`. Yields between spins, so that other
/// processes on the same CPUs do not starve.
fn wait_until(is_ready: impl Fn() -> bool, timeout: Duration) -> bool {
    let spin = || {
        (0..SPINS_BEFORE_YIELD).any(|_| {
            std::hint::spin_loop();
            is_ready()
        })
    };
    if is_ready() || spin() {
        return true;
    }
    let start = Instant::now();
    while start.elapsed() < timeout {
        thread::yield_now();
        if is_ready() || spin() {
            return true;
        }
    }
    false
}
