//! Tests the wgpu backend.

use std::path::Path;
use std::process::Command;

use crate::cargo::{
    Features, capture_stdout, create_cargo_command, create_command, expect_failure, run_command,
};
use crate::{Result, examples};

/// The seeds of the random graph tests. The driver compiles each of their kernels.
const GRAPH_SEEDS: &str = "0..12";
/// The tests that run again with only what WebGPU guarantees: no subgroups, no f64, and few bindings.
/// lavapipe takes minutes to compile each attention kernel of the skipped one in emulated f64.
const BASELINE_TESTS: [&str; 4] =
    ["devices::", "attention::", "quantized::", "--skip=gradient_of_loop_reuses_saved_results"];
/// The tests of `--quick`, with the adapter's features and then without.
const QUICK_TESTS: [&[&str]; 2] =
    [&["devices::state::", "devices::asynchronous::"], &["devices::bindings::"]];

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Run only a few tests.
    #[arg(long, conflicts_with = "filters")]
    quick: bool,
    #[command(flatten)]
    features: Features,
    /// Run only the tests whose names contain one of these.
    filters: Vec<String>,
}

pub(crate) fn check_backend(Options { quick, features, filters }: Options) -> Result {
    let build =
        |target: &str| features.build_executable(&format!("--features benches/wgpu {target}"));
    let (suite, dump) = (build("--test graph")?, tempfile::tempdir()?);
    let filters: Vec<_> = filters.iter().map(String::as_str).collect();
    let selections = match &filters[..] {
        _ if quick => QUICK_TESTS,
        [] => [&[][..], &BASELINE_TESTS],
        filters => [filters; 2],
    };
    for (names, is_baseline) in selections.into_iter().zip(["0", "1"]) {
        let mut tests = Command::new(&suite);
        tests.args(names).env("GRAPH_SEEDS", GRAPH_SEEDS).env("TENSOR_WGPU_BASELINE", is_baseline);
        run_command(tests.env("TENSOR_DEVICE", "wgpu").env("TENSOR_DUMP", dump.path()))?;
    }
    if filters.is_empty() {
        run_command(
            create_command(&suite, "--ignored devices::bindings::").env("TENSOR_DEVICE", "wgpu"),
        )?;
        let mut unit_tests = create_cargo_command(&format!(
            "test {} --features benches/wgpu --lib",
            features.cargo_arguments()
        ));
        run_command(unit_tests.args(["--", "--ignored", "backend::wgpu::"]))?;
        let digits = build("--example digits")?;
        check_error_messages(&digits)?;
        if !quick {
            let mut training = create_command(&digits, "--device wgpu");
            examples::check_accuracy(&capture_stdout(training.env("TENSOR_DUMP", dump.path()))?)?;
        }
    }
    run_command(Command::new(build("--bin translate_shaders")?).arg(dump.path()))
}

/// Checks that a missing adapter gives an error that says what to do.
fn check_error_messages(digits: &Path) -> Result {
    let train = |device: &str| create_command(digits, &format!("--epochs 1 --device {device}"));
    expect_failure(&mut train("wgpu:99"), "there is no adapter 99")?;
    // The OpenGL backend is not built.
    expect_failure(train("wgpu").env("WGPU_BACKEND", "gl"), "install a Vulkan")?;
    run_command(train("auto").env("WGPU_BACKEND", "gl"))
}
