//! Programs with complex inputs, outputs and parameters.

use tensor_graph::Result;
use tensor_graph::ir::{BinaryOp, UnaryOp};
use tensor_graph::prelude::*;
use tensor_graph::tensor_ops::kernel;

use crate::support::{
    assert_close_in_all_modes, assert_error_contains, assert_relative_close, run_and_cross_check,
    test_tensor,
};

fn complex_test_tensor(shape: &[usize], phase: usize) -> Tensor {
    test_tensor(shape, phase).complex(test_tensor(shape, phase + 5)).unwrap()
}

#[track_caller]
fn assert_complex_output_close(y: Expr<'_>, z: &Tensor, expected: &Tensor) -> Result<()> {
    for optimize in [true, false] {
        let program = y.graph().program([y]).optimize(optimize).compile()?;
        let actual = program.runner().run(&Params::new(), [("z", z)])?.remove(0);
        let tolerance = if z.dtype() == C64 { 1e-5 } else { 1e-12 };
        assert!(
            actual.all_close(expected, tolerance, tolerance),
            "{y}: expected {expected}, got {actual}"
        );
    }
    Ok(())
}

#[test]
fn complex_decompositions_match_tensor_kernels() -> Result<()> {
    for dtype in [C64, C128] {
        let (g, value) = (Graph::new(), complex_test_tensor(&[3, 40], 0).cast(dtype)?.t());
        let (z, mut expected) = (g.input("z", dtype, value.shape()), value.zeros_like()?);
        assert_complex_output_close(z, &value, &value)?;
        for &op in UnaryOp::ALL.iter().filter(|op| op.supports(dtype)) {
            kernel::unary(op, &value.view(), &mut expected.view_mut()?)?;
            assert_complex_output_close(z.apply_unary(op), &value, &expected)?;
        }
        for &op in BinaryOp::ALL.iter().filter(|op| op.supports(dtype)) {
            kernel::binary(op, &value.view(), &value.flip(0)?.view(), &mut expected.view_mut()?)?;
            assert_complex_output_close(
                z.apply_binary(op, g.constant(&value.flip(0)?)),
                &value,
                &expected,
            )?;
        }
    }
    Ok(())
}

#[test]
fn complex_gradients_follow_pytorch_convention() -> Result<()> {
    let (g, value, c) = (Graph::new(), complex_test_tensor(&[5], 0), c128::new(2.0, 3.0));
    let z = g.input("z", C128, [5]);
    assert_complex_output_close(z.abs().square().sum(..).grad(z)?, &value, &value.mul(2)?)?;
    assert_complex_output_close(
        (z * c).real().sum(..).grad(z)?,
        &value,
        &Tensor::full(C128, [5], c)?.conj()?,
    )?;
    let ones = [z.full_like(1)];
    assert_complex_output_close(g.jvp([z.exp()], [z], ones)?[0], &value, &value.exp()?)?;
    assert_complex_output_close(g.vjp([z.exp()], [z], ones)?[0], &value, &value.exp()?.conj()?)?;

    let (last, _) = g.scan([z]).length(300).run(|h, _| ([h[0] * c128::new(0.0, 1.0)], []))?;
    assert_complex_output_close(
        last[0].imag().sum(..).grad(z)?,
        &value,
        &value.zeros_like()?.add(c128::new(0.0, 1.0))?,
    )?;
    let halved =
        g.while_loop([z]).run(|h| h[0].abs().max(..).greater(0.4), |h| Ok([h[0] * 0.5]))?;
    assert_complex_output_close(halved[0], &value, &value.mul(0.25)?)
}

#[test]
fn optimizer_updates_real_and_imag_components_independently() -> Result<()> {
    let (mut params, g, start) = (Params::new(), Graph::new(), complex_test_tensor(&[4], 0));
    let mut weight = |name, value| {
        Ok::<_, tensor_graph::Error>(g.parameter(&params.insert(
            name,
            value,
            ParamKind::Trainable,
        )?))
    };
    let [z, re, im] =
        [weight("z", start.clone())?, weight("re", start.real()?)?, weight("im", start.imag()?)?];
    let loss = (z.exp() - 2.0).abs().sum(..) + (re.complex(im).exp() - 2.0).abs().sum(..);
    let update = Adam::new(0.1).minimize(loss, &mut params)?;
    let mut runner = g.program([loss]).with(update).compile()?.runner();
    (0..5).try_for_each(|_| runner.step(&mut params, NO_INPUTS).map(drop))?;
    let expected = params.value("re")?.complex(params.value("im")?)?;
    assert!(
        params.value("z")?.all_close(&expected, 1e-12, 0.0)
            && !expected.all_close(&start, 0.1, 0.0)
    );
    Ok(())
}

