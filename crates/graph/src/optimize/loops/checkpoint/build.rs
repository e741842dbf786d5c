//! Builds the outer loops over segments.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::analysis::{SegmentedLoop, SliceSource, TimeSlice};
use super::axes::OperandAxes;
use super::window::{SegmentWindow, WindowKind};
use crate::expr::Scope;
use crate::ir::{Body, IrGraph, LoopKind, Node, NodeId, Op, Type, collect_postorder};
use crate::optimize::graph_utils::extract_ir_graph;
use crate::optimize::loops::as_loop_body;
use crate::optimize::loops::counter::find_counter_carry;
use crate::optimize::loops::open::{LoopOutput, OpenLoop};
use crate::{Dim, Expr, Graph, Result};

/// Copies an IR graph into a `Graph`, replacing its loops with segmented loops.
pub(super) struct SegmentedGraphBuilder<'a, 'g> {
    graph: &'g Graph,
    nodes: &'a [Node],
    /// The full value of each node.
    node_exprs: Vec<Option<Expr<'g>>>,
    /// The outputs of each loop.
    outputs: FxHashMap<NodeId, Vec<Expr<'g>>>,
    /// The trip count of each segmented loop that may skip iterations.
    trip_counts: FxHashMap<NodeId, Expr<'g>>,
    /// The initial carries of each segmented loop: stacked for its full segments, and unstacked for
    /// its remainder.
    checkpoints: FxHashMap<(NodeId, WindowKind), Vec<Expr<'g>>>,
}

impl<'a, 'g> SegmentedGraphBuilder<'a, 'g> {
    /// `sizes` maps each trip count to its segment length.
    pub(super) fn build_ir_graph(
        ir_graph: &IrGraph,
        segmented_loops: &[SegmentedLoop],
        sizes: &FxHashMap<Dim, usize>,
    ) -> Result<IrGraph> {
        let (graph, nodes) =
            (Graph::new_without_gradient_support(ir_graph.nodes.len()), &ir_graph.nodes[..]);
        let (outputs, trip_counts, checkpoints) = Default::default();
        let mut builder = SegmentedGraphBuilder {
            graph: &graph,
            nodes,
            node_exprs: vec![None; nodes.len()],
            outputs,
            trip_counts,
            checkpoints,
        };
        let mut segmented_loops = segmented_loops.iter().peekable();
        for (id, node) in nodes.iter().enumerate() {
            match segmented_loops.next_if(|segmented| segmented.scan == id) {
                Some(segmented) => {
                    let size = sizes[&builder.loop_body(id).length];
                    graph.with_scope(Scope::from(&node.origin), || {
                        builder.build_segmented_loop(segmented, size)
                    })?;
                }
                None => _ = builder.build_full_value(id)?,
            }
        }
        let roots = ir_graph
            .roots()
            .map(|root| builder.build_full_value(root)?.id())
            .collect::<Result<Vec<_>>>()?;
        Ok(extract_ir_graph(graph, roots, ir_graph))
    }

