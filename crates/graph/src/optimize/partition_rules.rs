//! Partition rules: the axes along which an op's elements are independent and can be sharded.

use std::ops::{Deref, Mul};

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use tensor_core::Shape;

use super::fuse::to_elementwise_op;
use crate::ir::{Body, IrGraph, Node, NodeId, Op, ReduceOp};

/// The portion of a value that one shard holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Sharding {
    Replicated,
    /// A contiguous range along this axis.
    Sharded(usize),
    /// A partial sum.
    Partial,
}

impl Sharding {
    /// Returns the shape of a shard that holds `shard_size` out of `total_size` elements.
    pub(crate) fn compute_shard_shape(
        self,
        shape: &[usize],
        shard_size: usize,
        total_size: usize,
    ) -> Shape {
        let mut shape = Shape::from(shape);
        if let Self::Sharded(axis) = self {
            shape[axis] = shape[axis] / total_size * shard_size;
        }
        shape
    }
}

/// The sharding of a node's result, and the sharding that this requires of each operand.
#[derive(Clone, Debug)]
pub(crate) struct PartitionRule {
    pub(crate) result: Sharding,
    pub(crate) operands: SmallVec<Sharding, 3>,
}

/// Returns every valid partitioning of `node`, whose sizes are concrete or symbolic.
pub(super) fn enumerate_partition_rules<S, D>(
    node: &Node<S>,
    nodes: &[Node<S>],
) -> SmallVec<PartitionRule, 4>
where
    S: Deref<Target = [D]>,
    D: Copy + PartialEq + From<usize> + Mul<Output = D>,
{
    use Sharding::{Partial, Replicated, Sharded};
    let rule = |result, operands: &[Sharding]| PartitionRule {
        result,
        operands: operands.iter().copied().cycle().take(node.operands.len()).collect(),
    };
    let Some(first) = node.operands.first().map(|&x| &nodes[x].shape) else {
        return SmallVec::new();
    };
    let (axes, same_axis) = (0..node.shape.len(), |axis| rule(Sharded(axis), &[Sharded(axis)]));
    let other_axes = |axis: usize| axes.clone().filter(move |&other| other != axis);
    match node.op {
        Op::Permute(ref order) => {
            axes.map(|axis| rule(Sharded(axis), &[Sharded(order[axis])])).collect()
        }
        Op::Broadcast => axes
            .map(|axis| {
                if first[axis] == 1.into() {
                    rule(Sharded(axis), &[Replicated])
                } else {
                    same_axis(axis)
                }
            })
            .collect(),
        Op::Reshape => {
            // Corresponding axes have equally many elements before them.
            let count_before = |shape: &[D], axis: usize| {
                let can_split = ![0, 1].map(D::from).contains(&shape[axis]);
                can_split.then(|| shape[..axis].iter().fold(D::from(1), |count, &len| count * len))
            };
            let find_source = |axis| {
                let expected = count_before(&node.shape, axis)?;
                (0..first.len()).find(|&from| count_before(first, from) == Some(expected))
            };
            axes.filter_map(|axis| Some(rule(Sharded(axis), &[Sharded(find_source(axis)?)])))
                .collect()
        }
        Op::Slice { axis, .. }
        | Op::Flip { axis }
        | Op::Pad { axis, .. }
        | Op::Concat { axis }
        | Op::ArgReduce { axis, .. }
        | Op::CumulativeReduce { axis, .. }
        | Op::Gather { axis }
        | Op::Scatter { axis, .. } => other_axes(axis).map(same_axis).collect(),
        Op::Reduce { op, axes: ref reduced } => {
            let rule_for_axis = |axis| match reduced.contains(&axis) {
                true => (op == ReduceOp::Sum).then(|| rule(Partial, &[Sharded(axis)])),
                false => Some(same_axis(axis)),
            };
            axes.filter_map(rule_for_axis).collect()
        }
        Op::Take { axis } | Op::IndexAdd { axis } => {
            let along = match node.op {
                Op::Take { .. } => rule(Sharded(axis), &[Replicated, Sharded(0)]),
                _ => rule(Partial, &[Sharded(axis), Sharded(0)]),
            };
            other_axes(axis)
                .map(|other| rule(Sharded(other), &[Sharded(other), Replicated]))
                .chain([along])
                .collect()
        }
        Op::SearchSorted { .. } => {
            SmallVec::from([same_axis(0), rule(Sharded(1), &[Replicated, Sharded(1)])])
        }
        Op::MatMul => {
            let (row, col) = (axes.end - 2, axes.end - 1);
            let matrix_rules = [
                rule(Sharded(row), &[Sharded(row), Replicated]),
                rule(Sharded(col), &[Replicated, Sharded(col)]),
                rule(Partial, &[Sharded(col), Sharded(row)]),
            ];
            (0..row).map(same_axis).chain(matrix_rules).collect()
        }
        Op::Conv { .. } | Op::ConvInputGrad { .. } => {
            SmallVec::from([rule(Sharded(0), &[Sharded(0), Replicated])])
        }
        Op::ConvWeightGrad { .. } => SmallVec::from([rule(Partial, &[Sharded(0)])]),
        Op::MaxPool(_)
        | Op::MaxPoolScatter(_)
        | Op::MaxPoolGather(_)
        | Op::Unfold(_)
        | Op::Fold(_) => SmallVec::from([same_axis(0)]),
        ref op if to_elementwise_op(op).is_some() || *op == Op::Cast => {
            axes.map(same_axis).collect()
        }
        _ => SmallVec::new(),
    }
}

