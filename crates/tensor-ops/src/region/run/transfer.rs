//! Transfer of a tile between a tensor and a register, with any dtype and strides.
//!
//! Every function here requires a CPU that supports `V`, and pointers that are valid for the tile.
//! `cols` is `None` if the value is broadcast along each row.

use half::slice::HalfFloatSliceExt;
use tensor_core::{DType, Element, bf16, f16, with_element};

use super::loops::{self, Tile, TilePtr};
use crate::prepared::split_range_into_chunks;
use crate::simd::{Real, Vector};

pub(super) unsafe fn load_tile<V: Vector>(
    dtype: DType,
    rows: usize,
    cols: Option<usize>,
    register: TilePtr,
    tensor: TilePtr,
) {
    // SAFETY: the caller guarantees CPU support for `V`, and pointers valid for the tile.
    unsafe {
        match cols {
            None if dtype == V::Elem::DTYPE => loops::broadcast_rows::<V>(rows, register, tensor),
            None => load_and_convert::<V>(dtype, Tile { rows, cols: V::LANES }, register, tensor),
            Some(cols) if dtype == V::Elem::DTYPE => {
                copy_strided::<V>(Tile { rows, cols }, register, tensor)
            }
            Some(cols) => load_and_convert::<V>(dtype, Tile { rows, cols }, register, tensor),
        }
    }
}

pub(super) unsafe fn store_tile<V: Vector>(
    dtype: DType,
    rows: usize,
    cols: Option<usize>,
    tensor: TilePtr,
    register: TilePtr,
) {
    let as_row = |tile_ptr: TilePtr| TilePtr { col_stride: tile_ptr.row_stride, ..tile_ptr };
    let (tile, tensor, register) = match cols {
        Some(cols) => (Tile { rows, cols }, tensor, register),
        None => (Tile { rows: 1, cols: rows }, as_row(tensor), as_row(register)),
    };
    // SAFETY: the caller guarantees CPU support for `V`, and pointers valid for the tile.
    unsafe {
        if dtype != V::Elem::DTYPE {
            convert_and_store::<V>(dtype, tile, tensor, register)
        } else if cols.is_some()
            && register.col_stride == 0
            && tensor.col_stride == element_size::<V>()
        {
            loops::copy_tile::<V>(tile, tensor, register)
        } else {
            copy_strided::<V>(tile, tensor, register)
        }
    }
}

/// Rounds each element to `dtype`, which is `f16` or `bf16`.
pub(super) unsafe fn round_tile<V: Vector>(dtype: DType, tile: Tile, out: TilePtr, from: TilePtr) {
    let mut buffer = [0_u16; 256];
    let (capacity, half_tile) =
        (buffer.len(), TilePtr { ptr: buffer.as_mut_ptr().cast(), row_stride: 0, col_stride: 2 });
    assert_eq!(dtype.size(), 2);
    for row in 0..tile.rows {
        for cols in split_range_into_chunks(0..tile.cols, capacity) {
            let chunk = Tile { rows: 1, cols: cols.len() };
            // SAFETY: `chunk` is within the tile, and fits in `buffer`.
            unsafe {
                convert_and_store::<V>(dtype, chunk, half_tile, from.offset_by(row, cols.start));
                load_and_convert::<V>(dtype, chunk, out.offset_by(row, cols.start), half_tile);
            }
        }
    }
}

pub(super) const fn element_size<V: Vector>() -> isize {
    size_of::<V::Elem>() as isize
}

/// Copies elements of the region's dtype, with the fastest loop that the strides allow.
unsafe fn copy_strided<V: Vector>(tile: Tile, to: TilePtr, from: TilePtr) {
    let size = element_size::<V>();
    let transposed = |tile_ptr: TilePtr| TilePtr {
        row_stride: tile_ptr.col_stride,
        col_stride: tile_ptr.row_stride,
        ..tile_ptr
    };
    // SAFETY: the caller guarantees CPU support for `V`, and pointers valid for `tile`.
    unsafe {
        if to.col_stride == size && from.col_stride == size {
            loops::copy_tile::<V>(tile, to, from)
        } else if to.col_stride == size && from.row_stride == size && tile.rows > 1 {
            transpose_tile::<V>(tile, to, from)
        } else if from.col_stride == size && to.row_stride == size && tile.rows > 1 {
            transpose_tile::<V>(
                Tile { rows: tile.cols, cols: tile.rows },
                transposed(to),
                transposed(from),
            )
        } else {
            convert_strided::<V::Elem, V::Elem>(tile, to, from)
        }
    }
}

