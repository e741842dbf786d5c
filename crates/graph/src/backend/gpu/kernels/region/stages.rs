//! Splits a fused region into reduction stages, one per kernel.
//!
//! Blocks cannot synchronize with each other, so all reductions that a stage finishes use the same
//! axes. It leaves partial results for the next stage if it has too few outputs to saturate the GPU, or
//! if it also reduces the other axes, as the backward pass of a norm does for its weight.

use tensor_ops::kernel::{Access, AxisSet, Region, StepKind, Value};

use super::count_preceding_passes;
use super::tiling::Tiling;
use crate::backend::gpu::ir::KernelOptions;
use crate::backend::gpu::kernels::SATURATING_THREADS;
use crate::backend::gpu::kernels::group::LOADS_PER_LANE;

/// More loads per lane justify a second stage, if the GPU is not yet saturated.
const SPLIT_THRESHOLD: usize = 32;
/// More loads per lane always force a split, to limit the rounding error of long sums.
const MAX_LOADS_PER_LANE: usize = 4096;
/// A smaller matrix stays in the L2 cache, where a separate pass over its columns is cheap.
const MIN_POINTS_FOR_ONE_PASS: usize = 1 << 22;
/// A longer row would not fit in the registers of a block, together with the sums of its columns.
const MAX_ONE_PASS_ROW_LEN: usize = 4096;
/// With fewer rows, a group's partial sums would take as many bytes as another pass.
const MIN_ROWS_PER_GROUP: usize = 16;
const MAX_ROW_GROUPS: usize = 1024;

pub(crate) struct Stage {
    pub(super) region: Region,
    pub(super) partition: Partition,
}

/// How a stage's points are shared among thread groups. A row is a point of the outer axes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Partition {
    /// Each row has one group.
    Rows,
    /// Each row has this many groups, which store their partial results consecutively.
    SplitRows(usize),
    /// Each of this many groups takes several rows. It reduces their columns with `Accumulate` steps,
    /// and stores one row of partial results for each.
    RowGroups(usize),
}

impl Partition {
    /// Returns the number of partial results of each reduction that the stage does not finish.
    pub(super) fn count_parts(self) -> usize {
        match self {
            Self::Rows => 1,
            Self::SplitRows(count) | Self::RowGroups(count) => count,
        }
    }
}

/// Returns the stages, and the size of each intermediate tensor. Intermediates are numbered from
/// `operands`.
pub(crate) fn split_into_stages(
    options: KernelOptions,
    mut remaining: Region,
    operands: usize,
) -> (Vec<Stage>, Vec<usize>) {
    let (mut stages, mut intermediates) = (Vec::new(), Vec::new());
    while remaining.steps.iter().any(|step| step.kind.is_write()) {
        remaining.simplify_axes();
        let (stage, next_region) = split_first_stage(options, remaining, |len| {
            intermediates.push(len);
            operands + intermediates.len() - 1
        });
        stages.push(stage);
        remaining = next_region;
    }
    (stages, intermediates)
}

fn choose_split_count(
    options: KernelOptions,
    region: &Region,
    outer: AxisSet,
    inner: AxisSet,
) -> usize {
    let Tiling { outer, inner, group, .. } =
        Tiling::new(options, region, [outer, inner], Partition::Rows);
    let loads_per_lane = inner.count_tiles() / group.lanes;
    let max_splits =
        2 * SATURATING_THREADS / group.block_size / group.count_blocks(outer.count_tiles());
    let is_underutilized = loads_per_lane > SPLIT_THRESHOLD && max_splits >= 4;
    let for_speed =
        if is_underutilized { max_splits.min(loads_per_lane / LOADS_PER_LANE) } else { 1 };
    // The next stage loads a power of two with the same vectors at any size.
    (1 << for_speed.ilog2()).max(loads_per_lane.div_ceil(MAX_LOADS_PER_LANE).next_power_of_two())
}

