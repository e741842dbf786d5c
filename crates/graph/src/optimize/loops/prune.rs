//! Dead code elimination for the outputs, carries and operands of loops.

use std::mem::replace;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::ir::{BitwiseEq, Body, IrGraph, LoopKind, NodeId, Op};
use crate::optimize::graph_utils::retain_nodes;

/// Removes everything that is unreachable from the roots, including inside loops.
pub(crate) fn eliminate_dead_code(ir_graph: &mut IrGraph) {
    let mut live = Liveness::all_dead(ir_graph);
    ir_graph.roots().for_each(|root| _ = live.mark_node_live(ir_graph, root));
    live.remove_dead_nodes(ir_graph);
}

/// The live nodes of an IR graph.
struct Liveness {
    nodes: Vec<bool>,
    loops: FxHashMap<NodeId, LoopLiveness>,
}

struct LoopLiveness {
    step: Liveness,
    outputs: Vec<bool>,
    operands: Vec<bool>,
}

impl Liveness {
    fn all_dead(ir_graph: &IrGraph) -> Self {
        Self { nodes: vec![false; ir_graph.nodes.len()], loops: FxHashMap::default() }
    }

    /// Marks the dependencies of `root` as live, and returns the newly live argument indices.
    fn mark_node_live(&mut self, ir_graph: &IrGraph, root: NodeId) -> Vec<usize> {
        let (mut pending, mut arguments) = (vec![root], Vec::new());
        while let Some(id) = pending.pop() {
            let node = &ir_graph.nodes[id];
            match node.op {
                _ if replace(&mut self.nodes[id], true) => {}
                Op::Argument(index) => arguments.push(index),
                Op::Output(index) if let Op::Scan(body) = &ir_graph.nodes[node.operands[0]].op => {
                    let (scan, operands) =
                        (node.operands[0], &ir_graph.nodes[node.operands[0]].operands);
                    self.nodes[scan] = true;
                    let live = self.loops.entry(scan).or_insert_with(|| LoopLiveness {
                        step: Self::all_dead(&body.graph),
                        outputs: vec![false; body.graph.outputs.len()],
                        operands: vec![false; operands.len()],
                    });
                    pending.extend(
                        live.mark_output_live(body, index)
                            .iter()
                            .map(|&position| operands[position]),
                    );
                }
                _ => pending.extend(&node.operands),
            }
        }
        arguments
    }

    fn remove_dead_nodes(&self, ir_graph: &mut IrGraph) {
        for id in (0..ir_graph.nodes.len()).filter(|&id| self.nodes[id]) {
            let node = &mut ir_graph.nodes[id];
            match &mut node.op {
                Op::Output(index) if let Some(live) = self.loops.get(&node.operands[0]) => {
                    *index = count_live_before_index(&live.outputs, *index)
                }
                Op::Scan(BitwiseEq(body)) => {
                    let live = &self.loops[&id];
                    live.remove_dead_operands(Arc::make_mut(body));
                    node.operands = filter_by_mask(&node.operands, &live.operands).collect();
                }
                _ => {}
            }
        }
        retain_nodes(ir_graph, &self.nodes);
    }
}

impl LoopLiveness {
    /// Marks the dependencies of `output` as live, and returns the newly live operand indices.
    fn mark_output_live(&mut self, body: &Body, output: usize) -> Vec<usize> {
        let (mut outputs, mut added) = (vec![output], Vec::new());
        let mut operands = match body.kind {
            LoopKind::Scan => Vec::new(),
            LoopKind::While => vec![0],
            LoopKind::Counted => vec![self.operands.len() - 1],
        };
        // A carry is both an operand and an output.
        while let Some(output) = outputs.pop() {
            if !replace(&mut self.outputs[output], true) {
                operands.extend(self.step.mark_node_live(&body.graph, body.graph.outputs[output]));
                operands.extend((output < body.carry_count).then_some(output));
            }
            for operand in
                operands.drain(..).filter(|&position| !replace(&mut self.operands[position], true))
            {
                added.push(operand);
                outputs.extend((operand < body.carry_count).then_some(operand));
            }
        }
        added
    }

    fn remove_dead_operands(&self, body: &mut Body) {
        let carries = count_live_before_index(&self.operands, body.carry_count);
        body.sequence_count =
            count_live_before_index(&self.operands, body.carry_count + body.sequence_count)
                - carries;
        body.carry_count = carries;
        body.graph.outputs = filter_by_mask(&body.graph.outputs, &self.outputs).collect();
        self.step.remove_dead_nodes(&mut body.graph);
        for node in &mut body.graph.nodes {
            if let Op::Argument(index) = &mut node.op {
                *index = count_live_before_index(&self.operands, *index);
            }
        }
    }
}

fn filter_by_mask(ids: &[NodeId], mask: &[bool]) -> impl Iterator<Item = NodeId> {
    ids.iter().zip(mask).filter(|(_, is_live)| **is_live).map(|(&id, _)| id)
}

fn count_live_before_index(mask: &[bool], position: usize) -> usize {
    mask[..position].iter().filter(|&&is_live| is_live).count()
}
