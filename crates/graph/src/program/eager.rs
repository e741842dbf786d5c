//! Eager mode: a graph that evaluates each node when it is created.

use std::cell::{OnceCell, RefCell};

use tensor_core::Tensor;
use tensor_ops::kernel::check_environment;

use crate::error::bail;
use crate::expr::EagerState;
use crate::interpret::{evaluate_op, interpret_with_fast_kernels};
use crate::ir::{BinaryOp, Node, NodeId, Op, Operands, RandomKey, ValueCheck, read_dim_size};
use crate::transform::specialize_dims;
use crate::{Error, Expr, Graph, Params, Result, Update};

impl Graph {
    /// Creates a graph that evaluates each node immediately, from a snapshot of `params`, so that
    /// Rust's `if` and `while` can depend on values. It retains every value, so create a new one
    /// for each step. Pass data in with [`constant`](Self::constant).
    ///
    /// ```
    /// use tensor_graph::prelude::*;
    ///
    /// let mut params = Params::new();
    /// let w = params.add("w", F64, [1], Init::Constant(3.0))?;
    /// let g = Graph::eager(&params);
    /// let mut y = g.parameter(&w).sum(..);
    /// while y.value()?.item::<f64>()? < 50.0 {
    ///     y = y * y;
    /// }
    /// y.backward(&mut params)?;
    /// assert_eq!(params.gradient("w")?.to_vec::<f64>()?, [108.0]);
    /// # Ok::<(), tensor_graph::Error>(())
    /// ```
    pub fn eager(params: &Params) -> Self {
        let mut graph = Self::new();
        graph.eager = Some(EagerState {
            params: params.create_eager_snapshot(),
            values: RefCell::default(),
            compute: Self::evaluate_new_nodes_eagerly,
        });
        graph
    }

    /// Computes new nodes whose operands have values: one, or all results of one node at once.
    fn evaluate_new_nodes_eagerly(&self, ids: &[NodeId]) -> Result<()> {
        let (Some(eager), Some(&id)) = (&self.eager, ids.first()) else { return Ok(()) };
        // The body of a branch or a while loop must not run before its condition holds.
        let is_leaf = self.node(id).operands.is_empty() || self.expr(id).as_splat().is_some();
        if !is_leaf && !self.store().guarded_scopes.is_empty() {
            return Ok(());
        }
        if let Some(((), [producer])) =
            self.expr(id).match_op_and_operands(|op| matches!(op, Op::Output(_)).then_some(()))
        {
            let operands = producer.to_node()?.operands;
            if self.cached_value(id).is_none()
                && operands.iter().all(|&x| self.cached_value(x).is_some())
                && producer.count_results()? == ids.len()
            {
                self.evaluate_nodes(ids, None)?;
            }
            return Ok(());
        }
        let node = self.node(id).clone();
        let operands = node.operands.iter().map(|&operand| self.cached_value(operand));
        let Some(operands) = operands.collect::<Option<Vec<_>>>() else { return Ok(()) };
        let Some(shape) = node.shape.fixed() else {
            bail!("an eager graph does not support symbolic dimensions, got shape {}", node.shape);
        };
        let value = match &node.op {
            op if matches!(op, Op::Argument(_)) || op.has_multiple_results() => return Ok(()),
            Op::Parameter(name) if !eager.params.contains(name) => return Ok(()),
            Op::Parameter(name) => eager.params.read_type_checked_param(&node.to_param(name))?,
            Op::StopGradient | Op::Variable => operands[0].clone(),
            op if op.is_composite() || matches!(op, Op::Size(_)) => {
                return self.evaluate_nodes(&[id], None).map(drop);
            }
            op => {
                check_environment()?;
                let key = match op {
                    Op::Random { .. } => {
                        *self.random_key.get_or_init(|| eager.params.allocate_eager_key())
                    }
                    _ => RandomKey::default(),
                };
                let value = evaluate_op(op, &operands, node.dtype, &shape, key);
                value.map_err(|error| {
                    ValueCheck::convert_error(&error, &node.origin)
                        .unwrap_or_else(|| error.with_run_origin(&node.origin))
                })?
            }
        };
        self.cache_value(id, &value);
        Ok(())
    }

    fn cached_value(&self, id: NodeId) -> Option<Tensor> {
        self.eager.as_ref()?.values.borrow().get(id)?.clone()
    }

    fn cache_value(&self, id: NodeId, value: &Tensor) {
        if let Some(eager) = &self.eager {
            let values = &mut *eager.values.borrow_mut();
            values.resize(values.len().max(id + 1), None);
            values[id] = Some(value.clone());
        }
    }

    /// Evaluates `roots` from cached values, with `params` or else the graph's parameter snapshot.
    fn evaluate_nodes(&self, roots: &[NodeId], params: Option<&Params>) -> Result<Vec<Tensor>> {
        check_environment()?;
        // A graph that caches no values draws new samples for each evaluation with `params`.
        let new_key = OnceCell::new();
        let key =
            if self.eager.is_none() && params.is_some() { &new_key } else { &self.random_key };
        let (mut bindings, mut dim_values) = (Vec::new(), Vec::new());
        if !self.store().dim_bindings.is_empty() {
            let ids = self.collect_dependencies_with_dims(roots, |_| false);
            let ids = ids.into_iter().filter(|&id| self.node(id).bound_dim_name().is_some());
            bindings.extend(ids.map(|id| (id, self.node(id).clone())));
        }
        for (id, node) in &bindings {
            if let Some(name) = node.bound_dim_name() {
                let value =
                    self.evaluate_nodes_with_dims(&[*id], params, key, &dim_values)?.remove(0);
                dim_values.push((name, read_dim_size(&value, &node.origin)?));
            }
        }
        self.evaluate_nodes_with_dims(roots, params, key, &dim_values)
    }

