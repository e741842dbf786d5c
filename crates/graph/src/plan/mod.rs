//! A plan: a flat list of instructions over one arena, for kernels of any device.
//!
//! A backend emits the instructions. This module's passes fit them to a memory budget, make them
//! write in place over dead values, and assign addresses.

mod cost;
mod hazards;
mod in_place;
mod instruction;
mod memory;
mod recompute;
mod text;
mod verify;

use tensor_core::Shape;

pub(crate) use cost::estimate_time_ns;
pub(crate) use hazards::compute_dependencies;
pub(crate) use in_place::postpone_updates;
pub(crate) use instruction::{
    AllocatedPlan, Buffer, BufferId, BufferSource, BufferView, Instruction, UnallocatedPlan,
};
pub(crate) use memory::assign_addresses;
pub(crate) use text::{InstructionText, PlanSummary};
pub(crate) use verify::{verify_addresses, verify_instructions};

use crate::Result;
use crate::ir::Node;
use crate::optimize::CostModel;

/// The interface between the planner and a backend's kernels.
pub(crate) trait Kernel: Clone {
    /// The alignment of each temporary: a cache line, and the widest SIMD vector.
    const ALIGNMENT: usize = 64;

    /// Returns whether operand `output` can alias operand `input`, given equal layouts.
    fn can_overwrite(&self, output: usize, input: usize) -> bool;

    /// Returns whether the kernel must first copy an input to an output, unless they are aliased.
    fn is_partial_update(&self) -> bool {
        false
    }

    /// Returns whether the kernel skips its writes after an earlier instruction has failed.
    fn skips_writes_after_failure(&self) -> bool {
        true
    }

    /// Returns its name in a printed plan, or `None` to list its ops. `first` is the first op's
    /// name.
    fn label(&self, first: &str) -> Option<String>;

    /// Returns the nested plan that the kernel runs, and its repeat count.
    fn nested_plan(&self) -> Option<(&AllocatedPlan<Self>, usize)>;

    /// Returns whether it only copies or sums node values that other instructions computed.
    fn is_data_movement(&self) -> bool;
}

impl<K: Kernel> UnallocatedPlan<K> {
    /// Recomputes values until the arena takes at most `budget` bytes.
    pub(crate) fn fit_to_budget(
        self,
        nodes: &Nodes,
        cost: &CostModel,
        budget: Option<usize>,
    ) -> Result<Self> {
        let Some(budget) = budget else { return Ok(self) };
        let arena_bytes = |plan: Self| {
            Ok(memory::ArenaAllocation::new(&plan.with_in_place_writes())?.arena_bytes)
        };
        recompute::fit_to_budget(self, nodes, cost, budget, arena_bytes)
    }

    /// Makes each chain of partial updates that ends in an output operate on that output.
    pub(crate) fn alias_update_chains(&mut self) {
        in_place::alias_update_chains(self);
    }

    /// Returns, for each pair of buffers with equal layouts, whether the second can reuse the
    /// first.
    pub(crate) fn can_share_buffers(
        &self,
        pairs: impl Iterator<Item = [BufferId; 2]>,
    ) -> Vec<bool> {
        let live_ranges = in_place::compute_live_ranges(self);
        pairs.map(|[old, new]| in_place::can_reuse_buffer(self, &live_ranges, old, new)).collect()
    }

    /// Makes results overwrite old parameter values and dead inputs.
    pub(crate) fn with_in_place_writes(mut self) -> Self {
        in_place::alias_parameter_updates(&mut self);
        in_place::reuse_dead_inputs(&mut self);
        self
    }
}

type Nodes = [Node<Shape>];
