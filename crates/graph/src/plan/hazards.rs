//! Dependencies between instructions: data dependencies, and hazards from memory reuse.

use std::collections::BTreeMap;

use smallvec::SmallVec;

use super::{AllocatedPlan, BufferId};

/// A longer list of a buffer's users is replaced by the first instruction that depends on all of
/// them. Otherwise a buffer that is written and read in `n` slices would cause `n^2` dependencies.
const MAX_TRACKED_USERS: usize = 32;

type Users = SmallVec<usize, 3>;

#[derive(Clone, Default)]
struct BufferUses {
    readers: Users,
    /// These write disjoint parts of the buffer.
    writers: Users,
    /// The buffers that previously occupied its memory. `None` until its first use.
    predecessors: Option<SmallVec<BufferId, 2>>,
}

/// Returns, for each instruction, earlier instructions that it depends on. The other
/// dependencies follow by transitivity.
pub(crate) fn compute_dependencies<K>(plan: &AllocatedPlan<K>) -> Vec<Vec<usize>> {
    let (mut uses, mut occupants) =
        (vec![BufferUses::default(); plan.buffers.len()], Occupants::default());
    let mut addresses = plan.addresses.iter();
    let mut dependencies = Vec::with_capacity(plan.instructions.len());
    for (index, instruction) in plan.instructions.iter().enumerate() {
        let mut earlier = Vec::new();
        let mut depend_on = |users: &mut Users| {
            earlier.extend(users.iter().filter(|&&user| user != index));
            if users.len() > MAX_TRACKED_USERS {
                *users = [index].into();
            }
        };
        for (position, (operand, address)) in
            instruction.operands.iter().zip(&mut addresses).enumerate()
        {
            let buffer = operand.buffer;
            if uses[buffer].predecessors.is_none() {
                let start = address.buffer_start(operand);
                let end = start + plan.buffers[buffer].bytes.max(1);
                uses[buffer].predecessors = Some(
                    occupants
                        .assign_range([start, end].map(|offset| (address.base, offset)), buffer),
                );
            }
            if position < instruction.input_count {
                depend_on(&mut uses[buffer].writers);
                uses[buffer].readers.push(index);
                continue;
            }
            depend_on(&mut uses[buffer].readers);
            let mut predecessors = uses[buffer].predecessors.take().unwrap_or_default();
            for &other in &predecessors {
                depend_on(&mut uses[other].readers);
                depend_on(&mut uses[other].writers);
            }
            if predecessors.len() > MAX_TRACKED_USERS {
                // Later writers depend on the readers, and so on the predecessors too.
                predecessors.clear();
                uses[buffer].readers.push(index);
            }
            uses[buffer].predecessors = Some(predecessors);
            uses[buffer].writers.push(index);
        }
        dependencies.push(earlier);
    }
    dependencies
}

/// A base, and an offset from it.
type MemoryPosition = (u32, usize);

/// The buffer that last occupied each memory range, keyed by the start of the range.
#[derive(Default)]
pub(super) struct Occupants(BTreeMap<MemoryPosition, Option<BufferId>>);

impl Occupants {
    /// Assigns `start..end` to `buffer`, and returns the buffers that it evicts.
    pub(super) fn assign_range(
        &mut self,
        [start, end]: [MemoryPosition; 2],
        buffer: BufferId,
    ) -> SmallVec<BufferId, 2> {
        for boundary in [start, end] {
            let occupant =
                self.0.range(..=boundary).next_back().and_then(|(_, occupant)| *occupant);
            self.0.insert(boundary, occupant);
        }
        let evicted = self
            .0
            .extract_if(start..end, |_, _| true)
            .filter_map(|(_, occupant)| occupant)
            .collect();
        self.0.insert(start, Some(buffer));
        evicted
    }
}

#[cfg(test)]
mod tests {
    use tensor_core::{DType, Layout};

    use super::*;
    use crate::plan::instruction::Address;
    use crate::plan::{Buffer, BufferSource, BufferView, Instruction};

    /// Builds a plan of instructions that each access one of two buffers at the same address.
    fn build_plan(accesses: &[(BufferId, bool)]) -> AllocatedPlan<()> {
        let instruction = |&(buffer, is_read): &(BufferId, bool)| Instruction {
            kernel: (),
            nodes: Default::default(),
            operands: vec![BufferView {
                buffer,
                dtype: DType::U8,
                layout: Layout::contiguous([1]),
            }],
            input_count: is_read.into(),
            fallible: false,
        };
        AllocatedPlan {
            nodes: Vec::new(),
            outputs: Vec::new(),
            buffers: vec![Buffer { source: BufferSource::Temporary, bytes: 1 }; 2],
            external_buffers: Vec::new(),
            instructions: accesses.iter().map(instruction).collect(),
            addresses: vec![Address { base: 0, offset: 0 }; accesses.len()],
            first_operands: (0..accesses.len()).collect(),
            arena_bytes: 1,
            live_bytes: 1,
        }
    }

    #[test]
    fn dependencies_are_complete_and_linear_in_number() {
        // Buffer 0 is written, read, and then both in turn. Buffer 1 reuses its memory.
        let access = |index: usize| match index / 200 {
            0 => (0, false),
            1 => (0, true),
            2 => (0, index % 2 == 1),
            _ => (1, false),
        };
        let accesses: Vec<_> = (0..800).map(access).collect();
        let dependencies = compute_dependencies(&build_plan(&accesses));
        assert!(dependencies.iter().map(Vec::len).sum::<usize>() < MAX_TRACKED_USERS * 800);

        for later in (0..800).step_by(7) {
            let mut is_reached = vec![false; later + 1];
            is_reached[later] = true;
            for index in (0..=later).rev() {
                let conflicts = accesses[index] != accesses[later];
                assert!(is_reached[index] || !conflicts, "{later} must depend on {index}");
                if is_reached[index] {
                    dependencies[index].iter().for_each(|&earlier| is_reached[earlier] = true);
                }
            }
        }
    }
}
