//! Elementwise operations, with broadcasting.

use tensor_core::{DType, Element, Error, Result, Shape, Tensor, TensorView};

use super::TensorOps;
use super::operand::{CowTensor, Value};
use super::output::Output;
use crate::kernel::{self, BinaryOp, CompareOp, UnaryOp, require_supported_dtype};
use crate::prepared::select_compute_dtype;
use crate::region::{ElementwiseOp, run_elementwise_region};

/// Broadcasts `operands` to their common shape.
pub(super) fn broadcast_operands<'a, const N: usize>(
    op: &'static str,
    mut operands: [TensorView<'a>; N],
) -> Result<[TensorView<'a>; N]> {
    if operands.iter().all(|operand| operand.shape() == operands[0].shape()) {
        return Ok(operands);
    }
    let common = operands.iter().try_fold(Shape::default(), |shape, x| shape.broadcast(x.shape()));
    let common = common.map_err(|_| {
        let shapes = operands.each_ref().map(|operand| &operand.shape()[..]);
        Error::shape(op, "dimensions must be equal or 1, aligned from the last axis", &shapes)
    })?;
    for operand in &mut operands {
        *operand = operand.broadcast_to(&common)?;
    }
    Ok(operands)
}

pub(super) fn apply_unary(op: UnaryOp, x: &TensorView, out: &mut Output) -> Result<()> {
    if op == UnaryOp::Abs && x.dtype().is_complex() {
        return out.store_result(x.real()?.hypot(x.imag()?)?);
    }
    out.write_elementwise(x.dtype(), x.shape(), |out| kernel::unary(op, x, out))
}

pub(super) fn apply_binary(
    op: BinaryOp,
    x: &TensorView,
    other: Value,
    out: &mut Output,
) -> Result<()> {
    require_supported_dtype(op.supports(x.dtype()), out.op, x.dtype())?;
    // Casting the literal to f16 or bf16 would round it, or overflow.
    let needs_f32 = x.dtype().is_half() && matches!(other, Value::Literal(_));
    let other = other.coerce_to_dtype(out.op, if needs_f32 { DType::F32 } else { x.dtype() })?;
    let operands @ [a, b] = &broadcast_operands(out.op, [x.view(), other.view()])?;
    out.write_elementwise(a.dtype(), a.shape(), |out| match needs_f32 {
        true => crate::region::apply_elementwise(ElementwiseOp::Binary(op), operands, out),
        false => kernel::binary(op, a, b, out),
    })
}

pub(super) fn apply_compare(
    op: CompareOp,
    x: &TensorView,
    other: Value,
    out: &mut Output,
) -> Result<()> {
    let other = other.coerce_to_dtype(out.op, x.dtype())?;
    let [a, b] = broadcast_operands(out.op, [x.view(), other.view()])?;
    out.write_elementwise(DType::Bool, a.shape(), |out| kernel::compare(op, &a, &b, out))
}

pub(super) fn select(
    condition: &TensorView,
    on_true: Value,
    on_false: Value,
    out: &mut Output,
) -> Result<()> {
    let dtype = match (&on_true, &on_false) {
        (Value::Tensor(tensor), _) | (_, Value::Tensor(tensor)) => tensor.dtype(),
        (Value::Literal(on_true), Value::Literal(on_false)) => {
            on_true.common_literal_dtype(*on_false)
        }
    };
    let (on_true, on_false) =
        (on_true.coerce_to_dtype(out.op, dtype)?, on_false.coerce_to_dtype(out.op, dtype)?);
    let [condition, on_true, on_false] =
        broadcast_operands(out.op, [condition.view(), on_true.view(), on_false.view()])?;
    out.write_elementwise(dtype, on_true.shape(), |out| {
        kernel::select(&condition, &on_true, &on_false, out)
    })
}

