//! In-place writes: reuses the memory of dead values for results.

use std::ops::RangeInclusive;

use super::{BufferSource, BufferView, Instruction, Kernel};
use crate::plan::{BufferId, UnallocatedPlan};

/// Returns the first and last instruction that access the storage that each buffer owns.
pub(super) fn compute_live_ranges<K: Kernel>(
    plan: &UnallocatedPlan<K>,
) -> Vec<Option<RangeInclusive<usize>>> {
    let mut live_ranges: Vec<Option<RangeInclusive<usize>>> = vec![None; plan.buffers.len()];
    for (index, instruction) in plan.instructions.iter().enumerate() {
        for operand in &instruction.operands {
            let live_range = &mut live_ranges[plan.resolve_alias(operand.buffer)];
            *live_range =
                Some(live_range.as_ref().map_or(index, |live_range| *live_range.start())..=index);
        }
    }
    live_ranges
}

/// Returns whether `instruction` can write its operand `output` over `buffer`, which it reads.
fn can_overwrite_input<K: Kernel>(
    plan: &UnallocatedPlan<K>,
    instruction: &Instruction<K>,
    output: usize,
    buffer: BufferId,
) -> bool {
    let target = &instruction.operands[output];
    let mut readers = instruction
        .operands
        .iter()
        .enumerate()
        .filter(|(_, operand)| plan.resolve_alias(operand.buffer) == buffer);
    plan.buffers[buffer].bytes == plan.buffers[target.buffer].bytes
        && plan.covers_whole_buffer(target)
        && readers.all(|(input, operand)| {
            input < instruction.input_count
                && operand.has_same_layout(target)
                && instruction.kernel.can_overwrite(output, input)
        })
}

/// Returns whether the first write of `new` follows the last read of `old`.
pub(super) fn can_reuse_buffer<K: Kernel>(
    plan: &UnallocatedPlan<K>,
    live_ranges: &[Option<RangeInclusive<usize>>],
    old: BufferId,
    new: BufferId,
) -> bool {
    let (Some(old_range), Some(new_range)) = (&live_ranges[old], &live_ranges[new]) else {
        return true;
    };
    let (first_write, writer) = (new_range.start(), &plan.instructions[*new_range.start()]);
    let mut outputs = (0..writer.operands.len())
        .filter(|&slot| plan.resolve_alias(writer.operands[slot].buffer) == new);
    old_range.end() < first_write
        || (old_range.end() == first_write
            && outputs.all(|output| can_overwrite_input(plan, writer, output, old)))
}

/// Moves instructions that only compute parameter updates after the last fallible one, so that they
/// can write in place. One that reads much more than it writes stays, to free its inputs early.
pub(crate) fn postpone_updates<K: Kernel>(plan: &mut UnallocatedPlan<K>) {
    const MAX_READ_TO_WRITE_RATIO: usize = 4;
    let Some(last) = plan.instructions.iter().rposition(|instruction| instruction.fallible) else {
        return;
    };
    let (mut is_new, mut has_dependents) =
        (vec![false; plan.buffers.len()], vec![false; plan.buffers.len()]);
    plan.assignments.iter().for_each(|copy| is_new[copy.operands[0].buffer] = true);
    let bytes = |operands: &[BufferView]| {
        operands.iter().map(|x| plan.buffers[x.buffer].bytes).fold(0, usize::saturating_add)
    };
    let mut moves = vec![false; last];
    for (index, instruction) in plan.instructions[..=last].iter().enumerate().rev() {
        let (inputs, outputs) = (instruction.inputs(), instruction.outputs());
        if !instruction.fallible
            && outputs.iter().any(|x| is_new[x.buffer])
            && !outputs.iter().any(|x| has_dependents[x.buffer])
            && bytes(inputs) / MAX_READ_TO_WRITE_RATIO <= bytes(outputs)
        {
            moves[index] = true;
        } else {
            instruction.operands.iter().for_each(|x| has_dependents[x.buffer] = true);
        }
    }
    let mut moves = moves.into_iter();
    let moved: Vec<_> =
        plan.instructions.extract_if(..last, |_| moves.next() == Some(true)).collect();
    let insert_index = last + 1 - moved.len();
    plan.instructions.splice(insert_index..insert_index, moved);
}

