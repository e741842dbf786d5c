//! Trip count analysis.

use crate::ir::{BinaryOp, BitwiseEq, Body, LoopKind, Node, NodeId, Op};

/// Returns whether the loop `later` iterates only over rows that the loop `earlier` executed.
pub(super) fn iterates_subset_of_loop_rows(nodes: &[Node], later: NodeId, earlier: NodeId) -> bool {
    let (Op::Scan(body), Op::Scan(earlier_body)) = (&nodes[later].op, &nodes[earlier].op) else {
        return false;
    };
    let count = nodes[later].operands.last().filter(|_| body.kind == LoopKind::Counted);
    match (earlier_body.kind, count) {
        (LoopKind::Scan, _) => true,
        (LoopKind::Counted, _) => count == nodes[earlier].operands.last(),
        (LoopKind::While, Some(&count)) if let Op::Output(carry) = nodes[count].op => {
            nodes[count].operands[0] == earlier
                && is_counter_carry(nodes, earlier, earlier_body, carry)
        }
        (LoopKind::While, _) => false,
    }
}

/// Returns the index of the carry that counts the iterations of the loop `id`, if there is one.
pub(super) fn find_counter_carry(nodes: &[Node], id: NodeId, body: &Body) -> Option<usize> {
    (0..body.carry_count).find(|&carry| is_counter_carry(nodes, id, body, carry))
}

/// Returns whether `carry` is an i64 that starts at 0 and is incremented by 1 in each iteration.
fn is_counter_carry(nodes: &[Node], id: NodeId, body: &Body, carry: usize) -> bool {
    let is_literal = |node: &Node, number: i64| node.op == Op::Literal(BitwiseEq(number.into()));
    let step = &body.graph.nodes;
    let next = &step[body.graph.outputs[carry]];
    let adds_one =
        |a: NodeId, b: NodeId| step[a].op == Op::Argument(carry) && is_literal(&step[b], 1);
    carry < body.carry_count
        && is_literal(&nodes[nodes[id].operands[carry]], 0)
        && next.op == Op::Binary(BinaryOp::Add)
        && matches!(next.operands[..], [a, b] if adds_one(a, b) || adds_one(b, a))
}
