//! Tests the examples that are meant to be used as commands.

use std::fs;
use std::path::Path;

use crate::cargo::{Features, capture_stdout, create_command, run_command};
use crate::{Result, ensure};

const MIN_ACCURACY: f64 = 0.96;

pub(crate) fn check_examples(features: &Features) -> Result {
    let digits = features.build_executable("--example digits")?;
    check_accuracy(&capture_stdout(&mut create_command(digits, ""))?)?;
    check_convert(&features.build_executable("--example convert")?)
}

/// Checks the last line that the digits example prints.
pub(crate) fn check_accuracy(output: &[u8]) -> Result {
    let line = str::from_utf8(output)?.lines().last().unwrap_or_default();
    eprintln!("{line}");
    let accuracy: f64 = line.trim_start_matches("test accuracy ").parse()?;
    ensure(
        accuracy >= MIN_ACCURACY,
        &format!("expected an accuracy of {MIN_ACCURACY}, got {accuracy}"),
    )
}

fn check_convert(executable: &Path) -> Result {
    let directory = tempfile::tempdir()?;
    let path = |name: &str| directory.path().join(name);
    let convert = |arguments| {
        let mut command = create_command(executable, arguments);
        command.current_dir(&directory);
        command
    };
    fs::write(path("a.CSV"), "x;y\n1,5;2\n3;4\n")?;
    for arguments in ["a.CSV b.npy", "b.npy c.safetensors", "c.safetensors d.ckpt", "d.ckpt e.csv"]
    {
        run_command(&mut convert(arguments))?;
    }
    ensure(fs::read(path("e.csv"))? == b"1.5,2.0\n3.0,4.0\n", "the round trip changed the values")?;
    let summary = String::from_utf8(capture_stdout(&mut convert("d.ckpt"))?)?;
    let has_type = summary.contains("f64") && summary.contains("(2,2)");
    ensure(has_type, &format!("expected f64 and (2,2) in the summary, got `{summary}`"))?;

    fs::write(path("truncated.npy"), &fs::read(path("b.npy"))?[..40])?;
    let failure = convert("truncated.npy output.npz").output()?;
    let message = String::from_utf8(failure.stderr)?;
    ensure(
        failure.status.code() == Some(1) && message.contains("truncated.npy"),
        &format!(
            "expected exit status 1 and the file name, got {} and `{message}`",
            failure.status
        ),
    )?;
    ensure(!path("output.npz").exists(), "a failed conversion left an output file")
}
