//! Fixed-rank strided views. Every out-of-bounds access panics.
//!
//! The panic messages are constants, so that the checks stay cheap in inner loops.

#![expect(unsafe_code, reason = "converts checked indices to pointers")]

use std::marker::PhantomData;
use std::ops::Range;

use crate::simd::{IsaToken, Vector};

/// Invariant: each index within `shape` addresses an element that is borrowed like a slice of type
/// `Borrow`. In a mutable view, distinct indices address distinct elements.
#[derive(Clone, Copy)]
pub(crate) struct StridedViewBase<T, Borrow, const N: usize> {
    ptr: *mut T,
    shape: [usize; N],
    strides: [isize; N],
    borrow: PhantomData<Borrow>,
}

pub(crate) type StridedView<'a, T, const N: usize> = StridedViewBase<T, &'a [T], N>;
pub(crate) type StridedViewMut<'a, T, const N: usize> = StridedViewBase<T, &'a mut [T], N>;
pub(crate) type Matrix<'a, T> = StridedView<'a, T, 2>;
pub(crate) type MatrixMut<'a, T> = StridedViewMut<'a, T, 2>;

// SAFETY: a view grants only the access that `Borrow` grants, and `Borrow` is `Sync`.
unsafe impl<T, Borrow: Sync, const N: usize> Sync for StridedViewBase<T, Borrow, N> {}

impl<'a, T> From<&'a [T]> for StridedView<'a, T, 1> {
    #[inline(always)]
    fn from(slice: &'a [T]) -> Self {
        // SAFETY: the view covers exactly the slice, and is read-only.
        unsafe { Self::from_raw_parts(slice.as_ptr().cast_mut(), [slice.len()], [1]) }
    }
}

impl<'a, T> From<&'a mut [T]> for StridedViewMut<'a, T, 1> {
    #[inline(always)]
    fn from(slice: &'a mut [T]) -> Self {
        // SAFETY: the view covers exactly the slice, which is borrowed exclusively.
        unsafe { Self::from_raw_parts(slice.as_mut_ptr(), [slice.len()], [1]) }
    }
}

impl<T, Borrow, const N: usize> StridedViewBase<T, Borrow, N> {
    /// # Safety
    /// `ptr`, `shape` and `strides` must satisfy the invariant of [`StridedViewBase`].
    #[inline(always)]
    pub(crate) unsafe fn from_raw_parts(
        ptr: *mut T,
        shape: [usize; N],
        strides: [isize; N],
    ) -> Self {
        Self { ptr, shape, strides, borrow: PhantomData }
    }

    #[inline(always)]
    pub(crate) fn base_ptr(&self) -> *mut T {
        self.ptr
    }

    #[inline(always)]
    pub(crate) fn shape(&self) -> &[usize; N] {
        &self.shape
    }

    /// Returns the strides, in elements.
    #[inline(always)]
    pub(crate) fn strides(&self) -> &[isize; N] {
        &self.strides
    }

    /// Returns whether the last axis has unit stride, as vector loads and stores require.
    #[inline(always)]
    pub(crate) fn has_contiguous_rows(&self) -> bool {
        self.strides[N - 1] == 1
    }

    #[inline(always)]
    pub(crate) fn as_view(&self) -> StridedView<'_, T, N> {
        StridedViewBase {
            ptr: self.ptr,
            shape: self.shape,
            strides: self.strides,
            borrow: PhantomData,
        }
    }

    /// Restricts `axis` to `range`.
    #[inline(always)]
    pub(crate) fn slice_axis(mut self, axis: usize, range: Range<usize>) -> Self {
        assert!(
            range.start <= range.end && range.end <= self.shape[axis],
            "`range` must be within `axis`"
        );
        self.ptr = self.ptr.wrapping_offset(scale_stride(range.start, self.strides[axis]));
        self.shape[axis] = range.end - range.start;
        self
    }

    /// Restricts `axis` to `count` indices that begin at `start` and are `step` apart.
    #[inline(always)]
    pub(crate) fn slice_with_step(
        mut self,
        axis: usize,
        start: usize,
        count: usize,
        step: usize,
    ) -> Self {
        let last = || (count - 1).checked_mul(step)?.checked_add(start);
        let is_in_bounds = count == 0 || last().is_some_and(|last| last < self.shape[axis]);
        assert!(is_in_bounds && step > 0, "`step` must be positive, and the slice within `axis`");
        self.ptr = self.ptr.wrapping_offset(scale_stride(start, self.strides[axis]));
        (self.shape[axis], self.strides[axis]) = (count, scale_stride(step, self.strides[axis]));
        self
    }

    /// Returns a view whose axis `i` is `axes[i]` of this view.
    #[inline(always)]
    pub(crate) fn permuted(self, axes: [usize; N]) -> Self {
        let (mut shape, mut strides, mut seen) = (self.shape, self.strides, 0_usize);
        for to in 0..N {
            (shape[to], strides[to]) = (self.shape[axes[to]], self.strides[axes[to]]);
            seen |= 1 << axes[to];
        }
        assert!(seen == (1 << N) - 1, "`axes` must be a permutation");
        Self { shape, strides, ..self }
    }

    /// Returns whether `axis` and `axis + 1` can be merged without a copy.
    #[inline(always)]
    pub(crate) fn can_flatten(&self, axis: usize) -> bool {
        self.strides[axis] == scale_stride(self.shape[axis + 1], self.strides[axis + 1])
            || self.shape[axis..axis + 2].contains(&1)
            || self.shape.contains(&0)
    }

    /// Returns the address of `index`, after checking that `count` row elements from there exist.
    #[inline(always)]
    fn element_ptr(&self, index: [usize; N], count: usize) -> *mut T {
        let (len, col) = (self.shape[N - 1], index[N - 1]);
        assert!(count <= len && col <= len - count, "`index` + `count` exceeds the last axis");
        let mut address = self.ptr;
        for axis in 0..N - 1 {
            assert!(index[axis] < self.shape[axis], "`index` must be within the view's shape");
            address = address.wrapping_offset(scale_stride(index[axis], self.strides[axis]));
        }
        address.wrapping_offset(scale_stride(col, self.strides[N - 1]))
    }

    /// Returns [`Self::element_ptr`], and also checks that the elements are contiguous.
    #[inline(always)]
    fn contiguous_ptr(&self, index: [usize; N], count: usize) -> *mut T {
        assert!(self.has_contiguous_rows(), "the last axis must have stride 1");
        self.element_ptr(index, count)
    }
}

