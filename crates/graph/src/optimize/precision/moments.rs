//! Computes the centered moments of a bf16 activation in one pass, as a batch norm needs them.
//!
//! `sum((a x + b)²)` must wait for `b`, which depends on the mean. Its expansion needs only `sum(x)`
//! and `sum(x²)`. The expansion cancels, but by less than the rounding of `x` to bf16 has lost.

use rustc_hash::FxHashMap;
use tensor_core::DType::{BF16, F32};
use tensor_core::{Scalar, Shape};

use crate::ir::BinaryOp::{self, Add, Max, Mul, Sub};
use crate::ir::{BitwiseEq, IrGraph, Node, NodeId, Op, ReduceOp, UnaryOp};
use crate::optimize::fuse::compute_view_bases;
use crate::optimize::graph_utils::{push_node, replace_nodes};
use crate::optimize::phases::is_split_reduction;

/// The maximum number of shifts and scales between an activation and its sum.
const MAX_AFFINE_OPS: usize = 4;
const SQUARE: Op = Op::Unary(UnaryOp::Square);

/// A sum of an affine function of an activation, or of the square of that function.
struct AffineSum {
    activation: NodeId,
    /// Each op and its right operand, which has the sum's shape, from the last to the first.
    ops: Vec<(BinaryOp, NodeId)>,
    is_squared: bool,
}

impl AffineSum {
    fn match_node(sum: &Node<Shape>, nodes: &[Node<Shape>], base: &[NodeId]) -> Option<Self> {
        let is_sum = matches!(sum.op, Op::Reduce { op: ReduceOp::Sum, .. }) && sum.dtype == F32;
        let terms = *sum.operands.first().filter(|_| is_sum && is_split_reduction(sum, nodes))?;
        let is_squared = nodes[terms].op == SQUARE;
        let (mut x, mut ops) = (if is_squared { nodes[terms].operands[0] } else { terms }, vec![]);
        while let (&Op::Binary(op @ (Add | Sub | Mul)), &[left, right]) =
            (&nodes[x].op, &nodes[x].operands[..])
            && nodes[right].op == Op::Broadcast
            && nodes[nodes[right].operands[0]].shape == sum.shape
            && ops.len() < MAX_AFFINE_OPS
        {
            ops.push((op, nodes[right].operands[0]));
            x = left;
        }
        let is_activation = nodes[x].op == Op::Cast && {
            let source = &nodes[base[nodes[x].operands[0]]];
            source.dtype == BF16 && !source.operands.is_empty()
        };
        (is_activation && ops.iter().any(|&(op, _)| op != Mul)).then_some(Self {
            activation: x,
            ops,
            is_squared,
        })
    }
}

pub(crate) fn expand_centered_moments(graph: &mut IrGraph<Shape>) {
    let (old, base) = (&graph.nodes[..], compute_view_bases(&graph.nodes));
    let (mut nodes, mut new_ids) = (Vec::with_capacity(old.len()), Vec::with_capacity(old.len()));
    // The raw moments, keyed by their reduction and its operand.
    #[allow(clippy::mutable_key_type, reason = "the content ID of a constant is not hashed")]
    let mut moments = FxHashMap::<(Op, NodeId), [NodeId; 2]>::default();
    for node in old {
        let Some(AffineSum { activation, ops, is_squared }) =
            AffineSum::match_node(node, old, &base)
        else {
            let operands = node.operands.iter().map(|&x| new_ids[x]).collect();
            new_ids.push(nodes.len());
            nodes.push(Node { operands, ..node.clone() });
            continue;
        };
        let (x, full_shape, scalar_shape) =
            (new_ids[activation], &old[activation].shape, &Shape::default());
        let mut push = |op, operands: &[NodeId], shape| {
            push_node(&mut nodes, op, operands, (F32, shape), &node.origin)
        };
        let [sum, square_sum] = *moments.entry((node.op.clone(), x)).or_insert_with(|| {
            let terms = [x, push(SQUARE, &[x], full_shape)];
            terms.map(|terms| push(node.op.clone(), &[terms], &node.shape))
        });
        let count = full_shape.iter().zip(node.shape.iter()).map(|(full, kept)| full / kept);
        let unit_shape: Shape = node.shape.iter().map(|_| 1).collect();
        let [zero, one, count] = [0, 1, count.product()].map(|value: usize| {
            let literal =
                push(Op::Literal(BitwiseEq(Scalar::from(value as f32))), &[], scalar_shape);
            let reshaped = push(Op::Reshape, &[literal], &unit_shape);
            push(Op::Broadcast, &[reshaped], &node.shape)
        });
        let mut apply = |op, a, b| push(Op::Binary(op), &[a, b], &node.shape);
        let (mut scale, mut shift) = (one, zero);
        for (op, coefficient) in ops.into_iter().rev() {
            shift = apply(op, shift, new_ids[coefficient]);
            scale = if op == Mul { apply(Mul, scale, new_ids[coefficient]) } else { scale };
        }
        let (scaled_sum, shift_sum) = (apply(Mul, scale, sum), apply(Mul, shift, count));
        let mut result = apply(Add, scaled_sum, shift_sum);
        if is_squared {
            // sum((a x + b)²) = a² sum(x²) + b (a sum(x) + sum(a x + b)).
            let (partly_scaled, linear) =
                (apply(Mul, scale, square_sum), apply(Add, scaled_sum, result));
            let (quadratic, cross) = (apply(Mul, scale, partly_scaled), apply(Mul, shift, linear));
            let expanded = apply(Add, quadratic, cross);
            result = apply(Max, expanded, zero);
        }
        new_ids.push(result);
    }
    replace_nodes(graph, nodes, &new_ids);
}
