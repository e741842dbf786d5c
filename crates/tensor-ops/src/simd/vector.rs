//! The vector trait, and the capability token that makes SIMD code safe.

#![expect(unsafe_code, reason = "wraps the CPU's intrinsics")]

use std::marker::PhantomData;

use tensor_core::{bf16, f16};

use super::bf16_dot::pack_pairs;
use super::{Arithmetic, Bf16Dot, Real, SimdIsa};

/// One SIMD register of floats. Code that uses it must be inlined into
/// [`Vector::with_target_features`]: mark functions and closures `#[inline(always)]`.
///
/// The `unsafe` functions require CPU support for this vector's instructions, and element-aligned
/// pointers that are valid for the elements accessed. [`IsaToken`] has the safe wrappers.
pub(crate) trait Vector: Arithmetic + 'static {
    type Elem: Real;
    type Mask: Copy;
    const SIMD_ISA: SimdIsa;
    const LANES: usize;
    /// Width, in vectors, of the widest matmul microkernel tile that fits in the register file.
    const TILE_VECTORS: usize;
    /// Whether `mul_add` rounds once.
    const HAS_FMA: bool;
    /// Whether the kernels on bf16 pairs are compiled. The provided methods for those are portable,
    /// so that the tests run these kernels on any CPU.
    const MAY_HAVE_BF16_DOT: bool =
        cfg!(test) && matches!(Self::SIMD_ISA, SimdIsa::Portable) && !Self::Elem::IS_F64;

    /// Runs `body` in a function that is compiled for this vector's instructions.
    #[inline(never)]
    unsafe fn with_target_features<R>(body: impl FnOnce() -> R) -> R {
        body()
    }

    fn splat(isa: IsaToken<Self>, x: Self::Elem) -> Self;

    #[inline(always)]
    unsafe fn splat_unchecked(x: Self::Elem) -> Self {
        Self::splat(IsaToken(PhantomData), x)
    }

    #[inline(always)]
    unsafe fn load(from: *const Self::Elem) -> Self {
        const { assert!(size_of::<Self>() == Self::LANES * size_of::<Self::Elem>()) };
        // SAFETY: a vector consists of its lanes, and the caller guarantees that they are readable.
        unsafe { from.cast::<Self>().read_unaligned() }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut Self::Elem) {
        // SAFETY: a vector consists of its lanes, and the caller guarantees that they are writable.
        unsafe { to.cast::<Self>().write_unaligned(self) }
    }

    /// Loads `count <= LANES` elements, and zeroes the remaining lanes.
    #[inline(always)]
    unsafe fn load_partial(from: *const Self::Elem, count: usize) -> Self {
        let mut lanes = [Self::Elem::default(); 16];
        // SAFETY: the caller guarantees CPU support and that `from` is valid for `count` reads. No
        // vector has more than 16 lanes.
        unsafe {
            if count == Self::LANES {
                return Self::load(from);
            }
            copy_tail_elements(from, lanes.as_mut_ptr(), count);
            Self::load(lanes.as_ptr())
        }
    }

    #[inline(always)]
    unsafe fn store_partial(self, to: *mut Self::Elem, count: usize) {
        // SAFETY: the caller guarantees that `to` is valid for `count <= LANES` writes.
        unsafe {
            match count == Self::LANES {
                true => self.store(to),
                false => copy_tail_elements(self.to_array().as_ptr(), to, count),
            }
        }
    }

    /// Loads and upcasts the first `LANES` elements of `from`.
    #[inline(always)]
    fn load_f16(isa: IsaToken<Self>, from: &[f16]) -> Self {
        isa.vector_from_fn(|lane| from[lane].to_f32_const().into())
    }

    /// Like [`Self::load_f16`], for bf16.
    #[inline(always)]
    fn load_bf16(isa: IsaToken<Self>, from: &[bf16]) -> Self {
        isa.vector_from_fn(|lane| f32::from_bits(u32::from(from[lane].to_bits()) << 16).into())
    }

    fn detect_bf16_dot() -> bool {
        Self::MAY_HAVE_BF16_DOT
    }

    /// Like [`Self::with_target_features`], and enables the bf16 instructions.
    fn with_bf16_features<R>(_: Bf16Dot<Self>, body: impl FnOnce() -> R) -> R {
        body()
    }

    /// Rounds the floats of both vectors to bf16, and packs adjacent ones into each lane.
    fn pack_adjacent_bf16(dot: Bf16Dot<Self>, vectors: [Self; 2]) -> Self {
        let get = |index: usize| vectors[index / Self::LANES].to_array()[index % Self::LANES];
        pack_pairs(dot, |lane| [2 * lane, 2 * lane + 1].map(get))
    }

    /// Rounds both vectors to bf16, and packs their lanes `i` into lane `i`.
    fn pack_interleaved_bf16(dot: Bf16Dot<Self>, vectors: [Self; 2]) -> Self {
        pack_pairs(dot, |lane| vectors.map(|vector| vector.to_array()[lane]))
    }

    /// Adds the dot product of the bf16 pairs in `a` and `b` to each lane of `sums`.
    fn add_bf16_products(_: Bf16Dot<Self>, sums: Self, a: Self, b: Self) -> Self {
        let unpack = |x: Self, shift| x.shift_bits_right(shift).shift_bits_left(16);
        sums + unpack(a, 16) * unpack(b, 16) + unpack(a, 0) * unpack(b, 0)
    }

    /// Moves lane `i` to `i ^ distance`, for a power of two below `LANES`.
    fn swap_lanes(self, distance: usize) -> Self;
    /// Swaps lanes `i | distance` of `self` with lanes `i & !distance` of `other`.
    fn exchange_lanes(self, other: Self, distance: usize) -> [Self; 2];

    /// Returns `self * factor + addend`.
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    fn sqrt(self) -> Self;
    /// Returns the minimum, or `other` if either is NaN.
    #[inline(always)]
    fn min(self, other: Self) -> Self {
        Self::select(self.lt(other), self, other)
    }
    /// Returns the maximum, or `other` if either is NaN.
    #[inline(always)]
    fn max(self, other: Self) -> Self {
        Self::select(other.lt(self), self, other)
    }
    /// Rounds to the nearest integer, ties to even.
    fn round(self) -> Self;
    fn floor(self) -> Self;
    fn ceil(self) -> Self;

    fn lt(self, other: Self) -> Self::Mask;
    fn le(self, other: Self) -> Self::Mask;
    fn eq(self, other: Self) -> Self::Mask;
    /// Also true in lanes where either operand is NaN.
    fn ne(self, other: Self) -> Self::Mask;
    fn select(mask: Self::Mask, on_true: Self, on_false: Self) -> Self;
    fn any(mask: Self::Mask) -> bool;

    fn and_bits(self, other: Self) -> Self;
    fn or_bits(self, other: Self) -> Self;
    fn xor_bits(self, other: Self) -> Self;
    fn shift_bits_left(self, count: i32) -> Self;
    fn shift_bits_right(self, count: i32) -> Self;

    /// Tree-reduces the lanes and leaves the result in every lane. `combine` must be commutative.
    #[inline(always)]
    fn reduce_lanes(mut self, combine: impl Fn(Self, Self) -> Self) -> Self {
        for distance in [8, 4, 2, 1] {
            if distance < Self::LANES {
                self = combine(self, self.swap_lanes(distance));
            }
        }
        self
    }

    /// Transposes the square matrix in the first `LANES` vectors.
    #[inline(always)]
    fn transpose(rows: &mut [Self; 16]) {
        #[inline(always)]
        fn apply_butterfly_stage<V: Vector, const DISTANCE: usize>(rows: &mut [V; 16]) {
            for pair in 0..if DISTANCE < V::LANES { V::LANES / 2 } else { 0 } {
                let low = pair / DISTANCE * 2 * DISTANCE + pair % DISTANCE;
                let high = low + DISTANCE;
                [rows[low], rows[high]] = rows[low].exchange_lanes(rows[high], DISTANCE);
            }
        }
        apply_butterfly_stage::<Self, 1>(rows);
        apply_butterfly_stage::<Self, 2>(rows);
        apply_butterfly_stage::<Self, 4>(rows);
        apply_butterfly_stage::<Self, 8>(rows);
    }

    /// Returns a vector whose lane `i` is the horizontal sum of `vectors[i]`.
    #[inline(always)]
    fn horizontal_sums(mut vectors: [Self; 16]) -> Self {
        #[inline(always)]
        fn apply_butterfly_stage<V: Vector, const DISTANCE: usize>(vectors: &mut [V; 16]) {
            for pair in 0..V::LANES / DISTANCE / 2 {
                let [low, high] = vectors[2 * pair].exchange_lanes(vectors[2 * pair + 1], DISTANCE);
                vectors[pair] = low + high;
            }
        }
        apply_butterfly_stage::<Self, 1>(&mut vectors);
        apply_butterfly_stage::<Self, 2>(&mut vectors);
        apply_butterfly_stage::<Self, 4>(&mut vectors);
        apply_butterfly_stage::<Self, 8>(&mut vectors);
        vectors[0]
    }

    /// Broadcasts `x` to every lane.
    #[inline(always)]
    fn splat_f64(self, x: f64) -> Self {
        // SAFETY: `self` proves that the CPU supports this vector's instructions.
        unsafe { Self::splat_unchecked(Self::Elem::cast_from_f64(x)) }
    }

    /// Broadcasts the bit pattern `bits` to every lane.
    #[inline(always)]
    fn splat_bits(self, bits: u64) -> Self {
        // SAFETY: `self` proves that the CPU supports this vector's instructions.
        unsafe { Self::splat_unchecked(Self::Elem::from_low_bits(bits)) }
    }

    #[inline(always)]
    fn abs(self) -> Self {
        self.xor_bits(self.and_bits(self.splat_f64(-0.0)))
    }

    /// Returns `self * 2^exponent`, for an integer `exponent <= 2 * BIAS`. Results may be subnormal.
    #[inline(always)]
    fn scale_by_power_of_two(self, exponent: Self) -> Self {
        // Splitting the scale into two normal numbers doubles the exponent range.
        let exponent = exponent.max(self.splat_f64(2.0 - 2.0 * Self::Elem::BIAS));
        let offset = Self::Elem::ROUNDING_MAGIC + Self::Elem::BIAS;
        let half = exponent.mul_add(self.splat_f64(0.5), self.splat_f64(offset));
        let remainder = exponent - half + self.splat_f64(2.0 * offset);
        let bits = Self::Elem::FRACTION_BITS;
        self * half.shift_bits_left(bits) * remainder.shift_bits_left(bits)
    }

    /// Returns the minimum, or NaN if either operand is NaN.
    #[inline(always)]
    fn min_propagating_nan(self, other: Self) -> Self {
        Self::select(self.ne(self), self, self.min(other))
    }

    /// Returns the maximum, or NaN if either operand is NaN.
    #[inline(always)]
    fn max_propagating_nan(self, other: Self) -> Self {
        Self::select(self.ne(self), self, self.max(other))
    }

    /// Returns the lanes, padded with zeros.
    #[inline(always)]
    fn to_array(self) -> [Self::Elem; 16] {
        let mut lanes = [Self::Elem::default(); 16];
        // SAFETY: no vector has more than 16 lanes.
        unsafe { self.store(lanes.as_mut_ptr()) };
        lanes
    }

    /// Returns `self` in the first `count` lanes, and `fill` in the others.
    #[inline(always)]
    fn select_prefix(self, count: usize, fill: Self) -> Self {
        let lane_indices = <Self::Elem as Real>::LANE_INDICES;
        // SAFETY: `self` proves CPU support, and no vector has more than 16 lanes.
        let lane_indices = unsafe { Self::load(lane_indices.as_ptr()) };
        Self::select(lane_indices.lt(self.splat_f64(count as f64)), self, fill)
    }

    /// Applies the scalar function `f` to each pair of lanes. This is the slow fallback path.
    #[inline(always)]
    fn map_lane_pairs(self, other: Self, f: impl Fn(f64, f64) -> f64) -> Self {
        let (mut lanes, others) = (self.to_array(), other.to_array());
        // A broadcast value fills all lanes, and is computed only once.
        let (mut previous_bits, mut result) = (None, 0.0);
        for (lane, other) in lanes.iter_mut().zip(others).take(Self::LANES) {
            let [a, b] = [lane.cast_to_f64(), other.cast_to_f64()];
            let bits = Some([a.to_bits(), b.to_bits()]);
            if std::mem::replace(&mut previous_bits, bits) != bits {
                result = f(a, b);
            }
            *lane = Self::Elem::cast_from_f64(result);
        }
        // SAFETY: `self` proves CPU support, and no vector has more than 16 lanes.
        unsafe { Self::load(lanes.as_ptr()) }
    }
}