/// Aliases each new value to its parameter, if no later instruction can fail or read the old value.
/// The other values are copied at the end of the plan.
pub(super) fn alias_parameter_updates<K: Kernel>(plan: &mut UnallocatedPlan<K>) {
    let live_ranges = compute_live_ranges(plan);
    let safe_from = plan
        .instructions
        .iter()
        .rposition(|instruction| instruction.fallible)
        .map_or(0, |last| last + 1);
    let mut is_written_after_failure = vec![false; plan.buffers.len()];
    for instruction in plan
        .instructions
        .iter()
        .filter(|instruction| !instruction.kernel.skips_writes_after_failure())
    {
        instruction
            .outputs()
            .iter()
            .for_each(|output| is_written_after_failure[output.buffer] = true);
    }
    let mut copies = std::mem::take(&mut plan.assignments);
    copies.retain(|copy| {
        let (value, parameter) = (&copy.operands[0], &copy.operands[1]);
        let is_compatible = plan.buffers[value.buffer].source == BufferSource::Temporary
            && value.has_same_layout(parameter)
            && plan.covers_whole_buffer(value);
        let is_safe = live_ranges[value.buffer]
            .as_ref()
            .is_some_and(|live_range| *live_range.start() >= safe_from)
            && !is_written_after_failure[value.buffer];
        let in_place = is_compatible
            && is_safe
            && can_reuse_buffer(plan, &live_ranges, parameter.buffer, value.buffer);
        if in_place {
            plan.buffers[value.buffer].source = BufferSource::Alias(parameter.buffer);
        }
        !in_place
    });
    plan.instructions.append(&mut copies);
}

/// Aliases the temporaries in a chain of partial updates to the output in which the chain ends.
pub(super) fn alias_update_chains<K: Kernel>(plan: &mut UnallocatedPlan<K>) {
    let live_ranges = compute_live_ranges(plan);
    for index in (0..plan.instructions.len()).rev() {
        if !plan.instructions[index].kernel.is_partial_update() {
            continue;
        }
        for output in plan.instructions[index].input_count..plan.instructions[index].operands.len()
        {
            let instruction = &plan.instructions[index];
            let written = instruction.operands[output].buffer;
            let owner = plan.resolve_alias(written);
            let is_first_write = live_ranges[written].as_ref().is_some_and(|x| *x.start() == index);
            if !is_first_write || !matches!(plan.buffers[owner].source, BufferSource::Output(_)) {
                continue;
            }
            let base = instruction.inputs().iter().map(|input| input.buffer).find(|&buffer| {
                plan.buffers[buffer].source == BufferSource::Temporary
                    && live_ranges[buffer].as_ref().is_some_and(|x| *x.end() == index)
                    && can_overwrite_input(plan, instruction, output, buffer)
            });
            if let Some(base) = base {
                plan.buffers[base].source = BufferSource::Alias(owner);
            }
        }
    }
}

/// Aliases each result to an input whose last use is the same instruction. That input's cache
/// lines are already loaded.
pub(super) fn reuse_dead_inputs<K: Kernel>(plan: &mut UnallocatedPlan<K>) {
    let mut live_ranges = compute_live_ranges(plan);
    for index in 0..plan.instructions.len() {
        for output in plan.instructions[index].input_count..plan.instructions[index].operands.len()
        {
            let instruction = &plan.instructions[index];
            let output_buffer = instruction.operands[output].buffer;
            let is_temporary =
                |buffer: BufferId| plan.buffers[buffer].source == BufferSource::Temporary;
            let Some(live_range) = live_ranges[output_buffer]
                .clone()
                .filter(|live_range| *live_range.start() == index && is_temporary(output_buffer))
            else {
                continue;
            };
            let is_last_use = |buffer: BufferId| {
                is_temporary(buffer)
                    && live_ranges[buffer]
                        .as_ref()
                        .is_some_and(|live_range| *live_range.end() == index)
            };
            let mut inputs =
                instruction.inputs().iter().map(|input| plan.resolve_alias(input.buffer));
            if let Some(dead) = inputs.find(|&buffer| {
                is_last_use(buffer) && can_overwrite_input(plan, instruction, output, buffer)
            }) {
                plan.buffers[output_buffer].source = BufferSource::Alias(dead);
                live_ranges[dead] = Some(live_range);
            }
        }
    }
}
