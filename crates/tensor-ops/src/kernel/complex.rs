//! Kernels for complex dtypes. Linear ops process the real and imaginary parts independently.

use bytemuck::Pod;
use num_complex::Complex64 as Wide;
use tensor_core::{DType, Element, Error, Result, TensorView, TensorViewMut, c64, c128};

use super::dtypes::{cast_element, require_supported_dtype};
use super::tiles::{map_elements, zip_elements};
use super::{cast, create_with_kernel, matmul_any_dtype};
use crate::op::{BinaryOp, CompareOp, UnaryOp};

/// Evaluates `$body` with `$complex` bound to the Rust type of a complex dtype.
macro_rules! with_complex {
    ($dtype:expr, $complex:ident => $body:expr) => {
        tensor_core::with_element!(@match $dtype, $complex, $body, C64 c64, C128 c128)
    };
}

#[inline(always)]
fn to_complex64(z: impl Element) -> Wide {
    let c128 { re, im } = cast_element(z);
    Wide { re, im }
}

#[inline(always)]
fn from_complex64<T: Element>(Wide { re, im }: Wide) -> T {
    cast_element(c128 { re, im })
}

/// Calls a kernel that is linear in `x` on the real parts, and then on the imaginary ones.
pub(super) fn apply_to_real_and_imag(
    x: &TensorView,
    out: &mut TensorViewMut,
    kernel: impl Fn(&TensorView, &mut TensorViewMut) -> Result<()>,
) -> Result<()> {
    kernel(&x.real()?, &mut out.reborrow().real()?)?;
    kernel(&x.imag()?, &mut out.reborrow().imag()?)
}

/// Computes `out = re + im * i`.
pub fn complex_from_parts(re: &TensorView, im: &TensorView, out: &mut TensorViewMut) -> Result<()> {
    match out.dtype() {
        DType::C64 => zip_elements("complex", [re, im], out, c64::new),
        _ => zip_elements("complex", [re, im], out, c128::new),
    }
}

pub(super) fn apply_unary(op: UnaryOp, x: &TensorView, out: &mut TensorViewMut) -> Result<()> {
    let function: fn(Wide) -> Wide = match op {
        UnaryOp::Neg => |z| -z,
        UnaryOp::Sign => |z| if z == Wide::ZERO { z } else { rescale(z).0 / rescale(z).0.norm() },
        UnaryOp::Square => |z| Wide::new((z.re - z.im) * (z.re + z.im), z.re * z.im * 2.0),
        UnaryOp::Recip => |z| divide(Wide::ONE, z),
        UnaryOp::Sqrt => sqrt,
        UnaryOp::Rsqrt => |z| divide(Wide::ONE, sqrt(z)),
        UnaryOp::Exp => exp,
        UnaryOp::Log => log,
        UnaryOp::Sin => |z| swap_real_and_imag(sinh(swap_real_and_imag(z))),
        UnaryOp::Cos => |z| cosh(swap_real_and_imag(z)).conj(),
        UnaryOp::Tan => |z| swap_real_and_imag(tanh(swap_real_and_imag(z))),
        UnaryOp::Sinh => sinh,
        UnaryOp::Cosh => cosh,
        UnaryOp::Tanh => tanh,
        _ => return Err(Error::UnsupportedDType { op: op.name(), dtype: x.dtype() }),
    };
    with_complex!(x.dtype(), T => {
        map_elements(op.name(), x, out, |z: T| from_complex64(function(to_complex64(z))))
    })
}

pub(super) fn apply_binary(
    op: BinaryOp,
    ab: [&TensorView; 2],
    out: &mut TensorViewMut,
) -> Result<()> {
    fn apply_binary_typed<T: Element + Pod>(
        op: BinaryOp,
        ab: [&TensorView; 2],
        out: &mut TensorViewMut,
    ) -> Result<()> {
        macro_rules! apply {
            ($function:expr) => {
                zip_elements(op.name(), ab, out, |a: T, b| {
                    from_complex64::<T>($function(to_complex64(a), to_complex64(b)))
                })
            };
        }
        match op {
            BinaryOp::Add => apply!(std::ops::Add::add),
            BinaryOp::Sub => apply!(std::ops::Sub::sub),
            BinaryOp::Mul => apply!(std::ops::Mul::mul),
            BinaryOp::Div => apply!(divide),
            BinaryOp::Pow => apply!(power),
            _ => Err(Error::UnsupportedDType { op: op.name(), dtype: T::DTYPE }),
        }
    }
    with_complex!(out.dtype(), T => apply_binary_typed::<T>(op, ab, out))
}

pub(super) fn apply_compare(
    op: CompareOp,
    ab: [&TensorView; 2],
    out: &mut TensorViewMut,
) -> Result<()> {
    let (dtype, is_eq) = (ab[0].dtype(), op == CompareOp::Eq);
    require_supported_dtype(is_eq || op == CompareOp::Ne, op.name(), dtype)?;
    with_complex!(dtype, T => {
        zip_elements(op.name(), ab, out, |a: T, b| u8::from((a == b) == is_eq))
    })
}

