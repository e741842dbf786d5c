//! Quantized parameters behave like their dequantized values.

use tensor_core::{Code, Rng, Scheme};
use tensor_graph::prelude::*;

const SCHEMES: [Scheme; 8] = [
    Scheme::Q4_0,
    Scheme::Q8_0,
    Scheme::Q4_K,
    Scheme::Q6_K,
    Scheme::PerTensor(Code::U8),
    Scheme::PerTensor(Code::I4),
    Scheme::PerChannel(Code::U4, 0),
    Scheme::PerChannel(Code::I16, 1),
];

fn random_normal_tensor(dtype: DType, shape: [usize; 2]) -> Tensor {
    let normal = Init::Normal { mean: 0.0, std: 1.0 };
    normal.tensor(dtype, shape, &mut Rng::seeded(shape[0] as u64)).unwrap()
}

/// Returns `Params` with a quantized `w`, and `Params` with its dequantized values.
fn make_quantized_and_float_params(scheme: Scheme, dtype: DType, shape: [usize; 2]) -> [Params; 2] {
    let mut quantized = Params::new();
    quantized.insert("w", random_normal_tensor(dtype, shape), ParamKind::Trainable).unwrap();
    let mut float_params = quantized.clone();
    quantized.quantize("w", scheme).unwrap();
    let decoded = quantized.quantized("w").unwrap().dequantize().unwrap();
    float_params.set("w", decoded.cast(dtype).unwrap()).unwrap();
    [quantized, float_params]
}

#[track_caller]
fn assert_tensors_close(actual: &[Tensor], expected: &[Tensor]) {
    assert_eq!(actual.len(), expected.len());
    for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        assert!(
            actual.all_close(expected, 1e-4, 1e-3),
            "output {index}: expected {expected}, got {actual}"
        );
    }
}

#[test]
fn quantized_ops_and_gradients_match_dequantized_floats() {
    let cases = SCHEMES.map(|scheme| (scheme, F32)).into_iter().chain([(Scheme::Q8_0, F64)]);
    for (scheme, dtype) in cases {
        let [quantized, float_params] = make_quantized_and_float_params(scheme, dtype, [7, 256]);
        let g = Graph::new();
        let w = g.parameter(float_params.param("w").unwrap());
        let x = g.input("x", dtype, shape!["batch", 256]);
        let y = x.narrow(1, 0, 7);
        let rows = g.constant(&Tensor::from_vec(vec![6_i64, 0, 6], [3]).unwrap());
        let uses = [
            (x.matmul(w.t()) + y).relu(),
            y.matmul(w) + x,
            (w.matmul(x.t()) + y.t()).relu(),
            w.t().matmul(y.t()),
            w.take(0, rows),
            w.t().take(0, rows),
            x.matmul(w.narrow(0, 2, 3).t()),
            w * 2.0,
            w,
        ];
        let gradients = uses[..4].iter().map(|y| y.tanh().sum(..).grad(x).unwrap());
        let outputs: Vec<_> = gradients.chain(uses).collect();
        let [compiled, interpreted] = [true, false]
            .map(|optimize| g.program(outputs.clone()).optimize(optimize).compile().unwrap());
        let mut runner = compiled.runner();
        for batch in [0, 1, 9] {
            let x = Init::Normal { mean: 0.0, std: 0.1 };
            let x = x.tensor(dtype, [batch, 256], &mut Rng::seeded(1)).unwrap();
            let expected = interpreted.runner().run(&float_params, [("x", &x)]).unwrap();
            assert_tensors_close(
                &interpreted.runner().run(&quantized, [("x", &x)]).unwrap(),
                &expected,
            );
            // One runner handles both storage formats.
            for params in [&quantized, &float_params] {
                assert_tensors_close(&runner.run(params, [("x", &x)]).unwrap(), &expected);
            }
        }
    }
}

