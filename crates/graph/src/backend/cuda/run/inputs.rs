//! Brings a run's inputs to addresses that its CUDA graph was captured with.
//!
//! Each destination is double-buffered, so an upload overlaps the previous step, and remembers what
//! it holds, so an unchanged tensor is not copied again.

use std::any::Any;
use std::sync::{Arc, Weak};

use super::LoadedPlan;
use crate::Result;
use crate::backend::InputValue;
use crate::backend::cuda::driver::{Address, DeviceMemory, Event, Gpu, PinnedMemory, Stream};
use crate::backend::cuda::{ALIGNMENT, Executable};
use crate::backend::gpu::transfers::{ContentKey, encode_random_key};
use crate::ir::RandomKey;

/// A device tensor of this size is read where it is. A new address costs a new capture, so a smaller
/// one is copied, which takes at most 0.2 ms on an H100.
const MIN_UNCOPIED_BYTES: usize = 256 << 20;

/// One run, as its inputs see it.
pub(super) struct InputRequest<'a> {
    pub(super) plan: &'a Executable,
    pub(super) loaded: &'a Arc<LoadedPlan>,
    pub(super) inputs: &'a [Option<InputValue<'a>>],
    pub(super) key: RandomKey,
    /// The stream of the run.
    pub(super) stream: &'a Stream,
    /// The address of the status and outputs of the previous step.
    pub(super) results: Address,
    /// Which half of the double buffers is not in use.
    pub(super) parity: usize,
    /// Whether the previous step is still in flight.
    pub(super) is_overlapped: bool,
}

#[derive(Debug)]
pub(super) struct InputBuffers {
    gpu: &'static Gpu,
    /// Uploads concurrently with a running step.
    copy_stream: Stream,
    uploaded: Event,
    packed: [Option<PackedInputs>; 2],
    /// For each input of the program.
    standalone: Vec<StandaloneInput>,
}

/// The random key and the small host inputs, which are uploaded in one copy.
#[derive(Debug)]
struct PackedInputs {
    /// A mirror of `device`.
    pinned: PinnedMemory,
    device: DeviceMemory,
    /// The plan whose layout `keys` refers to.
    plan: Weak<LoadedPlan>,
    /// What it holds for each input of the program.
    keys: Vec<Option<ContentKey>>,
}

/// The buffers of an input that is large, or that comes from the device.
#[derive(Debug, Default)]
struct StandaloneInput {
    buffers: [Option<DeviceMemory>; 2],
    keys: [Option<ContentKey>; 2],
    /// The buffer that the latest run of each parity reads.
    selected_indices: [usize; 2],
}

impl InputBuffers {
    pub(super) fn new(gpu: &'static Gpu) -> Result<Self> {
        let (copy_stream, uploaded) = (Stream::new(gpu)?, Event::new(gpu)?);
        Ok(Self { gpu, copy_stream, uploaded, packed: [None, None], standalone: Vec::new() })
    }

