//! One step of each method. The coefficients are those of Hairer and Wanner's DOPRI5 and RODAS.

use super::OdeMethod;
use crate::expr::TracedFunction;
use crate::solvers::implicit::solve_dense;
use crate::solvers::state::{concat_flattened, split_vector_like};
use crate::{Expr, ExprTree, Result};

/// The real tensors of a state, or of a value with its shapes.
pub(super) type Components<'g> = Vec<Expr<'g>>;

/// The weights of the earlier slopes in each later stage. The last row gives the solution.
const DOPRI5_STAGE_WEIGHTS: [&[f64]; 6] = [
    &[1.0 / 5.0],
    &[3.0 / 40.0, 9.0 / 40.0],
    &[44.0 / 45.0, -56.0 / 15.0, 32.0 / 9.0],
    &[19372.0 / 6561.0, -25360.0 / 2187.0, 64448.0 / 6561.0, -212.0 / 729.0],
    &[9017.0 / 3168.0, -355.0 / 33.0, 46732.0 / 5247.0, 49.0 / 176.0, -5103.0 / 18656.0],
    &[35.0 / 384.0, 0.0, 500.0 / 1113.0, 125.0 / 192.0, -2187.0 / 6784.0, 11.0 / 84.0],
];
const DOPRI5_STAGE_TIMES: [f64; 6] = [1.0 / 5.0, 3.0 / 10.0, 4.0 / 5.0, 8.0 / 9.0, 1.0, 1.0];
#[rustfmt::skip]
const DOPRI5_ERROR_WEIGHTS: [f64; 7] = [
    71.0 / 57600.0, 0.0, -71.0 / 16695.0, 71.0 / 1920.0, -17253.0 / 339200.0, 22.0 / 525.0, -1.0 / 40.0,
];
#[rustfmt::skip]
const DOPRI5_INTERPOLANT_WEIGHTS: [f64; 7] = [
    -12715105075.0 / 11282082432.0, 0.0, 87487479700.0 / 32700410799.0,
    -10690763975.0 / 1880347072.0, 701980252875.0 / 199316789632.0, -1453857185.0 / 822651844.0,
    69997945.0 / 29380423.0,
];

const RODAS4_GAMMA: f64 = 0.25;
/// The weights of the earlier increments in the state of each later stage, and in the solution.
#[rustfmt::skip]
const RODAS4_STAGE_WEIGHTS: [&[f64]; 6] = [
    &[1.544],
    &[0.9466785280815826, 0.2557011698983284],
    &[3.314825187068521, 2.896124015972201, 0.9986419139977817],
    &[1.221224509226641, 6.019134481288629, 12.53708332932087, -0.687886036105895],
    &[1.221224509226641, 6.019134481288629, 12.53708332932087, -0.687886036105895, 1.0],
    &[1.221224509226641, 6.019134481288629, 12.53708332932087, -0.687886036105895, 1.0, 1.0],
];
/// The weights of the earlier increments in the right-hand side of each stage.
#[rustfmt::skip]
const RODAS4_COUPLINGS: [&[f64]; 6] = [
    &[],
    &[-5.6688],
    &[-2.430093356833875, -0.2063599157091915],
    &[-0.1073529058151375, -9.594562251023355, -20.47028614809616],
    &[7.496443313967647, -10.24680431464352, -33.99990352819905, 11.7089089320616],
    &[8.083246795921522, -7.981132988064893, -31.52159432874371, 16.31930543123136, -6.058818238834054],
];
const RODAS4_STAGE_TIMES: [f64; 6] = [0.386, 0.21, 0.63, 1.0, 1.0, 1.0];
/// The weights of the partial derivative by time in the right-hand side of each stage.
const RODAS4_TIME_WEIGHTS: [f64; 6] = [0.25, -0.1043, 0.1035, -0.0362, 0.0, 0.0];
#[rustfmt::skip]
const RODAS4_INTERPOLANT_WEIGHTS: [[f64; 5]; 2] = [
    [10.12623508344586, -7.487995877610167, -34.80091861555747, -7.992771707568823, 1.025137723295662],
    [-0.6762803392801253, 6.087714651680015, 16.43084320892478, 24.76722511418386, -6.594389125716872],
];

