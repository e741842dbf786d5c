//! Utilities that the passes share: traversal, rebuilding and dead node elimination.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tensor_core::DType;

use crate::ir::{BitwiseEq, IrGraph, Node, NodeId, Op, collect_reachable};
use crate::{Dim, Expr, Graph, Origin, Result};

/// Keeps only the nodes in `order`, in that order, which must be topological.
pub(crate) fn reorder_nodes<S: Clone>(ir_graph: &mut IrGraph<S>, order: &[NodeId]) {
    let mut new_ids = vec![0; ir_graph.nodes.len()];
    order.iter().enumerate().for_each(|(new, &old)| new_ids[old] = new);
    if order.is_sorted() {
        order.iter().enumerate().for_each(|(new, &old)| ir_graph.nodes.swap(new, old));
        ir_graph.nodes.truncate(order.len());
    } else {
        ir_graph.nodes = order.iter().map(|&id| ir_graph.nodes[id].clone()).collect();
    }
    let operands = ir_graph.nodes.iter_mut().flat_map(|node| &mut node.operands);
    let assigned = ir_graph.assignments.iter_mut().map(|(_, value)| value);
    operands.chain(&mut ir_graph.outputs).chain(assigned).for_each(|id| *id = new_ids[*id]);
}

/// Replaces all nodes. `new_ids` maps the old roots to the new ones.
pub(super) fn set_nodes<S>(ir_graph: &mut IrGraph<S>, nodes: Vec<Node<S>>, new_ids: &[NodeId]) {
    let assigned = ir_graph.assignments.iter_mut().map(|(_, value)| value);
    ir_graph.outputs.iter_mut().chain(assigned).for_each(|id| *id = new_ids[*id]);
    ir_graph.nodes = nodes;
}

/// Like [`set_nodes`], and eliminates the dead nodes.
pub(super) fn replace_nodes<S: Clone>(
    ir_graph: &mut IrGraph<S>,
    nodes: Vec<Node<S>>,
    new_ids: &[NodeId],
) {
    set_nodes(ir_graph, nodes, new_ids);
    eliminate_dead_nodes(ir_graph);
}

/// Appends a node, and returns it.
pub(super) fn push_node<S: Clone>(
    nodes: &mut Vec<Node<S>>,
    op: Op,
    operands: &[NodeId],
    (dtype, shape): (DType, &S),
    origin: &Origin,
) -> NodeId {
    let (operands, shape, origin) = (operands.into(), shape.clone(), origin.clone());
    nodes.push(Node { op, operands, dtype, shape, origin });
    nodes.len() - 1
}

/// Appends a cast of node `x` to `dtype`, and returns it. Returns `x` if that has the dtype,
/// or has multiple results, whose `Output` nodes must be cast instead.
pub(super) fn push_cast<S: Clone>(
    nodes: &mut Vec<Node<S>>,
    x: NodeId,
    dtype: DType,
    origin: &Origin,
) -> NodeId {
    if nodes[x].dtype == dtype || nodes[x].op.has_multiple_results() {
        return x;
    }
    let shape = nodes[x].shape.clone();
    push_node(nodes, Op::Cast, &[x], (dtype, &shape), origin)
}

/// Counts each node's uses as an operand or a root.
pub(crate) fn count_uses<S>(ir_graph: &IrGraph<S>) -> Vec<u32> {
    let mut uses = vec![0; ir_graph.nodes.len()];
    let operands = ir_graph.nodes.iter().flat_map(|node| node.operands.iter().copied());
    operands.chain(ir_graph.roots()).for_each(|id| uses[id] += 1);
    uses
}

/// Marks the nodes reachable from the roots. Traversal stops at nodes for which `is_leaf` is true.
pub(super) fn mark_live_nodes<S>(
    ir_graph: &IrGraph<S>,
    is_leaf: impl Fn(NodeId) -> bool,
) -> Vec<bool> {
    let mut is_live = vec![false; ir_graph.nodes.len()];
    let get_operands = |id| if is_leaf(id) { &[][..] } else { &ir_graph.nodes[id].operands[..] };
    collect_reachable(ir_graph.roots(), get_operands).into_iter().for_each(|id| is_live[id] = true);
    is_live
}

