//! The plan verifier, which checks in debug builds what the executor's raw pointers rely on.

#[cfg(test)]
mod tests;

use std::ops::Range;

use tensor_core::{DType, Layout};

use super::hazards::Occupants;
use super::{
    AllocatedPlan, Buffer, BufferId, BufferSource, BufferView, Instruction, Kernel, UnallocatedPlan,
};
use crate::error::{bail, ensure};
use crate::{Error, Result};

/// Returns the layout of an input, argument or output, or `None` if it is contiguous.
type FindLayout<'a> = dyn Fn(&BufferSource) -> Option<&'a Layout> + 'a;

/// Checks that each operand is within its buffer, that nothing is read before it is written, and
/// that each output is written. The bounds of inputs, arguments and outputs need `find_layout`.
pub(crate) fn verify_instructions<K>(
    plan: &UnallocatedPlan<K>,
    find_layout: Option<&FindLayout<'_>>,
) -> Result<()> {
    let mut writes = vec![WrittenBytes::default(); plan.buffers.len()];
    for (index, instruction) in plan.instructions.iter().chain(&plan.assignments).enumerate() {
        for (slot, operand) in instruction.operands.iter().enumerate() {
            if operand.layout.is_empty() {
                continue;
            }
            let (buffer, written) = (&plan.buffers[operand.buffer], &mut writes[operand.buffer]);
            let with_context =
                |error| add_operand_context_to_error(&error, index, slot, operand.buffer);
            verify_bounds(operand, buffer, find_layout).map_err(with_context)?;
            if slot >= instruction.input_count {
                written.record_write(operand);
            } else if is_initially_undefined(&buffer.source) {
                written.verify_read(operand).map_err(with_context)?;
            }
        }
    }
    for (Buffer { source, bytes }, written) in plan.buffers.iter().zip(&writes) {
        ensure!(
            !matches!(source, BufferSource::Output(_)) || written.count >= *bytes,
            "only {} of the {bytes} bytes of {source:?} are written",
            written.count
        );
    }
    Ok(())
}

/// Checks that each temporary is aligned and within the arena, and that live buffers do not overlap,
/// except where a kernel supports writing an output over an input.
pub(crate) fn verify_addresses<K: Kernel>(plan: &AllocatedPlan<K>) -> Result<()> {
    let mut memory = MemoryState {
        plan,
        occupants: Occupants::default(),
        starts: vec![None; plan.buffers.len()],
        overwritten_by: vec![None; plan.buffers.len()],
    };
    for (index, instruction) in plan.instructions.iter().enumerate() {
        for (slot, operand) in instruction.operands.iter().enumerate() {
            memory.record_access(index, slot).map_err(|error| {
                add_operand_context_to_error(&error, index, slot, operand.buffer)
            })?;
        }
    }
    Ok(())
}

fn add_operand_context_to_error(
    error: &Error,
    instruction: usize,
    slot: usize,
    buffer: BufferId,
) -> Error {
    Error::Invalid(format!("instruction {instruction}, operand {slot}, buffer {buffer}: {error}"))
}

fn is_initially_undefined(source: &BufferSource) -> bool {
    matches!(source, BufferSource::Temporary | BufferSource::Alias(_) | BufferSource::Output(_))
}

/// Returns the smallest range that contains every byte of `layout`, which must not be empty.
fn compute_byte_range(layout: &Layout, dtype: DType) -> Range<i128> {
    let offset = layout.offset().cast_signed() as i128;
    let (mut start, mut end) = (offset, offset + 1);
    for (&len, &stride) in layout.shape().iter().zip(layout.strides()) {
        *(if stride < 0 { &mut start } else { &mut end }) += (len as i128 - 1) * stride as i128;
    }
    start * dtype.size() as i128..end * dtype.size() as i128
}

fn contains_range(outer: &Range<i128>, inner: &Range<i128>) -> bool {
    outer.start <= inner.start && inner.end <= outer.end
}

