//! Writing GGUF, and the types of its metadata.

use tensor_core::{DType, QuantizedTensor, Tensor};
use tensor_io::{Archive, Format, Result, Value};

use crate::{
    BLOCK_SCHEMES, arange_2x3, assert_bit_identical, assert_error_contains, fixture_path,
    serialize_archive,
};

/// Returns whether `file` contains `key` followed by `value`, the encoded type and value.
fn contains_metadata_entry(file: &[u8], key: &str, value: &[u8]) -> bool {
    let expected = [&(key.len() as u64).to_le_bytes(), key.as_bytes(), value].concat();
    file.windows(expected.len()).any(|bytes| bytes == expected)
}

#[test]
fn gguf_round_trips_all_tensor_types() -> Result<()> {
    let mut archive = Archive::load(fixture_path("model.gguf"))?;
    let floats = Tensor::from_fn([3, 256], |index| (index as f32).sin())?;
    for scheme in BLOCK_SCHEMES {
        archive.insert(scheme.to_string(), QuantizedTensor::quantize(&floats, scheme)?);
    }
    archive.insert("view", arange_2x3(DType::F32).t());
    archive.insert("scalar", Tensor::scalar(1_i8));
    archive.insert("zero", Tensor::zeros(DType::F16, [0, 3])?);
    let loaded = Archive::from_bytes(&serialize_archive(&archive, Format::Gguf), Format::Gguf)?;
    assert_eq!((loaded.len(), loaded.metadata()), (archive.len(), archive.metadata()));
    for (name, value) in archive.iter() {
        match (loaded.value(name)?, value) {
            (Value::Quantized(loaded), Value::Quantized(saved)) => assert_eq!(loaded, saved),
            _ => assert_bit_identical(loaded.tensor(name)?, archive.tensor(name)?),
        }
    }
    Ok(())
}

#[test]
fn gguf_metadata_preserves_types_and_bytes() -> Result<()> {
    let mut archive = Archive::load(fixture_path("split-00001-of-00002.gguf"))?;
    archive.remove("w");
    assert_eq!(archive.metadata()["tokenizer.ggml.scores"], "[0.5,-Infinity]");
    archive.metadata_mut().insert("narrow".into(), "9".into());
    let file = serialize_archive(&archive, Format::Gguf);
    assert!(contains_metadata_entry(&file, "narrow", &[2, 0, 0, 0, 9, 0]));
    assert!(file.windows(10).any(|token| token == b"\x02\0\0\0\0\0\0\0\xe4\xb8"));
    archive.metadata_mut().insert("narrow".into(), "70000".into());
    assert_error_contains(
        archive.write(Vec::new(), Format::Gguf),
        "\"narrow\" cannot represent \"70000\"",
    );
    Ok(())
}

#[test]
fn new_gguf_metadata_uses_llama_cpp_types() {
    let one = [1, 0, 0, 0, 0, 0, 0, 0];
    let list = |code, item: &[u8]| [&[9, 0, 0, 0, code, 0, 0, 0], &one[..], item].concat();
    let text = |text: &str| {
        [&[8, 0, 0, 0], &(text.len() as u64).to_le_bytes()[..], text.as_bytes()].concat()
    };
    let cases = [
        ("llama.block_count", "24", vec![4, 0, 0, 0, 24, 0, 0, 0]),
        ("general.file_type", "1", vec![4, 0, 0, 0, 1, 0, 0, 0]),
        ("rate", "5e-1", vec![6, 0, 0, 0, 0, 0, 0, 0x3f]),
        ("flag", "true", vec![7, 0, 0, 0, 1]),
        ("kinds", "[3]", list(5, &[3, 0, 0, 0])),
        ("scores", "[-Infinity]", list(6, &[0, 0, 0x80, 0xff])),
        ("tokens", r#"["a"]"#, list(8, &[&one[..], b"a"].concat())),
        ("general.version", "1.10", text("1.10")),
        ("agent", "007", text("007")),
        ("note", "[INST]", text("[INST]")),
        ("llama.rope.freq_base", "10000", [[6, 0, 0, 0], 1e4_f32.to_le_bytes()].concat()),
        ("general.sampling.top_k", "40", vec![5, 0, 0, 0, 40, 0, 0, 0]),
        ("tokenizer.ggml.scores", "[0]", list(6, &[0; 4])),
        ("tokenizer.chat_template", "1", text("1")),
        ("tiny", "1e-50", [&[12, 0, 0, 0], &1e-50_f64.to_le_bytes()[..]].concat()),
        ("time", "1799999999.25", [&[12, 0, 0, 0], &1799999999.25_f64.to_le_bytes()[..]].concat()),
        ("id", "123456789012345678901234567890", text("123456789012345678901234567890")),
        ("chosen.text", "12", text("12")),
        ("chosen.float", "2", vec![6, 0, 0, 0, 0, 0, 0, 0x40]),
    ];
    let mut archive = Archive::new();
    archive.metadata_mut().extend(cases.iter().map(|&(key, text, _)| (key.into(), text.into())));
    archive.set_metadata_type("chosen.text", None);
    archive.set_metadata_type("chosen.float", Some(DType::F32));
    let file = serialize_archive(&archive, Format::Gguf);
    cases
        .iter()
        .for_each(|(key, _, value)| assert!(contains_metadata_entry(&file, key, value), "{key}"));
}

#[test]
fn contents_that_llama_cpp_rejects_are_not_written() -> Result<()> {
    let write_tensor = |name: String, rank: usize| {
        let tensor = Tensor::zeros(DType::F32, vec![1; rank])?;
        Archive::from_iter([(name, tensor)]).write(Vec::new(), Format::Gguf)
    };
    write_tensor("w".repeat(63), 4)?;
    assert_error_contains(write_tensor("é".repeat(32), 1), "at most 63 bytes, got 64");
    assert_error_contains(write_tensor("w".into(), 5), "at most 4, got 5");
    for (key, text, expected) in [
        ("llama.context_length", "2048.5", "its type is u32"),
        ("llama.rope.freq_base", "16777217", "its type is f32"),
        ("llama.attention.layer_norm_rms_epsilon", "1e-50", "its type is f32"),
        ("tokenizer.ggml.add_bos_token", "1", "its type is bool"),
        ("general.alignment", "24", "a power of 2, got 24"),
        ("", "1", "empty key"),
    ] {
        let mut archive = Archive::new();
        archive.metadata_mut().insert(key.into(), text.into());
        assert_error_contains(archive.write(Vec::new(), Format::Gguf), expected);
    }
    Ok(())
}
