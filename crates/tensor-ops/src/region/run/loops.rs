//! The vectorized loop over one tile, for each kind of step.
//!
//! Every function here requires a CPU that supports `V`, and pointers that are valid for the tile.

use crate::math::{self, UnaryLoop};
use crate::op::{BinaryOp, CompareOp, UnaryOp};
use crate::region::program::MAX_SLOTS;
use crate::region::step::MergedOp;
use crate::simd::Vector;

/// Up to this many vectors per row, the per-row overhead exceeds the work.
const MAX_SHORT_ROW_VECTORS: usize = 8;

/// A pointer to a value's tile, with strides in bytes. A value that is broadcast along a row is one
/// vector with a `col_stride` of zero, so one loop handles every broadcast pattern.
#[derive(Clone, Copy)]
pub(in crate::region) struct TilePtr {
    pub(in crate::region) ptr: *mut u8,
    pub(in crate::region) row_stride: isize,
    pub(super) col_stride: isize,
}

impl TilePtr {
    #[inline(always)]
    pub(super) fn offset_by(self, row: usize, col: usize) -> Self {
        let offset = row as isize * self.row_stride + col as isize * self.col_stride;
        Self { ptr: self.ptr.wrapping_offset(offset), ..self }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Tile {
    pub(super) rows: usize,
    pub(super) cols: usize,
}

/// The arguments of one loop call. It is filled in once and then borrowed, never moved: copying
/// just-written memory would stall the CPU for longer than a short loop takes.
pub(super) struct LoopArgs {
    /// The result, followed by the operands.
    pub(super) tile_ptrs: [TilePtr; MAX_SLOTS],
    pub(super) tile: Tile,
}

impl LoopArgs {
    pub(super) const EMPTY: Self = Self {
        tile_ptrs: [TilePtr { ptr: std::ptr::null_mut(), row_stride: 0, col_stride: 0 }; MAX_SLOTS],
        tile: Tile { rows: 0, cols: 0 },
    };

    #[inline(always)]
    pub(super) fn new<const N: usize>(tile: Tile, tile_ptrs: [TilePtr; N]) -> Self {
        let mut args = Self { tile, ..Self::EMPTY };
        args.tile_ptrs[..N].copy_from_slice(&tile_ptrs);
        args
    }

    /// Applies `function` to each vector. It has hundreds of instantiations, so it uses plain
    /// loops, which compile quickly. If all operands are `CONTIGUOUS`, they share one index.
    #[inline(always)]
    unsafe fn map_vectors<V: Vector, const N: usize, const CONTIGUOUS: bool>(
        &self,
        function: impl Fn([V; N]) -> V,
    ) {
        let (out, from, Tile { rows, cols }) = (self.tile_ptrs[0], &self.tile_ptrs[1..], self.tile);
        let (vectors, tail) = (cols / V::LANES, cols % V::LANES);
        // If the rows are many and short, the inner loop iterates over rows.
        let is_column_major = !CONTIGUOUS && vectors <= MAX_SHORT_ROW_VECTORS && rows > 2 * vectors;
        let (outer, inner) = if is_column_major { (vectors, rows) } else { (rows, vectors) };
        let steps = |tile_ptr: TilePtr| {
            let vector_stride = if CONTIGUOUS {
                size_of::<V>() as isize
            } else {
                tile_ptr.col_stride * V::LANES as isize
            };
            if is_column_major {
                (vector_stride, tile_ptr.row_stride)
            } else {
                (tile_ptr.row_stride, vector_stride)
            }
        };
        // SAFETY: the full vectors and the masked tail cover exactly each row of the tile.
        unsafe {
            let mut values = [V::splat_unchecked(V::Elem::default()); N];
            macro_rules! each_operand {
                ($i:ident => $body:expr) => {
                    let $i = 0;
                    $body;
                    if N > 1 {
                        let $i = 1 % N;
                        $body;
                    }
                    if N > 2 {
                        let $i = 2 % N;
                        $body;
                    }
                    if N > 3 {
                        let $i = 3 % N;
                        $body;
                    }
                };
            }
            let (mut lines, mut strides, mut line) = ([out.ptr; N], [(0, 0); N], out.ptr);
            each_operand!(i => (lines[i], strides[i]) = (from[i].ptr, steps(from[i])));
            for _ in 0..outer {
                let mut index = 0;
                while index < inner as isize {
                    each_operand!(i => values[i] = V::load(lines[i].offset(index * strides[i].1).cast()));
                    function(values).store(line.offset(index * steps(out).1).cast());
                    index += 1;
                }
                each_operand!(i => lines[i] = lines[i].wrapping_offset(strides[i].0));
                line = line.wrapping_offset(steps(out).0);
            }
            let mut row = 0;
            while tail > 0 && row < rows {
                each_operand!(i => values[i] = V::load_partial(from[i].offset_by(row, cols - tail).ptr.cast(), tail));
                function(values).store_partial(out.offset_by(row, cols - tail).ptr.cast(), tail);
                row += 1;
            }
        }
    }
}

/// Instantiates the loop for an expression, in a separate function.
macro_rules! map_tile {
    ($args:ident, $contiguous:literal, |$($operand:ident),*| $expression:expr) => {
        // SAFETY: the caller guarantees CPU support for `V`, and pointers valid for the tile.
        unsafe {
            V::with_target_features(#[inline(always)] || $args.map_vectors::<V, _, $contiguous>(#[inline(always)] |[$($operand),*]| $expression))
        }
    };
    ($args:ident, |$($operand:ident),*| $expression:expr) => {
        map_tile!($args, false, |$($operand),*| $expression)
    };
}

/// Also instantiates a contiguous loop, for expressions as cheap as their address computation.
macro_rules! map_tile_specialized {
    ($args:ident, |$($operand:ident),*| $expression:expr) => {
        match $args.tile.cols >= 2 * V::LANES && $args.tile_ptrs[1..=[$(stringify!($operand)),*].len()].iter().all(|tile_ptr| tile_ptr.col_stride != 0) {
            true => map_tile!($args, true, |$($operand),*| $expression),
            false => map_tile!($args, false, |$($operand),*| $expression),
        }
    };
}

#[inline(always)]
fn mask_to_float<V: Vector>(mask: V::Mask, like: V) -> V {
    V::select(mask, like.splat_f64(1.0), like.splat_f64(0.0))
}

/// Arguments whose pointers the caller of [`apply_unary`] guarantees to be valid.
struct ValidatedArgs<'a>(&'a LoopArgs);

impl<V: Vector> UnaryLoop<V> for ValidatedArgs<'_> {
    #[inline(always)]
    fn run_with_function(self, function: impl Fn(V) -> V) {
        let args = self.0;
        map_tile!(args, |x| function(x));
    }
}

#[inline(always)]
pub(super) unsafe fn apply_unary<V: Vector>(op: UnaryOp, args: &LoopArgs) {
    math::dispatch_unary::<V>(op, ValidatedArgs(args));
}

pub(super) unsafe fn apply_binary<V: Vector>(op: BinaryOp, args: &LoopArgs) {
    let scalar_op: fn(f64, f64) -> f64 = match op {
        BinaryOp::Add => return map_tile_specialized!(args, |a, b| a + b),
        BinaryOp::Sub => return map_tile_specialized!(args, |a, b| a - b),
        BinaryOp::Mul | BinaryOp::And => return map_tile_specialized!(args, |a, b| a * b),
        BinaryOp::Div => return map_tile!(args, |a, b| a / b),
        BinaryOp::Min => return map_tile!(args, |a, b| a.min_propagating_nan(b)),
        BinaryOp::Max | BinaryOp::Or => return map_tile!(args, |a, b| a.max_propagating_nan(b)),
        BinaryOp::Xor => return map_tile!(args, |a, b| a.xor_bits(b)),
        BinaryOp::Pow => return map_tile!(args, |a, b| math::pow(a, b)),
        BinaryOp::Atan2 => return map_tile!(args, |a, b| math::atan2(a, b)),
        BinaryOp::Rem => return map_tile!(args, |a, b| math::rem(a, b)),
        BinaryOp::Mod => return map_tile!(args, |a, b| math::modulo(a, b)),
        BinaryOp::Hypot => return map_tile!(args, |a, b| math::hypot(a, b)),
        _ => op.special_function().expect("every remaining binary op must be a special function"),
    };
    map_tile!(args, |a, b| a.map_lane_pairs(b, scalar_op));
}

#[inline(always)]
pub(super) unsafe fn apply_compare<V: Vector>(op: CompareOp, args: &LoopArgs) {
    match op {
        CompareOp::Eq => map_tile!(args, |a, b| mask_to_float(a.eq(b), a)),
        CompareOp::Ne => map_tile!(args, |a, b| mask_to_float(a.ne(b), a)),
        CompareOp::Lt => map_tile!(args, |a, b| mask_to_float(a.lt(b), a)),
        CompareOp::Le => map_tile!(args, |a, b| mask_to_float(a.le(b), a)),
        CompareOp::Gt => map_tile!(args, |a, b| mask_to_float(b.lt(a), a)),
        CompareOp::Ge => map_tile!(args, |a, b| mask_to_float(b.le(a), a)),
    }
}

#[inline(always)]
pub(super) unsafe fn apply_select<V: Vector>(args: &LoopArgs) {
    map_tile!(args, |when, yes, no| V::select(when.ne(when.splat_f64(0.0)), yes, no));
}

/// Runs a step that was merged from several.
#[inline(always)]
pub(super) unsafe fn apply_merged_step<V: Vector>(merged_op: MergedOp, args: &LoopArgs) {
    let (first, then, reversed) = match merged_op {
        MergedOp::Pair { first, then, reversed } => (first, then, reversed),
        MergedOp::SelectGreater => {
            return map_tile!(args, |a, b, yes, no| V::select(b.lt(a), yes, no));
        }
    };
    macro_rules! then {
        ($first:tt) => {
            match then {
                BinaryOp::Add => map_tile_specialized!(args, |a, b, c| (a $first b) + c),
                BinaryOp::Mul => map_tile_specialized!(args, |a, b, c| (a $first b) * c),
                _ if reversed => map_tile_specialized!(args, |a, b, c| c - (a $first b)),
                _ => map_tile_specialized!(args, |a, b, c| (a $first b) - c),
            }
        };
    }
    match first {
        BinaryOp::Add => then!(+),
        BinaryOp::Mul => then!(*),
        _ => then!(-),
    }
}

/// Copies `from` to `out`, which must not overlap.
pub(super) unsafe fn copy_tile<V: Vector>(tile: Tile, out: TilePtr, from: TilePtr) {
    let is_flat =
        |tile_ptr: TilePtr| tile_ptr.row_stride == tile_ptr.col_stride * tile.cols as isize;
    let Tile { rows, cols } = if out.col_stride != 0 && is_flat(out) && is_flat(from) {
        Tile { rows: 1, cols: tile.rows * tile.cols }
    } else {
        tile
    };
    // A final full vector that overlaps the previous one is faster than a masked tail.
    let tail = if cols > V::LANES { cols % V::LANES } else { 0 };
    let mut args = LoopArgs::new(Tile { rows, cols: cols - tail }, [out, from]);
    for _ in 0..=usize::from(tail > 0) {
        map_tile_specialized!(args, |x| x);
        args.tile.cols = V::LANES;
        [args.tile_ptrs[0], args.tile_ptrs[1]] =
            [out, from].map(|tile_ptr| tile_ptr.offset_by(0, cols.saturating_sub(V::LANES)));
    }
}

/// Broadcasts each row's single element of `from` to that row's vector in `out`.
pub(super) unsafe fn broadcast_rows<V: Vector>(rows: usize, out: TilePtr, from: TilePtr) {
    // SAFETY: `from` has an element, and `out` a vector, for each row.
    unsafe {
        V::with_target_features(
            #[inline(always)]
            move || {
                for row in 0..rows {
                    V::splat_unchecked(*from.offset_by(row, 0).ptr.cast())
                        .store(out.offset_by(row, 0).ptr.cast());
                }
            },
        );
    }
}
