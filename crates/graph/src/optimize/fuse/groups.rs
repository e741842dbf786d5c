//! Builds fusion groups in one forward pass over the nodes.
//!
//! A group is open until a node outside it reads one of its members. A node joins the open groups
//! of its operands if their axes unify with its own, so fusion never creates a cycle.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use tensor_core::{DType, Shape};

use super::axes::{AxisList, AxisTable};
use super::fusibility::{iteration_shape, match_scatter_add_into_zeros, to_elementwise_op};
use super::{FusedNode, FusionGroup, NodeAnalysis};
use crate::ir::{Node, NodeId, Op};
use crate::optimize::CostModel;

/// The values of a larger group would not stay in cache or in registers.
const MAX_GROUP_SIZE: usize = 128;
/// A backend may recompute a group's first members for each reduction that other members read.
const MAX_REDUCTION_READS: usize = 8;
/// The number of members that a small group may recompute to save a launch.
const SMALL_GROUP_MEMBERS: usize = 8;
/// Scatters are ordered and so parallelize poorly. This limits the work fused ahead of one.
const MAX_MEMBERS_BEFORE_SCATTER: usize = 4;

/// A fusion group that is under construction.
#[derive(Default)]
struct PendingGroup {
    /// `None` while any dtype is acceptable.
    dtype: Option<DType>,
    /// All loop axes. At least one member iterates over all of them.
    axes: AxisList,
    members: Vec<NodeId>,
    last: NodeId,
    /// The number of times that a member reads a reduction's result.
    reduction_reads: usize,
    is_open: bool,
}

/// Two axis lists that traverse one tensor: that of a new member, and that of an existing group.
struct AxisConstraint {
    group: usize,
    axes: [AxisList; 2],
    /// The member that is read, or `None` if both only read the same buffer.
    member: Option<NodeId>,
}

pub(super) struct GroupBuilder<'a> {
    nodes: &'a [Node<Shape>],
    analysis: &'a NodeAnalysis,
    table: AxisTable,
    groups: Vec<PendingGroup>,
    /// Each member's group, and the axes of its iteration space.
    members: Vec<Option<(usize, AxisList)>>,
    /// For each materialized tensor, the last member that reads all of it, and that read's axes.
    readers: FxHashMap<NodeId, (NodeId, AxisList)>,
    /// The position of the last node that executes outside any group.
    last_barrier: NodeId,
    /// The groups before this one are closed.
    first_open_group: usize,
    /// Up to this iteration count, a launch costs more than redundant computation.
    small_group_elements: usize,
}

impl<'a> GroupBuilder<'a> {
    pub(super) fn new(
        nodes: &'a [Node<Shape>],
        analysis: &'a NodeAnalysis,
        cost: &CostModel,
    ) -> Self {
        let (table, members, readers) =
            (AxisTable::default(), vec![None; nodes.len()], FxHashMap::default());
        Self {
            nodes,
            analysis,
            table,
            groups: Vec::new(),
            members,
            readers,
            last_barrier: 0,
            first_open_group: 0,
            small_group_elements: cost.launch_bound_elements(),
        }
    }

    fn find_open_group(&self, id: NodeId) -> Option<usize> {
        self.members[id]
            .as_ref()
            .map(|(group, _)| *group)
            .filter(|&group| self.groups[group].is_open)
    }

    fn close_operand_group(&mut self, operand: NodeId) {
        if let Some(group) = self.find_open_group(self.analysis.base[operand]) {
            self.groups[group].is_open = false;
        }
    }

    pub(super) fn close_all_groups(&mut self) {
        self.groups[self.first_open_group..].iter_mut().for_each(|group| group.is_open = false);
        self.first_open_group = self.groups.len();
    }

    /// Records that the unfused node `id`, which executes at `position`, needs materialized
    /// operands.
    pub(super) fn add_fusion_barrier(&mut self, id: NodeId, position: NodeId) {
        self.nodes[id].operands.iter().for_each(|&operand| self.close_operand_group(operand));
        self.last_barrier = position;
    }

