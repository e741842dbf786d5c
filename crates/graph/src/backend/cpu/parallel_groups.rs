//! Inter-op parallelism: finds cheap instructions that can run concurrently.
//!
//! An expensive instruction is parallelized internally. A cheap one is not, so on many cores the
//! cheap instructions of a step, such as the optimizer's, would dominate its time.

use smallvec::SmallVec;

use super::{AllocatedPlan, Instruction, Kernel, TARGET};
use crate::plan::{compute_dependencies, estimate_time_ns};

/// The approximate minimum cost of a task that is worth running on another thread, in nanoseconds.
const TASK_COST: usize = 2048;
const MAX_CHEAP_COST: usize = 8 * TASK_COST;
/// The maximum distance that an instruction is hoisted. Values computed too early are evicted.
const LOOKAHEAD: usize = 128;

/// Mutually independent instructions.
#[derive(Debug)]
pub(crate) struct ParallelGroup {
    pub(super) members: SmallVec<usize, 2>,
    total_cost: usize,
    max_cost: usize,
}

impl ParallelGroup {
    /// Returns whether the members finish sooner in parallel on `threads` threads than serially.
    pub(super) fn should_run_in_parallel(&self, threads: usize) -> bool {
        let cost_on =
            |threads: usize, cost: usize| cost / (cost / TASK_COST).clamp(1, threads.max(1));
        let parallel_cost =
            cost_on(threads / self.members.len(), self.max_cost).max(self.total_cost / threads);
        let serial_cost = cost_on(threads, self.max_cost) + self.total_cost - self.max_cost;
        parallel_cost + TASK_COST < serial_cost
    }
}

/// Partitions all instructions into groups, in a valid execution order.
pub(super) fn find_parallel_groups(allocated: &AllocatedPlan) -> Vec<ParallelGroup> {
    let is_eligible = |instruction: &Instruction| {
        !instruction.fallible
            && matches!(
                instruction.kernel,
                Kernel::Region(_)
                    | Kernel::Prepared { .. }
                    | Kernel::Copy(Some(_))
                    | Kernel::StridedMemcpy(_)
            )
    };
    let cost_if_cheap = |instruction: &Instruction| {
        Some(estimate_time_ns(instruction, &allocated.nodes, &TARGET.cost).ceil() as usize)
            .filter(|&cost| is_eligible(instruction) && cost <= MAX_CHEAP_COST)
    };
    let costs: Vec<_> = allocated.instructions.iter().map(cost_if_cheap).collect();
    let singleton = |index: usize| ParallelGroup {
        members: SmallVec::from([index]),
        total_cost: costs[index].unwrap_or(0),
        max_cost: costs[index].unwrap_or(0),
    };
    if costs.iter().flatten().sum::<usize>() < MAX_CHEAP_COST {
        return (0..costs.len()).map(singleton).collect();
    }
    let (predecessors, mut groups) = (compute_dependencies(allocated), Vec::new());
    let mut group_of = vec![usize::MAX; costs.len()];
    for first in 0..costs.len() {
        if group_of[first] < groups.len() {
            continue;
        }
        let mut group = singleton(first);
        // A parameter write must not move ahead of a fallible instruction.
        let ahead =
            (first + 1..costs.len()).take(if costs[first].is_some() { LOOKAHEAD } else { 0 });
        for index in ahead.take_while(|&index| !allocated.instructions[index].fallible) {
            let is_ready = || {
                group_of[index] == usize::MAX
                    && predecessors[index].iter().rev().all(|&other| group_of[other] < groups.len())
            };
            if let Some(cost) = costs[index].filter(|_| is_ready()) {
                group.members.push(index);
                (group.total_cost, group.max_cost) =
                    (group.total_cost + cost, group.max_cost.max(cost));
            }
        }
        group.members.iter().for_each(|&index| group_of[index] = groups.len());
        groups.push(group);
    }
    groups
}
