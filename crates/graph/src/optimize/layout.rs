//! Layout assignment: chooses the innermost memory axis of each value.
//!
//! Convolutions produce channels-last results. Their consumers inherit that layout, through
//! reshapes too, so a whole network needs no transpose.

use tensor_core::{Layout, Shape};

use super::fuse::to_elementwise_op;
use crate::ir::{IrGraph, Node, Op};

/// A shape-independent memory layout: elements whose row-major indices are `stride` apart are
/// adjacent in memory, in groups of `len`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct InnermostAxis {
    len: usize,
    stride: usize,
}

impl InnermostAxis {
    fn from_axis(axis: usize, shape: &[usize]) -> Self {
        Self { len: shape[axis], stride: shape[axis + 1..].iter().product() }
    }

    /// Returns the axis of `shape` that is innermost, if exactly one whole axis is.
    pub(crate) fn find_axis(self, shape: &[usize]) -> Option<usize> {
        (0..shape.len()).find(|&axis| Self::from_axis(axis, shape) == self)
    }

    /// Returns a gap-free layout of the elements of `shape`, indexed in row-major order. The layout
    /// has a different shape if no strides for `shape` can express this memory order.
    pub(crate) fn to_layout(self, shape: &Shape) -> Option<Layout> {
        let (count, block) = (shape.element_count().ok()?, self.len * self.stride);
        let outer = count.checked_div(block).filter(|outer| outer * block == count)?;
        let layout = Layout::contiguous([outer, self.stride, self.len]).permute(&[0, 2, 1]).ok()?;
        Some(layout.reshape(shape).unwrap_or(layout))
    }
}

/// Returns each node's layout, or `None` for row-major. `arguments` holds a loop body's layouts.
pub(super) fn assign_layouts(
    ir_graph: &IrGraph<Shape>,
    arguments: &[Option<InnermostAxis>],
) -> Vec<Option<InnermostAxis>> {
    let mut orders: Vec<Option<InnermostAxis>> = Vec::with_capacity(ir_graph.nodes.len());
    let is_conv_operand = mark_convolution_operands(&ir_graph.nodes);
    for (node, is_conv_operand) in ir_graph.nodes.iter().zip(is_conv_operand) {
        let axis_of = |&x: &usize| orders[x]?.find_axis(&ir_graph.nodes[x].shape);
        let along = |axis| InnermostAxis::from_axis(axis, &node.shape);
        orders.push(match &node.op {
            Op::Argument(position) => arguments.get(*position).copied().flatten(),
            op if has_channels_last_output(op) => Some(along(1)),
            // Tensor cores need channels-last images and filters, and a downcast transposes for free.
            Op::Cast if is_conv_operand && node.dtype.is_half() && !node.shape.contains(&0) => {
                Some(along(1))
            }
            Op::Permute(axes) => axis_of(&node.operands[0])
                .and_then(|from| axes.iter().position(|&axis| axis == from))
                .map(along),
            _ if preserves_element_order(node) => node.operands.iter().find_map(|&x| orders[x]),
            Op::Slice { .. }
            | Op::Flip { .. }
            | Op::Pad { .. }
            | Op::Concat { .. }
            | Op::Take { .. }
            | Op::IndexAdd { .. }
            | Op::Unfold(_) => node.operands.iter().find_map(axis_of).map(along),
            Op::Reduce { .. } => {
                axis_of(&node.operands[0]).filter(|&axis| node.shape[axis] > 1).map(along)
            }
            _ => None,
        });
    }
    // Parameters are row-major.
    ir_graph.assignments.iter().for_each(|&(_, value)| orders[value] = None);
    orders
}

/// Returns whether each node is a direct operand of a convolution or of its gradients.
pub(super) fn mark_convolution_operands(nodes: &[Node<Shape>]) -> Vec<bool> {
    let mut is_operand = vec![false; nodes.len()];
    for node in nodes {
        if matches!(node.op, Op::Conv { .. } | Op::ConvInputGrad { .. } | Op::ConvWeightGrad { .. })
        {
            node.operands.iter().for_each(|&x| is_operand[x] = true);
        }
    }
    is_operand
}

fn has_channels_last_output(op: &Op) -> bool {
    use Op::{Conv, ConvInputGrad, Fold, MaxPool, MaxPoolGather, MaxPoolScatter};
    matches!(
        op,
        Conv { .. }
            | ConvInputGrad { .. }
            | MaxPool(_)
            | MaxPoolScatter(_)
            | MaxPoolGather(_)
            | Fold(_)
    )
}

fn preserves_element_order(node: &Node<Shape>) -> bool {
    matches!(node.op, Op::Reshape | Op::Cast) || to_elementwise_op(&node.op).is_some()
}
