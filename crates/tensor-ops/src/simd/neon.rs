//! 128-bit NEON vectors on aarch64.

use std::arch::aarch64::*;

use tensor_core::{bf16, f16};

use super::{IntegerLanes, IsaToken, SimdIsa, Vector, intrinsics, operators};

#[derive(Clone, Copy)]
pub(crate) struct F32Vector(pub(super) float32x4_t);

operators!(F32Vector, Add add vaddq_f32, Sub sub vsubq_f32, Mul mul vmulq_f32, Div div vdivq_f32);

impl F32Vector {
    intrinsics! {
        [] to_bits(self) -> uint32x4_t = vreinterpretq_u32_f32(self.0);
        [] from_bits(bits: uint32x4_t) -> Self = Self(vreinterpretq_f32_u32(bits));
        [] as_f64_lanes(self) -> float64x2_t = vreinterpretq_f64_f32(self.0);
    }
}

impl Vector for F32Vector {
    type Elem = f32;
    type Mask = uint32x4_t;
    const SIMD_ISA: SimdIsa = SimdIsa::Neon;
    const LANES: usize = 4;
    const TILE_VECTORS: usize = 4;
    const HAS_FMA: bool = true;

    intrinsics! {
        [] splat(_: IsaToken<Self>, x: f32) -> Self = Self(vdupq_n_f32(x));
        [] load_f16(_: IsaToken<Self>, from: &[f16]) -> Self =
            Self(vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from[..4].as_ptr().cast()))));
        [] load_bf16(_: IsaToken<Self>, from: &[bf16]) -> Self =
            Self::from_bits(vshll_n_u16::<16>(vld1_u16(from[..4].as_ptr().cast())));
        [] swap_lanes(self, distance: usize) -> Self =
            Self(if distance == 1 { vrev64q_f32(self.0) } else { vextq_f32::<2>(self.0, self.0) });
        [] exchange_lanes(self, b: Self, distance: usize) -> [Self; 2] = match distance {
            1 => [Self(vtrn1q_f32(self.0, b.0)), Self(vtrn2q_f32(self.0, b.0))],
            _ => [
                Self(vreinterpretq_f32_f64(vtrn1q_f64(self.as_f64_lanes(), b.as_f64_lanes()))),
                Self(vreinterpretq_f32_f64(vtrn2q_f64(self.as_f64_lanes(), b.as_f64_lanes()))),
            ],
        };
        [] mul_add(self, b: Self, c: Self) -> Self = Self(vfmaq_f32(c.0, self.0, b.0));
        [] sqrt(self) -> Self = Self(vsqrtq_f32(self.0));
        [] round(self) -> Self = Self(vrndnq_f32(self.0));
        [] floor(self) -> Self = Self(vrndmq_f32(self.0));
        [] ceil(self) -> Self = Self(vrndpq_f32(self.0));
        [] lt(self, b: Self) -> Self::Mask = vcltq_f32(self.0, b.0);
        [] le(self, b: Self) -> Self::Mask = vcleq_f32(self.0, b.0);
        [] eq(self, b: Self) -> Self::Mask = vceqq_f32(self.0, b.0);
        [] ne(self, b: Self) -> Self::Mask = vmvnq_u32(self.eq(b));
        [] select(mask: Self::Mask, on_true: Self, on_false: Self) -> Self = Self(vbslq_f32(mask, on_true.0, on_false.0));
        [] any(mask: Self::Mask) -> bool = vmaxvq_u32(mask) != 0;
        [] and_bits(self, b: Self) -> Self = Self::from_bits(vandq_u32(self.to_bits(), b.to_bits()));
        [] or_bits(self, b: Self) -> Self = Self::from_bits(vorrq_u32(self.to_bits(), b.to_bits()));
        [] xor_bits(self, b: Self) -> Self = Self::from_bits(veorq_u32(self.to_bits(), b.to_bits()));
        [] shift_bits_left(self, count: i32) -> Self =
            Self::from_bits(vshlq_u32(self.to_bits(), vdupq_n_s32(count)));
        [] shift_bits_right(self, count: i32) -> Self =
            Self::from_bits(vshlq_u32(self.to_bits(), vdupq_n_s32(-count)));
    }
}

