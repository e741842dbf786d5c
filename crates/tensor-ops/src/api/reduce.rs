//! Reductions, statistics and sorting.

use smallvec::SmallVec;
use tensor_core::{DType, Error, Position, Result, Shape, Tensor, TensorView, TensorViewMut};

use super::operand::CowTensor;
use super::output::Output;
use super::{Axes, TensorOps};
use crate::kernel::{self, Formula, ReduceOp, create_with_kernel, require_supported_dtype};
use crate::prepared::select_compute_dtype;
use crate::region::{RegionValue, evaluate_formula};

/// A reduction's axes, resolved against its operand.
struct Reduction {
    axes: SmallVec<usize, 4>,
    /// The operand's shape with the reduced axes at size 1.
    keepdims_shape: Shape,
    result: Shape,
    /// The number of elements that are reduced into each result.
    count: usize,
}

impl Reduction {
    fn new(op: &'static str, x: &TensorView, requested: &Axes) -> Result<Self> {
        let axes = requested.resolve_sorted(op, x.rank())?;
        let mut keepdims_shape = x.shape().clone();
        axes.iter().for_each(|&axis| keepdims_shape[axis] = 1);
        let result_axes =
            (0..x.rank()).filter(|axis| requested.keeps_dims() || !axes.contains(axis));
        let result = result_axes.map(|axis| keepdims_shape[axis]).collect();
        let count = axes.iter().map(|&axis| x.shape()[axis]).product();
        Ok(Self { axes, keepdims_shape, result, count })
    }

    fn require_non_empty(&self, op: &'static str, x: &TensorView) -> Result<()> {
        let make_error = || Error::shape(op, "the reduced axes must not be empty", &[x.shape()]);
        if self.count == 0 { Err(make_error()) } else { Ok(()) }
    }
}

pub(super) fn reduce(op: ReduceOp, x: &TensorView, axes: &Axes, out: &mut Output) -> Result<()> {
    let reduction = Reduction::new(out.op, x, axes)?;
    if matches!(op, ReduceOp::Min | ReduceOp::Max) && x.dtype() != DType::Bool {
        reduction.require_non_empty(out.op, x)?;
    }
    out.write_with_kernel(op.promote_dtype(x.dtype()), &reduction.result, |out| {
        kernel::reduce(op, x, &mut out.reborrow().reshape(&reduction.keepdims_shape)?)
    })
}

pub(super) fn reduce_bools(
    op: ReduceOp,
    x: &TensorView,
    axes: &Axes,
    out: &mut Output,
) -> Result<()> {
    reduce(op, &CowTensor::from_view(x).cast(DType::Bool)?.view(), axes, out)
}

pub(super) fn max_abs(x: &TensorView, axes: &Axes, out: &mut Output) -> Result<()> {
    require_supported_dtype(x.dtype() != DType::Bool, out.op, x.dtype())?;
    reduce(ReduceOp::Max, &x.abs()?.view(), axes, out)
}

pub(super) fn mean(x: &TensorView, axes: &Axes, out: &mut Output) -> Result<()> {
    if x.dtype().is_complex() {
        return out
            .store_result(x.real()?.mean(axes.clone())?.complex(x.imag()?.mean(axes.clone())?)?);
    }
    let dtype = select_compute_dtype(out.op, x.dtype())?;
    let count = Reduction::new(out.op, x, axes)?.count;
    let total = CowTensor::from_view(x).cast(dtype)?.view().sum(axes.clone())?;
    out.store_result(total.div(count as f64)?.cast(x.dtype())?)
}

