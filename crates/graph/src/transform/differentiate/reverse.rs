//! Reverse-mode differentiation.

use rustc_hash::FxHashMap;

use super::results::compute_results_vjp;
use super::rules;
use crate::error::ensure;
use crate::expr::Scope;
use crate::ir::{Node, NodeId, Op};
use crate::{Dim, Expr, Graph, Result};

/// Returns the gradient with respect to each of `xs`, given `(output, seed)` pairs. `None` means
/// zeros.
///
/// Nodes are visited in reverse creation order, which is also the execution order of their
/// gradients.
pub(super) fn backpropagate<'g>(
    g: &'g Graph,
    seeds: &[(Expr<'g>, Expr<'g>)],
    xs: &[Expr<'g>],
) -> Result<Vec<Option<Expr<'g>>>> {
    let xs = g.resolve_ids(xs)?;
    let outputs = seeds.iter().map(|&(y, _)| g.resolve_id(y)).collect::<Result<Vec<_>>>()?;
    let Some(&first) = xs.iter().min() else { return Ok(Vec::new()) };
    let end = outputs.iter().chain(&xs).max().map_or(first, |last| last + 1);
    let mut pass = BackwardPass {
        graph: g,
        first,
        active: find_active_nodes(g, &xs, first..end),
        gradients: vec![None; end - first],
        slices: FxHashMap::default(),
        result_gradients: FxHashMap::default(),
    };
    for (&y, &(_, seed)) in outputs.iter().zip(seeds) {
        pass.accumulate_gradient(y, g.expr(g.resolve_id(seed)?))?;
    }
    for id in (first..end).rev() {
        let reached = pass.gradients[id - first].is_some()
            || pass.slices.contains_key(&id)
            || pass.result_gradients.contains_key(&id);
        if reached {
            let node = g.node(id).clone();
            let scope = Scope { is_gradient: true, ..Scope::from(&node.origin) };
            g.with_scope(scope, || {
                pass.visit_node(id, &node).map_err(|error| g.attach_origin(error))
            })?;
        }
    }
    Ok(xs.iter().map(|x| pass.gradients[x - first]).collect())
}

/// Returns whether derivatives propagate through `node`.
pub(super) fn is_differentiable(node: &Node) -> bool {
    match node.op {
        Op::StopGradient => false,
        ref op if op.has_multiple_results() => true,
        _ => node.dtype.real().is_float(),
    }
}

/// Checks that `gradient` has the type of `operand`, which is operand `index` of its node.
pub(super) fn check_gradient_type(
    operand: Expr<'_>,
    gradient: Expr<'_>,
    index: usize,
) -> Result<()> {
    let (expected, actual) = (operand.ty()?, gradient.ty()?);
    ensure!(expected == actual, "the gradient of operand {index} must be {expected}, got {actual}");
    Ok(())
}

/// Returns which nodes in `range` depend differentiably on `xs` (activity analysis).
fn find_active_nodes(g: &Graph, xs: &[NodeId], range: std::ops::Range<NodeId>) -> Vec<bool> {
    let (store, first) = (g.store(), range.start);
    let mut active = vec![false; range.len()];
    xs.iter().for_each(|x| active[x - first] = true);
    let is_included =
        |id| range.contains(&id) && (active[id - first] || is_differentiable(&store[id]));
    for id in store.collect_dependents(xs.iter().copied(), is_included) {
        active[id - first] = true;
    }
    active
}

/// The gradient of a slice of step 1.
struct SliceGradient<'g> {
    axis: usize,
    start: i64,
    gradient: Expr<'g>,
}

struct BackwardPass<'g> {
    graph: &'g Graph,
    /// The node at which `active` and `gradients` start.
    first: NodeId,
    active: Vec<bool>,
    /// Half-precision gradients are accumulated in f32 until they are complete.
    gradients: Vec<Option<Expr<'g>>>,
    /// Pending gradients of each node's slices. One concat is cheaper than a pad and an add for
    /// each.
    slices: FxHashMap<NodeId, Vec<SliceGradient<'g>>>,
    /// The gradient of each result of a node that has multiple.
    result_gradients: FxHashMap<NodeId, Vec<Option<Expr<'g>>>>,
}

impl<'g> BackwardPass<'g> {
    fn is_active(&self, id: NodeId) -> bool {
        id >= self.first && self.active[id - self.first]
    }

