//! The same random number generator as the host's, which `interpret/random.rs` defines.

use std::f64::consts::TAU;

use tensor_core::DType::{self, F32, F64, U32, U64};

use super::tensor::unflatten;
use super::{BLOCK_SIZE, GeneratedKernel, Grid, KernelRequest};
use crate::backend::gpu::ir::Value;
use crate::ir::{Distribution, UnaryOp};

/// The elements that share a 64-bit key.
const ELEMENTS_PER_KEY: usize = 4096;
/// From this many elements on, a thread uses its key for all of its block's share of them.
const MIN_ELEMENTS_FOR_KEY_REUSE: usize = 1 << 20;

pub(super) fn mix_word(x: Value<'_>) -> Value<'_> {
    let x = (x ^ (x >> 16)) * 0x7feb_352d;
    let x = (x ^ (x >> 15)) * 0x846c_a68b;
    x ^ (x >> 16)
}

fn mix_into_key<'b>(key: Value<'b>, value: Value<'b>) -> Value<'b> {
    let constant = |bits: u64| key.builder.integer(U64, bits as i64);
    let z = (key ^ value) + constant(0x9e37_79b9_7f4a_7c15);
    let z = (z ^ (z >> 30)) * constant(0xbf58_476d_1ce4_e5b9);
    let z = (z ^ (z >> 27)) * constant(0x94d0_49bb_1331_11eb);
    z ^ (z >> 31)
}

/// Returns whether the random `word` is a success of probability `probability`.
pub(super) fn sample_bernoulli(word: Value<'_>, probability: f64) -> Value<'_> {
    (word >> 1).less((probability * f64::from(1_u32 << 31)).round() as usize)
}

/// Returns sample `index`, a u32, of those that have `key`.
fn sample<'b>(
    distribution: Distribution,
    dtype: DType,
    key: Value<'b>,
    index: Value<'b>,
) -> Value<'b> {
    let word = |index| mix_word(mix_word(index + key.convert(U32)) ^ (key >> 32).convert(U32));
    let fraction = |index: Value<'b>| {
        let bits =
            (word(index).convert(U64) << 21) | (word(index + ELEMENTS_PER_KEY) >> 11).convert(U64);
        bits.convert(F64) * 2_f64.powi(-53)
    };
    match (distribution, dtype) {
        (Distribution::Bernoulli(probability), _) => sample_bernoulli(word(index), probability.0),
        (Distribution::Uniform, F64) => fraction(index),
        (Distribution::Uniform, _) => {
            let bits: usize = match dtype {
                DType::BF16 => 8,
                DType::F16 => 11,
                _ => 24,
            };
            (word(index) >> (32 - bits)).convert(F32) * 2_f64.powi(-(bits as i32))
        }
        (Distribution::Normal, _) => {
            let (angle, uniform) = (fraction(index | 1) * TAU, fraction((index | 1) ^ 1));
            let radius =
                ((uniform.coerce(1) - uniform).unary(UnaryOp::Log) * -2.0).unary(UnaryOp::Sqrt);
            radius
                * (index & 1).equal(1).select(angle.unary(UnaryOp::Cos), angle.unary(UnaryOp::Sin))
        }
    }
}

pub(crate) fn generate_random(
    request: KernelRequest<'_>,
    distribution: Distribution,
    stream: u64,
) -> GeneratedKernel {
    let layout = &request.outputs[0].layout;
    let reuses_key = layout.len() >= MIN_ELEMENTS_FOR_KEY_REUSE;
    let elements_per_block = if reuses_key { ELEMENTS_PER_KEY } else { BLOCK_SIZE };
    request.generate(|builder| {
        let out = &request.declare_tensors(builder)[0];
        let start = builder.block() * elements_per_block;
        let [seed, step] = [0, 2].map(|low| {
            builder.key_word(low).convert(U64) | (builder.key_word(low + 1).convert(U64) << 32)
        });
        let fields = [
            seed,
            step,
            builder.integer(U64, stream as i64),
            (start / ELEMENTS_PER_KEY).convert(U64),
        ];
        let key = fields.into_iter().fold(builder.integer(U64, 0), mix_into_key);
        let first = start + builder.thread();
        let end = (start + elements_per_block).min(builder.size(layout.len()));
        builder.run_for(first..end, BLOCK_SIZE, 1, |index| {
            let value =
                sample(distribution, out.dtype(), key, (index % ELEMENTS_PER_KEY).convert(U32));
            let offset = if layout.is_contiguous() {
                index
            } else {
                out.compute_offset(&unflatten(index, &out.dims))
            };
            builder.store(out.array, offset, &[value]);
        });
        Grid::from_blocks(layout.len().div_ceil(elements_per_block))
    })
}
