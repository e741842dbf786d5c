//! Arithmetic at the limits of each dtype, and random number generation.

use tensor_graph::prelude::*;

use super::GraphFixture;
use crate::support::{assert_error_contains, make_vector, max_relative_error, to_f64_vec};

const INTEGERS: [DType; 8] = [I8, I16, I32, I64, U8, U16, U32, U64];

#[test]
fn casts_round_wrap_and_saturate_like_interpreter() {
    let t = GraphFixture::new();
    // Ties, near-ties, subnormals and limits of f16 and bf16, and the limits of integer dtypes.
    let magnitudes = [
        0.0,
        0.5,
        1.5,
        1.000_488_281_25,
        1.001_464_843_75,
        1.003_906_25,
        3e-8,
        9e-8,
        6.1e-5,
        127.9,
        300.0,
    ];
    let magnitudes = magnitudes.into_iter().chain([
        65519.0,
        65520.0,
        3e9,
        1e19,
        3.4e38,
        f64::INFINITY,
        f64::NAN,
    ]);
    let x = t.add_input(make_vector(&magnitudes.flat_map(|x| [x, -x]).collect::<Vec<_>>()));
    let all = || INTEGERS.into_iter().chain([F64, F32, F16, BF16, Bool]);
    let sources: Vec<_> = all()
        .map(|dtype| {
            t.add_input(
                t.run_program(t.g.program([x.cast(dtype)]).optimize(false)).unwrap().remove(0),
            )
        })
        .collect();
    let outputs: Vec<_> = sources.iter().flat_map(|x| all().map(|dtype| x.cast(dtype))).collect();
    let [optimized, reference] = [true, false]
        .map(|optimize| t.run_program(t.g.program(&outputs).optimize(optimize)).unwrap());
    let text = |x: &Tensor| format!("{:?}", to_f64_vec(x));
    for (index, (optimized, reference)) in optimized.iter().zip(&reference).enumerate() {
        assert_eq!(
            text(optimized),
            text(reference),
            "from {:?} to {}",
            all().nth(index / sources.len()),
            optimized.dtype()
        );
    }
}

#[test]
fn integer_overflow_and_division_match_interpreter() {
    let t = GraphFixture::new();
    let mut outputs = Vec::new();
    let edges =
        [i64::MIN + 1, i64::MAX, -129, -128, -7, -1, 1, 2, 7, 127, 1 << 31 | 1, (1 << 53) + 1];
    for dtype in INTEGERS {
        let b =
            t.add_input(Tensor::from_slice(&edges, [edges.len()]).unwrap().cast(dtype).unwrap());
        let a = (b - 1).unsqueeze(1);
        outputs.extend([
            a + b,
            a * b,
            a / b,
            a % b,
            a.modulo(b),
            a.pow(b & 63),
            a.maximum(b),
            !a ^ b,
            a.abs(),
            a.sign(),
        ]);
        outputs.extend([(a.less(b) | a.equal(b)).select(a, b), b.prod(..)]);
    }
    outputs.push(t.add_random_input(I64, &[3]) + ((1_i64 << 60) + 1));
    t.assert_matches_interpreter(&outputs);
}

#[test]
fn elementwise_ops_match_interpreter_on_special_values() {
    let t = GraphFixture::new();
    let magnitudes = [0.0, 1e-30, 0.5, 1.0, 2.5, 30.0, 1e30, f64::INFINITY, f64::NAN];
    let x = t.add_input(make_vector(&magnitudes.iter().flat_map(|&x| [x, -x]).collect::<Vec<_>>()));
    let mut outputs = Vec::new();
    for x in [x, x.cast(F32).variable()] {
        let (y, gradient) = (x.unsqueeze(1), x.gelu_tanh().sum(..).grad(x).unwrap());
        outputs.extend([
            x.sign(),
            x.relu(),
            x.round(),
            x.rsqrt(),
            x.sigmoid(),
            x.softplus(),
            x.gelu(),
            x.gelu_tanh(),
        ]);
        outputs.extend([
            gradient,
            x.minimum(y),
            x.maximum(y),
            x % y,
            x.modulo(y),
            x.max(..),
            x.argmin(0),
        ]);
    }
    let [optimized, reference] = [true, false]
        .map(|optimize| t.run_program(t.g.program(&outputs).optimize(optimize)).unwrap());
    for (index, (optimized, reference)) in optimized.iter().zip(&reference).enumerate() {
        for (actual, expected) in to_f64_vec(optimized).into_iter().zip(to_f64_vec(reference)) {
            assert!(
                max_relative_error(&make_vector(&[actual]), &make_vector(&[expected])) < 1e-6,
                "output {index}: expected {expected}, got {actual}"
            );
        }
    }
}

#[test]
fn invalid_integer_operands_report_op_and_value() {
    let t = GraphFixture::new();
    let x = t.add_input(Tensor::from_vec(vec![2_i64, 0, -3], [3]).unwrap());
    assert_error_contains(t.run_program(t.g.program([x / x])), &["div", "zero"]);
    assert_error_contains(t.run_program(t.g.program([x.pow(x)])), &["pow", "negative"]);
    let table = t.add_random_input(F32, &[4, 2]);
    assert_error_contains(
        t.run_program(t.g.program([table.take(0, x).sum(..)])),
        &["index -3", "length 4", "`x0`"],
    );
    let (sums, _) = (t.g.scan([table.index(0, 0)]).over([x.abs() * 2]))
        .run(|sum, row| ([sum[0] * table.take(0, row[0])], []))
        .unwrap();
    assert_error_contains(
        t.run_program(t.g.program(sums)),
        &["is out of range for length 4", "`x0`"],
    );
}

#[test]
fn device_rng_matches_host_rng() {
    let t = GraphFixture::new();
    let mut outputs = vec![t.g.normal(F64, [3, 2999]), t.g.normal(F32, [5])];
    outputs.extend([F64, F32, F16, BF16].map(|dtype| t.g.uniform(dtype, [2, 4100]).cast(F64)));
    outputs.push(t.g.bernoulli(F32, [9000], 0.3));
    t.assert_matches_interpreter(&outputs);
}

#[test]
fn split_k_partial_sums_of_f16_matmuls_stay_in_f32() {
    // Each half of the contracted axis sums to ±2^25, far beyond the largest f16.
    let (t, k) = (GraphFixture::new(), 1 << 16);
    let lhs = Tensor::from_fn([32, k], |index| if index % k < k / 2 { 1024_f32 } else { -1024.0 });
    let lhs = t.add_input(lhs.unwrap().cast(F16).unwrap());
    let rhs = t.add_input(Tensor::ones(F16, [k, 16]).unwrap());
    let outputs = t.run_program(t.g.program([lhs.matmul(rhs)])).unwrap();
    assert_eq!(to_f64_vec(&outputs[0]), [0.0; 32 * 16]);
}