/// Copies `count` elements. Not inlined, because it is the cold tail of many loops.
#[inline(never)]
unsafe fn copy_tail_elements<T>(from: *const T, to: *mut T, count: usize) {
    // SAFETY: the caller guarantees that `from` and `to` are disjoint and hold `count` elements.
    unsafe { to.copy_from_nonoverlapping(from, count) }
}

/// A zero-sized proof that the CPU supports the instructions of `V`.
#[derive(Clone, Copy)]
pub(crate) struct IsaToken<V>(PhantomData<fn() -> V>);

impl<V: Vector> IsaToken<V> {
    /// Creates the token. Panics if the instruction set of `V` is unavailable.
    #[inline]
    pub(crate) fn new() -> Self {
        assert!(V::SIMD_ISA.is_available(), "the SIMD ISA {:?} is not available", V::SIMD_ISA);
        Self(PhantomData)
    }

    /// Runs `body`, marked `#[inline(always)]`, in a function compiled for these instructions.
    #[inline(always)]
    pub(crate) fn with_target_features<R>(self, body: impl FnOnce() -> R) -> R {
        // SAFETY: `self` proves that the CPU supports the instructions of `V`.
        unsafe { V::with_target_features(body) }
    }

    #[inline(always)]
    pub(crate) fn splat(self, x: V::Elem) -> V {
        V::splat(self, x)
    }

