//! Tests of tensor-io through its public interface.

#[cfg(feature = "onnx")]
mod all_primitives;
mod complex;
mod conversion;
mod csv;
#[cfg(feature = "graph")]
mod datasets;
mod detection;
mod external_files;
mod gguf;
mod invalid_files;
#[cfg(feature = "graph")]
mod large;
mod mapped;
#[cfg(feature = "graph")]
mod params;
#[cfg(feature = "pretrained-local")]
mod pretrained;
#[cfg(feature = "graph")]
mod programs;
#[cfg(feature = "graph")]
mod release;
#[cfg(feature = "graph")]
mod resume;
mod round_trip;
#[cfg(feature = "pretrained-local")]
mod serving;
mod shards;
#[cfg(feature = "sparse")]
mod sparse;
mod tables;
mod tensorboard;
mod torch;
mod unreadable;
#[cfg(feature = "graph")]
mod version1;

use std::fmt::{Debug, Display};
use std::path::{Path, PathBuf};

use tensor_core::{DType, Scheme, Tensor};
use tensor_io::{Archive, Format};

const BLOCK_SCHEMES: [Scheme; 13] = {
    use Scheme::*;
    [Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, MXFP4]
};

fn fixture_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

/// Returns `[[0, 1, 2], [3, 4, 5]]` in `dtype`.
fn arange_2x3(dtype: DType) -> Tensor {
    Tensor::from_fn([2, 3], |index| index as u8).unwrap().cast(dtype).unwrap()
}

fn serialize_archive(archive: &Archive, format: Format) -> Vec<u8> {
    let mut bytes = Vec::new();
    archive.write(&mut bytes, format).unwrap();
    bytes
}

/// Serializes `archive` as a checkpoint and loads it again.
fn round_trip_checkpoint(archive: &Archive) -> Archive {
    Archive::from_bytes(&serialize_archive(archive, Format::Checkpoint), Format::Checkpoint)
        .unwrap()
}

/// Asserts that two tensors have the same dtype, shape and bits.
#[track_caller]
fn assert_bit_identical(actual: &Tensor, expected: &Tensor) {
    let dtype_shape_and_bytes = |tensor: &Tensor| {
        let bytes = tensor.contiguous().unwrap().as_bytes().unwrap().to_vec();
        (tensor.dtype(), tensor.shape().clone(), bytes)
    };
    assert_eq!(dtype_shape_and_bytes(actual), dtype_shape_and_bytes(expected));
}

#[track_caller]
fn assert_error_contains(result: Result<impl Debug, impl Display>, expected: &str) {
    match result {
        Ok(value) => panic!("expected an error with {expected:?}, got {value:?}"),
        Err(error) => {
            assert!(error.to_string().contains(expected), "expected {expected:?} in: {error}")
        }
    }
}
