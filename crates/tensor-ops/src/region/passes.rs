//! Splitting a region into tileable passes, which are linked by small temporaries in scratch
//! memory.

use smallvec::SmallVec;

use super::partitioned_scatter::PartitionedScatter;
use super::program::Pass;
use super::step::StepKind;
use super::tiling::{TILE_BYTES, Tiling};
use super::{Access, AxisSet, Region, Value};
use crate::simd::VECTOR_BYTES;

/// A tile may grow to this size, within the L1 cache, to hold a whole reduction.
const MAX_REDUCTION_TILE_BYTES: usize = 32 << 10;
/// The same limit for a single contiguous row, within the L2 cache.
const MAX_REDUCTION_ROW_BYTES: usize = 256 << 10;
/// The minimum tile extent along the innermost axis, if that axis is long enough.
const MIN_ROW_BYTES: usize = 4 * VECTOR_BYTES;
/// A tensor counts as small if the region has this many times more points.
pub(super) const SMALL_TENSOR_RATIO: usize = 8;

/// A [`Region`] that is prepared for the CPU.
#[derive(Debug)]
pub struct PreparedRegion {
    pub(super) passes: SmallVec<Pass, 1>,
    /// The final pass, if it is a row-partitioned scatter.
    pub(super) partitioned_scatter: Option<Box<PartitionedScatter>>,
    /// The number of operands that the caller passes. The temporaries are numbered after them.
    pub(super) operand_count: usize,
    /// The byte offset of each temporary, followed by their total size.
    pub(super) temporary_offsets: SmallVec<usize, 2>,
}

impl PreparedRegion {
    /// Prepares `region`. The kernel takes one pointer per operand that the accesses refer to.
    pub fn new(region: Region) -> Self {
        let last = |access: &Access| {
            access.operand.max(access.lookup.as_ref().map_or(0, |lookup| lookup.operand))
        };
        let operand_count = region.accesses.iter().map(last).max().map_or(0, |last| last + 1);
        let mut prepared = Self {
            passes: SmallVec::new(),
            partitioned_scatter: None,
            operand_count,
            temporary_offsets: SmallVec::from([0]),
        };
        if region.zeroed_operands.is_empty() {
            prepared.plan_passes(region);
        } else {
            prepared.plan_scatter(region);
        }
        prepared
    }

    /// Returns whether operand `output` may alias operand `input`, given that both are whole
    /// tensors of equal size.
    pub fn can_update_in_place(&self, output: usize, input: usize) -> bool {
        let written = self.passes.iter().position(|pass| pass.accesses_operand(output));
        let read = self.passes.iter().rposition(|pass| pass.accesses_operand(input));
        let is_same_pass = || {
            read == written
                && read.is_some_and(|index| self.passes[index].can_update_in_place(output, input))
        };
        self.partitioned_scatter.is_none() && (read < written || is_same_pass())
    }

    /// Allocates a contiguous temporary over `axes` of `region`, with space for `copies` of it.
    pub(super) fn allocate_temporary(
        &mut self,
        region: &Region,
        axes: AxisSet,
        copies: usize,
    ) -> Access {
        let start = self.temporary_offsets[self.temporary_offsets.len() - 1];
        let bytes = region.point_count(axes) * copies * region.dtype.size();
        self.temporary_offsets.push(start + bytes.next_multiple_of(VECTOR_BYTES));
        Access::new(
            self.operand_count + self.temporary_offsets.len() - 2,
            region.dtype,
            region.contiguous_map(axes),
        )
    }

    pub(super) fn plan_passes(&mut self, mut region: Region) {
        region.simplify_axes();
        if let Some(parts) =
            self.spill_large_reductions(&region).or_else(|| self.merge_short_inner_axis(&region))
        {
            return parts.into_iter().for_each(|part| self.plan_passes(part));
        }
        let tiling = Tiling::new(&region);
        let mut final_reductions = Vec::new();
        if region.reductions().next().is_some() {
            region = self.reduce_by_tiles(&region, &tiling, &mut final_reductions);
        }
        self.passes.push(Pass::new(region, tiling));
        final_reductions.into_iter().for_each(|final_reduction| self.plan_passes(final_reduction));
    }

