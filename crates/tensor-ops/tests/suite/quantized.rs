//! Matmul with quantized weights, against naive sums over the dequantized weights.

use tensor_core::{Code, DType, Init, Panel, QuantizedTensor, Result, Rng, Scheme, Tensor};
use tensor_ops::QuantizedOps;
use tensor_ops::kernel::{Rounding, SimdIsa, dequantize_rows, low_precision_matmul};

const SCHEMES: [Scheme; 8] = [
    Scheme::Q4_0,
    Scheme::Q8_0,
    Scheme::Q4_K,
    Scheme::Q6_K,
    Scheme::PerTensor(Code::U8),
    Scheme::PerChannel(Code::I4, 0),
    Scheme::PerChannel(Code::I8, 1),
    Scheme::PerChannel(Code::U16, 0),
];

fn random_tensor(shape: &[usize], rng: &mut Rng) -> Tensor {
    Init::Normal { mean: 0.1, std: 1.0 }.tensor(DType::F32, shape, rng).unwrap()
}

fn random_weights(scheme: Scheme, shape: [usize; 2], rng: &mut Rng) -> QuantizedTensor {
    QuantizedTensor::quantize(&random_tensor(&shape, rng), scheme).unwrap()
}

/// Returns a random matrix that is contiguous, transposed, or has reversed rows with gaps.
fn random_strided_matrix([rows, columns]: [usize; 2], rng: &mut Rng) -> Result<Tensor> {
    match rng.below(3) {
        0 => Ok(random_tensor(&[rows, columns], rng)),
        1 => Ok(random_tensor(&[columns, rows], rng).t()),
        _ => random_tensor(&[rows, columns + 3], rng).narrow(1, 1, columns)?.flip(0),
    }
}

/// Computes `x weightsᵀ`, accumulated in f64.
fn reference_linear(x: &Tensor, weights: &Tensor) -> Result<Tensor> {
    let (m, n, k) = (x.shape()[0], weights.shape()[0], x.shape()[1]);
    let (x, weights) =
        (x.cast(DType::F64)?.to_vec::<f64>()?, weights.cast(DType::F64)?.to_vec::<f64>()?);
    Tensor::from_fn([m, n], |i| {
        (0..k).map(|j| x[i / n * k + j] * weights[i % n * k + j]).sum::<f64>() as f32
    })
}

#[test]
fn quantized_matmul_matches_dequantized_on_every_isa() -> Result<()> {
    let mut rng = Rng::seeded(1);
    for scheme in SCHEMES {
        for (m, n) in [(1, 1), (1, 133), (3, 70), (7, 5), (19, 67)] {
            let block = scheme.block_sizes().0;
            let k = if block < 32 { 1 + rng.below(150) } else { block * (1 + rng.below(2)) };
            let first = rng.below(3);
            let all = random_weights(scheme, [first + n + 1, k], &mut rng);
            let x = random_strided_matrix([m, k], &mut rng)?;
            let expected = reference_linear(&x, &all.dequantize()?.narrow(0, first, n)?)?;
            for isa in SimdIsa::available() {
                let (rows, mut out) =
                    (all.rows().narrow(first, n)?, random_strided_matrix([m, n], &mut rng)?);
                isa.with_override(|| {
                    low_precision_matmul(
                        &x.view(),
                        &Panel::Quantized(rows),
                        Rounding::None,
                        &mut out.view_mut()?,
                    )
                })?;
                assert!(out.all_close(&expected, 1e-5, 1e-4), "{scheme}, {m}x{k}x{n}, {isa:?}");
            }
        }
    }
    Ok(())
}

#[test]
fn half_precision_weights_are_upcast_on_load() -> Result<()> {
    let mut rng = Rng::seeded(8);
    for dtype in [DType::F16, DType::BF16, DType::F32] {
        let few_rows = [(3, 50, 64), (10, 4, 32), (13, 7, 96), (16, 53, 32), (30, 5, 64)];
        for (m, n, k) in [(1, 37, 83), (5, 1, 16), (29, 131, 67)].into_iter().chain(few_rows) {
            // These values are exactly representable in bf16.
            let [x, all] =
                [m, n].map(|rows| random_tensor(&[rows, k], &mut rng).cast(DType::BF16).unwrap());
            let (x, all, expected) =
                (x.cast(DType::F32)?, Panel::Dense(all.cast(dtype)?), reference_linear(&x, &all)?);
            for (isa, rounding) in
                SimdIsa::available().flat_map(|isa| [(isa, Rounding::None), (isa, Rounding::Bf16)])
            {
                let mut out = Tensor::zeros(DType::F32, [m, n])?;
                isa.with_override(|| {
                    low_precision_matmul(&x.view(), &all, rounding, &mut out.view_mut()?)
                })?;
                assert!(out.all_close(&expected, 1e-5, 1e-4), "{dtype}, {m}x{k}x{n}, {isa:?}");
            }
        }
    }
    Ok(())
}

