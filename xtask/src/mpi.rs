//! Tests whole MPI jobs with the digits example. They need Open MPI, and use this machine only.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use crate::{Result, cargo, ensure};

/// More than two epochs, each of which ends with a short batch.
const STEPS: u64 = 100;
const TOLERANCE: f64 = 1e-4;
/// Past the example's first checkpoint.
const KILLED_AT_STEP: u64 = 130;
/// After this timeout `mpirun` kills the job, and the check fails.
const JOB_TIMEOUT: Duration = Duration::from_secs(300);

/// The loss of each step.
type Losses = BTreeMap<u64, f64>;

pub(crate) fn check_jobs() -> Result {
    let example =
        &cargo::Features { all_features: true }.build_executable("--example digits_mpi")?;
    check_sharded_training_matches_one_process(example)?;
    check_killed_job_resumes(example)
}

fn check_sharded_training_matches_one_process(example: &Path) -> Result {
    let expected = collect_losses(&mut create_job(example, 1, STEPS))?;
    for ranks in [2, 3] {
        let sharded = collect_losses(&mut create_job(example, ranks, STEPS))?;
        let differences = || expected.values().zip(sharded.values()).map(|(a, b)| (a - b).abs());
        let max_difference = differences().max_by(f64::total_cmp).unwrap_or(f64::NAN);
        eprintln!(
            "{ranks} ranks: bit-equal parameters, losses within {max_difference:.1e} of one process"
        );
        ensure(differences().count() as u64 == STEPS, "some losses are missing")?;
        ensure(
            max_difference <= TOLERANCE,
            &format!("expected losses within {TOLERANCE} of one process, got {max_difference}"),
        )?;
    }
    Ok(())
}

fn check_killed_job_resumes(example: &Path) -> Result {
    let directory = tempfile::tempdir()?;
    let checkpointed_job = |steps| {
        let mut job = create_job(example, 2, steps);
        job.arg("--checkpoint").arg(directory.path().join("digits.ckpt"));
        job
    };
    let last = kill_rank(
        checkpointed_job(u64::MAX).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?,
    )?;

    let resumed = collect_losses(&mut checkpointed_job(last + STEPS))?;
    let first = resumed.keys().next().copied().unwrap_or(0);
    eprintln!("a rank was killed after step {last}, and the job resumed with step {first}");
    ensure(first > 1, "the job did not resume from its checkpoint")?;
    let uninterrupted =
        collect_losses(&mut create_job(example, 2, last + STEPS))?.split_off(&first);
    ensure(
        resumed == uninterrupted,
        "the resumed job's losses differ from those of an uninterrupted job",
    )
}

/// Kills rank 1 of an endless job, checks that the job then fails, and returns its last step.
fn kill_rank(mut job: Child) -> Result<u64> {
    let (start, output) = (Instant::now(), job.stdout.take().ok_or("the job has no output")?);
    let (mut process_id, mut killed, mut last) = (None, false, 0);
    for line in BufReader::new(output).lines() {
        let line = line?;
        process_id = process_id.or(line.strip_prefix("rank 1 of 2 is process ").map(String::from));
        last = parse_loss(&line).map_or(last, |(step, _)| step);
        if let Some(process) = process_id.take_if(|_| last >= KILLED_AT_STEP) {
            let kill = format!("kill -KILL {}", process.parse::<u32>()?);
            killed = Command::new("sh").args(["-c", &kill]).status()?.success();
        }
    }
    let status = job.wait()?;
    ensure(killed, "the job ended before a rank was killed")?;
    ensure(start.elapsed() < JOB_TIMEOUT, "the job hung after a rank was killed")?;
    ensure(!status.success(), "the job reported success after a rank was killed")?;
    Ok(last)
}

fn create_job(example: &Path, ranks: usize, steps: u64) -> Command {
    let mut job = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../.ci/mpirun"));
    job.args(["--timeout", &JOB_TIMEOUT.as_secs().to_string(), "-n", &ranks.to_string()]);
    job.arg(example).args(["--steps", &steps.to_string()]);
    job
}

/// Runs a job to completion, after which the example fails unless all ranks have the same parameters.
fn collect_losses(job: &mut Command) -> Result<Losses> {
    let output = job.stderr(Stdio::inherit()).output()?;
    ensure(output.status.success(), &format!("{job:?} failed ({})", output.status))?;
    Ok(String::from_utf8(output.stdout)?.lines().filter_map(parse_loss).collect())
}

fn parse_loss(line: &str) -> Option<(u64, f64)> {
    let (step, loss) = line.strip_prefix("step ")?.split_once(" loss ")?;
    Some((step.parse().ok()?, loss.parse().ok()?))
}
