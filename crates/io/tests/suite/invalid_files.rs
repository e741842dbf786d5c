//! Truncated, corrupt and malformed files.

use std::fs;

use tensor_core::DType;
use tensor_io::{Archive, Format};

use crate::{arange_2x3, assert_error_contains, fixture_path, serialize_archive};

pub(crate) fn build_npy(descr: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    let header = format!("{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}}}\n");
    [b"\x93NUMPY\x01\0", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), data].concat()
}

/// Builds a safetensors file. Each tensor is `(name, dtype, length, start offset, end offset)`.
pub(crate) fn build_safetensors(tensors: &[(&str, &str, u64, u64, u64)], data: &[u8]) -> Vec<u8> {
    let describe = |&(name, dtype, len, start, end): &(&str, &str, u64, u64, u64)| {
        format!(r#""{name}":{{"dtype":"{dtype}","shape":[{len}],"data_offsets":[{start},{end}]}}"#)
    };
    let header = format!("{{{}}}", tensors.iter().map(describe).collect::<Vec<_>>().join(","));
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()
}

/// Builds a GGUF file with 64 data bytes. Each tensor is `(one-letter name, type, length, offset)`.
fn build_gguf(pairs: u64, metadata: &[u8], tensors: &[(u8, u32, u64, u64)]) -> Vec<u8> {
    let counts = [(tensors.len() as u64).to_le_bytes(), pairs.to_le_bytes()].concat();
    let mut bytes = [b"GGUF\x03\0\0\0", &counts[..], metadata].concat();
    for (name, code, len, offset) in tensors {
        bytes.extend([1, 0, 0, 0, 0, 0, 0, 0, *name, 1, 0, 0, 0]);
        bytes.extend([&len.to_le_bytes()[..], &code.to_le_bytes(), &offset.to_le_bytes()].concat());
    }
    [bytes, vec![0; 64]].concat()
}

/// Builds a checkpoint with an arbitrary `header` and a valid header checksum.
pub(crate) fn build_checkpoint(header: &[u8]) -> Vec<u8> {
    let (checksum, len) = (crc32fast::hash(header), header.len() as u64);
    [b"\x89TENSOR\n\x01\0\0\0", &checksum.to_le_bytes()[..], &len.to_le_bytes(), header].concat()
}

#[test]
fn malformed_headers_return_specific_errors() {
    const TERA: u64 = 1 << 40;
    let idx = |bytes: &[u8]| (Format::Idx, bytes.to_vec());
    let npy = |descr, shape, data| (Format::Npy, build_npy(descr, shape, data));
    let safetensors = |tensors, data| (Format::Safetensors, build_safetensors(tensors, data));
    let gguf = |pairs, metadata, tensors| (Format::Gguf, build_gguf(pairs, metadata, tensors));
    let checkpoint = |parts: &[&[u8]]| (Format::Checkpoint, build_checkpoint(&parts.concat()));
    let tera = [&[253][..], &TERA.to_le_bytes()].concat();
    let nested =
        [&[0; 8][..], &[9, 0, 0, 0], &[9, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0].repeat(99_999)].concat();
    for ((format, bytes), expected) in [
        (gguf(TERA, &[], &[]), "declares 1099511627776 metadata keys"),
        (gguf(1, &TERA.to_le_bytes(), &[]), "declares 1099511627776 bytes in a string"),
        (gguf(1, &nested, &[]), "array nesting depth exceeds 8"),
        (gguf(0, &[], &[(b'a', 0, TERA, 0)]), "the file is truncated"),
        (gguf(0, &[], &[(b'a', 0, 1, u64::MAX)]), "the file is truncated"),
        (
            gguf(0, &[], &[(b'a', 0, 2, 0), (b'b', 0, 2, 4)]),
            "\"b\": the data overlaps tensor \"a\"",
        ),
        (gguf(0, &[], &[(b'a', 0, 1, 0), (b'a', 0, 1, 4)]), "duplicate tensor name"),
        (gguf(0, &[], &[(b'a', 2, 33, 0)]), "a multiple of 32"),
        (gguf(0, &[], &[(b'a', 16, 256, 0)]), "tensor \"a\": ggml type IQ2_XXS"),
        (checkpoint(&[&[1], &tera]), "cannot be decoded"),
        (checkpoint(&[&[0], &tera]), "cannot be decoded"),
        (checkpoint(&[b"\0\x01\x01a\x02u8\0\x01", &tera, &[0; 3]]), "the file is truncated"),
        (checkpoint(&[b"\0\x01\x01a\x02f8\0\0", &[0; 3]]), "\"f8\" is unknown"),
        ((Format::Checkpoint, b"\x89TENSOR\n\x02\0\0\0".to_vec()), "has version 2"),
        (npy("'<f4'", "(1099511627776,)", &[0; 4]), "the file is truncated"),
        (npy("'<f4'", "(4294967296, 4294967296)", &[]), "overflows"),
        (npy("'<f4'", "(-1,)", &[]), "invalid npy header"),
        (npy("'<f4'", &"(".repeat(50_000), &[]), "invalid npy header"),
        (npy("'<f4'", "(1,)", &[0; 8]), "but the file has"),
        (npy("'<M8'", "(1,)", &[0; 8]), "dtype \"<M8\" is not supported"),
        (npy("[('a', '<f4')]", "(1,)", &[0; 4]), "records"),
        ((Format::Npy, b"\x93NUMPY\x02\0\xff\xff\xff\xff".to_vec()), "exceeds the limit"),
        (
            (Format::Npy, b"1,2,3,4,5".to_vec()),
            "not an npy file: expected the magic bytes \"\\x93NUMPY\", got \"1,2,3,\"",
        ),
        (safetensors(&[("a", "U8", TERA, 0, TERA)], &[0]), "tensor \"a\": the data ends at"),
        (
            safetensors(&[("a", "U8", 2, 0, 2), ("b", "U8", 2, 1, 3)], &[0; 3]),
            "offset for tensor `b`",
        ),
        (safetensors(&[("a", "F32", 2, 0, 2)], &[0; 2]), "invalid shape"),
        (safetensors(&[("a", "F8_E4M3", 1, 0, 1)], &[0]), "F8_E4M3 is not supported"),
        ((Format::Safetensors, TERA.to_le_bytes().to_vec()), "exceeds the limit"),
        (idx(&[0, 0, 8, 1, 255, 255, 255, 255]), "the file is truncated"),
        (idx(&[0, 0, 8, 255]), "truncated"),
        (idx(&[0, 0, 7, 0, 0]), "unknown IDX element type"),
    ] {
        assert_error_contains(Archive::from_bytes(&bytes, format), expected);
    }
}

#[test]
fn errors_include_file_name() {
    assert_error_contains(
        Archive::load(fixture_path("objects.npy")),
        "objects.npy: the array holds pickled",
    );
    assert_error_contains(Archive::load(fixture_path("absent.npz")), "absent.npz: ");
}

#[test]
fn truncated_files_fail_and_corrupt_bytes_never_panic() {
    for file in [
        "version2.npy",
        "big_endian_fortran.npz",
        "plain.safetensors",
        "model.gguf",
        "state.pt",
        "legacy.bin",
    ] {
        let format = Format::from_path(file).unwrap();
        let mut bytes = fs::read(fixture_path(file)).unwrap();
        for index in 0..bytes.len().min(1200) {
            assert!(Archive::from_bytes(&bytes[..index], format).is_err(), "{file} {index}");
            bytes[index] ^= 0x80;
            drop(Archive::from_bytes(&bytes, format));
            bytes[index] ^= 0x80;
        }
    }
}

#[test]
fn checkpoint_detects_corrupt_header_and_data() {
    let archive = Archive::from_iter([("a", arange_2x3(DType::F32))]);
    let mut bytes = serialize_archive(&archive, Format::Checkpoint);
    let padding = 24 + usize::from(bytes[16])..64;
    for index in (0..bytes.len()).filter(|index| !padding.contains(index)) {
        assert!(Archive::from_bytes(&bytes[..index], Format::Checkpoint).is_err());
        bytes[index] ^= 1;
        assert!(Archive::from_bytes(&bytes, Format::Checkpoint).is_err(), "byte {index}");
        bytes[index] ^= 1;
    }
}

#[test]
fn empty_tensor_with_huge_dims_loads_but_upcast_overflows() {
    let dims = [0, 1 << 31, 1 << 31].map(u32::to_be_bytes).concat();
    let archive = Archive::from_bytes(&[&[0, 0, 8, 3], &dims[..]].concat(), Format::Idx).unwrap();
    assert_error_contains(archive.get(Archive::UNNAMED).unwrap().to_f32(), "overflows");
}
