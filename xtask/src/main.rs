//! The project's checks, run as `cargo xtask COMMAND`.

mod backends;
mod bench;
mod cargo;
mod ci;
mod cuda;
mod emulator;
mod examples;
mod layers;
mod modules;
mod mpi;
mod package;
mod release;
mod sanitize;
mod wgpu;

use std::process::ExitCode;

use clap::Parser;

use self::cargo::Features;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// The project's checks.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Check layers, formatting, lints, tests, doctests, examples and documentation.
    Ci(Features),
    /// Check that no crate, and no module of tensor-graph, depends on a higher one.
    Layers,
    /// Run the code in the last release's manual and rustdoc against the current crates.
    Release(Features),
    /// Benchmark the training workloads against PyTorch and JAX, and then their variations.
    Bench(bench::Options),
    /// Test the CUDA backend, on a GPU if there is one and otherwise on the emulator. Requires g++,
    /// and Python's pip to download NVRTC.
    Cuda(cuda::Options),
    /// Test multi-process jobs on this machine. Requires Open MPI.
    Mpi,
    /// Package the crates, and type-check the digits example against the packages and against git.
    Package,
    /// Run the tests of the kernels and the executor under AddressSanitizer.
    Sanitize(sanitize::Options),
    /// Test the wgpu backend. Requires a driver, such as Mesa's lavapipe, which needs no GPU.
    Wgpu(wgpu::Options),
}

fn main() -> ExitCode {
    let result = match Task::parse() {
        Task::Bench(options) => bench::run_benchmarks(options),
        Task::Ci(features) => ci::run_checks(&features),
        Task::Cuda(options) => cuda::check_backend(options),
        Task::Layers => layers::check_layers(),
        Task::Mpi => mpi::check_jobs(),
        Task::Package => package::check_packages(),
        Task::Release(features) => release::run_released_doctests(&features),
        Task::Sanitize(options) => sanitize::run_sanitized_tests(options),
        Task::Wgpu(options) => wgpu::check_backend(options),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn ensure(condition: bool, message: &str) -> Result {
    if condition { Ok(()) } else { Err(message.into()) }
}