    /// Adds a node to a group, merging the groups of its operands where possible.
    pub(super) fn add_fusable_node(&mut self, id: NodeId, dtype: DType) {
        let Some(group) = self.find_closed_group_for_accumulation(id) else {
            return self.fuse_with_operands(id, dtype);
        };
        let position = self.groups[group].last;
        self.groups[group].is_open = true;
        self.fuse_with_operands(id, dtype);
        self.groups[group].is_open = false;
        let group_of = |member: &NodeId| self.members[*member].as_ref().map(|(group, _)| *group);
        if let Some(own_group) = group_of(&id).filter(|&own_group| {
            self.nodes[id].operands.iter().any(|x| group_of(x) == Some(own_group))
        }) {
            (self.groups[own_group].last, self.groups[own_group].is_open) = (position, false);
        }
    }

    /// Returns a closed group that `id` can still join, because it only accumulates a single-use
    /// member into an argument, as in a loop's running sum.
    fn find_closed_group_for_accumulation(&self, id: NodeId) -> Option<usize> {
        let &[sum, term] = &self.nodes[id].operands[..] else { return None };
        let (group, _) = self.members[term].as_ref()?;
        let is_accumulator = matches!(self.nodes[sum].op, Op::Argument(_))
            && self.analysis.uses[sum] == 1
            && to_elementwise_op(&self.nodes[id].op).is_some();
        let is_fusible_term = self.analysis.uses[term] == 1
            && match_scatter_add_into_zeros(&self.nodes[term], self.nodes).is_none();
        (is_accumulator && is_fusible_term && !self.groups[*group].is_open).then_some(*group)
    }

    fn fuse_with_operands(&mut self, id: NodeId, dtype: DType) {
        let node = &self.nodes[id];
        let (axes, values) = (
            self.table.add_axes(iteration_shape(node, self.nodes)),
            match_scatter_add_into_zeros(node, self.nodes),
        );
        let (count, mut constraints) =
            (self.table.element_count(&axes), SmallVec::<AxisConstraint, 3>::new());
        for &operand in &node.operands {
            if values.is_some_and(|values| values != operand) {
                self.close_operand_group(operand);
                continue;
            }
            let (source, operand_axes) = self.trace_through_views(operand, axes.clone());
            if let Some(group) = self.find_open_group(source) {
                constraints.push(AxisConstraint {
                    group,
                    axes: [operand_axes, self.result_axes(source)],
                    member: Some(source),
                });
                continue;
            }
            self.close_operand_group(source);
            if self.table.element_count(&operand_axes) == count
                && count > 1
                && let Some((reader, reader_axes)) =
                    self.readers.insert(source, (id, operand_axes.clone()))
                && let Some(group) = self.find_open_group(reader)
            {
                constraints.push(AxisConstraint {
                    group,
                    axes: [operand_axes, reader_axes],
                    member: None,
                });
            }
        }

        let dtype = Some(dtype).filter(|&dtype| dtype != DType::Bool);
        let mut own_group = self.groups.len();
        self.groups.push(PendingGroup {
            dtype,
            axes: axes.clone(),
            members: vec![id],
            last: id,
            reduction_reads: 0,
            is_open: true,
        });
        self.members[id] = Some((own_group, axes));
        constraints.sort_by_key(|constraint| {
            (
                std::cmp::Reverse(self.table.element_count(&self.groups[constraint.group].axes)),
                constraint.group,
            )
        });
        for constraints in constraints.chunk_by(|a, b| a.group == b.group) {
            let other = constraints[0].group;
            let reads = constraints.iter().any(|constraint| constraint.member.is_some());
            let is_within_scatter_limit =
                values.is_none() || self.groups[other].members.len() <= MAX_MEMBERS_BEFORE_SCATTER;
            if self.groups[other].is_open
                && is_within_scatter_limit
                && self.is_merge_profitable(other, count, reads)
                && self.align_axes(own_group, other, constraints)
            {
                let is_reduction =
                    |member: NodeId| matches!(self.nodes[member].op, Op::Reduce { .. });
                self.groups[own_group].reduction_reads += constraints
                    .iter()
                    .filter(|constraint| constraint.member.is_some_and(is_reduction))
                    .count();
                own_group = self.merge_groups(own_group, other);
            } else if reads {
                self.groups[other].is_open = false;
            }
        }
        self.groups[own_group].is_open = values.is_none();
    }

