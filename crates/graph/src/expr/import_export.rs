//! Exports nodes of a `Graph` as an `IrGraph`, and imports an `IrGraph` into a `Graph`.

use std::sync::Arc;

use smallvec::SmallVec;

use super::graph::Scope;
use crate::error::{bail, ensure};
use crate::ir::{IrGraph, Node, NodeId, Op, collect_reachable};
use crate::{Expr, Graph, Result, Update};

impl Graph {
    /// Adds `ir_graph` to this graph, and returns its outputs and its assignments.
    ///
    /// # Errors
    /// If `ir_graph` is invalid, or declares a name of this graph with another type.
    #[doc(hidden)]
    pub fn import(&self, ir_graph: &IrGraph) -> Result<(Vec<Expr<'_>>, Update<'_>)> {
        let exprs = self.replay_nodes(&ir_graph.nodes, |_, _| Ok(None))?;
        if let Some(root) = ir_graph.roots().find(|&root| root >= exprs.len()) {
            bail!("output node {root} is out of range for {} nodes", exprs.len());
        }
        let mut update = Update::new();
        for (name, value) in &ir_graph.assignments {
            let target = self.add_node(Op::Parameter(name.clone()), &[], exprs[*value].ty()?)?;
            update = update.assign(target, exprs[*value]);
        }
        Ok((ir_graph.outputs.iter().map(|&output| exprs[output]).collect(), update))
    }

    /// Returns `roots` and their dependencies in topological order, stopping at nodes that are
    /// `is_leaf`.
    pub(crate) fn collect_dependencies(
        &self,
        roots: &[NodeId],
        is_leaf: impl Fn(NodeId) -> bool,
    ) -> Vec<NodeId> {
        let store = self.store();
        collect_reachable(roots.iter().copied(), |id| {
            if is_leaf(id) { &[] } else { &store[id].operands }
        })
    }

    /// Returns the dependencies of `roots`, plus the `BindDim` nodes of the dimensions that they
    /// use.
    pub(crate) fn collect_dependencies_with_dims(
        &self,
        roots: &[NodeId],
        is_leaf: impl Fn(NodeId) -> bool,
    ) -> Vec<NodeId> {
        let (store, mut ids) = (self.store(), self.collect_dependencies(roots, &is_leaf));
        while !store.dim_bindings.is_empty() {
            let names = Node::collect_dim_names(ids.iter().map(|&id| &store[id]));
            let bindings =
                names.into_iter().filter_map(|name| store.dim_bindings.get(&name).copied());
            let missing: Vec<_> = bindings.filter(|id| ids.binary_search(id).is_err()).collect();
            if missing.is_empty() {
                break;
            }
            ids = self.collect_dependencies(&[ids, missing].concat(), &is_leaf);
        }
        ids
    }

    /// Copies the nodes `ids`, which are sorted and include `outputs`. `convert` may drop a node's
    /// operands; those that it keeps must be in `ids`.
    pub(crate) fn extract_subgraph<S>(
        &self,
        ids: &[NodeId],
        outputs: &[NodeId],
        mut convert: impl FnMut(NodeId, &Node) -> Node<S>,
    ) -> IrGraph<S> {
        let store = self.store();
        let (first, last) = (ids.first().map_or(0, |&id| id), ids.last().map_or(0, |&id| id));
        let mut new_ids = vec![0; last - first + 1];
        let mut nodes = Vec::with_capacity(ids.len());
        for &id in ids {
            new_ids[id - first] = nodes.len();
            let mut node = convert(id, &store[id]);
            node.operands.iter_mut().for_each(|operand| *operand = new_ids[*operand - first]);
            nodes.push(node);
        }
        let outputs = outputs.iter().map(|id| new_ids[id - first]).collect();
        IrGraph { nodes, outputs, assignments: Vec::new() }
    }

