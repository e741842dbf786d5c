//! Delivers a run's outputs, which its CUDA graph writes to fixed addresses.

use std::sync::Arc;

use crate::Result;
use crate::backend::cuda::Executable;
use crate::backend::cuda::driver::{
    Address, DeviceMemory, Gpu, PinnedMemory, Stream, copy_in_parallel,
};
use crate::backend::gpu::status::check_status;
use crate::backend::{Device, DeviceTensor, RunOutputs, byte_count};

/// A loop that feeds an output back needs two buffers for it, and a chain of programs a few more.
const MAX_POOLED_BUFFERS_PER_OUTPUT: usize = 4;

/// The pinned memory that receives the status of a run, and its outputs if they go to the host.
#[derive(Debug)]
pub(super) struct DownloadBuffer {
    pinned: PinnedMemory,
    bytes: usize,
}

impl DownloadBuffer {
    /// Returns the address of a buffer of at least `bytes` bytes, which is kept in `slot`.
    pub(super) fn reserve(
        slot: &mut Option<Self>,
        gpu: &'static Gpu,
        bytes: usize,
    ) -> Result<Address> {
        let buffer = match slot.take().filter(|old| old.bytes >= bytes) {
            Some(old) => old,
            None => Self { pinned: PinnedMemory::new(gpu, bytes)?, bytes },
        };
        Ok(slot.insert(buffer).pinned.address())
    }

    /// Returns the error of a run, or else `device_outputs` or the downloaded outputs.
    ///
    /// # Safety
    /// The run must have finished.
    pub(super) unsafe fn read_outputs(
        &mut self,
        plan: &Executable,
        device_outputs: Option<Vec<DeviceTensor>>,
    ) -> Result<RunOutputs> {
        // SAFETY: the caller guarantees that the only transfer to this memory has completed.
        let received = unsafe { self.pinned.as_bytes_mut() };
        check_status(plan, received)?;
        if let Some(outputs) = device_outputs {
            return Ok(RunOutputs::Device(outputs));
        }
        plan.read_outputs(|offset, bytes| {
            copy_in_parallel(&received[offset..][..bytes.len()], bytes);
            Ok(())
        })
    }
}

/// The memory of the latest device tensors of each output, oldest first. It is reused once they are
/// dropped, because the driver synchronizes the GPU to free memory.
#[derive(Debug, Default)]
pub(super) struct OutputPool(Vec<Vec<Arc<DeviceMemory>>>);

impl OutputPool {
    /// Returns a buffer for each output of `plan`.
    pub(super) fn acquire_buffers(
        &mut self,
        plan: &Executable,
        gpu: &'static Gpu,
    ) -> Result<Vec<Arc<DeviceMemory>>> {
        self.0.resize_with(plan.allocated.outputs.len(), Vec::new);
        let pools = plan.iter_outputs().zip(&mut self.0);
        pools.map(|((node, _), pool)| acquire_buffer(pool, gpu, byte_count(node))).collect()
    }
}

/// Enqueues a copy of each output at `results` to its buffer. The tensors are valid once `stream` has
/// run it.
pub(super) fn copy_outputs(
    plan: &Executable,
    results: Address,
    buffers: Vec<Arc<DeviceMemory>>,
    stream: &Stream,
) -> Result<Vec<DeviceTensor>> {
    let tensors = plan.iter_outputs().zip(buffers).map(|((node, offset), memory)| {
        stream.copy_async(results + offset as Address, memory.start, byte_count(node))?;
        let device = Device::cuda(memory.gpu.index);
        Ok(DeviceTensor::from_device_memory(device, memory, node.dtype, node.shape.clone()))
    });
    tensors.collect()
}

/// Returns a buffer of at least `bytes` bytes that only `pool` shares, and wastes at most half of it.
fn acquire_buffer(
    pool: &mut Vec<Arc<DeviceMemory>>,
    gpu: &'static Gpu,
    bytes: usize,
) -> Result<Arc<DeviceMemory>> {
    let is_reusable = |memory: &mut Arc<DeviceMemory>| {
        Arc::get_mut(memory)
            .is_some_and(|memory| (memory.bytes / 2..=memory.bytes).contains(&bytes))
    };
    if let Some(index) = pool.iter_mut().position(is_reusable) {
        return Ok(pool[index].clone());
    }
    if pool.len() == MAX_POOLED_BUFFERS_PER_OUTPUT {
        pool.remove(0);
    }
    Ok(pool.push_mut(Arc::new(DeviceMemory::new(gpu, bytes)?)).clone())
}
