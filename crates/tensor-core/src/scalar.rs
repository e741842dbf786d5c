//! Single values: statically typed as [`Element`], dynamically typed as [`Scalar`].

use std::fmt;

use half::{bf16, f16};

use crate::{DType, Error, Result, c64, c128, with_element};

mod sealed {
    pub trait Sealed: bytemuck::NoUninit {}
}

/// A Rust type that a tensor can hold: one for each [`DType`].
pub trait Element:
    sealed::Sealed
    + Copy
    + Default
    + PartialOrd
    + fmt::Debug
    + fmt::Display
    + Into<Scalar>
    + Send
    + Sync
{
    /// The dtype of a tensor of this type.
    const DTYPE: DType;

    /// Converts as Rust's `as` does: integers wrap, and floats become integers by truncating and
    /// saturating, with NaN as 0. Any nonzero value is `true`. Converting a complex number to a
    /// real number discards its imaginary part.
    fn from_scalar(value: Scalar) -> Self;

    /// Converts this value to a dynamically typed [`Scalar`].
    #[inline(always)]
    fn to_scalar(self) -> Scalar {
        self.into()
    }
}

/// One value of any dtype. Two scalars are equal if their dtypes and their values are.
///
/// ```
/// use tensor_core::{DType, Scalar, f16};
///
/// let ln_2 = Scalar::from(std::f64::consts::LN_2).cast(DType::F16);
/// assert_eq!(ln_2, Scalar::F16(f16::LN_2));
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant is the dtype of the same name")]
pub enum Scalar {
    F64(f64),
    F32(f32),
    F16(f16),
    BF16(bf16),
    I8(i8),
    I16(i16),
    I32(i32),
    I64(i64),
    U8(u8),
    U16(u16),
    U32(u32),
    U64(u64),
    Bool(bool),
    C64(c64),
    C128(c128),
}

/// Evaluates `$body` on a scalar's value, losslessly upcast to a primitive number, or on the real
/// part of a complex scalar.
macro_rules! with_number {
    ($scalar:expr, $x:ident => $body:expr) => {
        with_number!(@match $scalar, $x, $body, F64 f64, F32 f32, F16 f32, BF16 f32, I8 i8, I16 i16,
            I32 i32, I64 i64, U8 u8, U16 u16, U32 u32, U64 u64, Bool u8)
    };
    (@match $scalar:expr, $x:ident, $body:expr, $($variant:ident $number:ty),*) => {
        match $scalar {
            $(Scalar::$variant(value) => {
                let $x = <$number>::from(value);
                $body
            })*
            Scalar::C64(c64 { re: $x, .. }) => $body,
            Scalar::C128(c128 { re: $x, .. }) => $body,
        }
    };
}

macro_rules! impl_elements {
    ($value:ident; $($variant:ident $rust:ty: $x:ident => $convert:expr,)*) => {
        $(
            impl sealed::Sealed for $rust {}

            impl Element for $rust {
                const DTYPE: DType = DType::$variant;

                #[inline(always)]
                fn from_scalar($value: Scalar) -> Self {
                    with_number!($value, $x => $convert)
                }
            }

            impl From<$rust> for Scalar {
                #[inline(always)]
                fn from(value: $rust) -> Self {
                    Self::$variant(value)
                }
            }
        )*

        impl Scalar {
            /// Returns the type of the value.
            #[inline]
            pub const fn dtype(self) -> DType {
                match self {
                    $(Self::$variant(_) => DType::$variant,)*
                }
            }

            /// Returns the value's bits, zero-extended. With the dtype, they form a hashable
            /// identity. The two components of a `C128` are mixed into one word, which is valid
            /// only as a hash.
            pub fn to_bits(self) -> u64 {
                let [low, high] = self.to_words();
                low ^ high.rotate_left(32)
            }

            /// Returns the value's bytes, zero-extended.
            #[inline]
            pub(crate) fn to_words(self) -> [u64; 2] {
                let mut words = [0; 2];
                bytemuck::bytes_of_mut(&mut words)[..self.dtype().size()].copy_from_slice(match &self {
                    $(Self::$variant(value) => bytemuck::bytes_of(value),)*
                });
                words
            }
        }

        impl fmt::Display for Scalar {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self {
                    $(Self::$variant(value) => fmt::Display::fmt(value, f),)*
                }
            }
        }
    };
}

impl_elements! {
    value;
    F64 f64: x => x as f64,
    F32 f32: x => x as f32,
    F16 f16: x => f16::from_f32(round_to_odd_f32(x as f64)),
    BF16 bf16: x => bf16::from_f32(round_to_odd_f32(x as f64)),
    I8 i8: x => x as i8,
    I16 i16: x => x as i16,
    I32 i32: x => x as i32,
    I64 i64: x => x as i64,
    U8 u8: x => x as u8,
    U16 u16: x => x as u16,
    U32 u32: x => x as u32,
    U64 u64: x => x as u64,
    Bool bool: x => x as f64 != 0.0 || value.imag() != 0.0,
    C64 c64: x => c64::new(x as f32, value.imag() as f32),
    C128 c128: x => c128::new(x as f64, value.imag()),
}

/// Rounds `x` to f32 with round-to-odd. Rounding the result to f16 or bf16 equals rounding `x`
/// directly, whereas round-to-nearest could produce a tie and a double-rounding error.
#[inline(always)]
fn round_to_odd_f32(x: f64) -> f32 {
    let nearest = x as f32;
    match nearest.to_bits() & 1 {
        0 if f64::from(nearest) < x => nearest.next_up(),
        0 if f64::from(nearest) > x => nearest.next_down(),
        _ => nearest,
    }
}

/// Converts to a `u64` scalar.
impl From<usize> for Scalar {
    fn from(value: usize) -> Self {
        Self::U64(value as u64)
    }
}

impl Scalar {
    /// Converts the value to `T`, by the rules of [`Element::from_scalar`].
    #[inline(always)]
    pub fn to<T: Element>(self) -> T {
        T::from_scalar(self)
    }

    #[inline(always)]
    fn imag(self) -> f64 {
        match self {
            Self::C64(z) => z.im.into(),
            Self::C128(z) => z.im,
            _ => 0.0,
        }
    }

    /// Casts the value to `dtype`, by the rules of [`Element::from_scalar`].
    #[must_use]
    pub fn cast(self, dtype: DType) -> Self {
        with_element!(dtype, T => self.to::<T>().into())
    }

    /// Returns the dtype for two literals with no tensor operand: that of `self`, unless `other` is
    /// of a higher kind (integer < float < complex).
    #[doc(hidden)]
    pub fn common_literal_dtype(self, other: Self) -> DType {
        let kind = |x: Self| (x.dtype().is_complex(), x.dtype().is_float());
        if kind(other) > kind(self) { other } else { self }.dtype()
    }

    /// Casts to `dtype`. A float dtype rounds; any other must represent the value exactly.
    #[doc(hidden)]
    pub fn checked_cast(self, op: &'static str, dtype: DType) -> Result<Self> {
        let value = self.cast(dtype);
        let is_exact = || value.cast(self.dtype()) == self && value.to::<f64>() == self.to();
        if dtype.is_complex() || (dtype.is_float() && self.imag() == 0.0) || is_exact() {
            return Ok(value);
        }
        Err(Error::invalid(
            op,
            format!("{dtype} cannot hold the number {self}; cast the tensor to a dtype that can"),
        ))
    }
}
