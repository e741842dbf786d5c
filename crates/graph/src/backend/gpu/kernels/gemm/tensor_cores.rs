//! A GEMM on TF32 tensor cores that keeps the precision of f32.
//!
//! An f32 operand is the sum of two TF32 values, and three of their four products matter. Operands pass
//! through a pipeline of asynchronous copies to shared memory. NVIDIA's assembler would move a
//! prefetch into registers to the end of the loop, where it hides no latency.

use tensor_core::DType::{F32, U32};

use super::algorithms::{GemmBlock, TILE_K};
use super::block_tile::BlockTile;
use super::shared_panel::SharedPanel;
use super::tensor_core_tiling::{K_PER_THREAD, LINE_GROUPS, THREADS_PER_LINE, TensorCoreTiling};
use crate::backend::gpu::ir::{Value, Variable};
use crate::backend::gpu::kernels::BLOCK_SIZE;
use crate::backend::gpu::kernels::group::combine_pairwise;
use crate::backend::gpu::kernels::tensor::unflatten;
use crate::ir::ReduceOp;

/// The significand bits of an f32 that TF32 omits.
const DROPPED_BITS: usize = (1 << 13) - 1;
/// The results for which a thread runs the epilogue at once.
const EPILOGUE_BATCH_LEN: usize = 8;

pub(super) fn write_tensor_core_gemm<'b>(block: &GemmBlock<'_, 'b>, tiling: TensorCoreTiling) {
    let (builder, size) = (block.builder, tiling.get_tile_size());
    let (tile, TensorCoreTiling { lines, subgroups }) = (&BlockTile::new(block, size), tiling);
    let dims = [1, subgroups[0], subgroups[1], LINE_GROUPS, THREADS_PER_LINE];
    let point = unflatten(builder.thread(), &dims.map(|len| builder.index(len)));
    let [k_part, subgroup_row, subgroup_column, line_group, lane] = point[..] else {
        unreachable!()
    };
    let first_lines = [0, 1].map(|side| {
        ([subgroup_row, subgroup_column][side] * LINE_GROUPS + line_group) * lines[side]
    });

    let (step, stage_count) = (tiling.count_k_per_stage(), tiling.count_stages());
    let arrays = builder.shared_arrays(F32, size.map(|len| stage_count * len * step));
    let k = k_part * TILE_K + lane * K_PER_THREAD;
    let panels = [0, 1]
        .map(|side| SharedPanel::new(tile, tiling, side, arrays[side], [first_lines[side], k]));
    let zero = builder.float(F32, 0.0);
    let sums: Vec<_> = (0..2 * lines[0] * lines[1]).map(|_| builder.variable(zero)).collect();
    // An iteration starts the copy of one k-tile, and multiplies the one that is this far behind.
    let lookahead = (stage_count - 1) * step;
    builder.run_for(builder.index(0)..tile.k_extent + lookahead, step, 1, |first| {
        builder.wait_for_copies(stage_count - 2);
        builder.barrier();
        builder.run_if(first.less(tile.k_extent), || {
            panels.iter().for_each(|panel| panel.start_copy(first));
        });
        builder.run_if(first.greater_equal(lookahead), || {
            let fragments = panels.each_ref().map(|panel| panel.load_fragment(first - lookahead));
            accumulate_products(&sums, fragments, block.plan.has_half_operands);
        });
    });
    builder.barrier();
    let first_column = (subgroup_column * LINE_GROUPS + lane * 2) * lines[1];
    write_results(tile, tiling, &sums, [k_part, first_lines[0], first_column]);
}