    /// Splits `region` if a tile cannot hold a reduction whose result later steps use. The first
    /// pass ends with such reductions, and the second restarts from the inputs.
    fn spill_large_reductions(&mut self, region: &Region) -> Option<Vec<Region>> {
        let reduced_axes = region
            .find_intermediate_reductions()
            .fold(AxisSet::EMPTY, |reduced_axes, (_, axes)| reduced_axes | axes);
        if reduced_axes.is_empty() {
            return None;
        }
        let step_axes = region.compute_step_axes();
        let is_broadcast_back = |reduction: usize, axes: AxisSet| {
            let after = find_dependent_steps(region, |step| step == reduction);
            (0..after.len()).any(|step| {
                after[step] && region.get_iteration_axes(step, &step_axes).intersects(axes)
            })
        };
        let is_too_large =
            |&(reduction, axes): &(usize, AxisSet)| match is_broadcast_back(reduction, axes) {
                true => !can_fit_in_tile(region, axes),
                false => min_tile_bytes(region, axes) > TILE_BYTES,
            };
        let mut spilled: Vec<_> = region
            .find_intermediate_reductions()
            .filter(is_too_large)
            .map(|(step, _)| step)
            .collect();
        if spilled.is_empty() && !can_fit_in_tile(region, reduced_axes) {
            let largest = region
                .find_intermediate_reductions()
                .max_by_key(|&(_, axes)| min_tile_bytes(region, axes));
            spilled.extend(largest.map(|(step, _)| step));
        }
        let deferred = find_dependent_steps(region, |step| spilled.contains(&step));
        spilled.retain(|&step| !deferred[step]);
        spilled.first()?;

        // The second pass loads the values that the first already stores, instead of recomputing
        // them.
        let mut stored = vec![None; deferred.len()];
        for (index, step) in region.steps.iter().enumerate() {
            if let StepKind::Store(access) = step.kind
                && !deferred[index]
                && region.accesses[access].dtype == region.dtype
                && step_axes[index] == step_axes[step.operands[0].0]
            {
                stored[step.operands[0].0] = Some(region.accesses[access].clone());
            }
        }
        let mut first = region.clone();
        for &step in &spilled {
            let temporary = self.allocate_temporary(region, step_axes[step], 1);
            first.store(Value(step), stored[step].insert(temporary).clone());
        }
        let is_deferred = |step: usize| deferred.get(step) == Some(&true);
        let second = region.rewrite_steps(|second, step, _| match stored[step].take() {
            Some(access) => Some(second.load(access)),
            None => {
                (region.steps[step].kind.is_write() && !is_deferred(step)).then_some(Value::NONE)
            }
        });
        Some(vec![first.retain_writes(|step| !is_deferred(step)), second.retain_writes(|_| true)])
    }

    /// Makes a short innermost axis mergeable with the next if only small tensors prevent that:
    /// those are broadcast over both axes beforehand, or reduced from both afterwards.
    fn merge_short_inner_axis(&mut self, region: &Region) -> Option<Vec<Region>> {
        let &[outer, inner] = &[region.dims.len().checked_sub(2)?, region.dims.len() - 1];
        let both = AxisSet::from_axis(outer) | AxisSet::from_axis(inner);
        let separates_axes = |axes: AxisSet| axes.contains(outer) != axes.contains(inner);
        let prevents_merge = |access: &Access| !region.is_linear_across_axes(access, outer, inner);
        let can_materialize = |access: &Access| {
            access.is_affine()
                && region.point_count(access.axes() | both)
                    <= region.point_count(region.all_axes()) / SMALL_TENSOR_RATIO
        };
        let possible = region.dims[inner] * region.dtype.size() < 2 * VECTOR_BYTES
            && region.point_count(region.all_axes()) * region.dtype.size() > TILE_BYTES
            && region
                .accesses
                .iter()
                .any(|access| !can_materialize(access) && access.axes().contains(inner))
            && region
                .accesses
                .iter()
                .all(|access| !prevents_merge(access) || can_materialize(access))
            && region.find_intermediate_reductions().all(|(_, axes)| !separates_axes(axes))
            && region.steps.iter().all(|step| !matches!(step.kind, StepKind::Scatter { .. }));
        if !possible {
            return None;
        }

        let (mut before, mut after) = (Vec::new(), Vec::new());
        let main = region.rewrite_steps(|main, index, operands| {
            let step = &region.steps[index];
            if let StepKind::Reduce(op, axes) = step.kind {
                return separates_axes(axes).then(|| main.reduce(op, operands[0], axes - both));
            }
            let access = &region.accesses[step.kind.access()?];
            let remaining_reduction =
                match step.operands.first().map(|operand| region.steps[operand.0].kind) {
                    Some(StepKind::Reduce(op, axes)) if separates_axes(axes) => {
                        Some((op, axes & both))
                    }
                    _ => None,
                };
            if !prevents_merge(access) && remaining_reduction.is_none() {
                return None;
            }
            let (mut expanded, mut auxiliary) = (
                self.allocate_temporary(region, access.axes() | both, 1),
                region.clone_without_steps(),
            );
            if !step.kind.is_write() {
                let value = auxiliary.load(access.clone());
                auxiliary.store(value, expanded.clone());
                before.push(auxiliary);
                return Some(main.load(expanded));
            }
            main.store(operands[0], expanded.clone());
            let repeats =
                both - access.axes() - remaining_reduction.map_or(AxisSet::EMPTY, |(_, axes)| axes);
            repeats.iter().for_each(|axis| expanded.element.strides[axis] = 0);
            let value = auxiliary.load(expanded);
            let value =
                remaining_reduction.map_or(value, |(op, axes)| auxiliary.reduce(op, value, axes));
            auxiliary.store(value, access.clone());
            after.push(auxiliary);
            Some(Value::NONE)
        });
        (before.len() + after.len() > 0)
            .then(|| before.into_iter().chain([main]).chain(after).collect())
    }

