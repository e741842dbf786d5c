//! GEMV of floats with `Q4_0` and `Q8_0` rows, whose blocks are dequantized in registers.

use std::array::from_fn;
use std::sync::LazyLock;

use tensor_core::{QuantizedRows, Scheme, f16};

use super::matmul::StreamRows;
use crate::simd::{DecodeQuantized, IsaToken, Real, SimdIsa};
use crate::strided_view::{Matrix, MatrixMut};

type Avx2 = <f32 as Real>::Avx2;
type Avx512 = <f32 as Real>::Avx512;

/// Rows of weights that share each load of `x`.
pub(super) const INTERLEAVED_ROWS: usize = 4;
/// Weights per block. A block is an f16 scale followed by the codes.
const BLOCK_LEN: usize = 32;
const Q4_BYTES: usize = 2 + BLOCK_LEN / 2;
const Q8_BYTES: usize = 2 + BLOCK_LEN;

/// A lookup table for scales, which frees the vector units (the bottleneck) for the codes.
static F16_TO_F32: LazyLock<Box<[f32; 1 << 16]>> = LazyLock::new(|| {
    let all: Vec<_> = (0..=u16::MAX).map(|bits| f16::from_bits(bits).to_f32()).collect();
    all.try_into().expect("the table must have an entry per f16 bit pattern")
});

/// Multiplies `x` by up to [`INTERLEAVED_ROWS`] weight rows, writing one output column per row.
pub(super) type GemvKernel = fn(&QuantizedRows, StreamRows, Matrix<'_, f32>, MatrixMut<'_, f32>);

/// Returns the kernel for `simd_isa` and `scheme`, if one exists.
pub(super) fn select_kernel(simd_isa: SimdIsa, scheme: Scheme) -> Option<GemvKernel> {
    Some(match (simd_isa, scheme) {
        (SimdIsa::Avx512, Scheme::Q4_0) => multiply_quantized_rows::<Avx512, Q4_BYTES>,
        (SimdIsa::Avx512, Scheme::Q8_0) => multiply_quantized_rows::<Avx512, Q8_BYTES>,
        (SimdIsa::Avx2, Scheme::Q4_0) => multiply_quantized_rows::<Avx2, Q4_BYTES>,
        (SimdIsa::Avx2, Scheme::Q8_0) => multiply_quantized_rows::<Avx2, Q8_BYTES>,
        _ => return None,
    })
}

/// Implements [`GemvKernel`] for weights with `BYTES` bytes per block.
fn multiply_quantized_rows<V: DecodeQuantized, const BYTES: usize>(
    weights: &QuantizedRows,
    rows: StreamRows,
    x: Matrix<'_, f32>,
    mut out: MatrixMut<'_, f32>,
) {
    let (isa, scales) = (IsaToken::<V>::new(), &**F16_TO_F32);
    isa.with_target_features(
        #[inline(always)]
        move || {
            let rows = from_fn(|stream| {
                weights.row_bytes(rows.get_clamped(stream)).as_chunks::<BYTES>().0
            });
            for x_row in 0..x.shape()[0] {
                let sums = compute_dot_products(isa, x.row(x_row).as_chunks().0, rows, scales);
                for (sum, stream) in sums.into_iter().zip(0..out.shape()[1]) {
                    let total = sum.reduce_lanes(
                        #[inline(always)]
                        |a, b| a + b,
                    );
                    out.set([x_row, stream], total.to_array()[0]);
                }
            }
        },
    );
}

#[inline(always)]
fn compute_dot_products<V: DecodeQuantized, const BYTES: usize>(
    isa: IsaToken<V>,
    x: &[[f32; BLOCK_LEN]],
    rows: [&[[u8; BYTES]]; INTERLEAVED_ROWS],
    scales: &[f32; 1 << 16],
) -> [V; INTERLEAVED_ROWS] {
    let (blocks, rows) = (x.len(), rows.map(|row| &row[..x.len()]));
    let mut totals = [isa.splat(0.0); INTERLEAVED_ROWS];
    for index in 0..blocks {
        for (total, row) in totals.iter_mut().zip(rows) {
            let (x, (scale, codes)) = (&x[index], row[index].split_at(2));
            // Negative zero is the additive identity, so the first step compiles to a multiply.
            let mut sum = isa.splat(-0.0);
            for step in 0..BLOCK_LEN / 2 / V::LANES {
                let (low, high) = (step * V::LANES, step * V::LANES + BLOCK_LEN / 2);
                let codes = match BYTES {
                    Q4_BYTES => V::decode_nibbles(isa, &codes[low..]),
                    _ => [V::decode_i8(isa, &codes[low..]), V::decode_i8(isa, &codes[high..])],
                };
                sum = codes[0].mul_add(isa.load(&x[low..]), sum);
                sum = codes[1].mul_add(isa.load(&x[high..]), sum);
            }
            let scale = scales[usize::from(bytemuck::pod_read_unaligned::<u16>(scale))];
            *total = sum.mul_add(isa.splat(scale), *total);
        }
    }
    totals
}
