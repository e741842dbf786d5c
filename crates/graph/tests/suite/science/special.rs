//! Special functions at numerically difficult inputs: tails, ties and zeros.

use tensor_graph::Result;
use tensor_graph::prelude::*;

use crate::support::{
    assert_close, assert_close_in_all_modes, assert_error_contains, assert_relative_close,
    make_vector, run_and_cross_check,
};

/// Returns the values and the first two derivatives of `function` at `points`.
fn compute_value_and_derivatives(
    points: &[f64],
    function: fn(Expr<'_>) -> Expr<'_>,
) -> Result<Vec<Tensor>> {
    let g = Graph::new();
    let x = g.input("x", F64, [points.len()]);
    let gradient = function(x).sum(..).grad(x)?;
    Ok(run_and_cross_check(
        &[function(x), gradient, gradient.sum(..).grad(x)?],
        &[("x", &make_vector(points))],
    ))
}

#[test]
fn log_ndtr_derivatives_are_accurate_in_both_tails() -> Result<()> {
    let actual = compute_value_and_derivatives(&[-40.0, 0.0, 50.0], |x| x.log_ndtr())?;
    assert_close(&actual[0], &[-804.608_442_013_753_9, 0.5_f64.ln(), 0.0], 1e-14);
    let (far, middle) = (40.024_968_847_210_886, std::f64::consts::FRAC_2_PI.sqrt());
    assert_close(&actual[1], &[far, middle, 0.0], 1e-12);
    assert_close(&actual[2], &[-far * (far - 40.0), -middle * middle, 0.0], 1e-9);
    Ok(())
}

#[test]
fn derivatives_are_correct_at_ties_zeros_and_infinities() -> Result<()> {
    let actual =
        compute_value_and_derivatives(&[0.0, f64::NEG_INFINITY, 800.0], |x| x.logaddexp(0.0))?;
    assert_close(&actual[0], &[2.0_f64.ln(), 0.0, 800.0], 1e-15);
    assert_close(&actual[1], &[0.5, 0.0, 1.0], 1e-15);
    assert_close(&actual[2], &[0.25, 0.0, 0.0], 1e-15);
    let infinite = make_vector(&[f64::NEG_INFINITY, f64::INFINITY]);
    assert_eq!(infinite.logaddexp(&infinite)?, infinite);
    assert_close(
        &make_vector(&[0.0; 3]).xlogy(&make_vector(&[0.0, -1.0, f64::NAN]))?,
        &[0.0, 0.0, f64::NAN],
        0.0,
    );
    assert_close(
        &compute_value_and_derivatives(&[0.0], |x| x.xlogy(2.0))?[1],
        &[2.0_f64.ln()],
        1e-15,
    );
    assert_close(&compute_value_and_derivatives(&[0.0], |x| x.i0())?[2], &[0.5], 1e-15);
    assert_close(
        &compute_value_and_derivatives(&[0.0], |x| x.hypot(x) + x.atan2(x))?[1],
        &[0.0],
        0.0,
    );
    Ok(())
}

#[test]
fn gammainc_supports_only_first_derivative_wrt_shape() -> Result<()> {
    let point = [make_vector(&[0.3, 2.0, 40.0]), make_vector(&[1.0, 5.0, 36.0])];
    GradientCheck::new().run(&point, |x| x[0].gammainc(x[1]) * x[0].gammaincc(x[1] * 1.1))?;
    GradientCheck::new().order(2).run(&point[1..], |x| {
        let a = x[0].full_like(3.0).variable();
        a.gammainc(x[0]).sum(..).grad(a).unwrap()
    })?;
    let twice = GradientCheck::new().order(2).run(&point, |x| x[0].gammainc(x[1]));
    assert_error_contains(twice, &["differentiable only once"]);
    Ok(())
}

/// Checks the first two derivatives of `function`. Each row has a point and their mpmath values.
#[track_caller]
fn assert_derivatives_match(function: fn(Expr<'_>) -> Expr<'_>, rows: &[[f64; 3]]) -> Result<()> {
    let [points, first, second] =
        [0, 1, 2].map(|column| rows.iter().map(|row| row[column]).collect::<Vec<_>>());
    for (dtype, tolerance) in [(F32, 1e-6), (F64, 1e-9)] {
        assert_close_in_all_modes(
            &[&make_vector(&points).cast(dtype)?],
            |x| {
                let gradient = function(x[0]).sum(..).grad(x[0])?;
                let tangent = x[0].graph().jvp([gradient], x, [x[0].full_like(1.0)])?[0];
                Ok(vec![gradient, gradient.sum(..).grad(x[0])?, tangent])
            },
            &[&first, &second, &second],
            tolerance,
        );
    }
    Ok(())
}

#[test]
fn derivatives_do_not_cancel_at_large_arguments() -> Result<()> {
    assert_derivatives_match(
        |x| x.log_ndtr(),
        &[
            [-1e4, 10_000.000_1, -0.999_999_99],
            [-12.0, 12.082_214_175_254, -0.993_329_273_664],
            [-11.0, 11.089_465_029_715, -0.992_119_318_409],
        ],
    )?;
    assert_derivatives_match(
        |x| x.erfcx(),
        &[
            [1e9, -5.641_895_835_478e-19, 1.128_379_167_096e-27],
            [1e4, -5.641_895_750_849e-9, 1.128_379_133_244e-12],
            [8.5, -7.652_084_595_847e-3, 1.764_806_870_569e-3],
            [7.5, -9.773_771_152_362e-3, 2.540_818_840_318e-3],
        ],
    )?;
    assert_derivatives_match(
        |x| x.i0e(),
        &[
            [1e8, -1.994_711_409_487e-13, 2.992_067_121_711e-21],
            [-600.0, 1.358_078_796_631e-5, 3.396_615_206_237e-8],
            [400.0, -2.495_732_303_645e-5, 9.364_867_563_718e-8],
        ],
    )?;
    assert_derivatives_match(
        |x| x.i1e(),
        &[
            [1e8, -1.994_711_379_567e-13, 2.992_067_046_909e-21],
            [-600.0, -1.354_682_181_425e-5, -3.382_456_726_233e-8],
        ],
    )
}

#[test]
fn gamma_density_is_accurate_for_large_shapes() -> Result<()> {
    let shapes = make_vector(&[1e6, 2_f64.powi(40), 1024.0, 900.0]);
    let points = make_vector(&[1e6, 2_f64.powi(40) + 2_f64.powi(20), 1000.0, 1000.0]);
    // By mpmath.
    let density =
        [3.989_422_471_562e-4, 2.307_611_185_821e-7, 9.592_607_341_814e-3, 6.765_258_916_913e-5];
    for (dtype, tolerance) in [(F32, 1e-6), (F64, 1e-9)] {
        assert_close_in_all_modes(
            &[&shapes.cast(dtype)?, &points.cast(dtype)?],
            |x| {
                [x[0].gammainc(x[1]), -x[0].gammaincc(x[1])]
                    .iter()
                    .map(|y| y.sum(..).grad(x[1]))
                    .collect()
            },
            &[&density, &density],
            tolerance,
        );
    }
    Ok(())
}

#[test]
fn upper_incomplete_gamma_is_accurate_for_small_shapes() {
    assert_close_in_all_modes(
        &[&make_vector(&[1e-12, 0.005, 1e-12, 0.0, 0.0]), &make_vector(&[0.5, 1.0, 3.0, 0.5, 3.0])],
        |x| Ok(vec![x[0].gammaincc(x[1]), x[0].gammaincc(x[1]).sum(..).grad(x[0])?]),
        // By mpmath. At shape 0 the derivative is the exponential integral E₁.
        &[
            &[5.597_735_947_765e-13, 1.102_525_045_827e-3, 1.304_838_109_422e-14, 0.0, 0.0],
            &[
                0.559_773_594_777,
                0.221_624_778_304,
                0.013_048_381_094_2,
                0.559_773_594_776,
                0.013_048_381_094_2,
            ],
        ],
        1e-10,
    );
}

#[test]
fn normal_cdf_and_quantile_match_scipy() -> Result<()> {
    let cdf = [4.906713927147908e-198, 2.866515718791933e-7, 0.6179114221889526];
    assert_relative_close(&make_vector(&[-30.0, -5.0, 0.3]).ndtr()?, &cdf, 1e-12);
    let cases = [
        (0.0, f64::NEG_INFINITY),
        (1e-300, -37.0470962993612),
        (1e-20, -9.262340089798409),
        (1e-5, -4.264890793922825),
        (0.3, -0.5244005127080409),
        (0.5000001, 2.506628273311648e-7),
        (0.99, 2.3263478740408408),
        (1.0, f64::INFINITY),
        (1.1, f64::NAN),
    ];
    let quantiles = make_vector(&cases.map(|case| case.0)).ndtri()?;
    assert_relative_close(&quantiles, &cases.map(|case| case.1), 1e-14);
    Ok(())
}

#[test]
fn bessel_j_matches_scipy() -> Result<()> {
    let x = make_vector(&[-2.5, 0.001, 30.0]);
    for (order, expected) in [
        (0, [-0.04838377646819792, 0.9999997500000156, -0.08636798358104021]),
        (1, [-0.4970941024642741, 0.0004999999375000028, -0.11875106261662291]),
        (5, [-0.01950162513450322, 2.604166558159724e-19, -0.14324029551207706]),
    ] {
        assert_relative_close(&x.bessel_j(order)?, &expected, 1e-13);
    }
    Ok(())
}

#[test]
fn betainc_matches_scipy_and_finite_differences() -> Result<()> {
    let cases = [
        [2.0, 3.0, 0.4, 0.5248],
        [0.5, 0.5, 0.999, 0.9798649583666235],
        [0.1, 20.0, 1e-5, 0.44747748254791503],
        [500.0, 300.0, 0.6, 0.07292159199253194],
        [30.0, 2.0, 0.01, 3.07e-59],
        [2.0, 3.0, 0.0, 0.0],
        [2.0, 3.0, 1.0, 1.0],
        [2.0, 3.0, 1.5, f64::NAN],
        [-1.0, 3.0, 0.5, f64::NAN],
    ];
    let [a, b, x] = [0, 1, 2].map(|column| make_vector(&cases.map(|case| case[column])));
    assert_relative_close(&a.betainc(&b, &x)?, &cases.map(|case| case[3]), 1e-11);
    // The continued fraction terminates at integer parameters, but its derivatives do not.
    let point = [[2.0, 1.0, 0.7], [3.0, 2.0, 4.5], [0.3, 0.9, 0.2]].map(|x| make_vector(&x));
    GradientCheck::new().run(&point, |x| x[0].betainc(x[1], x[2]))
}
