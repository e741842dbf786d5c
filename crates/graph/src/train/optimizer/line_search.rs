//! A line search for the strong Wolfe conditions (Nocedal and Wright, *Numerical Optimization*,
//! section 3.5), with PyTorch's constants.

use crate::Result;

/// Sufficient decrease: the fraction of the linearly predicted decrease that a step must achieve.
const ARMIJO_C1: f64 = 1e-4;
/// Curvature condition: the fraction of the initial slope's magnitude that may remain after a step.
const WOLFE_C2: f64 = 0.9;
const MAX_TRIALS: usize = 25;

/// A point on the search line, with a caller-defined payload.
#[derive(Clone)]
pub(super) struct Trial<T> {
    pub(super) step_size: f64,
    pub(super) loss: f64,
    pub(super) slope: f64,
    pub(super) payload: T,
}

/// Returns a point that meets both conditions, or else the lowest with sufficient decrease, which
/// may be `start`. A non-finite loss or slope is treated as a step that is too long.
pub(super) fn search_strong_wolfe<T>(
    start: Trial<T>,
    mut step_size: f64,
    mut evaluate: impl FnMut(f64) -> Result<Trial<T>>,
) -> Result<Trial<T>> {
    let (loss, slope) = (start.loss, start.slope);
    // Once there is a `far` end, an acceptable point lies between it and `best`.
    let (mut best, mut far) = (start, None::<Trial<T>>);
    for _ in 0..MAX_TRIALS {
        let trial = evaluate(step_size)?;
        let has_sufficient_decrease =
            trial.loss <= loss + ARMIJO_C1 * step_size * slope && trial.loss < best.loss;
        if !(has_sufficient_decrease && trial.loss.is_finite() && trial.slope.is_finite()) {
            far = Some(trial);
        } else if trial.slope.abs() <= -WOLFE_C2 * slope {
            return Ok(trial);
        } else {
            let direction = far.as_ref().map_or(1.0, |far| far.step_size - best.step_size);
            let before = std::mem::replace(&mut best, trial);
            if best.slope * direction >= 0.0 {
                far = Some(before);
            } else if far.is_none() {
                step_size = minimize_cubic_interpolant(
                    &before,
                    &best,
                    step_size + 0.01 * (step_size - before.step_size),
                    10.0 * step_size,
                );
            }
        }
        if let Some(far) = &far {
            let (low, high) =
                (best.step_size.min(far.step_size), best.step_size.max(far.step_size));
            // A margin at both ends guarantees that the bracket shrinks.
            let margin = 0.1 * (high - low);
            step_size = minimize_cubic_interpolant(&best, far, low + margin, high - margin);
        }
    }
    Ok(best)
}

/// Returns the minimizer in `low..=high` of the cubic that interpolates `a` and `b`.
fn minimize_cubic_interpolant<T>(a: &Trial<T>, b: &Trial<T>, low: f64, high: f64) -> f64 {
    let span = b.step_size - a.step_size;
    let d1 = a.slope + b.slope - 3.0 * (b.loss - a.loss) / span;
    let d2 = (d1 * d1 - a.slope * b.slope).sqrt().copysign(span);
    let step_size = b.step_size - span * (b.slope + d2 - d1) / (b.slope - a.slope + 2.0 * d2);
    if step_size.is_finite() { step_size.max(low).min(high) } else { low.midpoint(high) }
}
