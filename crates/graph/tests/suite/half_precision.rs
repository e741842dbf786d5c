//! f16 and bf16 are storage formats. Intermediate values are computed in f32.

use tensor_graph::Result;
use tensor_graph::prelude::*;

use crate::support::{
    assert_close_in_all_modes, assert_relative_close, make_tensor, make_vector, to_f64_vec,
};

fn make_half_vector(dtype: DType, values: &[f64]) -> Tensor {
    make_vector(values).cast(dtype).unwrap()
}

#[test]
fn scalar_operand_is_not_rounded_to_half_precision() -> Result<()> {
    let x = make_half_vector(F16, &[0.25, 0.0, 50016.0]);
    let inf = f64::INFINITY;
    let expected: [&[f64]; 4] =
        [&[32768.0, 0.0, inf], &[2.5e-6, 0.0, 0.5], &[-inf, 0.0, -inf], &[inf, inf, 19984.0]];
    assert_close_in_all_modes(
        &[&x],
        |x| Ok(vec![x[0] * 131072, x[0] / 1e5, x[0] * -1e9, 7e4 - x[0]]),
        &expected,
        2e-3,
    );
    for (actual, expected) in [x.mul(131072)?, x.div(1e5)?, x.mul(-1e9)?].iter().zip(expected) {
        assert_relative_close(actual, expected, 2e-3);
    }
    assert_close_in_all_modes(
        &[&make_half_vector(F16, &[32768.0])],
        |x| Ok(vec![x[0] / Dim::from(1 << 17)]),
        &[&[0.25]],
        0.0,
    );
    Ok(())
}

#[test]
fn f64_to_half_cast_avoids_double_rounding() {
    // The value is just above a tie, and an intermediate cast to f32 would round it to the tie.
    for (dtype, step) in [(F16, 2_f64.powi(-10)), (BF16, 2_f64.powi(-7))] {
        let above = 1.0 + step / 2.0 + 1e-12;
        let rounded = make_half_vector(dtype, &[above, -above, 1.0 + step / 2.0, 1e300, -1e-300]);
        assert_eq!(to_f64_vec(&rounded), [1.0 + step, -1.0 - step, 1.0, f64::INFINITY, 0.0]);
    }
}

#[test]
fn half_precision_attention_scores_use_f32() -> Result<()> {
    let (large, values) =
        (Tensor::full(F16, [2, 64], 40.0)?, make_tensor(&[2.0, 4.0], [2, 1]).cast(F16)?);
    assert_close_in_all_modes(
        &[&large, &values],
        |x| {
            let y = x[0].attention(x[0], x[1], Attention::new());
            Ok(vec![y, y.sum(..).grad(x[1])?])
        },
        &[&[3.0; 2], &[1.0; 2]],
        0.0,
    );
    let [q, k, v] = [
        make_tensor(&[1.0, 1.0], [1, 2]),
        make_tensor(&[256.0, 0.0, 256.0, 1.0], [2, 2]),
        make_tensor(&[0.0, 1.0], [2, 1]),
    ]
    .map(|x| x.cast(BF16).unwrap());
    assert_close_in_all_modes(
        &[&q, &k, &v],
        |x| Ok(vec![x[0].attention(x[1], x[2], Attention::new().scale(1.0))]),
        &[&[0.731]],
        4e-3,
    );
    Ok(())
}

#[test]
fn composite_ops_round_only_once() {
    let x = make_half_vector(F16, &[300.0, 0.0, 0.0, 0.0]);
    assert_close_in_all_modes(
        &[&x],
        |x| Ok(vec![x[0].mse(x[0].zeros_like())]),
        &[&[22500.0]],
        1e-3,
    );
    // The derivative of `1 / x` has the intermediate `1 / x^2`, which overflows f16.
    assert_close_in_all_modes(
        &[&make_half_vector(F16, &[1.0 / 512.0])],
        |x| Ok(vec![(x[0].recip() / 1024.0).sum(..).grad(x[0])?]),
        &[&[-256.0]],
        0.0,
    );
    let [large, small] = [512.0, 1.0 / 512.0].map(|x| make_half_vector(F16, &[x]));
    assert_close_in_all_modes(
        &[&large, &small],
        |x| Ok(vec![x[0].graph().einsum("i,i,i->i", [x[0], x[0], x[1]])]),
        &[&[512.0]],
        0.0,
    );
}

#[test]
fn gradients_accumulate_in_f32() -> Result<()> {
    for dtype in [F16, BF16] {
        let w = Tensor::zeros(dtype, [2])?;
        assert_close_in_all_modes(
            &[&w],
            |x| {
                let (g, w) = (x[0].graph(), x[0]);
                let scanned =
                    g.scan([w.zeros_like()]).length(4096).run(|s, _| ([s[0] + w], []))?.0[0];
                let unrolled = (1..512).fold(w, |sum, _| sum + w);
                Ok(vec![scanned.sum(..).grad(w)?, unrolled.sum(..).grad(w)?])
            },
            &[&[4096.0; 2], &[512.0; 2]],
            0.0,
        );
    }
    // The gradient is split among the ties, whose count overflows f16.
    let ties = Tensor::zeros(F16, [1 << 17])?;
    assert_close_in_all_modes(
        &[&ties],
        |x| Ok(vec![x[0].max(..).grad(x[0])?.sum(..)]),
        &[&[1.0]],
        0.0,
    );
    Ok(())
}

#[test]
fn running_statistics_are_f32() -> Result<()> {
    let (g, mut params) = (Graph::new(), Params::new());
    g.set_mode(Mode::Train);
    let y = BatchNorm::new(&mut params, Spec::new("norm").dtype(F16), 1)?.forward(g.input(
        "x",
        F16,
        [2, 1],
    ));
    let mut runner = g.program([y]).with(g.assignments()).compile()?.runner();
    let actual =
        runner.step(&mut params, [("x", &make_tensor(&[-200.0, 200.0], [2, 1]).cast(F16)?)])?;
    assert_relative_close(&actual[0], &[-1.0, 1.0], 0.0);
    assert_relative_close(&params.value("norm.running_var")?, &[8000.9], 1e-6);
    params.set("norm.running_var", make_half_vector(F16, &[2.0]))?;
    assert_eq!(params.value("norm.running_var")?, make_vector(&[2.0]).cast(F32)?);
    Ok(())
}

#[test]
fn convolution_supports_half_precision() -> Result<()> {
    for dtype in [F16, BF16] {
        let ones = Tensor::ones(dtype, [1, 512, 3, 3])?;
        assert_close_in_all_modes(
            &[&ones, &ones],
            |x| {
                let y = x[0].conv(x[1], Sliding::new());
                let gradients = y.sum(..).grads(x)?;
                Ok(vec![y, gradients[0], gradients[1], y.conv_transpose(x[1], Sliding::new())])
            },
            &[&[4608.0], &[1.0; 4608], &[1.0; 4608], &[4608.0; 4608]],
            0.0,
        );
    }
    Ok(())
}