    /// Reduces one axis at a time within a tile. If a reduction spans several tiles, each task
    /// accumulates a partial result, and a region in `final_reductions` combines those.
    fn reduce_by_tiles(
        &mut self,
        region: &Region,
        tiling: &Tiling,
        final_reductions: &mut Vec<Region>,
    ) -> Region {
        let (step_axes, columns) =
            (region.compute_step_axes(), AxisSet::from_axis(tiling.vector_axis));
        region.rewrite_steps(|main, index, operands| {
            let step = &region.steps[index];
            if let StepKind::Reduce(op, axes) = step.kind {
                let rows = (axes - columns).iter().filter(|&axis| tiling.extents[axis] > 1);
                let axis_order = rows.chain((axes & columns).iter());
                return Some(
                    axis_order
                        .fold(operands[0], |x, axis| main.reduce(op, x, AxisSet::from_axis(axis))),
                );
            }
            let (StepKind::Store(access), [reduction]) = (step.kind, &step.operands[..]) else {
                return None;
            };
            let StepKind::Reduce(op, axes) = region.steps[reduction.0].kind else { return None };
            if !axes.intersects(tiling.tiled_axes) {
                return None;
            }
            // As in a register, a value that is broadcast along a row occupies a whole vector.
            let kept = step_axes[reduction.0];
            let width =
                if kept.intersects(columns) { 1 } else { VECTOR_BYTES / region.dtype.size() };
            let mut final_reduction = region.clone_without_steps();
            axes.iter().for_each(|axis| final_reduction.dims[axis] = tiling.parts[axis]);
            let split_axes: AxisSet = axes.iter().filter(|&axis| tiling.parts[axis] > 1).collect();
            let mut partials = self.allocate_temporary(&final_reduction, kept | split_axes, width);
            let mut next = width;
            let rows = (kept - columns).iter().collect::<Vec<_>>().into_iter().rev();
            for axis in (kept & columns).iter().chain(rows).chain(split_axes.iter()) {
                partials.element.strides[axis] = next as isize;
                next *= final_reduction.dims[axis];
            }
            let value = final_reduction.load(partials.clone());
            let value = final_reduction.reduce(op, value, split_axes);
            final_reduction.store(value, region.accesses[access].clone());
            final_reductions.push(final_reduction);
            let access = main.add_access(partials);
            Some(main.push_step(StepKind::Accumulate { op, access, axes }, operands))
        })
    }
}

/// Returns, for each step, whether it depends on an earlier step that satisfies `is_source`.
fn find_dependent_steps(region: &Region, is_source: impl Fn(usize) -> bool) -> Vec<bool> {
    let mut after = Vec::with_capacity(region.steps.len());
    for step in &region.steps {
        after.push(step.operands.iter().any(|operand| is_source(operand.0) || after[operand.0]));
    }
    after
}

/// Returns the size of a tile that spans all of `axes`, extended to whole cache lines.
fn min_tile_bytes(region: &Region, axes: AxisSet) -> usize {
    let (innermost, size) = (region.dims.len() - 1, region.dtype.size());
    let row = if axes.contains(innermost) {
        size
    } else {
        (region.dims[innermost] * size).min(MIN_ROW_BYTES)
    };
    let between = axes.iter().next().unwrap_or(0)..innermost;
    // If the innermost axis is short, the axes between it and `axes` share its cache lines.
    let is_short = region.dims[innermost] * size < VECTOR_BYTES;
    let inside: AxisSet = between.filter(|_| is_short).collect();
    region.point_count(axes | inside).saturating_mul(row)
}

fn can_fit_in_tile(region: &Region, axes: AxisSet) -> bool {
    let is_one_of_many_rows =
        region.dims.len() > 1 && axes == AxisSet::from_axis(region.dims.len() - 1);
    min_tile_bytes(region, axes)
        <= if is_one_of_many_rows { MAX_REDUCTION_ROW_BYTES } else { MAX_REDUCTION_TILE_BYTES }
}
