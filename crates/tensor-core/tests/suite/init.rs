use tensor_core::{DType, Init, LazyTensor, Result, Rng, Tensor};

use crate::assert_error;

fn sample_values(init: Init, dtype: DType, shape: &[usize]) -> Result<Vec<f64>> {
    init.tensor(dtype, shape, &mut Rng::seeded(5))?.cast(DType::F64)?.to_vec()
}

#[test]
fn seed_zero_matches_chacha8_test_vector() {
    let first = [0x3e, 0x00, 0xef, 0x2f, 0x89, 0x5f, 0x40, 0xd6];
    assert_eq!(Rng::seeded(0).next_u64().to_le_bytes(), first);
    let fraction = u64::from_le_bytes(first) as f64 / 2_f64.powi(64);
    assert!((Rng::seeded(0).uniform() - fraction).abs() < 2e-16);
    assert_eq!(Rng::seeded(0).below(1000), (fraction * 1000.0) as usize);
    let mut firsts =
        [(0, 0), (0, 1), (1, 0)].map(|(seed, stream)| Rng::with_stream(seed, stream).next_u64());
    firsts.sort_unstable();
    assert!(firsts[0] < firsts[1] && firsts[1] < firsts[2]);
}

#[test]
fn shuffle_matches_fisher_yates() {
    let (mut rng, mut remaining, mut expected) =
        (Rng::seeded(3), Vec::from_iter(0..50), Vec::new());
    while !remaining.is_empty() {
        expected.insert(0, remaining.swap_remove(rng.below(remaining.len())));
    }
    let mut shuffled = Vec::from_iter(0..50);
    Rng::seeded(3).shuffle(&mut shuffled);
    assert_eq!(shuffled, expected);
}

#[test]
fn deterministic_initializers_produce_expected_values() -> Result<()> {
    assert_eq!(sample_values(Init::Zeros, DType::F16, &[2])?, [0.0; 2]);
    assert_eq!(sample_values(Init::Ones, DType::Bool, &[2])?, [1.0; 2]);
    assert_eq!(sample_values(Init::Constant(-2.5), DType::F32, &[])?, [-2.5]);
    assert_eq!(
        sample_values(Init::Range { start: 3.0, step: -2.0 }, DType::I8, &[2, 2])?,
        [3.0, 1.0, -1.0, -3.0]
    );
    assert_eq!(sample_values(Init::Bernoulli { p: 1.0 }, DType::U8, &[99])?, [1.0; 99]);
    assert_eq!(sample_values(Init::HeUniform { gain: 1.0 }, DType::F32, &[3, 0])?, [0.0; 0]);
    Ok(())
}

#[test]
fn random_initializers_have_expected_moments() -> Result<()> {
    // The filters have a fan-in of 8 * 25 and a fan-out of 50 * 25.
    let (dense, filters) = (&[50, 200][..], &[50, 8, 5, 5][..]);
    let (normal, uniform) = (3.0, 1.8);
    let cases = [
        (Init::Normal { mean: 3.0, std: 2.0 }, dense, 3.0, 4.0, normal),
        (Init::Uniform { low: -1.0, high: 5.0 }, dense, 2.0, 3.0, uniform),
        (Init::Bernoulli { p: 0.3 }, dense, 0.3, 0.21, 1.762),
        (Init::Binomial { trials: 10, p: 0.5 }, dense, 5.0, 2.5, 2.8),
        (Init::LecunNormal { gain: 2.0 }, dense, 0.0, 4.0 / 200.0, normal),
        (Init::LecunUniform { gain: 1.0 }, filters, 0.0, 1.0 / 200.0, uniform),
        (Init::XavierNormal { gain: 1.0 }, filters, 0.0, 2.0 / 1450.0, normal),
        (Init::XavierUniform { gain: 3.0 }, dense, 0.0, 18.0 / 250.0, uniform),
        (Init::HeNormal { gain: 1.0 }, filters, 0.0, 2.0 / 200.0, normal),
        (Init::HeUniform { gain: 1.0 }, dense, 0.0, 2.0 / 200.0, uniform),
    ];
    for (init, shape, mean, variance, kurtosis) in cases {
        let values = sample_values(init, DType::F32, shape)?;
        let standard = || values.iter().map(|x| (x - mean) / f64::sqrt(variance));
        let moment = |power| standard().map(|z| z.powi(power)).sum::<f64>() / values.len() as f64;
        // Four standard errors of 10,000 normal samples.
        for (power, expected, tolerance) in [(1, 0.0, 0.04), (2, 1.0, 0.057), (4, kurtosis, 0.4)] {
            assert!((moment(power) - expected).abs() < tolerance, "{init:?}, moment {power}");
        }
        assert_eq!(values, sample_values(init, DType::F32, shape)?);
    }
    Ok(())
}

