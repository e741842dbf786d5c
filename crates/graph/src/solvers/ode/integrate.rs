//! The loops of an integration: a scan over the output times, around while loops over the steps.
//!
//! Derivatives are those of the accepted steps, with the step sizes held constant.

use std::slice;

use tensor_core::DType::{Bool, I64};

use super::controller::StepController;
use super::methods::{Components, StepResult, add_weighted, evaluate_slope, zip_with};
use super::stability::StabilityLimit;
use super::{Crossing, OdeMethod, OdeSolution};
use crate::expr::{TracedFunction, replace_leaves};
use crate::ir::ValueCheck;
use crate::solvers::check_success;
use crate::solvers::implicit::{
    attach_implicit_derivatives, replace_derivatives, solve_dense_adjoint,
};
use crate::solvers::roots::run_bisection;
use crate::solvers::state::StateLayout;
use crate::{Expr, ExprTree, Result, shape};

pub(super) struct Event<'g> {
    pub(super) crossing: Crossing,
    /// A scalar function of the time and the state.
    pub(super) function: TracedFunction<'g>,
}

pub(super) struct Integrator<'a, 'g> {
    pub(super) method: OdeMethod,
    pub(super) controller: StepController<'g>,
    pub(super) layout: &'a StateLayout<'g>,
    pub(super) derivative: TracedFunction<'g>,
    /// Set if the method is only stable for small steps.
    pub(super) stability_limit: Option<StabilityLimit<'g>>,
    pub(super) event: Option<Event<'g>>,
    pub(super) times: Expr<'g>,
}

