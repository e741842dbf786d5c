//! Limited-memory BFGS.

use std::collections::VecDeque;

use tensor_core::DType::F64;
use tensor_core::{Shape, Tensor, TensorView};

use super::line_search::{Trial, search_strong_wolfe};
use super::step::PendingState;
use super::{Gradients, check_finite_non_negative};
use crate::error::{bail, ensure};
use crate::{Device, Expr, Param, Params, Result, RunInput, Runner};

/// L-BFGS with a strong Wolfe line search, for smooth losses on a fixed batch.
///
/// The line search evaluates the loss repeatedly, so this runs its own program and does not
/// implement [`Solver`](super::Solver). Its history is still stored as state in [`Params`].
///
/// ```
/// use tensor_graph::prelude::*;
///
/// let mut params = Params::new();
/// let point = params.add("point", F64, [2], Init::Zeros)?;
/// let g = Graph::new();
/// let [x, y] = [0, 1].map(|i| g.parameter(&point).index(0, i));
/// let rosenbrock = (1.0 - x).square() + 100.0 * (y - x * x).square();
///
/// let outcome = Lbfgs::new(rosenbrock, 10, &mut params)?.minimize(&mut params, NO_INPUTS, 100)?;
/// assert!(outcome.loss < 1e-8 && outcome.largest_gradient < 1e-4);
/// # Ok::<(), tensor_graph::Error>(())
/// ```
#[derive(Debug)]
pub struct Lbfgs {
    /// Computes the loss, and all gradients as one vector.
    runner: Runner,
    weights: Vec<Param>,
    /// `[history, 2, weights]`: changes of the weights and of the gradient, oldest first, then
    /// zeros.
    history_param: Param,
    gradient_tolerance: f64,
    change_tolerance: f64,
}

/// The result of [`Lbfgs::minimize`].
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Outcome {
    /// The loss at the final weights.
    pub loss: f64,
    /// The number of line searches.
    pub iterations: usize,
    /// The number of evaluations of the loss and its gradient.
    pub evaluations: usize,
    /// The largest absolute element of the final gradient. Only a small value indicates a minimum.
    pub largest_gradient: f64,
    /// The termination reason.
    pub stop: Stop,
}

/// The reason why [`Lbfgs::minimize`] terminated.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Stop {
    /// The gradient is within its [tolerance](Lbfgs::tolerances).
    SmallGradient,
    /// The loss or the weights changed by no more than their tolerance.
    SmallChange,
    /// The line search found no lower loss along the negative gradient. Either rounding hides the
    /// decrease (near a minimum, or far out on a loss without one), or the gradient is wrong.
    NoDescent,
    /// The iteration limit was reached.
    Iterations,
}

impl Lbfgs {
    /// Compiles the gradient of `loss`, and adds storage for the last `history` iterations (100 in
    /// PyTorch) to `params`: 16 bytes for each weight and iteration.
    ///
    /// # Errors
    /// As for [`Gradients::of`], or if `history` is 0 or differs from that in `params`, or the
    /// forward pass has state updates, as a batch norm in training does.
    #[track_caller]
    pub fn new(loss: Expr<'_>, history: usize, params: &mut Params) -> Result<Self> {
        let g = loss.graph;
        ensure!(history > 0, "L-BFGS `history` must be at least 1, got 0");
        let assignment_count = g.select_state_updates(g.state_update_count(), &[loss])?.len();
        ensure!(
            assignment_count == 0,
            "L-BFGS does not support assignments in the forward pass, got {assignment_count}"
        );
        let (weights, gradients): (Vec<_>, Vec<_>) = Gradients::of(loss, params)?
            .weights
            .into_iter()
            .map(|w| (w.param, w.gradient.cast(F64).flatten(0)))
            .unzip();
        if let Some(weight) = weights.iter().find(|weight| weight.dtype().is_complex()) {
            bail!("L-BFGS requires real weights, but `{}` is {}", weight.name(), weight.dtype());
        }
        let runner = g.program([loss.cast(F64), g.concat(gradients, 0)]).compile()?.runner();

        let len = weights.iter().map(|weight| weight.shape().iter().product::<usize>()).sum();
        let history_param = Param::new(
            &format!("lbfgs.history.{}", weights[0].name()),
            F64,
            Shape::from([history, 2, len]),
        );
        let mut pending_state = PendingState::default();
        _ = pending_state.declare_state(g, params, history_param.clone())?;
        pending_state.insert_into(params)?;
        Ok(Self {
            runner,
            weights,
            history_param,
            gradient_tolerance: 1e-7,
            change_tolerance: 1e-9,
        })
    }

    /// Computes the loss and its gradient on a [device](crate::ProgramBuilder::device). The search
    /// itself stays on the host.
    ///
    /// # Errors
    /// If the Cargo feature for `device` is disabled.
    pub fn on(self, device: Device) -> Result<Self> {
        Ok(Self { runner: self.runner.program.on(device)?.runner(), ..self })
    }