#[test]
fn adapter_trains_on_quantized_weights_without_dequantizing() {
    let mut params = Params::seeded(3);
    let embedding = Embedding::new(&mut params, "embedding", 10, 32).unwrap();
    let adapter = Linear::new(&mut params, "adapter", 32, 32).unwrap();
    let head = Linear::new(&mut params, "head", 32, 10).unwrap();
    let mut float_params = params.clone();
    for name in ["embedding.weight", "head.weight"] {
        params.quantize(name, Scheme::Q4_0).unwrap();
        float_params.set(name, params.value(name).unwrap()).unwrap();
        float_params.set_kind(name, ParamKind::Frozen).unwrap();
    }
    let tokens = Tensor::from_vec(vec![1_i64, 4, 9, 2], [4]).unwrap();
    let train = |params: &mut Params| {
        let g = Graph::new();
        let x = g.input("x", I64, [4]);
        let loss = head.forward(adapter.forward(embedding.forward(x))).cross_entropy(x);
        let update = Sgd::new(0.2).minimize(loss, params).unwrap();
        let mut runner =
            g.program([loss]).with(update).device(Device::CPU).compile().unwrap().runner();
        runner.set_profiling(true);
        let losses = (0..20).flat_map(|_| runner.step(params, [("x", &tokens)]).unwrap());
        (losses.collect::<Vec<_>>(), runner.profile().unwrap().to_string())
    };
    let (losses, profile) = train(&mut params);
    assert_tensors_close(&losses, &train(&mut float_params).0);
    assert!(losses[19].item::<f32>().unwrap() < losses[0].item::<f32>().unwrap() / 4.0);
    let count = |text| profile.matches(text).count();
    let readings = [r#"take["embedding.weight"]"#, r#"matmul["head.weight"]"#, "parameter["];
    assert_eq!(readings.map(count), [1, 2, 0], "{profile}");
}

#[test]
fn quantized_matmul_accumulates_across_panels() {
    let [quantized, float_params] = make_quantized_and_float_params(Scheme::Q8_0, F32, [1030, 512]);
    let g = Graph::new();
    let y = g
        .constant(&random_normal_tensor(F32, [2, 1030]))
        .matmul(g.parameter(float_params.param("w").unwrap()));
    let mut runner = g.program([y]).compile().unwrap().runner();
    let [actual, expected] =
        [quantized, float_params].map(|params| runner.run(&params, NO_INPUTS).unwrap());
    assert_tensors_close(&actual, &expected);
}

#[test]
fn eager_mode_dequantizes_params() {
    let sums = make_quantized_and_float_params(Scheme::Q4_0, F32, [2, 32]).map(|params| {
        Graph::eager(&params).parameter(params.param("w").unwrap()).sum(1).value().unwrap()
    });
    assert_eq!(sums[0], sums[1]);
}

#[test]
fn invalid_use_of_quantized_param_is_rejected() {
    let [mut params, float_params] = make_quantized_and_float_params(Scheme::Q8_0, F32, [2, 32]);
    let g = Graph::new();
    let w = g.parameter(params.param("w").unwrap());
    let taken = w.take(0, g.input("row", I64, shape![]));
    let program = g.program([taken]).with(Update::new().assign(w, w * 2.0)).compile().unwrap();
    let row = |row: i64| Tensor::scalar(row);
    for (result, expected) in [
        (params.fill("w", 1.0), "`w` is quantized"),
        (params.set_kind("w", ParamKind::Trainable), "`w` is quantized"),
        (params.quantize("w", Scheme::Q4_K), "multiple of 256"),
        (program.runner().step(&mut params, [("row", &row(0))]).map(drop), "`w` is frozen"),
        (program.runner().run(&params, [("row", &row(2))]).map(drop), "index 2 is out of range"),
        (program.runner().run(&params, [("row", &row(-1))]).map(drop), "from input `row`"),
    ] {
        let error = result.unwrap_err().to_string();
        assert!(error.contains(expected), "expected `{expected}` in the error `{error}`");
    }

    params.set("w", params.value("w").unwrap()).unwrap();
    params.set_kind("w", ParamKind::Trainable).unwrap();
    assert_eq!(params.value("w").unwrap(), float_params.value("w").unwrap());
}

#[test]
fn integer_matmul_subtracts_zero_points() {
    use crate::support::{run_and_cross_check, test_tensor};
    let g = Graph::new();
    let [a, b] = [("a", shape!["n", 3, 9]), ("b", shape![20, 9])]
        .map(|(name, shape)| g.input(name, F64, shape));
    let fixed = g.constant(&test_tensor(&[9, 20], 2).mul(200.0).unwrap().cast(I8).unwrap());
    let mut pairs = Vec::new();
    for left in [U8, I8] {
        for right in [fixed, (b.t() * 300.0).cast(U8)] {
            let quantized_values = (a.cast(F32) * 300.0).cast(left);
            let zeros = [quantized_values.index(-1, 0), right.index(0, 1)];
            let centred = [
                quantized_values.cast(I32) - zeros[0].cast(I32).unsqueeze(-1),
                right.cast(I32) - zeros[1].cast(I32),
            ];
            pairs.extend([
                quantized_values.integer_matmul(right, zeros),
                centred[0].matmul(centred[1]),
            ]);
        }
    }
    for rows in [0, 1, 5] {
        let actual = run_and_cross_check(
            &pairs,
            &[("a", &test_tensor(&[rows, 3, 9], 0)), ("b", &test_tensor(&[20, 9], 1))],
        );
        actual.chunks(2).for_each(|pair| assert_eq!(pair[0], pair[1]));
    }
}
