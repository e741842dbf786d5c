//! Complex numbers, special functions and other scientific ops, beyond the cases in `ops/cases.rs`.

mod complex;
mod custom_ops;
mod custom_rules;
mod distributions;
#[cfg(feature = "linalg")]
mod factorizations;
#[cfg(feature = "linalg")]
mod linalg;
#[cfg(feature = "solvers")]
mod linear_solvers;
mod loop_plans;
#[cfg(feature = "solvers")]
mod nonlinear_solvers;
#[cfg(feature = "solvers")]
mod ode;
mod order_statistics;
#[cfg(feature = "fft")]
mod signal;
mod special;
