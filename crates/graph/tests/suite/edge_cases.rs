//! NaN, integer limits, empty tensors and long sums in compiled programs.

use tensor_graph::Result;
use tensor_graph::prelude::*;

use crate::support::{
    assert_close, assert_error_contains, make_tensor, make_vector, run_and_cross_check, to_f64_vec,
};

#[test]
fn nan_propagates_through_relu_clamp_and_min_max() -> Result<()> {
    let g = Graph::new();
    let x = g.input("x", F32, shape!["n"]);
    for len in [3, 1000] {
        let mut point = make_vector(&vec![4.0; len]).cast(F32)?;
        point.set([1], f32::NAN)?;
        let outputs =
            [x.relu(), x.clamp(0.0, 1.0), x.minimum(0.0), x.max(0), x.min(0), x.argmax(0)];
        let actual = run_and_cross_check(&outputs, &[("x", &point)]);
        let nans = |x: &Tensor| to_f64_vec(x).iter().filter(|x| x.is_nan()).count();
        assert_eq!(actual[..5].iter().map(nans).collect::<Vec<_>>(), [1; 5]);
        assert_eq!(actual[5], Tensor::scalar(1_i64));
    }
    Ok(())
}

#[test]
fn clamp_with_nan_bound_returns_nan() {
    let g = Graph::new();
    let (x, bound) = (g.ones(F64, [2]), g.input("bound", F64, [2]));
    let actual = run_and_cross_check(
        &[x.clamp(bound, 3.0), x.clamp(0.0, bound)],
        &[("bound", &make_vector(&[f64::NAN, 2.0]))],
    );
    assert_close(&actual[0], &[f64::NAN, 2.0], 0.0);
    assert_close(&actual[1], &[f64::NAN, 1.0], 0.0);
}

#[test]
fn inapplicable_conv_and_pool_options_are_rejected() {
    let (g, plain) = (Graph::new(), Sliding::new());
    let x = g.ones(F32, [1, 1, 4, 4]);
    assert_error_contains(x.max_pool(2, plain.groups(2)).shape(), &["max_pool", "groups"]);
    assert_error_contains(
        x.avg_pool(2, plain.padding(2)).shape(),
        &["avg_pool", "must be smaller"],
    );
    assert_error_contains(
        x.conv(x, plain.output_padding(1)).shape(),
        &["conv", "`output_padding`"],
    );
}

#[test]
fn integers_wrap_and_reject_division_by_zero() -> Result<()> {
    let g = Graph::new();
    let (long, short) = (g.input("long", I64, shape![]), g.input("short", I32, shape![]));
    let (i64_min, i32_max) = (Tensor::scalar(i64::MIN), Tensor::scalar(i32::MAX));
    let actual = run_and_cross_check(
        &[long % g.scalar(I64, -1), short + 1],
        &[("long", &i64_min), ("short", &i32_max)],
    );
    assert_eq!(actual, [Tensor::scalar(0_i64), Tensor::scalar(i32::MIN)]);
    let quotient =
        g.program([long / 0]).compile()?.runner().run(&Params::new(), [("long", &i64_min)]);
    assert_error_contains(quotient, &["division by zero", file!()]);
    Ok(())
}

#[test]
fn matmul_supports_broadcast_batch_axis() {
    let g = Graph::new();
    let (a, b) = (g.input("a", F64, [2, 2]), g.input("b", F64, [2, 2, 2]));
    let identities = make_tensor(&[1.0, 0.0, 0.0, 1.0, 2.0, 0.0, 0.0, 2.0], [2, 2, 2]);
    let inputs = [("a", &make_tensor(&[1.0, 2.0, 3.0, 4.0], [2, 2])), ("b", &identities)];
    let actual = run_and_cross_check(&[a.broadcast_to([2, 2, 2]).matmul(b)], &inputs);
    assert_close(&actual[0], &[1.0, 2.0, 3.0, 4.0, 2.0, 4.0, 6.0, 8.0], 0.0);
}