    /// Returns the node beneath an operand's permute, broadcast and reshape views, and its axes.
    fn trace_through_views(&mut self, mut id: NodeId, mut axes: AxisList) -> (NodeId, AxisList) {
        while let Some(&source) = self.nodes[id].operands.first() {
            let shape = &self.nodes[source].shape;
            match &self.nodes[id].op {
                Op::Permute(order) => {
                    let outer = axes.clone();
                    order.iter().zip(outer).for_each(|(&from, axis)| axes[from] = axis);
                }
                Op::Broadcast => (0..axes.len())
                    .filter(|&index| shape[index] == 1)
                    .for_each(|index| axes[index] = self.table.add_axis(1)),
                Op::Reshape => {
                    let inner = self.table.add_axes(shape);
                    if !self.table.run_with_rollback(|table| table.unify_axes(&inner, &axes)) {
                        break;
                    }
                    axes = inner;
                }
                _ => break,
            }
            id = source;
        }
        (id, axes)
    }

    fn result_axes(&self, member: NodeId) -> AxisList {
        let axes = self.members[member]
            .iter()
            .flat_map(|(_, axes)| axes)
            .zip(self.nodes[member].shape.iter());
        axes.filter(|&(_, &len)| len > 1).map(|(&axis, _)| axis).collect()
    }

    /// Returns whether merging `group` with a new member of `count` iterations is profitable.
    fn is_merge_profitable(&self, group: usize, count: usize, reads_member: bool) -> bool {
        let group = &self.groups[group];
        let (group_count, is_recent) =
            (self.table.element_count(&group.axes), group.last > self.last_barrier);
        match group_count.cmp(&count) {
            // The group's members would be recomputed for each tile.
            std::cmp::Ordering::Less => {
                reads_member
                    && (group_count == 1
                        || (count <= self.small_group_elements
                            && group.members.len() <= SMALL_GROUP_MEMBERS))
            }
            std::cmp::Ordering::Equal => reads_member || is_recent,
            // A merge would keep the group's large inputs live instead of its small results.
            std::cmp::Ordering::Greater => reads_member && is_recent,
        }
    }

    fn can_merge_groups(&self, a: usize, b: usize) -> bool {
        let (a, b) = (&self.groups[a], &self.groups[b]);
        a.dtype.zip(b.dtype).is_none_or(|(a, b)| a == b)
            && a.members.len() + b.members.len() <= MAX_GROUP_SIZE
            && a.reduction_reads + b.reduction_reads < MAX_REDUCTION_READS
    }

    /// Unifies axes under `constraints`, so that one group's axes are a subset of the other's.
    fn align_axes(
        &mut self,
        own_group: usize,
        other: usize,
        constraints: &[AxisConstraint],
    ) -> bool {
        let (own_group_axes, other_group_axes) =
            (&self.groups[own_group].axes, &self.groups[other].axes);
        let try_unify = |table: &mut AxisTable, [a, b]: [&[usize]; 2]| {
            table.run_with_rollback(|table| {
                table.unify_axes(a, b)
                    && table.are_axes_distinct(own_group_axes)
                    && table.are_axes_distinct(other_group_axes)
            })
        };
        let unmatched_axes = |table: &AxisTable, axes: &[usize], other_axes: &[usize]| {
            let other_axes = table.leaf_axes(other_axes);
            table
                .leaf_axes(axes)
                .into_iter()
                .filter(|axis| !other_axes.contains(axis))
                .collect::<AxisList>()
        };
        self.can_merge_groups(own_group, other)
            && self.table.run_with_rollback(|table| {
                for needed in [true, false] {
                    for AxisConstraint { axes: [a, b], .. } in constraints
                        .iter()
                        .filter(|constraint| constraint.member.is_some() == needed)
                    {
                        if !try_unify(table, [a, b]) && needed {
                            return false;
                        }
                    }
                }
                let (a, b) = (
                    unmatched_axes(table, own_group_axes, other_group_axes),
                    unmatched_axes(table, other_group_axes, own_group_axes),
                );
                a.is_empty()
                    || b.is_empty()
                    || (table.element_count(own_group_axes) <= self.small_group_elements
                        && try_unify(table, [&a, &b]))
            })
    }

