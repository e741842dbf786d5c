//! Derivatives of the ops with multiple results. `None` stands for zeros.

use super::custom::UserRule;
use super::reverse::{backpropagate, check_gradient_type};
use super::scan::scan_vjp;
use crate::expr::decompose_results;
use crate::ir::Op;
use crate::{Expr, Result};

type Derivatives<'g> = Vec<Option<Expr<'g>>>;

/// Returns the gradient of each operand of `producer` that `needs_gradient`, given the gradients
/// `seeds` of its results.
pub(super) fn compute_results_vjp<'g>(
    producer: Expr<'g>,
    op: &Op,
    operands: &[Expr<'g>],
    seeds: &[Option<Expr<'g>>],
    needs_gradient: &[bool],
) -> Result<Derivatives<'g>> {
    let g = producer.graph;
    let mut gradients = vec![None; operands.len()];
    let needed_indices = (0..operands.len()).filter(|&index| needs_gradient[index]);
    match op {
        Op::Scan(body) => return scan_vjp(producer, body, operands, seeds, needs_gradient),
        Op::Attention(config) => {
            let Some(seed) = seeds[0] else { return Ok(gradients) };
            let operands = [operands, &producer.read_results()?, &[seed]].concat();
            let results = g.add_results(Op::AttentionGrad(*config), &operands)?;
            needed_indices.for_each(|index| gradients[index] = results.get(index).copied());
        }
        // The decomposition recomputes the output and the log-sum-exp, so those get no gradient.
        Op::AttentionGrad(_) => {
            let mut variables = operands.to_vec();
            needed_indices.clone().for_each(|index| variables[index] = operands[index].variable());
            let results = decompose_results(op, &variables, true)?;
            let seeds = results.into_iter().zip(seeds).filter_map(|(y, &seed)| Some((y, seed?)));
            let variables: Vec<_> = needed_indices.clone().map(|index| variables[index]).collect();
            let needed = backpropagate(g, &seeds.collect::<Vec<_>>(), &variables)?;
            needed_indices.zip(needed).for_each(|(index, gradient)| gradients[index] = gradient);
        }
        _ => {
            let results = producer.read_results()?;
            for index in needed_indices {
                let rule = UserRule::new(op, operands, &results, index);
                let Some(gradient) = rule.compute_joint_vjp(seeds)? else { continue };
                check_gradient_type(operands[index], gradient, index)?;
                gradients[index] = Some(gradient);
            }
        }
    }
    Ok(gradients)
}

/// Returns the tangent of each result of `producer`, which is not a loop, given the `tangents` of
/// its operands.
pub(super) fn compute_results_jvp<'g>(
    producer: Expr<'g>,
    op: &Op,
    operands: &[Expr<'g>],
    tangents: &[Option<Expr<'g>>],
) -> Result<Derivatives<'g>> {
    let results = producer.read_results()?;
    if let Op::Custom(_) = op {
        let compute_tangent = |result_index: usize| {
            if !results[result_index].dtype()?.real().is_float() {
                return Ok(None);
            }
            let terms = tangents.iter().enumerate().filter_map(|(index, &tangent)| {
                let rule = UserRule::new(op, operands, &results, index);
                rule.with_result_index(result_index).compute_jvp(tangent?).transpose()
            });
            Ok(terms.collect::<Result<Vec<_>>>()?.into_iter().reduce(|sum, term| sum + term))
        };
        return (0..results.len()).map(compute_tangent).collect();
    }
    // The VJP is linear in its seeds, so differentiating it with respect to them gives the JVP.
    let seeds: Vec<_> = results.iter().map(|y| y.zeros_like().variable()).collect();
    let all_seeds: Vec<_> = seeds.iter().copied().map(Some).collect();
    let has_tangent: Vec<_> = tangents.iter().map(Option::is_some).collect();
    let cotangents = compute_results_vjp(producer, op, operands, &all_seeds, &has_tangent)?;
    let pairs = cotangents.into_iter().zip(tangents).filter_map(|(x, &tangent)| x.zip(tangent));
    backpropagate(producer.graph, &pairs.collect::<Vec<_>>(), &seeds)
}