/// Keeps the nodes for which `mask` is true.
pub(super) fn retain_nodes<S: Clone>(ir_graph: &mut IrGraph<S>, mask: &[bool]) {
    if mask.contains(&false) {
        reorder_nodes(ir_graph, &(0..mask.len()).filter(|&id| mask[id]).collect::<Vec<_>>());
    }
}

pub(crate) fn eliminate_dead_nodes<S: Clone>(ir_graph: &mut IrGraph<S>) {
    retain_nodes(ir_graph, &mark_live_nodes(ir_graph, |_| false));
}

pub(super) fn is_upcast(from: DType, to: DType) -> bool {
    from.is_float() && to.is_float() && from.size() < to.size()
}

/// Applies `map` to each dimension, including those in loop bodies.
pub(super) fn map_graph_dims(ir_graph: &mut IrGraph, map: &mut dyn FnMut(Dim) -> Dim) {
    for node in &mut ir_graph.nodes {
        match &mut node.op {
            Op::Scan(BitwiseEq(body)) => {
                let body = Arc::make_mut(body);
                map_graph_dims(&mut body.graph, map);
                body.length = map(body.length);
            }
            op => *op = op.map_dims(&mut *map),
        }
        node.shape.iter_mut().for_each(|dim| *dim = map(*dim));
    }
}

/// Converts the shapes between symbolic and concrete ones.
pub(super) fn map_node_shapes<S, T>(ir_graph: IrGraph<S>, map: impl Fn(S) -> T) -> IrGraph<T> {
    let IrGraph { nodes, outputs, assignments } = ir_graph;
    let nodes = nodes.into_iter().map(|Node { op, operands, dtype, shape, origin }| Node {
        op,
        operands,
        dtype,
        shape: map(shape),
        origin,
    });
    IrGraph { nodes: nodes.collect(), outputs, assignments }
}

/// The result of adding one IR node to a graph.
pub(super) enum Rewritten<'g> {
    Value(Expr<'g>),
    /// The values that replace the results of a node with multiple results.
    Outputs(Vec<Expr<'g>>),
}

/// Adds `ir_graph` to `g`, and returns its roots. `rewrite` receives each node except the readers
/// of [`Rewritten::Outputs`], its operands, and the expressions of all earlier nodes.
pub(super) fn replay_into_graph<'g>(
    g: &'g Graph,
    ir_graph: &IrGraph,
    mut rewrite: impl FnMut(&Node, &[Expr<'g>], &[Expr<'g>]) -> Result<Rewritten<'g>>,
) -> Result<Vec<Expr<'g>>> {
    let mut node_exprs = Vec::with_capacity(ir_graph.nodes.len());
    let mut results = FxHashMap::<NodeId, Vec<Expr<'g>>>::default();
    g.replay_nodes(&ir_graph.nodes, |node, operands| {
        let value = match node.op {
            Op::Output(index) if let Some(results) = results.get(&node.operands[0]) => {
                results[index]
            }
            _ => match rewrite(node, operands, &node_exprs)? {
                Rewritten::Value(value) => value,
                Rewritten::Outputs(outputs) => {
                    results.insert(node_exprs.len(), outputs);
                    g.scalar(node.dtype, 0)
                }
            },
        };
        node_exprs.push(value);
        Ok(Some(value))
    })?;
    Ok(ir_graph.roots().map(|root| node_exprs[root]).collect())
}

/// Consumes `g`, and returns the subgraph that `roots` depend on. They replace the roots of
/// `original`.
pub(super) fn extract_ir_graph(g: Graph, roots: Vec<NodeId>, original: &IrGraph) -> IrGraph {
    let mut ir_graph = IrGraph { nodes: g.into_nodes(), outputs: roots, assignments: Vec::new() };
    eliminate_dead_nodes(&mut ir_graph);
    ir_graph.nodes.shrink_to_fit();
    ir_graph.with_assignments(original.assignments.iter().map(|(name, _)| name.clone()))
}
