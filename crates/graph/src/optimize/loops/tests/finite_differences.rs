//! Compares gradients with finite differences, since the reference shares the gradient rules.

use super::{DimValues, build_unoptimized_ir, make_test_input, run_interpreter_with_inputs};
use crate::Result;
use crate::error::bail;
use crate::prelude::*;
use crate::transform::specialize_dims;

/// A smaller step is tried if the loss is too nonlinear for a larger one.
const STEP_SIZES: [f64; 4] = [1e-5, 1e-7, 1e-9, 1e-11];
const TOLERANCE: f64 = 1e-5;

fn format_direction_name(input_name: &str) -> String {
    format!("direction_{input_name}")
}

/// Checks the derivative of `loss` along one direction, given its `gradients` with respect to all
/// of its float `inputs`.
pub(super) fn check_gradients(
    loss: Expr<'_>,
    inputs: &[(String, Expr<'_>)],
    gradients: &[Expr<'_>],
    dim_values: DimValues<'_>,
) -> Result<()> {
    let evaluate_at = |outputs: &[Expr<'_>], distance: f64| {
        let ir_graph = specialize_dims(&build_unoptimized_ir(outputs)?, dim_values, true)?;
        run_interpreter_with_inputs(&ir_graph, |name, dtype, shape| {
            let value = make_test_input(name, dtype, shape)?;
            if !dtype.is_float() {
                return Ok(value);
            }
            let direction = make_test_input(&format_direction_name(name), dtype, shape)?;
            Ok(value.add(&direction.mul(distance)?)?)
        })
    };
    let mut terms = Vec::new();
    for ((name, x), gradient) in inputs.iter().zip(gradients) {
        terms.push(*gradient * loss.graph().input(&format_direction_name(name), F64, x.shape()?));
    }
    let terms = evaluate_at(&terms, 0.0)?.concat();
    let (analytic, norm) = (terms.iter().sum::<f64>(), terms.iter().fold(0.0, |a, b| b.hypot(a)));

    let mut differences = Vec::new();
    for step in STEP_SIZES {
        let (forward, backward) =
            (evaluate_at(&[loss], step)?[0][0], evaluate_at(&[loss], -step)?[0][0]);
        let numeric = (forward - backward) / (2.0 * step);
        let rounding = f64::EPSILON * forward.abs().max(1.0) / step;
        if (numeric - analytic).abs() <= TOLERANCE * norm + 16.0 * rounding {
            return Ok(());
        }
        differences.push(numeric);
    }
    bail!("the directional derivative is {analytic}, but finite differences give {differences:?}")
}
