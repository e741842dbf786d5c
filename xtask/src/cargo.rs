//! Runs Cargo and other programs in the workspace root.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::Value;

use crate::{Result, ensure};

/// Returns the command `cargo ARGUMENTS`. `arguments` is split at whitespace.
pub(crate) fn create_cargo_command(arguments: &str) -> Command {
    create_command(std::env::var_os("CARGO").unwrap_or_else(|| "cargo".into()), arguments)
}

/// Returns the command `PROGRAM ARGUMENTS`. `arguments` is split at whitespace.
pub(crate) fn create_command(program: impl AsRef<OsStr>, arguments: &str) -> Command {
    let mut command = Command::new(program);
    command.args(arguments.split_whitespace()).current_dir(workspace_root());
    command
}

pub(crate) fn workspace_root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

/// The feature selection. All checks select the whole workspace, so that they share one build.
#[derive(clap::Args)]
pub(crate) struct Features {
    /// Also enable the features that need an MPI library, or that only examples use.
    #[arg(long)]
    pub(crate) all_features: bool,
}

impl Features {
    /// Returns the Cargo arguments that select the packages and features.
    pub(crate) fn cargo_arguments(&self) -> &'static str {
        match self.all_features {
            true => "--locked --workspace --all-features",
            // The default features of `benches` add `cuda` and `jit`.
            false => {
                "--locked --workspace --features manual/onnx,manual/plot,manual/pretrained-local,manual/solvers"
            }
        }
    }

    /// Builds the one executable that `target` selects, such as `--example digits`.
    pub(crate) fn build_executable(&self, target: &str) -> Result<PathBuf> {
        let name = target.rsplit(' ').next().unwrap_or(target);
        let artifacts = self.build_artifacts(target)?;
        let artifact = artifacts.iter().find(|artifact| artifact["target"]["name"] == name);
        let path = artifact.and_then(|artifact| artifact["executable"].as_str());
        Ok(path.ok_or_else(|| format!("Cargo reported no executable for `{target}`"))?.into())
    }

    /// Builds `targets`, and returns Cargo's JSON messages about them and their dependencies.
    pub(crate) fn build_artifacts(&self, targets: &str) -> Result<Vec<Value>> {
        let selection = self.cargo_arguments();
        let arguments =
            format!("build --message-format json-render-diagnostics {selection} {targets}");
        let output = capture_stdout(&mut create_cargo_command(&arguments))?;
        let messages = serde_json::Deserializer::from_slice(&output).into_iter::<Value>().flatten();
        Ok(messages.filter(|message| message["reason"] == "compiler-artifact").collect())
    }
}

/// Runs `command` with its output on the terminal. A nonzero exit status is an error.
pub(crate) fn run_command(command: &mut Command) -> Result {
    capture_stdout(command.stdout(Stdio::inherit())).map(drop)
}

/// Runs `command`, and returns its standard output. A nonzero exit status is an error.
pub(crate) fn capture_stdout(command: &mut Command) -> Result<Vec<u8>> {
    let arguments: Vec<_> = command.get_args().map(OsStr::to_string_lossy).collect();
    let program = Path::new(command.get_program()).file_name().unwrap_or_default();
    let command_line = format!("{} {}", program.display(), arguments.join(" "));
    eprintln!("$ {command_line}");
    let output = command.stderr(Stdio::inherit()).output()?;
    if !output.status.success() {
        return Err(format!("`{command_line}` failed ({})", output.status).into());
    }
    Ok(output.stdout)
}

/// Runs `command`, which must exit with status 1 and print `expected` to its standard error.
pub(crate) fn expect_failure(command: &mut Command, expected: &str) -> Result {
    let output = command.output()?;
    let message = String::from_utf8(output.stderr)?;
    ensure(
        output.status.code() == Some(1) && message.contains(expected),
        &format!("expected exit status 1 and `{expected}`, got {} and `{message}`", output.status),
    )
}
