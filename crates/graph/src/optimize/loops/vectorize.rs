//! Vectorizes carry-independent work across all iterations.
//!
//! A matmul with few rows is bound by loading its weights. So matmuls of sequence rows are hoisted
//! before the loop, and those that only feed outputs are sunk after it. If the iterations are
//! independent, everything except the accumulation moves out of the loop.

use rustc_hash::{FxHashMap, FxHashSet};

use super::cost::{are_nodes_tiny, compute_max_hoisted_bytes};
use super::open::{Binding, LoopOutput, OpenLoop, collect_stacked_values};
use super::sink_reductions::find_accumulators;
use crate::ir::{LoopKind, Node, NodeId, Op, Operands};
use crate::optimize::{CostModel, ShapeBucket};
use crate::transform::vmap::{Batcher, MappedValue};
use crate::{Expr, Graph, Result};

type NodeSet = FxHashSet<NodeId>;

/// Hoists the nodes that depend on no carry before the loop, where that is profitable.
pub(super) fn hoist_carry_independent_ops<'g>(
    open_loop: &mut OpenLoop<'g>,
    results: &[Expr<'g>],
    bucket: &ShapeBucket,
    cost: &CostModel,
) -> Result<()> {
    let Some(step) = LoopBodyAnalysis::from_open_loop(open_loop, results, bucket, cost)? else {
        return Ok(());
    };
    let carries =
        open_loop.carries.iter().map(|carry| carry.current.id()).collect::<Result<NodeSet>>()?;
    let loop_carried =
        step.collect_with_dependents(|id, node| carries.contains(&id) || !step.can_vectorize(node));
    let rows = open_loop.sequences.iter().map(|row| Ok((row.inner.id()?, row.outer)));
    let rows = rows.collect::<Result<FxHashMap<_, _>>>()?;
    let mut hoistable: NodeSet =
        step.ids.iter().copied().filter(|id| !loop_carried.contains(id)).collect();
    hoistable.retain(|id| !rows.contains_key(id));

    let is_parallel_map = find_accumulators(open_loop, results)?.len() == carries.len()
        && step.ids.iter().all(|&id| step.can_vectorize(&step.graph.node(id)));
    let moved = if is_parallel_map && step.fits_memory_limit(&hoistable) {
        hoistable
    } else {
        step.select_hoistable_matmuls(&hoistable)
    };
    if moved.is_empty() || !step.fits_memory_limit(&moved) {
        return Ok(());
    }
    let remaining = step.ids.iter().filter(|id| !moved.contains(id));
    let mut read: Vec<_> = remaining.flat_map(|&id| step.graph.node(id).operands.clone()).collect();
    read.extend(&step.roots);
    let read = filter_sort_dedup(read, |id| moved.contains(&id));
    for (&id, outer) in read.iter().zip(step.vectorize_nodes(&moved, &rows, &read)?) {
        open_loop.sequences.push(Binding { outer, inner: step.graph.expr(id) });
    }
    Ok(())
}

