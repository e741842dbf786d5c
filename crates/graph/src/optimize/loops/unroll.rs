//! Unrolls short loops, so that their iterations can be fused.

use super::has_loops;
use crate::ir::{Body, LoopKind};
use crate::{Expr, Graph, Result};

/// Beyond this, the saved loop overhead does not justify the compile time.
const MAX_UNROLLED_ITERATIONS: i64 = 4;
const MAX_UNROLLED_NODES: usize = 256;

pub(super) fn should_unroll(body: &Body) -> bool {
    let is_small =
        |steps| steps * body.graph.nodes.len() <= MAX_UNROLLED_NODES && !has_loops(&body.graph);
    match body.length.fixed().filter(|_| body.kind == LoopKind::Scan) {
        Some(0 | 1) => true,
        Some(steps @ 2..=MAX_UNROLLED_ITERATIONS) => is_small(steps as usize),
        _ => false,
    }
}

/// Unrolls a loop that has a constant trip count and no early exit, and returns its outputs.
pub(super) fn unroll_loop<'g>(
    g: &'g Graph,
    body: &Body,
    operands: &[Expr<'g>],
    step: impl Fn(&[Expr<'g>]) -> Result<Vec<Expr<'g>>>,
) -> Result<Vec<Expr<'g>>> {
    let (length, carries) = (body.length.as_concrete(), body.carry_count);
    let (mut arguments, mut results) = (operands.to_vec(), vec![Vec::new(); length]);
    for iteration in 0..length {
        let row = if body.reverse { length - 1 - iteration } else { iteration };
        for index in carries..carries + body.sequence_count {
            arguments[index] = operands[index].index(0, row);
        }
        results[row] = step(&arguments)?;
        arguments[..carries].copy_from_slice(&results[row][..carries]);
    }
    let stacked = (carries..body.graph.outputs.len()).map(|index| match body.output_type(index) {
        Some(empty) if length == 0 => g.zeros(empty.dtype, empty.shape),
        _ => g.stack(results.iter().map(|row| row[index]).collect::<Vec<_>>(), 0),
    });
    Ok(arguments[..carries].iter().copied().chain(stacked).collect())
}
