//! In f32, f16 and bf16, at extreme magnitudes and with special values, all three execution modes
//! match an f64 reference.
//!
//! Two functions are chained so that they fuse. Each is checked on its actual operands, so the
//! rounding error of the first is not attributed to the second.

use tensor_core::Rng;
use tensor_graph::Result;
use tensor_graph::prelude::*;

use crate::support::{run_in_all_modes, to_f64_vec};

type BinaryFunction = for<'g> fn(Expr<'g>, Expr<'g>) -> Expr<'g>;

macro_rules! formulas {
    (|$x:ident, $y:ident| $($formula:expr;)*) => {
        &[$((stringify!($formula), |$x, $y| { let _ = $y; $formula })),*]
    };
}

/// Functions of two matrices that work at any magnitude. Results broadcast to the input shape.
const ANY_MAGNITUDE_CASES: &[(&str, BinaryFunction)] = formulas! { |x, y|
    x + y; x - y; x * y; x / y; x.maximum(y); x.less(y).select(x, -y);
    x * 1e5; x / 3e5; 1e-9 * x; x + 0.0; 7e4 - x; x.cube(); x.clamp(-1.0, 2.0);
    x.abs().sqrt(); x.abs().log(); x.recip(); x.tanh(); x.sigmoid(); x.softplus(); x.relu();
    x.max(keep(1)); x.min(keep(0));
    x.norm(2.0, keep(1)); x.norm(7.0, keep(0)); x.norm(1.5, keep(1)); x.normalize(2.0, 1, 1e-12);
    x.softmax(1); x.abs().logsumexp(keep(1)); x.abs().upsample_linear_aligned([x.dim(1)]);
};

/// Functions that accumulate, whose sums or squares must fit in f32.
const ACCUMULATING_CASES: &[(&str, BinaryFunction)] = formulas! { |x, y|
    x.abs().sum(keep(1)); x.abs().mean(keep(0)); x.abs().cumsum(1); x.var(keep(1), 1);
    x.std(keep(0), 0); x.standardize(1e-5); x.log_softmax(1); x.abs().mse(-y.abs());
    x.abs().matmul(y.abs().t()).max(keep(1));
    x.tanh().attention(x.tanh(), y.abs(), Attention::new().causal(true));
    x.abs().unsqueeze(0).conv(y.abs().unsqueeze(0), Sliding::new()).squeeze(0);
};

/// Returns the machine epsilon, smallest subnormal and largest finite value of `dtype`.
fn get_float_limits(dtype: DType) -> [f64; 3] {
    match dtype {
        F16 => [2_f64.powi(-10), 2_f64.powi(-24), 65504.0],
        BF16 => [2_f64.powi(-7), 2_f64.powi(-133), 3.38e38],
        _ => [2_f64.powi(-23), 2_f64.powi(-149), 3.4e38],
    }
}

fn generate_operand(
    rng: &mut Rng,
    dtype: DType,
    shape: [usize; 2],
    max_magnitude: f64,
) -> Result<Tensor> {
    let magnitude = max_magnitude.powf(rng.below(9) as f64 / 4.0 - 1.0);
    let specials = [0.0, -0.0, f64::INFINITY, f64::NEG_INFINITY, f64::NAN];
    let rarity = [4, 40, usize::MAX][rng.below(3)];
    let mut sample = |_| match rng.below(rarity) {
        0 => specials[rng.below(specials.len())],
        _ => rng.normal() * magnitude,
    };
    Ok(Tensor::from_vec((0..shape[0] * shape[1]).map(&mut sample).collect(), shape)?.cast(dtype)?)
}

/// Allows each element one rounding error, plus f32 error relative to the largest element.
fn is_within_tolerance(actual: &Tensor, exact: &Tensor) -> bool {
    let ([spacing, min_subnormal, max_finite], exact) =
        (get_float_limits(actual.dtype()), to_f64_vec(exact));
    let largest =
        exact.iter().filter(|x| x.is_finite()).fold(0.0, |maximum, x| x.abs().max(maximum));
    to_f64_vec(actual).iter().zip(&exact).all(|(&actual, &exact)| match exact {
        _ if exact.is_nan() => actual.is_nan(),
        _ if actual.is_infinite() => exact * actual.signum() >= max_finite,
        _ if exact.is_infinite() => false,
        _ => {
            (actual - exact).abs()
                <= spacing * exact.abs() + 2e-5 * largest + min_subnormal.max(1e-37)
        }
    })
}

#[test]
fn all_execution_modes_match_f64_reference() -> Result<()> {
    let mut failures = Vec::new();
    for seed in super::get_seed_range(300) {
        let rng = &mut Rng::seeded(seed);
        let (dtype, sums) = ([F16, BF16, F32][rng.below(3)], rng.below(2) == 0);
        let shape = [0; 2].map(|_| [2, 3, 17, 40][rng.below(4)]);
        let max_magnitude = match dtype {
            F16 => 1e4,
            _ if sums => 1e15,
            _ => 1e36,
        };
        let (x, y) = (
            generate_operand(rng, dtype, shape, max_magnitude)?,
            generate_operand(rng, dtype, shape, max_magnitude)?,
        );
        let chain =
            [if sums { ACCUMULATING_CASES } else { ANY_MAGNITUDE_CASES }, ANY_MAGNITUDE_CASES]
                .map(|all| all[rng.below(all.len())]);
        let modes = run_in_all_modes(&[&x, &y], |x| {
            let first = chain[0].1(x[0], x[1]).broadcast_to(shape);
            Ok(vec![first, chain[1].1(first, x[1]).broadcast_to(shape)])
        })?;
        for (actual, mode) in modes.iter().zip(["optimised", "unoptimised", "eager"]) {
            for (((name, formula), x), actual) in chain.iter().zip([&x, &actual[0]]).zip(actual) {
                let g = Graph::eager(&Params::new());
                let [x, y] = [x, &y].map(|x| g.constant(x).cast(F64));
                if !is_within_tolerance(actual, &formula(x, y).broadcast_to(shape).value()?) {
                    failures.push(format!("seed {seed}: {name} in {dtype}, {mode}"));
                }
            }
        }
    }
    assert!(failures.is_empty(), "{failures:#?}");
    Ok(())
}
