//! The training workloads that the benchmarks time, written against the public API.

pub mod families;
mod lorenz;
mod measure;
mod models;
mod seeded;
mod weights;
mod workload;

pub use lorenz::lorenz_rk4_step;
pub use measure::{measure_repeatedly, measure_seconds, median, peak_rss_mib, to_exit_code};
pub use workload::Workload;

/// The result of a benchmark's fallible call.
pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;
