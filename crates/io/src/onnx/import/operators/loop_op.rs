//! Lowers `Loop` to a scan, a while loop or unrolled iterations.

use std::cell::Cell;

use tensor_core::DType::{Bool, I64};
use tensor_graph::{Dim, Expr, Result, shape};

use super::{NodeContext, Operator, declare_generic_value_op};
use crate::onnx::import::broadcast::constrain_shape;
use crate::onnx::import::shape_element::ShapeElement;
use crate::onnx::import::value::{OnnxValue, require_tensors, wrap_tensors_as_values};

pub(super) const OPERATORS: &[Operator] = &[declare_generic_value_op("Loop", "body", lower_loop)];

/// A run fails if a loop exceeds this trip count, so that every model terminates.
const MAX_ITERATIONS: i64 = 1 << 24;

/// The gradient of a while loop needs memory proportional to the loop's static bound.
const MAX_STATIC_BOUND: i64 = 1 << 10;

struct Loop<'a, 'g> {
    ctx: &'a NodeContext<'a, 'g>,
    /// The maximum trip count, as an i64.
    limit: Expr<'g>,
    /// Whether the first iteration runs.
    initial_condition: Expr<'g>,
    initial: &'a [OnnxValue<'g>],
}

/// The outputs of one iteration.
struct IterationOutputs<'g> {
    condition: Expr<'g>,
    next: Vec<OnnxValue<'g>>,
    scan_outputs: Vec<Expr<'g>>,
}

/// Properties found by tracing the body once.
#[derive(Clone, Copy, Default)]
struct LoopProperties {
    preserves_shapes: bool,
    may_exit_early: bool,
    has_scan_outputs: bool,
}

fn lower_loop<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Vec<OnnxValue<'g>>> {
    let g = ctx.graph();
    let limit =
        ctx.optional_input(0).map_or(g.scalar(I64, i64::MAX), |limit| limit.reshape(shape![]));
    let initial_condition = ctx
        .optional_input(1)
        .map_or(g.scalar(Bool, true), |initial_condition| initial_condition.reshape(shape![]));
    let onnx_loop = Loop {
        ctx,
        limit,
        initial_condition,
        initial: ctx.input_values().get(2..).unwrap_or_default(),
    };
    let properties = onnx_loop.analyze_body();
    if !properties.as_ref().is_ok_and(|properties| properties.preserves_shapes)
        && let Some(outputs) = onnx_loop.try_unroll()?
    {
        return Ok(outputs);
    }
    onnx_loop.lower_without_unrolling(properties?).map(|outputs| wrap_tensors_as_values(&outputs))
}