#[test]
fn uniform_init_excludes_upper_bound_after_rounding() -> Result<()> {
    let values = sample_values(Init::Uniform { low: 0.0, high: 1.0 }, DType::BF16, &[5000])?;
    assert!(values.iter().all(|x| (0.0..1.0).contains(x)));
    Ok(())
}

#[test]
fn invalid_initializers_return_errors() {
    let cases = [
        (Init::Normal { mean: 0.0, std: -1.0 }, "std >= 0"),
        (Init::Uniform { low: 1.0, high: 0.0 }, "low <= high"),
        (Init::Uniform { low: 0.0, high: f64::INFINITY }, "finite"),
        (Init::Bernoulli { p: f64::NAN }, "p from 0 to 1"),
        (Init::Binomial { trials: 3, p: 1.5 }, "p from 0 to 1"),
        (Init::HeNormal { gain: f64::NAN }, "gain"),
        (Init::HeNormal { gain: 1.0 }, "got (4)"),
    ];
    for (init, fragment) in cases {
        assert_error(sample_values(init, DType::F32, &[4]), fragment);
    }
    assert_error(
        sample_values(Init::HeNormal { gain: 1.0 }, DType::I32, &[2, 2]),
        "not defined for i32",
    );
}

#[test]
fn lazy_tensor_changes_shape_only_while_unallocated() -> Result<()> {
    let mut rng = Rng::seeded(0);
    let mut lazy = LazyTensor::new("state", DType::F32, [1, 2], Init::Ones);
    assert!(lazy.tensor().is_none());
    lazy.allocate(&mut rng)?.view_mut()?.fill(5)?;
    assert_eq!(*lazy.allocate(&mut rng)?, Tensor::full(DType::F32, [1, 2], 5)?);
    assert_error(lazy.set_batch(3), "\"state\": is allocated; deallocate it first");

    lazy.deallocate();
    lazy.set_batch(3)?;
    assert_eq!(*lazy.allocate(&mut rng)?, Tensor::ones(DType::F32, [3, 2])?);
    assert_error(LazyTensor::new("loss", DType::F32, [], Init::Zeros).set_batch(2), "got rank 0");
    Ok(())
}

#[test]
fn allocate_together_returns_disjoint_writable_tensors() -> Result<()> {
    let normal_init = Init::Normal { mean: 0.0, std: 1.0 };
    let mut tensors = [
        LazyTensor::new("mask", DType::Bool, [65], Init::Zeros),
        LazyTensor::new("noise", DType::F64, [8], normal_init),
        LazyTensor::new("bad", DType::I32, [2], normal_init),
    ];
    assert_error(LazyTensor::allocate_together(&mut tensors, &mut Rng::seeded(1)), "\"bad\"");
    assert!(tensors.iter().all(|lazy| lazy.tensor().is_none()));

    LazyTensor::allocate_together(&mut tensors[..2], &mut Rng::seeded(1))?;
    let [mut mask, samples] = [0, 1].map(|i| tensors[i].deallocate().unwrap());
    mask.view_mut()?.fill(true)?;
    assert_eq!(samples.as_ptr().addr() - mask.as_ptr().addr(), 128);
    drop(mask);
    assert_eq!(samples, normal_init.tensor(DType::F64, [8], &mut Rng::seeded(1))?);
    Ok(())
}
