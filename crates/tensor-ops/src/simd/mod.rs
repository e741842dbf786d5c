//! SIMD float vectors for each instruction set, and run-time dispatch between them.
//!
//! Kernels are written once, generic over [`Vector`]. An [`IsaToken`] proves that the CPU supports
//! a vector's instructions, and loads vectors from slices. A vector value is the same proof, so
//! arithmetic is safe too.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod bf16_dot;
mod detect;
mod int8_dot;
mod integer;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
mod stored;
#[cfg(test)]
mod tests;
mod vector;
#[cfg(all(target_arch = "wasm32", target_feature = "simd128"))]
mod wasm;

use std::ops::{Add, Div, Mul, Neg, Sub};

pub(crate) use bf16_dot::{Bf16Dot, has_bf16_dot};
pub use detect::SimdIsa;
pub(crate) use detect::detect_simd_isa;
pub(crate) use int8_dot::{Int8Dot, Int8DotKernel, IntegerLanes};
pub(crate) use integer::{Int8Backend, MAX_TILE_COLUMNS};
pub(crate) use stored::{StorageFloat, upcast_slice};
pub(crate) use vector::{IsaToken, Vector, prefetch, prefetch_elements};
use vector::{intrinsics, operators};

/// Size of the widest vector, and of a cache line, in bytes.
pub(crate) const VECTOR_BYTES: usize = 64;

/// `f32` or `f64`, with its vector type for each [`SimdIsa`].
pub(crate) trait Real: StorageFloat + PartialOrd + Arithmetic + Default + 'static {
    /// Whether this is `f64`. Selects precision-dependent constants.
    const IS_F64: bool;
    /// 0, 1, 2, and so on.
    const LANE_INDICES: [Self; 16];
    /// Number of bits below the exponent field.
    const FRACTION_BITS: i32 = if Self::IS_F64 { 52 } else { 23 };
    /// The exponent bias.
    const BIAS: f64 = if Self::IS_F64 { 1023.0 } else { 127.0 };
    /// Adding this rounds a small number to an integer, which ends up in the sum's lowest bits.
    const ROUNDING_MAGIC: f64 = (3_u64 << (Self::FRACTION_BITS - 1)) as f64;
    type Portable: Vector<Elem = Self>;
    #[cfg(target_arch = "x86_64")]
    type Avx2: Vector<Elem = Self>;
    #[cfg(target_arch = "x86_64")]
    type Avx512: Vector<Elem = Self>;
    #[cfg(target_arch = "aarch64")]
    type Neon: Vector<Elem = Self>;
    #[cfg(all(target_arch = "wasm32", target_feature = "simd128"))]
    type Simd128: Vector<Elem = Self>;

    fn cast_from_f64(x: f64) -> Self;
    fn cast_to_f64(self) -> f64;
    /// Reinterprets the low bits of `bits` as a float.
    fn from_low_bits(bits: u64) -> Self;
}

pub(crate) trait Arithmetic:
    Copy
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + Neg<Output = Self>
{
}

macro_rules! real {
    ($float:ty, $vector:ident) => {
        impl Arithmetic for $float {}

        impl Real for $float {
            const IS_F64: bool = size_of::<Self>() == 8;
            const LANE_INDICES: [Self; 16] =
                [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];
            type Portable = portable::$vector;
            #[cfg(target_arch = "x86_64")]
            type Avx2 = avx2::$vector;
            #[cfg(target_arch = "x86_64")]
            type Avx512 = avx512::$vector;
            #[cfg(target_arch = "aarch64")]
            type Neon = neon::$vector;
            #[cfg(all(target_arch = "wasm32", target_feature = "simd128"))]
            type Simd128 = wasm::$vector;

            #[inline(always)]
            fn cast_from_f64(x: f64) -> Self {
                x as Self
            }
            #[inline(always)]
            fn cast_to_f64(self) -> f64 {
                self.into()
            }
            #[inline(always)]
            fn from_low_bits(bits: u64) -> Self {
                Self::from_bits(bits as _)
            }
        }
    };
}

