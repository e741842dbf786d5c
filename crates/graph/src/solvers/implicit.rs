//! Implicit differentiation: the derivatives of a solution, from the equation that it satisfies.

use crate::expr::TracedFunction;
use crate::{Dim, Expr, Result};

/// Returns the value of `value`, with the derivatives of `other`. Only derivatives compute `other`.
pub(super) fn replace_derivatives<'g>(value: Expr<'g>, other: Expr<'g>) -> Result<Expr<'g>> {
    value.graph.attach_custom_vjp(value.stop_gradient(), &[other], |_, _, dy| Ok([dy]))
}

/// Solves `Jᵀ u = v`, given the equation, its solution and `v`. `J` is the equation's Jacobian.
pub(super) type AdjointSolver<'a, 'g> =
    &'a dyn Fn(&TracedFunction<'g>, Expr<'g>, Expr<'g>) -> Result<Expr<'g>>;

/// Returns `root`, where `equation` is 0, as a function of the values that `equation` captured.
pub(super) fn attach_implicit_derivatives<'g>(
    root: Expr<'g>,
    equation: &TracedFunction<'g>,
    solve_adjoint: AdjointSolver<'_, 'g>,
) -> Result<Expr<'g>> {
    let (g, root) = (root.graph, root.stop_gradient());
    let is_float = |x: &Expr<'g>| x.dtype().is_ok_and(|dtype| dtype.real().is_float());
    let floats: Vec<_> = equation.captured.iter().copied().filter(is_float).collect();
    let solution = g.attach_custom_vjp(root, &floats, |parameters, root, gradient| {
        let mut equation = equation.clone();
        let slots = equation.captured.iter_mut().filter(|x| is_float(x));
        slots.zip(parameters).for_each(|(slot, &parameter)| *slot = parameter);
        // Even the gradient of a linear equation must read `root`, and so run its failure check.
        let sign = root.is_nan().select(root, -1.0).stop_gradient();
        let multiplier = sign * solve_adjoint(&equation, root, gradient)?;
        g.build_vjp(&equation.call(&[root])?, parameters, &[multiplier])
    });
    // An equation without a gradient still has a solution. A custom VJP rejects derivatives
    // through its value, so the error is deferred until one is taken.
    solution.or_else(|_| {
        let dependent = replace_derivatives(root, equation.call(&[root])?[0])?;
        g.attach_custom_vjp(dependent, &[], |_, _, _| Ok([]))
    })
}

/// Returns `attach_derivatives(solution)`. Given a `fallback`, a NaN solution gets zero derivatives,
/// computed at that point, so that it does not reach those of other elements of a `vmap`.
pub(super) fn isolate_failure<'g>(
    solution: Expr<'g>,
    fallback: Option<Expr<'g>>,
    attach_derivatives: impl FnOnce(Expr<'g>) -> Result<Expr<'g>>,
) -> Result<Expr<'g>> {
    let Some(fallback) = fallback else { return attach_derivatives(solution) };
    let has_failed = solution.is_nan().any(..);
    let point = has_failed.select(fallback, solution).stop_gradient();
    Ok(has_failed.select(f64::NAN, attach_derivatives(point)?))
}

/// An [`AdjointSolver`] that factorizes the Jacobian.
pub(super) fn solve_dense_adjoint<'g>(
    equation: &TracedFunction<'g>,
    root: Expr<'g>,
    v: Expr<'g>,
) -> Result<Expr<'g>> {
    let [_, jacobian] = evaluate_with_jacobian(equation, root)?;
    Ok(solve_dense(jacobian.t(), v))
}

/// Returns the value and the Jacobian at `x` of a function from vectors to vectors.
pub(super) fn evaluate_with_jacobian<'g>(
    function: &TracedFunction<'g>,
    x: Expr<'g>,
) -> Result<[Expr<'g>; 2]> {
    let x = x.variable();
    let value = function.call(&[x])?[0];
    Ok([value, value.build_jacobian(x)?])
}

/// Solves for the vector `b`. A singular matrix gives a non-finite result.
pub(super) fn solve_dense<'g>(matrix: Expr<'g>, b: Expr<'g>) -> Expr<'g> {
    if b.dim(0) == Dim::ONE { b / matrix.flatten(0) } else { matrix.solve_or_nan(b) }
}

/// Returns the adjoint of the linear `operator`, whose argument and result have the type of `like`.
pub(super) fn transpose_operator<'g>(
    operator: &TracedFunction<'g>,
    like: Expr<'g>,
) -> Result<TracedFunction<'g>> {
    TracedFunction::trace(like.graph, &[like], |v| {
        let zeros = [like.zeros_like().variable()];
        like.graph.build_vjp(&operator.call(&zeros)?, &zeros, v)
    })
}

/// Returns `x`, the solution of `operator(x) = b`, with implicit derivatives. They call `solve`
/// with an operator, whether that is the adjoint, and a right-hand side.
pub(super) fn attach_linear_derivatives<'g>(
    [x, b]: [Expr<'g>; 2],
    operator: &TracedFunction<'g>,
    solve: &dyn Fn(&TracedFunction<'g>, bool, Expr<'g>) -> Result<Expr<'g>>,
) -> Result<Expr<'g>> {
    let adjoint = transpose_operator(operator, b).ok();
    b.graph.attach_linear_solve([x, b], false, |v| {
        let mut outputs = vec![operator.call(&[v])?[0], solve(operator, false, v)?];
        outputs.extend(adjoint.map(|adjoint| solve(&adjoint, true, v)).transpose()?);
        Ok(outputs)
    })
}
