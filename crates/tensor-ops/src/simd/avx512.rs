//! 512-bit AVX-512 vectors, and their bf16 dot products.

#![expect(unsafe_code, reason = "wraps the CPU's intrinsics")]

use std::arch::x86_64::*;
use std::mem::transmute;

use bytemuck::cast;
use tensor_core::{bf16, f16};

use super::{
    Bf16Dot, DecodeQuantized, IntegerLanes, IsaToken, SimdIsa, Vector, intrinsics, operators,
};

#[target_feature(enable = "avx512f,avx512dq,avx512bw,avx512vl,avx2,fma,f16c")]
unsafe fn with_target_features<R>(body: impl FnOnce() -> R) -> R {
    body()
}

#[inline(always)]
fn make_prefix_mask(count: usize) -> u32 {
    (1 << count) - 1
}

/// Returns the source lane indices of both results of [`Vector::exchange_lanes`]. Indices from `N`
/// up refer to the second operand. The compiler constant-folds this.
#[inline(always)]
fn compute_exchange_indices<I: From<u8> + Copy, const N: usize>(
    distance: usize,
) -> ([I; N], [I; N]) {
    let (mut low, mut high) = ([I::from(0); N], [I::from(0); N]);
    for lane in 0..N {
        let source = if lane & distance == 0 { lane } else { N + lane - distance };
        (low[lane], high[lane]) = (I::from(source as u8), I::from((source + distance) as u8));
    }
    (low, high)
}

#[derive(Clone, Copy)]
pub(crate) struct F32Vector(pub(super) __m512);

operators!(F32Vector, Add add _mm512_add_ps, Sub sub _mm512_sub_ps, Mul mul _mm512_mul_ps, Div div _mm512_div_ps);

impl Vector for F32Vector {
    type Elem = f32;
    type Mask = __mmask16;
    const SIMD_ISA: SimdIsa = SimdIsa::Avx512;
    const LANES: usize = 16;
    const TILE_VECTORS: usize = 4;
    const HAS_FMA: bool = true;
    const MAY_HAVE_BF16_DOT: bool = true;

    fn detect_bf16_dot() -> bool {
        is_x86_feature_detected!("avx512bf16")
    }

    #[inline(always)]
    fn with_bf16_features<R>(_: Bf16Dot<Self>, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512dq,avx512bw,avx512vl,avx512bf16")]
        fn with_target_features<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: the token proves that the CPU supports these target features.
        unsafe { with_target_features(body) }
    }

    #[inline(always)]
    fn pack_adjacent_bf16(_: Bf16Dot<Self>, [first, second]: [Self; 2]) -> Self {
        // SAFETY: the token proves AVX-512 BF16 support, and every bit pattern is a valid `f32`.
        Self(unsafe { transmute::<__m512bh, __m512>(_mm512_cvtne2ps_pbh(second.0, first.0)) })
    }

    #[inline(always)]
    fn pack_interleaved_bf16(dot: Bf16Dot<Self>, vectors: [Self; 2]) -> Self {
        let sources: [u16; 32] = const {
            let (mut sources, mut index) = ([0; 32], 0);
            while index < 32 {
                sources[index] = (index / 2 + index % 2 * 16) as u16;
                index += 1;
            }
            sources
        };
        let packed = cast(Self::pack_adjacent_bf16(dot, vectors).0);
        // SAFETY: the token proves that the CPU supports AVX-512 BW.
        Self(cast(unsafe { _mm512_permutexvar_epi16(cast(sources), packed) }))
    }

    #[inline(always)]
    fn add_bf16_products(_: Bf16Dot<Self>, sums: Self, a: Self, b: Self) -> Self {
        // SAFETY: the token proves AVX-512 BF16 support, and every bit pattern is a valid bf16.
        unsafe {
            let (a, b) = (transmute::<__m512, __m512bh>(a.0), transmute::<__m512, __m512bh>(b.0));
            Self(_mm512_dpbf16_ps(sums.0, a, b))
        }
    }

