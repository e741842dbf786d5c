//! The real and imaginary parts of a complex tensor, as views.

use super::{Tensor, TensorBase, TensorView, TensorViewMut};
use crate::{Data, Error, Layout, Result};

impl<D: Data> TensorBase<D> {
    /// Views a complex tensor as floats, with the real and imaginary parts along a new axis 0.
    #[doc(hidden)]
    pub fn into_real_imag(self, op: &'static str) -> Result<Self> {
        if !self.dtype.is_complex() {
            return Err(Error::UnsupportedDType { op, dtype: self.dtype });
        }
        let doubled = self.strides().iter().map(|stride| stride.wrapping_mul(2));
        let strides: Vec<_> = std::iter::once(1).chain(doubled).collect();
        let offset = self.layout.offset().wrapping_mul(2);
        let layout = Layout::new([&[2], &self.shape()[..]].concat(), &strides, offset)?;
        Ok(Self { data: self.data, dtype: self.dtype.real(), layout })
    }

    fn into_real(self) -> Result<Self> {
        if self.dtype.is_complex() { self.into_component("real", 0) } else { Ok(self) }
    }

    fn into_component(self, op: &'static str, component: usize) -> Result<Self> {
        let components = self.into_real_imag(op)?;
        Ok(Self { layout: components.layout.index(0, component)?, ..components })
    }
}

macro_rules! impl_complex_views {
    ($($tensor:ty, [$($borrow:tt)?] $($copy:ident)?;)*) => {$(
        impl $tensor {
            /// Returns a zero-copy view of the real parts. A real tensor is returned unchanged.
            ///
            /// # Errors
            /// Fails if the number of components of a broadcast tensor overflows.
            pub fn real($($borrow)? self) -> Result<Self> {
                self $(.$copy())? .into_real()
            }

            /// Returns a zero-copy view of the imaginary parts.
            ///
            /// # Errors
            /// Fails if the dtype is not complex.
            pub fn imag($($borrow)? self) -> Result<Self> {
                self $(.$copy())? .into_component("imag", 1)
            }
        }
    )*};
}

impl_complex_views! {
    Tensor, [&] clone;
    TensorView<'_>, [&] clone;
    TensorViewMut<'_>, [];
}
