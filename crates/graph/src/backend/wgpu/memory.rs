//! Device memory. A binding has a limited size, so an allocation is a list of pages, each of which is
//! one buffer that shaders bind as a whole.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use tensor_core::Tensor;
use wgpu::BufferUsages;

use super::gpu::{Gpu, lock};
use super::readback::Readback;
use crate::Result;
use crate::backend::gpu::parameters::ParameterTransfers;
use crate::params::{BoxedFuture, DeviceMemory};

/// The size of the widest access of a shader.
pub(super) const VECTOR_BYTES: usize = 16;
/// Drivers commit memory lazily, so they would accept any size, and fail when it is used.
const MAX_PAGES: usize = 128;
/// wgpu stages each transfer as a whole, so a larger one is split.
const MAX_TRANSFER_BYTES: usize = 64 << 20;

/// A position in an allocation. It does not keep the allocation alive.
#[derive(Clone, Debug)]
pub(super) struct Address {
    pub(super) pages: Arc<[wgpu::Buffer]>,
    /// In bytes. That of a loop's binding may have wrapped around, until an operand's is added.
    pub(super) offset: usize,
}

impl PartialEq for Address {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.pages, &other.pages) && self.offset == other.offset
    }
}

impl Address {
    pub(super) fn add_offset(&self, bytes: usize) -> Self {
        Self { pages: self.pages.clone(), offset: self.offset.wrapping_add(bytes) }
    }

    /// Returns its page, its offset in that, and the bytes from there to the end of the page.
    fn locate_page(&self) -> (&wgpu::Buffer, u64, usize) {
        let page_bytes = self.pages[0].size() as usize;
        let offset = self.offset % page_bytes;
        (&self.pages[self.offset / page_bytes], offset as u64, page_bytes - offset)
    }

    /// Splits the `bytes` bytes from here on at page boundaries. Each part has its page, its offset
    /// in that, and its range among those bytes.
    pub(super) fn split_range(&self, bytes: usize) -> Vec<(wgpu::Buffer, u64, Range<usize>)> {
        let (mut parts, mut start) = (Vec::new(), 0);
        while start < bytes {
            let address = self.add_offset(start);
            let (page, offset, available) = address.locate_page();
            let end = bytes.min(start + available.min(MAX_TRANSFER_BYTES));
            parts.push((page.clone(), offset, start..end));
            start = end;
        }
        parts
    }

    /// Encodes a copy to another allocation. Both addresses and `bytes` must be multiples of 4.
    pub(super) fn encode_copy(&self, encoder: &mut wgpu::CommandEncoder, to: &Self, bytes: usize) {
        for (source, source_offset, range) in self.split_range(bytes) {
            for (target, offset, part) in to.add_offset(range.start).split_range(range.len()) {
                let from = source_offset + part.start as u64;
                encoder.copy_buffer_to_buffer(&source, from, &target, offset, part.len() as u64);
            }
        }
    }
}

#[derive(Debug)]
pub(super) struct Memory {
    pub(super) gpu: Arc<Gpu>,
    pub(super) start: Address,
    pub(super) bytes: usize,
    /// Set once a browser reports that the allocation has failed.
    has_failed: Arc<AtomicBool>,
    /// The contents, if the host had them before the steps that have not yet succeeded. They outlive a
    /// loss of the device.
    pub(super) backup: Mutex<Option<Tensor>>,
}

impl Memory {
    pub(super) fn new(gpu: &Arc<Gpu>, bytes: usize) -> Result<Self> {
        let (page_bytes, has_failed) = (gpu.capabilities.page_bytes, Arc::default());
        if bytes.div_ceil(page_bytes) > MAX_PAGES {
            return Err(
                gpu.create_out_of_memory_error(format_args!("{bytes} bytes were requested"))
            );
        }
        let padded_bytes = bytes.max(1).next_multiple_of(VECTOR_BYTES);
        let allocate_page = |start: usize| {
            let descriptor = wgpu::BufferDescriptor {
                label: None,
                size: page_bytes.min(padded_bytes - start) as u64,
                usage: BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST,
                mapped_at_creation: false,
            };
            gpu.capture_errors_into(&has_failed, || gpu.device.create_buffer(&descriptor))
        };
        let pages =
            (0..padded_bytes).step_by(page_bytes).map(allocate_page).collect::<Result<_>>()?;
        Ok(Self {
            gpu: gpu.clone(),
            start: Address { pages, offset: 0 },
            bytes,
            has_failed,
            backup: Mutex::default(),
        })
    }

    pub(super) fn from_bytes(gpu: &Arc<Gpu>, bytes: &[u8]) -> Result<Self> {
        let memory = Self::new(gpu, bytes.len())?;
        memory.upload(0, bytes).map(|()| memory)
    }

