//! Models sharded across several files.

use std::fs;

use tensor_core::{DType, Tensor};
use tensor_io::{Archive, Format, MappedArchive, Result};

use crate::{arange_2x3, assert_bit_identical, assert_error_contains, fixture_path};

const SPLIT_FILE_NAMES: [&str; 2] = ["split-00001-of-00002.gguf", "split-00002-of-00002.gguf"];

fn build_three_tensor_archive() -> Archive {
    let mut archive = Archive::from_iter(
        ["f32", "f16", "i8"].map(|name| (name, arange_2x3(name.parse().unwrap()))),
    );
    archive.metadata_mut().insert("general.name".into(), "1.10".into());
    archive
}

#[test]
fn loads_and_maps_all_shards() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let save = |name| build_three_tensor_archive().save_shards(directory.path().join(name), 30);
    let saved = [save("m.gguf")?, save("m.safetensors.index.json")?];
    assert!(saved[0].ends_with("m-00001-of-00002.gguf"));
    assert_eq!(fs::read_dir(&directory)?.count(), 2 + 3);
    for path in SPLIT_FILE_NAMES.map(fixture_path).into_iter().chain(saved) {
        // SAFETY: nothing modifies the files while they are mapped.
        let (archive, mapped) = (Archive::load(&path)?, unsafe { MappedArchive::open(&path)? });
        assert_eq!((archive.len(), archive.metadata()["general.name"].as_str()), (3, "1.10"));
        assert!(!archive.metadata().contains_key("split.count"));
        for name in ["f32", "f16", "i8"] {
            assert_bit_identical(archive.tensor(name)?, build_three_tensor_archive().tensor(name)?);
            assert_bit_identical(&mapped.tensor(name)?, build_three_tensor_archive().tensor(name)?);
        }
    }
    Ok(())
}

#[test]
fn failed_save_leaves_old_shards_intact() -> Result<()> {
    let build_archive = |value: f32, rank_of_b: usize| -> Result<Archive> {
        let shapes = [("a", 1), ("b", rank_of_b), ("c", 1)];
        shapes
            .into_iter()
            .map(|(name, rank)| Ok((name, Tensor::full(DType::F32, vec![1; rank], value)?)))
            .collect()
    };
    for (name, file_count) in [("m.gguf", 3), ("m.safetensors.index.json", 4)] {
        let directory = tempfile::tempdir()?;
        let save = |archive: Archive| archive.save_shards(directory.path().join(name), 1);
        let path = save(build_archive(1.0, 1)?)?;
        let assert_all_equal = |expected: f32| -> Result<()> {
            let archive = Archive::load(&path)?;
            for name in ["a", "b", "c"] {
                assert_eq!(archive.tensor(name)?.to_vec::<f32>()?, [expected]);
            }
            assert_eq!(fs::read_dir(&directory)?.count(), file_count);
            Ok(())
        };
        // Writing fails at the second of three shards.
        assert_error_contains(save(build_archive(2.0, 65)?), "at most 64, got 65");
        assert_all_equal(1.0)?;
        save(build_archive(3.0, 1)?)?;
        assert_all_equal(3.0)?;
    }
    Ok(())
}

#[test]
fn save_removes_shards_of_an_older_index() -> Result<()> {
    let directory = tempfile::tempdir()?;
    for (stem, max_shard_bytes) in [("m", 1), ("m-best", usize::MAX), ("m", 30)] {
        let path = directory.path().join(format!("{stem}.safetensors.index.json"));
        build_three_tensor_archive().save_shards(path, max_shard_bytes)?;
    }
    let mut names: Vec<_> =
        fs::read_dir(&directory)?.flatten().map(|file| file.file_name()).collect();
    names.sort();
    let expected = [
        "m-00001-of-00002.safetensors",
        "m-00002-of-00002.safetensors",
        "m-best-00001-of-00001.safetensors",
        "m-best.safetensors.index.json",
        "m.safetensors.index.json",
    ];
    assert_eq!(names, expected);
    Ok(())
}

#[test]
fn incomplete_split_gguf_is_rejected() -> Result<()> {
    let (directory, first) = (tempfile::tempdir()?, fs::read(fixture_path(SPLIT_FILE_NAMES[0]))?);
    assert_error_contains(Archive::from_bytes(&first, Format::Gguf), "one of 2 parts");
    for (name, expected) in [
        ("renamed.gguf", "must be named like NAME-00001-of-00002.gguf"),
        (
            SPLIT_FILE_NAMES[0],
            "split-00002-of-00002.gguf: part 2 of 2 of the split file is missing",
        ),
        (
            SPLIT_FILE_NAMES[1],
            "split-00002-of-00002.gguf: part 2 of 2 of the split file is missing",
        ),
    ] {
        fs::write(directory.path().join(name), &first)?;
        assert_error_contains(Archive::load(directory.path().join(name)), expected);
    }
    Ok(())
}

#[test]
fn shard_index_maps_tensors_to_files() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let path = |name| directory.path().join(name);
    build_three_tensor_archive().save(path("a.safetensors"))?;
    Archive::from_iter([("f32", arange_2x3(DType::U8))]).save(path("b.safetensors"))?;
    fs::copy(fixture_path("legacy.bin"), path("c.bin"))?;
    let load = |pairs: &str| {
        fs::write(path("m.index.json"), format!(r#"{{"weight_map": {{{pairs}}}}}"#))?;
        Archive::load(path("m.index.json"))
    };
    let archive = load(r#""i8": "a.safetensors", "f32": "b.safetensors", "model.f64": "c.bin""#)?;
    assert_bit_identical(archive.tensor("f32")?, &arange_2x3(DType::U8));
    assert_bit_identical(archive.tensor("model.f64")?, &arange_2x3(DType::F64));
    for (pairs, expected) in [
        (r#""x": "a.safetensors""#, "tensor \"x\": missing from shard \"a.safetensors\""),
        (r#""x": "absent.safetensors""#, "absent.safetensors: "),
        (r#""x": "../a.safetensors""#, "outside the index's directory"),
        (r#""x": "m.index.json""#, "must be loaded from a path"),
        (r#""x": 1"#, "invalid shard index"),
    ] {
        assert_error_contains(load(pairs), expected);
    }
    Ok(())
}

#[test]
fn save_keeps_shards_of_renamed_index() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let [path, best] =
        ["m", "best"].map(|stem| directory.path().join(format!("{stem}.safetensors.index.json")));
    let archive = build_three_tensor_archive();
    archive.save_shards(&path, 30)?;
    fs::rename(&path, &best)?;
    archive.save_shards(&path, usize::MAX)?;
    assert_bit_identical(Archive::load(&best)?.tensor("f32")?, archive.tensor("f32")?);
    Ok(())
}