pub(super) fn clamp(x: &TensorView, low: Value, high: Value, out: &mut Output) -> Result<()> {
    let (low, high) =
        (low.coerce_to_dtype(out.op, x.dtype())?, high.coerce_to_dtype(out.op, x.dtype())?);
    let op = out.op;
    let operands @ [x, low, high] = &broadcast_operands(op, [x.view(), low.view(), high.view()])?;
    out.write_elementwise(x.dtype(), x.shape(), |out| {
        let Ok(dtype) = select_compute_dtype(op, x.dtype()) else {
            kernel::binary(BinaryOp::Max, x, low, out)?;
            return out.in_place().minimum(high);
        };
        run_elementwise_region(op, dtype, operands, out, &|region, values| {
            let max = region.apply(ElementwiseOp::Binary(BinaryOp::Max), &values[..2]);
            region.apply(ElementwiseOp::Binary(BinaryOp::Min), &[max, values[2]])
        })
    })
}

pub(super) fn add_scaled(x: &TensorView, alpha: f64, other: Value, out: &mut Output) -> Result<()> {
    require_supported_dtype(x.dtype() != DType::Bool, out.op, x.dtype())?;
    let op = out.op;
    let Ok(dtype) = select_compute_dtype(op, x.dtype()) else {
        let other = other.coerce_to_dtype(op, x.dtype())?;
        return apply_binary(BinaryOp::Add, x, Value::Tensor(other.view().mul(alpha)?.view()), out);
    };
    let is_literal = matches!(other, Value::Literal(_));
    let other = other.coerce_to_dtype(op, if is_literal { dtype } else { x.dtype() })?;
    let operands = broadcast_operands(op, [x.view(), other.view()])?;
    out.write_elementwise(x.dtype(), operands[0].shape(), |out| {
        run_elementwise_region(op, dtype, &operands, out, &|region, values| {
            let alpha = region.literal(alpha);
            let scaled = region.apply(ElementwiseOp::Binary(BinaryOp::Mul), &[values[1], alpha]);
            region.apply(ElementwiseOp::Binary(BinaryOp::Add), &[values[0], scaled])
        })
    })
}

pub(super) fn cube(x: &TensorView, out: &mut Output) -> Result<()> {
    require_supported_dtype(x.dtype() != DType::Bool, out.op, x.dtype())?;
    let Ok(dtype) = select_compute_dtype(out.op, x.dtype()) else {
        return apply_binary(BinaryOp::Mul, x, Value::Tensor(x.square()?.view()), out);
    };
    out.write_elementwise(x.dtype(), x.shape(), |out| {
        run_elementwise_region("cube", dtype, &[x.view()], out, &|region, values| {
            let square = region.apply(ElementwiseOp::Unary(UnaryOp::Square), values);
            region.apply(ElementwiseOp::Binary(BinaryOp::Mul), &[square, values[0]])
        })
    })
}

pub(super) fn is_finite(x: &TensorView, out: &mut Output) -> Result<()> {
    if x.dtype().is_complex() {
        return out.store_result(x.real()?.is_finite()?.and(x.imag()?.is_finite()?)?);
    } else if !x.dtype().is_float() {
        return apply_compare(CompareOp::Eq, x, Value::Tensor(x.view()), out);
    }
    apply_compare(CompareOp::Lt, &x.abs()?.view(), Value::Literal(f64::INFINITY.into()), out)
}

pub(super) fn map_elements<T: Element, U: Element>(
    x: &TensorView,
    f: impl FnMut(T) -> U,
    out: &mut Output,
) -> Result<()> {
    x.dtype().require_dtype(out.op, T::DTYPE)?;
    let contiguous = if x.is_contiguous() {
        CowTensor::from_view(x)
    } else {
        CowTensor::Owned(kernel::cast(x, T::DTYPE)?)
    };
    let mut results = Vec::new();
    let bytes = x.shape().byte_count(U::DTYPE)?;
    results.try_reserve_exact(x.len()).map_err(|_| Error::out_of_memory(bytes))?;
    results.extend(contiguous.view().as_slice()?.iter().copied().map(f));
    out.store_result(Tensor::from_vec(results, x.shape())?)
}
