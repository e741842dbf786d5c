//! Runs petgraph's traversals along the operand edges of a list of nodes.

use petgraph::visit::{Dfs, DfsPostOrder, GraphBase, GraphRef, IntoNeighbors, VisitMap};
use rustc_hash::FxHashSet;

use super::NodeId;

/// Returns `roots` and the nodes that are reachable from them through `get_operands`, in
/// ascending order, which is topological.
pub(crate) fn collect_reachable<'a>(
    roots: impl IntoIterator<Item = NodeId>,
    get_operands: impl Fn(NodeId) -> &'a [NodeId],
) -> Vec<NodeId> {
    let stack = Vec::from_iter(roots);
    let Some(&last) = stack.iter().max() else { return Vec::new() };
    let mut dfs = Dfs::from_parts(stack, VisitedNodes { last, flags: Vec::new() });
    while dfs.next(OperandEdges(&get_operands)).is_some() {}
    let distances = dfs.discovered.flags.iter().enumerate().rev();
    distances.filter(|(_, is_visited)| **is_visited).map(|(distance, _)| last - distance).collect()
}

/// Returns the nodes that are reachable from `root` through `get_operands`, in depth-first
/// postorder. Each node comes right after its operands, which are visited in order.
pub(crate) fn collect_postorder<'a>(
    root: NodeId,
    get_operands: impl Fn(NodeId) -> &'a [NodeId],
) -> Vec<NodeId> {
    let mut dfs = DfsPostOrder::<NodeId, FxHashSet<NodeId>>::default();
    dfs.move_to(root);
    std::iter::from_fn(|| dfs.next(OperandEdges(&get_operands))).collect()
}

/// The graph with an edge from each node to each operand that a function returns for it.
#[derive(Clone, Copy)]
struct OperandEdges<'f, 'a>(&'f dyn Fn(NodeId) -> &'a [NodeId]);

impl GraphBase for OperandEdges<'_, '_> {
    type EdgeId = (NodeId, NodeId);
    type NodeId = NodeId;
}

impl GraphRef for OperandEdges<'_, '_> {}

impl<'a> IntoNeighbors for OperandEdges<'_, 'a> {
    type Neighbors = std::iter::Copied<std::iter::Rev<std::slice::Iter<'a, NodeId>>>;

    /// The order is reversed, because petgraph visits the last neighbor first.
    fn neighbors(self, id: NodeId) -> Self::Neighbors {
        self.0(id).iter().rev().copied()
    }
}

/// A visit map that is indexed by distance from the last root, so a shallow search of a large
/// graph stays cheap.
struct VisitedNodes {
    last: NodeId,
    flags: Vec<bool>,
}

impl VisitedNodes {
    /// Sets the flag of `id`, and returns its previous value.
    fn replace_visited_flag(&mut self, id: NodeId, is_visited: bool) -> bool {
        let distance = self.last - id;
        if distance >= self.flags.len() {
            self.flags.resize(distance + 1, false);
        }
        std::mem::replace(&mut self.flags[distance], is_visited)
    }
}

impl VisitMap<NodeId> for VisitedNodes {
    fn visit(&mut self, id: NodeId) -> bool {
        !self.replace_visited_flag(id, true)
    }

    fn is_visited(&self, id: &NodeId) -> bool {
        self.flags.get(self.last - id) == Some(&true)
    }

    fn unvisit(&mut self, id: NodeId) -> bool {
        self.replace_visited_flag(id, false)
    }
}
