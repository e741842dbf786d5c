//! Layers and activations.

use tensor_graph::Result;
use tensor_graph::nn::summary;
use tensor_graph::prelude::*;

use super::{check_against_pytorch, make_i64_constant, snapshot_params};
use crate::support::{
    assert_close, assert_error_contains, make_tensor, make_vector, run_and_cross_check,
    test_tensor, to_f64_vec,
};

/// Uses an empty layer name, so that parameter names match those of a standalone PyTorch module.
fn make_unnamed_spec() -> Spec {
    Spec::new("").dtype(F64)
}

#[track_caller]
fn check_layer_with_call<L>(
    name: &str,
    shape: &[usize],
    new: impl FnOnce(&mut Params) -> Result<L>,
    call: impl for<'g> Fn(&L, Expr<'g>) -> Expr<'g>,
) {
    let mut params = Params::new();
    let layer = new(&mut params).unwrap();
    check_against_pytorch(name, params, shape, |x| call(&layer, x));
}

#[track_caller]
fn check_layer<L: Layer>(name: &str, shape: &[usize], new: impl FnOnce(&mut Params) -> Result<L>) {
    check_layer_with_call(name, shape, new, L::forward);
}

#[test]
fn dense_layers_and_convolutions_match_pytorch() {
    check_layer("linear", &[2, 2, 3], |p| Linear::new(p, make_unnamed_spec(), 3, 2));
    check_layer("linear_plain", &[3], |p| Linear::new(p, make_unnamed_spec().bias(false), 3, 2));
    let table = |p: &mut _| Embedding::new(p, make_unnamed_spec(), 4, 2);
    check_layer_with_call("embedding", &[3, 2], table, |table, x| {
        table.forward(make_i64_constant(x, &[3, 0, 3], [3])) * x
    });
    check_layer("conv1d", &[1, 2, 5], |p| {
        Conv1d::new(p, make_unnamed_spec(), 2, 3, 2, Sliding::new().dilation(2))
    });
    let conv_options = Sliding::new().stride(2).padding(1).groups(2);
    check_layer("conv2d", &[2, 4, 3, 3], |p| {
        Conv2d::new(p, make_unnamed_spec(), 4, 2, [2, 3], conv_options)
    });
    let conv_options = conv_options.output_padding(1);
    check_layer("conv_transposed", &[1, 2, 2, 2], |p| {
        Conv2d::transposed(p, make_unnamed_spec(), 2, 4, 2, conv_options)
    });
}

#[test]
fn norms_match_pytorch() {
    check_layer("layer_norm", &[2, 4], |p| LayerNorm::new(p, make_unnamed_spec(), 4));
    check_layer("rms_norm", &[2, 4], |p| RmsNorm::new(p, make_unnamed_spec(), 4));
    check_layer("group_norm", &[2, 4, 2], |p| {
        Ok(GroupNorm::new(p, make_unnamed_spec(), 2, 4)?.eps(0.1))
    });
    check_layer("batch_norm", &[2, 2, 2, 2], |p| BatchNorm::new(p, make_unnamed_spec(), 2));
    let new = |p: &mut _| Ok(BatchNorm::new(p, make_unnamed_spec(), 2)?.momentum(0.3));
    check_layer_with_call("batch_norm_twice", &[3, 2], new, |norm, x| {
        norm.forward(norm.forward(x).sin())
    });
    check_layer_with_call("batch_norm_evaluated", &[1, 2, 3], new, |norm, x| {
        x.graph().set_mode(Mode::Evaluate);
        norm.forward(x)
    });
}

#[test]
fn recurrent_layers_match_pytorch() {
    check_layer("rnn", &[3, 2, 3], |p| Rnn::new(p, make_unnamed_spec(), 3, 2));
    check_layer("rnn_relu", &[3, 2, 3], |p| {
        Ok(Rnn::stacked(p, make_unnamed_spec().bias(false), 3, 2, 2)?.relu())
    });
    check_layer("gru", &[2, 3, 3], |p| {
        Ok(Gru::new(p, make_unnamed_spec(), 3, 2)?.batch_first(true))
    });
    check_layer("lstm", &[3, 2, 3], |p| Lstm::new(p, make_unnamed_spec(), 3, 2));
    let deep = |p: &mut _| Lstm::bidirectional(p, make_unnamed_spec(), 3, 2, 2);
    check_layer_with_call("lstm_deep", &[3, 2, 3], deep, |lstm, x| {
        let state = [2, 3].map(|phase| x.graph().constant(&test_tensor(&[4, 2, 2], phase)));
        let (y, state) = lstm.run(x, Some(&state)).unwrap();
        x.graph().concat([y, state[0], state[1]].map(|part| part.flatten(0)), 0)
    });
}