/// Copies contiguous columns to contiguous rows.
unsafe fn transpose_tile<V: Vector>(tile: Tile, to: TilePtr, from: TilePtr) {
    let size = element_size::<V>();
    // SAFETY: the square blocks and the two remaining edges cover exactly the tile.
    unsafe {
        V::with_target_features(
            #[inline(always)]
            move || {
                let [rows, cols] = [tile.rows, tile.cols].map(|len| len - len % V::LANES);
                macro_rules! short {
                ($($len:literal)*) => {$(
                    if tile.rows == $len && from.col_stride == $len * size {
                        return deinterleave::<V::Elem, $len>(tile.cols, to, from);
                    }
                    if tile.cols == $len && to.row_stride == $len * size {
                        return interleave::<V::Elem, $len>(tile.rows, to, from);
                    }
                )*};
            }
                short!(2 3 4);
                // The inner loop stays on the same cache lines of the operand with the larger
                // stride.
                let is_column_major = from.col_stride.abs() > to.row_stride.abs();
                let [outer, inner] = if is_column_major { [cols, rows] } else { [rows, cols] };
                for line in (0..outer).step_by(V::LANES) {
                    for offset in (0..inner).step_by(V::LANES) {
                        let [row, col] =
                            if is_column_major { [offset, line] } else { [line, offset] };
                        let mut square = [V::splat_unchecked(V::Elem::default()); 16];
                        for (lane, vector) in square[..V::LANES].iter_mut().enumerate() {
                            *vector = V::load(from.offset_by(row, col + lane).ptr.cast());
                        }
                        V::transpose(&mut square);
                        for (lane, vector) in square[..V::LANES].iter().enumerate() {
                            vector.store(to.offset_by(row + lane, col).ptr.cast());
                        }
                    }
                }
                let right = Tile { rows, cols: tile.cols - cols };
                convert_strided::<V::Elem, V::Elem>(
                    right,
                    to.offset_by(0, cols),
                    from.offset_by(0, cols),
                );
                let below = Tile { rows: tile.rows - rows, ..tile };
                convert_strided::<V::Elem, V::Elem>(
                    below,
                    to.offset_by(rows, 0),
                    from.offset_by(rows, 0),
                );
            },
        )
    }
}

/// Deinterleaves `from`. With a constant `ROWS`, the compiler emits shuffles.
#[inline(always)]
unsafe fn deinterleave<T: Copy, const ROWS: usize>(cols: usize, to: TilePtr, from: TilePtr) {
    let rows: [*mut T; ROWS] = std::array::from_fn(|row| to.offset_by(row, 0).ptr.cast());
    for col in 0..cols {
        for (row, to) in rows.iter().enumerate() {
            // SAFETY: the caller guarantees that `to` and `from` are valid for `ROWS` x `cols`.
            unsafe { to.add(col).write(*from.ptr.cast::<T>().add(col * ROWS + row)) };
        }
    }
}

#[inline(always)]
unsafe fn interleave<T: Copy, const COLS: usize>(rows: usize, to: TilePtr, from: TilePtr) {
    let cols: [*mut T; COLS] = std::array::from_fn(|col| from.offset_by(0, col).ptr.cast());
    for row in 0..rows {
        for (col, from) in cols.iter().enumerate() {
            // SAFETY: the caller guarantees that `to` and `from` are valid for `rows` x `COLS`.
            unsafe { to.ptr.cast::<T>().add(row * COLS + col).write(*from.add(row)) };
        }
    }
}

