//! Epilogue fusion: ops applied to a matmul or convolution result while it is in registers.

use smallvec::SmallVec;

use tensor_core::Shape;

use super::{NodeAnalysis, is_fusable};
use crate::ir::{BinaryOp, Node, NodeId, Op, UnaryOp};

/// `relu(matmul + addend)`, where the addition and the ReLU are optional.
pub(crate) struct Epilogue {
    /// The matmul or convolution first, and the result last.
    pub(crate) members: SmallVec<NodeId, 3>,
    pub(crate) addend: Option<NodeId>,
    pub(crate) relu: bool,
}

impl Epilogue {
    pub(super) fn match_chain_ending_at_node(
        id: NodeId,
        nodes: &[Node<Shape>],
        analysis: &NodeAnalysis,
    ) -> Option<Self> {
        let node = &nodes[id];
        // Matches the epilogue of a single-use operand, optionally through a reshape of its rows.
        let match_operand = |operand: NodeId, accept: fn(&Op) -> bool| {
            let base = analysis.base[operand];
            let reshapes_rows = nodes[operand].op == Op::Reshape
                && nodes[operand].operands[0] == base
                && nodes[operand].shape.last() == nodes[base].shape.last()
                && analysis.innermost[base].is_none();
            let is_single_use = analysis.uses[operand] == 1 && analysis.uses[base] == 1;
            let same_layout = analysis.innermost[id] == analysis.innermost[base];
            let is_fusible = is_single_use
                && same_layout
                && (operand == base || reshapes_rows)
                && accept(&nodes[base].op);
            let mut epilogue = is_fusible
                .then(|| Self::match_chain_ending_at_node(base, nodes, analysis))
                .flatten()?;
            epilogue.members.push(id);
            Some(epilogue)
        };
        match (&node.op, &node.operands[..]) {
            _ if !node.dtype.is_float() => None,
            (op, _) if accepts_epilogue(op) => {
                Some(Self { members: SmallVec::from([id]), addend: None, relu: false })
            }
            (Op::Unary(UnaryOp::Relu), &[x]) => {
                let epilogue = match_operand(x, |op| {
                    accepts_epilogue(op) || *op == Op::Binary(BinaryOp::Add)
                })?;
                Some(Self { relu: true, ..epilogue })
            }
            (Op::Binary(BinaryOp::Add), &[a, b]) => {
                let (earlier, later) =
                    if analysis.base[a] < analysis.base[b] { (a, b) } else { (b, a) };
                [(later, earlier), (earlier, later)].into_iter().find_map(|(matmul, addend)| {
                    let epilogue = match_operand(matmul, accepts_epilogue)?;
                    can_fuse_addend(
                        addend,
                        nodes[epilogue.members[0]].op != Op::MatMul,
                        nodes,
                        analysis,
                    )
                    .then_some(Self { addend: Some(addend), ..epilogue })
                })
            }
            _ => None,
        }
    }
}

/// Returns whether `node` adds to a matmul or a convolution, which can fuse that at no cost. `base`
/// holds the base of each node's view chain.
pub(crate) fn is_matmul_epilogue(
    node: &Node<Shape>,
    nodes: &[Node<Shape>],
    base: &[NodeId],
) -> bool {
    node.op == Op::Binary(BinaryOp::Add)
        && node.operands.iter().any(|&x| accepts_epilogue(&nodes[base[x]].op))
}

fn accepts_epilogue(op: &Op) -> bool {
    matches!(op, Op::MatMul | Op::Conv { .. } | Op::ConvInputGrad { .. })
}

/// Returns whether `addend` varies along the innermost axis, and is materialized anyway.
fn can_fuse_addend(
    addend: NodeId,
    channels_last: bool,
    nodes: &[Node<Shape>],
    analysis: &NodeAnalysis,
) -> bool {
    let node = &nodes[addend];
    if node.op == Op::Broadcast {
        let axis = if channels_last { 1 } else { node.shape.rank() - 1 };
        return nodes[node.operands[0]].shape[axis] == node.shape[axis];
    }
    !is_fusable(&nodes[analysis.base[addend]], nodes)
        || analysis.uses[analysis.base[addend]] > 1
        || Epilogue::is_sum_with_matmul(addend, nodes)
}

impl Epilogue {
    /// Checks only direct operands, to avoid traversing a long sum of matmuls.
    fn is_sum_with_matmul(id: NodeId, nodes: &[Node<Shape>]) -> bool {
        nodes[id].op == Op::Binary(BinaryOp::Add)
            && nodes[id].operands.iter().any(|&term| accepts_epilogue(&nodes[term].op))
    }
}
