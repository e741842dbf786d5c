//! Partitioning of a pass's steps into chains.

use std::ops::Range;

use smallvec::SmallVec;

use crate::op::{BinaryOp, UnaryOp};
use crate::region::builder::PerStep;
use crate::region::program::MAX_SLOTS;
use crate::region::step::RegionStep;
use crate::region::{AxisSet, ElementwiseOp, StepKind};

/// The steps whose values a chain reads from memory or writes to it.
pub(in crate::region) type Slots = SmallVec<usize, MAX_SLOTS>;

/// Returns whether a step takes only a few instructions. The others are bound by arithmetic, and
/// their interpreted loops overlap more iterations.
pub(super) fn is_chainable(kind: StepKind) -> bool {
    use BinaryOp::{Add, And, Div, Max, Min, Mul, Or, Sub, Xor};
    use UnaryOp::{Abs, Ceil, Floor, Neg, Not, Recip, Relu, Round, Rsqrt, Sign, Sqrt};
    matches!(
        kind,
        StepKind::Merged(_)
            | StepKind::Apply(
                ElementwiseOp::Unary(
                    Neg | Abs | Sign | Relu | Not | Ceil | Floor | Round | Recip | Sqrt | Rsqrt
                ) | ElementwiseOp::Binary(Add | Sub | Mul | Div | Min | Max | And | Or | Xor)
                    | ElementwiseOp::Compare(_)
                    | ElementwiseOp::Select
            )
    )
}

/// Returns the longest ranges of chainable steps that have the same axes, and not too many slots.
pub(super) fn find_chains(
    steps: &[RegionStep],
    step_axes: &[AxisSet],
) -> SmallVec<(Range<usize>, Slots), 1> {
    let mut last_use: PerStep<usize> = (0..steps.len()).collect();
    for (index, step) in steps.iter().enumerate() {
        step.operands.iter().for_each(|operand| last_use[operand.0] = index);
    }
    // Returns the slots of the chain from `start`, after step `index` is appended to it.
    let extend_slots = |mut slots: Slots, start: usize, index: usize| {
        for value in steps[index].operands.iter().map(|operand| operand.0).chain([index]) {
            if !matches!(steps[value].kind, StepKind::Literal(_)) && !slots.contains(&value) {
                slots.push(value);
            }
        }
        slots.retain(|&value| value < start || last_use[value] > index);
        slots
    };
    let mut chains = SmallVec::<(Range<usize>, Slots), 1>::new();
    for index in (0..steps.len()).filter(|&index| is_chainable(steps[index].kind)) {
        if let Some((range, slots)) = chains.last_mut()
            && range.end == index
            && step_axes[range.start] == step_axes[index]
            && let extended = extend_slots(slots.clone(), range.start, index)
            && extended.len() <= MAX_SLOTS
        {
            (range.end, *slots) = (index + 1, extended);
        } else {
            chains.push((index..index + 1, extend_slots(Slots::new(), index, index)));
        }
    }
    chains
}
