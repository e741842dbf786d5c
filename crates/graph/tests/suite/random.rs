//! The RNG of random ops: its specification, on which resuming a checkpoint depends, and which
//! calls draw new samples.

use std::f64::consts::TAU;

use tensor_graph::Result;
use tensor_graph::prelude::*;

use crate::support::assert_close;

const SEED: u64 = 11;
const STEP: u64 = 500;
/// Longer than one RNG block of 4096 elements.
const LEN: usize = 4100;

fn split_mix_64(state: u64) -> u64 {
    let rounds = [(30, 0xbf58_476d_1ce4_e5b9), (27, 0x94d0_49bb_1331_11eb), (31, 1)];
    let start = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
    rounds.into_iter().fold(start, |z, (shift, factor)| (z ^ z >> shift).wrapping_mul(factor))
}

fn hash_low_bias_32(x: u32) -> u32 {
    let rounds = [(16, 0x7feb_352d), (15, 0x846c_a68b), (16, 1)];
    rounds.into_iter().fold(x, |x, (shift, factor)| (x ^ x >> shift).wrapping_mul(factor))
}

fn generate_random_u32(stream: u64, element: usize, counter_offset: u32) -> u32 {
    let key =
        [SEED, STEP, stream, element as u64 / 4096].iter().fold(0, |key, x| split_mix_64(key ^ x));
    let counter = (element as u32 % 4096 + counter_offset).wrapping_add(key as u32);
    hash_low_bias_32(hash_low_bias_32(counter) ^ (key >> 32) as u32)
}

fn generate_uniform_f64(stream: u64, element: usize) -> f64 {
    let low = f64::from(generate_random_u32(stream, element, 4096) >> 11) / 2_f64.powi(21);
    (f64::from(generate_random_u32(stream, element, 0)) + low) / 2_f64.powi(32)
}

#[test]
fn random_samples_match_rng_specification() -> Result<()> {
    assert_eq!(split_mix_64(0), 0xe220_a839_7b1d_cdaf, "SplitMix64's published first number");
    let (mut params, g) = (Params::seeded(SEED), Graph::new());
    params.set_steps(STEP);
    let samples = [
        g.uniform(F64, [LEN]),
        g.uniform(F32, [LEN]),
        g.bernoulli(F32, [LEN], 0.25),
        g.normal(F64, [LEN]),
    ];
    let references: [fn(usize) -> f64; 4] = [
        |i| generate_uniform_f64(0, i),
        |i| f64::from(generate_random_u32(1, i, 0) >> 8) / 2_f64.powi(24),
        |i| f64::from(generate_random_u32(2, i, 0) < 1 << 30),
        |i| {
            let (radius, angle) = (
                (-2.0 * (1.0 - generate_uniform_f64(3, i & !1)).ln()).sqrt(),
                TAU * generate_uniform_f64(3, i | 1),
            );
            radius * if i % 2 == 0 { angle.sin() } else { angle.cos() }
        },
    ];
    for (actual, reference) in
        g.program(samples).compile()?.runner().step(&mut params, NO_INPUTS)?.iter().zip(references)
    {
        assert_close(actual, &(0..LEN).map(reference).collect::<Vec<_>>(), 1e-14);
    }
    Ok(())
}

/// Compiles 8 normal samples. If `is_staged`, their count is data-dependent.
fn compile_sampler(optimize: bool, is_staged: bool) -> Result<Runner> {
    let g = Graph::new();
    let samples = g.normal(F64, [8]);
    let samples = if is_staged { samples.masked_select(samples.is_finite()) } else { samples };
    Ok(g.program([samples]).optimize(optimize).compile()?.runner())
}

#[track_caller]
fn assert_all_distinct(samples: &[Tensor]) {
    for (index, sample) in samples.iter().enumerate() {
        assert!(!samples[..index].contains(sample), "sample {index} repeats an earlier one");
    }
}

