//! Timing and reporting helpers for the benchmark binaries.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use crate::Result;

/// Converts `result` to an exit code, printing the error if there is one.
pub fn to_exit_code(result: Result<()>) -> ExitCode {
    result
        .inspect_err(|error| eprintln!("error: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

/// Returns the wall-clock time of `operation` in seconds.
///
/// # Errors
/// Returns the error of `operation`.
pub fn measure_seconds<T>(operation: impl FnOnce() -> Result<T>) -> Result<f64> {
    let start = Instant::now();
    operation().map(|_| start.elapsed().as_secs_f64())
}

/// Repeats `operation` for 0.4 seconds and at least three times. Returns each time in seconds.
///
/// # Errors
/// Returns the first error of `operation`.
pub fn measure_repeatedly(mut operation: impl FnMut() -> Result<()>) -> Result<Vec<f64>> {
    let (started, mut times) = (Instant::now(), Vec::new());
    while times.len() < 3 || started.elapsed() < Duration::from_millis(400) {
        times.push(measure_seconds(&mut operation)?);
    }
    Ok(times)
}

/// Returns the median of `values`, which must not be empty.
pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_unstable_by(f64::total_cmp);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}

/// Returns the peak resident set size of this process in MiB, or `None` outside Linux.
pub fn peak_rss_mib() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes: u64 = status.split_once("VmHWM:")?.1.split_whitespace().next()?.parse().ok()?;
    Some(kibibytes / 1024)
}
