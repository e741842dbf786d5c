//! The functions of the C math library, for f32 and f64, in the kernel IR.
//!
//! WGSL has none for f64. Those for f32 may be inaccurate, and are undefined for special values: `sin`
//! promises 11 bits between -π and π. These are within a few ulps, and follow C on special values.

use std::f64::consts::{
    FRAC_2_PI, FRAC_2_SQRT_PI, FRAC_PI_2, FRAC_PI_4, LN_2, LOG2_E, LOG10_2, LOG10_E, PI, SQRT_2,
    TAU,
};

use tensor_core::DType::{self, F32, F64, I32, I64, U32, U64};

use crate::backend::gpu::ir::{Atom, Builder, KernelOptions, Statement, Type, Value};
use crate::ir::BinaryOp;
use crate::ir::UnaryOp::{self, *};

/// ln 2 as a sum whose first term has so few bits that its products with exponents are exact.
const LN_2_PARTS: [f64; 2] = [0.693_359_375, -2.121_944_400_546_905_8e-4];
/// π / 2 likewise, in f32 and in f64.
const HALF_PI_PARTS: [[f64; 3]; 2] = [
    [1.570_312_5, 4.837_512_969_970_703e-4, 7.549_789_954_891_882e-8],
    [1.570_796_326_734_125_6, 6.077_100_506_303_966e-11, 2.022_266_248_795_950_6e-21],
];
/// The fraction bits of 2 / π.
const TWO_OVER_PI_WORDS: [u32; 36] = [
    0xa2f9_836e,
    0x4e44_1529,
    0xfc27_57d1,
    0xf534_ddc0,
    0xdb62_9599,
    0x3c43_9041,
    0xfe51_63ab,
    0xdebb_c561,
    0xb724_6e3a,
    0x424d_d2e0,
    0x0649_2eea,
    0x09d1_921c,
    0xfe1d_eb1c,
    0xb129_a73e,
    0xe882_35f5,
    0x2ebb_4484,
    0xe99c_7026,
    0xb45f_7e41,
    0x3991_d639,
    0x8353_39f4,
    0x9c84_5f8b,
    0xbdf9_283b,
    0x1ff8_97ff,
    0xde05_980f,
    0xef2f_118b,
    0x5a0a_6d1f,
    0x6d36_7ecf,
    0x27cb_09b7,
    0x4f46_3f66,
    0x9e5f_ea2d,
    0x7527_bac7,
    0xebe5_f17b,
    0x3d07_39f7,
    0x8a52_92ea,
    0x6bfb_5fb1,
    0x1f8d_5d08,
];
/// Chebyshev fits of `(1 + 2x) exp(x²) erfc(x)` in powers of `(x - 4) / (x + 4)`, for f32 and f64.
const ERFC_COEFFICIENTS: [&[f64]; 2] = [
    &[
        1.2329951339060663,
        -0.13962105877067923,
        0.015377523892698931,
        0.06809322130180172,
        -0.10099396190857897,
        0.09382031188596487,
        -0.066613878654663,
        0.0364350476781484,
        -0.015944367998246833,
        0.006949390098709214,
        0.0008564457803909275,
    ],
    &[
        1.2329951186255526,
        -0.13962111684056264,
        0.015379652102606434,
        0.06809705425471074,
        -0.10103906603559304,
        0.09373283499772478,
        -0.0663303658271374,
        0.03716751554600587,
        -0.01619773389628393,
        0.005031969925454691,
        -0.0007577743135517262,
        -0.00019925657847632148,
        0.00015062573837285406,
        -2.4398917153665706e-05,
        -1.12323425606321e-05,
        5.707283228489271e-06,
        3.104608870181641e-07,
        -8.190803148450041e-07,
        5.829586025103651e-08,
        1.018155763923159e-07,
        -9.229782964906569e-09,
        -8.827824139476265e-09,
    ],
];
/// Stirling's series for `lgamma`, in odd powers of 1 / x.
const STIRLING_COEFFICIENTS: [f64; 7] =
    [1. / 12., -1. / 360., 1. / 1260., -1. / 1680., 1. / 1188., -691. / 360_360., 1. / 156.];

pub(super) struct FunctionBody {
    pub(super) statements: Vec<Statement>,
    pub(super) parameter_count: usize,
}

