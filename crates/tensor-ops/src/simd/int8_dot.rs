//! `f32` vectors reinterpreted as 32-bit integer lanes, and int8 dot products on them.

use tensor_core::f16;

use super::{IsaToken, Vector};

/// Integer operations on the bits of a vector. A quad is four adjacent lanes, or sixteen bytes.
pub(crate) trait IntegerLanes: Vector<Elem = f32> {
    /// Builds a vector whose quad `i` is `quad(i)`.
    fn load_quads<'a>(isa: IsaToken<Self>, quad: impl Fn(usize) -> &'a [u8; 16]) -> Self;

    /// Converts lanes that hold an `i32` to `f32`.
    fn convert_i32_to_f32(self) -> Self;

    /// Converts the low and the high f16 of each lane to `f32`.
    #[inline(always)]
    fn upcast_f16_pairs(self, isa: IsaToken<Self>) -> [Self; 2] {
        let (mut low, mut high) = ([f16::ZERO; 16], [f16::ZERO; 16]);
        for (lane, word) in self.to_array()[..Self::LANES].iter().enumerate() {
            low[lane] = f16::from_bits(word.to_bits() as u16);
            high[lane] = f16::from_bits((word.to_bits() >> 16) as u16);
        }
        [Self::load_f16(isa, &low), Self::load_f16(isa, &high)]
    }

    /// Replaces each byte, which must be below 16, with that entry of `table`.
    fn lookup_bytes(self, table: [i8; 16]) -> Self;

    /// Adds the dot product of each lane's four signed bytes to its `i32`. No byte of `b` may be
    /// -128, and no byte of `a` may be negative unless `is_signed`.
    fn add_byte_products(self, a: Self, b: Self, is_signed: bool) -> Self;

    /// Like [`Self::add_byte_products`] if each byte of `a` is below 16. The sums may have 16 bits
    /// until [`Self::widen_nibble_sums`], so they must start at zero and take at most eight calls.
    #[inline(always)]
    fn add_nibble_products(self, a: Self, b: Self) -> Self {
        self.add_byte_products(a, b, false)
    }

    /// Converts the result of [`Self::add_nibble_products`] to an `i32` in each lane.
    #[inline(always)]
    fn widen_nibble_sums(self) -> Self {
        self
    }

    /// Transposes the 4x4 matrix that each quad forms across the four vectors.
    #[inline(always)]
    fn transpose_quads([a, b, c, d]: [Self; 4]) -> [Self; 4] {
        let ([a, b], [c, d]) = (a.exchange_lanes(b, 1), c.exchange_lanes(d, 1));
        let ([a, c], [b, d]) = (a.exchange_lanes(c, 2), b.exchange_lanes(d, 2));
        [a, b, c, d]
    }
}

/// An int8 dot-product instruction. A value proves that the CPU supports it.
pub(crate) trait Int8Dot: Copy + Sync {
    type Vector: IntegerLanes;
    /// Whether the first operand is always treated as unsigned.
    const IS_UNSIGNED: bool = false;

    fn isa(self) -> IsaToken<Self::Vector>;

    /// Like [`IsaToken::with_target_features`].
    fn with_target_features<R>(self, body: impl FnOnce() -> R) -> R;

    /// Adds the dot product of each lane's four bytes to `sums`, at most eight times from zero. The
    /// first operand holds codes of `code_bits` bits, which are signed only if that is 8.
    fn accumulate_dot(
        self,
        sums: Self::Vector,
        operands: [Self::Vector; 2],
        code_bits: u32,
    ) -> Self::Vector;

    /// Converts the result of [`Self::accumulate_dot`] to `f32`.
    #[inline(always)]
    fn finish_dot(self, sums: Self::Vector, _code_bits: u32) -> Self::Vector {
        sums.convert_i32_to_f32()
    }
}

/// A kernel that is generic over the [`Int8Dot`] instruction.
pub(crate) trait Int8DotKernel {
    fn run_with_dot<D: Int8Dot>(self, dot: D);
}

impl<V: IntegerLanes> Int8Dot for IsaToken<V> {
    type Vector = V;

    #[inline(always)]
    fn isa(self) -> Self {
        self
    }

    #[inline(always)]
    fn with_target_features<R>(self, body: impl FnOnce() -> R) -> R {
        IsaToken::with_target_features(self, body)
    }

    #[inline(always)]
    fn accumulate_dot(self, sums: V, [a, b]: [V; 2], code_bits: u32) -> V {
        match code_bits {
            ..=4 => sums.add_nibble_products(a, b),
            _ => sums.add_byte_products(a, b, code_bits == 8),
        }
    }

    #[inline(always)]
    fn finish_dot(self, sums: V, code_bits: u32) -> V {
        if code_bits <= 4 { sums.widen_nibble_sums() } else { sums }.convert_i32_to_f32()
    }
}