#[test]
fn lazy_adam_updates_used_rows_of_complex_weights() -> Result<()> {
    let start = complex_test_tensor(&[3, 2], 0);
    let stepped = |optimizer: Adam| -> Result<Tensor> {
        let (mut params, g) = (Params::new(), Graph::new());
        let z = g.parameter(&params.insert("z", start.clone(), ParamKind::Trainable)?);
        let loss = z.index(0, 1).abs().sum(..);
        let update = optimizer.minimize(loss, &mut params)?;
        g.program([loss]).with(update).compile()?.runner().step(&mut params, NO_INPUTS)?;
        params.value("z")
    };
    let dense = stepped(Adam::new(0.1).eps(1e-30))?;
    assert!(
        stepped(Adam::new(0.1).eps(1e-30).lazy(true))?.all_close(&dense, 1e-12, 0.0)
            && dense != start
    );
    Ok(())
}

#[cfg(feature = "fft")]
#[test]
fn rfft_truncates_last_listed_axis() -> Result<()> {
    let (x, g) = (test_tensor(&[4, 6], 0), Graph::new());
    let expected = x.fft(..)?.narrow(0, 0, 3)?;
    let half = g.constant(&x).rfft([1, 0]);
    for (half, back) in [
        (half.value()?, half.irfft([1, 0], 4).value()?),
        (x.rfft([1, 0])?, expected.irfft([1, 0], 4)?),
    ] {
        assert!(half.all_close(&expected, 0.0, 1e-12) && back.all_close(&x, 0.0, 1e-12));
    }
    Ok(())
}

#[test]
fn ops_undefined_for_complex_are_rejected() {
    let g = Graph::new();
    let z = g.input("z", C64, [2]);
    for y in [z.argsort(0), z.less(z), z.argmax(0)] {
        assert_error_contains(y.shape(), &["not defined for complex numbers"]);
    }
    assert_error_contains(z.relu().shape(), &["relu is not defined for c64"]);
    assert_error_contains((z * z.real()).shape(), &["c64 and f32 differ"]);
    assert_error_contains(z.sum(..).grad(z), &["`self` must be real, got c64"]);
    assert_error_contains(z.abs().sum(..).hessian(z), &["requires real values"]);
}

#[test]
fn constant_complex_scalars_can_be_outputs() -> Result<()> {
    for dtype in [C64, C128] {
        let g = Graph::new();
        let ones = g.ones(dtype, [4]);
        let i = g.scalar(dtype.real(), 0.0).complex(1.0);
        let outputs = [ones.sum(..), ones.sum(keep(0)) * i, (i * i).conj(), ones.mean(0) + i];
        let actual = g.program(outputs).compile()?.runner().run(&Params::new(), NO_INPUTS)?;
        for (actual, (re, im)) in actual.iter().zip([(4., 0.), (0., 4.), (-1., 0.), (1., 1.)]) {
            assert_eq!(actual.cast(C128)?.to_vec::<c128>()?, [c128::new(re, im)]);
        }
    }
    Ok(())
}

