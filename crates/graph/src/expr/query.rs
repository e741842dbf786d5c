//! Graph queries: finding nodes and their operands and users.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::ir::{NodeId, Op};
use crate::{Expr, Graph, Param, Result};

impl Graph {
    /// Returns the input, parameter or [named](Expr::named) expression with this name.
    pub fn find(&self, name: &str) -> Option<Expr<'_>> {
        let named = self.store().names.get(name).map(|&id| self.expr(id));
        named.or_else(|| self.nodes().into_iter().find(|x| x.leaf_name().as_deref() == Some(name)))
    }

    /// Returns the inputs, in the order in which they were declared.
    pub fn inputs(&self) -> Vec<Expr<'_>> {
        self.store().inputs.iter().map(|&id| self.expr(id)).collect()
    }

    /// Returns all nodes in topological order, except those in loop bodies.
    pub fn nodes(&self) -> Vec<Expr<'_>> {
        let is_in_body = self.mark_loop_body_nodes();
        (0..self.node_count()).filter(|&id| !is_in_body[id]).map(|id| self.expr(id)).collect()
    }

    /// Returns the nodes that have no users. Some may be expressions that a rewrite has bypassed.
    pub fn roots(&self) -> Vec<Expr<'_>> {
        self.nodes().into_iter().filter(|x| x.users().is_empty()).collect()
    }

    /// Copies `exprs`, which belong to any one graph, and their dependencies into this graph.
    /// Inputs and parameters merge with those of the same name. Random nodes get new, independent
    /// streams.
    ///
    /// # Errors
    /// If an expression is poisoned, or a name has another type here.
    pub fn copy<'a>(&self, exprs: impl AsRef<[Expr<'a>]>) -> Result<Vec<Expr<'_>>> {
        let exprs = exprs.as_ref();
        let Some(first) = exprs.first() else { return Ok(Vec::new()) };
        let ir_graph = first.graph.export(exprs, &[])?;
        let exprs = self.replay_nodes(&ir_graph.nodes, |node, _| match node.op {
            Op::Random { distribution, .. } => {
                self.add_random_node(distribution, node.dtype, &node.shape).map(Some)
            }
            _ => Ok(None),
        })?;
        Ok(ir_graph.outputs.iter().map(|&output| exprs[output]).collect())
    }

    /// Returns the names assigned to `exprs`, sorted, each with the first index of its expression.
    pub(crate) fn collect_names_with_indices(&self, exprs: &[Expr<'_>]) -> Vec<(Arc<str>, usize)> {
        let indices: FxHashMap<_, _> =
            exprs.iter().enumerate().rev().map(|(index, x)| (x.node, index)).collect();
        let store = self.store();
        let found = store
            .names
            .iter()
            .filter_map(|(name, &id)| Some((name.clone(), *indices.get(&Ok(id))?)));
        let mut found: Vec<_> = found.collect();
        found.sort_unstable();
        found
    }

    /// Returns, for each node, whether it belongs to a loop body.
    pub(crate) fn mark_loop_body_nodes(&self) -> Vec<bool> {
        let (store, mut is_in_body) = (self.store(), vec![false; self.node_count()]);
        let arguments = (0..is_in_body.len()).filter(|&id| matches!(store[id].op, Op::Argument(_)));
        for id in store.collect_dependents(arguments, |_| true) {
            is_in_body[id] = true;
        }
        is_in_body
    }
}

/// Queries. A poisoned expression has no operands, users or name. The decomposition of an op into
/// primitives may change between releases.
impl<'g> Expr<'g> {
    /// Names this node, for [`Graph::find`],
    /// [`Program::output_position`](crate::Program::output_position), text output and DOT output.
    /// Reusing a `name` reassigns it to this node.
    pub fn named(self, name: &str) -> Self {
        if let Ok(id) = self.node {
            self.graph.store_mut().names.insert(name.into(), id);
        }
        self
    }

    /// Returns the name of an input, a parameter or a [named](Self::named) expression.
    pub fn name(self) -> Option<String> {
        let store = self.graph.store();
        let assigned_names = store.names.iter().filter(|&(_, &id)| self.node == Ok(id));
        self.leaf_name().or(assigned_names.map(|(name, _)| name.to_string()).min())
    }

    /// Returns the name of this node's primitive.
    ///
    /// # Errors
    /// If the expression is poisoned.
    pub fn op(self) -> Result<String> {
        Ok(self.graph.node(self.id()?).op.name().into())
    }

    /// Returns the nodes that this one is computed from, in order.
    pub fn operands(self) -> Vec<Self> {
        let ids = self.node.map(|id| self.graph.node(id).operands.clone()).unwrap_or_default();
        ids.into_iter().map(|id| self.graph.expr(id)).collect()
    }

    /// Returns the nodes that use this one as an operand, in creation order.
    pub fn users(self) -> Vec<Self> {
        let store = self.graph.store();
        let users = self.node.into_iter().flat_map(|id| store.dag.neighbors((id as u32).into()));
        let mut ids: Vec<NodeId> = users.map(|user| user.index()).collect();
        ids.sort_unstable();
        ids.dedup();
        ids.into_iter().map(|id| self.graph.expr(id)).collect()
    }

    /// Returns this node and all its dependencies, in topological order.
    ///
    /// # Errors
    /// If the expression is poisoned.
    pub fn dependencies(self) -> Result<Vec<Self>> {
        let ids = self.graph.collect_dependencies(&[self.id()?], |_| false);
        Ok(ids.into_iter().map(|id| self.graph.expr(id)).collect())
    }

    /// Returns the parameters that this depends on, in the order of their first use, each with its
    /// node.
    ///
    /// # Errors
    /// If the expression is poisoned.
    pub fn parameters(self) -> Result<Vec<(Param, Self)>> {
        Ok(self.dependencies()?.into_iter().filter_map(|x| Some((x.to_param()?, x))).collect())
    }

    /// Returns the parameter, if this is one.
    pub fn to_param(self) -> Option<Param> {
        let node = self.graph.node(self.node.ok()?);
        if let Op::Parameter(name) = &node.op { Some(node.to_param(name)) } else { None }
    }

    fn leaf_name(self) -> Option<String> {
        match &self.graph.node(self.node.ok()?).op {
            Op::Input(name) | Op::Parameter(name) => Some(name.to_string()),
            _ => None,
        }
    }
}
