//! The tensor, its two borrowed forms, and conversion among them.

mod access;
mod compare;
mod complex_views;
mod copy;
mod create;
mod print;
mod strided;
mod views;

use std::marker::PhantomData;
use std::num::NonZeroU64;

use crate::{Borrowed, BorrowedMut, DType, Data, Layout, Result, Shape, Shared};

/// The generic type behind [`Tensor`], [`TensorView`] and [`TensorViewMut`]. A function that only
/// reads can accept all three as `&TensorBase<impl Data>`.
// Safety invariant: every element that `layout` addresses, relative to the base of `data`, is an
// aligned and valid value of `dtype`. In a `TensorViewMut`, no two elements overlap.
#[derive(Clone)]
pub struct TensorBase<D> {
    data: D,
    dtype: DType,
    layout: Layout,
}

/// An array of any rank and dtype. Clones and views share its elements, and the first write to
/// shared elements copies them, so a tensor has value semantics.
///
/// ```
/// use tensor_core::Tensor;
///
/// let a = Tensor::from_vec(vec![1, 2, 3, 4, 5, 6], [2, 3])?;
/// let mut column = a.index(1, -1)?;
/// column.set([0], 9)?;
/// assert_eq!(column.to_vec::<i32>()?, [9, 6]);
/// assert_eq!(a.get::<i32>([0, 2])?, 3);
/// # Ok::<(), tensor_core::Error>(())
/// ```
#[doc(alias = "ndarray", alias = "Array")]
pub type Tensor = TensorBase<Shared>;

/// A tensor that reads borrowed elements: those of a [`Tensor`], a slice or an ndarray array.
pub type TensorView<'a> = TensorBase<Borrowed<'a>>;

/// A tensor that writes to borrowed elements.
///
/// ```
/// use tensor_core::TensorViewMut;
///
/// let mut memory = [1.0_f32; 4];
/// TensorViewMut::from_slice(&mut memory, [2, 2])?.index(1, 0)?.fill(0)?;
/// assert_eq!(memory, [0.0, 1.0, 0.0, 1.0]);
/// # Ok::<(), tensor_core::Error>(())
/// ```
pub type TensorViewMut<'a> = TensorBase<BorrowedMut<'a>>;

impl<D: Data> TensorBase<D> {
    /// Returns the element type.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Returns the shape.
    #[inline]
    pub fn shape(&self) -> &Shape {
        self.layout.shape()
    }

    /// Returns the memory layout: shape, strides and offset.
    #[inline]
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Returns the stride of each axis, in elements.
    #[inline]
    pub fn strides(&self) -> &[isize] {
        self.layout.strides()
    }

    /// Returns the number of axes.
    #[doc(alias = "ndim", alias = "dim")]
    #[inline]
    pub fn rank(&self) -> usize {
        self.layout.rank()
    }

    /// Returns the number of elements.
    #[doc(alias = "numel", alias = "size")]
    #[inline]
    pub fn len(&self) -> usize {
        self.layout.len()
    }

    /// Returns whether there are no elements.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.layout.is_empty()
    }

    /// Returns whether the elements are contiguous in row-major order.
    #[inline]
    pub fn is_contiguous(&self) -> bool {
        self.layout.is_contiguous()
    }

    /// Borrows the elements.
    #[inline]
    pub fn view(&self) -> TensorView<'_> {
        let data = Borrowed(self.data.base(), self.data.content_id());
        TensorView { data, dtype: self.dtype, layout: self.layout.clone() }
    }

    /// Returns a number that identifies the storage with its present contents: any write changes
    /// it, and it is never reused. It is `None` for mutable views, and for views of foreign memory.
    #[doc(hidden)]
    pub fn content_id(&self) -> Option<NonZeroU64> {
        self.data.content_id()?.get_or_assign()
    }

    /// Returns the base address that the layout's offset is relative to.
    #[doc(hidden)]
    #[inline]
    pub fn base_ptr(&self) -> *const u8 {
        self.data.base()
    }

    /// Returns the address of the first logical element: aligned and non-null, even if empty.
    #[doc(hidden)]
    #[inline]
    pub fn as_ptr(&self) -> *const u8 {
        let offset = if self.is_empty() { 0 } else { self.layout.offset() };
        self.data.base().wrapping_add(offset * self.dtype.size())
    }
}

impl Tensor {
    /// Borrows the elements for writing. If they are shared, broadcast or in a mapped file, this
    /// tensor first becomes a contiguous copy.
    ///
    /// # Errors
    /// Fails if that copy cannot be allocated.
    #[inline]
    pub fn view_mut(&mut self) -> Result<TensorViewMut<'_>> {
        if !self.data.try_begin_write() || (!self.is_contiguous() && self.layout.may_overlap()) {
            *self = self.to_tensor()?;
        }
        let base = self.base_ptr().cast_mut();
        // SAFETY: the elements are distinct and unshared, and `self` is borrowed exclusively.
        Ok(unsafe { TensorViewMut::from_raw_parts(base, self.dtype, self.layout.clone()) })
    }

    /// Converts the storage to a vector that ends at offset `end`, one past the element at the
    /// highest address. Returns the tensor as the error if it does not own its allocation.
    #[allow(clippy::result_large_err, reason = "the error returns ownership of the tensor")]
    pub(crate) fn into_allocation<T: crate::Element>(self, end: usize) -> Result<Vec<T>, Self> {
        assert!(self.dtype == T::DTYPE && end > 0 && !self.layout.fits_in_capacity(end - 1));
        // SAFETY: a buffer is initialized up to its last element, and `end` does not exceed that.
        unsafe { self.data.into_vec(end) }.map_err(|data| Self { data, ..self })
    }
}

impl TensorView<'_> {
    /// Creates a view of the elements that `layout` addresses relative to `base`.
    ///
    /// # Safety
    /// `base` is aligned for `dtype` and not null. For the view's lifetime, those elements are
    /// valid values in one allocation, and are not written while the view is read.
    #[doc(hidden)]
    #[inline]
    pub unsafe fn from_raw_parts(base: *const u8, dtype: DType, layout: Layout) -> Self {
        Self { data: Borrowed(base, None), dtype, layout }
    }
}

impl TensorViewMut<'_> {
    /// Creates a mutable view of the elements that `layout` addresses relative to `base`.
    ///
    /// # Safety
    /// The requirements of [`TensorView::from_raw_parts`] apply. The elements must also be distinct
    /// and writable, and must not be accessed by any other pointer for the view's lifetime.
    #[doc(hidden)]
    #[inline]
    pub unsafe fn from_raw_parts(base: *mut u8, dtype: DType, layout: Layout) -> Self {
        Self { data: BorrowedMut(base, PhantomData), dtype, layout }
    }

    /// Reborrows this view with a shorter lifetime, because view methods consume a mutable view.
    #[inline]
    pub fn reborrow(&mut self) -> TensorViewMut<'_> {
        // SAFETY: `self` is borrowed exclusively for as long as the result lives.
        unsafe { TensorViewMut::from_raw_parts(self.data.0, self.dtype, self.layout.clone()) }
    }

    /// Returns the address of the logical first element.
    #[doc(hidden)]
    #[inline]
    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        self.as_ptr().cast_mut()
    }
}

impl<'a, D: Data> From<&'a TensorBase<D>> for TensorView<'a> {
    #[inline]
    fn from(tensor: &'a TensorBase<D>) -> Self {
        tensor.view()
    }
}
