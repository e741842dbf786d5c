//! Which state updates a step applies, in a graph with several forward passes.

use tensor_graph::Result;
use tensor_graph::prelude::*;

use crate::support::{assert_close, assert_error_contains, make_tensor};

#[test]
fn step_skips_updates_of_unused_forward_passes() -> Result<()> {
    let (g, mut params) = (Graph::new(), Params::new());
    g.set_mode(Mode::Train);
    let norm = BatchNorm::new(&mut params, Spec::new("critic").dtype(F64), 1)?.momentum(0.5);
    let shift = g.parameter(&params.add("shift", F64, [1], Init::Zeros)?);
    let seen = g.parameter(&params.insert("seen", Tensor::scalar(0.0), ParamKind::State)?);
    let [on_real, on_fake] = [g.input("real", F64, [2, 1]), g.input("noise", F64, [2, 1]) + shift]
        .map(|x| {
            g.assign(seen, g.assigned(seen) + x.sum(..));
            norm.forward(x).tanh().mean(..)
        });
    let update = Sgd::new(0.0)
        .apply(Gradients::of(on_fake, &params)?.only(|name| name == "shift"), &mut params)?;
    let (real, noise) = (make_tensor(&[7.0, 9.0], [2, 1]), make_tensor(&[1.0, 3.0], [2, 1]));
    let full_program = g.program([]).with(update.clone()).with(g.assignments()).compile()?;
    assert_error_contains(full_program.runner().step(&mut params, [("noise", &noise)]), &["real"]);

    for (outputs, inputs, expected) in [
        (&[][..], &[("noise", &noise)][..], [1.0, 1.0, 4.0]),
        (&[on_real], &[("noise", &noise), ("real", &real)], [3.0, 2.0, 20.0]),
    ] {
        let (program, mut params) = (g.program(outputs).with(update.clone()), params.clone());
        program.compile()?.runner().step(&mut params, inputs.iter().copied())?;
        for (name, expected) in
            ["critic.running_mean", "critic.num_batches_tracked", "seen"].into_iter().zip(expected)
        {
            assert_close(&params.value(name)?, &[expected], 0.0);
        }
    }
    Ok(())
}

/// Builds two heads with batch norm on the same batch, whose mean is 2, and returns their losses.
fn build_two_heads<'g>(g: &'g Graph, norms: &[BatchNorm; 2]) -> [Expr<'g>; 2] {
    g.set_mode(Mode::Train);
    let x = g.constant(&make_tensor(&[1.0, 3.0], [2, 1])).cast(F32);
    norms.each_ref().map(|norm| norm.forward(x).tanh().sum(..))
}

#[test]
fn only_trained_head_updates_its_statistics() -> Result<()> {
    let mut initial = Params::new();
    let norms = ["trained", "idle"].map(|name| BatchNorm::new(&mut initial, name, 1).unwrap());
    type Trainer = for<'g> fn([Expr<'g>; 2], &mut Params) -> Result<()>;
    let cases: [(bool, Trainer, [f64; 2]); 5] = [
        (
            false,
            |[loss, _], params| {
                let update = Sgd::new(0.1).minimize(loss, params)?;
                loss.graph()
                    .program([loss])
                    .with(update)
                    .compile()?
                    .runner()
                    .step(params, NO_INPUTS)
                    .map(drop)
            },
            [0.2, 0.0],
        ),
        (
            false,
            |[a, b], params| {
                let update =
                    Sgd::new(0.1).minimize(a, params)?.and(Sgd::new(0.1).minimize(b, params)?);
                a.graph()
                    .program([])
                    .with(update)
                    .compile()?
                    .runner()
                    .step(params, NO_INPUTS)
                    .map(drop)
            },
            [0.2, 0.2],
        ),
        (true, |[loss, _], params| Sgd::new(0.1).minimize(loss, params)?.apply(params), [0.2, 0.0]),
        (
            true,
            |[loss, _], params| {
                loss.backward(params)?;
                Sgd::new(0.1)
                    .apply(Gradients::from_backward(loss.graph(), params)?, params)?
                    .apply(params)
            },
            [0.2, 0.0],
        ),
        (
            true,
            |losses, params| losses.into_iter().try_for_each(|loss| loss.backward(params)),
            [0.2, 0.2],
        ),
    ];
    for (is_eager, train, expected_means) in cases {
        let mut params = initial.clone();
        let g = if is_eager { Graph::eager(&params) } else { Graph::new() };
        train(build_two_heads(&g, &norms), &mut params)?;
        for (name, expected) in ["trained", "idle"].into_iter().zip(expected_means) {
            assert_close(&params.value(&format!("{name}.running_mean"))?, &[expected], 1e-6);
        }
    }
    Ok(())
}

#[test]
fn optimizer_applies_moving_average_only_of_weights_that_its_step_reads() -> Result<()> {
    let (g, mut params) = (Graph::new(), Params::new());
    let decay = g.input("decay", F64, shape![]);
    let [trained, _] = ["trained", "idle"].map(|name| {
        let weight = g.parameter(&params.add(name, F64, [1], Init::Ones).unwrap());
        let zeros = Tensor::zeros(F64, [1]).unwrap();
        let average = params.insert(&format!("ema.{name}"), zeros, ParamKind::State).unwrap();
        let average = g.parameter(&average);
        g.assign(average, average * decay + weight * (1.0 - decay));
        weight
    });
    let update = Sgd::new(0.1).minimize(trained.sum(..), &mut params)?;
    let mut runner = g.program([]).with(update).compile()?.runner();
    runner.step(&mut params, [("decay", &Tensor::scalar(0.75))])?;
    assert_close(&params.value("ema.trained")?, &[0.25], 0.0);
    assert_close(&params.value("ema.idle")?, &[0.0], 0.0);
    Ok(())
}

#[test]
fn lbfgs_ignores_state_updates_of_other_forward_passes() -> Result<()> {
    let (g, mut params) = (Graph::new(), Params::new());
    let norms = ["a", "b"].map(|name| BatchNorm::new(&mut params, name, 1).unwrap());
    let [loss, _] = build_two_heads(&g, &norms);
    assert_error_contains(Lbfgs::new(loss, 5, &mut params), &["assignments", "got 3"]);
    let loss = g.parameter(&params.add("w", F64, [1], Init::Ones)?).square().sum(..);
    Lbfgs::new(loss, 5, &mut params)?.minimize(&mut params, NO_INPUTS, 10)?;
    assert_close(&params.value("w")?, &[0.0], 1e-7);
    Ok(())
}