#[test]
fn runs_steps_and_eager_graphs_draw_distinct_reproducible_samples() -> Result<()> {
    let draw_sequence = |optimize, is_staged| -> Result<Vec<Tensor>> {
        let (mut params, mut samples) = (Params::seeded(SEED), Vec::new());
        let mut runner = compile_sampler(optimize, is_staged)?;
        for _ in 0..2 {
            for _ in 0..2 {
                samples.extend(runner.run(&params, NO_INPUTS)?);
                samples.extend(compile_sampler(optimize, is_staged)?.run(&params, NO_INPUTS)?);
                samples.push(Graph::eager(&params).normal(F64, [8]).value()?);
            }
            params.set_steps(params.steps() + 1);
            samples.extend(runner.run(&params, NO_INPUTS)?);
            samples.extend(runner.step(&mut params, NO_INPUTS)?);
        }
        Ok(samples)
    };
    let reference = draw_sequence(false, false)?;
    assert_all_distinct(&reference);
    for is_staged in [false, true] {
        for (actual, expected) in draw_sequence(true, is_staged)?.iter().zip(&reference) {
            assert_close(actual, expected.as_slice()?, 1e-14);
        }
    }
    Ok(())
}

#[test]
fn samples_without_seed_or_parameters_do_not_repeat() -> Result<()> {
    let mut samples = Vec::new();
    for _ in 0..2 {
        samples.extend(compile_sampler(true, false)?.run(&Params::new(), NO_INPUTS)?);
        samples.push(Graph::eager(&Params::new()).normal(F64, [8]).value()?);
        let g = Graph::new();
        let x = g.normal(F64, [8]);
        assert_eq!(x.value()?.neg()?, (-x).value()?, "a node has one value");
        samples.push(x.value()?);
    }
    assert_all_distinct(&samples);
    Ok(())
}

#[test]
fn run_seeded_and_set_seed_repeat_samples() -> Result<()> {
    let (mut runner, mut params) = (compile_sampler(true, false)?, Params::seeded(SEED));
    let (seeded, first) =
        (runner.run_seeded(&params, 3, NO_INPUTS)?, runner.run(&params, NO_INPUTS)?);
    assert_eq!(runner.run_seeded(&params, 3, NO_INPUTS)?, seeded);
    assert_ne!(runner.run_seeded(&params, 4, NO_INPUTS)?, seeded);
    params.set_seed(SEED);
    assert_eq!(runner.run(&params, NO_INPUTS)?, first);
    Ok(())
}

#[test]
fn runs_do_not_affect_samples_of_compiled_or_eager_steps() -> Result<()> {
    let (mut runner, mut params) = (compile_sampler(false, false)?, Params::seeded(SEED));
    let expected = runner.step(&mut params.clone(), NO_INPUTS)?;
    runner.run(&params, NO_INPUTS)?;
    Graph::eager(&params).ones(F64, [8]).exp().value()?;
    assert_eq!(Graph::eager(&params).normal(F64, [8]).value()?, expected[0]);
    assert_eq!(runner.step(&mut params, NO_INPUTS)?, expected);
    Ok(())
}

#[test]
fn threads_that_share_params_draw_distinct_samples() {
    let params = Params::seeded(SEED);
    let draw = || compile_sampler(true, false).unwrap().run(&params, NO_INPUTS).unwrap().remove(0);
    assert_all_distinct(&std::thread::scope(|scope| {
        [(); 3].map(|()| scope.spawn(draw)).map(|thread| thread.join().unwrap())
    }));
}

#[test]
fn lbfgs_minimizes_random_loss_with_fixed_samples() -> Result<()> {
    let (g, mut params) = (Graph::new(), Params::seeded(SEED));
    let w = g.parameter(&params.add("w", F64, [3], Init::Zeros)?);
    let loss = (w - g.uniform(F64, [3])).square().sum(..);
    params.set_steps(STEP);
    Lbfgs::new(loss, 5, &mut params)?.minimize(&mut params, NO_INPUTS, 20)?;
    assert_close(&params.value("w")?, &[0, 1, 2].map(|i| generate_uniform_f64(0, i)), 1e-7);
    Ok(())
}
