//! Per-instruction profiling.

use std::fmt;
use std::time::Duration;

use tensor_ops::kernel::MAX_THREADS;

use super::Plan;
use crate::Device;
use crate::backend::{NestedTimings, Recorder};
use crate::plan::InstructionText;

/// The number of runs that are recorded. Their median is robust to occasional interruptions.
const MAX_RECORDED_RUNS: usize = 63;
const SIMULATION_PERIOD: usize = 8;

/// The time spent in each instruction of a runner's last plan, as the median over recent runs. It
/// prints as a table, with the source line of each instruction. A loop's time is attributed to the
/// instructions of its body by sampling its iterations. See
/// [`Runner::profile`](crate::Runner::profile).
#[derive(Clone, Debug)]
pub struct Profile {
    lines: Vec<InstructionText>,
    /// For each recorded run, the time of each instruction.
    times: Vec<Vec<Duration>>,
    /// For each recorded run, the sampled times of the instructions of loop bodies.
    nested_timings: Vec<NestedTimings>,
    timed_runs: usize,
    runs: usize,
    /// For a CPU plan, the time on one thread and the simulated time on the maximum thread count.
    simulated_times: Option<[Option<Duration>; 2]>,
}

impl Profile {
    pub(super) fn new(plan: &Plan, device: Device) -> Self {
        let lines = plan.0.executable.outline().format_instructions();
        let times = vec![vec![Duration::ZERO; lines.len()]; MAX_RECORDED_RUNS];
        let simulated_times = device.is_host().then_some([None; 2]);
        Self {
            lines,
            times,
            nested_timings: vec![NestedTimings::default(); MAX_RECORDED_RUNS],
            timed_runs: 0,
            runs: 0,
            simulated_times,
        }
    }

    pub(super) fn create_next_run_recorder(&mut self) -> Recorder<'_> {
        self.runs += 1;
        match (&mut self.simulated_times, self.runs % SIMULATION_PERIOD) {
            (Some([min_time, _]), 2) => Recorder::CriticalPath { thread_count: 1, min_time },
            (Some([_, min_time]), 3) => {
                Recorder::CriticalPath { thread_count: MAX_THREADS, min_time }
            }
            _ => {
                let slot = self.timed_runs % MAX_RECORDED_RUNS;
                self.timed_runs += 1;
                self.nested_timings[slot].clear();
                Recorder::PerInstruction(&mut self.times[slot], &self.nested_timings[slot])
            }
        }
    }

    /// Returns a run's work divided by its critical path: the maximum speedup over one core,
    /// ignoring memory bandwidth. It is available on the CPU from the third run.
    pub fn parallelism(&self) -> Option<f64> {
        // Two of every eight runs measure it, each on one thread. The first runs the
        // single-threaded schedule. The second partitions each job for 256 threads, and counts only
        // the slowest partition, plus one microsecond of dispatch overhead.
        let [work, path] = self.simulated_times?;
        Some(work?.div_duration_f64(path?))
    }

    /// Returns the text and the time of each instruction, in order.
    pub fn instructions(&self) -> impl ExactSizeIterator<Item = (String, Duration)> {
        self.lines
            .iter()
            .enumerate()
            .map(|(index, line)| (line.to_string(), self.median_time(index)))
    }

    fn median_time(&self, instruction: usize) -> Duration {
        self.compute_median(|run| self.times[run][instruction])
    }

    /// Returns the median of `get_time` over the indices of the recorded runs.
    fn compute_median(&self, get_time: impl Fn(usize) -> Duration) -> Duration {
        let run_count = self.timed_runs.clamp(1, MAX_RECORDED_RUNS);
        let mut times: Vec<_> = (0..run_count).map(get_time).collect();
        *times.select_nth_unstable(run_count / 2).1
    }

    /// Writes the row of an instruction that takes `micros` of `total_micros`, and its body's rows.
    fn write_rows(
        &self,
        f: &mut fmt::Formatter<'_>,
        InstructionText { heading, origin, body, .. }: &InstructionText,
        [micros, total_micros]: [f64; 2],
        depth: usize,
    ) -> fmt::Result {
        let (percent, indent) = (micros / total_micros * 100.0, "    ".repeat(depth));
        writeln!(f, "{micros:10.2} us {percent:5.1}%  {indent}{heading}  # {origin}")?;
        let sampled = |inner: &InstructionText| {
            self.compute_median(|run| self.nested_timings[run].total_time(inner.id)).as_secs_f64()
        };
        let sampled_total = body.iter().map(sampled).sum::<f64>().max(f64::MIN_POSITIVE);
        body.iter().try_for_each(|inner| {
            self.write_rows(
                f,
                inner,
                [sampled(inner) / sampled_total * micros, total_micros],
                depth + 1,
            )
        })
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let micros: Vec<_> = (0..self.lines.len())
            .map(|index| self.median_time(index).as_secs_f64() * 1e6)
            .collect();
        let total_micros = micros.iter().sum();
        for (line, micros) in self.lines.iter().zip(micros) {
            self.write_rows(f, line, [micros, total_micros], 0)?;
        }
        write!(f, "{total_micros:10.2} us in all")?;
        self.parallelism()
            .iter()
            .try_for_each(|ratio| write!(f, "; work over critical path {ratio:.1}"))
    }
}
