//! Compares the loop passes with the reference interpreter, which runs unoptimized programs.

mod finite_differences;
mod random;
mod rewrites;

use tensor_core::{DType, Shape, Tensor};

use crate::backend::optimize_graph;
use crate::error::ensure;
use crate::interpret::interpret_graph;
use crate::ir::{Body, IrGraph, Op};
use crate::optimize::shape_bucket::evaluate_dim;
use crate::optimize::{
    CheckpointPolicy, OptimizeOptions, ShapeBucket, Target, check_dim_values, specialize_graph,
};
use crate::transform::specialize_dims;
use crate::{Device, Error, Expr, Params, Result};

const CHECKPOINT_POLICIES: [CheckpointPolicy; 3] = [
    CheckpointPolicy::EveryIteration,
    CheckpointPolicy::Segmented,
    CheckpointPolicy::SegmentedUnvectorized,
];

type DimValues<'a> = &'a [(&'static str, usize)];

fn build_unoptimized_ir(outputs: &[Expr<'_>]) -> Result<IrGraph> {
    outputs[0].graph().export(outputs, &[])
}

fn build_optimized_ir(
    outputs: &[Expr<'_>],
    dim_values: DimValues<'_>,
    policy: CheckpointPolicy,
) -> Result<IrGraph> {
    let bucket = ShapeBucket::from_dim_values(dim_values);
    let target = Target { has_kernel: |_| false, ..Device::CPU.get_target()? };
    let options = OptimizeOptions { assigns: false, bucket, policy, target };
    optimize_graph(&build_unoptimized_ir(outputs)?, &options)
}

/// The prefix of the names of inputs whose values are mostly zeros of either sign.
const SIGNED_ZEROS_PREFIX: &str = "zeros_";

/// Returns floats in [-1, 1] or integers in 0..3, determined by `name`.
fn make_test_input(name: &str, dtype: DType, shape: &Shape) -> Result<Tensor> {
    let phase = f64::from(name.bytes().map(u32::from).sum::<u32>());
    let sample = |i: usize| (0.7 * (i * i) as f64 + phase).sin();
    let value = |i| match sample(i) {
        x if !dtype.is_float() => 1.5 + 1.49 * x,
        x if name.starts_with(SIGNED_ZEROS_PREFIX) => (1.02 * x).trunc(),
        x => x,
    };
    Ok(Tensor::from_fn(shape, value)?.cast(dtype)?)
}

fn to_f64_vecs(results: &[Tensor]) -> Result<Vec<Vec<f64>>> {
    results.iter().map(|x| Ok(x.cast(DType::F64)?.to_vec()?)).collect()
}

fn run_interpreter(ir_graph: &IrGraph<Shape>) -> Result<Vec<Vec<f64>>> {
    run_interpreter_with_inputs(ir_graph, make_test_input)
}

fn run_interpreter_with_inputs(
    ir_graph: &IrGraph<Shape>,
    make_input: impl Fn(&str, DType, &Shape) -> Result<Tensor>,
) -> Result<Vec<Vec<f64>>> {
    let input = |name: &str| {
        let node = ir_graph.nodes.iter().find(|node| node.op == Op::Input(name.into())).unwrap();
        make_input(name, node.dtype, &node.shape)
    };
    to_f64_vecs(&interpret_graph(
        ir_graph,
        &Params::new(),
        Params::new().random_key(),
        input,
        |_| Ok(()),
    )?)
}

fn run_compiled(
    outputs: &[Expr<'_>],
    dim_values: DimValues<'_>,
    budget: usize,
) -> Result<Vec<Vec<f64>>> {
    let program = outputs[0].graph().program(outputs).arena_budget(budget).compile()?;
    let inputs = program.declared_inputs().map(|(name, ty)| {
        let shape =
            ty.shape.iter().map(|&dim| evaluate_dim(dim, dim_values).unwrap() as usize).collect();
        (name, make_test_input(name, ty.dtype, &shape).unwrap())
    });
    let inputs: Vec<_> = inputs.collect();
    to_f64_vecs(&program.runner().run(&Params::new(), inputs.iter().map(|(name, x)| (name, x)))?)
}

fn check_close(actual: &[Vec<f64>], expected: &[Vec<f64>], context: &str) -> Result<()> {
    for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        let scale = expected.iter().fold(1.0, |scale, x| x.abs().max(scale));
        let is_near = |(a, b): (&f64, &f64)| (a - b).abs() <= 1e-10 * scale;
        let are_near = actual.len() == expected.len() && actual.iter().zip(expected).all(is_near);
        ensure!(are_near, "{context}: output {index} is {actual:?}, expected {expected:?}");
    }
    Ok(())
}

/// Checks results under each policy and in compiled plans, and that checkpointing is bit-identical.
fn check_matches_reference(outputs: &[Expr<'_>], dim_values: DimValues<'_>) -> Result<()> {
    check_matches_reference_with_bucket(outputs, dim_values, dim_values)
}

/// Optimizes for `bucket_dim_values`, so that small tensors exercise the rewrites for large ones.
fn check_matches_reference_with_bucket(
    outputs: &[Expr<'_>],
    dim_values: DimValues<'_>,
    bucket_dim_values: DimValues<'_>,
) -> Result<()> {
    let ir_graph = build_unoptimized_ir(outputs)?;
    check_dim_values(&ir_graph, dim_values)?;
    let expected = run_interpreter(&specialize_dims(&ir_graph, dim_values, true)?)?;
    let actual = CHECKPOINT_POLICIES.iter().map(|&policy| {
        let actual = run_interpreter(&specialize_graph(
            build_optimized_ir(outputs, bucket_dim_values, policy)?,
            dim_values,
        )?)?;
        check_close(&actual, &expected, &format!("with {policy:?}")).map(|()| actual)
    });
    let actual = actual.collect::<Result<Vec<_>>>()?;
    ensure!(actual[0] == actual[1], "checkpointed results are not bit-identical");

    check_close(&run_compiled(outputs, dim_values, usize::MAX)?, &expected, "compiled")?;
    match run_compiled(outputs, dim_values, 0) {
        Err(Error::Budget { least, .. }) => check_close(
            &run_compiled(outputs, dim_values, least)?,
            &expected,
            "with the minimum budget",
        ),
        other => other.map(drop),
    }
}

/// Returns the bodies of the top-level loops.
fn collect_loop_bodies(ir_graph: &IrGraph) -> Vec<&Body> {
    ir_graph.nodes.iter().filter_map(|node| super::as_loop_body(&node.op)).collect()
}

/// Counts the nodes whose op is named `op`, including those in loop bodies.
fn count_ops(ir_graph: &IrGraph, op: &str) -> usize {
    let top_level_count = ir_graph.nodes.iter().filter(|node| node.op.name() == op).count();
    top_level_count
        + collect_loop_bodies(ir_graph).iter().map(|body| count_ops(&body.graph, op)).sum::<usize>()
}
