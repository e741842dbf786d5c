//! Checks the moments of random samples. Each tolerance is five standard errors.

use tensor_graph::Result;
use tensor_graph::prelude::*;

use crate::support::{assert_close, make_vector, run_and_cross_check, to_f64_vec};

const COUNT: usize = 4000;

#[track_caller]
fn assert_moments(samples: &Tensor, mean: f64, variance: f64) {
    let near_zero = |terms: Tensor| {
        let (mean, std) =
            (to_f64_vec(&terms.mean(..).unwrap())[0], to_f64_vec(&terms.std(.., 1).unwrap())[0]);
        assert!(
            mean.abs() < 5.0 * std / (COUNT as f64).sqrt(),
            "a moment of {samples} has error {mean}"
        );
    };
    let centred = samples.cast(F64).unwrap().sub(mean).unwrap();
    near_zero(centred.square().unwrap().sub(variance).unwrap());
    near_zero(centred);
}

#[test]
fn samplers_and_initializers_match_distribution_moments() -> Result<()> {
    let (g, mut rng) = (Graph::new(), Rng::seeded(1));
    let all = |value: f64| g.full(F32, [COUNT], value);
    for a in [0.2, 3.0, 500.0] {
        let cases = [
            (g.gamma(all(a)), Init::Gamma { shape: a, scale: 1.0 }, a, a),
            (g.poisson(all(a)), Init::Poisson { rate: a }, a, a),
            (
                g.beta(all(a), all(3.0 * a)),
                Init::Beta { a, b: 3.0 * a },
                0.25,
                0.1875 / (4.0 * a + 1.0),
            ),
        ];
        for (samples, init, mean, variance) in cases {
            assert_moments(&run_and_cross_check(&[samples], &[])[0], mean, variance);
            assert_moments(&init.tensor(F32, [COUNT], &mut rng)?, mean, variance);
        }
    }
    assert!(g.beta(all(1e-4), all(1e-4)).value()?.all_finite()?);
    let degenerate = g.constant(&make_vector(&[-1.0, 0.0, f64::NAN]));
    assert_close(&g.gamma(degenerate).value()?, &[f64::NAN; 3], 0.0);
    assert_close(&g.poisson(degenerate).value()?, &[f64::NAN, 0.0, f64::NAN], 0.0);
    Ok(())
}

#[test]
fn gamma_samples_are_differentiable_wrt_shape() -> Result<()> {
    let shapes = make_vector(&[0.3, 1.0, 40.0]);
    GradientCheck::new()
        .run(&[shapes], |a| a[0].graph().gamma(a[0]) + a[0].graph().beta(a[0], a[0].flip(0)))
}

#[test]
fn categorical_and_permutation_match_expected_moments() -> Result<()> {
    let g = Graph::eager(&Params::seeded(0));
    let logits = g.constant(&make_vector(&[0.2, 0.0, 0.8])).log() + 7.0;
    assert_moments(&g.categorical(logits.broadcast_to([COUNT, 3])).value()?, 1.6, 0.64);
    let permutations = g.vmap([]).length(COUNT).run(|_| Ok([g.permutation(3)]))?[0].value()?;
    assert_eq!(permutations.sort(1)?, Tensor::from_fn([COUNT, 3], |i| i as i64 % 3)?);
    assert_moments(&permutations.index(1, 0)?, 1.0, 2.0 / 3.0);
    Ok(())
}

#[test]
fn run_seeded_overrides_params_seed() -> Result<()> {
    let g = Graph::new();
    for optimize in [true, false] {
        let mut runner = g
            .program([g.normal(F32, [5]), g.uniform(F32, [9]).less(0.5).nonzero()])
            .optimize(optimize)
            .compile()?
            .runner();
        let seeded = runner.run_seeded(&Params::new(), 9, NO_INPUTS)?;
        assert_eq!(seeded, runner.step(&mut Params::seeded(9), NO_INPUTS)?);
        assert_ne!(seeded, runner.step(&mut Params::new(), NO_INPUTS)?);
    }
    Ok(())
}
