//! Matmuls and convolutions in f32, which some GPUs compute from TF32 products.

use tensor_graph::prelude::*;

use super::GraphFixture;
use crate::support::{max_relative_error, to_f64_vec};

#[test]
fn matmuls_keep_f32_precision_in_every_layout() {
    let t = GraphFixture::new();
    let mut outputs = Vec::new();
    for [m, k, n] in [[32, 128, 96], [20, 67, 45], [12, 9000, 16], [400, 72, 340]] {
        for is_transposed in [false, true] {
            // With positive terms, the errors of a truncating sum would add up.
            let [a, b] = [[m, k], [k, n]].map(|[rows, columns]| match is_transposed {
                true => t.add_uniform_input(F32, &[columns, rows], [0.0, 1.0]).t(),
                false => t.add_uniform_input(F32, &[rows, columns], [0.0, 1.0]),
            });
            outputs.push([a.matmul(b), a.cast(F64).matmul(b.cast(F64))]);
        }
    }
    let [actual, expected] = [0, 1].map(|index| {
        let outputs: Vec<_> = outputs.iter().map(|pair| pair[index]).collect();
        t.run_program(t.g.program(outputs).optimize(index == 0)).unwrap()
    });
    for (actual, expected) in actual.iter().zip(&expected) {
        let error = max_relative_error(actual, expected);
        assert!(error < 2e-6, "shape {}: the error is {error:e}", actual.shape());
    }
}

#[test]
fn matmul_keeps_infinite_and_maximal_operands() {
    let t = GraphFixture::new();
    let first_column = [f32::INFINITY, f32::NEG_INFINITY, f32::MAX, f32::NAN, 1.0];
    let a = Tensor::from_fn([16, 64], |index| match index % 64 {
        0 => first_column[(index / 64).min(4)],
        _ => 0.0,
    });
    let product = t.add_input(a.unwrap()).matmul(t.add_input(Tensor::ones(F32, [64, 16]).unwrap()));
    let actual = to_f64_vec(&t.run_program(t.g.program([product])).unwrap()[0]);
    let expected = (0..256).map(|index| f64::from(first_column[(index / 16).min(4)]));
    assert_eq!(format!("{actual:?}"), format!("{:?}", expected.collect::<Vec<_>>()));
}

#[test]
fn convolutions_and_gradients_with_many_channels_match_interpreter() {
    let t = GraphFixture::new();
    let mut outputs = Vec::new();
    for [channels, filters, groups, stride] in [[16, 24, 1, 1], [20, 24, 2, 2], [32, 32, 32, 2]] {
        let x = t.add_random_input(F32, &[2, channels, 9, 8]);
        let w = t.add_random_input(F32, &[filters, channels / groups, 3, 3]);
        let y = x.conv(w, Sliding::new().stride(stride).padding(1).groups(groups));
        let loss = y.square().sum(..);
        outputs.extend([y, loss.grad(x).unwrap(), loss.grad(w).unwrap()]);
    }
    t.assert_matches_interpreter(&outputs);
}
