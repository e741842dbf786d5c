//! The interface of the matrix-free linear solvers.

use std::fmt;
use std::rc::Rc;

use tensor_core::DType::{F32, F64, I64};

use super::Iterate;
use super::implicit::{attach_linear_derivatives, isolate_failure, transpose_operator};
use super::krylov::{KrylovMethod, KrylovProblem};
use crate::error::ensure;
use crate::expr::{Scope, TracedFunction};
use crate::ir::ValueCheck;
use crate::{Dim, Expr, Result};

const DEFAULT_RESTART: usize = 30;
/// The default iteration limit is this multiple of the number of unknowns, as in SciPy.
const DEFAULT_ITERATIONS_PER_UNKNOWN: i64 = 10;
/// For a smaller `b`, the residual could underflow in f32.
const MIN_CHECKED_NORM: f64 = 1e-30;

type Preconditioner<'g> = Rc<dyn Fn(Expr<'g>) -> Result<Expr<'g>> + 'g>;

/// Matrix-free iterative solvers of `operator(x) = b`, for a linear `operator` on real or complex
/// tensors of any shape. It requires the feature `solvers`.
///
/// The solution has derivatives of every order, in both modes, with respect to `b` and to whatever
/// `operator` captures. Each is one more solve, and stores no iterates. A solve that does not
/// converge fails the run, but a non-finite `b` gives NaN.
///
/// ```
/// use tensor_graph::prelude::*;
///
/// // One implicit step of the heat equation on a ring.
/// let g = Graph::new();
/// let u = g.arange(F64, 100).sin();
/// let next = LinearSolver::new()
///     .conjugate_gradients(|x| Ok(3.0 * x - x.roll(0, 1) - x.roll(0, -1)), u)?;
/// // Heat is conserved.
/// assert!((next - u).sum(..).value()?.item::<f64>()?.abs() < 1e-8);
/// # Ok::<(), tensor_graph::Error>(())
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct LinearSolver<'g> {
    tolerance: Option<f64>,
    max_iterations: Option<usize>,
    restart: Option<usize>,
    rhs_axis: Option<isize>,
    initial_guess: Option<Expr<'g>>,
    preconditioner: Option<Preconditioner<'g>>,
    allows_failure: bool,
}

impl<'g> LinearSolver<'g> {
    /// Creates a solver with the default options.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the residual norm at which to stop, relative to the norm of `b`. The default is 1e-10
    /// for f64 and 1e-5 for f32. A solve also stops where rounding errors keep the residual from
    /// decreasing, so that it is as small as a direct solver's.
    #[doc(alias = "rtol")]
    pub fn tolerance(self, tolerance: f64) -> Self {
        Self { tolerance: Some(tolerance), ..self }
    }

    /// Sets the iteration limit. The default is ten times the number of unknowns. Refining a
    /// solution whose true residual is too large may take as many iterations again.
    pub fn max_iterations(self, max_iterations: usize) -> Self {
        Self { max_iterations: Some(max_iterations), ..self }
    }

    /// Sets the number of iterations after which GMRES restarts. It stores a vector for each. The
    /// default is 30.
    pub fn restart(self, restart: usize) -> Self {
        Self { restart: Some(restart), ..self }
    }

    /// Solves independently for each slice of `b` along `axis`, as [`vmap`](crate::Graph::vmap)
    /// does. `operator` and the preconditioner receive one slice.
    pub fn rhs_axis(self, axis: isize) -> Self {
        Self { rhs_axis: Some(axis), ..self }
    }

    /// Sets the first iterate, which has the type of `b`. The default is zeros.
    #[doc(alias = "x0")]
    pub fn initial_guess(self, initial_guess: Expr<'g>) -> Self {
        Self { initial_guess: Some(initial_guess), ..self }
    }