    #[inline(always)]
    pub(crate) fn splat_f64(self, x: f64) -> V {
        self.splat(V::Elem::cast_from_f64(x))
    }

    #[inline(always)]
    pub(crate) fn vector_from_fn(self, value: impl Fn(usize) -> f64) -> V {
        let mut lanes = [V::Elem::default(); 16];
        for (lane, slot) in lanes[..V::LANES].iter_mut().enumerate() {
            *slot = V::Elem::cast_from_f64(value(lane));
        }
        self.load(&lanes)
    }

    /// Loads the first `LANES` elements of `from`. Panics if it is shorter.
    #[inline(always)]
    pub(crate) fn load(self, from: &[V::Elem]) -> V {
        // SAFETY: `self` proves CPU support, and slicing checks for `LANES` elements.
        unsafe { V::load(from[..V::LANES].as_ptr()) }
    }

    /// Loads up to `LANES` elements of `from`, and zeroes the remaining lanes.
    #[inline(always)]
    pub(crate) fn load_partial(self, from: &[V::Elem]) -> V {
        // SAFETY: `self` proves CPU support, and the count is at most `from.len()`.
        unsafe { V::load_partial(from.as_ptr(), from.len().min(V::LANES)) }
    }

    /// Overwrites the first `LANES` elements of `to`. Panics if it is shorter.
    #[inline(always)]
    pub(crate) fn store(self, to: &mut [V::Elem], vector: V) {
        // SAFETY: `self` proves CPU support, and slicing checks for `LANES` elements.
        unsafe { vector.store(to[..V::LANES].as_mut_ptr()) }
    }

