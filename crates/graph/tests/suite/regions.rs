//! Multi-axis fusion. Compares results with the interpreter at sizes that need several tiles and
//! passes, and checks which intermediates the plans avoid materializing.

use tensor_graph::prelude::*;
use tensor_graph::{Plan, Result};

use crate::support::{
    assert_close, assert_error_contains, max_relative_error, run_and_cross_check, test_tensor,
    to_f64_vec,
};

/// Checks `build_expr` and its gradient against the interpreter, and returns the plan for both.
fn check_and_plan(shape: &[usize], build_expr: impl Fn(Expr<'_>) -> Expr<'_>) -> Result<Plan> {
    let g = Graph::new();
    let x = g.input("x", F64, shape);
    let y = build_expr(x);
    let outputs = [y, y.sin().sum(..).grad(x)?];
    run_and_cross_check(&outputs, &[("x", &test_tensor(shape, 0))]);
    g.program(outputs).device(Device::CPU).compile()?.plan(&[])
}

fn make_conv_filters<'g>(x: Expr<'g>, count: usize) -> Expr<'g> {
    x.graph().constant(&test_tensor(&[count, x.dim(1).fixed().unwrap() as usize, 3, 3], 1))
}

fn apply_test_conv(x: Expr<'_>) -> Expr<'_> {
    x.conv(make_conv_filters(x, 12), Sliding::new().padding(1))
}

#[test]
fn pairwise_differences_are_not_materialized() -> Result<()> {
    let plan = check_and_plan(&[200, 3], |x| {
        ((x.unsqueeze(1) - x).square().sum(-1) + 0.1).rsqrt().sum(..)
    })?;
    // At most one value is stored per pair.
    assert!(plan.arena_bytes() < 2 * 200 * 200 * 8, "{plan}");
    Ok(())
}

#[test]
fn softmax_is_fully_fused_along_any_axis() -> Result<()> {
    for (shape, axis) in
        [([3000, 4, 1], 1), ([5, 70, 30], 0), ([2, 5000, 3], 1), ([1, 1, 40_000], 2)]
    {
        let plan = check_and_plan(&shape, |x| x.softmax(axis))?;
        assert_eq!(plan.arena_bytes(), 0, "{plan}");
    }
    Ok(())
}

#[test]
fn norms_and_pooling_adopt_convolution_layout() -> Result<()> {
    let functions: [fn(Expr<'_>) -> Expr<'_>; 4] = [
        |x| x.reshape([2, 3, -1]).standardize(1e-3).reshape(x.shape().unwrap()),
        |x| (x - x.mean(keep([0, 2, 3]))) * x.square().mean(keep([0, 2, 3])).rsqrt(),
        |x| x.tanh().avg_pool(2, Sliding::new()),
        |x| x.avg_pool(3, Sliding::new().stride(2).padding(1)),
    ];
    for build_expr in functions {
        let plan = check_and_plan(&[2, 2, 30, 28], |x| {
            apply_test_conv(build_expr(apply_test_conv(x))).sum(..)
        })?;
        assert!(!plan.to_string().contains("(2,12,30,28) = copy"), "{plan}");
    }
    Ok(())
}

#[test]
fn stencils_do_not_materialize_padding() -> Result<()> {
    for padding in [Padding::Constant(0.0), Padding::Wrap, Padding::Edge] {
        let plan = check_and_plan(&[70, 50], |x| {
            let padded = x.pad(0, 1, 1, padding).pad(1, 1, 2, padding);
            let shifted = |i: usize, j: usize| padded.narrow(0, i, 70).narrow(1, j, 50);
            shifted(0, 1) + shifted(2, 1) * shifted(1, 0).flip(1) - shifted(1, 3)
        })?;
        assert!(
            padding != Padding::Constant(0.0) || !plan.to_string().contains("(72,53) = pad"),
            "{plan}"
        );
    }
    Ok(())
}

#[test]
fn gather_and_scatter_add_fuse_without_intermediates() -> Result<()> {
    let g = Graph::new();
    let (x, ends) = (g.input("x", F64, [50, 20]), g.input("ends", I64, [3000]));
    let gradient = x.take(0, ends).square().sum(..).grad(x)?;
    let mut indices = Tensor::from_fn([3000], |i| (i * i % 50) as i64)?;
    run_and_cross_check(&[gradient], &[("x", &test_tensor(&[50, 20], 0)), ("ends", &indices)]);
    let program = g.program([gradient]).compile()?;
    assert_eq!(program.on(Device::CPU)?.plan(&[])?.arena_bytes(), 0);
    indices.set([2999], 50)?;
    let failed = program
        .runner()
        .run(&Params::new(), [("x", &test_tensor(&[50, 20], 0)), ("ends", &indices)]);
    assert_error_contains(failed, &["index 50", "`ends`"]);
    Ok(())
}

#[test]
fn fused_f16_ops_round_only_at_casts_comparisons_and_outputs() -> Result<()> {
    let g = Graph::new();
    let x = g.input("x", F16, [3]);
    let third = x.cast(F32) / 3.0;
    let outputs =
        [x * x / x, third.cast(F16).cast(F32), (x / 3.0).equal((x / 3.0).max(keep(0))).cast(F32)];
    let input = Tensor::from_vec(vec![1.0_f32, 2.0, 1000.0], [3])?.cast(F16)?;
    let actual = g.program(outputs).compile()?.runner().run(&Params::new(), [("x", &input)])?;
    // 1e6 overflows f16, and 1/3 rounds to 1365 / 4096 in f16.
    assert_close(&actual[0], &[1.0, 2.0, 1000.0], 0.0);
    assert_close(&actual[1], &[1365.0 / 4096.0, 1365.0 / 2048.0, 333.25], 0.0);
    assert_eq!(to_f64_vec(&actual[2]), [0.0, 0.0, 1.0]);
    Ok(())
}

#[test]
fn one_runner_reads_inputs_of_any_strides() -> Result<()> {
    let g = Graph::new();
    let x = g.input("x", F64, [6, 9]);
    let mut runner =
        g.program([x, x.matmul(x.t()), x.exp().sum(0), x.flatten(0).cumsum(0)]).compile()?.runner();
    let wide = test_tensor(&[12, 20], 0);
    let views = [
        wide.narrow(0, 1, 6)?.narrow(1, 2, 9)?,
        wide.narrow(0, 3, 6)?.narrow(1, 7, 9)?.flip(0)?.flip(1)?,
        wide.t().narrow(0, 0, 6)?.narrow(1, 1, 9)?,
        test_tensor(&[1, 9], 1).broadcast_to([6, 9])?,
    ];
    for view in views.iter().cycle().take(6) {
        let contiguous = runner.run(&Params::new(), [("x", &view.contiguous()?)])?;
        let actual = runner.run(&Params::new(), [("x", view)])?;
        assert!(
            actual
                .iter()
                .zip(&contiguous)
                .all(|(actual, contiguous)| max_relative_error(actual, contiguous) < 1e-13)
        );
    }
    Ok(())
}

#[test]
fn broadcast_reduction_writes_every_output_element() -> Result<()> {
    for (shape, axis) in [([1500, 2], 0), ([300, 40], 0), ([2, 9000], 1), ([1, 4000], 1)] {
        let g = Graph::new();
        let x = g.input("x", F32, shape);
        let y = x.max(keep(axis)).broadcast_to(shape).flatten(0).cast(F16);
        run_and_cross_check(&[y], &[("x", &test_tensor(&shape, 0).cast(F32)?)]);
    }
    Ok(())
}

#[test]
fn large_segment_sum_is_exact_and_reports_last_invalid_index() -> Result<()> {
    // Small integers make the sum exact in any order.
    let (update_count, segments) = (140_001, 77);
    let (update, segment) =
        (|index: usize| (index % 13) as f64, |index: usize| index * index % segments);
    let mut expected = vec![0.0; segments];
    (0..update_count).for_each(|index| expected[segment(index)] += 2.0 * update(index));

    let g = Graph::new();
    let doubled = g.input("x", F64, [update_count]) * 2.0;
    let sums = doubled.segment_sum(g.input("ids", I64, [update_count]), segments);
    let mut runner = g.program([sums]).compile()?.runner();
    let x = Tensor::from_fn([update_count], update)?;
    let mut ids = Tensor::from_fn([update_count], |index| segment(index) as i64)?;
    assert_eq!(to_f64_vec(&runner.run(&Params::new(), [("x", &x), ("ids", &ids)])?[0]), expected);
    for invalid_index in [-1, 77, i64::MIN, i64::MAX] {
        ids.set([update_count - 1], invalid_index)?;
        assert_error_contains(
            runner.run(&Params::new(), [("x", &x), ("ids", &ids)]),
            &["out of range"],
        );
    }
    Ok(())
}

#[test]
fn elementwise_region_is_a_matmul_epilogue() -> Result<()> {
    // The 810 rows leave a remainder in the last tile, and the weights are too large to tile the batch.
    let g = Graph::new();
    let values = [&[2, 405, 120][..], &[330, 120], &[330], &[2, 405, 330], &[2, 405, 1]]
        .map(|shape| test_tensor(shape, shape.len()));
    let inputs: Vec<_> = ["x", "w", "bias", "residual", "scale"].into_iter().zip(&values).collect();
    let [x, w, bias, residual, scale] =
        std::array::from_fn(|index| g.input(inputs[index].0, F64, values[index].shape()));
    let linear = x.matmul(w.t()) + bias;
    let y = (linear.tanh() * scale + residual.flip(2)).abs();
    for outputs in [&[y][..], &[y, linear, y.greater(1.0)]] {
        run_and_cross_check(outputs, &inputs);
        let plan = g.program(outputs).device(Device::CPU).compile()?.plan(&[])?;
        assert!(plan.to_string().contains("matmul+add+tanh+mul+add+abs"), "{plan}");
        assert!(plan.arena_bytes() < 810 * 330 * 8, "{plan}");
    }
    // A transposed read needs the whole result.
    let square = x.matmul(x.index(0, 0).t());
    run_and_cross_check(&[(square + square.t()).tanh()], &inputs[..1]);
    Ok(())
}