#[inline(always)]
fn scale_stride(count: usize, stride: isize) -> isize {
    (count as isize).wrapping_mul(stride)
}

impl<T: Copy, Borrow, const N: usize> StridedViewBase<T, Borrow, N> {
    #[inline(always)]
    pub(crate) fn get(&self, index: [usize; N]) -> T {
        // SAFETY: `element_ptr` checks that `index` is in bounds.
        unsafe { self.element_ptr(index, 1).read() }
    }

    /// Loads the vector that starts at `index`, along the last axis.
    #[inline(always)]
    pub(crate) fn load<V: Vector<Elem = T>>(&self, _: IsaToken<V>, index: [usize; N]) -> V {
        // SAFETY: the `IsaToken` proves CPU support, and `contiguous_ptr` checks the bounds.
        unsafe { V::load(self.contiguous_ptr(index, V::LANES)) }
    }

    /// Loads `count` lanes as [`Self::load`] does, and zeroes the remaining lanes.
    #[inline(always)]
    pub(crate) fn load_partial_lanes<V: Vector<Elem = T>>(
        &self,
        _: IsaToken<V>,
        index: [usize; N],
        count: usize,
    ) -> V {
        // SAFETY: the `IsaToken` proves CPU support, and `contiguous_ptr` checks the bounds.
        unsafe { V::load_partial(self.contiguous_ptr(index, count), count.min(V::LANES)) }
    }
}

impl<'a, T> StridedView<'a, T, 1> {
    /// Returns `count` possibly overlapping windows of `len` elements, which start `step` apart.
    #[inline(always)]
    pub(crate) fn windows(self, count: usize, step: usize, len: usize) -> Matrix<'a, T> {
        let starts =
            self.shape[0].checked_sub(len).expect("`len` must not exceed the view's length") + 1;
        let starts = Self { shape: [starts], ..self }.slice_with_step(0, 0, count, step);
        let (shape, strides) = ([count, len], [starts.strides[0], self.strides[0]]);
        StridedViewBase { ptr: self.ptr, shape, strides, borrow: PhantomData }
    }
}

impl<T: Copy, const N: usize> StridedViewMut<'_, T, N> {
    #[inline(always)]
    pub(crate) fn reborrow(&mut self) -> StridedViewMut<'_, T, N> {
        StridedViewBase { ..*self }
    }

    #[inline(always)]
    pub(crate) fn set(&mut self, index: [usize; N], value: T) {
        // SAFETY: `element_ptr` checks that `index` is in bounds.
        unsafe { self.element_ptr(index, 1).write(value) }
    }

    /// Stores `vector` at `index`, along the last axis.
    #[inline(always)]
    pub(crate) fn store<V: Vector<Elem = T>>(&mut self, index: [usize; N], vector: V) {
        // SAFETY: `contiguous_ptr` checks that all lanes are in bounds.
        unsafe { vector.store(self.contiguous_ptr(index, V::LANES)) }
    }

    /// Stores the first `count` lanes of `vector` at `index`.
    #[inline(always)]
    pub(crate) fn store_partial_lanes<V: Vector<Elem = T>>(
        &mut self,
        index: [usize; N],
        count: usize,
        vector: V,
    ) {
        // SAFETY: `contiguous_ptr` checks that `count` lanes are in bounds.
        unsafe { vector.store_partial(self.contiguous_ptr(index, count), count.min(V::LANES)) }
    }
}

