//! Gradients at kinks and extreme inputs, higher-order derivatives, and custom ops.

use std::sync::Arc;

use tensor_graph::prelude::*;
use tensor_graph::{Error, Result};

use crate::support::{
    assert_close, assert_error_contains, make_vector, run_and_cross_check, test_tensor, to_f64_vec,
};

type UnaryFunction = for<'g> fn(Expr<'g>) -> Expr<'g>;

const INFINITY: f64 = f64::INFINITY;

/// A function, an input, the expected value, and the expected gradient of its sum.
type EdgeCase = (UnaryFunction, &'static [f64], &'static [f64], &'static [f64]);

#[rustfmt::skip]
const EDGE_CASES: &[EdgeCase] = &[
    (|x| x, &[3.0, 4.0], &[3.0, 4.0], &[1.0, 1.0]),
    (|x| x.softmax(0).index(0, 0), &[0.0, 0.0], &[0.5], &[0.25, -0.25]),
    (|x| x.softmax(0), &[-1e5, -1e5], &[0.5, 0.5], &[0.0, 0.0]),
    (|x| x.pow(0.0), &[0.0, 2.0], &[1.0, 1.0], &[0.0, 0.0]),
    (|x| x.pow(x.floor() * 0.0), &[0.0, 2.0], &[1.0, 1.0], &[0.0, 0.0]),
    (|x| x.pow(x.floor() + 5.0), &[-3.0], &[9.0], &[-6.0]),
    (|x| x.max(0), &[7.0, 7.0, 1.0], &[7.0], &[0.5, 0.5, 0.0]),
    (|x| x.maximum(1.0), &[1.0], &[1.0], &[0.5]),
    (|x| x.relu(), &[0.0], &[0.0], &[0.0]),
    (|x| x.abs(), &[0.0], &[0.0], &[0.0]),
    (|x| x.norm(2.0, 0), &[0.0, 0.0], &[0.0], &[0.0, 0.0]),
    (|x| x.norm(0.5, 0), &[0.0, 4.0], &[4.0], &[0.0, 1.0]),
    (|x| x.clamp(0.0, 1.0), &[0.0, 1.0, 2.0], &[0.0, 1.0, 1.0], &[1.0, 1.0, 0.0]),
    (|x| x.std(0, 1), &[1.0, 1.0, 1.0], &[0.0], &[0.0, 0.0, 0.0]),
    (|x| x.prod(0), &[2.0, 0.0, 3.0], &[0.0], &[0.0, 6.0, 0.0]),
    (|x| x.reshape([1, 1, 2, 2]).max_pool(2, Sliding::new()), &[1.0, 2.0, 3.0, 4.0], &[4.0], &[0.0, 0.0, 0.0, 1.0]),
    (|x| x.sigmoid(), &[-200.0, 0.0, 200.0], &[0.0, 0.5, 1.0], &[0.0, 0.25, 0.0]),
    (|x| x.softplus(), &[200.0, 0.0], &[200.0, std::f64::consts::LN_2], &[1.0, 0.5]),
    (|x| x.log_softmax(0), &[1e3, 0.0, -1e3], &[0.0, -1e3, -2e3], &[-2.0, 1.0, 1.0]),
    (|x| x.logsumexp(0), &[1e3, -INFINITY], &[1e3], &[1.0, 0.0]),
    (|x| x.slice(0, ..0) * x, &[5.0], &[], &[0.0]),
    (|x| x.slice(0, ..0).prod(0) + x, &[5.0], &[6.0], &[1.0]),
    // Evaluated naively, these overflow or lose all precision.
    (|x| (1.0 + x).log() * 1e30, &[1e-30], &[1.0], &[1e30]),
    (|x| (1.0 - x).log() * 1e30, &[1e-30], &[-1.0], &[-1e30]),
    (|x| (x.exp() - 1.0) * 1e30, &[1e-30], &[1.0], &[1e30]),
    (|x| (1.0 + x.exp()).log(), &[1e3], &[1e3], &[1.0]),
    (|x| x.sigmoid().log(), &[-1e3], &[-1e3], &[1.0]),
    (|x| (1.0 - x.sigmoid()) * 50_f64.exp(), &[50.0], &[1.0], &[-1.0]),
    (|x| (1.0 - x.sigmoid()).log(), &[1e3], &[-1e3], &[-1.0]),
    (|x| x.softmax(0).log(), &[1e3, 0.0], &[0.0, -1e3], &[-1.0, 1.0]),
];

#[test]
fn values_and_gradients_are_correct_at_ties_kinks_and_extreme_inputs() {
    for &(build_expr, point, value, gradient) in EDGE_CASES {
        for dtype in [F32, F64] {
            let g = Graph::new();
            let x = g.input("x", dtype, [point.len()]);
            let (y, point) = (build_expr(x), make_vector(point).cast(dtype).unwrap());
            let actual = run_and_cross_check(&[y, y.sum(..).grad(x).unwrap()], &[("x", &point)]);
            assert_close(&actual[0], value, 1e-6);
            assert_close(&actual[1], gradient, 1e-6);
        }
    }
}

#[test]
fn stabilizing_rewrites_can_be_disabled() {
    let g = Graph::new();
    let x = g.input("x", F64, [1]);
    assert!((-(-x)).is(x));
    g.set_stabilize(false);
    assert!(!(-(-x)).is(x));
    assert_close(
        &run_and_cross_check(&[(1.0 + x).log()], &[("x", &make_vector(&[1e-30]))])[0],
        &[0.0],
        0.0,
    );
}

#[test]
fn broadcast_operand_gradient_has_operand_shape() -> Result<()> {
    let g = Graph::new();
    let (v, bias) = (g.input("v", F64, shape![]), g.input("bias", F64, [1]));
    let y = (v * g.constant(&make_vector(&[1.0, 2.0, 3.0]))).sum(..)
        + (bias + g.ones(F64, [4, 1])).sum(..);
    let actual = run_and_cross_check(
        &y.grads([v, bias])?,
        &[("v", &Tensor::scalar(2.0)), ("bias", &make_vector(&[0.0]))],
    );
    assert_eq!(actual, [Tensor::scalar(6.0), make_vector(&[4.0])]);
    Ok(())
}

#[test]
fn fully_masked_query_yields_zeros_and_finite_gradients() -> Result<()> {
    let g = Graph::new();
    let x = g.input("x", F64, [2, 3]);
    let mask = g.constant(&Tensor::from_slice(&[false, false, true, false], [2, 2])?);
    let (y, point) = (x.attention(x, x, Attention::new().mask(mask)), test_tensor(&[2, 3], 0));
    let actual = run_and_cross_check(&[y, y.sum(..).grad(x)?], &[("x", &point)]);
    assert_close(&actual[0], &[&[0.0; 3], &to_f64_vec(&point)[..3]].concat(), 1e-15);
    assert_close(&actual[1], &[1.0, 1.0, 1.0, 0.0, 0.0, 0.0], 1e-15);
    Ok(())
}

#[test]
fn invalid_differentiation_reports_cause() -> Result<()> {
    let g = Graph::new();
    let (x, n) = (g.input("x", F64, [2]), g.input("n", I64, [2]));
    let five = g.scalar(F64, 5.0);
    assert_error_contains(five.grad(x), &["does not depend on `x`"]);
    assert_eq!(five.grads_or_zeros([x])?[0].value()?, make_vector(&[0.0, 0.0]));
    assert_error_contains(x.grad(x), &["scalar", "(2)"]);
    assert_error_contains(n.cast(F64).sum(..).grad(n), &["`n`", "i64"]);
    assert_error_contains(x.sin().sum(..).grad(x.sin()), &["sin(x)", "variable"]);
    assert_error_contains(g.vjp([x], [x], [five]), &["seed", "f64(2)", "f64()"]);
    assert_error_contains(
        g.custom(Arc::new(Cube), [n]).shape(),
        &["`cube`: takes one f64", file!()],
    );
    let opaque = g.custom(Arc::new(Opaque), [x]);
    assert_error_contains(opaque.sum(..).grad(x), &["`opaque` has no gradient", file!()]);
    (opaque.stop_gradient() * x).sum(..).grad(x).map(drop)
}

#[test]
fn deep_graphs_do_not_overflow_stack() {
    let deep = || {
        let g = Graph::new();
        let x = g.input("x", F64, shape![]);
        let doubled = (0..60).fold(x, |y, _| y + y);
        let long = (0..100_000).fold(x, |y, _| y + 1.0);
        assert!(doubled.to_string().len() < 2000);
        run_and_cross_check(
            &[doubled.grad(x).unwrap(), long, long.grad(x).unwrap()],
            &[("x", &Tensor::scalar(0.5))],
        )
    };
    // A frame for each node would not fit. A GPU driver's compiler needs more than a quarter of it.
    let actual = std::thread::Builder::new().stack_size(1 << 20).spawn(deep).unwrap().join();
    assert_eq!(actual.unwrap(), [2_f64.powi(60), 100_000.5, 1.0].map(Tensor::scalar));
}

#[test]
fn third_derivatives_of_prod_attention_and_scan_pass_gradient_check() -> Result<()> {
    let check = GradientCheck::new().order(3);
    check.run(&[make_vector(&[0.0, 2.0, 0.0, 0.0, -1.0])], |x| x[0].prod(0))?;
    check.run(&[test_tensor(&[3, 2], 0)], |x| {
        x[0].attention(x[0], x[0], Attention::new()).gelu_tanh()
    })?;
    check.run(&[test_tensor(&[2], 0), test_tensor(&[2], 1)], |x| {
        // The same node is captured twice, and the loop body computes a gradient itself.
        let (g, counter) = (x[0].graph(), x[0].graph().scalar(I64, 1));
        let step = g.scan([x[0], counter]).length(3).run(|state, _| {
            let force = (state[0] * x[1]).cos().sum(..).grad(state[0]).unwrap();
            ([state[0] + force * x[1] / state[1].cast(F64), state[1] + 1], [])
        });
        step.unwrap().0[0]
    })
}

#[test]
fn jacobian_hessian_jvp_and_hvp_match_analytic_values() -> Result<()> {
    let g = Graph::new();
    let (x, v) = (g.input("x", F64, [2]), g.constant(&make_vector(&[1.0, 10.0])));
    let (a, b) = (x.index(0, 0), x.index(0, 1));
    let (tall, wide) = (g.stack([a * b, a.square(), b], 0), g.stack([a * b], 0));
    let (cubic, y) = (a.square() * b, g.constant(&make_vector(&[1.0])).unsqueeze(0).variable());
    let derivatives = [
        tall.jacobian(x)?,
        wide.jacobian(x)?,
        g.jvp([tall], [x], [v])?[0],
        cubic.hessian(x)?,
        cubic.hvp(x, v)?,
        cubic.hessian(x)?.jacobian(x)?,
        (cubic * y.square().sum(..)).joint_hessian([x, y])?,
    ];
    let expected: [(&[usize], &[f64]); 7] = [
        (&[3, 2], &[3.0, 2.0, 4.0, 0.0, 0.0, 1.0]),
        (&[1, 2], &[3.0, 2.0]),
        (&[3], &[23.0, 4.0, 10.0]),
        (&[2, 2], &[6.0, 4.0, 4.0, 0.0]),
        (&[2], &[46.0, 4.0]),
        (&[2, 2, 2], &[0.0, 2.0, 2.0, 0.0, 2.0, 0.0, 0.0, 0.0]),
        (&[3, 3], &[6.0, 4.0, 24.0, 4.0, 0.0, 8.0, 24.0, 8.0, 24.0]),
    ];
    for (actual, (shape, values)) in
        run_and_cross_check(&derivatives, &[("x", &make_vector(&[2.0, 3.0]))]).iter().zip(expected)
    {
        assert_eq!(actual.shape(), shape);
        assert_close(actual, values, 1e-15);
    }
    Ok(())
}

#[test]
fn rosenbrock_hessian_graph_size_is_independent_of_dimension() -> Result<()> {
    let g = Graph::new();
    let x = g.input("x", F64, shape!["n"]);
    let (head, tail) = (x.slice(0, ..-1), x.slice(0, 1..));
    let hessian =
        (100.0 * (tail - head.square()).square() + (1.0 - head).square()).sum(..).hessian(x)?;
    assert!(g.nodes().len() < 100);
    for n in [2, 9] {
        let point = test_tensor(&[n], 0);
        let (coordinates, mut expected) = (to_f64_vec(&point), vec![0.0; n * n]);
        for i in 0..n - 1 {
            expected[i * n + i] +=
                1200.0 * coordinates[i] * coordinates[i] - 400.0 * coordinates[i + 1] + 2.0;
            expected[(i + 1) * (n + 1)] += 200.0;
            expected[i * n + i + 1] = -400.0 * coordinates[i];
            expected[(i + 1) * n + i] = -400.0 * coordinates[i];
        }
        assert_close(&run_and_cross_check(&[hessian], &[("x", &point)])[0], &expected, 1e-14);
    }
    Ok(())
}

#[derive(Debug)]
pub(crate) struct Cube;

impl CustomOp for Cube {
    fn name(&self) -> &str {
        "cube"
    }

    fn result_type(&self, operands: &[Type]) -> Result<Type> {
        match operands {
            [x] if x.dtype == F64 => Ok(x.clone()),
            _ => Err(Error::Invalid("takes one f64 tensor".into())),
        }
    }

    fn run(&self, operands: &[TensorView<'_>], out: &mut TensorViewMut<'_>) -> Result<()> {
        let destinations = out.as_slice_mut::<f64>()?.iter_mut();
        destinations.zip(operands[0].iter::<f64>()?).for_each(|(y, x)| *y = x * x * x);
        Ok(())
    }

    fn gradient<'g>(
        &self,
        x: &[Expr<'g>],
        _: Expr<'g>,
        dy: Expr<'g>,
        _: usize,
    ) -> Result<Expr<'g>> {
        Ok(3.0 * x[0].square() * dy)
    }
}

/// An op without a gradient.
#[derive(Debug)]
struct Opaque;

impl CustomOp for Opaque {
    fn name(&self) -> &str {
        "opaque"
    }

    fn result_type(&self, operands: &[Type]) -> Result<Type> {
        Cube.result_type(operands)
    }

    fn run(&self, operands: &[TensorView<'_>], out: &mut TensorViewMut<'_>) -> Result<()> {
        Cube.run(operands, out)
    }
}

#[test]
fn gradient_check_detects_single_element_and_second_order_errors() {
    let point = [test_tensor(&[50], 0)];
    let slightly_off = GradientCheck::new().run(&point, |x| {
        let one = x[0].graph().arange(I64, 50).equal(17).cast(F64) * x[0] * 1e-3;
        x[0].sin() + one - one.stop_gradient()
    });
    assert_error_contains(slightly_off, &["order 1", "tensor 0"]);

    fn linearize_sin<'g>(x: &[Expr<'g>]) -> Expr<'g> {
        let fixed = x[0].stop_gradient();
        fixed.sin() + fixed.cos() * (x[0] - fixed)
    }
    GradientCheck::new().run(&point, linearize_sin).unwrap();
    assert_error_contains(GradientCheck::new().order(2).run(&point, linearize_sin), &["order 2"]);
    assert_error_contains(GradientCheck::new().run(&[Tensor::scalar(1_f32)], |x| x[0]), &["f64"]);
}

#[test]
fn derivatives_by_a_variable_created_after_its_use_are_rejected() -> Result<()> {
    let g = Graph::new();
    let hidden = g.input("x", F64, [2]).exp();
    let (y, late) = (hidden.sin(), hidden.variable());
    let expected = ["the result does not depend on"];
    assert_error_contains(y.jacobian(late), &expected);
    assert_error_contains(g.jvp([y], [late], [y]), &expected);
    assert_error_contains(g.vjp([y], [late], [y]), &expected);
    assert_error_contains(y.sum(..).hessian(late), &expected);
    // A linear function has a Hessian although its gradient does not depend on the variable.
    let linear = g.ones(F64, [2]).variable();
    assert_eq!(linear.sum(..).hessian(linear)?.value()?, Tensor::zeros(F64, [2, 2])?);
    Ok(())
}