/// Axes that index the same elements, such as the batch axis of each value in a network.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct AxisGroup(usize);

/// A union-find over all axes of an IR graph. The groups depend only on the ops.
pub(crate) struct AxisGroups<'a> {
    nodes: &'a [Node<Shape>],
    min_group_size: usize,
    /// The offset of each node's first axis in `parents` and `sizes`.
    starts: Vec<usize>,
    parents: Vec<usize>,
    /// The greatest common divisor of the axis sizes in each group.
    sizes: Vec<usize>,
}

impl<'a> AxisGroups<'a> {
    /// Skips any union that would make a group's size less than `min_group_size`.
    pub(crate) fn new(nodes: &'a [Node<Shape>], min_group_size: usize) -> Self {
        let (mut starts, mut sizes) = (Vec::with_capacity(nodes.len()), Vec::new());
        for node in nodes {
            starts.push(sizes.len());
            sizes.extend_from_slice(&node.shape);
        }
        let mut groups =
            Self { nodes, min_group_size, starts, parents: (0..sizes.len()).collect(), sizes };
        let mut loops = FxHashMap::<_, Vec<Vec<_>>>::default();
        for (id, node) in nodes.iter().enumerate() {
            match node.op {
                Op::Scan(ref body) => _ = loops.insert(id, groups.union_loop_operands(node, body)),
                Op::Output(index) if let Some(outputs) = loops.get(&node.operands[0]) => {
                    outputs[index]
                        .iter()
                        .for_each(|&(axis, operand)| groups.union_axes((id, axis), operand));
                }
                _ => {}
            }
            for rule in enumerate_batch_rules(node, nodes) {
                let axes: SmallVec<_, 4> = collect_sharded_axes(id, node, &rule).collect();
                axes.windows(2).for_each(|pair| groups.union_axes(pair[0], pair[1]));
            }
        }
        groups
    }

    /// Groups the axes of a loop body, and unions each carry's input axes with its output axes.
    pub(crate) fn from_loop_body(
        step: &'a IrGraph<Shape>,
        carries: usize,
        min_group_size: usize,
    ) -> Self {
        let mut groups = Self::new(&step.nodes, min_group_size);
        for (id, node) in step.nodes.iter().enumerate() {
            if let Op::Argument(index) = node.op
                && index < carries
            {
                (0..node.shape.rank())
                    .for_each(|axis| groups.union_axes((id, axis), (step.outputs[index], axis)));
            }
        }
        groups
    }

