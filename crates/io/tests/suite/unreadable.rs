//! An unreadable tensor does not block the others, and is never dropped silently.

use tensor_core::DType;
use tensor_io::{Archive, Format, MappedArchive, Result};

use crate::{arange_2x3, assert_bit_identical, assert_error_contains, fixture_path};

#[test]
fn unreadable_tensor_does_not_block_others() -> Result<()> {
    for (file, unreadable) in [
        ("mixed.npz", &[("classes", "\"<U3\" is not supported"), ("records", "records")][..]),
        ("mixed.safetensors", &[("f8", "F8_E4M3")]),
        ("split-00001-of-00002.gguf", &[("w", "IQ2_XXS")]),
    ] {
        let mut archive = Archive::load(fixture_path(file))?;
        assert_bit_identical(archive.tensor("f32")?, &arange_2x3(DType::F32));
        assert_eq!(archive.unreadable().len(), unreadable.len());
        for (name, reason) in unreadable {
            assert_error_contains(archive.tensor(name), reason);
            assert_error_contains(archive.write(Vec::new(), Format::Checkpoint), reason);
            #[cfg(feature = "graph")]
            assert_error_contains(archive.to_params(), reason);
            archive.remove(name);
        }
        archive.write(Vec::new(), Format::Checkpoint)?;
    }
    // SAFETY: nothing writes to the fixtures.
    let mapped = unsafe { MappedArchive::open(fixture_path("mixed.safetensors"))? };
    assert_bit_identical(&mapped.tensor("f32")?, &arange_2x3(DType::F32));
    assert_error_contains(mapped.tensor("f8"), "tensor \"f8\": the dtype F8_E4M3");
    Ok(())
}

#[cfg(feature = "graph")]
#[test]
fn partial_restore_skips_unused_unreadable_tensors() -> Result<()> {
    use tensor_core::Init;

    let (archive, mut params) =
        (Archive::load(fixture_path("mixed.safetensors"))?, tensor_graph::Params::new());
    params.add("f32", DType::F32, [2, 3], Init::Zeros)?;
    assert!(archive.restore_partly(&mut params)?.unexpected().eq(["f8"]));
    assert_bit_identical(&params.value("f32")?, &arange_2x3(DType::F32));
    params.add("f8", DType::F32, [2], Init::Zeros)?;
    assert_error_contains(archive.restore_partly(&mut params), "F8_E4M3");
    Ok(())
}
