//! Save and load round trips.

use tensor_core::{Code, DType, QuantizedTensor, Scheme, Tensor};
use tensor_io::{Archive, Format, Value, load_tensor, save_tensor};

use crate::{
    arange_2x3, assert_bit_identical, assert_error_contains, round_trip_checkpoint,
    serialize_archive,
};

const MULTI_TENSOR_FORMATS: [Format; 4] =
    [Format::Checkpoint, Format::Safetensors, Format::Npz, Format::NpzCompressed];

/// Builds an archive with every dtype that `format` supports, and edge-case shapes and names.
fn build_sample_archive(format: Format) -> Archive {
    let dtypes = DType::ALL.iter().map(|&dtype| (dtype.name(), arange_2x3(dtype)));
    let mut archive: Archive =
        dtypes.filter(|(_, tensor)| format.can_hold(&tensor.clone().into())).collect();
    archive.insert("", Tensor::scalar(f32::from_bits(0x7fc0_1234)));
    archive.insert("layers/0.npy", Tensor::zeros(DType::I64, [2, 0, 3]).unwrap());
    archive.insert("größe \"x\"\n", arange_2x3(DType::U8).flip(1).unwrap().index(0, 1).unwrap());
    archive.insert("../wide", arange_2x3(DType::F16).broadcast_to([2, 2, 3]).unwrap());
    archive.metadata_mut().extend((0..9).map(|key| (key.to_string(), "é\"".to_owned())));
    archive
}

#[test]
fn round_trip_preserves_names_shapes_dtypes_and_bits() {
    for format in MULTI_TENSOR_FORMATS {
        let saved = build_sample_archive(format);
        let loaded = Archive::read(&serialize_archive(&saved, format)[..], format).unwrap();
        assert_eq!(loaded.len(), saved.len());
        for (name, _) in saved.iter() {
            assert_bit_identical(loaded.tensor(name).unwrap(), saved.tensor(name).unwrap());
        }
        if matches!(format, Format::Checkpoint | Format::Safetensors) {
            assert_eq!(loaded.metadata(), saved.metadata());
        }
    }
}

#[test]
fn serialization_is_deterministic() {
    for format in MULTI_TENSOR_FORMATS {
        assert_eq!(
            serialize_archive(&build_sample_archive(format), format),
            serialize_archive(&build_sample_archive(format), format)
        );
    }
}

#[test]
fn transposed_view_round_trips_logical_values() {
    let directory = tempfile::tempdir().unwrap();
    let expected = Tensor::from_vec(vec![0.0, 3.0, 1.0, 4.0, 2.0, 5.0], [3, 2]).unwrap();
    for extension in ["ckpt", "SafeTensors", "NPY", "npz", "csv", "tsv"] {
        let path = directory.path().join("t").with_extension(extension);
        save_tensor(&path, &arange_2x3(DType::F64).t()).unwrap();
        assert_bit_identical(&load_tensor(&path).unwrap(), &expected);
    }
}

#[test]
fn text_formats_preserve_full_precision() {
    let text = |tensor| serialize_archive(&Archive::from_iter([("x", tensor)]), Format::Tsv);
    assert_eq!(text(Tensor::scalar(u64::MAX)), b"18446744073709551615\n");
    assert_eq!(text(arange_2x3(DType::Bool)), b"0\t1\t1\n1\t1\t1\n");
    let edges = vec![0.1, 1.234, -0.0, 5e-324, f64::MAX, f64::NEG_INFINITY, f64::NAN];
    let column = Tensor::from_vec(edges, [7, 1]).unwrap();
    let loaded = Archive::from_bytes(&text(column.clone()), Format::Tsv).unwrap();
    assert_bit_identical(loaded.only_tensor().unwrap(), &column);
}

#[test]
fn unsupported_contents_fail_without_creating_file() {
    let directory = tempfile::tempdir().unwrap();
    let one = |name, tensor| Archive::from_iter([(name, tensor)]);
    for (file, archive, expected) in [
        ("a.npz", one("w", arange_2x3(DType::BF16)), "a.npz: tensor \"w\": NumPy has no bf16"),
        ("a.npy", build_sample_archive(Format::Npy), "a.npy: expected one tensor, got 18"),
        ("a.csv", one("w", arange_2x3(DType::F32).unsqueeze(0).unwrap()), "got shape (1,2,3)"),
        ("a.safetensors", one("__metadata__", arange_2x3(DType::F32)), "cannot hold"),
        ("a.ckpt", one("w", Tensor::zeros(DType::U8, [1; 65]).unwrap()), "at most 64, got 65"),
        ("a.pt", Archive::new(), "is read-only"),
        ("a.gguf", one("w", arange_2x3(DType::U8)), "GGUF has no u8"),
        ("a.txt", Archive::new(), "a.txt: the extension must be one of"),
    ] {
        assert_error_contains(archive.save(directory.path().join(file)), expected);
    }
    assert_eq!(std::fs::read_dir(&directory).unwrap().count(), 0);
}

#[test]
fn checkpoint_round_trips_all_quantization_schemes() {
    let floats = Tensor::from_fn([2, 256], |index| (index as f32).sin()).unwrap();
    let codes = [Code::I4, Code::U4, Code::I8, Code::U8, Code::I16, Code::U16];
    let affine = codes.map(|code| [Scheme::PerTensor(code), Scheme::PerChannel(code, 1)]).concat();
    for scheme in crate::BLOCK_SCHEMES.into_iter().chain(affine) {
        let saved = QuantizedTensor::quantize(&floats, scheme).unwrap();
        let archive = Archive::from_iter([("w", saved.clone())]);
        let loaded = round_trip_checkpoint(&archive);
        assert!(matches!(loaded.get("w"), Some(Value::Quantized(tensor)) if *tensor == saved));
        assert_error_contains(
            archive.write(Vec::new(), Format::Safetensors),
            "tensor \"w\": expected a dense tensor, got a quantised one",
        );
    }
}