/// Closes a loop, and sinks after it the matmuls that no carry depends on, with their consumers.
pub(super) fn close_and_sink_matmuls<'g>(
    open_loop: &OpenLoop<'g>,
    reads: &[LoopOutput<'g>],
    bucket: &ShapeBucket,
    cost: &CostModel,
) -> Result<Vec<Expr<'g>>> {
    let Some(step) =
        LoopBodyAnalysis::from_open_loop(open_loop, &collect_stacked_values(reads), bucket, cost)?
    else {
        return open_loop.close_loop(reads);
    };
    let (g, carried) = (step.graph, NodeSet::from_iter(open_loop.collect_body_nodes(&[])?));
    let is_row = |id| open_loop.sequences.iter().any(|row| row.inner.is(g.expr(id)));
    let moved = step.collect_with_dependents(|id, node| {
        !carried.contains(&id) && !is_row(id) && step.is_weight_bound_matmul(node)
    });
    let can_move = |&id: &NodeId| step.can_vectorize(&g.node(id)) && !is_row(id);
    if moved.is_empty() || !moved.iter().all(can_move) || !step.fits_memory_limit(&moved) {
        return open_loop.close_loop(reads);
    }
    let operands = moved.iter().flat_map(|&id| g.node(id).operands.clone()).collect();
    let sources =
        filter_sort_dedup(operands, |id| step.is_loop_variant(id) && !moved.contains(&id));
    let sunk_id = |read: &LoopOutput<'g>| match read {
        LoopOutput::Stacked(x) => x.id().ok().filter(|id| moved.contains(id)),
        _ => None,
    };
    let unsunk = reads.iter().copied().filter(|read| sunk_id(read).is_none());
    let all: Vec<_> =
        sources.iter().map(|&id| LoopOutput::Stacked(g.expr(id))).chain(unsunk).collect();
    let mut outputs = open_loop.close_loop(&all)?.into_iter();
    let rows = sources.iter().copied().zip(outputs.by_ref()).collect();
    let results: Vec<_> = reads.iter().filter_map(sunk_id).collect();
    let mut results = step.vectorize_nodes(&moved, &rows, &results)?.into_iter();
    Ok(reads
        .iter()
        .filter_map(|read| if sunk_id(read).is_some() { results.next() } else { outputs.next() })
        .collect())
}

fn filter_sort_dedup(mut ids: Vec<NodeId>, keep: impl Fn(NodeId) -> bool) -> Vec<NodeId> {
    ids.retain(|&id| keep(id));
    ids.sort_unstable();
    ids.dedup();
    ids
}

/// The body of a loop that executes every iteration.
struct LoopBodyAnalysis<'a, 'g> {
    graph: &'g Graph,
    bucket: &'a ShapeBucket,
    batch: Batcher<'g>,
    /// The body's nodes, in topological order.
    ids: Vec<NodeId>,
    /// The next carries, then the results.
    roots: Vec<NodeId>,
    is_tiny: bool,
    max_hoisted_bytes: usize,
}

