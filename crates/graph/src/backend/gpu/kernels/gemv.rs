//! Multiplies a few rows by a transposed weight matrix, which is read once, as it is stored.

use tensor_core::{DType, Encoding};

use super::epilogue::MatmulEpilogue;
use super::group::{COALESCED_THREADS, Group, GroupLayout, LOADS_PER_LANE, VECTORS_PER_LINE};
use super::sort::find_partition_point;
use super::weights::WeightFormat;
use super::{BLOCK_SIZE, GeneratedKernel, KernelRequest, MatmulKernel, SATURATING_THREADS};
use crate::ir::ReduceOp;
use crate::optimize::fuse::compute_dtype;

/// The most rows that share one pass over the weights.
pub(crate) const MAX_GEMV_ROWS: usize = 8;

#[derive(Clone, Copy)]
pub(crate) enum Gemv<'a> {
    Plain(&'a MatmulEpilogue),
    /// The weights are a stack of matrices, and the third input has the first row of `x` for each.
    Grouped,
}

/// Generates `x Wᵀ`. The first inputs are the weights and the matrix `x`.
pub(crate) fn generate_gemv(
    request: KernelRequest<'_>,
    format: &WeightFormat,
    gemv: Gemv<'_>,
) -> GeneratedKernel {
    let (x, out) = (&request.inputs[1], &request.outputs[0]);
    let [rows, columns] = [0, 1].map(|axis| out.layout.shape()[axis]);
    let dtype = compute_dtype(x.dtype).unwrap_or(x.dtype);
    // Weights in another format are rounded as they would be if they were decoded first.
    let operand_dtype = if format.encoding == Encoding::Dense(x.dtype) { dtype } else { x.dtype };
    let width = format.choose_width(request);
    let is_grouped = matches!(gemv, Gemv::Grouped);
    let load_count = format.count_columns() / width;

    let tile_rows = if is_grouped { 1 } else { rows.next_power_of_two().min(MAX_GEMV_ROWS) };
    // Where `x` takes more bytes than the weights, several weight rows share each load of it.
    let is_x_heavy = tile_rows > 1 || matches!(format.encoding, Encoding::Quantized(_));
    // A single block has few threads, so each must keep many loads in flight.
    let is_single_block = request.options.is_single_block;
    let tile_columns = if is_single_block { 4 } else { 1 + usize::from(is_x_heavy) };
    let row_tiles = rows.div_ceil(tile_rows);
    let tile_count = row_tiles * columns.div_ceil(tile_columns);
    let (thread_count, min_lanes) = match is_single_block {
        true => (BLOCK_SIZE, (tile_rows * tile_columns).max(VECTORS_PER_LINE)),
        false => (SATURATING_THREADS, COALESCED_THREADS),
    };
    let lanes = (thread_count / tile_count).min(load_count / LOADS_PER_LANE).next_power_of_two();
    let layout = GroupLayout::from_adjacent_lanes(lanes.clamp(min_lanes, BLOCK_SIZE));

    let kernel = request.generate(|builder| {
        let tensors = request.declare_tensors(builder);
        let (weights, x, out) = (&tensors[0], &tensors[1], &tensors[request.inputs.len()]);
        let group = Group::new(builder, layout, tile_count, 1);
        let row_tiles = if row_tiles > 1 { builder.size(row_tiles) } else { builder.index(1) };
        let first = [group.point % row_tiles * tile_rows, group.point / row_tiles * tile_columns];
        // A tile that overshoots the result repeats its last row or column.
        let [rows, columns] = [(0, tile_rows), (1, tile_columns)].map(|(axis, count)| {
            (0..count)
                .map(|index| (first[axis] + index).min(out.dims[axis] - 1))
                .collect::<Vec<_>>()
        });
        let (mut first_weight_row, mut end) = (builder.index(0), builder.index(load_count));
        if is_grouped {
            let (starts, group_count) = (&tensors[2], tensors[2].dims[0] - 2);
            let group = find_partition_point(group_count, |group| {
                !starts.load(&[group + 1]).greater(rows[0].convert(DType::I64))
            });
            // A row after the last group is zero.
            (first_weight_row, end) = (group * out.dims[1], group.less(group_count).select(end, 0));
        }
        let sums: Vec<_> = (0..tile_rows * tile_columns)
            .map(|_| builder.variable(builder.integer(dtype, 0)))
            .collect();
        let unroll = (LOADS_PER_LANE / tile_rows).max(1);
        // If the loop starts at 0 in every lane, the compiler knows its trip count.
        let has_equal_trip_counts = is_single_block && load_count.is_multiple_of(layout.lanes);
        let zero = builder.index(0);
        let [start, offset] =
            if has_equal_trip_counts { [zero, group.lane] } else { [group.lane, zero] };
        builder.run_for(start..end, layout.lanes, unroll, |load| {
            let k = (load + offset) * width;
            let weights: Vec<_> = columns
                .iter()
                .map(|&column| format.load(weights, [first_weight_row + column, k], width))
                .collect();
            for (&row, sums) in rows.iter().zip(sums.chunks(tile_columns)) {
                let x = x.load_row(&[row, k], width, builder.boolean(true));
                for (weights, sum) in weights.iter().zip(sums) {
                    let terms = x.iter().zip(weights);
                    sum.set(terms.fold(sum.get(), |sum, (x, weight)| {
                        x.multiply_add(weight.convert(operand_dtype).convert(dtype), sum)
                    }));
                }
            }
        });
        let sums: Vec<_> = sums.iter().map(|sum| sum.get()).collect();
        let sums = group.reduce_each(ReduceOp::Sum, &sums);
        // Each lane stores one of the sums.
        let sum = (1..sums.len())
            .fold(sums[0], |sum, lane| group.lane.equal(lane).select(sums[lane], sum));
        let point = [first[0] + group.lane / tile_columns, first[1] + group.lane % tile_columns];
        let is_inside = point[0].less(out.dims[0]) & point[1].less(out.dims[1]);
        builder.run_if(group.has_point & group.lane.less(sums.len()) & is_inside, || match gemv {
            Gemv::Plain(epilogue) => epilogue.write(request, &tensors, &point, sum),
            Gemv::Grouped => out.store(&point, sum),
        });
        group.grid
    });
    let unread_bytes = format.count_bytes(format.count_rows().saturating_sub(rows * columns));
    let kernel = GeneratedKernel {
        traffic_bytes: kernel.traffic_bytes.saturating_sub(unread_bytes),
        ..kernel
    };
    let Gemv::Plain(epilogue) = gemv else { return kernel };
    GeneratedKernel {
        in_place: epilogue.list_in_place_pairs(request),
        matmul: Some(MatmulKernel {
            gemv_weights: Some(format.clone()),
            epilogue: epilogue.clone(),
        }),
        ..kernel
    }
}
