//! Runs the comparison with PyTorch and JAX, whose scripts are in `benches/peers`.

use std::path::PathBuf;

use crate::{Result, cargo};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// A Python that has the packages of benches/peers/requirements.txt. Without one, they are
    /// installed under target/peers.
    #[arg(long)]
    python: Option<PathBuf>,
    /// Any of tiny, mlp, cnn, lstm, gpt and pinn; by default all, and then the eight
    /// families of models, the scientific programs and the operations on tensors.
    workloads: Vec<String>,
}

pub(crate) fn run_benchmarks(Options { python, workloads }: Options) -> Result {
    let python = python.map_or_else(install_peers, Ok)?;
    cargo::run_command(&mut cargo::create_cargo_command(
        "build --release --package benches --bin step",
    ))?;
    for script in
        ["benches/peers/compare.py --chart target/speed.svg", "benches/peers/variations.py"]
    {
        cargo::run_command(cargo::create_command(&python, script).args(&workloads))?;
    }
    if workloads.is_empty() {
        for script in [
            "families/compare.py",
            "science.py",
            "science_recurrences.py",
            "science_applications.py",
            "arrays.py",
        ] {
            cargo::run_command(&mut cargo::create_command(
                &python,
                &format!("benches/peers/{script}"),
            ))?;
        }
    }
    Ok(())
}

fn install_peers() -> Result<PathBuf> {
    let directory = cargo::workspace_root().join("target/peers");
    let python = directory.join(if cfg!(windows) { "Scripts/python.exe" } else { "bin/python" });
    if !python.exists() {
        cargo::run_command(cargo::create_command("python3", "-m venv").arg(&directory))?;
    }
    cargo::run_command(&mut cargo::create_command(
        &python,
        "-m pip install --quiet -r benches/peers/requirements.txt",
    ))?;
    Ok(python)
}
