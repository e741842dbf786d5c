//! Determines which nodes can join a fusion group, and in which dtype they are computed.

use tensor_core::{DType, Shape};
use tensor_ops::kernel::ElementwiseOp;

use crate::ScatterMode;
use crate::ir::{Node, NodeId, Op};

/// Returns the compute dtype for a float storage dtype.
pub(crate) fn compute_dtype(stored: DType) -> Option<DType> {
    stored.is_float().then_some(if stored == DType::F64 { stored } else { DType::F32 })
}

pub(crate) fn to_elementwise_op(op: &Op) -> Option<ElementwiseOp> {
    match *op {
        Op::Unary(op) => Some(ElementwiseOp::Unary(op)),
        Op::Binary(op) => Some(ElementwiseOp::Binary(op)),
        Op::Compare(op) => Some(ElementwiseOp::Compare(op)),
        Op::Select => Some(ElementwiseOp::Select),
        _ => None,
    }
}

/// Returns the updates operand, if `node` is a scatter-add into zeros.
pub(crate) fn match_scatter_add_into_zeros<S>(node: &Node<S>, nodes: &[Node<S>]) -> Option<NodeId> {
    match node.op {
        Op::IndexAdd { .. } | Op::Fold(_) => Some(node.operands[0]),
        Op::Scatter { mode: ScatterMode::Add, .. } => {
            let view_source = |&x: &NodeId| nodes[x].op.is_view().then(|| nodes[x].operands[0]);
            let base = std::iter::successors(Some(node.operands[0]), view_source).last()?;
            matches!(nodes[base].op, Op::Literal(zero) if zero.to_bits() == 0)
                .then_some(node.operands[2])
        }
        _ => None,
    }
}

/// Returns the iteration space of a fused node.
pub(crate) fn iteration_shape<'a>(node: &'a Node<Shape>, nodes: &'a [Node<Shape>]) -> &'a Shape {
    match node.op {
        Op::Reduce { .. } => &nodes[node.operands[0]].shape,
        _ => match_scatter_add_into_zeros(node, nodes)
            .map_or(&node.shape, |values| &nodes[values].shape),
    }
}

/// Returns the compute dtype that a group needs to include `node`. `Bool` means any float dtype.
pub(super) fn required_compute_dtype(node: &Node<Shape>, nodes: &[Node<Shape>]) -> Option<DType> {
    let operand = nodes[*node.operands.last()?].dtype;
    let dtype = match &node.op {
        // Going through f32 would round twice.
        Op::Cast
            if node.dtype.size() == 2 && !matches!(compute_dtype(operand), Some(DType::F32)) =>
        {
            None
        }
        Op::Cast | Op::Reduce { .. } => compute_dtype(node.dtype),
        _ if match_scatter_add_into_zeros(node, nodes).is_some() => {
            compute_dtype(node.dtype).filter(|&compute| compute == node.dtype)
        }
        op => match to_elementwise_op(op)? {
            elementwise if operand == DType::Bool => (elementwise.is_logical()
                || elementwise == ElementwiseOp::Select)
                .then_some(DType::Bool),
            _ => compute_dtype(operand),
        },
    };
    dtype.filter(|_| !node.shape.contains(&0) && !iteration_shape(node, nodes).contains(&0))
}

pub(crate) fn is_fusable(node: &Node<Shape>, nodes: &[Node<Shape>]) -> bool {
    required_compute_dtype(node, nodes).is_some()
}

/// Returns, for each node, the base of its view chain.
pub(crate) fn compute_view_bases<S>(nodes: &[Node<S>]) -> Vec<NodeId> {
    let mut bases = Vec::with_capacity(nodes.len());
    for (id, node) in nodes.iter().enumerate() {
        bases.push(if node.op.is_view() { bases[node.operands[0]] } else { id });
    }
    bases
}