/// The end of a step, and the polynomial between its ends.
#[derive(Clone)]
pub(super) struct StepResult<'g> {
    pub(super) state: Components<'g>,
    pub(super) slope: Components<'g>,
    /// At the fraction `θ` of the step, the state is `c₀ + θ (c₁ + (1 - θ) (c₂ + θ (c₃ + ..)))`.
    pub(super) coefficients: Vec<Components<'g>>,
}

impl<'g> ExprTree<'g> for StepResult<'g> {
    fn map_leaves(self, function: &mut dyn FnMut(Expr<'g>) -> Expr<'g>) -> Self {
        let (state, slope, coefficients) =
            (self.state, self.slope, self.coefficients).map_leaves(function);
        Self { state, slope, coefficients }
    }
}

impl<'g> StepResult<'g> {
    /// Returns a step of size 1 along `slope` that has not left `state` yet.
    pub(super) fn create_initial(
        method: OdeMethod,
        state: Components<'g>,
        slope: Components<'g>,
    ) -> Self {
        let coefficient_count = match method {
            OdeMethod::Dopri5 => 5,
            OdeMethod::Rodas4 => 4,
        };
        let mut coefficients = vec![state.clone(), slope.clone()];
        coefficients.resize(coefficient_count, state.iter().map(|x| x.zeros_like()).collect());
        Self { state, slope, coefficients }
    }

    /// Returns the state at the scalar `fraction` of the step.
    pub(super) fn interpolate(&self, fraction: Expr<'g>) -> Components<'g> {
        let (last, factors) = (self.coefficients.len() - 1, [fraction, 1.0 - fraction]);
        (0..last).rev().fold(self.coefficients[last].clone(), |inner, index| {
            zip_with(&self.coefficients[index], &inner, |c, inner| c + factors[index % 2] * inner)
        })
    }
}

impl OdeMethod {
    /// Returns the power of the step size to which the error estimate is proportional.
    pub(super) fn error_order(self) -> f64 {
        match self {
            Self::Dopri5 => 5.0,
            Self::Rodas4 => 4.0,
        }
    }

    /// Advances by the signed `step` from `time`, where `previous` ended. Also returns the error
    /// estimate. A `step` of 0 evaluates `derivative` only at that point.
    pub(super) fn take_step<'g>(
        self,
        derivative: &TracedFunction<'g>,
        [time, step]: [Expr<'g>; 2],
        previous: &StepResult<'g>,
    ) -> Result<(StepResult<'g>, Components<'g>)> {
        match self {
            Self::Dopri5 => take_dopri5_step(derivative, [time, step], previous),
            Self::Rodas4 => take_rodas4_step(derivative, [time, step], previous),
        }
    }
}

fn take_dopri5_step<'g>(
    derivative: &TracedFunction<'g>,
    [time, step]: [Expr<'g>; 2],
    StepResult { state: start, slope: start_slope, .. }: &StepResult<'g>,
) -> Result<(StepResult<'g>, Components<'g>)> {
    let (mut slopes, mut state) = (vec![start_slope.clone()], start.clone());
    for (weights, fraction) in DOPRI5_STAGE_WEIGHTS.into_iter().zip(DOPRI5_STAGE_TIMES) {
        state = add_weighted(start, step, weights, &slopes);
        slopes.push(evaluate_slope(derivative, time + fraction * step, &state)?);
    }
    let integrate = |weights: &[f64]| -> Components<'g> {
        sum_weighted(weights, &slopes).into_iter().map(|sum| step * sum).collect()
    };
    let (increment, slope) = (integrate(DOPRI5_STAGE_WEIGHTS[5]), slopes[6].clone());
    let quadratic = zip_with(start_slope, &increment, |slope, increment| step * slope - increment);
    let end_excess = zip_with(&increment, &slope, |increment, slope| increment - step * slope);
    let cubic = zip_with(&end_excess, &quadratic, |excess, quadratic| excess - quadratic);
    let quartic = integrate(&DOPRI5_INTERPOLANT_WEIGHTS);
    let coefficients = vec![start.clone(), increment, quadratic, cubic, quartic];
    Ok((StepResult { state, slope, coefficients }, integrate(&DOPRI5_ERROR_WEIGHTS)))
}

