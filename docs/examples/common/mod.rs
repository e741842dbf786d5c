//! Helpers shared by the training examples.

use std::process::ExitCode;

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};

/// Creates a progress bar with `steps` steps, which is only drawn on a terminal.
pub(crate) fn create_progress_bar(steps: u64) -> Result<ProgressBar> {
    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len}, {eta} left  {msg}")?;
    Ok(ProgressBar::new(steps).with_style(style))
}

/// Converts `result` to an exit code, printing an error and its causes on one line.
pub(crate) fn to_exit_code(result: Result<()>) -> ExitCode {
    let Err(error) = result else { return ExitCode::SUCCESS };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}
