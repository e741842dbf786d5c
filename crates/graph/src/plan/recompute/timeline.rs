//! Buffer live ranges, and the instruction schedule that results from dropping buffers.

use std::ops::Range;

use crate::ir::Op;
use crate::optimize::CostModel;
use crate::plan::{
    Buffer, BufferId, BufferSource, Instruction, Kernel, Nodes, UnallocatedPlan, estimate_time_ns,
};

/// Whether each buffer is dropped.
pub(super) type DropMask = Vec<bool>;

/// A buffer that may be dropped.
pub(super) struct Candidate {
    pub(super) buffer: BufferId,
    pub(super) bytes: usize,
    /// The index of its first writer.
    pub(super) first_write: usize,
    /// The index of its last use before the peak.
    pub(super) last_early_use: usize,
    pub(super) is_read_late: bool,
    /// The time of its writers, in nanoseconds.
    pub(super) recompute_cost: f64,
}

/// One execution of an instruction.
struct Execution {
    instruction: usize,
    is_replay: bool,
}

pub(super) struct Timeline<'a, K> {
    plan: &'a UnallocatedPlan<K>,
    /// The index of the first instruction after the peak.
    pub(super) peak_index: usize,
    /// Sorted by `first_write`.
    pub(super) candidates: Vec<Candidate>,
}

impl<'a, K: Kernel> Timeline<'a, K> {
    pub(super) fn new(plan: &'a UnallocatedPlan<K>, nodes: &Nodes, cost: &CostModel) -> Self {
        let peak_index = find_peak_memory_index(plan);
        let mut found: Vec<Option<Candidate>> = plan.buffers.iter().map(|_| None).collect();
        let mut pinned: Vec<_> =
            plan.buffers.iter().map(|buffer| buffer.source != BufferSource::Temporary).collect();
        plan.assignments.iter().for_each(|copy| pinned[copy.operands[0].buffer] = true);
        for (position, instruction) in plan.instructions.iter().enumerate() {
            let runs_once = must_run_once(instruction, nodes);
            for output in instruction.outputs() {
                let (buffer, bytes) = (output.buffer, plan.buffers[output.buffer].bytes);
                pinned[buffer] |= runs_once || position >= peak_index;
                let candidate = found[buffer].get_or_insert(Candidate {
                    buffer,
                    bytes,
                    first_write: position,
                    last_early_use: position,
                    is_read_late: false,
                    recompute_cost: 0.0,
                });
                candidate.recompute_cost += estimate_time_ns(instruction, nodes, cost);
            }
            for operand in &instruction.operands {
                match &mut found[operand.buffer] {
                    Some(candidate) if position < peak_index => candidate.last_early_use = position,
                    Some(candidate) => candidate.is_read_late = true,
                    None => {}
                }
            }
        }
        let mut candidates: Vec<_> = found.into_iter().flatten().collect();
        candidates.retain(|candidate| !pinned[candidate.buffer] && candidate.bytes > 0);
        candidates.sort_by_key(|candidate| candidate.first_write);
        Self { plan, peak_index, candidates }
    }

    pub(super) fn create_empty_drop_mask(&self) -> DropMask {
        vec![false; self.plan.buffers.len()]
    }

    pub(super) fn instruction_count(&self) -> usize {
        self.plan.instructions.len()
    }

    /// Returns all executions in order. A replay directly precedes its first use after the peak.
    fn schedule_executions(&self, dropped: &[bool]) -> Vec<Execution> {
        let mut needed_at = vec![None; dropped.len()];
        let mut times = Vec::with_capacity(2 * self.instruction_count());
        for (position, instruction) in self.plan.instructions.iter().enumerate().rev() {
            let late_time = if position < self.peak_index {
                let outputs = instruction.outputs().iter();
                outputs.filter_map(|output| needed_at[output.buffer]).min()
            } else {
                Some(position)
            };
            times.push((position, position));
            let Some(time) = late_time else { continue };
            times.extend((time != position).then_some((time, position)));
            for input in instruction.inputs().iter().filter(|input| dropped[input.buffer]) {
                let first = needed_at[input.buffer].get_or_insert(time);
                *first = time.min(*first);
            }
        }
        times.sort_unstable();
        let execution =
            |(time, instruction)| Execution { instruction, is_replay: time != instruction };
        times.into_iter().map(execution).collect()
    }

