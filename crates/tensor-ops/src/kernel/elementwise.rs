//! Elementwise kernels of every dtype. Operands have the output's shape, and one of them may be the
//! output itself.

use tensor_core::{DType, Result, TensorView, TensorViewMut};

use super::dtypes::require_supported_dtype;
use super::{complex, integer};
use crate::op::{BinaryOp, CompareOp, UnaryOp};
use crate::region::{ElementwiseOp, apply_elementwise};

/// Computes `out = op(x)`.
pub fn unary(op: UnaryOp, x: &TensorView, out: &mut TensorViewMut) -> Result<()> {
    require_supported_dtype(op.supports(x.dtype()), op.name(), x.dtype())?;
    out.dtype().require_dtype(op.name(), x.dtype())?;
    if x.dtype().is_float() {
        return apply_elementwise(ElementwiseOp::Unary(op), std::slice::from_ref(x), out);
    }
    if x.dtype().is_complex() {
        complex::apply_unary(op, x, out)
    } else {
        integer::apply_unary(op, x, out)
    }
}

/// Computes `out = op(a, b)`. A zero integer divisor or a negative integer exponent is rejected
/// before any write.
pub fn binary(op: BinaryOp, a: &TensorView, b: &TensorView, out: &mut TensorViewMut) -> Result<()> {
    require_supported_dtype(op.supports(a.dtype()), op.name(), a.dtype())?;
    b.dtype().require_dtype(op.name(), a.dtype())?;
    out.dtype().require_dtype(op.name(), a.dtype())?;
    if a.dtype().is_float() {
        return apply_elementwise(ElementwiseOp::Binary(op), &[a.clone(), b.clone()], out);
    }
    if a.dtype().is_complex() {
        return complex::apply_binary(op, [a, b], out);
    }
    integer::apply_binary(op, [a, b], out)
}

/// Computes `out = op(a, b)`, as bools.
pub fn compare(
    op: CompareOp,
    a: &TensorView,
    b: &TensorView,
    out: &mut TensorViewMut,
) -> Result<()> {
    b.dtype().require_dtype(op.name(), a.dtype())?;
    out.dtype().require_dtype(op.name(), DType::Bool)?;
    if a.dtype().is_float() {
        return apply_elementwise(ElementwiseOp::Compare(op), &[a.clone(), b.clone()], out);
    }
    if a.dtype().is_complex() {
        return complex::apply_compare(op, [a, b], out);
    }
    integer::apply_compare(op, [a, b], out)
}

/// Computes `out = if condition { a } else { b }`.
pub fn select(
    condition: &TensorView,
    a: &TensorView,
    b: &TensorView,
    out: &mut TensorViewMut,
) -> Result<()> {
    condition.dtype().require_dtype("select", DType::Bool)?;
    b.dtype().require_dtype("select", a.dtype())?;
    out.dtype().require_dtype("select", a.dtype())?;
    if a.dtype().is_float() {
        return apply_elementwise(
            ElementwiseOp::Select,
            &[condition.clone(), a.clone(), b.clone()],
            out,
        );
    }
    if a.dtype().is_complex() {
        return complex::select([condition, a, b], out);
    }
    integer::select([condition, a, b], out)
}