fn take_rodas4_step<'g>(
    derivative: &TracedFunction<'g>,
    [time, step]: [Expr<'g>; 2],
    StepResult { state: start, slope: start_slope, .. }: &StepResult<'g>,
) -> Result<(StepResult<'g>, Components<'g>)> {
    let g = time.graph;
    let (time_variable, vector) = (time.variable(), concat_flattened(start).variable());
    let slope = evaluate_slope(derivative, time_variable, &split_vector_like(vector, start)?)?;
    let time_partials = g.build_jvp(&slope, &[time_variable], &[time.full_like(1.0)])?;
    let jacobian = concat_flattened(&slope).build_jacobian(vector)?;
    // An infinite derivative would give zero increments. Without it, the error still limits the step.
    let jacobian = jacobian.is_finite().select(jacobian, 0.0);
    let matrix = g.eye(time.dtype()?, vector.dim(0)) - RODAS4_GAMMA * step * jacobian;

    let (mut increments, mut state, mut slope) = (Vec::new(), start.clone(), start_slope.clone());
    for stage in 0..RODAS4_STAGE_TIMES.len() {
        let time_weight = RODAS4_TIME_WEIGHTS[stage];
        let mut b = zip_with(&slope, &time_partials, |slope, partial| {
            let is_zero = time_weight == 0.0 || partial.as_splat_f64() == Some(0.0);
            step * if is_zero { slope } else { slope + time_weight * step * partial }
        });
        if stage > 0 {
            b = zip_with(&b, &sum_weighted(RODAS4_COUPLINGS[stage], &increments), |a, b| a + b);
        }
        let b: Vec<_> = b.into_iter().map(|b| RODAS4_GAMMA * b).collect();
        increments.push(split_vector_like(solve_dense(matrix, concat_flattened(&b)), start)?);
        state = add_weighted(start, step.full_like(1.0), RODAS4_STAGE_WEIGHTS[stage], &increments);
        slope = evaluate_slope(derivative, time + RODAS4_STAGE_TIMES[stage] * step, &state)?;
    }
    let mut coefficients = vec![start.clone(), sum_weighted(RODAS4_STAGE_WEIGHTS[5], &increments)];
    coefficients
        .extend(RODAS4_INTERPOLANT_WEIGHTS.map(|weights| sum_weighted(&weights, &increments)));
    Ok((StepResult { state, slope, coefficients }, increments.swap_remove(5)))
}

/// Calls a function of the time and the state.
pub(super) fn evaluate_slope<'g>(
    derivative: &TracedFunction<'g>,
    time: Expr<'g>,
    state: &[Expr<'g>],
) -> Result<Components<'g>> {
    derivative.call(&[&[time], state].concat())
}

/// Returns `start + scale * Σ weights[i] * terms[i]`.
pub(super) fn add_weighted<'g>(
    start: &[Expr<'g>],
    scale: Expr<'g>,
    weights: &[f64],
    terms: &[Components<'g>],
) -> Components<'g> {
    zip_with(start, &sum_weighted(weights, terms), |start, sum| start + scale * sum)
}

/// Returns `Σ weights[i] * terms[i]`, for a nonzero first weight.
fn sum_weighted<'g>(weights: &[f64], terms: &[Components<'g>]) -> Components<'g> {
    let first = terms[0].iter().map(|&term| weights[0] * term).collect();
    let others = weights.iter().zip(terms).skip(1).filter(|(weight, _)| **weight != 0.0);
    others.fold(first, |sum: Components<'g>, (&weight, term)| {
        zip_with(&sum, term, |sum, term| sum + weight * term)
    })
}

pub(super) fn zip_with<'g>(
    a: &[Expr<'g>],
    b: &[Expr<'g>],
    function: impl Fn(Expr<'g>, Expr<'g>) -> Expr<'g>,
) -> Components<'g> {
    a.iter().zip(b).map(|(&a, &b)| function(a, b)).collect()
}
