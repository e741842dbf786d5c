//! Rewrites the sparse terms of a sum as scatters into its other terms.
//!
//! The gradient of a partial read is a tensor of zeros with a small part filled in. Adding it to an
//! accumulator would cost a pass over the whole tensor.

use tensor_core::{DType, Scalar};

use super::{RewrittenNodes, StaticRange, is_indexed_access_cheaper};
use crate::ir::{BinaryOp, BitwiseEq, IrGraph, Node, NodeId, Op};
use crate::optimize::fuse::match_scatter_add_into_zeros;
use crate::optimize::graph_utils::is_upcast;
use crate::optimize::{ShapeBucket, count_uses};
use crate::{Dim, Dims, Result, ScatterMode};

/// Fewer sparse terms are left in a sum that could be fused with its other terms.
const MIN_TERMS_TO_PREVENT_FUSION: usize = 8;

/// The term counts of a sum: a tree of additions, reshapes and upcasts, each with one use.
#[derive(Clone, Copy, Default)]
struct SumSummary {
    sparse_terms: usize,
    dense_terms: usize,
    /// The dense terms that are in memory regardless of fusion.
    stored_terms: usize,
}

impl SumSummary {
    fn is_rewrite_profitable(self) -> bool {
        let updates_stored_term = (self.dense_terms, self.stored_terms) == (1, 1);
        self.sparse_terms >= if updates_stored_term { 1 } else { MIN_TERMS_TO_PREVENT_FUSION }
    }
}

/// A subtree of a sum, split into the new node that adds its dense terms and its sparse terms.
#[derive(Default)]
struct SplitSum {
    dense: Option<NodeId>,
    /// IDs of original nodes.
    sparse: Vec<NodeId>,
}

pub(super) fn scatter_sparse_terms(ir_graph: &mut IrGraph, bucket: &ShapeBucket) -> Result<()> {
    let nodes = &ir_graph.nodes[..];
    if !nodes.iter().any(|node| is_sparse_term(nodes, node, bucket)) {
        return Ok(());
    }
    let roots = find_sums_to_rewrite_as_scatter(ir_graph, bucket);
    if roots.iter().all(Option::is_none) {
        return Ok(());
    }
    let mut rewritten = RewrittenNodes::new(nodes.len());
    let mut splits: Vec<Option<SplitSum>> = Vec::with_capacity(nodes.len());
    for (id, node) in nodes.iter().enumerate() {
        let Some(root) = roots[id] else {
            rewritten.copy_node(id, node);
            splits.push(None);
            continue;
        };
        let mut split = SplitSum::default();
        if is_inner_node_of_sum(nodes, node) {
            let mut dense_operands = Vec::new();
            for &operand in &node.operands {
                let SplitSum { dense, mut sparse } = splits[operand].take().unwrap_or_else(|| {
                    SplitSum { dense: Some(rewritten.new_ids[operand]), sparse: Vec::new() }
                });
                dense_operands.extend(dense);
                // Appending the shorter list keeps a long chain of additions linear.
                if split.sparse.len() < sparse.len() {
                    std::mem::swap(&mut split.sparse, &mut sparse);
                }
                split.sparse.append(&mut sparse);
            }
            let ty = (node.dtype, node.shape.clone());
            split.dense = match dense_operands.len() == node.operands.len() {
                true => {
                    Some(rewritten.add_node(node.op.clone(), &dense_operands, ty, &node.origin))
                }
                false => dense_operands.pop(),
            };
        } else {
            split.sparse.push(id);
        }
        if id == root {
            split.sparse.sort_unstable();
            let mut sum = split.dense.unwrap_or_else(|| rewritten.emit_zeros_like(node));
            for term in split.sparse {
                sum = rewritten.emit_scatter_add_term(sum, nodes, &nodes[term])?;
            }
            rewritten.new_ids[id] = rewritten.emit_reshape(sum, node.shape.clone());
            splits.push(None);
        } else {
            splits.push(Some(split));
        }
    }
    rewritten.finish(ir_graph);
    Ok(())
}

/// Returns, for each inner node and sparse term of a sum to rewrite, the root of that sum.
fn find_sums_to_rewrite_as_scatter(
    ir_graph: &IrGraph,
    bucket: &ShapeBucket,
) -> Vec<Option<NodeId>> {
    let (nodes, uses) = (&ir_graph.nodes[..], count_uses(ir_graph));
    let mut summaries: Vec<SumSummary> = Vec::with_capacity(nodes.len());
    let mut parents = vec![None; nodes.len()];
    for (id, node) in nodes.iter().enumerate() {
        let mut summary = SumSummary::default();
        if is_sparse_term(nodes, node, bucket) {
            summary.sparse_terms = 1;
        } else if is_inner_node_of_sum(nodes, node) {
            for &operand in &node.operands {
                let mut child = summaries[operand];
                if uses[operand] == 1 && child.sparse_terms > 0 {
                    parents[operand] = Some(id);
                } else {
                    let stored_terms = is_stored(nodes, operand).into();
                    child = SumSummary { sparse_terms: 0, dense_terms: 1, stored_terms };
                }
                summary.sparse_terms += child.sparse_terms;
                summary.dense_terms += child.dense_terms;
                summary.stored_terms += child.stored_terms;
            }
        }
        summaries.push(summary);
    }
    let mut roots = vec![None; nodes.len()];
    for id in (0..nodes.len()).rev() {
        roots[id] = match parents[id] {
            Some(parent) => roots[parent],
            // A half-precision scatter would round after each term.
            None if nodes[id].dtype.is_half() => None,
            None => summaries[id].is_rewrite_profitable().then_some(id),
        };
    }
    roots
}

