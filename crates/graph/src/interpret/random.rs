//! A counter-based RNG: each value is a function of seed, step, stream and element index.
//!
//! Elements come in blocks of 4,096, in row-major order. A block's 64-bit key is SplitMix64's
//! output function chained over the seed, the step, the stream and the block index. Word `i`
//! of the block is `mix_bits(mix_bits(i + low half of the key) ^ high half)`, in 32-bit arithmetic, which
//! vectorizes. Element `i` uses word `i`, and word `i + 4096` where it needs more bits.
//! Changing this algorithm would break the bit-identical resumption of saved runs.

use std::sync::Mutex;

use tensor_core::{DType, Element, Scalar, TensorViewMut, with_element};
use tensor_ops::kernel::{SimdIsa, mix_bits, parallel_for};

use super::normal;
use crate::Result;
use crate::ir::{Distribution, RandomKey};

const BLOCK_SIZE: usize = 4096;
const BLOCKS_PER_TASK: usize = 8;

pub(super) fn fill_random(
    distribution: Distribution,
    RandomKey { seed, step }: RandomKey,
    stream: u64,
    out: &mut TensorViewMut<'_>,
) -> Result<()> {
    let (key, isa) = ([seed, step, stream].into_iter().fold(0, mix_into_key), SimdIsa::current());
    with_element!(out.dtype(), T => {
        let chunks = out.as_slice_mut::<T>()?.chunks_mut(BLOCK_SIZE * BLOCKS_PER_TASK);
        let (tasks, chunks) = (chunks.len(), Mutex::new(chunks.enumerate()));
        parallel_for(tasks, |_| {
            let next = chunks.lock().ok().and_then(|mut chunks| chunks.next());
            let Some((task, chunk)) = next else { return };
            for (block, block_index) in chunk.chunks_mut(BLOCK_SIZE).zip(task * BLOCKS_PER_TASK..) {
                dispatch_fill_random_block(isa, distribution, mix_into_key(key, block_index as u64), block);
            }
        });
    });
    Ok(())
}

fn mix_into_key(key: u64, value: u64) -> u64 {
    let z = (key ^ value).wrapping_add(0x9e37_79b9_7f4a_7c15);
    let z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ (z >> 31)
}

fn dispatch_fill_random_block<T: Element>(
    isa: SimdIsa,
    distribution: Distribution,
    key: u64,
    block: &mut [T],
) {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx2")]
        fn fill_random_block_avx2<T: Element>(
            distribution: Distribution,
            key: u64,
            block: &mut [T],
        ) {
            fill_random_block(distribution, key, block);
        }
        if isa.includes(SimdIsa::Avx2) {
            // SAFETY: `isa` comes from `SimdIsa::current` and includes AVX2, so the CPU supports
            // AVX2.
            return unsafe { fill_random_block_avx2(distribution, key, block) };
        }
    }
    let _ = isa;
    fill_random_block(distribution, key, block);
}

#[inline(always)]
fn fill_random_block<T: Element>(distribution: Distribution, key: u64, block: &mut [T]) {
    let word =
        |i: usize| mix_bits(mix_bits((i as u32).wrapping_add(key as u32)) ^ (key >> 32) as u32);
    let fraction = |i: usize| {
        let bits = u64::from(word(i)) << 21 | u64::from(word(i + BLOCK_SIZE) >> 11);
        bits as i64 as f64 / (1_u64 << 53) as f64
    };
    let slots = block.iter_mut().enumerate();
    match (distribution, T::DTYPE) {
        (Distribution::Bernoulli(p), _) => {
            let threshold = (p.0 * f64::from(1_u32 << 31)).round() as u32;
            let [zero, one] = [false, true].map(|value| Scalar::from(value).to::<T>());
            slots.for_each(|(i, slot)| *slot = if word(i) >> 1 < threshold { one } else { zero });
        }
        // The constant guard omits the remaining loops for other dtypes.
        _ if const { !T::DTYPE.is_float() } => {
            unreachable!("{distribution:?} requires a float dtype")
        }
        (Distribution::Uniform, DType::F64) => {
            slots.for_each(|(i, slot)| *slot = Scalar::from(fraction(i)).to());
        }
        (Distribution::Uniform, dtype) => {
            // Use at most the dtype's significand bits, or rounding could produce 1.
            let bits = match dtype {
                DType::BF16 => 8,
                DType::F16 => 11,
                _ => 24,
            };
            let fraction = |i| (word(i) >> (32 - bits)) as i32 as f32 / (1 << bits) as f32;
            slots.for_each(|(i, slot)| *slot = Scalar::from(fraction(i)).to());
        }
        (Distribution::Normal, _) => {
            let fractions = |pair: usize| [fraction(2 * pair), fraction(2 * pair + 1)];
            normal::fill_normal(fractions, block);
        }
    }
}
