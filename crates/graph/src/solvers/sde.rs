//! The Euler-Maruyama method for stochastic differential equations.

use tensor_core::DType::{F32, F64};

use super::check_times;
use crate::error::ensure;
use crate::{Dims, Expr, Result};

/// Solves the Itô equation `dy = drift(t, y) dt + diffusion(t, y) dW` with fixed steps. It requires
/// the feature `solvers`.
///
/// Each run samples a new Brownian path, as does each element of a [`vmap`](crate::Graph::vmap).
/// Derivatives are pathwise.
///
/// ```
/// use tensor_graph::prelude::*;
///
/// // A thousand paths of geometric Brownian motion, at the times 0, 0.5 and 1.
/// let g = Graph::new();
/// let (start, times) = (g.ones(F64, [1000]), g.linspace(F64, 0.0, 1.0, 3));
/// let paths = EulerMaruyama::new(50).solve(|_, y| Ok(0.05 * y), |_, y| Ok(0.2 * y), start, times)?;
/// assert_eq!(paths.shape()?, shape![3, 1000]);
/// # Ok::<(), tensor_graph::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
#[doc(alias = "sde")]
pub struct EulerMaruyama {
    steps_per_interval: usize,
}

impl EulerMaruyama {
    /// Creates a solver that takes `steps_per_interval` equal steps between consecutive times.
    pub fn new(steps_per_interval: usize) -> Self {
        Self { steps_per_interval }
    }

    /// Returns the state at each of `times`, stacked along a new axis 0. `initial_state` is the
    /// state at `times[0]`. The run fails unless `times` are finite and non-decreasing.
    ///
    /// If `diffusion` returns a shape that broadcasts to the state's, each element has its own
    /// Brownian motion. If it returns the state's shape followed by `m`, it is a matrix that
    /// multiplies `m` Brownian motions.
    ///
    /// # Errors
    /// If `steps_per_interval` is 0, the state is not f32 or f64, `times` is not a vector of that
    /// dtype, a closure fails or returns another type, or an expression is poisoned.
    #[track_caller]
    pub fn solve<'g>(
        self,
        drift: impl FnOnce(Expr<'g>, Expr<'g>) -> Result<Expr<'g>>,
        diffusion: impl FnOnce(Expr<'g>, Expr<'g>) -> Result<Expr<'g>>,
        initial_state: Expr<'g>,
        times: Expr<'g>,
    ) -> Result<Expr<'g>> {
        let (g, caller_scope) = (times.graph, times.graph.current_scope());
        g.try_define("solve_sde", || {
            let (ty, step_count) = (initial_state.ty()?, self.steps_per_interval);
            ensure!(step_count > 0, "`steps_per_interval` must be at least 1, got 0");
            ensure!(matches!(ty.dtype, F32 | F64), "`initial_state` must be f32 or f64, got {ty}");
            let times = check_times(times, ty.dtype, false)?;
            let take_step = |time: Expr<'g>, step_size: Expr<'g>, y: Expr<'g>| {
                let (slope, volatility) = g.invoke_callback(&caller_scope, || {
                    Ok((drift(time, y)?, diffusion(time, y)?))
                })?;
                let (slope_type, shape) = (slope.ty()?, volatility.shape()?);
                let broadcasts =
                    |shape: &Dims| shape.broadcast(&ty.shape).is_ok_and(|all| all == ty.shape);
                ensure!(
                    broadcasts(&slope_type.shape),
                    "`drift` must return {ty}, got {slope_type}"
                );
                let noise = match shape.split_last() {
                    Some((&count, rows)) if rows == &ty.shape[..] => {
                        volatility.matmul(g.normal(ty.dtype, [count]))
                    }
                    _ => {
                        ensure!(
                            broadcasts(&shape),
                            "`diffusion` must return the shape {}, optionally followed by the \
                             number of Brownian motions, got {shape}",
                            ty.shape
                        );
                        volatility * g.normal(ty.dtype, &ty.shape)
                    }
                };
                // The square root has no derivative at a repeated time.
                let is_empty = step_size.equal(0.0);
                let deviation = is_empty.select(0.0, is_empty.select(1.0, step_size).sqrt());
                Ok(y + step_size * slope + deviation * noise)
            };
            let step_sizes = times.diff(0) / step_count;
            let intervals = (times.narrow(0, 0, step_sizes.dim(0)), step_sizes);
            let (_, states) =
                g.scan_typed(initial_state).over(intervals).run(|y, (start, size)| {
                    let step_times = start + size * g.arange(ty.dtype, step_count);
                    let steps = g.scan_typed(y).over(step_times);
                    let (y, ()) = steps.run(|y, time| Ok((take_step(time, size, y)?, ())))?;
                    Ok((y, y))
                })?;
            let all_states = g.concat([initial_state.unsqueeze(0), states], 0);
            all_states.id().map(|_| all_states)
        })
    }
}
