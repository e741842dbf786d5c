use tensor_core::{Code, DType, Init, QuantizedTensor, Result, Rng, Scheme, Tensor};

use crate::{arange_tensor, assert_error};

/// Each scheme, its block size, and the minimum ratio of a block's largest magnitude to its error.
const BLOCK_SCHEMES: [(Scheme, usize, f32); 13] = [
    (Scheme::Q4_0, 32, 7.9),
    (Scheme::Q8_0, 32, 225.0),
    (Scheme::Q4_K, 256, 14.5),
    (Scheme::Q6_K, 256, 61.0),
    (Scheme::Q4_1, 32, 14.5),
    (Scheme::Q5_0, 32, 15.8),
    (Scheme::Q5_1, 32, 29.0),
    (Scheme::Q2_K, 256, 2.9),
    (Scheme::Q3_K, 256, 5.9),
    (Scheme::Q5_K, 256, 30.0),
    (Scheme::IQ4_NL, 32, 9.3),
    (Scheme::IQ4_XS, 256, 9.3),
    (Scheme::MXFP4, 32, 4.0),
];
const CODES: [Code; 6] = [Code::I4, Code::U4, Code::I8, Code::U8, Code::I16, Code::U16];

/// Reads a file that `tests/fixtures/ggml.py` generates.
fn read_fixture(name: &str) -> Vec<u8> {
    std::fs::read(format!("{}/tests/fixtures/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

fn random_tensor(shape: &[usize], mean: f64, std: f64) -> Tensor {
    Init::Normal { mean, std }.tensor(DType::F32, shape, &mut Rng::seeded(6)).unwrap()
}

fn quantize_round_trip(values: &Tensor, scheme: Scheme) -> Result<Tensor> {
    QuantizedTensor::quantize(values, scheme)?.dequantize()
}

/// Returns the minimum and maximum of `values` and 0.
fn min_max_with_zero(values: &[f32]) -> (f32, f32) {
    values.iter().fold((0.0, 0.0), |(low, high), x| (x.min(low), x.max(high)))
}

#[test]
fn block_decoding_is_bit_identical_to_gguf() -> Result<()> {
    for (scheme, ..) in BLOCK_SCHEMES {
        let blocks = QuantizedTensor::from_bytes(
            scheme,
            [2, 256],
            &read_fixture(&format!("{scheme}.blocks")),
        )?;
        assert_eq!(
            blocks.dequantize()?.as_bytes()?,
            read_fixture(&format!("{scheme}.f32")),
            "{scheme}"
        );
    }
    Ok(())
}

#[test]
fn simple_block_encoding_is_byte_identical_to_gguf() -> Result<()> {
    let values = Tensor::from_bytes(DType::F32, [8, 64], &read_fixture("values.f32"))?;
    for scheme in
        [Scheme::Q4_0, Scheme::Q4_1, Scheme::Q5_0, Scheme::Q5_1, Scheme::Q8_0, Scheme::MXFP4]
    {
        assert_eq!(
            QuantizedTensor::quantize(&values, scheme)?.as_bytes(),
            read_fixture(&format!("{scheme}.encoded"))
        );
    }
    Ok(())
}

#[test]
fn block_quantization_error_is_bounded() -> Result<()> {
    for (scheme, len, precision) in BLOCK_SCHEMES {
        for (mean, std) in
            [(0.0, 1.0), (0.0, 1e4), (0.0, 1e-5), (0.0, 1e-40), (5.0, 1.0), (-5.0, 0.0), (0.0, 0.0)]
        {
            let values = random_tensor(&[4, 512], mean, std);
            let decoded = quantize_round_trip(&values, scheme)?;
            for (block, decoded) in
                values.as_slice()?.chunks(len).zip(decoded.as_slice::<f32>()?.chunks(len))
            {
                let (low, high) = min_max_with_zero(block);
                // A subnormal f16 scale has reduced precision.
                let limit = high.max(-low) / precision + 4e-6;
                assert!(
                    block.iter().zip(decoded).all(|(x, y)| (x - y).abs() <= limit),
                    "{scheme}, std {std}"
                );
            }
        }
    }
    Ok(())
}

#[test]
fn block_rms_error_matches_theoretical_value() -> Result<()> {
    // The RMS rounding error is step / sqrt(12). In 32 normal samples the range is about 4.14 and
    // the largest magnitude 2.35; in 16 that is 2.08.
    let steps = [2.35 / 8.0, 2.35 / 127.0, 4.14 / 15.0, 2.08 / 32.0];
    let values = random_tensor(&[16, 512], 0.0, 1.0);
    for ((scheme, ..), step) in BLOCK_SCHEMES.into_iter().zip(steps) {
        let decoded = quantize_round_trip(&values, scheme)?;
        let squares: f32 =
            values.iter::<f32>()?.zip(decoded.iter::<f32>()?).map(|(x, y)| (x - y).powi(2)).sum();
        let ratio = (squares / values.len() as f32).sqrt() / (step / 12_f32.sqrt());
        assert!((0.9..1.1).contains(&ratio), "{scheme}: {ratio}");
    }
    Ok(())
}

#[test]
fn affine_error_is_within_half_a_step_per_channel() -> Result<()> {
    let mut values = random_tensor(&[3, 4, 5], 0.5, 1.0);
    values.view_mut()?.index(1, 2)?.assign(&random_tensor(&[3, 5], -300.0, 10.0))?;
    values.index_mut(2, 0)?.fill(0)?;
    for code in CODES {
        for axis in [None, Some(0), Some(1), Some(2)] {
            let scheme =
                axis.map_or(Scheme::PerTensor(code), |axis| Scheme::PerChannel(code, axis));
            let quantized = QuantizedTensor::quantize(&values, scheme)?;
            let decoded = quantized.dequantize()?;
            let channels = axis.map_or(1, |axis| values.shape()[axis]);
            assert_eq!(
                quantized.as_bytes().len(),
                8 * channels + 12 * (5 * code.bits()).div_ceil(8)
            );
            for channel in 0..channels {
                let channel_values = |all: &Tensor| {
                    axis.map_or(Ok(all.clone()), |axis| all.index(axis, channel))?.to_vec::<f32>()
                };
                let (low, high) = min_max_with_zero(&channel_values(&values)?);
                let half_step = (high - low) / ((1 << code.bits()) - 1) as f32 / 2.0;
                for (x, y) in channel_values(&values)?.into_iter().zip(channel_values(&decoded)?) {
                    let limit =
                        if x == 0.0 { 0.0 } else { half_step + (high - low) * f32::EPSILON };
                    assert!((x - y).abs() <= limit, "{scheme}: {x} became {y}");
                }
            }
        }
    }
    Ok(())
}

#[test]
fn affine_quantization_covers_mostly_negative_range() -> Result<()> {
    let values = Tensor::from_slice(&[-8.0_f32, 1.0, 2.0], [3])?;
    let quantized = QuantizedTensor::quantize(&values, Scheme::PerTensor(Code::I8))?;
    assert_eq!(quantized.zero_points(), [-128 + 204]);
    assert!((quantized.scales()[0] - 10.0 / 255.0).abs() < 1e-8);
    assert!(quantized.dequantize()?.all_close(&values, 1e-6, 5.0 / 255.0));
    Ok(())
}

#[test]
fn from_affine_decodes_with_scales_and_zero_points() -> Result<()> {
    let from_affine = |scales: &[f32], zero_points: &[i32]| {
        let codes = [0x78, 0x0f, 0x21, 0x03];
        QuantizedTensor::from_affine(
            Scheme::PerChannel(Code::I4, 0),
            [2, 3],
            scales,
            zero_points,
            &codes,
        )
    };
    assert_eq!(
        from_affine(&[0.5, 2.0], &[0, 1])?.dequantize()?.to_vec::<f32>()?,
        [-4.0, 3.5, -0.5, 0.0, 2.0, 4.0]
    );
    assert_error(from_affine(&[0.5], &[0, 1, 2]), "requires 2 scales and zero points");
    assert_error(from_affine(&[0.5, 2.0], &[0, 8]), "zero point 8");
    assert_error(from_affine(&[f32::NAN, 2.0], &[0, 0]), "scale NaN");
    Ok(())
}

#[test]
fn quantize_accepts_any_float_layout_and_size() -> Result<()> {
    let transposed = random_tensor(&[32, 3], 0.0, 1.0).cast(DType::BF16)?.t();
    let contiguous = transposed.cast(DType::F32)?.contiguous()?;
    assert_eq!(
        QuantizedTensor::quantize(&transposed, Scheme::Q8_0)?,
        QuantizedTensor::quantize(&contiguous, Scheme::Q8_0)?
    );
    let affine = Scheme::PerTensor(Code::U4);
    let cases = [
        (&[0, 32][..], Scheme::Q4_0),
        (&[3, 0], Scheme::Q6_K),
        (&[], affine),
        (&[2, 0, 3], Scheme::PerChannel(Code::I8, 0)),
    ];
    for (shape, scheme) in cases {
        let values = Tensor::full(DType::F32, shape, 15)?;
        assert_eq!(quantize_round_trip(&values, scheme)?, values);
    }
    Ok(())
}

#[test]
fn invalid_quantization_inputs_return_errors() -> Result<()> {
    let full = |value: f32| Tensor::full(DType::F32, [256], value);
    for (scheme, ..) in BLOCK_SCHEMES {
        if scheme != Scheme::MXFP4 {
            assert_error(quantize_round_trip(&full(-1e30)?, scheme), "too large");
        }
        assert_error(quantize_round_trip(&full(f32::NAN)?, scheme), "element 0 is NaN");
        assert_error(
            quantize_round_trip(&random_tensor(&[256, 3], 0.0, 1.0), scheme),
            "got (256,3)",
        );
        assert_error(QuantizedTensor::from_bytes(scheme, [256], &[0; 7]), "7 bytes");
        assert_error(QuantizedTensor::from_bytes(scheme, [usize::MAX, 256], &[]), "overflows");
    }
    assert_error(
        quantize_round_trip(&arange_tensor([32]), Scheme::Q8_0),
        "quantize is not defined for i32",
    );
    assert_error(
        quantize_round_trip(&full(1.0)?, Scheme::PerChannel(Code::I8, 1)),
        "axis 1 is out of range",
    );
    Ok(())
}
