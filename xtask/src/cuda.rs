//! Tests the CUDA backend.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::cargo::{Features, capture_stdout, create_command, expect_failure, run_command};
use crate::emulator::Emulator;
use crate::{Result, ensure};

/// On the emulator each plan runs two compilers. These tests create hundreds of plans that are similar
/// to those of other tests, or run millions of iterations.
const TOO_SLOW_TO_EMULATE: [&str; 4] = [
    "long_sums_in_gradients",
    "vmap_matches_loop_over_batch",
    "nested_control_flow_matches_unrolled_reference",
    "min_budget_results_are_bit_identical",
];
/// The seeds of the random graph tests.
const EMULATED_SEEDS: &str = "0..12";
/// These run again on an emulated GPU with slow TF32, where f32 goes to cuBLASLt and cuDNN.
const F32_LIBRARY_TESTS: &str = "library_matmul library_convolutions_and_their autotuning";
/// The ignored tests that need particular hardware, each with the emulator setting that it needs.
const HARDWARE_TESTS: [(&str, &str, &str); 3] = [
    ("parameters_move_between_gpus", "EMULATOR_DEVICES", "2"),
    ("bf16_matmuls_run_without_bf16_tensor_cores", "EMULATOR_CAPABILITY", "75"),
    ("attention_runs_without_wgmma", "EMULATOR_CAPABILITY", "80"),
];
const MPI_HARDWARE_TEST: (&str, &str, &str) =
    ("ranks_with_own_gpus_train_and_fail_together", "EMULATOR_DEVICES", "2");

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Use the emulator even if there is a GPU.
    #[arg(long)]
    emulator: bool,
    /// Only copy the binaries that `benches/peers/gpu.py` needs to this directory, to test and
    /// benchmark a GPU on a machine without Rust.
    #[arg(long)]
    bundle: Option<PathBuf>,
    #[command(flatten)]
    features: Features,
    /// Run only the tests whose names contain one of these, including the slow ones.
    filters: Vec<String>,
}

pub(crate) fn check_backend(
    Options { emulator: must_emulate, bundle, features, filters }: Options,
) -> Result {
    if let Some(directory) = bundle {
        return write_bundle(&directory, &features);
    }
    let emulator = Emulator::build()?;
    let has_gpu = !must_emulate
        && Command::new("nvidia-smi").output().is_ok_and(|output| output.status.success());
    eprintln!("running on {}", if has_gpu { "the GPU" } else { "the emulator" });
    let suite = features.build_executable("--test graph")?;
    let mut tests = Command::new(&suite);
    tests.env("TENSOR_DEVICE", "cuda").args(&filters);
    if !has_gpu {
        emulator.configure_command(&mut tests)?.env("GRAPH_SEEDS", EMULATED_SEEDS);
    }
    if !has_gpu && filters.is_empty() {
        tests.args(TOO_SLOW_TO_EMULATE.iter().flat_map(|name| ["--skip", name]));
    }
    run_command(&mut tests)?;
    let mut library_tests = create_command(&suite, F32_LIBRARY_TESTS);
    emulator.configure_command(&mut library_tests)?.env("TENSOR_DEVICE", "cuda");
    run_command(library_tests.env("EMULATOR_CAPABILITY", "89"))?;
    let mpi_test = features.all_features.then_some(MPI_HARDWARE_TEST);
    for (name, variable, value) in HARDWARE_TESTS.into_iter().chain(mpi_test) {
        let mut test = create_command(&suite, &format!("--ignored {name}"));
        let report = capture_stdout(emulator.configure_command(&mut test)?.env(variable, value))?;
        ensure(
            str::from_utf8(&report)?.contains(" 1 passed"),
            &format!("no test is named {name}"),
        )?;
    }
    let mut models = Command::new(features.build_executable("--bin check_models")?);
    run_command(if has_gpu { &mut models } else { emulator.configure_command(&mut models)? })?;
    let digits = features.build_executable("--example digits")?;
    check_training_matches_cpu(&digits, &emulator)?;
    check_error_messages(&digits, &emulator, has_gpu)
}

fn write_bundle(directory: &Path, features: &Features) -> Result {
    fs::create_dir_all(directory)?;
    let build = |target: &str| {
        features.build_executable(&format!("--release --features benches/pretrained {target}"))
    };
    fs::copy(build("--test graph")?, directory.join("suite"))?;
    for name in ["check_models", "families", "generation"] {
        fs::copy(build(&format!("--bin {name}"))?, directory.join(name))?;
    }
    Ok(())
}

fn create_training_command(digits: &Path, device: &str) -> Command {
    create_command(digits, &format!("--epochs 1 --device {device}"))
}

fn check_training_matches_cpu(digits: &Path, emulator: &Emulator) -> Result {
    let expected = capture_stdout(&mut create_training_command(digits, "cpu"))?;
    let mut training = create_training_command(digits, "cuda");
    let actual = capture_stdout(emulator.configure_command(&mut training)?)?;
    ensure(actual == expected, "the accuracy on the emulator differs from the CPU's")?;
    // Without NVRTC, this run succeeds only if every kernel is cached.
    let cached = capture_stdout(training.env("EMULATOR_NVRTC", "none"))?;
    ensure(cached == expected, "the accuracy with cached kernels differs from the CPU's")
}

/// Checks that each unmet requirement gives an error that says what to do.
fn check_error_messages(digits: &Path, emulator: &Emulator, has_gpu: bool) -> Result {
    let train = |device| create_training_command(digits, device);
    expect_failure(emulator.configure_command(&mut train("cuda:1"))?, "there is no GPU 1")?;
    for (variable, value, expected) in [
        ("EMULATOR_DRIVER", "12020", "install one for 12.3"),
        // Only CUDA 13's libraries are installed, which this driver cannot run.
        ("EMULATOR_DRIVER", "12080", "install libnvrtc.so.12 from"),
        ("EMULATOR_CAPABILITY", "61", "compute capability 6.1"),
        ("EMULATOR_MEMORY", "100000", "use a smaller batch"),
    ] {
        // A machine with a GPU may have CUDA 12's libraries.
        if !(has_gpu && value == "12080") {
            expect_failure(
                emulator.configure_command(&mut train("cuda"))?.env(variable, value),
                expected,
            )?;
        }
    }
    if has_gpu {
        return Ok(());
    }
    let libraries = tempfile::tempdir()?;
    let mut training = train("cuda");
    expect_failure(
        training.env("LD_LIBRARY_PATH", libraries.path()),
        "no NVIDIA driver was found",
    )?;
    fs::copy(emulator.directory.join("libcuda.so"), libraries.path().join("libcuda.so"))?;
    expect_failure(&mut training, "nvrtc was not found")
}
