//! Uploads from pageable host memory at the speed of the bus.
//!
//! The driver would copy such memory to its own pinned buffer on one thread, and block meanwhile.

use std::sync::{Mutex, PoisonError};

use tensor_core::TensorView;
use tensor_ops::kernel::parallel_for;

use super::{Address, Event, Gpu, PinnedMemory, Stream};
use crate::Result;

/// The host fills one chunk while the GPU reads the others.
const CHUNK_COUNT: usize = 4;
const CHUNK_BYTES: usize = 4 << 20;
/// A thread copies this many bytes in about 20 microseconds, which outweighs its dispatch.
const BYTES_PER_TASK: usize = 256 << 10;

/// Pinned chunks, each with an event that follows its latest transfer. They are allocated on first
/// use.
#[derive(Debug, Default)]
pub(super) struct UploadRing {
    chunks: [Option<(PinnedMemory, Event)>; CHUNK_COUNT],
    next_index: usize,
}

impl Gpu {
    /// Enqueues an upload of `tensor` in row-major order. It may be modified once this returns.
    pub(crate) fn upload_async(
        &'static self,
        tensor: &TensorView<'_>,
        destination: Address,
        stream: &Stream,
    ) -> Result<()> {
        if !tensor.is_contiguous() {
            return self.upload_async(&tensor.to_tensor()?.view(), destination, stream);
        }
        for (index, bytes) in tensor.as_bytes()?.chunks(CHUNK_BYTES).enumerate() {
            let ring = &mut *self.upload_ring.lock().unwrap_or_else(PoisonError::into_inner);
            let (pinned, transferred) = match &mut ring.chunks[ring.next_index] {
                Some(chunk) => chunk,
                empty => empty.insert((PinnedMemory::new(self, CHUNK_BYTES)?, Event::new(self)?)),
            };
            ring.next_index = (ring.next_index + 1) % CHUNK_COUNT;
            transferred.synchronize()?;
            // SAFETY: the latest transfer from this chunk has completed.
            copy_in_parallel(bytes, unsafe { &mut pinned.as_bytes_mut()[..bytes.len()] });
            let destination = destination + (index * CHUNK_BYTES) as Address;
            stream.copy_async(pinned.address(), destination, bytes.len())?;
            transferred.record(stream)?;
        }
        Ok(())
    }
}

/// Copies between slices of equal length. One thread is several times slower than the bus.
pub(crate) fn copy_in_parallel(source: &[u8], destination: &mut [u8]) {
    if source.len() <= BYTES_PER_TASK {
        return destination.copy_from_slice(source);
    }
    let tasks = source.chunks(BYTES_PER_TASK).zip(destination.chunks_mut(BYTES_PER_TASK));
    let (task_count, tasks) = (tasks.len(), Mutex::new(tasks));
    parallel_for(task_count, |_| {
        let task = tasks.lock().unwrap_or_else(PoisonError::into_inner).next();
        task.into_iter().for_each(|(source, destination)| destination.copy_from_slice(source));
    });
}