impl<'g> Loop<'_, 'g> {
    fn lower_iteration(
        &self,
        counter: Expr<'g>,
        carries: &[OnnxValue<'g>],
    ) -> Result<IterationOutputs<'g>> {
        let first = wrap_tensors_as_values(&[counter, self.ctx.graph().scalar(Bool, true)]);
        let mut next = self
            .ctx
            .scope
            .lower_subgraph(self.ctx.get_graph_attribute("body")?, &[&first, carries].concat())?;
        ensure!(
            next.len() > carries.len(),
            "`body` must return a condition and {} carries, got {} outputs",
            carries.len(),
            next.len()
        );
        let (condition, scan_outputs) =
            (next.remove(0).require_tensor()?, next.split_off(carries.len()));
        Ok(IterationOutputs {
            condition: condition.reshape(shape![]),
            next,
            scan_outputs: require_tensors(&scan_outputs)?,
        })
    }

    /// Returns the carries that `iteration` produces, constrained to the shapes of `carries`.
    fn constrain_carries(
        iteration: &IterationOutputs<'g>,
        carries: &[Expr<'g>],
    ) -> Result<Vec<Expr<'g>>> {
        let pairs = iteration.next.iter().zip(carries);
        pairs
            .map(|(next, current)| constrain_shape(next.require_tensor()?, &current.shape()?))
            .collect()
    }

    fn analyze_body(&self) -> Result<LoopProperties> {
        let (g, properties) = (self.ctx.graph(), Cell::default());
        let carries_only_tensors = self.initial.iter().all(|x| matches!(x, OnnxValue::Tensor(_)));
        ensure!(
            carries_only_tensors,
            "a loop that carries a sequence requires a constant trip count `M`"
        );
        g.scan(require_tensors(self.initial)?).over([g.arange(I64, 2)]).try_run(
            |carries, counter| {
                let iteration =
                    self.lower_iteration(counter[0], &wrap_tensors_as_values(carries))?;
                let constrained = Self::constrain_carries(&iteration, carries)?;
                properties.set(LoopProperties {
                    preserves_shapes: constrained
                        .iter()
                        .zip(&iteration.next)
                        .all(|(a, b)| a.is(b.as_tensors()[0])),
                    may_exit_early: self.ctx.to_shape_element(iteration.condition)?.as_constant()
                        != Some(1),
                    has_scan_outputs: !iteration.scan_outputs.is_empty(),
                });
                Ok((constrained, []))
            },
        )?;
        Ok(properties.get())
    }

    /// Unrolls the loop. Returns `None` if the limit or a condition is not constant.
    fn try_unroll(&self) -> Result<Option<Vec<OnnxValue<'g>>>> {
        let (ctx, g) = (self.ctx, self.ctx.graph());
        let (mut carries, mut condition, mut rows) =
            (self.initial.to_vec(), self.initial_condition, Vec::new());
        let Some(limit) = ctx.to_shape_element(self.limit)?.as_constant() else { return Ok(None) };
        for counter in 0..limit {
            match ctx.to_shape_element(condition)?.as_constant() {
                None => return Ok(None),
                Some(0) => break,
                Some(_) => {}
            }
            let iteration = self.lower_iteration(g.scalar(I64, counter), &carries)?;
            if counter == 0 && iteration.condition.as_splat_f64() == Some(1.0) {
                // Every iteration will run, so reject an excessive trip count early.
                ctx.scope.consume_node_budget(limit as usize)?;
            }
            rows.resize(iteration.scan_outputs.len(), Vec::new());
            rows.iter_mut()
                .zip(iteration.scan_outputs)
                .for_each(|(rows, result)| rows.push(result));
            (carries, condition) = (iteration.next, iteration.condition);
        }
        carries.extend(rows.into_iter().map(|rows| OnnxValue::Tensor(g.stack(rows, 0))));
        Ok(Some(carries))
    }

    fn lower_without_unrolling(&self, properties: LoopProperties) -> Result<Vec<Expr<'g>>> {
        let (ctx, limit) = (self.ctx, self.initial_condition.select(self.limit.maximum(0), 0));
        let bound = ctx.to_shape_element(self.limit)?.as_constant();
        if !properties.may_exit_early
            && (properties.has_scan_outputs || !limit.depends_on_placeholder()?)
        {
            let exceeds_limit = bound.is_some_and(|bound| bound > MAX_ITERATIONS);
            ensure!(
                !exceeds_limit,
                "the trip count must be at most {MAX_ITERATIONS}, got {}",
                bound.unwrap_or_default()
            );
            let ShapeElement::Dynamic(limit) = ctx.to_shape_element(limit)? else {
                return self.lower_as_scan(ctx.to_shape_element(limit)?.to_dim()?);
            };
            // Counting up to a data-dependent limit enforces `MAX_ITERATIONS` on it.
            let counting = ctx.graph().while_loop([limit.zeros_like()]).at_most(MAX_ITERATIONS);
            let count = counting.run(|count| count[0].less(limit), |count| Ok([count[0] + 1]))?;
            return self.lower_as_scan(count[0].to_dim()?);
        }
        let static_bound = bound.filter(|&bound| bound <= MAX_STATIC_BOUND);
        let mut finals =
            self.lower_as_while_loop(limit, static_bound.unwrap_or(MAX_ITERATIONS).max(0))?;
        let trip_count = finals.remove(0);
        if !properties.has_scan_outputs
            && (static_bound.is_some() || trip_count.depends_on_placeholder()?)
        {
            return Ok(finals);
        }
        // Once the trip count is known, rerun the loop as a scan, so that the scan outputs and the
        // gradient have exactly one row per iteration.
        let random_nodes = trip_count
            .dependencies()?
            .into_iter()
            .filter(|x| x.op().is_ok_and(|op| op == "random"));
        let is_deterministic = random_nodes.into_iter().all(|x| x.id().ok() < limit.id().ok());
        ensure!(is_deterministic, "the loop condition must not depend on random ops in `body`");
        self.lower_as_scan(trip_count.to_dim()?)
    }

    /// Returns the final carries and the stacked outputs of `trip_count` iterations.
    fn lower_as_scan(&self, trip_count: Dim) -> Result<Vec<Expr<'g>>> {
        let g = self.ctx.graph();
        let scan = g.scan(require_tensors(self.initial)?).over([g.arange(I64, trip_count)]);
        let (finals, stacked) = scan.try_run(|carries, counter| {
            let iteration = self.lower_iteration(counter[0], &wrap_tensors_as_values(carries))?;
            Ok((Self::constrain_carries(&iteration, carries)?, iteration.scan_outputs))
        })?;
        Ok([finals, stacked].concat())
    }

    /// Returns the trip count, followed by the final carries.
    fn lower_as_while_loop(&self, limit: Expr<'g>, bound: i64) -> Result<Vec<Expr<'g>>> {
        let g = self.ctx.graph();
        let state =
            [vec![self.initial_condition, g.scalar(I64, 0)], require_tensors(self.initial)?]
                .concat();
        let mut finals = g.while_loop(state).at_most(bound).run(
            |state| state[0] & state[1].less(limit),
            |state| {
                let iteration =
                    self.lower_iteration(state[1], &wrap_tensors_as_values(&state[2..]))?;
                Ok([
                    vec![iteration.condition, state[1] + 1],
                    Self::constrain_carries(&iteration, &state[2..])?,
                ]
                .concat())
            },
        )?;
        Ok(finals.split_off(1))
    }
}
