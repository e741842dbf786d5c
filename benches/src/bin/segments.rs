//! Runs long loops with and without an arena budget, and compares memory and time.

use std::process::ExitCode;
use std::time::Instant;

use benches::{Result, lorenz_rk4_step, measure_seconds, median, to_exit_code};
use tensor_graph::ProgramBuilder;
use tensor_graph::prelude::*;

const TIMED_STEPS: usize = 5;

fn main() -> ExitCode {
    to_exit_code(benchmark_lorenz(1_000_000).and_then(|()| benchmark_lstm([100, 64, 256])))
}

fn benchmark_lorenz(steps: usize) -> Result<()> {
    let g = Graph::new();
    let [start, p] = ["start", "p"].map(|name| g.input(name, F64, [3]));
    let h = g.scalar(F64, 2.0 / steps as f64);
    let (last, _) =
        g.scan([start]).length(steps).run(|s, _| ([lorenz_rk4_step(s[0], p, h)], []))?;
    let loss = last[0].square().sum(..);
    let outputs = [loss, loss.grad(p)?];
    let p = Tensor::from_vec(vec![10.0, 28.0, 8.0 / 3.0], [3])?;
    let inputs = [("start", &Tensor::ones(F64, [3])?), ("p", &p)];
    compare_budgets("lorenz", || g.program(outputs), &Params::new(), &inputs)
}

fn benchmark_lstm(shape @ [_, _, width]: [usize; 3]) -> Result<()> {
    let (g, mut params) = (Graph::new(), Params::seeded(1));
    let layer = Lstm::new(&mut params, "lstm", width, width)?;
    let loss = layer.forward(g.input("x", F32, shape)).square().mean(..);
    let update = Adam::new(1e-3).minimize(loss, &mut params)?;
    let x = Init::Uniform { low: -1.0, high: 1.0 }.tensor(F32, shape, &mut Rng::seeded(1))?;
    compare_budgets("lstm", || g.program([loss]).with(update.clone()), &params, &[("x", &x)])
}

/// Times `program` without a budget, and with a budget of a quarter of the unbudgeted arena.
fn compare_budgets<'g>(
    name: &str,
    program: impl Fn() -> ProgramBuilder<'g>,
    params: &Params,
    inputs: &[(&str, &Tensor)],
) -> Result<()> {
    let (mut budget, mut results) = (usize::MAX, Vec::new());
    for label in ["unbudgeted", "budgeted"] {
        let (started, program) = (Instant::now(), program().arena_budget(budget).compile()?);
        let (arena, planning) = (program.plan(&[])?.arena_bytes(), started.elapsed());
        let (mut runner, mut params) = (program.runner(), params.clone());
        let mut step = || runner.step(&mut params, inputs.iter().copied());
        let times = (0..TIMED_STEPS).map(|_| measure_seconds(|| Ok(step().map(drop)?)));
        let step_ms = median(times.collect::<Result<_>>()?) * 1e3;
        let mib = arena as f64 / f64::from(1 << 20);
        println!(
            "{name} {label}: arena {mib:.2} MiB, planning {planning:.1?}, step {step_ms:.0} ms"
        );
        results.push(step()?);
        budget = arena / 4;
    }
    if results[0] == results[1] {
        Ok(())
    } else {
        Err("the results with and without `arena_budget` differ".into())
    }
}
