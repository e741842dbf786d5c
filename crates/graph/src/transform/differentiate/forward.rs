//! Forward-mode differentiation. Each node's JVP is derived from its VJP rule, and a loop carries
//! tangents alongside its values.

use rustc_hash::FxHashMap;

use super::linear_solve::LinearSystem;
use super::results::compute_results_jvp;
use super::reverse::{backpropagate, is_differentiable};
use super::{custom, rules};
use crate::expr::Scope;
use crate::ir::{Body, Family, Node, NodeId, Op};
use crate::{Expr, Graph, Result};

/// A primal value and its tangent, where `None` means zeros. The tangent of an op without a rule is
/// poisoned, which is an error only if an output depends on it.
#[derive(Clone, Copy)]
struct Dual<'g> {
    value: Expr<'g>,
    tangent: Option<Expr<'g>>,
}

impl<'g> Dual<'g> {
    fn tangent_or_zeros(&self) -> Expr<'g> {
        self.tangent.unwrap_or_else(|| self.value.zeros_like())
    }
}

/// Returns the tangent of each of `outputs`, given `(variable, tangent)` pairs.
pub(super) fn propagate_tangents<'g>(
    g: &'g Graph,
    input_tangents: &[(Expr<'g>, Expr<'g>)],
    outputs: &[Expr<'g>],
) -> Result<Vec<Expr<'g>>> {
    let mut tangents = FxHashMap::<NodeId, Expr<'g>>::default();
    let add = |tangents: &mut FxHashMap<_, _>, id: NodeId, tangent: Expr<'g>| {
        _ = tangents.entry(id).and_modify(|total| *total += tangent).or_insert(tangent);
    };
    for &(x, tangent) in input_tangents {
        add(&mut tangents, g.resolve_id(x)?, g.expr(g.resolve_id(tangent)?));
    }
    let (first, outputs) = (tangents.keys().min().copied(), g.resolve_ids(outputs)?);
    let dual = |tangents: &FxHashMap<_, _>, id| Dual {
        value: g.expr(id),
        tangent: tangents.get(&id).copied(),
    };
    let mut results = FxHashMap::<NodeId, Vec<Dual<'g>>>::default();
    for id in g.collect_dependencies(&outputs, |id| {
        first.is_none_or(|first| id <= first) || !is_differentiable(&g.node(id))
    }) {
        let node = g.node(id).clone();
        let operands: Vec<_> = node.operands.iter().map(|&id| dual(&tangents, id)).collect();
        let scope = Scope { is_gradient: true, ..Scope::from(&node.origin) };
        let result = g.with_scope(scope, || match &node.op {
            op if op.has_multiple_results() && has_any_tangent(&operands) => {
                let duals = differentiate_results(g.expr(id), op, &operands);
                results.insert(id, duals.map_err(|error| g.attach_origin(error))?);
                Result::<_>::Ok(None)
            }
            Op::Output(index) => {
                Ok(results.get(&node.operands[0]).and_then(|all| all[*index].tangent))
            }
            _ => Ok(compute_tangent(&node, &operands, g.expr(id))),
        })?;
        result.into_iter().for_each(|tangent| add(&mut tangents, id, tangent));
    }
    let result = outputs.into_iter().map(|id| dual(&tangents, id).tangent_or_zeros());
    result.map(|tangent| tangent.id().map(|_| tangent)).collect()
}

fn has_any_tangent(operands: &[Dual<'_>]) -> bool {
    operands.iter().any(|x| x.tangent.is_some())
}

fn collect_primal_values<'g>(duals: &[Dual<'g>]) -> Vec<Expr<'g>> {
    duals.iter().map(|x| x.value).collect()
}

/// Returns the tangent of `y`, the result of `node`.
fn compute_tangent<'g>(node: &Node, operands: &[Dual<'g>], y: Expr<'g>) -> Option<Expr<'g>> {
    if !is_differentiable(node) || !has_any_tangent(operands) {
        return None;
    }
    apply_jvp_rule(node, operands, y)
        .unwrap_or_else(|error| Some(y.graph.create_poisoned_expr(y.graph.attach_origin(error))))
}

fn apply_jvp_rule<'g>(node: &Node, operands: &[Dual<'g>], y: Expr<'g>) -> Result<Option<Expr<'g>>> {
    let (g, op, values) = (y.graph, &node.op, collect_primal_values(operands));
    let apply = |operands: &[Expr<'g>]| g.add_op(op.clone(), operands, Some(node.ty()));
    if op.is_linear() {
        let tangent_operand = |x: &Dual<'g>| {
            if x.value.real().require_float_dtype().is_ok() {
                x.tangent_or_zeros()
            } else {
                x.value
            }
        };
        return apply(&operands.iter().map(tangent_operand).collect::<Vec<_>>()).map(Some);
    }
    if let &Op::LinearSolve { ref rule, is_adjoint } = op {
        let system = LinearSystem { rule, is_adjoint, captured: &values[2..] };
        let tangents = operands[2..].iter().map(|x| x.tangent);
        return system.compute_jvp(y, operands[1].tangent_or_zeros(), tangents).map(Some);
    }
    let term = |index: usize, tangent: Expr<'g>| match op.family() {
        // The Jacobian is diagonal, and so its own transpose.
        Family::Elementwise => rules::compute_vjp(op, &values, y, tangent, index),
        Family::Bilinear => {
            apply(&[&values[..index], &[tangent], &values[index + 1..]].concat()).map(Some)
        }
        _ if matches!(op, Op::CustomVjp(_) | Op::Custom(_)) => {
            custom::UserRule::new(op, &values, &[y], index).compute_jvp(tangent)
        }
        // The VJP is linear in its seed, so differentiating it with respect to the seed gives the
        // JVP.
        _ => {
            let seed = y.zeros_like().variable();
            let Some(cotangent) = rules::compute_vjp(op, &values, y, seed, index)? else {
                return Ok(None);
            };
            Ok(backpropagate(g, &[(cotangent, tangent)], &[seed])?[0])
        }
    };
    let terms =
        operands.iter().enumerate().filter_map(|(index, x)| term(index, x.tangent?).transpose());
    Ok(terms.collect::<Result<Vec<_>>>()?.into_iter().reduce(|sum, term| sum + term))
}

