//! Element access. Typed methods require the tensor's element type, and never cast.

use std::slice;

use super::{Tensor, TensorBase, TensorViewMut};
use crate::{
    Coordinates, Data, Element, Error, Layout, Result, Scalar, StridedSegments,
    storage::try_vec_with_capacity, with_element,
};

#[cold]
fn make_non_contiguous_error(op: &'static str, layout: &Layout) -> Error {
    let reason = format!("expected a contiguous tensor, but strides are {:?}", layout.strides());
    Error::shape(op, reason, &[layout.shape()])
}

impl<D: Data> TensorBase<D> {
    /// Returns the elements as little-endian bytes, without a copy.
    ///
    /// # Errors
    /// Fails if the tensor is not contiguous.
    #[inline]
    pub fn as_bytes(&self) -> Result<&[u8]> {
        self.require_contiguous("as_bytes")?;
        // SAFETY: the tensor is contiguous, so its elements span this many initialized bytes.
        Ok(unsafe { slice::from_raw_parts(self.as_ptr(), self.len() * self.dtype.size()) })
    }

    /// Returns the elements, without a copy.
    ///
    /// # Errors
    /// Fails if `T` is not the element type, or the tensor is not contiguous.
    #[inline]
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        self.dtype.require_dtype("as_slice", T::DTYPE)?;
        self.require_contiguous("as_slice")?;
        // SAFETY: the checks above guarantee contiguous elements of type `T`.
        Ok(unsafe { slice::from_raw_parts(self.as_ptr().cast(), self.len()) })
    }

    #[inline]
    pub(super) fn require_contiguous(&self, op: &'static str) -> Result<()> {
        if self.is_contiguous() { Ok(()) } else { Err(make_non_contiguous_error(op, &self.layout)) }
    }

    /// Iterates over the elements in logical (row-major) order, for any layout.
    ///
    /// # Errors
    /// Fails if `T` is not the element type.
    pub fn iter<T: Element>(&self) -> Result<impl Iterator<Item = T>> {
        self.dtype.require_dtype("iter", T::DTYPE)?;
        let segments = StridedSegments::new([&self.layout]);
        let (len, [stride]) = (segments.len as isize, segments.strides);
        let offsets = segments.flat_map(move |[start]| (0..len).map(move |i| start + i * stride));
        // SAFETY: each offset is that of an element, which is a `T`.
        Ok(offsets.map(|offset| unsafe { *self.as_ptr().cast::<T>().offset(offset) }))
    }

    /// Returns a copy of the elements in logical order.
    ///
    /// # Errors
    /// Fails if `T` is not the element type, or the copy cannot be allocated.
    #[doc(alias = "tolist")]
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.dtype.require_dtype("to_vec", T::DTYPE)?;
        let mut values = try_vec_with_capacity(self.len())?;
        values.resize(self.len(), T::default());
        TensorViewMut::from_slice(&mut values, self.shape())?.assign(self)?;
        Ok(values)
    }

    /// Returns the only element, at any rank.
    ///
    /// # Errors
    /// Fails if `T` is not the element type, or there is not exactly one element.
    pub fn item<T: Element>(&self) -> Result<T> {
        self.dtype.require_dtype("item", T::DTYPE)?;
        self.to_scalar().map(Scalar::to)
    }

    /// Returns the only element, at any rank and of any dtype.
    ///
    /// # Errors
    /// Fails if there is not exactly one element.
    pub fn to_scalar(&self) -> Result<Scalar> {
        if self.len() != 1 {
            return Err(Error::shape("item", "expected exactly one element", &[self.shape()]));
        }
        // SAFETY: the first element exists, and is a `T`.
        Ok(with_element!(self.dtype, T => unsafe { *self.as_ptr().cast::<T>() }.into()))
    }

    /// Returns the element at `index`. Negative entries count from the end.
    ///
    /// # Errors
    /// Fails if `T` is not the element type, or `index` is out of range.
    pub fn get<T: Element>(&self, index: impl Coordinates) -> Result<T> {
        // SAFETY: `element_ptr` checks the dtype and the bounds, so it points to a valid `T`.
        self.element_ptr("get", index).map(|element| unsafe { *element })
    }

    /// Returns the element at `index`, of any dtype.
    ///
    /// # Errors
    /// Fails if `index` is out of range.
    pub fn scalar_at(&self, index: impl Coordinates) -> Result<Scalar> {
        with_element!(self.dtype, T => self.get::<T>(index).map(T::into))
    }

    fn element_ptr<T: Element>(
        &self,
        op: &'static str,
        index: impl Coordinates,
    ) -> Result<*const T> {
        self.dtype.require_dtype(op, T::DTYPE)?;
        Ok(self.base_ptr().cast::<T>().wrapping_add(self.layout.locate(index.as_indices())?))
    }
}

