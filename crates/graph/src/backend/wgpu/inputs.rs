//! Brings a run's inputs to addresses that repeat, so that its recording can be reused.

use std::any::Any;
use std::sync::Arc;

use super::Executable;
use super::gpu::Gpu;
use super::memory::{Address, Memory, VECTOR_BYTES};
use super::recording::Recording;
use super::run::Encoder;
use crate::backend::InputValue;
use crate::backend::gpu::status::STATUS_BYTES;
use crate::backend::gpu::transfers::{ContentKey, encode_random_key};
use crate::ir::RandomKey;
use crate::{Error, Result};

/// A device tensor of this size is read where it is. A new address costs a new recording.
const MIN_UNCOPIED_BYTES: usize = 64 << 20;

#[derive(Debug, Default)]
pub(super) struct InputBuffers {
    /// The random key, and then the small inputs.
    packed: Option<Memory>,
    /// For each input of the program that is large: its memory, and what that holds.
    standalone: Vec<(Option<Memory>, Option<ContentKey>)>,
}

/// A copy from device memory to an input, which precedes the run.
pub(super) struct InputCopy {
    from: Address,
    to: Address,
    bytes: usize,
    /// The input's index in the program, and what it holds after the copy, if that is to be remembered.
    content: Option<(usize, ContentKey)>,
}

/// The inputs of one run, of which those from the host are uploaded.
pub(super) struct StagedInputs {
    pub(super) key_address: Address,
    pub(super) copies: Vec<InputCopy>,
}

impl InputBuffers {
    /// Uploads the host inputs, and writes each input's address to its index in `external_addresses`.
    /// `results` has the outputs of the previous step.
    pub(super) fn stage_inputs(
        &mut self,
        (gpu, plan): (&Arc<Gpu>, &Executable),
        (inputs, key): (&[Option<InputValue<'_>>], RandomKey),
        results: &Address,
        external_addresses: &mut [Address],
    ) -> Result<StagedInputs> {
        let plan = &plan.gpu_plan;
        self.standalone.resize_with(inputs.len(), Default::default);
        // Growth changes the address, which invalidates every recording.
        let packed = Memory::reserve(&mut self.packed, gpu, plan.inputs.bytes.next_power_of_two())?;
        let (mut mirror, mut copies) = (vec![0; plan.inputs.bytes], Vec::new());
        mirror[..STATUS_BYTES].copy_from_slice(&encode_random_key(key));
        for &(external_index, index) in &plan.input_buffers {
            let value = inputs[index].as_ref().expect("the signature check requires this input");
            let bytes = value.shape().byte_count(value.dtype())?;
            let (source, content) = match value {
                InputValue::Host(view) => (None, ContentKey::from_view(view)),
                InputValue::Device(slice) => {
                    let memory: &dyn Any = &*slice.memory;
                    let memory: &Memory =
                        memory.downcast_ref().expect("the runner downloads foreign inputs");
                    if !Arc::ptr_eq(&memory.gpu, gpu) {
                        return Err(Error::Device(format!(
                            "a device tensor was on {gpu:?} when that was lost: upload it again"
                        )));
                    }
                    let content =
                        ContentKey::Device { id: slice.content_id, offset: slice.offset, bytes };
                    (Some(memory.start.add_offset(slice.offset)), Some(content))
                }
                &InputValue::PreviousOutput { index, .. } => {
                    (Some(results.add_offset(plan.outputs.output_offset(index))), None)
                }
            };
            let with_host_bytes =
                |write: &mut dyn FnMut(&[u8]) -> Result<()>| match value.as_host_view() {
                    Some(view) if view.is_contiguous() => write(view.as_bytes()?),
                    Some(view) => write(view.to_tensor()?.as_bytes()?),
                    None => Ok(()),
                };
            let is_readable_in_place = |from: &&Address| {
                content.is_some()
                    && bytes >= MIN_UNCOPIED_BYTES
                    && from.offset.is_multiple_of(VECTOR_BYTES)
            };
            external_addresses[external_index] = if let Some(offset) =
                plan.inputs.offsets[external_index]
            {
                with_host_bytes(&mut |bytes| {
                    mirror[offset..][..bytes.len()].copy_from_slice(bytes);
                    Ok(())
                })?;
                let to = packed.start.add_offset(offset);
                copies.extend(source.map(|from| InputCopy {
                    from,
                    to: to.clone(),
                    bytes,
                    content: None,
                }));
                to
            } else if let Some(from) = source.as_ref().filter(is_readable_in_place) {
                from.clone()
            } else {
                let (slot, held) = &mut self.standalone[index];
                let is_current = content.is_some() && *held == content;
                held.take_if(|_| !is_current);
                let memory = Memory::reserve(slot, gpu, bytes)?;
                match source {
                    _ if is_current => {}
                    Some(from) => {
                        let content = content.map(|content| (index, content));
                        copies.push(InputCopy { from, to: memory.start.clone(), bytes, content });
                    }
                    None => {
                        with_host_bytes(&mut |bytes| memory.upload(0, bytes))?;
                        *held = content;
                    }
                }
                memory.start.clone()
            };
        }
        if plan.uses_rng || !plan.input_buffers.is_empty() {
            packed.upload(0, &mirror)?;
        }
        Ok(StagedInputs { key_address: packed.start.clone(), copies })
    }

    /// Encodes `copies`. If `encoder` is then not submitted, `self` must be discarded.
    pub(super) fn encode_copies(
        &mut self,
        gpu: &Arc<Gpu>,
        copies: Vec<InputCopy>,
        encoder: &mut Encoder,
    ) -> Result<()> {
        for InputCopy { from, to, bytes, content } in copies {
            if from.offset.is_multiple_of(4) {
                // Both allocations have whole words.
                encoder.encode_copy(&from, &to, bytes.next_multiple_of(4));
            } else {
                let recording = Recording::record_copy(gpu, [from, to], bytes)?;
                recording
                    .commands
                    .iter()
                    .for_each(|command| encoder.encode_command(&recording, command));
            }
            content
                .into_iter()
                .for_each(|(index, content)| self.standalone[index].1 = Some(content));
        }
        Ok(())
    }
}
