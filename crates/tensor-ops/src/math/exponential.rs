//! The exponential, and the activations that are rational functions of it.

use std::f64::consts::{FRAC_2_SQRT_PI, LOG2_E, SQRT_2};

use super::{ByPrecision, apply_sign_bit, evaluate_polynomial, subtract_periods};
use crate::simd::{Real, Vector};

/// `e^x` overflows at and above this value.
const OVERFLOW: ByPrecision<f64> = ByPrecision(89.0, 710.0);
/// Even `2.5 e^x` rounds to 0 at and below this value.
const UNDERFLOW: ByPrecision<f64> = ByPrecision(-105.0, -747.0);
/// Above this, `e^-x` is negligible relative to 1, even when scaled in `gelu_tanh_derivative`.
const SATURATION: ByPrecision<f64> = ByPrecision(30.0, 60.0);
/// ln 2, split into its leading 12 or 32 bits and the remainder.
pub(super) const LN_2_PARTS: ByPrecision<[f64; 2]> = ByPrecision(
    [0.693115234375, 3.1946184945309415e-5],
    [0.6931471803691238, 1.9082149292705877e-10],
);
/// `e^r` for `|r| <= ln(2) / 2`, within 9.2e-8 and 3.7e-18. The first term makes `e^0` exact.
const EXP: ByPrecision<&[f64]> = ByPrecision(
    &[1.0, 0.9999997, 0.49999148, 0.1666765, 0.041898157, 0.008289483],
    &[
        1.0,
        1.0,
        0.5000000000000011,
        0.1666666666666646,
        0.04166666666652852,
        0.008333333333472782,
        0.001388888894381258,
        0.00019841269542059751,
        2.4801493029898593e-5,
        2.7557561313443042e-6,
        2.763025150012218e-7,
        2.500654693282818e-8,
    ],
);
/// `r coth(r / 2)` in powers of `r^2` on the same range, within 2.2e-9 and 8.5e-19.
const COTH: ByPrecision<&[f64]> = ByPrecision(
    &[2.0, 0.16666625, -0.0027667165],
    &[
        2.0,
        0.16666666666666602,
        -0.0027777777777013655,
        6.613756320941431e-5,
        -1.6533901676700718e-6,
        4.1381170597021074e-8,
    ],
);

/// By definition `gelu_tanh(x) = x sigmoid(GELU_LINEAR x + GELU_CUBIC x^3)`.
pub const GELU_LINEAR: f64 = SQRT_2 * FRAC_2_SQRT_PI;
/// See [`GELU_LINEAR`].
pub const GELU_CUBIC: f64 = 0.044715 * GELU_LINEAR;
/// Above this magnitude, that sigmoid is exactly 0 or 1.
const GELU_LIMIT: ByPrecision<f64> = ByPrecision(11.0, 22.0);

/// The reduction `e^x = 2^k e^r`, with integer `k` and `|r| <= ln(2) / 2`.
struct RangeReduction<V> {
    k: V,
    r: V,
    /// `2^(k - 1)`; valid only if that is a normal number.
    half_power: V,
}

impl<V: Vector> RangeReduction<V> {
    #[inline(always)]
    fn new(x: V) -> Self {
        let offset = x.splat_f64(V::Elem::ROUNDING_MAGIC + V::Elem::BIAS - 1.0);
        let biased = x.mul_add(x.splat_f64(LOG2_E), offset);
        let k = biased - offset;
        let r = subtract_periods(x, k, &LN_2_PARTS.select_for_vector_type::<V>());
        Self { k, r, half_power: biased.shift_bits_left(V::Elem::FRACTION_BITS) }
    }

    /// Returns `e^r` as a numerator and a denominator, which differ by `2 r`. This needs half as many
    /// terms as the polynomial, and adds no division to a caller that divides anyway.
    #[inline(always)]
    fn approximate_exp_as_ratio(&self) -> (V, V) {
        let even = evaluate_polynomial(self.r * self.r, COTH.select_for_vector_type::<V>());
        (even + self.r, even - self.r)
    }
}