#[test]
fn quantized_linear_is_bit_identical_across_thread_counts() -> Result<()> {
    let mut rng = Rng::seeded(2);
    for (scheme, m) in [(Scheme::Q4_0, 2), (Scheme::Q8_0, 20), (Scheme::Q6_K, 2), (Scheme::Q4_K, 1)]
    {
        let (weights, x) =
            (random_weights(scheme, [203, 1024], &mut rng), random_tensor(&[m, 1024], &mut rng));
        let [one, three] =
            [1, 3].map(|threads| crate::support::with_thread_count(threads, || weights.linear(&x)));
        assert_eq!(one, three);
        let [first, second] = [1, 3]
            .map(|threads| crate::support::with_thread_count(threads, || weights.linear_int8(&x)));
        assert_eq!(first, second);
        assert!(three?.all_close(&reference_linear(&x, &weights.dequantize()?)?, 1e-5, 2e-4));
    }
    Ok(())
}

#[test]
fn linear_keeps_leading_axes_and_the_dtype() -> Result<()> {
    let mut rng = Rng::seeded(3);
    let matrix = random_weights(Scheme::Q8_0, [5, 32], &mut rng);
    let x = random_tensor(&[2, 3, 32], &mut rng).cast(DType::F16)?.transpose(0, 1)?;
    let expected =
        reference_linear(&x.reshape([6, 32])?, &matrix.dequantize()?)?.cast(DType::F16)?;
    assert!(matrix.linear(&x)?.all_close(&expected.reshape([3, 2, 5])?, 1e-3, 1e-4));
    assert_eq!(*matrix.linear(&random_tensor(&[32], &mut rng))?.shape(), [5]);
    assert_eq!(*matrix.linear(&random_tensor(&[0, 32], &mut rng))?.shape(), [0, 5]);
    let zero_k_result =
        random_weights(Scheme::Q4_0, [3, 0], &mut rng).linear(&random_tensor(&[2, 0], &mut rng))?;
    assert_eq!(zero_k_result, Tensor::zeros(DType::F32, [2, 3])?);
    Ok(())
}

#[test]
fn take_rows_decodes_exactly_on_every_isa() -> Result<()> {
    let mut rng = Rng::seeded(4);
    let indices = Tensor::from_slice(&[4_i64, 0, 4, 2], [2, 2])?;
    for scheme in SCHEMES {
        let table = random_weights(scheme, [5, 256], &mut rng);
        // Take rows 0, 2 and 4, then select among those.
        let even = table.dequantize()?.slice_step(0, .., 2)?.to_vec::<f32>()?;
        let expected =
            Tensor::from_fn([2, 2, 256], |i| even[[2, 0, 2, 1][i / 256] * 256 + i % 256])?;
        for isa in SimdIsa::available() {
            assert_eq!(
                isa.with_override(|| table.take_rows(&indices))?,
                expected,
                "{scheme}, {isa:?}"
            );
        }
        let mut out = Tensor::zeros(DType::F64, [256, 2, 2])?.reverse_axes();
        dequantize_rows(table.rows(), &indices.view(), &mut out.view_mut()?)?;
        assert_eq!(out, expected.cast(DType::F64)?);
    }
    Ok(())
}

#[test]
fn invalid_operands_return_errors() -> Result<()> {
    let matrix = random_weights(Scheme::Q4_0, [5, 32], &mut Rng::seeded(5));
    let cases = [
        (matrix.linear(&Tensor::zeros(DType::F32, [2, 5])?), "got (2,5) and (5,32)"),
        (matrix.linear(&Tensor::scalar(1.0)), "got () and (5,32)"),
        (matrix.linear(&Tensor::zeros(DType::I32, [32])?), "linear is not defined for i32"),
        (matrix.take_rows(&Tensor::scalar(5_i64)), "index 5 is out of range for length 5"),
        (matrix.take_rows(&Tensor::scalar(-1_i64)), "index -1 is out of range"),
        (matrix.take_rows(&Tensor::scalar(0.0)), "expected dtype i64, got f64"),
    ];
    for (result, fragment) in cases {
        let message = result.unwrap_err().to_string();
        assert!(message.contains(fragment), "{message}");
    }
    Ok(())
}