fn verify_bounds(
    operand: &BufferView,
    Buffer { source, bytes }: &Buffer,
    find_layout: Option<&FindLayout<'_>>,
) -> Result<()> {
    let may_be_strided = matches!(
        source,
        BufferSource::Input(_) | BufferSource::Argument { .. } | BufferSource::Output(_)
    );
    let bounds = match find_layout.map(|find_layout| find_layout(source)) {
        None if may_be_strided => return Ok(()),
        Some(Some(layout)) if !layout.is_empty() => compute_byte_range(layout, operand.dtype),
        _ => 0..*bytes as i128,
    };
    let accessed = compute_byte_range(&operand.layout, operand.dtype);
    ensure!(contains_range(&bounds, &accessed), "bytes {accessed:?} are outside {bounds:?}");
    Ok(())
}

/// A summary of the writes to one buffer. It may overestimate them, but never underestimates them.
#[derive(Clone, Default)]
struct WrittenBytes {
    range: Range<i128>,
    count: usize,
}

impl WrittenBytes {
    fn record_write(&mut self, operand: &BufferView) {
        let range = compute_byte_range(&operand.layout, operand.dtype);
        self.range = match self.count {
            0 => range,
            _ => self.range.start.min(range.start)..self.range.end.max(range.end),
        };
        self.count = self.count.saturating_add(count_bytes(operand));
    }

    fn verify_read(&self, operand: &BufferView) -> Result<()> {
        let range = compute_byte_range(&operand.layout, operand.dtype);
        ensure!(
            contains_range(&self.range, &range)
                && (operand.layout.may_overlap() || count_bytes(operand) <= self.count),
            "bytes {range:?} are read, but only {} bytes within {:?} have been written",
            self.count,
            self.range
        );
        Ok(())
    }
}

fn count_bytes(operand: &BufferView) -> usize {
    operand.layout.len().saturating_mul(operand.dtype.size())
}

/// Tracks which buffer occupies each byte while a plan runs. An alias is a buffer of its own.
struct MemoryState<'a, K> {
    plan: &'a AllocatedPlan<K>,
    occupants: Occupants,
    /// The base and offset of each buffer that has been accessed.
    starts: Vec<Option<(u32, usize)>>,
    overwritten_by: Vec<Option<BufferId>>,
}

impl<K: Kernel> MemoryState<'_, K> {
    fn record_access(&mut self, index: usize, slot: usize) -> Result<()> {
        let (plan, instruction) = (self.plan, &self.plan.instructions[index]);
        let (operand, address) =
            (&instruction.operands[slot], plan.addresses[plan.operand_address_range(index)][slot]);
        let (buffer, base, start) = (operand.buffer, address.base, address.buffer_start(operand));
        let end = start.saturating_add(plan.buffers[buffer].bytes);
        if let Some(other) = self.overwritten_by[buffer] {
            bail!("it is still live, but buffer {other} has overwritten it");
        }
        if let Some(previous) = self.starts[buffer].replace((base, start)) {
            ensure!(previous == (base, start), "it moved from {previous:?} to {:?}", (base, start));
            return Ok(());
        }
        ensure!(
            base != 0 || start.is_multiple_of(K::ALIGNMENT) && end <= plan.arena_bytes,
            "bytes {start}..{end} must be aligned to {} and within the arena of {} bytes",
            K::ALIGNMENT,
            plan.arena_bytes
        );
        if start == end {
            return Ok(());
        }
        for other in self.occupants.assign_range([(base, start), (base, end)], buffer) {
            let is_same_address = self.starts[other] == Some((base, start));
            ensure!(
                can_replace_buffer(instruction, slot, other, is_same_address),
                "it overlaps buffer {other}, which is live"
            );
            self.overwritten_by[other] = Some(buffer);
        }
        Ok(())
    }
}

/// Returns whether operand `slot` of `instruction` may overwrite memory of the buffer `old`.
fn can_replace_buffer<K: Kernel>(
    instruction: &Instruction<K>,
    slot: usize,
    old: BufferId,
    is_same_address: bool,
) -> bool {
    let mut uses = instruction.operands.iter().enumerate().filter(|(_, x)| x.buffer == old);
    slot >= instruction.input_count
        && uses.all(|(input, operand)| {
            input < instruction.input_count
                && is_same_address
                && operand.has_same_layout(&instruction.operands[slot])
                && instruction.kernel.can_overwrite(slot, input)
        })
}
