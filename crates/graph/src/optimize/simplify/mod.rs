//! Algebraic simplification of a differentiated graph.
//!
//! The IR is rebuilt in a `Graph` that applies these rules after its built-in ones, so each rule's
//! result is type-checked, deduplicated and simplified like any other node.

mod gather;
mod local;
mod lu;
mod merge_matmuls;
mod outer_products;
mod precision;
mod stencil;

use std::sync::Arc;

use self::merge_matmuls::MatmulMerger;
use super::graph_utils::{Rewritten, extract_ir_graph, replay_into_graph};
use super::loops::{self, LoopOptLevel};
use super::{ShapeBucket, Target};
use crate::expr::{RewriteCandidate, RewriteRules, decompose, decompose_results};
use crate::ir::{IrGraph, Op};
use crate::{Expr, Graph, Result};

/// Rebuilds `ir_graph` through the rules, and decomposes composites that `target` has no kernel for.
pub(crate) fn simplify_graph(
    ir_graph: &IrGraph,
    opt_level: LoopOptLevel,
    bucket: &ShapeBucket,
    target: &Target,
) -> Result<IrGraph> {
    let g = Graph::new_without_gradient_support(ir_graph.nodes.len()).with_rules(Arc::new(
        SimplifyRules {
            bucket: bucket.clone(),
            promotes_scatter_add: target.has_sequential_scatter_add,
        },
    ));
    let roots =
        g.resolve_ids(&add_simplified_nodes(&g, ir_graph, &[], opt_level, bucket, target)?)?;
    Ok(extract_ir_graph(g, roots, ir_graph))
}

struct SimplifyRules {
    bucket: ShapeBucket,
    promotes_scatter_add: bool,
}

impl RewriteRules for SimplifyRules {
    fn rewrite<'g>(&self, node: &RewriteCandidate<'_, 'g>) -> Option<Expr<'g>> {
        let rewritten = local::apply_local_rewrites(node)
            .or_else(|| outer_products::expand_outer_products(node, &self.bucket))
            .or_else(|| gather::apply_gather_rewrites(node, &self.bucket));
        let rewritten = rewritten.or_else(|| lu::share_lu_factorization(node, &self.bucket));
        let rewritten = rewritten.or_else(|| {
            self.promotes_scatter_add
                .then(|| precision::promote_scatter_add_to_f64(node, &self.bucket))?
        });
        rewritten
            .or_else(|| local::fold_constant_node(node))
            .or_else(|| stencil::apply_stencil_rewrites(node))
    }
}

/// Adds a program, or a loop body with its `arguments`, to `g`, and returns its roots.
fn add_simplified_nodes<'g>(
    g: &'g Graph,
    ir_graph: &IrGraph,
    arguments: &[Expr<'g>],
    opt_level: LoopOptLevel,
    bucket: &ShapeBucket,
    target: &Target,
) -> Result<Vec<Expr<'g>>> {
    let merger = MatmulMerger::new(ir_graph, bucket);
    replay_into_graph(g, ir_graph, |node, operands, node_exprs| {
        Ok(Rewritten::Value(match &node.op {
            Op::Argument(index) => arguments[*index],
            Op::Scan(body) => {
                let step = |arguments: &[_]| {
                    add_simplified_nodes(g, &body.graph, arguments, opt_level, bucket, target)
                };
                return loops::add_optimized_loop(
                    g,
                    body,
                    operands,
                    step,
                    (opt_level, bucket, &target.cost),
                )
                .map(Rewritten::Outputs);
            }
            op if (target.has_kernel)(node) || matches!(op, Op::Output(_)) => {
                g.add_op(op.clone(), operands, Some(node.ty()))?
            }
            op if op.is_composite() && op.has_multiple_results() => {
                return decompose_results(op, operands, false).map(Rewritten::Outputs);
            }
            op => match decompose(op, operands).or_else(|| merger.merge_matmul_terms(node_exprs)) {
                Some(replacement) => replacement,
                None => g.add_op(op.clone(), operands, Some(node.ty()))?,
            },
        }))
    })
}
