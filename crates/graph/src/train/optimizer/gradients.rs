//! Gradient transformations that precede an optimizer step.

use tensor_core::DType::{F64, I64};
use tensor_core::Shape;

use super::step::{PendingState, make_state_param};
use super::{Weight, check_finite_non_negative};
use crate::error::ensure;
use crate::{Error, Expr, Graph, Param, ParamKind, Params, Result, Update};

/// The gradients of trainable parameters, which can be transformed before an optimizer
/// [applies](super::Solver::apply) them. Transformations take effect in call order.
///
/// ```
/// use tensor_graph::prelude::*;
///
/// let mut params = Params::new();
/// let layer = Linear::new(&mut params, "layer", 3, 1)?;
/// let g = Graph::new();
/// let loss = layer.forward(g.input("x", F32, [8, 3])).mse(g.input("y", F32, [8, 1]));
///
/// let gradients = Gradients::of(loss, &params)?.clip_norm(1.0).l2(1e-4);
/// let update = Sgd::new(0.1).momentum(0.9).apply(gradients, &mut params)?;
/// # Ok::<(), tensor_graph::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Gradients<'g> {
    pub(super) graph: &'g Graph,
    pub(super) weights: Vec<Weight<'g>>,
    /// Whether the optimizer updates in this step. `None` means always.
    pub(super) should_update: Option<Expr<'g>>,
    /// False in a step that is skipped because a gradient overflowed. `None` means true.
    pub(super) is_valid_step: Option<Expr<'g>>,
    /// `None` if the gradients come from `backward`.
    pub(crate) loss: Option<Expr<'g>>,
    /// The deferred error of an [`only`](Self::only) that matched nothing.
    selection_error: Option<Error>,
    accumulates: bool,
    /// Assignments that apply in every step, regardless of `should_update`.
    pub(super) unconditional_updates: Update<'g>,
    pub(super) pending_state: PendingState,
}

impl<'g> Gradients<'g> {
    /// Differentiates the scalar `loss` with respect to each trainable float parameter that it
    /// reaches. Gradients do not flow through [`stop_gradient`](Expr::stop_gradient), `round` or a
    /// comparison.
    ///
    /// # Errors
    /// If it reaches none, a parameter of `loss` is not in `params`, a [`Params::freeze`] matched
    /// nothing, or as for [`Expr::grad`].
    #[track_caller]
    pub fn of(loss: Expr<'g>, params: &Params) -> Result<Self> {
        Self::from_scaled_loss(None, loss, params)
    }

    #[track_caller]
    pub(super) fn from_scaled_loss(
        factor: Option<Expr<'g>>,
        loss: Expr<'g>,
        params: &Params,
    ) -> Result<Self> {
        params.check_freeze_matched()?;
        let found = loss.compute_trainable_gradients(factor, params)?.into_iter();
        let weights: Vec<_> = found.map(|(param, gradient)| Weight::new(param, gradient)).collect();
        ensure!(
            !weights.is_empty(),
            "the loss's gradient reaches no trainable parameter; check that it depends on one \
             that is not frozen or behind `stop_gradient`"
        );
        Ok(Self { loss: Some(loss), ..Self::new(loss.graph, weights) })
    }

    /// Returns the gradients that [`Expr::backward`] stored in `params`, as constants of `graph`.
    ///
    /// # Errors
    /// If no trainable parameter has a gradient, or a [`Params::freeze`] matched nothing.
    pub fn from_backward(graph: &'g Graph, params: &Params) -> Result<Self> {
        params.check_freeze_matched()?;
        let trainable = params.slots.iter().filter(|slot| slot.kind == ParamKind::Trainable);
        let weights: Vec<_> = trainable
            .filter_map(|slot| {
                Some(Weight::new(slot.param.clone(), graph.constant(slot.gradient.as_ref()?)))
            })
            .collect();
        ensure!(!weights.is_empty(), "no parameter has a gradient: call `backward` first");
        Ok(Self::new(graph, weights))
    }

    fn new(graph: &'g Graph, weights: Vec<Weight<'g>>) -> Self {
        Self {
            graph,
            weights,
            should_update: None,
            is_valid_step: None,
            loss: None,
            selection_error: None,
            accumulates: false,
            unconditional_updates: Update::new(),
            pending_state: PendingState::default(),
        }
    }

    /// Returns each weight, with its gradient.
    pub fn weights(&self) -> &[Weight<'g>] {
        &self.weights
    }

