//! Operand types, and their conversion to tensors.

use tensor_core::{
    DType, Data, Error, Result, Scalar, Tensor, TensorBase, TensorView, bf16, c64, c128, f16,
};

use crate::kernel::cast;

/// A tensor or a view, by value or by reference, or a Rust number or bool.
///
/// A number takes the dtype of the tensor operand. A float dtype rounds it, and any other dtype
/// must represent it exactly: adding `0.5` or `300` to a tensor of `u8` is an error. In arithmetic
/// with `f16` or `bf16` it keeps the precision of `f32`.
pub trait Operand: Sealed {}

mod private {
    use super::{Scalar, TensorView};

    pub trait Sealed {
        #[doc(hidden)]
        fn to_operand_value(&self) -> Value<'_>;
    }

    #[derive(Debug)]
    pub enum Value<'a> {
        Tensor(TensorView<'a>),
        Literal(Scalar),
    }
}
pub(crate) use private::{Sealed, Value};

impl<D: Data> Operand for TensorBase<D> {}

impl<D: Data> Sealed for TensorBase<D> {
    fn to_operand_value(&self) -> Value<'_> {
        Value::Tensor(self.view())
    }
}

impl<T: Operand> Operand for &T {}

impl<T: Operand> Sealed for &T {
    fn to_operand_value(&self) -> Value<'_> {
        (*self).to_operand_value()
    }
}

macro_rules! impl_literal_operands {
    ($($literal:ty),*) => {$(
        impl Operand for $literal {}

        impl Sealed for $literal {
            fn to_operand_value(&self) -> Value<'_> {
                Value::Literal((*self).into())
            }
        }
    )*};
}

impl_literal_operands!(
    f64, f32, f16, bf16, i8, i16, i32, i64, u8, u16, u32, u64, usize, bool, Scalar
);
impl_literal_operands!(c64, c128);

impl<'a> Value<'a> {
    /// Converts the operand to a tensor of its own dtype.
    pub(crate) fn into_cow(self) -> CowTensor<'a> {
        match self {
            Self::Tensor(view) => CowTensor::Borrowed(view),
            Self::Literal(number) => CowTensor::Owned(Tensor::scalar(number)),
        }
    }

    /// Casts a literal to `dtype`, or checks that a tensor operand has `dtype`.
    pub(crate) fn coerce_to_dtype(self, op: &'static str, dtype: DType) -> Result<CowTensor<'a>> {
        match self {
            Self::Tensor(view) => {
                view.dtype().require_dtype(op, dtype).map(|()| CowTensor::Borrowed(view))
            }
            Self::Literal(number) => {
                Ok(CowTensor::Owned(Tensor::scalar(number.checked_cast(op, dtype)?)))
            }
        }
    }

    /// Converts an operand of any integer dtype to `i64` indices.
    pub(crate) fn into_indices(self, op: &'static str) -> Result<CowTensor<'a>> {
        let indices = self.into_cow();
        match indices.view().dtype() {
            dtype if dtype.is_integer() => indices.cast(DType::I64),
            found => Err(Error::DTypeMismatch { op, expected: DType::I64, found }),
        }
    }
}

/// A tensor that stays borrowed until an operation requires a copy.
#[derive(Clone, Debug)]
pub(crate) enum CowTensor<'a> {
    Borrowed(TensorView<'a>),
    Owned(Tensor),
}

impl<'a> CowTensor<'a> {
    pub(crate) fn from_view(view: &TensorView<'a>) -> Self {
        Self::Borrowed(view.clone())
    }

    pub(crate) fn view(&self) -> TensorView<'_> {
        match self {
            Self::Borrowed(view) => view.clone(),
            Self::Owned(tensor) => tensor.view(),
        }
    }

    pub(crate) fn into_tensor(self) -> Result<Tensor> {
        match self {
            Self::Borrowed(view) => cast(&view, view.dtype()),
            Self::Owned(tensor) => Ok(tensor),
        }
    }

    pub(crate) fn cast(self, dtype: DType) -> Result<Self> {
        if self.view().dtype() == dtype {
            return Ok(self);
        }
        cast(&self.view(), dtype).map(Self::Owned)
    }

    /// Converts to a contiguous tensor of `dtype`, copying only if necessary.
    pub(crate) fn into_contiguous(self, dtype: DType) -> Result<Self> {
        if self.view().is_contiguous() {
            self.cast(dtype)
        } else {
            cast(&self.view(), dtype).map(Self::Owned)
        }
    }

    pub(crate) fn permute(&self, axes: &[usize]) -> Result<Self> {
        match self {
            Self::Borrowed(view) => view.permute(axes).map(Self::Borrowed),
            Self::Owned(tensor) => tensor.permute(axes).map(Self::Owned),
        }
    }

    pub(crate) fn reshape(&self, shape: &[usize]) -> Result<Self> {
        match self {
            Self::Borrowed(view) if view.layout().reshape(shape).is_some() => {
                view.reshape(shape).map(Self::Borrowed)
            }
            _ => self.clone().into_tensor()?.reshape(shape).map(Self::Owned),
        }
    }
}