    fn accumulate_gradient(&mut self, id: NodeId, gradient: Expr<'g>) -> Result<()> {
        if self.is_active(id) {
            let total = &mut self.gradients[id - self.first];
            let sum = total.map_or(gradient, |total| {
                total.upcast_half().add_skipping_zero(gradient.upcast_half())
            });
            *total = Some(self.graph.expr(self.graph.resolve_id(sum)?));
        }
        Ok(())
    }

    /// Finalizes the gradient of `node`, and propagates it to the operands.
    fn visit_node(&mut self, id: NodeId, node: &Node) -> Result<()> {
        let g = self.graph;
        let operands: smallvec::SmallVec<_, 5> = node.operands.iter().map(|&x| g.expr(x)).collect();
        if node.op.has_multiple_results() {
            let needs_gradient: Vec<_> = node.operands.iter().map(|&x| self.is_active(x)).collect();
            let mut seeds = self.result_gradients.remove(&id).unwrap_or_default();
            seeds.resize(g.expr(id).count_results()?, None);
            let gradients =
                compute_results_vjp(g.expr(id), &node.op, &operands, &seeds, &needs_gradient)?;
            let mut operand_gradients =
                node.operands.iter().zip(gradients).filter_map(|(&x, dx)| Some((x, dx?)));
            return operand_gradients.try_for_each(|(x, dx)| self.accumulate_gradient(x, dx));
        }
        if let Some(pieces) = self.slices.remove(&id) {
            self.merge_slice_gradients(id, node, pieces)?;
        }
        let Some(total) = &mut self.gradients[id - self.first] else { return Ok(()) };
        *total = total.cast(node.dtype);
        let gradient = *total;
        g.store_mut().gradients.push((gradient.id()?, id));
        if let Op::Concat { axis } = node.op {
            return self.split_concat_gradient(&operands, axis, gradient);
        }
        for (index, &x) in node.operands.iter().enumerate() {
            match node.op {
                _ if !self.is_active(x) => {}
                Op::Output(output) => {
                    let seeds = self.result_gradients.entry(x).or_default();
                    seeds.resize(seeds.len().max(output + 1), None);
                    seeds[output] = Some(gradient);
                }
                Op::Slice { axis, start, step: 1 } if let Some(start) = start.fixed() => {
                    self.slices.entry(x).or_default().push(SliceGradient { axis, start, gradient });
                }
                _ => {
                    let rule =
                        rules::compute_vjp(&node.op, &operands, g.expr(id), gradient, index)?;
                    let Some(dx) = rule else { continue };
                    check_gradient_type(operands[index], dx, index)?;
                    self.accumulate_gradient(x, dx)?;
                }
            }
        }
        Ok(())
    }

    /// Propagates a slice of `gradient` to each of the concatenated `parts`, in one pass over them.
    fn split_concat_gradient(
        &mut self,
        parts: &[Expr<'g>],
        axis: usize,
        gradient: Expr<'g>,
    ) -> Result<()> {
        let mut start = Dim::from(0);
        for part in parts {
            let (id, len) = (part.id()?, part.dim(axis));
            if self.is_active(id) {
                self.accumulate_gradient(id, gradient.narrow(axis, start, len))?;
            }
            start = start + len;
        }
        Ok(())
    }

    /// Accumulates the gradients of a node's slices, as one concatenation if they tile an axis.
    fn merge_slice_gradients(
        &mut self,
        id: NodeId,
        node: &Node,
        mut pieces: Vec<SliceGradient<'g>>,
    ) -> Result<()> {
        pieces.sort_by_key(|piece| piece.start);
        let axis = pieces[0].axis;
        let end = pieces.iter().try_fold(Dim::from(0), |end, piece| {
            (piece.axis == axis && end == piece.start.into())
                .then(|| end + piece.gradient.dim(axis))
        });
        if end == Some(node.shape[axis]) {
            let parts: Vec<_> = pieces.iter().map(|piece| piece.gradient).collect();
            return self.accumulate_gradient(id, self.graph.concat(parts, axis));
        }
        pieces.into_iter().try_for_each(|SliceGradient { axis, start, gradient }| {
            let pad = Op::Pad { axis, start: start.into(), step: 1 };
            self.accumulate_gradient(
                id,
                gradient.apply_op_with_shape(pad, &[], node.shape.clone())?,
            )
        })
    }
}
