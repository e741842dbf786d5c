//! Elementwise kernels for integers and bools. Sign-agnostic ops are instantiated once per bit
//! width.

use bytemuck::{cast_slice, cast_slice_mut};
use tensor_core::{DType, Element, Error, Result, TensorView, TensorViewMut, with_element};

use super::block::with_bits;
use super::dtypes::cast_element;
use super::index::narrow_broadcast_axes;
use super::tiles::{map_elements, map_tiles, zip_elements};
use crate::op::{BinaryOp, CompareOp, UnaryOp};

/// Evaluates `$body` with `$integer` bound to the dtype's Rust type, which is `u8` for bools.
macro_rules! with_integer {
    ($dtype:expr, $integer:ident => $body:expr) => {
        with_element!(@match $dtype, $integer, $body,
            I8 i8, I16 i16, I32 i32, I64 i64, U8 u8, U16 u16, U32 u32, U64 u64, Bool u8)
    };
}

/// Returns `x < 0`, in a form that unsigned types accept without a warning.
fn is_negative<T: Element>(x: T) -> bool {
    x < T::default()
}

pub(super) fn apply_unary(op: UnaryOp, x: &TensorView, out: &mut TensorViewMut) -> Result<()> {
    let (name, dtype) = (op.name(), x.dtype());
    match op {
        UnaryOp::Not if dtype == DType::Bool => map_elements(name, x, out, |x: u8| x ^ 1),
        UnaryOp::Not => with_bits!(dtype, T => map_elements(name, x, out, |x: T| !x)),
        UnaryOp::Neg => with_bits!(dtype, T => map_elements(name, x, out, T::wrapping_neg)),
        UnaryOp::Square => {
            with_bits!(dtype, T => map_elements(name, x, out, |x: T| x.wrapping_mul(x)))
        }
        UnaryOp::Relu => {
            with_integer!(dtype, T => map_elements(name, x, out, |x: T| x.max(T::default())))
        }
        UnaryOp::Abs => {
            with_integer!(dtype, T => map_elements(name, x, out, |x: T| x.abs_diff(0) as T))
        }
        UnaryOp::Sign => with_integer!(dtype, T => {
            map_elements(name, x, out, |x: T| T::from(x > 0) - T::from(is_negative(x)))
        }),
        // `Ceil`, `Floor` and `Round` are the identity on integers.
        _ => map_elements(name, x, out, |byte: u8| byte),
    }
}

pub(super) fn apply_binary(
    op: BinaryOp,
    ab: [&TensorView; 2],
    out: &mut TensorViewMut,
) -> Result<()> {
    let (name, dtype) = (op.name(), out.dtype());
    check_divisor_or_exponent(op, ab[1])?;
    match op {
        BinaryOp::Add => with_bits!(dtype, T => zip_elements(name, ab, out, T::wrapping_add)),
        BinaryOp::Sub => with_bits!(dtype, T => zip_elements(name, ab, out, T::wrapping_sub)),
        BinaryOp::Mul => with_bits!(dtype, T => zip_elements(name, ab, out, T::wrapping_mul)),
        // Bitwise loops can treat every width as bytes.
        BinaryOp::And => zip_elements(name, ab, out, |a: u8, b| a & b),
        BinaryOp::Or => zip_elements(name, ab, out, |a: u8, b| a | b),
        BinaryOp::Xor => zip_elements(name, ab, out, |a: u8, b| a ^ b),
        BinaryOp::Min => with_integer!(dtype, T => zip_elements(name, ab, out, <T as Ord>::min)),
        BinaryOp::Max => with_integer!(dtype, T => zip_elements(name, ab, out, <T as Ord>::max)),
        BinaryOp::Div => with_integer!(dtype, T => zip_elements(name, ab, out, T::wrapping_div)),
        BinaryOp::Rem => with_integer!(dtype, T => zip_elements(name, ab, out, T::wrapping_rem)),
        BinaryOp::Mod => with_integer!(dtype, T => zip_elements(name, ab, out, |a: T, b| {
            let remainder = a.wrapping_rem(b);
            let signs_differ = is_negative(remainder) != is_negative(b);
            if remainder != 0 && signs_differ { remainder + b } else { remainder }
        })),
        BinaryOp::Pow => {
            with_bits!(dtype, T => zip_elements(name, ab, out, |a: T, b| {
                cast_element::<_, T>(wrapping_pow_u64(cast_element(a), cast_element(b)))
            }))
        }
        _ => Err(Error::UnsupportedDType { op: name, dtype }),
    }
}

/// Rejects zero divisors and negative exponents before any write.
fn check_divisor_or_exponent(op: BinaryOp, b: &TensorView) -> Result<()> {
    if !matches!(op, BinaryOp::Div | BinaryOp::Rem | BinaryOp::Mod | BinaryOp::Pow) {
        return Ok(());
    }
    let is_power = op == BinaryOp::Pow;
    let b = narrow_broadcast_axes(b)?;
    let first_invalid = with_integer!(b.dtype(), T => {
        let is_invalid = |&b: &T| if is_power { is_negative(b) } else { b == 0 };
        b.iter::<T>()?.find(is_invalid).map(cast_element::<T, i64>)
    });
    match first_invalid {
        None => Ok(()),
        Some(exponent) if is_power => Err(Error::negative_exponent(exponent)),
        Some(_) => Err(Error::DivisionByZero { op: op.name() }),
    }
}

/// Computes `wrapping_pow` with a 64-bit exponent. The standard library's has only 32 bits.
fn wrapping_pow_u64(mut base: u64, mut exponent: u64) -> u64 {
    let mut product = 1_u64;
    while exponent > 0 {
        product = product.wrapping_mul(if exponent & 1 == 1 { base } else { 1 });
        base = base.wrapping_mul(base);
        exponent >>= 1;
    }
    product
}

pub(super) fn apply_compare(
    op: CompareOp,
    ab: [&TensorView; 2],
    out: &mut TensorViewMut,
) -> Result<()> {
    let (name, [a, b]) = (op.name(), ab);
    let inverted = u8::from(matches!(op, CompareOp::Ne | CompareOp::Le | CompareOp::Ge));
    if matches!(op, CompareOp::Eq | CompareOp::Ne) {
        return with_bits!(a.dtype(), T => {
            zip_elements(name, ab, out, |a: T, b| u8::from(a == b) ^ inverted)
        });
    }
    let ordered = if matches!(op, CompareOp::Lt | CompareOp::Ge) { [a, b] } else { [b, a] };
    with_integer!(a.dtype(), T => {
        zip_elements(name, ordered, out, |a: T, b| u8::from(a < b) ^ inverted)
    })
}

pub(super) fn select(inputs: [&TensorView; 3], out: &mut TensorViewMut) -> Result<()> {
    with_bits!(out.dtype(), T => map_tiles("select", inputs, out, &|[condition, a, b], out| {
        let choices = condition.iter().zip(cast_slice::<_, T>(a).iter().zip(cast_slice(b)));
        for (out, (&condition, (&a, &b))) in cast_slice_mut(out).iter_mut().zip(choices) {
            *out = if condition != 0 { a } else { b };
        }
    }))
}
