//! Saves forward values as residuals, where a later loop would recompute them.
//!
//! A backward loop recomputes each iteration from the stacked carries. A node of its body has a
//! *forward counterpart* if both apply the same op to corresponding operands. If that op is
//! expensive, the forward loop stacks the counterpart, and the later loop reads it as a sequence.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::cost::{RecomputeCost, estimate_recompute_cost, is_tiny_node};
use super::counter::iterates_subset_of_loop_rows;
use super::{as_loop_body, loop_bodies_mut};
use crate::ir::{BitwiseEq, Body, IrGraph, LoopKind, Node, NodeId, Op, Operands, Type};
use crate::optimize::graph_utils::mark_live_nodes;
use crate::optimize::partial_updates::is_partial_read;
use crate::optimize::{CostModel, ShapeBucket, reorder_nodes};

/// Saves residuals between top-level loops, and then between the loops in each body. The caller
/// must eliminate dead code afterwards.
pub(crate) fn save_forward_residuals(
    ir_graph: &mut IrGraph,
    bucket: &ShapeBucket,
    cost: &CostModel,
) {
    let count = ir_graph.nodes.len();
    let mut outputs = FxHashMap::default();
    for id in 0..count {
        if let Op::Output(index) = ir_graph.nodes[id].op {
            outputs.insert((ir_graph.nodes[id].operands[0], index), id);
        }
        for earlier in find_source_loops(&ir_graph.nodes, id) {
            add_unread_results(&mut loop_body_mut(&mut ir_graph.nodes[earlier]).graph.nodes);
            for (node, forward_node) in
                select_residuals_to_save(&ir_graph.nodes, id, earlier, bucket, cost)
            {
                let index = ensure_stacked_output(&mut ir_graph.nodes[earlier], forward_node);
                let output = || add_output_node(&mut ir_graph.nodes, earlier, index);
                let sequence = *outputs.entry((earlier, index)).or_insert_with(output);
                replace_with_sequence_argument(&mut ir_graph.nodes[id], node, sequence);
            }
        }
    }
    if ir_graph.nodes.len() > count {
        // Each new output goes just after its loop.
        let mut order: Vec<_> = (0..ir_graph.nodes.len()).collect();
        order.sort_by_key(|&id| if id < count { id } else { ir_graph.nodes[id].operands[0] });
        reorder_nodes(ir_graph, &order);
    }
    loop_bodies_mut(ir_graph)
        .for_each(|body| save_forward_residuals(&mut body.graph, bucket, cost));
}

/// Adds an `Output` node for each result in `nodes` that has none, so that it can be saved. Only
/// a gradient reads the log-sum-exp of attention, for example.
fn add_unread_results(nodes: &mut Vec<Node>) {
    let readers = nodes.iter().filter_map(|node| match node.op {
        Op::Output(index) => Some((node.operands[0], index)),
        _ => None,
    });
    let read_results: FxHashSet<_> = readers.collect();
    for id in 0..nodes.len() {
        if nodes[id].op.has_multiple_results() {
            let types = nodes[id].infer_result_types(&nodes[..]).unwrap_or_default();
            for (index, ty) in types.into_iter().enumerate() {
                if !read_results.contains(&(id, index)) {
                    push_output_node(nodes, id, index, ty);
                }
            }
        }
    }
}

/// Returns the loops whose stacked outputs the node `id` iterates over, if it is a loop.
fn find_source_loops(nodes: &[Node], id: NodeId) -> Vec<NodeId> {
    let Some(body) = as_loop_body(&nodes[id].op) else { return Vec::new() };
    let sequences = &nodes[id].operands[body.carry_count..][..body.sequence_count];
    let mut loops: Vec<_> =
        sequences.iter().filter_map(|&x| Some(find_stacking_loop(nodes, x)?.0)).collect();
    loops.sort_unstable();
    loops.dedup();
    loops.retain(|&earlier| iterates_subset_of_loop_rows(nodes, id, earlier));
    loops
}

/// Returns the producing loop and its body node, if `x` is a stacked output.
pub(super) fn find_stacking_loop(nodes: &[Node], x: NodeId) -> Option<(NodeId, NodeId)> {
    let Op::Output(index) = nodes[x].op else { return None };
    let scan = nodes[x].operands[0];
    let body = as_loop_body(&nodes[scan].op)?;
    (index >= body.carry_count).then(|| (scan, body.graph.outputs[index]))
}