pub(super) unsafe fn load_and_convert<V: Vector>(
    dtype: DType,
    tile: Tile,
    register: TilePtr,
    tensor: TilePtr,
) {
    // The lanes of a register are contiguous, even if one vector is broadcast along a row.
    let register = TilePtr { col_stride: size_of::<V::Elem>() as isize, ..register };
    let is_contiguous = tensor.col_stride == dtype.size() as isize;
    // SAFETY: the caller guarantees CPU support for `V`, and pointers valid for `tile`. Every bit
    // pattern is a valid float.
    unsafe {
        match dtype {
            DType::Bool if is_contiguous => {
                convert_contiguous::<V, bool, V::Elem>(tile, register, tensor, |x| {
                    V::Elem::cast_from_f64(x.into())
                })
            }
            DType::BF16 if is_contiguous && !V::Elem::IS_F64 => {
                convert_contiguous::<V, u16, u32>(tile, register, tensor, |x| u32::from(x) << 16)
            }
            DType::F16 if is_contiguous && !V::Elem::IS_F64 => {
                convert_row_slices::<f16, f32>(tile, register, tensor, |to, from| {
                    from.convert_to_f32_slice(to)
                })
            }
            _ => with_element!(dtype, E => convert_strided::<E, V::Elem>(tile, register, tensor)),
        }
    }
}

unsafe fn convert_and_store<V: Vector>(
    dtype: DType,
    tile: Tile,
    tensor: TilePtr,
    register: TilePtr,
) {
    let is_contiguous = tensor.col_stride == dtype.size() as isize
        && register.col_stride == size_of::<V::Elem>() as isize;
    // SAFETY: the caller guarantees CPU support for `V`, and pointers valid for `tile`.
    unsafe {
        match dtype {
            DType::Bool if is_contiguous => {
                convert_contiguous::<V, V::Elem, bool>(tile, tensor, register, |x| {
                    x != V::Elem::default()
                })
            }
            DType::BF16 if is_contiguous && !V::Elem::IS_F64 => {
                convert_contiguous::<V, f32, bf16>(tile, tensor, register, bf16::from_f32)
            }
            DType::F16 if is_contiguous && !V::Elem::IS_F64 => {
                convert_row_slices::<f32, f16>(tile, tensor, register, |to, from| {
                    to.convert_from_f32_slice(from)
                })
            }
            _ => with_element!(dtype, E => convert_strided::<V::Elem, E>(tile, tensor, register)),
        }
    }
}

/// Converts contiguous rows in a loop that the compiler vectorizes for `V`.
#[inline(always)]
unsafe fn convert_contiguous<V: Vector, A: Copy, B>(
    tile: Tile,
    to: TilePtr,
    from: TilePtr,
    convert: impl Fn(A) -> B,
) {
    // SAFETY: the caller guarantees that `to` and `from` have contiguous rows valid for `tile`.
    unsafe {
        V::with_target_features(
            #[inline(always)]
            move || {
                for row in 0..tile.rows {
                    let (to, from) = (
                        to.offset_by(row, 0).ptr.cast::<B>(),
                        from.offset_by(row, 0).ptr.cast::<A>(),
                    );
                    (0..tile.cols).for_each(|col| to.add(col).write(convert(*from.add(col))));
                }
            },
        )
    }
}

unsafe fn convert_row_slices<A, B>(
    tile: Tile,
    to: TilePtr,
    from: TilePtr,
    convert: impl Fn(&mut [B], &[A]),
) {
    for row in 0..tile.rows {
        let (to, from) =
            (to.offset_by(row, 0).ptr.cast::<B>(), from.offset_by(row, 0).ptr.cast::<A>());
        // SAFETY: the caller guarantees valid, disjoint and initialized rows of floats.
        unsafe {
            convert(
                std::slice::from_raw_parts_mut(to, tile.cols),
                std::slice::from_raw_parts(from, tile.cols),
            );
        }
    }
}

/// Converts a tile with any strides. It is compiled once for all instruction sets.
#[inline(never)]
unsafe fn convert_strided<A: Element, B: Element>(tile: Tile, to: TilePtr, from: TilePtr) {
    let run = |to: TilePtr, from: TilePtr| {
        for row in 0..tile.rows {
            for col in 0..tile.cols {
                let (to, from) = (
                    to.offset_by(row, col).ptr.cast::<B>(),
                    from.offset_by(row, col).ptr.cast::<A>(),
                );
                // SAFETY: the caller guarantees that `to` and `from` are valid for `tile`.
                unsafe { to.write(B::from_scalar((*from).to_scalar())) };
            }
        }
    };
    // With constant strides the compiler vectorizes the loop.
    let [a, b] = [size_of::<A>(), size_of::<B>()].map(|size| size as isize);
    if (from.col_stride, to.col_stride) == (a, b) {
        run(TilePtr { col_stride: b, ..to }, TilePtr { col_stride: a, ..from })
    } else {
        run(to, from)
    }
}
