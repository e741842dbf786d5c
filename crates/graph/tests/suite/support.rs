//! Shared fixtures and assertions for the graph tests.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::thread;

use tensor_graph::Result;
use tensor_graph::prelude::*;

/// Returns each of `items` with its result, or with `None` if `check` panicked, in any order. It uses
/// all cores, because on a GPU most of a check's time goes to compiling kernels.
pub(crate) fn check_in_parallel<T: Copy + Send, R: Send>(
    items: impl Iterator<Item = T> + Send,
    check: impl Fn(T) -> R + Sync,
) -> Vec<(T, Option<R>)> {
    let (items, results) = (Mutex::new(items), Mutex::new(Vec::new()));
    let take_item = || items.lock().unwrap().next();
    let run_checks = || {
        while let Some(item) = take_item() {
            let result = catch_unwind(AssertUnwindSafe(|| check(item))).ok();
            results.lock().unwrap().push((item, result));
        }
    };
    let thread_count = thread::available_parallelism().unwrap().get();
    thread::scope(|scope| (0..thread_count).for_each(|_| _ = scope.spawn(run_checks)));
    results.into_inner().unwrap()
}

#[track_caller]
pub(crate) fn assert_each_seed_passes(
    seed_count: usize,
    check: impl Fn(usize) -> Result<()> + Sync,
) {
    let mut failures = check_in_parallel(0..seed_count, check);
    failures.retain(|(_, result)| !matches!(result, Some(Ok(()))));
    assert!(failures.is_empty(), "failed seeds: {failures:?}");
}

pub(crate) fn make_tensor(values: &[f64], shape: impl Into<Shape>) -> Tensor {
    Tensor::from_slice(values, shape).unwrap()
}

pub(crate) fn make_vector(values: &[f64]) -> Tensor {
    make_tensor(values, [values.len()])
}

/// Returns deterministic, distinct values in (-1, 1), with no pattern that could mask a bug.
pub(crate) fn test_tensor(shape: &[usize], phase: usize) -> Tensor {
    let indices = (0..shape.iter().product()).map(|i: usize| (i + 1) as f64);
    let values: Vec<_> = indices.map(|i| (0.7 * i * i + phase as f64).sin()).collect();
    make_tensor(&values, shape)
}

pub(crate) fn to_f64_vec(tensor: &Tensor) -> Vec<f64> {
    tensor.cast(F64).unwrap().to_vec().unwrap()
}

/// Returns the maximum difference, divided by the larger of 1 and the maximum expected magnitude.
/// Non-finite elements must match exactly.
pub(crate) fn max_relative_error(actual: &Tensor, expected: &Tensor) -> f64 {
    if actual.shape() != expected.shape() {
        return f64::INFINITY;
    }
    let (actual, expected) = (to_f64_vec(actual), to_f64_vec(expected));
    let scale = expected.iter().filter(|x| x.is_finite()).fold(1.0, |scale, x| x.abs().max(scale));
    let error = |(a, b): (&f64, &f64)| match (a - b).abs() {
        _ if a == b || (a.is_nan() && b.is_nan()) => 0.0,
        error if error.is_nan() => f64::INFINITY,
        error => error / scale,
    };
    actual.iter().zip(&expected).map(error).fold(0.0, f64::max)
}

/// Checks each element, relative to the larger of 1 and its expected magnitude.
#[track_caller]
pub(crate) fn assert_close(actual: &Tensor, expected: &[f64], tolerance: f64) {
    let is_near =
        |(&a, &b)| max_relative_error(&make_vector(&[a]), &make_vector(&[b])) <= tolerance;
    let all_near =
        actual.len() == expected.len() && to_f64_vec(actual).iter().zip(expected).all(is_near);
    assert!(all_near, "expected {expected:?} within {tolerance:e}, got {actual}");
}

