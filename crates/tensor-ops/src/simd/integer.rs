//! The int8 matmul microkernel, for each integer dot-product instruction.
//!
//! Operands are 32-bit words that each pack quantized values with consecutive `k` indices: unsigned
//! for the lhs, and signed for the rhs. All implementations are exact.

#![allow(unsafe_code, reason = "wraps the intrinsics of x86-64 and aarch64")]

#[cfg(target_arch = "aarch64")]
use std::arch::aarch64::int32x4_t;
#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;
use std::array::from_fn;

use bytemuck::Pod;

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use super::{Int8Dot, IsaToken};
use super::{Int8DotKernel, SimdIsa, with_isa};

/// Maximum number of columns in a tile.
pub(crate) const MAX_TILE_COLUMNS: usize = 64;

/// An int8 dot-product implementation. A value proves that the CPU supports its instructions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Int8Backend(Int8DotKind);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Int8DotKind {
    /// Four bytes per word.
    Portable,
    /// Two 16-bit integers per word, because AVX2's byte multiply-add saturates.
    #[cfg(target_arch = "x86_64")]
    Avx2,
    /// AVX2's byte multiply-add, which is exact only for the rhs of [`Int8Backend::specialize_for_7_bit_rhs`].
    #[cfg(target_arch = "x86_64")]
    Avx2Bytes,
    #[cfg(target_arch = "x86_64")]
    AvxVnni,
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni,
    /// Treats both operands as signed, so 128 is subtracted from the lhs values.
    #[cfg(target_arch = "aarch64")]
    NeonDot,
}

impl Int8Backend {
    /// Returns the backends that this thread's SIMD ISA allows, from slowest to fastest.
    pub(crate) fn iter_available_backends() -> impl DoubleEndedIterator<Item = Self> {
        let kinds = [
            (Int8DotKind::Portable, SimdIsa::Portable, true),
            #[cfg(target_arch = "x86_64")]
            (Int8DotKind::Avx2, SimdIsa::Avx2, true),
            #[cfg(target_arch = "x86_64")]
            (Int8DotKind::AvxVnni, SimdIsa::Avx2, is_x86_feature_detected!("avxvnni")),
            #[cfg(target_arch = "x86_64")]
            (Int8DotKind::Avx512Vnni, SimdIsa::Avx512, is_x86_feature_detected!("avx512vnni")),
            #[cfg(target_arch = "aarch64")]
            (
                Int8DotKind::NeonDot,
                SimdIsa::Neon,
                std::arch::is_aarch64_feature_detected!("dotprod"),
            ),
        ];
        let usable = kinds.into_iter().filter(|&(_, simd_isa, is_detected)| {
            is_detected && SimdIsa::current().includes(simd_isa)
        });
        usable.map(|(kind, ..)| Self(kind))
    }

    pub(crate) fn select_fastest() -> Self {
        Self::iter_available_backends().next_back().unwrap_or(Self(Int8DotKind::Portable))
    }

