//! Adaptive solvers of initial value problems.
//!
//! | module | responsibility |
//! | --- | --- |
//! | `methods` | one step, with its error estimate and its interpolant |
//! | `controller` | step size selection |
//! | `integrate` | the loops over output times and steps, and events |

mod controller;
mod integrate;
mod methods;
mod stability;

use tensor_core::DType::F64;

use self::controller::StepController;
use self::integrate::{Event, Integrator};
use self::stability::StabilityLimit;
use super::state::StateLayout;
use super::{check_times, get_epsilon, validate_tolerances};
use crate::error::ensure;
use crate::expr::{TracedFunction, check_same_structure, replace_leaves};
use crate::{Dim, Expr, ExprTree, Result, shape};

/// The method of an [`OdeSolver`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OdeMethod {
    /// The explicit Runge-Kutta method of Dormand and Prince, of order 5.
    #[default]
    #[doc(alias = "RK45")]
    Dopri5,
    /// Hairer and Wanner's L-stable Rosenbrock method of order 4, for stiff problems. Each step
    /// computes and factorizes the dense Jacobian.
    Rodas4,
}

/// The sign changes of an event function that stop an integration.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Crossing {
    /// From negative to zero or positive.
    Rising,
    /// From positive to zero or negative.
    Falling,
    /// In either direction.
    Any,
}

/// An adaptive solver of `dy/dt = derivative(t, y)`. It requires the feature `solvers`.
///
/// The state is a real or complex tensor of any shape, or any other [`ExprTree`]. The solution has
/// derivatives of every order, in both modes, with respect to the initial state, the times and
/// whatever `derivative` captures. Under [`vmap`](crate::Graph::vmap), each system has its own step
/// sizes. An integration that cannot meet the tolerances fails the run.
///
/// ```
/// use tensor_graph::prelude::*;
///
/// // A harmonic oscillator, and the derivative of its final position by its frequency.
/// let g = Graph::new();
/// let frequency = g.scalar(F64, 2.0).variable();
/// let start = (g.scalar(F64, 1.0), g.scalar(F64, 0.0));
/// let solution = OdeSolver::new(OdeMethod::Dopri5).solve(
///     |_, (position, velocity)| Ok((velocity, -frequency.square() * position)),
///     start,
///     g.linspace(F64, 0.0, 1.0, 11),
/// )?;
/// assert_eq!(solution.states.0.shape()?, shape![11]);
/// let sensitivity = solution.final_state.0.grad(frequency)?.value()?.item::<f64>()?;
/// assert!((sensitivity + 2_f64.sin()).abs() < 1e-4);
/// # Ok::<(), tensor_graph::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
#[doc(alias = "solve_ivp", alias = "odeint", alias = "diffeqsolve")]
pub struct OdeSolver {
    method: OdeMethod,
    tolerances: Option<[f64; 2]>,
    max_steps: usize,
    max_step_size: f64,
    allows_failure: bool,
}

/// The results of an [`OdeSolver`] for a state of type `T`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OdeSolution<'g, T> {
    /// The state at each output time, along a new axis 0. It is NaN after an event.
    pub states: T,
    /// The time of the event, or else the last output time.
    pub final_time: Expr<'g>,
    /// The state at `final_time`.
    pub final_state: T,
    /// Whether an event stopped the integration, as a bool.
    pub has_event: Expr<'g>,
    /// The number of steps, accepted or rejected, as an i64.
    pub step_count: Expr<'g>,
}

/// A user's function of the time and the leaves of the state.
type LeafFunction<'a, 'g> = Box<dyn FnOnce(Expr<'g>, &[Expr<'g>]) -> Result<Vec<Expr<'g>>> + 'a>;

impl Default for OdeSolver {
    fn default() -> Self {
        Self::new(OdeMethod::default())
    }
}

impl OdeSolver {
    /// Creates a solver with the default options.
    pub fn new(method: OdeMethod) -> Self {
        let (max_steps, max_step_size) = (10_000, f64::INFINITY);
        Self { method, tolerances: None, max_steps, max_step_size, allows_failure: false }
    }

    /// Limits the root mean square of each step's error, in units of `absolute + relative * |y|`,
    /// to 1. The defaults are 1e-6 and 1e-9 for f64, and 1e-4 and 1e-6 for f32.
    #[doc(alias = "rtol", alias = "atol")]
    pub fn tolerances(self, relative: f64, absolute: f64) -> Self {
        Self { tolerances: Some([relative, absolute]), ..self }
    }

