//! Resampling of u8 tensors along one axis, in fixed point.

use std::array::from_fn;

use tensor_core::{DType, Result, Tensor, TensorView};

use crate::simd::{SimdIsa, with_isa};
use crate::threads::parallel_for_each_chunk;

/// Lines are resampled this many at a time, with one line in each SIMD lane.
const LINES_PER_TILE: usize = 32;
/// The output rows that amortize dispatch to another thread, if the lines are adjacent in memory.
const ROWS_PER_TASK: usize = 32;

/// One input element's contribution to an output element.
#[derive(Clone, Copy, Debug)]
pub struct Tap {
    /// The input index along the resampled axis.
    pub index: usize,
    /// The weight, in units of `2^-FRACTION_BITS`.
    pub weight: i32,
}

impl Tap {
    /// The precision of the weights, as in Pillow.
    pub const FRACTION_BITS: u32 = 22;
    /// The limit on the sum of one output's absolute weights, which keeps sums in the range of i32.
    pub const MAX_TOTAL_WEIGHT: i32 = 2 << Self::FRACTION_BITS;
}

/// Resamples `axis` of the contiguous, non-empty `x` to the positive size `len`. Each output has
/// equally many `taps`. Results are rounded half up, and clamped to the range of u8.
pub fn resample_u8(x: &TensorView, axis: usize, len: usize, taps: &[Tap]) -> Result<Tensor> {
    let (input, mut shape) = (x.as_slice::<u8>()?, x.shape().clone());
    let input_len = std::mem::replace(&mut shape[axis], len);
    let inner: usize = shape[axis + 1..].iter().product();
    let mut result = Tensor::for_overwrite(DType::U8, shape)?;
    let (simd_isa, output) = (SimdIsa::current(), result.as_slice_mut::<u8>()?);
    if inner >= LINES_PER_TILE {
        let taps_per_row = taps.len() / len;
        parallel_for_each_chunk(output, ROWS_PER_TASK * inner, |task, output| {
            for (row, output) in (task * ROWS_PER_TASK..).zip(output.chunks_mut(inner)) {
                let input = &input[row / len * input_len * inner..];
                let taps = &taps[row % len * taps_per_row..][..taps_per_row];
                combine_rows::<LINES_PER_TILE>(simd_isa, input, taps, inner, output);
            }
        });
        return Ok(result);
    }
    parallel_for_each_chunk(output, LINES_PER_TILE * len * inner, |block, output| {
        let width = output.len() / len;
        let input = &input[block * LINES_PER_TILE * input_len * inner..][..input_len * width];
        let combine = match width < LINES_PER_TILE {
            true => combine_rows::<1>,
            false => combine_rows::<LINES_PER_TILE>,
        };
        // Transpose the block, so that the lines are adjacent in memory.
        let (mut rows, mut combined) = (vec![0; input.len()], vec![0; output.len()]);
        transpose_bytes(input, [width / inner, input_len * inner], &mut rows);
        combine(simd_isa, &rows, taps, width, &mut combined);
        transpose_bytes(&combined, [len * inner, width / inner], output);
    });
    Ok(result)
}

/// Transposes the row-major matrix `from` into `to`.
fn transpose_bytes(from: &[u8], [row_count, column_count]: [usize; 2], to: &mut [u8]) {
    if row_count.min(column_count) < 8 {
        for (index, &value) in from.iter().enumerate() {
            to[index % column_count * row_count + index / column_count] = value;
        }
        return;
    }
    for row in iter_tile_starts(row_count, 8) {
        for column in iter_tile_starts(column_count, 8) {
            let mut words: [u64; 8] = from_fn(|index| {
                let bytes = &from[(row + index) * column_count + column..][..8];
                u64::from_le_bytes(from_fn(|byte| bytes[byte]))
            });
            // Each round swaps the off-diagonal quarters of all squares of one size.
            for (half, mask) in [(4, 0xffff_ffff), (2, 0xffff_0000_ffff), (1, 0xff_00ff_00ff_00ff)]
            {
                for pair in 0..4 {
                    let upper = pair / half * 2 * half + pair % half;
                    let difference = (words[upper] >> (8 * half) ^ words[upper + half]) & mask;
                    words[upper] ^= difference << (8 * half);
                    words[upper + half] ^= difference;
                }
            }
            for (index, word) in words.iter().enumerate() {
                to[(column + index) * row_count + row..][..8].copy_from_slice(&word.to_le_bytes());
            }
        }
    }
}

/// Returns the starts of tiles that cover `len`. The last one overlaps its predecessor to fit.
fn iter_tile_starts(len: usize, tile_len: usize) -> impl Iterator<Item = usize> {
    (0..len).step_by(tile_len).map(move |start| start.min(len - tile_len))
}

/// Computes each row of `output` as the weighted sum of the rows of `input` that its taps index,
/// `TILE_LEN` columns at a time.
fn combine_rows<const TILE_LEN: usize>(
    simd_isa: SimdIsa,
    input: &[u8],
    taps: &[Tap],
    width: usize,
    output: &mut [u8],
) {
    let taps_per_row = taps.len() / (output.len() / width);
    with_isa!(simd_isa, f32, isa => isa.with_target_features(#[inline(always)] || {
        for (row, taps) in output.chunks_exact_mut(width).zip(taps.chunks_exact(taps_per_row)) {
            for start in iter_tile_starts(width, TILE_LEN) {
                let mut sums = [1_i32 << (Tap::FRACTION_BITS - 1); TILE_LEN];
                for &Tap { index, weight } in taps.iter().filter(|tap| tap.weight != 0) {
                    let values = &input[index * width + start..][..TILE_LEN];
                    for (sum, &value) in sums.iter_mut().zip(values) {
                        *sum = sum.wrapping_add(weight.wrapping_mul(value.into()));
                    }
                }
                for (value, sum) in row[start..][..TILE_LEN].iter_mut().zip(sums) {
                    *value = (sum >> Tap::FRACTION_BITS).clamp(0, 255) as u8;
                }
            }
        }
    }));
}
