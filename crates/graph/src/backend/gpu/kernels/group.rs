//! Groups of threads that cooperate on one reduction.

use tensor_core::DType;

use super::{BLOCK_SIZE, Grid, SATURATING_THREADS};
use crate::backend::gpu::ir::{Builder, KernelOptions, Type, Value, combine};
use crate::ir::ReduceOp;

/// With fewer loads per lane, the cross-lane reduction costs more than it saves.
pub(super) const LOADS_PER_LANE: usize = 4;
/// The threads whose accesses a GPU coalesces.
pub(super) const COALESCED_THREADS: usize = 32;
/// This many vectors fill a cache line.
pub(super) const VECTORS_PER_LINE: usize = 8;
/// Reductions up to this length take fewer threads.
pub(super) const SHORT_REDUCTION_LEN: usize = 8;
/// Limits the shared memory of a reduction of many values.
const MAX_SHARED_BYTES: usize = 16 << 10;

/// With small subgroups, fewer partial results in each round would take too many barriers.
const MIN_PARTS_PER_ROUND: usize = 4;

/// How a block's threads form groups. All fields are powers of two.
#[derive(Clone, Copy, Debug)]
pub(super) struct GroupLayout {
    /// The number of threads in a group.
    pub(super) lanes: usize,
    /// The distance between those. The threads between them belong to the following groups.
    pub(super) spacing: usize,
    pub(super) block_size: usize,
}

impl GroupLayout {
    pub(super) fn from_adjacent_lanes(lanes: usize) -> Self {
        Self { lanes, spacing: 1, block_size: BLOCK_SIZE.max(lanes) }
    }

    /// Returns the layout for reductions of `len` loads that are adjacent in memory.
    pub(super) fn for_rows(options: KernelOptions, len: usize) -> Self {
        let min_lanes = match len {
            _ if options.has_static_sizes => len.next_power_of_two().min(COALESCED_THREADS),
            ..=SHORT_REDUCTION_LEN => SHORT_REDUCTION_LEN,
            _ => COALESCED_THREADS,
        };
        let lanes = len.div_ceil(LOADS_PER_LANE).next_power_of_two();
        Self::from_adjacent_lanes(lanes.clamp(min_lanes, BLOCK_SIZE))
    }

    /// Returns the layout for `points` reductions of `len` loads, in which adjacent memory belongs
    /// to adjacent points. At least `min_spacing` of those are loaded together.
    pub(super) fn for_columns(
        options: KernelOptions,
        [points, len]: [usize; 2],
        min_spacing: usize,
    ) -> Self {
        let max_lanes = BLOCK_SIZE / points.next_power_of_two().min(min_spacing);
        let useful_lanes = match len {
            _ if options.has_static_sizes => len / LOADS_PER_LANE,
            ..=SHORT_REDUCTION_LEN => 1,
            _ => max_lanes,
        };
        let lanes = (SATURATING_THREADS / points.max(1)).min(useful_lanes);
        let lanes = lanes.next_power_of_two().min(max_lanes);
        Self { lanes, spacing: BLOCK_SIZE / lanes, block_size: BLOCK_SIZE }
    }

    pub(super) fn count_blocks(self, points: usize) -> usize {
        points.div_ceil(self.block_size / self.lanes)
    }
}

/// The group of the current thread, which reduces one point.
pub(super) struct Group<'b> {
    layout: GroupLayout,
    pub(super) grid: Grid,
    /// 0 for a group without a point, which must still take part in [`reduce`](Self::reduce).
    pub(super) point: Value<'b>,
    pub(super) has_point: Value<'b>,
    pub(super) lane: Value<'b>,
    /// The index of the group among those that share the point.
    pub(super) split: Value<'b>,
}

impl<'b> Group<'b> {
    /// Assigns `splits` groups, in different blocks, to each of `points`.
    pub(super) fn new(
        builder: &'b Builder,
        layout: GroupLayout,
        points: usize,
        splits: usize,
    ) -> Self {
        let GroupLayout { lanes, spacing, block_size } = layout;
        let (thread, blocks) = (builder.thread(), layout.count_blocks(points));
        let (block, split) = match (splits > 1).then(|| builder.size(blocks)) {
            Some(blocks) => (builder.block() % blocks, builder.block() / blocks),
            None => (builder.block(), builder.index(0)),
        };
        let group = match lanes {
            1 => thread,
            _ => thread / (lanes * spacing) * spacing + thread % spacing,
        };
        let point = block * (block_size / lanes) + group;
        let has_point = builder.check_tail(point, points, block_size / lanes);
        Self {
            layout,
            grid: Grid { blocks: blocks * splits, block_size },
            point: has_point.select(point, 0),
            has_point,
            lane: thread / spacing % lanes,
            split,
        }
    }

