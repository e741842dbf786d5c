//! Copying, casting and filling, between any two layouts.

use super::{Tensor, TensorBase, TensorView, TensorViewMut, strided};
use crate::{DType, Data, Layout, Result, Scalar};

impl<D: Data> TensorBase<D> {
    /// Returns a deep, contiguous copy. (`clone` shares the elements.)
    ///
    /// # Errors
    /// Fails if it cannot be allocated.
    pub fn to_tensor(&self) -> Result<Tensor> {
        self.view().copy_as(self.dtype)
    }

    /// Creates a tensor of zeros with this dtype and shape.
    ///
    /// # Errors
    /// Fails if it cannot be allocated.
    pub fn zeros_like(&self) -> Result<Tensor> {
        Tensor::zeros(self.dtype, self.shape())
    }
}

impl Tensor {
    /// Returns this tensor if it is contiguous, and otherwise a contiguous copy.
    ///
    /// # Errors
    /// Fails if the copy cannot be allocated.
    #[doc(alias = "ascontiguousarray")]
    pub fn contiguous(&self) -> Result<Self> {
        if self.is_contiguous() { Ok(self.clone()) } else { self.to_tensor() }
    }

    /// Returns this tensor if it has `dtype`, and otherwise a contiguous copy, converted as by
    /// [`Element::from_scalar`](crate::Element::from_scalar).
    ///
    /// # Errors
    /// Fails if the copy cannot be allocated.
    #[doc(alias = "astype", alias = "to")]
    pub fn cast(&self, dtype: DType) -> Result<Self> {
        if dtype == self.dtype { Ok(self.clone()) } else { self.view().copy_as(dtype) }
    }
}

impl TensorView<'_> {
    /// Returns a contiguous copy, converted as by
    /// [`Element::from_scalar`](crate::Element::from_scalar).
    ///
    /// # Errors
    /// Fails if it cannot be allocated.
    pub fn cast(&self, dtype: DType) -> Result<Tensor> {
        self.copy_as(dtype)
    }

    fn copy_as(&self, dtype: DType) -> Result<Tensor> {
        let mut copy = Tensor::for_overwrite(dtype, self.shape())?;
        strided::copy_strided(&mut copy.view_mut()?, self);
        Ok(copy)
    }
}

// `Tensor` omits these methods on purpose: `x.slice(..)?.fill(0)` would fill a temporary copy.
impl TensorViewMut<'_> {
    /// Overwrites the elements with those of `source`, broadcast to this shape and cast to this
    /// dtype.
    ///
    /// # Errors
    /// Fails if `source` does not broadcast to this shape.
    #[doc(alias = "copy_", alias = "copyto")]
    pub fn assign<'s>(&mut self, source: impl Into<TensorView<'s>>) -> Result<()> {
        let mut source = source.into();
        if source.shape() != self.shape() {
            source = source.broadcast_to(self.shape())?;
        }
        strided::copy_strided(self, &source);
        Ok(())
    }

    /// Sets every element to `value`. A float dtype rounds it.
    ///
    /// # Errors
    /// Fails if a non-float dtype cannot represent `value` exactly.
    pub fn fill(&mut self, value: impl Into<Scalar>) -> Result<()> {
        let bits = value.into().checked_cast("fill", self.dtype)?.to_words();
        let layout = Layout::contiguous([]).broadcast_to(self.shape())?;
        // SAFETY: `layout` addresses only element 0, which is the low bytes of `bits`.
        let source =
            unsafe { TensorView::from_raw_parts((&raw const bits).cast(), self.dtype, layout) };
        strided::copy_strided(self, &source);
        Ok(())
    }
}