    /// Enqueues the copies that the run needs, and writes each input's address to its index in
    /// `external_addresses`. Returns the address of the random key. `retained` receives the memory
    /// that must outlive the run.
    ///
    /// # Safety
    /// The last run with this parity must have finished, and the inputs must have the shapes that the
    /// plan was compiled for.
    pub(super) unsafe fn stage_inputs(
        &mut self,
        request: &InputRequest<'_>,
        external_addresses: &mut [Address],
        retained: &mut Vec<Arc<DeviceMemory>>,
    ) -> Result<Address> {
        let InputRequest { plan, inputs, stream, parity, is_overlapped, .. } = *request;
        let (gpu, upload_stream) =
            (self.gpu, if is_overlapped { &self.copy_stream } else { stream });
        self.standalone.resize_with(inputs.len(), StandaloneInput::default);
        // An error drops it, since its mirror would be wrong.
        let mut packed = PackedInputs::reuse_or_allocate(self.packed[parity].take(), gpu, request)?;
        // SAFETY: the caller guarantees that the last run on these buffers has finished.
        let mirror = unsafe { packed.pinned.as_bytes_mut() };
        let (mut changed_start, mut changed_end, mut has_uploads) = (usize::MAX, 0, false);
        let mut write_mirror = |offset: usize, bytes: &[u8]| {
            mirror[offset..][..bytes.len()].copy_from_slice(bytes);
            changed_start = changed_start.min(offset);
            changed_end = changed_end.max(offset + bytes.len());
        };
        if plan.uses_rng {
            write_mirror(0, &encode_random_key(request.key));
        }
        for &(external_index, index) in &plan.input_buffers {
            let value = inputs[index].as_ref().expect("the signature check requires this input");
            let standalone = &mut self.standalone[index];
            let bytes = value.shape().byte_count(value.dtype())?;
            external_addresses[external_index] = match value {
                InputValue::Host(view)
                    if let Some(offset) = plan.inputs.offsets[external_index] =>
                {
                    let key = ContentKey::from_view(view);
                    if key.is_none() || key != packed.keys[index] {
                        match view.is_contiguous() {
                            true => write_mirror(offset, view.as_bytes()?),
                            false => write_mirror(offset, view.to_tensor()?.as_bytes()?),
                        }
                        packed.keys[index] = key;
                    }
                    packed.device.start + offset as Address
                }
                InputValue::Host(view) => standalone.find_or_fill(
                    gpu,
                    request,
                    ContentKey::from_view(view),
                    bytes,
                    |to| {
                        has_uploads = true;
                        gpu.upload_async(view, to, upload_stream)
                    },
                )?,
                InputValue::Device(slice) => {
                    let memory: Arc<dyn Any + Send + Sync> = slice.memory.clone();
                    let memory = memory.downcast().expect("the runner downloads foreign inputs");
                    let (id, offset) = (slice.content_id, slice.offset);
                    let from = retained.push_mut(memory).start + offset as Address;
                    if bytes >= MIN_UNCOPIED_BYTES && offset.is_multiple_of(ALIGNMENT) {
                        from
                    } else {
                        let key = Some(ContentKey::Device { id, offset, bytes });
                        standalone.find_or_fill(gpu, request, key, bytes, |to| {
                            stream.copy_async(from, to, bytes)
                        })?
                    }
                }
                &InputValue::PreviousOutput { index: output, .. } => {
                    let from = request.results + plan.outputs.output_offset(output) as Address;
                    standalone.find_or_fill(gpu, request, None, bytes, |to| {
                        stream.copy_async(from, to, bytes)
                    })?
                }
            };
        }
        if changed_start < changed_end {
            let [from, to] = [packed.pinned.address(), packed.device.start]
                .map(|base| base + changed_start as Address);
            upload_stream.copy_async(from, to, changed_end - changed_start)?;
            has_uploads = true;
        }
        if has_uploads && is_overlapped {
            self.uploaded.record(upload_stream)?;
            stream.wait_for_event(&self.uploaded)?;
        }
        Ok(self.packed[parity].insert(packed).device.start)
    }

    /// Waits for the uploads of a run that could not be started.
    pub(super) fn synchronize(&self) -> Result<()> {
        self.copy_stream.synchronize()
    }
}

impl PackedInputs {
    fn reuse_or_allocate(
        old: Option<Self>,
        gpu: &'static Gpu,
        request: &InputRequest<'_>,
    ) -> Result<Self> {
        let bytes = request.plan.inputs.bytes;
        let mut packed = match old.filter(|old| old.device.bytes >= bytes) {
            Some(old) => old,
            None => {
                // Growth changes the address, which invalidates every capture.
                let bytes = bytes.next_power_of_two();
                let (pinned, device) =
                    (PinnedMemory::new(gpu, bytes)?, DeviceMemory::new(gpu, bytes)?);
                Self { pinned, device, plan: Weak::new(), keys: Vec::new() }
            }
        };
        if packed.plan.as_ptr() != Arc::as_ptr(request.loaded) {
            packed.plan = Arc::downgrade(request.loaded);
            packed.keys = request.inputs.iter().map(|_| None).collect();
        }
        Ok(packed)
    }
}

impl StandaloneInput {
    /// Returns the address of a buffer that holds `key`. If neither does, `fill` writes `bytes` bytes
    /// to one that is not in use.
    fn find_or_fill(
        &mut self,
        gpu: &'static Gpu,
        request: &InputRequest<'_>,
        key: Option<ContentKey>,
        bytes: usize,
        fill: impl FnOnce(Address) -> Result<()>,
    ) -> Result<Address> {
        let found = self.keys.iter().position(|held| held.is_some() && *held == key);
        let index = found.unwrap_or(if request.is_overlapped {
            1 - self.selected_indices[1 - request.parity]
        } else {
            0
        });
        let buffer = match &mut self.buffers[index] {
            Some(buffer) => buffer,
            empty => empty.insert(DeviceMemory::new(gpu, 0)?),
        };
        if found.is_none() {
            self.keys[index] = None;
            buffer.reserve(bytes)?;
            fill(buffer.start)?;
            self.keys[index] = key;
        }
        self.selected_indices[request.parity] = index;
        Ok(buffer.start)
    }
}
