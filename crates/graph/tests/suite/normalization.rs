//! Normalizations and variances of values whose squares or sums are out of range.

use tensor_graph::Result;
use tensor_graph::prelude::*;

use crate::support::{
    assert_close, assert_close_in_all_modes, assert_relative_close, make_tensor, make_vector,
    run_in_all_modes,
};

/// Applies the normalization layer `kind` to the four elements of `x`.
fn apply_norm_layer<'g>(
    kind: usize,
    x: Expr<'g>,
    eps: f64,
    params: &mut Params,
) -> Result<Expr<'g>> {
    let spec = Spec::new("norm").dtype(x.dtype()?);
    x.graph().set_mode(Mode::Train);
    let y = match kind {
        0 => LayerNorm::new(params, spec, 4)?.eps(eps).forward(x),
        1 => RmsNorm::new(params, spec, 4)?.eps(eps).forward(x),
        2 => GroupNorm::new(params, spec, 1, 4)?.eps(eps).forward(x.reshape([1, 4])),
        _ => BatchNorm::new(params, spec, 1)?.eps(eps).forward(x.reshape([4, 1])),
    };
    Ok(y.flatten(0))
}

#[test]
fn norm_layers_and_their_gradients_are_scale_invariant() -> Result<()> {
    let cases = [
        (F32, 1e15, 1e-5),
        (F32, 1e20, 1e-5),
        (F32, 1e37, 1e-5),
        (F32, 1e-30, 0.0),
        (F64, 1e200, 1e-5),
    ];
    for (dtype, magnitude, eps) in cases {
        for kind in 0..4 {
            let (g, mut params) = (Graph::new(), Params::new());
            let x = g.input("x", dtype, [4]);
            let y = apply_norm_layer(kind, x, eps, &mut params)?;
            let outputs = [y, y.index(0, 0).grad(x)? * magnitude];
            let input = make_vector(&[1.0, -1.0, 1.0, -1.0]).mul(magnitude)?.cast(dtype)?;
            // `e₀ - y₀ y / 4`, minus 1 / 4 if the layer subtracts the mean.
            let gradient = [0.75, 0.25, -0.25, 0.25].map(|x| if kind == 1 { x } else { x - 0.25 });
            for optimize in [true, false] {
                let mut runner = g.program(outputs).optimize(optimize).compile()?.runner();
                let actual = runner.run(&params, [("x", &input)])?;
                assert_close(&actual[0], &[1.0, -1.0, 1.0, -1.0], 1e-6);
                assert_close(&actual[1], &gradient, 1e-5);
            }
        }
    }
    Ok(())
}

#[test]
fn per_sample_norms_accept_values_whose_sum_overflows() -> Result<()> {
    let third = 3_f64.sqrt().recip();
    for (values, expected) in [
        ([3e38, 3e38, 3e38, -3e38], [third, third, third, -3.0 * third]),
        ([3e38, 3e38, 1e38, 1e38], [1.0, 1.0, -1.0, -1.0]),
        ([3e38; 4], [0.0; 4]),
    ] {
        for kind in [0, 2] {
            let (g, mut params) = (Graph::new(), Params::new());
            let y = apply_norm_layer(kind, g.input("x", F32, [4]), 1e-5, &mut params)?;
            let input = make_vector(&values).cast(F32)?;
            let actual = g.program([y]).compile()?.runner().run(&params, [("x", &input)])?;
            assert_close(&actual[0], &expected, 1e-5);
        }
    }
    Ok(())
}

#[test]
fn batch_norm_of_equal_huge_values_is_zero() -> Result<()> {
    let (g, mut params) = (Graph::new(), Params::new());
    g.set_mode(Mode::Train);
    let y = BatchNorm::new(&mut params, "norm", 1)?.forward(g.input("x", F32, [77, 1]));
    let input = Tensor::full(F32, [77, 1], 1.1e30)?;
    let actual = g.program([y]).compile()?.runner().run(&params, [("x", &input)])?;
    assert_close(&actual[0], &[0.0; 77], 0.0);
    Ok(())
}

