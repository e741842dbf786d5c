//! Prepares partial updates of large tensors to run in place, so that their cost depends on the
//! size of the update and not on that of the tensor.
//!
//! A scatter, or a loop for its carries, can overwrite an operand that nothing reads afterwards.
//! The planner makes that decision. These passes put the graph into a form that allows it.

mod reads;
mod sums;

use std::sync::Arc;

use tensor_core::{DType, Tensor};

use super::ShapeBucket;
use super::graph_utils::eliminate_dead_nodes;
use super::loops::loop_bodies_mut;
use crate::ir::{BitwiseEq, IrGraph, Node, NodeId, Op};
use crate::{Dim, Dims, Origin, Result};

/// Copying a smaller tensor costs no more than calling a kernel.
const MIN_TENSOR_ELEMENTS: usize = 512;
/// An indexed access to one element costs about as much as a vectorized pass over this many.
const MIN_TENSOR_TO_PART_RATIO: usize = 16;

/// Returns whether accessing `part_elements` by index is cheaper than a pass over the tensor.
pub(crate) fn is_indexed_access_cheaper(part_elements: usize, tensor_elements: usize) -> bool {
    tensor_elements >= MIN_TENSOR_ELEMENTS
        && part_elements <= tensor_elements / MIN_TENSOR_TO_PART_RATIO
}

/// Returns whether `node` reads only a small part of its first operand.
pub(super) fn is_partial_read(nodes: &[Node], node: &Node, bucket: &ShapeBucket) -> bool {
    matches!(node.op, Op::Take { .. } | Op::Gather { .. } | Op::Slice { .. })
        && is_indexed_access_cheaper(
            bucket.element_count(&node.shape),
            bucket.element_count(&nodes[node.operands[0]].shape),
        )
}

/// Returns the operands that `node` can update in place.
fn get_in_place_operands<S>(node: &Node<S>) -> &[NodeId] {
    match &node.op {
        Op::Scatter { .. } => &node.operands[..1],
        Op::Scan(body) => &node.operands[..body.carry_count],
        _ => &[],
    }
}

/// Marks the temporaries and loop arguments that some node can update in place. `bases` holds the
/// base of each node's view chain.
pub(super) fn mark_updated_values<S>(nodes: &[Node<S>], bases: &[NodeId]) -> Vec<bool> {
    let mut is_updated = vec![false; nodes.len()];
    for base in nodes.iter().flat_map(get_in_place_operands).map(|&operand| bases[operand]) {
        is_updated[base] =
            !nodes[base].operands.is_empty() || matches!(nodes[base].op, Op::Argument(_));
    }
    is_updated
}

/// Runs the passes of this module on `ir_graph` and on its loop bodies.
pub(crate) fn prepare_partial_updates(ir_graph: &mut IrGraph, bucket: &ShapeBucket) -> Result<()> {
    loop_bodies_mut(ir_graph)
        .try_for_each(|body| prepare_partial_updates(&mut body.graph, bucket))?;
    sums::scatter_sparse_terms(ir_graph, bucket)?;
    reads::schedule_reads_before_updates(ir_graph, bucket)
}

/// The nodes of a graph that is being rewritten.
struct RewrittenNodes {
    nodes: Vec<Node>,
    /// The ID in `nodes` of each original node that has been copied or replaced.
    new_ids: Vec<NodeId>,
}

impl RewrittenNodes {
    fn new(original_count: usize) -> Self {
        Self { nodes: Vec::with_capacity(original_count), new_ids: vec![0; original_count] }
    }

    fn add_node(
        &mut self,
        op: Op,
        operands: &[NodeId],
        (dtype, shape): (DType, Dims),
        origin: &Origin,
    ) -> NodeId {
        let (operands, origin) = (operands.into(), origin.clone());
        self.nodes.push(Node { op, operands, dtype, shape, origin });
        self.nodes.len() - 1
    }

    /// Copies the original node `id`, whose operands must have new IDs.
    fn copy_node(&mut self, id: NodeId, node: &Node) -> NodeId {
        let operands = node.operands.iter().map(|&operand| self.new_ids[operand]).collect();
        self.new_ids[id] = self.nodes.len();
        self.nodes.push(Node { operands, ..node.clone() });
        self.new_ids[id]
    }

    /// Adds the constant indices of `range`.
    fn emit_index_range(&mut self, range: StaticRange, origin: &Origin) -> Result<NodeId> {
        let StaticRange { start, step, len } = range;
        let indices = Tensor::from_fn([len], |index| (start + index * step) as i64)?;
        let constant = Op::Constant(BitwiseEq(Arc::new(indices)));
        Ok(self.add_node(constant, &[], (DType::I64, [len].into()), origin))
    }

    /// Replaces the nodes of `ir_graph`.
    fn finish(self, ir_graph: &mut IrGraph) {
        let assigned = ir_graph.assignments.iter_mut().map(|(_, value)| value);
        ir_graph.outputs.iter_mut().chain(assigned).for_each(|id| *id = self.new_ids[*id]);
        ir_graph.nodes = self.nodes;
        eliminate_dead_nodes(ir_graph);
    }
}

/// The indices that a `Slice` reads or a `Pad` writes.
#[derive(Clone, Copy)]
struct StaticRange {
    start: usize,
    step: usize,
    len: usize,
}

impl StaticRange {
    /// Returns `None` if `start` or `len` is symbolic.
    fn from_dims(start: Dim, step: usize, len: Dim) -> Option<Self> {
        let to_usize = |dim: Dim| usize::try_from(dim.fixed()?).ok();
        Some(Self { start: to_usize(start)?, step, len: to_usize(len)? })
    }
}
