//! Buffers, instructions, and plans before and after allocation.

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;
use tensor_core::{DType, Layout, Shape, Tensor};

use crate::ir::{Node, NodeId};

/// An index into [`AllocatedPlan::buffers`].
pub(crate) type BufferId = usize;

/// The storage that backs a buffer.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum BufferSource {
    Input(Arc<str>),
    Parameter(Arc<str>),
    Constant(Arc<Tensor>),
    /// Weights that are prepacked for a kernel, with an index that the backend assigns.
    Packed(usize),
    /// The output tensor with this index.
    Output(usize),
    /// The enclosing loop's operand at `position`: all of it, or a slice that changes with each
    /// iteration.
    Argument {
        position: usize,
        whole: bool,
    },
    /// In the arena.
    Temporary,
    /// The bytes of another buffer.
    Alias(BufferId),
}

#[derive(Clone, Debug)]
pub(crate) struct Buffer {
    pub(crate) source: BufferSource,
    pub(crate) bytes: usize,
}

/// A tensor within a buffer.
#[derive(Clone, Debug)]
pub(crate) struct BufferView {
    pub(crate) buffer: BufferId,
    pub(crate) dtype: DType,
    pub(crate) layout: Layout,
}

impl BufferView {
    /// Returns whether both views address the same elements in the same order.
    pub(crate) fn is_same_view(&self, other: &Self) -> bool {
        self.buffer == other.buffer && self.has_same_layout(other)
    }

    /// Merges both views, if `next` directly follows this one in memory along `axis`.
    pub(crate) fn merge_adjacent(&self, next: &Self, axis: usize) -> Option<Self> {
        let (mut shape, next_size) = (self.layout.shape().clone(), next.layout.shape()[axis]);
        shape[axis] += next_size;
        let layout = Layout::new(shape, self.layout.strides(), self.layout.offset()).ok()?;
        let end = layout.slice(axis, self.layout.shape()[axis], next_size, 1).ok()?;
        let continues =
            !self.layout.is_empty() && next.is_same_view(&Self { layout: end, ..*self });
        continues.then_some(Self { layout, ..*self })
    }

    /// Returns whether both views are equal apart from their buffers.
    pub(crate) fn has_same_layout(&self, other: &Self) -> bool {
        let (a, b) = (&self.layout, &other.layout);
        let both_contiguous = a.is_contiguous() && b.is_contiguous() && a.len() == b.len();
        let same_stride =
            |axis: usize| a.shape()[axis] == 1 || a.strides()[axis] == b.strides()[axis];
        let same_strides =
            both_contiguous || (a.shape() == b.shape() && (0..a.rank()).all(same_stride));
        self.dtype == other.dtype && a.offset() == b.offset() && same_strides
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Instruction<K> {
    pub(crate) kernel: K,
    /// The nodes that it computes.
    pub(crate) nodes: SmallVec<NodeId, 2>,
    /// The inputs, then the outputs.
    pub(crate) operands: Vec<BufferView>,
    pub(crate) input_count: usize,
    /// Whether it can fail, depending on its input values.
    pub(crate) fallible: bool,
}

impl<K> Instruction<K> {
    /// Returns an ID that is unique within an allocated plan and its nested plans.
    pub(crate) fn unique_id(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    pub(crate) fn inputs(&self) -> &[BufferView] {
        &self.operands[..self.input_count]
    }

    pub(crate) fn outputs(&self) -> &[BufferView] {
        &self.operands[self.input_count..]
    }
}

/// A plan whose temporaries have no addresses yet.
#[derive(Clone, Debug)]
pub(crate) struct UnallocatedPlan<K> {
    pub(crate) buffers: Vec<Buffer>,
    pub(crate) instructions: Vec<Instruction<K>>,
    /// Copies of new values to their parameters, which come after all the other instructions.
    pub(crate) assignments: Vec<Instruction<K>>,
    /// An instruction that reuses a dead temporary's memory depends on all its earlier users. So
    /// reuse is delayed by `reuse_delay / bytes` instructions, up to `MAX_REUSE_DELAY`.
    pub(crate) reuse_delay: usize,
}

impl<K> UnallocatedPlan<K> {
    pub(crate) fn new() -> Self {
        Self {
            buffers: Vec::new(),
            instructions: Vec::new(),
            assignments: Vec::new(),
            reuse_delay: 0,
        }
    }

    /// Returns whether `operand` addresses each element of its buffer exactly once.
    pub(crate) fn covers_whole_buffer(&self, operand: &BufferView) -> bool {
        let bytes = operand.layout.len().saturating_mul(operand.dtype.size());
        bytes == self.buffers[operand.buffer].bytes && !operand.layout.may_overlap()
    }

    /// Returns the buffer that owns the storage of `buffer`.
    pub(crate) fn resolve_alias(&self, buffer: BufferId) -> BufferId {
        if let BufferSource::Alias(owner) = self.buffers[buffer].source { owner } else { buffer }
    }
}

/// The byte offset of an operand's first element in the arena, or in an external buffer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Address {
    /// Zero for the arena, or else 1 + an index into [`AllocatedPlan::external_buffers`].
    pub(crate) base: u32,
    pub(crate) offset: usize,
}

impl Address {
    /// Returns the byte offset of the buffer of `operand`, which has this address.
    pub(super) fn buffer_start(self, operand: &BufferView) -> usize {
        self.offset.wrapping_sub(operand.layout.offset().wrapping_mul(operand.dtype.size()))
    }
}

/// A plan that is ready to run.
#[derive(Debug)]
pub(crate) struct AllocatedPlan<K> {
    pub(crate) nodes: Vec<Node<Shape>>,
    pub(crate) outputs: Vec<NodeId>,
    pub(crate) buffers: Vec<Buffer>,
    /// The buffers outside the arena.
    pub(crate) external_buffers: Vec<BufferId>,
    pub(crate) instructions: Vec<Instruction<K>>,
    /// The address of each operand of each instruction, in order.
    pub(crate) addresses: Vec<Address>,
    /// For each instruction, the index of its first operand in `addresses`.
    pub(super) first_operands: Vec<usize>,
    pub(crate) arena_bytes: usize,
    /// The peak size of simultaneously live temporaries.
    pub(crate) live_bytes: usize,
}

impl<K> AllocatedPlan<K> {
    /// Makes external buffer `alias` an alias of external buffer `owner`. They are bound to the same
    /// memory, which [`compute_dependencies`](super::compute_dependencies) must know.
    #[allow(dead_code, reason = "only backends that reorder a loop body call it")]
    pub(crate) fn merge_external_buffers(&mut self, alias: BufferId, owner: BufferId) {
        let find_base =
            |buffer| Some(1 + self.external_buffers.iter().position(|&x| x == buffer)? as u32);
        let Some((old_base, new_base)) = find_base(alias).zip(find_base(owner)) else { return };
        self.buffers[alias].source = BufferSource::Alias(owner);
        self.addresses.iter_mut().filter(|x| x.base == old_base).for_each(|x| x.base = new_base);
    }

    /// Returns the range of an instruction's operands in `addresses`.
    pub(crate) fn operand_address_range(&self, instruction: usize) -> Range<usize> {
        let first = self.first_operands[instruction];
        first..first + self.instructions[instruction].operands.len()
    }

    /// Returns the buffer that owns the storage of `buffer`.
    pub(crate) fn resolve_alias(&self, buffer: BufferId) -> BufferId {
        if let BufferSource::Alias(owner) = self.buffers[buffer].source { owner } else { buffer }
    }
}
