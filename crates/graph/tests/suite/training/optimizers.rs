//! Optimizers, gradient transforms and learning rate schedules.

use tensor_graph::Result;
use tensor_graph::prelude::*;
use tensor_graph::solver::{Ema, Muon, Scheduled};

use super::{
    assert_matches_pytorch, build_convex_loss, flatten_convex_loss_weights,
    simulate_checkpoint_reload, snapshot_params,
};
use crate::support::{assert_close, assert_error_contains, make_vector, test_tensor};

type UpdateRule = for<'g> fn(Gradients<'g>, &mut Params) -> Result<Update<'g>>;

const UPDATE_RULES: &[(&str, UpdateRule)] = &[
    ("sgd", |g, p| Sgd::new(0.01).apply(g, p)),
    ("momentum", |g, p| Sgd::new(0.01).momentum(0.9).apply(g, p)),
    ("nesterov", |g, p| Sgd::new(0.01).nesterov(0.9).apply(g, p)),
    ("adagrad", |g, p| AdaGrad::new(0.1).apply(g, p)),
    ("rmsprop", |g, p| RmsProp::new(0.01).apply(g, p)),
    ("rmsprop_all", |g, p| {
        RmsProp::new(0.01).alpha(0.9).eps(0.1).momentum(0.5).centered(true).apply(g, p)
    }),
    ("adam", |g, p| Adam::new(0.1).apply(g, p)),
    ("adamw", |g, p| Adam::new(0.1).betas(0.0, 0.9).eps(0.1).decoupled_decay(0.2).apply(g, p)),
    ("l2", |g, p| Adam::new(0.1).apply(g.l2(0.5), p)),
    ("l1_penalty", |g, p| Sgd::new(0.01).apply(g.l1(0.5), p)),
    ("clip_value", |g, p| Sgd::new(0.1).apply(g.clip_value(2.0), p)),
    ("clip_norm", |g, p| Sgd::new(0.1).apply(g.clip_norm(9.0), p)),
    ("accumulate", |g, p| Adam::new(0.1).apply(g.accumulate(2, p)?.clip_norm(9.0), p)),
    ("scheduled", |g, p| Scheduled::new(schedule::linear(0.2, 0.05, 2), 2, Adam::new).apply(g, p)),
    ("averaged", |g, p| {
        let optimizer = Scheduled::new(schedule::linear(0.2, 0.05, 4), 4, Adam::new);
        Ema::new(optimizer, 0.6).apply(g.accumulate(2, p)?, p)
    }),
    ("groups", |g, p| {
        let first_group = Adam::new(0.1).apply(g.clone().only(|name| name == "a"), p)?;
        Ok(first_group.and(Adam::new(0.3).apply(g.only(|name| name == "b"), p)?))
    }),
];

/// Compiles a new program, and trains on a shifting convex loss until `params` reaches `steps`.
fn train_until_step(
    update_rule: UpdateRule,
    mut params: Params,
    steps: u64,
    optimize: bool,
) -> Result<Params> {
    let g = Graph::new();
    let loss = build_convex_loss(g.input("centre", F64, shape![]), &mut params);
    let update = update_rule(Gradients::of(loss, &params)?, &mut params)?;
    let mut runner = g.program([loss]).with(update).optimize(optimize).compile()?.runner();
    for step in params.steps()..steps {
        runner.step(&mut params, [("centre", &Tensor::scalar(step as f64))])?;
    }
    Ok(params)
}

#[test]
fn optimizers_match_pytorch_in_all_modes() -> Result<()> {
    for &(name, update_rule) in UPDATE_RULES {
        for optimize in [true, false] {
            assert_matches_pytorch(
                name,
                &flatten_convex_loss_weights(&train_until_step(
                    update_rule,
                    Params::new(),
                    6,
                    optimize,
                )?),
            );
        }
        let mut params = Params::new();
        for step in 0..6 {
            let g = Graph::eager(&params);
            build_convex_loss(g.scalar(F64, step), &mut params).backward(&mut params)?;
            update_rule(Gradients::from_backward(&g, &params)?, &mut params)?.apply(&mut params)?;
            params.reset_gradients();
        }
        assert_matches_pytorch(name, &flatten_convex_loss_weights(&params));
    }
    Ok(())
}

