//! Eager elementwise ops and formulas on tensors, run as fused regions that are prepared on demand.

use std::cell::RefCell;
use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;
use smallvec::SmallVec;
use tensor_core::{DType, Error, Layout, Result, TensorView, TensorViewMut};

use super::{Access, AffineMap, ElementwiseOp, PreparedRegion, Region, Value};
use crate::formula::{Formula, FormulaOperand};
use crate::op::{BinaryOp, CompareOp, ReduceOp, UnaryOp};
use crate::prepared::{PreparedKernel, select_compute_dtype};
use crate::simd::SimdIsa;

/// Applies `elementwise_op` to floats (or bool conditions) of the output's shape and any layout.
///
/// # Errors
/// If an operand's shape differs from that of `out`, or the op does not support the operands.
pub(crate) fn apply_elementwise(
    elementwise_op: ElementwiseOp,
    operands: &[TensorView<'_>],
    out: &mut TensorViewMut<'_>,
) -> Result<()> {
    let op = elementwise_op.name();
    let Some(last) = operands.last().filter(|_| operands.len() == elementwise_op.arity()) else {
        let (expected, actual) = (elementwise_op.arity(), operands.len());
        return Err(Error::invalid(op, format!("expected {expected} operands, got {actual}")));
    };
    let mut dtype = select_compute_dtype(op, last.dtype())?;
    if out.dtype() == DType::F64 {
        dtype = DType::F64;
    }
    if elementwise_op.is_logical() {
        return Err(Error::UnsupportedDType { op, dtype: last.dtype() });
    }
    run_elementwise_region(op, dtype, operands, out, &|region, values| {
        region.apply(elementwise_op, values)
    })
}

/// Runs the region that `build` defines in one pass, in `dtype`. `operands` have the shape of
/// `out`.
pub(crate) fn run_elementwise_region(
    op: &'static str,
    dtype: DType,
    operands: &[TensorView<'_>],
    out: &mut TensorViewMut<'_>,
    build: &dyn Fn(&mut Region, &[Value]) -> Value,
) -> Result<()> {
    if let Some(mismatched) = operands.iter().find(|operand| operand.shape() != out.shape()) {
        return Err(Error::shape(
            op,
            "each operand must have the shape of `out`",
            &[mismatched.shape(), out.shape()],
        ));
    }
    if !out.is_empty() {
        run_region(dtype, &out.shape().clone(), operands, out, build);
    }
    Ok(())
}

/// Evaluates `formula` on the non-empty floats `x` as one region. `out` has the rank of `x`, and
/// size 1 along the axes that the result is reduced over.
pub(crate) fn evaluate_formula(
    dtype: DType,
    x: &TensorView<'_>,
    out: &mut TensorViewMut<'_>,
    formula: &dyn Fn(Formula<RegionValue<'_>>) -> Formula<RegionValue<'_>>,
) {
    let is_valid = |(&len, &out_len): (&usize, &usize)| len > 0 && (out_len == len || out_len == 1);
    assert!(x.rank() == out.rank() && x.shape().iter().zip(out.shape().iter()).all(is_valid));
    run_region(dtype, x.shape(), std::slice::from_ref(x), out, &|region, values| {
        let builder = RefCell::new(region.clone());
        let x = RegionValue { builder: &builder, shape: x.shape(), value: values[0] };
        let result = formula(Formula(x)).0.value;
        *region = builder.into_inner();
        result
    });
}

/// Runs the region that `build` defines over `shape`. Each axis of a tensor has that size or 1.
#[expect(unsafe_code, reason = "a region takes raw pointers")]
fn run_region(
    dtype: DType,
    shape: &[usize],
    operands: &[TensorView<'_>],
    out: &mut TensorViewMut<'_>,
    build: &dyn Fn(&mut Region, &[Value]) -> Value,
) {
    let axes: SmallVec<usize, 6> = (0..shape.len()).filter(|&axis| shape[axis] > 1).collect();
    let access = |operand, dtype, layout: &Layout| {
        let stride =
            |&axis: &usize| if layout.shape()[axis] > 1 { layout.strides()[axis] } else { 0 };
        Access::new(operand, dtype, AffineMap::new(0, axes.iter().map(stride)))
    };
    let mut region = Region::new(dtype, axes.iter().map(|&axis| shape[axis]));
    let mut addresses = SmallVec::<*mut u8, 4>::new();
    let mut values = SmallVec::<Value, 3>::new();
    for (index, operand) in operands.iter().enumerate() {
        values.push(region.load(access(index, operand.dtype(), operand.layout())));
        addresses.push(operand.as_ptr().cast_mut());
    }
    let result = build(&mut region, &values);
    assert_eq!(region.accesses.len(), operands.len(), "`build` must not load or store");
    region.store(result, access(operands.len(), out.dtype(), out.layout()));
    addresses.push(out.as_mut_ptr());
    // SAFETY: the region was prepared for these tensors, and `out` is borrowed exclusively.
    with_cached_kernel(&region, |kernel| unsafe { kernel.run(&addresses) });
}

/// A value of a region under construction, whose axes are those of `shape` that exceed size 1.
#[derive(Clone, Copy)]
pub(crate) struct RegionValue<'a> {
    builder: &'a RefCell<Region>,
    shape: &'a [usize],
    value: Value,
}

impl RegionValue<'_> {
    fn add_step(self, add: impl FnOnce(&mut Region) -> Value) -> Self {
        Self { value: add(&mut self.builder.borrow_mut()), ..self }
    }

    fn apply_op(self, op: ElementwiseOp, operands: &[Value]) -> Self {
        self.add_step(|region| region.apply(op, operands))
    }
}

impl FormulaOperand for RegionValue<'_> {
    fn is_f64(self) -> bool {
        self.builder.borrow().dtype == DType::F64
    }

    fn create_literal(self, value: f64) -> Self {
        self.add_step(|region| region.literal(value))
    }

    fn count_elements(self, axes: &[usize], correction: usize) -> Self {
        let count: usize = axes.iter().map(|&axis| self.shape[axis]).product();
        self.create_literal(count.saturating_sub(correction) as f64)
    }

    fn detach(self) -> Self {
        self
    }

    fn unary(self, op: UnaryOp) -> Self {
        self.apply_op(ElementwiseOp::Unary(op), &[self.value])
    }

    fn binary(self, op: BinaryOp, other: Self) -> Self {
        self.apply_op(ElementwiseOp::Binary(op), &[self.value, other.value])
    }

    fn compare(self, op: CompareOp, other: Self) -> Self {
        self.apply_op(ElementwiseOp::Compare(op), &[self.value, other.value])
    }

    fn select(self, on_true: Self, on_false: Self) -> Self {
        self.apply_op(ElementwiseOp::Select, &[self.value, on_true.value, on_false.value])
    }

    fn reduce(self, op: ReduceOp, axes: &[usize]) -> Self {
        let region_axes = (0..self.shape.len()).filter(|&axis| self.shape[axis] > 1).enumerate();
        let reduced = region_axes.filter(|(_, axis)| axes.contains(axis)).map(|(index, _)| index);
        self.add_step(|region| region.reduce(op, self.value, reduced.collect()))
    }
}

const CACHE_SLOT_COUNT: usize = 64;

type CacheSlot = Option<Box<(Region, SimdIsa, PreparedRegion)>>;

thread_local! {
    /// A direct-mapped kernel cache. Preparing a region costs more than running it on a small
    /// tensor.
    static KERNEL_CACHE: [RefCell<CacheSlot>; CACHE_SLOT_COUNT] = const { [const { RefCell::new(None) }; CACHE_SLOT_COUNT] };
}

/// Calls `body` with the cached kernel for `region`. `body` must not call this function again.
fn with_cached_kernel(region: &Region, body: impl FnOnce(&PreparedRegion)) {
    let simd_isa = SimdIsa::current();
    KERNEL_CACHE.with(|slots| {
        let mut slot =
            slots[FxBuildHasher.hash_one(region) as usize % CACHE_SLOT_COUNT].borrow_mut();
        let prepare = || (region.clone(), simd_isa, PreparedRegion::new(region.clone()));
        let entry = slot.get_or_insert_with(|| Box::new(prepare()));
        if entry.0 != *region || entry.1 != simd_isa {
            **entry = prepare();
        }
        body(&entry.2);
    });
}
