//! Signed zeros, huge and tiny magnitudes, infinities with zero weight, and long sums.

use tensor_graph::Result;
use tensor_graph::prelude::*;

use crate::support::{assert_close_in_all_modes, assert_relative_close, to_f64_vec};
use crate::support::{make_vector, test_tensor};

const INF: f64 = f64::INFINITY;
const NAN: f64 = f64::NAN;

fn make_f32_vector(values: &[f64]) -> Tensor {
    make_vector(values).cast(F32).unwrap()
}

#[test]
fn rewrites_preserve_sign_of_zero() {
    assert_close_in_all_modes(
        &[&make_f32_vector(&[-0.0, 0.0])],
        |x| {
            let x = x[0];
            let sums = [x + 0.0, 0.0 + x, x - -0.0, x + -0.0, x - 0.0];
            let stabilised = [(1.0 + x).log(), (1.0 - x).log(), x.exp() - 1.0];
            let border = x.pad(0, 2, 0, Padding::Constant(-0.0)).narrow(0, 0, 2);
            Ok(sums.into_iter().chain(stabilised).chain([border]).map(|y| 1.0 / y).collect())
        },
        &[
            &[INF; 2],
            &[INF; 2],
            &[INF; 2],
            &[-INF, INF],
            &[-INF, INF],
            &[INF; 2],
            &[INF; 2],
            &[INF; 2],
            &[-INF; 2],
        ],
        0.0,
    );
}

#[test]
fn norms_avoid_intermediate_overflow_and_underflow() -> Result<()> {
    for (dtype, magnitude) in
        [(F32, 1e19), (F32, 1e-24), (F32, 4e37), (BF16, 2e-30), (F64, 1e200), (F64, 1e-200)]
    {
        let (x, tolerance) = (
            make_vector(&[3.0 * magnitude, 4.0 * magnitude]).cast(dtype)?,
            if dtype == BF16 { 2e-2 } else { 1e-6 },
        );
        let expected: [&[f64]; 5] = [
            &[5.0 * magnitude],
            &[0.6, 0.8],
            &[0.6, 0.8],
            &[91_f64.cbrt() * magnitude],
            &[0.5 * magnitude],
        ];
        assert_close_in_all_modes(
            &[&x],
            |x| {
                let (x, norm) = (x[0], x[0].norm(2.0, ..));
                Ok(vec![
                    norm,
                    norm.grad(x)?,
                    x.normalize(2.0, 0, 0.0),
                    x.norm(3.0, ..),
                    x.std(.., 0),
                ])
            },
            &expected,
            tolerance,
        );
        let tensors =
            [x.norm(2.0, ..)?, x.normalize(2.0, 0, 0.0)?, x.norm(3.0, ..)?, x.std(.., 0)?];
        for (actual, index) in tensors.iter().zip([0, 2, 3, 4]) {
            assert_relative_close(actual, expected[index], tolerance);
        }
    }
    assert_close_in_all_modes(
        &[&make_f32_vector(&[100.0, 1.0])],
        |x| Ok(vec![x[0].norm(20.0, ..)]),
        &[&[100.0]],
        1e-6,
    );
    assert_close_in_all_modes(
        &[&make_f32_vector(&[5.0, 12.0])],
        |x| Ok(vec![x[0].norm(2.0, ..)]),
        &[&[13.0]],
        0.0,
    );
    assert_close_in_all_modes(
        &[&make_f32_vector(&[INF, 1.0])],
        |x| Ok(vec![x[0].norm(2.0, ..)]),
        &[&[INF]],
        0.0,
    );
    let (a, b) = (make_f32_vector(&[3e25, 4e25]), make_f32_vector(&[4e25, 3e25]));
    assert_close_in_all_modes(
        &[&a, &b],
        |x| Ok(vec![Loss::Cosine.mean(x[0], x[1])]),
        &[&[0.04]],
        1e-4,
    );
    Ok(())
}

