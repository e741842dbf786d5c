//! Tests of int8 matmul against naive sums over the dequantized weights and the quantized input.

use tensor_core::Scheme::*;
use tensor_core::{DType, Init, QuantizedTensor, Result, Rng, Tensor};

use super::integer::Int8Matmul;
use super::unpack::GroupFormat;
use crate::QuantizedOps;
use crate::simd::{Int8Backend, SimdIsa};
use crate::strided_view::{StridedView, StridedViewMut};

fn random_tensor(shape: [usize; 2], rng: &mut Rng) -> Result<Tensor> {
    Init::Normal { mean: 0.1, std: 1.0 }.tensor(DType::F32, shape, rng)
}

#[test]
fn int8_matmul_matches_reference_for_every_scheme_and_isa() -> Result<()> {
    let mut rng = Rng::seeded(6);
    for scheme in
        [Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, MXFP4]
    {
        for (m, n, k) in [(1, 35, 768), (6, 3, 256), (2, 17, scheme.block_sizes().0)] {
            let weights = QuantizedTensor::quantize(&random_tensor([n, k], &mut rng)?, scheme)?;
            let (decoded, x) = (
                weights.dequantize()?.to_vec::<f32>()?,
                random_tensor([m, k], &mut rng)?.to_vec::<f32>()?,
            );
            let rounded = |i: usize| {
                let largest = x[i / 32 * 32..][..32].iter().fold(0.0, |max, x| x.abs().max(max));
                f64::from((x[i] * (127.0 / largest)).round_ties_even() * largest / 127.0)
            };
            let rounded: Vec<_> = (0..m * k).map(rounded).collect();
            let expected = Tensor::from_fn([m, n], |i| {
                (0..k)
                    .map(|j| rounded[i / n * k + j] * f64::from(decoded[i % n * k + j]))
                    .sum::<f64>() as f32
            })?;
            for simd_isa in SimdIsa::available() {
                for dot_kind in simd_isa
                    .with_override(|| Int8Backend::iter_available_backends().collect::<Vec<_>>())
                {
                    let mut out = vec![f32::NAN; m * n];
                    let mut view = StridedViewMut::from(&mut out[..]).unflatten(0, [m, n]);
                    let (x, groups) = (
                        StridedView::from(&x[..]).unflatten(0, [m, k]),
                        GroupFormat::from_scheme(scheme).unwrap(),
                    );
                    simd_isa.with_override(|| {
                        dot_kind.dispatch_int8_dot(Int8Matmul {
                            x,
                            weights: &weights.rows(),
                            groups,
                            out: view.as_batched_mut(),
                        })
                    });
                    let is_close = Tensor::from_vec(out, [m, n])?.all_close(&expected, 1e-5, 2e-4);
                    assert!(is_close, "{scheme}, {m}x{k}x{n}, {simd_isa:?}, {dot_kind:?}");
                }
            }
        }
    }
    Ok(())
}

#[test]
fn int8_matmul_preserves_zeros_and_non_finite_values() -> Result<()> {
    let weights = QuantizedTensor::quantize(&random_tensor([3, 64], &mut Rng::seeded(7))?, Q8_0)?;
    for non_finite in [f32::NAN, f32::INFINITY] {
        let x = Tensor::from_fn([2, 64], |i| if i == 100 { non_finite } else { 0.0 })?;
        let out = weights.linear_int8(&x)?.to_vec::<f32>()?;
        assert!(out[..3] == [0.0; 3] && out[3..].iter().all(|x| !x.is_finite()), "{out:?}");
    }
    Ok(())
}

#[test]
fn largest_4_bit_codes_do_not_overflow_16_bit_sums() -> Result<()> {
    // Each block has one code of 0 and 31 codes of 15, and every activation becomes 127.
    let values = Tensor::from_fn([9, 64], |index| if index % 32 == 0 { 0_f32 } else { 15.0 })?;
    let weights = QuantizedTensor::quantize(&values, Q4_1)?;
    for row_count in [1, 5] {
        let out = weights.linear_int8(&Tensor::from_fn([row_count, 64], |_| 127_f32)?)?;
        assert_eq!(out.to_vec::<f32>()?, vec![2.0 * 31.0 * 15.0 * 127.0; row_count * 9]);
    }
    Ok(())
}