impl<T, Borrow> StridedViewBase<T, Borrow, 2> {
    #[inline(always)]
    pub(crate) fn transposed(self) -> Self {
        self.permuted([1, 0])
    }

    #[inline(always)]
    pub(crate) fn submatrix(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        self.slice_axis(0, rows).slice_axis(1, cols)
    }
}

impl<'a, T> Matrix<'a, T> {
    #[inline(always)]
    pub(crate) fn row(&self, row: usize) -> &'a [T] {
        match self.shape[1] {
            0 => &[],
            // SAFETY: `contiguous_ptr` checks the bounds, and the view is immutable for `'a`.
            len => unsafe { std::slice::from_raw_parts(self.contiguous_ptr([row, 0], len), len) },
        }
    }
}

impl<T: Copy> MatrixMut<'_, T> {
    /// Overwrites a contiguous row with `values`.
    #[inline(always)]
    pub(crate) fn set_row(&mut self, row: usize, values: &[T]) {
        assert!(self.has_contiguous_rows() && row < self.shape[0] && values.len() == self.shape[1]);
        // SAFETY: the row is in bounds, and the exclusive borrow cannot overlap `values`.
        unsafe {
            let ptr = self.ptr.offset(row as isize * self.strides[0]);
            ptr.copy_from_nonoverlapping(values.as_ptr(), values.len());
        }
    }
}

impl<T: bytemuck::Zeroable> MatrixMut<'_, T> {
    /// Writes zeros to every row. The rows must be contiguous.
    pub(crate) fn fill_zeros(&mut self) {
        let [rows, cols] = self.shape;
        for row in (0..rows).filter(|_| cols > 0) {
            // SAFETY: the row is in bounds, and all-zero bytes are a valid `T`.
            unsafe { self.contiguous_ptr([row, 0], cols).write_bytes(0, cols) }
        }
    }
}

/// Implements the rank-changing methods, since const generics cannot yet express `N + 1`.
macro_rules! impl_rank_conversions {
    ($($low:literal $high:literal),*) => {$(
        impl<T, Borrow> StridedViewBase<T, Borrow, $high> {
            /// Selects `index` along `axis`, and removes that axis.
            #[inline(always)]
            pub(crate) fn index_axis(self, axis: usize, index: usize) -> StridedViewBase<T, Borrow, $low> {
                assert!(index < self.shape[axis], "`index` must be within `axis`");
                let ptr = self.ptr.wrapping_offset(scale_stride(index, self.strides[axis]));
                let (shape, strides) = (remove_entry(self.shape, axis), remove_entry(self.strides, axis));
                StridedViewBase { ptr, shape, strides, borrow: PhantomData }
            }

            /// Merges `axis` and `axis + 1`, which must satisfy [`Self::can_flatten`].
            #[inline(always)]
            #[allow(dead_code, reason = "not at every rank")]
            pub(crate) fn flatten(self, axis: usize) -> StridedViewBase<T, Borrow, $low> {
                assert!(self.can_flatten(axis), "`axis` and `axis + 1` must have a uniform stride");
                let (mut shape, mut strides) = (remove_entry(self.shape, axis), remove_entry(self.strides, axis));
                if shape[axis] == 1 {
                    strides[axis] = self.strides[axis];
                }
                shape[axis] *= self.shape[axis];
                StridedViewBase { ptr: self.ptr, shape, strides, borrow: PhantomData }
            }
        }

        impl<T, Borrow> StridedViewBase<T, Borrow, $low> {
            /// Splits the first `outer * inner` indices of `axis` into two axes.
            #[inline(always)]
            pub(crate) fn unflatten(
                self,
                axis: usize,
                [outer, inner]: [usize; 2],
            ) -> StridedViewBase<T, Borrow, $high> {
                let is_in_bounds = outer.checked_mul(inner).is_some_and(|len| len <= self.shape[axis]);
                assert!(is_in_bounds, "`outer * inner` must not exceed the size of `axis`");
                let (mut shape, mut strides) = (duplicate_entry(self.shape, axis), duplicate_entry(self.strides, axis));
                (shape[axis], shape[axis + 1]) = (outer, inner);
                strides[axis] = scale_stride(inner, strides[axis]);
                StridedViewBase { ptr: self.ptr, shape, strides, borrow: PhantomData }
            }
        }
    )*};
}

impl_rank_conversions!(1 2, 2 3, 3 4, 4 5);

#[inline(always)]
fn remove_entry<A: Copy, const N: usize, const M: usize>(entries: [A; N], axis: usize) -> [A; M] {
    std::array::from_fn(|i| entries[i + usize::from(i >= axis)])
}

#[inline(always)]
fn duplicate_entry<A: Copy, const N: usize, const M: usize>(
    entries: [A; N],
    axis: usize,
) -> [A; M] {
    std::array::from_fn(|i| entries[i - usize::from(i > axis)])
}
