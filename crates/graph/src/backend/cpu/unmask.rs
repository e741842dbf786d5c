//! Gives each sample of a masked loop or branch its own condition, so that scalar code can run the
//! samples one after another, each for only its own iterations.
//!
//! `vmap` makes such a loop: it runs while any sample is active, and selects the old value of every
//! carry for the others. The result of this pass is valid only once it is sharded into single
//! samples, because its condition is a vector until then.

use std::ops::Deref;
use std::sync::Arc;

use crate::ir::{BitwiseEq, Body, CompareOp, IrGraph, LoopKind, Node, NodeId, Op, ReduceOp};
use crate::optimize::eliminate_dead_nodes;

/// The per-sample condition of a loop.
struct Mask {
    /// The body node that is true for the active samples.
    node: NodeId,
    /// The index of the operand that holds each sample's initial condition or trip count.
    operand: usize,
}

/// Unmasks `copy`, a copy of the loop `nodes[id]`, and its inner loops. Returns whether any loop
/// was masked.
pub(super) fn unmask_loops<S>(nodes: &[Node<S>], id: NodeId, copy: &mut Node<S>) -> bool {
    let Op::Scan(original) = &nodes[id].op else { return false };
    let (mut body, mut is_changed) = (Body::clone(original), false);
    let IrGraph { nodes: step, outputs, .. } = &original.graph;
    for (inner, node) in body.graph.nodes.iter_mut().enumerate() {
        is_changed |= unmask_loops(step, inner, node);
    }
    if let Some(mask) = find_mask(nodes, id, original)
        && let Some(control) = body.control_operand_index(copy.operands.len())
    {
        // A sample runs only while it is active. Each select stays, so that sharding still checks
        // that its mask is along the batch axis.
        for (inner, node) in body.graph.nodes.iter_mut().enumerate() {
            if is_masked_select(step, inner, &mask) && !outputs.contains(&inner) {
                node.operands[2] = node.operands[1];
            }
        }
        copy.operands[control] = copy.operands[mask.operand];
        if body.kind == LoopKind::While {
            body.graph.outputs[control] = outputs[mask.operand];
        }
        is_changed = true;
    }
    if is_changed {
        eliminate_dead_nodes(&mut body.graph);
        copy.op = Op::Scan(BitwiseEq(Arc::new(body)));
    }
    is_changed
}

/// Returns whether each loop in `graph` has a single condition, as sharding must leave it.
pub(super) fn has_single_conditions<S, D>(graph: &IrGraph<S>) -> bool
where
    S: Deref<Target = [D]>,
    D: PartialEq + From<usize>,
{
    graph.nodes.iter().all(|node| {
        let Op::Scan(body) = &node.op else { return true };
        let is_single = |index: usize| {
            graph.nodes[node.operands[index]].shape.iter().all(|len| *len == D::from(1))
        };
        body.control_operand_index(node.operands.len()).is_none_or(is_single)
            && has_single_conditions(&body.graph)
    })
}

/// Returns the mask of the loop `nodes[id]`, if the loop leaves its inactive samples unchanged.
fn find_mask<S>(nodes: &[Node<S>], id: NodeId, body: &Body) -> Option<Mask> {
    let (IrGraph { nodes: step, outputs, .. }, operands) = (&body.graph, &nodes[id].operands);
    let control = body.control_operand_index(operands.len())?;
    let is_control_read = step.iter().any(|node| node.op == Op::Argument(control))
        || body.kind == LoopKind::While
            && nodes.iter().any(|node| node.op == Op::Output(control) && node.operands[0] == id);
    // Stacked outputs would have rows for the iterations of other samples.
    if is_control_read || outputs.len() > body.carry_count {
        return None;
    }
    let (mask, first_carry) = match body.kind {
        LoopKind::While => (find_while_mask(nodes, id, body)?, 1),
        _ => (find_branch_mask(nodes, id, body)?, 0),
    };
    let keeps_inactive_samples = |carry: usize| {
        is_masked_select(step, outputs[carry], &mask)
            && step[step[outputs[carry]].operands[2]].op == Op::Argument(carry)
    };
    (first_carry..body.carry_count).all(keeps_inactive_samples).then_some(mask)
}

/// Matches a loop that runs while any element of one of its carries is true.
fn find_while_mask<S>(nodes: &[Node<S>], id: NodeId, body: &Body) -> Option<Mask> {
    let (IrGraph { nodes: step, outputs, .. }, operands) = (&body.graph, &nodes[id].operands);
    let next_mask = match_maximum(step, outputs[0])?;
    let operand = outputs.iter().position(|&output| output == next_mask)?;
    let node = step.iter().position(|node| node.op == Op::Argument(operand))?;
    let starts_if_active = match_maximum(nodes, operands[0]) == Some(operands[operand])
        || nodes[operands[0]].op == Op::Literal(BitwiseEq(true.into()));
    starts_if_active.then_some(Mask { node, operand })
}

/// Matches a branch that runs if any trip count is positive, with the mask `0 < trip_counts`.
fn find_branch_mask<S>(nodes: &[Node<S>], id: NodeId, body: &Body) -> Option<Mask> {
    let (step, operands) = (&body.graph.nodes, &nodes[id].operands);
    (body.length.fixed() == Some(1)).then_some(())?;
    let trip_counts = match_maximum(nodes, *operands.last()?)?;
    let zero = Op::Literal(BitwiseEq(0_i64.into()));
    let is_zero = |x: NodeId| match &step[find_view_source(step, x)].op {
        &Op::Argument(index) => nodes[find_view_source(nodes, operands[index])].op == zero,
        op => *op == zero,
    };
    step.iter().enumerate().find_map(|(node, comparison)| {
        let (Op::Compare(CompareOp::Lt), &[lhs, rhs]) = (&comparison.op, &comparison.operands[..])
        else {
            return None;
        };
        let Op::Argument(operand) = step[rhs].op else { return None };
        (operands[operand] == trip_counts && is_zero(lhs)).then_some(Mask { node, operand })
    })
}

/// Returns `x` if the single element `id` is `x.max(..)`, which for bools is `x.any(..)`.
fn match_maximum<S>(nodes: &[Node<S>], id: NodeId) -> Option<NodeId> {
    let reduction = &nodes[find_view_source(nodes, id)];
    let is_maximum = matches!(reduction.op, Op::Reduce { op: ReduceOp::Max, .. });
    is_maximum.then(|| reduction.operands[0])
}

/// Looks through the views that keep every element of their operand.
fn find_view_source<S>(nodes: &[Node<S>], mut id: NodeId) -> NodeId {
    while matches!(nodes[id].op, Op::Broadcast | Op::Reshape | Op::Permute(_)) {
        id = nodes[id].operands[0];
    }
    id
}

fn is_masked_select(step: &[Node], id: NodeId, mask: &Mask) -> bool {
    step[id].op == Op::Select && find_view_source(step, step[id].operands[0]) == mask.node
}
