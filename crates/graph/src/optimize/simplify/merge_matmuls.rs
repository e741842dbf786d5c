//! Merges a sum of matmuls with a small `k` into one matmul. An example is the weight gradient of
//! a manually unrolled loop.

use crate::Expr;
use crate::ir::{BinaryOp, IrGraph, Node, NodeId, Op, Operands};
use crate::optimize::{ShapeBucket, count_uses};

const ADD: Op = Op::Binary(BinaryOp::Add);

pub(super) struct MatmulMerger<'a> {
    nodes: &'a [Node],
    bucket: &'a ShapeBucket,
    uses: Vec<u32>,
    /// Whether a node's only use is as a term of a sum.
    is_term: Vec<bool>,
}

impl<'a> MatmulMerger<'a> {
    pub(super) fn new(ir_graph: &'a IrGraph, bucket: &'a ShapeBucket) -> Self {
        let (nodes, uses) = (&ir_graph.nodes[..], count_uses(ir_graph));
        let mut is_term = vec![false; nodes.len()];
        let terms = nodes.iter().filter(|node| node.op == ADD).flat_map(|sum| &sum.operands);
        terms.for_each(|&term| is_term[term] = uses[term] == 1);
        Self { nodes, bucket, uses, is_term }
    }

    /// Returns a replacement for the next node, given the expressions of all earlier nodes.
    pub(super) fn merge_matmul_terms<'g>(&self, node_exprs: &[Expr<'g>]) -> Option<Expr<'g>> {
        let id = node_exprs.len();
        if self.nodes[id].op != ADD || self.is_term[id] || self.nodes[id].shape.len() != 2 {
            return None;
        }
        let mut terms = self.collect_terms(id);
        // Gradients are built from the last iteration to the first, but stacked from the first.
        let matmuls: Vec<_> =
            terms.iter().rev().filter_map(|&term| self.match_small_k_matmul(term)).collect();
        let transposed = matmuls.get(2)?.1;
        terms.retain(|term| {
            self.match_small_k_matmul(*term)
                .is_none_or(|(_, is_transposed)| is_transposed != transposed)
        });
        let matching = matmuls.iter().filter(|(_, is_transposed)| *is_transposed == transposed);
        // Both operands are concatenated by rows, which matches their layout in a weight gradient.
        let (left, right): (Vec<_>, Vec<_>) = matching
            .map(|(x, _)| (node_exprs[x.operands[0]].t(), node_exprs[x.operands[1]]))
            .unzip();
        let g = node_exprs[0].graph();
        let matmul = g.concat(left, 0).t().matmul(g.concat(right, 0));
        let matmul = if transposed { matmul.t() } else { matmul };
        Some(terms.iter().fold(matmul, |sum, &term| sum + node_exprs[term]))
    }

    /// Returns the terms of `sum`, in creation order.
    fn collect_terms(&self, sum: NodeId) -> Operands {
        let (mut terms, mut pending) = (Operands::new(), self.nodes[sum].operands.clone());
        while let Some(id) = pending.pop() {
            match &self.nodes[id] {
                node if node.op == ADD && self.is_term[id] => pending.extend(&node.operands),
                _ => terms.push(id),
            }
        }
        terms.sort_unstable();
        terms
    }

    /// Returns the matmul and whether `term` transposes it, if its operands are smaller than it.
    fn match_small_k_matmul(&self, term: NodeId) -> Option<(&'a Node, bool)> {
        let transposed = matches!(self.nodes[term].op, Op::Permute(_));
        let id = if transposed { self.nodes[term].operands[0] } else { term };
        let matmul = &self.nodes[id];
        if matmul.op != Op::MatMul || self.uses[id] > 1 || self.uses[term] > 1 {
            return None;
        }
        let [k, rows, columns] =
            [self.nodes[matmul.operands[1]].shape[0], matmul.shape[0], matmul.shape[1]]
                .map(|dim| self.bucket.dim_size(dim) as f64);
        (k * (rows + columns) < rows * columns).then_some((matmul, transposed))
    }
}