    /// Returns the memory in `slot`, which is replaced unless it has at least `bytes` bytes.
    pub(super) fn reserve<'a>(
        slot: &'a mut Option<Self>,
        gpu: &Arc<Gpu>,
        bytes: usize,
    ) -> Result<&'a Self> {
        let reusable = slot.take().filter(|memory| memory.bytes >= bytes);
        Ok(slot.insert(reusable.map_or_else(|| Self::new(gpu, bytes), Ok)?))
    }

    /// Writes `bytes` at `offset`, a multiple of 4, before the next submission. It zeroes the rest of
    /// the last word.
    pub(super) fn upload(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let (gpu, (words, tail)) = (&self.gpu, bytes.as_chunks::<4>());
        let last_word: [u8; 4] = std::array::from_fn(|index| tail.get(index).copied().unwrap_or(0));
        let (words, last_word) =
            (words.as_flattened(), &last_word[..tail.len().next_multiple_of(4)]);
        for (start, bytes) in [(offset, words), (offset + words.len(), last_word)] {
            for (page, offset, range) in self.start.add_offset(start).split_range(bytes.len()) {
                let is_large = range.len() >= MAX_TRANSFER_BYTES / 64;
                gpu.capture_errors_into(&self.has_failed, || {
                    gpu.queue.write_buffer(&page, offset, &bytes[range])
                })?;
                // wgpu frees its staging memory only after a submission.
                if is_large {
                    gpu.submit_commands(gpu.create_encoder())?;
                }
            }
        }
        Ok(())
    }

    /// Fills `bytes` from the backup if the device is lost, and returns whether it did.
    fn try_read_backup(&self, offset: usize, bytes: &mut [u8]) -> Result<bool> {
        let backup = lock(&self.backup).clone().filter(|_| self.gpu.check_not_lost().is_err());
        let Some(backup) = backup else { return Ok(false) };
        bytes.copy_from_slice(&backup.as_bytes()?[offset..][..bytes.len()]);
        Ok(true)
    }

    /// Enqueues a download of `bytes` bytes from `offset` on.
    fn begin_download(&self, offset: usize, bytes: usize) -> Result<Readback> {
        let ranges = [(self.start.add_offset(offset), bytes)];
        Readback::reserve(&self.gpu, &ranges, None)?.submit(self.gpu.create_encoder(), &ranges)
    }
}

impl Drop for Memory {
    /// Frees the pages once the submitted work is done, although recordings still refer to them.
    fn drop(&mut self) {
        self.start.pages.iter().for_each(wgpu::Buffer::destroy);
    }
}

impl DeviceMemory for Memory {
    fn download(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        if self.try_read_backup(offset, bytes)? {
            return Ok(());
        }
        for (chunk, start) in
            bytes.chunks_mut(MAX_TRANSFER_BYTES).zip((offset..).step_by(MAX_TRANSFER_BYTES))
        {
            let mut readback = self.begin_download(start, chunk.len())?;
            readback.wait()?;
            readback.read_bytes(0, 0, chunk)?;
        }
        Ok(())
    }

    fn download_async<'a>(
        &'a self,
        offset: usize,
        bytes: &'a mut [u8],
    ) -> BoxedFuture<'a, Result<()>> {
        Box::pin(async move {
            if self.try_read_backup(offset, bytes)? {
                return Ok(());
            }
            let mut readback = self.begin_download(offset, bytes.len())?;
            std::future::poll_fn(|context| readback.poll_completion(context)).await?;
            readback.read_bytes(0, 0, bytes)
        })
    }
}

impl ParameterTransfers for Arc<Gpu> {
    type Memory = Memory;

    fn owns_memory(&self, memory: &Memory) -> bool {
        Arc::ptr_eq(self, &memory.gpu) && !memory.has_failed.load(Ordering::Relaxed)
    }

    fn upload_bytes(&self, bytes: &[u8], stale: Option<Arc<Memory>>) -> Result<Arc<Memory>> {
        match stale {
            Some(memory) => {
                *lock(&memory.backup) = None;
                memory.upload(0, bytes).map(|()| memory)
            }
            None => Memory::from_bytes(self, bytes).map(Arc::new),
        }
    }

    fn duplicate_memory(&self, memory: &Memory) -> Result<Memory> {
        let (copy, mut encoder) = (Memory::new(self, memory.bytes)?, self.create_encoder());
        memory.start.encode_copy(&mut encoder, &copy.start, memory.bytes.next_multiple_of(4));
        self.submit_commands(encoder).map(|_| copy)
    }
}
