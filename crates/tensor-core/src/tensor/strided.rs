//! The loops that copy and cast elements between any two layouts.

use std::mem::MaybeUninit;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use half::{f16, slice::HalfFloatSliceExt};

use super::{TensorView, TensorViewMut};
use crate::storage::initialize_bytes;
use crate::{DType, Element, Layout, StridedSegments, c128, with_element};

/// The side length of a transpose tile, chosen to fit in the L1 cache.
const TILE_SIZE: usize = 64;

/// Below this length, an axis does not amortize a segment's setup or a tile's staging.
const SHORT_AXIS_LEN: usize = 8;

/// Storage for a transpose tile of any dtype.
type Tile = MaybeUninit<[c128; TILE_SIZE * TILE_SIZE]>;

/// Copies one segment. The arguments are `(to, from, len, strides)`, with strides in elements.
type CopySegmentFn = unsafe fn(*mut u8, *const u8, usize, [isize; 2]);

/// Copies one strided segment, casting from `S` to `T`.
///
/// # Safety
/// `to` and `from` must point to disjoint strided segments of `len` elements of `T` and `S`.
unsafe fn copy_segment<S: Element, T: Element>(
    to: *mut u8,
    from: *const u8,
    len: usize,
    strides: [isize; 2],
) {
    let (to, from) = (to.cast::<T>(), from.cast::<S>());
    let convert = |value: S| T::from_scalar(value.into());
    // SAFETY: the caller guarantees `len` valid elements at these strides in both segments.
    unsafe {
        match strides {
            [1, 1] if S::DTYPE == T::DTYPE => to.copy_from_nonoverlapping(from.cast(), len),
            // Converting element by element would repeat the CPU feature detection for each one.
            [1, 1] if [S::DTYPE, T::DTYPE] == [DType::F16, DType::F32] => {
                from_raw_parts(from.cast::<f16>(), len)
                    .convert_to_f32_slice(from_raw_parts_mut(to.cast(), len));
            }
            [1, 1] if [S::DTYPE, T::DTYPE] == [DType::F32, DType::F16] => {
                from_raw_parts_mut(to.cast::<f16>(), len)
                    .convert_from_f32_slice(from_raw_parts(from.cast(), len));
            }
            [1, 1] => (0..len).for_each(|i| to.add(i).write(convert(*from.add(i)))),
            [1, 0] => fill_segment(to, len, convert(*from)),
            [t, f] => {
                (0..len as isize).for_each(|i| to.offset(i * t).write(convert(*from.offset(i * f))))
            }
        }
    }
}

/// Not inlined, so that all source dtypes share one loop.
///
/// # Safety
/// `to` must be valid for `len` writes.
#[inline(never)]
unsafe fn fill_segment<T: Copy>(to: *mut T, len: usize, value: T) {
    // SAFETY: the caller guarantees that each index below `len` is writable.
    (0..len).for_each(|i| unsafe { to.add(i).write(value) });
}

fn select_copy_fn(to: DType, from: DType) -> CopySegmentFn {
    match to.size() {
        _ if to != from => {
            with_element!(from, S => with_element!(to, T => copy_segment::<S, T> as CopySegmentFn))
        }
        // Copy as integers, which preserves NaN payloads.
        1 => copy_segment::<u8, u8>,
        2 => copy_segment::<u16, u16>,
        4 => copy_segment::<u32, u32>,
        8 => copy_segment::<u64, u64>,
        _ => copy_segment::<c128, c128>,
    }
}

/// The target and source pointers of a copy. Offsets and strides are `[target, source]` elements.
#[derive(Clone, Copy)]
struct CopyCursor {
    to: *mut u8,
    from: *const u8,
    dtypes: [DType; 2],
    copy: CopySegmentFn,
}

impl CopyCursor {
    fn new(to: *mut u8, from: *const u8, dtypes: [DType; 2]) -> Self {
        Self { to, from, dtypes, copy: select_copy_fn(dtypes[0], dtypes[1]) }
    }

    #[inline]
    fn advance(self, count: usize, strides: [isize; 2]) -> Self {
        let bytes = |end: usize| count as isize * strides[end] * self.dtypes[end].size() as isize;
        Self {
            to: self.to.wrapping_offset(bytes(0)),
            from: self.from.wrapping_offset(bytes(1)),
            ..self
        }
    }

