//! Losses.

use std::f64::consts::LN_2;

use tensor_graph::Result;
use tensor_graph::prelude::*;

use super::{make_i64_constant, snapshot_params};
use crate::support::{
    assert_close, assert_error_contains, make_tensor, make_vector, run_and_cross_check, test_tensor,
};

#[track_caller]
fn check_loss(name: &str, shape: &[usize], build_expr: impl Fn(Expr<'_>) -> Expr<'_>) {
    super::check_against_pytorch(name, Params::new(), shape, build_expr);
}

#[test]
fn elementwise_losses_match_pytorch() {
    check_loss("l1", &[2, 3], |x| Loss::L1.mean(x, x.flip(0) * 2.0));
    check_loss("mse", &[2, 3], |x| x.mse(x.flip(0) * 2.0));
    check_loss("huber", &[2, 3], |x| Loss::Huber(0.5).each(x, x.flip(0)));
    check_loss("cosine", &[2, 3], |x| Loss::Cosine.mean(x, x.flip(1) + 1.0));
    check_loss("binary", &[2, 3], |x| Loss::BinaryCrossEntropy.mean(x.abs(), x.flip(0).square()));
    check_loss("logits", &[2, 3], |x| {
        Loss::BinaryCrossEntropyWithLogits.mean(x * 50.0, x.square())
    });
}

#[test]
fn cross_entropy_matches_pytorch() {
    const LABELS: &[i64] = &[2, 0, 1, 2];
    check_loss("cross_entropy", &[2, 2, 3], |x| {
        x.cross_entropy(make_i64_constant(x, LABELS, [2, 2]))
    });
    check_loss("ignored", &[4, 3], |x| {
        CrossEntropy::new().ignore(2).each(x, make_i64_constant(x, LABELS, [4]))
    });
    check_loss("smoothed", &[4, 3], |x| {
        CrossEntropy::new().smoothing(0.2).mean(x, make_i64_constant(x, LABELS, [4]))
    });
    check_loss("weighted", &[4, 3], |x| {
        let weights = x.graph().constant(&make_vector(&[0.5, 1.0, 3.0]));
        CrossEntropy::new()
            .weights(weights)
            .ignore(1)
            .smoothing(0.2)
            .mean(x, make_i64_constant(x, LABELS, [4]))
    });
}

#[test]
fn ctc_matches_pytorch() {
    const TEXTS: &[i64] = &[1, 1, 2, 2, 1, 9, 9, 9, 9];
    fn make_ctc_loss(x: Expr<'_>) -> Ctc<'_> {
        Ctc::new(make_i64_constant(x, &[5, 4, 3], [3]), make_i64_constant(x, &[3, 2, 0], [3]))
    }
    check_loss("ctc", &[5, 3, 4], |x| {
        make_ctc_loss(x).mean(x.log_softmax(2), make_i64_constant(x, TEXTS, [3, 3]))
    });
    check_loss("ctc_blank", &[5, 3, 4], |x| {
        make_ctc_loss(x).blank(3).each(x.log_softmax(2), make_i64_constant(x, TEXTS, [3, 3]))
    });
}

#[test]
fn ctc_rejects_invalid_labels_and_handles_infeasible_alignments() -> Result<()> {
    let g = Graph::new();
    let logs = g.input("logs", F64, shape!["time", 1, 2]);
    let outcome = |steps, length, labels: &[i64]| {
        let ctc = Ctc::new(
            make_i64_constant(logs, &[steps], [1]),
            make_i64_constant(logs, &[length], [1]),
        );
        let loss = ctc.mean(logs, make_i64_constant(logs, labels, [1, 2]));
        let program = g.program([loss, loss.grad(logs)?]).compile()?;
        program.runner().run(&Params::new(), [("logs", &make_tensor(&[-LN_2; 4], [2, 1, 2]))])
    };
    // Three of the four alignments yield one label. None fits a blank between two equal labels.
    assert_close(&outcome(2, 1, &[1, 0])?[0], &[-0.75_f64.ln()], 1e-15);
    let impossible = outcome(2, 2, &[1, 1])?;
    assert_close(&impossible[0], &[f64::INFINITY], 0.0);
    assert_close(&impossible[1], &[0.0; 4], 0.0);
    assert_error_contains(outcome(3, 1, &[1, 1]), &["ctc", "steps"]);
    assert_error_contains(outcome(2, 3, &[1, 1]), &["ctc", "lengths"]);
    assert_error_contains(outcome(2, 2, &[1, 0]), &["ctc", "blank"]);
    Ok(())
}

#[test]
fn ignored_target_has_zero_loss_and_gradient() -> Result<()> {
    let g = Graph::new();
    let x = g.input("x", F32, [2, 2]);
    let loss = CrossEntropy::new().ignore(-100).mean(x, make_i64_constant(x, &[0, -100], [2]));
    let out = run_and_cross_check(&[loss, loss.grad(x)?], &[("x", &Tensor::zeros(F32, [2, 2])?)]);
    assert_close(&out[0], &[LN_2], 1e-7);
    assert_close(&out[1], &[-0.5, 0.5, 0.0, 0.0], 1e-7);
    Ok(())
}

#[test]
fn saturated_probabilities_have_finite_losses_and_gradients() -> Result<()> {
    let g = Graph::new();
    let (p, y) =
        (g.input("p", F32, [4]), g.constant(&make_vector(&[0.0, 1.0, 1.0, 0.0])).cast(F32));
    let each = Loss::BinaryCrossEntropy.each(p, y);
    let out = run_and_cross_check(
        &[each, each.sum(..).grad(p)?],
        &[("p", &make_vector(&[0.0, 1.0, 0.0, 1.0]).cast(F32)?)],
    );
    assert_close(&out[0], &[0.0, 0.0, 100.0, 100.0], 0.0);
    assert_close(&out[1], &[0.0, 0.0, -1e12, 1e12], 1e-7);
    let outside =
        run_and_cross_check(&[each], &[("p", &make_vector(&[-0.5, 1.5, -0.5, 1.5]).cast(F32)?)]);
    assert_close(&outside[0], &[f64::NAN; 4], 0.0);
    Ok(())
}

#[test]
fn targets_never_broadcast() {
    let g = Graph::new();
    let (column, row) = (g.input("column", F32, [4, 1]), g.input("row", F32, [4]));
    assert_error_contains(column.mse(row).shape(), &["Mse", "(4,1)", file!()]);
    assert_error_contains(column.cross_entropy(row).shape(), &["integer labels", "f32", file!()]);
    assert_error_contains(
        column.cross_entropy(make_i64_constant(row, &[0], [1])).shape(),
        &["cross_entropy", "(4,1)"],
    );
}

#[test]
fn out_of_range_label_fails_step_and_leaves_params_unchanged() -> Result<()> {
    let mut params = Params::new();
    let layer = Linear::new(&mut params, Spec::new("layer").dtype(F64), 2, 3)?;
    let g = Graph::new();
    let loss =
        layer.forward(g.constant(&test_tensor(&[2, 2], 0))).cross_entropy(g.input("y", I64, [2]));
    let mut runner =
        g.program([loss]).with(Adam::new(0.1).minimize(loss, &mut params)?).compile()?.runner();
    let before = super::simulate_checkpoint_reload(&params);
    for label in [3_i64, -100] {
        let labels = Tensor::from_slice(&[0, label], [2])?;
        assert_error_contains(
            runner.step(&mut params, [("y", &labels)]),
            &["cross_entropy", &label.to_string(), file!()],
        );
        assert_eq!(snapshot_params(&params), snapshot_params(&before));
    }
    Ok(())
}
