//! Cumulative reductions. Each thread scans one segment of a line, starting from the reduction of the
//! earlier segments.

use tensor_core::DType;

use super::group::{COALESCED_THREADS, Group, GroupLayout};
use super::scan::locate_line;
use super::tensor::{Point, Tensor, replace_index};
use super::{BLOCK_SIZE, GeneratedKernel, KernelRequest, SATURATING_THREADS};
use crate::backend::gpu::ir::{Value, combine, get_identity};
use crate::ir::ReduceOp;
use crate::optimize::fuse::compute_dtype;
use crate::plan::BufferView;

/// A whole block scans a line of at least this length, if there are few lines.
const MIN_PARALLEL_SCAN_LEN: usize = 4 * BLOCK_SIZE;
/// A thread loads this many elements at once. Several blocks scan a line with longer segments.
const SEGMENT_LEN: usize = 8;

#[derive(Clone, Copy)]
pub(crate) struct Cumulative {
    op: ReduceOp,
    axis: usize,
    len: usize,
    line_count: usize,
    /// The threads of a block that scan one line.
    lanes: usize,
    /// The blocks that scan one line. If there are several, a first kernel reduces their parts.
    pub(crate) part_count: usize,
    /// That of the running value.
    pub(crate) dtype: DType,
}

impl Cumulative {
    pub(crate) fn new(input: &BufferView, op: ReduceOp, axis: usize) -> Self {
        let len = input.layout.shape()[axis];
        let line_count = input.layout.len() / len;
        let is_parallel =
            len >= MIN_PARALLEL_SCAN_LEN && line_count < SATURATING_THREADS / COALESCED_THREADS;
        let (lanes, part_count) = match is_parallel {
            true => (BLOCK_SIZE, (len / (BLOCK_SIZE * SEGMENT_LEN)).clamp(1, BLOCK_SIZE)),
            false => (1, 1),
        };
        let dtype = match compute_dtype(input.dtype) {
            // A sequential scan cannot sum pairwise.
            Some(_) if matches!(op, ReduceOp::Sum | ReduceOp::Prod) => DType::F64,
            float_dtype => float_dtype.unwrap_or(input.dtype),
        };
        Self { op, axis, len, line_count, lanes, part_count, dtype }
    }

    /// Generates the kernel that stores the reduction of each part, along the axis.
    pub(crate) fn generate_partials(self, request: KernelRequest<'_>) -> GeneratedKernel {
        request.generate(|builder| {
            let tensors = request.declare_tensors(builder);
            let segment = Segment::new(self, &tensors[0]);
            let (group, identity) = (&segment.group, get_identity(builder, self.op, self.dtype));
            let partial = group.reduce(self.op, segment.scan(identity, None));
            group.run_in_leader(|| tensors[1].store(&segment.locate(group.split), partial));
            group.grid
        })
    }

    /// Generates the scan. If there are several parts, their reductions follow its input.
    pub(crate) fn generate(self, request: KernelRequest<'_>) -> GeneratedKernel {
        let Self { op, dtype, lanes, .. } = self;
        request.generate(|builder| {
            let [x, partials @ .., out] = &request.declare_tensors(builder)[..] else {
                unreachable!("a scan has an input and an output")
            };
            let segment = Segment::new(self, x);
            let (group, identity) = (&segment.group, get_identity(builder, op, dtype));
            let mut initial = identity;
            if lanes > 1 {
                initial = scan_across_lanes(op, dtype, segment.scan(identity, None), lanes);
            }
            if let [partials] = partials {
                let is_earlier = group.lane.less(group.split);
                let partial = partials.load_if(&segment.locate(group.lane), is_earlier);
                initial =
                    combine(op, group.reduce(op, is_earlier.select(partial, identity)), initial);
            }
            segment.scan(initial, Some(out));
            group.grid
        })
    }
}

/// The elements that the current thread scans.
struct Segment<'a, 'b> {
    cumulative: Cumulative,
    x: &'a Tensor<'b>,
    group: Group<'b>,
    line: Point<'b>,
}

impl<'a, 'b> Segment<'a, 'b> {
    fn new(cumulative: Cumulative, x: &'a Tensor<'b>) -> Self {
        let Cumulative { axis, line_count, lanes, part_count, .. } = cumulative;
        let layout = GroupLayout::from_adjacent_lanes(lanes);
        let group = Group::new(x.builder, layout, line_count, part_count);
        Self { cumulative, x, line: locate_line(&group, x, axis), group }
    }

    fn locate(&self, index: Value<'b>) -> Point<'b> {
        replace_index(&self.line, self.cumulative.axis, index)
    }

    /// Returns the reduction of `initial` and the segment, and stores each running value in `out`.
    fn scan(&self, initial: Value<'b>, out: Option<&Tensor<'b>>) -> Value<'b> {
        let Cumulative { op, axis, len, lanes, part_count, dtype, .. } = self.cumulative;
        let (builder, group) = (self.x.builder, &self.group);
        let segment_len = builder.size(len.div_ceil(lanes * part_count));
        let start = (group.split * lanes + group.lane) * segment_len;
        let end = group.has_point.select((start + segment_len).min(self.x.dims[axis]), 0);
        let running = builder.variable(initial);
        builder.run_for(start..end, 1, SEGMENT_LEN, |index| {
            let point = self.locate(index);
            running.set(combine(op, running.get(), self.x.load(&point).convert(dtype)));
            out.into_iter().for_each(|out| out.store(&point, running.get()));
        });
        running.get()
    }
}

/// Returns the reduction of `value` over the earlier threads of a block of `lanes` threads.
fn scan_across_lanes(op: ReduceOp, dtype: DType, value: Value<'_>, lanes: usize) -> Value<'_> {
    let builder = value.builder;
    let ([shared], lane) = (builder.shared_arrays(dtype, [lanes]), builder.thread());
    let load_from_earlier_lane = |value, distance: usize| {
        builder.store(shared, lane, &[value]);
        builder.barrier();
        let earlier = builder.load(shared, (lane - distance).max(0));
        builder.barrier();
        lane.greater_equal(distance).select(earlier, get_identity(builder, op, dtype))
    };
    let inclusive = (0..lanes.ilog2())
        .fold(value, |value, bit| combine(op, load_from_earlier_lane(value, 1 << bit), value));
    load_from_earlier_lane(inclusive, 1)
}
