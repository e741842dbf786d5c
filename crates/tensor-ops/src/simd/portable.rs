//! 128-bit vectors as plain arrays, which the compiler maps to SSE2, NEON or scalars.

use std::array::from_fn;
use std::ops::{Add, Div, Mul, Sub};

use bytemuck::cast;

use super::{IntegerLanes, IsaToken, SimdIsa, Vector, operators};

#[inline]
fn zip_lanes_with<A: Copy, B, const N: usize>(
    f: impl Fn(A, A) -> B,
) -> impl Fn([A; N], [A; N]) -> [B; N] {
    move |a, b| from_fn(|lane| f(a[lane], b[lane]))
}

macro_rules! methods {
    ($($name:ident($($arguments:tt)*) -> $result:ty = $body:expr;)*) => {$(
        #[inline]
        fn $name($($arguments)*) -> $result {
            $body
        }
    )*};
}

macro_rules! vector {
    ($vector:ident, $float:ident, $lanes:literal) => {
        #[derive(Clone, Copy)]
        pub(crate) struct $vector([$float; $lanes]);

        operators!($vector, Add add zip_lanes_with(Add::add), Sub sub zip_lanes_with(Sub::sub), Mul mul zip_lanes_with(Mul::mul), Div div zip_lanes_with(Div::div));

        impl Vector for $vector {
            type Elem = $float;
            type Mask = [bool; $lanes];
            const SIMD_ISA: SimdIsa = SimdIsa::Portable;
            const LANES: usize = $lanes;
            const TILE_VECTORS: usize = 2;
            const HAS_FMA: bool = false;

            methods! {
                splat(_: IsaToken<Self>, x: $float) -> Self = Self([x; $lanes]);
                swap_lanes(self, distance: usize) -> Self = Self(from_fn(|i| self.0[i ^ distance]));
                exchange_lanes(self, other: Self, distance: usize) -> [Self; 2] = {
                    let stays = from_fn(|lane| lane & distance == 0);
                    let low = Self::select(stays, self, other.swap_lanes(distance));
                    [low, Self::select(stays, self.swap_lanes(distance), other)]
                };
                mul_add(self, b: Self, c: Self) -> Self = self * b + c;
                sqrt(self) -> Self = Self(self.0.map($float::sqrt));
                round(self) -> Self = Self(self.0.map($float::round_ties_even));
                floor(self) -> Self = Self(self.0.map($float::floor));
                ceil(self) -> Self = Self(self.0.map($float::ceil));
                lt(self, b: Self) -> Self::Mask = zip_lanes_with(|a, b| a < b)(self.0, b.0);
                le(self, b: Self) -> Self::Mask = zip_lanes_with(|a, b| a <= b)(self.0, b.0);
                eq(self, b: Self) -> Self::Mask = zip_lanes_with(|a, b| a == b)(self.0, b.0);
                ne(self, b: Self) -> Self::Mask = zip_lanes_with(|a, b| a != b)(self.0, b.0);
                select(mask: Self::Mask, on_true: Self, on_false: Self) -> Self =
                    Self(from_fn(|i| if mask[i] { on_true.0[i] } else { on_false.0[i] }));
                any(mask: Self::Mask) -> bool = mask.contains(&true);
                and_bits(self, b: Self) -> Self =
                    Self(from_fn(|i| $float::from_bits(self.0[i].to_bits() & b.0[i].to_bits())));
                or_bits(self, b: Self) -> Self =
                    Self(from_fn(|i| $float::from_bits(self.0[i].to_bits() | b.0[i].to_bits())));
                xor_bits(self, b: Self) -> Self =
                    Self(from_fn(|i| $float::from_bits(self.0[i].to_bits() ^ b.0[i].to_bits())));
                shift_bits_left(self, count: i32) -> Self =
                    Self(self.0.map(|x| $float::from_bits(x.to_bits() << count)));
                shift_bits_right(self, count: i32) -> Self =
                    Self(self.0.map(|x| $float::from_bits(x.to_bits() >> count)));
            }
        }
    };
}

vector!(F32Vector, f32, 4);
vector!(F64Vector, f64, 2);

impl IntegerLanes for F32Vector {
    #[inline(always)]
    fn load_quads<'a>(_: IsaToken<Self>, quad: impl Fn(usize) -> &'a [u8; 16]) -> Self {
        Self(cast(*quad(0)))
    }

    methods! {
        convert_i32_to_f32(self) -> Self = Self(cast::<_, [i32; 4]>(self.0).map(|x| x as f32));
        lookup_bytes(self, table: [i8; 16]) -> Self =
            Self(cast(cast::<_, [u8; 16]>(self.0).map(|code| table[usize::from(code & 15)])));
        add_byte_products(self, a: Self, b: Self, _: bool) -> Self = {
            // A product of two bytes fits in 16 bits, for which more CPUs have SIMD multiplies.
            let terms: [i16; 16] = zip_lanes_with(|a: i8, b| i16::from(a) * i16::from(b))(cast(a.0), cast(b.0));
            let sum = |lane: usize| terms[4 * lane..][..4].iter().map(|&term| i32::from(term)).sum();
            Self(cast(zip_lanes_with::<_, _, 4>(i32::wrapping_add)(cast(self.0), from_fn(sum))))
        };
    }
}
