//! Schedules the partial reads of a tensor before its update, which can then overwrite it.

use rustc_hash::{FxHashMap, FxHashSet};

use super::{
    RewrittenNodes, StaticRange, get_in_place_operands, is_partial_read, mark_updated_values,
};
use crate::Result;
use crate::ir::{IrGraph, Node, NodeId, Op};
use crate::optimize::ShapeBucket;
use crate::optimize::fuse::compute_view_bases;

/// Moves each partial read of an updated value before the update, unless it depends on the update.
pub(super) fn schedule_reads_before_updates(
    ir_graph: &mut IrGraph,
    bucket: &ShapeBucket,
) -> Result<()> {
    let nodes = &ir_graph.nodes[..];
    let bases = compute_view_bases(nodes);
    let is_updated = mark_updated_values(nodes, &bases);
    let reads_updated_value =
        |node: &Node| is_partial_read(nodes, node, bucket) && is_updated[bases[node.operands[0]]];
    let mut reads_by_base = FxHashMap::<_, Vec<_>>::default();
    for (id, node) in nodes.iter().enumerate().filter(|(_, node)| reads_updated_value(node)) {
        reads_by_base.entry(bases[node.operands[0]]).or_default().push(id);
    }
    if reads_by_base.is_empty() {
        return Ok(());
    }

    let (mut order, mut is_scheduled) = (Vec::new(), vec![false; nodes.len()]);
    for id in 0..nodes.len() {
        let updated = get_in_place_operands(&nodes[id]).iter();
        for read in updated.filter_map(|&x| reads_by_base.remove(&bases[x])).flatten() {
            for dependency in collect_movable_dependencies(nodes, read, &is_scheduled) {
                is_scheduled[dependency] = true;
                order.push(dependency);
            }
        }
        if !std::mem::replace(&mut is_scheduled[id], true) {
            order.push(id);
        }
    }

    let mut rewritten = RewrittenNodes::new(nodes.len());
    for id in order {
        let node = &nodes[id];
        match node.op {
            // A view would keep the whole value live until its last use, so the part is copied.
            Op::Slice { axis, start, step }
                if reads_updated_value(node)
                    && let Some(range) = StaticRange::from_dims(start, step, node.shape[axis]) =>
            {
                let indices = rewritten.emit_index_range(range, &node.origin)?;
                let operands = [rewritten.new_ids[node.operands[0]], indices];
                let ty = (node.dtype, node.shape.clone());
                rewritten.new_ids[id] =
                    rewritten.add_node(Op::Take { axis }, &operands, ty, &node.origin);
            }
            _ => _ = rewritten.copy_node(id, node),
        }
    }
    rewritten.finish(ir_graph);
    Ok(())
}

/// Returns `read` and its unscheduled dependencies in topological order, or nothing if one of them
/// must not move: an update, or a custom op, which may have side effects.
fn collect_movable_dependencies(
    nodes: &[Node],
    read: NodeId,
    is_scheduled: &[bool],
) -> Vec<NodeId> {
    let (mut pending, mut visited) = (vec![read], FxHashSet::default());
    while let Some(id) = pending.pop() {
        if is_scheduled[id] || !visited.insert(id) {
            continue;
        }
        if matches!(nodes[id].op, Op::Scatter { .. } | Op::Scan(_) | Op::Custom(_)) {
            return Vec::new();
        }
        pending.extend(&nodes[id].operands);
    }
    let mut dependencies = Vec::from_iter(visited);
    dependencies.sort_unstable();
    dependencies
}
