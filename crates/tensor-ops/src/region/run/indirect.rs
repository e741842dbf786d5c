//! Loading and scattering a tile through padding bounds and index lookups.
//!
//! Every function here requires a CPU that supports `V`, and pointers that are valid for the tile.

use std::ops::Range;

use tensor_core::Element;

use super::loops::{self, LoopArgs, Tile, TilePtr};
use super::transfer::{element_size, load_and_convert, load_tile};
use crate::kernel::{PREFETCH_DISTANCE, prefetch_indexed_row};
use crate::op::BinaryOp;
use crate::region::Access;
use crate::region::program::MAX_TRANSFER_SLOTS;
use crate::simd::Vector;

/// Returns the coordinate and the size of each padded axis.
#[inline(always)]
fn iter_padded_axis_bounds(
    access: &Access,
    tile_ptrs: &[TilePtr; MAX_TRANSFER_SLOTS],
) -> impl Iterator<Item = (TilePtr, usize)> {
    let coordinates = &tile_ptrs[2 + usize::from(access.lookup.is_some())..];
    coordinates.iter().copied().zip(access.bounds.iter().map(|bound| bound.len))
}

/// Returns the subrange of `steps` for which `coordinate + step * stride` is within `0..len`.
#[inline(always)]
fn find_in_bounds_range(
    coordinate: TilePtr,
    stride: isize,
    len: usize,
    steps: Range<usize>,
) -> Range<usize> {
    let (first, last) = (coordinate.ptr.addr() as isize, len as isize - 1);
    // A negative stride is mirrored to a positive one with the same in-bounds steps.
    let (first, stride) = if stride < 0 { (last - first, -stride) } else { (first, stride) };
    let (start, end) = match stride {
        0 => (0, if (0..=last).contains(&first) { isize::MAX } else { 0 }),
        1 => (-first, last - first + 1),
        _ => (-first.div_euclid(stride), (last - first).div_euclid(stride) + 1),
    };
    let (start, end) = (start.max(steps.start as isize), end.min(steps.end as isize));
    if start < end { start as usize..end as usize } else { 0..0 }
}

/// Loads a padded access without a lookup, if its in-bounds part is a rectangle. Returns whether
/// it did.
unsafe fn try_load_padded<V: Vector>(
    access: &Access,
    tile: Tile,
    tile_ptrs: &[TilePtr; MAX_TRANSFER_SLOTS],
) -> bool {
    let (mut rows, mut cols) = (0..tile.rows, 0..tile.cols);
    for (coordinate, len) in iter_padded_axis_bounds(access, tile_ptrs) {
        match (coordinate.row_stride, coordinate.col_stride) {
            (0, stride) => cols = find_in_bounds_range(coordinate, stride, len, cols),
            (stride, 0) => rows = find_in_bounds_range(coordinate, stride, len, rows),
            _ => return false,
        }
    }
    let ([register, tensor, ..], zeros) = (*tile_ptrs, [V::Elem::default(); 16]);
    let zeros = TilePtr { ptr: zeros.as_ptr().cast_mut().cast(), row_stride: 0, col_stride: 0 };
    // Registers are padded to whole vectors, so the zeroed margins may be rounded up.
    let (width, right) = (
        tile.cols.next_multiple_of(V::LANES),
        if cols.end < tile.cols { cols.end / V::LANES * V::LANES } else { tile.cols },
    );
    let margins = [
        (0..rows.start, 0..width),
        (rows.end..tile.rows, 0..width),
        (rows.clone(), 0..cols.start.next_multiple_of(V::LANES)),
        (rows.clone(), right..if right < tile.cols { width } else { 0 }),
    ];
    // SAFETY: the register covers the margins, and the tensor covers every in-bounds element.
    unsafe {
        for (rows, cols) in
            margins.into_iter().filter(|(rows, cols)| !rows.is_empty() && !cols.is_empty())
        {
            loops::copy_tile::<V>(
                Tile { rows: rows.len(), cols: cols.len() },
                register.offset_by(rows.start, cols.start),
                zeros,
            );
        }
        let [to, from] =
            [register, tensor].map(|tile_ptr| tile_ptr.offset_by(rows.start, cols.start));
        if !cols.is_empty() {
            load_tile::<V>(access.dtype, rows.len(), Some(cols.len()), to, from);
        }
    }
    true
}