    intrinsics! {
        [] splat(_: IsaToken<Self>, x: Self::Elem) -> Self = Self(_mm512_set1_ps(x));
        [unsafe] load_partial(from: *const Self::Elem, count: usize) -> Self =
            Self(_mm512_maskz_loadu_ps(make_prefix_mask(count) as _, from));
        [unsafe] store_partial(self, to: *mut Self::Elem, count: usize) =
            _mm512_mask_storeu_ps(to, make_prefix_mask(count) as _, self.0);
        [] load_f16(_: IsaToken<Self>, from: &[f16]) -> Self =
            Self(_mm512_cvtph_ps(_mm256_loadu_si256(from[..16].as_ptr().cast())));
        [] load_bf16(_: IsaToken<Self>, from: &[bf16]) -> Self = Self(_mm512_castsi512_ps(
            _mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from[..16].as_ptr().cast())))));
        [] mul_add(self, b: Self, c: Self) -> Self = Self(_mm512_fmadd_ps(self.0, b.0, c.0));
        [] sqrt(self) -> Self = Self(_mm512_sqrt_ps(self.0));
        [] scale_by_power_of_two(self, exponent: Self) -> Self = Self(_mm512_scalef_ps(self.0, exponent.0));
        [] min(self, b: Self) -> Self = Self(_mm512_min_ps(self.0, b.0));
        [] max(self, b: Self) -> Self = Self(_mm512_max_ps(self.0, b.0));
        [] round(self) -> Self = Self(_mm512_roundscale_ps::<_MM_FROUND_TO_NEAREST_INT>(self.0));
        [] floor(self) -> Self = Self(_mm512_roundscale_ps::<_MM_FROUND_TO_NEG_INF>(self.0));
        [] ceil(self) -> Self = Self(_mm512_roundscale_ps::<_MM_FROUND_TO_POS_INF>(self.0));
        [] lt(self, b: Self) -> Self::Mask = _mm512_cmp_ps_mask::<_CMP_LT_OQ>(self.0, b.0);
        [] le(self, b: Self) -> Self::Mask = _mm512_cmp_ps_mask::<_CMP_LE_OQ>(self.0, b.0);
        [] eq(self, b: Self) -> Self::Mask = _mm512_cmp_ps_mask::<_CMP_EQ_OQ>(self.0, b.0);
        [] ne(self, b: Self) -> Self::Mask = _mm512_cmp_ps_mask::<_CMP_NEQ_UQ>(self.0, b.0);
        [] select(mask: Self::Mask, on_true: Self, on_false: Self) -> Self =
            Self(_mm512_mask_blend_ps(mask, on_false.0, on_true.0));
        [] and_bits(self, b: Self) -> Self = Self(_mm512_and_ps(self.0, b.0));
        [] or_bits(self, b: Self) -> Self = Self(_mm512_or_ps(self.0, b.0));
        [] xor_bits(self, b: Self) -> Self = Self(_mm512_xor_ps(self.0, b.0));
        [] shift_bits_left(self, count: i32) -> Self = Self(_mm512_castsi512_ps(
            _mm512_sll_epi32(_mm512_castps_si512(self.0), _mm_cvtsi32_si128(count))));
        [] shift_bits_right(self, count: i32) -> Self = Self(_mm512_castsi512_ps(
            _mm512_srl_epi32(_mm512_castps_si512(self.0), _mm_cvtsi32_si128(count))));
    }

    #[inline(always)]
    fn any(mask: Self::Mask) -> bool {
        mask != 0
    }

    #[inline(always)]
    unsafe fn with_target_features<R>(body: impl FnOnce() -> R) -> R {
        // SAFETY: the caller guarantees that the CPU supports `SimdIsa::Avx512`.
        unsafe { with_target_features(body) }
    }

    #[inline(always)]
    fn swap_lanes(self, distance: usize) -> Self {
        let x = self.0;
        // SAFETY: `self` proves that the CPU supports AVX-512.
        Self(unsafe {
            match distance {
                1 => _mm512_permute_ps::<0b10_11_00_01>(x),
                2 => _mm512_permute_ps::<0b01_00_11_10>(x),
                4 => _mm512_shuffle_f32x4::<0b10_11_00_01>(x, x),
                _ => _mm512_shuffle_f32x4::<0b01_00_11_10>(x, x),
            }
        })
    }

    #[inline(always)]
    fn exchange_lanes(self, other: Self, distance: usize) -> [Self; 2] {
        let (low, high) = compute_exchange_indices::<i32, 16>(distance);
        // SAFETY: `self` proves AVX-512 support, and each index table is 64 bytes long.
        unsafe {
            let low = _mm512_loadu_epi32(low.as_ptr());
            let high = _mm512_loadu_epi32(high.as_ptr());
            [
                Self(_mm512_permutex2var_ps(self.0, low, other.0)),
                Self(_mm512_permutex2var_ps(self.0, high, other.0)),
            ]
        }
    }
}