/// Checks that `result` is an error whose message contains each of `fragments`.
#[track_caller]
pub(crate) fn assert_error_contains<T>(result: Result<T>, fragments: &[&str]) {
    let Err(error) = result else { panic!("expected an error containing {fragments:?}, got `Ok`") };
    let message = error.to_string();
    assert!(
        fragments.iter().all(|fragment| message.contains(fragment)),
        "expected all of {fragments:?} in the error `{message}`"
    );
}

/// Runs `outputs` optimized and unoptimized, checks that they match, and returns the former.
#[track_caller]
pub(crate) fn run_and_cross_check(outputs: &[Expr<'_>], inputs: &[(&str, &Tensor)]) -> Vec<Tensor> {
    let [optimized, reference] = [true, false].map(|optimize| {
        let program = outputs[0].graph().program(outputs).optimize(optimize).compile().unwrap();
        program.runner().run(&Params::seeded(0), inputs.iter().copied()).unwrap()
    });
    for (optimized, reference) in optimized.iter().zip(&reference) {
        let tolerance = if reference.dtype() == F64 { 1e-11 } else { 1e-5 };
        assert!(
            max_relative_error(optimized, reference) <= tolerance,
            "optimised {optimized}, unoptimised {reference}"
        );
        assert_eq!(optimized.dtype(), reference.dtype());
    }
    optimized
}

/// Evaluates `build_expr` on `inputs`: optimized, unoptimized, and in an eager graph.
pub(crate) fn run_in_all_modes(
    inputs: &[&Tensor],
    build_expr: impl for<'g> Fn(&[Expr<'g>]) -> Result<Vec<Expr<'g>>>,
) -> Result<[Vec<Tensor>; 3]> {
    let (g, eager) = (Graph::new(), Graph::eager(&Params::new()));
    let feed: Vec<_> = inputs.iter().enumerate().map(|(i, &x)| (format!("x{i}"), x)).collect();
    let placeholders: Vec<_> =
        feed.iter().map(|(name, x)| g.input(name, x.dtype(), x.shape())).collect();
    let outputs = build_expr(&placeholders)?;
    let [optimized, reference] = [true, false].map(|optimize| {
        let mut runner = g.program(&outputs).optimize(optimize).compile()?.runner();
        runner.run(&Params::new(), feed.iter().map(|(name, x)| (name, *x)))
    });
    let constants: Vec<_> = inputs.iter().map(|x| eager.constant(x).variable()).collect();
    Ok([
        optimized?,
        reference?,
        build_expr(&constants)?.iter().map(|y| y.value()).collect::<Result<_>>()?,
    ])
}

/// Returns whether programs run on the CPU by default.
pub(crate) fn is_cpu_default_device() -> bool {
    std::env::var("TENSOR_DEVICE").map_or(true, |device| device == "cpu")
}

/// Checks each element, relative to its expected magnitude, however small.
#[track_caller]
pub(crate) fn assert_relative_close(actual: &Tensor, expected: &[f64], tolerance: f64) {
    let is_near = |(a, b): (&f64, &f64)| match b.is_finite() {
        true => (a - b).abs() <= tolerance * b.abs(),
        false => a == b || (a.is_nan() && b.is_nan()),
    };
    let all_near =
        actual.len() == expected.len() && to_f64_vec(actual).iter().zip(expected).all(is_near);
    assert!(all_near, "expected {expected:?} within {tolerance:e}, got {:?}", to_f64_vec(actual));
}

/// Applies [`assert_relative_close`] to each result of [`run_in_all_modes`].
#[track_caller]
pub(crate) fn assert_close_in_all_modes(
    inputs: &[&Tensor],
    build_expr: impl for<'g> Fn(&[Expr<'g>]) -> Result<Vec<Expr<'g>>>,
    expected: &[&[f64]],
    tolerance: f64,
) {
    for actual in run_in_all_modes(inputs, build_expr).unwrap() {
        assert_eq!(actual.len(), expected.len());
        for (actual, expected) in actual.iter().zip(expected) {
            assert_relative_close(actual, expected, tolerance);
        }
    }
}
