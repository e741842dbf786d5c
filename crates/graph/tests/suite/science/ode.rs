//! ODE and SDE solvers. Expected values are exact, or from SciPy's `solve_ivp` with `rtol=1e-10`
//! or less (DOP853, and Radau for the stiff problems).

use std::f64::consts::LN_2;

use tensor_graph::Result;
use tensor_graph::prelude::*;

use crate::support::{
    assert_close, assert_error_contains, assert_relative_close, make_vector, to_f64_vec,
};

const METHODS: [OdeMethod; 2] = [OdeMethod::Dopri5, OdeMethod::Rodas4];

/// Evaluates `outputs` in a compiled program, which is far faster than the interpreter.
fn run_outputs(outputs: &[Expr<'_>]) -> Result<Vec<Tensor>> {
    outputs[0].graph().program(outputs).compile()?.runner().run(&Params::seeded(0), NO_INPUTS)
}

fn solve_van_der_pol<'g>(
    solver: OdeSolver,
    [damping, start, times]: [Expr<'g>; 3],
) -> Result<Expr<'g>> {
    let derivative = |_, state: Expr<'g>| {
        let [x, v] = state.unstack(0);
        Ok(x.graph().stack([v, damping * (1.0 - x * x) * v - x], 0))
    };
    Ok(solver.solve(derivative, start, times)?.states)
}

#[test]
fn van_der_pol_matches_scipy() -> Result<()> {
    let g = Graph::new();
    let start = g.constant(&make_vector(&[2.0, 0.0]));
    #[rustfmt::skip]
    let expected = [
        2.0, 0.0, 1.305357035162, -0.738061701483, -1.449471780051, -2.675664447144,
        -1.648694174674, 0.5371569549742, -0.1258934738302, 2.179713684201,
    ];
    for method in METHODS {
        let arguments = [g.scalar(F64, 1.5), start, g.linspace(F64, 0.0, 6.0, 5)];
        let states = solve_van_der_pol(OdeSolver::new(method).tolerances(1e-8, 1e-10), arguments)?;
        assert_close(&run_outputs(&[states])?[0], &expected, 3e-7);
    }

    let stiff = [g.scalar(F64, 1000.0), start, g.linspace(F64, 0.0, 1000.0, 3)];
    let expected =
        [2.0, 0.0, 1.596768951032, -1.030391187868e-3, -1.863646254808, 7.535430865436e-4];
    let states = solve_van_der_pol(OdeSolver::new(OdeMethod::Rodas4).max_steps(1000), stiff)?;
    assert_relative_close(&run_outputs(&[states])?[0], &expected, 1e-4);
    let explicit = solve_van_der_pol(OdeSolver::default().max_steps(1000), stiff)?;
    assert_error_contains(run_outputs(&[explicit]), &["`max_steps`", "`times[1]`", "ode.rs"]);
    Ok(())
}

fn solve_robertson<'g>(log_rates: Expr<'g>, times: &[f64]) -> Result<Expr<'g>> {
    let (g, [k1, k2, k3]) = (log_rates.graph(), log_rates.exp().unstack(0));
    let solution = OdeSolver::new(OdeMethod::Rodas4).tolerances(1e-7, 1e-14).max_steps(400).solve(
        |_, [a, b, c]| Ok([k3 * b * c - k1 * a, k1 * a - k3 * b * c - k2 * b * b, k2 * b * b]),
        [1.0, 0.0, 0.0].map(|x| g.scalar(F64, x)),
        g.constant(&make_vector(times)),
    )?;
    Ok(g.stack(solution.states, 1))
}

#[test]
fn robertson_matches_scipy_and_finite_differences() -> Result<()> {
    let g = Graph::new();
    let log_rates = g.constant(&make_vector(&[0.04, 3e7, 1e4])).log().variable();
    #[rustfmt::skip]
    let expected = [
        1.0, 0.0, 0.0,
        0.985172113861, 3.386395378974e-5, 0.01479402218521,
        0.7158270687187, 9.185534764441e-6, 0.2841637457465,
        0.1832022577758, 8.942371252688e-7, 0.8167968479871,
        0.00493827452099, 1.984994087958e-8, 0.9950617056291,
    ];
    let states = solve_robertson(log_rates, &[0.0, 0.4, 40.0, 4e3, 4e5])?;
    assert_relative_close(&run_outputs(&[states])?[0], &expected, 2e-6);

    let compute_loss =
        |log_rates| Ok(solve_robertson(log_rates, &[0.0, 40.0])?.index(0, 1).log().sum(..));
    let shifts = g.concat([g.eye(F64, 3), -g.eye(F64, 3)], 0) * 1e-3;
    let (_, losses) = g
        .scan_typed(())
        .over(shifts)
        .run(|(), shift| compute_loss(log_rates + shift).map(|loss| ((), loss)))?;
    let [above, below] = losses.chunks(0);
    let gradient = compute_loss(log_rates)?.grad(log_rates)?;
    let outputs = run_outputs(&[gradient, (above - below) / 2e-3])?;
    assert_close(&outputs[0], &to_f64_vec(&outputs[1]), 1e-4);
    Ok(())
}

