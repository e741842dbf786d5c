//! Newton's method, bisection and fixed-point iteration, on vectors without derivatives.

use tensor_core::DType::{Bool, I64};

use super::implicit::{attach_linear_derivatives, evaluate_with_jacobian, solve_dense};
use super::{Iterate, get_epsilon};
use crate::expr::TracedFunction;
use crate::{Expr, Result};

/// The line search requires this fraction of the decrease that the linearization predicts.
const SUFFICIENT_DECREASE: f64 = 1e-4;
/// The line search ends at this fraction of the Newton step.
const MIN_STEP_FRACTION: f64 = 1e-10;
/// The last step may grow the solution by at most this factor.
const MAX_FINAL_GROWTH: f64 = 1.5;
/// A fixed-point iteration assumes that each step removes at least this fraction of the error.
const MIN_ERROR_REDUCTION: f64 = 1e-4;

#[derive(Clone, Copy)]
pub(super) struct StoppingRule {
    pub(super) relative: f64,
    pub(super) absolute: f64,
    pub(super) epsilon: f64,
    pub(super) max_iterations: i64,
}

impl StoppingRule {
    /// Returns the allowed error of `x`.
    fn compute_tolerance(self, x: Expr<'_>) -> Expr<'_> {
        x.max_abs(..) * self.relative + self.absolute
    }

    /// Returns whether `step` is small beside the largest element of `x`.
    pub(super) fn is_step_small<'g>(self, step: Expr<'g>, x: Expr<'g>) -> Expr<'g> {
        step.max_abs(..).less_equal(self.compute_tolerance(x))
    }

    /// Returns whether `x - step` is the solution, and the size of `step` in units of each element's
    /// own tolerance. That size must be at most 1, or rounding must have kept it from shrinking.
    pub(super) fn check_step<'g>(
        self,
        [step, x]: [Expr<'g>; 2],
        previous_size: Expr<'g>,
    ) -> [Expr<'g>; 2] {
        let size = (step / (x.abs() * self.relative + self.absolute)).max_abs(..);
        // Near a singularity at 0, steps multiply `x` while they are below the absolute tolerance.
        let is_bounded = (x - step).max_abs(..).less_equal(MAX_FINAL_GROWTH * x.max_abs(..));
        let is_precise = size.less_equal(1.0) | size.greater_equal(previous_size);
        [self.is_step_small(step, x) & is_bounded & is_precise, size]
    }

    pub(super) fn allows_iteration<'g>(self, x: Expr<'g>, iteration_count: Expr<'g>) -> Expr<'g> {
        x.is_finite().all(..) & iteration_count.less(self.max_iterations)
    }
}

pub(super) fn run_newton<'g>(
    function: &TracedFunction<'g>,
    guess: Expr<'g>,
    rule: StoppingRule,
) -> Result<Iterate<'g>> {
    let g = guess.graph;
    let compute_norm = |x| Ok::<_, crate::Error>(function.call(&[x])?[0].norm(2.0, ..));
    let infinity = g.scalar(guess.dtype()?, f64::INFINITY);
    let (x, _, has_converged, iteration_count) =
        g.while_loop_typed((guess, infinity, g.scalar(Bool, false), g.scalar(I64, 0))).run(
            |(x, _, has_converged, count)| !has_converged & rule.allows_iteration(x, count),
            |(x, previous_size, _, count)| {
                let [residual, jacobian] = evaluate_with_jacobian(function, x)?;
                let norm = residual.norm(2.0, ..);
                let step = norm.equal(0.0).select(0.0, solve_dense(jacobian, residual));
                // An infinite derivative gives a zero step far from any root.
                let is_reliable = jacobian.is_finite().all(..) | norm.equal(0.0);
                let is_small = rule.is_step_small(step, x) & is_reliable;
                let [fraction, next_norm] =
                    g.while_loop_typed([norm.full_like(1.0), compute_norm(x - step)?]).run(
                        |[fraction, next_norm]| {
                            let target = (1.0 - SUFFICIENT_DECREASE * fraction) * norm;
                            let is_acceptable =
                                next_norm.less_equal(target) | is_small & next_norm.is_finite();
                            !is_acceptable & fraction.greater(MIN_STEP_FRACTION)
                        },
                        |[fraction, _]| {
                            Ok([0.5 * fraction, compute_norm(x - 0.5 * fraction * step)?])
                        },
                    )?;
                let [is_last, size] = rule.check_step([step, x], previous_size);
                let has_converged =
                    is_last & is_reliable & fraction.equal(1.0) & next_norm.is_finite();
                Ok((x - fraction * step, size, has_converged, count + 1))
            },
        )?;
    Ok(Iterate { x, has_converged, iteration_count })
}

