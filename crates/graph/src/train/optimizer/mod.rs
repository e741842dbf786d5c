//! Optimizers, with PyTorch's formulas and defaults.
//!
//! An optimizer, or [`Solver`], turns a loss into an [`Update`], which becomes part of the compiled
//! step. Its state is stored in [`Params`], so a checkpoint of those resumes training exactly.
//!
//! A learning rate is a number, or a scalar expression: use an input to change it at each step
//! without recompiling, or let [`Scheduled`] compute it from the number of updates.
//!
//! ```
//! use tensor_graph::prelude::*;
//!
//! let mut params = Params::new();
//! let w = params.add("w", F64, [1], Init::Zeros)?;
//! let g = Graph::new();
//! let loss = (g.parameter(&w) - 3.0).square().sum(..);
//! let update = Sgd::new(g.input("rate", F64, shape![])).minimize(loss, &mut params)?;
//! let mut runner = g.program([loss]).with(update).compile()?.runner();
//!
//! let rate = schedule::cosine(0.5, 0.0, 10);
//! for step in 0..10 {
//!     runner.step(&mut params, [("rate", &Tensor::scalar(rate(step)))])?;
//! }
//! assert_eq!(params.value("w")?.item::<f64>()?, 3.0);
//! # Ok::<(), tensor_graph::Error>(())
//! ```

mod adam_adagrad_rmsprop;
mod ema;
mod gradients;
mod lbfgs;
mod line_search;
mod mixed_precision;
mod muon;
pub mod schedule;
mod scheduled;
mod sgd;
mod step;

pub use adam_adagrad_rmsprop::{AdaGrad, Adam, RmsProp};
pub use ema::Ema;
pub use gradients::Gradients;
pub use lbfgs::{Lbfgs, Outcome, Stop};
pub use muon::Muon;
pub use scheduled::Scheduled;
pub use sgd::{BarzilaiBorwein, Sgd};
pub use step::{Step, Weight};

use crate::error::ensure;
use crate::{Expr, Params, Result, Update};

/// An optimizer: a rule that updates weights from their gradients.
#[doc(alias = "Optimizer")]
pub trait Solver<'g> {
    /// Assigns the next value of each weight in `step`, and of its optimizer state.
    ///
    /// # Errors
    /// If an option is invalid, or existing state has the wrong type.
    fn update(&self, step: &mut Step<'g, '_>) -> Result<()>;

    /// Builds an update that minimizes `loss`, for every trainable parameter that it depends on.
    ///
    /// # Errors
    /// As for [`Gradients::of`] and [`apply`](Self::apply).
    #[track_caller]
    fn minimize(&self, loss: Expr<'g>, params: &mut Params) -> Result<Update<'g>> {
        self.apply(Gradients::of(loss, params)?, params)
    }

    /// Builds an update from `gradients`, including the [state updates](crate::Graph::assign) of
    /// the forward passes that the loss or the program's outputs depend on. Missing optimizer state
    /// is added to `params`. Existing state, as after loading a checkpoint, is kept.
    ///
    /// # Errors
    /// As for [`update`](Self::update), or if a gradient is poisoned or `gradients` is empty. On
    /// error, `params` is unchanged.
    #[track_caller]
    #[doc(alias = "apply_gradients")]
    fn apply(&self, gradients: Gradients<'g>, params: &mut Params) -> Result<Update<'g>> {
        let g = gradients.graph;
        let (update, pending_state) = g.try_define("solver", || {
            gradients.check_selection()?;
            let mut step = Step::new(gradients, params);
            self.update(&mut step)?;
            step.into_update()
        })?;
        pending_state.insert_into(params)?;
        Ok(update)
    }
}

macro_rules! impl_solver_for_pointers {
    ($($pointer:ty),*) => {$(
        impl<'g, S: Solver<'g> + ?Sized> Solver<'g> for $pointer {
            fn update(&self, step: &mut Step<'g, '_>) -> Result<()> {
                (**self).update(step)
            }

            fn minimize(&self, loss: Expr<'g>, params: &mut Params) -> Result<Update<'g>> {
                (**self).minimize(loss, params)
            }

            fn apply(&self, gradients: Gradients<'g>, params: &mut Params) -> Result<Update<'g>> {
                (**self).apply(gradients, params)
            }
        }
    )*};
}

impl_solver_for_pointers!(&S, Box<S>);

/// Checks that each named option is finite and non-negative.
fn check_finite_non_negative(options: &[(&str, f64)]) -> Result<()> {
    for (name, value) in options {
        ensure!(
            (0.0..f64::INFINITY).contains(value),
            "{name} must be finite and non-negative, got {value}"
        );
    }
    Ok(())
}

/// Checks that the decay rate of a moving average is in `0..1`.
fn check_decay_rate(name: &str, value: f64) -> Result<()> {
    ensure!((0.0..1.0).contains(&value), "{name} must be at least 0 and below 1, got {value}");
    Ok(())
}