/// Returns, for each body node of `later`, the body node of `earlier` that has the same value.
fn match_forward_nodes(
    nodes: &[Node],
    later: (NodeId, &Body),
    earlier: (NodeId, &Body),
) -> Vec<Option<NodeId>> {
    let is_row = |body: &Body, index: usize| index < body.carry_count + body.sequence_count;
    let (mut arguments, mut computed) = (FxHashMap::default(), FxHashMap::default());
    for (id, node) in earlier.1.graph.nodes.iter().enumerate() {
        match node.op {
            Op::Argument(index) if index < earlier.1.carry_count => None,
            Op::Argument(index) => {
                arguments.insert((nodes[earlier.0].operands[index], is_row(earlier.1, index)), id)
            }
            _ => computed.insert((&node.op, node.operands.clone(), node.dtype, &node.shape), id),
        };
    }
    let mut forward_nodes: Vec<Option<NodeId>> = Vec::with_capacity(later.1.graph.nodes.len());
    for node in &later.1.graph.nodes {
        forward_nodes.push(match node.op {
            Op::Argument(index) if index < later.1.carry_count => None,
            Op::Argument(index) => {
                let (operand, is_row) = (nodes[later.0].operands[index], is_row(later.1, index));
                let stacked = find_stacking_loop(nodes, operand)
                    .filter(|origin| is_row && origin.0 == earlier.0);
                stacked.map(|origin| origin.1).or(arguments.get(&(operand, is_row)).copied())
            }
            _ => {
                let operands =
                    node.operands.iter().map(|&x| forward_nodes[x]).collect::<Option<Operands>>();
                operands
                    .and_then(|xs| computed.get(&(&node.op, xs, node.dtype, &node.shape)).copied())
            }
        });
    }
    forward_nodes
}

/// Returns the body nodes of `later` to load rather than recompute, with their counterparts.
fn select_residuals_to_save(
    nodes: &[Node],
    later: NodeId,
    earlier: NodeId,
    bucket: &ShapeBucket,
    cost: &CostModel,
) -> Vec<(NodeId, NodeId)> {
    let (Op::Scan(body), Op::Scan(source)) = (&nodes[later].op, &nodes[earlier].op) else {
        return Vec::new();
    };
    let (step, forward_nodes) =
        (&body.graph.nodes, match_forward_nodes(nodes, (later, body), (earlier, source)));
    let (is_tiny, rows) =
        (is_tiny_node(&nodes[earlier], bucket, cost), bucket.dim_size(body.length));
    let mut varies: Vec<bool> = Vec::with_capacity(step.len());
    let mut is_saved = Vec::with_capacity(step.len());
    let holds_carry = mark_carries_and_derived_views(source);
    for (node, forward_node) in step.iter().zip(&forward_nodes) {
        let is_row = matches!(node.op, Op::Argument(index) if index < body.carry_count + body.sequence_count);
        // A branch is a loop with one iteration, so all of its values count as loop-variant.
        let is_variant = is_row || rows == 1 || node.operands.iter().any(|&x| varies[x]);
        let is_cached = bucket.node_bytes(node).saturating_mul(rows) <= cost.cache_bytes;
        let producer = if let Op::Output(_) = node.op { &step[node.operands[0]] } else { node };
        let recompute_cost = estimate_recompute_cost(step, node, bucket);
        let is_profitable = match recompute_cost {
            _ if node.op.has_multiple_results() => false,
            // A custom op may have side effects, so it must run once.
            _ if matches!(producer.op, Op::Custom(_)) => true,
            // Scalar code recomputes arithmetic in registers, but calls functions such as `exp`.
            _ if is_tiny => recompute_cost == RecomputeCost::Moderate && is_cached,
            // Recomputing it would require a copy of the whole carry from each iteration.
            _ if is_partial_read(step, node, bucket)
                && forward_nodes[node.operands[0]].is_some_and(|x| holds_carry[x]) =>
            {
                true
            }
            // Nesting exists to bound the memory of large scans, not that of small ones.
            RecomputeCost::Cheap if let Op::Scan(inner) = &producer.op => {
                inner.kind == LoopKind::Scan
                    && is_tiny_node(producer, bucket, cost)
                    && bucket.node_bytes(node).saturating_mul(rows) <= cost.cache_bytes / 8
            }
            RecomputeCost::Cheap => false,
            RecomputeCost::Moderate => is_cached,
            // Other loop kinds may execute far fewer iterations than they have rows.
            RecomputeCost::Expensive => is_cached || source.kind == LoopKind::Scan,
        };
        varies.push(is_variant);
        is_saved.push(forward_node.is_some() && is_variant && is_profitable);
    }
    move_residuals_downstream(&body.graph, &forward_nodes, &mut is_saved, bucket);
    let live = mark_live_nodes(&body.graph, |id| is_saved[id]);
    (0..step.len())
        .filter(|&id| is_saved[id] && live[id])
        .filter_map(|id| Some((id, forward_nodes[id]?)))
        .collect()
}