    /// Stops once no element of the gradient is above `gradient` (1e-7), or an iteration changes
    /// the loss, or every weight, by no more than `change` (1e-9).
    #[must_use]
    pub fn tolerances(self, gradient: f64, change: f64) -> Self {
        Self { gradient_tolerance: gradient, change_tolerance: change, ..self }
    }

    /// Runs up to `iterations` iterations on one batch, and counts them as one step of `params`.
    /// The next call continues with the same history, even on another batch.
    ///
    /// # Errors
    /// If a run fails, or the first loss or gradient is not finite. On error, `params` is
    /// unchanged.
    pub fn minimize<'a>(
        &mut self,
        params: &mut Params,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<RunInput<'a>>)>,
        iterations: usize,
    ) -> Result<Outcome> {
        let Self { runner, weights, history_param, gradient_tolerance, change_tolerance } = self;
        check_finite_non_negative(&[
            ("the `gradient` tolerance", *gradient_tolerance),
            ("the `change` tolerance", *change_tolerance),
        ])?;
        let inputs: Vec<(_, RunInput<'a>)> =
            inputs.into_iter().map(|(name, x)| (name, x.into())).collect();
        let (mut scratch, mut evaluations) = (params.clone(), 0);
        let mut evaluate = |position: Vec<f64>| -> Result<Point> {
            let values = unflatten_weights(weights, &position)?;
            // Low-precision weights are rounded, and the history must hold the actual steps.
            let position = flatten_weights(&values)?;
            weights
                .iter()
                .zip(values)
                .try_for_each(|(weight, value)| scratch.set(weight.name(), value))?;
            // The line search needs one function, so every evaluation uses the same random samples.
            let outputs = runner.run_seeded(
                &scratch,
                scratch.seed(),
                inputs.iter().map(|(name, x)| (name, x.clone())),
            )?;
            evaluations += 1;
            Ok(Point { position, loss: outputs[0].item()?, gradient: outputs[1].to_vec()? })
        };

        let mut history = History::from_tensor(&params.read_type_checked_param(history_param)?)?;
        let values = weights
            .iter()
            .map(|weight| params.read_type_checked_param(weight))
            .collect::<Result<Vec<_>>>()?;
        let mut point = evaluate(flatten_weights(&values)?)?;
        ensure!(
            point.loss.is_finite(),
            "L-BFGS cannot start: `loss` is not finite, got {}",
            point.loss
        );
        if let Some(value) = point.gradient.iter().find(|g| !g.is_finite()) {
            bail!("L-BFGS cannot start: the gradient of `loss` is not finite, got {value}");
        }

        let has_converged = |point: &Point| max_abs(&point.gradient) <= *gradient_tolerance;
        let (mut iteration_count, mut stop) =
            (0, has_converged(&point).then_some(Stop::SmallGradient));
        while iteration_count < iterations && stop.is_none() {
            let (next, has_history) =
                (run_line_search(&point, &history, &mut evaluate)?, !history.pairs.is_empty());
            iteration_count += 1;
            if next.position == point.position && has_history {
                // The history may be stale, as after another batch. Retry with steepest descent.
                history.pairs.clear();
                continue;
            }
            let step = subtract_vectors(&next.position, &point.position);
            stop = match max_abs(&step).min(point.loss - next.loss) {
                _ if has_converged(&next) => Some(Stop::SmallGradient),
                _ if next.position == point.position => Some(Stop::NoDescent),
                change => (change <= *change_tolerance).then_some(Stop::SmallChange),
            };
            history.push_curvature_pair(step, subtract_vectors(&next.gradient, &point.gradient));
            point = next;
        }

        let values = unflatten_weights(weights, &point.position)?
            .into_iter()
            .chain([history.to_tensor(history_param.shape())?]);
        params.commit_step(
            weights.iter().chain([&*history_param]).map(|param| &param.name).zip(values),
        )?;
        let (largest_gradient, stop) = (max_abs(&point.gradient), stop.unwrap_or(Stop::Iterations));
        Ok(Outcome {
            loss: point.loss,
            iterations: iteration_count,
            evaluations,
            largest_gradient,
            stop,
        })
    }
}

#[derive(Clone)]
struct Point {
    position: Vec<f64>,
    loss: f64,
    gradient: Vec<f64>,
}