pub(super) fn select([condition, a, b]: [&TensorView; 3], out: &mut TensorViewMut) -> Result<()> {
    super::select(condition, &a.real()?, &b.real()?, &mut out.reborrow().real()?)?;
    super::select(condition, &a.imag()?, &b.imag()?, &mut out.reborrow().imag()?)
}

/// Multiplies complex matrices with four real matmuls on contiguous copies of the components.
pub(super) fn matmul([a, b]: [&TensorView; 2], beta: f64, out: &mut TensorViewMut) -> Result<()> {
    let dtype = a.dtype().real();
    let parts =
        |z: &TensorView| Ok::<_, Error>([cast(&z.real()?, dtype)?, cast(&z.imag()?, dtype)?]);
    let ([a, ai], [b, bi]) = (parts(a)?, parts(b)?);
    let re = create_with_kernel(dtype, out.shape(), |out| {
        matmul_any_dtype(&ai.view(), &bi.view(), 0.0, out)?;
        matmul_any_dtype(&a.view(), &b.view(), -1.0, out)
    })?;
    let im = create_with_kernel(dtype, out.shape(), |out| {
        matmul_any_dtype(&ai.view(), &b.view(), 0.0, out)?;
        matmul_any_dtype(&a.view(), &bi.view(), 1.0, out)
    })?;
    if beta == 0.0 {
        return complex_from_parts(&re.view(), &im.view(), out);
    }
    let new = create_with_kernel(out.dtype(), out.shape(), |out| {
        complex_from_parts(&re.view(), &im.view(), out)
    })?;
    let old = cast(&out.view(), out.dtype())?;
    with_complex!(out.dtype(), T => zip_elements("matmul", [&old.view(), &new.view()], out, |old: T, new| {
        from_complex64::<T>(to_complex64(old) * beta + to_complex64(new))
    }))
}

/// Divides `a` by `b`, scaling `b` first so that its squared norm cannot overflow or underflow.
fn divide(a: Wide, b: Wide) -> Wide {
    if b.im == 0.0 {
        return a / b.re;
    }
    // With parts of at most 0.5, no sum of two products overflows.
    let unit = b / b.re.abs().max(b.im.abs()) * 0.5;
    a * unit.conj() / (b.re * unit.re + b.im * unit.im)
}

fn swap_real_and_imag(z: Wide) -> Wide {
    Wide::new(z.im, z.re)
}

/// Returns `z * scale` and `scale`, a power of 4 that keeps the magnitude in the normal range.
fn rescale(z: Wide) -> (Wide, f64) {
    let scale = match z.re.abs().max(z.im.abs()) {
        1e300.. => 0.25,
        ..1e-300 => 4_f64.powi(32),
        _ => 1.0,
    };
    (z * scale, scale)
}

/// Returns `function(x) * weight`, where `function` grows like `exp(growth)`. It overflows only if
/// the product does, and is 0 if `weight` is 0.
fn multiply_exponential(function: fn(f64) -> f64, x: f64, growth: f64, weight: f64) -> f64 {
    match function(x) {
        value if value.is_finite() => value * weight,
        _ if weight == 0.0 => weight,
        _ => function(0.5 * x) * weight * (0.5 * growth).exp(),
    }
}

fn exp(Wide { re: x, im: y }: Wide) -> Wide {
    let multiply = |weight| multiply_exponential(f64::exp, x, x, weight);
    Wide::new(multiply(y.cos()), multiply(y.sin()))
}

fn sinh(Wide { re: x, im: y }: Wide) -> Wide {
    let multiply = |function, weight| multiply_exponential(function, x, x.abs(), weight);
    Wide::new(multiply(f64::sinh, y.cos()), multiply(f64::cosh, y.sin()))
}

fn cosh(Wide { re: x, im: y }: Wide) -> Wide {
    let multiply = |function, weight| multiply_exponential(function, x, x.abs(), weight);
    Wide::new(multiply(f64::cosh, y.cos()), multiply(f64::sinh, y.sin()))
}

fn log(z: Wide) -> Wide {
    let (scaled, scale) = rescale(z);
    Wide::new(scaled.norm().ln() - scale.ln(), z.arg())
}

/// Computes the larger component by a sum and the other by a quotient, to avoid cancellation.
fn sqrt(z: Wide) -> Wide {
    let (scaled, scale) = rescale(z);
    let large = (0.5 * scaled.norm() + 0.5 * scaled.re.abs()).sqrt() / scale.sqrt();
    let small = if large == 0.0 { z.im } else { z.im / (2.0 * large) };
    if z.re < 0.0 { Wide::new(small.abs(), large.copysign(z.im)) } else { Wide::new(large, small) }
}

/// Computes `tanh` by the addition theorem, whose terms do not overflow.
fn tanh(z: Wide) -> Wide {
    let (t, u) = (z.re.tanh(), z.im.tan());
    divide(Wide::new(t, u), Wide::new(1.0, t * u))
}

fn power(a: Wide, b: Wide) -> Wide {
    match b.im == 0.0 && b.re.fract() == 0.0 && b.re.abs() < 100.0 {
        true if b.re < 0.0 => divide(Wide::ONE, a.powu(-b.re as u32)),
        true => a.powu(b.re as u32),
        false if a == Wide::ZERO && b.re > 0.0 => a,
        false => exp(b * log(a)),
    }
}