/// One row of an access that has bounds or a lookup.
struct IndirectRow {
    register: TilePtr,
    /// Excludes the lookup offset, if that varies along the row.
    tensor: TilePtr,
    /// The columns that are not padding.
    cols: Range<usize>,
    /// The indices and their stride in bytes, if they vary along the row.
    indices: Option<(TilePtr, isize)>,
}

impl IndirectRow {
    #[inline(always)]
    unsafe fn new(
        access: &Access,
        tile_ptrs: &[TilePtr; MAX_TRANSFER_SLOTS],
        row: usize,
        cols: usize,
    ) -> Self {
        let cols =
            iter_padded_axis_bounds(access, tile_ptrs).fold(0..cols, |cols, (tile_ptr, len)| {
                find_in_bounds_range(tile_ptr.offset_by(row, 0), tile_ptr.col_stride, len, cols)
            });
        let mut indirect_row = Self {
            register: tile_ptrs[0].offset_by(row, 0),
            tensor: tile_ptrs[1].offset_by(row, 0),
            cols,
            indices: None,
        };
        if let Some(lookup) = access.lookup.as_ref().filter(|_| !indirect_row.cols.is_empty()) {
            indirect_row.indices = Some((
                tile_ptrs[2].offset_by(row, 0),
                lookup.stride * access.dtype.size() as isize,
            ));
            if tile_ptrs[2].col_stride == 0 {
                // SAFETY: the row has in-bounds columns, so it has an index.
                (indirect_row.tensor.ptr, indirect_row.indices) =
                    (unsafe { indirect_row.element_ptr(0) }, None);
            }
        }
        indirect_row
    }

    #[inline(always)]
    unsafe fn element_ptr(&self, col: usize) -> *mut u8 {
        // SAFETY: the caller guarantees that `col` is not padding, so it has an index.
        let offset = self.indices.map_or(
            0,
            |(indices, stride)| unsafe { *indices.offset_by(0, col).ptr.cast::<i64>() } as isize * stride,
        );
        self.tensor.offset_by(0, col).ptr.wrapping_offset(offset)
    }

    /// Returns the size of the in-bounds part, and its pointers in the register and the tensor.
    #[inline(always)]
    fn locate_in_bounds_tile(&self) -> (Tile, TilePtr, TilePtr) {
        let start = self.cols.start;
        (
            Tile { rows: 1, cols: self.cols.len() },
            self.register.offset_by(0, start),
            self.tensor.offset_by(0, start),
        )
    }
}

/// Calls `visit_row` with each register row and tensor row, if the lookup selects whole contiguous
/// rows of at least one vector. Returns whether it did.
#[inline(always)]
unsafe fn try_for_each_indexed_row<V: Vector>(
    access: &Access,
    Tile { rows, cols }: Tile,
    &[register, tensor, indices, ..]: &[TilePtr; MAX_TRANSFER_SLOTS],
    visit_row: impl Fn(*mut V::Elem, *mut V::Elem),
) -> bool {
    let is_contiguous = access.dtype == V::Elem::DTYPE
        && tensor.col_stride == element_size::<V>()
        && cols >= V::LANES;
    let Some(lookup) = access
        .lookup
        .as_ref()
        .filter(|_| is_contiguous && indices.col_stride == 0 && access.bounds.is_empty())
    else {
        return false;
    };
    let stride = lookup.stride * element_size::<V>();
    // SAFETY: the caller guarantees CPU support for `V`, and each row has an index.
    unsafe {
        V::with_target_features(
            #[inline(always)]
            move || {
                let locate_row = |row: usize| -> *mut V::Elem {
                    let index = *indices.offset_by(row, 0).ptr.cast::<i64>() as isize;
                    tensor.offset_by(row, 0).ptr.wrapping_offset(index * stride).cast()
                };
                for row in 0..rows {
                    if row + PREFETCH_DISTANCE < rows {
                        prefetch_indexed_row(locate_row(row + PREFETCH_DISTANCE), cols);
                    }
                    visit_row(register.offset_by(row, 0).ptr.cast(), locate_row(row));
                }
            },
        );
    }
    true
}