#[test]
fn van_der_pol_gradient_matches_finite_differences() -> Result<()> {
    let g = Graph::new();
    // The damping, the initial state and three times.
    let point = g.constant(&make_vector(&[1.5, 2.0, 0.3, 0.1, 1.0, 2.5])).variable();
    let compute_loss = |x| {
        let [damping, start, times] =
            [(0, 1), (1, 2), (3, 3)].map(|(i, n)| Expr::narrow(x, 0, i, n));
        let solver = OdeSolver::default().tolerances(1e-10, 1e-12).max_steps(400);
        solve_van_der_pol(solver, [damping.squeeze(0), start, times]).map(|y| y.sin().sum(..))
    };
    let shifted = point + g.concat([g.eye(F64, 6), -g.eye(F64, 6)], 0) * 1e-4;
    let [above, below] = g.vmap([shifted]).run(|x| Ok([compute_loss(x[0])?]))?[0].chunks(0);
    let outputs = run_outputs(&[compute_loss(point)?.grad(point)?, (above - below) / 2e-4])?;
    assert_close(&outputs[0], &to_f64_vec(&outputs[1]), 1e-5);
    Ok(())
}

#[test]
fn time_dependent_equation_has_exact_derivatives() -> Result<()> {
    for method in METHODS {
        // y = exp(rate (t² - t₀²)), backward in time from t₀ = 1, with a repeated time.
        let g = Graph::new();
        let rate = g.scalar(F64, 0.5).variable();
        let times = g.constant(&make_vector(&[1.0, 0.5, 0.5, -0.25])).variable();
        let solver = OdeSolver::new(method).tolerances(1e-8, 1e-10).max_steps(200);
        let actual = solver.solve(|t, y| Ok(2.0 * rate * t * y), g.scalar(F64, 1.0), times)?.states;
        let expected = (rate * (times.square() - times.index(0, 0).square())).exp();
        let mut outputs = Vec::new();
        for y in [actual, expected] {
            let tangent = g.jvp([y], [rate], [rate])?[0];
            outputs.push(g.concat([y, tangent, y.sum(..).grad(times)?], 0));
        }
        let outputs = run_outputs(&outputs)?;
        assert_close(&outputs[0], &to_f64_vec(&outputs[1]), 1e-5);
    }
    Ok(())
}

#[test]
fn complex_and_large_states_are_integrated() -> Result<()> {
    for (dtype, tolerance) in [(F64, 1e-5), (F32, 2e-3)] {
        let g = Graph::new();
        let frequencies = g.zeros(dtype, [10]).complex(g.arange(dtype, 10) * 0.3);
        let (start, times) = (frequencies.full_like(1.0), g.linspace(dtype, 0.0, 2.0, 2));
        let solution = OdeSolver::default().solve(|_, y| Ok(frequencies * y), start, times)?;
        let error = (solution.final_state - (2.0 * frequencies).exp()).max_abs(..);
        assert_close(&run_outputs(&[error])?[0], &[0.0], tolerance);
    }
    Ok(())
}

#[test]
fn gradients_survive_rejected_steps_and_rest() -> Result<()> {
    let g = Graph::new();
    let (input, solver) = (g.scalar(F64, 0.0).variable(), OdeSolver::default().max_steps(400));
    // The solution is 0, so the error estimate does not limit the step size.
    let at_rest =
        solver.solve(|_, y| Ok(input - 5.0 * y), g.scalar(F64, 0.0), g.linspace(F64, 0, 10, 2))?;
    // Steps at the stability limit overshoot into the NaN of `sqrt`, as y decays to (input + 0.01)².
    let derivative = |_, y| Ok(input + 0.01 - Expr::sqrt(y));
    let loose = solver.tolerances(1e-2, 1e-3);
    let decayed = loose.solve(derivative, g.scalar(F64, 1.0), g.linspace(F64, 0, 3, 2))?;
    let gradients = [at_rest.final_state.grad(input)?, decayed.final_state.grad(input)?];
    let outputs = run_outputs(&gradients)?;
    assert_close(&outputs[0], &[0.2], 1e-6);
    assert!(outputs[1].all_finite()?, "got {}", outputs[1]);
    Ok(())
}

