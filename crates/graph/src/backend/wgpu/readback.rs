//! Copies device memory to the host, and waits for it with or without blocking.

use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker, ready};
use std::{fmt, thread};

use wgpu::BufferUsages;

use super::gpu::{Gpu, lock};
use super::memory::Address;
use crate::params::BoxedFuture;
use crate::{Error, Result};

/// The result of mapping the buffers, and the task that waits for it.
#[derive(Default)]
struct Mapping {
    remaining_count: usize,
    error: Option<wgpu::BufferAsyncError>,
    waker: Option<Waker>,
}

/// A download of some ranges.
pub(super) struct Readback {
    gpu: Arc<Gpu>,
    /// The ranges are concatenated, and split into buffers of at most a page.
    staging: Address,
    /// The position of each range in `staging`.
    offsets: Vec<usize>,
    submission: Option<wgpu::SubmissionIndex>,
    mapping: Arc<Mutex<Mapping>>,
    /// The unreported errors of the calls before it.
    errors: Option<Mutex<BoxedFuture<'static, Result<()>>>>,
    has_polling_thread: bool,
}

impl fmt::Debug for Readback {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Readback").field("offsets", &self.offsets).finish_non_exhaustive()
    }
}

/// Returns the bytes of the whole words that cover a range.
fn count_covering_bytes((address, bytes): &(Address, usize)) -> usize {
    if *bytes == 0 { 0 } else { (address.offset % 4 + bytes).next_multiple_of(4) }
}

impl Readback {
    /// Allocates a readback for `ranges`, each an address and a size, unless `spare` is large enough.
    pub(super) fn reserve(
        gpu: &Arc<Gpu>,
        ranges: &[(Address, usize)],
        spare: Option<Self>,
    ) -> Result<Self> {
        let bytes = ranges.iter().map(count_covering_bytes).sum::<usize>().max(4);
        let page_bytes = gpu.capabilities.page_bytes;
        if let Some(spare) = spare.filter(|spare| spare.count_bytes() >= bytes) {
            return Ok(spare);
        }
        let allocate_page = |start: usize| {
            let (size, usage) = (
                page_bytes.min(bytes - start) as u64,
                BufferUsages::MAP_READ | BufferUsages::COPY_DST,
            );
            gpu.device.create_buffer(&wgpu::BufferDescriptor {
                label: None,
                size,
                usage,
                mapped_at_creation: false,
            })
        };
        let pages =
            gpu.capture_errors(|| (0..bytes).step_by(page_bytes).map(allocate_page).collect())?;
        Ok(Self {
            gpu: gpu.clone(),
            staging: Address { pages, offset: 0 },
            offsets: Vec::new(),
            submission: None,
            mapping: Arc::default(),
            errors: None,
            has_polling_thread: false,
        })
    }

    fn count_bytes(&self) -> usize {
        self.staging.pages.iter().map(|page| page.size() as usize).sum()
    }

    /// Submits `encoder`, followed by copies of the `ranges` that it was reserved for.
    pub(super) fn submit(
        mut self,
        mut encoder: wgpu::CommandEncoder,
        ranges: &[(Address, usize)],
    ) -> Result<Self> {
        let mut end = 0;
        self.offsets.clear();
        for range @ (address, _) in ranges {
            let (skipped, bytes) = (address.offset % 4, count_covering_bytes(range));
            address.add_offset(skipped.wrapping_neg()).encode_copy(
                &mut encoder,
                &self.staging.add_offset(end),
                bytes,
            );
            self.offsets.push(end + skipped);
            end += bytes;
        }
        self.submission = self.gpu.submit_commands(encoder)?;
        *lock(&self.mapping) =
            Mapping { remaining_count: self.staging.pages.len(), ..Mapping::default() };
        for page in self.staging.pages.iter() {
            let mapping = self.mapping.clone();
            let record_result = move |result: std::result::Result<(), _>| {
                let mut mapping = lock(&mapping);
                mapping.remaining_count -= 1;
                mapping.error = mapping.error.take().or(result.err());
                let waker = mapping.waker.take();
                drop(mapping);
                waker.into_iter().for_each(Waker::wake);
            };
            self.gpu.capture_errors(|| page.map_async(wgpu::MapMode::Read, .., record_result))?;
        }
        self.errors = Some(Mutex::new(Box::pin(self.gpu.check_pending_errors())));
        self.has_polling_thread = false;
        Ok(self)
    }

    /// Returns whether the buffers are mapped, and arranges for `context` to be woken if not.
    fn poll_mapping(&mut self, context: &mut Context<'_>) -> Poll<Result<()>> {
        if let Some(errors) = &self.errors {
            let result = ready!(lock(errors).as_mut().poll(context));
            self.errors = None;
            result?;
        }
        let mut mapping = lock(&self.mapping);
        if mapping.remaining_count > 0 {
            mapping.waker = Some(context.waker().clone());
            drop(mapping);
            return self
                .gpu
                .check_not_lost()
                .map_or_else(|error| Poll::Ready(Err(error)), |()| Poll::Pending);
        }
        Poll::Ready(mapping.error.as_ref().map_or(Ok(()), |error| Err(self.gpu.report_loss(error))))
    }

    pub(super) fn poll_completion(&mut self, context: &mut Context<'_>) -> Poll<Result<()>> {
        let state = self.poll_mapping(context);
        // Outside a browser, wgpu runs callbacks only while some thread waits for the device.
        if state.is_pending() && cfg!(not(target_family = "wasm")) && !self.has_polling_thread {
            let (gpu, submission, mapping) =
                (self.gpu.clone(), self.submission.clone(), self.mapping.clone());
            let thread = thread::Builder::new().spawn(move || {
                // The woken task finds that the device is lost.
                if gpu.wait_for_submission(submission).is_err() {
                    let waker = lock(&mapping).waker.take();
                    waker.into_iter().for_each(Waker::wake);
                }
            });
            if thread.is_err() {
                return Poll::Ready(self.wait());
            }
            self.has_polling_thread = true;
        }
        state
    }

    /// Blocks until the download has completed, which fails in a browser unless it already has.
    pub(super) fn wait(&mut self) -> Result<()> {
        loop {
            if let Poll::Ready(result) = self.poll_mapping(&mut Context::from_waker(Waker::noop()))
            {
                return result;
            } else if cfg!(target_family = "wasm") {
                return Err(create_blocking_error());
            }
            // If another thread has taken the callbacks, this returns at once until they have run.
            self.gpu.wait_for_submission(self.submission.clone())?;
        }
    }

    /// Fills `bytes` from `offset` on in range `index` of the completed download.
    pub(super) fn read_bytes(&self, index: usize, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let start = self.staging.add_offset(self.offsets[index] + offset);
        for (page, offset, range) in start.split_range(bytes.len()) {
            // A mapped range must start at a multiple of 8, and have a multiple of 4 bytes.
            let mapped: Range<u64> =
                offset / 8 * 8..(offset + range.len() as u64).next_multiple_of(4);
            let view =
                page.get_mapped_range(mapped).map_err(|error| self.gpu.report_loss(error))?;
            bytes[range.clone()].copy_from_slice(&view[offset as usize % 8..][..range.len()]);
        }
        Ok(())
    }

    /// Unmaps the completed download, so that its buffers can be used again.
    pub(super) fn into_spare(self) -> Self {
        self.staging.pages.iter().for_each(wgpu::Buffer::unmap);
        self
    }
}

pub(super) fn create_blocking_error() -> Error {
    Error::Device(
        "a browser cannot block on WebGPU: use `run_async`, `step_async` and `download_async`, on a \
         program without data-dependent dimensions"
            .into(),
    )
}
