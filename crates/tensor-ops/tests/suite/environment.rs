//! Environment variables. They are read once, so each case re-executes this test binary.

use std::process::Command;

use tensor_core::{DType, Tensor};
use tensor_ops::TensorOps;

const IS_CHILD_VARIABLE: &str = "TENSOR_TEST_IS_CHILD";

#[test]
fn invalid_environment_variables_are_errors() {
    if std::env::var_os(IS_CHILD_VARIABLE).is_some() {
        let mut x = Tensor::ones(DType::F32, [2]).unwrap();
        let results = [x.exp().map(drop), x.in_place().exp()];
        assert_eq!(results[0], results[1]);
        return println!("{:?} on {} threads", results[0], tensor_ops::threads());
    }
    for (name, value, expected) in [
        ("TENSOR_THREADS", "3", "Ok(()) on 3 threads"),
        ("TENSOR_THREADS", "", "Ok(())"),
        ("TENSOR_THREADS", "0", "TENSOR_THREADS: expected a positive integer, got `0`"),
        ("TENSOR_THREADS", "four", "TENSOR_THREADS: expected a positive integer, got `four`"),
        ("TENSOR_SIMD", "portable", "Ok(())"),
        ("TENSOR_SIMD", "avx3", "TENSOR_SIMD: expected an instruction set of this CPU (portable"),
    ] {
        let output = Command::new(std::env::current_exe().unwrap())
            .args(["--exact", std::thread::current().name().unwrap(), "--nocapture"])
            .envs([(IS_CHILD_VARIABLE, "1"), (name, value)])
            .output()
            .unwrap();
        let stdout = String::from_utf8_lossy(&output.stdout);
        assert!(stdout.contains(expected), "{name}={value}: expected `{expected}` in {stdout}");
    }
}
