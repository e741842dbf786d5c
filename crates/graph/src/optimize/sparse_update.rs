//! Sparse updates: updates only the embedding rows that a training step gathered.
//!
//! The gradient of `take` is zero in all other rows. If an update provably leaves those rows
//! unchanged, it is computed on the touched rows only and scattered back. Norms of such a gradient
//! also read only the touched rows. The analysis takes `0 * x` as 0, so a non-finite `x` reaches
//! fewer rows than in the dense update, and never more.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use tensor_core::DType::I64;

use super::ShapeBucket;
use super::graph_utils::{Rewritten, extract_ir_graph, mark_live_nodes, replay_into_graph};
use crate::ir::{
    BinaryOp, CompareOp, Family, IrGraph, Node, NodeId, Op, ReduceOp, Type, UnaryOp,
    collect_reachable,
};
use crate::{Dim, Expr, Graph, Result, ScatterMode, shape};

/// Minimum ratio of table rows to gathered rows that amortizes sorting the indices.
const MIN_SPARSITY_RATIO: usize = 4;
/// A dense pass over a smaller table is faster than launching the extra kernels.
const MIN_TABLE_BYTES: usize = 256 << 10;

/// The sorted nodes that scatter-add rows into zeros.
type Sources = SmallVec<NodeId, 2>;

/// A node's value in the rows that none of its sources touches.
#[derive(Clone, Copy, PartialEq, Eq)]
enum UntouchedRows {
    Zero,
    /// The current value of this parameter.
    Unchanged(NodeId),
    Unknown,
}

pub(crate) fn sparsify_updates(ir_graph: &mut IrGraph, bucket: &ShapeBucket) -> Result<()> {
    if !ir_graph.nodes.iter().any(|node| is_sparse_gradient_source(node, &ir_graph.nodes, bucket)) {
        return Ok(());
    }
    let (nodes, (untouched, sources)) =
        (&ir_graph.nodes[..], analyze_row_sparsity(&ir_graph.nodes, bucket));
    let as_sparse_update = |name: &str, value: NodeId| match untouched[value] {
        UntouchedRows::Unchanged(param_id) if nodes[param_id].op == Op::Parameter(name.into()) => {
            Some((value, Some(param_id)))
        }
        _ => None,
    };
    let updates =
        ir_graph.assignments.iter().filter_map(|(name, value)| as_sparse_update(name, *value));
    let reductions = (0..nodes.len())
        .filter(|&id| is_sparse_reduction(&nodes[id], nodes, &untouched))
        .map(|id| (id, None));
    // The nodes to compute on rows, each with the parameter that it updates.
    let mut candidates: FxHashMap<_, _> = updates.chain(reductions).collect();
    let is_dense = mark_live_nodes(ir_graph, |id| candidates.contains_key(&id));
    candidates.retain(|&id, _| {
        !sources[id].is_empty() && !sources[id].iter().any(|&source| is_dense[source])
    });
    if candidates.is_empty() {
        return Ok(());
    }

    let graph = Graph::new_without_gradient_support(nodes.len());
    let (g, mut written) = (&graph, FxHashMap::default());
    let mut roots = replay_into_graph(g, ir_graph, |node, operands, node_exprs| {
        let id = node_exprs.len();
        if let Op::Scan(body) = &node.op {
            let scan = g.add_op(node.op.clone(), operands, Some(node.ty()))?;
            let output = |index| g.add_op(Op::Output(index), &[scan], body.output_type(index));
            return (0..body.graph.outputs.len())
                .map(output)
                .collect::<Result<_>>()
                .map(Rewritten::Outputs);
        }
        let dense = || g.add_op(node.op.clone(), operands, Some(node.ty()));
        let Some(parameter) = candidates.get(&id) else { return dense().map(Rewritten::Value) };
        let touched_rows = TouchedRows::new(&sources[id], nodes, node_exprs);
        Ok(Rewritten::Value(match parameter {
            Some(parameter) => {
                written.insert(
                    id,
                    (
                        node_exprs[*parameter],
                        touched_rows.rows,
                        touched_rows.compute_on_touched_rows(id, nodes, node_exprs)?,
                    ),
                );
                dense()?
            }
            None => g.add_op(
                node.op.clone(),
                &[touched_rows.compute_on_touched_rows(node.operands[0], nodes, node_exprs)?],
                Some(node.ty()),
            )?,
        }))
    })?;
    // The scatters come last, so that no later node reads the table and they can write in place.
    for (root, id) in roots.iter_mut().zip(ir_graph.roots()).skip(ir_graph.outputs.len()) {
        if let Some(&(table, rows, values)) = written.get(&id) {
            let shape = values.shape()?;
            let column_shape: Vec<_> =
                (0..shape.len()).map(|axis| if axis == 0 { shape[0] } else { Dim::ONE }).collect();
            *root = table.scatter(
                0,
                rows.reshape(&column_shape[..]).broadcast_to(shape),
                values,
                ScatterMode::Replace,
            );
        }
    }
    let roots = g.resolve_ids(&roots)?;
    *ir_graph = extract_ir_graph(graph, roots, ir_graph);
    Ok(())
}