#[test]
fn attention_matches_pytorch() {
    let new = |p: &mut _| MultiheadAttention::new(p, make_unnamed_spec(), 4, 2);
    check_layer("attention", &[3, 2, 4], new);
    check_layer("attention_causal", &[2, 3, 4], |p| Ok(new(p)?.causal(true).batch_first(true)));
    check_layer_with_call("attention_cross", &[3, 2, 4], new, |layer, x| {
        let mask = x.graph().constant(&test_tensor(&[3, 2], 2)).greater(-0.5);
        layer.attend(x, x.slice(0, ..2) * 2.0, x.slice(0, 1..) + 1.0, Some(mask))
    });
}

#[test]
fn activations_match_pytorch() {
    check_against_pytorch("leaky_relu", Params::new(), &[6], |x| x.leaky_relu(0.2));
    check_against_pytorch("elu", Params::new(), &[6], |x| (x * 3.0).elu(0.5));
    check_against_pytorch("silu", Params::new(), &[6], |x| (x * 3.0).silu());
    check_against_pytorch("mish", Params::new(), &[6], |x| (x * 3.0).mish());
    check_against_pytorch("softsign", Params::new(), &[6], |x| (x * 3.0).softsign());
    check_against_pytorch("hard_sigmoid", Params::new(), &[6], |x| (x * 5.0).hard_sigmoid());
}

#[test]
fn activations_have_correct_asymptotic_gradients_and_propagate_nan() -> Result<()> {
    let g = Graph::new();
    let x = g.input("x", F32, [3]);
    let far = make_vector(&[-1e4, 1e4, f64::NAN]).cast(F32)?;
    let rectifiers = [x.elu(1.0), x.silu(), x.mish(), x.leaky_relu(0.0)].map(|y| (y, 1.0));
    for (y, gradient) in
        rectifiers.into_iter().chain([(x.softsign(), 0.0), (x.hard_sigmoid(), 0.0)])
    {
        let out = run_and_cross_check(&[y, y.sum(..).grad(x)?], &[("x", &far)]);
        assert!(to_f64_vec(&out[0])[2].is_nan());
        assert_close(&out[1].narrow(0, 0, 2)?, &[0.0, gradient], 1e-6);
    }
    Ok(())
}

#[test]
fn initial_weights_span_pytorch_ranges() -> Result<()> {
    let p = &mut Params::seeded(1);
    Linear::new(p, "linear", 16, 200)?;
    Conv2d::new(p, "conv", 8, 200, 5, Sliding::new().groups(2))?;
    Gru::new(p, "gru", 3, 64)?;
    MultiheadAttention::new(p, "attention", 24, 2)?;
    Linear::new(p, Spec::new("own").init(Init::Constant(2.0)), 1, 1)?;
    let bounds = [
        ("linear.weight", 0.25),
        ("linear.bias", 0.25),
        ("conv.weight", 0.1),
        ("conv.bias", 0.1),
        ("gru.weight_ih_l0", 0.125),
        ("gru.bias_hh_l0", 0.125),
        ("attention.in_proj_weight", 0.25),
        ("attention.out_proj.bias", 0.0),
        ("own.weight", 2.0),
        ("own.bias", 0.0),
    ];
    for (name, bound) in bounds {
        let largest =
            to_f64_vec(&p.value(name).unwrap()).into_iter().map(f64::abs).fold(0.0, f64::max);
        assert!((0.95 * bound..=1.0001 * bound).contains(&largest), "{name} reaches {largest}");
    }
    Ok(())
}

#[test]
fn dropout_rescales_kept_elements_only_in_train_mode() -> Result<()> {
    let g = Graph::new();
    let (x, dropout) = (g.input("x", F32, [10_000]), Dropout::new(0.2));
    assert_error_contains(dropout.forward(x).shape(), &["dropout", "set_mode"]);
    g.set_mode(Mode::Evaluate);
    assert!(dropout.forward(x).is(x));

    g.set_mode(Mode::Train);
    let (y, again, all) = (dropout.forward(x), dropout.forward(x), Dropout::new(1.0).forward(x));
    let out = run_and_cross_check(
        &[y, y.sum(..).grad(x)?, again, all],
        &[("x", &Tensor::ones(F32, [10_000])?)],
    );
    let count =
        |values: &Tensor, value| to_f64_vec(values).into_iter().filter(|&x| x == value).count();
    assert_eq!(count(&out[0], 0.0) + count(&out[0], 1.25), 10_000);
    assert!(count(&out[0], 0.0).abs_diff(2000) < 200);
    assert!(out[0] == out[1] && out[0] != out[2]);
    assert_eq!(count(&out[3], 0.0), 10_000);
    Ok(())
}