    /// Unions the operand axes that the loop body unions. Returns, for each output, its axes that
    /// share a group with an operand, each paired with that operand's axis.
    fn union_loop_operands(
        &mut self,
        node: &Node<Shape>,
        body: &Body,
    ) -> Vec<Vec<(usize, (NodeId, usize))>> {
        let step = body.graph.to_concrete();
        let (inner, mut outside) = (
            AxisGroups::from_loop_body(&step, body.carry_count, self.min_group_size),
            FxHashMap::default(),
        );
        for (id, argument) in step.nodes.iter().enumerate() {
            let Op::Argument(index) = argument.op else { continue };
            let is_row =
                (body.carry_count..body.carry_count + body.sequence_count).contains(&index);
            for axis in 0..argument.shape.rank() {
                let operand_axis = (node.operands[index], axis + usize::from(is_row));
                self.union_axes(
                    *outside.entry(inner.group_of(id, axis)).or_insert(operand_axis),
                    operand_axis,
                );
            }
        }
        let axes = |(index, &id): (usize, &NodeId)| {
            let map_axis = |axis| {
                Some((
                    axis + usize::from(index >= body.carry_count),
                    *outside.get(&inner.group_of(id, axis))?,
                ))
            };
            (0..step.nodes[id].shape.rank()).filter_map(map_axis).collect()
        };
        step.outputs.iter().enumerate().map(axes).collect()
    }

    /// Merges the groups of two `(node, axis)` pairs.
    fn union_axes(&mut self, a: (NodeId, usize), b: (NodeId, usize)) {
        let [AxisGroup(a), AxisGroup(b)] = [a, b].map(|(node, axis)| self.group_of(node, axis));
        let size = greatest_common_divisor(self.sizes[a], self.sizes[b]);
        if size >= self.min_group_size {
            // The lowest axis index is the group's root, which keeps paths short.
            (self.parents[a.max(b)], self.sizes[a.min(b)]) = (a.min(b), size);
        }
    }

    pub(crate) fn group_of(&self, node: NodeId, axis: usize) -> AxisGroup {
        let mut index = self.starts[node] + axis;
        while self.parents[index] != index {
            index = self.parents[index];
        }
        AxisGroup(index)
    }

    pub(crate) fn group_size(&self, group: AxisGroup) -> usize {
        self.sizes[group.0]
    }

    /// Returns the partition rules of a node whose sharded axes all belong to one group.
    pub(crate) fn partition_rules(
        &self,
        id: NodeId,
    ) -> impl Iterator<Item = (AxisGroup, PartitionRule)> {
        enumerate_batch_rules(&self.nodes[id], self.nodes).filter_map(move |rule| {
            let mut groups = collect_sharded_axes(id, &self.nodes[id], &rule)
                .map(|(node, axis)| self.group_of(node, axis));
            let group = groups.next().filter(|&first| groups.all(|other| other == first))?;
            drop(groups);
            (self.group_size(group) >= self.min_group_size).then_some((group, rule))
        })
    }
}

/// Omits the partial sums of a scatter, for which each shard would fill a whole table.
fn enumerate_batch_rules(
    node: &Node<Shape>,
    nodes: &[Node<Shape>],
) -> impl Iterator<Item = PartitionRule> {
    let is_scatter = matches!(node.op, Op::IndexAdd { .. });
    let rules = enumerate_partition_rules(node, nodes).into_iter();
    rules.filter(move |rule| !is_scatter || rule.result != Sharding::Partial)
}

fn collect_sharded_axes(
    id: NodeId,
    node: &Node<Shape>,
    rule: &PartitionRule,
) -> impl Iterator<Item = (NodeId, usize)> {
    let shardings = node.operands.iter().copied().zip(rule.operands.iter().copied());
    shardings.chain([(id, rule.result)]).filter_map(|(node, sharding)| {
        if let Sharding::Sharded(axis) = sharding { Some((node, axis)) } else { None }
    })
}

fn greatest_common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}
