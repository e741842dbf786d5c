//! Custom VJPs: functions with a user-defined gradient rule.

use std::sync::Arc;

use super::Tracer;
use crate::error::ensure;
use crate::ir::{BitwiseEq, Op};
use crate::{Expr, Graph, Result};

impl Graph {
    /// Computes `value(operands)`, but takes its derivatives from `gradient`. This is useful for an
    /// iterative solver, whose result has a simple derivative regardless of the iteration count.
    ///
    /// `gradient` receives the operands, the result and the result's gradient, and returns the
    /// gradient with respect to each operand. It supports higher orders, forward mode and `vmap`,
    /// and is stored with the program. Differentiating with respect to anything else that `value`
    /// uses is an error.
    ///
    /// If `gradient` applies non-linear ops to the result's gradient, as when it iterates to a
    /// tolerance, forward mode and higher orders evaluate it once per element of the result.
    ///
    /// ```
    /// use tensor_graph::prelude::*;
    ///
    /// // Kepler's equation, `e = m + 0.5 sin e`, by iteration.
    /// let g = Graph::new();
    /// let m = g.scalar(F64, 0.0).variable();
    /// let e = g.with_gradient(
    ///     [m],
    ///     |m| Ok(g.scan(m).length(60).run(|e, _| ([m[0] + 0.5 * e[0].sin()], []))?.0[0]),
    ///     |_, e, de| Ok([de / (1.0 - 0.5 * e.cos())]),
    /// );
    /// assert_eq!(e.grad(m)?.value()?.item::<f64>()?, 2.0);
    /// # Ok::<(), tensor_graph::Error>(())
    /// ```
    #[track_caller]
    #[doc(alias = "custom_vjp")]
    pub fn with_gradient<'g, R: AsRef<[Expr<'g>]>>(
        &'g self,
        operands: impl AsRef<[Expr<'g>]>,
        value: impl FnOnce(&[Expr<'g>]) -> Result<Expr<'g>>,
        gradient: impl FnOnce(&[Expr<'g>], Expr<'g>, Expr<'g>) -> Result<R>,
    ) -> Expr<'g> {
        let (xs, caller_scope) = (operands.as_ref(), self.current_scope());
        self.define("with_gradient", || {
            let detached: Vec<_> = xs.iter().map(|x| x.stop_gradient().variable()).collect();
            let y = self.invoke_callback(&caller_scope, || value(&detached))?;
            self.attach_custom_vjp(y, xs, |xs, y, dy| {
                self.invoke_callback(&caller_scope, || gradient(xs, y, dy))
            })
        })
    }

    /// Returns `y` as a function of `xs` whose VJP is `gradient`.
    pub(crate) fn attach_custom_vjp<'g, R: AsRef<[Expr<'g>]>>(
        &'g self,
        y: Expr<'g>,
        xs: &[Expr<'g>],
        gradient: impl FnOnce(&[Expr<'g>], Expr<'g>, Expr<'g>) -> Result<R>,
    ) -> Result<Expr<'g>> {
        let tracer = Tracer::new(self);
        let arguments =
            [y, y].into_iter().chain(xs.iter().copied()).map(|x| tracer.add_placeholder(x.ty()?));
        let arguments = arguments.collect::<Result<Vec<_>>>()?;
        let gradients = gradient(&arguments[2..], arguments[1], arguments[0])?;
        let gradients = gradients.as_ref();
        ensure!(
            gradients.len() == xs.len(),
            "`gradient` must return {} gradients, one per operand, got {}",
            xs.len(),
            gradients.len()
        );
        for (index, (x, dx)) in xs.iter().zip(gradients).enumerate() {
            let (expected, actual) = (x.ty()?, dx.ty()?);
            ensure!(
                expected == actual,
                "the gradient of operand {index} must be {expected}, got {actual}"
            );
        }
        let rule = tracer.finish(&arguments, gradients)?;
        ensure!(rule.random_nodes.is_empty(), "`gradient` must not sample random numbers");
        y.apply_op(
            Op::CustomVjp(BitwiseEq(Arc::new(rule.ir_graph))),
            &[xs, &rule.captured].concat(),
        )
    }
}