    /// Copies a rectangle in segments along `inner`, or along `outer` if `inner` is very short.
    ///
    /// # Safety
    /// The rectangle must be within the bounds of both the target and the source.
    unsafe fn copy_rectangle(self, outer: (usize, [isize; 2]), inner: (usize, [isize; 2])) {
        let (outer, inner) = if inner.0 < SHORT_AXIS_LEN && outer.0 > inner.0 {
            (inner, outer)
        } else {
            (outer, inner)
        };
        for row in 0..outer.0 {
            let Self { to, from, copy, .. } = self.advance(row, outer.1);
            // SAFETY: the row is part of the rectangle, which the caller guarantees is in bounds.
            unsafe { copy(to, from, inner.0, inner.1) }
        }
    }

    /// Copies a plane whose innermost axis is `rows` in the source and `columns` in the target.
    /// Staging through a tile accesses both in whole cache lines, regardless of their strides.
    ///
    /// # Safety
    /// The plane must be within the bounds of both the target and the source, and `tile` must be
    /// initialized.
    unsafe fn copy_transposed(
        self,
        rows: (usize, [isize; 2]),
        columns: (usize, [isize; 2]),
        tile: &mut Tile,
    ) {
        let tile = tile.as_mut_ptr().cast::<u8>();
        let load = Self { to: tile, ..self };
        let store = Self::new(self.to, tile, [self.dtypes[0]; 2]);
        for row in (0..rows.0).step_by(TILE_SIZE) {
            for column in (0..columns.0).step_by(TILE_SIZE) {
                let (height, width) =
                    (TILE_SIZE.min(rows.0 - row), TILE_SIZE.min(columns.0 - column));
                let Self { to, from, .. } = self.advance(row, rows.1).advance(column, columns.1);
                let side = TILE_SIZE as isize;
                // SAFETY: this part of the plane fits the tile, which is written before it is read.
                unsafe {
                    if height.min(width) < SHORT_AXIS_LEN {
                        Self { to, from, ..self }
                            .copy_rectangle((height, rows.1), (width, columns.1));
                        continue;
                    }
                    Self { from, ..load }
                        .copy_rectangle((width, [side, columns.1[1]]), (height, [1, rows.1[1]]));
                    Self { to, ..store }
                        .copy_rectangle((height, [rows.1[0], 1]), (width, [columns.1[0], side]));
                }
            }
        }
    }
}

/// Overwrites `target` with `source`, which must have the same shape.
pub(super) fn copy_strided(target: &mut TensorViewMut, source: &TensorView) {
    let cursor =
        CopyCursor::new(target.as_mut_ptr(), source.as_ptr(), [target.dtype, source.dtype]);
    if target.len() < TILE_SIZE * TILE_SIZE {
        return copy_segments(cursor, [&target.layout, &source.layout]);
    }
    // Iterate in the target's memory order, regardless of its logical order.
    let order = target.layout.list_axes_in_memory_order();
    let [to, from] =
        [&target.layout, &source.layout].map(|layout| layout.select_axes(order.iter().copied()));
    let innermost = |layout: &Layout| {
        let moving = layout
            .iter_dims_and_strides()
            .enumerate()
            .filter(|&(_, (len, stride))| len > 1 && stride != 0);
        moving.min_by_key(|(_, (_, stride))| stride.unsigned_abs()).map(|(axis, _)| axis)
    };
    match (innermost(&from), innermost(&to)) {
        (Some(rows), Some(columns)) if rows != columns && from.strides()[columns] != 0 => {
            let dim_and_strides =
                |axis: usize| (to.shape()[axis], [to.strides()[axis], from.strides()[axis]]);
            let others = || (0..to.rank()).filter(|&axis| axis != rows && axis != columns);
            let planes =
                StridedSegments::new([&to.select_axes(others()), &from.select_axes(others())]);
            let (len, strides) = (planes.len, planes.strides);
            let mut tile = Tile::uninit();
            // SAFETY: `tile` is writable, and has this size.
            unsafe { initialize_bytes(tile.as_mut_ptr().cast(), size_of::<Tile>()) };
            for (start, i) in planes.flat_map(|start| (0..len).map(move |i| (start, i))) {
                // SAFETY: each plane is within the bounds of both views, which do not alias.
                unsafe {
                    cursor.advance(1, start).advance(i, strides).copy_transposed(
                        dim_and_strides(rows),
                        dim_and_strides(columns),
                        &mut tile,
                    )
                }
            }
        }
        _ => copy_segments(cursor, [&to, &from]),
    }
}

fn copy_segments(cursor: CopyCursor, layouts: [&Layout; 2]) {
    let segments = StridedSegments::new(layouts);
    let (len, strides) = (segments.len, segments.strides);
    for start in segments {
        let CopyCursor { to, from, copy, .. } = cursor.advance(1, start);
        // SAFETY: each segment is within the bounds of both views, which do not alias.
        unsafe { copy(to, from, len, strides) }
    }
}
