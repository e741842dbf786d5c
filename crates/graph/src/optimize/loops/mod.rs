//! Loop passes. They run after differentiation, so they also apply to stored programs.
//!
//! No pass visits individual iterations, so compile time is independent of the trip count.

mod checkpoint;
mod cost;
mod counter;
mod open;
mod prune;
mod save_residuals;
mod sink_reductions;
#[cfg(test)]
mod tests;
mod unroll;
mod vectorize;

use std::sync::Arc;

pub(crate) use checkpoint::checkpoint_loops;
pub(crate) use prune::eliminate_dead_code;
pub(crate) use save_residuals::save_forward_residuals;

use self::open::{OpenLoop, collect_stacked_values};
use self::sink_reductions::SunkReductions;
use super::{CostModel, ShapeBucket};
use crate::ir::{BitwiseEq, Body, IrGraph, Op};
use crate::{Expr, Graph, Result};

/// The loop rewrites that are allowed while a body is simplified.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum LoopOptLevel {
    /// Only invariants are hoisted, so a gradient's recomputed body still matches the forward body.
    HoistInvariants,
    /// Also allows unrolling, and sinking sums over iterations after the loop.
    SinkReductions,
    /// Also allows vectorizing other work across iterations, which uses more memory.
    Vectorize,
}

/// Adds a loop to `g`, and returns its outputs. `step` builds the body from given arguments.
pub(super) fn add_optimized_loop<'g>(
    g: &'g Graph,
    body: &Body,
    operands: &[Expr<'g>],
    step: impl Fn(&[Expr<'g>]) -> Result<Vec<Expr<'g>>>,
    (opt_level, bucket, cost): (LoopOptLevel, &ShapeBucket, &CostModel),
) -> Result<Vec<Expr<'g>>> {
    if opt_level >= LoopOptLevel::SinkReductions && unroll::should_unroll(body) {
        return unroll::unroll_loop(g, body, operands, step);
    }
    let (mut open_loop, reads) = OpenLoop::from_body(g, body, operands, step)?;
    if opt_level == LoopOptLevel::HoistInvariants {
        return open_loop.close_loop(&reads);
    }
    let reductions = SunkReductions::extract_from_loop(&mut open_loop, reads, bucket, cost)?;
    let reads = reductions.required_outputs(&open_loop);
    if opt_level == LoopOptLevel::SinkReductions {
        return reductions.add_sunk_terms(open_loop.close_loop(&reads)?);
    }
    vectorize::hoist_carry_independent_ops(
        &mut open_loop,
        &collect_stacked_values(&reads),
        bucket,
        cost,
    )?;
    reductions.add_sunk_terms(vectorize::close_and_sink_matmuls(&open_loop, &reads, bucket, cost)?)
}

/// Iterates mutably over the bodies of the top-level loops.
pub(super) fn loop_bodies_mut(ir_graph: &mut IrGraph) -> impl Iterator<Item = &mut Body> {
    ir_graph.nodes.iter_mut().filter_map(|node| match &mut node.op {
        Op::Scan(BitwiseEq(body)) => Some(Arc::make_mut(body)),
        _ => None,
    })
}

/// Returns the body, if `op` is a loop.
fn as_loop_body(op: &Op) -> Option<&Body> {
    if let Op::Scan(body) = op { Some(body) } else { None }
}

pub(crate) fn has_loops(ir_graph: &IrGraph) -> bool {
    ir_graph.nodes.iter().any(|node| as_loop_body(&node.op).is_some())
}