/// Loads a tile through bounds or a lookup.
pub(super) unsafe fn gather_tile<V: Vector>(
    access: &Access,
    rows: usize,
    cols: Option<usize>,
    mut tile_ptrs: [TilePtr; MAX_TRANSFER_SLOTS],
) {
    // If `cols` is `None`, every lane of a row's vector loads the same element.
    let (cols, has_region_dtype) = (cols.unwrap_or(V::LANES), access.dtype == V::Elem::DTYPE);
    tile_ptrs[0].col_stride = element_size::<V>();
    if access.lookup.is_none()
        // SAFETY: the caller guarantees CPU support for `V`, and pointers valid for the tile.
        && unsafe { try_load_padded::<V>(access, Tile { rows, cols }, &tile_ptrs) }
    {
        return;
    }
    // SAFETY: the register covers each row, and the tensor covers every in-bounds element.
    unsafe {
        let is_done = try_for_each_indexed_row::<V>(
            access,
            Tile { rows, cols },
            &tile_ptrs,
            #[inline(always)]
            move |to, from| {
                let mut col = 0;
                while col + V::LANES < cols {
                    V::load(from.add(col)).store(to.add(col));
                    col += V::LANES;
                }
                V::load(from.add(cols - V::LANES)).store(to.add(cols - V::LANES));
            },
        );
        if is_done {
            return;
        }
        V::with_target_features(
            #[inline(always)]
            move || {
                for row in (0..rows).map(|row| IndirectRow::new(access, &tile_ptrs, row, cols)) {
                    let to = row.register.ptr.cast::<V::Elem>();
                    let (in_bounds, register, tensor) = row.locate_in_bounds_tile();
                    // Registers are padded to whole vectors.
                    for lanes in [0..row.cols.start, row.cols.end - row.cols.end % V::LANES..cols] {
                        for col in lanes.step_by(V::LANES).filter(|_| row.cols.len() < cols) {
                            V::splat_unchecked(V::Elem::default()).store(to.add(col));
                        }
                    }
                    match row.indices {
                        None if has_region_dtype
                            && tensor.col_stride == element_size::<V>()
                            && in_bounds.cols >= V::LANES =>
                        {
                            let last = in_bounds.cols - V::LANES;
                            for col in (0..last).step_by(V::LANES).chain([last]) {
                                V::load(tensor.ptr.cast::<V::Elem>().add(col))
                                    .store(register.ptr.cast::<V::Elem>().add(col));
                            }
                        }
                        None => load_and_convert::<V>(access.dtype, in_bounds, register, tensor),
                        Some(_) if has_region_dtype => row
                            .cols
                            .clone()
                            .for_each(|col| to.add(col).write(*row.element_ptr(col).cast())),
                        Some(_) => row.cols.clone().for_each(|col| {
                            let from = TilePtr { ptr: row.element_ptr(col), ..tensor };
                            load_and_convert::<V>(
                                access.dtype,
                                Tile { rows: 1, cols: 1 },
                                row.register.offset_by(0, col),
                                from,
                            )
                        }),
                    }
                }
            },
        )
    }
}

/// Adds a tile to a tensor of the region's dtype, row by row and in order.
pub(super) unsafe fn scatter_tile<V: Vector>(
    access: &Access,
    rows: usize,
    cols: Option<usize>,
    tile_ptrs: [TilePtr; MAX_TRANSFER_SLOTS],
) {
    // SAFETY: the register covers each row, and the tensor covers every in-bounds element.
    unsafe {
        let (cols, col_stride) = (cols.unwrap_or(1), tile_ptrs[0].col_stride / element_size::<V>());
        let is_done = try_for_each_indexed_row::<V>(
            access,
            Tile { rows, cols },
            &tile_ptrs,
            #[inline(always)]
            move |from, to| {
                let (mut col, update) = (0, |col: usize| from.offset(col as isize * col_stride));
                while col + V::LANES <= cols {
                    (V::load(to.add(col)) + V::load(update(col))).store(to.add(col));
                    col += V::LANES;
                }
                if col < cols {
                    let sum = V::load_partial(to.add(col), cols - col)
                        + V::load_partial(update(col), cols - col);
                    sum.store_partial(to.add(col), cols - col);
                }
            },
        );
        for row in (0..rows)
            .filter(|_| !is_done)
            .map(|row| IndirectRow::new(access, &tile_ptrs, row, cols))
        {
            let (in_bounds, register, tensor) = row.locate_in_bounds_tile();
            if row.indices.is_none() && tensor.col_stride == element_size::<V>() {
                loops::apply_binary::<V>(
                    BinaryOp::Add,
                    &LoopArgs::new(in_bounds, [tensor, tensor, register]),
                );
                continue;
            }
            for col in row.cols.clone() {
                let sum = row.element_ptr(col).cast::<V::Elem>();
                *sum = *sum + *row.register.offset_by(0, col).ptr.cast::<V::Elem>();
            }
        }
    }
}