    /// Exports the subgraph that computes `outputs` and the new values of `assignments`.
    ///
    /// # Errors
    /// If an expression is poisoned, belongs to another graph, or has escaped from a loop body.
    #[doc(hidden)]
    pub fn export(
        &self,
        outputs: &[Expr<'_>],
        assignments: &[(Arc<str>, Expr<'_>)],
    ) -> Result<IrGraph> {
        let roots = outputs.iter().chain(assignments.iter().map(|(_, value)| value));
        let roots = roots.map(|&root| self.resolve_id(root)).collect::<Result<Vec<_>>>()?;
        let ids = self.collect_dependencies_with_dims(&roots, |_| false);
        let ir_graph = self.extract_subgraph(&ids, &roots, |_, node| node.clone());
        ir_graph.check_no_free_arguments()?;
        for (index, root) in ir_graph.roots().enumerate() {
            let op = &ir_graph.nodes[root].op;
            ensure!(
                !op.has_multiple_results(),
                "output {index} is a `{}` node, which has no value; use its `output` nodes",
                op.name()
            );
        }
        Ok(ir_graph.with_assignments(assignments.iter().map(|(name, _)| name.clone())))
    }

    /// Adds `nodes` to this graph with their origins, and returns an expression for each. `replace`
    /// receives each node and its operands, and may return a substitute.
    ///
    /// # Errors
    /// If a node is not valid, or `replace` fails.
    #[doc(hidden)]
    pub fn replay_nodes<'g>(
        &'g self,
        nodes: &[Node],
        mut replace: impl FnMut(&Node, &[Expr<'g>]) -> Result<Option<Expr<'g>>>,
    ) -> Result<Vec<Expr<'g>>> {
        let outer = self.current_scope();
        let mut exprs: Vec<Expr<'g>> = Vec::with_capacity(nodes.len());
        for node in nodes {
            let ordered = node.operands.iter().all(|&operand| operand < exprs.len());
            ensure!(
                ordered,
                "node {} must come after its operands {:?}",
                exprs.len(),
                node.operands
            );
            let operands: SmallVec<_, 5> = node.operands.iter().map(|&id| exprs[id]).collect();
            let mut scope = Scope::from(&node.origin);
            scope.is_gradient |= outer.is_gradient;
            let expr = self.with_scope(scope, || {
                let copy = || self.add_node(node.op.clone(), &operands, node.ty());
                let expr = replace(node, &operands).and_then(|expr| expr.map_or_else(copy, Ok));
                expr.map_err(|error| self.attach_origin(error))
            })?;
            exprs.push(self.expr(self.resolve_id(expr)?));
        }
        Ok(exprs)
    }

    /// Evaluates a valid `ir_graph` on `arguments` over any value type `V`. `rule` handles one node
    /// and `results_rule` one with multiple results. New nodes inherit the origins of the source nodes.
    pub(crate) fn evaluate_graph_with_rule<V: Copy>(
        &self,
        ir_graph: &IrGraph,
        arguments: &[V],
        mut rule: impl FnMut(&Node, &[V]) -> Result<V>,
        mut results_rule: impl FnMut(&Node, &[V]) -> Result<Vec<V>>,
    ) -> Result<Vec<V>> {
        let outer = self.current_scope();
        let mut exprs: Vec<SmallVec<V, 1>> = Vec::with_capacity(ir_graph.nodes.len());
        for node in &ir_graph.nodes {
            let operands: SmallVec<V, 5> =
                node.operands.iter().flat_map(|&id| &exprs[id]).copied().collect();
            let mut scope = Scope::from(&node.origin);
            scope.is_gradient |= outer.is_gradient;
            exprs.push(self.with_scope(scope, || {
                let values = match &node.op {
                    Op::Argument(index) => Ok([arguments[*index]].into()),
                    Op::Output(index) => Ok([operands[*index]].into()),
                    op if op.has_multiple_results() => {
                        results_rule(node, &operands).map(SmallVec::from_vec)
                    }
                    _ => rule(node, &operands).map(|value| [value].into()),
                };
                values.map_err(|error| self.attach_origin(error))
            })?);
        }
        Ok(ir_graph.outputs.iter().map(|&output| exprs[output][0]).collect())
    }
}