    /// Merges two aligned groups, and returns the index of the surviving one.
    fn merge_groups(&mut self, a: usize, b: usize) -> usize {
        let (from, to) = if self.groups[a].members.len() < self.groups[b].members.len() {
            (a, b)
        } else {
            (b, a)
        };
        let mut merged = std::mem::take(&mut self.groups[from]);
        for &member in &merged.members {
            self.members[member].iter_mut().for_each(|(group, _)| *group = to);
        }
        let group = &mut self.groups[to];
        if self.table.element_count(&merged.axes) > self.table.element_count(&group.axes) {
            group.axes = merged.axes;
        }
        group.members.append(&mut merged.members);
        (group.dtype, group.last) = (group.dtype.or(merged.dtype), group.last.max(merged.last));
        group.reduction_reads += merged.reduction_reads;
        to
    }

    /// Returns the groups, each with its execution position. Small groups of equal shape are merged
    /// unless one of the sorted positions in `barriers` separates them.
    pub(super) fn finish_groups(mut self, barriers: &[NodeId]) -> Vec<(NodeId, FusionGroup)> {
        let mut order: Vec<_> = (0..self.groups.len())
            .filter(|&group| !self.groups[group].members.is_empty())
            .collect();
        order.sort_unstable_by_key(|&group| self.groups[group].last);
        let mut kept = Vec::<usize>::with_capacity(order.len());
        for group in order {
            let barrier_interval = |group: usize| {
                barriers.partition_point(|&position| position < self.groups[group].last)
            };
            match kept.last_mut() {
                Some(earlier)
                    if barrier_interval(*earlier) == barrier_interval(group)
                        && self.align_adjacent_groups(*earlier, group) =>
                {
                    *earlier = self.merge_groups(*earlier, group);
                }
                _ => kept.push(group),
            }
        }
        kept.into_iter()
            .map(|group| (self.groups[group].last, self.build_fusion_group(group)))
            .collect()
    }

    fn align_adjacent_groups(&mut self, earlier: usize, later: usize) -> bool {
        let [first, second] = [earlier, later].map(|group| &self.groups[group]);
        let is_earlier = |&x: &NodeId| {
            self.members[self.analysis.base[x]].as_ref().is_some_and(|(group, _)| *group == earlier)
        };
        let dims = |group: &PendingGroup| {
            self.table.leaf_axes(&group.axes).into_iter().map(|axis| self.table.axis_size(axis))
        };
        let constraint = AxisConstraint {
            group: earlier,
            axes: [second.axes.clone(), first.axes.clone()],
            member: None,
        };
        self.table.element_count(&first.axes) <= self.small_group_elements
            && dims(first).eq(dims(second))
            && !second
                .members
                .iter()
                .flat_map(|&member| &self.nodes[member].operands)
                .any(is_earlier)
            && self.align_axes(later, earlier, &[constraint])
    }

    fn build_fusion_group(&self, group: usize) -> FusionGroup {
        let PendingGroup { dtype, axes, members, .. } = &self.groups[group];
        let loops = self.table.leaf_axes(axes);
        let member = |&node: &NodeId| {
            let member_axes = self.members[node]
                .as_ref()
                .map_or(SmallVec::new(), |(_, axes)| self.table.leaf_axes(axes));
            let position = |axis: &usize| {
                loops
                    .iter()
                    .position(|other| other == axis)
                    .expect("group contains each member axis")
            };
            FusedNode { node, axes: member_axes.iter().map(position).collect() }
        };
        let mut members: Vec<_> = members.iter().map(member).collect();
        members.sort_unstable_by_key(|member| member.node);
        FusionGroup {
            dtype: dtype.unwrap_or(DType::F32),
            dims: loops.iter().map(|&axis| self.table.axis_size(axis)).collect(),
            members,
        }
    }
}
