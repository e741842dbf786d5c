//! The interface of the solvers for roots, fixed points and nonlinear least squares.

use tensor_core::DType::{F64, I64};

use super::implicit::{
    AdjointSolver, attach_implicit_derivatives, isolate_failure, solve_dense_adjoint,
};
use super::least_squares::{build_gradient_function, run_levenberg_marquardt};
use super::roots::run_fixed_point_iteration;
use super::roots::{StoppingRule, run_bisection, run_newton, solve_fixed_point_adjoint};
use super::state::StateLayout;
use super::{check_success, get_epsilon, validate_tolerances};
use crate::error::ensure;
use crate::expr::{TracedFunction, replace_leaves};
use crate::ir::ValueCheck;
use crate::{Dim, Expr, ExprTree, Result};

/// Solvers for roots, fixed points and nonlinear least squares. It requires the feature `solvers`.
///
/// The unknown is a real or complex tensor of any shape, or any other [`ExprTree`]. The solution
/// has derivatives of every order, in both modes, with respect to whatever the function captures.
/// They are implicit, so they store no iterates. A solve that does not converge fails the run.
///
/// ```
/// use tensor_graph::prelude::*;
///
/// // The cube root of 8, and its derivative.
/// let g = Graph::new();
/// let a = g.scalar(F64, 8.0).variable();
/// let root = NonlinearSolver::new().find_root(|x| Ok(x.cube() - a), g.scalar(F64, 1.0))?;
/// assert!((root.value()?.item::<f64>()? - 2.0).abs() < 1e-12);
/// assert!((root.grad(a)?.value()?.item::<f64>()? - 1.0 / 12.0).abs() < 1e-12);
/// # Ok::<(), tensor_graph::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct NonlinearSolver {
    tolerances: Option<[f64; 2]>,
    max_iterations: Option<usize>,
    allows_failure: bool,
}

/// A problem whose unknown is flattened into a real vector.
struct FlatProblem<'g> {
    layout: StateLayout<'g>,
    function: TracedFunction<'g>,
    guess: Expr<'g>,
}

impl NonlinearSolver {
    /// Creates a solver with the default options.
    pub fn new() -> Self {
        Self::default()
    }

    /// Stops when the estimated error is at most `absolute + relative * |x|` in each element. For a
    /// fixed point, or where rounding rules that out, `|x|` is the largest element. The defaults are
    /// 1e-9 and 1e-12 for f64, and 1e-4 and 1e-6 for f32.
    #[doc(alias = "rtol", alias = "atol", alias = "xtol")]
    pub fn tolerances(self, relative: f64, absolute: f64) -> Self {
        Self { tolerances: Some([relative, absolute]), ..self }
    }

    /// Sets the iteration limit. The default is 100 for Newton's method, 1,000 for least squares
    /// and 10,000 for fixed points. Bisection needs none.
    pub fn max_iterations(self, max_iterations: usize) -> Self {
        Self { max_iterations: Some(max_iterations), ..self }
    }

    /// Makes a solve that does not converge give NaN instead of failing the run.
    pub fn or_nan(self) -> Self {
        Self { allows_failure: true, ..self }
    }

    /// Finds `x` where `function(x)` is 0, by Newton's method with a backtracking line search and a
    /// dense Jacobian. `function` returns the type of `x`.
    ///
    /// # Errors
    /// If a tolerance is invalid, `guess` is not all f32 or all f64 (or their complex dtypes),
    /// `function` fails, returns another type or has no derivative, or an expression is poisoned.
    #[track_caller]
    #[doc(alias = "newton", alias = "fsolve", alias = "custom_root")]
    pub fn find_root<'g, T: ExprTree<'g>>(
        self,
        function: impl FnOnce(T) -> Result<T>,
        guess: T,
    ) -> Result<T> {
        solve_flattened("find_root", function, guess, true, &|problem| {
            let rule = self.create_stopping_rule(&problem.layout, 100)?;
            let last = run_newton(&problem.function.detach(), problem.guess, rule)?;
            let root = last.into_solution(self.allows_failure);
            self.attach_derivatives([root, problem.guess], &problem.function, &solve_dense_adjoint)
        })
    }