    /// Stores the first `to.len().min(LANES)` lanes.
    #[cfg(test)]
    #[inline(always)]
    pub(crate) fn store_partial(self, to: &mut [V::Elem], vector: V) {
        // SAFETY: `self` proves CPU support, and the count is at most `to.len()`.
        unsafe { vector.store_partial(to.as_mut_ptr(), to.len().min(V::LANES)) }
    }
}

/// Prefetches the cache line at `address`, which need not be valid. On x86-64 it targets L2, which
/// supports more outstanding misses than L1.
#[inline(always)]
pub(crate) fn prefetch(address: *const u8) {
    cfg_select! {
        target_arch = "x86_64" => {
            use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
            // SAFETY: every x86-64 CPU supports the instruction, and it never faults.
            unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
        }
        target_arch = "aarch64" => {
            // SAFETY: `prfm` never faults.
            unsafe { std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags)) }
        }
        _ => { _ = address }
    }
}

/// Prefetches the `count` elements at `first`, which need not be valid.
#[inline(always)]
pub(crate) fn prefetch_elements<T>(first: *const T, count: usize) {
    for line in 0..(count * size_of::<T>()).div_ceil(64) {
        prefetch(first.cast::<u8>().wrapping_add(64 * line));
    }
}

/// Defines one-line methods whose bodies are intrinsics.
macro_rules! intrinsics {
    ($([$($mark:tt)?] $name:ident($($arguments:tt)*) $(-> $result:ty)? = $body:expr;)*) => {$(
        #[inline(always)]
        #[allow(unsafe_code, unused_unsafe, reason = "not all need it")]
        $($mark)? fn $name($($arguments)*) $(-> $result)? {
            // SAFETY: a vector, mask or token argument proves CPU support. For `unsafe` methods, the
            // caller guarantees CPU support and valid pointers.
            unsafe { $body }
        }
    )*};
}
pub(super) use intrinsics;

/// Implements a vector's arithmetic operators, given a function for each.
macro_rules! operators {
    ($vector:ident, $($operator:ident $method:ident $function:expr),*) => {
        $(impl std::ops::$operator for $vector {
            type Output = Self;

            #[inline(always)]
            #[allow(unsafe_code, unused_unsafe, reason = "the portable functions are safe")]
            fn $method(self, other: Self) -> Self {
                // SAFETY: `self` proves that the CPU supports this vector's instructions.
                Self(unsafe { $function(self.0, other.0) })
            }
        })*

        impl std::ops::Neg for $vector {
            type Output = Self;

            #[inline(always)]
            fn neg(self) -> Self {
                self.xor_bits(self.splat_f64(-0.0))
            }
        }

        impl super::Arithmetic for $vector {}
    };
}
pub(super) use operators;
