//! Compares every unary op with a scalar reference, in both precisions and for every SIMD ISA.

use std::f64::consts::{FRAC_2_PI, FRAC_PI_2, SQRT_2};

use bytemuck::cast_slice_mut;

use super::{UnaryLoop, dispatch_unary};
use crate::op::UnaryOp::{self, *};
use crate::simd::{IsaToken, Real, SimdIsa, Vector, with_isa};

/// An op, its reference, and the maximum error in ULP for `f32` and for `f64`.
type Case = (UnaryOp, fn(f64) -> f64, f64, f64);

const CASES: &[Case] = &[
    (Neg, |x| -x, 0.0, 0.0),
    (Abs, f64::abs, 0.0, 0.0),
    (Sign, |x| if x == 0.0 { x } else { x.signum() }, 0.0, 0.0),
    (Square, |x| x * x, 0.5, 0.0),
    (Relu, |x| if x < 0.0 { 0.0 } else { x }, 0.0, 0.0),
    (Ceil, f64::ceil, 0.0, 0.0),
    (Floor, f64::floor, 0.0, 0.0),
    (Round, f64::round_ties_even, 0.0, 0.0),
    (Recip, f64::recip, 0.5, 0.0),
    (Sqrt, f64::sqrt, 0.5, 0.0),
    (Rsqrt, |x| x.sqrt().recip(), 1.5, 0.0),
    (Cbrt, f64::cbrt, 1.0, 2.0),
    (Exp, f64::exp, 3.0, 2.0),
    (Expm1, f64::exp_m1, 4.0, 5.0),
    (Log, f64::ln, 2.0, 2.0),
    (Log2, f64::log2, 2.0, 3.0),
    (Log10, f64::log10, 3.0, 3.0),
    (Log1p, f64::ln_1p, 2.0, 3.0),
    (Sin, f64::sin, 3.0, 3.0),
    (Cos, f64::cos, 3.0, 3.0),
    (Tan, f64::tan, 1.0, 2.0),
    (Asin, f64::asin, 1.0, 2.0),
    (Acos, f64::acos, 1.0, 2.0),
    (Atan, f64::atan, 2.5, 2.0),
    (Sinh, f64::sinh, 1.0, 2.0),
    (Cosh, f64::cosh, 1.0, 2.0),
    (Tanh, f64::tanh, 3.0, 5.0),
    // The standard library's implementations of these three overflow or lose precision.
    (Asinh, libm::asinh, 1.0, 0.0),
    (Acosh, |x| if x < 1.0 { f64::NAN } else { libm::acosh(x) }, 1.0, 0.0),
    (Atanh, libm::atanh, 1.0, 0.0),
    (Sigmoid, sigmoid, 3.0, 5.0),
    (Softplus, |x| x.max(0.0) + (-x.abs()).exp().ln_1p(), 4.0, 4.0),
    (Erf, libm::erf, 3.0, 0.0),
    (Gelu, |x| apply_gate(x, libm::erfc(-x / SQRT_2) / 2.0), 5.0, 5.0),
    (GeluTanh, |x| apply_gate(x, sigmoid(gelu_cubic(x, 1.0))), 4.0, 5.0),
    (GeluTanhGrad, gelu_tanh_derivative, 6.0, 8.0),
];

fn sigmoid(x: f64) -> f64 {
    if x < 0.0 { x.exp() / (1.0 + x.exp()) } else { 1.0 / (1.0 + (-x).exp()) }
}

/// Returns `x * gate`, or a signed zero if `gate` is 0, even for an infinite `x`.
fn apply_gate(x: f64, gate: f64) -> f64 {
    if gate == 0.0 { 0.0_f64.copysign(x) } else { x * gate }
}

fn gelu_cubic(x: f64, weight: f64) -> f64 {
    2.0 * FRAC_2_PI.sqrt() * (x + weight * 0.044715 * x * x * x)
}

fn gelu_tanh_derivative(x: f64) -> f64 {
    let u = gelu_cubic(x, 1.0);
    apply_gate(1.0 + apply_gate(gelu_cubic(x, 3.0), sigmoid(-u)), sigmoid(u))
}

/// Applies the element function in place.
struct InPlaceLoop<'a, V: Vector>(IsaToken<V>, &'a mut [V::Elem]);

impl<V: Vector> UnaryLoop<V> for InPlaceLoop<'_, V> {
    #[inline(always)]
    fn run_with_function(self, function: impl Fn(V) -> V) {
        let Self(isa, values) = self;
        for chunk in values.chunks_mut(V::LANES) {
            let result = function(isa.load_partial(chunk));
            isa.store_partial(chunk, result);
        }
    }
}