    /// Finds a root of a continuous function of one scalar between `low` and `high`, by bisection
    /// to full precision. The run fails if the function has the same sign at both ends. For many
    /// roots, use [`vmap`](crate::Graph::vmap).
    ///
    /// # Errors
    /// If `low` and `high` are not scalars of one float dtype, or as for
    /// [`find_root`](Self::find_root).
    #[track_caller]
    #[doc(alias = "bisect", alias = "brentq")]
    pub fn find_root_between<'g>(
        self,
        function: impl FnOnce(Expr<'g>) -> Result<Expr<'g>>,
        low: Expr<'g>,
        high: Expr<'g>,
    ) -> Result<Expr<'g>> {
        solve_flattened("find_root_between", function, low, true, &|problem| {
            let (low_type, high_type) = (low.ty()?, high.ty()?);
            ensure!(
                low_type == high_type && problem.layout.element_count == Dim::ONE,
                "`low` and `high` must be real scalars of one type, got {low_type} and {high_type}"
            );
            let (function, ends) =
                (problem.function.detach(), [problem.guess, high.stop_gradient().reshape([1])]);
            let signs =
                [function.call(&ends[..1])?[0].sign(), function.call(&ends[1..])?[0].sign()];
            let root = run_bisection(&function, ends)?;
            let is_finite = root.is_finite() & ends[0].is_finite() & ends[1].is_finite();
            let is_valid = ((signs[0] * signs[1]).less_equal(0.0) & is_finite).all(..);
            let is_valid =
                check_success((!is_valid).cast(I64), ValueCheck::Bracket, self.allows_failure);
            let root = is_valid.select(root, f64::NAN);
            let middle = 0.5 * ends[0] + 0.5 * ends[1];
            self.attach_derivatives([root, middle], &problem.function, &solve_dense_adjoint)
        })
    }

    /// Finds `x` equal to `function(x)` by iterating `function`, which must be a contraction near
    /// `x`. Derivatives iterate too, and never build the Jacobian.
    ///
    /// # Errors
    /// As for [`find_root`](Self::find_root), except that `function` needs no derivative.
    #[track_caller]
    pub fn find_fixed_point<'g, T: ExprTree<'g>>(
        self,
        function: impl FnOnce(T) -> Result<T>,
        guess: T,
    ) -> Result<T> {
        solve_flattened("find_fixed_point", function, guess, true, &|problem| {
            let FlatProblem { layout, function, guess } = problem;
            let (rule, detached) = (self.create_stopping_rule(layout, 10_000)?, function.detach());
            let last = run_fixed_point_iteration(&|x| Ok(detached.call(&[x])?[0]), *guess, rule)?;
            let equation = TracedFunction::trace(layout.graph, &[*guess], |x| {
                Ok(vec![x[0] - function.call(x)?[0]])
            })?;
            let solution = last.into_solution(self.allows_failure);
            self.attach_derivatives([solution, *guess], &equation, &|equation, solution, v| {
                solve_fixed_point_adjoint(equation, [solution, v], rule, self.allows_failure)
            })
        })
    }

    /// Finds `x` that locally minimizes the sum of the squares of `residuals(x)`, by the
    /// Levenberg-Marquardt method. Derivatives use the exact Hessian, so they are also correct
    /// where the residuals are not zero.
    ///
    /// # Errors
    /// As for [`find_root`](Self::find_root), except that `residuals` may return any shapes.
    #[track_caller]
    #[doc(alias = "least_squares", alias = "levenberg_marquardt", alias = "curve_fit")]
    pub fn minimize_squares<'g, T: ExprTree<'g>, R: ExprTree<'g>>(
        self,
        residuals: impl FnOnce(T) -> Result<R>,
        guess: T,
    ) -> Result<T> {
        solve_flattened("minimize_squares", residuals, guess, false, &|problem| {
            let rule = self.create_stopping_rule(&problem.layout, 1000)?;
            let last = run_levenberg_marquardt(&problem.function.detach(), problem.guess, rule)?;
            let equation = build_gradient_function(&problem.function, problem.guess)?;
            let solution = last.into_solution(self.allows_failure);
            self.attach_derivatives([solution, problem.guess], &equation, &solve_dense_adjoint)
        })
    }

    /// Attaches the implicit derivatives of `root`. For `fallback`, see [`isolate_failure`].
    fn attach_derivatives<'g>(
        self,
        [root, fallback]: [Expr<'g>; 2],
        equation: &TracedFunction<'g>,
        solve_adjoint: AdjointSolver<'_, 'g>,
    ) -> Result<Expr<'g>> {
        isolate_failure(root, self.allows_failure.then_some(fallback), |root| {
            attach_implicit_derivatives(root, equation, solve_adjoint)
        })
    }

    fn create_stopping_rule(
        self,
        layout: &StateLayout<'_>,
        default_max_iterations: usize,
    ) -> Result<StoppingRule> {
        let defaults = if layout.dtype == F64 { [1e-9, 1e-12] } else { [1e-4, 1e-6] };
        let [relative, absolute] = self.tolerances.unwrap_or(defaults);
        validate_tolerances(relative, absolute, layout.dtype)?;
        let max_iterations = self.max_iterations.unwrap_or(default_max_iterations);
        Ok(StoppingRule {
            relative,
            absolute,
            epsilon: get_epsilon(layout.dtype),
            max_iterations: max_iterations.try_into().unwrap_or(i64::MAX),
        })
    }
}

/// Traces `function` on a flat vector, and returns the result of `solve` as a tree like `guess`.
/// `is_square` requires `function` to return the type of its argument.
#[track_caller]
fn solve_flattened<'g, T: ExprTree<'g>, R: ExprTree<'g>>(
    name: &'static str,
    function: impl FnOnce(T) -> Result<R>,
    guess: T,
    is_square: bool,
    solve: &dyn Fn(&FlatProblem<'g>) -> Result<Expr<'g>>,
) -> Result<T> {
    let leaves = guess.to_leaves();
    ensure!(!leaves.is_empty(), "{name}: `guess` must contain an expression, got none");
    let (g, caller_scope) = (leaves[0].graph, leaves[0].graph.current_scope());
    g.try_define(name, || {
        let layout = StateLayout::new(leaves.clone(), "`guess`")?;
        let flat_guess = layout.pack_vector(&leaves).stop_gradient();
        let function = TracedFunction::trace(g, &[flat_guess], |x| {
            let variables: Vec<_> =
                layout.unpack_vector(x[0])?.iter().map(|x| x.variable()).collect();
            let argument = replace_leaves(&guess, &variables);
            let results = g.invoke_callback(&caller_scope, || function(argument))?.to_leaves();
            if is_square {
                layout.check_result_types(&results, "`function`")?;
            }
            let dtype = StateLayout::new(results.clone(), "the residuals")?.dtype;
            ensure!(dtype == layout.dtype, "the residuals must be {}, got {dtype}", layout.dtype);
            Ok(vec![layout.pack_vector(&results)])
        })?;
        let problem = FlatProblem { layout, function, guess: flat_guess };
        let solution = solve(&problem)?;
        solution.id()?;
        Ok(replace_leaves(&guess, &problem.layout.unpack_vector(solution)?))
    })
}
