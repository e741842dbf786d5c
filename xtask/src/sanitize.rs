//! Runs tests under AddressSanitizer.

use crate::Result;
use crate::cargo::{create_cargo_command, run_command};

/// The graph tests that exercise the executor's raw pointers: arenas, nested plans, in-place updates
/// and packed weights. The random programs reach every kernel.
const EXECUTOR_TESTS: &str =
    "budget:: compiled:: control::loops devices:: quantized:: random_graphs:: regions::";

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Run every test of the four crates, which takes much longer.
    #[arg(long)]
    all: bool,
}

pub(crate) fn run_sanitized_tests(Options { all }: Options) -> Result {
    let packages = "--package tensor-ops --package tensor-graph --features fft";
    let selections = match all {
        true => vec![format!("{packages} --package tensor-core --package tensor-io --tests")],
        false => vec![
            format!("{packages} --lib --test ops"),
            format!("{packages} --test graph -- {EXECUTOR_TESTS}"),
        ],
    };
    for selection in selections {
        // An explicit target keeps the flag away from build scripts and procedural macros.
        let arguments =
            format!("test --locked --target host-tuple --target-dir target/sanitize {selection}");
        let mut tests = create_cargo_command(&arguments);
        // The sanitizer is an unstable compiler option.
        tests.env("RUSTC_BOOTSTRAP", "1").env("RUSTFLAGS", "-Zsanitizer=address");
        // Some tests request more memory than exists, and expect an error.
        run_command(tests.env("ASAN_OPTIONS", "allocator_may_return_null=1"))?;
    }
    Ok(())
}