real!(f32, F32Vector);
real!(f64, F64Vector);

/// The multiply-accumulate of a matmul microkernel, which defines what each operand lane holds.
pub(crate) trait MultiplyAccumulate<V: Vector>: Copy {
    /// Like [`IsaToken::with_target_features`].
    fn with_target_features<R>(self, isa: IsaToken<V>, body: impl FnOnce() -> R) -> R;

    fn multiply_accumulate(self, sums: V, a: V, b: V) -> V;
}

/// Multiply-accumulate with one float per lane.
#[derive(Clone, Copy)]
pub(crate) struct FloatFma;

impl<V: Vector> MultiplyAccumulate<V> for FloatFma {
    #[inline(always)]
    fn with_target_features<R>(self, isa: IsaToken<V>, body: impl FnOnce() -> R) -> R {
        isa.with_target_features(body)
    }

    #[inline(always)]
    fn multiply_accumulate(self, sums: V, a: V, b: V) -> V {
        a.mul_add(b, sums)
    }
}

/// Decodes quantized values from the first `LANES` bytes of a slice, one byte per lane.
#[cfg(target_arch = "x86_64")]
pub(crate) trait DecodeQuantized: Vector<Elem = f32> {
    /// Converts the bytes as `i8`.
    fn decode_i8(isa: IsaToken<Self>, from: &[u8]) -> Self;
    /// Converts the low and the high nibbles, and subtracts 8 from each.
    fn decode_nibbles(isa: IsaToken<Self>, from: &[u8]) -> [Self; 2];
}

/// Evaluates `$body` with `$vector` aliasing the vector type of `$real` in `$simd_isa`.
macro_rules! with_vector {
    ($simd_isa:expr, $real:ty, $vector:ident => $body:expr) => {
        match $simd_isa {
            #[cfg(target_arch = "x86_64")]
            $crate::simd::SimdIsa::Avx512 => {
                type $vector = <$real as $crate::simd::Real>::Avx512;
                $body
            }
            #[cfg(target_arch = "x86_64")]
            $crate::simd::SimdIsa::Avx2 => {
                type $vector = <$real as $crate::simd::Real>::Avx2;
                $body
            }
            #[cfg(target_arch = "aarch64")]
            $crate::simd::SimdIsa::Neon => {
                type $vector = <$real as $crate::simd::Real>::Neon;
                $body
            }
            #[cfg(all(target_arch = "wasm32", target_feature = "simd128"))]
            $crate::simd::SimdIsa::Simd128 => {
                type $vector = <$real as $crate::simd::Real>::Simd128;
                $body
            }
            _ => {
                type $vector = <$real as $crate::simd::Real>::Portable;
                $body
            }
        }
    };
    ($simd_isa:expr, if $is_f64:expr, $vector:ident => $body:expr) => {
        if $is_f64 {
            $crate::simd::with_vector!($simd_isa, f64, $vector => $body)
        } else {
            $crate::simd::with_vector!($simd_isa, f32, $vector => $body)
        }
    };
}
pub(crate) use with_vector;

/// Evaluates `$body` with `$isa` bound to the token for vectors of `$real` in `$simd_isa`.
macro_rules! with_isa {
    ($simd_isa:expr, $real:ty, $isa:ident => $body:expr) => {
        $crate::simd::with_vector!($simd_isa, $real, SelectedVector => {
            let $isa = $crate::simd::IsaToken::<SelectedVector>::new();
            $body
        })
    };
    ($simd_isa:expr, if $is_f64:expr, $isa:ident => $body:expr) => {
        if $is_f64 {
            $crate::simd::with_isa!($simd_isa, f64, $isa => $body)
        } else {
            $crate::simd::with_isa!($simd_isa, f32, $isa => $body)
        }
    };
}
pub(crate) use with_isa;
