//! The weights and state that an optimizer's update rule accesses.

use rustc_hash::FxHashMap;
use tensor_core::DType::{self, F32, F64};
use tensor_core::Tensor;

use super::{Gradients, check_finite_non_negative};
use crate::error::ensure;
use crate::expr::TrainedPass;
use crate::params::Role;
use crate::{Axes, Expr, Graph, Operand, Param, ParamKind, Params, Result, Update, keep};

/// A trainable parameter and its gradient. Half precision is upcast to f32, as is its state.
/// Complex values are floats with the real and imaginary components along a new last axis.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Weight<'g> {
    /// The parameter.
    pub param: Param,
    /// Its value before the step.
    pub value: Expr<'g>,
    /// Its gradient.
    pub gradient: Expr<'g>,
    /// The state that holds the rounding residual of the value.
    pub(super) residual: Option<Expr<'g>>,
}

impl<'g> Weight<'g> {
    pub(super) fn new(param: Param, gradient: Expr<'g>) -> Self {
        Self {
            value: to_working_floats(&param, gradient.graph.parameter(&param)),
            gradient: to_working_floats(&param, gradient),
            param,
            residual: None,
        }
    }

    /// Returns all axes except the first, for a reduction with keepdims.
    pub(super) fn non_leading_axes(&self) -> Axes {
        let rank = self.param.shape().rank();
        let parts = self.param.dtype().is_complex().then_some(rank);
        keep((1..rank).chain(parts).collect::<Vec<_>>())
    }

    /// Returns a scalar in the weight's dtype. Equal nodes are deduplicated, so a scalar that a
    /// rule rebuilds for each weight is computed once.
    #[track_caller]
    pub fn scalar(&self, value: impl Operand<'g>) -> Expr<'g> {
        self.value.graph.scalar(working_dtype(&self.param), value)
    }
}

/// Converts `x`, which has the type of `param`, to the representation that a [`Weight`] uses.
fn to_working_floats<'g>(param: &Param, x: Expr<'g>) -> Expr<'g> {
    match x.is_complex() {
        true => x.graph.stack([x.real(), x.imag()], -1),
        false => x.cast(working_dtype(param)),
    }
}

fn working_dtype(param: &Param) -> DType {
    if param.dtype().real() == F64 { F64 } else { F32 }
}

/// Optimizer state that is added to `Params` once the whole update is known to be valid.
#[derive(Clone, Debug, Default)]
pub(super) struct PendingState(Vec<Param>);

impl PendingState {
    /// Returns the node of the state `param`, which is initialized to 0 unless it is in `params`.
    pub(super) fn declare_state<'g>(
        &mut self,
        g: &'g Graph,
        params: &Params,
        param: Param,
    ) -> Result<Expr<'g>> {
        let state = g.parameter(&param);
        if params.contains(param.name()) {
            params.find_and_validate_slot(&param, true)?;
        }
        self.0.push(param);
        Ok(state)
    }

    pub(super) fn insert_into(self, params: &mut Params) -> Result<()> {
        let missing: Vec<_> =
            self.0.iter().filter(|param| !params.contains(param.name())).collect();
        let zeros = |param: &&Param| Tensor::zeros(param.dtype(), param.shape());
        let values = missing.iter().map(zeros).collect::<Result<Vec<_>, _>>()?;
        for (param, value) in missing.into_iter().zip(values) {
            if !params.contains(param.name()) {
                params.insert(param.name(), value, ParamKind::State)?;
            }
        }
        for param in &self.0 {
            params.set_role(param.name(), Role::OptimizerState)?;
        }
        Ok(())
    }
}

/// The weights that a [`Solver`](super::Solver) updates, and its access to optimizer state.
#[derive(Debug)]
pub struct Step<'g, 'p> {
    gradients: Gradients<'g>,
    params: &'p Params,
    next: Update<'g>,
    /// The row mask that currently limits assignments.
    touched_rows: Option<Expr<'g>>,
}

impl<'g, 'p> Step<'g, 'p> {
    pub(super) fn new(gradients: Gradients<'g>, params: &'p Params) -> Self {
        Self { gradients, params, next: Update::new(), touched_rows: None }
    }

