//! Conversions between dtypes are exact, or fail.

use tensor_core::{DType, Tensor, c64, c128};
use tensor_io::{Archive, Csv, Format, Result, Table};

use crate::{assert_bit_identical, assert_error_contains, serialize_archive};

fn convert_and_reload(tensor: Tensor, format: Format) -> Result<Tensor> {
    let archive = Archive::from_iter([("x", format.convert_losslessly(&tensor.into())?)]);
    Archive::from_bytes(&serialize_archive(&archive, format), format)?.only_tensor().cloned()
}

#[test]
fn unsupported_dtypes_convert_exactly() -> Result<()> {
    let bf16 = Tensor::scalar(-1.5_f32).cast(DType::BF16)?;
    for (format, tensor, expected) in [
        (Format::Gguf, Tensor::scalar(true), Tensor::scalar(1_i8)),
        (Format::Gguf, Tensor::scalar(u8::MAX), Tensor::scalar(255_i16)),
        (Format::Gguf, Tensor::scalar(u16::MAX), Tensor::scalar(65_535_i32)),
        (Format::Gguf, Tensor::scalar(16_777_217_u32), Tensor::scalar(16_777_217_i64)),
        (Format::Gguf, Tensor::scalar(u64::MAX / 2), Tensor::scalar(i64::MAX)),
        (Format::Npz, bf16, Tensor::scalar(-1.5_f32)),
        (
            Format::Safetensors,
            Tensor::scalar(c128::new(0.5, 2.0)),
            Tensor::scalar(c64::new(0.5, 2.0)),
        ),
    ] {
        assert_bit_identical(&convert_and_reload(tensor, format)?, &expected);
    }
    Ok(())
}

#[test]
fn inexact_conversions_fail() {
    for (format, tensor, expected) in [
        (Format::Gguf, Tensor::scalar(1_u64 << 63), "u64 value 9223372036854775808, which i64"),
        (Format::Safetensors, Tensor::scalar(c128::new(0.0, 0.1)), "c64 cannot represent exactly"),
        (Format::Gguf, Tensor::scalar(c64::new(1.0, 0.0)), "cannot hold c64"),
    ] {
        assert_error_contains(convert_and_reload(tensor, format), expected);
    }
}

#[test]
fn tables_round_large_integers_only_on_request() -> Result<()> {
    let parse = |csv: Csv, text: &str| -> Result<f64> { Ok(csv.parse(text)?.values().item()?) };
    assert_error_contains(parse(Csv::new(), "9007199254740993"), "would round to 9007199254740992");
    assert_error_contains(parse(Csv::new(), "18446744073709551615"), "would round");
    assert_eq!(parse(Csv::new().round_integers(true), "9007199254740993")?, 9007199254740992.0);
    assert_eq!(parse(Csv::new(), "-9007199254740994")?, -9007199254740994.0);
    assert_eq!(parse(Csv::new(), "602214076000000000000000")?, 6.02214076e23);
    let ids = Tensor::from_vec(vec![1, i64::MAX], [2, 1])?;
    assert_error_contains(
        Table::new(["id"], &ids),
        "element 1 is the i64 value 9223372036854775807",
    );
    Ok(())
}
