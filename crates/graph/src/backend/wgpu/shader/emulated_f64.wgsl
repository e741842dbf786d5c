// IEEE 754 binary64 arithmetic in integers, rounded to nearest even. An inexact intermediate result
// has its lowest bit set, so that it is never mistaken for a tie.

fn f64_add(a: vec2u, b: vec2u) -> vec2u {
    let is_swapped = u64_lt(f64_abs(a), f64_abs(b));
    let large = select(a, b, is_swapped);
    let small = select(b, a, is_swapped);
    let is_difference = (a.y ^ b.y) >= 0x80000000u;
    let distance = u32(min(f64_exponent(large) - f64_exponent(small), 63i));
    let widened = u64_shl(f64_significand(small), 10u);
    var aligned = u64_shr(widened, distance);
    aligned.x |= u32(any(u64_shl(aligned, distance) != widened));
    let sum = u64_add(u64_shl(f64_significand(large), 10u), i64_apply_sign(aligned, a.y ^ b.y));
    let sign = select(large.y, a.y & b.y, all(sum == vec2u()));
    let special = large | vec2u(0u, select(0u, 0x80000u, is_difference & !f64_is_finite(small)));
    return select(special, round_to_f64(sign, sum, f64_exponent(large) - 10i), f64_is_finite(large));
}

// Returns NaN if `is_nan`, and otherwise an infinity with the top bit of `sign`.
fn f64_non_finite(sign: u32, is_nan: bool) -> vec2u {
    return vec2u(0u, select((sign & 0x80000000u) | 0x7ff00000u, 0x7ff80000u, is_nan));
}

// Returns the significand of `x` with its leading bit at 2^52, and the exponent as the third word.
fn f64_normalize(x: vec2u) -> vec3u {
    let shift = u64_count_leading_zeros(f64_significand(x)) - 11u;
    return vec3u(u64_shl(f64_significand(x), shift), u32(f64_exponent(x)) - shift);
}

fn f64_mul(a: vec2u, b: vec2u) -> vec2u {
    let x = f64_normalize(a);
    let y = f64_normalize(b);
    let low = u32_widening_mul(x.x, y.x);
    let cross_terms = u64_add(u32_widening_mul(x.x, y.y), u32_widening_mul(x.y, y.x));
    let middle = u64_add(cross_terms, vec2u(low.y, 0u));
    let high = u64_add(u32_widening_mul(x.y, y.y), vec2u(middle.y, 0u));
    let is_inexact = (low.x | (middle.x << 22u)) != 0u;
    let product = u64_shl(high, 22u) | vec2u((middle.x >> 10u) | u32(is_inexact), 0u);
    let is_nan = !f64_is_number(a) | !f64_is_number(b) | f64_is_zero(a) | f64_is_zero(b);
    let rounded = round_to_f64(a.y ^ b.y, product, i32(x.z + y.z) + 42i);
    return select(f64_non_finite(a.y ^ b.y, is_nan), rounded, f64_is_finite(a) & f64_is_finite(b));
}

// As WGSL allows, it rounds twice.
fn f64_fma(a: vec2u, b: vec2u, c: vec2u) -> vec2u {
    return f64_add(f64_mul(a, b), c);
}

fn f64_div(a: vec2u, b: vec2u) -> vec2u {
    let x = f64_normalize(a);
    let y = f64_normalize(b);
    var remainder = x.xy;
    var quotient = vec2u();
    // `zero` keeps the compiler from unrolling the loop.
    for (var bit = zero; bit < 57u; bit++) {
        let fits = !u64_lt(remainder, y.xy);
        remainder = u64_shl(select(remainder, u64_sub(remainder, y.xy), fits), 1u);
        quotient = u64_shl(quotient, 1u) | vec2u(u32(fits), 0u);
    }
    quotient.x |= u32(any(remainder != vec2u()));
    let is_nan = !f64_is_number(a) | !f64_is_number(b) | (f64_is_zero(a) & f64_is_zero(b))
        | (!f64_is_finite(a) & !f64_is_finite(b));
    let rounded = round_to_f64(a.y ^ b.y, select(vec2u(), quotient, f64_is_finite(b)), i32(x.z - y.z) - 56i);
    return select(rounded, f64_non_finite(a.y ^ b.y, is_nan), is_nan | !f64_is_finite(a) | f64_is_zero(b));
}

fn f64_sqrt(a: vec2u) -> vec2u {
    let x = f64_normalize(a);
    var digits = u64_shl(x.xy, 10u + (x.z & 1u));
    var remainder = vec2u();
    var root = vec2u();
    for (var bit = zero; bit < 56u; bit++) {
        remainder = u64_shl(remainder, 2u) | vec2u(digits.y >> 30u, 0u);
        digits = u64_shl(digits, 2u);
        let trial = u64_shl(root, 2u) | vec2u(1u, 0u);
        let fits = !u64_lt(remainder, trial);
        remainder = select(remainder, u64_sub(remainder, trial), fits);
        root = u64_shl(root, 1u) | vec2u(u32(fits), 0u);
    }
    root.x |= u32(any(remainder != vec2u()));
    let rounded = select(a, round_to_f64(a.y, root, (i32(x.z) >> 1u) - 29i), f64_is_finite(a));
    return select(rounded, f64_non_finite(0u, true), (a.y >= 0x80000000u) & !f64_is_zero(a));
}

fn f64_from_i32(x: i32) -> vec2u {
    return round_to_f64(u32(x), vec2u(u32(abs(x)), 0u), 0i);
}

// The comparisons take no NaN.
fn f64_lt(a: vec2u, b: vec2u) -> bool {
    return i64_lt(i64_apply_sign(f64_abs(a), a.y), i64_apply_sign(f64_abs(b), b.y));
}

fn f64_eq(a: vec2u, b: vec2u) -> bool {
    return all(a == b) | f64_is_zero(a | b);
}
