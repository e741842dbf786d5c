//! Selects the nodes that are computed per segment together with a loop.

use std::collections::{BTreeMap, BTreeSet};

use super::axes::{OperandAxes, infer_partial_sum_operand_axes, infer_segment_operand_axes};
use crate::Dim;
use crate::ir::{Body, LoopKind, Node, NodeId, Op};
use crate::optimize::ShapeBucket;
use crate::optimize::loops::as_loop_body;
use crate::optimize::loops::counter::find_counter_carry;
use crate::optimize::loops::save_residuals::find_stacking_loop;

/// A derivative of order `n` reads the stacked outputs of `n` loops. The limit prevents each loop
/// in a long chain from recomputing all its predecessors.
const MAX_RECOMPUTED_LOOPS: usize = 3;

/// Smaller stacked outputs stay in cache, and one large op sums them faster than many small ones.
const MIN_SPLIT_BYTES: usize = 8 << 20;
/// Each segment adds a full table, which must be this many times smaller than its updates.
const MIN_UPDATES_TO_TABLE_RATIO: usize = 16;

/// A node and its time axis.
pub(super) type TimeSlice = (NodeId, usize);

/// A slice that needs a source, and whether its value is stored in full rather than recomputed, as
/// the operands of a matmul are.
type SliceRequest = (TimeSlice, bool);

/// The source of each segment of a value.
pub(super) enum SliceSource {
    /// A slice of the full value.
    FullValue,
    /// A stacked output of the segmented loop itself, or of a recomputed loop.
    Loop,
    Computed(OperandAxes),
}

/// A loop, and all computation on one of its segments that precedes the next segment.
pub(super) struct SegmentedLoop {
    pub(super) scan: NodeId,
    /// The earlier loops that are rerun from checkpoints instead of storing stacked outputs.
    pub(super) recomputed_loops: BTreeSet<NodeId>,
    pub(super) slices: BTreeMap<TimeSlice, SliceSource>,
    /// Slices derived from the stacked outputs, concatenated for consumers of the full value.
    pub(super) results: Vec<TimeSlice>,
    /// Reductions of those slices over time. Each segment adds one term.
    pub(super) sums: Vec<(NodeId, OperandAxes)>,
}

/// Returns whether a loop can be rerun, one segment at a time.
pub(super) fn can_segment_loop(nodes: &[Node], id: NodeId, body: &Body) -> bool {
    body.is_pure()
        && (body.kind != LoopKind::While || find_counter_carry(nodes, id, body).is_some())
}

impl SegmentedLoop {
    pub(super) fn analyze_loop(
        nodes: &[Node],
        scan: NodeId,
        body: &Body,
        recomputes: bool,
        bucket: &ShapeBucket,
    ) -> Self {
        let (recomputed_loops, slices, results, sums) = Default::default();
        let mut segmented = Self { scan, recomputed_loops, slices, results, sums };
        let is_gradient = iter_sequence_time_slices(nodes, scan)
            .any(|slice| find_forward_loop(nodes, slice, body).is_some());
        let rows = body.graph.outputs[body.carry_count..]
            .iter()
            .map(|&x| bucket.node_bytes(&body.graph.nodes[x]));
        let stacked =
            rows.fold(0, usize::saturating_add).saturating_mul(bucket.dim_size(body.length));
        let mut requests = Vec::new();
        if is_gradient && stacked >= MIN_SPLIT_BYTES {
            requests = segmented.add_consumers(nodes, body.length, bucket);
        }
        requests.extend(iter_sequence_time_slices(nodes, scan).map(|slice| (slice, false)));
        requests.iter_mut().for_each(|(_, is_stored)| *is_stored |= !recomputes);
        segmented.add_producers(nodes, body, requests, bucket);
        segmented
    }

    /// Returns whether segmenting reduces the values that are stored in full.
    pub(super) fn saves_memory(&self, nodes: &[Node]) -> bool {
        let is_computed = |(&(id, _), source): (&TimeSlice, &SliceSource)| {
            matches!(source, SliceSource::Computed(_)) && !nodes[id].op.is_view()
        };
        !self.recomputed_loops.is_empty() || self.slices.iter().any(is_computed)
    }

