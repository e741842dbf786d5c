//! The dtypes that each op supports, and their accumulator types.

use bytemuck::Pod;
use tensor_core::{DType, Element, Error, Result};

use crate::op::{BinaryOp, ReduceOp, UnaryOp};

impl UnaryOp {
    /// Returns whether the op is defined for `dtype`.
    pub fn supports(self, dtype: DType) -> bool {
        use UnaryOp::*;
        match self {
            Neg | Sign | Square | Recip | Sqrt | Rsqrt | Exp | Log if dtype.is_complex() => true,
            Sin | Cos | Tan | Sinh | Cosh | Tanh if dtype.is_complex() => true,
            _ if dtype.is_complex() => false,
            Not => !dtype.is_float(),
            Neg | Abs | Sign | Square | Relu | Ceil | Floor | Round => dtype != DType::Bool,
            _ => dtype.is_float(),
        }
    }
}

impl BinaryOp {
    /// Returns whether the op is defined for `dtype`.
    pub fn supports(self, dtype: DType) -> bool {
        match self {
            Self::Add | Self::Sub | Self::Mul | Self::Div | Self::Pow => dtype != DType::Bool,
            _ if dtype.is_complex() => false,
            Self::And | Self::Or | Self::Xor => !dtype.is_float(),
            Self::Min | Self::Max => true,
            Self::Rem | Self::Mod => dtype != DType::Bool,
            _ => dtype.is_float(),
        }
    }
}

impl ReduceOp {
    /// Returns whether the op is defined for `dtype`. For bools, `Min` is "all" and `Max` is "any".
    pub fn supports(self, dtype: DType) -> bool {
        match self {
            Self::Sum => dtype != DType::Bool,
            Self::Prod => dtype != DType::Bool && !dtype.is_complex(),
            Self::Min | Self::Max => !dtype.is_complex(),
        }
    }

    /// Returns the dtype to which the public reductions promote elements of `dtype`.
    pub fn promote_dtype(self, dtype: DType) -> DType {
        match self {
            Self::Sum | Self::Prod => dtype.sum_dtype(),
            Self::Min | Self::Max => dtype,
        }
    }
}

/// Returns [`Error::UnsupportedDType`] for `op` and `dtype` unless `supported` is true.
pub(crate) fn require_supported_dtype(
    supported: bool,
    op: &'static str,
    dtype: DType,
) -> Result<()> {
    if supported { Ok(()) } else { Err(Error::UnsupportedDType { op, dtype }) }
}

/// Evaluates `$body` with `$stored` bound to the dtype's Rust type, which is `u8` for bools, and
/// `$accumulator` bound to its [`Accumulator`].
macro_rules! with_number {
    ($dtype:expr, $stored:ident, $accumulator:ident => $body:expr) => {
        with_number!(@match $dtype, $stored, $accumulator, $body,
            F64 f64 f64, F32 f32 f32, F16 half::f16 f32, BF16 half::bf16 f32, I8 i8 i8,
            I16 i16 i16, I32 i32 i32, I64 i64 i64, U8 u8 u8, U16 u16 u16, U32 u32 u32, U64 u64 u64,
            Bool u8 u8)
    };
    (@match $dtype:expr, $stored:ident, $accumulator:ident, $body:expr,
        $($variant:ident $($rust:ident)::+ $wide:ident),*) => {
        match $dtype {
            $(tensor_core::DType::$variant => {
                type $stored = $($rust)::+;
                type $accumulator = $wide;
                $body
            })*
            _ => unreachable!("every dtype is listed"),
        }
    };
}
pub(super) use with_number;

/// Casts between any two element types, like Rust's `as`.
#[inline(always)]
pub(super) fn cast_element<T: Element, U: Element>(value: T) -> U {
    U::from_scalar(value.into())
}

/// A type with native addition and multiplication. Integers wrap.
pub(super) trait Accumulator: Element + Pod {
    const ZERO: Self;
    const ONE: Self;
    const MIN_VALUE: Self;
    const MAX_VALUE: Self;

    fn add_wrapping(self, other: Self) -> Self;
    fn mul_wrapping(self, other: Self) -> Self;

    #[inline(always)]
    fn is_nan(self) -> bool {
        self.partial_cmp(&self).is_none()
    }

    /// Returns the minimum, or NaN if either value is NaN.
    #[inline(always)]
    fn min_propagating_nan(self, other: Self) -> Self {
        if self < other || self.is_nan() { self } else { other }
    }

    /// Returns the maximum, or NaN if either value is NaN.
    #[inline(always)]
    fn max_propagating_nan(self, other: Self) -> Self {
        if self > other || self.is_nan() { self } else { other }
    }
}

macro_rules! impl_accumulator {
    ($($number:ty),*: $min:ident, $max:ident, $add:expr, $mul:expr) => {$(
        impl Accumulator for $number {
            const ZERO: Self = 0 as Self;
            const ONE: Self = 1 as Self;
            const MIN_VALUE: Self = Self::$min;
            const MAX_VALUE: Self = Self::$max;

            #[inline(always)]
            fn add_wrapping(self, other: Self) -> Self {
                $add(self, other)
            }
            #[inline(always)]
            fn mul_wrapping(self, other: Self) -> Self {
                $mul(self, other)
            }
        }
    )*};
}

impl_accumulator!(f32, f64: NEG_INFINITY, INFINITY, std::ops::Add::add, std::ops::Mul::mul);
impl_accumulator!(i8, i16, i32, i64, u8, u16, u32, u64: MIN, MAX, Self::wrapping_add, Self::wrapping_mul);
