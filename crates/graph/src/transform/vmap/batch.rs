//! Rebuilds an `IrGraph` with a leading batch axis.

use crate::ir::{IrGraph, Op};
use crate::{Dim, Expr, Graph, Result};

/// Vectorizes nodes over a batch.
#[derive(Clone, Copy)]
pub(crate) struct Batcher<'g> {
    pub(crate) graph: &'g Graph,
    /// The number of batch elements.
    pub(crate) batch_size: Dim,
}

/// The value of a node for all elements of the batch.
#[derive(Clone, Copy)]
pub(crate) struct MappedValue<'g> {
    pub(crate) expr: Expr<'g>,
    /// Whether `expr` has a leading batch axis. If not, all batch elements share it.
    pub(crate) is_batched: bool,
}

impl<'g> MappedValue<'g> {
    /// Wraps an expression whose axis 0 is the batch axis.
    pub(crate) fn batched(expr: Expr<'g>) -> Self {
        Self { expr, is_batched: true }
    }

    /// Wraps an expression that all batch elements share.
    pub(crate) fn unbatched(expr: Expr<'g>) -> Self {
        Self { expr, is_batched: false }
    }
}

impl<'g> Batcher<'g> {
    /// Adds a batched copy of `ir_graph` to the graph, and returns its outputs. `Op::Argument`
    /// indexes `arguments`. Only nodes that depend on a batched argument get the batch axis.
    pub(crate) fn vectorize_graph(
        self,
        ir_graph: &IrGraph,
        arguments: &[MappedValue<'g>],
    ) -> Result<Vec<MappedValue<'g>>> {
        let g = self.graph;
        let is_any_batched = |operands: &[MappedValue<'g>]| operands.iter().any(|x| x.is_batched);
        g.evaluate_graph_with_rule(
            ir_graph,
            arguments,
            |node, operands| match is_any_batched(operands) {
                true => self
                    .vectorize_node(node, operands)
                    .and_then(|x| x.id().map(|_| MappedValue::batched(x))),
                false => g
                    .add_node(node.op.clone(), &collect_exprs(operands), node.ty())
                    .map(MappedValue::unbatched),
            },
            |node, operands| match is_any_batched(operands) {
                true => self.vectorize_results(node, operands),
                false => {
                    let outputs = g.add_results(node.op.clone(), &collect_exprs(operands))?;
                    Ok(outputs.into_iter().map(MappedValue::unbatched).collect())
                }
            },
        )
    }

    /// Returns `x` with a leading batch axis, broadcasting it if it is unbatched.
    pub(crate) fn ensure_batched(self, x: MappedValue<'g>) -> Expr<'g> {
        if x.is_batched {
            return x.expr;
        }
        let source = x.expr.match_op(&Op::Broadcast).map_or(x.expr, |[source]| source);
        let broadcast =
            || Ok(source.broadcast_to(x.expr.shape()?.splice(0..0, &[self.batch_size])));
        self.graph.define("vmap", broadcast)
    }

    pub(super) fn ensure_all_batched(self, values: &[MappedValue<'g>]) -> Vec<Expr<'g>> {
        values.iter().map(|&x| self.ensure_batched(x)).collect()
    }
}

pub(super) fn collect_exprs<'g>(values: &[MappedValue<'g>]) -> Vec<Expr<'g>> {
    values.iter().map(|x| x.expr).collect()
}

/// Moves an axis. Uses a reshape if the element order is unchanged, as adjacent reshapes merge.
pub(super) fn move_axis_or_reshape(x: Expr<'_>, from: usize, to: usize) -> Result<Expr<'_>> {
    let shape = x.shape()?;
    let non_unit_count =
        shape[from.min(to)..=from.max(to)].iter().filter(|&&len| len != Dim::ONE).count();
    Ok(match non_unit_count <= 1 || shape[from] == Dim::ONE {
        true => x.reshape(shape.splice(from..from + 1, &[]).splice(to..to, &[shape[from]])),
        false => x.move_axis(from, to),
    })
}
