//! Detecting a file's format and text encoding from its contents.

use std::fs;
use std::io::Write;

use flate2::{Compression, write::GzEncoder};
use tensor_io::{Archive, Format, MappedArchive, Result, load_tensor};

use crate::{assert_error_contains, fixture_path};

#[test]
fn contents_take_precedence_over_extension() -> Result<()> {
    let directory = tempfile::tempdir()?;
    for (fixture, format) in [
        ("state.pt", Format::Torch),
        ("legacy.bin", Format::Torch),
        ("version1.ckpt", Format::Checkpoint),
        ("plain.safetensors", Format::Safetensors),
        ("model.gguf", Format::Gguf),
        ("version1.npy", Format::Npy),
        ("plain.npz", Format::Npz),
    ] {
        let tensor_count = Archive::load_as(fixture_path(fixture), format)?.len();
        for name in ["best.pth.tar", "last.ckpt", "model.bin", "weights"] {
            let path = directory.path().join(name);
            fs::copy(fixture_path(fixture), &path)?;
            assert_eq!(
                (Format::detect(&path)?, Archive::load(&path)?.len()),
                (format, tensor_count)
            );
            if format != Format::Npz {
                // SAFETY: the mapping is dropped before the file is overwritten.
                assert_eq!(unsafe { MappedArchive::open(&path)? }.names().len(), tensor_count);
            }
        }
    }
    Ok(())
}

#[test]
fn tables_may_be_gzipped_or_utf16() -> Result<()> {
    let (directory, text) = (tempfile::tempdir()?, "\u{feff}GGUF,é\n1,2\n");
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(text.as_bytes())?;
    for (name, bytes) in [
        ("a.csv.gz", encoder.finish()?),
        ("a.txt", text.encode_utf16().flat_map(u16::to_le_bytes).collect()),
        ("a.dat", text.encode_utf16().flat_map(u16::to_be_bytes).collect()),
        ("a.csv", text[3..].into()),
    ] {
        let path = directory.path().join(name);
        fs::write(&path, bytes)?;
        assert_eq!(load_tensor(path)?.to_vec::<f64>()?, [1.0, 2.0], "{name}");
    }
    Ok(())
}

#[test]
fn unknown_contents_are_explained() -> Result<()> {
    let directory = tempfile::tempdir()?;
    for (name, text, expected) in [
        ("model.safetensors", "version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("model.h5", "HDF", "model.h5: the extension must be one of"),
    ] {
        fs::write(directory.path().join(name), text)?;
        assert_error_contains(Archive::load(directory.path().join(name)), expected);
    }
    Ok(())
}