/// Runs one iteration: a line search in the quasi-Newton direction.
fn run_line_search(
    from: &Point,
    history: &History,
    mut evaluate: impl FnMut(Vec<f64>) -> Result<Point>,
) -> Result<Point> {
    let direction = history.compute_search_direction(&from.gradient);
    let on_line = |step_size, point: Point| Trial {
        step_size,
        loss: point.loss,
        slope: dot_product(&point.gradient, &direction),
        payload: point,
    };
    // Without a history there is no curvature estimate to scale the step.
    let initial_step_size = || from.gradient.iter().map(|g| g.abs()).sum::<f64>().recip().min(1.0);
    let step_size = if history.pairs.is_empty() { initial_step_size() } else { 1.0 };
    let end = search_strong_wolfe(on_line(0.0, from.clone()), step_size, |step_size| {
        let mut position = from.position.clone();
        add_scaled(&mut position, step_size, &direction);
        Ok(on_line(step_size, evaluate(position)?))
    })?;
    Ok(end.payload)
}

/// A weight change `s`, the gradient change `y`, and their dot product.
struct CurvaturePair {
    s: Vec<f64>,
    y: Vec<f64>,
    curvature: f64,
}

struct History {
    pairs: VecDeque<CurvaturePair>,
    capacity: usize,
}

impl History {
    fn from_tensor(history_param: &Tensor) -> Result<Self> {
        let mut history = Self { pairs: VecDeque::new(), capacity: history_param.shape()[0] };
        for index in 0..history.capacity {
            let pair = history_param.index(0, index)?;
            history.push_curvature_pair(pair.index(0, 0)?.to_vec()?, pair.index(0, 1)?.to_vec()?);
        }
        Ok(history)
    }

    fn to_tensor(&self, shape: &Shape) -> Result<Tensor> {
        let mut values: Vec<_> =
            self.pairs.iter().flat_map(|pair| pair.s.iter().chain(&pair.y)).copied().collect();
        values.resize(shape.element_count()?, 0.0);
        Ok(Tensor::from_vec(values, shape)?)
    }

    /// Keeps only pairs with positive curvature, so that the estimate stays positive definite. The
    /// threshold is relative, so that updates continue at the tiny losses of scientific fits.
    fn push_curvature_pair(&mut self, s: Vec<f64>, y: Vec<f64>) {
        let curvature = dot_product(&s, &y);
        if curvature > f64::EPSILON * dot_product(&s, &s).sqrt() * dot_product(&y, &y).sqrt() {
            if self.pairs.len() == self.capacity {
                self.pairs.pop_front();
            }
            self.pairs.push_back(CurvaturePair { s, y, curvature });
        }
    }

    /// Returns the estimated inverse Hessian times the negative gradient, by the two-loop
    /// recursion.
    fn compute_search_direction(&self, gradient: &[f64]) -> Vec<f64> {
        let mut direction: Vec<_> = gradient.iter().map(|g| -g).collect();
        let mut alphas = Vec::new();
        for pair in self.pairs.iter().rev() {
            let alpha = dot_product(&pair.s, &direction) / pair.curvature;
            add_scaled(&mut direction, -alpha, &pair.y);
            alphas.push(alpha);
        }
        let scale =
            self.pairs.back().map_or(1.0, |last| last.curvature / dot_product(&last.y, &last.y));
        direction.iter_mut().for_each(|d| *d *= scale);
        for (pair, alpha) in self.pairs.iter().zip(alphas.iter().rev()) {
            let correction = alpha - dot_product(&pair.y, &direction) / pair.curvature;
            add_scaled(&mut direction, correction, &pair.s);
        }
        direction
    }
}

fn flatten_weights(values: &[Tensor]) -> Result<Vec<f64>> {
    let parts = values.iter().map(|value| Ok(value.cast(F64)?.to_vec::<f64>()?));
    Ok(parts.collect::<Result<Vec<_>>>()?.concat())
}

fn unflatten_weights(weights: &[Param], mut values: &[f64]) -> Result<Vec<Tensor>> {
    let next = |weight: &Param| {
        let chunk;
        (chunk, values) = values.split_at(weight.shape().element_count()?);
        Ok(TensorView::from_slice(chunk, weight.shape())?.cast(weight.dtype())?)
    };
    weights.iter().map(next).collect()
}

/// Uses eight accumulators, since one would be bound by the latency of addition.
fn dot_product(a: &[f64], b: &[f64]) -> f64 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<8>(), b.as_chunks::<8>());
    let add = |sums: [f64; 8], (a, b): (&[f64; 8], &[f64; 8])| {
        std::array::from_fn(|i| sums[i] + a[i] * b[i])
    };
    let rest = a_rest.iter().zip(b_rest).map(|(a, b)| a * b);
    a.iter().zip(b).fold([0.0; 8], add).into_iter().chain(rest).sum()
}

fn add_scaled(sum: &mut [f64], factor: f64, values: &[f64]) {
    sum.iter_mut().zip(values).for_each(|(sum, value)| *sum += factor * value);
}

fn subtract_vectors(a: &[f64], b: &[f64]) -> Vec<f64> {
    a.iter().zip(b).map(|(a, b)| a - b).collect()
}

fn max_abs(values: &[f64]) -> f64 {
    values.iter().fold(0.0, |largest, value| value.abs().max(largest))
}
