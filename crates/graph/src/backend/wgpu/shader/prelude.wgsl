// The types and conversions missing from WGSL. A 64-bit value is a vec2u with its low word first, and
// a half-precision value is its bits in a u32. `library.rs` includes only the functions that a shader
// calls, so each starts at `fn` and ends at an unindented brace.

// Returns `x`, which the compiler can then neither reassociate nor contract. `zero` is 0.
fn opaque(x: f32) -> f32 {
    return bitcast<f32>(bitcast<u32>(x) ^ zero);
}

// A constant expression must not be infinite or NaN.
fn f32_from_bits(bits: u32) -> f32 {
    return bitcast<f32>(bits ^ zero);
}

// Compilers may assume that no float is NaN, so this tests the bits.
fn f32_is_number(x: f32) -> bool {
    return (bitcast<u32>(x) & 0x7fffffffu) <= 0x7f800000u;
}

// A GPU multiplies by an approximate reciprocal. One Newton step makes exact quotients exact.
fn f32_refined_div(a: f32, b: f32) -> f32 {
    // The reciprocal of a huge divisor would be subnormal.
    let factor = select(1.0f, 0.25f, abs(b) > 4e37f);
    let dividend = opaque(a * factor);
    let divisor = opaque(b * factor);
    let quotient = opaque(dividend / divisor);
    let refined = opaque(quotient + opaque(fma(-quotient, divisor, dividend)) / divisor);
    return select(quotient, refined, f32_is_number(refined) & (quotient != 0.0f));
}

fn f32_refined_sqrt(x: f32) -> f32 {
    let root = opaque(sqrt(x));
    let refined = opaque(root + opaque(fma(-root, root, x)) / (root + root));
    return select(root, refined, f32_is_number(refined));
}

fn f32_from_f16(x: u32) -> f32 {
    // Without hardware f16, `unpack2x16float` may mishandle subnormals and infinities.
    let magnitude = x & 0x7fffu;
    let normal = (magnitude << 13u) + select(0x38000000u, 0x70000000u, magnitude >= 0x7c00u);
    let subnormal = bitcast<u32>(f32(magnitude) * 5.9604645e-8f);
    return bitcast<f32>(select(normal, subnormal, magnitude < 0x400u) | ((x & 0x8000u) << 16u));
}

fn f16_from_f32(x: f32) -> u32 {
    let magnitude = bitcast<u32>(x) & 0x7fffffffu;
    let normal = (magnitude - 0x38000000u + 0xfffu + ((magnitude >> 13u) & 1u)) >> 13u;
    let subnormal = u32(round(bitcast<f32>(min(magnitude, 0x38800000u)) * 16777216.0f));
    let rounded = select(min(normal, 0x7c00u), subnormal, magnitude < 0x38800000u);
    return select(0x7e00u, rounded, f32_is_number(x)) | ((bitcast<u32>(x) >> 16u) & 0x8000u);
}

fn bf16_from_f32(x: f32) -> u32 {
    let bits = bitcast<u32>(x);
    return select(0x7fffu, (bits + 0x7fffu + ((bits >> 16u) & 1u)) >> 16u, f32_is_number(x));
}

fn u64_add(a: vec2u, b: vec2u) -> vec2u {
    let low = a.x + b.x;
    return vec2u(low, a.y + b.y + u32(low < a.x));
}

fn u64_sub(a: vec2u, b: vec2u) -> vec2u {
    return vec2u(a.x - b.x, a.y - b.y - u32(a.x < b.x));
}

fn u32_widening_mul(a: u32, b: u32) -> vec2u {
    let low = (a & 0xffffu) * (b & 0xffffu);
    let first = (a >> 16u) * (b & 0xffffu) + (low >> 16u);
    let second = (a & 0xffffu) * (b >> 16u) + (first & 0xffffu);
    return vec2u(a * b, (a >> 16u) * (b >> 16u) + (first >> 16u) + (second >> 16u));
}

fn u64_mul(a: vec2u, b: vec2u) -> vec2u {
    return u32_widening_mul(a.x, b.x) + vec2u(0u, a.x * b.y + a.y * b.x);
}

fn u64_lt(a: vec2u, b: vec2u) -> bool {
    return (a.y < b.y) | ((a.y == b.y) & (a.x < b.x));
}

fn i64_lt(a: vec2u, b: vec2u) -> bool {
    return (i32(a.y) < i32(b.y)) | ((a.y == b.y) & (a.x < b.x));
}

// The shifts take a `count` below 64. WGSL's own shifts use only its low five bits.
fn u64_shl(x: vec2u, count: u32) -> vec2u {
    let low = x.x << (count & 31u);
    let high = (x.y << (count & 31u)) | ((x.x >> 1u) >> (~count & 31u));
    return select(vec2u(low, high), vec2u(0u, low), count >= 32u);
}

fn u64_shr(x: vec2u, count: u32) -> vec2u {
    let high = x.y >> (count & 31u);
    let low = (x.x >> (count & 31u)) | ((x.y << 1u) << (~count & 31u));
    return select(vec2u(low, high), vec2u(high, 0u), count >= 32u);
}

fn i64_shr(x: vec2u, count: u32) -> vec2u {
    let sign = vec2u(u32(i32(x.y) >> 31u));
    return u64_shr(x ^ sign, count) ^ sign;
}

