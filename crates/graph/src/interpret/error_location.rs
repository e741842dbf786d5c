//! Attributes a run-time error to the user's call site.

use tensor_core::Shape;

use crate::Error;
use crate::ir::{Node, NodeId, Op, ValueCheck};

/// A node list and the id of a node in it.
pub(crate) type NodeRef<'a> = (&'a [Node<Shape>], NodeId);

/// Builds the error of a node that failed inside `loops` (innermost first). For an out-of-range
/// index, the message names the inputs that the indices depend on.
#[cold]
pub(crate) fn build_node_error_with_sources<'a>(
    loops: impl IntoIterator<Item = NodeRef<'a>>,
    (nodes, id): NodeRef<'a>,
    error: &Error,
) -> Error {
    if let Some(error) = ValueCheck::convert_error(error, &nodes[id].origin) {
        return error;
    }
    let Error::Tensor(tensor_core::Error::Index { index, len, .. }) = error else {
        return error.with_run_origin(&nodes[id].origin);
    };
    let mut reason = format!("index {index} is out of range for length {len}");
    let (mut operand_indices, mut inputs) = (vec![1], Vec::new());
    for node_ref in std::iter::once((nodes, id)).chain(loops) {
        for leaf in collect_source_leaves(node_ref, &std::mem::take(&mut operand_indices)) {
            match leaf {
                Op::Input(name) => inputs.insert(0, format!("`{name}`")),
                &Op::Argument(position) => operand_indices.push(position),
                _ => {}
            }
        }
    }
    if !inputs.is_empty() {
        reason += &format!("; it comes from input {}", inputs.join(" or "));
    }
    Error::run_failure(&nodes[id].origin, reason)
}

/// Returns the leaves that the operands at `operand_indices` depend on, in reverse node order.
fn collect_source_leaves<'a>((nodes, id): NodeRef<'a>, operand_indices: &[usize]) -> Vec<&'a Op> {
    let (mut is_dependency, mut leaves) = (vec![false; id], Vec::new());
    operand_indices
        .iter()
        .filter_map(|&index| nodes[id].operands.get(index))
        .for_each(|&x| is_dependency[x] = true);
    for (id, node) in nodes[..id].iter().enumerate().rev() {
        if is_dependency[id] {
            node.operands.iter().for_each(|&operand| is_dependency[operand] = true);
            leaves.extend(node.operands.is_empty().then_some(&node.op));
        }
    }
    leaves
}
