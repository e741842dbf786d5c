//! Step size selection, after Hairer, Nørsett and Wanner. None of its values has derivatives.

use super::methods::{Components, add_weighted, evaluate_slope};
use crate::expr::TracedFunction;
use crate::{Expr, Result};

/// Steps are this fraction of the size that is predicted to meet the tolerances exactly.
const SAFETY_FACTOR: f64 = 0.9;
const MIN_GROWTH: f64 = 0.2;
const MAX_GROWTH: f64 = 10.0;
/// A squared error below this shows a solution at rest, or a polynomial. It says nothing about the
/// error of the derivatives, which the same steps integrate.
const NEGLIGIBLE_SQUARED_ERROR: f64 = 1e-16;
/// Steps with a negligible error do not grow beyond this fraction of the whole interval.
const MIN_STEPS_AT_REST: usize = 128;

#[derive(Clone, Copy)]
pub(super) struct StepController<'g> {
    pub(super) relative: f64,
    pub(super) absolute: f64,
    pub(super) epsilon: f64,
    /// The power of the step size to which the error estimate is proportional.
    pub(super) error_order: f64,
    pub(super) max_steps: usize,
    pub(super) max_step_size: f64,
    pub(super) element_count: Expr<'g>,
    pub(super) start_time: Expr<'g>,
    pub(super) end_time: Expr<'g>,
    /// 1 if time increases, and -1 otherwise. Step sizes are magnitudes.
    pub(super) direction: Expr<'g>,
}

impl<'g> StepController<'g> {
    /// Returns whether the integration reaches `time` before `other`.
    pub(super) fn is_before(self, time: Expr<'g>, other: Expr<'g>) -> Expr<'g> {
        ((other - time) * self.direction).greater(0.0)
    }

    /// Returns whether a step of `step_size` advances `time` by more than its rounding error.
    pub(super) fn can_advance(self, time: Expr<'g>, step_size: Expr<'g>) -> Expr<'g> {
        step_size.greater(time.abs() * (4.0 * self.epsilon))
    }

    /// Returns the time at which a step ends. The last one ends exactly at the end time.
    pub(super) fn compute_next_time(self, time: Expr<'g>, step_size: Expr<'g>) -> Expr<'g> {
        let next = time + self.direction * step_size;
        self.is_before(next, self.end_time).select(next, self.end_time)
    }

    /// Returns the mean square of `values`, in units of the tolerance between the two states.
    pub(super) fn compute_squared_norm(
        self,
        values: &[Expr<'g>],
        [state, next_state]: [&[Expr<'g>]; 2],
    ) -> Expr<'g> {
        let sum_squares = |index: usize| {
            let magnitude = state[index].abs().maximum(next_state[index].abs());
            (values[index] / (magnitude * self.relative + self.absolute)).square().sum(..)
        };
        (1..values.len()).map(sum_squares).fold(sum_squares(0), |a, b| a + b) / self.element_count
    }

    /// Returns the step size that follows one of `step_size`. A NaN error shrinks it.
    pub(super) fn select_next_size(self, step_size: Expr<'g>, squared_error: Expr<'g>) -> Expr<'g> {
        let ideal_growth = SAFETY_FACTOR * squared_error.pow(-0.5 / self.error_order);
        let growth = ideal_growth.greater(MIN_GROWTH).select(ideal_growth, MIN_GROWTH);
        let next = step_size * growth.minimum(MAX_GROWTH);
        let size_at_rest = self.compute_span() / MIN_STEPS_AT_REST.min(self.max_steps.div_ceil(2));
        let is_at_rest = squared_error.less(NEGLIGIBLE_SQUARED_ERROR);
        is_at_rest
            .select(next.minimum(size_at_rest.maximum(step_size)), next)
            .minimum(self.max_step_size)
    }

    /// Estimates the first step size from the slope and its change over one Euler step.
    pub(super) fn select_initial_size(
        self,
        derivative: &TracedFunction<'g>,
        state: &Components<'g>,
        slope: &Components<'g>,
    ) -> Result<Expr<'g>> {
        let compute_norm = |values: &[_]| self.compute_squared_norm(values, [state; 2]).sqrt();
        let (state_norm, slope_norm, span) =
            (compute_norm(state), compute_norm(slope), self.compute_span());
        let is_measurable = state_norm.minimum(slope_norm).greater(1e-5);
        let probe_size =
            is_measurable.select(0.01 * state_norm / slope_norm, 1e-6 * span).minimum(span);

        let step = self.direction * probe_size;
        let probe = add_weighted(state, step, &[1.0], std::slice::from_ref(slope));
        let probe_slope = evaluate_slope(derivative, self.start_time + step, &probe)?;
        let change: Vec<_> = probe_slope.iter().zip(slope).map(|(&a, &b)| a - b).collect();
        let rate = slope_norm.maximum(compute_norm(&change) / probe_size);
        let size = (0.01 / rate).pow(self.error_order.recip()).minimum(100.0 * probe_size);

        let min_size = (self.start_time.abs() * 16.0 + span * self.epsilon) * self.epsilon;
        let size = size.is_nan().select(probe_size, size);
        Ok(size.greater(min_size).select(size, min_size).minimum(self.max_step_size))
    }

    fn compute_span(self) -> Expr<'g> {
        (self.end_time - self.start_time).abs()
    }
}