#[test]
fn events_stop_each_system_and_have_derivatives() -> Result<()> {
    // y = exp(-rate t) reaches 0.5 at ln 2 / rate, which for the last rate is after the end.
    let g = Graph::new();
    let rates = g.constant(&make_vector(&[1.0, 0.5, 0.1])).variable();
    let results = g.vmap([rates]).run(|rate| {
        let solution = OdeSolver::default().max_steps(100).solve_until(
            |_, y| Ok(-rate[0] * y),
            Crossing::Falling,
            |_, y| Ok(y.log() + LN_2),
            g.scalar(F64, 1.0),
            g.linspace(F64, 0, 2, 3),
        )?;
        Ok([solution.final_time, solution.final_state, solution.has_event, solution.states])
    })?;
    let outputs = run_outputs(&[&results[..], &[results[0].sum(..).grad(rates)?]].concat())?;
    let ([a, b, c], nan) = ([-0.5, -0.1, -0.2].map(f64::exp), f64::NAN);
    assert_close(&outputs[0], &[LN_2, 2.0 * LN_2, 2.0], 1e-5);
    assert_close(&outputs[1], &[0.5, 0.5, c], 1e-5);
    assert_close(&outputs[2], &[1.0, 1.0, 0.0], 0.0);
    assert_close(&outputs[3], &[1.0, nan, nan, 1.0, a, nan, 1.0, b, c], 1e-5);
    assert_close(&outputs[4], &[-LN_2, -4.0 * LN_2, 0.0], 1e-4);
    Ok(())
}

#[test]
fn failed_integrations_are_never_silent() -> Result<()> {
    // y = 1 / (1 - t) diverges at t = 1.
    let g = Graph::new();
    let (start, times) =
        (g.scalar(F64, 1.0).variable(), g.constant(&make_vector(&[0.0, 0.5, 2.0])));
    let square = |_, y| Ok(Expr::square(y));
    let states = OdeSolver::default().solve(square, start, times)?.states;
    for output in [states, states.sum(..).grad(start)?] {
        assert_error_contains(run_outputs(&[output]), &["step size underflowed before `times[2]`"]);
    }
    let partial = OdeSolver::default().or_nan().solve(square, start, times)?.states;
    assert_close(&run_outputs(&[partial])?[0], &[1.0, 2.0, f64::NAN], 1e-5);

    let solver = OdeSolver::default().max_steps(9);
    let unsorted = solver.solve(square, start, times.roll(0, 1))?.states;
    assert_error_contains(unsorted.value(), &["`times` must be finite and sorted"]);
    assert_error_contains(
        solver.solve(square, start, times.cast(F32)),
        &["vector of f64", "f32(3)"],
    );
    let mistyped = solver.solve(|_, y| Ok(y.unsqueeze(0)), start, times);
    assert_error_contains(mistyped, &["`derivative` must return", "got [f64(1)]"]);
    Ok(())
}

#[test]
fn small_system_compiles_to_one_scalar_loop() -> Result<()> {
    for method in METHODS.into_iter().filter(|_| crate::support::is_cpu_default_device()) {
        let g = Graph::new();
        let (damping, start) = (g.input("damping", F64, shape![]), g.input("start", F64, [2]));
        let arguments = [damping, start, g.input("times", F64, [100])];
        let states = solve_van_der_pol(OdeSolver::new(method), arguments)?;
        let plan = g.program([states]).compile()?.plan(&[])?.to_string();
        assert!(plan.contains("scalar operations") && !plan.contains("while"), "{plan}");
    }
    Ok(())
}