/// Adds the sums of all k parts through shared memory, and stores them with coalesced accesses.
fn write_results<'b>(
    tile: &BlockTile<'_, 'b>,
    tiling: TensorCoreTiling,
    sums: &[Variable<'b>],
    [k_part, first_row, first_column]: [Value<'b>; 3],
) {
    let (builder, [tile_m, tile_n]) = (k_part.builder, tiling.get_tile_size());
    // The padding spreads the rows over the banks.
    let (pitch, row_len) = (tile_n + 1, 2 * tiling.lines[1]);
    let [parts] = builder.shared_arrays(F32, [tiling.count_k_parts() * tile_m * pitch]);
    let first = (k_part * tile_m + first_row) * pitch + first_column;
    let sums: Vec<_> = sums.iter().map(|sum| sum.get()).collect();
    for (index, &sum) in sums.iter().enumerate() {
        builder.store(parts, first + (index / row_len * pitch + index % row_len), &[sum]);
    }
    // Splitting an infinite operand gives NaN.
    builder.run_if(combine_pairwise(ReduceOp::Sum, &sums).is_nan(), || {
        builder.run_for(builder.index(0)..builder.index(sums.len()), 1, 1, |index| {
            let (row, column) = (index / row_len, index % row_len);
            let offset = first + row * pitch + column;
            builder.run_if(builder.load(parts, offset).is_nan(), || {
                let lines = [first_row + row, first_column + column];
                builder.store(parts, offset, &[compute_part(tile, tiling, lines, k_part)]);
            });
        });
    });
    builder.barrier();

    // With symbolic sizes, each copy of the epilogue would take arguments of its own.
    let max_batch_len = if builder.options.has_static_sizes { EPILOGUE_BATCH_LEN } else { 1 };
    let step = (max_batch_len * BLOCK_SIZE).min(tile_m * tile_n);
    builder.run_for(builder.index(0)..builder.index(tile_m * tile_n), step, 1, |first| {
        let add_parts = |offset: usize| {
            let index = first + builder.thread() + offset;
            let (row, column) = (index / tile_n, index % tile_n);
            let load = |part| builder.load(parts, (row + part * tile_m) * pitch + column);
            let terms: Vec<_> = (0..tiling.count_k_parts()).map(load).collect();
            [row, column, combine_pairwise(ReduceOp::Sum, &terms)]
        };
        tile.store_batch(&(0..step).step_by(BLOCK_SIZE).map(add_parts).collect::<Vec<_>>());
    });
}

/// Computes the sum of `k_part` at a row and a column, without tensor cores.
fn compute_part<'b>(
    tile: &BlockTile<'_, 'b>,
    tiling: TensorCoreTiling,
    lines: [Value<'b>; 2],
    k_part: Value<'b>,
) -> Value<'b> {
    let builder = k_part.builder;
    let sum = builder.variable(builder.float(F32, 0.0));
    builder.run_for(k_part * TILE_K..tile.k_extent, tiling.count_k_per_stage(), 1, |first| {
        builder.run_for(first..first + TILE_K, 1, 1, |k| {
            let [left, right] = [0, 1].map(|side| tile.load(side, lines[side], k));
            sum.set(left.multiply_add(right, sum.get()));
        });
    });
    sum.get()
}

/// Returns the nearest TF32 value, and the rest, of which tensor cores ignore the last two bits.
fn split_operand(x: Value<'_>) -> [Value<'_>; 2] {
    let rounded = (x.bit_cast(U32) + DROPPED_BITS.div_ceil(2)) & (u32::MAX as usize - DROPPED_BITS);
    [rounded.bit_cast(F32), x - rounded.bit_cast(F32)]
}

/// Adds the products of one iteration to `sums`, a thread's tile in row-major order. Each of `fragments`
/// has [`K_PER_THREAD`] values for each line.
fn accumulate_products<'b>(
    sums: &[Variable<'b>],
    fragments: [Vec<Value<'b>>; 2],
    has_half_operands: bool,
) {
    let builder = fragments[0][0].builder;
    let [rows, columns] = fragments.each_ref().map(|values| values.len() / K_PER_THREAD);
    // The parts of both operands, with the smallest products first.
    let products = if has_half_operands { &[[0, 0]][..] } else { &[[1, 0], [0, 1], [0, 0]] };
    let get_part = |side: usize, part: usize, line: usize, k: usize| {
        let value = fragments[side][line * K_PER_THREAD + k];
        if has_half_operands { value } else { split_operand(value)[part] }
    };
    for (row, column) in (0..rows).step_by(2).flat_map(|m| (0..columns).map(move |n| (m, n))) {
        // Tensor cores truncate their sums, so long ones are rounded outside of them.
        let mut terms = [builder.float(F32, 0.0); 4];
        for &[left_part, right_part] in products {
            for k in (0..K_PER_THREAD).step_by(2) {
                let left = [0, 1, 2, 3].map(|i| get_part(0, left_part, row + i % 2, k + i / 2));
                let right = [0, 1].map(|i| get_part(1, right_part, column, k + i));
                terms = builder.multiply_tf32_fragments(left, right, terms);
            }
        }
        for (index, term) in terms.into_iter().enumerate() {
            let sum = sums[(2 * row + index) * columns + column];
            sum.set(sum.get() + term);
        }
    }
}