/// Returns the outer and the inner axes of the first stage of `region`, and its partition.
fn plan_first_stage(
    options: KernelOptions,
    region: &Region,
    shapes: &[AxisSet],
) -> ([AxisSet; 2], Partition) {
    let (preceding, last_axis) = (count_preceding_passes(region), region.all_axes().iter().last());
    let reductions = || region.reductions().map(|(step, inner)| (step, [shapes[step], inner]));
    let has_column_reduction = |&(step, [outer, inner]): &(usize, [AxisSet; 2])| {
        preceding[step] == 1
            && outer | inner == region.all_axes()
            && last_axis.is_some_and(|axis| inner.contains(axis))
            && region.point_count(inner) <= MAX_ONE_PASS_ROW_LEN
            && region.point_count(outer | inner) >= MIN_POINTS_FOR_ONE_PASS
            && reductions().any(|(_, axes)| axes == [inner, outer])
    };
    if let Some((_, [outer, inner])) = reductions().find(has_column_reduction) {
        let group_count = (region.point_count(outer) / MIN_ROWS_PER_GROUP).min(MAX_ROW_GROUPS);
        return ([outer, inner], Partition::RowGroups(group_count));
    }
    let [outer, inner] = reductions().next().map_or_else(
        || {
            let store = region.steps.iter().position(|step| step.kind.is_write());
            [shapes[store.expect("a region has at least one store")], AxisSet::EMPTY]
        },
        |(_, axes)| axes,
    );
    let splits = choose_split_count(options, region, outer, inner);
    ([outer, inner], if splits > 1 { Partition::SplitRows(splits) } else { Partition::Rows })
}

/// Returns the stage of the first reduction, or else of the first store, and the remaining region.
fn split_first_stage(
    options: KernelOptions,
    mut region: Region,
    mut allocate_intermediate: impl FnMut(usize) -> usize,
) -> (Stage, Region) {
    let shapes = region.compute_step_axes();
    let ([outer, inner], partition) = plan_first_stage(options, &region, &shapes);
    let splits_rows = matches!(partition, Partition::SplitRows(_));
    let is_column_reduction = |kind: StepKind| matches!((partition, kind), (Partition::RowGroups(_), StepKind::Reduce(_, axes)) if axes == outer);
    let is_partial =
        |kind| is_column_reduction(kind) || (splits_rows && matches!(kind, StepKind::Reduce(..)));

    let mut is_in_stage = Vec::<bool>::new();
    for (step, &shape) in region.steps.iter().zip(&shapes) {
        let fits = match step.kind {
            kind if is_column_reduction(kind) => shape == inner,
            StepKind::Reduce(_, axes) => axes == inner && shape == outer,
            StepKind::Store(_) => shape == outer | inner || (shape == outer && !splits_rows),
            _ => true,
        };
        let is_available = |x: &Value| is_in_stage[x.0] && !is_partial(region.steps[x.0].kind);
        is_in_stage.push(fits && step.operands.iter().all(is_available));
    }

    let part_axis =
        (partition != Partition::Rows).then(|| region.add_axis(partition.count_parts()));
    let mut intermediates = vec![None; is_in_stage.len()];
    let next_region =
        region.rewrite_steps(|next_region, index, _| match region.steps[index].kind {
            StepKind::Store(_) if is_in_stage[index] => Some(Value::NONE),
            kind @ StepKind::Reduce(op, _) if is_in_stage[index] => {
                let parts: AxisSet = part_axis.filter(|_| is_partial(kind)).into_iter().collect();
                let mut map = region.contiguous_map(shapes[index] | parts);
                if let Some(axis) = part_axis.filter(|_| is_column_reduction(kind)) {
                    map = region.contiguous_map(inner);
                    map.strides[axis] = region.point_count(inner) as isize;
                }
                let operand = allocate_intermediate(region.point_count(shapes[index] | parts));
                let partial = next_region.load(
                    intermediates[index].insert(Access::new(operand, region.dtype, map)).clone(),
                );
                Some(next_region.reduce(op, partial, parts))
            }
            _ => None,
        });
    let next_region = next_region.retain_writes(|_| true);
    let stage = region.rewrite_steps(|stage, index, operands| match region.steps[index].kind {
        StepKind::Store(_) if !is_in_stage[index] => Some(Value::NONE),
        kind @ StepKind::Reduce(op, axes) => {
            let is_read = |intermediate: &Access| {
                next_region.accesses.iter().any(|read| read.operand == intermediate.operand)
            };
            let mut access = intermediates[index].take().filter(is_read)?;
            part_axis.into_iter().for_each(|axis| access.element.strides[axis] = 0);
            let value = if is_column_reduction(kind) {
                operands[0]
            } else {
                stage.reduce(op, operands[0], axes)
            };
            stage.store(value, access);
            if is_column_reduction(kind) {
                let (step, access) = (stage.steps.len() - 1, stage.accesses.len() - 1);
                stage.steps[step].kind = StepKind::Accumulate { op, access, axes };
            }
            Some(value)
        }
        _ => None,
    });
    (Stage { region: stage.retain_writes(|_| true), partition }, next_region)
}
