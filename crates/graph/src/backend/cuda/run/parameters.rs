//! The transfers of parameters.

use std::sync::Arc;

use crate::Result;
use crate::backend::cuda::driver::{DeviceMemory, Gpu, Stream};
use crate::backend::gpu::parameters::ParameterTransfers;

pub(super) struct StreamTransfers<'a> {
    pub(super) gpu: &'static Gpu,
    pub(super) stream: &'a Stream,
}

impl ParameterTransfers for StreamTransfers<'_> {
    type Memory = DeviceMemory;

    fn owns_memory(&self, memory: &DeviceMemory) -> bool {
        memory.gpu.index == self.gpu.index
    }

    fn upload_bytes(
        &self,
        bytes: &[u8],
        stale: Option<Arc<DeviceMemory>>,
    ) -> Result<Arc<DeviceMemory>> {
        // The value may just have been downloaded from another GPU.
        self.gpu.make_current()?;
        let allocate = || DeviceMemory::new(self.gpu, bytes.len()).map(Arc::new);
        let memory = stale.map_or_else(allocate, Ok)?;
        self.stream.upload(bytes, memory.start).map(|()| memory)
    }

    fn duplicate_memory(&self, memory: &DeviceMemory) -> Result<DeviceMemory> {
        let copy = DeviceMemory::new(self.gpu, memory.bytes)?;
        self.stream.copy_async(memory.start, copy.start, memory.bytes)?;
        self.stream.synchronize().map(|()| copy)
    }
}