/// Returns the results of `producer`, a node of `op` with multiple results, with their tangents.
fn differentiate_results<'g>(
    producer: Expr<'g>,
    op: &Op,
    operands: &[Dual<'g>],
) -> Result<Vec<Dual<'g>>> {
    let g = producer.graph;
    if let Op::Scan(body) = op {
        return differentiate_loop(g, body, operands);
    }
    let (results, values) = (producer.read_results()?, collect_primal_values(operands));
    let tangents: Vec<_> = operands.iter().map(|x| x.tangent).collect();
    let tangents = compute_results_jvp(producer, op, &values, &tangents).unwrap_or_else(|error| {
        let poisoned = g.create_poisoned_expr(g.attach_origin(error));
        results.iter().map(|y| y.real().require_float_dtype().ok().map(|_| poisoned)).collect()
    });
    Ok(results.into_iter().zip(tangents).map(|(value, tangent)| Dual { value, tangent }).collect())
}

/// Builds a loop like `body` whose carries, sequences and results also include tangents.
fn differentiate_loop<'g>(
    g: &'g Graph,
    body: &Body,
    operands: &[Dual<'g>],
) -> Result<Vec<Dual<'g>>> {
    let mut has_tangent: Vec<_> = operands.iter().map(|x| x.tangent.is_some()).collect();
    let output_has_tangent = body.propagate_marks_to_fixpoint(&mut has_tangent, &is_differentiable);
    let (carries, sequence_end) = (body.carry_count, body.carry_count + body.sequence_count);

    let initial = flatten_duals(&operands[..carries], &has_tangent[..carries]);
    let sequences =
        flatten_duals(&operands[carries..sequence_end], &has_tangent[carries..sequence_end]);
    let builder = g
        .create_scan_like_body(body, &initial, sequences, &collect_primal_values(operands))
        .begin_body()?;
    let carried = unflatten_duals(&builder.carry_arguments, &has_tangent[..carries]);
    let arguments = [
        &carried,
        &unflatten_duals(&builder.row_arguments, &has_tangent[carries..sequence_end]),
        &operands[sequence_end..],
    ]
    .concat();
    let outputs = g.evaluate_graph_with_rule(
        &body.graph,
        &arguments,
        |node, operands| {
            let value = g.add_node(node.op.clone(), &collect_primal_values(operands), node.ty())?;
            Ok(Dual { value, tangent: compute_tangent(node, operands, value) })
        },
        |node, operands| {
            let values = collect_primal_values(operands);
            match &node.op {
                op if !has_any_tangent(operands) => {
                    let results = g.add_results(op.clone(), &values)?;
                    Ok(results.into_iter().map(|value| Dual { value, tangent: None }).collect())
                }
                Op::Scan(body) => differentiate_loop(g, body, operands),
                op => differentiate_results(g.add_op(op.clone(), &values, None)?, op, operands),
            }
        },
    )?;

    let (carry_has_tangent, result_has_tangent) = output_has_tangent.split_at(carries);
    let (next, results) = (
        flatten_duals(&outputs[..carries], carry_has_tangent),
        flatten_duals(&outputs[carries..], result_has_tangent),
    );
    let (finals, stacked) = builder.finish(&next, &results)?;
    Ok([unflatten_duals(&finals, carry_has_tangent), unflatten_duals(&stacked, result_has_tangent)]
        .concat())
}

/// Returns the primal values, followed by the tangents for which `has_tangent` is true.
fn flatten_duals<'g>(duals: &[Dual<'g>], has_tangent: &[bool]) -> Vec<Expr<'g>> {
    let input_tangents = duals.iter().zip(has_tangent).filter(|(_, has_tangent)| **has_tangent);
    collect_primal_values(duals)
        .into_iter()
        .chain(input_tangents.map(|(x, _)| x.tangent_or_zeros()))
        .collect()
}

/// Inverts [`flatten_duals`].
fn unflatten_duals<'g>(flat: &[Expr<'g>], has_tangent: &[bool]) -> Vec<Dual<'g>> {
    let mut tangents = flat[has_tangent.len()..].iter().copied();
    let dual = |(&value, &has_tangent)| Dual {
        value,
        tangent: if has_tangent { tangents.next() } else { None },
    };
    flat.iter().zip(has_tangent).map(dual).collect()
}
