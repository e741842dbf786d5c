//! Legalizes the types of the kernel IR, and renders its arithmetic.
//!
//! | dtype | WGSL |
//! | --- | --- |
//! | integers of up to 32 bits | `i32` or `u32`, sign- or zero-extended |
//! | f16, bf16 | their bits in a `u32` |
//! | i64, u64, f64, c64 | their bits in a `vec2u`, on which `prelude.wgsl` computes |
//! | c128 | its bits in a `vec4u` |

use tensor_core::DType::{self, BF16, Bool, C64, C128, F16, F32, F64, I8, I16, I32, I64, U32, U64};
use tensor_core::{bf16, f16};

use crate::backend::gpu::ir::{Atom, AtomKind, Type};
use crate::backend::wgpu::adapter::Capabilities;
use crate::ir::{BinaryOp, CompareOp, UnaryOp};

pub(super) fn get_dtype(ty: Type) -> DType {
    if let Type::Scalar(dtype) = ty { dtype } else { I32 }
}

pub(super) fn get_type_name(ty: Type) -> &'static str {
    match get_dtype(ty) {
        Bool => "bool",
        F32 => "f32",
        I8 | I16 | I32 => "i32",
        I64 | U64 | F64 | C64 => "vec2u",
        C128 => "vec4u",
        _ => "u32",
    }
}

pub(super) fn format_atom(Atom { ty, kind }: Atom) -> String {
    let dtype = get_dtype(ty);
    match kind {
        AtomKind::Integer(value) if dtype.is_float() => format_float(dtype, value as f64),
        AtomKind::Integer(value) => format_bits(dtype, value.cast_unsigned()),
        AtomKind::Float(bits) => format_float(dtype, f64::from_bits(bits)),
        AtomKind::Argument(index) => format!("a{index}"),
        AtomKind::Thread => "thread".into(),
        AtomKind::Block => "block".into(),
        AtomKind::KeyWord(index) => format!("key{index}"),
        AtomKind::Register(index) => format!("r{index}"),
    }
}

fn format_float(dtype: DType, value: f64) -> String {
    match dtype {
        F32 if (value as f32).is_normal() => format!("({:e}f)", value as f32),
        F32 => format!("f32_from_bits({:#x}u)", (value as f32).to_bits()),
        // The compiler would simplify arithmetic on these without regard to NaN.
        F64 if !value.is_normal() => {
            format!("({} ^ vec2u(zero))", format_bits(F64, value.to_bits()))
        }
        F64 => format_bits(F64, value.to_bits()),
        F16 => format_bits(F16, f16::from_f64(value).to_bits().into()),
        BF16 => format_bits(BF16, bf16::from_f64(value).to_bits().into()),
        Bool => (value != 0.0).to_string(),
        U64 => format_bits(U64, value as u64),
        _ => format_bits(dtype, (value as i64).cast_unsigned()),
    }
}

fn format_bits(dtype: DType, bits: u64) -> String {
    let unused_bits = 32 - 8 * dtype.size().min(4);
    match get_type_name(dtype.into()) {
        "bool" => (bits != 0).to_string(),
        "i32" => format!("i32({})", (bits as i32) << unused_bits >> unused_bits),
        "u32" => format!("{}u", (bits as u32) << unused_bits >> unused_bits),
        "vec2u" => format!("vec2u({:#x}u, {:#x}u)", bits as u32, bits >> 32),
        name => format!("{name}()"),
    }
}

/// Returns the value of `dtype` that is stored in the low bits of `words`.
pub(super) fn decode_words(dtype: DType, words: &[String]) -> String {
    let (word, bits) = (&words[0], 8 * dtype.size());
    match (get_type_name(dtype.into()), bits) {
        ("bool", _) => format!("(({word} & 255u) != 0u)"),
        ("f32", _) => format!("bitcast<f32>({word})"),
        ("i32", ..32) => format!("(i32({word} << {0}u) >> {0}u)", 32 - bits),
        ("u32", ..32) => format!("({word} & {}u)", (1 << bits) - 1),
        (name, _) => format!("{name}({})", words.join(", ")),
    }
}

/// Returns the words that store `value`. Any unused bits are zero.
pub(super) fn encode_words(dtype: DType, value: &str) -> Vec<String> {
    match dtype {
        F32 => vec![format!("bitcast<u32>({value})")],
        I8 | I16 => vec![format!("(u32({value}) & {}u)", (1 << (8 * dtype.size())) - 1)],
        _ if dtype.size() > 4 => (0..dtype.size() / 4).map(|x| format!("{value}[{x}]")).collect(),
        _ => vec![format!("u32({value})")],
    }
}

/// Converts the integer `value` of 32 bits to `dtype`, which has at most as many.
fn truncate_integer(dtype: DType, value: String) -> String {
    match dtype {
        Bool => format!("(u32({value}) != 0u)"),
        _ => decode_words(dtype, &[format!("u32({value})")]),
    }
}

pub(super) fn format_unary(op: UnaryOp, dtype: DType, x: &str, device: &Capabilities) -> String {
    use UnaryOp::*;
    match (op, dtype) {
        (Not, Bool) => format!("!{x}"),
        (Not, I64 | U64) => format!("~{x}"),
        (Not, _) => truncate_integer(dtype, format!("~{x}")),
        (Neg, F32) => format!("bitcast<f32>(bitcast<u32>({x}) ^ 0x80000000u)"),
        (Neg, I32) => format!("-{x}"),
        (Sqrt, F32) if device.has_approximate_division => format!("f32_refined_sqrt({x})"),
        (Abs | Ceil | Floor | Round | Sqrt, F32) => format!("{}({x})", op.name()),
        _ => format!("{dtype}_{}({x})", op.name()),
    }
}

