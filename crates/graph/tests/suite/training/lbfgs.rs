//! L-BFGS and its line search.

use tensor_graph::Result;
use tensor_graph::prelude::*;
use tensor_graph::solver::Stop;

use super::{
    assert_matches_pytorch, build_convex_loss, flatten_convex_loss_weights,
    simulate_checkpoint_reload, snapshot_params,
};
use crate::support::{assert_close, assert_error_contains, make_vector};

fn run_lbfgs(mut params: Params, iterations: usize) -> Result<Params> {
    let g = Graph::new();
    let loss = build_convex_loss(g.input("centre", F64, shape![]), &mut params);
    let centre = Tensor::scalar(0.0);
    Lbfgs::new(loss, 3, &mut params)?.minimize(&mut params, [("centre", &centre)], iterations)?;
    Ok(params)
}

#[test]
fn iterations_match_pytorch_and_resume_bit_for_bit() -> Result<()> {
    let uninterrupted = run_lbfgs(Params::new(), 5)?;
    assert_matches_pytorch("lbfgs", &flatten_convex_loss_weights(&uninterrupted));
    let resumed = run_lbfgs(simulate_checkpoint_reload(&run_lbfgs(Params::new(), 2)?), 3)?;
    assert_eq!(snapshot_params(&resumed).1, snapshot_params(&uninterrupted).1);
    Ok(())
}

#[test]
fn lbfgs_minimizes_rosenbrock() -> Result<()> {
    for (dtype, tolerance) in [(F64, 1e-8), (F32, 1e-3)] {
        let (mut params, g) = (Params::new(), Graph::new());
        let start = make_vector(&[-1.2, 1.0, -1.2, 1.0]).cast(dtype)?;
        let w = g.parameter(&params.insert("w", start, ParamKind::Trainable)?);
        let [x, y] = [0, 1].map(|first| w.slice_step(0, first.., 2));
        let loss = ((1.0 - x).square() + 100.0 * (y - x * x).square()).sum(..);
        let mut optimizer = Lbfgs::new(loss, 10, &mut params)?.tolerances(1e-9, 0.0);
        let outcome = optimizer.minimize(&mut params, NO_INPUTS, 100)?;
        assert!(outcome.stop != Stop::Iterations && outcome.evaluations < 200, "{outcome:?}");
        assert_close(&params.value("w").unwrap(), &[1.0; 4], tolerance);
    }
    Ok(())
}

#[test]
fn stop_reason_distinguishes_minimum_wrong_gradient_and_unbounded_loss() -> Result<()> {
    let outcome = |objective: fn(Expr<'_>) -> Expr<'_>, iterations| {
        let (mut params, g) = (Params::new(), Graph::new());
        let w = g.parameter(&params.add("w", F64, Shape::default(), Init::Ones)?);
        Lbfgs::new(objective(w), 3, &mut params)?.minimize(&mut params, NO_INPUTS, iterations)
    };
    assert_eq!(outcome(|w| w.square(), 9)?.stop, Stop::SmallGradient);
    assert_eq!(outcome(|w| w.square(), 0)?.stop, Stop::Iterations);
    assert_eq!(outcome(|w| 2.0 * w.stop_gradient() - w, 9)?.stop, Stop::NoDescent);
    let unbounded = outcome(|w| w, 9)?;
    assert!(unbounded.stop != Stop::SmallGradient && unbounded.largest_gradient == 1.0);
    Ok(())
}

#[test]
fn line_search_satisfies_strong_wolfe_conditions() -> Result<()> {
    // The initial step is far too short, far too long, and outside the domain, respectively.
    let objectives: [fn(Expr<'_>) -> Expr<'_>; 3] =
        [|w| (w - 500.0).square(), |w| (w * 40.0 - 1.0).cosh(), |w| -(0.01 - w).log() - 200.0 * w];
    for objective in objectives {
        let (mut params, g) = (Params::new(), Graph::new());
        let w = g.parameter(&params.add("w", F64, Shape::default(), Init::Zeros)?);
        let mut probe = g.program([w, objective(w), objective(w).grad(w)?]).compile()?.runner();
        let mut evaluate = |params: &Params| {
            let out = probe.run(params, NO_INPUTS).unwrap();
            [0, 1, 2].map(|i| out[i].item::<f64>().unwrap())
        };
        let [_, first_loss, first_gradient] = evaluate(&params);
        let outcome =
            Lbfgs::new(objective(w), 1, &mut params)?.minimize(&mut params, NO_INPUTS, 1)?;
        let [moved, loss, gradient] = evaluate(&params);
        assert!(outcome.evaluations > 2);
        assert!(loss <= first_loss + 1e-4 * moved * first_gradient);
        assert!(gradient.abs() <= 0.9 * first_gradient.abs());
    }
    Ok(())
}

#[test]
fn failed_minimize_leaves_params_unchanged() -> Result<()> {
    let (mut params, g) = (run_lbfgs(Params::new(), 2)?, Graph::new());
    let before = simulate_checkpoint_reload(&params);
    let loss = build_convex_loss(g.input("centre", F64, shape![]), &mut params);
    assert_error_contains(Lbfgs::new(loss, 4, &mut params), &["lbfgs.history"]);
    let mut optimizer = Lbfgs::new(loss, 3, &mut params)?;
    assert_error_contains(optimizer.minimize(&mut params, NO_INPUTS, 5), &["centre"]);
    assert_error_contains(
        optimizer.minimize(&mut params, [("centre", &Tensor::scalar(f64::NAN))], 5),
        &["not finite"],
    );
    assert_eq!(snapshot_params(&params), snapshot_params(&before));
    Ok(())
}
