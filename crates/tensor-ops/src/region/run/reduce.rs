//! Reduction of a tile along its rows or its columns.
//!
//! Every function here requires a CPU that supports `V`, and pointers that are valid for the tile.

use super::loops::{LoopArgs, Tile, TilePtr, apply_binary};
use crate::op::{BinaryOp, ReduceOp};
use crate::prepared::split_range_into_chunks;
use crate::simd::Vector;

/// Returns the binary op that combines two elements of the reduction `op`.
pub(super) fn to_binary_op(op: ReduceOp) -> BinaryOp {
    match op {
        ReduceOp::Sum => BinaryOp::Add,
        ReduceOp::Prod => BinaryOp::Mul,
        ReduceOp::Min => BinaryOp::Min,
        ReduceOp::Max => BinaryOp::Max,
    }
}

/// Calls a reduction loop with the identity and the combining function of `$op`.
macro_rules! dispatch_reduction {
    ($reduce:ident, $op:expr, $tile:expr, $tile_ptrs:expr) => {
        match $op {
            ReduceOp::Sum => dispatch_reduction!($reduce, $tile, $tile_ptrs, 0.0, |a, b| a + b),
            ReduceOp::Prod => dispatch_reduction!($reduce, $tile, $tile_ptrs, 1.0, |a, b| a * b),
            ReduceOp::Min => {
                dispatch_reduction!($reduce, $tile, $tile_ptrs, f64::INFINITY, |a, b| a
                    .min_propagating_nan(b))
            }
            ReduceOp::Max => {
                dispatch_reduction!($reduce, $tile, $tile_ptrs, f64::NEG_INFINITY, |a, b| a
                    .max_propagating_nan(b))
            }
        }
    };
    ($reduce:ident, $tile:expr, $tile_ptrs:expr, $identity:expr, |$a:ident, $b:ident| $combine:expr) => {
        V::with_target_features(
            #[inline(always)]
            || {
                let identity = V::splat_unchecked(V::Elem::default()).splat_f64($identity);
                $reduce(
                    $tile,
                    $tile_ptrs,
                    identity,
                    #[inline(always)]
                    |$a: V, $b: V| $combine,
                )
            },
        )
    };
}

/// Reduces the rows of `from` to the single row of `out`.
pub(super) unsafe fn reduce_rows<V: Vector>(op: ReduceOp, tile: Tile, out: TilePtr, from: TilePtr) {
    let one_row = Tile { rows: 1, ..tile };
    // SAFETY: the caller guarantees CPU support for `V`, and pointers valid for `tile`.
    unsafe {
        if (2..=4).contains(&tile.rows) {
            for row in 1..tile.rows {
                apply_binary::<V>(
                    to_binary_op(op),
                    &LoopArgs::new(
                        one_row,
                        [out, if row == 1 { from } else { out }, from.offset_by(row, 0)],
                    ),
                );
            }
        } else {
            dispatch_reduction!(reduce_each_column, op, tile, [out, from])
        }
    }
}

/// Reduces each row of `from`, and broadcasts the result to one vector of `out`.
pub(super) unsafe fn reduce_columns<V: Vector>(
    op: ReduceOp,
    tile: Tile,
    out: TilePtr,
    from: TilePtr,
) {
    // SAFETY: the caller guarantees CPU support for `V`, and pointers valid for `tile`.
    unsafe { dispatch_reduction!(reduce_each_row, op, tile, [out, from]) }
}

#[inline(always)]
unsafe fn reduce_each_column<V: Vector>(
    tile: Tile,
    [out, from]: [TilePtr; 2],
    identity: V,
    combine: impl Fn(V, V) -> V + Copy,
) {
    let (full_cols, tail) = (tile.cols - tile.cols % V::LANES, tile.cols % V::LANES);
    // SAFETY: the full vectors and the masked tail cover exactly each row of the tile.
    unsafe {
        for col in (0..full_cols).step_by(V::LANES) {
            let total = reduce_vectors(
                tile.rows,
                identity,
                combine,
                #[inline(always)]
                |row| V::load(from.offset_by(row, col).ptr.cast()),
            );
            total.store(out.offset_by(0, col).ptr.cast());
        }
        if tail > 0 {
            let total = reduce_vectors(
                tile.rows,
                identity,
                combine,
                #[inline(always)]
                |row| V::load_partial(from.offset_by(row, full_cols).ptr.cast(), tail),
            );
            total.store_partial(out.offset_by(0, full_cols).ptr.cast(), tail);
        }
    }
}

#[inline(always)]
unsafe fn reduce_each_row<V: Vector>(
    tile: Tile,
    [out, from]: [TilePtr; 2],
    identity: V,
    combine: impl Fn(V, V) -> V + Copy,
) {
    let (vectors, tail) = (tile.cols / V::LANES, tile.cols % V::LANES);
    // SAFETY: the full vectors and the masked tail cover exactly each row of the tile.
    unsafe {
        for row in 0..tile.rows {
            let address = |vector: usize| from.offset_by(row, vector * V::LANES).ptr.cast();
            let mut total = reduce_vectors(
                vectors,
                identity,
                combine,
                #[inline(always)]
                |vector| V::load(address(vector)),
            );
            if tail > 0 {
                total = combine(
                    total,
                    V::load_partial(address(vectors), tail).select_prefix(tail, identity),
                );
            }
            total.reduce_lanes(combine).store(out.offset_by(row, 0).ptr.cast());
        }
    }
}

/// Reduces `count` vectors, with four independent accumulators to hide latency.
#[inline(always)]
fn reduce_vectors<V: Vector>(
    count: usize,
    identity: V,
    combine: impl Fn(V, V) -> V,
    load: impl Fn(usize) -> V,
) -> V {
    /// Vectors per blocked partial result, which bounds rounding error.
    const SUM_BLOCK_LEN: usize = 64;
    let (mut total, unrolled_count) = (identity, count - count % 4);
    for block in split_range_into_chunks(0..unrolled_count, SUM_BLOCK_LEN) {
        let mut index = block.start;
        let [mut a, mut b, mut c, mut d] =
            [load(index), load(index + 1), load(index + 2), load(index + 3)];
        while index + 4 < block.end {
            index += 4;
            [a, b] = [combine(a, load(index)), combine(b, load(index + 1))];
            [c, d] = [combine(c, load(index + 2)), combine(d, load(index + 3))];
        }
        total = combine(total, combine(combine(a, b), combine(c, d)));
    }
    for index in unrolled_count..count {
        total = combine(total, load(index));
    }
    total
}