#[test]
fn every_optimizer_resumes_bit_identically_from_checkpoint() -> Result<()> {
    let secant: UpdateRule = |g, p| BarzilaiBorwein::new(0.01).apply(g, p);
    for &(name, update_rule) in UPDATE_RULES.iter().chain(&[("barzilai_borwein", secant)]) {
        let resumed = train_until_step(
            update_rule,
            simulate_checkpoint_reload(&train_until_step(update_rule, Params::new(), 3, true)?),
            6,
            true,
        )?;
        assert_eq!(
            snapshot_params(&resumed),
            snapshot_params(&train_until_step(update_rule, Params::new(), 6, true)?),
            "{name}"
        );
    }
    Ok(())
}

/// Runs one step per entry of `trajectory`, and compares the weight `w` with that entry.
#[track_caller]
fn assert_weight_trajectory<'g>(
    update: Update<'g>,
    loss: Expr<'g>,
    params: &mut Params,
    trajectory: &[&[f64]],
    tolerance: f64,
) {
    let mut runner = loss.graph().program([loss]).with(update).compile().unwrap().runner();
    for expected in trajectory {
        runner.step(params, NO_INPUTS).unwrap();
        assert_close(&params.value("w").unwrap(), expected, tolerance);
    }
}

#[test]
fn adam_step_equals_learning_rate_for_constant_gradient() -> Result<()> {
    for (dtype, tolerance) in [(F64, 1e-8), (F32, 1e-6), (F16, 1e-3), (BF16, 1e-2)] {
        let (mut params, g) = (Params::new(), Graph::new());
        let loss = g.parameter(&params.add("w", dtype, [1], Init::Ones)?).sum(..) * 0.5;
        assert_weight_trajectory(
            Adam::new(0.1).minimize(loss, &mut params)?,
            loss,
            &mut params,
            &[&[0.9], &[0.8]],
            tolerance,
        );
    }
    Ok(())
}

#[test]
fn unfrozen_weight_has_separate_step_count() -> Result<()> {
    let (mut params, g) = (Params::new(), Graph::new());
    let [early, late] = ["early", "w"].map(|name| params.add(name, F64, [1], Init::Ones).unwrap());
    let loss = (g.parameter(&early) + g.parameter(&late)).sum(..);
    params.freeze(|name| name == "w");
    assert_weight_trajectory(
        Adam::new(0.1).minimize(loss, &mut params)?,
        loss,
        &mut params,
        &[&[1.0], &[1.0]],
        0.0,
    );
    params.set_kind("w", ParamKind::Trainable)?;
    assert_weight_trajectory(
        Adam::new(0.1).minimize(loss, &mut params)?,
        loss,
        &mut params,
        &[&[0.9], &[0.8]],
        1e-8,
    );
    assert_close(&params.value("early").unwrap(), &[0.6], 1e-8);
    Ok(())
}

#[test]
fn unused_weight_does_not_advance_step_count() -> Result<()> {
    let (mut params, g) = (Params::new(), Graph::new());
    let [busy, w] =
        ["busy", "w"].map(|name| g.parameter(&params.add(name, F64, [1], Init::Ones).unwrap()));
    let (both, one) = ((busy + w).sum(..), busy.sum(..));
    for (loss, trajectory) in
        [(both, &[&[0.9][..]][..]), (one, &[&[0.9][..]; 50]), (both, &[&[0.8]])]
    {
        assert_weight_trajectory(
            Adam::new(0.1).minimize(loss, &mut params)?,
            loss,
            &mut params,
            trajectory,
            1e-8,
        );
    }
    Ok(())
}