#[test]
fn complex_functions_overflow_only_in_parts_that_are_out_of_range() -> Result<()> {
    use std::f64::consts::{FRAC_1_SQRT_2, FRAC_PI_4};

    use UnaryOp::{Cos, Cosh, Exp, Log, Recip, Sign, Sin, Sinh, Sqrt, Square, Tan};
    const INF: f64 = f64::INFINITY;
    // The finite values are by mpmath.
    for (op, dtype, [re, im], expected) in [
        (Exp, C64, [100.0, 0.0], [INF, 0.0]),
        (Exp, C128, [2000.0, 0.0], [INF, 0.0]),
        (Exp, C64, [89.0, 0.75], [3.284_999_7e38, 3.060_294e38]),
        (Exp, C128, [710.0, 0.75], [1.634_589e308, 1.522_777_4e308]),
        (Sin, C64, [0.0, 100.0], [0.0, INF]),
        (Sin, C128, [0.0, -1000.0], [0.0, -INF]),
        (Cos, C64, [0.0, 1000.0], [INF, 0.0]),
        (Sinh, C64, [-1000.0, 0.0], [-INF, 0.0]),
        (Cosh, C64, [-89.5, 0.75], [2.708_024_5e38, -2.522_786e38]),
        (Tan, C64, [0.0, INF], [0.0, 1.0]),
        (Log, C64, [3e38, 3e38], [88.943_42, FRAC_PI_4]),
        (Log, C128, [1.5e308, 1.5e308], [709.948_25, FRAC_PI_4]),
        (Sqrt, C64, [3e38, 3e38], [1.902_976_7e19, 7.882_387_6e18]),
        (Sqrt, C128, [1.5e308, 1.5e308], [1.345_607_7e154, 5.573_689_7e153]),
        (Sign, C64, [3e38, 3e38], [FRAC_1_SQRT_2; 2]),
        (Sign, C128, [1.5e308, 1.5e308], [FRAC_1_SQRT_2; 2]),
        (Square, C64, [3e19, 3e19], [0.0, INF]),
        (Recip, C128, [1e308, 1e308], [5e-309, -5e-309]),
    ] {
        let z = Tensor::full(dtype, [1], c128::new(re, im))?;
        let mut result = z.zeros_like()?;
        kernel::unary(op, &z.view(), &mut result.view_mut()?)?;
        assert_relative_close(&result.real()?, &expected[..1], 1e-5);
        assert_relative_close(&result.imag()?, &expected[1..], 1e-5);
        assert_close_in_all_modes(
            &[&z],
            |z| Ok(vec![z[0].apply_unary(op).real(), z[0].apply_unary(op).imag()]),
            &[&expected[..1], &expected[1..]],
            1e-5,
        );
    }
    Ok(())
}

#[test]
fn complex_jacobians_agree_in_both_modes() -> Result<()> {
    let g = Graph::new();
    let x = g.arange(F64, 2).variable();
    let z = (x + 1.0).complex(0.5).variable();
    let weights = g.ones(F64, [3, 2]).complex(g.arange(F64, 2));
    // Three rows select forward mode, and one row reverse mode.
    for weights in [weights, weights.slice(0, ..1)] {
        let phases = x.zeros_like().complex(x).exp();
        let power = weights.abs().matmul(z.abs().square());
        for (jacobian, expected) in [
            (weights.matmul(z.square()).jacobian(z)?, 2.0 * weights * z),
            (weights.matmul(z * z.conj()).jacobian(z)?, weights * z.conj()),
            (weights.matmul(phases).jacobian(x)?, weights * phases * c128::new(0.0, 1.0)),
            (power.jacobian(z)?, 2.0 * weights.abs().cast(C128) * z),
        ] {
            assert!((jacobian - expected).max_abs(..).value()?.item::<f64>()? < 1e-14);
        }
    }
    Ok(())
}

#[test]
fn long_real_fft_and_its_gradient_match_the_complex_fft() -> Result<()> {
    for len in [256, 259] {
        let g = Graph::new();
        let x = g.input("x", F64, [3, len]);
        let weights = g.arange(F64, len).cos();
        let [real, complex] = [x, x.complex(x.zeros_like())].map(|x| [x.fft(1), x.fft(..)]);
        let mut errors = Vec::new();
        for pair in [[real[0], complex[0]], [real[1], complex[1]]] {
            let [first, second] = pair.map(|z| ((z.real() + z.imag()) * weights).sum(..).grad(x));
            errors
                .extend([pair[0] - pair[1], first? - second?].map(|e| e.abs().max(..).less(1e-9)));
        }
        let results = run_and_cross_check(&errors, &[("x", &test_tensor(&[3, len], 0))]);
        assert!(
            results.iter().all(|is_close| is_close.item::<bool>().unwrap()),
            "{len}: {results:?}"
        );
    }
    Ok(())
}