/// Marks the carries of `body`, their views, and their partial updates.
fn mark_carries_and_derived_views(body: &Body) -> Vec<bool> {
    let mut holds_carry = Vec::with_capacity(body.graph.nodes.len());
    for node in &body.graph.nodes {
        holds_carry.push(match &node.op {
            Op::Argument(index) => *index < body.carry_count,
            op => {
                (op.is_view() || matches!(op, Op::Scatter { .. })) && holds_carry[node.operands[0]]
            }
        });
    }
    holds_carry
}

/// Replaces a residual with its only consumer, if that is no larger: `relu(x w + b)` for `x w`.
fn move_residuals_downstream(
    step: &IrGraph,
    forward_nodes: &[Option<NodeId>],
    is_saved: &mut [bool],
    bucket: &ShapeBucket,
) {
    let live = mark_live_nodes(step, |id| is_saved[id]);
    let computed: Vec<_> = (0..step.nodes.len()).filter(|&id| live[id] && !is_saved[id]).collect();
    let mut readers = vec![0_u32; step.nodes.len()];
    let operands = computed.iter().flat_map(|&id| step.nodes[id].operands.iter().copied());
    operands.chain(step.roots()).for_each(|x| readers[x] += 1);
    for id in computed {
        let node = &step.nodes[id];
        // Stacking these would reorder memory, or they have no value to stack.
        let is_excluded =
            matches!(node.op, Op::Permute(_) | Op::Flip { .. }) || node.op.has_multiple_results();
        let replaces = |&x: &NodeId| {
            is_saved[x]
                && readers[x] == 1
                && bucket.node_bytes(node) <= bucket.node_bytes(&step.nodes[x])
        };
        is_saved[id] =
            forward_nodes[id].is_some() && !is_excluded && node.operands.iter().any(replaces);
    }
}

fn loop_body_mut(scan: &mut Node) -> &mut Body {
    let Op::Scan(BitwiseEq(body)) = &mut scan.op else {
        unreachable!("`scan` must be a loop node")
    };
    Arc::make_mut(body)
}

/// Returns the index of the output of `scan` that stacks body node `id`, adding one if needed.
fn ensure_stacked_output(scan: &mut Node, id: NodeId) -> usize {
    let Body { graph: step, carry_count: carries, .. } = loop_body_mut(scan);
    (*carries..step.outputs.len()).find(|&position| step.outputs[position] == id).unwrap_or_else(
        || {
            step.outputs.push(id);
            step.outputs.len() - 1
        },
    )
}

fn add_output_node(nodes: &mut Vec<Node>, scan: NodeId, index: usize) -> NodeId {
    let ty = as_loop_body(&nodes[scan].op).and_then(|body| body.output_type(index));
    push_output_node(nodes, scan, index, ty.expect("output `index` was just added to the loop"))
}

fn push_output_node(nodes: &mut Vec<Node>, producer: NodeId, index: usize, ty: Type) -> NodeId {
    let (operands, origin) = ([producer].into_iter().collect(), nodes[producer].origin.clone());
    nodes.push(Node { op: Op::Output(index), operands, dtype: ty.dtype, shape: ty.shape, origin });
    nodes.len() - 1
}

/// Replaces body node `id` of `scan` with the current row of the new operand `sequence`.
fn replace_with_sequence_argument(scan: &mut Node, id: NodeId, sequence: NodeId) {
    let body = loop_body_mut(scan);
    let position = body.carry_count + body.sequence_count;
    for node in &mut body.graph.nodes {
        if let Op::Argument(index) = &mut node.op {
            *index += usize::from(*index >= position);
        }
    }
    let node = &mut body.graph.nodes[id];
    (node.op, node.operands) = (Op::Argument(position), Operands::new());
    body.sequence_count += 1;
    scan.operands.insert(position, sequence);
}
