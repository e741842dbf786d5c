//! A stable merge sort, in which each element finds its own rank by binary search.

use tensor_core::DType;

use super::tensor::replace_index;
use super::{GeneratedKernel, KernelRequest};
use crate::backend::gpu::ir::{Type, Value};

/// The number of runs that a pass merges. First-pass runs have one element and need no search.
const FIRST_MERGE_FAN_IN: usize = 64;
const MERGE_FAN_IN: usize = 8;

/// Returns the number of leading indices below `len` for which `predicate` holds.
pub(super) fn find_partition_point<'b>(
    len: Value<'b>,
    predicate: impl FnOnce(Value<'b>) -> Value<'b>,
) -> Value<'b> {
    let builder = len.builder;
    let (low, high) = (builder.variable(builder.index(0)), builder.variable(len));
    builder.run_while(
        || low.get().less(high.get()),
        || {
            let middle = (low.get() + high.get()) / 2;
            let holds = predicate(middle);
            low.set(holds.select(middle + 1, low.get()));
            high.set(holds.select(high.get(), middle));
        },
    );
    low.get()
}

/// One pass of the sort, which merges sorted runs of `run_len` elements along `axis`.
#[derive(Clone, Copy)]
pub(crate) struct MergePass {
    pub(crate) axis: usize,
    pub(crate) is_descending: bool,
    pub(crate) run_len: usize,
}

impl MergePass {
    pub(crate) fn merged_len(self) -> usize {
        self.run_len * if self.run_len == 1 { FIRST_MERGE_FAN_IN } else { MERGE_FAN_IN }
    }
}

/// Generates one pass. The inputs are the keys, of which NaN is the greatest, and their original
/// indices, unless the runs have one element. The outputs are the merged keys and their indices.
pub(crate) fn generate_merge_pass(request: KernelRequest<'_>, pass: MergePass) -> GeneratedKernel {
    let MergePass { axis, is_descending, run_len } = pass;
    request.generate_pointwise(|tensors, point| {
        let [keys, earlier_indices @ .., merged_keys, merged_indices] = tensors else {
            unreachable!("a pass has keys and two outputs")
        };
        let (builder, stored_key) = (keys.builder, keys.load(point));
        builder.reserve_index(pass.merged_len());
        let start = point[axis] / pass.merged_len() * pass.merged_len();
        let end = (start + pass.merged_len()).min(keys.dims[axis]);
        // Whether the element at `position` is below `end`, and is sorted before this thread's.
        let precedes = |position, end| {
            let (key, exists) = (stored_key.upcast(), Value::less(position, end));
            let other = keys.load_if(&replace_index(point, axis, position), exists).upcast();
            let [is_lower, is_higher] =
                [[other, key], [key, other]].map(|[a, b]| a.less(b) | (!a.is_nan() & b.is_nan()));
            let is_before = if is_descending { is_higher } else { is_lower };
            exists & (is_lower | is_higher).select(is_before, position.less(point[axis]))
        };
        let rank = match run_len {
            1 => count_linearly(start, |position| precedes(position, end)),
            _ => count_in_runs([start, end], run_len, precedes),
        };
        let destination = replace_index(point, axis, start + rank);
        merged_keys.store(&destination, stored_key);
        let index = earlier_indices.first().map_or(point[axis], |indices| indices.load(point));
        merged_indices.store(&destination, index);
    })
}

/// Counts the positions of a first pass, from `start` on, for which `predicate` holds.
fn count_linearly<'b>(
    start: Value<'b>,
    predicate: impl FnOnce(Value<'b>) -> Value<'b>,
) -> Value<'b> {
    let builder = start.builder;
    let count = builder.variable(builder.index(0));
    builder.run_for(builder.index(0)..builder.index(FIRST_MERGE_FAN_IN), 1, 16, |offset| {
        count.set(count.get() + predicate(start + offset).convert(Type::Index));
    });
    count.get()
}

/// Sums the partition points of the runs in `start..end`. `predicate` gets a position and the end of
/// its run. The searches advance together, so that their loads overlap.
fn count_in_runs<'b>(
    [start, end]: [Value<'b>; 2],
    run_len: usize,
    predicate: impl Fn(Value<'b>, Value<'b>) -> Value<'b>,
) -> Value<'b> {
    let builder = start.builder;
    let counts = [(); MERGE_FAN_IN].map(|()| builder.variable(builder.index(0)));
    let step = builder.variable(builder.index(run_len));
    builder.run_while(
        || step.get().greater(0),
        || {
            for (run, count) in counts.iter().enumerate() {
                let (first, candidate) = (start + run * run_len, count.get() + step.get());
                let holds = predicate(first + candidate - 1, (first + run_len).min(end));
                count.set(holds.select(candidate, count.get()));
            }
            step.set(step.get() / 2);
        },
    );
    counts.iter().fold(builder.index(0), |sum, count| sum + count.get())
}

/// Generates a kernel that counts, for each index along `axis` of its output, the smaller values in
/// its sorted input.
pub(crate) fn generate_segment_starts(request: KernelRequest<'_>, axis: usize) -> GeneratedKernel {
    request.generate_fill(|tensors, point| {
        find_partition_point(tensors[0].dims[axis], |position| {
            let value = tensors[0].load(&replace_index(point, axis, position));
            value.less(point[axis].convert(DType::I64))
        })
    })
}
