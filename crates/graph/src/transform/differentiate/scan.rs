//! The VJP of a loop: a reversed loop over the same rows, which recomputes each iteration from its
//! saved carries.

use tensor_core::DType::{self, F32, F64};

use super::reverse::backpropagate;
use super::rules::matmul_in_layout_of;
use crate::error::ensure;
use crate::expr::LoopControl;
use crate::ir::{Body, LoopKind, Op, Type};
use crate::{Dim, Expr, Result};

/// Summing more terms than this sequentially in f32 can give a relative error of 1e-4.
const MAX_F32_ACCUMULATION_STEPS: i64 = 1 << 13;
/// An accumulator this small costs no more in f64, so it uses f64 if the trip count is symbolic.
const SMALL_ACCUMULATOR_ELEMENTS: i64 = 16;

/// How the per-iteration gradients of one operand are combined into its gradient.
enum GradientSource {
    /// The final value of this carry.
    Carry(usize),
    /// The stacked result at this index.
    Stacked(usize),
    /// A sum of matmuls, computed after the loop as one matmul of this stacked result and the next.
    /// Only used for scans, because it would also multiply the rows of skipped iterations.
    MatMul(usize),
}

/// Returns the gradient of each operand that `needs_gradient`, given the output gradients `seeds`.
pub(super) fn scan_vjp<'g>(
    scan: Expr<'g>,
    body: &Body,
    operands: &[Expr<'g>],
    seeds: &[Option<Expr<'g>>],
    needs_gradient: &[bool],
) -> Result<Vec<Option<Expr<'g>>>> {
    let (g, carries, varying) =
        (scan.graph, body.carry_count, body.carry_count + body.sequence_count);
    ensure!(
        !body.is_unbounded(),
        "reverse mode requires an iteration limit on the while loop; set `at_most`, or use `jvp`"
    );
    let control = match body.kind {
        LoopKind::Scan => LoopControl::Scan,
        LoopKind::While => {
            LoopControl::Counted(scan.apply_op(Op::Output(Body::COUNTER_CARRY), &[])?)
        }
        LoopKind::Counted => LoopControl::Counted(operands[operands.len() - 1]),
    };
    let mut rows = Vec::new();
    for index in 0..carries {
        rows.push(scan.apply_op(Op::Output(body.find_stacked_carry(index)?), &[])?);
    }
    rows.extend(&operands[carries..varying]);
    let seeded: Vec<_> = (carries..seeds.len()).filter(|&output| seeds[output].is_some()).collect();
    rows.extend(seeded.iter().filter_map(|&output| seeds[output]));

    let is_float = |index: &usize| operands[*index].dtype().is_ok_and(|dtype| dtype.is_float());
    let carried: Vec<_> = (0..carries).filter(is_float).collect();
    let initial = |&index: &usize| seeds[index].unwrap_or_else(|| operands[index].zeros_like());
    let mut sources: Vec<_> = carried
        .iter()
        .zip(0..)
        .map(|(&index, slot)| (index, GradientSource::Carry(slot)))
        .collect();
    let reversed = g.scan(carried.iter().map(initial).collect::<Vec<_>>()).with_control(control);
    let mut builder =
        reversed.over(rows).length(body.length).reverse(!body.reverse).begin_body()?;

    // Two invariants may be the same node, but each needs a separate gradient.
    let invariants = (varying..operands.len())
        .map(|i| if needs_gradient[i] { operands[i].variable() } else { operands[i] });
    let arguments: Vec<_> =
        builder.row_arguments[..varying].iter().copied().chain(invariants).collect();
    let exprs = g.replay_nodes(&body.graph.nodes, |node, _| match node.op {
        Op::Argument(index) => Ok(Some(arguments[index])),
        _ => Ok(None),
    })?;
    let outputs = carried.iter().chain(&seeded).map(|&output| exprs[body.graph.outputs[output]]);
    let step_seeds: Vec<_> = outputs
        .zip(builder.carry_arguments.iter().chain(&builder.row_arguments[varying..]).copied())
        .collect();
    let indices: Vec<_> = carried
        .iter()
        .copied()
        .chain((carries..operands.len()).filter(|&i| needs_gradient[i]))
        .collect();
    let xs: Vec<_> = indices.iter().map(|&index| arguments[index]).collect();

    let (mut next, mut results) = (Vec::new(), Vec::new());
    for (&index, gradient) in indices.iter().zip(backpropagate(g, &step_seeds, &xs)?) {
        match gradient {
            _ if index < carries => {
                next.push(gradient.unwrap_or_else(|| arguments[index].zeros_like()))
            }
            None => {}
            Some(gradient) if index < varying => {
                sources.push((index, GradientSource::Stacked(results.len())));
                results.push(gradient);
            }
            Some(gradient)
                if body.kind == LoopKind::Scan
                    && let (Some([a, b]), 2) =
                        (gradient.match_op(&Op::MatMul), gradient.rank()?) =>
            {
                sources.push((index, GradientSource::MatMul(results.len())));
                results.extend([a.t(), b]);
            }
            Some(gradient) => {
                sources.push((index, GradientSource::Carry(next.len())));
                let term = gradient.cast(select_accumulator_dtype(&gradient.ty()?, body.length));
                next.push(builder.add_carry(term.zeros_like())? + term);
            }
        }
    }

    let (finals, stacked) = builder.finish(&next, &results)?;
    let mut gradients = vec![None; operands.len()];
    for (index, source) in sources {
        gradients[index] = Some(match source {
            GradientSource::Carry(slot) => finals[slot].cast(operands[index].dtype()?),
            GradientSource::Stacked(slot) => stacked[slot],
            GradientSource::MatMul(slot) => {
                let [a, b] = [slot, slot + 1].map(|slot| stacked[slot].merge_axes(0));
                matmul_in_layout_of(operands[index], a.t(), b)?
            }
        });
    }
    Ok(gradients)
}

/// Returns the dtype in which to accumulate `steps` values of the type `term`.
fn select_accumulator_dtype(term: &Type, steps: Dim) -> DType {
    let is_small =
        || term.shape.count().fixed().is_some_and(|count| count <= SMALL_ACCUMULATOR_ELEMENTS);
    let is_long = steps.fixed().map_or_else(is_small, |steps| steps > MAX_F32_ACCUMULATION_STEPS);
    match term.dtype {
        F32 if is_long => F64,
        half if half.is_half() => F32,
        other => other,
    }
}