impl<'a, 'g> LoopBodyAnalysis<'a, 'g> {
    /// Returns `None` if iterations may be skipped, since hoisted work could fail or be wasted.
    fn from_open_loop(
        open_loop: &OpenLoop<'g>,
        results: &[Expr<'g>],
        bucket: &'a ShapeBucket,
        cost: &CostModel,
    ) -> Result<Option<Self>> {
        if open_loop.steps != LoopKind::Scan {
            return Ok(None);
        }
        let (graph, ids) = (open_loop.graph, open_loop.collect_body_nodes(results)?);
        let roots = open_loop.carries.iter().map(|carry| &carry.next).chain(results);
        let roots = roots.map(|root| root.id()).collect::<Result<_>>()?;
        let is_tiny = are_nodes_tiny(graph, &ids, bucket, cost);
        Ok(Some(Self {
            graph,
            bucket,
            batch: Batcher { graph, batch_size: open_loop.length },
            ids,
            roots,
            is_tiny,
            max_hoisted_bytes: compute_max_hoisted_bytes(cost),
        }))
    }

    fn is_loop_variant(&self, id: NodeId) -> bool {
        self.ids.binary_search(&id).is_ok()
    }

    /// Returns the nodes for which `is_seed` is true, and their transitive consumers.
    fn collect_with_dependents(&self, is_seed: impl Fn(NodeId, &Node) -> bool) -> NodeSet {
        let store = self.graph.store();
        let seeds = self.ids.iter().copied().filter(|&id| is_seed(id, &store[id]));
        store.collect_dependents(seeds, |id| self.is_loop_variant(id)).into_iter().collect()
    }

    /// Returns whether `node` vectorizes to a single op with no extra work.
    fn can_vectorize(&self, node: &Node) -> bool {
        fn is_vectorizable_op(op: &Op) -> bool {
            match op {
                Op::Scan(body) => {
                    body.kind == LoopKind::Scan
                        && body.graph.nodes.iter().all(|node| is_vectorizable_op(&node.op))
                }
                Op::Conv { .. } | Op::ConvInputGrad { .. } | Op::ConvWeightGrad { .. } => false,
                op => !matches!(op, Op::Custom(_)),
            }
        }
        match node.op {
            Op::Conv { .. } | Op::ConvInputGrad { .. } => !self.is_loop_variant(node.operands[1]),
            ref op => is_vectorizable_op(op),
        }
    }

    /// Returns whether `node` is a matmul whose invariant operand is at least as large as the
    /// other.
    fn is_weight_bound_matmul(&self, node: &Node) -> bool {
        let (Op::MatMul | Op::Conv { .. } | Op::ConvInputGrad { .. }, &[a, b]) =
            (&node.op, &node.operands[..])
        else {
            return false;
        };
        let bytes = |x| self.bucket.node_bytes(&self.graph.node(x));
        let outweighs =
            |weights, rows| !self.is_loop_variant(weights) && bytes(weights) >= bytes(rows);
        !self.is_tiny && (outweighs(a, b) || outweighs(b, a))
    }

    /// Returns the weight-bound matmuls in `hoistable`, with their dependencies, biases and
    /// activations.
    fn select_hoistable_matmuls(&self, hoistable: &NodeSet) -> NodeSet {
        let mut moved = NodeSet::default();
        for &id in self.ids.iter().filter(|id| hoistable.contains(id)) {
            let node = self.graph.node(id);
            let follows = matches!(node.op, Op::Unary(_) | Op::Binary(_) | Op::Reshape)
                && node.operands.iter().all(|&x| moved.contains(&x) || !self.is_loop_variant(x));
            moved.extend((follows || self.is_weight_bound_matmul(&node)).then_some(id));
        }
        for id in self.ids.iter().rev() {
            if moved.contains(id) {
                moved
                    .extend(self.graph.node(*id).operands.iter().filter(|x| hoistable.contains(x)));
            }
        }
        // A node with multiple results has no value to stack, so its outputs move with it.
        for &id in &self.ids {
            let node = self.graph.node(id);
            if matches!(node.op, Op::Output(_)) && moved.contains(&node.operands[0]) {
                moved.insert(id);
            }
        }
        moved
    }

    /// Returns whether stacking `moved` fits the byte limit. Roots are stacked anyway, so are free.
    fn fits_memory_limit(&self, moved: &NodeSet) -> bool {
        let stored =
            moved.iter().filter(|id| !self.roots.contains(id)).map(|&id| self.graph.node(id));
        let bytes =
            stored.filter(|node| !node.op.is_view()).map(|node| self.bucket.node_bytes(&node));
        let bytes = bytes.fold(0, usize::saturating_add);
        bytes.saturating_mul(self.bucket.dim_size(self.batch.batch_size)) <= self.max_hoisted_bytes
    }

    /// Returns the stacked `outputs`, which the `moved` nodes compute from invariants and `rows`.
    fn vectorize_nodes(
        &self,
        moved: &NodeSet,
        rows: &FxHashMap<NodeId, Expr<'g>>,
        outputs: &[NodeId],
    ) -> Result<Vec<Expr<'g>>> {
        let (g, mut arguments) = (self.graph, Vec::new());
        let ir_graph = g.extract_subgraph(
            &g.collect_dependencies(outputs, |id| !moved.contains(&id)),
            outputs,
            |id, node| {
                if moved.contains(&id) {
                    return node.clone();
                }
                arguments.push(
                    rows.get(&id)
                        .map_or(MappedValue::unbatched(g.expr(id)), |&x| MappedValue::batched(x)),
                );
                Node {
                    op: Op::Argument(arguments.len() - 1),
                    operands: Operands::new(),
                    ..node.clone()
                }
            },
        );
        Ok(self
            .batch
            .vectorize_graph(&ir_graph, &arguments)?
            .into_iter()
            .map(|x| self.batch.ensure_batched(x))
            .collect())
    }
}