    fn loop_body(&self, scan: NodeId) -> &'a Body {
        as_loop_body(&self.nodes[scan].op).expect("`scan` is a loop node")
    }

    /// Returns the full value of `root`, building it early if a segmented loop needs it.
    fn build_full_value(&mut self, root: NodeId) -> Result<Expr<'g>> {
        let (g, nodes) = (self.graph, self.nodes);
        let mut order = collect_postorder(root, |id| match nodes[id].op {
            _ if self.node_exprs[id].is_some() => &[],
            Op::Output(_) if self.outputs.contains_key(&nodes[id].operands[0]) => &[],
            _ => &nodes[id].operands,
        });
        order.retain(|&id| self.node_exprs[id].is_none());
        for id in order {
            let node = &nodes[id];
            let operands: Vec<_> =
                node.operands.iter().filter_map(|&x| self.node_exprs[x]).collect();
            let value = match &node.op {
                &Op::Output(index) if let Some(all) = self.outputs.get(&node.operands[0]) => {
                    all[index]
                }
                Op::Scan(body) => {
                    let add = || g.add_scan(body.0.clone(), &operands);
                    self.outputs.insert(id, g.with_scope(Scope::from(&node.origin), add)?);
                    g.scalar(node.dtype, 0)
                }
                _ => copy_node(g, node, &operands, node.ty())?,
            };
            self.node_exprs[id] = Some(value);
        }
        Ok(self.node_exprs[root].expect("the traversal builds `root` last"))
    }

    fn build_segmented_loop(&mut self, segmented_loop: &SegmentedLoop, size: usize) -> Result<()> {
        let (g, nodes, scan, body) =
            (self.graph, self.nodes, segmented_loop.scan, self.loop_body(segmented_loop.scan));
        let operands = nodes[scan]
            .operands
            .iter()
            .map(|&x| self.build_full_value(x))
            .collect::<Result<Vec<_>>>()?;
        // A while loop first runs unmodified, to obtain its trip count or to fail.
        let trip_count = match (body.kind, find_counter_carry(nodes, scan, body)) {
            (LoopKind::While, Some(carry)) => {
                self.build_full_value(scan).map(|_| Some(self.outputs[&scan][carry]))?
            }
            (LoopKind::Counted, _) => operands.last().copied(),
            _ => None,
        };
        self.trip_counts.extend(trip_count.map(|count| (scan, count.maximum(0))));

        let zeros =
            segmented_loop.sums.iter().map(|&(id, _)| g.zeros(nodes[id].dtype, &nodes[id].shape));
        let mut carried: Vec<_> =
            operands[..body.carry_count].iter().copied().chain(zeros).collect();
        let stacks = body.graph.outputs.len() - body.carry_count;
        let axes: Vec<_> = std::iter::repeat_n(0, stacks)
            .chain(segmented_loop.results.iter().map(|slice| slice.1))
            .collect();
        let mut pieces = vec![Vec::new(); axes.len()];
        let kinds = if body.reverse {
            [WindowKind::Remainder, WindowKind::FullSegments]
        } else {
            [WindowKind::FullSegments, WindowKind::Remainder]
        };
        for kind in kinds {
            let open = OpenLoop::new(g, body.length / size, body.reverse);
            let window = SegmentWindow { kind, open, length: body.length, size };
            if window.iteration_count().fixed() != Some(0) {
                let results =
                    self.build_pass_over_segments(segmented_loop, window, &mut carried, &axes)?;
                let insert_index = if kind == WindowKind::Remainder { usize::MAX } else { 0 };
                pieces
                    .iter_mut()
                    .zip(results)
                    .for_each(|(all, x)| all.insert(insert_index.min(all.len()), x));
            }
        }

        let mut joined = pieces.iter().zip(axes).map(|(pieces, axis)| g.concat(pieces, axis));
        let totals = carried.split_off(body.carry_count);
        if body.kind == LoopKind::While {
            carried.copy_from_slice(&self.outputs[&scan][..body.carry_count]);
        }
        self.outputs
            .insert(scan, carried.into_iter().chain(joined.by_ref().take(stacks)).collect());
        let results = segmented_loop.results.iter().map(|slice| slice.0).zip(joined);
        for (id, value) in results.chain(segmented_loop.sums.iter().map(|sum| sum.0).zip(totals)) {
            self.node_exprs[id] = Some(value);
        }
        Ok(())
    }

    /// Advances `carried` through the full segments or the remainder. Returns the corresponding
    /// pieces of the results, whose time axes are `axes`.
    fn build_pass_over_segments(
        &mut self,
        segmented: &SegmentedLoop,
        mut window: SegmentWindow<'g>,
        carried: &mut Vec<Expr<'g>>,
        axes: &[usize],
    ) -> Result<Vec<Expr<'g>>> {
        let carries = self.loop_body(segmented.scan).carry_count;
        if window.kind == WindowKind::Remainder {
            self.checkpoints
                .insert((segmented.scan, WindowKind::Remainder), carried[..carries].to_vec());
            return self.build_segment(segmented, &mut window, carried);
        }
        let current =
            carried.iter().map(|&x| window.open.add_carry(x)).collect::<Result<Vec<_>>>()?;
        let mut next = current.clone();
        let results = self.build_segment(segmented, &mut window, &mut next)?;
        window.open.carries.iter_mut().zip(next).for_each(|(carry, next)| carry.next = next);
        let stacked = current[..carries].iter().chain(&results).map(|&x| LoopOutput::Stacked(x));
        let reads: Vec<_> =
            current.iter().map(|&x| LoopOutput::FinalCarry(x)).chain(stacked).collect();
        *carried = window.open.close_loop(&reads)?;
        let results = carried.split_off(current.len() + carries);
        self.checkpoints
            .insert((segmented.scan, WindowKind::FullSegments), carried.split_off(current.len()));
        Ok(results
            .iter()
            .zip(axes)
            .map(|(x, &axis)| x.move_axis(0, axis).merge_axes(axis))
            .collect())
    }

    /// Advances `carried` through one window. Returns that window's slices of the loop's stacked
    /// outputs and of `segmented.results`.
    fn build_segment(
        &mut self,
        segmented: &SegmentedLoop,
        window: &mut SegmentWindow<'g>,
        carried: &mut [Expr<'g>],
    ) -> Result<Vec<Expr<'g>>> {
        let (g, nodes, carries) =
            (self.graph, self.nodes, self.loop_body(segmented.scan).carry_count);
        let (mut slices, mut runs) =
            (FxHashMap::default(), FxHashMap::<NodeId, Vec<Expr<'g>>>::default());
        // Slices are sorted by node ID, so each follows its dependencies.
        for (&(id, axis), source) in &segmented.slices {
            let node = &nodes[id];
            let value = match (source, &node.op) {
                (SliceSource::Computed(operand_axes), _) => {
                    let len = node.shape[axis] / window.length * window.iteration_count();
                    let operands = self.resolve_operands(node, operand_axes, &slices)?;
                    copy_node(
                        g,
                        node,
                        &operands,
                        Type::new(node.dtype, node.shape.with_dim(axis, len)),
                    )?
                }
                (SliceSource::Loop, &Op::Output(index)) => {
                    let scan = node.operands[0];
                    match runs.entry(scan) {
                        Entry::Occupied(occupied) => occupied.get()[index],
                        Entry::Vacant(vacant) => {
                            let first = match scan == segmented.scan {
                                true => carried[..carries].to_vec(),
                                false => self.load_checkpoint(scan, window)?,
                            };
                            vacant.insert(self.build_window_loop(scan, first, window, &slices)?)
                                [index]
                        }
                    }
                }
                _ => window.slice_time_axis(self.build_full_value(id)?, axis)?,
            };
            slices.insert((id, axis), value);
        }
        let outputs = match runs.remove(&segmented.scan) {
            Some(outputs) => outputs,
            None => self.build_window_loop(
                segmented.scan,
                carried[..carries].to_vec(),
                window,
                &slices,
            )?,
        };
        carried[..carries].copy_from_slice(&outputs[..carries]);
        for (total, (id, operand_axes)) in carried[carries..].iter_mut().zip(&segmented.sums) {
            let node = &nodes[*id];
            *total += copy_node(
                g,
                node,
                &self.resolve_operands(node, operand_axes, &slices)?,
                node.ty(),
            )?;
        }
        Ok(outputs[carries..]
            .iter()
            .copied()
            .chain(segmented.results.iter().map(|slice| slices[slice]))
            .collect())
    }

    /// Returns the checkpointed carries of an earlier loop at the start of `window`.
    fn load_checkpoint(
        &self,
        scan: NodeId,
        window: &mut SegmentWindow<'g>,
    ) -> Result<Vec<Expr<'g>>> {
        self.checkpoints[&(scan, window.kind)]
            .iter()
            .map(|&x| window.select_segment_value(x))
            .collect()
    }

    /// Builds the loop `scan` for one window, with the initial carries in `operands`.
    fn build_window_loop(
        &mut self,
        scan: NodeId,
        mut operands: Vec<Expr<'g>>,
        window: &mut SegmentWindow<'g>,
        slices: &FxHashMap<TimeSlice, Expr<'g>>,
    ) -> Result<Vec<Expr<'g>>> {
        let (g, node, body) = (self.graph, &self.nodes[scan], self.loop_body(scan));
        let (sequences, invariants) =
            node.operands[body.carry_count..].split_at(body.sequence_count);
        operands.extend(sequences.iter().map(|&x| slices[&(x, 0)]));
        for &x in invariants {
            operands.push(self.build_full_value(x)?);
        }
        let mut body = Body { length: window.iteration_count(), ..body.clone() };
        if let Some(&count) = self.trip_counts.get(&scan) {
            operands.push(count - window.first_iteration_index()?);
            body.kind = LoopKind::Counted;
        }
        g.with_scope(Scope::from(&node.origin), || g.add_scan(Arc::new(body), &operands))
    }

    fn resolve_operands(
        &mut self,
        node: &Node,
        operand_axes: &OperandAxes,
        slices: &FxHashMap<TimeSlice, Expr<'g>>,
    ) -> Result<Vec<Expr<'g>>> {
        let operand = |(&x, operand_axis): (&NodeId, &Option<usize>)| match *operand_axis {
            Some(axis) => Ok(slices[&(x, axis)]),
            None => self.build_full_value(x),
        };
        node.operands.iter().zip(operand_axes).map(operand).collect()
    }
}

fn copy_node<'g>(g: &'g Graph, node: &Node, operands: &[Expr<'g>], ty: Type) -> Result<Expr<'g>> {
    g.with_scope(Scope::from(&node.origin), || g.add_op(node.op.clone(), operands, Some(ty)))
}
