//! Custom JVPs. The rule is transposed into a VJP, from which every derivative follows.

use super::linearity::is_linear_in_first_arguments;
use super::reverse::backpropagate;
use crate::error::ensure;
use crate::expr::TracedFunction;
use crate::{Expr, Graph, Result};

impl Graph {
    /// Computes `value(operands)`, but takes its derivatives from `tangent`, which is often simpler
    /// to write than the gradient for [`with_gradient`](Self::with_gradient).
    ///
    /// `tangent` receives the operands, the result and each operand's tangent, and returns the
    /// result's tangent. It must be linear in the tangents. It supports reverse mode, higher orders
    /// and `vmap`, and is stored with the program. Differentiating with respect to anything else
    /// that `value` uses is an error.
    ///
    /// ```
    /// use tensor_graph::prelude::*;
    ///
    /// // The straight-through estimator.
    /// let g = Graph::new();
    /// let x = g.scalar(F64, 2.7).variable();
    /// let rounded = g.with_tangent([x], |x| Ok(x[0].round()), |_, _, dx| Ok(dx[0]));
    /// assert_eq!(rounded.square().grad(x)?.value()?.item::<f64>()?, 6.0);
    /// # Ok::<(), tensor_graph::Error>(())
    /// ```
    #[track_caller]
    #[doc(alias = "custom_jvp")]
    pub fn with_tangent<'g>(
        &'g self,
        operands: impl AsRef<[Expr<'g>]>,
        value: impl FnOnce(&[Expr<'g>]) -> Result<Expr<'g>>,
        tangent: impl FnOnce(&[Expr<'g>], Expr<'g>, &[Expr<'g>]) -> Result<Expr<'g>>,
    ) -> Expr<'g> {
        let caller_scope = self.current_scope();
        let value = |xs: &[_]| self.with_scope(caller_scope.clone(), || value(xs));
        self.define("with_tangent", || {
            Ok(self.with_gradient(operands, value, |xs, y, dy| {
                let rule = TracedFunction::trace(self, xs, |dxs| {
                    Ok(vec![self.with_scope(caller_scope.clone(), || tangent(xs, y, dxs))?])
                })?;
                transpose_tangent_rule(&rule, xs, dy)
            }))
        })
    }
}

/// Returns the gradient of each of `xs`, given the gradient `dy` of the result of `rule`.
fn transpose_tangent_rule<'g>(
    rule: &TracedFunction<'g>,
    xs: &[Expr<'g>],
    dy: Expr<'g>,
) -> Result<Vec<Expr<'g>>> {
    ensure!(!xs.is_empty(), "`operands` must not be empty, got []");
    ensure!(
        is_linear_in_first_arguments(&rule.ir_graph, xs.len()),
        "`tangent` must apply only linear ops to the tangents, and cannot compare or branch on them"
    );
    let zeros: Vec<_> = xs.iter().map(|x| x.zeros_like().variable()).collect();
    let tangent = rule.call(&zeros)?[0];
    let (expected, actual) = (dy.ty()?, tangent.ty()?);
    ensure!(expected == actual, "`tangent` must return {expected}, got {actual}");
    let gradients = backpropagate(dy.graph, &[(tangent, dy)], &zeros)?;
    Ok(gradients.into_iter().zip(xs).map(|(dx, x)| dx.unwrap_or_else(|| x.zeros_like())).collect())
}
