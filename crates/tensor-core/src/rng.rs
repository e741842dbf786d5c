//! Seeded random numbers.

use rand::{Rng as _, RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rand_distr::StandardNormal;

/// A random number generator whose output depends only on its seed, on every platform: ChaCha8,
/// keyed with the seed's little-endian bytes followed by zeros.
///
/// The output is stable across releases, except for [`normal`](Self::normal) and the initializers
/// other than uniform and Bernoulli, which depend on the `rand_distr` crate.
// Resumed runs must reproduce shuffles, so they are implemented here: rand's may change.
#[doc(alias = "Generator", alias = "PRNGKey")]
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rng(pub(crate) ChaCha8Rng);

impl Rng {
    /// Creates a generator for stream 0 of `seed`.
    #[doc(alias = "manual_seed", alias = "default_rng")]
    pub fn seeded(seed: u64) -> Self {
        Self::with_stream(seed, 0)
    }

    /// Creates a generator for an independent stream of `seed`, such as one per parameter or epoch.
    pub fn with_stream(seed: u64, stream: u64) -> Self {
        let mut generator = ChaCha8Rng::from_seed(bytemuck::cast([seed, 0, 0, 0]));
        generator.set_stream(stream);
        Self(generator)
    }

    /// Returns 64 random bits.
    pub fn next_u64(&mut self) -> u64 {
        self.0.next_u64()
    }

    /// Returns a sample of the uniform distribution on `[0, 1)`.
    pub fn uniform(&mut self) -> f64 {
        (self.next_u64() >> 11) as f64 / (1_u64 << 53) as f64
    }

    /// Returns a sample of the standard normal distribution.
    pub fn normal(&mut self) -> f64 {
        self.0.sample(StandardNormal)
    }

    /// Samples from `0..bound`, each with probability `1 / bound` within 2⁻⁶⁴. A bound of 0 gives
    /// 0.
    #[doc(alias = "randint")]
    pub fn below(&mut self, bound: usize) -> usize {
        ((u128::from(self.next_u64()) * bound as u128) >> 64) as usize
    }

    /// Shuffles `items` in place.
    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        (1..items.len()).rev().for_each(|last| items.swap(last, self.below(last + 1)));
    }
}