    /// Limits the number of steps between two consecutive output times. The default is 10,000. A
    /// gradient stores about `2 * sqrt(max_steps)` states, besides a few for each output time.
    pub fn max_steps(self, max_steps: usize) -> Self {
        Self { max_steps, ..self }
    }

    /// Limits the size of a step, so that none can skip a short pulse or two sign changes of an
    /// event function.
    #[doc(alias = "max_step", alias = "dtmax")]
    pub fn max_step_size(self, max_step_size: f64) -> Self {
        Self { max_step_size, ..self }
    }

    /// Makes an integration that fails give NaN at the times that it did not reach, instead of
    /// failing the run.
    pub fn or_nan(self) -> Self {
        Self { allows_failure: true, ..self }
    }

    /// Integrates from `initial_state` at `times[0]`, and interpolates the state at each of
    /// `times`. The run fails unless they are finite, and non-decreasing or non-increasing.
    /// `derivative` is traced once.
    ///
    /// # Errors
    /// If an option is invalid, the state is not all f32 or all f64 (or their complex dtypes),
    /// `times` is not a vector of that dtype, `derivative` fails or does not return the type of
    /// the state, or an expression is poisoned.
    #[track_caller]
    pub fn solve<'g, T: ExprTree<'g>>(
        self,
        derivative: impl FnOnce(Expr<'g>, T) -> Result<T>,
        initial_state: T,
        times: Expr<'g>,
    ) -> Result<OdeSolution<'g, T>> {
        let derivative = adapt_derivative(derivative, &initial_state);
        let solution = self.solve_leaves(derivative, None, initial_state.to_leaves(), times)?;
        Ok(solution.into_tree(&initial_state))
    }

    /// Integrates like [`solve`](Self::solve), but stops at the first `crossing` of zero by the
    /// scalar `event(t, y)`. A zero at the initial time is not a crossing. The time and the state
    /// of the event are differentiable.
    ///
    /// ```
    /// use tensor_graph::prelude::*;
    ///
    /// // A ball falls from a height of 5.
    /// let g = Graph::new();
    /// let solution = OdeSolver::default().solve_until(
    ///     |_, [_, velocity]| Ok([velocity, velocity.full_like(-10.0)]),
    ///     Crossing::Falling,
    ///     |_, [height, _]| Ok(height),
    ///     [g.scalar(F64, 5.0), g.scalar(F64, 0.0)],
    ///     g.linspace(F64, 0.0, 3.0, 2),
    /// )?;
    /// assert!((solution.final_time.value()?.item::<f64>()? - 1.0).abs() < 1e-9);
    /// # Ok::<(), tensor_graph::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`solve`](Self::solve), or if `event` fails or does not return a real scalar.
    #[track_caller]
    pub fn solve_until<'g, T: ExprTree<'g>>(
        self,
        derivative: impl FnOnce(Expr<'g>, T) -> Result<T>,
        crossing: Crossing,
        event: impl FnOnce(Expr<'g>, T) -> Result<Expr<'g>>,
        initial_state: T,
        times: Expr<'g>,
    ) -> Result<OdeSolution<'g, T>> {
        let derivative = adapt_derivative(derivative, &initial_state);
        let event = Some((crossing, adapt_to_leaves(event, &initial_state)));
        let solution = self.solve_leaves(derivative, event, initial_state.to_leaves(), times)?;
        Ok(solution.into_tree(&initial_state))
    }

    #[track_caller]
    fn solve_leaves<'g>(
        self,
        derivative: LeafFunction<'_, 'g>,
        event: Option<(Crossing, LeafFunction<'_, 'g>)>,
        initial_leaves: Vec<Expr<'g>>,
        times: Expr<'g>,
    ) -> Result<OdeSolution<'g, Vec<Expr<'g>>>> {
        let (g, caller_scope) = (times.graph, times.graph.current_scope());
        g.try_define("solve_ode", || {
            let layout = StateLayout::new(initial_leaves.clone(), "`initial_state`")?;
            let times = check_times(times, layout.dtype, true)?;
            let initial_state = layout.pack_components(&initial_leaves);
            let arguments = [&[times.index(0, 0)], &initial_state[..]].concat();
            let call_with_leaves = |function: LeafFunction<'_, 'g>, arguments: &[Expr<'g>]| {
                let leaves = layout.unpack_components(&arguments[1..])?;
                let variables: Vec<_> = leaves.iter().map(|x| x.variable()).collect();
                g.invoke_callback(&caller_scope, || function(arguments[0], &variables))
            };
            let derivative = TracedFunction::trace(g, &arguments, |arguments| {
                let slopes = call_with_leaves(derivative, arguments)?;
                layout.check_result_types(&slopes, "`derivative`")?;
                Ok(layout.pack_components(&slopes))
            })?;
            let trace_event = |(crossing, event)| {
                let function = TracedFunction::trace(g, &arguments, |arguments| {
                    let value = call_with_leaves(event, arguments)?[0];
                    let (ty, dtype) = (value.ty()?, layout.dtype);
                    let is_scalar = ty.dtype == dtype && ty.shape.count() == Dim::ONE;
                    ensure!(is_scalar, "`event` must return a single {dtype}, got {ty}");
                    Ok(vec![value.reshape(shape![])])
                });
                function.map(|function| Event { crossing, function })
            };
            let integrator = Integrator {
                method: self.method,
                controller: self.create_controller(&layout, times)?,
                event: event.map(trace_event).transpose()?,
                stability_limit: match self.method {
                    OdeMethod::Dopri5 => {
                        StabilityLimit::estimate(&derivative, arguments[0], &initial_state)
                    }
                    OdeMethod::Rodas4 => None,
                },
                layout: &layout,
                derivative,
                times,
            };
            integrator.integrate(initial_state, self.allows_failure)
        })
    }

