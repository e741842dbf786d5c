//! Sine, cosine and the inverse tangent.

use std::f64::consts::{FRAC_2_PI, FRAC_PI_4, PI, SQRT_2};

use super::{ByPrecision, apply_sign_bit, evaluate_polynomial, subtract_periods};
use crate::simd::{Real, Vector};

/// pi / 2 in parts of 12 or 33 bits, enough for the floats closest to a multiple of pi / 2.
const FRAC_PI_2_PARTS: ByPrecision<&[f64]> = ByPrecision(
    &[
        1.5703125,
        0.0004837512969970703,
        7.549533620476723e-8,
        2.5632829192545614e-12,
        6.123233995736766e-17,
    ],
    &[1.5707963267341256, 6.077100506303966e-11, 2.0222662487111665e-21, 8.4784276603689e-32],
);
/// Up to this magnitude the quadrant count has 12 or 20 bits, so multiplying by a part is exact.
const LIMIT: ByPrecision<f64> = ByPrecision(6400.0, 1.6e6);
/// FMA makes those products exact. Up to this magnitude the rounded count still gives `|r| <= 0.8`.
const FMA_LIMIT: ByPrecision<f64> = ByPrecision(2e5, 1e9);
/// `sin(r) / r` in powers of `r^2` for `|r| <= 0.8`, within 4.2e-9 and 4.5e-18.
const SINE: ByPrecision<&[f64]> = ByPrecision(
    &[1.0, -0.16666654, 0.008332098, -0.00019506023],
    &[
        1.0,
        -0.16666666666666624,
        0.008333333333320323,
        -0.00019841269828063836,
        2.755731306797912e-6,
        -2.5050658040631483e-8,
        1.5890881803291372e-10,
    ],
);
/// `cos(r)` likewise, within 1.5e-10 and 7.5e-20.
const COSINE: ByPrecision<&[f64]> = ByPrecision(
    &[1.0, -0.5, 0.04166664, -0.001388713, 2.441208e-5],
    &[
        1.0,
        -0.5,
        0.041666666666666574,
        -0.0013888888888869775,
        2.4801587286786685e-5,
        -2.755731357902784e-7,
        2.0875618845398545e-9,
        -1.1354274884168184e-11,
    ],
);
/// `(atan(t) / t - 1) / t^2` in powers of `t^2` for `|t| <= sqrt(2) - 1`, giving `atan` within
/// 2.7e-9 and 5.5e-18.
const ARCTANGENT: ByPrecision<&[f64]> = ByPrecision(
    &[-0.3333333176, 0.1999954022, -0.1426394636, 0.1074363163, -0.0645159726],
    &[
        -0.3333333333333333,
        0.19999999999995513,
        -0.1428571428466518,
        0.11111111015146714,
        -0.0909090457366906,
        0.07692183087342026,
        -0.06664509989818045,
        0.058581362519061465,
        -0.05085383488842831,
        0.03922974453661223,
        -0.019174543572021332,
    ],
);
/// The rounding error of pi / 4.
const FRAC_PI_4_LOW: ByPrecision<f64> = ByPrecision(-2.1855695e-8, 3.061616997868383e-17);

/// Reduces the angle by 0, 1 or 2 times pi / 4, so that the polynomial's argument is small.
#[inline(always)]
pub(super) fn atan<V: Vector>(x: V) -> V {
    let (magnitude, one, zero) = (x.abs(), x.splat_f64(1.0), x.splat_f64(0.0));
    let (once, twice) =
        (x.splat_f64(SQRT_2 - 1.0).lt(magnitude), x.splat_f64(SQRT_2 + 1.0).lt(magnitude));
    let numerator = V::select(twice, -one, V::select(once, magnitude - one, magnitude));
    let t = numerator / V::select(twice, magnitude, V::select(once, magnitude + one, one));
    let octants = V::select(twice, one + one, V::select(once, one, zero));
    let correction = octants * x.splat_f64(FRAC_PI_4_LOW.select_for_vector_type::<V>());
    let small = (t * t * t)
        .mul_add(evaluate_polynomial(t * t, ARCTANGENT.select_for_vector_type::<V>()), correction)
        + t;
    apply_sign_bit(octants.mul_add(x.splat_f64(FRAC_PI_4), small), x)
}

/// Returns the angle of the point `(x, y)`, within 3 ULP.
#[inline(always)]
pub(crate) fn atan2<V: Vector>(y: V, x: V) -> V {
    let (slope, zero) = ((y / x).abs(), x.splat_f64(0.0));
    let angle = atan(slope);
    let supplement =
        x.splat_f64(PI) + (x.splat_f64(4.0 * FRAC_PI_4_LOW.select_for_vector_type::<V>()) - angle);
    let is_left = apply_sign_bit(x.splat_f64(1.0), x).lt(zero);
    let result = apply_sign_bit(V::select(is_left, supplement, angle), y);
    // The ratio is NaN for two zeros or two infinities.
    let needs_fallback = slope.ne(slope);
    if V::any(needs_fallback) {
        std::hint::cold_path();
        return V::select(needs_fallback, y.map_lane_pairs(x, f64::atan2), result);
    }
    result
}

#[inline(always)]
pub(super) fn sin<V: Vector>(x: V) -> V {
    sin_with_quadrant_offset(x, 0.0, libm::sin)
}

#[inline(always)]
pub(super) fn cos<V: Vector>(x: V) -> V {
    sin_with_quadrant_offset(x, 1.0, libm::cos)
}

/// Returns `sin(x + phase * pi / 2)`. Lanes too large for range reduction fall back to `scalar`.
#[inline(always)]
fn sin_with_quadrant_offset<V: Vector>(x: V, phase: f64, scalar: fn(f64) -> f64) -> V {
    let offset = x.splat_f64(V::Elem::ROUNDING_MAGIC + phase);
    let quadrant = x.mul_add(x.splat_f64(FRAC_2_PI), offset);
    let r = subtract_periods(x, quadrant - offset, FRAC_PI_2_PARTS.select_for_vector_type::<V>());
    let (sine, cosine) = (
        r * evaluate_polynomial(r * r, SINE.select_for_vector_type::<V>()),
        evaluate_polynomial(r * r, COSINE.select_for_vector_type::<V>()),
    );

    // Bit 0 of the quadrant selects the cosine, and bit 1 is the sign.
    let sign_bit = 8 * size_of::<V::Elem>() as i32 - 1;
    let odd = quadrant.shift_bits_left(sign_bit).or_bits(x.splat_f64(1.0)).lt(x.splat_f64(0.0));
    let sign = quadrant.shift_bits_left(sign_bit - 1).and_bits(x.splat_f64(-0.0));
    let result = V::select(odd, cosine, sine).xor_bits(sign);

    let limit = if V::HAS_FMA { FMA_LIMIT } else { LIMIT };
    let needs_fallback = x.splat_f64(limit.select_for_vector_type::<V>()).lt(x.abs());
    if V::any(needs_fallback) {
        std::hint::cold_path();
        return V::select(needs_fallback, x.map_lane_pairs(x, |x, _| scalar(x)), result);
    }
    result
}
