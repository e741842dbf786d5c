//! Merging of steps whose cost is dominated by loads and stores. Each operation is still rounded
//! separately, so results do not change.

use smallvec::SmallVec;

use super::AxisSet;
use super::ElementwiseOp::{Binary, Compare, Select};
use super::step::StepKind::{self, Apply};
use super::step::{MergedOp, RegionStep};
use crate::op::BinaryOp::{Add, Mul, Sub};
use crate::op::CompareOp;

/// Returns one step that computes `outer` with `inner` as its operand `operand_index`. The merged
/// step takes the operands of `inner` first.
fn try_merge_step_pair(outer: StepKind, operand_index: usize, inner: StepKind) -> Option<StepKind> {
    Some(StepKind::Merged(match (outer, operand_index, inner) {
        (Apply(Binary(then @ (Add | Sub | Mul))), _, Apply(Binary(first @ (Add | Sub | Mul)))) => {
            MergedOp::Pair { first, then, reversed: operand_index == 1 && then == Sub }
        }
        (Apply(Select), 0, Apply(Compare(CompareOp::Gt))) => MergedOp::SelectGreater,
        _ => return None,
    }))
}

pub(super) fn merge_steps(steps: &mut [RegionStep], step_axes: &[AxisSet]) {
    let mut uses: SmallVec<usize, 6> = std::iter::repeat_n(0, steps.len()).collect();
    steps.iter().flat_map(|step| &step.operands).for_each(|operand| uses[operand.0] += 1);
    for index in 0..steps.len() {
        if let Some((operand_index, inner, kind)) =
            (0..steps[index].operands.len()).find_map(|operand_index| {
                let inner = steps[index].operands[operand_index].0;
                let kind =
                    try_merge_step_pair(steps[index].kind, operand_index, steps[inner].kind)?;
                (uses[inner] == 1 && step_axes[inner] == step_axes[index]).then_some((
                    operand_index,
                    inner,
                    kind,
                ))
            })
        {
            let operands = std::mem::take(&mut steps[inner].operands);
            (steps[inner].kind, steps[index].kind) = (StepKind::Nop, kind);
            steps[index].operands.remove(operand_index);
            steps[index].operands.splice(0..0, operands.iter().copied());
        }
    }
}
