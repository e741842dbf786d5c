//! The numerics of autocast. Without CUDA they are emulated.

use tensor_graph::Result;
use tensor_graph::prelude::*;

use super::{GraphFixture, get_test_device};
use crate::support::{assert_error_contains, max_relative_error, to_f64_vec};

fn get_autocast_device() -> Device {
    let device = get_test_device().precision(Precision::Exact);
    device.precision(if super::is_cuda_test_device() {
        Precision::Bf16
    } else {
        Precision::EmulatedBf16
    })
}

impl GraphFixture {
    fn run_with_autocast(&self, outputs: &[Expr<'_>]) -> Result<Vec<Tensor>> {
        self.run_program(self.g.program(outputs).device(get_autocast_device()))
    }

    fn run_on_cpu(&self, outputs: &[Expr<'_>]) -> Result<Vec<Tensor>> {
        self.run_program(self.g.program(outputs).device(Device::CPU))
    }
}

fn round_to_bf16(x: Expr<'_>) -> Expr<'_> {
    x.cast(BF16).cast(F32)
}

/// Returns the Euclidean norm of the difference, relative to that of `expected`.
fn compute_relative_distance(actual: &Tensor, expected: &Tensor) -> f64 {
    let pairs = std::iter::zip(to_f64_vec(actual), to_f64_vec(expected));
    let (error, norm) = pairs.fold((0.0, 0.0), |(error, norm), (actual, expected)| {
        (error + (actual - expected).powi(2), norm + expected * expected)
    });
    (error / norm).sqrt()
}

#[test]
fn operands_and_activations_are_rounded_but_final_results_are_not() -> Result<()> {
    let t = GraphFixture::new();
    let [x, w, v] =
        [[256, 128], [128, 128], [128, 128]].map(|shape| t.add_random_input(F32, &shape));
    let [x_bf16, w_bf16, v_bf16] = [x, w, v].map(round_to_bf16);
    let hidden = round_to_bf16(x_bf16.matmul(w_bf16)).relu();
    let expected = t.run_on_cpu(&[hidden.matmul(v_bf16), x_bf16.t().matmul(x_bf16)])?;
    let actual = t.run_with_autocast(&[x.matmul(w).relu().matmul(v), x.t().matmul(x)])?;
    // A few activations are near a tie, and round the other way.
    assert!(compute_relative_distance(&actual[0], &expected[0]) < 2e-4);
    assert!(compute_relative_distance(&actual[1], &expected[1]) < 1e-5);
    Ok(())
}

#[test]
fn small_and_narrow_contractions_stay_in_f32() -> Result<()> {
    let t = GraphFixture::new();
    let [square, matrix, vector, image, stencil] =
        [&[64, 64][..], &[1024, 512], &[512, 8], &[1, 1, 200, 200], &[1, 1, 11, 11]]
            .map(|shape| t.add_random_input(F32, shape));
    let outputs =
        [square.matmul(square), matrix.matmul(vector), image.conv(stencil, Sliding::new())];
    // A GPU may use TF32 instead, which has three more bits than bf16.
    let tolerance = if get_test_device() == Device::CPU { 1e-5 } else { 1e-2 };
    for (actual, expected) in t.run_with_autocast(&outputs)?.iter().zip(t.run_on_cpu(&outputs)?) {
        assert!(max_relative_error(actual, &expected) < tolerance);
    }
    Ok(())
}

#[cfg(feature = "linalg")]
#[test]
fn matmul_that_is_factorized_stays_in_f32() -> Result<()> {
    let t = GraphFixture::new();
    let x = t.add_random_input(F32, &[4096, 32]);
    let outputs = [(x.t().matmul(x) / 4096.0).cholesky()];
    let (actual, expected) = (t.run_with_autocast(&outputs)?, t.run_on_cpu(&outputs)?);
    assert!(max_relative_error(&actual[0], &expected[0]) < 1e-5);
    Ok(())
}

#[test]
fn residual_stream_stays_in_f32() -> Result<()> {
    // The spacing of bf16 near 1000 is 4, which would erase both branches.
    let t = GraphFixture::new();
    let x = t.add_uniform_input(F32, &[2, 128, 128], [1000.0, 1001.0]);
    let w = t.add_uniform_input(F32, &[128, 128], [-0.1, 0.1]);
    let y = (0..2).fold(x, |x, _| x + x.standardize(1e-5).matmul(w));
    let outputs = [y.standardize(1e-5).matmul(w)];
    let (actual, expected) = (t.run_with_autocast(&outputs)?, t.run_on_cpu(&outputs)?);
    assert!(compute_relative_distance(&actual[0], &expected[0]) < 1e-2);
    Ok(())
}

/// Checks that the loss and all gradients are within bf16's error of f32, but not equal to it.
#[track_caller]
fn assert_gradients_match_f32(t: &GraphFixture, loss: Expr<'_>, xs: &[Expr<'_>], tolerance: f64) {
    let outputs = [vec![loss], loss.grads(xs).unwrap()].concat();
    let (actual, expected) = (t.run_with_autocast(&outputs), t.run_on_cpu(&outputs));
    for (index, (actual, expected)) in actual.unwrap().iter().zip(expected.unwrap()).enumerate() {
        let (error, range) = (compute_relative_distance(actual, &expected), 1e-4..tolerance);
        assert_eq!(actual.dtype(), F32);
        assert!(
            if index == 0 { error < 1e-3 } else { range.contains(&error) },
            "output {index} has the relative error {error}"
        );
    }
}

#[test]
fn transformer_gradients_match_f32() {
    let t = GraphFixture::new();
    let x = t.add_random_input(F32, &[2, 128, 128]);
    let weights = [&[128][..], &[128, 384], &[384], &[128, 128], &[128, 128]]
        .map(|shape| t.add_uniform_input(F32, shape, [-0.3, 0.3]));
    let [scale, qkv, bias, up, head] = weights;
    let projected = (x.standardize(1e-5) * scale).matmul(qkv) + bias;
    let [q, k, v] = projected.chunks(-1).map(|x| x.reshape([2, 128, 2, 64]).transpose(1, 2));
    let [q, k] = [q, k].map(|x| Rotary::new(64, 1e4).turn(x, t.g.arange(I64, 128)));
    let hidden = x + q.attention(k, v, Attention::new().causal(true)).transpose(1, 2).flatten(2);
    let logits = hidden.standardize(1e-5).matmul(up).gelu().matmul(head);
    let loss = logits.cross_entropy(t.add_uniform_input(I64, &[2, 128], [0.0, 128.0]));
    assert_gradients_match_f32(&t, loss, &[&weights[..], &[x]].concat(), 2e-2);
}

fn standardize_channels(x: Expr<'_>) -> Expr<'_> {
    (x - x.mean(keep([0, 2, 3]))) * (x.var(keep([0, 2, 3]), 0) + 1e-5).rsqrt()
}

#[test]
fn residual_convolution_gradients_match_f32() {
    let t = GraphFixture::new();
    let x = t.add_random_input(F32, &[8, 16, 16, 16]);
    let weights = [&[16, 16, 3, 3][..], &[16, 16, 3, 3], &[16, 1, 1]]
        .map(|shape| t.add_uniform_input(F32, shape, [-0.3, 0.3]));
    let [first, second, scale] = weights;
    let normalize = |y| standardize_channels(y) * scale;
    let hidden = normalize(x.conv(first, Sliding::new().padding(1))).tanh();
    let y = (normalize(hidden.conv(second, Sliding::new().padding(1))) + hidden).tanh();
    let loss = (y - t.add_random_input(F32, &[8, 16, 16, 16])).square().mean(..);
    assert_gradients_match_f32(&t, loss, &[&weights[..], &[x]].concat(), 2e-2);
}

#[test]
fn loop_bodies_are_autocast() -> Result<()> {
    let t = GraphFixture::new();
    let (state, rows) = (t.add_random_input(F32, &[256, 128]), t.add_random_input(F32, &[6, 128]));
    let w = t.add_uniform_input(F32, &[128, 128], [-0.1, 0.1]);
    let scan = t.g.scan([state]).over([rows]);
    let (last, _) = scan.run(|state, row| ([(state[0].matmul(w.t()) + row[0]).tanh()], []))?;
    assert_gradients_match_f32(&t, last[0].square().mean(..), &[state, rows, w], 2e-2);

    let plan = t.g.program([last[0]]).device(get_autocast_device()).compile()?.plan(&[])?;
    let casts = plan.to_string().matches("bf16(128,128) = cast(\"x2\"").count();
    assert_eq!(casts, 1, "the weights must be cast outside the loop:\n{plan}");
    Ok(())
}

#[test]
fn fused_cross_entropy_matches_interpreter_and_checks_labels() -> Result<()> {
    let t = GraphFixture::new();
    let logits = t.add_uniform_input(F32, &[40, 500], [-8.0, 8.0]);
    let labels = t.add_uniform_input(I64, &[40], [0.0, 500.0]);
    let weights = t.add_uniform_input(F32, &[500], [0.5, 2.0]);
    let options = CrossEntropy::new().smoothing(0.1).weights(weights).ignore(3);
    for loss in [logits.cross_entropy(labels), options.mean(logits, labels)] {
        let outputs = [loss, loss.grad(logits)?];
        let expected = t.run_program(t.g.program(outputs).optimize(false))?;
        for (actual, expected) in t.run_with_autocast(&outputs)?.iter().zip(expected) {
            assert!(compute_relative_distance(actual, &expected) < 1e-5);
        }
    }
    let loss = logits.cross_entropy(labels.maximum(500));
    for output in [loss, loss.grad(logits)?] {
        assert_error_contains(t.run_with_autocast(&[output]), &["index 500", "out of range"]);
    }
    Ok(())
}

#[test]
fn one_pass_variance_is_accurate_with_a_large_mean() -> Result<()> {
    // Each column of the product has a mean near 32, and a standard deviation near 2.
    let t = GraphFixture::new();
    let [x, w] =
        [[2048, 128], [128, 128]].map(|shape| t.add_uniform_input(F32, &shape, [0.0, 1.0]));
    let [actual, expected] =
        [x.matmul(w), round_to_bf16(round_to_bf16(x).matmul(round_to_bf16(w)))]
            .map(|y| (y - y.mean(keep(0))).square().mean(0));
    let actual = t.run_with_autocast(&[actual, x.matmul(w).matmul(w)])?;
    assert!(compute_relative_distance(&actual[0], &t.run_on_cpu(&[expected])?[0]) < 1e-3);
    Ok(())
}

#[test]
fn bf16_weight_copies_follow_every_write() -> Result<()> {
    let (t, mut params) = (GraphFixture::new(), Params::seeded(3));
    let layer = Linear::new(&mut params, "layer", 128, 128)?;
    let loss =
        layer.forward(t.g.input("x", F32, [256, 128])).cross_entropy(t.g.input("y", I64, [256]));
    let update = Sgd::new(1.0).minimize(loss, &mut params)?;
    let program = t.g.program([loss]).with(update).device(get_autocast_device()).compile()?;
    let x = Init::Uniform { low: -1.0, high: 1.0 }.tensor(F32, [256, 128], &mut Rng::seeded(1))?;
    let [valid, invalid] = [5, 128].map(|label| Tensor::full(I64, [256], label).unwrap());
    let batch = [("x", &x), ("y", &valid)];

    // A new runner has no copy, so it casts the current weights.
    let mut runner = program.runner();
    let mut check_step = |params: &mut Params| -> Result<()> {
        let expected = program.runner().step(&mut params.clone(), batch)?;
        assert_eq!(runner.step(params, batch)?, expected);
        assert!(runner.step(params, [("x", &x), ("y", &invalid)]).is_err());
        Ok(())
    };
    check_step(&mut params)?;
    check_step(&mut params)?;
    let mut snapshot = params.clone();
    params.set("layer.weight", x.narrow(0, 0, 128)?)?;
    check_step(&mut params)?;
    program.runner().step(&mut params, batch)?;
    check_step(&mut params)?;
    check_step(&mut snapshot)
}