#[test]
fn clip_norm_preserves_direction_of_huge_gradients() -> Result<()> {
    for (dtype, magnitude) in [(F32, 1e25), (F64, 1e200)] {
        let (g, mut params) = (Graph::new(), Params::new());
        let mut weight =
            |name| Result::<_>::Ok(g.parameter(&params.add(name, dtype, [1], Init::Zeros)?));
        let loss = ((weight("a")? * 3.0 + weight("b")? * 4.0) * magnitude).sum(..);
        let gradients = Gradients::of(loss, &params)?;
        let norm = gradients.norm();
        let update = Sgd::new(1.0).apply(gradients.clip_norm(1.0), &mut params)?;
        let actual =
            g.program([norm]).with(update).compile()?.runner().step(&mut params, NO_INPUTS)?;
        assert_relative_close(&actual[0], &[5.0 * magnitude], 1e-6);
        assert_relative_close(&params.value("b")?, &[-0.8], 1e-6);
    }
    Ok(())
}

#[test]
fn variance_ignores_rounding_error_of_mean() -> Result<()> {
    for (value, eps) in [(1000.1, 1e-5), (3.3, 1e-12), (-7.7e6, 1e-5)] {
        let x = Tensor::full(F32, [2, 768], value)?;
        assert_close_in_all_modes(
            &[&x],
            |x| Ok(vec![x[0].standardize(eps), x[0].var(1, 0), x[0].std(1, 1)]),
            &[&[0.0; 1536], &[0.0; 2], &[0.0; 2]],
            0.0,
        );
        assert_relative_close(&x.var(1, 0)?, &[0.0; 2], 0.0);

        let (g, mut params) = (Graph::new(), Params::new());
        g.set_mode(Mode::Train);
        let y =
            BatchNorm::new(&mut params, "norm", 2)?.eps(eps).forward(g.input("x", F32, [768, 2]));
        for optimize in [true, false] {
            let mut runner = g.program([y]).optimize(optimize).compile()?.runner();
            assert_relative_close(&runner.run(&params, [("x", &x.t())])?[0], &[0.0; 1536], 0.0);
        }
    }
    // A small variance around a large mean that f32 cannot represent exactly.
    let x = make_f32_vector(&[4e6, 4e6 + 0.25]);
    assert_close_in_all_modes(&[&x], |x| Ok(vec![x[0].standardize(0.0)]), &[&[-1.0, 1.0]], 1e-6);
    Ok(())
}

#[test]
fn norm_second_derivative_at_zero_is_not_silently_zero() {
    let origin = make_vector(&[0.0, 0.0]);
    fn build_two_derivatives<'g>(y: Expr<'g>, x: Expr<'g>) -> Result<Vec<Expr<'g>>> {
        let gradient = y.grad(x)?;
        Ok(vec![gradient, gradient.index(0, 0).grad(x)?])
    }
    let undefined: [&[f64]; 2] = [&[0.0; 2], &[NAN; 2]];
    assert_close_in_all_modes(
        &[&origin],
        |x| build_two_derivatives(x[0].norm(2.0, ..).square(), x[0]),
        &undefined,
        0.0,
    );
    assert_close_in_all_modes(
        &[&origin],
        |x| build_two_derivatives(x[0].std(.., 0).square(), x[0]),
        &undefined,
        0.0,
    );
    assert_close_in_all_modes(
        &[&origin],
        |x| build_two_derivatives((-x[0].norm(2.0, ..).square()).exp(), x[0]),
        &undefined,
        0.0,
    );
    // Near 0 this is `x / eps`, whose square has the Hessian `2 / eps^2`.
    assert_close_in_all_modes(
        &[&origin],
        |x| build_two_derivatives(x[0].normalize(2.0, 0, 0.5).square().sum(..), x[0]),
        &[&[0.0; 2], &[8.0, 0.0]],
        0.0,
    );
}

#[test]
fn infinite_inputs_with_zero_weight_do_not_produce_nan() -> Result<()> {
    let x = make_f32_vector(&[1.0, INF, 2.0]);
    assert_close_in_all_modes(
        &[&x],
        |x| {
            Ok(vec![
                x[0].upsample_linear([3]),
                x[0].upsample_linear_aligned([5]),
                x[0].upsample_linear([6]),
            ])
        },
        &[&[1.0, INF, 2.0], &[1.0, INF, INF, INF, 2.0], &[1.0, INF, INF, INF, INF, 2.0]],
        0.0,
    );
    assert_close_in_all_modes(
        &[&make_f32_vector(&[INF, -INF]), &make_f32_vector(&[1.0, 0.0])],
        |x| {
            x[0].graph().set_mode(Mode::Train);
            let loss = Loss::BinaryCrossEntropyWithLogits.each(x[0], x[1]);
            Ok(vec![loss, Dropout::new(1.0).forward(x[0]), x[0].leaky_relu(0.0)])
        },
        &[&[0.0; 2], &[0.0; 2], &[INF, 0.0]],
        0.0,
    );
    Ok(())
}

