//! Derivatives of ops whose VJP rule the user wrote.
//!
//! A VJP is linear in its seed, but its code need not be: an iterative solver stops at a tolerance,
//! and takes no step at all for a seed of 0. Differentiating such code with respect to the seed is
//! wrong, so the rule is transposed by applying it to each basis vector instead.

use tensor_core::DType::I64;
use tensor_core::c128;

use super::linearity::is_linear_in_first_arguments;
use super::reverse::backpropagate;
use crate::error::bail;
use crate::expr::{Tracer, unwrap_custom_op};
use crate::ir::{IrGraph, NodeId, Op, Type};
use crate::{Expr, Result};

/// The user's VJP rule from one result of an op to one of its operands.
#[derive(Clone, Copy)]
pub(super) struct UserRule<'a, 'g> {
    op: &'a Op,
    operands: &'a [Expr<'g>],
    results: &'a [Expr<'g>],
    operand_index: usize,
    result_index: usize,
}

impl<'a, 'g> UserRule<'a, 'g> {
    /// Selects the rule from the first of `results`.
    pub(super) fn new(
        op: &'a Op,
        operands: &'a [Expr<'g>],
        results: &'a [Expr<'g>],
        operand_index: usize,
    ) -> Self {
        Self { op, operands, results, operand_index, result_index: 0 }
    }

    pub(super) fn with_result_index(self, result_index: usize) -> Self {
        Self { result_index, ..self }
    }

    /// Returns the gradient of the operand, given the gradient `seed` of the result.
    pub(super) fn compute_vjp(self, seed: Expr<'g>) -> Result<Option<Expr<'g>>> {
        let Some(gradient) = self.apply_to_seed(seed)? else { return Ok(None) };
        if has_loop_after_node(gradient, seed.id()?)?
            && gradient.ty()? == self.operands[self.operand_index].ty()?
            && let Some(rule) = TracedRule::trace(self)?
            && !is_linear_in_first_arguments(&rule.ir_graph, 1)
        {
            return rule.attach_linear_seed_derivatives(gradient, seed).map(Some);
        }
        Ok(Some(gradient))
    }

    /// Returns the gradient of the operand, given the gradients `seeds` of all results.
    pub(super) fn compute_joint_vjp(self, seeds: &[Option<Expr<'g>>]) -> Result<Option<Expr<'g>>> {
        let last_id = self.results[0].graph.node_count() - 1;
        match self.apply_to_seeds(seeds)? {
            Some(gradient) if has_loop_after_node(gradient, last_id)? => {
                let terms = seeds.iter().enumerate().filter_map(|(index, &seed)| {
                    self.with_result_index(index).compute_vjp(seed?).transpose()
                });
                Ok(terms.collect::<Result<Vec<_>>>()?.into_iter().reduce(|sum, term| sum + term))
            }
            gradient => Ok(gradient),
        }
    }

    /// Returns the tangent of the result that is due to the `tangent` of the operand.
    pub(super) fn compute_jvp(self, tangent: Expr<'g>) -> Result<Option<Expr<'g>>> {
        let Some(rule) = TracedRule::trace(self)? else { return Ok(None) };
        if !is_linear_in_first_arguments(&rule.ir_graph, 1) {
            return rule.compute_jvp_by_transposing_vjp(tangent, &rule.captured).map(Some);
        }
        let seed = self.results[self.result_index].zeros_like().variable();
        Ok(backpropagate(seed.graph, &[(rule.apply(seed, &rule.captured)?, tangent)], &[seed])?[0])
    }

    fn apply_to_seed(self, seed: Expr<'g>) -> Result<Option<Expr<'g>>> {
        let mut seeds = vec![None; self.results.len()];
        seeds[self.result_index] = Some(seed);
        self.apply_to_seeds(&seeds)
    }

    fn apply_to_seeds(self, seeds: &[Option<Expr<'g>>]) -> Result<Option<Expr<'g>>> {
        let Self { op, operands, results, operand_index: index, .. } = self;
        let seeds =
            seeds.iter().zip(results).map(|(seed, y)| seed.unwrap_or_else(|| y.zeros_like()));
        let seeds: Vec<_> = seeds.collect();
        match op {
            Op::Custom(op) if op.has_multiple_results() => {
                unwrap_custom_op(op).gradient_multiple(operands, results, &seeds, index).map(Some)
            }
            Op::Custom(op) => {
                unwrap_custom_op(op).gradient(operands, results[0], seeds[0], index).map(Some)
            }
            Op::CustomVjp(rule) if index > 0 => {
                let outputs = inline_graph(rule, &[&seeds, results, &operands[1..]].concat())?;
                Ok(outputs.get(index - 1).copied())
            }
            _ => bail!(
                "`value` of `with_gradient` or `with_tangent` uses a variable that is not in \
                 `operands`, a solver's function has no gradient, or this higher derivative passes \
                 through a `gradient` whose while loop has no `at_most`"
            ),
        }
    }
}

/// Returns whether `x` depends on a loop through nodes that were created after node `last_id`.
fn has_loop_after_node(x: Expr<'_>, last_id: NodeId) -> Result<bool> {
    let dependencies = x.graph.collect_dependencies(&[x.id()?], |id| id <= last_id);
    Ok(dependencies.into_iter().any(|id| matches!(x.graph.node(id).op, Op::Scan(_))))
}

/// Adds the nodes of `ir_graph` for the non-empty `arguments`, and returns its outputs.
fn inline_graph<'g>(ir_graph: &IrGraph, arguments: &[Expr<'g>]) -> Result<Vec<Expr<'g>>> {
    arguments[0].graph.inline_nodes(ir_graph, &ir_graph.outputs, arguments)
}

/// The VJP with respect to one operand, as a function of the seed and then of `captured`.
struct TracedRule<'g> {
    ir_graph: IrGraph,
    captured: Vec<Expr<'g>>,
    seed_type: Type,
}

impl<'g> TracedRule<'g> {
    /// Returns `None` if the operand has no gradient.
    fn trace(rule: UserRule<'_, 'g>) -> Result<Option<Self>> {
        let y = rule.results[rule.result_index];
        let (tracer, seed_type) = (Tracer::new(y.graph), y.ty()?);
        let seed = tracer.add_placeholder(seed_type.clone())?;
        let Some(gradient) = rule.apply_to_seed(seed)? else { return Ok(None) };
        let closure = tracer.finish(&[seed], &[gradient])?;
        let captured = [closure.random_nodes, closure.captured].concat();
        Ok(Some(Self { ir_graph: closure.ir_graph, captured, seed_type }))
    }

    fn apply(&self, seed: Expr<'g>, captured: &[Expr<'g>]) -> Result<Expr<'g>> {
        Ok(inline_graph(&self.ir_graph, &[&[seed], captured].concat())?[0])
    }

    /// Computes the JVP: element `i` is `tangent` dotted with the VJP of basis vector `i`.
    fn compute_jvp_by_transposing_vjp(
        &self,
        tangent: Expr<'g>,
        captured: &[Expr<'g>],
    ) -> Result<Expr<'g>> {
        let (g, Type { dtype, shape }) = (tangent.graph, &self.seed_type);
        let project = |unit| -> Result<Expr<'g>> {
            Ok((self.apply(unit, captured)?.conj() * tangent).real().sum(..).cast(dtype.real()))
        };
        let indices = g.arange(I64, shape.count());
        let (_, elements) = g.scan([]).over([indices]).try_run(|_, index| {
            let unit = indices.equal(index[0]).cast(*dtype).reshape(shape);
            let element = match dtype.is_complex() {
                true => project(unit)?.complex(project(unit * c128::new(0.0, 1.0))?),
                false => project(unit)?,
            };
            Ok(([], [element]))
        })?;
        Ok(elements[0].reshape(shape))
    }

    /// Gives `gradient`, the rule's result for `seed`, the derivatives of a linear function of
    /// `seed`.
    fn attach_linear_seed_derivatives(
        &self,
        gradient: Expr<'g>,
        seed: Expr<'g>,
    ) -> Result<Expr<'g>> {
        let (g, operands) = (seed.graph, [&[seed], &self.captured[..]].concat());
        let by_all_operands =
            g.attach_custom_vjp(gradient.stop_gradient(), &operands, |xs, _, dy| {
                let (seed, captured) = (xs[0], &xs[1..]);
                let transposed = self.compute_jvp_by_transposing_vjp(dy, captured)?;
                let is_float = |x: &&Expr<'g>| x.dtype().is_ok_and(|dtype| dtype.real().is_float());
                let floats: Vec<_> = captured.iter().filter(is_float).copied().collect();
                let mut gradients = backpropagate(g, &[(transposed, seed)], &floats)?.into_iter();
                let by_captured = captured.iter().map(|x| {
                    let gradient = if is_float(&x) { gradients.next().flatten() } else { None };
                    gradient.unwrap_or_else(|| x.zeros_like())
                });
                Ok([transposed].into_iter().chain(by_captured).collect::<Vec<_>>())
            });
        // An unbounded loop has no reverse mode. Only derivatives by `captured` need that, so the
        // error is deferred until one is taken.
        by_all_operands.or_else(|_| {
            let value = self.apply(seed.stop_gradient(), &self.captured)?;
            g.attach_custom_vjp(value, &[seed], |_, _, dy| {
                Ok([self.compute_jvp_by_transposing_vjp(dy, &self.captured)?])
            })
        })
    }
}