    /// Returns a faster backend, if there is one, for an rhs whose values are all in `-64..=64`.
    pub(crate) fn specialize_for_7_bit_rhs(self) -> Self {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Int8DotKind::Avx2 => Self(Int8DotKind::Avx2Bytes),
            _ => self,
        }
    }

    /// Returns whether a panel must have an even number of lines, and a flag for each two. The flag
    /// must be set if the products of two adjacent bytes in both lines can overflow an `i16` sum.
    pub(crate) fn needs_overflow_flags(self) -> bool {
        cfg_select! {
            target_arch = "x86_64" => self.0 == Int8DotKind::Avx2Bytes,
            _ => false,
        }
    }

    /// Returns the number of quantized values per word, and the number of columns per tile.
    pub(crate) fn packing_and_tile_width(self) -> (usize, usize) {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Int8DotKind::Avx2 => (2, 16),
            #[cfg(target_arch = "x86_64")]
            Int8DotKind::Avx512Vnni => (4, MAX_TILE_COLUMNS),
            _ => (4, 16),
        }
    }

    /// Returns the offset that the microkernel subtracts from each lhs value.
    pub(crate) fn lhs_offset(self) -> i32 {
        match self.0 {
            #[cfg(target_arch = "aarch64")]
            Int8DotKind::NeonDot => 128,
            _ => 0,
        }
    }

    /// Runs `kernel` with this backend's dot-product instruction, or else the thread's SIMD ISA.
    pub(crate) fn dispatch_int8_dot(self, kernel: impl Int8DotKernel) {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Int8DotKind::AvxVnni => kernel.run_with_dot(AvxVnni(IsaToken::new())),
            #[cfg(target_arch = "x86_64")]
            Int8DotKind::Avx512Vnni => kernel.run_with_dot(Avx512Vnni(IsaToken::new())),
            #[cfg(target_arch = "aarch64")]
            Int8DotKind::NeonDot => kernel.run_with_dot(NeonDot(IsaToken::new())),
            _ => with_isa!(SimdIsa::current(), f32, isa => kernel.run_with_dot(isa)),
        }
    }

    /// Writes `rows × panel` to the leading columns of `sums`. For each word index of `rows`, `panel`
    /// holds one word per column. `overflow_flags` is as in [`Self::needs_overflow_flags`].
    #[inline]
    #[cfg_attr(
        not(target_arch = "x86_64"),
        expect(unused_variables, reason = "only AVX2 has flags")
    )]
    pub(crate) fn multiply_tile<const ROWS: usize>(
        self,
        rows: [&[u32]; ROWS],
        [panel, overflow_flags]: [&[u8]; 2],
        sums: &mut [[i32; MAX_TILE_COLUMNS]; ROWS],
    ) {
        match self.0 {
            Int8DotKind::Portable => multiply_tile_portable(rows, panel, sums),
            // SAFETY: `self` proves that the CPU supports AVX2.
            #[cfg(target_arch = "x86_64")]
            Int8DotKind::Avx2 => unsafe { multiply_tile_avx2(rows, panel, sums) },
            // SAFETY: `self` proves that the CPU supports AVX2.
            #[cfg(target_arch = "x86_64")]
            Int8DotKind::Avx2Bytes => unsafe {
                multiply_tile_avx2_bytes(rows, [panel, overflow_flags], sums)
            },
            // SAFETY: `self` proves that the CPU supports AVX-VNNI.
            #[cfg(target_arch = "x86_64")]
            Int8DotKind::AvxVnni => unsafe { multiply_tile_avx_vnni(rows, panel, sums) },
            // SAFETY: `self` proves that the CPU supports AVX-512 VNNI.
            #[cfg(target_arch = "x86_64")]
            Int8DotKind::Avx512Vnni => unsafe { multiply_tile_avx512_vnni(rows, panel, sums) },
            // SAFETY: `self` proves that the CPU supports `dotprod`.
            #[cfg(target_arch = "aarch64")]
            Int8DotKind::NeonDot => unsafe { multiply_tile_neon_dot(rows, panel, sums) },
        }
    }
}

/// Declares an [`Int8Dot`] for an optional extension of a SIMD ISA. Only an [`Int8Backend`] that
/// has detected the extension creates a value.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! declare_int8_dot {
    ($name:ident, $vector:path, $features:literal, unsigned: $unsigned:literal, $add:path) => {
        #[derive(Clone, Copy)]
        struct $name(IsaToken<$vector>);

        impl Int8Dot for $name {
            type Vector = $vector;
            const IS_UNSIGNED: bool = $unsigned;

            #[inline(always)]
            fn isa(self) -> IsaToken<$vector> {
                self.0
            }

            #[inline(always)]
            fn with_target_features<R>(self, body: impl FnOnce() -> R) -> R {
                #[target_feature(enable = $features)]
                fn with_target_features<R>(body: impl FnOnce() -> R) -> R {
                    body()
                }
                // SAFETY: `self` proves that the CPU supports `$features`.
                unsafe { with_target_features(body) }
            }

            #[inline(always)]
            fn accumulate_dot(self, sums: $vector, [a, b]: [$vector; 2], _: u32) -> $vector {
                use bytemuck::cast;
                // SAFETY: `self` proves that the CPU supports `$features`.
                $vector(cast(unsafe { $add(cast(sums.0), cast(a.0), cast(b.0)) }))
            }
        }
    };
}