type RegionFormula<'a> = Formula<RegionValue<'a>>;
/// A formula of an operand and its reduced axes.
type FormulaOverAxes<'f> = dyn for<'a> Fn(RegionFormula<'a>, &[usize]) -> RegionFormula<'a> + 'f;

/// Reduces floats with `formula`, whose result for empty axes is `empty_result`.
fn reduce_with_formula(
    x: &TensorView,
    axes: &Axes,
    empty_result: f64,
    out: &mut Output,
    formula: &FormulaOverAxes<'_>,
) -> Result<()> {
    let dtype = select_compute_dtype(out.op, x.dtype())?;
    let reduction = Reduction::new(out.op, x, axes)?;
    out.write_with_kernel(x.dtype(), &reduction.result, |out| {
        if x.is_empty() {
            return out.fill(empty_result);
        }
        let mut out = out.reborrow().reshape(&reduction.keepdims_shape)?;
        evaluate_formula(dtype, x, &mut out, &|x| formula(x, &reduction.axes));
        Ok(())
    })
}

/// Normalizes floats along `axis` with `formula`.
fn normalize_with_formula(
    x: &TensorView,
    axis: i64,
    out: &mut Output,
    formula: &FormulaOverAxes<'_>,
) -> Result<()> {
    let (dtype, axis) = (select_compute_dtype(out.op, x.dtype())?, axis.axis(out.op, x.rank())?);
    out.write_with_kernel(x.dtype(), x.shape(), |out| {
        if !x.is_empty() {
            evaluate_formula(dtype, x, out, &|x| formula(x, &[axis]));
        }
        Ok(())
    })
}

pub(super) fn var(x: &TensorView, axes: &Axes, correction: usize, out: &mut Output) -> Result<()> {
    reduce_with_formula(x, axes, f64::NAN, out, &|x, axes| x.variance(axes, correction))
}

pub(super) fn std(x: &TensorView, axes: &Axes, correction: usize, out: &mut Output) -> Result<()> {
    reduce_with_formula(x, axes, f64::NAN, out, &|x, axes| x.std(axes, correction))
}

fn require_positive_order(op: &'static str, p: f64) -> Result<()> {
    if p > 0.0 { Ok(()) } else { Err(Error::invalid(op, format!("`p` must be positive, got {p}"))) }
}

pub(super) fn norm(x: &TensorView, p: f64, axes: &Axes, out: &mut Output) -> Result<()> {
    if x.dtype().is_complex() {
        return norm(&x.abs()?.view(), p, axes, out);
    }
    require_positive_order(out.op, p)?;
    reduce_with_formula(x, axes, 0.0, out, &|x, axes| x.norm(p, axes))
}

pub(super) fn normalize(
    x: &TensorView,
    p: f64,
    axis: i64,
    eps: f64,
    out: &mut Output,
) -> Result<()> {
    require_positive_order(out.op, p)?;
    normalize_with_formula(x, axis, out, &|x, axes| x.normalize(p, axes, eps))
}

pub(super) fn logsumexp(x: &TensorView, axes: &Axes, out: &mut Output) -> Result<()> {
    reduce_with_formula(x, axes, f64::NEG_INFINITY, out, &|x, axes| x.logsumexp(axes))
}

pub(super) fn softmax(x: &TensorView, axis: i64, out: &mut Output) -> Result<()> {
    normalize_with_formula(x, axis, out, &|x, axes| x.softmax(axes))
}

pub(super) fn log_softmax(x: &TensorView, axis: i64, out: &mut Output) -> Result<()> {
    normalize_with_formula(x, axis, out, &|x, axes| x.log_softmax(axes))
}

pub(super) fn arg_reduce(
    op: ReduceOp,
    x: &TensorView,
    axes: &Axes,
    out: &mut Output,
) -> Result<()> {
    let reduction = Reduction::new(out.op, x, axes)?;
    reduction.require_non_empty(out.op, x)?;
    let mut order: Vec<_> = (0..x.rank()).filter(|axis| !reduction.axes.contains(axis)).collect();
    let mut shape: Vec<_> = order.iter().map(|&axis| x.shape()[axis]).collect();
    let last = order.len();
    order.extend(&reduction.axes);
    shape.push(reduction.count);
    let rows = CowTensor::from_view(x).permute(&order)?.reshape(&shape)?;
    shape[last] = 1;
    out.write_with_kernel(DType::I64, &reduction.result, |out| {
        kernel::arg_reduce(op, &rows.view(), last, &mut out.reborrow().reshape(shape)?)
    })
}

pub(super) fn cumulative_reduce(
    op: ReduceOp,
    x: &TensorView,
    axis: i64,
    out: &mut Output,
) -> Result<()> {
    let axis = axis.axis(out.op, x.rank())?;
    let promoted = CowTensor::from_view(x).cast(op.promote_dtype(x.dtype()))?;
    let x = &promoted.view();
    require_supported_dtype(op.supports(x.dtype()), out.op, x.dtype())?;
    out.write_with_kernel(x.dtype(), x.shape(), |out| kernel::cumulative_reduce(op, x, axis, out))
}

pub(super) fn argsort(x: &TensorView, axis: i64, descending: bool, out: &mut Output) -> Result<()> {
    let axis = axis.axis(out.op, x.rank())?;
    out.write_with_kernel(DType::I64, x.shape(), |out| kernel::argsort(x, axis, descending, out))
}

pub(super) fn sort(x: &TensorView, axis: i64, descending: bool, out: &mut Output) -> Result<()> {
    let axis = axis.axis(out.op, x.rank())?;
    require_supported_dtype(!x.dtype().is_complex(), out.op, x.dtype())?;
    out.write_with_kernel(x.dtype(), x.shape(), |out| {
        let rows = out.reborrow().transpose(axis, -1)?;
        kernel::sort_rows(
            &x.transpose(axis, -1)?,
            &mut if descending { rows.flip(-1)? } else { rows },
        )
    })
}

pub(super) fn top_k(x: &TensorView, axis: i64, k: usize) -> Result<(Tensor, Tensor)> {
    let axis = axis.axis("top_k", x.rank())?;
    let mut shape = x.shape().clone();
    if k > std::mem::replace(&mut shape[axis], k) {
        let reason = format!("`k` is {k}, so axis {axis} must have at least {k} elements");
        return Err(Error::shape("top_k", reason, &[x.shape()]));
    }
    let find = |out: &mut TensorViewMut| kernel::argsort(x, axis, true, out);
    let indices = create_with_kernel(DType::I64, &shape, find)?;
    Ok((x.gather(axis, &indices)?, indices))
}
