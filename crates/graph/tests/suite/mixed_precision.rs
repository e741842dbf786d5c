//! Compares mixed-precision training with the same training in f32.

use tensor_graph::Result;
use tensor_graph::prelude::*;

use crate::support::{assert_close, max_relative_error, test_tensor};

/// Returns the master weight after `steps` of SGD from 1, on a loss with a constant `gradient`.
fn train_mixed_precision(
    dtype: DType,
    [gradient, learning_rate]: [f64; 2],
    steps: usize,
    accumulation_steps: u32,
) -> Result<(Tensor, Params)> {
    let (g, mut params) = (Graph::new(), Params::new());
    let w = g.parameter(&params.add("w", dtype, [1], Init::Ones)?);
    let factor = g.input("factor", dtype, [1]);
    let gradients = Gradients::mixed((w * factor).cast(F32).sum(..) * gradient, &params)?
        .accumulate(accumulation_steps, &params)?;
    let update = Sgd::new(learning_rate).apply(gradients, &mut params)?;
    let mut runner = g.program([w]).with(update).compile()?.runner();
    for _ in 0..steps {
        runner.step(&mut params, [("factor", &Tensor::ones(dtype, [1])?)])?;
    }
    Ok((params.value("w")?.cast(F32)?.add(params.value("mixed.remainder.w")?)?, params))
}

#[test]
fn master_weights_accumulate_sub_ulp_updates() -> Result<()> {
    for dtype in [BF16, F16] {
        let (exact, params) = train_mixed_precision(dtype, [1.0, 1e-4], 200, 1)?;
        assert_close(&exact, &[0.98], 1e-5);
        assert_close(&params.value("w")?, &[0.98], 2e-3);
    }
    Ok(())
}

#[test]
fn loss_scaling_prevents_f16_gradient_underflow() -> Result<()> {
    assert_close(
        &train_mixed_precision(F16, [2_f64.powi(-28), 2_f64.powi(22)], 8, 1)?.0,
        &[0.875],
        1e-6,
    );
    Ok(())
}

#[test]
fn overflowing_step_is_skipped_and_halves_loss_scale() -> Result<()> {
    // 8 * 2^15 must be halved three times to fit in f16, so four steps remain.
    for (accumulation_steps, expected) in [(1, 0.5), (2, 0.75), (3, 0.875)] {
        assert_close(
            &train_mixed_precision(F16, [8.0, 1.0 / 64.0], 7, accumulation_steps)?.0,
            &[expected],
            1e-6,
        );
    }
    Ok(())
}

#[test]
fn skipped_step_changes_only_loss_scale() -> Result<()> {
    for (accumulation_steps, optimize, is_explicit) in
        [(1, true, false), (2, false, false), (2, true, true)]
    {
        let (g, mut params) = (Graph::new(), Params::new());
        g.set_mode(Mode::Train);
        let norm = BatchNorm::new(&mut params, Spec::new("norm").dtype(F16), 1)?;
        let total =
            g.parameter(&params.insert("total", Tensor::scalar(0_f32), ParamKind::State)?);
        let x = g.input("x", F16, [2, 1]);
        g.assign(total, total + x.cast(F32).sum(..));
        let loss = norm.forward(x).cast(F32).square().mean(..) * 0.01;
        let gradients = Gradients::mixed(loss, &params)?.accumulate(accumulation_steps, &params)?;
        let update = Adam::new(0.1).apply(gradients, &mut params)?;
        let update = if is_explicit { update.and(g.assignments()) } else { update };
        let mut runner = g.program([loss]).with(update).optimize(optimize).compile()?.runner();
        let make_batch = |last: f64| Tensor::from_vec(vec![1.0, last], [2, 1])?.cast(F16);

        let before = params.clone();
        runner.step(&mut params, [("x", &make_batch(f64::INFINITY)?)])?;
        for (name, value) in params.values()? {
            assert_eq!(value == before.value(name)?, !name.starts_with("mixed.halvings"), "{name}");
        }
        // A finite batch updates the statistics, even if it only accumulates gradients.
        runner.step(&mut params, [("x", &make_batch(3.0)?)])?;
        assert_close(&params.value("norm.running_mean")?, &[0.2], 1e-6);
        assert_close(&params.value("total")?, &[4.0], 0.0);
    }
    Ok(())
}

#[test]
fn bf16_precision_rounds_only_matmul_operands() -> Result<()> {
    let [x, w] =
        [[130, 75], [50, 75]].map(|shape| test_tensor(&shape, shape[0]).cast(F32).unwrap());
    let results = |device: Device| {
        let g = Graph::new();
        let [a, b] = [("x", &x), ("w", &w)].map(|(name, value)| g.input(name, F32, value.shape()));
        let loss = (a.matmul(b.t()) / 8.0).tanh().square().sum(..);
        let program = g.program(loss.grads([a, b])?).device(device).compile()?;
        program.runner().run(&Params::new(), [("x", &x), ("w", &w)])
    };
    for (actual, expected) in
        results(Device::CPU.precision(Precision::Bf16))?.iter().zip(results(Device::CPU)?)
    {
        assert!(max_relative_error(actual, &expected) < 1e-2);
    }
    Ok(())
}