    /// Returns the weights.
    pub fn weights(&self) -> Vec<Weight<'g>> {
        self.gradients.weights.clone()
    }

    /// Converts a learning rate to an f64 scalar.
    ///
    /// # Errors
    /// If `rate` is a negative number, or an expression that is not a scalar.
    #[doc(alias = "learning_rate")]
    pub fn rate(&self, rate: impl Operand<'g>) -> Result<Expr<'g>> {
        let rate = self.gradients.graph.operand_to_expr(rate, F64)?;
        ensure!(rate.rank()? == 0, "the learning rate must be a scalar, got {}", rate.ty()?);
        check_finite_non_negative(&[("the learning rate", rate.as_splat_f64().unwrap_or(0.0))])?;
        Ok(rate.cast(F64))
    }

    /// Declares state with the weight's shape, stored as `name.WEIGHT` and initialized to 0.
    ///
    /// # Errors
    /// If a parameter of that name exists with a different type.
    pub fn state(&mut self, name: &str, weight: &Weight<'g>) -> Result<Expr<'g>> {
        self.declare_state(make_state_param(name, weight))
    }

    /// Declares state with one element for each row of the weight.
    pub(super) fn declare_row_state(
        &mut self,
        name: &str,
        weight: &Weight<'g>,
    ) -> Result<Expr<'g>> {
        let mut state = make_state_param(name, weight);
        let rows = weight.param.shape().rank().min(1);
        state.shape.iter_mut().skip(rows).for_each(|len| *len = 1);
        self.declare_state(state)
    }

    /// Limits the next assignments to the rows in which a weight's gradient is not all zeros.
    pub(super) fn skip_untouched_rows(&mut self, weight: Option<&Weight<'g>>) {
        self.touched_rows = weight
            .map(|w| w.gradient.not_equal(0.0).cast(F32).sum(w.non_leading_axes()).greater(0.0));
    }

    /// Returns the one-based step count of a weight, as an f64 scalar that is stored as
    /// `name.WEIGHT`.
    ///
    /// # Errors
    /// As for [`state`](Self::state).
    pub fn count(&mut self, name: &str, weight: &Weight<'g>) -> Result<Expr<'g>> {
        let step_count =
            self.declare_state(Param::new(make_state_param(name, weight).name(), F64, []))?;
        Ok(self.assign(step_count, step_count + 1.0))
    }

    /// Assigns `next` to a [state](Self::state), and returns `next`.
    pub fn assign(&mut self, state: Expr<'g>, next: Expr<'g>) -> Expr<'g> {
        let conditions = self.touched_rows.into_iter().chain(self.gradients.should_update);
        let value = conditions.fold(next, |next, condition| condition.select(next, state));
        self.next.assignments.push((state, value));
        next
    }

    /// Assigns `next` to a weight.
    pub fn set(&mut self, weight: &Weight<'g>, next: Expr<'g>) {
        let is_complex = weight.param.dtype().is_complex();
        let next = if is_complex { next.index(-1, 0).complex(next.index(-1, 1)) } else { next };
        let (rounded, touched_rows) = (next.cast(weight.param.dtype()), self.touched_rows);
        self.touched_rows =
            touched_rows.map(|rows| if is_complex { rows.index(-1, 0) } else { rows });
        _ = self.assign(self.gradients.graph.parameter(&weight.param), rounded);
        self.touched_rows = touched_rows;
        if let Some(residual) = weight.residual {
            _ = self.assign(residual, next - rounded.cast(F32));
        }
    }

    /// Returns the value of each weight after the assignments so far.
    pub(super) fn collect_next_values(&self) -> Result<Vec<Expr<'g>>> {
        let assigned =
            self.next.assignments.iter().map(|&(target, value)| Ok((target.id()?, value)));
        let assigned = assigned.collect::<Result<FxHashMap<_, _>>>()?;
        let get_next =
            |current: Expr<'g>| current.id().map(|id| *assigned.get(&id).unwrap_or(&current));
        let get_next_weight = |w: &Weight<'g>| {
            let next = to_working_floats(&w.param, get_next(w.value.graph.parameter(&w.param))?);
            w.residual.map_or(Ok(next), |residual| Ok(next + get_next(residual)?))
        };
        self.gradients.weights.iter().map(get_next_weight).collect()
    }

    fn declare_state(&mut self, param: Param) -> Result<Expr<'g>> {
        self.gradients.pending_state.declare_state(self.gradients.graph, self.params, param)
    }

    pub(super) fn into_update(self) -> Result<(Update<'g>, PendingState)> {
        let Gradients { graph, loss, is_valid_step, unconditional_updates, pending_state, .. } =
            self.gradients;
        let mut update = unconditional_updates.and(self.next);
        let state_update_count = graph.state_update_count();
        update.trained_passes.push(TrainedPass { graph, state_update_count, loss, is_valid_step });
        update.resolve_assignments(&[])?;
        Ok((update, pending_state))
    }
}

pub(super) fn make_state_param(name: &str, weight: &Weight<'_>) -> Param {
    let param = &weight.param;
    let parts = &[2][..usize::from(param.dtype().is_complex())];
    Param::new(
        &format!("{name}.{}", param.name()),
        working_dtype(param),
        [param.shape(), parts].concat(),
    )
}

/// Returns `state * decay_factor`, with subnormal state flushed to 0. Rounding would otherwise keep
/// it subnormal permanently, and subnormal arithmetic is many times slower.
pub(super) fn decay_state(state: Expr<'_>, decay_factor: f64) -> Expr<'_> {
    flush_subnormals(state, state.abs()) * decay_factor
}

/// Like [`decay_state`], for state that is never negative.
pub(super) fn decay_non_negative_state(state: Expr<'_>, decay_factor: f64) -> Expr<'_> {
    flush_subnormals(state, state) * decay_factor
}

fn flush_subnormals<'g>(state: Expr<'g>, magnitude: Expr<'g>) -> Expr<'g> {
    let is_double = matches!(state.dtype(), Ok(F64));
    let min_normal = if is_double { f64::MIN_POSITIVE } else { f32::MIN_POSITIVE.into() };
    // A select on `greater` is one instruction in a fused region.
    state.full_like(min_normal).greater(magnitude).select(0.0, state)
}