pub(super) fn format_binary(
    op: BinaryOp,
    ty: Type,
    [a, b]: [&str; 2],
    device: &Capabilities,
) -> String {
    use BinaryOp::*;
    let dtype = get_dtype(ty);
    let symbol = match op {
        Add => "+",
        Sub => "-",
        Mul => "*",
        Div => "/",
        Rem if !dtype.is_float() => "%",
        And => "&",
        Or => "|",
        Xor => "^",
        _ => return format!("{dtype}_{}({a}, {b})", op.name()),
    };
    match (op, dtype) {
        (Div, F32) if device.has_approximate_division => format!("f32_refined_div({a}, {b})"),
        (_, F32) => format!("opaque({a} {symbol} {b})"),
        (Sub, F64) => format!("f64_add({a}, f64_neg({b}))"),
        (_, F64) | (Div, I64) => format!("{dtype}_{}({a}, {b})", op.name()),
        (Add | Sub | Mul | Div, I64 | U64) => format!("u64_{}({a}, {b})", op.name()),
        (Rem, I64 | U64) => format!("u64_sub({a}, u64_mul({dtype}_div({a}, {b}), {b}))"),
        // A constant divisor of 0 is a compile error, even in code that never runs.
        (Div | Rem, _) if matches!(b, "i32(0)" | "0u") => b.into(),
        // Unsigned division is cheaper.
        (Div | Rem, _) if ty == Type::Index => format!("i32(u32({a}) {symbol} u32({b}))"),
        (And | Or, _) | (_, I32 | U32 | I64 | U64) => format!("{a} {symbol} {b}"),
        _ => truncate_integer(dtype, format!("i32({a}) {symbol} i32({b})")),
    }
}

pub(super) fn format_shift(is_left: bool, dtype: DType, [x, count]: [&str; 2]) -> String {
    match (dtype, is_left) {
        (I64 | U64, true) => format!("u64_shl({x}, {count}.x & 63u)"),
        (I64 | U64, false) => format!("{dtype}_shr({x}, {count}.x & 63u)"),
        (_, true) => truncate_integer(dtype, format!("{x} << u32({count})")),
        (_, false) => format!("({x} >> u32({count}))"),
    }
}

pub(super) fn format_comparison(op: CompareOp, operands: [Atom; 2]) -> String {
    use CompareOp::*;
    let (dtype, [a, b]) = (get_dtype(operands[0].ty), operands.map(format_atom));
    let less = |a: &str, b: &str| match dtype {
        I64 | U64 | F64 => format!("{dtype}_lt({a}, {b})"),
        Bool => format!("(!{a} & {b})"),
        _ => format!("(({a}) < ({b}))"),
    };
    let mut test = match (op, dtype) {
        (Eq | Ne, _) if a == b => "true".into(),
        (Eq | Ne, F64) => format!("f64_eq({a}, {b})"),
        (Eq | Ne, I64 | U64) => format!("all({a} == {b})"),
        (Eq | Ne, _) => format!("({a} == {b})"),
        (Lt, _) => less(&a, &b),
        (Gt, _) => less(&b, &a),
        (Le, _) => format!("!{}", less(&b, &a)),
        (Ge, _) => format!("!{}", less(&a, &b)),
    };
    for operand in &operands[usize::from(a == b)..] {
        let is_number = matches!(operand.kind, AtomKind::Float(x) if !f64::from_bits(x).is_nan());
        if dtype.is_float() && !is_number {
            test += &format!(" & {dtype}_is_number({})", format_atom(*operand));
        }
    }
    if op == Ne { format!("!({test})") } else { test }
}

/// Converts `x` as a C cast does.
pub(super) fn format_conversion([from, to]: [DType; 2], x: &str) -> String {
    let via = |middle| format_conversion([middle, to], &format_conversion([from, middle], x));
    match (from, to) {
        _ if from == to => x.into(),
        (BF16, F32) => format!("bitcast<f32>({x} << 16u)"),
        (F16, F32) | (F32, F16 | BF16 | F64) | (F64, F32) | (I32, F64) | (F64, I64) => {
            format!("{to}_from_{from}({x})")
        }
        (F32, Bool) => format!("((bitcast<u32>({x}) << 1u) != 0u)"),
        (F64, Bool) => format!("!f64_is_zero({x})"),
        (I64 | U64, Bool) => format!("any({x} != vec2u())"),
        (F32, U32) => format!("u32({x})"),
        (F32, I64 | U64) => via(F64),
        (F64, _) | (U32, F64) => via(I64),
        (I64, F32 | F64) => format!("round_to_{to}({x}.y, i64_apply_sign({x}, {x}.y), 0i)"),
        (U64, F32 | F64) => format!("round_to_{to}(0u, {x}, 0i)"),
        (I64 | U64, I64 | U64) => x.into(),
        (I64 | U64, _) => truncate_integer(to, format!("{x}.x")),
        (I8 | I16 | I32, I64 | U64) => format!("vec2u(u32({x}), u32({x} >> 31u))"),
        (_, I64 | U64) => format!("vec2u(u32({x}), 0u)"),
        (_, F64) => via(I32),
        (_, F32) => format!("f32({x})"),
        (F32, _) => truncate_integer(to, format!("i32({x})")),
        _ => truncate_integer(to, x.into()),
    }
}