    /// Like [`Self::evaluate_nodes`], given the values of the data-dependent dimensions.
    fn evaluate_nodes_with_dims(
        &self,
        roots: &[NodeId],
        params: Option<&Params>,
        key: &OnceCell<RandomKey>,
        dim_values: &[(&str, usize)],
    ) -> Result<Vec<Tensor>> {
        let is_cached = |id| self.cached_value(id).is_some();
        let ir_graph = self.extract_subgraph(
            &self.collect_dependencies(roots, is_cached),
            roots,
            |id, node| {
                let as_input = || Node {
                    op: Op::Input(id.to_string().into()),
                    operands: Operands::new(),
                    ..node.clone()
                };
                if is_cached(id) { as_input() } else { node.clone() }
            },
        );
        ir_graph.check_no_free_arguments()?;
        let values = {
            let (eager_state, empty) = (self.eager.as_ref(), Params::new());
            let params = params.or(eager_state.map(|eager| &eager.params)).unwrap_or(&empty);
            let input = |name: &str| {
                let cached = name.parse().ok().and_then(|id| self.cached_value(id));
                cached.ok_or_else(|| {
                    Error::invalid_input(name, "has no value outside a program's run")
                })
            };
            let key = ir_graph
                .has_random_nodes()
                .then(|| *key.get_or_init(|| params.allocate_eager_key()));
            interpret_with_fast_kernels(
                &specialize_dims(&ir_graph, dim_values, false)?,
                params,
                key.unwrap_or_default(),
                input,
            )?
        };
        roots.iter().zip(&values).for_each(|(&id, value)| self.cache_value(id, value));
        Ok(values)
    }
}

impl Expr<'_> {
    /// Returns the value in an [eager](Graph::eager) graph. In any other graph it is computed now,
    /// provided that it depends on no input or parameter.
    ///
    /// # Errors
    /// If the expression is poisoned, or depends on a value that is unavailable.
    pub fn value(self) -> Result<Tensor> {
        let id = self.id()?;
        self.graph
            .cached_value(id)
            .map_or_else(|| Ok(self.graph.evaluate_nodes(&[id], None)?.remove(0)), Ok)
    }

    /// Adds the gradients of this scalar to those of the trainable parameters that it depends on.
    /// They [accumulate](Params::gradient) until [reset](Params::reset_gradients). An eager
    /// graph also applies the [state updates](Graph::assign) of this forward pass now.
    ///
    /// # Errors
    /// As for [`grad`](Self::grad) and [`value`](Self::value). On error, no gradient changes.
    #[track_caller]
    pub fn backward(self, params: &mut Params) -> Result<()> {
        let g = self.graph;
        let (trainable, gradients): (Vec<_>, Vec<_>) =
            self.compute_trainable_gradients(None, params)?.into_iter().unzip();
        let positions = trainable.iter().map(|param| params.slot_index(param.name()));
        let positions = positions.collect::<Result<Vec<_>>>()?;
        let mut totals = g.evaluate_nodes(&g.resolve_ids(&gradients)?, Some(params))?;
        for (total, &position) in totals.iter_mut().zip(&positions) {
            if let Some(earlier) = &params.slots[position].gradient {
                let (add, both) = (Op::Binary(BinaryOp::Add), [earlier.clone(), total.clone()]);
                *total =
                    evaluate_op(&add, &both, total.dtype(), total.shape(), params.random_key())?;
            }
            *total = total.contiguous()?;
        }
        if g.eager.is_some() {
            let assignments = g.select_state_updates(g.state_update_count(), &[self])?;
            Update::from_assignments(assignments).write_assignments(params)?;
        }
        let loss = self.id()?;
        g.store_mut().backward_losses.push(loss);
        for (total, position) in totals.into_iter().zip(positions) {
            params.slots[position].gradient = Some(total);
        }
        Ok(())
    }
}

impl Update<'_> {
    /// Applies the update immediately, without a program. Use it as an eager optimizer step.
    ///
    /// # Errors
    /// If an assignment is invalid or cannot be computed. On error, `params` is unchanged.
    pub fn apply(&self, params: &mut Params) -> Result<()> {
        self.write_assignments(params).map(|()| params.increment_step_count())
    }

    fn write_assignments(&self, params: &mut Params) -> Result<()> {
        let (names, values): (Vec<_>, Vec<_>) = self.resolve_assignments(&[])?.into_iter().unzip();
        let values = match values.first() {
            Some(first) => {
                first.graph.evaluate_nodes(&first.graph.resolve_ids(&values)?, Some(params))?
            }
            None => Vec::new(),
        };
        params.write_all(names.iter().zip(values))
    }
}
