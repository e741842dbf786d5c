//! Tests of the public API, one module per topic.

mod elements;
mod files;
mod init;
mod interop;
mod printing;
mod quantized;
mod shapes;
mod values;
mod views;

use std::fmt::Debug;

use tensor_core::{Result, Rng, Shape, Tensor};

/// Returns an i32 tensor with the values 0, 1, 2 and so on.
fn arange_tensor(shape: impl Into<Shape>) -> Tensor {
    Tensor::from_fn(shape, |i| i as i32).unwrap()
}

/// Returns an [`arange_tensor`] of rank 0 to 4, possibly empty, randomly sliced, flipped and
/// permuted.
fn random_view(rng: &mut Rng) -> Tensor {
    let shape: Shape =
        (0..rng.below(5)).map(|_| [0, 1, 1, 2, 2, 3, 4, 4, 6, 6][rng.below(10)]).collect();
    let mut tensor = arange_tensor(&shape);
    for axis in 0..shape.rank() {
        tensor = match rng.below(6) {
            0 => tensor.flip(axis),
            1 => tensor.slice_step(axis, rng.below(2).., 1 + rng.below(2) as isize),
            2 => tensor.transpose(axis, rng.below(shape.rank())),
            _ => Ok(tensor),
        }
        .unwrap();
    }
    tensor
}

/// Returns every index of a shape, in row-major order.
fn all_indices(shape: &[usize]) -> Vec<Vec<isize>> {
    shape.iter().fold(vec![vec![]], |prefixes, &len| {
        let extend_prefix =
            |prefix: Vec<isize>| (0..len as isize).map(move |i| [&prefix[..], &[i]].concat());
        prefixes.into_iter().flat_map(extend_prefix).collect()
    })
}

#[track_caller]
fn assert_error<T: Debug>(result: Result<T>, fragment: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(fragment), "expected {fragment:?} in the error {message:?}");
}