impl<'a> TensorViewMut<'a> {
    /// Converts the view into a mutable slice with the same lifetime.
    ///
    /// # Errors
    /// Fails if `T` is not the element type, or the view is not contiguous.
    #[inline]
    pub fn into_slice<T: Element>(mut self) -> Result<&'a mut [T]> {
        let len = self.as_slice::<T>()?.len();
        // SAFETY: the elements are contiguous `T`s, and consuming `self` transfers exclusive
        // access.
        Ok(unsafe { slice::from_raw_parts_mut(self.as_mut_ptr().cast(), len) })
    }

    /// Returns the elements as a mutable slice.
    ///
    /// # Errors
    /// Fails if `T` is not the element type, or the view is not contiguous.
    #[inline]
    pub fn as_slice_mut<T: Element>(&mut self) -> Result<&mut [T]> {
        let len = self.as_slice::<T>()?.len();
        // SAFETY: these are contiguous values of `T`, and the view is borrowed exclusively.
        Ok(unsafe { slice::from_raw_parts_mut(self.as_mut_ptr().cast(), len) })
    }

    /// Returns a mutable reference to the element at `index`.
    ///
    /// # Errors
    /// Fails if `T` is not the element type, or `index` is out of range.
    pub fn get_mut<T: Element>(&mut self, index: impl Coordinates) -> Result<&mut T> {
        // SAFETY: `element_ptr` points to a valid `T`, and the view is borrowed exclusively.
        self.element_ptr::<T>("get_mut", index).map(|element| unsafe { &mut *element.cast_mut() })
    }

    /// Writes `value` at `index`. A float dtype rounds it.
    ///
    /// # Errors
    /// Fails if `index` is out of range, or a non-float dtype cannot represent `value` exactly.
    pub fn set(&mut self, index: impl Coordinates, value: impl Into<Scalar>) -> Result<()> {
        let value = value.into().checked_cast("set", self.dtype)?;
        with_element!(self.dtype, T => *self.get_mut::<T>(index)? = value.to());
        Ok(())
    }
}

/// These methods first copy shared storage, as [`Tensor::view_mut`] does.
impl Tensor {
    /// Returns the elements as a mutable slice in logical order, making the tensor contiguous
    /// first.
    ///
    /// # Errors
    /// Fails if `T` is not the element type, or a copy cannot be allocated.
    pub fn as_slice_mut<T: Element>(&mut self) -> Result<&mut [T]> {
        if !self.is_contiguous() {
            *self = self.to_tensor()?;
        }
        self.view_mut()?.into_slice()
    }

    /// Returns the element at `index` mutably: `*tensor.get_mut::<f32>([0, -1])? += 1.0`.
    ///
    /// # Errors
    /// Fails if `T` is not the element type, `index` is out of range, or a copy cannot be
    /// allocated.
    pub fn get_mut<T: Element>(&mut self, index: impl Coordinates) -> Result<&mut T> {
        let element: *mut T = self.view_mut()?.get_mut(index)?;
        // SAFETY: `view_mut` made the storage unshared, and the tensor stays borrowed exclusively.
        Ok(unsafe { &mut *element })
    }

    /// Writes `value` at `index`.
    ///
    /// # Errors
    /// Fails like [`TensorViewMut::set`], or if a copy cannot be allocated.
    pub fn set(&mut self, index: impl Coordinates, value: impl Into<Scalar>) -> Result<()> {
        self.view_mut()?.set(index, value)
    }
}
