//! Upcasts the half-precision matmuls, convolutions and attention ops for which a device has no
//! kernel. They run in f32, and only their results are rounded.

use tensor_core::DType::F32;

use super::is_contraction;
use crate::ir::{IrGraph, Node, Op};
use crate::optimize::graph_utils::{push_cast, replace_nodes};
use crate::optimize::loops::loop_bodies_mut;

pub(crate) fn has_half_precision_nodes(graph: &IrGraph) -> bool {
    graph.nodes.iter().any(|node| match &node.op {
        Op::Scan(body) => has_half_precision_nodes(&body.graph),
        _ => node.dtype.is_half(),
    })
}

/// Upcasts each half-precision contraction for which `has_kernel` is false.
pub(crate) fn upcast_half_ops(graph: &mut IrGraph, has_kernel: &dyn Fn(&Node) -> bool) {
    loop_bodies_mut(graph).for_each(|body| upcast_half_ops(&mut body.graph, has_kernel));
    let old = &graph.nodes[..];
    let needs_upcast = |node: &Node| {
        is_contraction(&node.op) && old[node.operands[0]].dtype.is_half() && !has_kernel(node)
    };
    let (mut nodes, mut new_ids) = (Vec::with_capacity(old.len()), Vec::with_capacity(old.len()));
    for node in old {
        let mut copy =
            Node { operands: node.operands.iter().map(|&x| new_ids[x]).collect(), ..node.clone() };
        if needs_upcast(node) {
            for (index, operand) in copy.operands.iter_mut().enumerate() {
                if old[node.operands[index]].dtype.is_half() {
                    *operand = push_cast(&mut nodes, *operand, F32, &node.origin);
                }
            }
            copy.dtype = F32;
        } else if let Op::Output(_) = node.op
            && node.dtype.is_half()
            && needs_upcast(&old[node.operands[0]])
        {
            copy.dtype = F32;
        }
        nodes.push(copy);
        let result = nodes.len() - 1;
        new_ids.push(push_cast(&mut nodes, result, node.dtype, &node.origin));
    }
    replace_nodes(graph, nodes, &new_ids);
}