#[test]
fn weight_behind_stop_gradient_does_not_decay() -> Result<()> {
    let (mut params, g) = (Params::new(), Graph::new());
    let [student, w] =
        ["student", "w"].map(|name| g.parameter(&params.add(name, F64, [1], Init::Ones).unwrap()));
    let loss = (student * w.stop_gradient()).sum(..);
    let update = Adam::new(0.1).decoupled_decay(0.5).minimize(loss, &mut params)?;
    assert_weight_trajectory(update, loss, &mut params, &[&[1.0]], 0.0);
    assert_close(&params.value("student")?, &[0.85], 1e-8);
    Ok(())
}

#[test]
fn valid_step_passes_non_finite_check() -> Result<()> {
    let (mut params, g) = (Params::new(), Graph::new());
    let certain = params.insert("p", make_vector(&[0.0, 1.0]), ParamKind::Trainable)?;
    let loss = Loss::BinaryCrossEntropy.mean(g.parameter(&certain), g.ones(F64, [2]));
    let update = BarzilaiBorwein::new(0.1).minimize(loss, &mut params)?;
    let program = g.program([loss]).with(update).stop_at_non_finite().compile()?;
    assert_close(&program.runner().step(&mut params, NO_INPUTS)?[0], &[50.0], 0.0);
    Ok(())
}

#[test]
fn barzilai_borwein_follows_its_formula() -> Result<()> {
    // With the gradient (w0, 2 w1), the first step has s = (-0.1, -0.2) and y = (-0.1, -0.4).
    let size = 0.09 / 0.17;
    let convex: [&[f64]; 2] = [&[0.9, 0.8], &[0.9 - size * 0.9, 0.8 - size * 1.6]];
    let concave: [&[f64]; 2] = [&[1.1, 1.2], &[1.21, 1.44]];
    for (sign, trajectory) in [(1.0, convex), (-1.0, concave)] {
        let (mut params, g) = (Params::new(), Graph::new());
        let w = g.parameter(&params.add("w", F64, [2], Init::Ones)?);
        let loss = w.square().dot(g.constant(&make_vector(&[0.5 * sign, sign])));
        assert_weight_trajectory(
            BarzilaiBorwein::new(0.1).minimize(loss, &mut params)?,
            loss,
            &mut params,
            &trajectory,
            1e-14,
        );
    }
    Ok(())
}

#[test]
fn frozen_weights_have_no_gradient_or_optimizer_state() -> Result<()> {
    let mut params = Params::seeded(1);
    let mut linear = |name, inputs, outputs| {
        Linear::new(&mut params, Spec::new(name).bias(false), inputs, outputs)
    };
    let (base, down, up) =
        (linear("base", 512, 512)?, linear("down", 512, 2)?, linear("up", 2, 512)?);
    params.freeze(|name| name.starts_with("base"));
    let (before, g) = (simulate_checkpoint_reload(&params), Graph::new());
    let x = g.constant(&test_tensor(&[2, 512], 0).cast(F32)?);
    let loss = (base.forward(x) + up.forward(down.forward(x))).mse(x);

    let gradients = Gradients::of(loss, &params)?;
    let counts =
        gradients.weights().iter().map(|w| w.gradient.shape().unwrap().count().fixed().unwrap());
    assert_eq!(counts.sum::<i64>(), 2048);
    let update = Adam::new(0.1).apply(gradients, &mut params)?;
    let state = params
        .values()?
        .into_iter()
        .filter(|(name, x)| params.kind(name) == Some(ParamKind::State) && x.rank() > 0);
    assert_eq!(state.map(|(_, x)| x.len()).sum::<usize>(), 2 * 2048);
    g.program([loss]).with(update).compile()?.runner().step(&mut params, NO_INPUTS)?;
    assert!(params.value("base.weight").unwrap() == before.value("base.weight").unwrap());
    assert!(params.value("down.weight").unwrap() != before.value("down.weight").unwrap());
    Ok(())
}

