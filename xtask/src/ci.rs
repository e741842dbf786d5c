//! The checks that need only Rust, in order of increasing cost.

use crate::cargo::{Features, create_cargo_command, run_command};
use crate::{Result, examples, layers};

pub(crate) fn run_checks(features: &Features) -> Result {
    let selection = features.cargo_arguments();
    layers::check_layers()?;
    run_command(&mut create_cargo_command("fmt --all --check"))?;
    run_command(&mut create_cargo_command(&format!(
        "clippy {selection} --all-targets -- -D warnings"
    )))?;
    let mut rustdoc = create_cargo_command(&format!("doc {selection} --lib --no-deps"));
    run_command(rustdoc.env("RUSTDOCFLAGS", "-D warnings"))?;
    // With no target selected, this also builds the examples and runs the doctests.
    run_command(&mut create_cargo_command(&format!("test {selection}")))?;
    run_portable_tests(features)?;
    examples::check_examples(features)
}

/// Runs whole programs on the kernels of CPUs without SIMD. The kernels' own tests cover every ISA.
fn run_portable_tests(features: &Features) -> Result {
    let mut tests = std::process::Command::new(features.build_executable("--test graph")?);
    tests.args(["compiled::", "devices::", "quantized::", "regions::"]);
    run_command(tests.env("TENSOR_SIMD", "portable"))
}