    /// Runs `build` in one thread of each group that has a point.
    pub(super) fn run_in_leader(&self, build: impl FnOnce()) {
        let builder = self.lane.builder;
        let is_first =
            if self.layout.lanes > 1 { self.lane.equal(0) } else { builder.boolean(true) };
        builder.run_if(self.has_point & is_first, build);
    }

    pub(super) fn reduce(&self, op: ReduceOp, value: Value<'b>) -> Value<'b> {
        self.reduce_each(op, &[value])[0]
    }

    /// All threads of the block must call it.
    pub(super) fn reduce_each(&self, op: ReduceOp, values: &[Value<'b>]) -> Vec<Value<'b>> {
        reduce_across_lanes(self.layout, op, values, true)
    }
}

/// Reduces each of `values`, which have one type, over the lanes of a group, and gives every lane the
/// same results. If all threads of the block call it, it `is_uniform`, which makes shuffles cheaper. That
/// is required if a group spans several subgroups.
pub(super) fn reduce_across_lanes<'b>(
    GroupLayout { lanes, spacing, block_size }: GroupLayout,
    op: ReduceOp,
    values: &[Value<'b>],
    is_uniform: bool,
) -> Vec<Value<'b>> {
    let Some(&Value { builder, .. }) = values.first() else { return Vec::new() };
    let span = lanes * spacing;
    let width = span.min(builder.options.subgroup_size);
    let masks = || (spacing.ilog2()..width.ilog2()).map(|bit| 1 << bit);
    let active_width = if is_uniform { builder.options.subgroup_size } else { width };
    let reduce_in_subgroup = |&x: &Value<'b>| {
        masks().fold(x, |x, mask| combine(op, x, x.shuffle_xor(mask, active_width)))
    };
    let mut values: Vec<_> = values.iter().map(reduce_in_subgroup).collect();
    // Each round combines a limited number of partial results, which bounds the code size.
    let (mut step, max_parts) =
        (spacing.max(width), builder.options.subgroup_size.max(MIN_PARTS_PER_ROUND));
    while step < span {
        let round_span = span.min(step * max_parts);
        reduce_in_shared_memory(&mut values, op, [step, round_span], block_size);
        step = round_span;
    }
    values
}

/// Reduces each of `values` over every `step`th thread of each `span` consecutive ones.
fn reduce_in_shared_memory(
    values: &mut [Value<'_>],
    op: ReduceOp,
    [step, span]: [usize; 2],
    block_size: usize,
) {
    let builder = values[0].builder;
    let shared_bytes = MAX_SHARED_BYTES.min(builder.options.max_shared_bytes);
    let dtype = if let Type::Scalar(dtype) = values[0].ty() { dtype } else { DType::I64 };
    let (thread, batch_len) = (builder.thread(), shared_bytes / block_size / dtype.size().max(4));
    let first = thread / span * span + thread % step;
    for batch in values.chunks_mut(batch_len) {
        let [shared] = builder.shared_arrays(dtype, [batch.len() * block_size]);
        for (index, &value) in batch.iter().enumerate() {
            builder.store(shared, thread + index * block_size, &[value]);
        }
        builder.barrier();
        for (index, value) in batch.iter_mut().enumerate() {
            let load = |offset| builder.load(shared, first + (index * block_size + offset));
            let parts: Vec<_> = (0..span).step_by(step).map(load).collect();
            *value = combine_pairwise(op, &parts).convert(value.ty());
        }
        builder.barrier();
    }
}

/// Combines one or more values as a balanced tree, which shortens dependency chains.
pub(super) fn combine_pairwise<'b>(op: ReduceOp, values: &[Value<'b>]) -> Value<'b> {
    match values.split_at(values.len() / 2) {
        ([], _) => values[0],
        (left, right) => combine(op, combine_pairwise(op, left), combine_pairwise(op, right)),
    }
}
