//! Keeps the derivatives of an explicit method accurate if it starts at an equilibrium.
//!
//! An unstable step amplifies the error estimate, which then shrinks the next one. At an equilibrium
//! there is nothing to amplify, but the derivatives of the solution would still diverge.

use super::controller::StepController;
use super::methods::{Components, evaluate_slope, zip_with};
use crate::expr::TracedFunction;
use crate::solvers::state::{concat_flattened, split_vector_like};
use crate::{Expr, Result};

/// At this product of its step size and the fastest rate, Dopri5 has a local error of about 1e-7.
const MAX_STEP_TIMES_RATE: f64 = 0.25;
const POWER_ITERATIONS: usize = 4;

/// The largest step size that resolves the fastest mode at the initial state.
pub(super) struct StabilityLimit<'g> {
    state: Components<'g>,
    step_size: Expr<'g>,
}

impl<'g> StabilityLimit<'g> {
    /// Returns `None` if `derivative` is not differentiable. The solution then is not either.
    pub(super) fn estimate(
        derivative: &TracedFunction<'g>,
        time: Expr<'g>,
        state: &[Expr<'g>],
    ) -> Option<Self> {
        let state: Vec<_> = state.iter().map(|x| x.stop_gradient()).collect();
        let rate =
            estimate_spectral_radius(&derivative.detach(), time.stop_gradient(), &state).ok()?;
        let step_size = rate.is_finite().select(MAX_STEP_TIMES_RATE / rate, f64::INFINITY);
        Some(Self { state, step_size: step_size.stop_gradient() })
    }

    /// Limits `step_size` while `state` is within the tolerance of the initial state.
    pub(super) fn limit_step_size(
        &self,
        controller: StepController<'g>,
        step_size: Expr<'g>,
        state: &[Expr<'g>],
    ) -> Expr<'g> {
        let change = zip_with(state, &self.state, |now, initial| now - initial);
        let has_moved = controller.compute_squared_norm(&change, [&self.state; 2]).greater(1.0);
        has_moved.select(step_size, step_size.minimum(self.step_size))
    }
}

/// Runs power iterations with the Jacobian of `derivative`. Returns the mean growth of the last two,
/// which cancels the alternation of an oscillator, or NaN if they reach zero.
fn estimate_spectral_radius<'g>(
    derivative: &TracedFunction<'g>,
    time: Expr<'g>,
    state: &[Expr<'g>],
) -> Result<Expr<'g>> {
    let (g, zero, vector) = (time.graph, time.zeros_like(), concat_flattened(state));
    // An irregular start has a part of every eigenvector.
    let start = g.arange(time.dtype()?, vector.dim(0)).square().cos();
    let iterations = g.scan_typed([start, zero, zero]).length(POWER_ITERATIONS);
    let ([_, earlier, last], ()) = iterations.run(|[direction, _, last], ()| {
        let vector = vector.variable();
        let slope = evaluate_slope(derivative, time, &split_vector_like(vector, state)?)?;
        let product = g.build_jvp(&[concat_flattened(&slope)], &[vector], &[direction])?[0];
        let growth = product.max_abs(..);
        Ok(([product / growth, last, growth], ()))
    })?;
    Ok((earlier * last).sqrt())
}
