//! The accuracy of the math functions over their whole range. Some GPUs have none of their own.

use tensor_graph::prelude::*;

use super::GraphFixture;
use crate::support::{make_vector, to_f64_vec};

type UnaryFunction = for<'g> fn(Expr<'g>) -> Expr<'g>;
type BinaryFunction = for<'g> fn(Expr<'g>, Expr<'g>) -> Expr<'g>;

/// Returns special values, and `count` more magnitudes from 1e-7 to 1e7, with both signs.
fn make_arguments(count: i32) -> Vec<f64> {
    let special =
        [0.0, 0.5, 1.0, 2.0, 3.0, 10.0, 1000.0, 1e-30, 1e15, 1e30, f64::INFINITY, f64::NAN];
    let spread =
        (0..count).map(|index| 10_f64.powf(14.0 * f64::from(index) / f64::from(count) - 7.0));
    special.into_iter().chain(spread).flat_map(|x| [x, -x]).collect()
}

/// Compares `outputs` with the reference interpreter's, element by element. Each has a name, and a
/// tolerance in ulps.
fn assert_accurate(t: &GraphFixture, outputs: &[(&str, f64, Expr<'_>)]) {
    let values: Vec<_> = outputs.iter().map(|output| output.2).collect();
    let [actual, expected] = [true, false]
        .map(|optimize| t.run_program(t.g.program(&values).optimize(optimize)).unwrap());
    let mut failures = Vec::new();
    for ((&(name, ulps, _), actual), expected) in outputs.iter().zip(&actual).zip(&expected) {
        let (epsilon, smallest) = match expected.dtype() {
            F32 => (f32::EPSILON.into(), f32::MIN_POSITIVE.into()),
            _ => (f64::EPSILON, f64::MIN_POSITIVE),
        };
        // `lgamma` is ill-conditioned near its zeros.
        let min_scale = if name == "lgamma" { 1.0 } else { 0.0 };
        let is_near = |a: f64, b: f64| {
            a == b
                || (a.is_nan() && b.is_nan())
                || (b.is_finite()
                    && (a - b).abs() <= ulps * epsilon * b.abs().max(min_scale) + smallest)
        };
        let pairs = to_f64_vec(actual).into_iter().zip(to_f64_vec(expected)).enumerate();
        let describe = |(index, (a, b))| {
            format!("{name} in {}, element {index}: expected {b:e}, got {a:e}", expected.dtype())
        };
        failures.extend(pairs.filter(|&(_, (a, b))| !is_near(a, b)).take(3).map(describe));
    }
    assert!(failures.is_empty(), "{failures:#?}");
}

#[test]
fn unary_functions_are_accurate() {
    macro_rules! list_functions {
        ($($name:ident)*) => { [$((stringify!($name), (|x| x.$name()) as UnaryFunction)),*] };
    }
    let functions = list_functions!(
        floor ceil round sqrt cbrt exp expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh
        tanh asinh acosh atanh erf erfc lgamma
    );
    let t = GraphFixture::new();
    let mut outputs = Vec::new();
    for dtype in [F32, F64] {
        for (name, function) in functions {
            let x = t.add_input(make_vector(&make_arguments(200)).cast(dtype).unwrap());
            outputs.push((name, if name == "lgamma" { 64.0 } else { 8.0 }, function(x)));
        }
    }
    assert_accurate(&t, &outputs);
}

#[test]
fn binary_functions_are_accurate() {
    let functions: [(&str, f64, BinaryFunction); 7] = [
        ("add", 0.0, |a, b| a + b),
        ("mul", 0.0, |a, b| a * b),
        ("div", 1.0, |a, b| a / b),
        ("rem", 0.0, |a, b| a % b),
        ("atan2", 8.0, |a, b| a.atan2(b)),
        ("hypot", 4.0, |a, b| a.hypot(b)),
        // Its error grows with the logarithm of the result.
        ("pow", 1024.0, |a, b| a.pow(b)),
    ];
    let t = GraphFixture::new();
    let mut outputs = Vec::new();
    for dtype in [F32, F64] {
        for (name, ulps, function) in functions {
            let x = t.add_input(make_vector(&make_arguments(23)).cast(dtype).unwrap());
            outputs.push((name, ulps, function(x.unsqueeze(1), x.unsqueeze(0))));
        }
    }
    assert_accurate(&t, &outputs);
}
