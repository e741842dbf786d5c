//! Memory-mapped archives.

use std::fs;
use std::path::Path;

use tensor_core::{DType, Tensor};
use tensor_io::{Archive, Format, MappedArchive};

use crate::{
    arange_2x3, assert_bit_identical, assert_error_contains, fixture_path, serialize_archive,
};

fn open_mapped(path: impl AsRef<Path>) -> tensor_io::Result<MappedArchive> {
    // SAFETY: these tests never modify a file in place after mapping it.
    unsafe { MappedArchive::open(path) }
}

#[test]
fn mapped_archive_matches_loaded_archive() {
    for file in ["version1.npy", "fortran.npy", "plain.safetensors", "model.gguf"].map(fixture_path)
    {
        let (mapped, loaded) = (open_mapped(&file).unwrap(), Archive::load(&file).unwrap());
        assert!(mapped.names().eq(loaded.iter().map(|(name, _)| name)));
        let mapped = mapped.to_archive().unwrap();
        assert_eq!(
            serialize_archive(&mapped, Format::Checkpoint),
            serialize_archive(&loaded, Format::Checkpoint)
        );
    }
    assert_error_contains(open_mapped(fixture_path("plain.npz")), "plain.npz: npz, csv");
}

#[test]
fn corrupt_mapped_tensor_fails_without_affecting_others() {
    let archive = Archive::from_iter(["a", "b"].map(|name| (name, arange_2x3(DType::F32))));
    let mut bytes = serialize_archive(&archive, Format::Checkpoint);
    *bytes.last_mut().unwrap() ^= 1;
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("m.ckpt");
    fs::write(&path, bytes).unwrap();

    let mapped = open_mapped(&path).unwrap();
    for _ in 0..2 {
        assert_bit_identical(&mapped.tensor("a").unwrap(), &arange_2x3(DType::F32));
        assert_error_contains(
            mapped.tensor("b"),
            "m.ckpt: tensor \"b\": the data does not match its checksum: expected CRC-32 0x",
        );
    }
    assert_error_contains(mapped.tensor("c"), "m.ckpt: no tensor is named \"c\"");
}

#[cfg(unix)]
#[test]
fn mapped_tensors_are_zero_copy_and_survive_overwrite() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("m.ckpt");
    Archive::from_iter([("a", arange_2x3(DType::F32))]).save(&path).unwrap();
    let mapped = open_mapped(&path).unwrap();
    let [original, mut changed] = ["a"; 2].map(|name| mapped.tensor(name).unwrap());
    drop(mapped);
    assert_eq!(original.as_ptr(), changed.as_ptr());
    assert_eq!(original.as_ptr().addr() % 64, 0);

    changed.set([0, 0], 7).unwrap();
    tensor_io::save_tensor(&path, &changed).unwrap();
    assert_bit_identical(&original, &arange_2x3(DType::F32));
    assert_bit_identical(&tensor_io::load_tensor(&path).unwrap(), &changed);
}

#[test]
fn any_nonzero_byte_is_a_true_bool() {
    let (directory, bytes) = (tempfile::tempdir().unwrap(), [0, 255, 1, 2]);
    for (name, contents) in [
        ("a.npy", crate::invalid_files::build_npy("'|b1'", "(4,)", &bytes)),
        (
            "a.safetensors",
            crate::invalid_files::build_safetensors(&[("a", "BOOL", 4, 0, 4)], &bytes),
        ),
    ] {
        let path = directory.path().join(name);
        fs::write(&path, contents).unwrap();
        for archive in [Archive::load(&path), open_mapped(&path).unwrap().to_archive()] {
            assert_eq!(archive.unwrap().only_tensor().unwrap().as_bytes().unwrap(), [0, 1, 1, 1]);
        }
    }
}

#[test]
fn loads_floats_at_unaligned_offset() {
    let data = [&[7][..], &1.5_f32.to_le_bytes()].concat();
    let directory = tempfile::tempdir().unwrap();
    // The two names differ in length by one, so one of them puts the floats at an odd offset.
    for name in ["x", "xx"] {
        let tensors = [("byte", "U8", 1, 0, 1), (name, "F32", 1, 1, 5)];
        let path = directory.path().join(name).with_extension("safetensors");
        fs::write(&path, crate::invalid_files::build_safetensors(&tensors, &data)).unwrap();
        let expected = Tensor::from_vec(vec![1.5_f32], [1]).unwrap();
        assert_bit_identical(&open_mapped(&path).unwrap().tensor(name).unwrap(), &expected);
        assert_bit_identical(Archive::load(&path).unwrap().tensor(name).unwrap(), &expected);
    }
}