    /// Returns the global L2 norm of all gradients, as an f64 scalar.
    #[track_caller]
    #[doc(alias = "global_norm")]
    pub fn norm(&self) -> Expr<'g> {
        let (g, gradients) = (self.graph, || self.weights.iter().map(|w| w.gradient.cast(F64)));
        g.define("gradient norm", || {
            self.check_selection()?;
            // The square of an f32 neither overflows nor underflows in f64, so one pass suffices.
            if self.weights.iter().all(|w| w.param.dtype().real() != F64) {
                return Ok(sum_all_elements(g, gradients().map(Expr::square)).sqrt());
            }
            Ok(g.stack(gradients().map(|x| x.norm(2.0, ..)).collect::<Vec<_>>(), 0).norm(2.0, ..))
        })
    }

    /// Keeps the parameters whose names match `predicate`, to give each group its own optimizer.
    /// If none matches, applying an optimizer to the result is an error.
    #[doc(alias = "param_groups")]
    pub fn only(mut self, mut predicate: impl FnMut(&str) -> bool) -> Self {
        let removed: Vec<_> =
            self.weights.extract_if(.., |weight| !predicate(weight.param.name())).collect();
        if let ([], [first, ..]) = (&self.weights[..], &removed[..]) {
            self.selection_error = Some(Error::Invalid(format!(
                "the `predicate` of `Gradients::only` matches none of the {} parameters with a \
                 gradient, such as `{}`",
                removed.len(),
                first.param.name()
            )));
        }
        self
    }

    pub(super) fn check_selection(&self) -> Result<()> {
        self.selection_error.clone().map_or(Ok(()), Err)
    }

    /// Replaces each gradient with another of its type.
    #[track_caller]
    pub fn map(self, gradient: impl Fn(&Weight<'g>) -> Expr<'g>) -> Self {
        self.map_gradients("map", ("", 0.0), gradient)
    }

    /// Adds the gradient of the penalty `strength * sum(|w|)`.
    #[track_caller]
    pub fn l1(self, strength: f64) -> Self {
        self.map_gradients("l1", ("`strength`", strength), |w| {
            w.gradient + w.value.sign() * strength
        })
    }

    /// Adds the gradient of the penalty `strength / 2 * sum(w²)`: PyTorch's `weight_decay`.
    #[track_caller]
    #[doc(alias = "weight_decay")]
    pub fn l2(self, strength: f64) -> Self {
        self.map_gradients("l2", ("`strength`", strength), |w| w.gradient + w.value * strength)
    }

    /// Clamps each element to `-limit..=limit`.
    #[track_caller]
    #[doc(alias = "clip_grad_value")]
    pub fn clip_value(self, limit: f64) -> Self {
        self.map_gradients("clip_value", ("`limit`", limit), |w| w.gradient.clamp(-limit, limit))
    }

    /// Scales all gradients down together, if their [`norm`](Self::norm) is above `limit`.
    #[track_caller]
    #[doc(alias = "clip_grad_norm", alias = "clip_by_global_norm")]
    pub fn clip_norm(self, limit: f64) -> Self {
        let scale = (limit / (self.norm() + 1e-6)).minimum(1.0);
        self.map_gradients("clip_norm", ("`limit`", limit), |w| w.gradient * w.scalar(scale))
    }

    /// Skips each step whose [`norm`](Self::norm) is infinite or NaN: it changes no weight, optimizer
    /// state or running statistic. Call it before [`accumulate`](Self::accumulate).
    #[track_caller]
    #[doc(alias = "apply_if_finite")]
    pub fn skip_non_finite(self) -> Self {
        let is_finite = self.graph.define("skip_non_finite", || {
            ensure!(
                !self.accumulates,
                "call it before `accumulate`, whose sums would stay non-finite"
            );
            Ok(self.norm().is_finite())
        });
        let [should_update, is_valid_step] = [self.should_update, self.is_valid_step]
            .map(|condition| Some(condition.map_or(is_finite, |condition| condition & is_finite)));
        Self { should_update, is_valid_step, ..self }
    }

    /// Accumulates gradients: the optimizer updates once every `steps` steps, with their mean.
    ///
    /// # Errors
    /// If `steps` is 0, accumulation is already enabled, or state in `params` has the wrong type.
    #[track_caller]
    pub fn accumulate(mut self, steps: u32, params: &Params) -> Result<Self> {
        let g = self.graph;
        g.try_define("accumulate", || {
            ensure!(steps > 0, "`steps` must be at least 1, got 0");
            ensure!(
                !self.accumulates,
                "gradient accumulation is already enabled; call `accumulate` only once"
            );
            let Some(first) = self.weights.first() else { return Ok(self) };
            let counter = Param::new(
                &format!("accumulated.count.{}", first.param.name()),
                I64,
                Shape::default(),
            );
            let step_count = self.pending_state.declare_state(g, params, counter)?;
            let should_update = (step_count + 1).greater_equal(i64::from(steps));
            // A step whose scaled gradients overflow does not count.
            let is_valid_step = self.is_valid_step;
            let next = |state, value| {
                (
                    state,
                    is_valid_step.map_or(value, |is_valid_step| is_valid_step.select(value, state)),
                )
            };
            self.unconditional_updates
                .assignments
                .push(next(step_count, should_update.select(0, step_count + 1)));
            for weight in &mut self.weights {
                let earlier = self.pending_state.declare_state(
                    g,
                    params,
                    make_state_param("accumulated.sum", weight),
                )?;
                let sum = earlier + weight.gradient;
                self.unconditional_updates
                    .assignments
                    .push(next(earlier, should_update.select(0.0, sum)));
                weight.gradient = sum / weight.scalar(step_count + 1);
            }
            Ok(Self {
                should_update: Some(
                    is_valid_step
                        .map_or(should_update, |is_valid_step| is_valid_step & should_update),
                ),
                accumulates: true,
                ..self
            })
        })
    }

    #[track_caller]
    fn map_gradients(
        mut self,
        op: &'static str,
        (argument, value): (&str, f64),
        gradient: impl Fn(&Weight<'g>) -> Expr<'g>,
    ) -> Self {
        for weight in &mut self.weights {
            let changed = || {
                check_finite_non_negative(&[(argument, value)])?;
                let (name, changed) = (weight.param.name(), gradient(weight));
                let (expected, actual) = (weight.value.ty()?, changed.ty()?);
                ensure!(
                    expected == actual,
                    "the gradient of `{name}` must be {expected}, got {actual}"
                );
                Ok(changed)
            };
            weight.gradient = self.graph.define(op, changed);
        }
        self
    }
}

/// Returns the sum of all elements of all `parts`, which are f64.
pub(super) fn sum_all_elements<'g>(
    g: &'g Graph,
    parts: impl Iterator<Item = Expr<'g>>,
) -> Expr<'g> {
    parts.fold(g.scalar(F64, 0.0), |total, part| total.add_skipping_zero(part.sum(..)))
}