fn is_sparse_gradient_source(node: &Node, nodes: &[Node], bucket: &ShapeBucket) -> bool {
    node.op == Op::IndexAdd { axis: 0 }
        && node.shape[0].fixed().is_some()
        && bucket.node_bytes(node) >= MIN_TABLE_BYTES
        && bucket.dim_size(node.shape[0]) / MIN_SPARSITY_RATIO
            >= bucket.dim_size(nodes[node.operands[1]].shape[0])
}

/// Returns whether each row of `node` depends only on the same row of its operands.
fn is_row_wise(node: &Node, nodes: &[Node]) -> bool {
    let keeps_rows =
        || !node.shape.is_empty() && nodes[node.operands[0]].shape.first() == node.shape.first();
    match &node.op {
        Op::Reduce { axes, .. } => !axes.contains(&0),
        Op::Reshape | Op::Broadcast => keeps_rows(),
        op => op.family() == Family::Elementwise && keeps_rows(),
    }
}

/// Returns whether `node` reduces across rows, independently of the number of zero rows.
fn is_sparse_reduction(node: &Node, nodes: &[Node], untouched: &[UntouchedRows]) -> bool {
    matches!(&node.op, Op::Reduce { axes, op: ReduceOp::Sum } if axes.contains(&0) && untouched[node.operands[0]] == UntouchedRows::Zero)
        || matches!(&node.op, Op::Reduce { axes, op: ReduceOp::Max } if axes.contains(&0)
            && untouched[node.operands[0]] == UntouchedRows::Zero
            && nodes[node.operands[0]].op == Op::Unary(UnaryOp::Abs))
}

fn analyze_row_sparsity(
    nodes: &[Node],
    bucket: &ShapeBucket,
) -> (Vec<UntouchedRows>, Vec<Sources>) {
    let (mut untouched, mut sources) = (Vec::<UntouchedRows>::new(), Vec::<Sources>::new());
    // The value of each node whose elements are all one constant.
    let mut splat_values = Vec::<Option<f64>>::new();
    for (id, node) in nodes.iter().enumerate() {
        splat_values.push(match node.op {
            Op::Literal(value) => Some(value.0.to()),
            Op::Reshape | Op::Broadcast => splat_values[node.operands[0]],
            _ => None,
        });
        untouched.push(match node.op {
            Op::Parameter(_) => UntouchedRows::Unchanged(id),
            _ if splat_values[id] == Some(0.0)
                || is_sparse_gradient_source(node, nodes, bucket) =>
            {
                UntouchedRows::Zero
            }
            _ if is_row_wise(node, nodes) => {
                infer_untouched_rows(node, nodes, &untouched, &splat_values)
            }
            _ => UntouchedRows::Unknown,
        });
        let mut node_sources: Sources = if is_sparse_gradient_source(node, nodes, bucket) {
            SmallVec::from([id])
        } else {
            Sources::new()
        };
        if is_row_wise(node, nodes) || is_sparse_reduction(node, nodes, &untouched) {
            let row_wise_operands = node
                .operands
                .iter()
                .filter(|&&x| !is_sparse_reduction(&nodes[x], nodes, &untouched));
            node_sources.extend(row_wise_operands.flat_map(|&x| &sources[x]).copied());
            node_sources.sort_unstable();
            node_sources.dedup();
        }
        sources.push(node_sources);
    }
    (untouched, sources)
}

