//! Uploads parameters to a GPU, where they stay until the host reads them.

use std::any::Any;
use std::sync::Arc;

use crate::Result;
use crate::params::{DeviceCopy, DeviceMemory, Slot};

/// The transfers of one GPU. Later work on any stream or queue of it sees their results.
pub(crate) trait ParameterTransfers {
    type Memory: DeviceMemory;

    fn owns_memory(&self, memory: &Self::Memory) -> bool;

    /// Copies `bytes` to `stale`, which has their size, or else to new memory.
    fn upload_bytes(
        &self,
        bytes: &[u8],
        stale: Option<Arc<Self::Memory>>,
    ) -> Result<Arc<Self::Memory>>;

    fn duplicate_memory(&self, memory: &Self::Memory) -> Result<Self::Memory>;

    /// Returns the device memory of a slot, if it is on this GPU.
    fn find_memory(&self, device: &DeviceCopy) -> Option<Arc<Self::Memory>> {
        let memory: Arc<dyn Any + Send + Sync> = device.memory.clone()?;
        memory.downcast().ok().filter(|memory| self.owns_memory(memory))
    }

    fn acquire_readable_memory(&self, slot: &Slot) -> Result<Arc<Self::Memory>> {
        let current = |device: &DeviceCopy| self.find_memory(device).filter(|_| device.is_current);
        if let Some(memory) = current(&slot.lock_device_copy()) {
            return Ok(memory);
        }
        // This may download the value from another GPU.
        let value = slot.host_tensor()?;
        let mut device = slot.lock_device_copy();
        if let Some(memory) = current(&device) {
            return Ok(memory);
        }
        let stale = self.find_memory(&device).filter(is_unshared);
        let memory = self.upload_bytes(value.as_bytes()?, stale)?;
        *device = DeviceCopy { memory: Some(memory.clone()), is_current: true };
        Ok(memory)
    }

    /// Returns unshared device memory for `slot`. The caller must invalidate the host copy before it
    /// writes.
    fn acquire_writable_memory(&self, slot: &mut Slot) -> Result<Arc<Self::Memory>> {
        let mut memory = self.acquire_readable_memory(slot)?;
        if !is_unshared(&memory) {
            memory = Arc::new(self.duplicate_memory(&memory)?);
            slot.lock_device_copy().memory = Some(memory.clone());
        }
        Ok(memory)
    }
}

/// Returns whether only the slot and the caller hold `memory`, and no clone or other run does.
fn is_unshared<M>(memory: &Arc<M>) -> bool {
    Arc::strong_count(memory) == 2
}