#[test]
fn empty_batch_supports_forward_and_backward_pass() -> Result<()> {
    let g = Graph::new();
    let (x, w) = (g.input("x", F32, shape!["n", 1, 3, 3]), g.input("w", F32, [2, 1, 2, 2]));
    let rows = x.conv(w, Sliding::new()).max_pool(2, Sliding::new()).flatten(1);
    let mixed = rows.attention(rows, rows, Attention::new()).matmul(w.flatten(1)).softmax(-1);
    let (loss, joined) = (mixed.sin().sum(..), g.concat([rows.t(), w.flatten(1)], 1));
    let inputs =
        [("x", &Tensor::zeros(F32, [0, 1, 3, 3])?), ("w", &Tensor::ones(F32, [2, 1, 2, 2])?)];
    let actual = run_and_cross_check(&[loss, loss.grad(w)?, joined], &inputs);
    assert_close(&actual[0], &[0.0], 0.0);
    assert_close(&actual[1], &[0.0; 8], 0.0);
    assert_eq!(actual[2], Tensor::ones(F32, [2, 4])?);
    Ok(())
}

#[test]
fn concat_accepts_empty_views_of_gathered_and_padded_rows() -> Result<()> {
    let g = Graph::new();
    let (x, table) = (g.input("x", F32, shape!["n", 2]), g.input("table", F32, [3, 2]));
    let i = g.input("i", I64, [1]);
    let inputs = [
        ("x", &Tensor::zeros(F32, [0, 2])?),
        ("table", &Tensor::ones(F32, [3, 2])?),
        ("i", &Tensor::ones(I64, [1])?),
    ];
    let rows = [
        table.take(0, i),
        table.gather(0, i.broadcast_to([1, 2])),
        table.narrow(0, 0, 1).narrow(1, 0, 1).pad(1, 0, 1, Padding::Constant(0.0)),
    ];
    for row in rows {
        for part in [row.broadcast_to(shape!["n", 2]), row.narrow(0, 0, x.dim(0))] {
            let actual = run_and_cross_check(&[g.concat([x, part], 1)], &inputs);
            assert_eq!(actual[0].shape()[..], [0, 4]);
        }
    }
    Ok(())
}

#[test]
fn long_sums_stay_accurate_along_any_axis() -> Result<()> {
    let g = Graph::new();
    let x = g.input("x", F32, shape!["n", 2]);
    let mut runner = g.program([x.sum(..), x.abs().sum(0) * 2.0]).compile()?.runner();
    let actual = runner.run(&Params::new(), [("x", &Tensor::full(F32, [5_000_000, 2], 0.1)?)])?;
    assert_close(&actual[0], &[1e6], 1e-6);
    assert_close(&actual[1], &[1e6; 2], 1e-6);
    Ok(())
}

#[test]
fn einsum_computes_row_wise_dot_and_outer_products() {
    let g = Graph::new();
    let x = g.constant(&make_tensor(&[1.0, 2.0, 3.0, 4.0], [2, 2]));
    let outputs = ["ij,ij->i", "ij,ik->ijk"].map(|equation| g.einsum(equation, [x, x + 1.0]));
    let actual = run_and_cross_check(&outputs, &[]);
    assert_close(&actual[0], &[8.0, 32.0], 0.0);
    assert_close(&actual[1], &[2.0, 3.0, 4.0, 6.0, 12.0, 15.0, 16.0, 20.0], 0.0);
}

#[test]
fn conv_and_pool_3d_reject_2d_options() {
    let g = Graph::new();
    let (x, w) = (g.zeros(F32, [1, 1, 4, 4, 4]), g.zeros(F32, [1, 1, 2, 2, 2]));
    assert_error_contains(
        x.conv(w, Sliding::new().stride([2, 2])).shape(),
        &["1 or 3 values, got 2"],
    );
    assert_error_contains(x.max_pool([2, 2], Sliding::new()).shape(), &["1 or 3 values, got 2"]);
    let overridden = Sliding::new().stride([2, 2]).padding([1, 1]).stride(1).padding(0);
    assert_eq!(x.max_pool(1, overridden).shape().unwrap(), x.shape().unwrap());
}
