//! Rewrites gathers and scatters of one element per row, so that the rows need not be stored.
//!
//! Cross-entropy gathers each label's log-probability, and its gradient scatters into zeros. After
//! this pass both read the logits, and the loss and its gradient fuse into one kernel.

use rustc_hash::FxHashMap;
use tensor_core::DType::{Bool, F32, I64};
use tensor_core::Shape;

use super::count_uses;
use super::fuse::{
    compute_view_bases, is_fusable, is_matmul_epilogue, match_scatter_add_into_zeros,
};
use super::graph_utils::{push_node, replace_nodes};
use super::phases::{is_cheap_elementwise_op, is_large};
use crate::ir::{CompareOp, IrGraph, Node, NodeId, Op, ReduceOp};

/// The maximum number of elementwise ops that are repeated on the gathered elements.
const MAX_REPEATED_OPS: usize = 12;
/// Larger indices are not exact in f32.
const MAX_ROW_LENGTH: usize = 1 << f32::MANTISSA_DIGITS;

pub(crate) fn fuse_row_indexing(graph: &mut IrGraph<Shape>) {
    let (old, uses) = (&graph.nodes[..], count_uses(graph));
    let mut has_unfused_user = vec![false; old.len()];
    for node in old.iter().filter(|node| !is_fusable(node, old)) {
        node.operands.iter().for_each(|&x| has_unfused_user[x] = true);
    }
    let mut pass =
        RowIndexing { old, base: compute_view_bases(old), nodes: Vec::new(), new_ids: Vec::new() };
    for (id, node) in old.iter().enumerate() {
        let rewritten = match node.op {
            Op::Gather { axis } if node.shape[axis] == 1 => pass.gather_before_ops(node, axis),
            Op::Scatter { .. } if !has_unfused_user[id] => pass.select_by_index(node),
            // Another user must keep the scatter's bounds check alive.
            Op::Reduce { op: ReduceOp::Sum, ref axes } if uses[node.operands[0]] > 1 => pass
                .match_row_scatter(&old[node.operands[0]])
                .filter(|_| axes[..] == [node.shape.rank() - 1])
                .map(|values| pass.new_ids[values]),
            _ => None,
        };
        let new_id = rewritten.unwrap_or_else(|| {
            let operands: Vec<_> = node.operands.iter().map(|&x| pass.new_ids[x]).collect();
            push_node(
                &mut pass.nodes,
                node.op.clone(),
                &operands,
                (node.dtype, &node.shape),
                &node.origin,
            )
        });
        pass.new_ids.push(new_id);
    }
    let RowIndexing { nodes, new_ids, .. } = pass;
    replace_nodes(graph, nodes, &new_ids);
}

struct RowIndexing<'a> {
    old: &'a [Node<Shape>],
    base: Vec<NodeId>,
    nodes: Vec<Node<Shape>>,
    new_ids: Vec<NodeId>,
}

impl RowIndexing<'_> {
    /// Rewrites `gather(f(x, y))` as `f(gather(x), gather(y))`.
    fn gather_before_ops(&mut self, gather: &Node<Shape>, axis: usize) -> Option<NodeId> {
        let (old, table) = (self.old, gather.operands[0]);
        let is_repeated = |x: NodeId| {
            is_cheap_elementwise_op(&old[x], old) && !is_matmul_epilogue(&old[x], old, &self.base)
        };
        let get_row_value = |x: NodeId| {
            let source = *old[x].operands.first().filter(|_| old[x].op == Op::Broadcast)?;
            (old[source].shape[axis] == 1).then_some(source)
        };
        if !is_large(&old[table].shape) || !is_repeated(table) {
            return None;
        }
        let (mut pending, mut values, mut repeated) = (vec![table], Vec::new(), Vec::new());
        while let Some(x) = pending.pop() {
            if repeated.len() > MAX_REPEATED_OPS {
                return None;
            } else if values.contains(&x) {
                continue;
            }
            values.push(x);
            if is_repeated(x) {
                repeated.push(x);
                pending.extend(&old[x].operands);
            }
        }
        // At least one gather must remain to check the indices.
        values.iter().find(|&&x| !repeated.contains(&x) && get_row_value(x).is_none())?;
        values.sort_unstable();
        let mut gathered = FxHashMap::default();
        for x in values {
            let (op, operands) = match get_row_value(x) {
                Some(source) if old[source].shape == gather.shape => {
                    gathered.insert(x, self.new_ids[source]);
                    continue;
                }
                Some(source) => (Op::Broadcast, vec![self.new_ids[source]]),
                None if repeated.contains(&x) => {
                    (old[x].op.clone(), old[x].operands.iter().map(|x| gathered[x]).collect())
                }
                None => {
                    (gather.op.clone(), vec![self.new_ids[x], self.new_ids[gather.operands[1]]])
                }
            };
            let ty = (old[x].dtype, &gather.shape);
            gathered.insert(x, push_node(&mut self.nodes, op, &operands, ty, &gather.origin));
        }
        Some(gathered[&table])
    }

    /// Returns the updates, if `node` adds one to each row of a large f32 tensor of zeros.
    fn match_row_scatter(&self, node: &Node<Shape>) -> Option<NodeId> {
        let Op::Scatter { axis, .. } = node.op else { return None };
        let values = match_scatter_add_into_zeros(node, self.old)?;
        let is_supported = node.dtype == F32
            && is_large(&node.shape)
            && axis + 1 == node.shape.rank()
            && self.old[values].shape[axis] == 1
            && (2..=MAX_ROW_LENGTH).contains(&node.shape[axis]);
        is_supported.then_some(values)
    }

    /// Rewrites a scatter into zeros as `select(column == index, update, 0)`.
    fn select_by_index(&mut self, scatter: &Node<Shape>) -> Option<NodeId> {
        let values = self.match_row_scatter(scatter)?;
        let (shape, axis) = (&scatter.shape, scatter.shape.rank() - 1);
        let column_shape = &self.old[values].shape;
        let row_shape = (0..=axis).map(|other| if other == axis { shape[axis] } else { 1 });
        let (row_shape, vector_shape) = (row_shape.collect(), Shape::from([shape[axis]]));
        let [zeros, indices, values] = [0, 1, 2].map(|index| self.new_ids[scatter.operands[index]]);
        let mut push = |op, operands: &[NodeId], ty| {
            push_node(&mut self.nodes, op, operands, ty, &scatter.origin)
        };
        let [integer_columns, columns] = [I64, F32].map(|dtype| {
            let vector = push(Op::Iota, &[], (dtype, &vector_shape));
            let row = push(Op::Reshape, &[vector], (dtype, &row_shape));
            push(Op::Broadcast, &[row], (dtype, shape))
        });
        // This gather returns its indices, and checks their bounds as the scatter did.
        let indices = push(Op::Gather { axis }, &[integer_columns, indices], (I64, column_shape));
        let indices = push(Op::Cast, &[indices], (F32, column_shape));
        let [indices, values] = [indices, values].map(|x| push(Op::Broadcast, &[x], (F32, shape)));
        let is_selected = push(Op::Compare(CompareOp::Eq), &[columns, indices], (Bool, shape));
        Some(push(Op::Select, &[is_selected, values, zeros], (F32, shape)))
    }
}