    /// Sets a linear function that approximates the inverse of the operator. Capture expressions
    /// with `move`.
    pub fn preconditioner(self, apply: impl Fn(Expr<'g>) -> Result<Expr<'g>> + 'g) -> Self {
        Self { preconditioner: Some(Rc::new(apply)), ..self }
    }

    /// Makes a solve that does not converge give NaN instead of failing the run.
    pub fn or_nan(self) -> Self {
        Self { allows_failure: true, ..self }
    }

    /// Solves by conjugate gradients. `operator` and the preconditioner must be symmetric (or
    /// Hermitian) and positive definite.
    ///
    /// # Errors
    /// If an option is invalid, `b` is not f32, f64 or complex, a closure fails or does not return
    /// the type of its argument, or an expression is poisoned.
    #[track_caller]
    #[doc(alias = "cg")]
    pub fn conjugate_gradients(
        &self,
        operator: impl FnOnce(Expr<'g>) -> Result<Expr<'g>>,
        b: Expr<'g>,
    ) -> Result<Expr<'g>> {
        self.solve("conjugate_gradients", Box::new(operator), b, KrylovMethod::ConjugateGradients)
    }

    /// Solves by restarted GMRES with right preconditioning. `operator` must be nonsingular.
    ///
    /// # Errors
    /// As for [`conjugate_gradients`](Self::conjugate_gradients).
    #[track_caller]
    pub fn gmres(
        &self,
        operator: impl FnOnce(Expr<'g>) -> Result<Expr<'g>>,
        b: Expr<'g>,
    ) -> Result<Expr<'g>> {
        let restart = self.restart.unwrap_or(DEFAULT_RESTART);
        self.solve("gmres", Box::new(operator), b, KrylovMethod::Gmres { restart })
    }

    #[track_caller]
    fn solve(
        &self,
        name: &'static str,
        operator: Box<dyn FnOnce(Expr<'g>) -> Result<Expr<'g>> + '_>,
        b: Expr<'g>,
        method: KrylovMethod,
    ) -> Result<Expr<'g>> {
        let (g, caller_scope) = (b.graph, b.graph.current_scope());
        g.try_define(name, || {
            let ty = b.ty()?;
            ensure!(
                matches!(ty.dtype.real(), F32 | F64),
                "`b` must be f32, f64 or complex, got {ty}"
            );
            ensure!(self.restart != Some(0), "`restart` must be at least 1, got 0");
            let guess_type = self.initial_guess.unwrap_or(b).ty()?;
            ensure!(guess_type == ty, "`initial_guess` must be {ty}, as `b` is, got {guess_type}");
            let vectors: Vec<_> = [b].into_iter().chain(self.initial_guess).collect();
            let solve_one = |vectors: &[Expr<'g>]| {
                let (b, guess) = (vectors[0], vectors.get(1).copied());
                let operator = trace_linear_map("`operator`", &caller_scope, b, operator)?;
                let trace = |apply: &Preconditioner<'g>| {
                    trace_linear_map("the preconditioner", &caller_scope, b, &**apply)
                };
                let preconditioner = self.preconditioner.as_ref().map(trace).transpose()?;
                Ok([self.solve_traced(&operator, preconditioner, b, guess, method)?])
            };
            Ok(match self.rhs_axis {
                Some(axis) => {
                    let axes = vec![axis; vectors.len()];
                    g.vmap(vectors).axes(axes).result_axes([axis]).run(solve_one)?[0]
                }
                None => solve_one(&vectors)?[0],
            })
        })
    }

    fn solve_traced(
        &self,
        operator: &TracedFunction<'g>,
        preconditioner: Option<TracedFunction<'g>>,
        b: Expr<'g>,
        guess: Option<Expr<'g>>,
        method: KrylovMethod,
    ) -> Result<Expr<'g>> {
        let (g, dtype) = (b.graph, b.dtype()?);
        let tolerance = self.tolerance.unwrap_or(if dtype.real() == F64 { 1e-10 } else { 1e-5 });
        ensure!(
            tolerance > 0.0 && tolerance < 1.0,
            "`tolerance` must be in (0, 1), got {tolerance:e}"
        );
        let max_iterations = match self.max_iterations {
            Some(limit) => g.scalar(I64, (limit as u64).min(1 << 60) as i64),
            None => g.scalar(I64, b.shape()?.count() * Dim::from(DEFAULT_ITERATIONS_PER_UNKNOWN)),
        };
        let adjoint_preconditioner =
            preconditioner.as_ref().and_then(|function| transpose_operator(function, b).ok());
        let solve =
            |operator: &TracedFunction<'g>, is_adjoint, b: Expr<'g>, guess: Option<Expr<'g>>| {
                let preconditioner =
                    if is_adjoint { &adjoint_preconditioner } else { &preconditioner };
                // Scaling `b` to unit norm prevents overflow and underflow of the squares.
                let norm = b.stop_gradient().norm(2.0, ..);
                let normalize =
                    |x: Expr<'g>| norm.equal(0.0).select(0.0, x.stop_gradient() / norm.cast(dtype));
                let problem = KrylovProblem {
                    operator: &operator.detach(),
                    preconditioner: preconditioner.as_ref().map(TracedFunction::detach),
                    b: normalize(b),
                    guess: guess.map(normalize),
                    tolerance,
                    max_iterations,
                };
                let last = problem.solve(method)?;
                let x = last.x * norm.cast(dtype);
                // The solution for a nonlinear operator does not scale with `b`.
                let residual = normalize(b - problem.operator.call(&[x])?[0]).norm(2.0, ..);
                let max_residual = 2.0 * tolerance.max(problem.get_max_rounding_error()?);
                let is_nonlinear = residual.greater(max_residual) & norm.greater(MIN_CHECKED_NORM);
                let has_converged = last.has_converged & !is_nonlinear | !norm.is_finite();
                let last = Iterate { x, has_converged, ..last };
                Ok(last.into_checked_solution(ValueCheck::LinearConvergence, self.allows_failure))
            };
        let x = solve(operator, false, b, guess)?;
        isolate_failure(x, self.allows_failure.then(|| x.zeros_like()), |x| {
            attach_linear_derivatives([x, b], operator, &|operator, is_adjoint, b| {
                solve(operator, is_adjoint, b, None)
            })
        })
    }
}

/// Traces the user's `function`, whose argument and result have the type of `b`.
fn trace_linear_map<'g>(
    name: &str,
    caller_scope: &Scope,
    b: Expr<'g>,
    function: impl FnOnce(Expr<'g>) -> Result<Expr<'g>>,
) -> Result<TracedFunction<'g>> {
    TracedFunction::trace(b.graph, &[b], |x| {
        let result = b.graph.invoke_callback(caller_scope, || function(x[0]))?;
        let (expected, actual) = (b.ty()?, result.ty()?);
        ensure!(expected == actual, "{name} must return {expected}, as `b` is, got {actual}");
        Ok(vec![result])
    })
}

impl fmt::Debug for LinearSolver<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LinearSolver")
            .field("tolerance", &self.tolerance)
            .field("max_iterations", &self.max_iterations)
            .finish_non_exhaustive()
    }
}
