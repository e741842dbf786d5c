//! Dot products of bf16 pairs. Each 32-bit lane of a vector holds one pair.

use tensor_core::{DType, bf16};

use super::{IsaToken, MultiplyAccumulate, Real, SimdIsa, Vector, with_vector};

/// Proof that the CPU has bf16 dot products for `V`. They treat subnormals as zero.
#[derive(Clone, Copy)]
pub(crate) struct Bf16Dot<V>(pub(crate) IsaToken<V>, ());

impl<V: Vector> Bf16Dot<V> {
    /// Returns the token for a kernel that [`has_bf16_dot`] approved, possibly on another thread.
    pub(crate) fn new(isa: IsaToken<V>) -> Self {
        assert!(V::detect_bf16_dot(), "the CPU must have bf16 dot products");
        Self(isa, ())
    }
}

/// Returns whether this thread's SIMD ISA has bf16 dot products that accumulate in `dtype`.
pub(crate) fn has_bf16_dot(dtype: DType) -> bool {
    dtype == DType::F32 && with_vector!(SimdIsa::current(), f32, V => V::detect_bf16_dot())
}

/// Rounds `get_pair(lane)` to bf16 for each lane, in portable code.
pub(super) fn pack_pairs<V: Vector>(
    dot: Bf16Dot<V>,
    get_pair: impl Fn(usize) -> [V::Elem; 2],
) -> V {
    let round = |x: V::Elem| u64::from(bf16::from_f64(x.cast_to_f64()).to_bits());
    dot.0.load(&std::array::from_fn::<_, 16, _>(|lane| {
        let [low, high] = get_pair(lane % V::LANES).map(round);
        V::Elem::from_low_bits(high << 16 | low)
    }))
}

impl<V: Vector> MultiplyAccumulate<V> for Bf16Dot<V> {
    #[inline(always)]
    fn with_target_features<R>(self, _: IsaToken<V>, body: impl FnOnce() -> R) -> R {
        V::with_bf16_features(self, body)
    }

    #[inline(always)]
    fn multiply_accumulate(self, sums: V, a: V, b: V) -> V {
        V::add_bf16_products(self, sums, a, b)
    }
}