fn apply_unary_op<R: Real>(simd_isa: SimdIsa, op: UnaryOp, inputs: &[R]) -> Vec<R> {
    let mut values = inputs.to_vec();
    with_isa!(simd_isa, if R::IS_F64, isa => {
        isa.with_target_features(#[inline(always)] || dispatch_unary(op, InPlaceLoop(isa, cast_slice_mut(&mut values))));
    });
    values
}

/// Returns special values, values near each threshold, and seeded samples at every magnitude.
fn generate_inputs<R: Real>() -> Vec<R> {
    let mut state = 7_u64;
    let mut random = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        state
    };
    let mut unit = || (random() >> 11) as f64 / (1_u64 << 53) as f64;
    let max_finite = if R::IS_F64 { f64::MAX } else { f32::MAX.into() };
    let [min_subnormal, min_normal] =
        [1, 1 << R::FRACTION_BITS].map(|bits| R::from_low_bits(bits).cast_to_f64());
    let mut values = vec![0.0, f64::INFINITY, f64::NAN, 0.5, 1.5, 2.5, 1e4, 1e9];
    for edge in [
        1.0,
        max_finite,
        min_subnormal,
        min_normal,
        max_finite.ln(),
        min_subnormal.ln(),
        min_normal.ln(),
    ] {
        values.extend((-20..=20).map(|step| edge * (1.0 + f64::from(step) * ulp::<R>(1.0))));
    }
    for _ in 0..1500 {
        values.extend([1.0, 4.0, 25.0, 110.0, 760.0].map(|range| range * unit()));
        values.push((min_subnormal.ln() * (1.0 - 2.0 * unit())).exp());
        values.push((40.0 * unit() - 20.0).exp());
        // Sine and cosine are least accurate near their zeros.
        values.push((22.0 * unit()).exp().round() * FRAC_PI_2);
    }
    values.into_iter().flat_map(|x| [x, -x]).map(R::cast_from_f64).collect()
}

/// Returns the spacing of floats at the magnitude of `x`.
fn ulp<R: Real>(x: f64) -> f64 {
    let power = f64::from_bits(x.to_bits() & f64::INFINITY.to_bits());
    (power / (1_u64 << R::FRACTION_BITS) as f64).max(R::from_low_bits(1).cast_to_f64())
}

/// Returns the error of `actual` relative to the reference, in ULP.
fn compute_ulp_error<R: Real>(&(op, reference, ..): &Case, x: f64, actual: f64) -> f64 {
    let expected = reference(x);
    let rounded = R::cast_from_f64(expected).cast_to_f64();
    // NaN, infinities and the sign of zero must be exact.
    if !rounded.is_finite() || !actual.is_finite() || x == 0.0 && expected == 0.0 {
        let same = actual.to_bits() == rounded.to_bits() || actual.is_nan() && expected.is_nan();
        return if same { 0.0 } else { f64::INFINITY };
    }
    let mut unit = ulp::<R>(expected);
    // These are ill-conditioned below 0, so the tolerance includes the effect of one ULP of input
    // error. Their gates also underflow slightly before the results do.
    if matches!(op, Gelu | GeluTanh | GeluTanhGrad) && x < 0.0 {
        let change = (reference(x * (1.0 - 1e-6)) - expected).abs() * 1e6;
        unit += change * ulp::<R>(1.0) + R::from_low_bits(1 << 10).cast_to_f64();
    }
    (actual - expected).abs() / unit
}

fn check_ulp_bounds<R: Real>() {
    let inputs = generate_inputs::<R>();
    for case @ &(op, _, f32_bound, f64_bound) in CASES {
        let bound = if R::IS_F64 { f64_bound } else { f32_bound };
        for simd_isa in SimdIsa::available() {
            for (x, actual) in inputs.iter().zip(apply_unary_op(simd_isa, op, &inputs)) {
                let (x, actual) = (x.cast_to_f64(), actual.cast_to_f64());
                let error = compute_ulp_error::<R>(case, x, actual);
                assert!(
                    error <= bound,
                    "{op:?}({x:e}) = {actual:e} with {simd_isa:?}: error {error} ULP exceeds {bound}"
                );
            }
        }
    }
}

#[test]
fn f32_errors_are_within_ulp_bounds() {
    check_ulp_bounds::<f32>();
}

#[test]
fn f64_errors_are_within_ulp_bounds() {
    check_ulp_bounds::<f64>();
}

