//! Reordering of a pass's steps, so that chains become long.
//!
//! A step that would interrupt a chain moves before it, or else after it. No read of a tensor moves
//! past a write, so an update can stay in place.

use super::chains::is_chainable;
use super::get_min_chain_len;
use crate::region::builder::PerStep;
use crate::region::program::MAX_SLOTS;
use crate::region::step::RegionStep;
use crate::region::{AxisSet, StepKind};
use crate::simd::SimdIsa;

/// The position of a step relative to a chain.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    Before,
    Within,
    After,
}

/// The chain that the next step may join.
#[derive(Default)]
struct OpenChain {
    number: usize,
    /// The axes of its steps, if it has any.
    axes: Option<AxisSet>,
    load_count: usize,
    /// Whether a step after it reads a tensor, which the chain must then not overwrite.
    has_deferred_read: bool,
}

/// Reorders `steps`, and returns `step_axes` in the new order.
pub(in crate::region) fn schedule_steps(
    steps: &mut PerStep<RegionStep>,
    step_axes: PerStep<AxisSet>,
    simd_isa: SimdIsa,
) -> PerStep<AxisSet> {
    if get_min_chain_len(simd_isa).is_none() {
        return step_axes;
    }
    let keys = assign_chains_and_phases(steps, &step_axes);
    if keys.is_sorted() {
        return step_axes;
    }
    let mut order: Vec<usize> = (0..steps.len()).collect();
    order.sort_by_key(|&index| keys[index]);
    let mut new_indices = vec![0; steps.len()];
    order.iter().enumerate().for_each(|(new_index, &index)| new_indices[index] = new_index);
    *steps = order.iter().map(|&index| steps[index].clone()).collect();
    for operand in steps.iter_mut().flat_map(|step| &mut step.operands) {
        operand.0 = new_indices[operand.0];
    }
    order.iter().map(|&index| step_axes[index]).collect()
}

/// Returns the number of each step's chain, and its phase.
fn assign_chains_and_phases(
    steps: &[RegionStep],
    step_axes: &[AxisSet],
) -> PerStep<(usize, Phase)> {
    // A step whose value is stored may write it directly, so it must not move before any read.
    let mut may_write: PerStep<bool> = steps.iter().map(|step| step.kind.is_write()).collect();
    for store in steps.iter().filter(|step| matches!(step.kind, StepKind::Store(_))) {
        may_write[store.operands[0].0] = true;
    }
    let is_load = |index: usize| matches!(steps[index].kind, StepKind::Load(_));
    let (mut keys, mut chain) = (PerStep::<(usize, Phase)>::new(), OpenChain::default());
    for (index, step) in steps.iter().enumerate() {
        // More loads cannot be slots of one chain, and their tiles would exceed the L1 cache.
        let is_full = is_load(index) && chain.load_count == MAX_SLOTS;
        if is_full || may_write[index] && is_chainable(step.kind) && chain.has_deferred_read {
            chain = OpenChain { number: chain.number + 1, ..OpenChain::default() };
        }
        let operands = step.operands.iter().map(|operand| keys[operand.0]);
        let latest = operands.fold((chain.number, Phase::Before), Ord::max).1;
        let (axes, can_hoist) = (step_axes[index], latest == Phase::Before && !may_write[index]);
        let phase = match chain.axes {
            None if !is_chainable(step.kind) => Phase::Before,
            _ if !is_chainable(step.kind) && can_hoist => Phase::Before,
            _ if !is_chainable(step.kind) => Phase::After,
            Some(chain_axes) if axes == chain_axes && latest != Phase::After => Phase::Within,
            // A step over fewer axes is cheap, and does not end the chain.
            Some(chain_axes) if !(chain_axes - axes).is_empty() && can_hoist => Phase::Before,
            _ => {
                chain = OpenChain {
                    number: chain.number + 1,
                    axes: Some(axes),
                    ..OpenChain::default()
                };
                Phase::Within
            }
        };
        chain.load_count += usize::from(is_load(index));
        chain.has_deferred_read |= phase == Phase::After
            && (is_load(index) || step.operands.iter().any(|operand| is_load(operand.0)));
        keys.push((chain.number, phase));
    }
    keys
}