// Negates `x` if the top bit of `sign` is set.
fn i64_apply_sign(x: vec2u, sign: u32) -> vec2u {
    return select(x, u64_sub(vec2u(), x), sign >= 0x80000000u);
}

fn u64_count_leading_zeros(x: vec2u) -> u32 {
    return select(countLeadingZeros(x.y), 32u + countLeadingZeros(x.x), x.y == 0u);
}

fn u64_div(a: vec2u, b: vec2u) -> vec2u {
    if (a.y | b.y) == 0u {
        return vec2u(a.x / max(b.x, 1u), 0u);
    }
    var remainder = a;
    var quotient = vec2u();
    for (var bit = 63i; bit >= 0i; bit--) {
        if !u64_lt(u64_shr(remainder, u32(bit)), b) {
            remainder = u64_sub(remainder, u64_shl(b, u32(bit)));
            quotient |= u64_shl(vec2u(1u, 0u), u32(bit));
        }
    }
    return quotient;
}

fn i64_div(a: vec2u, b: vec2u) -> vec2u {
    return i64_apply_sign(u64_div(i64_apply_sign(a, a.y), i64_apply_sign(b, b.y)), a.y ^ b.y);
}

// Rounds `significand * 2^exponent` to nearest even, in the format that has `fraction_bits` and
// `bias`, and returns its bits without a sign.
fn round_to_float(significand: vec2u, exponent: i32, fraction_bits: u32, bias: i32) -> vec2u {
    let zeros = u64_count_leading_zeros(significand);
    let normalized = u64_shl(significand, zeros & 63u);
    let biased = exponent - i32(zeros) + 63i + bias;
    let dropped = 63u - fraction_bits + u32(max(1i - biased, 0i));
    let kept = u64_shr(u64_shr(normalized, 1u), (dropped - 1u) & 63u);
    let rest = u64_shl(normalized, (64u - dropped) & 63u);
    let rounds_up = u64_lt(vec2u(0u, 0x80000000u), rest | vec2u(kept.x & 1u, 0u));
    let is_infinite = biased > 2i * bias;
    let field = select(max(biased, 1i) - 1i, 2i * bias + 1i, is_infinite);
    let fraction = select(u64_add(kept, vec2u(u32(rounds_up), 0u)), vec2u(), is_infinite);
    let bits = u64_add(u64_shl(vec2u(u32(field), 0u), fraction_bits), fraction);
    return select(bits, vec2u(), (zeros == 64u) | (dropped > 64u));
}

// The result has the top bit of `sign`.
fn round_to_f64(sign: u32, significand: vec2u, exponent: i32) -> vec2u {
    return round_to_float(significand, exponent, 52u, 1023i) | vec2u(0u, sign & 0x80000000u);
}

fn round_to_f32(sign: u32, significand: vec2u, exponent: i32) -> f32 {
    return bitcast<f32>(round_to_float(significand, exponent, 23u, 127i).x | (sign & 0x80000000u));
}

fn f64_abs(x: vec2u) -> vec2u {
    return vec2u(x.x, x.y & 0x7fffffffu);
}

fn f64_neg(x: vec2u) -> vec2u {
    return vec2u(x.x, x.y ^ 0x80000000u);
}

fn f64_is_zero(x: vec2u) -> bool {
    return (x.x | (x.y << 1u)) == 0u;
}

fn f64_is_finite(x: vec2u) -> bool {
    return (x.y & 0x7fffffffu) < 0x7ff00000u;
}

fn f64_is_number(x: vec2u) -> bool {
    return ((x.y & 0x7fffffffu) | u32(x.x != 0u)) <= 0x7ff00000u;
}

// A finite f64 has the magnitude `significand * 2^exponent`.
fn f64_significand(x: vec2u) -> vec2u {
    return vec2u(x.x, (x.y & 0xfffffu) | select(0x100000u, 0u, (x.y & 0x7ff00000u) == 0u));
}

fn f64_exponent(x: vec2u) -> i32 {
    return max(i32((x.y >> 20u) & 0x7ffu), 1i) - 1075i;
}

fn f64_from_f32(x: f32) -> vec2u {
    let bits = bitcast<u32>(x);
    let magnitude = bits & 0x7fffffffu;
    // A subnormal is its bits, as an integer, times 2^-149.
    let is_subnormal = magnitude < 0x800000u;
    let normal = select(magnitude, bitcast<u32>(f32(magnitude)), is_subnormal);
    let rebias = select(select(896u, 747u, is_subnormal), 1792u, magnitude >= 0x7f800000u);
    let high = select((normal >> 3u) + (rebias << 20u), 0u, magnitude == 0u);
    return vec2u(normal << 29u, high | (bits & 0x80000000u));
}

fn f32_from_f64(x: vec2u) -> f32 {
    let rounded = round_to_f32(x.y, f64_significand(x), f64_exponent(x));
    return select(f32_from_bits(0x7fc00000u), rounded, f64_is_number(x));
}

// Truncates `x`, which must fit in an i64 or a u64.
fn i64_from_f64(x: vec2u) -> vec2u {
    let exponent = f64_exponent(x);
    let shifted_left = u64_shl(f64_significand(x), u32(exponent) & 63u);
    let shifted_right = u64_shr(f64_significand(x), min(u32(-exponent), 63u));
    return i64_apply_sign(select(shifted_left, shifted_right, exponent < 0i), x.y);
}