fn infer_untouched_rows(
    node: &Node,
    nodes: &[Node],
    untouched: &[UntouchedRows],
    splat_values: &[Option<f64>],
) -> UntouchedRows {
    use BinaryOp::{Add, Div, Max, Min, Mul, Sub};
    use UnaryOp::{Abs, Neg, Sign, Sqrt, Square};
    use UntouchedRows::{Unchanged, Unknown, Zero};
    let operands: SmallVec<_, 3> = node.operands.iter().map(|&x| untouched[x]).collect();
    let second = || splat_values[node.operands[1]];
    match (&node.op, &operands[..]) {
        (
            Op::Unary(Neg | Abs | Sign | Square | Sqrt) | Op::Cast | Op::Reshape | Op::Broadcast,
            [Zero],
        )
        | (Op::Reduce { op: ReduceOp::Sum, .. }, [Zero])
        | (Op::Binary(Mul | Div), [Zero, _])
        | (Op::Binary(Mul), [_, Zero])
        | (Op::Compare(CompareOp::Ne | CompareOp::Gt | CompareOp::Lt), [Zero, Zero]) => Zero,
        (Op::Reduce { op: ReduceOp::Max, .. }, [Zero])
            if !nodes[node.operands[0]].shape.contains(&0.into()) =>
        {
            Zero
        }
        (Op::Binary(Min), [Zero, _]) if second() >= Some(0.0) => Zero,
        (Op::Binary(Max), [Zero, _]) if second().is_some_and(|bound| bound <= 0.0) => Zero,
        (Op::Binary(Add | Sub), &[other, Zero])
        | (Op::Binary(Add), &[Zero, other])
        | (Op::Select, &[Zero, _, other]) => other,
        (Op::Select, &[_, a, b]) if a == b => a,
        // An optimizer upcasts a half-precision weight, and rounds the result.
        (Op::Cast, &[Unchanged(param_id)])
            if node.dtype == nodes[param_id].dtype
                || (node.dtype.is_float()
                    && nodes[param_id].dtype.is_float()
                    && node.dtype.size() > nodes[param_id].dtype.size()) =>
        {
            Unchanged(param_id)
        }
        _ => Unknown,
    }
}

/// The rows that a set of sources touches, one slot per row. At least one slot is unused. Unused
/// slots come first and map to row 0, so if row 0 is touched, its real slot is written back last.
struct TouchedRows<'g> {
    /// The row index of each slot.
    rows: Expr<'g>,
    /// Each source, and the slot of each of its indices.
    slots: Vec<(NodeId, Expr<'g>)>,
}

impl<'g> TouchedRows<'g> {
    fn new(sources: &[NodeId], nodes: &[Node], node_exprs: &[Expr<'g>]) -> Self {
        let lists: Vec<_> =
            sources.iter().map(|&source| node_exprs[nodes[source].operands[1]]).collect();
        let g = lists[0].graph();
        let indices = g.concat(&lists, 0);
        let (count, order) = (indices.dim(0), indices.argsort(0));
        let sorted = indices.take(0, order);
        let previous = g.concat([g.full(I64, [1], -1), sorted], 0).narrow(0, 0, count);
        let slots = g.scalar(I64, count + 1) - sorted.not_equal(previous).cast(I64).cumsum(0);
        let rows = g.zeros(I64, shape![count + 1]).scatter(0, slots, sorted, ScatterMode::Replace);
        let (slots, mut start) =
            (order.scatter(0, order, slots, ScatterMode::Replace), Dim::from(0));
        let source_slots = |(&source, list): (&NodeId, &Expr<'g>)| {
            let end = start + list.dim(0);
            (source, slots.narrow(0, std::mem::replace(&mut start, end), list.dim(0)))
        };
        Self { rows, slots: sources.iter().zip(&lists).map(source_slots).collect() }
    }

    /// Computes the value of `root` for each slot.
    fn compute_on_touched_rows(
        &self,
        root: NodeId,
        nodes: &[Node],
        node_exprs: &[Expr<'g>],
    ) -> Result<Expr<'g>> {
        let cone = collect_reachable([root], |id| {
            if is_row_wise(&nodes[id], nodes) { &nodes[id].operands } else { &[] }
        });
        let (g, mut values) = (self.rows.graph(), FxHashMap::<NodeId, Expr<'g>>::default());
        for id in cone {
            let node = &nodes[id];
            let ty = Some(Type::new(node.dtype, node.shape.splice(0..1, &[self.rows.dim(0)])));
            let value = match self.slots.iter().find(|(source, _)| *source == id) {
                Some(&(_, slots)) => {
                    g.add_op(node.op.clone(), &[node_exprs[node.operands[0]], slots], ty)?
                }
                None if is_row_wise(node, nodes) => g.add_op(
                    node.op.clone(),
                    &node.operands.iter().map(|x| values[x]).collect::<Vec<_>>(),
                    ty,
                )?,
                None if node.op == Op::Broadcast => {
                    g.add_op(Op::Broadcast, &[node_exprs[node.operands[0]]], ty)?
                }
                None => node_exprs[id].take(0, self.rows),
            };
            values.insert(id, value);
        }
        Ok(values[&root])
    }
}
