//! Solvers for differential, nonlinear and linear equations. They are ordinary graph code, so they
//! have derivatives, `vmap` and a stored form, and run on every device.

mod implicit;
mod krylov;
mod least_squares;
mod linear;
mod nonlinear;
mod ode;
mod roots;
mod sde;
mod state;
mod tridiagonal;

use tensor_core::DType::{self, I64};

pub use linear::LinearSolver;
pub use nonlinear::NonlinearSolver;
pub use ode::{Crossing, OdeMethod, OdeSolution, OdeSolver};
pub use sde::EulerMaruyama;

use crate::error::ensure;
use crate::expr::get_epsilon;
use crate::ir::ValueCheck;
use crate::{Dim, Expr, Result};

/// Rejects tolerances that rounding errors in `dtype` could exceed.
fn validate_tolerances(relative: f64, absolute: f64, dtype: DType) -> Result<()> {
    let min_relative = 4.0 * get_epsilon(dtype);
    ensure!(
        (min_relative..1.0).contains(&relative),
        "the relative tolerance must be in [{min_relative:.1e}, 1) for {dtype}, got {relative:e}"
    );
    ensure!(
        absolute > 0.0 && absolute.is_finite(),
        "the absolute tolerance must be positive and finite, got {absolute:e}"
    );
    Ok(())
}

/// Returns whether the i64 scalar `failure_code` is 0. Unless `allows_failure`, any other code
/// fails the run with the message of `check`.
///
/// Results must be selected by the returned value, so that neither they nor their derivatives can
/// be computed without the check.
fn check_success(failure_code: Expr<'_>, check: ValueCheck, allows_failure: bool) -> Expr<'_> {
    let build_check = || failure_code.check_index_bounds(Dim::ONE);
    if allows_failure {
        failure_code
    } else {
        failure_code.graph.group(check.group_name(), build_check)
    }
    .equal(0)
}

/// The last iterate of an iterative method.
#[derive(Clone, Copy)]
struct Iterate<'g> {
    x: Expr<'g>,
    has_converged: Expr<'g>,
    /// An i64.
    iteration_count: Expr<'g>,
}

impl<'g> Iterate<'g> {
    /// Returns the solution. Without convergence it is NaN if `allows_failure`, or fails the run.
    fn into_solution(self, allows_failure: bool) -> Expr<'g> {
        self.into_checked_solution(ValueCheck::Convergence, allows_failure)
    }

    /// Like [`into_solution`](Self::into_solution), with the message of `check`.
    fn into_checked_solution(self, check: ValueCheck, allows_failure: bool) -> Expr<'g> {
        let failure_code = self.has_converged.select(0, self.iteration_count.cast(I64) + 1);
        check_success(failure_code, check, allows_failure).select(self.x, f64::NAN)
    }
}

/// Returns `times`, with a run-time check that they are finite and sorted.
fn check_times<'g>(times: Expr<'g>, dtype: DType, allows_decreasing: bool) -> Result<Expr<'g>> {
    let ty = times.ty()?;
    ensure!(
        ty.dtype == dtype && ty.shape.len() == 1 && ty.shape[0].fixed() != Some(0),
        "`times` must be a non-empty vector of {dtype}, as the state is, got {ty}"
    );
    let intervals = times.diff(0);
    let is_decreasing = intervals.less_equal(0.0).all(..) & allows_decreasing;
    let is_sorted = intervals.greater_equal(0.0).all(..) | is_decreasing;
    let failure_code = (!(is_sorted & times.is_finite().all(..))).cast(I64);
    Ok(check_success(failure_code, ValueCheck::Times, false).select(times, f64::NAN))
}
