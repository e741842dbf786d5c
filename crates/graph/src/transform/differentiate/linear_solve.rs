//! Implicit derivatives of [`Op::LinearSolve`]. Each is one more such solve, so they exist to any
//! order, and no iteration of the solver is differentiated.

use std::sync::Arc;

use super::forward::propagate_tangents;
use super::reverse::backpropagate;
use crate::error::bail;
use crate::ir::{BitwiseEq, IrGraph, Op};
use crate::{Expr, Result};

/// The system `A x = b`, or `Aᴴ x = b`.
#[derive(Clone, Copy)]
pub(super) struct LinearSystem<'a, 'g> {
    pub(super) rule: &'a BitwiseEq<Arc<IrGraph>>,
    pub(super) is_adjoint: bool,
    pub(super) captured: &'a [Expr<'g>],
}

impl<'g> LinearSystem<'_, 'g> {
    /// Returns the gradient of operand `index`, given the gradient `g` of the solution `x`.
    pub(super) fn compute_vjp(
        self,
        x: Expr<'g>,
        g: Expr<'g>,
        index: usize,
    ) -> Result<Option<Expr<'g>>> {
        let adjoint = Self { is_adjoint: !self.is_adjoint, ..self };
        let Some(index) = index.checked_sub(2) else {
            return (index == 1).then(|| adjoint.solve(g)).transpose();
        };
        let mut captured = self.captured.to_vec();
        captured[index] = captured[index].variable();
        let product = LinearSystem { captured: &captured, ..self }.multiply(x)?;
        Ok(backpropagate(g.graph, &[(product, -adjoint.solve(g)?)], &[captured[index]])?[0])
    }

    /// Returns the tangent of the solution `x`, given those of `b` and of the captured values.
    pub(super) fn compute_jvp(
        self,
        x: Expr<'g>,
        b_tangent: Expr<'g>,
        tangents: impl Iterator<Item = Option<Expr<'g>>>,
    ) -> Result<Expr<'g>> {
        let (mut captured, mut pairs) = (self.captured.to_vec(), Vec::new());
        for (value, tangent) in captured.iter_mut().zip(tangents) {
            if let Some(tangent) = tangent {
                *value = value.variable();
                pairs.push((*value, tangent));
            }
        }
        let product = LinearSystem { captured: &captured, ..self }.multiply(x)?;
        self.solve(b_tangent - propagate_tangents(x.graph, &pairs, &[product])?[0])
    }

    fn multiply(self, v: Expr<'g>) -> Result<Expr<'g>> {
        if !self.is_adjoint {
            return self.inline_output(0, &[&[v], self.captured].concat());
        }
        let zeros = v.zeros_like().variable();
        let product = Self { is_adjoint: false, ..self }.multiply(zeros)?;
        Ok(backpropagate(v.graph, &[(product, v)], &[zeros])?[0].unwrap_or_else(|| v.zeros_like()))
    }

    fn solve(self, b: Expr<'g>) -> Result<Expr<'g>> {
        let operands = [&[b], self.captured].concat();
        let detached: Vec<_> = operands.iter().map(|x| x.stop_gradient()).collect();
        let x = self.inline_output(1 + usize::from(self.is_adjoint), &detached)?;
        x.apply_op(
            Op::LinearSolve { rule: self.rule.clone(), is_adjoint: self.is_adjoint },
            &operands,
        )
    }

    fn inline_output(self, index: usize, arguments: &[Expr<'g>]) -> Result<Expr<'g>> {
        let Some(&root) = self.rule.outputs.get(index) else {
            bail!("reverse mode requires an `operator` that has a gradient; add one, or use `jvp`")
        };
        Ok(arguments[0].graph.inline_nodes(self.rule, &[root], arguments)?[0])
    }
}