    /// Adds the loop's stacked outputs, and their consumers up to the first matmul. Returns the
    /// other slices that these depend on.
    fn add_consumers(
        &mut self,
        nodes: &[Node],
        steps: Dim,
        bucket: &ShapeBucket,
    ) -> Vec<SliceRequest> {
        // Per node: whether it can be computed before the loop, and otherwise its time axis.
        let mut is_early: Vec<_> = (0..nodes.len()).map(|id| id < self.scan).collect();
        let (mut axes, mut requests) = (vec![None; nodes.len()], Vec::new());
        for (id, node) in nodes.iter().enumerate().skip(self.scan + 1) {
            is_early[id] = !matches!(node.op, Op::Scan(_) | Op::Custom(_))
                && node.operands.iter().all(|&x| is_early[x]);
            if find_stacking_loop(nodes, id).is_some_and(|(scan, _)| scan == self.scan) {
                axes[id] = Some(0);
                self.slices.insert((id, 0), SliceSource::Loop);
                continue;
            } else if node.operands.iter().all(|&x| axes[x].is_none()) {
                continue;
            }
            let are_available = |operand_axes: &OperandAxes| {
                let is_available = |(&x, operand_axis): (&NodeId, &Option<_>)| {
                    is_early[x] || operand_axis.is_some() && axes[x] == *operand_axis
                };
                node.operands.iter().zip(operand_axes).all(is_available)
            };
            let segment = |axis| {
                Some((
                    axis,
                    infer_segment_operand_axes(nodes, node, axis, steps).filter(are_available)?,
                ))
            };
            let operand_axes =
                if let Some((axis, operand_axes)) = (0..node.shape.len()).find_map(segment) {
                    axes[id] = (node.op != Op::MatMul).then_some(axis);
                    self.results.extend((!node.op.is_view()).then_some((id, axis)));
                    self.slices.insert((id, axis), SliceSource::Computed(operand_axes.clone()));
                    operand_axes
                } else if let Some(operand_axes) =
                    infer_partial_sum_operand_axes(nodes, node).find(are_available)
                    && is_small_sum(nodes, node, bucket)
                {
                    self.sums.push((id, operand_axes.clone()));
                    operand_axes
                } else {
                    continue;
                };
            let early = iter_operand_time_slices(node, &operand_axes).filter(|&(x, _)| is_early[x]);
            requests.extend(early.map(|slice| (slice, node.op == Op::MatMul)));
        }
        requests
    }

    /// Finds a source for each requested slice. A slice is recomputed if its operands are no larger
    /// than itself, back to the first matmul.
    fn add_producers(
        &mut self,
        nodes: &[Node],
        body: &Body,
        mut requests: Vec<SliceRequest>,
        bucket: &ShapeBucket,
    ) {
        while let Some((slice @ (id, axis), is_stored)) = requests.pop() {
            if self.slices.contains_key(&slice) {
                continue;
            }
            let node = &nodes[id];
            let is_no_larger = |operand_axes: &OperandAxes| {
                let sizes = iter_operand_time_slices(node, operand_axes)
                    .map(|(x, _)| count_materialized_bytes(nodes, x, bucket));
                !is_stored && sizes.fold(0, usize::saturating_add) <= bucket.node_bytes(node)
            };
            let operand_axes = infer_segment_operand_axes(nodes, node, axis, body.length);
            let source = match operand_axes
                .filter(|operand_axes| node.op.is_view() || is_no_larger(operand_axes))
            {
                Some(operand_axes) => {
                    let is_stored = is_stored || node.op == Op::MatMul;
                    requests.extend(
                        iter_operand_time_slices(node, &operand_axes)
                            .map(|slice| (slice, is_stored)),
                    );
                    SliceSource::Computed(operand_axes)
                }
                None => {
                    if let Some(earlier) =
                        find_forward_loop(nodes, slice, body).filter(|_| !is_stored)
                        && self.recomputed_loops.len() < MAX_RECOMPUTED_LOOPS
                        && self.recomputed_loops.insert(earlier)
                    {
                        requests.extend(
                            iter_sequence_time_slices(nodes, earlier).map(|slice| (slice, false)),
                        );
                    }
                    SliceSource::FullValue
                }
            };
            self.slices.insert(slice, source);
        }
        for (&(id, axis), source) in &mut self.slices {
            if axis == 0
                && find_stacking_loop(nodes, id)
                    .is_some_and(|(scan, _)| self.recomputed_loops.contains(&scan))
            {
                *source = SliceSource::Loop;
            }
        }
    }
}

/// Returns the loop that stacks the slice, if it iterates over the same rows as `body` in the
/// opposite direction, as a forward loop does relative to its gradient.
fn find_forward_loop(nodes: &[Node], (id, axis): TimeSlice, body: &Body) -> Option<NodeId> {
    let (scan, _) = find_stacking_loop(nodes, id).filter(|_| axis == 0)?;
    let earlier = as_loop_body(&nodes[scan].op)?;
    let is_opposite = earlier.length == body.length && earlier.reverse != body.reverse;
    (is_opposite && can_segment_loop(nodes, scan, earlier)).then_some(scan)
}

fn is_small_sum(nodes: &[Node], sum: &Node, bucket: &ShapeBucket) -> bool {
    !matches!(sum.op, Op::IndexAdd { .. })
        || bucket.node_bytes(sum)
            <= bucket.node_bytes(&nodes[sum.operands[0]]) / MIN_UPDATES_TO_TABLE_RATIO
}

fn iter_sequence_time_slices(nodes: &[Node], scan: NodeId) -> impl Iterator<Item = TimeSlice> {
    let rows = as_loop_body(&nodes[scan].op)
        .map_or(0..0, |body| body.carry_count..body.carry_count + body.sequence_count);
    nodes[scan].operands[rows].iter().map(|&x| (x, 0))
}

fn iter_operand_time_slices(
    node: &Node,
    operand_axes: &OperandAxes,
) -> impl Iterator<Item = TimeSlice> {
    node.operands.iter().zip(operand_axes).filter_map(|(&x, &axis)| Some((x, axis?)))
}

/// Returns the size of `x` in bytes. A broadcast counts as 0.
fn count_materialized_bytes(nodes: &[Node], x: NodeId, bucket: &ShapeBucket) -> usize {
    let node = &nodes[x];
    if node.op == Op::Broadcast { 0 } else { bucket.node_bytes(node) }
}
