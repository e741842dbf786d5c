//! Checks gradient rules against finite differences.

use tensor_core::{DType, Init, Rng, Tensor};

use crate::error::{bail, ensure};
use crate::{Expr, Graph, Params, Result};

/// Compares the derivatives of a function, such as a custom op, with central differences.
///
/// ```
/// use tensor_graph::GradientCheck;
/// use tensor_graph::prelude::*;
///
/// let x = Tensor::from_vec(vec![0.5, 1.5, 2.5], [3])?;
/// GradientCheck::new().order(2).run(&[x.clone()], |x| x[0].softmax(0) * x[0])?;
/// let wrong = GradientCheck::new().run(&[x], |x| x[0] * x[0].stop_gradient());
/// assert!(wrong.is_err());
/// # Ok::<(), tensor_graph::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
#[doc(alias = "gradcheck", alias = "check_grads")]
pub struct GradientCheck {
    order: usize,
    step: f64,
    tolerance: f64,
}

impl Default for GradientCheck {
    fn default() -> Self {
        Self { order: 1, step: 1e-6, tolerance: 1e-6 }
    }
}

impl GradientCheck {
    /// Checks first derivatives, with a step and a tolerance of 1e-6.
    pub fn new() -> Self {
        Self::default()
    }

    /// Checks all derivatives up to this order.
    pub fn order(self, order: usize) -> Self {
        Self { order, ..self }
    }

    /// Sets the maximum perturbation of each element. The function must be smooth within it.
    pub fn step(self, step: f64) -> Self {
        Self { step, ..self }
    }

    /// Sets the allowed difference, relative to the magnitude of the gradient.
    pub fn tolerance(self, tolerance: f64) -> Self {
        Self { tolerance, ..self }
    }

    /// Checks `function` at `point`, with respect to each f64 tensor. Integers and bools are fixed.
    ///
    /// The result is reduced to a scalar with random weights, and each tensor is perturbed along
    /// random directions, so the number of evaluations is independent of the element count.
    ///
    /// # Errors
    /// If a derivative differs or does not exist, the function fails, or a float is not f64.
    #[track_caller]
    pub fn run(
        self,
        point: &[Tensor],
        function: impl for<'g> FnOnce(&[Expr<'g>]) -> Expr<'g>,
    ) -> Result<()> {
        const DIRECTIONS: usize = 2;
        let float_indices: Vec<_> =
            (0..point.len()).filter(|&i| point[i].dtype().real().is_float()).collect();
        let is_precise = float_indices.iter().all(|&i| point[i].dtype() == DType::F64);
        ensure!(
            is_precise && !float_indices.is_empty(),
            "`point` must contain an f64 tensor and no other floats, got dtypes {:?}",
            point.iter().map(|x| x.dtype()).collect::<Vec<_>>()
        );

        let (g, params, mut rng) = (Graph::new(), Params::new(), Rng::seeded(0));
        let names: Vec<_> = (0..point.len()).map(|i| i.to_string()).collect();
        let inputs = point.iter().zip(&names).map(|(x, name)| g.input(name, x.dtype(), x.shape()));
        let inputs: Vec<_> = inputs.collect();
        let xs: Vec<_> = float_indices.iter().map(|&i| inputs[i]).collect();
        let mut values = vec![function(&inputs)];
        for order in 1..=self.order {
            let scalar = reduce_with_random_weights(&g, &values, order == 1)?;
            values = scalar.grads_or_zeros(&xs)?;
            let runner =
                |outputs: &[_]| g.program(outputs).optimize(false).compile().map(|p| p.runner());
            let gradients = runner(&values)?.run_seeded(&params, 0, names.iter().zip(point))?;
            let mut runner = runner(&[scalar])?;

            for (&i, gradient) in
                float_indices.iter().zip(&gradients).flat_map(|pair| [pair; DIRECTIONS])
            {
                let shape = point[i].shape();
                let direction =
                    Init::Uniform { low: -1.0, high: 1.0 }.tensor(DType::F64, shape, &mut rng)?;
                let direction = direction.as_slice::<f64>()?;
                let mut evaluate_at = |distance: f64| -> Result<f64> {
                    let moved =
                        point[i].iter::<f64>()?.zip(direction).map(|(x, d)| x + distance * d);
                    let mut point = point.to_vec();
                    point[i] = Tensor::from_vec(moved.collect(), shape)?;
                    Ok(runner.run_seeded(&params, 0, names.iter().zip(&point))?[0].item()?)
                };
                let (forward, backward) = (evaluate_at(self.step)?, evaluate_at(-self.step)?);
                let numeric = (forward - backward) / (2.0 * self.step);
                let terms = gradient.iter::<f64>()?.zip(direction).map(|(dx, d)| dx * d);
                let (analytic, size) =
                    terms.fold((0.0, 0.0), |(sum, size), t| (sum + t, size + t * t));
                let rounding = 16.0 * f64::EPSILON * forward.abs().max(1.0) / self.step;
                let allowed = self.tolerance * f64::sqrt(size) + rounding;
                if !(analytic.is_finite() && (analytic - numeric).abs() <= allowed) {
                    bail!(
                        "the derivative of order {order} with respect to tensor {i} is {analytic} \
                         along a random direction, but finite differences give {numeric}"
                    );
                }
            }
        }
        Ok(())
    }
}

/// Returns a randomly weighted sum. If `is_nonlinear`, the incoming gradient depends on the point,
/// so that higher orders also check each rule's dependence on that gradient.
fn reduce_with_random_weights<'g>(
    g: &'g Graph,
    values: &[Expr<'g>],
    is_nonlinear: bool,
) -> Result<Expr<'g>> {
    values.iter().try_fold(g.scalar(DType::F64, 0.0), |total, &y| {
        let y = if y.is_complex() { g.stack([y.real(), y.imag()], 0) } else { y };
        let shape = y.shape()?;
        let weighted = |y: Expr<'g>| (y * (g.uniform(DType::F64, &shape) + 0.5)).sum(..);
        Ok(if is_nonlinear {
            total + weighted(y) + 0.25 * weighted(y.square())
        } else {
            total + weighted(y)
        })
    })
}