impl IntegerLanes for F32Vector {
    #[inline(always)]
    fn load_quads<'a>(_: IsaToken<Self>, quad: impl Fn(usize) -> &'a [u8; 16]) -> Self {
        // SAFETY: the token proves that the CPU supports AVX-512.
        Self(unsafe {
            let all = _mm512_castps128_ps512(cast(*quad(0)));
            let all = _mm512_insertf32x4::<1>(all, cast(*quad(1)));
            let all = _mm512_insertf32x4::<2>(all, cast(*quad(2)));
            _mm512_insertf32x4::<3>(all, cast(*quad(3)))
        })
    }

    intrinsics! {
        [] convert_i32_to_f32(self) -> Self = Self(_mm512_cvtepi32_ps(cast(self.0)));
        [] lookup_bytes(self, table: [i8; 16]) -> Self =
            Self(cast(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(cast(table)), cast(self.0))));
        [] add_byte_products(self, a: Self, b: Self, is_signed: bool) -> Self = {
            // The instruction treats `a` as unsigned, so its signs are transferred to `b`.
            let (a, b) = (cast(a.0), cast(b.0));
            let (a, b) = match is_signed {
                true => (_mm512_abs_epi8(a), _mm512_mask_sub_epi8(b, _mm512_movepi8_mask(a), _mm512_setzero_si512(), b)),
                false => (a, b),
            };
            let sums = _mm512_madd_epi16(_mm512_maddubs_epi16(a, b), _mm512_set1_epi16(1));
            Self(cast(_mm512_add_epi32(cast(self.0), sums)))
        };
        [] transpose_quads(rows: [Self; 4]) -> [Self; 4] = {
            let [Self(a), Self(b), Self(c), Self(d)] = rows;
            let (a, b) = (_mm512_unpacklo_ps(a, b), _mm512_unpackhi_ps(a, b));
            let (c, d) = (_mm512_unpacklo_ps(c, d), _mm512_unpackhi_ps(c, d));
            [
                Self(_mm512_shuffle_ps::<0x44>(a, c)),
                Self(_mm512_shuffle_ps::<0xEE>(a, c)),
                Self(_mm512_shuffle_ps::<0x44>(b, d)),
                Self(_mm512_shuffle_ps::<0xEE>(b, d)),
            ]
        };
    }
}

