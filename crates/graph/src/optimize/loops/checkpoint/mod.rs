//! Gradient checkpointing: stores every `k`th carry of a loop, and recomputes the others.
//!
//! Each loop becomes a loop over segments of `k` iterations, and a shorter remainder loop. Instead
//! of reading the forward loop's stacked outputs, a gradient reruns that loop for each segment.
//!
//! A backward loop with large stacked outputs is segmented even without recomputation, and its
//! weight-gradient matmuls accumulate per segment. So summation order never depends on a budget.

mod analysis;
mod axes;
mod build;
mod window;

use rustc_hash::{FxHashMap, FxHashSet};

use self::analysis::{SegmentedLoop, can_segment_loop};
use self::build::SegmentedGraphBuilder;
use super::{as_loop_body, loop_bodies_mut};
use crate::ir::{Body, IrGraph, Node, NodeId, Op};
use crate::optimize::ShapeBucket;
use crate::{Dim, Result};

/// With shorter segments, loop overhead would exceed the savings.
const MIN_SEGMENT_LENGTH: usize = 2;
/// A matmul with a smaller `k` spends too much of its time accumulating its result.
const MIN_CONTRACTION_DIM: usize = 256;
/// Takes precedence over `MIN_CONTRACTION_DIM`, since fewer segments save too little memory.
const MIN_SEGMENT_COUNT: usize = 16;
/// How far from the optimal segment length to search for a divisor of the trip count.
const MAX_DIVISOR_SEARCH_DISTANCE: usize = 256;

/// Segments all loops, including nested ones. If `recomputes` is false, it segments only loops with
/// sums to split. The caller must eliminate dead code afterwards.
pub(crate) fn checkpoint_loops(
    ir_graph: &mut IrGraph,
    recomputes: bool,
    bucket: &ShapeBucket,
) -> Result<()> {
    loop_bodies_mut(ir_graph)
        .try_for_each(|body| checkpoint_loops(&mut body.graph, recomputes, bucket))?;
    let nodes = &ir_graph.nodes[..];
    let loops =
        nodes.iter().enumerate().filter_map(|(id, node)| Some((id, as_loop_body(&node.op)?)));
    let is_long = |body: &Body| bucket.dim_size(body.length) >= 2 * MIN_SEGMENT_LENGTH;
    let candidates = loops.filter(|&(id, body)| is_long(body) && can_segment_loop(nodes, id, body));
    let mut segmented_loops: Vec<_> = candidates
        .map(|(id, body)| SegmentedLoop::analyze_loop(nodes, id, body, recomputes, bucket))
        .collect();

    // Loops with equal trip counts read each other's segments, so they share a segment length.
    let mut cost_models = FxHashMap::<Dim, SegmentCostModel>::default();
    for segmented in &segmented_loops {
        let body = as_loop_body(&nodes[segmented.scan].op).expect("`scan` is a loop node");
        cost_models.entry(body.length).or_default().add_loop(nodes, segmented, body, bucket);
    }
    let rerun: FxHashSet<_> =
        segmented_loops.iter().flat_map(|segmented| &segmented.recomputed_loops).copied().collect();
    segmented_loops.retain(|segmented| {
        !segmented.sums.is_empty()
            || recomputes && (segmented.saves_memory(nodes) || rerun.contains(&segmented.scan))
    });
    if !segmented_loops.is_empty() {
        let sizes = cost_models
            .iter()
            .map(|(&length, model)| (length, model.choose_segment_length(length, bucket)));
        *ir_graph =
            SegmentedGraphBuilder::build_ir_graph(ir_graph, &segmented_loops, &sizes.collect())?;
    }
    Ok(())
}

/// The statistics that determine the segment length for loops with one trip count.
#[derive(Default)]
struct SegmentCostModel {
    /// Bytes of carries per iteration.
    carry_bytes: f64,
    /// Bytes of sequences read and of stacked outputs written, per iteration.
    stacked_bytes: f64,
    /// The segment length that gives each split matmul a large enough `k`.
    min_segment_length: usize,
}

impl SegmentCostModel {
    fn add_loop(
        &mut self,
        nodes: &[Node],
        segmented: &SegmentedLoop,
        body: &Body,
        bucket: &ShapeBucket,
    ) {
        let bytes = |nodes: &[Node], ids: &[NodeId]| {
            ids.iter().map(|&x| bucket.node_bytes(&nodes[x]) as f64).sum::<f64>()
        };
        let (steps, (carries, stacked)) =
            (bucket.dim_size(body.length), body.graph.outputs.split_at(body.carry_count));
        let sequences = &nodes[segmented.scan].operands[body.carry_count..][..body.sequence_count];
        self.carry_bytes += bytes(&body.graph.nodes, carries);
        self.stacked_bytes +=
            bytes(&body.graph.nodes, stacked) + bytes(nodes, sequences) / steps as f64;
        for matmul in segmented.sums.iter().map(|sum| &nodes[sum.0]).filter(|x| x.op == Op::MatMul)
        {
            let k = bucket.dim_size(nodes[matmul.operands[0]].shape[matmul.shape.len() - 1]);
            let min_length =
                MIN_CONTRACTION_DIM.div_ceil((k / steps).max(1)).min(steps / MIN_SEGMENT_COUNT);
            self.min_segment_length = self.min_segment_length.max(min_length);
        }
    }

    /// Memory is minimal when the checkpoints are as large as one segment's stacked values.
    fn choose_segment_length(&self, length: Dim, bucket: &ShapeBucket) -> usize {
        let steps = bucket.dim_size(length);
        let best =
            (steps as f64 * self.carry_bytes / self.stacked_bytes.max(1.0)).sqrt().round() as usize;
        let best = best.max(self.min_segment_length).clamp(MIN_SEGMENT_LENGTH, steps / 2);
        let mut candidates = (0..=MAX_DIVISOR_SEARCH_DISTANCE.min(best / 4))
            .flat_map(|gap| [best + gap, best - gap]);
        // With no remainder, each loop is compiled only once.
        candidates
            .find(|&size| length.fixed().is_some() && steps.is_multiple_of(size))
            .unwrap_or(best)
    }
}
