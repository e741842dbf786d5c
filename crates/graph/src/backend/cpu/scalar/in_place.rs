//! Finds the carries of a loop that scalar code keeps in memory and updates in place, so that an
//! iteration costs as much as the elements that it accesses.
//!
//! Such a carry's next value derives from its current one through scatters, reshapes and inner
//! loops. These *versions* share one buffer, so none may be read after the next one is written.

use rustc_hash::FxHashMap;

use super::elements::MAX_UNROLLED_COPY;
use super::primitives::is_redundant_select;
use crate::ir::{Body, Node, NodeId, Op};

/// A smaller carry stays in registers, where a scatter is one select for each element.
const MIN_IN_PLACE_ELEMENTS: usize = 17;

/// The in-place updates of a loop body. The default has none.
#[derive(Default)]
pub(super) struct InPlaceUpdates {
    /// Whether each carry is in a buffer.
    carries: Vec<bool>,
    /// The version that each scatter or loop overwrites, by the node and the operand index.
    overwritten: FxHashMap<(NodeId, usize), NodeId>,
    /// Whether each node is a small view of a version, whose elements must be loaded at once.
    eager_views: Vec<bool>,
}

/// A version of a carry, and the node and operand index through which it is overwritten.
type Update = (NodeId, (NodeId, usize));

impl InPlaceUpdates {
    pub(super) fn from_body(body: &Body) -> Self {
        let nodes = &body.graph.nodes[..];
        // A small view is loaded where it is defined, so only large ones alias their operand.
        let mut bases: Vec<NodeId> = Vec::with_capacity(nodes.len());
        for (id, node) in nodes.iter().enumerate() {
            let is_alias = node.op == Op::Reshape
                || node.op.is_view() && count_elements(node) > MAX_UNROLLED_COPY;
            let source = if is_redundant_select(node) { Some(1) } else { is_alias.then_some(0) };
            bases.push(source.map_or(id, |index: usize| bases[node.operands[index]]));
        }
        let (mut result, mut inner_loops) = (Self::default(), FxHashMap::default());
        for carry in 0..body.carry_count {
            let updates = trace_updates(body, carry, &mut inner_loops)
                .filter(|updates| updates.iter().all(|&update| is_last_use(body, &bases, update)));
            result.carries.push(updates.is_some());
            let updates = updates.into_iter().flatten();
            result.overwritten.extend(updates.map(|(version, writer)| (writer, version)));
        }
        let is_eager_view = |(id, node): (NodeId, &Node)| {
            node.op.is_view()
                && bases[id] == id
                && result.overwritten.values().any(|&version| version == bases[node.operands[0]])
        };
        result.eager_views = nodes.iter().enumerate().map(is_eager_view).collect();
        result
    }

    pub(super) fn is_carry_in_buffer(&self, carry: usize) -> bool {
        self.carries.get(carry) == Some(&true)
    }

    /// Returns whether the scatter or loop `node` updates its operand `index` in place.
    pub(super) fn overwrites_operand(&self, node: NodeId, index: usize) -> bool {
        self.overwritten.contains_key(&(node, index))
    }

    pub(super) fn is_eager_view(&self, node: NodeId) -> bool {
        self.eager_views.get(node) == Some(&true)
    }
}

fn count_elements(node: &Node) -> usize {
    node.shape.count().fixed().map_or(usize::MAX, |count| count as usize)
}

/// Returns the updates that lead from the current value of `carry` to its next one, or `None` if
/// that is computed in another way. `inner_loops` caches the analysis of each inner loop.
fn trace_updates(
    body: &Body,
    carry: usize,
    inner_loops: &mut FxHashMap<NodeId, InPlaceUpdates>,
) -> Option<Vec<Update>> {
    let (nodes, mut id, mut updates) = (&body.graph.nodes, body.graph.outputs[carry], Vec::new());
    if count_elements(&nodes[id]) < MIN_IN_PLACE_ELEMENTS {
        return None;
    }
    let skip_reshapes = |mut id: NodeId| {
        while nodes[id].op == Op::Reshape {
            id = nodes[id].operands[0];
        }
        id
    };
    loop {
        id = skip_reshapes(id);
        let (writer, index) = match nodes[id].op {
            Op::Argument(index) => return (index == carry).then_some(updates),
            Op::Scatter { .. } => (id, 0),
            Op::Output(index) if let Op::Scan(inner) = &nodes[nodes[id].operands[0]].op => {
                let scan = nodes[id].operands[0];
                let inner =
                    inner_loops.entry(scan).or_insert_with(|| InPlaceUpdates::from_body(inner));
                inner.is_carry_in_buffer(index).then_some((scan, index))?
            }
            _ => return None,
        };
        id = skip_reshapes(nodes[writer].operands[index]);
        updates.push((id, (writer, index)));
    }
}

/// Returns whether nothing reads a version during or after its update. `bases` holds the node
/// whose memory each node aliases.
fn is_last_use(body: &Body, bases: &[NodeId], (version, (writer, index)): Update) -> bool {
    let nodes = &body.graph.nodes;
    // A scatter loads its other operands before it stores, but a loop reads them as it runs.
    let is_read_by_loop = matches!(nodes[writer].op, Op::Scan(_))
        && (nodes[writer].operands.iter().enumerate())
            .any(|(other, &x)| other != index && bases[x] == version);
    let later_operands = nodes[writer + 1..].iter().flat_map(|node| &node.operands);
    !is_read_by_loop && later_operands.chain(&body.graph.outputs).all(|&x| bases[x] != version)
}