#[cfg(target_arch = "x86_64")]
declare_int8_dot!(AvxVnni, super::avx2::F32Vector, "avx2,fma,f16c,avxvnni", unsigned: true, _mm256_dpbusd_avx_epi32);
#[cfg(target_arch = "x86_64")]
declare_int8_dot!(Avx512Vnni, super::avx512::F32Vector, "avx512f,avx512dq,avx512bw,avx512vl,avx512vnni", unsigned: true, _mm512_dpbusd_epi32);
#[cfg(target_arch = "aarch64")]
declare_int8_dot!(NeonDot, super::neon::F32Vector, "dotprod", unsigned: false, accumulate_sdot);

type TileAccumulators<const ROWS: usize> = [[i32; MAX_TILE_COLUMNS]; ROWS];

/// Computes one tile. `add_products` accumulates the dot product of each lane's packed values.
#[inline(always)]
fn multiply_tile_with_dot_product<V: Pod, const ROWS: usize, const VECTORS: usize>(
    rows: [&[u32]; ROWS],
    panel: &[u8],
    sums: &mut TileAccumulators<ROWS>,
    splat: impl Fn(i32) -> V,
    add_products: impl Fn(V, V, V) -> V,
) {
    let (size, mut accumulators) = (size_of::<V>(), [[V::zeroed(); VECTORS]; ROWS]);
    let lines = panel.chunks_exact(VECTORS * size);
    let words = lines.len();
    let rows = rows.map(|row| &row[..words]);
    for (word, line) in (0..words).zip(lines) {
        let right: [V; VECTORS] =
            from_fn(|index| bytemuck::pod_read_unaligned(&line[index * size..][..size]));
        for row in 0..ROWS {
            let left = splat(rows[row][word].cast_signed());
            for index in 0..VECTORS {
                accumulators[row][index] =
                    add_products(accumulators[row][index], left, right[index]);
            }
        }
    }
    for (sums, accumulators) in sums.iter_mut().zip(accumulators) {
        sums[..VECTORS * size / 4].copy_from_slice(bytemuck::cast_slice(&accumulators));
    }
}