/// Builds the function of the op with `name`, and returns its result too. It may call other functions.
pub(super) fn build_function(name: &str, dtype: DType) -> Option<(FunctionBody, Atom)> {
    let builder = Builder::new(KernelOptions::PORTABLE, 0);
    let [x, y] = [0, 1].map(|index| builder.parameter(dtype, index));
    let (result, parameter_count) = match (UnaryOp::from_name(name), BinaryOp::from_name(name)) {
        (Some(op), _) => (build_unary(op, x)?, 1),
        (_, Some(BinaryOp::Atan2)) => (build_atan2(x, y), 2),
        (_, Some(BinaryOp::Hypot)) => (build_hypot(x, y), 2),
        (_, Some(BinaryOp::Pow)) => (build_pow(x, y), 2),
        (_, Some(BinaryOp::Rem)) => (build_remainder(x, y), 2),
        _ => return None,
    };
    let result = result.atom;
    Some((FunctionBody { statements: builder.finish().0.statements, parameter_count }, result))
}

fn build_unary(op: UnaryOp, x: Value<'_>) -> Option<Value<'_>> {
    let (magnitude, one) = (x.unary(Abs), x.coerce(1));
    // Beyond this, 1 is negligible beside its square or its exponential.
    let is_huge = || magnitude.greater(1e9);
    let compute_cosine = || ((one - x) * (one + x)).unary(Sqrt);
    let compute_half_exp = || {
        let root = (magnitude * 0.5).unary(Exp);
        root * 0.5 * root
    };
    Some(match op {
        Round => {
            let shift = 2_f64.powi(get_format(x).fraction_bits as i32);
            magnitude.less(shift).select(copy_sign(magnitude + shift - shift, x), x)
        }
        Floor => x.unary(Round).greater(x).select(x.unary(Round) - 1, x.unary(Round)),
        Ceil => -(-x).unary(Floor),
        Exp => {
            let x = clamp_magnitude(x, select_by_dtype(x, [110.0, 750.0]));
            let (multiple, exponent) = round_to_integer(x * LOG2_E);
            let reduced = x - multiple * LN_2_PARTS[0] - multiple * LN_2_PARTS[1];
            scale_by_power_of_two(compute_small_expm1(reduced) + 1, exponent)
        }
        Expm1 => magnitude.less(0.4).select(copy_sign(compute_small_expm1(x), x), x.unary(Exp) - 1),
        Log | Log2 | Log10 => build_logarithm(op, x),
        Log1p => {
            let sum = x + 1;
            let is_identity = sum.equal(1) | sum.equal(f64::INFINITY);
            is_identity.select(x, sum.unary(Log) * (x / (sum - 1)))
        }
        Cbrt => {
            let root = (magnitude.unary(Log) * (1.0 / 3.0)).unary(Exp);
            let refined = root - (root - magnitude / (root * root)) * (1.0 / 3.0);
            (magnitude.greater(0) & is_finite(x)).select(copy_sign(refined, x), x)
        }
        Sin | Cos | Tan => build_trigonometric(op, x),
        Asin => x.binary(BinaryOp::Atan2, compute_cosine()),
        Acos => compute_cosine().binary(BinaryOp::Atan2, x),
        Atan => {
            let (is_large, is_small) =
                (magnitude.greater(SQRT_2 + 1.0), magnitude.less(SQRT_2 - 1.0));
            let pick = |[large, middle, small]: [_; 3]| {
                is_large.select(large, is_small.select(small, middle))
            };
            let ratio =
                pick([-one, magnitude - 1, magnitude]) / pick([magnitude, magnitude + 1, one]);
            let series = sum_series(-(ratio * ratio), [10, 21], |n| 1.0 / (2 * n + 1) as f64);
            copy_sign(
                ratio * series + pick([FRAC_PI_2, FRAC_PI_4, 0.0].map(|angle| x.coerce(angle))),
                x,
            )
        }
        Sinh => {
            let growth = magnitude.unary(Expm1);
            let small = (growth + growth / (growth + 1)) * 0.5;
            copy_sign(magnitude.greater(20).select(compute_half_exp(), small), x)
        }
        Cosh => compute_half_exp() + x.coerce(0.25) / compute_half_exp(),
        Tanh => {
            let growth = (magnitude.min(20) * 2).unary(Expm1);
            copy_sign(growth / (growth + 2), x)
        }
        Asinh => {
            let excess = magnitude + x * x / ((x * x + 1).unary(Sqrt) + 1);
            let logarithm = is_huge().select(magnitude, excess).unary(Log1p);
            let huge = logarithm + (x.coerce(LN_2) - one / magnitude);
            copy_sign(is_huge().select(huge, logarithm), x)
        }
        Acosh => {
            let excess = x - 1 + ((x - 1) * (x + 1)).unary(Sqrt);
            let result =
                is_huge().select(x - 1, excess).unary(Log1p) + is_huge().select(x.coerce(LN_2), 0);
            x.less(1).select(x.coerce(f64::NAN), result)
        }
        Atanh => copy_sign((magnitude * 2 / (one - magnitude)).unary(Log1p) * 0.5, x),
        Erf => {
            let series = sum_series(-(x * x), [7, 13], |n| {
                FRAC_2_SQRT_PI / (factorial(n) * (2 * n + 1) as f64)
            });
            magnitude.less(0.5).select(x * series, copy_sign(one - magnitude.unary(Erfc), x))
        }
        Erfc => {
            let clamped = magnitude.min(select_by_dtype(x, [10.1, 27.3]));
            let fit = evaluate_polynomial(
                (clamped - 4) / (clamped + 4),
                select_by_dtype(x, ERFC_COEFFICIENTS),
            );
            // The square of `head` is exact.
            let head = clear_low_bits(clamped, select_by_dtype(x, [12, 27]));
            let correction = compute_small_expm1((head - clamped) * (head + clamped)) + 1;
            let tail = fit / (clamped * 2 + 1) * correction * (-(head * head)).unary(Exp);
            x.less(0).select(x.coerce(2) - tail, tail)
        }
        Lgamma if x.ty() == F32.into() => x.convert(F64).unary(Lgamma).convert(F32),
        Lgamma => build_lgamma(x),
        _ => return None,
    })
}

struct Format {
    bits_dtype: DType,
    fraction_bits: usize,
    bias: usize,
}

/// Returns the first of `options` if `x` is an f32, and the second if it is an f64.
fn select_by_dtype<T: Copy>(x: Value<'_>, options: [T; 2]) -> T {
    options[usize::from(x.ty() == F64.into())]
}

fn get_format(x: Value<'_>) -> &'static Format {
    select_by_dtype(
        x,
        [
            &Format { bits_dtype: U32, fraction_bits: 23, bias: 127 },
            &Format { bits_dtype: U64, fraction_bits: 52, bias: 1023 },
        ],
    )
}

fn to_bits(x: Value<'_>) -> Value<'_> {
    x.bit_cast(get_format(x).bits_dtype)
}

fn from_bits(bits: Value<'_>) -> Value<'_> {
    bits.bit_cast(if bits.ty() == U32.into() { F32 } else { F64 })
}

fn get_sign_bit(x: Value<'_>) -> Value<'_> {
    to_bits(x) ^ to_bits(x.unary(Abs))
}

fn copy_sign<'b>(magnitude: Value<'b>, sign: Value<'b>) -> Value<'b> {
    from_bits(to_bits(magnitude.unary(Abs)) | get_sign_bit(sign))
}

fn clear_low_bits(x: Value<'_>, count: usize) -> Value<'_> {
    from_bits(to_bits(x) >> count << count)
}

fn is_finite(x: Value<'_>) -> Value<'_> {
    x.unary(Abs).less(f64::INFINITY)
}

fn clamp_magnitude(x: Value<'_>, limit: f64) -> Value<'_> {
    x.unary(Abs).greater(limit).select(copy_sign(x.coerce(limit), x), x)
}

/// Returns the nearest integer to `x`, whose magnitude is below 2^22, as a float and as an i32.
fn round_to_integer(x: Value<'_>) -> (Value<'_>, Value<'_>) {
    let shift = x.coerce(1.5 * 2_f64.powi(get_format(x).fraction_bits as i32));
    (x + shift - shift, (to_bits(x + shift) - to_bits(shift)).convert(I32))
}

/// Returns `x 2^exponent`. Each half of the i32 `exponent` must be a normal exponent.
fn scale_by_power_of_two<'b>(x: Value<'b>, exponent: Value<'b>) -> Value<'b> {
    let &Format { bits_dtype, fraction_bits, bias } = get_format(x);
    let power =
        |exponent: Value<'b>| from_bits((exponent + bias).convert(bits_dtype) << fraction_bits);
    x * power(exponent >> 1) * power(exponent - (exponent >> 1))
}

/// Returns the significand of a positive finite `x`, from 1 to 2, and its exponent as an i32.
fn split_exponent(x: Value<'_>) -> (Value<'_>, Value<'_>) {
    let &Format { fraction_bits, bias, .. } = get_format(x);
    let is_subnormal = (to_bits(x) >> fraction_bits).equal(0);
    // The GPU may flush a subnormal, so it is first combined with 1, which is then subtracted.
    let one = to_bits(x.coerce(1));
    let bits = to_bits(is_subnormal.select(from_bits(to_bits(x) | one) - 1, x));
    let field = (bits >> fraction_bits).convert(I32);
    let exponent = field - is_subnormal.select(field.coerce(2 * bias - 1), bias);
    (from_bits((bits ^ (bits >> fraction_bits << fraction_bits)) | one), exponent)
}

fn factorial(n: usize) -> f64 {
    (1..=n).map(|factor| factor as f64).product()
}

fn evaluate_polynomial<'b>(x: Value<'b>, coefficients: &[f64]) -> Value<'b> {
    let mut terms = coefficients.iter().rev().map(|&coefficient| x.coerce(coefficient));
    let leading = terms.next().expect("a polynomial has a coefficient");
    if x.ty() == F32.into() {
        return terms.fold(leading, |sum, coefficient| sum.multiply_add(x, coefficient));
    }
    // Drivers inline every call, so a loop compiles much sooner where f64 is emulated.
    let (builder, sum) = (x.builder, x.builder.variable(leading));
    builder.run_for(builder.index(0)..builder.index(terms.len()), 1, 1, |index| {
        let select_term =
            |other, (position, term): (usize, _)| index.equal(position).select(term, other);
        sum.set(sum.get().multiply_add(x, terms.enumerate().fold(leading, select_term)));
    });
    sum.get()
}

/// Sums a power series. `term_counts` has its length in f32 and in f64.
fn sum_series(
    x: Value<'_>,
    term_counts: [usize; 2],
    coefficient: impl Fn(usize) -> f64,
) -> Value<'_> {
    evaluate_polynomial(
        x,
        &(0..select_by_dtype(x, term_counts)).map(coefficient).collect::<Vec<_>>(),
    )
}

/// Returns `exp(x) - 1` for a magnitude of up to 0.4.
fn compute_small_expm1(x: Value<'_>) -> Value<'_> {
    (x * x).multiply_add(sum_series(x, [6, 13], |n| 1.0 / factorial(n + 2)), x)
}

/// Returns `[e, l]`, such that a positive finite `x` is `2^e exp(l)` with the smallest `l`.
fn reduce_logarithm(x: Value<'_>) -> [Value<'_>; 2] {
    let (significand, exponent) = split_exponent(x);
    let is_high = significand.greater(SQRT_2);
    let excess = is_high.select(significand * 0.5, significand) - 1;
    let ratio = excess / (excess + 2);
    let series = sum_series(ratio * ratio, [4, 10], |n| 2.0 / (2 * n + 3) as f64);
    let logarithm = excess - ratio * (excess - ratio * ratio * series);
    [(exponent + is_high.convert(I32)).convert(x.ty()), logarithm]
}

fn build_logarithm(op: UnaryOp, x: Value<'_>) -> Value<'_> {
    let [exponent, logarithm] = reduce_logarithm(x.unary(Abs));
    let result = match op {
        Log2 => exponent + logarithm * LOG2_E,
        Log10 => {
            // The logarithm of a power of 10 must be exact.
            let result = exponent * LOG10_2 + logarithm * LOG10_E;
            let nearest = result.unary(Round);
            x.coerce(10).binary(BinaryOp::Pow, nearest).equal(x).select(nearest, result)
        }
        _ => exponent * LN_2_PARTS[0] + (exponent * LN_2_PARTS[1] + logarithm),
    };
    let result = get_sign_bit(x).equal(0).select(is_finite(x).select(result, x), f64::NAN);
    to_bits(x.unary(Abs)).equal(0).select(x.coerce(f64::NEG_INFINITY), result)
}

/// Returns `r` and the i32 `k`, such that a nonnegative `x` is `r + k π / 2` modulo 2π.
fn reduce_angle(x: Value<'_>) -> (Value<'_>, Value<'_>) {
    let (builder, (multiple, quadrant)) = (x.builder, round_to_integer(x * FRAC_2_PI));
    let reduced =
        select_by_dtype(x, HALF_PI_PARTS).into_iter().fold(x, |rest, part| rest - multiple * part);
    let [reduced, quadrant] = [reduced, quadrant].map(|value| builder.variable(value));
    // Payne and Hanek's reduction sums the partial products with 2 / π, with 62 fraction bits.
    builder.run_if(x.greater(select_by_dtype(x, [8192.0, 1e6])) & is_finite(x), || {
        let &Format { fraction_bits, bias, .. } = get_format(x);
        let bits = to_bits(x).convert(U64);
        let field = bits >> fraction_bits;
        let significand = bits - ((field - 1) << fraction_bits);
        let exponent = field.convert(Type::Index) - (bias + fraction_bits);
        let (sum, words) =
            (builder.variable(bits.coerce(0)), &TWO_OVER_PI_WORDS[..select_by_dtype(x, [8, 36])]);
        let first = (exponent - 2).max(0) / 32;
        builder.run_for(first..first + 5, 1, 1, |index| {
            let select_word = |word, (position, &bits): (usize, &u32)| {
                index.equal(position).select(builder.integer(U32, bits.into()), word)
            };
            let word =
                words.iter().enumerate().fold(builder.integer(U32, 0), select_word).convert(U64);
            for limb in 0..select_by_dtype(x, [1, 2]) {
                let product = (significand >> (32 * limb)).convert(U32).convert(U64) * word;
                let shift = exponent + (30 + 32 * limb) - index * 32;
                let distance = shift.max(-shift);
                let [left, right] =
                    [product << distance.convert(U64), product >> distance.convert(U64)];
                sum.set(sum.get() + distance.less(64).select(shift.less(0).select(right, left), 0));
            }
        });
        let nearest = ((sum.get() >> 61) + 1) >> 1;
        let fraction = (sum.get() - (nearest << 62)).convert(I64).convert(x.ty());
        reduced.set(fraction * (FRAC_PI_2 * 2_f64.powi(-62)));
        quadrant.set(nearest.convert(I32));
    });
    (reduced.get(), quadrant.get())
}

fn build_trigonometric(op: UnaryOp, x: Value<'_>) -> Value<'_> {
    let (angle, quadrant) = reduce_angle(x.unary(Abs));
    let square = -(angle * angle);
    let sine = (angle * square)
        .multiply_add(sum_series(square, [4, 8], |n| 1.0 / factorial(2 * n + 3)), angle);
    let cosine = sum_series(square, [6, 10], |n| 1.0 / factorial(2 * n));
    let [odd, even] = [quadrant, quadrant + 1].map(|quadrant| {
        let value = (quadrant & 1).equal(0).select(sine, cosine);
        (quadrant & 2).equal(0).select(value, -value)
    });
    let odd = from_bits(to_bits(odd) ^ get_sign_bit(x));
    match op {
        Sin => odd,
        Cos => even,
        _ => odd / even,
    }
}

fn build_lgamma(x: Value<'_>) -> Value<'_> {
    let (builder, magnitude) = (x.builder, x.unary(Abs));
    let [shifted, product] = [magnitude, x.coerce(1)].map(|value| builder.variable(value));
    builder.run_while(
        || shifted.get().less(10),
        || {
            product.set(product.get() * shifted.get());
            shifted.set(shifted.get() + 1);
        },
    );
    let (shifted, reciprocal) = (shifted.get(), x.coerce(1) / shifted.get());
    let series = reciprocal * evaluate_polynomial(reciprocal * reciprocal, &STIRLING_COEFFICIENTS);
    let stirling = (shifted - 0.5) * (shifted.unary(Log) - 1) + (series + 0.5 * (TAU.ln() - 1.0));
    let result = builder.variable(stirling - product.get().unary(Log));
    builder.run_if(x.less(0), || {
        let sine = ((x - x.unary(Round)) * PI).unary(Sin).unary(Abs);
        result.set(x.coerce(PI.ln()) - sine.unary(Log) - magnitude.unary(Log) - result.get());
    });
    (x.equal(1) | x.equal(2)).select(x.coerce(0), is_finite(x).select(result.get(), magnitude))
}

fn build_atan2<'b>(y: Value<'b>, x: Value<'b>) -> Value<'b> {
    let [height, width] = [y, x].map(|value| value.unary(Abs));
    let ratio = height.equal(width).select(height.greater(0).convert(x.ty()), height / width);
    let angle = ratio.unary(Atan);
    copy_sign(get_sign_bit(x).equal(0).select(angle, x.coerce(PI) - angle), y)
}

fn build_hypot<'b>(x: Value<'b>, y: Value<'b>) -> Value<'b> {
    let [x, y] = [x, y].map(|value| value.unary(Abs));
    // Scaling by a power of two is exact, and keeps the squares in range.
    let exponent = split_exponent(x.max(y)).1;
    let [a, b] = [x, y].map(|value| scale_by_power_of_two(value, -exponent));
    let result = scale_by_power_of_two((a * a + b * b).unary(Sqrt), exponent);
    (x.equal(f64::INFINITY) | y.equal(f64::INFINITY)).select(x.coerce(f64::INFINITY), result)
}

fn build_pow<'b>(x: Value<'b>, y: Value<'b>) -> Value<'b> {
    let (builder, base) = (x.builder, x.unary(Abs));
    // Any larger power is an even integer that overflows or underflows too.
    let y = clamp_magnitude(y, 1e20);
    let ([exponent, logarithm], head) = (reduce_logarithm(base), clear_low_bits(y, 12));
    let [exact, rest] = [head * exponent, (y - head) * exponent + y * logarithm * LOG2_E];
    let clamped = clamp_magnitude(exact + rest, select_by_dtype(x, [160.0, 1100.0]));
    let (multiple, scale) = round_to_integer(clamped);
    let fraction = clamped.equal(exact + rest).select(exact - multiple + rest, 0);
    let power =
        builder.variable(scale_by_power_of_two(compute_small_expm1(fraction * LN_2) + 1, scale));
    builder.run_if(base.equal(0) | !is_finite(base), || {
        power.set((base.equal(0) ^ y.less(0)).select(x.coerce(0), f64::INFINITY));
    });
    let is_integer = y.unary(Round).equal(y);
    // Repeated squaring is exact if the result is representable.
    builder.run_if(is_integer & y.is_within(y.coerce(33)), || {
        let [square, bits] = [base, round_to_integer(y).1].map(|value| builder.variable(value));
        power.set(1);
        builder.run_while(
            || bits.get().greater(0),
            || {
                power.set(power.get() * (bits.get() & 1).equal(1).select(square.get(), 1));
                square.set(square.get() * square.get());
                bits.set(bits.get() >> 1);
            },
        );
    });
    let is_odd = is_integer & (y * 0.5).unary(Round).not_equal(y * 0.5);
    let is_nan = x.is_nan() | y.is_nan() | (x.less(0) & is_finite(x) & !is_integer);
    let result =
        is_nan.select(x.coerce(f64::NAN), is_odd.select(copy_sign(power.get(), x), power.get()));
    (x.equal(1) | y.equal(0)).select(x.coerce(1), result)
}

/// Builds C's `fmod`. Each subtraction is exact.
fn build_remainder<'b>(x: Value<'b>, y: Value<'b>) -> Value<'b> {
    let (builder, divisor) = (x.builder, y.unary(Abs));
    let rest = builder.variable((is_finite(x) & divisor.greater(0)).select(x.unary(Abs), f64::NAN));
    let divisor_significand = split_exponent(divisor).0;
    builder.run_while(
        || rest.get().greater_equal(divisor),
        || {
            let (significand, exponent) = split_exponent(rest.get());
            let exponent = exponent - significand.less(divisor_significand).convert(I32);
            rest.set(rest.get() - scale_by_power_of_two(divisor_significand, exponent));
        },
    );
    copy_sign(rest.get(), x)
}
