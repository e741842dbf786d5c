//! Infers how a graph or a loop body splits into independent shards along a batch axis.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tensor_core::{DType, Shape};

use super::{AxisGroup, AxisGroups, Sharding};
use crate::ir::{self, BinaryOp, BitwiseEq, Body, IrGraph, NodeId, Op, UnaryOp};

type Node = ir::Node<Shape>;

/// The sharding of each node of a graph.
#[derive(Default)]
pub(crate) struct GraphSharding {
    pub(crate) nodes: Vec<Sharding>,
    /// The body and sharding of each nested loop that is also sharded.
    pub(crate) nested_loops: FxHashMap<NodeId, (IrGraph<Shape>, GraphSharding)>,
}

impl GraphSharding {
    pub(crate) fn new(nodes: Vec<Sharding>) -> Self {
        Self { nodes, ..Self::default() }
    }

    pub(crate) fn are_all_sharded(&self, ids: &[NodeId]) -> bool {
        ids.iter().all(|&id| matches!(self.nodes[id], Sharding::Sharded(_)))
    }

    /// Returns the sharding of each of the `count` arguments of `graph`.
    pub(crate) fn list_argument_shardings(
        &self,
        graph: &IrGraph<Shape>,
        count: usize,
    ) -> Vec<Sharding> {
        let mut parts = vec![Sharding::Replicated; count];
        for (node, &part) in graph.nodes.iter().zip(&self.nodes) {
            if let Op::Argument(index) = node.op {
                parts[index] = part;
            }
        }
        parts
    }

    /// Returns `graph` resized for a shard of `batch_size` out of `full_batch_size` samples.
    pub(crate) fn build_shard_graph(
        &self,
        graph: &IrGraph<Shape>,
        batch_size: usize,
        full_batch_size: usize,
    ) -> IrGraph<Shape> {
        let mut graph = graph.clone();
        for (id, (node, part)) in graph.nodes.iter_mut().zip(&self.nodes).enumerate() {
            node.shape = part.compute_shard_shape(&node.shape, batch_size, full_batch_size);
            if let (Op::Scan(body), Some((step, sharding))) =
                (&mut node.op, self.nested_loops.get(&id))
            {
                let IrGraph { nodes, outputs, assignments } =
                    sharding.build_shard_graph(step, batch_size, full_batch_size);
                let to_symbolic = |Node { op, operands, dtype, shape, origin }| ir::Node {
                    op,
                    operands,
                    dtype,
                    shape: (&shape).into(),
                    origin,
                };
                let step = IrGraph {
                    nodes: nodes.into_iter().map(to_symbolic).collect(),
                    outputs,
                    assignments,
                };
                *body = BitwiseEq(Arc::new(Body { graph: step, ..***body }));
            }
        }
        graph
    }
}

/// Returns the batch size and the sharding for each axis of node `id` along which `graph` can be
/// sharded. A loop body has `carry_count` carries, and any other graph has none.
pub(crate) fn iter_shardings(
    graph: &IrGraph<Shape>,
    carry_count: usize,
    id: NodeId,
) -> impl Iterator<Item = (usize, GraphSharding)> {
    let groups = AxisGroups::from_loop_body(graph, carry_count, 2);
    (0..graph.nodes[id].shape.rank()).filter_map(move |axis| {
        let group = groups.group_of(id, axis);
        let batch_size = Some(groups.group_size(group)).filter(|&batch_size| batch_size > 1)?;
        Some((batch_size, infer_sharding(carry_count, graph, &groups, group)?))
    })
}

