//! An ordered parallel map, which computes results ahead of their use.

use std::collections::VecDeque;
use std::panic::resume_unwind;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use tensor_ops::kernel::with_thread_budget;

/// An input, and the channel for its result.
type Job<T, R> = (T, Sender<R>);
type SharedJobQueue<T, R> = Arc<Mutex<Receiver<Job<T, R>>>>;

/// Maps `inputs` on worker threads, and yields the results in order.
pub(super) struct Prefetcher<I: Iterator, R> {
    inputs: I,
    compute: Arc<dyn Fn(I::Item) -> R + Send + Sync>,
    /// `None` once the workers are told to stop.
    job_sender: Option<Sender<Job<I::Item, R>>>,
    /// Emptying it cancels the jobs that have not started.
    job_receiver: SharedJobQueue<I::Item, R>,
    pending: VecDeque<Receiver<R>>,
    max_pending: usize,
    workers: Vec<JoinHandle<()>>,
}

impl<I: Iterator<Item: Send + 'static>, R: Send + 'static> Prefetcher<I, R> {
    /// Starts up to `worker_count` threads. With none, as in WebAssembly, `next` does the work.
    pub(super) fn new(
        inputs: I,
        worker_count: usize,
        jobs_per_worker: usize,
        compute: Arc<dyn Fn(I::Item) -> R + Send + Sync>,
    ) -> Self {
        let (job_sender, job_receiver) = channel::<Job<I::Item, R>>();
        let job_receiver = Arc::new(Mutex::new(job_receiver));
        let spawn_worker = |_| {
            let (jobs, compute) = (job_receiver.clone(), compute.clone());
            let receive_job = move || jobs.lock().ok()?.recv().ok();
            let run_jobs = move || {
                for (input, result_sender) in std::iter::from_fn(receive_job) {
                    // The pool's threads are left to the training step.
                    _ = result_sender.send(with_thread_budget(1, || compute(input)));
                }
            };
            thread::Builder::new().name("data loader".into()).spawn(run_jobs).ok()
        };
        let workers: Vec<_> = (0..worker_count).map_while(spawn_worker).collect();
        let max_pending = workers.len().saturating_mul(jobs_per_worker.max(1));
        let (job_sender, pending) = (Some(job_sender), VecDeque::new());
        Self { inputs, compute, job_sender, job_receiver, pending, max_pending, workers }
    }
}

impl<I: Iterator, R> Prefetcher<I, R> {
    fn submit_jobs(&mut self) {
        let Some(job_sender) = &self.job_sender else { return };
        for input in self.inputs.by_ref().take(self.max_pending - self.pending.len()) {
            let (result_sender, result_receiver) = channel();
            _ = job_sender.send((input, result_sender));
            self.pending.push_back(result_receiver);
        }
    }

    /// Cancels the queued jobs, waits for the running ones, and returns a worker's panic.
    fn stop_workers(&mut self) -> thread::Result<()> {
        self.job_sender = None;
        self.job_receiver.lock().iter().for_each(|jobs| jobs.try_iter().for_each(drop));
        let results: Vec<_> = self.workers.drain(..).map(JoinHandle::join).collect();
        results.into_iter().collect()
    }
}

impl<I: Iterator, R> Iterator for Prefetcher<I, R> {
    type Item = R;

    fn next(&mut self) -> Option<R> {
        if self.max_pending == 0 {
            return self.inputs.next().map(&*self.compute);
        }
        self.submit_jobs();
        let Ok(result) = self.pending.pop_front()?.recv() else {
            // Only a panic drops a job without a result.
            self.stop_workers().unwrap_or_else(|payload| resume_unwind(payload));
            return None;
        };
        self.submit_jobs();
        Some(result)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let ((min, max), pending) = (self.inputs.size_hint(), self.pending.len());
        (min.saturating_add(pending), max.and_then(|max| max.checked_add(pending)))
    }
}

impl<I: Iterator, R> Drop for Prefetcher<I, R> {
    fn drop(&mut self) {
        _ = self.stop_workers();
    }
}
