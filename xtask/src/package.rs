//! Packages the crates, and uses them from outside the checkout.

use std::fs::{self, File};
use std::path::Path;

use flate2::read::GzDecoder;

use crate::layers::LAYERS;
use crate::{Result, cargo};

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The manifest of the digits example, without the dependencies on this project.
const MANIFEST: &str = r#"
[package]
name = "digits"
edition = "2024"

[[bin]]
name = "digits"
path = 'EXAMPLES/digits.rs'

[dependencies]
anyhow = "1"
clap = { version = "4", features = ["derive", "env"] }
indicatif = "0.18"
tempfile = "3"
"#;

pub(crate) fn check_packages() -> Result {
    let (root, outside) = (cargo::workspace_root().canonicalize()?, tempfile::tempdir()?);
    let target = root.join("target/outside");
    // The checks below are the verification.
    let mut package =
        cargo::create_cargo_command("package --locked --allow-dirty --no-verify --target-dir");
    cargo::run_command(package.arg(&target).args(LAYERS.map(|name| format!("--package={name}"))))?;
    for name in LAYERS {
        let package_file = File::open(target.join(format!("package/{name}-{VERSION}.crate")))?;
        tar::Archive::new(GzDecoder::new(package_file)).unpack(&outside)?;
        let directory = outside.path().join(name);
        fs::rename(outside.path().join(format!("{name}-{VERSION}")), &directory)?;
        for file in ["LICENSE-APACHE", "LICENSE-MIT", "README.md"] {
            if fs::read(directory.join(file))? != fs::read(root.join(file))? {
                return Err(format!("{name} has a {file} that differs from the workspace's").into());
            }
        }
    }

    let patches = LAYERS.map(|name| format!("{name} = {{ path = \"../{name}\" }}\n")).concat();
    let packages =
        format!("{}[patch.crates-io]\n{patches}", format_dependencies(&format!("{VERSION:?}")));
    check_digits(&outside.path().join("from-packages"), &packages, &target)?;
    // This sees only what is committed.
    let git = format_dependencies(&format!("{{ git = 'file://{}' }}", root.display()));
    check_digits(&outside.path().join("from-git"), &git, &target)
}

fn format_dependencies(source: &str) -> String {
    format!("tensor-graph = {source}\ntensor-io = {source}\n")
}

fn check_digits(directory: &Path, dependencies: &str, target: &Path) -> Result {
    fs::create_dir(directory)?;
    let examples = cargo::workspace_root().join("docs/examples");
    let manifest = MANIFEST.replace("EXAMPLES", &examples.display().to_string());
    fs::write(directory.join("Cargo.toml"), manifest + dependencies)?;
    // Starting from the versions that are tested keeps the check repeatable.
    fs::copy(cargo::workspace_root().join("Cargo.lock"), directory.join("Cargo.lock"))?;
    // Type checking finds missing files and dependencies. `cargo xtask ci` runs the same code.
    let mut check = cargo::create_cargo_command("check --target-dir");
    cargo::run_command(check.arg(target).current_dir(directory))
}