#[test]
fn learning_rate_can_be_program_input() -> Result<()> {
    let (mut params, g) = (Params::new(), Graph::new());
    let loss = g.parameter(&params.add("w", F32, [1], Init::Zeros)?).sum(..);
    let update = Sgd::new(g.input("rate", F64, shape![])).minimize(loss, &mut params)?;
    let mut runner = g.program([loss]).with(update).compile()?.runner();
    for learning_rate in [1.0, 0.5, 0.0, 0.25] {
        runner.step(&mut params, [("rate", &Tensor::scalar(learning_rate))])?;
    }
    assert_close(&params.value("w").unwrap(), &[-1.75], 0.0);
    Ok(())
}

#[test]
fn schedules_match_pytorch() {
    let rates =
        |schedule: &dyn Fn(u64) -> f64| make_vector(&(0..7).map(schedule).collect::<Vec<_>>());
    assert_matches_pytorch("step_schedule", &rates(&schedule::step(0.5, 3, 0.1)));
    assert_matches_pytorch("cosine_schedule", &rates(&schedule::cosine(0.5, 0.1, 6)));
    assert_matches_pytorch("warm_up", &rates(&schedule::warm_up(4, |_| 0.5)));
    assert_eq!(schedule::warm_up(0, schedule::cosine(0.5, 0.1, 0))(9), 0.1);
}

#[test]
fn rejected_optimizer_adds_no_state() {
    let invalid_cases: [(UpdateRule, &str); 7] = [
        (|g, p| Adam::new(-0.1).apply(g, p), "rate"),
        (|g, p| Adam::new(f64::NAN).apply(g, p), "rate"),
        (|g, p| Adam::new(g.weights()[0].value).apply(g, p), "scalar"),
        (|g, p| Adam::new(0.1).betas(0.9, 1.0).apply(g, p), "beta"),
        (|g, p| Adam::new(0.1).apply(g.accumulate(2, p)?.clip_norm(-1.0), p), "clip_norm"),
        (|g, p| Adam::new(0.1).apply(g.accumulate(0, p)?, p), "`steps` must be at least 1"),
        (|g, p| Adam::new(0.1).apply(g.map(|w| w.gradient.sum(..)), p), "gradient of `a`"),
    ];
    let (mut params, g) = (Params::new(), Graph::new());
    let loss = build_convex_loss(g.scalar(F64, 0.0), &mut params);
    for (update_rule, fragment) in invalid_cases {
        assert_error_contains(
            update_rule(Gradients::of(loss, &params).unwrap(), &mut params),
            &[fragment, file!()],
        );
        assert_eq!(params.len(), 2);
    }
    params.freeze(|_| true);
    assert_error_contains(Sgd::new(0.1).minimize(loss, &mut params), &["no trainable parameter"]);
}

