//! Saving and loading complex tensors.

use tensor_core::{DType, Tensor, c64, c128};
use tensor_io::Archive;

#[test]
fn complex_tensors_round_trip_in_supporting_formats() {
    let directory = tempfile::tempdir().unwrap();
    let complex128 =
        Tensor::from_fn([2, 3], |i| c128::new(i as f64, -0.25 * i as f64)).unwrap().t();
    let complex64 = complex128.cast(DType::C64).unwrap();
    for (name, tensor) in [
        ("a.npz", &complex128),
        ("b.npz", &complex64),
        ("c.ckpt", &complex128),
        ("d.safetensors", &complex64),
    ] {
        let path = directory.path().join(name);
        [("z", tensor.clone())].into_iter().collect::<Archive>().save(&path).unwrap();
        assert_eq!(Archive::load(&path).unwrap().tensor("z").unwrap(), tensor, "{name}");
    }
    let error = tensor_io::save_tensor(directory.path().join("e.csv"), &complex128).unwrap_err();
    assert!(error.to_string().contains("cannot hold c128"), "{error}");
    let complex128 = tensor_io::Value::from(complex128);
    assert!(!tensor_io::Format::Safetensors.can_hold(&complex128));
    crate::assert_error_contains(complex128.to_f32(), "complex");
}

#[test]
fn big_endian_complex_components_are_swapped_separately() {
    let header = "{'descr': '>c8', 'fortran_order': False, 'shape': (), }\n";
    let start = [b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header.as_bytes()];
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("z.npy");
    std::fs::write(
        &path,
        [&start.concat()[..], &1.5_f32.to_be_bytes(), &2_f32.to_be_bytes()].concat(),
    )
    .unwrap();
    assert_eq!(tensor_io::load_tensor(&path).unwrap().item::<c64>().unwrap(), c64::new(1.5, 2.0));
}
