//! 256-bit AVX2 vectors.

#![expect(unsafe_code, reason = "wraps the CPU's intrinsics")]

use std::arch::x86_64::*;

use bytemuck::cast;
use tensor_core::{bf16, f16};

use super::{DecodeQuantized, IntegerLanes, IsaToken, SimdIsa, Vector, intrinsics, operators};

#[target_feature(enable = "avx2,fma,f16c")]
unsafe fn with_target_features<R>(body: impl FnOnce() -> R) -> R {
    body()
}

/// Returns a mask of the first `words` 32-bit words.
#[inline(always)]
unsafe fn make_prefix_mask(words: usize) -> __m256i {
    // SAFETY: the caller guarantees that the CPU supports AVX2.
    unsafe {
        _mm256_cmpgt_epi32(
            _mm256_set1_epi32(words as i32),
            _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7),
        )
    }
}

/// Stores the first `words < 8` words in pieces of 4, 2 and 1: a masked store is slow on Zen 3.
#[inline(always)]
unsafe fn store_prefix_words(x: __m256, to: *mut f32, words: usize) {
    // SAFETY: the caller guarantees AVX2 support, and that `to` is valid for `words` writes.
    unsafe {
        let mut remaining = _mm256_castps256_ps128(x);
        if words & 4 != 0 {
            _mm_storeu_ps(to, remaining);
            remaining = _mm256_extractf128_ps::<1>(x);
        }
        if words & 2 != 0 {
            _mm_storeu_si64(to.add(words & 4).cast(), _mm_castps_si128(remaining));
            remaining = _mm_movehl_ps(remaining, remaining);
        }
        if words & 1 != 0 {
            _mm_store_ss(to.add(words & 6), remaining);
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct F32Vector(pub(super) __m256);

operators!(F32Vector, Add add _mm256_add_ps, Sub sub _mm256_sub_ps, Mul mul _mm256_mul_ps, Div div _mm256_div_ps);

impl Vector for F32Vector {
    type Elem = f32;
    type Mask = Self;
    const SIMD_ISA: SimdIsa = SimdIsa::Avx2;
    const LANES: usize = 8;
    const TILE_VECTORS: usize = 2;
    const HAS_FMA: bool = true;

    intrinsics! {
        [] splat(_: IsaToken<Self>, x: Self::Elem) -> Self = Self(_mm256_set1_ps(x));
        [unsafe] load_partial(from: *const Self::Elem, count: usize) -> Self =
            Self(_mm256_maskload_ps(from, make_prefix_mask(count)));
        [unsafe] store_partial(self, to: *mut Self::Elem, count: usize) =
            if count == Self::LANES { self.store(to) } else { store_prefix_words(self.0, to, count) };
        [] load_f16(_: IsaToken<Self>, from: &[f16]) -> Self =
            Self(_mm256_cvtph_ps(_mm_loadu_si128(from[..8].as_ptr().cast())));
        [] load_bf16(_: IsaToken<Self>, from: &[bf16]) -> Self = Self(_mm256_castsi256_ps(
            _mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(_mm_loadu_si128(from[..8].as_ptr().cast())))));
        [] mul_add(self, b: Self, c: Self) -> Self = Self(_mm256_fmadd_ps(self.0, b.0, c.0));
        [] sqrt(self) -> Self = Self(_mm256_sqrt_ps(self.0));
        [] min(self, b: Self) -> Self = Self(_mm256_min_ps(self.0, b.0));
        [] max(self, b: Self) -> Self = Self(_mm256_max_ps(self.0, b.0));
        [] round(self) -> Self = Self(_mm256_round_ps::<_MM_FROUND_TO_NEAREST_INT>(self.0));
        [] floor(self) -> Self = Self(_mm256_round_ps::<_MM_FROUND_TO_NEG_INF>(self.0));
        [] ceil(self) -> Self = Self(_mm256_round_ps::<_MM_FROUND_TO_POS_INF>(self.0));
        [] lt(self, b: Self) -> Self::Mask = Self(_mm256_cmp_ps::<_CMP_LT_OQ>(self.0, b.0));
        [] le(self, b: Self) -> Self::Mask = Self(_mm256_cmp_ps::<_CMP_LE_OQ>(self.0, b.0));
        [] eq(self, b: Self) -> Self::Mask = Self(_mm256_cmp_ps::<_CMP_EQ_OQ>(self.0, b.0));
        [] ne(self, b: Self) -> Self::Mask = Self(_mm256_cmp_ps::<_CMP_NEQ_UQ>(self.0, b.0));
        [] select(mask: Self, on_true: Self, on_false: Self) -> Self =
            Self(_mm256_blendv_ps(on_false.0, on_true.0, mask.0));
        [] any(mask: Self) -> bool = _mm256_movemask_ps(mask.0) != 0;
        [] and_bits(self, b: Self) -> Self = Self(_mm256_and_ps(self.0, b.0));
        [] or_bits(self, b: Self) -> Self = Self(_mm256_or_ps(self.0, b.0));
        [] xor_bits(self, b: Self) -> Self = Self(_mm256_xor_ps(self.0, b.0));
        [] shift_bits_left(self, count: i32) -> Self = Self(_mm256_castsi256_ps(
            _mm256_sll_epi32(_mm256_castps_si256(self.0), _mm_cvtsi32_si128(count))));
        [] shift_bits_right(self, count: i32) -> Self = Self(_mm256_castsi256_ps(
            _mm256_srl_epi32(_mm256_castps_si256(self.0), _mm_cvtsi32_si128(count))));
    }

    #[inline(always)]
    unsafe fn with_target_features<R>(body: impl FnOnce() -> R) -> R {
        // SAFETY: the caller guarantees that the CPU supports AVX2, FMA and F16C.
        unsafe { with_target_features(body) }
    }

    #[inline(always)]
    fn swap_lanes(self, distance: usize) -> Self {
        let x = self.0;
        // SAFETY: `self` proves that the CPU supports AVX2.
        Self(unsafe {
            match distance {
                1 => _mm256_permute_ps::<0b10_11_00_01>(x),
                2 => _mm256_permute_ps::<0b01_00_11_10>(x),
                _ => _mm256_permute2f128_ps::<1>(x, x),
            }
        })
    }

    #[inline(always)]
    fn exchange_lanes(self, other: Self, distance: usize) -> [Self; 2] {
        let (a, b) = (self.0, other.0);
        // SAFETY: `self` proves that the CPU supports AVX2.
        let [low, high] = unsafe {
            match distance {
                1 => [
                    _mm256_blend_ps::<0xAA>(a, _mm256_moveldup_ps(b)),
                    _mm256_blend_ps::<0xAA>(_mm256_movehdup_ps(a), b),
                ],
                2 => [_mm256_shuffle_ps::<0x44>(a, b), _mm256_shuffle_ps::<0xEE>(a, b)],
                _ => [_mm256_permute2f128_ps::<0x20>(a, b), _mm256_permute2f128_ps::<0x31>(a, b)],
            }
        };
        [Self(low), Self(high)]
    }
}

impl IntegerLanes for F32Vector {
    #[inline(always)]
    fn load_quads<'a>(_: IsaToken<Self>, quad: impl Fn(usize) -> &'a [u8; 16]) -> Self {
        // SAFETY: the token proves AVX2 support, and each quad is 16 readable bytes.
        Self(unsafe {
            _mm256_castsi256_ps(_mm256_loadu2_m128i(
                quad(1).as_ptr().cast(),
                quad(0).as_ptr().cast(),
            ))
        })
    }

    intrinsics! {
        [] convert_i32_to_f32(self) -> Self = Self(_mm256_cvtepi32_ps(cast(self.0)));
        [] upcast_f16_pairs(self, _: IsaToken<Self>) -> [Self; 2] = {
            let order = _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
            let grouped = _mm256_shuffle_epi8(cast(self.0), _mm256_broadcastsi128_si256(order));
            let [low, high]: [__m128i; 2] = cast(_mm256_permute4x64_epi64::<0b11_01_10_00>(grouped));
            [Self(_mm256_cvtph_ps(low)), Self(_mm256_cvtph_ps(high))]
        };
        [] lookup_bytes(self, table: [i8; 16]) -> Self =
            Self(cast(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(cast(table)), cast(self.0))));
        [] add_byte_products(self, a: Self, b: Self, is_signed: bool) -> Self = {
            // The instruction treats `a` as unsigned, so its signs are transferred to `b`.
            let (a, b) = (cast(a.0), cast(b.0));
            let (a, b) = match is_signed {
                true => (_mm256_abs_epi8(a), _mm256_sign_epi8(b, a)),
                false => (a, b),
            };
            let sums = _mm256_madd_epi16(_mm256_maddubs_epi16(a, b), _mm256_set1_epi16(1));
            Self(cast(_mm256_add_epi32(cast(self.0), sums)))
        };
        // 16 products of a nibble and a byte sum to at most 16 * 15 * 127, which fits in an `i16`.
        [] add_nibble_products(self, a: Self, b: Self) -> Self =
            Self(cast(_mm256_add_epi16(cast(self.0), _mm256_maddubs_epi16(cast(a.0), cast(b.0)))));
        [] widen_nibble_sums(self) -> Self =
            Self(cast(_mm256_madd_epi16(cast(self.0), _mm256_set1_epi16(1))));
        [] transpose_quads(rows: [Self; 4]) -> [Self; 4] = {
            let [Self(a), Self(b), Self(c), Self(d)] = rows;
            let (a, b) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
            let (c, d) = (_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
            [
                Self(_mm256_shuffle_ps::<0x44>(a, c)),
                Self(_mm256_shuffle_ps::<0xEE>(a, c)),
                Self(_mm256_shuffle_ps::<0x44>(b, d)),
                Self(_mm256_shuffle_ps::<0xEE>(b, d)),
            ]
        };
    }
}

impl DecodeQuantized for F32Vector {
    #[inline(always)]
    fn decode_i8(_: IsaToken<Self>, from: &[u8]) -> Self {
        let from = from[..Self::LANES].as_ptr().cast();
        // SAFETY: the token proves AVX2 support, and slicing checked for `LANES` bytes.
        Self(unsafe { _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(from))) })
    }

    #[inline(always)]
    fn decode_nibbles(_: IsaToken<Self>, from: &[u8]) -> [Self; 2] {
        let from = from[..Self::LANES].as_ptr().cast();
        // SAFETY: the token proves AVX2 support, and slicing checked for `LANES` bytes.
        unsafe {
            let (pairs, eight) =
                (_mm256_cvtepu8_epi32(_mm_loadl_epi64(from)), _mm256_set1_epi32(8));
            let low = _mm256_sub_epi32(_mm256_and_si256(pairs, _mm256_set1_epi32(15)), eight);
            let high = _mm256_sub_epi32(_mm256_srli_epi32::<4>(pairs), eight);
            [Self(_mm256_cvtepi32_ps(low)), Self(_mm256_cvtepi32_ps(high))]
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct F64Vector(__m256d);

operators!(F64Vector, Add add _mm256_add_pd, Sub sub _mm256_sub_pd, Mul mul _mm256_mul_pd, Div div _mm256_div_pd);

impl Vector for F64Vector {
    type Elem = f64;
    type Mask = Self;
    const SIMD_ISA: SimdIsa = SimdIsa::Avx2;
    const LANES: usize = 4;
    const TILE_VECTORS: usize = 2;
    const HAS_FMA: bool = true;

    intrinsics! {
        [] splat(_: IsaToken<Self>, x: Self::Elem) -> Self = Self(_mm256_set1_pd(x));
        [unsafe] load_partial(from: *const Self::Elem, count: usize) -> Self =
            Self(_mm256_maskload_pd(from, make_prefix_mask(count * 2)));
        [unsafe] store_partial(self, to: *mut Self::Elem, count: usize) =
            if count == Self::LANES { self.store(to) } else { store_prefix_words(_mm256_castpd_ps(self.0), to.cast(), count * 2) };
        [] mul_add(self, b: Self, c: Self) -> Self = Self(_mm256_fmadd_pd(self.0, b.0, c.0));
        [] sqrt(self) -> Self = Self(_mm256_sqrt_pd(self.0));
        [] min(self, b: Self) -> Self = Self(_mm256_min_pd(self.0, b.0));
        [] max(self, b: Self) -> Self = Self(_mm256_max_pd(self.0, b.0));
        [] round(self) -> Self = Self(_mm256_round_pd::<_MM_FROUND_TO_NEAREST_INT>(self.0));
        [] floor(self) -> Self = Self(_mm256_round_pd::<_MM_FROUND_TO_NEG_INF>(self.0));
        [] ceil(self) -> Self = Self(_mm256_round_pd::<_MM_FROUND_TO_POS_INF>(self.0));
        [] lt(self, b: Self) -> Self::Mask = Self(_mm256_cmp_pd::<_CMP_LT_OQ>(self.0, b.0));
        [] le(self, b: Self) -> Self::Mask = Self(_mm256_cmp_pd::<_CMP_LE_OQ>(self.0, b.0));
        [] eq(self, b: Self) -> Self::Mask = Self(_mm256_cmp_pd::<_CMP_EQ_OQ>(self.0, b.0));
        [] ne(self, b: Self) -> Self::Mask = Self(_mm256_cmp_pd::<_CMP_NEQ_UQ>(self.0, b.0));
        [] select(mask: Self, on_true: Self, on_false: Self) -> Self =
            Self(_mm256_blendv_pd(on_false.0, on_true.0, mask.0));
        [] any(mask: Self) -> bool = _mm256_movemask_pd(mask.0) != 0;
        [] and_bits(self, b: Self) -> Self = Self(_mm256_and_pd(self.0, b.0));
        [] or_bits(self, b: Self) -> Self = Self(_mm256_or_pd(self.0, b.0));
        [] xor_bits(self, b: Self) -> Self = Self(_mm256_xor_pd(self.0, b.0));
        [] shift_bits_left(self, count: i32) -> Self = Self(_mm256_castsi256_pd(
            _mm256_sll_epi64(_mm256_castpd_si256(self.0), _mm_cvtsi32_si128(count))));
        [] shift_bits_right(self, count: i32) -> Self = Self(_mm256_castsi256_pd(
            _mm256_srl_epi64(_mm256_castpd_si256(self.0), _mm_cvtsi32_si128(count))));
    }

    #[inline(always)]
    unsafe fn with_target_features<R>(body: impl FnOnce() -> R) -> R {
        // SAFETY: the caller guarantees that the CPU supports AVX2, FMA and F16C.
        unsafe { with_target_features(body) }
    }

    #[inline(always)]
    fn swap_lanes(self, distance: usize) -> Self {
        let x = self.0;
        // SAFETY: `self` proves that the CPU supports AVX2.
        Self(unsafe {
            match distance {
                1 => _mm256_permute_pd::<0b0101>(x),
                _ => _mm256_permute2f128_pd::<1>(x, x),
            }
        })
    }

    #[inline(always)]
    fn exchange_lanes(self, other: Self, distance: usize) -> [Self; 2] {
        let (a, b) = (self.0, other.0);
        // SAFETY: `self` proves that the CPU supports AVX2.
        let [low, high] = unsafe {
            match distance {
                1 => [_mm256_unpacklo_pd(a, b), _mm256_unpackhi_pd(a, b)],
                _ => [_mm256_permute2f128_pd::<0x20>(a, b), _mm256_permute2f128_pd::<0x31>(a, b)],
            }
        };
        [Self(low), Self(high)]
    }
}
