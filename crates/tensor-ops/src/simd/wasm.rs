//! 128-bit WebAssembly SIMD vectors.

use std::arch::wasm32::*;

use super::{IntegerLanes, IsaToken, SimdIsa, Vector, intrinsics, operators};

macro_rules! vector {
    ($vector:ident: $float:ident, $lanes:literal, $($methods:tt)*) => {
        #[derive(Clone, Copy)]
        pub(crate) struct $vector(v128);

        impl Vector for $vector {
            type Elem = $float;
            type Mask = v128;
            const SIMD_ISA: SimdIsa = SimdIsa::Simd128;
            const LANES: usize = $lanes;
            // Most hosts map these to sixteen registers.
            const TILE_VECTORS: usize = 2;
            const HAS_FMA: bool = false;

            intrinsics! {
                [] mul_add(self, b: Self, c: Self) -> Self = self * b + c;
                [] select(mask: v128, on_true: Self, on_false: Self) -> Self = Self(v128_bitselect(on_true.0, on_false.0, mask));
                [] any(mask: v128) -> bool = v128_any_true(mask);
                [] and_bits(self, b: Self) -> Self = Self(v128_and(self.0, b.0));
                [] or_bits(self, b: Self) -> Self = Self(v128_or(self.0, b.0));
                [] xor_bits(self, b: Self) -> Self = Self(v128_xor(self.0, b.0));
                $($methods)*
            }
        }
    };
}

vector! {
    F32Vector: f32, 4,
    [] splat(_: IsaToken<Self>, x: f32) -> Self = Self(f32x4_splat(x));
    [] swap_lanes(self, distance: usize) -> Self = Self(match distance {
        1 => i32x4_shuffle::<1, 0, 3, 2>(self.0, self.0),
        _ => i32x4_shuffle::<2, 3, 0, 1>(self.0, self.0),
    });
    [] exchange_lanes(self, b: Self, distance: usize) -> [Self; 2] = match distance {
        1 => [i32x4_shuffle::<0, 4, 2, 6>(self.0, b.0), i32x4_shuffle::<1, 5, 3, 7>(self.0, b.0)],
        _ => [i64x2_shuffle::<0, 2>(self.0, b.0), i64x2_shuffle::<1, 3>(self.0, b.0)],
    }.map(Self);
    [] sqrt(self) -> Self = Self(f32x4_sqrt(self.0));
    [] min(self, b: Self) -> Self = Self(f32x4_pmin(b.0, self.0));
    [] max(self, b: Self) -> Self = Self(f32x4_pmax(b.0, self.0));
    [] round(self) -> Self = Self(f32x4_nearest(self.0));
    [] floor(self) -> Self = Self(f32x4_floor(self.0));
    [] ceil(self) -> Self = Self(f32x4_ceil(self.0));
    [] lt(self, b: Self) -> v128 = f32x4_lt(self.0, b.0);
    [] le(self, b: Self) -> v128 = f32x4_le(self.0, b.0);
    [] eq(self, b: Self) -> v128 = f32x4_eq(self.0, b.0);
    [] ne(self, b: Self) -> v128 = f32x4_ne(self.0, b.0);
    [] shift_bits_left(self, count: i32) -> Self = Self(i32x4_shl(self.0, count as u32));
    [] shift_bits_right(self, count: i32) -> Self = Self(u32x4_shr(self.0, count as u32));
}

operators!(F32Vector, Add add f32x4_add, Sub sub f32x4_sub, Mul mul f32x4_mul, Div div f32x4_div);

impl IntegerLanes for F32Vector {
    #[inline(always)]
    fn load_quads<'a>(_: IsaToken<Self>, quad: impl Fn(usize) -> &'a [u8; 16]) -> Self {
        let [low, high]: [u64; 2] = bytemuck::cast(*quad(0));
        Self(u64x2(low, high))
    }

    intrinsics! {
        [] convert_i32_to_f32(self) -> Self = Self(f32x4_convert_i32x4(self.0));
        [] lookup_bytes(self, table: [i8; 16]) -> Self = Self(i8x16_swizzle(v128_load(table.as_ptr().cast()), self.0));
        [] add_byte_products(self, a: Self, b: Self, _: bool) -> Self = {
            let even = |x| i16x8_shr(i16x8_shl(x, 8), 8);
            let odd = i32x4_dot_i16x8(i16x8_shr(a.0, 8), i16x8_shr(b.0, 8));
            Self(i32x4_add(self.0, i32x4_add(i32x4_dot_i16x8(even(a.0), even(b.0)), odd)))
        };
    }
}

vector! {
    F64Vector: f64, 2,
    [] splat(_: IsaToken<Self>, x: f64) -> Self = Self(f64x2_splat(x));
    [] swap_lanes(self, _: usize) -> Self = Self(i64x2_shuffle::<1, 0>(self.0, self.0));
    [] exchange_lanes(self, b: Self, _: usize) -> [Self; 2] =
        [Self(i64x2_shuffle::<0, 2>(self.0, b.0)), Self(i64x2_shuffle::<1, 3>(self.0, b.0))];
    [] sqrt(self) -> Self = Self(f64x2_sqrt(self.0));
    [] min(self, b: Self) -> Self = Self(f64x2_pmin(b.0, self.0));
    [] max(self, b: Self) -> Self = Self(f64x2_pmax(b.0, self.0));
    [] round(self) -> Self = Self(f64x2_nearest(self.0));
    [] floor(self) -> Self = Self(f64x2_floor(self.0));
    [] ceil(self) -> Self = Self(f64x2_ceil(self.0));
    [] lt(self, b: Self) -> v128 = f64x2_lt(self.0, b.0);
    [] le(self, b: Self) -> v128 = f64x2_le(self.0, b.0);
    [] eq(self, b: Self) -> v128 = f64x2_eq(self.0, b.0);
    [] ne(self, b: Self) -> v128 = f64x2_ne(self.0, b.0);
    [] shift_bits_left(self, count: i32) -> Self = Self(i64x2_shl(self.0, count as u32));
    [] shift_bits_right(self, count: i32) -> Self = Self(u64x2_shr(self.0, count as u32));
}

operators!(F64Vector, Add add f64x2_add, Sub sub f64x2_sub, Mul mul f64x2_mul, Div div f64x2_div);