/// Returns the first point from `start` toward `end` at which `function` has lost the sign that it
/// has at `start`, or NaN if it gives NaN. The points are vectors of one element.
pub(super) fn run_bisection<'g>(
    function: &TracedFunction<'g>,
    [start, end]: [Expr<'g>; 2],
) -> Result<Expr<'g>> {
    let (g, sign) = (start.graph, function.call(&[start])?[0].sign());
    // Without it, a root at 0 would take an iteration for each binary exponent.
    let resolution =
        (0.5 * end - 0.5 * start).abs().minimum(1.0) * get_epsilon(start.dtype()?).powi(4);
    let compute_middle = |before: Expr<'g>, after: Expr<'g>| 0.5 * before + 0.5 * after;
    let [_, root] = g.while_loop_typed([start, sign.equal(0.0).select(start, end)]).run(
        |[before, after]| {
            let middle = compute_middle(before, after);
            (middle - before).abs().minimum((after - middle).abs()).greater(resolution)
        },
        |[before, after]| {
            let middle = compute_middle(before, after);
            let value = function.call(&[middle])?[0];
            let keeps_sign = (value * sign).greater(0.0);
            let after = value.is_nan().select(value, keeps_sign.select(after, middle));
            Ok([keeps_sign.select(middle, before), after])
        },
    )?;
    Ok(root)
}

pub(super) fn run_fixed_point_iteration<'g>(
    function: &dyn Fn(Expr<'g>) -> Result<Expr<'g>>,
    guess: Expr<'g>,
    rule: StoppingRule,
) -> Result<Iterate<'g>> {
    let g = guess.graph;
    let start =
        (guess, [g.scalar(guess.dtype()?, 0.0); 2], g.scalar(Bool, false), g.scalar(I64, 0));
    let (x, _, has_converged, iteration_count) = g.while_loop_typed(start).run(
        |(x, _, has_converged, count)| !has_converged & rule.allows_iteration(x, count),
        |(x, [previous_distance, previous_reduction], _, count)| {
            let next = function(x)?;
            let distance = (next - x).max_abs(..);
            // The remaining steps are a geometric series, so a slow iteration is far from its limit.
            let reduction = 1.0 - distance / previous_distance;
            let reduction =
                reduction.greater(MIN_ERROR_REDUCTION).select(reduction, MIN_ERROR_REDUCTION);
            let rounding_error = next.max_abs(..) * (4.0 * rule.epsilon);
            // A fast mode that has just decayed hides a slow one for one iteration.
            let tolerance = rule.compute_tolerance(next) * reduction.minimum(previous_reduction);
            let tolerance = tolerance.maximum(rounding_error);
            Ok((
                next,
                [distance, reduction],
                distance.less_equal(tolerance) & distance.less(f64::INFINITY),
                count + 1,
            ))
        },
    )?;
    Ok(Iterate { x, has_converged, iteration_count })
}

/// Solves `Jᵀ u = v` by iteration, where `equation` is `x - f(x)` for a contraction `f`, and `J` is
/// its Jacobian at `solution`.
pub(super) fn solve_fixed_point_adjoint<'g>(
    equation: &TracedFunction<'g>,
    [solution, v]: [Expr<'g>; 2],
    rule: StoppingRule,
    allows_failure: bool,
) -> Result<Expr<'g>> {
    let (g, x) = (v.graph, [solution.variable()]);
    let residual = equation.call(&x)?;
    let operator = TracedFunction::trace(g, &[v], |u| g.build_vjp(&residual, &x, u))?;
    let solve = |operator: &TracedFunction<'g>, _, b: Expr<'g>| {
        let (operator, b) = (operator.detach(), b.stop_gradient());
        // A gradient may have any scale, so its tolerance is only relative.
        let rule = StoppingRule { absolute: 0.0, ..rule };
        let last = run_fixed_point_iteration(&|u| Ok(u + (b - operator.call(&[u])?[0])), b, rule)?;
        let has_converged = last.has_converged | !b.is_finite().all(..);
        Ok(Iterate { has_converged, ..last }.into_solution(allows_failure))
    };
    attach_linear_derivatives([solve(&operator, false, v)?, v], &operator, &solve)
}