#[test]
fn exact_convolution_confines_outliers_to_their_windows() -> Result<()> {
    let g = Graph::new();
    let (x, w) = (g.input("x", F32, [1, 16, 16, 16]), g.input("w", F32, [16, 16, 3, 3]));
    let y = x.conv(w, Sliding::new().padding(1));
    let in_loop =
        g.scan([x]).length(1).run(|x, _| ([x[0].conv(w, Sliding::new().padding(1))], []))?.0[0];
    let filters = test_tensor(&[16, 16, 3, 3], 0).abs()?.cast(F32)?;
    let mut impulse = Tensor::zeros(F32, [1, 16, 16, 16])?;
    for value in [INF, 1000.1] {
        impulse.set([0, 3, 5, 6], value as f32)?;
        for program in [
            g.program([y, in_loop]).optimize(false),
            g.program([y, in_loop]).fast_convolutions(false),
        ] {
            for actual in program
                .compile()?
                .runner()
                .run(&Params::new(), [("x", &impulse), ("w", &filters)])?
            {
                let reached: Vec<_> =
                    to_f64_vec(&actual).into_iter().filter(|&y| y != 0.0).collect();
                assert_eq!(reached.len(), 9 * 16);
                assert!(reached.iter().all(|&y| y > 0.0 && y.is_finite() == value.is_finite()));
            }
        }
    }
    Ok(())
}

#[test]
fn long_sums_in_gradients_do_not_drift() -> Result<()> {
    let (count, table) = (4_000_000, Tensor::zeros(F32, [3, 1])?);
    let rows = Tensor::ones(I64, [count])?;
    assert_close_in_all_modes(
        &[&table, &rows],
        |x| {
            let looked_up = [x[0].take(0, x[1]), x[0].gather(0, x[1].unsqueeze(1))];
            looked_up.iter().map(|y| (*y * 0.1).sum(..).grad(x[0])).collect()
        },
        &[&[0.0, 4e5, 0.0], &[0.0, 4e5, 0.0]],
        1e-5,
    );
    let tenths = Tensor::full(F32, [count, 2], 0.1)?;
    assert_close_in_all_modes(&[&tenths], |x| Ok(vec![x[0].t().matmul(x[0])]), &[&[4e4; 4]], 5e-5);

    let g = Graph::new();
    let (w, xs) = (g.input("w", F32, [1]), g.input("xs", F32, shape!["steps"]));
    let total = g.scan([w]).over([xs]).run(|s, x| ([s[0] + w * x[0]], []))?.0[0];
    let mut runner = g.program([total.sum(..).grad(w)?]).compile()?.runner();
    let inputs = [("w", &make_f32_vector(&[0.0])), ("xs", &Tensor::full(F32, [1_000_000], 0.1)?)];
    assert_relative_close(&runner.run(&Params::new(), inputs)?[0], &[1e5 + 1.0], 1e-6);
    Ok(())
}

#[test]
fn optimizer_state_decays_to_zero_and_subnormal_weights_are_preserved() -> Result<()> {
    let tiny = f64::from(1e-40_f32);
    for name in ["adam.exp_avg.w", "sgd.momentum_buffer.w", "rmsprop.square_avg.w"] {
        let (g, mut params) = (Graph::new(), Params::new());
        let w = g.parameter(&params.insert(
            "w",
            make_f32_vector(&[0.0, tiny]),
            ParamKind::Trainable,
        )?);
        let loss = (w * g.input("slope", F32, [2])).sum(..);
        let update = match &name[..3] {
            "ada" => Adam::new(1e-3).minimize(loss, &mut params),
            "sgd" => Sgd::new(1e-3).momentum(0.9).minimize(loss, &mut params),
            _ => RmsProp::new(1e-3).alpha(0.9).minimize(loss, &mut params),
        };
        let mut runner = g.program([]).with(update?).compile()?.runner();
        for step in 0..3000 {
            runner
                .step(&mut params, [("slope", &make_f32_vector(&[f64::from(step == 0), 0.0]))])?;
        }
        assert_eq!(to_f64_vec(&params.value(name)?), [0.0; 2]);
        assert_eq!(to_f64_vec(&params.value("w")?)[1], tiny);
    }
    Ok(())
}
