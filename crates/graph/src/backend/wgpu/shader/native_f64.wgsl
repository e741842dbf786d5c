// f64 arithmetic on an adapter that has it. `emulated_f64.wgsl` defines the same operations.

fn to_native(x: vec2u) -> f64 {
    return bitcast<f64>(u64(x.x) | (u64(x.y) << 32u));
}

// Like `opaque`, this hides the value from the compiler.
fn from_native(x: f64) -> vec2u {
    let bits = bitcast<u64>(x);
    return vec2u(u32(bits), u32(bits >> 32u) ^ zero);
}

fn f64_add(a: vec2u, b: vec2u) -> vec2u {
    return from_native(to_native(a) + to_native(b));
}

fn f64_mul(a: vec2u, b: vec2u) -> vec2u {
    return from_native(to_native(a) * to_native(b));
}

fn f64_fma(a: vec2u, b: vec2u, c: vec2u) -> vec2u {
    return from_native(fma(to_native(a), to_native(b), to_native(c)));
}

fn f64_div(a: vec2u, b: vec2u) -> vec2u {
    return from_native(to_native(a) / to_native(b));
}

fn f64_sqrt(x: vec2u) -> vec2u {
    return from_native(sqrt(to_native(x)));
}

fn f64_from_i32(x: i32) -> vec2u {
    return from_native(f64(x));
}

fn f64_lt(a: vec2u, b: vec2u) -> bool {
    return to_native(a) < to_native(b);
}

fn f64_eq(a: vec2u, b: vec2u) -> bool {
    return to_native(a) == to_native(b);
}
