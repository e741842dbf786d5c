//! The Levenberg-Marquardt method, with Moré's scaling and Nielsen's damping update.

use tensor_core::DType::{Bool, F64, I64};

use super::Iterate;
use super::implicit::{evaluate_with_jacobian, solve_dense};
use super::roots::StoppingRule;
use crate::expr::TracedFunction;
use crate::{Expr, ExprTree, Result};

const INITIAL_DAMPING: f64 = 1e-3;
/// The damping grows by this factor after a rejected step.
const DAMPING_GROWTH: f64 = 4.0;
/// This fraction of its diagonal makes a rank-deficient normal matrix nonsingular.
const REGULARIZATION: f64 = 1e-14;
/// Another restart requires that the last one has reduced the cost by this factor.
const MAX_COST_RATIO: f64 = 0.999;

/// A step adds `factor * scales` to the diagonal of the normal matrix.
#[derive(Clone, Copy)]
struct Damping<'g> {
    factor: Expr<'g>,
    /// The maximum of the diagonal since the last restart.
    scales: Expr<'g>,
    /// The maximum of the diagonal in all iterations.
    max_diagonal: Expr<'g>,
    restart_cost: Expr<'g>,
}

impl<'g> ExprTree<'g> for Damping<'g> {
    fn map_leaves(self, function: &mut dyn FnMut(Expr<'g>) -> Expr<'g>) -> Self {
        let [factor, scales, max_diagonal, restart_cost] =
            [self.factor, self.scales, self.max_diagonal, self.restart_cost].map(function);
        Self { factor, scales, max_diagonal, restart_cost }
    }
}

impl<'g> Damping<'g> {
    fn include_diagonal(self, diagonal: Expr<'g>) -> Self {
        let [scales, max_diagonal] = [self.scales, self.max_diagonal].map(|x| x.maximum(diagonal));
        Self { scales, max_diagonal, ..self }
    }

    /// Resets the damping at a stall, which the damping from earlier iterates may have caused. Also
    /// returns whether it did.
    fn restart_if_stalled(
        self,
        is_stalled: Expr<'g>,
        diagonal: Expr<'g>,
        cost: Expr<'g>,
    ) -> (Self, Expr<'g>) {
        let restarts = is_stalled & cost.less(self.restart_cost * MAX_COST_RATIO);
        let damping = Self {
            factor: restarts.select(INITIAL_DAMPING, self.factor),
            scales: restarts.select(diagonal, self.scales),
            restart_cost: restarts.select(cost, self.restart_cost),
            ..self
        };
        (damping, restarts)
    }
}

/// Minimizes the squared norm of `residuals`. The normal equations are solved in f64.
pub(super) fn run_levenberg_marquardt<'g>(
    residuals: &TracedFunction<'g>,
    guess: Expr<'g>,
    rule: StoppingRule,
) -> Result<Iterate<'g>> {
    let (g, dtype, size) = (guess.graph, guess.dtype()?, guess.dim(0));
    let replace_zeros = |x: Expr<'g>| x.greater(0.0).select(x, 1.0);
    let zeros = g.zeros(F64, [size]);
    let damping = Damping {
        factor: g.scalar(F64, INITIAL_DAMPING),
        scales: zeros,
        max_diagonal: zeros,
        restart_cost: g.scalar(F64, f64::INFINITY),
    };
    let iterate = [guess, g.scalar(dtype, f64::INFINITY)];
    let start = (iterate, damping, [g.scalar(Bool, false); 2], g.scalar(I64, 0));
    let ([x, _], _, [_, has_converged], iteration_count) = g.while_loop_typed(start).run(
        |([x, _], _, [has_stopped, _], count)| !has_stopped & rule.allows_iteration(x, count),
        |([x, previous_size], damping, _, count)| {
            let [residual, jacobian] = evaluate_with_jacobian(residuals, x)?.map(|x| x.cast(F64));
            let (normal_matrix, gradient) =
                (jacobian.t().matmul(jacobian), residual.matmul(jacobian));
            let (cost, diagonal) = (residual.square().sum(..), normal_matrix.diagonal(0));
            let damping = damping.include_diagonal(diagonal);
            let added = damping.factor * replace_zeros(damping.scales);
            let solve_damped = |added: Expr<'g>| {
                let added = added + REGULARIZATION * replace_zeros(diagonal);
                solve_dense(normal_matrix + g.eye(F64, size) * added, gradient)
            };
            let (step, undamped_step) = (solve_damped(added), solve_damped(zeros).cast(dtype));

            let trial = x - step.cast(dtype);
            let decrease = cost - residuals.call(&[trial])?[0].cast(F64).square().sum(..);
            let gain = decrease / step.dot(gradient + added * step);
            let is_accepted = decrease.greater(0.0);
            let shrinkage = (1.0 - (2.0 * gain - 1.0).cube()).maximum(1.0 / 3.0);
            let factor = damping.factor * is_accepted.select(shrinkage, DAMPING_GROWTH);

            // Damping alone can make a step small, so a small step shows convergence only if it is
            // undamped, or if it cannot decrease the cost where the gradient is small.
            let [is_solved, size] = rule.check_step([undamped_step, x], previous_size);
            let is_stalled = !is_accepted & rule.is_step_small(step.cast(dtype), x);
            let (damping, has_restarted) =
                Damping { factor, ..damping }.restart_if_stalled(is_stalled, diagonal, cost);
            let is_stalled = is_stalled & !has_restarted;
            let max_cosine_squared = rule.relative.max(rule.epsilon.sqrt());
            let max_square = replace_zeros(damping.max_diagonal) * cost * max_cosine_squared;
            let is_stationary = gradient.square().less_equal(max_square).all(..);
            let has_stopped = is_solved | is_stalled | !step.is_finite().all(..);
            let x = is_solved.select(x - undamped_step, is_accepted.select(trial, x));
            let has_converged = is_solved | is_stalled & is_stationary;
            Ok(([x, size], damping, [has_stopped, has_converged], count + 1))
        },
    )?;
    Ok(Iterate { x, has_converged, iteration_count })
}

/// Returns the gradient of half the squared norm of `residuals`, for arguments like `guess`.
pub(super) fn build_gradient_function<'g>(
    residuals: &TracedFunction<'g>,
    guess: Expr<'g>,
) -> Result<TracedFunction<'g>> {
    TracedFunction::trace(guess.graph, &[guess], |x| {
        let values = residuals.call(x)?;
        guess.graph.build_vjp(&values, x, &values)
    })
}
