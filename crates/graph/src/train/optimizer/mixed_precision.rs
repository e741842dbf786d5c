//! Mixed-precision training: master-weight residuals and dynamic loss scaling.

use std::f64::consts::LN_2;

use tensor_core::DType::{F16, F32, F64, I64};

use super::Gradients;
use super::step::make_state_param;
use crate::{Expr, Param, Params, Result};

/// The initial loss scale is 2 to this power, the largest power of 2 in f16.
const INITIAL_SCALE_EXPONENT: i64 = 15;
/// The loss scale doubles after this many steps without an overflow.
const GROWTH_INTERVAL: i64 = 2000;
/// The bound on the absolute value of the loss scale's exponent.
const MAX_SCALE_EXPONENT: i64 = 60;

impl<'g> Gradients<'g> {
    /// Like [`of`](Self::of), with mixed precision: an f16 or bf16 model then trains like an f32
    /// one.
    ///
    /// - The optimizer updates each weight in f32. The rounding residual is stored as the state
    ///   `mixed.remainder.WEIGHT`, so that small updates accumulate.
    /// - If the loss or a weight is f16, the loss is scaled, so that small gradients do not
    ///   underflow. A step in which a gradient overflows is skipped: it divides the scale by 2,
    ///   and changes no weight, optimizer state or running statistic. The scale doubles
    ///   after 2,000 steps without an overflow.
    ///
    /// ```
    /// use tensor_graph::prelude::*;
    ///
    /// let mut params = Params::new();
    /// let layer = Linear::new(&mut params, Spec::new("layer").dtype(F16), 3, 1)?;
    /// let g = Graph::new();
    /// let loss = layer.forward(g.input("x", F16, [8, 3])).mse(g.input("y", F16, [8, 1]));
    /// let update = Adam::new(1e-3).apply(Gradients::mixed(loss, &params)?, &mut params)?;
    /// # Ok::<(), tensor_graph::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`of`](Self::of), or if state in `params` has the wrong type.
    #[track_caller]
    #[doc(alias = "amp", alias = "GradScaler")]
    pub fn mixed(loss: Expr<'g>, params: &Params) -> Result<Self> {
        let (g, mut gradients) = (loss.graph, Self::of(loss, params)?);
        if loss.dtype()? == F16 || loss.parameters()?.iter().any(|(param, _)| param.dtype() == F16)
        {
            gradients = Self::with_loss_scaling(loss, &gradients.weights[0].param, params)?;
        }
        for weight in gradients.weights.iter_mut().filter(|weight| weight.param.dtype().is_half()) {
            let residual = gradients.pending_state.declare_state(
                g,
                params,
                make_state_param("mixed.remainder", weight),
            )?;
            (weight.value, weight.residual) = (weight.value + residual, Some(residual));
        }
        Ok(gradients)
    }

    /// Applies dynamic loss scaling. The scale's state is named after the `first` weight.
    #[track_caller]
    fn with_loss_scaling(loss: Expr<'g>, first: &Param, params: &Params) -> Result<Self> {
        let g = loss.graph;
        let states = ["halvings", "finite_steps"]
            .map(|part| Param::new(&format!("mixed.{part}.{}", first.name()), I64, []));
        let [halvings, finite_steps] = states.each_ref().map(|state| g.parameter(state));
        let scale =
            ((g.scalar(I64, INITIAL_SCALE_EXPONENT) - halvings).cast(F64) * LN_2).exp().cast(F32);
        let mut gradients = Self::from_scaled_loss(Some(scale.cast(loss.dtype()?)), loss, params)?;
        for state in states {
            gradients.pending_state.declare_state(g, params, state).map(drop)?;
        }
        let probe = gradients
            .weights
            .iter()
            .fold(g.scalar(F32, 0.0), |sum, weight| sum + weight.gradient.sum(..).cast(F32));
        let (is_finite, should_grow) =
            (probe.is_finite(), finite_steps.greater_equal(GROWTH_INTERVAL - 1));
        let next = is_finite.select(halvings - should_grow.cast(I64), halvings + 1);
        gradients.unconditional_updates.assignments.extend([
            (
                halvings,
                next.clamp(
                    INITIAL_SCALE_EXPONENT - MAX_SCALE_EXPONENT,
                    INITIAL_SCALE_EXPONENT + MAX_SCALE_EXPONENT,
                ),
            ),
            (finite_steps, (is_finite & !should_grow).select(finite_steps + 1, 0)),
        ]);
        (gradients.should_update, gradients.is_valid_step) = (Some(is_finite), Some(is_finite));
        Ok(gradients.map(|weight| weight.gradient * weight.scalar(1.0 / scale)))
    }
}
