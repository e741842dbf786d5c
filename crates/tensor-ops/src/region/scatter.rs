//! Choosing how to parallelize a scatter whose updates may collide.

use super::partitioned_scatter::PartitionedScatter;
use super::program::Pass;
use super::step::StepKind;
use super::tiling::Tiling;
use super::{Access, AxisSet, PreparedRegion, Region};
use crate::op::ReduceOp;

/// A private copy of the output costs two passes over it, which this many updates amortize.
const MIN_UPDATES_PER_ELEMENT: usize = 2;
/// Updates that amortize dispatch to another thread.
const MIN_UPDATES_PER_TASK: usize = 1 << 15;
const MAX_PRIVATE_COPIES: usize = 16;

impl PreparedRegion {
    pub(super) fn plan_scatter(&mut self, mut region: Region) {
        region.simplify_axes();
        let tiling = Tiling::new(&region);
        self.partitioned_scatter =
            PartitionedScatter::new(&region, tiling.task_count(), self.operand_count).map(Box::new);
        if self.partitioned_scatter.is_none()
            && self.plan_privatized_scatter(&region, tiling).is_some()
        {
            return;
        }
        region
            .zeroed_operands
            .iter()
            .for_each(|&(operand, len)| self.plan_zero_fill(&region, operand, len));
        if self.partitioned_scatter.is_none() {
            self.plan_passes(region);
        }
    }

    fn plan_zero_fill(&mut self, scatter: &Region, operand: usize, len: usize) {
        let mut zero_fill = Region::new(scatter.dtype, (len > 1).then_some(len));
        let (zero, element) =
            (zero_fill.literal(0.0), zero_fill.contiguous_map(zero_fill.all_axes()));
        zero_fill.store(zero, Access::new(operand, scatter.dtype, element));
        self.plan_passes(zero_fill);
    }

    /// Privatizes a scatter that has no parallel axis and far more updates than output elements:
    /// each task adds a range of updates to its own copy, and a final pass sums the copies.
    fn plan_privatized_scatter(&mut self, region: &Region, mut tiling: Tiling) -> Option<()> {
        let &[(operand, len @ 2..)] = &region.zeroed_operands[..] else { return None };
        let (access, axes, colliding) = region.steps.iter().find_map(|step| match step.kind {
            StepKind::Scatter { access, axes, colliding } => Some((access, axes, colliding)),
            _ => None,
        })?;
        let target = &region.accesses[access];
        let axis = (colliding & tiling.tiled_axes)
            .iter()
            .find(|&axis| target.element.strides[axis] == 0)?;
        let max_copies = (region.point_count(axes)
            / MIN_UPDATES_PER_TASK.max(len.saturating_mul(MIN_UPDATES_PER_ELEMENT)))
        .min(tiling.tile_count(axis).min(MAX_PRIVATE_COPIES));
        if max_copies < 2 || tiling.task_count() > 1 || region.reductions().next().is_some() {
            return None;
        }

        tiling.parts[axis] = 1 << max_copies.ilog2();
        let mut final_reduction = Region::new(region.dtype, [tiling.parts[axis], len]);
        let copies = self.allocate_temporary(&final_reduction, final_reduction.all_axes(), 1);
        self.plan_zero_fill(
            region,
            copies.operand,
            final_reduction.point_count(final_reduction.all_axes()),
        );
        let mut main = region.clone();
        main.accesses[access].operand = copies.operand;
        main.accesses[access].element.strides[axis] = len as isize;
        self.passes.push(Pass::new(main, tiling));

        let partials = final_reduction.load(copies);
        let sums = final_reduction.reduce(ReduceOp::Sum, partials, AxisSet::from_axis(0));
        final_reduction.store(
            sums,
            Access::new(
                operand,
                region.dtype,
                final_reduction.contiguous_map(AxisSet::from_axis(1)),
            ),
        );
        self.plan_passes(final_reduction);
        Some(())
    }
}
