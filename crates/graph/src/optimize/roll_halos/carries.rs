//! Lets the carry of a time-stepping loop keep its halo.
//!
//! An iteration then writes its result into the interior of the next carry, and copies only the
//! halo instead of the whole carry.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tensor_core::Shape;

use super::{Halo, Stencils};
use crate::Dim;
use crate::ir::{BitwiseEq, Body, IrGraph, Node, NodeId, Op};
use crate::optimize::graph_utils::{map_node_shapes, replace_nodes};

/// A smaller carry is cheap to copy, and may be kept in registers.
const MIN_CARRY_ELEMENTS: usize = 256;

/// The halos of a loop's carries, by the index of the carry.
type CarryHalos = FxHashMap<usize, Halo>;

/// Extends the carries that the bodies of its loops roll several times.
pub(crate) fn extend_rolled_carries(graph: &mut IrGraph<Shape>) {
    let mut loops = FxHashMap::<NodeId, CarryHalos>::default();
    for (id, node) in graph.nodes.iter_mut().enumerate() {
        if let Op::Scan(BitwiseEq(body)) = &mut node.op {
            loops.extend(extend_body(body).map(|halos| (id, halos)));
        }
    }
    if loops.is_empty() {
        return;
    }
    let (mut nodes, mut new_ids) = (Vec::new(), Vec::<NodeId>::with_capacity(graph.nodes.len()));
    for (id, old) in graph.nodes.iter().enumerate() {
        let operands = old.operands.iter().map(|&operand| new_ids[operand]).collect();
        let mut node = Node { operands, ..old.clone() };
        for (&carry, halo) in loops.get(&id).into_iter().flatten() {
            node.operands[carry] =
                halo.push_extension(&mut nodes, node.operands[carry], &old.origin);
        }
        let halo = match old.op {
            Op::Output(index) => loops.get(&old.operands[0]).and_then(|halos| halos.get(&index)),
            _ => None,
        };
        new_ids.push(match halo {
            Some(halo) => halo.push_widened_node(&mut nodes, node),
            None => {
                nodes.push(node);
                nodes.len() - 1
            }
        });
    }
    replace_nodes(graph, nodes, &new_ids);
}

/// Rewrites `body` for extended carries and returns their halos, if it has any.
fn extend_body(body: &mut Arc<Body>) -> Option<CarryHalos> {
    let has_concat = body.graph.nodes.iter().any(|node| matches!(node.op, Op::Concat { .. }));
    if !has_concat || body.length.as_concrete() <= 1 {
        return None;
    }
    let mut step = body.graph.to_concrete();
    let (mut stencils, mut carries) = (Stencils::find_in_graph(&step), FxHashMap::default());
    // A stacked carry is stored in the rows of its stack, which have no halo.
    let stacked = &step.outputs[body.carry_count..];
    for (&source, halo) in &mut stencils.halos {
        if let Op::Argument(carry) = step.nodes[source].op
            && carry < body.carry_count
            && step.nodes[source].shape.iter().product::<usize>() >= MIN_CARRY_ELEMENTS
            && !stacked.contains(&source)
            && !stacked.contains(&step.outputs[carry])
        {
            halo.is_carried = true;
            carries.insert(carry, halo.clone());
        }
    }
    if carries.is_empty() {
        return None;
    }
    stencils.halos.retain(|_, halo| halo.is_carried);
    stencils.rewrite_rolls(&mut step);
    for (&carry, halo) in &carries {
        let origin = step.nodes[step.outputs[carry]].origin.clone();
        step.outputs[carry] = halo.push_extension(&mut step.nodes, step.outputs[carry], &origin);
    }
    Arc::make_mut(body).graph =
        map_node_shapes(step, |shape| shape.iter().copied().map(Dim::from).collect());
    Some(carries)
}