#[inline(always)]
pub(crate) fn exp<V: Vector>(x: V) -> V {
    let RangeReduction { k, r, .. } =
        RangeReduction::new(x.splat_f64(OVERFLOW.select_for_vector_type::<V>()).min(x));
    // Zeroing before scaling keeps masked attention scores off the CPU's slow underflow path.
    let underflows = x.lt(x.splat_f64(UNDERFLOW.select_for_vector_type::<V>()));
    V::select(
        underflows,
        x.splat_f64(0.0),
        evaluate_polynomial(r, EXP.select_for_vector_type::<V>()),
    )
    .scale_by_power_of_two(k)
}

#[inline(always)]
pub(super) fn expm1<V: Vector>(x: V) -> V {
    let x = x
        .splat_f64(OVERFLOW.select_for_vector_type::<V>())
        .min(x.splat_f64(-SATURATION.select_for_vector_type::<V>()).max(x));
    let reduced @ RangeReduction { k, r, half_power } = RangeReduction::new(x);
    let near_zero = (r + r) / reduced.approximate_exp_as_ratio().1;
    // Computes half the result, because `2^k` overflows before the result does.
    let half = half_power.mul_add(near_zero, half_power - x.splat_f64(0.5));
    V::select(k.eq(x.splat_f64(0.0)), near_zero, half + half)
}

/// Computes `(e^2x - 1) / (e^2x + 1)` without cancellation near 0. The result never exceeds 1.
#[inline(always)]
pub(crate) fn tanh<V: Vector>(x: V) -> V {
    let reduced = RangeReduction::new(
        x.splat_f64(SATURATION.select_for_vector_type::<V>()).min((x + x).abs()),
    );
    let (numerator, denominator) = reduced.approximate_exp_as_ratio();
    let excess = (reduced.half_power - x.splat_f64(0.5)).mul_add(numerator, reduced.r);
    apply_sign_bit(excess / (excess + denominator), x)
}

/// Returns `(p, q)` with `sigmoid(x) = p / (p + q)` and `sigmoid(-x) = q / (p + q)`. `x` must not
/// be far below [`UNDERFLOW`].
#[inline(always)]
fn compute_sigmoid_weights<V: Vector>(x: V) -> (V, V) {
    let reduced = RangeReduction::new(x.splat_f64(SATURATION.select_for_vector_type::<V>()).min(x));
    let (numerator, denominator) = reduced.approximate_exp_as_ratio();
    (numerator.scale_by_power_of_two(reduced.k), denominator)
}

#[inline(always)]
pub(super) fn sigmoid<V: Vector>(x: V) -> V {
    let (positive_weight, negative_weight) =
        compute_sigmoid_weights(x.splat_f64(UNDERFLOW.select_for_vector_type::<V>()).max(x));
    positive_weight / (positive_weight + negative_weight)
}

#[inline(always)]
pub(super) fn gelu_tanh<V: Vector>(x: V) -> V {
    let x = x.splat_f64(-GELU_LIMIT.select_for_vector_type::<V>()).max(x);
    let (positive_weight, negative_weight) =
        compute_sigmoid_weights(x * evaluate_polynomial(x * x, &[GELU_LINEAR, GELU_CUBIC]));
    x * (positive_weight / (positive_weight + negative_weight))
}

/// Computes `s (1 + x u' (1 - s))` for `s = sigmoid(u)`, with a single division.
#[inline(always)]
pub(super) fn gelu_tanh_derivative<V: Vector>(x: V) -> V {
    let limit = x.splat_f64(GELU_LIMIT.select_for_vector_type::<V>());
    let x = limit.min((-limit).max(x));
    let (positive_weight, negative_weight) =
        compute_sigmoid_weights(x * evaluate_polynomial(x * x, &[GELU_LINEAR, GELU_CUBIC]));
    let scaled_derivative = x * evaluate_polynomial(x * x, &[GELU_LINEAR, 3.0 * GELU_CUBIC]);
    let total = positive_weight + negative_weight;
    positive_weight * scaled_derivative.mul_add(negative_weight, total) / (total * total)
}