#[test]
fn each_row_is_scaled_independently() -> Result<()> {
    let rows = make_tensor(&[1e20, -1e20, 3.0, 1.0, 1e30, 1e30], [3, 2]).cast(F32)?;
    for actual in run_in_all_modes(&[&rows], |x| {
        let y = x[0].standardize(3.0);
        Ok(vec![y, y.index(1, 0).sum(..).grad(x[0])?.index(0, 2)])
    })? {
        assert_close(&actual[0], &[1.0, -1.0, 0.5, -0.5, 0.0, 0.0], 1e-6);
        // A constant row is only divided by `sqrt(eps)`.
        assert_close(&actual[1], &[0.5, -0.5].map(|x| x / 3_f64.sqrt()), 1e-6);
    }
    Ok(())
}

#[test]
fn variance_overflows_only_if_its_result_does() -> Result<()> {
    let alternating = Tensor::from_fn([100], |i| if i % 2 == 0 { 1e19_f32 } else { -1e19 })?;
    let huge = make_vector(&[3e38, 3e38, 1e38, 1e38]).cast(F32)?;
    let unit = [3.0, 3.0, 1.0, 1.0];
    let expected: [&[f64]; 4] =
        [&[1e38], &[1e38], &unit.map(|x| x / 8.0), &unit.map(|x| x / 20_f64.sqrt())];
    assert_close_in_all_modes(
        &[&alternating, &huge],
        |x| {
            let [l1, l2] = [1.0, 2.0].map(|p| x[1].normalize(p, 0, 1e-12));
            Ok(vec![x[0].var(.., 0), x[1].std(.., 0), l1, l2])
        },
        &expected,
        1e-5,
    );
    let [l1, l2] = [1.0, 2.0].map(|p| huge.normalize(p, 0, 1e-12));
    for (actual, expected) in
        [alternating.var(.., 0)?, huge.std(.., 0)?, l1?, l2?].iter().zip(expected)
    {
        assert_relative_close(actual, expected, 1e-5);
    }
    Ok(())
}

#[test]
fn gradients_of_reciprocals_do_not_underflow_early() -> Result<()> {
    assert_close_in_all_modes(
        &[&make_vector(&[1e32]).cast(F32)?],
        |x| [x[0].rsqrt(), x[0].recip()].iter().map(|&y| (y * 1e30).grad(x[0])).collect(),
        &[&[-5e-19], &[-1e-34]],
        1e-5,
    );
    Ok(())
}

#[test]
fn magnitudes_have_correct_or_nan_derivatives_at_extremes() -> Result<()> {
    assert_close_in_all_modes(
        &[&make_vector(&[0.0]), &make_vector(&[3e38; 2]).cast(F32)?],
        |x| {
            let magnitude = x[0].complex(x[0]).abs();
            let squares = [x[0].abs().square(), magnitude.square(), magnitude * magnitude];
            let curvatures = squares.iter().map(|y| y.grad(x[0])?.grad(x[0]));
            curvatures.chain([x[1].norm(2.0, ..).grad(x[1])]).collect()
        },
        &[&[2.0], &[4.0], &[f64::NAN], &[f64::NAN; 2]],
        0.0,
    );
    Ok(())
}

#[test]
fn scaling_stores_no_full_size_intermediate() -> Result<()> {
    let (g, mut params) = (Graph::new(), Params::new());
    g.set_mode(Mode::Train);
    let x = g.input("x", F32, [8192, 128]);
    for y in [
        LayerNorm::new(&mut params, "layer", 128)?.forward(x),
        RmsNorm::new(&mut params, "rms", 128)?.forward(x),
        BatchNorm::new(&mut params, "batch", 128)?.forward(x),
    ] {
        let plan = g.program([y]).compile()?.plan(&[])?;
        assert!(plan.arena_bytes() < 8192 * 128, "{plan}");
    }
    Ok(())
}
