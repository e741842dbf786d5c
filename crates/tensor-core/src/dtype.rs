//! Element types, as run-time values.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// The type of a tensor's elements. It prints as, and parses from, the Rust type's name.
// Some serde formats store the variant index, so add new variants at the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum DType {
    /// IEEE double precision.
    F64,
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// The upper 16 bits of single precision.
    BF16,
    /// Signed, 8 bits.
    I8,
    /// Signed, 16 bits.
    I16,
    /// Signed, 32 bits.
    I32,
    /// Signed, 64 bits.
    I64,
    /// Unsigned, 8 bits.
    U8,
    /// Unsigned, 16 bits.
    U16,
    /// Unsigned, 32 bits.
    U32,
    /// Unsigned, 64 bits.
    U64,
    /// One byte that holds 0 or 1.
    Bool,
    /// A real and an imaginary part, each an f32: NumPy's `complex64`.
    C64,
    /// A real and an imaginary part, each an f64: NumPy's `complex128`.
    C128,
}

/// Evaluates an expression with a type alias bound to the Rust type of a dtype.
#[doc(hidden)]
#[macro_export]
macro_rules! with_element {
    ($dtype:expr, $T:ident => $body:expr) => {
        $crate::with_element!(@match $dtype, $T, $body,
            F64 f64, F32 f32, F16 $crate::f16, BF16 $crate::bf16, I8 i8, I16 i16, I32 i32, I64 i64,
            U8 u8, U16 u16, U32 u32, U64 u64, Bool bool, C64 $crate::c64, C128 $crate::c128)
    };
    (@match $dtype:expr, $T:ident, $body:expr, $($variant:ident $rust:ty),*) => {
        match $dtype {
            $($crate::DType::$variant => {
                type $T = $rust;
                $body
            })*
            #[allow(unreachable_patterns)]
            _ => unreachable!("every dtype is listed"),
        }
    };
}

impl DType {
    /// Every dtype.
    pub const ALL: &[Self] = {
        use DType::*;
        &[F64, F32, F16, BF16, I8, I16, I32, I64, U8, U16, U32, U64, Bool, C64, C128]
    };

    /// Returns whether this is a half-precision type: f16 or bf16.
    pub const fn is_half(self) -> bool {
        matches!(self, Self::F16 | Self::BF16)
    }

    /// Returns the size of one element in bytes.
    #[doc(alias = "itemsize", alias = "element_size")]
    #[inline]
    pub const fn size(self) -> usize {
        match self {
            Self::C128 => 16,
            Self::F64 | Self::I64 | Self::U64 | Self::C64 => 8,
            Self::F32 | Self::I32 | Self::U32 => 4,
            Self::F16 | Self::BF16 | Self::I16 | Self::U16 => 2,
            Self::I8 | Self::U8 | Self::Bool => 1,
        }
    }

    /// Returns the name of the Rust type, such as `"f32"`.
    pub const fn name(self) -> &'static str {
        [
            "f64", "f32", "f16", "bf16", "i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64",
            "bool", "c64", "c128",
        ][self as usize]
    }

    /// Returns whether this is one of the four floating-point types.
    #[doc(alias = "is_floating_point")]
    #[inline]
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F64 | Self::F32 | Self::F16 | Self::BF16)
    }

    /// Returns whether this is `C64` or `C128`. Neither [is a float](Self::is_float).
    #[inline]
    pub const fn is_complex(self) -> bool {
        matches!(self, Self::C64 | Self::C128)
    }

    /// Returns the component dtype of a complex dtype. Any other dtype is returned unchanged.
    #[must_use]
    pub const fn real(self) -> Self {
        match self {
            Self::C64 => Self::F32,
            Self::C128 => Self::F64,
            real => real,
        }
    }

    /// Returns the complex dtype with the precision of this one, if there is one.
    pub const fn complex(self) -> Option<Self> {
        match self.real() {
            Self::F32 => Some(Self::C64),
            Self::F64 => Some(Self::C128),
            _ => None,
        }
    }

    /// Returns whether this is an integer type, signed or not. `Bool` is not one.
    #[inline]
    pub const fn is_integer(self) -> bool {
        !self.real().is_float() && !matches!(self, Self::Bool)
    }

    /// Returns the dtype of a sum or a product of many elements: `I64` for bools and for integers
    /// other than `U64`, as in PyTorch. Any other dtype is returned unchanged.
    #[must_use]
    pub const fn sum_dtype(self) -> Self {
        if self.real().is_float() || matches!(self, Self::U64) { self } else { Self::I64 }
    }

    /// Returns whether the type has negative values.
    #[inline]
    pub const fn is_signed(self) -> bool {
        self.real().is_float() || matches!(self, Self::I8 | Self::I16 | Self::I32 | Self::I64)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for DType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let matching =
            Self::ALL.iter().find(|dtype| dtype.name().eq_ignore_ascii_case(text.trim()));
        matching.copied().ok_or_else(|| {
            let names = Self::ALL.iter().map(|dtype| dtype.name()).collect::<Vec<_>>().join(", ");
            Error::invalid("parse", format!("{text:?} is not a dtype; expected one of {names}"))
        })
    }
}
