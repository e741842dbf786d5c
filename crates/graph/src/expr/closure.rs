//! Traces functions on placeholders and extracts them from the graph. Used for the bodies of loops,
//! branches and `vmap`.

use rustc_hash::{FxHashMap, FxHashSet};

use super::graph::Scope;
use crate::error::ensure;
use crate::ir::{IrGraph, Node, NodeId, Op, Operands, Type};
use crate::{Dim, Expr, Graph, Result};

/// Records a function while it is being built.
pub(crate) struct Tracer<'g> {
    graph: &'g Graph,
    /// The id of the function's first node.
    start: NodeId,
    is_guarded: bool,
}

/// A traced function and its captured values. Its arguments are indexed in this order:
/// placeholders, random nodes, captured values.
pub(crate) struct Closure<'g> {
    pub(crate) ir_graph: IrGraph,
    /// The random nodes that were created in the function.
    pub(crate) random_nodes: Vec<Expr<'g>>,
    pub(crate) captured: Vec<Expr<'g>>,
}

impl<'g> Tracer<'g> {
    /// Starts tracing a function. Nodes that do not depend on its arguments are hoisted out of it
    /// and computed once.
    pub(crate) fn new(graph: &'g Graph) -> Self {
        Self { graph, start: graph.node_count(), is_guarded: false }
    }

    /// Starts tracing a function that may never run. Its nodes are neither hoisted nor deduplicated
    /// with nodes outside it.
    pub(crate) fn new_without_hoisting(graph: &'g Graph) -> Self {
        graph.store_mut().guarded_scopes.push(FxHashMap::default());
        Self { graph, start: graph.node_count(), is_guarded: true }
    }

    /// Adds an argument. [`finish`](Self::finish) assigns its index.
    pub(crate) fn add_placeholder(&self, ty: Type) -> Result<Expr<'g>> {
        self.graph.add_op(Op::Argument(0), &[], Some(ty))
    }

    /// Adds an argument with the type of one row (slice of axis 0) of `rows`.
    pub(crate) fn add_row_placeholder(&self, rows: Expr<'_>) -> Result<Expr<'g>> {
        self.add_placeholder(Type::new(rows.dtype()?, &rows.shape_and_axis(0)?.0[1..]))
    }

    /// Returns the value from outside the function that `x` equals, except where scatters in the
    /// function changed it.
    pub(crate) fn find_outer_value_being_updated(&self, x: Expr<'g>) -> Option<Expr<'g>> {
        let mut id = self.graph.resolve_id(x).ok()?;
        while id >= self.start {
            let node = self.graph.node(id);
            id = matches!(node.op, Op::Scatter { .. } | Op::Reshape).then(|| node.operands[0])?;
        }
        let source = self.graph.expr(id);
        (source.ty().ok()? == x.ty().ok()? && source.as_splat().is_none()).then_some(source)
    }

    /// Extracts the function that maps `placeholders` to `outputs`.
    pub(crate) fn finish(
        self,
        placeholders: &[Expr<'g>],
        outputs: &[Expr<'g>],
    ) -> Result<Closure<'g>> {
        let g = self.graph;
        let (mut argument_ids, outputs) = (g.resolve_ids(placeholders)?, g.resolve_ids(outputs)?);
        let (body_nodes, random_nodes) = self.collect_body_nodes(&argument_ids, &outputs);
        argument_ids.extend(&random_nodes);
        let mut argument_indices: FxHashMap<_, _> = argument_ids.into_iter().zip(0..).collect();
        let mut captured = Vec::new();
        // Literals are inlined instead of captured, so that rewrite rules can read their values.
        let is_outside = |id| !body_nodes.contains(&id) && g.expr(id).as_splat().is_none();
        let ir_graph = g.extract_subgraph(
            &g.collect_dependencies(&outputs, |id| {
                argument_indices.contains_key(&id) || is_outside(id)
            }),
            &outputs,
            |id, node| {
                if is_outside(id) {
                    argument_indices.insert(id, argument_indices.len());
                    captured.push(g.expr(id));
                }
                match argument_indices.get(&id) {
                    Some(&index) => {
                        Node { op: Op::Argument(index), operands: Operands::new(), ..node.clone() }
                    }
                    None => node.clone(),
                }
            },
        );
        Ok(Closure {
            ir_graph,
            random_nodes: random_nodes.into_iter().map(|id| g.expr(id)).collect(),
            captured,
        })
    }

    /// Returns the nodes of the function's body, and the random nodes among them.
    fn collect_body_nodes(
        &self,
        placeholders: &[NodeId],
        outputs: &[NodeId],
    ) -> (FxHashSet<NodeId>, Vec<NodeId>) {
        let Self { graph: g, start, is_guarded } = *self;
        let mut body_nodes: FxHashSet<_> = placeholders.iter().copied().collect();
        let mut random_nodes = Vec::new();
        for id in
            g.collect_dependencies(outputs, |id| id < start).into_iter().filter(|&id| id >= start)
        {
            let node = g.node(id);
            let depends_on_body = node.operands.iter().any(|operand| body_nodes.contains(operand));
            let is_in_body = match node.op {
                Op::Random { .. } => {
                    random_nodes.push(id);
                    true
                }
                Op::Input(_) | Op::Parameter(_) | Op::Constant(_) | Op::Argument(_) => false,
                Op::Output(_) => depends_on_body,
                _ => depends_on_body || is_guarded,
            };
            body_nodes.extend(is_in_body.then_some(id));
        }
        (body_nodes, random_nodes)
    }
}

impl Drop for Tracer<'_> {
    fn drop(&mut self) {
        if self.is_guarded {
            self.graph.store_mut().guarded_scopes.pop();
        }
    }
}

impl<'g> Closure<'g> {
    /// Returns each random node with a new axis 0 that holds samples for `call_count` calls.
    pub(crate) fn batch_random_nodes(&self, call_count: Dim) -> Result<Vec<Expr<'g>>> {
        let add_batch_axis = |random: &Expr<'g>| {
            let (g, Node { op, dtype, shape, origin, .. }) = (random.graph, random.to_node()?);
            let ty = Type::new(dtype, shape.splice(0..0, &[call_count]));
            g.with_scope(Scope::from(&origin), || g.add_op(op, &[], Some(ty)))
        };
        self.random_nodes.iter().map(add_batch_axis).collect()
    }
}

impl Graph {
    /// Invokes a user's callback in `scope`, the scope of the API call that received it.
    pub(crate) fn invoke_callback<T>(
        &self,
        scope: &Scope,
        function: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let update_count = self.store().state_updates.len();
        let result = self.with_scope(scope.clone(), function)?;
        let added = self.store().state_updates.len() - update_count;
        ensure!(
            added == 0,
            "the body cannot assign to a parameter, but made {added} assignment(s); return the \
             values from the body, and assign them outside it"
        );
        Ok(result)
    }
}
