//! Weights in every stored format give the results of their decoded values.

use tensor_core::{Code, Scheme};
use tensor_graph::prelude::*;

use crate::support::max_relative_error;

const SHAPE: [usize; 2] = [6, 512];

fn create_normal_tensor(shape: [usize; 2]) -> Tensor {
    Init::Normal { mean: 0.1, std: 1.0 }
        .tensor(F32, shape, &mut Rng::seeded(shape[0] as u64))
        .unwrap()
}

/// Checks matmuls and row gathers of the parameter `w`, against the interpreter.
#[track_caller]
fn assert_uses_match_interpreter(params: &Params, format: &str) {
    let g = Graph::new();
    let w = g.parameter(params.param("w").unwrap());
    let input = create_normal_tensor([11, SHAPE[1]]);
    let x = g.input("x", F32, input.shape());
    let rows = g.constant(&Tensor::from_vec(vec![5_i64, 0, 5], [3]).unwrap());
    let outputs = [x.narrow(0, 0, 1).matmul(w.t()), x.matmul(w.t()), w.take(0, rows)];
    let [actual, expected] = [true, false].map(|optimize| {
        let program = g.program(outputs).optimize(optimize).compile().unwrap();
        program.runner().run(params, [("x", &input)]).unwrap()
    });
    for (index, (actual, expected)) in actual.iter().zip(&expected).enumerate() {
        assert!(
            max_relative_error(actual, expected) < 1e-5,
            "{format}, output {index}: expected {expected}, got {actual}"
        );
    }
}

#[test]
fn quantized_weights_match_their_decoded_values() {
    use Scheme::*;
    let blocks =
        [Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, MXFP4];
    let affine = [PerTensor(Code::I4), PerChannel(Code::I8, 0), PerChannel(Code::U16, 1)];
    for scheme in blocks.into_iter().chain(affine) {
        let mut params = Params::new();
        params.insert("w", create_normal_tensor(SHAPE), ParamKind::Frozen).unwrap();
        params.quantize("w", scheme).unwrap();
        assert_uses_match_interpreter(&params, &scheme.to_string());
    }
}

#[test]
fn half_precision_weights_match_their_upcast_values() {
    for dtype in [F16, BF16] {
        let mut params = Params::new();
        params.insert_as_stored("w", &create_normal_tensor(SHAPE).cast(dtype).unwrap()).unwrap();
        assert_uses_match_interpreter(&params, &dtype.to_string());
    }
}
