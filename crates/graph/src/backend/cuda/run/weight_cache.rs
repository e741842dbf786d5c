//! A runner's bf16 copies of f32 weights. A step updates each copy together with its weight, so a
//! copy is recomputed here only if something else has written the weight.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tensor_core::DType;

use super::parameters::StreamTransfers;
use crate::backend::bindings::ExternalBuffer;
use crate::backend::cuda::driver::{Address, DeviceMemory, Gpu, LaunchOptions, Module, Stream};
use crate::backend::gpu::kernels::Grid;
use crate::backend::gpu::parameters::ParameterTransfers;
use crate::params::WeakVersion;
use crate::{Params, Result};

/// Must match `kernels/downcast.cu`.
const BLOCK_SIZE: usize = 256;

#[derive(Debug, Default)]
pub(super) struct WeightCache {
    /// By slot index: the copy, and the version of the weight that it holds after the queued work.
    copies: FxHashMap<usize, (DeviceMemory, WeakVersion)>,
    /// Keeps the downcast kernel loaded.
    module: Option<Arc<Module>>,
}

/// Iterates over the slot indices of the weights whose copies are among `buffers`.
fn iter_cached_slots(buffers: &[ExternalBuffer], slots: &[usize]) -> impl Iterator<Item = usize> {
    buffers.iter().filter_map(|buffer| match buffer {
        ExternalBuffer::Bf16Copy(index) => Some(slots[*index]),
        _ => None,
    })
}

impl WeightCache {
    /// Recomputes the stale copies among `buffers`. It must precede the acquisition of the weights
    /// for writing, which changes their versions.
    pub(super) fn refresh_copies(
        &mut self,
        buffers: &[ExternalBuffer],
        (params, slots): (&Params, &[usize]),
        gpu: &'static Gpu,
        stream: &Stream,
    ) -> Result<()> {
        // These stay alive until the kernels have read them.
        let mut sources = Vec::new();
        for index in iter_cached_slots(buffers, slots) {
            let slot = &params.slots[index];
            if self.copies.get(&index).is_some_and(|(_, version)| version.matches(&slot.version)) {
                continue;
            }
            // The old memory is reused, because captured graphs have its address.
            let mut memory = match self.copies.remove(&index) {
                Some((memory, _)) => memory,
                None => DeviceMemory::new(gpu, 0)?,
            };
            let len = slot.param.shape().element_count()?;
            let source =
                sources.push_mut(StreamTransfers { gpu, stream }.acquire_readable_memory(slot)?);
            memory.reserve(len * DType::BF16.size())?;
            let module = self
                .module
                .insert(Module::get_or_load(gpu, include_str!("../kernels/downcast.cu"))?);
            let grid = Grid { blocks: len.div_ceil(BLOCK_SIZE), block_size: BLOCK_SIZE };
            let mut arguments = [source.start, memory.start, len as u64];
            // SAFETY: the arguments match the kernel's parameters, and both buffers hold `len`
            // elements.
            unsafe {
                stream.launch(
                    module.get_kernel("downcast")?,
                    grid,
                    LaunchOptions::default(),
                    &mut arguments,
                )
            }?;
            self.copies.insert(index, (memory, slot.version.downgrade()));
        }
        if sources.is_empty() { Ok(()) } else { stream.synchronize() }
    }

    /// Returns the address of the refreshed copy of slot `index`.
    pub(super) fn get_address(&self, index: usize) -> Address {
        self.copies[&index].0.start
    }

    /// Records that the next launch leaves the copies among `buffers` equal to their weights. That
    /// also holds if it fails, and writes neither.
    pub(super) fn record_step(
        &mut self,
        buffers: &[ExternalBuffer],
        params: &Params,
        slots: &[usize],
    ) {
        for index in iter_cached_slots(buffers, slots) {
            let version = params.slots[index].version.downgrade();
            self.copies.entry(index).and_modify(|copy| copy.1 = version);
        }
    }
}
