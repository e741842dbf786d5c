//! The buffers that are transferred together, and the recognition of unchanged inputs.

use std::num::NonZeroU64;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use tensor_core::{Layout, Tensor, TensorView};

use super::ALIGNMENT;
use super::status::STATUS_BYTES;
use crate::Result;
use crate::backend::bindings::ExternalBuffer;
use crate::ir::RandomKey;
use crate::plan::{AllocatedPlan, BufferSource, Kernel};

/// A larger input takes longer to transfer than to enqueue, so it gains nothing from packing.
const MAX_PACKED_INPUT_BYTES: usize = 64 << 10;

/// The layout of external buffers in one transfer, after a header for the random key or the status.
#[derive(Debug)]
pub(crate) struct TransferLayout {
    /// The byte offset of each external buffer that is part of the transfer.
    pub(crate) offsets: Vec<Option<usize>>,
    pub(crate) bytes: usize,
}

impl TransferLayout {
    pub(crate) fn for_inputs<K>(allocated: &AllocatedPlan<K>, external: &[ExternalBuffer]) -> Self {
        Self::new(allocated, |index, bytes| {
            matches!(external[index], ExternalBuffer::Input(_)) && bytes <= MAX_PACKED_INPUT_BYTES
        })
    }

    pub(crate) fn for_outputs<K>(
        allocated: &AllocatedPlan<K>,
        external: &[ExternalBuffer],
    ) -> Self {
        Self::new(allocated, |index, _| matches!(external[index], ExternalBuffer::Output(_)))
    }

    /// `is_member` takes the index and the byte size of an external buffer.
    fn new<K>(allocated: &AllocatedPlan<K>, is_member: impl Fn(usize, usize) -> bool) -> Self {
        let mut layout = Self { offsets: Vec::new(), bytes: STATUS_BYTES };
        for (index, &buffer) in allocated.external_buffers.iter().enumerate() {
            let bytes = allocated.buffers[buffer].bytes;
            let offset = is_member(index, bytes).then(|| layout.bytes.next_multiple_of(ALIGNMENT));
            if let Some(offset) = offset {
                layout.bytes = offset.saturating_add(bytes).min(isize::MAX as usize);
            }
            layout.offsets.push(offset);
        }
        layout
    }

    /// Returns the offset of output `index`. The first external buffers are the outputs, in order.
    pub(crate) fn output_offset(&self, index: usize) -> usize {
        self.offsets[index].expect("the layout of the outputs contains each of them")
    }
}

/// The offsets of the constants of a plan and of its loop bodies in one block, by host address.
#[derive(Debug)]
pub(crate) struct ConstantLayout(FxHashMap<usize, usize>);

impl ConstantLayout {
    /// Returns the layout, and the contents of the block.
    pub(crate) fn pack_constants<K: Kernel>(plan: &AllocatedPlan<K>) -> Result<(Self, Vec<u8>)> {
        let (mut bytes, mut offsets, mut plans) = (Vec::new(), FxHashMap::default(), vec![plan]);
        while let Some(allocated) = plans.pop() {
            let nested = allocated.instructions.iter().filter_map(|x| x.kernel.nested_plan());
            plans.extend(nested.map(|(body, _)| body));
            for buffer in &allocated.buffers {
                if let BufferSource::Constant(tensor) = &buffer.source
                    && !offsets.contains_key(&Arc::as_ptr(tensor).addr())
                {
                    offsets.insert(Arc::as_ptr(tensor).addr(), bytes.len());
                    bytes.extend_from_slice(tensor.as_bytes()?);
                    bytes.resize(bytes.len().next_multiple_of(ALIGNMENT), 0);
                }
            }
        }
        Ok((Self(offsets), bytes))
    }

    pub(crate) fn get_offset(&self, constant: &Arc<Tensor>) -> usize {
        self.0[&Arc::as_ptr(constant).addr()]
    }
}

/// Identifies the elements of an input, given its dtype.
#[derive(Debug, PartialEq)]
pub(crate) enum ContentKey {
    Host { id: NonZeroU64, layout: Layout },
    Device { id: u64, offset: usize, bytes: usize },
}

impl ContentKey {
    /// Returns `None` for memory that may change without notice.
    pub(crate) fn from_view(view: &TensorView<'_>) -> Option<Self> {
        Some(Self::Host { id: view.content_id()?, layout: view.layout().clone() })
    }
}

/// Returns the header of the inputs, from which kernels read `key`.
pub(crate) fn encode_random_key(key: RandomKey) -> [u8; STATUS_BYTES] {
    (u128::from(key.step) << 64 | u128::from(key.seed)).to_le_bytes()
}
