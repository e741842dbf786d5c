//! Files of `torch.save`: see `fixtures/make.py`.

use tensor_core::{DType, Tensor};
use tensor_io::{Archive, Format, MappedArchive, Result};

use crate::{arange_2x3, assert_bit_identical, assert_error_contains, fixture_path};

#[test]
fn reads_tensors_views_and_scalars_in_all_torch_formats() -> Result<()> {
    for (file, dtypes) in [("state.pt", 13), ("protocol5.pt", 13), ("legacy.bin", 10)] {
        // SAFETY: nothing writes to the fixtures.
        let mapped = unsafe { MappedArchive::open(fixture_path(file))? };
        assert_bit_identical(&mapped.tensor("views.t")?, &arange_2x3(DType::F32).t());
        for archive in [Archive::load(fixture_path(file))?, mapped.to_archive()?] {
            let model = archive.under("model.");
            assert_eq!((model.len(), model.unreadable().len()), (dtypes, 0));
            for (name, _) in model.iter() {
                assert_bit_identical(model.tensor(name)?, &arange_2x3(name.parse()?));
            }
            for (name, expected) in [
                ("views.tied", arange_2x3(DType::F32)),
                ("views.t", arange_2x3(DType::F32).t()),
                ("views.row", arange_2x3(DType::F32).index(0, 1)?),
                ("views.empty", Tensor::zeros(DType::F32, [0, 3])?),
                ("views.expanded", Tensor::full(DType::F32, [2, 2], 7)?),
                ("state.0.0", Tensor::scalar(1.5_f32)),
            ] {
                assert_bit_identical(archive.tensor(name)?, &expected);
            }
            let metadata = ["epoch", "betas", "name"].map(|key| archive.metadata()[key].as_str());
            assert_eq!(metadata, ["3", "[0.9,Infinity]", "run"]);
            assert_error_contains(archive.tensor("options"), "would run \"argparse.Namespace\"");
        }
    }
    let archive = Archive::load(fixture_path("state.pt"))?;
    assert_eq!(archive.tensor("views.tied")?.as_ptr(), archive.tensor("model.f32")?.as_ptr());
    Ok(())
}

#[test]
fn file_stem_of_21_characters_loads() -> Result<()> {
    let archive = Archive::load(fixture_path("checkpoint_epoch_0010.pt"))?;
    assert_bit_identical(archive.tensor("f32")?, &arange_2x3(DType::F32));
    Ok(())
}

#[test]
fn whole_module_in_dict_subclass_loads_as_its_state_dict() -> Result<()> {
    let archive = Archive::load(fixture_path("module.pt"))?;
    assert_eq!((archive.len(), archive.unreadable().len()), (2, 0));
    assert_bit_identical(archive.tensor("model.1.weight")?, &arange_2x3(DType::F32));
    assert_bit_identical(archive.tensor("model.1.counts")?, &arange_2x3(DType::I64));
    Ok(())
}

#[test]
fn numpy_arrays_and_scalars_load() -> Result<()> {
    for path in ["numpy_protocol2.pt", "numpy_protocol5.pt"].map(fixture_path) {
        // SAFETY: nothing writes to the fixtures.
        let mapped = unsafe { MappedArchive::open(&path)? };
        for archive in [Archive::load(&path)?, mapped.to_archive()?] {
            for (name, dtype) in [("f32", DType::F32), ("i16", DType::I16), ("tensor", DType::U8)] {
                assert_bit_identical(archive.tensor(name)?, &arange_2x3(dtype));
            }
            assert_bit_identical(archive.tensor("empty")?, &Tensor::zeros(DType::F64, [0])?);
            assert_error_contains(archive.tensor("names"), "\"<U1\" is not supported");
            let metadata = ["accuracy", "epoch", "is_best"].map(|key| &*archive.metadata()[key]);
            assert_eq!(metadata, ["0.75", "-3", "true"]);
        }
    }
    Ok(())
}

/// Builds a legacy (non-zip) file with the pickle `contents` and a two-element f32 storage `0`.
fn build_legacy_torch_file(contents: &[u8]) -> Vec<u8> {
    let start = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.N.N.";
    let storage_reference = b"(U\x07storagectorch\nFloatStorage\nU\x010NK\x02tQr\xff\0\0\0\x30";
    [&start[..], storage_reference, contents, b".(U\x010l.", &2_u64.to_le_bytes(), &[0; 8]].concat()
}

#[test]
fn malicious_pickles_are_rejected_quickly() -> Result<()> {
    let tensor = |offset: &[u8], len: &[u8], stride: &[u8]| {
        let call = b"ctorch._utils\n_rebuild_tensor\n(j\xff\0\0\0";
        [&call[..], offset, len, b"\x85", stride, b"\x85tR"].concat()
    };
    let valid = Archive::from_bytes(
        &build_legacy_torch_file(&tensor(b"K\0", b"K\x02", b"K\x01")),
        Format::Torch,
    )?;
    assert_bit_identical(valid.only_tensor()?, &Tensor::zeros(DType::F32, [2])?);
    let long_key =
        [&b"}X\0\0\x10\0"[..], &[b'k'; 1 << 20], b"}q\0", b"2\x86".repeat(30).as_slice(), b"s"]
            .concat();
    for (contents, expected) in [
        (b"cos\nsystem\nU\x04true\x85R".to_vec(), "would run \"os.system\""),
        (b"]q\0h\0a".to_vec(), "nesting depth exceeds 32"),
        ([&b"}"[..], &[0x85; 100_000]].concat(), "nesting depth exceeds 32"),
        (long_key, "exceed the limit"),
        (b"\x8d\xff\xff\xff\xff\xff\xff\xff\x7f".to_vec(), "truncated"),
        (b"h\x07".to_vec(), "corrupt at its byte 44: memo entry 7 is undefined"),
        (b"t".to_vec(), "no matching MARK"),
        (b"\xff".to_vec(), "unknown opcode"),
        (tensor(b"K\x01", b"K\x02", b"K\x01"), "out of bounds"),
        (
            tensor(b"K\0", b"K\x02", b"J\xff\xff\xff\xff"),
            "`stride` must be a non-negative isize, got -1",
        ),
        (tensor(b"K\0", b"J\xff\xff\xff\x7f", b"K\0"), "expanded"),
    ] {
        assert_error_contains(
            Archive::from_bytes(&build_legacy_torch_file(&contents), Format::Torch),
            expected,
        );
    }
    assert_error_contains(Archive::load_as(fixture_path("plain.npz"), Format::Torch), "torch.save");
    Ok(())
}
