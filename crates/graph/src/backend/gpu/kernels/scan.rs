//! Kernels that scan one axis: argmin, argmax, and the starts of groups.

use tensor_core::DType;

use super::group::{COALESCED_THREADS, Group, GroupLayout, LOADS_PER_LANE};
use super::tensor::{Point, Tensor, for_each_point, replace_index, unflatten};
use super::{GeneratedKernel, KernelRequest, RuntimeCheck};
use crate::backend::gpu::ir::{Value, combine, get_identity};
use crate::ir::ReduceOp;
use crate::optimize::fuse::compute_dtype;

/// Returns the first point of the line along `axis` that `group` handles.
pub(super) fn locate_line<'b>(group: &Group<'b>, x: &Tensor<'b>, axis: usize) -> Point<'b> {
    unflatten(group.point, &replace_index(&x.dims, axis, x.builder.index(1)))
}

/// Generates a kernel that finds the index of the first minimum or maximum, or of the first NaN.
pub(crate) fn generate_arg_reduce(
    request: KernelRequest<'_>,
    op: ReduceOp,
    axis: usize,
) -> GeneratedKernel {
    let (options, input) = (request.options, &request.inputs[0]);
    let (len, points) = (input.layout.shape()[axis], request.outputs[0].layout.len());
    let dtype = compute_dtype(input.dtype).unwrap_or(input.dtype);
    let layout = match input.layout.strides()[axis] {
        1 if len >= options.max_block_size * LOADS_PER_LANE => {
            GroupLayout::from_adjacent_lanes(options.max_block_size)
        }
        1 => GroupLayout::for_rows(options, len),
        _ => GroupLayout::for_columns(options, [points, len], COALESCED_THREADS),
    };
    request.generate(|builder| {
        let [x, out] = &request.declare_tensors(builder)[..] else {
            unreachable!("a scan has two operands")
        };
        let group = Group::new(builder, layout, points, 1);
        let line = locate_line(&group, x, axis);
        let (best, best_index) =
            (builder.variable(get_identity(builder, op, dtype)), builder.variable(group.lane));
        builder.run_for(group.lane..x.dims[axis], layout.lanes, 4 * LOADS_PER_LANE, |index| {
            let (old, value) = (best.get(), x.load(&replace_index(&line, axis, index)).upcast());
            let new = combine(op, old, value);
            best_index.set(is_same(old, new).select(best_index.get(), index));
            best.set(new);
        });
        let is_best = is_same(best.get(), group.reduce(op, best.get()));
        let first = group.reduce(ReduceOp::Min, is_best.select(best_index.get(), x.dims[axis]));
        group.run_in_leader(|| out.store(&line, first));
        group.grid
    })
}

/// Generates a kernel that checks that the sizes of some groups sum to at most `row_count`. It stores
/// the first row of each group, then that after the last group, and then `row_count`.
pub(crate) fn generate_group_starts(
    request: KernelRequest<'_>,
    row_count: usize,
) -> GeneratedKernel {
    let kernel = request.generate(|builder| {
        let [sizes, starts] = &request.declare_tensors(builder)[..] else {
            unreachable!("a scan has two operands")
        };
        for_each_point(builder, &[], |_| {
            let (row_count, group_count) =
                (builder.size(row_count).convert(DType::I64), sizes.dims[0]);
            let start = builder.variable(row_count.coerce(0));
            builder.run_for(builder.index(0)..group_count, 1, LOADS_PER_LANE, |group| {
                starts.store(&[group], start.get());
                let size = sizes.load(&[group]);
                let is_valid = size.is_within(row_count - start.get() + 1);
                builder.require(is_valid, size);
                start.set(start.get() + is_valid.select(size, 0));
            });
            starts.store(&[group_count], start.get());
            starts.store(&[group_count + 1], row_count);
        })
    });
    GeneratedKernel { check: Some(RuntimeCheck::GroupSizes { row_count }), ..kernel }
}

/// Returns whether `a` and `b` are equal, or both NaN.
fn is_same<'b>(a: Value<'b>, b: Value<'b>) -> Value<'b> {
    a.equal(b) | (a.is_nan() & b.is_nan())
}