fn is_inner_node_of_sum(nodes: &[Node], node: &Node) -> bool {
    match node.op {
        Op::Binary(BinaryOp::Add) | Op::Reshape => node.dtype != DType::Bool,
        Op::Cast => is_upcast(nodes[node.operands[0]].dtype, node.dtype),
        _ => false,
    }
}

/// Returns whether `node` is zeros, except for a small part.
fn is_sparse_term(nodes: &[Node], node: &Node, bucket: &ShapeBucket) -> bool {
    let updates = match node.op {
        Op::Pad { .. } => find_padded_range(nodes, node).map(|_| node.operands[0]),
        Op::IndexAdd { .. } | Op::Scatter { .. } => match_scatter_add_into_zeros(node, nodes),
        _ => None,
    };
    updates.is_some_and(|updates| {
        is_indexed_access_cheaper(
            bucket.element_count(&nodes[updates].shape),
            bucket.element_count(&node.shape),
        )
    })
}

fn find_padded_range(nodes: &[Node], pad: &Node) -> Option<StaticRange> {
    let Op::Pad { axis, start, step } = pad.op else { return None };
    StaticRange::from_dims(start, step, nodes[pad.operands[0]].shape[axis])
}

/// Returns whether the value of `id` is in memory regardless of fusion.
fn is_stored(nodes: &[Node], id: NodeId) -> bool {
    let source = if nodes[id].op == Op::Reshape { nodes[id].operands[0] } else { id };
    matches!(nodes[source].op, Op::Argument(_) | Op::Scatter { .. } | Op::Output(_))
}

impl RewrittenNodes {
    /// Adds a node with the origin of `x`, unless its type would be that of `x`.
    fn emit_unless_same_type(&mut self, op: Op, x: NodeId, ty: (DType, Dims)) -> NodeId {
        let Node { dtype, shape, origin, .. } = &self.nodes[x];
        if (*dtype, shape) == (ty.0, &ty.1) {
            return x;
        }
        let origin = origin.clone();
        self.add_node(op, &[x], ty, &origin)
    }

    fn emit_reshape(&mut self, x: NodeId, shape: Dims) -> NodeId {
        let source = if self.nodes[x].op == Op::Reshape { self.nodes[x].operands[0] } else { x };
        self.emit_unless_same_type(Op::Reshape, source, (self.nodes[x].dtype, shape))
    }

    /// Reshapes `x` to the shape `aligned`, and broadcasts that to `shape`.
    fn emit_broadcast(&mut self, x: NodeId, aligned: Dims, shape: &Dims) -> NodeId {
        let aligned = self.emit_reshape(x, aligned);
        self.emit_unless_same_type(Op::Broadcast, aligned, (self.nodes[x].dtype, shape.clone()))
    }

    /// Adds zeros with the type of `like`.
    fn emit_zeros_like(&mut self, like: &Node) -> NodeId {
        let literal = Op::Literal(BitwiseEq(Scalar::from(0).cast(like.dtype)));
        let zero = self.add_node(literal, &[], (like.dtype, Dims::default()), &like.origin);
        self.emit_broadcast(zero, like.shape.iter().map(|_| Dim::ONE).collect(), &like.shape)
    }

    /// Adds the scatter that adds `term`, one of the original `nodes`, to the new node `sum`.
    fn emit_scatter_add_term(
        &mut self,
        sum: NodeId,
        nodes: &[Node],
        term: &Node,
    ) -> Result<NodeId> {
        let (Op::Pad { axis, .. } | Op::IndexAdd { axis } | Op::Scatter { axis, .. }) = term.op
        else {
            unreachable!("`term` must be a sparse term, got {}", term.op.name())
        };
        let updates = match_scatter_add_into_zeros(term, nodes).unwrap_or(term.operands[0]);
        let (dtype, shape) = (self.nodes[sum].dtype, &nodes[updates].shape);
        let mut indices = match find_padded_range(nodes, term) {
            Some(range) => self.emit_index_range(range, &term.origin)?,
            None => self.new_ids[term.operands[1]],
        };
        if !matches!(term.op, Op::Scatter { .. }) {
            let ones: Dims = shape.iter().map(|_| Dim::ONE).collect();
            indices = self.emit_broadcast(indices, ones.with_dim(axis, shape[axis]), shape);
        }
        let updates =
            self.emit_unless_same_type(Op::Cast, self.new_ids[updates], (dtype, shape.clone()));
        let operands = [self.emit_reshape(sum, term.shape.clone()), indices, updates];
        let scatter = Op::Scatter { axis, mode: ScatterMode::Add };
        Ok(self.add_node(scatter, &operands, (dtype, term.shape.clone()), &term.origin))
    }
}
