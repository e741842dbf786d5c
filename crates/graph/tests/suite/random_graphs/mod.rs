//! Optimized, unoptimized and eager runs of random training steps match.
//!
//! `GRAPH_SEEDS=1000..5000` overrides the default seed range.

mod extreme_values;
mod finite_differences;
mod generator;
mod ops;

use generator::{GraphGenerator, Leaves, TrainStep};
use tensor_core::Rng;
use tensor_graph::prelude::*;
use tensor_graph::{Error, ProgramBuilder, Result};

use crate::support::{assert_each_seed_passes, check_in_parallel, max_relative_error, to_f64_vec};

const STEPS: usize = 2;

/// Returns the outputs of each step, followed by the parameters.
fn run_compiled(seed: u64, leaves: &Leaves, optimize: bool) -> Result<Vec<Tensor>> {
    run_compiled_with_options(seed, leaves, |program| program.optimize(optimize))
}

fn run_compiled_with_options(
    seed: u64,
    leaves: &Leaves,
    options: impl Fn(ProgramBuilder<'_>) -> ProgramBuilder<'_>,
) -> Result<Vec<Tensor>> {
    let (g, mut params) = (Graph::new(), leaves.params.clone());
    let TrainStep { outputs, update, .. } =
        GraphGenerator::new(&g, seed, false).generate_train_step()?;
    let mut runner = options(g.program(outputs).with(update)).compile()?.runner();
    let inputs = || leaves.inputs.iter().map(|(name, value)| (name, value));
    let mut results = runner.run_seeded(&params, params.seed(), inputs())?;
    for _ in 0..STEPS {
        results.extend(runner.step(&mut params, inputs())?);
    }
    Ok(results
        .into_iter()
        .chain(params.values().unwrap().iter().map(|(_, value)| value.clone()))
        .collect())
}

fn run_eager(seed: u64, leaves: &Leaves) -> Result<Vec<Tensor>> {
    let (mut params, mut results) = (leaves.params.clone(), Vec::new());
    for step in 0..=STEPS {
        let g = Graph::eager(&params.clone());
        let TrainStep { outputs, update, .. } =
            GraphGenerator::new(&g, seed, true).generate_train_step()?;
        results.extend(outputs.iter().map(|y| y.value()).collect::<Result<Vec<_>>>()?);
        if step > 0 {
            update.apply(&mut params)?;
        }
    }
    Ok(results
        .into_iter()
        .chain(params.values().unwrap().iter().map(|(_, value)| value.clone()))
        .collect())
}

/// Returns a copy of `leaves` with each float perturbed by about `relative_error`.
fn perturb_leaves(leaves: &Leaves, relative_error: f64, rng: &mut Rng) -> Result<Leaves> {
    leaves.map_values(|_, x| {
        if !x.dtype().is_float() {
            return Ok(x.clone());
        }
        let perturbed =
            to_f64_vec(x).into_iter().map(|x| x * (1.0 + relative_error * rng.normal())).collect();
        Ok(Tensor::from_vec(perturbed, x.shape())?.cast(x.dtype())?)
    })
}

fn find_max_error(actual: &[Tensor], expected: &[Tensor]) -> (f64, usize) {
    assert_eq!(actual.len(), expected.len());
    let compute_error = |(a, b): (&Tensor, &Tensor)| match (a.imag(), b.imag()) {
        (Ok(a_imag), Ok(b_imag)) => max_relative_error(&a_imag, &b_imag)
            .max(max_relative_error(&a.real().unwrap(), &b.real().unwrap())),
        _ => max_relative_error(a, b),
    };
    let distances = actual.iter().zip(expected).map(compute_error).zip(0..);
    distances.fold((0.0, 0), |worst, next| if next.0 > worst.0 { next } else { worst })
}

/// Returns `false` if the seed is inconclusive: at a kink, rounding alone changes the gradient.
fn check_execution_modes(seed: u64) -> Result<bool> {
    let g = Graph::new();
    let leaves = GraphGenerator::new(&g, seed, false).generate_train_step()?.leaves;
    let (rounding, tolerance) = if leaves.dtype == F64 { (1e-15, 1e-9) } else { (3e-7, 5e-4) };
    let reference = run_compiled(seed, &leaves, false)?;
    for (mode, actual) in
        [("optimised", run_compiled(seed, &leaves, true)?), ("eager", run_eager(seed, &leaves)?)]
    {
        let (max_error, result) = find_max_error(&actual, &reference);
        if max_error > tolerance {
            let mut rng = Rng::seeded(seed);
            for _ in 0..8 {
                let perturbed =
                    run_compiled(seed, &perturb_leaves(&leaves, rounding, &mut rng)?, false)?;
                if find_max_error(&perturbed, &reference).0 > max_error / 10.0 {
                    return Ok(false);
                }
            }
            let (actual, reference) = (&actual[result], &reference[result]);
            let message = format!(
                "{mode} result {result} has error {max_error}: expected\n{reference}\ngot\n{actual}"
            );
            return Err(Error::Invalid(message));
        }
    }
    Ok(true)
}

fn get_seed_range(default_count: u64) -> std::ops::Range<u64> {
    let Ok(range) = std::env::var("GRAPH_SEEDS") else { return 0..default_count };
    let (first, end) = range.split_once("..").unwrap();
    first.parse().unwrap()..end.parse().unwrap()
}

fn assert_seeds_pass(default_count: u64, check_seed: fn(u64) -> Result<bool>) {
    let seeds = get_seed_range(default_count);
    let (mut failed, mut inconclusive) = (Vec::new(), Vec::new());
    for (seed, result) in check_in_parallel(seeds.clone(), check_seed) {
        match result {
            Some(Ok(true)) => {}
            Some(Ok(false)) => inconclusive.push(seed),
            Some(Err(error)) => {
                eprintln!("seed {seed}: {error}");
                failed.push(seed);
            }
            None => failed.push(seed),
        }
    }
    assert!(failed.is_empty(), "failed seeds: {failed:?}");
    assert!(
        inconclusive.len() <= seeds.count() / 30,
        "too many ill-conditioned seeds: {inconclusive:?}"
    );
}

#[test]
fn optimized_unoptimized_and_eager_results_match() {
    assert_seeds_pass(100, check_execution_modes);
}

#[test]
fn gradients_match_finite_differences() {
    assert_seeds_pass(100, finite_differences::check_gradients);
}

/// Planning needs no GPU, and runs the plan verifier.
#[cfg(feature = "cuda")]
#[test]
fn cuda_plans_pass_verification() {
    assert_seeds_pass(40, |seed| {
        let g = Graph::new();
        let TrainStep { outputs, update, leaves, .. } =
            GraphGenerator::new(&g, seed, false).generate_train_step()?;
        let program = g.program(outputs).with(update).device(Device::cuda(0)).compile()?;
        program.plan(&[("n", leaves.n)]).map(|_| true)
    });
}

#[test]
fn min_budget_results_are_bit_identical() {
    assert_each_seed_passes(20, |seed| {
        let seed = seed as u64;
        let leaves = GraphGenerator::new(&Graph::new(), seed, false).generate_train_step()?.leaves;
        let run_with_budget = |budget| {
            run_compiled_with_options(seed, &leaves, |program| program.arena_budget(budget))
        };
        // `run` and `step` have separate minimum budgets.
        let (mut budget, mut actual) = (0, run_with_budget(0));
        while let Err(Error::Budget { least, .. }) = actual {
            assert!(least > budget, "seed {seed}");
            (budget, actual) = (least, run_with_budget(least));
        }
        assert_eq!(find_max_error(&actual?, &run_with_budget(usize::MAX)?).0, 0.0, "seed {seed}");
        Ok(())
    });
}