impl IntegerLanes for F32Vector {
    #[inline(always)]
    fn load_quads<'a>(_: IsaToken<Self>, quad: impl Fn(usize) -> &'a [u8; 16]) -> Self {
        Self(bytemuck::cast(*quad(0)))
    }

    intrinsics! {
        [] convert_i32_to_f32(self) -> Self = Self(vcvtq_f32_s32(vreinterpretq_s32_f32(self.0)));
        [] lookup_bytes(self, table: [i8; 16]) -> Self =
            Self(vreinterpretq_f32_s8(vqtbl1q_s8(bytemuck::cast(table), vreinterpretq_u8_f32(self.0))));
        [] add_byte_products(self, a: Self, b: Self, _: bool) -> Self = {
            let [a, b] = [vreinterpretq_s8_f32(a.0), vreinterpretq_s8_f32(b.0)];
            let pairs = vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
            Self(vreinterpretq_f32_s32(vpadalq_s16(vreinterpretq_s32_f32(self.0), pairs)))
        };
    }
}

#[derive(Clone, Copy)]
pub(crate) struct F64Vector(float64x2_t);

operators!(F64Vector, Add add vaddq_f64, Sub sub vsubq_f64, Mul mul vmulq_f64, Div div vdivq_f64);

impl F64Vector {
    intrinsics! {
        [] to_bits(self) -> uint64x2_t = vreinterpretq_u64_f64(self.0);
        [] from_bits(bits: uint64x2_t) -> Self = Self(vreinterpretq_f64_u64(bits));
    }
}

impl Vector for F64Vector {
    type Elem = f64;
    type Mask = uint64x2_t;
    const SIMD_ISA: SimdIsa = SimdIsa::Neon;
    const LANES: usize = 2;
    const TILE_VECTORS: usize = 4;
    const HAS_FMA: bool = true;

    intrinsics! {
        [] splat(_: IsaToken<Self>, x: f64) -> Self = Self(vdupq_n_f64(x));
        [] swap_lanes(self, _: usize) -> Self = Self(vextq_f64::<1>(self.0, self.0));
        [] exchange_lanes(self, b: Self, _: usize) -> [Self; 2] =
            [Self(vtrn1q_f64(self.0, b.0)), Self(vtrn2q_f64(self.0, b.0))];
        [] mul_add(self, b: Self, c: Self) -> Self = Self(vfmaq_f64(c.0, self.0, b.0));
        [] sqrt(self) -> Self = Self(vsqrtq_f64(self.0));
        [] round(self) -> Self = Self(vrndnq_f64(self.0));
        [] floor(self) -> Self = Self(vrndmq_f64(self.0));
        [] ceil(self) -> Self = Self(vrndpq_f64(self.0));
        [] lt(self, b: Self) -> Self::Mask = vcltq_f64(self.0, b.0);
        [] le(self, b: Self) -> Self::Mask = vcleq_f64(self.0, b.0);
        [] eq(self, b: Self) -> Self::Mask = vceqq_f64(self.0, b.0);
        [] ne(self, b: Self) -> Self::Mask = vceqzq_u64(self.eq(b));
        [] select(mask: Self::Mask, on_true: Self, on_false: Self) -> Self = Self(vbslq_f64(mask, on_true.0, on_false.0));
        [] any(mask: Self::Mask) -> bool = vmaxvq_u32(vreinterpretq_u32_u64(mask)) != 0;
        [] and_bits(self, b: Self) -> Self = Self::from_bits(vandq_u64(self.to_bits(), b.to_bits()));
        [] or_bits(self, b: Self) -> Self = Self::from_bits(vorrq_u64(self.to_bits(), b.to_bits()));
        [] xor_bits(self, b: Self) -> Self = Self::from_bits(veorq_u64(self.to_bits(), b.to_bits()));
        [] shift_bits_left(self, count: i32) -> Self =
            Self::from_bits(vshlq_u64(self.to_bits(), vdupq_n_s64(count.into())));
        [] shift_bits_right(self, count: i32) -> Self =
            Self::from_bits(vshlq_u64(self.to_bits(), vdupq_n_s64((-count).into())));
    }
}