#[test]
fn batch_norm_updates_running_statistics_and_rejects_single_sample() -> Result<()> {
    let mut params = Params::new();
    let norm = BatchNorm::new(&mut params, make_unnamed_spec(), 1)?;
    let g = Graph::new();
    g.set_mode(Mode::Train);
    let loss = norm.forward(g.input("x", F64, shape!["batch", 1])).sum(..);
    let mut runner =
        g.program([loss]).with(Sgd::new(0.1).minimize(loss, &mut params)?).compile()?.runner();

    runner.step(&mut params, [("x", &make_tensor(&[1.0, 5.0], [2, 1]))])?;
    assert_close(&params.value("running_mean").unwrap(), &[0.3], 1e-15);
    assert_close(&params.value("running_var").unwrap(), &[1.7], 1e-15);
    let before = params.clone();
    assert_error_contains(
        runner.step(&mut params, [("x", &make_tensor(&[1.0], [1, 1]))]),
        &["batch_norm", "more than one value"],
    );
    assert_eq!(snapshot_params(&params), snapshot_params(&before));
    Ok(())
}

#[test]
fn recurrent_layer_resumes_from_state_at_any_sequence_length() -> Result<()> {
    let mut params = Params::seeded(3);
    let gru = Gru::stacked(&mut params, make_unnamed_spec(), 2, 3, 2)?;
    let g = Graph::new();
    let (_, last) =
        gru.run(g.input("x", F64, shape!["time", 1, 2]), Some(&[g.input("h", F64, [2, 1, 3])]))?;
    let mut runner = g.program(last).compile()?.runner();
    let mut advance =
        |h: &Tensor, x: Tensor| runner.run(&params, [("x", &x), ("h", h)]).unwrap().remove(0);
    let (x, zeros) = (test_tensor(&[5, 1, 2], 0), Tensor::zeros(F64, [2, 1, 3])?);
    let half = advance(&zeros, x.slice(0, ..2)?);
    assert_close(&advance(&half, x.slice(0, 2..)?), &to_f64_vec(&advance(&zeros, x)), 1e-14);
    Ok(())
}

#[test]
fn sequential_model_runs_and_summarizes_its_layers() -> Result<()> {
    let mut params = Params::new();
    let ones = |name| Spec::new(name).dtype(F64).init(Init::Ones);
    let model = Sequential::new()
        .then(Residual::new(Linear::new(&mut params, ones("body"), 2, 2)?))
        .map(|x| x.square())
        .then(Linear::new(&mut params, ones("head"), 2, 1)?);
    params.freeze(|name| name == "body.weight");
    let g = Graph::new();
    let y = model.forward(g.input("x", F64, shape!["n", 2]));
    let out = g
        .program([y])
        .compile()?
        .runner()
        .run(&params, [("x", &make_tensor(&[1.0, 2.0], [1, 2]))])?;
    assert_close(&out[0], &[16.0 + 25.0], 0.0);
    let table = "layer  output    trainable  frozen\n\
                 body   f64(n,2)          2       4\n\
                 head   f64(n,1)          3       0\n\
                 total  f64(n,1)          5       4\n";
    assert_eq!(summary(y, &params)?, table);
    Ok(())
}

#[test]
fn layer_errors_report_layer_name_and_call_site() -> Result<()> {
    let (p, g) = (&mut Params::new(), Graph::new());
    let x = g.input("x", F32, [4, 3, 1]);
    let wide = Linear::new(p, "wide", 1, 5)?;
    assert_error_contains(Linear::new(p, "wide", 1, 5), &["wide.weight", "exists"]);
    assert_error_contains(Residual::new(wide).forward(x).shape(), &["(4,3,1)", "(4,3,5)", file!()]);
    let model = Sequential::new().then(Linear::new(p, "fc", 2, 5)?);
    assert_error_contains(model.forward(x).shape(), &["linear in `fc`", "(4,3,1)", file!()]);
    assert_error_contains(
        LayerNorm::new(p, "ln", 5)?.forward(x).shape(),
        &["`ln`", "size 5", file!()],
    );
    let lstm = Lstm::new(p, "lstm", 1, 2)?;
    assert_error_contains(lstm.forward(x.flatten(1)).shape(), &["`lstm`", "rank 3", file!()]);
    assert_error_contains(lstm.run(x, Some(&[x, x])), &["state", "(1,3,2)"]);
    assert_error_contains(
        Conv2d::new(p, "conv", 4, 3, 1, Sliding::new().groups(2)),
        &["`conv`", "`groups`", "got 2"],
    );
    assert_error_contains(GroupNorm::new(p, "norm", 0, 4), &["`norm`", "0 groups"]);
    assert_error_contains(MultiheadAttention::new(p, "mix", 5, 2), &["`mix`", "2 heads"]);
    assert_error_contains(Dropout::new(1.5).forward(x).shape(), &["1.5"]);
    Ok(())
}