    /// Calls `visit` with the execution index, operand index and buffer of each operand, from the
    /// last execution to the first. Duplicate buffers are numbered after the original ones.
    fn visit_operands_in_reverse(
        &self,
        executions: &[Execution],
        dropped: &[bool],
        mut visit: impl FnMut(usize, usize, BufferId),
    ) {
        let mut read_later: Vec<_> = self
            .plan
            .buffers
            .iter()
            .map(|buffer| buffer.source != BufferSource::Temporary)
            .collect();
        self.plan.assignments.iter().for_each(|copy| read_later[copy.operands[0].buffer] = true);
        for (position, execution) in executions.iter().enumerate().rev() {
            let instruction = &self.plan.instructions[execution.instruction];
            let is_late = execution.is_replay || execution.instruction >= self.peak_index;
            for (slot, operand) in instruction.operands.iter().enumerate() {
                let (buffer, is_input) = (operand.buffer, slot < instruction.input_count);
                // A replay writes all its outputs. A retained output is overwritten with identical
                // bits, unless it is dead.
                let is_dead_write = execution.is_replay && !is_input && !read_later[buffer];
                let uses_duplicate = is_dead_write || (is_late && dropped[buffer]);
                read_later[buffer] |= is_input && !uses_duplicate;
                visit(position, slot, if uses_duplicate { dropped.len() + buffer } else { buffer });
            }
        }
    }

    /// Returns the bytes of temporaries that are live during each execution.
    pub(super) fn count_live_bytes_per_execution(&self, dropped: &[bool]) -> Vec<usize> {
        let (executions, buffers) = (self.schedule_executions(dropped), &self.plan.buffers);
        let mut live_ranges = vec![None; 2 * buffers.len()];
        for copy in &self.plan.assignments {
            live_ranges[copy.operands[0].buffer] = Some(executions.len()..executions.len());
        }
        self.visit_operands_in_reverse(&executions, dropped, |position, _, buffer| {
            live_ranges[buffer].get_or_insert(position..position + 1).start = position;
        });
        let live_ranges = live_ranges.into_iter().zip(buffers.iter().cycle());
        sum_span_bytes_per_index(
            executions.len(),
            live_ranges.filter_map(|(live_range, buffer)| {
                Some((live_range?, get_buffer_arena_bytes(buffer)))
            }),
        )
    }

    pub(super) fn insert_recomputation(&self, dropped: &[bool]) -> UnallocatedPlan<K> {
        let (executions, mut plan) = (self.schedule_executions(dropped), self.plan.clone());
        let duplicate =
            |buffer: &Buffer| Buffer { source: BufferSource::Temporary, bytes: buffer.bytes };
        plan.buffers.extend(self.plan.buffers.iter().map(duplicate));
        let copy = |execution: &Execution| self.plan.instructions[execution.instruction].clone();
        plan.instructions = executions.iter().map(copy).collect();
        self.visit_operands_in_reverse(&executions, dropped, |position, slot, buffer| {
            plan.instructions[position].operands[slot].buffer = buffer;
        });
        plan
    }
}

fn get_buffer_arena_bytes(buffer: &Buffer) -> usize {
    if buffer.source == BufferSource::Temporary { buffer.bytes } else { 0 }
}

/// Returns, for each of `len` indices, the total bytes of the `spans` that contain it.
pub(super) fn sum_span_bytes_per_index(
    len: usize,
    spans: impl Iterator<Item = (Range<usize>, usize)>,
) -> Vec<usize> {
    let mut changes = vec![0_usize; len + 1];
    for (span, bytes) in spans {
        changes[span.start] = changes[span.start].wrapping_add(bytes);
        changes[span.end] = changes[span.end].wrapping_sub(bytes);
    }
    let sum = |total: &mut usize, &change| {
        *total = total.wrapping_add(change);
        Some(*total)
    };
    changes[..len].iter().scan(0, sum).collect()
}

/// Returns the index at which the most bytes are between their first and last read. That excludes
/// weight gradients, which are live too, but cannot be recomputed cheaply.
fn find_peak_memory_index<K: Kernel>(plan: &UnallocatedPlan<K>) -> usize {
    let mut read_ranges = vec![None; plan.buffers.len()];
    for (position, instruction) in plan.instructions.iter().enumerate() {
        for input in instruction.inputs() {
            read_ranges[input.buffer].get_or_insert(position + 1..0).end = position + 1;
        }
    }
    let read_ranges = read_ranges.into_iter().zip(&plan.buffers);
    let read_ranges = read_ranges
        .filter_map(|(read_range, buffer)| Some((read_range?, get_buffer_arena_bytes(buffer))));
    let pending_bytes = sum_span_bytes_per_index(plan.instructions.len(), read_ranges);
    (0..pending_bytes.len()).rev().max_by_key(|&position| pending_bytes[position]).unwrap_or(0)
}

/// Returns whether `instruction` contains a custom op or a collective, which must run exactly once.
fn must_run_once<K: Kernel>(instruction: &Instruction<K>, nodes: &Nodes) -> bool {
    match instruction.kernel.nested_plan() {
        Some((body, _)) => body.instructions.iter().any(|inner| must_run_once(inner, &body.nodes)),
        None => {
            !instruction.kernel.is_data_movement()
                && matches!(nodes[instruction.nodes[0]].op, Op::Custom(_))
        }
    }
}