/// Infers the sharding of each node along `group`. Returns `None` if a node needs another shard.
fn infer_sharding(
    carry_count: usize,
    step: &IrGraph<Shape>,
    groups: &AxisGroups<'_>,
    group: AxisGroup,
) -> Option<GraphSharding> {
    let nodes = &step.nodes[..];
    let sharded_axis = |id: NodeId| {
        (0..nodes[id].shape.rank())
            .find(|&axis| groups.group_of(id, axis) == group)
            .map(Sharding::Sharded)
    };
    let mut depends_on_batch = Vec::with_capacity(nodes.len());
    for (id, node) in nodes.iter().enumerate() {
        depends_on_batch
            .push(sharded_axis(id).is_some() || node.operands.iter().any(|&x| depends_on_batch[x]));
    }
    let mut sharding = GraphSharding::default();
    for (id, node) in nodes.iter().enumerate() {
        let operand_sharding: Vec<_> = node.operands.iter().map(|&x| sharding.nodes[x]).collect();
        let count =
            |expected: Sharding| operand_sharding.iter().filter(|&&part| part == expected).count();
        let part = match (&node.op, sharded_axis(id)) {
            (Op::Argument(_), Some(sharded)) => sharded,
            // A carry that depends on the batch but has no batch axis can only be an accumulated
            // sum.
            (&Op::Argument(index), None)
                if index < carry_count && depends_on_batch[step.outputs[index]] =>
            {
                Sharding::Partial
            }
            (&Op::Output(index), _)
                if let Some((step, inner)) = sharding.nested_loops.get(&node.operands[0]) =>
            {
                match inner.nodes[step.outputs[index]] {
                    Sharding::Sharded(axis) => Sharding::Sharded(
                        axis + node.shape.rank() - step.nodes[step.outputs[index]].shape.rank(),
                    ),
                    Sharding::Replicated => Sharding::Replicated,
                    Sharding::Partial => return None,
                }
            }
            (_, None) if count(Sharding::Replicated) == operand_sharding.len() => {
                Sharding::Replicated
            }
            (Op::Scan(inner), _) => {
                sharding.nested_loops.insert(
                    id,
                    infer_nested_loop_sharding(inner, &operand_sharding, groups.group_size(group))?,
                );
                Sharding::Replicated
            }
            (op, None) if count(Sharding::Partial) == operand_sharding.len() && is_linear(op) => {
                Sharding::Partial
            }
            (Op::Binary(BinaryOp::Mul), None) if count(Sharding::Partial) == 1 => Sharding::Partial,
            _ => {
                groups
                    .partition_rules(id)
                    .find(|(split_group, split)| {
                        *split_group == group && split.operands[..] == operand_sharding
                    })?
                    .1
                    .result
            }
        };
        let is_consistent = match (part, sharded_axis(id)) {
            (Sharding::Partial, None) => matches!(node.dtype, DType::F32 | DType::F64),
            (part, sharded) => part == sharded.unwrap_or(Sharding::Replicated),
        };
        sharding.nodes.push(is_consistent.then_some(part)?);
    }
    let keeps_sharding = |(id, node): (NodeId, &Node)| match node.op {
        Op::Argument(index) if index < carry_count => {
            sharding.nodes[id] == sharding.nodes[step.outputs[index]]
        }
        _ => true,
    };
    nodes.iter().enumerate().all(keeps_sharding).then_some(sharding)
}

/// Returns the body of a nested loop and its sharding, if it accepts `operand_sharding`.
fn infer_nested_loop_sharding(
    body: &Body,
    operand_sharding: &[Sharding],
    batch_size: usize,
) -> Option<(IrGraph<Shape>, GraphSharding)> {
    let step = body.graph.to_concrete();
    let argument_sharding = |index: usize| match operand_sharding[index] {
        Sharding::Sharded(axis)
            if (body.carry_count..body.carry_count + body.sequence_count).contains(&index) =>
        {
            axis.checked_sub(1).map(Sharding::Sharded)
        }
        part => Some(part),
    };
    let arguments = || {
        let index =
            |node: &Node| if let Op::Argument(index) = node.op { Some(index) } else { None };
        step.nodes
            .iter()
            .enumerate()
            .filter_map(move |(id, node)| Some((id, argument_sharding(index(node)?))))
    };
    let groups = AxisGroups::from_loop_body(&step, body.carry_count, 2);
    let group = arguments().find_map(|(id, part)| {
        if let Some(Sharding::Sharded(axis)) = part {
            Some(groups.group_of(id, axis))
        } else {
            None
        }
    })?;
    let sharding = infer_sharding(body.carry_count, &step, &groups, group)?;
    let is_compatible = groups.group_size(group).is_multiple_of(batch_size)
        && !operand_sharding.contains(&Sharding::Partial)
        && arguments().all(|(id, part)| part == Some(sharding.nodes[id]))
        && (0..body.carry_count)
            .all(|index| operand_sharding[index] == sharding.nodes[step.outputs[index]]);
    is_compatible.then_some((step, sharding))
}

fn is_linear(op: &Op) -> bool {
    use BinaryOp::{Add, Sub};
    op.is_view()
        || matches!(
            op,
            Op::Binary(Add | Sub) | Op::Unary(UnaryOp::Neg) | Op::Concat { .. } | Op::Pad { .. }
        )
}
