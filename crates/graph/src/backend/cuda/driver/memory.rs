//! Device memory, and pinned host memory for asynchronous transfers.

use cudarc::driver::sys::{self, CUresult};

use super::{
    Gpu, OUT_OF_MEMORY_HINT, Stream, call_with_out_param, check_cuda_status, ensure_or_device_error,
};
use crate::Result;
use crate::params;

pub(crate) type Address = sys::CUdeviceptr;

#[derive(Debug)]
pub(crate) struct DeviceMemory {
    pub(crate) gpu: &'static Gpu,
    pub(crate) start: Address,
    pub(crate) bytes: usize,
}

impl DeviceMemory {
    pub(crate) fn new(gpu: &'static Gpu, bytes: usize) -> Result<Self> {
        let mut start = 0;
        if bytes > 0 {
            // SAFETY: `start` is a valid out-parameter for one address.
            let status = unsafe { sys::cuMemAlloc_v2(&mut start, bytes) };
            ensure_or_device_error(status != CUresult::CUDA_ERROR_OUT_OF_MEMORY, || {
                format!(
                    "GPU {} is out of memory allocating {bytes} bytes: {OUT_OF_MEMORY_HINT}",
                    gpu.index
                )
            })?;
            check_cuda_status(status)?;
        }
        Ok(Self { gpu, start, bytes })
    }

    /// Grows to at least `bytes`. Returns whether it reallocated, which discards the contents.
    pub(crate) fn reserve(&mut self, bytes: usize) -> Result<bool> {
        let grows = bytes > self.bytes;
        if grows {
            *self = Self::new(self.gpu, 0)?;
            *self = Self::new(self.gpu, bytes)?;
        }
        Ok(grows)
    }
}

impl params::DeviceMemory for DeviceMemory {
    fn download(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.gpu.make_current()?;
        Stream::new(self.gpu)?.download(self.start + offset as Address, bytes)
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        if self.bytes > 0 {
            // SAFETY: `self` owns the memory, and the call waits for the work that uses it.
            self.gpu.release_in_gpu_context(|| unsafe { sys::cuMemFree_v2(self.start) });
        }
    }
}

/// Zero-initialized, page-locked host memory.
#[derive(Debug)]
pub(crate) struct PinnedMemory {
    gpu: &'static Gpu,
    start: *mut u8,
    bytes: usize,
}

// SAFETY: it owns its allocation, like a `Box`.
unsafe impl Send for PinnedMemory {}
// SAFETY: it owns its allocation, and mutable access requires `&mut self`.
unsafe impl Sync for PinnedMemory {}

impl PinnedMemory {
    pub(crate) fn new(gpu: &'static Gpu, bytes: usize) -> Result<Self> {
        // SAFETY: the call allocates `bytes` bytes. Flags of 0 keep host reads fast.
        unsafe {
            let start = call_with_out_param(|out| sys::cuMemHostAlloc(out, bytes, 0))?.cast::<u8>();
            start.write_bytes(0, bytes);
            Ok(Self { gpu, start, bytes })
        }
    }

    pub(crate) fn address(&self) -> Address {
        self.start.expose_provenance() as Address
    }

    /// # Safety
    /// No transfer from or to this memory may be in flight.
    pub(crate) unsafe fn as_bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: `self` owns the bytes, and they are initialized.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.bytes) }
    }
}

impl Drop for PinnedMemory {
    fn drop(&mut self) {
        // SAFETY: `self` owns the memory, and the call waits for the work that uses it.
        self.gpu.release_in_gpu_context(|| unsafe { sys::cuMemFreeHost(self.start.cast()) });
    }
}