fn multiply_tile_portable<const ROWS: usize>(
    rows: [&[u32]; ROWS],
    panel: &[u8],
    sums: &mut TileAccumulators<ROWS>,
) {
    let lane = |sum: i32, left: i32, right: i32| {
        // A product of two bytes fits in 16 bits, for which more CPUs have SIMD multiplies.
        let term = |byte: usize| {
            i16::from(left.to_ne_bytes()[byte]) * i16::from(right.to_ne_bytes()[byte].cast_signed())
        };
        sum.wrapping_add((0..4).map(|byte| i32::from(term(byte))).sum())
    };
    let add_products = |sums: [i32; 16], left: [i32; 16], right: [i32; 16]| {
        from_fn(|index| lane(sums[index], left[index], right[index]))
    };
    multiply_tile_with_dot_product::<_, ROWS, 1>(
        rows,
        panel,
        sums,
        |word| [word; 16],
        add_products,
    );
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn multiply_tile_avx2<const ROWS: usize>(
    rows: [&[u32]; ROWS],
    panel: &[u8],
    sums: &mut TileAccumulators<ROWS>,
) {
    let add_products = |sums, left, right| _mm256_add_epi32(sums, _mm256_madd_epi16(left, right));
    multiply_tile_with_dot_product::<_, ROWS, 2>(
        rows,
        panel,
        sums,
        |word| _mm256_set1_epi32(word),
        add_products,
    );
}

/// Multiplies two lines at a time. Their products are added in 16 bits unless `overflow_flags` has a
/// nonzero byte for the two, which saves a quarter of the multiplications.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn multiply_tile_avx2_bytes<const ROWS: usize>(
    rows: [&[u32]; ROWS],
    [panel, overflow_flags]: [&[u8]; 2],
    sums: &mut TileAccumulators<ROWS>,
) {
    /// The rows whose accumulators fit in registers beside two lines.
    const PASS_ROWS: usize = 3;
    let line_pairs = panel.as_chunks::<{ size_of::<[__m256i; 4]>() }>().0;
    let (count, ones) = (line_pairs.len(), _mm256_set1_epi16(1));
    let overflow_flags = &overflow_flags[..count];
    for (rows, sums) in rows.chunks(PASS_ROWS).zip(sums.chunks_mut(PASS_ROWS)) {
        let rows: [_; PASS_ROWS] =
            from_fn(|row| &rows[row.min(rows.len() - 1)].as_chunks::<2>().0[..count]);
        let mut accumulators = [[_mm256_setzero_si256(); 2]; PASS_ROWS];
        for index in 0..count {
            let right: [[__m256i; 2]; 2] = bytemuck::pod_read_unaligned(&line_pairs[index]);
            let may_overflow = overflow_flags[index] != 0;
            for (row, accumulators) in rows.iter().zip(&mut accumulators) {
                let [first, second] = row[index];
                let first = _mm256_set1_epi32(first.cast_signed());
                let second = _mm256_set1_epi32(second.cast_signed());
                for (vector, accumulator) in accumulators.iter_mut().enumerate() {
                    let a = _mm256_maddubs_epi16(first, right[0][vector]);
                    let b = _mm256_maddubs_epi16(second, right[1][vector]);
                    let sum = match may_overflow {
                        true => {
                            _mm256_add_epi32(_mm256_madd_epi16(a, ones), _mm256_madd_epi16(b, ones))
                        }
                        false => _mm256_madd_epi16(_mm256_add_epi16(a, b), ones),
                    };
                    *accumulator = _mm256_add_epi32(*accumulator, sum);
                }
            }
        }
        for (sums, accumulators) in sums.iter_mut().zip(accumulators) {
            sums[..16].copy_from_slice(bytemuck::cast_slice(&accumulators));
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,avxvnni")]
fn multiply_tile_avx_vnni<const ROWS: usize>(
    rows: [&[u32]; ROWS],
    panel: &[u8],
    sums: &mut TileAccumulators<ROWS>,
) {
    let add_products = |sums, left, right| _mm256_dpbusd_avx_epi32(sums, left, right);
    multiply_tile_with_dot_product::<_, ROWS, 2>(
        rows,
        panel,
        sums,
        |word| _mm256_set1_epi32(word),
        add_products,
    );
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f,avx512vnni")]
fn multiply_tile_avx512_vnni<const ROWS: usize>(
    rows: [&[u32]; ROWS],
    panel: &[u8],
    sums: &mut TileAccumulators<ROWS>,
) {
    let add_products = |sums, left, right| _mm512_dpbusd_epi32(sums, left, right);
    multiply_tile_with_dot_product::<_, ROWS, 4>(
        rows,
        panel,
        sums,
        |word| _mm512_set1_epi32(word),
        add_products,
    );
}

#[cfg(target_arch = "aarch64")]
#[target_feature(enable = "dotprod")]
fn multiply_tile_neon_dot<const ROWS: usize>(
    rows: [&[u32]; ROWS],
    panel: &[u8],
    sums: &mut TileAccumulators<ROWS>,
) {
    let splat_signed = |word| std::arch::aarch64::vdupq_n_s32(word ^ 0x8080_8080_u32.cast_signed());
    let add_products = |sums, left, right| accumulate_sdot(sums, left, right);
    multiply_tile_with_dot_product::<_, ROWS, 4>(rows, panel, sums, splat_signed, add_products);
}

/// Accumulates the dot product of each lane's four signed bytes. There is no stable intrinsic.
#[cfg(target_arch = "aarch64")]
#[inline]
#[target_feature(enable = "dotprod")]
fn accumulate_sdot(mut sums: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
    // SAFETY: `dotprod` is enabled, and the instruction accesses only these registers.
    unsafe {
        std::arch::asm!(
            "sdot {0:v}.4s, {1:v}.16b, {2:v}.16b",
            inout(vreg) sums,
            in(vreg) a,
            in(vreg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}
