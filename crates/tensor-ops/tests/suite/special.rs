//! Each special function against SciPy's, within its bound.

use tensor_core::{DType, Tensor};
use tensor_ops::kernel::{self, BinaryOp, UnaryOp};

/// The maximum relative error of each function in f64.
const BOUNDS: &[(&str, f64)] = &[
    ("lgamma", 1e-14),
    ("erfc", 1e-13),
    ("erfcx", 1e-13),
    ("erfinv", 1e-14),
    ("log_ndtr", 1e-13),
    ("polygamma", 1e-13),
    ("bessel_i", 1e-13),
    ("bessel_i_scaled", 1e-14),
    ("gammainc", 1e-11),
    ("gammaincc", 1e-11),
    ("gammainc_slope", 1e-8),
    ("gammaincinv", 1e-11),
    ("poisson_quantile", 0.0),
    ("bessel_j", 1e-13),
];

fn evaluate_op(name: &str, arguments: &[f64], dtype: DType) -> f64 {
    let x: Vec<_> = arguments.iter().map(|&x| Tensor::full(dtype, [], x).unwrap()).collect();
    let mut result = x[0].zeros_like().unwrap();
    let out = &mut result.view_mut().unwrap();
    match UnaryOp::from_name(name) {
        Some(op) => kernel::unary(op, &x[0].view(), out),
        None => kernel::binary(BinaryOp::from_name(name).unwrap(), &x[0].view(), &x[1].view(), out),
    }
    .unwrap();
    result.to_scalar().unwrap().to()
}

#[test]
fn special_functions_match_scipy() {
    let mut mismatches = Vec::new();
    for line in include_str!("../fixtures/special.txt").lines() {
        let (name, numbers) = line.split_once(' ').unwrap();
        let numbers: Vec<f64> = numbers.split(' ').map(|number| number.parse().unwrap()).collect();
        let (&expected, arguments) = numbers.split_last().unwrap();
        let bound = BOUNDS.iter().find(|(known, _)| *known == name).unwrap().1;
        let actual = evaluate_op(name, arguments, DType::F64);
        let is_same = actual == expected || (actual.is_nan() && expected.is_nan());
        if !(is_same || (actual / expected - 1.0).abs() <= bound) {
            mismatches.push(format!("{line}, but got {actual:e}"));
        }
    }
    assert!(mismatches.is_empty(), "{mismatches:#?}");
}

#[test]
fn f32_result_is_rounded_f64_result() {
    assert_eq!(evaluate_op("log_ndtr", &[-40.0], DType::F32), f64::from(-804.608_46_f32));
}

#[test]
fn every_special_function_has_a_bound() {
    let unary =
        UnaryOp::ALL.iter().filter(|op| op.special_function().is_some()).map(|op| op.name());
    let binary =
        BinaryOp::ALL.iter().filter(|op| op.special_function().is_some()).map(|op| op.name());
    assert!(unary.chain(binary).eq(BOUNDS.iter().map(|(name, _)| *name)));
}
