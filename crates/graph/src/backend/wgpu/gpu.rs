//! An open adapter, and its errors.

use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::task::{Context, Poll, Wake, Waker};
use std::{fmt, thread};

use wgpu::ErrorFilter;

use super::adapter::Capabilities;
use super::pipelines::PipelineCache;
use super::recording::TuningCache;
use crate::params::BoxedFuture;
use crate::{Error, Result};

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs `future` on this thread. It must not wait for a browser's event loop.
pub(super) fn block_on<T>(future: impl Future<Output = T>) -> T {
    struct Unparker(thread::Thread);

    impl Wake for Unparker {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }

    let (mut future, waker) = (pin!(future), Waker::from(Arc::new(Unparker(thread::current()))));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(value) => return value,
            Poll::Pending => thread::park(),
        }
    }
}

/// The outcome of some calls, which a browser reports only later.
struct PendingCheck {
    error: BoxedFuture<'static, Option<wgpu::Error>>,
    /// Set if the calls have failed.
    has_failed: Arc<AtomicBool>,
}

pub(super) struct Gpu {
    pub(super) index: usize,
    pub(super) name: String,
    pub(super) capabilities: Capabilities,
    pub(super) device: wgpu::Device,
    pub(super) queue: wgpu::Queue,
    pub(super) pipelines: PipelineCache,
    pub(super) tuning: TuningCache,
    /// Why the device can no longer be used.
    loss: Arc<OnceLock<String>>,
    pending_checks: Mutex<Vec<PendingCheck>>,
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "wgpu:{} ({})", self.index, self.name)
    }
}

impl Gpu {
    pub(super) fn new(
        index: usize,
        name: String,
        capabilities: Capabilities,
        device: wgpu::Device,
        queue: wgpu::Queue,
    ) -> Arc<Self> {
        let loss = Arc::new(OnceLock::new());
        let [on_loss, on_error] = [loss.clone(), loss.clone()];
        device.set_device_lost_callback(move |reason, message| {
            _ = on_loss.set(format!("{reason:?} {message}"))
        });
        // By default wgpu panics. After an error that no caller has seen, no result can be trusted.
        device.on_uncaptured_error(Arc::new(move |error: wgpu::Error| {
            _ = on_error.set(error.to_string())
        }));
        let (pipelines, tuning, pending_checks) = Default::default();
        Arc::new(Self {
            index,
            name,
            capabilities,
            device,
            queue,
            pipelines,
            tuning,
            loss,
            pending_checks,
        })
    }

    pub(super) fn check_not_lost(&self) -> Result<()> {
        self.loss.get().map_or(Ok(()), |reason| Err(self.create_loss_error(reason)))
    }

    /// Marks the device as lost, and returns the error that says so.
    pub(super) fn report_loss(&self, reason: impl fmt::Display) -> Error {
        self.create_loss_error(self.loss.get_or_init(|| reason.to_string()))
    }

    fn create_loss_error(&self, reason: &str) -> Error {
        Error::Device(format!(
            "{self:?} was lost ({}): the next run opens it again; reload the parameters that were \
             trained on it from a checkpoint, and use a smaller batch if a step took seconds",
            reason.trim()
        ))
    }

    pub(super) fn create_out_of_memory_error(&self, detail: impl fmt::Display) -> Error {
        Error::Device(format!(
            "{self:?} is out of memory ({detail}): use a smaller batch, an `arena_budget` or quantized weights"
        ))
    }

    fn convert_error(&self, error: wgpu::Error) -> Error {
        // On a lost device, calls fail validation. wgpu may report the loss only when it is polled.
        _ = self.device.poll(wgpu::PollType::Poll);
        match (self.check_not_lost(), error) {
            (Err(loss), _) => loss,
            (_, wgpu::Error::OutOfMemory { source }) => self.create_out_of_memory_error(source),
            (_, error) => Error::Device(format!("{self:?} rejected a command: {error}")),
        }
    }

    /// Runs `calls`, and returns their first error. In a browser, that error comes from
    /// [`check_pending_errors`](Self::check_pending_errors) instead, which then sets `has_failed`.
    pub(super) fn capture_errors_into<T>(
        &self,
        has_failed: &Arc<AtomicBool>,
        calls: impl FnOnce() -> T,
    ) -> Result<T> {
        let filters = [ErrorFilter::Validation, ErrorFilter::Internal, ErrorFilter::OutOfMemory];
        let [validation, internal, memory] =
            filters.map(|filter| self.device.push_error_scope(filter));
        let value = calls();
        // A failed allocation also causes validation errors, so it comes first.
        let (memory, internal, validation) = (memory.pop(), internal.pop(), validation.pop());
        let mut error =
            Box::pin(async move { memory.await.or(internal.await).or(validation.await) });
        match error.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(Some(error)) => return Err(self.convert_error(error)),
            Poll::Ready(None) => {}
            Poll::Pending => lock(&self.pending_checks)
                .push(PendingCheck { error, has_failed: has_failed.clone() }),
        }
        self.check_not_lost().map(|()| value)
    }

    pub(super) fn capture_errors<T>(&self, calls: impl FnOnce() -> T) -> Result<T> {
        self.capture_errors_into(&Arc::default(), calls)
    }

    pub(super) fn submit_commands(
        &self,
        encoder: wgpu::CommandEncoder,
    ) -> Result<Option<wgpu::SubmissionIndex>> {
        self.capture_errors(|| self.queue.submit([encoder.finish()]))
    }

    pub(super) fn create_encoder(&self) -> wgpu::CommandEncoder {
        self.device.create_command_encoder(&Default::default())
    }

    /// Blocks until `submission` has completed, or all work if it is `None`. A browser does not wait.
    pub(super) fn wait_for_submission(
        &self,
        submission_index: Option<wgpu::SubmissionIndex>,
    ) -> Result<()> {
        let result = self.device.poll(wgpu::PollType::Wait { submission_index, timeout: None });
        result.map_err(|error| self.report_loss(error)).and_then(|_| self.check_not_lost())
    }

    /// Waits for the outcomes of all earlier calls, and returns the first error among them.
    pub(super) fn check_pending_errors(
        self: &Arc<Self>,
    ) -> impl Future<Output = Result<()>> + Send + use<> {
        let (gpu, checks) = (self.clone(), std::mem::take(&mut *lock(&self.pending_checks)));
        async move {
            let mut first_error = None;
            for PendingCheck { error, has_failed } in checks {
                let error = error.await;
                has_failed.fetch_or(error.is_some(), Ordering::Relaxed);
                first_error = first_error.or(error);
            }
            first_error.map_or(Ok(()), |error| Err(gpu.convert_error(error)))
        }
    }
}