    fn create_controller<'g>(
        self,
        layout: &StateLayout<'g>,
        times: Expr<'g>,
    ) -> Result<StepController<'g>> {
        let (Self { max_steps, max_step_size, .. }, dtype) = (self, layout.dtype);
        let defaults = if dtype == F64 { [1e-6, 1e-9] } else { [1e-4, 1e-6] };
        let [relative, absolute] = self.tolerances.unwrap_or(defaults);
        validate_tolerances(relative, absolute, dtype)?;
        // Steps are counted in the state's dtype, so that the counter fuses with the step.
        let max_count = get_epsilon(dtype).recip();
        ensure!(
            max_steps > 0 && max_steps as f64 <= max_count,
            "`max_steps` must be in 1..={max_count} for {dtype}, got {max_steps}"
        );
        ensure!(max_step_size > 0.0, "`max_step_size` must be positive, got {max_step_size}");
        let [start_time, end_time] = [0, -1].map(|index| times.index(0, index).stop_gradient());
        Ok(StepController {
            relative,
            absolute,
            epsilon: get_epsilon(dtype),
            error_order: self.method.error_order(),
            max_steps,
            max_step_size,
            element_count: layout.graph.scalar(dtype, layout.element_count.max(1)),
            direction: end_time.less(start_time).select(-1.0, start_time.full_like(1.0)),
            start_time,
            end_time,
        })
    }
}

fn adapt_derivative<'a, 'g, T: ExprTree<'g>>(
    derivative: impl FnOnce(Expr<'g>, T) -> Result<T> + 'a,
    template: &'a T,
) -> LeafFunction<'a, 'g> {
    let checked = move |time, state| {
        let slope = derivative(time, state)?;
        check_same_structure([template, &slope], ["the state", "its derivative"]).map(|()| slope)
    };
    adapt_to_leaves(checked, template)
}

fn adapt_to_leaves<'a, 'g, T: ExprTree<'g>, R: ExprTree<'g>>(
    function: impl FnOnce(Expr<'g>, T) -> Result<R> + 'a,
    template: &'a T,
) -> LeafFunction<'a, 'g> {
    Box::new(move |time, leaves| Ok(function(time, replace_leaves(template, leaves))?.to_leaves()))
}

impl<'g> OdeSolution<'g, Vec<Expr<'g>>> {
    fn into_tree<T: ExprTree<'g>>(self, template: &T) -> OdeSolution<'g, T> {
        let Self { states, final_time, final_state, has_event, step_count } = self;
        let [states, final_state] = [states, final_state].map(|x| replace_leaves(template, &x));
        OdeSolution { states, final_time, final_state, has_event, step_count }
    }
}
