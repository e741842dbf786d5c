//! Functions that are traced once and then inlined at each call.

use std::rc::Rc;

use super::Tracer;
use crate::ir::{BitwiseEq, IrGraph, NodeId, Op, Type, collect_reachable};
use crate::{Expr, Graph, Result};

/// A function of its arguments, followed by the values that it captured.
#[derive(Clone)]
pub(crate) struct TracedFunction<'g> {
    pub(crate) graph: &'g Graph,
    pub(crate) ir_graph: Rc<IrGraph>,
    /// These include its random nodes, so every call uses the same samples.
    pub(crate) captured: Vec<Expr<'g>>,
}

impl<'g> TracedFunction<'g> {
    /// Traces `function` on placeholders with the types of `arguments`.
    pub(crate) fn trace(
        graph: &'g Graph,
        arguments: &[Expr<'g>],
        function: impl FnOnce(&[Expr<'g>]) -> Result<Vec<Expr<'g>>>,
    ) -> Result<Self> {
        let types = arguments.iter().map(|x| x.ty()).collect::<Result<Vec<Type>>>()?;
        let tracer = Tracer::new(graph);
        let placeholders =
            types.into_iter().map(|ty| tracer.add_placeholder(ty)).collect::<Result<Vec<_>>>()?;
        let outputs = function(&placeholders)?;
        let closure = tracer.finish(&placeholders, &outputs)?;
        let captured = [closure.random_nodes, closure.captured].concat();
        Ok(Self { graph, ir_graph: Rc::new(closure.ir_graph), captured })
    }

    /// Adds the function's nodes for `arguments`, and returns its outputs.
    pub(crate) fn call(&self, arguments: &[Expr<'g>]) -> Result<Vec<Expr<'g>>> {
        let arguments = [arguments, &self.captured].concat();
        self.graph.inline_nodes(&self.ir_graph, &self.ir_graph.outputs, &arguments)
    }

    /// Returns the same function, with no derivatives by the captured values.
    #[cfg(feature = "solvers")]
    pub(crate) fn detach(&self) -> Self {
        Self { captured: self.captured.iter().map(|x| x.stop_gradient()).collect(), ..self.clone() }
    }
}

impl Graph {
    /// Adds the nodes of `ir_graph` that `roots` depend on, and returns `roots`. `Op::Argument`
    /// indexes `arguments`, which must not be empty.
    pub(crate) fn inline_nodes<'g>(
        &'g self,
        ir_graph: &IrGraph,
        roots: &[NodeId],
        arguments: &[Expr<'g>],
    ) -> Result<Vec<Expr<'g>>> {
        let live = collect_reachable(roots.iter().copied(), |id| &ir_graph.nodes[id].operands);
        let mut ids = 0..;
        let exprs = self.replay_nodes(&ir_graph.nodes, |node, _| {
            let is_live = ids.next().is_some_and(|id| live.binary_search(&id).is_ok());
            Ok(match node.op {
                Op::Argument(index) => Some(arguments[index]),
                // No live node reads the substitute of a dead one.
                _ => (!is_live).then(|| arguments[0]),
            })
        })?;
        Ok(roots.iter().map(|&root| exprs[root]).collect())
    }

    /// Returns `x`, the solution of `A x = b`, with implicit derivatives. `rule` maps a vector `v`
    /// to `A v`, `A⁻¹ v` and optionally `A⁻ᴴ v`. See [`Op::LinearSolve`].
    pub(crate) fn attach_linear_solve<'g>(
        &'g self,
        [x, b]: [Expr<'g>; 2],
        is_adjoint: bool,
        rule: impl FnOnce(Expr<'g>) -> Result<Vec<Expr<'g>>>,
    ) -> Result<Expr<'g>> {
        let TracedFunction { ir_graph, captured, .. } =
            TracedFunction::trace(self, &[b], |vectors| rule(vectors[0]))?;
        let rule = BitwiseEq(Rc::unwrap_or_clone(ir_graph).into());
        let operands = [&[b], &captured[..]].concat();
        x.stop_gradient().apply_op(Op::LinearSolve { rule, is_adjoint }, &operands)
    }
}