impl DecodeQuantized for F32Vector {
    #[inline(always)]
    fn decode_i8(_: IsaToken<Self>, from: &[u8]) -> Self {
        let from = from[..Self::LANES].as_ptr().cast();
        // SAFETY: the token proves AVX-512 support, and slicing checked for `LANES` bytes.
        Self(unsafe { _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from))) })
    }

    #[inline(always)]
    fn decode_nibbles(isa: IsaToken<Self>, from: &[u8]) -> [Self; 2] {
        let from = from[..Self::LANES].as_ptr().cast();
        // The permute reads four bits of each index, so one lookup masks, subtracts and converts.
        let Self(values) = isa.load(&std::array::from_fn::<_, 16, _>(|code| code as f32 - 8.0));
        // SAFETY: `isa` proves AVX-512 support, and slicing checked for `LANES` bytes.
        unsafe {
            let low = _mm512_cvtepu8_epi32(_mm_loadu_si128(from));
            let high = _mm512_srli_epi32::<4>(low);
            [Self(_mm512_permutexvar_ps(low, values)), Self(_mm512_permutexvar_ps(high, values))]
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct F64Vector(__m512d);

operators!(F64Vector, Add add _mm512_add_pd, Sub sub _mm512_sub_pd, Mul mul _mm512_mul_pd, Div div _mm512_div_pd);

impl Vector for F64Vector {
    type Elem = f64;
    type Mask = __mmask8;
    const SIMD_ISA: SimdIsa = SimdIsa::Avx512;
    const LANES: usize = 8;
    const TILE_VECTORS: usize = 4;
    const HAS_FMA: bool = true;

    intrinsics! {
        [] splat(_: IsaToken<Self>, x: Self::Elem) -> Self = Self(_mm512_set1_pd(x));
        [unsafe] load_partial(from: *const Self::Elem, count: usize) -> Self =
            Self(_mm512_maskz_loadu_pd(make_prefix_mask(count) as _, from));
        [unsafe] store_partial(self, to: *mut Self::Elem, count: usize) =
            _mm512_mask_storeu_pd(to, make_prefix_mask(count) as _, self.0);
        [] mul_add(self, b: Self, c: Self) -> Self = Self(_mm512_fmadd_pd(self.0, b.0, c.0));
        [] sqrt(self) -> Self = Self(_mm512_sqrt_pd(self.0));
        [] scale_by_power_of_two(self, exponent: Self) -> Self = Self(_mm512_scalef_pd(self.0, exponent.0));
        [] min(self, b: Self) -> Self = Self(_mm512_min_pd(self.0, b.0));
        [] max(self, b: Self) -> Self = Self(_mm512_max_pd(self.0, b.0));
        [] round(self) -> Self = Self(_mm512_roundscale_pd::<_MM_FROUND_TO_NEAREST_INT>(self.0));
        [] floor(self) -> Self = Self(_mm512_roundscale_pd::<_MM_FROUND_TO_NEG_INF>(self.0));
        [] ceil(self) -> Self = Self(_mm512_roundscale_pd::<_MM_FROUND_TO_POS_INF>(self.0));
        [] lt(self, b: Self) -> Self::Mask = _mm512_cmp_pd_mask::<_CMP_LT_OQ>(self.0, b.0);
        [] le(self, b: Self) -> Self::Mask = _mm512_cmp_pd_mask::<_CMP_LE_OQ>(self.0, b.0);
        [] eq(self, b: Self) -> Self::Mask = _mm512_cmp_pd_mask::<_CMP_EQ_OQ>(self.0, b.0);
        [] ne(self, b: Self) -> Self::Mask = _mm512_cmp_pd_mask::<_CMP_NEQ_UQ>(self.0, b.0);
        [] select(mask: Self::Mask, on_true: Self, on_false: Self) -> Self =
            Self(_mm512_mask_blend_pd(mask, on_false.0, on_true.0));
        [] and_bits(self, b: Self) -> Self = Self(_mm512_and_pd(self.0, b.0));
        [] or_bits(self, b: Self) -> Self = Self(_mm512_or_pd(self.0, b.0));
        [] xor_bits(self, b: Self) -> Self = Self(_mm512_xor_pd(self.0, b.0));
        [] shift_bits_left(self, count: i32) -> Self = Self(_mm512_castsi512_pd(
            _mm512_sll_epi64(_mm512_castpd_si512(self.0), _mm_cvtsi32_si128(count))));
        [] shift_bits_right(self, count: i32) -> Self = Self(_mm512_castsi512_pd(
            _mm512_srl_epi64(_mm512_castpd_si512(self.0), _mm_cvtsi32_si128(count))));
    }

    #[inline(always)]
    fn any(mask: Self::Mask) -> bool {
        mask != 0
    }

    #[inline(always)]
    unsafe fn with_target_features<R>(body: impl FnOnce() -> R) -> R {
        // SAFETY: the caller guarantees that the CPU supports `SimdIsa::Avx512`.
        unsafe { with_target_features(body) }
    }

    #[inline(always)]
    fn swap_lanes(self, distance: usize) -> Self {
        let x = self.0;
        // SAFETY: `self` proves that the CPU supports AVX-512.
        Self(unsafe {
            match distance {
                1 => _mm512_permute_pd::<0b0101_0101>(x),
                2 => _mm512_shuffle_f64x2::<0b10_11_00_01>(x, x),
                _ => _mm512_shuffle_f64x2::<0b01_00_11_10>(x, x),
            }
        })
    }

    #[inline(always)]
    fn exchange_lanes(self, other: Self, distance: usize) -> [Self; 2] {
        let (low, high) = compute_exchange_indices::<i64, 8>(distance);
        // SAFETY: `self` proves AVX-512 support, and each index table is 64 bytes long.
        unsafe {
            let low = _mm512_loadu_epi64(low.as_ptr());
            let high = _mm512_loadu_epi64(high.as_ptr());
            [
                Self(_mm512_permutex2var_pd(self.0, low, other.0)),
                Self(_mm512_permutex2var_pd(self.0, high, other.0)),
            ]
        }
    }
}
