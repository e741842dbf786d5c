//! Files written by other libraries: see `fixtures/make.py`.

use std::fs;
use std::io::Write;

use flate2::{Compression, write::GzEncoder};
use tensor_core::{DType, Tensor};
use tensor_io::{Archive, Format, Raw, Value, load_tensor};

use crate::{
    arange_2x3, assert_bit_identical, assert_error_contains, fixture_path, serialize_archive,
};

#[test]
fn reads_all_dtypes_byte_orders_and_layouts() {
    for (file, count) in
        [("plain.npz", 12), ("big_endian_fortran.npz", 12), ("plain.safetensors", 13)]
    {
        let archive = Archive::load(fixture_path(file)).unwrap();
        assert_eq!(archive.len(), count);
        for (name, _) in archive.iter() {
            assert_bit_identical(archive.tensor(name).unwrap(), &arange_2x3(name.parse().unwrap()));
        }
    }
    let cube = Tensor::from_fn([2, 3, 4], |index| index as i16).unwrap();
    assert_bit_identical(&load_tensor(fixture_path("fortran.npy")).unwrap(), &cube);
    assert_eq!(
        Archive::load(fixture_path("plain.safetensors")).unwrap().metadata()["format"],
        "pt"
    );
}

#[test]
fn npy_reads_all_versions_and_writes_like_numpy() {
    for file in ["version1.npy", "version2.npy", "version3.npy"] {
        assert_bit_identical(&load_tensor(fixture_path(file)).unwrap(), &arange_2x3(DType::F32));
    }
    let written =
        serialize_archive(&Archive::from_iter([("x", arange_2x3(DType::F32))]), Format::Npy);
    assert_eq!(written, fs::read(fixture_path("version1.npy")).unwrap());
}

#[test]
fn reads_plain_and_gzipped_idx_files() {
    let plain = [0, 0, 0x0b, 2, 0, 0, 0, 1, 0, 0, 0, 2, 0x01, 0x02, 0xff, 0xfe];
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(&plain).unwrap();
    let gzipped = encoder.finish().unwrap();
    let directory = tempfile::tempdir().unwrap();
    for (name, bytes) in [
        ("t10k-images-idx3-ubyte.gz", &gzipped[..]),
        ("t10k-images.idx3-ubyte", &plain),
        ("unpacked-by-the-browser.IDX.GZ", &plain),
    ] {
        let path = directory.path().join(name);
        fs::write(&path, bytes).unwrap();
        let expected = Tensor::from_vec(vec![258_i16, -2], [1, 2]).unwrap();
        assert_bit_identical(&load_tensor(path).unwrap(), &expected);
    }
    for len in 0..gzipped.len() {
        assert!(Archive::from_bytes(&gzipped[..len], Format::Idx).is_err(), "cut at {len}");
    }
}

#[test]
fn gguf_decoding_matches_reference_library() {
    let archive = Archive::load(fixture_path("model.gguf")).unwrap();
    for name in ["f64", "f32", "f16", "bf16", "i8", "i16", "i32", "i64"] {
        assert_bit_identical(archive.tensor(name).unwrap(), &arange_2x3(name.parse().unwrap()));
    }
    for name in ["Q4_0", "Q8_0", "Q4_K", "Q6_K"] {
        let value = archive.get(name).unwrap();
        assert!(matches!(value, Value::Quantized(tensor) if tensor.scheme().to_string() == name));
        let expected = archive.tensor(&format!("{name}.expected")).unwrap();
        assert_bit_identical(&value.to_f32().unwrap(), expected);
    }
    for (key, text) in
        [("general.architecture", "test"), ("rate", "0.5"), ("tokens", r#"["a","b\""]"#)]
    {
        assert_eq!(archive.metadata()[key], text);
    }
}

#[test]
fn reads_raw_data_at_unaligned_offset() {
    let bytes = [&[9; 3][..], &1.5_f32.to_be_bytes(), &(-2.0_f32).to_be_bytes(), &[9]].concat();
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, &bytes).unwrap();
    let raw = Raw::new(DType::F32, [2]).offset(3).big_endian(true);
    for tensor in [raw.load(&file), raw.read(&bytes[..])] {
        assert_eq!(tensor.unwrap().to_vec::<f32>().unwrap(), [1.5, -2.0]);
    }
    for raw in [raw.offset(5), Raw::new(DType::U8, [1 << 30]), Raw::new(DType::U8, [0]).offset(13)]
    {
        assert_error_contains(raw.load(&file), "truncated");
        assert_error_contains(raw.read(&bytes[..]), "truncated");
    }
}
