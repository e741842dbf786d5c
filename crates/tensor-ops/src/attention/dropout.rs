//! Dropout of attention weights, whose random bits are recomputed wherever they are needed.

use crate::simd::{IsaToken, Real, Vector};

/// The multipliers of [`mix_bits`].
pub const MIX_MULTIPLIERS: [u32; 2] = [0x7feb_352d, 0x846c_a68b];

/// Hashes `x` with Chris Wellons's `lowbias32`.
#[inline(always)]
pub fn mix_bits(x: u32) -> u32 {
    let x = (x ^ (x >> 16)).wrapping_mul(MIX_MULTIPLIERS[0]);
    let x = (x ^ (x >> 15)).wrapping_mul(MIX_MULTIPLIERS[1]);
    x ^ (x >> 16)
}

/// The constants of dropout.
#[derive(Clone, Copy, Debug)]
pub struct Dropout {
    /// A weight is kept if its 31 random bits are below this.
    pub keep_threshold: u32,
    /// The factor of the kept weights.
    pub factor: f64,
}

impl Dropout {
    /// Zeroes each weight with `probability`, which is in `[0, 1]`.
    pub fn new(probability: f64) -> Self {
        Self {
            keep_threshold: ((1.0 - probability) * f64::from(1_u32 << 31)).round() as u32,
            factor: if probability < 1.0 { (1.0 - probability).recip() } else { 0.0 },
        }
    }

    /// Writes the factor, or 0, of each key from `first_key` for the query with `seed`.
    #[inline(always)]
    pub(super) fn fill_factors<V: Vector>(
        self,
        _: IsaToken<V>,
        seed: u32,
        first_key: usize,
        factors: &mut [V::Elem],
    ) {
        let [zero, kept] = [0.0, self.factor].map(V::Elem::cast_from_f64);
        for (index, factor) in factors.iter_mut().enumerate() {
            let bits = mix_bits(mix_bits((first_key + index) as u32) ^ seed) >> 1;
            *factor = if bits < self.keep_threshold { kept } else { zero };
        }
    }
}