#[test]
fn a_freeze_that_matches_nothing_fails_training() -> Result<()> {
    let (mut params, g) = (Params::new(), Graph::new());
    let [body, head] = ["body", "head"].map(|name| params.add(name, F64, [], Init::Ones).unwrap());
    let loss = g.parameter(&body) * g.parameter(&head);
    assert_eq!([(); 2].map(|()| params.freeze(|name| name == "body")), [1, 0]);
    assert_eq!(Gradients::of(loss, &params)?.weights().len(), 1);
    params.freeze(|name| name == "haed");
    let expected = ["`freeze` at ", "optimizers.rs", r#"["body", "head"]"#];
    assert_error_contains(Sgd::new(0.1).minimize(loss, &mut params), &expected);
    params.freeze(|name| name == "body");
    assert_eq!(Gradients::of(loss, &params)?.weights().len(), 1);
    Ok(())
}

#[test]
fn empty_parameter_group_is_rejected() -> Result<()> {
    let (g, mut params) = (Graph::new(), Params::new());
    let loss = g.parameter(&params.add("weight", F64, [1], Init::Ones)?).sum(..);
    let group = Gradients::of(loss, &params)?.only(|name| name == "wieght");
    let fragments = ["`Gradients::only` matches none", "`weight`"];
    assert_error_contains(group.norm().shape(), &fragments);
    assert_error_contains(Adam::new(0.1).apply(group.l2(0.1), &mut params), &fragments);
    Ok(())
}

#[test]
fn model_part_keeps_model_state_and_optimizer_state_that_is_selected_alone() -> Result<()> {
    struct CountingSolver;

    impl<'g> Solver<'g> for CountingSolver {
        fn update(&self, step: &mut tensor_graph::solver::Step<'g, '_>) -> Result<()> {
            step.count("custom.step", &step.weights()[0]).map(drop)
        }
    }

    let (g, mut params) = (Graph::new(), Params::new());
    let loss = g.parameter(&params.add("w", F64, [1], Init::Ones)?).sum(..);
    params.insert("ema.w", make_vector(&[1.0]), ParamKind::State)?;
    _ = Sgd::new(0.1).momentum(0.9).minimize(loss, &mut params)?;
    _ = CountingSolver.minimize(loss, &mut params)?;
    for (prefix, expected) in
        [("", &["w", "ema.w"][..]), ("ema.", &["ema.w"]), ("sgd.", &["sgd.momentum_buffer.w"])]
    {
        let subset = params.model_part(|name| name.starts_with(prefix));
        assert_eq!(subset.iter().map(Param::name).collect::<Vec<_>>(), expected);
    }
    Ok(())
}

#[test]
fn moving_average_matches_pytorch_and_counts_optimizer_steps() -> Result<()> {
    let update_rule = UPDATE_RULES.iter().find(|rule| rule.0 == "averaged").unwrap().1;
    let params =
        simulate_checkpoint_reload(&train_until_step(update_rule, Params::new(), 7, true)?);
    let averaged = params.with_averaged_weights()?;
    assert_eq!(averaged.len(), 2);
    assert_matches_pytorch("averaged_weights", &flatten_convex_loss_weights(&averaged));

    let before_first_update = train_until_step(update_rule, Params::new(), 1, true)?;
    assert_eq!(before_first_update.with_averaged_weights()?.value("a")?, test_tensor(&[3], 0));
    assert_error_contains(averaged.with_averaged_weights(), &["`Ema`"]);
    Ok(())
}

#[test]
fn muon_matches_pytorch() -> Result<()> {
    let plain = Muon::new(0.1).momentum(0.8).decoupled_decay(0.0).match_adam_rms(true);
    for (name, optimizer, shape) in
        [("muon_tall", Muon::new(0.1), [4, 2]), ("muon_wide", plain, [2, 3])]
    {
        let (mut params, g) = (Params::new(), Graph::new());
        let w = params.insert("w", test_tensor(&shape, 0), ParamKind::Trainable)?;
        let loss = (g.parameter(&w) - g.constant(&test_tensor(&shape, 1))).cosh().sum(..);
        let mut runner =
            g.program([loss]).with(optimizer.minimize(loss, &mut params)?).compile()?.runner();
        for _ in 0..4 {
            runner.step(&mut params, NO_INPUTS)?;
        }
        assert_matches_pytorch(name, &params.value("w")?);
    }
    let result = train_until_step(|g, p| Muon::new(0.1).apply(g, p), Params::new(), 0, true);
    assert_error_contains(result, &["`a` has shape", "`Gradients::only`"]);
    Ok(())
}

#[test]
fn warmup_stable_decay_has_three_phases_and_rejects_negative_rates() {
    let rate = schedule::warmup_stable_decay(2, 2, schedule::linear(1.0, 0.5, 2));
    assert_eq!((0..8).map(rate).collect::<Vec<_>>(), [0.5, 1.0, 1.0, 1.0, 1.0, 0.75, 0.5, 0.5]);
    let negative: UpdateRule =
        |g, p| Scheduled::new(|step| 1.0 - step as f64, 9, Sgd::new).apply(g, p);
    assert_error_contains(
        train_until_step(negative, Params::new(), 0, true),
        &["`schedule(2)`", "-1"],
    );
}
