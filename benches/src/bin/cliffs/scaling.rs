//! Pairs that run one program at two sizes, whose cost per unit of work should be about equal.

use tensor_graph::{Result, prelude::*};

use crate::Job;

/// Takes a size, and returns a job and the units of work in it.
type BuildJob = fn(usize) -> Result<(Job, usize)>;

/// Each pair's name, sizes, maximum ratio and program.
pub(crate) const PAIRS: &[(&str, [usize; 2], f64, BuildJob)] = &[
    ("scatter in a scan, by table rows", [500, 50_000], 4.0, build_scatter_in_scan),
    ("gradient of stacked steps, by step count", [100, 800], 1.6, build_stacked_gradient),
    ("training, by distinct sequence lengths", [1, 32], 1.6, build_sequence_lengths),
    ("compiling an unrolled loop, by step count", [500, 5000], 1.6, build_unrolled_loop),
    ("binding inputs, by input count", [100, 10_000], 3.0, build_many_inputs),
    ("masked KV cache, by capacity", [64, 4096], 2.0, build_masked_cache),
];

fn make_job(program: Program, mut params: Params, batches: Vec<Vec<(String, Tensor)>>) -> Job {
    let mut runner = program.runner();
    Box::new(move || {
        for batch in &batches {
            runner.step(&mut params, batch.iter().map(|(name, x)| (name, x)))?;
        }
        Ok(())
    })
}

fn make_input(name: &str, shape: &[usize]) -> Result<(String, Tensor)> {
    let values = Init::Uniform { low: -0.2, high: 0.2 }.tensor(F32, shape, &mut Rng::seeded(1))?;
    Ok((name.to_owned(), values))
}

fn build_scatter_in_scan(row_count: usize) -> Result<(Job, usize)> {
    let g = Graph::new();
    let scan = g.scan([g.input("table", F32, [row_count, 8])]).over([g.arange(I64, 20_000) % 500]);
    let (last, _) = scan.run(|table, index| {
        let row = table[0].take(0, index[0]).sin();
        ([table[0].scatter_nd(index[0].unsqueeze(0), row, ScatterMode::Replace)], [])
    })?;
    let batch = vec![make_input("table", &[row_count, 8])?];
    Ok((make_job(g.program(last).compile()?, Params::new(), vec![batch]), 1))
}

fn build_stacked_gradient(step_count: usize) -> Result<(Job, usize)> {
    let g = Graph::new();
    let (x, w) = (g.input("x", F32, [32, 64]), g.input("w", F32, [64, 64]));
    let states = std::iter::successors(Some(x), |state| Some((state.matmul(w) + x).tanh()));
    let loss = g.stack(states.take(step_count).collect::<Vec<_>>(), 0).square().sum(..);
    let batch = vec![make_input("x", &[32, 64])?, make_input("w", &[64, 64])?];
    Ok((make_job(g.program([loss.grad(w)?]).compile()?, Params::new(), vec![batch]), step_count))
}

fn build_sequence_lengths(length_count: usize) -> Result<(Job, usize)> {
    let (g, mut params) = (Graph::new(), Params::seeded(1));
    let mut x = g.input("x", F32, shape![2, "time", 16]);
    for layer in 0..24 {
        let spec = Spec::new(format!("layers.{layer}"));
        let attention = MultiheadAttention::new(&mut params, spec.part("attention"), 16, 2)?;
        let norm = LayerNorm::new(&mut params, spec.part("norm"), 16)?;
        x += attention.batch_first(true).causal(true).forward(norm.forward(x));
        x += Linear::new(&mut params, spec.part("linear"), 16, 16)?.forward(x).gelu();
    }
    let loss = x.square().mean(..);
    let program = g.program([loss]).with(Adam::new(1e-3).minimize(loss, &mut params)?).compile()?;
    let lengths = (0..32).map(|index| 33 - length_count / 2 + index % length_count);
    let batches = lengths.map(|length| Ok(vec![make_input("x", &[2, length, 16])?]));
    Ok((make_job(program, params, batches.collect::<Result<_>>()?), 1))
}

fn build_unrolled_loop(step_count: usize) -> Result<(Job, usize)> {
    let job = move || {
        let g = Graph::new();
        let (x, w) = (g.input("x", F32, [step_count, 4, 16]), g.input("w", F32, [16, 16]));
        let last = (1..step_count).fold(x.index(0, 0), |h, t| (h.matmul(w) + x.index(0, t)).tanh());
        let batch = vec![make_input("x", &[step_count, 4, 16])?, make_input("w", &[16, 16])?];
        make_job(g.program([last.sum(..).grad(w)?]).compile()?, Params::new(), vec![batch])()
    };
    Ok((Box::new(job), step_count))
}

fn build_many_inputs(input_count: usize) -> Result<(Job, usize)> {
    let g = Graph::new();
    let batch = (0..input_count).map(|index| make_input(&format!("x{index}"), &[4]));
    let batch = batch.collect::<Result<Vec<_>>>()?;
    let sum = batch.iter().fold(g.zeros(F32, [4]), |sum, (name, _)| sum + g.input(name, F32, [4]));
    Ok((make_job(g.program([sum]).compile()?, Params::new(), vec![batch]), input_count))
}

fn build_masked_cache(capacity: usize) -> Result<(Job, usize)> {
    let (g, mut params) = (Graph::new(), Params::new());
    let cache = KeyValueCache::new(&mut params, "cache", 1, [2, 8, capacity, 64])?;
    let x = g.input("x", F32, [2, 8, 1, 64]);
    let options = Attention::new().mask(g.input("bias", F32, [capacity + 1]));
    let program = g.program([cache.attend(0, [x, x, x], options)]).with(g.assignments());
    let mut runner = program.compile()?.runner();
    let batch = [make_input("x", &[2, 8, 1, 64])?, make_input("bias", &[capacity + 1])?];
    let job = move || {
        cache.clear(&mut params)?;
        (0..48)
            .try_for_each(|_| runner.step(&mut params, batch.iter().map(|(k, x)| (k, x))).map(drop))
    };
    Ok((Box::new(job), 1))
}