/// The carry of the loops. Only `last_step` has derivatives.
#[derive(Clone)]
struct Progress<'g> {
    time: Expr<'g>,
    /// The size of the next step.
    step_size: Expr<'g>,
    /// The number of steps since the previous output time, as a float.
    step_count: Expr<'g>,
    /// Its interpolant is valid only after an accepted step.
    last_step: StepResult<'g>,
    /// The start time and the signed size of the last step.
    last_interval: [Expr<'g>; 2],
    /// The event function at `time`, and whether it crossed zero in the last step.
    event: Option<[Expr<'g>; 2]>,
}

impl<'g> ExprTree<'g> for Progress<'g> {
    fn map_leaves(self, function: &mut dyn FnMut(Expr<'g>) -> Expr<'g>) -> Self {
        let scalars = [self.time, self.step_size, self.step_count];
        let ([time, step_size, step_count], last_step, last_interval, event) =
            (scalars, self.last_step, self.last_interval, self.event).map_leaves(function);
        Self { time, step_size, step_count, last_step, last_interval, event }
    }
}

impl<'g> Progress<'g> {
    /// Returns `condition`, or false after an event.
    fn exclude_after_event(&self, condition: Expr<'g>) -> Expr<'g> {
        self.event.map_or(condition, |[_, has_crossed]| condition & !has_crossed)
    }
}

fn detach<'g, T: ExprTree<'g>>(tree: &T) -> T {
    tree.clone().map_leaves(&mut |x| x.stop_gradient())
}

fn mask_invalid<'g>(is_valid: Expr<'g>, values: Vec<Expr<'g>>) -> Vec<Expr<'g>> {
    values.map_leaves(&mut |x| is_valid.align_to_axis(x, 0).select(x, f64::NAN))
}

impl<'g> Integrator<'_, 'g> {
    pub(super) fn integrate(
        &self,
        initial_state: Components<'g>,
        allows_failure: bool,
    ) -> Result<OdeSolution<'g, Vec<Expr<'g>>>> {
        let (g, controller) = (self.times.graph, self.controller);
        let zero = g.scalar(I64, 0);
        let outputs = g
            .scan_typed((self.create_initial_progress(initial_state)?, zero, zero))
            .over((self.times, g.arange(I64, self.times.dim(0))));
        let ((progress, step_count, failure_code), states) =
            outputs.run(|(progress, total_count, failure_code), (output_time, index)| {
                let mut progress = self.advance_to(progress, output_time.stop_gradient())?;
                let is_behind = controller.is_before(progress.time, output_time);
                let has_failed = progress.exclude_after_event(is_behind);
                let is_stuck = !controller.can_advance(progress.time, progress.step_size);
                // See `ValueCheck::Integration`. After a failure, a step size of 0 ends every loop.
                let new_code = has_failed.select(2 * index + is_stuck.cast(I64), 0);
                let failure_code = failure_code.equal(0).select(new_code, failure_code);
                progress.step_size = has_failed.select(0.0, progress.step_size);

                let [start_time, step] = self.get_last_interval(&progress)?;
                let fraction = is_behind.select(0.0, output_time - start_time) / step;
                let state =
                    self.layout.unpack_components(&progress.last_step.interpolate(fraction))?;
                let state = state.map_leaves(&mut |x| is_behind.select(f64::NAN, x));
                let total_count = total_count + progress.step_count.cast(I64);
                Ok(((progress, total_count, failure_code), state))
            })?;

        let mut solution = OdeSolution {
            final_time: self.times.index(0, -1),
            final_state: states.iter().map(|x| x.index(0, -1)).collect(),
            has_event: g.scalar(Bool, false),
            states,
            step_count,
        };
        if let (Some(event), Some([_, has_crossed])) = (&self.event, progress.event) {
            let (event_time, event_state) = self.locate_event(event, &progress, has_crossed)?;
            solution.final_time = has_crossed.select(event_time, solution.final_time);
            solution.final_state =
                zip_with(&event_state, &solution.final_state, |a, b| has_crossed.select(a, b));
            solution.has_event = has_crossed;
            let is_reached = !controller.is_before(solution.final_time, self.times);
            solution.states = mask_invalid(is_reached, solution.states);
        }
        let is_complete = check_success(failure_code, ValueCheck::Integration, allows_failure);
        let guard = |x: Expr<'g>| is_complete.select(x, f64::NAN);
        if !allows_failure {
            solution.states = solution.states.into_iter().map(guard).collect();
        }
        solution.final_time = guard(solution.final_time);
        solution.final_state = solution.final_state.into_iter().map(guard).collect();
        solution.has_event &= is_complete;
        Ok(solution)
    }

    fn create_initial_progress(&self, state: Components<'g>) -> Result<Progress<'g>> {
        let (g, time) = (self.times.graph, self.controller.start_time);
        let slope = evaluate_slope(&self.derivative, self.times.index(0, 0), &state)?;
        let (fixed_state, fixed_slope) = (detach(&state), detach(&slope));
        let evaluate_event = |event: &Event<'g>| {
            let function = event.function.detach();
            let value = evaluate_slope(&function, time, &fixed_state)?[0];
            // After a restart from an event, rounding may leave the value on either side of 0.
            let delay = 16.0 * self.controller.epsilon * (self.controller.end_time - time);
            let later = add_weighted(&fixed_state, delay, &[1.0], slice::from_ref(&fixed_slope));
            let change = evaluate_slope(&function, time + delay, &later)?[0] - value;
            let value = value.abs().less_equal(change.abs()).select(0.0, value);
            Ok::<_, crate::Error>([value, g.scalar(Bool, false)])
        };
        let step_size = self.controller.select_initial_size(
            &self.derivative.detach(),
            &fixed_state,
            &fixed_slope,
        )?;
        Ok(Progress {
            time,
            step_size: self.limit_step_size(step_size, &fixed_state),
            step_count: time.zeros_like(),
            last_interval: [time, time.full_like(1.0)],
            event: self.event.as_ref().map(evaluate_event).transpose()?,
            last_step: StepResult::create_initial(self.method, state, slope),
        })
    }

    /// Takes steps until one passes `output_time`, an event occurs, or the integration fails.
    ///
    /// A gradient stores the carry for each iteration that a loop's limit allows, but recomputes an
    /// inner loop. So blocks of steps reduce its memory to the square root of `max_steps`.
    fn advance_to(&self, progress: Progress<'g>, output_time: Expr<'g>) -> Result<Progress<'g>> {
        let (g, controller) = (output_time.graph, self.controller);
        let (max_steps, block_len) = (controller.max_steps, controller.max_steps.isqrt());
        let should_step = |progress: Progress<'g>, max_count: Expr<'g>| {
            let is_active = controller.is_before(progress.time, output_time)
                & controller.can_advance(progress.time, progress.step_size)
                & progress.step_count.less(max_count);
            progress.exclude_after_event(is_active)
        };
        let max_count = output_time.full_like(max_steps);
        let start = Progress { step_count: output_time.zeros_like(), ..progress };
        g.while_loop_typed(start).at_most(max_steps.div_ceil(block_len)).run(
            |progress| should_step(progress, max_count),
            |progress| {
                let block_end =
                    (progress.step_count + block_len).minimum(max_count).stop_gradient();
                g.while_loop_typed(progress).at_most(block_len).run(
                    |progress| should_step(progress, block_end),
                    |progress| self.attempt_step(&progress),
                )
            },
        )
    }

    fn attempt_step(&self, progress: &Progress<'g>) -> Result<Progress<'g>> {
        let (controller, fixed) = (self.controller, detach(progress));
        let next_time = controller.compute_next_time(fixed.time, fixed.step_size);
        let (time, step) = (fixed.time, next_time - fixed.time);
        let (trial, error) =
            self.method.take_step(&self.derivative.detach(), [time, step], &fixed.last_step)?;
        let squared_error =
            controller.compute_squared_norm(&error, [&fixed.last_step.state, &trial.state]);
        let is_accepted = squared_error.less_equal(1.0);

        // A rejected step may have left the domain of `derivative`, and a zero gradient would not
        // cancel its NaN. So derivatives come from a copy whose size is 0 if it is rejected.
        let safe_interval = [self.attach_time_derivatives(time)?, is_accepted.select(step, 0.0)];
        let (copy, _) =
            self.method.take_step(&self.derivative, safe_interval, &progress.last_step)?;
        let select = |new, old| is_accepted.select(new, old);
        let values = StepResult {
            state: zip_with(&trial.state, &fixed.last_step.state, select),
            slope: zip_with(&trial.slope, &fixed.last_step.slope, select),
            coefficients: trial.coefficients,
        };
        let leaves = values.to_leaves().into_iter().zip(copy.to_leaves());
        let leaves = leaves.map(|(value, copy)| replace_derivatives(value, copy));

        let time_after = select(next_time, time);
        let update_event = |(event, [before, _]): (&Event<'g>, [Expr<'g>; 2])| {
            let after = evaluate_slope(&event.function.detach(), time_after, &values.state)?[0];
            let rises = before.less(0.0) & after.greater_equal(0.0);
            let falls = before.greater(0.0) & after.less_equal(0.0);
            let has_crossed = match event.crossing {
                Crossing::Rising => rises,
                Crossing::Falling => falls,
                Crossing::Any => rises | falls,
            };
            Ok::<_, crate::Error>([select(after, before), has_crossed & is_accepted])
        };
        let step_size = controller.select_next_size(step.abs(), squared_error);
        Ok(Progress {
            time: time_after,
            step_size: self.limit_step_size(step_size, &values.state),
            step_count: fixed.step_count + 1.0,
            last_interval: [time, step],
            event: self.event.as_ref().zip(fixed.event).map(update_event).transpose()?,
            last_step: replace_leaves(&values, &leaves.collect::<Result<Vec<_>>>()?),
        })
    }

    fn limit_step_size(&self, step_size: Expr<'g>, state: &[Expr<'g>]) -> Expr<'g> {
        let limit = self.stability_limit.as_ref();
        limit.map_or(step_size, |limit| limit.limit_step_size(self.controller, step_size, state))
    }

    /// Step sizes are constants, so the time of every step has the derivatives of the initial time.
    fn attach_time_derivatives(&self, time: Expr<'g>) -> Result<Expr<'g>> {
        replace_derivatives(time, self.times.index(0, 0))
    }

    fn get_last_interval(&self, progress: &Progress<'g>) -> Result<[Expr<'g>; 2]> {
        let [start_time, step] = progress.last_interval;
        Ok([self.attach_time_derivatives(start_time)?, step.stop_gradient()])
    }

    /// Returns the time and the state of the crossing in the last step, if it `has_crossed`.
    fn locate_event(
        &self,
        event: &Event<'g>,
        progress: &Progress<'g>,
        has_crossed: Expr<'g>,
    ) -> Result<(Expr<'g>, Vec<Expr<'g>>)> {
        let (g, [start_time, step]) = (has_crossed.graph, self.get_last_interval(progress)?);
        let interpolate = |fraction: Expr<'g>| {
            let fraction = fraction.reshape(shape![]);
            (start_time + fraction * step, progress.last_step.interpolate(fraction))
        };
        let ends = [0.0, 1.0].map(|end| g.full(self.layout.dtype, [1], end));
        let equation = TracedFunction::trace(g, &ends[..1], |fraction| {
            let (time, state) = interpolate(fraction[0]);
            let value = evaluate_slope(&event.function, time, &state)?[0];
            // Without a crossing, any equation with a simple root keeps the derivatives finite.
            Ok(vec![has_crossed.select(value, fraction[0])])
        })?;
        let root = run_bisection(&equation.detach(), ends)?;
        let (time, state) =
            interpolate(attach_implicit_derivatives(root, &equation, &solve_dense_adjoint)?);
        Ok((time, self.layout.unpack_components(&state)?))
    }
}
