//! Exports a graph for the algorithms of petgraph 0.8.

pub use petgraph;
use petgraph::graph::DiGraph;

use crate::{Expr, Graph};

/// Returns a snapshot of the [nodes](Graph::nodes). Each edge runs from an operand to its
/// consumer, and holds the operand index.
pub fn to_digraph(graph: &Graph) -> DiGraph<Expr<'_>, u32> {
    let in_step = graph.mark_loop_body_nodes();
    let outer = |id: usize| (!in_step[id]).then(|| graph.expr(id));
    graph.store().dag.filter_map(|index, _| outer(index.index()), |_, &position| Some(position))
}