#[test]
fn euler_maruyama_has_the_moments_of_its_equation() -> Result<()> {
    let g = Graph::new();
    let (times, solver) = (g.linspace(F64, 0, 2, 3), EulerMaruyama::new(10));
    let noise_scale = g.scalar(F64, 0.5).variable();
    let paths = solver.solve(|t, _| Ok(t), |_, _| Ok(noise_scale), g.zeros(F64, [4000]), times)?;
    let (mean, variance) = (paths.mean(1), paths.var(1, 0));
    // Two elements share one Brownian motion.
    let loadings = g.arange(F64, 2).unsqueeze(1) + 1.0;
    let shared = solver.solve(|_, y| Ok(-y), |_, _| Ok(loadings), g.zeros(F64, [2]), times)?;
    let ratio = shared.index(0, 2).index(0, 1) / shared.index(0, 2).index(0, 0);
    let outputs = run_outputs(&[mean, variance, variance.index(0, 2).grad(noise_scale)?, ratio])?;
    // The mean is the left Riemann sum of t.
    assert_close(&outputs[0], &[0.0, 0.45, 1.9], 0.04);
    assert_close(&outputs[1], &[0.0, 0.25, 0.5], 0.04);
    assert_close(&outputs[2], &[2.0], 0.08);
    assert_close(&outputs[3], &[2.0], 1e-12);
    Ok(())
}

#[test]
fn gradient_is_stable_at_equilibrium() -> Result<()> {
    // The state relaxes to `target`, whatever its start.
    let g = Graph::new();
    let (target, times) = (g.scalar(F64, 1.0).variable(), g.linspace(F64, 0.0, 10.0, 2));
    for start in [1.0, 1.0 + 1e-12] {
        let relax = |_, y| Ok(50.0 * (target - y));
        let end = OdeSolver::default().solve(relax, g.scalar(F64, start), times)?.final_state;
        assert_close(&run_outputs(&[end.grad(target)?])?[0], &[1.0], 1e-6);
    }
    Ok(())
}

#[test]
fn gradient_resolves_oscillation_about_equilibrium() -> Result<()> {
    // The position is `start * cos(30 t)`.
    let g = Graph::new();
    let (start, times) = (g.scalar(F64, 0.0).variable(), g.linspace(F64, 0.0, 10.0, 2));
    let initial_state = [start, g.scalar(F64, 0.0)];
    let solution =
        OdeSolver::default().solve(|_, [x, v]| Ok([v, -900.0 * x]), initial_state, times)?;
    let gradient = solution.final_state[0].grad(start)?;
    assert_close(&run_outputs(&[gradient])?[0], &[300_f64.cos()], 1e-3);
    Ok(())
}

#[test]
fn rodas4_passes_infinite_and_singular_jacobians() -> Result<()> {
    let (g, solver) = (Graph::new(), OdeSolver::new(OdeMethod::Rodas4));
    let (zero, one) = (g.scalar(F64, 0.0), g.scalar(F64, 1.0));
    // The solution reaches 1/4 at this time.
    let times = g.linspace(F64, 0.0, 2.0 * LN_2 - 1.0, 2);
    let drained = solver.solve(|_, y| Ok(1.0 - y.sqrt()), zero, times)?.final_state;
    // The matrix of a step of 1/2 is singular.
    let [_, decayed] = (solver.max_step_size(0.5))
        .solve(
            |_, [a, b]| Ok([8.0 * a * (1.0 - a), -0.01 * b]),
            [zero, one],
            g.linspace(F64, 0.0, 100.0 * LN_2, 2),
        )?
        .final_state;
    assert_close(&run_outputs(&[g.stack([drained, decayed], 0)])?[0], &[0.25, 0.5], 1e-4);
    Ok(())
}

#[test]
fn restart_from_event_does_not_repeat_it() -> Result<()> {
    let g = Graph::new();
    let start = [0.0, 5.3, 0.0].map(|x| g.scalar(F64, x));
    let (_, bounces) = g.scan_typed(start).length(4).run(|[time, height, velocity], ()| {
        let flight = OdeSolver::default().solve_until(
            |_, [_, velocity]| Ok([velocity, velocity.full_like(-9.81)]),
            Crossing::Any,
            |_, [height, _]| Ok(height),
            [height, velocity],
            g.stack([time, time + 3.0], 0),
        )?;
        let [height, velocity] = flight.final_state;
        Ok(([flight.final_time, height, -0.8 * velocity], flight.final_time))
    })?;
    let expected = [1.0, 2.6, 3.88, 4.904].map(|factor| factor * (2.0 * 5.3 / 9.81_f64).sqrt());
    assert_close(&run_outputs(&[bounces])?[0], &expected, 1e-9);
    Ok(())
}
