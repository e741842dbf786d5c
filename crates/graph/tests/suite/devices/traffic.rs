//! The memory traffic of CUDA plans under autocast, against what each pattern must read and write.

use tensor_graph::Result;
use tensor_graph::prelude::*;

const ROWS: usize = 1 << 16;
const WIDTH: usize = 512;

/// Returns the bytes that the plan moves for each of `element_count` elements.
fn measure_bytes_per_element(outputs: &[Expr<'_>], element_count: usize) -> Result<f64> {
    let device = Device::cuda(0).precision(Precision::Bf16);
    let plan = outputs[0].graph().program(outputs).device(device).compile()?.plan(&[])?.to_string();
    let (_, total) = plan.rsplit_once("which move ").expect("the plan has a total");
    let bytes: f64 = total.split(' ').next().and_then(|x| x.parse().ok()).expect("a byte count");
    Ok(bytes / element_count as f64)
}

/// Checks the traffic of `outputs`. Weights and statistics may add half a byte for each element.
#[track_caller]
fn assert_bytes_per_element(outputs: &[Expr<'_>], expected: usize) {
    let actual = measure_bytes_per_element(outputs, ROWS * WIDTH).unwrap();
    assert!(actual < expected as f64 + 0.5, "expected at most {expected} bytes, got {actual}");
}

fn create_weights<'g>(g: &'g Graph, name: &str) -> Expr<'g> {
    g.input(name, F32, [WIDTH, WIDTH])
}

#[test]
fn norm_and_its_residual_take_one_pass() {
    let g = Graph::new();
    let x = g.input("x", F32, [8, ROWS / 8, WIDTH]);
    let residual = x + x.matmul(create_weights(&g, "w"));
    let y = residual.standardize(1e-5).matmul(create_weights(&g, "v"));
    // The cast of `x`, a matmul, the norm, and a matmul with an f32 result.
    assert_bytes_per_element(&[residual, y], (4 + 2) + (2 + 2) + (4 + 2 + 4 + 2) + (2 + 4));
}

#[test]
fn cross_entropy_and_its_gradient_take_one_pass() -> Result<()> {
    let g = Graph::new();
    let (x, w) = (g.input("x", F32, [ROWS, WIDTH]), create_weights(&g, "w"));
    let loss = x.matmul(w).cross_entropy(g.input("y", I64, [ROWS]));
    // The cast of `x`, a matmul, the loss with its gradient, and the weight gradient.
    assert_bytes_per_element(&[loss, loss.grad(w)?], (4 + 2) + (2 + 2) + (2 + 2) + (2 + 2));
    Ok(())
}

#[test]
fn gated_activation_is_recomputed_in_one_backward_pass() -> Result<()> {
    let g = Graph::new();
    let x = g.input("x", F32, [ROWS, WIDTH]);
    let weights @ [gate, up, down] = ["gate", "up", "down"].map(|name| create_weights(&g, name));
    let loss = (x.matmul(gate).silu() * x.matmul(up)).matmul(down).square().sum(..);
    // The cast of `x`, seven matmuls, the activation, the loss's gradient and the activation's.
    assert_bytes_per_element(&loss.grads(weights)?, (4 + 2) + 7 * 4 + 3 * 2 + 2 * 2 + 5 * 2);
    Ok(())
}

#[test]
fn rope_and_its_gradient_take_one_pass_each() -> Result<()> {
    let g = Graph::new();
    let (x, w) = (g.input("x", F32, [128, ROWS / 128, WIDTH]), create_weights(&g, "w"));
    let heads = x.matmul(w).reshape([128, ROWS / 128, WIDTH / 64, 64]).transpose(1, 2);
    let rotated = Rotary::new(64, 1e4).turn(heads, g.arange(I64, ROWS / 128));
    let y = rotated.transpose(1, 2).flatten(2).matmul(create_weights(&g, "v"));
    // The cast of `x`, four matmuls, RoPE, the loss's gradient and RoPE's.
    assert_bytes_per_element(&[y.square().sum(..).grad(w)?], (4 + 2) + 4 * 4 + 3 * (2 + 2));
    Ok(())
}

#[test]
fn batch_norm_takes_two_passes_in_each_direction() -> Result<()> {
    let (g, mut params) = (Graph::new(), Params::new());
    g.set_mode(Mode::Train);
    let (x, w) = (g.input("x", F32, [ROWS, WIDTH]), create_weights(&g, "w"));
    let hidden = BatchNorm::new(&mut params, "norm", WIDTH)?.forward(x.matmul(w)).relu();
    let loss = hidden.matmul(create_weights(&g, "v")).square().sum(..);
    let (forward, backward) = (2 + (2 + 2), (2 + 2) + (2 + 2 + 2));
    // The cast of `x`, four matmuls, and the loss's gradient.
    assert_bytes_per_element(&[loss.grad(w)?], (4 + 2) + 4 * 4 + (2 + 2) + forward + backward);
    Ok(())
}

#[test]
fn rows_and_columns_are_reduced_in_one_pass() {
    let g = Graph::new();
    let x = g.input("x", F32, [ROWS, WIDTH]);
    let centered = x - x.mean(keep(1));
    assert_bytes_per_element(&[centered, centered.square().sum(0)], 4 + 4);
}

#[test]
fn elementwise_ops_after_a_small_matmul_run_in_its_kernel() -> Result<()> {
    for rows in [1, 40] {
        let g = Graph::new();
        let (x, w) = (g.input("x", F32, [rows, 96]), g.input("w", F32, [64, 96]));
        let y = x.matmul(w.t()).tanh() * g.input("gate", F32, [rows, 64]);
        let plan = g.program([y]).device(Device::cuda(0)).compile()?.plan(&[])?.to_string();
        assert!(plan.contains("\n1 launches"), "{plan}");
    }
    Ok(())
}

#[test]
fn norm_gradients_take_one_pass() -> Result<()> {
    let g = Graph::new();
    let [x, residual] = ["x", "residual"].map(|name| g.input(name, F32, [ROWS, WIDTH]));
    let [weight, bias] = ["weight", "bias"].map(|name| g.input(name, F32, [WIDTH]));
    let loss =
        (x.standardize(1e-5) * weight + bias).matmul(create_weights(&g, "w")).square().sum(..);
    let gradients = loss.grads([x, weight, bias])?;
    let dx = gradients[0] + residual;
    // The norm, two matmuls, the loss's gradient, the norm's, and its partial column sums.
    let expected = (4 + 2) + (2 + 2) + (2 + 4) + (2 + 2) + 4 * 4 + 1;
    assert_bytes_per_element(&[dx, gradients[1], gradients[2], dx.sum(0)], expected);
    Ok(())
}

#[test]
fn optimizer_writes_the_bf16_weights() -> Result<()> {
    let (g, mut params) = (Graph::new(), Params::new());
    let w = g.parameter(&params.add("w", F32, [WIDTH, WIDTH], Init::Zeros)?);
    let loss = g.input("x", F32, [ROWS, WIDTH]).matmul(w).square().sum(..);
    let program = g.program([loss]).with(Adam::new(1e-3).minimize(loss, &mut params)?);
    let plan = program
        .device(Device::cuda(0).precision(Precision::Bf16))
        .compile()?
        .plan(&[])?
        .to_string();
    let readers: Vec<_> = plan.lines().filter(|line| line.contains("\"w\"")).collect();
    assert!(matches!(readers[..], [update] if update.contains("\"w as bf16\"")), "{plan}");
    Ok(())
}
