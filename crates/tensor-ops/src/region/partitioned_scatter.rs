//! A parallel scatter that is partitioned by output row.
//!
//! Each thread scans all indices, and keeps the updates that target its own rows. Each row thus
//! receives its updates in order, at any thread count. The region's per-update reads go through
//! index lists, which the thread fills one block at a time.

use super::program::Pass;
use super::step::StepKind;
use super::tiling::Tiling;
use super::{Access, AffineMap, AxisSet, Region};

/// Updates that a thread collects before it applies them.
pub(super) const UPDATES_PER_BLOCK: usize = 2048;
/// If the other axes yield more tasks than this, partitioning by row does not help.
const MAX_UNPARTITIONED_TASKS: usize = 8;
/// With fewer elements per update, scanning the indices dominates the cost.
const MIN_UPDATE_WIDTH: usize = 8;

#[derive(Debug)]
pub(super) struct PartitionedScatter {
    /// Applies one block of updates. Its index lists are the operands from `first_list` on.
    pub(super) pass: Pass,
    pub(super) first_list: usize,
    pub(super) axis: usize,
    pub(super) update_count: usize,
    pub(super) rows: usize,
    /// The total number of elements that the scatter adds.
    pub(super) work: usize,
    /// The first list holds the target row of each update.
    pub(super) lists: Vec<IndexList>,
}

/// What an index list holds for each update.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum IndexList {
    UpdateIndex,
    /// The element of `operand` at `start + update_index * stride`.
    OperandIndex {
        operand: usize,
        start: isize,
        stride: isize,
    },
}

impl PartitionedScatter {
    /// Returns `Some` if `region` only scatters whole rows, and its other axes yield few `tasks`.
    pub(super) fn new(region: &Region, tasks: usize, first_list: usize) -> Option<Self> {
        let mut writes = region.steps.iter().filter(|step| step.kind.is_write());
        let (StepKind::Scatter { access, axes, colliding }, None) =
            (writes.next()?.kind, writes.next())
        else {
            return None;
        };
        let axis = colliding.iter().next().filter(|&axis| colliding == AxisSet::from_axis(axis))?;
        let (update_count, target) = (region.dims[axis], &region.accesses[access]);
        let is_profitable = tasks <= MAX_UNPARTITIONED_TASKS
            && update_count >= 2 * UPDATES_PER_BLOCK
            && region.point_count(axes - colliding) >= MIN_UPDATE_WIDTH
            && region.reductions().next().is_none();
        let rows = target.lookup.as_ref().filter(|_| is_profitable)?.len;
        let mut lists = vec![find_index_list(target, axis)?];

        let mut block = region.clone();
        block.dims[axis] = UPDATES_PER_BLOCK;
        for access in block.accesses.iter_mut().filter(|access| access.axes().contains(axis)) {
            let list = find_index_list(access, axis)?;
            let list_index = lists.iter().position(|&known| known == list).unwrap_or_else(|| {
                lists.push(list);
                lists.len() - 1
            });
            let axis_stride = std::mem::take(&mut access.element.strides[axis]);
            let (stride, len) = access
                .lookup
                .as_ref()
                .map_or((axis_stride, update_count), |lookup| (lookup.stride, lookup.len));
            let axis_map =
                AffineMap::new(0, (0..region.dims.len()).map(|other| isize::from(other == axis)));
            *access = access.clone().with_lookup(first_list + list_index, axis_map, stride, len);
        }
        let tiling = Some(Tiling::new(&block))
            .filter(|tiling| tiling.tiled_axes.contains(axis) && tiling.vector_axis != axis)?;
        Some(Self {
            pass: Pass::new(block, tiling),
            first_list,
            axis,
            update_count,
            rows,
            work: region.point_count(axes),
            lists,
        })
    }
}

/// Returns the list through which `access`, which varies along `axis`, can be indexed, if any.
fn find_index_list(access: &Access, axis: usize) -> Option<IndexList> {
    let list = match &access.lookup {
        None => IndexList::UpdateIndex,
        Some(lookup)
            if lookup.element.axes() == AxisSet::from_axis(axis)
                && access.element.strides[axis] == 0 =>
        {
            IndexList::OperandIndex {
                operand: lookup.operand,
                start: lookup.element.start,
                stride: lookup.element.strides[axis],
            }
        }
        Some(_) => return None,
    };
    access.bounds.is_empty().then_some(list)
}
