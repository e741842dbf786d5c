#![no_main]

use tensor_io::{load_sparse, save_sparse};

// A matrix that loads must keep its shape and its indices after a save and a reload.
libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join(if bytes.starts_with(b"PK") { "in.npz" } else { "in.mtx" });
    std::fs::write(&path, bytes).unwrap();
    let Ok(matrix) = load_sparse(&path) else { return };
    let copy = directory.path().join("out.mtx");
    save_sparse(&copy, &matrix).unwrap();
    let reloaded = load_sparse(&copy).unwrap();
    assert_eq!(reloaded.shape(), matrix.shape());
    assert_eq!((reloaded.rows(), reloaded.columns()), (matrix.rows(), matrix.columns()));
});