#[test]
fn every_float_op_has_ulp_bound() {
    for &op in UnaryOp::ALL {
        assert!(
            op == Not || op.special_function().is_some() || CASES.iter().any(|case| case.0 == op),
            "{op:?}"
        );
    }
}

#[test]
fn well_known_values_are_exact() {
    let mut cases = vec![(Not, 0.0, 1.0), (Not, 1.0, 0.0), (Exp, 0.0, 1.0), (Log, 1.0, 0.0)];
    cases.extend([(Cos, 0.0, 1.0), (Sigmoid, 0.0, 0.5), (Sigmoid, 200.0, 1.0), (Tanh, 20.0, 1.0)]);
    cases.extend([(Softplus, 200.0, 200.0), (GeluTanh, 9.0, 9.0), (GeluTanhGrad, 9.0, 1.0)]);
    cases.extend((-149..128).map(|k| (Log2, libm::ldexp(1.0, k), k.into())));
    cases.extend((0..=10).map(|k| (Log10, 10_u64.pow(k) as f64, k.into())));
    for simd_isa in SimdIsa::available() {
        for &(op, x, expected) in &cases {
            let actual = (
                apply_unary_op(simd_isa, op, &[x as f32])[0],
                apply_unary_op(simd_isa, op, &[x])[0],
            );
            assert_eq!(actual, (expected as f32, expected), "{op:?}({x}) at {simd_isa:?}");
        }
    }
}

#[test]
fn bounded_functions_stay_in_range() {
    let inputs = generate_inputs::<f32>();
    for (op, low) in [(Sin, -1.0), (Cos, -1.0), (Tanh, -1.0), (Erf, -1.0), (Sigmoid, 0.0)] {
        for simd_isa in SimdIsa::available() {
            let mut results = apply_unary_op(simd_isa, op, &inputs).into_iter();
            assert_eq!(results.find(|&y| y < low || y > 1.0), None, "{op:?} at {simd_isa:?}");
        }
    }
}

#[test]
fn lane_results_are_independent_of_other_lanes() {
    let inputs = &generate_inputs::<f32>()[..2000];
    for &op in UnaryOp::ALL {
        for simd_isa in SimdIsa::available() {
            for (&x, vectorized) in inputs.iter().zip(apply_unary_op(simd_isa, op, inputs)) {
                let single_lane = apply_unary_op(simd_isa, op, &[x])[0];
                assert_eq!(
                    single_lane.to_bits(),
                    vectorized.to_bits(),
                    "{op:?}({x:e}) at {simd_isa:?}"
                );
            }
        }
    }
}

fn compute_remainders_and_hypot<V: Vector>(isa: IsaToken<V>, x: f64, y: f64) -> [f64; 3] {
    isa.with_target_features(
        #[inline(always)]
        || {
            let (a, b) = (isa.splat_f64(x), isa.splat_f64(y));
            let results = [super::rem(a, b), super::modulo(a, b), super::hypot(a, b)];
            results.map(|result| result.to_array()[0].cast_to_f64())
        },
    )
}

fn check_remainders_and_hypot<R: Real>() {
    // Neighbours in the list are close, and those 11 apart have unrelated magnitudes.
    let inputs = &generate_inputs::<R>()[..1500];
    for (&a, &b) in [1, 2, 11].into_iter().flat_map(|gap| inputs.iter().zip(&inputs[gap..])) {
        let (x, y) = (a.cast_to_f64(), b.cast_to_f64());
        let round = |value: f64| R::cast_from_f64(value).cast_to_f64();
        let expected_modulo = match x % y {
            0.0 => 0.0_f64.copysign(y),
            remainder if (remainder < 0.0) != (y < 0.0) => round(remainder + y),
            remainder => remainder,
        };
        for simd_isa in SimdIsa::available() {
            let [remainder, modulo, hypot]: [f64; 3] =
                with_isa!(simd_isa, if R::IS_F64, isa => compute_remainders_and_hypot(isa, x, y));
            let is_same = |a: f64, b: f64| a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan();
            let length: f64 = round(x.hypot(y));
            let is_correct = is_same(remainder, x % y)
                && is_same(modulo, expected_modulo)
                && (is_same(hypot, length) || (hypot - length).abs() <= ulp::<R>(length));
            assert!(is_correct, "{x:e}, {y:e} with {simd_isa:?}: {remainder} {modulo} {hypot}");
        }
    }
}

#[test]
fn remainders_are_exact_and_hypot_is_within_one_ulp() {
    check_remainders_and_hypot::<f32>();
    check_remainders_and_hypot::<f64>();
}
